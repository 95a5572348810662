"""Input, metrics and Markdown table output for the benchmark scripts."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hsiclean import Window
from hsiclean.io import open_raster
from hsiclean.training.corpus import scale_to_unit_range

HSICLEAN_COMMAND = [sys.executable, "-m", "hsiclean"]
# The literature scales a cube of up to this many bands, as in visible-light datasets, as a whole, and others per band.
VISIBLE_BAND_COUNT = 31


def read_cube(path: Path) -> np.ndarray:
    """Read a raster as a (bands, rows, cols) float32 array, in the file's units."""
    with open_raster(path) as reader:
        return reader.read(Window(0, 0, *reader.metadata.shape[1:])).astype(np.float32)


def read_normalized_cube(path: Path) -> np.ndarray:
    """Read a raster as a (bands, rows, cols) float32 array, scaled to the range 0 to 1."""
    cube = read_cube(path)
    return scale_to_unit_range(cube, per_band=len(cube) > VISIBLE_BAND_COUNT)


def compute_mean_psnr(estimate: np.ndarray, truth: np.ndarray) -> float:
    """Compute the PSNR of each band, and average it.

    Parameters
    ----------
    estimate, truth : (bands, rows, cols) float arrays with a peak value of 1.

    Returns
    -------
    The mean PSNR, in dB.
    """
    band_mse = np.mean((estimate - truth) ** 2, axis=(1, 2))
    return float(np.mean(-10 * np.log10(band_mse)))


def run_hsiclean(*arguments: object) -> None:
    """Run the hsiclean command and discard its standard output. Raise `CalledProcessError` if it fails."""
    subprocess.run([*HSICLEAN_COMMAND, *map(str, arguments)], check=True, stdout=subprocess.PIPE)


def print_table_row(*cells: object) -> None:
    """Print a row of a Markdown table, with two decimals for floats."""
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_table_header(column_names: Iterable[str]) -> None:
    """Print the header row and the delimiter row of a Markdown table."""
    column_names = list(column_names)
    print_table_row(*column_names)
    print("|" + "---|" * len(column_names))
