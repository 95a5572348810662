"""Products that consist of several files, and directories that hold several products."""

import json

import numpy as np
import pytest
import rasterio
from synthetic_products import (
    DLR_OFFSET,
    NO_DENOISING,
    NOISY,
    UTM_CRS,
    UTM_TRANSFORM,
    WAVELENGTHS,
    is_denoised,
    read_band_tags,
    read_physical_values,
    write_desis,
    write_emit,
    write_emit_mask,
    write_enmap,
    write_hyperion,
    write_neon,
    write_prisma,
)
from threaded_batch import run_threaded_batch

from hsiclean import denoise_file
from hsiclean.errors import InputError
from hsiclean.io import open_raster


@pytest.mark.parametrize("pattern", ["*METADATA*", "*IMAGE.*", "."], ids=["xml", "image", "directory"])
@pytest.mark.parametrize(("write_product", "expected_nodata"), [(write_enmap, 0), (write_desis, -32768)])
def test_dlr_product_opens_by_any_of_its_paths(tmp_path, write_product, expected_nodata, pattern):
    write_product(tmp_path)
    for path in [tmp_path] if pattern == "." else tmp_path.glob(pattern):
        with open_raster(path) as reader:
            assert reader.metadata.wavelengths == tuple(WAVELENGTHS)
            assert reader.metadata.offsets[0] == DLR_OFFSET
            assert reader.metadata.nodata == expected_nodata


def test_desis_without_xml_uses_its_envi_header(tmp_path):
    product = write_desis(tmp_path)
    next(tmp_path.glob("*.xml")).unlink()
    denoise_file(product.path, tmp_path / "out.tif")
    assert is_denoised(read_physical_values(tmp_path / "out.tif"))


def test_enmap_l1b_detectors_are_read_separately(tmp_path):
    swir_path = write_enmap(tmp_path, "L1B").path
    with pytest.raises(InputError, match="not co-registered"):
        open_raster(tmp_path)
    output = tmp_path / "out.tif"
    denoise_file(swir_path, output, NO_DENOISING)
    np.testing.assert_allclose(read_physical_values(output), NOISY[8:], atol=2e-4)  # the largest quantization step
    with rasterio.open(output) as dataset:
        assert dataset.transform.is_identity and len(dataset.gcps[0]) == 4


def test_hyperion_band_files_form_one_cube(tmp_path):
    mtl_path = write_hyperion(tmp_path).path
    next(tmp_path.glob("*B060*")).unlink()  # an uncalibrated band
    output = tmp_path / "out.tif"
    denoise_file(tmp_path, output)
    good_bands = np.equal(read_band_tags(output, "bbl"), 1)
    assert np.flatnonzero(~good_bands).tolist() == list(range(8, 27))
    assert is_denoised(read_physical_values(output)[good_bands] / 100)
    wavelengths = np.take(read_band_tags(output, "wavelength"), [0, 20, 21])
    assert wavelengths == pytest.approx([854.66, 1058.05, 852], abs=0.03)  # the stated error of the interpolation
    with rasterio.open(output) as dataset:
        assert (dataset.crs, dataset.transform) == (UTM_CRS, UTM_TRANSFORM)

    next(tmp_path.glob("*B080*")).unlink()  # a calibrated band
    with pytest.raises(InputError, match="lacks the files of band 80"):
        open_raster(mtl_path)


@pytest.mark.parametrize("pass_directory", [True, False], ids=["directory", "file-list"])
def test_batch_processes_each_product_once_and_lists_ignored_files(tmp_path, pass_directory):
    input_directory = tmp_path / "in"
    input_directory.mkdir()
    writers = (write_emit, write_neon, write_enmap, write_desis, write_hyperion)
    sources = [write_product(input_directory).path for write_product in writers]
    sources.append(write_prisma(input_directory, "L2D").path)
    ignored_paths = [write_emit_mask(input_directory, 0), *input_directory.glob("*QL_*")]
    if pass_directory:
        for name in ("more.zip", "README.txt"):
            (input_directory / name).write_text("text")
            ignored_paths.append(input_directory / name)

    arguments = ["in"] if pass_directory else sorted(input_directory.iterdir())
    result = run_threaded_batch(tmp_path, *arguments, "--out-dir", "out", "--json")
    assert [json.loads(line)["status"] for line in result.stdout.splitlines()] == ["done"] * 6
    expected_names = {path.name for path in sources if path.suffix != ".TXT"} | {"EO1H0420342004245110PY_L1T.tif"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == expected_names
    (listed_names,) = [line.partition("no scene: ")[2] for line in result.stderr.splitlines() if "no scene: " in line]
    assert set(listed_names.split(", ")) == {path.name for path in ignored_paths}


def test_directory_of_several_products_is_listed_by_info_and_rejected_by_denoise(tmp_path, hsiclean):
    write_emit(tmp_path)
    write_enmap(tmp_path)
    (tmp_path / "broken.nc").write_text("<html>Log in</html>")
    result = hsiclean("info", ".", "--json", status=1)
    assert [json.loads(line)["format"] for line in result.stdout.splitlines()] == ["EMIT, netCDF-4", "EnMAP, GeoTIFF"]
    assert "broken.nc is neither netCDF nor HDF5" in result.stderr
    assert "3 scenes" in hsiclean("denoise", ".", "out.tif", status=1).stderr
