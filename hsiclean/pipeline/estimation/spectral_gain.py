"""Separation of a jagged gain from the real features of one spectrum, over a run of adjacent bands.

    log spectrum = basis @ coefficients + unresolved signal + sampling noise + log gain

All terms are independent and Gaussian, with zero mean. The basis has Gaussian features at several widths, a step at
each band for detector joins, and the protected spectra. The log gain is independent from band to band. Its variance,
and that of each coefficient, is estimated by the fixed-point update of the marginal likelihood (MacKay, 1992), pooled
over adjacent bands. The estimate is the posterior mean of the log gain, so it is near zero where the spectrum is smooth
already, and where real features are sharp enough to explain the jaggedness.

The empirical constants were chosen on mixtures of library spectra at band spacings of 3 to 15 nm, and on EnMAP, NEON
and AVIRIS reflectance.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from hsiclean.core.statistics import NORMAL_MAD, compute_column_dots

ITERATION_COUNT = 8
# The standard deviations, in bands, of the Gaussian features that describe the continuum, and of those that describe
# isolated absorptions. Adjacent features of one width are 1 / MIN_FEATURE_WIDTH standard deviations apart.
MIN_FEATURE_WIDTH = 1.2
CONTINUUM_WIDTHS = (2.4, 4.8, 9.6, 19.2)
ABSORPTION_WIDTHS = (MIN_FEATURE_WIDTH, 2.4)
# The variances are pooled over a Gaussian window of this many standard deviations of the feature.
CONTINUUM_POOLING_WIDTH = 3.0
ABSORPTION_POOLING_WIDTH = 0.7
# The pooled squared z-score that an absorption needs to keep a variance above zero.
MIN_ABSORPTION_SQUARED_Z = 3.0
# The variances of absorptions and steps are finally multiplied by this, so that those that were found are not shrunk.
RELAXATION_FACTOR = 10.0
# The initial variance of a feature's coefficient is this multiple of the cube of its standard deviation.
INITIAL_FEATURE_VARIANCE = 1e-5
# The squared z-score that a step needs: a false-alarm rate of 5e-4 per band.
MIN_STEP_SQUARED_Z = 12.0
# The variance of the level, of the slope and of a protected spectrum's coefficient, and the limit of all others.
MAX_VARIANCE = 10.0
# It keeps the covariance of a noise-free spectrum invertible. Its square root is below the precision of the gain.
MIN_VARIANCE = 1e-10
# The standard deviation of the unresolved signal, as a fraction of the local second difference of the resolved signal.
UNRESOLVED_FRACTION = 0.4
# The gain's variance is pooled over a Gaussian window with this standard deviation in bands, and shrunk toward the
# robust estimate for all bands, which has the weight of this many bands.
GAIN_POOLING_WIDTH = 30.0
GAIN_PRIOR_WEIGHT = 8.0
# The gain has a Student's t distribution with these degrees of freedom, so that a spike in a single band is removed.
GAIN_DEGREES_OF_FREEDOM = 12.0
# In bands with atmospheric residuals, the gain has additional variance, with this initial value and pooling width in
# bands, and features have at least this standard deviation.
INITIAL_RESIDUAL_VARIANCE = 0.02**2
RESIDUAL_POOLING_WIDTH = 1.5
MIN_RESIDUAL_FEATURE_WIDTH_NM = 20.0
# Many instruments change detectors in this interval, so it can have a step despite atmospheric residuals.
DETECTOR_JOIN_INTERVAL_NM = (945, 1010)
# The jaggedness is measured on differences of this order, which have this multiple of the variance of white noise.
DIFFERENCE_ORDER = 4
DIFFERENCE_VARIANCE = 70


class BandRun(NamedTuple):
    """Adjacent bands of a scene's reference spectrum. The last axis of each array is (bands,)."""

    log_spectrum: np.ndarray
    sampling_variance: np.ndarray  # of `log_spectrum`
    wavelengths_nm: np.ndarray  # strictly monotonic
    positions: np.ndarray  # ascending, in units of the local band spacing
    has_gas_residuals: np.ndarray  # bool
    protected_features: np.ndarray  # (spectra, bands) float, in the units of `log_spectrum`

    def select_bands(self, band_indices: np.ndarray) -> "BandRun":
        """Return the run of the bands at the (selected bands,) `band_indices`."""
        return BandRun(*(values[..., band_indices] for values in self))


@dataclass
class _Basis:
    """A set of basis functions whose variances are estimated together."""

    functions: np.ndarray  # (bands, functions)
    variances: np.ndarray  # (functions,): those of the coefficients
    min_squared_z: float
    pooling_weights: np.ndarray  # (functions, functions)

    def compute_covariance(self) -> np.ndarray:
        """Return the (bands, bands) contribution to the covariance of the log spectrum."""
        return (self.functions * self.variances) @ self.functions.T

    def update_variances(self, precision: np.ndarray, weights: np.ndarray) -> None:
        """Scale the variances by their pooled squared z-scores.

        Parameters
        ----------
        precision : (bands, bands), the inverse covariance of the log spectrum.
        weights : (bands,), its product with the log spectrum.
        """
        squared_scores = self.pooling_weights @ (weights @ self.functions) ** 2
        expected_scores = self.pooling_weights @ compute_column_dots(self.functions, precision @ self.functions)
        ratio = squared_scores / (self.min_squared_z * np.maximum(expected_scores, MIN_VARIANCE))
        self.variances = np.clip(self.variances * ratio, MIN_VARIANCE**2, MAX_VARIANCE)


class _GainVariance:
    """The (bands,) `variances` of the log gain, which start from `robust_variance`, one estimate for all bands."""

    def __init__(self, run: BandRun) -> None:
        white_variance = (np.median(abs(compute_jaggedness(run.log_spectrum))) / NORMAL_MAD) ** 2
        self.robust_variance = max(white_variance - np.median(run.sampling_variance), MIN_VARIANCE)
        self._has_residuals = run.has_gas_residuals
        self._pooled_variances = np.full(len(run.positions), self.robust_variance)
        self.variances = self._pooled_variances + INITIAL_RESIDUAL_VARIANCE * self._has_residuals
        compute_window = partial(_compute_gaussians, run.positions, run.positions)
        self._pooling_weights = compute_window(GAIN_POOLING_WIDTH) * ~self._has_residuals
        self._residual_weights = compute_window(RESIDUAL_POOLING_WIDTH) * self._has_residuals

    def update_variances(self, precision: np.ndarray, weights: np.ndarray) -> None:
        """Estimate the variances again. The parameters are those of `_Basis.update_variances`."""
        squared_gain = (self.variances * weights) ** 2
        determined_fraction = self.variances * np.diag(precision)
        inlier_weights = self._pooled_variances / self.variances
        squared_sum = self._pooling_weights @ (inlier_weights * squared_gain) + GAIN_PRIOR_WEIGHT * self.robust_variance
        band_count = self._pooling_weights @ determined_fraction + GAIN_PRIOR_WEIGHT
        self._pooled_variances = squared_sum / band_count + MIN_VARIANCE

        student_sum = GAIN_DEGREES_OF_FREEDOM * self._pooled_variances + squared_gain
        student_variances = student_sum / (GAIN_DEGREES_OF_FREEDOM + determined_fraction)
        residual_band_count = self._residual_weights @ determined_fraction + MIN_VARIANCE
        residual_variances = self._residual_weights @ squared_gain / residual_band_count
        self.variances = np.where(self._has_residuals, self._pooled_variances + residual_variances, student_variances)


def compute_jaggedness(log_spectrum: np.ndarray) -> np.ndarray:
    """Return (bands - DIFFERENCE_ORDER,) high-order differences, scaled to the standard deviation of a white gain."""
    return np.diff(log_spectrum, DIFFERENCE_ORDER) / np.sqrt(DIFFERENCE_VARIANCE)


def fit_log_gain(run: BandRun) -> np.ndarray:
    """Return the (bands,) float64 natural logarithm of the gain. The time is cubic in the number of bands."""
    observed = run.log_spectrum - run.log_spectrum.mean()
    gain = _GainVariance(run)
    continuum_bases = [_create_feature_basis(run, width, 1.0, CONTINUUM_POOLING_WIDTH) for width in CONTINUUM_WIDTHS]
    sparse_bases = [
        *(
            _create_feature_basis(run, width, MIN_ABSORPTION_SQUARED_Z, ABSORPTION_POOLING_WIDTH)
            for width in ABSORPTION_WIDTHS
        ),
        _create_step_basis(run, gain.robust_variance),
    ]
    fixed_covariance = _compute_fixed_covariance(run)
    local_mean = _create_smoother(run.positions, 1.0)
    signal = local_mean @ observed

    for iteration in range(ITERATION_COUNT):
        curvature = np.pad(np.diff([signal, *run.protected_features], 2), ((0, 0), (1, 1)), "edge")
        unresolved_variance = UNRESOLVED_FRACTION**2 * (local_mean @ (curvature**2).max(0)) * ~run.has_gas_residuals
        white_variance = gain.variances + unresolved_variance + run.sampling_variance
        sparse_factor = RELAXATION_FACTOR if iteration == ITERATION_COUNT - 1 else 1
        covariance = fixed_covariance + np.diag(white_variance)
        covariance += sum(basis.compute_covariance() for basis in continuum_bases)
        covariance += sum(basis.compute_covariance() for basis in sparse_bases) * sparse_factor
        precision = np.linalg.inv(covariance)
        weights = precision @ observed
        log_gain = gain.variances * weights
        signal = observed - white_variance * weights
        gain.update_variances(precision, weights)
        for basis in continuum_bases + sparse_bases:
            basis.update_variances(precision, weights)
    return log_gain


def _create_feature_basis(run: BandRun, width: float, min_squared_z: float, pooling_width: float) -> _Basis:
    """Create Gaussian features with the standard deviation `width`, in bands."""
    positions = run.positions
    centers = np.arange(positions[0] - width, positions[-1] + 1.5 * width, width / MIN_FEATURE_WIDTH)
    if width * np.median(abs(np.diff(run.wavelengths_nm))) < MIN_RESIDUAL_FEATURE_WIDTH_NM:
        centers = centers[np.interp(centers, positions, run.has_gas_residuals) <= 0.5]
    functions = _compute_gaussians(positions, centers, width)
    pooling_weights = _compute_gaussians(centers, centers, pooling_width * width)
    return _Basis(functions, np.full(centers.size, INITIAL_FEATURE_VARIANCE * width**3), min_squared_z, pooling_weights)


def _create_step_basis(run: BandRun, initial_variance: float) -> _Basis:
    """Create steps between adjacent bands. A step that leaves a single band on one side would be a spike."""
    low_nm, high_nm = DETECTOR_JOIN_INTERVAL_NM
    may_start_step = ~run.has_gas_residuals | ((run.wavelengths_nm > low_nm) & (run.wavelengths_nm < high_nm))
    first_bands = 2 + np.flatnonzero(may_start_step[2:-1])
    functions = (np.arange(len(run.positions))[:, None] >= first_bands).astype(float)
    return _Basis(functions, np.full(first_bands.size, initial_variance), MIN_STEP_SQUARED_Z, np.eye(first_bands.size))


def _compute_fixed_covariance(run: BandRun) -> np.ndarray:
    """Return the (bands, bands) covariance of the level, the slope and the protected spectra."""
    slope = (run.positions - run.positions.mean()) / len(run.positions)
    # The narrow features have a coefficient of their own, because the scene's continuum can differ from the library's.
    narrow_features = run.protected_features - run.protected_features @ _create_smoother(run.positions, 3.0).T
    functions = np.vstack([np.ones_like(slope), slope, run.protected_features, narrow_features])
    return MAX_VARIANCE * functions.T @ functions


def _create_smoother(positions: np.ndarray, width: float) -> np.ndarray:
    """Return the (bands, bands) matrix of a Gaussian moving average with the standard deviation `width`."""
    weights = _compute_gaussians(positions, positions, width)
    return weights / weights.sum(1, keepdims=True)


def _compute_gaussians(positions: np.ndarray, centers: np.ndarray, width: float) -> np.ndarray:
    """Return (positions, centers) Gaussians with a peak of 1. Their far tails are 0, because subnormals are slow."""
    squared_distances = ((positions[:, None] - centers) / width) ** 2
    return np.exp(-0.5 * squared_distances, out=np.zeros_like(squared_distances), where=squared_distances < 64)
