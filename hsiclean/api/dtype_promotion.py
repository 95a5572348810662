"""Promotion of an integer output to floats where rounding would bias the result, as it does at very low counts.

`predict_promoted_dtype` selects the type from a sample, before anything is denoised or written. `check_rounding_bias`
tests each result too, and a bias that the prediction missed aborts the attempt.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from hsiclean.core.masks import find_declared_invalid, get_float_dtype
from hsiclean.core.statistics import LINE_Z_THRESHOLD
from hsiclean.core.windows import Window
from hsiclean.io import Metadata
from hsiclean.io.ancillary.detection import WindowReader, plan_sample_windows
from hsiclean.pipeline.estimation.sampling import select_stratified_lines
from hsiclean.pipeline.scene import SectionResult
from hsiclean.pipeline.validation import MAX_ROUNDING_SHIFT
from hsiclean.settings import Settings

Result = TypeVar("Result")

# Below this magnitude, the 24-bit significand of float32 resolves 1/256 of a count. Larger values need float64.
MAX_FLOAT32_MAGNITUDE = 2**16
# Rounding is biased only where the scene is flat to within a count. There, the mean of a block of this many pixels a
# side approximates the denoised values.
BLOCK_SIZE = 8
# A band whose adjacent pixels are more correlated within a block shows the scene, not noise. Empirical.
MAX_NOISE_CORRELATION = 0.2
# The standard deviation of the noise that remains in a flat scene, over that of the input's. Empirical.
REMAINING_NOISE_FRACTION = 0.05
# A section is screened on the first of this many small windows that has data.
MAX_SCREENING_WINDOWS = 4
# Upper bounds on the sample of a section that fails the screening. The standard error of its shift is 0.007 counts.
MAX_TESTED_BANDS = 24
MAX_TESTED_BLOCKS = 2000
# The standard errors by which that shift must exceed its limit. Blocks underestimate the shift, so few are needed. On
# three real scenes of 32 to 512 pixels a side, with photon noise and a mean of 2.5 to 8 counts, this raised no alarm.
PREDICTION_Z_THRESHOLD = 1.0


class _RoundingBiasError(Exception):
    """Aborts the first attempt of `run_with_dtype_promotion`."""

    def __init__(self, promoted_dtype: str) -> None:
        super().__init__(promoted_dtype)
        self.promoted_dtype = promoted_dtype


class _BlockSampler(NamedTuple):
    """Cuts windows of a scene into blocks."""

    read_window: WindowReader
    nodata: float | None  # in stored units
    band_indices: np.ndarray  # (bands,) int: the bands to test

    def read_blocks(self, window: Window) -> np.ndarray:
        """Return (bands, blocks, pixels of a block) floats, NaN where invalid. Blocks of fill are omitted."""
        cube, valid_mask = self.read_window(window)
        strip_count, blocks_per_strip = window.height // BLOCK_SIZE, window.width // BLOCK_SIZE
        fraction = MAX_TESTED_BLOCKS / (strip_count * blocks_per_strip)
        strip_indices = select_stratified_lines(np.arange(strip_count), fraction)
        rows = (BLOCK_SIZE * strip_indices[:, None] + np.arange(BLOCK_SIZE)).ravel()
        index = np.s_[self.band_indices[:, None], rows, : blocks_per_strip * BLOCK_SIZE]
        strips = cube[index]
        strip_mask = None if valid_mask is None else np.broadcast_to(valid_mask, cube.shape)[index]
        values = strips.astype(get_float_dtype(cube.dtype))
        if (invalid_mask := find_declared_invalid(strips, self.nodata, strip_mask)) is not None:
            values[invalid_mask] = np.nan
        blocks = values.reshape(len(values), -1, BLOCK_SIZE, blocks_per_strip, BLOCK_SIZE).swapaxes(2, 3)
        blocks = blocks.reshape(len(values), -1, BLOCK_SIZE**2)
        return blocks[:, (blocks.max(2) > blocks.min(2)).any(0)]

    def read_screening_blocks(self, section_window: Window) -> np.ndarray:
        """Return the blocks of a small window of a section, or none if all windows that were tried are fill."""
        for window in plan_sample_windows(section_window.height, section_window.width)[:MAX_SCREENING_WINDOWS]:
            blocks = self.read_blocks(window.translate(section_window.row, section_window.col))
            if blocks.size:
                break
        return blocks


def predict_promoted_dtype(
    section_windows: Iterable[Window],
    read_window: WindowReader,
    metadata: Metadata,
    passthrough_bands: np.ndarray,
    settings: Settings,
) -> str | None:
    """Return the name of a float dtype if rounding would bias the band means of any section, and otherwise None.

    Parameters
    ----------
    section_windows : the sections to test. Of an ordinary section, only a small window is read.
    read_window : reads a window of the scene. Its mask must also be False for excluded pixels.
    metadata : the input's, of which the data type and the no-data value are used.
    passthrough_bands : (bands,) bool, True for the bands that are not denoised.
    settings : the denoising parameters.
    """
    if metadata.dtype.kind == "f" or settings.network_only or not settings.strength or passthrough_bands.all():
        return None
    band_indices = np.flatnonzero(~passthrough_bands)
    band_indices = select_stratified_lines(band_indices, MAX_TESTED_BANDS / band_indices.size)
    sampler = _BlockSampler(read_window, metadata.nodata, band_indices)
    for window in section_windows:
        if min(window.height, window.width) < BLOCK_SIZE:
            continue
        # The small window can rule out a bias, but not prove one: it may show only a dark part, such as water.
        if not _has_rounding_bias(sampler.read_screening_blocks(window), settings.strength, -LINE_Z_THRESHOLD):
            continue
        blocks = sampler.read_blocks(window)
        if _has_rounding_bias(blocks, settings.strength, PREDICTION_Z_THRESHOLD):
            return _select_float_dtype(np.nanmax(abs(blocks)))
    return None


def _has_rounding_bias(blocks: np.ndarray, strength: float, z_threshold: float) -> bool:
    """Apply the test of `validate_residual` to a result that is constant in each block.

    `blocks` is a result of `read_blocks`. Each shift is first reduced by `z_threshold` standard errors.
    """
    blocks = blocks[(blocks.max(2) > blocks.min(2)).any(1)]  # a constant band is not denoised
    if not blocks.size:
        return False
    block_means = blocks.mean(2)
    deviations = blocks - block_means[..., None]
    noise_variance = np.nanmean((deviations**2).mean(2), 1)
    neighbor_covariance = np.nanmean((deviations[..., 1:] * deviations[..., :-1]).mean(2), 1)
    is_white = neighbor_covariance < MAX_NOISE_CORRELATION * noise_variance

    # A Wiener gain removes most of the noise of the block means.
    band_means = np.nanmean(block_means, 1, keepdims=True)
    signal_variance = np.maximum(np.nanvar(block_means, 1) - noise_variance / BLOCK_SIZE**2, 0)
    gain = signal_variance / (signal_variance + noise_variance / BLOCK_SIZE**2)
    denoised = band_means + gain[:, None] * (block_means - band_means)
    change = strength * (denoised[..., None] - blocks)
    block_errors = (np.rint(change) - change).mean(2)

    block_counts = np.count_nonzero(~np.isnan(block_errors), 1)
    # With the variance of one uniform error added, a few similar blocks are no evidence.
    standard_error = np.sqrt((np.nanvar(block_errors, 1) + 1 / 12 / block_counts) / block_counts)
    # The noise that remains in the result acts as a Gaussian dither, which attenuates the bias by this factor.
    attenuation = np.exp(-2 * np.pi**2 * REMAINING_NOISE_FRACTION**2 * noise_variance)
    shift = attenuation * (abs(np.nanmean(block_errors, 1)) - z_threshold * standard_error) / np.sqrt(noise_variance)
    return bool(np.quantile(shift * is_white, 0.75) > MAX_ROUNDING_SHIFT)


def _select_float_dtype(max_magnitude: float) -> str:
    return "float32" if max_magnitude < MAX_FLOAT32_MAGNITUDE else "float64"


def check_rounding_bias(section: SectionResult) -> None:
    """Abort the first attempt of `run_with_dtype_promotion` if rounding has biased the band means of `section`."""
    if section.cube.dtype.kind == "f":
        return
    if any(result.validation.has_rounding_bias for result in section.band_group_results):
        max_magnitude = max(np.abs(model.value_range[:2]).max() for _, model in section.estimates)
        raise _RoundingBiasError(_select_float_dtype(max_magnitude))


def run_with_dtype_promotion(run_attempt: Callable[[str | None], Result]) -> Result:
    """Call `run_attempt(None)`, and if `check_rounding_bias` aborts it, again with the name of a float dtype."""
    try:
        return run_attempt(None)
    except _RoundingBiasError as error:
        promoted_dtype = error.promoted_dtype
    # This is outside the handler, so that the traceback does not keep the first attempt's arrays alive.
    return run_attempt(promoted_dtype)
