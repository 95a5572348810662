"""Per-band noise and artifact statistics. The field names and states in this module are those of `info --json`."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

BandState = Literal[
    "signal", "noise only", "empty", "too little data", "constant", "marked bad", "alpha", "classes", "ancillary"
]

# A band whose `contrast` is below this has the state "noise only". Empirical.
MIN_SIGNAL_CONTRAST = 0.5
# Two sections have the same pattern if its angles and its periods (relative) differ by less than these. Empirical.
PATTERN_ANGLE_TOLERANCE_DEGREES = 3
PATTERN_PERIOD_TOLERANCE = 0.05


@dataclass(frozen=True)
class BandStatistics:
    """The statistics of one band, which are None if it was not measured.

    Physical values are stored values with the file's scale and offset applied. Rows and columns count from 0.
    """

    band: int  # counted from 1
    name: str | None
    wavelength_nm: float | None
    state: BandState
    mean: float | None = None  # in physical values
    noise: float | None = None  # the noise standard deviation, in physical values
    snr: float | None = None  # |mean| / noise
    contrast: float | None = None  # the signal's standard deviation / noise
    column_stripes: float | None = None  # the RMS of the column offsets, in physical values
    row_stripes: float | None = None  # the RMS of the row offsets, in physical values
    impulse_rate: float | None = None  # the fraction of the samples that are impulses
    stuck_values: list[float] = field(default_factory=list)  # in stored values
    striped_columns: list[int] = field(default_factory=list)  # whose offset exceeds the noise standard deviation
    striped_rows: list[int] = field(default_factory=list)
    broken_columns: list[int] = field(default_factory=list)  # with a partial stripe: an offset over part of the line
    broken_rows: list[int] = field(default_factory=list)
    dead_columns: list[int] = field(default_factory=list)
    dead_rows: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class DetectedPattern:
    """Oblique stripes, drifting stripes or periodic noise."""

    kind: str  # "stripes", "drifting stripes" or "ripple" (periodic noise)
    angle_degrees: float  # of the stripes or wave crests, clockwise from the columns
    period_pixels: float | None  # None unless the noise is periodic
    size: float  # the pattern's RMS / the noise standard deviation, at the 90th percentile over bands

    def is_close_to(self, other: "DetectedPattern") -> bool:
        """Return whether `other` has the same kind, and the same angle and period within the tolerances."""
        # Orientations repeat every 180 degrees.
        angle_difference = (self.angle_degrees - other.angle_degrees + 90) % 180 - 90
        return (
            self.kind == other.kind
            and abs(angle_difference) < PATTERN_ANGLE_TOLERANCE_DEGREES
            and math.isclose(self.period_pixels or 1, other.period_pixels or 1, rel_tol=PATTERN_PERIOD_TOLERANCE)
        )


@dataclass(frozen=True)
class BandTable:
    """The statistics of every band of a file, and the noise properties that the bands share."""

    bands: list[BandStatistics]
    hot_rate: float = 0.0  # the fraction of the samples that are isolated outliers, in the bands without impulses
    noise_grows_with_signal: bool = False
    noise_shared_between_bands: bool = False
    neighbour_correlation: float = 0.0  # the correlation coefficient of the noise in adjacent pixels
    noise_is_measurable: bool = True
    why_unmeasurable: str | None = None
    patterns: list[DetectedPattern] = field(default_factory=list)

    @property
    def measured_bands(self) -> list[BandStatistics]:
        """The bands that have a noise estimate."""
        return [band for band in self.bands if band.noise is not None]

    def get_column(self, field_name: str) -> np.ndarray:
        """Return one numeric field of `BandStatistics` as a (bands,) float64 array, with NaN for None."""
        return np.array([getattr(band, field_name) for band in self.bands], float)
