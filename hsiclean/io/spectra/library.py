"""Reading of ENVI spectral libraries."""

import warnings
from pathlib import Path

import numpy as np

from hsiclean.errors import InputError, get_first_line
from hsiclean.io.common.paths import find_envi_binaries, find_envi_headers, find_existing_files
from hsiclean.io.spectra.types import SpectrumSet, check_local_file, convert_to_nanometres, mask_fill_values

LIBRARY_SUFFIXES = (".hdr", ".sli", ".lib", ".spl")


def find_library_files(path: Path) -> tuple[Path, Path]:
    """Return the header and the data file of a spectral library, where `path` is either of them."""
    check_local_file(path)
    if path.suffix.lower() == ".hdr":
        headers = [path]
        binaries = find_existing_files(path.parent, path.stem, [".sli"]) or find_envi_binaries(path)
    else:
        headers = find_envi_headers(path)
        binaries = [path]
    if not headers or not binaries:
        missing_suffix = ".sli" if headers else ".hdr"
        raise InputError(f"{path} has no matching {missing_suffix} file. A spectral library needs both files.")
    return headers[0], binaries[0]


def read_library(path: Path) -> SpectrumSet:
    """Read all spectra of the library whose header or data file is `path`."""
    from spectral import SpyException
    from spectral.io import envi

    # With relative paths, `spectral` would also search the directories in SPECTRAL_DATA.
    header, binary = (str(file.absolute()) for file in find_library_files(path))
    try:
        with warnings.catch_warnings(action="ignore"):  # `spectral` warns about upper-case header keys
            library = envi.open(header, binary)
            nodata = float(envi.read_envi_header(header).get("data ignore value", "nan"))
    except (SpyException, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {path} as an ENVI spectral library: {get_first_line(error)}") from error
    if not isinstance(library, envi.SpectralLibrary):
        raise InputError(f"{path} is an image, not an ENVI spectral library. Specify a library or a CSV file.")
    values = mask_fill_values(np.where(library.spectra == nodata, np.nan, library.spectra))
    centres = library.bands.centers
    unit = str(library.bands.band_unit)
    if centres is None or _are_band_indices(centres, unit):
        return SpectrumSet(values)
    return SpectrumSet(values, convert_to_nanometres(np.array(centres), unit, path))


def _are_band_indices(centres: list[float], unit: str) -> bool:
    """Test whether a library's `wavelength` list contains band numbers or placeholders, and not wavelengths."""
    return unit.lower() == "index" or centres == list(range(1, len(centres) + 1)) or min(centres) <= 0
