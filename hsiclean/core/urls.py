"""The name of an input, which is a local path or a URL. A URL's credentials are absent from its text form."""

import re
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import parse_qs, quote, unquote

from hsiclean.errors import USER_INFO_REGEX, InputError

HTTP_SCHEMES = ("http", "https")

# The expressions are compiled on first use, which keeps them out of the start-up time.
# A scheme has at least two characters, so that a Windows drive letter does not match.
_URL_REGEX = rf"(?s)(?P<scheme>[A-Za-z][\w+.-]+)://(?P<user_info>{USER_INFO_REGEX})(?P<host>[^/?#]*)(?P<rest>.*)"
_VSI_REGEX = r"(?s)/vsi(?P<handler>[a-z0-9]+)(?:_streaming)?(?P<separator>[/?])(?P<rest>.*)"
_VSI_STORE_SCHEMES = {"s3": "s3", "gs": "gs", "az": "az", "adls": "az"}
_VSI_ARCHIVE_HANDLERS = ("zip", "tar", "gzip")
_BRACED_ARCHIVE_REGEX = r"(?s)\{(?P<archive>.*)\}/?(?P<member>[^{}]*)"
_ARCHIVE_IN_URL_REGEX = r"(?i)(?P<archive>.*?\.(zip|tar|tgz|tar\.gz))/(?P<member>[^?]+)"


@dataclass(frozen=True, repr=False)
class Url:
    """A remote input. `str` and `repr` omit `user_info` and `query`, so it may be formatted into any message.

    It has the name attributes of a `Path`, but is not path-like, so no file operation accepts it by mistake.
    """

    scheme: str  # in lower case
    host: str  # with its port; or the bucket
    path: str  # starts with "/" unless it is empty; percent-encoded only for HTTP
    user_info: str = ""
    query: str = ""
    member: str = ""  # the path within the archive or the directory that `path` refers to, if any

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}{'/' if self.member else ''}{self.member}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    @property
    def name(self) -> str:
        path = unquote(self.path) if self.scheme in HTTP_SCHEMES else self.path
        return PurePosixPath(self.member or path).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        """The directory that contains `path`, with the same credentials."""
        return replace(self, path=self.path.rstrip("/").rpartition("/")[0], member="")

    def __truediv__(self, relative_path: str) -> Self:
        """Return the URL of a file under this directory, with the same credentials."""
        encoded_path = quote(relative_path) if self.scheme in HTTP_SCHEMES else relative_path
        return replace(self, path=f"{self.path.rstrip('/')}/{encoded_path}")

    def absolute(self) -> Self:
        return self


Source = Path | Url
SourceName = str | PathLike[str] | Url


def parse_source(name: SourceName) -> Source:
    """Convert a user's name for an input. Only text can become a `Url`, so a path that was found on disk never does.

    A GDAL virtual path becomes the equivalent URL or path. In both, an archive's member follows the archive's name, as
    in product.zip/scene.tif.
    """
    if isinstance(name, Url):
        return name
    if not isinstance(name, str) or not ("://" in name or name.startswith("/vsi")):
        return Path(name)
    if vsi_match := re.fullmatch(_VSI_REGEX, name):
        return _parse_vsi_path(vsi_match)
    url_match = re.fullmatch(_URL_REGEX, name)
    if not url_match:
        return Path(name)
    scheme = url_match["scheme"].lower()
    if scheme == "file" and url_match["host"] in ("", "localhost"):
        from urllib.request import url2pathname

        return Path(url2pathname(url_match["rest"]))
    rest = url_match["rest"].partition("#")[0] if scheme in HTTP_SCHEMES else url_match["rest"]
    path, _, query = rest.partition("?")
    return Url(scheme, url_match["host"], path, url_match["user_info"].removesuffix("@"), query)


def format_source(name: SourceName) -> str:
    """Return a name for messages and JSON: a local path as it was typed, or a URL without its credentials."""
    source = parse_source(name)
    return str(source if isinstance(source, Url) else name)


def _parse_vsi_path(vsi_match: re.Match[str]) -> Source:
    handler, rest = vsi_match["handler"], vsi_match["rest"]
    if handler == "curl":
        url = parse_qs(rest).get("url", [""])[0] if vsi_match["separator"] == "?" else rest
        if re.fullmatch(_URL_REGEX, url):
            return parse_source(url)
    elif handler in _VSI_STORE_SCHEMES:
        return parse_source(f"{_VSI_STORE_SCHEMES[handler]}://{rest}")
    elif handler == "mem":
        return Url("vsimem", "", f"/{rest}")
    elif handler in _VSI_ARCHIVE_HANDLERS:
        return _parse_vsi_archive_path(rest)
    raise InputError(
        f"{vsi_match.string} is not a supported GDAL virtual path. Use /vsicurl/ with a URL, /vsis3/, "
        "/vsigs/, /vsiaz/, /vsizip/, /vsitar/, /vsigzip/ or /vsimem/."
    )


def _parse_vsi_archive_path(text: str) -> Source:
    """Parse ARCHIVE/MEMBER or {ARCHIVE}/MEMBER. ARCHIVE may be a virtual path, with or without its leading slash."""
    if re.fullmatch(_VSI_REGEX, f"/{text}"):
        text = f"/{text}"
    member_match = re.fullmatch(_BRACED_ARCHIVE_REGEX, text)
    if member_match is None and "?" not in text:
        member_match = re.fullmatch(_ARCHIVE_IN_URL_REGEX, text)
    if member_match is None:
        return parse_source(text)
    archive = parse_source(member_match["archive"])
    member = member_match["member"].strip("/")
    if isinstance(archive, Path):
        return archive / member
    return replace(archive, member=f"{archive.member}/{member}".strip("/"))
