"""Model cards, and inference in ONNX Runtime and PyTorch on a CPU."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.engines import load_engine
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning
from hsiclean.errors import DeviceError, OutOfMemoryError

DEFAULT_CARD = find_card("dibd-fast")
NOISE_STD = 0.04  # of `add_gaussian_noise`
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")


def create_random_batch(*shape):
    rng = np.random.default_rng(0)
    values, noise = rng.normal(0, 4, shape), rng.uniform(0.7, 1.3, shape)
    return NetworkInput(*(array.astype(np.float32) for array in (values, noise, rng.random((*shape[:2], 2)))))


@pytest.fixture
def copied_card_path(tmp_path):
    for path in DEFAULT_CARD.paths:
        shutil.copy(path, tmp_path)
    save_cube(tmp_path / "in.tif", add_gaussian_noise(create_clean_scene(16, 32, 32)))
    return tmp_path / DEFAULT_CARD.path.name


@pytest.mark.parametrize("model", ["dibd-fast", "dibd-paper"])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 17, 9), (1, 8, 64, 40), (1, 23, 31, 70)])
def test_onnx_and_torch_engines_agree(model, shape):
    onnx, pytorch = (
        load_engine(find_card(model), name, "cpu")(create_random_batch(*shape)) for name in ("onnx", "torch")
    )
    assert onnx.shape == shape
    np.testing.assert_allclose(onnx, pytorch, atol=1e-3)  # a thousandth of the noise


def test_skipping_dead_blocks_does_not_change_output():
    assert DEFAULT_CARD.architecture["dead_blocks"]
    complete_card = replace(DEFAULT_CARD, architecture=DEFAULT_CARD.architecture | {"dead_blocks": []})
    scene = create_clean_scene(8, 64, 64)
    values = (add_gaussian_noise(scene) - scene.mean((1, 2), keepdims=True)) / np.float32(NOISE_STD)
    batch = NetworkInput(values[None], np.ones_like(values)[None], compute_conditioning(values.var((1, 2)), 0)[None])
    output, expected = (load_engine(card, "torch", "cpu")(batch) for card in (DEFAULT_CARD, complete_card))
    assert np.std(output - expected) < 0.02  # in noise standard deviations


def test_onnx_and_torch_commands_agree(hsiclean, tmp_path, copied_card_path):
    for engine in ("onnx", "torch"):
        assert (
            f"{engine}, cpu"
            in hsiclean("denoise", "in.tif", f"{engine}.tif", "--engine", engine, "--device", "cpu").stderr
        )
    np.testing.assert_allclose(
        load_cube(tmp_path / "onnx.tif")[0], load_cube(tmp_path / "torch.tif")[0], atol=NOISE_STD / 400
    )


@without_gpu
@pytest.mark.parametrize("engine", ["auto", "onnx", "torch"])
def test_cuda_without_gpu_raises_device_error(engine):
    with pytest.raises(DeviceError, match="CUDA was requested"):
        load_engine(DEFAULT_CARD, engine, "cuda")


@pytest.mark.parametrize("max_batch_size", [2, 0])
def test_out_of_memory_halves_batch_size(max_batch_size):
    engine, batch = load_engine(DEFAULT_CARD, "torch", "cpu"), create_random_batch(7, 2, 16, 16)
    expected, network = engine(batch), engine.network

    def run_with_memory_limit(values, *other_inputs):
        if len(values) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return network(values, *other_inputs)

    engine.network, engine.batch_size = run_with_memory_limit, 8
    if max_batch_size:
        np.testing.assert_allclose(engine(batch), expected, atol=1e-4)  # float32 rounding
    else:
        with pytest.raises(OutOfMemoryError, match="--tile"):
            engine(batch)


MEMORY_LIMIT_SCRIPT = """
import resource, sys, numpy as np, psutil
from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.engines import load_engine
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning
from hsiclean.errors import OutOfMemoryError
engine, values = load_engine(find_card("dibd-fast"), sys.argv[1], "cpu"), np.zeros((1, 16, 1024, 1024), np.float32)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**25,) * 2)
try:
    engine(NetworkInput(values, values, np.ones((1, 16, 2), np.float32)))
except OutOfMemoryError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires a limit on memory")
@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_allocation_failure_raises_out_of_memory_error(engine):
    process = subprocess.run([sys.executable, "-c", MEMORY_LIMIT_SCRIPT, engine], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("out of memory. Use a smaller --tile, or fewer --threads.\n", "")


def test_torch_engine_uses_one_thread_and_preserves_caller_setting():
    original_count, thread_counts = torch.get_num_threads(), []
    torch.set_num_threads(3)
    try:
        engine = load_engine(DEFAULT_CARD, "torch", "cpu")
        engine.network.register_forward_hook(lambda *_: thread_counts.append(torch.get_num_threads()))
        engine(create_random_batch(1, 2, 16, 16))
        with ThreadPoolExecutor(1) as first_pool, ThreadPoolExecutor(1) as second_pool:
            first_pool.submit(engine, create_random_batch(1, 2, 16, 16)).result()
            assert (thread_counts, torch.get_num_threads(), second_pool.submit(torch.get_num_threads).result()) == (
                [1, 1],
                3,
                3,
            )
    finally:
        torch.set_num_threads(original_count)


@pytest.mark.parametrize(
    ("suffix", "corrupt", "message"),
    [
        (".onnx", lambda content: content[:-100], "damaged"),
        (".json", lambda content: content[:100], "not a hsiclean model card"),
        (".json", lambda content: b"[]", "not a hsiclean model card"),
        (".json", lambda content: content.replace(b'"format_version": 1', b'"format_version": 2'), "newer"),
        (".json", lambda content: content.replace(b'"dibd-fast.onnx"', b'"../x.onnx"'), "not a hsiclean model card"),
    ],
)
def test_damaged_model_gives_one_line_error(hsiclean, tmp_path, copied_card_path, suffix, corrupt, message):
    path = copied_card_path.with_suffix(suffix)
    path.write_bytes(corrupt(path.read_bytes()))
    process = hsiclean("denoise", "in.tif", "out.tif", "--model", copied_card_path, "--engine", "onnx", status=1)
    assert message in process.stderr and len(process.stderr.splitlines()) == 1
    assert not (tmp_path / "out.tif").exists()


@pytest.mark.parametrize("name", ["dibd-fast", "dibd-paper", "cdl"])
def test_bundled_card_records_training(name):
    card = find_card(name)
    assert card.training[0]["command"].startswith("hsiclean train") and card.training[0]["data"]
    assert card.credits and card.scores
    assert json.loads(card.path.read_text())["format_version"] == 1
    for weights_format in card.files:
        assert b"site-packages" not in card.verify_weights(weights_format).read_bytes()
