"""`--network-only`: a noise estimate and the network, and no other stage."""

import json

import numpy as np
import pytest
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene, load_cube, save_cube

from hsiclean import HsicleanError, Settings, denoise, denoise_file
from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.engines import load_engine
from hsiclean.denoisers.network_input import NetworkInput
from hsiclean.pipeline.band_normalization import estimate_band_noise_std, normalize_bands

CLEAN_CUBE = create_clean_scene(16, 32, 32)
NOISY_CUBE = add_gaussian_noise(CLEAN_CUBE, 30 / 255)
PAPER_SETTINGS = Settings("dibd-paper", network_only=True)


def test_noise_estimate_ignores_texture_that_bands_share():
    rng = np.random.default_rng(0)
    noise_std = np.linspace(1, 2, 24)
    cube = 50 * rng.standard_normal((128, 128)) + noise_std[:, None, None] * rng.standard_normal((24, 128, 128))
    # The median of 4096 coefficients has a relative standard error of 1.8%. This allows four of those.
    assert estimate_band_noise_std(cube, np.ones((128, 128), bool)) / noise_std == pytest.approx(1, abs=0.072)


def test_output_equals_network_applied_to_normalized_bands(hsiclean, tmp_path):
    save_cube(tmp_path / "in.tif", NOISY_CUBE)
    summary = json.loads(
        hsiclean("denoise", "in.tif", "out.tif", "--model", "dibd-paper", "--network-only", "--json").stdout
    )
    network_input, mean, noise_std = normalize_bands(NOISY_CUBE, np.ones((32, 32), bool))
    batch = NetworkInput(*(np.ascontiguousarray(field[None]) for field in network_input))
    expected = load_engine(find_card("dibd-paper"), "onnx", "cpu")(batch)[0] * noise_std + mean
    output, metadata = load_cube(tmp_path / "out.tif")
    np.testing.assert_allclose(output, expected, atol=1e-4)  # a thousandth of the noise
    assert '"network_only": true' in metadata.provenance["settings"]
    assert (summary["denoised_bands"], summary["repaired_pixels"], summary["striped_bands"]) == (16, 0, 0)


@pytest.mark.parametrize("model", ["dibd-paper", "dibd-fast"])
def test_gaussian_noise_is_reduced_in_any_units(model):
    output = denoise(NOISY_CUBE, Settings(model, network_only=True))
    assert compute_mean_psnr(output, CLEAN_CUBE) > compute_mean_psnr(NOISY_CUBE, CLEAN_CUBE) + 8
    rescaled = denoise(1e6 * NOISY_CUBE.astype(float) + 1e9, Settings(model, network_only=True))
    np.testing.assert_allclose((rescaled - 1e9) / 1e6, output, atol=1e-4)  # a thousandth of the noise


def test_hot_samples_are_corrected_only_by_full_pipeline():
    cube = add_gaussian_noise(create_clean_scene(40, 48, 48), 0.01)
    hot_mask = np.random.default_rng(0).random(cube.shape) < 0.002
    cube[hot_mask] += 5
    assert np.median(denoise(cube)[hot_mask]) < 1
    assert np.median(denoise(cube, Settings(network_only=True))[hot_mask]) > 4


def test_invalid_samples_and_constant_band_are_unchanged():
    cube = np.rint(1000 * NOISY_CUBE).astype(np.int16)
    cube[3] = 7
    cube[:, :3] = cube[5, 20, 20] = -9999
    output = denoise(cube, PAPER_SETTINGS, nodata=-9999)
    assert output.dtype == np.int16
    assert np.array_equal(output == -9999, cube == -9999)
    assert np.array_equal(output[3], cube[3])


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 9), (40, 2, 2)])
def test_cube_too_small_for_noise_estimate_is_unchanged(shape):
    cube = np.random.default_rng(0).random(shape, np.float32)
    np.testing.assert_array_equal(denoise(cube, PAPER_SETTINGS, axes="bands,rows,cols"), cube)


@pytest.mark.parametrize("network_only", [False, True])
def test_paper_model_does_not_increase_error_at_high_snr(network_only):
    noisy = add_gaussian_noise(CLEAN_CUBE, 2e-4)
    output = denoise(noisy, Settings("dibd-paper", network_only=network_only))
    assert compute_mean_psnr(output, CLEAN_CUBE) >= compute_mean_psnr(noisy, CLEAN_CUBE)


@pytest.mark.parametrize("option", ["guide", "uncertainty", "report", "keep", "keep_gas"])
def test_option_that_needs_another_stage_is_rejected(tmp_path, option):
    source = save_cube(tmp_path / "in.tif", NOISY_CUBE)
    with pytest.raises(HsicleanError, match=f"--network-only cannot be combined with --{option.replace('_', '-')}"):
        denoise_file(source, tmp_path / "out.tif", PAPER_SETTINGS, **{option: tmp_path / "other.tif"})
    assert list(tmp_path.iterdir()) == [source]
