"""What the training of either method has in common: its options, its budget, its output directory and its card."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from hsiclean.core.atomic_write import Staging
from hsiclean.denoisers.cards import TRAINED_MODEL_STEM, Card, save_model
from hsiclean.errors import OutputError, UsageError
from hsiclean.version import VERSION

CARD_NAME = f"{TRAINED_MODEL_STEM}.json"
WEIGHTS_FORMATS = ("safetensors", "onnx", "npz")
UNLIMITED_STEPS = 10**12


class Budget(NamedTuple):
    """Limits on a run, which ends at the first that it reaches."""

    steps: int
    seconds: float

    def compute_fraction_spent(self, steps: int, seconds: float) -> float:
        """Return the fraction, from 0 to 1, of the budget that is spent after `steps` and `seconds`."""
        return min(max(steps / self.steps, seconds / self.seconds), 1)


@dataclass(frozen=True, kw_only=True)
class Job:
    """The options of `hsiclean train` that both methods take, under the names of those options."""

    data: Sequence[Path]
    out: Path
    variable: str | None = None
    axes: str | None = None
    steps: int | None = None
    minutes: float | None = None
    seed: int = 0
    overwrite: bool = False
    credits: Sequence[str] = ()
    command: str = ""  # the command line, for the card

    def __post_init__(self) -> None:
        if not self.has_cubes:
            raise UsageError("training requires at least one file.")
        for option, limit in (("--steps", self.steps), ("--minutes", self.minutes)):
            if limit is not None and not limit > 0:
                raise UsageError(f"{option} must be above 0, not {limit}.")

    @property
    def has_cubes(self) -> bool:
        return bool(self.data)

    def get_budget(self, default_steps: int) -> Budget:
        """Return the job's limits. `default_steps` applies only if neither `steps` nor `minutes` is set."""
        steps = self.steps or (UNLIMITED_STEPS if self.minutes else default_steps)
        return Budget(steps, 60 * (self.minutes or math.inf))

    def prepare_output_directory(self, checkpoint_path: Path | None = None, resume: bool = False) -> None:
        """Create the directory, and verify before training that the model can be written and replaces no file."""
        model_paths = [self.out / CARD_NAME, *self._get_weights_paths()]
        has_checkpoint = checkpoint_path is not None and checkpoint_path.exists()
        if not self.overwrite and not (resume and has_checkpoint):
            if has_checkpoint:
                raise OutputError(f"{checkpoint_path} exists. Use --resume to continue, or --overwrite to restart.")
            for path in filter(Path.exists, model_paths):
                raise OutputError(f"{path} exists. Use --overwrite to replace it.")
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OutputError(f"cannot create the directory {self.out}: {error.strerror}. Change --out.") from None
        for path in model_paths:
            Staging(overwrite=True).check_writable(path)

    def publish_model(self, card: Card, weights: dict[str, bytes], spent: Budget, **details: Any) -> Card:
        """Append a record of this run, with `details`, to the training history of `card`, and write the model."""
        record = {"command": self.command, "version": VERSION, **details}
        record |= {"seed": self.seed, "steps": spent.steps, "minutes": round(spent.seconds / 60, 1)}
        credits = list(dict.fromkeys([*card.credits, *self.credits]))
        with Staging(overwrite=True) as staging:
            for path in self._get_weights_paths():
                if path.suffix[1:] not in weights:
                    staging.schedule_removal(path)  # it belongs to the model that this one replaces
            card = replace(card, training=[*card.training, record], credits=credits)
            return save_model(card, weights, self.out / CARD_NAME, staging)

    def _get_weights_paths(self) -> list[Path]:
        return [self.out / f"{TRAINED_MODEL_STEM}.{suffix}" for suffix in WEIGHTS_FORMATS]
