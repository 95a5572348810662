"""Estimation of the stripe offsets of individual bands, from the mean spectrum of each column.

    column_mean[:, c] = U a[c] + offset[:, c] + error[:, c]
    offset[b, c] ~ N(0, slab_variance[b]) with probability rate[b], and 0 otherwise     (spike-and-slab prior)

U is the scene basis, and the prior mean of the coefficients a[c] is the median over the adjacent columns. The model is
fitted by EM. Unless stated otherwise, arrays are (bands, columns) and whitened.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.parallel import ThreadPool, split_evenly
from hsiclean.core.statistics import (
    EPSILON,
    LINE_Z_THRESHOLD,
    SAMPLE_Z_THRESHOLD,
    compute_reduced_chi_square_quantile,
    compute_running_median,
)
from hsiclean.pipeline.artifacts.neighbors import compute_adjacent_column_median, estimate_robust_std
from hsiclean.pipeline.artifacts.stripes.false_positives import (
    ERROR_MARGIN,
    detect_narrow_features,
    detect_scene_lines,
    detect_scene_spectra,
)

EM_ITERATIONS = 4
MIXTURE_ITERATIONS = 3
# Stripes with less variance, in noise variances, are removed as noise. Empirical.
MIN_STRIPE_VARIANCE = 0.02
# The other bands predict a band if 1 - leverage exceeds this. Empirical.
MIN_ONE_MINUS_LEVERAGE = 0.2
# Above this stripe rate, too few unbiased detectors remain to define a band's zero level. Empirical.
MAX_SPARSE_RATE = 0.6
# The rate from which the next iteration starts in a band whose detectors are all biased. Empirical.
DENSE_INITIAL_RATE = 0.9
# Lower bound on the negated correlation between consecutive column differences. White stripes give 0.5, and edges
# give 0. Empirical.
MIN_ANTICORRELATION = 0.2
# Lines of the scene dominate a band if the usable columns have less than this fraction of its differences' power.
MIN_USABLE_POWER_FRACTION = 0.25
# Offsets are heavy-tailed if more than this fraction exceeds LINE_Z_THRESHOLD robust standard deviations. Empirical.
MIN_TAIL_FRACTION = 0.02
# The heavy-tail test subsamples the columns to at most this number.
MAX_TAIL_TEST_COLUMNS = 128
# The degrees of freedom of the Student's t prior on heavy-tailed offsets. Empirical.
STUDENT_T_DEGREES_OF_FREEDOM = 2
# The variance of an uninformative prior.
FLAT_PRIOR_VARIANCE = 1e9


class _SceneRegression:
    """Weighted least-squares regression of each column's spectrum on an orthonormal `basis` (bands, components)."""

    def __init__(self, basis: np.ndarray, pool: ThreadPool) -> None:
        self.basis = basis
        self.pool = pool
        # (bands, components * components): the flattened outer product of each row of `basis` with itself.
        self.outer_products = (basis[:, :, None] * basis[:, None, :]).reshape(len(basis), -1)

    def compute_normal_matrices(self, weights: np.ndarray) -> np.ndarray:
        """Return `basis.T @ diag(weights[:, c]) @ basis` for each column c, as (columns, components, components)."""
        component_count = self.basis.shape[1]
        return (weights.T @ self.outer_products).reshape(-1, component_count, component_count)

    def fit_coefficients(
        self,
        column_means: np.ndarray,
        variance: np.ndarray,
        prior_mean: np.ndarray | float = 0,
        prior_variance: np.ndarray | float = FLAT_PRIOR_VARIANCE,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean (components, columns) and covariance (columns, components, components).

        `variance` is that of `column_means` around the scene. The Gaussian prior broadcasts to (components, columns).
        """
        band_count, column_count = column_means.shape
        component_count = self.basis.shape[1]
        diagonal = np.arange(component_count)
        prior_precision = np.broadcast_to(1 / (prior_variance + 1e-4), (component_count, column_count))

        def fit_columns(columns: slice) -> tuple[np.ndarray, ...]:
            weights = 1 / variance[:, columns]
            precision = self.compute_normal_matrices(weights)
            precision[:, diagonal, diagonal] += prior_precision[:, columns].T + EPSILON
            covariance = np.linalg.inv(precision)
            data_term = self.basis.T @ (column_means[:, columns] * weights)
            right_hand_side = data_term + (prior_precision * prior_mean)[:, columns]
            return np.einsum("ckl,lc->ck", covariance, right_hand_side), covariance

        coefficients, covariance = self.pool.map_concatenate(fit_columns, split_evenly(column_count, band_count))
        return coefficients.T, covariance


class _OffsetModel(NamedTuple):
    """The result of the EM fit. Arrays are float."""

    column_means: np.ndarray  # shifted so that unbiased detectors have an offset of 0
    residual: np.ndarray  # leave-one-out: each mean minus its prediction from the other bands and adjacent columns
    residual_variance: np.ndarray  # for an unbiased detector
    offset_variance: np.ndarray  # the prior variance of each offset


def estimate_band_offsets(
    column_means: np.ndarray,
    error_variance: np.ndarray,
    measured_mask: np.ndarray,
    scene_basis: np.ndarray,
    pool: ThreadPool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Estimate the part of the stripe offsets that the column spectra determine.

    Parameters
    ----------
    column_means : (bands, columns) float64 array, whitened.
    error_variance : (bands, columns) float64 array, the error variance of `column_means`.
    measured_mask : (bands, columns) bool array, True where a mean has enough samples.
    scene_basis : (bands, components) float array with orthonormal columns, in whitened space.
    pool : fits groups of columns in parallel.

    Returns
    -------
    offsets : (bands, columns) float64 array, whitened.
    subspace_covariance : (columns, components, components) float64 array: the covariance of the remaining offsets
        along `scene_basis`, which the spectra cannot separate from the scene.
    feature_mask : (bands, columns) bool array, True where a mean contains a narrow feature of the scene.
    """
    band_count, component_count = scene_basis.shape
    residual = column_means - scene_basis @ (scene_basis.T @ column_means)
    # A line that the basis explains needs no protection, but with few bands the basis explains any spectrum.
    has_many_bands = 2 * component_count < band_count
    usable_mask = measured_mask & ~detect_scene_lines(residual if has_many_bands else column_means, error_variance)

    # A fast screening test, valid only if every band is predicted by the others.
    one_minus_leverage = 1 - (scene_basis**2).sum(1, keepdims=True)
    if one_minus_leverage.min() > MIN_ONE_MINUS_LEVERAGE:
        is_striped = _detect_striped_bands(
            residual / one_minus_leverage, error_variance / one_minus_leverage, usable_mask
        )
        if not is_striped.any():
            zero_covariance = np.zeros((column_means.shape[1], component_count, component_count))
            return np.zeros_like(column_means), zero_covariance, np.zeros_like(usable_mask)

    regression = _SceneRegression(scene_basis.astype(np.float64), pool)
    model = _fit_offset_model(column_means, error_variance, usable_mask, regression)
    scene_spectra = detect_scene_spectra(model.residual * measured_mask, error_variance, scene_basis)
    if scene_spectra.size:
        extended_basis, _ = np.linalg.qr(np.concatenate([scene_basis, scene_spectra], 1))
        regression = _SceneRegression(extended_basis, pool)
        model = _fit_offset_model(column_means, error_variance, usable_mask, regression)

    # A spectral feature is not a stripe, and must not influence the scene's fit in the other bands either.
    feature_mask = detect_narrow_features(model.residual, model.residual_variance)
    usable_mask &= ~feature_mask
    error_variance = error_variance + feature_mask * (model.residual**2).max(0)

    is_striped = _detect_striped_bands(model.residual, model.residual_variance, usable_mask)
    offset_variance = model.offset_variance * is_striped[:, None] * usable_mask
    coefficients, covariance = regression.fit_coefficients(model.column_means, error_variance + offset_variance)
    wiener_gain = offset_variance / (offset_variance + error_variance)
    offsets = (model.column_means - regression.basis @ coefficients) * wiener_gain

    # An error in the coefficients propagates to the striped bands' offsets only, and from there to the components.
    jacobian = scene_basis.T @ regression.basis @ regression.compute_normal_matrices(wiener_gain)
    return offsets, jacobian @ covariance @ jacobian.swapaxes(1, 2), feature_mask


def _fit_offset_model(
    column_means: np.ndarray, error_variance: np.ndarray, usable_mask: np.ndarray, regression: _SceneRegression
) -> _OffsetModel:
    """Alternate between fitting the scene's coefficients and fitting the offsets' prior."""
    squared_contrast = (column_means - compute_running_median(column_means, 1)) ** 2
    offset_variance = (squared_contrast + squared_contrast.mean(1, keepdims=True)) / 2
    coefficients, _ = regression.fit_coefficients(column_means, error_variance + offset_variance)
    rate = np.full((len(column_means), 1), 0.5)
    slab_variance = offset_variance.mean(1, keepdims=True)
    for _ in range(EM_ITERATIONS):
        prior_mean = compute_adjacent_column_median(coefficients)
        prior_error = coefficients - prior_mean
        prior_variance = estimate_robust_std(prior_error) ** 2 + prior_error**2 / 4
        total_variance = error_variance + offset_variance
        coefficients, covariance = regression.fit_coefficients(column_means, total_variance, prior_mean, prior_variance)

        prediction_variance = regression.outer_products @ covariance.reshape(len(covariance), -1).T
        one_minus_leverage = np.maximum(1 - prediction_variance / total_variance, 0.01)
        residual = (column_means - regression.basis @ coefficients) / one_minus_leverage
        residual_variance = error_variance + prediction_variance / one_minus_leverage

        # Each band's mean includes the mean of its stripes, which displaces the unbiased detectors from 0.
        median_residual = np.median(residual, 1, keepdims=True)
        is_heavy_tailed = _has_heavy_tails(residual - median_residual, residual_variance)
        shift = median_residual * ((rate < MAX_SPARSE_RATE) | is_heavy_tailed)
        column_means = column_means - shift
        residual = residual - shift

        probability, rate, slab_variance = regression.pool.map_bands(
            _fit_spike_and_slab, residual, residual_variance, usable_mask, rate, slab_variance
        )
        if is_heavy_tailed:
            # The E-step of a Student's t prior, written as a scale mixture of Gaussians.
            weighted_sum = STUDENT_T_DEGREES_OF_FREEDOM * estimate_robust_std(residual) ** 2 + residual**2
            offset_variance = weighted_sum / (STUDENT_T_DEGREES_OF_FREEDOM + 1) * usable_mask
        else:
            # The Gaussian prior that has the same posterior mean as the mixture.
            denominator = residual_variance + (1 - probability) * slab_variance
            offset_variance = probability * slab_variance * residual_variance / denominator
    return _OffsetModel(column_means, residual, residual_variance, offset_variance)


def _fit_spike_and_slab(
    residual: np.ndarray, variance: np.ndarray, usable_mask: np.ndarray, rate: np.ndarray, slab_variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each detector's posterior probability of a bias, and the updated (bands, 1) `rate` and `slab_variance`."""
    residual, variance, rate, slab_variance = (
        array.astype(np.float32) for array in (residual, variance, rate, slab_variance)
    )
    spike_log_density = _compute_log_density(residual, variance)
    excess_variance = residual**2 - variance
    column_count = usable_mask.sum(1, keepdims=True) + 1
    for _ in range(MIXTURE_ITERATIONS):
        slab_log_density = _compute_log_density(residual, variance + slab_variance)
        log_odds = np.log(rate / (1 - rate)) + slab_log_density - spike_log_density
        # The logistic function, in a form that cannot overflow.
        probability = (1 + np.tanh(log_odds / 2)) / 2 * usable_mask
        biased_count = probability.sum(1, keepdims=True) + 1e-3
        rate = np.clip(biased_count / column_count, 1e-3, 1 - 1e-3)
        slab_variance = np.maximum((probability * excess_variance).sum(1, keepdims=True) / biased_count, EPSILON)

    # EM converges slowly to a rate of 1, so that dense model is fitted separately. It has one parameter less, for which
    # the mixture is penalized by log(column_count).
    dense_variance = np.maximum((excess_variance * usable_mask).sum(1, keepdims=True) / column_count, EPSILON)
    mixture_log_density = np.logaddexp(
        np.log(rate) + _compute_log_density(residual, variance + slab_variance), np.log(1 - rate) + spike_log_density
    )
    log_likelihood_ratio = mixture_log_density - _compute_log_density(residual, variance + dense_variance)
    is_dense = (log_likelihood_ratio * usable_mask).sum(1, keepdims=True) < np.log(column_count)
    return (
        np.where(is_dense, usable_mask, probability),
        np.where(is_dense, DENSE_INITIAL_RATE, rate),
        np.where(is_dense, dense_variance, slab_variance),
    )


def _has_heavy_tails(centered_residual: np.ndarray, residual_variance: np.ndarray) -> bool:
    """Test whether all detectors are biased, and some far more than the rest, as with dark current."""
    subsample = centered_residual[:, :: 1 + centered_residual.shape[1] // MAX_TAIL_TEST_COLUMNS]
    robust_variance = estimate_robust_std(subsample) ** 2
    is_dense = np.median(robust_variance / residual_variance.mean(1, keepdims=True)) > LINE_Z_THRESHOLD
    tail_fraction = np.mean(subsample**2 > LINE_Z_THRESHOLD**2 * robust_variance, 1)
    return bool(is_dense and np.median(tail_fraction) > MIN_TAIL_FRACTION)


def _detect_striped_bands(residual: np.ndarray, variance: np.ndarray, usable_mask: np.ndarray) -> np.ndarray:
    """Return (bands,) True where adjacent columns differ by more than `variance` explains, or one is an outlier."""
    pair_mask = usable_mask[:, 1:] & usable_mask[:, :-1]
    pair_count = pair_mask.sum(1) + 1
    differences = np.diff(residual) * pair_mask
    difference_std = np.sqrt(variance[:, 1:] + variance[:, :-1])
    z_scores = differences / difference_std
    reduced_chi_square = (z_scores**2).sum(1) / pair_count
    # Consecutive differences share a column, which leaves two thirds of the degrees of freedom.
    critical_value = ERROR_MARGIN * compute_reduced_chi_square_quantile(pair_count / 1.5, LINE_Z_THRESHOLD)
    stripe_variance = (differences**2).sum(1) / pair_count / 2 * (1 - 1 / np.maximum(reduced_chi_square, 1))
    has_excess_variance = (reduced_chi_square > critical_value) & (stripe_variance > MIN_STRIPE_VARIANCE)

    # A stripe causes two consecutive differences of opposite sign. An edge causes only one.
    negated_products = -(z_scores[:, 1:] * z_scores[:, :-1])
    is_anticorrelated = negated_products.sum(1) > MIN_ANTICORRELATION * reduced_chi_square * pair_count
    # In a band that lines of the scene dominate, the other differences too scatter by more than `variance` explains.
    unmasked_scores = np.diff(residual) / difference_std
    is_dominated = np.sum(z_scores**2, 1) < MIN_USABLE_POWER_FRACTION * np.sum(unmasked_scores**2, 1)
    scatter = estimate_robust_std(unmasked_scores)[:, 0] * is_dominated
    has_isolated_stripe = negated_products.max(1) > (SAMPLE_Z_THRESHOLD * np.maximum(scatter, ERROR_MARGIN)) ** 2
    return (has_excess_variance & is_anticorrelated) | has_isolated_stripe


def _compute_log_density(values: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the log density of a zero-mean Gaussian, up to a constant."""
    return -(np.log(variance) + values**2 / variance) / 2
