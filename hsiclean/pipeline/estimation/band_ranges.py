"""Marginal statistics of each band: its value range, its quantization, and whether it can be denoised."""

from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import CubeChunk, MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import get_sorted_quantiles
from hsiclean.pipeline.estimation.model import ValueRange
from hsiclean.pipeline.estimation.sampling import MIN_VALID_PIXELS, split_valid_rows

# Number of pixels that are sorted to estimate quantiles and the quantization step. It bounds the time of the sort.
QUANTILE_PIXEL_COUNT = 2048
# A band that is valid in a smaller fraction of those pixels is not denoised. Empirical.
MIN_VALID_FRACTION = 0.1
# A band's minimum or maximum is a clipping level if it occurs in at least this many rows or bands. Empirical.
MIN_CLIPPING_OCCURRENCES = 3


class BandStatistics(NamedTuple):
    """Robust statistics of each band. All fields but `is_usable` cover only the usable bands."""

    is_usable: np.ndarray  # (bands,) bool: the band has enough data, and is not constant
    median: np.ndarray  # (usable bands,) float64, in the file's units
    # (usable bands,) float64, in the file's units: the 99th minus the 1st percentile, at least one quantization step
    percentile_range: np.ndarray
    value_range: ValueRange


def compute_band_statistics(masked_cube: MaskedCube, sample: CubeChunk, pool: ThreadPool) -> BandStatistics:
    """Compute each band's extrema from all of `masked_cube`, and its other statistics from `sample`, a part of it."""
    pixel_indices = np.random.default_rng(0).permutation(np.flatnonzero(sample.pixel_mask))[:QUANTILE_PIXEL_COUNT]
    images = sample.to_float()
    sorted_values = np.sort(images.reshape(len(images), -1).take(pixel_indices, 1)).astype(np.float64)
    low_percentile, median, high_percentile = get_sorted_quantiles(sorted_values, (0.01, 0.5, 0.99))
    minimum, maximum, is_clipped = _find_extrema(masked_cube, pool)
    quantization_step = _estimate_quantization_step(sorted_values, minimum, maximum)
    percentile_range = np.maximum(high_percentile - low_percentile, quantization_step)

    valid_counts = np.count_nonzero(~np.isnan(sorted_values), 1)
    has_enough_data = valid_counts >= max(MIN_VALID_FRACTION * pixel_indices.size, MIN_VALID_PIXELS)
    is_usable = has_enough_data & (maximum > minimum)
    value_range = ValueRange(
        minimum[is_usable], maximum[is_usable], quantization_step[is_usable], is_clipped[:, is_usable]
    )
    return BandStatistics(is_usable, median[is_usable], percentile_range[is_usable], value_range)


def _estimate_quantization_step(sorted_values: np.ndarray, minimum: np.ndarray, maximum: np.ndarray) -> np.ndarray:
    """Return the smallest positive difference among each band's extrema and `sorted_values` (bands, pixels)."""
    without_nan = np.where(np.isnan(sorted_values), maximum[:, None], sorted_values)
    differences = np.diff(without_nan, prepend=minimum[:, None])
    # A saturation level need not be a multiple of the step, so the maximum counts only in a band of two values.
    steps = differences.min(1, where=(differences > 0) & (without_nan < maximum[:, None]), initial=np.inf)
    return np.minimum(steps, np.where(maximum > minimum, maximum - minimum, np.inf))


def _find_extrema(masked_cube: MaskedCube, pool: ThreadPool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each band's minimum and maximum, both (bands,) float64, and whether they are clipped, (2, bands) bool."""

    def find_row_extrema(row_slice: slice) -> np.ndarray:
        chunk = masked_cube.get_chunk(row_slice)
        if chunk.invalid_sample_mask is None and chunk.pixel_mask.all():
            values = chunk.raw_values
            if values.strides[2] != values.itemsize:
                # A reduction along a strided axis is many times slower than this copy.
                values = values.copy()
            return np.array([values.min(2), values.max(2)], np.float64)
        values = chunk.to_float()
        return np.array([np.fmin.reduce(values, 2), np.fmax.reduce(values, 2)], np.float64)

    row_extrema = np.concatenate(pool.map(find_row_extrema, split_valid_rows(masked_cube, pool)), 2)  # (2, bands, rows)
    extrema = np.array([np.fmin.reduce(row_extrema[0], 1), np.fmax.reduce(row_extrema[1], 1)])
    matching_row_count = (row_extrema == extrema[..., None]).sum(2)
    matching_band_count = (extrema[:, None] == extrema[..., None]).sum(2)
    is_clipped = np.maximum(matching_row_count, matching_band_count) >= MIN_CLIPPING_OCCURRENCES
    return extrema[0], extrema[1], is_clipped
