"""The environment for calls to GDAL through rasterio: no console output, no network access, and a bounded cache."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import rasterio
import rasterio.windows
from rasterio.env import get_gdal_config, set_gdal_config

from hsiclean.core.reference_counted import ReferenceCountedContext
from hsiclean.core.windows import Window

_CONFIG_OPTIONS = {
    # A label file can refer to a URL. No remote file has this name, and no connection can use this proxy.
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "offline://",
    "GDAL_HTTPS_PROXY": "offline://",
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "YES",
    "GDAL_ONE_BIG_READ": "NO",  # that shortcut reads the missing part of a truncated raw file as zeros
    "GDAL_TIFF_INTERNAL_MASK": "YES",
}
_MAX_BLOCK_CACHE_BYTES = 32 << 20  # memory budget; GDAL's default is 5% of the physical memory
_EXCERPT_RADIUS_BYTES = 30  # quoted on each side of a byte that is not UTF-8

logging.getLogger("rasterio").addHandler(logging.NullHandler())


@contextmanager
def _limit_block_cache() -> Iterator[None]:
    previous_limit = get_gdal_config("GDAL_CACHEMAX")
    set_gdal_config("GDAL_CACHEMAX", min(previous_limit, _MAX_BLOCK_CACHE_BYTES))
    yield
    set_gdal_config("GDAL_CACHEMAX", previous_limit)


@contextmanager
def _ignore_logger_decode_errors() -> Iterator[None]:
    """Suppress the traceback that rasterio's error handler prints when a GDAL message quotes invalid UTF-8."""
    previous_excepthook = sys.excepthook
    previous_unraisablehook = sys.unraisablehook

    def handle_exception(exception_type: type[BaseException], *details: Any) -> None:
        if exception_type is not UnicodeDecodeError:
            previous_excepthook(exception_type, *details)

    def handle_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is not UnicodeDecodeError:
            previous_unraisablehook(unraisable)

    sys.excepthook = handle_exception
    sys.unraisablehook = handle_unraisable
    yield
    sys.excepthook = previous_excepthook
    sys.unraisablehook = previous_unraisablehook


_BLOCK_CACHE_LIMIT = ReferenceCountedContext(_limit_block_cache)
_LOGGER_ERROR_FILTER = ReferenceCountedContext(_ignore_logger_decode_errors)


@contextmanager
def use_gdal_env(**config_options: str) -> Iterator[None]:
    """Configure GDAL, with additional `config_options`, and convert rasterio's exceptions to OSError.

    Every call to GDAL must be inside this context, because GDAL's configuration is thread-local.
    """
    try:
        with rasterio.Env(**_CONFIG_OPTIONS, **config_options), _LOGGER_ERROR_FILTER:
            yield
    except UnicodeDecodeError as error:
        start = max(0, error.start - _EXCERPT_RADIUS_BYTES)
        excerpt = error.object[start : error.end + _EXCERPT_RADIUS_BYTES].decode("utf-8", "backslashreplace")
        raise OSError(f"it contains text that is not UTF-8, near '{excerpt}'") from error
    except Exception as error:
        # Not all of rasterio's exceptions derive from a public class.
        if not isinstance(error, UnicodeError) and not type(error).__module__.startswith("rasterio."):
            raise
        root_cause: BaseException = error
        while root_cause.__cause__ is not None:
            root_cause = root_cause.__cause__
        raise OSError(str(root_cause)) from error


@contextmanager
def suppress_rasterio_warnings() -> Iterator[None]:
    """Ignore the Python warnings that rasterio issues, such as NotGeoreferencedWarning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="rasterio|hsiclean")
        yield


def register_dataset(dataset: Any, resources: ExitStack, **config_options: str) -> Any:
    """Close `dataset` with `resources`, and limit the block cache until then. Return `dataset`."""

    def close_dataset() -> None:
        with use_gdal_env(**config_options):
            dataset.close()

    resources.enter_context(_BLOCK_CACHE_LIMIT)
    resources.callback(close_dataset)
    return dataset


def to_rasterio_window(window: Window) -> rasterio.windows.Window:
    """Convert `window` to rasterio's type, in which the column precedes the row."""
    return rasterio.windows.Window(window.col, window.row, window.width, window.height)
