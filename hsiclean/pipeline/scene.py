"""Denoising a whole scene, section by section. Memory use depends on the size of a section, not on that of the scene.

A section is a processing block with a halo. Its core is the part that goes into the output.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from hsiclean.core.layout import make_rows_contiguous
from hsiclean.core.masks import MaskedCube, create_masked_cube, get_float_dtype
from hsiclean.core.parallel import ThreadPool, create_thread_pool
from hsiclean.core.tiles import Tile
from hsiclean.core.windows import Window
from hsiclean.denoisers.engines import Engine, get_engine
from hsiclean.denoisers.tiler import ProgressCallback, Tiler, ignore_progress
from hsiclean.pipeline.estimation.sampling import MIN_VALID_PIXELS, select_stratified_lines
from hsiclean.pipeline.model_fit import ModelEstimate
from hsiclean.pipeline.options import DEFAULT_OUTPUT_OPTIONS, Flag, OutputOptions
from hsiclean.pipeline.reconstruction import BandGroupResult
from hsiclean.pipeline.section import SectionPipeline
from hsiclean.pipeline.section_plan import plan_model_sections
from hsiclean.settings import Settings

# The input is retained in about this many of a section's rows, on which the summary measures the change. Empirical.
RETAINED_ROW_COUNT = 16


class SectionInput(NamedTuple):
    """The input arrays for one window of the scene."""

    cube: np.ndarray  # (bands, rows, cols), in the file's data type and units; the result takes over its memory
    valid_mask: np.ndarray | None = None  # bool, broadcastable to `cube`, True where the sample is valid
    guide: np.ndarray | None = None  # (guide bands, rows, cols) float, in any unit, NaN where it has no data


@dataclass(frozen=True)
class SectionResult:
    """A denoised section. Its arrays cover `tile.read_window`, except those with "core" dimensions."""

    tile: Tile
    samples: MaskedCube  # the denoised cube, and the input's masks
    input_cube: np.ndarray | None  # a copy of `SectionInput.cube`, if `retain_input` was set
    retained_rows: np.ndarray  # (retained rows,) int: a stratified sample of the rows that have data
    retained_input: np.ndarray  # (bands, retained rows, cols): a copy of `SectionInput.cube` in those rows
    band_group_results: list[BandGroupResult]  # one for each band group that was denoised

    @property
    def cube(self) -> np.ndarray:
        """(bands, rows, cols): the denoised samples, in the file's data type and units."""
        return self.samples.cube

    @property
    def estimates(self) -> list[ModelEstimate]:
        """The model of each band group whose fit succeeded."""
        return [group.estimate for group in self.band_group_results if group.estimate is not None]

    @property
    def denoised_bands(self) -> np.ndarray:
        """(denoised bands,) int: their indices in the cube."""
        return np.array([band for group in self.band_group_results for band in group.bands], int)

    def compute_flag_mask(self, flag: Flag) -> np.ndarray:
        """Return (core rows, core cols) bool, True where any sample of the pixel has `flag`."""
        mask = np.zeros_like(self.samples.pixel_mask)
        for group in self.band_group_results:
            mask |= (group.pixel_flags & flag) > 0
        return mask[self.tile.core_slices]

    @property
    def passthrough_reason(self) -> str:
        """Why the section is unchanged, if it has no `band_group_results`."""
        if 0 < np.count_nonzero(self.samples.pixel_mask) < MIN_VALID_PIXELS:
            return f"fewer than {MIN_VALID_PIXELS} pixels have data, too few to estimate the noise"
        return "every band is empty, fill, constant or marked bad"

    @cached_property
    def valid_mask(self) -> np.ndarray:
        """(bands, core rows, core cols) bool, True where the sample has data."""
        valid_mask = self.samples.pixel_mask[self.tile.core_slices] & self.samples.band_has_data[:, None, None]
        if self.samples.invalid_sample_mask is None:
            return valid_mask
        return valid_mask & ~self._crop_to_core(self.samples.invalid_sample_mask)

    def assemble_flags(self) -> np.ndarray:
        """Merge the flags of the band groups. Requires `OutputOptions.flags`.

        Returns
        -------
        (bands, core rows, core cols) uint8: each sample's `Flag` bits.
        """
        flags = np.where(self.valid_mask, np.uint8(0), np.uint8(Flag.NO_DATA))
        for group in self.band_group_results:
            assert group.flags is not None
            flags[group.bands] |= self._crop_to_core(group.flags)
        return flags

    def assemble_uncertainty(self) -> np.ndarray:
        """Merge the uncertainty of the band groups. Requires `OutputOptions.uncertainty`.

        Returns
        -------
        (bands, core rows, core cols) float32: the standard deviation of each sample's error, in the file's units. NaN
        for the samples that were not denoised.
        """
        error_std = np.empty(self.valid_mask.shape, np.float32)
        passthrough_bands = np.delete(np.arange(len(error_std)), self.denoised_bands)
        error_std[passthrough_bands] = np.nan
        for group in self.band_group_results:
            assert group.uncertainty is not None
            error_std[group.bands] = self._crop_to_core(group.uncertainty)
        if not self.valid_mask.all():
            np.putmask(error_std, ~self.valid_mask, np.nan)
        return error_std

    def compute_residual(self) -> np.ndarray:
        """Subtract the output from the input. Requires `input_cube`.

        Returns
        -------
        (bands, core rows, core cols) float, in the file's units. NaN where there is no data.
        """
        assert self.input_cube is not None
        float_dtype = get_float_dtype(self.cube.dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            residual = np.subtract(
                self._crop_to_core(self.input_cube), self._crop_to_core(self.cube), dtype=float_dtype
            )
        np.putmask(residual, ~self.valid_mask, np.nan)
        return residual

    def _crop_to_core(self, cube: np.ndarray) -> np.ndarray:
        return cube[:, *self.tile.core_slices]


@dataclass(frozen=True)
class SectionDenoiser:
    """Denoises sections of one scene, independently of each other. `denoise_scene` describes the fields."""

    settings: Settings
    engine: Engine
    thread_pool: ThreadPool
    nodata: float | None
    passthrough_bands: np.ndarray | None
    output_options: OutputOptions
    retain_input: bool = False

    def denoise_tile(
        self, tile: Tile, section_input: SectionInput, report_progress: ProgressCallback = ignore_progress
    ) -> SectionResult:
        """Denoise `section_input`, which covers `tile.read_window`, in place. The progress increments add up to 1."""
        cube = make_rows_contiguous(section_input.cube, self.thread_pool)
        input_cube = cube.copy("K") if self.retain_input else None
        samples = create_masked_cube(cube, self.nodata, section_input.valid_mask, self.passthrough_bands)
        valid_rows = samples.find_valid_lines(0)
        retained_rows = select_stratified_lines(valid_rows, RETAINED_ROW_COUNT / max(valid_rows.size, 1))
        retained_input = samples.cube[:, retained_rows]
        band_group_results = self._pipeline.denoise_section(samples, section_input.guide, report_progress)
        return SectionResult(tile, samples, input_cube, retained_rows, retained_input, band_group_results)

    @cached_property
    def _pipeline(self) -> SectionPipeline:
        settings = self.settings
        tiler = Tiler(self.engine, self.thread_pool, settings.tile, settings.overlap)

        def get_unguided_tiler() -> Tiler:
            """Coupled dictionaries require a guide, so the default network replaces them where it has no data."""
            if settings.method == "dibd":
                return tiler
            default_settings = replace(settings, method="dibd", model=None)
            return replace(tiler, engine=get_engine(default_settings, has_guide=False))

        return SectionPipeline(settings, tiler, get_unguided_tiler, self.nodata, self.output_options, self.thread_pool)


def denoise_scene(
    shape: tuple[int, ...],
    dtype: np.dtype,
    read_section: Callable[[Window], SectionInput],
    write_section: Callable[[SectionResult], None],
    settings: Settings,
    engine: Engine,
    *,
    nodata: float | None = None,
    passthrough_bands: np.ndarray | None = None,
    guide_band_count: int = 0,
    retain_input: bool = False,
    output_options: OutputOptions = DEFAULT_OUTPUT_OPTIONS,
    progress: Callable[[float], None] = ignore_progress,
) -> None:
    """Read, denoise and write every section of a scene.

    The calling thread reads and writes, while the thread pool denoises the sections that were read.

    Parameters
    ----------
    shape : the scene's (bands, rows, cols).
    dtype : the data type of the cubes that `read_section` returns.
    read_section : returns the input for a window. The windows have the order of `plan_sections`.
    write_section : receives each result, in the same order.
    settings : the denoiser and its options.
    engine : the result of `get_engine` for `settings` and this scene.
    nodata : the no-data value, in the file's units.
    passthrough_bands : (bands,) bool, True for the bands to copy unchanged.
    guide_band_count : the number of bands of `SectionInput.guide`, or 0 without a guide.
    retain_input : whether each result has an `input_cube`.
    output_options : the optional outputs and the protected signatures.
    progress : receives the completed fraction of the scene, from 0 to 1. The calls come from any thread, one at a
        time, and the fraction never decreases.
    """
    plan = plan_model_sections(shape, dtype, guide_band_count, settings, engine.card)
    scene_progress = _SceneProgress(plan.tiles, progress)
    with create_thread_pool(settings.threads, settings.block_sizes.chunk_samples) as thread_pool:
        denoiser = SectionDenoiser(
            settings, engine, thread_pool, nodata, passthrough_bands, output_options, retain_input
        )

        def denoise_section(tile: Tile, section_input: SectionInput) -> SectionResult:
            section = denoiser.denoise_tile(tile, section_input, partial(scene_progress.advance_section, tile))
            scene_progress.advance_section(tile, 1)  # stages that were skipped have reported nothing
            return section

        plan.process_sections(
            lambda tile: read_section(tile.read_window),
            denoise_section,
            lambda _, section: write_section(section),
            thread_pool,
        )


class _SceneProgress:
    """Combines the progress of concurrent sections, weighted by their areas, and passes it to `report_fraction`."""

    def __init__(self, tiles: list[Tile], report_fraction: Callable[[float], None]) -> None:
        self._report_fraction = report_fraction
        self._lock = threading.Lock()
        # Integer pixel counts make the last fraction exactly 1.
        self._remaining_counts = {tile: tile.core_window.height * tile.core_window.width for tile in tiles}
        self._total_count = sum(self._remaining_counts.values())
        self._completed_count = 0

    def advance_section(self, tile: Tile, increment: float) -> None:
        """Add `increment` to the completed fraction of the section `tile`, up to a total of 1."""
        with self._lock:
            pixel_count = round(increment * tile.core_window.height * tile.core_window.width)
            pixel_count = min(pixel_count, self._remaining_counts[tile])
            self._remaining_counts[tile] -= pixel_count
            self._completed_count += pixel_count
            self._report_fraction(self._completed_count / self._total_count)
