"""The bundled absorption spectrum of methane. `data/NOTICE.txt` gives its source and license."""

from pathlib import Path

import numpy as np

from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.spectra.resampling import compute_band_responses, resample_spectrum

METHANE_NAME = "methane"  # the value of `keep_gas` that selects the table
METHANE_TABLE_PATH = Path(__file__).with_name("data") / "methane_absorption.csv"
# The ranges in which the table, at a resolution of 10 nm, exceeds about 1% of its peak. Retrievals use either one
# alone, so each is a separate signature.
ABSORPTION_RANGES_NM = ((1615, 1795), (2130, 2500))
# A matched filter needs this many bands in a range to separate the gas from the surface. Multispectral sensors have
# fewer: ASTER has 5 in the second range, and WorldView-3 has 4.
MIN_ABSORBING_BANDS = 8


def resample_methane_absorbance(metadata: Metadata, band_indices: np.ndarray) -> np.ndarray:
    """Resample methane's absorbance to the selected bands of a cube, if they resolve it.

    Parameters
    ----------
    metadata : the metadata of the full cube.
    band_indices : (selected bands,) integer array.

    Returns
    -------
    (ranges, selected bands) float64 array: the absorbance of 1000 ppm m. It has a row for each of ABSORPTION_RANGES_NM
    that contains at least MIN_ABSORBING_BANDS selected bands. A row is 0 outside its range.
    """
    centres_nm = metadata.get_wavelengths_nm()
    absorbances = np.zeros((0, len(band_indices)))
    if centres_nm is None:
        return absorbances
    for start_nm, stop_nm in ABSORPTION_RANGES_NM:
        is_in_range = (centres_nm >= start_nm) & (centres_nm <= stop_nm)
        if np.count_nonzero(is_in_range[band_indices]) >= MIN_ABSORBING_BANDS:
            absorbance = np.zeros(len(centres_nm))
            absorbance[is_in_range] = _resample_table(metadata.select_bands(np.flatnonzero(is_in_range).tolist()))
            absorbances = np.vstack([absorbances, absorbance[band_indices]])
    return absorbances


def _resample_table(metadata: Metadata) -> np.ndarray:
    """Return the (bands,) float64 absorbance in the bands of `metadata`, whose wavelengths must be positive."""
    responses = compute_band_responses(metadata)
    assert responses is not None
    wavelengths_nm, absorbance = np.loadtxt(METHANE_TABLE_PATH, delimiter=",", skiprows=1).T
    band_means, response_coverage = resample_spectrum(wavelengths_nm, absorbance, responses)
    return np.nan_to_num(band_means) * response_coverage
