"""Reading of a guide image on the pixel grid of a scene."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import rasterio.warp
from affine import Affine
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube
from raster_fixtures import save_gdal
from rasterio.crs import CRS

from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io import Metadata
from hsiclean.io.guide import open_guide

UTM_WKT = CRS.from_epsg(32611).to_wkt()
WEST_EDGE = 400_000  # meters
NORTH_EDGE = 4_000_000
# `compute_ramp` has a gradient of sqrt(5) per scene pixel, so this allows a misregistration of about 1/40 pixel.
RAMP_TOLERANCE = 0.06


def create_georeferencing(pixel_size, east_offset=0, south_offset=0):
    """Return the `Metadata` fields of a north-up UTM grid. All arguments are in meters."""
    transform = Affine(pixel_size, 0, WEST_EDGE + east_offset, 0, -pixel_size, NORTH_EDGE - south_offset)
    return {"crs": UTM_WKT, "transform": transform}


SCENE_GEOREFERENCING = create_georeferencing(30)
SCENE = Metadata((5, 40, 48), "float32", **SCENE_GEOREFERENCING)
FULL_WINDOW = Window(0, 0, 40, 48)


def compute_center_coordinates(transform, row_count, col_count):
    """Return the x and y ground coordinates of the pixel centers, each (rows, cols)."""
    rows, cols = np.mgrid[:row_count, :col_count] + 0.5
    a, b, c, d, e, f = transform[:6]
    return a * cols + b * rows + c, d * cols + e * rows + f


def compute_ramp(x, y):
    """Return a single-band image that rises by 1 per scene pixel eastward and by 2 southward, to expose any shift."""
    ramp = 10 + (x - WEST_EDGE) / 30 + 2 * (NORTH_EDGE - y) / 30
    return ramp[None].astype(np.float32)


SCENE_RAMP = compute_ramp(*compute_center_coordinates(SCENE.transform, 40, 48))


def create_random_image(*shape):
    """Return uint8 values from 1 to 254, so that 0 and 255 are available as fill values."""
    return np.random.default_rng(0).integers(1, 255, shape, np.uint8)


def read_guide(path, window=FULL_WINDOW):
    with open_guide(path, SCENE, FULL_WINDOW) as guide:
        values = guide.read(window)
        assert values.dtype == np.float32
        assert values.shape == (guide.band_count, window.height, window.width)
        assert path in guide.files
        return values


@pytest.mark.parametrize("name", ["guide.hdr", "guide.tif", "guide.mat"])
@pytest.mark.parametrize("georeferencing", [{}, SCENE_GEOREFERENCING], ids=["no_grid", "scene_grid"])
def test_guide_on_same_grid_is_read_unchanged_without_bad_bands(tmp_path, name, georeferencing):
    cube = create_random_image(3, 40, 48)
    cube[2, 7, 9] = 0
    path = save_cube(tmp_path / name, cube, nodata=0, good_bands=[1, 0, 1], **georeferencing)
    expected = np.where(cube == 0, np.nan, cube)[[0, 2], 5:15, 8:28]
    np.testing.assert_array_equal(read_guide(path, Window(5, 8, 10, 20)), expected)


def test_guide_on_same_grid_does_not_import_rasterio(tmp_path):
    path = save_cube(tmp_path / "guide.hdr", create_random_image(1, 40, 48), **SCENE_GEOREFERENCING)
    script = """
import sys
from hsiclean.core.windows import Window
from hsiclean.io import open_raster
from hsiclean.io.guide import open_guide
window = Window(0, 0, 9, 9)
with open_raster(sys.argv[1]) as scene, open_guide(sys.argv[1], scene.metadata, window) as guide:
    print(guide.read(window).shape, "rasterio" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "(1, 9, 9) False\n"


def test_alpha_band_is_applied_as_mask(tmp_path):
    cube = create_random_image(4, 40, 48)
    cube[3] = 255
    cube[3, 10:20] = 0
    path = save_gdal(tmp_path / "guide.tif", cube, photometric="RGB", alpha="YES")
    np.testing.assert_array_equal(read_guide(path), np.where(cube[3] == 0, np.nan, cube[:3]))


@pytest.mark.parametrize(("fill", "dtype"), [(0, "uint8"), (255, "uint8"), (-32768, "int16"), (-9999, "float32")])
def test_undeclared_border_fill_is_read_as_nan(tmp_path, fill, dtype):
    rows, cols = np.mgrid[:40, :48]
    border_mask = abs(rows - 20) + abs(cols - 24) > 28
    cube = np.where(border_mask, fill, create_random_image(3, 40, 48).astype(int)).astype(dtype)
    values = read_guide(save_cube(tmp_path / "guide.tif", cube, **SCENE_GEOREFERENCING))
    np.testing.assert_array_equal(values, np.where(border_mask, np.nan, cube))


def test_constant_regions_of_photograph_are_not_fill(tmp_path):
    cube = create_random_image(3, 40, 48)
    cube[:, :12] = 255  # saturated sky
    cube[:, 30:, :12] = 0  # shadow
    cube[:, 25:, 30:] = 128  # uniform surface
    np.testing.assert_array_equal(read_guide(save_cube(tmp_path / "guide.tif", cube)), cube)


def test_guide_with_integer_shift_is_exact_and_nan_outside_its_extent(tmp_path):
    cube = create_random_image(2, 40, 48)
    expected = np.full(cube.shape, np.nan)
    expected[:, :37, 10:] = cube[:, 3:, :38]
    path = save_cube(tmp_path / "guide.tif", cube, **create_georeferencing(30, east_offset=300, south_offset=-90))
    np.testing.assert_array_equal(read_guide(path), expected)


@pytest.mark.parametrize("factor", [2, 3, 20])
def test_finer_guide_is_block_averaged_in_bounded_memory(tmp_path, factor):
    cube = create_random_image(2, 40 * factor, 48 * factor)
    path = save_cube(tmp_path / "guide.hdr", cube, **create_georeferencing(30 / factor))
    with open_guide(path, SCENE, FULL_WINDOW, max_chunk_samples=20_000) as guide:
        guide.read(Window(0, 0, 1, 1))  # excludes the lazy imports from the measurement
        tracemalloc.start()
        values = guide.read(FULL_WINDOW)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    block_means = cube.reshape(2, 40, factor, 48, factor).mean(axis=(2, 4))
    # This is far above float32 rounding at 255, and below the 1/400 that one count adds to the largest block's mean.
    np.testing.assert_allclose(values, block_means, atol=1e-3)
    # A float32 chunk has 80 kB, whereas the largest guide as a whole has 6 MB.
    assert peak_bytes < 1_000_000


@pytest.mark.parametrize(("pixel_size", "angle_degrees"), [(15, 0), (30, 0), (90, 0), (11, 45), (3, 20), (70, -30)])
def test_resampled_guide_is_registered_and_independent_of_window(tmp_path, pixel_size, angle_degrees):
    pixel_count = 3600 // pixel_size  # along each axis: 3.6 km covers the scene at any rotation
    cos_step = pixel_size * np.cos(np.radians(angle_degrees))
    sin_step = pixel_size * np.sin(np.radians(angle_degrees))
    # The guide's center is near the scene's center, but not on its pixel grid.
    origin_x = WEST_EDGE + 707 - (cos_step + sin_step) * pixel_count / 2
    origin_y = NORTH_EDGE - 607 - (sin_step - cos_step) * pixel_count / 2
    transform = Affine(cos_step, sin_step, origin_x, sin_step, -cos_step, origin_y)
    ramp = compute_ramp(*compute_center_coordinates(transform, pixel_count, pixel_count))
    path = save_cube(tmp_path / "guide.tif", ramp, crs=UTM_WKT, transform=transform)
    values = read_guide(path)
    np.testing.assert_allclose(values, SCENE_RAMP, atol=RAMP_TOLERANCE)
    # The tolerance is equivalent to a shift of about 1/1000 pixel.
    np.testing.assert_allclose(read_guide(path, Window(7, 9, 20, 11)), values[:, 7:27, 9:20], atol=0.002)


@pytest.mark.parametrize("longitude_offset", [0, 360])
def test_guide_in_geographic_crs_is_reprojected(tmp_path, longitude_offset):
    pixel_degrees = 2e-4
    (west,), (north,) = rasterio.warp.transform(UTM_WKT, "EPSG:4326", [WEST_EDGE - 300], [NORTH_EDGE + 300])
    transform = Affine(pixel_degrees, 0, west, 0, -pixel_degrees, north)
    longitudes, latitudes = compute_center_coordinates(transform, 100, 130)
    utm_coordinates = rasterio.warp.transform("EPSG:4326", UTM_WKT, longitudes.ravel(), latitudes.ravel())
    ramp = compute_ramp(*np.reshape(utm_coordinates, (2, 100, 130)))
    stored_transform = Affine(pixel_degrees, 0, west + longitude_offset, 0, -pixel_degrees, north)
    path = save_cube(tmp_path / "guide.tif", ramp, crs=CRS.from_epsg(4326).to_wkt(), transform=stored_transform)
    np.testing.assert_allclose(read_guide(path), SCENE_RAMP, atol=RAMP_TOLERANCE)


@pytest.mark.parametrize("pixel_size", [10, 120])
def test_nodata_does_not_spread_or_bias_adjacent_pixels(tmp_path, pixel_size):
    cube = np.full((2, 1200 // pixel_size, 960 // pixel_size), 500, np.int16)
    cube[1, : 240 // pixel_size] = -1
    expected = np.full((2, 40, 48), 500.0)
    expected[1, : 240 // 30] = np.nan
    expected[:, :, 960 // 30 :] = np.nan
    path = save_cube(tmp_path / "guide.tif", cube, nodata=-1, **create_georeferencing(pixel_size))
    np.testing.assert_allclose(read_guide(path), expected, rtol=1e-5)  # float32 rounding of the kernel's weighted sum


@pytest.mark.parametrize(
    ("fields", "area", "pattern"),
    [
        ({}, FULL_WINDOW, "20 x 20 pixels, the scene has 48 x 40, and the guide has no map grid"),
        (create_georeferencing(30, east_offset=1440), FULL_WINDOW, "does not overlap the scene"),
        (SCENE_GEOREFERENCING, Window(25, 25, 10, 10), "does not overlap the window"),
        (SCENE_GEOREFERENCING | {"crs": CRS.from_epsg(32650).to_wkt()}, FULL_WINDOW, "does not overlap"),
        (create_georeferencing(0.001, east_offset=5, south_offset=5), FULL_WINDOW, "30,000 times finer"),
        ({"good_bands": [False]}, FULL_WINDOW, "marked bad"),
    ],
)
def test_unusable_guide_is_rejected_on_open(tmp_path, fields, area, pattern):
    path = save_cube(tmp_path / "guide.tif", create_random_image(1, 20, 20), **fields)
    with pytest.raises(InputError, match=pattern), open_guide(path, SCENE, area):
        pass


def test_denoise_command_uses_finer_guide_with_window(tmp_path, hsiclean):
    guide = create_clean_scene(3, 128, 128)
    clean = guide[:1].reshape(1, 64, 2, 64, 2).mean(axis=(2, 4))
    save_cube(tmp_path / "in.tif", add_gaussian_noise(clean), **create_georeferencing(30))
    save_cube(tmp_path / "guide.tif", guide, **create_georeferencing(15))
    result = hsiclean("denoise", "in.tif", "out.tif", "--guide", "guide.tif", "--window", "8,16,48,40", "--json")
    assert json.loads(result.stdout)["guide_weight"] is not None
    denoised, _ = load_cube(tmp_path / "out.tif")
    assert np.isfinite(denoised).all()
