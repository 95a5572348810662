"""The CUDA code paths on a real GPU. Without one, these tests are skipped."""

import json

import numpy as np
import pytest
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene, load_cube, save_cube

from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.gpus import list_visible_gpus
from hsiclean.denoisers.onnx_engine import CUDA_PROVIDER, import_runtime

pytestmark = pytest.mark.skipif(not list_visible_gpus(), reason="requires an NVIDIA GPU")
# The input has 28 dB, and the default model reaches over 42 dB on a CPU.
MIN_DENOISED_PSNR = 40


@pytest.fixture
def clean(tmp_path):
    """A clean cube, whose noisy copy is in.hdr."""
    cube = create_clean_scene(40, 150, 170)
    save_cube(tmp_path / "in.hdr", add_gaussian_noise(cube))
    return cube


@pytest.mark.parametrize("model", ["dibd-fast", "dibd-paper"])
@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_cuda_output_matches_cpu_output(hsiclean, tmp_path, clean, engine, model):
    if engine == "onnx" and CUDA_PROVIDER not in import_runtime().get_available_providers():
        pytest.skip("requires onnxruntime-gpu")
    for device in ("cpu", "cuda"):
        options = ("--model", model, "--engine", engine, "--device", device, "--json")
        assert json.loads(hsiclean("denoise", "in.hdr", f"{device}.hdr", *options).stdout)["device"] == device
    cpu_output, cuda_output = (load_cube(tmp_path / f"{device}.hdr")[0] for device in ("cpu", "cuda"))
    # cuDNN convolves in TF32, and ONNX tiles are padded. A difference of 0.1 of the error adds 0.04 dB at most.
    assert compute_mean_psnr(cuda_output, clean) == pytest.approx(compute_mean_psnr(cpu_output, clean), abs=0.03)
    assert np.std(cuda_output - cpu_output) < 0.1 * np.std(cpu_output - clean)


def test_batch_workers_share_one_gpu(hsiclean, tmp_path, clean):
    save_cube(tmp_path / "other.hdr", add_gaussian_noise(clean, seed=2))
    hsiclean("batch", "in.hdr", "other.hdr", "--out-dir", "out", "--jobs", 2, "--device", "cuda")
    for name in ("in.hdr", "other.hdr"):
        assert compute_mean_psnr(load_cube(tmp_path / "out" / name)[0], clean) > MIN_DENOISED_PSNR


@pytest.mark.parametrize("data", [("clean.hdr",), ("clean.hdr", "--unlabeled", "in.hdr"), ("--unlabeled", "in.hdr")])
def test_model_trained_and_resumed_on_cuda_runs_on_cpu(hsiclean, tmp_path, clean, data):
    save_cube(tmp_path / "clean.hdr", create_clean_scene(40, seed=1))
    options = ("--init", "dibd-fast", "--out", "run", "--device", "cuda", "--threads", 3, "--resume")
    for step_count in (10, 20):
        hsiclean("train", *data, *options, "--steps", step_count)
    assert find_card(tmp_path / "run").training[-1]["device"] == "cuda"
    hsiclean("denoise", "in.hdr", "out.hdr", "--model", "run", "--device", "cpu")
    assert compute_mean_psnr(load_cube(tmp_path / "out.hdr")[0], clean) > MIN_DENOISED_PSNR
