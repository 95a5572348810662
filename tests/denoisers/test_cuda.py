"""The CUDA paths, with a mock GPU: sessions are ONNX Runtime's own, but compute on the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene, load_cube, save_cube

from hsiclean import Settings, denoise_file
from hsiclean.denoisers import engines, gpus, onnx_engine
from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.network_input import NetworkInput
from hsiclean.denoisers.onnx_engine import CPU_PROVIDER, CUDA_PROVIDER, OnnxEngine
from hsiclean.errors import DeviceError, OutOfMemoryError

DEFAULT_CARD = find_card("dibd-fast")
TILE = NetworkInput(*(np.ones(shape, np.float32) for shape in [(1, 2, 9, 9), (1, 2, 9, 9), (1, 2, 2)]))


@pytest.fixture
def gpu(monkeypatch):
    """As in the GPU build, the provider loads only after `preload_dlls`, which prints what it cannot find."""
    runtime = onnx_engine.import_runtime()
    state = SimpleNamespace(has_libraries=True, is_loaded=False, start_error="", run_error="", shapes=set())

    def mock_preload_dlls():
        state.is_loaded = state.has_libraries
        if not state.has_libraries:
            print("Failed to load libcublas.so.13")

    class Provider:
        """Replaces the native session, below the Python session that implements the fallback."""

        def __init__(self, native):
            self.native = native

        def __getattr__(self, name):
            return getattr(self.native, name)

        def run(self, names, feed, options):
            state.shapes.add(feed["values"].shape[2:])
            if state.run_error:
                raise runtime.capi._pybind_state.EPFail(state.run_error)
            return self.native.run(names, feed, options)

    class Session(runtime.InferenceSession):
        def _create_inference_session(self, providers, *arguments):
            self._fallback_providers = [CPU_PROVIDER]
            is_cuda = state.is_loaded and providers[0][0] == CUDA_PROVIDER
            if is_cuda and state.start_error:
                raise RuntimeError(state.start_error)
            super()._create_inference_session([CPU_PROVIDER], *arguments)
            if is_cuda:
                state.options = providers[0][1]
                self._sess, self._providers = Provider(self._sess), [CUDA_PROVIDER, CPU_PROVIDER]

    monkeypatch.setattr(runtime, "preload_dlls", mock_preload_dlls)
    monkeypatch.setattr(runtime, "InferenceSession", Session)
    monkeypatch.setattr(runtime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    monkeypatch.setattr(gpus, "_query_gpu_count", lambda: 1)
    monkeypatch.setattr(engines, "_engine_cache", {})
    monkeypatch.delenv(gpus.VISIBLE_DEVICES_VARIABLE, raising=False)
    return state


def test_cuda_tiles_have_few_shapes_and_equal_quality(gpu, tmp_path):
    clean = create_clean_scene(12, 300, 270)
    source = save_cube(tmp_path / "in.hdr", add_gaussian_noise(clean))
    for device in ("cpu", "cuda"):
        summary = denoise_file(source, tmp_path / f"{device}.hdr", Settings(engine="onnx", device=device, threads=1))
        assert summary.device == device
    assert gpu.options == {"cudnn_conv_algo_search": "HEURISTIC"}
    assert 0 < len(gpu.shapes) <= 4 and not (np.array(list(gpu.shapes)) % onnx_engine.CUDA_SIZE_MULTIPLE).any()
    assert (
        compute_mean_psnr(load_cube(tmp_path / "cuda.hdr")[0], clean)
        > compute_mean_psnr(load_cube(tmp_path / "cpu.hdr")[0], clean) - 0.05
    )


def test_single_pixel_tile_is_padded(gpu):
    pixel = NetworkInput(TILE.values[..., :1, :1], TILE.noise_std[..., :1, :1], TILE.conditioning)
    assert OnnxEngine(DEFAULT_CARD, "cuda")(pixel).shape == (1, 2, 1, 1)


@pytest.mark.parametrize(
    ("gpu_state", "message"),
    [
        ({"has_libraries": False}, "libcublas"),
        (
            {"start_error": "void Call(int) CUDA failure 35: old driver ; GPU=-1"},
            r"GPU: CUDA failure 35: old driver\. Use",
        ),
    ],
)
def test_cuda_start_failure_raises_only_if_cuda_was_requested(gpu, capsys, gpu_state, message):
    vars(gpu).update(gpu_state)
    with pytest.raises(DeviceError, match=message):
        OnnxEngine(DEFAULT_CARD, "cuda")
    assert OnnxEngine(DEFAULT_CARD, "auto").device == "cpu"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("message", "error"), [("CUDNN failure 5003", DeviceError), ("CUDA failure 2: out of memory", OutOfMemoryError)]
)
def test_cuda_run_failure_raises_without_cpu_fallback(gpu, capsys, message, error):
    engine, gpu.run_error = OnnxEngine(DEFAULT_CARD, "auto"), message
    with pytest.raises(error):
        engine(TILE)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("gpu_count", "visible_devices", "expected"),
    [(0, None, []), (2, None, ["0", "1"]), (2, "3, GPU-ab", ["3", "GPU-ab"]), (1, "2,-1,0", ["2"]), (0, "", [])],
)
def test_visible_gpus_use_identifiers_from_environment(monkeypatch, gpu_count, visible_devices, expected):
    monkeypatch.setattr(gpus, "_query_gpu_count", lambda: gpu_count)
    monkeypatch.delenv(gpus.VISIBLE_DEVICES_VARIABLE, raising=False)
    if visible_devices is not None:
        monkeypatch.setenv(gpus.VISIBLE_DEVICES_VARIABLE, visible_devices)
    assert gpus.list_visible_gpus() == expected
