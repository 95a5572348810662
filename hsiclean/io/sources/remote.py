"""The mirror of a remote file with its sidecars, or of a directory in an object store."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from urllib.parse import unquote

from hsiclean.core.urls import HTTP_SCHEMES, Url
from hsiclean.errors import InputError
from hsiclean.io.common import paths
from hsiclean.io.common.deferred import fetch_file
from hsiclean.io.sources.companions import list_data_names, list_sidecar_names
from hsiclean.io.sources.mirror import Mirror, check_file_count, is_small_text_file, sanitize_name
from hsiclean.io.sources.remote_file import RemoteFile
from hsiclean.io.sources.store_transport import STORE_PACKAGES, StoreTransport
from hsiclean.io.sources.transport import FileInfo, Transport, UnavailableError, run_request, run_requests
from hsiclean.io.zarr.detection import is_zarr_store

_ZARR_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")


class RemoteMirror(Mirror):
    """The mirror of the remote directory `url`. It contains only the files that have been added.

    `transport` is the client for its server.
    """

    source: Url

    def __init__(self, url: Url, transport: Transport, resources: ExitStack) -> None:
        super().__init__(url, url.name or url.host, resources)
        self.transport = transport
        self._urls: dict[Path, Url] = {}
        self._requested_names: set[str] = set()
        self._copy_numbers = count()

    def get_source(self, path: Path) -> Url:
        # A signature covers the path as it was typed, which encoding the name again need not reproduce.
        if path in self._urls:
            return self._urls[path]
        return self.source if path == self.root else self.source / path.relative_to(self.root).as_posix()

    def add_named_file(self, url: Url, info: FileInfo) -> Path:
        """Add the file that the user named and the other files of its dataset, and return its path."""
        path = self.root / sanitize_name(url.name)
        self._urls[path] = url
        self._add_files({path: info})
        images = [path]
        for data_names in list_data_names(path):
            if images := self.add_existing_files(data_names, info):
                break
        if not images:
            raise InputError(
                f"found no data file of {url} in its directory. If that file has an unusual name, specify its URL. "
                "If it requires other credentials, download the product."
            )
        self.add_existing_files([name for image in images for name in list_sidecar_names(image)], info)
        return path

    def add_existing_files(self, names: list[str], named_info: FileInfo | None = None) -> list[Path]:
        """Add and return those of `names` that exist. `named_info` identifies a server that ignores the path."""

        def find_info(path: Path) -> FileInfo | None:
            with suppress(UnavailableError):
                info = self.transport.get_info(self.get_source(path))
                return None if info.first_bytes and info == named_info else info
            return None

        new_names = [name for name in dict.fromkeys(names) if name not in self._requested_names]
        self._requested_names.update(new_names)
        candidates = [path for path in map(self.resolve_name, new_names) if path and not path.exists()]
        results = run_requests(find_info, candidates)
        # On a server that ignores letter case, two names are one file.
        unique_files = {
            (str(path).lower(), info): path
            for path, info in reversed(list(zip(candidates, results, strict=True)))
            if info
        }
        infos = {path: info for (_, info), path in unique_files.items()}
        self._add_files(infos)
        return list(infos)

    def add_listed_files(self) -> bool:
        """Add every file under the directory. Return False if there is none, or if the server cannot list them."""
        sizes = run_request(self.transport.list_files, self.source)
        check_file_count(self.source, len(sizes))
        self._add_files({path: FileInfo(size) for name, size in sizes.items() if (path := self.resolve_name(name))})
        return bool(sizes)

    def _add_files(self, infos: dict[Path, FileInfo]) -> None:
        for path, (size, _) in infos.items():
            if size is not None:
                copy_path = self._scratch_directory / str(next(self._copy_numbers))
                url = self.get_source(path)
                self.add_placeholder(
                    path, RemoteFile(url, self.transport, size, copy_path, self._resources, self.failures)
                )

        def transfer_file(path: Path) -> None:
            if infos[path].size is None:
                self.transport.download(self.get_source(path), path)
            else:
                fetch_file(path)

        run_requests(
            transfer_file, [path for path, (size, _) in infos.items() if size is None or is_small_text_file(path, size)]
        )


def mirror_url(url: Url, resources: ExitStack) -> Path:
    """Return the local path that stands for `url`. It passes through an archive's placeholder if `url` is a member."""
    member = url.member
    url = replace(url, member="")
    if url.scheme == "vsimem":
        return _copy_memory_file(url, resources)
    transport = _create_transport(url)
    # Some servers fail on a request for a directory.
    if not member and (node_path := _mirror_zarr_node(url, transport, resources)):
        return node_path
    try:
        info = run_request(transport.get_info, url)
    except UnavailableError:
        archive_url, member_name = _split_path(url, paths.is_archive_name)
        if not member and archive_url and member_name:
            return mirror_url(replace(archive_url, member=member_name), resources)
        if directory := _mirror_directory(url, transport, resources):
            return directory / member
        raise
    return RemoteMirror(url.parent, transport, resources).add_named_file(url, info) / member


def _create_transport(url: Url) -> Transport:
    if url.scheme in STORE_PACKAGES:
        return StoreTransport(url)
    if url.scheme in HTTP_SCHEMES:
        from hsiclean.io.sources.http_transport import HttpTransport

        return HttpTransport(url)
    schemes = ", ".join(f"{scheme}://" for scheme in (*HTTP_SCHEMES, *STORE_PACKAGES))
    raise InputError(f"{url} has an unsupported scheme. Use one of {schemes}, or download the file.")


def _split_path(url: Url, is_container_name: Callable[[str], bool]) -> tuple[Url | None, str]:
    """Split a URL such as product.zip/scene.tif into that of its first container, if any, and the decoded remainder."""
    parts = url.path.rstrip("/").split("/")
    for length, name in enumerate(parts, 1):
        if is_container_name(name):
            remainder = "/".join(parts[length:])
            container_url = replace(url, path="/".join(parts[:length]))
            return container_url, unquote(remainder) if url.scheme in HTTP_SCHEMES else remainder
    return None, ""


def _mirror_zarr_node(url: Url, transport: Transport, resources: ExitStack) -> Path | None:
    """Return the path of a store named NAME.zarr, or of a group or array in it. Return None if `url` is neither."""
    root_url, node_name = _split_path(url, lambda name: name.lower().endswith(".zarr"))
    if root_url is None:
        return None
    mirror = RemoteMirror(root_url, transport, resources)
    node_path = mirror.resolve_name(node_name) or mirror.root
    relative_path = node_path.relative_to(mirror.root)
    groups = (relative_path, *relative_path.parents)
    mirror.add_existing_files([(group / name).as_posix() for group in groups for name in _ZARR_METADATA_NAMES])
    return node_path if is_zarr_store(node_path) else None


def _mirror_directory(url: Url, transport: Transport, resources: ExitStack) -> Path | None:
    """Return the mirror of a Zarr store or of a directory that can be listed, or None if `url` is neither."""
    suffix = url.suffix.lower()
    is_file_name = suffix in (".hdr", *paths.BINARY_SUFFIXES, *paths.CUBE_SUFFIXES) or paths.is_archive_name(url.name)
    if is_file_name:
        return None
    mirror = RemoteMirror(replace(url, path=url.path.rstrip("/")), transport, resources)
    return mirror.root if mirror.add_existing_files(list(_ZARR_METADATA_NAMES)) or mirror.add_listed_files() else None


def _copy_memory_file(url: Url, resources: ExitStack) -> Path:
    """Copy a dataset and its sidecars from GDAL's /vsimem/."""
    import rasterio.shutil

    from hsiclean.io.gdal_env import use_gdal_env

    path = Mirror(url.parent, "vsimem", resources).root / sanitize_name(url.name)
    with use_gdal_env():
        rasterio.shutil.copyfiles(f"/vsimem{url.path}", path)
    return path
