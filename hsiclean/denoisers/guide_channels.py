"""A clean guide image as additional input channels, and the regression of the scene on it."""

from collections.abc import Iterator
from itertools import combinations_with_replacement, pairwise

import numpy as np

from hsiclean.core.images import blur_binomial, inpaint_missing
from hsiclean.core.statistics import compute_covariance, compute_principal_axes
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning, get_signal_variance

# The guide's leading principal components are scaled to these standard deviations, so that weak chromatic components
# are about as visible as the intensity. The bundled models are trained with these values.
GUIDE_CHANNEL_STDS = (16.0, 8.0, 6.0, 4.0)
# The regressors are at most this many principal components of the guide, and products of the leading ones. Empirical.
MAX_GUIDE_COMPONENTS = 12
PRODUCT_COMPONENT_COUNT = 3
# Factors of a product are clipped to this many standard deviations, which limits the leverage of outliers.
MAX_FACTOR_MAGNITUDE = 3
# The number of blur scales at which the terms of each polynomial degree enter the regression. Empirical.
SCALE_COUNT_BY_DEGREE = {1: 5, 2: 4, 3: 2}
# A component of the standardized guide with less variance than this is rounding error.
MIN_COMPONENT_VARIANCE = 1e-5
# Bounds the time and memory of the regression.
MAX_FIT_PIXELS = 70_000
# Limits the noise that the regression fits to 5% of its variance.
MIN_PIXELS_PER_REGRESSOR = 20
# Added to the diagonal of the regressors' covariance, to keep it positive definite.
RIDGE = 1e-6
# The James-Stein shrinkage of a group's scores subtracts this multiple of their noise variance. Empirical.
SHRINKAGE_NOISE_FACTOR = 1.2


def add_guide_channels(
    network_input: NetworkInput, guide: np.ndarray, valid_mask: np.ndarray | None = None
) -> tuple[NetworkInput, np.ndarray]:
    """Prepend the guide's principal components to `network_input`, and subtract its regression on the guide.

    Parameters
    ----------
    network_input : the scene's channels, without a batch axis.
    guide : (guide bands, rows, cols) float array, in any units.
    valid_mask : (rows, cols) bool array, True where both the guide and the scene have data. Defaults to all pixels.

    Returns
    -------
    guided_input : up to 4 guide channels with a `noise_std` of 0, followed by the residuals of the regression.
    prediction : float32 array like `network_input.values`, which the caller adds to the denoised residuals.
    """
    valid_mask = np.ones(guide.shape[1:], bool) if valid_mask is None else valid_mask
    fit_indices = np.flatnonzero(valid_mask)
    if fit_indices.size > MAX_FIT_PIXELS:
        fit_indices = np.sort(np.random.default_rng(0).choice(fit_indices, MAX_FIT_PIXELS, replace=False))
    components = _compute_whitened_components(guide, valid_mask, fit_indices)
    prediction = _regress_on_guide(network_input.values, components, fit_indices)

    guide_stds = np.array(GUIDE_CHANNEL_STDS[: len(components)], np.float32)
    guide_channels = components[: guide_stds.size] * guide_stds[:, None, None]
    explained_variance = _select_pixels(prediction, fit_indices).var(1)
    residual_variance = get_signal_variance(network_input.conditioning) - explained_variance
    guided_input = NetworkInput(
        np.concatenate([guide_channels, network_input.values - prediction]),
        np.concatenate([np.zeros_like(guide_channels), network_input.noise_std]),
        compute_conditioning(np.concatenate([guide_stds**2, residual_variance]), network_input.conditioning[0, 1]),
    )
    return guided_input, prediction


def _select_pixels(images: np.ndarray, flat_indices: np.ndarray) -> np.ndarray:
    image_count, rows, cols = images.shape
    return images.reshape(image_count, rows * cols)[:, flat_indices]


def _compute_whitened_components(guide: np.ndarray, valid_mask: np.ndarray, fit_indices: np.ndarray) -> np.ndarray:
    """Return the guide's principal components with unit variance, inpainted outside `valid_mask`."""
    spectra = _select_pixels(guide, fit_indices).astype(np.float64)
    mean = spectra.mean(1, keepdims=True)
    std = spectra.std(1, keepdims=True)
    std[std == 0] = np.inf
    variances, axes = compute_principal_axes(compute_covariance((spectra - mean) / std))
    rank = min(int(np.count_nonzero(variances > MIN_COMPONENT_VARIANCE)), MAX_GUIDE_COMPONENTS)
    whitening = (axes[:, :rank] / np.sqrt(variances[:rank]) / std).T.astype(np.float32)
    centered = np.where(valid_mask, guide - mean[:, :, None].astype(np.float32), np.float32(0))
    return inpaint_missing(np.tensordot(whitening, centered, 1).astype(np.float32, copy=False), valid_mask)


def _iter_regressor_groups(components: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (regressors, rows, cols) arrays, in order of polynomial degree and then of blur scale.

    Each scale is a separate group, because the guide's edges and its smooth regions relate differently to the scene.
    """
    if not len(components):
        return
    factors = np.clip(components[:PRODUCT_COMPONENT_COUNT], -MAX_FACTOR_MAGNITUDE, MAX_FACTOR_MAGNITUDE)
    for degree, scale_count in SCALE_COUNT_BY_DEGREE.items():
        terms = combinations_with_replacement(factors, degree)
        images = components if degree == 1 else np.array([np.prod(term, 0) for term in terms])
        yield images
        for scale in range(scale_count - 1):
            images = blur_binomial(images, 1 << scale)
            yield images


def _regress_on_guide(values: np.ndarray, components: np.ndarray, fit_indices: np.ndarray) -> np.ndarray:
    """Return the prediction of `values` by least squares, with James-Stein shrinkage of each group of regressors."""
    prediction = np.zeros_like(values)
    groups = [_select_pixels(images, fit_indices) for images in _iter_regressor_groups(components)]
    group_ends = np.cumsum([len(group) for group in groups])
    group_ends = group_ends[group_ends * MIN_PIXELS_PER_REGRESSOR <= fit_indices.size]
    if not group_ends.size:
        return prediction
    group_slices = [slice(start, end) for start, end in pairwise([0, *group_ends])]
    design = np.concatenate(groups[: len(group_slices)]).astype(np.float64)
    design_mean = design.mean(1)
    design -= design_mean[:, None]

    # The Cholesky factor orthonormalizes the regressors in order, so each score has unit noise variance.
    cholesky_factor = np.linalg.cholesky(design @ design.T + RIDGE * fit_indices.size * np.eye(len(design)))
    scores = np.linalg.solve(cholesky_factor, design @ _select_pixels(values, fit_indices).T)
    for group_slice in group_slices:
        mean_square = np.maximum((scores[group_slice] ** 2).mean(0), 1e-12)
        scores[group_slice] *= np.maximum(1 - SHRINKAGE_NOISE_FACTOR / mean_square, 0)
    coefficients = np.linalg.solve(cholesky_factor.T, scores).T

    for group_slice, images in zip(group_slices, _iter_regressor_groups(components), strict=False):
        prediction += np.tensordot(coefficients[:, group_slice].astype(np.float32), images, 1)
    return prediction - (coefficients @ design_mean).astype(np.float32)[:, None, None]
