"""Strict decoders for the chunks of HDF5's compression filters.

The plugins trust the sizes in a chunk. On a corrupt one they variously crash, loop forever, print to standard output or
return uninitialized memory. Each function here takes a chunk and the size in bytes of its content, and raises
`ValueError` unless the chunk has exactly that content. The formats are those of the HDF Group's filter registry.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

_BLOCK_HEADER = struct.Struct(">QI")  # of LZ4 and Bitshuffle: the size of the content, and that of a block
_BLOCK_PREFIX = struct.Struct(">I")  # the compressed size of a block
_BLOSC_HEADER = struct.Struct("<4xI4xI")  # the size of the content, and that of the chunk
_BITSHUFFLE_GROUP_LENGTH = 8  # Bitshuffle transposes multiples of this many values, and stores the rest unchanged
_BITSHUFFLE_LZ4 = 2
_BITSHUFFLE_ZSTANDARD = 3


def import_zlib() -> ModuleType:
    """Return ISA-L's equivalent of zlib or, because not every CPU has ISA-L, zlib itself."""
    return import_module("isal.isal_zlib" if find_spec("isal") else "zlib")


def decompress_deflate(zlib: ModuleType, encoded: bytes, size: int) -> bytes:
    """Decode a chunk of the deflate filter with the result of `import_zlib`."""
    return _decompress_stream(zlib.decompressobj(), zlib.error, encoded, size)


def decompress_bzip2(encoded: bytes, size: int) -> bytes:
    """Decode a chunk of the bzip2 filter."""
    import bz2

    return _decompress_stream(bz2.BZ2Decompressor(), OSError, encoded, size)


def decompress_zstandard(encoded: bytes, size: int) -> bytes:
    """Decode a chunk of the Zstandard filter."""
    from numcodecs import zstd

    decompress_frame = partial(_call_codec, zstd, encoded)
    content = decompress_frame(size)
    # numcodecs accepts a frame that declares less than the size of the buffer. Only such a frame fits a smaller one.
    try:
        decompress_frame(size - 1)
    except ValueError:
        return content
    raise ValueError(f"it decompresses to less than {size:,} bytes")


def decompress_lz4(encoded: bytes, size: int) -> bytes:
    """Decode a chunk of the LZ4 filter, in which an incompressible block is stored unchanged."""
    block_size = _read_block_size(encoded, size)
    blocks = _iter_blocks(encoded, (min(block_size, size - start) for start in range(0, size, block_size)))
    return b"".join(block if len(block) == length else _decompress_lz4_block(block, length) for block, length in blocks)


def check_blosc(encoded: bytes, size: int) -> None:
    """Check the sizes in the header of a Blosc chunk. Given those, Blosc checks the rest itself."""
    if _unpack(_BLOSC_HEADER, encoded, 0) != (size, len(encoded)):
        raise ValueError("its header has the wrong sizes")


def check_bitshuffle(parameters: Sequence[int], encoded: bytes, size: int) -> None:
    """Decompress every block of a Bitshuffle chunk. `parameters` are the filter's client data."""
    item_size, _, compression = (*parameters, 0, 0, 0, 0, 0)[2:5]
    if not item_size or size % item_size:
        raise ValueError(f"its filter has the item size {item_size}")
    if compression not in (_BITSHUFFLE_LZ4, _BITSHUFFLE_ZSTANDARD):
        if len(encoded) != size:
            raise ValueError(f"it has {len(encoded):,} bytes, expected {size:,}")
        return
    group_size = _BITSHUFFLE_GROUP_LENGTH * item_size
    block_size = _read_block_size(encoded, size)
    if block_size % group_size:
        raise ValueError(f"its block size {block_size:,} is not a multiple of {group_size}")
    trailing_size = size % group_size
    shuffled_size = size - trailing_size
    block_sizes = (min(block_size, shuffled_size - start) for start in range(0, shuffled_size, block_size))
    decompress_block = _decompress_lz4_block if compression == _BITSHUFFLE_LZ4 else decompress_zstandard
    if len(encoded) < _BLOCK_HEADER.size + trailing_size:
        raise ValueError("it is truncated")
    for block, length in _iter_blocks(encoded[: len(encoded) - trailing_size], block_sizes):
        decompress_block(block, length)


def _decompress_stream(decompressor: Any, error_type: type[Exception], encoded: bytes, size: int) -> bytes:
    try:
        content: bytes = decompressor.decompress(encoded, size + 1)
    except error_type as error:
        raise ValueError(str(error)) from error
    if len(content) != size or not decompressor.eof:
        raise ValueError(f"it does not decompress to {size:,} bytes")
    return content


def _call_codec(codec: ModuleType, encoded: bytes, size: int) -> bytes:
    """Decompress with a module of numcodecs, into a buffer that bounds the memory."""
    try:
        return codec.decompress(encoded, np.empty(size, np.uint8))
    except RuntimeError as error:
        raise ValueError(str(error)) from error


def _decompress_lz4_block(block: bytes, size: int) -> bytes:
    from numcodecs import lz4

    return _call_codec(lz4, struct.pack("<I", size) + block, size)  # numcodecs expects the size before the block


def _unpack(layout: struct.Struct, encoded: bytes, offset: int) -> tuple[int, ...]:
    if len(encoded) < offset + layout.size:
        raise ValueError("it is truncated")
    return layout.unpack_from(encoded, offset)


def _read_block_size(encoded: bytes, size: int) -> int:
    declared_size, block_size = _unpack(_BLOCK_HEADER, encoded, 0)
    if declared_size != size or not block_size:
        raise ValueError(f"its header declares {declared_size:,} bytes in blocks of {block_size:,}, expected {size:,}")
    return block_size


def _iter_blocks(encoded: bytes, block_sizes: Iterable[int]) -> Iterator[tuple[bytes, int]]:
    """Yield each compressed block after the header, with the size of its content."""
    offset = _BLOCK_HEADER.size
    for block_size in block_sizes:
        (compressed_size,) = _unpack(_BLOCK_PREFIX, encoded, offset)
        offset += _BLOCK_PREFIX.size + compressed_size
        if offset > len(encoded):
            raise ValueError("it is truncated")
        yield encoded[offset - compressed_size : offset], block_size
