"""`hsiclean train` and `hsiclean export`, from files to a model that denoises."""

import json
import shlex
import subprocess
import time

import numpy as np
import onnx
import pytest
import torch
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene, load_cube, save_cube
from safetensors.torch import load_file

from hsiclean.cli.app import app
from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.dibd import export
from hsiclean.denoisers.dibd.network import Dibd
from hsiclean.denoisers.engines import load_engine
from hsiclean.denoisers.network_input import NetworkInput
from hsiclean.errors import OutOfMemoryError, OutputError, TrainingError
from hsiclean.training.dibd.job import NetworkJob, train_dibd
from hsiclean.training.run_state import Job

SMALL_BATCH_OPTIONS = ("--batch-size", 2, "--patch-size", 16, "--threads", 1)
TEST_SCENE = create_clean_scene(16, 32, 32, 9)


@pytest.fixture
def training_files(tmp_path):
    """Four clean cubes in data/, and a noisy one, in.tif."""
    (tmp_path / "data").mkdir()
    for seed, name in enumerate(["a.hdr", "b.tif", "c.mat"]):
        save_cube(tmp_path / "data" / name, create_clean_scene(16, 32, 32, seed))
    np.save(tmp_path / "data" / "d.npy", create_clean_scene(16, 32, 32, 3))
    save_cube(tmp_path / "in.tif", add_gaussian_noise(TEST_SCENE))


def create_one_step_job(directory, **options):
    return NetworkJob(data=[directory / "data"], out=directory / "run", steps=1, batch_size=2, patch_size=16, **options)


def test_failed_export_preserves_weights_and_names_working_command(tmp_path, training_files, monkeypatch):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.onnx").write_text("graph of a previous model")
    monkeypatch.setattr(export, "serialize_onnx", lambda network: network.missing_attribute)
    with pytest.raises(TrainingError, match="The model is saved") as failure:
        train_dibd(create_one_step_job(tmp_path, overwrite=True))
    assert load_engine(find_card(tmp_path / "run"), device="cpu").name == "torch"
    assert not (tmp_path / "run/model.onnx").exists()
    monkeypatch.setattr(export, "serialize_onnx", lambda network: b"graph")  # other tests trace real graphs
    app(shlex.split(str(failure.value).split("run: hsiclean ")[1]), standalone_mode=False)
    card = find_card(tmp_path / "run")
    assert list(card.files) == ["safetensors", "onnx"]
    assert card.verify_weights("onnx").read_bytes() == b"graph"


@pytest.mark.parametrize(
    ("name", "message"), [("graph.onnx", "already exists"), ("card.onnx", "already exists"), ("no/a.onnx", "not exist")]
)
def test_unwritable_export_is_rejected_before_tracing(tmp_path, monkeypatch, name, message):
    existing_paths = {tmp_path / "graph.onnx", tmp_path / "card.json"}
    for path in existing_paths:
        path.touch()
    monkeypatch.setattr(export, "serialize_onnx", lambda network: pytest.fail("the export started"))
    with pytest.raises(OutputError, match=message):
        export.export_model("dibd-fast", tmp_path / name)
    assert set(tmp_path.iterdir()) == existing_paths


def test_out_of_memory_error_names_batch_size(tmp_path, training_files, monkeypatch):
    monkeypatch.setattr(Dibd, "compute_losses", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(OutOfMemoryError, match="--batch-size"):
        train_dibd(create_one_step_job(tmp_path))


def test_network_job_does_not_replace_dictionaries(tmp_path, training_files):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.npz").write_text("dictionaries")
    with pytest.raises(OutputError, match=r"model\.npz exists\. Use --overwrite"):
        train_dibd(create_one_step_job(tmp_path, resume=True))


@pytest.mark.parametrize(
    ("limits", "expected_fraction"),
    [({}, 0.5), ({"steps": 200}, 0.25), ({"minutes": 5}, 0.1), ({"steps": 200, "minutes": 1}, 0.5), ({"steps": 9}, 1)],
)
def test_budget_fraction_follows_nearest_limit(tmp_path, limits, expected_fraction):
    budget = Job(data=[tmp_path], out=tmp_path, **limits).get_budget(100)
    assert budget.compute_fraction_spent(50, 30.0) == expected_fraction


def test_fine_tuning_resumes_after_kill_and_model_denoises(hsiclean, tmp_path, training_files):
    arguments = ["train", "data", "--out", "run", "--init", "dibd-fast", "--unlabeled", "in.tif", *SMALL_BATCH_OPTIONS]
    arguments += ["--checkpoint-seconds", 0, "--credit", "Test data"]
    process = subprocess.Popen([*hsiclean.command, *map(str, arguments), "--steps", "100000"], cwd=tmp_path)
    while not (tmp_path / "run/checkpoint.safetensors").exists() and process.poll() is None:
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert "--resume" in hsiclean(*arguments, "--steps", 20, status=1).stderr
    assert hsiclean(*arguments, "--steps", 20, "--resume").stdout.strip() == "run/model.json"

    card = find_card(tmp_path / "run")
    *previous_runs, last_run = card.training
    assert previous_runs == find_card("dibd-fast").training
    assert card.credits[-1] == "Test data"
    assert {entry.domain: entry.version for entry in onnx.load(card.verify_weights("onnx")).opset_import}[""] == 18
    assert (len(last_run["data"]), len(last_run["validation"])) == (3, 1)
    assert not set(last_run["data"]) & set(last_run["validation"])
    assert any("unlabeled_loss" in json.loads(line) for line in (tmp_path / "run/log.jsonl").read_text().splitlines())
    hsiclean("denoise", "in.tif", "out.tif", "--model", "run")
    assert compute_mean_psnr(load_cube(tmp_path / "out.tif")[0], TEST_SCENE) > 33  # the input has 28 dB


def test_paper_preset_trains_exports_float16_weights_and_denoises(hsiclean, tmp_path, training_files):
    options = ("--preset", "dibd-paper", "--steps", 2, *SMALL_BATCH_OPTIONS, "--patch-size", 8)
    hsiclean("train", "data", "--out", "run", *options, skip_export=True)
    hsiclean("export", "run", "paper.onnx")
    assert "--overwrite" in hsiclean("export", "run", "paper.onnx", status=1).stderr
    weights = load_file(tmp_path / "run/model.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.float16}
    # The graph omits the modules that only training uses, so it is smaller if it too stores two bytes per weight.
    assert (tmp_path / "paper.onnx").stat().st_size < (tmp_path / "run/model.safetensors").stat().st_size

    values = np.random.default_rng(0).standard_normal((1, 5, 13, 6), np.float32)
    batch = NetworkInput(values, np.ones_like(values), np.ones((1, 5, 2), np.float32))
    onnx_engine = load_engine(find_card(tmp_path / "paper.onnx"), device="cpu")
    torch_engine = load_engine(find_card(tmp_path / "run"), "torch", "cpu")
    np.testing.assert_allclose(onnx_engine(batch), torch_engine(batch), atol=1e-3)  # a thousandth of the noise
    hsiclean("denoise", "in.tif", "out.tif", "--model", "paper.onnx")
    change = load_cube(tmp_path / "out.tif")[0] - load_cube(tmp_path / "in.tif")[0]
    assert 0 < abs(change).mean() < 0.1  # 2.5 noise standard deviations


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("data --preset huge", 2, "dibd-fast"),
        ("data --teacher dibd-paper", 2, "whose input is components"),
        ("data --method cdl --device cuda", 2, "takes only"),
        ("nothing", 1, "does not exist"),
        ("data --spectra in.tif", 1, "library"),
    ],
)
def test_invalid_argument_is_reported_before_training(hsiclean, tmp_path, training_files, arguments, status, message):
    assert message in hsiclean("train", *arguments.split(), "--out", "run", status=status).stderr
    assert not (tmp_path / "run").exists()


def test_axes_option_sets_order_of_npy_array(hsiclean, tmp_path):
    np.save(tmp_path / "cube.npy", add_gaussian_noise(create_clean_scene(24, 64, 56), 0.01).transpose(1, 2, 0))
    arguments = ("train", "cube.npy", "--out", "run", "--method", "cdl", "--steps", 1)
    assert "--axes rows,cols,bands" in hsiclean(*arguments, status=1).stderr
    hsiclean(*arguments, "--axes", "rows,cols,bands")
    assert find_card(tmp_path / "run").training[0]["data"] == ["cube.npy"]
