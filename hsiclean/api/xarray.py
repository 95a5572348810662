"""Access to the values and the metadata of an xarray `DataArray`. xarray and Dask are never imported here."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from hsiclean.io import Metadata
from hsiclean.io.common.arrays import AxisOrder
from hsiclean.io.common.axes import build_axis_order, infer_axes_from_names
from hsiclean.io.metadata.spectral import FWHM_NAMES, GOOD_BAND_NAMES, WAVELENGTH_NAMES, normalize_name
from hsiclean.io.metadata.validity import (
    MISSING_VALUE_ATTRIBUTES,
    RANGE_ATTRIBUTES,
    ValidityRule,
    get_declared_dtype,
    parse_decoded_validity_rule,
)

_GEOREFERENCING_ATTRIBUTES = ("grid_mapping", "crs", "transform")
_ENVI_NODATA_ATTRIBUTE = "data ignore value"
_NODATA_ATTRIBUTES = (*MISSING_VALUE_ATTRIBUTES, _ENVI_NODATA_ATTRIBUTE)
_DTYPE_KEYS = ("dtype", "rasterio_dtype", "_Unsigned")


def is_data_array(array: object) -> bool:
    """Return whether `array` is a `DataArray`, which it can be only if the caller has imported xarray."""
    return isinstance(array, getattr(sys.modules.get("xarray"), "DataArray", ()))


def is_dask_array(array: object) -> bool:
    """Return whether `array` is a Dask array, which it can be only if the caller has imported Dask."""
    return isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))


def get_values(array: Any) -> Any:
    """Return the values of any array-like as a Dask, masked or plain NumPy array. A Dask array is not computed."""
    if is_data_array(array):
        values = get_values(array.data)
        declared_dtype = get_declared_dtype(array.dtype, array.attrs)
        return values if declared_dtype == array.dtype else values.view(declared_dtype)
    return array if is_dask_array(array) or isinstance(array, np.ma.MaskedArray) else np.asarray(array)


def get_declared_axes(array: Any) -> AxisOrder | None:
    """Return the axis order that the wavelength coordinate or else the dimension names of a 3-D `DataArray` declare.

    The result is None if they declare none, and for any other array.
    """
    if not is_data_array(array) or array.ndim != 3:
        return None
    dimension_names = list(map(str, array.dims))
    wavelength_coordinates = _find_coordinates(array, WAVELENGTH_NAMES)
    if wavelength_coordinates:
        band_dimension = wavelength_coordinates[0].dims[0]
        return build_axis_order(array.dims.index(band_dimension), dimension_names)
    return infer_axes_from_names(dimension_names)


def get_declared_validity_rule(array: Any) -> ValidityRule:
    """Return the values that the attributes of a `DataArray` mark as missing. Any other array has none."""
    if not is_data_array(array):
        return ValidityRule()
    attributes = {"nodata": array.attrs.get(_ENVI_NODATA_ATTRIBUTE)} | array.attrs
    return parse_decoded_validity_rule(attributes, array.encoding, get_declared_dtype(array.dtype, array.attrs))


def select_band_labels(array: Any, band_dimension: object) -> Any:
    """Return a (bands,) `DataArray` of zeros with the name, the attributes and the band coordinates of `array`.

    Coordinates that are Dask arrays are not computed.
    """
    coordinates = {name: item.variable for name, item in array.coords.items() if item.dims == (band_dimension,)}
    zeros = np.zeros(array.sizes[band_dimension], array.dtype)
    return sys.modules["xarray"].DataArray(zeros, coordinates, (band_dimension,), array.name, array.attrs)


def get_declared_band_metadata(array: Any) -> Metadata:
    """Return the band names, wavelengths, FWHMs, bad band list, scale and offset of `select_band_labels`' result."""
    (band_dimension,) = array.dims
    band_count = array.sizes[band_dimension]
    wavelengths = _find_band_coordinate(array, WAVELENGTH_NAMES, band_dimension)
    fwhm = _find_band_coordinate(array, FWHM_NAMES, band_dimension)
    good_bands = _find_band_coordinate(array, GOOD_BAND_NAMES, band_dimension)
    scale = _get_numeric_attribute(array, "scale_factor")
    offset = _get_numeric_attribute(array, "add_offset")
    return Metadata(
        (band_count, 1, 1),
        array.dtype,
        wavelengths=None if wavelengths is None else wavelengths.values,
        wavelength_units=None if wavelengths is None else str(wavelengths.attrs.get("units", "")),
        fwhm=None if fwhm is None else fwhm.values,
        band_names=_get_band_names(array, band_dimension),
        good_bands=None if good_bands is None else good_bands.values > 0,
        scales=None if scale is None else [scale] * band_count,
        offsets=None if offset is None else [offset] * band_count,
    )


def add_declared_quantity(metadata: Metadata, band_labels: Any) -> Metadata:
    """Return `metadata` with the name and the `units` of `select_band_labels`' result, unless that is None."""
    if band_labels is None:
        return metadata
    band_units = [band_labels.attrs.get("units", "")] * metadata.shape[0]
    return replace(metadata, variable=str(band_labels.name or ""), band_units=band_units)


def create_denoised_data_array(
    template: Any, values: Any, is_dtype_requested: bool, output_nodata: float | None
) -> Any:
    """Wrap `values` in a copy of the `DataArray` `template`, and adapt what describes its dtype and no-data value.

    Parameters
    ----------
    template : the input `DataArray`.
    values : array with the shape of `template`.
    is_dtype_requested : whether the result must have the dtype of `values`, even if `template` has `_Unsigned`.
    output_nodata : the result's `_FillValue`, or None for that of `template`.
    """
    declared_dtype = get_declared_dtype(template.dtype, template.attrs)
    if declared_dtype != template.dtype and values.dtype == declared_dtype and not is_dtype_requested:
        return template.copy(data=values.view(template.dtype))
    result = template.copy(data=values)
    if values.dtype.name != template.dtype.name or declared_dtype != template.dtype:
        # On writing, xarray and rioxarray would cast the values to the old dtype.
        result.encoding = _omit_keys(result.encoding, _DTYPE_KEYS)
        result.attrs = _omit_keys(result.attrs, _DTYPE_KEYS)
        for name in (*_NODATA_ATTRIBUTES, *RANGE_ATTRIBUTES):
            numbers = np.asarray(result.attrs.get(name))
            if numbers.dtype.kind in "iu":
                numbers = numbers if declared_dtype == template.dtype else numbers.astype(declared_dtype)
                # xarray's Zarr backend requires a float fill value for a float array.
                result.attrs[name] = numbers.astype(values.dtype if values.dtype.kind == "f" else numbers.dtype)[()]
    if output_nodata is not None:
        result.encoding = _omit_keys(result.encoding, _NODATA_ATTRIBUTES)
        result.attrs = _omit_keys(result.attrs, _NODATA_ATTRIBUTES) | {"_FillValue": values.dtype.type(output_nodata)}
    return result


def create_auxiliary_data_array(template: Any, values: Any, name: str, attributes: dict[str, Any]) -> Any:
    """Wrap `values` in a `DataArray` with the coordinates and the georeferencing of `template`.

    The template's other attributes and encoding describe its own values, so they are not copied.

    Parameters
    ----------
    template : a `DataArray`.
    values : array of any dtype, with the shape of `template`.
    name, attributes : the name and the additional attributes of the result.
    """
    result = template.copy(data=values).rename(name)
    result.attrs = {
        key: template.attrs[key] for key in _GEOREFERENCING_ATTRIBUTES if key in template.attrs
    } | attributes
    result.encoding = {key: template.encoding[key] for key in _GEOREFERENCING_ATTRIBUTES if key in template.encoding}
    return result


def _find_coordinates(array: Any, names: tuple[str, ...]) -> list[Any]:
    """Return the one-dimensional coordinates whose normalized name is in `names`, a dimension's own first."""
    coordinates = [
        coordinate
        for name, coordinate in array.coords.items()
        if normalize_name(str(name)) in names and coordinate.ndim == 1
    ]
    return sorted(coordinates, key=lambda coordinate: coordinate.name not in coordinate.dims)


def _find_band_coordinate(array: Any, names: tuple[str, ...], band_dimension: object) -> Any:
    """Return the first numeric coordinate along `band_dimension` that has one of `names`, or None."""
    for coordinate in _find_coordinates(array, names):
        if coordinate.dims == (band_dimension,) and coordinate.dtype.kind in "biuf":
            return coordinate
    return None


def _get_band_names(array: Any, band_dimension: object) -> list[str] | None:
    """Return the first text coordinate along `band_dimension`, or else the `long_name` list that rioxarray sets."""
    coordinates = [coordinate.values for coordinate in array.coords.values() if coordinate.dims == (band_dimension,)]
    for names in (*coordinates, np.asarray(array.attrs.get("long_name"), object)):
        if names.shape == (array.sizes[band_dimension],) and names.dtype.kind in "OSU":
            return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names]
    return None


def _get_numeric_attribute(array: Any, name: str) -> float | None:
    """Return the first element of an attribute, or None if the attribute is missing, empty or not numeric."""
    values = np.asarray(array.attrs.get(name))
    return float(values.ravel()[0]) if values.dtype.kind in "iuf" and values.size else None


def _omit_keys(mapping: dict[Any, Any], keys: tuple[str, ...]) -> dict[Any, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}
