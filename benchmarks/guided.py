"""PSNR and run time of guided and unguided denoising, on RGB + NIR images and on cubes with a simulated guide.

python benchmarks/guided.py --pairs IMAGE... --cubes CUBE...
"""

import argparse
import time
from pathlib import Path

import numpy as np
from common import (
    VISIBLE_BAND_COUNT,
    compute_mean_psnr,
    print_table_header,
    print_table_row,
    read_cube,
    read_normalized_cube,
)

import hsiclean
from hsiclean.evaluation.simulation.cases import add_noise

GUIDED_METHODS = ("dibd", "cdl", "cdl-group")
# A clean cube and its guide, both (bands, rows, cols) with a peak value of 1.
GuidedExample = tuple[np.ndarray, np.ndarray]


def simulate_rgb_guide(cube: np.ndarray) -> np.ndarray:
    """Average the first quarter of the bands, or all bands of a visible-light cube, into three broad bands."""
    visible_bands = cube[: max(len(cube) // 4, VISIBLE_BAND_COUNT)]
    return np.stack([band_group.mean(0) for band_group in np.array_split(visible_bands, 3)])


def evaluate_method(examples: list[GuidedExample], noise_case: str, method: str, use_guide: bool) -> str:
    """Return a table cell with the mean PSNR in dB and the mean time per example."""
    psnr_values = []
    start_time = time.perf_counter()
    for seed, (clean, guide) in enumerate(examples):
        noisy = add_noise(clean, noise_case, np.random.default_rng(seed))
        denoised = hsiclean.denoise(noisy, hsiclean.Settings(method=method), guide=guide if use_guide else None)
        psnr_values.append(compute_mean_psnr(denoised, clean))
    seconds_per_example = (time.perf_counter() - start_time) / len(examples)
    return f"{np.mean(psnr_values):.2f} ({seconds_per_example:.2f} s)"


def print_comparison(dataset_name: str, examples: list[GuidedExample], noise_case: str) -> None:
    unguided_cell = evaluate_method(examples, noise_case, "dibd", use_guide=False)
    guided_cells = [evaluate_method(examples, noise_case, method, use_guide=True) for method in GUIDED_METHODS]
    print_table_row(f"{dataset_name}, {noise_case}", unguided_cell, *guided_cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", nargs="+", type=Path, required=True, help="8-bit images; the last band is denoised")
    parser.add_argument("--cubes", nargs="+", type=Path, required=True, help="clean cubes")
    args = parser.parse_args()
    images = [read_cube(path) / 255 for path in args.pairs]
    cubes = [read_normalized_cube(path) for path in args.cubes]
    # Warm up, so that imports and model loading are not timed.
    hsiclean.denoise(images[0][-1:])
    print_table_header(["data", "no guide", *GUIDED_METHODS])
    for noise_case in ("g8", "g24", "g50"):
        print_comparison("pairs", [(image[-1:], image[:-1]) for image in images], noise_case)
    for noise_case in ("g30", "g70"):
        print_comparison("cubes", [(cube, simulate_rgb_guide(cube)) for cube in cubes], noise_case)


if __name__ == "__main__":
    main()
