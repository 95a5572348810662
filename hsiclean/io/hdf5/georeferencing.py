"""Read the georeferencing of a container's cube: a map grid, or a swath's geolocation and its lookup table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.common.arrays import AxisOrder
from hsiclean.io.envi.georeferencing import WGS84_WKT
from hsiclean.io.hdf5.composite import list_stored_variables
from hsiclean.io.hdf5.container import Container, Variable, to_numbers, to_text
from hsiclean.io.hdf5.coordinates import (
    EASTING,
    LATITUDE,
    LONGITUDE,
    NORTHING,
    CoordinateImages,
    find_coordinate_images,
    find_coordinate_vectors,
    get_unit,
    has_map_unit,
    read_coordinate,
)
from hsiclean.io.hdf5.grid_fit import (
    GRID_TOLERANCE,
    compute_rounding_error,
    fit_point_transform,
    fit_vector_transform,
    is_on_grid,
)
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.geolocation import Geolocation, GeometryLookupTable, sample_control_points
from hsiclean.io.metadata.map_info import convert_gdal_geotransform, create_affine
from hsiclean.io.metadata.spectral import normalize_name

if TYPE_CHECKING:
    from affine import Affine

_LOOKUP_ROW_NAMES = ("glt_y", "line")
_LOOKUP_COL_NAMES = ("glt_x", "sample")
_GRID_MAPPING_NAMES = ("spatial_ref", "crs", "transverse_mercator")
# Longitudes and latitudes agree with a declared transform up to this distance, in pixels. Some programs compute them
# for the pixels' corners.
_MAX_GEOGRAPHIC_OFFSET = 0.6
_MAX_LOOKUP_INDEX = 2**31  # exclusive: the range of int32, far above the size limit of a cube


class Georeferencing(NamedTuple):
    """A cube's metadata with its transform or control points, and a swath's geolocation and lookup table."""

    metadata: Metadata
    geolocation: Geolocation | None = None
    lookup_table: GeometryLookupTable | None = None


def read_georeferencing(container: Container, cube: Variable, axes: AxisOrder, metadata: Metadata) -> Georeferencing:
    """Add the container's georeferencing to `metadata`, unless its product has already set a transform.

    Coordinates outrank a declared transform: two-dimensional ones in the CRS, then vectors, then longitudes and
    latitudes.
    """
    if metadata.transform is not None:
        return Georeferencing(metadata)
    grid_mapping = _find_grid_mapping(container, cube)
    crs = _read_crs(container, cube, grid_mapping) if grid_mapping else None
    declared = _parse_geotransform(grid_mapping.attrs.get("GeoTransform")) if grid_mapping else None
    lookup_table = _read_lookup_table(container, cube, crs, declared)
    geographic_images = find_coordinate_images(container, cube, axes, LONGITUDE, LATITUDE)
    image_shape = metadata.shape[1:]
    transform = None
    map_geolocation: Geolocation | None = None  # in `crs`

    if lookup_table is None:
        map_images = find_coordinate_images(container, cube, axes, EASTING, NORTHING) if crs or declared else None
        allow_geographic = not geographic_images and (not crs or _is_geographic(crs))
        vectors = find_coordinate_vectors(container, cube, axes, allow_geographic)
        if map_images:
            map_geolocation = partial(map_images.read, crs=crs)
            transform = _fit_map_images(map_geolocation, map_images.x.dtype, image_shape, declared)
        elif vectors and (crs or declared or has_map_unit(vectors[0])):
            x, y = vectors
            x_centers, y_centers = (read_coordinate(vector, (slice(None),), crs) for vector in vectors)
            if get_unit(x) == "degree":
                x_centers = np.unwrap(x_centers, period=360)  # across the antimeridian
                if crs is None:
                    crs = WGS84_WKT
                    metadata = metadata.add_assumptions("The latitudes and longitudes are assumed to be in WGS 84.")
            map_geolocation = _create_rectilinear_geolocation(x_centers, y_centers)
            transform = fit_vector_transform(x_centers, y_centers, x.dtype, y.dtype, declared)
        elif not geographic_images:
            transform = declared
        elif crs and declared and "grid_mapping" in cube.attrs:
            # Otherwise, a swath's transform is that of the map on which it is to be orthorectified.
            transform = _fit_geographic_images(geographic_images, image_shape, crs, declared)
        if transform is not None:
            return Georeferencing(replace(metadata, crs=crs, transform=transform))

    geolocation: Geolocation
    if geographic_images:
        geolocation, gcp_crs = geographic_images.read_geographic, WGS84_WKT
    elif map_geolocation and crs:
        geolocation, gcp_crs = map_geolocation, crs
    else:
        return Georeferencing(metadata, None, lookup_table)
    gcps = sample_control_points(geolocation, *image_shape, is_geographic=_is_geographic(gcp_crs))
    metadata = replace(metadata, gcps=tuple(gcps), gcp_crs=gcp_crs if gcps else None)
    return Georeferencing(metadata, geolocation, lookup_table)


def to_wkt(crs: str) -> str:
    """Convert a code such as "EPSG:32611" to WKT. WKT is returned unchanged, which avoids the slow import of GDAL."""
    if "[" in crs:
        return crs
    from hsiclean.io.metadata.crs import parse_crs

    return str(parse_crs(crs).to_wkt())


def _find_grid_mapping(container: Container, cube: Variable) -> Variable | None:
    # The attribute may be a path, and may have CF's extended form, "mapping: coordinates".
    declared_path = to_text(cube.attrs.get("grid_mapping")).partition(":")[0]
    declared_name = declared_path.rpartition("/")[2]
    return container.find_variable(cube, (normalize_name(declared_name), *_GRID_MAPPING_NAMES))


def _read_crs(container: Container, cube: Variable, grid_mapping: Variable) -> str | None:
    attrs = grid_mapping.attrs
    if text := to_text(attrs.get("crs_wkt")) or to_text(attrs.get("spatial_ref")):
        return to_wkt(text)
    if "grid_mapping_name" not in attrs:
        return None
    from hsiclean.io.hdf5.grid_mapping import read_grid_mapping_crs

    return read_grid_mapping_crs(container.path, list_stored_variables(cube)[0].path)


def _parse_geotransform(attribute_value: object) -> Affine | None:
    coefficients = to_numbers(attribute_value)
    return convert_gdal_geotransform(coefficients) if len(coefficients) == 6 else None


def _is_geographic(wkt: str) -> bool:
    return wkt.lstrip().upper().startswith("GEOG")


def _sample_points(geolocation: Geolocation, image_shape: Sequence[int], is_geographic: bool) -> np.ndarray:
    """Return a (2, 2, points) array: the columns and rows of a sample of the pixel centers, and their x and y."""
    row_count, col_count = image_shape
    points = sample_control_points(geolocation, row_count, col_count, is_geographic)
    return np.array([(point.col, point.row, point.x, point.y) for point in points]).T.reshape(2, 2, -1)


def _compute_grid_tolerance(pixels: np.ndarray, points: np.ndarray, stored_dtype: np.dtype) -> float:
    """Return the distance from a regular grid, in pixels, that the rounding of the (2, points) `points` can explain."""
    pixel_size = np.ptp(points, axis=1).min() / max(np.hypot(*np.ptp(pixels, axis=1)), 1) if points.size else 0
    rounding_error = compute_rounding_error(points, stored_dtype) / pixel_size if pixel_size else 0
    return float(np.clip(rounding_error, GRID_TOLERANCE, _MAX_GEOGRAPHIC_OFFSET))


def _fit_map_images(
    geolocation: Geolocation, stored_dtype: np.dtype, image_shape: Sequence[int], declared: Affine | None
) -> Affine | None:
    """Return the transform of two-dimensional coordinates in the CRS, or None if they are those of a swath.

    A rotated grid declares a transform, even if it is stale. Without one, only a north-up grid is accepted.
    """
    pixels, points = _sample_points(geolocation, image_shape, is_geographic=False)
    if not points.size:
        return declared
    tolerance = _compute_grid_tolerance(pixels, points, stored_dtype)
    transform = fit_point_transform(pixels, points, declared, tolerance)
    if declared or transform is None:
        return transform
    north_up = create_affine((transform.a, 0, transform.c, 0, transform.e, transform.f))
    return north_up if is_on_grid(pixels, points, north_up, tolerance) else None


def _fit_geographic_images(
    images: CoordinateImages, image_shape: Sequence[int], crs: str, declared: Affine
) -> Affine | None:
    """Return the transform in `crs` that the longitudes and latitudes imply, or None if they are those of a swath."""
    from hsiclean.io.metadata.crs import create_crs_transformer

    pixels, geographic_points = _sample_points(images.read_geographic, image_shape, is_geographic=True)
    if not geographic_points.size or crs.startswith(("LOCAL_CS", "ENGCRS")):
        return declared
    points = create_crs_transformer(WGS84_WKT, crs, declared.c)(geographic_points)
    if not np.isfinite(points).all():
        return None
    if is_on_grid(pixels, points, declared, _MAX_GEOGRAPHIC_OFFSET):
        return declared
    tolerance = _compute_grid_tolerance(pixels, geographic_points, images.x.dtype)
    return fit_point_transform(pixels, points, declared, tolerance)


def _create_rectilinear_geolocation(x_centers: np.ndarray, y_centers: np.ndarray) -> Geolocation:
    def compute_coordinates(window: Window) -> np.ndarray:
        row_slice, col_slice = window.slices
        return np.array(np.meshgrid(x_centers[col_slice], y_centers[row_slice]))

    return compute_coordinates


def _read_lookup_table(
    container: Container, cube: Variable, crs: str | None, transform: Affine | None
) -> GeometryLookupTable | None:
    row_table = container.find_variable(cube, _LOOKUP_ROW_NAMES)
    col_table = container.find_variable(cube, _LOOKUP_COL_NAMES)
    if row_table is None or col_table is None or len(row_table.shape) != 2 or row_table.shape != col_table.shape:
        return None
    if all(row_table.dims) and set(row_table.dims) <= set(cube.dims):  # the cube is already orthorectified
        return None
    # EMIT declares the map grid in global attributes.
    global_transform = _parse_geotransform(container.attrs.get("geotransform"))
    if global_transform is not None:
        crs = to_text(container.attrs.get("spatial_ref")) or crs
        transform = global_transform
    if transform is None:
        return None

    def read_indices(window: Window) -> np.ndarray:
        # The stored indices are one-based, with 0 for no pixel. A cell that was filled from a neighbor is negative.
        stored = np.array([row_table.read_physical(window.slices), col_table.read_physical(window.slices)])
        indices = np.nan_to_num(abs(stored), posinf=0)
        if indices.max() >= _MAX_LOOKUP_INDEX:
            raise InputError(
                f"the geometry lookup table of {container.path} is corrupt: it has the index {indices.max():g}. "
                "Keep the sensor's grid with --swath."
            )
        return indices.astype(np.int64) - 1

    map_shape = (row_table.shape[0], row_table.shape[1])
    return GeometryLookupTable(map_shape, to_wkt(crs) if crs else None, transform, read_indices)
