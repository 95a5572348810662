"""Inference of a network whose input is bands: in overlapping groups of bands, within the SNR range of its training.

Such a network is trained on noise of at least about 1% of a band's range, and its own error is of that order. In a
real cube the leading principal components exceed the noise hundreds of times, so that error would exceed the noise.
Those components are therefore attenuated before inference. This does not affect cubes with the paper's noise levels.
"""

from collections.abc import Callable

import numpy as np

from hsiclean.core.statistics import compute_principal_axes
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning

# The 3-D activations grow with the band count, so bands are processed in groups of about the training patches' depth.
GROUP_BAND_COUNT = 32
GROUP_OVERLAP = 4
# Upper bound on a principal component's standard deviation, in noise standard deviations. In a single band, the noise
# is then 0.8% of the range of 5 standard deviations: twice the resolution of bfloat16, in which the network is trained.
MAX_COMPONENT_SNR = 25.0


def compute_attenuation(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the linear map that limits every principal component to `MAX_COMPONENT_SNR`.

    Parameters
    ----------
    covariance : (bands, bands) covariance of the noisy bands, in units of the noise variance.

    Returns
    -------
    attenuation : (bands, bands) symmetric float32 matrix; the identity if no component exceeds the limit.
    signal_variance : (bands,) variance of the attenuated bands, minus that of the noise.
    """
    variances, axes = compute_principal_axes(covariance)
    gains = MAX_COMPONENT_SNR / np.sqrt(np.maximum(variances, MAX_COMPONENT_SNR**2))
    attenuation = np.eye(len(covariance)) - (axes * (1 - gains)) @ axes.T
    return attenuation.astype(np.float32), axes**2 @ (variances * gains**2) - 1


def compute_band_covariance(values: np.ndarray) -> np.ndarray:
    """Return the (bands, bands) float64 covariance of `values` (bands, ...) over its pixels."""
    return np.atleast_2d(np.cov(values.reshape(len(values), -1), bias=True))


def predict_band_noise(engine: Callable[[NetworkInput], np.ndarray], tile: NetworkInput) -> np.ndarray:
    """Return the noise that `engine` removes from one `tile`, as a float32 array shaped and scaled like its values."""
    noise = np.empty_like(tile.values)
    for start in range(0, len(noise), GROUP_BAND_COUNT):
        stop = start + GROUP_BAND_COUNT
        read_start = max(start - GROUP_OVERLAP, 0)
        group = NetworkInput(*(field[read_start : stop + GROUP_OVERLAP] for field in tile))
        noise[start:stop] = _predict_group_noise(engine, group)[start - read_start : stop - read_start]
    return noise


def _predict_group_noise(engine: Callable[[NetworkInput], np.ndarray], group: NetworkInput) -> np.ndarray:
    centered = group.values - group.values.mean((1, 2), keepdims=True)
    attenuation, signal_variance = compute_attenuation(compute_band_covariance(centered))
    attenuated = np.tensordot(attenuation, centered, 1)
    conditioning = compute_conditioning(signal_variance, group.conditioning[0, 1])
    batch = NetworkInput(attenuated[None], np.ascontiguousarray(group.noise_std[None]), conditioning[None])
    # An attenuated component has less noise than `noise_std` specifies, so its predicted noise is attenuated too.
    return np.tensordot(attenuation, attenuated - engine(batch)[0], 1)
