"""Rational polynomial coefficients (RPCs), as GDAL's metadata items and as the 90 numbers of ENVI and the TIFF tag."""

from collections.abc import Mapping, Sequence

_SCALAR_KEYS = [f"{axis}_{kind}" for kind in ("OFF", "SCALE") for axis in ("LINE", "SAMP", "LAT", "LONG", "HEIGHT")]
_POLYNOMIAL_KEYS = [f"{axis}_{kind}_COEFF" for axis in ("LINE", "SAMP") for kind in ("NUM", "DEN")]
_TERM_COUNT = 20  # of a cubic polynomial in three variables
RPC_VALUE_COUNT = len(_SCALAR_KEYS) + _TERM_COUNT * len(_POLYNOMIAL_KEYS)


def unflatten_rpcs(values: Sequence[float]) -> dict[str, str]:
    """Convert 90 numbers in ENVI's order to GDAL's RPC metadata items."""
    texts = (repr(float(value)) for value in values)
    scalars = {key: next(texts) for key in _SCALAR_KEYS}
    polynomials = {key: " ".join([next(texts) for _ in range(_TERM_COUNT)]) for key in _POLYNOMIAL_KEYS}
    return scalars | polynomials


def flatten_rpcs(rpcs: Mapping[str, str]) -> list[float]:
    """Convert GDAL's RPC metadata items to 90 numbers in ENVI's order."""
    scalars = [_parse_scalar(rpcs[key]) for key in _SCALAR_KEYS]
    coefficients = [float(term) for key in _POLYNOMIAL_KEYS for term in rpcs[key].split()]
    return scalars + coefficients


def is_complete_rpc_model(rpcs: Mapping[str, str]) -> bool:
    """Return whether GDAL's RPC metadata items contain all 90 numbers."""
    try:
        return len(flatten_rpcs(rpcs)) == RPC_VALUE_COUNT
    except (KeyError, IndexError, ValueError):
        return False


def shift_rpcs(rpcs: Mapping[str, str], row_offset: float, col_offset: float) -> dict[str, str]:
    """Return the RPCs of a window whose top-left pixel is at (`row_offset`, `col_offset`) in the image of `rpcs`."""
    shifted_rpcs = dict(rpcs)
    for key, offset in (("LINE_OFF", row_offset), ("SAMP_OFF", col_offset)):
        if offset:
            shifted_rpcs[key] = repr(_parse_scalar(rpcs[key]) - offset)
    return shifted_rpcs


def _parse_scalar(text: str) -> float:
    return float(text.split()[0])  # in RPC sidecar files, a unit follows the number
