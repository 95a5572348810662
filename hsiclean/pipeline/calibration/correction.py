"""Application of a fitted calibration to one window of a scene, and to the flags of the denoised section."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from hsiclean.core.parallel import ThreadPool
from hsiclean.core.windows import Window
from hsiclean.pipeline.calibration.interpolation import interpolate_dead_detectors
from hsiclean.pipeline.calibration.references import find_saturation_level
from hsiclean.pipeline.options import Flag
from hsiclean.pipeline.scene import SectionResult
from hsiclean.pipeline.sensor_noise import SensorNoise

# A sample at the saturation level is clipped if an adjacent band reaches this fraction of it. Otherwise it is an
# impulse, which the denoiser repairs. Empirical.
MIN_ADJACENT_SATURATION = 0.9
# A spectrum of zeros is a dropped frame if the dark counts of its bands add up to more than this. For Poisson noise,
# the false-alarm rate is exp(-20) per pixel.
MIN_DARK_SUM = 20

# A (bands, 1, cols) float32 array for a line scanner's detectors, or a function that reads a window of a full frame as
# a (bands, rows, cols) one. It covers the full scene, and is NaN for dead detectors.
Frame = np.ndarray | Callable[[Window], np.ndarray]


class CalibrationMasks(NamedTuple):
    """The samples of one window that are not plain measurements."""

    replaced_mask: np.ndarray  # (bands, 1 or rows, cols) bool: dead detectors, and those with an estimated white
    clipped_mask: np.ndarray | None  # (bands, rows, cols) bool: saturated samples; None if there is none

    def restrict_valid_mask(self, valid_mask: np.ndarray | None) -> np.ndarray | None:
        """Mark the saturated samples as invalid, so that they are excluded from statistics and left unchanged."""
        if self.clipped_mask is None:
            return valid_mask
        return ~self.clipped_mask if valid_mask is None else valid_mask & ~self.clipped_mask


@dataclass(frozen=True)
class Calibration:
    """The result of `fit_calibration`. It can be pickled if its references can."""

    dark: Frame
    span: Frame | None  # the counts above `dark` for a reflectance of 1; None to subtract only
    band_indices: np.ndarray  # (selected bands,) int: the bands of the cubes that `apply` receives
    estimated_mask: np.ndarray  # (bands, 1, cols) bool: `span` is estimated, because the white is saturated
    dead_bands: np.ndarray  # (selected bands,) bool: most of the band's detectors are dead, so all are interpolated
    saturation_level: float | None  # in counts, if it is known
    max_known_count: float  # a lower bound on the saturation level
    sensor_noise: SensorNoise | None  # of the selected bands after calibration, if the references have several lines
    notes: tuple[str, ...]

    def apply(self, cube: np.ndarray, window: Window, pool: ThreadPool | None = None) -> CalibrationMasks:
        """Calibrate `cube` in place.

        Parameters
        ----------
        cube : (selected bands, rows, cols) float32 array of counts, NaN where invalid. It gets no infinite value.
        window : its position in the full scene.
        pool : runs the chunks of rows. By default they run in the calling thread.
        """
        dark = self._read_frame(self.dark, window)
        span = np.ones_like(dark) if self.span is None else self._read_frame(self.span, window)
        dead_mask = np.isnan(dark) | np.isnan(span)
        clipped_mask = self._find_clipped_samples(cube, dead_mask)
        _mask_dropped_pixels(cube, dark)
        dark, span = (
            np.broadcast_to(_match_layout(np.nan_to_num(frame, nan=1), cube), cube.shape) for frame in (dark, span)
        )

        def calibrate_rows(rows: slice) -> None:
            cube[:, rows] -= dark[:, rows]
            cube[:, rows] /= span[:, rows]

        pool = pool or ThreadPool()
        pool.map(calibrate_rows, pool.split_into_chunks(window.height, len(cube) * window.width))
        interpolate_dead_detectors(cube, dead_mask)
        return CalibrationMasks(dead_mask | self._read_frame(self.estimated_mask, window), clipped_mask)

    def finish_section(self, section: SectionResult, masks: CalibrationMasks) -> SectionResult:
        """Interpolate the dead bands again from the denoised ones, and add `masks` to the section's diagnostics."""
        if self.dead_bands.any():
            frame_shape = (len(self.dead_bands), 1, section.cube.shape[2])
            interpolate_dead_detectors(section.cube, np.broadcast_to(self.dead_bands[:, None, None], frame_shape))
        section_fields = {field.name: getattr(section, field.name) for field in fields(section)}
        return _CalibratedSection(**section_fields, masks=masks)

    def _read_frame(self, frame: Frame, window: Window) -> np.ndarray:
        values = frame(window) if callable(frame) else frame[..., window.slices[1]]
        return values if len(values) == len(self.band_indices) else values[self.band_indices]

    def _find_clipped_samples(self, cube: np.ndarray, dead_mask: np.ndarray) -> np.ndarray | None:
        level = self.saturation_level or find_saturation_level(cube, self.max_known_count)
        if level is None or not (clipped_mask := (cube >= level) & ~dead_mask).any():
            return None
        if len(cube) > 1:
            is_high = cube >= MIN_ADJACENT_SATURATION * level
            clipped_mask[0] &= is_high[1]
            clipped_mask[-1] &= is_high[-2]
            clipped_mask[1:-1] &= is_high[:-2] | is_high[2:]
        return clipped_mask if clipped_mask.any() else None


@dataclass(frozen=True, kw_only=True)
class _CalibratedSection(SectionResult):
    """A denoised section whose flags and residual include the effects of calibration."""

    masks: CalibrationMasks

    def compute_flag_mask(self, flag: Flag) -> np.ndarray:
        flag_mask = super().compute_flag_mask(flag)
        if flag & Flag.REPLACED:
            flag_mask |= (self.samples.pixel_mask & self.masks.replaced_mask.any(0))[self.tile.core_slices]
        if flag & Flag.CLIPPED and self.masks.clipped_mask is not None:
            flag_mask |= self._crop_to_core(self.masks.clipped_mask).any(0)
        return flag_mask

    def assemble_flags(self) -> np.ndarray:
        flags = super().assemble_flags()
        np.putmask(flags, self._crop_mask(self.masks.replaced_mask) & self.valid_mask, Flag.REPLACED.value)
        if self.masks.clipped_mask is not None:
            np.putmask(flags, self._crop_mask(self.masks.clipped_mask), Flag.CLIPPED.value)
        return flags

    def compute_residual(self) -> np.ndarray:
        residual = super().compute_residual()
        if self.masks.clipped_mask is not None:
            np.putmask(residual, self._crop_mask(self.masks.clipped_mask), 0)
        return residual

    def _crop_mask(self, mask: np.ndarray) -> np.ndarray:
        return self._crop_to_core(np.broadcast_to(mask, self.cube.shape))


def _mask_dropped_pixels(cube: np.ndarray, dark: np.ndarray) -> None:
    """Set the spectra that are all zero to NaN. After calibration they would not be recognizable as fill."""
    is_dropped = (cube[len(cube) // 2] == 0) & (np.nansum(dark, 0) > MIN_DARK_SUM)
    if is_dropped.any():
        cube[:, is_dropped & ~cube.any(0)] = np.nan


def _match_layout(frame: np.ndarray, cube: np.ndarray) -> np.ndarray:
    """Copy `frame` to the memory order of `cube`, which makes arithmetic on both several times faster."""
    result = np.empty_like(cube[:, : frame.shape[1]])
    result[:] = frame
    return result
