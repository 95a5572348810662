"""The attributes with which the CF conventions mark missing data, for variables, `DataArray`s and GDAL's tags.

These are `_FillValue`, `missing_value`, `valid_range`, `valid_min` and `valid_max`, and `_Unsigned`, which changes the
meaning of all of them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hsiclean.core.casting import get_adjacent_values
from hsiclean.core.masks import is_representable
from hsiclean.io.metadata.spectral import parse_number_list

# In order of precedence for the no-data value.
MISSING_VALUE_ATTRIBUTES = ("_FillValue", "missing_value", "Data_Ignore_Value", "nodata")
RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
# More distinct values than this outside a valid range are measurements, and not flag codes. It allows for a product
# that reserves some dozens of codes.
_MAX_FLAG_CODE_COUNT = 64
# A limit that is converted to packed units may miss an integer by this many counts, because `scale_factor` is rounded
# to float32: 6e-8 of 65,535 counts is 0.004.
_PACKING_TOLERANCE = 0.01

ValueRange = tuple[float, float]  # inclusive; an open end is infinite


class ValidityRule(NamedTuple):
    """The values that are missing data in one array. All numbers are in the units of that array's samples."""

    missing_values: tuple[float, ...] = ()
    # The interpretations of the declared range, the most probable first. Only the first is applied.
    valid_ranges: tuple[ValueRange, ...] = ()

    def find_invalid(self, values: np.ndarray) -> np.ndarray:
        """Return a bool array like `values`, True for missing values and those outside the range. NaN is False."""
        invalid_mask = np.zeros_like(values, bool)
        for missing_value in self.missing_values:
            if not math.isnan(missing_value):
                invalid_mask |= values == missing_value
        for low, high in self.valid_ranges[:1]:
            invalid_mask |= values < low
            invalid_mask |= values > high
        return invalid_mask

    def select_range(self, samples: np.ndarray) -> "ValidityRule":
        """Keep the first interpretation of the range that `samples`, an array of any shape, does not contradict.

        Programs that unpack or rescale a variable often leave its range as it was. It then excludes most measurements.
        """
        if not self.valid_ranges:
            return self
        samples = samples[np.isfinite(samples) & ~ValidityRule(self.missing_values).find_invalid(samples)]
        for valid_range in self.valid_ranges:
            outliers = samples[ValidityRule((), (valid_range,)).find_invalid(samples)]
            if 2 * outliers.size <= samples.size or np.unique(outliers).size <= _MAX_FLAG_CODE_COUNT:
                return self._replace(valid_ranges=(valid_range,))
        return self._replace(valid_ranges=())

    def constrain(self, values: np.ndarray, valid_mask: np.ndarray) -> None:
        """Move the samples that would be read as missing data to the nearest valid value, in place.

        Parameters
        ----------
        values : denoised array of any shape and real dtype.
        valid_mask : bool array that broadcasts to `values`, False for the samples that must remain as they are.
        """
        violation_mask = self.find_invalid(values) & valid_mask
        if not violation_mask.any():
            return
        corrected = values[violation_mask]
        for low, high in self.valid_ranges[:1]:
            corrected[:] = np.clip(corrected, low, high)
        for missing_value in self.missing_values:
            if (collision_mask := corrected == missing_value).any():
                corrected[collision_mask] = self._find_nearest_valid(missing_value, values.dtype)
        values[violation_mask] = corrected

    def _find_nearest_valid(self, value: float, dtype: np.dtype) -> Any:
        below = above = dtype.type(value)
        for _ in self.missing_values:
            below = get_adjacent_values(dtype, below.item())[0]
            above = get_adjacent_values(dtype, above.item())[1]
            neighbors = np.array([below, above])
            if (valid_neighbors := neighbors[~self.find_invalid(neighbors)]).size:
                return valid_neighbors[0]
        return value  # the rule admits no value


def get_declared_dtype(stored_dtype: np.dtype, attrs: Mapping[str, Any]) -> np.dtype:
    """Return the type that the bits of an array have according to `_Unsigned`, in the byte order of `stored_dtype`."""
    flag = next(iter(np.ravel(attrs.get("_Unsigned", ""))), "")
    text = flag.decode("latin-1") if isinstance(flag, bytes) else str(flag)
    kind = {"true": "u", "false": "i"}.get(text.strip("\0 ").lower())
    if kind is None or stored_dtype.kind not in "iu":
        return stored_dtype
    return np.dtype(f"{stored_dtype.byteorder}{kind}{stored_dtype.itemsize}")


def parse_validity_rule(attrs: Mapping[str, Any], dtype: np.dtype) -> ValidityRule:
    """Interpret the attributes of an array that is not unpacked.

    Parameters
    ----------
    attrs : the attributes, as numbers, arrays or text. Those that are malformed are ignored.
    dtype : the result of `get_declared_dtype`.
    """
    declared_values = [value for name in MISSING_VALUE_ATTRIBUTES for value in _read_stored_numbers(attrs, name, dtype)]
    missing_values = [_cast_number(value, dtype) for value in declared_values if _is_storable(value, dtype)]
    return ValidityRule(tuple(dict.fromkeys(missing_values)), _parse_valid_ranges(attrs, dtype))


def parse_decoded_validity_rule(attrs: Mapping[str, Any], encoding: Mapping[str, Any], dtype: np.dtype) -> ValidityRule:
    """Interpret the `attrs` and `encoding` of a `DataArray` of `dtype`, whether or not xarray has decoded it.

    xarray unpacks the samples and moves the packing attributes to `encoding`, but leaves the range in packed units.
    """
    rule = parse_validity_rule(attrs, dtype)
    is_decoded = any(encoding.get(name) is not None for name in ("scale_factor", "add_offset", "_Unsigned"))
    if not is_decoded or "scale_factor" in attrs or "add_offset" in attrs:
        return rule
    packed_attrs = {**encoding, **attrs}
    packed_dtype = get_declared_dtype(np.dtype(encoding.get("dtype", dtype)), packed_attrs)
    unpacked_ranges = []
    for packed_range in _parse_valid_ranges(packed_attrs, packed_dtype):
        # These are xarray's operations, so that a sample at a limit equals it exactly.
        limits = np.array(packed_range, dtype if dtype.kind == "f" else float)
        limits *= encoding.get("scale_factor", 1)
        limits += encoding.get("add_offset", 0)
        unpacked_ranges.append(_cast_range(limits.min().item(), limits.max().item(), dtype))
    return rule._replace(valid_ranges=tuple(unpacked_ranges))


def _read_numbers(value: Any) -> list[Any]:
    """Return the numbers of an attribute. Integers remain `int`, which is exact for 64 bits."""
    values = np.ravel(value)
    if values.dtype.kind in "iuf":
        return list(values.tolist())
    texts = [item.decode("latin-1") if isinstance(item, bytes) else item for item in values.tolist()]
    return parse_number_list(" ".join(text.strip("\0") for text in texts if isinstance(text, str)))


def _read_stored_numbers(attrs: Mapping[str, Any], name: str, dtype: np.dtype) -> list[Any]:
    """Return the numbers of an attribute, with those that are stored in the type of opposite signedness converted."""
    numbers = _read_numbers(attrs.get(name))
    attribute_dtype = np.asarray(attrs.get(name)).dtype if numbers else dtype
    has_same_width = attribute_dtype.kind in "iu" and attribute_dtype.itemsize == dtype.itemsize
    if dtype.kind == "f" or not (has_same_width or "_Unsigned" in attrs):
        return numbers
    opposite_dtype = np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}")
    return [
        np.array(int(number), opposite_dtype).astype(dtype).item()
        if is_representable(opposite_dtype, number)
        else number
        for number in numbers
    ]


def _is_storable(value: float, dtype: np.dtype) -> bool:
    return dtype.kind in "iuf" and is_representable(dtype, value)


def _cast_number(value: float, dtype: np.dtype) -> float:
    """Round `value` to `dtype`. All NaNs become the same object, so that rules with NaN compare equal."""
    if math.isnan(value):
        return math.nan
    if dtype.kind != "f":
        return int(value)
    limit = float(np.finfo(dtype).max)
    return value if math.isinf(value) else dtype.type(min(max(value, -limit), limit)).item()


def _cast_range(low: float, high: float, dtype: np.dtype) -> ValueRange:
    """Round the limits to `dtype`, inward for integers. A limit that excludes no integer becomes infinite."""
    if dtype.kind == "f":
        return _cast_number(low, dtype), _cast_number(high, dtype)
    limits = np.iinfo(dtype)
    return (
        -math.inf if low <= limits.min else math.ceil(min(low, limits.max) - _PACKING_TOLERANCE),
        math.inf if high >= limits.max else math.floor(max(high, limits.min) + _PACKING_TOLERANCE),
    )


def _select_limits(numbers_by_name: Mapping[str, list[Any]]) -> ValueRange:
    """Return `valid_range`, or else `valid_min` and `valid_max`. A limit that is missing or NaN is infinite."""
    limits = numbers_by_name["valid_range"]
    if len(limits) != 2:
        limits = [(numbers_by_name[name] or [math.nan])[0] for name in ("valid_min", "valid_max")]
    low, high = limits
    return -math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high


def _parse_valid_ranges(attrs: Mapping[str, Any], dtype: np.dtype) -> tuple[ValueRange, ...]:
    """Return the interpretations of the declared range in stored units, the most probable first.

    CF requires packed units, in the variable's type. Many files have physical units instead, in a float type.
    """
    declared_range = _select_limits({name: _read_numbers(attrs.get(name)) for name in RANGE_ATTRIBUTES})
    finite_limits = list(filter(math.isfinite, declared_range))
    if not finite_limits or dtype.kind not in "iuf":
        return ()
    packed_range = _select_limits({name: _read_stored_numbers(attrs, name, dtype) for name in RANGE_ATTRIBUTES})
    if packed_range[0] > packed_range[1]:  # such as a negative minimum for an unsigned variable
        packed_range = declared_range
    ranges = [packed_range]
    scale = (_read_numbers(attrs.get("scale_factor")) or [1])[0]
    offset = (_read_numbers(attrs.get("add_offset")) or [0])[0]
    if scale and math.isfinite(scale + offset) and (scale, offset) != (1, 0) and declared_range[0] <= declared_range[1]:
        low, high = sorted((limit - offset) / scale for limit in declared_range)
        ranges.append((low, high))
        if dtype.kind != "f":
            has_float_type = any(np.asarray(attrs.get(name)).dtype.kind == "f" for name in RANGE_ATTRIBUTES)
            type_limits = np.iinfo(dtype)
            fits_type = all(
                type_limits.min - 1 <= limit <= type_limits.max + 1 for limit in (low, high) if math.isfinite(limit)
            )
            if (has_float_type and fits_type) or not all(float(limit).is_integer() for limit in finite_limits):
                ranges.reverse()
    return tuple(dict.fromkeys(_cast_range(low, high, dtype) for low, high in ranges if low <= high))
