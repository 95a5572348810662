"""The text that describes a `BandTable`: noise, band states and artifacts."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from hsiclean.core.formatting import format_index_ranges, format_number, format_value_range, sanitize_text
from hsiclean.io import Metadata
from hsiclean.reporting.info.band_table import BandState, BandStatistics, BandTable

LabeledText = tuple[str, str]

# Bands are merged into at most this many table rows, so that the output of `info` fits on one screen.
MAX_TABLE_ROWS = 14
# The characters of a unit name that are shown.
MAX_UNIT_LENGTH = 40
# A smaller noise correlation between adjacent pixels is not mentioned. Empirical.
MIN_REPORTED_SPATIAL_CORRELATION = 0.15

_STATE_LABELS: dict[BandState, str] = {
    "noise only": "Noise only",
    "empty": "Empty",
    "constant": "Constant",
    "too little data": "Too little data",
    "marked bad": "Marked bad",
    "alpha": "Alpha",
    "classes": "Categorical",
    "ancillary": "Ancillary",
}
_PATTERN_LABELS = {"stripes": "Oblique stripes", "drifting stripes": "Drifting stripes", "ripple": "Periodic noise"}


def describe_value_units(metadata: Metadata) -> str:
    """Return the unit of a band table's means and noise: the file's unit, "scaled values" or "stored values"."""
    unit_names = set(metadata.band_units or [""])
    if len(unit_names) == 1:
        unit_name = sanitize_text(unit_names.pop(), MAX_UNIT_LENGTH)
        if unit_name:
            return unit_name
    scales, offsets = metadata.get_scales_and_offsets()
    return "scaled values" if (scales != 1).any() or offsets.any() else "stored values"


def describe_band_table(table: BandTable) -> list[LabeledText]:
    """Describe the noise, the bands whose state is not "signal", and the artifacts."""
    entries = [*_describe_noise(table)]
    for state, label in _STATE_LABELS.items():
        if bands := [band for band in table.bands if band.state == state]:
            entries.append((label, _format_band_numbers(bands)))
    artifact_entries = [*_describe_line_artifacts(table), *_describe_patterns(table), *_describe_outliers(table)]
    if table.measured_bands and not artifact_entries:
        artifact_entries = [("Artifacts", "none detected")]
    return entries + artifact_entries


def summarize_band_ranges(table: BandTable) -> list[list[str]]:
    """Return the cells of a table: a heading row, then one row of medians for each range of consecutive bands."""
    band_count = len(table.bands)
    rows = [
        _summarize_band_range(table.bands[indices[0] : indices[-1] + 1])
        for indices in np.array_split(range(band_count), min(band_count, MAX_TABLE_ROWS))
    ]
    headings = list(rows[0])
    if table.bands[0].wavelength_nm is None:
        headings.remove("nm")
    if band_count <= MAX_TABLE_ROWS:
        headings.remove("Minimum SNR")
    return [headings, *([row[heading] for heading in headings] for row in rows)]


def _summarize_band_range(bands: list[BandStatistics]) -> dict[str, str]:
    endpoints = bands if len(bands) == 1 else [bands[0], bands[-1]]

    def collect_values(field_name: str) -> list[float]:
        return [getattr(band, field_name) for band in bands if band.snr is not None]

    def format_median(field_name: str) -> str:
        values = collect_values(field_name)
        return format_number(median(values) if values else None)

    return {
        "Bands": "-".join(str(band.band) for band in endpoints),
        "nm": "-".join(format_number(band.wavelength_nm) for band in endpoints),
        "Mean": format_median("mean"),
        "Noise std": format_median("noise"),
        "SNR": format_median("snr"),
        "Minimum SNR": format_number(min(collect_values("snr"), default=None)),
    }


def _format_band_numbers(bands: list[BandStatistics]) -> str:
    return format_index_ranges("band", (band.band for band in bands))


def _describe_noise(table: BandTable) -> Iterator[LabeledText]:
    if not table.noise_is_measurable:
        yield "SNR", f"cannot be measured: {table.why_unmeasurable}"
    snrs_and_bands = sorted((band.snr, band.band) for band in table.bands if band.snr is not None)
    if snrs_and_bands:
        text = f"median {format_number(median(snr for snr, _ in snrs_and_bands))}"
        if len(snrs_and_bands) > 1:
            min_snr, min_band = snrs_and_bands[0]
            max_snr, max_band = snrs_and_bands[-1]
            text += f", from {format_number(min_snr)} in band {min_band} to {format_number(max_snr)} in band {max_band}"
        yield "SNR", text

    properties = []
    if table.noise_grows_with_signal:
        properties.append("signal-dependent")
    if table.noise_shared_between_bands:
        properties.append("correlated between bands")
    if table.neighbour_correlation > MIN_REPORTED_SPATIAL_CORRELATION:
        properties.append(f"correlated between adjacent pixels (r = {table.neighbour_correlation:.2f})")
    if properties:
        yield "Noise", "; ".join(properties)


def _describe_line_artifacts(table: BandTable) -> Iterator[LabeledText]:
    for direction in ("column", "row"):
        rms_field = f"{direction}_stripes"
        if bands := [band for band in table.bands if getattr(band, rms_field)]:
            relative_rms = format_value_range(getattr(band, rms_field) / band.noise for band in bands)
            text = f"{_format_band_numbers(bands)}; RMS offset {relative_rms} times the noise std"
            yield f"Striped {direction}s", text
        labels = {f"broken_{direction}s": "Partial stripes", f"dead_{direction}s": f"Dead {direction}s"}
        for list_field, label in labels.items():
            if bands := [band for band in table.bands if getattr(band, list_field)]:
                line_indices = (line_index for band in bands for line_index in getattr(band, list_field))
                yield label, f"{_format_band_numbers(bands)}; {format_index_ranges(direction, line_indices)}"


def _describe_patterns(table: BandTable) -> Iterator[LabeledText]:
    for pattern in table.patterns:
        geometry = f"at {pattern.angle_degrees:g} degrees to the columns"
        if pattern.period_pixels:
            geometry += f", period {pattern.period_pixels:g} pixels"
        yield _PATTERN_LABELS[pattern.kind], f"{geometry}; RMS up to {pattern.size:.1f} times the noise std"


def _describe_outliers(table: BandTable) -> Iterator[LabeledText]:
    if bands := [band for band in table.bands if band.impulse_rate]:
        percentages = format_value_range((100 * band.impulse_rate for band in bands if band.impulse_rate), "%")
        yield "Impulse noise", f"{_format_band_numbers(bands)}; {percentages} of the samples"
    if bands := [band for band in table.bands if band.stuck_values]:
        values = sorted({value for band in bands for value in band.stuck_values})
        if len(values) <= 2:
            values_text = " and ".join(f"{value:g}" for value in values)
        else:
            values_text = f"values from {format_value_range(values)}"
        yield "Stuck samples", f"{_format_band_numbers(bands)}; at {values_text}"
    if table.hot_rate:
        samples_per_hot_pixel = float(f"{1 / table.hot_rate:.2g}")  # two significant digits
        yield "Hot pixels", f"about 1 in {samples_per_hot_pixel:,.0f} samples"
