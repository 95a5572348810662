"""`hsiclean simulate`."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import rasterio
from cubes import compute_mean_psnr, create_clean_scene, load_cube, save_cube

from hsiclean.core.windows import Window
from hsiclean.errors import InputError, OutputError, UsageError
from hsiclean.evaluation.simulation import sensor_artifacts
from hsiclean.evaluation.simulation.cases import NOISE_CASES
from hsiclean.evaluation.simulation.files import write_noisy_copy, write_synthetic_scene
from hsiclean.evaluation.simulation.noise import NoiseContext
from hsiclean.io import open_raster

CLEAN = create_clean_scene(9, 32, 40)


def simulate_noisy_copy(directory, cube, case, seed=0, **metadata):
    """Return the noisy cube, and the values that correspond to the noise model's 0 and 1."""
    source = save_cube(directory / "in.tif", cube, **metadata)
    low, high = write_noisy_copy(source, directory / "out.tif", case, seed, overwrite=True)
    noisy, _ = load_cube(directory / "out.tif")
    return noisy, low, high


def test_simulate_writes_same_georeferenced_scene_with_and_without_noise(tmp_path, hsiclean):
    options = ("--bands", 20, "--rows", 40, "--cols", 50, "--seed", 3)
    assert hsiclean("simulate", "clean.tif", *options).stdout == ""
    hsiclean("simulate", "noisy.hdr", *options, "--noise", "g30")
    with rasterio.open(tmp_path / "clean.tif") as dataset:
        assert (dataset.crs.to_epsg(), dataset.res, dataset.count, dataset.shape) == (32611, (30, 30), 20, (40, 50))
    clean, _ = load_cube(tmp_path / "clean.tif")
    noisy, metadata = load_cube(tmp_path / "noisy.hdr")
    assert clean.min() >= 0
    assert clean.max() == 1
    # The standard error of a PSNR from N = 40,000 samples is 4.34 * sqrt(2 / N) = 0.03 dB.
    assert compute_mean_psnr(noisy, clean) == pytest.approx(20 * np.log10(255 / 30), abs=0.1)
    assert (metadata.wavelengths[0], metadata.wavelengths[-1], len(metadata.fwhm)) == (400, 1000, 20)
    assert metadata.provenance["simulation"] == "noise g30; seed 3"


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 30), (70, 5, 1)])
def test_synthetic_scene_is_finite_with_axis_of_length_1(tmp_path, shape):
    write_synthetic_scene(tmp_path / "out.mat", shape, "case5")
    cube, _ = load_cube(tmp_path / "out.mat")
    assert cube.shape == shape
    assert np.isfinite(cube).all()


@pytest.mark.parametrize("shape", [(1, 2000, 2000), (300, 1000, 1000), (9000, 2, 2), (0, 5, 5)])
def test_synthetic_scene_rejects_shape_outside_limits(tmp_path, shape):
    with pytest.raises(UsageError, match="at most"):
        write_synthetic_scene(tmp_path / "out.tif", shape)


@pytest.mark.parametrize(
    "arguments",
    [("--noise", "loud"), ("--from", "a.tif"), ("--from", "a.tif", "--noise", "g5", "--rows", 9)],
    ids=["unknown-case", "from-without-noise", "from-with-rows"],
)
def test_simulate_writes_no_file_on_usage_error(tmp_path, hsiclean, arguments):
    hsiclean("simulate", "out.tif", *arguments, status=2)
    assert not list(tmp_path.iterdir())


def test_noisy_copy_has_unclipped_noise_in_input_units_and_input_metadata(tmp_path, hsiclean):
    cube = (CLEAN * 4000).astype(np.uint16)
    cube[0, 0, 0] = 60_000  # an outlier, which must not determine the noise scale
    georeferencing = {"crs": rasterio.CRS.from_epsg(32633).to_wkt(), "transform": (2, 0, 5e5, 0, -2, 6e6)}
    save_cube(
        tmp_path / "in.hdr", cube, wavelengths=range(500, 509), scales=[0.1] * 9, description="test", **georeferencing
    )
    hsiclean("simulate", "out.hdr", "--from", "in.hdr", "--noise", "g51")
    noisy, output_metadata = load_cube(tmp_path / "out.hdr")
    _, input_metadata = load_cube(tmp_path / "in.hdr")
    assert noisy.dtype == np.float32
    assert noisy.min() < 0
    # The relative standard error of a standard deviation from N = 11,520 samples is 1 / sqrt(2 N) = 0.7%.
    expected_std = 51 / 255 * np.ptp(np.percentile(cube, [0.1, 99.9]))
    assert np.std(noisy - cube) == pytest.approx(expected_std, rel=0.03)
    assert replace(output_metadata, dtype=input_metadata.dtype, provenance={}) == input_metadata


@pytest.mark.parametrize("case", NOISE_CASES)
def test_noisy_copy_changes_only_valid_samples(tmp_path, case):
    cube = CLEAN.copy()
    invalid_mask = np.zeros(CLEAN.shape, bool)
    for index, value in ((np.s_[:, :6], 0), (np.s_[2, 10, 10], np.nan), (np.s_[3, 12, 12], -1)):
        cube[index] = value
        invalid_mask[index] = True
    invalid_mask[8] = True  # the bad band
    cube[:, 20:, 20:] = cube[:, 20:21, 20:21]  # a constant region that is not fill
    noisy, _, _ = simulate_noisy_copy(tmp_path, cube, case, nodata=-1, good_bands=[1] * 8 + [0])
    np.testing.assert_array_equal(noisy[invalid_mask], cube[invalid_mask])
    assert np.isfinite(noisy[~invalid_mask]).all()
    # The noise of a sample can round to zero. The constant region is 23% of the valid samples.
    assert np.mean(noisy[~invalid_mask] != cube[~invalid_mask]) > 0.99


def test_noisy_copy_applies_and_preserves_file_mask(tmp_path):
    valid_mask = np.broadcast_to(np.arange(40) > 3, (32, 40))
    with rasterio.open(tmp_path / "in.tif", "w", "GTiff", 40, 32, 9, dtype="float32") as dataset:
        dataset.write(CLEAN)
        dataset.write_mask(valid_mask)
    write_noisy_copy(tmp_path / "in.tif", tmp_path / "out.tif", "g30")
    full_window = Window(0, 0, 32, 40)
    with open_raster(tmp_path / "out.tif") as reader:
        np.testing.assert_array_equal(reader.read_mask(full_window)[0], valid_mask)
        np.testing.assert_array_equal((reader.read(full_window) != CLEAN).any(0), valid_mask)


def test_noise_is_determined_by_seed(tmp_path):
    first, same_seed, other_seed = (simulate_noisy_copy(tmp_path, CLEAN, "case5", seed)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)


def test_sections_share_stripes_and_band_levels_but_not_random_noise(tmp_path):
    cube = np.tile(CLEAN, (1, 32, 1))
    noisy, low, high = simulate_noisy_copy(tmp_path, cube, "case2")
    top_noise, bottom_noise = np.split((noisy - cube) / (high - low), 2, axis=1)
    # With N = 512 x 40 samples in each half, the ratio of two standard deviations has an error of 1 / sqrt(N) = 0.7%.
    np.testing.assert_allclose(top_noise.std(1).mean(1), bottom_noise.std(1).mean(1), rtol=0.03)
    # Stripes are present, with offsets of up to 0.25.
    assert abs(top_noise.mean(1)).max() > 0.15
    # The difference of two column means has a standard error of at most 70 / 255 * sqrt(2 / 512) = 0.017.
    np.testing.assert_allclose(top_noise.mean(1), bottom_noise.mean(1), atol=0.07)
    # Row differences remove the stripes. Repeated noise would correlate at 1, and independent noise at about 0.003.
    correlation = np.corrcoef(np.diff(top_noise, axis=1).ravel(), np.diff(bottom_noise, axis=1).ravel())[0, 1]
    assert abs(correlation) < 0.02


def test_dead_columns_differ_between_sections_of_wide_scene(tmp_path):
    noisy, low, _ = simulate_noisy_copy(tmp_path, np.tile(CLEAN[:3], (1, 1, 64)), "case3")
    dead_mask = (noisy == np.float32(low)).all(1)
    # The case specifies a third of the bands, and 5 to 15% of the columns.
    assert dead_mask.any(1).sum() == 1
    assert 0.05 <= dead_mask.any(0).mean() <= 0.15
    assert not np.array_equal(*np.split(dead_mask, 2, axis=1))


def test_noisy_copy_peak_memory_is_independent_of_row_count(tmp_path):
    peak_bytes = []
    for repeat_count in (48, 192):
        np.save(tmp_path / "in.npy", np.tile(CLEAN, (1, repeat_count, 1)))
        tracemalloc.start()
        write_noisy_copy(
            tmp_path / "in.npy", tmp_path / "out.hdr", "pushbroom", overwrite=True, max_range_samples=10_000
        )
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Memory that is proportional to the scene would give a ratio of 4.
    assert peak_bytes[1] < 1.5 * peak_bytes[0]


def test_noisy_copy_rejects_constant_cube(tmp_path):
    with pytest.raises(InputError, match="cannot scale the noise"):
        simulate_noisy_copy(tmp_path, np.ones((3, 20, 20), np.float32), "g30")
    assert [path.name for path in tmp_path.iterdir()] == ["in.tif"]


def test_noisy_copy_rejects_input_as_target(tmp_path):
    source = save_cube(tmp_path / "in.tif", CLEAN)
    with pytest.raises(OutputError, match="would destroy"):
        write_noisy_copy(source, source, "g30", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["in.tif"]


@pytest.mark.parametrize(
    "add_artifact",
    [
        sensor_artifacts.add_offset_drift,
        sensor_artifacts.add_row_banding,
        sensor_artifacts.add_periodic_noise,
        sensor_artifacts.add_partial_stripes,
    ],
)
def test_artifact_in_window_matches_full_scene(add_artifact):
    def simulate_artifact(window):
        cube = np.zeros((6, window.height, window.width), np.float32)
        sensor_rng = np.random.default_rng(0)
        sample_rng = np.random.default_rng(window.row)
        add_artifact(cube, NoiseContext(sensor_rng, sample_rng, (60, 200), window))
        return cube

    full_artifact = simulate_artifact(Window(0, 0, 60, 200))
    window = Window(20, 50, 30, 120)
    # The artifact is present: the smallest amplitude that these steps draw is 0.003.
    assert full_artifact.std() > 0.002
    # The tolerance covers float32 rounding.
    assert np.allclose(full_artifact[:, *window.slices], simulate_artifact(window), atol=1e-6)
