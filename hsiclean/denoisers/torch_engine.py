"""Network inference in PyTorch."""

import threading
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from hsiclean.denoisers.cards import Card
from hsiclean.denoisers.dibd.network import load_network
from hsiclean.denoisers.network_input import NetworkInput
from hsiclean.errors import TILE_MEMORY_REMEDY, DeviceError, OutOfMemoryError, convert_memory_errors, get_first_line

# Tiles per call on a GPU, by the model's input space. The activations of one tile of bands take over a gigabyte.
CUDA_BATCH_SIZES = {"components": 16, "bands": 1}


def resolve_torch_device(requested: str) -> str:
    """Return "cuda" or "cpu" for the `requested` device. A GPU is usable only if it executes a test kernel."""
    if requested == "cpu":
        return "cpu"
    try:
        if torch.cuda.is_available() and torch.ones(1, device="cuda").sum().item():
            return "cuda"
        reason = "PyTorch finds no GPU" if torch.version.cuda else "this PyTorch is built without it"
    except RuntimeError as error:
        reason = get_first_line(error)
    if requested == "cuda":
        raise DeviceError(f"CUDA was requested, but {reason}. Use --device cpu.")
    return "cpu"


class TorchEngine:
    """An `Engine` for the safetensors weights of `card`. It halves `batch_size` when memory runs out."""

    name = "torch"

    def __init__(self, card: Card, device: str) -> None:
        self.card = card
        self.device = resolve_torch_device(device)
        self.weights_hash = card.files.get("safetensors", {}).get("sha256", "")
        with convert_memory_errors("Free memory."):
            self.network = load_network(card).to(self.device)
        self.batch_size = CUDA_BATCH_SIZES[card.input_space] if self.device == "cuda" else 1
        self._openmp = ThreadpoolController().select(user_api="openmp")
        # The pipeline's threads each process a tile: concurrently on a CPU, and one at a time on a GPU.
        self._device_lock: AbstractContextManager = threading.Lock() if self.device == "cuda" else nullcontext()

    def __call__(self, batch: NetworkInput) -> np.ndarray:
        tile_count = len(batch.values)
        if tile_count <= self.batch_size:
            try:
                return self._run_batch(batch)
            except OutOfMemoryError:
                if tile_count == 1:
                    raise
                self.batch_size = tile_count // 2
        batch_size = self.batch_size
        outputs = [
            self(NetworkInput(*(field[start : start + batch_size] for field in batch)))
            for start in range(0, tile_count, batch_size)
        ]
        return np.concatenate(outputs)

    def _run_batch(self, batch: NetworkInput) -> np.ndarray:
        # A thread's first call into torch initializes its OpenMP state, which would reset the limit below.
        torch.get_num_threads()
        with (
            self._device_lock,
            self._openmp.limit(limits=1),  # thread-local, whereas torch.set_num_threads would affect the caller
            torch.inference_mode(),
            convert_memory_errors(TILE_MEMORY_REMEDY),
        ):
            inputs = [torch.from_numpy(field).to(self.device) for field in batch]
            return self.network(*inputs).cpu().numpy()
