"""The noise scale map: the local noise standard deviation over the model's.

A dark frame, each part of a mosaic, or a bright object can have its own scale.

    squared residual of a pixel = scale**2 * expected variance * chi-square(noise subspace rank)

The map departs from 1 only where the measurement is statistically significant. It rises gradually, but falls
immediately at the edge of a low-noise region: an underestimate leaves noise, whereas an overestimate removes signal.
"""

import math

import numpy as np

from hsiclean.core.images import (
    blur_binomial,
    compute_neighbor_median,
    compute_window_variance,
    erode_mask,
    inpaint_missing,
    reduce_sliding_windows,
)
from hsiclean.core.statistics import EPSILON, LINE_Z_THRESHOLD, compute_reduced_chi_square_quantile
from hsiclean.pipeline.estimation.noise.patches import compute_texture_features

# Bounds on the noise scale. Empirical.
MIN_SCALE = 0.02
MAX_SCALE = 4.0
# The fraction of the pixels that can be extreme outliers without changing the scale of the others. Empirical.
MAX_OUTLIER_FRACTION = 0.02
# Variances are smoothed until they pool this many degrees of freedom (a relative standard error of 4.5%), or until
# this many blurs, which span about 16 pixels.
TARGET_DEGREES_OF_FREEDOM = 1000
MAX_BLUR_COUNT = 3
# The effective number of pixels that the first 1-2-1 blur averages: 1 / sum(weights**2) = 7.1.
FIRST_BLUR_PIXEL_COUNT = 7.0
# A variance within this factor of the model's, beyond sampling error, counts as the model's. Empirical.
VARIANCE_TOLERANCE = 1.1
# Upper bound on a pixel's variance over the local mean, after bilinear resampling. That leaves between 1/4 and all of
# the noise variance, and 4/9 on average.
MAX_MOIRE_RATIO = 9 / 4

# The constants below belong to `estimate_noise_under_texture`. The empirical ones were chosen on 80 synthetic
# scenes of 1 to 13 bands, half of which had a region with overestimated noise.
# Upper bounds on the squared third difference (3 standard deviations), the squared Laplacian and the contrast of one
# window. They limit the influence of an edge, and keep the weights within the range of float32. Empirical.
MAX_FEATURE_POWERS = (9, 30, 1e3)
# An upper bound on the power of texture in the third difference, over its contrast. Empirical.
TEXTURE_TO_CONTRAST_RATIO = 0.3
# The radii of successive blurs, which span about 30 pixels.
POOLING_RADII = (2, 4, 8)
# The number of overlapping windows per degree of freedom: the sum of the third difference's squared autocorrelations.
WINDOWS_PER_DEGREE_OF_FREEDOM = 5.3
# A pooled variance lowers the scale if it is below the model's at a one-sided error rate of 2.3%. A false alarm only
# leaves a little more noise.
POOLED_Z_THRESHOLD = 2
# The fraction of the windows, and their minimum number, that measure the noise where the contrast is lowest. Empirical.
HOMOGENEOUS_FRACTION = 1 / 16
MIN_HOMOGENEOUS_WINDOWS = 100
# The assumed variance may be this multiple of the noise's lower bound. Beyond 2, a Wiener filter increases the error.
MAX_VARIANCE_TO_BOUND_RATIO = 1.5
# A neighborhood's noise may exceed this multiple of the section's only at a one-sided error rate of 0.13%.
SECTION_TOLERANCE = 1.5
LOCAL_Z_THRESHOLD = 3
# At the same error rate, the largest expected number of photons of which none is observed: -log(0.0013).
MAX_UNOBSERVED_COUNTS = 6.6


def estimate_scale_from_residual(
    residual_energy: np.ndarray,
    expected_variance: np.ndarray,
    pixel_mask: np.ndarray,
    noise_subspace_rank: int,
    is_resampled: bool,
) -> np.ndarray:
    """Estimate the noise scale from the part of each spectrum that lies outside the signal subspace.

    Parameters
    ----------
    residual_energy : (rows, cols) float32: each pixel's squared residual minus its lag-1 term, in any unit.
    expected_variance : (rows, cols) float32: the whitened noise variance that the model predicts.
    pixel_mask : (rows, cols) bool, True where the pixel has data.
    noise_subspace_rank : the number of dimensions of the residual.
    is_resampled : whether the noise is spatially correlated, as after interpolation.

    Returns
    -------
    (rows, cols) float32: the noise standard deviation over the model's.
    """
    # The lag-1 term raises the variance of `residual_energy` by half.
    degrees_of_freedom = math.ceil(noise_subspace_rank / 1.5)
    local_energy = compute_neighbor_median(residual_energy, pixel_mask)
    # Without this bound, adjacent extreme outliers would raise each other's limit.
    max_local_energy = MAX_SCALE**2 * np.quantile(local_energy[pixel_mask], 1 - MAX_OUTLIER_FRACTION)
    np.minimum(local_energy, max_local_energy, out=local_energy)
    max_local_ratio = 2 * MAX_MOIRE_RATIO if is_resampled else 2
    winsorized_energy = np.minimum(residual_energy, max_local_ratio * local_energy)
    mean_energy = np.mean(winsorized_energy[pixel_mask], dtype=np.float64)
    variance = residual_energy / (np.float32(mean_energy + EPSILON) * expected_variance)
    if not is_resampled:
        return _smooth_to_scale(variance, pixel_mask, degrees_of_freedom)
    moire_ratio = _estimate_moire_ratio(variance, pixel_mask, degrees_of_freedom)
    return _smooth_to_scale(variance / moire_ratio, pixel_mask, degrees_of_freedom) * np.sqrt(moire_ratio)


def estimate_noise_under_texture(components: np.ndarray, pixel_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Measure white noise in the third difference, and mainly in the components and windows of low contrast.

    Parameters
    ----------
    components : (components, rows, cols) float32, in units of the model's noise.
    pixel_mask : (rows, cols) bool, True where the pixel has data.

    Returns
    -------
    noise_scale : (rows, cols) float32, at most 1: the noise standard deviation over the model's, with texture.
    removable_variance : (rows, cols) float, at least 0: what texture cannot explain near the pixel or, if that is
        more, a fraction of the same in the most homogeneous windows of the section. Both results are 1 if there are
        too few windows.
    """
    variance = np.ones(pixel_mask.shape, np.float32)
    window_mask = erode_mask(pixel_mask, 4, 4)
    if np.count_nonzero(window_mask) < MIN_HOMOGENEOUS_WINDOWS:
        return variance, variance
    third_difference, laplacian, contrast = compute_texture_features(components, pixel_mask)
    powers = list(map(np.minimum, (third_difference**2, laplacian**2, contrast), MAX_FEATURE_POWERS))
    # Inverse-variance weights: the variance of a squared value is proportional to the square of its expectation.
    weights = window_mask / (1 + TEXTURE_TO_CONTRAST_RATIO * powers[-1]) ** 2
    sums = np.stack([(weights * term).sum(0) for term in (1, weights, *powers)])

    homogeneous_count = max(int(HOMOGENEOUS_FRACTION * window_mask.sum()), MIN_HOMOGENEOUS_WINDOWS)
    homogeneous_indices = np.argsort(contrast.sum(0)[window_mask])[:homogeneous_count]
    homogeneous_sums = sums[:, window_mask][:, homogeneous_indices].sum(1)
    homogeneous_powers = homogeneous_sums[2:] / homogeneous_sums[0]
    homogeneous_variance = min(
        homogeneous_powers[0], _compute_max_harmless_variance(homogeneous_powers, homogeneous_count)
    )

    sums = blur_binomial(np.pad(sums, ((0, 0), (1, 2), (1, 2))))
    kernel_variance = 0.5
    for radius in POOLING_RADII:
        sums = blur_binomial(sums, radius)
        kernel_variance += radius**2 / 2
        means = sums[1:] / np.maximum(sums[0], np.finfo(np.float32).tiny)
        mean_weight, fine_power = means[:2]
        # A Gaussian kernel averages 4 pi times its variance in pixels.
        window_count = 4 * math.pi * kernel_variance * sums[0] / (mean_weight + EPSILON) + EPSILON
        degrees_of_freedom = window_count / WINDOWS_PER_DEGREE_OF_FREEDOM
        upper_bound = _compute_variance_upper_bound(fine_power, degrees_of_freedom, POOLED_Z_THRESHOLD)
        # Firm thresholding: the further the bound is below 1, the closer the result is to the measured power.
        np.minimum(variance, np.maximum(upper_bound**2, fine_power), out=variance)

    # Some of the many neighborhoods of a noise-free texture resemble noise by chance. So whatever exceeds the section's
    # value needs stronger evidence.
    local_variance = np.maximum(
        np.minimum(_compute_max_harmless_variance(means[1:], window_count), homogeneous_variance * SECTION_TOLERANCE),
        _compute_max_harmless_variance(means[1:], window_count, LOCAL_Z_THRESHOLD),
    )
    # Noise elsewhere does not prove noise here: a mosaic tile may have far less. So the section's value counts as much
    # as one component, and the local evidence takes over as the number of components grows.
    section_variance = max(homogeneous_variance, 0) / len(components)
    noise_scale = np.sqrt(np.maximum(variance, MIN_SCALE**2))
    return noise_scale, np.maximum(local_variance, section_variance)


def compute_scale_upper_bound(
    components: np.ndarray, pixel_mask: np.ndarray, spatial_correlation: float, count_variance: float
) -> np.ndarray:
    """Bound each pixel's noise scale by the variance of the most uniform 3 x 3 window that contains it.

    In contrast to a blurred estimate, the bound reaches the very edge of a low-noise region.

    Parameters
    ----------
    components : (components, rows, cols) float32, in units of the model's noise.
    pixel_mask : (rows, cols) bool, True where the pixel has data.
    spatial_correlation : of the noise in adjacent pixels.
    count_variance : the mean noise variance of the bands if each pixel has one count in all, in the same units.

    Returns
    -------
    (rows, cols) float32, at least MIN_SCALE.
    """
    window_variance = compute_window_variance(components, pixel_mask).mean(0)
    variance = np.full(np.add(pixel_mask.shape, 2), MAX_SCALE**2)
    variance[2:-2, 2:-2] = np.fmin(window_variance, MAX_SCALE**2)
    variance = reduce_sliding_windows(variance, 3, 3, np.minimum)
    degrees_of_freedom = 8 * len(components) * (1 - spatial_correlation) ** 2
    upper_bound = _compute_variance_upper_bound(variance, degrees_of_freedom, LOCAL_Z_THRESHOLD)
    upper_bound += count_variance * MAX_UNOBSERVED_COUNTS / 9
    return np.sqrt(np.maximum(upper_bound, MIN_SCALE**2), dtype=np.float32)


def _compute_max_harmless_variance(
    powers: np.ndarray, window_count: np.ndarray | int, z_score: float = 1
) -> np.ndarray:
    """Return the noise variance that may be assumed. It is negative where texture could explain all the power.

    `powers` (3, ...) holds the mean squared third difference, the mean squared Laplacian and the mean contrast of
    `window_count` windows. The margin for sampling error is `z_score` standard errors.
    """
    fine_power, coarse_power, contrast = powers
    # Texture has at least twice as much power in the Laplacian as in the third difference, and noise has the same.
    max_texture_power = np.maximum(coarse_power - fine_power, TEXTURE_TO_CONTRAST_RATIO * contrast)
    standard_error = fine_power * np.sqrt(2 * WINDOWS_PER_DEGREE_OF_FREEDOM / window_count)
    return MAX_VARIANCE_TO_BOUND_RATIO * (fine_power - max_texture_power - z_score * standard_error)


def _estimate_moire_ratio(variance: np.ndarray, pixel_mask: np.ndarray, degrees_of_freedom: int) -> np.ndarray:
    """Return each pixel's variance over the local mean, shrunk toward 1 by the fraction that is sampling error.

    The closer an interpolated pixel lies to a native pixel of the sensor, the larger is its noise.
    """
    variance = inpaint_missing(variance, pixel_mask)
    local_mean = blur_binomial(blur_binomial(variance), 2)
    contrast = np.clip(variance / (local_mean + np.float32(EPSILON)), 1 / MAX_MOIRE_RATIO, MAX_MOIRE_RATIO) - 1
    sampling_variance = 2 / degrees_of_freedom
    shrinkage = max(1 - sampling_variance / (np.mean(contrast[pixel_mask] ** 2) + EPSILON), 0)
    return 1 + contrast * np.float32(shrinkage)


def _smooth_to_scale(variance: np.ndarray, pixel_mask: np.ndarray, degrees_of_freedom: int) -> np.ndarray:
    """Convert per-pixel relative variances, each with `degrees_of_freedom`, to a smooth standard deviation."""
    variance = inpaint_missing(np.clip(variance, 0, MAX_SCALE**2), pixel_mask)
    smoothed = blur_binomial(variance)
    pooled_degrees = FIRST_BLUR_PIXEL_COUNT * degrees_of_freedom
    # The minimum over the windows that contain a pixel bounds its noise, so a misfit does not raise the noise nearby.
    min_window_variance = reduce_sliding_windows(np.pad(smoothed, 1, "edge"), 3, 3, np.minimum)
    upper_bound = np.minimum(
        _compute_variance_upper_bound(variance, degrees_of_freedom),
        _compute_variance_upper_bound(min_window_variance, pooled_degrees),
    )
    # Each further blur doubles the radius, and so averages about 4 times as many pixels.
    for blur_index in range(1, MAX_BLUR_COUNT):
        if pooled_degrees < TARGET_DEGREES_OF_FREEDOM:
            smoothed = blur_binomial(np.minimum(smoothed, upper_bound), 1 << blur_index)
            pooled_degrees *= 4

    # Firm thresholding of the log variance: a variance within a factor `tolerance` of 1 becomes 1, and one beyond a
    # factor `tolerance**2` is unchanged.
    sampling_tolerance = compute_reduced_chi_square_quantile(pooled_degrees, LINE_Z_THRESHOLD / 2)
    tolerance = np.float32(VARIANCE_TOLERANCE * sampling_tolerance)
    log_variance = np.log(np.maximum(smoothed, MIN_SCALE**2))
    log_variance *= np.clip(abs(log_variance) / np.log(tolerance) - 1, 0, 1)

    variance = np.minimum(np.exp(log_variance), upper_bound)
    return np.sqrt(np.maximum(variance, np.float32(MIN_SCALE**2)))


def _compute_variance_upper_bound(
    sample_variance: np.ndarray, degrees_of_freedom: np.ndarray | float, z_score: float = LINE_Z_THRESHOLD
) -> np.ndarray:
    """Return the one-sided chi-square upper confidence bound on `sample_variance`, at `z_score` standard deviations."""
    lower_quantile = compute_reduced_chi_square_quantile(degrees_of_freedom, -z_score).astype(np.float32)
    # With a lower quantile, there are too few degrees of freedom for a useful bound.
    return np.where(lower_quantile > 0.01, sample_variance / np.maximum(lower_quantile, 0.01), MAX_SCALE**2)
