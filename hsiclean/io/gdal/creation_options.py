"""The creation options of a GeoTIFF or a COG: the defaults, merged with the user's and validated with GDAL."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import rasterio
import rasterio.shutil
from rasterio.io import MemoryFile

from hsiclean.errors import UsageError
from hsiclean.io.common.limits import MAX_BLOCK_BYTES
from hsiclean.io.gdal.compression import build_compression_options, check_codec_options
from hsiclean.io.gdal.geotiff import DISABLE_AUX_XML, TILE_SIZE_MULTIPLE, choose_photometric, choose_tile_shape
from hsiclean.io.gdal_env import suppress_rasterio_warnings, use_gdal_env
from hsiclean.io.metadata.fields import Metadata

# A COG's tile holds all bands. It has the larger size, in pixels, if it fits in the memory budget.
_COG_TILE_SIZES = (256, 128)
_MAX_COG_TILE_BYTES = 8 << 20
_REASONS_BY_UNSUPPORTED_OPTION = {
    **dict.fromkeys(
        ("TILING_SCHEME", "TARGET_SRS", "RES", "EXTENT", "ZOOM_LEVEL", "ZOOM_LEVEL_STRATEGY", "ALIGNED_LEVELS"),
        "the output keeps the input's grid. Reproject it with gdalwarp",
    ),
    **dict.fromkeys(
        ("PROFILE", "RPB", "RPCTXT", "COPY_SRC_MDD", "SRC_MDD", "PIXELTYPE", "APPEND_SUBDATASET", "STREAMABLE_OUTPUT"),
        "it would change how the metadata is stored. Convert the output with gdal_translate",
    ),
    "STATISTICS": "GDAL would omit the overviews. Compute the statistics with gdalinfo -stats",
    "COPY_SRC_OVERVIEWS": "the input's overviews are noisy. Use --format cog",
}
_PROBE_SIZE = 16  # pixels: the side of the image on which the options are tried


def is_option_enabled(options: Mapping[str, str], key: str) -> bool:
    """Interpret a boolean option as GDAL does. It is false if it is not set."""
    return options.get(key, "NO") not in ("NO", "FALSE", "OFF", "0")


def resolve_creation_options(metadata: Metadata, is_cog: bool, user_options: Mapping[str, str]) -> dict[str, str]:
    """Return the options for GDAL's COG or GTiff driver. Raise `UsageError` if any of `user_options` is invalid."""
    for key in user_options:
        if key in _REASONS_BY_UNSUPPORTED_OPTION:
            raise UsageError(f"the creation option {key} is not supported: {_REASONS_BY_UNSUPPORTED_OPTION[key]}.")
    options = {"BIGTIFF": "IF_SAFER"}
    options |= _build_cog_layout(metadata) if is_cog else _build_geotiff_layout(metadata, user_options)
    if "COMPRESS" not in user_options:
        is_new_cog = is_cog and metadata.tiff_structure.get("LAYOUT") != "COG"
        is_compressed = metadata.compressed or is_new_cog
        options |= build_compression_options(metadata, is_cog) if is_compressed else {"COMPRESS": "NONE"}
    options |= user_options
    if user_options:
        _check_block_size(metadata, is_cog, options)
        _probe_options(metadata, is_cog, options)
        check_codec_options(options)
    return options


def _build_cog_layout(metadata: Metadata) -> dict[str, str]:
    pixel_bytes = metadata.shape[0] * metadata.dtype.itemsize
    fitting_sizes = (size for size in _COG_TILE_SIZES if size**2 * pixel_bytes <= _MAX_COG_TILE_BYTES)
    return {"BLOCKSIZE": str(next(fitting_sizes, _COG_TILE_SIZES[-1]))}


def _build_geotiff_layout(metadata: Metadata, user_options: Mapping[str, str]) -> dict[str, str]:
    """Return the layout of `GeoTiffWriter`, without the tile size if `user_options` request strips."""
    # YCbCr and WebP exist only with pixel interleave.
    needs_pixel_interleave = user_options.get("PHOTOMETRIC") == "YCBCR" or user_options.get("COMPRESS") == "WEBP"
    layout = {"INTERLEAVE": "PIXEL" if needs_pixel_interleave else "BAND"}
    if not metadata.palette:
        layout["PHOTOMETRIC"] = choose_photometric(metadata)
    if is_option_enabled({"TILED": "YES", **user_options}, "TILED"):
        tile_rows, tile_cols = choose_tile_shape(metadata.shape)
        return layout | {"TILED": "YES", "BLOCKYSIZE": str(tile_rows), "BLOCKXSIZE": str(tile_cols)}
    if "BLOCKXSIZE" in user_options:
        raise UsageError("the creation option BLOCKXSIZE does not apply to TILED=NO: a strip has the image's width.")
    return layout


def _check_block_size(metadata: Metadata, is_cog: bool, options: Mapping[str, str]) -> None:
    """Raise `UsageError` unless the block size is valid and within the memory budget."""
    band_count, row_count, col_count = metadata.shape
    is_tiled = is_cog or is_option_enabled(options, "TILED")
    sizes = {}
    for key in options.keys() & {"BLOCKSIZE", "BLOCKXSIZE", "BLOCKYSIZE"}:
        # GDAL reads any other text as 0, with which the COG driver allocates memory without end.
        if not re.fullmatch(r"[1-9][0-9]{0,8}", options[key]):
            raise UsageError(f"the creation option {key} must be a positive number of pixels, not {options[key]!r}.")
        sizes[key] = int(options[key])
        if is_tiled and sizes[key] % TILE_SIZE_MULTIPLE:
            raise UsageError(f"the creation option {key} must be a multiple of {TILE_SIZE_MULTIPLE}, not {sizes[key]}.")
    if is_cog:
        pixel_count = sizes.get("BLOCKSIZE", 0) ** 2
    elif is_tiled:
        pixel_count = sizes.get("BLOCKYSIZE", 0) * sizes.get("BLOCKXSIZE", 0)
    else:
        pixel_count = min(sizes.get("BLOCKYSIZE", 1), row_count) * col_count
    block_bytes = pixel_count * metadata.dtype.itemsize * (1 if options.get("INTERLEAVE") == "BAND" else band_count)
    if block_bytes > MAX_BLOCK_BYTES:
        raise UsageError(
            f"the creation options give blocks of {block_bytes:,} bytes, which exceed the limit of "
            f"{MAX_BLOCK_BYTES:,} bytes. Use a smaller block size."
        )


def _probe_options(metadata: Metadata, is_cog: bool, options: Mapping[str, str]) -> None:
    """Write a small image with the cube's bands and data type, and raise any message of GDAL as a `UsageError`."""
    profile = {"width": _PROBE_SIZE, "height": _PROBE_SIZE, "count": metadata.shape[0], "dtype": metadata.dtype.name}
    if is_cog:
        options = {"OVERVIEW_COUNT": "1", **options}  # so that the options for overviews are tried too
    with _capture_gdal_messages() as messages:
        try:
            with (
                use_gdal_env(**DISABLE_AUX_XML),
                suppress_rasterio_warnings(),
                rasterio.open("", "w+", driver="MEM", **profile) as image,
                MemoryFile() as file,
            ):
                rasterio.shutil.copy(image, file.name, driver="COG" if is_cog else "GTiff", **options)
        except OSError as error:
            messages.insert(0, str(error))
    if messages:
        reason = re.sub(r"^CPLE_\w+( in |:) ?|(/vsimem/)?[\w/-]+\.tif: ?", "", messages[0]).rstrip(". \n")
        remedy = " For a GeoTIFF that is not cloud-optimized, use --format tif." if is_cog else ""
        raise UsageError(f"invalid creation option for a {'COG' if is_cog else 'GeoTIFF'}: {reason}.{remedy}")


@contextmanager
def _capture_gdal_messages() -> Iterator[list[str]]:
    """Collect the warnings that GDAL issues in this thread. It ignores an invalid option, and only warns about it."""
    messages: list[str] = []
    thread_id = threading.get_ident()

    def capture_record(record: logging.LogRecord) -> bool:
        is_captured = threading.get_ident() == thread_id and record.levelno >= logging.WARNING
        if is_captured:
            messages.append(record.getMessage())
        return not is_captured

    loggers = {logger: logger.level for logger in map(logging.getLogger, ("rasterio._env", "rasterio._err"))}
    for logger in loggers:
        logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
        logger.addFilter(capture_record)
    try:
        yield messages
    finally:
        for logger, previous_level in loggers.items():
            logger.removeFilter(capture_record)
            logger.setLevel(previous_level)
