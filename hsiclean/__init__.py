"""Blind denoising of hyperspectral cubes. Arrays are (bands, rows, cols)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hsiclean.core.windows import Window
from hsiclean.errors import HsicleanError
from hsiclean.settings import Settings
from hsiclean.version import VERSION

if TYPE_CHECKING:
    from hsiclean.api.arrays import Denoised, denoise
    from hsiclean.api.files import denoise_file
    from hsiclean.pipeline.options import Flag
    from hsiclean.reporting.summary import Summary

__version__ = VERSION
__all__ = ["Denoised", "Flag", "HsicleanError", "Settings", "Summary", "Window", "denoise", "denoise_file"]
# Imported on first use, so that `hsiclean --help` does not wait for NumPy.
_LAZY_EXPORT_MODULES = {
    "Denoised": "api.arrays",
    "Flag": "pipeline.options",
    "denoise": "api.arrays",
    "denoise_file": "api.files",
    "Summary": "reporting.summary",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module 'hsiclean' has no attribute {name!r}")
    return getattr(import_module(f"hsiclean.{_LAZY_EXPORT_MODULES[name]}"), name)
