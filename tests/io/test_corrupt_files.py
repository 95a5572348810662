"""A corrupt file is either read or rejected with a one-line error, and no library writes to stderr."""

import numpy as np
import pytest
import rasterio.shutil
import scipy.io
from raster_fixtures import convert_raster, load_metadata, load_raster, make_cube, save_gdal

from hsiclean.errors import InputError

CUBE = make_cube()
MAT_VARIABLES = {
    "scene": CUBE.transpose(1, 2, 0),
    "wavelength": [400.0, 410.0, 420.0],
    "description": "5 µm",
    "band_names": np.array(["red", "", "blue"], object),
    "other": {"field": 1},
}
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def set_text_metadata(dataset):
    """Set every kind of text. Tests replace the placeholders "Xm" and "Ym" with bytes that are invalid in UTF-8."""
    dataset.descriptions = ("bandXm", "a & b", "é")
    dataset.units = ("unitXm",) * 3
    dataset.update_tags(note="<noteXm>", TIFFTAG_IMAGEDESCRIPTION="sceneXm")
    dataset.update_tags(2, "domainYm", key="valueXm")


def save_patched_tiff(directory, old_bytes, new_bytes):
    path = save_gdal(directory / "in.tif", prepare=set_text_metadata)
    assert old_bytes in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old_bytes, new_bytes))
    return path


@pytest.mark.parametrize(("name", "trial_count"), [("uncompressed.mat", 500), ("compressed.mat", 500), ("in.tif", 100)])
def test_random_byte_corruption_is_read_or_raises_one_line_error(tmp_path, capfd, name, trial_count):
    path = tmp_path / name
    has_checksum = name == "compressed.mat"  # zlib streams end in a checksum, so no wrong value can go undetected
    if path.suffix == ".tif":
        save_gdal(path, prepare=set_text_metadata, compress="deflate")
    else:
        scipy.io.savemat(path, MAT_VARIABLES, do_compression=has_checksum)
    original_bytes = np.fromfile(path, np.uint8)
    rng = np.random.default_rng(0)
    error_messages = []
    for _ in range(trial_count):
        corrupt_bytes = original_bytes.copy()
        corrupt_bytes[rng.integers(len(original_bytes), size=2)] = rng.integers(256, size=2)
        corrupt_bytes.tofile(path)
        try:
            cube, _, _ = load_raster(path)
        except InputError as error:
            error_messages.append(str(error))
        else:
            if has_checksum:
                assert np.array_equal(cube, CUBE)
    assert error_messages
    assert not any("\n" in message for message in error_messages)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("type_code", [0, 8, 14, 200])
def test_mat_with_non_numeric_type_code_is_rejected(tmp_path, type_code):
    path = tmp_path / "in.mat"
    scipy.io.savemat(path, {"data": MAT_VARIABLES["scene"]})
    content = bytearray(path.read_bytes())
    type_code_offset = content.index(b"data") + len(b"data")  # the tag of the values follows the variable's name
    content[type_code_offset] = type_code
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"corrupt.*unknown type code"):
        load_raster(path)


@pytest.mark.parametrize(
    "band_names", [MAT_VARIABLES["band_names"], np.array(["red ", "    ", "blue"])], ids=["cell_array", "char_matrix"]
)
def test_mat_text_variables_are_decoded(tmp_path, band_names):
    scipy.io.savemat(tmp_path / "in.mat", MAT_VARIABLES | {"band_names": band_names})
    metadata = load_metadata(tmp_path / "in.mat")
    assert metadata.description == "5 µm"
    assert metadata.band_names == ("red", "", "blue")


@pytest.mark.parametrize("output_name", [None, "out.tif", "out.hdr", "out.mat"])
def test_non_utf8_tiff_text_is_decoded_with_replacement_characters(tmp_path, capfd, output_name):
    path = save_patched_tiff(tmp_path, b"Xm", b"\xb5m")
    if output_name:
        path = convert_raster(path, tmp_path / output_name)
    metadata = load_metadata(path)
    assert metadata.band_names == ("band\ufffdm", "a & b", "é")
    assert metadata.band_units == ("unit\ufffdm",) * 3
    assert metadata.description == "scene\ufffdm"
    assert metadata.tags[""] == {"note": "<note\ufffdm>"}
    assert metadata.band_tags is None  # an undecodable tag in a named domain is dropped
    assert capfd.readouterr().err == ""


def test_tiff_with_unparsable_gdal_metadata_is_read_with_note(tmp_path, capfd):
    cube, metadata, _ = load_raster(save_patched_tiff(tmp_path, b"<GDALMeta", b"<GD\xb5LMeta"))
    assert np.array_equal(cube, CUBE)
    assert "damaged" in metadata.assumptions[0]
    assert capfd.readouterr().err == ""


def test_non_utf8_tiff_domain_name_is_quoted_in_error(tmp_path):
    with pytest.raises(InputError, match=r"not UTF-8, near 'domain\\xb5m'"):
        load_raster(save_patched_tiff(tmp_path, b"Ym", b"\xb5m"))


@pytest.mark.parametrize(
    ("name", "driver", "data_name"), [("a.cub", "ISIS3", "a.cub"), ("a.xml", "PDS4", "a.img"), ("a.ers", "ERS", "a")]
)
def test_truncated_raw_file_of_narrow_image_is_rejected(tmp_path, name, driver, data_name):
    rasterio.shutil.copy(save_gdal(tmp_path / "source.tif"), tmp_path / name, driver=driver)
    data_path = tmp_path / data_name
    content = data_path.read_bytes()
    data_offset = max(content.find(CUBE.tobytes()), 0)  # after an attached label
    data_path.write_bytes(content[: data_offset + CUBE.nbytes // 2])
    with pytest.raises(InputError, match="Failed to read"):
        load_raster(tmp_path / name)
