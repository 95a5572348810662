"""The temporary directory that stands for an archive or a remote directory, and the mapping back to its name."""

import errno
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Self

from hsiclean.core.atomic_write import create_scratch_directory, remove_orphaned_temporary_files
from hsiclean.core.urls import Source
from hsiclean.errors import PATH_ALIASES, InputError
from hsiclean.io.common.deferred import DEFERRED_FILES, DeferredFile

# Limits on the listing of an archive or a remote directory (docs/remote-and-archives.md).
MAX_FILE_COUNT = 200_000
MAX_PATH_DEPTH = 32
# Headers and labels are examined to find the scenes, so they are transferred with the listing.
_TEXT_SUFFIXES = (".hdr", ".json", ".lbl", ".txt", ".xml")
_MAX_TEXT_BYTES = 1 << 20
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_MIRRORS: dict[Path, "Mirror"] = {}  # those that are open, by root


class Mirror:
    """A temporary directory with one entry for each known file of `source`. Closing `resources` removes it.

    Attributes
    ----------
    source : the archive or the remote directory.
    root : the local directory that stands for it, which is named `name`.
    failures : the errors of failed transfers.
    archive_file : the outermost archive that contains the files, if any.
    is_sequential : whether `source` is compressed as a whole, so that listing it has extracted every file.
    """

    archive_file: Path | None = None
    is_sequential = False

    def __init__(self, source: Source, name: str, resources: ExitStack) -> None:
        self.source = source
        self.failures: list[InputError] = []
        self._resources = resources
        self._placeholders: set[Path] = set()
        with translate_scratch_errors(source):
            self._scratch_directory = _create_private_directory(resources)
            # The search for calibration references ascends two levels, and must not reach other temporary files.
            self.root = self._scratch_directory / "mirror" / sanitize_name(name)
            self.root.mkdir(parents=True)
        resources.callback(self._unregister)
        _MIRRORS[self.root] = self
        PATH_ALIASES[str(self.root)] = str(source)

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """Return the open mirror of this class that contains `path`, if any."""
        mirrors = (_MIRRORS.get(directory) for directory in (path, *path.parents)) if _MIRRORS else ()
        return next((mirror for mirror in mirrors if isinstance(mirror, cls)), None)

    def get_source(self, path: Path) -> Source:
        """Return the name under which `path`, a file or directory of this mirror, can be opened again."""
        return self.source if path == self.root else self.source / path.relative_to(self.root).as_posix()

    def resolve_name(self, name: str) -> Path | None:
        """Return the path for the relative name of a file, or None if it is macOS metadata, such as a resource fork.

        Raise `InputError` if that path would be outside `root`.
        """
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if not parts or parts[-1].startswith("._") or "__MACOSX" in parts:
            return None
        path = self.root.joinpath(*parts)
        if ".." in parts or "\0" in name or not path.is_relative_to(self.root):
            raise InputError(f"{self.source} contains {name!r}, a path that leads outside it. Nothing was extracted.")
        if len(parts) > MAX_PATH_DEPTH:
            raise InputError(f"{self.source} contains a path that exceeds the limit of {MAX_PATH_DEPTH} levels.")
        return path

    def add_placeholder(self, path: Path, content: DeferredFile) -> None:
        """Create the empty file `path`, which stands for `content`."""
        with translate_scratch_errors(self.source):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
        self._placeholders.add(path)
        DEFERRED_FILES[path] = content

    def _unregister(self) -> None:
        for path in self._placeholders:
            DEFERRED_FILES.pop(path, None)
        _MIRRORS.pop(self.root, None)
        PATH_ALIASES.pop(str(self.root), None)


def _create_private_directory(resources: ExitStack) -> Path:
    remove_orphaned_mirrors()
    directory = resources.enter_context(create_scratch_directory(Path(tempfile.gettempdir(), "mirror")))
    directory.chmod(stat.S_IRWXU)
    return directory


def remove_orphaned_mirrors() -> None:
    """Delete the mirrors of processes that were killed."""
    remove_orphaned_temporary_files(Path(tempfile.gettempdir()))


def get_source(path: Path) -> Source:
    """Return the URL or the archive member that `path` stands for, or `path` if it is in no mirror."""
    mirror = Mirror.find(path)
    return path if mirror is None else mirror.get_source(path)


def sanitize_name(name: str) -> str:
    """Return `name` as a single, visible path component."""
    return PurePosixPath(name.replace("\\", "/").replace("\0", "")).name.lstrip(".") or "input"


def is_small_text_file(path: Path, size: int) -> bool:
    """Return whether a file of `size` bytes may be a header or a label."""
    return size <= _MAX_TEXT_BYTES and path.suffix.lower() in _TEXT_SUFFIXES


def check_file_count(source: Source, file_count: int) -> None:
    """Raise `InputError` if `source` has more than `MAX_FILE_COUNT` entries."""
    if file_count > MAX_FILE_COUNT:
        raise InputError(f"{source} exceeds the limit of {MAX_FILE_COUNT:,} files. Extract or download it first.")


def check_scratch_space(source: Source, required_bytes: int) -> None:
    """Raise `InputError` unless the temporary directory has `required_bytes` free for a copy of `source`."""
    available_bytes = shutil.disk_usage(tempfile.gettempdir()).free
    if required_bytes > available_bytes:
        raise _create_scratch_error(source, f"{required_bytes:,} bytes required, {available_bytes:,} available")


@contextmanager
def translate_scratch_errors(source: Source) -> Iterator[None]:
    """Re-raise an `OSError` that reports a full disk or a file size limit as an `InputError` with its remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL_ERRORS:
            raise _create_scratch_error(source, str(error.strerror)) from None
        raise


def _create_scratch_error(source: Source, reason: str) -> InputError:
    return InputError(
        f"insufficient space in {tempfile.gettempdir()} for a temporary copy of {source}: {reason}. "
        "Free space, or set TMPDIR to another directory."
    )
