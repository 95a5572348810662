"""Conversion of results to the data type of an output file."""

import numpy as np

from hsiclean.core.masks import is_representable

# Readers compare floats with the no-data value within a tolerance, so a valid sample stays this many machine epsilons
# away from it. Empirical.
NODATA_DISTANCE_EPSILONS = 8


def cast_with_clipping(values: np.ndarray, dtype: np.dtype, nodata: float | None) -> np.ndarray:
    """Cast valid samples to `dtype`, with rounding and clipping instead of wraparound.

    Parameters
    ----------
    values : integer or float array of any shape, without invalid samples. It may be modified in place.
    dtype : the integer or float type of the result.
    nodata : a value that the result must not contain. Samples equal to it are moved to an adjacent value.

    Returns
    -------
    Array of `dtype`, with the shape and units of `values`. It may be `values` itself.
    """
    if dtype.kind == "f":
        if values.dtype.kind == "f" and values.dtype.itemsize > dtype.itemsize:
            np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max, out=values)
        result = values.astype(dtype, copy=False)
    elif values.dtype.kind == "f":
        limits = np.iinfo(dtype)
        values = values.astype(np.promote_types(values.dtype, dtype), copy=False)
        # The maximum of a 64-bit integer type rounds up as a float64, and would overflow when cast back.
        upper_bound = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
        np.clip(values, limits.min, upper_bound, out=values)
        result = np.rint(values, out=np.empty_like(values, dtype), casting="unsafe")
    else:
        limits = np.iinfo(dtype)
        source_limits = np.iinfo(values.dtype)
        result = np.clip(values, max(limits.min, source_limits.min), min(limits.max, source_limits.max)).astype(dtype)
    if nodata is not None and is_representable(dtype, nodata):
        collision_mask = result == dtype.type(nodata)
        if collision_mask.any():
            value_below, value_above = get_adjacent_values(dtype, nodata)
            result[collision_mask] = np.where(values[collision_mask] < nodata, value_below, value_above)
    return result


def get_adjacent_values(dtype: np.dtype, nodata: float) -> tuple[np.generic, np.generic]:
    """Return the valid values just below and above `nodata`. At a limit of `dtype`, both are the one that exists."""
    if dtype.kind == "f":
        float_limits = np.finfo(dtype)
        relative_step = abs(nodata) * NODATA_DISTANCE_EPSILONS * float(float_limits.eps)
        step = max(relative_step, float(float_limits.tiny) * NODATA_DISTANCE_EPSILONS)
        minimum, maximum = float(float_limits.min), float(float_limits.max)
    else:
        nodata = int(nodata)
        step = 1
        minimum, maximum = np.iinfo(dtype).min, np.iinfo(dtype).max
    below = nodata - step
    above = nodata + step
    return dtype.type(below if below >= minimum else above), dtype.type(above if above <= maximum else below)
