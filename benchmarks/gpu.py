"""Time `hsiclean denoise` on CUDA and on the CPU, start-up and files included, on synthetic scenes.

python benchmarks/gpu.py [--threads N] [--paper-model MODEL]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import HSICLEAN_COMMAND, print_table_header, print_table_row

from hsiclean.evaluation.simulation.scenes import create_synthetic_scene

DEVICES = ("cpu", "cuda", "auto")
# (bands, rows, cols) of a chip, an AVIRIS scene and a flight line.
FAST_MODEL_SHAPES = ((224, 128, 128), (224, 512, 614), (224, 2048, 614))
# (bands, rows, cols) of a chip and an ICVL crop.
PAPER_MODEL_SHAPES = ((31, 64, 64), (31, 512, 512))


def write_noisy_scene(path: Path, shape: tuple[int, int, int]) -> None:
    rng = np.random.default_rng(0)
    clean = create_synthetic_scene(*shape, rng)
    np.save(path, (5000 * (clean + 0.02 * rng.standard_normal(shape, np.float32))).astype(np.int16))


def measure_command(input_path: Path, options: list[str]) -> tuple[float, str]:
    """Return the wall-clock seconds of one command, and the device that it used."""
    command = [*HSICLEAN_COMMAND, "denoise", str(input_path), str(input_path.with_name("out.hdr"))]
    start_time = time.perf_counter()
    process = subprocess.run([*command, *options, "--overwrite", "--json"], capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(process.stderr)
    return seconds, json.loads(process.stdout)["device"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", help="passed to hsiclean; the default is all cores")
    parser.add_argument("--paper-model", default="dibd-paper", help="a network whose input is bands")
    args = parser.parse_args()
    thread_options = ["--threads", args.threads] if args.threads else []
    cases = [("dibd-fast", shape) for shape in FAST_MODEL_SHAPES]
    cases += [(args.paper_model, shape) for shape in PAPER_MODEL_SHAPES]
    print_table_header(["Model", "Bands x rows x cols", *DEVICES])
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "in.npy")
        for model, shape in cases:
            write_noisy_scene(input_path, shape)
            cells = [model, " x ".join(map(str, shape))]
            for device in DEVICES:
                seconds, used_device = measure_command(
                    input_path, ["--model", model, "--device", device, *thread_options]
                )
                cells.append(f"{seconds:.1f} s" + (f" ({used_device})" if device == "auto" else ""))
            print_table_row(*cells)


if __name__ == "__main__":
    main()
