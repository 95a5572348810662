"""The significance thresholds of the statistical tests, and the distributions and estimators that they share."""

import math

import numpy as np

from hsiclean.core.parallel import split_into_chunks

# The z-score for a test that is made once per sample: a two-sided false-alarm rate of 6e-7 for Gaussian noise.
SAMPLE_Z_THRESHOLD = 5.0
# The z-score for a test that is made once per band or line: a one-sided false-alarm rate of 1 in 30,000.
LINE_Z_THRESHOLD = 4.0
# The median and the mean of the absolute value of a standard normal variable.
NORMAL_MAD = 0.6745
NORMAL_MEAN_ABS = math.sqrt(2 / math.pi)
# Prevents division by zero, for a divisor in units of the noise standard deviation or variance.
EPSILON = 1e-9


def compute_reduced_chi_square_quantile(degrees_of_freedom: np.ndarray | float, z_score: float) -> np.ndarray:
    """Approximate a quantile of the mean square of standard normal samples (Wilson and Hilferty, 1931).

    Parameters
    ----------
    degrees_of_freedom : scalar or array of any shape, the number of independent samples.
    z_score : the standard normal quantile with the same tail probability. It is negative for the lower tail.

    Returns
    -------
    Dimensionless float array with the shape of `degrees_of_freedom`: chi-square divided by its degrees of freedom.
    """
    cube_root_variance = 2 / (9 * np.asarray(degrees_of_freedom))
    cube_root_quantile = 1 - cube_root_variance + z_score * np.sqrt(cube_root_variance)
    return np.maximum(cube_root_quantile, 0) * cube_root_quantile**2


def compute_student_t_quantile(degrees_of_freedom: float, z_score: float) -> float:
    """Approximate the value of Student's t with the same tail probability as `z_score` (Wallace, 1959)."""
    return math.sqrt(degrees_of_freedom * math.expm1(z_score**2 / (degrees_of_freedom - 0.5)))


def compute_marchenko_pastur_edge(band_count: int, spectrum_count: float) -> float:
    """Return an upper bound on the sample covariance eigenvalues of `spectrum_count` spectra of unit white noise.

    It is the upper edge of the Marchenko-Pastur distribution, with a margin for the finite-sample fluctuation of the
    largest eigenvalue.
    """
    asymptotic_edge = (1 + math.sqrt(band_count / spectrum_count)) ** 2
    fluctuation_margin = 1 + 2 * (band_count * spectrum_count) ** (-1 / 3)
    return asymptotic_edge * fluctuation_margin


def compute_covariance(centered_spectra: np.ndarray) -> np.ndarray:
    """Compute the covariance between bands, normalized by the pixel count.

    The sums are in float64, because a good sensor's noise variance is a millionth of its signal variance.

    Parameters
    ----------
    centered_spectra : (bands, pixels) array, with each band's mean subtracted.

    Returns
    -------
    (bands, bands) float64 array, in the squared units of `centered_spectra`.
    """
    band_count, pixel_count = centered_spectra.shape
    scatter_matrix = np.zeros((band_count, band_count))
    # The chunks have a quarter of the default size.
    for pixel_slice in split_into_chunks(pixel_count, 4 * band_count):
        chunk = centered_spectra[:, pixel_slice].astype(np.float64)
        scatter_matrix += chunk @ chunk.T
    return scatter_matrix / pixel_count


def compute_principal_axes(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the eigendecomposition of a covariance matrix, with signs that do not depend on the solver.

    Parameters
    ----------
    covariance : (n, n) symmetric float array.

    Returns
    -------
    eigenvalues : (n,) array in descending order, with the dtype and units of `covariance`.
    eigenvectors : (n, n) array of unit columns. In each, the entry of largest magnitude is positive.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    dominant_entries = eigenvectors[np.abs(eigenvectors).argmax(0), np.arange(len(eigenvectors))]
    signs = np.where(dominant_entries < 0, -1, 1).astype(eigenvectors.dtype)
    eigenvectors = eigenvectors * signs
    return eigenvalues[::-1], eigenvectors[:, ::-1]


def create_dct_matrix(size: int) -> np.ndarray:
    """Return the (size, size) float64 matrix of the orthonormal DCT-II, with rows in order of increasing frequency."""
    cosines = np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size)
    return cosines / np.linalg.norm(cosines, axis=1, keepdims=True)


def compute_row_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (m,) dot products of the corresponding rows of two (m, n) arrays, in their common dtype."""
    return np.einsum("ij,ij->i", first, second)


def compute_column_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n,) dot products of the corresponding columns of two (m, n) arrays, in their common dtype."""
    return np.einsum("ij,ij->j", first, second)


def compute_running_median(values: np.ndarray, radius: int) -> np.ndarray:
    """Apply a median filter along the last axis, with reflection at both ends.

    Parameters
    ----------
    values : (..., n) array.
    radius : the number of elements on either side of the center, so that the window has 2 * radius + 1.

    Returns
    -------
    (..., n) array, with the dtype and units of `values`.
    """
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(radius, radius)], "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * radius + 1, -1)
    return np.sort(windows)[..., radius]


def get_sorted_quantiles(sorted_values: np.ndarray, probabilities: tuple[float, ...]) -> list[np.ndarray]:
    """Look up nearest-rank quantiles along the last axis of sorted data.

    Parameters
    ----------
    sorted_values : (..., n) array, ascending along the last axis, with NaN for missing values at the end.
    probabilities : the quantile levels, from 0 to 1.

    Returns
    -------
    A (...) array for each probability, with the dtype and units of `sorted_values`; NaN where all are missing.
    """
    valid_counts = np.count_nonzero(~np.isnan(sorted_values), -1, keepdims=True)
    last_valid_indices = np.maximum(valid_counts - 1, 0)
    quantiles = []
    for probability in probabilities:
        indices = np.rint(probability * last_valid_indices).astype(int)
        quantiles.append(np.take_along_axis(sorted_values, indices, -1)[..., 0])
    return quantiles
