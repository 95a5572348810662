"""Basic noise models: Gaussian and shot noise, stripes, dead lines and impulses.

Each `add_` function is a `NoiseStep`. It modifies a (bands, rows, cols) float cube in place, and expects clean values
from about 0 to 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hsiclean.core.windows import Window

Rng = np.random.Generator

# The DIBD paper states noise standard deviations on an 8-bit scale.
SIGMA_SCALE = 255
BAND_LEVEL_KNOT_COUNT = 6
# For pushbroom noise: the probability that a sample is hot, and that a detector element is dead.
HOT_PIXEL_RATE = 0.002
DEAD_DETECTOR_RATE = 0.005


class NoiseContext(NamedTuple):
    """The random generators and the position of one window of a scene.

    Windows get consistent band levels and detector artifacts if their `sensor_rng` starts in the same state.
    """

    sensor_rng: Rng  # draws the properties of bands and detectors
    sample_rng: Rng  # draws the noise that is independent between samples
    scene_shape: tuple[int, ...]  # (rows, cols) of the full scene
    window: Window

    @property
    def row_slice(self) -> slice:
        return self.window.slices[0]

    @property
    def col_slice(self) -> slice:
        return self.window.slices[1]

    @property
    def detector_count(self) -> int:
        """The number of cross-track detector elements: one per column of the full scene."""
        return self.scene_shape[1]

    @property
    def pixel_coordinates(self) -> np.ndarray:
        """(2, rows, cols) int array: the row and column in the scene of each pixel of the window."""
        return np.mgrid[self.window.slices]


NoiseStep = Callable[[np.ndarray, NoiseContext], None]


def draw_white_noise(shape: tuple[int, ...], rng: Rng) -> np.ndarray:
    """Return a float32 array of `shape`, with independent standard normal values."""
    return rng.standard_normal(shape, np.float32)


def draw_smooth_band_levels(band_count: int, min_level: float, max_level: float, rng: Rng) -> np.ndarray:
    """Draw a positive curve that varies smoothly over the bands, like a sensor's spectral response.

    Returns
    -------
    (band_count,) float32 array from `min_level` to `max_level`, interpolated between log-uniform knots.
    """
    log_knots = rng.uniform(np.log(min_level), np.log(max_level), BAND_LEVEL_KNOT_COUNT)
    band_positions = np.linspace(0, BAND_LEVEL_KNOT_COUNT - 1, band_count)
    log_levels = np.interp(band_positions, np.arange(BAND_LEVEL_KNOT_COUNT), log_knots)
    return np.exp(log_levels).astype(np.float32)


def add_gaussian_noise(cube: np.ndarray, context: NoiseContext, *, min_sigma: float, max_sigma: float) -> None:
    """Add white noise. Each band's standard deviation is uniform from `min_sigma` / 255 to `max_sigma` / 255."""
    for band in cube:
        noise_std = context.sensor_rng.uniform(min_sigma, max_sigma) / SIGMA_SCALE
        band += noise_std * draw_white_noise(band.shape, context.sample_rng)


def _choose_affected_bands(cube: np.ndarray, rng: Rng) -> list[np.ndarray]:
    """Return views of a random third of the bands."""
    return [cube[band] for band in rng.choice(len(cube), len(cube) // 3, replace=False)]


def _choose_affected_columns(col_count: int, rng: Rng) -> np.ndarray:
    """Return the indices of a random 5 to 15% of the columns."""
    affected_count = round(col_count * rng.uniform(0.05, 0.15))
    return rng.choice(col_count, affected_count, replace=False)


def add_stripes(cube: np.ndarray, context: NoiseContext) -> None:
    """Add offsets of up to 0.25 in magnitude to 5 to 15% of the columns, in a third of the bands."""
    for band in _choose_affected_bands(cube, context.sensor_rng):
        striped_columns = _choose_affected_columns(context.detector_count, context.sensor_rng)
        offsets = np.zeros(context.detector_count)
        offsets[striped_columns] = context.sensor_rng.uniform(-0.25, 0.25, striped_columns.size)
        band += offsets[context.col_slice]


def add_dead_lines(cube: np.ndarray, context: NoiseContext) -> None:
    """Set 5 to 15% of the columns to 0, in a third of the bands."""
    for band in _choose_affected_bands(cube, context.sensor_rng):
        dead_mask = np.zeros(context.detector_count, bool)
        dead_mask[_choose_affected_columns(context.detector_count, context.sensor_rng)] = True
        band[:, dead_mask[context.col_slice]] = 0


def add_impulses(cube: np.ndarray, context: NoiseContext, *, random_valued: bool = False) -> None:
    """Replace 10 to 70% of the samples in a third of the bands, by 0 or 1, or if `random_valued` by a value between."""
    for band in _choose_affected_bands(cube, context.sensor_rng):
        uniform_draws = context.sample_rng.random(band.shape)
        impulse_rate = context.sensor_rng.uniform(0.1, 0.7)
        impulse_mask = uniform_draws < impulse_rate
        values = context.sample_rng.random(np.count_nonzero(impulse_mask))
        band[impulse_mask] = values if random_valued else values.round()


def add_shot_noise(
    cube: np.ndarray, context: NoiseContext, draw_unit_noise: Callable[[], np.ndarray] | None = None
) -> None:
    """Add shot noise and read noise, in the Gaussian approximation: the variance is linear in the signal.

    Parameters
    ----------
    cube : (bands, rows, cols) float array, modified in place. 1 is a full well, of 100 to 4,000 electrons.
    context : the random generators and the position of `cube` in its scene.
    draw_unit_noise : returns the (rows, cols) noise of one band before scaling. The default is white, of variance 1.
    """
    read_noise_electrons = context.sensor_rng.uniform(2, 8)
    full_wells = draw_smooth_band_levels(len(cube), 100, 4000, context.sensor_rng)
    for band, full_well in zip(cube, full_wells, strict=True):
        signal_electrons = np.maximum(band, 0) * full_well
        noise_std = np.sqrt(signal_electrons + read_noise_electrons**2) / full_well
        unit_noise = draw_unit_noise() if draw_unit_noise else draw_white_noise(band.shape, context.sample_rng)
        band += noise_std * unit_noise


def add_pushbroom_artifacts(cube: np.ndarray, context: NoiseContext) -> None:
    """Apply a gain and an offset per detector element, and add hot pixels and dead elements."""
    sensor_rng = context.sensor_rng
    sample_rng = context.sample_rng
    gain_std = sensor_rng.uniform(0.005, 0.03)
    offset_std = sensor_rng.uniform(0.003, 0.015)
    for band in cube:
        gains = sensor_rng.normal(1, gain_std, context.detector_count)
        offsets = sensor_rng.normal(0, offset_std, context.detector_count)
        band[:] = band * gains[context.col_slice] + offsets[context.col_slice]
        hot_mask = sample_rng.random(band.shape) < HOT_PIXEL_RATE
        band[hot_mask] += sample_rng.uniform(0.2, 1.5, np.count_nonzero(hot_mask))
        dead_mask = sensor_rng.random(context.detector_count) < DEAD_DETECTOR_RATE
        band[:, dead_mask[context.col_slice]] = 0
