"""A file's metadata, as short labelled text and as JSON."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hsiclean.core.formatting import format_count, format_index_ranges, format_number, format_value_range, sanitize_text
from hsiclean.errors import InputError
from hsiclean.io import Metadata, Reader
from hsiclean.reporting.info.noise_description import LabeledText

# The characters of one entry that are shown. The JSON is not truncated.
MAX_TEXT_LENGTH = 300
_BYTE_UNITS = ("bytes", "kB", "MB", "GB", "TB")


class AuxiliaryContent(NamedTuple):
    """What a file holds besides its cube that affects an output. Field names are keys of `info --json`."""

    map_grid: dict[str, Any] | None = None  # the grid onto which the file's geometric lookup table projects
    other_variables: tuple[str, ...] = ()


def get_auxiliary_content(reader: Reader) -> AuxiliaryContent:
    """Return the map grid of the reader's lookup table if it has one, and otherwise the file's other variables."""
    lookup_table = reader.lookup_table
    if not lookup_table:
        return AuxiliaryContent(other_variables=reader.other_variables)
    rows, cols = lookup_table.shape
    map_grid = {"rows": rows, "cols": cols, "crs": lookup_table.crs, "transform": lookup_table.transform[:6]}
    return AuxiliaryContent(map_grid=map_grid)


def describe_file(metadata: Metadata, auxiliary: AuxiliaryContent | None = None) -> list[LabeledText]:
    """Describe a file's metadata. Empty entries are omitted, and control characters are escaped."""
    entries = _generate_entries(metadata, auxiliary or AuxiliaryContent())
    return [(label, sanitize_text(text, MAX_TEXT_LENGTH)) for label, text in entries if text]


def serialize_metadata(metadata: Metadata) -> dict[str, Any]:
    """Return the metadata fields of `info --json`."""
    bands, rows, cols = metadata.shape
    nodata = metadata.nodata
    return {
        "format": metadata.format,
        "interleave": metadata.interleave,
        "compressed": metadata.compressed,
        "variable": metadata.variable,
        "bands": bands,
        "rows": rows,
        "cols": cols,
        "dtype": metadata.dtype.name,
        # JSON has no NaN or infinity, and null means that the file declares no no-data value.
        "nodata": nodata if nodata is None or math.isfinite(nodata) else str(nodata),
        "mask": metadata.mask_kind if metadata.has_mask else None,
        "crs": metadata.crs,
        "crs_name": _format_crs_name(metadata.crs) if metadata.crs else metadata.crs,
        "transform": None if metadata.transform is None else metadata.transform[:6],
        "gcps": [point._asdict() for point in metadata.gcps],
        "gcp_crs": metadata.gcp_crs,
        "rpcs": dict(metadata.rpcs) if metadata.rpcs else None,
        "wavelengths": metadata.wavelengths,
        "wavelength_units": metadata.wavelength_units,
        "fwhm": metadata.fwhm,
        "scales": metadata.scales,
        "offsets": metadata.offsets,
        "reflectance_scale_factor": metadata.reflectance_scale_factor,
        "band_units": metadata.band_units,
        "description": metadata.description,
        "provenance": dict(metadata.provenance),
        "assumptions": metadata.assumptions,
    }


def _generate_entries(metadata: Metadata, auxiliary: AuxiliaryContent) -> Iterator[LabeledText]:
    yield "Format", _describe_format(metadata)
    yield "Size", _describe_size(metadata)
    yield "Description", metadata.description or ""
    yield from _describe_georeferencing(metadata)
    if grid := auxiliary.map_grid:
        crs_text = f", in {_format_crs_name(grid['crs'])}" if grid["crs"] else ""
        yield "Lookup table", f"to a map grid of {grid['cols']} x {grid['rows']} pixels{crs_text}"
    yield "Wavelengths", _describe_wavelengths(metadata)
    yield "Values", _describe_value_scaling(metadata)
    yield "No-data", _describe_nodata(metadata)
    yield from _describe_provenance(metadata.provenance)
    yield "Other variables", ", ".join(auxiliary.other_variables)
    for assumption in metadata.assumptions:
        yield "Assumption", assumption


def _describe_format(metadata: Metadata) -> str:
    clauses = [metadata.format] if metadata.format else []
    if metadata.interleave:
        clauses.append(metadata.interleave.upper())
    if metadata.compressed:
        clauses.append("compressed")
    if metadata.variable:
        clauses.append(f"variable {metadata.variable}")
    return ", ".join(clauses)


def _describe_size(metadata: Metadata) -> str:
    bands, rows, cols = metadata.shape
    digit_count = len(str(metadata.nbytes))
    unit_index = min((digit_count - 1) // 3, len(_BYTE_UNITS) - 1)
    byte_text = f"{format_number(metadata.nbytes / 1000**unit_index)} {_BYTE_UNITS[unit_index]}"
    return f"{cols} x {rows} pixels, {format_count(bands, 'band')}, {metadata.dtype.name}, {byte_text}"


def _describe_nodata(metadata: Metadata) -> str:
    clauses = [] if metadata.nodata is None else [f"{metadata.nodata:.10g}"]
    if metadata.has_mask:
        clauses.append("an alpha band" if metadata.mask_kind == "alpha" else f"a {metadata.mask_kind} mask")
    return " and ".join(clauses) or "none declared"


def _describe_provenance(provenance: Mapping[str, str]) -> Iterator[LabeledText]:
    program = f"hsiclean {provenance.get('version', '?')}"
    if "model" in provenance:
        hash_text = f" ({provenance['model_sha256'][:12]})" if "model_sha256" in provenance else ""
        yield "Denoised by", f"{program}, model {provenance['model']}{hash_text}"
        yield "Settings", provenance.get("settings", "").replace('"', "")
    if "simulation" in provenance:
        yield "Simulated by", f"{program}, {provenance['simulation']}"


def _describe_georeferencing(metadata: Metadata) -> Iterator[LabeledText]:
    has_transform = metadata.transform is not None
    if metadata.transform is not None:
        x_per_col, x_per_row, x_origin, y_per_col, y_per_row, y_origin = metadata.transform[:6]
        pixel_width = math.hypot(x_per_col, y_per_col)
        pixel_height = math.hypot(x_per_row, y_per_row)
        text = f"pixel size {pixel_width:.6g} x {pixel_height:.6g}, origin at {x_origin:.10g}, {y_origin:.10g}"
        if x_per_row or y_per_col:
            text += f", rotated {math.degrees(math.atan2(y_per_col, x_per_col)):.4g} degrees"
        yield "Grid", text
    if metadata.crs or has_transform:
        yield "CRS", _format_crs_name(metadata.crs) if metadata.crs else "none"
    if metadata.gcps:
        crs_text = f" in {_format_crs_name(metadata.gcp_crs)}" if metadata.gcp_crs else ""
        yield "Control points", f"{len(metadata.gcps)}{crs_text}"
    if metadata.rpcs:
        yield "Sensor model", "RPCs"
    if not (metadata.crs or has_transform or metadata.gcps or metadata.rpcs):
        yield "Georeferencing", "none"


def _format_crs_name(wkt: str) -> str:
    """Return the name of a CRS with its authority code, such as "WGS 84 (EPSG:4326)"."""
    from hsiclean.io.metadata.crs import parse_crs

    try:
        wkt = parse_crs(wkt).to_wkt()
    except InputError:
        return f"not valid: {wkt}"
    name_match = re.search(r'"([^"]*)"', wkt)
    name = name_match[1] if name_match else wkt
    code_match = re.search(r'(?:AUTHORITY|ID)\["(\w+)","?(\w+)"?\]\]$', wkt)
    return f"{name} ({code_match[1]}:{code_match[2]})" if code_match else name


def _describe_wavelengths(metadata: Metadata) -> str:
    wavelengths = metadata.get_wavelengths_nm()
    if wavelengths is None or not np.isfinite(wavelengths).all():
        return "none"
    text = format_value_range(wavelengths, " nm")
    spacings = np.diff(wavelengths)
    if not spacings.size:
        return text
    median_spacing = np.median(spacings)
    text += f", median spacing {format_number(abs(median_spacing))} nm"
    if median_spacing < 0:
        text += ", descending"
    # Spacing i leads to the band with index i + 1, whose number is i + 2.
    reversed_band_numbers = np.flatnonzero(spacings * median_spacing < 0) + 2
    if reversed_band_numbers.size:
        text += f"; not monotonic at {format_index_ranges('band', reversed_band_numbers.tolist())}"
    return text


def _describe_value_scaling(metadata: Metadata) -> str:
    def describe_coefficients(name: str, values: Sequence[float] | None, identity: float) -> str:
        if not values or set(values) == {identity}:
            return ""
        return f"{name} {values[0]:.10g}" if len(set(values)) == 1 else f"{name} {format_value_range(values)}"

    clauses = [describe_coefficients("scale", metadata.scales, 1), describe_coefficients("offset", metadata.offsets, 0)]
    if metadata.reflectance_scale_factor:
        clauses.append(f"reflectance scale factor {metadata.reflectance_scale_factor:g}")
    unit_names = dict.fromkeys(name for name in metadata.band_units or () if name)
    if unit_names:
        clauses.append(f"in {', '.join(unit_names)}")
    return ", ".join(clause for clause in clauses if clause)
