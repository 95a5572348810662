"""The input of a denoiser: channels scaled to unit noise variance, with a description of that noise."""

from typing import NamedTuple

import numpy as np

CONDITIONING_SIZE = 2
# The names of the fields of `NetworkInput` in an exported graph. They are a stored format.
ONNX_INPUT_NAMES = ("values", "noise", "traits")


class NetworkInput(NamedTuple):
    """Spectral components or bands ("channels"), each centered and divided by its typical noise standard deviation.

    A batch has an additional leading axis in every field.

    Attributes
    ----------
    values : (channels, rows, cols) float32 array, in units of the typical noise standard deviation.
    noise_std : (channels, rows, cols) float32 array, in the same units: about 1, and 0 in the channels of a guide.
    conditioning : (channels, CONDITIONING_SIZE) float32 array, from `compute_conditioning`.
    """

    values: np.ndarray
    noise_std: np.ndarray
    conditioning: np.ndarray


def compute_conditioning(signal_variance: np.ndarray, spatial_correlation: float) -> np.ndarray:
    """Return the per-channel constants that a network is conditioned on.

    Parameters
    ----------
    signal_variance : (channels,) array, in units of the noise variance. Negative estimates count as 0.
    spatial_correlation : correlation coefficient of the noise in adjacent pixels.

    Returns
    -------
    (channels, CONDITIONING_SIZE) float32 array: the log standard deviation of signal plus noise, and
    `spatial_correlation`.
    """
    log_std = 0.5 * np.log1p(np.maximum(signal_variance, 0))
    return np.stack([log_std, np.full_like(log_std, spatial_correlation)], 1).astype(np.float32)


def get_signal_variance(conditioning: np.ndarray) -> np.ndarray:
    """Return the (channels,) signal variance, in units of the noise variance, that `conditioning` encodes."""
    return np.expm1(2 * conditioning[:, 0])
