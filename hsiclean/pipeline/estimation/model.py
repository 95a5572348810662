"""The generative model of a section. For band b, row r and column c:

    signal      = mean[b] + std[b] * (loadings @ z[r, c])[b]        `Subspace`; z: the pixel's components
    measurement = signal + offset + gain * (signal - mean[b])       `DetectorArtifacts` of the column and of the row
                  + patterns + noise                                `PatternNoise`, `NoiseModel`
    raw value   = measurement clipped to the `ValueRange`; or an impulse, a hot sample, or a dead detector's output

`hsiclean.pipeline.model_fit` fits it by EM. A *whitened* sample has the mean, the stripes and the patterns removed, and
is divided by its band's noise standard deviation. "Bands" are the modeled bands: those that are being denoised.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import FULL_SLICE, CubeChunk, Indexer, get_float_dtype
from hsiclean.pipeline.estimation.impulses import ImpulseModel
from hsiclean.pipeline.estimation.subspace import ComponentPrior, Subspace
from hsiclean.pipeline.estimation.weighted_projection import DAMPING

# Lower bound on a sample's noise variance relative to its band's mean, because the linear model of signal dependence
# is only approximate. Empirical.
MIN_RELATIVE_VARIANCE = 0.06
# Adjacent bands share noise if its correlation exceeds this: half of the smallest that is estimated.
MIN_SHARED_NOISE_CORRELATION = 0.02
# Whitened samples are clipped at this many noise standard deviations plus this many of the signal. Larger values would
# make the noise vanish in the rounding error of float32 sums.
WHITENED_LIMIT_NOISE_STDS = 3e4
WHITENED_LIMIT_SIGNAL_STDS = 100
# Stripes are reported if their standard deviation exceeds the first value or one line's offset exceeds the second, in
# noise standard deviations. Weaker stripes are removed without being reported. Empirical.
MIN_REPORTED_STRIPE_STD = 0.15
MIN_REPORTED_STRIPE_OFFSET = 2
# Hot samples are reported if they exceed this fraction of all samples. Rarer ones are still repaired. Empirical.
MIN_REPORTED_HOT_RATE = 1e-5
# No imaging sensor reaches this ratio of signal to noise standard deviation, so such data is noiseless. Empirical.
MAX_PHYSICAL_SNR = 5000
# Poisson counts with a standard deviation above this number of quantization steps are treated as Gaussian. Empirical.
MAX_POISSON_STD_IN_STEPS = 5
# Partial stripes are detected in segments of this many samples along a line. Empirical.
PARTIAL_STRIPE_SEGMENT_LENGTH = 7


@dataclass(frozen=True)
class NoiseModel:
    """Gaussian noise with variance `std**2 * (1 + signal_dependence * whitened signal)`."""

    std: np.ndarray  # (bands,) float64, in the file's units: at the band's mean signal
    signal_dependence: np.ndarray | None = None  # (bands, 1) float32; None if the variance is constant
    band_correlation: np.ndarray | None = None  # (bands, bands) float64; None if the bands' noise is independent
    spatial_correlation: float = 0.0  # between adjacent pixels
    # (bands,) float64 in [0, 1]: the fraction of the variance to remove. With few bands, the estimate can include fine
    # texture. None if factor analysis has enough bands to exclude that.
    removable_fraction: np.ndarray | None = None

    @property
    def is_shared_by_most_bands(self) -> bool:
        """Whether most adjacent bands share noise. A few interpolated bands do not make it so."""
        if self.band_correlation is None:
            return False
        return bool(np.median(np.diag(self.band_correlation, 1)) > MIN_SHARED_NOISE_CORRELATION)

    def compute_variance(self, signal: np.ndarray, band_indices: Indexer = FULL_SLICE) -> np.ndarray:
        """Return the whitened noise variance of each sample.

        Parameters
        ----------
        signal : (n, pixels) float32 array, the whitened signal in the bands `band_indices`.
        band_indices : the n bands of `signal`. By default, all.

        Returns
        -------
        (n, pixels) float32 array, or (n, 1) of ones if the noise is independent of the signal.
        """
        if self.signal_dependence is None:
            return np.ones((len(signal), 1), np.float32)
        variance = self.signal_dependence[band_indices] * signal
        variance += 1
        return np.maximum(variance, MIN_RELATIVE_VARIANCE, out=variance)

    def compute_mean_variance(self, loadings: np.ndarray, components: np.ndarray) -> np.ndarray:
        """Return each pixel's whitened noise variance, averaged over the bands, at the signal `loadings @ components`.

        Parameters
        ----------
        loadings : (bands, components) float32 array.
        components : (components, ...) float32 array.

        Returns
        -------
        float32 array with the shape of one component.
        """
        if self.signal_dependence is None:
            return np.ones(components.shape[1:], np.float32)
        component_slopes = (self.signal_dependence * loadings).mean(0)
        return np.maximum(1 + np.tensordot(component_slopes, components, 1), MIN_RELATIVE_VARIANCE)


class ValueRange(NamedTuple):
    """The extrema and the quantization of each band's raw values, in the file's units."""

    lower_bound: np.ndarray  # (bands,) float64: the minimum
    upper_bound: np.ndarray  # (bands,) float64: the maximum
    quantization_step: np.ndarray  # (bands,) float64: the smallest difference of two values; near 0 if continuous
    is_clipped: np.ndarray  # (2, bands) bool: whether several samples equal the lower bound, and the upper bound


@dataclass(frozen=True)
class DetectorArtifacts:
    """The stripes and dead lines of all columns, or of all rows. A field is None if there is no such artifact."""

    offset: np.ndarray | None = None  # (bands, lines) float64, in the file's units
    gain: np.ndarray | None = None  # (bands, lines) float32: the relative gain minus 1. Set together with `offset`
    dead_mask: np.ndarray | None = None  # (bands, lines) bool
    partial_stripe_mask: np.ndarray | None = None  # (bands, segments, lines) bool: the segment has a partial stripe

    @property
    def has_missing_samples(self) -> bool:
        return self.dead_mask is not None or self.partial_stripe_mask is not None

    def is_sample_missing(self, bands: np.ndarray, positions: np.ndarray, lines: np.ndarray) -> np.ndarray | bool:
        """Return whether single samples lie on a dead line or in a partial stripe, as an (n,) bool array or False.

        The arguments are (n,) int arrays of each sample's band, position along its line, and line.
        """
        is_dead = False if self.dead_mask is None else self.dead_mask[bands, lines]
        if self.partial_stripe_mask is None:
            return is_dead
        return is_dead | self.partial_stripe_mask[bands, positions // PARTIAL_STRIPE_SEGMENT_LENGTH, lines]

    def compute_missing_mask(self, positions: np.ndarray, lines: np.ndarray) -> np.ndarray:
        """Evaluate `is_sample_missing` in all bands on the grid of `positions` and `lines`, both 1-D int arrays.

        Return a bool array that broadcasts to (bands, positions, lines).
        """
        is_dead = np.zeros((1, 1, 1), bool) if self.dead_mask is None else self.dead_mask.take(lines, 1)[:, None]
        if self.partial_stripe_mask is None:
            return is_dead
        segments = positions // PARTIAL_STRIPE_SEGMENT_LENGTH
        return is_dead | self.partial_stripe_mask.take(lines, 2).take(segments, 1)

    def find_striped_bands(self, noise_std: np.ndarray) -> np.ndarray:
        """Return (bands,) bool: the stripes are large enough to report, given `noise_std` (bands,) in file units."""
        offset = np.zeros((1, 1)) if self.offset is None else self.offset
        has_large_std = offset.std(1) / MIN_REPORTED_STRIPE_STD > noise_std
        has_large_offset = abs(offset).max(1) / MIN_REPORTED_STRIPE_OFFSET > noise_std
        is_striped = has_large_std | has_large_offset
        if self.partial_stripe_mask is not None:
            is_striped |= self.partial_stripe_mask.any((1, 2))
        return is_striped


@dataclass(frozen=True)
class PatternNoise:
    """Oblique stripes, drifting stripes or periodic noise.

        pattern[b, r, c] = bin_values[b, bin_indices[r, c]] * amplitude[r, c]

    For stripes, a bin is a detector's trajectory or a segment of it. For periodic noise, it is a phase interval.
    """

    kind: str  # "stripes", "drifting stripes" or "ripple"
    angle_degrees: float  # of the stripes or wave crests, clockwise from the columns
    period: float | None  # in pixels; None for stripes
    bin_values: np.ndarray  # (bands, bins) float, in the file's units
    bin_indices: np.ndarray  # (rows, cols) int
    amplitude: np.ndarray  # (rows, cols) float32, with a mean square of 1; 0 in pixels without data

    def __str__(self) -> str:
        description = f"{self.kind} at {self.angle_degrees:.1f} degrees"
        return f"{description}, period {self.period:.2f} pixels" if self.period else description

    def evaluate_chunk(self, chunk: CubeChunk) -> np.ndarray:
        """Return the pattern in `chunk`, as a (bands, rows, cols) float array in the file's units."""
        values = self.bin_values.take(self.bin_indices[chunk.rows][:, chunk.cols], 1)
        values *= self.amplitude[chunk.rows][:, chunk.cols]
        return values

    def evaluate_samples(self, bands: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return the pattern at the samples that three (n,) int arrays index, as (n,) floats in the file's units."""
        return self.bin_values[bands, self.bin_indices[rows, cols]] * self.amplitude[rows, cols]

    @property
    def rms(self) -> np.ndarray:
        """(bands,) float64: the pattern's root mean square, in the file's units."""
        pixel_counts = np.bincount(self.bin_indices[self.amplitude > 0], minlength=self.bin_values.shape[1])
        return np.sqrt(self.bin_values**2 @ pixel_counts / max(pixel_counts.sum(), 1))


class WhitenedChunk(NamedTuple):
    """The result of `SceneModel.whiten_chunk`."""

    values: np.ndarray  # (bands, rows * cols) float32, whitened; 0 in missing samples and in pixels without data
    # (bands, rows * cols) bool: invalid samples of valid pixels, dead lines and partial stripes. None if there are none
    missing_mask: np.ndarray | None
    chunk: CubeChunk  # the raw input


@dataclass(frozen=True)
class SceneModel:
    """The fitted signal, noise and artifact parameters of one band group in one section."""

    mean: np.ndarray  # (bands,) float64, in the file's units
    noise: NoiseModel
    value_range: ValueRange
    subspace: Subspace
    prior: ComponentPrior
    columns: DetectorArtifacts = DetectorArtifacts()
    rows: DetectorArtifacts = DetectorArtifacts()
    impulses: ImpulseModel | None = None
    hot_rate: float = 0.0  # the fraction of samples that are isolated outliers
    patterns: tuple[PatternNoise, ...] = ()

    def __str__(self) -> str:
        dead_masks = (self.columns.dead_mask, self.rows.dead_mask)
        dead_line_count = sum(np.count_nonzero(mask) for mask in dead_masks if mask is not None)
        impulse_band_count = 0 if self.impulses is None else len(self.impulses.band_indices)
        scene_description = (
            f"{len(self.mean)} bands: {len(self.subspace.signal_variance)} components, "
            f"{np.count_nonzero(self.striped_bands)} striped bands, {dead_line_count} dead lines, "
            f"{impulse_band_count} bands with impulses, hot sample rate {self.hot_rate:.1g}"
        )
        noise_description = f"median noise standard deviation {np.median(self.noise.std):.3g}"
        if self.noise.signal_dependence is not None:
            noise_description += ", signal-dependent"
        if self.noise.band_correlation is not None:
            noise_description += ", correlated between bands"
        noise_description += f", correlation between pixels {self.noise.spatial_correlation:.2f}"
        return "; ".join([scene_description, noise_description, *map(str, self.patterns)])

    @property
    def striped_bands(self) -> np.ndarray:
        """(bands,) bool: the band has column, row or oblique stripes that are large enough to report."""
        noise_std = self.noise.std
        is_striped = self.columns.find_striped_bands(noise_std) | self.rows.find_striped_bands(noise_std)
        for pattern in self.patterns:
            if not pattern.period:
                is_striped |= pattern.rms > MIN_REPORTED_STRIPE_STD * noise_std
        return is_striped

    @property
    def is_noiseless(self) -> bool:
        """Whether the bands predict each other exactly, as they do after denoising, so regression measures no noise."""
        return bool(np.median(self.subspace.band_signal_variance) > MAX_PHYSICAL_SNR**2)

    @property
    def has_outliers(self) -> bool:
        """Whether there are impulses, or enough hot samples to report."""
        return self.impulses is not None or self.hot_rate > MIN_REPORTED_HOT_RATE

    @property
    def has_artifacts(self) -> bool:
        """Whether there are outliers, patterns, stripes or dead lines."""
        has_detector_artifacts = any(
            detectors.offset is not None or detectors.has_missing_samples for detectors in (self.columns, self.rows)
        )
        return self.has_outliers or bool(self.patterns) or has_detector_artifacts

    @cached_property
    def whitened_quantization_step(self) -> np.ndarray:
        """(bands, 1) float32. Outlier tests allow for it, so that a step or two is no outlier in a dim band."""
        return (self.value_range.quantization_step / self.noise.std).astype(np.float32)[:, None]

    @cached_property
    def whitened_poisson_step(self) -> np.ndarray:
        """(bands, 1) float32: `whitened_quantization_step` in bands of low Poisson counts, and 0 in the others."""
        poisson_variance = (self.mean - self.value_range.lower_bound) * self.value_range.quantization_step
        is_poisson = poisson_variance < 2 * self.noise.std**2
        has_low_counts = self.whitened_quantization_step[:, 0] > 1 / MAX_POISSON_STD_IN_STEPS
        return self.whitened_quantization_step * (is_poisson & has_low_counts)[:, None]

    @cached_property
    def whitened_limit(self) -> np.float32:
        """The magnitude at which `whiten_chunk` clips samples."""
        max_signal_std = np.sqrt(self.subspace.band_signal_variance.max(initial=0))
        return np.float32(WHITENED_LIMIT_NOISE_STDS + WHITENED_LIMIT_SIGNAL_STDS * max_signal_std)

    @property
    def max_abs_deviation(self) -> np.ndarray:
        """(bands,) float64: the largest distance of a raw value from the band's mean, in the file's units."""
        return np.maximum(self.value_range.upper_bound - self.mean, self.mean - self.value_range.lower_bound)

    @cached_property
    def may_overflow(self) -> bool:
        """Whether any sample of the section exceeds `whitened_limit` after whitening."""
        return bool((self.max_abs_deviation > self.whitened_limit * self.noise.std).any())

    @cached_property
    def dead_column_predictors(self) -> tuple[np.ndarray, np.ndarray]:
        """The linear predictor of each dead detector from the other bands of its column. Requires such detectors.

        Returns
        -------
        indices : (bands, cols) int: the row of `weights` for each dead detector.
        weights : (dead detectors, components) float32, for the projection of a spectrum whose dead samples are 0.
        """
        assert self.columns.dead_mask is not None
        dead_mask, basis = self.columns.dead_mask, self.prior.basis.astype(np.float64)
        indices = dead_mask.cumsum().reshape(dead_mask.shape) - 1
        weights = np.empty((np.count_nonzero(dead_mask), basis.shape[1]), np.float32)
        unweighted_hessian = np.diag(1 + DAMPING + 1 / self.prior.marginal_variance[:, 0].astype(np.float64))
        for col in np.flatnonzero(dead_mask.any(0)):
            dead_basis = basis[dead_mask[:, col]].T
            hessian = unweighted_hessian - dead_basis @ dead_basis.T
            weights[indices[dead_mask[:, col], col]] = np.linalg.solve(hessian, dead_basis).T
        return indices, weights

    def compute_dead_mask(self, chunk: CubeChunk) -> np.ndarray | None:
        """Return (bands, rows, cols) bool: the valid pixels' samples that lie on dead lines or in partial stripes.

        Return None if the model has neither.
        """
        if not self.columns.has_missing_samples and not self.rows.has_missing_samples:
            return None
        rows, cols = chunk.line_indices
        dead_mask = np.broadcast_to(self.columns.compute_missing_mask(rows, cols), chunk.raw_values.shape).copy()
        if self.rows.has_missing_samples:
            dead_mask |= self.rows.compute_missing_mask(cols, rows).swapaxes(1, 2)
        return dead_mask if chunk.pixel_mask.all() else dead_mask & chunk.pixel_mask

    def get_stripe_terms(self, chunk: CubeChunk) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the `DetectorArtifacts` (offset, gain) of the columns and then of the rows, if they have stripes.

        The arrays broadcast to the (bands, rows, cols) of `chunk`.
        """
        indexers = (np.s_[:, None, chunk.cols], np.s_[:, chunk.rows, None])
        return [
            (detectors.offset[indexer], detectors.gain[indexer])
            for detectors, indexer in zip((self.columns, self.rows), indexers, strict=True)
            if detectors.offset is not None and detectors.gain is not None
        ]

    def whiten_chunk(self, chunk: CubeChunk) -> WhitenedChunk:
        """Remove the patterns, the mean and the stripes from `chunk`, and divide by the noise standard deviation."""
        float_dtype = get_float_dtype(chunk.raw_values.dtype)
        values = chunk.raw_values.astype(float_dtype, order="C")
        for pattern in self.patterns:
            values -= pattern.evaluate_chunk(chunk)
        with np.errstate(invalid="ignore", over="ignore"):
            for operation, axis, table in self._whitening_steps[values.dtype == np.float32]:
                lines = (chunk.cols, chunk.rows)[axis] if table.shape[1] > 1 else FULL_SLICE
                operation(values, np.expand_dims(table[:, lines], 1 + axis), out=values)
            values = values.astype(np.float32, copy=False)
        chunk.fill_invalid_samples(values, 0)
        values = values.reshape(len(values), -1)
        if self.may_overflow:
            np.clip(values, -self.whitened_limit, self.whitened_limit, out=values)
        missing_mask = self.compute_dead_mask(chunk)
        invalid_mask = chunk.invalid_sample_mask
        if invalid_mask is not None:
            missing_mask = invalid_mask if missing_mask is None else missing_mask | invalid_mask
        if missing_mask is not None:
            missing_mask = missing_mask.reshape(values.shape)
            values.ravel()[np.flatnonzero(missing_mask)] = 0
        return WhitenedChunk(values, missing_mask, chunk)

    @cached_property
    def _whitening_steps(self) -> list[list[tuple[np.ufunc, int, np.ndarray]]]:
        """The operations that whiten a chunk, in float64 and then in float32.

        Each has an axis, 0 for the columns and 1 for the rows, and a (bands, lines) or (bands, 1) operand.
        """
        mean, inverse_std = self.mean[:, None], 1 / self.noise.std[:, None]
        steps: list[tuple[np.ufunc, int, np.ndarray]] = []
        for axis, detectors in enumerate((self.columns, self.rows)):
            if detectors.offset is None or detectors.gain is None:
                continue
            # The first direction's correction is folded into the whitening, which saves two passes over the chunk.
            shift = detectors.offset * inverse_std if steps else mean + detectors.offset
            scale = (1 if steps else inverse_std) / (1 + detectors.gain)
            steps += [(np.subtract, axis, shift)] + [(np.multiply, axis, scale)] * bool((scale != 1).any())
        steps = steps or [(np.subtract, 0, mean), (np.multiply, 0, inverse_std)]
        with np.errstate(over="ignore"):
            return [steps, [(operation, axis, table.astype(np.float32)) for operation, axis, table in steps]]

    def destripe_samples(
        self, raw_values: np.ndarray, bands: np.ndarray, rows: np.ndarray, cols: np.ndarray
    ) -> np.ndarray:
        """Remove the stripes and patterns from single samples.

        Parameters
        ----------
        raw_values : (n,) array, in the file's units.
        bands, rows, cols : (n,) int arrays of each sample's modeled band, and of its row and column in the section.

        Returns
        -------
        (n,) float64 array in the file's units, NaN on dead lines and in partial stripes.
        """
        pattern_values = sum(pattern.evaluate_samples(bands, rows, cols) for pattern in self.patterns)
        centered = raw_values - self.mean[bands] - pattern_values
        for detectors, positions, lines in ((self.columns, rows, cols), (self.rows, cols, rows)):
            if detectors.offset is not None and detectors.gain is not None:
                centered = (centered - detectors.offset[bands, lines]) / (1 + detectors.gain[bands, lines])
            centered = np.where(detectors.is_sample_missing(bands, positions, lines), np.nan, centered)
        return centered + self.mean[bands]
