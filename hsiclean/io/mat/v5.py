"""Read MAT files of version 5, in the terms of MathWorks' "MAT-File Format".

Every size and type is validated. SciPy's compiled reader trusts them, and crashes on a corrupt file.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from hsiclean.io.hdf5.decompression import import_zlib
from hsiclean.io.mat.variables import ARRAY_CLASSES, DTYPE_BY_CLASS, MAX_STRUCT_DEPTH, ArrayInfo, MatValue

zlib = import_zlib()

FILE_HEADER_BYTES = 128
TAG_BYTES = 8  # a data element starts with its type and its size, and is padded to a multiple of 8 bytes

# The types of data elements.
MI_MATRIX = 14
_MI_COMPRESSED = 15
_DTYPE_BY_TYPE = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_ENCODING_BY_TYPE = {1: "latin-1", 2: "latin-1", 4: "utf-16", 16: "utf-8", 17: "utf-16", 18: "utf-32"}

# The array flags: the class code in the lowest byte, and these bits.
_CLASS_NAMES = "cell struct object char sparse double single int8 uint8 int16 uint16 int32 uint32 int64 uint64"
_CLASS_BY_CODE = dict(enumerate([*_CLASS_NAMES.split(), "function", "opaque"], start=1))
LOGICAL_FLAG = 0x200
_COMPLEX_FLAG = 0x800

_MAX_DIMENSION_COUNT = 32  # more indicates a corrupt file
_READ_BUFFER_BYTES = 1 << 16


class _ArrayHeader(NamedTuple):
    name: str
    info: ArrayInfo
    is_complex: bool


class ArrayLocation(NamedTuple):
    """Where a variable or a struct's field is stored, in bytes."""

    variable_offset: int  # of the top-level variable, in the file
    start: int  # within that variable's decompressed content
    size: int


class VariableExtent(NamedTuple):
    """The byte range of a top-level variable in the file."""

    name: str  # empty for the subsystem data, in which MATLAB stores the contents of objects
    start: int
    stop: int


class MatV5File:
    """A `MatFile` of version 5. `byte_order` is "<" or ">"."""

    format = "MAT v5"

    def __init__(self, path: Path, byte_order: str) -> None:
        self.path = path
        self.byte_order = byte_order
        self.arrays: dict[str, ArrayInfo] = {}
        self.locations: dict[str, ArrayLocation] = {}
        self.variable_extents: list[VariableExtent] = []
        file_size = path.stat().st_size
        offset = FILE_HEADER_BYTES
        while offset < file_size:
            with self._open_stream(ArrayLocation(offset, 0, 0)) as stream:
                if stream.end_offset > file_size:
                    raise OSError(f"the file is truncated: it has {file_size:,} of {stream.end_offset:,} bytes")
                name = self._index_array(stream, "", ArrayLocation(offset, 0, stream.content_size))
            self.variable_extents.append(VariableExtent(name, offset, stream.end_offset))
            offset = stream.end_offset

    def read_values(self, names: list[str]) -> dict[str, MatValue]:
        values: dict[str, MatValue] = {}
        for name in names:
            with self._open_stream(self.locations[name]) as stream:
                value = stream.read_value()
                if value is not None:
                    stream.verify_checksum(is_field="." in name)
                    values[name] = value
        return values

    def open_array(self, name: str) -> tuple[np.dtype, np.ndarray]:
        with self._open_stream(self.locations[name]) as stream:
            header = stream.read_array_header()
            # MATLAB stores integer-valued doubles in the smallest type that fits. The caller converts each window.
            stored = stream.read_numbers(header.info.shape)
            if not header.is_complex:
                stream.verify_checksum(is_field="." in name)
        return np.dtype(complex) if header.is_complex else stored.dtype, stored.T

    def iter_decompressed(self, location: ArrayLocation) -> Iterator[bytearray]:
        """Yield the decompressed bytes at `location`, one buffer at a time."""
        with self._open_stream(location) as stream:
            yield from stream.iter_buffers(location.size)

    def _index_array(self, stream: "_ElementStream", field_path: str, location: ArrayLocation) -> str:
        """Record the array at the stream's position and, for a scalar struct, its fields. Return its name."""
        header = stream.read_array_header()
        name = field_path or header.name
        if not name:  # the subsystem data
            return name
        self.arrays[name] = header.info
        self.locations[name] = location
        if header.info == ArrayInfo((1, 1), "struct") and name.count(".") < MAX_STRUCT_DEPTH:
            field_end = 0
            for field_name in stream.read_field_names():
                stream.skip(field_end - stream.position)  # the rest of the previous field
                field_size = stream.read_array_size()
                field_end = stream.position + field_size
                if field_size:
                    field_location = ArrayLocation(location.variable_offset, stream.position, field_size)
                    self._index_array(stream, f"{name}.{field_name}", field_location)
        return name

    @contextmanager
    def _open_stream(self, location: ArrayLocation) -> Iterator["_ElementStream"]:
        with self.path.open("rb") as file:
            file.seek(location.variable_offset)
            try:
                stream = _ElementStream(file, self.byte_order)
                stream.skip(location.start)
                yield stream
            except (zlib.error, struct.error, ValueError) as error:
                raise OSError(f"the variable at byte {location.variable_offset:,} is corrupt ({error})") from error


class _ElementStream:
    """Reads the data elements of one top-level variable in order, and decompresses them if necessary.

    Memory use grows with the bytes that are present, and not with the sizes that are declared.
    """

    def __init__(self, file: BinaryIO, byte_order: str) -> None:
        self._file = file
        self._byte_order = byte_order
        self.position = 0  # within the decompressed content
        element_type, size = self._unpack_pair(file.read(TAG_BYTES))
        self.end_offset = file.tell() + size  # in the file
        self._decompressor = zlib.decompressobj() if element_type == _MI_COMPRESSED else None
        if self._decompressor:
            element_type, size = self._unpack_pair(self._read_exactly(TAG_BYTES))
            self.position = 0
        self.content_size = size
        if element_type != MI_MATRIX:
            raise ValueError(f"element type {element_type} is not an array")

    def iter_buffers(self, size: int) -> Iterator[bytearray]:
        for start in range(0, size, _READ_BUFFER_BYTES):
            yield self._read_exactly(min(_READ_BUFFER_BYTES, size - start))

    def skip(self, size: int) -> None:
        for _ in self.iter_buffers(size):
            continue

    def read_array_size(self) -> int:
        """Read the tag of a cell or a field, and return its size in bytes."""
        return self._unpack_pair(self._read_exactly(TAG_BYTES))[1]

    def read_field_names(self) -> list[str]:
        (name_length,) = struct.unpack(self._byte_order + "I", self._read_element()[1])
        _, content = self._read_element()
        padded_names = (content[start : start + name_length] for start in range(0, len(content), name_length or 1))
        return [_decode_name(name.partition(b"\0")[0]) for name in padded_names]

    def read_array_header(self) -> _ArrayHeader:
        flags, _ = self._unpack_pair(self._read_element()[1])
        matlab_class = _CLASS_BY_CODE.get(flags & 0xFF, "unknown")
        if matlab_class == "opaque":  # has no dimensions element
            shape = [1, 1]
        else:
            shape = np.frombuffer(self._read_element()[1], self._byte_order + "u4").tolist()
        if not 0 < len(shape) <= _MAX_DIMENSION_COUNT:
            raise ValueError(f"it has {len(shape)} dimensions")
        name = _decode_name(self._read_element()[1])
        if flags & LOGICAL_FLAG and matlab_class in DTYPE_BY_CLASS:
            matlab_class = "logical"
        return _ArrayHeader(name, ArrayInfo(tuple(shape), matlab_class), bool(flags & _COMPLEX_FLAG))

    def read_numbers(self, shape: tuple[int, ...]) -> np.ndarray:
        element_type, content = self._read_element()
        if element_type not in _DTYPE_BY_TYPE:
            raise ValueError(f"its numbers have the unknown type code {element_type}")
        dtype = np.dtype(self._byte_order + _DTYPE_BY_TYPE[element_type])
        if len(content) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"its {len(content):,} bytes of {dtype.name} do not match its shape {shape}")
        return np.frombuffer(content, dtype).reshape(shape, order="F")

    def read_value(self) -> MatValue | None:
        """Read an array of real numbers, text or a cell array of text. Return None for any other array."""
        _, (shape, matlab_class), is_complex = self.read_array_header()
        if matlab_class == "char":
            text = self._read_text()
            row_count = shape[0]
            # A character matrix is stored in column-major order, with its rows padded by spaces.
            return text if row_count < 2 else [text[row::row_count].rstrip() for row in range(row_count)]
        if matlab_class == "cell":
            texts = []
            for _ in range(math.prod(shape)):
                if not self.read_array_size() or self.read_array_header().info.matlab_class != "char":
                    return None
                texts.append(self._read_text())
            return texts
        return self.read_numbers(shape) if matlab_class in ARRAY_CLASSES and not is_complex else None

    def verify_checksum(self, is_field: bool) -> None:
        """Read a compressed variable to its end, where zlib verifies the checksum. Some files lack one, and pass."""
        if not self._decompressor:
            return
        if is_field:  # other fields may follow
            while self._read_up_to(_READ_BUFFER_BYTES):
                continue
        if self._read_up_to(1):
            raise ValueError("it is longer than its declared size")

    def _unpack_pair(self, content: bytes | bytearray) -> tuple[int, int]:
        """Unpack two unsigned 32-bit integers, such as a tag's type and size."""
        return struct.unpack(self._byte_order + "II", content)

    def _read_element(self) -> tuple[int, bytearray]:
        """Return the type and the content of the next data element."""
        tag = self._read_exactly(TAG_BYTES)
        element_type, size = self._unpack_pair(tag)
        small_element_size = element_type >> 16
        if small_element_size:  # up to four bytes of content are packed into the tag
            return element_type & 0xFFFF, tag[4 : 4 + small_element_size]
        content = self._read_exactly(size)
        padding = -size % TAG_BYTES
        while padding and (skipped := self._read_up_to(padding)):  # some writers omit the last element's padding
            padding -= len(skipped)
        return element_type, content

    def _read_text(self) -> str:
        element_type, content = self._read_element()
        if element_type not in _ENCODING_BY_TYPE:
            raise ValueError(f"its text has the unknown type code {element_type}")
        encoding = _ENCODING_BY_TYPE[element_type]
        if encoding in ("utf-16", "utf-32"):
            encoding += "-le" if self._byte_order == "<" else "-be"
        return content.decode(encoding, "replace")

    def _read_exactly(self, size: int) -> bytearray:
        content = bytearray()
        while len(content) < size:
            buffer = self._read_up_to(min(size - len(content), _READ_BUFFER_BYTES))
            if not buffer:
                raise ValueError("it is shorter than its declared size")
            content += buffer
        return content

    def _read_up_to(self, max_size: int) -> bytes:
        """Return the next bytes of content, or none at the end of the variable."""
        buffer = self._decompress_up_to(max_size) if self._decompressor else self._read_raw(max_size)
        self.position += len(buffer)
        return buffer

    def _decompress_up_to(self, max_size: int) -> bytes:
        assert self._decompressor is not None
        while not self._decompressor.eof:
            compressed = self._decompressor.unconsumed_tail or self._read_raw(_READ_BUFFER_BYTES)
            if buffer := self._decompressor.decompress(compressed, max_size):
                return buffer
            if not compressed:
                break
        return b""

    def _read_raw(self, max_size: int) -> bytes:
        return self._file.read(min(max_size, self.end_offset - self._file.tell()))


def _decode_name(content: bytes | bytearray) -> str:
    return "".join(character if character.isprintable() else "?" for character in content.decode("latin-1"))
