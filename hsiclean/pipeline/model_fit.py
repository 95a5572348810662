"""The EM loop that fits a `SceneModel` to a bounded sample of a section's valid pixels.

Each iteration refits the artifacts against the model's predictions, imputes the affected samples (the E-step), and
refits the mean, the noise and the subspace (the M-step). A section without artifacts needs one iteration.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import CubeChunk, MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import NORMAL_MAD, get_sorted_quantiles
from hsiclean.core.tiles import partition_axis
from hsiclean.pipeline.artifacts.dead_lines import detect_dead_lines, detect_low_variance_lines
from hsiclean.pipeline.artifacts.impulses import ImpulseFit, ImpulseObservations, fit_impulses
from hsiclean.pipeline.artifacts.partial_stripes import fit_partial_stripes
from hsiclean.pipeline.artifacts.patterns.fit import fit_patterns
from hsiclean.pipeline.artifacts.stripes.fit import MAX_SCENE_COMPONENTS, fit_stripes
from hsiclean.pipeline.artifacts.stripes.profiles import compute_line_profiles
from hsiclean.pipeline.artifacts.stripes.subspace_offsets import MIN_LINE_LENGTH
from hsiclean.pipeline.estimation.band_ranges import compute_band_statistics
from hsiclean.pipeline.estimation.clipping import refit_on_unclipped_pixels
from hsiclean.pipeline.estimation.covariance import WhitenedSpectra, compute_expected_spectra, compute_initial_spectra
from hsiclean.pipeline.estimation.imputation import MIN_BANDS_FOR_HOT_SAMPLES, impute_samples
from hsiclean.pipeline.estimation.m_step import estimate_within_line_axes, fit_subspace, update_model
from hsiclean.pipeline.estimation.model import DetectorArtifacts, NoiseModel, SceneModel
from hsiclean.pipeline.estimation.noise.fit import fit_signal_dependence
from hsiclean.pipeline.estimation.sampling import (
    MIN_VALID_PIXELS,
    select_crossing_lines,
    select_sample_grid,
    select_sample_rows,
    split_valid_rows,
)
from hsiclean.pipeline.estimation.subspace import (
    MIN_NOISE_SUBSPACE_RANK,
    ComponentPrior,
    create_subspace,
    fit_component_prior,
)

logger = logging.getLogger(__name__)

# Upper bound on the bands in one model. The time of the fit is cubic in it, and larger groups would gain little.
MAX_BANDS_PER_GROUP = 512
# Upper bound on the EM iterations. Empirical.
MAX_ITERATIONS = 6
# EM has converged when this quantile, over the bands, of the change in log(noise std) is below the tolerance.
# Empirical.
CONVERGENCE_QUANTILE = 0.9
CONVERGENCE_TOLERANCE = 0.04
# A value that is this many percentile ranges from its band's median would dominate the covariance. Empirical.
EXTREME_OUTLIER_THRESHOLD = 30
# Number of pixels on which impulses, hot samples and signal dependence are estimated. Empirical.
OUTLIER_SAMPLE_PIXELS = 4000
# Number of pixels per line on which stripes are detected, and on which detected stripes are measured. Empirical.
STRIPE_DETECTION_PIXELS = 32
STRIPE_MEASUREMENT_PIXELS = 160
# Stripes with a smaller RMS over all bands, in noise standard deviations, are not worth measuring again. Empirical.
MIN_REFITTED_STRIPE_RMS = 0.05


class ModelEstimate(NamedTuple):
    """A model, and the data that it describes."""

    samples: MaskedCube  # the section; its `band_indices` are the modeled bands
    model: SceneModel


def split_band_groups(masked_cube: MaskedCube) -> Iterator[MaskedCube]:
    """Yield groups of adjacent bands that are modeled separately. Imaging sensors have only one group."""
    band_count = masked_cube.band_indices.size
    if not band_count:
        return
    for start, stop in partition_axis(band_count, MAX_BANDS_PER_GROUP, 1):
        yield masked_cube.select_bands(np.arange(start, stop))


def initialize_model(masked_cube: MaskedCube, pool: ThreadPool) -> ModelEstimate | None:
    """Select the usable bands and create the initial model, or return None if there is too little data.

    The model has no components. Its mean is each band's median, and its noise standard deviation is the range from the
    1st to the 99th percentile.
    """
    if np.count_nonzero(masked_cube.pixel_mask) < MIN_VALID_PIXELS:
        return None
    sample = _draw_sample(masked_cube)
    if np.count_nonzero(sample.pixel_mask) < MIN_VALID_PIXELS:
        return None
    statistics = compute_band_statistics(masked_cube, sample, pool)
    if not statistics.is_usable.any():
        return None
    empty_basis = np.zeros((len(statistics.median), 0), np.float32)
    empty_column = np.zeros((0, 1), np.float32)
    model = SceneModel(
        mean=statistics.median,
        noise=NoiseModel(statistics.percentile_range),
        value_range=statistics.value_range,
        subspace=create_subspace(empty_column[:, 0], empty_basis),
        prior=ComponentPrior(empty_basis, empty_column, empty_column, empty_column),
    )
    return ModelEstimate(masked_cube.select_bands(statistics.is_usable), model)


def estimate_model(initial_estimate: ModelEstimate, pool: ThreadPool) -> ModelEstimate:
    """Fit the signal, noise and artifact parameters by EM, starting from the result of `initialize_model`."""
    model = initial_estimate.model
    masked_cube = mask_extreme_outliers(initial_estimate.samples, model, pool)
    sample, column_std_intervals, row_std_intervals = pool.run_all(
        partial(_draw_sample, masked_cube),
        partial(detect_low_variance_lines, masked_cube, 0, model.value_range),
        partial(detect_low_variance_lines, masked_cube, 1, model.value_range),
    )
    model = _update_dead_lines(model, column_std_intervals, row_std_intervals, noise_std=None)
    model, spectra = update_model(model, compute_initial_spectra(model, sample, pool))

    is_fully_sampled = sample.pixel_mask.shape == masked_cube.pixel_mask.shape
    for iteration in range(MAX_ITERATIONS):
        is_first_iteration = iteration == 0
        previous_std = model.noise.std
        # If the sample is the whole section, repeating the search for artifacts is cheap.
        should_search = is_first_iteration or is_fully_sampled
        # Stripes may become detectable only after the impulses have been imputed.
        may_have_masked_stripes = model.impulses is not None and not _has_stripes(model, model.columns, model.rows)

        model = _update_dead_lines(model, column_std_intervals, row_std_intervals, previous_std)
        model = _update_stripes(model, masked_cube, spectra, should_search or may_have_masked_stripes, pool)
        if should_search or model.impulses is not None:
            model = _update_outliers(model, sample)
        if sample.invalid_sample_mask is not None or model.has_artifacts:
            model, spectra = _run_em_step(model, sample, pool)
        if is_first_iteration:
            model, spectra = _fit_residual_artifacts(model, masked_cube, sample, spectra, pool)

        needs_stripe_refit = is_first_iteration and _has_stripes(model, model.columns, model.rows)
        if not needs_stripe_refit and _has_converged(model, previous_std):
            break

    unclipped_fit = refit_on_unclipped_pixels(model, sample, pool)
    if unclipped_fit is not None:
        model, spectra = unclipped_fit
    subspace = fit_subspace(spectra, model.noise.band_correlation, search_low_snr=True)
    model = replace(model, subspace=subspace, prior=fit_component_prior(subspace, spectra.values, spectra.pixel_mask))
    logger.info("estimated %s", model)
    return ModelEstimate(initial_estimate.samples, model)


def mask_extreme_outliers(masked_cube: MaskedCube, initial_model: SceneModel, pool: ThreadPool) -> MaskedCube:
    """Mark the pixels that contain an extreme value as invalid, unless they are the majority.

    This excludes them from the fit only. Feature recovery later either preserves the pixel or repairs the value.
    `initial_model` is the result of `initialize_model`.
    """
    max_deviation = EXTREME_OUTLIER_THRESHOLD * initial_model.noise.std
    bands = np.flatnonzero(initial_model.max_abs_deviation > max_deviation)
    if not bands.size:
        return masked_cube
    tested_cube = masked_cube.select_bands(bands)
    is_extreme = np.zeros_like(masked_cube.pixel_mask)

    def mark_extreme_pixels(row_slice: slice) -> None:
        deviation = abs(tested_cube.get_chunk(row_slice).to_float() - initial_model.mean[bands, None, None])
        is_extreme[row_slice] = (deviation > max_deviation[bands, None, None]).any(0)

    pool.map(mark_extreme_pixels, split_valid_rows(tested_cube, pool))
    if is_extreme.sum() > masked_cube.pixel_mask.sum() / 2:
        return masked_cube
    return replace(masked_cube, pixel_mask=masked_cube.pixel_mask & ~is_extreme)


def _draw_sample(masked_cube: MaskedCube) -> CubeChunk:
    sample = masked_cube.get_chunk(*select_sample_grid(masked_cube))
    return sample._replace(raw_values=np.ascontiguousarray(sample.raw_values))


def _run_em_step(model: SceneModel, sample: CubeChunk, pool: ThreadPool) -> tuple[SceneModel, WhitenedSpectra]:
    return update_model(model, compute_expected_spectra(model, sample, pool))


def _has_converged(model: SceneModel, previous_std: np.ndarray) -> bool:
    log_change = abs(np.log(model.noise.std / previous_std))
    has_converged = np.quantile(log_change, CONVERGENCE_QUANTILE) < CONVERGENCE_TOLERANCE
    if model.impulses is not None and model.impulses.reweighting_iterations > 1:
        # Bands with random-valued impulses converge slowly, and may be too few to affect the quantile.
        has_converged &= (log_change[model.impulses.band_indices] < 2 * CONVERGENCE_TOLERANCE).all()
    return bool(has_converged)


def _has_stripes(model: SceneModel, *directions: DetectorArtifacts) -> bool:
    """Test whether any of `directions` has partial stripes, or offsets that exceed `MIN_REFITTED_STRIPE_RMS`."""
    noise_std = model.noise.std[:, None]
    return any(
        detectors.partial_stripe_mask is not None
        or (detectors.offset is not None and np.std(detectors.offset / noise_std) > MIN_REFITTED_STRIPE_RMS)
        for detectors in directions
    )


def _update_dead_lines(
    model: SceneModel, column_std_intervals: np.ndarray, row_std_intervals: np.ndarray, noise_std: np.ndarray | None
) -> SceneModel:
    """Mark the lines for which `noise_std` lies in the interval that `detect_low_variance_lines` returned."""
    return replace(
        model,
        columns=replace(model.columns, dead_mask=detect_dead_lines(column_std_intervals, noise_std)),
        rows=replace(model.rows, dead_mask=detect_dead_lines(row_std_intervals, noise_std)),
    )


def _update_stripes(
    model: SceneModel, masked_cube: MaskedCube, spectra: WhitenedSpectra, should_search: bool, pool: ThreadPool
) -> SceneModel:
    """Refit the column stripes and the row stripes. A direction that has none is skipped unless `should_search`."""
    if min(masked_cube.pixel_mask.shape) < MIN_LINE_LENGTH:
        return model
    is_fully_sampled = spectra.pixel_mask.shape == masked_cube.pixel_mask.shape

    def refit_direction(axis: int) -> DetectorArtifacts:
        detectors = model.columns if axis == 0 else model.rows
        has_stripes = _has_stripes(model, detectors)
        if not has_stripes and not should_search:
            return detectors
        pixels_per_line = STRIPE_MEASUREMENT_PIXELS if has_stripes or is_fully_sampled else STRIPE_DETECTION_PIXELS
        crossing_lines = select_crossing_lines(masked_cube, axis, pixels_per_line, run_length=2)
        signal_axes = estimate_within_line_axes(spectra, model.noise, axis, MAX_SCENE_COMPONENTS)
        profiles = compute_line_profiles(model, masked_cube, axis, crossing_lines, signal_axes, pool)
        return fit_stripes(profiles, signal_axes, detectors, model.noise.std[:, None], pool)

    columns, rows = pool.map(refit_direction, (0, 1))
    return replace(model, columns=columns, rows=rows)


def _fit_residual_artifacts(
    model: SceneModel, masked_cube: MaskedCube, sample: CubeChunk, spectra: WhitenedSpectra, pool: ThreadPool
) -> tuple[SceneModel, WhitenedSpectra]:
    """Fit partial stripes and then patterns, with an EM step after each kind that is detected."""
    # Partial stripes are rare, so both searches start at once.
    striped_model, patterned_model = pool.map(
        lambda fit_artifact: fit_artifact(model, masked_cube, sample, spectra, pool),
        (fit_partial_stripes, fit_patterns),
    )
    if striped_model is not None:
        model, spectra = _run_em_step(striped_model, sample, pool)
        patterned_model = fit_patterns(model, masked_cube, sample, spectra, pool)
    return (model, spectra) if patterned_model is None else _run_em_step(patterned_model, sample, pool)


def _update_outliers(model: SceneModel, sample: CubeChunk) -> SceneModel:
    """Refit all that is estimated from leave-one-out residuals: signal dependence, impulses and the hot sample rate."""
    chunk = sample.select_rows(select_sample_rows(sample.pixel_mask, OUTLIER_SAMPLE_PIXELS, run_length=4))
    whitened = model.whiten_chunk(chunk)
    if whitened.missing_mask is None:
        valid_mask = chunk.valid_mask.reshape(whitened.values.shape)
    else:
        valid_mask = ~whitened.missing_mask & chunk.pixel_mask.ravel()
    valid_weights = valid_mask.astype(np.float32)

    imputation = impute_samples(model, whitened)
    hot_rate = imputation.hot_indices[0].size / max(float(valid_weights.sum()), 1)
    one_minus_leverage = model.prior.one_minus_leverage
    residual, inlier_weights = imputation.compute_leave_one_out_residual(whitened, one_minus_leverage)
    prediction = whitened.values - residual
    z_scores = residual * np.sqrt(one_minus_leverage)

    noise = model.noise
    if model.prior.noise_subspace_rank >= MIN_NOISE_SUBSPACE_RANK:
        noise = replace(noise, signal_dependence=fit_signal_dependence(prediction, z_scores, inlier_weights))
    relative_std = np.broadcast_to(np.sqrt(noise.compute_variance(prediction)), z_scores.shape)
    if len(z_scores) >= MIN_BANDS_FOR_HOT_SAMPLES:
        relative_std = relative_std * _estimate_pixel_scale(abs(z_scores) / relative_std, valid_mask)

    fill_values = model.mean.astype(chunk.raw_values.dtype)[:, None]
    raw_values = np.where(valid_mask, chunk.raw_values.reshape(valid_mask.shape), fill_values)
    observations = ImpulseObservations(raw_values, whitened.values, prediction, relative_std, valid_weights)
    impulse_fit = fit_impulses(observations, chunk.pixel_mask.shape[1], model.value_range, noise.std)
    model = replace(model, noise=noise, impulses=None, hot_rate=hot_rate)
    return model if impulse_fit is None else _apply_impulse_fit(model, impulse_fit)


def _estimate_pixel_scale(abs_z_scores: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return the (pixels,) float32 factor, at least 1, by which `abs_z_scores` (bands, pixels) exceed unit noise.

    An anomalous pixel has large residuals in all bands, whereas an impulse affects one band. The factor is a median
    over the bands, so it inflates only the former's noise.
    """
    sorted_scores = np.sort(np.where(valid_mask, abs_z_scores, np.nan).T)
    (median_score,) = get_sorted_quantiles(sorted_scores, (0.5,))
    sampling_margin = 1 + 3 / np.sqrt(len(abs_z_scores))
    return np.fmax(median_score / NORMAL_MAD / sampling_margin, 1).astype(np.float32)


def _apply_impulse_fit(model: SceneModel, impulse_fit: ImpulseFit) -> SceneModel:
    """Add the impulses to `model`, and correct the mean and the scale of their bands, which they have biased."""
    band_indices = impulse_fit.model.band_indices
    mean = model.mean.copy()
    noise_std = model.noise.std.copy()
    mean[band_indices] += impulse_fit.prediction_offset * noise_std[band_indices]
    noise_std[band_indices] *= impulse_fit.prediction_gain
    return replace(model, mean=mean, noise=replace(model.noise, std=noise_std), impulses=impulse_fit.model)
