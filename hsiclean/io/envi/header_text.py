"""The syntax of an ENVI header file: conversion between text and entries, preserving the spelling of each key."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from hsiclean.errors import InputError
from hsiclean.io.metadata.encoding import decode_text
from hsiclean.io.metadata.envi_keys import LINE_BREAK, format_text, parse_text, sanitize_key

_MAX_HEADER_BYTES = 32 << 20  # memory budget for a file that is read whole
# Characters. At 4 bytes per character this is under 10,000 bytes, where GDAL stops reading a header without an error.
_MAX_LINE_LENGTH = 2400
_INLINE_VALUE = re.compile(r"[^{\r\n\0]*(\{[^{}\r\n\0]*\}[^{\r\n\0]*)*")  # one line that closes every brace it opens
_BRACED_VALUE = re.compile(r"\{[^{}\r\0]*\}")  # one pair of braces around the whole value


class Header(NamedTuple):
    """The content of an ENVI header, in file order."""

    entries: list[tuple[str, str]]  # (key, value); a value includes its braces, and a key can be repeated
    comments: list[str]


def read_header(path: Path) -> Header:
    """Read and parse the ENVI header at `path`. Raise InputError if it is too large or malformed."""
    with path.open("rb") as file:
        content = file.read(_MAX_HEADER_BYTES + 1)
    if len(content) > _MAX_HEADER_BYTES:
        raise InputError(
            f"the file exceeds the header size limit of {_MAX_HEADER_BYTES >> 20} MiB. Check that it is an ENVI header."
        )
    return parse_header(decode_text(content))


def encode_header(text: str) -> bytes:
    """Encode `text` as UTF-8, with "?" in place of each lone surrogate."""
    return text.encode("utf-8", "replace")


def parse_header(text: str) -> Header:
    """Split the text of an ENVI header into entries and comments. Raise InputError if it is malformed."""
    numbered_lines = enumerate(LINE_BREAK.split(text.rstrip("\0\x1a")), start=1)
    first_line = next((line.strip() for _, line in numbered_lines if strip_inline_comment(line)), "")
    if not first_line.upper().startswith("ENVI"):
        if re.search(r"^\s*(nrows|ncols)\s+\d", text, re.IGNORECASE | re.MULTILINE):
            raise InputError(
                "the file is an ESRI header, not an ENVI header. Convert the image to GeoTIFF with gdal_translate."
            )
        raise InputError("the file does not start with the word ENVI. Specify an ENVI header in UTF-8 or ASCII.")

    header = Header(entries=[], comments=[])
    for line_number, line in numbered_lines:
        key, separator, value = (field.strip() for field in line.partition("="))
        if not key or not separator or key.startswith(";"):
            if line.strip():
                header.comments.append(line.strip().removeprefix(";"))
            continue
        value_lines = [value]
        brace_depth = _count_unclosed_braces(value) if value.startswith("{") else 0
        while brace_depth > 0:
            _, next_line = next(numbered_lines, (None, None))
            if next_line is None:
                raise InputError(f"the brace that {key!r} opens on line {line_number} is never closed. Add the }}.")
            if next_line.startswith(";") and "}" not in next_line:
                header.comments.append(next_line[1:].rstrip())
            else:
                value_lines.append(next_line.rstrip())
                brace_depth += _count_unclosed_braces(next_line)
        header.entries.append((key, "\n".join(value_lines)))
    return header


def strip_inline_comment(text: str) -> str:
    """Return `text` up to its first ";" or "#"."""
    return re.split("[;#]", text, maxsplit=1)[0].strip()


def _count_unclosed_braces(line: str) -> int:
    return line.count("{") - line.count("}")


def format_header(keys: Mapping[str, str], comments: Iterable[str] = ()) -> str:
    """Return the text of an ENVI header. No key, value or comment can inject another key."""
    lines = ["ENVI"]
    lines += [f"{sanitize_key(key)} = {_sanitize_value(value)}".rstrip() for key, value in keys.items()]
    # Comments are last, because GDAL parses a comment that contains "= {" as the start of a value.
    for comment in comments:
        for line in LINE_BREAK.split(comment):
            lines += [f";{segment}" for segment in _wrap_line(line)]
    return "\n".join(lines) + "\n"


def _sanitize_value(value: str) -> str:
    """Return `value` unchanged if all parsers agree on where it ends, and otherwise its text in braces."""
    value = value.strip()
    is_inline = _INLINE_VALUE.fullmatch(value) and not value.startswith("{")
    if is_inline and len(value) <= _MAX_LINE_LENGTH:
        return value
    if not _BRACED_VALUE.fullmatch(value) or "\n;" in value:
        value = format_text(parse_text(value))
    return "\n".join("\n ".join(_wrap_line(line)) for line in value.split("\n"))


def _wrap_line(line: str) -> list[str]:
    """Split `line` into segments of at most `_MAX_LINE_LENGTH` characters, after a comma where possible."""
    if len(line) <= _MAX_LINE_LENGTH:
        return [line]
    segments = [""]
    for item in re.split(r"(?<=,)", line):
        fragments = [item]
        if len(item) > _MAX_LINE_LENGTH:
            fragments = textwrap.wrap(item, _MAX_LINE_LENGTH, break_on_hyphens=False)
        for fragment in fragments:
            if len(segments[-1]) + len(fragment) > _MAX_LINE_LENGTH:
                segments.append("")
            segments[-1] += fragment
    return segments
