"""The steps of `denoise`, which are the same for arrays in memory and for Dask arrays.

The sections and the sample windows follow from the arguments alone. Scene-wide decisions use only the sample, and each
section is then independent of the others, so the result does not depend on how or where the steps run.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from hsiclean.api.array_calibration import fit_array_calibration, load_references
from hsiclean.api.auxiliary_outputs import compute_output_uncertainty
from hsiclean.api.calibration import CalibrationOptions, convert_to_counts, mark_dead_bands
from hsiclean.api.conversion import OutputConverter
from hsiclean.api.dtype_promotion import check_rounding_bias, predict_promoted_dtype, run_with_dtype_promotion
from hsiclean.api.polishing import create_polisher, validate_polishing_input
from hsiclean.api.signatures import load_protected_spectra
from hsiclean.api.xarray import add_declared_quantity, get_declared_band_metadata
from hsiclean.core.masks import get_float_dtype
from hsiclean.core.parallel import ThreadPool, create_thread_pool
from hsiclean.core.tiles import Tile
from hsiclean.core.windows import Window
from hsiclean.denoisers.engines import get_engine, select_card
from hsiclean.errors import UsageError
from hsiclean.io import Metadata
from hsiclean.io.ancillary.detection import detect_ancillary_bands, plan_sample_windows
from hsiclean.io.common.axes import BANDS_FIRST, validate_default_axes
from hsiclean.io.common.band_axis import plan_sample_cells
from hsiclean.io.metadata.validity import ValidityRule
from hsiclean.pipeline.calibration.correction import Calibration, CalibrationMasks
from hsiclean.pipeline.calibration.fit import References as CalibrationReferences
from hsiclean.pipeline.calibration.references import plan_sample_windows as plan_calibration_windows
from hsiclean.pipeline.options import OutputOptions
from hsiclean.pipeline.polishing import Polisher
from hsiclean.pipeline.scene import SectionDenoiser, SectionInput
from hsiclean.pipeline.section_plan import SectionPlan, plan_model_sections
from hsiclean.settings import Settings

log = logging.getLogger(__name__)


class SceneArrays(NamedTuple):
    """Inputs with the same rows and columns, each (bands, rows, cols). They are NumPy, masked or Dask arrays."""

    cube: Any
    guide: Any = None
    exclusion: Any = None  # nonzero in any band for the pixels to exclude

    def crop(self, window: Window) -> "SceneArrays":
        """Return views of `window`."""
        return SceneArrays(*(None if array is None else array[:, *window.slices] for array in self))

    def compute_valid_mask(self, validity_rule: ValidityRule | None) -> np.ndarray | None:
        """Return a bool array that broadcasts to `cube`, False where it is masked, missing or excluded; or None."""
        invalid_masks = []
        if np.ma.is_masked(self.cube):
            invalid_masks.append(np.ma.getmaskarray(self.cube))
        if validity_rule is not None:
            invalid_masks.append(validity_rule.find_invalid(np.asarray(self.cube)))
        if self.exclusion is not None:
            invalid_masks.append(np.logical_or.reduce(np.asarray(self.exclusion), keepdims=True))
        return np.logical_not(reduce(np.logical_or, invalid_masks), order="C") if invalid_masks else None

    def copy_counts(self, validity_rule: ValidityRule | None) -> np.ndarray:
        """Return a float32 copy of the NumPy `cube`, NaN where it is masked or missing."""
        valid_mask = self._replace(exclusion=None).compute_valid_mask(validity_rule)
        return convert_to_counts(np.array(self.cube, np.float32, order="C"), None, valid_mask)


class OutputArrays(NamedTuple):
    """Outputs for a section's core or for the scene, each (bands, rows, cols), or None if it was not requested."""

    cube: Any
    uncertainty: Any
    flags: Any


class References(NamedTuple):
    """The small inputs that describe the bands. Any array in them may be a Dask array."""

    band_labels: Any  # the result of `select_band_labels`, or None
    wavelengths: Any
    keep: Any
    keep_gas: Any
    calibration: Any = None  # the result of `align_references`, or None


class SceneSample(NamedTuple):
    """The parts of the input on which the scene-wide decisions are made."""

    windows: Mapping[Window, SceneArrays]
    axis_cells: Any  # the cube at the indices of `plan_sample_cells`, or None if its axis order is declared
    scene: SceneArrays | None = None  # for other windows, which `--polish` reads in a sparse scene; None with Dask


class SceneAnalysis(NamedTuple):
    """The scene-wide decisions."""

    passthrough_bands: np.ndarray  # (bands,) bool, True for the bad and the ancillary bands
    validity_rule: ValidityRule | None  # None if the no-data value marks all missing data
    polisher: Polisher | None
    calibration: Calibration | None


@dataclass(frozen=True)
class ArrayJob:
    """One call of `denoise`. It is picklable.

    Call `resolve_references`, then `attach_sample` with the values of `select_sample`, and then `denoise_section` for
    each tile of `plan_sections`, in any order.
    """

    metadata: Metadata  # of the input cube, after any calibration
    settings: Settings
    output_options: OutputOptions
    validity_rule: ValidityRule  # as declared
    requested_dtype: np.dtype | None
    output_nodata: float | None  # None for the input's
    guide_band_count: int
    has_declared_axes: bool
    is_raw: bool = False  # whether the input is calibrated first
    calibration_references: CalibrationReferences | None = None
    sample: SceneSample | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Return a copy, because Dask can pickle the job for another worker while a section caches `analysis`."""
        return vars(self).copy()

    @property
    def widest_output_dtype(self) -> np.dtype:
        """A dtype that holds the output of every section, whether or not it is promoted to floats."""
        if self.requested_dtype is not None:
            return self.requested_dtype
        input_dtype = self.metadata.dtype
        return input_dtype if input_dtype.kind == "f" else get_float_dtype(input_dtype)

    def plan_sections(self) -> SectionPlan:
        """Return the sections of the scene, as a grid in row-major order."""
        card = select_card(self.settings, self.guide_band_count > 0)
        working_dtype = self._create_converter(None).working_dtype
        return plan_model_sections(self.metadata.shape, working_dtype, self.guide_band_count, self.settings, card)

    def resolve_references(self, references: References) -> "ArrayJob":
        """Return the job with the band metadata and the protected spectra. `references` has no Dask array."""
        metadata = self.metadata
        if references.band_labels is not None:
            band_metadata = get_declared_band_metadata(references.band_labels)
            metadata = replace(band_metadata, shape=metadata.shape, dtype=metadata.dtype, nodata=metadata.nodata)
        if references.wavelengths is not None:
            metadata = _replace_wavelengths(metadata, np.asarray(references.wavelengths))
        if self.settings.polish:
            validate_polishing_input(add_declared_quantity(metadata, references.band_labels))
        signatures = load_protected_spectra(references.keep, references.keep_gas, metadata).signatures
        job = replace(
            self, metadata=metadata, output_options=self.output_options._replace(protected_signatures=signatures)
        )
        if not self.is_raw:
            return job
        return replace(
            job, calibration_references=load_references(CalibrationOptions(**references.calibration), metadata)
        )

    def select_sample(self, arrays: SceneArrays) -> SceneSample:
        """Select everything that the scene-wide decisions may read. For Dask arrays, this computes nothing."""
        sampled_arrays = arrays._replace(guide=None)
        planned_windows = plan_sample_windows(*self.metadata.shape[1:])
        if self.is_raw:
            planned_windows += plan_calibration_windows(*self.metadata.shape[1:])
        windows = {window: sampled_arrays.crop(window) for window in planned_windows}
        if self.has_declared_axes:
            return SceneSample(windows, None, sampled_arrays)
        band_indices, row_indices, col_indices = map(np.ravel, plan_sample_cells(self.metadata.shape))
        # The slices limit the copy that the first index array makes.
        center = arrays.cube[:, row_indices[0] : row_indices[-1] + 1, col_indices[0] : col_indices[-1] + 1]
        cells = center[:, row_indices - row_indices[0]][band_indices][:, :, col_indices - col_indices[0]]
        return SceneSample(windows, cells, sampled_arrays)

    def attach_sample(self, sample: SceneSample) -> "ArrayJob":
        """Return the job with `sample`, which has no Dask array."""
        return replace(self, sample=sample)

    def denoise_section(self, tile: Tile, arrays: SceneArrays, thread_pool: ThreadPool) -> OutputArrays:
        """Denoise one section.

        Parameters
        ----------
        tile : one of the tiles of `plan_sections`.
        arrays : the NumPy inputs in `tile.read_window`. They are not modified.
        thread_pool : runs the computation, and may be shared with other sections.

        Returns
        -------
        Arrays that cover `tile.core_window`. The cube has the requested dtype, or else the input's, or a float dtype if
        rounding would bias the band means of this section.
        """
        engine = get_engine(self.settings, self.guide_band_count > 0, self.metadata.shape)
        calibration = self.analysis.calibration
        output_options = self.output_options._replace(sensor_noise=calibration.sensor_noise if calibration else None)
        denoiser = SectionDenoiser(
            self.settings, engine, thread_pool, self.metadata.nodata, self.analysis.passthrough_bands, output_options
        )
        return run_with_dtype_promotion(partial(self._run_attempt, denoiser, tile, arrays))

    # This is evaluated by the first section in each process, and not by a Dask task of its own: while all sections
    # waited for that task, the idle threads would load ever more of the input.
    @cached_property
    def analysis(self) -> SceneAnalysis:
        """The scene-wide decisions. Evaluate it inside `create_thread_pool`, whose BLAS limit fixes the rounding."""
        sample = self.sample
        assert sample is not None
        if sample.axis_cells is not None:
            validate_default_axes(np.asarray(sample.axis_cells), BANDS_FIRST, "the cube", self.metadata.shape)
        validity_rule = self._select_validity_rule(sample)
        metadata = self.metadata
        calibration = None
        if references := self.calibration_references:
            calibration = fit_array_calibration(
                metadata, lambda window: sample.windows[window].copy_counts(validity_rule), references, self.settings
            )
            metadata = mark_dead_bands(metadata, calibration.dead_bands)

        def read_window(window: Window) -> tuple[np.ndarray, np.ndarray | None]:
            arrays = sample.windows[window] if sample.scene is None else sample.scene.crop(window)
            if calibration:
                return _calibrate_window(calibration, arrays, window, validity_rule)[:2]
            return np.ascontiguousarray(arrays.cube), arrays.compute_valid_mask(validity_rule)

        ancillary_bands = detect_ancillary_bands(metadata, read_window, self.metadata.nodata)
        passthrough_bands = ancillary_bands.passthrough_bands
        polisher = None
        if self.settings.polish:
            signatures = self.output_options.protected_signatures
            polisher = create_polisher(
                self.metadata,
                read_window,
                self.metadata.nodata,
                passthrough_bands,
                signatures,
                may_scan_scene=sample.scene is not None,
            )
        for note in (
            *(calibration.notes if calibration else ()),
            *ancillary_bands.notes,
            *(polisher.notes if polisher else ()),
        ):
            log.warning(note)
        return SceneAnalysis(passthrough_bands, validity_rule, polisher, calibration)

    def _select_validity_rule(self, sample: SceneSample) -> ValidityRule | None:
        """Drop a valid range that `sample` contradicts. Return None if the rest adds nothing to the no-data value."""
        rule = self.validity_rule
        nodata = self.metadata.nodata
        if nodata is not None:
            rule = rule._replace(missing_values=(*rule.missing_values, nodata))
        if rule.valid_ranges:
            rule = rule.select_range(np.concatenate([np.ma.compressed(item.cube) for item in sample.windows.values()]))
        has_other_values = any(float(value) != nodata and not math.isnan(value) for value in rule.missing_values)
        return rule if rule.valid_ranges or has_other_values else None

    def _create_converter(self, promoted_dtype: str | None) -> OutputConverter:
        output_dtype = promoted_dtype if self.requested_dtype is None else self.requested_dtype
        return OutputConverter(self.metadata, output_dtype, self.output_nodata)

    def _predict_promoted_dtype(self, arrays: SceneArrays) -> str | None:
        """Call `predict_promoted_dtype` on the section that `arrays` cover, unless a dtype was requested."""
        if self.requested_dtype is not None:
            return None

        def read_window(window: Window) -> tuple[np.ndarray, np.ndarray | None]:
            window_arrays = arrays.crop(window)
            return np.asarray(window_arrays.cube), window_arrays.compute_valid_mask(self.analysis.validity_rule)

        section_window = Window(0, 0, *arrays.cube.shape[1:])
        return predict_promoted_dtype(
            [section_window], read_window, self.metadata, self.analysis.passthrough_bands, self.settings
        )

    def _run_attempt(
        self, denoiser: SectionDenoiser, tile: Tile, arrays: SceneArrays, promoted_dtype: str | None
    ) -> OutputArrays:
        converter = self._create_converter(promoted_dtype or self._predict_promoted_dtype(arrays))
        guide = None if arrays.guide is None else np.ma.filled(arrays.guide.astype(np.float32, order="C"), np.nan)
        validity_rule = self.analysis.validity_rule
        if calibration := self.analysis.calibration:
            cube, valid_mask, masks = _calibrate_window(calibration, arrays, tile.read_window, validity_rule)
            validity_rule = None  # it applies to counts
        else:
            # The order of float32 sums depends on the memory layout, so every input is copied to the same one.
            cube = np.array(arrays.cube, converter.working_dtype, order="C")
            valid_mask = arrays.compute_valid_mask(validity_rule)
        section = denoiser.denoise_tile(tile, SectionInput(cube, valid_mask, guide))
        cube = section.cube
        if calibration:
            section = calibration.finish_section(section, masks)
        if self.requested_dtype is None:
            check_rounding_bias(section)
        if polisher := self.analysis.polisher:
            polisher.polish_section(section, denoiser.thread_pool.thread_count)
        if validity_rule is not None and valid_mask is not None:
            validity_rule.constrain(cube, valid_mask)
            if self.requested_dtype is not None and self.metadata.nodata is not None:
                # The cast could turn any other missing value into a valid one.
                cube[validity_rule.find_invalid(np.asarray(arrays.cube))] = self.metadata.nodata
        output_cube = converter.convert(cube[:, *tile.core_slices])
        return OutputArrays(
            output_cube,
            compute_output_uncertainty(section, output_cube.dtype) if self.output_options.uncertainty else None,
            section.assemble_flags() if self.output_options.flags else None,
        )


def _replace_wavelengths(metadata: Metadata, wavelengths: np.ndarray) -> Metadata:
    """Return `metadata` with `wavelengths`, whose unit follows from their magnitude."""
    band_count = metadata.shape[0]
    is_numeric_list = wavelengths.shape == (band_count,) and wavelengths.dtype.kind in "iuf"
    if not (is_numeric_list and np.isfinite(wavelengths).all()):
        raise UsageError(
            f"wavelengths must be {band_count} finite numbers, one per band, not {wavelengths.dtype} with shape "
            f"{wavelengths.shape}."
        )
    # Declared widths are in the unit of the declared wavelengths.
    fwhm = metadata.fwhm if metadata.wavelengths is None else None
    return replace(metadata, wavelengths=wavelengths.tolist(), wavelength_units=None, fwhm=fwhm)


def _calibrate_window(
    calibration: Calibration, arrays: SceneArrays, window: Window, validity_rule: ValidityRule | None
) -> tuple[np.ndarray, np.ndarray | None, CalibrationMasks]:
    """Return the calibrated cube of the `arrays` at `window`, its validity mask, and its other masks."""
    cube = arrays.copy_counts(validity_rule)
    masks = calibration.apply(cube, window)
    return cube, masks.restrict_valid_mask(arrays.compute_valid_mask(None)), masks


def copy_mask(values: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Return `values` with the mask and the fill value of `template`, if that is a masked array of the same shape."""
    if not isinstance(template, np.ma.MaskedArray):
        return values
    result = np.ma.masked_array(values, np.ma.getmaskarray(template).copy())
    if np.can_cast(template.dtype, values.dtype):
        result.fill_value = template.fill_value
    return result


def run_in_memory(job: ArrayJob, arrays: SceneArrays, references: References) -> OutputArrays:
    """Denoise NumPy arrays section by section. The outputs have the memory layout of the input cube."""
    plan = job.plan_sections()
    job = job.resolve_references(references).attach_sample(job.select_sample(arrays))
    outputs: list[Any] = [None] * len(OutputArrays._fields)

    def store_section(tile: Tile, section: OutputArrays) -> None:
        for index, values in enumerate(section):
            if values is None:
                continue
            if len(plan.tiles) == 1 and arrays.cube.flags.c_contiguous:
                outputs[index] = np.ascontiguousarray(values)  # which does not copy the section
                continue
            if outputs[index] is None:
                outputs[index] = np.empty_like(arrays.cube, values.dtype, subok=False)
            elif not np.can_cast(values.dtype, outputs[index].dtype):
                with np.errstate(invalid="ignore"):  # the later sections are still uninitialized
                    outputs[index] = outputs[index].astype(np.promote_types(values.dtype, outputs[index].dtype))
            outputs[index][:, *tile.core_window.slices] = values

    with create_thread_pool(job.settings.threads, job.settings.block_sizes.chunk_samples) as thread_pool:
        _ = job.analysis  # concurrent sections could each evaluate it, and repeat its warnings
        plan.process_sections(
            lambda tile: arrays.crop(tile.read_window),
            partial(job.denoise_section, thread_pool=thread_pool),
            store_section,
            thread_pool,
        )
    cube, uncertainty, flags = outputs
    if job.requested_dtype is None and cube.dtype.name == arrays.cube.dtype.name:
        cube = cube.astype(arrays.cube.dtype, copy=False)  # restores the byte order
    return OutputArrays(copy_mask(cube, arrays.cube), uncertainty, flags)
