"""The band values behind the report's images: the full scene on the display grid, and a detail at full resolution."""

import math
from typing import NamedTuple

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.pipeline.scene import SectionResult
from hsiclean.reporting.info.band_accumulator import BandTableAccumulator
from hsiclean.reporting.report.band_selection import BandSelection, select_display_bands
from hsiclean.reporting.report.display_grid import IMAGE_WIDTH, CellSamples, DisplayGrid
from hsiclean.reporting.report.sample_pairs import extract_sample_pair

# CSS pixels per scene pixel in the detail, and the side of the window that then fills one image.
DETAIL_ZOOM = 3
DETAIL_WINDOW_SIZE = IMAGE_WIDTH // DETAIL_ZOOM


class BufferedCells(NamedTuple):
    """The input and output spectra of some cells of the display grid."""

    cell_rows: np.ndarray  # (cells,) int
    cell_cols: np.ndarray  # (cells,) int
    pair: np.ndarray  # (2, bands, cells) float, in stored values


class ScenePreview:
    """The displayed bands of the full scene, on the display grid.

    All bands are buffered up to `max_buffered_samples`, and only the selected ones after that. The selection is
    deferred because the first section may contain only a small corner of the valid data.
    """

    def __init__(self, grid: DisplayGrid, band_accumulator: BandTableAccumulator, max_buffered_samples: int) -> None:
        self._grid = grid
        self._band_accumulator = band_accumulator
        self._max_buffered_samples = max_buffered_samples
        self._buffer: list[BufferedCells] = []
        self._selections: list[BandSelection] | None = None
        self._image_pairs: dict[int, np.ndarray] = {}  # by band index, each (2, grid rows, grid cols)

    def add_section(self, section: SectionResult, cells: CellSamples) -> None:
        """Add the pixels of `section` that represent `cells`."""
        cell_rows, cell_cols, pixel_rows, pixel_cols = cells
        cell_count = cell_rows.size + sum(buffered.cell_rows.size for buffered in self._buffer)
        if self._selections is None and len(section.cube) * cell_count <= self._max_buffered_samples:
            pair = extract_sample_pair(section, np.s_[:, pixel_rows, pixel_cols])
            self._buffer.append(BufferedCells(cell_rows, cell_cols, pair))
            return
        self.finalize_selections()
        for band_index, image_pair in self._image_pairs.items():
            image_pair[:, cell_rows, cell_cols] = extract_sample_pair(section, (band_index, pixel_rows, pixel_cols))

    def finalize_selections(self) -> list[BandSelection]:
        """Return the bands to display, which the first call selects from the statistics so far."""
        if self._selections is None:
            band_table = self._band_accumulator.create_table()
            self._selections = select_display_bands(self._band_accumulator.metadata, band_table)
            for band_index in {index for selection in self._selections for index in selection.band_indices}:
                image_pair = np.full((2, *self._grid.shape), np.nan)
                for cell_rows, cell_cols, pair in self._buffer:
                    image_pair[:, cell_rows, cell_cols] = pair[:, band_index]
                self._image_pairs[band_index] = image_pair
            self._buffer = []
        return self._selections

    def get_image_pair(self, selection: BandSelection) -> np.ndarray:
        """Return a (2, selected bands, grid rows, grid cols) float64 array of stored values, with NaN for no-data."""
        return np.stack([self._image_pairs[band_index] for band_index in selection.band_indices], 1)


class DetailPreview:
    """All bands of one small window: the one with the most valid pixels, and among those the nearest to the centre.

    Attributes
    ----------
    window : its position in the scene, or None until a section with data is added.
    cube_pair : (2, bands, window rows, window cols) float array of stored values, with NaN for no-data.
    """

    def __init__(self, scene_shape: tuple[int, int]) -> None:
        self._scene_center = (scene_shape[0] / 2, scene_shape[1] / 2)
        self._best_score = (0, 0.0)
        self.window: Window | None = None
        self.cube_pair: np.ndarray = np.zeros(0)

    def add_section(self, section: SectionResult) -> None:
        """Take the best window of `section`, if it is better than the present one."""
        core_window = section.tile.core_window
        pixel_mask = section.samples.pixel_mask[section.tile.core_slices]
        height = min(DETAIL_WINDOW_SIZE, core_window.height)
        width = min(DETAIL_WINDOW_SIZE, core_window.width)

        def score_window(window: Window) -> tuple[int, float]:
            center = (core_window.row + window.row + height / 2, core_window.col + window.col + width / 2)
            return int(np.count_nonzero(pixel_mask[window.slices])), -math.dist(center, self._scene_center)

        candidates = (
            Window(row, col, height, width)
            for row in _list_candidate_offsets(core_window.height - height)
            for col in _list_candidate_offsets(core_window.width - width)
        )
        best_window = max(candidates, key=score_window)
        score = score_window(best_window)
        if score > self._best_score:
            self._best_score = score
            self.window = best_window.translate(core_window.row, core_window.col)
            self.cube_pair = extract_sample_pair(section, np.s_[:, *best_window.slices])

    def get_image_pair(self, selection: BandSelection) -> np.ndarray:
        """Return a (2, selected bands, rows, cols) float64 array of stored values, with NaN for no-data."""
        return self.cube_pair[:, list(selection.band_indices)].astype(float)


def _list_candidate_offsets(max_offset: int) -> list[int]:
    return [*range(0, max_offset, DETAIL_WINDOW_SIZE // 4), max_offset]
