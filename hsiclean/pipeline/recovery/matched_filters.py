"""A bank of Gaussian matched filters along the bands, which detects spectral features in the residual.

    z-score = sum_b kernel[b] * residual[b] / (the standard deviation of that sum for pure noise)

`point_features` applies it to pixels, and `window_tests` to windows. It preserves the rare minerals, small targets and
gas plumes that neither the subspace nor the network represents.
"""

from copy import copy
from statistics import NormalDist

import numpy as np

from hsiclean.core.statistics import LINE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS

# The kernels' standard deviations, in bands. They are about a factor of 2 apart, so a feature whose width lies between
# two loses 3% of its z-score.
KERNEL_WIDTHS = (0.8, 1.5, 3.5, 9.0)
# A kernel of this width covers a single band.
SINGLE_BAND_WIDTH = 0.1
# The number of kernel centers per kernel width. Empirical.
KERNELS_PER_WIDTH = 1.5
# A detected feature extends this many kernel widths from its center, where a Gaussian is a tenth of its peak.
FEATURE_RADIUS_IN_WIDTHS = 2.2
# The detection threshold for a single band, in standard deviations. It exceeds SAMPLE_Z_THRESHOLD because the remainder
# of a stripe is one band wide too. Empirical.
SINGLE_BAND_Z_THRESHOLD = 7.0
# Noise that stays in the denoised scene is absent from the residual. This bounds that fraction of its variance.
# Empirical.
MAX_RETAINED_NOISE_FRACTION = 0.45
# The widths of the box filters for screening, in bands. Each is twice the previous one, as `detect_candidates` needs.
BOX_WIDTHS = (4, 8, 16, 32)
# The quantile at which the filters' tails are measured in single pixels.
PIXEL_TAIL_PROBABILITY = 0.9


class MatchedFilterBank:
    """Matched filters of several widths, at all positions along the spectrum.

    A "position" is a pixel or a window. `z_scores` is the whitened residual over its local noise standard deviation.

    Parameters
    ----------
    band_correlation : (bands, bands) float: the noise's correlation between bands, or None if it has none.
    z_scores : (bands, positions) float32: a sample on which to normalize the filters, 0 where there is no data.
    """

    def __init__(self, band_correlation: np.ndarray | None, z_scores: np.ndarray) -> None:
        band_count = len(z_scores)
        widths = [SINGLE_BAND_WIDTH, *(width for width in KERNEL_WIDTHS if width < band_count / 2)]
        centers = [np.arange(0, band_count, max(int(width / KERNELS_PER_WIDTH), 1)) for width in widths]
        filter_width = np.repeat(widths, [len(width_centers) for width_centers in centers])[:, None]
        distance = abs(np.arange(band_count) - np.concatenate(centers)[:, None])
        kernels = np.exp(-0.5 * (distance / filter_width) ** 2) * (distance <= 4 * filter_width)
        correlated_kernels = kernels if band_correlation is None else kernels @ band_correlation
        noise_variance = (kernels * correlated_kernels).sum(1, keepdims=True)
        unit_filters = (kernels / np.sqrt(noise_variance)).astype(np.float32)

        # (filters, bands) float32. The first `band_count` are the single-band filters.
        residual_variance = _estimate_response_variance(unit_filters, z_scores)
        self._filters = unit_filters / np.sqrt(residual_variance[:, None]).astype(np.float32)
        self._filters[:band_count] = unit_filters[:band_count] * (SAMPLE_Z_THRESHOLD / SINGLE_BAND_Z_THRESHOLD)
        # (filters, bands) float32: 1 in the bands that each filter's feature covers.
        self._supports = (distance <= FEATURE_RADIUS_IN_WIDTHS * filter_width + 0.5).astype(np.float32)
        self._box_thresholds = [
            _compute_box_threshold(box_width, band_correlation) for box_width in BOX_WIDTHS if box_width <= band_count
        ]

    def calibrate_tails(self, z_scores: np.ndarray, probability: float = PIXEL_TAIL_PROBABILITY) -> "MatchedFilterBank":
        """Return a copy in which each filter is attenuated by the excess of its tails over those of Gaussian noise.

        Real noise has heavy tails. They are measured at a quantile that a rare feature does not affect.

        Parameters
        ----------
        z_scores : (bands, positions) float32, 0 where there is no data.
        probability : selects the quantile of the responses' magnitudes, from 0 to 1.
        """
        magnitudes = abs(self._filters @ z_scores[:, z_scores.any(0)])
        if not magnitudes.size:
            return self
        position_count = magnitudes.shape[1]
        rank = int(probability * position_count)
        tail_quantile = np.partition(magnitudes, rank, 1)[:, rank]
        sampling_factor = 1 + LINE_Z_THRESHOLD / np.sqrt(position_count)
        excess = tail_quantile / NormalDist().inv_cdf((1 + probability) / 2) / sampling_factor
        calibrated = copy(self)
        calibrated._filters = self._filters / np.maximum(excess, 1)[:, None].astype(np.float32)
        return calibrated

    def detect_candidates(self, residual: np.ndarray, noise_std: np.ndarray | float | np.floating) -> np.ndarray:
        """Find the positions that may hold a feature, with box filters, which are faster than the full bank.

        Parameters
        ----------
        residual : (bands, positions) float32.
        noise_std : (positions,) or a scalar, in the units of `residual`.

        Returns
        -------
        (positions,) bool.
        """
        if len(residual) < MIN_HYPERSPECTRAL_BANDS:
            # The filters are few enough to apply everywhere.
            return abs(self._filters @ residual).max(0) > LINE_Z_THRESHOLD * noise_std
        # The largest ratio of any statistic to its threshold for unit noise.
        max_ratio = _compute_max_magnitude(residual) / (SAMPLE_Z_THRESHOLD - 0.5)
        # The boxes cover each end of the spectrum only once, and an odd last band not at all.
        end_sums = np.maximum(abs(residual[0] + residual[1]), abs(residual[-1] + residual[-2]))
        max_ratio = np.maximum(max_ratio, end_sums / (self._box_thresholds[0] * np.sqrt(0.5)))
        half_box_sums = residual
        for threshold in self._box_thresholds:
            half_box_sums = half_box_sums[:-1:2] + half_box_sums[1::2]
            box_sums = half_box_sums[:-1] + half_box_sums[1:]
            max_ratio = np.maximum(max_ratio, _compute_max_magnitude(box_sums) / threshold)
        return max_ratio > noise_std

    def detect_features(self, z_scores: np.ndarray, threshold: float | np.floating = SAMPLE_Z_THRESHOLD) -> np.ndarray:
        """Apply all filters, and mark the bands of each one whose response exceeds `threshold` in magnitude.

        Parameters
        ----------
        z_scores : (bands, positions) float32.
        threshold : in standard deviations.

        Returns
        -------
        (bands, positions) bool, True in the bands that a feature covers.
        """
        detections = abs(self._filters @ z_scores) > threshold
        active_filters = np.flatnonzero(detections.any(1))
        return self._supports[active_filters].T @ detections[active_filters].astype(np.float32) > 0


def _estimate_response_variance(unit_filters: np.ndarray, z_scores: np.ndarray) -> np.ndarray:
    """Return a (filters,) upper estimate of each filter's variance on the residual, where pure noise would give 1."""
    position_count = unit_filters**2 @ (z_scores != 0).sum(1) / (unit_filters**2).sum(1)
    responses = unit_filters @ np.clip(z_scores, -SAMPLE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD)
    variance = (responses**2).sum(1) / (position_count + 1e-6)
    sampling_margin = 2 / np.sqrt(position_count + 1)
    return np.clip(variance + sampling_margin, 1 - MAX_RETAINED_NOISE_FRACTION, 1)


def _compute_box_threshold(box_width: int, band_correlation: np.ndarray | None) -> float:
    """Return the screening threshold for the sum of `box_width` adjacent bands of unit noise."""
    sum_variance: float | np.floating = box_width
    if band_correlation is not None:
        starts = range(0, len(band_correlation) - box_width + 1, box_width // 2)
        boxes = [slice(start, start + box_width) for start in starts]
        sum_variance = np.median([band_correlation[box, box].sum() for box in boxes])
    # A box misses part of a feature, so its threshold is below SAMPLE_Z_THRESHOLD.
    return LINE_Z_THRESHOLD * float(np.sqrt(sum_variance))


def _compute_max_magnitude(values: np.ndarray) -> np.ndarray:
    """Return `abs(values).max(0)` without a temporary copy of `values`."""
    return np.maximum(values.max(0), -values.min(0))
