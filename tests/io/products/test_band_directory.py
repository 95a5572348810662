"""Directories with one image per band, and directories of numbered images that are not one cube."""

import numpy as np
import pytest
import rasterio
from cubes import add_gaussian_noise, create_clean_scene, load_cube
from PIL import Image
from threaded_batch import run_threaded_batch

from hsiclean.errors import InputError
from hsiclean.io import find_rasters

CUBE = (add_gaussian_noise(create_clean_scene(12, 32, 40), 0.01).clip(0, 1) * 60_000).astype(np.uint16)
GRID = {"crs": "EPSG:32632", "transform": rasterio.Affine(30, 0, 600_000, 0, -30, 5_300_000)}


def save_images(directory, name_format, numbers=range(1, 13), cube=CUBE, mode=None):
    directory.mkdir(parents=True, exist_ok=True)
    for index, (number, values) in enumerate(zip(numbers, cube, strict=False)):
        Image.fromarray(values).convert(mode).save(directory / name_format.format(number, index=index))
    return directory


def save_geotiff(path, cube, **grid):
    with rasterio.open(path, "w", "GTiff", *cube.shape[:0:-1], len(cube), dtype=cube.dtype, **grid) as dataset:
        dataset.write(cube)


@pytest.mark.parametrize(
    ("name_format", "numbers", "expected_wavelengths_nm"),
    [
        ("leaf_ms_{:02}.png", range(1, 13), None),
        ("{}.tif", range(12), None),
        ("leaf2 band{}.PNG", range(5, 17), None),
        ("leaf_{}nm.tiff", range(950, 1070, 10), range(950, 1070, 10)),
        ("{:g}um.pgm", np.arange(4, 16) / 10, range(400, 1600, 100)),
        ("b{index}_{} nm.png", range(1050, 930, -10), range(940, 1060, 10)),
        ("leaf_{}.png", range(400, 640, 20), range(400, 640, 20)),
    ],
)
def test_images_are_stacked_in_numeric_order(tmp_path, name_format, numbers, expected_wavelengths_nm):
    directory = save_images(tmp_path / "leaf" / "leaf", name_format, numbers)
    Image.new("RGB", (8, 8)).save(directory / "leaf_RGB.tif")
    cube, metadata = load_cube(directory.parent)
    np.testing.assert_array_equal(cube, CUBE[np.argsort(numbers)])
    assert metadata.transform is None
    if expected_wavelengths_nm is None:
        assert metadata.wavelengths is None
    else:
        np.testing.assert_allclose(metadata.get_wavelengths_nm(), expected_wavelengths_nm)


@pytest.mark.parametrize(("suffix", "mode"), [("bmp", "L"), ("png", "P"), ("png", "RGB"), ("png", "RGBA")])
def test_gray_images_may_have_a_palette_or_equal_channels(tmp_path, suffix, mode):
    expected = (CUBE >> 8).astype(np.uint8)
    cube, metadata = load_cube(save_images(tmp_path, "band_{}." + suffix, cube=expected, mode=mode))
    np.testing.assert_array_equal(cube, expected)
    assert not (metadata.categorical or metadata.has_mask)


def test_geotiffs_keep_their_grid_and_band_metadata(tmp_path):
    for number in (1, 2, 4):
        save_geotiff(tmp_path / f"scene_B{number}.tif", CUBE[number, None], nodata=0, **GRID)
        with rasterio.open(tmp_path / f"scene_B{number}.tif", "r+") as dataset:
            dataset.scales = [number / 10]
            dataset.update_tags(1, wavelength=400 + number, wavelength_units="nm")
    _, metadata = load_cube(tmp_path)
    assert (metadata.transform, metadata.nodata) == (GRID["transform"], 0)
    assert (metadata.scales, metadata.wavelengths) == ((0.1, 0.2, 0.4), (401, 402, 404))
    assert "no image of band 3" in " ".join(metadata.assumptions)


@pytest.mark.parametrize(
    ("name_format", "numbers", "message"),
    [
        ("frame_{:03}.png", range(12), "separate scenes or frames"),
        ("scene{index}_band{}.png", range(12), "separate scenes or frames"),
        ("IMG_{}.png", range(4711, 4723), "not numbered consecutively"),
        ("ndvi_{}.png", range(2001, 2025, 2), "not numbered consecutively"),
        ("leaf_{}.png", [1, 2, 4, 5], "not numbered consecutively"),
        ("leaf{index}_{}nm.png", [400, 410, 420] * 2, "not numbered as the bands of one cube"),
        ("{}_{index}.png", "aaabbb", "different series"),
        ("tile_{}.tif", range(12), "12 scenes"),
    ],
)
def test_other_numbered_images_are_rejected(tmp_path, name_format, numbers, message):
    with pytest.raises(InputError, match=message):
        load_cube(save_images(tmp_path, name_format, numbers))


def test_plain_numbers_require_correlated_images(tmp_path):
    scenes = [(create_clean_scene(3, 32, 40, seed)[0] * 255).astype(np.uint8) for seed in range(6)]
    with pytest.raises(InputError, match="separate scenes"):
        load_cube(save_images(tmp_path, "{}.png", cube=scenes))


@pytest.mark.parametrize(
    ("values", "message"),
    [(CUBE[0, 1:], "in size"), (CUBE[0].astype(np.uint8), "in data type"), (None, r"cannot read .*band_5")],
)
def test_mismatched_image_is_named(tmp_path, values, message):
    path = save_images(tmp_path, "band_{}.png") / "band_5.png"
    if values is None:
        path.write_bytes(path.read_bytes()[:-500])
    else:
        Image.fromarray(values).save(path)
    with pytest.raises(InputError, match=message):
        load_cube(tmp_path)


def test_directory_search_merges_only_explicit_single_band_images_on_one_grid(tmp_path):
    expected = [save_images(tmp_path / "explicit", "{}nm.tif", [450, 550, 650])]
    save_images(tmp_path / "photos", "{}.png")
    expected += save_images(tmp_path / "plain", "{}.tif", range(3)).iterdir()
    for name in ("cubes", "tiles"):
        (tmp_path / name).mkdir()
        expected += [tmp_path / name / f"b{number}.tif" for number in range(3)]
    for number in range(3):
        save_geotiff(tmp_path / "cubes" / f"b{number}.tif", CUBE)
        transform = rasterio.Affine(30, 0, 1200 * number, 0, -30, 0)
        save_geotiff(tmp_path / "tiles" / f"b{number}.tif", CUBE[:1], transform=transform)
    assert find_rasters(tmp_path) == sorted(expected)


def test_previews_of_the_bands_do_not_replace_the_cube(tmp_path):
    save_geotiff(tmp_path / "cube.tif", CUBE[:2])
    save_images(tmp_path, "band_{}.png")
    save_images(tmp_path / "images", "band_{}.png")
    np.testing.assert_array_equal(load_cube(tmp_path)[0], CUBE[:2])


def test_batch_writes_one_cube_for_each_directory(tmp_path):
    save_images(tmp_path / "cave" / "set" / "leaf_ms", "leaf_ms_{:02}.png")
    save_images(tmp_path / "rock", "band{}.tif")
    run_threaded_batch(tmp_path, "cave", "rock", "--out-dir", "out", "--strength", 0, "--jobs", 1)
    outputs = sorted((tmp_path / "out").rglob("*.tif"))
    assert outputs == [tmp_path / "out" / "rock.tif", tmp_path / "out" / "set" / "leaf_ms.tif"]
    for output in outputs:
        np.testing.assert_array_equal(load_cube(output)[0], CUBE)
