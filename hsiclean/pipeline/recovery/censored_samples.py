"""Censored samples: those at a bound of their band's range, whose true value is at or beyond it. They are not changed.

    raw value = clip(sample, lower bound, upper bound)

Saturation and clipping at zero cause such bounds. Where only the noise reaches a bound, from a scene well inside the
range, a sample is censored only if its denoised value is at that bound too.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.images import dilate_mask, open_mask, reduce_centered_windows
from hsiclean.core.masks import get_float_dtype
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import EPSILON, LINE_Z_THRESHOLD, SAMPLE_Z_THRESHOLD
from hsiclean.pipeline.estimation.clipping import MAX_EXCLUDED_SATURATED_FRACTION
from hsiclean.pipeline.estimation.impulses import MIN_GAUSSIAN_STD_IN_STEPS
from hsiclean.pipeline.estimation.imputation import MIN_BANDS_FOR_HOT_SAMPLES
from hsiclean.pipeline.estimation.sampling import select_sample_rows
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS
from hsiclean.pipeline.recovery.point_features import MIN_SATURATED_BANDS
from hsiclean.pipeline.recovery.residual import DenoisedScene

# The indices of the two bounds, in `ValueRange.is_clipped` and in the arrays of `Censoring`.
LOWER, UPPER = 0, 1
# Sample sizes, which bound the run time: of the samples at a band's lower bound that are tested, and of the pixels on
# which the shrinkage of low counts is measured. Empirical.
TESTED_SAMPLE_COUNT = 200
SHRINKAGE_PIXEL_COUNT = 8000
# A scene value more than this many noise standard deviations from a bound is inside the range. If the true value is at
# the bound, the mean of the clipped noise is 0.4 standard deviations inside. The margin above that is empirical.
MIN_INSIDE_DISTANCE = 0.7
# A saturated sample's noise lowers it by more than this many standard deviations with a probability of 0.6%.
MAX_SATURATION_DISTANCE = 2.5
# Dead detectors put a far smaller fraction of a pixel's bands at their minimum than this. Empirical.
MIN_CLIPPED_BAND_FRACTION = 1 / 3
# A band whose signal has a smaller standard deviation, over that of the noise, is not considered saturated. Empirical.
MIN_SATURATING_SIGNAL_STD = 0.5
# A pixel near rare saturation is a misfit if its residual power exceeds this multiple of the median. Empirical.
MIN_MISFIT_POWER_RATIO = 3


class Censoring(NamedTuple):
    """The bounds of the "clipped bands": those in which several samples lie at a bound."""

    bands: np.ndarray  # (clipped bands,) int: indices in the band group
    bounds: np.ndarray  # (2, clipped bands) float, in the file's units; NaN for a bound that clips nothing
    is_noise_clipping: np.ndarray  # (2, clipped bands) bool, True if mostly noise reaches the bound
    may_be_count: np.ndarray  # (clipped bands,) bool, True if values one quantization step above the lower bound occur
    shrinkage: np.ndarray  # (clipped bands,) float, at most 1: offsets the bias from clipping denoised low counts

    def shrink_low_counts(self, values: np.ndarray) -> None:
        """Shrink `values` (bands, rows, cols), in the file's units, toward the lower bound in place.

        This preserves each band's total after the denoised values were clipped to that bound.
        """
        for index in np.flatnonzero(self.shrinkage < 1):
            image = values[self.bands[index]]
            image -= (1 - self.shrinkage[index]) * (image - self.bounds[LOWER, index])

    def find_saturated_regions(self, denoised: DenoisedScene, residual_power: np.ndarray) -> np.ndarray:
        """Return a (rows, cols) bool mask of the clipped regions and their borders, where the linear model fails.

        With too few bands to measure the noise in the spectra, one clipped band suffices. With more, all must be
        saturated, or the pixel be too rare for the subspace to describe its distortion. `residual_power` is as for
        `find_misfit_pixels`.
        """
        samples, model = denoised.samples, denoised.model
        band_count = samples.shape[0]
        # A guide clears the removable fraction.
        lacks_noise_subspace = band_count < MIN_HYPERSPECTRAL_BANDS or model.noise.removable_fraction is not None
        is_tested = np.isfinite(self.bounds)
        if lacks_noise_subspace and model.impulses:
            is_tested &= ~np.isin(self.bands, model.impulses.band_indices)
        if lacks_noise_subspace and band_count >= MIN_BANDS_FOR_HOT_SAMPLES:
            is_tested &= ~self.is_noise_clipping
        # Hot detectors saturate too, but not in adjacent bands.
        run_length, longest_run = np.zeros((2, *samples.pixel_mask.shape), np.int16)
        for index in np.flatnonzero(is_tested[UPPER]):
            image = samples.cube[samples.band_indices[self.bands[index]]]
            run_length = (run_length + 1) * (image == image.dtype.type(self.bounds[UPPER, index]))
            np.maximum(longest_run, run_length, out=longest_run)
        mask = longest_run >= (1 if lacks_noise_subspace else band_count)
        if band_count >= MIN_BANDS_FOR_HOT_SAMPLES:
            # An isolated pixel is dropped, because it may be a hot sample.
            mask &= reduce_centered_windows(mask.astype(np.uint8), 1, 1) > 1
        if band_count >= MIN_HYPERSPECTRAL_BANDS:
            is_rare = np.mean(longest_run[samples.pixel_mask] > 0) < MAX_EXCLUDED_SATURATED_FRACTION
            # A cosmic ray saturates adjacent bands too, but along one line.
            area_mask = open_mask(longest_run >= MIN_SATURATED_BANDS, 2)
            # The misfit raises the noise scale, which would hide it.
            unscaled_power = residual_power * denoised.noise_scale_map**2
            is_misfit = unscaled_power > MIN_MISFIT_POWER_RATIO * np.median(unscaled_power[samples.pixel_mask])
            rare_mask = is_rare & is_misfit & (longest_run > 0) & _dilate_mask(area_mask)
            rare_mask |= _find_rare_clipped_pixels(denoised)
            return (_dilate_mask(mask) | rare_mask) & samples.pixel_mask

        is_scene_clipping = is_tested & ~self.is_noise_clipping
        is_scene_clipping[LOWER] &= ~self.may_be_count & (band_count < MIN_BANDS_FOR_HOT_SAMPLES)
        for index in np.flatnonzero(is_scene_clipping[LOWER]):
            mask |= samples.cube[samples.band_indices[self.bands[index]]] == self.bounds[LOWER, index]
        mask = _dilate_mask(mask | _dilate_mask(_find_clipped_fill(denoised)))
        for side, index in np.argwhere(is_scene_clipping):
            mask |= _find_nearly_clipped_pixels(denoised, self.bands[index], self.bounds[side, index])
        return mask & samples.pixel_mask

    def find_censored_samples(self, denoised: DenoisedScene, raw_values: np.ndarray, row_slice: slice) -> np.ndarray:
        """Find the censored samples in some rows.

        Parameters
        ----------
        denoised : the denoised section.
        raw_values : (bands, rows, cols) in the file's data type: the samples in `row_slice`.
        row_slice : rows of the section, with an explicit start.

        Returns
        -------
        (3, count) sample indices into `raw_values`.
        """
        sample_indices = [self._find_at_bound(denoised, raw_values, row_slice, side) for side in (LOWER, UPPER)]
        return np.concatenate(sample_indices, 1)

    def _find_at_bound(
        self, denoised: DenoisedScene, raw_values: np.ndarray, row_slice: slice, side: int
    ) -> np.ndarray:
        clipped_indices = np.flatnonzero(np.isfinite(self.bounds[side]))
        bounds = self.bounds[side, clipped_indices, None, None].astype(raw_values.dtype)
        is_at_bound = raw_values[self.bands[clipped_indices]] == bounds
        image_index, row, col = np.unravel_index(np.flatnonzero(is_at_bound), is_at_bound.shape)
        clipped_index = clipped_indices[image_index]
        band = self.bands[clipped_index]

        # A sample at a bound is an ordinary one if only its noise reached the bound, or if it is a low count.
        is_noise_clipping = self.is_noise_clipping[side, clipped_index]
        may_be_count = self.may_be_count[clipped_index] & (side == LOWER)
        tested = np.flatnonzero(is_noise_clipping | may_be_count)
        distance, noise_std = _compute_distance_to_bound(
            denoised, side, band[tested], row[tested] + row_slice.start, col[tested]
        )
        min_gaussian_std = MIN_GAUSSIAN_STD_IN_STEPS * denoised.model.whitened_quantization_step[band[tested], 0]
        is_clipped_noise = is_noise_clipping[tested] & (distance > MIN_INSIDE_DISTANCE)
        is_low_count = may_be_count[tested] & (noise_std < min_gaussian_std)
        return np.delete([band, row, col], tested[is_clipped_noise | is_low_count], 1)


def _dilate_mask(mask: np.ndarray) -> np.ndarray:
    return dilate_mask(mask, 3, 1)


def _find_rare_clipped_pixels(denoised: DenoisedScene) -> np.ndarray:
    """Return the (rows, cols) mask of the pixels that are extreme in a component, and at the minimum of many bands.

    Clipping distorts such a spectrum, and there are too few like it for the subspace to describe the distortion.
    """
    samples, model = denoised.samples, denoised.model
    mask = np.zeros_like(samples.pixel_mask)
    for component, variance in zip(denoised.predictors, model.subspace.signal_variance, strict=False):
        mask |= abs(component) > SAMPLE_Z_THRESHOLD * np.sqrt(variance + 1)
    spectra = samples.cube[:, mask][samples.band_indices].T
    is_at_bound = spectra == model.value_range.lower_bound
    if model.impulses:
        is_at_bound[:, model.impulses.band_indices] = False
    mask[mask] = is_at_bound.mean(1) > MIN_CLIPPED_BAND_FRACTION
    return mask


def _find_nearly_clipped_pixels(denoised: DenoisedScene, band: int, bound: float) -> np.ndarray:
    """Return the (rows, cols) mask of the pixels that may be at `bound` in `band`, although their noise hides it.

    Denoising would move an isolated extremum away from the bound. The distance is the mean of the input's and the
    denoised value's, so a hot sample on a dark scene does not count.
    """
    samples, model = denoised.samples, denoised.model
    scene = model.mean[band] + model.noise.std[band] * np.tensordot(denoised.loadings[band], denoised.predictors, 1)
    distance = abs(bound - (scene + samples.cube[samples.band_indices[band]]) / 2)
    # At a low SNR the whole scene is within the noise of the bound, and only its extreme part can be clipped.
    max_distance = min(MAX_SATURATION_DISTANCE, np.sqrt(model.subspace.band_signal_variance[band]))
    return distance < max_distance * model.noise.std[band]


def _find_clipped_fill(denoised: DenoisedScene) -> np.ndarray:
    """Return the (rows, cols) mask of the pixels without data whose values adjoin the range of the valid ones.

    A large clipped region is masked as fill. The denoiser sees only the scene's side of its border, and so moves the
    samples there away from the bound. A fill value with valid samples on both sides of it is not a clipping level.
    """
    samples, model = denoised.samples, denoised.model
    fill_mask = ~samples.pixel_mask
    values = samples.cube[:, fill_mask][samples.band_indices].T
    is_at_lower_bound = abs(values - model.value_range.lower_bound) < model.noise.std
    is_at_upper_bound = abs(values - model.value_range.upper_bound) < model.noise.std
    fill_mask[~samples.pixel_mask] = (is_at_lower_bound | is_at_upper_bound).all(1)
    return fill_mask


def fit_censoring(denoised: DenoisedScene, thread_pool: ThreadPool) -> Censoring:
    """Determine, for each bound at which samples accumulate, whether the scene or only the noise reaches it."""
    samples = denoised.samples
    value_range = denoised.model.value_range
    all_bounds = np.array([value_range.lower_bound, value_range.upper_bound])
    bands = np.flatnonzero(value_range.is_clipped.any(0))
    is_noise_clipping = np.zeros((2, bands.size), bool)
    may_be_count = np.zeros(bands.size, bool)

    def classify_band(index: int) -> None:
        band = bands[index]
        image = np.ascontiguousarray(samples.cube[samples.band_indices[band]])
        for side in np.flatnonzero(value_range.is_clipped[:, band]):
            bound = all_bounds[side, band]
            pixels_at_bound = np.flatnonzero((image == image.dtype.type(bound)) & samples.pixel_mask)
            distance = 1.5 * value_range.quantization_step[band]
            limit = get_float_dtype(image.dtype).type(bound + distance if side == LOWER else bound - distance)
            is_within_one_step = (image <= limit if side == LOWER else image >= limit) & samples.pixel_mask
            next_value_count = int(np.count_nonzero(is_within_one_step)) - pixels_at_bound.size
            if side == LOWER:
                is_noise_clipping[LOWER, index] = _is_scene_above_lower_bound(denoised, band, pixels_at_bound)
                may_be_count[index] = next_value_count > 0
            else:
                is_saturated = _is_band_saturated(denoised, band, pixels_at_bound.size, next_value_count)
                is_noise_clipping[UPPER, index] = not is_saturated

    thread_pool.map(classify_band, range(bands.size))
    shrinkage = np.ones(bands.size)
    shrinkage[may_be_count] = _compute_low_count_shrinkage(denoised, bands[may_be_count])
    bounds = np.where(value_range.is_clipped, all_bounds, np.nan)[:, bands]
    return Censoring(bands, bounds, is_noise_clipping, may_be_count, shrinkage)


def _is_band_saturated(denoised: DenoisedScene, band: int, bound_count: int, next_value_count: int) -> bool:
    """Compare the number of samples at the upper bound with the number one quantization step below it."""
    model = denoised.model
    # The tail of a histogram decreases, but saturation accumulates samples in its last bin.
    has_histogram_peak = bound_count > next_value_count + 2 * np.sqrt(next_value_count)
    upper_bounds = model.value_range.upper_bound
    is_shared_bound = np.count_nonzero(upper_bounds == upper_bounds[band]) >= MIN_SATURATED_BANDS
    has_low_snr = model.subspace.band_signal_variance[band] < MIN_SATURATING_SIGNAL_STD**2
    return bool(has_histogram_peak and (bound_count > 1 or is_shared_bound) and not has_low_snr)


def _is_scene_above_lower_bound(denoised: DenoisedScene, band: int, flat_pixel_indices: np.ndarray) -> bool:
    """Return whether, in most of these pixels, the scene is inside the range but within the noise of the bound."""
    stride = 1 + flat_pixel_indices.size // TESTED_SAMPLE_COUNT
    row, col = np.divmod(flat_pixel_indices[::stride], denoised.samples.shape[2])
    distance, _ = _compute_distance_to_bound(denoised, LOWER, np.full_like(row, band), row, col)
    # Samples far from their scene value are artifacts, which other tests find, or features that the model missed.
    return bool(np.mean((distance > MIN_INSIDE_DISTANCE) & (distance < LINE_Z_THRESHOLD)) > 0.5)


def _compute_low_count_shrinkage(denoised: DenoisedScene, bands: np.ndarray) -> np.ndarray:
    """Return, for each of `bands`, the scene's total above the lower bound over the same total after clipping."""
    model = denoised.model
    pixel_mask = denoised.samples.pixel_mask
    rows = select_sample_rows(pixel_mask, SHRINKAGE_PIXEL_COUNT)
    scene = denoised.loadings[bands] @ denoised.get_predictors(rows)[:, pixel_mask[rows].ravel()]
    mean_above_bound = (model.mean - model.value_range.lower_bound) / model.noise.std
    above_bound = scene + mean_above_bound[bands, None]
    shrinkage = np.clip(above_bound.sum(1) / (np.maximum(above_bound, 0).sum(1) + EPSILON), 0, 1)
    has_low_counts = model.whitened_quantization_step[bands, 0] * MIN_GAUSSIAN_STD_IN_STEPS > 1
    return np.where(has_low_counts, shrinkage, 1)


def _compute_distance_to_bound(
    denoised: DenoisedScene, side: int, band: np.ndarray, row: np.ndarray, col: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scene's distance inside a bound in local noise standard deviations, and that whitened deviation."""
    model = denoised.model
    scene = denoised.evaluate_samples(band, row, col)
    noise_scale = denoised.noise_scale_map[row, col]
    if side == LOWER:
        distance = scene - (model.value_range.lower_bound[band] - model.mean[band]) / model.noise.std[band]
    else:
        distance = (model.value_range.upper_bound[band] - model.mean[band]) / model.noise.std[band] - scene
        # Saturation itself suppresses the noise, so a scale below 1 is ignored.
        noise_scale = np.maximum(noise_scale, 1)
    noise_std = np.sqrt(model.noise.compute_variance(scene[:, None], band)[:, 0]) * noise_scale
    return distance / noise_std, noise_std
