"""The groups and arrays of a Zarr store as a `Container`, to which the CF conventions of `io.hdf5` apply."""

import base64
import math
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import StorePath, WrapperStore

from hsiclean.errors import HsicleanError, InputError
from hsiclean.io.common.limits import MAX_BLOCK_BYTES
from hsiclean.io.hdf5.container import Container, Variable, create_variable

ZARR_FORMAT = "Zarr"
DIMENSIONS_ATTRIBUTE = "_ARRAY_DIMENSIONS"  # where xarray stores the dimension names in format 2
_FLOAT_FILL_VALUE = struct.Struct("<d")  # in format 3, xarray stores the _FillValue of floats as this, in Base64
_BLOSC_LENGTH_BYTES = slice(12, 16)  # of a Blosc chunk's header: the length of the chunk, little-endian

Node = zarr.Array | zarr.Group


@contextmanager
def translate_zarr_errors() -> Iterator[None]:
    """Raise `OSError` in place of the many exception types with which zarr and its codecs report a corrupt store."""
    try:
        yield
    except (HsicleanError, OSError, MemoryError):
        raise
    except Exception as error:
        raise OSError(f"the Zarr store is corrupt or uses an unsupported feature ({error})") from error


@contextmanager
def suppress_zarr_warnings() -> Iterator[None]:
    """Ignore zarr's warnings about foreign files, and about features that its specification lacks."""
    with warnings.catch_warnings():
        for category in (zarr.errors.ZarrUserWarning, zarr.errors.ZarrFutureWarning):
            warnings.filterwarnings("ignore", category=category)
        yield


def encode_fill_value(fill_value: float, dtype: np.dtype) -> int | str:
    """Return the `_FillValue` attribute that xarray expects in format 3."""
    return base64.b64encode(_FLOAT_FILL_VALUE.pack(fill_value)).decode() if dtype.kind == "f" else int(fill_value)


class _BloscCheckingStore(WrapperStore):
    """Rejects a truncated Blosc chunk. numcodecs would read past its end, and return arbitrary values or crash."""

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        chunk = await super().get(key, prototype, byte_range)
        if chunk is not None:
            declared_length = int.from_bytes(chunk[_BLOSC_LENGTH_BYTES].to_bytes(), "little")
            if len(chunk) < max(declared_length, _BLOSC_LENGTH_BYTES.stop):
                raise OSError(f"its chunk {key} is truncated or corrupt")
        return chunk


class ZarrArray:
    """A `zarr.Array` with the interface of `Variable.dataset`.

    With `writable`, its `chunks` are the shards, if it has any, because a write replaces a whole shard.
    """

    is_encoded = True  # even an uncompressed chunk is read as a whole, so it is cached like a compressed one

    def __init__(self, array: zarr.Array, writable: bool) -> None:
        self.array = array
        self.shape = array.shape
        self.chunks = (writable and array.shards) or array.chunks
        self.dtype = array.dtype if array.dtype.kind in "biufcSU" else np.dtype(object)
        if self.list_codec_names()[-1:] == ["blosc"] and not array.shards:  # a shard's index has a checksum
            store_path = StorePath(_BloscCheckingStore(array.store), array.path)
            self.array = zarr.Array(zarr.AsyncArray(array.metadata, store_path))

    def list_codec_names(self) -> list[str]:
        """Return the names of the filters, the serializer and the compressors."""
        array = self.array
        codecs: list[Any] = [*array.filters, *([array.serializer] if array.serializer else []), *array.compressors]
        names = [getattr(codec, "codec_id", None) or codec.to_dict()["name"] for codec in codecs]
        return [name.removeprefix("numcodecs.") for name in names]

    def _check_readable(self) -> None:
        if "pickle" in self.list_codec_names():
            raise InputError(
                f"the Zarr array {self.array.path} has the pickle codec, which can run arbitrary code. "
                "Save it with another codec."
            )
        if math.prod(self.array.chunks) * self.dtype.itemsize > MAX_BLOCK_BYTES:
            raise InputError(
                f"the Zarr array {self.array.path} has chunks of shape {self.array.chunks}, which exceed the limit of "
                f"{MAX_BLOCK_BYTES:,} bytes. Save it with smaller chunks."
            )

    def __getitem__(self, index: tuple[int | slice, ...]) -> np.ndarray:
        with translate_zarr_errors():
            self._check_readable()
            return np.asarray(self.array[index])

    def __setitem__(self, index: tuple[int | slice, ...], values: np.ndarray) -> None:
        with translate_zarr_errors():
            self.array[index] = values

    def replace_attribute(self, name: str, values: np.ndarray) -> None:
        """Set the attribute `name` to a list of numbers."""
        with translate_zarr_errors(), suppress_zarr_warnings():
            self.array.attrs[name] = values.tolist()


def list_nodes(path: Path, store: Store) -> dict[str, Node]:
    """Return the groups and arrays of `store` by their paths. The root's path is "". `path` is for messages."""
    with translate_zarr_errors(), suppress_zarr_warnings():
        root = zarr.open(store, mode="r" if store.read_only else "r+")
        if isinstance(root, zarr.Array):
            return {"data": root}
        if root.metadata.consolidated_metadata is None and not store.supports_listing:
            raise InputError(
                f"{path} has no consolidated metadata, and its server cannot list the arrays. "
                "Add the metadata with zarr.consolidate_metadata, or download the store."
            )
        return {"": root, **dict(sorted(root.members(max_depth=None)))}


def build_container(path: Path, nodes: Mapping[str, Node], writable: bool = False) -> Container:
    """Describe the result of `list_nodes` as a container named `path`."""
    group_attrs: dict[str, dict[str, Any]] = {"": {}}
    variables = {}
    with translate_zarr_errors():
        for node_path, node in nodes.items():
            if isinstance(node, zarr.Group):
                group_attrs[node_path] = _decode_attrs(node.attrs.asdict())
            else:
                variables[node_path] = _create_variable(node_path, ZarrArray(node, writable), nodes)
    return Container(path, ZARR_FORMAT, group_attrs, variables)


def _create_variable(path: str, dataset: ZarrArray, nodes: Mapping[str, Node]) -> Variable:
    array = dataset.array
    stored_attrs: dict[str, Any] = array.attrs.asdict()
    dim_names = stored_attrs.pop(DIMENSIONS_ATTRIBUTE, None)
    attrs = _decode_attrs(stored_attrs)
    if array.metadata.zarr_format == 3:
        dim_names = array.metadata.dimension_names
        if dataset.dtype.kind == "f" and isinstance(attrs.get("_FillValue"), str):
            with suppress(ValueError, struct.error):  # other programs write a number as text, such as "NaN"
                (attrs["_FillValue"],) = _FLOAT_FILL_VALUE.unpack(base64.b64decode(attrs["_FillValue"]))
    elif dim_names and array.fill_value is not None and dataset.dtype.kind in "iuf":
        # Without xarray's conventions, the fill value is only the default of the chunks that were never written.
        attrs["_FillValue"] = np.array([array.fill_value], dataset.dtype)
    if not dim_names or len(dim_names) != array.ndim:
        dim_names = [None] * array.ndim

    if "grid_mapping_name" in attrs and not attrs.keys() & {"crs_wkt", "spatial_ref"}:
        from hsiclean.io.hdf5.grid_mapping import parse_grid_mapping_attrs

        attrs["crs_wkt"] = parse_grid_mapping_attrs(attrs)
        del attrs["grid_mapping_name"]  # which would make the reader pass the store to GDAL's netCDF driver
    dims = [_resolve_dimension(path, name, nodes) if name else "" for name in dim_names]
    return create_variable(path, attrs, dims, dataset.dtype, dataset)


def _resolve_dimension(variable_path: str, name: str, nodes: Mapping[str, Node]) -> str:
    """Return the path of the coordinate `name` in the nearest enclosing group, or `name` if there is none."""
    candidates = (str(group_path / name) for group_path in PurePosixPath(variable_path).parents)
    return next((candidate for candidate in candidates if candidate in nodes), name)


def _decode_attrs(json_attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Convert JSON lists to arrays, and omit the values that netCDF has no equivalent of, such as objects."""
    attrs = {}
    for name, value in json_attrs.items():
        with suppress(ValueError):  # a ragged list
            array = np.asarray(value)
            if array.dtype.kind != "O":
                attrs[name] = value if isinstance(value, str) else array
    return attrs
