"""netCDF files with one two-dimensional variable for each band."""

import netCDF4
import numpy as np
import pytest
import rasterio.shutil
import xarray as xr
from cubes import load_cube
from rasterio.crs import CRS
from synthetic_products import (
    BAND_COUNT,
    LATITUDES,
    LONGITUDES,
    NO_DENOISING,
    NOISY,
    UTM_CRS,
    UTM_TRANSFORM,
    WAVELENGTHS,
    add_variable,
    assert_has_swath_gcps,
    is_denoised,
    read_band_tags,
    write_raster,
)

from hsiclean import denoise_file
from hsiclean.errors import InputError
from hsiclean.io import open_raster

DIMS = ("y", "x")
SHUFFLED_BANDS = np.random.default_rng(0).permutation(BAND_COUNT)


def write_band_variables(path, name_formats, get_attrs=lambda band: {}, file_format="NETCDF4"):
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        add_variable(file, "lat", DIMS, LATITUDES)
        add_variable(file, "lon", DIMS, LONGITUDES)
        add_variable(file, "l2_flags", DIMS, np.zeros(LATITUDES.shape, "i4"))
        for series_index, name_format in enumerate(name_formats):
            for band in SHUFFLED_BANDS:
                name = name_format.format(number=band + 1, nm=WAVELENGTHS[band], letter=chr(ord("z") - band))
                add_variable(file, name, DIMS, NOISY[band] + series_index, **get_attrs(band))
    return path


@pytest.mark.parametrize(
    ("name_format", "attribute"),
    [
        ("rhos_{nm:.0f}", "wavelength"),
        ("geophysical_data/Rrs_{nm:.0f}", None),
        ("L2_Rw{nm:.1f}", None),
        ("Oa{number:02d}_radiance", "radiation_wavelength"),
        ("B{number}", "central_wavelength"),
        ("color_{letter}", "wavelength"),
    ],
)
def test_bands_are_read_in_numeric_order(tmp_path, name_format, attribute):
    path = write_band_variables(
        tmp_path / "in.nc", [name_format], lambda band: {attribute: WAVELENGTHS[band]} if attribute else {}
    )
    cube, metadata = load_cube(path)
    assert np.array_equal(cube, NOISY) and np.array_equal(metadata.get_wavelengths_nm(), WAVELENGTHS)


def test_geotiff_output_has_band_metadata_and_control_points(tmp_path):
    def get_attrs(band):
        return {"wavelength": WAVELENGTHS[band] + 0.25, "width": 8.0 + band, "units": "1"}

    source = write_band_variables(tmp_path / "in.nc", ["rhos_{nm:.0f}", "rhos_unc_{nm:.0f}"], get_attrs)
    denoise_file(source, tmp_path / "out.tif", NO_DENOISING, bands="2-4")
    assert read_band_tags(tmp_path / "out.tif", "wavelength") == [500.25, 600.25, 700.25]
    assert read_band_tags(tmp_path / "out.tif", "fwhm") == [9, 10, 11]
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert dataset.descriptions == ("rhos_500", "rhos_600", "rhos_700")
        assert_has_swath_gcps(dataset)


def test_two_series_require_the_variable_option(tmp_path):
    path = write_band_variables(tmp_path / "in.nc", ["rhot_{nm:.0f}", "rhos_{nm:.0f}"], file_format="NETCDF3_CLASSIC")
    with pytest.raises(InputError, match=r"2 cubes \(rhot, rhos\).*--variable"):
        open_raster(path)
    with pytest.raises(InputError, match="series of bands: rhot, rhos"):
        open_raster(path, "rhos_400")
    for name in ("rhos", "rhos_", "rhos_*"):
        with open_raster(path, name) as reader:
            assert reader.metadata.band_names[0] == "rhos_400"
    denoise_file(path, tmp_path / "out.nc", variable="rhot")
    with xr.open_dataset(tmp_path / "out.nc") as dataset:
        assert is_denoised(np.array([dataset[f"rhot_{nm:.0f}"] for nm in WAVELENGTHS]))
        assert np.array_equal([dataset[f"rhos_{nm:.0f}"] for nm in WAVELENGTHS], NOISY + 1)


def test_numbered_variables_that_are_not_bands_are_no_cube(tmp_path):
    with pytest.raises(InputError, match="no series of bands"):
        open_raster(write_band_variables(tmp_path / "in.nc", ["soil_layer_{number}"]))


@pytest.mark.parametrize("has_time_axis", [False, True], ids=["image", "time"])
def test_copy_with_packing_and_fill_that_differ_by_band(tmp_path, has_time_axis):
    names = [f"Rrs_{nm:.0f}" for nm in WAVELENGTHS]
    invalid_mask = np.random.default_rng(1).random(NOISY.shape) < 0.01
    dataset = xr.Dataset({name: (DIMS, image) for name, image in zip(names, NOISY, strict=True)})
    dataset = dataset.where(~xr.Dataset({name: (DIMS, mask) for name, mask in zip(names, invalid_mask, strict=True)}))
    dataset["solar_zenith"] = (DIMS, LATITUDES)
    encoding = {
        name: {"dtype": "i2", "scale_factor": 1e-4 * (1 + band), "add_offset": 0.01 * band, "_FillValue": -32000 - band}
        | {"zlib": band % 2 == 0}
        for band, name in enumerate(names)
    }
    (dataset.expand_dims("time") if has_time_axis else dataset).to_netcdf(tmp_path / "in.nc", encoding=encoding)

    denoise_file(tmp_path / "in.nc", tmp_path / "out.nc")
    with xr.open_dataset(tmp_path / "out.nc") as result:
        values = np.ma.masked_invalid([result[name].squeeze() for name in names])
        assert np.array_equal(values.mask, invalid_mask) and is_denoised(values)
        assert np.array_equal(result.solar_zenith.squeeze(), LATITUDES) and result.Rrs_400.encoding["zlib"]


def test_file_that_gdal_wrote(tmp_path):
    rasterio.shutil.copy(write_raster(tmp_path / "in.tif", NOISY), tmp_path / "in.nc", driver="netCDF")
    cube, metadata = load_cube(tmp_path / "in.nc")
    assert np.array_equal(cube[:, ::-1], NOISY) and metadata.wavelengths is None  # GDAL writes the rows bottom-up
    assert metadata.transform @ (0, NOISY.shape[1]) == UTM_TRANSFORM @ (0, 0)
    assert CRS.from_wkt(metadata.crs) == UTM_CRS
