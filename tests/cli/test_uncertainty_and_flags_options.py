"""`--uncertainty` and `--flags`, from the command line and from Python."""

import numpy as np
import pytest
import rasterio
import xarray as xr
from affine import Affine
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube
from rasterio.crs import CRS

from hsiclean import Flag, Settings, denoise, denoise_file
from hsiclean.settings import BlockSizes

NOISY_CUBE = add_gaussian_noise(create_clean_scene(32, 48, 48), 0.02)
GEOREFERENCING = {"crs": CRS.from_epsg(32611).to_wkt(), "transform": Affine(30, 0, 500000, 0, -30, 4000000)}


@pytest.mark.parametrize(
    ("flags_path", "expected_message"), [("missing/flags.tif", "directory missing"), ("error.tif", "two outputs")]
)
def test_invalid_flags_path_leaves_no_output(hsiclean, tmp_path, flags_path, expected_message):
    input_path = save_cube(tmp_path / "in.tif", NOISY_CUBE)
    process = hsiclean("denoise", "in.tif", "out.tif", "--uncertainty", "error.tif", "--flags", flags_path, status=1)
    assert expected_message in process.stderr
    assert list(tmp_path.iterdir()) == [input_path]


@pytest.mark.parametrize("suffix", ["tif", "hdr", "nc", "mat"])
def test_uncertainty_and_flags_have_correct_values_and_metadata(tmp_path, suffix):
    settings = Settings(block_sizes=BlockSizes(max_section_cols=128))  # two sections
    clean = 1000 * create_clean_scene(20, 24, 256)
    cube = np.rint(add_gaussian_noise(clean, 20)).astype(np.int16)
    cube[:, :4, :6] = -999
    hot_sample = (7, 12, 200)
    cube[hot_sample] = 9000
    wavelengths = tuple(2000.0 + 10 * index for index in range(20))
    band_metadata = {"wavelengths": wavelengths, "scales": [0.01] * 20, "offsets": [5] * 20}
    input_path = save_cube(
        tmp_path / "in.tif", cube, nodata=-999, reflectance_scale_factor=10, **band_metadata, **GEOREFERENCING
    )
    uncertainty_path = tmp_path / f"uncertainty.{suffix}"
    flags_path = tmp_path / f"flags.{suffix}"
    denoise_file(input_path, tmp_path / "out.tif", settings, uncertainty=uncertainty_path, flags=flags_path)
    valid_mask = cube != -999

    uncertainty, uncertainty_metadata = load_cube(uncertainty_path)
    assert uncertainty.dtype == np.float32
    assert np.array_equal(np.isnan(uncertainty), ~valid_mask)
    is_within_2_sigma = abs(load_cube(tmp_path / "out.tif")[0] - clean) < 2 * uncertainty
    # A Gaussian error gives 0.954. These bounds allow the estimate to be off by a factor of about 1.4 either way.
    assert 0.85 < np.mean(is_within_2_sigma[valid_mask]) < 0.995
    assert (uncertainty_metadata.scales, uncertainty_metadata.offsets) == ((0.01,) * 20, None)
    assert np.isnan(uncertainty_metadata.nodata)

    flags, flags_metadata = load_cube(flags_path)
    assert flags.dtype == np.uint8
    assert np.array_equal(flags == Flag.NO_DATA, ~valid_mask)
    assert flags[hot_sample] & Flag.REPLACED
    for name in ("nodata", "scales", "offsets", "reflectance_scale_factor"):
        assert not getattr(flags_metadata, name)
    assert "1 no_data, 2 clipped, 4 replaced, 8 put_back, 16 stepped_back" in flags_metadata.description

    for metadata in (uncertainty_metadata, flags_metadata):
        assert (metadata.transform, metadata.wavelengths) == (GEOREFERENCING["transform"], wavelengths)
        assert CRS.from_wkt(metadata.crs).to_epsg() == 32611


def test_flag_meanings_are_readable_by_xarray_and_rasterio(tmp_path):
    input_path = save_cube(tmp_path / "in.tif", NOISY_CUBE)
    for suffix in ("nc", "tif"):
        denoise_file(input_path, tmp_path / f"out.{suffix}", flags=tmp_path / f"flags.{suffix}")
    with xr.open_dataset(tmp_path / "flags.nc") as netcdf, rasterio.open(tmp_path / "flags.tif") as geotiff:
        assert list(netcdf["data"].attrs["flag_masks"]) == list(Flag)
        assert netcdf["data"].attrs["flag_meanings"] == geotiff.tags()["flag_meanings"]
        assert np.array_equal(netcdf["data"], geotiff.read())


def test_integer_output_adds_rounding_variance_to_uncertainty(tmp_path):
    input_path = save_cube(tmp_path / "in.tif", 100 * NOISY_CUBE)
    uncertainty_path = tmp_path / "uncertainty.tif"
    variances = {}
    for dtype in ("int16", "float32"):
        denoise_file(input_path, tmp_path / "out.tif", dtype=dtype, uncertainty=uncertainty_path, overwrite=True)
        variances[dtype] = load_cube(uncertainty_path)[0] ** 2
    # A uniform rounding error has a variance of 1/12. The tolerance covers the float32 storage of both terms.
    assert variances["int16"] - variances["float32"] == pytest.approx(1 / 12, abs=1e-4)


def test_denoise_returns_uncertainty_and_flags_in_input_axis_order():
    cube = NOISY_CUBE.copy()
    cube[:, 3, 5] = np.nan
    expected = denoise(cube, uncertainty=True, flags=True)
    assert np.array_equal(expected.cube, denoise(cube), equal_nan=True)
    assert np.array_equal(expected.flags == Flag.NO_DATA, np.isnan(cube))
    assert denoise(cube, flags=True).uncertainty is None

    attributes = {"units": "1", "_FillValue": -1, "add_offset": 3}
    data_array = xr.DataArray(cube, dims=("band", "y", "x"), coords={"x": range(48)}, attrs=attributes)
    transposed = denoise(data_array.transpose("x", "y", "band"), uncertainty=True, flags=True)
    # Another memory layout can change the order of float32 sums.
    assert np.allclose(transposed.uncertainty.T, expected.uncertainty, rtol=1e-3, equal_nan=True)
    assert np.array_equal(transposed.flags.T, expected.flags)
    assert transposed.flags.x.equals(data_array.x)
    assert (transposed.cube.attrs, transposed.uncertainty.attrs) == (attributes, {"units": "1"})
    assert set(transposed.flags.attrs) == {"flag_masks", "flag_meanings"}


def test_verbose_batch_logs_steps_and_matches_denoise_file(hsiclean, tmp_path):
    input_path = save_cube(tmp_path / "a 5%.tif", NOISY_CUBE)  # the percent sign must be escaped in the log format
    gas_path = tmp_path / "gas.csv"
    np.savetxt(gas_path, np.random.default_rng(5).uniform(0, 1, len(NOISY_CUBE)))
    arguments = ("batch", input_path.name, "--out-dir", "out", "--uncertainty", "--flags", "--keep-gas", gas_path.name)
    assert "a 5%.tif: residual validation" in hsiclean(*arguments, "--verbose").stderr
    expected_paths = {name: tmp_path / f"{name}.tif" for name in ("uncertainty", "flags")}
    denoise_file(input_path, tmp_path / "expected.tif", Settings(threads=1), keep_gas=gas_path, **expected_paths)
    assert np.array_equal(load_cube(tmp_path / "out/a 5%.tif")[0], load_cube(tmp_path / "expected.tif")[0])
    for name, expected_path in expected_paths.items():
        assert np.array_equal(load_cube(tmp_path / f"out/a 5%.{name}.tif")[0], load_cube(expected_path)[0])
    assert "1 skipped" in hsiclean(*arguments).stderr
