"""Validity masks. Invalid samples are excluded from every statistic, and are written to the output unchanged.

A sample is one band of one pixel. It is invalid if the file declares it so (no-data value, mask, NaN), or if it is
detected as undeclared fill. "Stored units" are the file's numbers, before any scale and offset.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from hsiclean.core.band_fill import (
    ConstantRegion,
    detect_constant_regions,
    dilate_geodesically,
    find_constant_windows,
)
from hsiclean.core.images import dilate_mask

# Selects rows or columns: a slice with step 1, or an integer array of indices.
Indexer = slice | np.ndarray
FULL_SLICE = slice(None)

# The number of bands on which two spectra are compared for equality. Empirical.
MAX_COMPARED_BANDS = 16
# A constant spectrum is fill if it covers a square of this many pixels a side, or an edge line with more than
# MIN_FILL_LINE_LENGTH pixels. Noise does not repeat so often in all bands, except at very low counts. Empirical.
FILL_WINDOW_SIZE = 5
MIN_FILL_LINE_LENGTH = 9
# With fewer bands, a valid pixel can by chance be spectrally flat, or equal to the fill spectrum. Empirical.
MIN_DISCRIMINATING_BANDS = 8
# A spectrum may be scene content if more than MAX_NEAR_MATCH_FRACTION of the other pixels equal it in about
# NEAR_MATCH_BAND_FRACTION of the bands or more. Both are empirical.
MAX_NEAR_MATCH_FRACTION = 0.005
NEAR_MATCH_BAND_FRACTION = 0.75
# In a single band, that holds if over this fraction of the greater samples have the next value. Poisson counts with a
# mean of up to 3.5 do.
MIN_SINGLE_COUNT_FRACTION = 0.1
# A constant region of such a spectrum is fill only if chance would give at most this many constant windows in the
# cube, which bounds the false-alarm probability per cube.
MAX_EXPECTED_CHANCE_WINDOWS = 0.01
# The most frequent fill spectrum is found among at most this many fill pixels, which bounds the cost of the sort.
MAX_SAMPLED_FILL_PIXELS = 500
# The fill value that many products use without declaring it.
CONVENTIONAL_FILL_VALUE = -9999
# That value is data in a band where more than this fraction of the other samples are below half of it. Empirical.
MAX_LARGE_NEGATIVE_FRACTION = 0.01
# Floats of greater magnitude are fill values, such as -1.23e34 or the lowest float32.
MAX_VALID_MAGNITUDE = 1e30
# Pixels are copied as slices if their runs have at least this mean length. Empirical.
MIN_MEAN_RUN_LENGTH = 8


class CubeChunk(NamedTuple):
    """The selected rows and columns of a `MaskedCube`, in the bands to denoise. The arrays may be views."""

    raw_values: np.ndarray  # (bands, rows, cols), in the cube's dtype and stored units
    # (bands, rows, cols) bool, True for the invalid samples of valid pixels; None if there are none
    invalid_sample_mask: np.ndarray | None
    pixel_mask: np.ndarray  # (rows, cols) bool, True where the pixel has data
    rows: Indexer  # the chunk's rows in the cube
    cols: Indexer  # the chunk's columns in the cube

    @property
    def line_indices(self) -> list[np.ndarray]:
        """The chunk's row and column indices in the cube: a (rows,) and a (cols,) integer array."""
        row_count, col_count = self.pixel_mask.shape
        return [_expand_indexer(self.rows, row_count), _expand_indexer(self.cols, col_count)]

    @property
    def valid_mask(self) -> np.ndarray:
        """(bands, rows, cols) bool array, True for valid samples. It may be a read-only view."""
        if self.invalid_sample_mask is None:
            return np.broadcast_to(self.pixel_mask, self.raw_values.shape)
        return self.pixel_mask & ~self.invalid_sample_mask

    def select_rows(self, rows: Indexer) -> "CubeChunk":
        """Return the chunk restricted to `rows`, which are relative to this chunk."""
        invalid_sample_mask = None if self.invalid_sample_mask is None else self.invalid_sample_mask[:, rows]
        row_indices = self.line_indices[0][rows]
        return CubeChunk(self.raw_values[:, rows], invalid_sample_mask, self.pixel_mask[rows], row_indices, self.cols)

    def to_float(self) -> np.ndarray:
        """Return a C-contiguous (bands, rows, cols) float copy in stored units, with NaN for invalid samples."""
        values = self.raw_values.astype(get_float_dtype(self.raw_values.dtype), order="C")
        self.fill_invalid_samples(values, np.nan)
        return values

    def fill_invalid_samples(self, values: np.ndarray, fill_values: np.ndarray | float) -> None:
        """Set the invalid samples of `values` (bands, rows, cols) to `fill_values`, a scalar or such an array."""
        if self.invalid_sample_mask is not None:
            np.copyto(values, fill_values, where=self.invalid_sample_mask)
        for pixels in iter_pixel_runs(~self.pixel_mask):
            values[:, *pixels] = fill_values[:, *pixels] if isinstance(fill_values, np.ndarray) else fill_values


@dataclass(frozen=True)
class MaskedCube:
    """A cube with its validity masks and the selection of bands to denoise."""

    cube: np.ndarray  # (all bands, rows, cols), of any real dtype, in stored units
    band_indices: np.ndarray  # (bands,) int, ascending: the bands of `cube` to denoise
    pixel_mask: np.ndarray  # (rows, cols) bool, True where the pixel has data
    # (all bands, rows, cols) bool, True for the invalid samples of valid pixels; None if there are none
    invalid_sample_mask: np.ndarray | None
    band_has_data: np.ndarray  # (all bands,) bool, False where every sample of the band is declared invalid
    # Valid samples that the output must reproduce. They refer to the cube that `create_masked_cube` received.
    clipped_regions: tuple[ConstantRegion, ...] = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        """(bands, rows, cols), counting only the bands to denoise."""
        row_count, col_count = self.pixel_mask.shape
        return len(self.band_indices), row_count, col_count

    def find_valid_lines(self, axis: int) -> np.ndarray:
        """Return the (lines,) integer indices of the rows (`axis` 0) or columns (`axis` 1) that have a valid pixel."""
        return np.flatnonzero(self.pixel_mask.any(1 - axis))

    def get_chunk(self, rows: Indexer, cols: Indexer = FULL_SLICE) -> CubeChunk:
        """Return the samples at the intersections of `rows` and `cols`, in the bands to denoise."""
        first_band, last_band = self.band_indices[0], self.band_indices[-1]

        def select_pixels(array: np.ndarray) -> np.ndarray:
            # A slice gives a view, so it is applied before an index array, which makes a copy.
            if isinstance(cols, slice):
                return array[..., cols][..., rows, :]
            return array[..., rows, :][..., cols]

        def select_samples(array: np.ndarray) -> np.ndarray:
            band_range = select_pixels(array[first_band : last_band + 1])
            if len(band_range) == len(self.band_indices):
                return band_range
            return band_range[self.band_indices - first_band]

        invalid_sample_mask = None if self.invalid_sample_mask is None else select_samples(self.invalid_sample_mask)
        invalid_sample_mask = _drop_if_all_false(invalid_sample_mask)
        return CubeChunk(select_samples(self.cube), invalid_sample_mask, select_pixels(self.pixel_mask), rows, cols)

    def select_bands(self, selection: np.ndarray) -> "MaskedCube":
        """Restrict the bands to denoise. `selection` is a (bands,) bool mask or an index array into `band_indices`."""
        return replace(self, band_indices=self.band_indices[selection])

    def restore_clipped_regions(self) -> None:
        """Write the input's values back to the clipped regions of `cube`, after it was denoised in place."""
        for region in self.clipped_regions:
            self.cube[region.band_index, region.mask] = region.value


def iter_pixel_runs(mask: np.ndarray) -> Iterator[tuple[Indexer | int, Indexer]]:
    """Yield (rows, cols) indexers that together select the True pixels of a (rows, cols) `mask`.

    Long runs within a row, such as the margins of a footprint, become slices, which are faster to copy.
    """
    if not mask.any():
        return
    rows, cols = np.diff(mask, prepend=False, append=False).nonzero()
    if rows.size // 2 * MIN_MEAN_RUN_LENGTH > np.count_nonzero(mask):
        rows, cols = mask.nonzero()
        yield rows, cols
        return
    for row, start, stop in zip(rows[::2].tolist(), cols[::2].tolist(), cols[1::2].tolist(), strict=True):
        yield row, slice(start, stop)


def get_float_dtype(dtype: np.dtype) -> np.dtype:
    """Return float32 if it represents every value of `dtype` exactly, and otherwise float64 or a wider `dtype`."""
    return np.promote_types(dtype, np.float32)


def is_representable(dtype: np.dtype, value: float) -> bool:
    """Return whether `value` is in the range of `dtype` and, for an integer type, is an integer."""
    if dtype.kind == "f":
        # The tolerance admits the type's limit after rounding to the decimal digits of a header.
        return not np.isfinite(value) or abs(value) <= float(np.finfo(dtype).max) * (1 + 1e-6)
    return float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def find_declared_invalid(cube: np.ndarray, nodata: float | None, valid_mask: np.ndarray | None) -> np.ndarray | None:
    """Find the samples that equal `nodata`, are masked, are not finite, or exceed `MAX_VALID_MAGNITUDE`.

    Parameters
    ----------
    cube : array of any shape and real dtype, in stored units.
    nodata : the no-data value, if there is one.
    valid_mask : bool array that broadcasts to `cube`, True where valid; or None.

    Returns
    -------
    Bool array with the shape of `cube`, True for invalid samples, or None if all are valid.
    """
    invalid_masks = []
    if cube.dtype.kind == "f":
        limit = min(MAX_VALID_MAGNITUDE, float(np.finfo(cube.dtype).max))
        # NaN fails every comparison, so both tests treat it as out of range.
        if not -limit <= cube.min() <= cube.max() <= limit:
            invalid_masks.append(~((cube >= -limit) & (cube <= limit)))
    if nodata is not None and is_representable(cube.dtype, nodata):
        invalid_masks.append(cube == cube.dtype.type(nodata))
    if valid_mask is not None:
        invalid_masks.append(np.broadcast_to(~valid_mask, cube.shape))
    return _drop_if_all_false(_combine_masks(*invalid_masks))


def create_masked_cube(
    cube: np.ndarray,
    nodata: float | None = None,
    valid_mask: np.ndarray | None = None,
    passthrough_bands: np.ndarray | None = None,
) -> MaskedCube:
    """Mask the declared invalid samples and the undeclared fill of `cube`.

    Parameters
    ----------
    cube : (bands, rows, cols) array of any real dtype, in stored units. It is not copied.
    nodata : the no-data value, if there is one.
    valid_mask : bool array that broadcasts to `cube`, True where valid; or None.
    passthrough_bands : (bands,) bool array, True for the bands that are not to be denoised; or None.
    """
    declared_mask = find_declared_invalid(cube, nodata, valid_mask)
    band_has_data = np.ones(len(cube), bool) if declared_mask is None else ~np.asarray(declared_mask.all((1, 2)))
    band_mask = band_has_data if passthrough_bands is None else band_has_data & ~passthrough_bands
    band_indices = np.flatnonzero(band_mask)
    if not band_indices.size:
        return MaskedCube(cube, band_indices, np.zeros(cube.shape[1:], bool), None, band_has_data)
    pixel_mask = ~_detect_fill_pixels(subsample_bands(cube, band_indices))
    undeclared_mask = None if nodata == CONVENTIONAL_FILL_VALUE else _detect_conventional_fill(cube, pixel_mask)
    invalid_mask = _combine_masks(declared_mask, undeclared_mask)
    regions = detect_constant_regions(cube, band_mask, pixel_mask, invalid_mask)
    clipped_regions = tuple(region for region in regions if region.is_clipped)
    fill_regions = [region for region in regions if not region.is_clipped]
    invalid_mask = _combine_masks(invalid_mask, _render_regions(fill_regions, cube.shape))
    if invalid_mask is None:
        return MaskedCube(cube, band_indices, pixel_mask, None, band_has_data, clipped_regions)
    invalid_mask = np.require(invalid_mask, requirements="W")  # a broadcast view is read-only
    pixel_mask &= ~invalid_mask.all(0, where=band_mask[:, None, None])
    # The sample mask omits what `pixel_mask` and `band_has_data` already record.
    invalid_mask &= pixel_mask
    invalid_mask[~band_has_data] = False
    return MaskedCube(cube, band_indices, pixel_mask, _drop_if_all_false(invalid_mask), band_has_data, clipped_regions)


def subsample_bands(cube: np.ndarray, band_indices: np.ndarray) -> np.ndarray:
    """Select enough evenly spaced bands to test two spectra for equality.

    Parameters
    ----------
    cube : (all bands, rows, cols) array.
    band_indices : (bands,) integer array, the bands to select from.

    Returns
    -------
    (min(bands, MAX_COMPARED_BANDS), rows, cols) copy, with the dtype and units of `cube`.
    """
    positions = np.linspace(0, band_indices.size - 1, min(band_indices.size, MAX_COMPARED_BANDS)).astype(int)
    return cube[band_indices[positions]]


def _expand_indexer(indexer: Indexer, length: int) -> np.ndarray:
    if isinstance(indexer, slice):
        return (indexer.start or 0) + np.arange(length)
    return indexer


def _combine_masks(*optional_masks: np.ndarray | None) -> np.ndarray | None:
    """Return the union of the masks that are not None, or None if there is none. A single mask is not copied."""
    masks = [mask for mask in optional_masks if mask is not None]
    return reduce(np.logical_or, masks) if masks else None


def _render_regions(regions: list[ConstantRegion], shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the (bands, rows, cols) mask of `regions`, or None if the list is empty."""
    if not regions:
        return None
    mask = np.zeros(shape, bool)
    for region in regions:
        mask[region.band_index] |= region.mask
    return mask


def _drop_if_all_false(mask: np.ndarray | None) -> np.ndarray | None:
    return mask if mask is not None and mask.any() else None


def _detect_fill_pixels(cube: np.ndarray) -> np.ndarray:
    """Return the (rows, cols) mask of undeclared fill in a (bands, rows, cols) result of `subsample_bands`."""
    fill_mask = _find_constant_regions(cube)
    has_enough_bands = len(cube) >= MIN_DISCRIMINATING_BANDS
    if fill_mask.any():
        fill_spectrum = _find_modal_spectrum(cube, fill_mask)[:, None, None]
        sample_matches = cube == fill_spectrum
        pixel_matches = sample_matches.all(0)
        if _has_many_near_matches(sample_matches) if len(cube) > 1 else _has_low_counts(cube, fill_spectrum):
            # At low counts, a region of zeros is fill only if the zeros outside it could not have formed it by chance.
            return fill_mask & ~pixel_matches if _is_explained_by_chance(fill_mask, pixel_matches) else fill_mask
        fill_mask |= pixel_matches if has_enough_bands else dilate_geodesically(fill_mask, pixel_matches)
    if has_enough_bands:
        equals_first_band = cube == cube[0]
        flat_spectrum_mask = equals_first_band.all(0)
        if flat_spectrum_mask.any() and not _has_many_near_matches(equals_first_band):
            fill_mask |= flat_spectrum_mask
    return fill_mask


def _find_constant_regions(cube: np.ndarray) -> np.ndarray:
    """Return the (rows, cols) mask of squares with a constant spectrum, and of constant lines at the image edges."""
    constant_mask = np.zeros(cube.shape[1:], bool)
    if min(constant_mask.shape) >= FILL_WINDOW_SIZE:
        is_window_constant = find_constant_windows(cube, FILL_WINDOW_SIZE)
        if is_window_constant.any():
            constant_mask = dilate_mask(is_window_constant, FILL_WINDOW_SIZE, FILL_WINDOW_SIZE - 1)
    # Rows first, and then columns through transposed views.
    for line_masks, lines in ((constant_mask, cube), (constant_mask.T, cube.swapaxes(1, 2))):
        if lines.shape[2] > MIN_FILL_LINE_LENGTH:
            for direction in (1, -1):
                line_masks[::direction][: _count_leading_constant_lines(lines[:, ::direction])] = True
    return constant_mask


def _count_leading_constant_lines(lines: np.ndarray) -> int:
    """Count the lines of a (bands, lines, pixels) array before the first one whose spectrum varies."""
    for index, line in enumerate(lines.swapaxes(0, 1)):
        if (line != line[:, :1]).any():
            return index
    return lines.shape[1]


def _find_modal_spectrum(cube: np.ndarray, region_mask: np.ndarray) -> np.ndarray:
    """Return the most frequent (bands,) spectrum in a regular sample of the pixels of `region_mask`."""
    pixel_indices = np.flatnonzero(region_mask)
    stride = 1 + pixel_indices.size // MAX_SAMPLED_FILL_PIXELS
    sampled_spectra = cube.reshape(len(cube), -1)[:, pixel_indices[::stride]]
    unique_spectra, counts = np.unique(sampled_spectra, axis=1, return_counts=True)
    return unique_spectra[:, counts.argmax()]


def _has_many_near_matches(sample_matches: np.ndarray) -> bool:
    """Return whether many pixels match a spectrum in most bands but not in all, as they do in a low-count scene.

    `sample_matches` is a (bands, rows, cols) bool array, True where the sample equals that of the spectrum.
    """
    band_count = len(sample_matches)
    match_counts = sample_matches.sum(0, np.uint8)
    partial_match_counts = match_counts[match_counts < band_count]
    near_match_count = np.count_nonzero(partial_match_counts >= NEAR_MATCH_BAND_FRACTION * band_count - 0.5)
    return near_match_count > MAX_NEAR_MATCH_FRACTION * partial_match_counts.size


def _has_low_counts(image: np.ndarray, zero_level: np.ndarray) -> bool:
    """Return whether many of the samples above `zero_level` have the lowest of their values, as single photons do."""
    counts = image[image > zero_level]
    return bool(counts.size and np.mean(counts == counts.min()) > MIN_SINGLE_COUNT_FRACTION)


def _is_explained_by_chance(region_mask: np.ndarray, pixel_matches: np.ndarray) -> bool:
    """Return whether independent matches, at their rate outside `region_mask`, could form a constant window."""
    if region_mask.all():
        return True
    match_probability = pixel_matches[~region_mask].mean()
    expected_window_count = match_probability ** (FILL_WINDOW_SIZE**2) * region_mask.size
    return expected_window_count > MAX_EXPECTED_CHANCE_WINDOWS


def _detect_conventional_fill(cube: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray | None:
    """Return the mask of samples at `CONVENTIONAL_FILL_VALUE` in bands whose data are far above it, or None."""
    if not is_representable(cube.dtype, CONVENTIONAL_FILL_VALUE) or cube.min() > CONVENTIONAL_FILL_VALUE:
        return None
    fill_value = cube.dtype.type(CONVENTIONAL_FILL_VALUE)
    regions = []
    for band_index, image in enumerate(cube):
        candidate_mask = image == fill_value
        candidate_mask &= pixel_mask
        if candidate_mask.any():
            other_values = image[pixel_mask & ~candidate_mask]
            large_negative_count = np.count_nonzero(other_values < CONVENTIONAL_FILL_VALUE / 2)
            if large_negative_count <= MAX_LARGE_NEGATIVE_FRACTION * other_values.size:
                regions.append(ConstantRegion(band_index, fill_value, candidate_mask, is_clipped=False))
    return _render_regions(regions, cube.shape)
