"""`--exclude` and `--bands`, from the command line and from Python."""

import numpy as np
import pytest
import rasterio
import scipy.io
from affine import Affine
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene, load_cube, save_cube
from rasterio.crs import CRS

from hsiclean import Settings, Window, denoise_file
from hsiclean.errors import InputError, OutputError, UsageError
from hsiclean.io import open_raster
from hsiclean.io.subset import SubsetReader

CLEAN_CUBE = create_clean_scene(20, 40, 48)
NOISY_CUBE = add_gaussian_noise(CLEAN_CUBE)
GEOREFERENCING = {"crs": CRS.from_epsg(32611).to_wkt(), "transform": Affine(30, 0, 4e5, 0, -30, 4e6)}
CLOUD_MASK = np.zeros((40, 48), bool)
CLOUD_MASK[8:20, 12:32] = True
# The mask on the scene's grid, and at twice and a quarter of its resolution.
GEOTIFF_MASKS = {"tif": CLOUD_MASK, "finer.tif": np.kron(CLOUD_MASK, np.eye(2)), "coarser.tif": CLOUD_MASK[::4, ::4]}


def save_cloud_mask(directory, suffix):
    path = directory / f"cloud.{suffix}"
    if suffix == "npy":
        np.save(path, CLOUD_MASK)
    elif suffix == "mat":
        scipy.io.savemat(path, {"cloud": CLOUD_MASK})
    else:
        mask = GEOTIFF_MASKS[suffix]
        transform = GEOREFERENCING["transform"] @ Affine.scale(CLOUD_MASK.shape[1] / mask.shape[1])
        save_cube(path, 7 * mask.astype("u1")[None], crs=GEOREFERENCING["crs"], transform=transform, nodata=0)
    return path


@pytest.mark.parametrize("mask_suffix", [*GEOTIFF_MASKS, "npy", "mat"])
def test_excluded_pixels_are_unchanged_and_do_not_affect_others(tmp_path, mask_suffix):
    clear_pixel_results = []
    for cloud_gain in (2, 50):
        cube = np.where(CLOUD_MASK, NOISY_CUBE * cloud_gain, NOISY_CUBE)
        input_path = save_cube(tmp_path / "in.tif", cube, **GEOREFERENCING)
        denoise_file(input_path, tmp_path / "out.tif", exclude=save_cloud_mask(tmp_path, mask_suffix), overwrite=True)
        result, metadata = load_cube(tmp_path / "out.tif")
        assert np.array_equal((result == cube).all(0), CLOUD_MASK)
        assert not metadata.has_mask
        clear_pixel_results.append(result[:, ~CLOUD_MASK])
    # The tolerance is 0.25% of the noise standard deviation, and 3 dB is half of the noise variance.
    np.testing.assert_allclose(*clear_pixel_results, atol=1e-4)
    input_psnr = compute_mean_psnr(NOISY_CUBE, CLEAN_CUBE)
    assert compute_mean_psnr(clear_pixel_results[0], CLEAN_CUBE[:, ~CLOUD_MASK]) > input_psnr + 3


def test_output_mask_equals_input_mask_despite_exclusion(tmp_path, hsiclean):
    valid_mask = np.arange(48) > np.arange(40)[:, None] // 4
    with rasterio.open(save_cube(tmp_path / "in.tif", NOISY_CUBE, **GEOREFERENCING), "r+") as dataset:
        dataset.write_mask(valid_mask)
    hsiclean("denoise", "in.tif", "out.tif", "--exclude", save_cloud_mask(tmp_path, "tif"), "--window", "4,2,40,30")
    window = np.s_[..., 2:32, 4:44]
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert np.array_equal(dataset.read_masks(1) > 0, valid_mask[window])
        assert np.array_equal((dataset.read() == NOISY_CUBE[window]).all(0), (CLOUD_MASK | ~valid_mask)[window])


def test_exclusion_mask_of_other_size_requires_georeferenced_scene(tmp_path):
    input_path = save_cube(tmp_path / "in.tif", NOISY_CUBE)
    with pytest.raises(InputError, match="no map grid"):
        denoise_file(input_path, tmp_path / "out.tif", exclude=save_cloud_mask(tmp_path, "coarser.tif"))


def test_output_cannot_replace_exclusion_mask(tmp_path):
    input_path = save_cube(tmp_path / "in.tif", NOISY_CUBE)
    mask_path = save_cloud_mask(tmp_path, "tif")
    with pytest.raises(OutputError, match="input's file"):
        denoise_file(input_path, mask_path, exclude=mask_path, overwrite=True)


@pytest.fixture
def envi_path(tmp_path):
    """An ENVI cube with bands every 100 nm from 400 nm, a per-band header field, and one that lists band numbers."""
    envi_keys = {"smile": "{" + ", ".join(map(str, range(20))) + "}", "default bands": "{15, 9, 3}"}
    wavelengths = np.linspace(0.4, 2.3, 20)
    return save_cube(
        tmp_path / "in.hdr", NOISY_CUBE, wavelengths=wavelengths, wavelength_units="Micrometers", envi_keys=envi_keys
    )


@pytest.mark.parametrize(
    ("bands", "expected_indices"),
    [
        ("3,1-2, 19-", [0, 1, 2, 18, 19]),
        ("500-700nm", [1, 2, 3]),
        ("0.5um-0.7um,2210nm", [1, 2, 3, 18]),
        ("-500nm,20", [0, 1, 19]),
        (np.array([5, 7]), [4, 6]),
    ],
)
def test_bands_selects_by_number_or_wavelength(tmp_path, envi_path, bands, expected_indices):
    denoise_file(envi_path, tmp_path / "out.hdr", Settings(strength=0), bands=bands, window=Window(3, 4, 30, 40))
    cube, metadata = load_cube(tmp_path / "out.hdr")
    assert np.array_equal(cube, NOISY_CUBE[expected_indices, 3:33, 4:44])
    assert metadata.wavelengths == pytest.approx(0.4 + 0.1 * np.array(expected_indices))
    assert metadata.envi_keys == {"smile": "{" + ", ".join(map(str, expected_indices)) + "}"}


def test_band_subset_is_assembled_from_several_chunks(envi_path):
    with open_raster(envi_path) as reader:
        subset = SubsetReader(reader, Window(3, 4, 30, 40), np.array([1, 2, 18]), max_chunk_bytes=100_000)
        assert np.array_equal(subset.read(Window(0, 0, 30, 40)), NOISY_CUBE[[1, 2, 18], 3:33, 4:44])


@pytest.mark.parametrize(
    ("bands", "error_type", "message_pattern"),
    [
        *((bands, UsageError, "--bands") for bands in ("", "0-3", "5-2", "1.5", "red", "1,,2", [], [-1])),
        ("400-900", InputError, "has 20 bands. For wavelengths, append nm"),
        ("3000nm", InputError, "no band at 3000nm"),
    ],
)
def test_bands_rejects_invalid_or_absent_selection(tmp_path, envi_path, bands, error_type, message_pattern):
    with pytest.raises(error_type, match=message_pattern):
        denoise_file(envi_path, tmp_path / "out.hdr", bands=bands)


def test_batch_applies_bands_axes_and_exclude(tmp_path, hsiclean):
    np.save(tmp_path / "a.npy", NOISY_CUBE.transpose(1, 2, 0))
    save_cube(tmp_path / "b.tif", NOISY_CUBE)
    options = ("--bands", "1-16", "--axes", "yxb", "--exclude", save_cloud_mask(tmp_path, "npy"), "--format", "nc")
    hsiclean("batch", "a.npy", "b.tif", "--out-dir", "out", *options)
    for name in ("a.nc", "b.nc"):
        result, _ = load_cube(tmp_path / "out" / name)
        assert np.array_equal((result == NOISY_CUBE[:16]).all(0), CLOUD_MASK)
    assert hsiclean("batch", "a.npy", "b.tif", "--out-dir", "new", "--bands", "x", status=2).stderr.count("\n") == 1
