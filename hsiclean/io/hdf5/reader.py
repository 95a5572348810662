"""Read the cube of a netCDF or HDF5 container by window."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsiclean.core.tiles import plan_tiles
from hsiclean.core.windows import Window
from hsiclean.io.common.arrays import AxisOrder, StoredArray, read_window
from hsiclean.io.common.base import Reader
from hsiclean.io.common.limits import check_cube_limits
from hsiclean.io.common.masking import create_sample_masking
from hsiclean.io.common.raw import INTERLEAVES
from hsiclean.io.hdf5.band_stack import BandStack
from hsiclean.io.hdf5.block_cache import DEFAULT_CACHE_LIMITS, BlockStore, CacheLimits
from hsiclean.io.hdf5.cf_metadata import Product, read_band_rules, read_cube_layout
from hsiclean.io.hdf5.container import Container, open_container, to_text
from hsiclean.io.hdf5.georeferencing import read_georeferencing
from hsiclean.io.metadata.extras import restore_extras

# Names in the files that hsiclean writes.
PROVENANCE_PREFIX = "hsiclean_"
EXTRAS_ATTRIBUTE = "hsiclean_extras"
MASK_NAME = "valid_mask"
_MASK_TILE_SHAPE = (64, 1024)  # a memory budget: 30 MB of PRISMA's bands


class ContainerReader(Reader):
    """Reads a cube from a netCDF or HDF5 file.

    Parameters
    ----------
    path : the file.
    products : the products to recognize.
    variable_name : the cube's name or path, or None if the file has only one cube.
    axes : the axis order from `--axes`, or None.
    thread_count : the maximum number of threads that decode chunks.
    resources : closes the file and the caches.
    cache_limits : the sizes for a compressed cube's cache, which a copy of this file uses too.
    """

    def __init__(
        self,
        path: Path,
        products: Sequence[Product],
        variable_name: str | None,
        axes: AxisOrder | None,
        thread_count: int,
        resources: ExitStack,
        cache_limits: CacheLimits = DEFAULT_CACHE_LIMITS,
    ) -> None:
        super().__init__(path, resources)
        self.files = (path,)
        self.cache_limits = cache_limits
        self.container = self._open_container(path, resources)
        layout = read_cube_layout(self.container, products, variable_name, axes)
        self.band_sources, self.axes, metadata, self._fill_pixel_value = layout
        check_cube_limits(path, metadata.shape, metadata.dtype)

        variables = [source.variable for source in self.band_sources]
        for variable in variables:
            variable[(slice(0, 1),) * 3]  # fails early if the data are unreadable or stored in another file
        store = BlockStore(None, thread_count, resources, cache_limits)
        self._arrays: list[StoredArray] = [store.open_array(variable) for variable in variables]
        self._last_pixel_mask: tuple[Window, np.ndarray] | None = None

        cube = variables[0]
        metadata, self.geolocation, self.lookup_table = read_georeferencing(self.container, cube, self.axes, metadata)
        declares_mask = to_text(cube.attrs.get("ancillary_variables")) == MASK_NAME
        self._mask = self.container.variables.get(MASK_NAME) if declares_mask else None
        metadata = replace(
            metadata,
            provenance=self._read_provenance(),
            interleave=next((name for name, order in INTERLEAVES.items() if order == self.axes), None),
            has_mask=self._mask is not None or self._fill_pixel_value is not None,
            mask_kind="per band" if self._mask and len(self._mask.shape) == 3 else "shared",
        )
        metadata = restore_extras(metadata, to_text(self.container.attrs.get(EXTRAS_ATTRIBUTE)))
        self.metadata, self.masking = create_sample_masking(metadata, read_band_rules(layout), self._read)
        has_fixed_axes = metadata.format != self.container.format or isinstance(cube.dataset, BandStack)
        self.overridable_axes = None if has_fixed_axes else self.axes

    def _open_container(self, path: Path, resources: ExitStack) -> Container:
        return open_container(path, resources)

    def _read_provenance(self) -> dict[str, str]:
        return {
            name.removeprefix(PROVENANCE_PREFIX): to_text(value)
            for name, value in self.container.attrs.items()
            if name.startswith(PROVENANCE_PREFIX) and name != EXTRAS_ATTRIBUTE
        }

    def _read(self, window: Window) -> np.ndarray:
        if len(self.band_sources) == 1 and self.band_sources[0].is_identity(self.axes):
            cube = read_window(self._arrays[0], self.axes, window)
        else:
            band_groups = [
                read_window(array, self.axes, window)[source.band_indices]
                for array, source in zip(self._arrays, self.band_sources, strict=True)
            ]
            cube = np.concatenate(band_groups)
        if self._fill_pixel_value is not None:
            self._last_pixel_mask = window, (cube != self._fill_pixel_value).any(axis=0, keepdims=True)
        return cube

    def _compute_pixel_mask(self, window: Window) -> np.ndarray:
        """Return the (1, rows, cols) mask of the pixels that are not fill. It is known if `window` was just read."""
        if self._last_pixel_mask and self._last_pixel_mask[0] == window:
            return self._last_pixel_mask[1].copy()
        valid_mask = np.empty((1, window.height, window.width), bool)
        for tile in plan_tiles(window.height, window.width, _MASK_TILE_SHAPE, 0):
            cube = self._read(tile.core_window.translate(window.row, window.col))
            valid_mask[0, *tile.core_window.slices] = (cube != self._fill_pixel_value).any(axis=0)
        return valid_mask

    def _read_mask(self, window: Window) -> np.ndarray:
        if self._mask is None:
            return self._compute_pixel_mask(window)
        slices = (slice(None), *window.slices)[-len(self._mask.shape) :]  # a shared mask has no band axis
        valid_mask = self._mask[slices] != 0
        return valid_mask.reshape(-1, window.height, window.width)
