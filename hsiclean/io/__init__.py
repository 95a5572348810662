"""Windowed readers and writers for all supported raster formats. Arrays are (bands, rows, cols)."""

from hsiclean.core.atomic_write import Staging
from hsiclean.io.common.base import Reader, Writer
from hsiclean.io.common.paths import get_output_paths
from hsiclean.io.create import create_raster
from hsiclean.io.discovery import find_rasters
from hsiclean.io.metadata.fields import ControlPoint, Metadata
from hsiclean.io.open import open_raster

__all__ = [
    "ControlPoint",
    "Metadata",
    "Reader",
    "Staging",
    "Writer",
    "create_raster",
    "find_rasters",
    "get_output_paths",
    "open_raster",
]
