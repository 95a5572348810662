"""The denoised section in factored form, and its residual in the samples that no artifact explains.

    residual = whitened sample - loadings @ predictors

The residual is the input of the loading refit and of feature detection.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import FULL_SLICE, CubeChunk, Indexer, MaskedCube
from hsiclean.core.statistics import SAMPLE_Z_THRESHOLD, compute_column_dots
from hsiclean.pipeline.estimation.model import SceneModel

# Lower bound on the noise standard deviation in a test, in quantization steps. Coarsely quantized noise is far from
# Gaussian. With this bound, a residual of SAMPLE_Z_THRESHOLD standard deviations is at least three steps.
MIN_STD_IN_STEPS = 0.6
# The skewness of a Poisson count moves its upper quantile at SAMPLE_Z_THRESHOLD outward by this many counts per
# standard deviation (the expansion of Cornish and Fisher, 1938).
POISSON_TAIL_CORRECTION = (SAMPLE_Z_THRESHOLD**2 - 1) / 6 / SAMPLE_Z_THRESHOLD


class ResidualChunk(NamedTuple):
    """The residual of some rows. Float arrays are whitened float32."""

    residual: np.ndarray  # (bands, pixels), 0 for missing samples, for impulses, and where there is no data
    scene: np.ndarray  # (bands, pixels): the denoised values
    pixel_noise_std: np.ndarray  # (pixels,): the root of the mean noise variance over the bands
    replaced_mask: np.ndarray | None  # (bands, pixels) bool, True for dead detectors and impulses
    chunk: CubeChunk


@dataclass(frozen=True)
class DenoisedScene:
    """The whitened denoised section, as `loadings @ predictors`. The full product is never held in memory."""

    samples: MaskedCube
    model: SceneModel
    noise_scale_map: np.ndarray  # (rows, cols) float32: the local noise standard deviation over the model's
    predictors: np.ndarray  # (predictors, rows, cols) float32, 0 where there is no data
    loadings: np.ndarray  # (bands, predictors) float32; before the refit, only the columns of the components

    def get_predictors(self, rows: Indexer) -> np.ndarray:
        """Return the predictors that have loadings, in `rows`: (predictors, pixels) float32."""
        predictor_count = self.loadings.shape[1]
        return self.predictors[:predictor_count, rows].reshape(predictor_count, -1)

    def evaluate_rows(self, rows: Indexer) -> np.ndarray:
        """Return the whitened scene in `rows`: (bands, pixels) float32."""
        return self.loadings @ self.get_predictors(rows)

    def evaluate_samples(self, band: np.ndarray, row: np.ndarray, col: np.ndarray) -> np.ndarray:
        """Return the whitened scene, (count,) float32, at three (count,) int arrays of indices."""
        pixel = row * self.predictors.shape[2] + col
        return compute_column_dots(self.loadings.T.take(band, 1), self.get_predictors(FULL_SLICE).take(pixel, 1))

    def compute_matched_filters(self, spectra: np.ndarray) -> np.ndarray:
        """Return the (count, bands) float32 matched filters of whitened `spectra` (bands, count), with unit length.

        They use the model's covariance of signal and noise. The filter of a spectrum of zeros is 0.
        """
        subspace, band_correlation = self.model.subspace, self.model.noise.band_correlation
        noise_covariance = np.eye(len(spectra)) if band_correlation is None else band_correlation
        signal_covariance = subspace.loadings.astype(np.float64) * subspace.signal_variance @ subspace.loadings.T
        filters = np.linalg.solve(signal_covariance + noise_covariance, spectra)
        return (filters / np.linalg.norm(filters, axis=0).clip(1e-300)).T.astype(np.float32)

    def compute_residual(self, rows: Indexer) -> ResidualChunk:
        """Subtract the scene from the whitened samples in `rows`. The caller owns the new arrays."""
        model = self.model
        predictors = self.get_predictors(rows)
        scene = self.loadings @ predictors
        residual, missing_mask, chunk = model.whiten_chunk(self.samples.get_chunk(rows))
        # A sample that whitening clipped stays at the limit: it is an outlier whatever its denoised value is.
        is_unclipped = abs(residual) < model.whitened_limit if model.may_overflow else True
        np.subtract(residual, scene, out=residual, where=is_unclipped)

        replaced_mask = None
        if missing_mask is not None:
            residual.ravel()[np.flatnonzero(missing_mask)] = 0
            replaced_mask = missing_mask
            if chunk.invalid_sample_mask is not None:
                replaced_mask = missing_mask & ~chunk.invalid_sample_mask.reshape(missing_mask.shape)
        if model.impulses:
            bands = model.impulses.band_indices
            variance = model.noise.compute_variance(scene[bands], bands)
            bins = model.impulses.assign_bins(chunk.raw_values[bands])
            inlier_probability = model.impulses.compute_inlier_probability(
                bins, residual[bands], variance, model.noise.std
            )
            residual[bands] *= inlier_probability
            if replaced_mask is None:
                replaced_mask = np.zeros(residual.shape, bool)
            is_impulse = inlier_probability < 0.5
            replaced_mask[bands] |= is_impulse & chunk.valid_mask[bands].reshape(is_impulse.shape)

        mean_variance = model.noise.compute_mean_variance(self.loadings, predictors)
        pixel_noise_std = self.noise_scale_map[rows].ravel() * np.sqrt(mean_variance)
        return ResidualChunk(residual, scene, pixel_noise_std, replaced_mask, chunk)

    def compute_noise_std(
        self,
        scene: np.ndarray,
        noise_scale: np.ndarray,
        bands: Indexer = FULL_SLICE,
        pixel_count: np.ndarray | float = 1,
    ) -> np.ndarray:
        """Compute the noise standard deviation for a z-test, widened for quantization and for Poisson tails.

        Parameters
        ----------
        scene : (bands, positions) whitened float32. A position is a pixel or a window.
        noise_scale : broadcastable to `scene`: the values of the noise scale map.
        bands : the band index of each row of `scene`.
        pixel_count : (positions,) or a scalar: the number of pixels that the test sums.

        Returns
        -------
        (bands, positions) whitened float32: the standard deviation for one pixel.
        """
        model = self.model
        variance = model.noise.compute_variance(scene, bands) * noise_scale**2
        min_std = MIN_STD_IN_STEPS * model.whitened_quantization_step[bands]
        np.maximum(variance, min_std**2 / pixel_count, out=variance)
        noise_std = np.sqrt(variance, out=variance)
        if model.whitened_poisson_step.any():
            tail_correction = POISSON_TAIL_CORRECTION * model.whitened_poisson_step[bands]
            noise_std += tail_correction / np.sqrt(np.float32(pixel_count))
        return noise_std
