"""Statistics of the difference between input and output, per band and per spectrum, over all valid samples."""

import numpy as np

from hsiclean.core.parallel import split_into_chunks
from hsiclean.evaluation.metrics import compute_spectral_angles
from hsiclean.io import Metadata
from hsiclean.pipeline.scene import SectionResult
from hsiclean.reporting.info.band_table import MIN_SIGNAL_CONTRAST
from hsiclean.reporting.report.sample_pairs import extract_sample_pair, is_fully_valid
from hsiclean.reporting.snr_validity import compute_band_contrast

# Histogram bin edges in degrees. Each is 1% above the previous one, which is the precision of the quantiles.
ANGLE_BIN_EDGES = np.concatenate([[0], np.geomspace(1e-4, 180, 1450)])
# Few enough for the input, the output and their difference to stay in the CPU cache as float64.
CHUNK_SAMPLES = 1 << 17


class ResidualStatistics:
    """Accumulates the mean and RMS of each band's change, and a histogram of spectral angles.

    Physical values are stored values with the file's scale and offset applied.
    """

    def __init__(self, metadata: Metadata) -> None:
        band_count = metadata.shape[0]
        self._scales, self._offsets = metadata.get_scales_and_offsets()
        self._sample_counts = np.zeros(band_count)
        self._change_sums = np.zeros(band_count)
        self._squared_change_sums = np.zeros(band_count)
        self._angle_histogram = np.zeros(len(ANGLE_BIN_EDGES) - 1, int)

    def add_section(self, section: SectionResult) -> np.ndarray:
        """Add the core of a denoised section.

        Returns
        -------
        (core rows, core cols) float32 array: the angle in degrees between each pixel's input and output spectra.
        NaN where the pixel has no data, or fewer than two bands have signal.
        """
        band_indices = section.denoised_bands
        core_window = section.tile.core_window
        # Noise-only bands are excluded: in reflectance, outliers in a few absorption bands would dominate every angle.
        has_signal = np.ones(band_indices.size, bool)
        for samples, model in section.estimates:
            group_indices = np.searchsorted(band_indices, samples.band_indices)
            has_signal[group_indices] = compute_band_contrast(model) >= MIN_SIGNAL_CONTRAST

        angles = np.full((core_window.height, core_window.width), np.nan, np.float32)
        scales, offsets = self._scales[band_indices, None], self._offsets[band_indices, None]
        has_scaling = (scales != 1).any() or offsets.any()
        has_invalid_samples = not is_fully_valid(section)
        selected_bands = band_indices if band_indices.size < len(section.cube) else slice(None)  # a slice is no copy
        samples_per_row = band_indices.size * core_window.width
        for row_slice in split_into_chunks(core_window.height, samples_per_row, chunk_samples=CHUNK_SAMPLES):
            pair = extract_sample_pair(section, np.s_[selected_bands, row_slice])
            pair = pair.reshape(2, band_indices.size, -1).astype(float, copy=False)
            if has_scaling:
                pair *= scales
                pair += offsets
            self._sample_counts[band_indices] += pair.shape[2]
            if has_invalid_samples:
                invalid_mask = np.isnan(pair[0])
                np.copyto(pair, 0, where=invalid_mask)
                self._sample_counts[band_indices] -= np.count_nonzero(invalid_mask, 1)
            change = pair[1] - pair[0]
            self._change_sums[band_indices] += change @ np.ones(change.shape[1])
            self._squared_change_sums[band_indices] += np.vecdot(change, change)
            if np.count_nonzero(has_signal) > 1:
                pair[:, ~has_signal] = 0
                angles[row_slice].flat[:] = compute_spectral_angles(*pair)
        self._angle_histogram += np.histogram(angles[~np.isnan(angles)], ANGLE_BIN_EDGES)[0]
        return angles

    @property
    def mean_shift(self) -> np.ndarray:
        """(bands,) float64 array: the mean of output - input, in physical values. NaN for a band not denoised."""
        return self._divide_by_sample_counts(self._change_sums)

    @property
    def residual_rms(self) -> np.ndarray:
        """(bands,) float64 array: the RMS of input - output, in physical values. NaN for a band not denoised."""
        return np.sqrt(self._divide_by_sample_counts(self._squared_change_sums))

    def _divide_by_sample_counts(self, sums: np.ndarray) -> np.ndarray:
        return sums / np.where(self._sample_counts, self._sample_counts, np.nan)

    def compute_angle_quantile(self, probability: float) -> float | None:
        """Return a quantile of the spectral angles in degrees, or None if no pixel has an angle."""
        cumulative_counts = self._angle_histogram.cumsum()
        total_count = cumulative_counts[-1]
        if not total_count:
            return None
        return float(ANGLE_BIN_EDGES[np.searchsorted(cumulative_counts, probability * total_count)])
