"""Collect the report's data while a scene is denoised, and write the page at the end."""

from pathlib import Path

from hsiclean.io import Metadata, Staging
from hsiclean.io.common.base import translate_write_errors
from hsiclean.pipeline.scene import SectionResult
from hsiclean.reporting.report.accumulator import ReportAccumulator
from hsiclean.reporting.report.page import render_page
from hsiclean.reporting.summary import Summary
from hsiclean.settings import Settings

# The input samples that the overview and the principal components may each buffer before their bands or axes are
# chosen. Memory limit: 32 MB as float32, with the output samples.
MAX_BUFFERED_SAMPLES = 4_000_000


class Report:
    """The HTML report of one run.

    Parameters
    ----------
    path : the report file. It appears when `staging` exits without an error.
    metadata : describes the cube that is denoised.
    staging : the atomic write that the run's outputs share.
    max_buffered_samples : how many samples are collected before the displayed bands and the principal axes are chosen.
    """

    def __init__(
        self, path: Path, metadata: Metadata, staging: Staging, max_buffered_samples: int = MAX_BUFFERED_SAMPLES
    ) -> None:
        self.path = path
        self._temporary_path = staging.reserve(path)
        self._accumulator = ReportAccumulator(metadata, max_buffered_samples)

    def add_section(self, section: SectionResult) -> None:
        """Add one denoised section, which must have its `input_cube`."""
        self._accumulator.add_section(section)

    def write_html(self, summary: Summary, settings: Settings) -> None:
        """Render the page and write it. `summary` must be finalized."""
        html = render_page(self._accumulator, summary, settings)
        with translate_write_errors(self.path):
            self._temporary_path.write_text(html, "utf-8")
