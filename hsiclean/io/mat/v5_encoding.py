"""Encode the data elements of a MAT file of version 5, in native byte order."""

import math
import os
import struct
import sys
from collections.abc import Collection
from typing import BinaryIO

import numpy as np

from hsiclean.io.mat.v5 import LOGICAL_FLAG, MI_MATRIX, TAG_BYTES, ArrayLocation, MatV5File
from hsiclean.io.mat.variables import MASK_NAME, MatValue

_HEADER_TEXT_BYTES = 116  # followed by the offset of the subsystem data, the version and the byte order indicator
FILE_HEADER = b"MATLAB 5.0 MAT-file, Created by: hsiclean".ljust(_HEADER_TEXT_BYTES) + struct.pack(
    "=QHH", 0, 0x100, 0x4D49
)

# For each dtype: the array flags, which include the class code, and the type of the data element.
_FLAGS_AND_TYPE_BY_DTYPE = {
    "float64": (6, 9),
    "float32": (7, 7),
    "int8": (8, 1),
    "uint8": (9, 2),
    "int16": (10, 3),
    "uint16": (11, 4),
    "int32": (12, 5),
    "uint32": (13, 6),
    "int64": (14, 12),
    "uint64": (15, 13),
    "bool": (9 | LOGICAL_FLAG, 2),
}
_MX_CELL_CLASS = 1
_MX_CHAR_CLASS = 4
_MI_INT8 = 1
_MI_INT32 = 5
_MI_UINT32 = 6
_MI_UTF8 = 16
_MI_UTF16 = 17
_NATIVE_UTF16 = "utf-16-le" if sys.byteorder == "little" else "utf-16-be"
_TAG = struct.Struct("=II")
_COPY_BUFFER_BYTES = 1 << 20


def encode_variable(name: str, value: MatValue) -> bytes:
    """Return the uncompressed data element of a variable. An array must be in MATLAB's axis order."""
    if isinstance(value, np.ndarray):
        flags, element_type = _FLAGS_AND_TYPE_BY_DTYPE[value.dtype.name]
        header = _encode_array_header(name, flags, value.shape)
        content = _encode_element(element_type, value.tobytes("F"))
    elif isinstance(value, list):
        header = _encode_array_header(name, _MX_CELL_CLASS, (1, len(value)))
        content = b"".join(encode_variable("", text) for text in value)
    else:
        header = _encode_array_header(name, _MX_CHAR_CLASS, (1 if value else 0, len(value)))
        # Octave reads one byte of UTF-8 per character, and so would truncate any text that is not ASCII.
        element_type, encoding = (_MI_UTF8, "ascii") if value.isascii() else (_MI_UTF16, _NATIVE_UTF16)
        content = _encode_element(element_type, value.encode(encoding))
    return _encode_element(MI_MATRIX, header + content)


def allocate_variable(file: BinaryIO, name: str, shape: tuple[int, int, int], dtype: np.dtype) -> int:
    """Append an unfilled array, and return the byte offset of its first value.

    `shape` is (bands, rows, cols), and MATLAB sees rows x columns x bands.
    """
    band_count, row_count, col_count = shape
    is_shared_mask = name == MASK_NAME and band_count == 1
    matlab_shape = (row_count, col_count) if is_shared_mask else (row_count, col_count, band_count)
    flags, element_type = _FLAGS_AND_TYPE_BY_DTYPE[dtype.name]
    header = _encode_array_header(name, flags, matlab_shape)
    data_size = math.prod(shape) * dtype.itemsize
    padded_size = data_size + -data_size % TAG_BYTES
    file.write(_TAG.pack(MI_MATRIX, len(header) + TAG_BYTES + padded_size))
    file.write(header + _TAG.pack(element_type, data_size))
    data_offset = file.tell()
    file.truncate(data_offset + padded_size)
    file.seek(data_offset + padded_size)
    return data_offset


def allocate_struct_field(
    file: BinaryIO, source: MatV5File, field_path: str, shape: tuple[int, int, int], dtype: np.dtype
) -> int:
    """Append an uncompressed copy of a struct of `source`, with an unfilled array in place of one field.

    `field_path` is a name such as "hsi.data". `shape` and the result are as in `allocate_variable`.
    """
    names = field_path.split(".")
    enclosing_structs = [source.locations[".".join(names[:depth])] for depth in range(1, len(names))]
    field = source.locations[field_path]
    field_end = field.start + field.size

    file.write(_TAG.pack(MI_MATRIX, 0))  # the size is set below
    content_offset = file.tell()
    before_field = ArrayLocation(field.variable_offset, 0, field.start - TAG_BYTES)
    file.writelines(source.iter_decompressed(before_field))
    data_offset = allocate_variable(file, "", shape, dtype)
    size_change = file.tell() - content_offset - field_end
    after_field = ArrayLocation(field.variable_offset, field_end, enclosing_structs[0].size - field_end)
    file.writelines(source.iter_decompressed(after_field))

    for location in enclosing_structs:
        file.seek(content_offset + location.start - TAG_BYTES)
        file.write(_TAG.pack(MI_MATRIX, location.size + size_change))
    file.seek(0, os.SEEK_END)
    return data_offset


def copy_variables(file: BinaryIO, source: MatV5File, names: Collection[str]) -> None:
    """Append the variables `names` of `source` unchanged, with the subsystem data, which holds objects' contents."""
    with source.path.open("rb") as source_file:
        for name, start, stop in source.variable_extents:
            is_subsystem_data = not name
            if is_subsystem_data:
                offset = file.tell()
                file.seek(_HEADER_TEXT_BYTES)
                file.write(struct.pack("=Q", offset))
                file.seek(offset)
            if is_subsystem_data or name in names:
                source_file.seek(start)
                for position in range(start, stop, _COPY_BUFFER_BYTES):
                    file.write(source_file.read(min(_COPY_BUFFER_BYTES, stop - position)))


def _encode_element(element_type: int, content: bytes) -> bytes:
    return _TAG.pack(element_type, len(content)) + content + bytes(-len(content) % TAG_BYTES)


def _encode_array_header(name: str, flags: int, shape: tuple[int, ...]) -> bytes:
    return (
        _encode_element(_MI_UINT32, struct.pack("=II", flags, 0))
        + _encode_element(_MI_INT32, struct.pack(f"={len(shape)}i", *shape))
        + _encode_element(_MI_INT8, name.encode("latin-1"))
    )
