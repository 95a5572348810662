"""Simulated orthorectification: resampling from the sensor grid to a map grid."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from hsiclean.evaluation.simulation.noise import Rng

ROLL_SINUSOID_COUNT = 3


class OrthoGeometry(NamedTuple):
    """The mapping from a map grid to the sensor grid: a rotation, a scaling, and the platform's roll."""

    interpolation_order: int  # 0 (nearest neighbor), 1 (bilinear) or 3 (cubic spline)
    angle_radians: float  # the rotation between the grids
    zoom: float  # map pixels per sensor pixel, along each axis
    # Roll shifts each sensor row across the track by a sum of sinusoids.
    # Each is (amplitude in sensor pixels, frequency in radians per row, phase in radians).
    roll_sinusoids: tuple[tuple[float, float, float], ...]

    @classmethod
    def draw_random(cls, interpolation_order: int, rng: Rng) -> "OrthoGeometry":
        """Draw a geometry that is rotated by 4 to 42 degrees in either direction.

        Order 0 models an airborne product, whose map grid oversamples the sensor grid and whose platform rolls.
        """
        is_airborne = interpolation_order == 0
        roll_sinusoids = [
            (rng.uniform(0, 1.2), rng.uniform(0.03, 0.14), rng.uniform(0, 2 * np.pi))
            for _ in range(ROLL_SINUSOID_COUNT if is_airborne else 0)
        ]
        zoom = rng.uniform(1, 1.3 if is_airborne else 1.05)
        angle_degrees = rng.uniform(4, 42) * rng.choice([-1, 1])
        return cls(interpolation_order, np.radians(angle_degrees), zoom, tuple(roll_sinusoids))

    def compute_sensor_coordinates(
        self, swath_shape: tuple[int, ...], map_shape: tuple[int, ...], map_coordinates: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute the position of map pixels on the sensor grid. The centers of the two grids coincide.

        Parameters
        ----------
        swath_shape, map_shape : (rows, cols) of the sensor grid and of the map grid.
        map_coordinates : (2, rows, cols) int array, the map row and column of each pixel. By default, the full map.

        Returns
        -------
        (2, rows, cols) float64 array: the fractional sensor row and column of each pixel.
        """
        if map_coordinates is None:
            map_coordinates = np.indices(map_shape)
        map_center = (np.array(map_shape)[:, None, None] - 1) / 2
        row_offsets, col_offsets = (map_coordinates - map_center) / self.zoom
        cosine = np.cos(self.angle_radians)
        sine = np.sin(self.angle_radians)
        rows = row_offsets * cosine - col_offsets * sine + (swath_shape[0] - 1) / 2
        cols = row_offsets * sine + col_offsets * cosine + (swath_shape[1] - 1) / 2
        roll_offsets = sum(
            amplitude * np.sin(frequency * rows + phase) for amplitude, frequency, phase in self.roll_sinusoids
        )
        return np.array([rows, cols + roll_offsets])

    def resample_images(self, images: np.ndarray, coordinates: np.ndarray, mode: str = "mirror") -> np.ndarray:
        """Interpolate images on the sensor grid at the positions of map pixels.

        Parameters
        ----------
        images : (count, sensor rows, sensor cols) float array, or (count, sensor cols) for values per detector.
        coordinates : (axes of one image, rows, cols) float array, from `compute_sensor_coordinates`.
        mode : the boundary mode of `scipy.ndimage.map_coordinates`.

        Returns
        -------
        (count, rows, cols) array, with the dtype and units of `images`.
        """
        return np.stack(
            [ndimage.map_coordinates(image, coordinates, order=self.interpolation_order, mode=mode) for image in images]
        )
