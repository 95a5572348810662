"""Denoising with a guide image, weighted by how much the guide lowers the error.

    result = unguided + guide_weight * (guided - unguided)

`guide_weight` minimizes Stein's unbiased risk estimate (SURE), so a guide that is unrelated or misregistered cannot
transfer its own texture to the scene.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hsiclean.core.tiles import plan_tiles
from hsiclean.denoisers.guide_channels import add_guide_channels
from hsiclean.denoisers.network_input import NetworkInput
from hsiclean.denoisers.tiler import ProgressCallback, Tiler, ignore_progress
from hsiclean.pipeline.estimation.noise.patches import estimate_patch_noise_variance
from hsiclean.pipeline.estimation.sampling import MIN_VALID_PIXELS

# SURE is evaluated on about this many samples, in square crops of this size, which bounds its run time. Empirical.
SURE_SAMPLE_COUNT = 100_000
SURE_CROP_SIZE = 64
# The finite-difference step of a Monte Carlo probe, in noise standard deviations: small enough to measure a
# derivative, and large enough for the precision of float32.
PROBE_STEP = 0.1
# A weight this close to 0 or 1 is rounded, because the blend would not repay a second pass of the network. Empirical.
WEIGHT_ROUNDING_MARGIN = 0.15
# Lower bound on the factor by which a guide can reduce the estimated noise standard deviation. Empirical.
MIN_NOISE_FACTOR = 0.3

Crop = tuple[slice, slice]


@dataclass
class GuidedDenoiser:
    """A replacement for a `Tiler` that uses a guide. Each instance serves one band group of one section."""

    tiler: Tiler
    get_unguided_tiler: Callable[[], Tiler]
    guide: np.ndarray  # (guide bands, rows, cols) float, in any unit, NaN where it has no data
    is_noise_estimate_spatial: bool  # whether there were too few bands to estimate the noise from the spectra
    guide_weight: float | None = None  # from 0 to 1; set by the first call of `denoise` that can use the guide

    def denoise(
        self,
        network_input: NetworkInput,
        pixel_mask: np.ndarray,
        report_progress: ProgressCallback = ignore_progress,
        mirrored: bool = False,
    ) -> np.ndarray:
        """Denoise with the guide where it has data, and without it elsewhere.

        Parameters
        ----------
        network_input : the noisy components.
        pixel_mask : (rows, cols) bool, True where the scene has data.
        report_progress : receives increments that add up to 1.
        mirrored : as for `Tiler.denoise`.

        Returns
        -------
        (components, rows, cols) float32, in the units of `network_input.values`.
        """
        guide = self._select_valid_bands()
        overlap_mask = self.compute_overlap_mask(pixel_mask)
        if not len(guide) or np.count_nonzero(overlap_mask) < MIN_VALID_PIXELS:
            return self.get_unguided_tiler().denoise(network_input, pixel_mask, report_progress, mirrored)

        # `guided_input` is the guide's channels, followed by the components minus their regression on the guide.
        guided_input, regression = add_guide_channels(network_input, guide, overlap_mask)
        scene_channels = slice(-len(regression), None)
        if self.is_noise_estimate_spatial:
            noise_factor = _estimate_noise_factor(guided_input.values[scene_channels], overlap_mask)
            guided_input = guided_input._replace(noise_std=guided_input.noise_std * noise_factor)
            network_input = network_input._replace(noise_std=network_input.noise_std * noise_factor)
        if self.guide_weight is None:
            is_network = self.tiler.engine.card.method == "dibd"
            self.guide_weight = self._fit_guide_weight(network_input, guided_input, overlap_mask) if is_network else 1.0
        if self.guide_weight == 0:
            return self.get_unguided_tiler().denoise(network_input, pixel_mask, report_progress, mirrored)

        guided = self.tiler.denoise(guided_input, overlap_mask, report_progress, mirrored)[scene_channels] + regression
        unguided_mask = pixel_mask if self.guide_weight < 1 else pixel_mask & ~overlap_mask
        if not unguided_mask.any():
            return guided
        unguided = self.get_unguided_tiler().denoise(
            network_input, pixel_mask, mirrored=mirrored, requested_mask=unguided_mask
        )
        return np.where(overlap_mask, unguided + np.float32(self.guide_weight) * (guided - unguided), unguided)

    def compute_overlap_mask(self, pixel_mask: np.ndarray) -> np.ndarray:
        """Return a (rows, cols) bool mask of the pixels of `pixel_mask` where the guide has data."""
        return pixel_mask & np.isfinite(self._select_valid_bands()).all(0)

    def _select_valid_bands(self) -> np.ndarray:
        """Return the bands of `guide` that have at least one finite sample."""
        return self.guide[np.isfinite(self.guide).any((1, 2))]

    def _fit_guide_weight(
        self, unguided_input: NetworkInput, guided_input: NetworkInput, overlap_mask: np.ndarray
    ) -> float:
        """Return the weight of the guided result that minimizes SURE, which is a quadratic function of the weight."""
        component_count = len(unguided_input.values)
        rng = np.random.default_rng(0)
        numerator = 0.0
        denominator = 1e-9
        for crop in _select_crops(overlap_mask, component_count):
            crop_mask = overlap_mask[crop]
            unit_noise = rng.standard_normal((component_count, *crop_mask.shape), np.float32)
            probe = unit_noise * unguided_input.noise_std[:, *crop] * crop_mask
            unguided_residual, unguided_response = self._probe_residual(unguided_input, crop, crop_mask, probe)
            guided_residual, guided_response = self._probe_residual(guided_input, crop, crop_mask, probe)
            residual_difference = (guided_residual - unguided_residual) * crop_mask
            divergence_difference = np.sum(probe * (guided_response - unguided_response))
            numerator += divergence_difference - np.sum(unguided_residual * residual_difference)
            denominator += np.sum(residual_difference**2)
        weight = float(numerator / denominator)
        if weight < WEIGHT_ROUNDING_MARGIN:
            return 0.0
        if weight > 1 - WEIGHT_ROUNDING_MARGIN:
            return 1.0
        return weight

    def _probe_residual(
        self, network_input: NetworkInput, crop: Crop, crop_mask: np.ndarray, probe: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return input minus output for the scene's channels in `crop`, and its derivative along `probe`."""
        scene_channels = slice(-len(probe), None)

        def compute_residual(values: np.ndarray) -> np.ndarray:
            crop_input = NetworkInput(values, network_input.noise_std[:, *crop], network_input.conditioning)
            return (values - self.tiler.denoise(crop_input, crop_mask))[scene_channels]

        crop_values = network_input.values[:, *crop]
        perturbed_values = crop_values.copy()
        perturbed_values[scene_channels] += PROBE_STEP * probe
        residual = compute_residual(crop_values)
        return residual, (compute_residual(perturbed_values) - residual) / PROBE_STEP


def _estimate_noise_factor(regression_residual: np.ndarray, overlap_mask: np.ndarray) -> np.float32:
    """Return the noise standard deviation of `regression_residual` (components, rows, cols), clipped.

    With few bands, the model's estimate includes fine texture. The regression on the guide removes most of that.
    """
    variance = estimate_patch_noise_variance(
        regression_residual, np.broadcast_to(overlap_mask, regression_residual.shape)
    )
    return np.float32(np.clip(np.sqrt(np.median(variance)), MIN_NOISE_FACTOR, 1))


def _select_crops(overlap_mask: np.ndarray, component_count: int) -> list[Crop]:
    """Draw the crops for SURE, from those whose coverage is at least half that of the section."""
    row_count, col_count = overlap_mask.shape
    tiles = plan_tiles(row_count, col_count, (SURE_CROP_SIZE, SURE_CROP_SIZE), 0)
    min_coverage = 0.5 * overlap_mask.mean()
    crops = [tile.core_window.slices for tile in tiles]
    crops = [crop for crop in crops if overlap_mask[crop].mean() >= min_coverage and overlap_mask[crop].any()]
    target_count = SURE_SAMPLE_COUNT // (component_count * SURE_CROP_SIZE**2)
    crop_count = np.clip(target_count, 2, max(len(crops) // 2, 1))
    return [crops[index] for index in np.random.default_rng(0).permutation(len(crops))[:crop_count]]
