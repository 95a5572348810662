"""Estimation of periodic noise: a plane wave whose phase is coherent over the full section.

    noise[b] = (cosine[b] cos(phase) + sine[b] sin(phase)) * amplitude,    phase = frequency . (row, col)

Crop rows and water waves also cause peaks in the power spectrum. They differ in that they may cover only part of the
image, and consist of the scene's own materials. Their phase is the same in all bands, apart from the sign of their
contrast and a shift of `frequency . displacement` in a misregistered band.

A phasor is the complex amplitude `cosine - 1j * sine` of the wave in one component.
"""

import numpy as np

from hsiclean.core.images import blur_binomial
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON, SAMPLE_Z_THRESHOLD, compute_reduced_chi_square_quantile
from hsiclean.pipeline.artifacts.patterns.bins import convert_to_degrees, estimate_amplitude, has_full_coverage
from hsiclean.pipeline.artifacts.patterns.sampling import compute_detail
from hsiclean.pipeline.artifacts.robust_weights import compute_robust_weights
from hsiclean.pipeline.estimation.model import PatternNoise
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS

# The phase is quantized to this many bins per period.
PHASE_BIN_COUNT = 256
# Upper bound on the period, in pixels. The screening window contains too few cycles of a longer one. Empirical.
MAX_PERIOD = 24
# Lower bound on a peak's power relative to its background, summed over the components. Noise has 1 in each. Empirical.
MIN_PEAK_SCORE = 60
# In at least one component, a peak must exceed the median power at RADIAL_OFFSETS by this factor. The offsets are in
# frequency bins, along the ray from the origin through the peak. Empirical.
MIN_RADIAL_CONTRAST = 60
RADIAL_OFFSETS = np.array([-7, -6, -5, -4, -3, 3, 4, 5, 6, 7])
# The frequency is refined by this many grid searches, each narrower than the previous one by REFINEMENT_FACTOR.
REFINEMENT_ITERATIONS = 3
REFINEMENT_FACTOR = 6.0
REFINEMENT_GRID_SIZE = 25
REWEIGHTING_ITERATIONS = 2
# Lower bound on the fraction of a wave's power that is out of phase between bands. Empirical.
MIN_QUADRATURE_FRACTION = 0.03
# Upper bound on the displacement between any two bands of the scene, in pixels.
MAX_MISREGISTRATION = 1.0
# The common phase is searched in this many steps from 0 to pi.
COMMON_PHASE_COUNT = 90
# Additive interference has one amplitude in all bands, and one phase lag from each band to the next. This bounds the
# coefficient of variation of the complex product of adjacent bands. The ground's is far larger. Empirical.
MAX_LAG_PRODUCT_VARIATION = 0.2
# Scene content typically has nearly all of its power in this many leading components, and always more than
# MIN_SCENE_POWER_FRACTION. Empirical.
SCENE_COMPONENT_COUNT = 4
MIN_SCENE_POWER_FRACTION = 0.5


def detect_spectral_peak(detail: np.ndarray) -> np.ndarray | None:
    """Find the strongest peak in the periodograms of the components.

    Parameters
    ----------
    detail : (components, rows, cols) float32 array from `compute_detail`.

    Returns
    -------
    (2,) float64 array: the frequency along the row index and along the column index, in radians per pixel. None if the
    peak is not significant or not isolated.
    """
    _, row_count, col_count = detail.shape
    row_taper, col_taper = (np.hanning(length + 2)[1:-1] ** 0.5 for length in (row_count, col_count))
    taper = np.outer(row_taper, col_taper).astype(np.float32)
    power = np.fft.fftshift(abs(np.fft.rfft2(detail * taper)) ** 2, 1)
    # A local geometric mean. The log of an exponential variable is biased by minus Euler's constant.
    mean_log_power = blur_binomial(blur_binomial(np.log(power + EPSILON), 2), 4)
    background = np.exp(mean_log_power + np.float32(np.euler_gamma))
    peak_score = np.maximum(power / background - SAMPLE_Z_THRESHOLD, 0).sum(0)

    row_frequencies = 2 * np.pi * np.fft.fftshift(np.fft.fftfreq(row_count))
    col_frequencies = 2 * np.pi * np.fft.rfftfreq(col_count)
    peak_score[np.hypot(row_frequencies[:, None], col_frequencies) < 2 * np.pi / MAX_PERIOD] = 0

    row, col = map(int, np.unravel_index(peak_score.argmax(), peak_score.shape))
    if peak_score[row, col] > MIN_PEAK_SCORE and _is_radially_isolated(power, row, col):
        return np.array([row_frequencies[row], col_frequencies[col]])
    return None


def fit_periodic_noise(
    initial_frequency: np.ndarray,
    frequency_tolerance: float,
    components: np.ndarray,
    pixel_mask: np.ndarray,
    loadings: np.ndarray,
) -> PatternNoise | None:
    """Fit a plane wave to the differences between adjacent pixels, and test whether it is noise.

    Parameters
    ----------
    initial_frequency : (2,) float array from `detect_spectral_peak`, in radians per pixel.
    frequency_tolerance : the radius of the search around `initial_frequency`, in radians per pixel.
    components : (components, rows, cols) float32 array: the leading components, in noise standard deviations.
    pixel_mask : (rows, cols) bool array, True where a pixel has data.
    loadings : (bands, components) float array that converts components to the file's units.

    Returns
    -------
    A pattern of the kind "ripple", with (bands, PHASE_BIN_COUNT) float32 values in the file's units. None if the wave
    is not significant, or is scene content.
    """
    row_frequency, col_frequency = _refine_frequency(
        initial_frequency, frequency_tolerance, compute_detail(components, pixel_mask, ThreadPool())
    )
    row, col = np.ogrid[: pixel_mask.shape[0], : pixel_mask.shape[1]]
    cycles = (row_frequency * row + col_frequency * col) / (2 * np.pi)
    bin_indices = np.rint(cycles * PHASE_BIN_COUNT).astype(int) % PHASE_BIN_COUNT
    unit_phasors = np.exp(2j * np.pi * np.arange(PHASE_BIN_COUNT) / PHASE_BIN_COUNT).astype(np.complex64)

    def transpose_if_vertical(image: np.ndarray) -> np.ndarray:
        """Make the axis along which the phase changes faster the last one. This function is its own inverse."""
        return image.swapaxes(-1, -2) if abs(row_frequency) > abs(col_frequency) else image

    differences = np.diff(transpose_if_vertical(components))
    carrier = np.diff(transpose_if_vertical(unit_phasors[bin_indices]))
    oriented_mask = transpose_if_vertical(pixel_mask)
    pair_mask = oriented_mask[:, 1:] & oriented_mask[:, :-1]

    def predict_differences(weights: np.ndarray) -> np.ndarray:
        return (_fit_phasors(differences, weights, carrier)[:, None, None] * carrier).real

    weights = compute_robust_weights(differences, pair_mask, predict_differences, REWEIGHTING_ITERATIONS)
    phasors = _fit_phasors(differences, weights, carrier)
    wave = (phasors[:, None, None] * carrier).real
    phasor_variance = _estimate_phasor_variance(differences - wave, weights, carrier)
    is_significant = abs(phasors) ** 2 > SAMPLE_Z_THRESHOLD * phasor_variance
    wave *= is_significant[:, None, None]
    total_snr = np.sum(abs(phasors) ** 2 / (phasor_variance + EPSILON), where=wave.any((1, 2)))
    if total_snr < 2 * MIN_PEAK_SCORE:
        return None

    cross_product = (weights * differences * wave).sum(0)
    pattern_power = (weights * wave**2).sum(0)
    brightness = transpose_if_vertical(components[0])[:, 1:]
    amplitude = estimate_amplitude(cross_product, pattern_power, brightness, pair_mask)
    if not has_full_coverage(cross_product * amplitude, pattern_power * amplitude**2):
        return None

    # Refit with the amplitude, and shrink the phasors that are close to their standard error.
    phasors = _fit_phasors(differences, weights, carrier * amplitude)
    phasors *= np.maximum(1 - 2 * phasor_variance / (abs(phasors) ** 2 + EPSILON), 0)
    period = float(2 * np.pi / np.hypot(row_frequency, col_frequency))
    if not _is_sensor_noise(phasors, phasor_variance, loadings, period):
        return None

    bin_values = (loadings @ (phasors[:, None] * unit_phasors).real).astype(np.float32)
    # There is one difference less than there are pixels, so the first amplitude is repeated.
    amplitude = transpose_if_vertical(np.concatenate([amplitude[:, :1], amplitude], 1)) * pixel_mask
    angle_degrees = convert_to_degrees(np.arctan2(row_frequency, col_frequency))
    return PatternNoise("ripple", angle_degrees, period, bin_values, bin_indices, amplitude)


def _is_radially_isolated(power: np.ndarray, row: int, col: int) -> bool:
    """Test whether the peak at (`row`, `col`) of `power` is a single point. Parallel fields raise an entire ray."""
    _, row_count, col_count = power.shape
    origin_row = row_count // 2
    peak_vector = np.array([[row - origin_row], [col]])
    peak_distance = max(np.hypot(row - origin_row, col), 1)
    ray_rows, ray_cols = np.rint(peak_vector * (1 + RADIAL_OFFSETS / peak_distance)).astype(int)
    ray_power = power[:, (ray_rows + origin_row).clip(0, row_count - 1), ray_cols.clip(0, col_count - 1)]
    return bool((power[:, row, col] > MIN_RADIAL_CONTRAST * np.median(ray_power, 1)).any())


def _refine_frequency(frequency: np.ndarray, tolerance: float, detail: np.ndarray) -> np.ndarray:
    """Maximize the power near `frequency` by a coarse-to-fine search, with each component scaled by its background."""
    background = None
    for radius in tolerance / REFINEMENT_FACTOR ** np.arange(REFINEMENT_ITERATIONS):
        candidates = frequency[:, None] + radius * np.linspace(-1, 1, REFINEMENT_GRID_SIZE)
        row_dft, col_dft = (
            np.exp(-1j * np.outer(axis_candidates, np.arange(length))).astype(np.complex64)
            for axis_candidates, length in zip(candidates, detail.shape[1:], strict=True)
        )
        # Two real products avoid a complex copy of `detail`.
        col_transform = detail @ col_dft.real.T + 1j * (detail @ col_dft.imag.T)
        power = abs(row_dft @ col_transform) ** 2
        if background is None:
            background = np.median(power, (1, 2), keepdims=True) + EPSILON
        best_indices = np.unravel_index((power / background).sum(0).argmax(), power.shape[1:])
        frequency = candidates[[0, 1], best_indices]
    return frequency


def _fit_phasors(differences: np.ndarray, weights: np.ndarray, carrier: np.ndarray) -> np.ndarray:
    """Solve `differences = (phasor * carrier).real` by weighted least squares, for (components,) complex64 phasors."""
    regressors = np.array([carrier.real, carrier.imag]).reshape(2, -1)
    flat_weights = weights.reshape(len(weights), -1)
    regressor_products = (regressors[:, None] * regressors).reshape(4, -1)
    normal_matrices = (flat_weights @ regressor_products.T).reshape(-1, 2, 2).astype(np.float64)
    right_hand_side = (flat_weights * differences.reshape(flat_weights.shape)) @ regressors.T
    solution = np.linalg.pinv(normal_matrices, 1e-4) @ right_hand_side[..., None]
    return (solution[:, 0, 0] - 1j * solution[:, 1, 0]).astype(np.complex64)


def _estimate_phasor_variance(residual: np.ndarray, weights: np.ndarray, carrier: np.ndarray) -> np.ndarray:
    """Return the heteroscedasticity-consistent (sandwich) estimate of each phasor's variance, (components,)."""
    score_variance = 4 * ((weights * residual * abs(carrier)) ** 2).sum((1, 2))
    information = (weights * abs(carrier) ** 2).sum((1, 2))
    return score_variance / (information**2 + EPSILON)


def _is_sensor_noise(phasors: np.ndarray, phasor_variance: np.ndarray, loadings: np.ndarray, period: float) -> bool:
    """Test whether a wave of `period` pixels differs from periodic ground, even if the bands are misregistered.

    It does if its spectrum lies outside the scene's subspace, if its phase varies between bands by more than
    `MAX_MISREGISTRATION` explains, or if its phase advances uniformly at a constant amplitude. With few bands, only the
    last is evidence: the scene fills all components, and its texture perturbs the phases.
    """
    power = abs(phasors) ** 2
    is_outside_scene = power[:SCENE_COMPONENT_COUNT].sum() < MIN_SCENE_POWER_FRACTION * power.sum()
    band_phasors = loadings @ phasors.astype(np.complex128)
    band_power = abs(band_phasors) ** 2
    lag_products = band_phasors[1:] * band_phasors[:-1].conj()
    is_uniform = lag_products.std() < MAX_LAG_PRODUCT_VARIATION * abs(lag_products.mean())
    phase_tolerance = 0 if is_uniform else np.pi * MAX_MISREGISTRATION / period

    # The phase is compared modulo pi, because the contrast of the ground has either sign.
    common_phases = np.linspace(0, np.pi, COMMON_PHASE_COUNT, endpoint=False)[:, None]
    phase_distance = abs((np.angle(band_phasors) - common_phases + np.pi / 2) % np.pi - np.pi / 2)
    excess_phase = np.maximum(phase_distance - phase_tolerance, 0)
    quadrature_fraction = (np.sin(excess_phase) ** 2 @ band_power).min() / band_power.sum()
    sampling_margin = phasor_variance[power > 0].sum() * compute_reduced_chi_square_quantile(1, 2) / power.sum()
    has_varying_phase = quadrature_fraction > MIN_QUADRATURE_FRACTION + sampling_margin
    if len(loadings) < MIN_HYPERSPECTRAL_BANDS:
        return bool(is_uniform and has_varying_phase)
    return bool(is_outside_scene or has_varying_phase)
