"""Selection of the rows and columns for statistics: bounded, seeded samples, or all rows in chunks."""

import math

import numpy as np

from hsiclean.core.masks import FULL_SLICE, Indexer, MaskedCube
from hsiclean.core.parallel import ThreadPool

# Upper bounds on the estimation sample, in values (bands x pixels) and in pixels. They bound the time of one EM
# iteration. Empirical.
MAX_SAMPLE_VALUES = 2_700_000
MAX_SAMPLE_PIXELS = 50_000
# Lower bound on the sample's pixels per band, which a covariance estimate needs. Overrides the upper bounds. Empirical.
MIN_PIXELS_PER_BAND = 16
# If the sample would exceed this fraction of the valid pixels, the whole section is used. Empirical.
MAX_SAMPLE_FRACTION = 0.5
# Lines are sampled in runs of adjacent ones, so that pixels keep their neighbors. Neighbors matter more with fewer
# bands, so the run length is RUN_LENGTH_BAND_PRODUCT / bands, within these bounds. Empirical.
MIN_RUN_LENGTH = 4
MAX_RUN_LENGTH = 32
RUN_LENGTH_BAND_PRODUCT = 400
# With fewer valid pixels, noise cannot be separated from signal and no model is fitted. Empirical.
MIN_VALID_PIXELS = 16


def select_sample_grid(masked_cube: MaskedCube) -> tuple[Indexer, Indexer]:
    """Select the rows and columns whose intersections form the estimation sample.

    Returns
    -------
    rows, cols : (n,) int arrays of ascending indices, in short runs that are spread over the valid region.
        Both are `FULL_SLICE` if the section is too small to be subsampled.
    """
    band_count = len(masked_cube.band_indices)
    max_pixel_count = min(MAX_SAMPLE_VALUES // band_count, MAX_SAMPLE_PIXELS)
    target_pixel_count = max(max_pixel_count, MIN_PIXELS_PER_BAND * band_count)
    pixel_fraction = target_pixel_count / np.count_nonzero(masked_cube.pixel_mask)
    if pixel_fraction > MAX_SAMPLE_FRACTION:
        return FULL_SLICE, FULL_SLICE
    run_length = int(np.clip(RUN_LENGTH_BAND_PRODUCT // band_count, MIN_RUN_LENGTH, MAX_RUN_LENGTH))
    run_length -= run_length % 2
    valid_rows = masked_cube.find_valid_lines(0)
    valid_cols = masked_cube.find_valid_lines(1)
    # Select equal numbers of rows and columns, as far as the section's aspect ratio allows.
    row_fraction = np.clip(math.sqrt(pixel_fraction * valid_cols.size / valid_rows.size), pixel_fraction, 1)
    col_fraction = pixel_fraction / row_fraction
    return (
        select_stratified_lines(valid_rows, row_fraction, run_length),
        select_stratified_lines(valid_cols, col_fraction, run_length),
    )


def select_stratified_lines(line_indices: np.ndarray, fraction: float, run_length: int = 1) -> np.ndarray:
    """Draw a seeded, stratified sample of lines.

    Each stratum contributes one run at a random position, so a periodic scene cannot alias with the sample.

    Parameters
    ----------
    line_indices : (lines,) int array of the candidate rows or columns.
    fraction : approximate fraction of `line_indices` to select. At 1 or more, all are selected.
    run_length : number of consecutive candidates in each run.

    Returns
    -------
    (n,) int array, a subsequence of `line_indices`.
    """
    run_count = math.ceil(line_indices.size / run_length)
    stratum_count = min(math.ceil(fraction * run_count), run_count)
    stratum_edges = np.linspace(0, run_count, stratum_count + 1).astype(int)
    run_indices = np.random.default_rng(0).integers(stratum_edges[:-1], stratum_edges[1:])
    positions = (run_indices[:, None] * run_length + np.arange(run_length)).ravel()
    return line_indices[positions[positions < line_indices.size]]


def select_sample_rows(pixel_mask: np.ndarray, pixel_count: int, run_length: int = 1) -> np.ndarray:
    """Select a stratified sample of rows that contain about `pixel_count` valid pixels.

    Parameters
    ----------
    pixel_mask : (rows, cols) bool array, True where the pixel has data.
    pixel_count : target number of valid pixels.
    run_length : number of consecutive rows in each run.

    Returns
    -------
    (n,) int array of ascending row indices.
    """
    valid_rows = np.flatnonzero(pixel_mask.any(1))
    return select_stratified_lines(valid_rows, pixel_count / np.count_nonzero(pixel_mask), run_length)


def select_crossing_lines(masked_cube: MaskedCube, axis: int, pixels_per_line: int, run_length: int = 1) -> np.ndarray:
    """Select a stratified sample of rows, which cross every column, or of columns, which cross every row.

    Parameters
    ----------
    masked_cube : the section.
    axis : 0 to select rows, 1 to select columns.
    pixels_per_line : target number of valid pixels at which the sample crosses a perpendicular line of median length.
    run_length : number of consecutive lines in each run.

    Returns
    -------
    (n,) int array of ascending row or column indices.
    """
    line_lengths = masked_cube.pixel_mask.sum(axis)
    median_length = np.median(line_lengths[line_lengths > 0])
    return select_stratified_lines(masked_cube.find_valid_lines(axis), pixels_per_line / median_length, run_length)


def split_valid_rows(masked_cube: MaskedCube, pool: ThreadPool) -> list[slice]:
    """Split the rows into cache-sized slices that start at even indices, omitting slices without valid pixels."""
    band_count, row_count, col_count = masked_cube.shape
    row_slices = pool.split_into_chunks(row_count, band_count * col_count, 2)
    return [row_slice for row_slice in row_slices if masked_cube.pixel_mask[row_slice].any()]
