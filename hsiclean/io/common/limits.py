"""Checks of dtype, size and disk space that run before anything is allocated or written."""

import math
import shutil
import sys
from pathlib import Path

import numpy as np

from hsiclean.errors import HsicleanError, InputError, OutputError

# The documented limits on a cube (docs/formats.md). They reject a corrupt header before its sizes are allocated.
MAX_BANDS = 8192
MAX_AXIS_PIXELS = 10_000_000
MAX_CUBE_BYTES = 2**42  # 4 TiB, uncompressed
# The memory budget for one compressed block or chunk, which must be decoded as a whole: 2 GiB.
MAX_BLOCK_BYTES = 2 << 30


def check_real_dtype(source_name: object, dtype: np.dtype, error_type: type[HsicleanError] = InputError) -> None:
    """Raise `error_type` unless `dtype` is an integer or floating-point type."""
    if dtype.kind == "c":
        raise error_type(
            f"{source_name} has the complex data type {dtype}. "
            "Save its magnitude, real part or imaginary part as a real-valued cube."
        )
    if dtype.kind not in "iuf":
        raise error_type(f"{source_name} has the unsupported data type {dtype}. Save the cube as integers or floats.")


def check_output_dtype(format_name: str, dtype: np.dtype) -> None:
    """Raise `OutputError` unless `dtype` suits a format that supports all integer types, float32 and float64."""
    if dtype == np.float16 or dtype.itemsize > 8:
        raise OutputError(f"{format_name} has no {dtype} type. Use --dtype float32.")


def check_cube_limits(
    source_name: object, shape: tuple[int, ...], dtype: np.dtype, error_type: type[HsicleanError] = InputError
) -> None:
    """Raise `error_type` unless a cube of `shape`, (bands, rows, cols), is real, non-empty and within the limits."""
    band_count, row_count, col_count = shape
    check_real_dtype(source_name, dtype, error_type)
    shape_text = f"{band_count:,} bands of {row_count:,} x {col_count:,} pixels"
    if min(shape) < 1:
        raise error_type(
            f"{source_name} has {shape_text}, but every dimension must be at least 1. Check its dimensions."
        )
    byte_count = math.prod(shape) * dtype.itemsize
    if band_count > MAX_BANDS or max(row_count, col_count) > MAX_AXIS_PIXELS or byte_count > MAX_CUBE_BYTES:
        raise error_type(
            f"{source_name} has {shape_text}, which exceeds the limit of {MAX_BANDS:,} bands, {MAX_AXIS_PIXELS:,} rows "
            f"or columns, and {MAX_CUBE_BYTES >> 40} TiB. Check its dimensions, or split the scene."
        )


def check_disk_space(path: Path, file_bytes: int, scratch_bytes: int = 0, written_bytes: int = 0) -> None:
    """Raise `OutputError` if the free disk space or the process's file-size limit would truncate an output.

    Parameters
    ----------
    path : path of the output.
    file_bytes : final size of the output.
    scratch_bytes : additional temporary space that is required on the same file system.
    written_bytes : the part of `file_bytes` that is on the disk already.
    """
    required_bytes = file_bytes + scratch_bytes - written_bytes
    available_bytes = shutil.disk_usage(path.parent).free
    if required_bytes > available_bytes:
        raise OutputError(
            f"insufficient disk space for {path}: {required_bytes:,} bytes required, {available_bytes:,} available. "
            "Free space or choose another output directory."
        )
    if sys.platform != "win32":
        import resource

        max_file_bytes, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if max_file_bytes != resource.RLIM_INFINITY and file_bytes > max_file_bytes:
            raise OutputError(
                f"{path} requires {file_bytes:,} bytes, which exceeds the file-size limit of {max_file_bytes:,} bytes. "
                "Raise the limit with ulimit -f."
            )


def check_disk_space_to_append(path: Path, staged_path: Path, additional_bytes: int) -> None:
    """Raise `OutputError` unless `staged_path`, the temporary file for `path`, can grow by `additional_bytes`."""
    written_bytes = staged_path.stat().st_size
    check_disk_space(path, written_bytes + additional_bytes, written_bytes=written_bytes)
