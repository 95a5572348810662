"""Robust weights for fitting an artifact to the first differences between adjacent pixels.

    weight = 1 / (noise variance of a difference + local scene variance, pooled over the components)

Differences measure an artifact best where the scene is homogeneous, so those pixels get the largest weights.
"""

from collections.abc import Callable

import numpy as np

from hsiclean.core.statistics import EPSILON

# The variance of the difference between two independent samples of unit noise.
NOISE_VARIANCE = 2
# A difference's own residual lowers its weight as in a Student's t model with these degrees of freedom. Empirical.
STUDENT_T_DEGREES_OF_FREEDOM = 10


def compute_robust_weights(
    differences: np.ndarray,
    pair_mask: np.ndarray,
    predict_differences: Callable[[np.ndarray], np.ndarray | float],
    iteration_count: int,
) -> np.ndarray:
    """Compute the weights of `differences` by iteratively reweighted least squares.

    Parameters
    ----------
    differences : (components, rows, cols - 1) float32 array, in noise standard deviations.
    pair_mask : (rows, cols - 1) bool array, True where both pixels of a difference have data.
    predict_differences : fits the artifact with the weights that it receives, and returns the artifact's contribution
        to `differences`, in a shape that broadcasts to theirs.
    iteration_count : the number of fits.

    Returns
    -------
    (components, rows, cols - 1) float32 array of inverse variances, 0 outside `pair_mask`.
    """
    weights = np.broadcast_to(pair_mask.astype(np.float32), differences.shape)
    for _ in range(iteration_count):
        squared_residual = (differences - predict_differences(weights)) ** 2
        weight_sum = weights.sum((1, 2), keepdims=True) + np.float32(EPSILON)
        variance = np.maximum((weights * squared_residual).sum((1, 2), keepdims=True) / weight_sum, NOISE_VARIANCE)

        # Local activity: the variance in excess of the noise, averaged over the components by their scene content.
        scene_fraction = 1 - NOISE_VARIANCE / variance
        activity = (np.maximum(squared_residual - NOISE_VARIANCE, 0) / variance * scene_fraction).sum(0)
        activity = activity / max(scene_fraction.sum(), 1e-3)
        activity += (np.roll(activity, 1, 0) + np.roll(activity, -1, 0)) / 2

        local_variance = NOISE_VARIANCE + (variance - NOISE_VARIANCE) * activity
        weights = pair_mask / (local_variance + squared_residual / STUDENT_T_DEGREES_OF_FREEDOM)
    return weights
