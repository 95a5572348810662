"""netCDF and HDF5 files that are no known product, and the CF files that hsiclean writes."""

from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr
from affine import Affine
from cubes import load_cube, save_cube
from rasterio.crs import CRS
from rasterio.warp import transform as transform_coordinates
from synthetic_products import (
    EASTINGS,
    GEOGRAPHIC_TRANSFORM,
    LATITUDES,
    LONGITUDES,
    NO_DENOISING,
    NOISY,
    NORTHINGS,
    UTM_CRS,
    UTM_TRANSFORM,
    WAVELENGTHS,
    add_variable,
    is_denoised,
    write_emit,
)

from hsiclean import denoise_file
from hsiclean.errors import InputError
from hsiclean.io import open_raster

# UTM zone 11N, without WKT.
UTM_GRID_MAPPING = {
    "grid_mapping_name": "transverse_mercator",
    "longitude_of_central_meridian": -117.0,
    "latitude_of_projection_origin": 0.0,
    "scale_factor_at_central_meridian": 0.9996,
    "false_easting": 5e5,
    "false_northing": 0.0,
    "semi_major_axis": 6378137.0,
    "inverse_flattening": 298.257223563,
}
COORDINATE_TOLERANCE = 1e-7  # above the float64 rounding of a northing, which is 5e-10 m


def create_dataset(mapping_attrs=None):
    coordinates = {"wavelength": WAVELENGTHS, "y": NORTHINGS, "x": EASTINGS}
    cube = xr.DataArray(NOISY, coordinates, attrs={"grid_mapping": "projection"})
    for name, unit in (("wavelength", "nm"), ("x", "m"), ("y", "m")):
        cube[name].attrs["units"] = unit
    return xr.Dataset({"rho": cube, "projection": ((), 0, mapping_attrs or {"crs_wkt": UTM_CRS.to_wkt()})})


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize(
    "dims", [("wavelength", "y", "x"), ("x", "y", "wavelength"), ("time", "y", "wavelength", "x")], ids="-".join
)
def test_container_copy_for_each_axis_order_and_netcdf_version(tmp_path, file_format, dims):
    original = create_dataset()
    rho = original.rho.expand_dims("time") if "time" in dims else original.rho
    original["rho"] = rho.transpose(*dims)
    packing = {"dtype": "i2", "scale_factor": 1e-4, "add_offset": 0.5, "_FillValue": -32767}
    source = tmp_path / "in.nc"
    original.to_netcdf(source, format=file_format, engine="netcdf4", encoding={"rho": packing}, unlimited_dims=dims[:1])

    cube, metadata = load_cube(source)
    np.testing.assert_allclose(cube * metadata.scales[0] + metadata.offsets[0], NOISY, atol=packing["scale_factor"])
    assert (metadata.transform, metadata.nodata, metadata.assumptions) == (UTM_TRANSFORM, -32767, ())
    assert CRS.from_wkt(metadata.crs) == UTM_CRS and metadata.wavelengths == tuple(WAVELENGTHS)

    denoise_file(source, tmp_path / "out.nc")
    with xr.open_dataset(tmp_path / "out.nc") as result:
        assert result.rho.dims == dims and result.attrs["hsiclean_model"] == "dibd-fast"
        assert is_denoised(result.rho.squeeze().transpose("wavelength", "y", "x").values)
        xr.testing.assert_equal(result.drop_vars("rho"), original.drop_vars("rho"))


def test_south_up_grid_and_grid_mapping_without_wkt(tmp_path):
    create_dataset(UTM_GRID_MAPPING).isel(y=slice(None, None, -1)).to_netcdf(tmp_path / "in.nc")
    cube, metadata = load_cube(tmp_path / "in.nc")
    assert np.array_equal(cube[:, ::-1], NOISY)
    assert metadata.transform @ (0.5, 0.5) == (EASTINGS[0], NORTHINGS[-1])
    point = [EASTINGS[:1], NORTHINGS[:1]]
    np.testing.assert_allclose(transform_coordinates(metadata.crs, UTM_CRS, *point), point)


def test_coordinates_override_a_stale_geotransform(tmp_path):
    mapping_attrs = {"crs_wkt": UTM_CRS.to_wkt(), "GeoTransform": " ".join(map(str, UTM_TRANSFORM.to_gdal()))}
    create_dataset(mapping_attrs).isel(x=slice(4, None)).to_netcdf(tmp_path / "in.nc")
    assert load_cube(tmp_path / "in.nc")[1].transform == UTM_TRANSFORM @ Affine.translation(4, 0)


def test_band_axis_is_identified_by_its_coordinate_unit(tmp_path):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        add_variable(file, "capture", ("sample", "k", "point"), NOISY.transpose(1, 0, 2))
        add_variable(file, "k", ["k"], WAVELENGTHS / 1000, units="um")
    cube, metadata = load_cube(tmp_path / "in.nc")
    assert np.array_equal(cube, NOISY) and metadata.get_wavelengths_nm() == pytest.approx(WAVELENGTHS)


def test_hdf5_with_user_block_and_non_utf8_dataset_name(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=512) as file:
        file["scan/cube"] = NOISY.transpose(1, 2, 0)
        file["scan/wavelengths_nm"] = WAVELENGTHS
        file[b"\xb5m"] = NOISY
    cube, metadata = load_cube(tmp_path / "in.h5")
    assert np.array_equal(cube, NOISY) and metadata.wavelength_units == "nm"


def test_two_cubes_require_the_variable_option(tmp_path):
    create_dataset().assign(other=lambda dataset: dataset.rho * 2).to_netcdf(tmp_path / "in.nc")
    with pytest.raises(InputError, match=r"2 cubes .*--variable"):
        open_raster(tmp_path / "in.nc")
    with open_raster(tmp_path / "in.nc", "other") as reader:
        assert reader.metadata.variable == "other"


def test_time_series_requires_the_axes_option(tmp_path):
    xr.DataArray(NOISY, dims=("time", "lat", "lon")).to_netcdf(tmp_path / "in.nc")
    with pytest.raises(InputError, match=r"'time'.*--axes"):
        open_raster(tmp_path / "in.nc")


@pytest.mark.parametrize("suffix", [".h5", ".mat"])
@pytest.mark.parametrize("reference_type", ["link", "virtual", "external"])
def test_reference_to_another_file_is_not_followed(tmp_path, reference_type, suffix):
    referenced_path = tmp_path / "other.h5"
    with h5py.File(referenced_path, "w") as file:
        file["cube"] = NOISY
    source = tmp_path / f"in{suffix}"
    with h5py.File(source, "w") as file:
        if reference_type == "link":
            file["cube"] = h5py.ExternalLink(referenced_path, "cube")
        elif reference_type == "virtual":
            layout = h5py.VirtualLayout(NOISY.shape, "f4")
            layout[:] = h5py.VirtualSource(referenced_path, "cube", NOISY.shape)
            file.create_virtual_dataset("cube", layout)
        else:
            file.create_dataset("cube", NOISY.shape, "f4", external=[(referenced_path, 0, NOISY.nbytes)])
    with pytest.raises(InputError, match=r"other files|Its variables: none"):
        denoise_file(source, tmp_path / f"out{suffix}")


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_truncated_container_is_rejected_without_library_output(tmp_path, file_format, capfd):
    path = tmp_path / "in.nc"
    create_dataset().to_netcdf(path, format=file_format)
    content = path.read_bytes()
    for length in (6, 60, 300, len(content) // 2, len(content) - 900):
        path.write_bytes(content[:length])
        with pytest.raises(InputError):
            load_cube(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        pytest.param(UTM_CRS, UTM_TRANSFORM, id="utm"),
        pytest.param(CRS.from_epsg(4326), GEOGRAPHIC_TRANSFORM, id="geographic"),
        pytest.param(CRS.from_epsg(3035), UTM_TRANSFORM, id="lambert-azimuthal"),
        pytest.param(UTM_CRS, UTM_TRANSFORM @ Affine.rotation(20), id="rotated"),
        pytest.param(None, None, id="ungeoreferenced"),
    ],
)
def test_cf_output_georeferencing_in_gdal_and_xarray(tmp_path, crs, transform):
    fields = {
        "crs": crs.to_wkt() if crs else None,
        "transform": transform,
        "nodata": -9999,
        "description": "Scène",
        "wavelengths": WAVELENGTHS,
        "wavelength_units": "Nanometers",
        "band_names": list("abcdefghijklmnopqrst"),
    }
    source = save_cube(tmp_path / "in.tif", NOISY, **fields)
    output = tmp_path / "out.nc"
    denoise_file(source, output, NO_DENOISING)

    with rasterio.open(output) as raster:
        assert np.array_equal(raster.read(), NOISY) and raster.nodata == -9999
        assert raster.crs == crs
        assert raster.transform.almost_equals(transform or Affine.scale(1, -1), COORDINATE_TOLERANCE)
    with xr.open_dataset(output) as dataset:
        cube = dataset["data"]
        assert np.array_equal(cube, NOISY) and np.array_equal(cube.wavelength, WAVELENGTHS)
        assert dataset.title == "Scène"
        if transform:
            x, y = (cube.easting, cube.northing) if transform.b else (cube.x, cube.y)
            first_center = (x.values.flat[0], y.values.flat[0])
            assert first_center == pytest.approx(transform @ (0.5, 0.5), abs=COORDINATE_TOLERANCE)
    _, input_metadata = load_cube(source)
    _, output_metadata = load_cube(output)
    for name in fields:
        assert getattr(output_metadata, name) == getattr(input_metadata, name)


def test_cf_output_is_netcdf_4_under_a_name_that_resembles_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("http").mkdir()
    path = save_cube(Path("http/out.h5"), NOISY, nodata=-9999, description="scene")
    with netCDF4.Dataset(path.absolute(), "r+") as dataset:
        assert dataset["data"].dimensions == ("band", "y", "x")
        assert dataset["data"].chunking() == "contiguous" and dataset["data"]._FillValue == -9999
        dataset.comment = "netCDF-C can modify the file"
    cube, metadata = load_cube(path)
    assert np.array_equal(cube, NOISY) and metadata.format == "netCDF-4"


def test_cf_output_with_a_crs_and_no_transform_gains_no_transform(tmp_path):
    _, metadata = load_cube(save_cube(tmp_path / "out.nc", NOISY, crs=UTM_CRS.to_wkt()))
    assert CRS.from_wkt(metadata.crs) == UTM_CRS and metadata.transform is None


def test_cf_output_of_a_swath_has_latitudes_and_longitudes(tmp_path):
    denoise_file(write_emit(tmp_path).path, tmp_path / "swath.tif", NO_DENOISING, swath=True)
    denoise_file(tmp_path / "swath.tif", tmp_path / "out.nc", NO_DENOISING)
    with xr.open_dataset(tmp_path / "out.nc") as dataset:
        cube = next(variable for variable in dataset.data_vars.values() if variable.ndim == 3)
        # The coordinates are affine in the pixel indices, so a fit to the control points has only rounding errors.
        np.testing.assert_allclose([cube.lon, cube.lat], [LONGITUDES, LATITUDES], atol=1e-8)
    with rasterio.open(tmp_path / "out.nc") as raster:
        image = raster.read(1)
        latitude_subdataset = raster.tags(ns="GEOLOCATION")["Y_DATASET"]
    with rasterio.open(latitude_subdataset) as raster:  # GDAL flips both vertically
        assert image.flat[raster.read(1).argmax()] == NOISY[0].flat[LATITUDES.argmax()]
