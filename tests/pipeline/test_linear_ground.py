"""Regular and linear scene content is preserved: crop rows, stationary targets, hedgerows and veins."""

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene
from random_scenes import denoise_scene, generate_random_scene, score_output
from scipy import ndimage

import hsiclean

NOISE_STD = 0.003
IMAGE_SIZE = 72
ROW, COL = np.indices((IMAGE_SIZE, IMAGE_SIZE))


def denoise_cube(cube, **settings):
    return hsiclean.denoise(cube.astype(np.float32), hsiclean.Settings(**settings), axes="bands,rows,cols")


def create_background(band_count, contrast=0.2):
    return 0.15 + contrast * create_clean_scene(band_count, IMAGE_SIZE, IMAGE_SIZE, seed=1)


def add_vegetation(background, cover_fraction):
    """Mix `background` with a spectrum that is darker in the first half of the bands, and brighter in the second."""
    vegetation = np.interp(np.linspace(0, 1, len(background)), [0.4, 0.6], [0.04, 0.5])[:, None, None]
    return background + cover_fraction * (vegetation - background)


def compute_worst_error_ratio(truth):
    """Return the largest ratio, over the bands, of the output's RMSE to the input's."""
    noisy = add_gaussian_noise(truth, NOISE_STD)
    output_mse, input_mse = (np.mean((cube - truth) ** 2, (1, 2)) for cube in (denoise_cube(noisy), noisy))
    return np.sqrt(output_mse / input_mse).max()


# A band that is returned almost unchanged has a ratio near 1. Removal of the scene content gives 3 to 100.
MAX_ERROR_RATIO = 1.05


@pytest.mark.parametrize("band_count", [4, 30])
@pytest.mark.parametrize(
    ("displacement_knots", "angle_degrees", "period"),
    [((0, 0, 0.5, 0.5), 25, 6.1), ((0, 0.33, 0.67, 1), 0, 4.6), ((0.3, -0.4, 0.5, -0.1), -65, 3.4)],
    ids=["two-detectors", "growing-with-wavelength", "irregular"],
)
def test_crop_rows_in_misregistered_bands_are_preserved(band_count, displacement_knots, angle_degrees, period):
    displacement = np.interp(np.linspace(0, 3, band_count), range(4), displacement_knots)[:, None, None]
    across_rows = COL * np.cos(np.radians(angle_degrees)) + ROW * np.sin(np.radians(angle_degrees))
    cover_fraction = 0.6 * np.cos(np.pi * (across_rows + displacement) / period) ** 4
    assert compute_worst_error_ratio(add_vegetation(create_background(band_count), cover_fraction)) < MAX_ERROR_RATIO


@pytest.mark.parametrize("band_count", [5, 40])
@pytest.mark.parametrize(("blur_sigma", "moving_contrast"), [(0, 0), (0.6, 0), (0.5, 0.1)])
def test_stationary_target_under_line_camera_is_preserved(band_count, blur_sigma, moving_contrast):
    rng = np.random.default_rng(2)
    spectra = ndimage.gaussian_filter1d(rng.standard_normal((band_count, 10)), band_count / 20, 0) * 0.7 ** np.arange(
        10
    )
    abundances = ndimage.gaussian_filter(rng.standard_normal((10, IMAGE_SIZE)), (0, blur_sigma))
    truth = create_background(band_count, moving_contrast) + 0.1 * (spectra @ abundances)[:, None]
    assert compute_worst_error_ratio(truth) < MAX_ERROR_RATIO


@pytest.mark.parametrize("direction", ["columns", "rows"])
@pytest.mark.parametrize(("band_count", "hedgerow_count"), [(4, 3), (4, 18), (30, 18)])
def test_hedgerows_are_preserved(band_count, hedgerow_count, direction):
    profile = np.zeros(IMAGE_SIZE)
    profile[np.random.default_rng(0).choice(np.arange(2, IMAGE_SIZE - 2, 2), hedgerow_count, replace=False)] = 0.7
    cover_fraction = ndimage.gaussian_filter1d(profile, 0.45)[COL if direction == "columns" else ROW]
    assert compute_worst_error_ratio(add_vegetation(create_background(band_count), cover_fraction)) < MAX_ERROR_RATIO


@pytest.mark.parametrize(
    ("band_count", "length", "cols", "blur_sigma"),
    [
        (40, 36, [30], 0.5),
        (40, 36, [30], 0),
        (40, 30, [9, 30, 60], 0.5),
        (40, 72, [30], 0.5),
        (9, 72, [9, 30], 0.6),
    ],
)
def test_vein_keeps_narrow_emission_line(band_count, length, cols, blur_sigma):
    vein_mask = np.isin(COL, cols) & (abs(ROW - IMAGE_SIZE / 2) <= length / 2)
    emission = 30 * NOISE_STD * ndimage.gaussian_filter(vein_mask.astype(float), blur_sigma)
    emission_band = band_count // 3
    background = create_background(band_count)
    cube = add_gaussian_noise(background, NOISE_STD)
    cube[emission_band] += emission
    # Outlier repair is skipped, so that only the stripe corrections are tested.
    denoised = denoise_cube(cube, skip=("outliers",))
    retained_fraction = (denoised - background)[emission_band, vein_mask].sum() / emission[vein_mask].sum()
    # 10% of the emission is at least 2 noise standard deviations in each pixel.
    assert retained_fraction == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("striped_fraction", "peak_in_stripe_stds"), [(1, 12), (0.1, 12), (0.1, 50)])
def test_vein_along_whole_column_is_kept_among_stripes(striped_fraction, peak_in_stripe_stds):
    band_count, emission_band, vein_col = 30, 10, 30
    rng = np.random.default_rng(0)
    stripe_std = NOISE_STD / np.sqrt(striped_fraction)
    shape = (band_count, 1, IMAGE_SIZE)
    stripes = rng.normal(0, stripe_std, shape) * (rng.random(shape) < striped_fraction)
    cube = add_gaussian_noise(create_background(band_count), NOISE_STD) + stripes
    # The line has a full width at half maximum of 1.2 bands, and the vein of 1.2 pixels.
    squared_distance = (np.arange(band_count)[:, None, None] - emission_band) ** 2 + (COL - vein_col) ** 2
    peak = peak_in_stripe_stds * stripe_std
    response = denoise_cube(cube + peak * np.exp(-2 * squared_distance)) - denoise_cube(cube)
    # The stripe under the vein stays too, so the tolerance is 2.4 of its standard deviations at the lowest peak.
    assert response[emission_band, :, vein_col].mean() == pytest.approx(peak, rel=0.2)


@pytest.mark.parametrize("band_count", [3, 8])
def test_faint_unblurred_strips_are_preserved(band_count):
    rng = np.random.default_rng(0)
    cover_fraction = 0.03 * rng.uniform(0.6, 1, IMAGE_SIZE) * (rng.random(IMAGE_SIZE) < 0.3)
    background = create_background(band_count, contrast=0.6)
    strips = add_vegetation(background, cover_fraction) - background
    cube = add_gaussian_noise(background, NOISE_STD)
    response = denoise_cube(cube + strips) - denoise_cube(cube)
    # Removal as stripes leaves about half. 0.85 is empirical.
    assert np.sum(response * strips) > 0.85 * np.sum(strips**2)


# Short dark columns that resemble dead lines, and roads, edges and periodic ground that resemble stripes or a wave.
@pytest.mark.parametrize("seed", [100229, 61556, 30248, 14833, 20376, 14644, 60567, 50167])
def test_random_scene_with_linear_ground_has_no_degraded_region(seed):
    scene = generate_random_scene(seed)
    assert score_output(scene, denoise_scene(scene)).degraded_regions == {}


def test_rows_that_respond_only_to_narrow_panel_are_not_dead_lines():
    """In an opaque band most rows are 0, apart from a panel that covers less than a decile of them."""
    cube = add_gaussian_noise(1000 * create_clean_scene(24, 100, 100), 3).round()
    cube[10] = np.random.default_rng(0).normal(0, 0.25, (100, 100)).round()
    cube[:, :, 40:48] += 600
    # Removing the noise alone changes no sample by 6 of its standard deviations.
    assert abs(denoise_cube(cube) - cube)[10].max() < 6 * 3
