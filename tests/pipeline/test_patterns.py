"""The structured noise of delivered products is removed, and scene content that resembles it is preserved.

A tolerance marked "empirical" is a regression bound that has no derivation.
"""

import numpy as np
import pytest
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene
from scipy import ndimage

import hsiclean
from hsiclean.core.masks import create_masked_cube
from hsiclean.core.parallel import ThreadPool
from hsiclean.evaluation.simulation.cases import add_noise
from hsiclean.evaluation.simulation.ortho import OrthoGeometry
from hsiclean.pipeline.section import estimate_section_models

NOISE_STD = 0.02
BAND_COUNT = 48
IMAGE_SIZE = 112
ROW, COL = np.indices((IMAGE_SIZE, IMAGE_SIZE))


def create_scene(band_count=BAND_COUNT):
    return create_clean_scene(band_count, IMAGE_SIZE, IMAGE_SIZE)


def denoise_cube(cube, **settings):
    return hsiclean.denoise(cube.astype(np.float32), hsiclean.Settings(**settings), axes="bands,rows,cols")


def estimate_model(cube):
    (estimate,) = estimate_section_models(create_masked_cube(cube.astype(np.float32)), ThreadPool())
    return estimate.model


def compute_rmse(cube, truth):
    """Return the error inside the footprint of `truth`. It is NaN if `cube` has a NaN there."""
    return np.sqrt(np.mean((cube - truth)[np.isfinite(truth)] ** 2))


def compute_psnr_loss(cube, baseline_cube, truth):
    """Return how much lower the PSNR of the denoised `cube` is than that of the denoised `baseline_cube`, in dB."""
    return compute_mean_psnr(denoise_cube(baseline_cube), truth) - compute_mean_psnr(denoise_cube(cube), truth)


def compute_retained_fraction(residual, signal):
    """Return the coefficient of the regression of `residual` on `signal`."""
    return np.sum(residual * signal) / np.sum(signal**2)


def compute_across_track(angle_degrees):
    """Return each pixel's coordinate across lines at `angle_degrees` from the columns, in pixels."""
    return COL * np.cos(np.radians(angle_degrees)) + ROW * np.sin(np.radians(angle_degrees))


def orthorectify_cube(cube, interpolation_order, angle_degrees, roll=()):
    """Resample `cube` onto a rotated map grid, with NaN outside its footprint."""
    zoom = 1.0 if interpolation_order else 1.15
    geometry = OrthoGeometry(interpolation_order, np.radians(angle_degrees), zoom, roll)
    coordinates = geometry.compute_sensor_coordinates(cube.shape[1:], (IMAGE_SIZE + 24, IMAGE_SIZE + 24))
    footprint_mask = ((coordinates >= 0) & (coordinates <= IMAGE_SIZE - 1)).all(0)
    return np.where(footprint_mask, geometry.resample_images(cube, coordinates), np.nan)


def create_periodic_noise(band_count=BAND_COUNT, angle_degrees=30, period=5.3, phase_per_band=0.15):
    band_phase = phase_per_band * np.arange(band_count)[:, None, None]
    return 1.5 * NOISE_STD * np.sin(2 * np.pi * compute_across_track(angle_degrees) / period + band_phase)


def add_cosmic_rays(cube, ray_count=150):
    """Return a copy with hits of 1 to 3 bands by 1 or 2 columns, and with isolated hot samples."""
    rng = np.random.default_rng(5)
    cube = cube.copy()
    for band, row, col in rng.integers(2, np.array(cube.shape) - 3, (ray_count, 3)):
        band_extent = rng.integers(1, 4)
        col_extent = rng.integers(1, 3)
        cube[band : band + band_extent, row, col : col + col_extent] += NOISE_STD * rng.uniform(10, 80)
    cube[rng.random(cube.shape) < 5e-4] += 30 * NOISE_STD
    return cube


@pytest.mark.parametrize(
    ("band_count", "interpolation_order", "angle_degrees", "roll"),
    [
        pytest.param(48, 1, 17, (), id="bilinear"),
        pytest.param(48, 3, -38, (), id="cubic"),
        pytest.param(48, 1, 71, (), id="near-rows"),
        pytest.param(48, 0, -12, ((1.4, 0.1, 0.5),), id="nearest-with-roll"),
        pytest.param(10, 1, 23, (), id="10-bands"),
        pytest.param(6, 0, 9, (), id="6-bands"),
    ],
)
def test_oblique_stripes_are_removed_inside_footprint(band_count, interpolation_order, angle_degrees, roll):
    clean = create_scene(band_count)
    noisy = add_gaussian_noise(clean, NOISE_STD)
    column_offsets = NOISE_STD * np.random.default_rng(3).standard_normal((band_count, 1, IMAGE_SIZE))
    truth, baseline_cube, striped_cube = (
        orthorectify_cube(cube, interpolation_order, angle_degrees, roll)
        for cube in (clean, noisy, noisy + column_offsets)
    )
    pattern = estimate_model(striped_cube).patterns[0]
    assert pattern.kind == "stripes"
    assert pattern.angle_degrees == pytest.approx(angle_degrees, abs=1)  # the step of the angle search
    baseline_rmse = compute_rmse(denoise_cube(baseline_cube), truth)
    assert compute_rmse(denoise_cube(striped_cube), truth) < 1.7 * baseline_rmse  # 4.6 dB, empirical


@pytest.mark.parametrize(("direction", "expected_angle"), [("columns", 0), ("rows", 90)])
def test_drifting_stripes_are_removed(direction, expected_angle):
    clean = create_scene()
    noisy = add_gaussian_noise(clean, NOISE_STD)
    drift = ndimage.gaussian_filter1d(np.random.default_rng(0).standard_normal(clean.shape), 12, 1)
    drift *= NOISE_STD / drift.std()
    cube = noisy + (drift if direction == "columns" else drift.swapaxes(1, 2))
    (pattern,) = estimate_model(cube).patterns
    assert pattern.kind == "drifting stripes"
    assert pattern.angle_degrees == expected_angle
    # The drift doubles the noise power, which is 3 dB, and it is spatially correlated. 4.5 dB is empirical.
    assert compute_psnr_loss(cube, noisy, clean) < 4.5


@pytest.mark.parametrize(("band_count", "angle_degrees", "period"), [(48, 30, 5.3), (48, -80, 11), (8, 55, 3.1)])
def test_periodic_noise_is_removed(band_count, angle_degrees, period):
    clean = create_scene(band_count)
    noisy = add_gaussian_noise(clean, NOISE_STD)
    cube = noisy + create_periodic_noise(band_count, angle_degrees, period, 6 / band_count)
    (pattern,) = estimate_model(cube).patterns
    # One frequency bin is 3 to 10% of these frequencies, so 1% requires the refinement.
    assert (pattern.angle_degrees, pattern.period) == pytest.approx((angle_degrees, period), rel=0.01)
    assert compute_psnr_loss(cube, noisy, clean) < 1  # empirical


def test_multiplicative_periodic_noise_is_not_overcorrected_over_water():
    clean = create_scene()
    lake_distance = np.hypot(ROW - 50, COL - 60)
    clean[:, lake_distance < 28] = 0.01
    denoised = denoise_cube(add_gaussian_noise(clean * (1 + 4 * create_periodic_noise()), NOISE_STD))
    interior_mask = lake_distance < 24
    # Subtracting the land's wave from the water would leave an error of the order of NOISE_STD. Both are empirical.
    assert compute_rmse(denoised[:, interior_mask], clean[:, interior_mask]) < 0.2 * NOISE_STD
    assert compute_rmse(denoised, clean) < 0.6 * NOISE_STD


def test_skip_stripes_keeps_periodic_noise():
    clean = create_scene()
    wave = create_periodic_noise()
    residual = denoise_cube(add_gaussian_noise(clean, NOISE_STD) + wave, skip=("stripes",)) - clean
    # The tolerance only has to separate the two outcomes, 0 and 1.
    assert compute_retained_fraction(residual, wave) == pytest.approx(1, abs=0.05)


# Each maps the across-track coordinate, in pixels, to an image.
LINEAR_STRUCTURES = {
    "crop-field": lambda x: np.sin(2 * np.pi * x / 4.4) * ((abs(ROW - 50) < 35) & (COL > 30)),
    "full-image-crop-rows": lambda x: np.sin(2 * np.pi * x / 6.2),
    "waves": lambda x: np.sin(2 * np.pi * x / 9 + 2 * np.sin(ROW / 17) + np.cos(COL / 23)),
    "roads": lambda x: 3 * np.exp(-(((x + 200) % 37 - 18) ** 2)),
    "field-edges": lambda x: 2 * np.sin(5.7 * ((x + 200) // 19)),
}


@pytest.mark.parametrize("band_count", [48, 8])
@pytest.mark.parametrize("angle_degrees", [0, 17, -52])
@pytest.mark.parametrize("structure_name", LINEAR_STRUCTURES)
def test_scene_structure_parallel_to_stripes_is_preserved(structure_name, angle_degrees, band_count):
    clean = create_scene(band_count)
    across_track = compute_across_track(angle_degrees)
    # The structure's spectrum lies in the scene's own subspace.
    left_singular_vectors = np.linalg.svd(clean.reshape(band_count, -1), full_matrices=False)[0]
    spectrum = left_singular_vectors[:, :2].sum(1)
    band_amplitude = 1.5 * NOISE_STD * spectrum[:, None, None] / spectrum.std().clip(band_count**-0.5)
    structure = band_amplitude * LINEAR_STRUCTURES[structure_name](across_track)
    centered_structure = structure - structure.mean((1, 2), keepdims=True)
    detector_offsets = np.random.default_rng(0).normal(0, NOISE_STD / 2, (band_count, 400))
    stripes = np.array([np.interp(across_track, np.arange(-200, 200), offsets) for offsets in detector_offsets])
    noisy = add_gaussian_noise(clean, NOISE_STD)
    for cube in (noisy, noisy + stripes):
        response = denoise_cube(cube + structure) - denoise_cube(cube)
        # Denoising attenuates a weak structure slightly. Removal as a pattern would leave near 0. 0.85 is empirical.
        assert compute_retained_fraction(response, centered_structure) > 0.85


def test_cosmic_rays_are_removed_and_point_source_is_preserved():
    emission_bands = (abs(np.arange(BAND_COUNT) - 20) < 2)[:, None, None]
    point_source = 40 * NOISE_STD * np.exp(-((ROW - 40) ** 2 + (COL - 70) ** 2)) * emission_bands
    background = create_scene()
    truth = background + point_source
    noisy = add_gaussian_noise(truth, NOISE_STD)
    denoised = denoise_cube(add_cosmic_rays(noisy))
    assert compute_mean_psnr(denoised, truth) > compute_mean_psnr(denoise_cube(noisy), truth) - 1  # empirical
    # 10% of the peak is 4 noise standard deviations.
    assert (denoised - background)[20, 40, 70] == pytest.approx(40 * NOISE_STD, rel=0.1)


def test_heavy_tailed_dark_current_is_removed_without_band_bias():
    clean = create_scene()
    rng = np.random.default_rng(0)
    shape = (BAND_COUNT, 1, IMAGE_SIZE)
    dark_current = NOISE_STD * (rng.normal(0, 3, shape) + rng.exponential(15, shape) * (rng.random(shape) < 0.25))
    dark_current -= np.median(dark_current, 2, keepdims=True)
    # The Gaussian noise alone has 34 dB. A bias of the dark current's mean would give under 30 dB. 39 dB is empirical.
    assert compute_mean_psnr(denoise_cube(add_gaussian_noise(clean, NOISE_STD) + dark_current), clean) > 39


def test_odd_even_band_noise_is_removed():
    clean = create_scene()
    band_sign = (-1.0) ** np.arange(BAND_COUNT)[:, None, None]
    odd_even_noise = band_sign * np.random.default_rng(0).normal(0, NOISE_STD / 2, ROW.shape)
    residual = denoise_cube(add_gaussian_noise(clean, NOISE_STD) + odd_even_noise) - clean
    # Kept as a scene component, it would remain almost entirely. 0.1 is empirical.
    assert compute_retained_fraction(residual, odd_even_noise) < 0.1


def test_noise_correlation_between_adjacent_bands_is_estimated():
    clean = create_scene(60)
    noise = np.random.default_rng(0).normal(0, NOISE_STD, (61, IMAGE_SIZE, IMAGE_SIZE))
    model = estimate_model(clean + 0.85 * noise[1:] + 0.15 * noise[:-1])
    # The true correlation is 0.85 * 0.15 / (0.85**2 + 0.15**2) = 0.17. Both tolerances are empirical.
    assert np.diag(model.noise.band_correlation, 1).mean() == pytest.approx(0.17, abs=0.04)
    white_noise_model = estimate_model(clean + 0.86 * noise[1:])
    assert len(model.subspace.signal_variance) <= len(white_noise_model.subspace.signal_variance) + 3


def test_resampled_noise_is_removed_with_12_bands():
    clean = create_scene(12)
    truth = orthorectify_cube(clean, 1, 20)
    cube = orthorectify_cube(add_gaussian_noise(clean, 2 * NOISE_STD), 1, 20)
    # Bilinear interpolation at a uniform phase correlates adjacent pixels by about 0.25. The tolerance is empirical.
    assert estimate_model(cube).noise.spatial_correlation == pytest.approx(0.27, abs=0.06)
    assert compute_rmse(denoise_cube(cube), truth) < 0.65 * compute_rmse(cube, truth)  # 3.7 dB, empirical


def test_resampled_pixels_on_sensor_grid_are_denoised():
    """Bilinear resampling leaves them over twice the mean noise variance, which must not mark them as anomalous."""
    cube = orthorectify_cube(add_noise(create_scene(100), "photon", np.random.default_rng(0)), 1, 13)
    denoised = denoise_cube(cube)
    assert np.array_equal(np.isnan(denoised), np.isnan(cube))
    is_unchanged = (denoised == cube.astype(np.float32)).all(0)
    # At most 3 of the 136 x 136 pixels.
    assert np.mean(is_unchanged) < 2e-4


def test_parallel_fields_are_not_detected_as_pattern():
    rng = np.random.default_rng(0)
    field_indices = (compute_across_track(60) // 1.7).astype(int)
    abundances = rng.random((20, 200))[:, field_indices] * 0.6 ** np.arange(20)[:, None, None]
    spectra = ndimage.gaussian_filter1d(rng.standard_normal((100, 20)), 2, 0)
    assert not estimate_model(add_gaussian_noise(np.tensordot(spectra, abundances, 1), 2e-4)).patterns


def test_directional_texture_leaking_into_all_bands_is_not_detected_as_pattern():
    rng = np.random.default_rng(0)
    textures = rng.standard_normal((BAND_COUNT + 1, 200))[:, compute_across_track(60).astype(int)]
    scene = np.linspace(0.1, 0.3, BAND_COUNT)[:, None, None] * textures[0]
    leakage = 0.25 * NOISE_STD * textures[1:]
    assert not estimate_model(add_gaussian_noise(scene + leakage, NOISE_STD)).patterns
