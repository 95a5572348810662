"""PSNR by noise case, on clean cubes that were not used in training.

python benchmarks/quality.py CUBE... [--model MODEL] [--cases drift,slit] [--bands 8]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from common import compute_mean_psnr, print_table_header, print_table_row, read_normalized_cube

import hsiclean
from hsiclean.evaluation.simulation.cases import NOISE_CASES, add_noise

DEFAULT_CASES = ("g30", "g70", *NOISE_CASES)


def evaluate_cubes(
    paths: Sequence[Path], noise_case: str, settings: hsiclean.Settings | None, band_count: int = 0
) -> list[float]:
    """Add noise to each cube, denoise it, and compute its PSNR.

    Parameters
    ----------
    paths : the clean cubes. A cube's index is the seed of its noise.
    noise_case : a noise case of `hsiclean simulate`.
    settings : the denoiser's settings, or None to evaluate the noisy cubes themselves.
    band_count : the number of evenly spaced bands to use, or 0 for all bands.

    Returns
    -------
    The mean PSNR of each cube, in dB.
    """
    psnr_values = []
    for seed, path in enumerate(paths):
        clean = read_normalized_cube(path)
        band_indices = np.linspace(0, len(clean) - 1, band_count or len(clean)).astype(int)
        clean = clean[band_indices]
        noisy = add_noise(clean, noise_case, np.random.default_rng(seed))
        estimate = hsiclean.denoise(noisy, settings, axes="bands,rows,cols") if settings else noisy
        psnr_values.append(compute_mean_psnr(estimate, clean))
    return psnr_values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubes", nargs="+", type=Path)
    parser.add_argument("--model", help="model name or directory")
    parser.add_argument(
        "--cases", type=lambda text: text.split(","), default=DEFAULT_CASES, help="comma-separated noise cases"
    )
    parser.add_argument("--bands", type=int, default=0, help="number of evenly spaced bands to use (default: all)")
    args = parser.parse_args()
    settings = hsiclean.Settings(model=args.model)
    print_table_header(["case", *(path.stem for path in args.cubes), "mean", "mean of the input"])
    for noise_case in args.cases:
        output_psnr = evaluate_cubes(args.cubes, noise_case, settings, args.bands)
        input_psnr = evaluate_cubes(args.cubes, noise_case, None, args.bands)
        print_table_row(noise_case, *output_psnr, float(np.mean(output_psnr)), float(np.mean(input_psnr)))


if __name__ == "__main__":
    main()
