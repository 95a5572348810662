"""The local copy of a remote file, which is filled by range requests as it is read. No byte is transferred twice."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.core.reference_counted import ReferenceCountedContext
from hsiclean.core.urls import Url
from hsiclean.errors import InputError
from hsiclean.io.common.deferred import DeferredFile, SparseFile
from hsiclean.io.common.limits import MAX_CUBE_BYTES
from hsiclean.io.sources.mirror import check_scratch_space, translate_scratch_errors
from hsiclean.io.sources.transport import MAX_CONCURRENT_REQUESTS, Transport, run_requests

_BLOCK_BYTES = 16 << 10  # the unit of transfer
_MAX_GAP_BLOCKS = 4  # ranges that are at most this far apart share a request
_MAX_REQUEST_BLOCKS = 256  # a memory budget: 4 MiB for each concurrent request
_MIN_READ_AHEAD_BYTES = 32 << 10
_MAX_READ_AHEAD_BYTES = MAX_CONCURRENT_REQUESTS * _MAX_REQUEST_BLOCKS * _BLOCK_BYTES


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    yield
    if was_enabled:
        gc.enable()


# h5py holds its global lock while it reads a file object, and needs that lock to free any of its objects. A collection
# in a thread that serves the read would therefore deadlock.
_GARBAGE_COLLECTION_PAUSE = ReferenceCountedContext(_disable_garbage_collection)


class RemoteFile(DeferredFile):
    """The content of the file at `url`.

    Parameters
    ----------
    url, transport : the file and its client.
    size : in bytes.
    copy_path : an unused path for the sparse local copy.
    resources : closes the handles of the copy, before its directory is removed.
    failures : receives the error of a failed transfer, which a library may catch and only log.
    """

    def __init__(
        self,
        url: Url,
        transport: Transport,
        size: int,
        copy_path: Path,
        resources: ExitStack,
        failures: list[InputError],
    ) -> None:
        self.size = size
        self._url = url
        self._transport = transport
        self._copy_path = copy_path
        self._resources = resources
        self._failures = failures
        self._lock = threading.Lock()
        self._error: InputError | None = None

    def open(self, path: Path) -> SparseFile:
        self._create_copy()
        return self._resources.enter_context(_RemoteFileHandle(self._copy_path, path, self))

    def fetch(self, path: Path) -> None:
        self._create_copy()
        self.fetch_ranges(np.array([0]), self.size)
        self.replace_placeholder(path)

    def replace_placeholder(self, path: Path) -> None:
        """Make `path` another name of the copy."""
        if not path.samefile(self._copy_path):
            path.unlink()
            path.hardlink_to(self._copy_path)

    def has_range(self, offset: int, byte_count: int) -> bool:
        """Return whether the copy has all bytes of a range."""
        return bool(self._has_block[offset // _BLOCK_BYTES : -(-(offset + byte_count) // _BLOCK_BYTES)].all())

    def fetch_ranges(self, offsets: np.ndarray, byte_counts: np.ndarray | int) -> bool:
        """Implement `SparseFile.fetch_ranges`. After a failure, every call raises the same error without a request."""
        with self._lock:
            if self._error:
                raise self._error
            block_ranges = list(self._plan_requests(offsets, byte_counts))
            try:
                if block_ranges:
                    check_scratch_space(self._url, sum(map(len, block_ranges)) * _BLOCK_BYTES)
                    run_requests(self._fetch_blocks, block_ranges)
            except InputError as error:
                self._error = error
                self._failures.append(error)
                raise
        return bool(block_ranges)

    def _create_copy(self) -> None:
        if self._copy_path.exists():
            return
        if self.size > MAX_CUBE_BYTES:
            raise InputError(f"{self._url} has {self.size:,} bytes, more than the limit of {MAX_CUBE_BYTES >> 40} TiB.")
        self._has_block = np.zeros(-(-self.size // _BLOCK_BYTES), bool)
        with translate_scratch_errors(self._url), self._copy_path.open("wb") as file:
            file.truncate(self.size)

    def _plan_requests(self, offsets: np.ndarray, byte_counts: np.ndarray | int) -> Iterator[range]:
        """Yield the missing blocks of the byte ranges, as one range of block indices per request."""
        if not len(offsets):
            return
        order = np.argsort(offsets)
        start_blocks = offsets[order] // _BLOCK_BYTES
        stop_blocks = np.maximum.accumulate(-(-(offsets + byte_counts)[order] // _BLOCK_BYTES))
        is_gap = start_blocks[1:] > stop_blocks[:-1] + _MAX_GAP_BLOCKS
        for start, stop in zip(start_blocks[np.r_[True, is_gap]], stop_blocks[np.r_[is_gap, True]], strict=True):
            edges = start + np.flatnonzero(np.diff(self._has_block[start:stop], prepend=True, append=True))
            for run_start, run_stop in edges.reshape(-1, 2).tolist():
                for first_block in range(run_start, run_stop, _MAX_REQUEST_BLOCKS):
                    yield range(first_block, min(first_block + _MAX_REQUEST_BLOCKS, run_stop))

    def _fetch_blocks(self, blocks: range) -> None:
        byte_range = range(blocks.start * _BLOCK_BYTES, min(blocks.stop * _BLOCK_BYTES, self.size))
        content = self._transport.read(self._url, byte_range)
        with translate_scratch_errors(self._url), self._copy_path.open("r+b") as file:
            file.seek(byte_range.start)
            file.write(content)
        self._has_block[blocks.start : blocks.stop] = True


class _RemoteFileHandle(SparseFile):
    """An open handle of the copy at `copy_path`. It reads ahead in proportion to the current sequential read."""

    def __init__(self, copy_path: Path, placeholder: Path, remote_file: RemoteFile) -> None:
        super().__init__(copy_path)
        self.name = str(placeholder)
        self._remote_file = remote_file
        self._sequence_start = self._sequence_stop = 0

    def __repr__(self) -> str:
        return self.name  # h5py reports this as the file's name

    def fetch_ranges(self, offsets: np.ndarray, byte_counts: np.ndarray | int) -> bool:
        return self._remote_file.fetch_ranges(offsets, byte_counts)

    def replace_placeholder(self) -> None:
        self._remote_file.replace_placeholder(Path(self.name))

    def read(self, size: int | None = -1, /) -> bytes:
        self._prepare_read(self._remote_file.size if size is None or size < 0 else size)
        return super().read(size)

    def readall(self) -> bytes:
        self._prepare_read(self._remote_file.size)
        return super().readall()

    def readinto(self, buffer: Any, /) -> int:
        self._prepare_read(memoryview(buffer).nbytes)
        return super().readinto(buffer)

    def _prepare_read(self, byte_count: int) -> None:
        offset = self.tell()
        if abs(offset - self._sequence_stop) > _MIN_READ_AHEAD_BYTES:
            self._sequence_start = offset
        self._sequence_stop = offset + byte_count
        if not self._remote_file.has_range(offset, byte_count):
            read_ahead_bytes = np.clip(
                (offset - self._sequence_start) // 2, _MIN_READ_AHEAD_BYTES, _MAX_READ_AHEAD_BYTES
            )
            with _GARBAGE_COLLECTION_PAUSE:
                self.fetch_ranges(np.array([offset]), min(byte_count + int(read_ahead_bytes), self._remote_file.size))
