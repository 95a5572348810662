"""Water and shadows, whose noise is far below that of the rest of the scene."""

import numpy as np
import pytest
from cubes import create_clean_scene
from scipy import ndimage

import hsiclean

IMAGE_SIZE = 72


def create_scene(band_count, surface, dark_fraction):
    """Return a (bands, rows, cols) reflectance cube, and the (rows, cols) mask of its water or shadow."""
    land = 0.15 + 0.5 * create_clean_scene(band_count, IMAGE_SIZE, IMAGE_SIZE)
    elevation = ndimage.gaussian_filter(np.random.default_rng(3).standard_normal(land.shape[1:]), 5)
    dark_mask = elevation < np.quantile(elevation, dark_fraction)
    wavelength = np.linspace(0, 1, band_count)[:, None, None]
    water = 0.003 + 0.05 * np.exp(-6 * wavelength) * (1 + elevation)
    shadow = 0.03 * land * (1.5 - wavelength)
    return np.where(dark_mask, water if surface == "water" else shadow, land), dark_mask


@pytest.mark.parametrize(
    ("band_count", "surface", "dark_fraction", "relative_std", "photon_gain", "read_std"),
    [
        (48, "water", 0.4, 0.05, 0, 0),
        (48, "water", 0.4, 0.01, 0, 0),
        (48, "water", 0.4, 0.2, 0, 0),
        (48, "water", 0.4, 0.05, 1e-5, 1e-4),
        (48, "water", 0.05, 0.05, 0, 0),
        (12, "water", 0.04, 0.05, 0, 0),
        (30, "water", 0.04, 0.05, 0, 0),
        (16, "water", 0.2, 0.05, 0, 0),
        (48, "shadow", 0.3, 0.05, 0, 0),
    ],
)
def test_multiplicative_noise_does_not_raise_error_of_dark_surface(
    band_count, surface, dark_fraction, relative_std, photon_gain, read_std
):
    clean, dark_mask = create_scene(band_count, surface, dark_fraction)
    noise_std = np.sqrt((relative_std * clean) ** 2 + photon_gain * clean + read_std**2)
    noisy = (clean + noise_std * np.random.default_rng(4).standard_normal(clean.shape)).astype(np.float32)
    denoised = hsiclean.denoise(noisy)

    def compute_rmse_ratio(mask):
        return np.sqrt(((denoised - clean)[:, mask] ** 2).sum(1) / ((noisy - clean)[:, mask] ** 2).sum(1))

    # The ideal bound is 1. The smallest region has 52 blocks, so its noise variance has a standard error of 20%.
    assert compute_rmse_ratio(dark_mask).max() < 1.2
    # The land must still be denoised, by at least 4 dB.
    assert np.median(compute_rmse_ratio(~dark_mask)) < 0.63
