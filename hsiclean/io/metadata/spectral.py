"""Discovery of wavelengths, band widths and bad-band lists under the names that common tools use."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hsiclean.io.metadata.fields import Metadata

_UNIT_SUFFIXES = ("_nm", "_um")
# Normalized names, in order of precedence.
WAVELENGTH_NAMES = (
    *("wavelength_3d", "wavelength", "wavelengths", "wavelength_nm", "wavelengths_nm", "wavelength_um"),
    *("wavelengths_um", "wvl", "wl", "wls", "lambda", "lambdas", "wave", "waves", "wavelen", "band_bin_center"),
    *(
        f"{prefix}_wavelength{suffix}"
        for prefix in ("center", "centre", "central")
        for suffix in ("s", "", *_UNIT_SUFFIXES)
    ),
    *("band_center", "band_centers", "band_centre", "band_centres", "band_wavelengths", "netcdf_dim_wavelength"),
)
FWHM_NAMES = ("fwhm", "fwhms", "fwhm_nm", "fwhm_um", "bandwidth", "bandwidths", "band_bin_width", "full_width_half_max")
GOOD_BAND_NAMES = ("bbl", "good_wavelengths", "good_bands", "bad_band_list", "bad_band_multiplier")
UNIT_NAMES = ("wavelength_units", "wavelength_unit", "wavelengths_units", "band_bin_unit")
_TAG_NAMES_BY_FIELD = {"wavelengths": WAVELENGTH_NAMES, "fwhm": FWHM_NAMES, "good_bands": GOOD_BAND_NAMES}

_NUMBER = r"\d+(?:\.\d*)?(?:e[-+]?\d+)?"
# A Latin-1 micro sign decodes to U+FFFD.
LENGTH_UNIT_PATTERN = r"nm|nanomet(?:er|re)s?|[uµμ\ufffd]m|microns?|micromet(?:er|re)s?"
_BAND_TAG_VALUE = re.compile(rf"\s*(?P<value>{_NUMBER})\s*(?P<unit>{LENGTH_UNIT_PATTERN})?\s*", re.IGNORECASE)
_BAND_NAME_WAVELENGTH = re.compile(
    rf"(?<![\d.,])(?P<value>{_NUMBER})[ _]?(?P<unit>{LENGTH_UNIT_PATTERN})(?![a-z])", re.IGNORECASE
)
_WYVERN_BAND_NAME = re.compile(r"band_(?P<value>\d{3,4})", re.IGNORECASE)
# Lower bound on the first wavelength in names such as "Band_450". Ozone absorbs sunlight below about 300 nm.
MIN_WAVELENGTH_NM = 300


class _TagList(NamedTuple):
    """A list of numbers from the tags of a file."""

    name: str
    values: list[float]
    unit: str | None


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with its alphanumeric words joined by underscores."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def score_group_proximity(path: str, reference_path: str, separator: str) -> tuple[int, int]:
    """Return a sort key that is larger the closer `path` is to `reference_path` in a hierarchy of groups.

    The key is the number of leading groups that both paths have in common, and then the negated depth of `path`.
    """
    groups = path.split(separator)[:-1]
    reference_groups = reference_path.split(separator)[:-1]
    common_count = 0
    for group, reference_group in zip(groups, reference_groups, strict=False):
        if group != reference_group:
            break
        common_count += 1
    return common_count, -len(groups)


def parse_unit_suffix(name: str) -> str | None:
    """Return "nm" or "um" if that is the last word of `name`, and otherwise None."""
    normalized_name = normalize_name(name)
    return normalized_name[-2:] if normalized_name.endswith(_UNIT_SUFFIXES) else None


def is_band_numbering(values: Sequence[float]) -> bool:
    """Return whether a list with one value per band could be band numbers rather than wavelengths."""
    return min(values) <= len(values) and all(float(value).is_integer() for value in values)


def parse_number_list(text: str) -> list[float]:
    """Parse a list of numbers, with or without brackets. Return an empty list if any item is not a number."""
    try:
        return [float(item) for item in re.findall(r"[^\s,;(){}\[\]]+", text)]
    except ValueError:
        return []


def fill_spectral_fields_from_tags(metadata: Metadata) -> Metadata:
    """Fill the missing spectral fields of `metadata` from its tags, its vendor keys and its band names."""
    updates: dict[str, Any] = {}
    assumptions = []
    band_count = metadata.shape[0]
    if metadata.wavelengths and not metadata.wavelength_units:
        updates["wavelength_units"] = _find_wavelength_unit(metadata)
    for field, tag_names in _TAG_NAMES_BY_FIELD.items():
        if getattr(metadata, field) is not None:
            continue
        for name, values, unit in _iter_tag_lists(metadata, tag_names):
            if len(values) != band_count:
                if name not in metadata.envi_keys and len(values) > 1:  # the ENVI parser reports its own lists
                    assumptions.append(
                        f"The tag {name!r} has {len(values)} values for {band_count} bands, so it is not used."
                    )
            elif field != "good_bands" or set(values) <= {0, 1}:
                updates[field] = values
                if field == "wavelengths":
                    updates["wavelength_units"] = unit or metadata.wavelength_units or _find_wavelength_unit(metadata)
                break
    if metadata.wavelengths is None and "wavelengths" not in updates:
        wavelengths_and_unit = _parse_band_name_wavelengths(metadata.band_names or ())
        if wavelengths_and_unit:
            updates["wavelengths"], updates["wavelength_units"] = wavelengths_and_unit
            assumptions.append("The wavelengths are parsed from the band names.")
    return replace(metadata, **updates).add_assumptions(*assumptions)


def _merge_domains(tags_by_domain: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    return {normalize_name(key): value for tags in tags_by_domain.values() for key, value in tags.items()}


def _iter_tag_lists(metadata: Metadata, tag_names: Sequence[str]) -> Iterator[_TagList]:
    """Yield the lists under `tag_names`: first those with one tag per band, then those in one tag of the file."""
    band_tags = [_merge_domains(tags) for tags in metadata.band_tags or ()]
    for name in tag_names:
        matches = [match for tags in band_tags if (match := _BAND_TAG_VALUE.fullmatch(tags.get(name, "")))]
        if matches:
            values = [float(match["value"]) for match in matches]
            yield _TagList(name, values, matches[0]["unit"] or parse_unit_suffix(name))
    for file_tags in (metadata.envi_keys, *metadata.tags.values()):
        for key, text in file_tags.items():
            if normalize_name(key) in tag_names:
                yield _TagList(key, parse_number_list(text), parse_unit_suffix(key))


def _find_wavelength_unit(metadata: Metadata) -> str | None:
    file_tags = _merge_domains({**metadata.tags, "ENVI": metadata.envi_keys})
    first_band_tags = _merge_domains(metadata.band_tags[0]) if metadata.band_tags else {}
    tags = file_tags | first_band_tags
    return next((tags[name].strip("{} ") for name in UNIT_NAMES if name in tags), None)


def _parse_band_name_wavelengths(band_names: Sequence[str]) -> tuple[list[float], str] | None:
    """Return the wavelengths and their unit from names such as "Band 3 (450.5 Nanometers)", "450nm" or "Band_450"."""
    matches = [match for name in band_names if (match := _BAND_NAME_WAVELENGTH.search(name))]
    units = {match["unit"].lower() for match in matches}
    if len(matches) == len(band_names) and len(units) == 1:
        wavelengths = [float(match["value"]) for match in matches]
        are_mostly_distinct = len(set(wavelengths)) > len(wavelengths) // 2
        return (wavelengths, matches[0]["unit"]) if are_mostly_distinct else None

    # Wyvern's names have no unit. A step of 1 indicates band numbers.
    numbers = [float(match["value"]) for name in band_names if (match := _WYVERN_BAND_NAME.fullmatch(name))]
    if len(numbers) == len(band_names) > 1 and numbers[0] >= MIN_WAVELENGTH_NM and np.diff(numbers).min() > 1:
        return numbers, "nm"
    return None
