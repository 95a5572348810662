"""Spatial and spectral subsets of a cube: parsing of `--bands`, and a reader for the subset."""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from hsiclean.core.formatting import format_value_range
from hsiclean.core.tiles import plan_tiles
from hsiclean.core.windows import Window
from hsiclean.errors import InputError, UsageError
from hsiclean.io.common.base import Reader
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.geolocation import GeometryLookupTable
from hsiclean.io.metadata.map_info import shift_transform

_OPTIONAL_NUMBER = r"(\d+\.?\d*|\.\d+)?"
_OPTIONAL_UNIT = r"\s*(nm|[uµμ]m)?\s*"
# Groups: lower bound, its unit, separator, upper bound, its unit.
_BAND_RANGE_PATTERN = re.compile(
    rf"{_OPTIONAL_NUMBER}{_OPTIONAL_UNIT}(?:([-:\N{{EN DASH}}])\s*{_OPTIONAL_NUMBER}{_OPTIONAL_UNIT})?", re.IGNORECASE
)
# The memory budget and the height of one chunk, which is read with all bands before the subset is selected.
_MAX_CHUNK_BYTES = 64 << 20
_CHUNK_ROW_COUNT = 128


class BandRange(NamedTuple):
    """One item of `--bands`. The bounds are inclusive: band numbers from 1, or wavelengths in nm."""

    low: float
    high: float  # infinite for an open range
    is_wavelength: bool
    text: str  # the item as the user wrote it


def parse_band_ranges(bands: str | Iterable[int]) -> list[BandRange]:
    """Parse band numbers from 1, or a value of `--bands` such as "1-50,60,200-" or "400-900nm,1.5-1.75um,2200nm"."""
    is_text = isinstance(bands, str)
    items = bands.split(",") if isinstance(bands, str) else map(str, bands)
    band_ranges = []
    for text in map(str.strip, items):
        # Without the check for digits, the number -3 would parse as the open range "-3".
        band_range = _parse_band_range(text) if is_text or text.isdecimal() else None
        if band_range is None:
            raise UsageError(
                f"invalid --bands item {text!r}. Use band numbers from 1 or wavelengths, "
                "such as 1-50,60 or 400-900nm,2.2um."
            )
        band_ranges.append(band_range)
    if not band_ranges:
        raise UsageError("--bands is empty. Select at least one band.")
    return band_ranges


def _parse_band_range(text: str) -> BandRange | None:
    """Parse one item of `--bands`, or return None if it is invalid. A single unit applies to both bounds."""
    match = _BAND_RANGE_PATTERN.fullmatch(text)
    if not match:
        return None
    low_text, low_unit, separator, high_text, high_unit = match.groups()
    if not separator:
        high_text = low_text
    if not low_text and not high_text:
        return None
    low = _parse_bound(low_text, low_unit or high_unit) if low_text else 1.0
    high = _parse_bound(high_text, high_unit or low_unit) if high_text else np.inf
    is_wavelength = bool(low_unit or high_unit)
    is_band_number = low >= 1 and "." not in text
    if low > high or not (is_wavelength or is_band_number):
        return None
    return BandRange(low, high, is_wavelength, text)


def _parse_bound(number_text: str, unit: str | None) -> float:
    """Parse a band number, or a wavelength in nm or micrometers. Wavelengths are returned in nm."""
    is_micrometers = unit is not None and unit.lower() != "nm"
    return float(number_text) * (1000 if is_micrometers else 1)


def _resolve_band_indices(band_ranges: Iterable[BandRange], metadata: Metadata, source_name: object) -> np.ndarray:
    """Return the sorted indices, from 0, of the bands that any of `band_ranges` selects."""
    band_count = metadata.shape[0]
    centers_nm = metadata.get_wavelengths_nm()
    is_selected = np.zeros(band_count, bool)
    for band_range in band_ranges:
        low, high, is_wavelength, text = band_range
        if is_wavelength:
            is_selected[_match_wavelengths(band_range, centers_nm, source_name)] = True
            continue
        if low > band_count or (np.isfinite(high) and high > band_count):
            raise InputError(
                f"--bands requests {text}, but {source_name} has {band_count} bands. For wavelengths, append nm."
            )
        is_selected[int(low) - 1 : int(min(high, band_count))] = True
    return np.flatnonzero(is_selected)


def _match_wavelengths(band_range: BandRange, centers_nm: np.ndarray | None, source_name: object) -> np.ndarray:
    """Return the indices of the bands within a wavelength range, or of the band nearest to a single wavelength."""
    low, high, _, text = band_range
    if centers_nm is None:
        raise InputError(f"{source_name} has no wavelengths, so --bands cannot match {text}. Use band numbers.")
    # The distance is negative within the range. Rounding absorbs the error of the unit conversion.
    distance_nm = np.maximum(low - centers_nm, centers_nm - high)
    distance_nm = np.nan_to_num(distance_nm, nan=np.inf).round(6)
    is_single_wavelength = low == high
    # A single wavelength may differ from its band's center by up to the median band spacing.
    tolerance_nm = np.median(abs(np.diff(centers_nm))) if is_single_wavelength and len(centers_nm) > 1 else 0
    if distance_nm.min() > tolerance_nm:
        raise InputError(
            f"{source_name} has no band at {text}. Its bands span {format_value_range(centers_nm, ' nm')}."
        )
    return distance_nm.argmin(keepdims=True) if is_single_wavelength else np.flatnonzero(distance_nm <= 0)


def select_subset(reader: Reader, window: Window | None, bands: str | Iterable[int] | None) -> Reader:
    """Return a reader for a subset of a cube, or `reader` itself if the subset is the full cube.

    Parameters
    ----------
    reader : reader of the full cube. The caller remains responsible for closing it.
    window : pixels to select. None selects all.
    bands : bands to select, as `parse_band_ranges` accepts them. None selects all.
    """
    band_count, row_count, col_count = reader.metadata.shape
    full_window = Window(0, 0, row_count, col_count)
    area = Window(*window) if window else full_window
    if bands is None:
        band_indices = np.arange(band_count)
    else:
        band_indices = _resolve_band_indices(parse_band_ranges(bands), reader.metadata, reader.path)
    if area == full_window and len(band_indices) == band_count:
        return reader
    return SubsetReader(reader, area, band_indices)


class SubsetReader(Reader):
    """A reader that presents a window and some bands of another reader as a cube with its own metadata.

    Parameters
    ----------
    parent : reader of the full cube. Closing the subset does not close it.
    area : the subset's window in `parent`.
    band_indices : (bands,) int array, the sorted indices of the subset's bands in `parent`.
    max_chunk_bytes : upper bound on the size of one read from `parent`.
    """

    def __init__(
        self, parent: Reader, area: Window, band_indices: np.ndarray, max_chunk_bytes: int = _MAX_CHUNK_BYTES
    ) -> None:
        super().__init__(parent.path, ExitStack())
        self.parent = parent
        self.band_indices = band_indices
        self._area = area
        self._max_chunk_bytes = max_chunk_bytes
        self.files = parent.files
        self.other_variables = parent.other_variables
        self.metadata = parent.metadata.crop_to_window(area)
        if len(band_indices) < parent.metadata.shape[0]:
            self.metadata = self.metadata.select_bands(band_indices.tolist())
        self.masking = parent.masking.select_bands(band_indices)
        if parent_geolocation := parent.geolocation:
            self.geolocation = lambda window: parent_geolocation(window.translate(area.row, area.col))
        self.lookup_table = parent.lookup_table
        is_cropped = (area.height, area.width) != parent.metadata.shape[1:]
        if parent.lookup_table and is_cropped:
            self.lookup_table = _crop_lookup_table(parent.lookup_table, area)

    def _read(self, window: Window) -> np.ndarray:
        return self._read_selected_bands(self.parent.read, window)

    def _read_mask(self, window: Window) -> np.ndarray | None:
        if self.metadata.mask_kind == "per band":
            return self._read_selected_bands(lambda chunk: np.asarray(self.parent.read_mask(chunk)), window)
        return self.parent.read_mask(self._to_parent_window(window))

    def _to_parent_window(self, window: Window) -> Window:
        return window.translate(self._area.row, self._area.col)

    def _read_selected_bands(self, read_all_bands: Callable[[Window], np.ndarray], window: Window) -> np.ndarray:
        """Read in chunks, because a window that is sized for a few bands may not fit in memory with all bands."""
        parent_window = self._to_parent_window(window)
        parent_band_count = self.parent.metadata.shape[0]
        if len(self.band_indices) == parent_band_count:
            return read_all_bands(parent_window)
        chunk_column_bytes = _CHUNK_ROW_COUNT * parent_band_count * self.parent.metadata.dtype.itemsize
        chunk_shape = (_CHUNK_ROW_COUNT, max(self._max_chunk_bytes // chunk_column_bytes, 1))
        subset = None
        for tile in plan_tiles(window.height, window.width, chunk_shape, 0):
            chunk = read_all_bands(tile.core_window.translate(parent_window.row, parent_window.col))
            if subset is None:
                subset = np.empty((len(self.band_indices), window.height, window.width), chunk.dtype)
            subset[:, *tile.core_window.slices] = chunk[self.band_indices]
        assert subset is not None
        return subset


def _crop_lookup_table(lookup_table: GeometryLookupTable, area: Window) -> GeometryLookupTable | None:
    """Restrict a lookup table to `area` of the swath, and crop its map to the bounding box of that area's footprint.

    Return None if no map pixel references `area`.
    """
    area_origin = np.array([area.row, area.col])[:, None, None]
    area_shape = np.array([area.height, area.width])[:, None, None]

    def read_area_indices(window: Window) -> np.ndarray:
        indices = lookup_table.read(window) - area_origin
        is_in_area = ((indices >= 0) & (indices < area_shape)).all(axis=0)
        return np.where(is_in_area, indices, -1)

    corners = []
    for window in lookup_table.split_into_windows():
        map_pixels = np.argwhere(read_area_indices(window)[0] >= 0) + np.array([window.row, window.col])
        if map_pixels.size:
            corners += [map_pixels.min(axis=0), map_pixels.max(axis=0) + 1]
    if not corners:
        return None
    top, left = np.min(corners, axis=0).tolist()
    bottom, right = np.max(corners, axis=0).tolist()
    return GeometryLookupTable(
        (bottom - top, right - left),
        lookup_table.crs,
        shift_transform(lookup_table.transform, top, left),
        lambda window: read_area_indices(window.translate(top, left)),
    )
