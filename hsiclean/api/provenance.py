"""The provenance metadata that an output stores."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from hsiclean.core.urls import Source
from hsiclean.settings import Settings
from hsiclean.version import VERSION

if TYPE_CHECKING:
    from hsiclean.pipeline.polishing import Polisher

# The fields of `Settings` that affect the result, apart from the model, which has its own keys.
_RECORDED_SETTINGS = ("method", "tile", "overlap", "strength", "skip")


def build_provenance(
    settings: Settings, model_name: str, weights_hash: str, options: dict[str, Any], polisher: Polisher | None = None
) -> dict[str, str]:
    """Describe the version, the model, and the `settings` and further `options` that determine the result.

    Options that are not set are omitted. Paths and URLs are reduced to file names, because directories can disclose
    details of the user's machine. The gain of `polisher` is recorded as a comma-separated value per band.
    """
    parameters = {name: getattr(settings, name) for name in _RECORDED_SETTINGS}
    parameters |= {"network_only": settings.network_only or None, "polish": polisher and True, **options}
    recorded_parameters = {
        name: value.name if isinstance(value, Source) else value
        for name, value in parameters.items()
        if value not in (None, ())
    }
    settings_text = json.dumps(recorded_parameters).strip("{}")
    provenance = {"version": VERSION, "model": model_name, "model_sha256": weights_hash, "settings": settings_text}
    if polisher:
        provenance["polish_gain"] = ", ".join(f"{gain:g}" for gain in polisher.gain)
    return provenance
