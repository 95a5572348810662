"""Georeferencing of a swath, by per-pixel coordinates or by a geometry lookup table (GLT)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hsiclean.core.tiles import plan_tiles
from hsiclean.core.windows import Window
from hsiclean.io.metadata.fields import ControlPoint

if TYPE_CHECKING:
    from affine import Affine

# Returns the x and y of the pixel centers of a window: a (2, rows, cols) float array in the CRS of the control
# points, with NaN where the position is unknown.
Geolocation = Callable[[Window], np.ndarray]

_CONTROL_POINTS_PER_AXIS = 16  # Empirical.
_LOOKUP_WINDOW_SHAPE = (1024, 1024)  # memory budget: 16 MiB of int64 indices per read


class GeometryLookupTable(NamedTuple):
    """A map grid in which each cell refers to one pixel of the swath."""

    shape: tuple[int, int]  # (rows, cols) of the map
    crs: str | None  # WKT
    transform: Affine
    # Returns the 0-based swath row and column of each cell in a window of the map: a (2, rows, cols) integer array,
    # negative for a cell outside the swath.
    read: Callable[[Window], np.ndarray]

    def split_into_windows(self) -> list[Window]:
        """Return windows that partition the map, each small enough to read at once."""
        return [tile.core_window for tile in plan_tiles(*self.shape, _LOOKUP_WINDOW_SHAPE, 0)]


def sample_control_points(
    geolocation: Geolocation, row_count: int, col_count: int, is_geographic: bool
) -> list[ControlPoint]:
    """Return control points on a regular grid over a swath, omitting the pixels whose position is unknown.

    If `is_geographic` is true and the swath crosses the antimeridian, the longitudes are in [0, 360), because a
    polynomial fit needs them to be continuous.
    """
    row_indices = _sample_axis_indices(row_count)
    col_indices = _sample_axis_indices(col_count)
    sampled_rows = [geolocation(Window(row, 0, 1, col_count))[:, :, col_indices] for row in row_indices.tolist()]
    x, y = np.concatenate(sampled_rows, axis=1)
    valid_mask = np.isfinite(x) & np.isfinite(y)
    if is_geographic and valid_mask.any() and np.ptp(x[valid_mask]) > 180:
        x = x % 360
    return [
        ControlPoint(row_indices[row] + 0.5, col_indices[col] + 0.5, x[row, col], y[row, col])
        for row, col in np.argwhere(valid_mask)
    ]


def _sample_axis_indices(length: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, _CONTROL_POINTS_PER_AXIS).round().astype(int))


def compute_pixel_centers(window: Window) -> np.ndarray:
    """Compute the image coordinates of the pixel centers of `window`.

    Returns
    -------
    (2, rows, cols) float64 array of columns and rows, in pixels from the outer top-left corner of the scene.
    """
    return np.mgrid[window.slices][::-1] + 0.5


def apply_affine(transform: Affine, points: np.ndarray) -> np.ndarray:
    """Apply an affine transform to an array of points.

    Parameters
    ----------
    transform : a pixel-to-map transform, or its inverse.
    points : (2, ...) array of x and y (column and row, for pixels), in the input units of `transform`.

    Returns
    -------
    (2, ...) float array, in the output units of `transform`.
    """
    x, y = points
    a, b, c, d, e, f = transform[:6]
    return np.array([a * x + b * y + c, d * x + e * y + f])
