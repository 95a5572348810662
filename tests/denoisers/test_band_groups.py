"""Inference of a network on groups of bands, with attenuation of strong components."""

import numpy as np
import pytest

from hsiclean.denoisers.band_groups import MAX_COMPONENT_SNR, compute_attenuation, predict_band_noise
from hsiclean.denoisers.network_input import NetworkInput


def create_tile(band_count, signal_std):
    """Return a tile with one component of `signal_std` in every band, and its unit noise."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((band_count, 40, 40), np.float32)
    values = noise + signal_std * rng.standard_normal((40, 40), np.float32) + 7
    return NetworkInput(values, np.ones_like(values), np.zeros((band_count, 2), np.float32)), noise


def test_attenuation_is_identity_at_noise_levels_of_paper():
    # At a noise level of 30, a band with a standard deviation of 0.25 has an SNR of 2.1.
    covariance = np.full((40, 40), 2.1**2) + np.eye(40)
    attenuation, signal_variance = compute_attenuation(covariance)
    assert np.array_equal(attenuation, np.eye(40))
    assert signal_variance == pytest.approx(2.1**2)


def test_attenuation_limits_only_strong_components():
    attenuation, _ = compute_attenuation(np.diag([(4 * MAX_COMPONENT_SNR) ** 2, 9, 1]))
    np.testing.assert_allclose(attenuation, np.diag([0.25, 1, 1]), atol=1e-7)


@pytest.mark.parametrize("band_count", [1, 32, 33, 70])
def test_groups_cover_every_band_once(band_count):
    tile, _ = create_tile(band_count, 1)
    noise = predict_band_noise(lambda batch: np.zeros_like(batch.values), tile)
    np.testing.assert_allclose(noise, tile.values - tile.values.mean((1, 2), keepdims=True), atol=1e-5)


def test_relative_network_error_stays_below_noise_at_high_snr():
    def denoise_with_gain_error(batch):
        return 0.99 * np.broadcast_to(batch.values.mean(1, keepdims=True), batch.values.shape)

    tile, true_noise = create_tile(30, 1000)
    error = predict_band_noise(denoise_with_gain_error, tile) - true_noise
    # Without attenuation the gain error would be 10. The noise in the strong component, 1 / sqrt(30), remains.
    assert error.std() == pytest.approx(30**-0.5, rel=0.05)
