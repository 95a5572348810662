"""Parsing, comparison and conversion of coordinate reference systems (CRSs), and coordinate transformation, by GDAL."""

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.io import MemoryFile

from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.gdal_env import suppress_rasterio_warnings, use_gdal_env
from hsiclean.io.metadata.fields import ControlPoint
from hsiclean.io.metadata.geolocation import Geolocation, compute_pixel_centers

_AUTHORITY_CODE = re.compile(r"[A-Za-z]+:\w+")  # such as EPSG:4326
_WKT_AUTHORITY_NODE = r"(AUTHORITY|ID)\[[^\[\]]*\]"


def parse_crs(wkt: str) -> CRS:
    """Parse WKT or an authority code. Raise InputError if it is invalid.

    A CRS without a code is replaced by the equivalent EPSG definition, if there is one: ESRI's WKT has no codes, and
    GIS programs rely on them.
    """
    try:
        with use_gdal_env():
            crs = _parse_definition(wkt)
            has_authority = re.search(_WKT_AUTHORITY_NODE + r"\]$", wkt)
            epsg_code = None if has_authority else _find_epsg_code(wkt)
            if not epsg_code:
                return crs
            epsg_crs = CRS.from_epsg(epsg_code)
            return epsg_crs if _are_equivalent(epsg_crs, crs) else crs
    except OSError:
        raise InputError(f"the CRS {wkt[:60]!r} is not valid WKT. Correct it in the input, or delete it.") from None


def _parse_definition(wkt: str) -> CRS:
    return CRS.from_user_input(wkt) if _AUTHORITY_CODE.fullmatch(wkt) else CRS.from_wkt(wkt)


@lru_cache(maxsize=64)
def _find_epsg_code(wkt: str) -> int | None:
    """Search PROJ's database, which is slow for a CRS that it lacks, such as that of a planet."""
    epsg_code: int | None = _parse_definition(wkt).to_epsg()
    return epsg_code


def _are_equivalent(first: CRS, second: CRS) -> bool:
    """Compare two CRSs, ignoring their names and axis order, on which an affine transform does not depend."""
    if first == second:
        return True
    with suppress(CRSError):
        return bool(CRS.from_wkt(first.to_wkt(version="WKT1_ESRI")) == CRS.from_wkt(second.to_wkt(version="WKT1_ESRI")))
    return False


def is_same_crs(first: str | None, second: str | None) -> bool:
    """Return whether two WKT strings define equivalent CRSs, or are both None."""
    if first is None or second is None or first == second:
        return first == second
    with use_gdal_env():
        return _are_equivalent(parse_crs(first), parse_crs(second))


def get_proj_parameters(wkt: str) -> dict[str, Any]:
    """Return the PROJ parameters of a CRS, with True as the value of a flag. A local CRS has none."""
    with use_gdal_env():
        crs = parse_crs(wkt)
        proj_string = crs.to_proj4()
        if proj_string.startswith("+init"):  # the parameters are listed only for a CRS without an authority code
            proj_string = CRS.from_wkt(re.sub("," + _WKT_AUTHORITY_NODE, "", crs.to_wkt())).to_proj4()
    parameters: dict[str, Any] = {}
    for item in proj_string.split():
        name, separator, value = item.removeprefix("+").partition("=")
        parameters[name] = value if separator else True
    return parameters


def list_wkt_dialects(wkt: str) -> list[str]:
    """Return the CRS in the ESRI dialect that ENVI and ArcGIS write, where possible, and then in GDAL's dialect."""
    with use_gdal_env():
        crs = parse_crs(wkt)
        dialects = []
        with suppress(CRSError):
            dialects.append(crs.to_wkt(version="WKT1_ESRI"))
        return [*dialects, crs.to_wkt()]


def read_envi_crs(header: bytes) -> str | None:
    """Return the WKT that GDAL derives from the ENVI header of a one-byte image. A local CRS gives None."""
    directory = f"hsiclean-{threading.get_ident()}"
    with (
        use_gdal_env(),
        suppress_rasterio_warnings(),
        MemoryFile(header, dirname=directory, filename="probe.hdr"),
        MemoryFile(b"\0\0", dirname=directory, filename="probe.img") as binary,
        binary.open(driver="ENVI") as dataset,
    ):
        crs = dataset.crs
        return crs.to_wkt() if crs and not crs.to_wkt().startswith(("LOCAL_CS", "ENGCRS")) else None


def create_crs_transformer(source_wkt: str, target_wkt: str, center_x: float) -> Callable[[np.ndarray], np.ndarray]:
    """Create a function that transforms coordinates from one CRS to another.

    Parameters
    ----------
    source_wkt, target_wkt : the two CRSs.
    center_x : x of the center of the target grid. For a geographic target, the longitudes are wrapped to within 180
        degrees of it, because the longitudes of a grid can exceed 180.

    Returns
    -------
    A function from a (2, ...) float array of x and y in the source CRS to an array of the same shape in the target
    CRS, with NaN for each point outside the domain of the target.
    """
    from rasterio.warp import transform

    if is_same_crs(source_wkt, target_wkt):
        return lambda points: points
    source_crs = parse_crs(source_wkt)
    target_crs = parse_crs(target_wkt)
    if not all(crs.is_projected or crs.is_geographic for crs in (source_crs, target_crs)):
        raise InputError("the two rasters have different CRSs, and one is a local grid. Reproject them to one CRS.")

    def transform_points(points: np.ndarray) -> np.ndarray:
        transformed = np.full(points.shape, np.nan)
        valid_mask = np.isfinite(points).all(0)
        with suppress(OSError), use_gdal_env():
            transformed[:, valid_mask] = transform(source_crs, target_crs, *points[:, valid_mask])
        transformed[~np.isfinite(transformed)] = np.nan
        if target_crs.is_geographic:
            transformed[0] = (transformed[0] - center_x + 180) % 360 + center_x - 180
        return transformed

    return transform_points


def fit_gcp_geolocation(points: Sequence[ControlPoint]) -> Geolocation | None:
    """Return the geolocation of GDAL's polynomial fit to `points`, or None if they do not determine a polynomial."""
    from rasterio.transform import GCPTransformer

    def compute_coordinates(window: Window) -> np.ndarray:
        cols, rows = compute_pixel_centers(window)
        with use_gdal_env(), GCPTransformer([GroundControlPoint(*point) for point in points]) as transformer:
            coordinates = transformer.xy(rows.ravel(), cols.ravel(), offset="ul")
        return np.reshape(coordinates, (2, window.height, window.width))

    try:
        compute_coordinates(Window(0, 0, 1, 1))
    except (OSError, ValueError):
        return None
    return compute_coordinates
