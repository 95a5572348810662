"""Assemble the report's content, and render it with `templates/page.html`."""

from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from hsiclean.core.formatting import format_count, format_number, sanitize_text
from hsiclean.reporting.info.band_table import BandTable
from hsiclean.reporting.info.file_description import describe_file
from hsiclean.reporting.info.noise_description import LabeledText, describe_band_table, describe_value_units
from hsiclean.reporting.report.accumulator import ReportAccumulator
from hsiclean.reporting.report.assessment import create_assessment
from hsiclean.reporting.report.charts import BandChartBuilder, Chart, Series
from hsiclean.reporting.report.figures import (
    create_angle_figure,
    create_band_panels,
    create_component_panels,
    create_mask_figures,
)
from hsiclean.reporting.report.residual_statistics import ResidualStatistics
from hsiclean.reporting.summary import Summary
from hsiclean.settings import Settings
from hsiclean.version import VERSION

# The axis of the mean shift covers at least this range, in noise standard deviations, so that a negligible shift
# looks small.
MIN_MEAN_SHIFT_AXIS_RANGE = (-0.1, 0.1)
# The axis of the polishing gain covers these quantiles, because a few extreme bands would flatten all others.
GAIN_AXIS_QUANTILES = (0.01, 0.99)


def _escape_unprintable(value: object) -> object:
    """Escape control characters, and undecodable bytes that UTF-8 cannot encode. File names can have both."""
    # The type must be exactly str: macros return Markup, a subclass that must stay as it is.
    return sanitize_text(value) if type(value) is str and not value.isprintable() else value


_TEMPLATE_ENVIRONMENT = Environment(
    loader=PackageLoader("hsiclean.reporting.report"),
    autoescape=True,
    finalize=_escape_unprintable,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render_page(accumulator: ReportAccumulator, summary: Summary, settings: Settings) -> str:
    """Return the report's HTML. It names files without their directories, which are private to the user's machine."""
    table = accumulator.band_accumulator.create_table()
    statistics = accumulator.residual_statistics
    noise_std = table.get_column("noise")
    relative_residual_rms = statistics.residual_rms / noise_std
    relative_mean_shift = statistics.mean_shift / noise_std
    units = describe_value_units(accumulator.metadata)
    return _TEMPLATE_ENVIRONMENT.get_template("page.html").render(
        title=f"{Path(summary.source).name} \N{RIGHTWARDS ARROW} {Path(summary.target).name}",
        assessment=create_assessment(
            summary, table, relative_residual_rms, accumulator.altered_constant_counts, settings
        ),
        notes=summary.notes,
        result_entries=_describe_result(statistics, summary, relative_residual_rms, relative_mean_shift),
        noise_entries=describe_band_table(table),
        units=units,
        grid=accumulator.grid,
        detail_window=accumulator.detail_preview.window,
        band_panels=create_band_panels(accumulator, table),
        component_panels=create_component_panels(accumulator),
        band_charts=_create_band_charts(statistics, table, relative_mean_shift, units),
        band_columns=_format_band_columns(statistics, table, summary),
        polishing_charts=_create_polishing_charts(table, summary, units),
        spectrum_charts=_create_spectrum_charts(accumulator, table, summary),
        angle_figure=create_angle_figure(accumulator),
        mask_figures=create_mask_figures(accumulator, summary),
        file_entries=describe_file(accumulator.metadata),
        run_entries=_describe_run(summary, settings),
    )


def _describe_result(
    statistics: ResidualStatistics, summary: Summary, relative_residual_rms: np.ndarray, relative_mean_shift: np.ndarray
) -> list[LabeledText]:
    """Describe the size of the change. The arrays are (bands,), in noise standard deviations."""
    bands_text = f"{summary.denoised_bands} of {format_count(summary.bands, 'band')}"
    pixels_text = f"{summary.denoised_pixels:,} of {format_count(summary.rows * summary.cols, 'pixel')}"
    entries = [("Denoised", f"{bands_text}, {pixels_text}")]
    if np.isfinite(relative_residual_rms).any():
        median_rms = format_number(np.nanmedian(relative_residual_rms))
        entries.append(("Residual RMS", f"{median_rms} times the noise std, in the median band"))
        band_index = int(np.nanargmax(abs(relative_mean_shift)))
        max_shift = format_number(abs(relative_mean_shift[band_index]))
        entries.append(("Largest mean shift", f"{max_shift} times the noise std, in band {band_index + 1}"))
    median_angle = statistics.compute_angle_quantile(0.5)
    if median_angle is not None:
        median_text = f"median {format_number(median_angle)}\N{DEGREE SIGN}"
        percentile_text = f"99th percentile {format_number(statistics.compute_angle_quantile(0.99))}\N{DEGREE SIGN}"
        entries.append(("Spectral angle", f"{median_text}, {percentile_text}"))
    return entries


def _create_band_charts(
    statistics: ResidualStatistics, table: BandTable, relative_mean_shift: np.ndarray, units: str
) -> list[Chart]:
    if not table.measured_bands:
        return []
    builder = BandChartBuilder(table)
    return [
        builder.create_chart(
            f"Noise ({units})",
            Series("residual RMS", statistics.residual_rms, "secondary"),
            Series("noise std", table.get_column("noise"), "primary"),
            allow_log=True,
        ),
        builder.create_chart("SNR of the input", Series("", table.get_column("snr"), "primary"), allow_log=True),
        builder.create_chart(
            "Mean shift / noise std",
            Series("", relative_mean_shift, "primary"),
            range_values=np.append(relative_mean_shift, MIN_MEAN_SHIFT_AXIS_RANGE),
        ),
    ]


def _create_polishing_charts(table: BandTable, summary: Summary, units: str) -> list[Chart]:
    """Chart the gain, and the input's mean spectrum before and after division by it."""
    if not summary.polished_band_count:
        return []
    gain = np.array(summary.polish_gain)
    polished_bands = gain != 1
    mean = table.get_column("mean")
    builder = BandChartBuilder(table)
    return [
        builder.create_chart(
            "Gain",
            Series("", np.where(polished_bands, gain, np.nan), "primary"),
            range_values=np.quantile(gain[polished_bands], GAIN_AXIS_QUANTILES),
        ),
        builder.create_chart(
            f"Mean spectrum ({units})",
            Series("input", mean, "secondary"),
            Series("polished", mean / gain, "primary"),
            range_values=np.array([mean, mean / gain])[:, polished_bands],
        ),
    ]


def _format_band_columns(statistics: ResidualStatistics, table: BandTable, summary: Summary) -> dict[str, list[str]]:
    """Return the cells of the per-band table by column heading, without the columns that are empty in all bands."""
    numeric_columns = {
        "Mean": table.get_column("mean"),
        "Noise std": table.get_column("noise"),
        "SNR": table.get_column("snr"),
        "Residual RMS": statistics.residual_rms,
        "Mean shift": statistics.mean_shift,
    }
    columns = {
        "Band": [str(band.band) for band in table.bands],
        "Name": [band.name or "-" for band in table.bands],
        "nm": [format_number(band.wavelength_nm) for band in table.bands],
        "State": [str(band.state) for band in table.bands],
        **{heading: [format_number(value) for value in values] for heading, values in numeric_columns.items()},
        "Polishing gain": [f"{gain:.4f}" for gain in summary.polish_gain] if summary.polish_gain else ["-"],
    }
    return {heading: cells for heading, cells in columns.items() if set(cells) != {"-"}}


def _create_spectrum_charts(
    accumulator: ReportAccumulator, table: BandTable, summary: Summary
) -> list[tuple[Chart, Chart]]:
    """Create two charts for each example pixel: its input and output spectra, and its residual before polishing."""
    signal_band_mask = np.array([band.state == "signal" for band in table.bands])
    noise_std = table.get_column("noise")
    builder = BandChartBuilder(table)
    chart_pairs = []
    for title, (row, col, pair) in accumulator.example_spectra.select_examples(signal_band_mask).items():
        input_spectrum, denoised_spectrum = pair
        output_spectrum = denoised_spectrum / np.array(summary.polish_gain or 1)
        # The axis ignores noise-only bands: outliers in a reflectance product's absorption bands would compress it.
        signal_values = pair[:, signal_band_mask]
        spectrum_chart = builder.create_chart(
            f"{title}: column {col}, row {row}",
            Series("input", input_spectrum, "secondary"),
            Series("output", output_spectrum, "primary"),
            range_values=signal_values if np.isfinite(signal_values).any() else pair,
        )
        residual_series = Series("", (input_spectrum - denoised_spectrum) / noise_std, "secondary")
        chart_pairs.append((spectrum_chart, builder.create_chart("Residual / noise std", residual_series, height=130)))
    return chart_pairs


def _describe_run(summary: Summary, settings: Settings) -> list[LabeledText]:
    entries = [
        ("Version", f"hsiclean {VERSION}"),
        ("Model", f"{summary.model}, on {format_count(summary.components, 'component')}"),
        ("SHA-256", summary.model_sha256),
        ("Engine", f"{summary.engine}, {summary.device}"),
    ]
    for name in ("method", "threads", "tile", "overlap", "strength", "skip"):
        entries.append((name.capitalize(), _format_setting(getattr(settings, name))))
    for name, value in (summary.calibration or {}).items():
        entries.append((name.replace("_", " ").capitalize(), str(value)))
    if summary.polish_gain is not None:
        entries.append(("Polished", format_count(summary.polished_band_count, "band")))
    entries.append(("Output data type", summary.dtype))
    entries.append(("Run time", f"{summary.seconds:.1f} s"))
    if summary.guide_weight is not None:
        entries.append(("Guide weight", str(summary.guide_weight)))
    return entries


def _format_setting(value: object) -> str:
    if value is None:
        return "automatic"
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    return str(value)
