"""Ablation of the DGExtractor, the degenerator and unlabeled data, for the slim network and equal step budgets.

python benchmarks/ablation.py TRAIN... --validation CUBE... --unlabeled DIRECTORY --out DIRECTORY
"""

import argparse
from pathlib import Path

import numpy as np
from common import print_table_header, print_table_row, run_hsiclean
from quality import evaluate_cubes

import hsiclean

NOISE_CASES = ("g30", "case5", "ortho-bilinear", "drift", "slit", "banding")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="clean training cubes")
    parser.add_argument("--validation", nargs="+", type=Path, required=True, help="clean cubes for the scores")
    parser.add_argument("--unlabeled", type=Path, required=True, help="directory of noisy cubes")
    parser.add_argument("--out", type=Path, required=True, help="output directory; finished runs in it are reused")
    parser.add_argument("--steps", type=int, default=1000, help="training steps per run")
    parser.add_argument("--seeds", type=int, default=2, help="number of runs per variant")
    args = parser.parse_args()
    variants = {
        "denoiser alone": ["--without", "extractor", "--without", "degenerator"],
        "with the degenerator": ["--without", "extractor"],
        "with the DGExtractor": ["--without", "degenerator"],
        "with both": [],
        "with both, and unlabeled cubes": ["--unlabeled", args.unlabeled],
    }
    common_arguments = [*args.data]
    for path in args.validation:
        common_arguments += ["--validation", path]
    common_arguments += ["--steps", args.steps]

    print_table_header(["network", *NOISE_CASES, "mean, by seed"])
    for variant_index, (variant_name, variant_arguments) in enumerate(variants.items()):
        psnr_by_seed = []
        for seed in range(args.seeds):
            model_directory = args.out / f"variant{variant_index}-seed{seed}"
            if not (model_directory / "model.json").exists():
                run_arguments = ["--seed", seed, "--threads", 1, "--resume", "--out", model_directory]
                run_hsiclean("train", *common_arguments, *variant_arguments, *run_arguments)
            settings = hsiclean.Settings(model=model_directory, threads=1)
            psnr_by_seed.append([np.mean(evaluate_cubes(args.validation, case, settings)) for case in NOISE_CASES])
        seed_means = ", ".join(f"{mean:.2f}" for mean in np.mean(psnr_by_seed, 1))
        print_table_row(variant_name, *np.mean(psnr_by_seed, 0).tolist(), seed_means)


if __name__ == "__main__":
    main()
