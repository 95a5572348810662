"""Denoising must preserve the content of real scenes: no-data, clipping, panels, mosaics and small features.

A tolerance marked "empirical" is a regression bound that has no derivation.
"""

import json

import numpy as np
import pytest
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene, load_cube, save_cube
from scipy import ndimage

import hsiclean
from hsiclean.evaluation.simulation.cases import add_noise
from hsiclean.settings import BlockSizes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NOISE_STD = 0.01
BAND_COUNT = 60
IMAGE_SIZE = 96
ROW, COL = np.indices((IMAGE_SIZE, IMAGE_SIZE))
CLOUD_MASK = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(ROW.shape), 6) > 0.01
# A bound on the error of any one sample. Gaussian noise exceeds it in 1 of 900 cubes of 60 x 96 x 96 samples.
MAX_SAMPLE_Z_SCORE = 6


@pytest.fixture(scope="module")
def clean():
    return create_clean_scene(BAND_COUNT, IMAGE_SIZE, IMAGE_SIZE, seed=5)


def compute_rmse(cube, truth, pixel_mask=slice(None)):
    return float(np.sqrt(np.mean((cube.astype(float) - truth)[:, pixel_mask] ** 2)))


@pytest.mark.parametrize(
    "nodata_mask",
    [CLOUD_MASK, abs(COL - 20 - ROW / 2) > 25, (ROW // 32 + COL // 32) % 2 == 0],
    ids=["clouds", "footprint", "checkerboard"],
)
def test_nodata_mask_causes_no_stripes(clean, nodata_mask):
    noise_std = 0.001
    cube = np.where(nodata_mask, np.nan, add_gaussian_noise(clean, noise_std))
    change = np.where(nodata_mask, 0, hsiclean.denoise(cube) - cube) / noise_std
    for axis in (1, 2):
        line_z_scores = change.sum(axis) / np.sqrt(1 + (~nodata_mask).sum(axis - 1))
        # If only noise is removed, one of the 60 x 96 lines exceeds 5.5 with a probability of 2e-4.
        assert abs(line_z_scores).max() < 5.5


def test_samples_clipped_at_zero_are_preserved(clean):
    noise_std = 0.002
    is_clipped_band = (np.arange(BAND_COUNT) % 20 < 5)[:, None, None]
    truth = np.maximum(clean - np.quantile(clean, 0.2, (1, 2), keepdims=True) * is_clipped_band, 0)
    cube = np.maximum(add_gaussian_noise(np.where(truth > 0, truth, -1), noise_std), 0)
    denoised = hsiclean.denoise(cube)
    assert (denoised[truth == 0] == 0).all()
    assert abs(denoised - truth).max() < MAX_SAMPLE_Z_SCORE * noise_std


@pytest.mark.parametrize("patch_size", [1, 4, 30])
def test_saturated_samples_are_preserved_without_spikes(clean, patch_size):
    noise_std = 20
    saturation_level = 4095
    truth = 4000 * clean
    truth[:, 20 : 20 + patch_size, 30 : 30 + patch_size] += 4000 * np.linspace(0.5, 1.2, BAND_COUNT)[:, None, None]
    cube = np.minimum(add_gaussian_noise(truth, noise_std), saturation_level).round().astype(np.uint16)
    denoised = hsiclean.denoise(cube)
    assert (denoised[cube == saturation_level] == saturation_level).all()
    assert denoised.max() == saturation_level
    assert abs(denoised - np.minimum(truth, saturation_level)).max() < MAX_SAMPLE_Z_SCORE * noise_std


def test_small_object_on_dark_background_is_denoised(clean):
    object_mask = np.hypot(ROW - 48, COL - 48) < 11
    truth = 3000 * clean * object_mask
    rng = np.random.default_rng(0)
    cube = rng.poisson(truth) + rng.normal(0, 5, truth.shape)
    # At least 6 dB (empirical).
    assert compute_rmse(hsiclean.denoise(cube), truth, object_mask) < 0.5 * compute_rmse(cube, truth, object_mask)


@pytest.mark.parametrize(
    "region_mask", [ROW < 10, abs(COL - 40) < 4, COL > 60], ids=["top-rows", "vertical-bar", "mosaic-tile"]
)
def test_anomalous_region_causes_no_band_bias(clean, region_mask):
    region_spectrum = np.random.default_rng(0).normal(1.5, 0.05, (BAND_COUNT, 1, 1))
    truth = np.where(region_mask, region_spectrum, clean)
    error = hsiclean.denoise(add_gaussian_noise(truth, NOISE_STD)) - truth
    for mask in (region_mask, ~region_mask):
        # About 4 standard errors of the mean noise in the smallest region, which has 672 pixels.
        assert abs(error[:, mask].mean(1)).max() < 0.15 * NOISE_STD


@pytest.mark.parametrize("low_noise_mask", [COL < 48, np.hypot(ROW - 48, COL - 48) > 30], ids=["half", "border"])
def test_mosaic_tiles_with_different_noise_levels_are_both_denoised(clean, low_noise_mask):
    noise = add_gaussian_noise(clean, 0.05) - clean
    cube = clean + noise * np.where(low_noise_mask, 0.1, 1)
    denoised = hsiclean.denoise(cube)
    for mask in (low_noise_mask, ~low_noise_mask):
        # At least 8 dB in each tile (empirical).
        assert compute_rmse(denoised, clean, mask) < 0.4 * compute_rmse(cube, clean, mask)


@pytest.mark.parametrize("first_row", [9, 10, 11])
def test_single_band_feature_is_preserved_at_chunk_boundary(clean, first_row):
    settings = hsiclean.Settings(block_sizes=BlockSizes(chunk_samples=BAND_COUNT * IMAGE_SIZE * 10))
    feature_index = np.s_[33, first_row : first_row + 2, 50:52]
    cube = add_gaussian_noise(clean, NOISE_STD)
    cube[feature_index] += 12 * NOISE_STD
    # A recovered sample keeps its noise, so 3 standard deviations are allowed.
    assert (hsiclean.denoise(cube, settings) - clean)[feature_index].min() > (12 - 3) * NOISE_STD


@pytest.mark.parametrize("noise_case", ["g3", "pushbroom"])
@pytest.mark.parametrize(
    "peak_z_scores",
    [np.array([10, 50, 10])[:, None, None], 40 * np.outer([0.25, 1, 0.25], [0.25, 1, 0.25])[None]],
    ids=["emission-line", "point-source"],
)
def test_blurred_peak_is_not_removed_as_hot_sample(clean, noise_case, peak_z_scores):
    cube = add_noise(clean, noise_case, np.random.default_rng(0))
    peak_index = tuple(slice(30, 30 + length) for length in peak_z_scores.shape)
    # The median absolute noise is 0.67 standard deviations.
    peak = peak_z_scores * np.median(abs(cube - clean)) / 0.67
    cube[peak_index] += peak
    # 10% of the peak is at least 4 noise standard deviations.
    assert (hsiclean.denoise(cube) - clean)[peak_index].max() > 0.9 * peak.max()


def test_narrow_feature_along_column_causes_no_stripes_in_other_bands(clean):
    column_offsets = np.random.default_rng(0).normal(0, NOISE_STD, (BAND_COUNT, 1, IMAGE_SIZE))
    cube = add_gaussian_noise(clean, NOISE_STD) + column_offsets
    feature_bands = [30, 31, 32]
    cube[feature_bands, :, 50] += NOISE_STD * np.array([20, 150, 40])[:, None]
    column_bias = (hsiclean.denoise(cube) - clean)[:, :, 50].mean(1)
    # No band's bias may exceed the standard deviation of the input's offsets.
    assert abs(np.delete(column_bias, feature_bands)).max() < NOISE_STD


@pytest.mark.parametrize(
    ("z_scores", "expected_fraction"), [((20, 40, 20, 8), 1), ((0, 150, 35, 10), 0)], ids=["blurred", "abrupt"]
)
def test_row_feature_is_kept_if_blurred_and_removed_if_abrupt(clean, z_scores, expected_fraction):
    """The optics blur a real feature into both adjacent bands. A cosmic ray in the dark frame starts abruptly."""
    row_offsets = np.random.default_rng(0).normal(0, NOISE_STD, (BAND_COUNT, IMAGE_SIZE, 1))
    cube = add_gaussian_noise(clean, NOISE_STD) + row_offsets
    cube[30 : 30 + len(z_scores), 50] += NOISE_STD * np.array(z_scores)[:, None]
    retained_fraction = (hsiclean.denoise(cube) - clean)[31, 50].mean() / NOISE_STD / z_scores[1]
    # The tolerance only has to separate the two outcomes, 0 and 1.
    assert retained_fraction == pytest.approx(expected_fraction, abs=0.2)


def test_extreme_outlier_pixels_do_not_degrade_other_pixels(clean):
    cube = add_gaussian_noise(clean, NOISE_STD)
    rng = np.random.default_rng(0)
    outlier_mask = rng.random(ROW.shape) < 0.005
    corrupted = cube.copy()
    corrupted[:, outlier_mask] = rng.normal(0, 1000, (BAND_COUNT, outlier_mask.sum()))
    baseline_rmse = compute_rmse(hsiclean.denoise(cube), clean, ~outlier_mask)
    # A loss of at most 0.8 dB (empirical).
    assert compute_rmse(hsiclean.denoise(corrupted), clean, ~outlier_mask) < 1.1 * baseline_rmse


def test_low_snr_feature_is_recovered_without_block_artifacts(clean):
    spectral_profile = np.exp(-0.5 * ((np.arange(BAND_COUNT) - 25) / 1.5) ** 2)[:, None, None]
    feature = 1.5 * NOISE_STD * spectral_profile * np.exp(-((ROW - 45) ** 2 + (COL - 51) ** 2) / 30)
    cube = add_gaussian_noise(clean, NOISE_STD)
    recovered = (hsiclean.denoise(cube + feature) - hsiclean.denoise(cube))[25]
    assert recovered[45, 51] > 0.6 * feature.max()  # empirical
    # The feature's own largest step is 0.16 of its peak. The edge of a block would approach the recovered peak.
    assert abs(np.diff(recovered)).max() < 0.5 * feature.max()


@pytest.mark.parametrize(("row_factor", "col_factor"), [(2, 2), (4, 4), (1, 3)])
@pytest.mark.parametrize("band_count", [3, 60])
def test_denoising_commutes_with_nearest_neighbor_upsampling(clean, band_count, row_factor, col_factor):
    def upsample_cube(cube):
        return cube.repeat(row_factor, 1).repeat(col_factor, 2)

    cube = add_gaussian_noise(clean[:band_count, :48, :48], 0.05)
    expected = upsample_cube(hsiclean.denoise(cube))
    # Only float32 rounding may differ.
    np.testing.assert_allclose(hsiclean.denoise(upsample_cube(cube)), expected, atol=1e-5)


def test_second_denoising_pass_adds_less_than_2_percent_error(clean):
    denoised = hsiclean.denoise(add_gaussian_noise(clean, NOISE_STD))
    assert compute_rmse(hsiclean.denoise(denoised), clean) < 1.02 * compute_rmse(denoised, clean)


@pytest.mark.parametrize("band_count", [1, 2, 4, 8])
def test_fine_texture_is_preserved_at_high_snr(band_count):
    truth = create_clean_scene(band_count, IMAGE_SIZE, IMAGE_SIZE, seed=1)
    cube = add_gaussian_noise(truth, 0.0005)
    # Almost nothing is removed, so the error may differ by 1% in either direction.
    assert compute_rmse(hsiclean.denoise(cube), truth) < 1.01 * compute_rmse(cube, truth)


@pytest.mark.parametrize("mean_count", [0.02, 0.3, 2])
def test_total_count_is_preserved_at_low_photon_counts(clean, mean_count):
    truth = clean * mean_count / clean.mean()
    truth[:30, :24, :24] = 0
    cube = np.random.default_rng(0).poisson(truth).astype(np.uint16)
    denoised = hsiclean.denoise(cube)
    # About 3 standard deviations of the smallest total, which is 11,000 counts.
    assert denoised.sum() / cube.sum() == pytest.approx(1, abs=0.03)
    assert compute_rmse(denoised, truth) < compute_rmse(cube, truth) / 3  # 9.5 dB, empirical
    if mean_count < 1:
        assert denoised.dtype == np.float32


def test_cli_promotes_low_counts_to_float32_unless_dtype_is_set(hsiclean, tmp_path, clean):
    save_cube(tmp_path / "in.hdr", np.random.default_rng(0).poisson(clean).astype(np.uint16))
    assert "the output is float32" in hsiclean("denoise", "in.hdr", "default.hdr").stderr
    assert "float32" not in hsiclean("denoise", "in.hdr", "integer.hdr", "--dtype", "uint16").stderr
    assert load_cube(tmp_path / "default.hdr")[0].dtype == np.float32
    assert load_cube(tmp_path / "integer.hdr")[0].dtype == np.uint16
    assert not list(tmp_path.glob(".*"))


def test_artifacts_are_removed_if_their_values_are_dithered(clean):
    cube = add_noise(clean, "case5", np.random.default_rng(0))
    baseline_psnr = compute_mean_psnr(hsiclean.denoise(cube), clean)
    dithered_psnr = compute_mean_psnr(hsiclean.denoise(add_gaussian_noise(cube, 0.004)), clean)
    # The dither is far below the noise of case5, so it should cost almost nothing. 0.3 dB is empirical.
    assert dithered_psnr > baseline_psnr - 0.3


def test_psnr_drops_less_than_1_5_db_from_14_to_13_bands(clean):
    """The noise estimator changes between these band counts."""
    truth = clean[::4]
    cube = add_noise(truth, "pushbroom", np.random.default_rng(0))
    psnr_13_bands = compute_mean_psnr(hsiclean.denoise(cube[:13]), truth[:13])
    psnr_14_bands = compute_mean_psnr(hsiclean.denoise(cube[:14])[:13], truth[:13])
    assert psnr_13_bands > psnr_14_bands - 1.5


@pytest.mark.parametrize(
    "skip", [(), ("stripes",), ("outliers",), ("stripes", "outliers")], ids=["none", "stripes", "outliers", "both"]
)
def test_skipped_correction_keeps_its_artifacts_and_removes_noise(clean, skip):
    stripe_index = np.s_[7, :, 20]
    dead_line_index = np.s_[9, :, 40]
    hot_sample_index = np.s_[11, 50, 60]
    cube = add_gaussian_noise(clean, NOISE_STD)
    cube[stripe_index] += 0.1
    cube[dead_line_index] = 0
    cube[hot_sample_index] += 1
    error = hsiclean.denoise(cube, hsiclean.Settings(skip=skip)) - clean

    # Each tolerance is a small fraction of its artifact, and at most 5 noise standard deviations.
    keeps_stripes = "stripes" in skip
    assert error[stripe_index].mean() == pytest.approx(0.1 * keeps_stripes, abs=NOISE_STD)
    expected_dead_line_error = -clean[dead_line_index].mean() * keeps_stripes
    assert error[dead_line_index].mean() == pytest.approx(expected_dead_line_error, abs=NOISE_STD / 2)
    assert error[hot_sample_index] == pytest.approx(float("outliers" in skip), abs=5 * NOISE_STD)
    assert error[12:].std() < NOISE_STD / 3  # 9.5 dB, empirical


@pytest.mark.parametrize(
    ("capture_name", "frame_name", "frame_col_count", "is_raw_capture"),
    [
        ("leaf", "DARKREF_leaf", 96, True),
        ("raw_0", "whiteReference", 96, True),
        ("leaf", "DARKREF_leaf", 50, False),
        ("leaf_rfl", "DARKREF_leaf", 96, False),
        ("leaf", "whitehall", 96, False),
    ],
    ids=["dark-frame", "white-frame", "different-width", "already-calibrated", "unrelated-name"],
)
def test_fixed_pattern_is_kept_only_beside_matching_calibration_frame(
    hsiclean, tmp_path, clean, capture_name, frame_name, frame_col_count, is_raw_capture
):
    fixed_pattern = np.random.default_rng(0).normal(200, 30, (BAND_COUNT, 1, IMAGE_SIZE))
    raw_truth = 3000 * clean + fixed_pattern
    save_cube(tmp_path / f"{capture_name}.hdr", add_gaussian_noise(raw_truth, 15).round().astype(np.uint16))
    save_cube(tmp_path / f"{frame_name}.hdr", fixed_pattern.repeat(5, 1)[..., :frame_col_count].astype(np.uint16))
    notes = json.loads(hsiclean("denoise", f"{capture_name}.hdr", "out.hdr", "--json").stdout)["notes"]
    assert any(frame_name in note for note in notes) == is_raw_capture
    # With the pattern kept, the error is under half of the noise's 15. With it removed, it is near the pattern's 30.
    rmse = compute_rmse(load_cube(tmp_path / "out.hdr")[0], raw_truth)
    assert np.isfinite(rmse)
    assert (rmse < 7) == is_raw_capture
