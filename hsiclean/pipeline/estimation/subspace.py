"""The signal subspace: probabilistic PCA of whitened spectra (Tipping and Bishop, 1999).

    x = loadings @ z + noise,   z ~ N(0, diag(signal_variance)),   noise ~ N(0, I)

Every variance in this module is in units of the noise variance.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hsiclean.core.images import compute_neighbor_median
from hsiclean.core.statistics import EPSILON, compute_marchenko_pastur_edge, compute_principal_axes, compute_row_dots

# With fewer bands, the signal's rank can equal the band count, which leaves no noise-only subspace. Empirical.
MIN_HYPERSPECTRAL_BANDS = 14
# The smallest noise subspace whose residual is used to measure the local noise level. Empirical.
MIN_NOISE_SUBSPACE_RANK = 6
# Lower bound on a component's signal variance, assigned to components at the detection limit. Empirical.
MIN_SIGNAL_VARIANCE = 0.005
# Lower bound on 1 - leverage, which is used as a divisor.
MIN_ONE_MINUS_LEVERAGE = 1e-4
# Number of leading components that are predicted from neighboring pixels. The others would gain too little to justify
# the time. Empirical.
MAX_SPATIAL_COMPONENTS = 16

# A component is dropped if its variance is below this fraction of the total error expected after denoising. Empirical.
NEGLIGIBLE_VARIANCE_FRACTION = 0.008
# That error, for each component, is this factor times its standard deviation, up to the maximum. Empirical.
DENOISING_ERROR_PER_STD = 0.35
MAX_DENOISING_ERROR = 0.9

# A component needs no smoothing if its variance exceeds the sampling spread of the noise eigenvalues,
# 2 * sqrt(bands / pixels), by this factor. Empirical.
HIGH_SNR_FACTOR = 5
# Lower bound on the index of the prior eigenvector at which the spectral smoother's gain falls to 1/2. Empirical.
MIN_SMOOTHER_CUTOFF = 12
# Detection threshold for a low-SNR axis, in units in which the eigenvalues of smoothed noise end at 2. It is slightly
# lower because a false axis costs less than a missed one.
LOW_SNR_EIGENVALUE_THRESHOLD = 1.9
# Selecting an axis from the data inflates its variance by this factor times bands / pixels. Empirical.
SELECTION_BIAS = 0.3
# The prior on loadings: their correlation decays by this many factors of e over the whole spectrum, and this variance
# is added to the diagonal. Empirical.
LOADING_DECAY_RATE = 3
LOADING_JITTER = 0.01

# Odd-even noise is sought among components with at most this variance per band: the most that amplifiers are assumed
# to add. Empirical.
MAX_ODD_EVEN_VARIANCE_PER_BAND = 1
# It is detected if they span this fraction of the alternating vector's power, which no scene does. Empirical.
MIN_ODD_EVEN_POWER_FRACTION = 0.7


@dataclass(frozen=True)
class Subspace:
    """The linear maps between whitened spectra and components that have unit noise variance."""

    projection_matrix: np.ndarray  # (components, bands) float32: from spectra to components
    loadings: np.ndarray  # (bands, components) float32: from components to spectra
    signal_variance: np.ndarray  # (components,) float32

    @cached_property
    def band_weights(self) -> np.ndarray:
        """(components, bands) float32: the fraction of each component's information that each band contributes."""
        squares = self.projection_matrix**2
        return squares / squares.sum(1, keepdims=True)

    @cached_property
    def band_signal_variance(self) -> np.ndarray:
        """(bands,) float32: the signal variance of each whitened band."""
        return self.loadings**2 @ self.signal_variance


@dataclass(frozen=True)
class ComponentPrior:
    """A conditional autoregressive prior on each pixel's components.

        z | neighbors ~ N(autoregression_coefficient * median of the four neighbors' z, conditional_variance)

    The same posterior then predicts a sample mainly from the other bands if there are many, and mainly from the
    neighboring pixels if there are few.
    """

    basis: np.ndarray  # (bands, components) float32, with orthonormal columns
    marginal_variance: np.ndarray  # (components, 1) float32: ignoring the neighbors
    autoregression_coefficient: np.ndarray  # (leading components, 1) float32; 0 is implied for the others
    conditional_variance: np.ndarray  # (components, 1) float32: given the neighbors

    def predict_from_neighbors(self, components: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
        """Return the conditional mean of each pixel's components, given its neighbors.

        Parameters
        ----------
        components : (components, rows * cols) float32 array of coordinates in `basis`.
        pixel_mask : (rows, cols) bool array, True where the pixel has data.

        Returns
        -------
        (components, rows * cols) float32 array.
        """
        spatial_count = len(self.autoregression_coefficient)
        images = components[:spatial_count].reshape(spatial_count, *pixel_mask.shape)
        neighbor_median = compute_neighbor_median(images, pixel_mask).reshape(spatial_count, pixel_mask.size)
        conditional_mean = np.zeros_like(components)
        np.multiply(self.autoregression_coefficient, neighbor_median, out=conditional_mean[:spatial_count])
        return conditional_mean

    @property
    def noise_subspace_rank(self) -> int:
        """The number of spectral directions in which the noise variance is at least the signal variance."""
        return len(self.basis) - int(np.count_nonzero(self.marginal_variance > 1))

    @cached_property
    def marginal_wiener_gain(self) -> np.ndarray:
        """(components, 1) float32: the Wiener gain of each component, ignoring the neighbors."""
        return self.marginal_variance / (1 + self.marginal_variance)

    @cached_property
    def conditional_wiener_gain(self) -> np.ndarray:
        """(components, 1) float32: the Wiener gain of each component's difference from its conditional mean."""
        return self.conditional_variance / (1 + self.conditional_variance)

    @cached_property
    def precision(self) -> np.ndarray:
        """(bands, bands) float32: the inverse covariance of a whitened spectrum, given its neighbors."""
        basis = self.basis.astype(np.float64)
        variance = self.conditional_variance.astype(np.float64)
        hat_matrix = basis @ (variance / (1 + variance) * basis.T)
        return (np.eye(len(basis)) - hat_matrix).astype(np.float32)

    @cached_property
    def one_minus_leverage(self) -> np.ndarray:
        """(bands, 1) float32: the divisor that turns a band's residual into its leave-one-out residual."""
        return np.maximum(np.diag(self.precision), MIN_ONE_MINUS_LEVERAGE)[:, None]


def create_subspace(
    signal_variance: np.ndarray, axes: np.ndarray, noise_covariance_sqrt: np.ndarray | None = None
) -> Subspace:
    """Create a `Subspace` from principal axes.

    Parameters
    ----------
    signal_variance : (components,) float array.
    axes : (bands, components) float array, with columns that are orthonormal once the noise is decorrelated.
    noise_covariance_sqrt : (bands, bands) float array R, where R @ R.T is the noise covariance of whitened spectra.
        None stands for the identity.
    """
    if noise_covariance_sqrt is None:
        projection_matrix = axes.T
        loadings = axes
    else:
        projection_matrix = np.linalg.solve(noise_covariance_sqrt.T, axes).T
        loadings = noise_covariance_sqrt @ axes
    return Subspace(
        np.ascontiguousarray(projection_matrix, np.float32),
        np.ascontiguousarray(loadings, np.float32),
        np.ascontiguousarray(signal_variance, np.float32),
    )


def orthonormalize_loadings(loadings: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal variances and axes of the spectra `loadings @ z`.

    Parameters
    ----------
    loadings : (bands, components) float array.
    variance : (components,) float array, the variances of the independent components z.

    Returns
    -------
    variance : (components,) float64 array, in descending order.
    axes : (bands, components) float64 array with orthonormal columns, each with a non-negative sum.
    """
    axes, singular_values, _ = np.linalg.svd(loadings.astype(np.float64) * np.sqrt(variance), full_matrices=False)
    signs = np.where(axes.sum(0) < 0, -1, 1)
    return singular_values**2, axes * signs


def fit_component_prior(subspace: Subspace, values: np.ndarray, pixel_mask: np.ndarray) -> ComponentPrior:
    """Fit the autoregressive prior by regressing each leading component on the median of its four neighbors.

    Parameters
    ----------
    subspace : the signal subspace.
    values : (bands, rows * cols) float32 array of whitened spectra, 0 in pixels without data.
    pixel_mask : (rows, cols) bool array, True where the pixel has data.
    """
    marginal_variance, basis = orthonormalize_loadings(subspace.loadings, subspace.signal_variance)
    marginal_variance = marginal_variance.astype(np.float32)
    basis = basis.astype(np.float32)
    components = basis[:, :MAX_SPATIAL_COMPONENTS].T @ values
    spatial_count = len(components)
    images = components.reshape(spatial_count, *pixel_mask.shape)
    neighbor_median = compute_neighbor_median(images, pixel_mask).reshape(components.shape) * pixel_mask.ravel()
    regressor_power = compute_row_dots(neighbor_median, neighbor_median) + EPSILON
    coefficient = np.clip(compute_row_dots(components, neighbor_median) / regressor_power, 0, 1)[:, None]

    residual = np.subtract(components, coefficient * neighbor_median, out=components)
    residual_signal_variance = compute_row_dots(residual, residual) / np.count_nonzero(pixel_mask) - 1
    conditional_variance = marginal_variance.copy()
    conditional_variance[:spatial_count] = np.minimum(residual_signal_variance, marginal_variance[:spatial_count])
    return ComponentPrior(
        np.ascontiguousarray(basis),
        np.maximum(marginal_variance, MIN_SIGNAL_VARIANCE)[:, None],
        coefficient,
        np.maximum(conditional_variance, MIN_SIGNAL_VARIANCE)[:, None],
    )


def estimate_signal_axes(covariance: np.ndarray, pixel_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the principal components whose eigenvalues exceed the Marchenko-Pastur edge. There is at least one.

    Parameters
    ----------
    covariance : (bands, bands) float array, the sample covariance of spectra with unit white noise.
    pixel_count : number of spectra in the sample.

    Returns
    -------
    signal_variance : (components,) float array, in descending order, corrected for noise and for sampling bias.
    axes : (bands, components) float array with orthonormal columns.
    """
    eigenvalues, axes = compute_principal_axes(covariance)
    noise_edge = compute_marchenko_pastur_edge(len(eigenvalues), pixel_count)
    rank = int(np.clip(np.count_nonzero(eigenvalues > noise_edge), 1, max(pixel_count // 2, 1)))
    # A signal variance v gives the sample eigenvalue (1 + v)(1 + aspect_ratio / v) (Baik and Silverstein, 2006).
    # Solve that quadratic equation for v.
    aspect_ratio = len(eigenvalues) / pixel_count
    excess = eigenvalues[:rank] - 1 - aspect_ratio
    discriminant = np.maximum(excess**2 - 4 * aspect_ratio, 0)
    signal_variance = (excess + np.sqrt(discriminant)) / 2
    return np.maximum(signal_variance, MIN_SIGNAL_VARIANCE), axes[:, :rank]


def estimate_axes_with_smoothing(
    covariance: np.ndarray,
    pixel_count: int,
    blurred_covariance: np.ndarray,
    blurred_pixel_count: int,
    blur_noise_gain: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the signal axes, searching for the low-SNR ones after spatial and spectral smoothing.

    Parameters
    ----------
    covariance : (bands, bands) float64 array, the sample covariance of spectra with unit white noise.
    pixel_count : number of spectra in the sample.
    blurred_covariance : (bands, bands) float64 array, the covariance of the same sample after a spatial blur.
    blurred_pixel_count : number of spectra in the blurred sample.
    blur_noise_gain : fraction of white noise variance that the blur leaves.

    Returns
    -------
    signal_variance : (components,) float64 array.
    axes : (bands, components) float64 array with orthonormal columns.
    """
    band_count = len(covariance)
    variance, axes = estimate_signal_axes(covariance, pixel_count)
    min_high_snr_variance = HIGH_SNR_FACTOR * 2 * math.sqrt(band_count / pixel_count)
    high_snr_count = max(int(np.count_nonzero(variance > min_high_snr_variance)), 1)
    high_snr_axes = axes[:, :high_snr_count]
    complement_projector = np.eye(band_count) - high_snr_axes @ high_snr_axes.T

    # The spectral smoother is a Wiener filter under the prior on loadings, restricted to the complement.
    prior_variance, prior_axes = compute_loading_prior(axes, variance)
    cutoff_index = min(max(MIN_SMOOTHER_CUTOFF, band_count // 5), band_count - 1)
    smoother_gain = prior_variance / (prior_variance + prior_variance[cutoff_index])
    smoother = complement_projector @ (prior_axes * smoother_gain) @ prior_axes.T @ complement_projector

    residual_covariance = complement_projector @ blurred_covariance @ complement_projector
    band_noise_variance = np.diag(residual_covariance) / np.maximum(np.diag(complement_projector), 1e-6)
    # A blur attenuates resampled noise less than white noise, so `blur_noise_gain` is only a lower bound.
    blurred_noise_variance = max(float(np.median(band_noise_variance)), blur_noise_gain)
    excess_covariance = residual_covariance / blurred_noise_variance - complement_projector
    excess_variance, low_snr_axes = compute_principal_axes(smoother @ excess_covariance @ smoother)
    threshold = LOW_SNR_EIGENVALUE_THRESHOLD * math.sqrt((smoother_gain**4).sum() / blurred_pixel_count)
    detected_count = max(int(np.count_nonzero(excess_variance > threshold)), len(variance) - high_snr_count)
    low_snr_count = min(detected_count, band_count - high_snr_count, pixel_count // 4)

    # Diagonalize the covariance within the span of both sets of axes.
    basis, _ = np.linalg.qr(np.concatenate([high_snr_axes, low_snr_axes[:, :low_snr_count]], 1))
    eigenvalues, rotation = compute_principal_axes(basis.T @ covariance @ basis)
    axes = basis @ rotation
    unblurred_variance = eigenvalues - 1 - SELECTION_BIAS * band_count / pixel_count
    blurred_variance = np.einsum("bk,bk->k", axes, blurred_covariance @ axes) - blurred_noise_variance
    return np.maximum(np.maximum(unblurred_variance, blurred_variance), MIN_SIGNAL_VARIANCE), axes


def compute_loading_prior(axes: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute a Gaussian prior on loading vectors: the signal covariance, tapered exponentially with band distance.

    It favors the scene's own spectra times a smooth function of the band index. In contrast to a smoothness prior, it
    allows the discontinuities that the scene has at band gaps and absorption features.

    Parameters
    ----------
    axes : (bands, components) float array of signal axes.
    variance : (components,) float array of their signal variances.

    Returns
    -------
    eigenvalues : (bands,) float64 array of the prior covariance, in descending order, relative to the largest.
    eigenvectors : (bands, bands) float64 array, one per column.
    """
    band_count = len(axes)
    band_distance = abs(np.arange(band_count)[:, None] - np.arange(band_count))
    taper = np.exp(-LOADING_DECAY_RATE * band_distance / band_count)
    signal_covariance = (axes * variance) @ axes.T + LOADING_JITTER * np.eye(band_count)
    eigenvalues, eigenvectors = compute_principal_axes(signal_covariance * taper)
    return np.maximum(eigenvalues / eigenvalues[0], 1e-12), eigenvectors


def remove_odd_even_component(variance: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Remove a component whose sign alternates between bands, if there is one. It is the noise of two amplifiers.

    Parameters
    ----------
    variance : (components,) float64 array of signal variances, in descending order.
    axes : (bands, components) float64 array with orthonormal columns.

    Returns
    -------
    `variance` and `axes`, either unchanged or with one component fewer.
    """
    band_count = len(axes)
    candidate_indices = 1 + np.flatnonzero(variance[1:] < MAX_ODD_EVEN_VARIANCE_PER_BAND * band_count)
    candidate_axes = axes[:, candidate_indices]
    alternating_signs = (-1.0) ** np.arange(band_count)
    coordinates = alternating_signs @ candidate_axes / math.sqrt(band_count)
    if coordinates @ coordinates < MIN_ODD_EVEN_POWER_FRACTION:
        return variance, axes
    odd_even_axis = candidate_axes @ coordinates / np.linalg.norm(coordinates)
    deflated_axes = axes.copy()
    deflated_axes -= np.outer(odd_even_axis, odd_even_axis @ deflated_axes)
    variance, axes = orthonormalize_loadings(deflated_axes, variance)
    return variance[:-1], axes[:, :-1]


def select_significant_components(variance: np.ndarray) -> np.ndarray:
    """Select the components whose omission would measurably increase the denoising error.

    Parameters
    ----------
    variance : (components,) float array of signal variances.

    Returns
    -------
    (components,) bool array. The largest component is always True.
    """
    expected_error = np.minimum(DENOISING_ERROR_PER_STD * np.sqrt(variance), MAX_DENOISING_ERROR).sum()
    return variance >= min(NEGLIGIBLE_VARIANCE_FRACTION * expected_error, variance.max())
