"""Bounds checks on a classic netCDF file (CDF-1, CDF-2 or CDF-5), to run before netCDF-C opens it.

netCDF-C 4.9 and 4.10 trust the header. One corrupt count makes them allocate and fill gigabytes, and data past the end
of a truncated file are read as zeros without an error. The netCDF API does not expose the data offsets, so the checks
traverse the header, as the netCDF User's Guide lays it out under "File Format Specifications".
"""

import math
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

# Bytes per value for each type code, from NC_BYTE (1) to NC_UINT64 (11).
_ITEM_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))
_WORD_BYTES = 4  # the width of tags and type codes, and the alignment of names, attributes and record variables
_MAX_NAME_BYTES = 256  # NC_MAX_NAME, the size of the buffers that names are copied into
_MAX_DIMENSION_COUNT = 1024  # NC_MAX_VAR_DIMS


class _VariableExtent(NamedTuple):
    offset: int  # of the first value, in bytes from the start of the file
    size: int  # in bytes, without padding; of one record for a record variable
    is_record_variable: bool


def validate_classic_file(path: Path) -> None:
    """Raise `OSError` unless every header field and every variable's data lie within the file at `path`."""
    with path.open("rb") as file:
        header = _HeaderScanner(file)
        record_count = header.read_count()
        dimension_lengths = [header.read_dimension_length() for _ in range(header.read_list_length())]
        header.skip_attributes()
        extents = [header.read_variable_extent(dimension_lengths) for _ in range(header.read_list_length())]
    required_size = _compute_required_size(extents, record_count)
    if required_size > header.file_size:
        raise OSError(
            f"the file is truncated: its header requires {required_size:,} bytes, and it has {header.file_size:,}"
        )


def _compute_required_size(extents: list[_VariableExtent], record_count: int) -> int:
    record_sizes = [extent.size for extent in extents if extent.is_record_variable]
    # The format omits the padding between records if there is only one record variable.
    record_stride = record_sizes[0] if len(record_sizes) == 1 else sum(map(_pad_to_word, record_sizes))
    end_offsets = [0]
    for extent in extents:
        if not extent.is_record_variable:
            end_offsets.append(extent.offset + extent.size)
        elif record_count:
            end_offsets.append(extent.offset + (record_count - 1) * record_stride + extent.size)
    return max(end_offsets)


def _pad_to_word(size: int) -> int:
    return size + -size % _WORD_BYTES


class _HeaderScanner:
    """Reads the header's big-endian fields in order, and skips names and attribute values."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.file_size = os.fstat(file.fileno()).st_size
        version = self._read_integer(_WORD_BYTES) & 0xFF  # the byte after "CDF"
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def read_count(self) -> int:
        return self._read_integer(self._count_bytes)

    def read_list_length(self) -> int:
        self._skip_bytes(_WORD_BYTES)  # the list's tag, which netCDF-C checks
        return self.read_count()

    def read_dimension_length(self) -> int:
        """Return the length of the next dimension, which is 0 for the record dimension."""
        self._skip_name()
        return self.read_count()

    def skip_attributes(self) -> None:
        for _ in range(self.read_list_length()):
            self._skip_name()
            item_size = self._read_item_size()
            self._skip_bytes(_pad_to_word(self.read_count() * item_size))

    def read_variable_extent(self, dimension_lengths: list[int]) -> _VariableExtent:
        self._skip_name()
        dimension_count = self.read_count()
        if dimension_count > _MAX_DIMENSION_COUNT:
            raise OSError(f"the header is corrupt: a variable has {dimension_count:,} dimensions")
        dimension_ids = [self.read_count() for _ in range(dimension_count)]
        if any(dimension_id >= len(dimension_lengths) for dimension_id in dimension_ids):
            raise OSError("the header is corrupt: a variable refers to an undefined dimension")
        lengths = [dimension_lengths[dimension_id] for dimension_id in dimension_ids]
        self.skip_attributes()
        item_size = self._read_item_size()
        self.read_count()  # the declared size, which overflows for large variables
        offset = self._read_integer(self._offset_bytes)
        is_record_variable = bool(lengths) and lengths[0] == 0
        value_count = math.prod(lengths[1:] if is_record_variable else lengths)
        return _VariableExtent(offset, value_count * item_size, is_record_variable)

    def _read_item_size(self) -> int:
        type_code = self._read_integer(_WORD_BYTES)
        if type_code not in _ITEM_SIZES:
            raise OSError(f"the header is corrupt: unknown type code {type_code}")
        return _ITEM_SIZES[type_code]

    def _skip_name(self) -> None:
        length = self.read_count()
        if not 0 < length <= _MAX_NAME_BYTES:
            raise OSError(f"the header is corrupt: a name has {length:,} bytes")
        self._skip_bytes(_pad_to_word(length))

    def _read_integer(self, size: int) -> int:
        self._check_remaining(size)
        return int.from_bytes(self._file.read(size), "big")

    def _skip_bytes(self, size: int) -> None:
        self._check_remaining(size)
        self._file.seek(size, os.SEEK_CUR)

    def _check_remaining(self, size: int) -> None:
        if self._file.tell() + size > self.file_size:
            raise OSError(f"the file is truncated: its header extends past byte {self.file_size:,}")
