"""The filter for weak components, on images with known signal and noise."""

import numpy as np
import pytest
from scipy import ndimage

from hsiclean.core.parallel import ThreadPool
from hsiclean.pipeline.wavelet_shrinkage import shrink_weak_components

SHAPE = (150, 140)  # four tiles
SIGNAL_VARIANCE = np.full(6, 0.5, np.float32)
UNIT_NOISE_VARIANCE = np.ones(SHAPE, np.float32)


def draw_noise(seed):
    return np.random.default_rng(seed).standard_normal((len(SIGNAL_VARIANCE), *SHAPE), np.float32)


def create_components():
    """Return clean weak components and leading ones, which are constant within the same random fields."""
    rng = np.random.default_rng(0)
    labels = ndimage.gaussian_filter(rng.standard_normal((30, *SHAPE)), (0, 6, 6)).argmax(0)
    images = rng.standard_normal((10, 30), np.float32)[:, labels]
    return images[:6] * np.sqrt(SIGNAL_VARIANCE)[:, None, None], 20 * images[6:]


CLEAN, LEADING = create_components()


def shrink(noisy, leading=LEADING, noise_variance=UNIT_NOISE_VARIANCE, correlation=0.0):
    return shrink_weak_components(noisy, leading, noise_variance, SIGNAL_VARIANCE, correlation, ThreadPool())


def compute_mse(estimate):
    return np.mean((estimate - CLEAN) ** 2)


def test_error_is_under_half_of_per_pixel_wiener_error():
    assert compute_mse(shrink(CLEAN + draw_noise(1))) < (0.5 / 1.5) / 2


def test_edges_of_leading_components_lower_error():
    noisy = CLEAN + draw_noise(1)
    assert compute_mse(shrink(noisy)) < compute_mse(shrink(noisy, LEADING[:, ::-1, ::-1]))


def test_noise_free_components_are_unchanged():
    np.testing.assert_allclose(shrink(CLEAN, noise_variance=1e-7 * UNIT_NOISE_VARIANCE), CLEAN, atol=0.01)


def test_components_of_underestimated_white_noise_are_removed():
    # A Wiener filter that took the excess for signal would leave a power of (1.69 - 1)**2 / 1.69 = 0.28.
    assert np.mean(shrink(np.float32(1.3) * draw_noise(1)) ** 2) < 0.02


def test_known_spatial_correlation_lowers_error():
    noise = ndimage.gaussian_filter(draw_noise(1), (0, 0.6, 0.6))
    noise /= noise.std()
    correlation = float(np.mean(noise[:, 1:] * noise[:, :-1]))
    assert compute_mse(shrink(CLEAN + noise, correlation=correlation)) < 0.8 * compute_mse(shrink(CLEAN + noise))


@pytest.mark.parametrize("missing_pixels", [np.s_[70, 70], np.s_[:90, :90]], ids=["one-pixel", "whole-tile"])
def test_missing_pixels_are_copied_and_do_not_affect_others(missing_pixels):
    noise_variance = UNIT_NOISE_VARIANCE.copy()
    noise_variance[missing_pixels] = 0
    noisy = CLEAN + draw_noise(1)
    expected = shrink(noisy, noise_variance=noise_variance)
    noisy[:, *missing_pixels] = expected[:, *missing_pixels] = 1e6
    np.testing.assert_array_equal(shrink(noisy, noise_variance=noise_variance), expected)
