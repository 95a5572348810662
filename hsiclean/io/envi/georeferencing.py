"""Conversion between a CRS with a transform and the georeferencing keys of an ENVI header."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from hsiclean.errors import InputError, OutputError
from hsiclean.io.envi.header_text import encode_header, format_header
from hsiclean.io.metadata.envi_keys import find_value, normalize_key, parse_text
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.map_info import MapInfo, is_same_grid

if TYPE_CHECKING:
    from affine import Affine

MAP_KEYS = ("map info", "projection info", "coordinate system string")
WGS84_WKT = (
    'GEOGCS["WGS 84",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],PRIMEM["Greenwich",0],'
    'UNIT["degree",0.0174532925199433],AUTHORITY["EPSG","4326"]]'
)
_ENVI_DATUM_NAMES = {"WGS84": "WGS-84", "NAD83": "North America 1983", "NAD27": "North America 1927"}  # by PROJ name
# The UTM northings of latitude band S, 32 to 40 degrees north, in meters and rounded outward.
_MIN_BAND_S_NORTHING = 3.5e6
_MAX_BAND_S_NORTHING = 4.5e6


class Georeferencing(NamedTuple):
    crs: str | None  # WKT
    transform: Affine | None
    assumptions: list[str]


def parse_georeferencing(keys: Mapping[str, str]) -> Georeferencing:
    """Return the CRS and the transform that the ENVI `keys` define. Raise InputError if `map info` is invalid."""
    wkt = parse_text(find_value(keys, "coordinate system string") or "").replace("\n", "") or None
    map_info_value = find_value(keys, "map info") or ""
    if not parse_text(map_info_value):
        return Georeferencing(wkt, None, [])
    map_info = MapInfo.parse(map_info_value)
    assumptions = map_info.get_assumptions()
    crs = wkt or _infer_crs(map_info, keys, assumptions)
    return Georeferencing(crs, map_info.to_affine(), assumptions)


def _infer_crs(map_info: MapInfo, keys: Mapping[str, str], assumptions: list[str]) -> str | None:
    """Return the WKT of the projection that `map_info` names, and append to `assumptions`.

    The two common cases, UTM and geographic on WGS 84, avoid GDAL, whose import takes longer than reading a scene.
    """
    projection = map_info.projection.lower()
    units = (map_info.units or "").lower()
    if projection in ("arbitrary", "pixel based"):
        return None
    if projection.startswith("utm"):
        zone, is_north = _parse_utm_zone(map_info, assumptions)
        datum_parameters = map_info.projection_parameters[2:]
        if _is_wgs84(datum_parameters) and units in ("", "meters", "metres"):
            return _format_utm_wkt(zone, is_north)
        hemisphere = "North" if is_north else "South"
        map_info = map_info._replace(projection_parameters=(str(zone), hemisphere, *datum_parameters))
    elif projection.startswith("geographic") and _is_wgs84(map_info.projection_parameters) and units != "radians":
        return WGS84_WKT

    projection_info = find_value(keys, "projection info") or "{}"
    crs = _read_crs_with_gdal({"map info": map_info.format(), "projection info": projection_info})
    if crs is None:
        assumptions.append(f"The projection {map_info.projection!r} is not recognized, so the scene has no CRS.")
    else:
        crs_name = crs.split('"')[1]
        assumptions.append(f"There is no coordinate system string; map info is interpreted as the CRS {crs_name!r}.")
    return crs


def _is_wgs84(datum_parameters: tuple[str, ...]) -> bool:
    return bool(datum_parameters) and re.fullmatch(r"wgs[-_ ]?(19)?84", datum_parameters[0].lower()) is not None


def _parse_utm_zone(map_info: MapInfo, assumptions: list[str]) -> tuple[int, bool]:
    """Return the zone number and whether it is northern. A latitude band letter is accepted as the hemisphere."""
    zone, hemisphere = (*map_info.projection_parameters, "", "")[:2]
    is_valid_zone = re.fullmatch(r"0?([1-9]|[1-5]\d|60)(\.0*)?", zone)
    is_valid_hemisphere = re.fullmatch(r"north|south|[C-X]", hemisphere, re.IGNORECASE)
    if not is_valid_zone or not is_valid_hemisphere:
        raise InputError(
            f"map info has the invalid UTM zone {zone!r}, {hemisphere!r}. Specify 1 to 60, then North or South."
        )
    hemisphere = hemisphere.upper()
    if hemisphere == "S" and _MIN_BAND_S_NORTHING < map_info.grid.tie_y < _MAX_BAND_S_NORTHING:
        raise InputError(
            "the S in map info is ambiguous: it can mean South or the northern latitude band S. Specify North or South."
        )
    is_north = hemisphere not in ("S", "SOUTH") and hemisphere >= "N"  # latitude bands N to X are northern
    if len(hemisphere) == 1:
        adjective = "northern" if is_north else "southern"
        assumptions.append(f"The letter {hemisphere} in map info is interpreted as the {adjective} hemisphere.")
    return int(float(zone)), is_north


def _format_utm_wkt(zone: int, is_north: bool) -> str:
    return (
        f'PROJCS["WGS 84 / UTM zone {zone}{"N" if is_north else "S"}",{WGS84_WKT},PROJECTION["Transverse_Mercator"],'
        f'PARAMETER["latitude_of_origin",0],PARAMETER["central_meridian",{6 * zone - 183}],'
        f'PARAMETER["scale_factor",0.9996],PARAMETER["false_easting",500000],'
        f'PARAMETER["false_northing",{0 if is_north else 10_000_000}],UNIT["metre",1],'
        f'AUTHORITY["EPSG","{(32600 if is_north else 32700) + zone}"]]'
    )


def _read_crs_with_gdal(map_keys: Mapping[str, str]) -> str | None:
    from hsiclean.io.metadata.crs import read_envi_crs

    single_pixel_keys = {"samples": "1", "lines": "1", "bands": "1", "data type": "1"}
    return read_envi_crs(encode_header(format_header({**single_pixel_keys, **map_keys})))


def build_georeferencing_keys(metadata: Metadata) -> dict[str, str]:
    """Return the ENVI keys for the CRS and the transform. Raise OutputError if ENVI cannot represent them.

    The input's own keys are reused if they still match `metadata`. New keys are verified by reading them back.
    """
    input_keys = {key: value for key, value in metadata.envi_keys.items() if normalize_key(key) in MAP_KEYS}
    input_crs, input_transform, _ = parse_georeferencing(input_keys)
    if input_crs == metadata.crs and is_same_grid(input_transform, metadata.transform, metadata.shape):
        return input_keys
    if metadata.crs is None:
        return _build_map_info_key(metadata, "Arbitrary", (), None)

    from hsiclean.io.metadata.crs import get_proj_parameters, is_same_crs, list_wkt_dialects

    proj_parameters = get_proj_parameters(metadata.crs)
    datum_name = _ENVI_DATUM_NAMES.get(proj_parameters.get("datum", ""))
    datum_parameters = (datum_name,) if datum_name else ()
    units = "Meters" if proj_parameters.get("units") == "m" else None
    dialects = list_wkt_dialects(metadata.crs)
    if proj_parameters.get("proj") == "utm":
        hemisphere = "South" if proj_parameters.get("south") else "North"
        zone = str(proj_parameters["zone"])
        keys = _build_map_info_key(metadata, "UTM", (zone, hemisphere, *datum_parameters), units)
    elif proj_parameters.get("proj") == "longlat":
        keys = _build_map_info_key(metadata, "Geographic Lat/Lon", datum_parameters, None)
    else:
        method_match = re.search(r'PROJECTION\["(\w+)"', dialects[0])
        projection = method_match[1].replace("_", " ") if method_match else "Arbitrary"
        keys = _build_map_info_key(metadata, projection, datum_parameters, units)

    for wkt in dialects:
        keys["coordinate system string"] = f"{{{wkt}}}"  # GDAL ignores the WKT if a space precedes it
        # GDAL reads the WKT only if the header has a map info.
        stored_crs = _read_crs_with_gdal({"map info": "{Arbitrary, 1, 1, 0, 0, 1, 1}", **keys})
        is_local_crs = not proj_parameters
        if is_local_crs or is_same_crs(stored_crs, metadata.crs):
            return keys
    raise OutputError("an ENVI header cannot represent this scene's CRS. Write a .mat instead, which supports any CRS.")


def has_identical_canonical_wkt(first: str | None, second: str | None) -> bool:
    """Return whether two WKT strings parse to the same CRS, including its names and authority codes."""
    from hsiclean.io.metadata.crs import parse_crs

    return first is not None and second is not None and parse_crs(first).to_wkt() == parse_crs(second).to_wkt()


def _build_map_info_key(
    metadata: Metadata, projection: str, projection_parameters: tuple[str, ...], units: str | None
) -> dict[str, str]:
    if metadata.transform is None:
        return {}
    map_info = MapInfo.from_affine(metadata.transform, projection, projection_parameters, units)
    is_ambiguous = bool(map_info.get_assumptions())
    if is_ambiguous or not is_same_grid(metadata.transform, map_info.to_affine(), metadata.shape):
        raise OutputError(
            "ENVI cannot represent a grid that is sheared, or rotated with mirrored or non-square pixels. "
            "Write a .tif instead."
        )
    return {"map info": map_info.format()}
