"""Synthetic inputs, and the measurement of whole processes, for `speed.py` and `width.py`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import rasterio
from common import HSICLEAN_COMMAND

from hsiclean import Window
from hsiclean.evaluation.simulation.cases import add_noise
from hsiclean.evaluation.simulation.scenes import create_synthetic_scene
from hsiclean.io import Metadata, Staging, create_raster

NODATA = -9999
# The stored value of a reflectance of 1.
REFLECTANCE_SCALE = 5000
# An input of this name has three broad bands of the clean scene.
GUIDE_NAME = "guide.tif"
# Creation options of the input files that rasterio writes, by file name. hsiclean writes the others.
GEOTIFF_OPTIONS = {"deflate.tif": {"compress": "deflate", "tiled": True, "interleave": "band"}, "strips.tif": {}}
PYTHON_API_SCRIPT = """
import sys, numpy as np, hsiclean
np.save(sys.argv[2], hsiclean.denoise(np.load(sys.argv[1])))
"""
# Commands are started from this small process, because a child's peak memory includes its parent's at the fork.
LAUNCHER_SCRIPT = """
import os, subprocess, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class BenchmarkCase:
    """A command and its input. Paths are relative to the directory that `write_inputs` fills."""

    name: str
    input_name: str = "in.bil"
    output_name: str = "out.bil"
    band_count: int = 224
    image_shape: tuple[int, int] = (512, 614)
    noise_case: str = "g6"
    dtype: str = "int16"
    has_footprint: bool = False  # if True, half of the pixels are no-data
    command: Literal["denoise", "info", "batch", "python"] = "denoise"  # "python" calls `hsiclean.denoise`
    options: tuple[str, ...] = ()  # additional arguments of the command
    file_count: int = 1  # for "batch", the scene's rows are divided among this many files

    def build_command(self) -> list[str]:
        """Return the arguments of the process to measure."""
        if self.command == "python":
            return [sys.executable, "-c", PYTHON_API_SCRIPT, self.input_name, self.output_name]
        arguments = {
            "denoise": [self.input_name, self.output_name, "--quiet", "--overwrite"],
            "batch": ["scenes", "--out-dir", "outputs", "--quiet", "--overwrite"],
            "info": [self.input_name],
        }
        return [*HSICLEAN_COMMAND, self.command, *arguments[self.command], *self.options]


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float  # user and system, including child processes
    peak_megabytes: float


def create_argument_parser(description: str | None, repeat_count: int) -> argparse.ArgumentParser:
    """Return a parser with the options --only and --repeats. `repeat_count` is the default of the latter."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default="", help="comma-separated substrings; run the cases whose name contains one")
    parser.add_argument("--repeats", type=int, default=repeat_count, help="runs per case")
    return parser


def select_cases(cases: Iterable[BenchmarkCase], substrings: str) -> list[BenchmarkCase]:
    """Return the cases that the value of --only selects."""
    return [case for case in cases if any(substring in case.name for substring in substrings.split(","))]


@lru_cache(maxsize=1)
def create_clean_scene(band_count: int, image_shape: tuple[int, int]) -> np.ndarray:
    """Return a (bands, rows, cols) float cube of reflectance."""
    return create_synthetic_scene(band_count, *image_shape, np.random.default_rng(0), endmember_count=18)


@lru_cache(maxsize=1)
def create_noisy_scene(band_count: int, image_shape: tuple[int, int], noise_case: str, dtype: str) -> np.ndarray:
    """Return a (bands, rows, cols) cube of `dtype`, in which `REFLECTANCE_SCALE` is a reflectance of 1."""
    clean = create_clean_scene(band_count, image_shape)
    values = REFLECTANCE_SCALE * add_noise(clean, noise_case, np.random.default_rng(1))
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def write_inputs(case: BenchmarkCase, directory: Path) -> None:
    """Write the files that the command of `case` reads to `directory`."""
    cube = create_noisy_scene(case.band_count, case.image_shape, case.noise_case, case.dtype)
    nodata = None
    if case.has_footprint:
        nodata = NODATA
        row_count, col_count = case.image_shape
        row, col = np.indices(case.image_shape)
        cube = np.where(abs(col / col_count - 0.25 - row / row_count / 2) < 0.25, cube, cube.dtype.type(nodata))
    if case.command == "batch":
        (directory / "scenes").mkdir()
        for index, chip in enumerate(np.array_split(cube, case.file_count, 1)):
            write_raster(directory / "scenes" / f"{index}_{case.input_name}", chip, nodata)
    else:
        write_raster(directory / case.input_name, cube, nodata)
    if GUIDE_NAME in case.options:
        band_groups = np.array_split(create_clean_scene(case.band_count, case.image_shape), 3)
        write_raster(directory / GUIDE_NAME, np.stack([band_group.mean(0) for band_group in band_groups]), None)
    os.sync()


def write_raster(path: Path, cube: np.ndarray, nodata: int | None) -> None:
    """Write a (bands, rows, cols) cube in the format that the name of `path` selects."""
    band_count, row_count, col_count = cube.shape
    if path.suffix == ".npy":
        np.save(path, cube)
    elif path.name in GEOTIFF_OPTIONS:
        profile = {"count": band_count, "height": row_count, "width": col_count, "dtype": cube.dtype}
        profile |= GEOTIFF_OPTIONS[path.name]
        with rasterio.open(path, "w", transform=rasterio.Affine.scale(30, -30), **profile) as dataset:
            dataset.write(cube)
    else:
        with Staging(True) as staging, create_raster(path, Metadata(cube.shape, cube.dtype, nodata), staging) as writer:
            writer.write(Window(0, 0, row_count, col_count), cube)


def measure_command(
    command: list[str], directory: Path | None = None, environment: Mapping[str, str] | None = None
) -> Measurement:
    """Run `command` in `directory`, with the additional variables of `environment`. Exit if it fails."""
    process = subprocess.run(
        [sys.executable, "-c", LAUNCHER_SCRIPT, *command],
        cwd=directory,
        env={**os.environ, **(environment or {})},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(f"{command} failed:\n{process.stderr}")
    return Measurement(*map(float, process.stdout.split()))
