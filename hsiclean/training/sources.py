"""Files as training sources. No other module of this package opens a raster."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io import Reader, find_rasters, open_raster
from hsiclean.io.common.axes import format_axes
from hsiclean.io.spectra import library
from hsiclean.training.corpus import Source

# Cubes are held in memory, as float32, up to this total. The others are read by window.
MAX_CACHE_BYTES = 1_000_000_000
# A library row whose maximum exceeds the median maximum by this factor is dropped: it may list the wavelengths.
MAX_RELATIVE_PEAK = 4


def list_cube_paths(paths: Sequence[Path]) -> list[Path]:
    """Return the files in `paths` and the cubes in the directories in `paths`, without duplicates."""
    cube_paths = []
    for path in paths:
        matches = find_rasters(path) if path.is_dir() else [path]
        if not matches:
            raise InputError(f"directory {path} contains no ENVI, GeoTIFF, MAT, netCDF or other cube.")
        cube_paths += matches
    return list({path.resolve(): path for path in cube_paths}.values())


def open_sources(
    paths: Sequence[Path], variable: str | None, axes: str | None = None, max_cache_bytes: int = MAX_CACHE_BYTES
) -> list[Source]:
    """Return a `Source` for each of `paths`. `variable` and `axes` are the options of those names."""
    sources = []
    total_bytes = 0
    for path in paths:
        with open_raster(path, variable, axes=axes) as reader:
            bands, rows, cols = shape = reader.metadata.shape
            total_bytes += np.float32().itemsize * bands * rows * cols
            if total_bytes <= max_cache_bytes:
                sources.append(Source.from_array(path.name, _read_with_nan(reader, Window(0, 0, rows, cols))))
            else:
                resolved_axes = format_axes(reader.overridable_axes) if reader.overridable_axes else None
                sources.append(_create_file_source(path, variable, resolved_axes, shape))
    return sources


def _create_file_source(path: Path, variable: str | None, axes: str | None, shape: tuple[int, int, int]) -> Source:
    def read_window(window: Window) -> np.ndarray:
        # Reopened for each window, because a dataset can have more files than a process may keep open.
        with open_raster(path, variable, axes=axes) as reader:
            return _read_with_nan(reader, window)

    return Source(path.name, shape, read_window)


def _read_with_nan(reader: Reader, window: Window) -> np.ndarray:
    raw_values, invalid_mask = reader.read_with_invalid_mask(window)
    return np.where(invalid_mask, np.float32(np.nan), raw_values).astype(np.float32, copy=False)


def read_library(path: Path) -> np.ndarray:
    """Return the spectra of an ENVI spectral library that have no missing value, as (count, bands) float32."""
    spectra = library.read_library(path).values.astype(np.float32)
    is_complete = (np.isfinite(spectra) & (spectra >= 0)).all(1) & (spectra.max(1) > 0)
    spectra = spectra[is_complete]
    median_peak = np.median(spectra.max(1)) if len(spectra) else 0
    spectra = spectra[spectra.max(1) < MAX_RELATIVE_PEAK * median_peak]
    if len(spectra) < 2:
        raise InputError(f"{path} has {len(spectra)} spectra without missing values; at least 2 are required.")
    return spectra
