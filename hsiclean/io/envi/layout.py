"""The keys of an ENVI header that describe how the samples are stored in the binary."""

import re
from typing import NamedTuple

import numpy as np

from hsiclean.errors import InputError
from hsiclean.io.common.raw import INTERLEAVES, FramePadding
from hsiclean.io.envi.entries import HeaderEntries
from hsiclean.io.envi.header_text import strip_inline_comment
from hsiclean.io.metadata.envi_keys import FRAME_OFFSET_KEYS

# ENVI's `data type` codes, with their NumPy types.
DATA_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 6: "c8", 9: "c16", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}


class BinaryLayout(NamedTuple):
    """The storage of a cube in an ENVI binary."""

    offset: int  # bytes before the first frame
    dtype: np.dtype  # in the file's byte order
    axes: tuple[int, ...]  # indices into (bands, rows, cols), slowest axis first
    is_gzipped: bool
    padding: FramePadding


def pop_interleave(entries: HeaderEntries, band_count: int, default_interleave: str | None) -> str:
    """Consume `interleave`. It is required unless there is a `default_interleave` or only one band."""
    interleave = strip_inline_comment(entries.pop_text("interleave")).lower()
    if not interleave and (default_interleave or band_count == 1):
        interleave = default_interleave or "bsq"
        entries.assumptions.append(f"The header has no interleave; {interleave} is assumed.")
    if interleave not in INTERLEAVES:
        problem = f"is {interleave[:40]!r}" if interleave else "is missing"
        raise InputError(f"'interleave' {problem}. Specify bsq, bil or bip.")
    return interleave


def pop_layout(entries: HeaderEntries, interleave: str) -> BinaryLayout:
    """Consume the data type, byte order, offset and compression keys. Raise InputError if one is invalid."""
    type_code = entries.pop_integer("data type")
    if type_code not in DATA_TYPES:
        raise InputError(f"'data type' is {type_code}, which is not a numeric type. Specify 1 to 5 or 12 to 15.")
    dtype = np.dtype(DATA_TYPES[type_code])
    if not entries.get_text("byte order") and dtype.itemsize > 1:
        entries.assumptions.append("The header has no byte order; little-endian is assumed.")
    byte_order = entries.pop_integer("byte order", default=0)
    if byte_order > 1:
        raise InputError(f"'byte order' is {byte_order}. Specify 0 for little-endian or 1 for big-endian.")
    padding = FramePadding(*(_pop_frame_offsets(entries, name) for name in FRAME_OFFSET_KEYS))
    return BinaryLayout(
        offset=entries.pop_integer("header offset", default=0),
        dtype=dtype.newbyteorder(">" if byte_order else "<"),
        axes=INTERLEAVES[interleave],
        is_gzipped=entries.pop_integer("file compression", default=0) != 0,
        padding=padding,
    )


def _pop_frame_offsets(entries: HeaderEntries, name: str) -> tuple[int, int]:
    """Return the padding before and after each frame, in bytes."""
    text = strip_inline_comment(entries.pop_text(name))
    if re.fullmatch(r"[0,.\s]*", text):
        return 0, 0
    match = re.fullmatch(r"(\d{1,9})[,\s]+(\d{1,9})[,\s]*", text)
    if not match:
        raise InputError(f"{name!r} is {text[:40]!r}. Specify the bytes before and after each frame, as in {{16, 0}}.")
    return int(match[1]), int(match[2])
