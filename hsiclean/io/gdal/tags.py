"""Conversion between `Metadata` and the properties and tags of a rasterio dataset."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import rasterio.shutil
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.enums import ColorInterp
from rasterio.io import MemoryFile

from hsiclean.errors import InputError
from hsiclean.io.metadata.crs import parse_crs
from hsiclean.io.metadata.encoding import decode_text
from hsiclean.io.metadata.envi_keys import format_number, is_vendor_key, normalize_key
from hsiclean.io.metadata.fields import ControlPoint, Metadata, replace_surrogates
from hsiclean.io.metadata.rpcs import is_complete_rpc_model

EXTRAS_DOMAIN = "HSICLEAN"
EXTRAS_TAG = "extras"
_DEFAULT_DOMAIN = ""
_PROVENANCE_PREFIX = "hsiclean_"
_DESCRIPTION_TAG = "TIFFTAG_IMAGEDESCRIPTION"
_SCALE_FACTOR_TAG = "reflectance_scale_factor"
# These domains describe the file's structure or are read separately, so they are not copied as tags.
_EXCLUDED_DOMAINS = {"IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "SUBDATASETS", "RPC", EXTRAS_DOMAIN}
_STATISTICS_TAG = re.compile(r"STATISTICS_|TIFFTAG_M(IN|AX)SAMPLEVALUE")  # invalid after denoising
# ImageJ, tifffile and OME store the page layout in the description. It would be incorrect in any other file.
_LAYOUT_DESCRIPTION = re.compile(r'ImageJ=|\{.*"shape":|shape=\(|.*<(\w+:)?OME\b', re.DOTALL)
# rasterio takes tags as keyword arguments, so they cannot be empty or have the names of its own parameters.
_UNWRITABLE_TAG_KEYS = ("ns", "bidx", "")
_DATASET_BAND_NUMBER = 0  # rasterio's band number for the tags of the dataset itself

TagsByDomain = dict[str, dict[str, str]]


def read_metadata(dataset: Any) -> Metadata:
    """Return the metadata of an open rasterio dataset, without its mask fields and extras.

    A tag that maps to a field of `Metadata` is removed from `tags` or `band_tags`.
    """
    if len(set(map(repr, dataset.nodatavals))) > 1:  # repr makes NaN equal to NaN
        raise InputError(
            f"the bands of {dataset.name} differ in no-data value. Set a common value with gdalwarp -dstnodata."
        )
    with _open_decoded_copy(dataset) as decoded_copy:
        tags = _read_tags(dataset, decoded_copy, _DATASET_BAND_NUMBER)
        band_tags = [_read_tags(dataset, decoded_copy, band_number) for band_number in dataset.indexes]
        band_names = _normalize_band_texts(decoded_copy.descriptions)
        band_units = _normalize_band_texts(decoded_copy.units)
        # If a PNM file has no transform, its driver leaves the numbers uninitialized. The copy has the identity.
        transform = decoded_copy.transform
    default_tags = tags[_DEFAULT_DOMAIN]
    envi_tags = tags.pop("ENVI", {})
    control_points, gcp_crs = dataset.gcps
    rpcs = dataset.tags(ns="RPC")
    colors = [color.name for color in dataset.colorinterp]
    scale_factors = _pop_numbers([envi_tags], _SCALE_FACTOR_TAG) or _pop_numbers([default_tags], _SCALE_FACTOR_TAG)
    description = default_tags.pop(_DESCRIPTION_TAG, "")
    if _LAYOUT_DESCRIPTION.match(description):
        description = ""
    provenance_keys = [key for key in default_tags if key.startswith(_PROVENANCE_PREFIX)]
    metadata = Metadata(
        (dataset.count, dataset.height, dataset.width),
        np.dtype(dataset.dtypes[0]),
        nodata=dataset.nodata,
        crs=dataset.crs.to_wkt() if dataset.crs else None,
        transform=None if transform.is_identity else transform,
        gcps=tuple(ControlPoint(point.row, point.col, point.x, point.y, point.z or 0) for point in control_points),
        gcp_crs=gcp_crs.to_wkt() if gcp_crs else None,
        rpcs=rpcs if is_complete_rpc_model(rpcs) else None,
        band_names=band_names,
        band_units=band_units,
        scales=dataset.scales if set(dataset.scales) != {1} else None,
        offsets=dataset.offsets if any(dataset.offsets) else None,
        reflectance_scale_factor=scale_factors[0] if scale_factors else None,
        description=description or None,
        provenance={key.removeprefix(_PROVENANCE_PREFIX): default_tags.pop(key) for key in provenance_keys},
        categorical="palette" in colors,
        colors=colors if set(colors) - {"gray", "undefined"} else None,
        palette=list(dataset.colormap(1).values()) if colors[0] == "palette" else None,
        envi_keys={key.replace("_", " "): value for key, value in envi_tags.items() if is_vendor_key(key)},
        format="GeoTIFF" if dataset.driver == "GTiff" else dataset.driver,
        compressed=dataset.driver == "GTiff" and "COMPRESSION" in dataset.tags(ns="IMAGE_STRUCTURE"),
        tiff_structure=_read_tiff_structure(dataset) if dataset.driver == "GTiff" else {},
        **_pop_spectral_fields(band_tags, default_tags),
    )
    if default_tags.get("AREA_OR_POINT") == "Area":  # GDAL's default
        del default_tags["AREA_OR_POINT"]
    band_tags = list(map(_drop_empty_domains, band_tags))
    return replace(metadata, tags=_drop_empty_domains(tags), band_tags=band_tags if any(band_tags) else None)


def _read_tiff_structure(dataset: Any) -> dict[str, str]:
    """Return the COMPRESSION, PREDICTOR and LAYOUT of a GeoTIFF, as far as it has them."""
    tags = dataset.tags(ns="IMAGE_STRUCTURE")
    structure = {key: tags[key] for key in ("COMPRESSION", "PREDICTOR", "LAYOUT") if key in tags}
    if "LAYOUT" not in structure and _has_cloud_optimized_order(dataset):
        structure["LAYOUT"] = "COG"
    return structure


def _has_cloud_optimized_order(dataset: Any) -> bool:
    """Test whether a tiled TIFF stores its overviews first. GDAL marks only pixel-interleaved COGs, since 3.1."""
    if not dataset.profile["tiled"] or not dataset.overviews(1) or any(name.endswith(".ovr") for name in dataset.files):
        return False
    image_offset = dataset.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", bidx=1)
    overview_offset = dataset.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", bidx=1, ovr=0)
    return bool(image_offset and overview_offset) and int(overview_offset) < int(image_offset)


@contextmanager
def _open_decoded_copy(dataset: Any) -> Iterator[Any]:
    """Open an in-memory VRT copy of `dataset` whose text is valid UTF-8.

    rasterio decodes strictly: it drops a tag that is not UTF-8, and raises an error for such a band name or unit.
    """
    with MemoryFile(ext=".vrt") as file:
        rasterio.shutil.copy(dataset, file.name, driver="VRT")
        document = decode_text(file.read())
    with MemoryFile(document.encode(), ext=".vrt") as file, file.open(driver="VRT") as decoded_copy:
        yield decoded_copy


def _read_tags(dataset: Any, decoded_copy: Any, band_number: int) -> TagsByDomain:
    # The domains with a colon, such as xml:XMP, contain documents instead of key-value pairs.
    domains = [
        name for name in dataset.tag_namespaces(band_number) if name not in _EXCLUDED_DOMAINS and ":" not in name
    ]
    tags = {}
    for domain in (_DEFAULT_DOMAIN, *domains):
        # A VRT omits leading whitespace and most named domains, so the original values take precedence.
        items = decoded_copy.tags(band_number, domain or None) | dataset.tags(band_number, domain or None)
        tags[domain] = {key: value for key, value in items.items() if not _STATISTICS_TAG.match(key)}
    return tags


def _drop_empty_domains(tags: TagsByDomain) -> TagsByDomain:
    return {domain: items for domain, items in tags.items() if items}


def _normalize_band_texts(texts: Sequence[str | None]) -> list[str] | None:
    """Return None if no band has a text, and otherwise the texts with "" for each missing one."""
    return [text or "" for text in texts] if any(texts) else None


def _pop_numbers(tag_groups: Sequence[dict[str, str]], name: str) -> list[float] | None:
    """Remove and return the tag `name`, in any letter case, of each group, if it is a number in every group."""
    keys = [next((key for key in tags if key.lower() == name), "") for tags in tag_groups]
    try:
        numbers = [float(tags[key]) for tags, key in zip(tag_groups, keys, strict=True)]
    except (KeyError, ValueError):
        return None
    for tags, key in zip(tag_groups, keys, strict=True):
        del tags[key]
    return numbers


def _pop_spectral_fields(band_tags: list[TagsByDomain], default_tags: dict[str, str]) -> dict[str, Any]:
    """Remove the spectral tags of the default and IMAGERY domains, and return them as fields of `Metadata`."""
    default_band_tags = [tags.get(_DEFAULT_DOMAIN, {}) for tags in band_tags]
    wavelengths = _pop_numbers(default_band_tags, "wavelength")
    fwhm = _pop_numbers(default_band_tags, "fwhm")
    good_bands = _pop_numbers(default_band_tags, "bbl")
    imagery_band_tags = [tags.get("IMAGERY", {}) for tags in band_tags]
    wavelengths_um = _pop_numbers(imagery_band_tags, "central_wavelength_um")
    fwhm_um = _pop_numbers(imagery_band_tags, "fwhm_um")
    declared_units = []
    for tags in (*default_band_tags, default_tags):
        declared_units += [tags.pop(key) for key in list(tags) if key.lower() == "wavelength_units"]
    units = declared_units[0] if declared_units else None

    if wavelengths is None and wavelengths_um is not None:
        wavelengths = wavelengths_um
        fwhm = fwhm_um
        units = "Micrometers"
    elif fwhm is None and fwhm_um and wavelengths and wavelengths_um and all(wavelengths_um):
        # GDAL's copy of an ENVI cube has the widths only in the IMAGERY domain. The two length units differ by a
        # power of ten.
        unit_ratio = abs(wavelengths[0] / wavelengths_um[0]) or 1
        units_per_micrometer = 10 ** np.round(np.log10(unit_ratio))
        fwhm = (np.array(fwhm_um) * units_per_micrometer).round(9).tolist()
    return {"wavelengths": wavelengths, "fwhm": fwhm, "wavelength_units": units, "good_bands": good_bands}


def write_metadata(dataset: Any, metadata: Metadata) -> None:
    """Write `metadata` to a rasterio dataset, except for the no-data value, which is set at its creation."""
    if metadata.gcps and metadata.transform is None:  # a GeoTIFF has either control points or a transform
        control_points = [GroundControlPoint(*point) for point in metadata.gcps]
        dataset.gcps = (control_points, parse_crs(metadata.gcp_crs) if metadata.gcp_crs else CRS())
    else:
        if metadata.crs:
            dataset.crs = parse_crs(metadata.crs)
        if metadata.transform is not None:
            dataset.transform = metadata.transform
    if metadata.colors:
        dataset.colorinterp = [ColorInterp[name] for name in metadata.colors]
    # GDAL supports a GeoTIFF palette only for these types, on one band with an optional alpha band.
    if metadata.palette and metadata.dtype.name in ("uint8", "uint16") and metadata.shape[0] <= 2:
        dataset.write_colormap(1, dict(enumerate(metadata.palette)))
    if metadata.band_names:
        dataset.descriptions = [replace_surrogates(name) for name in metadata.band_names]
    if metadata.band_units:
        dataset.units = [replace_surrogates(unit) for unit in metadata.band_units]
    if metadata.scales:
        dataset.scales = metadata.scales
    if metadata.offsets:
        dataset.offsets = metadata.offsets
    _write_tags(dataset, _DATASET_BAND_NUMBER, metadata.tags)
    _write_tags(dataset, _DATASET_BAND_NUMBER, _build_dataset_tags(metadata))
    for band_number, tags in enumerate(metadata.band_tags or (), start=1):
        _write_tags(dataset, band_number, tags)
    write_spectral_tags(dataset, metadata)


def write_spectral_tags(dataset: Any, metadata: Metadata) -> None:
    """Write the wavelength, its unit, the FWHM and the bad-band flag of each band to a rasterio dataset."""
    for band_number, tags in enumerate(_build_spectral_tags(metadata), start=1):
        _write_tags(dataset, band_number, tags)


def _write_tags(dataset: Any, band_number: int, tags: Mapping[str, Mapping[str, str]]) -> None:
    for domain, items in tags.items():
        writable_items = {
            replace_surrogates(key): replace_surrogates(value)
            for key, value in items.items()
            if key not in _UNWRITABLE_TAG_KEYS
        }
        if writable_items:
            dataset.update_tags(band_number, domain or None, **writable_items)


def _build_dataset_tags(metadata: Metadata) -> TagsByDomain:
    default_tags = {_PROVENANCE_PREFIX + key: value for key, value in metadata.provenance.items()}
    envi_tags = {"_".join(key.split()): value for key, value in metadata.envi_keys.items() if normalize_key(key)}
    if metadata.description:
        default_tags[_DESCRIPTION_TAG] = metadata.description
    if metadata.reflectance_scale_factor is not None:
        envi_tags[_SCALE_FACTOR_TAG] = format_number(metadata.reflectance_scale_factor)
    return {_DEFAULT_DOMAIN: default_tags, "ENVI": envi_tags, "RPC": dict(metadata.rpcs or {})}


def _build_spectral_tags(metadata: Metadata) -> list[TagsByDomain]:
    """Return the tags of each band, at full precision: those that EnMAP-Box reads, and GDAL's IMAGERY domain."""
    band_count = metadata.shape[0]
    band_tags: list[TagsByDomain] = [{_DEFAULT_DOMAIN: {}, "IMAGERY": {}} for _ in range(band_count)]

    def add_tag(domain: str, key: str, band_values: Sequence[object]) -> None:
        for tags, value in zip(band_tags, band_values, strict=True):
            tags[domain][key] = str(value)

    if metadata.wavelengths:
        add_tag(_DEFAULT_DOMAIN, "wavelength", metadata.wavelengths)
    if metadata.fwhm:
        add_tag(_DEFAULT_DOMAIN, "fwhm", metadata.fwhm)
    if metadata.good_bands:
        add_tag(_DEFAULT_DOMAIN, "bbl", [int(is_good) for is_good in metadata.good_bands])
    if metadata.wavelength_units:
        add_tag(_DEFAULT_DOMAIN, "wavelength_units", [metadata.wavelength_units] * band_count)
    wavelengths_nm = metadata.get_wavelengths_nm()
    if wavelengths_nm is not None and wavelengths_nm.all():
        add_tag("IMAGERY", "CENTRAL_WAVELENGTH_UM", [f"{value:.15g}" for value in wavelengths_nm / 1e3])
        fwhm_nm = metadata.get_fwhm_nm()
        if fwhm_nm is not None:
            add_tag("IMAGERY", "FWHM_UM", [f"{value:.15g}" for value in fwhm_nm / 1e3])
    return band_tags
