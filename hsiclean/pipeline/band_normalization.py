"""The network's input under `--network-only`: each band centered and divided by an estimate of its noise.

The estimate is Donoho and Johnstone's, the median absolute diagonal Haar coefficient. Each band's coefficients are
first regressed on those of the adjacent bands, which removes the scene's texture and leaves the noise.
"""

import math
from typing import NamedTuple

import numpy as np

from hsiclean.core.images import compute_haar_diagonal_detail
from hsiclean.core.statistics import NORMAL_MAD
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning

# The regressors are the bands within this distance on either side.
REGRESSION_RADIUS = 8
# Limits the noise that the regression fits to 5% of its variance.
MIN_COEFFICIENTS_PER_REGRESSOR = 20
# Bounds the time. The median of this many coefficients has a relative standard error under 1%.
MAX_COEFFICIENTS = 20_000
# More iterations amplify the sampling error of the variances. Empirical, on synthetic scenes of 16 and 40 bands.
DECONVOLUTION_ITERATIONS = 3
# Lower bound on the noise, relative to the band's standard deviation: about the resolution of float32.
MIN_RELATIVE_NOISE = 1e-6


class NormalizedBands(NamedTuple):
    """A cube, as `network_input.values * noise_std + mean`."""

    network_input: NetworkInput
    mean: np.ndarray  # (bands, 1, 1) float64, in the cube's units
    noise_std: np.ndarray  # (bands, 1, 1) float64, in the cube's units; always positive


def normalize_bands(cube: np.ndarray, pixel_mask: np.ndarray) -> NormalizedBands:
    """Scale each band to unit noise, without correcting any artifact.

    Parameters
    ----------
    cube : (bands, rows, cols) finite float array, in any units.
    pixel_mask : (rows, cols) bool array, True where the pixel has data. At least one must.
    """
    mean = cube.mean((1, 2), np.float64, keepdims=True, where=pixel_mask)
    values = np.empty(cube.shape, np.float32)
    # Standardizing first keeps every later step within float32's range and precision, whatever the units.
    band_std = np.empty_like(mean)
    for index, band in enumerate(cube):
        centered = np.where(pixel_mask, band - mean[index], 0)
        band_std[index] = centered.std(where=pixel_mask) or np.finfo(np.float32).tiny
        values[index] = centered / band_std[index]
    relative_noise = np.maximum(estimate_band_noise_std(values, pixel_mask), MIN_RELATIVE_NOISE)
    values /= relative_noise[:, None, None].astype(np.float32)
    conditioning = compute_conditioning(relative_noise**-2 - 1, 0)
    network_input = NetworkInput(values, np.broadcast_to(np.float32(1), values.shape), conditioning)
    return NormalizedBands(network_input, mean, band_std * relative_noise[:, None, None])


def estimate_band_noise_std(cube: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
    """Estimate the standard deviation of each band's white noise.

    Parameters
    ----------
    cube : (bands, rows, cols) finite float array.
    pixel_mask : (rows, cols) bool array, True where the pixel has data.

    Returns
    -------
    (bands,) float64 array, in the units of `cube`. It is 0 if no 2 x 2 block of pixels has data.
    """
    detail = compute_haar_diagonal_detail(cube, pixel_mask)
    band_count = len(cube)
    if not detail.size:
        return np.zeros(band_count)
    detail = detail[:, :: math.ceil(detail.shape[1] / MAX_COEFFICIENTS)].astype(np.float64)
    coefficient_count = detail.shape[1]
    radius = min(REGRESSION_RADIUS, coefficient_count // (2 * MIN_COEFFICIENTS_PER_REGRESSOR))
    gram = detail @ detail.T
    residual_variance = np.zeros(band_count)
    squared_weights = np.eye(band_count)
    for band in range(band_count):
        neighbors = np.r_[max(band - radius, 0) : band, band + 1 : min(band + radius + 1, band_count)]
        weights = np.linalg.pinv(gram[np.ix_(neighbors, neighbors)], hermitian=True) @ gram[neighbors, band]
        residual = detail[band] - weights @ detail[neighbors]
        unfitted_fraction = 1 - neighbors.size / coefficient_count
        residual_variance[band] = (np.median(abs(residual)) / NORMAL_MAD) ** 2 / unfitted_fraction
        squared_weights[band, neighbors] = weights**2
    # A residual also contains the regressors' noise: residual_variance = squared_weights @ noise_variance.
    # Multiplicative updates solve that system approximately, and keep the variances from becoming negative.
    noise_variance = residual_variance.copy()
    for _ in range(DECONVOLUTION_ITERATIONS):
        noise_variance *= residual_variance / np.maximum(squared_weights @ noise_variance, np.finfo(float).tiny)
    return np.sqrt(noise_variance)
