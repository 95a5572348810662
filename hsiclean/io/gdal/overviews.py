"""Overviews of a GeoTIFF, as the chain of .ovr sidecars that GDAL reads: image.tif.ovr, image.tif.ovr.ovr and so on.

They are computed here because GDAL's own averaging is slow with many bands: it took 5.2 s of processor time for an
int16 cube of 224 x 512 x 614 samples.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsiclean.core.casting import cast_with_clipping
from hsiclean.core.masks import find_declared_invalid, get_float_dtype
from hsiclean.core.parallel import create_thread_pool
from hsiclean.core.tiles import plan_tiles
from hsiclean.core.windows import Window
from hsiclean.io.common.paths import get_mask_path
from hsiclean.io.gdal.geotiff import GeoTiffWriter, TiffPaths
from hsiclean.io.gdal.reader import GdalReader
from hsiclean.io.metadata.fields import Metadata

_WINDOW_SIZE = 128  # pixels of an overview that are computed at once, along each axis: one of its tiles
_BATCH_SAMPLES = 1 << 18  # samples that are averaged at once, so that they stay in the CPU cache. Empirical.
_MAX_THREADS = 3  # reads and writes are serialized, and each thread holds one window of the source


def write_overviews(
    output_path: Path, image_path: Path, metadata: Metadata, max_size: int, is_averaged: bool, thread_count: int
) -> None:
    """Write overviews, each of half the size of the previous one, until one has at most `max_size` rows and columns.

    Parameters
    ----------
    output_path : the name for error messages.
    image_path : a complete GeoTIFF. The overviews are written next to it.
    metadata : the metadata of that image.
    max_size : the size of a tile of the final output, in pixels.
    is_averaged : average the valid samples. Otherwise they are subsampled, as class indices and bit fields require.
    thread_count : maximum number of threads.
    """
    for source_path, level_paths, level_metadata in _plan_levels(image_path, metadata, max_size):
        with ExitStack() as resources:
            reader = GdalReader(source_path, 1, resources)
            writer = GeoTiffWriter(output_path, level_metadata, level_paths, 1, resources.enter_context(ExitStack()))
            with writer:
                _write_level(reader, writer, is_averaged, min(thread_count, _MAX_THREADS))


def _plan_levels(image_path: Path, metadata: Metadata, max_size: int) -> Iterator[tuple[Path, TiffPaths, Metadata]]:
    """Yield the source, the files and the metadata of each overview."""
    level_metadata = Metadata(
        metadata.shape,
        metadata.dtype,
        metadata.nodata,
        has_mask=metadata.has_mask,
        mask_kind=metadata.mask_kind,
        colors=metadata.colors if metadata.alpha_band is not None else None,
    )
    has_mask_file = metadata.has_mask and metadata.mask_kind == "per band"
    band_count, row_count, col_count = metadata.shape
    source_path = image_path
    while max(row_count, col_count) > max_size:
        row_count, col_count = math.ceil(row_count / 2), math.ceil(col_count / 2)
        level_path = source_path.with_name(source_path.name + ".ovr")
        level_paths = TiffPaths(level_path, get_mask_path(level_path) if has_mask_file else None)
        yield source_path, level_paths, replace(level_metadata, shape=(band_count, row_count, col_count))
        source_path = level_path


def _write_level(reader: GdalReader, writer: GeoTiffWriter, is_averaged: bool, thread_count: int) -> None:
    _, source_row_count, source_col_count = reader.metadata.shape
    io_lock = threading.Lock()

    def write_window(window: Window) -> None:
        row, col = 2 * window.row, 2 * window.col
        height, width = min(2 * window.height, source_row_count - row), min(2 * window.width, source_col_count - col)
        with io_lock:
            cube = reader.read(Window(row, col, height, width))
            valid_mask = reader.read_mask(Window(row, col, height, width))
        if is_averaged:
            cube = downsample_mean(cube, reader.metadata.nodata, valid_mask)
            valid_mask = None if valid_mask is None else _sum_cells(valid_mask, np.dtype(np.uint8)) > 0
        else:
            cube = cube[:, ::2, ::2]
            valid_mask = None if valid_mask is None else valid_mask[:, ::2, ::2]
        with io_lock:
            writer.write(window, cube)
            if writer.metadata.has_mask:
                writer.write_mask(window, np.ones((1, 1, 1), bool) if valid_mask is None else valid_mask)

    tiles = plan_tiles(*writer.metadata.shape[1:], (_WINDOW_SIZE, _WINDOW_SIZE), 0, _WINDOW_SIZE)
    with create_thread_pool(thread_count) as pool:
        pool.map(write_window, [tile.core_window for tile in tiles])


def downsample_mean(cube: np.ndarray, nodata: float | None, valid_mask: np.ndarray | None) -> np.ndarray:
    """Average the valid samples in each cell of 2 x 2 pixels.

    Parameters
    ----------
    cube : (bands, rows, cols) array of any real dtype.
    nodata : the no-data value, which no average takes.
    valid_mask : (1 or bands, rows, cols) bool array, True where valid; or None.

    Returns
    -------
    (bands, ceil(rows / 2), ceil(cols / 2)) array with the dtype and units of `cube`. A cell without a valid sample has
    the value of its first sample.
    """
    result = cube[:, ::2, ::2].copy()
    float_dtype = get_float_dtype(cube.dtype)
    bands_per_batch = max(_BATCH_SAMPLES // cube[0].size, 1)
    for first_band in range(0, len(cube), bands_per_batch):
        bands = slice(first_band, first_band + bands_per_batch)
        values = cube[bands]
        batch_mask = None if valid_mask is None else np.broadcast_to(valid_mask, cube.shape)[bands]
        invalid_mask = find_declared_invalid(values, nodata, batch_mask)
        if invalid_mask is None:
            result[bands] = cast_with_clipping(_sum_cells(values, float_dtype) / 4, cube.dtype, nodata)
        else:
            sums = _sum_cells(np.where(invalid_mask, 0, values), float_dtype)
            counts = _sum_cells(~invalid_mask, np.dtype(np.uint8))
            means = cast_with_clipping(sums / np.maximum(counts, 1), cube.dtype, nodata)
            np.copyto(result[bands], means, where=counts > 0)
    return result


def _sum_cells(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Sum a (bands, rows, cols) array over cells of 2 x 2 pixels. An odd last row or column is counted twice."""
    _, row_count, col_count = values.shape
    if row_count % 2 or col_count % 2:
        values = np.pad(values, ((0, 0), (0, row_count % 2), (0, col_count % 2)), "edge")
    row_sums = np.add(values[:, ::2], values[:, 1::2], dtype=dtype)
    return row_sums[:, :, ::2] + row_sums[:, :, 1::2]
