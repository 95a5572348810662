"""Reading and writing of GeoTIFF and other GDAL rasters: masks, palettes, sidecars, VRTs and network isolation."""

import socket
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from raster_fixtures import convert_raster, load_metadata, load_raster, make_cube, save_envi, save_gdal, save_raster
from rasterio.enums import ColorInterp
from rasterio.env import get_gdal_config

from hsiclean.errors import InputError, OutputError
from hsiclean.io import Metadata, open_raster

CUBE = make_cube()


def test_binary_alpha_band_is_mask_in_each_format(tmp_path):
    cube = make_cube((4, 5, 7), "u1")
    cube[3] = 255 * (cube[3] > 40)
    source = save_gdal(tmp_path / "in.tif", cube, photometric="RGB", alpha="YES")
    for path in (source, *(convert_raster(source, tmp_path / name) for name in ("out.tif", "out.img", "out.mat"))):
        _, metadata, mask = load_raster(path)
        assert np.array_equal(mask, cube[3:] > 0)
        assert metadata.get_passthrough_bands().tolist() == [False, False, False, True]
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert dataset.colorinterp[3] == ColorInterp.alpha


def test_image_band_tagged_as_alpha_is_not_mask(tmp_path):
    _, metadata, mask = load_raster(
        save_gdal(tmp_path / "in.tif", make_cube((4, 5, 7), "u1"), photometric="RGB", alpha="YES")
    )
    assert mask is None
    assert not metadata.get_passthrough_bands().any()
    assert "contains image data" in metadata.assumptions[0]


def test_fourth_uint8_band_is_not_written_as_alpha(tmp_path):
    cube = make_cube((4, 5, 7), "u1")
    with rasterio.open(save_raster(tmp_path / "out.tif", cube, Metadata(cube.shape, cube.dtype))) as dataset:
        assert ColorInterp.alpha not in dataset.colorinterp


def test_nodata_value_does_not_create_mask(tmp_path):
    assert load_raster(save_gdal(tmp_path / "in.tif", nodata=CUBE[0, 0, 0]))[2] is None


def test_mask_sidecar_is_read_and_listed(tmp_path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        source = save_gdal(tmp_path / "in.tif", prepare=lambda dataset: dataset.write_mask(CUBE[0] > 40))
    assert np.array_equal(load_raster(source)[2], CUBE[:1] > 40)
    with open_raster(source) as reader:
        assert set(reader.files) == {source, tmp_path / "in.tif.msk"}


def test_palette_image_is_passthrough_and_retains_palette(tmp_path):
    palette = {0: (1, 2, 3, 255), 1: (9, 8, 7, 255)}
    source = save_gdal(
        tmp_path / "in.tif", make_cube((1, 4, 4), "u1"), lambda dataset: dataset.write_colormap(1, palette)
    )
    assert load_metadata(source).get_passthrough_bands().all()
    with rasterio.open(
        convert_raster(convert_raster(source, tmp_path / "intermediate.hdr"), tmp_path / "out.tif")
    ) as dataset:
        assert dataset.colormap(1)[1] == palette[1]


def test_wavelengths_are_read_from_imagery_domain(tmp_path):
    def set_imagery_tags(dataset):
        for band in dataset.indexes:
            dataset.update_tags(band, "IMAGERY", CENTRAL_WAVELENGTH_UM=band / 2, FWHM_UM=0.01)

    metadata = load_metadata(save_gdal(tmp_path / "in.tif", prepare=set_imagery_tags))
    assert metadata.get_wavelengths_nm().tolist() == [500, 1000, 1500]
    assert metadata.fwhm == (0.01,) * 3


def test_envi_sidecar_header_is_read_and_protected(tmp_path):
    source = save_gdal(tmp_path / "in.tif")
    save_envi(tmp_path / "in.hdr", extra_lines="file type = TIFF\nwavelength = {400, 500, 600}").with_suffix(
        ".img"
    ).unlink()
    assert load_metadata(source).wavelengths == (400, 500, 600)
    with pytest.raises(OutputError, match="input's file"):
        convert_raster(source, tmp_path / "in.img", overwrite=True)


def test_jpeg_compressed_input_is_written_with_deflate(tmp_path):
    source = save_gdal(tmp_path / "in.tif", make_cube((3, 16, 16), "u1"), compress="jpeg")
    with rasterio.open(convert_raster(source, tmp_path / "out.tif")) as dataset:
        assert dataset.compression.name == "deflate"
        assert np.array_equal(dataset.read(), load_raster(source)[0])


@pytest.mark.parametrize(("name", "driver"), [("in.img", "HFA"), ("in.pix", "PCIDSK"), ("in.ers", "ERS")])
def test_other_gdal_format_converts_to_geotiff(tmp_path, name, driver):
    source = save_gdal(tmp_path / name, driver=driver)
    assert np.array_equal(load_raster(convert_raster(source, tmp_path / "out.tif"))[0], CUBE)


def test_local_vrt_is_read_and_its_source_is_protected(tmp_path):
    source = save_gdal(tmp_path / "in.tif")
    rasterio.shutil.copy(source, tmp_path / "stack.vrt", driver="VRT")
    assert np.array_equal(load_raster(tmp_path / "stack.vrt")[0], CUBE)
    with pytest.raises(OutputError, match="input's file"):
        convert_raster(tmp_path / "stack.vrt", source, overwrite=True)


def test_block_cache_is_limited_only_while_file_is_open(tmp_path):
    default_limit = get_gdal_config("GDAL_CACHEMAX")
    with open_raster(save_gdal(tmp_path / "in.tif")):
        assert get_gdal_config("GDAL_CACHEMAX") <= 32 << 20
    assert get_gdal_config("GDAL_CACHEMAX") == default_limit


def format_vrt(source):
    return (
        '<VRTDataset rasterXSize="7" rasterYSize="5"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f"<SourceFilename>{source}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
    )


def test_remote_references_are_rejected_without_connection(tmp_path, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.tif"
        service = f"<GDAL_WMTS><GetCapabilitiesUrl>{url}</GetCapabilitiesUrl></GDAL_WMTS>"
        files = {
            "service.xml": service,
            "remote.vrt": format_vrt(f"/vsicurl/{url}"),
            "url.vrt": format_vrt(url),
            "indirect.vrt": format_vrt(tmp_path / "service.xml"),
            "in.tif.ovr": service,
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        for path in (
            Path(url),
            Path(f"/vsicurl/{url}"),
            save_gdal(tmp_path / "source.tif").rename(tmp_path / "in.tif"),
        ):
            with pytest.raises(InputError, match=r"local files only|not a TIFF"):
                load_raster(path)
        for name in files:
            with pytest.raises(InputError):
                load_raster(tmp_path / name)
        with pytest.raises(OutputError, match="local files only"):
            save_raster(f"/vsicurl/{url}", CUBE, Metadata(CUBE.shape, CUBE.dtype))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
