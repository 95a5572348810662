"""The per-column statistics from which stripes are estimated."""

from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import Indexer, MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON
from hsiclean.pipeline.estimation.imputation import impute_samples
from hsiclean.pipeline.estimation.model import SceneModel, WhitenedChunk

# Segments per column. A stripe is equal in all of them, so their scatter measures the error. Empirical.
SEGMENT_COUNT = 4
# If more than this fraction of a column's samples in one band is classified as hot, the cause is a stripe. Empirical.
MAX_HOT_FRACTION = 0.3


class LineProfiles(NamedTuple):
    """Whitened statistics of each column, after correction of the stripes that the model already has.

    The first four fields are (bands, segments, columns) float32 arrays.
    """

    mean: np.ndarray
    inlier_count: np.ndarray  # the sum of the samples' inlier weights
    cross_product_sum: np.ndarray  # the sum of residual * scene, both centered on their column's mean
    scene_square_sum: np.ndarray  # the sum of scene * scene, centered in the same way
    components: np.ndarray  # (components, sampled rows, columns) float: the imputed samples in the scene basis
    pixel_mask: np.ndarray  # (1, sampled rows, columns) bool: True where a pixel has data


def compute_line_profiles(
    model: SceneModel,
    masked_cube: MaskedCube,
    axis: int,
    crossing_indices: np.ndarray,
    scene_basis: np.ndarray,
    pool: ThreadPool,
) -> LineProfiles:
    """Compute the statistics of every column, or of every row, from a subset of its samples.

    Parameters
    ----------
    model : whitens the samples and imputes the outliers.
    masked_cube : the full section.
    axis : 0 for the columns, 1 for the rows.
    crossing_indices : (sampled lines,) int array: the rows (axis 0) or columns (axis 1) at which each line is sampled.
    scene_basis : (bands, components) float array with orthonormal columns, in whitened space.
    pool : processes chunks of lines in parallel.

    Returns
    -------
    The profiles. For `axis` 1, their "columns" are the section's rows.
    """
    sample_count = crossing_indices.size
    segment_indices = np.arange(sample_count) * SEGMENT_COUNT // sample_count
    # (segments, sampled rows): multiplication by it sums each segment.
    segment_matrix = (segment_indices == np.arange(SEGMENT_COUNT)[:, None]).astype(np.float32)

    def process_chunk(lines: Indexer) -> LineProfiles:
        indexers = (lines, crossing_indices) if axis else (crossing_indices, lines)
        whitened = model.whiten_chunk(masked_cube.get_chunk(*indexers))
        return _compute_chunk_profiles(model, whitened, axis, segment_matrix, scene_basis)

    line_slices = pool.split_into_chunks(masked_cube.shape[2 - axis], len(model.mean) * sample_count)
    chunk_profiles = pool.map(process_chunk, line_slices)
    return LineProfiles(*(np.concatenate(field, 2) for field in zip(*chunk_profiles, strict=True)))


def _compute_chunk_profiles(
    model: SceneModel, whitened: WhitenedChunk, axis: int, segment_matrix: np.ndarray, scene_basis: np.ndarray
) -> LineProfiles:
    """Compute the profiles of the lines in one chunk."""

    def reshape_to_images(array: np.ndarray) -> np.ndarray:
        images = array.reshape(len(array), *whitened.chunk.pixel_mask.shape)
        return images.swapaxes(1, 2) if axis else images

    imputation = impute_samples(model, whitened)
    values = imputation.values
    residual = imputation.residual
    weights = imputation.inlier_weights
    scene = values - residual
    if weights is not None and imputation.hot_indices[0].size:
        striped = _select_striped_hot_samples(imputation.hot_indices, whitened, axis)
        values[striped] = whitened.values[striped]
        weights[striped] = 1
        residual[striped] = values[striped] - scene[striped]
    scene = reshape_to_images(scene)
    residual = reshape_to_images(residual)
    pixel_mask = reshape_to_images(whitened.chunk.pixel_mask[None])

    pixel_count = segment_matrix @ pixel_mask.astype(np.float32)
    if weights is None:
        inlier_count = np.broadcast_to(pixel_count, (len(values), *pixel_count.shape[1:]))
    else:
        inlier_count = segment_matrix @ (reshape_to_images(weights) * pixel_mask)
    scene_sum = segment_matrix @ scene
    residual_sum = segment_matrix @ residual
    mean = scene_sum / (pixel_count + EPSILON) + residual_sum / np.maximum(inlier_count, 1)

    # The sums for the regression of the residual on the scene, whose slope is the gain error.
    scene -= scene_sum.sum(1, keepdims=True) / (pixel_count.sum(1, keepdims=True) + EPSILON)
    if not pixel_mask.all():
        scene *= pixel_mask
    residual_mean = residual_sum.sum(1, keepdims=True) / np.maximum(inlier_count.sum(1, keepdims=True), 1)
    weighted_scene = scene if weights is None else scene * reshape_to_images(weights)
    cross_product_sum = segment_matrix @ (residual * scene) - residual_mean * (segment_matrix @ weighted_scene)
    scene_square_sum = segment_matrix @ (weighted_scene * scene)

    components = reshape_to_images(scene_basis.T @ values)
    return LineProfiles(mean, inlier_count, cross_product_sum, scene_square_sum, components, pixel_mask)


def _select_striped_hot_samples(
    hot_indices: tuple[np.ndarray, np.ndarray], whitened: WhitenedChunk, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the band and pixel indices of the hot samples in lines that exceed `MAX_HOT_FRACTION`."""
    band_indices, pixel_indices = hot_indices
    pixel_mask = whitened.chunk.pixel_mask
    line_indices = np.divmod(pixel_indices, pixel_mask.shape[1])[1 - axis]
    pixel_count = pixel_mask.sum(axis)
    hot_count = np.zeros((len(whitened.values), len(pixel_count)))
    np.add.at(hot_count, (band_indices, line_indices), 1)
    is_striped = hot_count[band_indices, line_indices] > MAX_HOT_FRACTION * pixel_count[line_indices]
    return band_indices[is_striped], pixel_indices[is_striped]
