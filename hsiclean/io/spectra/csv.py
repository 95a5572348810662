"""Parsing of numeric CSV files, in the dialects that spreadsheets and `numpy.savetxt` write."""

import csv
import math
import re
import unicodedata
from collections import Counter
from itertools import compress, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hsiclean.core.formatting import sanitize_text
from hsiclean.errors import InputError
from hsiclean.io.common.base import translate_read_errors

# The text is converted to lower case before any of these tokens and patterns is applied.
_EMPTY_TOKENS = {"", "-", "--"}
_MISSING_VALUE_TOKENS = {
    *("na", "n/a", "nan", "-nan", "inf", "-inf", "null", "none"),
    *("#n/a", "#div/0!", "#num!", "#value!"),
}
_NUMBER_PATTERN = re.compile(r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:e[-+]?\d+)?%?")
# A number with both separators, such as 1,234.5 or 1.234,5. Group 1 is the thousands separator.
_GROUPED_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+%?")
# An integer, or a number with one comma. The groups are the digits before and after the comma.
_COMMA_NUMBER_PATTERN = re.compile(r"([-+]?\d+)(?:,(\d+)(?:e[-+]?\d+)?%?)?")
# The pattern that indicates each delimiter, in order of precedence. The comma is the default.
_DELIMITER_PATTERNS = {";": ";", "\t": "\t", "|": r"\|", " ": r"^(nan|[-+\d.,e]*\d) +(nan|[-+.]?\d)"}
# Replaces the Unicode minus sign, and deletes the characters that some locales use as thousands separators.
_CHARACTER_REPLACEMENTS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "'": None, "\N{NO-BREAK SPACE}": None, "\N{NARROW NO-BREAK SPACE}": None}
)
# The delimiter is detected from this many lines at the end of the file, which excludes most of any title block.
_DELIMITER_SAMPLE_LINES = 200
# The fraction of steps in a wavelength sequence that must have the same sign. It is below 1 because wavelengths step
# back where two spectrometers overlap. Empirical.
_MIN_MONOTONIC_FRACTION = 0.9
# Bounds the length of a cell that an error message quotes.
_MAX_QUOTED_CHARACTERS = 40


class Table(NamedTuple):
    """The numeric contents of a CSV file."""

    values: np.ndarray  # (rows, columns) float64, NaN for an empty cell or a missing value
    headings: list[str]  # the heading of each column in lower case, or "" if it has none
    first_row_label: str  # the text cells of the first numeric row, which are its heading if the spectra are rows


class _Row(NamedTuple):
    line_number: int  # from 1
    cells: list[str]
    is_text: list[bool]  # for each cell: True unless it is empty, a number or a missing value
    is_comment: bool


def read_table(path: Path) -> Table:
    """Read the numeric table in a CSV file. Titles, comments, footnotes, labels and empty rows and columns are dropped.

    Raise `InputError` if the file has no numbers, has text among them, or has an ambiguous number format.
    """
    rows = _parse_rows(path, _read_normalized_lines(path))
    data_rows = _select_data_rows(path, rows)
    values = _parse_values(path, data_rows)
    value_columns = sorted({column for row in data_rows for column, cell in enumerate(row.cells) if _is_value(cell)})
    first_row = data_rows[0]
    preceding_rows = [row for row in rows if row.line_number < first_row.line_number]
    headings = _extract_headings(preceding_rows, value_columns)
    first_row_label = " ".join(compress(first_row.cells, first_row.is_text))
    return Table(values[:, value_columns], headings, first_row_label)


def is_wavelength_sequence(values: np.ndarray) -> bool:
    """Test whether a (samples,) array is positive and nearly monotonic, as wavelengths in any unit are."""
    steps = np.diff(values)
    if not steps.size or not (values > 0).all():
        return False
    monotonic_fraction = max((steps > 0).mean(), (steps < 0).mean())
    return bool(monotonic_fraction >= _MIN_MONOTONIC_FRACTION)


def _is_value(cell: str) -> bool:
    return cell in _MISSING_VALUE_TOKENS or bool(_NUMBER_PATTERN.fullmatch(cell))


def _format_cell(cell: str) -> str:
    return repr(sanitize_text(cell, _MAX_QUOTED_CHARACTERS))


def _read_normalized_lines(path: Path) -> list[str]:
    """Read the lines of a text file, in lower case and Unicode normalization form NFKC."""
    with translate_read_errors(path):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is UTF-16 text, a workbook or another binary file. Save it as CSV in UTF-8.")
    text = unicodedata.normalize("NFKC", text.translate(_CHARACTER_REPLACEMENTS))
    return text.lower().split("\n")


def _parse_rows(path: Path, lines: list[str]) -> list[_Row]:
    """Split the lines into cells, and drop the empty rows."""
    delimiter = _detect_delimiter(path, [line.strip() for line in lines if line.strip()])
    # In space-aligned columns, runs of spaces are one delimiter, and a heading's "#" is not a cell.
    csv_lines = [" ".join(line.lstrip("#").split()) for line in lines] if delimiter == " " else lines
    reader = csv.reader(csv_lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if not any(cells):
                continue
            is_text = [not (cell in _EMPTY_TOKENS or _is_value(cell)) for cell in cells]
            # Spreadsheet errors such as #n/a also start with the comment character.
            is_comment = lines[reader.line_num - 1].startswith("#") and cells[0] not in _MISSING_VALUE_TOKENS
            rows.append(_Row(reader.line_num, cells, is_text, is_comment))
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of {path} is not valid CSV: {error}. Check its quotes.") from None
    return rows


def _detect_delimiter(path: Path, lines: list[str]) -> str:
    """Return the delimiter of most numeric lines. The comma has the lowest precedence: it may be a decimal mark."""
    sample_lines = [line for line in lines[-_DELIMITER_SAMPLE_LINES:] if not line.startswith("#")]
    unquoted_lines = [re.sub(r'"[^"]*"', "0", line) for line in sample_lines]
    numeric_lines = [line for line in unquoted_lines if re.search(r"\d\W*$", line)]
    for delimiter, pattern in _DELIMITER_PATTERNS.items():
        match_count = sum(bool(re.search(pattern, line)) for line in numeric_lines)
        if match_count > len(numeric_lines) / 2:
            return delimiter
    # A single column has no delimiter, so any character other than the comma is valid for it.
    return ";" if _is_single_column_with_decimal_commas(path, lines) else ","


def _is_single_column_with_decimal_commas(path: Path, lines: list[str]) -> bool:
    """Decide whether lines such as 450,12 are one number or two. Raise `InputError` if both are plausible."""
    matches = [match for match in map(_COMMA_NUMBER_PATTERN.fullmatch, lines) if match]
    other_lines = [line for line in lines if not _COMMA_NUMBER_PATTERN.fullmatch(line)]
    digits_after_comma = [match[2] for match in matches if match[2]]
    if len(matches) <= len(other_lines) or not digits_after_comma:
        return False
    values_before_comma = np.array([float(match[1]) for match in matches])
    has_heading_or_decimal_point = any(re.search(r"wave\w*.*,|\d\.\d", line) for line in other_lines)
    if is_wavelength_sequence(values_before_comma) or has_heading_or_decimal_point:
        return False
    # Wavelengths do not repeat, and a separate integer has no leading zero.
    has_many_repeats = len(set(values_before_comma)) <= len(values_before_comma) / 2
    has_leading_zero = any(re.match(r"0\d", digits) for digits in digits_after_comma)
    if has_many_repeats or has_leading_zero:
        return True
    raise InputError(
        f"{path} has ambiguous lines such as {matches[0][0]!r}, which may be one number or two. "
        "Use decimal points, or add the heading wavelength,value."
    )


def _select_data_rows(path: Path, rows: list[_Row]) -> list[_Row]:
    """Return the rows between the headings and the footnotes, without comments. Raise `InputError` for text in them."""
    numeric_rows = [row for row in rows if not row.is_comment and any(map(_is_value, row.cells))]
    text_counts = Counter(column for row in numeric_rows for column, is_text in enumerate(row.is_text) if is_text)
    label_columns = {column for column, count in text_counts.items() if count > len(numeric_rows) / 2}

    while numeric_rows and _is_title_row(numeric_rows[0], label_columns):
        numeric_rows.pop(0)
    if not any(_NUMBER_PATTERN.fullmatch(cell) for row in numeric_rows for cell in row.cells):
        raise InputError(
            f"{path} contains no numbers. List a wavelength and a value on each line, or one value for each band."
        )

    first_line_number = numeric_rows[0].line_number
    last_line_number = numeric_rows[-1].line_number
    data_rows = [row for row in rows if first_line_number <= row.line_number <= last_line_number and not row.is_comment]
    for row in data_rows:
        if cell := _find_unexpected_text(row, label_columns):
            raise InputError(f"line {row.line_number} of {path} has {_format_cell(cell)} where a number is expected.")
    return data_rows


def _find_unexpected_text(row: _Row, label_columns: set[int]) -> str | None:
    """Return the row's first text cell outside `label_columns`, or None."""
    for column, cell in enumerate(row.cells):
        if row.is_text[column] and column not in label_columns:
            return cell
    return None


def _is_title_row(row: _Row, label_columns: set[int]) -> bool:
    """Test whether a row that contains a number, such as "scans,25", precedes the data.

    Text that ends in a decimal number, such as "ca. 0.5", is a malformed value. It must be reported, not skipped.
    """
    text = _find_unexpected_text(row, label_columns)
    return text is not None and not re.search(r"\d[.,]\d+$", text)


def _extract_headings(preceding_rows: list[_Row], value_columns: list[int]) -> list[str]:
    """Join the cells of the last two full-width rows above the data, which hold the names and the units."""
    heading_rows = [row for row in preceding_rows if len(row.cells) > value_columns[-1]][-2:]
    return [" ".join(row.cells[column] for row in heading_rows).strip("# ") for column in value_columns]


def _parse_values(path: Path, data_rows: list[_Row]) -> np.ndarray:
    """Return a (rows, columns) float64 array, with NaN for each cell that is not a number."""
    examples_by_decimal_mark: dict[str, str] = {}

    def parse_cell(cell: str, line_number: int) -> float:
        if not _NUMBER_PATTERN.fullmatch(cell):
            return math.nan
        grouped_match = _GROUPED_NUMBER_PATTERN.fullmatch(cell)
        number_text = cell.replace(grouped_match[1], "") if grouped_match else cell
        decimal_mark = "," if "," in number_text else "."
        if decimal_mark in number_text and decimal_mark not in examples_by_decimal_mark:
            examples_by_decimal_mark[decimal_mark] = f"{_format_cell(cell)} on line {line_number}"
        try:
            value = float(number_text.replace(",", ".").removesuffix("%"))
        except ValueError:
            raise InputError(f"line {line_number} of {path} has the invalid number {_format_cell(cell)}.") from None
        return value / 100 if number_text.endswith("%") else value

    parsed_rows = [[parse_cell(cell, row.line_number) for cell in row.cells] for row in data_rows]
    if len(examples_by_decimal_mark) > 1:
        examples = " and ".join(examples_by_decimal_mark.values())
        raise InputError(f"{path} mixes decimal marks: {examples}. Use one decimal mark and no thousands separator.")
    padded_columns = list(zip_longest(*parsed_rows, fillvalue=math.nan))
    return np.array(padded_columns).T
