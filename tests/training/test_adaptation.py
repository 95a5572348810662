"""Self-supervised training on noisy cubes alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene, save_cube
from safetensors.torch import load_file

from hsiclean import Settings, denoise
from hsiclean.core.windows import Window
from hsiclean.denoisers.cards import find_card, save_model
from hsiclean.denoisers.dibd.network import load_network
from hsiclean.denoisers.network_input import compute_conditioning
from hsiclean.io import Staging
from hsiclean.training.corpus import Source
from hsiclean.training.dibd.adaptation import estimate_risk, split_holdout
from hsiclean.training.dibd.checkpoint import serialize_tensors

SMALL_BATCH_OPTIONS = ("--batch-size", 4, "--patch-size", 32, "--threads", 1)


@pytest.fixture
def noisy_directory(tmp_path):
    (tmp_path / "noisy").mkdir()
    for seed in range(2):
        cube = add_gaussian_noise(create_clean_scene(16, 96, 48, seed), seed=seed)
        save_cube(tmp_path / "noisy" / f"{seed}.tif", cube)


# The kernel (w, 1, w) gives a correlation of 2 w / (1 + 2 w**2).
@pytest.mark.parametrize(("correlation", "kernel_weight"), [(0, 0), (0.3, 0.157)])
def test_estimated_risk_matches_true_error(correlation, kernel_weight):
    torch.manual_seed(0)
    clean = torch.from_numpy(np.stack([15 * create_clean_scene(3, 96, 96, seed) for seed in range(6)]))
    clean -= clean.mean((2, 3), keepdim=True)
    noise = torch.randn(clean.shape)
    for axis in (2, 3):
        noise = noise + kernel_weight * (noise.roll(1, axis) + noise.roll(-1, axis))
        noise /= (1 + 2 * kernel_weight**2) ** 0.5
    conditioning = np.stack([compute_conditioning(cube.numpy().var((1, 2)), correlation) for cube in clean])
    inputs = (clean + noise, torch.ones_like(clean), torch.from_numpy(conditioning))
    network = load_network(find_card("dibd-fast"))
    with torch.no_grad():
        risk = estimate_risk(network, *inputs).mean().item()
        true_error = (network(*inputs) - clean).square().mean().item()
    # Recorruption adds 6% to the noise variance, which raises an error of under 0.5 by less than 0.03.
    assert risk == pytest.approx(true_error, abs=0.03)


def test_holdout_and_training_regions_partition_the_pixels():
    (training,), (holdout,) = split_holdout([Source.from_array("ramp", np.arange(5000.0).reshape(1, 50, 100))])
    first, second = (source.read(Window(0, 0, *source.shape[1:])) for source in (training, holdout))
    assert sorted([*first.ravel(), *second.ravel()]) == list(range(5000))


def test_adaptation_improves_degraded_model(tmp_path, noisy_directory, hsiclean):
    card = find_card("dibd-fast")
    network = load_network(card)
    with torch.no_grad():
        network.denoiser.branch_out.weight *= 0.5
    with Staging(True) as staging:
        weights = {"safetensors": serialize_tensors(network.state_dict())}
        save_model(replace(card, files={}), weights, tmp_path / "degraded.json", staging)
    options = ("--unlabeled", "noisy", "--init", "degraded.json", "--out", "run", "--steps", 60)
    process = hsiclean("train", *options, *SMALL_BATCH_OPTIONS, skip_export=True)
    gain_db = find_card(tmp_path / "run").scores["validation_self_supervised_gain_db"]
    assert f"decreased by {gain_db:.2f} dB" in process.stderr
    clean = create_clean_scene(16, 64, 64, 7)
    noisy = add_gaussian_noise(clean)
    before, after = (denoise(noisy, Settings(model=tmp_path / name)) for name in ("degraded.json", "run"))
    # Both see the same noise, so unchanged weights would give a difference of exactly 0.
    assert compute_mean_psnr(after, clean) > compute_mean_psnr(before, clean) + 0.3


def test_diverged_adaptation_retains_initial_weights(tmp_path, noisy_directory, hsiclean):
    options = ("--unlabeled", "noisy", "--init", "dibd-fast", "--out", "run", "--steps", 8, "--learning-rate", 0.1)
    assert "did not decrease" in hsiclean("train", *options, *SMALL_BATCH_OPTIONS, skip_export=True).stderr
    stored = load_file(tmp_path / "run" / "model.safetensors")
    initial = load_network(find_card("dibd-fast")).state_dict()
    assert all(torch.equal(stored[name], weights) for name, weights in initial.items())


@pytest.mark.parametrize(("options", "message"), [(("--unlabeled", "noisy"), "--init"), ((), "at least one file")])
def test_usage_error_writes_nothing(tmp_path, noisy_directory, hsiclean, options, message):
    assert message in hsiclean("train", "--out", "run", *options, status=2).stderr
    assert not (tmp_path / "run").exists()
