"""Duplicated rows and columns, as nearest-neighbor upsampling produces them.

Duplicates are a single measurement with a single noise realization, so a section is denoised without them and then
upsampled again.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import MaskedCube, subsample_bands
from hsiclean.pipeline.estimation.model import DetectorArtifacts
from hsiclean.pipeline.model_fit import ModelEstimate

# A line whose value changes fewer times than this, summed over the compared bands, could equal the previous line by
# chance. Empirical.
MIN_VALUE_CHANGES = 24


class DuplicateLines(NamedTuple):
    """The map from a section's rows and columns to those of the deduplicated section."""

    row_indices: np.ndarray  # (rows,) int, non-decreasing
    col_indices: np.ndarray  # (cols,) int, non-decreasing

    def deduplicate(self, images: np.ndarray) -> np.ndarray:
        """Return `images` (..., rows, cols) with only the first line of each run of duplicates."""
        unique_rows = np.flatnonzero(np.diff(self.row_indices, prepend=-1))
        unique_cols = np.flatnonzero(np.diff(self.col_indices, prepend=-1))
        return images[..., unique_rows[:, None], unique_cols]

    def upsample(self, images: np.ndarray) -> np.ndarray:
        """Invert `deduplicate`: expand `images` (..., unique rows, unique cols) to (..., rows, cols)."""
        return images[..., self.row_indices[:, None], self.col_indices]

    def deduplicate_samples(self, masked_cube: MaskedCube) -> MaskedCube:
        """Apply `deduplicate` to a section's cube and masks."""
        invalid_mask = masked_cube.invalid_sample_mask
        return replace(
            masked_cube,
            cube=self.deduplicate(masked_cube.cube),
            pixel_mask=self.deduplicate(masked_cube.pixel_mask),
            invalid_sample_mask=None if invalid_mask is None else self.deduplicate(invalid_mask),
        )

    def upsample_estimate(self, estimate: ModelEstimate, masked_cube: MaskedCube) -> ModelEstimate:
        """Expand the `estimate` of a deduplicated section to every line of the original `masked_cube`, for reporting.

        The segment axis of partial stripes is not expanded, so the result must not be used to correct samples.
        """
        patterns = tuple(
            replace(pattern, bin_indices=self.upsample(pattern.bin_indices), amplitude=self.upsample(pattern.amplitude))
            for pattern in estimate.model.patterns
        )
        model = replace(
            estimate.model,
            columns=_select_lines(estimate.model.columns, self.col_indices),
            rows=_select_lines(estimate.model.rows, self.row_indices),
            patterns=patterns,
        )
        return ModelEstimate(replace(masked_cube, band_indices=estimate.samples.band_indices), model)


def find_duplicate_lines(masked_cube: MaskedCube) -> DuplicateLines | None:
    """Find the rows and columns that equal the previous one in the bands to denoise, or None if none has data."""
    if not masked_cube.band_indices.size:
        return None
    band_subset = subsample_bands(masked_cube.cube, masked_cube.band_indices)
    is_duplicate_row = _detect_duplicates(masked_cube, band_subset, axis=0)
    is_duplicate_col = _detect_duplicates(masked_cube, band_subset, axis=1)
    pixel_mask = masked_cube.pixel_mask
    if not (is_duplicate_row & pixel_mask.any(1)).any() and not (is_duplicate_col & pixel_mask.any(0)).any():
        return None
    return DuplicateLines(np.cumsum(~is_duplicate_row) - 1, np.cumsum(~is_duplicate_col) - 1)


def _detect_duplicates(masked_cube: MaskedCube, band_subset: np.ndarray, axis: int) -> np.ndarray:
    """Return (lines,) bool, True for each row (axis 0) or column (axis 1) that duplicates the previous one.

    All lines are screened in `band_subset` (some bands, rows, cols), and the matches are verified in the others.
    """
    subset_lines = np.moveaxis(band_subset, axis + 1, 0)  # (lines, bands, positions)
    cube_lines = np.moveaxis(masked_cube.cube, axis + 1, 0)
    mask_lines = np.moveaxis(masked_cube.pixel_mask, axis, 0)
    is_equal_pixel = _is_equal(subset_lines[1:], subset_lines[:-1]).all(1) & (mask_lines[1:] == mask_lines[:-1])
    is_duplicate = np.zeros(len(mask_lines), bool)
    for line in np.flatnonzero(is_equal_pixel.all(1)):
        change_count = np.count_nonzero(~_is_equal(subset_lines[line, :, 1:], subset_lines[line, :, :-1]))
        if change_count >= MIN_VALUE_CHANGES or not mask_lines[line].any():
            is_duplicate[line + 1] = _is_equal(*cube_lines[line : line + 2, masked_cube.band_indices]).all()
    return is_duplicate


def _is_equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare two arrays elementwise, with NaN equal to NaN."""
    if first.dtype.kind == "f":
        return (first == second) | (np.isnan(first) & np.isnan(second))
    return first == second


def _select_lines(detectors: DetectorArtifacts, line_indices: np.ndarray) -> DetectorArtifacts:
    """Index the last axis, that of the lines, in every array of `detectors`."""
    arrays = {name: array[..., line_indices] for name, array in vars(detectors).items() if array is not None}
    return DetectorArtifacts(**arrays)
