"""Reading of TIFF stacks, which have one page per band, as written by cameras, ImageJ and microscopes."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from raster_fixtures import convert_raster, load_raster, make_cube

from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io import open_raster

CUBE = make_cube((6, 9, 11), "u2")
WAVELENGTHS = (450.0, 500.0, 550.0, 600.0, 650.0, 700.0)
PREVIEW = np.zeros((9, 11, 3), "u1")


def write_pages(path, pages, **options):
    with tifffile.TiffWriter(path, **options) as tiff:
        for page in pages:
            tiff.write(page, metadata=None, contiguous=False)


def write_lzw_pages(path):
    first_page, *other_pages = map(Image.fromarray, CUBE)
    first_page.save(path, save_all=True, append_images=other_pages, compression="tiff_lzw")


def write_appended_pages(path):
    for band in CUBE:
        tifffile.imwrite(path, band, append=True)


WRITERS = {
    "generic": lambda path: write_pages(path, CUBE),
    "big_endian_bigtiff": lambda path: write_pages(path, CUBE, byteorder=">", bigtiff=True),
    "preview_first": lambda path: write_pages(path, [PREVIEW, *CUBE]),
    "large_preview_last": lambda path: write_pages(path, [*CUBE, np.zeros((90, 110, 3), "u1")]),
    "lzw": write_lzw_pages,
    "appended": write_appended_pages,
    "shaped": lambda path: tifffile.imwrite(path, CUBE),
    "tiled_deflate": lambda path: tifffile.imwrite(path, CUBE, tile=(16, 16), compression="zlib"),
    "imagej": lambda path: tifffile.imwrite(path, CUBE, imagej=True, byteorder=">"),
    "imagej_single_ifd": lambda path: tifffile.imwrite(path, CUBE, imagej=True, truncate=True),
    "ome": lambda path: tifffile.imwrite(path, CUBE, ome=True, compression="zlib"),
}


@pytest.mark.parametrize("variant", WRITERS)
def test_each_page_is_read_as_band(tmp_path, variant):
    WRITERS[variant](tmp_path / "in.tif")
    with open_raster(tmp_path / "in.tif") as reader:
        assert np.array_equal(reader.read(Window(2, 3, 4, 5)), CUBE[:, 2:6, 3:8])
    assert np.array_equal(tifffile.imread(convert_raster(tmp_path / "in.tif", tmp_path / "out.tif")), CUBE)


def test_multiband_page_after_preview_is_read_as_cube(tmp_path):
    with tifffile.TiffWriter(tmp_path / "in.tif") as tiff:
        tiff.write(PREVIEW, metadata=None)
        tiff.write(CUBE, photometric="minisblack", planarconfig="separate", metadata=None)
    cube, metadata, _ = load_raster(tmp_path / "in.tif")
    assert np.array_equal(cube, CUBE)
    assert "preview" in metadata.assumptions[0]


@pytest.mark.parametrize(
    "options",
    [
        {"ome": True, "metadata": {"axes": "CYX", "Channel": {"EmissionWavelength": list(WAVELENGTHS)}}},
        {"extratags": [(65000, "f", 6, WAVELENGTHS, True)]},
    ],
)
def test_wavelengths_are_read_from_ome_channels_or_tag_65000(tmp_path, options):
    tifffile.imwrite(tmp_path / "in.tif", CUBE, **options)
    assert load_raster(tmp_path / "in.tif")[1].wavelengths == WAVELENGTHS


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: tifffile.imwrite(path, np.stack([CUBE, CUBE]), imagej=True), "axes"),
        (lambda path: write_pages(path, [PREVIEW] * 5), "four axes"),
        (lambda path: write_pages(path, [*CUBE, *CUBE[:3, :5]]), "differ in size"),
    ],
)
def test_several_cubes_in_one_file_raise_error(tmp_path, write, message):
    write(tmp_path / "in.tif")
    with pytest.raises(InputError, match=message):
        load_raster(tmp_path / "in.tif")


@pytest.mark.parametrize("variant", ["generic", "shaped", "imagej", "imagej_single_ifd"])
def test_truncated_stack_raises_error(tmp_path, variant):
    path = tmp_path / "in.tif"
    WRITERS[variant](path)
    content = path.read_bytes()
    # From the end of the 8-byte header to 40 bytes before the end of the file, at a prime step.
    for length in range(8, len(content) - 40, 37):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            load_raster(path)
