"""Detection of features in sliding windows of 2 x 2 blocks, at one scale.

z-score = sum of the residual over the window / (noise standard deviation * sqrt(pixel count))
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import NORMAL_MAD, SAMPLE_Z_THRESHOLD
from hsiclean.pipeline.recovery.matched_filters import MatchedFilterBank
from hsiclean.pipeline.recovery.residual import DenoisedScene

# The noise at each scale is calibrated on about this many rows and columns of windows. Empirical.
CALIBRATION_ROW_COUNT = 16
CALIBRATION_COL_COUNT = 50
# The quantile at which the filters' tails are measured. It is lower than for pixels, because one plume can cover
# more than a tenth of a small section's windows.
WINDOW_TAIL_PROBABILITY = 0.75
# A comb of narrow absorption lines, as a gas has, matches no single filter. It is detected where the power in this many
# adjacent bands exceeds this multiple of its typical value: a false-alarm rate of 1e-7 for Gaussian noise.
COMB_BAND_COUNT = 20
COMB_POWER_RATIO = 3
# The same multiple for noise that is correlated between bands, which halves the degrees of freedom.
CORRELATED_COMB_POWER_RATIO = 4


@dataclass(frozen=True)
class BlockSums:
    """Sums over the square blocks of one scale. All arrays are float32, and their rows and columns count blocks."""

    denoised: DenoisedScene
    residual: np.ndarray  # (bands, rows, cols), whitened; it includes the weak components
    squared_noise_scale: np.ndarray  # (rows, cols)
    pixel_count: np.ndarray  # (rows, cols): of the pixels that have data
    components: np.ndarray  # (components, rows, cols): the leading ones; none unless the noise depends on the signal

    def compute_z_scores(self, row_slice: slice, stride: int = 1) -> np.ndarray:
        """Return (bands, windows) float32 for every `stride`-th window that starts in `row_slice`, row by row.

        White noise has a variance of 1.
        """
        block_rows = slice(row_slice.start, row_slice.stop + 1)

        def sum_windows(blocks: np.ndarray) -> np.ndarray:
            return _sum_2x2_windows(blocks[..., block_rows, :])[..., ::stride]

        pixel_count = np.maximum(sum_windows(self.pixel_count), 1)
        mean_scene = np.zeros((len(self.residual), 1), np.float32)
        if len(self.components):
            mean_components = sum_windows(self.components) / pixel_count
            mean_scene = self.denoised.loadings[:, : len(self.components)] @ mean_components
        noise_scale = np.sqrt(sum_windows(self.squared_noise_scale) / pixel_count + np.float32(1e-6))
        sum_std = self.denoised.compute_noise_std(mean_scene, noise_scale, pixel_count=pixel_count)
        sum_std *= np.sqrt(pixel_count)
        return np.divide(sum_windows(self.residual), sum_std, out=sum_std)

    def sample_z_scores(self) -> np.ndarray:
        """Return (bands, windows) float32 for a regular grid of the windows that have data."""
        valid_rows = np.flatnonzero(self.pixel_count[:-1].any(1))
        rows = np.zeros(1, int)
        if valid_rows.size:
            rows = np.unique(valid_rows[np.linspace(0, valid_rows.size - 1, CALIBRATION_ROW_COUNT).astype(int)])
        stride = 1 + self.pixel_count.shape[1] // CALIBRATION_COL_COUNT
        z_scores = np.concatenate([self.compute_z_scores(slice(row, row + 1), stride) for row in rows], 1)
        return z_scores[:, z_scores.any(0)]


class WindowDetections(NamedTuple):
    """Each array is (3, count) int: the band of a detection, and the row and column of its window's top left block."""

    feature_indices: np.ndarray
    comb_indices: np.ndarray


class _CombDetector(NamedTuple):
    """Detects excess power of narrow lines in groups of COMB_BAND_COUNT bands, which overlap by half."""

    group_membership: np.ndarray  # (groups, bands) float32, 1 for the bands of each group
    max_band_power: np.float32  # limits each band, so that one or two strong bands do not count as a comb
    power_threshold: np.ndarray  # (groups, 1)

    def detect_combs(self, z_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the band and window indices of all bands of each comb in `z_scores` (bands, windows)."""
        power = self.group_membership @ np.minimum(_compute_line_power(z_scores), self.max_band_power)
        group, window = (power > self.power_threshold).nonzero()
        detection, band = self.group_membership[group].nonzero()
        return band, window[detection]


def search_windows(
    block_sums: BlockSums,
    filter_bank: MatchedFilterBank,
    z_threshold: float,
    include_combs: bool,
    thread_pool: ThreadPool,
) -> WindowDetections:
    """Test every window of `block_sums` with the matched filters, at `z_threshold` standard deviations.

    The filters are first calibrated to the noise at this scale. With `include_combs`, line combs are detected too.
    """
    band_count, row_count, col_count = block_sums.residual.shape
    no_indices = np.zeros((3, 0), int)
    calibration_z = block_sums.sample_z_scores()
    if not calibration_z.size:
        return WindowDetections(no_indices, no_indices)
    # Sums of resampled or striped noise grow faster than those of white noise.
    noise_std = np.float32(max(np.median(abs(calibration_z)) / NORMAL_MAD, 1))
    filter_bank = filter_bank.calibrate_tails(calibration_z / noise_std, WINDOW_TAIL_PROBABILITY)
    threshold = noise_std * z_threshold
    comb_detector = None
    if include_combs and band_count > COMB_BAND_COUNT:
        is_noise_correlated = block_sums.denoised.model.noise.is_shared_by_most_bands
        comb_detector = _fit_comb_detector(calibration_z, noise_std, is_noise_correlated)

    def search_rows(row_slice: slice) -> WindowDetections:
        def to_block_indices(band: np.ndarray, window: np.ndarray) -> np.ndarray:
            row, col = np.divmod(window, col_count - 1)
            return np.array([band, row_slice.start + row, col])

        z_scores = block_sums.compute_z_scores(row_slice)
        candidates = np.flatnonzero(filter_bank.detect_candidates(z_scores, threshold / SAMPLE_Z_THRESHOLD))
        band, candidate = filter_bank.detect_features(z_scores.take(candidates, 1), threshold).nonzero()
        comb_indices = no_indices if comb_detector is None else to_block_indices(*comb_detector.detect_combs(z_scores))
        return WindowDetections(to_block_indices(band, candidates[candidate]), comb_indices)

    chunk_detections = thread_pool.map(
        search_rows, thread_pool.split_into_chunks(row_count - 1, band_count * col_count)
    )
    return WindowDetections(
        np.concatenate([detections.feature_indices for detections in chunk_detections], 1),
        np.concatenate([detections.comb_indices for detections in chunk_detections], 1),
    )


def _fit_comb_detector(calibration_z: np.ndarray, noise_std: np.float32, is_noise_correlated: bool) -> _CombDetector:
    """Set each group's threshold from the upper quartile of its power in `calibration_z` (bands, windows)."""
    band_count, window_count = calibration_z.shape
    group_stride = COMB_BAND_COUNT // 2
    group_starts = np.arange(0, band_count - group_stride, group_stride)[:, None]
    bands = np.arange(band_count)
    group_membership = ((bands >= group_starts) & (bands < group_starts + COMB_BAND_COUNT)).astype(np.float32)

    max_band_power = (SAMPLE_Z_THRESHOLD * noise_std) ** 2
    power = group_membership @ np.minimum(_compute_line_power(calibration_z), max_band_power)
    upper_quartile = np.sort(power)[:, window_count * 3 // 4, None]
    typical_power = np.maximum(upper_quartile, COMB_BAND_COUNT * noise_std**2)
    power_ratio = CORRELATED_COMB_POWER_RATIO if is_noise_correlated else COMB_POWER_RATIO
    return _CombDetector(group_membership, max_band_power, power_ratio * typical_power)


def _compute_line_power(z_scores: np.ndarray) -> np.ndarray:
    """Return the squares of `z_scores` (bands, windows) after continuum removal, scaled to 1 for white noise."""
    power = z_scores.copy()
    power[2:-2] -= (z_scores[4:] + z_scores[:-4]) / 2
    power *= power
    # A band minus the mean of two others has 3/2 of the variance.
    power[2:-2] /= 1.5
    return power


def _sum_2x2_windows(blocks: np.ndarray) -> np.ndarray:
    """Sum each sliding 2 x 2 window of `blocks` (..., rows, cols). Return (..., windows), in row-major order."""
    row_pairs = blocks[..., 1:, :] + blocks[..., :-1, :]
    return (row_pairs[..., 1:] + row_pairs[..., :-1]).reshape(*blocks.shape[:-2], -1)
