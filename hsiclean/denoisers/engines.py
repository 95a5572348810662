"""Engines: loaded models behind one interface, and the selection of a runtime and a device."""

import importlib.util
import threading
from contextlib import suppress
from typing import Protocol

import numpy as np

from hsiclean.denoisers.cards import DEFAULT_DICTIONARIES, DEFAULT_MODEL, Card, find_card
from hsiclean.denoisers.device_selection import select_device
from hsiclean.denoisers.gpus import list_visible_gpus
from hsiclean.denoisers.network_input import NetworkInput
from hsiclean.denoisers.onnx_engine import OnnxEngine, import_runtime
from hsiclean.errors import DeviceError, ModelError, UsageError, require_extra
from hsiclean.settings import Settings

# Bounds the memory of a process that uses many models in turn.
MAX_CACHED_ENGINES = 4
_engine_cache: dict[tuple[str, ...], "Engine"] = {}
_engine_cache_lock = threading.Lock()


class Engine(Protocol):
    """A model that is ready to run. Any thread may call it."""

    card: Card
    name: str
    device: str  # "cpu" or "cuda", as verified after loading
    batch_size: int  # the preferred number of tiles per call
    weights_hash: str

    def __call__(self, batch: NetworkInput) -> np.ndarray:
        """Denoise a batch of tiles, and return a float32 array with the shape and the units of `batch.values`."""


def select_card(settings: Settings, has_guide: bool) -> Card:
    """Return the card of the model that `settings` select, without loading the model."""
    is_network = settings.method == "dibd"
    if not is_network and not has_guide:
        raise UsageError(f"--method {settings.method} requires --guide.")
    card = find_card(settings.model or (DEFAULT_MODEL if is_network else DEFAULT_DICTIONARIES))
    if has_guide and not card.supports_guide:
        raise ModelError(f"{card.path} was not trained to use a guide. Omit --guide or --model.")
    return card


def get_engine(settings: Settings, has_guide: bool, shape: tuple[int, ...] = (0, 0, 0)) -> Engine:
    """Return the engine that `settings` select for a scene of `shape` (bands, rows, cols). It is loaded only once."""
    card = select_card(settings, has_guide)
    device = select_device(settings, card, shape)
    cache_key = (repr(card), settings.engine, device, settings.method)
    with _engine_cache_lock:
        if cache_key not in _engine_cache:
            if len(_engine_cache) >= MAX_CACHED_ENGINES:
                _engine_cache.clear()
            _engine_cache[cache_key] = load_engine(card, settings.engine, device, settings.method)
        return _engine_cache[cache_key]


def preload_default_engine(settings: Settings) -> None:
    """Start to load the default engine in another thread, if `settings` select it and allow a second thread.

    ONNX Runtime releases the GIL while it optimizes the graph. A process must not fork before the engine is loaded.
    """
    is_default = (settings.model, settings.method) == (None, "dibd") and settings.engine != "torch"
    if not is_default or settings.device == "cuda" or settings.threads == 1:
        return
    import_runtime()  # an import holds the GIL, and signals are handled in this thread

    def load_default_engine() -> None:
        with suppress(Exception):  # the next call of `get_engine` raises it again
            get_engine(settings, has_guide=False)

    threading.Thread(target=load_default_engine).start()


def load_engine(card: Card, engine: str = "auto", device: str = "auto", method: str = "dibd") -> Engine:
    """Load the model of `card`. The other parameters take the values of the `Settings` fields of the same names.

    `engine="auto"` selects PyTorch if it can use a GPU or the model has no ONNX graph, and otherwise ONNX Runtime.
    """
    if (card.method == "cdl") != method.startswith("cdl"):
        raise ModelError(f"{card.path} is a model for --method {card.method}, not for --method {method}.")
    if card.method == "cdl":
        if device == "cuda":
            raise DeviceError(f"--method {method} runs on the CPU only. Omit --device cuda.")
        from hsiclean.denoisers.cdl.engine import CdlEngine

        return CdlEngine(card, is_grouped=method == "cdl-group")
    if engine == "auto":
        can_use_torch_gpu = device != "cpu" and "safetensors" in card.files and _has_torch_gpu()
        engine = "torch" if can_use_torch_gpu or "onnx" not in card.files else "onnx"
    if engine == "onnx":
        return OnnxEngine(card, device)
    require_extra("torch", "torch", "safetensors")
    from hsiclean.denoisers.torch_engine import TorchEngine

    return TorchEngine(card, device)


def _has_torch_gpu() -> bool:
    """Return whether PyTorch can use a GPU. It is imported only if the driver reports one."""
    if not list_visible_gpus() or not all(importlib.util.find_spec(module) for module in ("torch", "safetensors")):
        return False
    from hsiclean.denoisers.torch_engine import resolve_torch_device

    return resolve_torch_device("auto") == "cuda"
