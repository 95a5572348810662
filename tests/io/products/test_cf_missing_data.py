"""The CF attributes for missing data, compared with what netCDF4, xarray and GDAL decode."""

import netCDF4
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import scipy.io
import xarray as xr
from cubes import load_cube
from synthetic_products import CLEAN, NO_DENOISING, NOISY, add_variable, is_denoised, read_physical_values

from hsiclean import denoise, denoise_file
from hsiclean.errors import InputError

DIMS = ("band", "y", "x")
COUNTS = np.round(NOISY * 1e4).astype("i2")
UNSIGNED_COUNTS = np.round(NOISY * 4e4).astype("u2")  # on both sides of 32767
INVALID_MASK = np.random.default_rng(5).random(NOISY.shape) < 0.004
PACKING = {"scale_factor": np.float32(1e-4)}
UNSIGNED_PACKING = {"scale_factor": np.float32(2.5e-5), "_Unsigned": "true"}


def insert_flags(cube, *flag_values):
    """Return a copy of `cube` whose samples at `INVALID_MASK` cycle through `flag_values`."""
    flagged = cube.copy()
    flagged[INVALID_MASK] = np.resize(flag_values, INVALID_MASK.sum())
    return flagged


def write_netcdf(path, cube, file_format="NETCDF4", chunks=None, **attrs):
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        add_variable(file, "radiance", DIMS, cube, attrs.pop("_FillValue", None), chunks, **attrs)
    return path


def read_with_netcdf4(path, decode=True):
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(decode)
        return file["radiance"][:]


# The stored values and the attributes of files in which netCDF4 masks exactly `INVALID_MASK`.
CASES = {
    "range": (insert_flags(COUNTS, 32766, -5), {"_FillValue": -32767, "valid_range": np.int16([0, 20000]), **PACKING}),
    "range-without-fill": (insert_flags(COUNTS, 32766, 32767), {"valid_range": np.int16([0, 20000]), **PACKING}),
    "min": (insert_flags(COUNTS, -1, -2), {"valid_min": np.int16(0), **PACKING}),
    "max": (insert_flags(NOISY, 7, 9), {"valid_max": np.float32(2)}),
    "packed-range-as-floats": (insert_flags(COUNTS, 32766), {"valid_range": [0.0, 20000.0], **PACKING}),
    "missing-and-fill": (insert_flags(NOISY, -1, -2), {"_FillValue": -1, "missing_value": np.float32(-2)}),
    "missing-vector": (insert_flags(COUNTS, -1, -2, -3), {"missing_value": np.int16([-1, -2, -3]), **PACKING}),
    "missing-and-nan-fill": (insert_flags(NOISY, np.nan, -2), {"_FillValue": np.nan, "missing_value": np.float32(-2)}),
    "default-integer-fill": (insert_flags(COUNTS, -32767), PACKING),
    "default-float-fill": (insert_flags(NOISY, netCDF4.default_fillvals["f4"]), {}),
    "unsigned": (
        insert_flags(UNSIGNED_COUNTS, 65535, 65533).view("i2"),
        {"_FillValue": -1, "valid_range": np.int16([0, -6]), **UNSIGNED_PACKING},
    ),
}


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("case", CASES)
def test_reader_masks_what_netcdf4_masks(tmp_path, case, file_format):
    stored, attrs = CASES[case]
    path = write_netcdf(tmp_path / "in.nc", stored, file_format, **attrs)
    expected = read_with_netcdf4(path)
    assert np.array_equal(expected.mask, INVALID_MASK)

    cube, metadata = load_cube(path)
    assert np.array_equal(np.isnan(cube) | (cube == metadata.nodata), INVALID_MASK)
    physical = cube * (metadata.scales or [1])[0]
    np.testing.assert_allclose(physical[~INVALID_MASK], expected.compressed(), rtol=1e-6)  # float32 rounding
    assert not metadata.assumptions


@pytest.mark.parametrize(
    ("case", "file_format", "chunks"),
    [
        ("range", "NETCDF4", (5, 16, 16)),
        ("missing-vector", "NETCDF3_CLASSIC", None),
        ("missing-and-nan-fill", "NETCDF4", None),
        ("unsigned", "NETCDF4", None),
        ("unsigned", "NETCDF4", (5, 16, 16)),
        ("unsigned", "NETCDF3_CLASSIC", None),
    ],
)
def test_copy_keeps_each_invalid_sample_and_denoises_the_others(tmp_path, case, file_format, chunks):
    stored, attrs = CASES[case]
    denoise_file(write_netcdf(tmp_path / "in.nc", stored, file_format, chunks, **attrs), tmp_path / "out.nc")
    output = read_with_netcdf4(tmp_path / "out.nc")
    assert np.array_equal(output.mask, INVALID_MASK) and is_denoised(output)
    stored_output = read_with_netcdf4(tmp_path / "out.nc", decode=False)
    np.testing.assert_array_equal(stored_output[INVALID_MASK], stored[INVALID_MASK], strict=True)


@pytest.mark.parametrize("case", ["range-without-fill", "max", "unsigned"])
def test_invalid_samples_are_no_data_in_other_formats(tmp_path, case):
    stored, attrs = CASES[case]
    source = write_netcdf(tmp_path / "in.nc", stored, **attrs)
    for name in ("out.tif", "out.img"):
        denoise_file(source, tmp_path / name, NO_DENOISING)
        with rasterio.open(tmp_path / name) as dataset:
            assert np.array_equal(dataset.read_masks() == 0, INVALID_MASK)
    denoise_file(source, tmp_path / "subset.nc", NO_DENOISING, bands="2-20")
    with xr.open_dataset(tmp_path / "subset.nc") as dataset:
        np.testing.assert_allclose(dataset.radiance, np.where(INVALID_MASK, np.nan, NOISY)[1:], atol=1e-4)  # one count
    denoise_file(source, tmp_path / "out.mat", NO_DENOISING)
    variables = scipy.io.loadmat(tmp_path / "out.mat")
    assert np.array_equal(
        np.isclose(variables["radiance"], variables["nodata"], rtol=0, equal_nan=True), INVALID_MASK.transpose(1, 2, 0)
    )


@pytest.mark.parametrize(
    "attrs",
    [
        pytest.param({"valid_range": np.float32([0, 2])}, id="float"),
        pytest.param({"valid_min": 0.0, "valid_max": 1.9}, id="double"),
        pytest.param({"valid_range": np.int16([0, 2])}, id="cast-to-the-packed-type"),
        pytest.param({"valid_range": "0, 2"}, id="text"),
    ],
)
@pytest.mark.parametrize("scale", [1e-4, -1e-4])
def test_range_in_physical_units(tmp_path, attrs, scale):
    stored = np.round((insert_flags(NOISY, 3, -0.5) - 0.5) / scale).astype("i2")
    path = write_netcdf(tmp_path / "in.nc", stored, scale_factor=scale, add_offset=0.5, **attrs)
    cube, metadata = load_cube(path)
    assert np.array_equal(cube == metadata.nodata, INVALID_MASK)


def test_stale_range_is_ignored_with_an_assumption(tmp_path):
    cube, metadata = load_cube(write_netcdf(tmp_path / "in.nc", NOISY, valid_range=np.int16([100, 20000])))
    assert np.array_equal(cube, NOISY) and "valid range" in metadata.assumptions[0]


def test_range_applies_where_most_samples_are_flagged(tmp_path):
    stored = COUNTS.copy()
    stored[:, 3:] = 32766
    cube, metadata = load_cube(write_netcdf(tmp_path / "in.nc", stored, valid_max=np.int16(20000)))
    assert np.array_equal(cube == metadata.nodata, stored == 32766)


def test_unsigned_maximum_without_a_fill_value_is_data(tmp_path):
    stored = insert_flags(UNSIGNED_COUNTS, 65535)
    cube, metadata = load_cube(write_netcdf(tmp_path / "in.nc", stored))
    assert np.array_equal(cube, stored) and metadata.nodata is None


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
def test_signed_bytes_in_an_unsigned_type_match_xarray(tmp_path):
    path = write_netcdf(tmp_path / "in.nc", (COUNTS // 100 - 60).astype("i1").view("u1"), _Unsigned="false")
    with xr.open_dataset(path) as dataset:
        np.testing.assert_array_equal(load_cube(path)[0], dataset.radiance.values, strict=True)


def create_clipped_counts():
    """Return counts that the provider clipped to a range within that of the scene, and the attributes of that range."""
    low, high = np.quantile(COUNTS, [0.1, 0.9]).astype("i2")
    common_value = np.int16(np.median(COUNTS))
    stored = np.clip(COUNTS, low + 1, high)
    stored[stored == common_value] += 1
    return stored, {"_FillValue": low, "missing_value": common_value, "valid_range": np.array([low, high])}


def test_denoised_samples_stay_valid_and_the_residual_matches(tmp_path):
    stored, attrs = create_clipped_counts()
    source = write_netcdf(tmp_path / "in.nc", stored, **attrs)
    denoise_file(source, tmp_path / "out.nc", residual=tmp_path / "residual.tif")
    output = read_with_netcdf4(tmp_path / "out.nc")
    assert not np.ma.is_masked(output) and (output != stored).mean() > 0.5
    assert np.array_equal(load_cube(tmp_path / "residual.tif")[0], stored - output)


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_copy_updates_the_actual_range(tmp_path, file_format):
    stored, attrs = CASES["range"]
    source = write_netcdf(tmp_path / "in.nc", stored, file_format, actual_range=np.float32([0, 2]), **attrs)
    denoise_file(source, tmp_path / "out.nc")
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        output = file["radiance"][:]
        expected = np.float32([output.min(), output.max()])
        np.testing.assert_allclose(file["radiance"].actual_range, expected, rtol=1e-6, strict=True)  # float32 rounding


def test_nodata_and_dtype_options_with_an_inferred_no_data_value(tmp_path):
    stored = insert_flags(COUNTS, 32766, 1)
    source = write_netcdf(tmp_path / "in.nc", stored, valid_max=np.int16(20000))
    denoise_file(source, tmp_path / "out.tif", nodata=1)
    output = read_physical_values(tmp_path / "out.tif")
    assert np.array_equal(output.mask, INVALID_MASK) and is_denoised(output / 1e4)
    with pytest.raises(InputError, match="--nodata"):
        denoise_file(source, tmp_path / "unsigned.tif", NO_DENOISING, dtype="uint16")
    denoise_file(write_netcdf(tmp_path / "all_valid.nc", COUNTS), tmp_path / "unsigned.tif", NO_DENOISING, dtype="u2")
    cube, metadata = load_cube(tmp_path / "unsigned.tif")
    assert np.array_equal(cube, COUNTS) and metadata.nodata is None


@pytest.mark.parametrize("case", ["range", "missing-vector", "unsigned"])
@pytest.mark.parametrize("is_decoded", [True, False], ids=["decoded", "stored"])
@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
def test_data_array_keeps_its_invalid_samples(tmp_path, case, is_decoded):
    stored, attrs = CASES[case]
    array = xr.load_dataset(write_netcdf(tmp_path / "in.nc", stored, **attrs), mask_and_scale=is_decoded).radiance
    result = denoise(array)
    np.testing.assert_array_equal(result.values[INVALID_MASK], array.values[INVALID_MASK], strict=True)
    decoded = xr.decode_cf(result.to_dataset()).radiance.values
    assert is_denoised(decoded[~INVALID_MASK], CLEAN[~INVALID_MASK])


@pytest.mark.parametrize("tag_text", ["{0,20000}", "[    0 20000]"], ids=["gdal", "rioxarray"])
@pytest.mark.parametrize("tag_band", [0, None], ids=["dataset", "bands"])
def test_geotiff_with_the_tags_of_a_netcdf_variable(tmp_path, tag_text, tag_band):
    stored = insert_flags(COUNTS, 32766, 17)
    profile = {"count": len(stored), "height": stored.shape[1], "width": stored.shape[2], "dtype": "int16"}
    with rasterio.open(tmp_path / "in.tif", "w", **profile) as dataset:
        dataset.write(stored)
        for band in dataset.indexes if tag_band is None else [tag_band]:
            dataset.update_tags(band, valid_range=tag_text, missing_value="17")
    denoise_file(tmp_path / "in.tif", tmp_path / "out.tif", NO_DENOISING, residual=tmp_path / "residual.tif")
    assert np.array_equal(read_physical_values(tmp_path / "out.tif").mask, INVALID_MASK)
    assert np.array_equal(np.isnan(load_cube(tmp_path / "residual.tif")[0]), INVALID_MASK)


@pytest.mark.parametrize("case", ["range", "unsigned"])
def test_geotiff_that_gdal_converted_from_netcdf(tmp_path, case):
    stored, attrs = CASES[case]
    source = write_netcdf(tmp_path / "in.nc", stored, "NETCDF3_CLASSIC", **attrs)
    with rasterio.Env(GDAL_NETCDF_BOTTOMUP="NO"), rasterio.open(source, HONOUR_VALID_RANGE="NO") as dataset:
        rasterio.shutil.copy(dataset, tmp_path / "in.tif", driver="GTiff")
    cube, metadata = load_cube(tmp_path / "in.tif")
    assert np.array_equal(cube == metadata.nodata, INVALID_MASK)
