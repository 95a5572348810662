"""Refitting the model on the pixels in which no band is clipped.

    raw value = clip(measurement, lower_bound, upper_bound)

Clipping is a nonlinearity that no other band predicts, so a fit to all pixels attributes it to noise or to a spurious
component.
"""

import numpy as np

from hsiclean.core.masks import CubeChunk
from hsiclean.core.parallel import ThreadPool
from hsiclean.pipeline.estimation.covariance import MIN_INFORMATION_FRACTION, WhitenedSpectra, compute_expected_spectra
from hsiclean.pipeline.estimation.m_step import estimate_noise, update_model
from hsiclean.pipeline.estimation.model import MAX_POISSON_STD_IN_STEPS, NoiseModel, SceneModel

# The refit runs only if the fraction of unclipped pixels lies between these bounds. Fewer are not representative of
# the scene, and with more the clipped pixels have a negligible effect. Empirical.
MIN_UNCLIPPED_FRACTION = 0.25
MAX_UNCLIPPED_FRACTION = 0.995
# Saturated pixels that make up less than this fraction of the sample are excluded from the subspace fit, and left to
# feature recovery. Empirical.
MAX_EXCLUDED_SATURATED_FRACTION = 0.05


def refit_on_unclipped_pixels(
    model: SceneModel, sample: CubeChunk, pool: ThreadPool
) -> tuple[SceneModel, WhitenedSpectra] | None:
    """Run one EM iteration in which the noise is estimated from the unclipped pixels of `sample` only.

    Pixels at a lower bound still contribute to the subspace, because they are water and shadow. Saturated pixels
    contribute if they are numerous.

    Returns
    -------
    The result of `update_model`. None if the refit does not apply, or if it lowers neither the noise variance nor the
    removable fraction.
    """
    is_underexposed, is_saturated = _find_clipped_pixels(model, sample)
    is_unclipped = sample.pixel_mask & ~is_underexposed & ~is_saturated
    pixel_count = np.count_nonzero(sample.pixel_mask)
    if not MIN_UNCLIPPED_FRACTION < np.count_nonzero(is_unclipped) / pixel_count < MAX_UNCLIPPED_FRACTION:
        return None
    spectra = compute_expected_spectra(model, sample, pool)
    unclipped_spectra = spectra.select_pixels(is_unclipped, pool)
    if np.diag(unclipped_spectra.covariance).min() < MIN_INFORMATION_FRACTION:
        return None  # some band is constant in the unclipped pixels

    relative_noise = estimate_noise(unclipped_spectra, model)
    log_variance_change = np.log(relative_noise.std**2 / (1 + spectra.excess_variance)).sum()
    # Clipped regions are homogeneous, which can also inflate the fraction of texture that is classified as noise.
    is_less_removable = _get_mean_removable_fraction(relative_noise) < _get_mean_removable_fraction(model.noise)
    if log_variance_change >= 0 and not is_less_removable:
        return None
    if 0 < np.count_nonzero(is_saturated) < MAX_EXCLUDED_SATURATED_FRACTION * pixel_count:
        spectra = spectra.select_pixels(sample.pixel_mask & ~is_saturated, pool)
    return update_model(model, spectra, relative_noise)


def _get_mean_removable_fraction(noise: NoiseModel) -> float:
    return 1.0 if noise.removable_fraction is None else float(noise.removable_fraction.mean())


def _find_clipped_pixels(model: SceneModel, sample: CubeChunk) -> list[np.ndarray]:
    """Return two (rows, cols) bool masks: the pixels with a sample at a clipped lower bound, and at an upper bound.

    Samples that impulses, dead detectors or partial stripes explain do not count.
    """
    value_range = model.value_range
    # In a band of low photon counts, the minimum and the maximum are ordinary counts.
    is_clipped = value_range.is_clipped & (model.whitened_quantization_step[:, 0] < 1 / MAX_POISSON_STD_IN_STEPS)
    if model.impulses is not None:
        is_clipped[:, model.impulses.band_indices] = False
    dead_mask = model.compute_dead_mask(sample)
    valid_mask = sample.valid_mask if dead_mask is None else sample.valid_mask & ~dead_mask
    masks = []
    for bound, band_mask in zip((value_range.lower_bound, value_range.upper_bound), is_clipped, strict=True):
        raw_bound = bound[band_mask, None, None].astype(sample.raw_values.dtype)
        masks.append(((sample.raw_values[band_mask] == raw_bound) & valid_mask[band_mask]).any(0))
    return masks
