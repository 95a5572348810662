"""The result of feature recovery, from which any rows of the output can be computed.

output = mean + noise_std * (loadings @ predictors + recovered features + reinjected residual)
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import get_args

import numpy as np

from hsiclean.core.masks import CubeChunk, get_float_dtype
from hsiclean.pipeline.options import Flag
from hsiclean.pipeline.recovery.censored_samples import Censoring
from hsiclean.pipeline.recovery.dark_samples import DarkSampleWeights
from hsiclean.pipeline.recovery.extended_features import MIN_REPORTED_AMPLITUDE, ExtendedFeatures
from hsiclean.pipeline.recovery.noise_reinjection import FeatureSamples, ReinjectionOperator
from hsiclean.pipeline.recovery.residual import DenoisedScene
from hsiclean.settings import CorrectionName

ALL_CORRECTIONS = frozenset(get_args(CorrectionName))


@dataclass(frozen=True)
class Reconstruction:
    """A compact representation of the output for one band group.

    The methods take a `row_slice` with an explicit start and stop, and the `chunk` of the input at those rows.
    """

    denoised: DenoisedScene  # the loadings and the predictors
    feature_indices: np.ndarray  # (3, count) sample indices of the point features, sorted by row
    hot_indices: np.ndarray  # (3, count) sample indices of the hot samples, sorted by row
    # (bands, rows, ceil(cols / 8)) uint8: the packed `ResidualChunk.replaced_mask`, or None without impulses
    packed_impulse_mask: np.ndarray | None
    passthrough_mask: np.ndarray  # (rows, cols) bool: anomalous and saturated pixels, which keep their input values
    extended_features: ExtendedFeatures
    dark_sample_weights: DarkSampleWeights
    reinjection: ReinjectionOperator
    censoring: Censoring
    skipped_corrections: Collection[str]  # the artifacts that stay in the output: "stripes", "outliers"
    component_error_variance: np.ndarray | None  # `Components.error_variance`, for the uncertainty

    def reconstruct_rows(self, row_slice: slice, chunk: CubeChunk, flags: np.ndarray | None = None) -> np.ndarray:
        """Compute the output in `row_slice`.

        Parameters
        ----------
        flags : (bands, rows, cols) uint8 zeros, which receive PUT_BACK, REPLACED or CLIPPED in the valid samples.

        Returns
        -------
        (bands, rows, cols) in the file's units: float32, or float64 if the input's data type needs it. The values of
        invalid samples are undefined.
        """
        model = self.denoised.model
        raw_values = chunk.raw_values
        keeps_stripes = "stripes" in self.skipped_corrections
        float_dtype = get_float_dtype(raw_values.dtype)

        def to_band_axis(band_values: np.ndarray) -> np.ndarray:
            return band_values.astype(float_dtype)[:, None, None]

        feature_bands, feature_images = self.extended_features.render_rows(row_slice, raw_values.shape[2])
        values = self._reconstruct_whitened(row_slice, feature_bands, feature_images)
        values = values.reshape(raw_values.shape).astype(float_dtype, copy=False)
        values *= to_band_axis(model.noise.std)
        if keeps_stripes:
            for offset, gain in reversed(model.get_stripe_terms(chunk)):
                values += offset + gain * values
            for pattern in model.patterns:
                values += pattern.evaluate_chunk(chunk)
        values += to_band_axis(model.mean)

        band, row, col = _select_rows(self.feature_indices, row_slice)
        feature_values = raw_values[band, row, col]
        if not keeps_stripes:
            feature_values = model.destripe_samples(feature_values, band, row + row_slice.start, col)
        values[band, row, col] = feature_values

        value_range = model.value_range
        np.clip(values, to_band_axis(value_range.lower_bound), to_band_axis(value_range.upper_bound), out=values)
        self.censoring.shrink_low_counts(values)
        artifact_mask = self.compute_artifact_mask(row_slice, chunk, ALL_CORRECTIONS)
        censored_indices = self.censoring.find_censored_samples(self.denoised, raw_values, row_slice)
        unchanged_indices = censored_indices[:, ~artifact_mask[*censored_indices]]
        values[*unchanged_indices] = raw_values[*unchanged_indices]
        if self.skipped_corrections:
            skipped_mask = self.compute_artifact_mask(row_slice, chunk, self.skipped_corrections)
            np.copyto(values, raw_values, where=skipped_mask)
            artifact_mask &= ~skipped_mask
        passthrough_rows, passthrough_cols = self.passthrough_mask[row_slice].nonzero()
        passthrough_index = np.s_[:, passthrough_rows, passthrough_cols]
        values[passthrough_index] = raw_values[passthrough_index]

        if flags is not None:
            flags[feature_bands] = (abs(feature_images) > MIN_REPORTED_AMPLITUDE) * np.uint8(Flag.PUT_BACK)
            flags[band, row, col] = flags[passthrough_index] = Flag.PUT_BACK
            flags[*censored_indices] = Flag.CLIPPED
            artifact_mask[passthrough_index] = False
            if artifact_mask.any():
                flags *= ~artifact_mask
                flags += artifact_mask.view(np.uint8) * np.uint8(Flag.REPLACED)
            chunk.fill_invalid_samples(flags, 0)
        return values

    def compute_restored_mask(self, row_slice: slice) -> np.ndarray:
        """Return (bands, rows, cols) bool, True for point features and passthrough pixels, which stay noisy."""
        band_count = self.denoised.samples.shape[0]
        mask = np.tile(self.passthrough_mask[row_slice], (band_count, 1, 1))
        mask[*_select_rows(self.feature_indices, row_slice)] = True
        return mask

    def compute_artifact_mask(self, row_slice: slice, chunk: CubeChunk, corrections: Collection[str]) -> np.ndarray:
        """Return (bands, rows, cols) bool, True for the samples that `corrections` replace.

        "outliers" selects hot samples and impulses. "stripes" selects dead detectors and partial stripes.
        """
        mask: np.ndarray = np.zeros(chunk.raw_values.shape, bool)
        if "outliers" in corrections:
            if self.packed_impulse_mask is not None:
                mask = np.unpackbits(self.packed_impulse_mask[:, row_slice], 2, mask.shape[2]).view(bool)
            mask[*_select_rows(self.hot_indices, row_slice)] = True
        dead_mask = self.denoised.model.compute_dead_mask(chunk)
        if dead_mask is None:
            return mask
        return mask | dead_mask if "stripes" in corrections else mask & ~dead_mask

    def _reconstruct_whitened(self, row_slice: slice, bands: np.ndarray, images: np.ndarray) -> np.ndarray:
        """Return (bands, pixels) float32: the scene, plus the extended features and the reinjected residual.

        `bands` and `images` are the result of `ExtendedFeatures.render_rows`.
        """
        col_count = self.denoised.samples.shape[2]
        images = images.reshape(bands.size, (row_slice.stop - row_slice.start) * col_count)
        if self.reinjection.is_zero and not self.dark_sample_weights.bands.size:
            values = self.denoised.evaluate_rows(row_slice)
            values[bands] += images
            return values

        residual_chunk = self.denoised.compute_residual(row_slice)
        values = residual_chunk.scene
        residual = residual_chunk.residual
        for band, image in zip(bands, images, strict=True):
            values[band] += image
            residual[band] -= image
        band, row, col = _select_rows(self.feature_indices, row_slice)
        pixel = row * col_count + col
        features = FeatureSamples(band, pixel, residual[band, pixel])
        # Only noise is reinjected: an outlier would spread to the other bands of its pixel.
        for sample_indices in (self.hot_indices, self.feature_indices):
            band, row, col = _select_rows(sample_indices, row_slice)
            residual[band, row * col_count + col] = 0
        residual[:, self.passthrough_mask[row_slice].ravel()] = 0
        self.dark_sample_weights.transfer_residual(residual, values)
        self.reinjection.add_residual(residual, features, out=values)
        return values


def _select_rows(sample_indices: np.ndarray, row_slice: slice) -> np.ndarray:
    """Return the row-sorted `sample_indices` that lie in `row_slice`, with rows counted from its start."""
    first, end = np.searchsorted(sample_indices[1], (row_slice.start, row_slice.stop))
    return sample_indices[:, first:end] - np.array([[0], [row_slice.start], [0]])
