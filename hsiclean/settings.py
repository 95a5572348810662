"""The denoising parameters that do not depend on the input and output files."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from hsiclean.errors import UsageError

EngineName = Literal["auto", "onnx", "torch"]
DeviceName = Literal["auto", "cpu", "cuda"]
MethodName = Literal["dibd", "cdl", "cdl-group"]
CorrectionName = Literal["stripes", "outliers"]

# In pixels. The networks downsample by a factor of 8, so a smaller tile is less than one pixel at the coarsest scale.
MIN_TILE_SIZE = 8
# In pixels. It bounds the memory that a tile's margin takes. Empirical.
MAX_TILE_OVERLAP = 256


@dataclass(frozen=True)
class BlockSizes:
    """How the pipeline partitions a scene. It is not public: tests reduce it to get many blocks from a small scene."""

    # Small enough for the models to follow the content and the noise along a long flight line. Empirical.
    max_section_rows: int = 512
    max_section_cols: int = 1536
    # Small enough to stay in the CPU cache, and large enough that threads seldom wait for the GIL. Empirical.
    chunk_samples: int = 1_000_000


DEFAULT_BLOCK_SIZES = BlockSizes()


@dataclass(frozen=True)
class Settings:
    """Denoising parameters. None selects the default of the method, the machine or the model.

    Parameters
    ----------
    model
        The name of a bundled model, or the path of a training directory, a model card or a weights file.
    method
        "dibd" for the neural network, or "cdl" or "cdl-group" for coupled dictionaries, which require a guide image.
    engine
        The inference engine. "auto" selects PyTorch if it has a usable GPU, and otherwise ONNX Runtime.
    device
        The device that runs the network. "auto" selects a usable GPU if the scene is large enough to amortize its
        start-up time.
    threads
        The maximum number of CPU cores to use. The result does not depend on it.
    tile
        The side length of the network's tiles, in pixels.
    overlap
        The margin around each tile, in pixels.
    strength
        The blend between the input (0) and the fully denoised result (1).
    skip
        The artifact corrections to disable: "stripes", "outliers" or both. Stored as a sorted tuple.
    network_only
        Apply only a noise estimate and the network, as the DIBD paper does: no artifact correction, feature recovery
        or validation. It is meant for benchmarks.
    polish
        After denoising, divide out the jagged gain that all pixels share. It requires reflectance with wavelengths,
        and does not depend on `strength`.
    """

    model: str | Path | None = None
    method: MethodName = "dibd"
    engine: EngineName = "auto"
    device: DeviceName = "auto"
    threads: int | None = None
    tile: int | None = None
    overlap: int | None = None
    strength: float = 1.0
    skip: tuple[CorrectionName, ...] = ()
    network_only: bool = False
    polish: bool = False
    # Not public. A batch sets `scenes_per_process`, over which `device="auto"` amortizes a GPU's start-up time.
    block_sizes: BlockSizes = field(default=DEFAULT_BLOCK_SIZES, kw_only=True, repr=False)
    scenes_per_process: int = field(default=1, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip", _normalize_skip(self.skip))
        _check_choice("method", self.method, get_args(MethodName))
        _check_choice("engine", self.engine, get_args(EngineName))
        _check_choice("device", self.device, get_args(DeviceName))
        if not 0 <= self.strength <= 1:
            raise UsageError(f"strength must be from 0 to 1, not {self.strength}.")
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"threads must be at least 1, not {self.threads}.")
        if self.tile is not None and self.tile < MIN_TILE_SIZE:
            raise UsageError(f"tile must be at least {MIN_TILE_SIZE} pixels, not {self.tile}.")
        if self.overlap is not None and not 0 <= self.overlap <= MAX_TILE_OVERLAP:
            raise UsageError(f"overlap must be from 0 to {MAX_TILE_OVERLAP} pixels, not {self.overlap}.")
        self.check_network_only_options(skip=self.skip, method=None if self.method == "dibd" else self.method)
        self.check_network_only_options(polish=self.polish or None)

    def check_network_only_options(self, **options: Any) -> None:
        """Raise `UsageError` if `network_only` is set and any of `options`, which need other stages, is set."""
        for name, value in options.items():
            is_set = value is not None and not (isinstance(value, tuple | list) and not value)
            if self.network_only and is_set:
                raise UsageError(f"--network-only cannot be combined with --{name.replace('_', '-')}.")


def _normalize_skip(skip: Any) -> tuple[CorrectionName, ...]:
    """Validate one correction name or an iterable of them, and return the distinct names in sorted order."""
    is_collection = isinstance(skip, Iterable) and not isinstance(skip, str)
    corrections = list(skip) if is_collection else [skip]
    for correction in corrections:
        if correction not in get_args(CorrectionName):
            raise UsageError(f"skip must be {' or '.join(get_args(CorrectionName))}, not {correction!r}.")
    return tuple(sorted(set(corrections)))


def _check_choice(parameter_name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{parameter_name} must be one of {', '.join(choices)}, not {value!r}.")
