"""Estimation of constant or drifting stripes along any trajectories, by a Wiener filter on each component's bin means.

    gain(f) = stripe power at frequency f / the component's own power near f

The trailing components contain no scene, so they give the stripe power, and stripes that are independent between bands
have that same power in every component. Any excess, such as crop rows, lowers the gain. The leading components are also
measured by their across-track differences, where the scene is homogeneous.

Fourier coefficients and power spectra are (components, segments, frequencies), as `StripeGrid.transform_bins` returns.
"""

import numpy as np

from hsiclean.core.masks import CubeChunk
from hsiclean.core.statistics import (
    EPSILON,
    LINE_Z_THRESHOLD,
    NORMAL_MAD,
    compute_covariance,
    compute_principal_axes,
    compute_running_median,
)
from hsiclean.pipeline.artifacts.patterns.bins import convert_to_degrees, sum_by_bin
from hsiclean.pipeline.artifacts.patterns.sampling import SectionSampler
from hsiclean.pipeline.artifacts.patterns.stripe_grid import UNBOUNDED_BIN_SIZE, StripeGrid
from hsiclean.pipeline.artifacts.patterns.trajectories import DRIFT_SEGMENT_LENGTH, Trajectories
from hsiclean.pipeline.artifacts.robust_weights import compute_robust_weights
from hsiclean.pipeline.artifacts.stripes.band_offsets import MIN_ONE_MINUS_LEVERAGE
from hsiclean.pipeline.artifacts.stripes.subspace_offsets import EDGE_Z_THRESHOLD
from hsiclean.pipeline.estimation.model import PatternNoise
from hsiclean.pipeline.estimation.sampling import split_valid_rows
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS, estimate_signal_axes

# The number of leading components that are also measured by their differences. Empirical.
DIFFERENCED_COMPONENT_COUNT = 8
REWEIGHTING_ITERATIONS = 2
# The number of leading components that measure how coherent the scene is along the trajectories. Empirical.
SCENE_COMPONENT_COUNT = 3
# Upper bound on the number of trailing components that measure the noise floor. Empirical.
MAX_NOISE_FLOOR_COMPONENTS = 32
# Upper bound on the period of stripes that bands share, in pixels. Longer ones may be haze or terrain. Empirical.
MAX_SHARED_PERIOD = 32
# Upper bound on their standard deviation over that of the other stripes. Measured: 0.7 in an EnMAP product.
MAX_SHARED_STD_RATIO = 2
# The radius over which a power spectrum is smoothed: at least this many frequency bins, and otherwise this fraction of
# the frequency. Empirical.
MIN_SMOOTHING_RADIUS = 3
RELATIVE_SMOOTHING_RADIUS = 0.3
# A spectral peak exceeds this multiple of the mean power. For Gaussian noise the rate is exp(-6), or 1 in 400.
PEAK_POWER_RATIO = 6
# The radius, in frequency bins, of the running median that suppresses peaks. A peak is narrower. Empirical.
PEAK_FILTER_RADIUS = 8
# The stripe power is at most MAX_POWER_RATIO times its mean between these frequencies, in cycles per pixel. The same
# ratio is the margin on the background of shared stripes. Empirical.
REFERENCE_FREQUENCY_RANGE = (0.1, 0.3)
MAX_POWER_RATIO = 1.5
# The fraction of the between-bin variance that is kept in the principal component analysis. Without it, the smooth
# parts of the scene would have no component. Empirical.
BETWEEN_BIN_FRACTION = 0.05
# Upper bound on the factor between a band's stripe scale and the median band's. Empirical.
MAX_SCALE_RATIO = 3
# The stripe scales are estimated from at most this many bins.
MAX_SCALE_BIN_COUNT = 4000
# Where the response of the first difference is below MIN_DIFFERENCE_RESPONSE, it is not inverted. The coefficient is
# set to UNMEASURED_COEFFICIENT, which makes its Wiener gain 0.
MIN_DIFFERENCE_RESPONSE = 1e-3
UNMEASURED_COEFFICIENT = 1e9


def fit_oblique_stripes(
    sampler: SectionSampler, trajectories: Trajectories, grid: StripeGrid, sample: CubeChunk
) -> PatternNoise:
    """Estimate the stripe offset of each band in each bin of `grid`.

    Parameters
    ----------
    sampler : reads the full section.
    trajectories : those of the full section.
    grid : from `detect_stripe_grid`, for the full section.
    sample : the rows and columns of the section from which the principal axes are computed.

    Returns
    -------
    A pattern of the kind "stripes" or "drifting stripes", with (bands, bins) offsets in the file's units.
    """
    bin_means, alternating_means = _compute_bin_means(sampler, trajectories, grid)
    band_scale, principal_axes = _compute_scaled_basis(sampler, grid, sample, bin_means)
    projection_matrix = (principal_axes.T / band_scale).astype(np.float32)
    loadings = (band_scale[:, None] * principal_axes).astype(np.float32)
    band_count = len(band_scale)
    # The components from this index on are assumed to contain no scene.
    noise_start = band_count // 2

    coefficients = grid.transform_bins(projection_matrix @ bin_means)
    power = abs(coefficients) ** 2
    alternating_components = projection_matrix[: noise_start + MAX_NOISE_FLOOR_COMPONENTS] @ alternating_means
    alternating_power = abs(grid.transform_bins(alternating_components)) ** 2

    # `stripe_power` includes the random noise in the bin means. `noise_floor` is that noise alone.
    stripe_power = _estimate_broadband_power(power[noise_start:], grid)
    noise_floor = _estimate_broadband_power(alternating_power[noise_start:], grid)
    if band_count < MIN_HYPERSPECTRAL_BANDS:
        # The trailing components contain scene too, which is as coherent there as in the first component.
        noise_floor *= _compute_coherence_ratio(power[:1], alternating_power[:1])
    stripe_fraction = np.maximum(1 - noise_floor / (stripe_power + EPSILON), 0)
    gain = _compute_wiener_gain(power, stripe_power) * stripe_fraction

    shared_offsets = np.float32(0)
    if noise_start > DIFFERENCED_COMPONENT_COUNT and not grid.is_drifting:
        shared_gain = _compute_shared_stripe_gain(power[:noise_start], alternating_power[:noise_start], noise_floor)
        shared_gain = shared_gain * (grid.frequencies > 1 / MAX_SHARED_PERIOD)
        shared_coefficients = coefficients[:noise_start] * np.maximum(shared_gain - gain[:noise_start], 0)
        intermediate = slice(DIFFERENCED_COMPONENT_COUNT, noise_start)
        shared_offsets = loadings[:, intermediate] @ grid.invert_transform(shared_coefficients[intermediate])

    # In the leading components, each coefficient comes from the measurement that has the higher gain.
    leading = slice(DIFFERENCED_COMPONENT_COUNT)
    components = sampler.compute_components((principal_axes / band_scale[:, None])[:, leading])
    difference_coefficients = _measure_by_differences(components, trajectories, grid, sampler.masked_cube.pixel_mask)
    difference_gain = _compute_wiener_gain(abs(difference_coefficients) ** 2, stripe_power) * stripe_fraction
    coefficients[leading] = np.where(difference_gain > gain[leading], difference_coefficients, coefficients[leading])
    gain[leading] = np.maximum(difference_gain, gain[leading])

    offsets = loadings @ grid.invert_transform(coefficients * gain)
    # The noise components cannot confirm the shared offsets, so those of single bands bound their size.
    shared_offsets = np.clip(shared_offsets, -LINE_Z_THRESHOLD, LINE_Z_THRESHOLD)
    offsets += shared_offsets * min(MAX_SHARED_STD_RATIO * offsets.std() / (shared_offsets.std() + EPSILON), 1)
    offsets *= sampler.model.noise.std.astype(np.float32)[:, None]
    kind = "drifting stripes" if grid.is_drifting else "stripes"
    angle_degrees = convert_to_degrees(trajectories.angle_radians)
    return PatternNoise(kind, angle_degrees, None, offsets.astype(np.float32), grid.bin_indices, grid.amplitude)


def _compute_bin_means(
    sampler: SectionSampler, trajectories: Trajectories, grid: StripeGrid
) -> tuple[np.ndarray, np.ndarray]:
    """Return the whitened bin means, and the means with a sign that alternates along the trajectories.

    Both are (bands, bins). The alternating sign cancels the stripes, and keeps the power of the random noise.
    """
    masked_cube = sampler.masked_cube
    segment_indices, _ = trajectories.assign_bins(masked_cube.pixel_mask, DRIFT_SEGMENT_LENGTH / 2, UNBOUNDED_BIN_SIZE)
    half_bin_indices = 2 * grid.bin_indices + segment_indices % 2

    def sum_rows(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        pixel_bins = half_bin_indices[rows].ravel()
        amplitude = grid.amplitude[rows].ravel()
        valid_pixels = np.flatnonzero(amplitude)
        sorted_pixels = valid_pixels[pixel_bins[valid_pixels].argsort(kind="stable")]
        occupied_bins, starts, counts = np.unique(pixel_bins[sorted_pixels], return_index=True, return_counts=True)
        # One row of pixels per bin, padded with a weight of 0. Unlike `reduceat`, the matrix product releases the GIL.
        rank = np.arange(counts.max(initial=0))
        pixel_table = sorted_pixels[starts[:, None] + np.minimum(rank, counts[:, None] - 1)]
        weights = amplitude[pixel_table] * (rank < counts[:, None])
        spectra = np.ascontiguousarray(sampler.compute_spectra(masked_cube.get_chunk(rows)).T).take(pixel_table, 0)
        return occupied_bins, (weights[:, None] @ spectra)[:, 0]

    sums = np.zeros((2 * grid.bin_count, len(sampler.model.mean)), np.float32)
    for occupied_bins, chunk_sums in sampler.pool.map(sum_rows, split_valid_rows(masked_cube, sampler.pool)):
        sums[occupied_bins] += chunk_sums
    even_sums, odd_sums = sums[::2], sums[1::2]
    weights = grid.amplitude[None] ** 2
    return grid.normalize_sums((even_sums + odd_sums).T, weights), grid.normalize_sums(
        (even_sums - odd_sums).T, weights
    )


def _compute_scaled_basis(
    sampler: SectionSampler, grid: StripeGrid, sample: CubeChunk, bin_means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each band's relative stripe scale, and the principal axes of the scaled within-bin covariance.

    Division by the scale (bands,) makes the stripe power equal in all bands. The axes are (bands, bands).
    """
    bin_indices = grid.bin_indices[sample.rows][:, sample.cols].ravel()
    amplitude = grid.amplitude[sample.rows][:, sample.cols].ravel()
    between_bin_part = bin_means.take(bin_indices, 1) * amplitude * np.float32(1 - np.sqrt(BETWEEN_BIN_FRACTION))
    covariance = compute_covariance(sampler.compute_spectra(sample) - between_bin_part) / sample.pixel_mask.mean()
    _, scene_basis = estimate_signal_axes(covariance, int(np.count_nonzero(sample.pixel_mask)))
    scene_basis = scene_basis[:, : len(covariance) // 3]

    bin_means = bin_means[:, :: 1 + grid.bin_count // MAX_SCALE_BIN_COUNT]
    residual = bin_means - scene_basis @ (scene_basis.T @ bin_means)
    one_minus_leverage = np.maximum(1 - (scene_basis**2).sum(1), MIN_ONE_MINUS_LEVERAGE)
    stripe_std = np.sqrt(np.mean(residual**2, 1) / one_minus_leverage)
    band_scale = np.clip(stripe_std / (np.median(stripe_std) + EPSILON), 1 / MAX_SCALE_RATIO, MAX_SCALE_RATIO)
    _, principal_axes = compute_principal_axes(covariance / np.outer(band_scale, band_scale))
    return band_scale, principal_axes


def _estimate_broadband_power(power: np.ndarray, grid: StripeGrid) -> np.ndarray:
    """Average `power` over the components, and suppress its peaks.

    Stripes are broadband, whereas crop rows are periodic and terrain has low frequencies.
    """
    mean_power = power.mean(0)
    peak_ratio = 1 + PEAK_POWER_RATIO / np.sqrt(len(power))
    mean_power = np.minimum(mean_power, peak_ratio * compute_running_median(mean_power, PEAK_FILTER_RADIUS))
    min_frequency, max_frequency = REFERENCE_FREQUENCY_RANGE
    is_reference = (grid.frequencies > min_frequency) & (grid.frequencies < max_frequency)
    reference_power = mean_power[:, is_reference].mean(1, keepdims=True)
    return np.minimum(_smooth_power(mean_power), MAX_POWER_RATIO * reference_power)


def _smooth_power(power: np.ndarray) -> np.ndarray:
    """Apply a moving average along the last axis of `power`, with a radius that grows with the frequency."""
    frequency_count = power.shape[-1]
    indices = np.arange(frequency_count)
    max_radius = MIN_SMOOTHING_RADIUS + frequency_count // 16
    radius = np.maximum(RELATIVE_SMOOTHING_RADIUS * indices, MIN_SMOOTHING_RADIUS).astype(int).clip(0, max_radius)
    starts = np.maximum(indices - radius, 0)
    stops = np.minimum(indices + radius + 1, frequency_count)
    cumulative_sum = np.cumsum(np.insert(power, 0, 0, axis=-1), axis=-1, dtype=np.float64)
    return ((cumulative_sum[..., stops] - cumulative_sum[..., starts]) / (stops - starts)).astype(np.float32)


def _compute_wiener_gain(power: np.ndarray, stripe_power: np.ndarray) -> np.ndarray:
    """Return `stripe_power` over the smoothed `power`, from 0 to 1. A narrow peak in `power` lowers it further."""
    total_power = np.maximum(_smooth_power(power), power / PEAK_POWER_RATIO)
    return stripe_power / (np.maximum(total_power, stripe_power) + np.float32(EPSILON))


def _compute_coherence_ratio(power: np.ndarray, alternating_power: np.ndarray) -> np.ndarray:
    """Return the largest ratio of `power` to `alternating_power` over the components, and at least 1.

    It is 1 for white noise, and large for content that is constant along the trajectories.
    """
    ratio = _smooth_power(power) / (_smooth_power(alternating_power) + np.float32(EPSILON))
    return np.maximum(np.max(ratio, 0), 1)


def _compute_shared_stripe_gain(
    power: np.ndarray, alternating_power: np.ndarray, noise_floor: np.ndarray
) -> np.ndarray:
    """Return the Wiener gain for stripes that bands share.

    They concentrate in a few components, where they are more coherent than the scene is in the leading ones.
    """
    scene_coherence = _compute_coherence_ratio(power[:SCENE_COMPONENT_COUNT], alternating_power[:SCENE_COMPONENT_COUNT])
    scene_power = scene_coherence * np.maximum(_smooth_power(alternating_power) - noise_floor, 0)
    stripe_power = _smooth_power(power) - MAX_POWER_RATIO * (noise_floor + scene_power)
    return _compute_wiener_gain(power, np.maximum(stripe_power, 0))


def _measure_by_differences(
    components: np.ndarray, trajectories: Trajectories, grid: StripeGrid, pixel_mask: np.ndarray
) -> np.ndarray:
    """Estimate the Fourier coefficients of the bin means from robustly weighted differences of adjacent pixels.

    The differences are taken along the image axis that is closest to the across-track direction.
    """
    images = [components, grid.bin_indices, grid.amplitude, pixel_mask]
    across_track_step = np.cos(trajectories.angle_radians)
    if abs(across_track_step) < abs(np.sin(trajectories.angle_radians)):
        images = [image.swapaxes(-1, -2) for image in images]
        across_track_step = np.sin(trajectories.angle_radians)
    components, bin_indices, amplitude, pixel_mask = images
    differences = np.diff(components)
    pair_mask = pixel_mask[:, 1:] & pixel_mask[:, :-1]
    grid = grid._replace(
        bin_indices=np.ascontiguousarray(bin_indices[:, :-1]), amplitude=(amplitude[:, 1:] + amplitude[:, :-1]) / 2
    )

    def compute_mean_differences(weights: np.ndarray) -> np.ndarray:
        weights = weights * grid.amplitude
        sums = sum_by_bin(weights * differences, grid.bin_indices, grid.bin_count)
        return grid.normalize_sums(sums, weights * grid.amplitude)

    def predict_differences(weights: np.ndarray) -> np.ndarray:
        return compute_mean_differences(weights).take(grid.bin_indices, 1) * grid.amplitude

    weights = compute_robust_weights(differences, pair_mask, predict_differences, REWEIGHTING_ITERATIONS)
    mean_differences = compute_mean_differences(weights)
    has_data = mean_differences.any(0)
    limit = EDGE_Z_THRESHOLD * np.median(abs(mean_differences[:, has_data]), 1, keepdims=True) / NORMAL_MAD
    coefficients = grid.transform_bins(np.clip(mean_differences, -limit, limit))

    # Integrate, by dividing by the frequency response of the first difference.
    response = np.exp(2j * np.pi * grid.frequencies * across_track_step) - 1
    is_invertible = abs(response) > MIN_DIFFERENCE_RESPONSE
    return np.where(is_invertible, coefficients / (response + EPSILON), UNMEASURED_COEFFICIENT).astype(np.complex64)
