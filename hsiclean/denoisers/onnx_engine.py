"""Network inference in ONNX Runtime."""

import io
import os
import re
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from hsiclean.denoisers.cards import Card
from hsiclean.denoisers.gpus import list_visible_gpus
from hsiclean.denoisers.network_input import ONNX_INPUT_NAMES, NetworkInput
from hsiclean.errors import (
    TILE_MEMORY_REMEDY,
    DeviceError,
    HsicleanError,
    ModelError,
    convert_memory_errors,
    get_first_line,
)

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
# For each new input shape, the default search times every algorithm of every convolution.
CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}
# Even the heuristic search restarts when the shape changes, so on a GPU tiles are padded to multiples of this size.
CUDA_SIZE_MULTIPLE = 48
LOG_SEVERITY_FATAL = 4


class OnnxEngine:
    """An `Engine` for the ONNX graph of `card`. `device="auto"` falls back to the CPU if CUDA does not start."""

    name = "onnx"
    batch_size = 1

    def __init__(self, card: Card, device: str) -> None:
        path = card.verify_weights("onnx")
        self.card = card
        self.weights_hash = card.files["onnx"]["sha256"]
        if device != "cpu":
            try:
                self.session = _create_cuda_session(path)
                self.device = "cuda"
                return
            except DeviceError:
                if device == "cuda":
                    raise
        self.device = "cpu"
        try:
            self.session = _create_session(path, [CPU_PROVIDER])
        except HsicleanError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            raise ModelError(f"ONNX Runtime cannot load {path}: {get_first_line(error)}") from error

    def __call__(self, batch: NetworkInput) -> np.ndarray:
        rows, cols = batch.values.shape[2:]
        if self.device == "cuda":
            padding = [(0, 0), (0, 0), (0, -rows % CUDA_SIZE_MULTIPLE), (0, -cols % CUDA_SIZE_MULTIPLE)]
            values = np.pad(batch.values, padding, "reflect")
            batch = NetworkInput(values, np.pad(batch.noise_std, padding, "reflect"), batch.conditioning)
        outputs = [self._run_tile(NetworkInput(*tile))[:, :, :rows, :cols] for tile in zip(*batch, strict=True)]
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

    def _run_tile(self, tile: NetworkInput) -> np.ndarray:
        inputs = {name: array[None] for name, array in zip(ONNX_INPUT_NAMES, tile, strict=True)}
        try:
            with convert_memory_errors(TILE_MEMORY_REMEDY):
                return self.session.run(None, inputs)[0]
        except HsicleanError:
            raise
        except Exception as error:
            if self.device == "cuda":
                cause = _extract_cuda_message(error)
                raise DeviceError(f"ONNX Runtime failed on the GPU: {cause}. Use --device cpu.") from error
            raise ModelError(f"ONNX Runtime cannot run {self.card.path}: {get_first_line(error)}") from error


def import_runtime() -> ModuleType:
    """Import and return `onnxruntime`, with its telemetry disabled."""
    # Unless this is set before the import, ONNX Runtime sends usage data over the network.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        raise ModelError(f"cannot import ONNX Runtime ({get_first_line(error)}). Reinstall onnxruntime.") from error

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _create_session(path: Path, providers: list[Any]) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = LOG_SEVERITY_FATAL
    options.enable_mem_pattern = False
    # With the fallback enabled, a failure prints a banner to stdout and moves the work to the CPU.
    with convert_memory_errors("Free memory."):
        session = runtime.InferenceSession(path.read_bytes(), options, providers, enable_fallback=False)
    session.disable_fallback()  # older releases ignore `enable_fallback`
    return session


def _create_cuda_session(path: Path) -> Any:
    runtime = import_runtime()
    if CUDA_PROVIDER not in runtime.get_available_providers():
        raise _create_cuda_error("this ONNX Runtime is built without it")
    if not list_visible_gpus():
        raise _create_cuda_error("the NVIDIA driver is missing or finds no GPU")
    try:
        with redirect_stdout(io.StringIO()) as loader_output:
            runtime.preload_dlls()  # the provider does not search the directories where pip installs CUDA's libraries
            session = _create_session(path, [(CUDA_PROVIDER, CUDA_OPTIONS), CPU_PROVIDER])
    except Exception as error:
        raise _create_cuda_error(f"ONNX Runtime cannot start on the GPU: {_extract_cuda_message(error)}") from error
    # A provider that fails to load is omitted without an exception.
    if CUDA_PROVIDER not in session.get_providers():
        cause = _extract_cuda_message(loader_output.getvalue() or "its libraries do not load")
        raise _create_cuda_error(f"ONNX Runtime cannot start on the GPU: {cause}")
    return session


def _create_cuda_error(reason: str) -> DeviceError:
    return DeviceError(f"CUDA was requested, but {reason.rstrip('.')}. Use --device cpu, or see docs/install.md.")


def _extract_cuda_message(error: Exception | str) -> str:
    """Return the CUDA library's message in `error`, without the surrounding C++ signatures."""
    match = re.search(r"CU[A-Z]+ failure [^;\n]*", str(error))
    return match[0].strip() if match else get_first_line(error)
