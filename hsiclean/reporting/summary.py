"""The summary of one denoising run, accumulated section by section."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hsiclean.core.formatting import format_count, format_index_ranges, format_number
from hsiclean.core.masks import get_float_dtype
from hsiclean.pipeline.options import Flag
from hsiclean.pipeline.scene import SectionResult
from hsiclean.reporting.snr_validity import SnrValidityAccumulator
from hsiclean.settings import Settings

if TYPE_CHECKING:
    from hsiclean.pipeline.polishing import Polisher

# A guide whose mean weight is below this gets a note. Empirical.
MIN_USEFUL_GUIDE_WEIGHT = 0.2
# An output with a smaller `Summary.relative_change` is practically unchanged. Measured: 0.02 to 0.14 on eight real
# cubes with their own noise, and at most 0.006 on a second pass over three of them.
MIN_RELATIVE_CHANGE = 0.01


@dataclass
class Summary:
    """The result of `denoise_file`. Counts cover the whole output. Field names are the keys of `denoise --json`."""

    source: str
    target: str
    bands: int
    rows: int
    cols: int
    dtype: str
    model: str
    model_sha256: str
    method: str
    engine: str
    device: str
    seconds: float = 0.0  # wall-clock time
    denoised_bands: int = 0
    denoised_pixels: int = 0
    # The mean absolute change of a sample, over the mean absolute difference of adjacent pixels in the input, in the
    # median denoised band. None if nothing was denoised.
    relative_change: float | None = None
    components: int = 0  # the largest dimension of the signal subspace in any section
    median_snr: float | None = None  # of the input bands: mean / noise standard deviation, in stored values
    why_unmeasurable: str | None = None  # why the input's noise cannot be measured, in which case there is no SNR
    striped_bands: int = 0  # the number of bands that were destriped
    repaired_pixels: int = 0  # pixels with Flag.REPLACED: a dead, stuck, hot or impulse sample was replaced
    guarded_pixels: int = 0  # pixels with Flag.PUT_BACK: a feature was recovered from the residual
    # Band numbers, counted from 1, that failed the residual validation in any section, and were copied there.
    stepped_back_bands: list[int] = field(default_factory=list)
    kept_spectra: int = 0  # the number of protected signatures, materials and gases together
    guide_weight: float | None = None  # from 0 (the guide was not used) to 1; None without a guide
    # The references' names and the panel's reflectance, under the names of their options. None without calibration.
    calibration: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    # The factor by which polishing divided each band after denoising. None without `--polish`. The other statistics
    # describe the denoising alone.
    polish_gain: list[float] | None = None

    @property
    def polished_band_count(self) -> int:
        """The number of bands that polishing changed."""
        return sum(gain != 1 for gain in self.polish_gain or ())

    @property
    def assessed_output_name(self) -> str:
        """The term in messages for the result of denoising, which is the output unless polishing followed."""
        return "output before polishing" if self.polished_band_count else "output"

    @property
    def is_practically_unchanged(self) -> bool:
        """Whether bands were denoised, but their change is negligible beside the image's finest detail."""
        return self.relative_change is not None and self.relative_change < MIN_RELATIVE_CHANGE

    def as_json(self) -> dict[str, Any]:
        """Return the object that `denoise --json` prints."""
        return asdict(self)

    def format_line(self) -> str:
        """Format the one-line summary that `denoise` and `batch` print."""
        outcome = "practically unchanged" if self.is_practically_unchanged else "denoised"
        clauses = [f"{self.cols} x {self.rows} pixels", f"{self.denoised_bands} of {self.bands} bands {outcome}"]
        if self.striped_bands:
            clauses.append(f"{format_count(self.striped_bands, 'band')} destriped")
        if self.polished_band_count:
            clauses.append(f"{format_count(self.polished_band_count, 'band')} polished")
        clauses.append(f"{self.seconds:.1f} s")
        return f"{self.target}: {', '.join(clauses)} ({self.model}, {self.engine}, {self.device})"


def format_pixel_percentage(pixel_count: int, summary: Summary) -> str:
    """Format `pixel_count` as a percentage of the denoised pixels."""
    return f"{format_number(100 * pixel_count / max(summary.denoised_pixels, 1))}%"


class SummaryAccumulator:
    """Fills in a `Summary` from the results of a scene's sections.

    Parameters
    ----------
    summary : modified in place. It is complete after `finalize_summary`.
    settings : the settings of the run.
    provenance : the provenance record of the input file.
    polisher : the scene's gain, if it is polished. `add_section` must receive each section before that.
    """

    def __init__(
        self, summary: Summary, settings: Settings, provenance: Mapping[str, str], polisher: Polisher | None = None
    ) -> None:
        self._summary = summary
        if polisher:
            summary.polish_gain = polisher.gain.tolist()
            summary.notes += polisher.notes
        self._strength = settings.strength
        self._removes_stripes = "stripes" not in settings.skip
        self._denoised_band_mask = np.zeros(summary.bands, bool)
        self._destriped_band_mask = np.zeros(summary.bands, bool)
        self._fallback_band_mask = np.zeros(summary.bands, bool)
        # For each band, the sums of the absolute change and of the absolute difference of adjacent pixels.
        self._change_sums = np.zeros((2, summary.bands))
        self._median_snrs: list[float] = []
        self._snr_validity = SnrValidityAccumulator(provenance)
        self._guide_weights: list[float] = []
        # These dicts serve as ordered sets.
        self._passthrough_reasons: dict[str, None] = {}
        self._fallback_reasons: dict[str, None] = {}

    def add_section(self, section: SectionResult) -> None:
        """Add the counts and estimates of one section."""
        summary = self._summary
        for samples, model in section.estimates:
            is_measurable = self._snr_validity.add_model(model, int(np.count_nonzero(samples.pixel_mask)))
            if is_measurable:
                self._median_snrs.append(float(np.median(abs(model.mean) / model.noise.std)))
            summary.components = max(summary.components, len(model.subspace.signal_variance))
        if not section.band_group_results:
            self._passthrough_reasons[section.passthrough_reason] = None
        elif self._strength == 0:
            self._passthrough_reasons["the strength is 0"] = None
        else:
            self._add_output(section)

    def _add_output(self, section: SectionResult) -> None:
        """Count what was done to a section whose output differs from its input."""
        summary = self._summary
        for group in section.band_group_results:
            failed_bands = group.validation.failed_bands
            self._denoised_band_mask[group.bands] |= ~failed_bands
            self._fallback_band_mask[group.bands] |= failed_bands
            self._fallback_reasons |= dict.fromkeys(group.validation.reasons)
            if group.estimate and self._removes_stripes:
                self._destriped_band_mask[group.bands] |= group.estimate.model.striped_bands & ~failed_bands
            if group.guide_weight is not None:
                self._guide_weights.append(group.guide_weight)
        self._change_sums[:, section.denoised_bands] += _sum_change_and_detail(section)
        summary.denoised_pixels += int(np.count_nonzero(section.samples.pixel_mask[section.tile.core_slices]))
        summary.repaired_pixels += int(np.count_nonzero(section.compute_flag_mask(Flag.REPLACED)))
        summary.guarded_pixels += int(np.count_nonzero(section.compute_flag_mask(Flag.PUT_BACK)))

    def finalize_summary(self, seconds: float) -> None:
        """Set the fields and notes that depend on all sections. `seconds` is the run's wall-clock time."""
        summary = self._summary
        summary.seconds = round(seconds, 3)
        summary.denoised_bands = int(self._denoised_band_mask.sum())
        summary.striped_bands = int(self._destriped_band_mask.sum())
        summary.why_unmeasurable = self._snr_validity.unmeasurable_reason
        if self._median_snrs and not summary.why_unmeasurable:
            summary.median_snr = round(float(np.median(self._median_snrs)), 2)
        if not summary.denoised_bands:
            summary.denoised_pixels = 0
        if not summary.denoised_bands and self._passthrough_reasons:
            is_applied = {"calibrated": summary.calibration, "polished": summary.polished_band_count}
            corrections = " and ".join(name for name in is_applied if is_applied[name])
            outcome = f"{corrections} but not denoised" if corrections else "copied unchanged"
            summary.notes.append(f"the input was {outcome}: {'; '.join(self._passthrough_reasons)}.")
        change, detail = self._change_sums[:, self._denoised_band_mask & (self._change_sums[1] > 0)]
        if change.size:
            summary.relative_change = float(f"{np.median(change / detail):.3g}")
        if summary.is_practically_unchanged:
            summary.notes.append(self._describe_small_change())
        summary.stepped_back_bands = (np.flatnonzero(self._fallback_band_mask) + 1).tolist()
        if summary.stepped_back_bands:
            bands_text = format_index_ranges("band", summary.stepped_back_bands)
            summary.notes.insert(0, f"fell back to the input in {bands_text}: {'; '.join(self._fallback_reasons)}.")
        if self._guide_weights:
            summary.guide_weight = round(float(np.mean(self._guide_weights)), 2)
            if summary.guide_weight < MIN_USEFUL_GUIDE_WEIGHT:
                summary.notes.append(
                    f"the guide's weight is only {summary.guide_weight:g}. "
                    "Check that the guide shows the same scene and is co-registered with it."
                )

    def _describe_small_change(self) -> str:
        summary = self._summary
        if self._strength < 1 and (summary.relative_change or 0) >= self._strength * MIN_RELATIVE_CHANGE:
            cause = f"The strength is only {self._strength:g}"
        elif summary.why_unmeasurable:
            cause = f"The noise cannot be measured: {summary.why_unmeasurable}"
        else:
            cause = "Little noise could be separated from the signal, as in very clean, smoothed or denoised data"
        return (
            f"the {summary.assessed_output_name} is practically unchanged: in the median band, samples moved by "
            f"under {MIN_RELATIVE_CHANGE:.0%} of the difference between adjacent pixels. {cause}."
        )


def _sum_change_and_detail(section: SectionResult) -> np.ndarray:
    """Sum |output - input| and the input's |difference of adjacent pixels| over the same samples of the retained rows.

    Returns
    -------
    (2, denoised bands) float64 array, in the file's units.
    """
    chunk = section.samples.get_chunk(section.retained_rows)
    bands = np.searchsorted(section.samples.band_indices, section.denoised_bands)
    valid_mask = chunk.valid_mask[bands]
    is_valid_pair = valid_mask[..., 1:] & valid_mask[..., :-1]
    inputs = section.retained_input[section.denoised_bands].astype(get_float_dtype(section.cube.dtype))
    with np.errstate(invalid="ignore", over="ignore"):
        differences = ((chunk.raw_values[bands] - inputs)[..., 1:], np.diff(inputs))
        return np.array([abs(difference).sum((1, 2), np.float64, where=is_valid_pair) for difference in differences])
