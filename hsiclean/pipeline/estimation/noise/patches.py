"""Noise estimation for few bands, by factor analysis of image patches: neighboring pixels act as additional bands.

    patch covariance = low-rank signal covariance + diag(each band's noise variance)

The noise is measured on the minor principal axes of weakly textured patches (Liu, Tanaka and Okutomi, 2013).
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hsiclean.core.images import blur_binomial, compute_haar_diagonal_detail, erode_mask, inpaint_missing
from hsiclean.core.statistics import compute_covariance, compute_marchenko_pastur_edge, compute_principal_axes
from hsiclean.pipeline.estimation.noise.factor_analysis import compute_precision

# Detail coefficients are truncated at this multiple of their median magnitude, which is 3 standard deviations of a
# Gaussian. That leaves the second fraction of its variance.
TRUNCATION_LIMIT_IN_MADS = 4.5
TRUNCATED_VARIANCE_FRACTION = 0.97
# The target dimension of a patch (bands x size x size), and the bounds on its size in pixels. Empirical.
TARGET_PATCH_DIMENSION = 80
MIN_PATCH_SIZE = 3
MAX_PATCH_SIZE = 7
# Upper bound on the number of patches, which bounds the time.
MAX_PATCH_COUNT = 20_000
# Lower bounds on patches per dimension: to estimate a covariance, and to discard the more textured half. Empirical.
MIN_PATCHES_PER_DIMENSION = 8
MIN_PATCHES_PER_DIMENSION_TO_HALVE = 20
# Upper bound on the number of times that the more textured half of the patches is discarded. Empirical.
MAX_SELECTION_ITERATIONS = 3
# The patch size is reduced until all those iterations leave enough patches.
TARGET_PATCHES_PER_DIMENSION = MIN_PATCHES_PER_DIMENSION_TO_HALVE * 2**MAX_SELECTION_ITERATIONS
# The estimate from reduced patches is used only if it is lower by this factor in the median band. Below a factor of 2,
# an overestimated variance does not make a Wiener filter increase the error.
MAX_HARMLESS_VARIANCE_RATIO = 2
# Number of fixed-point iterations of the factor analysis. Empirical.
FACTOR_ANALYSIS_ITERATIONS = 5
# Overlap between patches raises the largest noise eigenvalue by this factor over the Marchenko-Pastur edge. Empirical.
OVERLAP_EDGE_FACTOR = 1.3
# The mean of the smaller half of the noise eigenvalues is low by this factor x sqrt(dimension / patches). Empirical.
EIGENVALUE_SORTING_BIAS = 0.85
# Bounds on the noise variance as a fraction of the detail variance, which is an upper bound except for sampling error.
# Empirical.
MIN_NOISE_TO_DETAIL_RATIO = 0.002
MAX_NOISE_TO_DETAIL_RATIO = 1.1
# The removable fraction is measured on the bands that have at least this fraction of the most complete band's valid
# samples. Others would leave too few complete windows. Empirical.
MIN_BAND_COMPLETENESS = 0.95
# It is measured on the most homogeneous quarter of the pixels, but on at least this many. Empirical.
MIN_HOMOGENEOUS_PIXELS = 200


def estimate_patch_noise_variance(images: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Estimate each band's noise variance from spatial statistics.

    Parameters
    ----------
    images : (bands, rows, cols) float array with a small number of bands.
    valid_mask : (bands, rows, cols) bool array, True where the sample is valid.

    Returns
    -------
    (bands,) float64 array, in the squared units of `images`. It is 0 for a band with no measurable detail.
    """
    variance = np.zeros(len(images))
    for band, (image, image_mask) in enumerate(zip(images, valid_mask, strict=True)):
        variance[band] = _estimate_detail_variance(image, image_mask)
    # A patch must be valid in all its bands, so the least complete bands are dropped until enough patches remain.
    bands_by_completeness = np.argsort(-valid_mask.sum((1, 2)), kind="stable")
    bands_by_completeness = bands_by_completeness[variance[bands_by_completeness] > 0]
    for band_count in range(bands_by_completeness.size, 0, -1):
        included_bands = np.sort(bands_by_completeness[:band_count])
        detail_std = np.sqrt(variance[included_bands])[:, None, None]
        noise_ratio = _estimate_noise_ratio(images[included_bands] / detail_std, valid_mask[included_bands].min(0))
        if noise_ratio is not None:
            variance[bands_by_completeness[band_count:]] *= np.median(noise_ratio)
            variance[included_bands] *= noise_ratio
            break
    return variance


def _estimate_detail_variance(image: np.ndarray, valid_mask: np.ndarray) -> float:
    """Return a robust variance of the Haar diagonal detail of `image` (rows, cols): an upper bound on its noise."""
    detail = compute_haar_diagonal_detail(image[None], valid_mask)[0]
    if detail.size < 4:
        # Too few complete 2 x 2 blocks: use second differences, scaled to keep the variance of white noise.
        detail = np.diff(image[valid_mask], 2) / math.sqrt(6)
    if not detail.size:
        return 0.0
    # A truncated mean square, because the median of small integers is too coarse.
    magnitude = abs(detail)
    limit = TRUNCATION_LIMIT_IN_MADS * max(np.median(magnitude), np.mean(magnitude) / 2)
    return float(np.mean(detail[magnitude <= limit] ** 2) / TRUNCATED_VARIANCE_FRACTION)


def _estimate_noise_ratio(images: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray | None:
    """Return the (bands,) noise variance of `images` (bands, rows, cols), which are scaled to unit detail variance.

    Return None if `pixel_mask` (rows, cols) contains too few complete patches.
    """
    band_count = len(images)
    patch_size = int(np.clip(math.sqrt(TARGET_PATCH_DIMENSION / band_count), MIN_PATCH_SIZE, MAX_PATCH_SIZE))
    variance = _fit_patch_noise_variance(images, pixel_mask, patch_size)
    if variance is None and band_count > 1:
        # The caller drops the least complete band, which leaves more complete patches than a reduced size does.
        return None
    # With too few complete patches to discard the textured ones, texture would be measured as noise.
    reduced_size = patch_size
    while reduced_size > MIN_PATCH_SIZE and (
        erode_mask(pixel_mask, reduced_size, reduced_size).sum()
        < TARGET_PATCHES_PER_DIMENSION * band_count * reduced_size**2
    ):
        reduced_size -= 1
    reduced_variance = (
        _fit_patch_noise_variance(images, pixel_mask, reduced_size) if reduced_size < patch_size else None
    )
    if reduced_variance is None:
        return variance
    # Small patches can attribute most of one band's noise to the signal, so the larger patches are preferred.
    if variance is None or np.median(reduced_variance / variance) < 1 / MAX_HARMLESS_VARIANCE_RATIO:
        return reduced_variance
    return variance


def _fit_patch_noise_variance(images: np.ndarray, pixel_mask: np.ndarray, patch_size: int) -> np.ndarray | None:
    """Return the result of `_estimate_noise_ratio` for patches of `patch_size` x `patch_size` pixels."""
    band_count = len(images)
    if min(pixel_mask.shape) < 2 * patch_size:
        return None
    patches = _extract_patches(images, pixel_mask, patch_size)
    dimension = len(patches)
    if patches.shape[1] < MIN_PATCHES_PER_DIMENSION * dimension:
        return None
    patches = _select_weakly_textured_patches(patches, band_count)
    covariance = compute_covariance(patches - patches.mean(1, keepdims=True))
    # Sorting makes the smaller half of the eigenvalues lower than their mean even for pure noise, and overlap between
    # patches increases that bias.
    sorting_bias = 1 - EIGENVALUE_SORTING_BIAS * math.sqrt(dimension / patches.shape[1])
    minor_half = slice(dimension // 2, None)
    variance = np.ones(band_count)
    for _ in range(FACTOR_ANALYSIS_ITERATIONS):
        noise_std = np.sqrt(variance).repeat(patch_size**2)
        eigenvalues, axes = compute_principal_axes(covariance / np.outer(noise_std, noise_std))
        band_weights = (axes[:, minor_half] ** 2).reshape(band_count, patch_size**2, -1).sum(1)
        band_eigenvalue = band_weights @ eigenvalues[minor_half] / np.maximum(band_weights.sum(1), 1e-9)
        variance *= band_eigenvalue / sorting_bias
        variance = np.clip(variance, MIN_NOISE_TO_DETAIL_RATIO, MAX_NOISE_TO_DETAIL_RATIO)
    return variance


def _extract_patches(images: np.ndarray, pixel_mask: np.ndarray, patch_size: int) -> np.ndarray:
    """Return the completely valid patches on a regular grid, as a (bands * patch_size**2, patches) array."""
    stride = 1 + int(math.sqrt(pixel_mask.size / MAX_PATCH_COUNT))
    patch_shape = (patch_size, patch_size)
    windows = sliding_window_view(images, patch_shape, (1, 2))[:, ::stride, ::stride]
    is_complete = sliding_window_view(pixel_mask, patch_shape)[::stride, ::stride].all((2, 3))
    return windows[:, is_complete].transpose(0, 2, 3, 1).reshape(len(images) * patch_size**2, -1)


def _select_weakly_textured_patches(patches: np.ndarray, band_count: int) -> np.ndarray:
    """Repeatedly discard the more textured half of `patches` (dimension, patches), and return the rest."""
    dimension = len(patches)
    for _ in range(MAX_SELECTION_ITERATIONS):
        patch_count = patches.shape[1]
        band_patches = patches.reshape(band_count, dimension // band_count, -1)
        centered = (band_patches - band_patches.mean(1, keepdims=True)).reshape(patches.shape)
        eigenvalues, axes = compute_principal_axes(compute_covariance(centered))
        noise_variance = eigenvalues[dimension * 3 // 5]
        noise_edge = OVERLAP_EDGE_FACTOR * compute_marchenko_pastur_edge(dimension, patch_count) * noise_variance
        # Texture is measured on the signal axes only, so the selection does not favor patches with small noise.
        texture_axes = axes[:, eigenvalues > noise_edge][:, : dimension // 4]
        if not texture_axes.size or patch_count < MIN_PATCHES_PER_DIMENSION_TO_HALVE * dimension:
            break
        texture_power = ((texture_axes.T.astype(np.float32) @ centered) ** 2).sum(0)
        patches = patches[:, texture_power <= np.median(texture_power)]
    return patches


def estimate_removable_fraction(images: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Estimate the fraction of each band's estimated noise variance that can be removed without removing texture.

    White noise has the same power at all spatial frequencies. Texture has at least twice as much in a Laplacian as in
    third differences, so twice the latter power minus the former is a lower bound on the noise variance. Removing up to
    twice the true variance does not increase the error. A bound below 1/4 may be sampling error, and gives 0.

    Parameters
    ----------
    images : (bands, rows, cols) float array, divided by each band's estimated noise standard deviation.
    valid_mask : (bands, rows, cols) bool array, True where the sample is valid.

    Returns
    -------
    (bands,) float64 array in [0, 1]. It is all 1 if there are too few valid pixels for the test.
    """
    valid_counts = valid_mask.sum((1, 2))
    complete_bands = np.flatnonzero(valid_counts >= MIN_BAND_COMPLETENESS * valid_counts.max())
    window_mask = erode_mask(valid_mask[complete_bands].min(0), 4, 4)
    if np.count_nonzero(window_mask) < MIN_PATCHES_PER_DIMENSION * len(complete_bands):
        return np.ones(len(images))
    third_difference, laplacian, contrast = compute_texture_features(images[complete_bands], valid_mask[complete_bands])
    local_contrast = contrast.sum(0)[window_mask]
    homogeneous_count = max(local_contrast.size // 4, MIN_HOMOGENEOUS_PIXELS)
    homogeneous_indices = np.argsort(local_contrast)[:homogeneous_count]
    fine_covariance = compute_covariance(third_difference[:, window_mask][:, homogeneous_indices])
    coarse_covariance = compute_covariance(laplacian[:, window_mask][:, homogeneous_indices])
    # What the other bands predict is signal at any frequency, so the powers are those of the regression residuals.
    precision = compute_precision(coarse_covariance)
    noise_gain = (precision**2).sum(1)
    fine_power = np.einsum("bi,ij,bj->b", precision, fine_covariance, precision) / noise_gain
    coarse_power = np.einsum("bi,ij,bj->b", precision, coarse_covariance, precision) / noise_gain

    noise_lower_bound = (2 * fine_power - coarse_power) / np.maximum(fine_power, 1)
    measured_fraction = np.clip(4 * noise_lower_bound - 1, 0, 1)
    removable_fraction = np.full(len(images), np.median(measured_fraction))
    removable_fraction[complete_bands] = measured_fraction
    return removable_fraction


def compute_texture_features(images: np.ndarray, valid_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Filter each 4 x 4 window at three spatial frequencies, from the highest to the lowest.

    Parameters
    ----------
    images : (bands, rows, cols) float array.
    valid_mask : bool array that broadcasts to `images`, True where the sample is valid.

    Returns
    -------
    third_difference, laplacian : (bands, rows - 3, cols - 3), both scaled to keep the variance of white noise.
    contrast : (bands, rows - 3, cols - 3): the smoothed squared gradient of the blurred images. It is almost
        independent of the noise in `third_difference`.
    """
    third_difference = np.diff(np.diff(images, 3, 1), 3, 2) / 20
    laplacian = (np.diff(images, 2, 1)[:, :, 1:-1] + np.diff(images, 2, 2)[:, 1:-1]) / math.sqrt(20)
    blurred = blur_binomial(inpaint_missing(images, valid_mask))
    squared_gradient = np.diff(blurred, axis=1)[:, :, 1:] ** 2 + np.diff(blurred, axis=2)[:, 1:] ** 2
    return third_difference, laplacian[:, :-1, :-1], blur_binomial(squared_gradient)[:, 1:-1, 1:-1]
