"""Windowed resampling of a source raster onto the pixel grid of a scene.

Coordinate arrays have the shape (2, ...), with x first. Pixel coordinates are (column, row), measured from the outer
top-left corner of the raster.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.common.base import Reader
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.geolocation import Geolocation, apply_affine
from hsiclean.io.metadata.map_info import shift_transform

# Maps a window to a (bands, rows, cols) float32 array, with NaN for no-data.
WindowReader = Callable[[Window], np.ndarray]
# Maps a coordinate array to the corresponding pixel coordinates in the source raster.
CoordinateTransform = Callable[[np.ndarray], np.ndarray]
# Maps a window of the scene to the source pixel coordinates of a grid of points in it, (2, rows, cols).
WindowLocator = Callable[[Window], np.ndarray]

# The memory budget for one read of the source raster: 16 MB as float32.
MAX_CHUNK_SAMPLES = 4_000_000
# Smaller offsets and overlaps, in source pixels, are treated as rounding errors. Empirical.
_PIXEL_TOLERANCE = 0.01
# The transform between the grids is evaluated at this many points along each axis of a window.
_SAMPLE_POINTS_PER_AXIS = 33
# The margin for cubic convolution, in pixels of the coarser grid. It must exceed the kernel's radius of 2.
_CUBIC_KERNEL_MARGIN = 3
# A source with at least this many pixels per scene pixel, along an axis, is averaged and not interpolated. Empirical.
_MIN_AVERAGING_RATIO = 1.2
# Grids count as rotated relative to each other above this angle, in radians. Empirical.
_MIN_ROTATION_RADIANS = 1e-3


class SourceRaster(NamedTuple):
    """A raster to resample onto a scene's grid."""

    role: str  # the raster's name in error messages, such as "guide"
    reader: Reader
    band_count: int  # number of bands that `read_in_bounds` returns
    read_in_bounds: WindowReader  # accepts only windows that lie within the raster
    max_chunk_samples: int = MAX_CHUNK_SAMPLES

    @property
    def extent(self) -> np.ndarray:
        """(2,) int array: the column count and the row count."""
        _, row_count, col_count = self.reader.metadata.shape
        return np.array([col_count, row_count])

    def create_nan_array(self, window: Window) -> np.ndarray:
        """Return a (band_count, window.height, window.width) float32 array of NaN."""
        return np.full((self.band_count, window.height, window.width), np.nan, np.float32)

    def read_padded(self, window: Window) -> np.ndarray:
        """Read any window as a (band_count, rows, cols) float32 array, with NaN outside the raster."""
        values = self.create_nan_array(window)
        _, row_count, col_count = self.reader.metadata.shape
        top = max(window.row, 0)
        left = max(window.col, 0)
        bottom = min(window.row + window.height, row_count)
        right = min(window.col + window.width, col_count)
        if bottom > top and right > left:
            overlap = Window(*map(int, (top, left, bottom - top, right - left)))
            values[:, *overlap.relative_to(window).slices] = self.read_in_bounds(overlap)
        return values


class _Chunk(NamedTuple):
    """A part of a scene window whose source pixels fit in the memory budget."""

    scene_window: Window
    source_coordinates: np.ndarray  # (2, rows, cols) float64, as the `WindowLocator` returns them
    source_window: Window  # the source pixels that cover `scene_window`


def has_map_grid(metadata: Metadata) -> bool:
    """Test whether a raster has an invertible geotransform."""
    return metadata.transform is not None and not metadata.transform.is_degenerate


def create_aligned_reader(
    scene: Metadata,
    area: Window,
    source: SourceRaster,
    *,
    is_mask: bool = False,
    geolocation: Geolocation | None = None,
) -> WindowReader:
    """Choose how to align a raster with a scene, and return a function that reads it on the scene's grid.

    Parameters
    ----------
    scene : metadata of the full scene.
    area : the part of the scene that will be read.
    source : the raster to align.
    is_mask : resample with the maximum, so that no flagged pixel is lost. A mask may also lie outside a partial `area`.
    geolocation : per-pixel ground coordinates, if the scene is a swath.

    Returns
    -------
    A function that maps a window of the full scene to a (source.band_count, rows, cols) float32 array in the source's
    units, with NaN where the source has no data.

    Raises
    ------
    InputError
        If the raster cannot be aligned, does not overlap `area`, or has too high a resolution.
    """
    source_metadata = source.reader.metadata
    both_have_grids = has_map_grid(scene) and has_map_grid(source_metadata)
    both_are_georeferenced = both_have_grids and scene.crs and source_metadata.crs
    if source_metadata.shape[1:] == scene.shape[1:] and not both_are_georeferenced:
        return source.read_padded
    if both_have_grids:
        return _create_map_grid_reader(scene, area, source, is_mask)
    if geolocation and has_map_grid(source_metadata):
        ground_to_source = _create_ground_transform(scene.gcp_crs, source_metadata)
        return lambda window: _resample_nearest(source, window, lambda chunk: ground_to_source(geolocation(chunk)))
    ungeoreferenced_role = source.role if has_map_grid(scene) else "scene"
    raise InputError(
        f"{_describe_source(source)} has {source_metadata.shape[2]} x {source_metadata.shape[1]} pixels, the scene has "
        f"{scene.shape[2]} x {scene.shape[1]}, and the {ungeoreferenced_role} has no map grid to align them. "
        "Use a raster of the scene's size, or georeference both."
    )


def _describe_source(source: SourceRaster) -> str:
    return f"the {source.role} {source.reader.path}"


def _create_map_grid_reader(scene: Metadata, area: Window, source: SourceRaster, is_mask: bool) -> WindowReader:
    """Implement `create_aligned_reader` for a scene and a source that both have a map grid."""
    scene_transform = scene.transform
    assert scene_transform is not None
    ground_to_source = _create_ground_transform(scene.crs, source.reader.metadata)

    def locate_window(window: Window) -> np.ndarray:
        return ground_to_source(apply_affine(scene_transform, _create_sample_grid(window)))

    source_points = locate_window(area)
    overlap_mask = _find_overlapping_cells(source_points, source.extent)
    if not overlap_mask.any():
        is_full_scene = (area.height, area.width) == scene.shape[1:]
        if is_mask and not is_full_scene:
            return source.create_nan_array
        area_name = "scene" if is_full_scene else "window"
        raise InputError(
            f"{_describe_source(source)} does not overlap the {area_name}. Check the georeferencing of both."
        )

    # Grids that differ by a whole number of pixels need no resampling.
    displacements = source_points - _create_sample_grid(area)
    integer_shift = np.rint(displacements[:, 0, 0])
    if abs(displacements - integer_shift[:, None, None]).max() <= _PIXEL_TOLERANCE:
        col_shift, row_shift = map(int, integer_shift)
        return lambda window: source.read_padded(window.translate(row_shift, col_shift))

    resolution_ratio, is_rotated = _measure_scale_and_rotation(source_points, overlap_mask, area)
    samples_per_scene_pixel = resolution_ratio**2 * source.reader.metadata.shape[0]
    if samples_per_scene_pixel > source.max_chunk_samples:
        raise InputError(
            f"{_describe_source(source)} has a resolution {resolution_ratio:,.0f} times finer than the scene's. "
            "Downsample it first."
        )
    if is_mask:
        method = "max"
    elif resolution_ratio < _MIN_AVERAGING_RATIO or is_rotated:
        # GDAL averages over the box between two corners of a pixel, which is not its footprint on a rotated grid.
        method = "cubic"
    else:
        method = "average"
    return lambda window: _resample_with_gdal(source, scene, window, locate_window, resolution_ratio, method)


def _create_sample_grid(window: Window) -> np.ndarray:
    """Return the pixel coordinates of a regular grid of points from corner to corner of `window`."""
    cols = np.linspace(window.col, window.col + window.width, _SAMPLE_POINTS_PER_AXIS)
    rows = np.linspace(window.row, window.row + window.height, _SAMPLE_POINTS_PER_AXIS)
    return np.array(np.meshgrid(cols, rows))


def _find_overlapping_cells(source_points: np.ndarray, source_extent: np.ndarray) -> np.ndarray:
    """Return a mask of the sample grid's cells whose bounding box intersects the source raster."""
    cell_corners = np.lib.stride_tricks.sliding_window_view(source_points, (2, 2), axis=(1, 2))
    ends_after_start = cell_corners.max(axis=(3, 4)) > _PIXEL_TOLERANCE
    starts_before_end = cell_corners.min(axis=(3, 4)) < source_extent[:, None, None] - _PIXEL_TOLERANCE
    return (ends_after_start & starts_before_end).all(axis=0)


def _measure_scale_and_rotation(
    source_points: np.ndarray, overlap_mask: np.ndarray, area: Window
) -> tuple[float, bool]:
    """Return the source pixels per scene pixel, as a geometric mean of both axes, and whether the grid is rotated."""
    row_steps = np.diff(source_points, axis=1)[:, :, :-1] / area.height
    col_steps = np.diff(source_points, axis=2)[:, :-1] / area.width
    cells_per_axis = _SAMPLE_POINTS_PER_AXIS - 1
    row_ratio = np.median(np.hypot(*row_steps)[overlap_mask]) * cells_per_axis
    col_ratio = np.median(np.hypot(*col_steps)[overlap_mask]) * cells_per_axis
    # Without rotation, a step to the next scene row changes only the source's y coordinate.
    max_x_step, max_y_step = (abs(steps[overlap_mask]).max() for steps in row_steps)
    return math.sqrt(row_ratio * col_ratio), bool(max_x_step > _MIN_ROTATION_RADIANS * max_y_step)


def _create_ground_transform(crs: str | None, source_metadata: Metadata) -> CoordinateTransform:
    """Return the transform from ground coordinates in `crs` to source pixel coordinates.

    A grid without a CRS, such as one from a world file alone, is assumed to have the CRS of the other grid.
    """
    assert source_metadata.transform is not None
    inverse_transform = ~source_metadata.transform
    if not crs or not source_metadata.crs or crs == source_metadata.crs:
        return lambda ground_points: apply_affine(inverse_transform, ground_points)
    from hsiclean.io.metadata.crs import create_crs_transformer

    _, row_count, col_count = source_metadata.shape
    center_x, _ = apply_affine(source_metadata.transform, np.array([col_count, row_count]) / 2)
    reproject_points = create_crs_transformer(crs, source_metadata.crs, center_x)
    return lambda ground_points: apply_affine(inverse_transform, reproject_points(ground_points))


def _iter_chunks(source: SourceRaster, window: Window, locate_window: WindowLocator, margin: int) -> Iterator[_Chunk]:
    """Bisect `window` until the source pixels of each part, with `margin` around them, fit in the memory budget.

    Parts that lie outside the source raster are skipped.
    """
    coordinates = locate_window(window)
    finite_coordinates = coordinates[:, np.isfinite(coordinates).all(axis=0)]
    if not finite_coordinates.size:
        return
    lower_bounds = np.floor(finite_coordinates.min(axis=1)) - margin
    upper_bounds = np.floor(finite_coordinates.max(axis=1)) + 1 + margin
    left, top = np.clip(lower_bounds, 0, source.extent).astype(int).tolist()
    right, bottom = np.clip(upper_bounds, 0, source.extent).astype(int).tolist()
    if right <= left or bottom <= top:
        return
    source_window = Window(top, left, bottom - top, right - left)
    sample_count = source_window.height * source_window.width * source.reader.metadata.shape[0]
    if sample_count <= source.max_chunk_samples or window.height == window.width == 1:
        yield _Chunk(window, coordinates, source_window)
        return
    for half in _split_window(window):
        yield from _iter_chunks(source, half, locate_window, margin)


def _split_window(window: Window) -> tuple[Window, Window]:
    """Bisect `window` along its longer axis."""
    row, col, height, width = window
    if height >= width:
        top_height = height // 2
        return Window(row, col, top_height, width), Window(row + top_height, col, height - top_height, width)
    left_width = width // 2
    return Window(row, col, height, left_width), Window(row, col + left_width, height, width - left_width)


def _resample_nearest(source: SourceRaster, window: Window, locate_window: WindowLocator) -> np.ndarray:
    """Resample by nearest neighbor. `locate_window` must return one point for each pixel of its window."""
    values = source.create_nan_array(window)
    for scene_window, coordinates, source_window in _iter_chunks(source, window, locate_window, margin=0):
        cols, rows = np.floor(coordinates) - np.array([source_window.col, source_window.row])[:, None, None]
        in_bounds = (rows >= 0) & (rows < source_window.height) & (cols >= 0) & (cols < source_window.width)
        nearest_values = source.read_padded(source_window)[:, rows[in_bounds].astype(int), cols[in_bounds].astype(int)]
        chunk_values = values[:, *scene_window.relative_to(window).slices]
        chunk_values[:, in_bounds] = nearest_values
    return values


def _resample_with_gdal(
    source: SourceRaster,
    scene: Metadata,
    window: Window,
    locate_window: WindowLocator,
    resolution_ratio: float,
    method: str,
) -> np.ndarray:
    """Resample with `method`, a member of `rasterio.warp.Resampling`."""
    from rasterio.warp import Resampling, reproject

    from hsiclean.io.gdal_env import suppress_rasterio_warnings, use_gdal_env
    from hsiclean.io.metadata.crs import parse_crs

    source_metadata = source.reader.metadata
    assert source_metadata.transform is not None and scene.transform is not None
    if source_metadata.crs and scene.crs:
        source_crs = parse_crs(source_metadata.crs)
        scene_crs = parse_crs(scene.crs)
    else:
        # GDAL requires two CRSs. Any CRS is valid here, provided that both grids have the same one.
        source_crs = scene_crs = parse_crs("EPSG:3857")
    # By default GDAL estimates the kernel's scale for each chunk, so the result would depend on the chunking.
    kernel_scale = min(1 / resolution_ratio, 1)
    margin = math.ceil(_CUBIC_KERNEL_MARGIN / kernel_scale) if method == "cubic" else 1

    values = source.create_nan_array(window)
    for scene_window, _, source_window in _iter_chunks(source, window, locate_window, margin):
        chunk_values = values[:, *scene_window.relative_to(window).slices]
        with use_gdal_env(), suppress_rasterio_warnings():
            for source_band, output_band in zip(source.read_padded(source_window), chunk_values, strict=True):
                output_band[:], _ = reproject(
                    source_band,
                    np.empty(output_band.shape, np.float32),
                    src_transform=shift_transform(source_metadata.transform, source_window.row, source_window.col),
                    dst_transform=shift_transform(scene.transform, scene_window.row, scene_window.col),
                    src_crs=source_crs,
                    dst_crs=scene_crs,
                    src_nodata=np.nan,
                    dst_nodata=np.nan,
                    resampling=Resampling[method],
                    XSCALE=kernel_scale,
                    YSCALE=kernel_scale,
                )
    return values
