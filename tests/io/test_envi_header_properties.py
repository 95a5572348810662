"""Property-based tests of the ENVI header parser and writer."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hsiclean.errors import InputError
from hsiclean.io import Metadata
from hsiclean.io.envi.header import compose_header
from hsiclean.io.envi.header_text import encode_header, format_header, parse_header
from hsiclean.io.envi.keys import interpret_header
from hsiclean.io.metadata.envi_keys import format_list, parse_list

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=80)
# Fragments that are significant in the header syntax, or that would inject a key if they were written verbatim.
FRAGMENTS = [*"{}\n\r,;= %é\0\u2028a1", "\nbands = 9\n", "}\nlines = 9"]
special_text = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
finite_floats = st.floats(allow_nan=False, allow_infinity=False)
KEYS = ["bands", "interleave", "wavelength", "bbl", "data ignore value", "geo points", "hsiclean extras", "x", ""]
GDAL_MAX_LINE_BYTES = 10_000


def parse_keys_like_gdal(text):
    """Return the keys as GDAL parses them: a value ends at the first line that contains a closing brace."""
    keys = []
    lines = iter(text.split("\n")[1:])
    for line in lines:
        if "=" in line and not line.startswith(";"):
            keys.append(line.partition("=")[0].strip())
            while "{" in line and "}" not in line:
                line += next(lines)
    return keys


@deterministic
@given(
    st.lists(special_text, min_size=2, max_size=2), special_text, special_text, special_text, special_text, special_text
)
def test_text_fields_round_trip_without_key_injection(band_names, description, units, setting, key, value):
    expected = Metadata(
        (2, 3, 4),
        np.dtype("i2"),
        band_names=band_names,
        description=description or "d",
        wavelength_units=units or "u",
        provenance={"settings": setting},
        envi_keys={f"x{key}": value},
        envi_comments=[description],
    )
    text = encode_header(compose_header(expected, "bsq")).decode()
    keys = [key for key in parse_keys_like_gdal(text) if key != "hsiclean extras"]
    # 8 storage keys, description, wavelength units, band names, 1 vendor key and 1 provenance key.
    assert len(keys) == len(set(keys)) == 13
    actual, _ = interpret_header(parse_header(text))
    for field in ("shape", "band_names", "description", "wavelength_units", "provenance", "envi_comments"):
        assert getattr(actual, field) == getattr(expected, field)
    # Line wrapping can change the whitespace of a vendor value.
    assert ["".join(text.split()) for text in actual.envi_keys.values()] == ["".join(value.split())]


@deterministic
@given(st.lists(finite_floats, min_size=1, max_size=30), st.floats(allow_nan=False))
def test_numbers_round_trip_exactly_without_extras(values, nodata):
    expected = Metadata((len(values), 1, 1), np.dtype("f8"), nodata=nodata, wavelengths=values, scales=values)
    text = compose_header(expected, "bip")
    actual, _ = interpret_header(parse_header(text))
    assert (actual.wavelengths, actual.scales, actual.nodata) == (tuple(values), tuple(values), nodata)
    assert "hsiclean" not in text


@deterministic
@given(st.integers(1, 3000), st.sampled_from([", ", ",", " ,"]))
def test_long_lists_are_wrapped_between_items(item_count, separator):
    items = [f"é{index}" for index in range(item_count)]
    text = format_header({"formatted": format_list(items), "vendor": "{" + separator.join(items) + "}"})
    assert max(len(line.encode()) for line in text.split("\n")) < GDAL_MAX_LINE_BYTES
    assert [parse_list(value) for _, value in parse_header(text).entries] == [items, items]


@deterministic
@given(st.lists(st.tuples(st.sampled_from(KEYS), special_text | st.sampled_from(["nan", "1e999", "[]", "{1,2,3,4}"]))))
def test_arbitrary_header_is_parsed_or_raises_single_line_error(entries):
    text = "ENVI\nsamples = 2\nlines = 2\nbands = 1\ndata type = 1\n"
    text += "".join(f"{key} = {value}\n" for key, value in entries)
    try:
        metadata, _ = interpret_header(parse_header(text))
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert interpret_header(parse_header(compose_header(metadata, "bsq")))[0].shape == (1, 2, 2)
