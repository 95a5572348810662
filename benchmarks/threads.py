"""The speed of `hsiclean denoise` on a long synthetic flight line, by thread count. Run it on an idle Linux machine.

python benchmarks/threads.py [--rows N] [--noise CASE] [--threads 1,2,4] [--repeats N]

Each run is confined to as many cores as it has threads. The serial fraction is that of Amdahl's law for the observed
use of the cores: processor time over wall time. More processor time, as from shared caches, lowers the speedup too.
"""

import argparse
import hashlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from common import HSICLEAN_COMMAND, print_table_header, print_table_row
from timing import create_noisy_scene, measure_command

from hsiclean import Window
from hsiclean.io import Metadata, Staging, create_raster

BAND_COUNT = 224
# The line repeats a scene of these (rows, cols).
SCENE_SHAPE = (640, 614)


class Run(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output_hash: str


def write_flight_line(path: Path, row_count: int, noise_case: str) -> None:
    scene = create_noisy_scene(BAND_COUNT, SCENE_SHAPE, noise_case, "int16")
    metadata = Metadata((BAND_COUNT, row_count, SCENE_SHAPE[1]), scene.dtype)
    with Staging(overwrite=True) as staging, create_raster(path, metadata, staging) as writer:
        for row in range(0, row_count, SCENE_SHAPE[0]):
            cube = scene[:, : row_count - row]
            writer.write(Window(row, 0, *cube.shape[1:]), cube)


def measure_run(input_path: Path, cores: list[int]) -> Run:
    """Denoise `input_path` with one thread for each of `cores`."""
    output_path = input_path.with_name("out.tif")
    output_path.unlink(missing_ok=True)
    os.sync()
    os.sched_setaffinity(0, cores)
    arguments = ["denoise", str(input_path), str(output_path), "--threads", str(len(cores)), "--quiet"]
    measurement = measure_command([*HSICLEAN_COMMAND, *arguments])
    with output_path.open("rb") as file:
        output_hash = hashlib.file_digest(file, "sha256").hexdigest()
    return Run(*measurement, output_hash)


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    default_counts = sorted({len(cores), *(2**power for power in range(len(cores).bit_length()))})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5120)
    parser.add_argument("--noise", default="g6", help="a noise case of `hsiclean simulate`")
    parser.add_argument("--threads", default=",".join(map(str, default_counts)), help="comma-separated thread counts")
    parser.add_argument(
        "--repeats", type=int, default=1, help="runs per thread count, of which the fastest is reported"
    )
    args = parser.parse_args()
    thread_counts = sorted({1, *map(int, args.threads.split(","))})
    if thread_counts[-1] > len(cores):
        parser.error(f"--threads must not exceed the {len(cores)} usable cores")

    with tempfile.TemporaryDirectory() as directory_name:
        input_path = Path(directory_name) / "in.bil"
        write_flight_line(input_path, args.rows, args.noise)
        print_table_header(["threads", "wall, s", "processor, s", "speedup", "serial", "peak MB", "same output"])
        runs = {}
        for count in thread_counts:
            run = runs[count] = min(measure_run(input_path, cores[:count]) for _ in range(args.repeats))
            serial_fraction = (count * run.wall_seconds / run.cpu_seconds - 1) / max(count - 1, 1)
            print_table_row(
                count,
                run.wall_seconds,
                run.cpu_seconds,
                runs[1].wall_seconds / run.wall_seconds,
                f"{serial_fraction:.1%}" if count > 1 else "",
                round(run.peak_megabytes),
                "yes" if run.output_hash == runs[1].output_hash else "no",
            )


if __name__ == "__main__":
    main()
