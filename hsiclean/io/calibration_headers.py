"""What a camera's headers say about a capture: its processing level, its exposure, and the references inside it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hsiclean.errors import InputError
from hsiclean.io.common.base import Reader, translate_read_errors
from hsiclean.io.common.deferred import open_input_file
from hsiclean.io.common.raw import read_at, read_first_bytes
from hsiclean.io.metadata.encoding import decode_text
from hsiclean.io.metadata.envi_keys import DARK_LINE_KEY, normalize_key
from hsiclean.io.metadata.fields import Metadata

# The key under which an output's provenance records its references.
PROVENANCE_KEY = "calibration"
# Settings that differ by less than this fraction are equal. Cameras round the exposure to their clock.
SETTING_TOLERANCE = 0.005

# Matches the names and descriptions of reflectance and radiance products, which are calibrated already.
_CALIBRATED_TEXT_PATTERN = re.compile(
    r"reflectance|radiance|(?<![a-z])(refl|rfl|rdn|rad|rf|rd)(?![a-z])", re.IGNORECASE
)
# The reflectance scale factors of integer products. A raw header can have the key too, with the full scale.
_PRODUCT_SCALE_FACTORS = (100, 1000, 10000)
# Matches Specim's tint, Resonon's shutter, HySpex's integration time and Headwall's "exposure (ms)".
_EXPOSURE_KEY_PATTERN = re.compile(
    r"(?P<name>tint|shutter|exposure|integration(?= ?time))1?( ?time)? ?(\((?P<unit>\w+)\))?"
)
_GAIN_KEY_PATTERN = re.compile(r"(analog )?gain( ?\(\w+\))?")
_QUANTITY_PATTERN = re.compile(r"\{?\s*(?P<number>[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?)\s*(?P<unit>[a-zµμ]*)\s*\}?")
_MILLISECONDS_PER_UNIT = {"s": 1e3, "us": 1e-3, "µs": 1e-3, "μs": 1e-3}
# Headwall's software writes the camera's settings to this file in the capture's directory.
_HEADWALL_SETTINGS_NAME = "settings.txt"
_MAX_SETTINGS_BYTES = 1 << 20

# A HySpex data file starts with a little-endian binary header. Its fixed part is followed by float64 arrays: the
# wavelengths and the quantum efficiency of each band, and the response and the background of each detector.
_HYSPEX_SIGNATURE = b"HYSPEX\0\0"
_HYSPEX_FIXED_BYTES = 2181
_HYSPEX_SHAPE_OFFSET = 1961  # of two uint32: the band count and the column count
_HYSPEX_EXPOSURE_OFFSET = 1977  # of a uint32, in microseconds


class CameraSettings(NamedTuple):
    """The settings that scale a capture's counts. A field is None if the headers omit it."""

    exposure_key: str | None  # exposures are comparable only under the same key, because most keys imply their unit
    exposure: np.ndarray | None  # (bands,) float64, in milliseconds unless the key implies another unit
    gain: float | None
    saturation_level: float | None  # in counts

    def compute_exposure_ratio(self, other: "CameraSettings") -> np.ndarray | None:
        """Return this exposure over that of `other` for each band, or None if they are equal or not comparable."""
        if self.exposure is None or other.exposure is None or self.exposure_key != other.exposure_key:
            return None
        ratio = self.exposure / other.exposure
        return ratio if (abs(ratio - 1) > SETTING_TOLERANCE).any() else None

    def has_other_gain(self, other: "CameraSettings") -> bool:
        return self.gain is not None and other.gain is not None and abs(self.gain - other.gain) > SETTING_TOLERANCE

    def matches(self, other: "CameraSettings") -> bool:
        """Return whether no setting is known to differ."""
        return self.compute_exposure_ratio(other) is None and not self.has_other_gain(other)

    def format_settings(self) -> str:
        """Format the known settings, such as "tint 28/8, gain 0"."""
        clauses = [] if self.gain is None else [f"gain {self.gain:g}"]
        if self.exposure is not None:
            values = "/".join(f"{value:g}" for value in dict.fromkeys(self.exposure.tolist()))
            clauses.insert(0, f"{self.exposure_key} {values}")
        return ", ".join(clauses)


class HySpexFrames(NamedTuple):
    """The references in a HySpex header, as (bands, 1, cols) float32 arrays."""

    background: np.ndarray  # in counts
    response: np.ndarray  # relative to the central column


def read_camera_settings(reader: Reader) -> CameraSettings:
    """Collect a capture's settings from its metadata, its binary header or its settings file."""
    values = _collect_header_values(reader)
    band_count = reader.metadata.shape[0]
    exposure_key = exposure = gain = None
    for key, text in values.items():
        if (key_match := _EXPOSURE_KEY_PATTERN.fullmatch(key)) and exposure is None:
            milliseconds = _parse_quantity(text, key_match["unit"])
            if milliseconds and milliseconds > 0:
                exposure_key, exposure = key_match["name"], np.full(band_count, milliseconds)
        elif _GAIN_KEY_PATTERN.fullmatch(key) and gain is None:
            gain = _parse_quantity(text)
    # Specim's dual-sensor cameras give the second sensor's exposure, and its first and last band numbers.
    second_exposure = _parse_quantity(values.get("tint2", ""))
    second_bands = re.findall(r"\d{1,9}", values.get("vimg2", ""))
    if exposure is not None and second_exposure and second_exposure > 0 and len(second_bands) == 2:
        exposure[int(second_bands[0]) - 1 : int(second_bands[1])] = second_exposure
    if fixed_header := _read_hyspex_fixed_header(reader):
        microseconds = int.from_bytes(fixed_header[_HYSPEX_EXPOSURE_OFFSET:][:4], "little")
        if microseconds and exposure is None:  # in the unit of the same key in the text header
            exposure_key, exposure = "integration", np.full(band_count, float(microseconds))
    return CameraSettings(exposure_key, exposure, gain, _parse_quantity(values.get("ceiling", "")))


def is_declared_calibrated(metadata: Metadata) -> bool:
    """Return whether the metadata that software writes says that a cube is reflectance or radiance."""
    history = next((text for key, text in metadata.envi_keys.items() if normalize_key(key) == "history"), "")
    texts = (metadata.variable or "", history, *(metadata.band_units or ()))
    return (
        PROVENANCE_KEY in metadata.provenance
        or metadata.reflectance_scale_factor in _PRODUCT_SCALE_FACTORS
        or (metadata.reflectance_scale_factor == 1 and metadata.dtype.kind == "f")
        or any(map(_CALIBRATED_TEXT_PATTERN.search, texts))
    )


def is_labeled_calibrated(metadata: Metadata, name: str) -> bool:
    """Return whether a cube's `name` or description says reflectance or radiance. A user may label counts so."""
    return any(map(_CALIBRATED_TEXT_PATTERN.search, (name, metadata.description or "")))


def identify_camera(reader: Reader) -> str | None:
    """Return the maker whose acquisition software wrote a cube's header, or None."""
    values = _collect_header_values(reader)
    if _read_hyspex_fixed_header(reader):
        return "HySpex"
    if "headwall" in (reader.metadata.description or "").lower():
        return "Headwall"
    if "shutter" in values and not values.keys().isdisjoint(("ceiling", "imager serial number", "framerate")):
        return "Resonon"
    return "Specim" if "tint" in values or "tint1" in values else None


def find_dark_start_line(metadata: Metadata) -> int | None:
    """Return the index of the first of the dark lines that end a Specim capture, or None if it has none."""
    text = next((text for key, text in metadata.envi_keys.items() if normalize_key(key) == DARK_LINE_KEY), "")
    line_index = _parse_quantity(text)
    return int(line_index) if line_index and 1 <= line_index < metadata.shape[1] else None


def read_hyspex_frames(reader: Reader) -> HySpexFrames | None:
    """Read the references in a HySpex file, or return None for another file. Raise `InputError` if they are invalid."""
    fixed_header = _read_hyspex_fixed_header(reader)
    if not fixed_header:
        return None
    path = reader.files[0]
    band_count, _, col_count = reader.metadata.shape
    declared_shape = np.frombuffer(fixed_header, "<u4", 2, _HYSPEX_SHAPE_OFFSET).tolist()
    header_bytes = int.from_bytes(fixed_header[len(_HYSPEX_SIGNATURE) :][:4], "little")
    frames = np.empty((2, band_count, 1, col_count), "<f8")
    offset = _HYSPEX_FIXED_BYTES + 2 * band_count * frames.itemsize
    if declared_shape != [band_count, col_count] or header_bytes < offset + frames.nbytes:
        raise InputError(
            f"the HySpex header of {path} has no background for {band_count} bands and {col_count} columns. "
            "Specify a dark reference with --dark."
        )
    with translate_read_errors(path), open_input_file(path) as file:
        read_at(file, offset, frames)
    response, background = np.where(abs(frames) < np.finfo(np.float32).max, frames, np.nan).astype(np.float32)
    return HySpexFrames(background, response)


def _read_hyspex_fixed_header(reader: Reader) -> bytes:
    """Return the fixed part of a HySpex header, padded with zeros if the file is shorter; empty for another file."""
    if reader.metadata.format != "ENVI":
        return b""
    with translate_read_errors(reader.files[0]):
        content = read_first_bytes(reader.files[0], _HYSPEX_FIXED_BYTES)
    return content.ljust(_HYSPEX_FIXED_BYTES, b"\0") if content.startswith(_HYSPEX_SIGNATURE) else b""


def _collect_header_values(reader: Reader) -> dict[str, str]:
    """Return the text of each normalized key. Headwall puts keys in comments, and HySpex in the description."""
    metadata = reader.metadata
    description = metadata.description or ""
    lines = [*description.splitlines(), *metadata.envi_comments]
    if "headwall" in description.lower():
        lines = [*_read_settings_lines(reader.path.with_name(_HEADWALL_SETTINGS_NAME)), *lines]
    entries = [line.partition("=")[::2] for line in lines if "=" in line]
    entries += [*metadata.tags.get("", {}).items(), *metadata.envi_keys.items()]
    return {normalize_key(key): text.strip().lower() for key, text in entries}


def _read_settings_lines(path: Path) -> list[str]:
    with suppress(OSError):
        if path.is_file():
            return decode_text(read_first_bytes(path, _MAX_SETTINGS_BYTES)).splitlines()
    return []


def _parse_quantity(text: str, unit: str | None = None) -> float | None:
    """Parse a finite number, or return None. A time is converted to milliseconds from its own unit or `unit`."""
    match = _QUANTITY_PATTERN.fullmatch(text.strip())
    if match is None:
        return None
    value = float(match["number"].replace(",", ".")) * _MILLISECONDS_PER_UNIT.get(match["unit"] or unit or "", 1)
    return value if np.isfinite(value) else None
