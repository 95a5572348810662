"""`hsiclean evaluate`, against the DIBD paper's figures for noisy cubes and against scikit-image."""

import json

import h5py
import numpy as np
import pytest
from cubes import create_clean_scene, save_cube
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from hsiclean import Settings, denoise
from hsiclean.api.evaluation import CleanCubeLoader, evaluate_files
from hsiclean.evaluation.protocol import add_protocol_noise, compute_scores

CLEAN_CUBE = create_clean_scene(31, 48, 56)
UNIT_CUBE = (CLEAN_CUBE - CLEAN_CUBE.min()) / np.ptp(CLEAN_CUBE)
# The mean PSNR over n Gaussian samples has a standard error of 4.34 * sqrt(2 / n) dB. This is four of those.
NOISY_PSNR_TOLERANCE = 4 * 4.34 * np.sqrt(2 / CLEAN_CUBE.size)


def save_icvl_file(path, cube):
    """Write ICVL's layout: a MAT v7.3 file with the float64 variables `rad` and `bands`, and an RGB preview."""
    variables = {"rad": cube.transpose(0, 2, 1), "bands": np.arange(400, 701, 10)[None], "rgb": cube[:3]}
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in variables.items():
            file[name] = values.astype(np.float64)
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def evaluate_one_case(path, case="g30", seed=0, **loader_options):
    (result,) = evaluate_files([path], [case], Settings(threads=1), CleanCubeLoader(**loader_options), seed)
    return result


def test_noisy_psnr_of_icvl_directory_matches_paper(hsiclean, tmp_path):
    (tmp_path / "icvl").mkdir()
    with_highlight = 4095 * CLEAN_CUBE + 60
    with_highlight[:, 0, 0] = 9000  # scaling by percentiles would differ from scaling by the maximum
    save_icvl_file(tmp_path / "icvl/first.mat", with_highlight)
    save_icvl_file(tmp_path / "icvl/second.mat", 300 * CLEAN_CUBE)
    process = hsiclean("evaluate", "icvl", "--noise", "g30,g50,g70", "--json")
    records = [json.loads(line) for line in process.stdout.splitlines()]
    assert [(record["noise"], record["cubes"]) for record in records] == [("g30", 2), ("g50", 2), ("g70", 2)]
    assert [record["noisy_psnr"] for record in records] == pytest.approx(
        [18.59, 14.15, 11.23], abs=NOISY_PSNR_TOLERANCE
    )
    for record in records:
        assert record["psnr"] > record["noisy_psnr"] + 10
        assert record["ssim"] > record["noisy_ssim"]
        assert record["sam"] < record["noisy_sam"] < np.pi / 2


def test_table_has_one_row_per_case_with_network_only_scores(hsiclean, tmp_path):
    save_cube(tmp_path / "clean.tif", CLEAN_CUBE)
    options = ("--noise", "blind, case5", "--model", "dibd-paper", "--network-only", "--crop", 12, "--seed", 3)
    heading, *rows = hsiclean("evaluate", "clean.tif", *options).stdout.splitlines()
    assert " ".join(heading.split()) == "noise noisy PSNR noisy SSIM noisy SAM PSNR SSIM SAM seconds"
    assert [row.split()[0] for row in rows] == ["blind", "case5"]
    clean = CleanCubeLoader(crop=12).load_cube(tmp_path / "clean.tif")
    denoised = denoise(
        add_protocol_noise(clean, "case5", 3, 0), Settings("dibd-paper", network_only=True), axes="bands,rows,cols"
    )
    assert rows[1].split()[4] == f"{compute_scores(denoised, clean).psnr:.2f}"


def test_psnr_and_ssim_match_scikit_image():
    noisy = add_protocol_noise(UNIT_CUBE, "case5", 0, 0)
    band_pairs = list(zip(UNIT_CUBE.astype(float), noisy.astype(float), strict=True))
    scores = compute_scores(noisy, UNIT_CUBE)
    assert scores.psnr == pytest.approx(np.mean([peak_signal_noise_ratio(*pair, data_range=1) for pair in band_pairs]))
    assert scores.ssim == pytest.approx(np.mean([structural_similarity(*pair, data_range=1) for pair in band_pairs]))


def test_spectral_angle_is_in_radians():
    clean = np.ones((2, 8, 8)) * [[[1]], [[0]]]
    assert compute_scores(np.full((2, 8, 8), 0.5), clean).sam == pytest.approx(np.pi / 4)


def test_blind_noise_has_one_level_per_cube_from_30_to_70():
    zeros = np.zeros((4, 64, 64), np.float32)
    levels = 255 * np.array([add_protocol_noise(zeros, "blind", 0, index).std((1, 2)) for index in range(40)])
    # The standard deviation of 4096 samples has a relative standard error of 1.1%.
    assert (np.ptp(levels, axis=1) < 0.08 * levels.mean(1)).all()
    assert 29 < levels.mean(1).min() < 36
    assert 64 < levels.mean(1).max() < 72


def test_scores_depend_on_seed_but_not_on_units(tmp_path):
    original = save_cube(tmp_path / "original.tif", CLEAN_CUBE)
    rescaled = save_cube(tmp_path / "rescaled.tif", 4096 * CLEAN_CUBE)  # a power of two is exact
    assert evaluate_one_case(original).denoised_scores == evaluate_one_case(rescaled).denoised_scores
    assert evaluate_one_case(original).noisy_scores != evaluate_one_case(original, seed=1).noisy_scores


@pytest.mark.parametrize("per_band", [False, True])
def test_center_crop_is_scaled_to_unit_range(tmp_path, per_band):
    cube = CleanCubeLoader(crop=50, per_band=per_band).load_cube(save_cube(tmp_path / "clean.tif", CLEAN_CUBE))
    center, axes = CLEAN_CUBE[:, :, 3:53], (1, 2) if per_band else None
    expected = (center - center.min(axes, keepdims=True)) / np.ptp(center, axes, keepdims=True)
    np.testing.assert_array_equal(cube, expected)


def test_nodata_and_bad_bands_are_excluded(tmp_path):
    cube = CLEAN_CUBE.copy()
    cube[:, :4] = cube[5] = -9999
    cube[7] = 1e6
    path = save_cube(tmp_path / "clean.hdr", cube, nodata=-9999, good_bands=[band != 7 for band in range(31)])
    loaded = CleanCubeLoader().load_cube(path)
    assert (len(loaded), loaded[:, 4:].min(), loaded[:, 4:].max()) == (29, 0, 1)
    assert np.isnan(loaded[:, :4]).all()
    assert evaluate_one_case(path).noisy_scores.psnr == pytest.approx(18.59, abs=NOISY_PSNR_TOLERANCE)


def test_undefined_scores_are_null_in_json(tmp_path):
    record = evaluate_one_case(save_cube(tmp_path / "band.tif", CLEAN_CUBE[:1]), crop=6).as_json()
    assert (record["ssim"], record["sam"]) == (None, None)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("clean.tif --noise g30,loud", 2, "unknown noise case 'loud'"),
        ("clean.tif --noise ,", 2, "at least one"),
        ("clean.tif missing.tif", 1, "missing.tif"),
        ("constant.tif", 1, "constant"),
    ],
)
def test_invalid_input_prints_error_and_no_result(hsiclean, tmp_path, arguments, status, message):
    save_cube(tmp_path / "clean.tif", CLEAN_CUBE)
    save_cube(tmp_path / "constant.tif", np.ones_like(CLEAN_CUBE))
    process = hsiclean("evaluate", *arguments.split(), status=status)
    assert message in process.stderr
    assert not process.stdout
