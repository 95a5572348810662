"""Refitting the loadings, which map the denoised components back to bands.

    whitened spectrum = loadings @ [components, their spatial derivatives and products, 1] + noise

The denoised components are less noisy regressors than those from which the subspace was estimated. And the strong
components partly predict what the network removed from the weak ones: by their derivatives, where bands are
misregistered or defocused, and by their products, where materials mix nonlinearly.
"""

from itertools import combinations_with_replacement
from typing import Literal, NamedTuple

import numpy as np

from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import (
    SAMPLE_Z_THRESHOLD,
    compute_column_dots,
    compute_principal_axes,
    compute_reduced_chi_square_quantile,
)
from hsiclean.pipeline.estimation.sampling import select_sample_rows
from hsiclean.pipeline.estimation.subspace import Subspace, compute_loading_prior
from hsiclean.pipeline.projection import Components
from hsiclean.pipeline.recovery.residual import DenoisedScene

# The number of leading components from which predictors are derived. Empirical.
SOURCE_COMPONENT_COUNT = 3
# The predictors beyond the components: three derivatives of each source, the products of their pairs, and a constant.
MAX_EXTRA_PREDICTORS = 3 * SOURCE_COMPONENT_COUNT + SOURCE_COMPONENT_COUNT * (SOURCE_COMPONENT_COUNT + 1) // 2 + 1
# Each derived predictor requires this many valid pixels, against overfitting. Empirical.
MIN_PIXELS_PER_DERIVED_PREDICTOR = 40
# The regression uses about this many pixels, which bounds its run time. Empirical.
REFIT_PIXEL_COUNT = 50_000
# The ridge penalty toward the subspace's own loadings, in pixels per band. Empirical.
RIDGE_PIXELS_PER_BAND = 0.2
# The grid of smoothness priors: prior variance = scale * eigenvalue**exponent. The scales run from far below the noise
# to no smoothing at all.
PRIOR_SCALES = np.exp(np.linspace(-4, 40, 67))[:, None]
PRIOR_EXPONENTS = (0.7, 1, 1.4, 2)

_Operation = Literal["vertical_gradient", "horizontal_gradient", "laplacian", "product"]
_DERIVATIVES: tuple[_Operation, ...] = ("vertical_gradient", "horizontal_gradient", "laplacian")


class _DerivedPredictor(NamedTuple):
    operation: _Operation
    first_component: int
    last_component: int  # the weaker factor of a product; otherwise equal to `first_component`


def build_predictors(
    components: Components, pixel_mask: np.ndarray, thread_pool: ThreadPool, out: np.ndarray
) -> np.ndarray:
    """Stack the denoised components, the images derived from the leading ones, and a constant.

    Parameters
    ----------
    components : the result of `denoise_components`.
    pixel_mask : (rows, cols) bool, True where the pixel has data.
    thread_pool : computes the derived images.
    out : (components + MAX_EXTRA_PREDICTORS, rows, cols) float32. If `components.values` is a view of its first
        images, they are not copied.

    Returns
    -------
    (predictors, rows, cols) float32: a view of the first images of `out`, which are 0 outside `pixel_mask`.
    """
    component_count = len(components.values)
    max_derived_count = np.count_nonzero(pixel_mask) // MIN_PIXELS_PER_DERIVED_PREDICTOR
    derived_predictors = _list_derived_predictors(component_count)[:max_derived_count]
    predictors = out[: component_count + len(derived_predictors) + 1]
    predictors[:component_count] = components.values
    predictors[-1] = pixel_mask

    # The sources are standardized and clipped, so that no extreme outlier dominates the fit.
    source_std = np.sqrt(components.subspace.signal_variance[:SOURCE_COMPONENT_COUNT, None, None])
    sources = components.values[:SOURCE_COMPONENT_COUNT] / source_std
    np.clip(sources, -SAMPLE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD, out=sources)
    interior_mask = pixel_mask[1:-1, 1:-1] & pixel_mask[2:, 1:-1] & pixel_mask[:-2, 1:-1]
    interior_mask &= pixel_mask[1:-1, 2:] & pixel_mask[1:-1, :-2]

    def compute_predictor(index: int) -> None:
        operation, first_component, last_component = derived_predictors[index]
        predictor = predictors[component_count + index]
        if operation == "product":
            np.multiply(sources[first_component], sources[last_component], out=predictor)
            predictor -= predictor.mean(where=pixel_mask)
            predictor *= pixel_mask
        else:
            predictor[[0, -1]] = 0
            predictor[:, [0, -1]] = 0
            predictor[1:-1, 1:-1] = _compute_derivative(sources[first_component], operation) * interior_mask

    thread_pool.map(compute_predictor, range(len(derived_predictors)))
    return predictors


def refit_loadings(denoised: DenoisedScene, subspace: Subspace, thread_pool: ThreadPool) -> np.ndarray:
    """Regress the whitened spectra on all predictors, robustly and with a smoothness prior along the bands.

    Parameters
    ----------
    denoised : has the predictors from `build_predictors`, and `subspace.loadings` as its loadings.
    subspace : that of the components.
    thread_pool : runs the chunks of rows.

    Returns
    -------
    (bands, predictors) float32: the whitened spectrum of each predictor.
    """
    cross_product, gram = _accumulate_normal_equations(denoised, thread_pool)
    band_count, component_count = subspace.loadings.shape
    prior = compute_loading_prior(subspace.loadings.astype(np.float64), subspace.signal_variance)
    components = slice(component_count)
    derived = slice(component_count, -1)

    loadings = np.zeros(cross_product.shape)
    loadings[:, components] = subspace.loadings
    if component_count < band_count:
        loadings[:, components] = _refit_component_loadings(
            subspace, cross_product[:, components], gram[components, components], prior
        )
    # From here on, this refers to the residual that the refitted component loadings leave.
    cross_product = cross_product - (loadings[:, components] - subspace.loadings) @ gram[components]
    if len(gram) > component_count + 1:
        loadings[:, derived] = _fit_derived_loadings(subspace, cross_product[:, derived], gram[derived, derived], prior)
    # The loading of the constant preserves each band's mean.
    residual_sum = cross_product[:, -1] - loadings[:, derived] @ gram[derived, -1]
    loadings[:, -1] = residual_sum / max(gram[-1, -1], 1)
    return loadings.astype(np.float32)


def _list_derived_predictors(component_count: int) -> list[_DerivedPredictor]:
    sources = range(min(component_count, SOURCE_COMPONENT_COUNT))
    derivatives = [_DerivedPredictor(operation, source, source) for source in sources for operation in _DERIVATIVES]
    products = [_DerivedPredictor("product", *pair) for pair in combinations_with_replacement(sources, 2)]
    return derivatives + products


def _compute_derivative(image: np.ndarray, operation: _Operation) -> np.ndarray:
    """Return central differences of `image` (rows, cols), with the shape (rows - 2, cols - 2)."""
    below, above, right, left = image[2:, 1:-1], image[:-2, 1:-1], image[1:-1, 2:], image[1:-1, :-2]
    if operation == "vertical_gradient":
        return below - above
    if operation == "horizontal_gradient":
        return right - left
    return below + above + right + left - 4 * image[1:-1, 1:-1]


def _accumulate_normal_equations(denoised: DenoisedScene, thread_pool: ThreadPool) -> list[np.ndarray]:
    """Return `residual @ predictors.T` and `predictors @ predictors.T` in float64, over a sample of rows.

    The residual is clipped to the range of the noise, and anomalous pixels are excluded.
    """
    band_count, _, col_count = denoised.samples.shape
    row_indices = select_sample_rows(denoised.samples.pixel_mask, REFIT_PIXEL_COUNT)
    # A pixel is anomalous if its residual power is significantly above twice that of the noise.
    max_power_ratio = 2 * band_count * compute_reduced_chi_square_quantile(band_count, SAMPLE_Z_THRESHOLD)

    def accumulate_chunk(chunk_slice: slice) -> tuple[np.ndarray, np.ndarray]:
        rows = row_indices[chunk_slice]
        residual_chunk = denoised.compute_residual(rows)
        noise_std = np.maximum(residual_chunk.pixel_noise_std, denoised.model.whitened_quantization_step)
        limit = np.multiply(noise_std, SAMPLE_Z_THRESHOLD, out=noise_std)
        residual = np.clip(residual_chunk.residual, -limit, limit, out=residual_chunk.residual)
        max_power = max_power_ratio * limit.mean(0) ** 2 / SAMPLE_Z_THRESHOLD**2
        is_inlier = compute_column_dots(residual, residual) < max_power
        predictors = denoised.predictors[:, rows].reshape(len(denoised.predictors), -1) * is_inlier
        return residual @ predictors.T, predictors @ predictors.T

    return thread_pool.map_sum(
        accumulate_chunk, thread_pool.split_into_chunks(row_indices.size, band_count * col_count)
    )


def _refit_component_loadings(
    subspace: Subspace, cross_product: np.ndarray, gram: np.ndarray, prior: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Update the components' loadings by ridge regression of the residual outside the subspace, and smooth them."""
    band_count, component_count = subspace.loadings.shape
    outside_subspace = cross_product - subspace.loadings @ (subspace.projection_matrix @ cross_product)
    ridge = RIDGE_PIXELS_PER_BAND * band_count * np.eye(component_count)
    loadings = np.ascontiguousarray(subspace.loadings + np.linalg.solve(gram + ridge, outside_subspace.T).T)
    # The loadings of orthonormal predictors have unit noise, as `_smooth_spectra` requires.
    eigenvalues, eigenvectors = compute_principal_axes(gram)
    norms = np.sqrt(np.maximum(eigenvalues, 1e-6))
    return _smooth_spectra(loadings @ eigenvectors * norms, *prior) / norms @ eigenvectors.T


def _fit_derived_loadings(
    subspace: Subspace, cross_product: np.ndarray, gram: np.ndarray, prior: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Regress the residual on the derived predictors, and smooth the loadings."""
    component_count = subspace.loadings.shape[1]
    derived_predictors = _list_derived_predictors(component_count)[: len(gram)]
    # A derived predictor contains the noise of its sources, so it may predict only components weaker than those.
    is_excluded = np.arange(component_count)[:, None] <= [predictor.last_component for predictor in derived_predictors]
    cross_product = cross_product - subspace.loadings @ (subspace.projection_matrix @ cross_product * is_excluded)
    norms = np.sqrt(np.diag(gram)) + 1e-6
    eigenvalues, eigenvectors = compute_principal_axes(gram / np.outer(norms, norms))
    whitening = eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + 1e-3) / norms[:, None]
    return _smooth_spectra(cross_product @ whitening, *prior) @ whitening.T


def _smooth_spectra(spectra: np.ndarray, prior_eigenvalues: np.ndarray, prior_eigenvectors: np.ndarray) -> np.ndarray:
    """Wiener-filter `spectra` (bands, count), which have unit noise, in the eigenbasis of the prior.

    Each spectrum gets the prior on the grid that maximizes its marginal likelihood (empirical Bayes).
    """
    coefficients = prior_eigenvectors.T @ spectra
    prior_variances = np.concatenate([PRIOR_SCALES * prior_eigenvalues**exponent for exponent in PRIOR_EXPONENTS])
    log_determinant = np.log1p(prior_variances).sum(1)[:, None]
    deviance = log_determinant + (1 / (1 + prior_variances)) @ coefficients**2
    best_variance = prior_variances[deviance.argmin(0)].T
    return prior_eigenvectors @ (coefficients * best_variance / (1 + best_variance))
