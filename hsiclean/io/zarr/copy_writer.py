"""Write a copy of the input's Zarr store, with the cube replaced and the provenance added."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import zarr
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import LocalStore, StorePath

from hsiclean.core.atomic_write import Staging
from hsiclean.io.common.limits import check_disk_space
from hsiclean.io.hdf5.composite import list_stored_variables
from hsiclean.io.hdf5.container import Container
from hsiclean.io.hdf5.copy_writer import ContainerCopyWriter
from hsiclean.io.hdf5.reader import EXTRAS_ATTRIBUTE, PROVENANCE_PREFIX, ContainerReader
from hsiclean.io.metadata.fields import replace_surrogates
from hsiclean.io.zarr.container import Node, build_container, list_nodes, suppress_zarr_warnings, translate_zarr_errors
from hsiclean.io.zarr.detection import check_store_is_replaceable
from hsiclean.io.zarr.reader import ZarrReader

# Any other codec, such as a quantizer or ZFP, could add its own error to the denoised values.
_LOSSLESS_CODECS = {
    *("bytes", "transpose", "shuffle", "crc32", "crc32c", "adler32", "fletcher32"),
    *("blosc", "zstd", "gzip", "zlib", "lz4", "lzma", "bz2"),
}
_MAX_SHARD_BYTES = 256 << 20  # a memory budget: a shard is encoded as a whole
_MAX_COPIED_CHUNK_COUNT = 1_000_000  # each is requested, even if a sparse array does not store it


def can_copy_store(source: ContainerReader) -> bool:
    """Test whether the store of `source` can be copied with its own encoding, without loss and in bounded memory."""
    if not isinstance(source, ZarrReader) or not source.is_whole_store:
        return False
    arrays = [node for node in source.nodes.values() if isinstance(node, zarr.Array)]
    if sum(math.prod(_get_grid_shape(array)) for array in arrays) > _MAX_COPIED_CHUNK_COUNT:
        return False
    datasets = [part.dataset for variable, _ in source.band_sources for part in list_stored_variables(variable)]
    return all(
        _LOSSLESS_CODECS.issuperset(dataset.list_codec_names())
        and math.prod(dataset.array.shards or (0,)) * dataset.dtype.itemsize <= _MAX_SHARD_BYTES
        for dataset in datasets
    )


class ZarrCopyWriter(ContainerCopyWriter):
    """Copies the groups and arrays of a store for which `can_copy_store` is true, and overwrites its cube."""

    _source: ZarrReader

    def _create_copy(self, staging: Staging) -> Path:
        staged_path = staging.reserve_directory(self.path, check_store_is_replaceable)
        check_disk_space(self.path, 0, scratch_bytes=2 * self.metadata.nbytes)  # the cube, and its cache
        overwritten_paths = {
            part.path
            for band_source in self._source.band_sources
            if self._is_overwritten(band_source)
            for part in list_stored_variables(band_source.variable)
        }
        store = LocalStore(staged_path)
        with translate_zarr_errors(), suppress_zarr_warnings():
            for node_path, node in self._source.nodes.items():
                _copy_node(node, StorePath(store, node_path), include_chunks=node_path not in overwritten_paths)
            self._replace_group_provenance(zarr.open_group(store, mode="r+"))
        return staged_path

    def _replace_group_provenance(self, root: zarr.Group) -> None:
        attrs = {
            name: value
            for name, value in root.attrs.items()
            if name == EXTRAS_ATTRIBUTE or not name.startswith(PROVENANCE_PREFIX)
        }
        attrs |= {PROVENANCE_PREFIX + name: replace_surrogates(text) for name, text in self.metadata.provenance.items()}
        root.attrs.put(attrs)

    def _finalize(self) -> None:
        super()._finalize()
        with translate_zarr_errors(), suppress_zarr_warnings():
            zarr.consolidate_metadata(LocalStore(self._staged_path))

    def _open_copy(self, resources: ExitStack, writable: bool) -> Container:
        nodes = list_nodes(self.path, LocalStore(self._staged_path, read_only=not writable))
        return build_container(self.path, nodes, writable)


def _copy_node(node: Node, target: StorePath, include_chunks: bool) -> None:
    """Copy the metadata of a group or an array and, with `include_chunks`, an array's chunks without decoding them."""
    metadata = replace(node.metadata, consolidated_metadata=None) if isinstance(node, zarr.Group) else node.metadata
    for key, content in metadata.to_buffer_dict(default_buffer_prototype()).items():
        sync((target / key).set(content))
    if include_chunks and isinstance(node, zarr.Array):
        for key in _iter_chunk_keys(node):
            if (chunk := sync((node.store_path / key).get())) is not None:
                sync((target / key).set(chunk))


def _get_grid_shape(array: zarr.Array) -> list[int]:
    """Return the number of shards or, without sharding, of chunks along each axis."""
    cell_shape = array.shards or array.chunks
    return [size and math.ceil(size / cell_size) for size, cell_size in zip(array.shape, cell_shape, strict=True)]


def _iter_chunk_keys(array: zarr.Array) -> Iterator[str]:
    return map(array.metadata.encode_chunk_key, itertools.product(*map(range, _get_grid_shape(array))))
