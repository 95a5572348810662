"""Calibration of a file: its references and their exposures, and a reader for the calibrated scene."""

import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsiclean.api.calibration import (
    REFERENCE_NAMES,
    CalibrationOptions,
    convert_to_counts,
    derive_calibrated_metadata,
    mark_dead_bands,
)
from hsiclean.api.panel import load_panel_reflectance, parse_panel
from hsiclean.api.signatures import find_spectra_files, validate_spectra_files
from hsiclean.core.formatting import format_value_range
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.urls import Source, parse_source
from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io import Metadata, Reader, open_raster
from hsiclean.io.calibration_frames import ArraySelection, find_reference, get_frame_axes, is_calibrated, open_reference
from hsiclean.io.calibration_headers import (
    PROVENANCE_KEY,
    CameraSettings,
    find_dark_start_line,
    is_declared_calibrated,
    read_camera_settings,
    read_hyspex_frames,
)
from hsiclean.io.calibration_names import ReferenceKind
from hsiclean.io.calibration_variables import find_named_variable, list_reference_variables
from hsiclean.io.common.paths import is_archive_name
from hsiclean.io.sources.mirror import get_source
from hsiclean.io.subset import SubsetReader, select_subset
from hsiclean.pipeline.calibration.correction import Calibration, CalibrationMasks
from hsiclean.pipeline.calibration.fit import References, fit_calibration
from hsiclean.pipeline.calibration.references import CubeSource, create_array_source
from hsiclean.settings import Settings

# Resonon's headers have the exposure under this key, and the gain in decibels of amplitude.
_RESONON_EXPOSURE_KEY = "shutter"
_DECIBELS_PER_DECADE = 20


class _Reference(NamedTuple):
    """An open reference."""

    source: CubeSource
    settings: CameraSettings
    name: str  # for the provenance, without directories
    label: str  # for messages
    is_embedded: bool = False  # whether it is part of another cube's file


class FileReferences:
    """Finds, opens and checks the references of one scene. The files stay open until `exit_stack` closes.

    Attributes
    ----------
    is_applied
        Whether there is anything to apply. There is not if `--calibrate` gets a scene that is calibrated already.
    is_reflectance, is_flat_fielded
        Whether there is a white reference, and whether there is that or another measurement of the detectors' gains.
    scene_window
        The scene without the dark lines at its end.
    files, notes
        All files that are read, and the messages about them.
    record
        The names of the references and the panel's reflectance.
    """

    def __init__(
        self, scene: Reader, options: CalibrationOptions, selection: ArraySelection, exit_stack: ExitStack
    ) -> None:
        self._scene = scene
        self._options = options
        self._selection = selection
        self._exit_stack = exit_stack
        self.files: list[Path] = []
        self.notes: list[str] = []
        self.record: dict[str, Any] = {}
        self._settings = read_camera_settings(scene)
        self.is_applied = not self._is_already_calibrated()
        if not self.is_applied:
            self.notes.append("the input is calibrated already, so --calibrate has no effect.")
            return

        self.scene_window = _get_image_window(scene.metadata)
        self._dark = self._select_dark()
        self._white, self._white_dark = self._select_white()
        self.is_reflectance = self._white is not None
        self._check_completeness()
        self._exposure_ratio = self._compute_exposure_ratio()
        hyspex_frames = None if self._white or options.dark is not None else read_hyspex_frames(scene)
        self._response = None if hyspex_frames is None else hyspex_frames.response
        self.is_flat_fielded = self.is_reflectance or self._response is not None
        self._describe_references()

    def fit(self, subset: Reader, window: Window, settings: Settings, nodata: float | None) -> Calibration:
        """Fit the calibration of `subset`, which lies at `window` of the scene. `nodata` is the scene's."""
        metadata = self._scene.metadata
        band_indices = subset.band_indices if isinstance(subset, SubsetReader) else np.arange(metadata.shape[0])
        white_level = self._exposure_ratio.copy()
        if self._options.white_reflectance is not None:
            panel = parse_panel(self._options.white_reflectance)
            white_level[band_indices] *= load_panel_reflectance(panel, metadata, band_indices)
            self.files += find_spectra_files(panel) if isinstance(panel, Path) else ()
        dark, white, white_dark = (item and item.source for item in (self._dark, self._white, self._white_dark))
        if self._response is not None:
            white, white_dark = map(create_array_source, (self._response, np.zeros_like(self._response)))
        references = References(dark, white, white_dark, white_level, self._settings.saturation_level)
        scene = _create_source(self._scene, metadata, self.scene_window, nodata)
        try:
            return fit_calibration(
                scene,
                references,
                settings,
                window=window,
                band_indices=band_indices,
                ancillary_bands=metadata.get_ancillary_bands(),
            )
        except InputError as error:
            labels = " and ".join(item.label for item in (self._dark, self._white) if item)
            raise InputError(f"cannot calibrate {self._scene.path} with {labels}: {error}") from error

    def _is_already_calibrated(self) -> bool:
        """Return whether `--calibrate` has nothing to do. Raise `InputError` if references would be applied twice."""
        if self._options.calibrate:
            return is_calibrated(self._scene) and not self._is_mislabeled()
        if PROVENANCE_KEY in self._scene.metadata.provenance:
            raise InputError(
                f"{self._scene.path} is calibrated already, as its provenance shows. Omit --dark and --white, or "
                "specify the raw capture."
            )
        return False

    def _is_mislabeled(self) -> bool:
        """Return whether a cube that seems calibrated is raw counts. Raise `InputError` if that is ambiguous."""
        metadata = self._scene.metadata
        if metadata.dtype.kind == "f" or is_declared_calibrated(metadata):
            return False
        if self._options.dark is not None or self._options.white is not None:
            return True
        if self._find("dark", self._settings) or self._find("white", self._settings):
            raise InputError(
                f"{self._scene.path} has integers and nearby references, but its name or description says reflectance "
                "or radiance. If it is raw counts, specify --dark and --white. Otherwise omit --calibrate."
            )
        return False

    def _find(self, kind: ReferenceKind, settings: CameraSettings) -> Path | None:
        """Return the file of a reference for `--calibrate`, which can be the scene's own; otherwise None."""
        if not self._options.calibrate:
            return None
        if find_named_variable(list_reference_variables(self._scene.path), kind):
            return self._scene.path
        return find_reference(self._scene, kind, settings, self._selection)

    def _select_dark(self) -> _Reference | None:
        if self._options.dark is not None:
            return self._open(parse_source(self._options.dark), "dark")[0]
        if embedded_dark := self._open_embedded_dark(self._scene, self._settings, "the capture"):
            return embedded_dark
        path = self._find("dark", self._settings)
        return None if path is None else self._open(path, "dark", is_search_result=True)[0]

    def _select_white(self) -> tuple[_Reference | None, _Reference | None]:
        """Return the white reference, and its own dark if it has one."""
        options = self._options
        source = self._find("white", self._settings) if options.white is None else parse_source(options.white)
        if source is None:
            return None, None
        white, reader = self._open(source, "white", is_search_result=options.white is None)
        if options.white_dark is not None:
            return white, self._open(parse_source(options.white_dark), "white_dark")[0]
        if embedded_dark := self._open_embedded_dark(reader, white.settings, "the white reference"):
            return white, embedded_dark
        path = self._find("white_dark", white.settings) if options.white is None else None
        if options.calibrate and path is None and not white.settings.matches(self._settings):
            path = find_reference(reader, "dark", white.settings, self._selection)
        white_dark = None if path is None else self._open(path, "white_dark", is_search_result=True)[0]
        return white, white_dark if white_dark and white_dark.settings.matches(white.settings) else None

    def _open(self, source: Source, kind: ReferenceKind, is_search_result: bool = False) -> tuple[_Reference, Reader]:
        reader = open_reference(source, kind, self._scene, self._selection, self._exit_stack)
        self.files += reader.files
        # A camera that subtracts its black level records zeros in the dark, which a header's template may call no-data.
        if kind != "white" and reader.metadata.nodata == 0:
            reader.metadata = replace(reader.metadata, nodata=None)
        metadata = reader.metadata
        cube_source = _create_source(reader, self._scene.metadata, _get_image_window(metadata), None)
        frame_axes = get_frame_axes(metadata.shape, self._scene.metadata.shape)
        settings = read_camera_settings(reader)
        if frame_axes != (0, 1, 2):
            image = convert_to_counts(*_read_stored(reader, Window(0, 0, *metadata.shape[1:]), None))
            cube_source = create_array_source(image.transpose(frame_axes))
            settings = settings._replace(exposure=None)  # its one band is not the scene's first
        label = os.path.relpath(reader.path, self._scene.path.parent.resolve()) if is_search_result else str(source)
        variable_text = f" ({metadata.variable})" if metadata.variable else ""
        return _Reference(cube_source, settings, source.name + variable_text, label + variable_text), reader

    def _open_embedded_dark(self, reader: Reader, settings: CameraSettings, owner: str) -> _Reference | None:
        """Return the dark lines that end a Specim capture, or the background in a HySpex header, or None."""
        _, row_count, col_count = reader.metadata.shape
        if start_line := find_dark_start_line(reader.metadata):
            window = Window(start_line, 0, row_count - start_line, col_count)
            source = _create_source(reader, self._scene.metadata, window, None)
            return _Reference(source, settings, "dark lines", f"the dark lines of {owner}", is_embedded=True)
        if frames := read_hyspex_frames(reader):
            source = create_array_source(frames.background)
            return _Reference(source, settings, "HySpex header", f"the HySpex header of {owner}", is_embedded=True)
        return None

    def _check_completeness(self) -> None:
        """Raise `InputError` if `--calibrate` lacks a reference without which the output would have other units."""
        options = self._options
        if not options.calibrate or (self._dark and self._white):
            return
        # No option other than `--calibrate` subtracts only a dark that is part of the capture.
        if self._dark and self._dark.is_embedded and options.white_reflectance is None and options.white_dark is None:
            return
        if self._dark:
            remedy = "white reference. Specify one with --white, or use --dark without --calibrate to subtract only"
        elif self._white:
            remedy = "dark reference. Specify one with --dark, or use --white without --calibrate to divide only"
        else:
            remedy = "dark or white reference. Specify them with --dark and --white"
        raise InputError(f"cannot calibrate {self._scene.path}: --calibrate found no {remedy}.")

    def _compute_exposure_ratio(self) -> np.ndarray:
        """Return the (bands,) sensitivity of the white relative to the scene's. Raise `InputError` if it is unknown."""
        ratio = np.ones(self._scene.metadata.shape[0])
        dark, white, white_dark = self._dark, self._white, self._white_dark
        # A dark is a constant bias plus a dark current, which one exposure cannot separate.
        if dark and not dark.settings.matches(self._settings):
            raise InputError(
                f"the dark reference {dark.label} has another exposure ({dark.settings.format_settings()}) than "
                f"{self._scene.path} ({self._settings.format_settings()}). Record a dark with the scene's settings."
            )
        if white is None or white.settings.matches(self._settings):
            return ratio
        mismatch = (
            f"the white reference {white.label} has another exposure ({white.settings.format_settings()}) than "
            f"{self._scene.path} ({self._settings.format_settings()})"
        )
        if white.settings.gain is not None and self._settings.gain is not None:
            if white.settings.exposure_key == _RESONON_EXPOSURE_KEY:
                ratio *= 10 ** np.clip((white.settings.gain - self._settings.gain) / _DECIBELS_PER_DECADE, -9, 9)
            elif white.settings.has_other_gain(self._settings):
                raise InputError(f"{mismatch}, and the gain's unit is unknown. Record a white with the scene's gain.")
        if dark and white_dark is None:
            raise InputError(
                f"{mismatch}. Specify a dark with the white's settings as --white-dark. If the dark level does not "
                "depend on them, that may be the scene's dark."
            )
        exposure_ratio = white.settings.compute_exposure_ratio(self._settings)
        ratio *= 1 if exposure_ratio is None else exposure_ratio
        self.notes.append(
            f"corrected for the white's exposure, which is {format_value_range(ratio)} times the scene's."
        )
        return ratio

    def _describe_references(self) -> None:
        references = dict(zip(REFERENCE_NAMES, (self._dark, self._white, self._white_dark), strict=True))
        self.record = {name: item.name for name, item in references.items() if item}
        if (panel := self._options.describe_panel()) is not None:
            self.record["white_reflectance"] = panel
        if any(item and getattr(self._options, name) is None for name, item in references.items()):
            labels = [f"{name.replace('_', '-')}: {item.label}" for name, item in references.items() if item]
            self.notes.insert(0, f"calibrated with {'; '.join(labels)}.")
        if self._dark is None:
            self.notes.append("there is no dark reference, so the dark level is taken to be 0.")
        if self._options.calibrate and not self.is_reflectance:
            steps = "dark-subtracted and flat-fielded" if self.is_flat_fielded else "dark-subtracted"
            self.notes.append(f"there is no white reference, so the output is {steps} counts, not reflectance.")
        if dark_line_count := self._scene.metadata.shape[1] - self.scene_window.height:
            self.notes.append(f"the output omits the capture's last {dark_line_count} lines, which are dark.")


class CalibratedReader(Reader):
    """A reader that presents a subset of a raw capture as a calibrated float32 cube, with NaN for invalid samples.

    `window` and `bands` select the subset of `scene`. `nodata` applies if the scene declares no such value.
    """

    def __init__(
        self,
        scene: Reader,
        references: FileReferences,
        window: Window | None,
        bands: str | Iterable[int] | None,
        settings: Settings,
        nodata: float | None,
    ) -> None:
        super().__init__(scene.path, ExitStack())
        self.window = window = Window(*window) if window else references.scene_window
        scene.metadata.crop_to_window(references.scene_window).check_window(window)
        scene.masking = scene.masking.add_default_nodata(nodata)
        self.raw_reader = subset = select_subset(scene, window, bands)
        self._nodata = nodata
        self.references = references
        self.calibration = references.fit(subset, window, settings, nodata)
        self.files = (*subset.files, *references.files)
        self.other_variables = subset.other_variables
        self.geolocation = subset.geolocation
        self.lookup_table = subset.lookup_table
        has_nodata = nodata is not None or scene.metadata.nodata is not None
        self.full_metadata = derive_calibrated_metadata(scene.metadata, references.is_reflectance, has_nodata)
        metadata = derive_calibrated_metadata(subset.metadata, references.is_reflectance, has_nodata)
        provenance = {**metadata.provenance, PROVENANCE_KEY: json.dumps(references.record).strip("{}")}
        self.metadata = replace(mark_dead_bands(metadata, self.calibration.dead_bands), provenance=provenance)

    def read_with_masks(self, window: Window, pool: ThreadPool | None = None) -> tuple[np.ndarray, CalibrationMasks]:
        """Read `window` as `read` does, and return its interpolated and saturated samples too."""
        cube = convert_to_counts(*_read_stored(self.raw_reader, window, self._nodata), pool)
        return cube, self.calibration.apply(cube, window.translate(self.window.row, self.window.col), pool)

    def _read(self, window: Window) -> np.ndarray:
        return self.read_with_masks(window)[0]

    def _read_mask(self, window: Window) -> np.ndarray | None:
        return self.raw_reader.read_mask(window)


def validate_calibration_files(options: CalibrationOptions, axes: str | None) -> list[Source]:
    """Make the checks of `options` that do not depend on a scene, and return the files that they name."""
    files: list[Source] = []
    for source in filter(None, (getattr(options, name) for name in REFERENCE_NAMES)):
        if len(list_reference_variables(source)) > 1:  # the scene's options select one
            files.append(source)
            continue
        # Any explicit order opens a bare array, whose real order follows from each scene's shape.
        with open_raster(source, axes=axes or "bands,rows,cols", allow_2d=True) as reader:
            files += [get_source(file) for file in reader.files if not is_archive_name(file.name)]
    if options.white_reflectance is not None and isinstance(panel := parse_panel(options.white_reflectance), Path):
        files += validate_spectra_files([panel])
    return files


def _get_image_window(metadata: Metadata) -> Window:
    """Return all lines of a cube except the dark ones at its end."""
    _, row_count, col_count = metadata.shape
    return Window(0, 0, find_dark_start_line(metadata) or row_count, col_count)


def _read_stored(reader: Reader, window: Window, nodata: float | None) -> tuple[np.ndarray, Any, np.ndarray | None]:
    """Return the arguments of `convert_to_counts` for `window`. `nodata` applies if the file declares none."""
    declared_nodata = reader.metadata.nodata
    return reader.read(window), nodata if declared_nodata is None else declared_nodata, reader.read_mask(window)


def _create_source(reader: Reader, scene: Metadata, area: Window, nodata: float | None) -> CubeSource:
    """Present `area` of `reader` as a cube in the stored units of `scene`."""
    return CubeSource(
        (reader.metadata.shape[0], area.height, area.width), partial(_read_counts, reader, scene, area, nodata)
    )


def _read_counts(reader: Reader, scene: Metadata, area: Window, nodata: float | None, window: Window) -> np.ndarray:
    counts = convert_to_counts(*_read_stored(reader, window.translate(area.row, area.col), nodata))
    metadata = reader.metadata
    # A reference that declares no scale is in the scene's stored units, whatever scale the scene declares.
    if (metadata.scales or metadata.offsets) and (metadata.scales, metadata.offsets) != (scene.scales, scene.offsets):
        (scales, offsets), (scene_scales, scene_offsets) = (item.get_scales_and_offsets() for item in (metadata, scene))
        counts *= (scales / scene_scales).astype(np.float32)[:, None, None]
        counts += ((offsets - scene_offsets) / scene_scales).astype(np.float32)[:, None, None]
    return counts
