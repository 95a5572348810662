"""Detection of fill in single bands: regions that a data provider set to one value, such as masked water.

Noise does not repeat one value over an area, so a constant window in a noisy band is not measured data. Quantized noise
does so by chance, with a probability that follows from how often samples are equal around the window:

    expected constant windows = samples in the cube * tie_probability ** pixels in the window
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hsiclean.core.images import dilate_mask, erode_mask, open_mask, reduce_sliding_windows

# The side lengths of the tested windows, in pixels. The larger one gives enough evidence in coarsely quantized bands.
WINDOW_SIZES = (3, 5)
# The false-alarm probability per cube and window size.
MAX_EXPECTED_WINDOW_COUNT = 0.001
# Only the values that cover the most windows of a band are tested, which bounds the run time.
MAX_TESTED_VALUES = 8
# Fewer adjacent lines than this, with one value in more than this fraction of their pixels, are dead detectors. The
# pipeline repairs those, and no wider ones.
MIN_FILL_STRIP_WIDTH = 6
MIN_DEAD_LINE_FRACTION = 0.8
# Every sample with a fill value is fill if at most this fraction of the band has it in isolation, as noise would. That
# bounds the fraction of the noise power that is misclassified as fill.
MAX_ISOLATED_FRACTION = 0.002
# Otherwise, a region extends into connected samples of its value by at most this many pixels. Empirical.
MAX_REGION_GROWTH = 20
# An adjacent band confirms a region if it has the value less than this many times as often, or else in the same pixels,
# with at least this agreement on a scale from 0 (chance) to 1. Empirical, on bilinearly resampled Poisson counts.
MAX_RARE_MATCH_RATIO = 0.1
MIN_BAND_AGREEMENT = 0.8
# A region needs no confirmation if it covers less than the first fraction of the band, and the second fraction of it
# lies in the largest windows. Empirical, on the same data.
MAX_SMALL_REGION_FRACTION = 0.25
MIN_COMPACT_FRACTION = 0.7
# The number of rows that are screened at a time, few enough to stay in the CPU cache. It must be even.
SCREENING_ROW_COUNT = 16


class ConstantRegion(NamedTuple):
    """The samples of one band that were set to one value."""

    band_index: int
    value: np.generic  # in the cube's dtype and stored units
    mask: np.ndarray  # (rows, cols) bool, True for those samples
    # Whether the value is an extreme of the band and adjoins the other values of some band, as saturation and clipping
    # at zero do. Such samples approximate the scene, which other fill does not.
    is_clipped: bool


def detect_constant_regions(
    cube: np.ndarray, band_mask: np.ndarray, pixel_mask: np.ndarray, invalid_mask: np.ndarray | None
) -> list[ConstantRegion]:
    """Find the constant regions of the noisy bands. The result has one item for each band and value.

    Parameters
    ----------
    cube : (bands, rows, cols) array of any real dtype, in stored units.
    band_mask : (bands,) bool array, True for the bands to search.
    pixel_mask : (rows, cols) bool array, True where the pixel has data.
    invalid_mask : (bands, rows, cols) bool array, True for samples that are known to be invalid; or None.
    """
    detections = []
    band_indices = np.flatnonzero(band_mask)
    for position in np.flatnonzero(screen_bands(cube, pixel_mask)[band_indices]):
        band_index = int(band_indices[position])
        adjacent_indices = band_indices[abs(np.arange(band_indices.size) - position) == 1]
        image = np.ascontiguousarray(cube[band_index])
        valid_mask = pixel_mask if invalid_mask is None else pixel_mask & ~invalid_mask[band_index]
        for value, mask in _iter_image_regions(image, valid_mask, cube.size):
            confirmations = (_is_confirmed(mask, cube[index] == value, valid_mask) for index in adjacent_indices)
            if any(confirmations) or _is_small_and_compact(mask, valid_mask):
                detections.append((band_index, value, mask, _compute_range_gap(image[valid_mask], value)))

    # All bands of a sensor saturate at one level, which can be far above the range of a dark band.
    clipping_levels = {value for _, value, _, gap in detections if 0 < gap < 1}
    return [
        ConstantRegion(band_index, value, mask, gap > 0 and value in clipping_levels)
        for band_index, value, mask, gap in detections
    ]


def find_constant_windows(images: np.ndarray | list[np.ndarray], window_size: int) -> np.ndarray:
    """Find the square windows in which every band has a single value.

    Parameters
    ----------
    images : a (rows, cols) array for each of one or more bands, with at least `window_size` rows and columns.
    window_size : the side length in pixels, at least 2.

    Returns
    -------
    (rows - window_size + 1, cols - window_size + 1) bool array, True at the top left corner of each such window.
    """
    is_constant_block = np.ones(np.subtract(images[0].shape, 1), bool)  # of 2 x 2 pixels
    for image in images:
        equals_lower = image[1:] == image[:-1]
        is_constant_block &= image[:-1, 1:] == image[:-1, :-1]
        is_constant_block &= equals_lower[:, 1:]
        is_constant_block &= equals_lower[:, :-1]
        if not is_constant_block.any():
            return is_constant_block[window_size - 2 :, window_size - 2 :]
    return erode_mask(is_constant_block, window_size - 1, window_size - 1)


def _find_window_pixels(image: np.ndarray, valid_mask: np.ndarray, window_size: int) -> np.ndarray | None:
    """Return the (rows, cols) mask of the pixels in a valid window with a single value, or None if there is none."""
    if min(image.shape) < window_size:
        return None
    is_constant = find_constant_windows([image], window_size)
    if is_constant.any() and not valid_mask.all():
        is_constant &= erode_mask(valid_mask, window_size, window_size)
    return dilate_mask(is_constant, window_size, window_size - 1) if is_constant.any() else None


def dilate_geodesically(region_mask: np.ndarray, allowed_mask: np.ndarray) -> np.ndarray:
    """Grow `region_mask` within `allowed_mask` by up to `MAX_REGION_GROWTH` pixels. All masks are (rows, cols) bool."""
    for _ in range(MAX_REGION_GROWTH):
        added_mask = allowed_mask & ~region_mask & dilate_mask(region_mask, 3, 1)
        if not added_mask.any():
            break
        region_mask = region_mask | added_mask
    return region_mask


def screen_bands(cube: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
    """Rule out bands quickly: a constant window of 3 x 3 pixels has 2 x 3 equal samples that start in an even row.

    Parameters
    ----------
    cube : (bands, rows, cols) array.
    pixel_mask : (rows, cols) bool array, True for the pixels that a window may consist of.

    Returns
    -------
    (bands,) bool array, False for a band that has no such window.
    """
    if abs(cube.strides[1]) < abs(cube.strides[2]):  # column-major, as in a MAT file
        cube, pixel_mask = cube.swapaxes(1, 2), pixel_mask.T
    has_candidate = np.zeros(len(cube), bool)
    paired_row_count = cube.shape[1] // 2 * 2
    for start in range(0, paired_row_count, SCREENING_ROW_COUNT):
        stop = min(start + SCREENING_ROW_COUNT, paired_row_count)
        even_rows = cube[:, start:stop:2]
        equals_lower = even_rows == cube[:, start + 1 : stop : 2]
        is_constant_block = even_rows[..., 1:] == even_rows[..., :-1]
        is_constant_block &= equals_lower[..., 1:]
        is_candidate = is_constant_block[..., 1:] & is_constant_block[..., :-1]
        if is_candidate.any():
            is_candidate &= equals_lower[..., :-2]
            is_candidate &= pixel_mask[start:stop:2, 2:]
            has_candidate |= is_candidate.any((1, 2))
    return has_candidate


def _iter_image_regions(
    image: np.ndarray, valid_mask: np.ndarray, sample_count: int
) -> Iterator[tuple[np.generic, np.ndarray]]:
    """Yield each fill value and its (rows, cols) mask, for one band of a cube with `sample_count` samples."""
    for window_size in WINDOW_SIZES:
        window_mask = _find_window_pixels(image, valid_mask, window_size)
        if window_mask is None:
            return
        max_tie_probability = (MAX_EXPECTED_WINDOW_COUNT / sample_count) ** (1 / window_size**2)
        outside_mask = valid_mask & ~window_mask
        if _compute_tie_rate(image, outside_mask) > max_tie_probability:
            continue
        values, pixel_counts = np.unique(image[window_mask], return_counts=True)
        for value in values[np.argsort(-pixel_counts, kind="stable")[:MAX_TESTED_VALUES]]:
            match_mask = (image == value) & valid_mask
            match_rate = np.count_nonzero(match_mask & outside_mask) / np.count_nonzero(outside_mask)
            if match_rate > max_tie_probability:
                continue
            match_mask &= ~_find_dead_lines(match_mask, valid_mask)
            region_mask = open_mask(match_mask, window_size)
            if _compute_border_tie_rate(image, region_mask, valid_mask) <= max_tie_probability:
                fill_mask = _extend_regions(region_mask, match_mask, valid_mask)
                valid_mask = valid_mask & ~fill_mask
                yield value, fill_mask


def _compute_tie_rate(image: np.ndarray, mask: np.ndarray) -> float:
    """Return the fraction of equal values among the adjacent pixel pairs in `mask`, or 1 if there is no pair."""
    is_row_pair = mask[:, 1:] & mask[:, :-1]
    is_col_pair = mask[1:] & mask[:-1]
    tie_count = np.count_nonzero(is_row_pair & (image[:, 1:] == image[:, :-1]))
    tie_count += np.count_nonzero(is_col_pair & (image[1:] == image[:-1]))
    pair_count = np.count_nonzero(is_row_pair) + np.count_nonzero(is_col_pair)
    return float(tie_count / pair_count) if pair_count else 1.0


def _compute_border_tie_rate(image: np.ndarray, region_mask: np.ndarray, valid_mask: np.ndarray) -> float:
    """Estimate the tie probability next to a region, where the noise can be far weaker than in the rest of the band.

    Each probe starts in the region and crosses a pixel of another value. It is a tie if the next pixel has either
    value. The result is 1 if there is no probe.
    """
    probe_count = tie_count = 0
    first, border, last = np.s_[:-2, 1:-1, 2:]
    for values, is_region, is_valid in ((image, region_mask, valid_mask), (image.T, region_mask.T, valid_mask.T)):
        for inner, outer in ((first, last), (last, first)):
            is_probe = is_region[inner] & is_valid[border] & is_valid[outer] & (values[border] != values[inner])
            is_tie = (values[outer] == values[inner]) | (values[outer] == values[border])
            probe_count += int(np.count_nonzero(is_probe))
            tie_count += int(np.count_nonzero(is_probe & is_tie))
    return tie_count / probe_count if probe_count else 1.0


def _is_confirmed(mask: np.ndarray, adjacent_match_mask: np.ndarray, valid_mask: np.ndarray) -> bool:
    """Return whether an adjacent band has a region's value in the same pixels, or seldom. All masks are (rows, cols).

    Resampling spreads each low count over several pixels, so ties are dependent and form windows far more often than
    predicted. Those clusters occur in every band, at independent positions.
    """
    region_count = np.count_nonzero(mask)
    adjacent_count = np.count_nonzero(adjacent_match_mask & valid_mask)
    if adjacent_count < MAX_RARE_MATCH_RATIO * region_count:
        return True
    chance_count = region_count * adjacent_count / np.count_nonzero(valid_mask)
    common_count = np.count_nonzero(mask & adjacent_match_mask)
    return bool(common_count - chance_count >= MIN_BAND_AGREEMENT * (min(region_count, adjacent_count) - chance_count))


def _is_small_and_compact(mask: np.ndarray, valid_mask: np.ndarray) -> bool:
    """Distinguish a (rows, cols) mask from clusters of noise, which are compact only if they cover much of the band."""
    region_count = np.count_nonzero(mask)
    is_small = region_count < MAX_SMALL_REGION_FRACTION * np.count_nonzero(valid_mask)
    compact_count = np.count_nonzero(open_mask(mask, max(WINDOW_SIZES)))
    return bool(is_small and compact_count >= MIN_COMPACT_FRACTION * region_count)


def _compute_range_gap(valid_values: np.ndarray, value: np.generic) -> float:
    """Return how far `value` lies outside the range of the other values, in widths of that range. Inside, it is 0."""
    other_values = valid_values[valid_values != value]
    minimum, maximum = float(other_values.min()), float(other_values.max())
    distance = max(minimum - float(value), float(value) - maximum, 0)
    return distance / (maximum - minimum) if maximum > minimum else np.inf


def _find_dead_lines(match_mask: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return the (rows, cols) mask of the narrow groups of rows and columns that `match_mask` nearly covers."""
    is_dead = []
    for axis in (1, 0):
        is_covered = match_mask.sum(axis) > MIN_DEAD_LINE_FRACTION * valid_mask.sum(axis)
        strip_kernel = np.ones(MIN_FILL_STRIP_WIDTH, int)
        is_strip_end = np.convolve(is_covered, strip_kernel) == MIN_FILL_STRIP_WIDTH
        is_in_strip = np.convolve(is_strip_end, strip_kernel, "valid") > 0
        is_dead.append(is_covered & ~is_in_strip)
    is_dead_row, is_dead_col = is_dead
    return is_dead_row[:, None] | is_dead_col


def _extend_regions(region_mask: np.ndarray, match_mask: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Add the borders of the regions and, if noise seldom has their value, the patches too small for a window."""
    window_match_counts = reduce_sliding_windows(np.pad(match_mask, 1).astype(np.uint8), 3, 3)
    isolated_count = np.count_nonzero(match_mask & (window_match_counts == 1))
    if isolated_count <= MAX_ISOLATED_FRACTION * np.count_nonzero(valid_mask):
        return match_mask
    return dilate_geodesically(region_mask, match_mask)
