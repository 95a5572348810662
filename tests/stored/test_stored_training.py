"""Weights and checkpoints stored by each release load in PyTorch. The `make_*.py` scripts generated them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.dibd.network import Dibd
from hsiclean.denoisers.engines import load_engine
from hsiclean.denoisers.network_input import NetworkInput

STORED_DIRECTORY = Path(__file__).parent
PRESET_LAYOUTS = json.loads((STORED_DIRECTORY / "0.1.0/presets.json").read_text())
STORED_STEP_COUNT = 3
# The directory of each network, and the key of its output in the release's results.npz.
NETWORKS = {"0.1.0/network": "denoised", "0.2.0/network": "denoised", "0.2.0/paper_network": "paper_denoised"}
# Network outputs are float32 values near 1, whose last digits depend on the processor's order of summation.
FLOAT32_TOLERANCE = 1e-5


@pytest.mark.parametrize("network", NETWORKS)
def test_network_output_is_unchanged(network):
    directory = STORED_DIRECTORY / network
    results = np.load(directory.with_name("results.npz"))
    engine = load_engine(find_card(directory), "torch", "cpu")
    network_input = NetworkInput(results["values"], results["noise"], results["traits"])
    np.testing.assert_allclose(engine(network_input), results[NETWORKS[network]], atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("preset", PRESET_LAYOUTS)
def test_full_size_architecture_has_unchanged_parameter_shapes(preset):
    parameters = Dibd(PRESET_LAYOUTS[preset]["architecture"]).state_dict()
    assert {name: list(tensor.shape) for name, tensor in parameters.items()} == PRESET_LAYOUTS[preset]["shapes"]


@pytest.mark.parametrize("network", NETWORKS)
def test_checkpoint_resumes(hsiclean, tmp_path, network):
    stored_run, resumed_run = STORED_DIRECTORY / network, tmp_path / "run"
    shutil.copytree(stored_run, resumed_run)
    options = ("--init", stored_run, "--batch-size", 2, "--patch-size", 16, "--threads", 1)
    options += ("--steps", STORED_STEP_COUNT + 1, "--resume")
    hsiclean("train", STORED_DIRECTORY / "0.1.0/cube.npy", "--out", "run", *options, skip_export=True)
    log = [json.loads(line) for line in (resumed_run / "log.jsonl").read_text().splitlines()]
    assert [line["step"] for line in log[-2:]] == [STORED_STEP_COUNT, STORED_STEP_COUNT + 1]
    before, after = (load_file(directory / "checkpoint.safetensors") for directory in (stored_run, resumed_run))
    # The paper's network was stored with Adam's state for every parameter, which is migrated.
    assert before.keys() == after.keys() or network == "0.2.0/paper_network"
    assert any(name.endswith(".momentum_buffer") for name in after)
    assert {int(count) for name, count in after.items() if name.endswith(".step")} == {STORED_STEP_COUNT + 1}
    assert any(not torch.equal(before[name], after[name]) for name in before if name.startswith("network/"))
