"""Select the pixels whose input and output spectra the report plots."""

from typing import NamedTuple

import numpy as np

from hsiclean.io import Metadata
from hsiclean.pipeline.options import Flag
from hsiclean.pipeline.scene import SectionResult
from hsiclean.reporting.report.sample_pairs import extract_sample_pair

# The size of the random sample of pixels from which the brightness quantiles are taken.
RESERVOIR_SIZE = 100
BRIGHTNESS_QUANTILES = {"Dark pixel": 0.05, "Median-brightness pixel": 0.5, "Bright pixel": 0.95}


class PixelSpectra(NamedTuple):
    """The input and output spectra of one pixel of the scene."""

    row: int
    col: int
    pair: np.ndarray  # (2, bands) float64, with the file's scale and offset applied; NaN in bands not denoised


class ExampleSpectra:
    """Collects a uniform random sample of pixels, the pixel that changed most, a repaired one and a recovered one."""

    def __init__(self, metadata: Metadata) -> None:
        self._scales, self._offsets = metadata.get_scales_and_offsets()
        self._rng = np.random.default_rng(0)
        # Reservoir sampling: each pixel draws a random key, and those with the smallest keys are retained.
        self._reservoir: list[tuple[float, PixelSpectra]] = []
        # For each title, the candidate with the highest score so far, and that score.
        self._best_candidates: dict[str, tuple[float, PixelSpectra]] = {}

    def add_section(self, section: SectionResult, angles: np.ndarray) -> None:
        """Consider the pixels of one section.

        Parameters
        ----------
        section : a denoised section, which must have its `input_cube`.
        angles : (core rows, core cols) float array of spectral angles in degrees. Pixels with NaN are skipped.
        """
        has_angle = ~np.isnan(angles)
        pixel_indices = np.flatnonzero(has_angle)
        if not pixel_indices.size:
            return
        keys = self._rng.random(pixel_indices.size)
        for index in np.argsort(keys)[:RESERVOIR_SIZE]:
            self._reservoir.append((keys[index], self._extract_spectra(section, pixel_indices[index])))
        self._reservoir = sorted(self._reservoir, key=lambda entry: entry[0])[:RESERVOIR_SIZE]

        self._update_candidate("Largest spectral angle", np.nanmax(angles), section, int(np.nanargmax(angles)))
        for title, flag in (("Repaired pixel", Flag.REPLACED), ("Recovered feature", Flag.PUT_BACK)):
            # The example is the middle one in raster order, from the section that has the most.
            flagged_indices = np.flatnonzero(section.compute_flag_mask(flag) & has_angle)
            if flagged_indices.size:
                self._update_candidate(title, flagged_indices.size, section, flagged_indices[flagged_indices.size // 2])

    def select_examples(self, signal_band_mask: np.ndarray) -> dict[str, PixelSpectra]:
        """Return the examples by title.

        Parameters
        ----------
        signal_band_mask : (bands,) bool array, True for the bands whose output values are summed as the brightness.
        """
        if not self._reservoir:
            return {}
        sampled_pixels = [pixel for _, pixel in self._reservoir]
        sampled_pixels.sort(key=lambda pixel: np.nansum(pixel.pair[1, signal_band_mask]))
        examples = {
            title: sampled_pixels[int(quantile * len(sampled_pixels))]
            for title, quantile in BRIGHTNESS_QUANTILES.items()
        }
        return examples | {title: pixel for title, (_, pixel) in self._best_candidates.items()}

    def _update_candidate(self, title: str, score: float, section: SectionResult, pixel_index: int) -> None:
        if title not in self._best_candidates or score > self._best_candidates[title][0]:
            self._best_candidates[title] = (score, self._extract_spectra(section, pixel_index))

    def _extract_spectra(self, section: SectionResult, pixel_index: int) -> PixelSpectra:
        """Copy the spectra of one pixel. `pixel_index` is a flat index into the section's core."""
        core_window = section.tile.core_window
        band_indices = section.denoised_bands
        row, col = divmod(int(pixel_index), core_window.width)
        pair = np.full((2, len(self._scales)), np.nan)
        pair[:, band_indices] = extract_sample_pair(section, np.s_[band_indices, row, col])
        return PixelSpectra(core_window.row + row, core_window.col + col, pair * self._scales + self._offsets)
