"""The variance of each output sample's error. The terms are assumed to be independent.

    denoised = loadings**2 @ component error variance + signal outside the subspace + reinjected noise
               + error of the stripes' mean
    output   = denoised + (1 - strength)**2 * (noise variance - denoised) + (remaining artifacts)**2

The second line holds because the error of a posterior mean is uncorrelated with what it removes. A sample that keeps
its input value has the variance of its noise. A replaced sample is known only from the other bands of its pixel.
"""

import numpy as np

from hsiclean.core.masks import CubeChunk
from hsiclean.pipeline.options import Flag
from hsiclean.pipeline.recovery.result import ALL_CORRECTIONS, Reconstruction
from hsiclean.pipeline.validation import evaluate_whitened_stripes

# Components with less than about sqrt(bands / pixels) of the noise variance are undetectable. Their number is this
# factor times the square of the number of detected components. Fitted on the training cubes.
UNDETECTED_COMPONENT_FACTOR = 0.04
# Upper bound on the number of detected components in that formula: the largest number in the training cubes.
MAX_FITTED_COMPONENTS = 25
# The signal that only a replaced sample's own band held, as a fraction of the noise variance. Empirical.
BAND_SPECIFIC_VARIANCE_FRACTION = 0.05


def compute_error_variance(
    reconstruction: Reconstruction, row_slice: slice, chunk: CubeChunk, flags: np.ndarray, strength: float
) -> np.ndarray:
    """Compute the variance of the error of each output sample in `row_slice`.

    Parameters
    ----------
    reconstruction : must have a `component_error_variance`.
    row_slice : rows of the section, with an explicit start and stop.
    chunk : the input in those rows.
    flags : (bands, rows, cols) uint8: from `Reconstruction.reconstruct_rows` for those rows.
    strength : the weight of the reconstruction in its blend with the input, from 0 to 1.

    Returns
    -------
    (bands, rows, cols) float, in units of each band's noise variance.
    """
    assert reconstruction.component_error_variance is not None
    denoised = reconstruction.denoised
    model = denoised.model
    reinjection = reconstruction.reinjection
    band_count = len(flags)
    component_count = len(reconstruction.component_error_variance)
    pixel_count = np.count_nonzero(denoised.samples.pixel_mask)

    noise_scale = denoised.noise_scale_map[row_slice].ravel()
    scene = denoised.evaluate_rows(row_slice)
    noise_variance = model.noise.compute_variance(scene) * noise_scale**2
    component_variance = reconstruction.component_error_variance[:, row_slice].reshape(component_count, -1)
    variance = denoised.loadings[:, :component_count] ** 2 @ component_variance

    undetected_count = UNDETECTED_COMPONENT_FACTOR * min(component_count, MAX_FITTED_COMPONENTS) ** 2
    detection_limit = np.sqrt(band_count / pixel_count)
    undetected_variance = undetected_count * detection_limit / band_count * (1 - component_count / band_count)
    loading_error_variance = component_count / pixel_count
    variance += np.float32(undetected_variance + loading_error_variance)

    reinjection_gain = ((reinjection.matrix - np.diagflat(reinjection.band_fraction)) ** 2).sum(1, keepdims=True)
    variance += reinjection_gain * noise_variance
    variance += reinjection.band_fraction**2 * np.maximum(noise_variance - variance, 0)

    # The mean of a band's stripes cannot be told from the scene, so it stays in the output.
    for detectors in (model.columns, model.rows):
        if detectors.offset is not None:
            variance += (detectors.offset.var(1) / detectors.offset.shape[1] / model.noise.std**2)[:, None]

    # From here on, arrays are (bands, rows, cols).
    variance, noise_variance, scene = (array.reshape(flags.shape) for array in (variance, noise_variance, scene))
    removed_variance = np.maximum(noise_variance - variance, 0)
    keeps_input = reconstruction.compute_restored_mask(row_slice) | (flags == np.uint8(Flag.CLIPPED))
    input_weight = np.maximum(keeps_input, np.float32(1 - strength))
    output_variance = variance + input_weight**2 * removed_variance
    if stripe_weight := 1 if "stripes" in reconstruction.skipped_corrections else 1 - strength:
        output_variance += (stripe_weight * evaluate_whitened_stripes(model, chunk, scene)) ** 2

    artifact_mask = reconstruction.compute_artifact_mask(row_slice, chunk, ALL_CORRECTIONS)
    artifacts = np.unravel_index(np.flatnonzero(artifact_mask), flags.shape)
    outlier_weight = np.where(flags[artifacts] == Flag.REPLACED, input_weight[artifacts], 1)
    with np.errstate(invalid="ignore", over="ignore"):
        bands = artifacts[0]
        outlier = (chunk.raw_values[artifacts] - model.mean[bands]) / model.noise.std[bands] - scene[artifacts]
        replaced_variance = 2 * variance[artifacts] + BAND_SPECIFIC_VARIANCE_FRACTION * noise_variance[artifacts]
        output_variance[artifacts] = replaced_variance + (outlier_weight * outlier) ** 2
    return output_variance
