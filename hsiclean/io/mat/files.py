"""One interface to MAT files of versions 5 and 7.3, and its implementation for version 7.3, which is HDF5."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hsiclean.errors import InputError
from hsiclean.io.common.deferred import fetch_file
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.hdf5.open import (
    HDF5_SIGNATURE,
    list_local_objects,
    open_hdf5,
    prepare_for_reading,
    translate_hdf5_errors,
)
from hsiclean.io.mat.v5 import FILE_HEADER_BYTES, MatV5File
from hsiclean.io.mat.variables import ARRAY_CLASSES, CLASS_BY_DTYPE, MAX_STRUCT_DEPTH, ArrayInfo, MatValue

# The header ends with two bytes for the version and two that indicate the byte order.
_V73_HEADER_ENDINGS = (b"\0\2IM", b"\2\0MI")
_BYTE_ORDERS = {b"IM": "<", b"MI": ">"}


class MatFile(Protocol):
    """An open MAT file. A struct's field is named as in MATLAB, such as "hsi.data"."""

    format: str
    arrays: dict[str, ArrayInfo]  # every variable and field, by name

    def read_values(self, names: list[str]) -> dict[str, MatValue]:
        """Load those of `names` that hold real numbers or text."""

    def open_array(self, name: str) -> tuple[np.dtype, Any]:
        """Return the stored dtype, and a sliceable array whose axes are in the reverse of MATLAB's order."""


def open_mat(path: Path, resources: ExitStack) -> MatFile:
    """Open a MAT file of either version and list its arrays. It stays open until `resources` closes."""
    header = read_first_bytes(path, FILE_HEADER_BYTES)
    if header[FILE_HEADER_BYTES - 4 :] in _V73_HEADER_ENDINGS or header.startswith(HDF5_SIGNATURE):
        return MatV73File(path, resources)
    byte_order = _BYTE_ORDERS.get(header[FILE_HEADER_BYTES - 2 :])
    if byte_order is None:
        raise InputError(f"{path} is not a MAT file of version 5 or later. Save it with save(..., '-v7').")
    return MatV5File(fetch_file(path), byte_order)


class MatV73File:
    """A `MatFile` of version 7.3."""

    format = "MAT v7.3"

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self._file = resources.enter_context(open_hdf5(path))
        with translate_hdf5_errors():
            # Groups such as "#refs#" are MATLAB's internal storage.
            self._objects = {
                object_path.replace("/", "."): item
                for object_path, item in list_local_objects(self._file).items()
                if not object_path.startswith("#") and object_path.count("/") <= MAX_STRUCT_DEPTH
            }
            self.arrays = {name: _read_array_info(item) for name, item in self._objects.items()}

    def read_values(self, names: list[str]) -> dict[str, MatValue]:
        values: dict[str, MatValue] = {}
        with translate_hdf5_errors():
            for name in names:
                matlab_class = self.arrays[name].matlab_class
                dataset = self._open_object(name)
                if matlab_class == "char":
                    values[name] = _read_text(dataset)
                elif matlab_class == "cell" and dataset.dtype == object:
                    cells = [self._file[reference] for reference in dataset[()].flat]
                    if all(_read_matlab_class(cell) == "char" for cell in cells):
                        values[name] = [_read_text(cell) for cell in cells]
                elif matlab_class in ARRAY_CLASSES and dataset.dtype.kind in "iuf":
                    values[name] = np.asarray(dataset[()]).T
        return values

    def open_array(self, name: str) -> tuple[np.dtype, Any]:
        dataset = self._open_object(name)
        is_complex = bool(dataset.dtype.names)  # stored as a compound of "real" and "imag"
        return np.dtype(complex) if is_complex else dataset.dtype, dataset

    def _open_object(self, name: str) -> Any:
        if self.arrays[name].matlab_class != "struct":
            prepare_for_reading(self._objects[name])
        return self._objects[name]


def _read_array_info(item: Any) -> ArrayInfo:
    import h5py

    if not isinstance(item, h5py.Dataset):
        return ArrayInfo((1, 1), "struct")
    shape = (0, 0) if "MATLAB_empty" in item.attrs else (item.shape or ())[::-1]
    return ArrayInfo(shape, _read_matlab_class(item))


def _read_matlab_class(dataset: Any) -> str:
    if "MATLAB_class" in dataset.attrs:
        return np.bytes_(dataset.attrs["MATLAB_class"]).decode()
    return CLASS_BY_DTYPE.get(dataset.dtype.name, "other")


def _read_text(dataset: Any) -> str:
    if "MATLAB_empty" in dataset.attrs:
        return ""
    code_units = dataset[()].T.astype("<u2")
    return code_units.tobytes().decode("utf-16-le", "replace")
