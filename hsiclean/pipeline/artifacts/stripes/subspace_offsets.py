"""Estimation of the part of the stripe offsets that lies in the scene subspace.

    difference[c] = offset[c + 1] - offset[c] + error[c],   offset[c] ~ N(0, covariance[c])

A column's spectrum cannot separate this part from the scene, so it is estimated from the differences between adjacent
columns. Each difference is measured where the scene is homogeneous, and its error from the scatter between segments of
the column.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.statistics import EPSILON, compute_principal_axes
from hsiclean.pipeline.artifacts.neighbors import estimate_robust_std
from hsiclean.pipeline.artifacts.robust_weights import compute_robust_weights

# Lower bound on the number of samples in a measured line, and on the number of lines. Empirical.
MIN_LINE_LENGTH = 8
# Segments per column, whose scatter gives the error of a difference. Empirical.
SEGMENT_COUNT = 8
REWEIGHTING_ITERATIONS = 3
# Offsets with less total variance in the components, in noise variances, are left to the network. Empirical.
MIN_OFFSET_VARIANCE = 0.01
# A difference beyond this many standard deviations of what stripes would cause is an edge in the scene. Empirical.
EDGE_Z_THRESHOLD = 3
# The error variance of a difference with too few samples, which gives it no weight.
UNMEASURED_VARIANCE = 1e9
# Upper bound on the number of spectral directions of the stripes that all bands share. Empirical.
MAX_SHARED_DIRECTIONS = 6
# Shared stripes must pass three tests. The first two thresholds are increased by a margin for sampling error.
# Lower bound on the mean product of the ridges' signs in the upper and the lower half of the columns. Empirical.
MIN_SIGN_AGREEMENT = 0.2
# Upper bound on the correlation between differences that are 2 to 5 columns apart. Empirical.
MAX_DISTANT_CORRELATION = 0.1
# Lower bound on the offsets' variance, relative to the differences'. Uncorrelated offsets alone give 0.5. Empirical.
MIN_STRIPE_VARIANCE_FRACTION = 0.15


class ColumnDifferences(NamedTuple):
    """Robust mean differences between adjacent columns of the scene components, in noise standard deviations."""

    mean: np.ndarray  # (components, columns - 1) float
    error_variance: np.ndarray  # (components, columns - 1) float64: the variance of `mean`
    # (2, components, columns - 1) float: `mean` in the upper and in the lower half. NaN with too few pixels.
    half_means: np.ndarray


def measure_column_differences(components: np.ndarray, pixel_mask: np.ndarray) -> ColumnDifferences:
    """Measure the mean difference between each pair of adjacent columns.

    Parameters
    ----------
    components : (components, rows, columns) float array, in noise standard deviations.
    pixel_mask : (rows, columns) bool array, True where a pixel has data.
    """
    differences = np.diff(components, axis=2)
    pair_mask = pixel_mask[:, 1:] & pixel_mask[:, :-1]
    pair_count = pair_mask.sum(0)

    def compute_weighted_mean(weights: np.ndarray) -> np.ndarray:
        return (weights * differences).sum(1, keepdims=True) / (weights.sum(1, keepdims=True) + np.float32(EPSILON))

    weights = compute_robust_weights(differences, pair_mask, compute_weighted_mean, REWEIGHTING_ITERATIONS)
    mean = compute_weighted_mean(weights)
    error_variance = _estimate_error_variance(weights * (differences - mean), weights, pair_count)

    # Each column is split at the median of its own valid rows, so that it has two halves inside any footprint.
    is_upper_half = np.cumsum(pair_mask, 0) <= pair_count / 2
    half_means = [
        (weights * half_mask * differences).sum(1) / ((weights * half_mask).sum(1) + EPSILON)
        for half_mask in (is_upper_half, ~is_upper_half)
    ]
    has_two_halves = pair_count >= 2 * MIN_LINE_LENGTH
    return ColumnDifferences(mean[:, 0], error_variance, np.where(has_two_halves, half_means, np.nan))


def estimate_subspace_offsets(differences: ColumnDifferences, prior_covariance: np.ndarray) -> tuple[np.ndarray, bool]:
    """Estimate the stripe offsets of the scene components from their `differences`.

    Parameters
    ----------
    differences : from `measure_column_differences`.
    prior_covariance : (columns, components, components) float64 array, in noise variances: the covariance of the
        offsets that the stripes of individual bands leave in the components. The covariance of the stripes that all
        bands share is estimated here, and added to it.

    Returns
    -------
    offsets : (components, columns) float64 array, in noise standard deviations.
    has_shared_stripes : whether there are stripes that all bands share.
    """
    median_column = np.trace(prior_covariance, 0, 1, 2).argsort()[len(prior_covariance) // 2]
    shared_covariance = estimate_dense_covariance(differences, prior_covariance[median_column])
    covariance = prior_covariance + shared_covariance
    offset_variance = np.maximum(np.diagonal(covariance, 0, 1, 2).T, 0)
    if offset_variance.sum(0).max() < MIN_OFFSET_VARIANCE:
        return np.zeros_like(offset_variance), False

    # An edge in the scene is an outlier among the differences. It inflates the error variance.
    difference_variance = offset_variance[:, 1:] + offset_variance[:, :-1] + differences.error_variance
    edge_variance = np.maximum(differences.mean**2 - EDGE_Z_THRESHOLD**2 * difference_variance, 0)
    offsets = _solve_offsets(differences.mean, differences.error_variance + edge_variance, covariance)
    return _limit_octave_power(offsets, offset_variance.mean(1)), bool(shared_covariance.any())


def detect_explained_columns(
    differences: ColumnDifferences, subspace_offset: np.ndarray, total_offset: np.ndarray
) -> np.ndarray:
    """Find the columns whose offsets explain their differences with both neighbors, in both halves of the column.

    An object lies mostly in one half, an edge has only one side, and a road leaves most of its contrast unexplained.

    Parameters
    ----------
    differences : the measurements from which `subspace_offset` was estimated.
    subspace_offset : (components, columns) float array from `estimate_subspace_offsets`.
    total_offset : the same, plus the offsets that were subtracted before `differences` was measured.

    Returns
    -------
    (columns,) bool array, True where the offsets remove over half of each squared difference.
    """
    weights = 1 / np.median(differences.error_variance, 1, keepdims=True)
    corrected = differences.half_means - np.diff(subspace_offset)
    uncorrected = corrected + np.diff(total_offset)
    is_explained = (np.sum(weights * (2 * corrected**2 - uncorrected**2), 1) < 0).all(0)
    # The first and the last column have only one neighbor.
    return np.append(is_explained, True) & np.append(True, is_explained)


def _estimate_error_variance(weighted_residual: np.ndarray, weights: np.ndarray, pair_count: np.ndarray) -> np.ndarray:
    """Estimate the variance of each mean difference, (components, columns - 1), from the scatter between segments."""
    segment_starts = np.linspace(0, weights.shape[1], SEGMENT_COUNT, endpoint=False).astype(int)
    segment_weights = np.add.reduceat(weights, segment_starts, 1).astype(np.float64)
    segment_sums = np.add.reduceat(weighted_residual, segment_starts, 1).astype(np.float64)
    weight_sum = segment_weights.sum(1, keepdims=True) + EPSILON
    # Bessel's correction for unequal weights: subtracting the mean removed part of the scatter.
    retained_fraction = np.maximum(1 - ((segment_weights / weight_sum) ** 2).sum(1), 0.05)
    variance = ((segment_sums / weight_sum) ** 2).sum(1) / retained_fraction
    # The typical column's variance is added, because an estimate from so few segments can be near 0.
    is_measured = pair_count >= MIN_LINE_LENGTH
    per_pair_variance = np.median((variance * pair_count)[:, is_measured], 1, keepdims=True) if is_measured.any() else 0
    return np.where(
        is_measured, variance + per_pair_variance / np.maximum(pair_count, 1) + EPSILON**0.5, UNMEASURED_VARIANCE
    )


def estimate_dense_covariance(differences: ColumnDifferences, prior_covariance: np.ndarray) -> np.ndarray:
    """Estimate the (components, components) covariance of the offsets in excess of `prior_covariance`.

    A stripe makes consecutive differences anticorrelated. That is measured between the upper and the lower half of
    the columns, which have the same stripes but different scene content. Only stripes in most columns are detected.

    Parameters
    ----------
    differences : from `measure_column_differences`.
    prior_covariance : (components, components) float64 array, in noise variances, as is the result.
    """
    component_count = len(prior_covariance)
    measured_columns = np.flatnonzero(np.isfinite(differences.half_means[0, 0]))
    if measured_columns.size < 2 * MIN_LINE_LENGTH:
        return np.zeros((component_count, component_count))
    error_variance = np.median(differences.error_variance[:, measured_columns], 1) + 1e-6 * np.trace(prior_covariance)
    cholesky_factor = np.linalg.cholesky(np.diag(error_variance) + 2 * prior_covariance)
    whitened_halves = np.linalg.solve(cholesky_factor, differences.half_means[:, :, measured_columns])
    # Without a prior, the result must also cover the stripes of individual bands, which have every direction.
    direction_count = MAX_SHARED_DIRECTIONS if prior_covariance.any() else component_count
    directions = _find_anticorrelated_directions(whitened_halves)[:, :direction_count]

    halves = directions.T @ whitened_halves
    limit = EDGE_Z_THRESHOLD * estimate_robust_std(halves.mean(0))
    upper, lower = clipped_halves = np.clip(halves, -limit, limit)
    difference_variance = _compute_cross_covariance(clipped_halves, 0)
    filters = np.linalg.solve(cholesky_factor.T, directions)
    prior_variance = np.einsum("kd,kl,ld->d", filters, prior_covariance, filters)
    excess_variance = (
        np.minimum(-_compute_cross_covariance(clipped_halves, 1), difference_variance / 2) - prior_variance
    )
    is_significant = excess_variance > MIN_STRIPE_VARIANCE_FRACTION * difference_variance

    # Most columns must contribute, by a margin that covers the selection bias of the directions.
    standard_error = 1 / np.sqrt(measured_columns.size)
    sign_agreement = np.sign(np.diff(upper) * np.diff(lower)).mean(1)
    is_widespread = sign_agreement > MIN_SIGN_AGREEMENT + (2 + np.sqrt(component_count) / 2) * standard_error

    # Crop rows and waves are periodic, whereas stripes are uncorrelated. Any sinusoid is correlated by at least
    # 0.8 at one of these lags. Edges are omitted, because even clipped ones can have more power than the sinusoid.
    edge_free_halves = clipped_halves * (abs(halves) < 2 * limit)
    distant_covariance = np.max([abs(_compute_cross_covariance(edge_free_halves, lag)) for lag in range(2, 6)], 0)
    max_correlation = MAX_DISTANT_CORRELATION + EDGE_Z_THRESHOLD * standard_error
    is_periodic = distant_covariance > max_correlation * _compute_cross_covariance(edge_free_halves, 0)

    loadings = cholesky_factor @ directions
    return loadings * (excess_variance * (is_widespread & ~is_periodic & is_significant)) @ loadings.T


def _compute_cross_covariance(halves: np.ndarray, lag: int) -> np.ndarray:
    """Return the (directions,) covariance between the two `halves` (2, directions, columns), `lag` columns apart."""
    count = halves.shape[2] - lag
    return np.einsum("hdc,hdc->d", halves[:, :, lag:], halves[::-1, :, :count]) / (2 * count)


def _find_anticorrelated_directions(whitened_halves: np.ndarray) -> np.ndarray:
    """Return the principal axes, (components, directions), of the negated lag-1 covariance between the halves."""
    # Large differences are scaled down, so that a few roads do not determine the directions.
    magnitude = np.sqrt(np.mean(whitened_halves**2, (0, 1)))
    upper, lower = whitened_halves * np.minimum(EDGE_Z_THRESHOLD * np.median(magnitude) / (magnitude + EPSILON), 1)
    negated_covariance = -(upper[:, 1:] @ lower[:, :-1].T + upper[:, :-1] @ lower[:, 1:].T)
    _, directions = compute_principal_axes(negated_covariance + negated_covariance.T)
    return directions


def _solve_offsets(differences: np.ndarray, error_variance: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the posterior mean of the offsets, (components, columns).

    The covariance of the `differences` is block tridiagonal, so the block Thomas algorithm solves the system.
    """
    right_hand_side = differences.T.astype(np.float64)
    diagonal_blocks = covariance[1:] + covariance[:-1] + error_variance.T[:, :, None] * np.eye(len(differences))
    inverse_blocks = np.empty_like(covariance[1:], np.float64)
    # Forward elimination.
    for col in range(len(right_hand_side)):
        if col:
            multiplier = covariance[col] @ inverse_blocks[col - 1]
            diagonal_blocks[col] -= multiplier @ covariance[col]
            right_hand_side[col] += multiplier @ right_hand_side[col - 1]
        inverse_blocks[col] = np.linalg.inv(diagonal_blocks[col])
    # Back substitution.
    solution = np.pad(right_hand_side, ((1, 1), (0, 0)))
    for col in reversed(range(len(inverse_blocks))):
        solution[col + 1] = inverse_blocks[col] @ (solution[col + 1] + covariance[col + 1] @ solution[col + 2])
    return np.einsum("ckl,cl->kc", covariance, solution[:-1] - solution[1:])


def _limit_octave_power(offsets: np.ndarray, offset_variance: np.ndarray) -> np.ndarray:
    """Attenuate each octave of `offsets` that has more power than white offsets of `offset_variance` would have.

    Integration turns a gradient in the scene into a low-frequency offset, which this removes.
    """
    column_count = offsets.shape[1]
    coefficients = np.fft.rfft(np.concatenate([offsets, offsets[:, ::-1]], 1))
    coefficients[:, 0] = 0
    start = 1
    while start < column_count // 2:
        stop = 2 * start + 1
        octave = coefficients[:, start:stop]
        power = (abs(octave) ** 2).mean(1) / (2 * column_count) + EPSILON
        max_power = (1 + 1 / np.sqrt(start)) * offset_variance
        octave *= np.minimum(max_power / power, 1)[:, None]
        start = stop
    return np.fft.irfft(coefficients)[:, :column_count]
