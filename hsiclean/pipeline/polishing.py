"""Spectral polishing: estimation and removal of the jagged gain that all pixels of a reflectance product share.

    input = reflectance * gain, with one gain per band

Atmospheric correction and radiometric calibration leave such a gain, and no spatial statistic can detect it. It is
estimated from the scene's mean spectrum, separately in each segment of adjacent bands.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.casting import cast_with_clipping
from hsiclean.core.parallel import create_thread_pool
from hsiclean.core.statistics import compute_running_median
from hsiclean.pipeline.estimation.atmosphere import (
    GAS_INTERVALS,
    OPAQUE_INTERVALS,
    SHARED_INTERVALS,
    Interval,
    select_interval,
)
from hsiclean.pipeline.estimation.reference_spectrum import ReferenceSpectrum
from hsiclean.pipeline.estimation.spectral_gain import DIFFERENCE_ORDER, BandRun, compute_jaggedness, fit_log_gain
from hsiclean.pipeline.options import Flag
from hsiclean.pipeline.scene import SectionResult

# A shorter segment is not polished, because its jaggedness cannot be separated from its shape. Empirical.
MIN_SEGMENT_BANDS = 8
# At a wider band spacing, the red edge and most absorptions are as narrow as a gain error. Empirical.
MAX_BAND_SPACING_NM = 25.0
# A spacing above this multiple of the median of the nearby spacings is a gap, which ends a segment. Empirical.
MAX_SPACING_RATIO = 2.5
SPACING_WINDOW_RADIUS = 4
# Long segments are fitted in blocks, which keeps the time linear in the number of bands.
MAX_BLOCK_BANDS = 128
BLOCK_MARGIN_BANDS = 16
# A band is not polished if the reference spectrum is below this fraction of its upper quartile, where errors are mostly
# additive, or if its relative standard error is above the limit. Both are empirical.
MIN_RELATIVE_LEVEL = 0.02
MAX_RELATIVE_ERROR = 0.03
# An opaque interval contains no signal if the RMS jaggedness in it is above this. Empirical.
MAX_OPAQUE_JAGGEDNESS = 0.05
# A scene has atmospheric residuals if, in this fraction of the gas intervals, the RMS jaggedness exceeds the minimum,
# and this multiple of the median absolute jaggedness of all bands: twice the standard deviation of a white gain. They
# are then in every interval that exceeds the minimum. All three are empirical.
MIN_JAGGED_INTERVAL_FRACTION = 0.3
MIN_RESIDUAL_JAGGEDNESS = 0.003
MIN_RESIDUAL_JAGGEDNESS_RATIO = 3.0
# Above this band spacing, the minimum grows with its square, because vegetation's water bands look jagged. Empirical.
RESIDUAL_JAGGEDNESS_SPACING_NM = 10.0
# The gain is limited to this factor and its reciprocal, and is rounded so that its decimal record is exact.
MAX_GAIN = 4.0
GAIN_DECIMALS = 5


class Polisher(NamedTuple):
    """The gain of one scene, which `polish_section` divides out."""

    gain: np.ndarray  # (bands,) float64; exactly 1 in the bands that are not polished
    zero_level: np.ndarray  # (bands,) float64: the value of zero reflectance, in stored units
    nodata: float | None  # in stored units
    notes: tuple[str, ...] = ()

    def polish_section(self, section: SectionResult, thread_count: int | None = 1) -> None:
        """Divide the core of `section.cube` and the uncertainty by the gain, in place.

        Invalid, excluded and clipped samples keep their values.
        """
        if (self.gain == 1).all():
            return
        cube = section.cube[:, *section.tile.core_slices]
        valid_mask = section.valid_mask
        float_dtype = np.promote_types(cube.dtype, np.float32)
        factor = (1 / self.gain).astype(float_dtype)[:, None, None]
        shift = (self.zero_level * (1 - 1 / self.gain)).astype(float_dtype)[:, None, None]
        is_polished = (self.gain != 1)[:, None, None]
        clipped_pixel_mask = section.compute_flag_mask(Flag.CLIPPED)
        clipping_levels = _get_clipping_levels(section)

        def polish_rows(rows: slice) -> None:
            samples = cube[:, rows]
            mask = valid_mask[:, rows] & is_polished
            if clipped_pixel_mask[rows].any():
                mask &= ~((samples == clipping_levels).any(0) & clipped_pixel_mask[rows])
            # The results for invalid samples are discarded.
            with np.errstate(invalid="ignore", over="ignore"):
                values = samples * factor
                if shift.any():
                    values += shift
                np.copyto(samples, cast_with_clipping(values, cube.dtype, self.nodata), where=mask)

        with create_thread_pool(thread_count) as thread_pool:
            thread_pool.map(polish_rows, thread_pool.split_into_chunks(cube.shape[1], 4 * cube[:, 0].size))
        section.samples.restore_clipped_regions()
        for group in section.band_group_results:
            if group.uncertainty is not None:
                if cube.dtype.kind != "f":
                    # The denoised values were rounded already, with a uniform error from -0.5 to 0.5.
                    np.hypot(group.uncertainty, is_polished[group.bands] / np.sqrt(12), out=group.uncertainty)
                np.multiply(group.uncertainty, factor[group.bands], out=group.uncertainty)


def _get_clipping_levels(section: SectionResult) -> np.ndarray:
    """Return each band's lower and upper clipping level, as (2, bands, 1, 1) floats that are NaN if there is none."""
    levels = np.full((2, len(section.cube)), np.nan)
    for samples, model in section.estimates:
        bounds = model.value_range
        levels[:, samples.band_indices] = np.where(bounds.is_clipped, [bounds.lower_bound, bounds.upper_bound], np.nan)
    return levels[..., None, None]


def find_segments(wavelengths_nm: np.ndarray, band_mask: np.ndarray) -> list[np.ndarray]:
    """Split the bands at those outside `band_mask`, at gaps, and where the wavelengths of two detectors overlap.

    Parameters
    ----------
    wavelengths_nm : (bands,) float array, ascending or descending within each detector.
    band_mask : (bands,) bool array, True for the usable bands.

    Returns
    -------
    The consecutive band indices of each segment that is long enough and sampled finely enough to be polished.
    """
    if len(wavelengths_nm) < MIN_SEGMENT_BANDS:
        return []
    spacings = np.nan_to_num(np.diff(wavelengths_nm))
    local_spacings = compute_running_median(spacings, SPACING_WINDOW_RADIUS)
    is_adjacent = (spacings * local_spacings > 0) & (abs(spacings) <= MAX_SPACING_RATIO * abs(local_spacings))
    is_adjacent &= (abs(local_spacings) <= MAX_BAND_SPACING_NM) & band_mask[1:] & band_mask[:-1]
    segments = np.split(np.arange(len(wavelengths_nm)), np.flatnonzero(~is_adjacent) + 1)
    return [segment for segment in segments if segment.size >= MIN_SEGMENT_BANDS]


def estimate_gain(
    reference: ReferenceSpectrum, wavelengths_nm: np.ndarray, protected_features: np.ndarray
) -> np.ndarray:
    """Estimate the gain of each band.

    Parameters
    ----------
    reference : the scene's mean spectrum.
    wavelengths_nm : (bands,) float array.
    protected_features : (spectra, bands) finite float array, the shapes that are real wherever the logarithm of the
        reference contains them.

    Returns
    -------
    (bands,) float64 array, exactly 1 in the bands that cannot be polished.
    """
    log_spectrum = np.log(reference.values)
    segments = find_segments(wavelengths_nm, _select_usable_bands(reference, wavelengths_nm))
    has_gas_residuals = _find_gas_residuals(log_spectrum, wavelengths_nm, segments)
    positions = np.zeros(len(wavelengths_nm))
    for segment in segments:
        spacings = abs(np.diff(wavelengths_nm[segment]))
        positions[segment[1:]] = np.cumsum(spacings / compute_running_median(spacings, SPACING_WINDOW_RADIUS))
    bands = BandRun(
        log_spectrum, reference.relative_error**2, wavelengths_nm, positions, has_gas_residuals, protected_features
    )

    log_gain = np.zeros(len(wavelengths_nm))
    for segment in segments:
        max_core_size = MAX_BLOCK_BANDS - 2 * BLOCK_MARGIN_BANDS * (segment.size > MAX_BLOCK_BANDS)
        for core in np.array_split(segment, -(-segment.size // max_core_size)):
            block = segment[(segment >= core[0] - BLOCK_MARGIN_BANDS) & (segment <= core[-1] + BLOCK_MARGIN_BANDS)]
            log_gain[core] = fit_log_gain(bands.select_bands(block))[core - block[0]]
    return np.exp(log_gain.clip(-np.log(MAX_GAIN), np.log(MAX_GAIN))).round(GAIN_DECIMALS)


def _select_usable_bands(reference: ReferenceSpectrum, wavelengths_nm: np.ndarray) -> np.ndarray:
    """Return (bands,) bool, True where the reference spectrum is bright and precise enough to measure a gain."""
    is_usable = reference.relative_error < MAX_RELATIVE_ERROR
    if is_usable.any():
        is_usable &= reference.values > MIN_RELATIVE_LEVEL * np.quantile(reference.values[is_usable], 0.75)
    for interval in OPAQUE_INTERVALS:
        is_inside = select_interval(wavelengths_nm, interval)
        jaggedness = compute_jaggedness(np.log(reference.values[is_inside]))
        if not is_usable[is_inside].all() or (jaggedness.size and _compute_rms(jaggedness) > MAX_OPAQUE_JAGGEDNESS):
            is_usable &= ~is_inside
    return is_usable


def _find_gas_residuals(log_spectrum: np.ndarray, wavelengths_nm: np.ndarray, segments: list[np.ndarray]) -> np.ndarray:
    """Return (bands,) bool, True in the atmosphere's absorption bands if the spectrum has residuals in them."""
    jaggedness = np.full(len(wavelengths_nm), np.nan)
    for segment in segments:
        jaggedness[segment] = np.pad(compute_jaggedness(log_spectrum[segment]), DIFFERENCE_ORDER // 2, "edge")
    is_measured = ~np.isnan(jaggedness)

    def select_measured_bands(intervals: tuple[Interval, ...]) -> list[np.ndarray]:
        masks = [select_interval(wavelengths_nm, interval) & is_measured for interval in intervals]
        return [mask for mask in masks if mask.any()]

    has_residuals = np.zeros(len(wavelengths_nm), bool)
    band_masks = select_measured_bands(GAS_INTERVALS)
    if not band_masks:
        return has_residuals
    spacing_ratio = np.median(abs(np.diff(wavelengths_nm[is_measured]))) / RESIDUAL_JAGGEDNESS_SPACING_NM
    min_jaggedness = MIN_RESIDUAL_JAGGEDNESS * max(spacing_ratio, 1) ** 2
    threshold = max(min_jaggedness, MIN_RESIDUAL_JAGGEDNESS_RATIO * np.median(abs(jaggedness[is_measured])))
    jagged_count = sum(_compute_rms(jaggedness[mask]) > threshold for mask in band_masks)
    # Signal in the opaque intervals shows that the path was short. A single jagged interval is then a feature of the
    # surface, and so are the features in the shared intervals.
    is_close_range = bool(select_measured_bands(OPAQUE_INTERVALS))
    if jagged_count < MIN_JAGGED_INTERVAL_FRACTION * len(band_masks) or (is_close_range and jagged_count == 1):
        return has_residuals
    if not is_close_range:
        band_masks += select_measured_bands(SHARED_INTERVALS)
    for mask in band_masks:
        has_residuals[mask] |= _compute_rms(jaggedness[mask]) > min_jaggedness
    return has_residuals


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
