"""Noise that is correlated between neighboring bands, because they were smoothed, copied or interpolated.

Factor analysis would attribute such noise to the signal. It is therefore run on the *anchor bands* only, a subset whose
noise is independent. The other bands inherit the anchors' noise through a regression:

    spectrum         = weights @ anchor bands + residual
    noise covariance = weights @ anchor noise covariance @ weights.T + residual covariance

Shared noise is told from signal by its short range: bands that are farther away do not predict it.
"""

import numpy as np

from hsiclean.core.statistics import LINE_Z_THRESHOLD, compute_running_median
from hsiclean.pipeline.estimation.noise.factor_analysis import (
    MIN_NOISE_FRACTION,
    MIN_PIXELS_PER_REGRESSOR,
    compute_precision,
    estimate_residual_variance,
)

# With fewer bands, adjacent-band correlation is not tested for. Empirical.
MIN_BANDS_FOR_CORRELATION = 24
# Bounds on the noise correlation of adjacent bands. Less has no effect on the result, and more is modeled with anchor
# bands. Empirical.
MIN_ADJACENT_CORRELATION = 0.04
MAX_ADJACENT_CORRELATION = 0.35

# A band that the others predict to this fraction of its variance has no noise of its own: no sensor reaches 60 dB.
EXACT_VARIANCE_FRACTION = 1e-6
# If more of the bands are predictable, the cube is noiseless or smoothed throughout. Empirical.
MAX_PREDICTABLE_FRACTION = 0.8
# Within this many bands of an interpolated one lie the four that determine its cubic polynomial.
INTERPOLATION_RADIUS = 4
# A band predicted from two anchors has the rounding error of all three: at most 3 times its own. With a margin.
MAX_ROUNDING_GROWTH = 4
# An interpolated band's residual variance is below this fraction of that of the nearest anchors. It admits
# rounding to integers where the noise standard deviation exceeds 1.5.
MAX_INTERPOLATED_NOISE_RATIO = 0.05
# An anchor of interpolated bands has at least this fraction of the noise variance of other bands nearby. Empirical.
MIN_ANCHOR_NOISE_RATIO = 0.25

# The distances between anchor bands that are tried on a smoothed cube.
BAND_STRIDES = (1, 2, 3, 4, 6, 8, 12, 16, 24)
# The largest stride tried leaves this many bands. The one selected is smaller, and leaves the 5 that two factors need.
MIN_STRIDED_BANDS = 4
# Statistics of a stride are this quantile over the bands, so smoothing is detected in a quarter of the spectrum.
STRIDE_QUANTILE = 0.75
# "Growth" is the factor by which the residual variance rises from one stride to the next. The following values were
# measured on 26 real cubes, on low-rank approximations of four, and on three after ten spectral filters.
# Noise is still shared where the growth exceeds that at a larger stride by this factor.
MIN_SHARED_GROWTH_RATIO = 1.3
# The largest growth must exceed the plateau's by this factor, which an adjacent-band correlation of 0.47 gives.
MIN_PEAK_GROWTH_RATIO = 1.6
# A plateau has less growth than this. Otherwise the residual is mostly signal.
MAX_PLATEAU_GROWTH = 2
# Distant bands leave over 0.73 of a smoothed cube's plateau variance unexplained, and under 0.49 of a low-rank cube's.
MIN_LOCAL_VARIANCE_FRACTION = 0.6
# White noise of this fraction of the plateau variance is added for that test, against exact polynomial extrapolation.
EXTRAPOLATION_RIDGE = 1e-3


def select_anchor_bands(
    covariance: np.ndarray, detail_covariance: np.ndarray, block_count: int, quantization_step: np.ndarray
) -> np.ndarray:
    """Select bands whose noise is nearly independent: all of them, unless the cube was processed along the spectrum.

    Parameters
    ----------
    covariance : (bands, bands) float64 array, the sample covariance of the pixels, in the file's units.
    detail_covariance : (bands, bands) float64 array, that of their finest spatial detail, in any units.
    block_count : number of spectra from which `detail_covariance` was computed.
    quantization_step : (bands,) float64 array, in the file's units.

    Returns
    -------
    (anchors,) int array of ascending band indices.
    """
    anchors = np.flatnonzero(~_find_interpolated_bands(covariance, quantization_step))
    stride = _estimate_band_stride(detail_covariance[np.ix_(anchors, anchors)], block_count)
    if stride == 1:
        return anchors
    anchors = anchors[(anchors.size - 1) % stride // 2 :: stride]
    # In a smoothed cube all bands are predictable, so an interpolated range stands out only now.
    return anchors[~_find_interpolated_bands(covariance[np.ix_(anchors, anchors)], quantization_step[anchors])]


def extend_noise_covariance(anchor_noise: np.ndarray, anchors: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the (bands, bands) noise covariance: all of `covariance` that the anchor bands' signal does not predict.

    Parameters
    ----------
    anchor_noise : (anchors, anchors) float64 array, the noise covariance of the anchor bands.
    anchors : (anchors,) int array of band indices.
    covariance : (bands, bands) float64 array, the sample covariance of the pixels, in the units of `anchor_noise`.
    """
    anchor_covariance = covariance[np.ix_(anchors, anchors)]
    weights = covariance[:, anchors] @ compute_precision(anchor_covariance)
    residual_operator = np.eye(len(covariance))
    residual_operator[:, anchors] -= weights
    return weights @ anchor_noise @ weights.T + residual_operator @ covariance @ residual_operator.T


def _find_interpolated_bands(covariance: np.ndarray, quantization_step: np.ndarray) -> np.ndarray:
    """Return (bands,) bool: the band is a linear function of its neighbors up to rounding, although they have noise.

    The bands from which it was computed are exactly predictable too. Backward elimination leaves those, because it
    starts with the bands whose fourth difference is smallest. The arguments are in the file's units.
    """
    band_count = len(covariance)
    exact_variance = EXACT_VARIANCE_FRACTION * np.diag(covariance)
    # The ridge keeps the rounding error of the updates below small.
    precision = compute_precision(covariance + np.diag(exact_variance / 10))
    initial_variance = 1 / np.diag(precision)
    rounding_variance = quantization_step**2 / 12
    # An anchor is twice the band between two anchors minus the other one, so it has 6 times the rounding variance.
    is_predictable = initial_variance < exact_variance + 6 * rounding_variance
    is_eliminated = np.zeros(band_count, bool)
    if not 0 < is_predictable.mean() < MAX_PREDICTABLE_FRACTION:
        return is_eliminated

    roughness = np.pad(np.diag(np.diff(np.diff(covariance, 4, 0), 4, 1)), 2, "edge")
    tolerance = MAX_ROUNDING_GROWTH * initial_variance + exact_variance
    local_tolerance = MAX_ROUNDING_GROWTH * (rounding_variance + MIN_NOISE_FRACTION * np.diag(covariance))
    for band in sorted(np.flatnonzero(is_predictable).tolist(), key=lambda index: roughness[index]):
        window = slice(max(band - INTERPOLATION_RADIUS, 0), band + INTERPOLATION_RADIUS + 1)
        local_precision = compute_precision(covariance[window, window]).diagonal()[band - window.start]
        if local_precision * local_tolerance[band] > 1 and precision[band, band] * tolerance[band] > 1:
            precision -= np.outer(precision[band], precision[band] / precision[band, band])
            is_eliminated[band] = True

    bands = np.arange(band_count)
    anchor_variance = np.interp(bands, bands[~is_eliminated], 1 / np.diag(precision)[~is_eliminated])
    measured_variance = np.interp(bands, bands[~is_predictable], initial_variance[~is_predictable])
    has_no_noise = initial_variance < MAX_INTERPOLATED_NOISE_RATIO * anchor_variance
    return is_eliminated & has_no_noise & (anchor_variance > MIN_ANCHOR_NOISE_RATIO * measured_variance)


def _estimate_band_stride(covariance: np.ndarray, spectrum_count: int) -> int:
    """Return the distance between bands at which smoothed noise is independent, or 1 if the noise is not smoothed.

    Each band is regressed on those at multiples of a stride. The residual variance rises steeply with the stride while
    the regressors share the band's noise, and then reaches a plateau.
    """
    band_count = len(covariance)
    if spectrum_count < MIN_PIXELS_PER_REGRESSOR * band_count:
        return 1
    strides = [stride for stride in BAND_STRIDES if stride == 1 or band_count >= MIN_STRIDED_BANDS * stride]
    variances = np.array([estimate_residual_variance(covariance, spectrum_count, stride) for stride in strides])
    growth = np.quantile(variances[1:] / variances[:-1], STRIDE_QUANTILE, 1)
    plateau_growth = np.minimum.accumulate(growth[::-1])[::-1]
    is_shared = (growth > MIN_SHARED_GROWTH_RATIO * plateau_growth) & (plateau_growth < MAX_PLATEAU_GROWTH)
    index = np.flatnonzero(is_shared).max(initial=-1) + 1
    if not index or growth[:index].max() < MIN_PEAK_GROWTH_RATIO * plateau_growth[index]:
        return 1

    # The residual of a noiseless cube also rises steeply, once there are fewer regressors than components.
    stride = strides[index]
    precision = compute_precision(covariance + np.diag(EXTRAPOLATION_RIDGE * variances[index]))
    local_variance = np.empty(band_count)
    for band in range(band_count):
        window = slice(max(band - stride, 0), band + stride + 1)
        local_variance[band] = np.linalg.inv(precision[window, window]).diagonal()[band - window.start]
    is_local = np.quantile(local_variance / variances[index], STRIDE_QUANTILE) > MIN_LOCAL_VARIANCE_FRACTION
    return stride if is_local else 1


def estimate_adjacent_band_correlation(covariance: np.ndarray, pixel_count: int) -> np.ndarray | None:
    """Estimate a weak noise correlation between adjacent bands, such as smile correction produces.

    The signal gives about the same partial correlation at lags 1, 2 and 3. Such noise adds only to lag 1.

    Parameters
    ----------
    covariance : (bands, bands) float64 array, a sample covariance.
    pixel_count : number of spectra in the sample.

    Returns
    -------
    (bands, bands) float64 tridiagonal correlation matrix, or None if the correlation is not significant.
    """
    band_count = len(covariance)
    if band_count < MIN_BANDS_FOR_CORRELATION or pixel_count < MIN_PIXELS_PER_REGRESSOR * band_count:
        return None
    precision = compute_precision(covariance)
    partial_correlation = -precision / np.sqrt(np.outer(np.diag(precision), np.diag(precision)))
    lag_1, lag_2, lag_3 = (np.pad(np.diag(partial_correlation, lag), (0, lag - 1), "edge") for lag in (1, 2, 3))
    # Subtract the signal's contribution, extrapolated from lags 2 and 3.
    excess_correlation = lag_1 - np.maximum(lag_2, lag_3) - np.maximum(lag_2 - lag_3, 0)
    threshold = MIN_ADJACENT_CORRELATION + LINE_Z_THRESHOLD / np.sqrt(pixel_count * band_count)
    if np.median(excess_correlation) < threshold:
        return None
    smoothed_correlation = compute_running_median(excess_correlation, band_count // 8)
    superdiagonal = np.diag(np.clip(smoothed_correlation, 0, MAX_ADJACENT_CORRELATION), 1)
    return np.eye(band_count) + superdiagonal + superdiagonal.T
