"""Open HDF5 files with h5py, without following references to other files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hsiclean.errors import InputError
from hsiclean.io.common.deferred import fetch_file, is_deferred, open_input_file
from hsiclean.io.hdf5.filters import load_filters

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CHUNK_CACHE_BYTES = 32 << 20  # a memory budget, for each dataset's cache of decoded chunks


@contextmanager
def translate_hdf5_errors() -> Iterator[None]:
    """Raise `OSError` in place of the other exception types that h5py uses for a corrupt file."""
    try:
        yield
    except (RuntimeError, LookupError, ValueError, TypeError) as error:
        raise OSError(str(error)) from error


def is_hdf5(path: Path) -> bool:
    """Return whether `path` is an HDF5 file, even if a user block precedes its signature."""
    import h5py

    return bool(h5py.is_hdf5(fetch_file(path)))


def open_hdf5(path: Path, mode: str = "r", **options: Any) -> Any:
    """Return an `h5py.File` that takes no file lock. `options` go to its constructor."""
    import h5py

    with translate_hdf5_errors():
        return h5py.File(
            open_input_file(path) if is_deferred(path) else path,
            mode,
            locking=False,
            rdcc_nbytes=_CHUNK_CACHE_BYTES,
            **options,
        )


def list_local_objects(file: Any) -> dict[str, Any]:
    """Return every group and dataset by its path. Soft and external links, which can reach other files, are skipped."""
    names: list[str | bytes] = []
    file.visit(names.append)
    # h5py returns a name that is not UTF-8 as bytes.
    return {name: _open_object(file, name) for name in names if isinstance(name, str)}


def _open_object(file: Any, name: str) -> Any:
    """Open a group or dataset. A numbered dataset may be one of hundreds of bands, and gets no chunk cache."""
    import h5py

    if not re.search(r"\d[^/]*$", name) or file.get(name, getclass=True) is not h5py.Dataset:
        return file[name]
    access_plist = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access_plist.set_chunk_cache(0, 0, 1)
    return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access_plist), readonly=file.mode == "r")


def prepare_for_reading(dataset: Any) -> None:
    """Reject an h5py dataset whose values are stored in other files, and load its filters."""
    if dataset.is_virtual or dataset.external:
        raise InputError(
            f"{dataset.name} in {dataset.file.filename} stores its values in other files (a virtual or external "
            "dataset). Copy them into this file with h5repack or nccopy."
        )
    load_filters(dataset)


def create_preallocation_plist() -> Any:
    """Return a dataset creation property list that allocates the storage at once, and leaves it unfilled.

    The values of such a dataset are written at its offset in the file, bypassing HDF5, which can crash the process
    after a failed write. That is also faster: 282 MB from BSQ or BIL take 0.05 to 0.06 s, against 0.07 to 0.09 s
    through h5py.
    """
    import h5py

    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    plist.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    return plist
