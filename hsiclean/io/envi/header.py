"""Composition of an ENVI header from `Metadata`."""

import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import quote

import numpy as np

from hsiclean.errors import OutputError
from hsiclean.io.envi.entries import BAND_LISTS, get_canonical_key
from hsiclean.io.envi.georeferencing import MAP_KEYS, build_georeferencing_keys, has_identical_canonical_wkt
from hsiclean.io.envi.header_text import format_header, parse_header
from hsiclean.io.envi.keys import EXTRAS_KEY, interpret_header
from hsiclean.io.envi.layout import DATA_TYPES
from hsiclean.io.metadata.envi_keys import (
    PROVENANCE_PREFIX,
    format_list,
    format_number,
    format_text,
    is_vendor_key,
    normalize_key,
    sanitize_key,
)
from hsiclean.io.metadata.extras import serialize_extras
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.rpcs import flatten_rpcs


def compose_header(metadata: Metadata, interleave: str) -> str:
    """Return the header text for a binary in native byte order. Raise OutputError if ENVI cannot represent `metadata`.

    The header is parsed back, and each field that does not survive that round trip is stored in the extras key.
    """
    keys = {
        **_build_storage_keys(metadata, interleave),
        **build_georeferencing_keys(metadata),
        **_build_spectral_keys(metadata),
        **_build_gcp_and_rpc_keys(metadata),
    }
    if metadata.description:
        keys = {"description": format_text(metadata.description), **keys}
    reserved_names = {*map(normalize_key, keys), *MAP_KEYS}
    for key, value in metadata.envi_keys.items():
        if is_vendor_key(key) and get_canonical_key(sanitize_key(key)) not in reserved_names:
            keys[key] = value
    for key, value in metadata.provenance.items():
        keys[PROVENANCE_PREFIX + key] = _format_inline_text(value)

    if extras := _serialize_lost_fields(metadata, interleave, keys):
        # Percent-encoding removes the braces and whitespace, so that the record can be wrapped at any character.
        encoded_extras = quote(extras, safe="\"[]:,/()+'")
        keys[EXTRAS_KEY] = format_text("\n".join(re.findall(".{1,100}", encoded_extras)))
    return format_header(keys, metadata.envi_comments)


def _serialize_lost_fields(metadata: Metadata, interleave: str, keys: Mapping[str, str]) -> str:
    """Return the extras record for the fields of `metadata` that a header with `keys` does not reproduce."""
    stored, _ = interpret_header(parse_header(format_header(keys, metadata.envi_comments)))
    vendor_keys = {key: value for key, value in keys.items() if key in stored.envi_keys or key in metadata.envi_keys}
    for key, stored_value in stored.envi_keys.items():
        # Wrapping a long line changes only whitespace, which needs no record.
        if key in vendor_keys and _remove_whitespace(vendor_keys[key]) == _remove_whitespace(stored_value):
            vendor_keys[key] = stored_value
    intended = replace(metadata, interleave=interleave, envi_keys=vendor_keys)
    if stored.crs != metadata.crs and has_identical_canonical_wkt(stored.crs, metadata.crs):
        intended = replace(intended, crs=stored.crs)
    return serialize_extras(intended, stored)


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _build_storage_keys(metadata: Metadata, interleave: str) -> dict[str, str]:
    type_code = next((code for code, name in DATA_TYPES.items() if np.dtype(name) == metadata.dtype), None)
    if type_code is None:
        raise OutputError(f"ENVI has no {metadata.dtype} type. Choose a wider type with --dtype, or write a .tif.")
    band_count, row_count, col_count = metadata.shape
    is_classification = metadata.categorical and "classes" in map(normalize_key, metadata.envi_keys)
    keys = {
        "samples": str(col_count),
        "lines": str(row_count),
        "bands": str(band_count),
        "header offset": "0",
        "file type": "ENVI Classification" if is_classification else "ENVI Standard",
        "data type": str(type_code),
        "interleave": interleave,
        "byte order": "1" if sys.byteorder == "big" else "0",
    }
    if metadata.nodata is not None:
        keys["data ignore value"] = format_number(metadata.nodata)
    return keys


def _build_spectral_keys(metadata: Metadata) -> dict[str, str]:
    keys = {}
    if metadata.wavelength_units:
        keys["wavelength units"] = _format_inline_text(metadata.wavelength_units)
    if metadata.reflectance_scale_factor is not None:
        keys["reflectance scale factor"] = format_number(metadata.reflectance_scale_factor)
    for name, band_list in BAND_LISTS.items():
        values = getattr(metadata, band_list.field)
        if values is None:
            continue
        if band_list.field == "band_names":
            keys[name] = format_list(text.strip() or f"Band {number}" for number, text in enumerate(values, start=1))
        else:
            keys[name] = format_list(map(format_number, values))
    return keys


def _build_gcp_and_rpc_keys(metadata: Metadata) -> dict[str, str]:
    keys = {}
    if metadata.gcps:
        if metadata.gcp_crs and not metadata.gcp_crs.startswith(("GEOGCS", "GEOGCRS")):
            raise OutputError("ENVI stores control points only as latitude and longitude. Write a .tif instead.")
        geo_points = ((point.col + 1, point.row + 1, point.y, point.x) for point in metadata.gcps)
        keys["geo points"] = format_text(",\n".join(", ".join(map(format_number, point)) for point in geo_points))
    if metadata.rpcs:
        items = [format_number(value) for value in flatten_rpcs(metadata.rpcs)]
        if "ENVI_RPC_EMULATION" in metadata.rpcs:
            items += ["0", "0", metadata.rpcs["ENVI_RPC_EMULATION"]]  # the chip offsets are included in the RPCs
        keys["rpc info"] = format_list(items)
    return keys


def _format_inline_text(text: str) -> str:
    """Return `text` as a value, in braces only if it contains a brace or a line break."""
    return format_text(text) if re.search(r"[{}\r\n]", text) else text
