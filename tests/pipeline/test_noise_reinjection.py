"""The equalization of the reinjected residual between pixels."""

import numpy as np
import pytest

from hsiclean.pipeline.recovery.noise_reinjection import FeatureSamples, PixelEqualizer

BAND_COUNT = 100
REINJECTION_GAIN = 0.5
SIGNATURE_FILTER = np.eye(1, BAND_COUNT, dtype=np.float32)
NO_FEATURES = FeatureSamples(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32))
# The expected values are exact, so the tolerance covers only float32 rounding.
RELATIVE_TOLERANCE = 1e-5


def create_equalizer(signature_count=0):
    return PixelEqualizer(
        typical_power=np.float32(BAND_COUNT),
        max_noise_power=np.float32(2 * BAND_COUNT),
        inverse_operator=np.eye(BAND_COUNT, dtype=np.float32) / REINJECTION_GAIN,
        signature_filters=SIGNATURE_FILTER[:signature_count],
        signature_synthesis=SIGNATURE_FILTER[:signature_count].T,
    )


def create_residual_with_feature(amplitude):
    """Return a (BAND_COUNT, 2) residual of ones, and a feature of `amplitude` in band 7 of pixel 1."""
    residual = np.ones((BAND_COUNT, 2), np.float32)
    residual[7, 1] = 0
    return residual, FeatureSamples(np.array([7]), np.array([1]), np.float32([amplitude]))


@pytest.mark.parametrize(("amplitude", "expected_amplitude"), [(0, 0), (0.5, 0.7), (0.8, 1), (1.3, 1), (1.5, 1.5)])
def test_noise_is_equalized_and_anomalies_are_not_scaled(amplitude, expected_amplitude):
    residual = np.full((BAND_COUNT, 1), amplitude, np.float32)
    create_equalizer().equalize_residual(residual, NO_FEATURES)
    assert residual == pytest.approx(expected_amplitude, rel=RELATIVE_TOLERANCE)


def test_restored_feature_does_not_raise_the_output_power_of_its_pixel():
    residual, features = create_residual_with_feature(amplitude=4)
    create_equalizer().equalize_residual(residual, features)
    output = REINJECTION_GAIN * residual
    output[features.band_indices, features.pixel_indices] = features.residual
    expected_power = REINJECTION_GAIN**2 * BAND_COUNT
    assert np.sum(output**2, 0) == pytest.approx(expected_power, rel=RELATIVE_TOLERANCE)


def test_only_protected_scores_remain_if_a_feature_exceeds_the_target_power():
    residual, features = create_residual_with_feature(amplitude=20)
    create_equalizer(signature_count=1).equalize_residual(residual, features)
    np.testing.assert_array_equal(residual[:, 1], SIGNATURE_FILTER[0])
