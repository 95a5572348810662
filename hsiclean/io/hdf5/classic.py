"""Classic netCDF files (CDF-1, CDF-2 and CDF-5), through the netCDF4 package."""

import os
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.io.hdf5.classic_validation import validate_classic_file

# netCDF-C is not thread-safe, even across files, and the netCDF4 package releases the GIL around its calls.
_LIBRARY_LOCK = threading.RLock()


@contextmanager
def use_netcdf_library() -> Iterator[None]:
    """Serialize the enclosed netCDF4 calls across threads, and raise their errors as `OSError`."""
    with _LIBRARY_LOCK:
        try:
            yield
        except UnicodeDecodeError as error:
            raise OSError(f"the name {bytes(error.object)!r} is not UTF-8, which netCDF requires") from error
        except (RuntimeError, AttributeError, LookupError, ValueError, OverflowError) as error:
            raise OSError(str(error)) from error


@contextmanager
def open_classic(path: Path, writable: bool = False) -> Iterator[Any]:
    """Validate a classic netCDF file, and yield it as a `netCDF4.Dataset` that neither masks nor scales values."""
    # Importing netCDF4 points HDF5_PLUGIN_PATH at filters built for its own copy of HDF5. h5py reads that variable
    # when it is imported, and cannot create datasets with those filters, so it is imported first.
    import h5py  # noqa: F401
    import netCDF4

    validate_classic_file(path)
    # netCDF-C interprets some relative paths as URLs, so the path is absolute. Latin-1 passes each byte unchanged,
    # including those that are not valid in the file system's encoding.
    filename = os.fsencode(path.absolute()).decode("latin-1")
    with use_netcdf_library():
        dataset: Any = netCDF4.Dataset(filename, "r+" if writable else "r", encoding="latin-1")
        dataset.set_auto_maskandscale(False)
        dataset.set_auto_chartostring(False)
    try:
        yield dataset
        if writable:
            with use_netcdf_library():
                dataset.sync()
    finally:
        # If `close` fails, the finalizer closes the freed handle again and crashes the process. `_close(False)` always
        # marks the dataset as closed, and `sync` has reported any write error.
        with use_netcdf_library():
            dataset._close(False)


def update_classic_attributes(path: Path, attributes: Mapping[str, str], removed_names: Collection[str]) -> None:
    """Delete the global attributes in `removed_names`, then set `attributes`. netCDF-C moves the data as needed."""
    encoded = {name: text.encode("utf-8", "replace") for name, text in attributes.items()}
    with open_classic(path, writable=True) as dataset, use_netcdf_library():
        for name in removed_names:
            dataset.delncattr(name)
        dataset.setncatts(encoded)
        try:
            dataset.sync()  # `setncatts` ignores a failure to write the new header
        except RuntimeError as error:
            raise OSError(
                "its header cannot be extended: the disk is full, or the data offsets would exceed the limit of its "
                "netCDF version, which a .tif output avoids"
            ) from error


class ClassicArray:
    """A `netCDF4.Variable` that any thread may read and write by slices."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        self.shape: tuple[int, ...] = variable.shape
        self.dtype: np.dtype = variable.dtype
        # netCDF4 rounds the values written to a variable that has the attribute `least_significant_digit`, and offers
        # no public switch. Rounding would alter the denoised values, and the no-data value.
        type(variable)._has_lsd.__set__(variable, False)

    def __getitem__(self, index: tuple[int | slice, ...]) -> np.ndarray:
        with use_netcdf_library():
            return np.asarray(self._variable[index])

    def __setitem__(self, index: tuple[int | slice, ...], values: np.ndarray) -> None:
        with use_netcdf_library():
            self._variable[index] = values

    def replace_attribute(self, name: str, values: np.ndarray) -> None:
        """Overwrite an attribute with `values` of its own type and size, which leaves the header's size unchanged."""
        with use_netcdf_library():
            self._variable.setncattr(name, values)
