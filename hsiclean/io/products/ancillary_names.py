"""The names of a product's files that contain no spectra: quicklooks, masks, geometry, uncertainties and retrievals."""

import re

# The flight lines of AVIRIS-3 and later, AVIRIS-NG, PRISM and classic AVIRIS, and EMIT's scenes in ENVI format.
_JPL_SCENE = r"((AV\d|ang|prm|emit)\d{8}t\d{6}|f\d{6}t\d\dp\d\dr\d\d)"
_JPL_LAYER = r"(OBS|LOC|IGM|GLT|[A-Z]*MASK|UNC|(RFL)?UNCERT|H2O|ATM|CH4|CO2|SNS|QL|QUICKLOOK|RGB)"
# What may follow the layer: the projection, the kind of file, and the versions of the software and of the product.
_JPL_QUALIFIER = r"[_-](ORT|IMG|GEO|v\d[a-z\d]*|b\d{4})"
_SUFFIXES = r"(\.[a-z][a-z\d]*)*"

_ANCILLARY_NAME_PATTERN = re.compile(
    "|".join(
        [
            r"(ENMAP\d+|DESIS)-.*-QL_.*",
            r"(.*-)?QL_(QUALITY|PIXELMASK|VNIR|SWIR|IMAGE)([_.-].*)?",
            r"EMIT_(L\d[AB]?_(MASK|OBS|LOC|GLT|ATT|RFLUNCERT)|L2B)_.*",
            rf"{_JPL_SCENE}.*_{_JPL_LAYER}({_JPL_QUALIFIER})*{_SUFFIXES}",
            r".*_(beta_udm|ortho_visual|geolocation_array|data_mask|pixel_quality_mask)\.tiff?",
        ]
    ),
    re.IGNORECASE,
)


def is_ancillary_name(file_name: str) -> bool:
    """Return whether a product's maker gives `file_name` to a file that is not a scene, or to its header."""
    return bool(_ANCILLARY_NAME_PATTERN.fullmatch(file_name))
