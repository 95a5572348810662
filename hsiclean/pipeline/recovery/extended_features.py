"""Recovery of extended features, such as a gas plume: insignificant in each pixel, but significant over many.

The residual is summed over square windows of 4, 8 and 16 pixels. Where a window holds a feature, the local mean of the
residual is restored, finest scale first. Bilinear interpolation keeps the windows' outlines from showing.

In a small section, or one of few bands, the subspace absorbs such a feature into a weak component, which the network
then attenuates. The remainder is too faint to detect. So the tests see the weak components in addition to the residual.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.images import downsample_sum, reduce_centered_windows, upsample_bilinear
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import SAMPLE_Z_THRESHOLD
from hsiclean.pipeline.recovery.matched_filters import MatchedFilterBank
from hsiclean.pipeline.recovery.residual import DenoisedScene
from hsiclean.pipeline.recovery.window_tests import BlockSums, search_windows

# The detection thresholds for windows of 4, 8 and 16 pixels, in standard deviations: a one-sided false-alarm rate under
# 1e-9 for Gaussian noise. Real noise is less Gaussian in windows than in pixels, and a false alarm costs more.
WINDOW_Z_THRESHOLDS = (6.5, 6.0, 6.0)
# For the same windows, the signal variance below which a component is weak, in units of the noise variance. Empirical:
# on 15 real scenes these raise a faint plume's retained fraction from 0.90 to 0.96, at a cost of 0.02 dB.
MAX_WEAK_VARIANCES = (0, 0.3, 0.5)
# A feature of at most this amplitude, in noise standard deviations, is restored but not flagged or reported. Empirical.
MIN_REPORTED_AMPLITUDE = 0.7
# The number of leading components that give a window's brightness, and so its signal-dependent noise. Empirical.
BRIGHTNESS_COMPONENT_COUNT = 6
# The pyramid level at which line combs are searched for: windows of 8 pixels. Empirical.
COMB_LEVEL = 1
# A detected comb is extended by this fraction of the bands on each side, to include its weaker lines. Empirical.
COMB_MARGIN_FRACTION = 0.03


class PyramidLevel(NamedTuple):
    """The sparse image of the recovered signal at one scale."""

    block_indices: np.ndarray  # (3, count) int: the band, row and column of each nonzero block, sorted by row
    block_means: np.ndarray  # (count,) whitened float32
    shape: tuple[int, ...]  # (rows, cols), in blocks


class ExtendedFeatures(NamedTuple):
    """The recovered signal, as the sum of the upsampled levels of a sparse pyramid."""

    levels: list[PyramidLevel]  # for square blocks of 2, 4 and 8 pixels; fewer in a small section

    def render_rows(self, row_slice: slice, col_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the recovered signal in `row_slice`, for a section of `col_count` columns.

        Returns
        -------
        bands : (affected bands,) int: the bands with any signal in these rows, in ascending order.
        images : (affected bands, rows, cols) whitened float32.
        """
        # `row_slices[0]` is in pixels. `row_slices[index + 1]` is the rows of `levels[index]` that interpolation needs.
        row_slices = [row_slice]
        cropped_levels = []
        for level in self.levels:
            start = max(row_slices[-1].start // 2 - 1, 0)
            stop = min((row_slices[-1].stop + 1) // 2 + 1, level.shape[0])
            row_slices.append(slice(start, stop))
            entries = slice(*np.searchsorted(level.block_indices[1], (start, stop)))
            cropped_levels.append(
                PyramidLevel(level.block_indices[:, entries], level.block_means[entries], level.shape)
            )
        block_bands = np.concatenate([np.zeros(0, int), *(level.block_indices[0] for level in cropped_levels)])
        bands = np.flatnonzero(np.bincount(block_bands))
        if not bands.size:
            return bands, np.zeros((0, row_slice.stop - row_slice.start, col_count), np.float32)

        coarsest_rows = row_slices[-1]
        images = np.zeros((bands.size, coarsest_rows.stop - coarsest_rows.start, self.levels[-1].shape[1]), np.float32)
        for index, level in reversed(list(enumerate(cropped_levels))):
            first_row = row_slices[index + 1].start
            band, row, col = level.block_indices
            images[np.searchsorted(bands, band), row - first_row, col] += level.block_means
            finer_rows = slice(row_slices[index].start - 2 * first_row, row_slices[index].stop - 2 * first_row)
            finer_col_count = self.levels[index - 1].shape[1] if index else col_count
            images = upsample_bilinear(images, finer_rows, finer_col_count)
        return bands, images

    def compute_scatter_matrix(self, band_count: int) -> np.ndarray:
        """Sum the outer products of the recovered spectra over all pixels: (bands, bands) whitened float64.

        The spectra are clipped to SAMPLE_Z_THRESHOLD.
        """
        scatter = np.zeros((band_count, band_count))
        for index, level in enumerate(self.levels):
            band, row, col = level.block_indices
            distinct_blocks, block_ids = np.unique(row * level.shape[1] + col, return_inverse=True)
            spectra = np.zeros((band_count, distinct_blocks.size), np.float32)
            spectra[band, block_ids] = np.clip(level.block_means, -SAMPLE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD)
            pixels_per_block = 4 ** (index + 1)
            scatter += spectra @ spectra.T * pixels_per_block
        return scatter

    def count_band_samples(self, band_count: int) -> np.ndarray:
        """Return (bands,) int: the number of pixels that the blocks cover in each band, summed over the levels."""
        counts = np.zeros(band_count, int)
        for index, level in enumerate(self.levels):
            counts += np.bincount(level.block_indices[0], minlength=band_count) * 4 ** (index + 1)
        return counts


def find_extended_features(
    denoised: DenoisedScene, filter_bank: MatchedFilterBank, residual_sums: np.ndarray, thread_pool: ThreadPool
) -> ExtendedFeatures:
    """Detect extended features at each scale, and measure the signal to restore.

    Parameters
    ----------
    denoised : the denoised section.
    filter_bank : not yet calibrated, because each scale has its own tails.
    residual_sums : (bands, ceil(rows / 2), ceil(cols / 2)) whitened float32: the residual without the point
        detections, summed over blocks of 2 x 2 pixels.
    thread_pool : runs the chunks of rows and of bands.
    """
    model = denoised.model
    component_count = 0
    if model.noise.signal_dependence is not None:
        component_count = min(BRIGHTNESS_COMPONENT_COUNT, len(model.subspace.signal_variance))
    components = denoised.predictors[:component_count]
    pixel_count = denoised.samples.pixel_mask.astype(np.float32)
    squared_noise_scale = denoised.noise_scale_map**2 * pixel_count

    signal_variance = model.subspace.signal_variance
    weak_indices = np.flatnonzero(signal_variance < max(MAX_WEAK_VARIANCES))
    # Like a point detection in `residual_sums`, an extreme pixel must not trigger the windows that contain it.
    weak_sums = denoised.predictors[weak_indices].clip(-SAMPLE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD)

    levels = []
    # The sums that finer levels have restored, with their indices in blocks of the current level.
    restored_indices = np.zeros((3, 0), int)
    restored_sums = np.zeros(0)
    for index, z_threshold in enumerate(WINDOW_Z_THRESHOLDS):
        if index:
            residual_sums = _downsample_bands(residual_sums, thread_pool)
        level_shape = residual_sums.shape[1:]
        if min(level_shape) < 2:
            break
        squared_noise_scale = downsample_sum(squared_noise_scale)
        pixel_count = downsample_sum(pixel_count)
        components = downsample_sum(components)
        weak_sums = downsample_sum(weak_sums)
        is_tested = signal_variance[weak_indices] < MAX_WEAK_VARIANCES[index]
        tested_sums = residual_sums
        if is_tested.any():
            tested_sums = np.tensordot(denoised.loadings[:, weak_indices] * is_tested, weak_sums, 1)
            tested_sums += residual_sums
        block_sums = BlockSums(denoised, tested_sums, squared_noise_scale, pixel_count, components)
        detections = search_windows(block_sums, filter_bank, z_threshold, index == COMB_LEVEL, thread_pool)

        feature_blocks = _expand_to_blocks(detections.feature_indices)
        comb_blocks = _dilate_comb_blocks(_expand_to_blocks(detections.comb_indices), residual_sums.shape)
        block_indices, sums = _compute_unrestored_sums(
            np.concatenate([feature_blocks, comb_blocks], 1), residual_sums, restored_indices, restored_sums
        )
        _, row, col = block_indices
        block_means = sums / np.maximum(pixel_count[row, col], 1)
        levels.append(PyramidLevel(block_indices, block_means.astype(np.float32), level_shape))

        restored_indices = np.concatenate([restored_indices, block_indices], 1)
        restored_indices[1:] //= 2
        restored_sums = np.concatenate([restored_sums, sums])
    return ExtendedFeatures(levels)


def _downsample_bands(images: np.ndarray, thread_pool: ThreadPool) -> np.ndarray:
    """Apply `downsample_sum` to `images` (bands, rows, cols), in chunks of bands that fit in the CPU cache."""
    downsampled = np.empty((len(images), *downsample_sum(images[0]).shape), np.float32)

    def downsample_chunk(band_slice: slice) -> None:
        downsampled[band_slice] = downsample_sum(images[band_slice])

    thread_pool.map(downsample_chunk, thread_pool.split_into_chunks(len(images), 4 * images[0].size))
    return downsampled


def _compute_unrestored_sums(
    block_indices: np.ndarray, residual_sums: np.ndarray, restored_indices: np.ndarray, restored_sums: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `block_indices` sorted by row, and their `residual_sums` minus the `restored_sums` there."""
    band_count, row_count, col_count = residual_sums.shape

    def to_sort_keys(indices: np.ndarray) -> np.ndarray:
        band, row, col = indices
        return (row * band_count + band) * col_count + col

    keys = np.sort(to_sort_keys(block_indices))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    row, band, col = np.unravel_index(keys, (row_count, band_count, col_count))
    sums = residual_sums[band, row, col].astype(np.float64)

    restored_keys = to_sort_keys(restored_indices)
    positions = np.searchsorted(keys, restored_keys)
    is_match = np.append(keys, -1)[positions] == restored_keys
    sums -= np.bincount(positions[is_match], restored_sums[is_match], keys.size)
    return np.array([band, row, col]), sums


def _expand_to_blocks(window_indices: np.ndarray) -> np.ndarray:
    """Return the (3, 4 * count) indices of the 2 x 2 blocks of each window in `window_indices` (3, count)."""
    offsets = np.array([(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1)]).T
    return (window_indices[:, None] + offsets[:, :, None]).reshape(3, -1)


def _dilate_comb_blocks(block_indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Dilate `block_indices` (3, count) by one block and by COMB_MARGIN_FRACTION of the bands, within `shape`."""
    if not block_indices.size:
        return block_indices
    band_radius = int(COMB_MARGIN_FRACTION * shape[0])
    mask = np.zeros(shape, bool)
    mask[*block_indices] = True
    mask = reduce_centered_windows(mask, 1, 1, np.logical_or)
    mask = reduce_centered_windows(mask.reshape(len(mask), -1), band_radius, 0, np.logical_or)
    return np.array(np.unravel_index(np.flatnonzero(mask), shape))
