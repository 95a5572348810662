"""Sensor artifacts of real products: they vary along the track, are correlated between bands, or were resampled.

Each `add_` function is a `NoiseStep`. It modifies a (bands, rows, cols) float cube in place, and expects clean values
from about 0 to 1. Rows run along the track, and each column is one detector element.
"""

import numpy as np
from scipy import ndimage

from hsiclean.evaluation.simulation.noise import NoiseContext, add_shot_noise, draw_white_noise
from hsiclean.evaluation.simulation.ortho import OrthoGeometry

# Offset drift is a sum of this many low-frequency sinusoids.
DRIFT_SINUSOID_COUNT = 6
# Sensor pixels that are simulated on each side of a window, to cover the support of the interpolation kernel.
INTERPOLATION_MARGIN = 4


def add_offset_drift(cube: np.ndarray, context: NoiseContext) -> None:
    """Add an offset per detector element that varies slowly along the track."""
    sensor_rng = context.sensor_rng
    rows = np.arange(context.scene_shape[0])[context.row_slice, None]
    drift_std = sensor_rng.uniform(0.005, 0.02)
    correlation_length = sensor_rng.uniform(8, 40)  # in rows
    for band in cube:
        phases = rows * sensor_rng.normal(0, 1 / (1.4 * correlation_length), DRIFT_SINUSOID_COUNT)
        basis = drift_std / DRIFT_SINUSOID_COUNT**0.5 * np.concatenate([np.cos(phases), np.sin(phases)], 1)
        coefficients = draw_white_noise((2 * DRIFT_SINUSOID_COUNT, context.detector_count), sensor_rng)
        band += basis @ coefficients[:, context.col_slice]


def add_partial_stripes(cube: np.ndarray, context: NoiseContext) -> None:
    """Add an offset to 1 to 5% of the detector elements, each over a random interval of rows."""
    sensor_rng = context.sensor_rng
    row_count, detector_count = context.scene_shape
    striped_fraction = sensor_rng.uniform(0.01, 0.05)
    rows = np.arange(row_count)[context.row_slice, None]
    for band in cube:
        intervals = np.sort(sensor_rng.integers(0, row_count, (2, detector_count)), 0)
        start_rows, stop_rows = intervals[:, context.col_slice]
        offsets = sensor_rng.uniform(-0.2, 0.2, detector_count)
        offsets *= sensor_rng.random(detector_count) < striped_fraction
        band += offsets[context.col_slice] * ((rows >= start_rows) & (rows < stop_rows))


def add_slit_stripes(cube: np.ndarray, context: NoiseContext) -> None:
    """Apply a gain per column that varies slowly over the bands, as a non-uniform entrance slit does."""
    sensor_rng = context.sensor_rng
    knots = np.linspace(0, 1, 4)
    band_positions = np.linspace(0, 1, len(cube))
    basis = np.exp(-8 * (band_positions[:, None] - knots) ** 2)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    unit_gain_errors = basis @ draw_white_noise((knots.size, context.detector_count), sensor_rng)
    gain_std = sensor_rng.uniform(0.005, 0.03)
    cube *= 1 + gain_std * unit_gain_errors[:, None, context.col_slice]


def add_flat_field_error(cube: np.ndarray, context: NoiseContext) -> None:
    """Apply a gain per detector element: photo-response non-uniformity, and dust that shades a few elements."""
    sensor_rng = context.sensor_rng
    focal_plane_shape = (len(cube), context.detector_count)
    dust_mask = sensor_rng.random(focal_plane_shape) < 0.003
    dust_attenuation = ndimage.gaussian_filter(dust_mask.astype(np.float64), (1.5, 0.7))
    gain_std = sensor_rng.uniform(0.003, 0.015)
    gains = 1 + gain_std * draw_white_noise(focal_plane_shape, sensor_rng) - dust_attenuation
    cube *= gains[:, None, context.col_slice]


def add_row_banding(cube: np.ndarray, context: NoiseContext) -> None:
    """Add a dark offset per row, which all bands of a spectrometer share. There are one to three spectrometers."""
    sensor_rng = context.sensor_rng
    spectrometer_count = sensor_rng.integers(1, 4)
    for spectrometer_bands in np.array_split(cube, spectrometer_count):
        offset_std = sensor_rng.uniform(0.003, 0.015)
        row_offsets = sensor_rng.normal(0, offset_std, (context.scene_shape[0], 1))
        spectrometer_bands += row_offsets[context.row_slice]


def add_periodic_noise(cube: np.ndarray, context: NoiseContext) -> None:
    """Add electrical interference: a plane wave whose phase advances as the bands are read out."""
    sensor_rng = context.sensor_rng
    rows, cols = context.pixel_coordinates
    angle_radians = sensor_rng.uniform(0, np.pi)
    frequency = sensor_rng.uniform(0.4, 2.5)  # in radians per pixel
    amplitude = sensor_rng.uniform(0.005, 0.03)
    phase_step = sensor_rng.uniform(2, 15) / len(cube)  # in radians per band
    phases = frequency * (rows * np.sin(angle_radians) + cols * np.cos(angle_radians))
    for band_index, band in enumerate(cube):
        band += amplitude * np.sin(phases + band_index * phase_step)


def add_cosmic_rays(cube: np.ndarray, context: NoiseContext) -> None:
    """Add cosmic-ray hits. Each deposits charge along a random walk over adjacent bands and columns of one row."""
    sample_rng = context.sample_rng
    band_count, _, col_count = cube.shape
    hit_rate = context.sensor_rng.uniform(2e-4, 2e-3)
    hit_count = sample_rng.poisson(hit_rate * cube.size)
    bands, rows, cols = (sample_rng.integers(0, length, hit_count) for length in cube.shape)
    charges = 0.1 * np.minimum(1 + sample_rng.pareto(1.2, hit_count), 50)
    for _ in range(3):
        np.add.at(cube, (np.clip(bands, 0, band_count - 1), rows, np.clip(cols, 0, col_count - 1)), charges)
        bands, cols = np.array([bands, cols]) + sample_rng.integers(-1, 2, (2, hit_count))
        remaining_fractions = sample_rng.random(hit_count)
        continues = sample_rng.random(hit_count) < 0.6
        charges = charges * remaining_fractions * continues


def add_odd_even_noise(cube: np.ndarray, context: NoiseContext) -> None:
    """Add the noise of two readout amplifiers: one shared by the odd bands, and one by the even bands."""
    noise_std = context.sensor_rng.uniform(0.003, 0.01)
    for amplifier_bands in (cube[::2], cube[1::2]):
        amplifier_bands += noise_std * draw_white_noise(cube.shape[1:], context.sample_rng)


def add_smile_corrected_noise(cube: np.ndarray, context: NoiseContext) -> None:
    """Add shot noise after smile correction, which mixes adjacent bands increasingly toward the swath's edges."""
    noise = cube.copy()
    add_shot_noise(noise, context)
    noise -= cube
    edge_shift = context.sensor_rng.uniform(0.2, 0.6)  # in bands
    spectral_shifts = edge_shift * np.linspace(-1, 1, context.detector_count) ** 2
    cube += noise
    cube[:-1] += spectral_shifts[context.col_slice].astype(np.float32) * np.diff(noise, axis=0)


def add_orthorectified_noise(cube: np.ndarray, context: NoiseContext, *, interpolation_order: int) -> None:
    """Add detector gains, offsets and shot noise that are drawn on the sensor grid and resampled to the cube's grid."""
    sensor_rng = context.sensor_rng
    geometry = OrthoGeometry.draw_random(interpolation_order, sensor_rng)
    # The swath is wide enough to cover the scene at any rotation.
    detector_count = sum(context.scene_shape) + 4 * INTERPOLATION_MARGIN
    sensor_coordinates = geometry.compute_sensor_coordinates(
        (0, detector_count), context.scene_shape, context.pixel_coordinates
    )

    gain_std = sensor_rng.uniform(0.005, 0.03)
    offset_std = sensor_rng.uniform(0.003, 0.015)
    error_stds = np.array([[gain_std], [offset_std]], np.float32)
    for band in cube:
        detector_errors = error_stds * draw_white_noise((2, detector_count), sensor_rng)
        gain_error, offset = geometry.resample_images(detector_errors, sensor_coordinates[1:])
        band += gain_error * band + offset

    # Shot noise is drawn only for the patch of the sensor grid that covers this window.
    patch_origin = np.floor(sensor_coordinates.min((1, 2), keepdims=True))
    patch_coordinates = sensor_coordinates - patch_origin + INTERPOLATION_MARGIN
    patch_shape = tuple(patch_coordinates.max((1, 2)).astype(int) + INTERPOLATION_MARGIN)

    def draw_resampled_noise() -> np.ndarray:
        patch_noise = draw_white_noise((1, *patch_shape), context.sample_rng)
        return geometry.resample_images(patch_noise, patch_coordinates)[0]

    add_shot_noise(cube, context, draw_resampled_noise)
