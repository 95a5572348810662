"""Direct writing of windows to the uncompressed tiles of a file in which the tiles are already allocated."""

import math
from collections.abc import Iterator
from io import FileIO
from typing import NamedTuple

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.io.common.raw import read_at, write_at

_INDEX_ENTRY_BYTES = 96  # upper bound per tile: an HDF5 entry in a half-full B-tree. A TIFF entry is smaller.
_BUFFER_BYTES = 4 << 20  # memory budget for the tiles that are assembled before a write
_TRANSPOSE_ROW_COUNT = 4  # rows of pixel-interleaved data that are copied at once, to stay in the CPU cache. Empirical.


def estimate_tiled_size(shape: tuple[int, ...], dtype: np.dtype, tile_shape: tuple[int, int]) -> int:
    """Return the bytes that a (bands, rows, cols) cube occupies as full tiles, including the tile index."""
    bytes_per_tile = math.prod(tile_shape) * dtype.itemsize + _INDEX_ENTRY_BYTES
    return math.prod(_count_tiles(shape, tile_shape)) * bytes_per_tile


def _count_tiles(shape: tuple[int, ...], tile_shape: tuple[int, int]) -> tuple[int, int, int]:
    return shape[0], math.ceil(shape[1] / tile_shape[0]), math.ceil(shape[2] / tile_shape[1])


class _TileOverlap(NamedTuple):
    """The intersection of a window with one tile, along one axis."""

    tile_index: int
    tile_slice: slice  # relative to the tile
    window_slice: slice  # relative to the window
    covers_tile: bool  # the window covers all of the tile that is inside the scene


class RawTileWriter:
    """Writes windows of a band-interleaved, tiled cube.

    Parameters
    ----------
    file : the file, open for reading and writing.
    tile_offsets : (tiles,) integer array of the byte offset of each tile, ordered by band, then row, then column.
    shape : (bands, rows, cols) of the cube.
    tile_shape : (rows, cols) of a tile.
    """

    def __init__(
        self, file: FileIO, tile_offsets: np.ndarray, shape: tuple[int, ...], tile_shape: tuple[int, int]
    ) -> None:
        self._file = file
        self._scene_shape = shape[1:]
        self._tile_shape = tile_shape
        self._tile_offsets = tile_offsets.reshape(_count_tiles(shape, tile_shape))

    def write(self, window: Window, data: np.ndarray) -> None:
        """Write one window, preserving the other pixels of the tiles that it intersects.

        Parameters
        ----------
        window : the pixels to write.
        data : (bands, rows, cols) array in the file's dtype, in any memory order.
        """
        col_overlaps = list(self._iter_overlaps(1, window.col, window.width))
        tile_cols = slice(col_overlaps[0].tile_index, col_overlaps[-1].tile_index + 1)
        tile_bytes = math.prod(self._tile_shape) * data.itemsize
        bands_per_batch = max(1, _BUFFER_BYTES // (len(col_overlaps) * tile_bytes))
        buffer = np.empty((min(bands_per_batch, len(data)), len(col_overlaps), *self._tile_shape), data.dtype)
        for row_overlap in self._iter_overlaps(0, window.row, window.height):
            for first_band in range(0, len(data), bands_per_batch):
                bands = slice(first_band, first_band + bands_per_batch)
                offsets = self._tile_offsets[bands, row_overlap.tile_index, tile_cols]
                tiles = buffer[: len(offsets)]
                for index, col_overlap in enumerate(col_overlaps):
                    self._fill_tiles(tiles[:, index], offsets[:, index], data[bands], row_overlap, col_overlap)
                self._write_tiles(tiles, offsets)

    def _fill_tiles(
        self, tiles: np.ndarray, offsets: np.ndarray, data: np.ndarray, rows: _TileOverlap, cols: _TileOverlap
    ) -> None:
        """Fill (bands, tile rows, tile cols) `tiles` from `data`, and their remaining pixels from the file."""
        if rows.covers_tile and cols.covers_tile:
            # Only the padding outside the scene remains.
            tiles[:, rows.tile_slice.stop :] = 0
            tiles[:, :, cols.tile_slice.stop :] = 0
        else:
            for offset, tile in zip(offsets.tolist(), tiles, strict=True):
                read_at(self._file, offset, tile)
        _copy_samples(tiles[:, rows.tile_slice, cols.tile_slice], data[:, rows.window_slice, cols.window_slice])

    def _write_tiles(self, tiles: np.ndarray, offsets: np.ndarray) -> None:
        """Write one row of tiles per band, at the (bands, tiles) `offsets`. Contiguous tiles need one call per band."""
        tile_count = offsets.shape[1]
        is_contiguous = (np.diff(offsets) == tiles[0, 0].nbytes).all()
        tiles_per_write = tile_count if is_contiguous else 1
        for band_offsets, band_tiles in zip(offsets.tolist(), tiles, strict=True):
            for index in range(0, tile_count, tiles_per_write):
                write_at(self._file, band_offsets[index], band_tiles[index : index + tiles_per_write])

    def _iter_overlaps(self, axis: int, window_start: int, window_length: int) -> Iterator[_TileOverlap]:
        """Yield the overlap with each tile that a window intersects along `axis`: 0 for rows, 1 for columns."""
        tile_size = self._tile_shape[axis]
        window_stop = window_start + window_length
        for tile_start in range(window_start - window_start % tile_size, window_stop, tile_size):
            tile_stop = min(tile_start + tile_size, self._scene_shape[axis])
            start = max(window_start, tile_start)
            stop = min(window_stop, tile_stop)
            yield _TileOverlap(
                tile_index=tile_start // tile_size,
                tile_slice=slice(start - tile_start, stop - tile_start),
                window_slice=slice(start - window_start, stop - window_start),
                covers_tile=start == tile_start and stop == tile_stop,
            )


def _copy_samples(target: np.ndarray, source: np.ndarray) -> None:
    """Copy a (bands, rows, cols) array. A pixel-interleaved `source` is transposed in cache-sized groups of rows."""
    row_count = source.shape[1]
    is_pixel_interleaved = abs(source.strides[0]) < abs(source.strides[2])
    step = _TRANSPOSE_ROW_COUNT if is_pixel_interleaved else row_count
    for row in range(0, row_count, step):
        target[:, row : row + step] = source[:, row : row + step]
