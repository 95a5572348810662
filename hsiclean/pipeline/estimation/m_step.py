"""The M-step: the mean, the noise and the signal subspace, from the covariance of artifact-free spectra.

In units of the updated noise standard deviation:

    covariance = loadings @ diag(signal_variance) @ loadings.T + noise correlation matrix
"""

from dataclasses import replace

import numpy as np

from hsiclean.core.images import sample_blurred_pixels
from hsiclean.core.statistics import compute_covariance, compute_principal_axes
from hsiclean.pipeline.estimation.covariance import MIN_INFORMATION_FRACTION, WhitenedSpectra
from hsiclean.pipeline.estimation.imputation import MIN_BANDS_FOR_HOT_SAMPLES
from hsiclean.pipeline.estimation.model import NoiseModel, SceneModel
from hsiclean.pipeline.estimation.noise.factor_analysis import MAX_FACTORS_PER_BAND
from hsiclean.pipeline.estimation.noise.fit import estimate_hyperspectral_noise, estimate_multispectral_noise
from hsiclean.pipeline.estimation.noise.patches import estimate_removable_fraction
from hsiclean.pipeline.estimation.subspace import (
    MIN_HYPERSPECTRAL_BANDS,
    MIN_SIGNAL_VARIANCE,
    Subspace,
    create_subspace,
    estimate_axes_with_smoothing,
    estimate_signal_axes,
    fit_component_prior,
    orthonormalize_loadings,
    remove_odd_even_component,
    select_significant_components,
)

# The fraction of white noise variance that `sample_blurred_pixels` leaves: the sum of squares of the kernel
# [1, 2, 1] / 4, once for each image axis.
BLUR_NOISE_GAIN = (6 / 16) ** 2
# With fewer blurred pixels, their covariance is not used to search for low-SNR components. Empirical.
MIN_BLURRED_PIXELS = 50
# Signal beyond this number of factors is assumed to be small relative to the noise. Empirical.
SUFFICIENT_FACTOR_COUNT = 10


def estimate_noise(spectra: WhitenedSpectra, model: SceneModel) -> NoiseModel:
    """Estimate the noise of `spectra`, which `model` has whitened. The result's `std` is relative to the model's."""
    if spectra.observed is None:
        return estimate_hyperspectral_noise(
            spectra.images, spectra.pixel_mask, spectra.covariance, model.noise.std, model.value_range.quantization_step
        )
    observed = spectra.observed.reshape(spectra.images.shape)
    return estimate_multispectral_noise(np.nan_to_num(observed), ~np.isnan(observed), spectra.covariance)


def update_model(
    model: SceneModel, spectra: WhitenedSpectra, relative_noise: NoiseModel | None = None
) -> tuple[SceneModel, WhitenedSpectra]:
    """Refit the mean, the noise, the subspace and the component prior.

    Parameters
    ----------
    model : the current model.
    spectra : the estimation sample, whitened by `model`.
    relative_noise : a result of `estimate_noise`. By default it is estimated from `spectra`.

    Returns
    -------
    The updated model, and `spectra` as that model whitens them.
    """
    if relative_noise is None:
        relative_noise = estimate_noise(spectra, model)
    std_ratio, excess_variance = _compute_std_ratio(model, spectra, relative_noise.std)
    whitened_mean = spectra.values.sum(1, np.float64) / spectra.pixel_count
    values = spectra.values - whitened_mean.astype(np.float32)[:, None]
    values *= (1 / std_ratio).astype(np.float32)[:, None]
    if not spectra.pixel_mask.all():
        values *= spectra.pixel_mask.ravel()
    covariance = spectra.covariance / np.outer(std_ratio, std_ratio)
    spectra = WhitenedSpectra(values, spectra.pixel_mask, excess_variance, covariance)

    signal_dependence = model.noise.signal_dependence
    if signal_dependence is not None:
        signal_dependence = (signal_dependence * std_ratio[:, None]).astype(np.float32)
    noise = replace(relative_noise, std=model.noise.std * std_ratio, signal_dependence=signal_dependence)
    subspace = fit_subspace(spectra, noise.band_correlation)
    required_factor_count = min(len(subspace.signal_variance), SUFFICIENT_FACTOR_COUNT)
    if noise.removable_fraction is None and MAX_FACTORS_PER_BAND * len(values) < required_factor_count:
        # Factor analysis was limited to too few factors, so its noise variance may include signal.
        valid_mask = np.broadcast_to(spectra.pixel_mask, spectra.images.shape)
        noise = replace(noise, removable_fraction=estimate_removable_fraction(spectra.images, valid_mask))
    prior = fit_component_prior(subspace, values, spectra.pixel_mask)
    mean = model.mean + whitened_mean * model.noise.std
    return replace(model, mean=mean, noise=noise, subspace=subspace, prior=prior), spectra


def _compute_std_ratio(
    model: SceneModel, spectra: WhitenedSpectra, measured_std: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each band's new noise standard deviation over the current one, and its excess variance in the new units.

    `measured_std` is the noise of `spectra`. It and both results are (bands,) float64.
    """
    if spectra.observed is None:
        # The noise was measured on imputed values, so it includes the excess variance.
        measured_variance = measured_std**2
        min_variance = MIN_INFORMATION_FRACTION * measured_variance
        std_ratio = np.sqrt(np.maximum(measured_variance - spectra.excess_variance, min_variance))
        return std_ratio, (measured_std / std_ratio) ** 2 - 1
    std_ratio = measured_std.copy()
    if model.impulses is not None:
        # Impulses leave few complete patches. The prediction error is an upper bound on the noise that needs none.
        impulse_bands = model.impulses.band_indices
        upper_bound = model.impulses.inlier_std[:, 0] / model.noise.std[impulse_bands]
        std_ratio[impulse_bands] = np.minimum(std_ratio[impulse_bands], upper_bound)
    return std_ratio, spectra.excess_variance / std_ratio**2


def fit_subspace(
    spectra: WhitenedSpectra, band_correlation: np.ndarray | None, search_low_snr: bool = False
) -> Subspace:
    """Fit the signal subspace by probabilistic PCA.

    Parameters
    ----------
    spectra : the estimation sample, whitened by the current noise standard deviation.
    band_correlation : (bands, bands) float64 correlation matrix of the noise, or None if it is uncorrelated.
    search_low_snr : also search a blurred copy of the sample for low-SNR components, which takes longer.
    """
    total_noise_std = np.sqrt(1 + spectra.excess_variance)
    if len(total_noise_std) < MIN_HYPERSPECTRAL_BANDS:
        variance, axes = compute_principal_axes(spectra.covariance - np.diag(total_noise_std**2))
        variance = np.maximum(variance, MIN_SIGNAL_VARIANCE)
        is_significant = select_significant_components(variance)
        return create_subspace(variance[is_significant], axes[:, is_significant])

    if band_correlation is None:
        noise_covariance_sqrt = None
        whitening = np.diag(1 / total_noise_std)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(band_correlation + np.diag(spectra.excess_variance))
        noise_covariance_sqrt = (eigenvectors * eigenvalues**0.5) @ eigenvectors.T
        whitening = (eigenvectors * eigenvalues**-0.5) @ eigenvectors.T
    covariance = whitening @ spectra.covariance @ whitening
    blurred_values = sample_blurred_pixels(spectra.images, spectra.pixel_mask) if search_low_snr else None
    if blurred_values is not None and blurred_values.shape[1] >= MIN_BLURRED_PIXELS:
        blurred_covariance = whitening @ compute_covariance(blurred_values) @ whitening
        variance, axes = estimate_axes_with_smoothing(
            covariance, spectra.pixel_count, blurred_covariance, blurred_values.shape[1], BLUR_NOISE_GAIN
        )
    else:
        variance, axes = estimate_signal_axes(covariance, spectra.pixel_count)
    loadings = total_noise_std[:, None] * axes if band_correlation is None else axes
    variance, axes = orthonormalize_loadings(loadings, variance)
    variance, axes = remove_odd_even_component(variance, axes)
    is_significant = select_significant_components(variance)
    return create_subspace(variance[is_significant], axes[:, is_significant], noise_covariance_sqrt)


def estimate_within_line_axes(
    spectra: WhitenedSpectra, noise: NoiseModel, axis: int, max_component_count: int
) -> np.ndarray:
    """Estimate the leading signal axes of the pooled within-line covariance, to which stripes do not contribute.

    Parameters
    ----------
    spectra : the estimation sample, whitened by `noise`.
    noise : the current noise model.
    axis : 0 for the covariance within columns, 1 for that within rows.
    max_component_count : upper bound on the number of axes.

    Returns
    -------
    (bands, components) float32 array with orthonormal columns, in whitened units.
    """
    line_lengths = spectra.pixel_mask.sum(axis)
    scaled_line_sums = spectra.images.sum(axis + 1, np.float64) / np.sqrt(np.maximum(line_lengths, 1))
    within_scatter = spectra.covariance * spectra.pixel_count - scaled_line_sums @ scaled_line_sums.T
    degrees_of_freedom = max(spectra.pixel_count - int(np.count_nonzero(line_lengths)), 1)
    total_noise_std = np.sqrt(1 + spectra.excess_variance)
    within_covariance = within_scatter / degrees_of_freedom / np.outer(total_noise_std, total_noise_std)

    band_count = len(within_covariance)
    noise_may_include_texture = noise.removable_fraction is not None and (
        noise.removable_fraction.min() < 1 or band_count <= MIN_BANDS_FOR_HOT_SAMPLES
    )
    if noise_may_include_texture and band_count <= max_component_count:
        # No direction is known to be free of signal, so all count as signal axes.
        _, axes = compute_principal_axes(within_covariance)
        return axes.astype(np.float32)
    variance, axes = estimate_signal_axes(within_covariance, degrees_of_freedom)
    variance, axes = orthonormalize_loadings(total_noise_std[:, None] * axes, variance)
    _, axes = remove_odd_even_component(variance, axes)
    return axes[:, :max_component_count].astype(np.float32)
