"""Detect cubes whose noise cannot be measured, for which an SNR estimate would be far too high."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from hsiclean.pipeline.estimation.model import SceneModel

DENOISED_REASON = "hsiclean denoised this file, and the remaining error cannot be separated from the signal"
NOISELESS_REASON = "the bands are linearly dependent, as in denoised or simulated data"
QUANTIZATION_REASON = "only quantization noise is present, as in denoised data or at a low bit depth"
# The largest noise standard deviation, in quantization steps, that is attributed to quantization alone.
# Rounding contributes 1 / sqrt(12) = 0.29. The margin above that is empirical.
MAX_QUANTIZATION_NOISE_STD = 0.35
# The signal's standard deviation must also exceed this many quantization steps, because the true noise of a dark scene
# with few counts is equally small. Empirical.
MIN_SIGNAL_STD_IN_STEPS = 2


def compute_band_contrast(model: SceneModel) -> np.ndarray:
    """Return each band's signal standard deviation divided by that of its noise, as a (model bands,) float array."""
    return np.sqrt(model.subspace.band_signal_variance)


class SnrValidityAccumulator:
    """Decides whether a scene's noise can be measured, by a vote of its sections weighted by their valid pixels.

    Parameters
    ----------
    provenance : the provenance record of the input file.
    """

    def __init__(self, provenance: Mapping[str, str]) -> None:
        # `simulate` keeps the provenance of the cube to which it adds noise, and that noise can be measured.
        self._is_denoised = "model" in provenance and "simulation" not in provenance
        # The key None counts the pixels whose noise can be measured.
        self._pixel_counts_by_reason: Counter[str | None] = Counter()

    def add_model(self, model: SceneModel, pixel_count: int) -> bool:
        """Add a model that was fitted to `pixel_count` valid pixels, and return whether its noise can be measured."""
        reason = _find_unmeasurable_reason(model)
        self._pixel_counts_by_reason[reason] += pixel_count
        return reason is None

    @property
    def unmeasurable_reason(self) -> str | None:
        """Why the scene's noise cannot be measured, or None if it can."""
        if self._is_denoised:
            return DENOISED_REASON
        pixel_counts = self._pixel_counts_by_reason
        if pixel_counts[None] >= pixel_counts.total() / 2:
            return None
        return max(NOISELESS_REASON, QUANTIZATION_REASON, key=lambda reason: pixel_counts[reason])


def _find_unmeasurable_reason(model: SceneModel) -> str | None:
    if model.is_noiseless:
        return NOISELESS_REASON
    if _has_only_quantization_noise(model):
        return QUANTIZATION_REASON
    return None


def _has_only_quantization_noise(model: SceneModel) -> bool:
    # The step is the smallest difference between two values, which can exceed one count if there are few pixels.
    quantization_step = np.minimum(model.value_range.quantization_step, 1)
    noise_std_in_steps = model.noise.std / quantization_step
    signal_std_in_steps = noise_std_in_steps * compute_band_contrast(model)
    return bool(
        np.median(noise_std_in_steps) < MAX_QUANTIZATION_NOISE_STD
        and np.median(signal_std_in_steps) > MIN_SIGNAL_STD_IN_STEPS
    )
