"""The names of the files that belong to a remote file. HTTP cannot list a directory, so each is requested by name.

All of them are in the directory of the named file. A name is listed only if that file could change the result.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hsiclean.io.common import paths
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.gdal.tiff_blocks import GEOTIFF_GRID_TAGS, is_tiff, open_tiff
from hsiclean.io.products import dlr, hyperion, labels

_MAX_LABEL_BYTES = 1 << 18
_LABEL_SUFFIXES = (".lbl", ".xml")
# The files with an image's stem that its GDAL driver reads, by the image's suffix. World files are not listed.
_DRIVER_SIDECAR_SUFFIXES = {
    "": (".ers", *_LABEL_SUFFIXES),
    ".asc": (".prj",),
    ".gri": (".grd",),
    ".rst": (".rdc", ".ref"),
    ".sdat": (".sgrd", ".prj"),
}
_DLR_NAME_PATTERN = re.compile(r"(?P<prefix>.*)(SPECTRAL_IMAGE|METADATA)", re.IGNORECASE)
_USUAL_DLR_IMAGE_ENDINGS = (".TIF", ".tif", "_COG.TIF", "_COG.tiff", "_VNIR.TIF", "_SWIR.TIF")
# A pointer in a PDS3 or ISIS label, or a file name in a PDS4 label.
_DATA_POINTER_PATTERN = re.compile(r"(?:\^(?:IMAGE|\w*QUBE|Core)\s*=[\s(\"]*|<file_name>\s*)([\w.+-]+\.\w+)", re.I)


def list_data_names(path: Path) -> list[list[str]]:
    """Return the possible names of the data files that `path` describes, if it is a header, label or metadata file.

    They are grouped by probability. A group is requested only if no file of the previous ones exists.
    """
    if path.suffix.lower() == ".hdr":
        binary_suffixes = ("", *paths.BINARY_SUFFIXES)
        return [
            _append_suffixes(path.stem, binary_suffixes),
            _append_in_both_cases(path.stem, (*binary_suffixes, *paths.TIFF_SUFFIXES)),
        ]
    if hyperion.is_mtl_file(path):
        return [[band_path.name for band_path in hyperion.list_band_files(path).values()]]
    if dlr.is_metadata_file(path) and (name_match := _DLR_NAME_PATTERN.match(path.name)):
        stem = f"{name_match['prefix']}SPECTRAL_IMAGE"
        detector_suffixes = [suffix.upper() for suffix in dlr.IMAGE_SUFFIXES]
        return [
            _append_suffixes(stem, _USUAL_DLR_IMAGE_ENDINGS),
            _append_in_both_cases(stem, dlr.IMAGE_SUFFIXES),
            [f"{stem}_{detector}{suffix}" for detector in ("VNIR", "SWIR") for suffix in detector_suffixes],
        ]
    if labels.is_label_file(path):
        pointers = _DATA_POINTER_PATTERN.findall(read_first_bytes(path, _MAX_LABEL_BYTES).decode("latin-1"))
        if not pointers:
            return [_append_suffixes(path.stem, ("", ".gri"))]
        return [pointers, [*map(str.lower, pointers), *map(str.upper, pointers)]]
    return []


def list_sidecar_names(image: Path) -> list[str]:
    """Return the possible names of the headers, labels and sidecars that can change how `image` is read."""
    if paths.has_named_variables(image) or paths.is_archive_name(image.name) or hyperion.is_band_file(image):
        return []
    if image.suffix.lower() == ".npy":
        return [paths.get_mask_path(image).name]
    is_upper_case = image.suffix.isupper() or image.stem.isupper()
    append_suffixes = _append_in_both_cases if is_upper_case else _append_suffixes
    names = append_suffixes(image.name, (".hdr", ".aux.xml", ".msk"))
    names += append_suffixes(image.stem, (".hdr", *_list_format_suffixes(image)))
    if name_match := _DLR_NAME_PATTERN.match(image.name):
        names += [f"{name_match['prefix']}METADATA.XML", f"{name_match['prefix']}METADATA.xml"]
    return names


def _list_format_suffixes(image: Path) -> list[str]:
    """Return the suffixes of the sidecars that are specific to the format of `image`."""
    suffix = image.suffix.lower()
    if paths.can_be_envi_binary(image) and not is_tiff(image):
        return [".HDR", *_DRIVER_SIDECAR_SUFFIXES.get(suffix, _LABEL_SUFFIXES)]
    if not suffix or _has_geotiff_grid(image):
        return []
    return [f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w", ".wld", ".RPB", "_RPC.TXT"]  # world files and RPCs


def _has_geotiff_grid(image: Path) -> bool:
    if is_tiff(image):
        with suppress(OSError), open_tiff(image) as tiff:  # the error is reported when the image is opened
            return any(code in tiff.pages.first.tags for code in GEOTIFF_GRID_TAGS)
    return False


def _append_suffixes(stem: str, suffixes: Iterable[str]) -> list[str]:
    return [stem + suffix for suffix in suffixes]


def _append_in_both_cases(stem: str, suffixes: Iterable[str]) -> list[str]:
    return [stem + spelling for suffix in suffixes for spelling in (suffix, suffix.upper())]
