"""The sufficient statistics for the M-step: artifact-free whitened spectra of a sample, and their covariance."""

from typing import NamedTuple

import numpy as np

from hsiclean.core.images import inpaint_missing
from hsiclean.core.masks import CubeChunk
from hsiclean.core.parallel import ThreadPool, split_evenly
from hsiclean.core.statistics import EPSILON, compute_covariance, compute_row_dots
from hsiclean.pipeline.estimation.imputation import INLIER_WEIGHT_THRESHOLD, impute_samples
from hsiclean.pipeline.estimation.model import SceneModel
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS

# Lower bound on the fraction of a band's information that missing samples and impulses are assumed to leave. It caps
# the inverse probability weight at 10. Empirical.
MIN_INFORMATION_FRACTION = 0.1


class WhitenedSpectra(NamedTuple):
    """The estimation sample, whitened by a model and with its artifacts removed or imputed.

    Its covariance is that of an artifact-free sample, plus `excess_variance` on the diagonal.
    """

    values: np.ndarray  # (bands, rows * cols) float32, whitened; 0 in pixels without data
    pixel_mask: np.ndarray  # (rows, cols) bool, True where the pixel has data
    excess_variance: np.ndarray  # (bands,) float64, whitened: the noise variance added by weighting for missing samples
    covariance: np.ndarray  # (bands, bands) float64, of `values` over the valid pixels
    # (bands, rows * cols) float32: the whitened samples without imputation, NaN where missing or outlying.
    # Only the noise estimator for fewer than MIN_HYPERSPECTRAL_BANDS needs it, and it is None with more.
    observed: np.ndarray | None = None

    @classmethod
    def from_values(
        cls,
        values: np.ndarray,
        pixel_mask: np.ndarray,
        excess_variance: np.ndarray,
        observed: np.ndarray | None,
        pool: ThreadPool,
    ) -> "WhitenedSpectra":
        """Create an instance from the other fields, computing `covariance` and masking `observed` by `pixel_mask`."""
        band_count, total_pixel_count = values.shape

        def sum_moments(pixel_slice: slice) -> tuple[np.ndarray, np.ndarray]:
            chunk_values = values[:, pixel_slice]
            return chunk_values.sum(1, np.float64), compute_covariance(chunk_values) * chunk_values.shape[1]

        value_sum, product_sum = pool.map_sum(sum_moments, split_evenly(total_pixel_count, band_count))
        valid_pixel_count = np.count_nonzero(pixel_mask)
        mean = value_sum / valid_pixel_count
        second_moment = product_sum / valid_pixel_count
        covariance = second_moment - np.outer(mean, mean) + EPSILON**2 * np.eye(band_count)
        if observed is not None:
            observed = np.where(pixel_mask.ravel(), observed, np.nan)
        return cls(values, pixel_mask, excess_variance, covariance, observed)

    def select_pixels(self, pixel_mask: np.ndarray, pool: ThreadPool) -> "WhitenedSpectra":
        """Return the spectra of the pixels that are True in `pixel_mask`, (rows, cols) bool, with their covariance."""
        masked_values = self.values * pixel_mask.ravel()
        return WhitenedSpectra.from_values(masked_values, pixel_mask, self.excess_variance, self.observed, pool)

    @property
    def images(self) -> np.ndarray:
        """A (bands, rows, cols) view of `values`."""
        return self.values.reshape(-1, *self.pixel_mask.shape)

    @property
    def pixel_count(self) -> int:
        """The number of pixels that have data."""
        return int(np.count_nonzero(self.pixel_mask))


def compute_initial_spectra(model: SceneModel, sample: CubeChunk, pool: ThreadPool) -> WhitenedSpectra:
    """Whiten `sample` and inpaint its missing samples from neighboring pixels, which needs no fitted subspace."""
    values, missing_mask, _ = model.whiten_chunk(sample)
    band_count, pixel_count = values.shape
    if missing_mask is not None:
        incomplete_bands = np.flatnonzero(missing_mask.any(1))
        image_shape = (-1, *sample.pixel_mask.shape)
        valid_mask = sample.pixel_mask & ~missing_mask[incomplete_bands].reshape(image_shape)
        inpainted = inpaint_missing(values[incomplete_bands].reshape(image_shape), valid_mask) * sample.pixel_mask
        values[incomplete_bands] = inpainted.reshape(incomplete_bands.size, pixel_count)
    observed = None
    if band_count < MIN_HYPERSPECTRAL_BANDS:
        observed = values if missing_mask is None else np.where(missing_mask, np.nan, values)
    return WhitenedSpectra.from_values(values, sample.pixel_mask, np.zeros(band_count), observed, pool)


def compute_expected_spectra(model: SceneModel, sample: CubeChunk, pool: ThreadPool) -> WhitenedSpectra:
    """Run the E-step on `sample`, with augmented inverse probability weighting (Robins, Rotnitzky and Zhao, 1994).

        value = leave-one-out prediction + inlier weight * leave-one-out residual / the band's observed fraction

    Imputation by the conditional mean converges to the same covariance, but needs dozens of EM iterations.
    """
    band_count, row_count, col_count = sample.raw_values.shape
    one_minus_leverage = model.prior.one_minus_leverage
    values, weighted_residual = np.empty((2, band_count, row_count * col_count), np.float32)
    observed = np.empty_like(values) if band_count < MIN_HYPERSPECTRAL_BANDS else None

    def impute_rows(row_slice: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Fill these rows of the arrays above. Return each band's sums of w, w r**2 and (w r)**2."""
        pixel_slice = slice(row_slice.start * col_count, row_slice.stop * col_count)
        whitened = model.whiten_chunk(sample.select_rows(row_slice))
        imputation = impute_samples(model, whitened)
        residual, weights = imputation.compute_leave_one_out_residual(whitened, one_minus_leverage)
        weighted = np.multiply(weights, residual, out=weighted_residual[:, pixel_slice])
        chunk_values = np.subtract(imputation.values, imputation.residual, out=values[:, pixel_slice])
        chunk_values += one_minus_leverage * weighted
        if observed is not None:
            observed[:, pixel_slice] = np.where(weights > INLIER_WEIGHT_THRESHOLD, whitened.values, np.nan)
        return weights.sum(1), compute_row_dots(weighted, residual), compute_row_dots(weighted, weighted)

    row_slices = split_evenly(row_count, band_count * col_count)
    weight_sum, residual_power, weighted_residual_power = pool.map_sum(impute_rows, row_slices)
    valid_pixel_count = np.count_nonzero(sample.pixel_mask)
    residual_variance = residual_power / (weight_sum + EPSILON) + EPSILON
    observed_fraction = weighted_residual_power / residual_variance / valid_pixel_count
    missing_odds = 1 / np.clip(observed_fraction, MIN_INFORMATION_FRACTION, 1) - 1
    missing_odds[weight_sum == valid_pixel_count] = 0
    weighted_residual *= missing_odds[:, None].astype(np.float32)
    values += weighted_residual
    return WhitenedSpectra.from_values(values, sample.pixel_mask, residual_variance * missing_odds, observed, pool)
