"""Formats with a detached label file, and the fields of PDS and ISIS labels that GDAL does not report."""

import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hsiclean.errors import InputError
from hsiclean.io.common import paths
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.products.band_bin import merge_band_table

_MAX_LABEL_BYTES = 1 << 18  # bounds what is read of a file, since an attached label is followed by the image
# By suffix, the pattern that identifies a file as the label of an image.
_LABEL_PATTERNS = {
    ".lbl": rb"\^(IMAGE|(SPECTRAL_)?QUBE|Core)\s*=",  # PDS3 and ISIS
    ".xml": rb"(?s)pds\.nasa\.gov/pds4.*<(\w+:)?Array_[23]D",  # PDS4
    ".ers": rb"DatasetHeader",  # ER Mapper
    ".grd": rb"\[georeference\]",  # R's raster package
}
_IMAGE_SUFFIXES = (*paths.TIFF_SUFFIXES, ".jp2")  # of the data files that are not raw
_UNQUOTED_IMAGE_POINTER = re.compile(rb"\^IMAGE\s*=\s*\(?\s*([A-Za-z_][^\s,)]*|\d[^\s,)]*\.[A-Za-z]+)")
_CRISM_FILL_VALUE = 65535  # CRISM's labels do not declare it


def is_label_file(path: Path) -> bool:
    """Return whether `path` is the detached label of an image, by its suffix and its content."""
    pattern = _LABEL_PATTERNS.get(path.suffix.lower())
    return bool(pattern and path.is_file() and re.search(pattern, _read_label(path), re.IGNORECASE))


def find_label_file(data_path: Path) -> Path | None:
    """Return the detached label that has the stem or the full name of `data_path`, if any."""
    if not _can_be_data_file(data_path):
        return None
    for stem in (data_path.stem, data_path.name):
        for candidate in paths.find_existing_files(data_path.parent, stem, _LABEL_PATTERNS):
            if is_label_file(candidate):
                return candidate
    return None


def find_data_files(label_path: Path) -> list[Path]:
    """Return the files in the label's directory that it refers to, and the raw files that have its stem."""
    text = _read_label(label_path).decode("latin-1").lower()

    def is_data_file(path: Path) -> bool:
        is_raw = _can_be_data_file(path)
        if path == label_path or not path.is_file() or not (is_raw or path.suffix.lower() in _IMAGE_SUFFIXES):
            return False
        delimited_name = rf"[\s\"'(>=]{re.escape(path.name.lower())}[\s\"',)<]"
        return (is_raw and label_path.stem in (path.stem, path.name)) or bool(re.search(delimited_name, text))

    return list(filter(is_data_file, sorted(label_path.parent.iterdir())))


def find_opened_data_files(path: Path, opened_files: Iterable[Path]) -> list[Path]:
    """Return the data files of `path` that are among `opened_files`. The list is empty unless `path` is a label."""
    if not is_label_file(path):
        return []
    resolved_files = {file.resolve() for file in opened_files}
    return [file for file in find_data_files(path) if file.resolve() in resolved_files]


def prepare_label_for_gdal(label_path: Path, resources: ExitStack) -> Path:
    """Return `label_path`, or a temporary copy in which the file name of the ^IMAGE pointer is quoted.

    Given an unquoted name, GDAL reads the label itself as the pixel data. The copy lasts until `resources` closes.
    """
    if label_path.suffix.lower() != ".lbl":
        return label_path
    content = _read_label(label_path)
    pointer = _UNQUOTED_IMAGE_POINTER.search(content)
    if not pointer:
        return label_path
    data_name = pointer[1]
    data_paths = [path for path in find_data_files(label_path) if os.fsencode(path.name).lower() == data_name.lower()]
    if not data_paths:
        raise InputError(
            f"the data file {os.fsdecode(data_name)} of {label_path} is missing. Put it in the label's directory."
        )
    copy_directory = Path(resources.enter_context(tempfile.TemporaryDirectory())).resolve()
    relative_path = os.fsencode(os.path.relpath(data_paths[0].resolve(), copy_directory))
    copy_path = copy_directory / label_path.name
    copy_path.write_bytes(content[: pointer.start(1)] + b'"' + relative_path + b'"' + content[pointer.end(1) :])
    return copy_path


def merge_label_metadata(metadata: Metadata, label_path: Path) -> Metadata:
    """Return `metadata` with the band table and the no-data value of an attached or detached PDS or ISIS label."""
    text = _read_label(label_path).decode("latin-1")
    if re.search(r"\bINSTRUMENT_ID\s*=\s*\"?CRISM", text) and metadata.dtype.kind == "f":
        metadata = replace(metadata, nodata=_CRISM_FILL_VALUE)
    return merge_band_table(metadata, text)


def _read_label(path: Path) -> bytes:
    return read_first_bytes(path, _MAX_LABEL_BYTES)


def _can_be_data_file(path: Path) -> bool:
    return paths.can_be_envi_binary(path) and path.suffix.lower() not in _LABEL_PATTERNS
