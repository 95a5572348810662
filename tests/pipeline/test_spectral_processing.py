"""Cubes whose bands were smoothed, interpolated or copied, so that neighboring bands share their noise."""

from functools import partial

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene
from scipy import ndimage
from scipy.interpolate import interp1d
from scipy.signal import savgol_filter

import hsiclean

BAND_COUNT = 80
NOISE_STD = 0.03
# Reflectance is stored as integers with this factor.
INTEGER_SCALE = 1000
GAP_BANDS = np.r_[21:28, 48:62]


@pytest.fixture(scope="module")
def clean():
    return create_clean_scene(BAND_COUNT, 48, 48).astype(np.float64)


def interpolate_bands(cube, measured_bands, kind):
    return interp1d(measured_bands, cube[measured_bands], kind, axis=0)(np.arange(len(cube)))


def upsample_bands(cube, factor, kind):
    coarse_cube = cube[::factor]
    coarse_bands = np.arange(len(coarse_cube))
    return interp1d(coarse_bands, coarse_cube, kind, axis=0)(np.linspace(0, coarse_bands[-1], len(cube)))


def compute_rmse_ratio(clean, process, dtype=np.float32):
    """Return each band's RMSE after denoising over that before, where `process` follows the noise."""
    expected = INTEGER_SCALE * process(clean)
    noisy = INTEGER_SCALE * process(add_gaussian_noise(clean, NOISE_STD).astype(np.float64))
    noisy = (np.rint(noisy) if np.issubdtype(dtype, np.integer) else noisy).astype(dtype)
    return np.sqrt(((hsiclean.denoise(noisy) - expected) ** 2).sum((1, 2)) / ((noisy - expected) ** 2).sum((1, 2)))


@pytest.fixture(scope="module")
def unprocessed_ratio(clean):
    return compute_rmse_ratio(clean, np.asarray)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("linear", np.float32), ("linear", np.int16), ("nearest", np.int16), ("cubic", np.float32)]
)
def test_interpolated_ranges_do_not_degrade_other_bands(clean, unprocessed_ratio, kind, dtype):
    measured_bands = np.setdiff1d(np.arange(BAND_COUNT), GAP_BANDS)
    ratio = compute_rmse_ratio(clean, partial(interpolate_bands, measured_bands=measured_bands, kind=kind), dtype)
    # Losing 21 of 80 measurements raises the error by sqrt(80 / 59) = 1.16. The margin is for their uneven spacing.
    assert np.median(ratio[measured_bands] / unprocessed_ratio[measured_bands]) < 1.35
    assert ratio[GAP_BANDS].max() < 0.5


@pytest.mark.parametrize(
    ("process", "dtype"),
    [
        (partial(savgol_filter, window_length=5, polyorder=2, axis=0), np.float32),
        (partial(savgol_filter, window_length=11, polyorder=2, axis=0), np.float32),
        (partial(savgol_filter, window_length=11, polyorder=2, axis=0), np.int16),
        (partial(ndimage.gaussian_filter1d, sigma=2, axis=0), np.float32),
        (partial(ndimage.gaussian_filter1d, sigma=2, axis=0), np.int16),
        (partial(ndimage.convolve1d, weights=np.array([1, 4, 6, 4, 1]) / 16, axis=0), np.float32),
        (partial(upsample_bands, factor=2, kind="linear"), np.float32),
        (partial(upsample_bands, factor=4, kind="cubic"), np.float32),
    ],
    ids=["savgol-5", "savgol-11", "savgol-11-int", "gaussian", "gaussian-int", "binomial", "linear-2x", "cubic-4x"],
)
def test_spectrally_smoothed_noise_is_removed(clean, unprocessed_ratio, process, dtype):
    ratio = compute_rmse_ratio(clean, process, dtype)
    # The widest kernel averages 7 bands. It lowers the input's error by sqrt(7) = 2.65, and cannot lower the output's.
    assert np.median(ratio / unprocessed_ratio) < 3
    assert ratio.max() < 1


def test_noiseless_low_rank_cube_is_unchanged():
    """Its bands predict each other exactly too, but at any distance."""
    rng = np.random.default_rng(0)
    loadings = ndimage.gaussian_filter1d(rng.standard_normal((BAND_COUNT, 12)), 3, 0)
    cube = np.tensordot(loadings, rng.standard_normal((12, 48, 48)), 1).astype(np.float32)
    # A hundredth of the texture, which is white and would be removed as a whole if it passed for noise.
    assert (hsiclean.denoise(cube) - cube).std() < 0.01 * cube.std()
