"""The `--guide` image, read by window on the scene's pixel grid."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from hsiclean.core.masks import CONVENTIONAL_FILL_VALUE, FILL_WINDOW_SIZE
from hsiclean.core.urls import Source
from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.common.base import Reader
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.open import open_raster
from hsiclean.io.warp import MAX_CHUNK_SAMPLES, SourceRaster, create_aligned_reader, has_map_grid


@dataclass(frozen=True)
class Guide:
    """An open guide image.

    Attributes
    ----------
    files : all files of the image.
    band_count : number of usable bands, which excludes alpha bands and bands that are marked bad.
    read : maps a window of the full scene to a (band_count, rows, cols) float32 array in the guide's stored units,
        with NaN where the guide has no data.
    """

    files: tuple[Path, ...]
    band_count: int
    read: Callable[[Window], np.ndarray]


@contextmanager
def open_guide(
    path: Source, scene: Metadata, area: Window, threads: int = 1, *, max_chunk_samples: int = MAX_CHUNK_SAMPLES
) -> Iterator[Guide]:
    """Open a guide image, and align it with a scene.

    Parameters
    ----------
    path : path of the guide image.
    scene : metadata of the full scene, which defines the pixel grid.
    area : the part of the scene that will be read.
    threads : maximum number of decoding threads.
    max_chunk_samples : maximum number of guide samples that are read at a time for resampling.

    Raises
    ------
    InputError
        If the guide has no usable band, cannot be aligned with the scene, or does not overlap `area`.
    """
    with open_raster(path, threads=threads) as reader:
        band_indices = np.flatnonzero(~reader.metadata.get_passthrough_bands())
        if not band_indices.size:
            raise InputError(
                f"the guide {path} contains only class labels, palette indices or bands marked bad. "
                "Use an image with intensity values."
            )
        border_fill = _detect_border_fill(reader, band_indices)

        def read_with_nan(window: Window) -> np.ndarray:
            values, invalid_mask = (array[band_indices] for array in reader.read_with_invalid_mask(window))
            invalid_mask |= values == CONVENTIONAL_FILL_VALUE
            if border_fill is not None:
                invalid_mask |= (values == border_fill).all(axis=0)
            return np.where(invalid_mask, np.float32(np.nan), values).astype(np.float32, copy=False)

        source = SourceRaster("guide", reader, len(band_indices), read_with_nan, max_chunk_samples)
        yield Guide(reader.files, len(band_indices), create_aligned_reader(scene, area, source))


def _detect_border_fill(reader: Reader, band_indices: np.ndarray) -> float | None:
    """Return the fill value of an undeclared no-data border, or None.

    A photograph can have a black corner or a saturated sky. Without a map grid, a non-positive value must therefore
    occur in at least two corners. The dtype's maximum counts only with a map grid, and only in all four corners.
    """
    metadata = reader.metadata
    if min(metadata.shape[1:]) < FILL_WINDOW_SIZE:
        return None
    corner_values = _read_constant_corners(reader, band_indices)
    is_georeferenced = has_map_grid(metadata)
    for value in corner_values:
        corner_count = corner_values.count(value)
        is_low_fill = value <= 0 and value != metadata.nodata and (is_georeferenced or corner_count > 1)
        is_dtype_max = metadata.dtype.kind != "f" and value == np.iinfo(metadata.dtype).max
        is_high_fill = is_dtype_max and is_georeferenced and corner_count == 4
        if is_low_fill or is_high_fill:
            return value
    return None


def _read_constant_corners(reader: Reader, band_indices: np.ndarray) -> list[float]:
    """Return the value of each corner that is constant in all bands over `FILL_WINDOW_SIZE` pixels of either edge."""
    _, row_count, col_count = reader.metadata.shape
    corner_values = []
    for edge_row, edge_col in product((0, -1), repeat=2):
        top = 0 if edge_row == 0 else row_count - FILL_WINDOW_SIZE
        left = 0 if edge_col == 0 else col_count - FILL_WINDOW_SIZE
        patch = reader.read(Window(top, left, FILL_WINDOW_SIZE, FILL_WINDOW_SIZE))[band_indices]
        value = patch[0, edge_row, edge_col]
        if (patch[:, edge_row] == value).all() or (patch[:, :, edge_col] == value).all():
            corner_values.append(value.item())
    return corner_values
