"""The band table of a planetary label: `BandBin` in ISIS3, `BAND_BIN` in PDS3 and ISIS2, and the bins of PDS4."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.spectral import LENGTH_UNIT_PATTERN, parse_number_list

_ISIS_GROUP = re.compile(r'(?is)\bGroup\s*=\s*"?BandBin\b(.*?)(?:\bEnd_?Group|\Z)')
_COMMENT = re.compile(r"/\*[^*\n]*\*/|^[ \t]*#.*", re.MULTILINE)
# ISIS breaks a long value with a hyphen at the end of the line.
_LINE_CONTINUATION = re.compile(r"-\r?\n\s*")
_UNIT = re.compile(rf"<\s*([^>]*?)\s*>|(?<=\d)[ \t]*({LENGTH_UNIT_PATTERN})\b", re.IGNORECASE)
# A length in each of these units is this many nanometers. The patterns match the start of a unit.
_NANOMETERS_PER_UNIT = {"nm|nano": 1, "um|micro": 1000}


class _Quantities(NamedTuple):
    values: list[float]
    unit: str | None


def merge_band_table(metadata: Metadata, label_text: str) -> Metadata:
    """Return `metadata` with the wavelengths and FWHMs of a label, unless it already has wavelengths."""
    if metadata.wavelengths is not None:
        return metadata
    centers, widths = _parse_band_table(label_text)
    band_count = metadata.shape[0]
    # A cube of backplanes, such as angles, repeats one placeholder value.
    if not centers.values or (len(centers.values) > 1 and len(set(centers.values)) == 1):
        return metadata
    if len(centers.values) != band_count:
        return metadata.add_assumptions(
            f"The label has {len(centers.values)} band centers for {band_count} bands, so they are not used."
        )
    metadata = replace(metadata, wavelengths=centers.values, wavelength_units=centers.unit)
    if len(widths.values) in (1, band_count):
        fwhm = np.broadcast_to(widths.values, band_count) * _get_unit_ratio(widths.unit, centers.unit)
        metadata = replace(metadata, fwhm=fwhm.tolist())
    return metadata


def _parse_band_table(text: str) -> tuple[_Quantities, _Quantities]:
    """Return the band centers and the band widths. Their lists are empty if the label has none."""
    if text.lstrip("\xef\xbb\xbf \t\r\n").startswith("<"):
        return (
            _parse_xml_elements(text, "center_wavelength"),
            _parse_xml_elements(text, "bin_width_wavelength|band_width"),
        )
    center_key, width_key, unit_key = "BAND_BIN_CENTER", "BAND_BIN_WIDTH", "BAND_BIN_UNIT"
    if group := _ISIS_GROUP.search(text):
        text = _LINE_CONTINUATION.sub("", group[1])
        center_key, width_key, unit_key = "(?:Filter)?Center", "(?:Filter|Band)?Width", "Units?"
    text = _COMMENT.sub("", text)
    unit_match = re.search(rf'\b{unit_key}\s*=\s*"?(\w+)', text, re.IGNORECASE)
    default_unit = unit_match[1].lower() if unit_match else None
    return _parse_keyword(text, center_key, default_unit), _parse_keyword(text, width_key, default_unit)


def _parse_keyword(text: str, key_pattern: str, default_unit: str | None) -> _Quantities:
    """Parse a number or a list in the Parameter Value Language, with a unit after each item or after the list."""
    match = re.search(rf"\b{key_pattern}\s*=\s*(\([^)]*\)(\s*<[^>]*>)?|.*)", text, re.IGNORECASE)
    value_text = match[1].replace('"', "") if match else ""
    unit_match = _UNIT.search(value_text)
    unit = (unit_match[1] or unit_match[2] or "").lower() if unit_match else None
    return _Quantities(parse_number_list(_UNIT.sub("", value_text)), unit or default_unit)


def _parse_xml_elements(text: str, tag_pattern: str) -> _Quantities:
    """Collect the values of all elements with a tag. The label may be truncated, so it is not parsed as XML."""
    matches = re.findall(rf"<(?:\w+:)?(?:{tag_pattern})\b([^>]*)>([^<]*)<", text)
    unit_match = re.search(r"""unit\s*=\s*["'](\w+)""", matches[0][0]) if matches else None
    return _Quantities(parse_number_list(" ".join(value for _, value in matches)), unit_match and unit_match[1])


def _get_unit_ratio(unit: str | None, target_unit: str | None) -> float:
    """Return the factor that converts a length to `target_unit`, or 1 if either unit is unknown."""
    sizes = [
        size
        for name in (unit, target_unit)
        for pattern, size in _NANOMETERS_PER_UNIT.items()
        if re.match(pattern, name or "")
    ]
    return sizes[0] / sizes[1] if len(sizes) == 2 else 1
