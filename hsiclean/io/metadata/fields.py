"""`Metadata`: the format-independent description of a cube."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.errors import UsageError
from hsiclean.io.metadata import ancillary
from hsiclean.io.metadata.envi_keys import subset_band_lists
from hsiclean.io.metadata.map_info import create_affine, crop_envi_keys, shift_transform
from hsiclean.io.metadata.rpcs import shift_rpcs

if TYPE_CHECKING:
    from affine import Affine

_NANOMETRES_PER_UNIT = {
    spelling: nanometres
    for nanometres, spellings in {
        0.1: "angstrom",
        1.0: "nm nanometer nanometre",
        # A Latin-1 micro sign decodes to U+FFFD.
        1e3: "um \N{MICRO SIGN}m \N{GREEK SMALL LETTER MU}m \ufffdm micron micrometer micrometre",
        1e6: "mm millimeter millimetre",
        1e7: "cm centimeter centimetre",
        1e9: "m meter metre",
    }.items()
    for spelling in spellings.split()
}
# For wavenumbers and frequencies, the wavelength in nanometres is this constant divided by the value.
_RECIPROCAL_UNIT_CONSTANTS = {"wavenumber": 1e7, "cm-1": 1e7, "ghz": 299792458.0, "mhz": 299792458e3}
# Wavelengths without a unit are micrometres below this value. Optical and thermal bands lie between 100 nm and 100 um.
_MAX_MICROMETRE_VALUE = 100

# The fields that have one item per band, with the type of an item.
PER_BAND_FIELDS: dict[str, Any] = {
    "wavelengths": float,
    "fwhm": float,
    "band_names": str,
    "good_bands": bool,
    "scales": float,
    "offsets": float,
    "band_units": str,
    "colors": str,
    "band_tags": dict,
}


class ControlPoint(NamedTuple):
    """A ground control point. The field names are a stored format."""

    row: float  # pixels from the outer top-left corner of the image
    col: float
    x: float  # in `Metadata.gcp_crs`
    y: float
    z: float = 0.0


@dataclass(frozen=True)
class Metadata:
    """The metadata of a cube. A per-band field accepts any sequence with one item per band, and stores a tuple.

    The field names are a stored format: they are the keys of the extras record.
    """

    shape: tuple[int, int, int]  # (bands, rows, cols)
    dtype: np.dtype  # in native byte order
    nodata: float | None = None  # a stored value, before scale and offset
    crs: str | None = None  # WKT
    transform: Affine | None = None  # from (col, row) to (x, y) in `crs`
    gcps: tuple[ControlPoint, ...] = ()
    gcp_crs: str | None = None  # WKT
    rpcs: Mapping[str, str] | None = None  # GDAL's RPC metadata items
    wavelengths: Sequence[float] | None = None  # band centres, in `wavelength_units`
    wavelength_units: str | None = None  # as spelled in the file
    fwhm: Sequence[float] | None = None  # in `wavelength_units`
    band_names: Sequence[str] | None = None
    good_bands: Sequence[bool] | None = None  # False for a band that is marked bad
    scales: Sequence[float] | None = None  # physical value = stored value * scale + offset
    offsets: Sequence[float] | None = None
    reflectance_scale_factor: float | None = None  # the stored value of reflectance 1
    band_units: Sequence[str] | None = None
    description: str | None = None
    provenance: Mapping[str, str] = field(default_factory=dict)  # hsiclean's version, model hash and settings

    has_mask: bool = False
    mask_kind: Literal["shared", "per band", "alpha"] = "shared"
    alpha_band: int | None = None  # 0-based; set only if the band's values are a mask
    categorical: bool = False  # the values are class or palette indices
    colors: Sequence[str] | None = None  # GDAL's colour interpretation of each band
    palette: Sequence[Sequence[int]] | None = None  # RGBA of each index, 0 to 255

    envi_keys: Mapping[str, str] = field(default_factory=dict)  # vendor and map keys, as spelled in the header
    envi_comments: Sequence[str] = ()
    tags: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # GDAL's dataset tags, by domain
    band_tags: Sequence[Mapping[str, Mapping[str, str]]] | None = None  # GDAL's tags of each band, by domain
    variable: str | None = None  # the cube's name in a MAT file or a container; None for "data"

    format: str = ""
    interleave: str | None = None  # "bsq", "bil" or "bip", of an ENVI file or a container
    compressed: bool = False  # the file is a compressed GeoTIFF
    tiff_structure: Mapping[str, str] = field(default_factory=dict)  # a GeoTIFF's COMPRESSION, PREDICTOR and LAYOUT
    assumptions: tuple[str, ...] = ()  # messages on how missing or ambiguous metadata was interpreted

    def __post_init__(self) -> None:
        normalized_fields: dict[str, Any] = {
            "shape": tuple(map(int, self.shape)),
            "dtype": np.dtype(self.dtype).newbyteorder("="),
            "nodata": None if self.nodata is None else float(self.nodata),
            "transform": None if self.transform is None else create_affine(self.transform),
            "gcps": tuple(ControlPoint(*map(float, point)) for point in self.gcps),
            "palette": None if self.palette is None else tuple(map(tuple, self.palette)),
            "envi_comments": tuple(self.envi_comments),
        }
        for name, item_type in PER_BAND_FIELDS.items():
            values = getattr(self, name)
            if values is None:
                continue
            if len(values) != self.shape[0]:
                raise UsageError(
                    f"{name} has {len(values)} values for {self.shape[0]} bands. Specify one value per band."
                )
            normalized_fields[name] = tuple(map(item_type, values))
        for name, value in normalized_fields.items():
            object.__setattr__(self, name, value)

    @property
    def nbytes(self) -> int:
        """The uncompressed size of the cube."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def mask_shape(self) -> tuple[int, int, int]:
        """(bands, rows, cols) for a per-band mask, and otherwise (1, rows, cols)."""
        return self.shape if self.mask_kind == "per band" else (1, *self.shape[1:])

    def add_assumptions(self, *messages: str) -> Metadata:
        """Return a copy with `messages` appended to `assumptions`, without duplicates."""
        return replace(self, assumptions=tuple(dict.fromkeys((*self.assumptions, *messages))))

    def fill_missing_fields(self, source: Metadata) -> Metadata:
        """Return a copy in which each field that is None or an empty mapping has the value of `source`."""
        missing_names = [field.name for field in fields(self) if getattr(self, field.name) in (None, {})]
        return replace(self, **{name: getattr(source, name) for name in missing_names})

    def check_window(self, window: Window) -> None:
        """Raise UsageError unless `window` is non-empty and within the scene."""
        _, row_count, col_count = self.shape
        row, col, height, width = window
        if not (0 <= row < row + height <= row_count and 0 <= col < col + width <= col_count):
            raise UsageError(
                f"a window of {height} rows and {width} columns at row {row}, column {col} does not fit "
                f"the scene. Keep it within {row_count} rows and {col_count} columns."
            )

    def crop_to_window(self, window: Window) -> Metadata:
        """Return the metadata of `window`, in which every pixel retains its map coordinates."""
        self.check_window(window)
        transform = None if self.transform is None else shift_transform(self.transform, window.row, window.col)
        return replace(
            self,
            shape=(self.shape[0], window.height, window.width),
            transform=transform,
            gcps=tuple(point._replace(row=point.row - window.row, col=point.col - window.col) for point in self.gcps),
            rpcs=shift_rpcs(self.rpcs, window.row, window.col) if self.rpcs else self.rpcs,
            envi_keys=crop_envi_keys(self.envi_keys, window, transform),
        )

    def select_bands(self, band_indices: Sequence[int]) -> Metadata:
        """Return the metadata of the bands at the 0-based `band_indices`. Per-band vendor lists are subset too."""
        band_count = self.shape[0]
        band_fields: dict[str, Any] = {}
        for name in PER_BAND_FIELDS:
            if values := getattr(self, name):
                band_fields[name] = [values[index] for index in band_indices]
        alpha_band = band_indices.index(self.alpha_band) if self.alpha_band in band_indices else None
        return replace(
            self,
            shape=(len(band_indices), *self.shape[1:]),
            alpha_band=alpha_band,
            mask_kind="shared" if self.mask_kind == "alpha" and alpha_band is None else self.mask_kind,
            envi_keys=subset_band_lists(self.envi_keys, band_indices, band_count),
            tags={domain: subset_band_lists(tags, band_indices, band_count) for domain, tags in self.tags.items()},
            **band_fields,
        )

    def get_wavelengths_nm(self) -> np.ndarray | None:
        """Convert the band centres to nanometres. Without a recognised unit, values under 100 are micrometres.

        Returns
        -------
        (bands,) float64 array in nanometres. None if the wavelengths are missing, are band indices, or include a
        wavenumber or frequency of zero.
        """
        unit = _normalize_unit(self.wavelength_units)
        if self.wavelengths is None or unit == "index":
            return None
        values = np.array(self.wavelengths)
        if unit in _RECIPROCAL_UNIT_CONSTANTS:
            return _RECIPROCAL_UNIT_CONSTANTS[unit] / values if values.all() else None
        if unit not in _NANOMETRES_PER_UNIT:
            unit = "um" if values.max() < _MAX_MICROMETRE_VALUE else "nm"
        return values * _NANOMETRES_PER_UNIT[unit]

    def get_fwhm_nm(self) -> np.ndarray | None:
        """Convert the band widths to nanometres, by the ratio of width to centre, which holds for wavenumbers too.

        Returns
        -------
        (bands,) float64 array in nanometres, or None if the widths or the centres are unknown.
        """
        if self.fwhm is None:
            return None
        centres_nm = self.get_wavelengths_nm()
        if centres_nm is None:
            return None
        return np.array(self.fwhm) * centres_nm / np.array(self.wavelengths)

    def get_wavelength_assumptions(self) -> tuple[str, ...]:
        """Return a message if `get_wavelengths_nm` has to infer the unit, and otherwise an empty tuple."""
        recognized_units = {"index", *_NANOMETRES_PER_UNIT, *_RECIPROCAL_UNIT_CONSTANTS}
        if self.wavelengths is None or _normalize_unit(self.wavelength_units) in recognized_units:
            return ()
        unit = "micrometres" if max(self.wavelengths) < _MAX_MICROMETRE_VALUE else "nanometres"
        return (f"The wavelengths have no known unit; from their magnitude they are assumed to be {unit}.",)

    def get_scales_and_offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the linear calibration of each band: physical value = stored value * scale + offset.

        Returns
        -------
        scales : (bands,) float64 array; 1 where the scale is missing, zero or not finite.
        offsets : (bands,) float64 array in physical units; 0 where the offset is missing or not finite.
        """
        band_count = self.shape[0]
        scales = np.array(self.scales or [1.0] * band_count)
        offsets = np.array(self.offsets or [0.0] * band_count)
        is_valid_scale = np.isfinite(scales) & (scales != 0)
        return np.where(is_valid_scale, scales, 1), np.where(np.isfinite(offsets), offsets, 0)

    def get_ancillary_bands(self) -> np.ndarray:
        """Identify the bands whose name, unit, tags or wavelength show that they are not spectral measurements.

        Returns
        -------
        (bands,) bool array. A field that all bands match is ignored: a stack of indices, for example, is the data.
        """
        is_ancillary = np.zeros(self.shape[0], bool)
        matchers: list[tuple[Any, Callable[[Any], np.ndarray]]] = [
            (self.band_names, ancillary.match_ancillary_names),
            (self.band_units, ancillary.match_ancillary_units),
            (self.band_tags, ancillary.match_ancillary_tags),
            (self.wavelengths, ancillary.match_placeholder_wavelengths),
        ]
        for values, match_values in matchers:
            if values and not (is_match := match_values(values)).all():
                is_ancillary |= is_match
        return is_ancillary

    def get_passthrough_bands(self) -> np.ndarray:
        """Identify the bands that must be copied unchanged.

        Returns
        -------
        (bands,) bool array, True for a band that is marked bad, is ancillary or the alpha mask, or has class indices.
        """
        passthrough_bands = self.get_ancillary_bands() | self.categorical
        if self.good_bands is not None:
            passthrough_bands |= ~np.array(self.good_bands)
        if self.alpha_band is not None:
            passthrough_bands[self.alpha_band] = True
        return passthrough_bands


def _normalize_unit(unit: str | None) -> str:
    return (unit or "").strip().lower().removesuffix("s")


def is_spectral_unit(unit: str) -> bool:
    """Return whether `unit` can describe only a spectral axis. Metres, for example, can describe a spatial axis."""
    name = _normalize_unit(unit)
    return name in _RECIPROCAL_UNIT_CONSTANTS or _NANOMETRES_PER_UNIT.get(name, math.inf) <= _NANOMETRES_PER_UNIT["um"]


def is_same_number(first: float | None, second: float | None) -> bool:
    """Compare two optional numbers, treating NaN as equal to NaN."""
    if first is None or second is None:
        return first is second
    return first == second or (math.isnan(first) and math.isnan(second))


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with "?". File names, and extras stored by 0.1.0 and 0.2.0, can contain them."""
    return text.encode("utf-8", "replace").decode("utf-8")
