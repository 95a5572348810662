"""Classification of the columns of a CSV table as wavelengths, spectra or other data."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from hsiclean.errors import InputError
from hsiclean.io.metadata.spectral import FWHM_NAMES, GOOD_BAND_NAMES, WAVELENGTH_NAMES, normalize_name
from hsiclean.io.spectra.csv import Table, is_wavelength_sequence
from hsiclean.io.spectra.types import SpectrumSet, convert_to_nanometres, mask_fill_values

# All patterns apply to headings after `normalize_name`.
_UNIT_PATTERNS = {
    "wavenumber": r"wave_?n|cm_?(_1|⁻?¹)|1_cm",
    "nm": r"(^|_)(nm|nanomet)",
    "um": r"(^|_)([uµμ]m($|_)|micro)",
}
_WAVELENGTH_HEADING_PATTERN = re.compile(rf"({'|'.join(WAVELENGTH_NAMES)}|wavenumbers?|nm|[uµμ]m|microns?|λ)($|_)")
_IGNORED_HEADING_PATTERN = re.compile(
    rf"({'|'.join((*FWHM_NAMES, *GOOD_BAND_NAMES))}|(\w+_)?(uncertainty|std(ev)?|standard_deviation|sigma))($|_)"
)

# Values are evenly spaced if this quantile of their spacings' relative deviation from the median spacing is below
# the tolerance. Empirical.
_EVEN_SPACING_QUANTILE = 0.75
_EVEN_SPACING_TOLERANCE = 0.1
# A value equals a band centre within this relative tolerance, which allows for rounding in the file. Empirical.
_CENTRE_RELATIVE_TOLERANCE = 1e-3
# A monotonic column is the wavelength axis if its range contains more than this fraction of the band centres.
_MIN_COVERED_BAND_FRACTION = 0.5


def extract_spectra(
    table: Table, path: Path, band_counts: Collection[int], centres_nm: np.ndarray | None
) -> SpectrumSet:
    """Separate the spectra of a table from its wavelengths, row numbers, FWHM, uncertainties and bad band list.

    Parameters
    ----------
    table : the parsed file. Its spectra may be columns or rows.
    path : path of the file, for error messages.
    band_counts : the valid lengths of a spectrum that has no wavelengths.
    centres_nm : (bands,) float array of the cube's band centres, or None if it has no wavelengths.

    Raises
    ------
    InputError
        If the table has no spectrum, or if its first column can be either the wavelengths or a spectrum.
    """
    columns, headings = _transpose_to_columns(table, band_counts)
    indices = [index for index, heading in enumerate(headings) if not _IGNORED_HEADING_PATTERN.match(heading)]
    while len(indices) > 1 and _is_row_number(columns[indices[0]]) and not _is_wavelength_heading(headings[indices[0]]):
        indices.pop(0)
    wavelength_indices = [index for index in indices if _is_wavelength_heading(headings[index])]
    spectrum_indices = [index for index in indices if index not in wavelength_indices]
    if not spectrum_indices:
        raise InputError(f"{path} has no column of values. Add one next to the wavelengths.")

    if wavelength_indices:
        wavelength_index = wavelength_indices[0]
    elif len(spectrum_indices) == 1 or _is_spectrum(columns[spectrum_indices[0]], path, band_counts, centres_nm):
        return SpectrumSet(mask_fill_values(columns[spectrum_indices]))
    else:
        wavelength_index = spectrum_indices.pop(0)

    values = mask_fill_values(columns[spectrum_indices])
    has_wavelength = ~np.isnan(mask_fill_values(columns[wavelength_index]))
    unit = _parse_heading_unit(headings[wavelength_index])
    wavelengths_nm = convert_to_nanometres(columns[wavelength_index, has_wavelength], unit, path)
    return SpectrumSet(values[:, has_wavelength], wavelengths_nm)


def _is_wavelength_heading(heading: str) -> bool:
    return bool(_WAVELENGTH_HEADING_PATTERN.match(heading))


def _parse_heading_unit(heading: str) -> str | None:
    return next((unit for unit, pattern in _UNIT_PATTERNS.items() if re.search(pattern, heading)), None)


def _transpose_to_columns(table: Table, band_counts: Collection[int]) -> tuple[np.ndarray, list[str]]:
    """Return the (columns, samples) values and their normalized headings. Spectra in rows are returned as columns."""
    headings = [normalize_name(heading) for heading in table.headings]
    row_count, column_count = table.values.shape
    has_spectra_in_rows = (
        column_count > row_count
        and (row_count == 1 or column_count in band_counts or is_wavelength_sequence(table.values[0]))
        and not any(map(_is_wavelength_heading, headings))
    )
    if has_spectra_in_rows:
        return table.values, [normalize_name(table.first_row_label)] + [""] * (row_count - 1)
    return table.values.T, headings


def _is_row_number(column: np.ndarray) -> bool:
    """Test whether a column counts up from 0 or 1, as band numbers and a pandas index do."""
    return column[0] in (0, 1) and bool((np.diff(column) == 1).all())


def _is_evenly_spaced(column: np.ndarray) -> bool:
    spacings = np.diff(np.sort(column))
    if not spacings.size:
        return False
    median_spacing = np.median(spacings)
    if not median_spacing > 0:
        return False
    relative_deviations = abs(spacings / median_spacing - 1)
    return bool(np.quantile(relative_deviations, _EVEN_SPACING_QUANTILE) < _EVEN_SPACING_TOLERANCE)


def _is_spectrum(column: np.ndarray, path: Path, band_counts: Collection[int], centres_nm: np.ndarray | None) -> bool:
    """Test whether the first of several columns is a spectrum and not the wavelengths, when no heading decides."""
    if len(column) not in band_counts:
        return False
    if not (column > 0).all():
        return True
    if centres_nm is None:
        return not (_is_evenly_spaced(column) or is_wavelength_sequence(column))
    column_nm = convert_to_nanometres(column, None, path)
    if _is_evenly_spaced(column):
        return False
    nearest_centres_nm = centres_nm[abs(column_nm[:, None] - centres_nm).argmin(axis=1)]
    if np.allclose(column_nm, nearest_centres_nm, rtol=_CENTRE_RELATIVE_TOLERANCE):
        return False
    if not is_wavelength_sequence(column):
        return True
    is_band_covered = (centres_nm >= column_nm.min()) & (centres_nm <= column_nm.max())
    if is_band_covered.mean() > _MIN_COVERED_BAND_FRACTION:
        return False
    raise InputError(
        f"the first column of {path} is ambiguous: it may be wavelengths or a spectrum. "
        "Add the heading wavelength, or save each spectrum in a separate file."
    )
