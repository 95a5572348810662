"""Products that are delivered as netCDF or HDF5. Each adds only what the common conventions do not determine."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hsiclean.core.masks import CONVENTIONAL_FILL_VALUE
from hsiclean.errors import InputError
from hsiclean.io.common.arrays import get_cube_shape
from hsiclean.io.common.axes import BAND_AXIS, BANDS_FIRST, BANDS_LAST
from hsiclean.io.common.raw import INTERLEAVES
from hsiclean.io.hdf5.cf_metadata import BandSource, CubeLayout, Product, read_band_fields
from hsiclean.io.hdf5.container import Container, Variable, to_numbers, to_text
from hsiclean.io.hdf5.georeferencing import to_wkt
from hsiclean.io.metadata.map_info import MapInfo
from hsiclean.io.metadata.spectral import parse_number_list
from hsiclean.io.products.neon_radiance import SplitRadiance

_PER_BAND_FIELDS = ("wavelengths", "fwhm", "good_bands", "scales", "offsets", "band_units")
_NEON_FRACTION_SCALE = 50_000  # for a file that does not declare it
_PRISMA_PIXEL_SIZE = 30  # meters
_PRISMA_MAX_DN = 65535  # Level 2 scales its range of values to that of uint16


class _Detector(NamedTuple):
    """One spectrometer's contribution to a cube."""

    source: BandSource
    band_fields: dict[str, Any]  # fields of `Metadata`, with one value for each stored band


def _replace_metadata(layout: CubeLayout, **fields: Any) -> CubeLayout:
    return layout._replace(metadata=replace(layout.metadata, **fields))


def _set_default_nanometers(container: Container, layout: CubeLayout) -> CubeLayout:
    if layout.metadata.wavelengths and not layout.metadata.wavelength_units:
        return _replace_metadata(layout, wavelength_units="nm")
    return layout


def _require_variable(container: Container, path: str) -> Variable:
    if path not in container.variables:
        raise InputError(f"{container.path} lacks the product's variable {path}. Download the complete file again.")
    return container.variables[path]


def _require_attribute(container: Container, name: str, count: int = 1) -> np.ndarray:
    """Return a global attribute as a (count,) float64 array."""
    values = to_numbers(container.attrs.get(name))
    if len(values) != count:
        raise InputError(
            f"the attribute {name} of {container.path} has {len(values)} values, expected {count}. "
            "Download the file again."
        )
    return np.array(values)


def _convert_epsg_to_wkt(code: float) -> str:
    return to_wkt(f"EPSG:{code:.0f}")


def _concatenate_detectors(container: Container, layout: CubeLayout, detectors: Sequence[_Detector]) -> CubeLayout:
    """Join the detectors along the band axis. A per-band field is kept only if every detector has it."""
    sources = [detector.source for detector in detectors]
    image_formats = {(get_cube_shape(variable.shape, layout.axes)[1:], variable.dtype) for variable, _ in sources}
    if len(image_formats) > 1:
        raise InputError(
            f"the detectors' cubes in {container.path} differ in image size or data type. Download the file again."
        )
    fields: dict[str, Any] = dict.fromkeys(_PER_BAND_FIELDS)
    for name in _PER_BAND_FIELDS:
        if all(detector.band_fields.get(name) is not None for detector in detectors):
            selected = [np.asarray(band_fields[name])[source.band_indices] for source, band_fields in detectors]
            fields[name] = np.concatenate(selected).tolist()
    band_count = sum(len(source.band_indices) for source in sources)
    shape = (band_count, *layout.metadata.shape[1:])
    layout = layout._replace(sources=sources)
    return _replace_metadata(layout, shape=shape, variable=None, wavelength_units="nm", **fields)


def _read_prisma_detector(container: Container, layout: CubeLayout, level: str, name: str) -> _Detector:
    """Read the detector `name`, "Vnir" or "Swir", with its used bands in ascending order of wavelength."""
    cube = _require_variable(container, f"{layout.sources[0].variable.group_path}/{name.upper()}_Cube")
    stored_band_count = cube.shape[layout.axes.index(BAND_AXIS)]
    wavelengths = _require_attribute(container, f"List_Cw_{name}", stored_band_count)
    fwhm = _require_attribute(container, f"List_Fwhm_{name}", stored_band_count)
    is_used = wavelengths > 0
    flags_name = f"List_Cw_{name}_Flags"
    if flags_name in container.attrs:
        is_used &= _require_attribute(container, flags_name, stored_band_count) != 0
    used_indices = np.flatnonzero(is_used)

    if level == "L1":
        scale = 1 / _require_attribute(container, f"ScaleFactor_{name}")
        offset = 0 - _require_attribute(container, f"Offset_{name}")  # a negation would give -0.0
    else:
        offset = _require_attribute(container, f"L2Scale{name}Min")
        scale = (_require_attribute(container, f"L2Scale{name}Max") - offset) / _PRISMA_MAX_DN
    band_fields = {
        "wavelengths": wavelengths,
        "fwhm": fwhm,
        "scales": scale.repeat(stored_band_count),
        "offsets": offset.repeat(stored_band_count),
        "band_units": np.full(stored_band_count, "W m-2 sr-1 um-1" if level in ("L1", "L2B") else "1"),
    }
    return _Detector(BandSource(cube, used_indices[np.argsort(wavelengths[used_indices])]), band_fields)


def _refine_prisma_layout(container: Container, layout: CubeLayout) -> CubeLayout:
    level = re.findall(r"PRS_(L\w+?)_", layout.sources[0].variable.group_path)[0]
    detectors = [_read_prisma_detector(container, layout, level, name) for name in ("Vnir", "Swir")]
    layout = _concatenate_detectors(container, layout, detectors)
    if level != "L1":
        # In some of a pixel's bands, 0 is the minimum of the scale, as over water in the SWIR.
        layout = _replace_metadata(layout, nodata=None)._replace(fill_pixel_value=0)
    if level == "L1" and any(layout.metadata.offsets or ()):
        assumption = "Radiance is assumed to be DN / ScaleFactor - Offset. Some readers add the offset."
        return layout._replace(metadata=layout.metadata.add_assumptions(assumption))
    if level != "L2D":
        return layout
    # The corner attributes give the center of the upper left pixel.
    west = _require_attribute(container, "Product_ULcorner_easting")[0] - _PRISMA_PIXEL_SIZE / 2
    north = _require_attribute(container, "Product_ULcorner_northing")[0] + _PRISMA_PIXEL_SIZE / 2
    transform = (_PRISMA_PIXEL_SIZE, 0, west, 0, -_PRISMA_PIXEL_SIZE, north)
    crs = _convert_epsg_to_wkt(_require_attribute(container, "Epsg_Code")[0])
    return _replace_metadata(layout, transform=transform, crs=crs)


def _refine_neon_layout(container: Container, layout: CubeLayout) -> CubeLayout:
    layout = _set_default_nanometers(container, layout)
    cube = layout.sources[0].variable
    metadata = layout.metadata
    fields = _read_neon_georeferencing(container, cube)
    divisors = to_numbers(cube.attrs.get("Scale_Factor"))
    if divisors and divisors[0]:
        fields["scales"] = [1 / divisors[0]] * metadata.shape[0]
    attrs = container.collect_inherited_attrs(cube)
    water_vapor_ranges = [to_numbers(value) for name, value in attrs.items() if name.startswith("band_window_")]
    if water_vapor_ranges and metadata.wavelengths:
        fields["good_bands"] = [
            not any(min(bounds) <= wavelength <= max(bounds) for bounds in water_vapor_ranges if bounds)
            for wavelength in metadata.wavelengths
        ]
    return _replace_metadata(layout, **fields)


def _refine_neon_radiance_layout(container: Container, layout: CubeLayout) -> CubeLayout:
    group_path = layout.sources[0].variable.group_path
    integer_part = _require_variable(container, f"{group_path}/RadianceIntegerPart")
    fraction_part = _require_variable(container, f"{group_path}/RadianceDecimalPart")
    attrs = container.collect_inherited_attrs(fraction_part)
    scale = (to_numbers(attrs.get("scale")) or to_numbers(attrs.get("scale_factor")) or [_NEON_FRACTION_SCALE])[0]
    are_integers = integer_part.dtype.kind in "iu" and fraction_part.dtype.kind in "iu"
    if integer_part.shape != fraction_part.shape or not are_integers or not 1 <= scale < math.inf:
        raise InputError(
            f"{integer_part.name} and {fraction_part.name} in {container.path} must be integer arrays of one shape "
            f"with a scale of at least 1, but have the shapes {integer_part.shape} and {fraction_part.shape}, "
            f"the types {integer_part.dtype} and {fraction_part.dtype}, and the scale {scale:g}. "
            "Download the file again."
        )
    radiance = SplitRadiance(integer_part, fraction_part, scale)
    radiance_attrs = {"_FillValue": CONVENTIONAL_FILL_VALUE}
    cube = replace(integer_part, attrs=radiance_attrs, dtype=radiance.dtype, dataset=radiance)
    layout = layout._replace(sources=[layout.sources[0]._replace(variable=cube)])
    layout = _replace_metadata(layout, dtype=cube.dtype, nodata=CONVENTIONAL_FILL_VALUE, variable="Radiance")
    return _refine_neon_layout(container, layout)


def _read_neon_georeferencing(container: Container, cube: Variable) -> dict[str, Any]:
    map_info_variable = container.find_variable(cube, ["map_info"])
    if not map_info_variable:
        return {}
    map_info = MapInfo.parse(to_text(map_info_variable.read_all()))
    # NEON appends the rotation to the zone, hemisphere and datum, without ENVI's "rotation=" key.
    parameters = map_info.projection_parameters
    rotation = parse_number_list(parameters[-1]) if len(parameters) > 3 else []
    if rotation:
        map_info = map_info._replace(rotation_degrees=rotation[0])
    fields: dict[str, Any] = {"transform": map_info.to_affine()}

    epsg_variable = container.find_variable(cube, ["epsg_code"])
    wkt_variable = container.find_variable(cube, ["coordinate_system_string"])
    epsg_codes = to_numbers(epsg_variable.read_all()) if epsg_variable else []
    if epsg_codes:
        fields["crs"] = _convert_epsg_to_wkt(epsg_codes[0])
    elif wkt_variable:
        fields["crs"] = to_text(wkt_variable.read_all()) or None
    return fields


def _refine_tanager_layout(container: Container, layout: CubeLayout) -> CubeLayout:
    layout = _set_default_nanometers(container, layout)
    cube = layout.sources[0].variable
    if "/GRIDS/" not in cube.path:
        return layout
    struct_metadata = to_text(_require_variable(container, "HDFEOS INFORMATION/StructMetadata.0").read_all())
    bounds = []
    for corner_name in ("UpperLeftPointMtrs", "LowerRightMtrs"):
        if match := re.search(rf"{corner_name}\s*=\s*(\(.*?\))", struct_metadata):
            bounds += parse_number_list(match[1])
    epsg_codes = to_numbers(container.collect_inherited_attrs(cube).get("epsg_code"))
    if len(bounds) != 4 or not epsg_codes:
        raise InputError(
            f"{container.path} lacks the corner coordinates or the EPSG code of its grid. Download the file again."
        )
    west, north, east, south = bounds
    _, row_count, col_count = layout.metadata.shape
    transform = ((east - west) / col_count, 0, west, 0, (south - north) / row_count, north)
    return _replace_metadata(layout, transform=transform, crs=_convert_epsg_to_wkt(epsg_codes[0]))


def _refine_pace_l1b_layout(container: Container, layout: CubeLayout) -> CubeLayout:
    detectors = []
    for name in ("blue", "red", "SWIR"):
        cube = _require_variable(container, layout.sources[0].variable.path.replace("_blue", f"_{name}"))
        band_count = cube.shape[layout.axes.index(BAND_AXIS)]
        band_fields = read_band_fields(container, cube, layout.axes)
        for field, suffix in (("wavelengths", "wavelength"), ("fwhm", "bandpass")):
            variable = container.find_variable(cube, [f"{name.lower()}_{suffix}"], (band_count,))
            band_fields[field] = to_numbers(variable.read_all()) if variable else None
        detectors.append(_Detector(BandSource(cube, np.arange(band_count)), band_fields))
    return _concatenate_detectors(container, layout, detectors)


CONTAINER_PRODUCTS = (
    Product(
        "EMIT",
        "reflectance|radiance",
        BANDS_LAST,
        _set_default_nanometers,
        marker_pattern="downtrack|sensor_band_parameters/wavelengths",
    ),
    Product(
        "PRISMA",
        r"HDFEOS/SWATHS/PRS_L(1|2[BCD])_HCO/Data Fields/VNIR_Cube",
        INTERLEAVES["bil"],
        _refine_prisma_layout,
    ),
    Product("NEON", r"\w+/(Reflectance/Reflectance|Radiance/Radiance)_Data", BANDS_LAST, _refine_neon_layout),
    Product("NEON", r"\w+/Radiance/RadianceIntegerPart", BANDS_LAST, _refine_neon_radiance_layout),
    Product("NEON", r"\w+/Radiance/RadianceDecimalPart", BANDS_LAST, _refine_neon_radiance_layout, is_alias=True),
    Product("AVIRIS", "reflectance/reflectance|radiance/radiance", BANDS_FIRST, _set_default_nanometers),
    Product(
        "Tanager",
        r"HDFEOS/(SWATHS|GRIDS)/HYP/Data Fields/(toa_radiance|surface_reflectance)",
        BANDS_FIRST,
        _refine_tanager_layout,
    ),
    Product("PACE OCI", "observation_data/(rhot|Lt)_blue", BANDS_FIRST, _refine_pace_l1b_layout),
    Product("PACE OCI", "geophysical_data/(Rrs|rhos)", BANDS_LAST, _set_default_nanometers),
)
