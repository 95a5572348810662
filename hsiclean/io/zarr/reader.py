"""Read the cube of a Zarr store by window."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from hsiclean.errors import require_extra
from hsiclean.io.common.arrays import AxisOrder
from hsiclean.io.hdf5.block_cache import DEFAULT_CACHE_LIMITS, REMOTE_CACHE_LIMITS, CacheLimits
from hsiclean.io.hdf5.container import Container
from hsiclean.io.hdf5.reader import ContainerReader
from hsiclean.io.zarr.detection import is_zarr_store

if TYPE_CHECKING:
    from zarr.abc.store import Store

    from hsiclean.io.zarr.container import Node

_MIN_REMOTE_THREAD_COUNT = 8  # the threads that read a remote store mostly wait for responses


class ZarrReader(ContainerReader):
    """Reads a cube from the groups and arrays in `nodes`. The other parameters are those of `ContainerReader`."""

    is_whole_store = False  # whether `nodes` are a root group and all of its contents

    def __init__(
        self,
        path: Path,
        nodes: dict[str, Node],
        variable_name: str | None,
        axes: AxisOrder | None,
        thread_count: int,
        resources: ExitStack,
        cache_limits: CacheLimits = DEFAULT_CACHE_LIMITS,
    ) -> None:
        from hsiclean.io.products.containers import CONTAINER_PRODUCTS

        self.nodes = nodes
        super().__init__(path, CONTAINER_PRODUCTS, variable_name, axes, thread_count, resources, cache_limits)

    def _open_container(self, path: Path, resources: ExitStack) -> Container:
        from hsiclean.io.zarr.container import build_container

        return build_container(path, self.nodes)


def open_zarr(
    path: Path,
    variable_name: str | None,
    axes: AxisOrder | None,
    thread_count: int,
    resources: ExitStack,
    create_remote_store: Callable[[Path], Store | None],
) -> ZarrReader:
    """Open a Zarr store of format 2 or 3.

    Parameters
    ----------
    path : the directory of the store, or of one of its groups or arrays.
    variable_name : the cube's name or path, or None if there is only one cube.
    axes : the axis order from `--axes`, or None.
    thread_count : the maximum number of blocks of chunks that are decoded at once.
    resources : closes the cache of decoded chunks.
    create_remote_store : returns the store that a directory stands for, or None if the directory is the store.
    """
    require_extra("cloud", "zarr")
    from zarr.storage import LocalStore

    from hsiclean.io.zarr.container import list_nodes

    def list_directory_nodes(directory: Path) -> dict[str, Node]:
        return list_nodes(path, create_remote_store(directory) or LocalStore(directory, read_only=True))

    root_path = _find_root(path)
    nodes = list_directory_nodes(root_path)
    if root_path != path:
        subtree_path = PurePosixPath(path.resolve().relative_to(root_path))
        if str(subtree_path) in nodes:
            nodes = _select_subtree(nodes, subtree_path)
        else:  # an independent store, which the metadata of the enclosing one does not list
            root_path, nodes = path, list_directory_nodes(path)
    cache_limits = DEFAULT_CACHE_LIMITS
    if create_remote_store(root_path) is not None:
        cache_limits, thread_count = REMOTE_CACHE_LIMITS, max(thread_count, _MIN_REMOTE_THREAD_COUNT)
    reader = ZarrReader(path, nodes, variable_name, axes, thread_count, resources, cache_limits)
    reader.files = (root_path,)
    reader.is_whole_store = root_path == path and "" in nodes
    return reader


def _find_root(path: Path) -> Path:
    """Return the outermost group that encloses the group or array `path`, or `path` if it is the root."""
    root_path = path
    for parent in path.resolve().parents:
        if not is_zarr_store(parent):
            break
        root_path = parent
    return root_path


def _select_subtree(nodes: dict[str, Node], subtree_path: PurePosixPath) -> dict[str, Node]:
    """Keep the nodes under `subtree_path`, and the enclosing groups with their coordinates and attributes."""

    def is_selected(path: PurePosixPath, node: Node) -> bool:
        if path.is_relative_to(subtree_path) or path in subtree_path.parents:
            return True
        return hasattr(node, "ndim") and node.ndim < 3 and path.parent in subtree_path.parents

    return {path: node for path, node in nodes.items() if is_selected(PurePosixPath(path), node)}
