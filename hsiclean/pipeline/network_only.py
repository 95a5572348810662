"""`--network-only`: normalization and the network, as in the DIBD paper, without the pipeline's other stages.

No artifact is corrected, no feature is recovered, and the residual is not validated.
"""

import numpy as np

from hsiclean.core.images import inpaint_missing
from hsiclean.core.masks import FULL_SLICE, MaskedCube, get_float_dtype
from hsiclean.core.statistics import compute_marchenko_pastur_edge, compute_principal_axes
from hsiclean.denoisers.band_groups import compute_band_covariance
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning
from hsiclean.denoisers.tiler import ProgressCallback, Tiler
from hsiclean.pipeline.band_normalization import normalize_bands
from hsiclean.pipeline.estimation.sampling import MIN_VALID_PIXELS


def apply_network(samples: MaskedCube, tiler: Tiler, report_progress: ProgressCallback) -> np.ndarray:
    """Denoise the selected bands of `samples`. With fewer than MIN_VALID_PIXELS pixels, they are copied.

    Returns
    -------
    (bands, rows, cols) float array, in the file's units. It is undefined where the input is invalid.
    """
    chunk = samples.get_chunk(FULL_SLICE)
    float_dtype = get_float_dtype(chunk.raw_values.dtype)
    cube = inpaint_missing(chunk.raw_values.astype(float_dtype), chunk.valid_mask)
    if np.count_nonzero(samples.pixel_mask) < MIN_VALID_PIXELS:
        return cube
    network_input, _, noise_std = normalize_bands(cube, samples.pixel_mask)
    if tiler.engine.card.input_space == "bands":
        noise = network_input.values - tiler.denoise(network_input, samples.pixel_mask, report_progress)
    else:
        noise = _predict_component_noise(network_input, samples.pixel_mask, tiler, report_progress)
    cube -= noise * noise_std.astype(float_dtype)
    return cube


def _predict_component_noise(
    bands: NetworkInput, pixel_mask: np.ndarray, tiler: Tiler, report_progress: ProgressCallback
) -> np.ndarray:
    """Run a network whose input is components, after a rotation of the bands to all of their principal axes."""
    variances, axes = compute_principal_axes(compute_band_covariance(bands.values[:, pixel_mask]))
    axes = axes.astype(np.float32)
    components = np.tensordot(axes.T, bands.values, 1)
    # The sample variance of a component of pure noise exceeds 1 by up to the Marchenko-Pastur edge.
    noise_edge = compute_marchenko_pastur_edge(len(axes), int(np.count_nonzero(pixel_mask)))
    network_input = NetworkInput(components, bands.noise_std, compute_conditioning(variances - noise_edge, 0))
    return np.tensordot(axes, components - tiler.denoise(network_input, pixel_mask, report_progress), 1)
