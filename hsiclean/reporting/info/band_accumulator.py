"""Combine the models of one or more sections of a scene into a `BandTable`."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from hsiclean.core.masks import MaskedCube
from hsiclean.core.windows import Window
from hsiclean.io import Metadata
from hsiclean.pipeline.estimation.model import MIN_REPORTED_HOT_RATE, MIN_REPORTED_STRIPE_STD, SceneModel
from hsiclean.pipeline.estimation.sampling import MIN_VALID_PIXELS
from hsiclean.pipeline.model_fit import ModelEstimate
from hsiclean.reporting.info.band_table import (
    MIN_SIGNAL_CONTRAST,
    BandState,
    BandStatistics,
    BandTable,
    DetectedPattern,
)
from hsiclean.reporting.snr_validity import SnrValidityAccumulator, compute_band_contrast

# These bound the memory and the output on a very large scene: the entries of each per-band list, and the patterns.
MAX_LIST_LENGTH = 2048
MAX_PATTERN_COUNT = 12
# The states of a band that no section measured, by increasing amount of data. The highest of any section is reported.
_UNMEASURED_STATES: tuple[BandState, ...] = ("empty", "too little data", "constant", "ancillary")


class BandTableAccumulator:
    """Averages the models of a scene's sections, each weighted by its number of valid pixels."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        band_count = metadata.shape[0]
        self._band_pixel_counts = np.zeros(band_count)
        self._total_pixel_count = 0
        # Weighted sums in stored values, keyed by the field name in `BandStatistics` and in `BandTable`.
        self._band_sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(band_count))
        self._scene_sums: dict[str, float] = defaultdict(float)
        # The list fields of `BandStatistics`, keyed by band index and then by field name.
        self._band_lists: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        self._is_declared_ancillary = metadata.get_ancillary_bands()
        self._unmeasured_state_indices = np.zeros(band_count, int)
        self._snr_validity = SnrValidityAccumulator(metadata.provenance)
        self._patterns: list[DetectedPattern] = []

    def add_section(self, samples: MaskedCube, estimates: list[ModelEstimate], window: Window) -> None:
        """Add the models of one section.

        Parameters
        ----------
        samples : the section's input values, before denoising, with their masks.
        estimates : the model of each band group that could be fitted.
        window : the position of `samples` in the scene.
        """
        unmeasured_mask = ~self.metadata.get_passthrough_bands() & (self._band_pixel_counts == 0)
        for group_samples, model in estimates:
            unmeasured_mask[group_samples.band_indices] = False
            self._add_model(replace(samples, band_indices=group_samples.band_indices), model, window)
        for band_index in np.flatnonzero(unmeasured_mask).tolist():
            state_index = _UNMEASURED_STATES.index(_classify_unmeasured_band(samples, band_index))
            self._unmeasured_state_indices[band_index] = max(self._unmeasured_state_indices[band_index], state_index)

    def _add_model(self, samples: MaskedCube, model: SceneModel, window: Window) -> None:
        band_indices = samples.band_indices
        pixel_count = int(np.count_nonzero(samples.pixel_mask))
        self._band_pixel_counts[band_indices] += pixel_count
        self._total_pixel_count += pixel_count
        self._snr_validity.add_model(model, pixel_count)

        noise = model.noise
        scene_values = {
            "hot_rate": model.hot_rate if model.hot_rate > MIN_REPORTED_HOT_RATE else 0,
            "noise_grows_with_signal": noise.signal_dependence is not None,
            "noise_shared_between_bands": noise.band_correlation is not None,
            "neighbour_correlation": noise.spatial_correlation,
        }
        for field_name, value in scene_values.items():
            self._scene_sums[field_name] += pixel_count * float(value)
        self._band_sums["mean"][band_indices] += pixel_count * model.mean
        self._band_sums["noise"][band_indices] += pixel_count * noise.std
        self._band_sums["contrast"][band_indices] += pixel_count * compute_band_contrast(model)

        self._add_patterns(model)
        self._add_impulses(samples, model, pixel_count)
        self._add_line_artifacts(samples, model, pixel_count, window)

    def _add_patterns(self, model: SceneModel) -> None:
        for pattern in model.patterns:
            detected = DetectedPattern(
                kind=pattern.kind,
                angle_degrees=round(pattern.angle_degrees, 1),
                period_pixels=None if pattern.period is None else round(pattern.period, 2),
                size=float(np.quantile(pattern.rms / model.noise.std, 0.9)),
            )
            is_duplicate = any(detected.is_close_to(listed) for listed in self._patterns)
            if detected.size > MIN_REPORTED_STRIPE_STD and not is_duplicate:
                self._patterns = [*self._patterns, detected][:MAX_PATTERN_COUNT]

    def _add_impulses(self, samples: MaskedCube, model: SceneModel, pixel_count: int) -> None:
        impulses = model.impulses
        if not impulses:
            return
        band_indices = samples.band_indices[impulses.band_indices]
        self._band_sums["impulse_rate"][band_indices] += pixel_count * impulses.rate.ravel()
        for impulse_band, band_index in enumerate(band_indices):
            stuck_values = impulses.find_stuck_values(impulse_band, samples.cube[band_index][samples.pixel_mask])
            if stuck_values:
                self._merge_list(band_index, "stuck_values", np.array(stuck_values))

    def _add_line_artifacts(self, samples: MaskedCube, model: SceneModel, pixel_count: int, window: Window) -> None:
        band_indices = samples.band_indices
        noise_std = model.noise.std
        for direction, artifacts, first_line, line_has_data in (
            ("column", model.columns, window.col, samples.pixel_mask.any(0)),
            ("row", model.rows, window.row, samples.pixel_mask.any(1)),
        ):
            if artifacts.dead_mask is not None:
                self._merge_lines(f"dead_{direction}s", band_indices, artifacts.dead_mask, first_line)
            if artifacts.partial_stripe_mask is not None:
                has_partial_stripe = artifacts.partial_stripe_mask.max(1)
                self._merge_lines(f"broken_{direction}s", band_indices, has_partial_stripe, first_line)
            if artifacts.offset is not None:
                offsets = artifacts.offset * artifacts.find_striped_bands(noise_std)[:, None] * line_has_data
                rms_offsets = np.sqrt((offsets**2).sum(1) / line_has_data.sum())
                self._band_sums[f"{direction}_stripes"][band_indices] += pixel_count * rms_offsets
                self._merge_lines(f"striped_{direction}s", band_indices, abs(offsets) > noise_std[:, None], first_line)

    def _merge_lines(self, field_name: str, band_indices: np.ndarray, line_mask: np.ndarray, first_line: int) -> None:
        """List the lines where `line_mask`, (model bands, lines), is True. Its line 0 is the scene's `first_line`."""
        for model_band in np.flatnonzero(line_mask.any(1)):
            line_indices = first_line + np.flatnonzero(line_mask[model_band])
            self._merge_list(band_indices[model_band], field_name, line_indices)

    def _merge_list(self, band_index: int, field_name: str, values: np.ndarray) -> None:
        lists = self._band_lists[band_index]
        lists[field_name] = np.union1d(lists.get(field_name, values), values)[:MAX_LIST_LENGTH]

    def create_table(self) -> BandTable:
        """Return the statistics of the sections added so far."""
        metadata = self.metadata
        scales, offsets = metadata.get_scales_and_offsets()
        wavelengths = metadata.get_wavelengths_nm()
        bands = []
        for band_index, pixel_count in enumerate(self._band_pixel_counts):
            name = metadata.band_names[band_index] if metadata.band_names else None
            wavelength = None if wavelengths is None else float(wavelengths[band_index])
            band = BandStatistics(band_index + 1, name or None, wavelength, self._get_unmeasured_state(band_index))
            if pixel_count:
                band = self._fill_measurements(band, scales[band_index], offsets[band_index])
            bands.append(band)

        if reason := self._snr_validity.unmeasurable_reason:
            bands = [BandStatistics(band.band, band.name, band.wavelength_nm, band.state, band.mean) for band in bands]
            return BandTable(bands, noise_is_measurable=False, why_unmeasurable=reason)

        def compute_scene_mean(field_name: str) -> float:
            return self._scene_sums[field_name] / max(self._total_pixel_count, 1)

        return BandTable(
            bands,
            hot_rate=compute_scene_mean("hot_rate"),
            noise_grows_with_signal=compute_scene_mean("noise_grows_with_signal") > 0.5,
            noise_shared_between_bands=compute_scene_mean("noise_shared_between_bands") > 0.5,
            neighbour_correlation=compute_scene_mean("neighbour_correlation"),
            patterns=self._patterns,
        )

    def _fill_measurements(self, band: BandStatistics, scale: float, offset: float) -> BandStatistics:
        band_index = band.band - 1

        def compute_band_mean(field_name: str, factor: float = 1.0) -> float:
            return float(self._band_sums[field_name][band_index] / self._band_pixel_counts[band_index] * factor)

        mean = compute_band_mean("mean", scale) + float(offset)
        noise_std = compute_band_mean("noise", abs(scale))
        contrast = compute_band_mean("contrast")
        return replace(
            band,
            state="signal" if contrast >= MIN_SIGNAL_CONTRAST else "noise only",
            mean=mean,
            noise=noise_std,
            snr=abs(mean) / noise_std if noise_std else None,
            contrast=contrast,
            column_stripes=compute_band_mean("column_stripes", abs(scale)),
            row_stripes=compute_band_mean("row_stripes", abs(scale)),
            impulse_rate=compute_band_mean("impulse_rate"),
            **{field_name: values.tolist() for field_name, values in self._band_lists[band_index].items()},
        )

    def _get_unmeasured_state(self, band_index: int) -> BandState:
        metadata = self.metadata
        if band_index == metadata.alpha_band:
            return "alpha"
        if metadata.categorical:
            return "classes"
        if metadata.good_bands and not metadata.good_bands[band_index]:
            return "marked bad"
        if self._is_declared_ancillary[band_index]:
            return "ancillary"
        return _UNMEASURED_STATES[self._unmeasured_state_indices[band_index]]


def _classify_unmeasured_band(samples: MaskedCube, band_index: int) -> BandState:
    pixel_count = int(np.count_nonzero(samples.pixel_mask))
    valid_count = pixel_count
    if samples.invalid_sample_mask is not None:
        valid_count -= int(np.count_nonzero(samples.invalid_sample_mask[band_index]))
    if not (samples.band_has_data[band_index] and valid_count):
        return "empty"
    # A band that has data is excluded by its content only if it is ancillary or constant.
    if band_index not in samples.band_indices:
        values = samples.cube[band_index, samples.pixel_mask]
        if np.nanmin(values) < np.nanmax(values):
            return "ancillary"
    return "constant" if valid_count >= max(MIN_VALID_PIXELS, pixel_count / 2) else "too little data"
