"""Interpretation of the keys of an ENVI header as `Metadata`."""

import re
import sys
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from hsiclean.errors import InputError
from hsiclean.io.common.limits import check_cube_limits
from hsiclean.io.envi.entries import BAND_LISTS, HeaderEntries, get_canonical_key
from hsiclean.io.envi.georeferencing import WGS84_WKT, parse_georeferencing
from hsiclean.io.envi.header_text import Header
from hsiclean.io.envi.layout import BinaryLayout, pop_interleave, pop_layout
from hsiclean.io.metadata.envi_keys import PROVENANCE_PREFIX, normalize_key, parse_list
from hsiclean.io.metadata.extras import restore_extras
from hsiclean.io.metadata.fields import ControlPoint, Metadata
from hsiclean.io.metadata.rpcs import RPC_VALUE_COUNT, shift_rpcs, unflatten_rpcs

EXTRAS_KEY = "hsiclean extras"
_NON_ENVI_FILE_TYPE = re.compile(
    "tiff|hdf|netcdf|jpeg|nitf|erdas|meta|virtual|png|bmp|pci|pds|mrsid|ecw|fft", re.IGNORECASE
)
_VALUES_PER_GEO_POINT = 4  # column and row (both 1-based), latitude, longitude


def interpret_header(header: Header, default_interleave: str | None = None) -> tuple[Metadata, BinaryLayout]:
    """Return the metadata of the cube and the layout of its binary. Raise InputError if the header is invalid.

    `default_interleave` applies if the header has no `interleave` key.
    """
    entries = HeaderEntries(header)
    is_classification = _parse_classification_flag(entries)
    band_count = entries.pop_integer("bands")
    shape = (band_count, entries.pop_integer("lines"), entries.pop_integer("samples"))
    interleave = pop_interleave(entries, band_count, default_interleave)
    layout = pop_layout(entries, interleave)
    check_cube_limits("the cube", shape, layout.dtype)

    fields: dict[str, Any] = {
        field: entries.pop_list(name, parse_item, {band_count}) for name, (field, parse_item) in BAND_LISTS.items()
    }
    if scale_factors := entries.pop_list("reflectance scale factor", float, {1}):
        fields["reflectance_scale_factor"] = scale_factors[0]
    if control_points := _pop_control_points(entries):
        fields.update(gcps=control_points, gcp_crs=WGS84_WKT)
    fields["rpcs"] = _pop_rpcs(entries)
    extras = unquote("".join(entries.pop_text(EXTRAS_KEY).split()))
    fields.update(
        provenance=_pop_provenance(entries),
        nodata=_pop_nodata(entries),
        wavelength_units=entries.pop_text("wavelength units") or None,
        description=entries.pop_text("description") or None,
    )

    vendor_keys = entries.get_vendor_keys()
    georeferencing = parse_georeferencing(vendor_keys)
    metadata = Metadata(
        shape,
        layout.dtype,
        crs=georeferencing.crs,
        transform=georeferencing.transform,
        categorical=is_classification,
        envi_keys=vendor_keys,
        envi_comments=entries.comments,
        format="ENVI",
        interleave=interleave,
        assumptions=(*entries.assumptions, *georeferencing.assumptions),
        **fields,
    )
    return replace(restore_extras(metadata, extras), interleave=interleave), layout


def has_raw_data_offset(header: Header) -> bool:
    """Return whether `header` describes raw samples at a positive offset, past the signature of another format."""
    entries = HeaderEntries(header)
    return not _has_non_envi_file_type(entries) and entries.pop_integer("header offset", default=0) > 0


def interpret_sidecar_header(header: Header, require_non_envi_file_type: bool) -> Metadata | None:
    """Return the metadata that `header` gives for an adjacent file in another format.

    Return None if `require_non_envi_file_type` is true and the header's `file type` does not name another format.
    """
    if require_non_envi_file_type and not _has_non_envi_file_type(HeaderEntries(header)):
        return None
    entries = [(key, value) for key, value in header.entries if normalize_key(key) != "file type"]
    metadata, _ = interpret_header(Header(entries, header.comments), default_interleave="bsq")
    return metadata


def fill_band_fields_from_envi_keys(metadata: Metadata) -> Metadata:
    """Fill missing per-band fields from the ENVI keys that another format carries, such as GDAL's ENVI domain."""
    unique_entries = {get_canonical_key(key): (key, value) for key, value in metadata.envi_keys.items()}
    entries = HeaderEntries(Header(list(unique_entries.values()), comments=[]))
    updates: dict[str, Any] = {}
    for name, (field, parse_item) in BAND_LISTS.items():
        if getattr(metadata, field) is not None:
            continue
        if values := entries.pop_list(name, parse_item, {metadata.shape[0]}):
            updates[field] = values
    if updates:
        updates["wavelength_units"] = metadata.wavelength_units or entries.pop_text("wavelength units") or None
        updates["envi_keys"] = entries.get_vendor_keys()
    return replace(metadata, **updates).add_assumptions(*entries.assumptions)


def _has_non_envi_file_type(entries: HeaderEntries) -> bool:
    return _NON_ENVI_FILE_TYPE.search(entries.get_text("file type")) is not None


def _parse_classification_flag(entries: HeaderEntries) -> bool:
    """Validate `file type`, and return whether it is a classification, in which case it remains a vendor key."""
    file_type = " ".join(entries.get_text("file type").lower().split())
    if "spectral library" in file_type:
        raise InputError("the file is a spectral library, not an image. Specify an image cube.")
    if "classification" in file_type:
        return True
    if _has_non_envi_file_type(entries):
        raise InputError(
            f"the header is the sidecar of a {entries.get_text('file type')} file, and describes no raw binary. "
            "Specify that file."
        )
    entries.pop_text("file type")
    return False


def _pop_control_points(entries: HeaderEntries) -> list[ControlPoint]:
    valid_lengths = range(0, sys.maxsize, _VALUES_PER_GEO_POINT)
    values = entries.pop_list("geo points", float, valid_lengths) or []
    return [
        ControlPoint(row - 1, col - 1, longitude, latitude)
        for col, row, latitude, longitude in np.reshape(values, (-1, _VALUES_PER_GEO_POINT))
    ]


def _pop_rpcs(entries: HeaderEntries) -> dict[str, str] | None:
    """Consume `rpc info`, whose three optional last values are the offsets of an image chip and an emulation flag."""
    values = entries.pop_list("rpc info", float, {RPC_VALUE_COUNT, RPC_VALUE_COUNT + 3})
    if not values:
        return None
    rpcs = unflatten_rpcs(values[:RPC_VALUE_COUNT])
    if len(values) == RPC_VALUE_COUNT:
        return rpcs
    row_offset, col_offset, emulation_flag = values[RPC_VALUE_COUNT:]
    return {**shift_rpcs(rpcs, row_offset, col_offset), "ENVI_RPC_EMULATION": f"{emulation_flag:g}"}


def _pop_provenance(entries: HeaderEntries) -> dict[str, str]:
    return {
        entry.key.removeprefix(PROVENANCE_PREFIX): entries.pop_text(name)
        for name, entry in list(entries.remaining.items())
        if entry.key.startswith(PROVENANCE_PREFIX)
    }


def _pop_nodata(entries: HeaderEntries) -> float | None:
    # "#" starts a comment only after a space, so that 1.#QNAN is not read as 1.
    text = entries.pop_text("data ignore value").partition(";")[0].partition(" #")[0].strip()
    if text.lower() in ("", "none"):
        return None
    try:
        (nodata,) = np.unique([float(item) for item in parse_list(text)])
    except ValueError:
        raise InputError(f"'data ignore value' is {text[:40]!r}. Specify one number, with a decimal point.") from None
    return float(nodata)
