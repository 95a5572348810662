"""Enumeration of NVIDIA GPUs through the driver, because importing torch takes longer than denoising most scenes."""

import ctypes
import os
import sys

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
CUDA_SUCCESS = 0


def list_visible_gpus() -> list[str]:
    """Return the identifiers of the GPUs that this process can use, in the form of `CUDA_VISIBLE_DEVICES`."""
    gpu_count = _query_gpu_count()
    if VISIBLE_DEVICES_VARIABLE in os.environ:
        # The driver ignores the list from the first invalid identifier on.
        return [name.strip() for name in os.environ[VISIBLE_DEVICES_VARIABLE].split(",")[:gpu_count]]
    return [str(index) for index in range(gpu_count)]


def _query_gpu_count() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    gpu_count = ctypes.c_int()
    if driver.cuInit(0) != CUDA_SUCCESS or driver.cuDeviceGetCount(ctypes.byref(gpu_count)) != CUDA_SUCCESS:
        return 0
    return gpu_count.value
