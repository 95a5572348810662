"""Clean patch pairs from training images, preprocessed as the engine preprocesses noisy ones."""

import math
from collections.abc import Sequence

import numpy as np

from hsiclean.denoisers.cdl.matching import GuideMatcher
from hsiclean.denoisers.cdl.patches import PatchGrid, center_patches
from hsiclean.denoisers.guide_channels import add_guide_channels
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning
from hsiclean.errors import TrainingError
from hsiclean.training.corpus import Source

MAX_PAIR_COUNT = 50_000
WINDOW_SIZE = 128
MIN_WINDOW_COUNT = 100
PATCH_STRIDE = 4
# About the standard deviation of a photograph with a range of 1, which is the scale that SPARSITY_WEIGHT assumes.
TARGET_STD = 0.2


def draw_pairs(sources: Sequence[Source], rng: np.random.Generator) -> np.ndarray:
    """Draw patch pairs in equal numbers from each of `sources`, whose last band is the target.

    Returns
    -------
    (at most MAX_PAIR_COUNT, 2 * PATCH_PIXELS) float32 array, from targets scaled to a standard deviation of TARGET_STD.
    """
    for source in sources:
        if source.shape[0] < 2:
            raise TrainingError(f"{source.name} has 1 band. A pair requires the guide's bands, followed by the target.")
    windows_per_source = math.ceil(MIN_WINDOW_COUNT / len(sources))
    pairs_per_window = math.ceil(MAX_PAIR_COUNT / (windows_per_source * len(sources)))
    all_pairs = []
    for source in sources:
        source_pairs = []
        for _ in range(windows_per_source):
            window_pairs = _extract_pairs(source.read_random_window(WINDOW_SIZE, rng))
            if len(window_pairs):
                source_pairs.append(rng.permutation(window_pairs)[:pairs_per_window].copy())
        if not source_pairs:
            raise TrainingError(f"{source.name} has no patch with detail in both the guide and the target. Omit it.")
        all_pairs += source_pairs
    return rng.permutation(np.concatenate(all_pairs))[:MAX_PAIR_COUNT]


def _extract_pairs(window: np.ndarray) -> np.ndarray:
    guide_bands = window[:-1][np.isfinite(window[:-1]).any((1, 2))]
    valid_mask = np.isfinite(guide_bands).all(0) & np.isfinite(window[-1])
    target_values = window[-1, valid_mask].astype(np.float64)
    if not (len(guide_bands) and target_values.size and np.ptp(target_values)):
        return np.empty(0)
    standardized = (window[-1] - target_values.mean()) * TARGET_STD / target_values.std()
    target = np.where(valid_mask, standardized, 0).astype(np.float32)
    target_input = NetworkInput(target[None], np.ones_like(target[None]), compute_conditioning(np.ones(1), 0))
    guided_input, _ = add_guide_channels(target_input, np.where(valid_mask, guide_bands, 0), valid_mask)

    grid = PatchGrid(target.shape[0], target.shape[1], PATCH_STRIDE)
    target_patches = center_patches(grid.extract_patches(target))
    guide_patches = GuideMatcher(guided_input.values[:-1], grid).predict_patches(target_patches)
    is_usable = grid.extract_patches(valid_mask).all(1) & guide_patches.any(1)
    return np.hstack([target_patches, guide_patches])[is_usable]
