"""Reduction of a dark or white reference, of any number of lines, to one value for each detector."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from hsiclean.core.parallel import ThreadPool, split_into_chunks
from hsiclean.core.statistics import NORMAL_MAD, SAMPLE_Z_THRESHOLD, get_sorted_quantiles
from hsiclean.core.windows import Window
from hsiclean.errors import InputError

# A cube's sample consists of this many evenly spaced blocks of this many full rows.
SAMPLE_BLOCK_COUNT = 16
SAMPLE_BLOCK_HEIGHT = 2
# The median that identifies outliers is taken over at most this many lines, which bounds the time of the sort.
MAX_MEDIAN_LINES = 16
# The mean of this many lines has 4% of one line's noise, so a longer reference is read only in evenly spaced blocks.
MAX_AVERAGED_LINES = 512
AVERAGED_BLOCK_HEIGHT = 16
# Lines show the panel if their mean is at least a fraction of a quantile of all lines' means. The panel must therefore
# cover a quarter of the lines. Empirical.
PANEL_LINE_QUANTILE = 0.8
MIN_PANEL_LINE_FRACTION = 0.8
# A white is no panel if its mean over the bands has a larger relative standard deviation along the columns. With fewer
# bands, noise or a snapshot camera's pattern could reach it. Empirical.
MAX_PANEL_CONTRAST = 0.1
MIN_CONTRAST_BANDS = 8
# The size of the chunks of a block of lines, which stay in the CPU cache.
CHUNK_SAMPLES = 100_000
# The stride, in bands and columns, of the samples from which a line's mean or a band's noise is estimated.
STATISTICS_STRIDE = 3
# In counts: that of 10-bit samples in the high bits of 16.
MAX_QUANTIZATION_STEP = 64
# The full scale of an 8-bit converter, the lowest that is recognized as a saturation level.
MIN_FULL_SCALE = 255
# Noisy values accumulate at a saturation level if at least this many samples have it, and if that is this multiple of
# the count per quantization step in the given number of steps below it. Empirical.
MIN_SATURATED_COUNT = 8
MIN_ACCUMULATION_RATIO = 10
ACCUMULATION_STEP_COUNT = 16
# A white reference's illumination is measured on a grid of this many (rows, cols) of cells.
ILLUMINATION_GRID_SHAPE = (16, 4)
# It has a gradient along the rows if it varies by more than this fraction, which exceeds a lamp's drift. Empirical.
MIN_ILLUMINATION_RANGE = 0.02
# The largest step between adjacent cells, relative to that variation, is 0.25 for a parabola, and at least 0.5 for the
# edge of a panel or a flickering lamp.
MAX_ILLUMINATION_STEP = 0.4
# Using each pixel's own reference value lowers the error if more than this fraction of its variance is fixed pattern.
MIN_PATTERN_FRACTION = 0.5


class CubeSource(NamedTuple):
    """A cube that is read by window. It can be pickled if `read` can."""

    shape: tuple[int, ...]  # (bands, rows, cols)
    # Returns a new (bands, window rows, window cols) float32 array in the scene's stored units, NaN where invalid.
    read: Callable[[Window], np.ndarray]


class LineAverage(NamedTuple):
    """A reference's value for each detector of a line scanner, as (bands, cols) float32 arrays; NaN without data."""

    mean: np.ndarray  # without outliers
    median: np.ndarray  # one of the samples, so it equals the saturation level in a saturated detector
    variance: np.ndarray  # of one line about `mean`; NaN with a single line


def create_array_source(counts: np.ndarray) -> CubeSource:
    """Wrap a (bands, rows, cols) float32 array, NaN where invalid."""
    return CubeSource(counts.shape, partial(_copy_window, counts))


def plan_sample_windows(row_count: int, col_count: int) -> list[Window]:
    """Return the windows of a scene that fitting a calibration reads."""
    return _plan_row_blocks(row_count, col_count, SAMPLE_BLOCK_COUNT, SAMPLE_BLOCK_HEIGHT)


def read_sample(source: CubeSource) -> np.ndarray:
    """Read the rows of `plan_sample_windows` as a (bands, sampled rows, cols) float32 array."""
    return np.concatenate([source.read(window) for window in plan_sample_windows(*source.shape[1:])], 1)


def compute_valid_mean(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Return the mean of the float array `values` along `axis` without its NaN samples, or NaN if all are NaN."""
    is_valid = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.where(is_valid, values, 0).sum(axis) / is_valid.sum(axis, values.dtype)


def compute_valid_median(values: np.ndarray) -> np.ndarray:
    """Return the nearest-rank median of the float array `values` along its last axis, without its NaN samples."""
    return get_sorted_quantiles(np.sort(values), (0.5,))[0]


def average_lines(reference: CubeSource, is_white: bool, pool: ThreadPool) -> LineAverage:
    """Average a reference's lines, without outliers such as cosmic rays, or dust that passes under the camera.

    With `is_white`, the lines that are too dark to show the panel are omitted too, and `InputError` is raised if the
    others are not uniform.
    """
    sample = read_sample(reference)
    band_count, row_count, col_count = reference.shape
    if row_count == 1:
        return LineAverage(sample[:, 0], sample[:, 0], np.full_like(sample[:, 0], np.nan))
    min_line_mean = -np.inf
    if is_white:
        line_means = _compute_line_means(sample)
        (panel_mean,) = get_sorted_quantiles(np.sort(line_means), (PANEL_LINE_QUANTILE,))
        if panel_mean > 0:
            min_line_mean = MIN_PANEL_LINE_FRACTION * panel_mean
            sample = sample[:, line_means >= min_line_mean]
            _check_uniform_panel(sample)
    sample = sample[:, :: -(-sample.shape[1] // MAX_MEDIAN_LINES)]
    # Noise below one quantization step leaves most differences at zero, and still moves samples by one step.
    min_threshold = 1.5 * _find_quantization_step(sample)
    band_slices = split_into_chunks(band_count, AVERAGED_BLOCK_HEIGHT * col_count, chunk_samples=CHUNK_SAMPLES)

    def compute_inlier_range(bands: slice) -> tuple[np.ndarray, np.ndarray]:
        median = compute_valid_median(np.ascontiguousarray(sample[bands].swapaxes(1, 2)))
        return median, np.fmax(SAMPLE_Z_THRESHOLD * _estimate_temporal_noise(sample[bands]), min_threshold)

    median, max_deviation = pool.map_concatenate(compute_inlier_range, band_slices)
    deviation_sum, square_sum, inlier_count = np.zeros((3, band_count, col_count), np.float32)

    def accumulate_inliers(lines: np.ndarray, bands: slice) -> None:
        deviation = lines[bands] - median[bands, None]
        is_inlier = abs(deviation) <= max_deviation[bands, None, None]
        np.copyto(deviation, 0, where=~is_inlier)
        deviation_sum[bands] += deviation.sum(1)
        square_sum[bands] += np.einsum("brc,brc->bc", deviation, deviation)
        inlier_count[bands] += is_inlier.view(np.uint8).sum(1, np.uint8)

    block_count = MAX_AVERAGED_LINES // AVERAGED_BLOCK_HEIGHT
    for window in _plan_row_blocks(row_count, col_count, block_count, AVERAGED_BLOCK_HEIGHT):
        lines = reference.read(window)
        if is_white:
            lines[:, _compute_line_means(lines) < min_line_mean] = np.nan
        pool.map(partial(accumulate_inliers, lines), band_slices)
    mean_deviation = deviation_sum / np.maximum(inlier_count, 1)
    variance = (square_sum - mean_deviation * deviation_sum) / np.where(inlier_count > 1, inlier_count - 1, np.nan)
    return LineAverage(median + mean_deviation, median, variance)


def find_saturation_level(values: np.ndarray, min_level: float) -> float | None:
    """Return the maximum of `values` if it is a converter's full scale, or if noisy values accumulate at it.

    Parameters
    ----------
    values : (..., cols) float array of counts, NaN where invalid.
    min_level : a count that the camera is known to reach. A lower maximum is no saturation level.
    """
    maximum = float(np.fmax.reduce(values, None))
    if not maximum >= max(min_level, MIN_FULL_SCALE):
        return None
    step = _find_quantization_step(values) or 1
    if maximum.is_integer() and int(maximum + step).bit_count() == 1:
        return maximum
    saturated_count = np.count_nonzero(values == maximum)
    if saturated_count < MIN_SATURATED_COUNT:
        return None
    lower_count = np.count_nonzero(values >= maximum - ACCUMULATION_STEP_COUNT * step) - saturated_count
    if saturated_count < MIN_ACCUMULATION_RATIO * lower_count / ACCUMULATION_STEP_COUNT:
        return None
    # The plateau of a noise-free function has many equal values too.
    is_lower = values[..., 1:-1] < maximum
    noisy_count = np.count_nonzero(is_lower & (abs(np.diff(values, 2)) > step))
    return maximum if 2 * noisy_count > np.count_nonzero(is_lower) else None


def has_pixel_pattern(reference: CubeSource, scene_sample: np.ndarray, sensitivity: np.ndarray | float) -> bool:
    """Return whether the scene repeats the differences between a reference's rows, as a snapshot camera's does.

    Parameters
    ----------
    reference : has the scene's shape.
    scene_sample : (bands, sampled rows, cols) float32 result of `read_sample` for the scene.
    sensitivity : the change of a scene's sample per count of fixed pattern in the reference. It broadcasts.
    """
    reference_sample = read_sample(reference)
    sensitivity = np.broadcast_to(sensitivity, scene_sample.shape)[:, 1:]
    predicted, observed = sensitivity * np.diff(reference_sample, axis=1), np.diff(scene_sample, axis=1)
    if len(observed) > 1:  # differences between bands cancel most of the scene's own structure
        predicted, observed = np.diff(predicted, axis=0), np.diff(observed, axis=0)
    products = (predicted * observed).astype(np.float64)
    covariance = np.nansum(products)
    is_significant = covariance > SAMPLE_Z_THRESHOLD * np.sqrt(np.nansum(products**2))
    variance = np.sum(predicted**2, dtype=np.float64, where=~np.isnan(products))
    return bool(is_significant and covariance > MIN_PATTERN_FRACTION * variance)


def has_illumination_gradient(white: CubeSource) -> bool:
    """Return whether a white reference varies smoothly along its rows, as an image of a board under a lamp does."""
    _, row_count, col_count = white.shape
    grid_row_count, grid_col_count = ILLUMINATION_GRID_SHAPE
    if row_count < grid_row_count or col_count < grid_col_count:
        return False
    height = min(SAMPLE_BLOCK_HEIGHT, row_count // grid_row_count)
    images = [
        compute_valid_mean(white.read(Window(row, 0, height, col_count))[::STATISTICS_STRIDE], (0, 1))
        for row in np.linspace(0, row_count - height, grid_row_count, dtype=int).tolist()
    ]
    cells = np.array([compute_valid_median(part) for part in np.array_split(np.array(images), grid_col_count, 1)])
    with np.errstate(invalid="ignore", divide="ignore"):
        cells = np.nan_to_num(cells / cells.max(1, keepdims=True))
    variation = np.ptp(cells, axis=1).max()
    return bool(variation > MIN_ILLUMINATION_RANGE and abs(np.diff(cells)).max() < MAX_ILLUMINATION_STEP * variation)


def _copy_window(counts: np.ndarray, window: Window) -> np.ndarray:
    return counts[:, *window.slices].copy()


def _plan_row_blocks(row_count: int, col_count: int, block_count: int, block_height: int) -> list[Window]:
    """Return `block_count` evenly spaced windows of full rows, or windows that cover all rows if they are fewer."""
    if row_count <= block_count * block_height:
        starts = range(0, row_count, block_height)
        return [Window(row, 0, min(block_height, row_count - row), col_count) for row in starts]
    centers = ((2 * index + 1) * row_count // (2 * block_count) for index in range(block_count))
    return [Window(center - block_height // 2, 0, block_height, col_count) for center in centers]


def _compute_line_means(lines: np.ndarray) -> np.ndarray:
    return compute_valid_mean(lines[::STATISTICS_STRIDE, :, ::STATISTICS_STRIDE], (0, 2))


def _check_uniform_panel(lines: np.ndarray) -> None:
    """Raise `InputError` if the (bands, lines, cols) white `lines` differ from each other as those of a scene do."""
    image = compute_valid_mean(lines[::STATISTICS_STRIDE], 0)
    image /= compute_valid_median(image.T)
    image /= compute_valid_median(image)[:, None]
    contrast = compute_valid_median(abs(image - 1).ravel()) / NORMAL_MAD
    if len(lines) >= MIN_CONTRAST_BANDS and contrast > MAX_PANEL_CONTRAST:
        raise InputError(
            f"the white reference shows no uniform panel: its brightness varies by {contrast:.0%} between lines. "
            "Check that it is not a scene."
        )


def _estimate_temporal_noise(lines: np.ndarray) -> np.ndarray:
    """Return the (bands,) standard deviation of the noise in (bands, lines, cols) `lines`, or 0 for a single line."""
    if lines.shape[1] == 1:
        return np.zeros(len(lines), np.float32)
    differences = abs(np.diff(lines[..., ::STATISTICS_STRIDE], axis=1)).reshape(len(lines), -1)
    return compute_valid_median(differences) / np.float32(NORMAL_MAD * np.sqrt(2))


def _find_quantization_step(values: np.ndarray) -> int:
    """Return the largest power of two that divides a sample of the finite `values`, or 0 if they are not integers."""
    values = values[..., :: 1 + values.size // CHUNK_SAMPLES]
    values = values[np.isfinite(values)]
    counts = values.astype(np.int64)
    if (counts != values).any():
        return 0
    used_bits = int(np.bitwise_or.reduce(counts)) | MAX_QUANTIZATION_STEP
    return used_bits & -used_bits
