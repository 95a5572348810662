"""The image operations that work on flattened arrays, compared with direct implementations."""

import numpy as np
import pytest
from scipy import ndimage

from hsiclean.core.images import blur_binomial, downsample_sum
from hsiclean.core.masks import FULL_SLICE, create_masked_cube

SHAPES = [(1, 1), (1, 7), (2, 3, 1), (3, 5, 4), (2, 20, 33)]


@pytest.mark.parametrize("radius", [1, 2, 8])
@pytest.mark.parametrize("shape", SHAPES)
def test_blur_equals_separable_convolution(shape, radius):
    images = np.random.default_rng(0).normal(size=shape)
    kernel = np.zeros(2 * radius + 1)
    kernel[::radius] = 0.25, 0.5, 0.25
    expected = ndimage.convolve1d(ndimage.convolve1d(images, kernel, -1, mode="nearest"), kernel, -2, mode="nearest")
    np.testing.assert_allclose(blur_binomial(np.asfortranarray(images), radius), expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_downsampling_sums_blocks(shape):
    images = np.random.default_rng(0).normal(size=shape)
    expected = images
    for axis in (-1, -2):
        expected = np.add.reduceat(expected, np.arange(0, shape[axis], 2), axis)
    np.testing.assert_allclose(downsample_sum(np.asfortranarray(images)), expected)


@pytest.mark.parametrize("has_long_runs", [False, True])
def test_exactly_the_invalid_samples_are_filled(has_long_runs):
    rng = np.random.default_rng(0)
    cube = rng.normal(size=(3, 20, 60))
    row, col = np.indices(cube.shape[1:])
    cube[:, abs(col - row - 20) > 12 if has_long_runs else rng.random(row.shape) < 0.2] = np.nan
    cube[1, 5, 25] = np.nan
    values, fill_values = rng.normal(size=(2, *cube.shape))
    expected = np.where(np.isnan(cube), fill_values, values)
    create_masked_cube(cube).get_chunk(FULL_SLICE).fill_invalid_samples(values, fill_values)
    np.testing.assert_array_equal(values, expected)
