"""Estimation of the detector trajectories, the paths that the detector elements trace across a resampled image.

    across_track = col cos(angle) + row sin(angle) + roll_offset(along_track)
    along_track  = row cos(angle) - col sin(angle)

Stripes cause a ridge along the trajectories in the autocorrelation of the noise components, which gives the angle. The
offset caused by the aircraft's roll is then tracked from one segment of the trajectories to the next.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.statistics import EPSILON, SAMPLE_Z_THRESHOLD, compute_row_dots
from hsiclean.pipeline.artifacts.neighbors import stack_neighbors
from hsiclean.pipeline.artifacts.patterns.bins import sum_by_bin

# Autocorrelation lags, in pixels: too long for resampling to correlate the noise, and short enough to stay on a curved
# trajectory. Empirical.
LAGS = np.arange(4, 11)
CANDIDATE_ANGLES = np.radians(np.arange(-90, 90, 1.0))
# Stripes with a smaller fraction of the noise variance are removed as noise. Empirical.
MIN_STRIPE_FRACTION = 0.012
# With fewer bands, the noise components may contain as much of the scene as of the noise. Empirical.
MIN_SEPARABLE_BANDS = 24
# There, the correlation along stripes must exceed its median magnitude in all directions by this factor. A sinusoid
# gives pi / 2.
MIN_RIDGE_RATIO = 2
# The across-track width of a bin, in pixels, for stripes that are constant along the trajectories.
BIN_WIDTH = 0.5
# A drifting stripe is modeled as constant over this many pixels along its trajectory. Empirical.
DRIFT_SEGMENT_LENGTH = 8
# The roll offset is estimated in segments of this many pixels. Empirical.
ROLL_SEGMENT_LENGTH = 3
# Upper bound on the change of the roll offset between adjacent segments, in pixels. Empirical.
MAX_ROLL_CHANGE = 1.5
# The step of the search for the roll offset, in pixels.
ROLL_RESOLUTION = 1 / 32
# The time constant, in segments, of the exponentially weighted template to which a segment is registered. Empirical.
TEMPLATE_TIME_CONSTANT = 10
# A more flexible trajectory model must increase the captured stripe variance by this factor. Empirical.
MIN_IMPROVEMENT_FACTOR = 1.1
ANGLE_REFINEMENT_ITERATIONS = 2


class Trajectories(NamedTuple):
    """The coordinates of each pixel relative to the detector trajectories."""

    angle_radians: float  # clockwise from the columns
    across_track: np.ndarray  # (rows, cols) float32, in pixels
    along_track: np.ndarray  # (rows, cols) float32, in pixels

    @classmethod
    def create_straight(cls, angle_radians: float, shape: tuple[int, ...]) -> "Trajectories":
        """Create straight trajectories for an image of `shape` (rows, cols)."""
        row, col = np.indices(shape, np.float32)
        cosine = np.float32(np.cos(angle_radians))
        sine = np.float32(np.sin(angle_radians))
        return cls(angle_radians, col * cosine + row * sine, row * cosine - col * sine)

    @property
    def is_axis_aligned(self) -> bool:
        """Whether the trajectories are the columns or the rows."""
        return self.angle_radians in (0, np.pi / 2)

    def assign_bins(
        self, pixel_mask: np.ndarray, segment_length: float, bin_width: float
    ) -> tuple[np.ndarray, tuple[int, int]]:
        """Assign each pixel to a bin in a grid of (segments, trajectories).

        Parameters
        ----------
        pixel_mask : (rows, cols) bool array. The grid covers its True pixels, and the others get the nearest bin.
        segment_length, bin_width : the size of a bin along and across the trajectories, in pixels.

        Returns
        -------
        bin_indices : (rows, cols) int array of row-major indices into the grid.
        grid_shape : the number of segments and the number of trajectories.
        """

        def quantize_coordinate(coordinate: np.ndarray, bin_size: float) -> np.ndarray:
            valid_coordinates = coordinate[pixel_mask]
            origin = valid_coordinates.min()
            distance = np.clip(coordinate, origin, valid_coordinates.max()) - origin
            # The 0.01 pixel keeps integer coordinates off the bin edges.
            return ((distance + 0.01) / bin_size).astype(int)

        segment_indices = quantize_coordinate(self.along_track, segment_length)
        trajectory_indices = quantize_coordinate(self.across_track, bin_width)
        grid_shape = int(segment_indices.max()) + 1, int(trajectory_indices.max()) + 1
        return segment_indices * grid_shape[1] + trajectory_indices, grid_shape


class BinSums(NamedTuple):
    """Sums of the detail over bins, and over reference bins that have the same stripe but independent noise.

    The sums are (components + 1, bins) float32 arrays of z-scores. Their last row counts the pixels.
    """

    bin_indices: np.ndarray  # (rows, cols) int
    sums: np.ndarray
    reference_sums: np.ndarray

    @property
    def stripe_fraction(self) -> float:
        """The stripes' fraction of the variance: the covariance with the reference pixels, in the median component."""
        products = compute_row_dots(self.sums, self.reference_sums)
        return float(np.median(products[:-1]) / (products[-1] + 1))


def detect_stripe_angles(noise_detail: np.ndarray, pixel_mask: np.ndarray, band_count: int) -> list[float]:
    """Find the dominant direction of stripes, and test the perpendicular direction too.

    Stripes have equal power in all noise components, and a road or a crop field is in few, so the median is tested.

    Parameters
    ----------
    noise_detail : (components, rows, cols) float32 array from `compute_detail`, for the noise components.
    pixel_mask : (rows, cols) bool array, True where a pixel has data.
    band_count : the number of bands in the model. The test is stricter below `MIN_SEPARABLE_BANDS`.

    Returns
    -------
    Up to two angles with significant stripes, in radians clockwise from the columns.
    """
    # Zero padding prevents wraparound at the longest lag. The mask's autocorrelation counts the pairs of pixels.
    fft_shape = [round_up(length + LAGS[-1] + 1, 16) for length in pixel_mask.shape]
    images = np.concatenate([noise_detail, pixel_mask[None]], dtype=np.float32)
    autocorrelation = np.fft.irfft2(abs(np.fft.rfft2(images, fft_shape)) ** 2, fft_shape)

    # Sum the bilinearly interpolated autocorrelation over LAGS, at each angle.
    row_lags = np.cos(CANDIDATE_ANGLES)[:, None] * LAGS
    col_lags = -np.sin(CANDIDATE_ANGLES)[:, None] * LAGS
    top = np.floor(row_lags).astype(int)
    left = np.floor(col_lags).astype(int)
    corner_terms = [
        autocorrelation[:, row, col] * (1 - abs(row_lags - row)) * (1 - abs(col_lags - col))
        for row in (top, top + 1)
        for col in (left, left + 1)
    ]
    ray_values = np.sum(corner_terms, 0)

    pair_count = np.maximum(ray_values[-1].sum(1), 1)
    zero_lag_power = autocorrelation[:-1, :1, 0] / autocorrelation[-1, 0, 0] + EPSILON
    correlation = np.median(ray_values[:-1].sum(2) / zero_lag_power, 0) / pair_count
    sampling_margin = SAMPLE_Z_THRESHOLD / np.sqrt(pair_count * len(noise_detail) / 3)
    if band_count < MIN_SEPARABLE_BANDS:
        # Periodic ground is correlated in every direction, and stripes only in their own.
        magnitude = np.median(abs(ray_values[:-1]).sum(2) / zero_lag_power, 0) / pair_count
        sampling_margin = np.maximum(sampling_margin, MIN_RIDGE_RATIO * np.median(magnitude))
    correlation -= np.median(correlation) + sampling_margin

    dominant_index = int(correlation.argmax())
    perpendicular_index = (dominant_index + CANDIDATE_ANGLES.size // 2) % CANDIDATE_ANGLES.size
    return [
        float(CANDIDATE_ANGLES[index])
        for index in (dominant_index, perpendicular_index)
        if correlation[index] > MIN_STRIPE_FRACTION / 2
    ]


def fit_trajectories(initial_angle: float, noise_detail: np.ndarray, pixel_mask: np.ndarray) -> Trajectories:
    """Fit the simplest trajectories that capture the stripes: axis-aligned, straight, or curved by roll.

    Parameters
    ----------
    initial_angle : from `detect_stripe_angles`, in radians.
    noise_detail : (components, rows, cols) float32 array from `compute_detail`, for the noise components.
    pixel_mask : (rows, cols) bool array, True where a pixel has data.

    Returns
    -------
    Trajectories with the shape of `pixel_mask`.
    """

    def measure_stripe_fraction(trajectories: Trajectories, is_drifting: bool = False) -> float:
        return compute_bin_sums(trajectories, noise_detail, pixel_mask, is_drifting).stripe_fraction

    # A linear trend in the roll offset is an error in the angle.
    straight = Trajectories.create_straight(initial_angle, pixel_mask.shape)
    for _ in range(ANGLE_REFINEMENT_ITERATIONS):
        positions, roll_offsets, pixel_counts = _estimate_roll_offsets(straight, noise_detail, pixel_mask)
        slope, _ = np.polyfit(positions, roll_offsets, 1, w=np.sqrt(pixel_counts))
        straight = Trajectories.create_straight(straight.angle_radians + slope, pixel_mask.shape)
    positions, roll_offsets, _ = _estimate_roll_offsets(straight, noise_detail, pixel_mask)
    pixel_offsets = np.interp(straight.along_track, positions, roll_offsets).astype(np.float32)
    curved = straight._replace(across_track=straight.across_track + pixel_offsets)

    best, best_fraction = straight, measure_stripe_fraction(straight)
    curved_fraction = measure_stripe_fraction(curved)
    if curved_fraction > MIN_IMPROVEMENT_FACTOR * best_fraction:
        best, best_fraction = curved, curved_fraction

    # An image axis is a candidate if it is within one pixel of `initial_angle` at the longest lag.
    quarter_turns = round(initial_angle / (np.pi / 2))
    if abs(initial_angle - quarter_turns * np.pi / 2) > np.arctan(1 / LAGS[-1]):
        return best
    # Drifting stripes have no fixed profile to register, and stripes along an image axis need no registration.
    aligned = Trajectories.create_straight(quarter_turns % 2 * np.pi / 2, pixel_mask.shape)
    drifting_fraction = max(measure_stripe_fraction(aligned, is_drifting=True), 0)
    constant_fraction = max(measure_stripe_fraction(aligned), 0)
    return best if best_fraction > MIN_IMPROVEMENT_FACTOR * (drifting_fraction + constant_fraction) else aligned


def compute_bin_sums(
    trajectories: Trajectories, detail: np.ndarray, pixel_mask: np.ndarray, is_drifting: bool
) -> BinSums:
    """Sum `detail` over segments of the trajectories, and over each segment's reference segments.

    Parameters
    ----------
    trajectories : with the shape of `pixel_mask`.
    detail : (components, rows, cols) float32 array from `compute_detail`.
    pixel_mask : (rows, cols) bool array, True where a pixel has data.
    is_drifting : if True, each trajectory's mean is subtracted, and the references are the two adjacent segments.
        If False, they are all other segments of the trajectory.
    """
    bin_size = (DRIFT_SEGMENT_LENGTH, 1) if is_drifting else (2 * DRIFT_SEGMENT_LENGTH, BIN_WIDTH)
    bin_indices, grid_shape = trajectories.assign_bins(pixel_mask, *bin_size)
    bin_count = grid_shape[0] * grid_shape[1]
    sums = sum_by_bin(np.concatenate([detail, pixel_mask[None]]), bin_indices, bin_count).reshape(-1, *grid_shape)
    if is_drifting:
        pixel_counts = sums[-1]
        sums[:-1] -= pixel_counts * sums[:-1].sum(1, keepdims=True) / np.maximum(pixel_counts.sum(0), 1)
        reference_sums = stack_neighbors(sums, 1).sum(0)
    else:
        reference_sums = sums.sum(1, keepdims=True) - sums
    return BinSums(bin_indices, sums.reshape(-1, bin_count), reference_sums.reshape(-1, bin_count))


def round_up(length: int, multiple: int) -> int:
    """Round `length` up to a multiple of `multiple`, for a fast FFT."""
    return -(-length // multiple) * multiple


def _estimate_roll_offsets(
    trajectories: Trajectories, noise_detail: np.ndarray, pixel_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the along-track position, across-track offset and pixel count of each segment that has data."""
    bin_indices, (segment_count, trajectory_count) = trajectories.assign_bins(
        pixel_mask, ROLL_SEGMENT_LENGTH, BIN_WIDTH
    )
    pixel_counts = np.bincount(bin_indices[pixel_mask] // trajectory_count, minlength=segment_count)
    profiles = sum_by_bin(noise_detail, bin_indices, segment_count * trajectory_count)
    fft_length = round_up(trajectory_count, 64)
    coefficients = np.fft.rfft(profiles.reshape(-1, segment_count, trajectory_count), fft_length)
    # Bins are half a pixel wide, so a quarter of `fft_length` is the Nyquist frequency of the pixels.
    frequency_count = fft_length // 4
    coefficients = np.ascontiguousarray(coefficients.swapaxes(0, 1)[..., :frequency_count])
    phase_per_pixel = (-2j * np.pi * np.arange(frequency_count) / (fft_length * BIN_WIDTH)).astype(np.complex64)

    # Start at the center of the five consecutive segments that have the most pixels.
    start_segment = int(np.argmax(np.convolve(pixel_counts, np.ones(5))[2 : 2 + segment_count]))
    roll_offsets = _register_segments(coefficients, phase_per_pixel, start_segment)

    positions = trajectories.along_track[pixel_mask].min() + ROLL_SEGMENT_LENGTH * (np.arange(segment_count) + 0.5)
    has_data = pixel_counts > 0
    return positions[has_data], roll_offsets[has_data], pixel_counts[has_data]


def _register_segments(coefficients: np.ndarray, phase_per_pixel: np.ndarray, start_segment: int) -> np.ndarray:
    """Return the shift, in pixels, that maximizes each segment's cross-correlation with the other segments.

    `coefficients` (segments, components, frequencies) are the Fourier coefficients of the across-track profiles, and
    multiplication by `exp(phase_per_pixel * shift)` shifts them.
    """
    segment_count = len(coefficients)
    candidate_changes = np.arange(-MAX_ROLL_CHANGE, MAX_ROLL_CHANGE + ROLL_RESOLUTION, ROLL_RESOLUTION)
    change_prior = np.exp(-(candidate_changes**2) / 2)
    phase_ramps = np.exp(np.outer(candidate_changes, phase_per_pixel)).astype(np.complex64)

    def find_shift(segment: int, initial_shift: float, template: np.ndarray) -> float:
        cross_spectrum = (coefficients[segment] * template.conj()).sum(0) * np.exp(phase_per_pixel * initial_shift)
        correlation = (phase_ramps @ cross_spectrum).real
        if not correlation.any():
            return initial_shift
        return initial_shift + candidate_changes[np.argmax(correlation * change_prior)]

    # First pass: forward and then backward from `start_segment`, against a template of the preceding segments.
    shifts = np.zeros(segment_count)
    registered = coefficients.copy()
    for step, stop, template_length in ((1, segment_count, 1), (-1, -1, TEMPLATE_TIME_CONSTANT)):
        template = registered[start_segment : start_segment + template_length].sum(0)
        for segment in range(start_segment + step, stop, step):
            shifts[segment] = find_shift(segment, shifts[segment - step], template)
            registered[segment] = coefficients[segment] * np.exp(phase_per_pixel * np.float32(shifts[segment]))
            template = template * np.float32(1 - 1 / TEMPLATE_TIME_CONSTANT) + registered[segment]

    # Second pass: against all segments but the adjacent ones, whose resampled noise would favor the current shift.
    template = registered.sum(0)
    for segment in range(segment_count):
        adjacent_sum = registered[max(segment - 1, 0) : segment + 2].sum(0)
        shifts[segment] = find_shift(segment, shifts[segment], template - adjacent_sum)
    return shifts
