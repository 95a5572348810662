"""Effect of denoising on unmixing and band depths, and the coverage of its uncertainty, on synthetic scenes.

python benchmarks/measuring.py
"""

import argparse

import numpy as np
from common import print_table_header, print_table_row

import hsiclean
from hsiclean.evaluation.simulation.cases import add_noise
from hsiclean.evaluation.simulation.scenes import draw_abundances, draw_endmembers

BAND_COUNT = 150
IMAGE_SIZE = 128
ENDMEMBER_COUNT = 6
SEEDS = range(3)
# The absorption's center, and the distance to the two bands that define its continuum, in bands.
CENTER_BAND = 100
SHOULDER_OFFSET = 6
ABSORPTION_PROFILE = np.exp(-0.5 * ((np.arange(BAND_COUNT) - CENTER_BAND) / 1.5) ** 2)
ROW, COL = np.indices((IMAGE_SIZE, IMAGE_SIZE))


def compute_band_depth(cube: np.ndarray) -> np.ndarray:
    """Return the absorption's depth relative to a linear continuum, (rows, cols)."""
    return 1 - 2 * cube[CENTER_BAND] / (cube[CENTER_BAND - SHOULDER_OFFSET] + cube[CENTER_BAND + SHOULDER_OFFSET])


def draw_mixing_model(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the endmembers (endmembers, bands) and their abundances (endmembers, rows, cols)."""
    endmembers = draw_endmembers(ENDMEMBER_COUNT, BAND_COUNT, rng)
    return endmembers, draw_abundances(ENDMEMBER_COUNT, IMAGE_SIZE, IMAGE_SIZE, rng)


def evaluate_common_absorption(noise_case: str, seed: int) -> list[float]:
    """Evaluate a scene whose most abundant endmember has a 10% absorption.

    The result, in percent: the median abundance error and the median band depth error, each before and after denoising,
    and the fraction of errors within twice the reported uncertainty.
    """
    rng = np.random.default_rng(seed)
    endmembers, abundances = draw_mixing_model(rng)
    endmembers[abundances.sum((1, 2)).argmax()] *= 1 - 0.1 * ABSORPTION_PROFILE
    clean = np.tensordot(endmembers.T, abundances, 1)
    noisy = add_noise(clean, noise_case, rng)
    result = hsiclean.denoise(noisy, uncertainty=True)
    unmixing_matrix = np.linalg.pinv(endmembers.T)
    abundance_errors = [np.tensordot(unmixing_matrix, cube, 1) - abundances for cube in (noisy, result.cube)]
    depth_errors = [compute_band_depth(cube) - compute_band_depth(clean) for cube in (noisy, result.cube)]
    median_errors = [np.median(abs(error)) for error in (*abundance_errors, *depth_errors)]
    coverage = np.mean(abs(result.cube - clean) < 2 * result.uncertainty)
    return [100 * float(value) for value in (*median_errors, coverage)]


def measure_retained_fraction(snr: float, square_size: int, keep_gas: bool, seed: int) -> float:
    """Return the retained fraction of an absorption in four squares. `snr` is that of a one-pixel matched filter."""
    rng = np.random.default_rng(seed)
    noise_std = 0.01
    endmembers, abundances = draw_mixing_model(rng)
    clean = np.tensordot(endmembers.T, abundances, 1)
    noisy = clean + noise_std * rng.standard_normal(clean.shape)
    square_mask = np.maximum((ROW + 31) % 64, (COL + 37) % 64) < square_size
    feature = -snr * noise_std * ABSORPTION_PROFILE[:, None, None] / np.linalg.norm(ABSORPTION_PROFILE) * square_mask
    gas_spectrum = ABSORPTION_PROFILE if keep_gas else None
    response = hsiclean.denoise(noisy + feature, keep_gas=gas_spectrum) - hsiclean.denoise(noisy, keep_gas=gas_spectrum)
    return float(np.sum(response * feature) / np.sum(feature**2))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_table_header(["noise", "abundance error, %", "denoised", "depth error, %", "denoised", "coverage, %"])
    for noise_case in ("g2", "g10", "pushbroom"):
        metrics = np.mean([evaluate_common_absorption(noise_case, seed) for seed in SEEDS], 0)
        print_table_row(noise_case, *metrics.tolist())
    print()

    conditions = {f"SNR {snr}": (snr, False) for snr in (1, 3, 5, 8)}
    conditions["SNR 3, with --keep-gas"] = (3, True)
    print_table_header(["square size, pixels", *conditions])
    for square_size in (1, 4, 12):
        fractions = [
            float(np.mean([measure_retained_fraction(snr, square_size, keep_gas, seed) for seed in SEEDS]))
            for snr, keep_gas in conditions.values()
        ]
        print_table_row(square_size, *fractions)


if __name__ == "__main__":
    main()
