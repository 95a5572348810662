"""Encode and decode chunks outside HDF5, whose global lock would block the other threads.

For a cube of EMIT's size, ISA-L compresses in 2 s what zlib compresses to the same size in 30 s, and decompresses in
2 s against zlib's 3.5 s.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from hsiclean.io.hdf5.container import Variable
from hsiclean.io.hdf5.decompression import decompress_deflate, import_zlib
from hsiclean.io.hdf5.filters import (
    DEFLATE,
    PLUGIN_DECODERS,
    SHUFFLE,
    Origin,
    iter_grid_origins,
    list_filter_ids,
    read_encoded_chunk,
    translate_chunk_errors,
)
from hsiclean.io.hdf5.open import translate_hdf5_errors

Slices = tuple[slice, ...]

_COMPRESSION_LEVEL = 1


class ChunkCodec:
    """Reads and encodes blocks of whole chunks of a variable, from any thread.

    After an optional shuffle, it encodes deflate, and decodes deflate and `PLUGIN_DECODERS`. HDF5 handles every other
    pipeline, and reads the deflated chunks that are smaller than `min_direct_read_bytes`.
    """

    def __init__(self, variable: Variable, min_direct_read_bytes: int) -> None:
        dataset = variable.dataset
        filter_ids = list_filter_ids(dataset)
        self._variable = variable
        self._stored_dtype = dataset.dtype
        self.chunk_shape: tuple[int, ...] = dataset.chunks[-len(variable.shape) :]
        self.chunk_bytes = math.prod(self.chunk_shape) * dataset.dtype.itemsize
        self._is_shuffled = filter_ids[:1] == [SHUFFLE]
        codec_ids = filter_ids[1:] if self._is_shuffled else filter_ids
        is_direct = len(codec_ids) == 1 and math.prod(dataset.chunks[: -len(variable.shape)]) == 1
        self._zlib = import_zlib()
        self._can_encode = is_direct and codec_ids == [DEFLATE]
        self._decompress = PLUGIN_DECODERS.get(codec_ids[0]) if is_direct else None
        if self._can_encode and self.chunk_bytes >= min_direct_read_bytes:
            self._decompress = partial(decompress_deflate, self._zlib)

    def read_block(self, block_slices: Slices) -> np.ndarray:
        """Return the array at `block_slices`, which start on chunk boundaries, in the variable's dtype."""
        if not self._decompress:
            return self._variable[block_slices]
        block = np.empty([axis_slice.stop - axis_slice.start for axis_slice in block_slices], self._variable.dtype)
        for chunk_origin, target in self._iter_chunks(block_slices, block):
            encoded = self._read_encoded_chunk(chunk_origin)
            if encoded is None:
                target[:] = self._variable[_make_slices(chunk_origin[-block.ndim :], target.shape)]
            else:
                target[:] = self._decode_chunk(encoded)[_make_slices((0,) * block.ndim, target.shape)]
        return block

    def encode_block(self, block_slices: Slices, block: np.ndarray) -> Callable[[], None]:
        """Compress `block`, the values at `block_slices`, and return a function that writes it to the file."""
        if not self._can_encode:
            return partial(self._variable.__setitem__, block_slices, block)
        encoded_chunks = {
            origin: self._encode_chunk(values) for origin, values in self._iter_chunks(block_slices, block)
        }

        def write_chunks() -> None:
            with translate_hdf5_errors():
                for origin, encoded in encoded_chunks.items():
                    self._variable.dataset.id.write_direct_chunk(origin, encoded)

        return write_chunks

    def _iter_chunks(self, block_slices: Slices, block: np.ndarray) -> Iterator[tuple[Origin, np.ndarray]]:
        """Yield each chunk's origin in the dataset, with its view of `block`."""
        for local_origin in iter_grid_origins([range(size) for size in block.shape], self.chunk_shape):
            origin = (axis_slice.start + index for axis_slice, index in zip(block_slices, local_origin, strict=True))
            yield (*self._variable.leading_indices, *origin), block[_make_slices(local_origin, self.chunk_shape)]

    def _read_encoded_chunk(self, origin: Origin) -> bytes | None:
        """Return None for a chunk that HDF5 must read: one that was never written, or that skipped a filter."""
        with translate_hdf5_errors():
            chunk = read_encoded_chunk(self._variable.dataset, origin)
        return chunk[1] if chunk and not chunk[0] else None

    def _encode_chunk(self, values: np.ndarray) -> bytes:
        if values.shape != self.chunk_shape:  # HDF5 stores an edge chunk at full size
            padding = [(0, full - actual) for full, actual in zip(self.chunk_shape, values.shape, strict=True)]
            values = np.pad(values, padding)
        content = np.ascontiguousarray(values, self._stored_dtype).reshape(-1, 1).view(np.uint8)  # (values, item size)
        if self._is_shuffled:
            content = np.stack(list(content.T))
        return bytes(self._zlib.compress(content.ravel(), _COMPRESSION_LEVEL))

    def _decode_chunk(self, encoded: bytes) -> np.ndarray:
        assert self._decompress is not None
        with translate_chunk_errors(self._variable.path):
            content = np.frombuffer(self._decompress(encoded, self.chunk_bytes), np.uint8)
        if self._is_shuffled:
            byte_planes = content.reshape(self._stored_dtype.itemsize, -1)
            content = np.stack(list(byte_planes), 1)
        return content.view(self._stored_dtype).reshape(self.chunk_shape)


def _make_slices(origin: Origin, shape: tuple[int, ...]) -> Slices:
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))
