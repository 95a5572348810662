"""Bands that are not spectral measurements are copied unchanged, and spectral bands are not mistaken for them."""

import numpy as np
import pytest
import xarray as xr
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube
from scipy import ndimage

import hsiclean
from hsiclean.io import Metadata
from hsiclean.io.ancillary.detection import detect_ancillary_bands
from hsiclean.settings import BlockSizes

SHAPE = (48, 40)
BAND_COUNT = 20
CLEAN = create_clean_scene(BAND_COUNT, *SHAPE) + 0.2
NOISY = add_gaussian_noise(CLEAN, 0.02)


def create_ancillary_images():
    rng = np.random.default_rng(0)
    terrain = ndimage.gaussian_filter(rng.normal(size=SHAPE), 2)
    rough_terrain = terrain + 0.2 * ndimage.gaussian_filter(rng.normal(size=SHAPE), 1)
    rows, cols = np.indices(SHAPE)
    return {
        "bit field": 64 + 8 * (terrain > 0.1) + 1024 * (rng.random(SHAPE) < 0.02),
        "scattered flags": 4 * (rng.random(SHAPE) < 0.02),
        "classes": np.digitize(CLEAN[3], np.quantile(CLEAN[3], (0.3, 0.6))),
        "elevation": 300 + 500 * terrain,
        "aspect": np.degrees(np.arctan2(*np.gradient(rough_terrain))),
        "latitude": 48 + 1e-4 * rows + 1e-5 * cols,
        "index": (NOISY[15] - NOISY[4]) / (NOISY[15] + NOISY[4]),
    }


ANCILLARY_IMAGES = create_ancillary_images()


def stack_bands(*cubes):
    return np.concatenate(cubes).astype(np.float32)


def find_passthrough_indices(cube, **metadata_fields):
    metadata = Metadata(cube.shape, cube.dtype, **metadata_fields)
    result = detect_ancillary_bands(metadata, lambda window: (cube[:, *window.slices], None), None)
    return np.flatnonzero(result.passthrough_bands).tolist()


@pytest.mark.parametrize("kind", ANCILLARY_IMAGES)
def test_band_is_recognized_by_content_at_either_end(kind):
    image = ANCILLARY_IMAGES[kind]
    assert find_passthrough_indices(stack_bands(NOISY, [image])) == [BAND_COUNT]
    assert find_passthrough_indices(stack_bands([image], NOISY)) == [0]


def test_ancillary_bands_do_not_change_result_of_spectral_bands(caplog):
    cube = stack_bands(NOISY, list(ANCILLARY_IMAGES.values()))
    result = hsiclean.denoise(cube)
    assert np.array_equal(result[BAND_COUNT:], cube[BAND_COUNT:])
    assert np.array_equal(result[:BAND_COUNT], hsiclean.denoise(NOISY))
    assert "bands 21-27" in caplog.text


def create_spectral_cubes():
    rng = np.random.default_rng(0)
    absorbed = NOISY.copy()
    absorbed[9:12] = rng.random((3, *SHAPE)) < 0.1
    resampled = NOISY.copy()
    resampled[-1] = rng.normal(size=SHAPE)
    filled = resampled.copy()
    filled[-1, 10:30, 10:30] = 1000
    unrelated_scene = ndimage.gaussian_filter(create_clean_scene(12, *SHAPE, seed=5), (1, 1, 1))
    dead = NOISY.copy()
    dead[-1, :, np.arange(SHAPE[1]) % 10 < 3] = -1
    return {
        "dead columns": dead,
        "second detector": stack_bands(NOISY, add_gaussian_noise(unrelated_scene, 0.01)),
        "two bands of second detector": stack_bands(NOISY, add_gaussian_noise(unrelated_scene[-2:], 0.01)),
        "noise-free": CLEAN,
        "hot samples": add_gaussian_noise(CLEAN, 0.002) + 2 * (rng.random(CLEAN.shape) < 0.002),
        "low counts": rng.poisson(0.2 * CLEAN),
        "one clean band": stack_bands(add_gaussian_noise(CLEAN[:-1], 0.1), CLEAN[-1:]),
        "clipped absorption bands": absorbed,
        "resampled band of noise": ndimage.zoom(resampled, (1, 2, 2), order=1),
        "band of noise with fill": filled,
        "upsampled": (255 * NOISY).round().repeat(3, 1).repeat(3, 2),
    }


@pytest.mark.parametrize(("kind", "cube"), create_spectral_cubes().items())
def test_spectral_bands_are_not_ancillary(kind, cube):
    assert find_passthrough_indices(cube) == []


@pytest.mark.parametrize(
    "name",
    ["QA_PIXEL", "QA60", "SCL", "Fmask", "to-sensor_Zenith_Angle", "viewAzimuth", "Elevation (m)", "NDVI", "lon"],
)
def test_band_is_recognized_by_name(name):
    assert find_passthrough_indices(NOISY[:4], band_names=["B1", name, "B2", "B3"]) == [1]


@pytest.mark.parametrize(
    "band_names",
    [
        ["Coastal aerosol", "Water vapour", "Cirrus", "Snow/ice/cloud", "Longwave"],
        [f"Mask (Band {number}:scene.img)" for number in range(4)] + ["Pan"],
        ["NDVI May", "NDVI June", "NDVI July", "NDVI August", "NDVI September"],
        ["Slope corrected 450 nm", "Green", "Red", "Red edge", "NIR"],
    ],
)
def test_spectral_names_are_not_ancillary(band_names):
    assert find_passthrough_indices(NOISY[:5], band_names=band_names) == []


@pytest.mark.parametrize(
    ("metadata_fields", "expected"),
    [
        ({"wavelengths": [490, 560, 665, 0]}, [3]),
        ({"wavelengths": [490, 560, 665, np.nan]}, [3]),
        ({"wavelengths": [0, 1, 2, 3]}, []),
        ({"band_units": ["", "", "degrees", ""]}, [2]),
        ({"band_tags": [{}, {"": {"flag_meanings": "clear cloud"}}, {}, {}]}, [1]),
        ({"band_tags": [{"": {"wavelength": "500"}}] * 3 + [{}]}, [3]),
    ],
)
def test_band_is_recognized_by_metadata(metadata_fields, expected):
    assert find_passthrough_indices(NOISY[:4], **metadata_fields) == expected


@pytest.mark.parametrize("source", ["coordinate", "long_name"])
def test_data_array_band_names_are_used(source):
    names = ("blue", "green", "cloud_probability", "red", "nir")
    labels = {"coords": {"band": list(names)}} if source == "coordinate" else {"attrs": {"long_name": names}}
    result = hsiclean.denoise(xr.DataArray(NOISY[:5], dims=("band", "y", "x"), **labels))
    assert (result.values == NOISY[:5]).all((1, 2)).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("max_section_rows", [32, 512])
def test_file_bands_are_unchanged_in_every_section_and_named_in_note(tmp_path, max_section_rows):
    spectral_bands = add_gaussian_noise(np.tile(CLEAN[:8], (1, 2, 1)), 0.02)
    # The upper half has only scattered flags, and the lower half has regions.
    flags = np.concatenate([ANCILLARY_IMAGES["scattered flags"], ANCILLARY_IMAGES["classes"]])
    cube = stack_bands(spectral_bands, [flags, np.tile(NOISY[0], (2, 1))])
    source = save_cube(tmp_path / "in.tif", cube, band_names=[*"abcdefgh", "extra", "Slope"])
    settings = hsiclean.Settings(block_sizes=BlockSizes(max_section_rows=max_section_rows))
    summary = hsiclean.denoise_file(source, tmp_path / "out.tif", settings)
    assert np.array_equal(load_cube(tmp_path / "out.tif")[0][8:], cube[8:])
    assert summary.denoised_bands == 8
    assert any("bands 9-10 (extra, Slope)" in note for note in summary.notes)


def test_appended_band_with_one_flag_outside_sample_is_ancillary():
    cube = stack_bands(np.tile(NOISY[:4], (1, 6, 6)), np.zeros((1, 6 * SHAPE[0], 6 * SHAPE[1])))
    cube[-1, 0, 0] = 1
    assert find_passthrough_indices(cube) == [4]


def test_constant_band_is_unchanged_and_not_reported_as_ancillary(caplog):
    cube = stack_bands(np.full((1, *SHAPE), 0.01), NOISY[:4])
    assert np.array_equal(hsiclean.denoise(cube)[0], cube[0])
    assert "ancillary" not in caplog.text
