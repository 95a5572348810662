"""Products on the sensor's grid: control points, orthorectification, masks and auxiliary outputs."""

import json

import h5py
import numpy as np
import pytest
import rasterio
from affine import Affine
from synthetic_products import (
    CLEAN,
    GEOGRAPHIC_TRANSFORM,
    LATITUDES,
    NO_DENOISING,
    NOISY,
    assert_has_swath_gcps,
    orthorectify,
    read_physical_values,
    write_aviris,
    write_emit,
    write_emit_mask,
    write_raster,
)

from hsiclean import Flag, Window, denoise_file
from hsiclean.errors import InputError


def test_swath_option_writes_gcps_and_no_transform(tmp_path, hsiclean):
    hsiclean("denoise", write_emit(tmp_path).path, "out.tif", "--swath", "--window", "0,0,36,30", "--strength", 0)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert np.array_equal(dataset.read(1), NOISY[0])
        assert_has_swath_gcps(dataset)


def test_swath_without_lookup_table_ignores_the_map_transform(tmp_path):
    source = write_aviris(tmp_path, "radiance").path
    with h5py.File(source, "r+") as file:
        del file["geolocation_lookup_table"]
    denoise_file(source, tmp_path / "out.tif", NO_DENOISING)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert_has_swath_gcps(dataset)


def test_window_and_band_subset_are_orthorectified(tmp_path):
    output = tmp_path / "out.tif"
    denoise_file(write_emit(tmp_path).path, output, NO_DENOISING, window=Window(4, 6, 10, 20), bands=[2, 3])
    # The lookup table's border of 3 columns and 2 rows, plus the rotated window's offset.
    expected_transform = GEOGRAPHIC_TRANSFORM @ Affine.translation(3 + 4, 2 + 10)
    with rasterio.open(output) as dataset:
        assert np.array_equal(dataset.read(), np.rot90(NOISY[1:3, 4:14, 6:26], axes=(1, 2)))
        assert dataset.transform.almost_equals(expected_transform, 1e-9)  # float64 rounding


def test_lookup_index_outside_the_swath_is_rejected(tmp_path):
    source = write_emit(tmp_path).path
    with h5py.File(source, "r+") as file:
        file["location/glt_x"][5, 5] = 500
    with pytest.raises(InputError, match="--swath"):
        denoise_file(source, tmp_path / "out.tif")
    assert list(tmp_path.iterdir()) == [source]


def test_info_reports_product_and_map_grid(tmp_path, hsiclean):
    info = json.loads(hsiclean("info", write_emit(tmp_path).path, "--json", "--window", "4,2,30,20").stdout)
    assert (info["format"], info["bands"], info["transform"]) == ("EMIT, netCDF-4", 20, None)
    assert info["map_grid"]["transform"] == list(GEOGRAPHIC_TRANSFORM[:6])
    assert info["surveyed"] == {"row": 2, "col": 4, "height": 20, "width": 30, "valid_pixels": 600}
    assert "no spectra" in hsiclean("info", write_emit_mask(tmp_path, 0), status=1).stderr


@pytest.mark.parametrize("mask_format", ["emit", "geotiff"])
def test_exclude_mask_leaves_swath_clouds_unchanged(tmp_path, mask_format):
    cloud_mask = LATITUDES > 36.00002
    mask_path = write_emit_mask(tmp_path, cloud_mask)
    if mask_format == "geotiff":
        transform = Affine.translation(-116.1, 36.10002) @ Affine.scale(0.01, -0.01)  # ends at that latitude
        mask_path = write_raster(tmp_path / "clouds.tif", np.ones((1, 10, 30), "u1"), "EPSG:4326", transform)
    denoise_file(write_emit(tmp_path).path, tmp_path / "out.tif", exclude=mask_path, swath=True)
    is_unchanged = read_physical_values(tmp_path / "out.tif") == NOISY
    assert np.array_equal(is_unchanged[:9].all(0), cloud_mask)


@pytest.mark.parametrize(("output_name", "is_orthorectified"), [("out.tif", True), ("out.nc", False)])
def test_uncertainty_and_flags_use_the_output_grid(tmp_path, output_name, is_orthorectified):
    layer_paths = {name: tmp_path / f"{name}.tif" for name in ("uncertainty", "flags")}
    denoise_file(write_emit(tmp_path).path, tmp_path / output_name, **layer_paths)
    outside_footprint = np.zeros(CLEAN.shape, bool)
    if is_orthorectified:
        outside_footprint = orthorectify(outside_footprint, True)
    with rasterio.open(layer_paths["flags"]) as flags, rasterio.open(layer_paths["uncertainty"]) as uncertainty:
        assert flags.nodata is None
        assert (flags.transform == uncertainty.transform == GEOGRAPHIC_TRANSFORM) == is_orthorectified
        assert np.array_equal(flags.read(1) == Flag.NO_DATA, outside_footprint[0])
        assert np.array_equal(np.isnan(uncertainty.read(1)), outside_footprint[0])
