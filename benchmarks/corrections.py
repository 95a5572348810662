"""The run time that calibration and `--polish` add, on a simulated raw capture with references of 100 lines.

python benchmarks/corrections.py [--rows N] [--repeats N] [--threads N]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from common import HSICLEAN_COMMAND, print_table_header, print_table_row
from timing import Measurement, measure_command

from hsiclean import Window
from hsiclean.evaluation.simulation.scenes import create_synthetic_scene
from hsiclean.io import Metadata, Staging, create_raster

BAND_COUNT = 224
COL_COUNT = 614
REFERENCE_LINE_COUNT = 100
READ_NOISE_STD = 6  # in counts
GAIN_ERROR_STD = 0.015  # the jagged gain that `--polish` removes
CALIBRATION_OPTIONS = ("--dark", "dark.bil", "--white", "white.bil")
BASELINE = "reflectance, calibrated beforehand"
# The input's name and the options of each case.
CASES = {
    BASELINE: ("reflectance.bil", ()),
    "raw counts, not calibrated": ("capture.bil", ()),
    "raw counts, `--dark --white`": ("capture.bil", CALIBRATION_OPTIONS),
    "reflectance, `--polish`": ("reflectance.bil", ("--polish",)),
    "raw counts, `--dark --white --polish`": ("capture.bil", (*CALIBRATION_OPTIONS, "--polish")),
}


def create_cubes(row_count: int) -> dict[str, np.ndarray]:
    """Return the (bands, rows, cols) uint16 capture and references, and the float32 reflectance that they give."""
    rng = np.random.default_rng(0)
    scene = 0.05 + 0.8 * create_synthetic_scene(BAND_COUNT, row_count, COL_COUNT, rng, endmember_count=18)
    scene *= rng.normal(1, GAIN_ERROR_STD, (BAND_COUNT, 1, 1))
    frame_shape = (BAND_COUNT, 1, COL_COUNT)
    lamp = 300 + 2500 * np.sin(np.linspace(0.1, 3, BAND_COUNT))[:, None, None] ** 2
    vignetting = 1 - 0.3 * np.linspace(-1, 1, COL_COUNT) ** 2
    is_live = rng.random(frame_shape) > 0.001
    response = (lamp * vignetting * rng.normal(1, 0.02, frame_shape) * is_live).astype(np.float32)
    dark_level = rng.normal(200, 10, frame_shape).astype(np.float32)

    def simulate_counts(signal: np.ndarray) -> np.ndarray:
        noise = np.sqrt(READ_NOISE_STD**2 + signal) * rng.standard_normal(signal.shape, np.float32)
        return np.rint(dark_level + signal + noise).astype(np.uint16)

    panel_signal = response.repeat(REFERENCE_LINE_COUNT, 1)
    capture, white, dark = map(simulate_counts, (scene * response, panel_signal, 0 * panel_signal))
    dark_mean, white_mean = (cube.mean(1, np.float32, keepdims=True) for cube in (dark, white))
    reflectance = is_live * (capture - dark_mean) / np.maximum(white_mean - dark_mean, 1)
    return {"capture": capture, "white": white, "dark": dark, "reflectance": reflectance}


def write_cube(path: Path, cube: np.ndarray) -> None:
    metadata = Metadata(cube.shape, cube.dtype, wavelengths=np.linspace(400, 1000, BAND_COUNT), wavelength_units="nm")
    with Staging(True) as staging, create_raster(path, metadata, staging) as writer:
        writer.write(Window(0, 0, *cube.shape[1:]), cube)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    common_options = ("--overwrite", "--quiet", *(("--threads", str(arguments.threads)) if arguments.threads else ()))

    measurements: dict[str, list[Measurement]] = {name: [] for name in CASES}
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for name, cube in create_cubes(arguments.rows).items():
            write_cube(directory / f"{name}.bil", cube)
        # The cases alternate, so that a change in the machine's load affects all of them.
        for _ in range(arguments.repeats):
            for name, (input_name, options) in CASES.items():
                command = [*HSICLEAN_COMMAND, "denoise", input_name, "out.bil", *options, *common_options]
                measurements[name].append(measure_command(command, directory))

    medians = {name: np.median(rows, 0) for name, rows in measurements.items()}
    print_table_header(["Input and options", "Wall-clock time (s)", "Ratio", "Processor time (s)", "Ratio"])
    baseline_wall_seconds, baseline_cpu_seconds, _ = medians[BASELINE]
    for name, (wall_seconds, cpu_seconds, _) in medians.items():
        print_table_row(
            name, wall_seconds, wall_seconds / baseline_wall_seconds, cpu_seconds, cpu_seconds / baseline_cpu_seconds
        )


if __name__ == "__main__":
    main()
