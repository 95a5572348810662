"""Removal of what a line scanner's references have and its scene lacks, which calibration would turn into stripes.

    reference = smooth function of the column + patterns that many bands share + each detector's own pattern + noise

The scene has the camera's patterns too, but not the reference's noise, nor the dust on the panel. A regression of the
calibrated scene on the reference's detail therefore gives the fraction of that detail which is noise, even for a
reference of one line. Subtracting that fraction is a Wiener filter.
"""

from collections.abc import Callable

import numpy as np

from hsiclean.core.statistics import (
    LINE_Z_THRESHOLD,
    NORMAL_MAD,
    SAMPLE_Z_THRESHOLD,
    compute_marchenko_pastur_edge,
    compute_principal_axes,
    compute_running_median,
)
from hsiclean.pipeline.calibration.references import compute_valid_mean, compute_valid_median

# The fewest (bands, cols) on which the statistics of this module are estimated. Empirical.
MIN_FRAME_SHAPE = (3, 16)
# The radius of the running median that separates a reference's detail from its vignetting, in columns. Empirical.
DETAIL_RADIUS = 7
# Estimates are pooled over this many bands on either side. Empirical.
POOLING_RADIUS = 7
# For white noise, the second difference along both axes has this standard deviation, and sums of its products have
# this multiple of the variance that independent terms would give: (70 / 36)^2.
SECOND_DIFFERENCE_GAIN = 6
SECOND_DIFFERENCE_VARIANCE_FACTOR = 3.8
# The z-score of a noise fraction that is applied. One-sided false-alarm rate: 2.3%.
NOISE_FRACTION_Z_THRESHOLD = 2
# The radius, in bands and columns, of the neighborhood against which a spike is measured.
SPIKE_RADIUS = 2
# A spike is an outlier of the reference if removing it shrinks the calibrated scene's stripe below this fraction.
MAX_REMAINING_STRIPE_FRACTION = 0.5
# A mark on the panel is at most this many columns wide, or this fraction of all columns if that is more. Empirical.
MAX_MARK_WIDTH = 10
MAX_MARK_FRACTION = 0.02
NARROW_MARK_WIDTH = 3
# A mark is removed if the scene is this much more likely under that hypothesis, as a logarithm. Whatever its depth, a
# camera's own pattern then passes a test at a false-alarm rate of at most 0.7%, the normal tail beyond sqrt(2 * 3).
MIN_MARK_LOG_LIKELIHOOD_RATIO = 3
# The standard error of a median of normal samples, relative to that of their mean.
MEDIAN_ERROR_FACTOR = 1.25
# A panel's edge is a step by this factor, within the width of a mark, that the scene does not have. Empirical.
MIN_PANEL_EDGE_RATIO = 1.5
# A narrower margin of a line, as a fraction of its columns, is where the slit ends and not the panel. Empirical.
MAX_SLIT_MARGIN = 0.1


def estimate_reference_spikes(frame: np.ndarray, calibrate_mean: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Measure the outliers of a reference that has too few lines to reject them. A hot detector is in the scene too.

    Parameters
    ----------
    frame : (bands, cols) float32 array in counts, NaN for dead detectors.
    calibrate_mean : returns the (bands, cols) mean of the scene's lines after calibration with its argument as `frame`.

    Returns
    -------
    (bands, cols) float32 array in counts, to subtract from `frame`.
    """
    spikes = np.zeros_like(frame)
    if (np.array(frame.shape) < MIN_FRAME_SHAPE).any():
        return spikes
    # The second difference only screens for candidates, because it spreads a spike over its neighbors.
    curvature = np.pad(_compute_second_difference(frame), 1, "edge")
    curvature_std = _estimate_robust_std(curvature)
    indices = np.nonzero(abs(curvature) > LINE_Z_THRESHOLD * curvature_std)
    heights = _measure_spikes(frame, *indices)
    is_spike = abs(heights) > SAMPLE_Z_THRESHOLD * curvature_std[indices[0], 0] / SECOND_DIFFERENCE_GAIN
    bands, cols = (index[is_spike] for index in indices)
    spikes[bands, cols] = heights[is_spike]
    stripes, remaining_stripes = (
        _measure_spikes(calibrate_mean(item), bands, cols) for item in (frame, frame - spikes)
    )
    spikes[bands, cols] *= abs(remaining_stripes) < MAX_REMAINING_STRIPE_FRACTION * abs(stripes)
    return spikes


def estimate_reference_noise(frame: np.ndarray, calibrated_mean: np.ndarray, sensitivity: np.ndarray) -> np.ndarray:
    """Estimate the noise in a reference's average line.

    Parameters
    ----------
    frame : (bands, cols) float32 array in counts, NaN for dead detectors.
    calibrated_mean : (bands, cols) float32 array: the mean of the scene's lines after calibration with `frame`.
    sensitivity : (bands, cols) float32 array: the decrease of `calibrated_mean` per count added to `frame`.

    Returns
    -------
    (bands, cols) float32 array in counts, to subtract from `frame`.
    """
    if (np.array(frame.shape) < MIN_FRAME_SHAPE).any():
        return np.zeros_like(frame)
    curvature = _compute_second_difference(frame)
    predicted = -sensitivity[1:-1, 1:-1] * curvature
    noise_fraction = _fit_pooled_slope(_compute_second_difference(calibrated_mean), predicted)
    if not noise_fraction.any():
        return np.zeros_like(frame)
    white_noise_std = _estimate_robust_std(curvature) / SECOND_DIFFERENCE_GAIN
    noise_fraction, white_noise_std = (
        np.pad(values, ((1, 1), (0, 0)), "edge") for values in (noise_fraction, white_noise_std)
    )

    detail = frame - compute_baseline(frame, DETAIL_RADIUS)
    z_scores = np.nan_to_num(detail / white_noise_std, nan=0, posinf=0, neginf=0)
    z_scores *= abs(detail) < LINE_Z_THRESHOLD * _estimate_robust_std(detail)  # a hot detector is no noise
    eigenvalues, eigenvectors = compute_principal_axes(z_scores @ z_scores.T / z_scores.shape[1])
    shared_axes = eigenvectors[:, eigenvalues > compute_marchenko_pastur_edge(*z_scores.shape)]
    z_scores -= shared_axes @ (shared_axes.T @ z_scores)
    return np.nan_to_num(noise_fraction * white_noise_std) * z_scores


def estimate_panel_marks(span: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    """Measure the dust and scratches of a panel that did not move. Dust on the slit is in the scene too, and is kept.

    Parameters
    ----------
    span : (bands, cols) float32 array: white minus dark, NaN for dead detectors.
    brightness : (sampled rows, cols) float32 array: the logarithm of the calibrated scene's mean over the bands.

    Returns
    -------
    (bands, cols) float32 array: the logarithm of the factor by which the marks have changed `span`.
    """
    marks = np.zeros_like(span)
    if min(len(brightness), span.shape[1]) < MIN_FRAME_SHAPE[1]:
        return marks
    radius = _get_mark_radius(span.shape[1])
    profile = _compute_column_profile(span)
    # A mark would shift a running median along the slope of the vignetting, so that slope is removed first.
    padded_baseline = np.pad(compute_baseline(profile, radius), radius, "reflect", reflect_type="odd")
    vignetting = np.convolve(padded_baseline, np.ones(2 * radius + 1) / (2 * radius + 1), "valid").astype(np.float32)
    profile -= vignetting
    depth = profile - compute_baseline(profile, radius)
    # The scene's texture is weaker at a short range, which makes that test the more sensitive for narrow marks.
    is_marked = _detect_marks(profile, brightness, radius) | _detect_marks(profile, brightness, NARROW_MARK_WIDTH)
    if is_marked.any():
        # A mark has a color, which varies slowly with the band. The detectors' own pattern does not.
        log_span = np.log(span) - vignetting
        detail = log_span - compute_baseline(log_span, radius)
        detail = np.where(np.isnan(detail), depth, detail)[:, is_marked].T
        marks[:, is_marked] = _compute_running_mean(detail, POOLING_RADIUS).T
    return marks


def find_panel_columns(span: np.ndarray, brightness: np.ndarray) -> range:
    """Return the columns in which a white reference shows the panel. The arguments are as for the marks."""
    col_count = span.shape[1]
    radius = _get_mark_radius(col_count)
    if col_count <= 2 * radius:
        return range(col_count)
    profile = compute_baseline(_compute_column_profile(span), radius)
    scene_profile = compute_valid_median(brightness.T)
    step, scene_step = (values[radius:] - values[:-radius] for values in (profile, scene_profile))
    is_edge = (abs(step) > np.log(MIN_PANEL_EDGE_RATIO)) & (abs(scene_step + step) < abs(scene_step))
    # A step is assigned to the column where it is steepest.
    edge_cols = (
        np.arange(step.size) + np.lib.stride_tricks.sliding_window_view(abs(np.diff(profile)), radius).argmax(1) + 1
    )
    is_edge &= np.minimum(edge_cols, col_count - edge_cols) > MAX_SLIT_MARGIN * col_count
    brightest_col = np.nan_to_num(profile, nan=-np.inf).argmax()
    start = edge_cols[is_edge & (step > 0) & (edge_cols <= brightest_col)].max(initial=0)
    stop = edge_cols[is_edge & (step < 0) & (edge_cols > brightest_col)].min(initial=col_count)
    return range(start, stop)


def compute_baseline(values: np.ndarray, radius: int) -> np.ndarray:
    """Apply a running median along the last axis that preserves a slope at both ends. NaN counts as a large value."""
    radius = min(radius, values.shape[-1] - 1)
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(radius, radius)], "reflect", reflect_type="odd")
    return compute_running_median(padded, radius)[..., radius : radius + values.shape[-1]]


def _detect_marks(profile: np.ndarray, brightness: np.ndarray, radius: int) -> np.ndarray:
    """Return (cols,) bool, True where the calibrated scene has the inverse of the detail of the white's `profile`."""
    depth = profile - compute_baseline(profile, radius)
    scene_detail = (brightness - compute_baseline(brightness, radius)).T
    stripe = compute_valid_median(scene_detail)
    scatter = _estimate_robust_std(scene_detail - stripe[:, None])[:, 0]
    # Adjacent rows are correlated, so only half of the rows count. A column's own scatter can be low by chance.
    scatter = np.maximum(scatter, compute_baseline(scatter, MAX_MARK_WIDTH))
    error_variance = (MEDIAN_ERROR_FACTOR * scatter) ** 2 / ((~np.isnan(scene_detail)).sum(1) / 2)
    return stripe**2 - (stripe + depth) ** 2 > 2 * MIN_MARK_LOG_LIKELIHOOD_RATIO * error_variance


def _get_mark_radius(col_count: int) -> int:
    return max(MAX_MARK_WIDTH, round(MAX_MARK_FRACTION * col_count))


def _compute_column_profile(span: np.ndarray) -> np.ndarray:
    """Return the (cols,) logarithm of each column's response relative to the median column, averaged over the bands."""
    return compute_valid_mean(np.log(span / compute_valid_median(span)[:, None]), 0)


def _compute_second_difference(frame: np.ndarray) -> np.ndarray:
    return np.diff(np.diff(frame, 2, axis=0), 2, axis=1)


def _measure_spikes(frame: np.ndarray, bands: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """Return the (n,) amounts by which detectors of `frame` exceed the medians along both of its axes."""
    size = 2 * SPIKE_RADIUS + 1
    padded = np.pad(frame, SPIKE_RADIUS, "reflect")
    patches = np.lib.stride_tricks.sliding_window_view(padded, (size, size))[bands, cols]
    column_detail = patches[..., SPIKE_RADIUS] - compute_valid_median(patches)
    return column_detail[:, SPIKE_RADIUS] - compute_valid_median(column_detail)


def _estimate_robust_std(values: np.ndarray) -> np.ndarray:
    """Return the (n, 1) standard deviation of each row of the zero-mean `values` (n, m), which may contain NaN."""
    return compute_valid_median(abs(values))[:, None] / np.float32(NORMAL_MAD)


def _compute_running_mean(values: np.ndarray, radius: int) -> np.ndarray:
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(radius, radius)], "symmetric")
    return np.lib.stride_tricks.sliding_window_view(padded, 2 * radius + 1, -1).mean(-1)


def _fit_pooled_slope(observed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Regress two (bands, cols) second differences. Return the (bands, 1) slopes, from 0 to 1; 0 if not significant."""
    observed_std = _estimate_robust_std(observed)
    is_inlier = abs(observed) < LINE_Z_THRESHOLD * observed_std
    is_inlier &= abs(predicted) < LINE_Z_THRESHOLD * _estimate_robust_std(predicted)
    observed, predicted = (np.where(is_inlier, values / observed_std, 0) for values in (observed, predicted))
    covariance, variance = (
        _compute_running_mean((values * predicted).sum(1), POOLING_RADIUS) for values in (observed, predicted)
    )
    pooled_band_count = min(2 * POOLING_RADIUS + 1, len(observed))
    covariance_error = np.sqrt(SECOND_DIFFERENCE_VARIANCE_FACTOR * variance / pooled_band_count)
    is_significant = covariance > NOISE_FRACTION_Z_THRESHOLD * covariance_error
    return np.where(is_significant, np.minimum(covariance / variance, 1), np.float32(0))[:, None]
