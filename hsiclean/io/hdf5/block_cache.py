"""Cache a compressed variable in an anonymous temporary file, so that each chunk is decoded and encoded only once.

Sections overlap, and are not aligned with chunks. Without the cache, a file with one chunk per band would be decoded
completely for every section.
"""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsiclean.errors import InputError
from hsiclean.io.common.arrays import slices_to_ranges
from hsiclean.io.common.limits import MAX_BLOCK_BYTES
from hsiclean.io.common.raw import open_scratch_file, read_at, write_at
from hsiclean.io.hdf5.chunk_codec import ChunkCodec, Slices
from hsiclean.io.hdf5.composite import CompositeArray
from hsiclean.io.hdf5.container import Variable
from hsiclean.io.hdf5.filters import Origin, iter_grid_origins, list_filter_ids


class CacheLimits(NamedTuple):
    """The sizes that tune a `BlockCache`. They do not affect the values that it reads or writes."""

    block_bytes: int = 4 << 20  # the maximum size of a block, unless one chunk is larger. Empirical.
    # A memory budget for the blocks of all threads together. Each is in memory about four times while it is decoded.
    concurrent_bytes: int = 32 << 20
    # For smaller chunks, one Python call per chunk costs more than parallel decoding saves. Empirical.
    min_direct_read_bytes: int = 64 << 10


DEFAULT_CACHE_LIMITS = CacheLimits()
# The blocks of a remote container are smaller, so that a window transfers few chunks outside it.
REMOTE_CACHE_LIMITS = CacheLimits(block_bytes=128 << 10)


class _Overlap(NamedTuple):
    """The intersection of a block with a requested region."""

    block_origin: Origin
    block_slices: Slices  # relative to the block
    request_slices: Slices  # relative to the requested region


def is_filtered(variable: Variable) -> bool:
    """Return whether the variable's chunks are encoded, by an HDF5 filter or by another library's compression."""
    return bool(list_filter_ids(variable.dataset) or getattr(variable.dataset, "is_encoded", False))


class BlockStore:
    """The temporary file and the threads that the caches of one container share.

    Parameters
    ----------
    directory : where the temporary file is created, or None for the system's temporary directory.
    thread_count : the maximum number of threads that decode or encode.
    resources : closes the temporary file and the thread pools.
    limits : the block size and the memory budget.
    """

    def __init__(self, directory: Path | None, thread_count: int, resources: ExitStack, limits: CacheLimits) -> None:
        self.limits = limits
        self.thread_count = thread_count
        self._directory = directory
        self._resources = resources
        self._caches: list[BlockCache] = []
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by thread count
        self._file_lock = threading.Lock()
        self._file_size = 0

    def open_array(self, variable: Variable, discard_existing: bool = False) -> Any:
        """Return an array that is read and written as `variable` is, through a cache wherever it is compressed.

        With `discard_existing`, a cache starts from zeros and decodes nothing, because every value will be overwritten.
        """
        dataset = variable.dataset
        if isinstance(dataset, CompositeArray):
            discard_parts = discard_existing and dataset.overwrites_parts
            return dataset.replace_parts([self.open_array(part, discard_parts) for part in dataset.parts])
        if not is_filtered(variable):
            return variable
        if not self._caches:
            self._file = open_scratch_file(self._directory, self._resources)
        self._caches.append(BlockCache(variable, self, discard_existing))
        return self._caches[-1]

    def flush(self) -> None:
        """Write the contents of every cache to its variable."""
        for cache in self._caches:
            cache.flush()

    def get_pool(self, thread_count: int) -> ThreadPoolExecutor:
        """Return the pool of `thread_count` threads."""
        if thread_count not in self._pools:
            self._pools[thread_count] = self._resources.enter_context(ThreadPoolExecutor(thread_count))
        return self._pools[thread_count]

    def append(self, byte_count: int, block: np.ndarray | None) -> int:
        """Add `block`, or `byte_count` zeros if it is None, to the file. Return its offset in bytes."""
        with self._file_lock:
            offset = self._file_size
            self._file_size += byte_count
            if block is None:
                self._file.truncate(self._file_size)
            else:
                write_at(self._file, offset, block)
        return offset

    def read(self, offset: int, out: np.ndarray) -> None:
        """Fill the contiguous array `out` from the byte `offset` of the file."""
        with self._file_lock:
            read_at(self._file, offset, out)

    def write(self, offset: int, values: np.ndarray) -> None:
        """Overwrite the file with `values` from the byte `offset`."""
        with self._file_lock:
            write_at(self._file, offset, values)


class BlockCache:
    """A variable of two or three dimensions, read and written by slices through blocks of whole chunks.

    Each block is decoded on first access. Writes reach the variable only through `flush`. `BlockStore.open_array`
    creates it, and describes the parameters.
    """

    def __init__(self, variable: Variable, store: BlockStore, discard_existing: bool) -> None:
        self.shape = variable.shape
        self.dtype = variable.dtype
        self._store = store
        self._discard_existing = discard_existing
        self._codec = ChunkCodec(variable, store.limits.min_direct_read_bytes)
        if self._codec.chunk_bytes > MAX_BLOCK_BYTES:
            raise InputError(
                f"{variable.path} has chunks of shape {self._codec.chunk_shape}, which exceed the limit of "
                f"{MAX_BLOCK_BYTES:,} bytes. Rechunk it with h5repack."
            )
        self._block_shape = self._choose_block_shape(store.limits.block_bytes)
        block_bytes = math.prod(self._block_shape) * self.dtype.itemsize
        self._thread_count = max(min(store.thread_count, store.limits.concurrent_bytes // block_bytes), 1)
        self._pool = store.get_pool(self._thread_count)
        self._block_offsets: dict[Origin, int] = {}  # in the temporary file, in bytes

    def __getitem__(self, slices: Slices) -> np.ndarray:
        requested = slices_to_ranges(slices, self.shape)
        result = np.empty(tuple(map(len, requested)), self.dtype)

        def copy_overlap(overlap: _Overlap) -> None:
            origin, block_slices, request_slices = overlap
            result[request_slices] = self._read_slab(origin, block_slices[0])[:, *block_slices[1:]]

        list(self._pool.map(copy_overlap, self._iter_overlaps(requested)))
        return result

    def __setitem__(self, slices: Slices, values: np.ndarray) -> None:
        for origin, block_slices, request_slices in self._iter_overlaps(slices_to_ranges(slices, self.shape)):
            slab = self._read_slab(origin, block_slices[0])
            slab[:, *block_slices[1:]] = values[request_slices]
            self._store.write(self._block_offsets[origin] + block_slices[0].start * slab[0].nbytes, slab)

    def flush(self) -> None:
        """Write every cached block to the variable, with the variable's own chunk shape and filters."""

        def encode_block(origin: Origin) -> Callable[[], None]:
            return self._codec.encode_block(self._get_block_slices(origin), self._read_slab(origin, slice(None)))

        origins = sorted(self._block_offsets)
        batch_size = 2 * self._thread_count
        for start in range(0, len(origins), batch_size):
            # Blocks are written in order, so that the file's layout does not depend on thread timing.
            for write_block in self._pool.map(encode_block, origins[start : start + batch_size]):
                write_block()

    def _choose_block_shape(self, max_block_bytes: int) -> tuple[int, ...]:
        """Extend the chunk shape by whole chunks, the fastest axis first."""
        block_shape = list(self._codec.chunk_shape)
        for axis in reversed(range(len(self.shape))):
            multiple = max(max_block_bytes // (math.prod(block_shape) * self.dtype.itemsize), 1)
            block_shape[axis] = min(block_shape[axis] * multiple, self.shape[axis])
        return tuple(block_shape)

    def _get_block_slices(self, origin: Origin) -> Slices:
        return tuple(
            slice(start, min(start + size, length))
            for start, size, length in zip(origin, self._block_shape, self.shape, strict=True)
        )

    def _iter_overlaps(self, requested: list[range]) -> Iterator[_Overlap]:
        for origin in iter_grid_origins(requested, self._block_shape):
            block_slices, request_slices = [], []
            for block, request in zip(self._get_block_slices(origin), requested, strict=True):
                start = max(block.start, request.start)
                stop = min(block.stop, request.stop)
                block_slices.append(slice(start - block.start, stop - block.start))
                request_slices.append(slice(start - request.start, stop - request.start))
            yield _Overlap(origin, tuple(block_slices), tuple(request_slices))

    def _read_slab(self, origin: Origin, first_axis_slice: slice) -> np.ndarray:
        """Return a slice of the block at `origin` along its first axis, and cache the block if it is new."""
        block_slices = self._get_block_slices(origin)
        block_shape = [axis_slice.stop - axis_slice.start for axis_slice in block_slices]
        slab_indices = range(block_shape[0])[first_axis_slice]
        slab_shape = (len(slab_indices), *block_shape[1:])
        if origin in self._block_offsets:
            slab = np.empty(slab_shape, self.dtype)
            self._store.read(self._block_offsets[origin] + slab_indices.start * slab[0].nbytes, slab)
            return slab
        block = None if self._discard_existing else self._codec.read_block(block_slices)
        self._block_offsets[origin] = self._store.append(math.prod(block_shape) * self.dtype.itemsize, block)
        return np.zeros(slab_shape, self.dtype) if block is None else block[first_axis_slice]
