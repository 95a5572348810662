"""Loading of the spectra of `--keep` and `--keep-gas` from files or arrays, as `ProtectedSignatures`."""

from collections.abc import Iterable
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsiclean.core.formatting import format_count, format_value_range
from hsiclean.errors import InputError, UsageError
from hsiclean.io import Metadata
from hsiclean.io.spectra.columns import extract_spectra
from hsiclean.io.spectra.csv import read_table
from hsiclean.io.spectra.library import LIBRARY_SUFFIXES, find_library_files, read_library
from hsiclean.io.spectra.methane import METHANE_NAME, METHANE_TABLE_PATH, resample_methane_absorbance
from hsiclean.io.spectra.resampling import compute_band_responses, resample_spectrum
from hsiclean.io.spectra.types import SpectrumSet, check_local_file, mask_fill_values
from hsiclean.pipeline.options import ProtectedSignatures

# Each protected spectrum retains one more dimension of the noise, so their number is limited to one per
# MIN_BANDS_PER_SPECTRUM bands, and to MAX_PROTECTED_SPECTRA in total. Both are empirical.
MIN_BANDS_PER_SPECTRUM = 4
MAX_PROTECTED_SPECTRA = 32
# The fraction of a band's spectral response that a material spectrum must cover to have a value in that band. It is
# just under one half, so that a band centered on the spectrum's first or last wavelength qualifies.
MIN_RESPONSE_COVERAGE = 0.45
# Bounds the memory for a spectra file, which is read in full.
MAX_SPECTRA_FILE_BYTES = 32 << 20

# A file, or a (count, values) float64 array with NaN for missing values.
_SpectraSource = Path | np.ndarray


class ProtectedSpectra(NamedTuple):
    """The spectra to preserve, and their origin."""

    signatures: ProtectedSignatures | None  # None if there are no spectra, and the bands do not resolve methane
    files: tuple[Path, ...]  # all files that were read
    source_names: dict[str, list[str]]  # the provenance of "keep" and "keep_gas": file names, "methane" or "array"

    @property
    def spectrum_count(self) -> int:
        """The number of material and gas spectra that the caller specified."""
        return 0 if self.signatures is None else self.signatures.requested_count


class LabeledSpectra(NamedTuple):
    """The contents of one source, before they are matched to a cube's bands."""

    label: str  # identifies the source in error messages
    spectra: SpectrumSet


def load_protected_spectra(
    keep: Any, keep_gas: Any, metadata: Metadata, band_indices: np.ndarray | None = None
) -> ProtectedSpectra:
    """Read the spectra to preserve, and resample them to the bands of a cube.

    Methane's plumes are protected whatever the arguments, if the cube's bands resolve its absorption.

    Parameters
    ----------
    keep : material spectra in physical units, up to a constant factor: None, a path, a (bands,) or (count, bands)
        array, or a list of these.
    keep_gas : gas absorption spectra, as fractions of light absorbed per unit of gas, in the same forms. The string
        "methane" selects the bundled table. A file of that name is "./methane", or a `Path`.
    metadata : the metadata of the full cube.
    band_indices : (selected bands,) integer array, the bands to resample to; None for all.

    Returns
    -------
    The signatures as (count, selected bands) float64 arrays, with the materials converted to stored units.
    """
    if band_indices is None:
        band_indices = np.arange(metadata.shape[0])
    sources = {"keep": _normalize_sources(keep, is_gas=False), "keep_gas": _normalize_sources(keep_gas, is_gas=True)}
    methane_absorbance = resample_methane_absorbance(metadata, band_indices)
    if not any(sources.values()) and not methane_absorbance.size:
        return ProtectedSpectra(None, (), {})
    materials = [read_spectra(source, "keep", metadata, band_indices) for source in sources["keep"]]
    gases = [read_spectra(source, "keep_gas", metadata, band_indices) for source in sources["keep_gas"]]
    _check_spectrum_count(sum(len(spectra.values) for _, spectra in materials + gases), len(band_indices))

    scales, offsets = (values[band_indices] for values in metadata.get_scales_and_offsets())
    no_spectra = np.zeros((0, len(band_indices)))
    material_arrays = [_match_to_bands(material, metadata, band_indices, is_gas=False) for material in materials]
    gas_arrays = [_match_to_bands(gas, metadata, band_indices, is_gas=True) for gas in gases]
    signatures = ProtectedSignatures(
        material_spectra=np.vstack([no_spectra, *material_arrays]) / scales,
        gas_absorbances=np.vstack([no_spectra, *gas_arrays]),
        dark_level=-offsets / scales,
        plume_absorbances=np.vstack([methane_absorbance, *gas_arrays]),
    )

    paths = [source for source in sources["keep"] + sources["keep_gas"] if isinstance(source, Path)]
    files = tuple(file for path in paths for file in find_spectra_files(path))
    source_names = {
        parameter_name: [_get_source_name(source) for source in parameter_sources]
        for parameter_name, parameter_sources in sources.items()
        if parameter_sources
    }
    return ProtectedSpectra(signatures, files, source_names)


def validate_spectra_files(sources: Iterable[Path | str]) -> list[Path]:
    """Make the checks of `sources`, paths or "methane", that do not depend on a cube. Return all of their files."""
    files: list[Path] = []
    for path in map(_resolve_gas_path, sources):
        files += find_spectra_files(path)
        if _is_spectral_library(path):
            _check_spectrum_count(len(read_library(path).values))
        else:
            read_table(path)
    return files


def _resolve_gas_path(source: str | PathLike) -> Path:
    return METHANE_TABLE_PATH if source == METHANE_NAME else Path(source)


def _get_source_name(source: _SpectraSource) -> str:
    if not isinstance(source, Path):
        return "array"
    return METHANE_NAME if source == METHANE_TABLE_PATH else source.name


def _is_spectral_library(path: Path) -> bool:
    return path.suffix.lower() in LIBRARY_SUFFIXES


def find_spectra_files(path: Path) -> tuple[Path, ...]:
    """Return the header and the binary of a spectral library, or the CSV file itself, after checking their size."""
    files = find_library_files(path) if _is_spectral_library(path) else (path,)
    for file in files:
        check_local_file(file)
        if file.stat().st_size > MAX_SPECTRA_FILE_BYTES:
            raise InputError(
                f"{file} exceeds the limit of {MAX_SPECTRA_FILE_BYTES >> 20} MiB for a spectra file. "
                "Use a file that contains only the required spectra."
            )
    return files


def _normalize_sources(argument: Any, is_gas: bool) -> list[_SpectraSource]:
    """Flatten the value of `keep` or `keep_gas` to a list of paths and two-dimensional arrays."""
    if argument is None:
        return []
    if isinstance(argument, str | PathLike):
        return [_resolve_gas_path(argument) if is_gas else Path(argument)]
    if isinstance(argument, list | tuple):
        is_single_spectrum = len(argument) > 0 and isinstance(argument[0], Real)
        if not is_single_spectrum:
            return [source for item in argument for source in _normalize_sources(item, is_gas)]
    values = np.ma.asarray(argument)
    if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or not values.size:
        raise UsageError(
            "keep and keep_gas must be a file, or a numeric array with shape (bands,) or (count, bands), not "
            f"{values.dtype} with shape {values.shape}."
        )
    return [np.atleast_2d(np.ma.filled(values.astype(float), np.nan))]


def read_spectra(
    source: _SpectraSource, parameter_name: str, metadata: Metadata, band_indices: np.ndarray
) -> LabeledSpectra:
    """Read a file, or wrap a (count, values) array. `band_indices` selects from the bands of `metadata`."""
    if not isinstance(source, Path):
        return LabeledSpectra(f"the {parameter_name} array", SpectrumSet(mask_fill_values(source)))
    has_header_and_binary = len(find_spectra_files(source)) > 1
    if has_header_and_binary:
        return LabeledSpectra(str(source), read_library(source))
    band_counts = (metadata.shape[0], len(band_indices))
    spectra = extract_spectra(read_table(source), source, band_counts, metadata.get_wavelengths_nm())
    return LabeledSpectra("the methane table" if source == METHANE_TABLE_PATH else str(source), spectra)


def _check_spectrum_count(spectrum_count: int, band_count: int | None = None) -> None:
    """Raise `InputError` if there are too many spectra for `band_count` bands, or with None, for any cube."""
    if band_count is None:
        max_count = MAX_PROTECTED_SPECTRA
    else:
        max_count = int(np.clip(band_count // MIN_BANDS_PER_SPECTRUM, 1, MAX_PROTECTED_SPECTRA))
    if spectrum_count > max_count:
        qualifier = f" for {band_count} bands" if band_count else ""
        raise InputError(
            f"--keep and --keep-gas specify {spectrum_count:,} spectra, and the limit{qualifier} is {max_count}, "
            "because each one retains more noise. Select fewer spectra."
        )


def _match_to_bands(source: LabeledSpectra, metadata: Metadata, band_indices: np.ndarray, is_gas: bool) -> np.ndarray:
    """Return the (count, selected bands) values of `source`. Missing values are NaN, or 0 for a gas."""
    label, spectra = source
    if spectra.wavelengths_nm is None:
        values = match_by_index(label, spectra.values, metadata.shape[0], band_indices)
    else:
        values = _match_by_wavelength(label, spectra.values, spectra.wavelengths_nm, metadata, band_indices, is_gas)
    denoised_band_mask = ~metadata.get_passthrough_bands()[band_indices]
    is_spectrum_empty = ~np.nan_to_num(values[:, denoised_band_mask]).any(1)
    if is_spectrum_empty.any():
        subject = f"spectrum {is_spectrum_empty.argmax() + 1} of {label}" if len(values) > 1 else label
        raise InputError(f"{subject} is zero or unknown in every band to be denoised, so it cannot be preserved.")
    return np.nan_to_num(values) if is_gas else values


def match_by_index(label: str, values: np.ndarray, band_count: int, band_indices: np.ndarray) -> np.ndarray:
    """Select from (count, values) spectra that have one value per band of either the full cube or the subset."""
    value_count = values.shape[1]
    if value_count not in (band_count, len(band_indices)):
        subset_clause = f", of which {len(band_indices)} are selected" if len(band_indices) < band_count else ""
        raise InputError(
            f"{label} has {format_count(value_count, 'value')} and no wavelengths, and the cube has "
            f"{format_count(band_count, 'band')}{subset_clause}. "
            "Provide one value per band, or a file with wavelengths."
        )
    return values[:, band_indices] if value_count == band_count else values


def _match_by_wavelength(
    label: str,
    values: np.ndarray,
    wavelengths_nm: np.ndarray,
    metadata: Metadata,
    band_indices: np.ndarray,
    is_gas: bool,
) -> np.ndarray:
    """Resample (count, wavelengths) spectra with the spectral response functions of the selected bands."""
    responses = compute_band_responses(metadata)
    if responses is None:
        raise InputError(
            f"the cube has no wavelengths to match with those of {label}. Provide one value per band instead."
        )
    resampled = np.array([resample_spectrum(wavelengths_nm, spectrum, responses) for spectrum in values])
    band_means, response_coverage = resampled.swapaxes(0, 1)[..., band_indices]
    is_covered = response_coverage >= MIN_RESPONSE_COVERAGE
    # The absorption lines of a gas may all lie within one band, and cover little of its response.
    centers_nm = responses.centres_nm[band_indices]
    is_within_band = (abs(centers_nm - np.median(wavelengths_nm)) <= responses.fwhm_nm[band_indices] / 2).any()
    if not (is_covered.any() or (is_gas and is_within_band)):
        raise InputError(
            f"{label} spans {format_value_range(wavelengths_nm, ' nm')}, and covers none of the cube's bands, which "
            f"span {format_value_range(centers_nm, ' nm')}. Check its wavelengths and their unit."
        )
    if is_gas:
        return band_means * response_coverage  # a gas absorbs nothing outside its listed wavelengths
    return np.where(is_covered, band_means, np.nan)
