"""Detection of the bands that have impulse noise, and the EM fit of their mixture model.

`hsiclean.pipeline.estimation.impulses` defines the model. A band has impulses if it passes three tests:

1. Screening: its histogram has a spike, or its prediction errors are not Gaussian.
2. Model selection: the mixture has a higher penalized likelihood than Gaussian, heavy-tailed and clipped noise.
3. Validation: the impulses are far from their predictions, spatially scattered, and independent of the signal.
   With few bands, they must also differ from small objects, which are all brighter or all darker than their background.
"""

import math
from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import get_float_dtype
from hsiclean.core.statistics import (
    EPSILON,
    LINE_Z_THRESHOLD,
    NORMAL_MEAN_ABS,
    compute_reduced_chi_square_quantile,
    compute_row_dots,
    compute_running_median,
)
from hsiclean.pipeline.estimation.impulses import (
    BIN_COUNT,
    MIN_GAUSSIAN_STD_IN_STEPS,
    MIN_IMPULSE_RATE,
    PLATEAU_RADIUS,
    BinAssignment,
    ImpulseModel,
    compute_inlier_likelihood,
)
from hsiclean.pipeline.estimation.model import ValueRange
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS

# A histogram with more spikes than this is the comb that calibration makes of integer counts. Empirical.
MAX_SPIKE_COUNT = 3
# Upper bound on the correlation of a band's error magnitude with that of the pixel's other bands. Empirical.
MAX_CROSS_BAND_CORRELATION = 0.14
# With fewer bands, an image edge cannot be distinguished from random-valued impulses, so h may have only spikes.
MIN_BANDS_FOR_PLATEAUS = 3
# Iterations of EM with and without plateaus in h, and of the reweighting that fits Student's t. Empirical.
PLATEAU_ITERATIONS = 16
SPIKE_ITERATIONS = 4
STUDENT_T_ITERATIONS = 4
# The initial rate of random-valued impulses, and the upper bound on any impulse rate. Empirical.
INITIAL_IMPULSE_RATE = 0.3
MAX_IMPULSE_RATE = 0.85
# Every model includes uniform outliers at this rate, so that one hot sample cannot decide a fit. Empirical.
BACKGROUND_OUTLIER_RATE = 1e-4
# Degrees of freedom of the Student's t noise with which the mixture is compared. Empirical.
STUDENT_T_DEGREES_OF_FREEDOM = 4
# Upper bound on the gain that corrects a prediction. Impulses at a rate of 0.9 attenuate it by this factor.
MAX_PREDICTION_GAIN = 10
# Lower bound on the mean squared error of the impulses over that of the inliers. Empirical.
MIN_ERROR_POWER_RATIO = 2.0
# Impulses occur at random. Upper bound on their correlation with the signal and with their neighbors. Empirical.
MAX_IMPULSE_CORRELATION = 0.2
# Upper bound on the scene's gradient at the impulses, weighted by their error power, over its mean. Measured: 0.9 to
# 1.9 for salt-and-pepper noise in 1 and 3 bands, and 12 for the outline of an object.
MAX_GRADIENT_RATIO = 4
# Below this ratio of signal to noise standard deviation, clipped noise and impulses are indistinguishable. Empirical.
MIN_SNR = 0.2
# Small objects cover at most this fraction of the pixels, and their errors of one sign have at least the second
# fraction of the error power. Uniform random impulses reach that only on a scene in the outer quarter of their range.
MAX_OBJECT_RATE = 0.2
MIN_ONE_SIDED_POWER_FRACTION = 0.97

# (BIN_COUNT, BIN_COUNT): `histogram @ _PLATEAU_SMOOTHER` is the moving average over PLATEAU_RADIUS bins on each side.
_PLATEAU_SMOOTHER = (abs(np.arange(BIN_COUNT) - np.arange(BIN_COUNT)[:, None]) <= PLATEAU_RADIUS).astype(np.float32)
_PLATEAU_SMOOTHER /= _PLATEAU_SMOOTHER.sum(0)


class ImpulseObservations(NamedTuple):
    """Samples and their predictions. Each array is (bands, pixels), with complete rows in row-major order."""

    raw_values: np.ndarray  # in the file's dtype and units
    values: np.ndarray  # float32, whitened
    prediction: np.ndarray  # float32, whitened: the leave-one-out prediction
    relative_std: np.ndarray  # float32: each sample's noise standard deviation relative to its band's
    valid_weights: np.ndarray  # float32: 1 for valid samples, 0 for the others

    def select_bands(self, band_indices: np.ndarray) -> "ImpulseObservations":
        return ImpulseObservations(*(field[band_indices] for field in self))


class ImpulseFit(NamedTuple):
    """An impulse model, and the correction of its bands' predictions, which the impulses attenuated.

    whitened signal = prediction_gain * prediction + prediction_offset
    """

    model: ImpulseModel
    prediction_gain: np.ndarray  # (bands with impulses,) float32
    prediction_offset: np.ndarray  # (bands with impulses,) float32, whitened


def fit_impulses(
    observations: ImpulseObservations, col_count: int, value_range: ValueRange, noise_std: np.ndarray
) -> ImpulseFit | None:
    """Detect the bands that have impulses, and fit their mixture model. Return None if there are none.

    Parameters
    ----------
    observations : the samples of all modeled bands.
    col_count : number of pixels in each row of `observations`.
    value_range : the bands' extrema and quantization steps.
    noise_std : (bands,) float64 array by which the samples were whitened, in the file's units.
    """
    model = _create_empty_model(observations, value_range)
    whitened_step = (value_range.quantization_step / noise_std)[:, None]
    candidates = np.flatnonzero(_select_candidate_bands(observations, model, whitened_step))
    if not candidates.size:
        return None
    model = model.select_bands(candidates)
    observations = observations.select_bands(candidates)
    candidate_std = noise_std[candidates, None]
    bins = model.assign_bins(observations.raw_values)
    fitter = _MixtureFitter(observations, bins, model.bin_width / candidate_std, whitened_step[candidates])
    histogram = _compute_histograms(bins.flat_indices, observations.valid_weights)
    mixture = fitter.fit_best_mixture(histogram, allow_plateaus=len(noise_std) >= MIN_BANDS_FOR_PLATEAUS)
    regression = fitter.fit_regression(mixture.inlier_weights)

    is_more_likely = mixture.penalized_log_likelihood[:, 0] > fitter.compute_null_log_likelihood()
    has_impulses = is_more_likely & _validate_impulses(observations, regression, mixture.inlier_weights, col_count)
    if len(noise_std) < MIN_HYPERSPECTRAL_BANDS:
        has_impulses &= ~_resembles_small_objects(observations, regression.residual, mixture.inlier_weights, bins)
    if not has_impulses.any():
        return None
    impulse_histogram = _compute_histograms(bins.flat_indices, observations.valid_weights - mixture.inlier_weights)
    model = model._replace(
        impulse_mass=mixture.impulse_mass,
        impulse_fraction=impulse_histogram / np.maximum(histogram, 1),
        inlier_std=regression.residual_std * candidate_std,
    )
    return ImpulseFit(
        model.select_bands(has_impulses), regression.gain[has_impulses, 0], regression.offset[has_impulses, 0]
    )


def _create_empty_model(observations: ImpulseObservations, value_range: ValueRange) -> ImpulseModel:
    """Return a model of all bands that defines their histogram bins and has no impulses."""
    raw_values = observations.raw_values
    band_count, pixel_count = raw_values.shape
    valid_mask = observations.valid_weights > 0
    first_valid_value = raw_values[np.arange(band_count), valid_mask.argmax(1)][:, None]
    sorted_values = np.where(valid_mask, raw_values, first_valid_value).astype(get_float_dtype(raw_values.dtype))
    sorted_values.sort()  # faster than for 16-bit integers
    trimmed_count = int(MIN_IMPULSE_RATE / 4 * pixel_count)
    lower_limit = sorted_values[:, trimmed_count].astype(np.float64)
    upper_limit = sorted_values[:, -1 - trimmed_count].astype(np.float64)
    # The bin width is a multiple of the quantization step. Otherwise integer counts would form a comb of spikes.
    step = value_range.quantization_step
    level_count = (upper_limit - lower_limit) / step + 1
    bin_width = step * np.ceil(level_count / BIN_COUNT)
    zeros = np.zeros((band_count, BIN_COUNT), np.float32)
    return ImpulseModel(
        band_indices=np.arange(band_count),
        first_bin_edge=(lower_limit - step / 2)[:, None],
        bin_width=bin_width[:, None],
        value_bounds=np.stack([value_range.lower_bound, value_range.upper_bound], 1),
        impulse_mass=zeros,
        impulse_fraction=zeros,
        inlier_std=zeros[:, :1],
    )


def _select_candidate_bands(
    observations: ImpulseObservations, model: ImpulseModel, whitened_step: np.ndarray
) -> np.ndarray:
    """Return (bands,) bool: the band's histogram has a badly predicted spike, or its errors are not Gaussian."""
    valid_weights = observations.valid_weights
    sample_count = valid_weights.sum(1, keepdims=True) + 1
    bin_indices = model.assign_bins(observations.raw_values).flat_indices
    spike_counts = _compute_spike_counts(_compute_histograms(bin_indices, valid_weights))
    is_spike_start = (spike_counts[:, 1:] > 0) & (spike_counts[:, :-1] == 0)
    is_comb = np.count_nonzero(is_spike_start, 1) > MAX_SPIKE_COUNT

    error = (observations.values - observations.prediction) / observations.relative_std
    abs_error = abs(error)
    # The mean absolute error is robust to a few hot samples.
    error_std = _compute_weighted_mean(abs_error, valid_weights) / NORMAL_MEAN_ABS + EPSILON
    # A lake produces a spike too, but its samples are well predicted.
    spike_abs_error = _compute_weighted_mean(abs_error, valid_weights * (spike_counts > 0).take(bin_indices))
    has_large_spike = spike_counts.max(1) > MIN_IMPULSE_RATE * sample_count[:, 0]
    has_impulse_spike = has_large_spike & (spike_abs_error > NORMAL_MEAN_ABS * error_std)[:, 0]

    is_non_gaussian = _is_non_gaussian(error / error_std, valid_weights, sample_count)
    if len(error) >= MIN_HYPERSPECTRAL_BANDS:
        # A pixel that is hard to predict has large errors in all bands, whereas impulses are independent between bands.
        magnitude = (abs_error / error_std - NORMAL_MEAN_ABS) * valid_weights
        others = magnitude.sum(0) - magnitude
        norm_product = np.sqrt(compute_row_dots(magnitude, magnitude) * compute_row_dots(others, others))
        is_non_gaussian &= compute_row_dots(magnitude, others) <= MAX_CROSS_BAND_CORRELATION * norm_product
    is_testable = (sample_count > BIN_COUNT) & (error_std > MIN_GAUSSIAN_STD_IN_STEPS * whitened_step)
    return (has_impulse_spike | is_non_gaussian) & ~is_comb & is_testable[:, 0]


def _is_non_gaussian(z_scores: np.ndarray, valid_weights: np.ndarray, sample_count: np.ndarray) -> np.ndarray:
    """Return (bands,) bool: `z_scores` (bands, pixels) fail Pearson's chi-square test for a unit Gaussian."""
    # 14 bins: one for each tail, and 12 of width 1/2 from -3 to 3.
    edges = np.linspace(-3, 3, 13)
    bin_indices = np.clip(z_scores * 2 + 7, 0, edges.size).astype(np.intp)
    flat_indices = bin_indices + BIN_COUNT * np.arange(len(z_scores))[:, None]
    observed_counts = _compute_histograms(flat_indices, valid_weights)[:, : edges.size + 1]
    normal_cdf = [math.erfc(-edge / math.sqrt(2)) / 2 for edge in edges]
    expected_counts = sample_count * np.diff([0, *normal_cdf, 1])
    # The second term keeps a few outliers in the sparse tail bins from dominating the statistic.
    count_variance = expected_counts + MIN_IMPULSE_RATE * sample_count
    reduced_chi_square = np.mean((observed_counts - expected_counts) ** 2 / count_variance, 1)
    return reduced_chi_square > compute_reduced_chi_square_quantile(edges.size, LINE_Z_THRESHOLD)


class _Regression(NamedTuple):
    """values = gain * prediction + offset + residual, in whitened units. All arrays are float32."""

    gain: np.ndarray  # (bands, 1)
    offset: np.ndarray  # (bands, 1)
    residual_std: np.ndarray  # (bands, 1)
    residual: np.ndarray  # (bands, pixels)


class _Mixture(NamedTuple):
    impulse_mass: np.ndarray  # (bands, BIN_COUNT): rate * h
    inlier_weights: np.ndarray  # (bands, pixels): each sample's posterior probability of being an inlier
    penalized_log_likelihood: np.ndarray  # (bands, 1): with the penalty of the Bayesian information criterion


class _MixtureFitter:
    """Fits the impulse mixture and the impulse-free models to the candidate bands, in whitened units."""

    def __init__(
        self, observations: ImpulseObservations, bins: BinAssignment, bin_width: np.ndarray, whitened_step: np.ndarray
    ) -> None:
        self.observations = observations
        self.bins = bins
        self.bin_width = bin_width.astype(np.float32)
        self.min_residual_std = whitened_step + 1e-6
        self.sample_count = observations.valid_weights.sum(1, keepdims=True)

    def fit_regression(self, weights: np.ndarray) -> _Regression:
        """Regress the samples on their predictions, by least squares with `weights` (bands, pixels)."""
        values = self.observations.values
        prediction = self.observations.prediction
        mean_prediction = _compute_weighted_mean(prediction, weights)
        centered_prediction = prediction - mean_prediction
        weighted_prediction = weights * centered_prediction
        prediction_power = compute_row_dots(weighted_prediction, centered_prediction) + EPSILON
        gain = compute_row_dots(weighted_prediction, values) / prediction_power
        gain = np.clip(gain, 0, MAX_PREDICTION_GAIN)[:, None]
        offset = _compute_weighted_mean(values, weights) - gain * mean_prediction
        residual = values - gain * prediction - offset
        residual_variance = _compute_weighted_mean((residual / self.observations.relative_std) ** 2, weights)
        residual_std = np.maximum(np.sqrt(residual_variance), self.min_residual_std)
        return _Regression(gain, offset, residual_std.astype(np.float32), residual)

    def fit_best_mixture(self, histogram: np.ndarray, allow_plateaus: bool) -> _Mixture:
        """Return each band's better mixture: with or without plateaus in h. `histogram` counts all valid samples."""
        # EM removes a spurious plateau too slowly, so the model without plateaus is fitted separately.
        spike_mass = _compute_spike_counts(histogram) / self.sample_count
        spike_mixture = self._fit_mixture(spike_mass, SPIKE_ITERATIONS, has_plateaus=False)
        if not allow_plateaus:
            return spike_mixture
        uniform_mass = np.full_like(histogram, INITIAL_IMPULSE_RATE / BIN_COUNT)
        plateau_mixture = self._fit_mixture(uniform_mass, PLATEAU_ITERATIONS, has_plateaus=True)
        prefers_spikes = spike_mixture.penalized_log_likelihood > plateau_mixture.penalized_log_likelihood
        field_pairs = zip(spike_mixture, plateau_mixture, strict=True)
        return _Mixture(*(np.where(prefers_spikes, *field_pair) for field_pair in field_pairs))

    def compute_null_log_likelihood(self) -> np.ndarray:
        """Return each band's highest log likelihood without impulses: of Gaussian, Student's t or clipped noise."""
        valid_weights = self.observations.valid_weights
        degrees_of_freedom = STUDENT_T_DEGREES_OF_FREEDOM
        gaussian = self.fit_regression(valid_weights)
        student_t = gaussian
        for _ in range(STUDENT_T_ITERATIONS):
            z_scores = student_t.residual / self.observations.relative_std / student_t.residual_std
            weights = valid_weights * (degrees_of_freedom + 1) / (degrees_of_freedom + z_scores**2)
            student_t = self.fit_regression(weights)
        null_models = [(gaussian, None), (student_t, degrees_of_freedom)]
        # Clipping makes the regression underestimate the noise, so wider Gaussians are tested too.
        null_models += [(gaussian._replace(residual_std=gaussian.residual_std * factor), None) for factor in (2, 4)]
        log_likelihoods = []
        for regression, model_degrees_of_freedom in null_models:
            likelihood = self._compute_likelihood(regression, model_degrees_of_freedom)
            likelihood += BACKGROUND_OUTLIER_RATE / BIN_COUNT
            log_likelihoods.append(compute_row_dots(np.log(likelihood), valid_weights))
        return np.max(log_likelihoods, 0)

    def _compute_likelihood(self, regression: _Regression, degrees_of_freedom: int | None = None) -> np.ndarray:
        sample_std = regression.residual_std * self.observations.relative_std
        return compute_inlier_likelihood(regression.residual, sample_std, self.bin_width, self.bins, degrees_of_freedom)

    def _fit_mixture(self, impulse_mass: np.ndarray, iteration_count: int, has_plateaus: bool) -> _Mixture:
        """Run EM from the initial `impulse_mass` (bands, BIN_COUNT)."""
        valid_weights = self.observations.valid_weights
        bin_indices = self.bins.flat_indices
        background_mass = np.float32(BACKGROUND_OUTLIER_RATE / BIN_COUNT)
        inlier_weights = valid_weights if has_plateaus else valid_weights * (impulse_mass.take(bin_indices) == 0)
        for _ in range(iteration_count):
            rate_limiter = np.minimum(MAX_IMPULSE_RATE / (impulse_mass.sum(1, keepdims=True) + EPSILON), 1)
            impulse_mass = impulse_mass * rate_limiter + background_mass
            # E-step
            inlier_rate = 1 - impulse_mass.sum(1, keepdims=True)
            inlier_mass = self._compute_likelihood(self.fit_regression(inlier_weights)) * inlier_rate
            likelihood = inlier_mass + impulse_mass.take(bin_indices)
            inlier_weights = valid_weights * inlier_mass / likelihood
            # M-step: spikes keep their counts, and the other bins are smoothed into plateaus or emptied.
            impulse_counts = _compute_histograms(bin_indices, valid_weights - inlier_weights)
            spike_counts = _compute_spike_counts(impulse_counts)
            plateau_counts = (impulse_counts - spike_counts) @ _PLATEAU_SMOOTHER if has_plateaus else np.float32(0)
            impulse_mass = np.where(spike_counts > 0, impulse_counts, plateau_counts) / self.sample_count
        plateau_parameter_count = BIN_COUNT / (2 * PLATEAU_RADIUS) if has_plateaus else 0.0
        parameter_count = np.count_nonzero(spike_counts, 1, keepdims=True) + plateau_parameter_count
        log_likelihood = compute_row_dots(np.log(likelihood), valid_weights)[:, None]
        penalty = parameter_count * np.log(self.sample_count) / 2
        return _Mixture(impulse_mass + background_mass, inlier_weights, log_likelihood - penalty)


def _validate_impulses(
    observations: ImpulseObservations, regression: _Regression, inlier_weights: np.ndarray, col_count: int
) -> np.ndarray:
    """Return (bands,) bool: the fitted impulses satisfy the assumptions of the mixture model."""
    valid_weights = observations.valid_weights
    impulse_weights = valid_weights - inlier_weights
    rate = _compute_weighted_mean(impulse_weights, valid_weights)
    has_valid_rate = (rate > MIN_IMPULSE_RATE) & (rate < MAX_IMPULSE_RATE)
    error_power = _compute_weighted_mean((regression.residual / observations.relative_std) ** 2, impulse_weights)
    has_large_errors = error_power > MIN_ERROR_POWER_RATIO * regression.residual_std**2

    prediction = observations.prediction
    signal = regression.gain * (prediction - _compute_weighted_mean(prediction, valid_weights))
    signal_std = np.sqrt(_compute_weighted_mean(signal**2, valid_weights)) + EPSILON
    has_signal = signal_std > MIN_SNR * regression.residual_std

    # The values of impulses must not depend on the signal, as the levels of a coarsely quantized band do.
    impulse_count = impulse_weights.sum(1, keepdims=True) + 1
    centered_values = observations.values - _compute_weighted_mean(observations.values, impulse_weights)
    value_covariance = abs(_compute_weighted_mean(centered_values * signal, impulse_weights))
    standard_error = np.sqrt(_compute_weighted_mean(centered_values**2, impulse_weights) / impulse_count)
    covariance_lower_bound = value_covariance - LINE_Z_THRESHOLD * signal_std * standard_error
    has_independent_values = covariance_lower_bound < MAX_IMPULSE_CORRELATION * signal_std**2

    # Neither must their positions: clipping affects one end of the signal's range.
    signal_bias = abs(_compute_weighted_mean(signal, impulse_weights)) / signal_std
    has_independent_positions = signal_bias - LINE_Z_THRESHOLD / np.sqrt(impulse_count) < MAX_IMPULSE_CORRELATION
    # Clipped noise on a dark background that fills most of the image has little bias, but it avoids the bright objects.
    signal_power = (signal / signal_std) ** 2
    power_deficit = 1 - _compute_weighted_mean(signal_power, impulse_weights)
    deficit_std = np.sqrt(_compute_weighted_mean(signal_power**2, valid_weights) / impulse_count)
    has_independent_positions &= power_deficit - LINE_Z_THRESHOLD * deficit_std < MAX_IMPULSE_CORRELATION
    # Nor do they lie on edges, which neighboring pixels predict badly.
    images = prediction.reshape(len(prediction), -1, col_count)
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1)), "edge")
    gradient = abs(padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]) + abs(padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2])
    gradient = gradient.reshape(prediction.shape)
    max_gradient = MAX_GRADIENT_RATIO * _compute_weighted_mean(gradient, valid_weights)
    has_independent_positions &= (
        _compute_weighted_mean(gradient, impulse_weights * regression.residual**2) <= max_gradient
    )

    centered_weights = valid_weights * (impulse_weights - rate)
    max_autocovariance = MAX_IMPULSE_CORRELATION * compute_row_dots(centered_weights, centered_weights)

    def is_uncorrelated(lag: int) -> np.ndarray:
        return compute_row_dots(centered_weights[:, lag:], centered_weights[:, :-lag]) < max_autocovariance

    is_valid = has_valid_rate & has_large_errors & has_signal & has_independent_values & has_independent_positions
    is_valid = is_valid[:, 0] & is_uncorrelated(col_count + 1)
    # Outliers along a row or a column are faulty detectors only if several bands have them. Resampling duplicates
    # impulses in adjacent pixels, so the lag is 2 pixels.
    return is_valid & (is_valid.sum() > 1 or is_uncorrelated(2) & is_uncorrelated(2 * col_count))


def _resembles_small_objects(
    observations: ImpulseObservations, residual: np.ndarray, inlier_weights: np.ndarray, bins: BinAssignment
) -> np.ndarray:
    """Return (bands,) bool: like stars or ships, the impulses are sparse, of one sign, and not stuck at an extremum."""
    impulse_weights = observations.valid_weights - inlier_weights
    is_sparse = _compute_weighted_mean(impulse_weights, observations.valid_weights) < MAX_OBJECT_RATE
    error_power = impulse_weights * residual**2
    positive_fraction = _compute_weighted_mean(np.heaviside(residual, 0), error_power)
    has_one_sign = np.maximum(positive_fraction, 1 - positive_fraction) > MIN_ONE_SIDED_POWER_FRACTION
    is_extremum = np.zeros_like(residual)
    is_extremum[bins.censored_indices] = 1
    is_stuck = _compute_weighted_mean(is_extremum, error_power) > 0.5
    return (is_sparse & has_one_sign & ~is_stuck)[:, 0]


def _compute_histograms(flat_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (bands, BIN_COUNT) float32 sums of `weights` (bands, pixels) in the bins `flat_indices`."""
    sums = np.bincount(flat_indices.ravel(), weights.ravel(), BIN_COUNT * len(weights))
    return sums.reshape(-1, BIN_COUNT).astype(np.float32)


def _compute_spike_counts(histogram: np.ndarray) -> np.ndarray:
    """Return each bin's excess over the running median of `histogram`, or 0 where Poisson scatter explains it."""
    background = compute_running_median(histogram, PLATEAU_RADIUS)
    is_spike = histogram > background + LINE_Z_THRESHOLD * np.sqrt(background + 1)
    return (histogram - background) * is_spike


def _compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (bands, 1) weighted mean of each row of `values` (bands, pixels)."""
    return (compute_row_dots(values, weights) / (weights.sum(1) + np.float32(EPSILON)))[:, None]
