"""Sample pairs: arrays whose first axis, of length 2, holds the input and the output at the same positions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hsiclean.core.masks import get_float_dtype
from hsiclean.pipeline.scene import SectionResult


def extract_sample_pair(section: SectionResult, index: Any) -> np.ndarray:
    """Copy the same samples from a section's input and output.

    Parameters
    ----------
    section : a denoised section, which must have its `input_cube`.
    index : a NumPy index into the (bands, rows, cols) array of the section's core.

    Returns
    -------
    (2, *indexed shape) array of stored values, with NaN for no-data. It is float32, or float64 for wider cubes.
    """
    return _stack_samples(section, lambda core: core[index])


def extract_pixel_pair(section: SectionResult, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """Return `extract_sample_pair` of the pixels at (pixels,) `rows` and `cols`, faster if they lie in few rows."""
    first_row = rows.min()
    row_slice = slice(first_row, rows.max() + 1)
    flat_indices = (rows - first_row) * section.tile.core_window.width + cols
    return _stack_samples(section, lambda core: core[:, row_slice].reshape(len(core), -1).take(flat_indices, 1))


def _stack_samples(section: SectionResult, select_samples: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    assert section.input_cube is not None
    samples = [select_samples(cube[:, *section.tile.core_slices]) for cube in (section.input_cube, section.cube)]
    pair = np.array(samples, get_float_dtype(section.cube.dtype))
    if not is_fully_valid(section):
        np.copyto(pair, np.nan, where=~select_samples(section.valid_mask))
    return pair


def is_fully_valid(section: SectionResult) -> bool:
    """Return whether every sample of `section` has data."""
    samples = section.samples
    return samples.invalid_sample_mask is None and bool(samples.band_has_data.all() and samples.pixel_mask.all())
