"""Recognition of ancillary bands by their names, units, tags and wavelengths.

Each function returns a (bands,) bool array, True for a band that is not a spectral measurement.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

# Each alternative matches whole words of a name. Words such as "water vapor", "cirrus", "aerosol", "cloud" and "snow"
# also name the spectral bands that sense these things, so they count only in combinations.
_ANCILLARY_WORDS = (
    # Quality flags and classes
    r"qa|qc|qf|quality|flags?|\w*mask|msk|udm|scl|radsat|class|classes|classification|labels?|land ?(cover|use)|lulc",
    r"ground truth|shadows?|^(clouds?|clear|snow)$|(cloud|snow) (prob|probability|score|cover|dist|distance)|cldprb",
    r"snwprb|confidence|uncertainty",
    # Terrain
    r"dem|dsm|dtm|n ?dsm|chm|elev|elevation|altitude|height|slope|aspect|hill ?shade|sky view|illumination factor",
    # Observation geometry and time
    r"angles?|zenith|azimuth|[sv][za]a|raa|incidence|cosine|solar phase|path length|utc|doy|earth sun distance",
    # Coordinates
    r"lat|latitude|lon|longitude|easting|northing|glt|igm",
    # Retrieved quantities and spectral indices
    r"aot|aod|wvp|cwv|optical (depth|thickness)|(vapou?r column|column water)|\w?nd[vwsmb]i|ndre|evi|\w?savi|nbr|lai",
    r"(vegetation|water|snow|area) index",
)
_ANCILLARY_NAME_PATTERN = re.compile(rf"\b({'|'.join(_ANCILLARY_WORDS)})\b")
_WAVELENGTH_IN_NAME_PATTERN = re.compile(r"\d[ _]?(nm|nanomet|[uµμ]m|microm|micron)", re.IGNORECASE)
# Splits a name into words, also at a change to upper case, as in "viewZenith" and "QABand".
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# If most bands, and at least this many, have the same words in their names, the words describe spectral bands, as in
# "Mask (Band 1:scene.img)". Sentinel-2 has three quality bands of the same words: QA10, QA20 and QA60.
_MIN_SERIES_LENGTH = 4
_ANCILLARY_UNIT_PATTERN = re.compile(r"deg|°|(decimal )?degrees?([ _](north|east))?|radians?|k?m|met(er|re)s?")
# The attributes with which the CF conventions and ENVI describe flags and classes.
_CATEGORICAL_TAG_NAMES = {"flag_values", "flag_masks", "flag_meanings", "class_names"}
# A wavelength of 0 or less is a placeholder only if the others begin at more than this many band spacings. Otherwise it
# is part of a regular axis, such as that of band indices or Raman shifts.
_MIN_FIRST_WAVELENGTH_SPACINGS = 1.5


def match_ancillary_names(band_names: Sequence[str]) -> np.ndarray:
    """Find names such as "QA_PIXEL", "Slope" or "NDVI". A name that states a wavelength is that of a spectral band."""
    phrases = [" ".join(_WORD_PATTERN.findall(name)).lower() for name in band_names]
    phrase_counts = Counter(phrases)
    min_series_length = max(_MIN_SERIES_LENGTH, len(phrases) // 2 + 1)
    return np.array(
        [
            bool(_ANCILLARY_NAME_PATTERN.search(phrase))
            and phrase_counts[phrase] < min_series_length
            and not _WAVELENGTH_IN_NAME_PATTERN.search(name)
            for name, phrase in zip(band_names, phrases, strict=True)
        ]
    )


def match_ancillary_units(band_units: Sequence[str]) -> np.ndarray:
    """Find the units of angles and lengths."""
    return np.array([bool(_ANCILLARY_UNIT_PATTERN.fullmatch(unit.strip().lower())) for unit in band_units])


def match_ancillary_tags(band_tags: Sequence[Mapping[str, Mapping[str, str]]]) -> np.ndarray:
    """Find the bands whose tags, given by domain, describe flags, or lack the wavelength that most bands have."""
    tag_names = [{name.lower() for tags in domains.values() for name in tags} for domains in band_tags]
    is_categorical = np.array([bool(names & _CATEGORICAL_TAG_NAMES) for names in tag_names])
    has_wavelength = np.array(
        [any("wavelength" in name and "unit" not in name for name in names) for names in tag_names]
    )
    return is_categorical | ~has_wavelength if has_wavelength.mean() > 0.5 else is_categorical


def match_placeholder_wavelengths(wavelengths: Sequence[float]) -> np.ndarray:
    """Find the wavelengths that are NaN or, in a list of mostly real wavelengths, 0 or negative."""
    values = np.array(wavelengths)
    is_positive = np.isfinite(values) & (values > 0)
    if is_positive.sum() > max(values.size / 2, 1):
        spacing = np.median(np.diff(np.sort(values[is_positive])))
        if values[is_positive].min() > _MIN_FIRST_WAVELENGTH_SPACINGS * spacing:
            return ~is_positive
    return ~np.isfinite(values)
