"""Fitting of a calibration to a scene's references: validation, dead detectors, and the value of each detector."""

from functools import partial
from typing import NamedTuple

import numpy as np

from hsiclean.core.formatting import format_count, format_index_ranges, format_number
from hsiclean.core.images import dilate_mask, erode_mask
from hsiclean.core.parallel import ThreadPool, create_thread_pool
from hsiclean.core.statistics import NORMAL_MAD, compute_running_median, get_sorted_quantiles
from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.pipeline.calibration.correction import Calibration, Frame
from hsiclean.pipeline.calibration.references import (
    MAX_AVERAGED_LINES,
    STATISTICS_STRIDE,
    CubeSource,
    LineAverage,
    average_lines,
    compute_valid_mean,
    compute_valid_median,
    find_saturation_level,
    has_illumination_gradient,
    has_pixel_pattern,
    read_sample,
)
from hsiclean.pipeline.calibration.refinement import (
    estimate_panel_marks,
    estimate_reference_noise,
    estimate_reference_spikes,
    find_panel_columns,
)
from hsiclean.pipeline.sensor_noise import SensorNoise
from hsiclean.settings import Settings

# The quantile of the scene's counts that the camera is known to reach. Higher ones may be corrupt.
SCENE_MAXIMUM_QUANTILE = 0.999
# The scene is not raw counts if its median is below this fraction of the dark's, or if its maximum is below this
# fraction of the white's. Empirical.
MIN_SCENE_TO_DARK_RATIO = 0.5
MIN_SCENE_TO_WHITE_RATIO = 0.002
# A detector is dead if its span is below this fraction of the median over this many columns on either side. Empirical.
MIN_RELATIVE_SPAN = 0.2
NEIGHBORHOOD_RADIUS = 3
# It is also dead if its span is within this many standard deviations of zero, at a rate of misses of 0.13%. That
# deviation includes the detectors' pattern, so the threshold stays within a range of fractions of the largest span.
SPAN_Z_THRESHOLD = 3
SPAN_THRESHOLD_RANGE = np.array([1e-6, 0.02], np.float32)
# A band is dead, and a calibration is refused, if more than this fraction of its detectors are.
MAX_DEAD_FRACTION = 0.5
# A white is overexposed, and its detectors work, where it is saturated over this many bands and columns. Empirical.
MIN_OVEREXPOSED_SIZE = 4
# A dark's variance is biased by clipping at zero unless its mean is this many standard deviations above that.
MIN_DARK_Z_SCORE = 2


class References(NamedTuple):
    """The references of one scene, with its bands and columns. At least one of `dark` and `white` is set."""

    dark: CubeSource | None
    white: CubeSource | None
    white_dark: CubeSource | None  # the dark at the white's exposure, if it is not `dark`
    # (bands,) float: the reflectance of a scene's sample whose counts above the dark equal those of the white
    white_level: np.ndarray
    saturation_level: float | None = None  # in counts, if a header declares it


def fit_calibration(
    scene: CubeSource,
    references: References,
    settings: Settings,
    *,
    window: Window | None = None,
    band_indices: np.ndarray | None = None,
    ancillary_bands: np.ndarray | None = None,
) -> Calibration:
    """Derive each detector's offset and gain. Raise `InputError` if the references cannot be those of `scene`.

    Parameters
    ----------
    scene : the full scene, of which only the windows of `plan_sample_windows` are read.
    references : its references.
    settings : `strength` and `skip` apply to the removal of the references' noise, as they do to other stripes.
    window, band_indices : the subset that will be calibrated; None for all. It does not affect any detector's value.
    ancillary_bands : (bands,) bool array, True for the bands to leave unchanged.
    """
    band_count, row_count, col_count = scene.shape
    band_indices = np.arange(band_count) if band_indices is None else band_indices
    is_measured = np.ones(band_count, bool) if ancillary_bands is None else ~ancillary_bands
    cols = (window or Window(0, 0, row_count, col_count)).slices[1]
    # Dead detectors and invalid samples are NaN throughout, and fail every test.
    with np.errstate(invalid="ignore", divide="ignore"), create_thread_pool(settings.threads) as pool:
        fit = _CalibrationFit(scene, references, is_measured, pool)
        dead_bands = fit.mark_dead_bands(band_indices, cols)
        if not fit.is_full_frame:
            removes_stripes = "stripes" not in settings.skip and not settings.network_only
            fit.refine_frames(settings.strength if removes_stripes else 0, cols)
        dark, span = fit.create_frames()
        sensor_noise = fit.measure_sensor_noise(band_indices, cols)
    return Calibration(
        dark,
        span,
        band_indices,
        fit.estimated_mask[:, None],
        dead_bands[band_indices],
        fit.saturation_level,
        fit.max_known_count,
        sensor_noise,
        tuple(fit.notes),
    )


class _CalibrationFit:
    """The state of `fit_calibration`. `_dark` and `_span` are (bands, cols) float32 counts, NaN for dead detectors."""

    def __init__(self, scene: CubeSource, references: References, is_measured: np.ndarray, pool: ThreadPool) -> None:
        self._references = references
        self._pool = pool
        self._is_measured = is_measured
        self.notes: list[str] = []
        self._sample = read_sample(scene)
        _check_distinct_references(references, scene.shape, self._sample)
        self._sample[~is_measured] = np.nan
        no_dark = LineAverage(*np.zeros((3, scene.shape[0], scene.shape[2]), np.float32))
        dark = self._average_reference(references.dark, is_white=False) or no_dark
        white = self._average_reference(references.white, is_white=True)
        white_dark = self._average_reference(references.white_dark, is_white=False) or dark
        self._averages = dark, white, white_dark
        self._find_saturation_level(dark, white)

        self._dark = np.where(dark.median >= self._get_saturation_limit(), np.nan, dark.mean)
        self._white_dark = white_dark.mean
        self.estimated_mask = np.zeros(self._dark.shape, bool)
        self._span = None if white is None else self._compute_span(white)
        self._sample[self._sample >= self._get_saturation_limit()] = np.nan
        self._detect_full_frames(scene.shape)

    @property
    def is_full_frame(self) -> bool:
        """Whether each pixel has its own value of some reference."""
        return self._is_dark_full_frame or self._is_white_full_frame

    def mark_dead_bands(self, band_indices: np.ndarray, cols: slice) -> np.ndarray:
        """Return (bands,) bool for the bands that are mostly dead. Raise `InputError` if a subset's detectors are."""
        dead_mask = np.isnan(self._dark if self._span is None else self._dark + self._span) & self._is_measured[:, None]
        dead_fraction = dead_mask[band_indices, cols].mean()
        if dead_fraction > MAX_DEAD_FRACTION:
            raise InputError(
                f"{dead_fraction:.0%} of the detectors have a reference that is saturated or missing, or a white that "
                "is not above the dark. Check that the references are not swapped, or select lit bands with --bands."
            )
        # Columns that are dead in every band, as beyond the ends of the slit, say nothing about a band.
        is_live_col = ~dead_mask[self._is_measured].all(0)
        dead_bands = dead_mask[:, is_live_col].mean(1) > MAX_DEAD_FRACTION
        self._dark[dead_bands] = np.nan
        self._dead_bands = dead_bands

        if dead_count := int((dead_mask & ~dead_bands[:, None])[band_indices, cols].sum()):
            self.notes.append(f"interpolated {format_count(dead_count, 'dead detector')}.")
        if estimated_count := int(self.estimated_mask[band_indices, cols].sum()):
            self.notes.append(
                f"the white reference is saturated in {format_count(estimated_count, 'detector')}, whose gains are "
                "estimated from the others. Record it with a shorter exposure."
            )
        if band_numbers := (np.flatnonzero(dead_bands[band_indices]) + 1).tolist():
            self.notes.append(
                f"interpolated the output's {format_index_ranges('band', band_numbers)}, and marked as bad: in most "
                "detectors a reference is saturated, or the white is not above the dark."
            )
        return dead_bands

    def refine_frames(self, weight: float, cols: slice) -> None:
        """Remove `weight` times the references' noise and marks. Raise `InputError` if the panel misses `cols`."""
        scene_mean = compute_valid_mean(self._sample, 1)
        if weight and self._references.dark:
            self._refine_dark(scene_mean, weight)
        if self._span is None:
            return
        brightness = self._compute_brightness(self._span)
        panel_cols = find_panel_columns(self._span, brightness)
        if cols.start < panel_cols.start or cols.stop > panel_cols.stop:
            raise InputError(
                f"the white reference shows the panel only in columns {panel_cols.start} to {panel_cols.stop - 1}. "
                "Record one in which the panel fills the line, or select those columns with --window."
            )
        if weight:
            self._span *= np.exp(-weight * estimate_panel_marks(self._span, brightness))
            signal = scene_mean - self._dark
            self._span -= weight * estimate_reference_spikes(self._span, lambda span: signal / span)
            calibrated_mean = signal / self._span
            self._span -= weight * estimate_reference_noise(self._span, calibrated_mean, calibrated_mean / self._span)

    def create_frames(self) -> tuple[Frame, Frame | None]:
        """Return the `dark` and the `span` of the `Calibration`."""
        references = self._references
        is_measured = self._is_measured[:, None, None]
        white_level = references.white_level.astype(np.float32)[:, None, None]
        dark: Frame = np.where(is_measured, self._dark[:, None], 0)
        if references.dark and self._is_dark_full_frame:
            limit = np.where(self._dead_bands, -np.inf, self._get_saturation_limit())[:, None, None]
            dark = partial(_read_full_frame_dark, references.dark, limit, is_measured)
        if self._span is None:
            return dark, None
        if references.white is None or not self._is_white_full_frame:
            return dark, np.where(is_measured, self._span[:, None] / white_level, 1)
        has_pixel_dark = self._is_dark_full_frame and references.white_dark is None
        white_dark = dark if has_pixel_dark else self._white_dark[:, None]
        if references.white_dark and references.white_dark.shape == references.white.shape and self._is_dark_full_frame:
            white_dark = references.white_dark.read
        limits = (self._min_span[:, None], self._get_saturation_limit())
        return dark, partial(_read_full_frame_span, references.white, white_dark, limits, white_level, is_measured)

    def measure_sensor_noise(self, band_indices: np.ndarray, cols: slice) -> SensorNoise | None:
        """Return the noise of the calibrated subset, from the variance between the lines of both references."""
        dark, white, white_dark = self._averages
        references = self._references
        if white is None or self._span is None or not (references.dark and references.white) or self.is_full_frame:
            return None
        line_count = min(references.dark.shape[1], references.white.shape[1], MAX_AVERAGED_LINES)
        if line_count == 1:
            return None
        is_live = ~np.isnan(self._span + self._dark) & ~self.estimated_mask

        def average_columns(frame: np.ndarray) -> np.ndarray:
            return compute_valid_mean(np.where(is_live, frame, np.nan)[band_indices, cols].astype(np.float64), 1)

        dark_variance = average_columns(dark.variance)
        dark_variance[average_columns(dark.mean) < MIN_DARK_Z_SCORE * np.sqrt(dark_variance)] = np.nan
        variance_per_count = average_columns(white.variance - white_dark.variance) / average_columns(self._span)
        gain = references.white_level[:, None] / self._span
        degrees_of_freedom = (line_count - 1) * (cols.stop - cols.start)
        return SensorNoise(
            read_variance=dark_variance * average_columns(gain**2),
            shot_slope=variance_per_count * average_columns(gain),
            relative_error=(2 / degrees_of_freedom) ** 0.5,
        )

    def _refine_dark(self, scene_mean: np.ndarray, weight: float) -> None:
        # An error of the dark also changes the span, unless the white has its own dark.
        changes_span = self._span is not None and self._references.white_dark is None
        span = np.ones_like(self._dark) if self._span is None else self._span

        def calibrate_mean(dark: np.ndarray) -> np.ndarray:
            return (scene_mean - dark) / (span + changes_span * (self._dark - dark))

        def subtract_error(error: np.ndarray) -> None:
            self._dark -= weight * error
            span[:] += changes_span * weight * error

        subtract_error(estimate_reference_spikes(self._dark, calibrate_mean))
        calibrated_mean = calibrate_mean(self._dark)
        sensitivity = (1 - changes_span * calibrated_mean) / span
        subtract_error(estimate_reference_noise(self._dark, calibrated_mean, sensitivity))

    def _get_saturation_limit(self) -> float:
        return self.saturation_level or np.inf

    def _average_reference(self, reference: CubeSource | None, is_white: bool) -> LineAverage | None:
        if reference is None:
            return None
        average = average_lines(reference, is_white, self._pool)
        return LineAverage(*(np.where(self._is_measured[:, None], frame, np.nan) for frame in average))

    def _find_saturation_level(self, dark: LineAverage, white: LineAverage | None) -> None:
        """Set `saturation_level` and `max_known_count`. Raise `InputError` if the scene is not in the same units."""
        counts = self._sample[::STATISTICS_STRIDE, :, ::STATISTICS_STRIDE].ravel()
        sorted_counts = np.sort(np.where(counts == 0, np.nan, counts))  # zero can be fill
        median, maximum = get_sorted_quantiles(sorted_counts, (0.5, SCENE_MAXIMUM_QUANTILE))
        dark_median = compute_valid_median(dark.median.ravel())
        white_median = 0 if white is None else compute_valid_median(white.median.ravel())
        is_swapped = white is not None and self._references.white_dark is None and white_median <= dark_median
        if not is_swapped and (
            0 < median < MIN_SCENE_TO_DARK_RATIO * dark_median or maximum < MIN_SCENE_TO_WHITE_RATIO * white_median
        ):
            raise InputError(
                f"the scene's median is {format_number(float(median))}, far below the references' "
                f"{format_number(float(dark_median or white_median))}. Check that it is not calibrated already, and "
                "that --dark is the dark reference."
            )
        frames = [dark.median] if white is None else [white.median, dark.median]
        self.max_known_count = float(np.fmax.reduce([maximum, *(np.fmax.reduce(frame, None) for frame in frames)]))
        declared_level = self._references.saturation_level
        self.saturation_level = declared_level if declared_level and declared_level >= self.max_known_count else None
        for counts in (*frames, self._sample):
            self.saturation_level = self.saturation_level or find_saturation_level(counts, self.max_known_count)

    def _compute_span(self, white: LineAverage) -> np.ndarray:
        """Subtract the white's dark, mark the dead detectors, and set `estimated_mask`."""
        span = white.mean - self._white_dark
        is_saturated = white.median >= self._get_saturation_limit()
        span[is_saturated] = np.nan
        local_span = compute_running_median(np.nan_to_num(span), min(NEIGHBORHOOD_RADIUS, span.shape[1] - 1))
        scatter = compute_valid_median(abs(span - local_span)) / NORMAL_MAD
        max_span = np.fmax.reduce(compute_valid_median(span), initial=0)
        band_threshold = np.clip(np.nan_to_num(SPAN_Z_THRESHOLD * scatter), *(max_span * SPAN_THRESHOLD_RANGE))
        self._min_span = np.fmax(band_threshold[:, None], MIN_RELATIVE_SPAN * local_span)
        span[span <= self._min_span] = np.nan
        self.estimated_mask = _estimate_overexposed_span(span, is_saturated & ~np.isnan(self._dark))
        return span

    def _detect_full_frames(self, scene_shape: tuple[int, ...]) -> None:
        """Decide for each reference with the scene's rows whether those are repeated lines or an image."""
        dark, white = self._references.dark, self._references.white
        has_rows = scene_shape[1] > 1
        self._is_dark_full_frame = bool(
            dark and has_rows and dark.shape == scene_shape and has_pixel_pattern(dark, self._sample, 1)
        )
        self._is_white_full_frame = False
        if white and has_rows and white.shape == scene_shape and self._span is not None:
            reflectance = (self._sample - self._dark[:, None]) / self._span[:, None]
            # One value for each band keeps the scene's own noise out of the prediction.
            sensitivity = compute_valid_mean(reflectance, (1, 2))[:, None, None]
            self._is_white_full_frame = has_illumination_gradient(white) or has_pixel_pattern(
                white, self._sample, sensitivity
            )
        if self.is_full_frame:
            name = "white" if self._is_white_full_frame else "dark"
            self.notes.append(f"the {name} reference is an image of the scene's size, and is applied to each pixel.")

    def _compute_brightness(self, span: np.ndarray) -> np.ndarray:
        """Return the (sampled rows, cols) logarithm of the calibrated scene's mean over the bands."""
        band_weights = np.nan_to_num(compute_valid_median(span))  # the brightest bands have the least noise
        weights = band_weights[:, None] * ~np.isnan(span + self._dark)
        reflectance = (self._sample - self._dark[:, None]) / span[:, None]
        reflectance /= compute_valid_mean(reflectance, (1, 2))[:, None, None]  # a missing band then has no effect
        weights = weights[:, None] * ~np.isnan(reflectance)
        brightness = np.log((weights * np.nan_to_num(reflectance, posinf=0, neginf=0)).sum(0) / weights.sum(0))
        return np.where(np.isfinite(brightness), brightness, np.nan)


def _check_distinct_references(references: References, scene_shape: tuple[int, ...], scene_sample: np.ndarray) -> None:
    """Raise `InputError` if a reference is the scene itself, which would make the output constant."""
    for name, reference in (("dark", references.dark), ("white", references.white)):
        if reference is None or reference.shape != scene_shape:
            continue
        if np.array_equal(read_sample(reference), scene_sample, equal_nan=True):
            raise InputError(f"the {name} reference has the scene's own samples. Specify another as --{name}.")


def _estimate_overexposed_span(span: np.ndarray, is_saturated: np.ndarray) -> np.ndarray:
    """Fill the wide saturated regions of `span` (bands, cols) in place, and return the mask of the filled detectors.

    The spectrum is that of the columns that never saturate, scaled to the column's own unsaturated bands.
    """
    size = MIN_OVEREXPOSED_SIZE
    is_overexposed = np.zeros_like(is_saturated)
    if min(span.shape) >= size and is_saturated.any():
        is_overexposed = dilate_mask(erode_mask(is_saturated, size, size), size, size - 1)
    is_reference_col = ~is_overexposed.any(0)
    if is_reference_col.all() or not is_reference_col.any():
        return np.zeros_like(is_saturated)
    spectrum = compute_valid_median(span[:, is_reference_col])[:, None]
    column_scale = compute_valid_median((span / spectrum).T)
    np.copyto(span, spectrum * column_scale, where=is_overexposed)
    return is_overexposed & ~np.isnan(span)


def _read_full_frame_dark(dark: CubeSource, limit: np.ndarray, is_measured: np.ndarray, window: Window) -> np.ndarray:
    counts = dark.read(window)
    counts[counts >= limit] = np.nan
    np.copyto(counts, 0, where=~is_measured)
    return counts


def _read_full_frame_span(
    white: CubeSource,
    dark: Frame,
    limits: tuple[np.ndarray, float],
    white_level: np.ndarray,
    is_measured: np.ndarray,
    window: Window,
) -> np.ndarray:
    """Read a window of the span. `limits` are the (bands, 1, cols) smallest live span, and the saturation level."""
    cols = window.slices[1]
    min_span, saturation_level = limits
    span = white.read(window)
    is_dead = span >= saturation_level
    span -= dark(window) if callable(dark) else dark[..., cols]
    span[is_dead | (span <= min_span[..., cols])] = np.nan
    span /= white_level
    np.copyto(span, 1, where=~is_measured)
    return span
