"""Inspect a file without denoising it, and format the result as text or JSON."""

import math
import textwrap
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hsiclean.core.formatting import sanitize_text
from hsiclean.core.parallel import count_usable_cores, create_thread_pool
from hsiclean.core.urls import SourceName, format_source
from hsiclean.core.windows import Window
from hsiclean.io import Metadata, open_raster
from hsiclean.io.ancillary.detection import detect_ancillary_bands
from hsiclean.io.subset import select_subset
from hsiclean.pipeline.section import estimate_section_models
from hsiclean.reporting.info.band_accumulator import BandTableAccumulator
from hsiclean.reporting.info.band_table import BandTable
from hsiclean.reporting.info.file_description import (
    AuxiliaryContent,
    describe_file,
    get_auxiliary_content,
    serialize_metadata,
)
from hsiclean.reporting.info.noise_description import (
    LabeledText,
    describe_band_table,
    describe_value_units,
    summarize_band_ranges,
)
from hsiclean.reporting.info.sampled_region import (
    MAX_PROBE_COUNT,
    MAX_REGION_SAMPLES,
    find_sampled_region,
    read_masked_cube,
)

# In characters. The label column fits the longest label and a space.
LINE_WIDTH = 100
LABEL_WIDTH = 17


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_file`."""

    source: str
    metadata: Metadata
    sampled_region: Window  # where the noise was estimated
    valid_pixel_count: int  # in `sampled_region`
    band_table: BandTable
    auxiliary: AuxiliaryContent

    def as_json(self) -> dict[str, Any]:
        """Return the object that `info --json` prints."""
        noise_fields = asdict(self.band_table)
        band_fields = noise_fields.pop("bands")
        return _replace_non_finite(
            {
                "source": self.source,
                **serialize_metadata(self.metadata),
                **self.auxiliary._asdict(),
                "surveyed": {**self.sampled_region._asdict(), "valid_pixels": self.valid_pixel_count},
                **noise_fields,
                "by_band": band_fields,
            }
        )

    def format_text(self) -> str:
        """Format the text that `info` prints: the metadata, the noise and artifacts, and a table by band."""
        file_entries = [("File", sanitize_text(self.source)), *describe_file(self.metadata, self.auxiliary)]
        noise_entries = [("Sampled region", self._describe_sampled_region()), *describe_band_table(self.band_table)]
        paragraphs = [_format_entries(file_entries), _format_entries(noise_entries)]
        if self.band_table.measured_bands:
            rows = summarize_band_ranges(self.band_table)
            footnote = f"Mean and noise std (standard deviation) are in {describe_value_units(self.metadata)}"
            has_merged_bands = len(rows) - 1 < len(self.band_table.bands)
            if has_merged_bands:
                footnote += "; medians over each range"
            paragraphs.append(f"{_format_table(rows)}\n{footnote}.")
        return "\n\n".join(paragraphs)

    def _describe_sampled_region(self) -> str:
        if self.metadata.get_passthrough_bands().all():
            return "none: every band is excluded from denoising"
        row, col, height, width = self.sampled_region
        is_full_scene = (height, width) == self.metadata.shape[1:]
        region_text = "the full scene" if is_full_scene else f"--window {col},{row},{width},{height}"
        if not self.valid_pixel_count:
            probe_text = "" if is_full_scene else f", as in {MAX_PROBE_COUNT} strips probed across the scene"
            return f"{region_text}: only no-data or fill{probe_text}"
        valid_percentage = 100 * self.valid_pixel_count // (height * width)
        if valid_percentage == 100:
            return region_text
        return f"{region_text}, with {valid_percentage or 'less than 1'}% valid pixels"


def inspect_file(
    source: SourceName,
    *,
    variable: str | None = None,
    axes: str | None = None,
    window: Window | None = None,
    threads: int | None = None,
    max_samples: int = MAX_REGION_SAMPLES,
) -> Inspection:
    """Read a file's metadata, and estimate its noise and artifacts in a region of bounded size.

    Parameters
    ----------
    source : the file, directory, archive or URL.
    variable : the name of the cube, in a file that holds several.
    axes : the axis order of a bare array, such as "rows,cols,bands".
    window : confines the sampled region. By default it may lie anywhere in the scene.
    threads : the maximum number of threads. By default, all usable cores.
    max_samples : the size limit of the sampled region. It is exceeded if the region would have too few rows.
    """
    with open_raster(source, variable, axes=axes, threads=threads or count_usable_cores()) as reader:
        metadata = reader.metadata
        subset = select_subset(reader, window, None)
        region = find_sampled_region(subset, max_samples)
        if window:
            region = region.translate(window.row, window.col)
        samples = read_masked_cube(reader, region)
        ancillary = detect_ancillary_bands(
            subset.metadata, lambda probe: (subset.read(probe), subset.read_mask(probe)), metadata.nodata
        )
    samples = samples.select_bands(~ancillary.passthrough_bands[samples.band_indices])
    with create_thread_pool(threads) as pool:
        estimates = estimate_section_models(samples, pool)
    accumulator = BandTableAccumulator(metadata)
    accumulator.add_section(samples, estimates, region)
    return Inspection(
        source=format_source(source),
        metadata=metadata,
        sampled_region=region,
        valid_pixel_count=int(np.count_nonzero(samples.pixel_mask)),
        band_table=accumulator.create_table(),
        auxiliary=get_auxiliary_content(reader),
    )


def _replace_non_finite(value: Any) -> Any:
    """Return a copy of nested containers with None for NaN and infinity, which JSON cannot represent."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _format_entries(entries: list[LabeledText]) -> str:
    wrapper = textwrap.TextWrapper(LINE_WIDTH - LABEL_WIDTH, break_on_hyphens=False, break_long_words=False)
    indented_newline = "\n" + " " * LABEL_WIDTH
    return "\n".join(label.ljust(LABEL_WIDTH) + indented_newline.join(wrapper.wrap(text)) for label, text in entries)


def _format_table(rows: list[list[str]]) -> str:
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.rjust, row, column_widths)) for row in rows)
