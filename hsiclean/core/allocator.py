"""Tuning of glibc's `malloc` for the pipeline's temporary arrays, which have a few megabytes each.

By default, `free` returns such memory to the kernel, and the next array pays a page fault for every 4 KiB of it.
"""

import ctypes
import platform
from functools import cache

# The parameters of `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8
# Smaller blocks come from the heap. glibc's own adjustment of this threshold stops at 32 MiB, its header included.
MMAP_THRESHOLD_BYTES = 31 << 20
# The free memory that the top of the heap retains.
TRIM_THRESHOLD_BYTES = 256 << 20


def configure_allocator() -> None:
    """Make all threads reuse each other's freed memory. Call it only in hsiclean's own processes, before any thread."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        mallopt(M_ARENA_MAX, 1)  # NumPy allocates under the GIL, so one arena adds no contention


@cache
def raise_mmap_threshold() -> None:
    """Obtain part of the effect of `configure_allocator` in a caller's process, without overriding its settings.

    Unless it is configured, glibc raises its thresholds to the size of the largest mapped block that was freed.
    """
    import numpy as np

    np.empty(MMAP_THRESHOLD_BYTES, np.uint8)
