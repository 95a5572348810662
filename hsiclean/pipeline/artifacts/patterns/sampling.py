"""The images in which patterns are detected: the components of a screening window, or of the full section."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from hsiclean.core.images import blur_binomial
from hsiclean.core.masks import FULL_SLICE, CubeChunk, MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON, NORMAL_MEAN_ABS
from hsiclean.pipeline.estimation.imputation import impute_samples
from hsiclean.pipeline.estimation.model import PatternNoise, SceneModel

# The side of the screening window, in pixels. It bounds the cost for a section without patterns. Empirical.
WINDOW_SIZE = 128
# Evenly spaced window positions that are tried along each axis.
WINDOW_POSITION_COUNT = 7
# The detail is clipped at this z-score, which 1.2% of Gaussian noise exceeds, and a road often does.
MAX_DETAIL_Z_SCORE = 2.5


class SectionSampler(NamedTuple):
    """Reads whitened samples and components of a section, corrected for the artifacts in `model`."""

    model: SceneModel
    masked_cube: MaskedCube
    pool: ThreadPool

    def add_pattern(self, pattern: PatternNoise) -> "SectionSampler":
        """Return a copy whose model also corrects `pattern`."""
        return self._replace(model=replace(self.model, patterns=(*self.model.patterns, pattern)))

    def compute_spectra(self, chunk: CubeChunk) -> np.ndarray:
        """Whiten `chunk`, and impute its missing samples and outliers.

        Returns
        -------
        (bands, pixels) float32 array, in noise standard deviations.
        """
        whitened = self.model.whiten_chunk(chunk)
        if whitened.missing_mask is None and not self.model.has_outliers:
            return whitened.values
        return impute_samples(self.model, whitened, out=whitened.values).values

    def compute_components(
        self, basis: np.ndarray, window: tuple[slice, slice] = (FULL_SLICE, FULL_SLICE)
    ) -> np.ndarray:
        """Project the spectra in `window` onto `basis`.

        Parameters
        ----------
        basis : (bands, components) float array, in whitened space.
        window : the row slice and the column slice.

        Returns
        -------
        (components, rows, cols) float32 array, in noise standard deviations if `basis` has unit columns.
        """
        row_slice, col_slice = window
        row_count, col_count = self.masked_cube.pixel_mask[window].shape
        first_row = row_slice.start or 0
        projection_matrix = basis.T.astype(np.float32)

        def project_rows(rows: slice) -> np.ndarray:
            chunk = self.masked_cube.get_chunk(slice(first_row + rows.start, first_row + rows.stop), col_slice)
            return projection_matrix @ self.compute_spectra(chunk)

        projected_chunks = self.pool.map(project_rows, self.pool.split_into_chunks(row_count, len(basis) * col_count))
        return np.concatenate(projected_chunks, 1).reshape(-1, row_count, col_count)


def select_screening_window(pixel_mask: np.ndarray) -> tuple[slice, slice]:
    """Select the window with the most valid pixels. Ties go to the one nearest to the center.

    Parameters
    ----------
    pixel_mask : (rows, cols) bool array, True where a pixel has data.

    Returns
    -------
    The row slice and the column slice, each at most `WINDOW_SIZE` long.
    """
    row_slices, col_slices = (_list_window_slices(length) for length in pixel_mask.shape)
    return max(product(row_slices, col_slices), key=lambda window: np.count_nonzero(pixel_mask[window]))


def compute_detail(components: np.ndarray, pixel_mask: np.ndarray, pool: ThreadPool) -> np.ndarray:
    """Subtract a 7 x 7 weighted local mean from each component, standardize the result, and clip its outliers.

    Parameters
    ----------
    components : (components, rows, cols) float32 array.
    pixel_mask : (rows, cols) bool array, True where a pixel has data.
    pool : filters groups of components in parallel.

    Returns
    -------
    (components, rows, cols) float32 array of z-scores within +-`MAX_DETAIL_Z_SCORE`, 0 outside `pixel_mask`.
    """
    pixel_weights = pixel_mask.astype(np.float32)
    local_weight_sum = _blur_7x7(pixel_weights) + np.float32(EPSILON)
    expected_abs_sum = np.float32(NORMAL_MEAN_ABS * np.count_nonzero(pixel_mask))
    detail = np.empty(components.shape, np.float32)

    def filter_components(indices: slice) -> None:
        local_mean = _blur_7x7(components[indices] * pixel_weights) / local_weight_sum
        high_pass = (components[indices] - local_mean) * pixel_weights
        high_pass /= abs(high_pass).sum((1, 2), keepdims=True) / expected_abs_sum + EPSILON
        np.clip(high_pass, -MAX_DETAIL_Z_SCORE, MAX_DETAIL_Z_SCORE, out=detail[indices])

    pool.map(filter_components, pool.split_into_chunks(len(components), 4 * pixel_mask.size))
    return detail


def _list_window_slices(length: int) -> list[slice]:
    """Return the candidate windows along an axis of `length` pixels, ordered by distance from its center."""
    starts = np.unique(np.linspace(0, max(length - WINDOW_SIZE, 0), WINDOW_POSITION_COUNT).astype(int)).tolist()
    starts.sort(key=lambda start: abs(2 * start + WINDOW_SIZE - length))
    return [slice(start, min(start + WINDOW_SIZE, length)) for start in starts]


def _blur_7x7(images: np.ndarray) -> np.ndarray:
    return blur_binomial(blur_binomial(images), 2)
