"""Detection of the plumes of known gases, whose samples then keep their input values in the absorbing bands.

    score = (inverse covariance @ (-absorbance * mean spectrum)) @ spectrum

A retrieval fits its own matched filter to the output. Any distortion of the plume's spectrum, in a direction that
denoising has emptied of noise, lets that filter cancel the plume. So the plume's whole spectrum is restored, and not
only its score. Nothing is restored where no plume is detected.
"""

import numpy as np

from hsiclean.core.images import downsample_sum, reduce_centered_windows, upsample_nearest
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON, SAMPLE_Z_THRESHOLD
from hsiclean.pipeline.estimation.sampling import split_valid_rows
from hsiclean.pipeline.options import ProtectedSignatures
from hsiclean.pipeline.recovery.residual import DenoisedScene

# The radii of the sliding windows, in blocks of 2 x 2 pixels. Each window's score is tested at SAMPLE_Z_THRESHOLD: a
# one-sided false-alarm rate of 3e-7 for Gaussian noise.
WINDOW_RADII = (1, 2, 4)
# An unusual surface can have such a score too, but lacks the gas's lines: its absorbance minus the running mean over
# this radius, in bands. Their score must exceed this threshold, which has a one-sided false-alarm rate of 0.1%.
CONTINUUM_RADIUS = 2
LINE_STRUCTURE_Z_THRESHOLD = 3
# The z-score of each block is clipped to this, so that one small object cannot trigger a window.
MAX_BLOCK_Z = 3
# A plume's edge is below the detection threshold, so each window is extended by this many blocks. Empirical.
MARGIN_BLOCKS = 1
# A band is restored if its absorbance exceeds this fraction of the largest. Empirical.
MIN_RELATIVE_ABSORBANCE = 0.01
# A retrieval also uses the continuum, so this fraction of their number is added on each side of those bands. Empirical.
BAND_MARGIN_FRACTION = 0.25
# The probability that a Gaussian variable lies more than one standard deviation below its median.
ONE_STD_PROBABILITY = 0.1587


def find_plume_samples(
    denoised: DenoisedScene,
    signatures: ProtectedSignatures | None,
    residual_sums: np.ndarray,
    hot_indices: np.ndarray,
    thread_pool: ThreadPool,
) -> np.ndarray:
    """Detect the plumes of the gases in `signatures.plume_absorbances`.

    Parameters
    ----------
    denoised : the denoised section.
    signatures : the gases, and the dark level.
    residual_sums : (bands, ceil(rows / 2), ceil(cols / 2)) whitened float32: the residual without the point
        detections, summed over blocks of 2 x 2 pixels.
    hot_indices : (3, count) sample indices of the hot samples.
    thread_pool : runs the chunks of rows.

    Returns
    -------
    (3, count) sample indices of the plumes in the absorbing bands, without missing, replaced and hot samples.
    """
    no_indices = np.zeros((3, 0), int)
    if signatures is None or not signatures.plume_absorbances.size:
        return no_indices
    samples = denoised.samples
    absorbances = signatures.plume_absorbances[:, samples.band_indices]
    background = (denoised.model.mean - signatures.dark_level[samples.band_indices]) / denoised.model.noise.std
    plume_masks = np.array([_detect_plumes(denoised, gas, background, residual_sums) for gas in absorbances])
    band_masks = np.array([_select_bands(absorbance) for absorbance in abs(absorbances)])

    def list_samples(row_slice: slice) -> np.ndarray:
        if not plume_masks[:, row_slice].any():
            return no_indices
        residual_chunk = denoised.compute_residual(row_slice)
        sample_mask = np.tensordot(band_masks.T, plume_masks[:, row_slice], 1) & residual_chunk.chunk.valid_mask
        if residual_chunk.replaced_mask is not None:
            sample_mask &= ~residual_chunk.replaced_mask.reshape(sample_mask.shape)
        band, row, col = sample_mask.nonzero()
        return np.array([band, row + row_slice.start, col])

    indices = np.concatenate(thread_pool.map(list_samples, split_valid_rows(samples, thread_pool)), 1)
    is_hot = np.isin(np.ravel_multi_index(indices, samples.shape), np.ravel_multi_index(hot_indices, samples.shape))
    return indices[:, ~is_hot]


def _select_bands(absorbance: np.ndarray) -> np.ndarray:
    """Return (bands,) bool, True for the bands that a retrieval uses. `absorbance` is (bands,), non-negative."""
    is_absorbing = absorbance > MIN_RELATIVE_ABSORBANCE * absorbance.max()
    radius = int(BAND_MARGIN_FRACTION * np.count_nonzero(is_absorbing))
    return reduce_centered_windows(is_absorbing[None], 0, radius, np.logical_or)[0]


def _detect_plumes(
    denoised: DenoisedScene, absorbance: np.ndarray, background: np.ndarray, residual_sums: np.ndarray
) -> np.ndarray:
    """Return (rows, cols) bool, True around the windows that hold the gas. `background` is (bands,), whitened."""
    pixel_mask = denoised.samples.pixel_mask
    continuum = reduce_centered_windows(absorbance[None], 0, CONTINUUM_RADIUS)[0] / (2 * CONTINUUM_RADIUS + 1)
    spectra = -np.array([absorbance, absorbance - continuum]) * background
    filters = denoised.compute_matched_filters(spectra.T)
    # These are the scores of the input, because the subspace may have absorbed any part of the plume.
    scene_scores = np.tensordot(filters @ denoised.loadings, denoised.predictors, 1)
    block_scores = downsample_sum(scene_scores) + np.tensordot(filters, residual_sums, 1)
    relative_variance = denoised.model.noise.compute_mean_variance(denoised.loadings, denoised.predictors)
    block_variance = downsample_sum(denoised.noise_scale_map**2 * relative_variance * pixel_mask)
    has_data = downsample_sum(pixel_mask.astype(np.float32)) > 0

    def standardize_scores(scores: np.ndarray) -> np.ndarray:
        # The spread includes the surface's clutter. It is measured below the median, where plumes do not add to it.
        lower, median = np.quantile(scores[:, has_data], (ONE_STD_PROBABILITY, 0.5), 1)[..., None, None]
        return (scores - median) / (median - lower + EPSILON) * has_data

    block_z = standardize_scores(block_scores / np.sqrt(block_variance + EPSILON)).clip(-MAX_BLOCK_Z, MAX_BLOCK_Z)
    block_mask = np.zeros(has_data.shape, bool)
    for radius in WINDOW_RADII:
        gas_z, line_z = standardize_scores(reduce_centered_windows(block_z, radius, radius))
        is_detected = (gas_z > SAMPLE_Z_THRESHOLD) & (line_z > LINE_STRUCTURE_Z_THRESHOLD)
        mask_radius = radius + MARGIN_BLOCKS
        block_mask |= reduce_centered_windows(is_detected, mask_radius, mask_radius, np.logical_or)
    return upsample_nearest(block_mask, pixel_mask.shape)
