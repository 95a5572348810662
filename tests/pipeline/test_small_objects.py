"""Small objects must be preserved, and hot samples and impulses must still be replaced."""

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene
from scipy import ndimage

import hsiclean

IMAGE_SIZE = 64
NOISE_STD = 0.004
# Feature recovery restores a single band from a residual of 5.6 standard deviations. The objects have at least 25.
MAX_ERROR = 6 * NOISE_STD


def draw_positions(count, seed=0):
    """Return the rows and columns of `count` pixels that are at least 3 apart, and at least 3 from the border."""
    rng = np.random.default_rng(seed)
    grid_positions = np.array(np.divmod(rng.permutation(14 * 14)[:count], 14))
    return 3 + 4 * grid_positions + rng.integers(0, 2, grid_positions.shape)


def render_objects(spectra, blur_std):
    """Return the cube of point sources whose peaks are `spectra` (bands, objects), and the mask of the peaks."""
    objects = np.zeros((len(spectra), IMAGE_SIZE, IMAGE_SIZE))
    objects[:, *draw_positions(spectra.shape[1])] = spectra
    blurred = ndimage.gaussian_filter(objects, (0, blur_std, blur_std))
    return blurred * objects.max() / blurred.max(), objects.any(0)


def create_background(band_count, contrast=1):
    return 0.1 + contrast * create_clean_scene(band_count, IMAGE_SIZE, IMAGE_SIZE)


def compute_error(truth, artifacts=0):
    """Return the absolute error of the output for `truth` plus noise and `artifacts`."""
    cube = add_gaussian_noise(truth + artifacts, NOISE_STD)
    return abs(hsiclean.denoise(cube, axes="bands,rows,cols") - truth)


def draw_hot_samples(band_count, rate):
    """Return a cube that is 0, or 50 to 150 noise standard deviations in a fraction `rate` of the samples."""
    rng = np.random.default_rng(2)
    shape = (band_count, IMAGE_SIZE, IMAGE_SIZE)
    return NOISE_STD * rng.uniform(50, 150, shape) * (rng.random(shape) < rate)


@pytest.mark.parametrize("band_count", [4, 10, 16])
@pytest.mark.parametrize(("fire_count", "blur_std"), [(1, 0), (6, 0.45), (40, 0), (20, 0.7)])
def test_fires_in_the_last_band_are_preserved(band_count, fire_count, blur_std):
    spectrum = 60 * NOISE_STD * 0.08 ** np.arange(band_count)[::-1]
    fires, peak_mask = render_objects(np.outer(spectrum, np.ones(fire_count)), blur_std)
    assert compute_error(create_background(band_count) + fires)[:, peak_mask].max() < MAX_ERROR


@pytest.mark.parametrize(("object_count", "blur_std"), [(3, 0), (12, 0), (12, 0.5), (45, 0.5)])
def test_primary_colors_of_small_objects_are_preserved_in_rgb(object_count, blur_std):
    colors = 120 * NOISE_STD * np.eye(3)[:, np.arange(object_count) % 3]
    objects, peak_mask = render_objects(colors, blur_std)
    assert compute_error(create_background(3) + objects)[:, peak_mask].max() < MAX_ERROR


def test_many_unblurred_objects_that_differ_from_the_background_in_all_bands_are_preserved():
    colors = NOISE_STD * (70 * np.eye(4)[:, np.arange(60) % 4] - 5)
    objects, peak_mask = render_objects(colors, 0)
    # Only the dominant band is tested: 5 standard deviations in the others are at the detection limit.
    dominant_mask = peak_mask & (objects > 0)
    assert compute_error(create_background(4, contrast=0.02) + objects)[dominant_mask].max() < MAX_ERROR


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize("star_count", [35, 100])
def test_star_field_is_not_removed_as_impulse_noise(band_count, star_count):
    spectra = np.zeros((band_count, star_count))
    spectra[0] = NOISE_STD * np.random.default_rng(3).uniform(25, 50, star_count)
    stars, peak_mask = render_objects(spectra, 0)
    assert compute_error(create_background(band_count, contrast=0.03) + stars)[:, peak_mask].max() < MAX_ERROR


@pytest.mark.parametrize("band_count", [10, 40])
def test_blurred_source_is_preserved_among_hot_samples(band_count):
    spectra = np.zeros((band_count, 5))
    spectra[band_count // 2] = 150 * NOISE_STD
    # The adjacent pixels get 6% of the peak.
    sources, peak_mask = render_objects(spectra, 0.42)
    hot_samples = draw_hot_samples(band_count, 0.002) * ~peak_mask
    error = compute_error(create_background(band_count, contrast=0.2) + sources, hot_samples)
    assert error[:, peak_mask].max() < MAX_ERROR
    assert np.median(error[hot_samples > 0]) < MAX_ERROR


@pytest.mark.parametrize("band_count", [3, 6, 10, 31])
def test_population_of_hot_samples_is_replaced(band_count):
    hot_samples = draw_hot_samples(band_count, 0.005)
    error = compute_error(create_background(band_count, contrast=0.2), hot_samples)
    # A replaced sample loses at least half of its excess. 10% may stay, which covers those that share a pixel or are
    # adjacent: 0.005 * (8 + band_count) of them, of which most are still replaced.
    assert np.mean((error < hot_samples / 2)[hot_samples > 0]) > 0.9


@pytest.mark.parametrize("band_count", [4, 10])
def test_salt_noise_is_replaced(band_count):
    truth = create_background(band_count, contrast=0.5)
    salt_mask = np.random.default_rng(4).random(truth.shape) < 0.04
    cube = np.where(salt_mask, 1, add_gaussian_noise(truth, 0.03))
    error = abs(hsiclean.denoise(cube, axes="bands,rows,cols") - truth)
    # The input's error is at least 0.4. An interpolated sample has the error of the scene's texture.
    assert error[salt_mask].mean() < 0.04


@pytest.mark.parametrize("band_count", [20, 40])
def test_unsaturated_sample_in_saturated_panel_is_preserved(band_count):
    saturation_level = 1.3
    truth = create_background(band_count)
    truth[:, 20:30, 20:30] = np.linspace(1, 1.6, band_count)[:, None, None]
    unsaturated_sample = (band_count - 3, 24, 25)
    truth[unsaturated_sample] = saturation_level - 30 * NOISE_STD
    cube = np.minimum(add_gaussian_noise(truth, NOISE_STD), saturation_level)
    assert abs(hsiclean.denoise(cube, axes="bands,rows,cols") - truth)[unsaturated_sample] < MAX_ERROR


def test_clipped_noise_on_dark_background_is_not_taken_for_impulses():
    object_mask = np.hypot(*(np.indices((IMAGE_SIZE, IMAGE_SIZE)) - 30)) < 10
    truth = create_background(1) * object_mask
    cube = np.maximum(add_gaussian_noise(truth, NOISE_STD), 0)
    result = hsiclean.denoise(cube, axes="bands,rows,cols", flags=True)
    assert not (result.flags == hsiclean.Flag.REPLACED).any()


@pytest.mark.parametrize("model", ["dibd-fast", "dibd-paper"])
def test_pixel_outside_training_range_is_returned_unchanged(model):
    cube = add_gaussian_noise(create_background(20, contrast=0.05)[:, :40, :40], NOISE_STD)
    # Far above the scene in half of the bands, and with one further spike, as in a corrupt pixel.
    cube[10:, 17, 23] += 500 * NOISE_STD
    cube[14, 17, 23] += 2000 * NOISE_STD
    denoised = hsiclean.denoise(cube, hsiclean.Settings(model), axes="bands,rows,cols")
    np.testing.assert_array_equal(denoised[:, 17, 23], cube[:, 17, 23])
