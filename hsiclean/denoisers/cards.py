"""Model cards: the JSON file that describes a model, its weight files and its training."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from hsiclean.core.atomic_write import Staging
from hsiclean.errors import ModelError

FORMAT_VERSION = 1
DEFAULT_MODEL = "dibd-fast"
DEFAULT_DICTIONARIES = "cdl"
# The stem of the card and the weight files in a training run's output directory.
TRAINED_MODEL_STEM = "model"
INPUT_SPACES = ("components", "bands")
# The JSON keys that differ from the names of the fields of `Card`.
KEY_BY_FIELD = {"input_space": "takes", "supports_guide": "takes_guide"}
FIELD_BY_KEY = {key: name for name, key in KEY_BY_FIELD.items()}


@dataclass(frozen=True)
class Card:
    """A model card. The field names, mapped by `KEY_BY_FIELD`, are a stored format."""

    name: str
    method: str  # "dibd" or "cdl"
    input_space: str  # one of INPUT_SPACES
    margin: int  # the tile overlap, in pixels, at which tile edges are invisible
    architecture: dict[str, Any]
    supports_guide: bool = False
    files: dict[str, dict[str, str]] = field(default_factory=dict)  # by weights format: file name and SHA-256
    training: list[dict[str, Any]] = field(default_factory=list)  # one record per run, in chronological order
    credits: list[str] = field(default_factory=list)
    scores: dict[str, Any] = field(default_factory=dict)
    path: Path = Path()  # of the card itself; not stored

    @property
    def paths(self) -> list[Path]:
        """The paths of the card and of its weight files."""
        return [self.path, *(self.path.with_name(entry["name"]) for entry in self.files.values())]

    def verify_weights(self, weights_format: str) -> Path:
        """Check the hash of the weights in `weights_format` ("onnx", "safetensors" or "npz"), and return their path."""
        if weights_format not in self.files:
            raise ModelError(f"model {self.path} has no .{weights_format} weights, only: {', '.join(self.files)}.")
        entry = self.files[weights_format]
        path = self.path.with_name(entry["name"])
        try:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
        except OSError as error:
            raise ModelError(f"cannot read the weights {path}: {error.strerror}.") from error
        if digest != entry["sha256"]:
            raise ModelError(
                f"{path} is damaged: its SHA-256 differs from the one in {self.path.name}. Copy or install it again."
            )
        return path


def find_card(model: str | Path) -> Card:
    """Load the card of `model`: a bundled model's name, a training directory, a card, or weights beside their card."""
    bundled_cards = {
        entry.name.removesuffix(".json"): Path(str(entry))
        for entry in resources.files("hsiclean_models").iterdir()
        if entry.name.endswith(".json")
    }
    if isinstance(model, str) and model in bundled_cards:
        return _read_card(bundled_cards[model])
    path = Path(model)
    if not path.exists():
        names = ", ".join(sorted(bundled_cards))
        raise ModelError(f"model {str(model)!r} not found. Specify a path, or the name of a bundled model: {names}.")
    return _read_card(path / f"{TRAINED_MODEL_STEM}.json" if path.is_dir() else path.with_suffix(".json"))


def check_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise `ModelError` if the file at `path` has a format `version` above `max_version`."""
    if version > max_version:
        raise ModelError(
            f"{path} has format version {version}, from a newer hsiclean; the maximum supported is {max_version}. "
            "Upgrade hsiclean."
        )


def _read_card(path: Path) -> Card:
    try:
        content = json.loads(path.read_bytes())
        check_format_version(path, content.pop("format_version"), FORMAT_VERSION)
        card = Card(**{FIELD_BY_KEY.get(key, key): value for key, value in content.items()}, path=path)
        _validate_fields(card)
    except OSError as error:
        raise ModelError(f"cannot read the model card {path}: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"{path} is not a hsiclean model card ({error}).") from error
    return card


def _validate_fields(card: Card) -> None:
    for entry in card.files.values():
        if Path(entry["name"]).name != entry["name"] or not entry["sha256"]:
            raise ValueError(f"weights {entry['name']!r} need a file name without a directory, and a hash")
    if card.input_space not in INPUT_SPACES:
        raise ValueError(f"takes must be one of {', '.join(INPUT_SPACES)}, not {card.input_space!r}")
    if card.margin < 0:
        raise ValueError(f"margin must be at least 0, not {card.margin}")


def save_model(card: Card, weights: dict[str, bytes], path: Path, staging: Staging) -> Card:
    """Write `card` to `path`, and beside it each of `weights`, whose keys are the file suffixes without a dot.

    Returns the card with its `files` and `path` updated.
    """
    files = dict(card.files)
    for weights_format, weights_bytes in weights.items():
        weights_path = path.with_suffix(f".{weights_format}")
        staging.reserve(weights_path).write_bytes(weights_bytes)
        files[weights_format] = {"name": weights_path.name, "sha256": hashlib.sha256(weights_bytes).hexdigest()}
    card = replace(card, files=files, path=path)
    content: dict[str, Any] = {"format_version": FORMAT_VERSION}
    content |= {KEY_BY_FIELD.get(name, name): value for name, value in asdict(card).items() if name != "path"}
    staging.reserve(path).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    return card
