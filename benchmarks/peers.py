"""PSNR and time of hsiclean and of other denoisers (peers) from PyPI, on the same noisy cubes.

python benchmarks/peers.py [CUBE...] [--cases g30,case5] [--methods hsiclean,mnf] [--crop 64]

Without cubes it uses two synthetic scenes. A peer that is not installed is skipped. To install them all:

    pip install bm4d hyde-images pytorch_wavelets torchvision beautifulsoup4 requests "setuptools<81"
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import VISIBLE_BAND_COUNT, compute_mean_psnr, print_table_header, print_table_row

import hsiclean
from hsiclean.api.evaluation import CleanCubeLoader
from hsiclean.evaluation.protocol import add_protocol_noise
from hsiclean.evaluation.simulation.scenes import create_synthetic_scene
from hsiclean.pipeline.band_normalization import normalize_bands
from hsiclean.training.corpus import scale_to_unit_range

SYNTHETIC_SHAPES = ((31, 64, 64), (100, 64, 64))
# HyRes pads its input correctly only if both sides are multiples of this, or neither is.
HYDE_SIZE_MULTIPLE = 32

# Takes and returns a (bands, rows, cols) float array with a range of about 1. No method gets the noise level.
Denoiser = Callable[[np.ndarray], np.ndarray]


def load_hsiclean() -> Denoiser:
    return lambda noisy: hsiclean.denoise(noisy, axes="bands,rows,cols")


def load_mnf() -> Denoiser:
    """Return `spectral`'s minimum noise fraction, which keeps the components with an SNR of at least 1."""
    import spectral

    def denoise_mnf(noisy: np.ndarray) -> np.ndarray:
        image = noisy.transpose(1, 2, 0)
        transform = spectral.mnf(spectral.calc_stats(image), spectral.noise_from_diffs(image))
        return transform.denoise(image, num=max(transform.num_with_snr(1), 1)).transpose(2, 0, 1)

    return denoise_mnf


def load_hyde(class_name: str) -> Denoiser:
    """Return the method `class_name` of the HyDe toolbox, with its default parameters."""
    import hyde
    import torch

    logging.disable(logging.INFO)  # HyDe lowers the level of the root logger

    def denoise_hyde(noisy: np.ndarray) -> np.ndarray:
        _, rows, cols = noisy.shape
        padding = [(0, 0), (0, -rows % HYDE_SIZE_MULTIPLE), (0, -cols % HYDE_SIZE_MULTIPLE)]
        image = torch.from_numpy(np.pad(noisy, padding, "symmetric").transpose(1, 2, 0).copy())
        return getattr(hyde, class_name)()(image).numpy().transpose(2, 0, 1)[:, :rows, :cols]

    return denoise_hyde


def load_bm4d() -> Denoiser:
    """Return BM4D. It requires one known noise level, so the bands are first divided by their estimated noise."""
    import bm4d

    def denoise_bm4d(noisy: np.ndarray) -> np.ndarray:
        noise_std = normalize_bands(noisy, np.ones(noisy.shape[1:], bool)).noise_std
        common_std = float(np.median(noise_std))
        scale = noise_std / common_std
        return bm4d.bm4d((noisy / scale).transpose(1, 2, 0), common_std).transpose(2, 0, 1) * scale

    return denoise_bm4d


METHOD_LOADERS: dict[str, Callable[[], Denoiser]] = {
    "hsiclean": load_hsiclean,
    "mnf": load_mnf,
    "hyres": lambda: load_hyde("HyRes"),
    "hyminor": lambda: load_hyde("HyMiNoR"),
    "bm4d": load_bm4d,
}


def load_clean_cubes(paths: list[Path], crop: int | None) -> list[np.ndarray]:
    """Return (bands, rows, cols) float32 cubes from 0 to 1, scaled per band if they have over 31 bands."""
    cubes = [CleanCubeLoader(crop).load_cube(path) for path in paths]
    for path, cube in zip(paths, cubes, strict=True):
        if np.isnan(cube).any():
            sys.exit(f"{path} has no-data pixels, which the peers cannot handle. Use --crop.")
    cubes = cubes or [create_synthetic_scene(*shape, np.random.default_rng(0)) for shape in SYNTHETIC_SHAPES]
    return [scale_to_unit_range(cube, per_band=len(cube) > VISIBLE_BAND_COUNT) for cube in cubes]


def score_method(denoise: Denoiser, cubes: list[np.ndarray], case: str) -> str:
    """Return a table cell with the mean PSNR in dB and the mean seconds per cube."""
    psnr_values, durations = [], []
    for index, clean in enumerate(cubes):
        noisy = add_protocol_noise(clean, case, 0, index)
        start_time = time.perf_counter()
        try:
            estimate = denoise(noisy)
        except Exception as error:  # one peer's failure must not discard the other results
            return f"failed ({type(error).__name__})"
        durations.append(time.perf_counter() - start_time)
        psnr_values.append(compute_mean_psnr(estimate, clean))
    return f"{np.mean(psnr_values):.2f} ({np.mean(durations):.1f} s)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cubes", nargs="*", type=Path)
    parser.add_argument("--cases", default="g30,case5", help="comma-separated noise cases")
    parser.add_argument("--methods", default=",".join(METHOD_LOADERS), help="comma-separated; default: %(default)s")
    parser.add_argument("--crop", type=int, help="use the central CROP x CROP pixels")
    args = parser.parse_args()
    methods = {}
    for name in args.methods.split(","):
        if name not in METHOD_LOADERS:
            parser.error(f"unknown method {name!r}")
        try:
            methods[name] = METHOD_LOADERS[name]()
        except ImportError as error:
            print(f"skipping {name}: {error}. See --help for the install command.", file=sys.stderr)
    cubes = load_clean_cubes(args.cubes, args.crop)
    print_table_header(["case", *methods])
    for case in args.cases.split(","):
        print_table_row(case, *(score_method(denoise, cubes, case) for denoise in methods.values()))


if __name__ == "__main__":
    main()
