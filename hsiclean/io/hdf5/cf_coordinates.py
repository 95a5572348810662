"""The grid mapping and the spatial coordinates of a new CF dataset."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hsiclean.core.tiles import plan_tiles
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.geolocation import Geolocation, apply_affine, compute_pixel_centers

# Creates a variable from its name, its dimensions, its attributes, and either `data=` or `dtype=`. It returns an
# array that can be assigned by slices.
VariableFactory = Callable[..., Any]

GRID_MAPPING_NAME = "crs"
_MIN_GCP_COUNT = 3  # an affine fit needs three points
_COORDINATE_TILE_SHAPE = (512, 512)  # a memory budget: 4 MiB of float64 coordinate pairs


def resolve_geolocation(metadata: Metadata, swath_geolocation: Geolocation | None) -> Geolocation | None:
    """Return the source of two-dimensional coordinates, or None if the file needs or has none.

    A rotated grid uses its transform. A swath uses `swath_geolocation`, or else a fit to its control points.
    """
    transform = metadata.transform
    if transform is not None:
        is_rotated = transform.b or transform.d
        return (lambda window: apply_affine(transform, compute_pixel_centers(window))) if is_rotated else None
    if swath_geolocation or len(metadata.gcps) < _MIN_GCP_COUNT:
        return swath_geolocation
    from hsiclean.io.metadata.crs import fit_gcp_geolocation

    return fit_gcp_geolocation(metadata.gcps)


def write_georeferencing(
    add_variable: VariableFactory, metadata: Metadata, geolocation: Geolocation | None
) -> tuple[bool, list[str]]:
    """Write the grid mapping and the coordinates of the pixel centers.

    Parameters
    ----------
    add_variable : creates a variable in a dataset that has the dimensions "y" and "x".
    metadata : the cube's metadata.
    geolocation : the result of `resolve_geolocation`.

    Returns
    -------
    has_grid_mapping : whether a grid mapping was written.
    coordinate_names : the names of the two-dimensional coordinate variables, for the cube's `coordinates` attribute.
    """
    from hsiclean.io.metadata.crs import parse_crs

    _, row_count, col_count = metadata.shape
    transform = metadata.transform
    wkt = metadata.gcp_crs if transform is None and geolocation else metadata.crs
    crs = parse_crs(wkt) if wkt else None
    is_geographic = bool(crs and crs.is_geographic)
    x_attrs, y_attrs = _build_coordinate_attrs(crs)

    is_geographic_swath = geolocation is not None and is_geographic
    has_grid_mapping = bool(transform or (crs and not is_geographic_swath))
    if has_grid_mapping:
        mapping_attrs = _build_crs_attrs(wkt, crs) if wkt and crs else {}
        # Always assigned, because GDAL's attributes include the transform of its one-pixel image.
        mapping_attrs["GeoTransform"] = " ".join(map(repr, transform.to_gdal())) if transform else None
        add_variable(GRID_MAPPING_NAME, (), mapping_attrs, data=np.int32(0))

    if geolocation:
        x_name, y_name = ("lon", "lat") if is_geographic else ("easting", "northing")
        x_variable = add_variable(x_name, ("y", "x"), x_attrs, dtype="f8")
        y_variable = add_variable(y_name, ("y", "x"), y_attrs, dtype="f8")
        for tile in plan_tiles(row_count, col_count, _COORDINATE_TILE_SHAPE, 0):
            window = tile.core_window
            x_variable[window.slices], y_variable[window.slices] = geolocation(window)
        return has_grid_mapping, [x_name, y_name]

    col_centers = np.arange(col_count) + 0.5
    row_centers = np.arange(row_count) + 0.5
    if transform is not None:
        add_variable("x", ("x",), x_attrs | {"axis": "X"}, data=transform.c + transform.a * col_centers)
        add_variable("y", ("y",), y_attrs | {"axis": "Y"}, data=transform.f + transform.e * row_centers)
    elif not crs:
        # GDAL flips an image vertically unless its y coordinate descends.
        add_variable("x", ("x",), {"long_name": "column", "axis": "X"}, data=col_centers)
        add_variable("y", ("y",), {"long_name": "minus the row", "axis": "Y"}, data=-row_centers)
    return has_grid_mapping, []


def _build_coordinate_attrs(crs: Any) -> tuple[dict[str, str], dict[str, str]]:
    """Return the attributes of the x and of the y coordinate, for a rasterio CRS or None."""
    if crs and crs.is_geographic:
        return (
            {"standard_name": "longitude", "units": "degrees_east"},
            {"standard_name": "latitude", "units": "degrees_north"},
        )
    unit = crs.linear_units.replace("metre", "m") if crs and crs.is_projected else ""
    return (
        {"standard_name": "projection_x_coordinate", "units": unit},
        {"standard_name": "projection_y_coordinate", "units": unit},
    )


def _build_crs_attrs(wkt: str, crs: Any) -> dict[str, Any]:
    from hsiclean.io.hdf5.grid_mapping import build_grid_mapping_attrs

    return {**build_grid_mapping_attrs(wkt), "crs_wkt": crs.to_wkt(), "spatial_ref": crs.to_wkt()}
