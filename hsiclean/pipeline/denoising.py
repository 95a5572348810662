"""The denoising stage.

leading components = network(components, noise map)
weak components    = wavelet shrinkage(components, leading components, noise map)
weakest components = components * signal_variance / (signal_variance + noise variance)

With few bands, unguided pixels get only the part of the network's correction that is neither texture nor an object.
"""

import numpy as np

from hsiclean.core.images import blur_binomial
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON, compute_reduced_chi_square_quantile
from hsiclean.denoisers.tiler import ProgressCallback, Tiler, detect_extreme_pixels, ignore_progress
from hsiclean.pipeline.guided import PROBE_STEP, GuidedDenoiser
from hsiclean.pipeline.noise_scale import FIRST_BLUR_PIXEL_COUNT
from hsiclean.pipeline.projection import Components
from hsiclean.pipeline.wavelet_shrinkage import shrink_weak_components

# With a guide and at most this many components, the result is averaged with that of a mirrored input (self-ensemble).
# The second pass is then cheap compared with the regression on the guide. Empirical.
MAX_COMPONENTS_FOR_ENSEMBLE = 7
# Only this many components are filtered spatially. Detectors whiten a cube, and the nonlinear distortion of further
# components cost ACE 0.011 of its area on six AVIRIS scenes.
MAX_FILTERED_COMPONENTS = 24
# Of the others, only those whose signal variance is below this, in units of the noise variance, get a Wiener gain. A
# gain near 1 would remove little but an attenuated copy of the scene. Empirical.
MAX_VARIANCE_FOR_WIENER_GAIN = 1.5
# With few bands, a correction is an object if its power exceeds two bounds. One is the fraction of the noise variance
# that is typically removed from texture, at a one-sided error rate of 0.13%. The other is a margin over the section's
# 95th percentile. Empirical, on 60 random scenes of 1 to 13 bands.
TYPICAL_REMOVED_POWER = 0.6
OBJECT_Z_THRESHOLD = 3
TAIL_MARGIN = 1.3

Denoiser = Tiler | GuidedDenoiser


def denoise_components(
    components: Components,
    pixel_mask: np.ndarray,
    denoiser: Denoiser,
    thread_pool: ThreadPool,
    report_progress: ProgressCallback = ignore_progress,
    *,
    estimate_error: bool = False,
    out: np.ndarray | None = None,
) -> Components:
    """Denoise the network components with `denoiser`, and the others by wavelet shrinkage.

    Parameters
    ----------
    components : the result of `project_components`.
    pixel_mask : (rows, cols) bool, True where the pixel has data.
    denoiser : runs the network, with or without a guide.
    thread_pool : runs the wavelet shrinkage.
    report_progress : receives increments that add up to 1.
    estimate_error : whether to compute `error_variance`, which takes another pass of the network.
    out : float32 array that receives the denoised values. It has the shape of `components.values`, and may be that
        array. Allocated by default.

    Returns
    -------
    The denoised components, whose `values` is `out`.

    Raises
    ------
    FloatingPointError
        If a denoised value is not finite.
    """
    network_input = components.network_input
    network_count = len(network_input.values)
    uses_ensemble = isinstance(denoiser, GuidedDenoiser) and network_count <= MAX_COMPONENTS_FOR_ENSEMBLE
    pass_count = 2 if uses_ensemble else 1

    def report_pass_progress(increment: float) -> None:
        report_progress(increment / pass_count)

    network_output = denoiser.denoise(network_input, pixel_mask, report_pass_progress)
    error_variance = None
    if estimate_error:
        error_variance = _estimate_error_variance(components, pixel_mask, denoiser, network_output)
    if uses_ensemble:
        # The errors for a mirrored input differ from those of the first pass, so the mean has less error.
        network_output += denoiser.denoise(network_input, pixel_mask, report_pass_progress, mirrored=True)
        network_output /= 2

    if components.removable_variance is not None:
        retained_fraction = np.maximum(1 - components.removable_variance / components.noise_scale_map**2, 0)
        relative_correction = (network_input.values - network_output) / network_input.noise_std
        retained_fraction = np.maximum(retained_fraction, _estimate_object_fraction(relative_correction, pixel_mask))
        if isinstance(denoiser, GuidedDenoiser) and denoiser.guide_weight:
            retained_fraction[denoiser.compute_overlap_mask(pixel_mask)] = 0
        network_output += retained_fraction * (network_input.values - network_output)
        if error_variance is not None:
            # The covariance of the noise with the error of a posterior mean equals the variance of that error.
            network_variance = error_variance[:network_count]
            network_variance += retained_fraction**2 * np.maximum(network_input.noise_std**2 - network_variance, 0)

    values = np.empty_like(components.values) if out is None else out
    np.multiply(network_output, pixel_mask, out=values[:network_count])
    _denoise_weak_components(components, pixel_mask, thread_pool, out=values)
    if not np.isfinite(values.sum()):
        raise FloatingPointError("the denoised components are not finite")
    return components._replace(values=values, error_variance=error_variance)


def _denoise_weak_components(
    components: Components, pixel_mask: np.ndarray, thread_pool: ThreadPool, out: np.ndarray
) -> None:
    """Complete `out` (components, rows, cols), which holds the denoised network components."""
    network_count = len(components.noise_std)
    filtered = slice(network_count, max(network_count, MAX_FILTERED_COMPONENTS))
    signal_variance = components.subspace.signal_variance
    # Only the network components have a noise map each, and those of all components are similar.
    noise_variance = sum(noise_std**2 for noise_std in components.noise_std) / np.float32(network_count)
    # An extreme pixel would spread to its neighbors, so it counts as missing and is not changed.
    is_filtered = pixel_mask & ~detect_extreme_pixels(components.values[: filtered.stop], components.conditioning)
    shrunk = shrink_weak_components(
        components.values[filtered],
        out[:network_count],
        noise_variance * is_filtered,
        signal_variance[filtered],
        float(components.conditioning[0, 1]),
        thread_pool,
    )
    out[filtered] = shrunk
    for index in range(filtered.stop, len(out)):
        gain = signal_variance[index] / (signal_variance[index] + noise_variance)
        out[index] = components.values[index] * (gain if signal_variance[index] < MAX_VARIANCE_FOR_WIENER_GAIN else 1)


def _estimate_object_fraction(correction: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
    """Return the (rows, cols) fraction of `correction` to undo where it has too much power to be noise.

    `correction` is (components, rows, cols), in noise standard deviations. Such power comes from a small object that
    the network attenuated. It is tested in single pixels and in their 3 x 3 neighborhoods.
    """
    pixel_power = np.mean(correction**2, 0) * pixel_mask
    excess_ratio = np.ones_like(pixel_power)
    for power, pixel_count in ((pixel_power, 1), (blur_binomial(pixel_power), FIRST_BLUR_PIXEL_COUNT)):
        sampling_factor = compute_reduced_chi_square_quantile(len(correction) * pixel_count, OBJECT_Z_THRESHOLD)
        # The second bound adapts to noise that is underestimated or has heavy tails.
        max_power = max(TYPICAL_REMOVED_POWER * sampling_factor, TAIL_MARGIN * np.quantile(power[pixel_mask], 0.95))
        np.maximum(excess_ratio, power / np.float32(max_power), out=excess_ratio)
    return 1 - 1 / excess_ratio**2


def _estimate_error_variance(
    components: Components, pixel_mask: np.ndarray, denoiser: Denoiser, network_output: np.ndarray
) -> np.ndarray:
    """Return the (components, rows, cols) float32 variance of the error that remains after denoising.

    For a posterior mean, this is the noise variance times the derivative of each output sample with respect to its
    input sample (Tweedie's formula). The mean derivative is a Monte Carlo estimate from a random probe (Ramani, Blu and
    Unser, 2008). The local power of the response to the probe gives its spatial distribution.
    """
    network_input = components.network_input
    pixel_weights = pixel_mask / np.float32(np.count_nonzero(pixel_mask))

    def average_over_pixels(images: np.ndarray) -> np.ndarray:
        return np.tensordot(images, pixel_weights, 2)

    probe = np.random.default_rng(0).standard_normal(network_input.values.shape, np.float32) * network_input.noise_std
    perturbed_output = denoiser.denoise(
        network_input._replace(values=network_input.values + PROBE_STEP * probe), pixel_mask
    )
    response = (perturbed_output - network_output) / np.float32(PROBE_STEP) * pixel_mask
    response_power = blur_binomial(response**2)
    # One probe is a noisy measurement, so the map is shrunk toward its mean.
    response_power += average_over_pixels(response_power)[:, None, None] / 4
    mean_error_variance = np.maximum(average_over_pixels(response * probe), 0)
    normalization = mean_error_variance / (average_over_pixels(response_power) + EPSILON)
    network_variance = response_power * normalization[:, None, None]

    signal_variance = components.subspace.signal_variance[len(network_output) :, None, None]
    noise_variance = components.noise_scale_map**2
    is_filtered = np.arange(len(network_output), len(components.values))[:, None, None] < MAX_FILTERED_COMPONENTS
    wiener_variance = np.where(
        is_filtered | (signal_variance < MAX_VARIANCE_FOR_WIENER_GAIN),
        signal_variance * noise_variance / (signal_variance + noise_variance),
        noise_variance,
    )
    return np.concatenate([network_variance, wiener_variance], dtype=np.float32)
