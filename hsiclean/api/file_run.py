"""One attempt of `denoise_file`: open the inputs, create the outputs, and stream the sections between them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hsiclean.api.calibration import CalibrationOptions, check_calibrated_output
from hsiclean.api.conversion import OutputConverter, parse_output_dtype
from hsiclean.api.dtype_promotion import check_rounding_bias, predict_promoted_dtype
from hsiclean.api.inputs import InputRasters
from hsiclean.api.outputs import OutputRasters
from hsiclean.api.provenance import build_provenance
from hsiclean.api.signatures import load_protected_spectra
from hsiclean.core.atomic_write import OverwritePolicy
from hsiclean.core.parallel import count_usable_cores
from hsiclean.core.urls import Source, SourceName, format_source
from hsiclean.core.windows import Window
from hsiclean.denoisers.engines import get_engine
from hsiclean.errors import InputError
from hsiclean.io import Metadata, Reader, Staging, open_raster
from hsiclean.io.calibration_frames import ArraySelection, find_calibration_source
from hsiclean.io.calibration_headers import PROVENANCE_KEY
from hsiclean.pipeline.artifacts.stripes.subspace_offsets import MIN_LINE_LENGTH
from hsiclean.pipeline.options import OutputOptions
from hsiclean.pipeline.scene import SectionInput, SectionResult, denoise_scene
from hsiclean.pipeline.section_plan import plan_model_sections
from hsiclean.reporting.summary import Summary, SummaryAccumulator
from hsiclean.settings import Settings

if TYPE_CHECKING:
    from hsiclean.api.calibrated_reader import CalibratedReader
    from hsiclean.pipeline.polishing import Polisher
    from hsiclean.reporting.report import Report


@dataclass(frozen=True, kw_only=True)
class FileRequest:
    """The normalized arguments of `denoise_file`, which documents them."""

    source: SourceName
    target: Path
    format: str | None
    creation_options: Mapping[str, object] | None
    settings: Settings
    variable: str | None
    axes: str | None
    window: Window | None
    bands: str | list[int] | None  # not an iterator, which the first attempt would exhaust
    guide: Source | None
    exclude: Source | None
    calibration: CalibrationOptions
    keep: Any
    keep_gas: Any
    dtype: np.typing.DTypeLike | None
    nodata: float | None
    swath: bool
    auxiliary_paths: Mapping[str, Path]  # keyed as `AUXILIARY_OUTPUTS` is
    report: Path | None
    overwrite: OverwritePolicy
    progress: Callable[[float], None]

    @property
    def recorded_options(self) -> dict[str, Any]:
        """The options that the provenance records as they were specified."""
        bands_text = ",".join(map(str, self.bands)) if isinstance(self.bands, list) else self.bands
        return {"guide": self.guide, "exclude": self.exclude, "axes": self.axes, "bands": bands_text}


def run_file_request(request: FileRequest, start_time: float, promoted_dtype: str | None) -> Summary:
    """Run one attempt of `run_with_dtype_promotion`. `start_time` is a value of `time.perf_counter`."""
    with ExitStack() as exit_stack:
        run = _FileRun(request, promoted_dtype, exit_stack)
        run.denoise_sections()
        return run.finalize_summary(start_time)


class _FileRun:
    """The state of one attempt. Its files close, and its outputs are committed, when `exit_stack` closes."""

    def __init__(self, request: FileRequest, promoted_dtype: str | None, exit_stack: ExitStack) -> None:
        self._request = request
        self._exit_stack = exit_stack
        self._thread_count = request.settings.threads or count_usable_cores()

        full_reader = exit_stack.enter_context(
            open_raster(request.source, request.variable, axes=request.axes, threads=self._thread_count)
        )
        self._calibration_record: dict[str, Any] | None = None
        calibrated_reader, calibration_notes = self._open_calibrated_reader(full_reader)
        self._inputs = inputs = InputRasters(
            full_reader,
            request.window,
            request.bands,
            request.guide,
            request.exclude,
            self._thread_count,
            exit_stack,
            calibrated_reader,
        )
        metadata = inputs.reader.metadata
        self._spectra = load_protected_spectra(
            request.keep, request.keep_gas, inputs.full_metadata, inputs.band_indices
        )
        masking = inputs.reader.masking = inputs.reader.masking.add_default_nodata(request.nodata)
        self._converter = OutputConverter(metadata, request.dtype or promoted_dtype, request.nodata, masking)
        self._settings, capture_notes = _adjust_for_raw_capture(
            request.settings, full_reader, calibrated_reader, metadata.shape[1]
        )
        self._engine = get_engine(self._settings, request.guide is not None, metadata.shape)
        self._ancillary_bands = inputs.detect_ancillary_bands(self._converter.input_nodata)
        if request.dtype is None and promoted_dtype is None:
            promoted_dtype = self._predict_promoted_dtype(full_reader)
            self._converter = OutputConverter(metadata, promoted_dtype, request.nodata, masking)
        self._polisher = self._create_polisher() if self._settings.polish else None

        protected_paths = (*inputs.files, *self._spectra.files, *self._engine.card.paths)
        self._staging = exit_stack.enter_context(Staging(request.overwrite, protected_paths))
        self._outputs = self._create_outputs()
        self._report = self._create_report(metadata)

        self._summary = self._create_summary(promoted_dtype)
        self._summary.notes += [
            *calibration_notes,
            *capture_notes,
            *self._ancillary_bands.notes,
            *inputs.notes,
            *self._outputs.notes,
        ]
        self._accumulator = SummaryAccumulator(self._summary, self._settings, metadata.provenance, self._polisher)

    def denoise_sections(self) -> None:
        """Read, denoise and write every section."""
        auxiliary_paths = self._request.auxiliary_paths
        output_options = OutputOptions(
            self._spectra.signatures,
            flags="flags" in auxiliary_paths,
            uncertainty="uncertainty" in auxiliary_paths,
            sensor_noise=self._inputs.sensor_noise,
        )
        denoise_scene(
            self._inputs.reader.metadata.shape,
            self._converter.working_dtype,
            self._read_section,
            self._write_section,
            self._settings,
            self._engine,
            nodata=self._converter.input_nodata,
            passthrough_bands=self._ancillary_bands.passthrough_bands,
            guide_band_count=self._inputs.guide_band_count,
            retain_input="residual" in auxiliary_paths or self._report is not None,
            output_options=output_options,
            progress=self._request.progress,
        )

    def finalize_summary(self, start_time: float) -> Summary:
        """Complete the summary and write the report, after the last section."""
        self._summary.notes += self._outputs.finalize()
        self._accumulator.finalize_summary(time.perf_counter() - start_time)
        if self._report:
            self._report.write_html(self._summary, self._settings)
        return self._summary

    def _open_calibrated_reader(self, full_reader: Reader) -> tuple[CalibratedReader | None, list[str]]:
        """Return the reader of the calibrated subset, or None if there is nothing to calibrate, and the notes."""
        request = self._request
        if not request.calibration.is_requested:
            return None, []
        from hsiclean.api.calibrated_reader import CalibratedReader, FileReferences

        selection = ArraySelection(request.variable, request.axes)
        references = FileReferences(full_reader, request.calibration, selection, self._exit_stack)
        if not references.is_applied:
            return None, references.notes
        dtype = None if request.dtype is None else parse_output_dtype(request.dtype)
        check_calibrated_output(references.is_reflectance, dtype, request.settings)
        reader = CalibratedReader(
            full_reader, references, request.window, request.bands, request.settings, request.nodata
        )
        self._calibration_record = references.record
        return reader, [*references.notes, *reader.calibration.notes]

    def _predict_promoted_dtype(self, full_reader: Reader) -> str | None:
        inputs = self._inputs
        metadata = replace(inputs.reader.metadata, nodata=self._converter.input_nodata)
        tiles = plan_model_sections(
            metadata.shape, metadata.dtype, inputs.guide_band_count, self._settings, self._engine.card
        ).tiles
        if full_reader.decodes_whole_blocks:
            # Sampling every section could decode the file twice. A restart at the last one would cost the most.
            tiles = tiles[-1:]
        return predict_promoted_dtype(
            [tile.read_window for tile in tiles],
            inputs.read_included_sample,
            metadata,
            self._ancillary_bands.passthrough_bands,
            self._settings,
        )

    def _create_polisher(self) -> Polisher:
        from hsiclean.api.polishing import create_polisher

        return create_polisher(
            self._inputs.reader.metadata,
            self._inputs.read_included_sample,
            self._converter.input_nodata,
            self._ancillary_bands.passthrough_bands,
            self._spectra.signatures,
        )

    def _create_outputs(self) -> OutputRasters:
        request = self._request
        provenance_options = request.recorded_options | self._spectra.source_names
        provenance = build_provenance(
            self._settings, self._engine.card.name, self._engine.weights_hash, provenance_options, self._polisher
        )
        # The record is that of this run or of an earlier one, so that no output is calibrated twice.
        if calibration_text := self._inputs.reader.metadata.provenance.get(PROVENANCE_KEY):
            provenance[PROVENANCE_KEY] = calibration_text
        return OutputRasters(
            request.target,
            request.auxiliary_paths,
            replace(self._converter.output_metadata, provenance=provenance),
            source_reader=self._inputs.reader,
            converter=self._converter,
            format_name=request.format,
            creation_options=request.creation_options,
            keep_swath=request.swath,
            thread_count=self._thread_count,
            staging=self._staging,
            exit_stack=self._exit_stack,
        )

    def _create_report(self, input_metadata: Metadata) -> Report | None:
        if self._request.report is None:
            return None
        from hsiclean.reporting.report import Report

        return Report(self._request.report, input_metadata, self._staging)

    def _create_summary(self, promoted_dtype: str | None) -> Summary:
        output_metadata = self._converter.output_metadata
        band_count, row_count, col_count = output_metadata.shape
        summary = Summary(
            source=format_source(self._request.source),
            target=str(self._request.target),
            bands=band_count,
            rows=row_count,
            cols=col_count,
            dtype=output_metadata.dtype.name,
            model=self._engine.card.name,
            model_sha256=self._engine.weights_hash,
            method=self._settings.method,
            engine=self._engine.name,
            device=self._engine.device,
            kept_spectra=self._spectra.spectrum_count,
            calibration=self._calibration_record,
        )
        if promoted_dtype:
            summary.notes.append(
                f"the output is {promoted_dtype}: rounding such low counts to integers would bias band means."
            )
        return summary

    def _read_section(self, window: Window) -> SectionInput:
        section_input, file_mask = self._inputs.read_section(window, self._converter.working_dtype)
        self._outputs.register_input(window, section_input.cube, file_mask)
        return section_input

    def _write_section(self, section: SectionResult) -> None:
        section = self._inputs.finish_section(section)
        if self._request.dtype is None:
            check_rounding_bias(section)
        # The report and the summary assess the denoising, so they precede polishing, which works in place.
        if self._report:
            self._report.add_section(section)
        self._accumulator.add_section(section)
        if self._polisher:
            self._polisher.polish_section(section, self._thread_count)
        self._outputs.write_section(section)


def _adjust_for_raw_capture(
    settings: Settings, full_reader: Reader, calibrated_reader: CalibratedReader | None, row_count: int
) -> tuple[Settings, list[str]]:
    """Preserve the fixed pattern of a raw capture, of which `row_count` rows are read. Return settings and notes."""
    if settings.network_only or (calibrated_reader and calibrated_reader.references.is_flat_fielded):
        return settings, []
    calibration_source = find_calibration_source(
        full_reader.source_path, full_reader, is_dark_subtracted=calibrated_reader is not None
    )
    if calibration_source is None:
        return settings, []
    if settings.polish:
        raise InputError(
            f"--polish requires reflectance, but the input is a raw capture, to calibrate with {calibration_source}. "
            "Add --calibrate, or omit --polish."
        )
    if row_count < MIN_LINE_LENGTH:
        note = (
            f"the input was copied unchanged: with fewer than {MIN_LINE_LENGTH} rows, denoising would remove the fixed "
            f"pattern that calibration with {calibration_source} requires. Use --calibrate or --white."
        )
        return replace(settings, strength=0.0), [note]
    if "stripes" in settings.skip:
        return settings, []
    note = (
        f"the fixed pattern noise is not corrected, because calibration with {calibration_source} will remove it. "
        "To calibrate and denoise at once, use --calibrate or --white."
    )
    return replace(settings, skip=(*settings.skip, "stripes")), [note]
