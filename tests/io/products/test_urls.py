"""Remote inputs, from a loopback server."""

import base64
import gc
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import h5py
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import xarray
from cubes import load_cube, save_cube
from loopback import Response, serve_directory
from source_fixtures import assert_same_scene, create_archive, read_scene, server, temporary_directory  # noqa: F401
from synthetic_products import NO_DENOISING, NOISY, write_desis, write_emit, write_enmap, write_hyperion, write_raster
from threaded_batch import run_threaded_batch

from hsiclean import Window, denoise_file
from hsiclean.core.urls import parse_source
from hsiclean.errors import InputError, MissingExtraError, OutputError, redact_urls
from hsiclean.io import open_raster

# ruff: noqa: F811 (the fixture `server` is imported)

LARGE_CUBE = np.random.default_rng(0).integers(1, 60_000, (3, 768, 512), "u2")
SMALL_WINDOW = Window(500, 130, 40, 50)


def save_tiff(path, **options):
    """Write `LARGE_CUBE` with an internal mask."""
    profile = {"driver": "GTiff", "width": 512, "height": 768, "count": 3, "dtype": "uint16"} | options
    with rasterio.open(path, "w", **profile) as dataset:
        dataset.write(LARGE_CUBE)
        dataset.write_mask(LARGE_CUBE[0] > 10_000)


def save_hdf5(path, **options):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("cube", data=LARGE_CUBE, **options)
        for dimension, label in zip(dataset.dims, ("band", "y", "x"), strict=True):
            dimension.label = label


LARGE_FILE_WRITERS = {
    "a.bsq": lambda path: save_cube(path, LARGE_CUBE, wavelengths=[400, 500, 600]),
    "a.bip": lambda path: save_cube(path, LARGE_CUBE),
    "a.nc": lambda path: save_cube(path, LARGE_CUBE),
    "a.h5": lambda path: save_hdf5(path, chunks=(3, 64, 64), compression="gzip"),
    "strips.tif": save_tiff,
    "planes.tif": lambda path: save_tiff(path, interleave="band", compress="lzw"),
    "tiles.tif": lambda path: save_tiff(path, interleave="band", tiled=True, blockxsize=64, blockysize=64),
    "cog.tif": lambda path: save_tiff(path, driver="COG", blocksize=128, compress="deflate"),
}


def add_credentials(url):
    return url.replace("://", "://user:SECRET1@") + "?X-Amz-Signature=SECRET2%2F"


def get_basic_credentials(request):
    return base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()


@pytest.mark.parametrize("name", LARGE_FILE_WRITERS)
def test_window_transfers_fraction_of_file_and_no_byte_twice(server, name):
    path = server.directory / name
    LARGE_FILE_WRITERS[name](path)
    assert_same_scene(f"{server.url}/{name}", path, SMALL_WINDOW)
    assert sum(server.body_sizes) < path.stat().st_size / 4

    server.body_sizes.clear()
    with open_raster(f"{server.url}/{name}") as reader:
        for window in (SMALL_WINDOW, Window(0, 0, 520, 512), Window(400, 3, 368, 500)):
            np.testing.assert_array_equal(reader.read(window), LARGE_CUBE[:, *window.slices])
    assert sum(server.body_sizes) < 1.01 * path.stat().st_size  # the rest is the header and the first probe


def test_window_of_zarr_store_transfers_fraction_of_it(server):
    path = server.directory / "a.zarr"
    dataset = xarray.Dataset({"cube": (("band", "y", "x"), LARGE_CUBE)})
    dataset.to_zarr(path, zarr_format=2, encoding={"cube": {"chunks": (3, 128, 128)}})
    assert_same_scene(f"{server.url}/a.zarr", path, SMALL_WINDOW)
    assert sum(server.body_sizes) < LARGE_CUBE.nbytes / 4


def test_every_format_equals_local_file(server):
    directory = server.directory
    tifffile.imwrite(directory / "stack.tif", NOISY, photometric="minisblack", compression="zlib")
    write_raster(directory / "gdal.tif", NOISY)
    for name, driver in (("label.xml", "PDS4"), ("erdas.img", "HFA")):
        rasterio.shutil.copy(directory / "gdal.tif", directory / name, driver=driver)
    np.save(directory / "a.npy", NOISY)
    enmap_image = write_enmap(directory).path
    files = [
        *(save_cube(directory / name, NOISY) for name in ("a b.hdr", "a.mat", "a.zarr")),
        *(directory / name for name in ("a.npy", "stack.tif", "label.xml", "label.img", "erdas.img")),
        *(write_product(directory).path for write_product in (write_emit, write_desis, write_hyperion)),
        enmap_image,
        *directory.glob("ENMAP*METADATA.XML"),
    ]
    for path in files:
        assert_same_scene(f"{server.url}/{path.name}", path)
    server.supports_ranges = False
    for path in (directory / "a b.hdr", directory / "a.zarr", enmap_image):
        assert_same_scene(f"{server.url}/{path.name}", path)


def test_files_that_complete_remote_file_are_found(server):
    directory = server.directory
    image = write_raster(directory / "gdal.tif", NOISY[:1])
    rasterio.shutil.copy(image, directory / "isis.lbl", driver="ISIS3", DATA_LOCATION="GEOTIFF")
    rasterio.shutil.copy(image, directory / "idrisi.rst", driver="RST")
    rasterio.shutil.copy(image, directory / "world.tif", PROFILE="BASELINE", TFW="YES")
    (directory / "world.tif.aux.xml").unlink()
    with rasterio.open(image, "r+") as dataset:
        dataset.write_mask(NOISY[0] > NOISY[0].mean())
    denoise_file(image, directory / "masked.npy", NO_DENOISING)
    for name, old_suffix, new_suffix in (("a", ".img", ".BIL"), ("b", ".hdr", ".HDR"), ("c", ".img", ".cube")):
        path = save_cube(directory / f"{name}.hdr", NOISY).with_suffix(old_suffix)
        path.rename(path.with_suffix(new_suffix))
    enmap_image = write_enmap(directory).path
    enmap_image.rename(enmap_image.with_suffix(".GEOTIFF"))
    (enmap_metadata,) = directory.glob("*METADATA.XML")
    for name in ("isis.lbl", "idrisi.rst", "world.tif", "masked.npy", "a.hdr", "b.img", "c.cube", enmap_metadata.name):
        assert_same_scene(f"{server.url}/{name}", directory / name)
    with pytest.raises(InputError, match=r"no data file of http.*/c\.hdr .* specify its URL"):
        open_raster(f"{server.url}/c.hdr")


@pytest.mark.parametrize(
    ("name", "expected_sidecar_names"),
    [
        ("a.nc", set()),
        ("a.tif", {"a.hdr", "a.tif.hdr", "a.tif.aux.xml", "a.tif.msk"}),
        ("a.bsq", {"a.hdr", "a.HDR", "a.bsq.hdr", "a.bsq.aux.xml", "a.bsq.msk", "a.lbl", "a.xml"}),
    ],
)
def test_only_sidecars_that_could_change_result_are_requested(server, name, expected_sidecar_names):
    (write_raster if name == "a.tif" else save_cube)(server.directory / name, NOISY)
    read_scene(f"{server.url}/{name}")
    assert {request.path.lstrip("/") for request in server.requests} == {name, *expected_sidecar_names}


def test_garbage_collection_cannot_block_request_of_hdf5_read(server):
    """Freeing an h5py object takes the lock that the reading thread holds while it waits for the response."""
    save_hdf5(server.directory / "a.h5")
    collection_states = []
    with open_raster(f"{server.url}/a.h5") as reader:
        server.intercept = lambda *_: collection_states.append(gc.isenabled())
        reader.read(SMALL_WINDOW)
    assert set(collection_states) == {False}
    assert gc.isenabled()


def test_sharded_zarr_store_and_its_array_equal_local_ones(server):
    wavelengths = {"wavelength": 400.0 + 10 * np.arange(len(NOISY))}
    dataset = xarray.Dataset({"cube": (("wavelength", "y", "x"), NOISY)}, wavelengths)
    with pytest.warns(UserWarning, match="Consolidated"):
        dataset.to_zarr(
            server.directory / "a.zarr", encoding={"cube": {"chunks": (10, 16, 16), "shards": (10, 32, 32)}}
        )
    for name in ("a.zarr/", "a.zarr/cube"):
        assert_same_scene(f"{server.url}/{name}", server.directory / name, Window(3, 4, 5, 6))


def test_remote_archive_transfers_only_named_member(server, tmp_path):
    (tmp_path / "in").mkdir()
    save_cube(tmp_path / "in/large.tif", LARGE_CUBE)
    path = save_cube(tmp_path / "in/small one.hdr", NOISY)
    for name in ("a.zip", "a.tar"):
        create_archive(server.directory / name, tmp_path / "in")
    assert_same_scene(f"{server.url}/a.zip/small%20one.hdr", path)
    assert_same_scene(f"/vsitar//vsicurl/{server.url}/a.tar/small one.hdr", path)
    assert_same_scene(f"/vsizip/{{/vsicurl/{server.url}/a.zip?key=1}}/small one.hdr", path)
    assert sum(server.body_sizes) < LARGE_CUBE.nbytes / 2


def test_memory_file_is_read(tmp_path):
    path = save_cube(tmp_path / "a.tif", NOISY)
    with rasterio.MemoryFile(path.read_bytes()) as file:
        assert_same_scene(file.name, path)


def test_remote_container_is_copied_to_output(server, tmp_path):
    path = write_emit(server.directory).path
    denoise_file(f"/vsicurl/{server.url}/{path.name}", tmp_path / "remote.nc", NO_DENOISING)
    denoise_file(path, tmp_path / "local.nc", NO_DENOISING)
    assert (tmp_path / "remote.nc").read_bytes() == (tmp_path / "local.nc").read_bytes()


def test_credentials_are_sent_and_appear_in_no_output(server, tmp_path, hsiclean):
    save_cube(server.directory / "a.hdr", NOISY)
    save_cube(server.directory / "guide.tif", NOISY[::8])
    save_cube(server.directory / "mask.tif", np.zeros((1, *NOISY.shape[1:]), "u1"))
    scene, guide, mask, missing = (
        add_credentials(f"{server.url}/{name}") for name in ("a.hdr", "guide.tif", "mask.tif", "missing.tif")
    )
    options = ["--guide", guide, "--exclude", mask, "--report", "--json", "--verbose"]
    results = [
        hsiclean("batch", scene, scene.replace(".hdr", ".img"), missing, "--out-dir", "out", *options, status=1),
        hsiclean("denoise", scene, "out/b.hdr", "--strength", 0, "--json"),
        hsiclean("info", scene, "--json"),
    ]
    assert hsiclean("info", scene, guide, status=2).stderr.count("SECRET") == 0
    assert [json.loads(result.stdout.splitlines()[-1])["source"] for result in results] == [f"{server.url}/a.hdr"] * 3
    assert f"cannot read {server.url}/missing.tif: the server answered HTTP 404" in results[0].stderr
    assert "guide.tif" in (tmp_path / "out/a.hdr").read_text()
    outputs = {path.name: path.read_bytes().decode("latin-1") for path in (tmp_path / "out").iterdir()}
    assert outputs.keys() == {"a.hdr", "a.img", "a.html", "b.hdr", "b.img"}
    assert not any("SECRET" in text for text in (*outputs.values(), *(run.stdout + run.stderr for run in results)))
    sent_credentials = {(get_basic_credentials(request), request.query) for request in server.requests}
    assert sent_credentials == {("user:SECRET1", "X-Amz-Signature=SECRET2%2F")}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:SECRET@host:8/a.tif?sig=SECRET#SECRET", "https://host:8/a.tif"),
        ("https://me@example.org:SECRET@host/a@2x.tif", "https://host/a@2x.tif"),
        ("https://SECRET@host/a.tif", "https://host/a.tif"),
        ("https://host:8/a.tif?user=a:SECRET@b", "https://host:8/a.tif"),
        ("s3://key:SECRET/SECRET+1@bucket/a.tif", "s3://bucket/a.tif"),
        ("/vsicurl?header.Key=SECRET&url=https%3A%2F%2Fhost%2Fa.tif%3Fsig%3DSECRET", "https://host/a.tif"),
        ("/vsizip/{/vsicurl/https://u:SECRET@host/a.zip?sig=SECRET}/b/a.tif", "https://host/a.zip/b/a.tif"),
        ("/vsizip/vsis3/bucket/a.zip/a.tif", "s3://bucket/a.zip/a.tif"),
    ],
)
def test_text_form_of_url_has_no_credentials(text, expected):
    assert str(parse_source(text)) == expected
    assert "SECRET" not in repr(parse_source(text)) + redact_urls(text) + redact_urls(str(Path(text)))


def test_url_is_rejected_without_credentials_where_only_local_files_work(server, tmp_path):
    url = add_credentials(f"{server.url}/a.tif")
    path = save_cube(tmp_path / "a.tif", NOISY)
    for source, target in ((Path(url), tmp_path / "out.tif"), (path, url)):
        with pytest.raises((InputError, OutputError), match=r"^http:/127.0.0.1:\d+/a\.tif is a URL"):
            denoise_file(source, target, NO_DENOISING)
    assert not server.requests


def test_redirect_gets_only_credentials_of_its_own_host(server, tmp_path, monkeypatch):
    path = save_cube(tmp_path / "a.nc", NOISY)
    with serve_directory(tmp_path) as other_server:
        server.intercept = lambda request, _: Response(302, headers={"Location": other_server.url + request.path})
        monkeypatch.setenv("GDAL_HTTP_HEADERS", 'X-Key: 1, "X-List: 2, 3"')
        assert_same_scene(add_credentials(f"{server.url}/a.nc"), path)
        assert {request.headers["X-List"] for request in server.requests} == {"2, 3"}
        assert not any({"Authorization", "X-Key"} & set(request.headers) for request in other_server.requests)

        (tmp_path / "netrc").write_text("machine 127.0.0.1 login dummy password word")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        assert_same_scene(f"{server.url}/a.nc", path)
        assert get_basic_credentials(other_server.requests[-1]) == "dummy:word"


@pytest.mark.parametrize("name", ["a.bsq", "a.h5", "cog.tif", "a.zarr"])
def test_failure_during_transfer_is_reported_and_leaves_no_file(server, tmp_path, name):
    LARGE_FILE_WRITERS.get(name, lambda path: save_cube(path, LARGE_CUBE))(server.directory / name)
    server.intercept = lambda _, response: sum(server.body_sizes) + len(response.body) > 400_000 and Response(403)
    with pytest.raises(InputError, match=f"^cannot read {server.url}/{name}.*HTTP 403 Forbidden") as error:
        denoise_file(add_credentials(f"{server.url}/{name}"), tmp_path / "out.tif", NO_DENOISING)
    assert "SECRET" not in "".join(traceback.format_exception(error.value))
    assert list(tmp_path.iterdir()) == [server.directory]


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_truncated_response_is_repeated_and_then_reported(server, supports_ranges):
    path = save_cube(server.directory / "a.nc", NOISY)
    server.supports_ranges = supports_ranges

    def truncate_body(_, response):
        headers = {**response.headers, "Content-Length": len(response.body)}
        return len(response.body) > 1000 and Response(response.status, response.body[:-10], headers)

    server.intercept = lambda *arguments: len(server.requests) == 2 and truncate_body(*arguments)
    assert_same_scene(f"{server.url}/a.nc", path)
    server.intercept = truncate_body
    with pytest.raises(InputError, match="the response is truncated"):
        read_scene(f"{server.url}/a.nc")


def test_changed_file_login_page_and_failed_sidecar_are_errors(server):
    path = save_cube(server.directory / "a.bsq", LARGE_CUBE)
    url = f"{server.url}/a.bsq"
    with open_raster(url) as reader:
        save_cube(path, LARGE_CUBE // 2)
        with pytest.raises(InputError, match="changed on the server"):
            reader.read(SMALL_WINDOW)
    server.intercept = lambda request, _: request.path.endswith(".msk") and Response(501)
    with pytest.raises(InputError, match=r"a\.bsq\.msk: the server answered HTTP 501"):
        open_raster(url)
    server.intercept = lambda *_: Response(200, b"<!DOCTYPE html><title>Log in</title>")
    with pytest.raises(InputError, match="is a web page"):
        open_raster(url)


def test_server_that_ignores_path_provides_no_sidecars(server):
    path = save_cube(server.directory / "a.tif", NOISY)
    server.intercept = lambda request, _: server.create_response(request._replace(path="/a.tif"))
    assert_same_scene(f"{server.url}/download?id=1", path)


def test_signal_during_stalled_request_removes_temporary_files(server, tmp_path, hsiclean):
    save_cube(server.directory / "a.bsq", np.tile(LARGE_CUBE[:, :, :64], (1, 4, 1)))
    is_stalled, is_released = threading.Event(), threading.Event()

    def stall_after_first_section(*_):
        if any(path.stat().st_size for path in tmp_path.glob(".hsiclean-*")) and len(server.requests) > 1:
            is_stalled.set()
            is_released.wait()

    server.intercept = stall_after_first_section
    command = [*hsiclean.command, "denoise", f"{server.url}/a.bsq", "out.bsq", "--strength", "0", "--threads", "2"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        try:
            assert is_stalled.wait(120)
            process.terminate()
            assert process.wait(25) == 128 + signal.SIGTERM  # sooner than the request's own timeout
        finally:
            is_released.set()
            process.kill()
    assert list(tmp_path.iterdir()) == [server.directory]


def test_references_in_files_cause_no_request(server, tmp_path):
    save_cube(server.directory / "a.tif", NOISY)
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["cube"] = h5py.ExternalLink(f"{server.url}/a.tif", "cube")
    for name, source in (("absolute.vrt", f"/vsicurl/{server.url}/a.tif"), ("relative.vrt", "a.tif")):
        (server.directory / name).write_text(
            '<VRTDataset rasterXSize="7" rasterYSize="5"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
            f'<SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>'
        )
    (tmp_path / "vrt").mkdir()
    shutil.copy(server.directory / "absolute.vrt", tmp_path / "vrt")
    archive = create_archive(tmp_path / "a.zip", tmp_path / "vrt")
    for source in (tmp_path / "link.h5", archive, f"{server.url}/absolute.vrt", f"{server.url}/relative.vrt"):
        with pytest.raises(InputError):
            open_raster(source)
    assert "/a.tif" not in {request.path for request in server.requests}


def test_s3_files_directories_and_stores_equal_local_ones(server, monkeypatch):
    bucket = server.directory / "bucket"
    (bucket / "enmap").mkdir(parents=True)
    enmap_image = write_enmap(bucket / "enmap").path
    assert_same_scene("s3://bucket/enmap", enmap_image)
    for name in ("a b.hdr", "a.zarr"):
        assert_same_scene(f"s3://bucket/{name}", save_cube(bucket / name, NOISY))
    assert all("Credential=dummy-key/" in request.headers["Authorization"] for request in server.requests)
    with pytest.raises(InputError, match=r"^s3://bucket/missing\.tif does not exist"):
        open_raster("s3://bucket/missing.tif")

    with serve_directory(server.directory) as gdal_server:
        monkeypatch.setenv("AWS_S3_ENDPOINT", gdal_server.url.removeprefix("http://"))
        monkeypatch.setenv("AWS_HTTPS", "NO")
        monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
        assert_same_scene(f"/vsis3/bucket/enmap/{enmap_image.name}", enmap_image)
    assert {request.headers["Authorization"] for request in gdal_server.requests} == {None}


def test_batch_searches_s3_prefix(server, tmp_path):
    flights = server.directory / "bucket/flights"
    (flights / "day1").mkdir(parents=True)
    for name in ("a.hdr", "b.tif"):
        save_cube(flights / "day1" / name, NOISY)
    create_archive(flights / "day2.tar.gz", flights / "day1")
    counts = np.rint(1000 * NOISY + 500).astype("u2")
    (flights / "day3/scan/capture").mkdir(parents=True)
    save_cube(flights / "day3/scan/capture/c.hdr", counts)
    save_cube(flights / "day3/scan/capture/DARKREF_c.hdr", counts[:, :4] // 10)
    result = run_threaded_batch(tmp_path, "s3://bucket/flights/", "--out-dir", "out", "--strength", 0)
    assert re.search(r"note: s3://bucket/flights/day3/scan/capture/c\.hdr: .*DARKREF_c\.hdr", result.stderr)
    for name in ("day1/a.hdr", "day1/b.tif", "day2/a.hdr", "day2/b.tif"):
        np.testing.assert_array_equal(load_cube(tmp_path / "out" / name)[0], NOISY)


def test_object_store_without_extra_names_it_and_http_needs_none(server, monkeypatch):
    path = save_cube(server.directory / "a.tif", NOISY)
    for module_name in ("fsspec", "s3fs", "aiohttp"):
        monkeypatch.setitem(sys.modules, module_name, None)
    assert_same_scene(f"{server.url}/a.tif", path)
    with pytest.raises(MissingExtraError, match=r"\[cloud\]"):
        open_raster("s3://bucket/a.tif")
