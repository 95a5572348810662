"""Image operations on the last two axes of an array: resampling, filtering, morphology and inpainting.

Unless a docstring states otherwise, results have the dtype and the units of the input.
"""

from functools import reduce

import numpy as np

# Prevents division by zero where no valid pixel is in range. The smallest nonzero weight is 1/16.
_MIN_INPAINTING_WEIGHT = 1e-9


def downsample_sum(images: np.ndarray) -> np.ndarray:
    """Sum each block of 2 x 2 pixels. An odd last row or column is padded with zeros.

    Parameters
    ----------
    images : (..., rows, cols) array.

    Returns
    -------
    (..., ceil(rows / 2), ceil(cols / 2)) array.
    """
    row_count, col_count = images.shape[-2:]
    row_pair_sums = images[..., :-1:2, :] + images[..., 1::2, :]
    if row_count % 2:
        row_pair_sums = np.concatenate([row_pair_sums, images[..., -1:, :]], -2)
    if col_count % 2:
        row_pair_sums = np.concatenate([row_pair_sums, np.zeros_like(row_pair_sums[..., -1:])], -1)
    # One strided pass over the flattened array is faster than one per row.
    block_sums = row_pair_sums.ravel()[::2] + row_pair_sums.ravel()[1::2]
    return block_sums.reshape(*row_pair_sums.shape[:-1], (col_count + 1) // 2)


def downsample_slice(row_slice: slice) -> slice:
    """Map `row_slice`, whose start must be even, to the corresponding rows in the result of `downsample_sum`."""
    return slice(row_slice.start // 2, (row_slice.stop + 1) // 2)


def upsample_nearest(images: np.ndarray, output_shape: tuple[int, ...]) -> np.ndarray:
    """Upsample by a factor of 2 with nearest-neighbor interpolation.

    Parameters
    ----------
    images : (..., rows, cols) array.
    output_shape : its last two entries are the size to crop to, at most (2 * rows, 2 * cols).

    Returns
    -------
    (..., output_shape[-2], output_shape[-1]) array.
    """
    return images.repeat(2, -2).repeat(2, -1)[..., : output_shape[-2], : output_shape[-1]]


def upsample_bilinear(images: np.ndarray, row_slice: slice, col_count: int) -> np.ndarray:
    """Upsample by a factor of 2 with bilinear interpolation, which leaves no block edges, and return some rows.

    The sum over the full upsampled image is four times that over the input.

    Parameters
    ----------
    images : (..., rows, cols) float array.
    row_slice : the rows to compute, in upsampled coordinates.
    col_count : the number of columns to return, at most 2 * cols.

    Returns
    -------
    (..., row_slice.stop - row_slice.start, col_count) array.
    """
    input_row_count = images.shape[-2]
    # The center of output pixel i lies at input coordinate i / 2 - 1 / 4.
    row_coordinates = np.clip(np.arange(row_slice.start, row_slice.stop) / 2 - 0.25, 0, input_row_count - 1)
    row_distances = abs(row_coordinates[:, None] - np.arange(input_row_count))
    row_weights = np.maximum(1 - row_distances, 0).astype(images.dtype)
    interpolated_rows = row_weights @ images
    result = np.empty((*interpolated_rows.shape[:-1], 2 * interpolated_rows.shape[-1]), interpolated_rows.dtype)
    quarter_differences = np.diff(interpolated_rows) / 4
    result[..., 0] = interpolated_rows[..., 0]
    result[..., -1] = interpolated_rows[..., -1]
    np.add(interpolated_rows[..., :-1], quarter_differences, out=result[..., 1:-1:2])
    np.subtract(interpolated_rows[..., 1:], quarter_differences, out=result[..., 2::2])
    return result[..., :col_count]


def get_four_neighbors(images: np.ndarray, pixel_mask: np.ndarray) -> list[np.ndarray]:
    """Return each pixel's 4-connected neighbors. The pixel itself replaces one that is invalid or outside the image.

    Parameters
    ----------
    images : (..., rows, cols) array.
    pixel_mask : (rows, cols) bool array, True where the pixel is valid.

    Returns
    -------
    Four (..., rows, cols) arrays, which may share memory: the neighbors above, below, left and right.
    """
    padded_images = _pad_edges(images, 1)
    shifts = (np.s_[:-2, 1:-1], np.s_[2:, 1:-1], np.s_[1:-1, :-2], np.s_[1:-1, 2:])
    if pixel_mask.all():
        return [padded_images[..., *shift] for shift in shifts]
    padded_mask = _pad_edges(pixel_mask, 1)
    return [np.where(padded_mask[shift], padded_images[..., *shift], images) for shift in shifts]


def compute_neighbor_median(images: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
    """Compute the median of each pixel's four neighbors, as `get_four_neighbors` defines them.

    Parameters
    ----------
    images : (..., rows, cols) float array.
    pixel_mask : (rows, cols) bool array, True where the pixel is valid.

    Returns
    -------
    (..., rows, cols) array.
    """
    return compute_median_of_four(*get_four_neighbors(images, pixel_mask))


def compute_median_of_four(first: np.ndarray, second: np.ndarray, third: np.ndarray, fourth: np.ndarray) -> np.ndarray:
    """Return the elementwise median of four float arrays of one shape."""
    # The two middle values are the larger of the pairs' minima and the smaller of their maxima.
    larger_minimum = np.maximum(np.minimum(first, second), np.minimum(third, fourth))
    return (larger_minimum + np.minimum(np.maximum(first, second), np.maximum(third, fourth))) / 2


def blur_binomial(images: np.ndarray, radius: int = 1) -> np.ndarray:
    """Convolve with the separable binomial kernel [1, 2, 1] / 4, replicating the edge pixels.

    Parameters
    ----------
    images : (..., rows, cols) float array.
    radius : the distance of the outer taps from the center (the kernel's dilation), in pixels.

    Returns
    -------
    (..., rows, cols) array.
    """
    return blur_axis(blur_axis(images, radius, -2), radius, -1)


def blur_axis(images: np.ndarray, radius: int, axis: int) -> np.ndarray:
    """Apply the kernel of `blur_binomial` along only `axis`, which is -2 or -1."""
    images = np.ascontiguousarray(images)
    length = images.shape[axis]
    result = np.empty_like(images)
    # One pass over the flattened array is faster than one per line. It is wrong at the ends, which are computed again.
    offset = radius * (images.shape[-1] if axis == -2 else 1)
    np.add(images.ravel()[: -2 * offset], images.ravel()[2 * offset :], out=result.ravel()[offset:-offset])
    lines, result_lines = images.swapaxes(0, axis), result.swapaxes(0, axis)
    for index in {*range(min(radius, length)), *range(max(length - radius, 0), length)}:
        result_lines[index] = lines[max(index - radius, 0)] + lines[min(index + radius, length - 1)]
    result *= 0.5
    result += images
    result *= 0.5
    return result


def compute_haar_diagonal_detail(images: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
    """Compute the finest diagonal (HH) coefficients of the orthonormal Haar wavelet transform.

    White noise has the same variance in the coefficients as in the images.

    Parameters
    ----------
    images : (bands, rows, cols) float array.
    pixel_mask : (rows, cols) bool array, True where the pixel is valid.

    Returns
    -------
    (bands, blocks) array, with a coefficient for each 2 x 2 block whose pixels are all valid.
    """
    row_count, col_count = (size // 2 * 2 for size in pixel_mask.shape)
    block_mask = pixel_mask[:row_count, :col_count].reshape(row_count // 2, 2, col_count // 2, 2).all((1, 3))
    row_differences = images[:, :row_count:2, :col_count] - images[:, 1:row_count:2, :col_count]
    coefficients = (row_differences[..., ::2] - row_differences[..., 1::2]) / 2
    return coefficients.reshape(len(images), -1).compress(block_mask.ravel(), 1)


def sample_blurred_pixels(images: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
    """Evaluate the 3 x 3 binomial blur at every second row and column.

    Parameters
    ----------
    images : (bands, rows, cols) float array.
    pixel_mask : (rows, cols) bool array, True where the pixel is valid.

    Returns
    -------
    (bands, pixels) array, for the positions at which the kernel covers only valid pixels.
    """
    is_support_valid = _blur_and_decimate(pixel_mask.astype(np.float32)).ravel() == 1
    return _blur_and_decimate(images).reshape(len(images), -1).compress(is_support_valid, 1)


def reduce_sliding_windows(images: np.ndarray, height: int, width: int, operation: np.ufunc = np.add) -> np.ndarray:
    """Reduce each sliding window of `height` x `width` pixels that lies entirely inside the image.

    Each axis takes O(log(size)) passes: reductions over runs of 1, 2, 4... pixels are built by doubling, and the runs
    in the binary expansion of the window size are combined.

    Parameters
    ----------
    images : (..., rows, cols) array.
    height, width : the window size, in pixels.
    operation : an associative binary ufunc.

    Returns
    -------
    (..., rows - height + 1, cols - width + 1) array, indexed by the window's top left corner.
    """
    for axis, window_size in ((-2, height), (-1, width)):
        window_count = max(images.shape[axis] - window_size + 1, 0)
        runs = np.moveaxis(images, axis, 0)
        terms = []
        for exponent in range(window_size.bit_length()):
            run_length = 1 << exponent
            if run_length > 1:
                half_length = run_length // 2
                runs = operation(runs[:-half_length], runs[half_length:])
            if window_size & run_length:
                offset = window_size % run_length  # the length that the shorter runs cover
                terms.append(runs[offset:][:window_count])
        images = np.moveaxis(reduce(operation, terms), 0, axis)
    return images


def compute_window_variance(images: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
    """Compute the sample variance in each window of 3 x 3 pixels.

    Parameters
    ----------
    images : (..., rows, cols) float array.
    pixel_mask : (rows, cols) bool array, True where the pixel is valid.

    Returns
    -------
    (..., rows - 2, cols - 2) float64 array, in the squared units of `images`. NaN where a window has an invalid pixel.
    """
    values = np.where(pixel_mask, images, np.float64(np.nan))
    return (reduce_sliding_windows(values**2, 3, 3) - reduce_sliding_windows(values, 3, 3) ** 2 / 9) / 8


def reduce_centered_windows(
    images: np.ndarray, row_radius: int, col_radius: int, operation: np.ufunc = np.add
) -> np.ndarray:
    """Reduce the zero-padded window around each element of `images` (..., rows, cols). The shape is preserved."""
    padding = [(0, 0)] * (images.ndim - 2) + [(row_radius, row_radius), (col_radius, col_radius)]
    return reduce_sliding_windows(np.pad(images, padding), 2 * row_radius + 1, 2 * col_radius + 1, operation)


def erode_mask(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """Apply binary erosion with a rectangle of `height` x `width` pixels, without padding.

    Parameters
    ----------
    mask : (..., rows, cols) bool array.
    height, width : the size of the structuring element, in pixels.

    Returns
    -------
    (..., rows - height + 1, cols - width + 1) bool array, True where the window with that top left corner is all True.
    """
    return reduce_sliding_windows(mask, height, width, np.logical_and)


def dilate_mask(mask: np.ndarray, window_size: int, padding: int) -> np.ndarray:
    """Apply binary dilation with a square window to a (rows, cols) bool mask, padded by `padding` pixels on every side.

    Each axis of the result is longer than that of `mask` by 2 * padding - window_size + 1 pixels.
    """
    return reduce_sliding_windows(np.pad(mask, padding), window_size, window_size, np.logical_or)


def open_mask(mask: np.ndarray, window_size: int) -> np.ndarray:
    """Apply binary opening: keep the pixels of a (rows, cols) mask that lie in a square window within it."""
    return dilate_mask(erode_mask(np.pad(mask, window_size - 1), window_size, window_size), window_size, 0)


def inpaint_missing(images: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Replace each invalid sample by a weighted mean of the nearest valid ones (multiscale normalized convolution).

    Parameters
    ----------
    images : (..., rows, cols) float array.
    valid_mask : (..., rows, cols) bool array that broadcasts to `images`, True where the sample is valid.

    Returns
    -------
    (..., rows, cols) array. It is `images` itself if every sample is valid.
    """
    if valid_mask.all():
        return images
    weights = valid_mask.astype(np.float32)
    local_means = _compute_local_means(np.where(valid_mask, images, np.float32(0)), weights)
    return np.where(valid_mask, images, local_means)


def _compute_local_means(weighted_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each pixel's weighted 3 x 3 mean, at the finest pyramid level where the weights are not all zero."""
    blurred_values = blur_binomial(weighted_values)
    blurred_weights = blur_binomial(weights)
    means = blurred_values / np.maximum(blurred_weights, _MIN_INPAINTING_WEIGHT)
    if blurred_weights.all() or max(weighted_values.shape[-2:]) == 1:
        return means
    coarse_means = _compute_local_means(downsample_sum(weighted_values), downsample_sum(weights))
    return np.where(blurred_weights > 0, means, upsample_nearest(coarse_means, weighted_values.shape))


def _blur_and_decimate(images: np.ndarray) -> np.ndarray:
    vertical_sums = images[..., :-2:2, :] + 2 * images[..., 1:-1:2, :] + images[..., 2::2, :]
    return (vertical_sums[..., :-2:2] + 2 * vertical_sums[..., 1:-1:2] + vertical_sums[..., 2::2]) / 16


def _pad_edges(images: np.ndarray, width: int) -> np.ndarray:
    """Pad the last two axes with `width` copies of the edge pixels."""
    return np.pad(images, [(0, 0)] * (images.ndim - 2) + [(width, width)] * 2, mode="edge")
