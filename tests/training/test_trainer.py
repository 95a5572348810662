"""The training loop, its optimizer and its checkpoints, on arrays."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from cubes import create_clean_scene

from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.dibd.network import Dibd, load_network
from hsiclean.errors import ModelError, TrainingError
from hsiclean.training.corpus import Corpus, Source
from hsiclean.training.dibd.loop import Trainer, TrainingData
from hsiclean.training.dibd.optimizer import HybridOptimizer, Muon, Plateau
from hsiclean.training.dibd.presets import PRESETS

# The paper's architecture at a fraction of its cost. It still has layers that are wide enough for Muon.
SMALL_PRESETS = {
    "dibd-fast": replace(PRESETS["dibd-fast"], batch_size=4, patch_size=24),
    "dibd-paper": replace(PRESETS["dibd-paper"], batch_size=2, patch_size=16, denoiser={"width": 8, "growth": 2}),
}


def create_trainer(output_directory, steps=12, preset_name="dibd-fast", **preset_changes):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    preset = replace(SMALL_PRESETS[preset_name], steps=steps, **preset_changes)
    sources = [Source.from_array(str(seed), create_clean_scene(16, 40, 40, seed)) for seed in range(3)]
    output_directory.mkdir(exist_ok=True)
    data = TrainingData(Corpus(sources[:2]), sources[2:])
    return Trainer(Dibd(preset.create_architecture()), preset, data, output_directory, checkpoint_seconds=0)


# The log has a record every 5 steps, so each stage needs that many.
@pytest.mark.parametrize(
    ("preset_name", "steps", "stage_fractions"),
    [("dibd-fast", 60, (0.2, 0.72, 0.08)), ("dibd-paper", 15, (0.33, 0.33, 0.34))],
)
def test_validation_gain_rises_through_three_stages(tmp_path, preset_name, steps, stage_fractions):
    trainer = create_trainer(tmp_path, steps, preset_name, stage_fractions=stage_fractions, learning_rate=6e-3)
    replace(trainer, checkpoint_seconds=60).train()
    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    # The validation patches are fixed, so unchanged weights would give a difference of exactly 0.
    assert log[-1]["validation_gain_db"] > log[0]["validation_gain_db"] + 0.5
    assert list(dict.fromkeys(record["stage"] for record in log[1:])) == ["fixed", "blind", "complex"]
    assert all(("degenerator_loss" in record) == (record["stage"] != "fixed") for record in log[1:])


@pytest.mark.parametrize(("preset_name", "steps"), [("dibd-fast", 12), ("dibd-paper", 4)])
def test_resumed_run_equals_uninterrupted_run(tmp_path, preset_name, steps):
    uninterrupted, interrupted, resumed = (
        create_trainer(tmp_path / name, steps, preset_name) for name in ("first", "second", "second")
    )
    uninterrupted.train()

    def raise_interrupt(fraction_done, _):
        if fraction_done > 0.5:
            raise KeyboardInterrupt

    interrupted.on_step = raise_interrupt
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    resumed.train(resume=True)
    torch.testing.assert_close(resumed.network.state_dict(), uninterrupted.network.state_dict())


def test_checkpoint_of_different_run_or_invalid_file_is_rejected(tmp_path):
    create_trainer(tmp_path, 1).train()
    with pytest.raises(ModelError, match="different seed"):
        replace(create_trainer(tmp_path), seed=5).train(resume=True)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"junk")
    with pytest.raises(ModelError, match="damaged"):
        create_trainer(tmp_path).train(resume=True)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[: -(2**21)] + bytes(2**20) + content[-(2**20) :],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(rb"\"step\": 1", rb"\"step\": 7"),
        lambda content: content.replace(b'"sha256"', b'"sha257"'),
    ],
    ids=["zeroed block", "flipped bit", "changed step", "missing checksum"],
)
def test_checksum_rejects_corrupt_checkpoint_that_parses(tmp_path, corrupt):
    create_trainer(tmp_path, 1).train()
    checkpoint_path = tmp_path / "checkpoint.safetensors"
    checkpoint_path.write_bytes(corrupt(checkpoint_path.read_bytes()))
    with pytest.raises(ModelError, match="damaged"):
        create_trainer(tmp_path, 2).train(resume=True)


def test_nan_loss_stops_run_and_preserves_checkpoint(tmp_path):
    trainer = create_trainer(tmp_path)
    trainer.on_step = lambda *_: trainer.network.denoiser.branch_out.bias.data.fill_(np.nan)
    with pytest.raises(TrainingError, match="not finite at step 1"):
        trainer.train()
    assert create_trainer(tmp_path, 2).train(resume=True).step == 2


def test_overflowing_gradient_does_not_reach_weights(tmp_path):
    trainer = create_trainer(tmp_path, 2)
    trainer.network.denoiser.branch_out.bias.register_hook(lambda gradient: gradient * np.inf)
    trainer.train()
    assert all(parameter.isfinite().all() for parameter in trainer.network.parameters())


def test_paper_network_has_bounded_gradients_with_two_bands(tmp_path):
    trainer = create_trainer(tmp_path, 6, "dibd-paper")
    trainer.data = TrainingData(Corpus([Source.from_array("pair", create_clean_scene(2))]))
    magnitudes = []
    trainer.network.degenerator.first[0].weight.register_hook(lambda gradient: magnitudes.append(gradient.abs().max()))
    trainer.train()
    # This loss has a weight of 0.01 and inputs near 1. The bfloat16 defect of short axes gives arbitrary magnitudes.
    assert magnitudes and max(magnitudes) < 1


def test_teacher_output_is_the_target_and_teacher_is_not_updated(tmp_path):
    teacher = load_network(find_card("dibd-fast"))
    first_losses = []
    for name, network in (("plain", None), ("distilled", teacher)):
        replace(create_trainer(tmp_path / name, steps=2), teacher=network).train()
        first_losses.append(json.loads((tmp_path / name / "log.jsonl").read_text().splitlines()[-1])["denoiser_loss"])
    # The student is near the identity, so its error is the noise, of which the omitted cross term is a part.
    assert first_losses[1] < first_losses[0]
    torch.testing.assert_close(teacher.state_dict(), load_network(find_card("dibd-fast")).state_dict(), rtol=0, atol=0)


def test_time_budget_ends_run(tmp_path):
    assert replace(create_trainer(tmp_path, 10**9), max_seconds=0.01).train().step == 1


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_matches_pytorch_implementation(precision, shape):
    torch.manual_seed(0)
    initial = torch.randn(shape)
    actual, expected = initial.clone(), initial.clone()
    options = {"weight_decay": 0.04, "ns_steps": 4, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = Muon([actual], precision), torch.optim.Muon([expected], **options)
    for scale in (0, 1, 100, 1):
        actual.grad = expected.grad = scale * torch.randn(shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    # PyTorch's 12 matrix products per step are in bfloat16, each with a relative error of 2**-8.
    assert (actual - expected).norm() < 0.05 * (expected - initial).norm()


def test_adam_only_state_migrates_to_adam_and_muon():
    network = torch.nn.Sequential(torch.nn.Conv3d(1, 2, 3), torch.nn.Conv3d(2, 16, 3), torch.nn.Conv3d(16, 1, 1))
    stored = {
        f"0.{index}.{name}": torch.tensor(3.0) if name == "step" else torch.rand(parameter.shape)
        for index, parameter in enumerate(network.parameters())
        for name in ("step", "exp_avg", "exp_avg_sq")
    }
    optimizer = HybridOptimizer(network, torch.float32)
    optimizer.load_state(stored)
    state = optimizer.get_state()
    assert torch.equal(state["1.0.momentum_buffer"], stored["0.2.exp_avg"].movedim(1, -1).reshape(16, -1))
    for new_index, stored_index in enumerate([0, 1, 3, 4, 5]):
        assert torch.equal(state[f"0.{new_index}.exp_avg_sq"], stored[f"0.{stored_index}.exp_avg_sq"])


def test_learning_rate_halves_after_five_validations_without_improvement():
    plateau = Plateau()
    for score in (1, 2, 3, 3, 3, 2, 3):
        plateau.update(score)
    assert plateau.factor == 1
    plateau.update(3)
    assert plateau.factor == 0.5


@pytest.mark.parametrize("preset_name", PRESETS)
def test_unlabeled_batch_trains_only_extractor_and_degenerator(preset_name):
    network = Dibd(PRESETS[preset_name].create_architecture())
    values = torch.randn(1, 3, 8, 8)
    losses = network.compute_losses(values, torch.ones_like(values), torch.ones(1, 3, 2), None, use_dual_task=True)
    sum(losses.values()).backward()
    assert all(parameter.grad is None for parameter in network.denoiser.parameters())
    for module in (network.extractor, network.degenerator):
        assert all(parameter.grad is not None for parameter in module.parameters())


def test_paper_network_has_published_parameter_count():
    parameter_count = sum(weight.numel() for weight in Dibd(PRESETS["dibd-paper"].create_architecture()).parameters())
    # The paper gives 3.41 million, but not the dense blocks' growth rate.
    assert parameter_count == pytest.approx(3.41e6, rel=0.03)


def test_training_loop_imports_no_file_library():
    code = "import sys, hsiclean.training.dibd.loop; print(sorted({'rasterio', 'spectral', 'h5py'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
