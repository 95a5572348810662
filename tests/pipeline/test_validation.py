"""Residual validation and the fallback. They detect failures of the model, so these tests inject such failures."""

from dataclasses import replace

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

import hsiclean
from hsiclean.denoisers.tiler import Tiler
from hsiclean.evaluation.simulation.cases import NOISE_CASES, add_noise
from hsiclean.pipeline import section
from hsiclean.pipeline.estimation.model import DetectorArtifacts
from hsiclean.pipeline.recovery.result import Reconstruction

NOISE_STD = 0.02
CLEAN_CUBE = create_clean_scene(40, 64, 64, seed=2)
BRIGHT_MASK = CLEAN_CUBE[0] > np.quantile(CLEAN_CUBE[0], 0.7)
ROW, COL = np.indices((64, 64))


def denoise_with_report(directory, cube):
    """Return the run's summary, and the standard deviation of each band's error."""
    input_path = save_cube(directory / "in.hdr", cube)
    summary = hsiclean.denoise_file(input_path, directory / "out.hdr", report=directory / "report.html")
    output, _ = load_cube(directory / "out.hdr")
    return summary, (output - CLEAN_CUBE).std((1, 2))


@pytest.mark.parametrize("case", NOISE_CASES)
def test_validation_passes_for_each_noise_case(tmp_path, case):
    summary, _ = denoise_with_report(tmp_path, add_noise(CLEAN_CUBE, case, np.random.default_rng(0)))
    assert summary.stepped_back_bands == []
    assert summary.notes == []


# The errors are in noise standard deviations. A shift of 2 exceeds MAX_CLASS_SHIFT (1), and a variance of 4 exceeds
# MAX_POWER_RATIO (2).
@pytest.mark.parametrize(
    ("injected_error", "expected_reason"),
    [
        pytest.param(2.0 * BRIGHT_MASK, "the mean of a land-cover class shifted", id="class_shift"),
        pytest.param(
            2.0 * np.random.default_rng(0).standard_normal((64, 64)),
            "the residual power exceeds the noise power",
            id="excess_power",
        ),
    ],
)
def test_corrupted_band_falls_back_and_is_reported(tmp_path, monkeypatch, injected_error, expected_reason):
    reconstruct_rows = Reconstruction.reconstruct_rows

    def reconstruct_with_error(self, row_slice, *arguments):
        values = reconstruct_rows(self, row_slice, *arguments)
        values[5] += NOISE_STD * injected_error[row_slice]
        return values

    monkeypatch.setattr(Reconstruction, "reconstruct_rows", reconstruct_with_error)
    noisy = add_gaussian_noise(CLEAN_CUBE, NOISE_STD)
    summary, error_std = denoise_with_report(tmp_path, noisy)
    assert summary.as_json()["stepped_back_bands"] == [6]
    assert "band 6" in summary.notes[0]
    assert expected_reason in summary.notes[0]
    assert error_std[5] == pytest.approx((noisy - CLEAN_CUBE)[5].std())
    assert np.delete(error_std, 5).max() < 0.6 * NOISE_STD
    report = (tmp_path / "report.html").read_text()
    assert report.index(expected_reason) < report.index("<img")


def denoise_to_summary_and_cube(directory, cube):
    summary = hsiclean.denoise_file(save_cube(directory / "in.hdr", cube), directory / "out.hdr")
    return summary, load_cube(directory / "out.hdr")[0]


@pytest.mark.parametrize("transposed", [False, True], ids=["columns", "rows"])
def test_ground_removed_as_stripes_falls_back(tmp_path, monkeypatch, transposed):
    line_profile = 10 * NOISE_STD * np.random.default_rng(4).standard_normal(64) * np.linspace(0.5, 1, 40)[:, None]
    clean = CLEAN_CUBE + (line_profile[:, :, None] if transposed else line_profile[:, None])
    stripes = DetectorArtifacts(offset=line_profile / 2, gain=np.zeros(line_profile.shape, np.float32))
    estimate_model = section.estimate_model

    def estimate_with_false_stripes(*arguments):
        estimate = estimate_model(*arguments)
        detectors = (DetectorArtifacts(), stripes) if transposed else (stripes, DetectorArtifacts())
        return estimate._replace(model=replace(estimate.model, columns=detectors[0], rows=detectors[1]))

    monkeypatch.setattr(section, "estimate_model", estimate_with_false_stripes)
    noisy = add_gaussian_noise(clean, NOISE_STD)
    summary, output = denoise_to_summary_and_cube(tmp_path, noisy)
    assert "correlated with the scene" in summary.notes[0]
    assert summary.striped_bands == 0
    # The false stripes are at least 2.5 noise standard deviations, and the input's error is 1.
    assert ((output - clean).std((1, 2)) <= (noisy - clean).std((1, 2))).all()


@pytest.mark.parametrize(("neighbor_amplitude", "expected_bands"), [(0, []), (3, [6])], ids=["sharp", "blurred"])
def test_replaced_samples_fall_back_only_if_blurred(tmp_path, monkeypatch, neighbor_amplitude, expected_bands):
    center_mask = (ROW % 16 == 6) & (COL % 16 == 6)
    neighbor_mask = abs(ROW % 16 - 6) + abs(COL % 16 - 6) == 1
    cube = add_gaussian_noise(CLEAN_CUBE, NOISE_STD)
    cube[5] += NOISE_STD * (30 * center_mask + neighbor_amplitude * neighbor_mask)
    reconstruct_rows = Reconstruction.reconstruct_rows

    def reconstruct_without_objects(self, row_slice, *arguments):
        values = reconstruct_rows(self, row_slice, *arguments)
        values[5] = CLEAN_CUBE[5, row_slice]
        return values

    def mask_centers(self, row_slice, chunk, corrections):
        return (np.arange(40) == 5)[:, None, None] & center_mask[row_slice]

    monkeypatch.setattr(Reconstruction, "reconstruct_rows", reconstruct_without_objects)
    monkeypatch.setattr(Reconstruction, "compute_artifact_mask", mask_centers)
    summary, output = denoise_to_summary_and_cube(tmp_path, cube)
    assert summary.stepped_back_bands == expected_bands
    if expected_bands:
        assert "blurred like objects" in summary.notes[0]
        assert np.array_equal(output[5, center_mask], cube[5, center_mask])


def raise_singular_matrix(*args, **kwargs):
    raise np.linalg.LinAlgError("Singular matrix")


def denoise_to_nan(self, network_input, *args, **kwargs):
    return np.full_like(network_input.values, np.nan)


@pytest.mark.parametrize(
    ("target", "name", "replacement"),
    [
        pytest.param(section, "estimate_model", raise_singular_matrix, id="estimation"),
        pytest.param(Tiler, "denoise", denoise_to_nan, id="denoising"),
        pytest.param(section, "recover_features", raise_singular_matrix, id="recovery"),
    ],
)
def test_numerical_failure_falls_back_in_all_bands(tmp_path, monkeypatch, target, name, replacement):
    monkeypatch.setattr(target, name, replacement)
    noisy = add_gaussian_noise(CLEAN_CUBE, NOISE_STD)
    summary, _ = denoise_with_report(tmp_path, noisy)
    assert np.array_equal(load_cube(tmp_path / "out.hdr")[0], noisy)
    assert (summary.denoised_bands, summary.denoised_pixels) == (0, 0)
    assert summary.notes == ["fell back to the input in bands 1-40: the model could not be fitted."]


def test_verbose_logs_the_model_and_each_stage(hsiclean, tmp_path):
    save_cube(tmp_path / "in.hdr", add_noise(CLEAN_CUBE, "case4", np.random.default_rng(0)))
    log = hsiclean("denoise", "in.hdr", "out.hdr", "--verbose").stderr
    for fragment in ("13 bands with impulses", "denoised", "feature recovery:", "residual validation: passed"):
        assert fragment in log
