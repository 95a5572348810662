"""Range requests to S3 and other object stores, through fsspec, which finds the credentials."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from hsiclean.core.urls import Url
from hsiclean.errors import InputError, MissingExtraError, get_first_line, require_extra
from hsiclean.io.sources.transport import FileInfo, NotFoundError, Transport, UnavailableError

# The package that implements each scheme for fsspec. The extra "cloud" installs the first.
STORE_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
_FALSE_VALUES = ("NO", "FALSE", "OFF", "0")  # GDAL takes any other value as true


class StoreTransport(Transport):
    """A client for the object store of `url`, whose scheme is a key of `STORE_PACKAGES`."""

    def __init__(self, url: Url) -> None:
        require_extra("cloud", "fsspec", "s3fs")
        import fsspec

        options = _get_s3_options(url) if url.scheme == "s3" else {}
        package = STORE_PACKAGES[url.scheme]
        try:
            file_system_class = fsspec.get_filesystem_class(url.scheme)
        except ImportError:
            raise MissingExtraError(f"{url} requires {package}. Run: pip install {package}") from None
        with _translate_errors(url):
            # A shared instance would keep the listings and the credentials of an earlier call.
            self._file_system = file_system_class(skip_instance_cache=True, **options)

    def get_info(self, url: Url) -> FileInfo:
        with _translate_errors(url):
            is_prefix = not url.path or url.path.endswith("/")
            if is_prefix or (info := self._file_system.info(_get_key(url)))["type"] != "file":
                raise FileNotFoundError
        return FileInfo(info["size"])

    def read(self, url: Url, byte_range: range | None = None) -> bytes:
        bounds = {} if byte_range is None else {"start": byte_range.start, "end": byte_range.stop}
        with _translate_errors(url):
            content: bytes = self._file_system.cat_file(_get_key(url), **bounds)
            if byte_range is not None and len(content) != len(byte_range):
                raise OSError(f"the response has {len(content):,} of {len(byte_range):,} bytes")
        return content

    def list_files(self, url: Url) -> dict[str, int]:
        prefix = f"{_get_key(url)}/"
        with _translate_errors(url):
            entries = self._file_system.find(prefix, detail=True)
        return {
            key.removeprefix(prefix): entry["size"]
            for key, entry in entries.items()
            if entry["type"] == "file" and key.startswith(prefix) and not key.endswith("/")
        }

    def list_names(self, url: Url) -> list[str]:
        with _translate_errors(url):
            keys = self._file_system.ls(_get_key(url), detail=False)
        return [key.rpartition("/")[2] for key in keys]


def _get_key(url: Url) -> str:
    return f"{url.host}{url.path}".rstrip("/")


def _get_s3_options(url: Url) -> dict[str, Any]:
    """Return the arguments of s3fs for the URL's user info, and for GDAL's variables, which botocore ignores."""
    options: dict[str, Any] = {}
    if url.user_info:
        key, _, secret = url.user_info.partition(":")
        options |= {"key": unquote(key), "secret": unquote(secret)}
    elif _get_gdal_flag("AWS_NO_SIGN_REQUEST", default="NO"):
        options["anon"] = True
    if endpoint := os.environ.get("AWS_S3_ENDPOINT"):
        scheme = "https" if _get_gdal_flag("AWS_HTTPS", default="YES") else "http"
        options["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if os.environ.get("AWS_REQUEST_PAYER") == "requester":
        options["requester_pays"] = True
    return options


def _get_gdal_flag(name: str, default: str) -> bool:
    return (os.environ.get(name) or default).upper() not in _FALSE_VALUES


@contextmanager
def _translate_errors(url: Url) -> Iterator[None]:
    """Re-raise any error of the store's client as an `InputError`. The clients share no base class."""
    try:
        yield
    except FileNotFoundError:
        raise NotFoundError(f"{url} does not exist. Check the URL.") from None
    except Exception as error:
        message = f"cannot read {url}: {get_first_line(error).rstrip('.')}."
        if isinstance(error, PermissionError):
            raise UnavailableError(f"{message} Check the URL and the credentials.") from None
        if type(error).__name__ == "NoCredentialsError":
            raise InputError(f"{message} For a public bucket, set AWS_NO_SIGN_REQUEST=YES.") from None
        raise InputError(f"{message} Check the URL and the connection, and try again.") from None
