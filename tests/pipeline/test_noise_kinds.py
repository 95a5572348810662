"""Each type of noise or artifact must cost little more PSNR than the underlying Gaussian noise.

The limits on gains and losses, in dB, are empirical regression bounds unless a comment derives them. For scale:
projecting 60 bands onto 6 components gains 10 dB on white noise.
"""

import numpy as np
import pytest
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene
from scipy import ndimage

import hsiclean
from hsiclean.evaluation.simulation.cases import add_noise

NOISE_STD = 0.04
BAND_COUNT = 60
IMAGE_SIZE = 96
AFFECTED_BAND_COUNT = 20


@pytest.fixture(scope="module")
def clean():
    return create_clean_scene(BAND_COUNT, IMAGE_SIZE, IMAGE_SIZE, seed=3)


@pytest.fixture(scope="module")
def baseline_psnr(clean):
    """The PSNR after denoising, with Gaussian noise only."""
    return compute_denoised_psnr(add_gaussian_noise(clean, NOISE_STD), clean)


def compute_denoised_psnr(cube, truth):
    return compute_mean_psnr(hsiclean.denoise(cube), truth)


def compute_gain_db(cube, truth):
    return compute_denoised_psnr(cube, truth) - compute_mean_psnr(cube, truth)


def draw_affected_bands(rng):
    return rng.permutation(BAND_COUNT)[:AFFECTED_BAND_COUNT]


def draw_affected_columns(rng, count_per_band=10):
    """Return a list of (band, col) indices."""
    return [(band, col) for band in draw_affected_bands(rng) for col in rng.permutation(IMAGE_SIZE)[:count_per_band]]


def add_sparse_stripes(cube, rng):
    for band, col in draw_affected_columns(rng):
        cube[band, :, col] += rng.uniform(-0.25, 0.25)


def add_dead_lines(cube, rng):
    for band, col in draw_affected_columns(rng):
        cube[band, :, col] = 0


def add_one_stuck_line_per_band(cube, rng):
    for band, col in draw_affected_columns(rng, count_per_band=1):
        cube[band, :, col] = rng.uniform(0, 1)


def add_partial_stripes(cube, rng):
    for band, col in draw_affected_columns(rng):
        start = rng.integers(60)
        length = rng.integers(20, 45)
        cube[band, start : start + length, col] += rng.uniform(-0.4, 0.4)


def add_gain_and_offset_errors(cube, rng):
    cube *= rng.normal(1, 0.03, (BAND_COUNT, 1, IMAGE_SIZE))
    cube += rng.normal(0, 0.02, (BAND_COUNT, 1, IMAGE_SIZE))


def add_stripes_shared_by_all_bands(cube, rng):
    cube += rng.normal(0, 0.02, IMAGE_SIZE)


def add_hot_samples(cube, rng):
    hot_mask = rng.random(cube.shape) < 0.002
    cube[hot_mask] += rng.uniform(0.4, 3, hot_mask.sum())


def add_random_impulses(cube, rng):
    for band in draw_affected_bands(rng):
        impulse_mask = rng.random(cube.shape[1:]) < rng.uniform(0.1, 0.6)
        cube[band][impulse_mask] = rng.random(impulse_mask.sum())


def add_salt_and_pepper(cube, rng):
    for band in draw_affected_bands(rng):
        impulse_mask = rng.random(cube.shape[1:]) < rng.uniform(0.1, 0.7)
        cube[band][impulse_mask] = rng.choice([-0.13, 0.87], impulse_mask.sum())


def create_corrupted_cube(clean, add_artifact, direction="columns"):
    cube = add_gaussian_noise(clean, NOISE_STD)
    add_artifact(cube if direction == "columns" else cube.swapaxes(1, 2), np.random.default_rng(5))
    return cube


def test_gain_exceeds_11_db_on_gaussian_noise(clean, baseline_psnr):
    assert baseline_psnr > compute_mean_psnr(add_gaussian_noise(clean, NOISE_STD), clean) + 11


@pytest.mark.parametrize("direction", ["columns", "rows"])
@pytest.mark.parametrize(
    ("add_artifact", "max_loss_db"),
    [(add_sparse_stripes, 0.4), (add_dead_lines, 0.4), (add_one_stuck_line_per_band, 0.2)],
)
def test_line_artifacts_are_removed(clean, baseline_psnr, add_artifact, max_loss_db, direction):
    cube = create_corrupted_cube(clean, add_artifact, direction)
    assert compute_denoised_psnr(cube, clean) > baseline_psnr - max_loss_db


@pytest.mark.parametrize("direction", ["columns", "rows"])
@pytest.mark.parametrize(
    ("add_artifact", "max_power_fraction"),
    [(add_partial_stripes, 0.05), (add_gain_and_offset_errors, 0.06), (add_stripes_shared_by_all_bands, 0.2)],
)
def test_stripes_overlapping_scene_subspace_are_attenuated(clean, add_artifact, max_power_fraction, direction):
    """`max_power_fraction` is an empirical bound on the added squared error, relative to the artifact's power."""
    baseline_cube = add_gaussian_noise(clean, NOISE_STD)
    cube = create_corrupted_cube(clean, add_artifact, direction)
    mse = np.mean((hsiclean.denoise(cube) - clean) ** 2)
    baseline_mse = np.mean((hsiclean.denoise(baseline_cube) - clean) ** 2)
    assert mse - baseline_mse < max_power_fraction * np.mean((cube - baseline_cube) ** 2)


@pytest.mark.parametrize(
    ("add_artifact", "max_loss_db"), [(add_hot_samples, 0.2), (add_random_impulses, 1.3), (add_salt_and_pepper, 0.9)]
)
def test_impulses_are_removed(clean, baseline_psnr, add_artifact, max_loss_db):
    """Impulses destroy about an eighth of the samples, which by itself costs 0.6 dB. Hot samples are rare."""
    cube = create_corrupted_cube(clean, add_artifact)
    assert compute_denoised_psnr(cube, clean) > baseline_psnr - max_loss_db


@pytest.mark.parametrize(("noise_case", "baseline_case"), [("case5", "case1"), ("pushbroom", "photon")])
def test_artifacts_are_removed_if_model_is_fitted_to_subsample(noise_case, baseline_case):
    clean = create_clean_scene(BAND_COUNT, 330, 330, seed=4)
    cube = add_noise(clean, noise_case, np.random.default_rng(2))
    baseline_cube = add_noise(clean, baseline_case, np.random.default_rng(2))
    assert compute_denoised_psnr(cube, clean) > compute_denoised_psnr(baseline_cube, clean) - 1.3


def test_signal_dependent_noise_is_removed_in_dark_pixels(clean):
    noise = 0.08 * np.sqrt(clean) * np.random.default_rng(1).standard_normal(clean.shape)
    cube = (clean + noise).astype(np.float32)
    dark_mask = clean.mean(0) < np.quantile(clean.mean(0), 0.25)
    denoised = hsiclean.denoise(cube)
    # The same 11 dB as on Gaussian noise.
    assert compute_mean_psnr(denoised, clean) > compute_mean_psnr(cube, clean) + 11
    dark_truth = clean[:, dark_mask]
    dark_input_psnr = compute_mean_psnr(cube[:, dark_mask], dark_truth)
    assert compute_mean_psnr(denoised[:, dark_mask], dark_truth) > dark_input_psnr + 11


@pytest.mark.parametrize(
    ("blur_sigma", "min_gain_db"),
    [((0.6, 0, 0), 9), ((0, 0.5, 0.5), 10), ((0, 0.8, 0.8), 8)],
    ids=["spectral", "spatial-0.5", "spatial-0.8"],
)
def test_correlated_noise_is_removed(clean, blur_sigma, min_gain_db):
    noise = ndimage.gaussian_filter(np.random.default_rng(1).standard_normal(clean.shape), blur_sigma)
    assert compute_gain_db(clean + NOISE_STD * noise / noise.std(), clean) > min_gain_db


@pytest.mark.parametrize(("band_count", "min_gain_db"), [(1, 4), (2, 4), (3, 6), (4, 6), (8, 6), (13, 6), (14, 6)])
def test_gaussian_noise_is_removed_with_few_bands(band_count, min_gain_db):
    clean = create_clean_scene(band_count, 80, 80, seed=2)
    assert compute_gain_db(add_gaussian_noise(clean, 0.08), clean) > min_gain_db


@pytest.mark.parametrize("noise_case", ["case3", "case4"])
def test_artifacts_are_removed_with_6_bands(noise_case):
    clean = create_clean_scene(6, IMAGE_SIZE, IMAGE_SIZE, seed=2)
    cube = add_noise(clean, noise_case, np.random.default_rng(2))
    baseline_cube = add_noise(clean, "case1", np.random.default_rng(2))
    assert compute_denoised_psnr(cube, clean) > compute_denoised_psnr(baseline_cube, clean) - 1.5


@pytest.mark.parametrize(("band_count", "contrast"), [(1, 1), (2, 1), (4, 1), (10, 1), (4, 0)])
def test_dense_stripes_as_strong_as_scene_are_removed_with_few_bands(band_count, contrast):
    """A `contrast` of 0 is uniform water, where only their independence between bands identifies the stripes."""
    clean = 0.2 + contrast * create_clean_scene(band_count, 64, 96, seed=2)
    stripes = np.random.default_rng(3).normal(0, max(clean.std((1, 2)).mean(), 0.02), (band_count, 1, 96))
    stripes -= stripes.mean(2, keepdims=True)
    error = hsiclean.denoise(add_gaussian_noise(clean + stripes, 0.01)) - clean
    # The low-frequency part of the stripes resembles the scene, and stays. 6 dB is empirical.
    assert np.mean(error**2) < np.mean(stripes**2) / 4


@pytest.mark.parametrize(
    ("row_count", "col_count", "min_gain_db"), [(4, 5, 6), (10, 10, 10), (14, 14, 10), (1, 90, 10), (90, 1, 10)]
)
def test_noise_is_removed_with_fewer_pixels_than_bands(row_count, col_count, min_gain_db):
    clean = create_clean_scene(200, 90, 90)[:, :row_count, :col_count]
    assert compute_gain_db(add_gaussian_noise(clean, NOISE_STD), clean) > min_gain_db


def test_long_scene_with_varying_content_and_noise_is_denoised():
    """The sections do not coincide with the four strips, so each strip may lose 2.2 dB against its own run."""
    clean_strips = [create_clean_scene(40, 300, 48, seed) for seed in range(4)]
    noisy_strips = [
        add_gaussian_noise(clean_strips[seed], noise_std, seed)
        for seed, noise_std in enumerate((0.02, 0.06, 0.1, 0.03))
    ]
    denoised_strips = np.split(hsiclean.denoise(np.concatenate(noisy_strips, 1)), 4, 1)
    for denoised, noisy, clean in zip(denoised_strips, noisy_strips, clean_strips, strict=True):
        assert compute_mean_psnr(denoised, clean) > compute_denoised_psnr(noisy, clean) - 2.2


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_psnr_is_invariant_to_scale_and_offset(clean, baseline_psnr, scale):
    denoised = hsiclean.denoise((add_gaussian_noise(clean, NOISE_STD) + 3) * np.float32(scale))
    # Only float32 rounding differs, but it can change the outcome of single threshold tests.
    assert compute_mean_psnr(denoised / scale - 3, clean) == pytest.approx(baseline_psnr, abs=0.02)


def test_all_band_groups_are_denoised_with_1100_bands():
    clean = create_clean_scene(1100, 24, 24)
    error = hsiclean.denoise(add_gaussian_noise(clean, NOISE_STD)) - clean
    # 12 dB in every band. A skipped group would keep NOISE_STD.
    assert (error.std((1, 2)) < NOISE_STD / 4).all()


@pytest.mark.parametrize(
    "band_positions",
    [np.r_[:60, 59], np.arange(120) // 2, np.linspace(0, 59, 80)],
    ids=["last-band-duplicated", "all-bands-duplicated", "interpolated"],
)
def test_duplicated_and_interpolated_bands_are_denoised(clean, baseline_psnr, band_positions):
    lower_band = np.minimum(band_positions.astype(int), BAND_COUNT - 2)
    upper_weight = (band_positions - lower_band)[:, None, None]

    def resample_bands(cube):
        return (1 - upper_weight) * cube[lower_band] + upper_weight * cube[lower_band + 1]

    truth = resample_bands(clean)
    denoised = hsiclean.denoise(resample_bands(add_gaussian_noise(clean, NOISE_STD)))
    assert compute_mean_psnr(denoised, truth) > baseline_psnr - 2.3
    # 9.5 dB in every band. A band that its copy predicts exactly could otherwise keep all of its noise.
    assert (denoised - truth).std((1, 2)).max() < NOISE_STD / 3
