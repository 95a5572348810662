"""Parsing and formatting of single ENVI keys and values, which every format carries in `Metadata.envi_keys`."""

import re
from collections.abc import Iterable, Mapping, Sequence

LINE_BREAK = re.compile(r"\r*\n|\r")
PROVENANCE_PREFIX = "hsiclean "
FRAME_OFFSET_KEYS = ("major frame offsets", "minor frame offsets")
# Specim's airborne cameras append dark lines to the capture, and record the index of the first under this key.
DARK_LINE_KEY = "autodarkstartline"
# These describe how the samples are stored, so they are valid only for the file that they were read from.
STORAGE_KEYS = {
    "samples",
    "lines",
    "bands",
    "header offset",
    "data type",
    "interleave",
    "byte order",
    "file compression",
    "data ignore value",
    *FRAME_OFFSET_KEYS,
}

_LIST_LINE_WIDTH = 100  # characters; chosen for readability
_MAX_KEY_LENGTH = 100  # characters; keeps a key and the first line of its value within GDAL's line length limit
_BRACES_TO_PARENTHESES = str.maketrans("{}", "()")
# Lists that are not indexed by band, even if their length equals the band count.
_NON_BAND_LIST_KEY = re.compile(r"(map|projection|rpc) info|coordinate system string|pixel size|z plot .*|class .*")


def normalize_key(key: str) -> str:
    """Return `key` in lower case, with single spaces in place of underscores and whitespace."""
    return " ".join(key.lower().replace("_", " ").split())


def sanitize_key(key: str) -> str:
    """Return `key` without the characters that would end it or turn its line into a comment."""
    words = re.sub(r"[={}\0]", " ", key).split()
    return " ".join(words).lstrip("; ")[:_MAX_KEY_LENGTH] or "unnamed"


def is_vendor_key(key: str) -> bool:
    """Return whether `key` can be copied to another file: it is neither a storage key nor a provenance key."""
    name = normalize_key(sanitize_key(key))
    return name not in STORAGE_KEYS and not name.startswith(PROVENANCE_PREFIX)


def find_value(keys: Mapping[str, str], name: str) -> str | None:
    """Return the value of the first key whose normalized form is `name`, or None."""
    return next((value for key, value in keys.items() if normalize_key(key) == name), None)


def parse_text(value: str) -> str:
    """Return `value` without its enclosing braces and its indentation."""
    if value.startswith("{") and "}" in value:
        value = value[1 : value.rindex("}")]
    return "\n".join(line.strip() for line in value.strip().split("\n"))


def parse_list(value: str) -> list[str]:
    """Split `value` at its commas. A trailing comma is ignored."""
    items = [item.strip().replace("\n", " ") for item in parse_text(value).split(",")]
    return items if items[-1] else items[:-1]


def format_text(text: str) -> str:
    """Enclose `text` in braces, replacing the characters that could end the value or start another key."""
    sanitized = text.translate(_BRACES_TO_PARENTHESES).replace("\0", " ")
    return "{" + "\n ".join(LINE_BREAK.split(sanitized)) + "}"


def format_number(number: float) -> str:
    """Return the shortest text that parses to exactly `number`, without a trailing ".0"."""
    return repr(float(number)).removesuffix(".0")


def format_list(items: Iterable[object]) -> str:
    """Return `items` as a wrapped list in braces. A comma within an item becomes a semicolon."""
    lines = [""]
    for item in items:
        text = " ".join(str(item).replace(",", ";").split())
        if lines[-1] and len(lines[-1]) + len(text) > _LIST_LINE_WIDTH:
            lines.append("")
        lines[-1] += f" {text},"
    return format_text("\n".join(line.strip() for line in lines).removesuffix(","))


def subset_band_lists(keys: Mapping[str, str], band_indices: Sequence[int], band_count: int) -> dict[str, str]:
    """Return `keys` with each list of `band_count` items reduced to the items at `band_indices`.

    `default bands` is dropped, because its band numbers refer to the full cube.
    """
    subset = {key: value for key, value in keys.items() if normalize_key(key) != "default bands"}
    for key, value in subset.items():
        if not value.startswith("{") or _NON_BAND_LIST_KEY.fullmatch(normalize_key(key)):
            continue
        items = parse_list(value)
        if len(items) == band_count:
            subset[key] = format_list(items[index] for index in band_indices)
    return subset
