"""The `Engine` for coupled dictionaries."""

import math
from itertools import takewhile

import numpy as np

from hsiclean.denoisers.cards import Card
from hsiclean.denoisers.cdl.clustering import cluster_features
from hsiclean.denoisers.cdl.coding import TwoStageCoder, concatenate_pairs
from hsiclean.denoisers.cdl.dictionaries import WEIGHTS_FORMAT, load_dictionaries
from hsiclean.denoisers.cdl.matching import GuideMatcher
from hsiclean.denoisers.cdl.patches import PatchGrid, center_patches
from hsiclean.denoisers.guide_channels import GUIDE_CHANNEL_STDS
from hsiclean.denoisers.network_input import NetworkInput

PATCH_STRIDE = 2
GROUP_SIZE = 8
# Bounds the memory of a pursuit, and keeps its correlations in the CPU cache.
MAX_PATCHES_PER_PURSUIT = 1024


class CdlEngine:
    """Coupled sparse coding of single patches or, if `is_grouped`, of clusters that share a support.

    A call modifies no state, so threads may share one engine.
    """

    device = "cpu"
    batch_size = 1

    def __init__(self, card: Card, is_grouped: bool) -> None:
        self.card = card
        self.is_grouped = is_grouped
        self.name = "cdl-group" if is_grouped else "cdl"
        self.coder = TwoStageCoder(load_dictionaries(card), is_grouped)
        self.weights_hash = card.files[WEIGHTS_FORMAT]["sha256"]

    def __call__(self, batch: NetworkInput) -> np.ndarray:
        """Denoise `batch`. Its leading channels with a `noise_std` of 0 are the guide, and are returned unchanged."""
        denoised = batch.values.astype(np.float32)
        grid = PatchGrid(denoised.shape[2], denoised.shape[3], PATCH_STRIDE)
        for values, noise_std in zip(denoised, batch.noise_std, strict=True):
            guide_count = _count_guide_channels(noise_std)
            matcher = GuideMatcher(values[:guide_count], grid)
            for channel, channel_noise_std in zip(values[guide_count:], noise_std[guide_count:], strict=True):
                channel -= self._estimate_noise(channel, channel_noise_std, matcher)
        return denoised

    def _estimate_noise(self, channel: np.ndarray, noise_std: np.ndarray, matcher: GuideMatcher) -> np.ndarray:
        grid = matcher.grid
        targets = center_patches(grid.extract_patches(channel))
        pairs = concatenate_pairs(targets, matcher.predict_patches(targets))
        noise_energy = grid.extract_patches(np.square(noise_std)).sum(1)
        groups = cluster_features(pairs, GROUP_SIZE) if self.is_grouped else np.arange(grid.patch_count)[:, None]
        noise = np.empty_like(targets)
        for indices in np.array_split(groups, math.ceil(groups.size / MAX_PATCHES_PER_PURSUIT)):
            noise[indices] = self.coder.estimate_noise(pairs[indices], noise_energy[indices].sum(1))
        return grid.average_patches(noise)


def _count_guide_channels(noise_std: np.ndarray) -> int:
    """Count the leading channels of `noise_std` (channels, rows, cols) that are all zero."""
    candidates = noise_std[: len(GUIDE_CHANNEL_STDS)]
    return len(list(takewhile(lambda channel: not channel.any(), candidates)))
