"""Regions that a data provider set to one value in some bands, and constant regions that are not fill."""

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene
from scipy import ndimage

import hsiclean
from hsiclean.core.masks import create_masked_cube

IMAGE_SIZE = 48
NOISE_STD = 200
FILLED_BANDS = [5, 6]


def create_lake_mask():
    """Return a disk with an outlet one pixel wide, a pond of two pixels, and a single pixel."""
    rows, cols = np.indices((IMAGE_SIZE, IMAGE_SIZE))
    mask = np.hypot(rows - 20, cols - 18) < 7
    mask[20, 18:40] = mask[40, 5:7] = mask[5, 40] = True
    return mask


def count_detected_samples(cube):
    masked_cube = create_masked_cube(cube)
    invalid_count = 0 if masked_cube.invalid_sample_mask is None else masked_cube.invalid_sample_mask.sum()
    return invalid_count + sum(region.mask.sum() for region in masked_cube.clipped_regions)


@pytest.mark.parametrize(
    ("band_count", "dtype", "fill_value"), [(8, "f4", 0), (30, "i2", 0), (30, "f4", 1234.5), (30, "i2", 32767)]
)
def test_filled_region_is_unchanged_and_rest_of_band_is_denoised(band_count, dtype, fill_value):
    clean = 5000 * create_clean_scene(band_count, IMAGE_SIZE, IMAGE_SIZE) - 1000
    cube = add_gaussian_noise(clean, NOISE_STD).astype(dtype)
    fill_mask = np.zeros(cube.shape, bool)
    fill_mask[FILLED_BANDS] = create_lake_mask()
    cube[fill_mask] = fill_value
    result = hsiclean.denoise(cube)
    assert (result[fill_mask] == fill_value).all()
    # At least 3 dB, which a band that was copied unchanged would not gain.
    assert (result - clean)[FILLED_BANDS][:, ~create_lake_mask()].std() < 0.7 * NOISE_STD


def test_filled_region_at_minimum_of_clipped_band_is_unchanged():
    clean = 500 * create_clean_scene(20, IMAGE_SIZE, IMAGE_SIZE) + 300
    cube = add_gaussian_noise(clean, NOISE_STD).clip(0).astype(np.uint16)
    cube[5, 10:16, 10:16] = 0
    assert not hsiclean.denoise(cube)[5, 10:16, 10:16].any()


def test_saturation_far_above_dark_band_is_clipping_and_not_fill():
    cube = np.random.default_rng(0).random((10, IMAGE_SIZE, IMAGE_SIZE))
    cube[3] *= 0.1
    cube[2:5, 10:20, 10:20] = 1.2
    assert [region.band_index for region in create_masked_cube(cube).clipped_regions] == [2, 3, 4]


def test_fill_in_coarsely_quantized_band_excludes_distant_samples_of_same_value():
    cube = np.random.default_rng(0).normal(100, 2, (10, IMAGE_SIZE, IMAGE_SIZE)).round().astype(np.uint8)
    cube[3, 4:14, 4:14] = 101
    invalid_mask = create_masked_cube(cube).invalid_sample_mask
    assert invalid_mask[3, 4:14, 4:14].all()
    assert not invalid_mask[3, 30:].any()


@pytest.mark.parametrize("mean_count", [0.02, 0.1, 0.3, 1, 3])
def test_zero_counts_beside_bright_object_are_not_fill(mean_count):
    expected_counts = np.full((20, 96, 96), mean_count, float)
    expected_counts[:, 20:60, 20:60] = 500
    assert count_detected_samples(np.random.default_rng(0).poisson(expected_counts).astype(np.uint16)) == 0


@pytest.mark.parametrize("impulse_rate", [0.2, 0.5, 0.7])
def test_dense_impulses_are_not_fill(impulse_rate):
    rng = np.random.default_rng(0)
    cube = rng.random((20, 128, 128), np.float32)
    cube = np.where(rng.random(cube.shape) < impulse_rate, rng.integers(2, size=cube.shape), cube)
    assert count_detected_samples(cube) == 0


@pytest.mark.parametrize(("width", "is_fill"), [(3, False), (5, False), (6, True)])
def test_only_wide_groups_of_constant_columns_are_fill(width, is_fill):
    cube = np.random.default_rng(0).normal(size=(10, IMAGE_SIZE, IMAGE_SIZE))
    cube[4, :, 10 : 10 + width] = 0
    assert count_detected_samples(cube) == is_fill * width * IMAGE_SIZE


def test_upsampled_pixels_are_not_fill():
    cube = np.random.default_rng(0).normal(size=(10, 16, 16)).repeat(3, 1).repeat(3, 2)
    assert count_detected_samples(cube) == 0


@pytest.mark.parametrize("mean_count", [0.05, 0.25, 0.6, 1.2])
def test_resampled_low_counts_are_not_fill(mean_count):
    counts = np.random.default_rng(0).poisson(mean_count, (20, IMAGE_SIZE, IMAGE_SIZE)).astype(np.float32)
    cube = ndimage.zoom(counts, (1, 2, 2), order=1)
    # Single bands can pass by chance. This fraction of noisy samples would cost under 0.3 dB at a gain of 15 dB.
    assert count_detected_samples(cube) < 0.002 * cube.size
