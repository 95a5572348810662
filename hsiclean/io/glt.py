"""Orthorectification of a swath with its geometry lookup table (GLT), at the time of writing."""

import mmap
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsiclean.core.masks import CONVENTIONAL_FILL_VALUE, is_representable
from hsiclean.core.parallel import create_thread_pool
from hsiclean.core.tiles import plan_tiles
from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.common.axes import BANDS_LAST
from hsiclean.io.common.base import Writer
from hsiclean.io.common.limits import check_disk_space
from hsiclean.io.common.raw import RawCube, open_scratch_file
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.geolocation import GeometryLookupTable

# The memory budget for the map tile that one thread assembles.
_MAX_TILE_BYTES = 40 << 20
# The maximum height of a map tile, and the multiple to which its edges are aligned, in pixels.
_TILE_ALIGNMENT = 128
# Writes to the map are serialized, so further threads would only wait. Empirical.
_MAX_THREADS = 3


class OrthorectifyingWriter(Writer):
    """A writer that accepts windows in sensor geometry, and writes the cube on the map grid of a lookup table.

    Any map pixel may reference any swath pixel. The swath is therefore buffered in a scratch file in the output
    directory, and the map is written after the last window.

    Parameters
    ----------
    path : path of the output.
    swath_metadata : metadata of the windows that will be written.
    lookup_table : the swath row and column of each map pixel.
    footprint_fill : value of the map pixels outside the swath's footprint. None selects the no-data value.
    create_map_writer : creates the writer of the output file from the map's metadata.
    threads : maximum number of threads.
    resources : owns the scratch file and the map's writer.
    """

    def __init__(
        self,
        path: Path,
        swath_metadata: Metadata,
        lookup_table: GeometryLookupTable,
        footprint_fill: int | None,
        create_map_writer: Callable[[Metadata], Writer],
        threads: int,
        resources: ExitStack,
    ) -> None:
        super().__init__(path, swath_metadata, resources)
        self._lookup_table = lookup_table
        self._thread_count = min(threads, _MAX_THREADS)
        _check_lookup_table_bounds(lookup_table, swath_metadata)

        map_metadata = _create_map_metadata(swath_metadata, lookup_table, needs_nodata=footprint_fill is None)
        self._map_writer = resources.enter_context(create_map_writer(map_metadata))
        self._fill_value = self._map_writer.metadata.nodata if footprint_fill is None else footprint_fill

        check_disk_space(path, swath_metadata.nbytes)
        self._scratch_file = open_scratch_file(path.parent, resources)
        self._swath = RawCube(self._scratch_file, 0, swath_metadata.shape, swath_metadata.dtype, BANDS_LAST)
        self._swath.allocate()

        map_row_count, map_col_count = lookup_table.shape
        self.notes = [
            *self._map_writer.notes,
            f"{path.name} is orthorectified to the product's map grid of {map_col_count} x {map_row_count} pixels. "
            "Use --swath to keep the sensor geometry.",
        ]

    def mark_bad_bands(self, bad_band_mask: np.ndarray) -> None:
        self._map_writer.mark_bad_bands(bad_band_mask)

    def _write(self, window: Window, data: np.ndarray) -> None:
        self._swath.write(window, data)

    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        raise ValueError("cannot write a mask: a product with a lookup table has none")

    def _finalize(self) -> None:
        band_count, _, swath_col_count = self.metadata.shape
        tile_column_bytes = _TILE_ALIGNMENT * band_count * self.metadata.dtype.itemsize
        tile_shape = (_TILE_ALIGNMENT, max(_MAX_TILE_BYTES // tile_column_bytes, 1))
        tiles = plan_tiles(*self._lookup_table.shape, tile_shape, 0, _TILE_ALIGNMENT)
        io_lock = threading.Lock()

        def write_map_tile(window: Window) -> None:
            with io_lock:
                swath_rows, swath_cols = self._lookup_table.read(window)
            is_in_footprint = (swath_rows >= 0) & (swath_cols >= 0)
            pixel_indices = np.where(is_in_footprint, swath_rows * swath_col_count + swath_cols, -1)
            cube = self._gather_spectra(pixel_indices)
            with io_lock:
                self._map_writer.write(window, cube)

        with create_thread_pool(self._thread_count) as pool:
            pool.map(write_map_tile, [tile.core_window for tile in tiles])

    def _gather_spectra(self, pixel_indices: np.ndarray) -> np.ndarray:
        """Return the (bands, rows, cols) cube for (rows, cols) flat swath indices. The index -1 selects the fill."""
        band_count = self.metadata.shape[0]
        dtype = self.metadata.dtype
        if pixel_indices.max() < 0:
            return np.broadcast_to(np.array(self._fill_value, dtype), (band_count, *pixel_indices.shape))
        if self._map_writer.is_pixel_interleaved:
            cube = np.empty((*pixel_indices.shape, band_count), dtype).transpose(2, 0, 1)
        else:
            cube = np.empty((band_count, *pixel_indices.shape), dtype)
        # Each tile maps the file again, because mapped pages count toward the process's resident memory.
        with mmap.mmap(self._scratch_file.fileno(), 0, access=mmap.ACCESS_READ) as memory_map:
            # One row at a time stays in the CPU cache while it is transposed.
            for row, row_indices in enumerate(pixel_indices):
                # The view of the map is a temporary, because a map with a live view cannot be closed.
                spectra = np.frombuffer(memory_map, dtype).reshape(-1, band_count).take(row_indices, 0, mode="clip")
                spectra[row_indices < 0] = self._fill_value
                cube[:, row] = spectra.T
        return cube

    def _verify_complete(self) -> None:
        """Do nothing: the map's writer verified the file when it was closed."""


def _check_lookup_table_bounds(lookup_table: GeometryLookupTable, swath_metadata: Metadata) -> None:
    _, row_count, col_count = swath_metadata.shape
    for window in lookup_table.split_into_windows():
        max_row, max_col = lookup_table.read(window).max(axis=(1, 2))
        if max_row >= row_count or max_col >= col_count:
            raise InputError(
                f"the lookup table references pixels outside the cube of {row_count} rows and {col_count} columns, "
                "as it does in a cropped product. Use --swath to keep the sensor geometry."
            )


def _create_map_metadata(swath_metadata: Metadata, lookup_table: GeometryLookupTable, needs_nodata: bool) -> Metadata:
    """Return the metadata of the orthorectified cube. With `needs_nodata`, a missing no-data value is chosen."""
    nodata = swath_metadata.nodata
    if nodata is None and needs_nodata:
        dtype = swath_metadata.dtype
        nodata = CONVENTIONAL_FILL_VALUE if is_representable(dtype, CONVENTIONAL_FILL_VALUE) else np.iinfo(dtype).max
    return replace(
        swath_metadata,
        shape=(swath_metadata.shape[0], *lookup_table.shape),
        nodata=nodata,
        crs=lookup_table.crs,
        transform=lookup_table.transform,
        gcps=(),
        gcp_crs=None,
    )
