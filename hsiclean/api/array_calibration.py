"""Calibration in `denoise`: references that are arrays, and the attributes of a calibrated `DataArray`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hsiclean.api.calibration import (
    REFERENCE_NAMES,
    CalibrationOptions,
    convert_to_counts,
    remove_count_keys,
    rename_count_variable,
)
from hsiclean.api.panel import load_panel_reflectance, parse_panel
from hsiclean.api.xarray import get_declared_axes, get_declared_validity_rule, get_values, is_data_array
from hsiclean.core.windows import Window
from hsiclean.errors import UsageError
from hsiclean.io import Metadata
from hsiclean.io.common.arrays import AxisOrder
from hsiclean.io.common.axes import BAND_AXIS, COL_AXIS
from hsiclean.pipeline.calibration.correction import Calibration
from hsiclean.pipeline.calibration.fit import References, fit_calibration
from hsiclean.pipeline.calibration.references import CubeSource, create_array_source
from hsiclean.settings import Settings

# These describe how counts are stored, and would be applied to the result when it is saved.
_STORAGE_KEYS = ("dtype", "rasterio_dtype", "_Unsigned")
# These remain true of a difference of counts.
_DIFFERENCE_KEYS = ("units", "scale_factor")


def align_references(options: CalibrationOptions, cube: Any, axis_order: AxisOrder) -> dict[str, Any]:
    """Return the fields of `options`, with each reference as a (bands, rows, cols) view. Nothing is computed.

    `cube` is the argument of `denoise`, whose `axis_order` also applies to references without dimension names.
    """
    aligned = {name: _align_reference(getattr(options, name), name, cube, axis_order) for name in REFERENCE_NAMES}
    return {**aligned, "white_reflectance": options.white_reflectance}


def load_references(options: CalibrationOptions, metadata: Metadata) -> References:
    """Convert the NumPy values of `align_references` for a cube with `metadata`."""
    band_indices = np.arange(metadata.shape[0])
    panel = 1.0 if options.white_reflectance is None else parse_panel(options.white_reflectance)
    dark, white, white_dark = (_create_source(getattr(options, name)) for name in REFERENCE_NAMES)
    return References(dark, white, white_dark, load_panel_reflectance(panel, metadata, band_indices))


def fit_array_calibration(
    metadata: Metadata, read_counts: Callable[[Window], np.ndarray], references: References, settings: Settings
) -> Calibration:
    """Call `fit_calibration` for a cube with `metadata`. `read_counts` is the `read` of its `CubeSource`."""
    scene = CubeSource(metadata.shape, read_counts)
    return fit_calibration(scene, references, settings, ancillary_bands=metadata.get_ancillary_bands())


def remove_count_attributes(cube: Any, is_reflectance: bool) -> Any:
    """Return a shallow copy of a `DataArray` without what describes its raw counts, or any other array as it is."""
    if not is_data_array(cube):
        return cube

    def clean_attributes(attributes: dict[Any, Any]) -> dict[Any, Any]:
        retained = {key: attributes[key] for key in _DIFFERENCE_KEYS if key in attributes and not is_reflectance}
        return {
            key: value for key, value in remove_count_keys(attributes).items() if key not in _STORAGE_KEYS
        } | retained

    template = cube.copy(deep=False)
    template.attrs = clean_attributes(cube.attrs)
    template.encoding = {key: value for key, value in clean_attributes(cube.encoding).items() if key != "scale_factor"}
    if is_reflectance:
        template.name = rename_count_variable(cube.name)
    return template


def _align_reference(reference: Any, name: str, cube: Any, axis_order: AxisOrder) -> Any:
    if reference is None:
        return None
    values = get_values(reference)
    if values.ndim not in (2, 3) or values.dtype.kind not in "iuf" or not values.size:
        raise UsageError(
            f"{name} must be a non-empty array of real numbers with the cube's axes, of which the rows may be absent, "
            f"not {values.dtype} with shape {values.shape}."
        )
    for missing_value in get_declared_validity_rule(reference).missing_values:
        values = np.where(values == missing_value, np.nan, values)
    cube_shape = np.shape(cube) if np.ndim(cube) == 3 else (1, *np.shape(cube))
    band_position, col_position = axis_order.index(BAND_AXIS), axis_order.index(COL_AXIS)
    expected_shape = (cube_shape[band_position], cube_shape[col_position])
    if values.ndim == 3:
        values = values.transpose(np.argsort(get_declared_axes(reference) or axis_order).tolist())
    elif np.ndim(cube) == 2:
        values = (values if col_position == 2 else values.T)[None]
    else:
        is_band_first = band_position < col_position
        if is_data_array(reference) and is_data_array(cube) and cube.dims[band_position] in reference.dims:
            is_band_first = reference.dims[0] == cube.dims[band_position]
        values = (values if is_band_first else values.T)[:, None]
    if values.shape[::2] != expected_shape:
        raise UsageError(f"{name} must have the cube's (bands, cols), {expected_shape}, not {values.shape[::2]}.")
    return values


def _create_source(reference: Any) -> CubeSource | None:
    if reference is None:
        return None
    valid_mask = ~np.ma.getmaskarray(reference) if np.ma.is_masked(reference) else None
    return create_array_source(convert_to_counts(np.array(reference, np.float32, order="C"), None, valid_mask))
