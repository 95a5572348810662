"""The reflectance of the white reference's panel, from a number, a spectrum file or an array."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.api.signatures import MIN_RESPONSE_COVERAGE, match_by_index, read_spectra
from hsiclean.core.formatting import format_number, format_value_range
from hsiclean.errors import InputError, UsageError
from hsiclean.io import Metadata
from hsiclean.io.spectra.resampling import compute_band_responses, resample_spectrum

# Reflectance factors of panels reach little more than 1, and no panel is as dark as this percentage, so larger values
# are percentages.
MAX_PANEL_REFLECTANCE = 1.5
# A panel's spectrum is flat enough to be extended by this much at either end, in nm. It covers a certificate that
# starts at 400 nm for a camera that starts at 380 nm.
MAX_EXTRAPOLATION_NM = 25

_NUMBER_PATTERN = re.compile(
    r"\s*(?P<number>[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?)\s*(?P<percent>%?)\s*", re.IGNORECASE
)

# A fraction, a file, or a (bands,) float64 array.
PanelSource = float | Path | np.ndarray


def parse_panel(argument: Any) -> PanelSource:
    """Interpret a value of `white_reflectance`. Text that is a number, such as "0.99" or "99%", is no file name."""
    is_percentage = False
    if isinstance(argument, str) and (match := _NUMBER_PATTERN.fullmatch(argument)):
        argument, is_percentage = float(match["number"].replace(",", ".")), bool(match["percent"])
    if isinstance(argument, str | PathLike):
        return Path(argument)
    values: np.ndarray = np.ma.asarray(argument)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not values.size:
        raise UsageError(
            "white_reflectance must be a number, a file or a numeric array with shape (bands,), not "
            f"{values.dtype} with shape {values.shape}."
        )
    values = np.ma.filled(values.astype(float), np.nan)
    if values.ndim:
        return values
    reflectance = float(values / 100 if is_percentage or values > MAX_PANEL_REFLECTANCE else values)
    if not 0 < reflectance <= MAX_PANEL_REFLECTANCE:
        raise UsageError(f"--white-reflectance must be a fraction such as 0.99 or a percentage, not {float(values):g}.")
    return reflectance


def load_panel_reflectance(source: PanelSource, metadata: Metadata, band_indices: np.ndarray) -> np.ndarray:
    """Return the panel's (selected bands,) float64 reflectance, as a fraction.

    Parameters
    ----------
    source : a result of `parse_panel`.
    metadata : the metadata of the full cube.
    band_indices : (selected bands,) integer array.
    """
    if isinstance(source, float):
        return np.full(len(band_indices), source)
    label, spectra = read_spectra(
        source if isinstance(source, Path) else source[None], "white_reflectance", metadata, band_indices
    )
    if len(spectra.values) != 1:
        raise InputError(f"{label} has {len(spectra.values)} spectra. --white-reflectance needs only the panel's.")
    if spectra.wavelengths_nm is None:
        (values,) = match_by_index(label, spectra.values, metadata.shape[0], band_indices)
    else:
        values = _resample_panel(label, spectra.wavelengths_nm, spectra.values[0], metadata, band_indices)
    # Bands that are not denoised need no exact value.
    is_required = ~metadata.get_passthrough_bands()[band_indices]
    is_known = values > 0
    typical_value = np.median(values[is_known]) if is_known.any() else 1
    reflectance = np.where(is_known | is_required, values, typical_value)
    if typical_value > MAX_PANEL_REFLECTANCE:
        reflectance /= 100
    is_invalid = ~((reflectance > 0) & (reflectance <= MAX_PANEL_REFLECTANCE))
    if is_invalid.any():
        position = is_invalid.argmax()
        value_text = "no value" if np.isnan(values[position]) else f"the value {format_number(values[position])}"
        raise InputError(
            f"{label} has {value_text} for band {band_indices[position] + 1}. A panel's reflectance must be a positive "
            "fraction or percentage in every band."
        )
    return reflectance


def _resample_panel(
    label: str, wavelengths_nm: np.ndarray, values: np.ndarray, metadata: Metadata, band_indices: np.ndarray
) -> np.ndarray:
    """Resample a spectrum to the selected bands. Gaps are interpolated, because a panel's spectrum is smooth."""
    responses = compute_band_responses(metadata)
    if responses is None:
        raise InputError(
            f"the cube has no wavelengths to match with those of {label}. Provide one value per band instead."
        )
    order = np.argsort(wavelengths_nm)
    order = order[~np.isnan(values[order])]
    if not order.size:
        raise InputError(f"{label} has no values.")
    known_nm = wavelengths_nm[order]
    centers_nm = responses.centres_nm[band_indices]
    is_outside = (centers_nm < known_nm[0] - MAX_EXTRAPOLATION_NM) | (centers_nm > known_nm[-1] + MAX_EXTRAPOLATION_NM)
    if (is_outside & ~metadata.get_passthrough_bands()[band_indices]).any():
        raise InputError(
            f"{label} spans {format_value_range(known_nm, ' nm')}, and the bands span "
            f"{format_value_range(centers_nm, ' nm')}. Check its wavelengths, or select the covered bands with --bands."
        )
    band_means, coverage = (array[band_indices] for array in resample_spectrum(wavelengths_nm, values, responses))
    return np.where(coverage >= MIN_RESPONSE_COVERAGE, band_means, np.interp(centers_nm, known_nm, values[order]))
