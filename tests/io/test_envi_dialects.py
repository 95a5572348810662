"""Reading of ENVI files in the dialects of instruments, other programs and manual editing."""

import gzip

import numpy as np
import pytest
import rasterio
from raster_fixtures import (
    convert_raster,
    edit_header,
    load_metadata,
    load_raster,
    make_cube,
    read_header_value,
    save_envi,
    save_gdal,
)
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS

from hsiclean.errors import InputError
from hsiclean.io import Metadata, find_rasters, get_output_paths, open_raster

CUBE = make_cube()
# Each function rewrites the bytes of a header without changing its meaning.
HEADER_DIALECTS = {
    "byte_order_mark": lambda text: b"\xef\xbb\xbf" + text,
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "extra_whitespace": lambda text: b"\n" + text.replace(b"\n", b" \t\n\n  ").replace(b" = ", b"\t="),
    "upper_case": lambda text: text.upper(),
    "inline_comments": lambda text: (
        b"# Zo\xc3\xab\n" + text.replace(b"bsq", b"bsq ; a").replace(b"= 7", b"= 7  # checked")
    ),
    "trailing_comma": lambda text: text.replace(b"600}", b"600,\n}"),
    "comment_in_list": lambda text: text.replace(b"500,", b"\n; a remark, with a comma\n500,"),
    "key_synonym": lambda text: text.replace(b"wavelength", b"wavelengths"),
    "scalar_in_braces": lambda text: text.replace(b"= -9999", b"= {-9999}"),
    "repeated_and_empty_keys": lambda text: text.replace(
        b"bands = 3", b"bands = 3.0\nbands = 3.0\nfwhm =\n; lines = {9"
    ),
    "repeated_in_other_notation": lambda text: text + b"interleave = BSQ\nwavelength = {4e2, 500.0, 600.00}\n",
    "appended_after_placeholders": lambda text: text.replace(b"ENVI\n", b"ENVI\nwavelength = {}\nbbl = {1, 1}\n", 1),
    "float_bbl": lambda text: text.replace(b"{1, 0, 1}", b"{1.0, 0.000, 1.0}"),
    "no_byte_order": lambda text: text.replace(b"byte order = 0", b""),
    "latin_1_and_long_line": lambda text: text.replace(
        b"bbl", b"note = caf\xe9\nlong = {" + b"1.5, " * 4000 + b"1}\nbbl"
    ),
}


@pytest.fixture
def header(tmp_path):
    return tmp_path / "scène 1.hdr"


@pytest.mark.parametrize(
    ("header_name", "binary_name"),
    [
        *[("x.hdr", name) for name in ("x", "x.img", "x.bsq", "x.bip", "x.raw", "x.DAT", "x.rfl")],
        *[("x.img.hdr", "x.img"), ("X.HDR", "X.IMG"), ("v1.2.hdr", "v1.2"), ("v1.2.hdr", "v1.2.dat")],
    ],
)
def test_header_and_binary_are_paired_from_either_path(tmp_path, header_name, binary_name):
    header = tmp_path / header_name
    binary = tmp_path / binary_name
    save_envi(header, binary=binary)
    for path in (header, binary):
        assert np.array_equal(load_raster(path)[0], CUBE)
        with open_raster(path) as reader:
            assert set(reader.files) == {header, binary}
    assert find_rasters(tmp_path) == [header]


@pytest.mark.parametrize("dialect", HEADER_DIALECTS)
def test_header_dialects_give_identical_metadata(header, dialect):
    save_envi(header, extra_lines="wavelength = {400, 500, 600}\ndata ignore value = -9999\nbbl = {1, 0, 1}")
    header.write_bytes(HEADER_DIALECTS[dialect](header.read_bytes()))
    cube, metadata, _ = load_raster(header)
    assert np.array_equal(cube, CUBE)
    assert (metadata.wavelengths, metadata.nodata) == ((400, 500, 600), -9999)
    assert metadata.get_passthrough_bands().tolist() == [False, True, False]


def test_long_header_line_is_wrapped_so_that_gdal_reads_later_keys(header, tmp_path):
    save_envi(header, extra_lines="long = {" + "1.5, " * 4000 + "1}\nlast = here")
    with rasterio.open(convert_raster(header, tmp_path / "out.img")) as dataset:
        assert dataset.tags(ns="ENVI")["long"].count("1.5") == 4000
        assert dataset.tags(ns="ENVI")["last"] == "here"


def test_gzip_binary_with_header_offset_is_read_unless_truncated(header):
    binary = save_envi(header, extra_lines="header offset = 3\nfile compression = 1").with_suffix(".img")
    binary.write_bytes(gzip.compress(b"abc" + binary.read_bytes()))
    assert np.array_equal(load_raster(header)[0], CUBE)
    binary.write_bytes(binary.read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged"):
        load_raster(header)


@pytest.mark.parametrize("rotation", ["rotation=30", "rotation = 30", "Rotation  30.000"])
def test_map_info_rotation_is_parsed_in_each_spelling(header, rotation):
    metadata = load_metadata(
        save_envi(header, extra_lines=f"map info = {{UTM, 1, 1, 0, 0, 2, 2, 3, North, WGS-84, {rotation}}}")
    )
    # 2 cos(30 degrees) = sqrt(3), and 2 sin(30 degrees) = 1.
    assert np.allclose(metadata.transform[:6], (3**0.5, 1, 0, 1, -(3**0.5), 0))


@pytest.mark.parametrize(
    "extra_lines",
    [
        "map info = {UTM, 2.5, 3.5, 4e5, 5e6, 30, 20, 33, South, WGS-84, units=Meters}",
        "map info = {UTM, 1, 1, 4e5, 5e6, 30, 30, 11, North, North America 1983, rotation=180}",
        "map info = {Geographic Lat/Lon, 1, 1, 10, 50, 0.1, 0.1, WGS-84, units=Degrees}",
        "map info = {Albers, 1, 1, -9e5, 2e6, 28.5, 28.5}\n"
        "projection info = {9, 6378206.4, 6356583.8, 23, -96, 0., 0., 29.5, 45.5, Albers}",
    ],
)
def test_map_info_georeferencing_matches_gdal(header, tmp_path, extra_lines):
    binary = save_envi(header, extra_lines=extra_lines).with_suffix(".img")
    with rasterio.open(binary) as source, rasterio.open(convert_raster(header, tmp_path / "out.tif")) as output:
        assert output.transform.almost_equals(source.transform)
        assert output.crs.to_dict() == source.crs.to_dict()


@pytest.mark.parametrize(
    ("letter", "northing", "epsg_code"), [("T", 48e5, 32615), ("H", 62e5, 32715), ("S", 8e6, 32715)]
)
def test_utm_latitude_band_determines_hemisphere(header, letter, northing, epsg_code):
    save_envi(
        header, extra_lines=f"map info = {{UTM, 1, 1, 4e5, {northing}, 1, 1, 15, {letter}, WGS-84, units  meters}}"
    )
    assert CRS.from_wkt(load_metadata(header).crs) == CRS.from_epsg(epsg_code)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ENVI\n", "NROWS 5\nNCOLS 7\n", "ESRI header"),
        ("ENVI\n", "", "does not start with the word ENVI"),
        ("ENVI\n", "ENVI\nfile type = ENVI Spectral Library\n", "spectral library"),
        ("ENVI\n", "ENVI\nfile type = TIFF\n", "sidecar of a TIFF"),
        ("data type = 2", "data type = 6", "complex"),
        ("data type = 2", "data type = 7", "not a numeric type"),
        ("lines = 5\n", "", "'lines' is missing"),
        ("lines = 5", "lines = -5", "non-negative integer"),
        ("lines = 5", "lines = 5\nlines = 4", "occurs twice"),
        ("interleave = bsq", "", "'interleave' is missing"),
        ("byte order = 0", "byte order = 2", "little-endian"),
        ("ENVI\n", "ENVI\nwavelength = {1, 2,\n", "line 2 is never closed"),
        ("ENVI\n", "ENVI\ndata ignore value = -9999,5\n", "one number"),
        ("ENVI\n", "ENVI\nmajor frame offsets = {4}\n", "before and after each frame"),
        ("ENVI\n", "ENVI\nmap info = {UTM, 1, 1, 4e5}\n", "lacks a tie point"),
        ("ENVI\n", "ENVI\nmap info = {UTM, 1, 1, 4e5, 4e6, 1, 1, 15, S, WGS-84}\n", "ambiguous"),
    ],
)
def test_invalid_header_raises_single_line_error_with_file_name(header, old, new, message):
    with pytest.raises(InputError, match=message) as error_info:
        open_raster(edit_header(save_envi(header), old, new))
    assert header.name in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_ambiguous_or_missing_binary_raises_error(header):
    save_envi(header).with_suffix(".dat").write_bytes(CUBE.tobytes())
    with pytest.raises(InputError, match=r"\.img or .*\.dat\. Specify the binary"):
        open_raster(header)
    for suffix in (".img", ".dat"):
        header.with_suffix(suffix).unlink()
    with pytest.raises(InputError, match=r"Tried .*\.bsq"):
        open_raster(header)


def test_band_list_of_invalid_length_is_copied_but_not_used(header, tmp_path):
    metadata = load_metadata(save_envi(header, extra_lines="wavelength = {400, 500}"))
    assert metadata.wavelengths is None
    assert "2 values" in metadata.assumptions[0]
    assert read_header_value(convert_raster(header, tmp_path / "out.hdr"), "wavelength") == "400, 500"


def test_wavelengths_and_gcps_are_read_from_aux_xml(tmp_path):
    def set_metadata(dataset):
        dataset.gcps = ([GroundControlPoint(n % 5, n % 7, 10 + n, 50 - n) for n in range(9)], CRS.from_epsg(4326))
        for band in dataset.indexes:
            dataset.update_tags(band, wavelength=400 * band, wavelength_units="nm")

    metadata = load_metadata(save_gdal(tmp_path / "in.img", prepare=set_metadata, driver="ENVI"))
    assert read_header_value(tmp_path / "in.hdr", "wavelength") is None
    assert (metadata.wavelengths, metadata.wavelength_units, len(metadata.gcps)) == ((400, 800, 1200), "nm", 9)


def test_classification_is_passthrough_and_retains_file_type(header, tmp_path):
    save_envi(header, make_cube((1, 4, 4), "u1"), "file type = ENVI Classification\nclasses = 2")
    assert load_metadata(header).get_passthrough_bands().all()
    assert read_header_value(convert_raster(header, tmp_path / "out.hdr"), "file type") == "ENVI Classification"


def test_rpc_chip_offsets_are_subtracted_from_image_offsets(header):
    rpcs = load_metadata(save_envi(header, extra_lines="rpc info = {100, 200, " + "1, " * 88 + "10, 20, 1}")).rpcs
    assert (float(rpcs["LINE_OFF"]), float(rpcs["SAMP_OFF"])) == (90, 180)


@pytest.mark.parametrize(
    ("value", "units"), [(500, None), (0.5, None), (0.5, "Micrometers"), (0.5, "µm"), (500, "nm"), (2e4, "Wavenumber")]
)
def test_wavelengths_are_converted_to_nanometers(value, units):
    metadata = Metadata((1, 1, 1), np.dtype("u1"), wavelengths=np.array([value]), wavelength_units=units)
    assert metadata.get_wavelengths_nm().tolist() == [500]
    assert bool(metadata.get_wavelength_assumptions()) == (units is None)


def test_find_rasters_lists_each_cube_once(tmp_path):
    for directory_name in ("sub", ".hidden"):
        (tmp_path / directory_name).mkdir()
        save_envi(tmp_path / directory_name / "a.hdr")
    save_gdal(tmp_path / "b.tif")
    for name in ("b.hdr", "b.tif.msk", "b.tif.aux.xml", "._b.tif", "c.mat", "notes.txt", "lib.hdr", "lib.sli"):
        (tmp_path / name).touch()
    assert find_rasters(tmp_path) == [tmp_path / "b.tif", tmp_path / "c.mat", tmp_path / "sub" / "a.hdr"]


@pytest.mark.parametrize(
    ("name", "expected_names"),
    [("a.hdr", "a.img a.hdr"), ("a.bil", "a.bil a.hdr"), ("a.dat.hdr", "a.dat a.dat.hdr"), ("a.TIF", "a.TIF")],
)
def test_output_paths_follow_from_suffix(tmp_path, name, expected_names):
    assert get_output_paths(tmp_path / name) == tuple(
        tmp_path / expected_name for expected_name in expected_names.split()
    )


@pytest.mark.parametrize(
    "name_lists",
    [("Band 1, Band 2, Band 3", "a, b, c"), ("a, b, c", "Band 1, Band 2, Band 3"), ("x, y, z", "a, b, c", "d, e")],
)
def test_last_specific_list_of_repeated_band_names_applies(tmp_path, name_lists):
    header = tmp_path / "in.hdr"
    (tmp_path / "in.img").write_bytes(bytes(3))
    header.write_text(
        "ENVI\nsamples = 1\nlines = 1\nbands = 3\ndata type = 1\ninterleave = bsq\nwavelength units = Unknown\n"
        + "".join(f"band names = {{{names}}}\n" for names in name_lists)
        + "wavelength units = nm\n"
    )
    metadata = load_metadata(header)
    assert (metadata.band_names, metadata.wavelength_units) == (("a", "b", "c"), "nm")
