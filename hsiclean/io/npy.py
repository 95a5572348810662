"""Windowed reading and writing of NumPy .npy files. Object arrays are rejected, so nothing is unpickled."""

from contextlib import ExitStack
from dataclasses import replace
from io import BytesIO, FileIO
from pathlib import Path
from tokenize import TokenError

import numpy as np

from hsiclean.core.atomic_write import Staging
from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.common import paths
from hsiclean.io.common.arrays import AxisOrder, get_cube_shape
from hsiclean.io.common.axes import BANDS_FIRST, BANDS_LAST, validate_default_axes
from hsiclean.io.common.base import ArrayReader, Writer
from hsiclean.io.common.deferred import open_input_file
from hsiclean.io.common.limits import check_cube_limits, check_disk_space, check_real_dtype
from hsiclean.io.common.raw import RawArray, RawCube, check_file_size
from hsiclean.io.metadata.fields import Metadata

NPY_FORMAT = "NumPy"


class _NpyReader(ArrayReader):
    """Reads the array of a .npy file, and its .msk sidecar if it has one."""

    def open_mask(self, mask_path: Path) -> None:
        from hsiclean.io.gdal.geotiff import MaskFileReader

        self._mask_reader = MaskFileReader(mask_path, self.metadata.shape, self._resources)
        self.files = (*self.files, mask_path)
        self.metadata = replace(
            self.metadata, has_mask=True, mask_kind="per band" if self._mask_reader.is_per_band else "shared"
        )

    def _read_mask(self, window: Window) -> np.ndarray:
        return self._mask_reader.read(window)


def open_npy(path: Path, axes: AxisOrder | None, resources: ExitStack) -> ArrayReader:
    """Open a .npy file. A two-dimensional array is read as one band, and a bool array as uint8.

    Parameters
    ----------
    path : path of the file.
    axes : axis order of a three-dimensional array. None assumes (bands, rows, cols), and validates that assumption.
    resources : owns the file handle.
    """
    file = resources.enter_context(open_input_file(path))
    stored_shape, column_major, dtype = _read_npy_header(file, path)
    if len(stored_shape) == 2:
        stored_shape = (1, *stored_shape)
        axes = BANDS_FIRST
    if len(stored_shape) != 3:
        raise InputError(f"{path} has the unsupported shape {stored_shape}. Save a cube of (bands, rows, cols).")
    if dtype.kind == "b":
        dtype = np.dtype("uint8")
    check_real_dtype(path, dtype)
    array = RawArray(file, file.tell(), dtype, stored_shape, column_major=column_major)

    assumptions: tuple[str, ...] = ()
    if axes is None:
        axes = BANDS_FIRST
        assumptions = (validate_default_axes(array, axes, path),)
    shape = get_cube_shape(stored_shape, axes)
    check_cube_limits(path, shape, dtype)
    metadata = Metadata(shape, dtype, format=NPY_FORMAT, assumptions=assumptions)
    reader = _NpyReader(path, (path,), metadata, array, axes, resources)
    reader.overridable_axes = axes
    if paths.get_mask_path(path).is_file():
        reader.open_mask(paths.get_mask_path(path))
    return reader


def _read_npy_header(file: FileIO, path: Path) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the array's shape, whether it is in Fortran order, and its dtype. Leave `file` at the first sample."""
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)
    except (ValueError, TokenError):
        raise InputError(f"{path} has no valid .npy header. Save it again with numpy.save.") from None


class NpyWriter(Writer):
    """Writes a C-ordered .npy file with the axis order `axes`. A mask is written to a .msk sidecar."""

    def __init__(self, path: Path, metadata: Metadata, axes: AxisOrder, staging: Staging, resources: ExitStack) -> None:
        super().__init__(path, metadata, resources)
        self.is_pixel_interleaved = axes == BANDS_LAST
        output_paths = paths.get_output_paths(path, metadata)
        staged_paths = {output_path: staging.reserve(output_path) for output_path in output_paths}
        self._staged_path = staged_paths[path]
        paths.schedule_stale_sidecar_removal(path, output_paths, staging)
        header = _encode_npy_header(tuple(metadata.shape[axis] for axis in axes), metadata.dtype)
        check_disk_space(path, len(header) + metadata.nbytes)

        self._staged_path.write_bytes(header)
        file = resources.enter_context(FileIO(self._staged_path, "r+"))
        self._cube = RawCube(file, len(header), metadata.shape, metadata.dtype, axes)
        self._cube.allocate()
        if metadata.has_mask:
            from hsiclean.io.gdal.geotiff import MaskFileWriter

            self._mask_writer = MaskFileWriter(staged_paths[paths.get_mask_path(path)], metadata, resources)
        if omitted_names := _list_omitted_metadata(metadata):
            self.notes.append(f"{path.name} is a bare array, which cannot store: {', '.join(omitted_names)}.")

    def _write(self, window: Window, data: np.ndarray) -> None:
        self._cube.write(window, data)

    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        self._mask_writer.write(window, mask)

    def _finalize(self) -> None:
        """Do nothing: the header is already complete."""

    def _verify_complete(self) -> None:
        check_file_size(self._staged_path, self._cube.end_offset)
        if self.metadata.has_mask:
            self._mask_writer.verify_complete()


def _encode_npy_header(stored_shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    header = BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": stored_shape})
    return header.getvalue()


def _list_omitted_metadata(metadata: Metadata) -> list[str]:
    """Name the metadata that is needed to interpret the values, and that a .npy file cannot store."""
    is_present = {
        "georeferencing": metadata.crs or metadata.transform or metadata.gcps or metadata.rpcs,
        "wavelengths": metadata.wavelengths,
        "scale and offset": metadata.scales or metadata.offsets or metadata.reflectance_scale_factor,
        f"the no-data value {metadata.nodata or 0:g}": metadata.nodata is not None and not np.isnan(metadata.nodata),
    }
    return [name for name, value in is_present.items() if value]
