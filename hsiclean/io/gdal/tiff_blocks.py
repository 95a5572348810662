"""Structural checks of a TIFF. GDAL can open or write a truncated TIFF without reporting an error."""

from __future__ import annotations

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from hsiclean.io.common.deferred import open_input_file
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.metadata.encoding import decode_text

if TYPE_CHECKING:
    from tifffile import TiffFile

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders
_GDAL_METADATA_TAG = 42112
GEOTIFF_GRID_TAGS = (33550, 33922, 34264)  # ModelPixelScale, ModelTiepoint and ModelTransformation
_INVALID_OFFSET_MESSAGE = "the TIFF is truncated or corrupt: its directory has an offset past the end of the file"

logging.getLogger("tifffile").addHandler(logging.NullHandler())


class BlockTable(NamedTuple):
    """The strips or tiles of one TIFF page."""

    offsets: np.ndarray  # (blocks,) uint64, bytes from the start of the file
    byte_counts: np.ndarray  # (blocks,) uint64, 0 for a sparse block


def is_tiff(path: Path) -> bool:
    """Return whether the file starts with a TIFF or BigTIFF signature."""
    return read_first_bytes(path, 4) in _SIGNATURES


@contextmanager
def open_tiff(path: Path) -> Iterator[TiffFile]:
    """Open a TIFF with tifffile, ignoring any other files that its OME metadata names. Corruption raises OSError."""
    from tifffile import TiffFile, TiffFileError

    try:
        with (
            BufferedReader(open_input_file(path)) as file,
            TiffFile(file, _multifile=False, is_scanimage=False, is_lsm=False) as tiff,
        ):
            yield tiff
    except (TiffFileError, ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, struct.error) as error:
        raise OSError(f"the TIFF is truncated or corrupt ({error})") from error


def check_tiff_complete(path: Path, allow_sparse: bool = False) -> list[BlockTable]:
    """Raise OSError unless the file contains every directory and block, without reading the blocks.

    `allow_sparse` accepts blocks of zero bytes. Return the block table of each page.
    """
    with open_tiff(path) as tiff:
        file_size = tiff.filehandle.size
        block_tables = []
        for page in tiff.pages:
            next_ifd_offset = _validate_ifd(tiff, page)
            block_tables.append(
                BlockTable(np.array(page.dataoffsets, np.uint64), np.array(page.databytecounts, np.uint64))
            )
        if not block_tables or next_ifd_offset >= file_size:
            raise OSError(_INVALID_OFFSET_MESSAGE)
    for offsets, byte_counts in block_tables:
        if len(offsets) != len(byte_counts) or not len(offsets) or not (allow_sparse or byte_counts.all()):
            raise OSError("the TIFF lacks some of its strips or tiles")
        data_end = int((offsets + byte_counts).max())
        if data_end > file_size:
            raise OSError(f"the TIFF is truncated, at {file_size:,} of {data_end:,} bytes")
    return block_tables


def _validate_ifd(tiff: TiffFile, page: Any) -> int:
    """Check the tags in the image file directory (IFD) of `page`, and return the byte offset of the next IFD.

    tifffile only logs a tag value or a page that is outside the file.
    """
    from tifffile import TiffFileError, TiffTag

    tiff_format = tiff.tiff
    file = tiff.filehandle
    file.seek(page.offset)
    (tag_count,) = struct.unpack(tiff_format.tagnoformat, file.read(tiff_format.tagnosize))
    tag_offsets = range(file.tell(), file.tell() + tag_count * tiff_format.tagsize, tiff_format.tagsize)
    skipped_tag_offsets = set(tag_offsets) - {tag.offset for tag in page.tags}
    for offset in skipped_tag_offsets:
        try:
            TiffTag.fromfile(tiff, offset=offset)
        except TiffFileError as error:
            if "value offset" in str(error):  # a tag of an unknown type is not an error
                raise OSError(_INVALID_OFFSET_MESSAGE) from error
    file.seek(tag_offsets.stop)
    (next_ifd_offset,) = struct.unpack(tiff_format.offsetformat, file.read(tiff_format.offsetsize))
    return int(next_ifd_offset)


def has_malformed_gdal_metadata(path: Path) -> bool:
    """Return whether the first page has a GDAL_METADATA tag that is not well-formed XML, which GDAL ignores."""
    with open_tiff(path) as tiff:
        tag = tiff.pages.first.tags.get(_GDAL_METADATA_TAG)
        if tag is None:
            return False
        tiff.filehandle.seek(tag.valueoffset)
        content = tiff.filehandle.read(tag.valuebytecount).partition(b"\0")[0]
    try:
        ElementTree.fromstring(decode_text(content) or "<empty/>")
    except ElementTree.ParseError:
        return True
    return False
