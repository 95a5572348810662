"""Recognition of class maps, masks and bit fields by their content. All thresholds are empirical."""

from functools import cache
from typing import NamedTuple

import numpy as np

# A band is piecewise constant if less than the first fraction of adjacent pixel pairs differ, and less than the second
# fraction of those changes are isolated pixels.
MAX_CHANGE_FRACTION = 0.3
MAX_ISOLATED_FRACTION = 0.05
# Any other categorical band has at most this many distinct values.
MAX_CLASS_COUNT = 64
# Lower bounds on the coherence of a map of regions, and of a map with much speckle. See `detect_categorical_bands`.
MIN_REGION_COHERENCE = 0.5
MIN_SPECKLED_COHERENCE = 0.15
# In a mask of scattered flags, less than this fraction of adjacent pixel pairs differ.
MAX_FLAG_CHANGE_FRACTION = 0.3
# Spectral bands change gradually, so a band is categorical only if its coherence, as odds, is this multiple of that of
# the nearest other bands, or if those have this many times as many distinct values.
MIN_COHERENCE_ODDS_RATIO = 3
MIN_LEVEL_COUNT_RATIO = 8


class _BandLevels(NamedTuple):
    level_count: int  # the number of distinct values
    coherence: float
    distinct_coherence: float  # the same, in the adjacent pixels that differ in any band


def detect_categorical_bands(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the bands whose values are labels.

    A band's coherence is 1 minus the ratio of two probabilities: that adjacent pixels differ, and that two random
    pixels differ. It is 0 for noise, however coarsely quantized, and near 1 for a map of large regions.

    Parameters
    ----------
    images : (bands, rows, cols) float array in any unit, with NaN for invalid samples. No band is constant or empty.

    Returns
    -------
    is_region_map : (bands,) bool array, True for a map of regions.
    is_speckled_map : (bands,) bool array, True for a band with few values that need not form regions. The bands of a
        deep atmospheric absorption can look the same.
    """
    is_valid = ~np.isnan(images)
    is_valid_pair = is_valid[..., 1:] & is_valid[..., :-1]
    differs_from_next = (images[..., 1:] != images[..., :-1]) & is_valid_pair
    change_counts = _count_per_band(differs_from_next)
    change_fraction = change_counts / _count_per_band(is_valid_pair)
    is_region_map, is_speckled_map = np.zeros((2, len(images)), bool)
    is_candidate = change_fraction < 1 - MIN_SPECKLED_COHERENCE  # no other band can pass any of the tests below
    if not is_candidate.any():
        return is_region_map, is_speckled_map

    # Duplicated pixels and a dark background are equal in every band, so such pairs are no evidence of regions.
    distinct_pair_mask = is_valid_pair & differs_from_next.any(0) if len(images) > 1 else is_valid_pair
    distinct_change_fraction = change_counts / _count_per_band(distinct_pair_mask)

    @cache  # sorting a band is the main cost, and most bands are never compared with a candidate
    def measure_band(band: int) -> _BandLevels:
        level_count, collision_probability = _count_levels(images[band])
        fractions = np.array([change_fraction[band], distinct_change_fraction[band]])
        return _BandLevels(level_count, *(1 - fractions / (1 - collision_probability)))

    has_regions, is_speckled = np.zeros((2, len(images)), bool)
    for band in np.flatnonzero(is_candidate).tolist():
        level_count, coherence, distinct_coherence = measure_band(band)
        if level_count <= MAX_CLASS_COUNT:
            has_regions[band] = coherence > MIN_REGION_COHERENCE and distinct_coherence > MIN_SPECKLED_COHERENCE
            is_speckled[band] = coherence > MIN_SPECKLED_COHERENCE or change_fraction[band] < MAX_FLAG_CHANGE_FRACTION

    for band in np.flatnonzero(distinct_change_fraction < MAX_CHANGE_FRACTION).tolist():
        is_region_map[band] = _has_few_isolated_pixels(images[band])
    for band in np.flatnonzero(has_regions).tolist():
        coherences = [measure_band(other).distinct_coherence for other in _find_nearest_bands(band, ~has_regions)]
        own, adjacent = measure_band(band).distinct_coherence, max(coherences, default=1)
        is_region_map[band] |= own * (1 - adjacent) > MIN_COHERENCE_ODDS_RATIO * adjacent * (1 - own)

    for band in np.flatnonzero(is_speckled).tolist():
        min_level_count = MIN_LEVEL_COUNT_RATIO * measure_band(band).level_count
        adjacent_level_counts = [measure_band(other).level_count for other in _find_nearest_bands(band, ~is_speckled)]
        if min(adjacent_level_counts, default=0) >= min_level_count:
            level_counts = [measure_band(other).level_count for other in range(len(images))]
            is_speckled_map[band] = np.median(level_counts) >= min_level_count
    return is_region_map, is_speckled_map


def _count_per_band(mask: np.ndarray) -> np.ndarray:
    """Count the True elements in each band of a (bands, rows, cols) mask. NumPy is slower if given the axes."""
    return np.array(list(map(np.count_nonzero, mask)))


def _count_levels(image: np.ndarray) -> tuple[int, float]:
    """Return the number of distinct valid values, and the probability that two random valid samples are equal."""
    _, counts = np.unique(image[~np.isnan(image)], return_counts=True)
    return counts.size, float(counts @ counts / counts.sum() ** 2)


def _has_few_isolated_pixels(image: np.ndarray) -> bool:
    """Test whether a (rows, cols) image changes at region boundaries, and not at isolated pixels as low counts do."""
    differs_from_next = abs(np.diff(image[1:-1])) > 0
    is_isolated = differs_from_next[:, 1:] & differs_from_next[:, :-1]
    for adjacent_rows in (image[:-2], image[2:]):
        is_isolated &= (image[1:-1] != adjacent_rows)[:, 1:-1]
    return bool(is_isolated.sum() < MAX_ISOLATED_FRACTION * differs_from_next.sum())


def _find_nearest_bands(band: int, band_mask: np.ndarray) -> list[int]:
    """Return the nearest band of the (bands,) `band_mask` on each side of `band`, where there is one."""
    indices = np.flatnonzero(band_mask)
    return [*indices[indices < band][-1:].tolist(), *indices[indices > band][:1].tolist()]
