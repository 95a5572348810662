"""Resolution of an input's name to a local file or directory. Archive and network code is imported only for those."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from hsiclean.core.urls import Source, Url
from hsiclean.errors import InputError, require_extra
from hsiclean.io.common import paths
from hsiclean.io.common.base import translate_read_errors
from hsiclean.io.common.deferred import fetch_file
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.discovery import find_primary_scenes, find_rasters, list_files_recursively, resolve_scenes
from hsiclean.io.products import labels
from hsiclean.io.sources.mirror import Mirror
from hsiclean.io.zarr.detection import is_zarr_store

_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ")
_ERROR_RESPONSE_STARTS = (b"", b"<", b"{", b"\0")  # nothing, HTML or XML, JSON, or preallocated space
_TAR_SIGNATURE = b"ustar"
_TAR_SIGNATURE_OFFSET = 257


def resolve_source(source: Source, resources: ExitStack) -> Path:
    """Return the local equivalent of `source`, which exists until `resources` closes.

    An archive becomes a directory. A path may continue inside one, as in delivery.tar.gz/product.zip/scene.tif.
    """
    if isinstance(source, Url):
        from hsiclean.io.sources.remote import mirror_url

        path = mirror_url(source, resources)
    else:
        paths.check_local_path(source, InputError)
        path = source
    while (archive := find_enclosing_archive(path)) is not None:
        member = path.relative_to(archive)
        if ".." in member.parts:
            raise InputError(f"{path} does not exist. Check the path.")
        path = open_archive(archive, resources) / member
    return path


def open_archive(path: Path, resources: ExitStack) -> Path:
    """Return the directory that stands for the archive `path` until `resources` closes."""
    from hsiclean.io.sources.archives import ArchiveMirror

    return ArchiveMirror(path, resources).root


def find_enclosing_archive(path: Path) -> Path | None:
    """Return the archive that `path` is, or is a member of, if any."""
    with suppress(OSError):  # the error is reported when the file is opened
        existing_path = next((candidate for candidate in (path, *path.parents) if candidate.exists()), path)
        if is_archive(existing_path):
            return existing_path
    return None


def is_archive(path: Path) -> bool:
    """Test whether `path` is an archive: by its name, or by its content if it has no known suffix and no header."""
    if not path.is_file():
        return False
    if paths.is_archive_name(path.name):
        return True
    if not paths.can_be_envi_binary(path) or paths.find_envi_headers(path) or labels.find_label_file(path):
        return False
    return has_archive_signature(path)


def has_archive_signature(path: Path) -> bool:
    """Test whether a file starts like a zip, a tar or a compressed stream."""
    first_bytes = read_first_bytes(path, _TAR_SIGNATURE_OFFSET + len(_TAR_SIGNATURE))
    return first_bytes.startswith(_ARCHIVE_SIGNATURES) or first_bytes[_TAR_SIGNATURE_OFFSET:] == _TAR_SIGNATURE


def is_downloaded_archive(path: Path) -> bool:
    """Test whether a file in a directory is an archive or the failed download of one, and not only named like one."""
    if not paths.is_archive_name(path.name):
        return False
    with suppress(OSError):  # the error is reported when the archive is opened
        if path.is_file() and not has_archive_signature(path):
            return read_first_bytes(path, _TAR_SIGNATURE_OFFSET).lstrip()[:1] in _ERROR_RESPONSE_STARTS
        return path.is_file()
    return True


def get_archive_file(path: Path) -> Path | None:
    """Return the outermost archive that `path` was extracted from, if any."""
    mirror = Mirror.find(path)
    return mirror.archive_file if mirror else None


def list_scene_directories(directory: Path, resources: ExitStack) -> list[Path]:
    """Return `directory` and the directories that stand for the archives under it, recursively.

    Outside an archive, a directory that has scenes is returned alone: they were usually extracted from its archives.
    """
    archives = list(filter(is_downloaded_archive, list_files_recursively(directory)))
    if not archives or (get_archive_file(directory) is None and find_rasters(directory)):
        return [directory]
    roots = [open_archive(archive, resources) for archive in archives]
    return [directory, *(nested for root in roots for nested in list_scene_directories(root, resources))]


def expand_scenes(source: Source, resources: ExitStack) -> list[Path]:
    """Return the local path of each scene if `source` has several, and otherwise only its own local equivalent."""
    with translate_read_errors(source):
        path = resolve_source(source, resources)
        directories = list_scene_directories(path, resources) if path.is_dir() else []
        scenes = find_primary_scenes(directories)
    # Nested archives are already open, and would be unpacked again if the scene were found through `path`.
    return [scene.source for scene in scenes] if len(scenes) > 1 or (scenes and len(directories) > 1) else [path]


def fetch_auxiliary_files(path: Path) -> None:
    """Transfer the files of the scene at `path`, except for its image, which may be read by window."""
    if Mirror.find(path) is None or _is_remote_zarr_store(path):
        return
    if path.is_dir():
        # A group or an array of a Zarr store takes its coordinates from the enclosing groups.
        *_, root = path, *takewhile(is_zarr_store, path.parents)
        files = list(root.rglob("*"))
    else:
        files = [file for scene in resolve_scenes(path) for file in scene.auxiliary_files]
    for file in files:
        fetch_file(file)


def _is_remote_zarr_store(path: Path) -> bool:
    return Mirror.find(path) is not None and get_archive_file(path) is None and is_zarr_store(path)


def create_zarr_store(path: Path) -> Any:
    """Return the `zarr.abc.store.Store` of the remote store that `path` stands for, or None if it is on disk."""
    if not _is_remote_zarr_store(path):
        return None
    require_extra("cloud", "zarr")
    from hsiclean.io.sources.remote import RemoteMirror
    from hsiclean.io.sources.zarr_store import RemoteZarrStore

    mirror = RemoteMirror.find(path)
    return mirror and RemoteZarrStore(mirror.get_source(path), mirror.transport)


@contextmanager
def report_failed_transfers(path: Path) -> Iterator[None]:
    """Raise the error of a failed transfer in the mirror of `path`, even if a library has caught or replaced it."""
    mirror = Mirror.find(path)
    try:
        yield
    except Exception:
        if not (mirror and mirror.failures):
            raise
    if mirror and mirror.failures:
        raise mirror.failures[0] from None
