"""Detect values that were invented in regions without noise, such as water that a provider set to 0 in some bands.

Such changes can be smaller than the band's noise, so no statistic of the residual's size reveals them.
"""

import numpy as np

from hsiclean.core.band_fill import find_constant_windows, screen_bands
from hsiclean.core.images import dilate_mask
from hsiclean.core.masks import MAX_EXPECTED_CHANCE_WINDOWS
from hsiclean.pipeline.estimation.model import SceneModel
from hsiclean.pipeline.scene import SectionResult

# The side of a constant square, in pixels. Even an impulse value that half of the samples take fills only one in
# 65,000 such squares.
WINDOW_SIZE = 4
# Low counts and coarsely quantized data are constant by chance, and then move by at most this many quantization steps.
MAX_CHANGE_IN_STEPS = 1.5
# Clipped noise forms a few squares by chance too, so a band counts only from one square's worth of altered samples.
MIN_ALTERED_SAMPLES = WINDOW_SIZE**2


def count_altered_constant_samples(section: SectionResult) -> np.ndarray:
    """Count the samples of the core that changed, although they lie in a square where their band has one value.

    Dead lines and impulses are meant to change. A square that is constant in all bands is one upsampled pixel.

    Parameters
    ----------
    section : a denoised section, which must have its `input_cube`.

    Returns
    -------
    (bands,) int array.
    """
    assert section.input_cube is not None
    counts = np.zeros(len(section.cube), int)
    if min(section.cube.shape[1:]) < WINDOW_SIZE or not section.denoised_bands.size:
        return counts
    input_cube = section.input_cube
    is_one_pixel = find_constant_windows([input_cube[band] for band in section.denoised_bands], WINDOW_SIZE)
    may_have_window = screen_bands(input_cube, dilate_mask(~is_one_pixel, WINDOW_SIZE, WINDOW_SIZE - 1))
    for samples, model in section.estimates:
        for model_band in np.flatnonzero(may_have_window[samples.band_indices]).tolist():
            band = samples.band_indices[model_band]
            image = input_cube[band]
            window_mask = find_constant_windows([image], WINDOW_SIZE) & ~is_one_pixel
            if not window_mask.any():
                continue
            altered_mask = dilate_mask(window_mask, WINDOW_SIZE, WINDOW_SIZE - 1)
            altered_mask &= ~_find_expected_changes(model, model_band, image)
            max_change = MAX_CHANGE_IN_STEPS * model.value_range.quantization_step[model_band]
            with np.errstate(invalid="ignore"):
                altered_mask &= abs(np.subtract(section.cube[band], image, dtype=float)) > max_change
            counts[band] = np.count_nonzero(altered_mask[section.tile.core_slices])
    return counts * (counts >= MIN_ALTERED_SAMPLES)


def _find_expected_changes(model: SceneModel, model_band: int, image: np.ndarray) -> np.ndarray:
    """Return (rows, cols) bool, True on the band's dead lines and at its impulse values. `image` is its input."""
    mask = np.zeros(image.shape, bool)
    if model.columns.dead_mask is not None:
        mask |= model.columns.dead_mask[model_band]
    if model.rows.dead_mask is not None:
        mask |= model.rows.dead_mask[model_band, :, None]
    if model.impulses and model_band in model.impulses.band_indices:
        # Squares of impulses occur by chance only if the value is frequent among the other samples too.
        window_mask = np.pad(find_constant_windows([image], WINDOW_SIZE), (0, WINDOW_SIZE - 1))
        for value in np.unique(image[window_mask]):
            is_value = image == value
            expected_window_count = is_value.mean() ** WINDOW_SIZE**2 * image.size
            mask |= is_value & (expected_window_count > MAX_EXPECTED_CHANCE_WINDOWS)
    return mask
