"""Tests for scene content that resembles stripes in the column means: roads, panels, crop rows, narrow features.

    correlation(offset[b, c], offset[b + 1, c]) = correlation(offset[b, c], offset[b, c + 1]) = 0,   for stripes

Scene content is correlated between adjacent bands or adjacent columns.
"""

import math

import numpy as np

from hsiclean.core.statistics import (
    EPSILON,
    LINE_Z_THRESHOLD,
    SAMPLE_Z_THRESHOLD,
    compute_column_dots,
    compute_covariance,
    compute_marchenko_pastur_edge,
    compute_principal_axes,
    compute_reduced_chi_square_quantile,
)
from hsiclean.pipeline.artifacts.neighbors import compute_adjacent_column_median, estimate_robust_std, stack_neighbors
from hsiclean.pipeline.estimation.imputation import MIN_BLUR_FRACTION
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS

# Upper bound on the number of spectra that `detect_scene_spectra` tests. Empirical.
MAX_SCENE_SPECTRA = 8
# Safety factor on thresholds that depend on an error variance, which is itself an estimate. Empirical.
ERROR_MARGIN = 1.3
# The lag-1 autocorrelation between bands from which a pattern is scene content. Between columns, half of this value
# applies. Empirical.
MIN_SCENE_AUTOCORRELATION = 0.5
# Upper bound on a stripe's power, relative to the variance along the columns, if the stripe has a spectrum like the
# scene's. On four airborne and laboratory scenes with slit, dark level and measured sensor stripes, the upper quartile
# over the columns was at most 0.04. Synthetic hedgerows gave over 0.2, and stationary targets over 2.
MAX_RELATIVE_STRIPE_POWER = 0.15
# A scene is aligned with the columns if more than this fraction of them exceeds that bound. Empirical.
MAX_SCENE_LINE_FRACTION = 0.25
# A target is stationary if its variance along the columns, noise included, is at most this many noise variances.
MAX_STATIONARY_VARIANCE = 2
# The z-score from which column means are not white noise. False-alarm rate: 0.3% of striped sections.
WHITENESS_Z_THRESHOLD = 3
# The scene adds to the column means, so correlations up to these values count as white, even if they are significant:
# the lag-1 correlation between columns, and the squared correlation between bands. Synthetic stationary targets
# gave over 0.16 between bands.
WHITENESS_TOLERANCE = 0.08
# Outlying detectors form a population from this number plus this fraction of all detectors. Gaussian offsets give a
# fraction of 0.00006. Empirical.
MIN_POPULATION_COUNT = 3
MIN_POPULATION_FRACTION = 0.001
# Most detectors are biased if the offsets' robust variance exceeds their error variance by this factor. Measured: up to
# 1.2 with stripes in a tenth of the detectors, and over 2 for a real sensor's dark current.
MIN_DENSE_VARIANCE_RATIO = 1.5
# Upper bound on the typical residual that a narrow feature causes in the other bands, relative to its peak. Empirical.
MAX_LEAKAGE_FRACTION = 0.1
# Offsets have one spectrum if it explains this fraction of their power. Measured under 14 bands: over 0.9 for strips of
# vegetation, and under 0.65 for the stripes of independent detectors.
MIN_COMMON_SPECTRUM_FRACTION = 0.85
# A spectrum changes sign if either sign has more than this fraction of its power. Empirical.
MIN_OPPOSITE_POWER_FRACTION = 0.02


def is_scene_aligned_with_columns(column_means: np.ndarray, along_column_variance: np.ndarray) -> bool:
    """Test whether the scene itself is constant along the columns, as a stationary target under a line camera is.

    A ridge that is constant along a column is evidence of a stripe only if the scene varies far more along the column.

    Parameters
    ----------
    column_means : (bands, columns) float array, whitened.
    along_column_variance : (bands, 1) float array: the variance of the whitened samples within a column.
    """
    contrast = (column_means - compute_adjacent_column_median(column_means)) / np.sqrt(along_column_variance)
    is_scene_line = np.median(contrast**2, 0) > MAX_RELATIVE_STRIPE_POWER
    # With few bands, the scene's spectra are no smoother than those of stripes.
    if len(contrast) >= MIN_HYPERSPECTRAL_BANDS:
        is_scene_line &= _compute_lag1_autocorrelation(contrast) > MIN_SCENE_AUTOCORRELATION
    # Independent detectors show in the comparison of bands, or else against a scene that varies along the columns.
    is_testable = len(contrast) > 1 or along_column_variance.max() > MAX_STATIONARY_VARIANCE
    return bool(is_scene_line.mean() > MAX_SCENE_LINE_FRACTION) and not (is_testable and _is_white(column_means))


def _is_white(column_means: np.ndarray) -> bool:
    """Test whether `column_means` (bands, columns) is uncorrelated between adjacent columns, and between all bands."""
    differences = np.diff(column_means)
    # Clipping keeps a few edges of the scene from dominating the correlations.
    limit = 2 * estimate_robust_std(differences)
    differences = np.clip(differences, -limit, limit)
    band_count, difference_count = differences.shape
    # The differences of white noise have a lag-1 autocorrelation of -0.5, with the variance 0.5 / n (Bartlett).
    column_correlation = _compute_lag1_autocorrelation(differences.T).mean() + 0.5
    max_column_correlation = max(WHITENESS_Z_THRESHOLD * math.sqrt(0.5 / differences.size), WHITENESS_TOLERANCE)

    unit_vectors = differences / (np.linalg.norm(differences, axis=1, keepdims=True) + EPSILON)
    pair_count = max(math.comb(band_count, 2), 1)
    squared_band_correlation = np.sum(np.triu(unit_vectors @ unit_vectors.T, 1) ** 2) / pair_count
    # Consecutive differences share a column, which leaves two thirds of the degrees of freedom.
    chance_level = compute_reduced_chi_square_quantile(pair_count, WHITENESS_Z_THRESHOLD) * 1.5 / difference_count
    is_independent = squared_band_correlation < max(float(chance_level), WHITENESS_TOLERANCE)
    return bool(is_independent and abs(column_correlation) < max_column_correlation)


def detect_scene_lines(column_means: np.ndarray, error_variance: np.ndarray) -> np.ndarray:
    """Find the columns that differ from their neighbors in most bands, with a smooth spectrum, as a road does.

    Parameters
    ----------
    column_means : (bands, columns) float array, whitened.
    error_variance : (bands, columns) float array, the error variance of `column_means`.

    Returns
    -------
    (columns,) bool array.
    """
    contrast = column_means - compute_adjacent_column_median(column_means)
    z_scores = contrast / np.sqrt(error_variance + estimate_robust_std(contrast) ** 2)
    # With many bands, a narrow feature leaks into all of them through the fit of the scene. That does not count.
    leakage = (len(z_scores) >= MIN_HYPERSPECTRAL_BANDS) * MAX_LEAKAGE_FRACTION * abs(z_scores).max(0)
    is_outlier_in_majority = np.mean(abs(z_scores) > np.maximum(leakage, 2), 0) > 0.5
    return is_outlier_in_majority & _is_possibly_smooth(z_scores)


def detect_narrow_features(residual: np.ndarray, residual_variance: np.ndarray) -> np.ndarray:
    """Find the significant residuals that the optics have spread over adjacent bands or adjacent columns.

    Parameters
    ----------
    residual : (bands, columns) float array, the whitened leave-one-out residual of the column means.
    residual_variance : (bands, columns) float array, its variance in the absence of stripes.

    Returns
    -------
    (bands, columns) bool array, True within the features.
    """
    robust_variance = estimate_robust_std(residual) ** 2
    z_scores = residual / np.sqrt(np.maximum(residual_variance, robust_variance))
    has_dense_stripes = bool(np.median(robust_variance / residual_variance) > MIN_DENSE_VARIANCE_RATIO)
    return _detect_spectral_runs(residual, z_scores) | _detect_blurred_lines(residual, z_scores, has_dense_stripes)


def _detect_spectral_runs(residual: np.ndarray, z_scores: np.ndarray) -> np.ndarray:
    """Return True within the significant runs of one sign over at least three bands, on both sides of their peak.

    A run that starts abruptly and then decays is a cosmic ray in the column's dark frame, and is not reported.
    """
    is_run_center = _detect_run_centers(z_scores, axis=0)
    run_mask = is_run_center | stack_neighbors(is_run_center, axis=0).any(0)
    magnitude = abs(residual)
    is_abrupt = stack_neighbors(magnitude, axis=0).min(0) < MIN_BLUR_FRACTION * magnitude
    # The first and the last band have only one neighbor.
    is_abrupt[[0, -1]] = False
    peak_band = (run_mask * magnitude).argmax(0, keepdims=True)
    return run_mask & ~np.take_along_axis(is_abrupt, peak_band, 0)


def _detect_blurred_lines(residual: np.ndarray, z_scores: np.ndarray, has_dense_stripes: bool) -> np.ndarray:
    """Return True within one band and one column of each blurred peak, such as a vein with a narrow emission line.

    Without a population of outlying detectors, a peak is scene content unless it is sharp, even if dense stripes hide
    its wings. In a population, some are adjacent by chance, so both adjacent columns must be significant. Outliers
    among dense stripes are dark current, which occurs in clusters, so there both adjacent bands must have wings too.
    """
    magnitude = abs(residual)
    # (2 sides, bands, columns): positive where a neighbor has the sign of the center.
    band_wings, column_wings = (np.sign(residual) * stack_neighbors(residual, axis) for axis in (0, 1))
    is_peak = (abs(z_scores) > LINE_Z_THRESHOLD) & (magnitude > np.maximum(band_wings, column_wings).max(0))
    # A strong peak leaks into the residuals of its column's other bands, by up to about a fifth of its own.
    is_peak &= magnitude > magnitude.max(0) / 2
    # A cosmic ray in the dark frame has one wing along the bands, so only the smaller of the two counts.
    band_wing_sum = 2 * np.maximum(band_wings.min(0), 0)
    is_blurred = is_peak & (column_wings.sum(0) + band_wing_sum > MIN_BLUR_FRACTION * magnitude)
    if np.count_nonzero(is_peak & ~is_blurred) >= MIN_POPULATION_COUNT + MIN_POPULATION_FRACTION * residual.size:
        is_blurred &= _detect_run_centers(z_scores, axis=1)
        is_blurred &= band_wing_sum >= has_dense_stripes * MIN_BLUR_FRACTION * magnitude
    for axis in (0, 1):
        is_blurred |= stack_neighbors(is_blurred, axis).any(0)
    return is_blurred


def _detect_run_centers(z_scores: np.ndarray, axis: int) -> np.ndarray:
    """Return True where an element of `z_scores` and both neighbors along `axis` are significant, with one sign."""
    signs = np.sign(z_scores) * (abs(z_scores) > LINE_Z_THRESHOLD)
    return abs(signs + stack_neighbors(signs, axis).sum(0)) == 3


def detect_scene_spectra(residual: np.ndarray, error_variance: np.ndarray, scene_basis: np.ndarray) -> np.ndarray:
    """Find spectra outside `scene_basis` that many bands and columns share, such as those of panels and crop rows.

    Parameters
    ----------
    residual : (bands, columns) float array, the whitened part of the column means that `scene_basis` does not explain.
    error_variance : (bands, columns) float array, the error variance of the column means.
    scene_basis : (bands, components) float array with orthonormal columns.

    Returns
    -------
    (bands, spectra) float array, whitened and not normalized. It has no columns if there is no such spectrum.
    """
    band_count, column_count = residual.shape
    residual_rank = band_count - scene_basis.shape[1]
    if residual_rank < 2:
        return scene_basis[:, :0]
    band_scale = np.sqrt(np.mean(residual**2, 1, keepdims=True) + np.median(error_variance, 1, keepdims=True))
    standardized = residual / band_scale
    eigenvalues, spectra = compute_principal_axes(compute_covariance(standardized))
    noise_edge = compute_marchenko_pastur_edge(band_count, column_count)
    is_significant = eigenvalues > ERROR_MARGIN * noise_edge * np.sqrt(band_count / residual_rank)
    spectra = spectra[:, is_significant][:, :MAX_SCENE_SPECTRA]
    column_autocorrelation = _compute_lag1_autocorrelation(standardized.T @ spectra)
    is_scene = _is_possibly_smooth(spectra) | (abs(column_autocorrelation) > MIN_SCENE_AUTOCORRELATION / 2)
    return (band_scale * spectra[:, is_scene])[:, : residual_rank - 1]


def has_material_spectrum(offset: np.ndarray) -> bool:
    """Test whether all offsets have one spectrum that changes sign, as the contrast of vegetation with soil does.

    The offsets of independent detectors have no common spectrum, and those of a slit or a dark level have one sign.

    Parameters
    ----------
    offset : (bands, columns) float array, whitened: the estimated stripes.
    """
    variances, spectra = compute_principal_axes(compute_covariance(np.diff(offset)))
    spectrum = spectra[:, 0]
    negative_power = np.sum(spectrum**2, where=spectrum < 0)
    changes_sign = min(negative_power, 1 - negative_power) > MIN_OPPOSITE_POWER_FRACTION
    return bool(changes_sign and variances[0] > MIN_COMMON_SPECTRUM_FRACTION * variances.sum())


def detect_overcorrections(segment_means: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Find the offsets whose subtraction would create a ridge in any segment of their column.

    A stripe is unlikely to cancel a line in the scene. Such an offset comes from an object that covers only part of
    the column, or from an edge in another band.

    Parameters
    ----------
    segment_means : (bands, segments, columns) float array, whitened, before the correction.
    offset : (bands, columns) float array, whitened: the estimated stripes.

    Returns
    -------
    (bands, columns) bool array.
    """
    corrected_means = segment_means - offset[:, None]
    contrast_before = abs(segment_means - compute_adjacent_column_median(segment_means))
    contrast_after = abs(corrected_means - compute_adjacent_column_median(corrected_means))
    contrast_scale = estimate_robust_std(contrast_after) + 1
    creates_ridge = contrast_after > 2 * contrast_before + SAMPLE_Z_THRESHOLD * contrast_scale
    return (creates_ridge & (abs(offset[:, None]) > contrast_after / 2)).any(1)


def _compute_lag1_autocorrelation(series: np.ndarray) -> np.ndarray:
    """Return the lag-1 autocorrelation of each column of `series`."""
    return compute_column_dots(series[1:], series[:-1]) / (compute_column_dots(series, series) + EPSILON)


def _is_possibly_smooth(spectra: np.ndarray) -> np.ndarray:
    """Return False for the columns of `spectra` whose autocorrelation is 3 standard errors below that of a scene."""
    return _compute_lag1_autocorrelation(spectra) > MIN_SCENE_AUTOCORRELATION - 3 / math.sqrt(len(spectra))
