"""Extras: a JSON record of the metadata that a format cannot represent, which makes a round trip lossless.

A writer reads back the metadata that it is about to store, and records each field that differs. The record includes a
checksum of the value that was read back. If another program edits that value, the checksum no longer matches, and the
edited value takes precedence over the record.
"""

import json
import zlib
from dataclasses import fields, replace

from hsiclean.io.metadata.fields import Metadata

# These describe the file itself, so they are never recorded.
_FILE_SPECIFIC_FIELDS = {
    "shape",
    "dtype",
    "nodata",
    "has_mask",
    "format",
    "compressed",
    "tiff_structure",
    "assumptions",
}
_RECORDED_FIELDS = [field.name for field in fields(Metadata) if field.name not in _FILE_SPECIFIC_FIELDS]


def serialize_extras(intended: Metadata, stored: Metadata) -> str:
    """Return the record of the fields of `intended` that are missing or different in `stored`, or "" if none is."""
    changed_fields = {}
    for name in _RECORDED_FIELDS:
        if getattr(intended, name) in (None, {}):
            continue
        intended_json = _serialize_field(intended, name)
        if intended_json != _serialize_field(stored, name):
            changed_fields[name] = [_compute_checksum(stored, name), json.loads(intended_json)]
    if not changed_fields:
        return ""
    return json.dumps({"shape": intended.shape, "fields": changed_fields}, separators=(",", ":"))


def restore_extras(stored: Metadata, record: str | None) -> Metadata:
    """Return `stored` with each field of `record` whose checksum matches. An unusable record adds an assumption."""
    if not record:
        return stored
    try:
        extras = json.loads(record)
        if tuple(extras["shape"]) != stored.shape:
            return stored.add_assumptions(
                "The file was resized after hsiclean wrote it, so hsiclean's extras are ignored."
            )
        unedited_fields = {
            name: value
            for name, (checksum, value) in extras["fields"].items()
            if name in _RECORDED_FIELDS and checksum == _compute_checksum(stored, name)
        }
        return replace(stored, **unedited_fields)
    except (ValueError, TypeError, KeyError, AttributeError):
        return stored.add_assumptions("The extras that hsiclean stored in the file are damaged, and are ignored.")


def _serialize_field(metadata: Metadata, name: str) -> str:
    value = getattr(metadata, name)
    if name == "transform" and value is not None:
        value = value[:6]
    return json.dumps(value, default=dict, sort_keys=True)


def _compute_checksum(metadata: Metadata, name: str) -> int:
    return zlib.crc32(_serialize_field(metadata, name).encode())
