"""The variables and attributes of a new CF dataset, for both netCDF and Zarr. The cube is (band, y, x)."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hsiclean.core.masks import is_representable
from hsiclean.io.hdf5.cf_coordinates import GRID_MAPPING_NAME, VariableFactory, write_georeferencing
from hsiclean.io.hdf5.reader import MASK_NAME, PROVENANCE_PREFIX
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.geolocation import Geolocation
from hsiclean.io.metadata.spectral import parse_number_list

CUBE_DIMS = ("band", "y", "x")
_RESERVED_NAMES = {
    *CUBE_DIMS,
    *("lon", "lat", "easting", "northing", GRID_MAPPING_NAME, MASK_NAME),
    *("wavelength", "fwhm", "good_wavelengths", "band_gain", "band_offset"),
}
_COORDINATE_BYTES_PER_PIXEL = 16  # two float64 values
_UNIT_SYMBOLS = {"nanometer": "nm", "nanometre": "nm", "micrometer": "um", "micrometre": "um", "micron": "um"}


class PixelVariable(NamedTuple):
    """The definition of a variable that is written by window: the cube or its mask."""

    name: str
    dims: tuple[str, ...]
    attrs: dict[str, Any]
    dtype: np.dtype
    fill_value: float | None


def estimate_variable_bytes(metadata: Metadata, geolocation: Geolocation | None) -> int:
    """Return the uncompressed size of the cube, its mask and its two-dimensional coordinates."""
    mask_bytes = math.prod(metadata.mask_shape) if metadata.has_mask else 0
    coordinate_bytes = _COORDINATE_BYTES_PER_PIXEL * math.prod(metadata.shape[1:]) if geolocation else 0
    return metadata.nbytes + mask_bytes + coordinate_bytes


def build_global_attrs(metadata: Metadata) -> dict[str, Any]:
    """Return the attributes of the root group. A value of None is to be omitted."""
    provenance = {PROVENANCE_PREFIX + name: text for name, text in metadata.provenance.items()}
    return {"Conventions": "CF-1.9", "title": metadata.description, **provenance}


def write_coordinates(
    add_variable: VariableFactory, metadata: Metadata, geolocation: Geolocation | None
) -> dict[str, Any]:
    """Write the band numbers and the georeferencing, and return the cube's attributes that refer to coordinates."""
    band_numbers = np.arange(1, metadata.shape[0] + 1, dtype="i4")
    add_variable("band", ("band",), {"long_name": "band number"}, data=band_numbers)
    has_grid_mapping, coordinate_names = write_georeferencing(add_variable, metadata, geolocation)
    if metadata.wavelengths:
        coordinate_names.append("wavelength")
    if metadata.has_mask:
        coordinate_names.append(MASK_NAME)  # otherwise GDAL would show two subdatasets, and no image
    return {"grid_mapping": GRID_MAPPING_NAME if has_grid_mapping else None, "coordinates": " ".join(coordinate_names)}


def list_pixel_variables(metadata: Metadata, coordinate_attrs: dict[str, Any]) -> list[PixelVariable]:
    """Define the cube and, if it has one, its mask. `coordinate_attrs` is the result of `write_coordinates`."""
    cube_attrs = {
        "scale_factor": _get_uniform_value(metadata.scales),
        "add_offset": _get_uniform_value(metadata.offsets),
        "reflectance_scale_factor": metadata.reflectance_scale_factor,
        "units": _get_uniform_value(metadata.band_units),
        **coordinate_attrs,
        "ancillary_variables": MASK_NAME if metadata.has_mask else None,
        **_build_flag_attrs(metadata),
    }
    has_fill_value = metadata.nodata is not None and is_representable(metadata.dtype, metadata.nodata)
    fill_value = metadata.nodata if has_fill_value else None
    variables = [PixelVariable(choose_cube_name(metadata), CUBE_DIMS, cube_attrs, metadata.dtype, fill_value)]
    if metadata.has_mask:
        mask_dims = CUBE_DIMS if metadata.mask_kind == "per band" else CUBE_DIMS[1:]
        mask_attrs = {"long_name": "1 where the cube has data"}
        variables.append(PixelVariable(MASK_NAME, mask_dims, mask_attrs, np.dtype("u1"), None))
    return variables


def choose_cube_name(metadata: Metadata) -> str:
    """Return the name of the input's variable if it is valid and unused, and otherwise "data"."""
    name = metadata.variable or ""
    is_valid_name = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and name not in _RESERVED_NAMES
    return name if is_valid_name else "data"


def _get_uniform_value(band_values: Sequence[Any] | None) -> Any:
    """Return the value that all bands have, or None if they differ."""
    return band_values[0] if band_values and len(set(band_values)) == 1 else None


def _build_flag_attrs(metadata: Metadata) -> dict[str, Any]:
    """Return CF's two attributes for a bit field. CF requires that `flag_masks` has the variable's dtype."""
    tags = metadata.tags.get("", {})
    masks = parse_number_list(tags.get("flag_masks", ""))
    if not masks or "flag_meanings" not in tags or not all(is_representable(metadata.dtype, mask) for mask in masks):
        return {}
    return {"flag_masks": np.array(masks, metadata.dtype), "flag_meanings": tags["flag_meanings"]}


def write_band_variables(add_variable: VariableFactory, metadata: Metadata) -> None:
    """Write the variables that have one value per band."""

    def add_band_variable(name: str, values: Any, **attrs: Any) -> None:
        if values is not None:
            add_variable(name, ("band",), attrs, data=values)

    unit = metadata.wavelength_units or ""
    unit = _UNIT_SYMBOLS.get(unit.lower().removesuffix("s"), unit)
    add_band_variable("wavelength", metadata.wavelengths, standard_name="radiation_wavelength", units=unit)
    add_band_variable("fwhm", metadata.fwhm, long_name="full width at half maximum", units=unit)
    if metadata.good_bands:
        add_band_variable("good_wavelengths", np.array(metadata.good_bands, "u1"), long_name="0 if bad")
    # CF's `scale_factor` and `add_offset` are scalars, so values that differ by band need variables.
    if _get_uniform_value(metadata.scales) is None:
        add_band_variable("band_gain", metadata.scales)
    if _get_uniform_value(metadata.offsets) is None:
        add_band_variable("band_offset", metadata.offsets)
