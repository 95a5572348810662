"""Range requests over HTTP and HTTPS, with the standard library."""

import base64
import netrc
import os
import re
import shutil
import ssl
import time
import urllib.request
from collections.abc import Callable
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead, InvalidURL
from pathlib import Path
from string import punctuation
from typing import Any, TypeVar
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit

from hsiclean.core.urls import Url
from hsiclean.errors import InputError
from hsiclean.io.sources.mirror import check_scratch_space, translate_scratch_errors
from hsiclean.io.sources.transport import FileInfo, NotFoundError, Transport, UnavailableError
from hsiclean.version import VERSION

Result = TypeVar("Result")

TIMEOUT_SECONDS = 30  # without any data from the server
_RETRY_DELAYS_SECONDS = (0.2, 1.0)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_PROBE_BYTES = 512
_COPY_BUFFER_BYTES = 1 << 20
_CONTENT_RANGE_PATTERN = re.compile(r"bytes (?P<start>\d+)-\d+/(?P<size>\d+)")
_WEB_PAGE_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|title)", re.IGNORECASE)
_HEADER_LIST_PATTERN = re.compile(r'\s*"([^"]*)"|([^,]+)')


class HttpTransport(Transport):
    """A client for the server of `url`. It uses the environment's proxies, and keeps cookies in memory."""

    def __init__(self, url: Url) -> None:
        # `build_opener` would also follow a redirect to FTP.
        self._opener = urllib.request.OpenerDirector()
        handlers = (
            urllib.request.ProxyHandler(),
            urllib.request.HTTPHandler(),
            _HttpsHandler(),
            _RedirectHandler(),
            _CredentialsHandler(url),
            urllib.request.HTTPCookieProcessor(),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.UnknownHandler(),
        )
        for handler in handlers:
            self._opener.add_handler(handler)
        self._opener.addheaders = [("User-Agent", f"hsiclean/{VERSION}")]
        self._versions: dict[Url, tuple[str, str | None]] = {}  # the size and the ETag in the first response

    def get_info(self, url: Url) -> FileInfo:
        # This is not a HEAD request, for which a presigned URL is invalid.
        def parse_response(response: HTTPResponse) -> FileInfo:
            first_bytes = response.read(_PROBE_BYTES)
            if _WEB_PAGE_PATTERN.match(first_bytes):
                raise NotFoundError(
                    f"{url} is a web page, such as a login form or a directory listing. "
                    "Specify the direct URL of a file, with credentials if it requires them."
                )
            content_range = _CONTENT_RANGE_PATTERN.fullmatch(response.headers.get("Content-Range", ""))
            return FileInfo(int(content_range["size"]) if content_range else None, first_bytes)

        return self._send(url, range(_PROBE_BYTES), parse_response)

    def read(self, url: Url, byte_range: range | None = None) -> bytes:
        def read_body(response: HTTPResponse) -> bytes:
            if byte_range is None:
                return response.read()
            content_range = _CONTENT_RANGE_PATTERN.fullmatch(response.headers.get("Content-Range", ""))
            if not content_range or int(content_range["start"]) != byte_range.start:
                raise HTTPException("the server did not return the requested byte range")
            version = (content_range["size"], response.headers.get("ETag"))
            if self._versions.setdefault(url, version) != version:
                raise InputError(f"{url} changed on the server while it was being read. Try again.")
            content = response.read(len(byte_range))
            if len(content) < len(byte_range):
                raise IncompleteRead(b"")
            return content

        return self._send(url, byte_range, read_body)

    def download(self, url: Url, path: Path) -> None:
        def write_body(response: HTTPResponse) -> None:
            check_scratch_space(url, response.length or 0)
            with translate_scratch_errors(url), path.open("wb") as file:
                shutil.copyfileobj(response, file, _COPY_BUFFER_BYTES)
            if response.length:  # the remainder of the Content-Length
                raise IncompleteRead(b"")

        self._send(url, None, write_body)

    def _send(self, url: Url, byte_range: range | None, handle_response: Callable[[HTTPResponse], Result]) -> Result:
        """Send a GET request, and repeat it after a transient failure."""
        headers = {} if byte_range is None else {"Range": f"bytes={byte_range.start}-{byte_range.stop - 1}"}
        retry_delays = list(_RETRY_DELAYS_SECONDS)
        while True:
            try:
                request = urllib.request.Request(_format_request_url(url), headers=headers)
                with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                    return handle_response(response)
            except (OSError, HTTPException, ValueError) as error:
                if not retry_delays or not _is_transient(error, has_responded=bool(self._versions)):
                    # The original exception can quote the complete URL.
                    raise _convert_error(url, error) from None
            time.sleep(retry_delays.pop(0))


def _format_request_url(url: Url) -> str:
    """Return the URL without user info. Only spaces and non-ASCII characters are encoded, so signatures stay valid."""
    target = f"{url.path}?{url.query}" if url.query else url.path
    return f"{url.scheme}://{url.host}{quote(target, safe=punctuation)}"


def _is_transient(error: Exception, has_responded: bool) -> bool:
    """Test whether to repeat a request. A timeout is final for a server that has never delivered any data."""
    if isinstance(error, HTTPError):
        return error.code in _TRANSIENT_STATUSES
    cause = error.reason if isinstance(error, URLError) else error
    if isinstance(cause, TimeoutError):
        return has_responded
    is_dropped_connection = isinstance(cause, ConnectionError | IncompleteRead | ssl.SSLEOFError)
    return is_dropped_connection and not isinstance(cause, ConnectionRefusedError)


def _convert_error(url: Url, error: Exception) -> InputError:
    if isinstance(error, HTTPError):
        error.close()
        return _convert_status(url, error.code)
    cause = error.reason if isinstance(error, URLError) else error
    if isinstance(cause, IncompleteRead):
        reason = "the response is truncated"
    elif isinstance(cause, TimeoutError):
        reason = f"the server sent nothing for {TIMEOUT_SECONDS} seconds"
    elif isinstance(cause, ValueError | InvalidURL) and not isinstance(cause, OSError):
        reason = "the URL, a redirect or a request header is malformed"  # the original text can quote a credential
    else:
        reason = (getattr(cause, "strerror", None) or str(cause)).strip()
    return InputError(f"cannot read {url}: {reason}. Check the URL and the connection, and try again.")


def _convert_status(url: Url, status: int) -> InputError:
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    message = f"cannot read {url}: the server answered HTTP {status} {phrase}".rstrip()
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return NotFoundError(f"{message}. Check the URL.")
    if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return UnavailableError(f"{message}. The file is empty, or has been truncated.")
    if status < HTTPStatus.BAD_REQUEST:
        return UnavailableError(f"{message}, with a redirect that loops or leaves HTTPS or HTTP. Check the URL.")
    if status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _TRANSIENT_STATUSES:
        return UnavailableError(f"{message}. Check the URL and the credentials, which may have expired.")
    return InputError(f"{message}. Try again later.")


class _HttpsHandler(urllib.request.AbstractHTTPHandler):
    """Loads the trusted certificates once, and only if a request uses HTTPS."""

    https_request = urllib.request.AbstractHTTPHandler.do_request_

    @cached_property
    def _context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=os.environ.get("CURL_CA_BUNDLE") or None)

    def https_open(self, request: urllib.request.Request) -> HTTPResponse:
        return self.do_open(HTTPSConnection, request, context=self._context)


class _RedirectHandler(urllib.request.HTTPRedirectHandler):
    """Follows redirects, except from HTTPS to HTTP and to other protocols."""

    def redirect_request(self, request: urllib.request.Request, *arguments: Any) -> urllib.request.Request | None:
        new_request = super().redirect_request(request, *arguments)
        return new_request if new_request and new_request.type in (request.type, "https") else None


class _CredentialsHandler(urllib.request.BaseHandler):
    """Adds credentials to each request, including a redirected one. No credential is forwarded to another server.

    The server of `url` gets the user info and GDAL's variables. Any server gets its own entry in the .netrc file.
    """

    def __init__(self, url: Url) -> None:
        self._host = url.host.lower()
        self._headers = _read_gdal_headers()
        if user_info := unquote(url.user_info):
            self._headers["Authorization"] = _encode_basic_credentials(user_info)
        self._netrc_entries = _read_netrc_entries()

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        address = urlsplit(request.full_url)
        headers = {}
        if entry := self._netrc_entries.get(address.hostname or ""):
            login, _, password = entry
            headers["Authorization"] = _encode_basic_credentials(f"{login}:{password}")
        if address.netloc.lower() == self._host:
            headers |= self._headers
        for name, value in headers.items():
            request.add_unredirected_header(name, value)
        return request

    https_request = http_request


def _read_gdal_headers() -> dict[str, str]:
    """Return the request headers that GDAL's environment variables specify."""
    header_list = os.environ.get("GDAL_HTTP_HEADERS", "")
    if "\r\n" in header_list:
        lines = header_list.splitlines()
    else:
        lines = [quoted or unquoted for quoted, unquoted in _HEADER_LIST_PATTERN.findall(header_list)]
    if header_file := os.environ.get("GDAL_HTTP_HEADER_FILE"):
        lines += Path(header_file).read_text(encoding="latin-1").splitlines()
    if cookie := os.environ.get("GDAL_HTTP_COOKIE"):
        lines.append(f"Cookie: {cookie}")
    if token := os.environ.get("GDAL_HTTP_BEARER"):
        lines.append(f"Authorization: Bearer {token}")
    if user_info := os.environ.get("GDAL_HTTP_USERPWD"):
        lines.append(f"Authorization: {_encode_basic_credentials(user_info)}")
    fields = (line.partition(":") for line in lines)
    return {name.strip().capitalize(): value.strip() for name, separator, value in fields if separator}


def _read_netrc_entries() -> dict[str, Any]:
    path = os.environ.get("GDAL_HTTP_NETRC_FILE") or os.environ.get("NETRC") or os.path.expanduser("~/.netrc")  # noqa: PTH111
    try:
        return netrc.netrc(path).hosts
    except OSError:
        return {}
    except (netrc.NetrcParseError, UnicodeError):
        # The parser's message quotes the file, which contains passwords.
        raise InputError(f"{path} is not a valid .netrc file. Correct it, or remove it.") from None


def _encode_basic_credentials(user_info: str) -> str:
    """Return the value of the Authorization header for USER:PASSWORD, or for a token without a password."""
    user, _, password = user_info.partition(":")
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
