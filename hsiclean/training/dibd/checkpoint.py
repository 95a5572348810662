"""Checkpoints: a run's complete state in one safetensors file, which loads without unpickling."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from hsiclean.core.atomic_write import Staging
from hsiclean.denoisers.cards import check_format_version
from hsiclean.errors import ModelError
from hsiclean.training.dibd.optimizer import HybridOptimizer, Plateau

FORMAT_VERSION = 2
VERSION_WITHOUT_CHECKSUM = 1
CHECKPOINT_NAME = "checkpoint.safetensors"


@dataclass
class Progress:
    """The position of a run in its schedule. The field names are a stored format."""

    identity: dict[str, Any]  # the settings that must be equal when the run is resumed
    step: int = 0
    seconds: float = 0.0
    stage: str = ""
    plateau: Plateau = field(default_factory=Plateau)


def serialize_tensors(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return the content of a safetensors file for `tensors`, which may be on any device."""
    return save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, metadata)


def save_checkpoint(path: Path, network: nn.Module, optimizer: HybridOptimizer, progress: Progress) -> None:
    """Replace the checkpoint at `path` atomically."""
    groups = {"network": network.state_dict(), "optimizer": optimizer.get_state()}
    tensors = {f"{group}/{name}": tensor for group, state in groups.items() for name, tensor in state.items()}
    progress_json = json.dumps(asdict(progress))
    checksum = _compute_checksum(tensors, progress_json)
    metadata = {"format_version": str(FORMAT_VERSION), "progress": progress_json, "sha256": checksum}
    with Staging(overwrite=True) as staging:
        staging.reserve(path).write_bytes(serialize_tensors(tensors, metadata))


def load_checkpoint(path: Path, network: nn.Module, optimizer: HybridOptimizer, identity: dict[str, Any]) -> Progress:
    """Restore `network` and `optimizer` from `path`, if its `Progress.identity` equals `identity`."""
    groups: dict[str, dict[str, Tensor]] = {"network": {}, "optimizer": {}}
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            version = int(metadata["format_version"])
            check_format_version(path, version, FORMAT_VERSION)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
        has_checksum = version != VERSION_WITHOUT_CHECKSUM
        if has_checksum and metadata["sha256"] != _compute_checksum(tensors, metadata["progress"]):
            raise ValueError("checksum mismatch")
        for key, tensor in tensors.items():
            group, name = key.split("/")
            groups[group][name] = tensor
        fields = json.loads(metadata["progress"])
        progress = Progress(**{**fields, "plateau": Plateau(**fields["plateau"])})
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} is damaged, or is not a hsiclean checkpoint. "
            "Restore a backup, or restart with --overwrite instead of --resume."
        ) from error
    mismatches = [name for name, value in identity.items() if progress.identity.get(name) != value]
    if mismatches:
        raise ModelError(f"{path} was saved with a different {' and '.join(mismatches)}. Resume with the same command.")
    network.load_state_dict(groups["network"])
    optimizer.load_state(groups["optimizer"])
    return progress


def _compute_checksum(tensors: dict[str, Tensor], progress_json: str) -> str:
    digest = hashlib.sha256(progress_json.encode())
    for name in sorted(tensors):
        values = tensors[name].numpy(force=True)
        digest.update(f"{name} {values.dtype} {values.shape}".encode() + values.tobytes())
    return digest.hexdigest()
