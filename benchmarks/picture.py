"""Render the README's figure: a synthetic scene with mixed noise, the denoised result, and the ground truth.

python benchmarks/picture.py docs/before-after.png
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import rasterio

import hsiclean
from hsiclean.evaluation.simulation.cases import add_noise
from hsiclean.evaluation.simulation.scenes import create_synthetic_scene

BAND_COUNT = 100
IMAGE_SIZE = 256
RGB_BANDS = [60, 22, 8]
# The quantiles of the clean scene that are displayed as black and as full intensity.
DISPLAY_QUANTILES = (0.005, 0.995)
SEPARATOR_WIDTH = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="path of the PNG file")
    args = parser.parse_args()
    rng = np.random.default_rng(4)
    clean = create_synthetic_scene(BAND_COUNT, IMAGE_SIZE, IMAGE_SIZE, rng)
    noisy = add_noise(clean, "case5", rng)
    black_level, white_level = np.quantile(clean[RGB_BANDS], DISPLAY_QUANTILES, axis=(1, 2), keepdims=True)
    noisy_panel, denoised_panel, clean_panel = (
        (cube[RGB_BANDS] - black_level) / (white_level - black_level)
        for cube in (noisy, hsiclean.denoise(noisy), clean)
    )
    separator = np.ones((3, IMAGE_SIZE, SEPARATOR_WIDTH))
    figure = np.dstack([noisy_panel, separator, denoised_panel, separator, clean_panel])
    image = np.rint(255 * figure.clip(0, 1)).astype(np.uint8)
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    profile = {"driver": "PNG", "count": 3, "height": IMAGE_SIZE, "width": image.shape[2], "dtype": "uint8"}
    with rasterio.open(args.output, "w", **profile) as dataset:
        dataset.write(image)


if __name__ == "__main__":
    main()
