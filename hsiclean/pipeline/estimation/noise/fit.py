"""Fitting the `NoiseModel`. Noise is what the other bands, or with few bands the neighboring pixels, cannot predict.

    noise variance[b] = 1 / precision[b, b], minus the regressors' noise (see `factor_analysis`)
    detail variance   = noise variance * detail ratio

The detail is the finest Haar diagonal coefficient. The detail ratio is 1 for spatially white noise. Resampling lowers
it to (1 - spatial correlation)**2.
"""

import math
from dataclasses import replace

import numpy as np

from hsiclean.core.images import compute_haar_diagonal_detail, erode_mask
from hsiclean.core.statistics import (
    EPSILON,
    SAMPLE_Z_THRESHOLD,
    compute_column_dots,
    compute_covariance,
    compute_marchenko_pastur_edge,
    compute_principal_axes,
    compute_row_dots,
    get_sorted_quantiles,
)
from hsiclean.pipeline.estimation.model import MIN_RELATIVE_VARIANCE, NoiseModel
from hsiclean.pipeline.estimation.noise.band_correlation import (
    estimate_adjacent_band_correlation,
    extend_noise_covariance,
    select_anchor_bands,
)
from hsiclean.pipeline.estimation.noise.factor_analysis import (
    MIN_NOISE_FRACTION,
    MIN_PIXELS_PER_REGRESSOR,
    estimate_residual_variance,
    estimate_unique_variance,
)
from hsiclean.pipeline.estimation.noise.patches import estimate_patch_noise_variance, estimate_removable_fraction

# No resampling gives a lower detail ratio than this, so anything smoother is signal. Empirical.
MIN_DETAIL_RATIO = 0.05

# The test for resampled noise in few bands needs this many bands and complete 2 x 2 blocks. Empirical.
MIN_RESAMPLED_BANDS = 4
MIN_RESAMPLED_BLOCKS = 1000
# Its upper bounds on three statistics of the two minor components: the detail ratio, the ratio of their variances, and
# the kurtosis (3 for a Gaussian, more for photon noise). Empirical.
MAX_RESAMPLED_DETAIL_RATIO = 0.75
MAX_MINOR_VARIANCE_RATIO = 1.5
MAX_MINOR_KURTOSIS = 5
# An interpolation kernel is compact, and texture is not. With an autocorrelation r at a lag of 1 pixel, a Gaussian
# kernel gives r**9 at 3 pixels, and an exponential decay r**3. The bound is r**6 plus a margin. On 703 random scenes of
# 4 to 13 bands, texture that passed the other tests exceeded r**6 by 0.12 to 0.16, and 51 of 53 noises by under 0.075.
LAG_3_EXPONENT = 6
LAG_3_MARGIN = 0.075

# If regression leaves more than this fraction of the median band's variance, the bands hardly show the same scene.
# Resampling is then accepted only if it is weak, with at least the second detail ratio. Empirical.
MAX_UNEXPLAINED_FRACTION = 0.6
MIN_DETAIL_RATIO_OF_UNRELATED_BANDS = 0.6
# The bands' detail ratios are inconsistent if the upper quartile exceeds the lower by this factor, and also exceeds
# the second value, which is near that of white noise. Empirical.
MAX_DETAIL_QUARTILE_RATIO = 1.6
NEARLY_WHITE_DETAIL_RATIO = 0.8
# Noise is spatially correlated if its detail ratio is below WHITE_DETAIL_RATIO - SIGNAL_LEAKAGE / bands. With fewer
# bands, more signal leaks into the regression residual, where it resembles resampled noise. Empirical.
WHITE_DETAIL_RATIO = 0.9
SIGNAL_LEAKAGE = 3
# Upper bound on the factor that corrects the variance for adjacent-band correlation. At MAX_ADJACENT_CORRELATION,
# factor analysis attributes a third of the noise variance to the signal.
MAX_VARIANCE_CORRECTION = 1.5

# Lower bound on the relative noise variance of any linear combination of bands. Empirical.
MIN_NOISE_EIGENVALUE = 0.02
# Factor analysis of fewer anchor bands cannot fit the 20 components of a real scene, so its noise may include texture.
MIN_ANCHORS_FOR_ALL_FACTORS = 50

# Noise is signal-independent if its variance changes by less than this fraction over one standard deviation of the
# signal. Empirical.
MIN_VARIANCE_TREND = 0.05
# Number of reweighting iterations in the fit of that trend. Empirical.
SIGNAL_DEPENDENCE_ITERATIONS = 3


def estimate_multispectral_noise(images: np.ndarray, valid_mask: np.ndarray, covariance: np.ndarray) -> NoiseModel:
    """Estimate the noise of fewer than `MIN_HYPERSPECTRAL_BANDS` bands, from spatial statistics.

    Parameters
    ----------
    images : (bands, rows, cols) float32 array, 0 where `valid_mask` is False.
    valid_mask : (bands, rows, cols) bool array, True where the sample is an observed inlier.
    covariance : (bands, bands) float64 array, the covariance of `images`.

    Returns
    -------
    A noise model in the units of `images`.
    """
    total_variance = np.diag(covariance)
    variance = np.minimum(estimate_patch_noise_variance(images, valid_mask), total_variance)
    std = np.sqrt(np.maximum(variance, MIN_NOISE_FRACTION * total_variance))
    resampled_noise = _detect_resampled_noise(images, valid_mask.min(0), std)
    if resampled_noise is not None:
        return resampled_noise
    return NoiseModel(std, removable_fraction=estimate_removable_fraction(images / std[:, None, None], valid_mask))


def _detect_resampled_noise(images: np.ndarray, pixel_mask: np.ndarray, patch_std: np.ndarray) -> NoiseModel | None:
    """Return the model of spatially resampled noise in `images` (bands, rows, cols), or None if there is none.

    Resampling removes most of the noise from the finest detail, so the patch estimate `patch_std` (bands,) is too low.
    The two minor components then consist of noise: of similar variance, Gaussian, and of short range.
    """
    if len(images) < MIN_RESAMPLED_BANDS or np.count_nonzero(erode_mask(pixel_mask, 2, 2)) < MIN_RESAMPLED_BLOCKS:
        return None
    band_mean = images[:, pixel_mask].mean(1)
    whitened = (images - band_mean[:, None, None]) * pixel_mask / patch_std[:, None, None]
    variance, axes = compute_principal_axes(compute_covariance(whitened[:, pixel_mask]))
    variance = np.maximum(variance, EPSILON)
    minor_components = np.tensordot((axes / np.sqrt(variance))[:, -2:].T, whitened, 1)  # unit variance

    detail = compute_haar_diagonal_detail(minor_components, pixel_mask)
    detail_ratio = float(np.sum(detail**2) / (detail.size + 1))
    kurtosis = np.mean(minor_components[:, pixel_mask] ** 4)
    vertical_lag_sum = np.sum(minor_components[:, 3:] * minor_components[:, :-3])
    horizontal_lag_sum = np.sum(minor_components[..., 3:] * minor_components[..., :-3])
    lag_3_correlation = (vertical_lag_sum + horizontal_lag_sum) / (4 * np.count_nonzero(pixel_mask))
    lag_1_correlation = 1 - math.sqrt(detail_ratio)
    is_resampled_noise = (
        variance[-2] < MAX_MINOR_VARIANCE_RATIO * variance[-1]
        and kurtosis < MAX_MINOR_KURTOSIS
        and lag_3_correlation < lag_1_correlation**LAG_3_EXPONENT + LAG_3_MARGIN
        and MIN_DETAIL_RATIO < detail_ratio < MAX_RESAMPLED_DETAIL_RATIO
    )
    if not is_resampled_noise:
        return None
    std_correction = math.sqrt(max(variance[-2:].mean(), 1))
    return NoiseModel(
        patch_std * std_correction, spatial_correlation=lag_1_correlation, removable_fraction=np.ones(len(images))
    )


def estimate_hyperspectral_noise(
    images: np.ndarray,
    pixel_mask: np.ndarray,
    covariance: np.ndarray,
    band_scale: np.ndarray,
    quantization_step: np.ndarray,
) -> NoiseModel:
    """Estimate the noise of at least `MIN_HYPERSPECTRAL_BANDS` bands, by factor analysis.

    Parameters
    ----------
    images : (bands, rows, cols) float32 array of scaled bands.
    pixel_mask : (rows, cols) bool array, True where the pixel has data.
    covariance : (bands, bands) float64 array, the covariance of `images` over those pixels.
    band_scale : (bands,) float64 array by which each band was divided, in the file's units.
    quantization_step : (bands,) float64 array, in the file's units.

    Returns
    -------
    A noise model in the units of `images`.
    """
    band_count = len(images)
    pixel_count = int(np.count_nonzero(pixel_mask))
    detail = compute_haar_diagonal_detail(images, pixel_mask)
    # A block of duplicated pixels has zero detail in all bands, and carries no information.
    block_count = int(np.count_nonzero(detail.any(0)))
    has_detail = block_count >= MIN_PIXELS_PER_REGRESSOR * band_count
    detail_covariance = compute_covariance(detail) if has_detail else covariance
    anchors = np.arange(band_count)
    if pixel_count >= MIN_PIXELS_PER_REGRESSOR * band_count:
        unscaled_covariance = covariance * np.outer(band_scale, band_scale)
        spectrum_count = block_count if has_detail else pixel_count
        anchors = select_anchor_bands(unscaled_covariance, detail_covariance, spectrum_count, quantization_step)

    anchor_pairs = np.ix_(anchors, anchors)
    if block_count < MIN_PIXELS_PER_REGRESSOR * anchors.size:
        noise = NoiseModel(np.sqrt(estimate_unique_variance(covariance[anchor_pairs], pixel_count, iteration_count=4)))
    else:
        detail = detail[anchors]
        detail_covariance = detail_covariance[anchor_pairs] if has_detail else compute_covariance(detail)
        noise = _estimate_noise_from_detail(detail, detail_covariance, covariance[anchor_pairs], pixel_count)
    if anchors.size == band_count:
        return noise
    anchor_correlation = np.eye(anchors.size) if noise.band_correlation is None else noise.band_correlation
    noise_covariance = extend_noise_covariance(anchor_correlation * np.outer(noise.std, noise.std), anchors, covariance)
    std = np.sqrt(np.diag(noise_covariance))
    removable_fraction = None
    if anchors.size < MIN_ANCHORS_FOR_ALL_FACTORS:
        anchor_images = images[anchors] / noise.std[:, None, None]
        anchor_fraction = estimate_removable_fraction(anchor_images, np.broadcast_to(pixel_mask, anchor_images.shape))
        # Smoothing equalizes the noise of adjacent bands, so a band's excess over its anchors may be a narrow feature.
        variance = (std * band_scale) ** 2
        removable_variance = np.interp(np.arange(band_count), anchors, anchor_fraction * variance[anchors])
        removable_fraction = np.minimum(removable_variance / variance, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(noise_covariance / np.outer(std, std))
    band_correlation = (eigenvectors * np.maximum(eigenvalues, MIN_NOISE_EIGENVALUE)) @ eigenvectors.T
    return replace(noise, std=std, band_correlation=band_correlation, removable_fraction=removable_fraction)


def _estimate_noise_from_detail(
    detail: np.ndarray, detail_covariance: np.ndarray, covariance: np.ndarray, pixel_count: int
) -> NoiseModel:
    """Estimate the noise from `detail` (bands, blocks), and the detail ratio from the pixels' `covariance`.

    The detail contains little signal and no stripes, and in it a feature of a single band is not mistaken for noise.
    But resampling attenuates its noise by the detail ratio, equally in all bands.
    """
    residual_variance = estimate_residual_variance(covariance, pixel_count)
    detail = detail.compress(detail.any(0), 1)
    block_count = detail.shape[1]
    detail_variance = estimate_unique_variance(detail_covariance, block_count, iteration_count=2)
    variance, spatial_correlation = _correct_for_resampling(
        detail_variance, block_count, covariance, pixel_count, residual_variance
    )
    std = np.sqrt(np.maximum(variance, MIN_NOISE_FRACTION * np.diag(covariance)))
    band_correlation = estimate_adjacent_band_correlation(covariance, pixel_count)
    if band_correlation is None or not _is_confirmed_in_homogeneous_blocks(band_correlation, detail):
        return NoiseModel(std, spatial_correlation=spatial_correlation)
    std *= math.sqrt(_estimate_variance_correction(band_correlation * np.outer(std, std), covariance, pixel_count))
    return NoiseModel(std, band_correlation=band_correlation, spatial_correlation=spatial_correlation)


def _correct_for_resampling(
    detail_variance: np.ndarray,
    block_count: int,
    covariance: np.ndarray,
    pixel_count: int,
    residual_variance: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Return the pixels' (bands,) noise variance and its spatial correlation, given the noise variance of the detail.

    `covariance` (bands, bands) is that of the pixels, and `residual_variance` (bands,) is its regression residual.
    """
    rescaled_detail_variance = detail_variance * np.median(residual_variance / detail_variance)
    initial_variance = np.minimum(rescaled_detail_variance, residual_variance)
    pixel_variance = estimate_unique_variance(covariance, pixel_count, initial_variance, iteration_count=1)
    lower_quartile, detail_ratio, upper_quartile = np.quantile(detail_variance / pixel_variance, (0.25, 0.5, 0.75))

    are_bands_related = np.median(residual_variance / np.diag(covariance)) < MAX_UNEXPLAINED_FRACTION
    is_plausible = detail_ratio >= (MIN_DETAIL_RATIO if are_bands_related else MIN_DETAIL_RATIO_OF_UNRELATED_BANDS)
    # Resampling smooths all bands equally. Unrelated images that are stacked as bands differ in smoothness.
    is_inconsistent = upper_quartile > max(MAX_DETAIL_QUARTILE_RATIO * lower_quartile, NEARLY_WHITE_DETAIL_RATIO)
    if not is_plausible or is_inconsistent:
        return detail_variance, 0.0
    is_resampled = detail_ratio < WHITE_DETAIL_RATIO - SIGNAL_LEAKAGE / len(covariance)
    spatial_correlation = 1 - math.sqrt(detail_ratio) if is_resampled else 0.0
    expected_variance = detail_variance / (detail_ratio if is_resampled else max(detail_ratio, 1))
    # Allow two standard errors of the detail variance, and more for resampled noise.
    tolerance = 1 + 2 * math.sqrt(2 / block_count) + spatial_correlation / 2
    return np.clip(pixel_variance, expected_variance / tolerance, expected_variance * tolerance), spatial_correlation


def _estimate_variance_correction(noise_covariance: np.ndarray, covariance: np.ndarray, pixel_count: int) -> float:
    """Return the factor by which `noise_covariance` is too low, because factor analysis took part of it for signal.

    Most generalized eigenvectors of `covariance` contain only noise, so the mean of their eigenvalues is that factor.
    """
    cholesky_factor = np.linalg.cholesky(noise_covariance)
    whitened_covariance = np.linalg.solve(cholesky_factor, np.linalg.solve(cholesky_factor, covariance).T)
    eigenvalues = np.linalg.eigvalsh(whitened_covariance)
    noise_edge = compute_marchenko_pastur_edge(len(covariance), pixel_count) * np.median(eigenvalues)
    return float(np.clip(eigenvalues[eigenvalues < noise_edge].mean(), 1, MAX_VARIANCE_CORRECTION))


def _is_confirmed_in_homogeneous_blocks(estimate: np.ndarray, detail: np.ndarray) -> bool:
    """Return whether the lower-power half of `detail` (bands, blocks) shows the band correlation of `estimate` too.

    Correlated noise is present everywhere, whereas a high-rank scene imitates it only in textured regions.
    `estimate` is a (bands, bands) correlation matrix. With too few blocks to halve, the result is True.
    """
    band_count, block_count = detail.shape
    if block_count < 4 * MIN_PIXELS_PER_REGRESSOR * band_count:
        return True
    block_power = compute_column_dots(detail, detail)
    homogeneous_detail = detail.compress(block_power <= np.median(block_power), 1)
    homogeneous_estimate = estimate_adjacent_band_correlation(
        compute_covariance(homogeneous_detail), homogeneous_detail.shape[1]
    )
    if homogeneous_estimate is None:
        return False
    return bool(np.trace(homogeneous_estimate, offset=1) > np.trace(estimate, offset=1) / 2)


def fit_signal_dependence(signal: np.ndarray, z_scores: np.ndarray, inlier_weights: np.ndarray) -> np.ndarray | None:
    """Fit `noise variance = 1 + slope * signal` in each band, by iteratively reweighted least squares.

    Parameters
    ----------
    signal : (bands, pixels) float32 array, the whitened prediction of each sample.
    z_scores : (bands, pixels) float32 array, the prediction errors over their standard deviation at the mean signal.
    inlier_weights : (bands, pixels) float32 array in [0, 1].

    Returns
    -------
    (bands, 1) float32 array of slopes, or None if the trend of the median band is not significant.
    """
    pixel_count = signal.shape[1]
    squared_scores = z_scores**2
    weight_sum = inlier_weights.sum(1, keepdims=True) + 1
    signal = signal - compute_row_dots(signal, inlier_weights)[:, None] / weight_sum
    signal_std = np.sqrt(compute_row_dots(signal * inlier_weights, signal)[:, None] / weight_sum)
    first_percentile, last_percentile = get_sorted_quantiles(np.sort(signal), (0.01, 0.99))
    # The variance must stay positive down to the first percentile of the signal.
    max_slope = 1 / np.maximum(-first_percentile[:, None], 1e-3)
    # The prediction error of a few bright objects would pass for photon noise.
    inlier_weights = inlier_weights * (signal <= last_percentile[:, None])
    min_significant_trend = MIN_VARIANCE_TREND + 2 / math.sqrt(pixel_count)

    slope = np.zeros_like(signal_std)
    for _ in range(SIGNAL_DEPENDENCE_ITERATIONS):
        variance = np.maximum(1 + slope * signal, MIN_RELATIVE_VARIANCE)
        winsorized_squares = np.minimum(squared_scores, SAMPLE_Z_THRESHOLD**2 * variance)
        # The variance of a squared score is proportional to `variance**2`.
        weights = inlier_weights / variance**2
        weight_sum = weights.sum(1, keepdims=True) + EPSILON
        mean_signal = compute_row_dots(signal, weights)[:, None] / weight_sum
        mean_square = compute_row_dots(winsorized_squares, weights)[:, None] / weight_sum
        centered_signal = signal - mean_signal
        weighted_signal = np.multiply(weights, centered_signal, out=weights)
        signal_power = compute_row_dots(weighted_signal, centered_signal) + EPSILON
        regression_slope = (compute_row_dots(weighted_signal, winsorized_squares) / signal_power)[:, None]
        intercept = np.maximum(mean_square - regression_slope * mean_signal, EPSILON)
        slope = np.clip(regression_slope / intercept, 0, max_slope)
        # In a band with an SNR below 1, the prediction contains the noise itself, which gives a spurious trend.
        trends = (slope * signal_std)[signal_std > 1]
        if not trends.size or np.median(trends) < min_significant_trend:
            return None
    return slope.astype(np.float32)
