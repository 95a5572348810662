"""Computations common to oblique stripes and periodic noise: binned sums, spatial coverage and amplitude."""

import numpy as np

from hsiclean.core.statistics import EPSILON

# The amplitude is estimated in this many brightness classes of equal size. Empirical.
BRIGHTNESS_CLASS_COUNT = 12
# A smaller relative deviation of a class from the mean amplitude may be sampling error, and is shrunk. Empirical.
SHRINKAGE_THRESHOLD = 0.6
# The coverage test divides the image into this many blocks along each axis. Empirical.
BLOCKS_PER_AXIS = 4
# A block is covered if its amplitude exceeds this fraction of the mean amplitude. Empirical.
MIN_BLOCK_AMPLITUDE = 0.5
# Lower bound on the fraction of the pixels that lie in covered blocks. Empirical.
MIN_COVERED_FRACTION = 0.9


def convert_to_degrees(angle_radians: float) -> float:
    """Convert an orientation to degrees in [-89, 91), so that directions near the rows are near 90 on either side."""
    return float((np.degrees(angle_radians) + 89) % 180 - 89)


def sum_by_bin(images: np.ndarray, bin_indices: np.ndarray, bin_count: int) -> np.ndarray:
    """Sum each image over the pixels of each bin.

    Parameters
    ----------
    images : (images, rows, cols) float or bool array.
    bin_indices : (rows, cols) int array, with values from 0 to `bin_count` - 1.
    bin_count : the number of bins.

    Returns
    -------
    (images, bin_count) float32 array, in the units of `images`.
    """
    return np.array([np.bincount(bin_indices.ravel(), image.ravel(), bin_count) for image in images], np.float32)


def has_full_coverage(cross_product: np.ndarray, pattern_power: np.ndarray) -> bool:
    """Test whether a pattern extends over the full image, as sensor noise does and a crop field does not.

    Parameters
    ----------
    cross_product, pattern_power : (rows, cols) float arrays, as for `estimate_amplitude`.

    Returns
    -------
    True if covered blocks contain more than `MIN_COVERED_FRACTION` of the pixels where `pattern_power` is positive.
    """
    row_count, col_count = cross_product.shape
    row, col = np.ogrid[:row_count, :col_count]
    block_indices = row * BLOCKS_PER_AXIS // row_count * BLOCKS_PER_AXIS + col * BLOCKS_PER_AXIS // col_count
    images = np.array([cross_product, pattern_power, pattern_power > 0])
    cross_sums, power_sums, pixel_counts = sum_by_bin(images, block_indices, BLOCKS_PER_AXIS**2)
    # A block's amplitude is cross_sum / power_sum. The comparison is multiplied out to avoid a division by 0.
    is_covered = cross_sums * power_sums.sum() > MIN_BLOCK_AMPLITUDE * power_sums * cross_sums.sum()
    return bool(pixel_counts @ is_covered > MIN_COVERED_FRACTION * pixel_counts.sum())


def estimate_amplitude(
    cross_product: np.ndarray, pattern_power: np.ndarray, brightness: np.ndarray, pixel_mask: np.ndarray
) -> np.ndarray:
    """Estimate a pattern's relative amplitude as a function of brightness, by regression in each brightness class.

    A multiplicative pattern is weak over dark surfaces such as water, and an additive one is not.

    Parameters
    ----------
    cross_product : (rows, cols) float array: the data times the pattern, the numerator of the regression.
    pattern_power : (rows, cols) float array: the pattern times itself, the denominator. Its scale is arbitrary.
    brightness : (rows, cols) float array: the first component.
    pixel_mask : (rows, cols) bool array, True where a pixel has data.

    Returns
    -------
    (rows, cols) float32 array, dimensionless, with a mean square of 1 inside `pixel_mask` and 0 outside.
    """
    order = np.argsort(brightness[pixel_mask])
    class_starts = np.linspace(0, order.size, BRIGHTNESS_CLASS_COUNT, endpoint=False).astype(int)

    def sum_by_class(image: np.ndarray) -> np.ndarray:
        return np.add.reduceat(image[pixel_mask][order], class_starts, dtype=np.float64)

    cross_sums = sum_by_class(cross_product)
    power_sums = sum_by_class(pattern_power)
    class_brightness = sum_by_class(brightness) / np.diff(class_starts, append=order.size)
    class_amplitude = np.maximum(cross_sums / (power_sums + EPSILON), 0)
    mean_amplitude = max(cross_sums.sum(), 0) / (power_sums.sum() + EPSILON)
    excess = class_amplitude / (mean_amplitude + EPSILON) - 1

    # No artifact decreases with brightness, so use the mean of the upper and the lower non-decreasing envelope.
    excess = (np.maximum.accumulate(excess) + np.minimum.accumulate(excess[::-1])[::-1]) / 2
    shrunk_excess = excess * np.minimum(abs(excess) / SHRINKAGE_THRESHOLD, 1)
    amplitude = np.interp(brightness, class_brightness, 1 + shrunk_excess) * pixel_mask
    return (amplitude / np.sqrt(np.mean(amplitude[pixel_mask] ** 2) + EPSILON)).astype(np.float32)
