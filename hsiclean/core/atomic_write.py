"""Atomic replacement of a group of output files and directories: either all of them are committed, or none is."""

import filecmp
import os
import re
import shutil
import socket
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Literal

from hsiclean.errors import OutputError

OverwritePolicy = bool | Literal["identical"]

_TEMPORARY_NAME_PATTERN = re.compile(r"\.hsiclean-(?P<host_id>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}\.partial")


class Staging:
    """A context manager that stages outputs in hidden temporary files, and renames them all on a normal exit.

    If the block raises, the temporary files are deleted and existing outputs are left unchanged.

    Parameters
    ----------
    overwrite
        Whether an existing file may be replaced. "identical" allows it only if the new file has the same bytes, as it
        has when a run that was killed between its renames is repeated.
    protected_paths
        The input files and directories. No output may replace or modify them, whatever the value of `overwrite`.
    """

    def __init__(self, overwrite: OverwritePolicy, protected_paths: Iterable[Path] = ()) -> None:
        self.overwrite = overwrite
        self.protected_paths = tuple(Path(path) for path in protected_paths)
        self._temporary_paths: dict[Path, Path] = {}  # keyed by the resolved output path
        self._paths_to_remove: list[Path] = []
        self._directory_checks: dict[Path, Callable[[Path], None]] = {}  # keyed by the resolved output path

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self._commit()
        finally:
            for temporary_path in self._temporary_paths.values():
                _try_remove(temporary_path)
            self._temporary_paths = {}
            self._paths_to_remove = []
            self._directory_checks = {}

    def reserve(self, output_path: Path) -> Path:
        """Check that `output_path` may be written, and return the empty temporary file to write instead."""
        return self._reserve(Path(output_path), None)

    def reserve_directory(self, output_path: Path, check_replaceable: Callable[[Path], None]) -> Path:
        """Check that the directory `output_path` may be written, and return the empty directory to fill instead.

        `check_replaceable` is called with an existing directory, and raises `OutputError` unless it may be deleted.
        """
        return self._reserve(Path(output_path), check_replaceable)

    def _reserve(self, output_path: Path, check_directory: Callable[[Path], None] | None) -> Path:
        try:
            resolved_path = self._validate_output_path(output_path, check_directory)
            remove_orphaned_temporary_files(resolved_path.parent)
            temporary_path = _create_hidden_path(resolved_path, "partial")
            self._temporary_paths[resolved_path] = temporary_path
            if check_directory:
                self._directory_checks[resolved_path] = check_directory
                temporary_path.mkdir()
            else:
                temporary_path.touch(exist_ok=False)
        except FileNotFoundError:
            raise OutputError(
                f"the output directory {output_path.parent} does not exist. Create it, or choose another."
            ) from None
        except OSError as error:
            raise OutputError(
                f"cannot write {output_path}: {error.strerror}. Choose another directory or file name."
            ) from None
        return temporary_path

    def check_writable(self, output_path: Path) -> None:
        """Raise `OutputError` if `output_path` cannot be reserved. Call this before a long computation."""
        _try_remove(self.reserve(output_path))
        del self._temporary_paths[resolve_directory_entry(output_path)]

    def schedule_removal(self, sidecar_path: Path) -> None:
        """Remove `sidecar_path`, if it exists, when the outputs are committed: its metadata would be stale."""
        if not os.path.lexists(sidecar_path):
            return
        self._paths_to_remove.append(self._validate_output_path(sidecar_path))
        if self.overwrite is not True:
            _check_absent(sidecar_path)

    def _validate_output_path(self, output_path: Path, check_directory: Callable[[Path], None] | None = None) -> Path:
        """Check that `output_path` may be created or replaced, and return it with its directory resolved."""
        resolved_path = resolve_directory_entry(output_path)
        for input_path in self.protected_paths:
            if _is_same_file(input_path, resolved_path) or (check_directory and _contains(resolved_path, input_path)):
                raise OutputError(
                    f"writing {output_path} would destroy the input's file {input_path}. Choose another file name."
                )
            if _contains(input_path, resolved_path):
                raise OutputError(f"{output_path} is inside the input {input_path}. Choose another directory.")
        for other_path in (*self._temporary_paths, *self._paths_to_remove):
            if other_path == resolved_path:
                raise OutputError(f"two outputs would both write {output_path}. Give them different file names.")
            if resolved_path.is_relative_to(other_path) or other_path.is_relative_to(resolved_path):
                raise OutputError(f"one of the outputs {output_path} and {other_path} is inside the other. Move it.")
        _check_replaceable_type(output_path, check_directory)
        if not self.overwrite:
            _check_absent(output_path)
        return resolved_path

    def _find_replaceable_outputs(self) -> list[Path]:
        """Return the output paths at which the overwrite policy allows an existing file to be replaced."""
        if self.overwrite != "identical":
            return list(self._temporary_paths) if self.overwrite else []
        identical_paths = [
            output_path
            for output_path, temporary_path in self._temporary_paths.items()
            if _has_same_content(output_path, temporary_path)
        ]
        if not identical_paths:
            return []
        # A report contains its run time, so it is never identical. It is replaced if a raster of the job is identical.
        report_paths = [path for path in self._temporary_paths if path.suffix.lower() == ".html"]
        return identical_paths + report_paths

    def _commit(self) -> None:
        """Move existing outputs to backup names, rename the temporary files, and delete the backups."""
        # An ENVI header marks its cube as complete, so the old one is removed first and the new one is renamed last.
        output_paths = sorted(self._temporary_paths, key=lambda path: path.suffix.lower() == ".hdr")
        replaceable_paths = self._find_replaceable_outputs()
        for output_path in output_paths:
            _check_replaceable_type(output_path, self._directory_checks.get(output_path))
            if output_path not in replaceable_paths:
                _check_absent(output_path)
        obsolete_paths = [path for path in (*reversed(output_paths), *self._paths_to_remove) if os.path.lexists(path)]
        if len(output_paths) == 1 and not self._paths_to_remove and not self._directory_checks:
            obsolete_paths = []  # the rename of a single file is atomic, and needs no backup
        backup_renames = [(path, _create_hidden_path(path, "replaced")) for path in obsolete_paths]
        output_renames = [(self._temporary_paths[path], path) for path in output_paths]
        _rename_with_rollback(backup_renames + output_renames)
        for _, backup_path in backup_renames:
            # Deleting a directory is slow. Under a temporary name, it is deleted later if this process is killed.
            with suppress(OSError):
                _try_remove(backup_path.rename(backup_path.with_suffix(".partial")))


def resolve_directory_entry(path: Path) -> Path:
    """Resolve the directory of `path`, but not its last component.

    All spellings of one directory entry give the same result, and two links to one file give different results.
    """
    return Path(os.path.realpath(path.parent)) / path.name


@contextmanager
def create_scratch_directory(output_path: Path) -> Iterator[Path]:
    """Yield an empty hidden directory next to `output_path`, and delete it with its contents afterward."""
    directory = _create_hidden_path(resolve_directory_entry(output_path), "partial")
    try:
        directory.mkdir()
        yield directory
    finally:
        _try_remove(directory)


def remove_orphaned_temporary_files(directory: Path) -> None:
    """Delete the temporary files and directories that terminated processes of this host left in `directory`."""
    for path in directory.glob(f".hsiclean-{_get_host_id()}-*.partial"):
        match = _TEMPORARY_NAME_PATTERN.fullmatch(path.name)
        if match and int(match["pid"]) != os.getpid():
            import psutil

            if not psutil.pid_exists(int(match["pid"])):
                _try_remove(path)


def _rename_with_rollback(renames: list[tuple[Path, Path]]) -> None:
    """Perform each (source, destination) rename in order. Undo them all on an error or a signal."""
    started_renames = []
    try:
        for source, destination in renames:
            started_renames.append((source, destination))
            source.replace(destination)
    except BaseException as error:
        # A single rename has no backup to restore, so undoing it would lose both the old and the new file.
        if len(renames) > 1:
            for source, destination in reversed(started_renames):
                if not os.path.lexists(source):
                    with suppress(OSError):
                        destination.replace(source)
        if isinstance(error, OSError):
            raise OutputError(
                f"cannot rename the output to its final name: {error}. Check the output directory."
            ) from None
        raise


def _check_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise OutputError(f"{path} already exists. Choose another file name, or replace it with --overwrite.")


def _check_replaceable_type(path: Path, check_directory: Callable[[Path], None] | None) -> None:
    """Raise `OutputError` unless `path` is absent, a regular file, or a directory that `check_directory` accepts."""
    if check_directory and path.is_dir():
        check_directory(path)
    elif path.exists() and not path.is_file():
        raise OutputError(f"{path} is a directory or a device. Specify a regular file.")


def _contains(directory: Path, path: Path) -> bool:
    """Return whether `directory` contains `path`, a link on the way to it, or its target."""
    if not directory.is_dir():
        return False
    # An ancestor that precedes ".." does not contain the path.
    parents = (*Path(os.path.abspath(path)).parents, *Path(os.path.realpath(path)).parents)  # noqa: PTH100
    return any(_is_same_file(directory, parent) for parent in parents)


def _has_same_content(first: Path, second: Path) -> bool:
    """Compare two files byte by byte, or two directories recursively."""
    if first.is_dir() and second.is_dir():
        names, other_names = ({path.name for path in directory.iterdir()} for directory in (first, second))
        return names == other_names and all(_has_same_content(first / name, second / name) for name in names)
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _is_same_file(first: Path, second: Path) -> bool:
    """Return whether the paths lead to one file, through symbolic or hard links."""
    if os.path.realpath(first) == os.path.realpath(second):
        return True
    return first.exists() and second.exists() and first.samefile(second)


def _try_remove(path: Path) -> None:
    """Delete a file, a symbolic link or a directory tree. No link is followed."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _get_host_id() -> str:
    """Return a hash of the host name and the PID namespace, since hosts and containers may share a directory."""
    pid_namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    checksum = zlib.crc32(f"{socket.gethostname()} {pid_namespace}".encode())
    return f"{checksum:08x}"


def _create_hidden_path(sibling_path: Path, suffix: str) -> Path:
    """Return a unique hidden path in the directory of `sibling_path`. Its name identifies this host and process."""
    return sibling_path.with_name(f".hsiclean-{_get_host_id()}-{os.getpid()}-{os.urandom(4).hex()}.{suffix}")
