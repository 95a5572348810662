"""Write a MAT file by window: version 5, which every reader supports, if it is small, and otherwise version 7.3."""

import math
import os
import re
import shutil
import sys
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hsiclean.core.atomic_write import Staging
from hsiclean.core.windows import Window
from hsiclean.io.common import paths
from hsiclean.io.common.base import Reader, Writer
from hsiclean.io.common.deferred import fetch_file, get_file_size
from hsiclean.io.common.limits import check_disk_space, check_disk_space_to_append, check_output_dtype
from hsiclean.io.common.raw import RawCube, check_file_size, create_raw_cubes, write_at
from hsiclean.io.hdf5.open import create_preallocation_plist, open_hdf5, translate_hdf5_errors
from hsiclean.io.mat import v5_encoding
from hsiclean.io.mat.files import MatV73File
from hsiclean.io.mat.reader import IMAGE_SIZE_NAMES, MatReader
from hsiclean.io.mat.v5 import MatV5File
from hsiclean.io.mat.variables import (
    CLASS_BY_DTYPE,
    DEFAULT_CUBE_NAME,
    EXTRAS_NAME,
    MASK_NAME,
    METADATA_NAMES,
    PROVENANCE_NAME,
    MatValue,
    convert_to_variables,
)
from hsiclean.io.metadata.fields import Metadata

# MATLAB's limit of 2 GiB for a variable of version 5, less a margin for the headers.
_V5_FORMAT_LIMIT_BYTES = (2 << 30) - (1 << 20)

_COLUMN_MAJOR_AXES = (0, 2, 1)  # MATLAB's rows x columns x bands is (bands, cols, rows) in C order
_NATIVE_BYTE_ORDER = "<" if sys.byteorder == "little" else ">"
_V73_HEADER = b"MATLAB 7.3 MAT-file, Created by: hsiclean, HDF5 schema 1.00 .".ljust(116) + bytes(8) + b"\0\2IM"
_V73_USER_BLOCK_BYTES = 512  # holds the header, before the HDF5 signature
_V73_METADATA_RESERVE_BYTES = 4 << 20  # disk space for the metadata variables
_INT_DECODE_BY_CLASS = {"logical": 1, "char": 2}  # the values of the attribute MATLAB_int_decode


def create_mat_writer(
    path: Path, metadata: Metadata, source: Reader | None, staging: Staging, resources: ExitStack, max_v5_bytes: int
) -> Writer:
    """Start a MAT file, of version 5 if the cube has at most `max_v5_bytes`, and otherwise of version 7.3.

    If `source` is a MAT file with other variables, the output keeps them, and its version.
    """
    check_output_dtype("MATLAB", metadata.dtype)
    staged_path = staging.reserve(path)
    paths.schedule_stale_sidecar_removal(path, (), staging)
    if isinstance(source, MatReader) and _find_preserved_variables(source, metadata):
        if isinstance(source.file, MatV73File):
            return _MatV73Writer(path, metadata, source, staged_path, resources)
        has_native_byte_order = isinstance(source.file, MatV5File) and source.file.byte_order == _NATIVE_BYTE_ORDER
        if has_native_byte_order and metadata.nbytes < _V5_FORMAT_LIMIT_BYTES:
            return _MatV5Writer(path, metadata, source, staged_path, resources)
    writer_class = _MatV5Writer if metadata.nbytes <= max_v5_bytes else _MatV73Writer
    return writer_class(path, metadata, None, staged_path, resources)


def _find_preserved_variables(source: MatReader, metadata: Metadata) -> set[str]:
    """Return the top-level variables of `source` that the output keeps, including a struct that holds the cube."""
    replaced_names = {source.cube_name, PROVENANCE_NAME, EXTRAS_NAME, *convert_to_variables(metadata, source.cube_name)}
    if metadata.has_mask:
        replaced_names.add(MASK_NAME)
    is_resized = metadata.shape != source.metadata.shape
    stale_names = METADATA_NAMES | IMAGE_SIZE_NAMES if is_resized else set()
    preserved_names = set()
    for name, info in source.file.arrays.items():
        is_vector = len(info.shape) < 3 and 1 in info.shape
        is_stale = is_vector and name.lower() in stale_names
        if "." not in name and not is_stale:
            preserved_names.add(name)
    return preserved_names - replaced_names


def _choose_cube_name(metadata: Metadata) -> str:
    name = (metadata.variable or "").rpartition(".")[2]
    is_identifier = re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII)  # MATLAB's limit is 63 characters
    is_reserved = name.lower() in (MASK_NAME, *METADATA_NAMES)
    return name if is_identifier and not is_reserved else DEFAULT_CUBE_NAME


class _MatWriter(Writer):
    """Writes the cube and the mask at the offsets that a subclass allocates. `source` is the file to preserve."""

    _cube: RawCube
    _mask: RawCube  # the cube, if there is no mask

    def __init__(
        self, path: Path, metadata: Metadata, source: MatReader | None, staged_path: Path, resources: ExitStack
    ) -> None:
        super().__init__(path, metadata, resources)
        self._source = source
        self._staged_path = staged_path
        self.copies_source = source is not None
        self._cube_name = source.cube_name if source else _choose_cube_name(metadata)
        self._array_layouts = {self._cube_name: (metadata.shape, metadata.dtype)}
        if metadata.has_mask:
            self._array_layouts[MASK_NAME] = (metadata.mask_shape, np.dtype(bool))
        array_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._array_layouts.values())
        source_bytes = get_file_size(source.path) if source else 0
        self._required_bytes = array_bytes + source_bytes

    def _write(self, window: Window, data: np.ndarray) -> None:
        self._cube.write(window, data)

    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        self._mask.write(window, mask)

    def _open_arrays(self, offsets: list[int]) -> FileIO:
        file = self._resources.enter_context(FileIO(self._staged_path, "r+"))
        cubes = create_raw_cubes(file, offsets, self._array_layouts.values(), _COLUMN_MAJOR_AXES)
        self._cube = cubes[0]
        self._mask = cubes[-1]
        return file

    def _verify_complete(self) -> None:
        check_file_size(self._staged_path, max(self._cube.end_offset, self._mask.end_offset), allow_larger=True)


class _MatV5Writer(_MatWriter):
    """Writes version 5. SciPy's writer would need the whole cube in memory, and Octave truncates its text."""

    def __init__(
        self, path: Path, metadata: Metadata, source: MatReader | None, staged_path: Path, resources: ExitStack
    ) -> None:
        super().__init__(path, metadata, source, staged_path, resources)
        check_disk_space(path, self._required_bytes)
        with staged_path.open("wb") as file:
            file.write(v5_encoding.FILE_HEADER)
            offsets = [self._allocate_array(file, name, *layout) for name, layout in self._array_layouts.items()]
        self._open_arrays(offsets)

    def _allocate_array(self, file: BinaryIO, name: str, shape: tuple[int, int, int], dtype: np.dtype) -> int:
        if self._source and isinstance(self._source.file, MatV5File) and "." in name:
            return v5_encoding.allocate_struct_field(file, self._source.file, name, shape, dtype)
        return v5_encoding.allocate_variable(file, name, shape, dtype)

    def _finalize(self) -> None:
        with self._staged_path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            for name, value in convert_to_variables(self.metadata, self._cube_name).items():
                file.write(v5_encoding.encode_variable(name, value))
            if self._source and isinstance(self._source.file, MatV5File):
                written_name = self._cube_name.partition(".")[0]  # the cube, or the struct that holds it
                names = _find_preserved_variables(self._source, self.metadata) - {written_name}
                v5_encoding.copy_variables(file, self._source.file, names)


class _MatV73Writer(_MatWriter):
    """Writes version 7.3, which is HDF5 with a MATLAB header in its user block."""

    def __init__(
        self, path: Path, metadata: Metadata, source: MatReader | None, staged_path: Path, resources: ExitStack
    ) -> None:
        super().__init__(path, metadata, source, staged_path, resources)
        check_disk_space(path, self._required_bytes + _V73_METADATA_RESERVE_BYTES)
        if source:
            shutil.copyfile(fetch_file(source.path), staged_path)
            hdf5_file = open_hdf5(staged_path, "r+")
        else:
            hdf5_file = open_hdf5(staged_path, "w", userblock_size=_V73_USER_BLOCK_BYTES)
        with hdf5_file, translate_hdf5_errors():
            if source:
                top_level_names = {name for name in source.file.arrays if "." not in name}
                removed_names = top_level_names - _find_preserved_variables(source, metadata)
                for name in {*removed_names, self._cube_name}:
                    del hdf5_file[name.replace(".", "/")]
            offsets = [_allocate_dataset(hdf5_file, name, *layout) for name, layout in self._array_layouts.items()]
        raw_file = self._open_arrays(offsets)
        if not source:
            write_at(raw_file, 0, np.frombuffer(_V73_HEADER, np.uint8))

    def _finalize(self) -> None:
        check_disk_space_to_append(self.path, self._staged_path, _V73_METADATA_RESERVE_BYTES)
        with open_hdf5(self._staged_path, "r+") as file, translate_hdf5_errors():
            for name, value in convert_to_variables(self.metadata, self._cube_name).items():
                file.pop(name, None)
                _write_v73_variable(file, name, value)


def _allocate_dataset(file: Any, name: str, shape: tuple[int, int, int], dtype: np.dtype) -> int:
    """Create an unfilled array for a (bands, rows, cols) `shape`, and return the byte offset of its first value."""
    matlab_class = CLASS_BY_DTYPE.get(dtype.name, "logical")
    stored_shape = tuple(shape[axis] for axis in _COLUMN_MAJOR_AXES)
    stored_dtype = np.dtype("u1") if matlab_class == "logical" else dtype
    options = {"shape": stored_shape, "dtype": stored_dtype, "dcpl": create_preallocation_plist()}
    dataset = _create_dataset(file, name.replace(".", "/"), matlab_class, **options)
    return int(dataset.id.get_offset())


def _create_dataset(group: Any, name: str, matlab_class: str, **options: Any) -> Any:
    dataset = group.create_dataset(name, **options)
    dataset.attrs["MATLAB_class"] = np.bytes_(matlab_class)
    if matlab_class in _INT_DECODE_BY_CLASS:
        dataset.attrs["MATLAB_int_decode"] = np.int32(_INT_DECODE_BY_CLASS[matlab_class])
    return dataset


def _write_v73_variable(group: Any, name: str, value: MatValue) -> Any:
    """Write `value` and return its dataset."""
    import h5py

    if isinstance(value, np.ndarray):
        return _create_dataset(group, name, "double", data=value.T)
    if isinstance(value, list):
        cell_group = group.require_group("#refs#")
        first_index = len(cell_group)  # a copied file may already have cells of this name
        cells = [
            _write_v73_variable(cell_group, f"{name}_{index}", text) for index, text in enumerate(value, first_index)
        ]
        return _create_dataset(group, name, "cell", data=[[cell.ref] for cell in cells], dtype=h5py.ref_dtype)
    if not value:
        dataset = _create_dataset(group, name, "char", data=np.zeros(2, np.uint64))  # an empty array stores its shape
        dataset.attrs["MATLAB_empty"] = np.uint8(1)
        return dataset
    code_units = np.frombuffer(value.encode("utf-16-le"), "<u2")
    return _create_dataset(group, name, "char", data=code_units[:, None])
