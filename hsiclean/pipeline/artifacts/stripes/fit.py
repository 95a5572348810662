"""Estimation of the offset and gain error of each column's detectors.

    column's mean spectrum = U a + offset + error

The scene basis U spans the spectra that vary within columns, which stripes do not. A stripe is independent of those in
the adjacent bands and columns; what is not, such as a road or a panel, is scene content. The offsets are estimated in
two parts: from the column spectra (`band_offsets`), and then within the span of U (`subspace_offsets`).
"""

from dataclasses import replace

import numpy as np

from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON, compute_reduced_chi_square_quantile
from hsiclean.pipeline.artifacts.neighbors import estimate_robust_std
from hsiclean.pipeline.artifacts.stripes.band_offsets import MIN_STRIPE_VARIANCE, estimate_band_offsets
from hsiclean.pipeline.artifacts.stripes.false_positives import (
    MIN_POPULATION_COUNT,
    detect_overcorrections,
    has_material_spectrum,
    is_scene_aligned_with_columns,
)
from hsiclean.pipeline.artifacts.stripes.profiles import SEGMENT_COUNT, LineProfiles
from hsiclean.pipeline.artifacts.stripes.subspace_offsets import (
    MIN_LINE_LENGTH,
    detect_explained_columns,
    estimate_dense_covariance,
    estimate_subspace_offsets,
    measure_column_differences,
)
from hsiclean.pipeline.estimation.model import DetectorArtifacts
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS

# Upper bound on the rank of the scene basis, a time budget: the cost is cubic in it. Weaker components count as error.
MAX_SCENE_COMPONENTS = 20
# Upper bound on the magnitude of a relative gain error. Empirical.
MAX_GAIN_ERROR = 0.5
# Gain errors that explain less power in a column, in variances of one sample, are removed as noise. Empirical.
MIN_GAIN_POWER = 0.1
# One offset of this size, in noise standard deviations, is corrected even if the offsets' variance is negligible.
# Empirical.
MIN_ISOLATED_OFFSET = 2
# The weight of unstriped bands in the distribution of the subspace offsets. It keeps the system regular if the striped
# bands do not span the scene basis. Empirical.
UNSTRIPED_BAND_WEIGHT = 0.02
# A column whose segments scatter by more than this z-score contains an object. One-sided false-alarm rate: 0.6%.
SEGMENT_SCATTER_Z_THRESHOLD = 2.5


def fit_stripes(
    profiles: LineProfiles,
    scene_basis: np.ndarray,
    previous: DetectorArtifacts,
    noise_std: np.ndarray,
    pool: ThreadPool,
) -> DetectorArtifacts:
    """Estimate the stripes of the columns in `profiles`.

    Parameters
    ----------
    profiles : from `compute_line_profiles`, measured after the correction of `previous`.
    scene_basis : (bands, components) float array with orthonormal columns, in whitened space.
    previous : the columns' artifacts in the current model.
    noise_std : (bands, 1) float array, in the file's units.
    pool : fits groups of columns in parallel.

    Returns
    -------
    A copy of `previous` with the total stripes. Its `offset` and `gain` are None if there are no significant stripes.
    """
    unstriped = replace(previous, offset=None, gain=None)
    segment_count = np.count_nonzero(profiles.inlier_count >= 1, 1)
    measured_mask = (profiles.inlier_count.sum(1) >= MIN_LINE_LENGTH) & (segment_count > 1)
    columns = np.flatnonzero(measured_mask.any(0))
    if columns.size < MIN_LINE_LENGTH:
        return unstriped
    measured_mask = measured_mask[:, columns]
    segment_means, inlier_count, cross_product_sum, scene_square_sum = (
        field.take(columns, 2).astype(np.float64)
        for field in (profiles.mean, profiles.inlier_count, profiles.cross_product_sum, profiles.scene_square_sum)
    )

    segment_weights = np.where(measured_mask[:, None], inlier_count, inlier_count.max(0)) + EPSILON
    column_means = (segment_means * segment_weights).sum(1) / segment_weights.sum(1)
    sample_variance = _estimate_sample_variance(
        segment_means - column_means[:, None], inlier_count, segment_count[:, columns], scene_basis
    )
    sample_count = np.maximum(inlier_count.sum(1), 1)
    unmeasured_variance = profiles.pixel_mask[0].sum(0)[columns] / EPSILON**0.5
    error_variance = np.where(measured_mask, sample_variance / sample_count, unmeasured_variance)

    # Undo the previous correction, so that the total stripes are estimated.
    previous_offset = np.zeros_like(column_means)
    if previous.offset is not None and previous.gain is not None:
        previous_offset = previous.offset[:, columns] / noise_std + previous.gain[:, columns] * column_means
        cross_product_sum += previous.gain[:, None, columns] * scene_square_sum
    uncorrected_means = column_means + previous_offset
    scene_variance = scene_square_sum.sum((1, 2))[:, None] / sample_count.sum(1, keepdims=True) + EPSILON
    if is_scene_aligned_with_columns(uncorrected_means, scene_variance + 1):
        return unstriped
    band_offset, subspace_covariance, feature_mask = estimate_band_offsets(
        uncorrected_means, error_variance, measured_mask, scene_basis, pool
    )

    # A gain error also shifts its column's mean, so the offsets bound its effect on the scene's contrast.
    max_gain_variance = estimate_robust_std(band_offset) ** 2 / scene_variance
    gain = _estimate_gains(cross_product_sum, scene_square_sum, sample_variance, max_gain_variance) * measured_mask

    component_shift = (scene_basis.T @ (previous_offset - band_offset)).astype(np.float32)
    components = profiles.components.take(columns, 2) + component_shift[:, None]
    pixel_mask = profiles.pixel_mask[0].take(columns, 1)
    offset = _add_subspace_offsets(band_offset, subspace_covariance, components, pixel_mask, scene_basis)
    offset[feature_mask] = 0
    is_scene_content = len(offset) < MIN_HYPERSPECTRAL_BANDS and has_material_spectrum(offset)
    if is_scene_content or _is_negligible(offset, scene_basis):
        return unstriped
    uncorrected_segments = np.where(inlier_count >= 1, segment_means, column_means[:, None]) + previous_offset[:, None]
    offset[detect_overcorrections(uncorrected_segments.astype(np.float32), offset.astype(np.float32))] = 0
    if _is_negligible(offset, scene_basis):
        return unstriped

    all_offsets, all_gains = np.zeros((2, len(column_means), profiles.mean.shape[2]), np.float32)
    all_offsets[:, columns] = offset - gain * column_means
    all_gains[:, columns] = gain
    return replace(previous, offset=all_offsets * noise_std, gain=all_gains)


def _estimate_sample_variance(
    centered_means: np.ndarray, inlier_count: np.ndarray, segment_count: np.ndarray, scene_basis: np.ndarray
) -> np.ndarray:
    """Estimate the variance of one sample outside the scene basis, (bands, columns): noise and unmodeled scene.

    `centered_means` (bands, segments, columns) are the segment means minus their column's mean.
    """
    centered_means = centered_means * (inlier_count >= 1)
    residual = centered_means - np.tensordot(scene_basis, np.tensordot(scene_basis.T, centered_means, 1), 1)
    one_minus_leverage = np.maximum(1 - (scene_basis**2).sum(1, keepdims=True), 0.5)
    degrees_of_freedom = np.maximum(segment_count - 1, 1)
    raw_variance = (inlier_count * residual**2).sum(1) / degrees_of_freedom / one_minus_leverage

    # Each raw estimate has few degrees of freedom, so they are pooled into a band factor times a column factor.
    median_unbiased = raw_variance / compute_reduced_chi_square_quantile(degrees_of_freedom, 0)
    band_factor = np.maximum(np.median(median_unbiased, 1, keepdims=True), 1)
    column_degrees_of_freedom = len(scene_basis) * (SEGMENT_COUNT - 1) / 2
    column_margin = compute_reduced_chi_square_quantile(column_degrees_of_freedom, 1)
    column_factor = np.median(median_unbiased / band_factor, 0) / column_margin
    pooled_variance = band_factor * np.maximum(column_factor, 1)

    # A deviation in a single segment is an object in the scene.
    critical_ratio = compute_reduced_chi_square_quantile(degrees_of_freedom, SEGMENT_SCATTER_Z_THRESHOLD)
    return np.where(raw_variance > pooled_variance * critical_ratio, SEGMENT_COUNT * raw_variance, pooled_variance)


def _estimate_gains(
    cross_product_sum: np.ndarray, scene_square_sum: np.ndarray, sample_variance: np.ndarray, max_variance: np.ndarray
) -> np.ndarray:
    """Estimate the gain errors, (bands, columns), by ridge regression of the residual on the scene.

    Their prior variance is the covariance between the slopes of different segments, up to `max_variance` (bands, 1).
    """

    def sum_cross_segment_products(segment_sums: np.ndarray) -> np.ndarray:
        return (segment_sums.sum(1) ** 2 - (segment_sums**2).sum(1)) / (scene_square_sum.sum(1) + 1)

    gain_power = sum_cross_segment_products(cross_product_sum)
    scene_power = sum_cross_segment_products(scene_square_sum)
    gain_variance = np.median(gain_power.sum(1) / (scene_power.sum(1) + EPSILON))
    if np.median(gain_power.mean(1) / sample_variance.mean(1)) < MIN_GAIN_POWER or gain_variance <= 0:
        return np.zeros_like(sample_variance)
    ridge_penalty = sample_variance / (np.minimum(gain_variance, max_variance) + EPSILON**2)
    gain = cross_product_sum.sum(1) / (scene_square_sum.sum(1) + ridge_penalty)
    return np.clip(gain, -MAX_GAIN_ERROR, MAX_GAIN_ERROR)


def _add_subspace_offsets(
    band_offset: np.ndarray,
    subspace_covariance: np.ndarray,
    components: np.ndarray,
    pixel_mask: np.ndarray,
    scene_basis: np.ndarray,
) -> np.ndarray:
    """Return `band_offset` plus the offsets that remain in `components`, with 0 where the evidence is insufficient."""
    differences = measure_column_differences(components, pixel_mask)
    subspace_offset, has_shared_stripes = estimate_subspace_offsets(differences, subspace_covariance)
    # The weighted minimum-norm solution. Unless all bands share the stripes, it assigns them to the striped bands.
    band_weights = 1 if has_shared_stripes else band_offset.any(1, keepdims=True) + UNSTRIPED_BAND_WEIGHT
    weighted_basis = scene_basis * band_weights
    offset = band_offset + weighted_basis @ np.linalg.solve(scene_basis.T @ weighted_basis, subspace_offset)
    band_count, component_count = scene_basis.shape
    has_spectral_evidence = band_count - component_count >= 2
    if has_spectral_evidence or estimate_dense_covariance(differences, np.zeros_like(subspace_covariance[0])).any():
        return offset
    # The basis spans nearly all bands, and most columns have no stripe. Only a distinct one differs from a road.
    is_explained = detect_explained_columns(differences, subspace_offset, scene_basis.T @ offset)
    is_distinct = is_explained & (abs(offset) > MIN_ISOLATED_OFFSET)
    # Detector faults form a population. One or two such lines are as likely to be scene content.
    return offset * is_distinct * (np.count_nonzero(is_distinct.any(0)) >= MIN_POPULATION_COUNT)


def _is_negligible(offset: np.ndarray, scene_basis: np.ndarray) -> bool:
    """Test whether `offset` (bands, columns) is small enough, in every band and component, to be removed as noise."""
    band_variance = (offset**2).mean(1).max()
    component_variance = ((scene_basis.T @ offset) ** 2).mean(1).max()
    has_low_variance = max(band_variance, component_variance / 4) < MIN_STRIPE_VARIANCE
    return bool(has_low_variance and abs(offset).max() < MIN_ISOLATED_OFFSET)
