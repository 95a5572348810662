"""Noise variances by regression between bands, and by factor analysis.

    covariance = loadings @ loadings.T + diag(noise_variance)

The diagonal is each band's unique variance: the noise that is independent of all other bands.
"""

import math

import numpy as np

from hsiclean.core.statistics import compute_marchenko_pastur_edge

# Lower bound on a band's noise variance, as a fraction of its total variance. It keeps the covariance invertible when
# one band is a copy of another.
MIN_NOISE_FRACTION = 1e-9
# Lower bound on the number of pixels per regressor in a regression between bands. Empirical.
MIN_PIXELS_PER_REGRESSOR = 3
# Upper bound on factors / bands. With more, one band's noise would become a factor (a Heywood case). Empirical.
MAX_FACTORS_PER_BAND = 0.4
# Bounds on a band's unique variance, as fractions of its regression residual variance. The latter is an upper bound
# except for sampling error. Empirical.
MIN_UNIQUE_VARIANCE_FRACTION = 0.05
MAX_UNIQUE_VARIANCE_FRACTION = 1.05


def compute_precision(covariance: np.ndarray) -> np.ndarray:
    """Return the inverse of `covariance`, a (bands, bands) float array, with a ridge of `MIN_NOISE_FRACTION`."""
    ridge = np.diag(covariance) * MIN_NOISE_FRACTION + 1e-30
    return np.linalg.inv(covariance + np.diag(ridge))


def compute_residual_operator(covariance: np.ndarray) -> np.ndarray:
    """Return the matrix that maps a centered spectrum to the residual of each band's regression on all other bands.

    Parameters
    ----------
    covariance : (bands, bands) float array.

    Returns
    -------
    (bands, bands) float32 array with a unit diagonal.
    """
    precision = compute_precision(covariance)
    return (precision / np.diag(precision)[:, None]).astype(np.float32)


def estimate_residual_variance(covariance: np.ndarray, pixel_count: int, min_band_stride: int = 1) -> np.ndarray:
    """Estimate the residual variance of each band's regression on other bands, corrected for degrees of freedom.

    Parameters
    ----------
    covariance : (bands, bands) float array, a sample covariance.
    pixel_count : number of spectra in the sample.
    min_band_stride : each band is regressed on the bands at multiples of this distance. The stride is increased if
        `pixel_count` is too small for that many regressors.

    Returns
    -------
    (bands,) float64 array, in the units of `covariance`.
    """
    band_count = len(covariance)
    max_group_size = max(pixel_count // MIN_PIXELS_PER_REGRESSOR, 2)
    stride = max(math.ceil(band_count / max_group_size), min_band_stride)
    residual_variance = np.empty(band_count)
    for first_band in range(stride):
        group = slice(first_band, None, stride)
        precision = compute_precision(covariance[group, group])
        bias_correction = pixel_count / max(pixel_count - len(precision), 1)
        residual_variance[group] = bias_correction / np.abs(np.diag(precision))
    return residual_variance


def estimate_unique_variance(
    covariance: np.ndarray, pixel_count: int, initial_variance: np.ndarray | None = None, iteration_count: int = 3
) -> np.ndarray:
    """Estimate each band's noise variance by factor analysis, choosing the rank at the Marchenko-Pastur edge.

    The regression residual overestimates this variance, because it includes the noise of the regressors.

    Parameters
    ----------
    covariance : (bands, bands) float64 array, a sample covariance.
    pixel_count : number of spectra in the sample.
    initial_variance : (bands,) float64 array. By default, the regression residual variance.
    iteration_count : number of fixed-point iterations.

    Returns
    -------
    (bands,) float64 array, in the units of `covariance`.
    """
    band_count = len(covariance)
    upper_bound = estimate_residual_variance(covariance, pixel_count)
    if pixel_count <= MIN_PIXELS_PER_REGRESSOR * band_count:
        # With so few pixels the residual variance is imprecise, so the bound is loosened.
        upper_bound *= MIN_PIXELS_PER_REGRESSOR
    max_rank = min(int(MAX_FACTORS_PER_BAND * band_count), pixel_count // MIN_PIXELS_PER_REGRESSOR)
    unit_noise_edge = compute_marchenko_pastur_edge(band_count, pixel_count)
    variance = upper_bound if initial_variance is None else initial_variance
    for _ in range(iteration_count):
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.sqrt(np.outer(variance, variance)))  # ascending
        mean_noise_eigenvalue = eigenvalues[eigenvalues <= max(unit_noise_edge, eigenvalues[0])].mean()
        noise_edge = unit_noise_edge * min(mean_noise_eigenvalue, 1)
        rank = min(int(np.count_nonzero(eigenvalues > noise_edge)), max_rank)
        noise_rank = band_count - rank
        # Rescale each band's variance by the mean of the noise eigenvalues, weighted by its part in their axes.
        weights = eigenvectors[:, :noise_rank] ** 2
        band_eigenvalue = weights @ eigenvalues[:noise_rank] / np.maximum(weights.sum(1), 1e-9)
        correction = band_eigenvalue * pixel_count / (pixel_count - rank - 1)
        variance = np.clip(
            variance * correction,
            MIN_UNIQUE_VARIANCE_FRACTION * upper_bound,
            MAX_UNIQUE_VARIANCE_FRACTION * upper_bound,
        )
    return variance
