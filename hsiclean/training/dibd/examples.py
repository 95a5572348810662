"""Training scenes with simulated Gaussian noise, in the form in which the pipeline passes a scene to a network.

The probabilities and ranges in this module define the training distribution. They are design choices, not estimates.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from hsiclean.core.statistics import compute_principal_axes
from hsiclean.denoisers.guide_channels import add_guide_channels
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning
from hsiclean.evaluation.simulation.noise import Rng, draw_smooth_band_levels, draw_white_noise
from hsiclean.evaluation.simulation.scenes import draw_texture
from hsiclean.training.corpus import MAX_PHOTO_BANDS

MAX_COMPONENTS = 20
# About the smallest signal variance, in noise variances, at which the pipeline retains a component.
MIN_COMPONENT_VARIANCE = 0.04


@dataclass(frozen=True)
class TrainingScene:
    """The channels from which patches are cut."""

    network_input: NetworkInput
    channel_count: int  # the number of leading channels that the pipeline would retain
    # Like `network_input.values`. None if those values are clean: each patch then gets its own noise.
    target: np.ndarray | None = None


def draw_band_noise_std(band_count: int, noise_range: tuple[float, float], rng: Rng) -> np.ndarray:
    """Draw standard deviations around one level: equal in all bands, independent, or varying smoothly.

    Parameters
    ----------
    noise_range : the bounds of the level, on the paper's scale of 0 to 255. A narrow range gives equal values.

    Returns
    -------
    (bands,) float32 array, for a cube with a range of 1.
    """
    min_level, max_level = noise_range
    log_position = rng.random() ** 0.8  # from 0 to 1 on a logarithmic scale, skewed toward high levels
    level = min_level * (max_level / min_level) ** log_position
    profiles = (
        np.ones(band_count),
        rng.uniform(0.25, 1.75, band_count),
        draw_smooth_band_levels(band_count, 0.4, 2.5, rng),
    )
    profile = profiles[rng.integers(3) if max_level > 3 * min_level else 0]
    return (level / 255 * profile).astype(np.float32)


def create_gaussian_scene(
    clean: np.ndarray, band_noise_std: np.ndarray, input_space: str, is_heteroscedastic: bool, rng: Rng
) -> TrainingScene:
    """Return a clean scene in units of the noise that its patches will get.

    Parameters
    ----------
    clean : (bands, rows, cols) float32 array, with values from 0 to 1.
    band_noise_std : (bands,) float32 array, in the units of `clean`.
    input_space : "components" or "bands".
    is_heteroscedastic : whether the noise variance may differ between pixels.
    """
    band_count, rows, cols = clean.shape
    spectra = clean.reshape(band_count, -1)
    channels = (spectra - spectra.mean(1, keepdims=True)) / band_noise_std[:, None]
    band_weights = np.eye(band_count, dtype=np.float32)
    channel_count = band_count
    if input_space == "components":
        subsample = channels[:, ::2]
        variances, axes = compute_principal_axes(subsample @ subsample.T / subsample.shape[1])
        projection = np.ascontiguousarray(axes[:, :MAX_COMPONENTS].T)
        channels = projection @ channels
        band_weights = projection**2
        channel_count = min(int(np.count_nonzero(variances > MIN_COMPONENT_VARIANCE)) + 1, len(channels))
    noise_variance = _draw_noise_variance(clean, band_weights, rng) if is_heteroscedastic else np.ones_like(channels)
    noise_std = np.sqrt(noise_variance).reshape(-1, rows, cols).astype(np.float32)
    conditioning = compute_conditioning(channels.var(1), 0)
    return TrainingScene(NetworkInput(channels.reshape(-1, rows, cols), noise_std, conditioning), channel_count)


def _draw_noise_variance(clean: np.ndarray, band_weights: np.ndarray, rng: Rng) -> np.ndarray:
    """Return the (channels, pixels) relative variance, for channels that mix the bands by `band_weights`."""
    band_count, rows, cols = clean.shape
    variate = rng.random()
    if variate < 0.5:
        return np.ones((len(band_weights), rows * cols))
    if variate < 0.6:
        # A region with its own noise level: a dark background, part of a mosaic, or a bright object.
        field = ndimage.gaussian_filter(draw_white_noise((rows, cols), rng), rng.uniform(3, 20))
        region_mask = field > np.quantile(field, rng.uniform(0.1, 0.9))
        variance_map = np.where(region_mask, 10 ** rng.uniform(-1.6, 1.2), 1)
        return np.ones((len(band_weights), 1)) * variance_map.ravel()
    if variate < 0.85:
        # Photon noise and read noise.
        variance = clean.reshape(band_count, -1) + np.float32(10 ** rng.uniform(-2.3, -0.5))
        return band_weights @ (variance / variance.mean(1, keepdims=True))
    # Imputed samples, at random pixels or along columns, in a third of the bands.
    affected_bands = rng.permutation(band_count)[: 1 + band_count // 3]
    mask_shape = (affected_bands.size, rows if variate < 0.95 else 1, cols)
    missing_mask = rng.random(mask_shape) < rng.uniform(0.05, 0.6, (affected_bands.size, 1, 1))
    missing_mask = np.broadcast_to(missing_mask, (affected_bands.size, rows, cols)).reshape(affected_bands.size, -1)
    return 1 / np.maximum(1 - band_weights[:, affected_bands] @ missing_mask, 0.25)


def split_cube_and_guide(clean: np.ndarray, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Return a cube and a guide, both (bands, rows, cols) in the units of `clean`, which has at least 2 bands.

    The guide is a photograph's other bands, or broad bands of a cube. Some guides are misregistered or unrelated.
    """
    if len(clean) <= MAX_PHOTO_BANDS:
        target_band = len(clean) - 1 if rng.random() < 0.75 else rng.integers(len(clean))
        guide = np.delete(clean, target_band, 0)
        clean = clean[target_band : target_band + 1]
        if rng.random() < 0.15:
            guide = guide.mean(0, keepdims=True)
    else:
        guide_range = clean[: max(4, int(len(clean) * rng.uniform(0.15, 1)))]
        guide = np.stack([group.mean(0) for group in np.array_split(guide_range, rng.choice([1, 3, 3, 3, 4]))])
        if rng.random() < 0.4:
            clean = clean[rng.integers(len(clean) // 3, len(clean))][None]
    variate = rng.random()
    if variate < 0.08:
        guide = ndimage.shift(guide, (0, *rng.uniform(-3, 3, 2)), order=1, mode="nearest")
    elif variate < 0.12:
        guide = np.stack([draw_texture(len(band), band.shape[1], rng) for band in guide])
    return clean, guide + np.float32(rng.uniform(0, 0.004)) * draw_white_noise(guide.shape, rng)


def add_guide(scene: TrainingScene, guide: np.ndarray) -> TrainingScene:
    """Return the clean `scene` with the channels of `guide` (bands, rows, cols) before its own."""
    guided_input, _ = add_guide_channels(scene.network_input, guide)
    guide_channel_count = len(guided_input.values) - len(scene.network_input.values)
    return TrainingScene(guided_input, scene.channel_count + guide_channel_count)
