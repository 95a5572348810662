"""The compression of a GeoTIFF output, as GDAL's creation options in upper case."""

from collections.abc import Mapping

from hsiclean.errors import UsageError
from hsiclean.io.metadata.fields import Metadata

_LERC_CODECS = ("LERC", "LERC_DEFLATE", "LERC_ZSTD")  # lossless unless MAX_Z_ERROR is set
_PREDICTOR_CODECS = ("LZW", "DEFLATE", "ZSTD")
_LOSSLESS_CODECS = (*_PREDICTOR_CODECS, "LZMA", "PACKBITS", *_LERC_CODECS)
# The GTiff driver's option for the level of each codec. The COG driver names it LEVEL.
_LEVEL_KEYS = {
    "DEFLATE": "ZLEVEL",
    "LERC_DEFLATE": "ZLEVEL",
    "ZSTD": "ZSTD_LEVEL",
    "LERC_ZSTD": "ZSTD_LEVEL",
    "LZMA": "LZMA_PRESET",
}
# The codecs to which each option applies. GDAL silently ignores it with any other codec.
_CODECS_BY_OPTION = {
    **{key: [codec for codec in _LEVEL_KEYS if _LEVEL_KEYS[codec] == key] for key in _LEVEL_KEYS.values()},
    "LEVEL": list(_LEVEL_KEYS),
    "PREDICTOR": _PREDICTOR_CODECS,
    "MAX_Z_ERROR": _LERC_CODECS,
    "QUALITY": ("JPEG", "WEBP"),
    **dict.fromkeys(("JPEG_QUALITY", "JPEGTABLESMODE"), ("JPEG",)),
    **dict.fromkeys(("WEBP_LEVEL", "WEBP_LOSSLESS"), ("WEBP",)),
}
_QUANTIZATION_KEYS = ("MAX_Z_ERROR", "NBITS", "DISCARD_LSB")
# These options depend on the data type, the values or the colors of a cube.
_CUBE_SPECIFIC_KEYS = (*_QUANTIZATION_KEYS, "PREDICTOR", "OVERVIEW_PREDICTOR", "PHOTOMETRIC", "ALPHA")
# Values of the TIFF Predictor tag.
_NO_PREDICTOR = ("1", "NO")
_HORIZONTAL_PREDICTOR = "2"
_FLOATING_POINT_PREDICTOR = "3"


def build_compression_options(metadata: Metadata, is_cog: bool = False) -> dict[str, str]:
    """Return the input's codec and predictor if the codec is lossless, and otherwise DEFLATE, at the fastest level.

    `is_cog` selects the option names of the COG driver.
    """
    is_float = metadata.dtype.kind == "f"
    codec = metadata.tiff_structure.get("COMPRESSION", "")
    predictor = metadata.tiff_structure.get("PREDICTOR")
    is_unsupported_by_lerc = not is_float and metadata.dtype.itemsize > 4
    if codec not in _LOSSLESS_CODECS or (codec in _LERC_CODECS and is_unsupported_by_lerc):
        codec, predictor = "DEFLATE", _FLOATING_POINT_PREDICTOR
    if is_cog and codec == "PACKBITS":  # which the COG driver lacks
        codec = "DEFLATE"
    options = {"COMPRESS": codec}
    if codec in _PREDICTOR_CODECS and predictor in (_HORIZONTAL_PREDICTOR, _FLOATING_POINT_PREDICTOR):
        options["PREDICTOR"] = predictor if is_float else _HORIZONTAL_PREDICTOR
    if codec in _LEVEL_KEYS:
        options["LEVEL" if is_cog else _LEVEL_KEYS[codec]] = "1"
    return options


def check_codec_options(options: Mapping[str, str]) -> None:
    """Raise `UsageError` if one of `options` does not apply to the codec that they select."""
    codec = options.get("COMPRESS", "NONE")
    for key, value in options.items():
        is_neutral = key == "PREDICTOR" and value in _NO_PREDICTOR
        if key in _CODECS_BY_OPTION and codec not in _CODECS_BY_OPTION[key] and not is_neutral:
            raise UsageError(
                f"the creation option {key} does not apply to COMPRESS={codec}. "
                f"It requires {' or '.join(_CODECS_BY_OPTION[key])}."
            )


def list_lossy_options(options: Mapping[str, str]) -> list[str]:
    """Return the keys of those `options` that can alter the stored values."""
    lossy_keys = [key for key in _QUANTIZATION_KEYS if options.get(key, "0").strip("0.")]
    is_lossy_codec = options.get("COMPRESS", "NONE") not in ("NONE", *_LOSSLESS_CODECS)
    return ["COMPRESS", *lossy_keys] if is_lossy_codec else lossy_keys


def select_lossless_options(options: Mapping[str, str]) -> dict[str, str]:
    """Return those of a cube's `options` that suit, and preserve, another raster of any data type."""
    selected = {key: value for key, value in options.items() if key not in _CUBE_SPECIFIC_KEYS}
    if "COMPRESS" not in list_lossy_options(options):
        return selected
    return {key: value for key, value in selected.items() if key not in _CODECS_BY_OPTION} | {"COMPRESS": "DEFLATE"}
