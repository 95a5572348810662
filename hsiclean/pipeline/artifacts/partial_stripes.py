"""Detection of partial stripes, which cover only part of a column or row. Their samples are treated as missing.

    residual = precision @ spectrum / diag(precision)
    ridge    = median of the residual over a segment of a line, minus that of the adjacent lines

The residual is that of each band's regression on the other bands. A partial stripe is a ridge in it, one line and one
band wide. A ridge is scene content if it is blurred into the adjacent lines, if it follows an edge, or if the section
has too few others. In this module `axis` is 0 for stripes along columns, and 1 for stripes along rows.
"""

from dataclasses import replace

import numpy as np

from hsiclean.core.masks import FULL_SLICE, CubeChunk, MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON, LINE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD, compute_row_dots
from hsiclean.pipeline.artifacts.neighbors import estimate_robust_std, stack_neighbors
from hsiclean.pipeline.artifacts.stripes.false_positives import MIN_POPULATION_COUNT
from hsiclean.pipeline.estimation.covariance import WhitenedSpectra
from hsiclean.pipeline.estimation.imputation import MIN_BLUR_FRACTION, impute_samples
from hsiclean.pipeline.estimation.model import PARTIAL_STRIPE_SEGMENT_LENGTH, SceneModel
from hsiclean.pipeline.estimation.noise.factor_analysis import MIN_PIXELS_PER_REGRESSOR, compute_residual_operator
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS

# Lower bound on the number of segments along each axis of the sample. Empirical.
MIN_SEGMENT_COUNT = 4
# A band has partial stripes if ridges cover more than this fraction of its segments. Empirical.
MIN_RIDGE_FRACTION = 0.001
# A ridge in more than this fraction of the bands is a road. Empirical.
MAX_BAND_FRACTION = 0.1
# Lower bound on the residual's excess autocorrelation along the lines, which is the fraction of its variance that
# partial stripes cause. Weaker ones are removed as noise. Empirical.
MIN_EXCESS_AUTOCORRELATION = 0.03
# This quantile of the autocorrelation over the bands is attributed to the noise, as in a whiskbroom sensor. Empirical.
BASELINE_QUANTILE = 0.1
# A band is tested only if its residual's standard deviation is within this factor of its noise's. Empirical.
MAX_RESIDUAL_STD_RATIO = 1.5
# A band is tested only if less than this fraction of its samples is at a bound of its value range. Empirical.
MAX_CLIPPED_FRACTION = 0.002
# Upper bound on a line's median absolute difference between consecutive segments, in standard deviations of a segment
# median. Noise alone gives about 1. Empirical.
MAX_SEGMENT_DIFFERENCE = 2.5
# The z-score from which the lines next to a ridge show blur. One-sided false-alarm rate: 0.1% of stripes.
BLUR_Z_THRESHOLD = 3


def fit_partial_stripes(
    model: SceneModel, masked_cube: MaskedCube, sample: CubeChunk, spectra: WhitenedSpectra, pool: ThreadPool
) -> SceneModel | None:
    """Locate the partial stripes of the columns and of the rows.

    They are first detected in `sample`, and only then located in the full section.

    Parameters
    ----------
    model : the current model of the section.
    masked_cube : the full section.
    sample : the rows and columns of `masked_cube` to which `model` is fitted.
    spectra : the whitened spectra of `sample`.
    pool : runs the pass over the full section.

    Returns
    -------
    A copy of `model` in which each affected direction has a `partial_stripe_mask`, a (bands, segments, lines) bool
    array. None if there are no partial stripes, or too few bands or pixels to detect them.
    """
    band_count = len(spectra.values)
    if band_count < MIN_HYPERSPECTRAL_BANDS or spectra.pixel_count < MIN_PIXELS_PER_REGRESSOR * band_count:
        return None
    if min(spectra.pixel_mask.shape) < MIN_SEGMENT_COUNT * PARTIAL_STRIPE_SEGMENT_LENGTH:
        return None
    residual_operator = compute_residual_operator(spectra.covariance)
    residuals = _compute_residuals(model, sample, residual_operator)
    updated_fields = {}
    for axis, field_name in enumerate(("columns", "rows")):
        candidate_bands = _select_candidate_bands(model, sample, residuals, axis)
        if not candidate_bands.size:
            continue
        # The ridge test compares each candidate with its two adjacent bands.
        tested_bands = np.unique(np.clip(candidate_bands + np.array([[-1], [0], [1]]), 0, band_count - 1))
        ridge_mask = _detect_ridges(_compute_segment_medians(residuals[tested_bands], axis))
        if ridge_mask.mean((1, 2)).max() <= MIN_RIDGE_FRACTION + 2 / ridge_mask[0].size:
            continue
        prediction_operator = np.eye(band_count, dtype=residual_operator.dtype) - residual_operator
        operator = np.concatenate([residual_operator[tested_bands], prediction_operator[tested_bands]])
        medians, scene_medians = np.split(_compute_section_medians(model, masked_cube, operator, axis, pool), 2)
        ridge_mask = _detect_ridges(medians)
        ridge_mask &= ~_detect_scene_edges(medians, scene_medians, ridge_mask)
        is_striped_band = np.isin(tested_bands, candidate_bands) & (ridge_mask.mean((1, 2)) > MIN_RIDGE_FRACTION)
        ridge_mask &= is_striped_band[:, None, None]
        if np.count_nonzero(ridge_mask.any(1)) >= MIN_POPULATION_COUNT:
            # The mask includes the incomplete last segment, and the segments in which a stripe starts and stops.
            stripe_mask = np.zeros((band_count, medians.shape[1] + 1, medians.shape[2]), bool)
            stripe_mask[tested_bands, :-1] = ridge_mask
            stripe_mask |= stack_neighbors(stripe_mask, 1).any(0)
            updated_fields[field_name] = replace(getattr(model, field_name), partial_stripe_mask=stripe_mask)
    return replace(model, **updated_fields) if updated_fields else None


def _compute_residuals(model: SceneModel, chunk: CubeChunk, residual_operator: np.ndarray) -> np.ndarray:
    """Return the whitened regression residuals of `chunk`, (rows of `residual_operator`, rows, cols).

    Hot samples are not imputed, because a strong partial stripe is classified as a run of them.
    """
    whitened = model.whiten_chunk(chunk)
    values = whitened.values
    if whitened.missing_mask is not None or model.impulses:
        imputation = impute_samples(model, whitened)
        values = imputation.values
        values[imputation.hot_indices] = whitened.values[imputation.hot_indices]
    return (residual_operator @ values).reshape(-1, *chunk.pixel_mask.shape)


def _select_candidate_bands(model: SceneModel, sample: CubeChunk, residuals: np.ndarray, axis: int) -> np.ndarray:
    """Return the bands whose `residuals` are autocorrelated along the lines, but not diagonally as scene content is."""
    band_count, _, col_count = residuals.shape
    clipped = np.clip(residuals.reshape(band_count, -1), -SAMPLE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD)
    power = compute_row_dots(clipped, clipped) + EPSILON

    def compute_autocorrelation(lag: int) -> np.ndarray:
        return compute_row_dots(clipped[:, lag:], clipped[:, :-lag]) / power

    line_lag = 1 if axis else col_count
    anisotropy = compute_autocorrelation(line_lag) - compute_autocorrelation(col_count + 1)
    excess = anisotropy - max(np.quantile(anisotropy, BASELINE_QUANTILE), 0)
    if model.impulses:
        excess[model.impulses.band_indices] = 0
    sampling_margin = LINE_Z_THRESHOLD / np.sqrt(sample.pixel_mask.sum())
    bands = np.flatnonzero(excess > np.hypot(MIN_EXCESS_AUTOCORRELATION, sampling_margin))

    # Unless the other bands predict a band to about its noise level, a ridge is as likely to be scene content.
    residual_std = estimate_robust_std(residuals[bands][:, sample.pixel_mask])[:, 0]
    is_testable = (residual_std > 1 / MAX_RESIDUAL_STD_RATIO) & (residual_std < MAX_RESIDUAL_STD_RATIO)
    if model.noise.removable_fraction is not None:
        is_testable &= model.noise.removable_fraction[bands] == 1

    # The edge of a clipped area and coarse quantization both cause false ridges.
    bounds = (model.value_range.lower_bound, model.value_range.upper_bound)
    clipped_fraction = sum((sample.raw_values[bands] == bound[bands, None, None]).mean((1, 2)) for bound in bounds)
    is_testable &= (clipped_fraction < MAX_CLIPPED_FRACTION) & (model.whitened_quantization_step[bands, 0] < 1)
    return bands[is_testable]


def _compute_section_medians(
    model: SceneModel, masked_cube: MaskedCube, operator: np.ndarray, axis: int, pool: ThreadPool
) -> np.ndarray:
    """Return the segment medians of `operator @ spectra` in the full section, (rows of `operator`, segments, lines)."""
    line_length = masked_cube.shape[1 + axis]
    samples_per_position = operator.shape[1] * masked_cube.shape[2 - axis]

    def process_chunk(positions: slice) -> np.ndarray:
        chunk = masked_cube.get_chunk(FULL_SLICE, positions) if axis else masked_cube.get_chunk(positions)
        return _compute_segment_medians(_compute_residuals(model, chunk, operator), axis)

    chunk_slices = pool.split_into_chunks(line_length, samples_per_position, PARTIAL_STRIPE_SEGMENT_LENGTH)
    return np.concatenate(pool.map(process_chunk, chunk_slices), 1)


def _compute_segment_medians(residuals: np.ndarray, axis: int) -> np.ndarray:
    """Return the median of each complete segment, (bands, segments, lines). A hot sample does not affect it."""
    images = residuals.swapaxes(1, 2) if axis else residuals
    band_count, line_length, line_count = images.shape
    segment_count = line_length // PARTIAL_STRIPE_SEGMENT_LENGTH
    complete_segments = images[:, : segment_count * PARTIAL_STRIPE_SEGMENT_LENGTH]
    segments = complete_segments.reshape(band_count, segment_count, PARTIAL_STRIPE_SEGMENT_LENGTH, line_count)
    return np.sort(segments, 2)[:, :, PARTIAL_STRIPE_SEGMENT_LENGTH // 2]


def _detect_ridges(medians: np.ndarray) -> np.ndarray:
    """Return True for the segments of `medians` (bands, segments, lines) that belong to a partial stripe."""
    # A stripe over the full line is an offset, which `fit_stripes` estimates.
    medians = medians - np.median(medians, 1, keepdims=True)
    height = _compute_ridge_height(medians)
    median_std = _estimate_median_std(medians)
    is_significant = np.minimum(height, abs(medians)) > SAMPLE_Z_THRESHOLD * median_std

    # The sign of each ridge that exceeds half the threshold, and 0 elsewhere.
    signs = np.sign(medians) * (height > SAMPLE_Z_THRESHOLD / 2 * median_std)
    is_in_adjacent_band = (stack_neighbors(signs, 0) == signs).any(0)
    is_in_adjacent_segment = (stack_neighbors(signs, 1) == signs).any(0)
    is_in_few_bands = np.count_nonzero(signs, 0) < MAX_BAND_FRACTION * len(signs) + 2

    # A partial stripe is piecewise constant. A line that varies over its full length follows the scene.
    segment_difference = np.median(abs(np.diff(medians, axis=1)), 1, keepdims=True)
    is_piecewise_constant = segment_difference < MAX_SEGMENT_DIFFERENCE * median_std
    ridge_mask = is_significant & is_in_adjacent_segment & is_piecewise_constant
    ridge_mask &= is_in_few_bands & ~is_in_adjacent_band

    # A ridge that spreads into the adjacent lines passed through the optics. The evidence is pooled over its segments.
    wing_sum = np.sum(signs * stack_neighbors(medians, 2).sum(0), 1, where=ridge_mask, keepdims=True)
    peak_sum = np.sum(abs(medians), 1, where=ridge_mask, keepdims=True)
    standard_error = median_std * np.sqrt(2 * ridge_mask.sum(1, keepdims=True))
    return ridge_mask & (wing_sum <= np.maximum(MIN_BLUR_FRACTION * peak_sum, BLUR_Z_THRESHOLD * standard_error))


def _detect_scene_edges(medians: np.ndarray, scene_medians: np.ndarray, ridge_mask: np.ndarray) -> np.ndarray:
    """Return (bands, 1, lines) True where the scene's gradient across a line explains the line's ridge.

    A band that is misregistered or defocused differs from its prediction along every edge, in proportion to the
    gradient of `scene_medians`, the segment medians of that prediction. The test is pooled over `ridge_mask`.
    """
    gradient = abs(np.gradient(scene_medians, axis=2))
    slope = (gradient * abs(medians)).sum((1, 2), keepdims=True) / ((gradient**2).sum((1, 2), keepdims=True) + EPSILON)
    excess = abs(medians) - SAMPLE_Z_THRESHOLD * slope * gradient
    return excess.sum(1, keepdims=True, where=ridge_mask) < 0


def _compute_ridge_height(medians: np.ndarray) -> np.ndarray:
    """Return the smaller of each line's contrasts with its two sides, or 0 where they have opposite signs."""
    padded = np.pad(medians, ((0, 0), (0, 0), (2, 2)), "reflect")

    def compute_contrast(nearest: np.ndarray, second_nearest: np.ndarray) -> np.ndarray:
        # Either neighbor may be striped itself, so the one closer to zero is the reference.
        return medians - np.where(abs(nearest) < abs(second_nearest), nearest, second_nearest)

    left_contrast = compute_contrast(padded[..., 1:-3], padded[..., :-4])
    right_contrast = compute_contrast(padded[..., 3:-1], padded[..., 4:])
    return np.where(left_contrast * right_contrast > 0, np.minimum(abs(left_contrast), abs(right_contrast)), 0)


def _estimate_median_std(medians: np.ndarray) -> np.ndarray | float:
    """Estimate the standard deviation of a segment median, (bands, 1, 1), from differences between adjacent lines."""
    has_data = medians[..., 1:].any(0)
    if not has_data.any():
        return np.inf
    return estimate_robust_std(np.diff(medians)[:, has_data])[:, None] / np.sqrt(2)
