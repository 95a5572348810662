"""Windowed reading and writing of uncompressed cubes with any axis order.

A *run* is a part of a window that is contiguous in the file. A window with long runs is transferred with one system
call per run. A window with many short runs is copied through a memory map.
"""

import errno
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from io import BufferedReader, FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.io.common.arrays import AxisOrder, slices_to_window
from hsiclean.io.common.deferred import SparseFile, open_input_file

# The axis order of each ENVI interleave: band sequential, band interleaved by line, band interleaved by pixel.
INTERLEAVES: dict[str, AxisOrder] = {"bsq": (0, 1, 2), "bil": (1, 0, 2), "bip": (1, 2, 0)}


class TransferLimits(NamedTuple):
    """Sizes that select and bound the transfer methods of a `RawCube`."""

    # For shorter runs, one system call per run costs more than a memory map. Empirical.
    min_run_bytes: int = 16 << 10
    # The memory budget for one map, because mapped pages count toward the process's resident memory.
    max_mapped_bytes: int = 16 << 20
    # Non-contiguous data is reordered in buffers of this size, so that it stays in the CPU cache.
    max_reorder_bytes: int = 1 << 20


DEFAULT_TRANSFER_LIMITS = TransferLimits()


def read_first_bytes(path: Path, byte_count: int) -> bytes:
    """Read up to `byte_count` bytes from the start of a file."""
    with BufferedReader(open_input_file(path)) as file:
        return file.read(byte_count)


def read_at(file: FileIO, offset: int, out: np.ndarray) -> None:
    """Fill an array with the bytes at an offset, or raise `OSError` if the file ends first.

    Parameters
    ----------
    file : unbuffered file, open for reading.
    offset : position in the file, in bytes.
    out : C-contiguous array of any shape and dtype, which is overwritten.
    """
    file.seek(offset)
    remaining = out.reshape(-1).view(np.uint8).data
    while remaining:
        byte_count = file.readinto(remaining)
        if not byte_count:
            raise OSError(f"the file is truncated: expected {out.nbytes:,} bytes at offset {offset:,}")
        remaining = remaining[byte_count:]


def write_at(file: FileIO, offset: int, values: np.ndarray) -> None:
    """Write all bytes of an array, in C order, at an offset.

    Parameters
    ----------
    file : unbuffered file, open for writing.
    offset : position in the file, in bytes.
    values : array of any shape, dtype and memory layout.
    """
    file.seek(offset)
    remaining = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    while remaining:
        byte_count = file.write(remaining)
        remaining = remaining[byte_count:]


def open_scratch_file(directory: Path | None, resources: ExitStack) -> FileIO:
    """Open an anonymous file in `directory`, or in the temporary directory. Closing `resources` deletes it."""
    file = resources.enter_context(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115
    return resources.enter_context(FileIO(file.fileno(), "r+", closefd=False))


def preallocate_file(file: FileIO, byte_count: int) -> bool:
    """Resize `file`. Return True if the file system reserved the space, so that writes cannot fail on a full disk."""
    file.truncate(byte_count)
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, byte_count)
            return True
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    return False


def check_file_size(path: Path, expected_bytes: int, allow_larger: bool = False) -> None:
    """Raise `OSError` if the file is smaller than `expected_bytes`, or if it is larger without `allow_larger`."""
    actual_bytes = path.stat().st_size
    _check_not_truncated(actual_bytes, expected_bytes)
    if actual_bytes > expected_bytes and not allow_larger:
        raise OSError(f"the file has {actual_bytes:,} bytes, expected {expected_bytes:,}")


def _check_not_truncated(actual_bytes: int, expected_bytes: int) -> None:
    if actual_bytes < expected_bytes:
        raise OSError(f"the file is truncated: it has {actual_bytes:,} bytes, expected {expected_bytes:,}")


class FramePadding(NamedTuple):
    """Bytes that are not samples, as in ENVI's `major frame offsets` and `minor frame offsets`."""

    major: tuple[int, int] = (0, 0)  # bytes before and after each step along the outermost axis
    minor: tuple[int, int] = (0, 0)  # bytes before and after each step along the middle axis

    def count_bytes(self, stored_shape: tuple[int, ...]) -> int:
        """Return the total padding, in bytes, of an array whose shape in the file's axis order is `stored_shape`."""
        return stored_shape[0] * (sum(self.major) + stored_shape[1] * sum(self.minor))


class RawCube:
    """An uncompressed cube in a file.

    Parameters
    ----------
    file : unbuffered file that contains the cube.
    offset : position of the cube in the file, in bytes.
    shape : (bands, rows, cols).
    dtype : stored dtype, including its byte order.
    axes : axis order in the file.
    padding : padding around the frames, if any.
    limits : buffer sizes for transfers.

    Attributes
    ----------
    end_offset : position just after the last sample, in bytes.
    is_allocated : whether the file system has reserved the cube's space.
    """

    def __init__(
        self,
        file: FileIO,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        axes: AxisOrder,
        padding: FramePadding | None = None,
        limits: TransferLimits = DEFAULT_TRANSFER_LIMITS,
    ) -> None:
        self._file = file
        self._dtype = dtype
        self._axes = axes
        self._limits = limits
        self._band_count = shape[0]
        self._stored_shape = tuple(shape[axis] for axis in axes)

        major, minor = padding or FramePadding()
        self._has_major_padding = any(major)
        self._has_minor_padding = any(minor)
        line_stride = self._stored_shape[2] * dtype.itemsize + sum(minor)
        plane_stride = self._stored_shape[1] * line_stride + sum(major)
        self._strides = (plane_stride, line_stride, dtype.itemsize)
        self._first_sample_offset = offset + major[0] + minor[0]
        self.end_offset = offset + self._stored_shape[0] * plane_stride - major[1] - minor[1]
        self.is_allocated = False

    def allocate(self) -> None:
        """Resize the file to end with the cube, and reserve its disk space where the file system supports that."""
        self.is_allocated = preallocate_file(self._file, self.end_offset)

    def check_not_truncated(self) -> None:
        """Raise `OSError` if the file ends before the cube does."""
        _check_not_truncated(os.fstat(self._file.fileno()).st_size, self.end_offset)

    def read(self, window: Window, bands: range | None = None) -> np.ndarray:
        """Read a window.

        Parameters
        ----------
        window : pixels to read.
        bands : consecutive band indices to read. The default is all bands.

        Returns
        -------
        (bands, window.height, window.width) array with the stored values, in the stored dtype with native byte order.
        It is a transposed view of a new array that has the file's axis order.
        """
        self.check_not_truncated()
        offset, block_shape = self._locate_block(window, bands or range(self._band_count))
        block = np.empty(block_shape, self._dtype.newbyteorder("="))
        stored_view = block.view(self._dtype)
        if isinstance(self._file, SparseFile):
            plane_indices, line_indices = np.ogrid[: block_shape[0], : block_shape[1]]
            line_offsets = offset + plane_indices * self._strides[0] + line_indices * self._strides[1]
            self._file.fetch_ranges(line_offsets.ravel(), block_shape[2] * self._dtype.itemsize)
        if self._has_short_runs(block):
            self._copy_mapped(offset, stored_view, mmap.ACCESS_READ)
        else:
            for run_offset, run in self._iter_runs(offset, stored_view):
                read_at(self._file, run_offset, run)
        if not self._dtype.isnative:
            block.byteswap(inplace=True)
        return block.transpose(np.argsort(self._axes))

    def write(self, window: Window, data: np.ndarray, first_band: int = 0) -> None:
        """Write a window.

        Parameters
        ----------
        window : destination pixels.
        data : (bands, window.height, window.width) array in the stored dtype, with any memory layout.
        first_band : index of the band that receives `data[0]`.
        """
        offset, _ = self._locate_block(window, range(first_band, first_band + len(data)))
        block = data.transpose(self._axes)
        # Writing to a mapped page on a full disk crashes the process, so only reserved space is mapped.
        if self.is_allocated and self._has_short_runs(block):
            self._copy_mapped(offset, block, mmap.ACCESS_WRITE)
        else:
            for run_offset, run in self._iter_runs(offset, block):
                self._write_run(run_offset, run)

    def _write_run(self, offset: int, run: np.ndarray) -> None:
        bytes_per_index = run[:1].nbytes
        step = len(run) if run.flags.c_contiguous else max(1, self._limits.max_reorder_bytes // bytes_per_index)
        for start in range(0, len(run), step):
            write_at(self._file, offset + start * bytes_per_index, run[start : start + step])

    def _locate_block(self, window: Window, bands: range) -> tuple[int, tuple[int, ...]]:
        """Return the byte offset of the window's first sample, and its shape in the file's axis order."""
        origin = (bands.start, window.row, window.col)
        shape = (len(bands), window.height, window.width)
        offset = self._first_sample_offset + self._compute_offset(origin[axis] for axis in self._axes)
        return offset, tuple(shape[axis] for axis in self._axes)

    def _compute_offset(self, stored_index: Iterable[int]) -> int:
        """Convert indices along the leading stored axes to a distance in bytes."""
        return sum(int(index) * stride for index, stride in zip(stored_index, self._strides, strict=False))

    def _count_noncontiguous_axes(self, block: np.ndarray) -> int:
        """Return the number of leading axes of `block` that must be indexed to obtain a run."""
        if self._has_minor_padding or block.shape[2] < self._stored_shape[2]:
            return 2
        if self._has_major_padding or block.shape[1] < self._stored_shape[1]:
            return 1
        return 0

    def _has_short_runs(self, block: np.ndarray) -> bool:
        return self._count_noncontiguous_axes(block) == 2 and block[0, 0].nbytes < self._limits.min_run_bytes

    def _iter_runs(self, offset: int, block: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the byte offset and the view of each run of `block`, which starts at `offset`."""
        leading_shape = block.shape[: self._count_noncontiguous_axes(block)]
        for index in np.ndindex(leading_shape):
            yield offset + self._compute_offset(index), block[index]

    def _copy_mapped(self, offset: int, block: np.ndarray, access: int) -> None:
        """Copy between `block` and the file through a sequence of memory maps of bounded size."""
        plane_step, line_step = (max(1, self._limits.max_mapped_bytes // stride) for stride in self._strides[:2])
        for plane in range(0, block.shape[0], plane_step):
            for line in range(0, block.shape[1], line_step):
                chunk = block[plane : plane + plane_step, line : line + line_step]
                mapped = self._map_chunk(offset + self._compute_offset((plane, line)), chunk.shape, access)
                if access == mmap.ACCESS_READ:
                    np.copyto(chunk, mapped)
                else:
                    np.copyto(mapped, chunk)
                del mapped  # unmaps this chunk before the next one is mapped

    def _map_chunk(self, offset: int, shape: tuple[int, ...], access: int) -> np.ndarray:
        """Return a memory-mapped array of `shape` that starts at `offset`. Deleting the array unmaps it."""
        alignment_bytes = offset % mmap.ALLOCATIONGRANULARITY
        last_sample_offset = self._compute_offset(size - 1 for size in shape)
        byte_count = alignment_bytes + last_sample_offset + self._dtype.itemsize
        memory_map = mmap.mmap(self._file.fileno(), byte_count, access=access, offset=offset - alignment_bytes)
        return np.ndarray(shape, self._dtype, buffer=memory_map, offset=alignment_bytes, strides=self._strides)


def create_raw_cubes(
    file: FileIO,
    offsets: Sequence[int],
    shapes_and_dtypes: Iterable[tuple[tuple[int, ...], np.dtype]],
    axes: AxisOrder,
) -> list[RawCube]:
    """Create writable cubes in a file that already has its final size, and reserve the file's disk space.

    Parameters
    ----------
    file : unbuffered file, open for reading and writing.
    offsets : position of each cube, in bytes.
    shapes_and_dtypes : (bands, rows, cols) and the stored dtype of each cube.
    axes : axis order of all cubes.
    """
    cubes = [
        RawCube(file, offset, shape, dtype, axes)
        for offset, (shape, dtype) in zip(offsets, shapes_and_dtypes, strict=False)
    ]
    is_allocated = preallocate_file(file, os.fstat(file.fileno()).st_size)
    for cube in cubes:
        cube.is_allocated = is_allocated
    return cubes


class RawArray:
    """A `StoredArray` over uncompressed data, which is read and written by three slices of step 1.

    Parameters
    ----------
    file : unbuffered file that contains the array.
    offset : position of the array in the file, in bytes.
    dtype : stored dtype, including its byte order. Slices are returned in native byte order.
    shape : sizes of the three axes.
    column_major : whether the array is stored in Fortran order.
    padding : padding around the frames, if any.
    """

    def __init__(
        self,
        file: FileIO,
        offset: int,
        dtype: np.dtype,
        shape: tuple[int, ...],
        column_major: bool = False,
        padding: FramePadding | None = None,
    ) -> None:
        self.shape = shape
        self.dtype = dtype.newbyteorder("=")
        self._stored_dtype = dtype
        axes = (2, 1, 0) if column_major else (0, 1, 2)
        self._cube = RawCube(file, offset, shape, dtype, axes, padding)
        self._cube.check_not_truncated()

    def __getitem__(self, slices: tuple[slice, ...]) -> np.ndarray:
        window, planes = slices_to_window(slices, self.shape)
        return self._cube.read(window, planes)

    def __setitem__(self, slices: tuple[slice, ...], values: np.ndarray) -> None:
        window, planes = slices_to_window(slices, self.shape)
        self._cube.write(window, values.astype(self._stored_dtype, copy=False), planes.start)
