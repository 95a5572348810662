"""Convert between `Metadata` and the small variables that accompany the cube in a MAT file."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hsiclean.io.metadata import spectral
from hsiclean.io.metadata.extras import restore_extras, serialize_extras
from hsiclean.io.metadata.fields import Metadata, replace_surrogates
from hsiclean.io.metadata.map_info import convert_gdal_geotransform
from hsiclean.io.metadata.rpcs import RPC_VALUE_COUNT, flatten_rpcs, unflatten_rpcs

# A matrix in MATLAB's axis order, a character vector, or a cell array of character vectors.
MatValue = np.ndarray | str | list[str]

# The names of MATLAB's numeric classes and of the equivalent NumPy dtypes.
DTYPE_BY_CLASS = {"double": "float64", "single": "float32"} | {
    name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}
CLASS_BY_DTYPE = {dtype: matlab_class for matlab_class, dtype in DTYPE_BY_CLASS.items()}
ARRAY_CLASSES = {*DTYPE_BY_CLASS, "logical"}
MAX_STRUCT_DEPTH = 8  # bounds the recursion into nested structs

DEFAULT_CUBE_NAME = "data"
MASK_NAME = "valid_mask"
PROVENANCE_NAME = "hsiclean_provenance"
EXTRAS_NAME = "hsiclean_extras"
WAVELENGTH_NAMES = (*spectral.WAVELENGTH_NAMES, "bands")
# The `Metadata` field of each per-band variable that is written, and the names that are accepted on reading.
_BAND_FIELDS = {"fwhm": "fwhm", "bbl": "good_bands", "gain": "scales", "offset": "offsets"}
_ACCEPTED_NAMES = {"fwhm": spectral.FWHM_NAMES, "bbl": spectral.GOOD_BAND_NAMES}
# Fields of `Metadata` that are stored under their own names.
_SCALAR_FIELDS = ("nodata", "reflectance_scale_factor")
_TEXT_FIELDS = ("wavelength_units", "description", "crs", "gcp_crs")
METADATA_NAMES = {
    *(*WAVELENGTH_NAMES, *spectral.FWHM_NAMES, *spectral.GOOD_BAND_NAMES),
    *(*_BAND_FIELDS, *_SCALAR_FIELDS, *_TEXT_FIELDS),
    *("band_names", "geotransform", "gcps", "rpc", PROVENANCE_NAME, EXTRAS_NAME),
}
_GCP_COLUMN_COUNT = 5  # row, col, x, y and z


class ArrayInfo(NamedTuple):
    """What a MAT file declares about a variable or a struct's field."""

    shape: tuple[int, ...]  # in MATLAB's axis order
    matlab_class: str


def convert_to_variables(metadata: Metadata, cube_name: str) -> dict[str, MatValue]:
    """Return the variables that store `metadata`, by name. Numeric ones are two-dimensional float64 arrays."""
    numeric_values = {name: getattr(metadata, field) for name, field in _BAND_FIELDS.items()}
    numeric_values |= {field: getattr(metadata, field) for field in _SCALAR_FIELDS}
    numeric_values |= {
        "wavelength": metadata.wavelengths,
        "geotransform": None if metadata.transform is None else metadata.transform.to_gdal(),
        "gcps": metadata.gcps or None,
        "rpc": flatten_rpcs(metadata.rpcs) if metadata.rpcs else None,
    }
    variables: dict[str, MatValue] = {
        name: np.array(value, float, ndmin=2) for name, value in numeric_values.items() if value is not None
    }
    for field in _TEXT_FIELDS:
        if text := getattr(metadata, field):
            variables[field] = _sanitize_text(text)
    if metadata.band_names:
        variables["band_names"] = [_sanitize_text(name) for name in metadata.band_names]
    if metadata.provenance:
        variables[PROVENANCE_NAME] = json.dumps(dict(metadata.provenance))
    round_tripped = merge_variables(Metadata(metadata.shape, metadata.dtype), cube_name, variables)
    if extras := serialize_extras(metadata, round_tripped):
        variables[EXTRAS_NAME] = extras
    return variables


def merge_variables(metadata: Metadata, cube_name: str, variables: Mapping[str, MatValue]) -> Metadata:
    """Return `metadata` with the fields that `variables` store, by lower-case name.

    A variable of the wrong type or size is ignored.
    """
    band_count = metadata.shape[0]
    fields: dict[str, Any] = {field: _get_text(variables, field) for field in _TEXT_FIELDS}
    fields["variable"] = None if cube_name == DEFAULT_CUBE_NAME else cube_name
    for name, field in _BAND_FIELDS.items():
        fields[field] = _find_vector(variables, _ACCEPTED_NAMES.get(name, [name]), band_count)
    for field in _SCALAR_FIELDS:
        if values := _find_vector(variables, [field], 1):
            fields[field] = values[0]

    for name in WAVELENGTH_NAMES:
        values = _find_vector(variables, [name], band_count)
        if values and not (name == "bands" and spectral.is_band_numbering(values)):
            fields["wavelengths"] = values
            fields["wavelength_units"] = fields["wavelength_units"] or spectral.parse_unit_suffix(name)
            break
    else:
        metadata = metadata.add_assumptions(*_describe_unused_wavelengths(variables, band_count))

    band_names = variables.get("band_names")
    if isinstance(band_names, list) and len(band_names) == band_count:
        fields["band_names"] = band_names
    if geotransform := _find_vector(variables, ["geotransform"], 6):
        fields["transform"] = convert_gdal_geotransform(geotransform)
    gcps = variables.get("gcps")
    if isinstance(gcps, np.ndarray) and gcps.shape[1:] == (_GCP_COLUMN_COUNT,):
        fields["gcps"] = gcps.tolist()
    if rpc_values := _find_vector(variables, ["rpc"], RPC_VALUE_COUNT):
        fields["rpcs"] = unflatten_rpcs(rpc_values)
    with suppress(ValueError, AttributeError):  # absent, or not a JSON object
        provenance = json.loads(_get_text(variables, PROVENANCE_NAME) or "")
        fields["provenance"] = {key: str(value) for key, value in provenance.items()}
    return restore_extras(replace(metadata, **fields), _get_text(variables, EXTRAS_NAME))


def _sanitize_text(text: str) -> str:
    """Replace NUL, and code points above U+FFFF, which MATLAB counts as two characters and SciPy as one."""
    return re.sub("[^\0-\uffff]", "?", replace_surrogates(text)).replace("\0", " ")


def _find_vector(variables: Mapping[str, MatValue], names: Iterable[str], length: int) -> list[float] | None:
    """Return the first row or column vector of `length` numbers among `names`."""
    for name in names:
        value = variables.get(name)
        if isinstance(value, np.ndarray) and value.size == length == max(value.shape, default=1):
            return np.ravel(value).tolist()
    return None


def _get_text(variables: Mapping[str, MatValue], name: str) -> str | None:
    value = variables.get(name)
    return value if isinstance(value, str) and value else None


def _describe_unused_wavelengths(variables: Mapping[str, MatValue], band_count: int) -> list[str]:
    sizes = {name: np.size(variables[name]) for name in spectral.WAVELENGTH_NAMES if name in variables}
    return [
        f"{name} has {size} values for {band_count} bands, so it is not used."
        for name, size in sizes.items()
        if size > 1
    ]
