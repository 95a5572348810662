"""The maximum a posteriori components of pixels whose samples have individual weights.

    z = argmin  sum_b weight[b] * (x[b] - (basis @ z)[b])**2  +  |z - prior mean|**2 / prior variance

Each pixel has its own normal equations. All are solved together, by conjugate gradients with a Jacobi preconditioner.
"""

import numpy as np

from hsiclean.core.statistics import EPSILON, compute_column_dots

# A pixel has converged when a step would lower its objective by less than this, in noise variances. Empirical.
CONVERGENCE_TOLERANCE = 0.1
MAX_ITERATIONS = 40
# Added to the diagonal of the Hessian, because float32 cannot distinguish a smaller curvature from 0.
DAMPING = 1e-5


def solve_weighted_projection(
    basis: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    *,
    unweighted_projection: np.ndarray,
    initial_components: np.ndarray,
    prior_mean: np.ndarray | np.float32,
    prior_variance: np.ndarray,
) -> np.ndarray:
    """Minimize the module's objective in each pixel.

    Only the n bands that have a weight below 1 need to be passed. The others enter through `unweighted_projection`.

    Parameters
    ----------
    basis : (n, components) float32 array, those bands' rows of the orthonormal basis.
    values : (n, pixels) float32 array of their whitened samples.
    weights : (n, pixels) float32 or bool array in [0, 1].
    unweighted_projection : (components, pixels) float32 array, the projection of all bands on the basis.
    initial_components : (components, pixels) float32 array, the starting point.
    prior_mean : (components, pixels) float32 array, or a scalar.
    prior_variance : (components, 1) float32 array.

    Returns
    -------
    (components, pixels) float32 array.
    """
    # Hessian = diag(unweighted_curvature) - basis.T @ diag(weight_deficit) @ basis
    weight_deficit = np.subtract(1, weights, dtype=np.float32)
    unweighted_curvature = 1 + DAMPING + 1 / prior_variance
    hessian_diagonal = np.maximum(unweighted_curvature - (basis**2).T @ weight_deficit, DAMPING + 1 / prior_variance)

    band_correction = basis @ initial_components
    band_correction -= values
    band_correction *= weight_deficit
    residual = unweighted_projection - initial_components - (initial_components - prior_mean) / prior_variance
    residual = residual + basis.T @ band_correction
    direction = residual / hessian_diagonal
    residual_power = compute_column_dots(residual, direction)

    solution = initial_components.copy()
    active_pixels = np.arange(solution.shape[1])
    active_solution = solution
    for _ in range(MAX_ITERATIONS):
        unconverged = np.flatnonzero(residual_power > CONVERGENCE_TOLERANCE)
        if not unconverged.size:
            break
        if unconverged.size < active_pixels.size / 2:
            # Most of the active pixels have converged: store them, and continue with the others.
            solution[:, active_pixels] = active_solution
            active_pixels = active_pixels.take(unconverged)
            active_solution = active_solution.take(unconverged, 1)
            residual = residual.take(unconverged, 1)
            direction = direction.take(unconverged, 1)
            hessian_diagonal = hessian_diagonal.take(unconverged, 1)
            weight_deficit = weight_deficit.take(unconverged, 1)
            residual_power = residual_power.take(unconverged)
        band_correction = basis @ direction
        band_correction *= weight_deficit
        hessian_product = unweighted_curvature * direction - basis.T @ band_correction
        curvature = np.maximum(compute_column_dots(direction, hessian_product), DAMPING * residual_power + EPSILON)
        step_length = residual_power / curvature
        active_solution += step_length * direction
        residual -= step_length * hessian_product
        preconditioned_residual = residual / hessian_diagonal
        previous_power = residual_power
        residual_power = compute_column_dots(residual, preconditioned_residual)
        direction = preconditioned_residual + residual_power / (previous_power + EPSILON) * direction
    solution[:, active_pixels] = active_solution
    return solution
