"""Spectral resampling: convolution of a spectrum with the Gaussian spectral response function of each band."""

from typing import NamedTuple

import numpy as np

from hsiclean.io.metadata.fields import Metadata

_FWHM_PER_STD = 2.3548  # 2 sqrt(2 ln 2), for a Gaussian
# Quadrature nodes, in standard deviations from the band centre. The spectrum's samples in this range are added.
_QUADRATURE_NODES = np.linspace(-4, 4, 65)
# Keeps the kernel's width positive where the spectrum's sampling is coarser than the band, in square nm.
_MIN_SQUARED_FWHM = 1e-6
# The number of sample spacings in the running median that defines the local spacing.
_SPACING_WINDOW_SIZE = 5
# A spacing above this multiple of the local spacing is a gap, such as a removed water absorption band. Empirical.
_MIN_GAP_RATIO = 4.5
# A wavelength matches a band's centre within this fraction of the band's FWHM. Empirical.
_CENTRE_TOLERANCE = 0.06
# Samples whose median spacing exceeds this multiple of the bands' are interpolated, not matched to bands. Empirical.
_MAX_MATCHED_SPACING_RATIO = 1.5


class BandResponses(NamedTuple):
    """The Gaussian spectral response functions of a cube's bands."""

    centres_nm: np.ndarray  # (bands,) float64
    fwhm_nm: np.ndarray  # (bands,) float64, full width at half maximum


def compute_band_responses(metadata: Metadata) -> BandResponses | None:
    """Return the responses of a cube's bands, or None if it has no valid wavelengths.

    A missing or implausible FWHM is replaced by the local band spacing.
    """
    centres_nm = metadata.get_wavelengths_nm()
    if centres_nm is None or not (centres_nm > 0).all():
        return None
    unique_centres, unique_indices = np.unique(centres_nm, return_inverse=True)
    if len(unique_centres) > 1:
        spacing_indices = np.minimum(unique_indices, len(unique_centres) - 2)
        spacing_nm = _compute_local_spacing(unique_centres)[spacing_indices]
    else:
        spacing_nm = np.zeros_like(centres_nm)
    fwhm_nm = metadata.get_fwhm_nm()
    if fwhm_nm is None:
        return BandResponses(centres_nm, spacing_nm)
    is_plausible = (fwhm_nm > 0) & (fwhm_nm < centres_nm)
    return BandResponses(centres_nm, np.where(is_plausible, fwhm_nm, spacing_nm))


def resample_spectrum(
    wavelengths_nm: np.ndarray, values: np.ndarray, responses: BandResponses
) -> tuple[np.ndarray, np.ndarray]:
    """Resample a spectrum to a cube's bands.

    Parameters
    ----------
    wavelengths_nm : (samples,) float array, in any order. Values at equal wavelengths are averaged.
    values : (samples,) float array in any units, NaN where missing.
    responses : the response functions of the bands.

    Returns
    -------
    band_values : (bands,) float64 array in the units of `values`: the response-weighted mean of the spectrum where it
        has data, or NaN if it has none within the band.
    coverage : (bands,) float64 array from 0 to 1: the fraction of each response's integral where the spectrum has data.
    """
    sample_indices = _match_samples_to_bands(wavelengths_nm, responses)
    if sample_indices is not None:
        band_values = np.where(sample_indices >= 0, values[sample_indices], np.nan)
        return band_values, (~np.isnan(band_values)).astype(float)

    band_count = len(responses.centres_nm)
    band_values = np.full(band_count, np.nan)
    coverage = np.zeros(band_count)
    wavelengths_nm, values = _merge_valid_samples(wavelengths_nm, values)
    if len(wavelengths_nm) < 2:
        return band_values, coverage

    # The spectrum has a resolution of about its sample spacing, which is subtracted from the FWHM in quadrature.
    spacing_nm = _compute_local_spacing(wavelengths_nm)
    source_fwhm_nm = np.interp(responses.centres_nm, wavelengths_nm[:-1], spacing_nm)
    kernel_fwhm_nm = np.sqrt(np.maximum(responses.fwhm_nm**2 - source_fwhm_nm**2, _MIN_SQUARED_FWHM))
    kernel_stds_nm = kernel_fwhm_nm / _FWHM_PER_STD
    wavelengths_nm, values = _insert_gap_markers(wavelengths_nm, values, spacing_nm)
    for band, (centre_nm, std_nm) in enumerate(zip(responses.centres_nm, kernel_stds_nm, strict=True)):
        band_values[band], coverage[band] = _compute_gaussian_mean(wavelengths_nm, values, centre_nm, std_nm)
    return band_values, coverage


def _merge_valid_samples(wavelengths_nm: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the NaN values, sort by wavelength, and average the values at equal wavelengths."""
    is_valid = ~np.isnan(values)
    unique_wavelengths, groups, counts = np.unique(wavelengths_nm[is_valid], return_inverse=True, return_counts=True)
    return unique_wavelengths, np.bincount(groups, values[is_valid]) / counts


def _insert_gap_markers(
    wavelengths_nm: np.ndarray, values: np.ndarray, spacing_nm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Insert a NaN sample at the midpoint of each gap, so that linear interpolation does not bridge it."""
    gap_starts = np.flatnonzero(np.diff(wavelengths_nm) > _MIN_GAP_RATIO * spacing_nm)
    midpoints_nm = (wavelengths_nm[gap_starts] + wavelengths_nm[gap_starts + 1]) / 2
    return np.insert(wavelengths_nm, gap_starts + 1, midpoints_nm), np.insert(values, gap_starts + 1, np.nan)


def _compute_gaussian_mean(
    wavelengths_nm: np.ndarray, values: np.ndarray, centre_nm: float, std_nm: float
) -> tuple[float, float]:
    """Return the Gaussian-weighted mean of the interpolated spectrum, and the fraction of the weight that has data."""
    regular_nodes = centre_nm + std_nm * _QUADRATURE_NODES
    start, stop = np.searchsorted(wavelengths_nm, regular_nodes[[0, -1]])
    nodes = np.union1d(regular_nodes, wavelengths_nm[start:stop])
    weights = np.exp(-0.5 * ((nodes - centre_nm) / std_nm) ** 2) * np.gradient(nodes)
    node_values = np.interp(nodes, wavelengths_nm, values, left=np.nan, right=np.nan)
    has_data = ~np.isnan(node_values)
    if not has_data.any():
        return np.nan, 0.0
    mean = np.average(node_values[has_data], weights=weights[has_data])
    return mean, weights[has_data].sum() / weights.sum()


def _compute_local_spacing(sorted_wavelengths: np.ndarray) -> np.ndarray:
    """Return the running median of the differences between adjacent wavelengths, (samples - 1,)."""
    padded_spacing = np.pad(np.diff(sorted_wavelengths), _SPACING_WINDOW_SIZE // 2, "reflect")
    return np.median(np.lib.stride_tricks.sliding_window_view(padded_spacing, _SPACING_WINDOW_SIZE), axis=1)


def _match_samples_to_bands(wavelengths_nm: np.ndarray, responses: BandResponses) -> np.ndarray | None:
    """Match the samples to bands if the spectrum was measured in those bands, and so must not be convolved again.

    Return the index of each band's sample, or -1 for a band without one. Return None if resampling is necessary.
    """
    centres_nm = responses.centres_nm
    if not 0 < len(wavelengths_nm) <= len(centres_nm):
        return None
    nearest_indices = np.array([abs(wavelengths_nm - centre).argmin() for centre in centres_nm])
    is_matched = abs(wavelengths_nm[nearest_indices] - centres_nm) <= _CENTRE_TOLERANCE * responses.fwhm_nm
    if not np.isin(wavelengths_nm, wavelengths_nm[nearest_indices[is_matched]]).all():
        return None
    # Coarse samples can also coincide with band centres. They then represent the bands between them as well.
    if len(wavelengths_nm) > 1:
        sample_spacing = np.median(np.diff(np.sort(wavelengths_nm)))
        band_spacing = np.median(np.diff(np.sort(centres_nm)))
        if sample_spacing > _MAX_MATCHED_SPACING_RATIO * band_spacing:
            return None
    return np.where(is_matched, nearest_indices, -1)
