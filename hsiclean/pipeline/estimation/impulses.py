"""The mixture model of impulse noise: samples that are replaced with values unrelated to the scene.

    p(x | prediction) = (1 - rate) * N(x - prediction; inlier_std) + rate * h(x)

h is a histogram for each band. Salt-and-pepper noise gives it two spikes, whether or not the values repeat exactly, and
random-valued impulses give it a plateau. At a band's minimum or maximum, the likelihood includes the Gaussian's whole
tail, which clipping would put there. `hsiclean.pipeline.artifacts.impulses` fits the model.
"""

import math
from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import get_float_dtype
from hsiclean.core.statistics import compute_running_median

# Number of bins in each band's histogram. Empirical.
BIN_COUNT = 128
# A plateau of h extends at least this many bins to either side. A narrower peak must be a significant spike. Empirical.
PLATEAU_RADIUS = 6
# Errors with a standard deviation of fewer quantization steps are counts, which are far from Gaussian even without
# impulses. Empirical.
MIN_GAUSSIAN_STD_IN_STEPS = 2
# Lower bound on a band's impulse rate. Rarer impulses are detected individually, as hot samples. Empirical.
MIN_IMPULSE_RATE = 0.01
# One reweighting iteration suffices if the raw value alone identifies this fraction of the impulses. Empirical.
MIN_IDENTIFIED_FRACTION = 0.8
# Lower bound on the Gaussian's exponent, which keeps the float32 likelihood from underflowing.
MIN_EXPONENT = -60


class BinAssignment(NamedTuple):
    """The histogram bin of each raw sample, and the samples that equal their band's minimum or maximum."""

    flat_indices: np.ndarray  # (bands, pixels) int: indices into a flattened (bands, BIN_COUNT) array
    censored_indices: tuple[np.ndarray, np.ndarray]  # two (n,) int arrays: the band and pixel of those samples
    censored_signs: np.ndarray  # (n,) int: -1 at the minimum, 1 at the maximum


class ImpulseModel(NamedTuple):
    """The mixture parameters of the bands that have impulses. Each array has one row per such band."""

    band_indices: np.ndarray  # (bands,) int: ascending indices into the modeled bands
    first_bin_edge: np.ndarray  # (bands, 1) float64, in the file's units
    bin_width: np.ndarray  # (bands, 1) float64, in the file's units
    value_bounds: np.ndarray  # (bands, 2) float64, in the file's units: the minimum and the maximum
    impulse_mass: np.ndarray  # (bands, BIN_COUNT) float32: rate * h
    impulse_fraction: np.ndarray  # (bands, BIN_COUNT) float32: the fraction of each bin's samples that are impulses
    inlier_std: np.ndarray  # (bands, 1) float64, in the file's units: of the inliers' prediction error

    @property
    def rate(self) -> np.ndarray:
        """(bands, 1) float32: the fraction of each band's samples that are impulses."""
        return self.impulse_mass.sum(1, keepdims=True)

    @property
    def reweighting_iterations(self) -> int:
        """How often the E-step updates the inlier weights: once if raw values identify most impulses, else twice."""
        identified_mass = (self.impulse_mass * self.impulse_fraction).sum()
        return 1 if identified_mass > MIN_IDENTIFIED_FRACTION * self.impulse_mass.sum() else 2

    def select_bands(self, rows: np.ndarray) -> "ImpulseModel":
        """Return the model of the `rows`, a bool mask or an int array over this model's bands."""
        return ImpulseModel(*(field[rows] for field in self))

    def find_stuck_values(self, row: int, raw_values: np.ndarray) -> list[float]:
        """Return the median raw value in each spike of one band's impulse histogram, in the file's units.

        Parameters
        ----------
        row : the band's position in `band_indices`.
        raw_values : (pixels,) array of that band's valid samples.
        """
        mass = self.impulse_mass[row]
        is_spike = (mass > MIN_IMPULSE_RATE / 2) & (mass > 2 * compute_running_median(mass, PLATEAU_RADIUS))
        spike_bins = np.flatnonzero(is_spike)
        sample_bins = self.select_bands(np.array([row])).assign_bins(raw_values[None]).flat_indices[0]
        stuck_values = []
        for adjacent_bins in np.split(spike_bins, np.flatnonzero(np.diff(spike_bins) > 1) + 1):
            spike_values = raw_values[np.isin(sample_bins, adjacent_bins)]
            if spike_values.size:
                stuck_values.append(float(np.median(spike_values)))
        return stuck_values

    def assign_bins(self, raw_values: np.ndarray) -> BinAssignment:
        """Assign `raw_values`, a (bands, ...) array of this model's bands in the file's units, to histogram bins."""
        band_count = len(raw_values)
        raw_values = raw_values.reshape(band_count, -1)
        float_dtype = get_float_dtype(raw_values.dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            positions = (raw_values - self.first_bin_edge.astype(float_dtype)) / self.bin_width.astype(float_dtype)
        # In contrast to np.clip, this maps NaN to bin 0.
        np.fmax(positions, 0, out=positions)
        np.fmin(positions, BIN_COUNT - 1, out=positions)
        flat_indices = positions.astype(np.intp)
        flat_indices += BIN_COUNT * np.arange(band_count)[:, None]

        minimum, maximum = self.value_bounds.T.astype(raw_values.dtype)[:, :, None]
        censored_flat_indices = np.flatnonzero((raw_values == minimum) | (raw_values == maximum))
        bands, pixels = np.divmod(censored_flat_indices, raw_values.shape[1])
        signs = np.where(raw_values[bands, pixels] == minimum[bands, 0], -1, 1)
        return BinAssignment(flat_indices, (bands, pixels), signs)

    def get_marginal_inlier_probability(self, bins: BinAssignment) -> np.ndarray:
        """Return the (bands, pixels) float32 probability that each sample is an inlier, given only its raw value."""
        return (1 - self.impulse_fraction).take(bins.flat_indices)

    def compute_inlier_probability(
        self, bins: BinAssignment, residual: np.ndarray, relative_variance: np.ndarray, noise_std: np.ndarray
    ) -> np.ndarray:
        """Return the posterior probability that each sample is an inlier, given its raw value and its prediction.

        Parameters
        ----------
        bins : the result of `assign_bins` for these samples.
        residual : (bands, pixels) float32 array of whitened prediction errors, in this model's bands.
        relative_variance : float32 array that broadcasts to `residual`, each sample's whitened noise variance.
        noise_std : (all modeled bands,) float64 array by which the samples were whitened, in the file's units.

        Returns
        -------
        (bands, pixels) float32 array.
        """
        band_std = noise_std[self.band_indices, None]
        residual_std = (self.inlier_std / band_std).astype(np.float32) * np.sqrt(relative_variance)
        whitened_bin_width = (self.bin_width / band_std).astype(np.float32)
        inlier_mass = compute_inlier_likelihood(residual, residual_std, whitened_bin_width, bins)
        inlier_mass *= 1 - self.rate
        return inlier_mass / (inlier_mass + self.impulse_mass.take(bins.flat_indices))


def compute_inlier_likelihood(
    residual: np.ndarray,
    residual_std: np.ndarray,
    bin_width: np.ndarray,
    bins: BinAssignment,
    degrees_of_freedom: int | None = None,
) -> np.ndarray:
    """Return the probability that an inlier falls in the bin in which each sample was observed.

    Parameters
    ----------
    residual : (bands, pixels) float32 array of whitened prediction errors.
    residual_std : float32 array that broadcasts to `residual`, the scale of the inliers' errors.
    bin_width : (bands, 1) float32 array, whitened.
    bins : the bin assignment of the samples.
    degrees_of_freedom : of a Student's t distribution of the errors. None selects a Gaussian.

    Returns
    -------
    (bands, pixels) float32 array.
    """
    z_scores = residual / residual_std
    # A censored sample has no error if its prediction lies beyond the bound.
    censored = bins.censored_indices
    censored_scores = np.maximum(z_scores[censored] * bins.censored_signs, 0)
    z_scores[censored] = censored_scores
    squared_scores = np.multiply(z_scores, z_scores, out=z_scores)
    if degrees_of_freedom is None:
        peak_density = 1 / math.sqrt(2 * math.pi)
        exponent = np.maximum(squared_scores * np.float32(-0.5), MIN_EXPONENT, out=squared_scores)
        likelihood = np.exp(exponent, out=exponent)
    else:
        gamma_ratio = math.gamma((degrees_of_freedom + 1) / 2) / math.gamma(degrees_of_freedom / 2)
        peak_density = gamma_ratio / math.sqrt(degrees_of_freedom * math.pi)
        likelihood = (1 + squared_scores / degrees_of_freedom) ** (-(degrees_of_freedom + 1) / 2)
    # An approximation of the probability beyond the bound, which is exact (1/2) at a z-score of 0.
    tail_probability = likelihood[censored] / (2 + 2 * censored_scores)
    likelihood *= peak_density * bin_width / residual_std
    likelihood[censored] = np.maximum(likelihood[censored], tail_probability)
    return likelihood
