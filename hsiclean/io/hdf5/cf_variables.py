"""Variables and attributes of a new netCDF-4 file, through h5netcdf."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.io.hdf5.open import translate_hdf5_errors
from hsiclean.io.metadata.fields import replace_surrogates

# A fixed-length attribute must fit in an HDF5 object header message of 64 KiB. Half of that leaves a margin.
_MAX_FIXED_LENGTH_TEXT_BYTES = 1 << 15


@contextmanager
def open_netcdf4(path: Path, mode: str) -> Iterator[Any]:
    """Yield an `h5netcdf.File` in `mode` "w" or "r+", and raise the errors of the enclosed calls as `OSError`."""
    import h5netcdf

    # Without `backend`, a name that starts with "http" or an environment variable would select a network client.
    with translate_hdf5_errors(), h5netcdf.File(str(path), mode, backend="h5py", locking=False) as file:
        yield file


def add_variable(file: Any, name: str, dims: tuple[str, ...], attrs: Mapping[str, Any], **options: Any) -> Any:
    """Create and return a variable with the attributes `attrs`. `options` go to h5netcdf's `create_variable`."""
    variable = file.create_variable(name, dims, **options)
    set_attributes(variable, attrs)
    return variable


def set_attributes(target: Any, attrs: Mapping[str, Any]) -> None:
    """Set the attributes of a file or variable, omitting those whose value is None or empty text."""
    for name, value in attrs.items():
        if isinstance(value, str):
            if value:
                target.attrs[name] = _encode_text(value)
        elif value is not None:
            target.attrs[name] = np.ravel(value)


def _encode_text(text: str) -> np.bytes_ | str:
    """Return bytes, which are stored as the widely supported NC_CHAR, or else a string, stored as NC_STRING."""
    text = replace_surrogates(text)
    if text.isascii() and len(text) < _MAX_FIXED_LENGTH_TEXT_BYTES:
        return np.bytes_(text)
    return text.replace("\0", " ")
