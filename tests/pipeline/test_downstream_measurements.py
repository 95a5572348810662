"""Quantities that analysts compute from the output: detection scores, gas mass, and the uncertainty of each sample."""

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene

import hsiclean
from hsiclean import Flag
from hsiclean.evaluation.simulation.cases import add_noise
from hsiclean.evaluation.simulation.scenes import create_synthetic_scene

NOISE_STD = 0.01
ROW, COL = np.indices((96, 96))
BAND = np.arange(120)
GAS_ABSORBANCE = sum(
    depth * np.exp(-0.5 * ((BAND - center) / 0.7) ** 2)
    for center, depth in ((84, 1), (87, 0.6), (91, 0.9), (94, 0.5), (98, 0.8))
)
GAS_BANDS = slice(78, 105)


@pytest.fixture(scope="module")
def clean_cube():
    return create_clean_scene(120, 96, 96, seed=7)


def fit_matched_filter(cube, signature):
    """Return the filter's weights for the cube's own covariance, scaled so that `signature` scores 1."""
    spectra = cube.reshape(len(cube), -1).astype(float)
    weights = np.linalg.solve(np.cov(spectra), signature)
    return weights / (weights @ signature)


def apply_matched_filter(cube, weights):
    return np.tensordot(weights, cube - cube.mean((1, 2), keepdims=True), 1)


def measure_retrieved_mass_ratio(cube, keep_gas):
    """Add a plume to `cube`, and return the mass that a matched filter retrieves after denoising over that before."""
    mean_spectrum = cube.mean((1, 2))
    signature = -(mean_spectrum * GAS_ABSORBANCE)[GAS_BANDS]

    def estimate_gas_map(radiance):
        return apply_matched_filter(radiance[GAS_BANDS], fit_matched_filter(radiance[GAS_BANDS], signature))

    plume = 3 * estimate_gas_map(cube).std() * np.exp(-((ROW - 40) ** 2 + (COL - 50) ** 2) / 32)
    plume_mask = plume > 0.3 * plume.max()
    plume_cube = cube - (mean_spectrum * GAS_ABSORBANCE)[:, None, None] * plume

    def estimate_mass(with_plume, without_plume):
        return (estimate_gas_map(with_plume) - estimate_gas_map(without_plume))[plume_mask].sum()

    denoised_mass = estimate_mass(
        hsiclean.denoise(plume_cube, keep_gas=keep_gas), hsiclean.denoise(cube, keep_gas=keep_gas)
    )
    return denoised_mass / estimate_mass(plume_cube, cube)


def test_plume_mass_is_retrieved_with_keep_gas(clean_cube):
    mass_ratio = measure_retrieved_mass_ratio(add_gaussian_noise(clean_cube, NOISE_STD), keep_gas=GAS_ABSORBANCE)
    # The ideal ratio is 1. The margin of 12% is empirical: the filter is refitted to the denoised cube.
    assert 0.88 < mass_ratio < 1.12


def test_most_plume_mass_is_retrieved_by_default_at_high_snr():
    # Residual reinjection needs as many strong components as an airborne spectrometer's scene has.
    diverse_scene = create_synthetic_scene(120, 96, 96, np.random.default_rng(7), endmember_count=40)
    mass_ratio = measure_retrieved_mass_ratio(add_gaussian_noise(diverse_scene, 0.0003), keep_gas=None)
    # The lower bound is empirical. Without `keep_gas`, the plume's margins are below the detection threshold.
    assert 0.7 < mass_ratio < 1.12


@pytest.mark.parametrize("spectrum_scale", [1e-3, 1e4])
def test_protected_material_keeps_its_score_in_isolated_pixels(clean_cube, spectrum_scale):
    material = 0.4 + 0.1 * np.sin(BAND / 3) - 0.2 * np.exp(-(((BAND - 70) / 2) ** 2))
    target_mask = (ROW % 16 == 5) & (COL % 16 == 9)
    cube = add_gaussian_noise(clean_cube, NOISE_STD)
    signature = material - cube.mean((1, 2))
    input_weights = fit_matched_filter(cube, signature)
    cube += 3 * apply_matched_filter(cube, input_weights).std() * signature[:, None, None] * target_mask

    def compute_target_score(scored_cube, weights):
        return apply_matched_filter(scored_cube, weights)[target_mask].mean()

    input_score = compute_target_score(cube, input_weights)
    # At 3 standard deviations the targets are below the detection threshold, so they are attenuated by default.
    assert compute_target_score(hsiclean.denoise(cube), input_weights) < 0.7 * input_score
    output = hsiclean.denoise(cube, keep=spectrum_scale * material)
    # The standard error of the mean score of 36 targets at 3 standard deviations is 1 / (3 * 6) = 5.6%. The input's
    # filter sees nearly the same noise, and stays within one; a refitted filter sees other noise, and within three.
    assert compute_target_score(output, input_weights) == pytest.approx(input_score, rel=0.05)
    assert compute_target_score(output, fit_matched_filter(output, signature)) == pytest.approx(input_score, rel=0.15)
    # Protection must still let denoising remove about 90% of the noise variance.
    assert (output - clean_cube).std() < NOISE_STD / 3


@pytest.mark.parametrize("band_count", [4, 31, 120])
@pytest.mark.parametrize("case", ["g4", "g50", "photon", "case5"])
def test_two_sigma_coverage_is_near_95_percent_on_edges_and_flat_regions(band_count, case):
    clean = create_clean_scene(band_count, 96, 96, seed=7)
    result = hsiclean.denoise(add_noise(clean, case, np.random.default_rng(0)), uncertainty=True)
    is_covered = abs(result.cube - clean) < 2 * result.uncertainty
    # For Gaussian errors, coverages of 0.90 and 0.98 mean an uncertainty 18% too small and 16% too large.
    assert 0.9 < is_covered.mean() < 0.98
    gradient = np.hypot(*np.gradient(clean.mean(0)))
    edge_mask = gradient > np.quantile(gradient, 0.8)
    flat_mask = gradient < np.quantile(gradient, 0.4)
    for region_mask in (edge_mask, flat_mask):
        # Likewise, 0.88 and 0.99 allow 22% too small and 29% too large.
        assert 0.88 < is_covered[:, region_mask].mean() < 0.99


def test_flags_identify_each_treatment_and_replaced_samples_are_more_uncertain(clean_cube):
    dead_column = np.s_[9, :, 40]
    hot_sample = np.s_[11, 50, 60]
    missing_sample = np.s_[20, 5, 5]
    point_feature = np.s_[60:64, 70, 70]
    saturated_region = np.s_[:30, 20:24, 20:24]
    cube = add_gaussian_noise(clean_cube, NOISE_STD)
    cube[dead_column] = 0.3
    cube[hot_sample] = 3
    cube[missing_sample] = np.nan
    cube[point_feature] -= 12 * NOISE_STD
    cube[saturated_region] = 1.5

    result = hsiclean.denoise(cube, uncertainty=True, flags=True)

    assert (result.flags[dead_column] == Flag.REPLACED).all()
    assert result.flags[hot_sample] == Flag.REPLACED
    assert result.flags[missing_sample] == Flag.NO_DATA
    assert np.isnan(result.uncertainty[missing_sample])
    assert (result.flags[point_feature] == Flag.PUT_BACK).all()
    # In band 11 the hot sample is the maximum, so the region is not at the upper bound.
    assert (np.delete(result.flags[saturated_region], 11, 0) == Flag.CLIPPED).all()
    # The 16 saturated pixels are 0.17% of the cube, so the bound allows few false alarms.
    assert np.mean(result.flags > 0) < 0.003
    # A replaced sample has at least twice the error variance: sqrt(2) = 1.41, less a margin for the scene's variation.
    assert result.uncertainty[dead_column].mean() > 1.3 * result.uncertainty[9, :, 42].mean()
