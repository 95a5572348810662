"""A scene's robust mean spectrum, from which polishing estimates the gain."""

from typing import NamedTuple

import numpy as np

from hsiclean.core.statistics import compute_running_median, get_sorted_quantiles

# A band is measured if at least this fraction of the sampled pixels has data in it. Empirical.
MIN_VALID_FRACTION = 0.5
# Pixels darker than this fraction of the 99th percentile, such as water and shadow, are omitted, because their errors
# are mostly additive. Empirical.
MIN_RELATIVE_BRIGHTNESS = 0.1
# A sample is an outlier if it differs from the median of five adjacent bands by more than this fraction, after each
# band was divided by its median. Dead and hot detectors would otherwise pass for a gain. Empirical.
MAX_RELATIVE_DEVIATION = 0.4
OUTLIER_WINDOW_RADIUS = 2


class ReferenceSpectrum(NamedTuple):
    """Two (bands,) float64 arrays, which are NaN in the bands that are mostly missing, constant or not positive."""

    values: np.ndarray  # positive, in arbitrary units
    relative_error: np.ndarray  # the standard error that noise causes, divided by `values`


def estimate_reference_spectrum(spectra: np.ndarray) -> ReferenceSpectrum:
    """Average the spectra after normalizing their brightness. A gain on a band scales the result in that band only.

    Parameters
    ----------
    spectra : (bands, pixels) float array in physical units, NaN where invalid. It must have at least one pixel.
    """
    reference = ReferenceSpectrum(*np.full((2, len(spectra)), np.nan))
    is_measured = np.mean(~np.isnan(spectra), 1) >= MIN_VALID_FRACTION
    is_measured &= np.fmax.reduce(spectra, 1) > np.maximum(np.fmin.reduce(spectra, 1), 0)
    if not is_measured.any():
        return reference
    pixels = np.ascontiguousarray(spectra[is_measured].T)
    brightness = np.nan_to_num(_compute_medians(pixels))
    is_bright = brightness > max(MIN_RELATIVE_BRIGHTNESS * np.quantile(brightness, 0.99), 0)
    if not is_bright.any():
        return reference
    pixels = pixels[is_bright] / brightness[is_bright, None]

    band_medians = _compute_medians(pixels.T)
    is_positive = band_medians > 0
    band_indices = np.flatnonzero(is_measured)[is_positive]
    if band_indices.size <= 2 * OUTLIER_WINDOW_RADIUS:
        return reference
    ratios = pixels[:, is_positive] / band_medians[is_positive]
    predictions = compute_running_median(np.where(np.isnan(ratios), 1, ratios), OUTLIER_WINDOW_RADIUS)
    ratios = np.where(abs(ratios - predictions) <= MAX_RELATIVE_DEVIATION * abs(predictions), ratios, predictions)

    means = ratios.mean(0, np.float64)
    means[means <= 0] = np.nan
    # A second difference has 6 times the variance of white noise.
    noise_std = np.pad(np.diff(ratios, 2).std(0, np.float64), 1, "edge") / np.sqrt(6)
    reference.values[band_indices] = means * band_medians[is_positive]
    reference.relative_error[band_indices] = noise_std / np.sqrt(len(ratios)) / means
    return reference


def _compute_medians(rows: np.ndarray) -> np.ndarray:
    """Return the median of each row of a 2-D array, ignoring NaN. It is NaN for a row without values."""
    return get_sorted_quantiles(np.sort(rows), (0.5,))[0]
