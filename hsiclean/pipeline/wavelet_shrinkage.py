"""Denoising of the weak components, by Wiener filters in an undecimated wavelet transform.

    coefficient[k, pixel] ~ N(0, signal_power[k] * activity[pixel] + noise_power[pixel])

This is a Gaussian scale mixture whose scale, the activity, all components share: they have their detail at the same
edges and objects. It is measured in the weak components together, and in those that the network has denoised. That
makes the filter about as accurate as the network on weak components, at a tenth of the cost.
"""

from collections.abc import Iterator

import numpy as np

from hsiclean.core.images import blur_axis, blur_binomial
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON, SAMPLE_Z_THRESHOLD
from hsiclean.core.tiles import Tile, plan_tiles

# The powers are measured in each tile, so they follow the scene. The margin covers the radius of all filters.
TILE_SHAPE = (128, 128)
TILE_MARGIN = 5
# The dilation of the binomial kernel at each level of the transform, in pixels.
LEVEL_RADII = (1, 2)
# The constants below are empirical, on 17 training cubes with Gaussian and photon noise.
# The number of denoised components that measure the activity, and their weight in weak components of a high SNR.
REFERENCE_COMPONENT_COUNT = 4
REFERENCE_WEIGHT = 2
# The weights of a pixel's own measurement, of its neighborhood's and of the tile's mean, 1, in the activity.
PIXEL_WEIGHT = 0.32
NEIGHBORHOOD_WEIGHT = 0.48
TILE_WEIGHT = 0.2
# A scene's power in the finest subbands is at most this fraction of its excess in the low-pass residual. What remains
# is noise, up to this multiple of the model's.
TEXTURE_FRACTION = 0.1
MAX_NOISE_FACTOR = 2
# Lower bound on a subband's signal power, relative to its noise power.
MIN_SIGNAL_POWER = 1e-3


def shrink_weak_components(
    noisy: np.ndarray,
    denoised_leading: np.ndarray,
    noise_variance: np.ndarray,
    signal_variance: np.ndarray,
    spatial_correlation: float,
    thread_pool: ThreadPool,
) -> np.ndarray:
    """Denoise the components that follow `denoised_leading`.

    Parameters
    ----------
    noisy : (components, rows, cols) float32, in units of the typical noise.
    denoised_leading : (leading components, rows, cols) float32, in the same units.
    noise_variance : (rows, cols) float32, in the same units. Pixels where it is 0 count as missing, and are copied.
    signal_variance : (components,) float32, of `noisy`.
    spatial_correlation : of the noise in adjacent pixels.
    thread_pool : runs the tiles.

    Returns
    -------
    (components, rows, cols) float32, a new array.
    """
    denoised = noisy.copy()
    noise_gains = _compute_noise_gains(spatial_correlation)

    def shrink_tile(tile: Tile) -> None:
        window = tile.read_window.slices
        images = np.concatenate([noisy[:, *window], denoised_leading[-REFERENCE_COMPONENT_COUNT:, *window]])
        is_valid = noise_variance[window] > 0
        if not is_valid.all():
            images *= is_valid
        shrunk = _shrink_images(images, noise_variance[window], signal_variance, noise_gains)
        core_mask = is_valid[tile.core_slices]
        np.copyto(
            denoised[:, *tile.core_window.slices], shrunk[:, *tile.core_slices], where=core_mask.all() or core_mask
        )

    row_count, col_count = noise_variance.shape
    tiles = plan_tiles(row_count, col_count, TILE_SHAPE, TILE_MARGIN) if len(noisy) else []
    thread_pool.map(shrink_tile, [tile for tile in tiles if noise_variance[tile.core_window.slices].any()])
    return denoised


def _shrink_images(
    images: np.ndarray, noise_variance: np.ndarray, signal_variance: np.ndarray, noise_gains: list[float]
) -> np.ndarray:
    """Return the filtered weak components of a tile. In `images`, the reference components follow them."""
    weak_count = len(signal_variance)
    radii, subbands = zip(*_iter_subbands(images), strict=True)
    pixel_weights = (noise_variance > 0) / np.float32(np.count_nonzero(noise_variance))
    mean_noise_variance = np.vdot(noise_variance, pixel_weights)
    # (subbands, images, rows, cols), in units in which noise has the same power in each subband.
    powers = np.empty((len(subbands), *images.shape), np.float32)
    for power, subband, noise_gain in zip(powers, subbands, noise_gains, strict=True):
        np.multiply(np.square(subband, out=power), 1 / noise_gain, out=power)
        # The limit keeps one bright object from raising the power of its whole tile.
        max_power = SAMPLE_Z_THRESHOLD**2 * (signal_variance[:, None, None] + 1) / noise_gain
        np.minimum(power[:weak_count], max_power, out=power[:weak_count])
    mean_powers = np.tensordot(powers, pixel_weights, 2)

    # A scene has more power at coarse scales. Excess power that does not is noise that the model underestimates.
    fine_power, coarse_power = mean_powers[:2, :weak_count].mean(0), mean_powers[-1, :weak_count]
    white_power = fine_power - TEXTURE_FRACTION * np.maximum(coarse_power - fine_power, 0)
    noise_factors = np.clip(white_power / mean_noise_variance, 1, MAX_NOISE_FACTOR)
    signal_powers = np.maximum(mean_powers[:, :weak_count] / noise_factors - mean_noise_variance, MIN_SIGNAL_POWER)
    reference_weights = REFERENCE_WEIGHT / (len(images) - weak_count) / (mean_powers[:, weak_count:] + EPSILON)

    shrunk = np.zeros_like(images[:weak_count])
    for index, (power, signal_power) in enumerate(zip(powers, signal_powers, strict=True)):
        # Each weak component is weighted by its Fisher information about the activity.
        weak_weights = signal_power / (1 + signal_power) ** 2
        weighted_power = np.tensordot(np.append(weak_weights / noise_factors, reference_weights[index]), power, 1)
        total_weight = weak_weights @ signal_power + REFERENCE_WEIGHT
        activity = _smooth_activity((weighted_power - weak_weights.sum() * noise_variance) / total_weight, radii[index])
        inverse_gain = np.multiply(1 / signal_power[:, None, None], noise_variance / activity, out=power[:weak_count])
        inverse_gain += 1
        shrunk += np.divide(subbands[index][:weak_count], inverse_gain, out=inverse_gain)
    return shrunk


def _smooth_activity(activity: np.ndarray, radius: int) -> np.ndarray:
    """Shrink the (rows, cols) measurements toward their local mean and toward 1. The result is positive."""
    return np.maximum(PIXEL_WEIGHT * activity + NEIGHBORHOOD_WEIGHT * blur_binomial(activity, radius), 0) + TILE_WEIGHT


def _iter_subbands(images: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the radius and the coefficients of each subband. They add up to `images`, (images, rows, cols).

    Each level has a subband for vertical and one for horizontal edges. The last subband is the low-pass residual.
    """
    for radius in LEVEL_RADII:
        vertical_blur, horizontal_blur = blur_axis(images, radius, -2), blur_axis(images, radius, -1)
        low_pass = blur_axis(vertical_blur, radius, -1)
        detail = images - low_pass
        vertical_edges = np.subtract(vertical_blur, horizontal_blur, out=vertical_blur)
        vertical_edges += detail
        vertical_edges *= 0.5
        detail -= vertical_edges
        yield radius, vertical_edges
        yield radius, detail
        images = low_pass
    yield LEVEL_RADII[-1], images


def _compute_noise_gains(spatial_correlation: float) -> list[float]:
    """Return the variance of each subband for noise of unit variance, whose autocorrelation is Gaussian."""
    lags = np.arange(-8, 9)
    autocorrelation = spatial_correlation ** ((lags[:, None] - lags) ** 2.0)
    impulse = np.outer(lags == 0, lags == 0).astype(float)
    return [float(np.sum(autocorrelation @ kernel @ autocorrelation * kernel)) for _, kernel in _iter_subbands(impulse)]
