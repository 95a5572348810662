"""The grid on which the full scene is displayed: one cell per pixel, or fewer if the scene is larger than an image."""

from typing import NamedTuple

import numpy as np

from hsiclean.core.windows import Window

# In CSS pixels. Four images of this width fit across the page (see `max-width` in templates/style.css).
IMAGE_WIDTH = 320
MAX_IMAGE_HEIGHT = 1280


class CellSamples(NamedTuple):
    """Cells of a display grid, and the pixel that represents each. All are (cells,) int arrays."""

    cell_rows: np.ndarray
    cell_cols: np.ndarray
    pixel_rows: np.ndarray  # relative to the sampled window
    pixel_cols: np.ndarray


class DisplayGrid:
    """The display grid of a scene of `rows` x `cols` pixels.

    Attributes
    ----------
    scene_shape, shape : (rows, cols) of the scene and of the grid.
    zoom : CSS pixels per cell, along each axis.
    is_downsampled : whether a cell covers more than one pixel.
    """

    def __init__(self, rows: int, cols: int) -> None:
        self.scene_shape = (rows, cols)
        scale = min(_choose_image_width(rows, cols) / cols, MAX_IMAGE_HEIGHT / rows)
        # The zoom is an integer: a fractional one would draw some lines wider than others, which looks like stripes.
        self.zoom = max(int(scale), 1)
        self.is_downsampled = scale < 1
        cells_per_pixel = min(scale, 1)
        self.shape = (max(round(rows * cells_per_pixel), 1), max(round(cols * cells_per_pixel), 1))

    def create_empty_map(self) -> np.ndarray:
        """Return a (grid rows, grid cols) float32 array of NaN."""
        return np.full(self.shape, np.nan, np.float32)

    def sample_cells(self, window: Window, pixel_mask: np.ndarray) -> CellSamples:
        """Find the cells whose central pixel lies in `window` and has data.

        Parameters
        ----------
        window : a region of the scene.
        pixel_mask : (window rows, window cols) bool array, True where the pixel has data.
        """
        cell_rows, pixel_rows = self._sample_axis(0, window)
        cell_cols, pixel_cols = self._sample_axis(1, window)
        valid_rows, valid_cols = np.nonzero(pixel_mask[np.ix_(pixel_rows, pixel_cols)])
        return CellSamples(cell_rows[valid_rows], cell_cols[valid_cols], pixel_rows[valid_rows], pixel_cols[valid_cols])

    def _sample_axis(self, axis: int, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells along `axis` whose central pixel lies in `window`, and those pixels relative to it."""
        cell_count = self.shape[axis]
        pixel_slice = window.slices[axis]
        central_pixels = (2 * np.arange(cell_count) + 1) * self.scene_shape[axis] // (2 * cell_count)
        cell_indices = np.flatnonzero((pixel_slice.start <= central_pixels) & (central_pixels < pixel_slice.stop))
        return cell_indices, central_pixels[cell_indices] - pixel_slice.start

    def pool_maximum(self, cell_map: np.ndarray, window: Window, values: np.ndarray) -> None:
        """Max-pool `values` into `cell_map`, ignoring NaN, so that a single pixel stays visible after downsampling.

        Parameters
        ----------
        cell_map : (grid rows, grid cols) float32 array, updated in place.
        window : the region of the scene that `values` covers.
        values : (window rows, window cols) float or bool array.
        """
        covered_cells = []
        for axis, pixel_slice in enumerate(window.slices):
            pixel_cells = np.arange(pixel_slice.start, pixel_slice.stop) * self.shape[axis] // self.scene_shape[axis]
            cell_indices, first_pixels = np.unique(pixel_cells, return_index=True)
            values = np.fmax.reduceat(values, first_pixels, axis)
            covered_cells.append(cell_indices)
        cell_index = np.ix_(*covered_cells)
        cell_map[cell_index] = np.fmax(cell_map[cell_index], values)


def _choose_image_width(rows: int, cols: int) -> int:
    """Return the width in CSS pixels. Wide scenes get two images per row of the page, or one."""
    if cols > 4 * rows:
        return 4 * IMAGE_WIDTH
    if cols > 1.6 * rows:
        return 2 * IMAGE_WIDTH
    return IMAGE_WIDTH
