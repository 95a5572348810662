"""Write a new Zarr store with the CF conventions, as xarray encodes them."""

import itertools
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from hsiclean.core.atomic_write import Staging
from hsiclean.core.windows import Window
from hsiclean.io.common.base import Writer
from hsiclean.io.common.limits import check_disk_space
from hsiclean.io.hdf5.cf_coordinates import resolve_geolocation
from hsiclean.io.hdf5.cf_dataset import (
    CUBE_DIMS,
    build_global_attrs,
    choose_cube_name,
    estimate_variable_bytes,
    list_pixel_variables,
    write_band_variables,
    write_coordinates,
)
from hsiclean.io.hdf5.reader import EXTRAS_ATTRIBUTE
from hsiclean.io.metadata.extras import serialize_extras
from hsiclean.io.metadata.fields import Metadata, replace_surrogates
from hsiclean.io.metadata.geolocation import Geolocation
from hsiclean.io.zarr.container import DIMENSIONS_ATTRIBUTE, encode_fill_value, list_nodes, suppress_zarr_warnings
from hsiclean.io.zarr.detection import check_store_is_replaceable
from hsiclean.io.zarr.encoding import resolve_encoding
from hsiclean.io.zarr.reader import ZarrReader

_COORDINATE_CHUNK_SIZE = 512  # pixels along each axis of a two-dimensional coordinate: 2 MiB of float64


class ZarrWriter(Writer):
    """Writes a Zarr store with consolidated metadata.

    Parameters
    ----------
    path : path of the output.
    metadata : metadata of the windows that will be written.
    geolocation : the coordinates of a swath's pixels, or None for other cubes.
    creation_options : the user's FORMAT, COMPRESS and BLOCKSIZE, in upper case.
    staging : the transaction that holds the output.
    thread_count : maximum number of chunks that are encoded at once.
    resources : owns the thread pool.
    """

    def __init__(
        self,
        path: Path,
        metadata: Metadata,
        geolocation: Geolocation | None,
        creation_options: Mapping[str, str],
        staging: Staging,
        thread_count: int,
        resources: ExitStack,
    ) -> None:
        super().__init__(path, metadata, resources)
        self._encoding = resolve_encoding(metadata, creation_options)
        self._staged_path = staging.reserve_directory(path, check_store_is_replaceable)
        geolocation = resolve_geolocation(metadata, geolocation)
        check_disk_space(path, 0, scratch_bytes=estimate_variable_bytes(metadata, geolocation))
        self._pool = resources.enter_context(ThreadPoolExecutor(thread_count))
        self._group = zarr.create_group(
            LocalStore(self._staged_path),
            zarr_format=self._encoding.zarr_format,
            attributes=_encode_attrs(build_global_attrs(metadata)),
        )

        coordinate_attrs = write_coordinates(self._add_variable, metadata, geolocation)
        self._cube, *self._masks = (
            self._add_variable(name, dims, attrs, dtype=dtype, fill_value=fill_value, chunks=self._encoding.chunks)
            for name, dims, attrs, dtype, fill_value in list_pixel_variables(metadata, coordinate_attrs)
        )

    def _add_variable(
        self,
        name: str,
        dims: tuple[str, ...],
        attrs: Mapping[str, Any],
        data: Any = None,
        dtype: np.typing.DTypeLike | None = None,
        fill_value: float | None = None,
        chunks: tuple[int, ...] | None = None,
    ) -> zarr.Array:
        """Create an array from `data`, or an unwritten one of `dtype`. It has the last `len(dims)` of `chunks`."""
        values = None if data is None else np.asarray(data)
        dtype = np.dtype(dtype) if values is None else values.dtype
        shape = tuple(self.metadata.shape[CUBE_DIMS.index(dim)] for dim in dims)
        default_chunks = shape if len(dims) < 2 else tuple(min(size, _COORDINATE_CHUNK_SIZE) for size in shape)
        attributes = _encode_attrs(attrs)
        is_format_2 = self._encoding.zarr_format == 2
        if is_format_2:
            attributes[DIMENSIONS_ATTRIBUTE] = list(dims)
        elif fill_value is not None:
            attributes["_FillValue"] = encode_fill_value(fill_value, dtype)
        array = self._group.create_array(
            name,
            shape=shape,
            dtype=dtype,
            chunks=chunks[-len(dims) :] if chunks else default_chunks,
            compressors=self._encoding.compressor,
            fill_value=None if fill_value is None else np.array(fill_value, dtype)[()],
            dimension_names=None if is_format_2 else dims,
            attributes=attributes,
            config={"write_empty_chunks": True},  # without a fill value, a missing chunk is undefined in format 2
        )
        if values is not None:
            array[...] = values
        return array

    def _write(self, window: Window, data: np.ndarray) -> None:
        self._write_chunks(self._cube, (0, window.row, window.col), data)

    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        (array,) = self._masks
        origin = (0, window.row, window.col)[-array.ndim :]
        self._write_chunks(array, origin, mask.reshape(mask.shape[-array.ndim :]).astype(np.uint8))

    def _write_chunks(self, array: zarr.Array, origin: tuple[int, ...], values: np.ndarray) -> None:
        """Write `values` at `origin` with one call per chunk, so that no write continues after an error."""

        def write_chunk(slices: tuple[slice, ...]) -> None:
            value_slices = (
                slice(axis.start - start, axis.stop - start) for axis, start in zip(slices, origin, strict=True)
            )
            array[slices] = values[tuple(value_slices)]

        axis_slices = map(_split_at_chunk_boundaries, origin, values.shape, array.chunks)
        list(self._pool.map(write_chunk, itertools.product(*axis_slices)))

    def _finalize(self) -> None:
        write_band_variables(self._add_variable, self.metadata)
        # As coordinates, the band metadata and the grid mapping stay with the cube in xarray, as rioxarray requires.
        coordinate_names = set(self._group.array_keys()) - {self._cube.basename, *CUBE_DIMS}
        self._cube.attrs["coordinates"] = " ".join(sorted(coordinate_names))
        nodes = list_nodes(self.path, LocalStore(self._staged_path, read_only=True))
        with ExitStack() as resources:
            reader = ZarrReader(self.path, nodes, choose_cube_name(self.metadata), None, 1, resources)
            extras = serialize_extras(self.metadata, reader.metadata)
        if extras:
            self._group.attrs[EXTRAS_ATTRIBUTE] = extras
        with suppress_zarr_warnings():
            zarr.consolidate_metadata(self._group.store)

    def _verify_complete(self) -> None:
        """Do nothing: zarr raises an error for every failed write."""


def _split_at_chunk_boundaries(start: int, length: int, chunk_length: int) -> list[slice]:
    stop = start + length
    boundaries = range(math.ceil((start + 1) / chunk_length) * chunk_length, stop, chunk_length)
    return list(itertools.starmap(slice, itertools.pairwise((start, *boundaries, stop))))


def _encode_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Convert attributes to JSON values, omitting None and empty text."""
    return {
        name: replace_surrogates(value) if isinstance(value, str) else np.asarray(value).tolist()
        for name, value in attrs.items()
        if value is not None and not (isinstance(value, str) and not value)
    }
