"""DLR's products, EnMAP and DESIS: a spectral image, and an XML file that describes its bands."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from hsiclean.core.masks import is_representable
from hsiclean.errors import InputError
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.metadata.fields import ControlPoint, Metadata
from hsiclean.io.metadata.geolocation import apply_affine
from hsiclean.io.metadata.spectral import parse_number_list

IMAGE_SUFFIXES = (".tif", ".tiff", ".geotiff", ".bsq", ".bil", ".bip", ".img", ".dat", ".jp2", ".j2k", ".jpeg2000")
_IMAGE_NAME = re.compile(
    r"(?P<scene>.+-|)SPECTRAL_IMAGE(?:_(?P<detector>VNIR|SWIR))?(?:_COG)?"
    rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})",
    re.IGNORECASE,
)
_METADATA_NAME = re.compile(r"(?P<scene>.+-|)METADATA\.xml", re.IGNORECASE)
# A file that is named only METADATA.XML must have the root element of EnMAP or DESIS, or a band table, near its start.
_METADATA_CONTENT = re.compile(rb"<(\w+:)?(level_X|hsi_doc|bandCharacterisation)\b", re.IGNORECASE)
_METADATA_PROBE_BYTES = 1 << 16
# The XML tags of each `Metadata` field. EnMAP and DESIS capitalize them differently, and name the width differently.
_BAND_FIELD_TAGS = {
    "wavelengths": ["wavelengthcenterofband"],
    "fwhm": ["fwhmofband", "wavelengthwidthofband"],
    "scales": ["gainofband"],
    "offsets": ["offsetofband"],
}
_MAX_XML_BYTES = 64 << 20  # a memory budget, since the document is parsed as a whole


def is_metadata_file(path: Path) -> bool:
    """Return whether `path` is a product's XML file, by its name and, if that has no product ID, by its content."""
    name_match = _METADATA_NAME.fullmatch(path.name)
    if not name_match or name_match["scene"]:
        return bool(name_match)
    return path.is_file() and bool(_METADATA_CONTENT.search(read_first_bytes(path, _METADATA_PROBE_BYTES)))


def find_images(metadata_file: Path) -> list[Path]:
    """Return the spectral images in the directory of `metadata_file` that belong to its scene."""
    return _find_scene_files(metadata_file, _METADATA_NAME, _IMAGE_NAME) if is_metadata_file(metadata_file) else []


def find_metadata_file(image: Path) -> Path | None:
    """Return the XML file of the scene, if `image` is a product's spectral image and the file is in its directory."""
    return next(filter(is_metadata_file, _find_scene_files(image, _IMAGE_NAME, _METADATA_NAME)), None)


def find_single_image(metadata_file: Path) -> Path:
    """Return the spectral image of `metadata_file`, or raise `InputError` unless there is exactly one."""
    images = find_images(metadata_file)
    if not images:
        raise InputError(
            f"{metadata_file} has no SPECTRAL_IMAGE file in its directory. Put the product's files in one directory."
        )
    if len(images) > 1:
        is_l1b = any("_VNIR" in image.name.upper() for image in images)
        reason = "The detectors of an L1B product are not co-registered. " if is_l1b else ""
        raise InputError(
            f"{metadata_file} describes {' and '.join(image.name for image in images)}. {reason}"
            "Specify one image, or pass the directory to the batch command."
        )
    return images[0]


def merge_xml_metadata(metadata: Metadata, image: Path, metadata_file: Path) -> Metadata:
    """Return `metadata`, which was read from `image`, with the band table, units and no-data value of the XML file."""
    root = _parse_xml(metadata_file)
    band_count = metadata.shape[0]
    band_elements = _find_band_elements(root, image, band_count)
    if len(band_elements) != band_count:
        raise InputError(
            f"{metadata_file} describes {len(band_elements)} bands, but {image.name} has {band_count}. "
            "Download the product again, or rename the image to read it without the XML file."
        )
    fields = _read_band_fields(band_elements, metadata_file)
    is_enmap = band_elements[0].tag == "bandid"
    level_match = re.search(r"L(1B|1C|2A)", f"{image.name} {root.findtext('.//level')}".upper())
    level = level_match[0] if level_match else None

    if metadata.nodata is None:
        is_enmap_reflectance = is_enmap and level in ("L2A", None)
        fields["nodata"] = _get_background_value(root, metadata.dtype, is_enmap_reflectance)
    if level in ("L1B", "L1C"):
        radiance_unit = "W m-2 sr-1 nm-1" if is_enmap else "mW cm-2 sr-1 um-1"
        fields["band_units"] = [radiance_unit] * band_count
    if level == "L1B":
        fields |= _convert_transform_to_gcps(metadata)
    format_name = f"{'EnMAP' if is_enmap else 'DESIS'}, {metadata.format}"
    return replace(metadata, format=format_name, wavelength_units="Nanometers", **fields)


def _find_scene_files(path: Path, path_pattern: re.Pattern[str], sibling_pattern: re.Pattern[str]) -> list[Path]:
    """Return the files beside `path` that match `sibling_pattern` with the same scene name."""
    path_match = path_pattern.fullmatch(path.name)
    if not path_match or not path.parent.is_dir():
        return []
    scene_name = path_match["scene"].lower()
    matches = ((sibling, sibling_pattern.fullmatch(sibling.name)) for sibling in sorted(path.parent.iterdir()))
    return [sibling for sibling, match in matches if match and match["scene"].lower() == scene_name]


def _parse_xml(path: Path) -> ElementTree.Element:
    """Return the root element, with every tag in lower case and without its namespace."""
    if path.stat().st_size > _MAX_XML_BYTES:
        raise InputError(f"{path} exceeds the limit of {_MAX_XML_BYTES >> 20} MiB for a product's metadata file.")
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not well-formed XML ({error}). Download it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _find_band_elements(root: ElementTree.Element, image: Path, band_count: int) -> list[ElementTree.Element]:
    """Return the elements of the image's bands. An L1B image has only the first (VNIR) or the last (SWIR) ones."""
    table = root.find(".//bandcharacterisation")  # the same tags also occur among the statistics and the geometry
    if table is None:
        return []
    elements = [element for element in table.iter() if element.tag in ("bandid", "band")]
    name_match = _IMAGE_NAME.fullmatch(image.name)
    if not name_match or not name_match["detector"]:
        return elements
    detector = name_match["detector"].lower()
    channels = parse_number_list(root.findtext(f".//{detector}productquality/expectedchannelslist") or "")
    channel_count = len(channels) or band_count
    return elements[:channel_count] if detector == "vnir" else elements[-channel_count:]


def _read_band_fields(band_elements: list[ElementTree.Element], metadata_file: Path) -> dict[str, Any]:
    """Return the per-band fields of `Metadata`. The wavelengths are required, and any other is complete or absent."""
    fields = {}
    for field, tags in _BAND_FIELD_TAGS.items():
        texts = [element.findtext(tag) or "" for element in band_elements for tag in tags]
        values = [number for text in texts for number in parse_number_list(text)]
        if len(values) == len(band_elements):
            fields[field] = values
        elif values or field == "wavelengths":
            raise InputError(f"{metadata_file} lacks a numeric {tags[0]} for some bands. Download it again.")
    return fields


def _get_background_value(root: ElementTree.Element, dtype: np.dtype, is_enmap_reflectance: bool) -> float:
    """Return the stored value of the pixels outside the swath."""
    default_value = -32768 if dtype == np.int16 else 0
    # Some versions of EnMAP's L2A metadata declare the 0 of the L1 products, which is a valid reflectance.
    if is_enmap_reflectance and dtype == np.int16:
        return default_value
    text = root.findtext("specific/backgroundvalue") or root.findtext(".//backgroundvalue") or ""
    return next((value for value in parse_number_list(text) if is_representable(dtype, value)), default_value)


def _convert_transform_to_gcps(metadata: Metadata) -> dict[str, Any]:
    """Return the fields that replace an L1B image's geographic transform, which is only a fit to its corners."""
    if metadata.transform is None or not (metadata.crs or "").startswith("GEOG"):
        return {}
    _, row_count, col_count = metadata.shape
    corner_cols = np.array([0, col_count, 0, col_count])
    corner_rows = np.array([0, 0, row_count, row_count])
    x, y = apply_affine(metadata.transform, np.array([corner_cols, corner_rows]))
    gcps = tuple(map(ControlPoint, corner_rows, corner_cols, x, y))
    return {"gcps": gcps, "gcp_crs": metadata.crs, "crs": None, "transform": None}
