"""A simulated line scanner, and the files in which cameras save its captures. Cubes are (bands, rows, cols)."""

from typing import NamedTuple

import numpy as np
from cubes import create_clean_scene, load_cube, save_cube

import hsiclean

BAND_COUNT = 24
ROW_COUNT = 40
COL_COUNT = 48
FULL_SCALE = 4095
WAVELENGTHS = np.linspace(400, 975, BAND_COUNT)
REFLECTANCE = 0.1 + 0.7 * create_clean_scene(BAND_COUNT, ROW_COUNT, COL_COUNT)
# Calibration only: nothing is denoised, so the result follows from the formula.
NO_DENOISING = hsiclean.Settings(strength=0, threads=1)


class Camera(NamedTuple):
    """The fixed pattern of a camera, as (bands, 1 or rows, cols) arrays in counts."""

    dark: np.ndarray
    response: np.ndarray
    noise_std: float

    def capture(self, reflectance, row_count=ROW_COUNT, seed=0):
        """Return the uint16 counts for `reflectance`, which broadcasts to (bands, `row_count`, cols)."""
        noise = np.random.default_rng(seed).normal(0, self.noise_std, (BAND_COUNT, row_count, COL_COUNT))
        return np.clip(self.dark + reflectance * self.response + noise, 0, FULL_SCALE).round().astype(np.uint16)

    def capture_all(self, line_count=6):
        """Return a capture of `REFLECTANCE`, a dark and a white."""
        return self.capture(REFLECTANCE), self.capture(0, line_count, seed=1), self.capture(1, line_count, seed=2)


def create_camera(noise_std=0.0, gain_std=0.02, pattern_row_count=1):
    rng = np.random.default_rng(0)
    shape = (BAND_COUNT, pattern_row_count, COL_COUNT)
    lamp = 1000 + 2000 * np.sin(np.linspace(0.2, 2.9, BAND_COUNT))[:, None, None] ** 2
    vignetting = 1 - 0.3 * np.linspace(-1, 1, COL_COUNT) ** 2
    dark = rng.normal(200, 500 * gain_std, shape).round()
    return Camera(dark, (lamp * vignetting * rng.normal(1, gain_std, shape)).round(), noise_std)


def save_capture(path, cube, **metadata_fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    return save_cube(path, cube, **{"wavelengths": WAVELENGTHS, "wavelength_units": "nm", **metadata_fields})


def save_hyspex_capture(path, cube, background, response, microseconds=9000):
    """Write the header `path` and a .hyspex file, with (bands, 1, cols) references in its binary header."""
    arrays = np.concatenate([WAVELENGTHS, np.ones(BAND_COUNT), response.ravel(), background.ravel()]).astype("<f8")
    header = bytearray(b"HYSPEX".ljust(2181, b"\0") + arrays.tobytes())
    for offset, value in {8: len(header), 1961: BAND_COUNT, 1965: COL_COUNT, 1977: microseconds}.items():
        header[offset : offset + 4] = value.to_bytes(4, "little")
    path.with_suffix(".hyspex").write_bytes(header + cube.swapaxes(0, 1).astype("<u2").tobytes())
    path.write_text(
        f"ENVI\nbands = {BAND_COUNT}\nlines = {cube.shape[1]}\nsamples = {COL_COUNT}\ndata type = 12\n"
        f"interleave = bil\nbyte order = 0\nheader offset = {len(header)}\n"
    )
    return path


def calibrate_file(source, output_directory, settings=NO_DENOISING, **options):
    """Run `denoise_file`, and return the output's cube and metadata, and the summary."""
    target = output_directory / "out.hdr"
    summary = hsiclean.denoise_file(source, target, settings, overwrite=True, **options)
    return *load_cube(target), summary


def compute_rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def assert_is_reflectance(cube, expected=REFLECTANCE):
    """Compare with the tolerance of rounding the scene's and the white's counts, in the darkest detector."""
    assert cube.dtype == np.float32
    np.testing.assert_allclose(cube, expected, atol=0.002)
