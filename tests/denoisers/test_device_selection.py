"""`--device auto` on a machine whose driver reports a GPU."""

import subprocess
import sys
from dataclasses import replace

import pytest
from cubes import add_gaussian_noise, create_clean_scene, save_cube

from hsiclean import Settings
from hsiclean.denoisers import gpus
from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.device_selection import select_device
from hsiclean.denoisers.engines import load_engine

DENOISE_WITH_MOCK_GPU = """
import sys, hsiclean
from hsiclean.denoisers import gpus
gpus._query_gpu_count = lambda: 1
print(hsiclean.denoise_file(*sys.argv[1:]).device, "torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("model", "shape", "options", "expected"),
    [
        pytest.param("dibd-fast", (224, 512, 614), {}, "cpu", id="one scene"),
        pytest.param("dibd-fast", (224, 20_000, 614), {}, "auto", id="flight line"),
        pytest.param("dibd-fast", (224, 512, 614), {"scenes_per_process": 50}, "auto", id="batch"),
        pytest.param("dibd-fast", (224, 512, 614), {"device": "cuda"}, "cuda", id="explicit device"),
        pytest.param("dibd-paper", (31, 512, 512), {}, "auto", id="large model"),
        pytest.param("dibd-paper", (31, 32, 32), {}, "cpu", id="large model on a chip"),
    ],
)
def test_gpu_is_considered_only_for_large_workload(model, shape, options, expected):
    assert select_device(Settings(threads=4, **options), find_card(model), shape) == expected


def test_small_scene_does_not_import_torch(tmp_path):
    source = save_cube(tmp_path / "in.hdr", add_gaussian_noise(create_clean_scene(8, 32, 32)))
    command = [sys.executable, "-c", DENOISE_WITH_MOCK_GPU, source, tmp_path / "out.hdr"]
    assert subprocess.check_output(command, text=True).split() == ["cpu", "False"]


def test_safetensors_model_falls_back_to_cpu_if_torch_cannot_use_gpu(monkeypatch):
    monkeypatch.setattr(gpus, "_query_gpu_count", lambda: 1)
    monkeypatch.delenv(gpus.VISIBLE_DEVICES_VARIABLE, raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    card = find_card("dibd-fast")
    engine = load_engine(replace(card, files={"safetensors": card.files["safetensors"]}))
    assert (engine.name, engine.device) == ("torch", "cpu")
