"""`hsiclean compare`: quality metrics of one file against a reference, accumulated section by section."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hsiclean.core.masks import MAX_VALID_MAGNITUDE
from hsiclean.core.parallel import ThreadPool, count_usable_cores, create_thread_pool
from hsiclean.core.tiles import Tile
from hsiclean.core.urls import SourceName, parse_source
from hsiclean.core.windows import Window
from hsiclean.errors import InputError, UsageError
from hsiclean.evaluation.metrics import compute_psnr, compute_spectral_angles, compute_ssim_map
from hsiclean.io import Metadata, Reader, open_raster
from hsiclean.io.common.paths import has_named_variables
from hsiclean.pipeline.section_plan import plan_sections

# Two geotransforms are equal if no coefficient differs by more than this fraction of the pixel size. Empirical.
TRANSFORM_TOLERANCE = 0.01


@dataclass(frozen=True)
class BandScore:
    """The metrics of one band. Field names are JSON keys. A metric is None if the band has too few valid samples."""

    band: int  # counted from 1
    wavelength_nm: float | None
    samples: int  # the number that are valid in both files
    psnr: float | None  # in dB
    ssim: float | None
    rmse: float | None  # in stored values


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_files`. Field names are JSON keys."""

    psnr: float  # in dB: the mean over the bands that differ, or infinite if none does
    ssim: float | None  # the mean over bands
    sam: float | None  # the spectral angle in degrees, averaged over pixels
    psnr_pooled: float  # in dB, from the mean squared error of all samples
    rmse: float  # in stored values
    peak: float  # the data range for PSNR and SSIM, in stored values
    samples: int  # the number that are valid in both files
    compared_bands: int
    identical_bands: int
    notes: list[str]
    by_band: list[BandScore]

    def as_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints. JSON has no infinity, so an infinite PSNR becomes None."""

        def replace_infinities(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: None if value == math.inf else value for name, value in items}

        return asdict(self, dict_factory=replace_infinities)

    def format_summary(self) -> str:
        """Format the metrics of the whole cube, one per line."""
        identical_text = f", {self.identical_bands} of them identical" if self.identical_bands else ""
        return (
            f"PSNR  {self.psnr:.2f} dB (peak {self.peak:.6g})\n"
            f"SSIM  {_format_optional(self.ssim, '.4f')}\n"
            f"SAM   {_format_optional(self.sam, '.3f')} degrees\n"
            f"RMSE  {self.rmse:.6g}\n"
            f"over {self.samples:,} samples in {self.compared_bands} of {len(self.by_band)} bands{identical_text}"
        )

    def format_band_table(self) -> str:
        """Format the metrics as a table with one row per band."""
        format_specs = {"band": "d", "wavelength_nm": ".1f", "psnr": ".2f", "ssim": ".4f", "rmse": ".6g"}
        rows = [["band", "nm", "PSNR", "SSIM", "RMSE"]]
        for score in self.by_band:
            rows.append([_format_optional(getattr(score, name), spec) for name, spec in format_specs.items()])
        return "\n".join(" ".join(f"{cell:>11}" for cell in row) for row in rows)


def _format_optional(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)


def compare_files(
    estimate: SourceName,
    reference: SourceName,
    *,
    peak: float | None = None,
    nodata: float | None = None,
    variable: str | None = None,
    reference_variable: str | None = None,
    axes: str | None = None,
    threads: int | None = None,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Comparison:
    """Compute PSNR, SSIM, spectral angle and RMSE over the samples that are valid in both files.

    Parameters
    ----------
    estimate, reference : the files. Their cubes must have the same shape. Stored values are compared.
    peak : the data range for PSNR and SSIM. By default, the range of the reference, extended to include 0.
    nodata : the no-data value of a file that declares none.
    variable, reference_variable : the name of the cube in each file. `variable` is the default for both.
    axes : the axis order of a bare array, such as "rows,cols,bands".
    threads : the maximum number of threads. By default, all usable cores.
    progress : called after each section with the completed fraction, from 0 to 1.
    """
    if peak is not None and not 1 / MAX_VALID_MAGNITUDE < peak < MAX_VALID_MAGNITUDE:
        raise UsageError(f"peak must be between {1 / MAX_VALID_MAGNITUDE:g} and {MAX_VALID_MAGNITUDE:g}, not {peak}.")
    threads = threads or count_usable_cores()
    estimate, reference = parse_source(estimate), parse_source(reference)
    if has_named_variables(reference):
        reference_variable = reference_variable or variable
        if not has_named_variables(estimate):
            variable = None
    with (
        open_raster(estimate, variable, axes=axes, threads=threads) as estimate_reader,
        open_raster(reference, reference_variable or None, axes=axes, threads=threads) as reference_reader,
        create_thread_pool(threads) as pool,
    ):
        shape = reference_reader.metadata.shape
        if estimate_reader.metadata.shape != shape:
            raise InputError(
                f"{estimate} has {_format_shape(estimate_reader.metadata.shape)}, "
                f"and {reference} has {_format_shape(shape)}. The shapes must match."
            )
        # Sections are sized for float64, so that one section of each file fits in the memory budget.
        tiles = plan_sections(shape, np.dtype(np.float64))
        accumulator = _MetricAccumulator(shape[0], peak or _compute_data_range(reference_reader, tiles, nodata))
        for completed_count, tile in enumerate(tiles, 1):
            accumulator.add_section(
                *_read_common_samples(estimate_reader, reference_reader, tile.read_window, nodata),
                tile.core_slices,
                pool,
            )
            progress(completed_count / len(tiles))
    if not accumulator.has_samples:
        raise InputError(f"no sample is valid in both {estimate} and {reference}.")
    notes = _describe_metadata_differences(estimate_reader.metadata, reference_reader.metadata)
    return accumulator.create_comparison(reference_reader.metadata.get_wavelengths_nm(), notes)


def _format_shape(shape: tuple[int, int, int]) -> str:
    bands, rows, cols = shape
    return f"{bands} bands of {cols} x {rows} pixels"


def _read_common_samples(
    estimate_reader: Reader, reference_reader: Reader, window: Window, nodata: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return both cubes, zeroed where either is invalid, and the mask of the samples that are valid in both."""
    estimate, estimate_invalid_mask = estimate_reader.read_with_invalid_mask(window, nodata)
    reference, reference_invalid_mask = reference_reader.read_with_invalid_mask(window, nodata)
    invalid_mask = estimate_invalid_mask | reference_invalid_mask
    for cube in (estimate, reference):
        np.copyto(cube, 0, where=invalid_mask)
    return estimate, reference, ~invalid_mask


def _compute_data_range(reader: Reader, tiles: list[Tile], nodata: float | None) -> float:
    """Return the range of the valid values and zero, which is the maximum of non-negative data. 1 if all are zero."""
    minimum = maximum = 0.0
    for tile in tiles:
        cube, invalid_mask = reader.read_with_invalid_mask(tile.core_window, nodata)
        np.copyto(cube, 0, where=invalid_mask)
        minimum = min(minimum, float(cube.min()))
        maximum = max(maximum, float(cube.max()))
    return (maximum - minimum) or 1.0


def _describe_metadata_differences(first: Metadata, second: Metadata) -> list[str]:
    def get_gains_and_offsets(metadata: Metadata) -> np.ndarray:
        gains = np.array(metadata.scales or 1.0) / (metadata.reflectance_scale_factor or 1)
        return np.column_stack(np.broadcast_arrays(gains, metadata.offsets or 0.0))

    notes = []
    if not np.allclose(get_gains_and_offsets(first), get_gains_and_offsets(second), atol=0):
        notes.append("the files declare different gains or offsets, but their stored values were compared.")
    if first.transform is not None and second.transform is not None:
        transforms = np.array([first.transform[:6], second.transform[:6]])
        pixel_size = abs(transforms[:, :2]).max()
        if np.ptp(transforms, axis=0).max() > TRANSFORM_TOLERANCE * pixel_size:
            notes.append("the files have different geotransforms, but were compared pixel by pixel.")
    return notes


class _MetricAccumulator:
    def __init__(self, band_count: int, peak: float) -> None:
        self._peak = peak
        # The columns are the sample count, the squared error, the SSIM window count and the SSIM, each summed.
        self._band_sums = np.zeros((band_count, 4))
        self._angle_count = 0
        self._angle_sum = 0.0

    @property
    def has_samples(self) -> bool:
        return bool(self._band_sums[:, 0].any())

    def add_section(
        self,
        estimate: np.ndarray,
        reference: np.ndarray,
        valid_mask: np.ndarray,
        core_slices: tuple[slice, slice],
        pool: ThreadPool,
    ) -> None:
        """Add the core of a section. The arrays are (bands, rows, cols), and include a halo for the SSIM windows."""

        def compute_band_sums(band: int) -> tuple[Any, ...]:
            sample_count = np.count_nonzero(valid_mask[band][core_slices])
            if not sample_count:
                return 0, 0, 0, 0
            estimate_image = estimate[band].astype(np.float64, order="C")
            reference_image = reference[band].astype(np.float64, order="C")
            ssim = compute_ssim_map(estimate_image, reference_image, valid_mask[band], self._peak)[core_slices]
            squared_error = np.sum((estimate_image - reference_image)[core_slices] ** 2)
            return sample_count, squared_error, np.count_nonzero(~np.isnan(ssim)), np.nansum(ssim)

        self._band_sums += pool.map(compute_band_sums, range(len(estimate)))
        angles = compute_spectral_angles(estimate[:, *core_slices], reference[:, *core_slices])
        self._angle_count += int(np.count_nonzero(~np.isnan(angles)))
        self._angle_sum += float(np.nansum(angles))

    def create_comparison(self, wavelengths_nm: np.ndarray | None, notes: list[str]) -> Comparison:
        scores = [self._score_band(band, wavelengths_nm) for band in range(len(self._band_sums))]
        sample_count, squared_error = self._band_sums[:, :2].sum(0).tolist()
        compared_band_count = sum(score.samples > 0 for score in scores)
        mean_psnr = _average_ignoring_none(score.psnr for score in scores if score.rmse)
        has_angles = self._angle_count > 0 and compared_band_count > 1
        return Comparison(
            psnr=math.inf if mean_psnr is None else mean_psnr,
            ssim=_average_ignoring_none(score.ssim for score in scores),
            sam=self._angle_sum / self._angle_count if has_angles else None,
            psnr_pooled=compute_psnr(squared_error / sample_count, self._peak),
            rmse=math.sqrt(squared_error / sample_count),
            peak=self._peak,
            samples=int(sample_count),
            compared_bands=compared_band_count,
            identical_bands=sum(score.rmse == 0 for score in scores),
            notes=notes,
            by_band=scores,
        )

    def _score_band(self, band: int, wavelengths_nm: np.ndarray | None) -> BandScore:
        sample_count, squared_error, window_count, ssim_sum = self._band_sums[band].tolist()
        wavelength_nm = math.nan if wavelengths_nm is None else float(wavelengths_nm[band])
        return BandScore(
            band=band + 1,
            wavelength_nm=wavelength_nm if math.isfinite(wavelength_nm) else None,
            samples=int(sample_count),
            psnr=compute_psnr(squared_error / sample_count, self._peak) if sample_count else None,
            ssim=ssim_sum / window_count if window_count else None,
            rmse=math.sqrt(squared_error / sample_count) if sample_count else None,
        )


def _average_ignoring_none(values: Iterable[float | None]) -> float | None:
    numbers = [value for value in values if value is not None]
    return sum(numbers) / len(numbers) if numbers else None
