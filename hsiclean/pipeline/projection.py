"""The projection stage: from a section's raw samples to imputed components in units of the noise.

components     = projection_matrix @ imputed whitened spectrum
noise variance = noise_scale**2 * (1 + signal_dependence * scene)
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import compute_column_dots
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning
from hsiclean.pipeline.estimation.imputation import impute_samples
from hsiclean.pipeline.estimation.model import MIN_RELATIVE_VARIANCE, SceneModel
from hsiclean.pipeline.estimation.sampling import split_valid_rows
from hsiclean.pipeline.estimation.subspace import (
    MIN_HYPERSPECTRAL_BANDS,
    MIN_NOISE_SUBSPACE_RANK,
    Subspace,
    create_subspace,
)
from hsiclean.pipeline.model_fit import ModelEstimate
from hsiclean.pipeline.noise_scale import (
    compute_scale_upper_bound,
    estimate_noise_under_texture,
    estimate_scale_from_residual,
)

# The number of leading components of a hyperspectral cube that the network denoises. Wavelet shrinkage is as accurate
# on the weaker ones, and faster. Empirical.
MAX_NETWORK_COMPONENTS = 8
# Upper bound on the noise map, relative to the typical noise: the network was not trained on larger values.
MAX_NOISE_STD = 4.0
# Upper bound on the quantization step, in noise standard deviations, for estimating a noise scale map. Above it, a
# pixel with a small residual is one that no photon reached, which says nothing about the noise scale. Empirical.
MAX_STEP_FOR_NOISE_SCALE = 2


class Components(NamedTuple):
    """A section in the denoiser's input space, before or after denoising. Arrays are in units of the typical noise.

    Only the leading "network components" have a noise map and pass through the network.
    """

    values: np.ndarray  # (components, rows, cols) float32, 0 where there is no data
    noise_std: np.ndarray  # (network components, rows, cols) float32: of each sample before denoising
    conditioning: np.ndarray  # (components, CONDITIONING_SIZE) float32, from `compute_conditioning`
    subspace: Subspace  # maps whitened spectra to `values` and back; the identity if the input space is "bands"
    noise_scale_map: np.ndarray  # (rows, cols) float32: the local noise standard deviation over the model's
    # (rows, cols) float: the part of the noise variance that cannot be texture. Only for few bands with white noise.
    removable_variance: np.ndarray | None = None
    error_variance: np.ndarray | None = None  # (components, rows, cols) float32: after denoising, if requested

    @property
    def network_input(self) -> NetworkInput:
        """Views of the network components."""
        count = len(self.noise_std)
        return NetworkInput(self.values[:count], self.noise_std, self.conditioning[:count])


def count_components(model: SceneModel, input_space: str) -> int:
    """Return the number of components that `project_components` produces for `input_space`."""
    return len(model.subspace.signal_variance) if input_space == "components" else len(model.mean)


def project_components(
    estimate: ModelEstimate,
    input_space: str,
    thread_pool: ThreadPool,
    out: np.ndarray | None = None,
    max_network_count: int = MAX_NETWORK_COMPONENTS,
) -> Components:
    """Whiten a section, impute its missing samples and outliers, and project it to the denoiser's input space.

    Parameters
    ----------
    estimate : the section's samples and their model.
    input_space : "components" for the model's subspace, or "bands" for the whitened bands.
    thread_pool : runs the chunks of rows.
    out : (`count_components`, rows, cols) float32 C-contiguous array of zeros, which receives the values.
        Allocated by default.
    max_network_count : upper bound on the network components of a hyperspectral cube.

    Returns
    -------
    The noisy components, whose `values` is `out`.
    """
    samples, model = estimate.samples, estimate.model
    band_count, row_count, col_count = samples.shape
    if input_space == "components":
        subspace = model.subspace
        network_slice = slice(max_network_count if band_count >= MIN_HYPERSPECTRAL_BANDS else None)
    else:
        subspace = create_subspace(model.subspace.band_signal_variance, np.eye(band_count))
        network_slice = slice(None)
    values = np.zeros((len(subspace.signal_variance), row_count, col_count), np.float32) if out is None else out

    # Pages of zeros take no memory until they are written, and the noise of most scenes is uniform.
    noise_std = np.zeros(values[network_slice].shape, np.float32)
    residual_energy = np.ones((row_count, col_count), np.float32)
    expected_variance = np.ones((row_count, col_count), np.float32)

    has_noise_subspace = model.prior.noise_subspace_rank >= MIN_NOISE_SUBSPACE_RANK
    # One row for each network component, and a last row for the mean over the bands.
    uniform_weights = np.full((1, band_count), 1 / band_count, np.float32)
    band_weights = np.concatenate([subspace.band_weights[network_slice], uniform_weights])
    variance_slopes = None
    if model.noise.signal_dependence is not None:
        variance_slopes = band_weights @ (model.noise.signal_dependence * model.prior.basis)

    # If the prior's basis spans the rows of the projection matrix, a far smaller product gives the components.
    is_spanned = input_space == "components" and model.noise.band_correlation is None
    rotation = subspace.projection_matrix @ model.prior.basis if is_spanned else None

    def project_chunk(row_slice: slice) -> None:
        whitened = model.whiten_chunk(samples.get_chunk(row_slice))
        imputation = impute_samples(model, whitened, out=whitened.values)
        projected = values[:, row_slice].reshape(len(values), -1)
        if rotation is None:
            projected[:] = subspace.projection_matrix @ imputation.values
        else:
            projected[:] = rotation @ imputation.projection
        energy = _compute_white_energy(imputation.residual) if has_noise_subspace else np.ones_like(projected[0])

        missing_fraction = imputation.compute_missing_fraction(uniform_weights)
        if missing_fraction is not None:
            energy /= np.maximum(1 - missing_fraction[0], MIN_RELATIVE_VARIANCE)
        residual_energy[row_slice] = energy.reshape(-1, col_count)

        if variance_slopes is not None:
            variance = np.maximum(1 + variance_slopes @ imputation.components, MIN_RELATIVE_VARIANCE)
            expected_variance[row_slice] = variance[-1].reshape(-1, col_count)
            noise_std[:, row_slice] = np.sqrt(variance[:-1]).reshape(len(noise_std), -1, col_count)

    thread_pool.map(project_chunk, split_valid_rows(samples, thread_pool))

    noise_scale_map, removable_variance = _estimate_local_noise(
        estimate, values, residual_energy, expected_variance, thread_pool
    )
    if variance_slopes is None:
        noise_std = np.broadcast_to(np.minimum(noise_scale_map, MAX_NOISE_STD), noise_std.shape)
    else:
        noise_std[:, ~noise_std[0].any(1)] = 1  # rows without data
        noise_std *= noise_scale_map
        np.minimum(noise_std, MAX_NOISE_STD, out=noise_std)
    conditioning = compute_conditioning(subspace.signal_variance, model.noise.spatial_correlation)
    return Components(values, noise_std, conditioning, subspace, noise_scale_map, removable_variance)


def _estimate_local_noise(
    estimate: ModelEstimate,
    component_values: np.ndarray,
    residual_energy: np.ndarray,
    expected_variance: np.ndarray,
    thread_pool: ThreadPool,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the `noise_scale_map` and the `removable_variance` of `Components`.

    The scale comes from the residual if there is a noise subspace, and otherwise from the spatial detail.
    """
    pixel_mask, model = estimate.samples.pixel_mask, estimate.model
    rank, correlation = model.prior.noise_subspace_rank, model.noise.spatial_correlation
    is_finely_quantized = np.median(model.whitened_quantization_step) <= MAX_STEP_FOR_NOISE_SCALE
    uses_residual = is_finely_quantized and rank >= MIN_NOISE_SUBSPACE_RANK
    uses_texture = is_finely_quantized and not uses_residual and not correlation
    limits_correction = len(model.mean) < MIN_HYPERSPECTRAL_BANDS and not correlation
    weakest_components = component_values[-MIN_NOISE_SUBSPACE_RANK:]

    def estimate_scale() -> np.ndarray:
        if uses_residual:
            return estimate_scale_from_residual(residual_energy, expected_variance, pixel_mask, rank, correlation > 0)
        count_variance = np.mean(model.whitened_quantization_step**2) / len(model.mean)
        return np.minimum(compute_scale_upper_bound(weakest_components, pixel_mask, correlation, count_variance), 1)

    if not uses_texture and not limits_correction:
        return estimate_scale(), None
    (texture_scale, removable_variance), scale = thread_pool.run_all(
        partial(estimate_noise_under_texture, weakest_components, pixel_mask), estimate_scale
    )
    if uses_texture:
        scale = np.minimum(scale, texture_scale)
    return scale, removable_variance if limits_correction else None


def _compute_white_energy(residual: np.ndarray) -> np.ndarray:
    """Return each pixel's sum of squares of `residual` (bands, pixels), minus its lag-1 sum of products.

    A spectral feature is correlated between adjacent bands and mostly cancels. White noise does not.
    """
    return compute_column_dots(residual, residual) - compute_column_dots(residual[1:], residual[:-1])
