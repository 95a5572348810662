"""Interpolation of dead detectors from the nearest live bands and columns.

    value = interpolation along the bands + the error of that interpolation in the adjacent columns

The first term follows the scene's edges, and the second restores spectral features. The result has about the noise of
a measured sample, so the denoiser needs no special case for it.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.parallel import split_into_chunks

# Live columns that are farther apart than this, in pixels, say little about the spectra between them. Empirical.
MAX_COLUMN_GAP = 8


class _LiveNeighbors(NamedTuple):
    """The nearest live detectors along one axis, as (dead detectors, 1) arrays. At an end, both are the same."""

    lower: np.ndarray  # int
    upper: np.ndarray  # int
    upper_weight: np.ndarray  # float32, from 0 to 1; NaN if the whole axis is dead

    def interpolate(self, lower_values: np.ndarray, upper_values: np.ndarray) -> np.ndarray:
        return lower_values + self.upper_weight * (upper_values - lower_values)


def interpolate_dead_detectors(cube: np.ndarray, dead_mask: np.ndarray) -> None:
    """Replace the samples of dead detectors in place. A sample that is NaN, or has no valid neighbor, becomes NaN.

    Parameters
    ----------
    cube : (bands, rows, cols) float array, NaN where it has no data.
    dead_mask : (bands, 1 or rows, cols) bool array.
    """
    dead_count_per_row = int(np.count_nonzero(dead_mask)) // dead_mask.shape[1]
    for rows in split_into_chunks(cube.shape[1], dead_count_per_row):
        chunk_mask = dead_mask if dead_mask.shape[1] == 1 else dead_mask[:, rows]
        # Where a dead band crosses a dead column, the neighbors must be interpolated first.
        is_crossing = np.asarray(chunk_mask.all(0) & chunk_mask.all(2, keepdims=True))
        _interpolate_chunk(cube[:, rows], chunk_mask, is_crossing)
        _interpolate_chunk(cube[:, rows], is_crossing, np.zeros_like(is_crossing))


def _interpolate_chunk(cube: np.ndarray, dead_mask: np.ndarray, is_skipped: np.ndarray) -> None:
    """Interpolate the detectors of `dead_mask`, except those of `is_skipped`, which has the same shape."""
    band_count, mask_row_count, col_count = dead_mask.shape
    bands, rows, cols = np.unravel_index(np.flatnonzero(dead_mask), dead_mask.shape)
    if not bands.size:
        return
    along_bands = _find_live_neighbors(rows * col_count + cols, bands, band_count)
    along_cols = _find_live_neighbors(bands * mask_row_count + rows, cols, col_count)
    is_selected = ~is_skipped[bands, rows, cols]
    along_bands, along_cols = (
        _LiveNeighbors(*(values[is_selected] for values in neighbors)) for neighbors in (along_bands, along_cols)
    )
    bands, rows, cols = bands[is_selected, None], rows[is_selected], cols[is_selected, None]
    rows = np.arange(cube.shape[1])[None] if mask_row_count == 1 else rows[:, None]

    def interpolate_spectrally(col_indices: np.ndarray) -> np.ndarray:
        lower_values = cube[along_bands.lower, rows, col_indices]
        return along_bands.interpolate(lower_values, cube[along_bands.upper, rows, col_indices])

    has_data = ~np.isnan(cube[bands, rows, cols])
    spectral = interpolate_spectrally(cols)
    spatial = along_cols.interpolate(cube[bands, rows, along_cols.lower], cube[bands, rows, along_cols.upper])
    # The second term can refer to other dead detectors, which get a preliminary value here.
    preliminary = np.where(has_data, np.where(np.isnan(spectral), spatial, spectral), np.nan)
    cube[bands, rows, cols] = preliminary
    adjacent_spectral = along_cols.interpolate(*map(interpolate_spectrally, (along_cols.lower, along_cols.upper)))
    correction = spatial - adjacent_spectral
    column_gap = np.maximum(along_cols.upper, cols) - np.minimum(along_cols.lower, cols)
    is_corrected = (column_gap <= MAX_COLUMN_GAP) & ~np.isnan(correction + spectral)
    cube[bands, rows, cols] = preliminary + np.where(is_corrected, correction, 0)


def _find_live_neighbors(line_ids: np.ndarray, positions: np.ndarray, length: int) -> _LiveNeighbors:
    """Find the ends of each run of dead detectors, which lie at `positions` in lines of `length` detectors."""
    keys = line_ids * (length + 1) + positions
    order = np.argsort(keys, kind="stable")
    starts_run = np.diff(keys[order], prepend=-2) != 1
    run_indices = np.empty_like(order)
    run_indices[order] = np.cumsum(starts_run) - 1
    first_positions = positions[order][starts_run]
    before = (first_positions - 1)[run_indices]
    after = (first_positions + np.bincount(run_indices))[run_indices]

    has_lower, has_upper = before >= 0, after < length
    upper_weight = np.where(has_lower | has_upper, (positions - before) / (after - before), np.nan)
    lower = np.where(has_lower, before, np.where(has_upper, after, positions))
    upper = np.where(has_upper, after, lower)
    return _LiveNeighbors(lower[:, None], upper[:, None], upper_weight.astype(np.float32)[:, None])
