"""`hsiclean compare`."""

import json
import tracemalloc

import numpy as np
import pytest
import scipy.io
import spectral
from cubes import add_gaussian_noise, create_clean_scene, save_cube
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from hsiclean.errors import InputError, UsageError
from hsiclean.evaluation.comparison import compare_files

CLEAN = create_clean_scene(6, 30, 34)
NOISY = add_gaussian_noise(CLEAN, 0.04)
# The PSNR of NOISY at a peak of 1 is -20 log10(0.04). Estimated from N = 5,100 samples (five bands), its standard error
# is 4.34 * sqrt(2 / N) = 0.09 dB, and the tolerance is about three times that.
NOISY_PSNR_DB = 28
PSNR_TOLERANCE_DB = 0.3


def compare_cubes(directory, estimate, reference, peak=None, **reference_metadata):
    estimate_path = save_cube(directory / "a.bip", estimate)
    reference_path = save_cube(directory / "b.tif", reference, **reference_metadata)
    return compare_files(estimate_path, reference_path, peak=peak)


@pytest.mark.parametrize("repeats", [(1, 1, 1), (1, 40, 1), (1, 1, 50)], ids=["one-section", "long", "wide"])
@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_metrics_match_scikit_image_and_spectral(tmp_path, repeats, dtype):
    clean = np.tile(CLEAN, repeats)
    estimate, reference = ((5000 * (cube + 0.5)).astype(dtype) for cube in (add_gaussian_noise(clean), clean))
    result = compare_cubes(tmp_path, estimate, reference)
    assert result.peak == reference.max()

    band_pairs = list(zip(reference.astype(float), estimate.astype(float), strict=True))
    expected_psnrs = [peak_signal_noise_ratio(*pair, data_range=result.peak) for pair in band_pairs]
    expected_ssims = [structural_similarity(*pair, data_range=result.peak) for pair in band_pairs]
    assert [score.psnr for score in result.by_band] == pytest.approx(expected_psnrs)
    assert [score.ssim for score in result.by_band] == pytest.approx(expected_ssims)
    assert result.psnr == pytest.approx(np.mean(expected_psnrs))
    assert result.ssim == pytest.approx(np.mean(expected_ssims))
    assert result.psnr_pooled == pytest.approx(peak_signal_noise_ratio(reference, estimate, data_range=result.peak))

    # `spectral_angles` compares every pixel with every reference spectrum, so it gets batches of 30 pixels.
    estimate_batches = estimate.T.reshape(-1, 30, 6).astype(float)
    reference_batches = reference.T.reshape(-1, 30, 6)
    expected_radians = [
        spectral.spectral_angles(estimate_batch[None], reference_batch)[0].diagonal()
        for estimate_batch, reference_batch in zip(estimate_batches, reference_batches, strict=True)
    ]
    assert result.sam == pytest.approx(np.degrees(np.mean(expected_radians)))


def test_compare_skips_samples_invalid_in_either_file(tmp_path):
    estimate = NOISY.copy()
    estimate[:, :5] = np.nan
    reference = CLEAN.copy()
    reference[:, :, :8] = -9999
    reference[5] = 1e6
    result = compare_cubes(tmp_path, estimate, reference, nodata=-9999, good_bands=[1, 1, 1, 1, 1, 0])
    assert result.peak == CLEAN[:5, :, 8:].max()
    assert result.compared_bands == 5
    assert result.by_band[5].psnr is None
    assert result.samples == 5 * 25 * 26

    (tmp_path / "cropped").mkdir()
    expected = compare_cubes(tmp_path / "cropped", NOISY[:5, 5:, 8:], CLEAN[:5, 5:, 8:], result.peak)
    assert (result.psnr, result.ssim, result.sam) == pytest.approx((expected.psnr, expected.ssim, expected.sam))


def test_mean_psnr_excludes_identical_band(tmp_path):
    result = compare_cubes(tmp_path, np.concatenate([CLEAN[:1], NOISY[1:]]), CLEAN)
    assert result.identical_bands == 1
    assert result.psnr == pytest.approx(NOISY_PSNR_DB, abs=PSNR_TOLERANCE_DB)


def test_ssim_and_sam_are_none_for_single_3_by_3_band(tmp_path):
    result = compare_cubes(tmp_path, np.ones((1, 3, 3), "i2"), np.zeros((1, 3, 3), "i2"), scales=[0.5])
    assert (result.psnr, result.ssim, result.sam) == (0, None, None)
    assert "different gains" in result.notes[0]


def test_json_has_null_psnr_for_identical_files(tmp_path, hsiclean):
    save_cube(tmp_path / "a.hdr", CLEAN)
    result = json.loads(hsiclean("compare", "a.hdr", "a.hdr", "--json").stdout, parse_constant=pytest.fail)
    assert (result["psnr"], result["rmse"], result["sam"], result["identical_bands"]) == (None, 0, 0, 6)
    assert result["ssim"] == pytest.approx(1)
    assert result["by_band"][0]["psnr"] is None


def test_by_band_table_for_two_variables_of_one_mat_file(tmp_path, hsiclean):
    cubes = {"noisy": NOISY.transpose(1, 2, 0), "clean": CLEAN.transpose(1, 2, 0)}
    scipy.io.savemat(tmp_path / "pair.mat", cubes | {"wavelength": np.arange(500, 560, 10)})
    options = ("--variable", "noisy", "--reference-variable", "clean", "--peak", 2, "--by-band")
    rows = [line.split() for line in hsiclean("compare", "pair.mat", "pair.mat", *options).stdout.splitlines()]
    assert rows[0] == ["band", "nm", "PSNR", "SSIM", "RMSE"]
    assert rows[6][:2] == ["6", "550.0"]
    assert rows[8][0] == "PSNR"
    # Doubling the peak adds 6 dB.
    assert float(rows[8][1]) == pytest.approx(NOISY_PSNR_DB + 6, abs=PSNR_TOLERANCE_DB)


def test_compare_rejects_shape_mismatch(tmp_path):
    with pytest.raises(InputError, match=r"5 bands of 34 x 30 pixels, and .* has 6 bands"):
        compare_cubes(tmp_path, NOISY[:5], CLEAN)


def test_compare_rejects_files_without_common_valid_sample(tmp_path):
    with pytest.raises(InputError, match="no sample is valid in both"):
        compare_cubes(tmp_path, NOISY * np.nan, CLEAN)


@pytest.mark.parametrize("peak", [0, -1, np.nan, np.inf])
def test_compare_rejects_invalid_peak(tmp_path, peak):
    with pytest.raises(UsageError, match="peak must be"):
        compare_cubes(tmp_path, NOISY, CLEAN, peak)


def test_compare_peak_memory_is_independent_of_row_count(tmp_path):
    peak_bytes = []
    for repeat_count in (50, 200):
        np.save(tmp_path / "a.npy", np.tile(CLEAN, (1, repeat_count, 1)))
        tracemalloc.start()
        compare_files(tmp_path / "a.npy", tmp_path / "a.npy", threads=1)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Memory that is proportional to the scene would give a ratio of 4.
    assert peak_bytes[1] < 1.5 * peak_bytes[0]
