"""Detection of features in single pixels: residuals that are too large to be noise.

    z-score = (whitened sample - scene) / noise standard deviation

A feature is recovered where a matched filter exceeds its threshold. An outlier in a single band may instead be a hot
sample, which `hot_samples.py` decides.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.images import blur_binomial
from hsiclean.core.statistics import (
    LINE_Z_THRESHOLD,
    SAMPLE_Z_THRESHOLD,
    compute_column_dots,
    compute_reduced_chi_square_quantile,
)
from hsiclean.pipeline.estimation.imputation import MAX_HOT_SAMPLES_PER_PIXEL, MIN_BLUR_FRACTION
from hsiclean.pipeline.estimation.model import ValueRange
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS
from hsiclean.pipeline.noise_scale import FIRST_BLUR_PIXEL_COUNT
from hsiclean.pipeline.recovery.matched_filters import MatchedFilterBank
from hsiclean.pipeline.recovery.residual import DenoisedScene, ResidualChunk

# The z-score that a neighbor needs to support an outlier. Gaussian noise exceeds it, in the outlier's direction, with a
# probability of 0.6%.
SUPPORT_Z_THRESHOLD = 2.5
# A pixel is saturated if at least this many bands are at their upper bound. Empirical.
MIN_SATURATED_BANDS = 3
# A misfit also exceeds the section's 95th percentile of the local residual power by this factor, which allows for
# noise with heavy tails. Empirical.
MISFIT_TAIL_MARGIN = 1.5


class PointDetections(NamedTuple):
    """The detections in single pixels. Each array has one column per detection."""

    feature_indices: np.ndarray  # (3, count) sample indices: these get their destriped input values
    outlier_indices: np.ndarray  # (3, count) sample indices of isolated outliers: features or hot samples
    anomalous_pixels: np.ndarray  # (2, count) int rows and columns: these keep their input values in all bands
    feature_spectra: np.ndarray  # (bands, pixels with a feature) whitened float32, clipped to SAMPLE_Z_THRESHOLD


def find_point_features(
    denoised: DenoisedScene,
    filter_bank: MatchedFilterBank,
    residual_chunk: ResidualChunk,
    row_slice: slice,
    out: np.ndarray,
) -> PointDetections:
    """Detect features, isolated outliers and anomalous pixels in some rows.

    Parameters
    ----------
    denoised : the denoised section.
    filter_bank : calibrated on single pixels.
    residual_chunk : the result of `denoised.compute_residual(row_slice)`.
    row_slice : rows of the section, with an explicit start and stop.
    out : (bands, pixels) float32, which receives the residual with all detections set to 0. It may be
        `residual_chunk.residual`.

    Returns
    -------
    The detections, with rows counted from the top of the section.
    """
    band_count, _, col_count = denoised.samples.shape
    # If twice the noise variance was removed, the error that remains is larger than the noise was.
    power_quantile = float(compute_reduced_chi_square_quantile(band_count, SAMPLE_Z_THRESHOLD))
    max_power = np.float32(band_count * max(2.0, power_quantile))

    # All further arrays have one column for each candidate pixel.
    candidates = _find_candidate_pixels(filter_bank, residual_chunk, max_power)
    residual = residual_chunk.residual.take(candidates, 1)
    noise_scale = denoised.noise_scale_map[row_slice].ravel()[candidates]
    z_scores = residual / denoised.compute_noise_std(residual_chunk.scene.take(candidates, 1), noise_scale)

    # An isolated outlier must not trigger the filters by itself. A moderate one may be the peak of a wider feature, so
    # it keeps the largest z-score that noise could have.
    outlier_mask = _detect_isolated_outliers(z_scores)
    peak_mask = outlier_mask & (abs(z_scores) < 2 * LINE_Z_THRESHOLD)
    capped_magnitude = np.where(peak_mask[outlier_mask], LINE_Z_THRESHOLD, SUPPORT_Z_THRESHOLD)
    z_scores[outlier_mask] = capped_magnitude * np.sign(z_scores[outlier_mask])

    has_excess_power = _compute_broadband_power(z_scores) > max_power
    has_many_outliers = np.count_nonzero(outlier_mask, 0) > max(band_count // 4, 2)
    is_anomalous = has_excess_power | has_many_outliers

    # The linear model does not hold in a saturated pixel, so its outliers are features and never artifacts.
    chunk_rows, cols = np.divmod(candidates, col_count)
    raw_spectra = residual_chunk.chunk.raw_values[:, chunk_rows, cols]
    is_saturated = _detect_saturated_pixels(raw_spectra, denoised.model.value_range)
    feature_mask = outlier_mask & is_saturated
    outlier_mask[:, is_anomalous | is_saturated] = False

    tested_columns = np.flatnonzero(filter_bank.detect_candidates(z_scores, 1.0) & ~is_anomalous)
    feature_mask[:, tested_columns] |= filter_bank.detect_features(z_scores[:, tested_columns])
    # A moderate outlier inside a feature is its peak. A larger one remains an outlier.
    outlier_mask &= ~(feature_mask & peak_mask)
    feature_mask &= ~outlier_mask
    # Missing samples, whose residual is 0, and replaced samples have no input value to restore.
    feature_mask &= residual != 0
    if residual_chunk.replaced_mask is not None:
        feature_mask &= ~residual_chunk.replaced_mask.take(candidates, 1)

    out[...] = residual_chunk.residual
    out[:, candidates] = np.where(feature_mask | outlier_mask | is_anomalous, 0, residual)

    rows = chunk_rows + row_slice.start
    has_feature = feature_mask.any(0) & ~is_anomalous
    feature_spectra = (residual * feature_mask)[:, has_feature]
    return PointDetections(
        feature_indices=_to_sample_indices(feature_mask, rows, cols),
        outlier_indices=_to_sample_indices(outlier_mask, rows, cols),
        anomalous_pixels=np.array([rows[is_anomalous], cols[is_anomalous]]),
        feature_spectra=np.clip(feature_spectra, -SAMPLE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD),
    )


def find_misfit_pixels(residual_power: np.ndarray, pixel_mask: np.ndarray, band_count: int) -> np.ndarray:
    """Find the pixels whose 3 x 3 neighborhood has over twice the residual power that denoising typically removes.

    The model's error there exceeds the noise. With few bands, no single pixel of such an object need be significant.

    Parameters
    ----------
    residual_power : (rows, cols) float32: the mean squared z-score of each pixel's residual, without the detections.
    pixel_mask : (rows, cols) bool, True where the pixel has data.
    band_count : the number of z-scores in each mean.

    Returns
    -------
    (rows, cols) bool.
    """
    local_power = blur_binomial(residual_power)
    median_power, tail_power = np.quantile(local_power[pixel_mask], (0.5, 0.95))
    # In a single band, the blur's largest weight, 1/4, determines the tail of the distribution.
    degrees_of_freedom = 4 + FIRST_BLUR_PIXEL_COUNT * (band_count - 1)
    sampling_factor = compute_reduced_chi_square_quantile(degrees_of_freedom, SAMPLE_Z_THRESHOLD)
    threshold = max(max(2, float(sampling_factor)) * median_power, MISFIT_TAIL_MARGIN * tail_power)
    return np.minimum(local_power, residual_power) > threshold


def is_supporting(neighbor_z: np.ndarray, outlier_z: np.ndarray, threshold: float = SUPPORT_Z_THRESHOLD) -> np.ndarray:
    """Test whether neighbors have the sign of their outlier, and at least the magnitude that optical blur would give.

    Parameters
    ----------
    neighbor_z, outlier_z : z-scores, in float arrays that broadcast together.
    threshold : a further lower bound on the neighbor's magnitude, in standard deviations.

    Returns
    -------
    A bool array of the broadcast shape.
    """
    min_magnitude = np.maximum(threshold, MIN_BLUR_FRACTION * abs(outlier_z))
    return neighbor_z * np.sign(outlier_z) > min_magnitude


def _find_candidate_pixels(
    filter_bank: MatchedFilterBank, residual_chunk: ResidualChunk, max_power: np.float32
) -> np.ndarray:
    """Return the flat indices of the pixels that may hold a feature or be anomalous."""
    residual = residual_chunk.residual
    noise_std = residual_chunk.pixel_noise_std
    has_excess_power = compute_column_dots(residual, residual) > max_power * noise_std**2
    return np.flatnonzero(filter_bank.detect_candidates(residual, noise_std) | has_excess_power)


def _detect_isolated_outliers(z_scores: np.ndarray) -> np.ndarray:
    """Return True for the outliers in `z_scores` (bands, pixels) that are not part of a run of three bands."""
    band, pixel = np.nonzero(abs(z_scores) > LINE_Z_THRESHOLD)
    outlier_z = z_scores[band, pixel]
    padded = np.pad(z_scores, ((2, 2), (0, 0)))
    support = {offset: is_supporting(padded[band + 2 + offset, pixel], outlier_z) for offset in (-2, -1, 1, 2)}
    ends_run = support[-2] & support[-1]
    centers_run = support[-1] & support[1]
    starts_run = support[1] & support[2]
    is_isolated = ~(ends_run | centers_run | starts_run)
    outlier_mask = np.zeros(z_scores.shape, bool)
    outlier_mask[band[is_isolated], pixel[is_isolated]] = True
    return outlier_mask


def _compute_broadband_power(z_scores: np.ndarray) -> np.ndarray:
    """Return each pixel's sum of squared, clipped `z_scores` (bands, pixels).

    With enough bands, it excludes a narrow feature or a cosmic ray, and the odd-even noise of the amplifiers.
    """
    band_count = len(z_scores)
    clipped = np.clip(z_scores, -SAMPLE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD)
    power = compute_column_dots(clipped, clipped)
    if band_count >= MIN_HYPERSPECTRAL_BANDS:
        clipped_count = np.count_nonzero(abs(z_scores) > SAMPLE_Z_THRESHOLD, 0)
        power -= SAMPLE_Z_THRESHOLD**2 * np.minimum(clipped_count, MAX_HOT_SAMPLES_PER_PIXEL)
        odd_even_difference = clipped[::2].sum(0) - clipped[1::2].sum(0)
        power -= odd_even_difference**2 / band_count
    return power


def _detect_saturated_pixels(raw_spectra: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Return True for each column of `raw_spectra` (bands, pixels) with at least MIN_SATURATED_BANDS saturated."""
    saturated_mask = (raw_spectra == value_range.upper_bound[:, None]) & value_range.is_clipped[1, :, None]
    return np.count_nonzero(saturated_mask, 0) >= MIN_SATURATED_BANDS


def _to_sample_indices(mask: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """Convert `mask` (bands, pixels), whose pixels lie at `rows` and `cols`, to (3, count) sample indices."""
    band, pixel = mask.nonzero()
    return np.array([band, rows[pixel], cols[pixel]])
