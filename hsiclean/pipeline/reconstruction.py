"""The reconstruction stage: evaluate the result chunk by chunk, and store it in the cube's data type.

Bands that failed validation fall back to their input values. The flags and the uncertainty are computed last, so they
describe the output after that fallback and after the blend with the input.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.casting import cast_with_clipping
from hsiclean.core.masks import FULL_SLICE, CubeChunk, MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.pipeline.duplicates import DuplicateLines
from hsiclean.pipeline.estimation.sampling import split_valid_rows
from hsiclean.pipeline.model_fit import ModelEstimate
from hsiclean.pipeline.options import Flag, OutputOptions
from hsiclean.pipeline.recovery.result import Reconstruction
from hsiclean.pipeline.uncertainty import compute_error_variance
from hsiclean.pipeline.validation import ValidationResult


class BandGroupResult(NamedTuple):
    """The diagnostics and optional outputs of one band group of a section."""

    bands: np.ndarray  # (bands,) int: the indices of the group's bands in the cube
    estimate: ModelEstimate | None  # None after a numerical failure
    validation: ValidationResult
    pixel_flags: np.ndarray  # (rows, cols) uint8: the union of the `Flag` bits of each pixel's samples
    flags: np.ndarray | None = None  # (bands, rows, cols) uint8 `Flag` bits, if they were requested
    uncertainty: np.ndarray | None = None  # (bands, rows, cols) float32 standard deviation, in the file's units
    guide_weight: float | None = None  # from 0 to 1, if a guide overlaps the section

    def upsample(self, duplicates: DuplicateLines, samples: MaskedCube) -> "BandGroupResult":
        """Convert a result for the distinct lines of `samples` to one for all of its lines."""
        return self._replace(
            estimate=None if self.estimate is None else duplicates.upsample_estimate(self.estimate, samples),
            pixel_flags=duplicates.upsample(self.pixel_flags),
            flags=None if self.flags is None else duplicates.upsample(self.flags),
            uncertainty=None if self.uncertainty is None else duplicates.upsample(self.uncertainty),
        )


def reconstruct_section(
    samples: MaskedCube,
    reconstruction: Reconstruction | None,
    validation: ValidationResult,
    output_options: OutputOptions,
    thread_pool: ThreadPool,
    *,
    strength: float,
    nodata: float | None,
    out: np.ndarray,
) -> BandGroupResult:
    """Write the result for one band group of a section to `out`, and compute its flags and uncertainty.

    Parameters
    ----------
    samples : the group's samples.
    reconstruction : the result of `recover_features`, or None after a numerical failure.
    validation : selects the bands that fall back. Without a `reconstruction`, these must be all bands.
    output_options : whether to compute flags and uncertainty.
    thread_pool : runs the chunks of rows.
    strength : the weight of the result in its blend with the input, from 0 to 1.
    nodata : the no-data value, which no valid output sample may take.
    out : (all bands, rows, cols) array in the file's data type and units. It may be the input cube, because each chunk
        is read before it is written. Bands outside the group are not written, and rows without data may not be.

    Returns
    -------
    The group's diagnostics, without a `guide_weight`.
    """
    failed_bands = validation.failed_bands
    pixel_flags = np.zeros(samples.pixel_mask.shape, np.uint8)
    flags = np.zeros(samples.shape, np.uint8) if output_options.flags else None
    uncertainty = np.full(samples.shape, np.nan, np.float32) if output_options.uncertainty else None
    output_bands = samples.band_indices if samples.band_indices.size < len(out) else FULL_SLICE

    def reconstruct_chunk(row_slice: slice) -> None:
        chunk = samples.get_chunk(row_slice)
        chunk_flags = np.zeros(chunk.raw_values.shape, np.uint8)
        values = reconstruction.reconstruct_rows(row_slice, chunk, chunk_flags) if reconstruction else chunk.to_float()
        for region in samples.clipped_regions:
            for band in np.flatnonzero(samples.band_indices == region.band_index):
                values[band, region.mask[row_slice]] = region.value
                chunk_flags[band, region.mask[row_slice]] = Flag.CLIPPED
        if uncertainty is not None and reconstruction:
            variance = compute_error_variance(reconstruction, row_slice, chunk, chunk_flags, strength)
            if failed_bands.any():
                input_variance = compute_error_variance(reconstruction, row_slice, chunk, chunk_flags, strength=0)
                variance[failed_bands] = input_variance[failed_bands]
            uncertainty[:, row_slice] = np.sqrt(variance) * reconstruction.denoised.model.noise.std[:, None, None]
        if failed_bands.any():
            values[failed_bands] = chunk.raw_values[failed_bands]
            chunk_flags[failed_bands] = Flag.STEPPED_BACK * chunk.valid_mask[failed_bands]
        if strength == 0:
            # The output is the input, so only the flag that means "unchanged" still applies.
            chunk_flags &= np.uint8(Flag.CLIPPED)
        pixel_flags[row_slice] = np.bitwise_or.reduce(chunk_flags)
        if flags is not None:
            flags[:, row_slice] = chunk_flags
        # All steps above read the input, which this may overwrite.
        out[output_bands, row_slice] = blend_and_cast(values, chunk, strength, nodata)

    thread_pool.map(reconstruct_chunk, split_valid_rows(samples, thread_pool))
    estimate = ModelEstimate(samples, reconstruction.denoised.model) if reconstruction else None
    return BandGroupResult(samples.band_indices, estimate, validation, pixel_flags, flags, uncertainty)


def blend_and_cast(values: np.ndarray, chunk: CubeChunk, strength: float, nodata: float | None) -> np.ndarray:
    """Blend `values` with the input by `strength`, and cast them to the input's data type. `values` is overwritten.

    `values` is a float array with the shape and units of `chunk.raw_values`. Invalid samples keep their input values.
    """
    raw_values = chunk.raw_values
    chunk.fill_invalid_samples(values, 0)
    if strength != 1:
        with np.errstate(invalid="ignore", over="ignore"):
            values = np.nan_to_num(raw_values + values.dtype.type(strength) * (values - raw_values))
    output = cast_with_clipping(values, raw_values.dtype, nodata)
    chunk.fill_invalid_samples(output, raw_values)
    return output
