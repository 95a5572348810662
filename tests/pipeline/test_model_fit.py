"""Parameter recovery: each part of the scene model is estimated from data that is drawn from the model."""

import numpy as np
import pytest
from random_scenes import generate_random_scene
from scipy import ndimage, stats

import hsiclean
from hsiclean.core.masks import FULL_SLICE, create_masked_cube
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import LINE_Z_THRESHOLD, compute_reduced_chi_square_quantile, compute_student_t_quantile
from hsiclean.pipeline.estimation.imputation import impute_samples
from hsiclean.pipeline.projection import project_components
from hsiclean.pipeline.recovery.matched_filters import MatchedFilterBank
from hsiclean.pipeline.section import estimate_section_models

# Of the four components, in noise variances.
SIGNAL_VARIANCES = np.array([900, 100, 16, 3])
IMAGE_SIZE = 100
BAND_COUNT = 48
BAND_MEAN = 50
# Smoothing white noise with this kernel keeps its variance, and gives adjacent samples this correlation.
SMOOTHING_KERNEL = np.array([1, 3, 1]) / np.sqrt(11)
SMOOTHED_CORRELATION = 6 / 11


class SyntheticScene:
    """cube = BAND_MEAN + noise_std * (loadings @ components + unit noise), with smooth loadings and components."""

    def __init__(self, band_count=BAND_COUNT, seed=0):
        self.rng = np.random.default_rng(seed)
        rank = min(band_count, len(SIGNAL_VARIANCES))
        cosines = np.cos(np.outer(np.linspace(0, np.pi, band_count), np.arange(rank)))
        self.loadings, _ = np.linalg.qr(cosines)
        white_images = self.rng.standard_normal((rank, IMAGE_SIZE, IMAGE_SIZE))
        components = ndimage.gaussian_filter(white_images, (0, 4, 4)).reshape(rank, -1)
        # Give the components a sample mean of exactly 0 and a sample covariance of exactly the identity.
        orthonormal_components, _ = np.linalg.qr((components - components.mean(1, keepdims=True)).T)
        components = orthonormal_components.T * IMAGE_SIZE
        scaled_loadings = self.loadings * np.sqrt(SIGNAL_VARIANCES[:rank])
        self.signal = (scaled_loadings @ components).reshape(band_count, IMAGE_SIZE, IMAGE_SIZE)
        self.noise = self.rng.standard_normal(self.signal.shape)
        self.noise_std = np.exp(0.5 * np.sin(np.linspace(0, 4, band_count)))

    def create_cube(self, additive_term=0.0):
        """Return the (bands, rows, cols) cube, plus `additive_term` in noise standard deviations."""
        return BAND_MEAN + self.noise_std[:, None, None] * (self.signal + self.noise + additive_term)


def estimate_cube(cube):
    (estimate,) = estimate_section_models(create_masked_cube(cube), ThreadPool())
    return estimate


def fit_model(cube):
    return estimate_cube(cube).model


def impute_cube(estimate):
    masked_cube, model = estimate
    return impute_samples(model, model.whiten_chunk(masked_cube.get_chunk(FULL_SLICE)))


# A standard deviation from 10,000 pixels has a standard error of 0.7%, so 3% is four standard errors. The larger
# tolerances are empirical: the patch estimator (below 14 bands) uses as little as an eighth of the pixels, and at 14
# bands the four factors leave few degrees of freedom.
@pytest.mark.parametrize(
    ("band_count", "relative_tolerance"), [(1, 0.08), (4, 0.1), (13, 0.08), (14, 0.06), (48, 0.03), (300, 0.03)]
)
def test_gaussian_noise_gives_band_std_and_no_artifacts(band_count, relative_tolerance):
    scene = SyntheticScene(band_count)
    model = fit_model(scene.create_cube())
    np.testing.assert_allclose(model.noise.std, scene.noise_std, rtol=relative_tolerance)
    # Four standard errors of the mean in the noisiest band: 4 * 1.65 / 100.
    np.testing.assert_allclose(model.mean, BAND_MEAN, atol=0.07)
    assert not model.has_artifacts
    assert model.noise.signal_dependence is None
    assert model.noise.band_correlation is None


def test_subspace_matches_true_loadings_and_variances():
    scene = SyntheticScene()
    subspace = fit_model(scene.create_cube()).subspace
    # The weakest variance, 3, has a standard error of sqrt((4 * 3 + 2) / 10,000) = 0.037, so 5% is four of them.
    np.testing.assert_allclose(subspace.signal_variance[:4], SIGNAL_VARIANCES, rtol=0.05)
    # Spurious components total less than the spread of the noise eigenvalues, 2 * sqrt(48 / 10,000) = 0.14.
    assert subspace.signal_variance[4:].sum() < 0.1
    # Sampling error alone gives the weakest axis a cosine of 0.999. The margin is for errors in the noise estimate.
    cosines = abs(np.diag(scene.loadings.T @ subspace.loadings[:, :4]))
    assert (cosines > 0.995).all()


def test_subspace_includes_smooth_component_below_marchenko_pastur_edge():
    """The component's variance is 0.09, and unsmoothed PCA detects only those above sqrt(200 / 10,000) = 0.14."""
    scene = SyntheticScene(200)
    unit_loading = np.cos(np.linspace(0, 5 * np.pi, 200)) / 10
    low_snr_signal = 0.3 * np.sqrt(2) * unit_loading[:, None, None] * np.sin(np.arange(IMAGE_SIZE) / 9)
    subspace = fit_model(scene.create_cube(low_snr_signal)).subspace
    # An unrelated fifth axis would give about sqrt(1 / 200) = 0.07, and the exact one 1.
    assert np.linalg.norm(subspace.projection_matrix @ unit_loading) > 0.8


def test_signal_dependence_matches_true_slope():
    slope = 0.05
    scene = SyntheticScene()
    scene.noise *= np.sqrt(1 + slope * scene.signal)
    noise = fit_model(scene.create_cube()).noise
    # One band's slope, from 4,000 pixels with a signal std of 4.6, has a standard error of 10%. The median's is less.
    assert np.median(noise.signal_dependence) == pytest.approx(slope, rel=0.1)


def test_band_correlation_matches_spectral_smoothing():
    scene = SyntheticScene(96)
    scene.noise = ndimage.convolve1d(scene.noise, SMOOTHING_KERNEL, 0, mode="wrap")
    noise = fit_model(scene.create_cube()).noise
    # Empirical tolerances: the power of the lowest sixth of the frequencies is extrapolated, not measured.
    assert np.median(np.diag(noise.band_correlation, 1)) == pytest.approx(SMOOTHED_CORRELATION, abs=0.05)
    assert np.median(noise.std / scene.noise_std) == pytest.approx(1, abs=0.05)


def test_spatial_correlation_matches_spatial_smoothing():
    scene = SyntheticScene()
    for axis in (1, 2):
        scene.noise = ndimage.convolve1d(scene.noise, SMOOTHING_KERNEL, axis)
    noise = fit_model(scene.create_cube()).noise
    # Two standard errors of one band's standard deviation from 2,500 blocks. Both values are medians over the bands.
    assert noise.spatial_correlation == pytest.approx(SMOOTHED_CORRELATION, abs=0.03)
    assert np.median(noise.std / scene.noise_std) == pytest.approx(1, abs=0.03)


def test_noise_scale_map_matches_two_regions():
    left_scale = 0.3
    scene = SyntheticScene()
    scene.noise[..., : IMAGE_SIZE // 2] *= left_scale
    estimate = estimate_cube(scene.create_cube())
    scale_map = project_components(estimate, "components", ThreadPool()).noise_scale_map
    scale_map = scale_map * np.median(estimate.model.noise.std / scene.noise_std)
    # Empirical tolerance, far below the factor of 3.3 between the regions.
    assert [np.median(half) for half in np.hsplit(scale_map, 2)] == pytest.approx([left_scale, 1], rel=0.07)


@pytest.mark.parametrize("direction", ["columns", "rows"])
@pytest.mark.parametrize(
    ("band_count", "striped_fraction", "offset_std", "max_relative_error"),
    [(48, 0.05, 4, 0.1), (48, 1, 1, 0.25), (6, 0.05, 4, 0.3), (6, 1, 1, 0.7)],
)
def test_stripe_offsets_match_true_offsets(direction, band_count, striped_fraction, offset_std, max_relative_error):
    """The limits are below the fraction of the offsets that lies in the signal subspace, where spectra cannot show it.

    That fraction is sqrt(4 / band_count): 0.29 for 48 bands, and 0.82 for 6.
    """
    scene = SyntheticScene(band_count)
    offsets = scene.rng.normal(0, offset_std, (band_count, IMAGE_SIZE))
    offsets *= scene.rng.random(offsets.shape) < striped_fraction
    cube = scene.create_cube(offsets[:, None])
    model = fit_model(cube if direction == "columns" else cube.swapaxes(1, 2))
    error = getattr(model, direction).offset / scene.noise_std[:, None] - offsets
    # The mean offset of a band is part of the band's mean.
    error -= error.mean(1, keepdims=True)
    assert error.std() < max_relative_error * offsets.std()


def test_stripe_gains_correlate_with_true_gains():
    scene = SyntheticScene()
    gains = scene.rng.normal(0, 0.05, (BAND_COUNT, 1, IMAGE_SIZE))
    model = fit_model(scene.create_cube(gains * (scene.signal + 20)))
    # A gain's standard error, 1 / (sqrt(100) * signal std of 4.6) = 0.022, limits the correlation to about 0.9.
    assert np.corrcoef(model.columns.gain.ravel(), gains.ravel())[0, 1] > 0.8


@pytest.mark.parametrize("dither_std", [0, 0.05])
def test_dead_columns_are_detected_exactly(dither_std):
    scene = SyntheticScene()
    dead_mask = scene.rng.random((BAND_COUNT, IMAGE_SIZE)) < 0.02
    cube = np.where(dead_mask[:, None], 45 + dither_std * scene.noise, scene.create_cube())
    assert np.array_equal(fit_model(cube).columns.dead_mask, dead_mask)


def test_partial_stripes_are_masked():
    scene = SyntheticScene()
    stripes = np.zeros_like(scene.signal)
    stripes[10, 21:49, 30:90:20] = 4
    stripes[20, 56:91, 5:70:30] = -4
    masked_cube, model = estimate_cube(scene.create_cube(stripes))
    dead_mask = model.compute_dead_mask(masked_cube.get_chunk(FULL_SLICE))
    assert dead_mask[stripes != 0].all()
    # The mask extends beyond a stripe's ends. Masking the six whole columns would be 3.2 times the stripes' samples.
    assert dead_mask.sum() < 3 * np.count_nonzero(stripes)


def test_oscillating_column_is_not_partial_stripe():
    scene = SyntheticScene()
    stripes = np.zeros_like(scene.signal)
    stripes[10, 21:49, 30:90:20] = 4
    stripes[10, :, 10] = 12 * np.sin(np.arange(IMAGE_SIZE) / 8)
    partial_stripe_mask = fit_model(scene.create_cube(stripes)).columns.partial_stripe_mask
    assert partial_stripe_mask[10, :, 30].any()
    assert not partial_stripe_mask[10, :, 10].any()


# A rate from 4,000 pixels has a standard error of at most 0.008, so 0.03 is four of them. Random-valued impulses get
# more, because those near their prediction are indistinguishable from inliers.
@pytest.mark.parametrize(("kind", "rate_tolerance"), [("exact", 0.03), ("dithered", 0.03), ("random_valued", 0.05)])
def test_impulse_bands_and_rates_match_true_values(kind, rate_tolerance):
    impulse_bands = [5, 20, 33]
    rates = np.array([0.05, 0.3, 0.6])
    scene = SyntheticScene()
    shape = (len(impulse_bands), IMAGE_SIZE, IMAGE_SIZE)
    values = scene.rng.uniform(20, 80, shape) if kind == "random_valued" else scene.rng.choice([35.0, 70.0], shape)
    values += scene.rng.normal(0, 0.05 if kind == "dithered" else 0, shape)
    is_impulse = scene.rng.random(shape) < rates[:, None, None]
    cube = scene.create_cube()
    cube[impulse_bands] = np.where(is_impulse, values, cube[impulse_bands])
    model = fit_model(cube)
    assert model.impulses.band_indices.tolist() == impulse_bands
    np.testing.assert_allclose(model.impulses.rate[:, 0], rates, atol=rate_tolerance)
    # Empirical. Ignoring the impulses would overestimate their bands' noise several times.
    np.testing.assert_allclose(model.noise.std, scene.noise_std, rtol=0.15)


@pytest.mark.parametrize("band_count", [8, 48])
def test_hot_samples_and_rate_match_true_values(band_count):
    hot_rate = 0.002
    scene = SyntheticScene(band_count)
    hot_mask = scene.rng.random(scene.signal.shape) < hot_rate
    estimate = estimate_cube(scene.create_cube(40.0 * hot_mask))
    detected_mask = np.zeros((band_count, IMAGE_SIZE**2), bool)
    detected_mask[impute_cube(estimate).hot_indices] = True
    # Empirical. With 8 bands, 1.4% of the hot samples have a second one in their pixel, which can mask them.
    error_count = np.count_nonzero(detected_mask != hot_mask.reshape(detected_mask.shape))
    assert error_count < 0.03 * hot_mask.sum()
    # The rate is counted on 4,000 pixels. With 8 bands that is 64 hot samples, so 30% is 2.4 standard errors.
    assert estimate.model.hot_rate == pytest.approx(hot_rate, rel=0.3)


def test_imputation_error_is_below_least_squares_error():
    scene = SyntheticScene()
    missing_mask = scene.rng.random(scene.signal.shape) < 0.3
    estimate = estimate_cube(np.where(missing_mask, np.nan, scene.create_cube()))
    imputed = impute_cube(estimate).values.reshape(scene.signal.shape)
    # The prediction error of least squares with 4 components and 70% of the bands. The spatial prior only lowers it.
    least_squares_error = np.sqrt(4 / (0.7 * BAND_COUNT - 5))
    assert (imputed - scene.signal)[missing_mask].std() < least_squares_error


@pytest.mark.parametrize("degrees_of_freedom", [10, 50, 400])
def test_quantile_approximations_match_scipy(degrees_of_freedom):
    tail_probability = stats.norm.sf(LINE_Z_THRESHOLD)
    expected_chi_square = stats.chi2.isf(tail_probability, degrees_of_freedom) / degrees_of_freedom
    expected_t = stats.t.isf(tail_probability, degrees_of_freedom)
    # Both approximations are asymptotic. The tolerance covers their error at 10 degrees of freedom.
    chi_square = compute_reduced_chi_square_quantile(degrees_of_freedom, LINE_Z_THRESHOLD)
    assert chi_square == pytest.approx(expected_chi_square, rel=0.03)
    assert compute_student_t_quantile(degrees_of_freedom, LINE_Z_THRESHOLD) == pytest.approx(expected_t, rel=0.03)


def test_matched_filter_calibration_removes_false_alarms_from_correlated_bands():
    pixel_count = 5000
    rng = np.random.default_rng(0)
    z_scores = rng.standard_normal((BAND_COUNT, pixel_count), np.float32)
    z_scores[20:26] = (z_scores[20:26] + rng.standard_normal(pixel_count)) / np.sqrt(2)
    filter_bank = MatchedFilterBank(None, z_scores)
    # The sum of the six bands has a standard deviation of 1.87, so about 0.7% of the pixels exceed a threshold of 5.
    assert filter_bank.detect_features(z_scores).any(0).mean() > 0.003
    # At most two pixels.
    assert filter_bank.calibrate_tails(z_scores).detect_features(z_scores).any(0).mean() < 0.0005


def test_loading_refit_preserves_misregistration_signal_outside_subspace():
    """Misregistration adds the spatial derivative of a strong component, with too little variance for PCA to detect."""
    band_count = 120
    scene = SyntheticScene(band_count)
    texture = scene.rng.standard_normal((IMAGE_SIZE, IMAGE_SIZE))
    scene.signal += 40 * scene.loadings[:, :1, None] * texture
    derivative = np.pad(texture[:, 2:] - texture[:, :-2], ((0, 0), (1, 1)))
    band_shift = 0.2 * np.cos(np.linspace(0, 7 * np.pi, band_count)) / np.sqrt(band_count / 2)
    misregistration = band_shift[:, None, None] * derivative
    difference = hsiclean.denoise(scene.create_cube(misregistration)) - hsiclean.denoise(scene.create_cube())
    difference /= scene.noise_std[:, None, None]
    # The preserved fraction. Empirical limit: projection on the subspace alone would give about 0.
    assert np.sum(difference * misregistration) / np.sum(misregistration**2) > 0.7


def test_high_rank_scene_with_low_noise_has_no_band_correlation():
    assert fit_model(generate_random_scene(2901, has_structures=False).noisy).noise.band_correlation is None
