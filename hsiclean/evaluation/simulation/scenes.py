"""Synthetic scenes under the linear mixing model.

The spatial layout is a dead-leaves model: overlapping parcels (fields, roofs and roads), each a textured mixture of
two endmembers. The ranges of the random parameters are empirical.
"""

import numpy as np
from scipy import ndimage

from hsiclean.evaluation.simulation.noise import Rng, draw_white_noise

# A scene with up to this many bands covers the visible and near infrared. With more, it adds the shortwave infrared.
MAX_VNIR_BAND_COUNT = 64
CONTINUUM_KNOT_COUNT = 9
TEXTURE_COUNT = 4


def create_wavelengths_nm(band_count: int) -> np.ndarray:
    """Return (band_count,) float64 band centers in nm: evenly spaced from 400 to 1000, or to 2500 above 64 bands."""
    return np.linspace(400, 2500 if band_count > MAX_VNIR_BAND_COUNT else 1000, band_count)


def draw_endmembers(endmember_count: int, band_count: int, rng: Rng) -> np.ndarray:
    """Draw reflectance spectra: a smooth continuum with one to four absorption features, 30% with a red edge.

    Returns
    -------
    (endmember_count, band_count) float32 array from 0 to 1, at the wavelengths of `create_wavelengths_nm`.
    """
    wavelengths = create_wavelengths_nm(band_count)
    knot_wavelengths = np.linspace(400, 2500, CONTINUUM_KNOT_COUNT)
    endmembers = np.empty((endmember_count, band_count), np.float32)
    for endmember in endmembers:
        albedo = rng.uniform(0.1, 0.5)
        knot_values = albedo * np.exp(np.cumsum(rng.normal(0, 0.25, CONTINUUM_KNOT_COUNT)))
        continuum = np.interp(wavelengths, knot_wavelengths, knot_values)
        reflectance = ndimage.gaussian_filter1d(continuum, band_count / 30, mode="nearest")
        is_vegetation = rng.random() < 0.3
        if is_vegetation:
            red_edge = 0.6 + 0.45 * np.tanh((wavelengths - 715) / 25)
            green_peak = 0.12 * np.exp(-(((wavelengths - 550) / 35) ** 2))
            reflectance *= red_edge + green_peak
        for _ in range(rng.integers(1, 5)):
            depth = rng.uniform(0, 0.5)
            center_nm = rng.choice(wavelengths)
            width_nm = rng.uniform(25, 140)
            reflectance *= 1 - depth * np.exp(-(((wavelengths - center_nm) / width_nm) ** 2))
        endmember[:] = np.tanh(reflectance)
    return endmembers


def draw_texture(rows: int, cols: int, rng: Rng) -> np.ndarray:
    """Draw an anisotropic Gaussian random field with a power-law spectrum and a random orientation.

    Returns
    -------
    (rows, cols) float32 array, with mean 0 and variance 1.
    """
    row_frequencies = np.fft.fftfreq(rows)[:, None]
    col_frequencies = np.fft.rfftfreq(cols)
    parallel, perpendicular = _rotate_coordinates(row_frequencies, col_frequencies, rng.uniform(0, np.pi))
    anisotropy = np.exp(abs(rng.normal(0, 0.8)))
    radial_frequencies = np.hypot(parallel * anisotropy, perpendicular) + 0.01
    white_spectrum = np.fft.rfft2(draw_white_noise((rows, cols), rng))
    exponent = rng.uniform(0.8, 2.2)
    field = np.fft.irfft2(white_spectrum * radial_frequencies**-exponent, (rows, cols))
    return ((field - field.mean()) / (field.std() + 1e-9)).astype(np.float32)


def _rotate_coordinates(rows: np.ndarray, cols: np.ndarray, angle_radians: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates parallel and perpendicular to the direction `angle_radians`."""
    cosine = np.cos(angle_radians)
    sine = np.sin(angle_radians)
    return rows * cosine + cols * sine, cols * cosine - rows * sine


def _draw_parcel_labels(rows: int, cols: int, rng: Rng) -> np.ndarray:
    """Draw a (rows, cols) int32 label image of rectangles and ellipses, in which small ones occlude large ones."""
    typical_size = rng.uniform(6, 22)
    parcel_count = 2 + int(rows * cols / typical_size**2 * rng.uniform(0.3, 1.2))
    sizes = np.minimum(typical_size * 0.35 * (1 + rng.pareto(1.3, parcel_count)), 120)
    # Most rectangles align with one street grid, which 30% of the scenes align with the pixel grid.
    grid_angle = rng.uniform(0, np.pi)
    grid_angle *= rng.random() < 0.7
    labels = np.zeros((rows, cols), np.int32)
    for label, size in enumerate(np.sort(sizes)[::-1], 1):
        is_road = rng.random() < 0.08
        half_length = size * 8 if is_road else size
        half_width = rng.uniform(0.8, 4) if is_road else size * rng.uniform(0.3, 1)
        center_row = int(rng.integers(rows))
        center_col = int(rng.integers(cols))
        is_rectangle = is_road or rng.random() < 0.55
        is_aligned = is_rectangle and rng.random() < 0.8
        angle = grid_angle + rng.integers(2) * np.pi / 2 if is_aligned else rng.uniform(0, np.pi)

        radius = int(half_length + half_width)
        top = max(center_row - radius, 0)
        left = max(center_col - radius, 0)
        bounding_box = labels[top : center_row + radius, left : center_col + radius]
        row_offsets = np.arange(bounding_box.shape[0])[:, None] + (top - center_row)
        col_offsets = np.arange(bounding_box.shape[1]) + (left - center_col)
        parallel, perpendicular = _rotate_coordinates(row_offsets, col_offsets, angle)
        compute_norm = np.maximum if is_rectangle else np.hypot
        bounding_box[compute_norm(abs(parallel) / half_length, abs(perpendicular) / half_width) < 1] = label
    return labels


def draw_abundances(endmember_count: int, rows: int, cols: int, rng: Rng) -> np.ndarray:
    """Draw abundance maps, blurred by a Gaussian point spread function.

    Returns
    -------
    (endmember_count, rows, cols) float32 array, non-negative. It includes shading, so a pixel's sum is not 1.
    """
    # Parcels are supersampled 2 x 2, so that their edges give mixed pixels.
    labels = _draw_parcel_labels(2 * rows, 2 * cols, rng)
    parcel_count = int(labels.max()) + 1
    textures = np.stack([draw_texture(rows, cols, rng) for _ in range(TEXTURE_COUNT)]).repeat(2, 1).repeat(2, 2)

    def draw_parcel_field(mean: float, parcel_std: float, texture_std: float) -> np.ndarray:
        """Give each parcel a random level, plus one of the textures with a random amplitude."""
        levels = rng.normal(mean, parcel_std, parcel_count)
        texture_indices = rng.integers(TEXTURE_COUNT, size=parcel_count)
        amplitudes = texture_std * rng.normal(0, 1, parcel_count)
        texture = np.take_along_axis(textures, texture_indices[labels][None], 0)[0]
        return levels[labels] + texture * amplitudes[labels]

    roughness = rng.uniform(0.1, 1)
    minor_fraction = 1 / (1 + np.exp(draw_parcel_field(2.5, 1.5, 1.5 * roughness)))
    illumination = np.exp(0.6 * np.tanh(draw_parcel_field(0, 0.4, 0.35 * roughness)))
    endmember_probabilities = rng.dirichlet(np.ones(endmember_count))
    # For each subpixel, the flat index of the pixel that contains it.
    pixel_indices = (np.arange(2 * rows)[:, None] // 2) * cols + np.arange(2 * cols) // 2
    flat_abundances = np.zeros(endmember_count * rows * cols)
    for fraction in (1 - minor_fraction, minor_fraction):
        endmember_indices = rng.choice(endmember_count, parcel_count, p=endmember_probabilities)[labels]
        flat_indices = endmember_indices * rows * cols + pixel_indices
        subpixel_weights = fraction * illumination / 4
        flat_abundances += np.bincount(flat_indices.ravel(), subpixel_weights.ravel(), flat_abundances.size)
    abundances = flat_abundances.reshape(endmember_count, rows, cols).astype(np.float32)
    psf_std = rng.uniform(0.3, 1.0)
    return ndimage.gaussian_filter(abundances, (0, psf_std, psf_std))


def mix_endmembers(endmembers: np.ndarray, abundances: np.ndarray) -> np.ndarray:
    """Apply the linear mixing model.

    Parameters
    ----------
    endmembers : (endmembers, bands) float array of non-negative spectra, in any units.
    abundances : (endmembers, rows, cols) float32 array.

    Returns
    -------
    (bands, rows, cols) float32 array, scaled to a maximum of 1.
    """
    cube = np.tensordot(endmembers.T.astype(np.float32), abundances, 1)
    cube /= cube.max()
    return cube


def create_synthetic_scene(bands: int, rows: int, cols: int, rng: Rng, endmember_count: int = 10) -> np.ndarray:
    """Return a noise-free (bands, rows, cols) float32 cube, with values from 0 to 1."""
    endmembers = draw_endmembers(endmember_count, bands, rng)
    abundances = draw_abundances(endmember_count, rows, cols, rng)
    return mix_endmembers(endmembers, abundances)
