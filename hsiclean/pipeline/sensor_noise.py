"""A bound on what denoising removes, from a measurement of the camera's noise.

The blind noise estimate counts everything that no other band predicts. Where it clearly exceeds the measured noise, the
excess is scene content that only one band has, and the Wiener filter keeps that fraction of the band's residual.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hsiclean.core.statistics import LINE_Z_THRESHOLD
from hsiclean.pipeline.model_fit import ModelEstimate

# The measurement describes the scene's noise if the estimate is within this factor of it in the median band. It does
# not if the camera averaged the references' lines, for example. Empirical.
MAX_MEDIAN_VARIANCE_RATIO = 1.25
# A smaller excess, as a fraction of the estimated variance, can be an error of the estimate, which reached 0.08 on four
# cubes with known noise.
MIN_EXCESS_FRACTION = 0.15


class SensorNoise(NamedTuple):
    """The temporal noise variance of a sample, `read_variance + shot_slope * value`, in the cube's units."""

    read_variance: np.ndarray  # (bands,) float64; NaN where it was not measured
    shot_slope: np.ndarray  # (bands,) float64
    relative_error: float  # the standard error of a band's measured variance, as a fraction of it


def limit_removed_noise(estimate: ModelEstimate, sensor_noise: SensorNoise | None) -> ModelEstimate:
    """Lower the removable fraction of the bands whose estimated noise significantly exceeds `sensor_noise`."""
    if sensor_noise is None:
        return estimate
    samples, model = estimate
    bands = samples.band_indices
    measured_variance = sensor_noise.read_variance[bands] + sensor_noise.shot_slope[bands] * np.maximum(model.mean, 0)
    noise_fraction = measured_variance / model.noise.std**2
    is_measured = noise_fraction > 0
    if not is_measured.any():
        return estimate
    median_fraction = np.median(noise_fraction[is_measured])
    if not 1 / MAX_MEDIAN_VARIANCE_RATIO < median_fraction < MAX_MEDIAN_VARIANCE_RATIO:
        return estimate
    noise_fraction /= min(median_fraction, 1)
    min_excess = max(MIN_EXCESS_FRACTION, LINE_Z_THRESHOLD * sensor_noise.relative_error)
    has_excess = is_measured & (noise_fraction < 1 - min_excess)
    if not has_excess.any():
        return estimate
    removable_fraction = np.where(has_excess, noise_fraction, 1)
    if model.noise.removable_fraction is not None:
        removable_fraction = np.minimum(removable_fraction, model.noise.removable_fraction)
    noise = replace(model.noise, removable_fraction=removable_fraction)
    return ModelEstimate(samples, replace(model, noise=noise))
