"""Detection of an array's band axis from its values.

A scene is a mixture of a few spectra. The matrix unfolding along the band axis therefore has low rank, and the
unfoldings along the row and column axes do not. The test compares the residual energy of a truncated principal
component analysis (PCA) along each axis, on a small regular subsample.
"""

import numpy as np

from hsiclean.io.common.arrays import StoredArray

# The subsample has up to this many cells per axis. It covers up to this many indices at the center of each axis, and
# a cell averages up to this many adjacent indices. Together they bound the amount of data that is read.
_MAX_CELL_COUNT = 24
_MAX_SAMPLED_EXTENT = 768
_MAX_CELL_SIZE = 2
# A shorter axis has too few samples for an estimate of its rank. Empirical.
_MIN_AXIS_LENGTH = 12
# The residual along the band axis must be smaller by this factor than along either other axis. Empirical.
_MIN_RESIDUAL_RATIO = 3
# Lower bound on the residual fraction of a spatial axis, or on its margin over the band axis. Empirical.
_MIN_RESIDUAL_MARGIN = 0.04
# A larger residual fraction indicates pure noise, which leaves 0.6 to 0.67 of the energy along every axis.
_PURE_NOISE_RESIDUAL_FRACTION = 0.55
# Slices along a short axis count as images if their PCA residual exceeds this fraction of their energy, and if the
# residuals of adjacent slices exceed this correlation. Empirical.
_MIN_IMAGE_RESIDUAL_FRACTION = 0.03
_MIN_IMAGE_CORRELATION = 0.5


def detect_other_band_axis(array: StoredArray, assumed_axis: int) -> int | None:
    """Detect a band axis that contradicts the assumed one.

    Parameters
    ----------
    array : three-dimensional stored array of any real dtype, in any units.
    assumed_axis : position of the assumed band axis in `array.shape`.

    Returns
    -------
    The position of the band axis. None if it equals `assumed_axis`, or if the test is inconclusive.
    """
    short_axes = [axis for axis, size in enumerate(array.shape) if size < _MIN_AXIS_LENGTH]
    if len(short_axes) > 1 or assumed_axis in short_axes or short_axes == [1] or min(array.shape) < 2:
        return None
    subsample = _sample_cell_ranks(array)
    if short_axes:
        short_axis = short_axes[0]
        return short_axis if _are_slices_images(subsample.transpose(short_axis, assumed_axis, 1)) else None
    low_rank_axis = _find_low_rank_axis(subsample)
    return None if low_rank_axis == assumed_axis else low_rank_axis


def plan_sample_cells(shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return for each axis the (cells, cell size) indices that `detect_other_band_axis` reads.

    An array that is reduced to these indices gives the same result as the full array.
    """
    max_cell_count = min([_MAX_CELL_COUNT, *(size for size in shape if size >= _MIN_AXIS_LENGTH)])
    return [_compute_cell_indices(size, max_cell_count) for size in shape]


def _sample_cell_ranks(array: StoredArray) -> np.ndarray:
    """Return the mean rank of the values in each cell of a regular grid, as a three-dimensional float64 array.

    The rank transform limits the influence of fill values and outliers.
    """
    cell_indices = plan_sample_cells(array.shape)
    plane_indices, *in_plane_indices = (indices.ravel() for indices in cell_indices)
    bounding_slices = [slice(indices[0], indices[-1] + 1) for indices in in_plane_indices]
    selection = np.ix_(*(indices - indices[0] for indices in in_plane_indices))
    samples = np.array([array[(slice(plane, plane + 1), *bounding_slices)][0][selection] for plane in plane_indices])
    ranks = np.searchsorted(np.sort(samples, axis=None), samples)
    shape_by_cell = [size for indices in cell_indices for size in indices.shape]
    return ranks.reshape(shape_by_cell).mean(axis=(1, 3, 5))


def _compute_cell_indices(axis_length: int, max_cell_count: int) -> np.ndarray:
    """Return the (cells, cell size) indices of evenly spaced cells around the center of an axis."""
    cell_count = min(axis_length, max_cell_count)
    stride = min(axis_length, _MAX_SAMPLED_EXTENT) // cell_count
    first_index = (axis_length - cell_count * stride) // 2
    cell_starts = first_index + stride * np.arange(cell_count)
    return cell_starts[:, None] + np.arange(min(stride, _MAX_CELL_SIZE))


def _find_low_rank_axis(subsample: np.ndarray) -> int | None:
    """Return the axis whose PCA residual is clearly the smallest, or None. Centers `subsample` in place."""
    # Stripes and the mean spectrum are constant along an axis, and are not evidence of the axis order.
    for axis in range(3):
        subsample -= subsample.mean(axis, keepdims=True)
    total_energy = np.sum(subsample**2)
    if not total_energy:
        return None
    residual_energies = [np.sum(_compute_pca_residual(np.moveaxis(subsample, axis, 0)) ** 2) for axis in range(3)]
    residual_fractions = np.array(residual_energies) / total_energy
    best_axis = int(residual_fractions.argmin())
    smallest, middle, largest = np.sort(residual_fractions)
    passes_ratio_test = middle > max(_MIN_RESIDUAL_RATIO * smallest, _MIN_RESIDUAL_MARGIN)
    # Strong noise adds equally to all three residuals and defeats the ratio test. The band axis then still differs
    # from the two spatial axes by much more than they differ from each other.
    required_margin = max(_MIN_RESIDUAL_RATIO * (largest - middle), _MIN_RESIDUAL_MARGIN)
    passes_difference_test = (
        best_axis != 1 and middle < _PURE_NOISE_RESIDUAL_FRACTION and middle - smallest > required_margin
    )
    return best_axis if passes_ratio_test or passes_difference_test else None


def _compute_pca_residual(subsample: np.ndarray) -> np.ndarray:
    """Project the first axis onto its principal components, and return all but the leading quarter of them."""
    unfolding = subsample.reshape(len(subsample), -1)
    _, eigenvectors = np.linalg.eigh(unfolding @ unfolding.T)  # in ascending order of eigenvalue
    leading_count = len(unfolding) // 4
    minor_eigenvectors = eigenvectors[:, :-leading_count]
    return (minor_eigenvectors.T @ unfolding).reshape(-1, *subsample.shape[1:])


def _are_slices_images(subsample: np.ndarray) -> bool:
    """Test whether the slices along the first axis are bands of one image.

    `subsample` is (short axis, assumed band axis, remaining axis). Images have high-rank detail along the assumed
    band axis, and that detail is correlated between adjacent slices.
    """
    centered = subsample - subsample.mean(2, keepdims=True)
    residual = np.moveaxis(_compute_pca_residual(np.moveaxis(centered, 1, 0)), 1, 0)
    slice_count = len(residual)
    residual_energy = np.sum(residual**2)
    lag_one_product = np.sum(residual[1:] * residual[:-1]) * slice_count / (slice_count - 1)
    has_detail = residual_energy > _MIN_IMAGE_RESIDUAL_FRACTION * np.sum(centered**2)
    return bool(has_detail and lag_one_product > _MIN_IMAGE_CORRELATION * residual_energy)
