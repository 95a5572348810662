"""Small synthetic cubes and raster files for the tests. Cubes are (bands, rows, cols)."""

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.evaluation.simulation.scenes import create_synthetic_scene
from hsiclean.io import Metadata, Staging, create_raster, open_raster


def create_clean_scene(bands=40, rows=64, cols=64, seed=0):
    """Return a noise-free (bands, rows, cols) float32 cube of reflectances from 0 to 1."""
    return create_synthetic_scene(bands, rows, cols, np.random.default_rng(seed))


def add_gaussian_noise(clean, noise_std=0.04, seed=1):
    """Return `clean` plus white Gaussian noise, as float32. `noise_std` is in the units of `clean`, and broadcasts."""
    noise = noise_std * np.random.default_rng(seed).standard_normal(clean.shape)
    return (clean + noise).astype(np.float32)


def compute_mean_psnr(estimate, clean):
    """Return the mean of the bands' PSNRs in dB, for a peak of 1. Both arrays are (bands, ...)."""
    pixel_axes = tuple(range(1, clean.ndim))
    band_mse = np.mean((estimate.astype(float) - clean) ** 2, axis=pixel_axes)
    return float(np.mean(-10 * np.log10(band_mse)))


def save_cube(path, cube, **metadata_fields):
    """Write `cube` in the format that the suffix of `path` selects, replacing any existing file, and return `path`."""
    metadata = Metadata(cube.shape, cube.dtype, **metadata_fields)
    with Staging(overwrite=True) as staging, create_raster(path, metadata, staging) as writer:
        writer.write(Window(0, 0, *cube.shape[1:]), cube)
    return path


def load_cube(path):
    """Return the file's cube, in its stored dtype and units, and its `Metadata`."""
    with open_raster(path) as reader:
        return reader.read(Window(0, 0, *reader.metadata.shape[1:])), reader.metadata
