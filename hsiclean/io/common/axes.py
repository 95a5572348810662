"""The axis order of an array: parsed from `--axes`, inferred from dimension names, or assumed and validated."""

import re
from collections.abc import Sequence

from hsiclean.errors import InputError, UsageError
from hsiclean.io.common.arrays import AxisOrder, StoredArray
from hsiclean.io.common.band_axis import detect_other_band_axis
from hsiclean.io.common.raw import INTERLEAVES

BAND_AXIS, ROW_AXIS, COL_AXIS = range(3)
BANDS_FIRST = INTERLEAVES["bsq"]
BANDS_LAST = INTERLEAVES["bip"]

_AXIS_LABELS = {BAND_AXIS: "bands", ROW_AXIS: "rows", COL_AXIS: "cols"}
_AXIS_NAME_PATTERNS = {
    BAND_AXIS: r"b|.*(band|wave|wvl|channel|spectr|lambda).*|wl",
    ROW_AXIS: r"[ryh]|rows?|(number_of_)?lines?|scans|height|lat(itude)?|northing|(down|along)_?track|ydim",
    COL_AXIS: r"[xw]|col(umn)?s?|samples|pixels(_per_line)?|width|lon(gitude)?|easting|a?cross_?track|xdim",
}


def identify_axis(name: str) -> int | None:
    """Return `BAND_AXIS`, `ROW_AXIS` or `COL_AXIS` for a dimension name, or None if it is not recognized."""
    for axis, pattern in _AXIS_NAME_PATTERNS.items():
        if re.fullmatch(pattern, name.lower()):
            return axis
    return None


def parse_axes(text: str) -> AxisOrder:
    """Parse the value of `--axes`, such as "rows,cols,bands", "y,x,band", "hwc" or "bip"."""
    tokens = re.findall(r"\w+", text.lower())
    if len(tokens) == 1:
        if tokens[0] in INTERLEAVES:
            return INTERLEAVES[tokens[0]]
        tokens = list(tokens[0])
    identified_axes = [identify_axis(token) for token in tokens]
    # The letter "c" means columns in "rcb" and channels in "hwc".
    c_axis = COL_AXIS if BAND_AXIS in identified_axes else BAND_AXIS
    axes = [c_axis if token == "c" else axis for token, axis in zip(tokens, identified_axes, strict=True)]
    if len(axes) != 3 or set(axes) != {BAND_AXIS, ROW_AXIS, COL_AXIS}:
        raise UsageError(
            f"invalid --axes {text!r}. List bands, rows and cols in the array's order, such as rows,cols,bands."
        )
    return tuple(axis for axis in axes if axis is not None)


def format_axes(axes: AxisOrder) -> str:
    """Format an axis order as a value of `--axes`, such as "rows,cols,bands"."""
    return ",".join(_AXIS_LABELS[axis] for axis in axes)


def build_axis_order(band_position: int, dimension_names: Sequence[str] = ("", "", "")) -> AxisOrder:
    """Return the axis order that has the bands at `band_position`.

    Rows precede columns, unless `dimension_names` identifies the two spatial axes in the opposite order.
    """
    spatial_axes = [identify_axis(name) for position, name in enumerate(dimension_names) if position != band_position]
    axes = [COL_AXIS, ROW_AXIS] if spatial_axes == [COL_AXIS, ROW_AXIS] else [ROW_AXIS, COL_AXIS]
    axes.insert(band_position, BAND_AXIS)
    return tuple(axes)


def infer_axes_from_names(dimension_names: Sequence[str]) -> AxisOrder | None:
    """Infer the axis order from three names. Return None unless they identify the band axis or both spatial axes."""
    axes = [identify_axis(name) for name in dimension_names]
    if axes.count(BAND_AXIS) == 1:
        return build_axis_order(axes.index(BAND_AXIS), dimension_names)
    if set(axes) == {ROW_AXIS, COL_AXIS, None}:
        return build_axis_order(axes.index(None), dimension_names)
    return None


def validate_default_axes(
    array: StoredArray, default_axes: AxisOrder, source_name: object, full_shape: tuple[int, ...] | None = None
) -> str:
    """Check the default axis order against the values of an array that declares none.

    Parameters
    ----------
    array : three-dimensional stored array of any real dtype.
    default_axes : the format's conventional axis order.
    source_name : file or variable name for the error message.
    full_shape : shape for the error message, if `array` has only the indices of `plan_sample_cells`.

    Returns
    -------
    A note for `Metadata.assumptions`, which states the assumed order.

    Raises
    ------
    InputError
        If the values clearly indicate a different band axis.
    """
    band_position = detect_other_band_axis(array, default_axes.index(BAND_AXIS))
    if band_position is not None:
        shape_text = " x ".join(map(str, full_shape or array.shape))
        ordinal = ("first", "second", "third")[band_position]
        raise InputError(
            f"{source_name} has shape {shape_text}, and its {ordinal} axis appears to be the band axis. "
            f"Confirm this with --axes {format_axes(build_axis_order(band_position))}, "
            f"or force the default order with --axes {format_axes(default_axes)}."
        )
    return f"The array's axis order is assumed to be {format_axes(default_axes)}. Use --axes to override it."
