"""Conversion between cube windows and slices of a stored three-dimensional array with any axis order."""

from typing import Any, Protocol

import numpy as np

from hsiclean.core.windows import Window

# For each stored axis, from the outermost to the innermost, its index in (bands, rows, cols).
# For example, (1, 2, 0) describes an array that is stored as (rows, cols, bands).
AxisOrder = tuple[int, ...]


class StoredArray(Protocol):
    """An array in a file. Indexing with a tuple of slices reads them into a new NumPy array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, slices: Any, /) -> np.ndarray: ...


def get_cube_shape(stored_shape: tuple[int, ...], axes: AxisOrder) -> tuple[int, int, int]:
    """Reorder the shape of an array with the axis order `axes` to (bands, rows, cols)."""
    band_count, row_count, col_count = (stored_shape[axes.index(axis)] for axis in range(3))
    return band_count, row_count, col_count


def window_to_slices(window: Window, axes: AxisOrder) -> tuple[slice, ...]:
    """Return the slices that select all bands of `window` from an array with the axis order `axes`."""
    cube_slices = (slice(None), *window.slices)
    return tuple(cube_slices[axis] for axis in axes)


def read_window(array: StoredArray, axes: AxisOrder, window: Window) -> np.ndarray:
    """Read all bands of a window from a stored array.

    Parameters
    ----------
    array : three-dimensional stored array.
    axes : axis order of `array`.
    window : pixels to read.

    Returns
    -------
    (bands, window.height, window.width) array with the dtype and units of `array`. It is a transposed view of the
    slice that was read, so it need not be contiguous.
    """
    return array[window_to_slices(window, axes)].transpose(np.argsort(axes))


def slices_to_ranges(slices: tuple[slice, ...], shape: tuple[int, ...]) -> list[range]:
    """Return the indices that each slice selects along its axis of an array of `shape`."""
    return [range(*axis_slice.indices(size)) for axis_slice, size in zip(slices, shape, strict=True)]


def slices_to_window(slices: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[Window, range]:
    """Convert three slices of step 1 to a window of the last two axes and a range of indices along the first."""
    planes, rows, cols = slices_to_ranges(slices, shape)
    return Window(rows.start, cols.start, len(rows), len(cols)), planes
