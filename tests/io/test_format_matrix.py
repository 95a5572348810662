"""Conversion of each kind of metadata between each pair of formats, verified with independent readers."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import rasterio
import scipy.io
import spectral
import xarray as xr
from affine import Affine
from raster_fixtures import (
    convert_raster,
    load_metadata,
    load_raster,
    make_cube,
    read_header_numbers,
    read_header_value,
    save_envi,
    save_gdal,
    save_raster,
)
from rasterio.crs import CRS
from rasterio.enums import Compression

from hsiclean.core.windows import Window
from hsiclean.io import ControlPoint, Metadata
from hsiclean.io.output_formats import resolve_output_format

FORMATS = ["envi", "geotiff", "mat5", "mat73", "netcdf"]
SUFFIXES = {"envi": ".hdr", "geotiff": ".tif", "mat5": ".mat", "mat73": ".mat", "netcdf": ".nc"}
CUBE = make_cube()
WAVELENGTHS = (1012.3456789, 450.125, 2400.5)  # unsorted, as in the overlap of two detectors
UTM, LONLAT, ALBERS = (CRS.from_epsg(code).to_wkt() for code in (32733, 4326, 5070))
RPCS = {
    **{f"{axis}_OFF": "12.5" for axis in ("LINE", "SAMP", "LAT", "LONG", "HEIGHT")},
    **{f"{axis}_SCALE": "3.25" for axis in ("LINE", "SAMP", "LAT", "LONG", "HEIGHT")},
    **{
        f"{name}_COEFF": " ".join(str(base + term / 8) for term in range(20))
        for base, name in enumerate(("LINE_NUM", "LINE_DEN", "SAMP_NUM", "SAMP_DEN"))
    },
}
# In map units. The sine and cosine of a rotation are rounded at 1e-16, and coordinates reach 6e6.
TRANSFORM_TOLERANCE = 1e-9
METADATA_CASES = {
    "north_up": {"crs": UTM, "transform": Affine(30, 0, 4e5, 0, -20, 6e6)},
    "rotated": {"crs": UTM, "transform": Affine.translation(4e5, 6e6) @ Affine.rotation(30) @ Affine.scale(2, -2)},
    "south_up": {"crs": LONLAT, "transform": Affine(0.25, 0, 10, 0, 0.5, 40)},
    "flipped_axes": {"crs": ALBERS, "transform": Affine(-2, 0, 1e5, 0, 3, 2e6)},
    "gcps": {
        "gcps": [ControlPoint(n % 5, n % 7 + 0.5, 10 + n / 64, 50 - n / 32, n) for n in range(9)],
        "gcp_crs": LONLAT,
    },
    "rpcs": {"rpcs": RPCS},
    "shared_mask": {"has_mask": True},
    "band_masks": {"has_mask": True, "mask_kind": "per band"},
    "band_fields": {
        "nodata": -9999,
        "wavelengths": WAVELENGTHS,
        "wavelength_units": "Nanometers",
        "fwhm": (5.5, 6.0625, 7),
        "good_bands": (True, False, True),
        "band_names": ("près", "b 2", "c"),
        "scales": (0.01, 0.02, 1),
        "offsets": (0, -1.5, 2),
        "reflectance_scale_factor": 10000,
        "description": "Flight 7, line 2\nsecond line",
        "envi_keys": {"sensor type": "FENIX , Lumo", "Smoothing_Factors": "{1.0, 0.5, 2.0}"},
        "envi_comments": ["Lens = 23mm"],
        "tags": {"": {"start_time": "2022-07-24T10:45:26"}, "VENDOR": {"a": "b"}},
        "band_tags": [{"": {"detector": name}} for name in "vvs"],
        "band_units": ("W", "W", "mW"),
        "provenance": {"version": "1.2", "model_sha256": "ab12", "settings": '{"tile": 256}'},
    },
}
# Each case once, with independent ones in the same file.
CASE_COMBINATIONS = [
    ("north_up", "shared_mask"),
    ("rotated", "band_masks"),
    ("rpcs", "band_fields"),
    ("south_up",),
    ("flipped_axes",),
    ("gcps",),
]


def make_mask(metadata):
    return make_cube(metadata.mask_shape) > 40 if metadata.has_mask else None


def check_with_gdal(path, expected):
    with rasterio.open(path) as dataset:
        assert np.array_equal(dataset.read(), CUBE)
        assert dataset.nodata == expected.nodata
        if expected.crs:
            assert (
                dataset.crs.to_epsg() == CRS.from_wkt(expected.crs).to_epsg() or dataset.crs.to_string() == "OGC:CRS84"
            )
            assert dataset.transform.almost_equals(expected.transform, TRANSFORM_TOLERANCE)
        assert [(p.row, p.col, p.x, p.y) for p in dataset.gcps[0]] == [point[:4] for point in expected.gcps]
        if expected.rpcs:
            assert (dataset.rpcs.line_off, dataset.rpcs.samp_den_coeff[1]) == (12.5, 3.125)
        if expected.has_mask:
            assert np.array_equal(dataset.read_masks() > 0, np.broadcast_to(make_mask(expected), CUBE.shape))
        if expected.scales:
            assert (dataset.scales, dataset.offsets) == (expected.scales, expected.offsets)


def check_envi(header, expected):
    check_with_gdal(header.with_suffix(".img"), expected)
    image = spectral.envi.open(header)
    assert np.array_equal(image.open_memmap(interleave="bsq"), CUBE)
    if expected.wavelengths:
        assert image.bands.centers == read_header_numbers(header, "wavelength") == list(WAVELENGTHS)
        assert image.metadata["band names"] == list(expected.band_names)
        assert image.metadata["description"] == expected.description
        assert read_header_numbers(header, "fwhm") == list(expected.fwhm)
        assert read_header_value(header, "bbl") == "1, 0, 1"
        assert read_header_value(header, "wavelength units") == "Nanometers"
        assert read_header_value(header, "reflectance scale factor") == "10000"
        assert read_header_value(header, "sensor type") == "FENIX , Lumo"
        assert read_header_value(header, "Smoothing_Factors") == "1.0, 0.5, 2.0"
        assert read_header_value(header, "hsiclean model_sha256") == "ab12"
        assert ";Lens = 23mm\n" in header.read_text(encoding="utf-8")


def check_geotiff(path, expected, layout=("band", (16, 16), None)):
    check_with_gdal(path, expected)
    with rasterio.open(path) as dataset:
        assert (dataset.profile["interleave"], dataset.block_shapes[0], dataset.compression) == layout
        if expected.wavelengths:
            spectral_tags = {"wavelength": "450.125", "wavelength_units": "Nanometers", "fwhm": "6.0625", "bbl": "0"}
            assert dataset.tags(2) == {**spectral_tags, "detector": "v"}
            assert dataset.tags(1, "IMAGERY") == {"CENTRAL_WAVELENGTH_UM": "1.0123456789", "FWHM_UM": "0.0055"}
            assert (dataset.descriptions, dataset.units) == (expected.band_names, expected.band_units)
            assert dataset.tags()["TIFFTAG_IMAGEDESCRIPTION"] == expected.description
            assert dataset.tags()["hsiclean_model_sha256"] == "ab12"
            assert dataset.tags()["start_time"] == "2022-07-24T10:45:26"
            assert dataset.tags(ns="ENVI")["sensor_type"] == "FENIX , Lumo"
            assert dataset.tags(ns="ENVI")["reflectance_scale_factor"] == "10000"


def check_mat_variables(variables, expected):
    assert np.array_equal(variables["data"], CUBE.transpose(1, 2, 0))
    assert variables["data"].dtype == CUBE.dtype
    if expected.crs:
        assert CRS.from_wkt(variables["crs"]).to_epsg() == CRS.from_wkt(expected.crs).to_epsg()
        assert np.allclose(variables["geotransform"], expected.transform.to_gdal(), rtol=0, atol=TRANSFORM_TOLERANCE)
    if expected.gcps:
        assert np.array_equal(variables["gcps"], expected.gcps)
    if expected.rpcs:
        assert variables["rpc"].shape == (90,)
    if expected.has_mask:
        assert np.array_equal(variables["valid_mask"], make_mask(expected).transpose(1, 2, 0).squeeze())
    if expected.wavelengths:
        assert tuple(variables["wavelength"]) == WAVELENGTHS
        assert tuple(variables["band_names"]) == expected.band_names
        assert (tuple(variables["bbl"]), tuple(variables["gain"])) == ((1, 0, 1), expected.scales)
        assert (variables["nodata"], variables["description"]) == (-9999, expected.description)
        assert json.loads(variables["hsiclean_provenance"]) == expected.provenance


def check_mat5(path, expected):
    check_mat_variables(scipy.io.loadmat(path, squeeze_me=True), expected)


def read_mat73_variable(item):
    matlab_class = item.attrs["MATLAB_class"]
    if matlab_class == b"cell":
        return [read_mat73_variable(item.file[reference]) for reference in item[()].flat]
    if matlab_class == b"char":
        return "".join(map(chr, item[()].flat))
    return item[()].T.squeeze()


def check_mat73(path, expected):
    assert scipy.io.matlab.matfile_version(path) == (2, 0)
    with h5py.File(path) as file:
        check_mat_variables(
            {name: read_mat73_variable(item) for name, item in file.items() if name != "#refs#"}, expected
        )


def check_netcdf(path, expected):
    with xr.open_dataset(path, mask_and_scale=False) as file:
        assert np.array_equal(file["data"], CUBE)
        assert file["data"].attrs.get("_FillValue") == expected.nodata
        if expected.has_mask:
            assert np.array_equal(file.valid_mask, make_mask(expected).squeeze())
        if expected.wavelengths:
            assert (tuple(file.wavelength), tuple(file.band_gain)) == (WAVELENGTHS, expected.scales)


CHECKS_BY_FORMAT = {
    "envi": check_envi,
    "geotiff": check_geotiff,
    "mat5": check_mat5,
    "mat73": check_mat73,
    "netcdf": check_netcdf,
}


@pytest.fixture
def make_path(tmp_path):
    """Return a function that builds a path for a format. The name of a MAT file selects its version."""

    def make_format_path(stem, file_format):
        return tmp_path / (stem + ("_v73" if file_format == "mat73" else "") + SUFFIXES[file_format])

    return make_format_path


def check_conversions(make_path, source_format, target_formats, fields):
    expected = Metadata(CUBE.shape, CUBE.dtype, **fields)
    source = save_raster(make_path("in", source_format), CUBE, expected, make_mask(expected))
    source_cube, source_metadata, source_mask = load_raster(source)
    for target_format in target_formats:
        target = save_raster(make_path("out", target_format), source_cube, source_metadata, source_mask)
        CHECKS_BY_FORMAT[target_format](target, expected)
        cube, actual, mask = load_raster(target)
        assert np.array_equal(cube, CUBE), target_format
        assert np.array_equal(mask, make_mask(expected)), target_format
        for field in fields.keys() - {"crs", "transform"}:
            assert getattr(actual, field) == getattr(expected, field), (target_format, field)
    assert not [path for path in source.parent.iterdir() if path.name.startswith(".") or path.suffix == ".xml"]


@pytest.mark.filterwarnings("ignore:Parameters with non-lowercase")
@pytest.mark.parametrize("case", METADATA_CASES)
@pytest.mark.parametrize("file_format", FORMATS)
def test_metadata_is_preserved_in_each_format(make_path, file_format, case):
    check_conversions(make_path, file_format, [file_format], METADATA_CASES[case])


@pytest.mark.filterwarnings("ignore:Parameters with non-lowercase")
@pytest.mark.parametrize("cases", CASE_COMBINATIONS, ids="+".join)
@pytest.mark.parametrize("source_format", FORMATS)
def test_metadata_is_preserved_between_each_format_pair(make_path, source_format, cases):
    fields = {name: value for case in cases for name, value in METADATA_CASES[case].items()}
    check_conversions(make_path, source_format, [name for name in FORMATS if name != source_format], fields)


@pytest.mark.parametrize("case", METADATA_CASES)
@pytest.mark.parametrize(
    ("name", "format_name", "options"),
    [("out.tif", "cog", {}), ("out.zarr", None, {}), ("out.zarr", None, {"format": "zarr_v3"})],
)
def test_metadata_is_preserved_in_cog_and_zarr(tmp_path, name, format_name, options, case):
    expected = Metadata(CUBE.shape, CUBE.dtype, **METADATA_CASES[case])
    output_format = resolve_output_format(tmp_path / name, format_name, options)
    path = save_raster(tmp_path / name, CUBE, expected, make_mask(expected), output_format=output_format)

    if format_name == "cog":
        check_geotiff(path, expected, layout=("pixel", (256, 256), Compression.deflate))
    else:
        check_netcdf(path, expected)
    cube, actual, mask = load_raster(path)
    assert np.array_equal(cube, CUBE)
    assert np.array_equal(mask, make_mask(expected))
    for field in METADATA_CASES[case]:
        assert getattr(actual, field) == getattr(expected, field), field


@pytest.mark.parametrize("intermediate_format", FORMATS)
def test_envi_header_lines_round_trip_verbatim(tmp_path, make_path, intermediate_format):
    lines = [
        "map info = { UTM , 3.5 , 2 , 277811.6 , 4483607.4 , 2.0 , 4.0e+00 , 13 , North , WGS-84 , rotation = 53 }",
        "Start Time = UTC TIME: 14:45:28",
        "a:b = c=d",
        "empty =",
        "correction factors = { 1.0 , 0.9921 ,\n  1.00338 }",
        "interleave = bil",
    ]
    source = save_envi(tmp_path / "in.hdr", extra_lines="\n".join(lines[:-1]), interleave="bil")
    intermediate = convert_raster(source, make_path("intermediate", intermediate_format))
    text = convert_raster(intermediate, tmp_path / "out.hdr").read_text()
    assert [line for line in lines if line + "\n" not in text] == []
    assert "hsiclean" not in text


@pytest.mark.parametrize("intermediate_format", FORMATS)
def test_geotiff_metadata_round_trips_without_statistics(tmp_path, make_path, intermediate_format):
    def set_metadata(dataset):
        dataset.update_tags(AREA_OR_POINT="Point", note="a = {b},\nc")
        dataset.update_tags(1, STATISTICS_MEAN="3", kept="yes")
        dataset.descriptions = ("red, wide", "{green}", "")

    georeferencing = {"crs": "EPSG:32633+3855", "transform": Affine(30, 0, 4e5, 0, -30, 5e6)}
    source = save_gdal(tmp_path / "in.tif", make_cube(dtype="u1"), set_metadata, photometric="RGB", **georeferencing)
    intermediate = convert_raster(source, make_path("intermediate", intermediate_format))
    target = convert_raster(intermediate, tmp_path / "out.tif")
    with rasterio.open(source) as source_dataset, rasterio.open(target) as output_dataset:
        for name in ("crs", "transform", "descriptions", "colorinterp"):
            assert getattr(output_dataset, name) == getattr(source_dataset, name)
        assert output_dataset.tags() == source_dataset.tags()
        assert output_dataset.tags(1) == {"kept": "yes"}


@pytest.mark.parametrize("file_format", FORMATS)
def test_modified_fields_replace_input_header_values(tmp_path, make_path, file_format):
    extra_lines = (
        "data ignore value = -9999\nhsiclean version = 0.1\nhsiclean old = x\nmap info = {Arbitrary, 1, 1, 5, 5, 1, 1}"
    )
    metadata = load_metadata(save_envi(tmp_path / "in.hdr", extra_lines=extra_lines, byte_order=">"))
    modified = replace(metadata, dtype=np.dtype("f4"), nodata=None, transform=None, provenance={"version": "2"})
    cube, actual, _ = load_raster(save_raster(make_path("out", file_format), CUBE.astype("f4"), modified))
    assert (cube.dtype, actual.nodata, actual.transform) == ("f4", None, None)
    assert actual.provenance == {"version": "2"}


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_dtype_round_trips(make_path, file_format, dtype):
    cube = make_cube((4, 1, 3), dtype)
    path = save_raster(make_path("out", file_format), cube, Metadata(cube.shape, cube.dtype))
    actual, metadata, mask = load_raster(path)
    assert actual.dtype == metadata.dtype == dtype
    assert np.array_equal(actual, cube)
    assert mask is None


@pytest.mark.parametrize("suffix", [".img", ".tif"])
def test_crop_preserves_map_coordinates(tmp_path, suffix):
    extra_lines = "map info = {UTM, 1, 1, 400000, 5000000, 2, 2, 13, North, WGS-84, rotation=30}\nx start = 10"
    source = save_envi(tmp_path / "in.hdr", extra_lines=extra_lines)
    window = Window(1, 2, 3, 4)
    target = save_raster(tmp_path / f"out{suffix}", CUBE[:, 1:4, 2:6], load_metadata(source).crop_to_window(window))
    with rasterio.open(source.with_suffix(".img")) as source_dataset, rasterio.open(target) as output_dataset:
        # 1 micrometer: 1,000 times the float64 spacing at a northing of 5e6 m.
        assert np.allclose(output_dataset.xy(2, 3), source_dataset.xy(3, 5), rtol=0, atol=1e-6)
        assert output_dataset.tags(ns="ENVI")["x_start"] == "12"


def test_crop_shifts_gcps_and_rpcs():
    cropped = Metadata(CUBE.shape, CUBE.dtype, gcps=[(4, 5, 10, 50, 0)], rpcs=RPCS).crop_to_window(Window(1, 2, 3, 4))
    assert cropped.gcps == (ControlPoint(3, 3, 10, 50, 0),)
    assert (cropped.rpcs["LINE_OFF"], cropped.rpcs["SAMP_OFF"]) == ("11.5", "10.5")


def test_external_edit_takes_precedence_over_extras(tmp_path):
    header = save_raster(tmp_path / "out.hdr", CUBE, Metadata(CUBE.shape, CUBE.dtype, band_names=("a,1", "b", "c")))
    assert load_metadata(header).band_names == ("a,1", "b", "c")
    header.write_text(header.read_text().replace("{a;1, b", "{x, y"))
    assert load_metadata(header).band_names == ("x", "y", "c")
