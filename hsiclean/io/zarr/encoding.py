"""The format version, the compressor and the chunks of a new Zarr store. The option names are those of GDAL."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numcodecs
from zarr import codecs

from hsiclean.errors import UsageError
from hsiclean.io.common.limits import MAX_BLOCK_BYTES
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.output_formats import check_option_names, get_option_choice

_CHUNK_SIZE = 128  # pixels along each spatial axis. The sections of a scene start at multiples of this.
_MAX_CHUNK_BYTES = 4 << 20  # limits the bands of a chunk. Object stores are efficient from about 1 MiB per request.
# Each compressor for formats 2 and 3. Blosc with LZ4 is xarray's default in format 2.
_COMPRESSORS: dict[str, dict[int, Any]] = {
    "BLOSC": {
        2: numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE),
        3: codecs.BloscCodec(cname="lz4", shuffle="shuffle"),
    },
    "ZSTD": {2: numcodecs.Zstd(level=1), 3: codecs.ZstdCodec(level=1)},
    "NONE": {2: None, 3: None},
}


class ZarrEncoding(NamedTuple):
    """How the cube of a new store is stored."""

    zarr_format: Literal[2, 3]
    compressor: Any  # a codec of that format, or None
    chunks: tuple[int, ...]  # (bands, rows, cols)


def resolve_encoding(metadata: Metadata, options: Mapping[str, str]) -> ZarrEncoding:
    """Apply the creation options FORMAT, COMPRESS and BLOCKSIZE to the defaults, or raise `UsageError`."""
    check_option_names(options, "Zarr", ("FORMAT", "COMPRESS", "BLOCKSIZE"))
    # Format 2 is the default because every version of xarray, zarr and GDAL reads it.
    zarr_format: Literal[2, 3] = 3 if get_option_choice(options, "FORMAT", ("ZARR_V2", "ZARR_V3")) == "ZARR_V3" else 2
    compressor = _COMPRESSORS[get_option_choice(options, "COMPRESS", _COMPRESSORS) or "BLOSC"][zarr_format]
    chunks = _parse_chunks(options["BLOCKSIZE"], metadata) if "BLOCKSIZE" in options else _choose_chunks(metadata)
    return ZarrEncoding(zarr_format, compressor, chunks)


def _choose_chunks(metadata: Metadata) -> tuple[int, ...]:
    """Divide the bands evenly among the fewest chunks of at most `_MAX_CHUNK_BYTES`."""
    band_count, *image_shape = metadata.shape
    tile_shape = [min(size, _CHUNK_SIZE) for size in image_shape]
    max_band_count = _MAX_CHUNK_BYTES // (math.prod(tile_shape) * metadata.dtype.itemsize)
    return math.ceil(band_count / math.ceil(band_count / max_band_count)), *tile_shape


def _parse_chunks(text: str, metadata: Metadata) -> tuple[int, ...]:
    if not re.fullmatch(r"([1-9][0-9]{0,17}, *){2}[1-9][0-9]{0,17}", text):
        raise UsageError(
            f"the creation option BLOCKSIZE must be three positive integers, BANDS,ROWS,COLS, not {text!r}."
        )
    chunks = tuple(map(min, map(int, text.split(",")), metadata.shape))
    chunk_bytes = math.prod(chunks) * metadata.dtype.itemsize
    if chunk_bytes >= MAX_BLOCK_BYTES:
        raise UsageError(
            f"BLOCKSIZE={text} gives chunks of {chunk_bytes:,} bytes, but they must be under {MAX_BLOCK_BYTES:,} bytes."
        )
    return chunks
