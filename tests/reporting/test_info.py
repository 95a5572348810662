"""`hsiclean info`."""

import json
import re

import numpy as np
import pytest
from affine import Affine
from cubes import add_gaussian_noise, create_clean_scene, save_cube
from rasterio.crs import CRS

from hsiclean import Settings, denoise_file
from hsiclean.core.formatting import format_index_ranges
from hsiclean.evaluation.simulation.files import write_synthetic_scene
from hsiclean.reporting.info.overview import inspect_file

# Unless a comment derives them, the tolerances on noise and artifact estimates are empirical. They detect wrong units
# and wrong bands. The estimator's accuracy is tested in tests/pipeline.


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not valid JSON"))


def inspect_cube(path, cube, **metadata):
    return inspect_file(save_cube(path, cube, **metadata), threads=1)


def get_entry(text, label):
    """Return the entry with this label in the output of `info`, with its wrapped lines joined."""
    match = re.search(rf"^{re.escape(label)}  +(.*(?:\n +.*)*)", text, re.MULTILINE)
    assert match, f"no entry {label!r} in:\n{text}"
    return re.sub(r"\n +", " ", match[1])


def test_info_reports_metadata_and_noise_in_scaled_values(hsiclean, tmp_path):
    cube = np.rint(1000 * add_gaussian_noise(create_clean_scene(), 0.02)).astype(np.int16)
    save_cube(
        tmp_path / "in.tif",
        cube,
        nodata=-999,
        crs=CRS.from_epsg(32611).to_wkt(),
        transform=Affine(30, 0, 500000, 0, -30, 4000000),
        wavelengths=np.linspace(0.4, 2.35, 40),
        scales=[0.01] * 40,
        offsets=[5] * 40,
    )
    text = hsiclean("info", "in.tif").stdout
    assert get_entry(text, "Size") == "64 x 64 pixels, 40 bands, int16, 328 kB"
    assert get_entry(text, "CRS") == "WGS 84 / UTM zone 11N (EPSG:32611)"
    assert get_entry(text, "Wavelengths") == "400 to 2350 nm, median spacing 50 nm"
    assert get_entry(text, "No-data") == "-999"
    assert "micrometres" in get_entry(text, "Assumption")
    assert get_entry(text, "Artifacts") == "none detected"

    fields = parse_strict_json(hsiclean("info", "in.tif", "--json").stdout)
    assert fields["transform"] == [30, 0, 500000, 0, -30, 4000000]
    assert fields["surveyed"] == {"row": 0, "col": 0, "height": 64, "width": 64, "valid_pixels": 4096}
    assert [band["band"] for band in fields["by_band"]] == list(range(1, 41))
    expected_noise_std = 0.02 * 1000 * 0.01
    expected_snrs = (0.01 * cube.mean((1, 2)) + 5) / expected_noise_std
    assert [band["noise"] for band in fields["by_band"]] == pytest.approx([expected_noise_std] * 40, rel=0.15)
    assert [band["snr"] for band in fields["by_band"]] == pytest.approx(expected_snrs, rel=0.15)


def test_info_reports_states_and_artifacts_by_file_band_number(tmp_path):
    rng = np.random.default_rng(2)
    cube = add_gaussian_noise(create_clean_scene(), 0.02)
    cube[1] = np.nan
    cube[2] = 7
    cube[3] = add_gaussian_noise(np.full((64, 64), 0.5), seed=5)
    cube[9] += rng.normal(0, 0.1, 64).astype(np.float32)
    cube[14, :, 20] = 0
    impulse_mask = rng.random((64, 64)) < 0.2
    cube[24][impulse_mask] = rng.uniform(-1, 2, impulse_mask.sum())
    inspection = inspect_cube(tmp_path / "in.hdr", cube, good_bands=[False] + [True] * 39, nodata=np.nan)

    text = inspection.format_text()
    assert get_entry(text, "Marked bad") == "band 1"
    assert get_entry(text, "Empty") == "band 2"
    assert get_entry(text, "Constant") == "band 3"
    assert get_entry(text, "Noise only") == "band 4"
    assert get_entry(text, "Striped columns").startswith("band 10;")
    assert get_entry(text, "Dead columns") == "band 15; column 20"
    assert get_entry(text, "Impulse noise").startswith("band 25;")

    fields = parse_strict_json(json.dumps(inspection.as_json()))
    assert fields["nodata"] == "nan"
    assert fields["by_band"][1]["noise"] is None
    # The RMS of 64 random offsets has a relative standard error of 1 / sqrt(128) = 9%.
    assert fields["by_band"][9]["column_stripes"] == pytest.approx(0.1, rel=0.3)
    assert fields["by_band"][24]["impulse_rate"] == pytest.approx(0.2, abs=0.05)


def test_info_detects_stripes_in_single_band_file(tmp_path):
    column_offsets = np.random.default_rng(0).normal(0, 0.1, 128).astype(np.float32)
    cube = add_gaussian_noise(create_clean_scene(1, 128, 128), 0.02) + column_offsets
    text = inspect_cube(tmp_path / "in.hdr", cube).format_text()
    assert get_entry(text, "Striped columns").startswith("band 1;")


def test_info_text_for_425_bands_fits_40_lines_of_100_characters(tmp_path):
    cube = add_gaussian_noise(create_clean_scene(425, 32, 32))
    lines = inspect_cube(tmp_path / "in.hdr", cube, wavelengths=range(380, 2505, 5)).format_text().split("\n")
    assert len(lines) < 40
    assert max(map(len, lines)) <= 100
    assert lines[-2].split()[0].endswith("-425")


@pytest.mark.parametrize("first_valid_row", [0, 700, 2960])
def test_sampled_region_is_bounded_and_covers_valid_rows(tmp_path, first_valid_row):
    cube = np.full((16, 3000, 48), -9999, np.float32)
    cube[:, first_valid_row : first_valid_row + 40] = add_gaussian_noise(create_clean_scene(16, 40, 48), 0.04)
    dead_row = first_valid_row + 20
    cube[5, dead_row] = 0
    inspection = inspect_file(save_cube(tmp_path / "in.hdr", cube), threads=1, max_samples=16 * 40 * 48)
    region = inspection.sampled_region
    assert (region.height, region.width) == (40, 48)
    # The region is centred on a valid row, so it overlaps at least half of the 40 valid rows.
    assert abs(region.row - first_valid_row) <= 20
    assert get_entry(inspection.format_text(), "Sampled region").startswith(f"--window 0,{region.row},48,40")
    assert np.median(inspection.band_table.get_column("noise")) == pytest.approx(0.04, rel=0.2)
    assert inspection.band_table.bands[5].dead_rows == [dead_row]


@pytest.mark.parametrize(
    ("cube", "metadata", "expected_state"),
    [
        (np.zeros((3, 20, 20), np.int16), {"nodata": 0}, "empty"),
        (np.full((1, 20, 20), np.inf, np.float32), {}, "empty"),
        (np.arange(30.0).reshape(30, 1, 1), {"wavelengths": [np.nan] * 30}, "too little data"),
        (add_gaussian_noise(create_clean_scene(2, 20, 20)), {"good_bands": [False, False]}, "marked bad"),
    ],
    ids=["all-nodata", "all-infinite", "one-pixel", "all-bands-bad"],
)
def test_info_reports_state_when_no_band_is_measured(tmp_path, cube, metadata, expected_state):
    inspection = inspect_cube(tmp_path / "in.hdr", cube, **metadata)
    fields = parse_strict_json(json.dumps(inspection.as_json()))
    assert {band["state"] for band in fields["by_band"]} == {expected_state}
    text = inspection.format_text()
    assert get_entry(text, expected_state.capitalize()).startswith("band")
    assert "SNR" not in text


def test_info_shows_provenance_of_denoised_file(hsiclean, tmp_path):
    save_cube(tmp_path / "in.hdr", add_gaussian_noise(create_clean_scene(16, 24, 24)))
    hsiclean("denoise", "in.hdr", "out.mat", "--strength", 0.5, "--threads", 1)
    text = hsiclean("info", "out.mat", "--variable", "data").stdout
    assert "model dibd-fast" in get_entry(text, "Denoised by")
    assert "strength: 0.5" in get_entry(text, "Settings")


def test_info_does_not_report_simulated_file_as_denoised(tmp_path):
    write_synthetic_scene(tmp_path / "in.tif", (4, 20, 20), "g30", seed=3)
    text = inspect_file(tmp_path / "in.tif", threads=1).format_text()
    assert get_entry(text, "Simulated by").endswith("noise g30; seed 3")
    assert "Denoised by" not in text


@pytest.mark.parametrize(
    ("input_kind", "expected_reason"),
    [("denoised", "hsiclean denoised"), ("low-rank", "linearly dependent"), ("quantized", "quantization noise")],
)
def test_snr_is_omitted_when_noise_is_unmeasurable(tmp_path, input_kind, expected_reason):
    endmembers = np.random.default_rng(0).uniform(0, 2000, (40, 3))
    low_rank_cube = np.tensordot(endmembers, create_clean_scene(3), 1).astype(np.float32)
    source = tmp_path / "in.tif"
    if input_kind == "denoised":
        noisy_path = save_cube(tmp_path / "raw.tif", add_gaussian_noise(low_rank_cube, 30))
        denoise_file(noisy_path, source, Settings(strength=0.7))
    elif input_kind == "quantized":
        save_cube(source, np.rint(low_rank_cube).astype(np.int16))
    else:
        save_cube(source, low_rank_cube)

    inspection = inspect_file(source, threads=1)
    assert get_entry(inspection.format_text(), "SNR").startswith("cannot be measured")
    fields = inspection.as_json()
    assert not fields["noise_is_measurable"]
    assert {(band["snr"], band["noise"]) for band in fields["by_band"]} == {(None, None)}
    assert expected_reason in fields["why_unmeasurable"]

    summary = denoise_file(source, tmp_path / "out.tif", report=tmp_path / "page.html")
    assert summary.median_snr is None
    assert expected_reason in summary.why_unmeasurable
    html = (tmp_path / "page.html").read_text("utf-8")
    assert "no measurable noise" in html
    assert 'alt="Input"' in html


def test_noise_is_measurable_for_low_poisson_counts(tmp_path):
    counts = np.random.default_rng(0).poisson(0.2 * create_clean_scene()).astype(np.uint8)
    assert inspect_cube(tmp_path / "counts.hdr", counts).band_table.noise_is_measurable


def test_noise_is_measurable_after_simulate_on_denoised_file(hsiclean, tmp_path):
    save_cube(tmp_path / "denoised.tif", create_clean_scene(), provenance={"model": "dibd-fast"})
    hsiclean("simulate", "noisy.tif", "--from", "denoised.tif", "--noise", "case1")
    assert inspect_file(tmp_path / "noisy.tif", threads=1).band_table.noise_is_measurable


def test_info_escapes_control_characters_in_metadata(hsiclean, tmp_path):
    control_text = "a\x1b[2Jb\x07\x9b\N{RIGHT-TO-LEFT OVERRIDE}"
    cube = add_gaussian_noise(create_clean_scene(2, 20, 20))
    save_cube(tmp_path / "in.hdr", cube, description=control_text, provenance={"model": control_text})
    text = hsiclean("info", "in.hdr").stdout
    assert get_entry(text, "Description") == r"a\x1b[2Jb\x07\x9b\u202e"
    assert text.replace("\n", "").isprintable()


def test_info_reports_missing_file_on_stderr(hsiclean):
    process = hsiclean("info", "absent.tif", "--json", status=1)
    assert not process.stdout
    assert "absent.tif does not exist" in process.stderr


def test_format_index_ranges_merges_runs_and_truncates_long_lists():
    assert format_index_ranges("band", [9, 1, 2, 3]) == "bands 1-3, 9"
    assert format_index_ranges("band", range(1, 100, 2)).endswith("21, 23 and 38 more")


def test_info_and_report_give_angle_and_period_of_patterns(hsiclean, tmp_path):
    rows, cols = np.indices((96, 96))
    detector_offsets = np.random.default_rng(0).normal(0, 0.03, (40, 200))
    detector_coordinates = cols * 0.94 + rows * 0.342  # the cosine and sine of 20 degrees
    oblique_stripes = np.array([np.interp(detector_coordinates, np.arange(200), band) for band in detector_offsets])
    # The period is 8 / sqrt(2) = 5.66 pixels.
    periodic_noise = 0.05 * np.sin(2 * np.pi * (rows - cols) / 8 + 0.2 * np.arange(40)[:, None, None])
    cube = add_gaussian_noise(create_clean_scene(40, 96, 96) + oblique_stripes + periodic_noise)
    source = save_cube(tmp_path / "in.tif", cube)
    hsiclean("denoise", source, tmp_path / "out.tif", "--report", tmp_path / "report.html")
    for text in (hsiclean("info", source).stdout, (tmp_path / "report.html").read_text(encoding="utf-8")):
        # Angles are printed to 0.1 degrees, and may be off by one such step.
        assert re.search(r"at (19\.9|20|20\.1) degrees to the columns; RMS up to", text)
        assert "at -45 degrees to the columns, period 5.66 pixels" in text


@pytest.mark.parametrize("last_band_name", ["QA", "9"], ids=["by-name", "by-content"])
def test_info_and_report_name_an_ancillary_band(tmp_path, last_band_name):
    cube = add_gaussian_noise(create_clean_scene(9, 48, 48))
    cube[8] = np.digitize(create_clean_scene(1, 48, 48, seed=5)[0], [0.3, 0.4, 0.5])
    inspection = inspect_cube(tmp_path / "in.tif", cube, band_names=[*"12345678", last_band_name])
    assert [band.state for band in inspection.band_table.bands] == ["signal"] * 8 + ["ancillary"]
    assert get_entry(inspection.format_text(), "Ancillary") == "band 9"
    denoise_file(tmp_path / "in.tif", tmp_path / "out.tif", report=tmp_path / "page.html")
    assert "Ancillary" in (tmp_path / "page.html").read_text()
