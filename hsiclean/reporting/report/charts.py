"""The geometry of line charts over the bands, which `templates/macros.html` renders as SVG."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hsiclean.reporting.info.band_table import BandTable

# The layout, in SVG user units.
CHART_WIDTH = 430
PLOT_LEFT = 56
PLOT_RIGHT = 416
PLOT_TOP = 8
BOTTOM_MARGIN = 38
# With up to this many bands, each gets a marker, and a wide spacing is not taken for a spectral gap. Empirical.
MAX_MARKED_BAND_COUNT = 24
# A band spacing above this multiple of the median is a spectral gap, at which the line is interrupted. Empirical.
MAX_SPACING_RATIO = 3.5
# An axis that may be logarithmic is so if its positive values span more than this ratio. Empirical.
MIN_LOG_AXIS_RATIO = 20
# Relative SVG path commands that draw a small circle, and return to its centre.
_MARKER_PATH = "m-1.2 0a1.2 1.2 0 1 1 0 .1m1.2 -.1"


class Series(NamedTuple):
    """One line of a chart."""

    label: str  # empty for no entry in the legend
    values: np.ndarray  # (bands,) float; NaN interrupts the line
    css_class: str


class ChartLayout(NamedTuple):
    """The size of a chart and the edges of its plot area, in SVG user units."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int


@dataclass(frozen=True)
class Chart:
    """A chart that is ready to render. Each tick is its value and its coordinate along the axis."""

    title: str
    layout: ChartLayout
    lines: list[tuple[Series, str]]  # each series with its SVG path data
    shading_path: str  # SVG path data that covers the noise-only bands
    x_label: str
    x_ticks: list[tuple[float, float]]
    y_ticks: list[tuple[float, float]]


@dataclass(frozen=True)
class AxisScale:
    """A linear or logarithmic mapping of the values from `low` to `high` onto the interval from 0 to 1."""

    low: float
    high: float
    is_log: bool = False

    @classmethod
    def from_values(cls, values: np.ndarray, allow_log: bool = False) -> "AxisScale":
        """Cover the finite `values` with a margin. With `allow_log`, the axis is logarithmic or starts at 0."""
        finite_values = values[np.isfinite(values)]
        positive_values = finite_values[finite_values > 0]
        if allow_log and positive_values.size and positive_values.max() > MIN_LOG_AXIS_RATIO * positive_values.min():
            return cls(positive_values.min() / 1.3, positive_values.max() * 1.3, is_log=True)
        low, high = (finite_values.min(), finite_values.max()) if finite_values.size else (0, 1)
        margin = _compute_axis_margin(low, high)
        return cls(0 if allow_log else low - margin, high + margin)

    def normalize_values(self, values: np.ndarray) -> np.ndarray:
        """Return the position of each value as a fraction of the axis. NaN for one that a log axis cannot show."""
        if self.is_log:
            return np.log(np.where(values > 0, values, np.nan) / self.low) / math.log(self.high / self.low)
        return (values - self.low) / (self.high - self.low)

    def compute_ticks(self, max_interval_count: int, min_step: float = 0.0) -> np.ndarray:
        """Return round tick values. The parameters limit the spacing on a linear axis."""
        if self.is_log:
            return self._compute_log_ticks()
        min_step = max((self.high - self.low) / max_interval_count, min_step)
        candidate_steps = np.array([1, 2, 5, 10, 20]) * 10.0 ** math.floor(math.log10(min_step))
        step = candidate_steps[candidate_steps >= min_step][0]
        return np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1) * step

    def _compute_log_ticks(self) -> np.ndarray:
        exponents = np.arange(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        exponent_stride = 1 + len(exponents) // 9
        mantissas = [1, 3] if len(exponents) < 6 else [1]
        ticks = np.outer(10.0 ** exponents[::exponent_stride], mantissas).ravel()
        return ticks[(self.low <= ticks) & (ticks <= self.high)]


class BandChartBuilder:
    """Creates charts against wavelength, or against band number if wavelengths are missing or all equal."""

    def __init__(self, table: BandTable) -> None:
        wavelengths = table.get_column("wavelength_nm")
        self._uses_wavelengths = bool(np.isfinite(wavelengths).all() and np.ptp(wavelengths) > 0)
        x_values = wavelengths if self._uses_wavelengths else table.get_column("band")
        self._x_scale = AxisScale.from_values(x_values)
        self._x_coordinates = self._compute_x_coordinates(x_values)
        self._noise_only_mask = np.array([band.state == "noise only" for band in table.bands])
        self._has_few_bands = len(x_values) <= MAX_MARKED_BAND_COUNT

        spacings = np.diff(self._x_coordinates)
        self._median_spacing = float(np.median(spacings)) if spacings.size else 1.0
        # Where two spectrometers overlap, the wavelengths reverse, and a new line starts.
        is_monotonic = spacings * self._median_spacing >= 0
        is_contiguous = (abs(spacings) <= MAX_SPACING_RATIO * abs(self._median_spacing)) | self._has_few_bands
        self._adjoins_previous_band = np.insert(is_monotonic & is_contiguous, 0, False)

    def create_chart(
        self,
        title: str,
        *series_list: Series,
        allow_log: bool = False,
        range_values: np.ndarray | None = None,
        height: int = 250,
    ) -> Chart:
        """Create a chart with one line per series.

        Parameters
        ----------
        title : the chart's caption.
        series_list : the lines, in drawing order.
        allow_log : whether the y axis may be logarithmic. If so and it is linear, it starts at 0.
        range_values : float array of any shape, whose range the y axis covers. By default, the values of all series.
        height : in SVG user units.
        """
        if range_values is None:
            range_values = np.concatenate([series.values for series in series_list])
        y_scale = AxisScale.from_values(range_values, allow_log)
        bottom = height - BOTTOM_MARGIN
        # Band numbers need integer ticks.
        x_ticks = self._x_scale.compute_ticks(max_interval_count=7, min_step=0 if self._uses_wavelengths else 1)
        y_ticks = y_scale.compute_ticks(max_interval_count=max(bottom // 30, 5))
        y_tick_coordinates = _compute_y_coordinates(y_scale.normalize_values(y_ticks), bottom)
        paths = [self._format_line_path(y_scale.normalize_values(series.values), bottom) for series in series_list]
        return Chart(
            title,
            ChartLayout(CHART_WIDTH, height, PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, bottom),
            lines=list(zip(series_list, paths, strict=True)),
            shading_path=self._format_shading_path(bottom),
            x_label="Wavelength (nm)" if self._uses_wavelengths else "Band",
            x_ticks=list(zip(x_ticks, self._compute_x_coordinates(x_ticks), strict=True)),
            y_ticks=list(zip(y_ticks, y_tick_coordinates, strict=True)),
        )

    def _compute_x_coordinates(self, x_values: np.ndarray) -> np.ndarray:
        return PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * self._x_scale.normalize_values(x_values)

    def _format_line_path(self, axis_fractions: np.ndarray, bottom: int) -> str:
        # Clipping far outside the plot area bounds the coordinates, with no visible effect on the line.
        y_coordinates = _compute_y_coordinates(axis_fractions.clip(-20, 20), bottom)
        is_finite = np.isfinite(axis_fractions)
        joins_previous = self._adjoins_previous_band & is_finite & np.roll(is_finite, 1)
        is_isolated = ~(joins_previous | np.roll(joins_previous, -1))
        commands = []
        for band in np.flatnonzero(is_finite):
            command = "L" if joins_previous[band] else "M"
            commands.append(f"{command}{self._x_coordinates[band]:.1f} {y_coordinates[band]:.1f}")
            if is_isolated[band] or self._has_few_bands:
                commands.append(_MARKER_PATH)
        return "".join(commands)

    def _format_shading_path(self, bottom: int) -> str:
        width = float(np.clip(abs(self._median_spacing), 1, 12))
        return "".join(
            f"M{x - width / 2:.2f} {PLOT_TOP}h{width:.2f}V{bottom}h{-width:.2f}z"
            for x in self._x_coordinates[self._noise_only_mask]
        )


def _compute_axis_margin(low: float, high: float) -> float:
    """Return the padding at each end of a linear axis. It is positive even if all values are equal."""
    if high > low:
        return max(0.03 * (high - low), 1e-9 * abs(high))
    return 0.5 * abs(high) or 1


def _compute_y_coordinates(axis_fractions: np.ndarray, bottom: int) -> np.ndarray:
    return bottom - (bottom - PLOT_TOP) * axis_fractions
