"""Recognition of a Zarr store by its file names, without importing the zarr package."""

import os
import re
from pathlib import Path

from hsiclean.errors import OutputError

# A group or an array has one of these files: the first in format 3, and the others in format 2.
_NODE_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")
# The names of metadata, chunks and shards; and of the files that GDAL and file managers add to a directory.
_STORE_FILE_PATTERN = re.compile(
    r"zarr\.json|\.z(group|array|attrs|metadata)|(c|\d+)(\.\d+)*|pam\.aux\.xml|\.DS_Store|Thumbs\.db|\._.*"
)


def is_zarr_store(path: Path) -> bool:
    """Return whether `path` is a directory that is a Zarr group or array."""
    # Unlike Path.is_file, os.path.isfile does not raise an error for a name that is too long or inaccessible.
    return any(os.path.isfile(path / name) for name in _NODE_METADATA_NAMES)  # noqa: PTH113


def check_store_is_replaceable(directory: Path) -> None:
    """Raise `OutputError` unless `directory` is a whole Zarr store that contains no other files."""
    if not is_zarr_store(directory):
        raise OutputError(f"{directory} is a directory that is not a Zarr store. Choose another name.")
    if is_zarr_store(directory.parent):
        raise OutputError(f"{directory} is inside the Zarr store {directory.parent}. Choose another name.")
    for parent, _, file_names in os.walk(directory):
        for name in file_names:
            if not _STORE_FILE_PATTERN.fullmatch(name):
                raise OutputError(
                    f"replacing {directory} would delete {Path(parent, name)}, which is not part of a Zarr store. "
                    "Move that file, or choose another name."
                )
