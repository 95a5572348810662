"""Cloud-optimized GeoTIFFs, the compression that a GeoTIFF output keeps, and creation options."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from affine import Affine
from raster_fixtures import convert_raster, get_full_window, load_raster, make_cube, save_envi, save_gdal
from rio_cogeo import cog_validate
from threaded_batch import run_threaded_batch

from hsiclean import Settings, denoise_file
from hsiclean.errors import OutputError, UsageError
from hsiclean.io import Metadata, Staging, create_raster
from hsiclean.io.gdal.overviews import downsample_mean
from hsiclean.io.output_formats import resolve_output_format

COPY_SETTINGS = Settings(strength=0, threads=2)
GRID = {"crs": "EPSG:32611", "transform": Affine(30, 0, 4e5, 0, -30, 4e6)}
# Over 512 columns, above which rio-cogeo requires overviews. The odd sizes leave partial cells at the edges.
WIDE_CUBE = make_cube((3, 37, 601))


def write_output(path, cube, format_name=None, options=None, mask=None, **metadata_fields):
    metadata = Metadata(cube.shape, cube.dtype, has_mask=mask is not None, **metadata_fields)
    output_format = resolve_output_format(path, format_name, options)
    with Staging(False) as staging, create_raster(path, metadata, staging, output_format=output_format) as writer:
        writer.write(get_full_window(cube.shape), cube)
        if mask is not None:
            writer.write_mask(get_full_window(cube.shape), mask)
    return writer


def read_structure(path):
    with rasterio.open(path) as dataset:
        return dataset.tags(ns="IMAGE_STRUCTURE")


def read_overview(path, level=0):
    with rasterio.open(path, overview_level=level) as dataset:
        return dataset.read(masked=True)


def assert_valid_cog(path):
    assert cog_validate(path, strict=True, quiet=True) == (True, [], [])
    assert read_structure(path)["LAYOUT"] == "COG"


def test_command_writes_cube_and_auxiliary_outputs_as_cogs(hsiclean, tmp_path):
    cube = WIDE_CUBE.copy()
    cube[2] = 0
    save_envi(tmp_path / "in.hdr", cube, "wavelength = {500, 600, 700}\nwavelength units = nm")
    auxiliary_options = ("--residual", "r.tif", "--uncertainty", "u.tif", "--flags", "f.tif")
    hsiclean("denoise", "in.hdr", "out.tif", "--format", "cog", "--co", "compress=zstd", *auxiliary_options)

    assert {path.name for path in tmp_path.iterdir()} == {"in.hdr", "in.img", "out.tif", "r.tif", "u.tif", "f.tif"}
    for name in ("out.tif", "r.tif", "u.tif", "f.tif"):
        assert_valid_cog(tmp_path / name)
        assert read_structure(tmp_path / name)["COMPRESSION"] == "ZSTD"
    with rasterio.open(tmp_path / "out.tif") as output, rasterio.open(tmp_path / "r.tif") as residual:
        assert output.overviews(1) == [2, 4]
        assert np.array_equal(output.read()[:2] + residual.read()[:2], cube[:2])
        assert [output.tags(band)["bbl"] for band in output.indexes] == ["1", "1", "0"]
        assert output.tags(2)["wavelength"] == "600.0"
        assert output.tags(2, "IMAGERY")["CENTRAL_WAVELENGTH_UM"] == "0.6"


def test_overview_is_mean_of_valid_samples(tmp_path):
    cube = WIDE_CUBE[:, :36, :600].astype("f4")
    cube[0, :3, :5] = -9999
    write_output(tmp_path / "out.tif", cube, "cog", nodata=-9999)
    expected = np.ma.masked_equal(cube, -9999).reshape(3, 18, 2, 300, 2).mean(axis=(2, 4))
    overview = read_overview(tmp_path / "out.tif")
    assert np.array_equal(overview.mask, expected.mask)
    assert np.ma.allclose(overview, expected, rtol=np.finfo("f4").eps)


def test_overview_mean_avoids_nodata_and_overflow():
    cube = np.array([[[-1, 1, 32767], [1, -1, 32767]]], "i2")
    assert downsample_mean(cube, 0, None).tolist() == [[[1, 32767]]]


def test_overview_of_flags_is_subsampled(tmp_path):
    flags = 1 << (WIDE_CUBE % 5).astype("u1")
    write_output(tmp_path / "out.tif", flags, "cog", tags={"": {"flag_masks": "1 2 4 8 16"}})
    assert np.array_equal(read_overview(tmp_path / "out.tif"), flags[:, ::2, ::2])


@pytest.mark.parametrize("mask_kind", ["shared", "per band", "alpha"])
def test_cog_keeps_mask_and_excludes_it_from_overviews(tmp_path, mask_kind):
    mask = np.broadcast_to(np.arange(601) >= 101, (1, 37, 601))
    cube = np.where(mask, np.uint8(255), np.zeros((4, 1, 1), "u1"))
    fields = {"alpha_band": 3, "colors": ("red", "green", "blue", "alpha")} if mask_kind == "alpha" else {}
    write_output(tmp_path / "out.tif", cube, "cog", mask=mask, mask_kind=mask_kind, **fields)

    assert_valid_cog(tmp_path / "out.tif")
    assert len(list(tmp_path.iterdir())) == (2 if mask_kind == "per band" else 1)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert np.array_equal(dataset.read_masks(1) > 0, mask[0])
    overview = read_overview(tmp_path / "out.tif", level=1)
    assert (overview.data[:, :, 25:] == 255).all()
    if mask_kind != "per band":
        assert np.array_equal(overview.mask[0, 0], np.arange(151) < 25)


@pytest.mark.parametrize("interleave", ["PIXEL", "BAND"])
def test_cog_input_gives_cog_unless_format_is_tif(tmp_path, interleave):
    with rasterio.open(save_gdal(tmp_path / "plain.tif", WIDE_CUBE, tiled=True, **GRID), "r+") as dataset:
        dataset.build_overviews([2, 4])
    options = {"tiled": True, "copy_src_overviews": True, "compress": "LZW", "interleave": interleave}
    rasterio.shutil.copy(tmp_path / "plain.tif", tmp_path / "in.tif", **options)

    denoise_file(tmp_path / "in.tif", tmp_path / "cog.tif", COPY_SETTINGS)
    assert_valid_cog(tmp_path / "cog.tif")
    assert read_structure(tmp_path / "cog.tif")["COMPRESSION"] == "LZW"
    denoise_file(tmp_path / "in.tif", tmp_path / "tif.tif", COPY_SETTINGS, format="tif")
    convert_raster(tmp_path / "plain.tif", tmp_path / "copy.tif")
    assert read_structure(tmp_path / "tif.tif") == {"COMPRESSION": "LZW", "INTERLEAVE": "BAND"}
    assert read_structure(tmp_path / "copy.tif") == {"INTERLEAVE": "BAND"}


@pytest.mark.parametrize("format_name", [None, "cog"])
@pytest.mark.parametrize(
    ("input_options", "input_dtype", "output_dtype", "expected"),
    [
        ({"compress": "lzw"}, "i2", "i2", ("LZW", None)),
        ({"compress": "zstd", "predictor": 2}, "i2", "i2", ("ZSTD", "2")),
        ({"compress": "deflate", "predictor": 3}, "f4", "f4", ("DEFLATE", "3")),
        ({"compress": "deflate", "predictor": 3}, "f4", "i2", ("DEFLATE", "2")),
        ({"compress": "lzma"}, "u2", "u2", ("LZMA", None)),
        ({"compress": "lerc_zstd", "max_z_error": 3}, "f4", "f4", ("LERC_ZSTD", None)),
        ({"compress": "lerc"}, "i2", "i8", ("DEFLATE", "2")),
        ({"compress": "jpeg"}, "u1", "u1", ("DEFLATE", "2")),
    ],
)
def test_output_keeps_only_lossless_compression(
    tmp_path, format_name, input_options, input_dtype, output_dtype, expected
):
    cube, metadata, _ = load_raster(save_gdal(tmp_path / "in.tif", make_cube(dtype=input_dtype), **input_options))
    cube = (cube + make_cube(dtype=input_dtype) // 7).astype(output_dtype)
    write_output(tmp_path / "out.tif", cube, format_name, compressed=True, tiff_structure=metadata.tiff_structure)
    structure = read_structure(tmp_path / "out.tif")
    assert (structure["COMPRESSION"], structure.get("PREDICTOR")) == expected
    assert np.array_equal(load_raster(tmp_path / "out.tif")[0], cube)


def test_creation_options_set_layout_and_compression(tmp_path):
    options = {"compress": "deflate", "ZLEVEL": 9, "interleave": "pixel", "tiled": False, "blockysize": 5, "tfw": True}
    write_output(tmp_path / "out.tif", WIDE_CUBE, options=options, transform=GRID["transform"])
    with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
        assert (tiff.pages.first.rowsperstrip, tiff.pages.first.compression.name) == (5, "ADOBE_DEFLATE")
        assert np.array_equal(tiff.asarray(), WIDE_CUBE.transpose(1, 2, 0))
    assert np.loadtxt(tmp_path / "out.tfw").tolist() == [30, 0, 0, -30, 400015, 3999985]


@pytest.mark.parametrize(
    ("options", "factors"),
    [({"blocksize": 128}, [2, 4, 8]), ({"overviews": "none"}, []), ({"overview_count": 1, "resampling": "cubic"}, [2])],
)
def test_cog_options_set_overviews(tmp_path, options, factors):
    write_output(tmp_path / "out.tif", WIDE_CUBE, "cog", options)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert dataset.overviews(1) == factors


def test_lossy_option_has_note_and_spares_auxiliary_outputs(tmp_path):
    source = save_gdal(tmp_path / "in.tif", make_cube(dtype="u1"))
    options = {"compress": "jpeg", "jpeg_quality": 50}
    summary = denoise_file(
        source, tmp_path / "out.tif", COPY_SETTINGS, creation_options=options, flags=tmp_path / "f.tif"
    )
    assert "COMPRESS=JPEG can alter the values that are stored in out.tif." in summary.notes
    assert read_structure(tmp_path / "f.tif")["COMPRESSION"] == "DEFLATE"


@pytest.mark.parametrize(
    ("name", "format_name", "options", "pattern"),
    [
        ("out.tif", None, {"compres": "lzw"}, "does not support creation option COMPRES"),
        ("out.tif", None, {"compress": "lwz"}, "LWZ"),
        ("out.tif", None, {"compress": "deflate", "zlevel": 99}, "ZLEVEL"),
        ("out.tif", None, {"compress": "lzw", "zlevel": 9}, "ZLEVEL does not apply to COMPRESS=LZW"),
        ("out.tif", None, {"predictor": 2}, "PREDICTOR does not apply to COMPRESS=NONE"),
        ("out.tif", None, {"compress": "lzw", "predictor": 3}, "PREDICTOR=3"),
        ("out.tif", None, {"compress": "webp"}, "WEBP"),
        ("out.tif", None, {"blockxsize": 100}, "multiple of 16"),
        ("out.tif", None, {"blockxsize": 65536, "blockysize": 65536}, "exceed the limit"),
        ("out.tif", None, {"nodata": 0}, "NODATA"),
        ("out.tif", None, {"profile": "baseline"}, "PROFILE is not supported"),
        ("out.tif", "cog", {"tiled": "yes"}, "TILED.*--format tif"),
        ("out.tif", "cog", {"blocksize": "big"}, "BLOCKSIZE"),
        ("out.tif", "cog", {"overview_resampling": "mean"}, "resampling method"),
        ("out.tif", "cog", {"overview_predictor": 3}, "invalid creation option for a COG"),
        ("out.tif", "cog", {"target_srs": "EPSG:3857"}, "keeps the input's grid"),
        ("out.hdr", None, {"compress": "lzw"}, "does not apply to ENVI"),
        ("out.bil", None, {"interleave": "bip"}, "different interleaves"),
        ("out.nc", None, {"compress": "deflate"}, "does not apply to netCDF"),
        ("out.zarr", None, {"compress": "lzw"}, "must be one of BLOSC"),
        ("out.zarr", None, {"blocksize": "64,64"}, "three positive integers"),
        ("out.nc", "cog", {}, "does not match the name"),
        ("out", "npy", {}, "Use the suffix .npy"),
        ("out.tif", "jpeg", {}, "format must be one of"),
    ],
)
def test_invalid_format_or_option_is_rejected_before_any_write(tmp_path, name, format_name, options, pattern):
    with pytest.raises(UsageError, match=pattern), Staging(False) as staging:
        output_format = resolve_output_format(tmp_path / name, format_name, options)
        create_raster(tmp_path / name, Metadata((3, 5, 7), np.dtype("i2")), staging, output_format=output_format)
    assert not list(tmp_path.iterdir())


def test_malformed_co_option_is_usage_error(hsiclean):
    assert "KEY=VALUE" in hsiclean("denoise", "in.hdr", "out.tif", "--co", "compress", status=2).stderr


@pytest.mark.parametrize(("format_name", "options"), [("bil", None), (None, {"interleave": "bil"})])
def test_format_or_option_sets_envi_interleave(tmp_path, format_name, options):
    write_output(tmp_path / "out.hdr", WIDE_CUBE, format_name, options)
    assert (tmp_path / "out.img").read_bytes() == WIDE_CUBE.transpose(1, 0, 2).tobytes()


def test_incomplete_cog_leaves_no_files(tmp_path):
    path, metadata = tmp_path / "out.tif", Metadata(WIDE_CUBE.shape, WIDE_CUBE.dtype)
    with (
        pytest.raises(OutputError, match="incomplete"),
        Staging(False) as staging,
        create_raster(path, metadata, staging, output_format=resolve_output_format(path, "cog")),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_cog_that_exceeds_file_size_limit_leaves_no_files(hsiclean, tmp_path):
    resource = pytest.importorskip("resource")
    # LZW expands random bytes by over a third, so the scratch files fit and only GDAL's copy is truncated.
    cube = np.random.default_rng(0).integers(0, 256, (4, 512, 512), "u1")
    save_envi(tmp_path / "in.hdr", cube)
    max_file_bytes = round(1.4 * cube.nbytes)
    process = hsiclean(
        *("denoise", "in.hdr", "out.tif", "--format", "cog", "--co", "compress=lzw", "--strength", 0),
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)),
    )
    assert "cannot write out.tif" in process.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"in.hdr", "in.img"}


def test_simulate_and_batch_take_format_and_creation_options(hsiclean, tmp_path):
    hsiclean("simulate", "a.tif", "--bands", 2, "--rows", 8, "--cols", 8, "--format", "cog", "--co", "compress=lzw")
    assert read_structure(tmp_path / "a.tif").items() >= {"LAYOUT": "COG", "COMPRESSION": "LZW"}.items()
    save_envi(tmp_path / "b.hdr", WIDE_CUBE)
    run_threaded_batch(
        tmp_path, "b.hdr", "--out-dir", "out", "--format", "COG", "--co", "compress=zstd", "--strength", 0
    )
    assert_valid_cog(tmp_path / "out/b.tif")
    assert read_structure(tmp_path / "out/b.tif")["COMPRESSION"] == "ZSTD"
