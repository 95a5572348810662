"""Formatting of numbers, index lists and untrusted text for messages and reports."""

import math
from collections.abc import Iterable

# The number of ranges that `format_index_ranges` lists, which keeps a message to about one line.
MAX_LISTED_RANGES = 12


def sanitize_text(text: str, max_length: int | None = None) -> str:
    """Return `text` as one line of at most `max_length` characters that is safe to print on a terminal.

    Control characters and undecodable bytes are replaced by their escape sequences.
    """
    single_line = " ".join(text.split())
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in single_line)
    if max_length is None or len(escaped) <= max_length:
        return escaped
    return f"{escaped[: max_length - 3]}..."


def format_number(value: float | None) -> str:
    """Format `value` with three significant digits, or with all its integer digits. None, NaN and infinity give "-"."""
    if value is None or not math.isfinite(value):
        return "-"
    if 100 <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value + 0.0:.3g}"  # adding 0.0 turns -0.0 into 0.0


def format_value_range(values: Iterable[float], unit: str = "") -> str:
    """Format the minimum and the maximum of `values`, such as "400 to 2500 nm" for `unit` " nm"."""
    sorted_values = sorted(values)
    minimum = format_number(sorted_values[0])
    maximum = format_number(sorted_values[-1])
    return f"{minimum}{unit}" if minimum == maximum else f"{minimum} to {maximum}{unit}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with a regular noun, such as "1 band" or "1,024 bands"."""
    return f"{count:,} {_format_noun(noun, count)}"


def format_index_ranges(noun: str, indices: Iterable[int]) -> str:
    """Format `indices` as inclusive ranges, such as "bands 1-4, 9". A long list ends with "and N more"."""
    sorted_indices = sorted(set(indices))
    ranges: list[list[int]] = []
    for index in sorted_indices:
        if ranges and index == ranges[-1][1] + 1:
            ranges[-1][1] = index
        else:
            ranges.append([index, index])
    labels = [f"{first}" if first == last else f"{first}-{last}" for first, last in ranges[:MAX_LISTED_RANGES]]
    text = f"{_format_noun(noun, len(sorted_indices))} {', '.join(labels)}"
    omitted_count = sum(last - first + 1 for first, last in ranges[MAX_LISTED_RANGES:])
    return f"{text} and {omitted_count:,} more" if omitted_count else text


def _format_noun(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"
