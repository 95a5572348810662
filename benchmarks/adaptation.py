"""PSNR gain from training on noisy cubes only, for a simulated sensor that the bundled model was not trained on.

python benchmarks/adaptation.py --learn CUBE... --test CUBE... --out DIRECTORY

The sensor has along-track motion blur and a ghost image: an attenuated copy, displaced across the track. Unrecognized
options are passed to `hsiclean train`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from common import compute_mean_psnr, print_table_header, print_table_row, read_normalized_cube, run_hsiclean
from scipy import ndimage

import hsiclean
from hsiclean.evaluation.simulation.cases import add_noise

NOISE_CASE = "g25"
# The length of the along-track box filter, in rows.
MOTION_BLUR_LENGTH = 5
# The across-track point spread function: 40% of the signal is displaced by 4 columns.
GHOST_KERNEL = (0.6, 0, 0, 0, 0.4)


def simulate_acquisition(path: Path, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sensor's noise-free and noisy images of the cube at `path`, both (bands, rows, cols)."""
    blurred = ndimage.uniform_filter1d(read_normalized_cube(path), MOTION_BLUR_LENGTH, axis=1)
    truth = ndimage.convolve1d(blurred, GHOST_KERNEL, axis=2)
    return truth, add_noise(truth, NOISE_CASE, np.random.default_rng(seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--learn", nargs="+", type=Path, required=True, help="clean cubes for the simulated training set"
    )
    parser.add_argument("--test", nargs="+", type=Path, required=True, help="clean cubes for the scores")
    parser.add_argument("--out", type=Path, required=True, help="output directory")
    parser.add_argument("--init", default="dibd-fast", help="initial model")
    args, train_arguments = parser.parse_known_args()
    noisy_directory = args.out / "noisy"
    model_directory = args.out / "model"
    noisy_directory.mkdir(parents=True, exist_ok=True)
    for seed, path in enumerate(args.learn):
        _, noisy = simulate_acquisition(path, seed)
        np.save(noisy_directory / f"{path.stem}.npy", noisy)
    path_arguments = ["--unlabeled", noisy_directory, "--init", args.init, "--out", model_directory]
    run_hsiclean("train", *path_arguments, "--overwrite", *train_arguments)
    model_card = json.loads((model_directory / "model.json").read_text(encoding="utf-8"))
    print(model_card["scores"])

    print_table_header(["cube", "PSNR before, dB", "PSNR after, dB"])
    for seed, path in enumerate(args.test, len(args.learn)):
        truth, noisy = simulate_acquisition(path, seed)
        outputs = (hsiclean.denoise(noisy, hsiclean.Settings(model=model)) for model in (args.init, model_directory))
        print_table_row(path.stem, *(compute_mean_psnr(output, truth) for output in outputs))


if __name__ == "__main__":
    main()
