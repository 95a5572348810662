"""Text in ENVI headers and GDAL rasters is decoded as UTF-8, and invalid bytes become U+FFFD."""

import json

import pytest
from raster_fixtures import convert_raster, load_metadata, save_envi, save_gdal

OUTPUT_NAMES = ["out.hdr", "out.tif", "out.mat", "out.nc"]
DECODED_MICRO_SIGNS = {"utf-8": "µ", "latin-1": "\ufffd"}
# Far infrared: without a recognized unit, values over 100 would be read as nanometers.
WAVELENGTHS_UM = (150, 200, 250)
WAVELENGTHS_NM = [150_000, 200_000, 250_000]


def save_encoded_tiff(path, encoding, prepare):
    """Write a GeoTIFF in which each "µm" that `prepare` sets is encoded in `encoding`."""
    content = save_gdal(path, prepare=prepare).read_bytes()
    assert "µm".encode() in content
    # Trailing spaces keep the byte offsets in the TIFF valid.
    path.write_bytes(content.replace("µm".encode(), "µm".encode(encoding).ljust(3)))
    return path


def save_envi_source(directory, encoding):
    header = save_envi(directory / "in.hdr")
    lines = "wavelength = {150, 200, 250}\nwavelength units = µm\nband names = {a µm, b, c}\n"
    header.write_bytes(header.read_bytes() + lines.encode(encoding))
    return header


def save_tiff_source(directory, encoding):
    def set_band_metadata(dataset):
        dataset.descriptions = ("a µm", "b", "c")
        for band, wavelength in zip(dataset.indexes, WAVELENGTHS_UM, strict=True):
            dataset.update_tags(band, wavelength=wavelength, wavelength_units="µm")

    return save_encoded_tiff(directory / "in.tif", encoding, set_band_metadata)


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
@pytest.mark.parametrize("encoding", DECODED_MICRO_SIGNS)
@pytest.mark.parametrize("save_source", [save_envi_source, save_tiff_source], ids=["envi", "geotiff"])
def test_micrometer_unit_is_recognized_in_input_and_output(tmp_path, capfd, save_source, encoding, output_name):
    source = save_source(tmp_path, encoding)
    for path in (source, convert_raster(source, tmp_path / output_name)):
        metadata = load_metadata(path)
        assert metadata.get_wavelengths_nm().tolist() == WAVELENGTHS_NM
        assert metadata.get_wavelength_assumptions() == ()
        assert metadata.band_names[0].strip() == f"a {DECODED_MICRO_SIGNS[encoding]}m"
    assert capfd.readouterr().err == ""


def test_wavelengths_are_parsed_from_latin_1_band_names(tmp_path):
    def set_band_names(dataset):
        dataset.descriptions = [f"{wavelength} µm" for wavelength in WAVELENGTHS_UM]

    metadata = load_metadata(save_encoded_tiff(tmp_path / "in.tif", "latin-1", set_band_names))
    assert metadata.get_wavelengths_nm().tolist() == WAVELENGTHS_NM


def test_latin_1_band_name_in_aux_xml_is_decoded(tmp_path):
    source = save_gdal(tmp_path / "in.tif")
    document = '<PAMDataset><PAMRasterBand band="1"><Description>près</Description></PAMRasterBand></PAMDataset>'
    (tmp_path / "in.tif.aux.xml").write_text(document, encoding="latin-1")
    assert load_metadata(source).band_names == ("pr\ufffds", "", "")


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
def test_lone_surrogate_in_stored_extras_is_convertible(tmp_path, output_name):
    """Releases 0.1.0 and 0.2.0 stored each byte that is not UTF-8 as a lone surrogate in the extras."""
    null_checksum = 634125391  # CRC-32 of the JSON text "null": the file has no description of its own
    extras = json.dumps({"shape": [3, 5, 7], "fields": {"description": [null_checksum, "Orl\udce9ans"]}})
    source = save_gdal(tmp_path / "in.tif", prepare=lambda dataset: dataset.update_tags(ns="HSICLEAN", extras=extras))
    assert load_metadata(source).description == "Orl\udce9ans"
    assert load_metadata(convert_raster(source, tmp_path / output_name)).description in ("Orl\udce9ans", "Orl?ans")
