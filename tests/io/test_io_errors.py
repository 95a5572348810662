"""Each I/O failure raises a one-line error, and leaves the directory unchanged."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from affine import Affine
from raster_fixtures import (
    convert_raster,
    create_writer,
    edit_header,
    get_full_window,
    load_raster,
    make_cube,
    save_envi,
    save_gdal,
    save_raster,
    snapshot_directory,
)
from rasterio.crs import CRS

from hsiclean.core.windows import Window
from hsiclean.errors import InputError, OutputError
from hsiclean.io import Metadata, Staging, create_raster, find_rasters, open_raster

CUBE = make_cube()  # 210 bytes
METADATA = Metadata(CUBE.shape, CUBE.dtype)
FULL_WINDOW = get_full_window(CUBE.shape)
OUTPUT_NAMES = ["out.hdr", "out.tif", "out.mat", "out.nc"]
UTM_WKT = CRS.from_epsg(32633).to_wkt()


@pytest.fixture
def raises_cleanly(tmp_path, capfd):
    """Like `pytest.raises`, but also require a one-line message, an unchanged `tmp_path`, and no library output."""

    @contextmanager
    def assert_raises_cleanly(error_type, pattern):
        files_before = snapshot_directory(tmp_path)
        with pytest.raises(error_type, match=pattern) as error_info:
            yield
        assert "\n" not in str(error_info.value)
        assert snapshot_directory(tmp_path) == files_before
        # libtiff reports failed writes directly to stderr.
        assert all(line.startswith("_tiff") for line in capfd.readouterr().err.splitlines())

    return assert_raises_cleanly


@contextmanager
def limit_file_size(max_bytes):
    resource = pytest.importorskip("resource")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_truncated_envi_binary_is_rejected_on_open(tmp_path, raises_cleanly):
    header = save_envi(tmp_path / "in.hdr")
    os.truncate(tmp_path / "in.img", 190)
    with raises_cleanly(InputError, "has 190 bytes, but its header describes 210"):
        open_raster(header)


def test_envi_binary_truncated_while_open_raises_on_read(tmp_path):
    with open_raster(save_envi(tmp_path / "in.hdr")) as reader:
        os.truncate(tmp_path / "in.img", 10)
        with pytest.raises(InputError, match="truncated: it has 10 bytes, expected 210"):
            reader.read(Window(1, 1, 2, 2))


@pytest.mark.parametrize(
    ("valid_line", "invalid_line", "pattern"),
    [
        ("bands = 3", "bands = 3000000", "exceeds the limit"),
        ("lines = 5", "lines = 99999999999", "exceeds the limit"),
        ("lines = 5", "lines = 0", "must be at least 1"),
    ],
)
def test_out_of_range_dimensions_are_rejected(tmp_path, raises_cleanly, valid_line, invalid_line, pattern):
    header = edit_header(save_envi(tmp_path / "in.hdr"), valid_line, invalid_line)
    with raises_cleanly(InputError, pattern):
        open_raster(header)


def test_last_pixel_of_100_gb_cube_with_4096_bands_is_read(tmp_path):
    header = tmp_path / "in.hdr"
    binary = tmp_path / "in.img"
    header.write_text("ENVI\nsamples = 1000\nlines = 13000\nbands = 4096\ndata type = 2\ninterleave = bil\n")
    with binary.open("wb") as sparse_file:
        sparse_file.seek(4096 * 13000 * 1000 * 2 - 2)
        sparse_file.write(b"\7\0")
    with open_raster(header) as reader:
        assert reader.read(Window(12999, 998, 1, 2))[-1].tolist() == [[0, 7]]
    binary.unlink()


@pytest.mark.parametrize("options", [{}, {"compress": "deflate"}], ids=["uncompressed", "deflate"])
@pytest.mark.parametrize("end_offset", [6, 100, -10])
def test_truncated_tiff_is_rejected_on_open(tmp_path, raises_cleanly, options, end_offset):
    path = save_gdal(tmp_path / "in.tif", **options)
    path.write_bytes(path.read_bytes()[:end_offset])
    with raises_cleanly(InputError, "truncated"):
        open_raster(path)


def test_tiff_with_corrupt_pixels_raises_on_read(tmp_path, raises_cleanly):
    path = save_gdal(tmp_path / "in.tif", compress="deflate")
    path.write_bytes(path.read_bytes()[:-60] + b"\xff" * 60)
    with raises_cleanly(InputError, "cannot read .*damaged"):
        load_raster(path)


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        pytest.param("in.tif", b"", "is empty", id="empty"),
        pytest.param("in.tif", b"<html>Not found</html>", "not in a supported raster format", id="html_as_tiff"),
        pytest.param("in.bil", bytes(range(200)), "put its header in.hdr", id="binary_without_header"),
        pytest.param("in.mat", b"text" * 99, "not a MAT file", id="text_as_mat"),
        pytest.param("in.npy", b"text" * 99, "no valid .npy header", id="text_as_npy"),
    ],
)
def test_content_that_contradicts_suffix_is_rejected(tmp_path, raises_cleanly, name, content, pattern):
    (tmp_path / name).write_bytes(content)
    with raises_cleanly(InputError, pattern):
        open_raster(tmp_path / name)


def test_unsupported_or_missing_input_error_names_cause(tmp_path, raises_cleanly):
    with h5py.File(tmp_path / "emit.nc", "w") as file:
        file["reflectance"] = CUBE[0]
    save_gdal(tmp_path / "radar.tif", CUBE.astype("c8"))
    np.save(tmp_path / "pickle.npy", CUBE.astype(object))
    patterns_by_name = {
        "emit.nc": "no variable of three",
        "radar.tif": "complex",
        "pickle.npy": "object",
        "missing.tif": "does not exist",
    }
    for name, pattern in patterns_by_name.items():
        with raises_cleanly(InputError, pattern):
            open_raster(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "fields", "pattern"),
    [
        ("out.png", {}, "cannot infer the output format"),
        ("missing/out.tif", {}, "does not exist"),
        ("out.hdr", {"crs": UTM_WKT, "transform": Affine(2, 1, 0, 0, -2, 0)}, "sheared.*Write a .tif"),
        ("out.hdr", {"transform": Affine.rotation(30) @ Affine.scale(2, -4)}, "non-square.*Write a .tif"),
        ("out.hdr", {"gcps": [(0, 0, 4e5, 5e6)], "gcp_crs": UTM_WKT}, "control points.*Write a .tif"),
        ("out.hdr", {"dtype": np.dtype("i1")}, "no int8 type"),
        ("out.tif", {"dtype": np.dtype("f2")}, "no float16 type"),
        ("out.mat", {"dtype": np.dtype("f2")}, "no float16 type"),
        ("out.tif", {"dtype": np.dtype("u2"), "nodata": -9999}, "outside the range"),
        ("out.tif", {"crs": CRS.from_proj4("+proj=ob_tran +o_proj=longlat +o_lat_p=40").to_wkt()}, "cannot represent"),
    ],
)
def test_unsupported_output_is_rejected_on_create(tmp_path, raises_cleanly, name, fields, pattern):
    with raises_cleanly(OutputError, pattern), Staging(False) as staging:
        create_raster(tmp_path / name, replace(METADATA, **fields), staging)


def test_unwritable_directory_is_rejected_on_create(tmp_path, raises_cleanly, monkeypatch):
    def raise_permission_error(*_, **__):  # simulated, because permission bits do not apply to root
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "touch", raise_permission_error)
    with raises_cleanly(OutputError, "Permission denied. Choose another directory"), Staging(False) as staging:
        create_raster(tmp_path / "out.tif", METADATA, staging)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_insufficient_disk_space_is_rejected_on_create(tmp_path, raises_cleanly, monkeypatch, name):
    disk_usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    with raises_cleanly(OutputError, "insufficient disk space.* 100 available"), Staging(False) as staging:
        create_raster(tmp_path / name, METADATA, staging)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_output_above_file_size_limit_is_rejected_on_create(tmp_path, raises_cleanly, name):
    with raises_cleanly(OutputError, "file-size limit"), limit_file_size(100), Staging(False) as staging:
        create_raster(tmp_path / name, METADATA, staging)


@pytest.mark.parametrize("name", [*OUTPUT_NAMES, "compressed.tif", "v73.mat"])
def test_write_failure_after_create_preserves_previous_output(tmp_path, raises_cleanly, name):
    cube = make_cube((3, 150, 150))  # 135,000 bytes
    metadata = Metadata(cube.shape, cube.dtype, compressed=name == "compressed.tif")
    save_raster(tmp_path / name, cube * 2, metadata)
    with raises_cleanly(OutputError, "limit"), Staging(True) as staging:
        writer = create_writer(tmp_path / name, metadata, staging)
        with limit_file_size(20_000), writer:
            writer.write(get_full_window(cube.shape), cube)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("max_bytes", [300, 5000])
def test_tiff_silently_truncated_by_gdal_is_detected(tmp_path, raises_cleanly, threads, max_bytes):
    cube = make_cube((3, 100, 100))
    metadata = Metadata(cube.shape, cube.dtype, compressed=True)
    with raises_cleanly(OutputError, "cannot write"), Staging(False) as staging:
        writer = create_raster(tmp_path / "out.tif", metadata, staging, threads=threads)
        writer.write(get_full_window(cube.shape), cube)  # stays in GDAL's block cache until the writer is closed
        with limit_file_size(max_bytes), writer:
            pass


def test_truncated_mask_sidecar_is_detected(tmp_path, raises_cleanly):
    with raises_cleanly(OutputError, "out.hdr: its .msk sidecar"), Staging(False) as staging:
        writer = create_raster(tmp_path / "out.hdr", replace(METADATA, has_mask=True), staging)
        writer.write(FULL_WINDOW, CUBE)
        writer.write_mask(FULL_WINDOW, CUBE[:1] > 50)
        with limit_file_size(100), writer:
            pass


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_keyboard_interrupt_preserves_previous_output(tmp_path, raises_cleanly, name):
    path = save_raster(tmp_path / name, CUBE, METADATA)
    with raises_cleanly(KeyboardInterrupt, None), Staging(True) as staging, create_raster(path, METADATA, staging):
        raise KeyboardInterrupt


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_unwritten_mask_raises_on_close(tmp_path, raises_cleanly, name):
    with raises_cleanly(OutputError, "mask .* 35 pixels were never written"):
        save_raster(tmp_path / name, CUBE, replace(METADATA, has_mask=True))


@pytest.mark.parametrize(
    ("injected_error", "expected_error"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, OutputError)]
)
@pytest.mark.parametrize("failing_rename", range(4))  # two old files are moved away, and two new files are moved in
def test_failure_between_renames_is_rolled_back(
    tmp_path, raises_cleanly, monkeypatch, injected_error, expected_error, failing_rename
):
    save_raster(tmp_path / "out.hdr", CUBE, METADATA)
    original_replace = Path.replace
    rename_counter = itertools.count()

    def rename_then_fail(source, target):
        original_replace(source, target)
        if next(rename_counter) == failing_rename:
            raise injected_error

    monkeypatch.setattr(Path, "replace", rename_then_fail)
    with raises_cleanly(expected_error, None):
        save_raster(tmp_path / "out.hdr", CUBE + 1, replace(METADATA, nodata=0), overwrite=True)


def test_envi_header_is_removed_first_and_committed_last(tmp_path, monkeypatch):
    header = save_raster(tmp_path / "out.hdr", CUBE, METADATA)
    original_replace = Path.replace
    header_exists_after_rename = []

    def rename_and_record(source, target):
        original_replace(source, target)
        header_exists_after_rename.append(header.exists())

    monkeypatch.setattr(Path, "replace", rename_and_record)
    with Staging(True) as staging:
        with create_raster(header, METADATA, staging) as writer:
            writer.write(FULL_WINDOW, CUBE)
        staging.reserve(tmp_path / "report.html").write_text("report")
    assert header_exists_after_rename == [False] * 4 + [True]
    assert snapshot_directory(tmp_path).keys() == {"out.img", "out.hdr", "report.html"}


def test_sigkill_leaves_only_hidden_files_that_next_run_removes(tmp_path):
    script = """
import os, signal
from hsiclean.io import Metadata, Staging, create_raster
create_raster("out.hdr", Metadata((1, 2, 2), "u1"), Staging(False))
os.kill(os.getpid(), signal.SIGKILL)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False)
    assert [name[0] for name in snapshot_directory(tmp_path)] == [".", "."]
    assert find_rasters(tmp_path) == []
    # The cleanup must not remove the temporary file of a transaction that is still active.
    with Staging(False) as active_staging:
        active_staging.reserve(tmp_path / "report.html")
        save_raster(tmp_path / "out.hdr", CUBE, METADATA)
    assert snapshot_directory(tmp_path).keys() == {"out.img", "out.hdr", "report.html"}


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_existing_output_is_replaced_only_with_overwrite(tmp_path, raises_cleanly, name):
    path = save_raster(tmp_path / name, CUBE, METADATA)
    with raises_cleanly(OutputError, "already exists.*--overwrite"):
        save_raster(path, CUBE + 1, METADATA)
    cube, _, _ = load_raster(save_raster(path, CUBE + 1, METADATA, overwrite=True))
    assert np.array_equal(cube, CUBE + 1)


def test_file_created_after_reservation_is_not_overwritten(tmp_path):
    with pytest.raises(OutputError, match="already exists"), Staging(False) as staging:
        staging.reserve(tmp_path / "a.txt")
        (tmp_path / "a.txt").write_text("concurrent")
    assert snapshot_directory(tmp_path) == {"a.txt": b"concurrent"}


def test_outputs_with_same_header_path_are_rejected(tmp_path, raises_cleanly):
    with raises_cleanly(OutputError, "two outputs"), Staging(True) as staging:
        first_writer = create_raster(tmp_path / "out.img", METADATA, staging)
        first_writer.__exit__(OSError, OSError(), None)  # closes the files, but keeps out.hdr reserved
        create_raster(tmp_path / "out.dat", METADATA, staging)


@pytest.mark.parametrize("name", ["in.hdr", "in.dat", "in.img.hdr", "symlink.tif", "hardlink.tif", "alias/in.bil"])
def test_output_cannot_overwrite_input_file(tmp_path, raises_cleanly, name):
    source = save_envi(tmp_path / "in.hdr")
    (tmp_path / "symlink.tif").symlink_to("in.img")
    (tmp_path / "hardlink.tif").hardlink_to(source)
    (tmp_path / "alias").symlink_to(tmp_path)
    with raises_cleanly(OutputError, "input's file"):
        convert_raster(source, tmp_path / name, overwrite=True)


def test_output_header_cannot_apply_to_another_cube(tmp_path, raises_cleanly):
    source = save_envi(tmp_path / "in.img.hdr", binary=tmp_path / "in.img")
    save_envi(tmp_path / "other.hdr")
    with raises_cleanly(OutputError, "header of the input"):
        convert_raster(source, tmp_path / "in.dat", overwrite=True)
    with raises_cleanly(OutputError, "belongs to .*other.img"):
        convert_raster(source, tmp_path / "other.dat", overwrite=True)


@pytest.mark.parametrize(
    ("name", "sidecar_names"),
    [("out.tif", ["out.tif.aux.xml", "out.tif.ovr", "out.tfw"]), ("out.img", ["out.img.msk", "out.sta"])],
)
def test_overwrite_removes_stale_sidecars(tmp_path, name, sidecar_names):
    save_raster(tmp_path / name, CUBE, METADATA)
    expected_files = snapshot_directory(tmp_path)
    for sidecar_name in sidecar_names:
        (tmp_path / sidecar_name).write_text("stale")
    save_raster(tmp_path / name, CUBE, METADATA, overwrite=True)
    assert snapshot_directory(tmp_path) == expected_files


def test_mat_output_removes_stale_envi_header(tmp_path, hsiclean):
    save_envi(tmp_path / "in.hdr", np.random.default_rng(0).normal(size=(8, 32, 32)).astype(np.float32))
    shutil.copy(tmp_path / "in.hdr", tmp_path / "in.mat.hdr")
    for _ in range(2):  # without and with an existing in.mat
        hsiclean("denoise", "in.hdr", "in.mat", "--overwrite")
        assert sorted(path.name for path in tmp_path.iterdir()) == ["in.hdr", "in.img", "in.mat"]


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_path_with_spaces_and_non_ascii_characters_round_trips(tmp_path, name):
    directory = tmp_path / "Überflug 1 東京 #2!?"
    directory.mkdir()
    cube, _, _ = load_raster(save_raster(directory / f"é {name}", CUBE, METADATA))
    assert np.array_equal(cube, CUBE)
