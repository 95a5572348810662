"""Selection of the TIFF pages that contain the cube, in generic, ImageJ and OME stacks, with or without a preview."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from hsiclean.core.formatting import format_count
from hsiclean.errors import InputError
from hsiclean.io.gdal.tiff_blocks import open_tiff

_WAVELENGTHS_TAG = 65000  # in the spectral TIFF format of the University of Eastern Finland
_MAX_PREVIEW_BAND_COUNT = 4  # RGBA


class ContiguousData(NamedTuple):
    """The samples of a stack that is stored uncompressed in one contiguous block."""

    offset: int  # bytes from the start of the file
    dtype: np.dtype  # in the file's byte order


class CubePages(NamedTuple):
    """The pages of a TIFF that contain its cube."""

    page_count: int
    # Byte offset of each page's image file directory (IFD). An ImageJ file over 4 GB has only the first.
    ifd_offsets: list[int]
    starts_at_first_page: bool
    contiguous_data: ContiguousData | None
    spectral_fields: dict[str, Any]  # fields of `Metadata`, valid if each page is a band
    assumptions: tuple[str, ...]


def find_cube_pages(path: Path) -> CubePages:
    """Find the pages of the cube. Raise InputError if the TIFF has an incomplete cube, several cubes or four axes."""
    with open_tiff(path) as tiff:
        candidates: list[Any] = list(tiff.pages)
        candidates = [page for page in candidates if not page.is_mask] or candidates
        candidates = [page for page in candidates if not page.is_reduced] or candidates
        pages = _select_largest_page_group(path, candidates)
        preview_count = len(candidates) - len(pages)
        page_count = len(pages)
        contiguous_data = None

        if tiff.is_imagej or tiff.is_ome or (tiff.is_shaped and (page_count > 1 or tiff.series[0].is_truncated)):
            series = max(tiff.series, key=lambda series: series.size)
            series_page_count = series.size // max(series.keyframe.size, 1)
            _check_series(path, tiff, series, series_page_count)
            if series_page_count > 1:
                page_count = series_page_count
                pages = [page for page in series.pages if page is not None]
                if series.dataoffset is not None:
                    contiguous_data = ContiguousData(series.dataoffset, series.dtype.newbyteorder(tiff.byteorder))
        if len(pages) < page_count and contiguous_data is None:
            raise InputError(f"{path} contains {len(pages)} of its {page_count} pages. Save the stack as one file.")
        if page_count > 1 and pages[0].keyframe.samplesperpixel > 1:
            raise InputError(f"{path} has four axes: {page_count} pages of several bands each. Save one cube per file.")

        assumptions = []
        if preview_count:
            assumptions.append(f"Ignored as a preview: {format_count(preview_count, 'page')} of another size or type.")
        return CubePages(
            page_count=page_count,
            ifd_offsets=[page.offset for page in pages],
            starts_at_first_page=pages[0].offset == tiff.pages.first.offset,
            contiguous_data=contiguous_data,
            spectral_fields=_read_spectral_fields(tiff, pages, page_count) if page_count > 1 else {},
            assumptions=tuple(assumptions),
        )


def _select_largest_page_group(path: Path, pages: list[Any]) -> list[Any]:
    """Group `pages` by shape and dtype. Prefer a group with more bands than a preview, then the most samples."""

    def rank_group(group: list[Any]) -> tuple[bool, int]:
        band_count = len(group) * group[0].samplesperpixel
        sample_count = len(group) * group[0].size
        return band_count > _MAX_PREVIEW_BAND_COUNT, sample_count

    groups = defaultdict(list)
    for page in pages:
        groups[page.shape, page.dtype].append(page)
    largest_group = max(groups.values(), key=rank_group)
    if any(len(group) > 1 and group is not largest_group for group in groups.values()):
        summary = ", ".join(f"{len(group)} of {shape} {dtype}" for (shape, dtype), group in groups.items())
        raise InputError(f"the pages of {path} differ in size or type ({summary}). Save one cube per file.")
    return largest_group


def _check_series(path: Path, tiff: Any, series: Any, page_count: int) -> None:
    if sum(length > 1 for length in series.shape) > 3:
        raise InputError(f"{path} has the axes {series.axes}, of sizes {series.shape}. Save one cube per file.")
    if page_count > 1 and sum(other.shape == series.shape for other in tiff.series) > 1:
        raise InputError(f"{path} contains several stacks. Save one cube per file.")
    declared_page_count = (tiff.imagej_metadata or {}).get("images", 1)
    if page_count < declared_page_count and series.keyframe.samplesperpixel == 1:
        raise OSError(f"the TIFF is truncated, at {page_count} of {declared_page_count} pages")


def _read_spectral_fields(tiff: Any, pages: list[Any], page_count: int) -> dict[str, Any]:
    channels = _parse_ome_channels(tiff.ome_metadata) if tiff.is_ome else []
    name_lists = (
        [channel.get("Name") for channel in channels],
        (tiff.imagej_metadata or {}).get("Labels", ()),
        [page.aspage().tags.valueof("PageName") for page in pages],
    )
    band_names = next((names for names in name_lists if len(names) == page_count and all(names)), None)
    fields: dict[str, Any] = {"band_names": band_names}

    ome_wavelengths = [float(channel.get("EmissionWavelength", math.nan)) for channel in channels]
    tag_wavelengths = np.ravel(tiff.pages.first.tags.valueof(_WAVELENGTHS_TAG, ()))
    if len(ome_wavelengths) == page_count and np.isfinite(ome_wavelengths).all():
        fields["wavelengths"] = ome_wavelengths
        fields["wavelength_units"] = channels[0].get("EmissionWavelengthUnit", "nm")
    elif len(tag_wavelengths) == page_count and tag_wavelengths.dtype.kind == "f":
        fields["wavelengths"] = tag_wavelengths
    return fields


def _parse_ome_channels(ome_xml: str) -> list[dict[str, str]]:
    """Return the attributes of each Channel element."""
    try:
        return [element.attrib for element in ElementTree.fromstring(ome_xml).findall(".//{*}Channel")]
    except ElementTree.ParseError as error:
        raise OSError(f"its OME metadata is damaged ({error})") from error
