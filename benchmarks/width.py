"""Run time of this checkout beside another, on many formats, sizes, kinds of noise and commands.

python benchmarks/width.py CHECKOUT [--only TEXT] [--repeats N]

Each time is the minimum of the runs. A speedup is the other checkout's time divided by this one's.
"""

import compileall
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import print_table_header, print_table_row
from timing import GUIDE_NAME, BenchmarkCase, create_argument_parser, measure_command, select_cases, write_inputs

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGE_DIRECTORIES = {"hsiclean": "hsiclean", "hsiclean_models": "models"}
COLUMN_NAMES = ("other, s", "this, s", "speedup", "other, CPU s", "this, CPU s", "CPU speedup")

# The cases use only options of version 0.2.0. Those that share a scene are adjacent, so that it is created once.
create_case = partial(BenchmarkCase, image_shape=(384, 400), noise_case="photon")
BENCHMARK_CASES = (
    create_case("ENVI BIL, photon noise"),
    create_case("GeoTIFF, DEFLATE", "deflate.tif", "out.tif"),
    create_case("Python call", "in.npy", "out.npy", command="python"),
    create_case("--uncertainty", options=("--uncertainty", "uncertainty.bil")),
    create_case("--report", options=("--report", "report.html")),
    create_case("ENVI BSQ to GeoTIFF, pushbroom", "in.bsq", "out.tif", noise_case="pushbroom"),
    create_case("info, pushbroom", command="info", noise_case="pushbroom"),
    create_case("ENVI BIP, half no-data", "in.bip", "out.bip", noise_case="g6", has_footprint=True),
    create_case("netCDF, float32, smile", "in.nc", "out.nc", noise_case="smile", dtype="float32"),
    BenchmarkCase("MAT, 103 bands, mixed noise", "in.mat", "out.mat", 103, (400, 340), "case5"),
    BenchmarkCase("4 bands", "strips.tif", "out.tif", 4, (900, 900), "g10"),
    BenchmarkCase("10 bands, banding", "in.tif", "out.tif", 10, (640, 640), "banding"),
    BenchmarkCase("31 bands, stripes", band_count=31, image_shape=(512, 512), noise_case="case2"),
    BenchmarkCase("--guide", band_count=31, image_shape=(512, 512), noise_case="g25", options=("--guide", GUIDE_NAME)),
    BenchmarkCase("425 bands, cosmic rays", band_count=425, image_shape=(256, 400), noise_case="cosmic-rays"),
    create_case("chip, 64 x 64 x 224", image_shape=(64, 64)),
    BenchmarkCase("chip, 128 x 128 x 31, GeoTIFF", "in.tif", "out.tif", 31, (128, 128), "g15"),
    BenchmarkCase("chip, Python call", "in.npy", "out.npy", 160, (96, 96), "case1", command="python"),
    create_case("batch, 12 chips", "in.tif", image_shape=(12 * 64, 64), command="batch", file_count=12),
    BenchmarkCase("long line, 4096 x 320 x 120", band_count=120, image_shape=(4096, 320), noise_case="flat-field"),
)


def link_packages(checkout: Path, directory: Path) -> dict[str, str]:
    """Link the code and the models of `checkout` into `directory`. Return the environment that imports them."""
    directory.mkdir()
    for package_name, directory_name in PACKAGE_DIRECTORIES.items():
        (directory / package_name).symlink_to((checkout / directory_name).resolve(strict=True))
        compileall.compile_dir(directory / package_name, quiet=1)
    return {"PYTHONPATH": str(directory)}


def run_case(case: BenchmarkCase, environments: list[dict[str, str]], repeat_count: int) -> tuple[float, float]:
    """Run both checkouts alternately and print a table row. Return the speedups in wall-clock and processor time."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_inputs(case, directory)
        measurements = [
            [measure_command(case.build_command(), directory, environment) for environment in environments]
            for _ in range(repeat_count)
        ]
    (other_wall, other_cpu, _), (wall, cpu, _) = np.min(measurements, 0).tolist()
    print_table_row(case.name, other_wall, wall, other_wall / wall, other_cpu, cpu, other_cpu / cpu)
    return other_wall / wall, other_cpu / cpu


def main() -> None:
    parser = create_argument_parser(__doc__, repeat_count=2)
    parser.add_argument("checkout", type=Path, help="root directory of the version to compare with")
    args = parser.parse_args()
    cases = select_cases(BENCHMARK_CASES, args.only)
    if not cases:
        parser.error(f"no case name contains {args.only!r}")
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory_name:
        environments = [
            link_packages(checkout, Path(directory_name, name))
            for name, checkout in (("other", args.checkout), ("this", THIS_CHECKOUT))
        ]
        print_table_header(["case", *COLUMN_NAMES])
        speedups = [run_case(case, environments, args.repeats) for case in cases]
    for label, aggregate in (("geometric mean", statistics.geometric_mean), ("minimum", min)):
        wall_speedup, cpu_speedup = map(aggregate, zip(*speedups, strict=True))
        print_table_row(label, "", "", wall_speedup, "", "", cpu_speedup)
    print(f"The benchmark took {time.perf_counter() - start_time:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
