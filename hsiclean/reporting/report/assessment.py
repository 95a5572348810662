"""The assessment at the top of the report: whether the result passed its checks, and the findings behind that."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from hsiclean.core.formatting import format_count, format_index_ranges, format_number
from hsiclean.reporting.info.band_table import BandStatistics, BandTable
from hsiclean.reporting.summary import Summary, format_pixel_percentage
from hsiclean.settings import Settings

# A band whose residual RMS exceeds this multiple of its noise standard deviation lost more than noise. Empirical.
MAX_RELATIVE_RESIDUAL_RMS = 1.5


class Assessment(NamedTuple):
    """The overall result of a run."""

    status: Literal["passed", "warning"]  # also a CSS class
    headline: str
    findings: list[str]


def create_assessment(
    summary: Summary,
    table: BandTable,
    relative_residual_rms: np.ndarray,
    altered_constant_counts: np.ndarray,
    settings: Settings,
) -> Assessment:
    """Assess a run by its residual validation, by the size of its residual, and by its changes to constant regions.

    Parameters
    ----------
    summary, settings : the finalized summary of the run, and its settings.
    table : the noise and artifacts of the input.
    relative_residual_rms : (bands,) float array, the RMS of input - output divided by the noise standard deviation.
        NaN where either is unknown.
    altered_constant_counts : (bands,) int array, the sums of `count_altered_constant_samples` over the sections.
    """
    assessment = _assess_denoising(summary, table, relative_residual_rms, altered_constant_counts, settings)
    if not summary.polished_band_count:
        return assessment
    bands_text = format_count(summary.polished_band_count, "band")
    headline = f"{assessment.headline} Polishing then changed {bands_text}."
    return Assessment(assessment.status, headline, [*assessment.findings, _describe_polishing(summary)])


def _assess_denoising(
    summary: Summary,
    table: BandTable,
    relative_residual_rms: np.ndarray,
    altered_constant_counts: np.ndarray,
    settings: Settings,
) -> Assessment:
    output_name = summary.assessed_output_name
    if not summary.denoised_bands:
        input_name = "calibrated input" if summary.calibration else "input"
        return Assessment("warning", "No band was denoised.", [f"The {output_name} is a copy of the {input_name}."])
    excess_bands = [
        band for band, rms in zip(table.bands, relative_residual_rms, strict=True) if rms > MAX_RELATIVE_RESIDUAL_RMS
    ]
    # Hot pixels are counted for the scene and not per band, so they can explain the excess in any band.
    unexplained_numbers = [] if table.hot_rate else [band.band for band in excess_bands if not _has_artifacts(band)]
    findings = [
        _describe_validation(summary),
        _describe_residual(table, relative_residual_rms, excess_bands, bool(unexplained_numbers)),
        *_describe_processing(summary, settings),
    ]
    if altered_constant_counts.any():
        bands_text = format_index_ranges("band", (np.flatnonzero(altered_constant_counts) + 1).tolist())
        finding = (
            f"{format_count(int(altered_constant_counts.sum()), 'sample')} changed in regions where the input has one "
            "exact value, and so no noise. Such a region is usually fill. If so, declare its value as no-data."
        )
        return Assessment(
            "warning", f"Denoised, but constant regions were altered in {bands_text}.", [finding, *findings]
        )
    if summary.stepped_back_bands:
        bands_text = format_count(len(summary.stepped_back_bands), "band")
        return Assessment("warning", f"Denoised, but validation failed in {bands_text}.", findings)
    if table.why_unmeasurable:
        effect = "denoising had little effect" if summary.is_practically_unchanged else "the result cannot be assessed"
        return Assessment("warning", f"The input has no measurable noise, so {effect}.", findings)
    if summary.is_practically_unchanged:
        return Assessment("warning", f"The {output_name} is practically unchanged.", findings)
    if unexplained_numbers:
        bands_text = format_index_ranges("band", unexplained_numbers)
        return Assessment("warning", f"Denoised, but the residual exceeds the noise in {bands_text}.", findings)
    return Assessment(
        "passed", "Denoised. In every band, the residual is consistent with noise and detected artifacts.", findings
    )


def _describe_polishing(summary: Summary) -> str:
    gain = np.array(summary.polish_gain)
    changes = 100 * abs(1 / gain - 1)
    return (
        f"Polishing (--polish) changed the median polished band by {format_number(np.median(changes[gain != 1]))}%, "
        f"and band {changes.argmax() + 1} the most, by {format_number(changes.max())}%. It changes the scene's mean "
        "spectrum on purpose, so the checks above do not cover it."
    )


def _has_artifacts(band: BandStatistics) -> bool:
    has_stripes = any((band.column_stripes, band.row_stripes, band.broken_columns, band.broken_rows))
    has_dead_lines = any((band.dead_columns, band.dead_rows))
    has_outliers = any((band.impulse_rate, band.stuck_values))
    return has_stripes or has_dead_lines or has_outliers


def _describe_validation(summary: Summary) -> str:
    if summary.stepped_back_bands:
        return (
            f"Residual validation failed in {format_index_ranges('band', summary.stepped_back_bands)}. "
            "In the sections where it failed, those bands are a copy of the input."
        )
    return (
        f"Residual validation passed: the residual (input minus {summary.assessed_output_name}) is within the limits "
        "on its power, its spatial autocorrelation, its mean in each land-cover class, its correlation with the scene, "
        "and its spread around replaced samples."
    )


def _describe_residual(
    table: BandTable, relative_residual_rms: np.ndarray, excess_bands: list[BandStatistics], is_unexplained: bool
) -> str:
    if not np.isfinite(relative_residual_rms).any():
        reason = table.why_unmeasurable or "no band has a noise estimate"
        return f"The residual cannot be compared with the noise: {reason}."
    median_rms = format_number(np.nanmedian(relative_residual_rms))
    text = f"The residual RMS is {median_rms} times the noise standard deviation (std) in the median band"
    if not excess_bands:
        return f"{text}, and at most {format_number(np.nanmax(relative_residual_rms))} times."
    bands_text = format_index_ranges("band", (band.band for band in excess_bands))
    cause = "Detected artifacts do not explain all of these." if is_unexplained else "Artifacts were detected there."
    return f"{text}, and over {MAX_RELATIVE_RESIDUAL_RMS} times in {bands_text}. {cause}"


def _describe_processing(summary: Summary, settings: Settings) -> Iterator[str]:
    def format_pixels(pixel_count: int) -> str:
        return f"{format_count(pixel_count, 'pixel')} ({format_pixel_percentage(pixel_count, summary)})"

    if summary.striped_bands:
        yield f"Stripes were removed from {format_count(summary.striped_bands, 'band')}."
    if summary.repaired_pixels:
        yield f"Dead or outlier samples were replaced in {format_pixels(summary.repaired_pixels)}."
    if not (summary.striped_bands or summary.repaired_pixels):
        yield "No artifacts were corrected."
    if summary.guarded_pixels:
        yield f"Significant features were recovered from the residual in {format_pixels(summary.guarded_pixels)}."
    else:
        yield "No features were recovered from the residual."
    if settings.skip:
        yield f"Correction of {' and '.join(settings.skip)} was disabled (--skip)."
    if settings.strength < 1:
        yield f"{100 * settings.strength:g}% of the full correction was applied (--strength {settings.strength:g})."
    if summary.kept_spectra:
        yield f"Protected from attenuation: {format_count(summary.kept_spectra, 'signature')} (--keep, --keep-gas)."
    else:
        yield (
            "A rare spectral feature at or below the noise level can be removed without failing these checks. "
            "To protect one, pass its signature to --keep or --keep-gas."
        )
