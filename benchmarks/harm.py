"""Measure how much denoising alters real cubes. No noise is added, so no ground truth is needed.

python benchmarks/harm.py CUBE...

Each cube is denoised unmodified, and in variants with masks, clipping or a panel. Changes are in noise standard
deviations of each band. "class bias" is the largest mean change of a land-cover class, and should be below about 1.
"outliers, ppm" counts the samples that change by more than 15, but by less than 5 in the unmodified cube. "RMS change"
is that of the median band.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import print_table_header, print_table_row
from scipy.cluster.vq import kmeans2

import hsiclean
from hsiclean.core.statistics import LINE_Z_THRESHOLD, compute_covariance, compute_principal_axes
from hsiclean.core.windows import Window
from hsiclean.evaluation.simulation.scenes import draw_texture
from hsiclean.pipeline.estimation.noise.factor_analysis import estimate_residual_variance
from hsiclean.training.sources import open_sources

# Land-cover classes are k-means clusters of the leading principal components. Smaller classes are not evaluated.
CLASS_COUNT = 10
CLUSTERED_COMPONENT_COUNT = 4
MIN_CLASS_PIXEL_COUNT = 50
# A change of more than this many noise standard deviations is an outlier.
OUTLIER_Z_THRESHOLD = 15
# Cubes are cropped to this many rows and columns, to limit the run time.
MAX_IMAGE_SIZE = 512


def generate_variants(cube: np.ndarray, noise_std: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the cube of each variant, starting with `cube` itself. All have the same shape."""
    rng = np.random.default_rng(0)
    row, col = np.indices(cube.shape[1:])
    y = row / row.max()
    x = col / col.max()
    dark_level, bright_level = np.nanquantile(cube, (0.08, 0.998), (1, 2), keepdims=True)
    noise = noise_std * rng.standard_normal(cube.shape)
    is_clipped_band = np.arange(len(cube))[:, None, None] % 30 < 5
    yield "unmodified", cube
    yield "cloud mask", np.where(draw_texture(*cube.shape[1:], rng) > 0.5, np.nan, cube)
    yield "footprint", np.where(abs(x - 0.25 - 0.5 * y) < 0.3, cube, np.nan)
    yield "clipped water", np.where(is_clipped_band, np.maximum(cube, dark_level), cube)
    yield "saturation", np.minimum(cube, np.nanquantile(cube, 0.98))
    yield "white panel", np.where(row < 8, 1.4 * bright_level + noise, cube)
    yield "dark border", np.where(np.hypot(y - 0.5, x - 0.5) < 0.4, cube, noise / 4)


def analyze_cube(cube: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the noise standard deviation (bands, 1, 1) and the class map (rows, cols), with -1 for invalid pixels."""
    valid_mask = np.isfinite(cube).all(0)
    centered = cube[:, valid_mask] - cube[:, valid_mask].mean(1, keepdims=True)
    covariance = compute_covariance(centered)
    noise_variance = estimate_residual_variance(covariance, centered.shape[1], min_band_stride=3)
    _, principal_axes = compute_principal_axes(covariance)
    _, labels = kmeans2(centered.T @ principal_axes[:, :CLUSTERED_COMPONENT_COUNT], CLASS_COUNT, minit="++", seed=0)
    class_map = np.full(valid_mask.shape, -1)
    class_map[valid_mask] = labels
    return np.sqrt(noise_variance)[:, None, None], class_map


def compute_max_class_bias(change: np.ndarray, labels: np.ndarray) -> float:
    """Return the largest mean of `change` (bands, pixels) in any band and class, minus its sampling margin."""
    max_bias = 0.0
    for label in range(CLASS_COUNT):
        class_change = change[:, labels == label]
        pixel_count = class_change.shape[1]
        if pixel_count > MIN_CLASS_PIXEL_COUNT:
            max_bias = max(max_bias, abs(class_change.mean(1)).max() - LINE_Z_THRESHOLD / pixel_count**0.5)
    return float(max_bias)


def evaluate_variants(cube_name: str, cube: np.ndarray) -> None:
    """Denoise each variant of `cube`, and print its table row."""
    noise_std, class_map = analyze_cube(cube)
    baseline_change = None
    for variant_name, variant in generate_variants(cube, noise_std):
        change = (hsiclean.denoise(variant.astype(np.float32), axes="bands,rows,cols") - variant) / noise_std
        if baseline_change is None:
            baseline_change = change
        # Pixels that the variant replaced in all bands are not evaluated.
        pixel_mask = (class_map >= 0) & np.isfinite(change).all(0) & (variant == cube).any(0)
        change = change[:, pixel_mask]
        is_stable_in_baseline = abs(baseline_change[:, pixel_mask]) < OUTLIER_Z_THRESHOLD / 3
        outliers_ppm = 1e6 * np.mean((abs(change) > OUTLIER_Z_THRESHOLD) & is_stable_in_baseline)
        rms_change = np.median(np.sqrt(np.mean(change**2, 1)))
        class_bias = compute_max_class_bias(change, class_map[pixel_mask])
        print_table_row(cube_name, variant_name, class_bias, round(outliers_ppm), float(rms_change))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubes", nargs="+", type=Path)
    args = parser.parse_args()
    print_table_header(["cube", "variant", "class bias", "outliers, ppm", "RMS change"])
    for source in open_sources(args.cubes, None):
        row_count, col_count = np.minimum(source.shape[1:], MAX_IMAGE_SIZE).tolist()
        cube = source.read(Window(0, 0, row_count, col_count))
        is_varying_band = np.fmax.reduce(cube, (1, 2)) > np.fmin.reduce(cube, (1, 2))
        evaluate_variants(source.name, cube[is_varying_band])


if __name__ == "__main__":
    main()
