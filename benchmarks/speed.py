"""End-to-end run time and peak memory, compared with the MNF of `spectral` on the same synthetic data.

python benchmarks/speed.py [--only TEXT] [--repeats N]
"""

import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from common import HSICLEAN_COMMAND, print_table_header, print_table_row
from timing import BenchmarkCase, create_argument_parser, measure_command, select_cases, write_inputs

MNF_SCRIPT = """
import sys, numpy as np, spectral
cube = np.asarray(spectral.envi.open(sys.argv[1]).load())
transform = spectral.mnf(spectral.calc_stats(cube), spectral.noise_from_diffs(cube))
result = np.real(transform.denoise(cube, num=min(20, cube.shape[2])))
spectral.envi.save_image(sys.argv[2], np.rint(result), dtype=np.int16, interleave="bil", force=True)
"""
BENCHMARK_CASES = (
    BenchmarkCase("ENVI BIL"),
    BenchmarkCase("ENVI BSQ", "in.bsq", "out.bsq"),
    BenchmarkCase("ENVI BIP", "in.bip", "out.bip"),
    BenchmarkCase("GeoTIFF", "in.tif", "out.tif"),
    BenchmarkCase("GeoTIFF, DEFLATE", "deflate.tif", "out.tif"),
    BenchmarkCase("GeoTIFF, pixel-interleaved strips", "strips.tif", "out.tif"),
    BenchmarkCase("MAT", "in.mat", "out.mat"),
    BenchmarkCase("Python call", "in.npy", "out.npy", command="python"),
    BenchmarkCase("PyTorch engine", options=("--engine", "torch")),
    BenchmarkCase("one thread", options=("--threads", "1")),
    BenchmarkCase("half no-data", has_footprint=True),
    BenchmarkCase("photon noise", noise_case="photon"),
    BenchmarkCase("stripes (case2)", noise_case="case2"),
    BenchmarkCase("impulses (case4)", noise_case="case4"),
    BenchmarkCase("mixed noise (case5)", noise_case="case5"),
    BenchmarkCase("pushbroom", noise_case="pushbroom"),
    BenchmarkCase("4 bands", band_count=4),
    BenchmarkCase("31 bands", band_count=31),
    BenchmarkCase("425 bands", band_count=425),
    BenchmarkCase("64 x 64 chip", image_shape=(64, 64)),
)


def run_case(case: BenchmarkCase, repeat_count: int) -> None:
    """Run hsiclean and MNF alternately, and print the medians as a table row."""
    measurements = []
    mnf_measurements = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_inputs(case, directory)
        write_inputs(replace(case, input_name="mnf_in.bil"), directory)
        mnf_command = [sys.executable, "-c", MNF_SCRIPT, "mnf_in.hdr", "mnf_out.hdr"]
        for _ in range(repeat_count):
            measurements.append(measure_command(case.build_command(), directory))
            mnf_measurements.append(measure_command(mnf_command, directory))
    seconds = statistics.median(measurement.wall_seconds for measurement in measurements)
    megabytes = statistics.median(measurement.peak_megabytes for measurement in measurements)
    mnf_seconds = statistics.median(measurement.wall_seconds for measurement in mnf_measurements)
    print_table_row(case.name, seconds, mnf_seconds, mnf_seconds / seconds, round(megabytes))


def main() -> None:
    args = create_argument_parser(__doc__, repeat_count=3).parse_args()
    start_time = time.perf_counter()
    print_table_header(["case", "hsiclean, s", "MNF, s", "speedup over MNF", "peak MB"])
    for case in select_cases(BENCHMARK_CASES, args.only):
        run_case(case, args.repeats)
    help_seconds = min(measure_command([*HSICLEAN_COMMAND, "--help"]).wall_seconds for _ in range(3))
    print(f"\n--help: {help_seconds:.2f} s")
    print(f"The benchmark took {time.perf_counter() - start_time:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
