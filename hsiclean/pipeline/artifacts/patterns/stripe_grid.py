"""The grid of bins on which oblique or drifting stripes are estimated, and the test for their presence."""

from typing import NamedTuple

import numpy as np

from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON, create_dct_matrix
from hsiclean.pipeline.artifacts.patterns.bins import estimate_amplitude, has_full_coverage, sum_by_bin
from hsiclean.pipeline.artifacts.patterns.sampling import compute_detail
from hsiclean.pipeline.artifacts.patterns.trajectories import (
    BIN_WIDTH,
    DRIFT_SEGMENT_LENGTH,
    MIN_SEPARABLE_BANDS,
    MIN_STRIPE_FRACTION,
    Trajectories,
    compute_bin_sums,
    round_up,
)

# Lower bound on the drift's fraction of the noise variance. It exceeds MIN_STRIPE_FRACTION because drift is harder to
# separate from the scene. Empirical.
MIN_DRIFT_FRACTION = 0.04
# Directional texture, such as crop rows, leaks into the noise components. A stripe fraction below this multiple of
# the first component's is attributed to that. Empirical.
MAX_TEXTURE_LEAKAGE = 0.25
# A bin size, in pixels, that exceeds any image, so that the axis has a single bin.
UNBOUNDED_BIN_SIZE = 1e9


class StripeGrid(NamedTuple):
    """A grid of (segments, trajectories). Stripes that do not drift have one segment."""

    bin_indices: np.ndarray  # (rows, cols) int: row-major indices into the grid
    shape: tuple[int, int]
    bin_width: float  # across the trajectories, in pixels
    amplitude: np.ndarray  # (rows, cols) float32, from `estimate_amplitude`

    @property
    def bin_count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def is_drifting(self) -> bool:
        return self.shape[0] > 1

    @property
    def fft_length(self) -> int:
        return round_up(self.shape[1], 32)

    @property
    def frequencies(self) -> np.ndarray:
        """(frequencies,) float64: the across-track frequencies, in cycles per pixel."""
        return np.fft.rfftfreq(self.fft_length, self.bin_width)

    @property
    def dct_matrix(self) -> np.ndarray:
        """(segments, segments) float32: the orthonormal DCT along the trajectories."""
        return create_dct_matrix(self.shape[0]).astype(np.float32)

    def normalize_sums(self, sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Convert weighted sums to means. Bins with less than a quarter of the typical weight are shrunk toward 0.

        Parameters
        ----------
        sums : (images, bins) float32 array.
        weights : (images or 1, rows, cols) float32 array, the weight of each pixel in `sums`.

        Returns
        -------
        (images, bins) float32 array.
        """
        bin_weights = sum_by_bin(weights, self.bin_indices, self.bin_count)
        typical_weight = (bin_weights**2).sum(1, keepdims=True) / (bin_weights.sum(1, keepdims=True) + EPSILON)
        return sums / np.maximum(bin_weights, typical_weight / 4 + np.float32(EPSILON))

    def transform_bins(self, bin_values: np.ndarray) -> np.ndarray:
        """Apply the DCT along the trajectories and the real FFT across them.

        Parameters
        ----------
        bin_values : (images, bins) float32 array.

        Returns
        -------
        (images, segments, frequencies) complex array.
        """
        return np.fft.rfft(self.dct_matrix @ bin_values.reshape(-1, *self.shape), self.fft_length)

    def invert_transform(self, coefficients: np.ndarray) -> np.ndarray:
        """Invert `transform_bins`, from complex (images, segments, frequencies) to float (images, bins)."""
        profiles = np.fft.irfft(coefficients, self.fft_length)[..., : self.shape[1]]
        return (self.dct_matrix.T @ profiles).reshape(len(coefficients), -1)


def detect_stripe_grid(
    trajectories: Trajectories,
    noise_detail: np.ndarray,
    brightness: np.ndarray,
    pixel_mask: np.ndarray,
    band_count: int,
    is_drifting: bool,
) -> StripeGrid | None:
    """Test for stripes along `trajectories`, and create their grid.

    Parameters
    ----------
    trajectories : with the shape of `pixel_mask`.
    noise_detail : (components, rows, cols) float32 array from `compute_detail`, for the noise components.
    brightness : (rows, cols) float32 array: the first component, in noise standard deviations.
    pixel_mask : (rows, cols) bool array, True where a pixel has data.
    band_count : the number of bands in the model. The test is stricter below `MIN_SEPARABLE_BANDS`.
    is_drifting : whether to test for stripes that vary along the trajectories, or for constant ones.

    Returns
    -------
    The grid, or None if there are no such stripes.
    """
    if trajectories.is_axis_aligned and not is_drifting:
        # Constant stripes along columns and rows belong to `fit_stripes`.
        return None
    bin_sums = compute_bin_sums(trajectories, noise_detail, pixel_mask, is_drifting)
    stripe_fraction = bin_sums.stripe_fraction
    if stripe_fraction < (MIN_DRIFT_FRACTION if is_drifting else MIN_STRIPE_FRACTION):
        return None

    brightness_detail = compute_detail(brightness[None], pixel_mask, ThreadPool())
    texture_fraction = max(
        compute_bin_sums(trajectories, brightness_detail, pixel_mask, is_drifting).stripe_fraction, 0
    )
    if stripe_fraction < MAX_TEXTURE_LEAKAGE * texture_fraction:
        return None

    # The mean of a pixel's reference bins predicts its stripe, independently of its noise.
    reference_count = np.maximum(bin_sums.reference_sums[-1], DRIFT_SEGMENT_LENGTH)
    reference_means = (bin_sums.reference_sums / reference_count).take(bin_sums.bin_indices, 1)
    cross_product = (noise_detail * reference_means[:-1]).sum(0)
    pattern_power = reference_means[-1] * pixel_mask
    if band_count < MIN_SEPARABLE_BANDS:
        # With few bands, the texture is fully present in the noise components.
        if stripe_fraction < MIN_DRIFT_FRACTION + texture_fraction:
            return None
        if not has_full_coverage(cross_product, pattern_power):
            return None

    segment_length, bin_width = (DRIFT_SEGMENT_LENGTH, 1) if is_drifting else (UNBOUNDED_BIN_SIZE, BIN_WIDTH)
    bin_indices, grid_shape = trajectories.assign_bins(pixel_mask, segment_length, bin_width)
    amplitude = estimate_amplitude(cross_product, pattern_power, brightness, pixel_mask)
    return StripeGrid(bin_indices, grid_shape, bin_width, amplitude)
