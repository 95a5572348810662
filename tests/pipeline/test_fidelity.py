"""Scene content that denoising must preserve.

The lower bounds on a retained fraction are requirements, not error estimates: 0.9 allows a loss of 10% of a feature.
"""

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene

import hsiclean
from hsiclean.evaluation.simulation.cases import add_noise

NOISE_STD = 0.03
ROW, COL = np.indices((96, 96))
# With few bands, much of a feature lies in the scene's own subspace, where feature recovery cannot tell it from noise.
MIN_RETAINED_BY_BAND_COUNT = [(31, 0.75), (150, 0.9)]


def create_noisy_scene(band_count):
    return add_gaussian_noise(create_clean_scene(band_count, 96, 96), NOISE_STD)


def create_absorption(band_count, relative_center, width=1.5):
    """Return a Gaussian absorption of `width` bands, whose matched-filter z-score is 1."""
    profile = np.exp(-0.5 * ((np.arange(band_count) - relative_center * band_count) / width) ** 2)
    return -NOISE_STD * profile / np.linalg.norm(profile)


def measure_retained_fraction(cube, spectrum, amplitude_map):
    """Add the feature `spectrum * amplitude_map` to `cube`, and regress the change of the output on it."""
    feature = (spectrum[:, None, None] * amplitude_map).astype(np.float32)
    output_change = hsiclean.denoise(cube + feature) - hsiclean.denoise(cube)
    return np.sum(output_change * feature) / np.sum(feature**2)


@pytest.mark.parametrize(("band_count", "min_retained"), MIN_RETAINED_BY_BAND_COUNT)
@pytest.mark.parametrize(("z_score", "width"), [(8, 1.5), (9, 5), (80, 1.5)])
def test_absorption_in_isolated_pixels_is_retained(band_count, min_retained, z_score, width):
    amplitude_map = np.zeros((96, 96))
    amplitude_map.flat[np.random.default_rng(0).permutation(amplitude_map.size)[:20]] = z_score
    absorption = create_absorption(band_count, 0.6, width)
    assert measure_retained_fraction(create_noisy_scene(band_count), absorption, amplitude_map) > min_retained


@pytest.mark.parametrize(("band_count", "min_retained"), MIN_RETAINED_BY_BAND_COUNT)
def test_plume_below_the_pixel_threshold_is_retained(band_count, min_retained):
    plume = 3 * np.exp(-((ROW - 41) ** 2 + (COL - 55) ** 2) / 50)
    absorption = create_absorption(band_count, 0.4)
    assert measure_retained_fraction(create_noisy_scene(band_count), absorption, plume) > min_retained


def test_single_band_patch_is_retained():
    patch = 12.0 * ((abs(ROW - 30) < 3) & (abs(COL - 60) < 3))
    assert measure_retained_fraction(create_noisy_scene(80), create_absorption(80, 0.5, 0.1), patch) > 0.9


def test_point_feature_is_retained_among_hot_samples_and_stripes():
    cube = add_noise(create_clean_scene(100, 96, 96), "pushbroom", np.random.default_rng(0))
    amplitude_map = 15.0 * ((ROW % 31 == 9) & (COL % 29 == 7))
    assert measure_retained_fraction(cube, create_absorption(100, 0.3), amplitude_map) > 0.9


def test_strong_narrow_feature_is_not_removed_as_band_correlated_noise():
    amplitude_map = 200 * np.random.default_rng(0).standard_normal((96, 96))
    # At 200 standard deviations, a loss of 1% is already twice the noise.
    assert measure_retained_fraction(create_noisy_scene(80), create_absorption(80, 0.5, 0.7), amplitude_map) > 0.99


@pytest.mark.parametrize(("band_count", "min_retained"), [(4, 0.8), (60, 0.9)])
@pytest.mark.parametrize("case", ["g8", "case2"])
@pytest.mark.parametrize(
    "feature_mask",
    [COL == 40, ROW == 17, (COL == 20) | (COL == 21) | (COL == 70), COL > 50],
    ids=["column", "row", "three_columns", "edge"],
)
def test_roads_and_field_edges_are_not_removed_as_stripes(band_count, min_retained, case, feature_mask):
    cube = add_noise(create_clean_scene(band_count, 96, 96), case, np.random.default_rng(0))
    spectrum = 0.2 + 0.1 * np.sin(np.linspace(0, 14, band_count))
    assert measure_retained_fraction(cube, spectrum, feature_mask - feature_mask.mean()) > min_retained


def test_fire_pixel_keeps_its_spectrum():
    noise_std = 0.002
    cube = add_gaussian_noise(create_clean_scene(120, 64, 64), noise_std)
    cube[:, 12, 13] += 40 * np.linspace(0, 1, 120) ** 4 * (1 + 0.3 * np.sin(np.arange(120)))
    # Removing the noise alone changes no sample by 5 standard deviations.
    assert abs(hsiclean.denoise(cube) - cube)[:, 12, 13].max() < 5 * noise_std


@pytest.mark.parametrize("case", ["g30", "case1", "photon"])
def test_band_means_are_preserved(case):
    cube = add_noise(create_clean_scene(50, 96, 96), case, np.random.default_rng(0))
    change = hsiclean.denoise(cube) - cube
    # The bound is one standard error of a band's mean: 1 / sqrt(96 * 96) = 0.0104 standard deviations.
    assert (abs(change.mean((1, 2))) < 0.01 * change.std((1, 2))).all()


@pytest.mark.parametrize("distortion", ["clipped", "quantized"])
def test_band_means_are_preserved_for_non_gaussian_noise(distortion):
    cube = add_gaussian_noise(create_clean_scene(50, 64, 64), 0.01)
    noise = np.random.default_rng(3).normal(0.1, 0.5, (4, 64, 64))
    cube[20:24] = np.clip(noise, 0, 0.6) if distortion == "clipped" else np.clip(np.round(noise * 3) / 3, -3, 3)
    change = hsiclean.denoise(cube) - cube
    # The bound is close to the standard error of these bands' means: 0.5 / 64 = 0.008.
    assert abs(change[20:24].mean((1, 2))).max() < 0.01


@pytest.mark.parametrize("band_count", [3, 40])
def test_high_snr_cube_changes_by_less_than_its_noise(band_count):
    noise_std = 0.004
    cube = add_gaussian_noise(create_clean_scene(band_count, 96, 96), noise_std)
    assert np.median((hsiclean.denoise(cube) - cube).std((1, 2))) < noise_std


def test_noiseless_cube_is_almost_unchanged():
    cube = create_clean_scene(40, 64, 64)
    # The scene's values are reflectances, so this is 0.1% of their range.
    assert abs(hsiclean.denoise(cube) - cube).max() < 1e-3


def test_error_does_not_grow_for_uncorrelated_bands():
    clean = np.concatenate([create_clean_scene(1, 96, 96, seed) for seed in range(20)])
    assert (hsiclean.denoise(add_gaussian_noise(clean, NOISE_STD)) - clean).std() < NOISE_STD


def test_strength_blends_input_and_result_linearly():
    cube = add_gaussian_noise(create_clean_scene())

    def denoise_with_strength(strength):
        return hsiclean.denoise(cube, hsiclean.Settings(strength=strength))

    assert np.array_equal(denoise_with_strength(0), cube)
    expected = 0.75 * cube + 0.25 * denoise_with_strength(1)
    # The tolerance covers a few float32 roundings of values near 1, of 1.2e-7 each.
    np.testing.assert_allclose(denoise_with_strength(0.25), expected, atol=1e-6)
