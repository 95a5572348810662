"""`denoise` with an xarray `DataArray`, and with other axis orders."""

import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
import xarray as xr
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

from hsiclean import HsicleanError, Settings, denoise, denoise_file

NOISY_CUBE = add_gaussian_noise(create_clean_scene(24, 64, 56), 0.01)


@pytest.fixture(scope="module")
def expected_cube():
    return denoise(NOISY_CUBE)


@pytest.mark.parametrize("dimensions", list(permutations(("band", "y", "x"))), ids="-".join)
def test_data_array_keeps_labels_in_any_dimension_order(expected_cube, dimensions):
    coordinates = {"x": np.arange(56.0), "fwhm": ("band", np.ones(24)), "spatial_ref": 0}
    cube = xr.DataArray(NOISY_CUBE, coordinates, ("band", "y", "x"), "rho", {"units": "1"}).transpose(*dimensions)
    result = denoise(cube)
    xr.testing.assert_identical(result.copy(data=cube.values), cube)
    np.testing.assert_array_equal(result.transpose("band", "y", "x"), expected_cube)


def test_data_array_declares_band_axis_fill_value_and_bad_bands():
    values = NOISY_CUBE.transpose(1, 0, 2).copy()
    values[5, 7, 9] = -1
    coordinates = {"wavelengths": ("k", 400.0 + np.arange(24)), "good_wavelengths": ("k", np.arange(24) != 2)}
    cube = xr.DataArray(values, coordinates, ("i", "k", "j"), attrs={"_FillValue": -1})
    cloud_mask = np.eye(64, 56)
    result = denoise(cube, exclude=xr.DataArray(cloud_mask, dims=("y", "x")).T).values
    is_unchanged = result == values
    assert result[5, 7, 9] == -1
    assert np.flatnonzero(is_unchanged.all((0, 2))).tolist() == [2]
    assert np.array_equal(is_unchanged.all(1), cloud_mask)


@pytest.mark.parametrize("create_array", [np.asarray, xr.DataArray])
def test_unnamed_bands_last_array_requires_axes(expected_cube, create_array):
    cube = create_array(NOISY_CUBE.transpose(1, 2, 0))
    with pytest.raises(HsicleanError, match="axes rows,cols,bands"):
        denoise(cube)
    result = denoise(cube, axes="rows,cols,bands")
    np.testing.assert_array_equal(result, expected_cube.transpose(1, 2, 0))


@pytest.mark.parametrize("dtype", ["f4", float, np.float32, "<u2", ">i2", np.dtype("B")])
def test_dtype_takes_any_numpy_spelling(tmp_path, dtype):
    counts = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    denoise_file(save_cube(tmp_path / "in.hdr", counts), tmp_path / "out.hdr", Settings(strength=0), dtype=dtype)
    for result in (load_cube(tmp_path / "out.hdr")[0], denoise(counts, Settings(strength=0), dtype=dtype)):
        assert result.dtype == np.dtype(dtype).newbyteorder("=")
        np.testing.assert_array_equal(result, counts)


@pytest.mark.parametrize("dtype", ["c8", bool, "float33", "f4,(", 4])
def test_unsupported_dtype_is_rejected(dtype):
    with pytest.raises(HsicleanError, match="dtype must be one of"):
        denoise(NOISY_CUBE, dtype=dtype)


def test_nodata_replaces_a_fill_value_that_dtype_cannot_represent():
    cube = xr.DataArray([[[-9999.0, np.nan, 7.4]]], dims=("band", "y", "x"), attrs={"_FillValue": -9999.0})
    with pytest.raises(HsicleanError, match="cannot represent"):
        denoise(cube, dtype="u1")
    result = denoise(cube, dtype="u1", nodata=255)
    assert result.values.ravel().tolist() == [255, 255, 7]
    assert result.attrs == {"_FillValue": 255}


def test_cf_attributes_mark_missing_data_in_an_undecoded_unsigned_array():
    counts = (NOISY_CUBE * 40_000 + 5000).astype(np.uint16)
    counts[:, 0, :3] = 65535, 65534, 61000
    attributes = {
        "_Unsigned": "true",
        "_FillValue": np.int16(-1),
        "missing_value": np.int16(-2),
        "valid_max": np.uint16(60000).view(np.int16),
    }
    cube = xr.DataArray(counts.view(np.int16), dims=("band", "y", "x"), attrs=attributes)
    expected = denoise(np.ma.masked_greater(counts, 60000)).data
    xr.testing.assert_identical(denoise(cube), cube.copy(data=expected.view(np.int16)))
    lazy_result = denoise(cube.chunk(y=30))
    np.testing.assert_array_equal(lazy_result, expected)
    assert lazy_result.attrs == {"_FillValue": 65535, "missing_value": 65534, "valid_max": 60000}


def test_denoise_imports_neither_xarray_nor_dask():
    script = "import sys, numpy, hsiclean; hsiclean.denoise(numpy.ones((2, 3, 3))); print(*sys.modules)"
    assert not {"xarray", "dask"} & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
