"""Access to input files whose content is transferred on demand: remote files, and the members of an archive.

Such a file has an empty placeholder in a temporary directory, so that code which examines names needs no special case.
Code that reads content calls `open_input_file` or `fetch_file`, which also accept any ordinary file. Code that omits
the call finds an empty file, and never wrong data.
"""

from abc import ABC, abstractmethod
from io import FileIO
from pathlib import Path

import numpy as np


class DeferredFile(ABC):
    """The content of a placeholder. `size` is in bytes."""

    size: int

    @abstractmethod
    def fetch(self, path: Path) -> None:
        """Replace the placeholder `path` with the complete content."""

    def open(self, path: Path) -> FileIO:
        """Open the content of the placeholder `path` for reading."""
        return FileIO(fetch_file(path))


class SparseFile(FileIO):
    """A local copy of a remote file, in which each read first transfers the bytes that are missing."""

    def fetch_ranges(self, offsets: np.ndarray, byte_counts: np.ndarray | int) -> bool:
        """Transfer byte ranges concurrently, so that they can also be read through `fileno`.

        Parameters
        ----------
        offsets : (ranges,) integer array, in bytes.
        byte_counts : (ranges,) integer array, or the length of every range.

        Returns
        -------
        Whether any byte was missing.
        """
        raise NotImplementedError

    def replace_placeholder(self) -> None:
        """Give this copy the placeholder's name, for a library that reads only what `fetch_ranges` has transferred."""
        raise NotImplementedError


# By the placeholder's absolute path. An entry exists until the file is fetched, or its directory is removed.
DEFERRED_FILES: dict[Path, DeferredFile] = {}


def open_input_file(path: Path) -> FileIO:
    """Open a file for unbuffered reading. For a remote file, the result is a `SparseFile`."""
    deferred_file = DEFERRED_FILES.get(path)
    return FileIO(path) if deferred_file is None else deferred_file.open(path)


def fetch_file(path: Path) -> Path:
    """Return `path` once its complete content is on disk, for a library that opens files by name."""
    if deferred_file := DEFERRED_FILES.get(path):
        deferred_file.fetch(path)
        del DEFERRED_FILES[path]
    return path


def is_deferred(path: Path) -> bool:
    """Return whether `path` is a placeholder."""
    return path in DEFERRED_FILES


def get_file_size(path: Path) -> int:
    """Return the size of a file's content in bytes, without transferring it."""
    deferred_file = DEFERRED_FILES.get(path)
    return path.stat().st_size if deferred_file is None else deferred_file.size
