"""The rasters that one run reads: the scene, calibrated if requested, and the guide and the exclusion mask."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from hsiclean.core.parallel import create_thread_pool
from hsiclean.core.urls import Source
from hsiclean.core.windows import Window
from hsiclean.io import Reader
from hsiclean.io.ancillary.detection import AncillaryBands, detect_ancillary_bands
from hsiclean.io.subset import SubsetReader, select_subset
from hsiclean.pipeline.scene import SectionInput, SectionResult
from hsiclean.pipeline.section_plan import plan_sections

if TYPE_CHECKING:
    from hsiclean.api.calibrated_reader import CalibratedReader
    from hsiclean.pipeline.calibration.correction import CalibrationMasks


class InputRasters:
    """Reads sections of a scene's subset together with its guide and exclusion mask.

    The parameters `window` and `bands` are those of `denoise_file`. With `calibrated_reader`, that reader has
    applied them. The files stay open until `exit_stack` closes.

    Attributes
    ----------
    reader
        The reader of the subset.
    full_metadata
        The metadata of the full scene, in the units of `reader`.
    band_indices
        (bands,) integer array of the subset's bands in the file, or None for all.
    sensor_noise
        The noise that the calibration's references show, or None.
    guide_band_count
        The number of guide bands, or 0 without a guide.
    files
        All files that are read, which no output may replace.
    notes
        The assumptions that were made about them.
    """

    def __init__(
        self,
        full_reader: Reader,
        window: Window | None,
        bands: str | Iterable[int] | None,
        guide_path: Source | None,
        exclude_path: Source | None,
        thread_count: int,
        exit_stack: ExitStack,
        calibrated_reader: CalibratedReader | None = None,
    ) -> None:
        self._calibrated_reader = calibrated_reader
        self._thread_count = thread_count
        self.sensor_noise = calibrated_reader.calibration.sensor_noise if calibrated_reader else None
        self.reader: Reader
        if calibrated_reader is None:
            self._subset_window = Window(*window) if window else Window(0, 0, *full_reader.metadata.shape[1:])
            self.reader = raw_reader = select_subset(full_reader, self._subset_window, bands)
            self.full_metadata = full_reader.metadata
        else:
            self._subset_window = calibrated_reader.window
            self.reader, raw_reader = calibrated_reader, calibrated_reader.raw_reader
            self.full_metadata = calibrated_reader.full_metadata
        self.band_indices = raw_reader.band_indices if isinstance(raw_reader, SubsetReader) else None
        self.files = list(self.reader.files)
        self.notes = list(self.reader.metadata.assumptions)

        self._guide = None
        self.guide_band_count = 0
        if guide_path is not None:
            from hsiclean.io.guide import open_guide

            self._guide = exit_stack.enter_context(
                open_guide(guide_path, full_reader.metadata, self._subset_window, thread_count)
            )
            self.guide_band_count = self._guide.band_count
            self.files += self._guide.files

        self._exclusion = None
        if exclude_path is not None:
            from hsiclean.io.exclusion import open_exclusion

            self._exclusion = exit_stack.enter_context(
                open_exclusion(exclude_path, full_reader, self._subset_window, thread_count)
            )
            self.files += self._exclusion.files
            self.notes += self._exclusion.notes
        self._preloaded_cubes: dict[Window, np.ndarray] = {}
        # Of the sections that were read and not yet finished.
        self._calibration_masks: dict[Window, CalibrationMasks] = {}

    def detect_ancillary_bands(self, nodata: float | None) -> AncillaryBands:
        """Find the bands of the subset that are not spectral measurements. `nodata` is in stored units."""
        metadata = self.reader.metadata
        full_window = Window(0, 0, *metadata.shape[1:])
        if len(plan_sections(metadata.shape, metadata.dtype, self.guide_band_count)) == 1:
            # Reading a small window can decompress most of a file, so a scene of one section is read only once.
            self._preloaded_cubes[full_window] = self._read_section_cube(full_window)
        return detect_ancillary_bands(metadata, self._read_sample, nodata)

    def read_included_sample(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Read `window` for a scene-wide estimate, as a `WindowReader` whose mask is False for excluded pixels too."""
        cube, file_mask = self._read_sample(window)
        return cube, self._apply_exclusion(window, file_mask)

    def _read_sample(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        full_cube = self._preloaded_cubes.get(Window(0, 0, *self.reader.metadata.shape[1:]))
        cube = self.reader.read(window) if full_cube is None else full_cube[:, *window.slices]
        return cube, self.reader.read_mask(window)

    def _apply_exclusion(self, window: Window, file_mask: np.ndarray | None) -> np.ndarray | None:
        if self._exclusion is None:
            return file_mask
        excluded_mask = self._exclusion.read(window.translate(self._subset_window.row, self._subset_window.col))
        if not excluded_mask.any():
            return file_mask
        return ~excluded_mask[None] if file_mask is None else file_mask & ~excluded_mask

    def read_section(self, window: Window, dtype: np.dtype) -> tuple[SectionInput, np.ndarray | None]:
        """Read `window`, which is relative to the subset, and cast its cube to `dtype`.

        Returns
        -------
        section_input : the pipeline's input, whose mask also marks the excluded pixels as invalid.
        file_mask : (1 or bands, rows, cols) bool array, True where the file's mask is valid; None if it has no mask.
        """
        cube = self._preloaded_cubes.get(window)
        self._preloaded_cubes.clear()
        cube = (self._read_section_cube(window) if cube is None else cube).astype(dtype, copy=False)
        file_mask = self.reader.read_mask(window)
        scene_window = window.translate(self._subset_window.row, self._subset_window.col)
        guide = None if self._guide is None else self._guide.read(scene_window)
        valid_mask = self._apply_exclusion(window, file_mask)
        if calibration_masks := self._calibration_masks.get(window):
            valid_mask = calibration_masks.restrict_valid_mask(valid_mask)
        return SectionInput(cube, valid_mask, guide), file_mask

    def finish_section(self, section: SectionResult) -> SectionResult:
        """Complete the result for a section that `read_section` returned, with the effects of its calibration."""
        if self._calibrated_reader is None:
            return section
        masks = self._calibration_masks.pop(section.tile.read_window)
        return self._calibrated_reader.calibration.finish_section(section, masks)

    def _read_section_cube(self, window: Window) -> np.ndarray:
        if self._calibrated_reader is None:
            return self.reader.read(window)
        with create_thread_pool(self._thread_count) as pool:
            cube, self._calibration_masks[window] = self._calibrated_reader.read_with_masks(window, pool)
        return cube
