"""`--polish`: estimation and removal of a gain error that all pixels share."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from cubes import load_cube, save_cube
from scipy import ndimage

from hsiclean import Flag, Settings, Window, denoise, denoise_file
from hsiclean.errors import InputError, UsageError
from hsiclean.settings import BlockSizes

WAVELENGTHS = np.arange(400.0, 2451, 10)
# Without denoising, which is not the subject of most tests, the output is the input divided by the gain.
POLISH_ONLY = Settings(polish=True, strength=0, threads=1)
GAIN_STD = 0.015
NOISE_STD = 0.002


def compute_gaussian(wavelengths, center, width):
    return np.exp(-0.5 * ((wavelengths - center) / width) ** 2)


def create_soil(wavelengths):
    return 0.4 - 0.3 * np.exp((400 - wavelengths) / 400) - 0.05 * compute_gaussian(wavelengths, 1930, 70)


def create_vegetation(wavelengths):
    plateau = 0.45 / (1 + np.exp((718 - wavelengths) / 12)) / (1 + np.exp((wavelengths - 1700) / 350))
    return 0.04 + 0.05 * compute_gaussian(wavelengths, 550, 25) + plateau


def create_mineral(wavelengths):
    """A doublet like that of kaolinite."""
    doublet = 0.15 * compute_gaussian(wavelengths, 2162, 14) + 0.3 * compute_gaussian(wavelengths, 2206, 11)
    return create_soil(wavelengths) * (1 - doublet)


def create_scene(wavelengths=WAVELENGTHS, materials=(create_soil, create_vegetation), shape=(16, 20)):
    """Return a noise-free (bands, rows, cols) mixture of `materials`, with varying illumination."""
    fields = np.random.default_rng(0).standard_normal((len(materials) + 1, *shape))
    fields = ndimage.gaussian_filter(fields, (0, 2, 2))
    fields /= fields.std()
    abundances = np.exp(fields[1:]) / np.exp(fields[1:]).sum(0)
    spectra = np.array([create_spectrum(wavelengths) for create_spectrum in materials])
    return np.einsum("kb,krc->brc", spectra, abundances) * np.exp(0.1 * fields[0])


def draw_gain(band_count=WAVELENGTHS.size, std=GAIN_STD):
    return np.random.default_rng(1).normal(1, std, band_count)


def apply_gain_and_noise(clean, gain):
    noise = np.random.default_rng(2).normal(0, NOISE_STD, clean.shape)
    return (clean * np.reshape(gain, (-1, 1, 1)) + noise).astype(np.float32)


def compute_rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def compute_error_ratio(estimate, gain):
    """Return the gain error that polishing leaves, relative to that of the input."""
    return compute_rms(gain / estimate - 1) / compute_rms(gain - 1)


GAIN = draw_gain()
CLEAN_CUBE = create_scene()
JAGGED_CUBE = apply_gain_and_noise(CLEAN_CUBE, GAIN)


@pytest.fixture
def polish(tmp_path):
    """A function that saves a cube, polishes the file, and returns the output cube, the gain and the summary."""

    def polish_cube(cube, wavelengths=WAVELENGTHS, settings=POLISH_ONLY, metadata=None, **options):
        source = save_cube(tmp_path / "in.hdr", cube, wavelengths=wavelengths, **(metadata or {}))
        summary = denoise_file(source, tmp_path / "out.hdr", settings, overwrite=True, **options)
        return load_cube(tmp_path / "out.hdr")[0], np.array(summary.polish_gain), summary

    return polish_cube


def test_command_reduces_error_and_records_gain(hsiclean, tmp_path):
    save_cube(tmp_path / "in.hdr", JAGGED_CUBE, wavelengths=WAVELENGTHS)
    result = json.loads(hsiclean("denoise", "in.hdr", "out.tif", "--polish", "--json", "--report", "out.html").stdout)
    output, metadata = load_cube(tmp_path / "out.tif")
    assert compute_rms(output - CLEAN_CUBE) < 0.5 * compute_rms(JAGGED_CUBE - CLEAN_CUBE)
    assert json.loads(f"[{metadata.provenance['polish_gain']}]") == result["polish_gain"]
    assert '"polish": true' in metadata.provenance["settings"]
    page = (tmp_path / "out.html").read_text("utf-8")
    assert "consistent with noise and detected artifacts. Polishing then changed" in page
    assert "<h2>Polishing</h2>" in page
    assert f"<td>{result['polish_gain'][7]:.4f}</td>" in page


def test_batch_estimates_each_scene_and_continues_after_refusal(hsiclean, tmp_path):
    save_cube(tmp_path / "a.hdr", JAGGED_CUBE[:60])
    save_cube(tmp_path / "b.hdr", JAGGED_CUBE[-60:], wavelengths=WAVELENGTHS[-60:])
    process = hsiclean("batch", "a.hdr", "b.hdr", "--out-dir", "out", "--polish", "--json", "--jobs", 1, status=1)
    refused, polished = sorted(map(json.loads, process.stdout.splitlines()), key=lambda result: result["source"])
    assert "--polish requires wavelengths" in refused["error"]
    assert compute_error_ratio(np.array(polished["polish_gain"]), GAIN[-60:]) < 0.5


@pytest.mark.parametrize("suffix", [".hdr", ".nc", ".mat", ".zarr"])
def test_provenance_has_gain_in_every_format(tmp_path, suffix):
    wavelengths = np.arange(400.0, 2500, 5)  # the record is longer than one line of an ENVI header
    cube = apply_gain_and_noise(create_scene(wavelengths, shape=(5, 6)), draw_gain(wavelengths.size))
    source = save_cube(tmp_path / "in.tif", cube, wavelengths=wavelengths)
    summary = denoise_file(source, tmp_path / f"out{suffix}", POLISH_ONLY)
    output, metadata = load_cube(tmp_path / f"out{suffix}")
    assert json.loads(f"[{metadata.provenance['polish_gain']}]") == summary.polish_gain
    np.testing.assert_allclose(output * np.reshape(summary.polish_gain, (-1, 1, 1)), cube, rtol=1e-6)
    assert "the input was polished but not denoised: the strength is 0." in summary.notes


def test_polishing_is_off_by_default(polish):
    output, _, summary = polish(JAGGED_CUBE[:20], WAVELENGTHS[:20], Settings(strength=0))
    assert summary.polish_gain is None
    np.testing.assert_array_equal(output, JAGGED_CUBE[:20])


@pytest.mark.parametrize(
    ("materials", "spacing"),
    [((create_soil, create_vegetation), 5), ((create_vegetation,), 15), ((create_mineral,), 15)],
)
def test_scene_without_gain_error_is_almost_unchanged(polish, materials, spacing):
    wavelengths = np.arange(400.0, 2451, spacing)
    _, gain, _ = polish(apply_gain_and_noise(create_scene(wavelengths, materials), 1), wavelengths)
    assert abs(gain - 1).max() < 0.003


def test_red_edge_position_is_preserved(polish):
    clean = create_scene(materials=(create_vegetation,))
    output, _, _ = polish(apply_gain_and_noise(clean, draw_gain(std=0.005)))

    def compute_red_edge_position(cube):
        red, lower, upper, infrared = np.interp([670, 700, 740, 780], WAVELENGTHS, cube.mean((1, 2)))
        return 700 + 40 * ((red + infrared) / 2 - lower) / (upper - lower)

    assert compute_red_edge_position(output) == pytest.approx(compute_red_edge_position(clean), abs=0.3)


def test_doublet_that_covers_scene_keeps_its_depths(polish):
    clean = create_scene(materials=(create_mineral,))
    output, gain, _ = polish(apply_gain_and_noise(clean, GAIN))

    def compute_depths(cube):
        spectrum = cube.mean((1, 2))
        continuum = np.interp([2100, 2270], WAVELENGTHS, spectrum).mean()
        return 1 - np.interp([2160, 2180, 2210], WAVELENGTHS, spectrum) / continuum

    # The gain error within a sharp feature cannot be separated from it.
    np.testing.assert_allclose(compute_depths(output), compute_depths(clean), atol=GAIN_STD)
    assert compute_error_ratio(gain, GAIN) < 0.5


@pytest.mark.parametrize("option", ["keep", "keep_gas"])
def test_single_band_feature_is_removed_unless_protected(polish, option):
    band = 160
    absorption = 0.1 * (np.arange(WAVELENGTHS.size) == band)
    cube = apply_gain_and_noise(CLEAN_CUBE * (1 - absorption[:, None, None]), draw_gain(std=0.005))
    assert polish(cube)[1][band] == pytest.approx(0.9, abs=0.02)
    spectrum = 3 * create_soil(WAVELENGTHS) * (1 - absorption / 2) if option == "keep" else absorption
    assert polish(cube, **{option: spectrum})[1][band] == pytest.approx(1, abs=0.005)


def test_atmospheric_residuals_of_several_bands_are_removed(polish):
    gain = draw_gain(std=0.003)
    for center, height in ((760, -0.05), (940, 0.08), (1130, 0.15)):
        gain *= 1 + height * compute_gaussian(WAVELENGTHS, center, 8)
    assert compute_error_ratio(polish(apply_gain_and_noise(CLEAN_CUBE, gain))[1], gain) < 0.3


def test_laboratory_absorption_inside_one_gas_interval_is_preserved(polish):
    def create_plastic(wavelengths):
        return 0.7 * (1 - 0.15 * compute_gaussian(wavelengths, 1140, 5))

    wavelengths = np.arange(935, 1720, 3.5)
    cube = apply_gain_and_noise(create_scene(wavelengths, (create_plastic,)), np.ones(wavelengths.size))
    np.testing.assert_allclose(polish(cube, wavelengths)[1], 1, atol=0.005)  # the absorption's depth is 0.15


@pytest.mark.parametrize("join_nm", [975, 1795])
def test_step_at_detector_join_is_preserved(polish, join_nm):
    gain = draw_gain(std=0.005)
    is_second_detector = join_nm < WAVELENGTHS
    _, estimate, _ = polish(apply_gain_and_noise(CLEAN_CUBE, gain * (1 + 0.08 * is_second_detector)))
    assert abs(gain / estimate - 1)[abs(WAVELENGTHS - join_nm) < 50].max() < 0.01


@pytest.mark.parametrize("direction", [1, -1])
def test_overlapping_detectors_are_polished_separately(polish, direction):
    wavelengths = np.concatenate([np.arange(420.0, 1000, 6.5), np.arange(900.0, 2450, 10)])
    detector_level = np.where(np.arange(wavelengths.size) < 90, 1, 1.1)
    gain = draw_gain(wavelengths.size)
    cube = apply_gain_and_noise(create_scene(wavelengths), gain * detector_level)
    _, estimate, _ = polish(cube[::direction], wavelengths[::direction])
    assert compute_error_ratio(estimate[::direction], gain) < 0.6
    assert abs(gain / estimate[::direction] - 1)[85:95].max() < 2 * GAIN_STD


@pytest.mark.parametrize("separator", ["bad", "zero", "missing", "removed"])
def test_level_change_across_unusable_bands_is_preserved(polish, separator):
    is_usable = abs(WAVELENGTHS - 1600) > 15
    cube = JAGGED_CUBE * np.where(WAVELENGTHS > 1600, 0.5, 1).astype(np.float32)[:, None, None]
    if separator == "removed":
        _, estimate, _ = polish(cube[is_usable], WAVELENGTHS[is_usable])
    else:
        cube[~is_usable] *= {"bad": 7, "zero": 0, "missing": np.nan}[separator]
        output, estimate, _ = polish(cube, metadata={"good_bands": is_usable if separator == "bad" else None})
        np.testing.assert_array_equal(output[~is_usable], cube[~is_usable])
        estimate = estimate[is_usable]
    assert abs(GAIN[is_usable] / estimate - 1).max() < 2 * GAIN_STD


def test_ancillary_band_and_opaque_bands_are_unchanged(polish):
    is_opaque = (WAVELENGTHS >= 1820) & (WAVELENGTHS <= 1920)
    cube = JAGGED_CUBE.copy()
    cube[is_opaque] = np.random.default_rng(3).uniform(0, 1, cube[is_opaque].shape) * draw_gain(11, 0.3)[:, None, None]
    cube = np.concatenate([cube, 1000 * cube[:1]])
    names = [*map(str, WAVELENGTHS), "elevation"]
    _, gain, _ = polish(cube, [*WAVELENGTHS, 2460], metadata={"band_names": names})
    assert (gain[np.append(is_opaque, True)] == 1).all()
    assert compute_error_ratio(gain[:-1][~is_opaque], GAIN[~is_opaque]) < 0.6


def test_integers_with_offset_are_polished_in_physical_units(polish):
    stored = np.rint((JAGGED_CUBE + 0.2) / 1e-4).astype(np.uint16)
    stored[:, :3] = 0
    stored[40, 8, 8] = 0
    metadata = {"scales": [1e-4] * len(stored), "offsets": [-0.2] * len(stored), "nodata": 0}
    output, gain, _ = polish(stored, metadata=metadata)
    assert output.dtype == np.uint16
    assert compute_error_ratio(gain, GAIN) < 0.5
    expected = np.where(stored == 0, 0, (stored - 2000.0) / gain[:, None, None] + 2000)
    np.testing.assert_allclose(output, expected, atol=0.501)


def test_dead_and_hot_detectors_and_water_do_not_bias_gain(polish):
    cube = JAGGED_CUBE.copy()
    cube[50, :, 3] = 0
    cube[120, :, 7] = 5
    cube[:, 6:] = apply_gain_and_noise(np.full_like(cube[:, 6:], 0.005), draw_gain(std=0.3)[::-1])
    assert abs(polish(cube)[1] / polish(JAGGED_CUBE[:, :6])[1] - 1).max() < 0.003


@pytest.mark.parametrize("fill_value", [0, -9999, 65535])
def test_undeclared_fill_is_unchanged_and_does_not_affect_gain(polish, fill_value):
    cube = JAGGED_CUBE[60:100].copy()
    cube[:, 6:] = fill_value
    output, gain, _ = polish(cube, WAVELENGTHS[60:100])
    assert (output[:, 6:] == fill_value).all()
    np.testing.assert_array_equal(gain, polish(cube[:, :6], WAVELENGTHS[60:100])[1])


def test_excluded_pixels_are_unchanged_and_do_not_affect_gain(polish, tmp_path):
    cube = JAGGED_CUBE.copy()
    cube[:, 6:] *= draw_gain(std=0.05)[::-1, None, None].astype(np.float32)
    mask = np.zeros((1, *cube.shape[1:]), np.uint8)
    mask[:, 6:] = 1
    output, gain, _ = polish(cube, exclude=save_cube(tmp_path / "mask.tif", mask))
    np.testing.assert_array_equal(output[:, 6:], cube[:, 6:])
    np.testing.assert_array_equal(gain, polish(cube[:, :6])[1])


def test_subset_is_polished_like_a_file_of_its_own(polish):
    output, _, _ = polish(JAGGED_CUBE, window=Window(2, 3, 10, 12), bands="1001-1800nm")
    np.testing.assert_array_equal(output, polish(JAGGED_CUBE[61:141, 2:12, 3:15], WAVELENGTHS[61:141])[0])


def test_auxiliary_outputs_describe_polished_output(polish, tmp_path):
    wavelengths = WAVELENGTHS[60:100]
    cube = apply_gain_and_noise(create_scene(wavelengths, shape=(32, 32)), draw_gain(40))
    cube = np.minimum(cube, np.quantile(cube, 0.95).astype(np.float32))
    paths = {name: tmp_path / f"{name}.tif" for name in ("residual", "uncertainty", "flags")}
    denoised, _, _ = polish(cube, wavelengths, Settings(), **paths)
    denoised_uncertainty = load_cube(paths["uncertainty"])[0]
    output, gain, _ = polish(cube, wavelengths, Settings(polish=True), **paths)
    residual, uncertainty, flags = (load_cube(path)[0] for path in paths.values())
    np.testing.assert_allclose(output + residual, cube, atol=1e-7)
    np.testing.assert_allclose(uncertainty * gain[:, None, None], denoised_uncertainty, rtol=1e-6)
    is_clipped = flags == Flag.CLIPPED
    assert is_clipped.any()
    np.testing.assert_array_equal(output[is_clipped], cube[is_clipped])
    is_unsaturated = denoised < cube.max()
    np.testing.assert_allclose((output * gain[:, None, None])[is_unsaturated], denoised[is_unsaturated], rtol=1e-6)


def test_report_images_show_denoising_alone(polish, tmp_path):
    images = []
    for settings in (Settings(), Settings(polish=True)):
        polish(JAGGED_CUBE[60:80], WAVELENGTHS[60:80], settings, report=tmp_path / "out.html")
        images.append(re.findall('<img src="([^"]+)"', (tmp_path / "out.html").read_text("utf-8")))
    assert images[0]
    assert images[0] == images[1]


def test_all_sections_get_one_gain_for_any_thread_count(polish):
    wavelengths = WAVELENGTHS[60:72]
    cube = apply_gain_and_noise(create_scene(wavelengths, shape=(140, 90)), draw_gain(12))
    settings = replace(POLISH_ONLY, block_sizes=BlockSizes(max_section_rows=64, chunk_samples=20_000))
    output, gain, _ = polish(cube, wavelengths, settings)
    np.testing.assert_allclose(output * gain[:, None, None], cube, rtol=1e-6)
    np.testing.assert_array_equal(polish(cube, wavelengths, replace(settings, threads=3))[0], output)


def test_small_footprint_in_large_raster_is_found(polish):
    cube = np.full((20, 400, 400), np.nan, np.float32)
    cube[:, -16:, :20] = JAGGED_CUBE[60:80]
    expected, expected_gain, _ = polish(JAGGED_CUBE[60:80], WAVELENGTHS[60:80])
    np.testing.assert_array_equal(polish(cube, WAVELENGTHS[60:80])[1], expected_gain)
    np.testing.assert_array_equal(denoise(cube, POLISH_ONLY, wavelengths=WAVELENGTHS[60:80])[:, -16:, :20], expected)


@pytest.mark.parametrize("value", [np.nan, -1])
def test_scene_without_usable_pixels_is_copied_with_note(polish, value):
    cube = JAGGED_CUBE[:20] * np.float32(value)
    output, _, summary = polish(cube, WAVELENGTHS[:20])
    np.testing.assert_array_equal(output, cube)
    assert any(note.startswith("the spectra were not polished") for note in summary.notes)


def create_radiance(wavelengths):
    """Return radiance in sunlight, with its gas absorptions."""
    sunlight = (500 / wavelengths) ** 5 / np.expm1(2490 / wavelengths)
    for center, width, depth in ((762, 5, 0.35), (942, 20, 0.6), (1130, 20, 0.7), (2008, 10, 0.75)):
        sunlight *= 1 - depth * compute_gaussian(wavelengths, center, width)
    for center in (1380, 1875):
        sunlight *= np.exp(-5 * compute_gaussian(wavelengths, center, 35))
    return apply_gain_and_noise(create_scene(wavelengths), sunlight / sunlight.max() * 100)


@pytest.mark.parametrize("wavelengths", [WAVELENGTHS, WAVELENGTHS[:60], WAVELENGTHS[55:130], WAVELENGTHS[150:]])
def test_radiance_is_refused_by_its_absorptions(polish, tmp_path, wavelengths):
    with pytest.raises(InputError, match="features of radiance"):
        polish(create_radiance(wavelengths), wavelengths)
    assert not (tmp_path / "out.hdr").exists()


@pytest.mark.parametrize("bands", [slice(None), slice(44, 90)], ids=["400-2450nm", "840-1290nm"])
def test_reflectance_with_deep_water_vapor_residuals_is_accepted(polish, bands):
    residuals = 1 - 0.5 * compute_gaussian(WAVELENGTHS, 945, 20) - 0.5 * compute_gaussian(WAVELENGTHS, 1130, 20)
    cube = apply_gain_and_noise(CLEAN_CUBE, GAIN * residuals)[bands]
    assert polish(cube, WAVELENGTHS[bands])[2].polished_band_count > len(cube) - 6


def test_reflectance_of_turbid_water_is_accepted(polish):
    def create_water(wavelengths):
        return 0.0002 + 0.05 * compute_gaussian(wavelengths, 580, 140)

    cube = apply_gain_and_noise(20 * create_scene(materials=(create_water,)), GAIN) / 20
    is_visible = WAVELENGTHS < 800
    assert compute_error_ratio(polish(cube)[1][is_visible], GAIN[is_visible]) < 0.6


@pytest.mark.parametrize("unit", ["W m-2 sr-1 um-1", "uW/cm^2/sr/nm", "microflicks"])
def test_radiance_is_refused_by_its_unit(polish, unit):
    with pytest.raises(InputError, match="the input is radiance"):
        polish(JAGGED_CUBE, metadata={"band_units": [unit] * len(JAGGED_CUBE)})


def test_raw_capture_is_refused(polish, tmp_path):
    counts = np.rint(4000 * JAGGED_CUBE).astype(np.uint16)
    save_cube(tmp_path / "DARKREF_in.hdr", counts[:, :4] // 10, wavelengths=WAVELENGTHS)
    with pytest.raises(InputError, match="raw capture"):
        polish(counts)


def test_raw_capture_is_polished_after_calibration(polish, tmp_path):
    wavelengths = WAVELENGTHS[:70]
    white = 100 + 3e4 * create_radiance(wavelengths)[:, :1] / create_radiance(wavelengths).max()
    counts = np.rint(100 + (white - 100) * JAGGED_CUBE[:70]).astype(np.uint16)
    references = {
        name: save_cube(tmp_path / f"{name}.hdr", np.rint(frame).astype(np.uint16), wavelengths=wavelengths)
        for name, frame in (("dark", np.full_like(white, 100)), ("white", white))
    }
    output, gain, summary = polish(counts, wavelengths, **references)
    np.testing.assert_allclose(output * gain[:, None, None], JAGGED_CUBE[:70], atol=1e-3)
    assert compute_error_ratio(gain, GAIN[:70]) < 0.7
    assert "the input was calibrated and polished but not denoised: the strength is 0." in summary.notes
    with pytest.raises(UsageError, match="add --white"):
        polish(counts, wavelengths, dark=references["dark"])


@pytest.mark.parametrize("bands", [np.s_[:7], np.s_[::5]])
def test_few_or_widely_spaced_bands_are_refused(polish, bands):
    with pytest.raises(InputError, match="at least 8 consecutive good bands"):
        polish(JAGGED_CUBE[bands], WAVELENGTHS[bands])


def test_network_only_is_refused():
    with pytest.raises(UsageError, match="--polish"):
        Settings(polish=True, network_only=True)


def test_arrays_equal_file_result(polish):
    cube, wavelengths = JAGGED_CUBE[60:100], WAVELENGTHS[60:100]
    expected, _, _ = polish(cube, wavelengths)
    np.testing.assert_array_equal(denoise(cube, POLISH_ONLY, wavelengths=wavelengths / 1000), expected)
    array = xr.DataArray(cube, {"wavelength": wavelengths}, ("wavelength", "y", "x"))
    np.testing.assert_array_equal(denoise(array, POLISH_ONLY), expected)
    np.testing.assert_array_equal(denoise(array.chunk(x=7), POLISH_ONLY).compute(), expected)
    with pytest.raises(InputError, match="requires wavelengths"):
        denoise(cube, POLISH_ONLY)
