"""The search for a raw capture's dark and white references, and the detection of a capture that awaits calibration."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hsiclean.core.formatting import format_count, format_number
from hsiclean.core.urls import Source
from hsiclean.errors import HsicleanError, InputError
from hsiclean.io.calibration_headers import (
    PROVENANCE_KEY,
    CameraSettings,
    find_dark_start_line,
    identify_camera,
    is_declared_calibrated,
    is_labeled_calibrated,
    read_camera_settings,
)
from hsiclean.io.calibration_names import (
    SPECIM_CAPTURE_DIRECTORY,
    ReferenceKind,
    classify_reference,
    get_capture_name,
    guess_reference_kind,
    is_calibration_directory,
    is_unnamed_cube,
)
from hsiclean.io.calibration_variables import MULTIPLE_VARIABLE_SUFFIXES, select_reference_variable
from hsiclean.io.common.base import Reader
from hsiclean.io.common.paths import BINARY_SUFFIXES, TIFF_SUFFIXES
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.open import open_raster

_BARE_ARRAY_SUFFIXES = (*MULTIPLE_VARIABLE_SUFFIXES, ".npy")
_FRAME_SUFFIXES = (".hdr", *TIFF_SUFFIXES, *_BARE_ARRAY_SUFFIXES)
# The axis orders that are tried for a reference that declares none. None is its format's default.
_AXIS_ORDERS = (None, "bands,rows,cols", "rows,cols,bands", "rows,bands,cols")
# A reference has other bands if a wavelength differs from the scene's by more than this fraction of the band spacing.
_MAX_WAVELENGTH_SHIFT = 0.5
# These bound the search in a large directory tree: the subdirectories that are listed per directory, and the files that
# are opened.
_MAX_SUBDIRECTORY_COUNT = 64
_MAX_CANDIDATE_COUNT = 32
# Bounds the length of an error message.
_MAX_LISTED_CANDIDATES = 4


class _Candidate(NamedTuple):
    """A cube whose name identifies it as a reference."""

    path: Path
    kind: ReferenceKind
    is_paired: bool  # whether it is named after the capture


class ArraySelection(NamedTuple):
    """The values of `--variable` and `--axes`, which apply to the references too."""

    variable: str | None = None
    axes: str | None = None


def open_reference(
    source: Source, kind: ReferenceKind, scene: Reader, selection: ArraySelection, exit_stack: ExitStack
) -> Reader:
    """Open a reference until `exit_stack` closes. Raise `InputError` unless it has the bands and columns of `scene`.

    An array that declares no axis order has that of `selection`, or else one that gives it the scene's shape. A single
    image of bands by columns, in either order, is accepted too.
    """
    errors = []
    variable = select_reference_variable(source, kind, selection.variable)
    for axis_order in _AXIS_ORDERS if selection.axes is None else (selection.axes,):
        reader = None
        try:
            with ExitStack() as cleanup_on_error:
                reader = cleanup_on_error.enter_context(open_raster(source, variable, axes=axis_order, allow_2d=True))
                _check_same_detectors(reader.metadata, scene.metadata, source)
                exit_stack.push(cleanup_on_error.pop_all())
                return reader
        except HsicleanError as error:
            errors.append(error)
            is_bare_array = source.suffix.lower() in _BARE_ARRAY_SUFFIXES
            if not is_bare_array or (reader is not None and reader.overridable_axes is None):
                break
    raise errors[0]


def get_frame_axes(reference_shape: tuple[int, ...], scene_shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Return the transposition that gives a reference the scene's bands and columns, or None if there is none."""
    band_count, _, col_count = scene_shape
    if tuple(reference_shape[::2]) == (band_count, col_count):
        return 0, 1, 2
    if band_count == col_count:
        return None  # the order of a single image's axes would be ambiguous
    if tuple(reference_shape) == (1, band_count, col_count):
        return 1, 0, 2
    return (2, 0, 1) if tuple(reference_shape) == (1, col_count, band_count) else None


def find_reference(
    scene: Reader, kind: ReferenceKind, settings: CameraSettings, selection: ArraySelection
) -> Path | None:
    """Find the nearest reference of one kind that belongs to no other capture. Raise `InputError` if several do.

    One that is named after the capture is preferred, and then one that was recorded with `settings`. A reference that
    cannot be used is returned only if there is no other, so that opening it reports the cause.
    """
    capture_path = _get_capture_path(scene.source_path, scene)
    unusable_paths = []
    for directories in _iter_search_levels(capture_path.parent):
        candidates = [
            candidate
            for directory, is_related in directories
            if is_related
            for candidate in _list_candidates(directory, capture_path)
            if candidate.kind == kind
        ]
        paths = [candidate.path for candidate in candidates if candidate.is_paired]
        if len(paths) == 1:
            return paths[0]
        paths = paths or [candidate.path for candidate in candidates]
        usable_paths, matching_paths = [], []
        for path in paths[:_MAX_CANDIDATE_COUNT]:
            with suppress(HsicleanError), ExitStack() as exit_stack:
                reference = open_reference(path, kind, scene, selection, exit_stack)
                is_matching = read_camera_settings(reference).matches(settings)
                usable_paths.append(path)
                matching_paths += [path] * is_matching
        # A white with another exposure can be corrected, whereas a dark cannot.
        selected_paths = matching_paths or (usable_paths if kind == "white" else [])
        if len(selected_paths) > 1 or (selected_paths and len(paths) > _MAX_CANDIDATE_COUNT):
            names = [os.path.relpath(path, capture_path.parent) for path in selected_paths[:_MAX_LISTED_CANDIDATES]]
            option = kind.replace("_", "-")
            raise InputError(
                f"--calibrate found several {option} references for {scene.path}, such as {', '.join(names)}. "
                f"Select one with --{option}."
            )
        if selected_paths:
            return selected_paths[0]
        unusable_paths += usable_paths or paths
    return next(iter(unusable_paths), None)


def is_calibrated(scene: Reader) -> bool:
    """Return whether a cube is reflectance or radiance. Integers with references named after them are not."""
    metadata = scene.metadata
    capture_path = _get_capture_path(scene.source_path, scene)
    if not (is_declared_calibrated(metadata) or is_labeled_calibrated(metadata, capture_path.stem)):
        return False
    if metadata.dtype.kind == "f" or PROVENANCE_KEY in metadata.provenance:
        return True
    return not any(candidate.is_paired for candidate in _list_candidates(capture_path.parent, capture_path))


def find_calibration_source(source: Path, reader: Reader, is_dark_subtracted: bool = False) -> str | None:
    """Find evidence that a cube is a raw capture, whose fixed pattern a later calibration will remove.

    Parameters
    ----------
    source : path of the capture, or of a directory with no other scene.
    reader : the open capture.
    is_dark_subtracted : whether dark references are no such evidence.

    Returns
    -------
    A description of the references, such as the relative path of the nearest one with the capture's band count and
    column count. None if there is no evidence, or if the capture is calibrated already.
    """
    metadata = reader.metadata
    if is_calibrated(reader):
        return None
    has_counts = metadata.dtype.kind != "f"
    camera = identify_camera(reader) if has_counts else None
    if has_counts and find_dark_start_line(metadata) and not is_dark_subtracted:
        return "the capture's dark lines"
    if camera == "HySpex":
        return "the capture's HySpex header"

    capture_path = _get_capture_path(source, reader)
    capture_name = _get_cube_name(capture_path)
    candidates = (
        (path, kind, is_related)
        for directories in _iter_search_levels(capture_path.parent)
        for directory, is_related in directories
        if is_related or metadata.wavelengths
        for path, name in _list_cubes(directory).items()
        if (kind := guess_reference_kind(directory, name)) and (kind == "white" or not is_dark_subtracted)
        if directory / name != capture_path.parent / capture_name
        if has_counts or get_capture_name(name) == capture_name
    )
    for path, kind, is_related in islice(candidates, _MAX_CANDIDATE_COUNT):
        with suppress(HsicleanError), ExitStack() as exit_stack:
            frame = open_reference(path, kind, reader, ArraySelection(), exit_stack)
            is_same_camera = is_related or frame.metadata.wavelengths == metadata.wavelengths
            # Floats are raw only if references that are named after them were converted too.
            if is_same_camera and (has_counts or frame.metadata.dtype.kind == "f"):
                return os.path.relpath(path, capture_path.parent)
    # A rectified image no longer has one detector per column, and a product has a scale to physical units.
    if camera and not (metadata.crs or metadata.transform or metadata.scales):
        return f"the {camera} camera's references"
    return None


def _check_same_detectors(reference: Metadata, scene: Metadata, source: Source) -> None:
    frame_axes = get_frame_axes(reference.shape, scene.shape)
    if frame_axes is None:
        reference_size, scene_size = (
            f"{format_count(shape[0], 'band')} and {format_count(shape[2], 'column')}"
            for shape in (reference.shape, scene.shape)
        )
        raise InputError(
            f"the reference {source} has {reference_size}, and the scene has {scene_size}. Use a reference with the "
            "scene's binning and region, before any subset or rectification."
        )
    reference_nm, scene_nm = reference.get_wavelengths_nm(), scene.get_wavelengths_nm()
    if reference_nm is None or scene_nm is None or frame_axes[0] != 0 or len(scene_nm) < 2:
        return
    shifts_nm = np.nan_to_num(abs(reference_nm - scene_nm))
    band_index = int(shifts_nm.argmax())
    if shifts_nm[band_index] > _MAX_WAVELENGTH_SHIFT * np.median(abs(np.diff(scene_nm))):
        raise InputError(
            f"the reference {source} has other bands than the scene: band {band_index + 1} is at "
            f"{format_number(reference_nm[band_index])} nm, not {format_number(scene_nm[band_index])} nm. "
            "Use a reference from the same camera and mode."
        )


def _get_capture_path(source: Path, reader: Reader) -> Path:
    path = source if source.is_file() else reader.path
    return path.parent.resolve() / path.name


def _list_candidates(directory: Path, capture_path: Path) -> list[_Candidate]:
    """List the references in `directory`, except those that its scenes or their names assign to another capture."""
    cubes = _list_cubes(directory)
    capture_name = _get_cube_name(capture_path)
    cube_names = set(cubes.values())
    kinds = {name: classify_reference(directory, name, cube_names) for name in cube_names}
    other_scene_names = {name for name, kind in kinds.items() if kind is None} - {capture_name}
    is_shared = capture_path.is_relative_to(directory) or is_calibration_directory(directory) or not other_scene_names
    candidates: list[_Candidate] = []
    for path, name in cubes.items():
        is_paired = get_capture_name(name) == capture_name
        kind = guess_reference_kind(directory, name) if is_paired else kinds[name]
        is_capture = directory == capture_path.parent and name == capture_name
        is_foreign = get_capture_name(name) in other_scene_names or not is_shared
        is_continuation = is_unnamed_cube(name) and any(is_unnamed_cube(cubes[item.path]) for item in candidates)
        if kind and not is_capture and not is_foreign and not is_continuation:
            candidates.append(_Candidate(path, kind, is_paired))
    return candidates


def _iter_search_levels(capture_directory: Path) -> Iterator[list[tuple[Path, bool]]]:
    """Yield groups of equally near directories, nearest first, each with whether it is related to the capture.

    A sibling directory can belong to another project, so it is unrelated unless its name refers to calibration.
    """
    yield [(capture_directory, True)]
    yield [item for directory in _list_subdirectories(capture_directory) for item in _expand_directory(directory, True)]
    is_specim_capture = capture_directory.name == SPECIM_CAPTURE_DIRECTORY
    scan_directory = capture_directory.parent if is_specim_capture else capture_directory
    for parent in dict.fromkeys((capture_directory.parent, scan_directory.parent)):
        yield [(parent, True)]
        siblings = [path for path in _list_subdirectories(parent) if path not in (capture_directory, scan_directory)]
        yield [item for path in siblings for item in _expand_directory(path, is_calibration_directory(path))]


def _expand_directory(directory: Path, is_related: bool) -> Iterator[tuple[Path, bool]]:
    """Yield `directory` and, if it is for calibration, its subdirectories, such as calibration/dark."""
    yield directory, is_related
    if is_calibration_directory(directory):
        yield from ((subdirectory, True) for subdirectory in _list_subdirectories(directory))


def _list_subdirectories(directory: Path) -> list[Path]:
    """List a bounded number of visible subdirectories, first those whose name refers to calibration."""
    paths = [Path(entry.path) for entry in _list_entries(directory) if entry.is_dir()]
    return sorted(paths, key=lambda path: (not is_calibration_directory(path), path))[:_MAX_SUBDIRECTORY_COUNT]


def _list_cubes(directory: Path) -> dict[Path, str]:
    """Return the sorted paths of the cubes in `directory`, each with its name. An ENVI cube's path is its header."""
    paths = [Path(entry.path) for entry in _list_entries(directory) if entry.name.lower().endswith(_FRAME_SUFFIXES)]
    return {path: _get_cube_name(path) for path in sorted(paths)}


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """List the entries of `directory` that are not hidden and can be inspected. An unreadable directory has none."""
    visible_entries = []
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(OSError):
                if not entry.name.startswith(".") and (entry.is_dir() or entry.is_file()):
                    visible_entries.append(entry)
    return visible_entries


def _get_cube_name(path: Path) -> str:
    """Return the name without its suffix, or without both suffixes of a header such as Resonon's scene.bil.hdr."""
    stem = Path(path.stem)
    return stem.stem if stem.suffix.lower() in BINARY_SUFFIXES else path.stem
