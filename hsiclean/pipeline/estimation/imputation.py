"""The E-step: the posterior mean of each pixel's components, and the probability that each sample is an inlier.

Inlier weights and components are updated alternately (see `weighted_projection`). Every outlier test compares a sample
with its leave-one-out prediction.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.images import inpaint_missing
from hsiclean.core.masks import CubeChunk
from hsiclean.core.statistics import EPSILON, NORMAL_MEAN_ABS, SAMPLE_Z_THRESHOLD, compute_student_t_quantile
from hsiclean.pipeline.estimation.model import SceneModel, WhitenedChunk
from hsiclean.pipeline.estimation.subspace import ComponentPrior
from hsiclean.pipeline.estimation.weighted_projection import solve_weighted_projection

# Where a hard decision is needed, a sample is an inlier if that is more probable than not.
INLIER_WEIGHT_THRESHOLD = 0.5
# The other bands cannot predict a band with a higher leverage than this, so it needs neighboring pixels. Empirical.
MAX_PREDICTABLE_LEVERAGE = 0.5
# Upper bound on the hot samples in one pixel. They are also limited to a quarter of the bands. Empirical.
MAX_HOT_SAMPLES_PER_PIXEL = 4
# Two bands are needed to identify a third as the outlier.
MIN_BANDS_FOR_HOT_SAMPLES = 3
# When a pixel's residual scale is estimated from its other bands, the noise model counts as this many samples.
# Empirical.
PRIOR_DEGREES_OF_FREEDOM = 8
# Bands whose 1 - leverage is at least this are screened for hot samples with one common scale. Empirical.
MIN_COMMON_ONE_MINUS_LEVERAGE = 0.7
# The optical point spread puts at least this fraction of a point source into an adjacent pixel. Empirical.
MIN_BLUR_FRACTION = 0.1


class Imputation(NamedTuple):
    """The result of the E-step for one chunk. Values are whitened, and pixels are flattened in row-major order."""

    values: np.ndarray  # (bands, pixels) float32: weight * sample + (1 - weight) * signal
    projection: np.ndarray  # (components, pixels) float32: of `values`, on the prior's basis
    components: np.ndarray  # (components, pixels) float32: the posterior mean, in that basis
    residual: np.ndarray  # (bands, pixels) float32: `values` minus the signal
    incomplete_bands: np.ndarray  # (n,) int: the bands that have missing samples or impulses
    incomplete_band_weights: np.ndarray  # (n, pixels) float32: the inlier weights of those bands
    hot_indices: tuple[np.ndarray, np.ndarray]  # the band and pixel indices of the hot samples, whose weight is 0

    @property
    def has_unit_weights(self) -> bool:
        return not self.incomplete_bands.size and not self.hot_indices[0].size

    @property
    def inlier_weights(self) -> np.ndarray | None:
        """A new (bands, pixels) float32 array of weights in [0, 1], or None if all are 1."""
        if self.has_unit_weights:
            return None
        weights = np.ones_like(self.values)
        weights[self.incomplete_bands] = self.incomplete_band_weights
        weights[self.hot_indices] = 0
        return weights

    def compute_leave_one_out_residual(
        self, whitened: WhitenedChunk, one_minus_leverage: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample minus its prediction from the other bands and the neighboring pixels.

        Parameters
        ----------
        whitened : the chunk that was imputed, with its values intact.
        one_minus_leverage : (bands, 1) float32 array, from the model's prior.

        Returns
        -------
        residual : (bands, pixels) float32 array, whitened.
        weights : (bands, pixels) float32 array of inlier weights, 0 in pixels without data.
        """
        weights = self.inlier_weights
        if weights is None:
            weights = np.ones_like(self.values)
        if not whitened.chunk.pixel_mask.all():
            weights *= whitened.chunk.pixel_mask.ravel()
        residual = whitened.values - self.values
        residual += self.residual
        residual /= 1 - (1 - one_minus_leverage) * weights
        return residual, weights

    def compute_missing_fraction(self, band_weights: np.ndarray) -> np.ndarray | None:
        """Return `band_weights @ (1 - inlier_weights)`, without allocating `inlier_weights`.

        Parameters
        ----------
        band_weights : (components, bands) float32 array, each band's fraction of each component's information.

        Returns
        -------
        (components, pixels) float32 array, or None if it would be all 0.
        """
        if self.has_unit_weights:
            return None
        incomplete_weights = band_weights[:, self.incomplete_bands]
        missing_fraction = incomplete_weights.sum(1, keepdims=True) - incomplete_weights @ self.incomplete_band_weights
        hot_bands, hot_pixels = self.hot_indices
        np.add.at(missing_fraction.T, hot_pixels, band_weights.T[hot_bands])
        return missing_fraction


def impute_samples(model: SceneModel, whitened: WhitenedChunk, out: np.ndarray | None = None) -> Imputation:
    """Replace missing samples, impulses and hot samples with their predictions, and estimate the components.

    Parameters
    ----------
    model : the model that whitened the chunk.
    whitened : the chunk.
    out : (bands, pixels) float32 array that holds the values of `whitened`, and may be that array itself. It is
        updated in place, and becomes the result's `values`. By default a copy is made.
    """
    prior = model.prior
    pixel_mask = whitened.chunk.pixel_mask
    values = whitened.values.copy() if out is None else out
    if whitened.missing_mask is not None or model.impulses is not None:
        incomplete_bands, incomplete_band_weights = _impute_incomplete_bands(model, whitened, values)
    else:
        incomplete_bands = np.zeros(0, int)
        incomplete_band_weights = values[:0]

    projection = prior.basis.T @ values
    prior_mean = prior.predict_from_neighbors(projection, pixel_mask)
    components = projection - prior_mean
    components *= prior.conditional_wiener_gain
    components += prior_mean
    if not pixel_mask.all():
        components *= pixel_mask.ravel()
    residual = prior.basis @ components
    np.subtract(values, residual, out=residual)

    hot_indices = _detect_hot_samples(model, values, residual, components, pixel_mask.shape[1])
    imputation = Imputation(
        values, projection, components, residual, incomplete_bands, incomplete_band_weights, hot_indices
    )
    if hot_indices[0].size:
        _impute_hot_samples(imputation, prior, prior_mean)
    return imputation


def _impute_hot_samples(imputation: Imputation, prior: ComponentPrior, prior_mean: np.ndarray) -> None:
    """Refit the pixels that have hot samples without those samples, and update the arrays of `imputation` in place."""
    hot_bands, hot_pixels = imputation.hot_indices
    affected_pixels, positions = np.unique(hot_pixels, return_inverse=True)
    values = imputation.values.take(affected_pixels, 1)
    prior_mean = prior_mean.take(affected_pixels, 1)
    is_inlier = np.ones(values.shape, bool)
    is_inlier[hot_bands, positions] = False
    # An extreme value would dominate the float32 sums, so it is first replaced with its leave-one-out prediction.
    values[hot_bands, positions] -= imputation.residual[hot_bands, hot_pixels] / prior.one_minus_leverage[hot_bands, 0]
    projection = prior.basis.T @ values
    components = solve_weighted_projection(
        prior.basis,
        values,
        is_inlier,
        unweighted_projection=projection,
        initial_components=prior_mean + prior.conditional_wiener_gain * (projection - prior_mean),
        prior_mean=prior_mean,
        prior_variance=prior.conditional_variance,
    )
    signal = prior.basis @ components
    imputation.values[hot_bands, hot_pixels] = signal[hot_bands, positions]
    imputation.projection[:, affected_pixels] = prior.basis.T @ np.where(is_inlier, values, signal)
    imputation.components[:, affected_pixels] = components
    imputation.residual[:, affected_pixels] = (values - signal) * is_inlier


def _impute_incomplete_bands(
    model: SceneModel, whitened: WhitenedChunk, out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Write the imputed values of the bands that have missing samples or impulses to `out` (bands, pixels).

    Return the (n,) indices of those bands, and their (n, pixels) inlier weights.
    """
    prior = model.prior
    impulses = model.impulses
    pixel_mask = whitened.chunk.pixel_mask
    is_incomplete = np.zeros(len(whitened.values), bool)
    if whitened.missing_mask is not None:
        is_incomplete |= whitened.missing_mask.any(1)
    if impulses is not None:
        is_incomplete[impulses.band_indices] = True
    band_indices = np.flatnonzero(is_incomplete)
    basis = prior.basis[band_indices]
    weights = np.ones((band_indices.size, pixel_mask.size), np.float32)
    if whitened.missing_mask is not None:
        weights -= whitened.missing_mask[band_indices]
    projection = prior.basis.T @ whitened.values
    high_leverage_rows = np.flatnonzero(basis**2 @ prior.marginal_wiener_gain > MAX_PREDICTABLE_LEVERAGE)
    has_other_gaps = model.rows.has_missing_samples or model.columns.partial_stripe_mask is not None
    if not (impulses or high_leverage_rows.size or has_other_gaps or whitened.chunk.invalid_sample_mask is not None):
        _impute_dead_columns(model, whitened.chunk, projection, out)
        return band_indices, weights

    values = whitened.values[band_indices]
    iteration_count = 0
    if impulses is not None:
        iteration_count = impulses.reweighting_iterations
        impulse_rows = np.searchsorted(band_indices, impulses.band_indices)
        bins = impulses.assign_bins(whitened.chunk.raw_values[impulses.band_indices])
        valid_weights = weights[impulse_rows]
        weights[impulse_rows] *= impulses.get_marginal_inlier_probability(bins)
    if high_leverage_rows.size:
        iteration_count += 1
    components = _initialize_components(prior, basis, values, weights, projection, pixel_mask, high_leverage_rows)

    for _ in range(iteration_count):
        if impulses is not None:
            signal = basis[impulse_rows] @ components
            leverage = 1 - prior.one_minus_leverage[impulses.band_indices]
            leave_one_out_residual = (values[impulse_rows] - signal) / (1 - leverage * weights[impulse_rows])
            variance = model.noise.compute_variance(signal, impulses.band_indices)
            weights[impulse_rows] = valid_weights * impulses.compute_inlier_probability(
                bins, leave_one_out_residual, variance, model.noise.std
            )
        components = solve_weighted_projection(
            basis,
            values,
            weights,
            unweighted_projection=projection,
            initial_components=components,
            prior_mean=prior.predict_from_neighbors(components, pixel_mask),
            prior_variance=prior.conditional_variance,
        )
    if not pixel_mask.all():
        weights[:, ~pixel_mask.ravel()] = 1
    # signal + weights * (values - signal), computed in place.
    signal = basis @ components
    values -= signal
    values *= weights
    values += signal
    out[band_indices] = values
    return band_indices, weights


def _impute_dead_columns(model: SceneModel, chunk: CubeChunk, projection: np.ndarray, out: np.ndarray) -> None:
    """Write the predictions of the dead columns to `out` (bands, pixels), from the chunk's unweighted `projection`."""
    assert model.columns.dead_mask is not None
    indices, weights = model.dead_column_predictors
    bands, cols = model.columns.dead_mask[:, chunk.cols].nonzero()
    column_projection = projection.reshape(-1, *chunk.pixel_mask.shape).T[cols]  # (dead detectors, rows, components)
    prediction = column_projection @ weights[indices[:, chunk.cols][bands, cols], :, None]
    rows = np.arange(len(chunk.pixel_mask))
    out[bands[:, None], rows * chunk.pixel_mask.shape[1] + cols[:, None]] = prediction[..., 0]


def _initialize_components(
    prior: ComponentPrior,
    basis: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    projection: np.ndarray,
    pixel_mask: np.ndarray,
    high_leverage_rows: np.ndarray,
) -> np.ndarray:
    """Estimate the (components, pixels) under the marginal prior, after inpainting the high-leverage bands spatially.

    `basis`, `values` and `weights` have one row per incomplete band, and `high_leverage_rows` indexes those rows.
    `projection` is the unweighted projection of all bands.
    """
    if high_leverage_rows.size:
        images = values[high_leverage_rows].reshape(-1, *pixel_mask.shape)
        inlier_mask = (weights[high_leverage_rows] > INLIER_WEIGHT_THRESHOLD).reshape(images.shape) & pixel_mask
        inpainted = inpaint_missing(images, inlier_mask).reshape(high_leverage_rows.size, -1)
        projection = projection + basis[high_leverage_rows].T @ (inpainted - values[high_leverage_rows])
        values = values.copy()
        values[high_leverage_rows] = inpainted
        weights = weights.copy()
        weights[high_leverage_rows] = 1
    return solve_weighted_projection(
        basis,
        values,
        weights,
        unweighted_projection=projection,
        initial_components=projection * prior.marginal_wiener_gain,
        prior_mean=np.float32(0),
        prior_variance=prior.marginal_variance,
    )


def _detect_hot_samples(
    model: SceneModel, values: np.ndarray, residual: np.ndarray, components: np.ndarray, col_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the band and pixel indices of the samples that fail a Student's t test against their pixel's other bands.

    An anomalous pixel, such as a panel or a fire, has large residuals in many bands, and so has no hot sample.
    """
    prior = model.prior
    band_count, pixel_count = values.shape
    no_indices = np.zeros(0, int)
    if band_count < MIN_BANDS_FOR_HOT_SAMPLES:
        return no_indices, no_indices
    threshold = compute_student_t_quantile(band_count - 1 + PRIOR_DEGREES_OF_FREEDOM, SAMPLE_Z_THRESHOLD)
    pixels = _find_candidate_pixels(model, residual, components, threshold)
    if not pixels.size:
        return no_indices, no_indices

    remaining_residual = residual.take(pixels, 1)
    noise_variance = model.noise.compute_variance(values.take(pixels, 1) - remaining_residual)
    noise_variance = np.maximum(noise_variance, prior.one_minus_leverage * model.whitened_quantization_step**2)
    inverse_std = np.broadcast_to(1 / np.sqrt(prior.one_minus_leverage * noise_variance), remaining_residual.shape)
    # From here on, arrays are (pixels, bands). An excluded sample has an `inverse_std` of 0.
    remaining_residual, inverse_std = remaining_residual.T.copy(), inverse_std.T.copy()
    z_scores = abs(remaining_residual) * inverse_std
    pixel_scale = np.ones(pixel_count, np.float32)
    candidate_indices = []
    candidate_scores = []
    # Each iteration excludes the sample with the largest z-score from every pixel that still has an outlier.
    max_hot_count = min(MAX_HOT_SAMPLES_PER_PIXEL, max(band_count // 4, 1))
    for excluded_count in range(1, max_hot_count + 1):
        bands = z_scores.argmax(1)
        max_score = z_scores[np.arange(pixels.size), bands]
        has_outlier = max_score > threshold
        pixels, bands, max_score, remaining_residual, inverse_std = (
            array[has_outlier] for array in (pixels, bands, max_score, remaining_residual, inverse_std)
        )
        outliers = np.arange(pixels.size), bands
        leave_one_out_residual = remaining_residual[outliers][:, None] / prior.one_minus_leverage[bands]
        remaining_residual -= prior.precision[bands] * leave_one_out_residual
        inverse_std[outliers] = 0
        z_scores = abs(remaining_residual) * inverse_std
        scale_sum = z_scores.sum(1) / NORMAL_MEAN_ABS
        degrees_of_freedom = PRIOR_DEGREES_OF_FREEDOM + band_count - excluded_count
        pixel_scale[pixels] = (PRIOR_DEGREES_OF_FREEDOM + scale_sum) / degrees_of_freedom

        is_significant = max_score > threshold * pixel_scale[pixels]
        is_candidate = is_significant | ~_is_optically_blurred(residual, bands, pixels, col_count)
        candidate_indices.append(np.array([bands, pixels]))
        candidate_scores.append(max_score * is_candidate)
        if z_scores.max(initial=0) <= threshold:
            break
    # Cosmic ray hits in adjacent bands mask each other, so the test uses the scale after all candidates are excluded.
    bands, pixels = np.concatenate(candidate_indices, 1)
    is_hot = np.concatenate(candidate_scores) > threshold * pixel_scale[pixels]
    return bands[is_hot], pixels[is_hot]


def _find_candidate_pixels(
    model: SceneModel, residual: np.ndarray, components: np.ndarray, threshold: float
) -> np.ndarray:
    """Return the indices of the pixels in which a z-score of `residual` (bands, pixels) may exceed `threshold`."""
    one_minus_leverage = model.prior.one_minus_leverage
    # The low-leverage bands are divided by one common factor, which avoids a scaled copy of the whole residual.
    common_factor = np.sqrt(one_minus_leverage[one_minus_leverage >= MIN_COMMON_ONE_MINUS_LEVERAGE].min(initial=1))
    max_score = np.maximum(residual.max(0), -residual.min(0)) / common_factor
    high_leverage_bands = np.flatnonzero(one_minus_leverage < MIN_COMMON_ONE_MINUS_LEVERAGE)
    high_leverage_scores = abs(residual[high_leverage_bands]) * one_minus_leverage[high_leverage_bands] ** -0.5
    max_score = np.maximum(max_score, high_leverage_scores.max(0, initial=0))
    pixel_noise_std = np.sqrt(model.noise.compute_mean_variance(model.prior.basis, components))
    return np.flatnonzero(max_score > threshold * pixel_noise_std)


def _is_optically_blurred(residual: np.ndarray, bands: np.ndarray, pixels: np.ndarray, col_count: int) -> np.ndarray:
    """Return whether each outlier `residual[bands, pixels]` extends to a horizontal and to a vertical neighbor."""
    peak = residual[bands, pixels] + EPSILON
    last_pixel = residual.shape[1] - 1

    def compute_neighbor_ratio(pixel_offset: int) -> np.ndarray:
        return residual[bands, np.clip(pixels + pixel_offset, 0, last_pixel)] / peak

    horizontal_ratio = np.maximum(compute_neighbor_ratio(-1), compute_neighbor_ratio(1))
    vertical_ratio = np.maximum(compute_neighbor_ratio(-col_count), compute_neighbor_ratio(col_count))
    return np.minimum(horizontal_ratio, vertical_ratio) > MIN_BLUR_FRACTION
