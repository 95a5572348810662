"""The summary, the flags, the uncertainty and the report describe the output after fallback, `strength` and `skip`."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

from hsiclean import Flag, Settings, denoise, denoise_file
from hsiclean.pipeline import section
from hsiclean.pipeline.recovery.result import Reconstruction
from hsiclean.reporting.summary import Summary
from hsiclean.settings import BlockSizes

NOISE_STD = 0.02
CLEAN_CUBE = create_clean_scene(32, 48, 48, seed=3)
NOISY_CUBE = add_gaussian_noise(CLEAN_CUBE, NOISE_STD)
STRIPED_BAND = 9
DEAD_COLUMN = np.s_[14, :, 20]
HOT_SAMPLES = (np.array([3, 20, 25, 28]), np.array([5, 17, 30, 41]), np.array([40, 8, 33, 12]))


class RunOutputs(NamedTuple):
    summary: Summary
    cube: np.ndarray
    flags: np.ndarray
    uncertainty: np.ndarray
    report: str


def create_cube_with_artifacts():
    cube = NOISY_CUBE.copy()
    cube[STRIPED_BAND] += np.random.default_rng(2).normal(0, 5 * NOISE_STD, 48).astype(np.float32)
    cube[DEAD_COLUMN] = -0.5
    cube[HOT_SAMPLES] += 3
    return cube


def denoise_with_diagnostics(directory, cube, **settings):
    paths = {name: directory / f"{name}.tif" for name in ("target", "flags", "uncertainty")}
    source = save_cube(directory / "in.tif", cube)
    summary = denoise_file(source, settings=Settings(threads=1, **settings), report=directory / "page.html", **paths)
    rasters = (load_cube(path)[0] for path in paths.values())
    return RunOutputs(summary, *rasters, (directory / "page.html").read_text("utf-8"))


def count_flagged_pixels(flags, flag):
    return np.count_nonzero((flags & flag).any(0))


def compute_coverage(outputs, index=...):
    """Return the fraction of errors within two standard deviations. It is 0.954 for a Gaussian error."""
    return np.mean((abs(outputs.cube - CLEAN_CUBE) < 2 * outputs.uncertainty)[index])


def get_report_status(report):
    return re.search(r'class="[^"]*\b(passed|warning)\b', report)[1]


def corrupt_bands(monkeypatch, bands):
    """Make the validation fail in `bands`, by a shift of 50 noise standard deviations."""
    reconstruct_rows = Reconstruction.reconstruct_rows

    def reconstruct_with_shift(self, row_slice, *arguments):
        values = reconstruct_rows(self, row_slice, *arguments)
        values[bands] += 1
        return values

    monkeypatch.setattr(Reconstruction, "reconstruct_rows", reconstruct_with_shift)


@pytest.mark.parametrize(
    "settings",
    [{"strength": 0}, {"strength": 0.5}, {"strength": 0.8}, {"skip": ("outliers", "stripes")}],
    ids=["strength_0", "strength_0.5", "strength_0.8", "skip"],
)
def test_uncertainty_covers_remaining_noise_and_artifacts(tmp_path, settings):
    outputs = denoise_with_diagnostics(tmp_path, create_cube_with_artifacts(), **settings)
    # These bounds allow the standard deviation to be off by a factor of 1.2 or 1.3.
    assert 0.9 < compute_coverage(outputs) < 0.99
    assert compute_coverage(outputs, STRIPED_BAND) > 0.9
    # These errors are at least 5 noise standard deviations, and known to within one.
    for index in (DEAD_COLUMN, HOT_SAMPLES):
        assert outputs.uncertainty[index] == pytest.approx(abs(outputs.cube - CLEAN_CUBE)[index], rel=0.2)


@pytest.mark.parametrize("has_fallback", [False, True])
def test_strength_0_reports_no_change(tmp_path, monkeypatch, has_fallback):
    corrupt_bands(monkeypatch, [5] if has_fallback else [])
    cube = create_cube_with_artifacts()
    outputs = denoise_with_diagnostics(tmp_path, cube, strength=0)
    summary = outputs.summary
    assert np.array_equal(outputs.cube, cube)
    assert not (outputs.flags & ~np.uint8(Flag.CLIPPED)).any()
    assert (summary.denoised_bands, summary.denoised_pixels, summary.striped_bands) == (0, 0, 0)
    assert (summary.repaired_pixels, summary.guarded_pixels, summary.stepped_back_bands) == (0, 0, [])
    assert summary.notes == ["the input was copied unchanged: the strength is 0."]
    assert "No band was denoised" in outputs.report


def test_strength_0_keeps_the_dtype_of_low_counts():
    counts = np.random.default_rng(0).poisson(0.3 * CLEAN_CUBE).astype(np.uint8)
    assert denoise(counts).dtype == np.float32
    assert denoise(counts, Settings(strength=0)).dtype == np.uint8


@pytest.mark.parametrize("strength", [0.5, 1])
def test_fallback_bands_report_no_corrections_and_the_uncertainty_of_the_input(tmp_path, monkeypatch, strength):
    corrupt_bands(monkeypatch, slice(None))
    outputs = denoise_with_diagnostics(tmp_path, create_cube_with_artifacts(), strength=strength)
    summary = outputs.summary
    assert (outputs.flags == Flag.STEPPED_BACK).all()
    assert (summary.striped_bands, summary.repaired_pixels, summary.guarded_pixels) == (0, 0, 0)
    assert np.array_equal(outputs.cube, create_cube_with_artifacts())
    assert 0.9 < compute_coverage(outputs) < 0.99
    assert compute_coverage(outputs, STRIPED_BAND) > 0.9


@pytest.mark.parametrize(
    ("skip", "expected_dead_flag", "expected_hot_flag"),
    [((), True, True), (("stripes",), False, True), (("outliers",), True, False)],
)
def test_repaired_pixels_count_only_the_applied_corrections(tmp_path, skip, expected_dead_flag, expected_hot_flag):
    outputs = denoise_with_diagnostics(tmp_path, create_cube_with_artifacts(), skip=skip)
    assert ((outputs.flags[DEAD_COLUMN] == Flag.REPLACED) == expected_dead_flag).all()
    assert ((outputs.flags[HOT_SAMPLES] == Flag.REPLACED) == expected_hot_flag).all()
    assert outputs.summary.repaired_pixels == 48 * expected_dead_flag + 4 * expected_hot_flag


def test_pixel_counts_equal_the_flags_across_sections_with_or_without_flags(tmp_path):
    cube = add_gaussian_noise(create_clean_scene(24, 32, 256), NOISE_STD)
    cube[10:12, 10:18, 124:132] += 2.5 * NOISE_STD  # an extended feature across the sections' boundary
    cube[5, :, 125] = -0.5
    block_sizes = BlockSizes(max_section_cols=128)
    outputs = denoise_with_diagnostics(tmp_path, cube, block_sizes=block_sizes)
    summary_without_flags = denoise_file(tmp_path / "in.tif", tmp_path / "plain.tif", Settings(block_sizes=block_sizes))
    for summary in (outputs.summary, summary_without_flags):
        assert summary.repaired_pixels == count_flagged_pixels(outputs.flags, Flag.REPLACED) > 0
        assert summary.guarded_pixels == count_flagged_pixels(outputs.flags, Flag.PUT_BACK) > 0


def test_second_pass_is_reported_as_practically_unchanged(tmp_path):
    outputs = denoise_with_diagnostics(tmp_path, denoise(NOISY_CUBE))
    assert "32 of 32 bands practically unchanged" in outputs.summary.format_line()
    assert outputs.summary.notes[0].startswith("the output is practically unchanged")
    assert get_report_status(outputs.report) == "warning"


@pytest.mark.parametrize(("injected_error", "expected_status"), [(0, "passed"), (0.2 * NOISE_STD, "warning")])
def test_report_warns_of_values_invented_in_a_constant_region(tmp_path, monkeypatch, injected_error, expected_status):
    region = np.s_[7, 10:16, 10:20]
    cube = NOISY_CUBE.copy()
    cube[region] = value = cube[region].mean()
    denoise_section = section.SectionPipeline.denoise_section

    def denoise_and_overwrite_region(self, samples, *arguments):
        results = denoise_section(self, samples, *arguments)
        samples.cube[region] = value + injected_error
        return results

    monkeypatch.setattr(section.SectionPipeline, "denoise_section", denoise_and_overwrite_region)
    report = denoise_with_diagnostics(tmp_path, cube).report
    assert get_report_status(report) == expected_status
    assert ("constant regions were altered in band 8" in report) == (expected_status == "warning")
    assert ("60 samples changed" in report) == (expected_status == "warning")


@pytest.mark.parametrize("upsampling_factor", [1, 2])
def test_region_at_a_bands_minimum_is_unchanged_and_flagged(upsampling_factor):
    cube = NOISY_CUBE.copy()
    cube[7, 10:18, 10:20] = cube[7].min()
    cube = cube.repeat(upsampling_factor, 1)
    result = denoise(cube, flags=True)
    region = np.s_[7, 10 * upsampling_factor : 18 * upsampling_factor, 10:20]
    assert np.array_equal(result.cube[region], cube[region])
    assert (result.flags[region] == Flag.CLIPPED).all()


def test_report_passes_for_wide_dead_columns(tmp_path):
    cube = NOISY_CUBE.copy()
    cube[14, :, 20:25] = -0.5
    assert "constant regions" not in denoise_with_diagnostics(tmp_path, cube).report
