"""The type for spectra that a file or a caller supplies, and the conversions that all of their sources need."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import CONVENTIONAL_FILL_VALUE, MAX_VALID_MAGNITUDE
from hsiclean.errors import InputError
from hsiclean.io.common.paths import check_file_exists, check_local_path
from hsiclean.io.metadata.fields import Metadata


class SpectrumSet(NamedTuple):
    """Spectra with a common wavelength axis, before resampling."""

    values: np.ndarray  # (spectra, samples) float64, in the source's units, NaN where missing
    wavelengths_nm: np.ndarray | None = None  # (samples,) float64. None if the samples are the cube's bands.


def check_local_file(path: Path) -> None:
    """Raise `InputError` unless `path` is an existing local file."""
    check_local_path(path, InputError)
    check_file_exists(path)


def mask_fill_values(values: np.ndarray) -> np.ndarray:
    """Replace the values that mark a deleted channel, such as -1.23e34 and -9999, with NaN.

    Parameters
    ----------
    values : real array of any shape.

    Returns
    -------
    New float64 array with the shape and units of `values`.
    """
    values = np.asarray(values, float)
    is_valid = (abs(values) < MAX_VALID_MAGNITUDE) & (values != CONVENTIONAL_FILL_VALUE)
    return np.where(is_valid, values, np.nan)


def convert_to_nanometres(wavelengths: np.ndarray, unit: str | None, source_name: object) -> np.ndarray:
    """Convert wavelengths or wavenumbers to nm, by the same rules as for a cube's bands.

    Parameters
    ----------
    wavelengths : (samples,) float array, in `unit`.
    unit : name of the unit. If it is None or unknown, the magnitude of the values selects nm or micrometres.
    source_name : file name for the error message.

    Returns
    -------
    (samples,) float64 array of positive wavelengths, in nm.
    """
    metadata = Metadata((len(wavelengths), 1, 1), np.dtype(float), wavelengths=list(wavelengths), wavelength_units=unit)
    wavelengths_nm = metadata.get_wavelengths_nm()
    if wavelengths_nm is None or not (wavelengths_nm > 0).all():
        raise InputError(f"{source_name} has missing or non-positive wavelengths. Specify them in nm or micrometres.")
    return wavelengths_nm
