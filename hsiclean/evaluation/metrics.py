"""Full-reference quality metrics on arrays: PSNR, SSIM and the spectral angle."""

import math

import numpy as np

from hsiclean.core.images import erode_mask, reduce_sliding_windows

# The defaults of scikit-image's `structural_similarity`: a uniform window, and the two stabilizing constants.
SSIM_WINDOW_SIZE = 7
SSIM_K1 = 0.01
SSIM_K2 = 0.03


def compute_psnr(mean_squared_error: float, peak: float) -> float:
    """Return the peak signal-to-noise ratio in dB, which is infinite if `mean_squared_error` is 0."""
    if not mean_squared_error:
        return math.inf
    return 20 * math.log10(peak) - 10 * math.log10(mean_squared_error)


def compute_ssim_map(image: np.ndarray, reference: np.ndarray, valid_mask: np.ndarray, peak: float) -> np.ndarray:
    """Compute the structural similarity (SSIM) of the window centered on each pixel.

    Parameters
    ----------
    image, reference : (rows, cols) float64 arrays in the same units. They must be finite, even where invalid.
    valid_mask : (rows, cols) bool array, True where both images have data.
    peak : the data range, in the units of `image`.

    Returns
    -------
    (rows, cols) float64 array. NaN where the window crosses the border or contains an invalid pixel.
    """
    window_area = SSIM_WINDOW_SIZE**2

    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        return reduce_sliding_windows(values, SSIM_WINDOW_SIZE, SSIM_WINDOW_SIZE) * (1 / window_area)

    image_mean = compute_local_mean(image)
    reference_mean = compute_local_mean(reference)
    mean_product = image_mean * reference_mean
    squared_mean_sum = image_mean**2 + reference_mean**2
    bessel_correction = window_area / (window_area - 1)
    covariance = bessel_correction * (compute_local_mean(image * reference) - mean_product)
    variance_sum = bessel_correction * (compute_local_mean(image**2 + reference**2) - squared_mean_sum)
    c1 = (SSIM_K1 * peak) ** 2
    c2 = (SSIM_K2 * peak) ** 2
    ssim = (2 * mean_product + c1) * (2 * covariance + c2) / ((squared_mean_sum + c1) * (variance_sum + c2))

    radius = SSIM_WINDOW_SIZE // 2
    ssim_map = np.full(image.shape, np.nan)
    is_valid_window = erode_mask(valid_mask, SSIM_WINDOW_SIZE, SSIM_WINDOW_SIZE)
    np.copyto(ssim_map[radius:-radius, radius:-radius], ssim, where=is_valid_window)
    return ssim_map


def compute_spectral_angles(cube: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Compute the angle between the two spectra of each pixel.

    Parameters
    ----------
    cube, reference : (bands, ...) arrays of one shape and any real dtype.

    Returns
    -------
    (...) float64 array, in degrees. NaN where either spectrum is all zeros.
    """

    def compute_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("b...,b...->...", first, second, dtype=np.float64)

    with np.errstate(invalid="ignore", divide="ignore"):
        norm_products = np.sqrt(compute_dots(cube, cube) * compute_dots(reference, reference))
        cosines = compute_dots(cube, reference) / norm_products
    return np.degrees(np.arccos(np.clip(cosines, -1, 1)))
