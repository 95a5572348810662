"""Zarr stores: reading those that xarray writes, writing new ones and copies, and replacing a store safely."""

import json
import shutil
import subprocess
import sys

import numcodecs
import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401  (registers the `rio` accessor)
import xarray as xr
import zarr
from affine import Affine
from loopback import serve_directory
from raster_fixtures import get_full_window, load_raster, make_cube, save_envi, save_raster
from rasterio.crs import CRS
from threaded_batch import run_threaded_batch

from hsiclean import Settings, Window, denoise_file
from hsiclean.errors import InputError, OutputError
from hsiclean.io import Metadata, Staging, create_raster, open_raster
from hsiclean.io.output_formats import resolve_output_format

pytestmark = pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.ZarrFutureWarning", "ignore::PendingDeprecationWarning"
)

COPY_SETTINGS = Settings(strength=0, threads=2)
CUBE = make_cube((6, 20, 30))
WAVELENGTHS = (450.5, 550.0, 650.0, 750.0, 850.0, 950.25)
UTM = CRS.from_epsg(32611)
TRANSFORM = Affine(30, 0, 4e5, 0, -30, 4e6)


def create_dataset(cube=CUBE):
    """Return a georeferenced dataset with the cube as "reflectance", (y, x, wavelength), and a second variable."""
    coordinates = {
        "wavelength": ("wavelength", list(WAVELENGTHS), {"units": "nm"}),
        "y": 4e6 - 15 - 30 * np.arange(20),
        "x": 4e5 + 15 + 30 * np.arange(30),
    }
    variables = {
        "reflectance": (("y", "x", "wavelength"), cube.transpose(1, 2, 0), {"long_name": "surface reflectance"}),
        "elevation": (("y", "x"), CUBE[0] * 2.5),
    }
    return xr.Dataset(variables, coordinates, {"mission": "test"}).rio.write_crs(UTM)


def save_store(path, dataset=None, encoding=None, **options):
    dataset = create_dataset() if dataset is None else dataset
    dataset["reflectance"].encoding.update(encoding or {})
    dataset.to_zarr(path, **options)
    return path


def assert_reads_dataset(path, variable=None):
    cube, metadata, _ = load_raster(path, variable)
    assert np.array_equal(cube, CUBE)
    assert (metadata.wavelengths, metadata.wavelength_units) == (WAVELENGTHS, "nm")
    assert (CRS.from_wkt(metadata.crs), metadata.transform, metadata.nodata) == (UTM, TRANSFORM, None)


def snapshot_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    ("zarr_format", "consolidated", "encoding"),
    [
        (2, True, {}),
        (2, False, {"chunks": (20, 30, 1), "compressors": None}),
        (3, True, {"chunks": (7, 11, 4)}),
        (3, False, {"chunks": (4, 8, 3), "shards": (12, 16, 6)}),
    ],
)
def test_store_is_read_with_coordinates_and_crs(tmp_path, zarr_format, consolidated, encoding):
    path = save_store(tmp_path / "in.zarr", encoding=encoding, zarr_format=zarr_format, consolidated=consolidated)
    assert_reads_dataset(path)
    with open_raster(path) as reader:
        assert np.array_equal(reader.read(Window(3, 5, 11, 13)), CUBE[:, 3:14, 5:18])


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("encoding", [{"dtype": "i2", "scale_factor": 0.5, "add_offset": 1.0}, {"dtype": "f4"}])
def test_cf_encoding_gives_values_of_xarray(tmp_path, zarr_format, encoding):
    physical = np.where(CUBE > 100, np.nan, CUBE)
    encoding = {"_FillValue": -9999, **encoding}
    save_store(tmp_path / "in.zarr", create_dataset(physical), encoding, zarr_format=zarr_format)
    cube, metadata, _ = load_raster(tmp_path / "in.zarr")
    scales, offsets = metadata.get_scales_and_offsets()
    assert (metadata.dtype, metadata.nodata) == (encoding["dtype"], -9999)
    assert np.array_equal(np.where(cube == -9999, np.nan, cube * scales[0] + offsets[0]), physical, equal_nan=True)


def test_cube_is_selected_by_variable_or_path_and_inherits_coordinates(tmp_path):
    dataset = create_dataset()
    children = {"a": xr.DataTree(dataset + 1), "b": xr.DataTree(dataset.assign(name="text"))}
    xr.DataTree(dataset.coords.to_dataset(), children).to_zarr(tmp_path / "in.zarr")
    assert not (tmp_path / "in.zarr/b/x").exists()
    with pytest.raises(InputError, match=r"a/reflectance, b/reflectance.*--variable"):
        open_raster(tmp_path / "in.zarr")
    assert_reads_dataset(tmp_path / "in.zarr", "b/reflectance")
    assert_reads_dataset(tmp_path / "in.zarr/b")
    assert_reads_dataset(tmp_path / "in.zarr/b/reflectance")


def test_grid_mapping_without_wkt_is_read(tmp_path):
    dataset = create_dataset()
    del dataset.spatial_ref.attrs["crs_wkt"], dataset.spatial_ref.attrs["spatial_ref"]
    _, metadata, _ = load_raster(save_store(tmp_path / "in.zarr", dataset))
    assert CRS.from_wkt(metadata.crs).to_dict().items() >= {"proj": "utm", "zone": 11}.items()


def test_bare_array_has_no_nodata_value(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=CUBE, zarr_format=2, fill_value=0)
    cube, metadata, _ = load_raster(tmp_path / "in.zarr")
    assert np.array_equal(cube, CUBE)
    assert metadata.nodata is None


@pytest.mark.parametrize(
    ("zarr_format", "compressors", "file_name"),
    [
        (2, "auto", "reflectance/0.0.0"),
        (2, None, "reflectance/0.0.0"),
        (3, "auto", "reflectance/c/0/0/0"),
        (3, zarr.codecs.BloscCodec(), "reflectance/c/0/0/0"),
        (3, "auto", "zarr.json"),
    ],
)
def test_truncated_file_is_input_error(tmp_path, zarr_format, compressors, file_name):
    # Blosc stores incompressible values as they are, so that decoding them cannot reveal the truncation.
    dataset = create_dataset(np.random.default_rng(0).integers(0, 256, CUBE.shape, "u1"))
    path = save_store(tmp_path / "in.zarr", dataset, {"compressors": compressors}, zarr_format=zarr_format)
    (path / file_name).write_bytes((path / file_name).read_bytes()[:-40])
    with pytest.raises(InputError, match=r"in\.zarr.*corrupt"):
        load_raster(path)


def test_pickle_codec_is_rejected(tmp_path):
    path = save_store(tmp_path / "in.zarr", zarr_format=2, consolidated=False)
    metadata_path = path / "wavelength/.zarray"
    codecs = {"dtype": "|O", "fill_value": None, "filters": [{"id": "vlen-utf8"}], "compressor": {"id": "pickle"}}
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | codecs))
    with open_raster(path) as reader, pytest.raises(InputError, match="pickle codec"):
        reader.container.variables["wavelength"].read_all()


def test_oversized_chunk_is_rejected(tmp_path):
    shape = (100, 4000, 4000)
    zarr.create_array(tmp_path / "in.zarr", shape=shape, chunks=shape, dtype="f4", dimension_names=("band", "y", "x"))
    with pytest.raises(InputError, match="smaller chunks"):
        open_raster(tmp_path / "in.zarr")


def test_missing_extra_is_named(tmp_path):
    save_store(tmp_path / "in.zarr")
    save_envi(tmp_path / "in.hdr")
    script = "import sys; sys.modules['zarr'] = None; from hsiclean.cli.main import main; main()"
    for arguments in (["info", "in.zarr"], ["denoise", "in.hdr", "out.zarr"]):
        process = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True)
        assert process.returncode == 1
        assert b'pip install ".[cloud]"' in process.stderr


@pytest.mark.parametrize("options", [{}, {"format": "zarr_v3", "compress": "zstd", "blocksize": "4,8,16"}])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_new_store_opens_in_xarray_with_coordinates_and_crs(tmp_path, options, dtype):
    cube = np.where(CUBE > 100, -9999, CUBE).astype(dtype)
    band_fields = {"wavelengths": WAVELENGTHS, "wavelength_units": "Nanometers", "fwhm": [9] * 6, "scales": [0.5] * 6}
    metadata = Metadata(cube.shape, cube.dtype, -9999, UTM.to_wkt(), TRANSFORM, **band_fields)
    path = tmp_path / "out.zarr"
    output_format = resolve_output_format(path, creation_options=options)
    with Staging(False) as staging, create_raster(path, metadata, staging, output_format=output_format) as writer:
        for window in (Window(0, 0, 20, 13), Window(0, 13, 9, 17), Window(9, 13, 11, 17)):
            writer.write(window, cube[:, *window.slices])

    (array,) = xr.open_zarr(path, consolidated=True, chunks=None).data_vars.values()
    assert np.array_equal(array, np.where(CUBE > 100, np.nan, CUBE / 2), equal_nan=True)
    assert (array.rio.crs, array.rio.transform(recalc=True)) == (UTM, TRANSFORM)
    assert (tuple(array.wavelength), array.wavelength.units, tuple(array.fwhm)) == (WAVELENGTHS, "nm", (9,) * 6)
    assert array.encoding["chunks"] == ((4, 8, 16) if options else CUBE.shape)
    assert (path / "zarr.json").exists() == bool(options)
    if not options:
        with rasterio.open(path) as dataset:
            assert (dataset.crs, dataset.transform, dataset.nodata) == (UTM, TRANSFORM, -9999)
            assert np.array_equal(dataset.read(), cube)


@pytest.mark.parametrize(
    ("zarr_format", "encoding"), [(2, {"chunks": (20, 30, 1)}), (3, {"chunks": (4, 8, 3), "shards": (12, 16, 6)})]
)
def test_store_is_copied_with_its_variables_and_encoding(tmp_path, zarr_format, encoding):
    source = save_store(tmp_path / "in.zarr", encoding=encoding, zarr_format=zarr_format)
    denoise_file(source, tmp_path / "out.zarr", COPY_SETTINGS)
    expected, actual = (xr.open_zarr(path, consolidated=True, chunks=None) for path in (source, tmp_path / "out.zarr"))
    assert "hsiclean_version" in actual.attrs
    xr.testing.assert_identical(actual, expected.assign_attrs(actual.attrs | expected.attrs))
    assert encoding.items() <= actual.reflectance.encoding.items()


def test_copy_has_new_values_and_actual_range(tmp_path):
    dataset = create_dataset()
    dataset.reflectance.attrs["actual_range"] = [1, 119]
    source = save_store(tmp_path / "in.zarr", dataset, zarr_format=2)
    with (
        open_raster(source) as reader,
        Staging(False) as staging,
        create_raster(tmp_path / "out.zarr", reader.metadata, staging, source=reader) as writer,
    ):
        writer.write(get_full_window(CUBE.shape), 2 * CUBE)
    array = xr.open_zarr(tmp_path / "out.zarr", consolidated=True, chunks=None).reflectance
    assert np.array_equal(array, 2 * dataset.reflectance)
    assert array.actual_range == [2, 238]


def test_sharded_store_at_url_is_read_and_copied(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save_store(tmp_path / "in.zarr", encoding={"chunks": (4, 8, 3), "shards": (12, 16, 6)})
    save_store(tmp_path / "unconsolidated.zarr", consolidated=False)
    with serve_directory(tmp_path) as server:
        denoise_file(f"{server.url}/in.zarr", tmp_path / "out.zarr", COPY_SETTINGS)
        with pytest.raises(InputError, match="no consolidated metadata"):
            open_raster(f"{server.url}/unconsolidated.zarr")
    assert_reads_dataset(tmp_path / "out.zarr")
    assert np.array_equal(xr.open_zarr(tmp_path / "out.zarr", chunks=None).elevation, CUBE[0] * 2.5)


def test_store_with_lossy_codec_is_not_copied(tmp_path):
    encoding = {"filters": [numcodecs.BitRound(2)]}
    source = save_store(tmp_path / "in.zarr", create_dataset(CUBE.astype("f4")), encoding, zarr_format=2)
    with (
        open_raster(source) as reader,
        Staging(False) as staging,
        create_raster(tmp_path / "out.zarr", reader.metadata, staging, source=reader) as writer,
    ):
        writer.write(get_full_window(CUBE.shape), CUBE.astype("f4"))
    assert "not a copy" in writer.notes[0]
    assert np.array_equal(xr.open_zarr(tmp_path / "out.zarr").reflectance, CUBE)


def test_overwrite_replaces_whole_store(tmp_path):
    path = save_store(tmp_path / "out.zarr")
    with pytest.raises(OutputError, match="already exists"):
        save_raster(path, CUBE, Metadata(CUBE.shape, CUBE.dtype))
    save_raster(path, CUBE, Metadata(CUBE.shape, CUBE.dtype), overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    assert not (path / "elevation").exists()
    assert np.array_equal(xr.open_zarr(path)["data"], CUBE)


def test_identical_policy_replaces_only_identical_store(tmp_path):
    metadata = Metadata(CUBE.shape, CUBE.dtype)
    for _ in range(2):
        save_raster(tmp_path / "out.zarr", CUBE, metadata, overwrite="identical")
    with pytest.raises(OutputError, match="already exists"):
        save_raster(tmp_path / "out.zarr", CUBE + 1, metadata, overwrite="identical")


def test_failure_keeps_previous_store(tmp_path):
    source = save_envi(tmp_path / "in.hdr", CUBE)
    path = save_store(tmp_path / "out.zarr")
    expected = snapshot_tree(tmp_path)

    def interrupt_at_end(fraction_done):
        if fraction_done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        denoise_file(source, path, COPY_SETTINGS, overwrite=True, progress=interrupt_at_end)
    assert snapshot_tree(tmp_path) == expected


@pytest.mark.parametrize(
    ("source", "target", "options", "pattern"),
    [
        ("in.hdr", "documents.zarr", {}, "not a Zarr store"),
        ("in.hdr", "documents.zarr/..", {"format": "zarr"}, "not a Zarr store|destroy the input"),
        ("in.hdr", "annotated.zarr", {}, r"would delete .*notes\.txt"),
        ("store.zarr", "store.zarr", {}, "destroy the input"),
        ("link.zarr", "store.zarr", {}, "destroy the input"),
        ("store.zarr", "link.zarr", {}, "destroy the input"),
        ("store.zarr/reflectance", "store.zarr", {}, "destroy the input"),
        ("annotated.zarr/in.hdr", "annotated.zarr", {}, "destroy the input"),
        ("store.zarr", "store.zarr/elevation", {"format": "zarr"}, "inside the input"),
        ("in.hdr", "store.zarr", {"flags": "store.zarr/flags.tif"}, "inside the other"),
        ("in.hdr", "store.zarr/reflectance", {"format": "zarr"}, "inside the Zarr store"),
    ],
)
def test_overwrite_never_deletes_inputs_or_other_files(tmp_path, monkeypatch, source, target, options, pattern):
    monkeypatch.chdir(tmp_path)
    save_envi(tmp_path / "in.hdr", CUBE)
    shutil.copytree(save_store(tmp_path / "store.zarr", zarr_format=2), tmp_path / "annotated.zarr")
    (tmp_path / "link.zarr").symlink_to("store.zarr")
    (tmp_path / "documents.zarr").mkdir()
    for directory in ("documents.zarr", "annotated.zarr/x"):
        (tmp_path / directory / "notes.txt").write_text("text")
    if source.startswith("annotated"):
        save_envi(tmp_path / source, CUBE)
    expected = snapshot_tree(tmp_path)
    with pytest.raises(OutputError, match=pattern):
        denoise_file(source, target, COPY_SETTINGS, overwrite=True, **options)
    assert snapshot_tree(tmp_path) == expected


def test_batch_keeps_format_of_store_and_skips_finished_scenes(hsiclean, tmp_path):
    (tmp_path / "in").mkdir()
    save_store(tmp_path / "in/a.zarr")
    arguments = ("in", "--out-dir", "out", "--flags", "--strength", 0, "--json")
    assert json.loads(run_threaded_batch(tmp_path, *arguments).stdout)["status"] == "done"
    assert_reads_dataset(tmp_path / "out/a.zarr")
    assert xr.open_zarr(tmp_path / "out/a.flags.zarr", chunks=None)["flags"].flag_masks == [1, 2, 4, 8, 16]
    assert json.loads(run_threaded_batch(tmp_path, *arguments).stdout)["status"] == "skipped"
