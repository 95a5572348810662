"""The residual of dark samples, whose noise is smaller than the error of the scene model.

The mean, the loadings and the components are fitted mostly to bright samples, and carry a fraction of their noise.
Where the noise grows with the signal, that error can exceed the whole noise of water or of a shadow. For each band and
each octave of brightness, the least-squares combination of the input and the denoised value is therefore used:

    result = denoised + (1 - noise power / residual power) * residual

Its error is below that of both. The noise power is measured in the finest spatial detail, so no particular dependence
on the signal is assumed: it may be any mixture of multiplicative, photon and read noise.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.statistics import EPSILON, SAMPLE_Z_THRESHOLD
from hsiclean.pipeline.estimation.sampling import select_stratified_lines
from hsiclean.pipeline.recovery.extended_features import ExtendedFeatures
from hsiclean.pipeline.recovery.residual import DenoisedScene

# The powers are measured on about this many samples, which bounds the run time, and on the row pairs that contain the
# darkest pixels, so that a small pond is not missed.
MAX_SAMPLE_COUNT = 500_000
DARKEST_ROW_PAIR_COUNT = 4
# The first brightness bin ends this far above the band's darkest value, in noise standard deviations at the band's
# mean. That is about the model's error. Each further bin ends twice as far.
FIRST_BIN_WIDTH = 0.125
BIN_COUNT = 12
# A bin is dark if its noise variance is below this fraction of that at the band's mean. Empirical.
MAX_DARK_VARIANCE = 0.1
# A band is treated if a dark bin's residual power exceeds its noise power by this factor, at which denoising does harm.
MIN_POWER_RATIO = 2
# A bin's noise is measured on at least this many blocks, for a standard error of at most 50%.
MIN_BLOCK_COUNT = 8
# The orthonormal diagonal Haar wavelet on a block of 2 x 2 pixels.
HAAR_DIAGONAL_KERNEL = np.array([0.5, -0.5, -0.5, 0.5], np.float32)


class DarkSampleWeights(NamedTuple):
    """The fraction of the residual to keep, as a function of the denoised value, in the bands that need any."""

    bands: np.ndarray  # (n,) int
    darkest_values: np.ndarray  # (n, 1) float32, whitened
    weights: np.ndarray  # (n, BIN_COUNT) float32, from 0 to 1
    limits: np.ndarray  # (n, BIN_COUNT) float32, whitened: a larger residual is no noise, and is kept whole

    def transfer_residual(self, residual: np.ndarray, scene: np.ndarray) -> None:
        """Move the weighted part of `residual` to `scene`, in place. Both are (bands, pixels) whitened float32."""
        bins = _assign_bins(scene[self.bands] - self.darkest_values)
        kept_residual = residual[self.bands]
        kept_residual *= np.maximum(self.weights.take(bins), abs(kept_residual) > self.limits.take(bins))
        scene[self.bands] += kept_residual
        residual[self.bands] -= kept_residual


def fit_dark_sample_weights(denoised: DenoisedScene, extended_features: ExtendedFeatures) -> DarkSampleWeights:
    """Compare the residual power with the noise power on a sample of rows, by band and by brightness.

    The denoised values include `extended_features`, and so must the `scene` that `transfer_residual` receives.
    """
    rows = _select_row_pairs(denoised)
    if not rows.size:
        no_weights = np.zeros((0, BIN_COUNT), np.float32)
        return DarkSampleWeights(np.zeros(0, int), no_weights[:, :1], no_weights, no_weights)
    residual_chunk = denoised.compute_residual(rows)
    residual, scene = (values.reshape(len(values), rows.size, -1) for values in residual_chunk[:2])
    # Invalid and replaced samples have a residual of 0.
    is_observed = residual != 0
    # A feature on a bright shore is smooth, and so adds to the error of the water beside it.
    for index in range(0, rows.size, 2):
        bands, images = extended_features.render_rows(slice(rows[index], rows[index] + 2), scene.shape[2])
        scene[bands, index : index + 2] += images
        residual[bands, index : index + 2] -= images
    darkest_values = scene.min((1, 2), where=is_observed, initial=0, keepdims=True)
    bins = _assign_bins(scene - darkest_values)
    residual_variance, _ = _average_by_bin(residual**2, bins, is_observed)

    # At a shore, the brightest corner of a block determines its noise.
    block_bins = _split_blocks(bins).max(0)
    is_complete = _split_blocks(is_observed).min(0)
    # The detail of the samples includes texture, and that of the residual includes the model's error.
    detail_variance = np.full(residual_variance.shape, np.inf)
    for images in (scene + residual, residual):
        detail = np.tensordot(HAAR_DIAGONAL_KERNEL, _split_blocks(images), 1)
        variance, block_count = _average_by_bin(detail**2, block_bins, is_complete)
        detail_variance = np.minimum(detail_variance, variance)
    detail_ratio = (1 - denoised.model.noise.spatial_correlation) ** 2
    noise_variance = _fill_sparse_bins(detail_variance / detail_ratio, block_count)

    # No significance is required: a needless weight leaves a little noise, and a missing one can multiply the error.
    is_dark = noise_variance < MAX_DARK_VARIANCE
    has_excess_power = is_dark & (residual_variance > MIN_POWER_RATIO * noise_variance)
    weights = is_dark * (1 - noise_variance / np.maximum(residual_variance, noise_variance))
    limits = np.where(is_dark, SAMPLE_Z_THRESHOLD * np.sqrt(noise_variance), np.inf)
    bands = np.flatnonzero(has_excess_power.any(1))
    return DarkSampleWeights(
        bands, darkest_values[bands, 0], weights[bands].astype(np.float32), limits[bands].astype(np.float32)
    )


def _fill_sparse_bins(variance: np.ndarray, block_count: np.ndarray) -> np.ndarray:
    """Return `variance`, interpolated geometrically in the bins with too few blocks. All are (bands, BIN_COUNT)."""
    log_variance = np.zeros_like(variance)
    is_measured = block_count >= MIN_BLOCK_COUNT
    for band in np.flatnonzero(is_measured.any(1)):
        bins = np.flatnonzero(is_measured[band])
        log_variance[band] = np.interp(np.arange(BIN_COUNT), bins, np.log(variance[band, bins] + EPSILON))
    return np.exp(log_variance)


def _average_by_bin(values: np.ndarray, bins: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `values` where `mask` is True, and their count, both (bands, BIN_COUNT).

    The arguments are (bands, rows, cols). An empty bin has a mean of 0.
    """
    selected_bins = bins[mask]
    count = np.bincount(selected_bins, minlength=len(bins) * BIN_COUNT)
    mean = np.bincount(selected_bins, values[mask], count.size) / np.maximum(count, 1)
    return mean.reshape(-1, BIN_COUNT), count.reshape(-1, BIN_COUNT)


def _split_blocks(images: np.ndarray) -> np.ndarray:
    """Return the corners of the 2 x 2 blocks of `images` (bands, rows, cols), as (4, bands, rows / 2, cols // 2)."""
    col_count = images.shape[2] // 2 * 2
    return np.array([images[:, row::2, col:col_count:2] for row in (0, 1) for col in (0, 1)])


def _select_row_pairs(denoised: DenoisedScene) -> np.ndarray:
    """Return the ascending indices of a sample of pairs of adjacent rows, or none if the noise is uniform."""
    pixel_mask = denoised.samples.pixel_mask
    has_constant_variance = denoised.model.noise.signal_dependence is None
    if has_constant_variance and denoised.noise_scale_map[pixel_mask].min() ** 2 > MAX_DARK_VARIANCE:
        return np.zeros(0, int)
    brightness = np.tensordot(denoised.loadings.mean(0), denoised.predictors, 1)
    darkest_by_pair = brightness.min(1, where=pixel_mask, initial=np.inf)[:-1:2]
    valid_pairs = np.flatnonzero(np.isfinite(darkest_by_pair))
    sample_count = np.count_nonzero(pixel_mask) * len(denoised.loadings)
    sampled_pairs = select_stratified_lines(valid_pairs, MAX_SAMPLE_COUNT / sample_count)
    pairs = np.union1d(sampled_pairs, darkest_by_pair.argsort()[:DARKEST_ROW_PAIR_COUNT])
    return (2 * pairs[:, None] + np.arange(2)).ravel()


def _assign_bins(brightness: np.ndarray) -> np.ndarray:
    """Return each sample's flat index into a (bands, BIN_COUNT) table.

    `brightness` is (bands, ...) float32: the whitened denoised value minus the band's darkest one.
    """
    _, exponent = np.frexp(np.maximum(brightness / FIRST_BIN_WIDTH, 0.5))
    return (np.minimum(exponent, BIN_COUNT - 1).T + BIN_COUNT * np.arange(len(brightness))).T
