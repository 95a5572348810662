"""Selection of a scene's ancillary bands, once for all sections, from its metadata and a sample of its pixels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hsiclean.core.formatting import format_index_ranges, sanitize_text
from hsiclean.core.masks import FULL_SLICE, create_masked_cube
from hsiclean.core.windows import Window
from hsiclean.io.ancillary.categorical import detect_categorical_bands
from hsiclean.io.ancillary.continuous import MAX_APPENDED_BANDS, count_trailing_continuous_bands
from hsiclean.io.metadata.fields import Metadata

# Returns the (bands, rows, cols) stored values of a window, and a mask that broadcasts to them, True where valid.
WindowReader = Callable[[Window], tuple[np.ndarray, np.ndarray | None]]

# The sample consists of windows of this size, in pixels. More are read while it has fewer valid pixels than the target.
WINDOW_SIZE = 32
TARGET_PIXEL_COUNT = 5500
MAX_WINDOW_COUNT = 24
# The invalid rows between two windows of the sample, which no spatial difference spans.
SEPARATOR_ROW_COUNT = 2
# With fewer valid pixels, a spectral band can pass a content test by chance. Empirical.
MIN_TESTED_PIXEL_COUNT = 64
# These bound the length of the note.
MAX_LISTED_NAMES = 12
MAX_NAME_LENGTH = 40


class AncillaryBands(NamedTuple):
    """The result of `detect_ancillary_bands`."""

    passthrough_bands: np.ndarray  # (bands,) bool, True for all bands to copy unchanged, including those marked bad
    ancillary_bands: np.ndarray  # (bands,) bool, True for those of them that are known to be ancillary
    notes: list[str]  # a message that names the ancillary bands, if there are any


def detect_ancillary_bands(metadata: Metadata, read_window: WindowReader, nodata: float | None) -> AncillaryBands:
    """Find the bands that are not spectral measurements.

    Parameters
    ----------
    metadata : the scene's metadata.
    read_window : reads a window of the scene. It is called at most `MAX_WINDOW_COUNT` times.
    nodata : the no-data value, in stored units.
    """
    passthrough_bands = metadata.get_passthrough_bands()
    is_reported = metadata.get_ancillary_bands()
    band_indices = np.flatnonzero(~passthrough_bands)
    if band_indices.size:
        images = _read_sample(metadata, read_window, nodata, band_indices)
        is_ancillary, is_constant = _classify_bands(images, metadata.wavelengths is not None)
        passthrough_bands[band_indices] = is_ancillary
        # A constant band is not reported, because a spectral band without data is constant too.
        is_reported[band_indices] = is_ancillary & ~is_constant
    notes = [_format_note(metadata, is_reported)] if is_reported.any() else []
    return AncillaryBands(passthrough_bands, is_reported, notes)


def _read_sample(
    metadata: Metadata, read_window: WindowReader, nodata: float | None, band_indices: np.ndarray
) -> np.ndarray:
    """Return windows of the scene, one below the other, as (`band_indices`, rows, cols) floats with NaN if invalid."""
    cubes, valid_masks = [], []
    varying_pixel_count = 0
    separator_padding = ((0, 0), (0, SEPARATOR_ROW_COUNT), (0, 0))
    for window in plan_sample_windows(*metadata.shape[1:]):
        cube, valid_mask = read_window(window)
        valid_mask = np.broadcast_to(True if valid_mask is None else valid_mask, cube.shape)[band_indices]
        cube = cube[band_indices]
        cubes.append(np.pad(cube, separator_padding, "edge"))
        valid_masks.append(np.pad(valid_mask, separator_padding))
        # Neither fill nor NaN is greater or less than the next pixel.
        is_varying = (cube[..., 1:] > cube[..., :-1]) | (cube[..., 1:] < cube[..., :-1])
        varying_pixel_count += int(np.count_nonzero((is_varying & valid_mask[..., 1:]).any(0)))
        if varying_pixel_count >= TARGET_PIXEL_COUNT:
            break

    # The edges of undeclared fill would pass for structure. Only the bands at the ends are tested for that.
    is_inner_band = np.zeros(band_indices.size, bool)
    is_inner_band[MAX_APPENDED_BANDS + 1 : -MAX_APPENDED_BANDS - 1] = True
    sample = create_masked_cube(np.concatenate(cubes, 1), nodata, np.concatenate(valid_masks, 1), is_inner_band)
    images = replace(sample, band_indices=np.arange(band_indices.size)).get_chunk(FULL_SLICE).to_float()
    images[~sample.band_has_data] = np.nan
    return images


def plan_sample_windows(row_count: int, col_count: int) -> list[Window]:
    """Return the whole scene if it is small, and otherwise windows on a low-discrepancy sequence from its centre."""
    if row_count * col_count <= 2 * TARGET_PIXEL_COUNT:
        return [Window(0, 0, row_count, col_count)]
    height, width = min(WINDOW_SIZE, row_count), min(WINDOW_SIZE, col_count)
    windows = []
    for index in range(MAX_WINDOW_COUNT):
        row_fraction = (0.5 + index * (math.sqrt(5) - 1) / 2) % 1
        col_fraction = (0.5 + index * math.sqrt(2)) % 1
        row, col = int(row_fraction * (row_count - height)), int(col_fraction * (col_count - width))
        windows.append(Window(row, col, height, width))
    return windows


def _classify_bands(images: np.ndarray, has_wavelengths: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return two (bands,) bool arrays for a sample: the bands to copy unchanged, and the constant bands."""
    minimum, maximum = np.fmin.reduce(images, (1, 2)), np.fmax.reduce(images, (1, 2))
    is_constant = minimum == maximum
    has_enough_pixels = np.count_nonzero(~np.isnan(images), (1, 2)) >= MIN_TESTED_PIXEL_COUNT
    is_tested = has_enough_pixels & ~is_constant
    is_ancillary = np.zeros(len(images), bool)
    if not is_tested.any():
        return is_ancillary, is_constant

    is_speckled_map = np.zeros(len(images), bool)
    # A statistic that is undefined is NaN, and fails every test.
    with np.errstate(all="ignore"):
        is_ancillary[is_tested], is_speckled_map[is_tested] = detect_categorical_bands(images[is_tested])
        for direction in (1, -1):
            band_indices = np.flatnonzero(is_tested & ~is_ancillary & ~is_speckled_map)[::direction]
            trailing_count = count_trailing_continuous_bands(images[band_indices], has_wavelengths)
            is_ancillary[band_indices[band_indices.size - trailing_count :]] = True

    # Weaker evidence counts only in appended bands. One that is constant in the sample can have rare flags elsewhere.
    is_candidate = is_speckled_map if has_wavelengths else is_speckled_map | is_constant
    spectral_indices = np.flatnonzero(is_tested & ~is_ancillary & ~is_speckled_map)
    if spectral_indices.size:
        for outer_bands in (slice(spectral_indices[0]), slice(spectral_indices[-1] + 1, None)):
            if is_candidate[outer_bands].size <= MAX_APPENDED_BANDS:
                is_ancillary[outer_bands] |= is_candidate[outer_bands]
    return is_ancillary, is_constant


def _format_note(metadata: Metadata, is_ancillary: np.ndarray) -> str:
    """List the ancillary bands by their one-based numbers, and by their names if they have any."""
    band_indices = np.flatnonzero(is_ancillary).tolist()
    band_text = format_index_ranges("band", [index + 1 for index in band_indices])
    if metadata.band_names:
        names = [sanitize_text(metadata.band_names[index], MAX_NAME_LENGTH) for index in band_indices]
        listed_names = names if len(names) <= MAX_LISTED_NAMES else [*names[:MAX_LISTED_NAMES], "..."]
        band_text += f" ({', '.join(filter(None, listed_names))})" if any(names) else ""
    return f"copied unchanged as ancillary data, not spectral measurements: {band_text}."
