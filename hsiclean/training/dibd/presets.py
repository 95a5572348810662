"""The networks that `hsiclean train` can build, each with its training hyperparameters."""

from dataclasses import dataclass
from typing import Any

from hsiclean.errors import UsageError

# The paper's three noise stages. The dual task starts after the first.
STAGES = ("fixed", "blind", "complex")
OPTIONAL_MODULES = ("extractor", "degenerator")


@dataclass(frozen=True)
class Preset:
    """A network's architecture, and the defaults for training it."""

    name: str
    input_space: str  # "components" or "bands"
    margin: int  # the tile overlap for inference, in pixels
    family: str  # a key of `network.FAMILIES`
    denoiser: dict[str, Any]  # the arguments of the family's `Denoiser`
    weights_dtype: str  # of the stored model; a checkpoint is always float32
    steps: int
    stage_fractions: tuple[float, float, float]  # of the budget, for each of STAGES
    patch_size: int  # in pixels
    max_patch_channels: int
    batch_size: int
    scenes_per_step: float  # the rate at which new scenes enter the pool that patches are cut from
    learning_rate: float
    blind_noise_range: tuple[float, float]  # standard deviations, on the paper's scale of 0 to 255
    # Of the complex stage's scenes, the fraction whose artifacts the network must remove itself, as --network-only
    # requires. Of the remaining ones, the fraction that passes through the pipeline's estimation and projection.
    uncorrected_fraction: float
    pipeline_fraction: float

    @property
    def supports_guide(self) -> bool:
        return self.input_space == "components"

    def create_architecture(self, omitted_modules: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the `architecture` field of a card, without those of OPTIONAL_MODULES in `omitted_modules`."""
        modules = {name: name not in omitted_modules for name in OPTIONAL_MODULES}
        return {"family": self.family, "denoiser": self.denoiser, **modules}


PRESETS = {
    "dibd-fast": Preset(
        name="dibd-fast",
        input_space="components",
        margin=8,
        family="slim",
        denoiser={"leaders": 8, "widths": [64, 64, 96], "depths": [1, 2, 2], "branch": [32, 32]},
        weights_dtype="float32",
        steps=34_000,
        stage_fractions=(0.01, 0.44, 0.55),
        patch_size=48,
        max_patch_channels=10,
        batch_size=12,
        scenes_per_step=0.5,
        learning_rate=2.2e-3,
        blind_noise_range=(1.5, 90),
        uncorrected_fraction=0,
        pipeline_fraction=0.35,
    ),
    "dibd-paper": Preset(
        name="dibd-paper",
        input_space="bands",
        margin=16,
        family="paper",
        denoiser={"width": 64, "growth": 12},
        weights_dtype="float16",
        steps=20_000,
        stage_fractions=(0.01, 0.04, 0.95),
        patch_size=48,
        max_patch_channels=31,
        batch_size=8,
        scenes_per_step=2,
        learning_rate=1e-3,
        blind_noise_range=(1.5, 90),
        uncorrected_fraction=0.6,
        pipeline_fraction=0.35,
    ),
}


def get_preset(name: str) -> Preset:
    """Return the preset called `name`, or raise `UsageError`."""
    if name not in PRESETS:
        raise UsageError(f"unknown preset {name!r}. Use one of: {', '.join(PRESETS)}.")
    return PRESETS[name]
