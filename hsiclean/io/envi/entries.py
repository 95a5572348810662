"""Typed access to the entries of an ENVI header."""

import math
import re
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from hsiclean.errors import InputError
from hsiclean.io.envi.georeferencing import MAP_KEYS
from hsiclean.io.envi.header_text import Header, strip_inline_comment
from hsiclean.io.metadata.envi_keys import STORAGE_KEYS, normalize_key, parse_list, parse_text
from hsiclean.io.metadata.spectral import parse_number_list

# Ends each assumption about a list that cannot be interpreted.
UNUSED_LIST_NOTE = "It is copied, but not used."


class BandList(NamedTuple):
    """The mapping of an ENVI key with one item per band."""

    field: str  # of `Metadata`
    parse_item: Callable[[str], Any]


BAND_LISTS = {
    "wavelength": BandList("wavelengths", float),
    "fwhm": BandList("fwhm", float),
    "bbl": BandList("good_bands", lambda item: float(item) != 0),
    "data gain values": BandList("scales", float),
    "data offset values": BandList("offsets", float),
    "band names": BandList("band_names", str),
}
_KEY_SYNONYMS = {"wavelengths": "wavelength", "wavelength unit": "wavelength units"}
# Conflicting values of one of these keys are an error, because they affect how the cube is read.
_UNIQUE_KEYS = {*STORAGE_KEYS, *BAND_LISTS, *MAP_KEYS, "wavelength units", "reflectance scale factor"} - {"band names"}
_PLACEHOLDER_ITEM = re.compile(r"|unknown|band ?\d+", re.IGNORECASE)


class Entry(NamedTuple):
    key: str  # as spelled in the header
    value: str  # including its braces


def get_canonical_key(key: str) -> str:
    """Return the name that all spellings and synonyms of `key` have in common."""
    name = normalize_key(key)
    return _KEY_SYNONYMS.get(name, name)


def _normalize_items(value: str) -> list[float | str]:
    """Return the items of `value` in a form that does not depend on letter case or on the notation of numbers."""
    items: list[float | str] = []
    for item in parse_list(value):
        numbers = [number for number in parse_number_list(item) if not math.isnan(number)]
        items += numbers or [item.lower()]
    return items


def _resolve_repeated_key(name: str, previous: Entry, current: Entry, band_count: float | None) -> tuple[Entry, Entry]:
    """Return the entry that applies and the one that it supersedes. Raise InputError if that is ambiguous.

    Scripts append keys to a header in which GDAL or ENVI has already written placeholders for them.
    """

    def rank_entry(entry: Entry) -> tuple[bool, bool]:
        items = parse_list(entry.value) if name == "band names" else _normalize_items(entry.value)
        has_valid_length = name not in BAND_LISTS or len(items) == band_count
        return has_valid_length, not all(_PLACEHOLDER_ITEM.fullmatch(str(item)) for item in items)

    previous_rank, current_rank = rank_entry(previous), rank_entry(current)
    if previous_rank == current_rank and current_rank[1] and name in _UNIQUE_KEYS:
        raise InputError(f"{name!r} occurs twice, with different values. Delete the incorrect entry.")
    return (previous, current) if previous_rank > current_rank else (current, previous)


class HeaderEntries:
    """The entries of a header, by canonical key. The `pop_` methods consume them; the rest are vendor keys."""

    def __init__(self, header: Header) -> None:
        self.comments = list(header.comments)
        self.assumptions: list[str] = []
        self.remaining: dict[str, Entry] = {}
        band_count_text = next((value for key, value in header.entries if get_canonical_key(key) == "bands"), "")
        band_count = next(iter(parse_number_list(strip_inline_comment(band_count_text))), None)
        for key, value in header.entries:
            name = get_canonical_key(key)
            entry = Entry(key, value)
            previous = self.remaining.get(name)
            if previous is not None and _normalize_items(previous.value) != _normalize_items(value):
                entry, superseded = _resolve_repeated_key(name, previous, entry, band_count)
                self.comments.append(" ".join(f"{superseded.key} = {superseded.value}".split()))
            self.remaining[name] = entry

    def get_vendor_keys(self) -> dict[str, str]:
        """Return the entries that were not consumed, as spelled in the header."""
        return dict(self.remaining.values())

    def get_text(self, name: str) -> str:
        """Return the text of the entry `name`, or "" if it is missing."""
        return parse_text(self.remaining[name].value) if name in self.remaining else ""

    def pop_text(self, name: str) -> str:
        """Consume the entry `name` and return its text, or "" if it is missing."""
        text = self.get_text(name)
        self.remaining.pop(name, None)
        return text

    def pop_integer(self, name: str, default: int | None = None) -> int:
        """Consume the entry `name` as a non-negative integer. It is required if `default` is None."""
        text = strip_inline_comment(self.pop_text(name))
        if not text and default is not None:
            return default
        match = re.fullmatch(r"\+?(\d{1,30})(\.0*)?", text)
        if not match:
            problem = f"is {text[:40]!r}" if text else "is missing"
            raise InputError(f"{name!r} {problem}. Specify a non-negative integer, such as {name} = 1.")
        return int(match[1])

    def pop_list(self, name: str, parse_item: Callable[[str], Any], valid_lengths: Container[int]) -> list[Any] | None:
        """Consume the entry `name` as a list. Return None if it is missing or invalid.

        An invalid list adds an assumption and is not consumed, so that it is copied to the output as a vendor key.
        """
        if not self.get_text(name):
            return None
        items = parse_list(self.remaining[name].value)
        if parse_item is not str and len(items) == 1:  # numbers can also be separated by semicolons or whitespace
            items = items[0].replace(";", " ").split()
        try:
            values = [parse_item(item) for item in items]
        except ValueError:
            self.assumptions.append(f"{name!r} contains a non-numeric value. {UNUSED_LIST_NOTE}")
            return None
        if len(values) not in valid_lengths:
            self.assumptions.append(f"{name!r} has {len(values)} values, an invalid count. {UNUSED_LIST_NOTE}")
            return None
        del self.remaining[name]
        return values
