"""The stages of one section, in order.

    estimate_model -> project_components -> denoise_components -> recover_features -> validate_residual
    -> reconstruct_section

Each stage reads the raw cube in chunks that fit in the CPU cache. No float copy of the whole cube is made.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from hsiclean.core.masks import FULL_SLICE, MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.denoisers.tiler import ProgressCallback, Tiler
from hsiclean.pipeline.denoising import Denoiser, denoise_components
from hsiclean.pipeline.duplicates import find_duplicate_lines
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS
from hsiclean.pipeline.guided import GuidedDenoiser
from hsiclean.pipeline.model_fit import ModelEstimate, estimate_model, initialize_model, split_band_groups
from hsiclean.pipeline.network_only import apply_network
from hsiclean.pipeline.options import OutputOptions
from hsiclean.pipeline.projection import count_components, project_components
from hsiclean.pipeline.reconstruction import BandGroupResult, blend_and_cast, reconstruct_section
from hsiclean.pipeline.recovery.loadings import MAX_EXTRA_PREDICTORS
from hsiclean.pipeline.recovery.recover import recover_features
from hsiclean.pipeline.recovery.result import Reconstruction
from hsiclean.pipeline.sensor_noise import limit_removed_noise
from hsiclean.pipeline.validation import ValidationResult, validate_residual
from hsiclean.settings import Settings

log = logging.getLogger(__name__)

# For the progress bar: the fraction of a section's time that denoising takes, and the fraction that the stages before
# it and those after it each take. Empirical.
DENOISING_TIME_FRACTION = 0.6
OTHER_STAGES_TIME_FRACTION = (1 - DENOISING_TIME_FRACTION) / 2
NUMERICAL_ERRORS = (np.linalg.LinAlgError, FloatingPointError)


@dataclass(frozen=True)
class SectionPipeline:
    """Runs the stages on each section of a scene."""

    settings: Settings
    tiler: Tiler
    get_unguided_tiler: Callable[[], Tiler]  # for the pixels where a guide has no data
    nodata: float | None
    output_options: OutputOptions
    thread_pool: ThreadPool

    def denoise_section(
        self, samples: MaskedCube, guide: np.ndarray | None, report_progress: ProgressCallback
    ) -> list[BandGroupResult]:
        """Denoise `samples.cube` in place. Duplicated rows and columns are denoised once.

        Parameters
        ----------
        samples : the section. Its valid samples are overwritten with the result.
        guide : (guide bands, rows, cols) float, in any unit, NaN where it has no data.
        report_progress : receives increments that add up to 1.

        Returns
        -------
        A result for each band group that has anything to denoise.
        """
        duplicates = find_duplicate_lines(samples)
        if duplicates is None:
            return self._denoise_band_groups(samples, guide, report_progress)
        regions = [region._replace(mask=duplicates.deduplicate(region.mask)) for region in samples.clipped_regions]
        distinct_samples = replace(duplicates.deduplicate_samples(samples), clipped_regions=tuple(regions))
        distinct_guide = None if guide is None else duplicates.deduplicate(guide)
        results = self._denoise_band_groups(distinct_samples, distinct_guide, report_progress)
        samples.cube[samples.band_indices] = duplicates.upsample(distinct_samples.cube[samples.band_indices])
        return [result.upsample(duplicates, samples) for result in results]

    def _denoise_band_groups(
        self, samples: MaskedCube, guide: np.ndarray | None, report_progress: ProgressCallback
    ) -> list[BandGroupResult]:
        _, row_count, col_count = samples.shape
        log.info("section of %d x %d distinct pixels, %d with data", col_count, row_count, samples.pixel_mask.sum())
        groups = list(split_band_groups(samples))
        if not groups:
            report_progress(1)

        def report_group_progress(increment: float) -> None:
            report_progress(increment / len(groups))

        results = []
        for group in groups:
            if self.settings.network_only:
                results.append(self._apply_network_only(group, report_group_progress))
                continue
            initial_estimate = initialize_model(group, self.thread_pool)
            if initial_estimate is None:
                report_group_progress(1)
            else:
                results.append(self._denoise_band_group(initial_estimate, guide, report_group_progress))
        return results

    def _apply_network_only(self, samples: MaskedCube, report_progress: ProgressCallback) -> BandGroupResult:
        denoised = apply_network(samples, self.tiler, report_progress)
        chunk = samples.get_chunk(FULL_SLICE)
        samples.cube[samples.band_indices] = blend_and_cast(denoised, chunk, self.settings.strength, self.nodata)
        samples.restore_clipped_regions()
        validation = ValidationResult(np.zeros(samples.shape[0], bool), [], False)
        pixel_flags = np.zeros(samples.pixel_mask.shape, np.uint8)
        flags = np.zeros(samples.shape, np.uint8) if self.output_options.flags else None
        return BandGroupResult(samples.band_indices, None, validation, pixel_flags, flags)

    def _denoise_band_group(
        self, initial_estimate: ModelEstimate, guide: np.ndarray | None, report_progress: ProgressCallback
    ) -> BandGroupResult:
        """Run all stages. After a numerical failure, all bands fall back to the input."""
        samples = initial_estimate.samples
        band_count = samples.shape[0]
        guided_denoiser = None
        if guide is not None:
            has_few_bands = band_count < MIN_HYPERSPECTRAL_BANDS
            guided_denoiser = GuidedDenoiser(self.tiler, self.get_unguided_tiler, guide, has_few_bands)

        try:
            reconstruction = self._fit_reconstruction(initial_estimate, guided_denoiser or self.tiler, report_progress)
            validation = validate_residual(reconstruction, self.thread_pool, self.settings.strength)
        except NUMERICAL_ERRORS as error:
            log.info("numerical failure: %s", error)
            reconstruction = None
            validation = ValidationResult(np.ones(band_count, bool), ["the model could not be fitted"], False)
        log.info("residual validation: %s", "; ".join(validation.reasons) or "passed")

        result = reconstruct_section(
            samples,
            reconstruction,
            validation,
            self.output_options,
            self.thread_pool,
            strength=self.settings.strength,
            nodata=self.nodata,
            out=samples.cube,
        )
        report_progress(OTHER_STAGES_TIME_FRACTION)
        return result._replace(guide_weight=guided_denoiser.guide_weight) if guided_denoiser else result

    def _fit_reconstruction(
        self, initial_estimate: ModelEstimate, denoiser: Denoiser, report_progress: ProgressCallback
    ) -> Reconstruction:
        """Run the stages up to feature recovery. The noise maps, which no later stage needs, are freed on return."""
        card = self.tiler.engine.card
        pixel_mask = initial_estimate.samples.pixel_mask

        estimate = estimate_model(initial_estimate, self.thread_pool)

        # One buffer holds the noisy components, then the denoised ones, then the predictors, so that none is copied.
        component_count = count_components(estimate.model, card.input_space)
        workspace = np.zeros((component_count + MAX_EXTRA_PREDICTORS, *pixel_mask.shape), np.float32)
        components = project_components(estimate, card.input_space, self.thread_pool, out=workspace[:component_count])
        report_progress(OTHER_STAGES_TIME_FRACTION)

        components = denoise_components(
            components,
            pixel_mask,
            denoiser,
            self.thread_pool,
            lambda increment: report_progress(DENOISING_TIME_FRACTION * increment),
            estimate_error=self.output_options.uncertainty,
            out=workspace[:component_count],
        )
        log.info("denoised %d %s with %s", len(components.noise_std), card.input_space, card.name)
        if isinstance(denoiser, GuidedDenoiser) and denoiser.guide_weight:
            # The guide has separated texture from noise, so all of the noise may be removed.
            noise_model = replace(estimate.model.noise, removable_fraction=None)
            estimate = ModelEstimate(estimate.samples, replace(estimate.model, noise=noise_model))

        return recover_features(
            limit_removed_noise(estimate, self.output_options.sensor_noise),
            components,
            self.thread_pool,
            skipped_corrections=self.settings.skip,
            protected_signatures=self.output_options.protected_signatures,
            out=workspace,
        )


def estimate_section_models(samples: MaskedCube, thread_pool: ThreadPool) -> list[ModelEstimate]:
    """Run only the estimation stage, on each band group of `samples`.

    A group is omitted if it has nothing to denoise, or if its fit fails numerically.
    """
    duplicates = find_duplicate_lines(samples)
    distinct_samples = samples if duplicates is None else duplicates.deduplicate_samples(samples)
    estimates = []
    for group in split_band_groups(distinct_samples):
        initial_estimate = initialize_model(group, thread_pool)
        if initial_estimate is not None:
            with suppress(*NUMERICAL_ERRORS):
                estimates.append(estimate_model(initial_estimate, thread_pool))
    if duplicates is None:
        return estimates
    return [duplicates.upsample_estimate(estimate, samples) for estimate in estimates]
