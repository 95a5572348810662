"""The filter pipelines of HDF5 datasets, the plugins that decode them, and the checks that protect those plugins."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from hsiclean.errors import InputError
from hsiclean.io.common.limits import MAX_BLOCK_BYTES
from hsiclean.io.hdf5 import decompression

Origin = tuple[int, ...]  # the index of the first element of a chunk or block, along each axis

# The HDF Group's filter IDs.
DEFLATE = 1
SHUFFLE = 2
_FLETCHER32 = 3
_BZIP2 = 307
_BLOSC = 32001
_LZ4 = 32004
_BITSHUFFLE = 32008
_ZSTANDARD = 32015
_BLOSC2 = 32026
# The filters for which hdf5plugin is imported. Unlike deflate and bzip2, most have no checksum, so corruption is
# detected only where it breaks the stream's structure.
_PLUGIN_FILTERS = {
    _ZSTANDARD: "Zstandard",
    _LZ4: "LZ4",
    _BITSHUFFLE: "Bitshuffle",
    _BLOSC: "Blosc",
    _BLOSC2: "Blosc2",
    _BZIP2: "bzip2",
}
# These codecs would add their own error to a denoised copy, and their chunks cannot be checked before they are decoded.
_LOSSY_FILTERS = {32013: "ZFP", 32017: "SZ", 32024: "SZ3", 32028: "SPERR"}
# Each takes a chunk and the size of its content in bytes.
PLUGIN_DECODERS = {
    _ZSTANDARD: decompression.decompress_zstandard,
    _LZ4: decompression.decompress_lz4,
    _BZIP2: decompression.decompress_bzip2,
}
_CHECKSUM_BYTES = 4  # of Fletcher-32
_MAX_REMEMBERED_CHUNKS = 4096  # a memory budget, which covers the coordinates that are read repeatedly


def is_hdf5_dataset(dataset: Any) -> bool:
    """Return whether `dataset` is an `h5py.Dataset`, without importing h5py."""
    return hasattr(dataset, "id")


def iter_grid_origins(ranges: list[range], cell_shape: tuple[int, ...]) -> Iterator[Origin]:
    """Iterate over the origins of the cells of a regular grid that intersect `ranges`, one range for each axis."""
    axis_starts = (
        range(indices.start - indices.start % size, indices.stop, size)
        for indices, size in zip(ranges, cell_shape, strict=True)
    )
    return itertools.product(*axis_starts)


def list_filter_ids(dataset: Any) -> list[int]:
    """Return the filter IDs of an h5py dataset in encoding order. Any other array has none."""
    return [filter_id for filter_id, _ in _list_filters(dataset)]


def load_filters(dataset: Any) -> None:
    """Register the filters of an h5py dataset with HDF5, or raise `InputError` if one is unavailable."""
    import h5py

    for filter_id in list_filter_ids(dataset):
        if filter_id in _PLUGIN_FILTERS:
            import_module("hdf5plugin")  # the import registers the filters
        if filter_id in _LOSSY_FILTERS or not h5py.h5z.filter_avail(filter_id):
            name = f" ({_LOSSY_FILTERS[filter_id]}, which is lossy)" if filter_id in _LOSSY_FILTERS else ""
            raise InputError(
                f"{dataset.name} in {dataset.file.filename} uses the unsupported HDF5 filter {filter_id}{name}. "
                f"Recompress it with gzip or one of {', '.join(_PLUGIN_FILTERS.values())}."
            )


@contextmanager
def translate_chunk_errors(variable_path: str) -> Iterator[None]:
    """Raise the `ValueError` of a decoder as an `OSError` that names the variable."""
    try:
        yield
    except ValueError as error:
        raise OSError(f"a chunk of {variable_path} is corrupt ({error})") from error


def read_encoded_chunk(dataset: Any, origin: Origin) -> tuple[int, bytes] | None:
    """Return the bit mask of the filters that a chunk skipped, and its bytes. Return None if it was never written."""
    with suppress(OSError, RuntimeError):  # HDF5 fills a missing chunk, or reports why it cannot be read
        return dataset.id.read_direct_chunk(origin)
    return None


def check_plugin_chunks(dataset: Any, ranges: list[range], checked_origins: set[Origin]) -> None:
    """Raise `OSError` if a plugin would have to decode a corrupt chunk to read `ranges`, one for each axis.

    The chunks at `checked_origins` are skipped, and the others are added to it.
    """
    filters = _list_filters(dataset)
    if not any(filter_id in _PLUGIN_FILTERS for filter_id, _ in filters):
        return
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    if chunk_bytes > MAX_BLOCK_BYTES:
        raise OSError(f"{dataset.name} has chunks of {chunk_bytes:,} bytes, above the limit of {MAX_BLOCK_BYTES:,}")
    if len(checked_origins) > _MAX_REMEMBERED_CHUNKS:
        checked_origins.clear()
    for origin in iter_grid_origins(ranges, dataset.chunks):
        if origin not in checked_origins and (chunk := read_encoded_chunk(dataset, origin)):
            skipped_mask, encoded = chunk
            applied_filters = [item for index, item in enumerate(filters) if not skipped_mask >> index & 1]
            with translate_chunk_errors(dataset.name.lstrip("/")):
                _check_chunk(applied_filters, encoded, chunk_bytes)
            checked_origins.add(origin)


def _list_filters(dataset: Any) -> list[tuple[int, tuple[int, ...]]]:
    """Return the ID and the parameters of each filter."""
    if not is_hdf5_dataset(dataset) or not dataset.chunks:
        return []
    plist = dataset.id.get_create_plist()
    return [plist.get_filter(index)[0:3:2] for index in range(plist.get_nfilters())]


def _check_chunk(filters: list[tuple[int, tuple[int, ...]]], encoded: bytes, chunk_bytes: int) -> None:
    """Check the last compression of a chunk, if the size of its input is known: no other compression precedes it."""
    if filters and filters[-1][0] == _FLETCHER32:
        filters, encoded = filters[:-1], encoded[:-_CHECKSUM_BYTES]
    if not filters:
        return
    *preceding_filters, (filter_id, parameters) = filters
    for preceding_id, preceding_parameters in preceding_filters:
        if preceding_id == _FLETCHER32:  # netCDF computes the checksum before it compresses
            chunk_bytes += _CHECKSUM_BYTES
        elif preceding_id != SHUFFLE and not (preceding_id == _BITSHUFFLE and not any(preceding_parameters[4:5])):
            return
    checks: dict[int, Callable[[bytes, int], object]] = {
        **PLUGIN_DECODERS,
        _BLOSC: decompression.check_blosc,
        _BITSHUFFLE: partial(decompression.check_bitshuffle, parameters),
    }
    if filter_id in checks:
        checks[filter_id](encoded, chunk_bytes)
