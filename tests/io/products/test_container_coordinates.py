"""The spatial and spectral coordinates of a container, and their precedence over other metadata."""

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr
from affine import Affine
from cubes import load_cube, save_cube
from rasterio.warp import transform as transform_coordinates
from synthetic_products import (
    COL_COUNT,
    GEOGRAPHIC_TRANSFORM,
    LATITUDES,
    LONGITUDES,
    NO_DENOISING,
    NOISY,
    ROW_COUNT,
    UTM_CRS,
    UTM_TRANSFORM,
    WAVELENGTHS,
    add_variable,
    assert_has_swath_gcps,
)

from hsiclean import denoise_file

DIMS = ("y", "x")
ROTATED_TRANSFORM = UTM_TRANSFORM @ Affine.rotation(30)
ROW_CENTERS, COL_CENTERS = np.mgrid[:ROW_COUNT, :COL_COUNT] + 0.5
# Each selection, with the transform from its pixels to those of the full grid.
SUBSETS = {
    "all": ({}, Affine.identity()),
    "crop": ({"y": slice(8, None), "x": slice(1, None)}, Affine.translation(1, 8)),
    "step": ({"y": slice(2, None, 2), "x": slice(None, None, 3)}, Affine(3, 0, -1, 0, 2, 1.5)),
    "flip": ({"y": slice(None, None, -1)}, Affine(1, 0, 0, 0, -1, ROW_COUNT)),
}


def create_dataset(coordinates, transform=None):
    dataset = xr.Dataset({"rho": (("band", *DIMS), NOISY)}, coordinates)
    if transform:
        geotransform = " ".join(map(str, transform.to_gdal()))
        dataset["spatial_ref"] = ((), 0, {"crs_wkt": UTM_CRS.to_wkt(), "GeoTransform": geotransform})
        dataset.rho.attrs["grid_mapping"] = "spatial_ref"
    return dataset


def create_grid_coordinates(kind, transform):
    eastings, northings = transform @ (COL_CENTERS, ROW_CENTERS)
    if kind == "vectors":
        return {"x": eastings[0], "y": northings[:, 0]}
    if kind == "map-images":
        return {"xc": (DIMS, eastings), "yc": (DIMS, northings), "x": np.arange(COL_COUNT), "y": np.arange(ROW_COUNT)}
    geographic = transform_coordinates(UTM_CRS, "EPSG:4326", eastings.ravel(), northings.ravel())
    longitudes, latitudes = np.reshape(geographic, (2, ROW_COUNT, COL_COUNT)).astype("f4")
    return {"lon": (DIMS, longitudes), "lat": (DIMS, latitudes)}


@pytest.mark.parametrize("subset", SUBSETS)
@pytest.mark.parametrize("kind", ["vectors", "map-images", "geographic-images"])
@pytest.mark.parametrize("transform", [UTM_TRANSFORM, ROTATED_TRANSFORM], ids=["north-up", "rotated"])
def test_coordinates_outrank_the_geotransform_of_the_full_grid(tmp_path, transform, kind, subset):
    selection, pixel_transform = SUBSETS[subset]
    create_dataset(create_grid_coordinates(kind, transform), transform).isel(selection).to_netcdf(tmp_path / "in.nc")
    _, metadata = load_cube(tmp_path / "in.nc")
    assert metadata.transform.almost_equals(transform @ pixel_transform, 1e-7)  # float64 rounding of a northing
    assert not metadata.gcps


def test_irregular_map_coordinates_give_control_points(tmp_path):
    coordinates = create_grid_coordinates("map-images", ROTATED_TRANSFORM)
    dataset = create_dataset(coordinates, ROTATED_TRANSFORM).isel(x=[0, 1, 2, 9, 20, 21])
    dataset.to_netcdf(tmp_path / "in.nc")
    _, metadata = load_cube(tmp_path / "in.nc")
    assert metadata.transform is None and metadata.gcp_crs == UTM_CRS.to_wkt()
    assert (metadata.gcps[-1].x, metadata.gcps[-1].y) == (dataset.xc[-1, -1], dataset.yc[-1, -1])


def test_projected_control_points_round_trip_without_a_transform(tmp_path):
    gcps = [(row, col, *(ROTATED_TRANSFORM @ (col, row))) for row in (0, ROW_COUNT) for col in (0, COL_COUNT)]
    _, metadata = load_cube(save_cube(tmp_path / "out.nc", NOISY, gcps=gcps, gcp_crs=UTM_CRS.to_wkt()))
    assert metadata.transform is None and [point[:4] for point in metadata.gcps] == gcps


def test_north_up_map_coordinates_give_a_transform_without_a_geotransform(tmp_path):
    dataset = create_dataset(create_grid_coordinates("map-images", UTM_TRANSFORM), UTM_TRANSFORM)
    del dataset.spatial_ref.attrs["GeoTransform"]
    dataset.to_netcdf(tmp_path / "in.nc")
    assert load_cube(tmp_path / "in.nc")[1].transform.almost_equals(UTM_TRANSFORM, 1e-7)  # float64 rounding


def test_pixel_indices_do_not_outrank_the_geotransform(tmp_path):
    create_dataset({"x": np.arange(COL_COUNT), "y": np.arange(ROW_COUNT)}, UTM_TRANSFORM).to_netcdf(tmp_path / "in.nc")
    assert load_cube(tmp_path / "in.nc")[1].transform == UTM_TRANSFORM


@pytest.mark.parametrize(
    ("names", "attrs"),
    [
        *(
            (names, ({}, {}))
            for names in (
                ("lons", "lats"),
                ("Longitudes", "Latitudes"),
                ("long", "lat"),
                ("nav_lon", "nav_lat"),
                ("XLONG", "XLAT"),
                ("lon2d", "lat2d"),
                ("PixelLongitude", "PixelLatitude"),
                ("Longitude_SWIR", "Latitude_SWIR"),
            )
        ),
        (("xc", "yc"), ({"units": "degrees_east"}, {"units": "degrees_north"})),
        (("a", "b"), ({"units": "degreeE"}, {"units": "degree_N"})),
        (("a", "b"), ({"standard_name": "longitude"}, {"standard_name": "latitude"})),
    ],
    ids=str,
)
def test_longitudes_and_latitudes_under_other_names(tmp_path, names, attrs):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        add_variable(file, "rho", ("band", *DIMS), NOISY)
        add_variable(file, "sat_lon", DIMS, LONGITUDES + 1, units="degrees_east")
        add_variable(file, "sat_lat", DIMS, LATITUDES + 1, units="degrees_north")
        for name, values, variable_attrs in zip(names, (LONGITUDES, LATITUDES), attrs, strict=True):
            add_variable(file, f"navigation/{name}", DIMS, values, **variable_attrs)
    point = load_cube(tmp_path / "in.nc")[1].gcps[-1]
    assert (point.x, point.y) == (LONGITUDES[-1, -1], LATITUDES[-1, -1])


def test_listed_transposed_coordinates_with_a_time_axis(tmp_path):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        add_variable(file, "rho", ("band", *DIMS), NOISY, coordinates="lon_corrected lat_corrected")
        for name, values in (("lon", LONGITUDES), ("lat", LATITUDES)):
            add_variable(file, name, DIMS, values + 1)
            add_variable(file, f"{name}_corrected", ("time", "x", "y"), values.T[None])
        add_variable(file, "wavelength", ["band"], WAVELENGTHS)
    denoise_file(tmp_path / "in.nc", tmp_path / "out.tif", NO_DENOISING)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert_has_swath_gcps(dataset)


@pytest.mark.parametrize("west", [-116, 179.99])
def test_geographic_vectors_that_are_not_named_as_their_dimensions(tmp_path, west):
    transform = Affine.translation(west + 116, 0) @ GEOGRAPHIC_TRANSFORM
    longitudes, latitudes = transform @ (COL_CENTERS, ROW_CENTERS)
    coordinates = {"lons": ("x", (longitudes[0] + 180) % 360 - 180), "lats": ("y", latitudes[:, 0])}
    create_dataset(coordinates).to_netcdf(tmp_path / "in.nc")
    assert load_cube(tmp_path / "in.nc")[1].transform.almost_equals(transform, 1e-9)  # float64 rounding


@pytest.mark.parametrize("coordinate_group", ["geophysical_data/", ""])
def test_own_coordinate_outranks_wavelength_3d(tmp_path, coordinate_group):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        add_variable(file, "geophysical_data/Rrs", (*DIMS, "wavelength"), NOISY.transpose(1, 2, 0))
        add_variable(file, f"{coordinate_group}wavelength", ["wavelength"], WAVELENGTHS + 0.25)
        add_variable(file, "sensor_band_parameters/wavelength_3d", ["wavelength"], WAVELENGTHS.astype("i4"))
    assert load_cube(tmp_path / "in.nc")[1].wavelengths == tuple(WAVELENGTHS + 0.25)


def test_nearest_wavelength_list_is_used_without_dimension_names(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["geophysical_data/Rrs"] = NOISY.transpose(1, 2, 0)
        file["geophysical_data/wavelength"] = WAVELENGTHS + 0.25
        file["sensor_band_parameters/wavelength_3d"] = WAVELENGTHS
    assert load_cube(tmp_path / "in.h5")[1].wavelengths == tuple(WAVELENGTHS + 0.25)


def test_wavelengths_by_standard_name_beside_band_numbers(tmp_path):
    centers = ("band", WAVELENGTHS / 1000, {"standard_name": "sensor_band_central_radiation_wavelength", "units": "um"})
    create_dataset({"band": np.arange(len(WAVELENGTHS)), "centers": centers}).to_netcdf(tmp_path / "in.nc")
    assert load_cube(tmp_path / "in.nc")[1].get_wavelengths_nm() == pytest.approx(WAVELENGTHS)
