"""Random patches of a training scene, with noise and data augmentation.

The probabilities and ranges in this module define the training distribution. They are design choices, not estimates.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.images import compute_haar_diagonal_detail
from hsiclean.denoisers.band_groups import compute_attenuation, compute_band_covariance
from hsiclean.denoisers.network_input import compute_conditioning, get_signal_variance
from hsiclean.evaluation.simulation.noise import Rng, draw_white_noise
from hsiclean.evaluation.simulation.ortho import OrthoGeometry
from hsiclean.training.dibd.examples import TrainingScene

# The fraction of augmented patches that are resampled together with their noise, as by orthorectification.
RESAMPLED_FRACTION = 0.2


class Patch(NamedTuple):
    """The fields of `NetworkInput`, and the expected output, shaped like `values`. A batch has a leading axis."""

    values: np.ndarray
    noise_std: np.ndarray
    conditioning: np.ndarray
    target: np.ndarray


def extract_patch(scene: TrainingScene, channel_indices: np.ndarray, size: int, rng: Rng) -> Patch:
    """Return a patch of `size` x `size` pixels of the channels `channel_indices`, at a random position and rotation."""
    values, noise_std, conditioning, target = _crop_randomly(scene, channel_indices, size, rng)
    if scene.target is None:
        values = values + noise_std * draw_white_noise(values.shape, rng)
    return Patch(values, noise_std, conditioning, target)


def extract_band_patch(scene: TrainingScene, channel_indices: np.ndarray, size: int, rng: Rng) -> Patch:
    """Like `extract_patch`, with the attenuation and conditioning that `band_groups` applies at inference."""
    values, noise_std, conditioning, target = extract_patch(scene, channel_indices, size, rng)
    covariance = compute_band_covariance(scene.network_input.values[channel_indices, ::2, ::2])
    if scene.target is None:
        covariance += np.diag(np.square(scene.network_input.noise_std[channel_indices, ::2, ::2]).mean((1, 2)))
    attenuation, signal_variance = compute_attenuation(covariance)
    conditioning = compute_conditioning(signal_variance, conditioning[0, 1])
    return Patch(np.tensordot(attenuation, values, 1), noise_std, conditioning, np.tensordot(attenuation, target, 1))


def extract_component_patch(scene: TrainingScene, channel_indices: np.ndarray, size: int, rng: Rng) -> Patch:
    """Like `extract_patch`, with a random sign per component. A clean scene also gets random gains and resampling."""
    values, noise_std, conditioning, target = _crop_randomly(scene, channel_indices, size, rng)
    count = len(channel_indices)
    signs = rng.choice(np.array([-1, 1], np.float32), (count, 1, 1))
    if scene.target is not None:
        return Patch(values * signs, noise_std, conditioning, target * signs)
    gains = np.exp(rng.normal(0, 0.2) + rng.normal(0, 0.12, count)).astype(np.float32)
    target, noise_std, unit_noise, correlation = _draw_noise(values * signs * gains[:, None, None], noise_std, rng)
    # At inference the noise level and the signal variance are estimates, so both are perturbed.
    unit_noise *= np.exp(rng.normal(0, 0.015, (count, 1, 1))).astype(np.float32)
    signal_variance = get_signal_variance(conditioning) * gains**2 * np.exp(rng.normal(0, 0.2, count))
    conditioning = compute_conditioning(signal_variance + rng.normal(0, 0.015), correlation)
    return Patch(target + noise_std * unit_noise, noise_std, conditioning, target)


def _crop_randomly(scene: TrainingScene, channel_indices: np.ndarray, size: int, rng: Rng) -> Patch:
    """Return a random crop with one of the eight symmetries of a square. It adds no noise to a clean scene."""
    values, noise_std, conditioning = scene.network_input
    row_indices = _draw_line_indices(values.shape[1], size, rng)
    col_indices = _draw_line_indices(values.shape[2], size, rng)
    is_transposed = rng.random() < 0.5
    top, left = row_indices.min(), col_indices.min()

    def crop(channels: np.ndarray) -> np.ndarray:
        window = channels[channel_indices, top : top + size, left : left + size]
        window = window[:, row_indices - top][:, :, col_indices - left]
        return window.transpose(0, 2, 1) if is_transposed else window

    cropped_values = crop(values)
    target = cropped_values if scene.target is None else crop(scene.target)
    return Patch(cropped_values, crop(noise_std), conditioning[channel_indices], target)


def _draw_line_indices(length: int, size: int, rng: Rng) -> np.ndarray:
    """Return `size` consecutive indices, ascending or descending, reflected at the end if `length` is smaller."""
    indices = np.pad(np.arange(length), (0, max(size - length, 0)), mode="symmetric")
    start = rng.integers(indices.size - size + 1)
    return indices[start : start + size][:: rng.choice([-1, 1])]


def _draw_noise(clean: np.ndarray, noise_std: np.ndarray, rng: Rng) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Draw white noise, and for some patches resample it together with `clean` and `noise_std`.

    Returns the clean patch, its noise map, the unit-variance noise, and the noise's spatial correlation as the
    pipeline would estimate it.
    """
    unit_noise = draw_white_noise(clean.shape, rng)
    if rng.random() > RESAMPLED_FRACTION:
        return clean, noise_std, unit_noise, 0.0
    shape = clean.shape[1:]
    geometry = OrthoGeometry.draw_random(int(rng.choice([0, 0, 1, 1, 3])), rng)
    if rng.random() < 0.2:
        geometry = geometry._replace(angle_radians=rng.normal(0, 0.02), zoom=rng.uniform(1, 1.6))
    coordinates = geometry.compute_sensor_coordinates(shape, shape) + rng.random((2, 1, 1))
    unit_noise = geometry.resample_images(unit_noise, coordinates, "grid-wrap")
    unit_noise /= unit_noise.std()
    detail_variance = compute_haar_diagonal_detail(unit_noise, np.ones(shape, bool)).var()
    correlation = max(1 - float(np.sqrt(detail_variance)), 0)
    noise_std = geometry._replace(interpolation_order=0).resample_images(noise_std, coordinates)
    if geometry.interpolation_order == 1 and rng.random() < 0.7:
        # Bilinear weights reduce the noise between the sensor's pixels. With enough bands, the pipeline detects that.
        fraction = coordinates % 1
        moire = 1.5 * np.sqrt((fraction**2 + (1 - fraction) ** 2).prod(0)).astype(np.float32)
        noise_std = noise_std * moire
        unit_noise = unit_noise / moire
    return geometry.resample_images(clean, coordinates), noise_std, unit_noise, correlation
