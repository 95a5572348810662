"""The comparison of a detector with its neighbors, which the tests for stripes and dead lines share."""

import numpy as np

from hsiclean.core.images import compute_median_of_four
from hsiclean.core.statistics import NORMAL_MAD


def stack_neighbors(values: np.ndarray, axis: int, radius: int = 1) -> np.ndarray:
    """Stack the neighbors of each element along `axis`, with zeros beyond the ends.

    Parameters
    ----------
    values : array of any shape and dtype.
    axis : the axis along which elements are adjacent.
    radius : the number of neighbors on either side.

    Returns
    -------
    (2 * radius, *values.shape) array with the dtype and units of `values`.
    """
    padding = [(0, 0)] * values.ndim
    padding[axis] = (radius, radius)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, padding), 2 * radius + 1, axis)
    return np.delete(np.moveaxis(windows, -1, 0), radius, 0)


def compute_adjacent_column_median(profiles: np.ndarray) -> np.ndarray:
    """Compute the median of each column's four nearest columns, with reflection at the borders.

    Parameters
    ----------
    profiles : (..., columns) float array.

    Returns
    -------
    Array with the shape, dtype and units of `profiles`.
    """
    padded = np.pad(profiles, [(0, 0)] * (profiles.ndim - 1) + [(2, 2)], "reflect")
    return compute_median_of_four(padded[..., :-4], padded[..., 1:-3], padded[..., 3:-1], padded[..., 4:])


def estimate_robust_std(values: np.ndarray) -> np.ndarray:
    """Estimate the standard deviation along the last axis of zero-mean `values`, from their median magnitude.

    Parameters
    ----------
    values : (..., n) float array.

    Returns
    -------
    (..., 1) float array, in the units of `values`.
    """
    return np.median(abs(values), -1, keepdims=True) / NORMAL_MAD
