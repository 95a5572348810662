"""Detection and estimation of a section's patterns: first oblique and drifting stripes, then periodic noise.

Patterns are detected in a screening window. Only if it contains one is the full section read.
"""

import numpy as np

from hsiclean.core.masks import CubeChunk, MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import compute_principal_axes
from hsiclean.pipeline.artifacts.patterns.oblique_stripes import fit_oblique_stripes
from hsiclean.pipeline.artifacts.patterns.periodic_noise import detect_spectral_peak, fit_periodic_noise
from hsiclean.pipeline.artifacts.patterns.sampling import SectionSampler, compute_detail, select_screening_window
from hsiclean.pipeline.artifacts.patterns.stripe_grid import detect_stripe_grid
from hsiclean.pipeline.artifacts.patterns.trajectories import Trajectories, detect_stripe_angles, fit_trajectories
from hsiclean.pipeline.estimation.covariance import WhitenedSpectra
from hsiclean.pipeline.estimation.model import SceneModel

# Lower bounds on the section's side, in pixels, and on its number of bands. Empirical.
MIN_IMAGE_SIZE = 40
MIN_BAND_COUNT = 4
# Upper bound on the number of leading components in which periodic noise is detected. Empirical.
MAX_LEADING_COMPONENTS = 24
# Upper bound on the number of noise components in which stripes are detected. Empirical.
MAX_NOISE_COMPONENTS = 12
# A component with no more than this variance, in noise variances, is a noise component. Empirical.
MAX_NOISE_COMPONENT_VARIANCE = 4
# Upper bound on the number of periodic patterns in a section. Empirical.
MAX_PERIODIC_PATTERNS = 3


def fit_patterns(
    model: SceneModel, masked_cube: MaskedCube, sample: CubeChunk, spectra: WhitenedSpectra, pool: ThreadPool
) -> SceneModel | None:
    """Detect and estimate oblique stripes, drifting stripes and periodic noise.

    Parameters
    ----------
    model : the current model of the section.
    masked_cube : the full section.
    sample : the rows and columns of `masked_cube` to which `model` is fitted.
    spectra : the whitened spectra of `sample`.
    pool : processes chunks of the section in parallel.

    Returns
    -------
    A copy of `model` with `patterns`. None if there are none, or too few bands or pixels to detect them.
    """
    band_count = len(model.mean)
    pixel_mask = masked_cube.pixel_mask
    window = select_screening_window(pixel_mask)
    window_mask = pixel_mask[window]
    is_large_enough = min(pixel_mask.shape) >= MIN_IMAGE_SIZE and np.count_nonzero(window_mask) >= MIN_IMAGE_SIZE**2
    if band_count < MIN_BAND_COUNT or not is_large_enough:
        return None

    variances, principal_axes = compute_principal_axes(spectra.covariance)
    leading_count = min(MAX_LEADING_COMPONENTS, len(model.subspace.signal_variance))
    leading_basis = principal_axes[:, :leading_count]
    noise_basis = _select_noise_basis(variances, principal_axes)
    sampler = SectionSampler(model, masked_cube, pool)
    components = sampler.compute_components(np.concatenate([leading_basis, noise_basis], 1), window)
    detail = compute_detail(components, window_mask, pool)

    brightness, noise_detail = components[0], detail[leading_count:]
    stripe_basis = np.concatenate([principal_axes[:, :1], noise_basis], 1)
    for angle in detect_stripe_angles(noise_detail, window_mask, band_count):
        trajectories = fit_trajectories(angle, noise_detail, window_mask)
        drift_options = [
            is_drifting
            for is_drifting in (False, True)
            if detect_stripe_grid(trajectories, noise_detail, brightness, window_mask, band_count, is_drifting)
        ]
        sampler = _add_stripe_patterns(sampler, trajectories, drift_options, stripe_basis, sample)
    for _ in range(MAX_PERIODIC_PATTERNS):
        if sampler.model.patterns:
            components = sampler.compute_components(leading_basis, window)
            detail = compute_detail(components, window_mask, pool)
        frequency = detect_spectral_peak(detail[:leading_count])
        if frequency is None:
            break
        loadings = model.noise.std[:, None] * leading_basis
        # Two frequency bins of the window, in radians per pixel.
        tolerance = 4 * np.pi / min(window_mask.shape)
        pattern = fit_periodic_noise(frequency, tolerance, components[:leading_count], window_mask, loadings)
        if pattern and window_mask.shape != pixel_mask.shape:
            pattern = fit_periodic_noise(
                frequency, tolerance / 2, sampler.compute_components(leading_basis), pixel_mask, loadings
            )
        if not pattern:
            # Weaker peaks may be harmonics of periodic ground, and aliasing hides their true frequency.
            break
        sampler = sampler.add_pattern(pattern)
    return sampler.model if sampler.model.patterns else None


def _select_noise_basis(variances: np.ndarray, principal_axes: np.ndarray) -> np.ndarray:
    """Return the first principal axes after the scene's, (bands, noise components).

    Stripes concentrate in these. If they are strong, the last axes may contain none of their power.
    """
    band_count = len(principal_axes)
    max_start = max(band_count // 4, min(band_count // 2, MAX_NOISE_COMPONENTS))
    start = np.clip(np.count_nonzero(variances > MAX_NOISE_COMPONENT_VARIANCE), 1, max_start)
    return principal_axes[:, start : start + MAX_NOISE_COMPONENTS]


def _add_stripe_patterns(
    sampler: SectionSampler, trajectories: Trajectories, drift_options: list[bool], basis: np.ndarray, sample: CubeChunk
) -> SectionSampler:
    """Fit constant stripes, drifting stripes or both to the full section, starting from the window's `trajectories`.

    `drift_options` has the `is_drifting` value of each kind that the window contains. `basis`
    (bands, 1 + noise components) is the first principal axis, followed by the noise basis.
    """
    pixel_mask = sampler.masked_cube.pixel_mask
    for is_drifting in drift_options:
        components = sampler.compute_components(basis)
        noise_detail = compute_detail(components[1:], pixel_mask, sampler.pool)
        if trajectories.across_track.shape != pixel_mask.shape:
            trajectories = fit_trajectories(trajectories.angle_radians, noise_detail, pixel_mask)
        grid = detect_stripe_grid(trajectories, noise_detail, components[0], pixel_mask, len(basis), is_drifting)
        if grid:
            sampler = sampler.add_pattern(fit_oblique_stripes(sampler, trajectories, grid, sample))
    return sampler
