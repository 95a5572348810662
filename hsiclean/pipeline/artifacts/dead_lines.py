"""Detection of dead lines: columns or rows that vary far less than the adjacent lines, and than the noise.

    is_dead = range(line) < MAX_RANGE_RATIO * min(range(neighbors), range(noise))
              and range(neighbors) > MAX_RANGE_RATIO * range(noise)

`range` is the interdecile range of a line's samples, which a hot sample does not widen. The test against the neighbors
runs once. The test against the noise is repeated whenever the noise estimate changes.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hsiclean.core.masks import FULL_SLICE, MaskedCube
from hsiclean.core.statistics import compute_running_median, get_sorted_quantiles
from hsiclean.pipeline.artifacts.neighbors import stack_neighbors
from hsiclean.pipeline.estimation.model import ValueRange
from hsiclean.pipeline.estimation.sampling import select_crossing_lines

RANGE_QUANTILES = (0.1, 0.9)
# The interdecile range of a standard normal variable: 2 * 1.28.
NORMAL_INTERDECILE_RANGE = 2.56
# Samples per line in the screening pass, and the fewest valid ones with which a line is tested. Empirical.
SCREENING_SAMPLE_COUNT = 24
MIN_SAMPLE_COUNT = 10
# Upper bound on the range of a dead line, relative to that of a working line. Empirical.
MAX_RANGE_RATIO = 0.25
# The reference windows are centered this many lines to either side of a line. A wider low-variance strip is scene
# content: a panel, a frame or water. Empirical.
REFERENCE_OFFSET = 4
# Lower bound on the reference range, in quantization steps. A smaller range can be 0 by chance. Empirical.
MIN_REFERENCE_STEPS = 3
# A line with low variance in more than this fraction of the bands is a dark or smooth object. Empirical.
MAX_BAND_FRACTION = 0.75
# A run of this many samples that deviate together is a response to the scene, and not a cluster of impulses. Empirical.
MIN_RESPONSE_LENGTH = 4


def detect_low_variance_lines(masked_cube: MaskedCube, axis: int, value_range: ValueRange) -> np.ndarray:
    """Find the lines whose interdecile range is far below that of the adjacent lines.

    Parameters
    ----------
    masked_cube : the section, with the bands to test.
    axis : 0 to test the columns, 1 to test the rows.
    value_range : each band's bounds and quantization step, in the file's units.

    Returns
    -------
    (2, bands, lines) float64 array, in the file's units: the lower and the upper bound on the noise standard deviation
    between which a line is dead. Both are infinite for a line with normal variance.
    """
    crossing_indices = select_crossing_lines(masked_cube, axis, SCREENING_SAMPLE_COUNT)
    if axis:
        line_values = masked_cube.get_chunk(FULL_SLICE, crossing_indices).to_float()
    else:
        line_values = np.ascontiguousarray(masked_cube.get_chunk(crossing_indices).to_float().swapaxes(1, 2))
    sorted_values = np.sort(line_values)
    band_count, line_count, sample_count = sorted_values.shape
    noise_std_bounds = np.full((2, band_count, line_count), np.inf)
    if sample_count < MIN_SAMPLE_COUNT or line_count <= REFERENCE_OFFSET:
        return noise_std_bounds
    is_candidate, reference_range = _find_candidate_lines(sorted_values, value_range)

    # The few candidates are measured again, over their full length.
    band_indices, line_indices = is_candidate.nonzero()
    full_lines = np.moveaxis(masked_cube.cube, 2 - axis, 1)[masked_cube.band_indices[band_indices], line_indices]
    valid_mask = np.moveaxis(masked_cube.pixel_mask, 1 - axis, 0)[line_indices]
    full_lines = np.where(valid_mask, full_lines, np.nan)
    lower_decile, upper_decile, minimum, maximum = get_sorted_quantiles(np.sort(full_lines), (*RANGE_QUANTILES, 0, 1))
    line_range = upper_decile - lower_decile
    reference_range = reference_range[band_indices, line_indices]
    # A dead detector responds nowhere, not even to an object that is too short to affect the deciles.
    min_response = 2 * MAX_RANGE_RATIO * reference_range
    has_response = maximum - minimum > min_response
    smoothed_lines = compute_running_median(full_lines[has_response], MIN_RESPONSE_LENGTH - 1)
    minimum, maximum = get_sorted_quantiles(np.sort(smoothed_lines), (0, 1))
    has_response[has_response] = maximum - minimum > min_response[has_response]
    is_confirmed = (line_range < MAX_RANGE_RATIO * reference_range) & ~has_response
    bounds = np.array([line_range, reference_range]) / (MAX_RANGE_RATIO * NORMAL_INTERDECILE_RANGE)
    noise_std_bounds[:, band_indices, line_indices] = np.where(is_confirmed, bounds, np.inf)
    return noise_std_bounds


def detect_dead_lines(noise_std_bounds: np.ndarray, noise_std: np.ndarray | None) -> np.ndarray | None:
    """Select the low-variance lines that vary far less than the noise, while the adjacent lines do not.

    Parameters
    ----------
    noise_std_bounds : (2, bands, lines) float array from `detect_low_variance_lines`, in the file's units.
    noise_std : (bands,) float array, in the file's units. None before the noise has been estimated: every low-variance
        line then counts as dead.

    Returns
    -------
    (bands, lines) bool array, True for dead lines, or None if there is none.
    """
    lower_bound, upper_bound = noise_std_bounds
    if noise_std is None:
        dead_mask = np.isfinite(lower_bound)
    else:
        dead_mask = (lower_bound < noise_std[:, None]) & (noise_std[:, None] < upper_bound)
    return dead_mask if dead_mask.any() else None


def _find_candidate_lines(sorted_values: np.ndarray, value_range: ValueRange) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of candidate lines and each line's reference range, both (bands, lines).

    `sorted_values` (bands, lines, samples) is sorted along its last axis, with NaN for invalid samples.
    """
    lower_decile, upper_decile = get_sorted_quantiles(sorted_values, RANGE_QUANTILES)
    has_too_few_samples = np.isnan(sorted_values[..., MIN_SAMPLE_COUNT - 1])
    line_range = np.where(has_too_few_samples, np.nan, upper_decile - lower_decile)
    reference_range = _compute_reference_range(np.nan_to_num(line_range))
    is_candidate = line_range < MAX_RANGE_RATIO * reference_range
    is_candidate &= reference_range >= MIN_REFERENCE_STEPS * value_range.quantization_step[:, None]

    # A few bright samples can widen the deciles of the adjacent lines in a uniform area, but not their quartiles.
    bands = np.flatnonzero(is_candidate.any(1))
    lower_quartile, upper_quartile = get_sorted_quantiles(sorted_values[bands], (0.25, 0.75))
    quartile_range = np.nan_to_num(upper_quartile - lower_quartile)
    is_candidate[bands] &= quartile_range <= MAX_RANGE_RATIO * _compute_reference_range(quartile_range)

    # A line at a bound of the value range is clipped, not dead, if working lines nearby are at that bound too.
    at_lower_bound = lower_decile == value_range.lower_bound[:, None]
    at_upper_bound = upper_decile == value_range.upper_bound[:, None]
    for at_bound in (at_lower_bound, at_upper_bound):
        is_candidate &= ~(at_bound & stack_neighbors(at_bound & ~is_candidate, axis=1, radius=REFERENCE_OFFSET).any(0))

    # It is also clipped if an adjacent band saturates with it.
    is_saturated = lower_decile == value_range.upper_bound[:, None]
    is_candidate &= ~(is_saturated & stack_neighbors(is_saturated, axis=0).any(0))
    next_band_at_bound = stack_neighbors(at_upper_bound, axis=0).any(0)
    next_line_at_bound = stack_neighbors(at_upper_bound, axis=1).any(0)
    is_candidate &= ~(at_upper_bound & next_band_at_bound & next_line_at_bound)

    # Or if the scene is a dark strip there: in both adjacent bands, or in one that is clipped too.
    (median,) = get_sorted_quantiles(sorted_values, (0.5,))
    darkness = np.where(is_candidate, 0, compute_running_median(median, REFERENCE_OFFSET) - median)
    is_dark_in_both = ~stack_neighbors(~(darkness > reference_range), axis=0).any(0) & (len(median) > 1)
    is_clipped_strip = (darkness > 0) & (median == value_range.lower_bound[:, None])
    is_candidate &= ~(at_lower_bound & (is_dark_in_both | stack_neighbors(is_clipped_strip, axis=0).any(0)))

    # A line with low variance in most bands is scene content, unless it is exactly constant.
    low_variance_band_count = np.sum(line_range < 2 * MAX_RANGE_RATIO * reference_range, 0)
    is_scene = low_variance_band_count > MAX_BAND_FRACTION * np.isfinite(line_range).sum(0)
    is_constant = (line_range == 0) & ~is_saturated
    is_candidate &= ~is_scene | is_constant
    return is_candidate, reference_range


def _compute_reference_range(line_range: np.ndarray) -> np.ndarray:
    """Return the typical `line_range` (bands, lines) to the left or to the right of each line, whichever is smaller.

    Taking the smaller one prevents detections at the edge of a homogeneous area.
    """
    window_size = 2 * REFERENCE_OFFSET - 1
    padded = np.pad(line_range, ((0, 0), (window_size, window_size)), "reflect")
    # One rank above the median, because dead lines can be close together.
    typical_range = np.sort(sliding_window_view(padded, window_size, 1))[..., REFERENCE_OFFSET]
    return np.minimum(typical_range[:, : -2 * REFERENCE_OFFSET], typical_range[:, 2 * REFERENCE_OFFSET :])
