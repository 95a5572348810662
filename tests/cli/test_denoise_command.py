"""`hsiclean denoise`: outputs, messages, errors and signals."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import rasterio
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene, load_cube, save_cube

from hsiclean.io.metadata.crs import is_same_crs

BAND_COUNT, ROW_COUNT, COL_COUNT = 20, 48, 56
NOISE_STD = 200
NODATA = -9999
BAD_BAND_INDEX = 4
TRANSFORM = rasterio.Affine(30, 0, 500_000, 0, -30, 4_100_000)
METADATA = {
    "nodata": NODATA,
    "crs": rasterio.CRS.from_epsg(32611).to_wkt(),
    "transform": TRANSFORM,
    "wavelengths": np.linspace(400.125, 990.5, BAND_COUNT),
    "wavelength_units": "Nanometers",
    "fwhm": [9.75] * BAND_COUNT,
    "band_names": [f"band é {index}" for index in range(BAND_COUNT)],
    "good_bands": [index != BAD_BAND_INDEX for index in range(BAND_COUNT)],
    "scales": [1e-4] * BAND_COUNT,
    "offsets": [0.5] * BAND_COUNT,
}


@pytest.fixture
def clean_cube():
    return 5000 * create_clean_scene(BAND_COUNT, ROW_COUNT, COL_COUNT)


@pytest.fixture
def input_cube(clean_cube, tmp_path):
    """A noisy int16 cube with a no-data corner of 5 x 7 pixels. It is also saved as in.hdr."""
    cube = np.rint(add_gaussian_noise(clean_cube, NOISE_STD)).astype(np.int16)
    cube[:, :5, :7] = NODATA
    save_cube(tmp_path / "in.hdr", cube, **METADATA)
    return cube


def read_directory_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("source", ["sc ène.bil", "sc ène.tif", "sc ène.mat"])
@pytest.mark.parametrize("target", ["öut 1.hdr", "öut 1.tif", "öut 1.mat"])
def test_denoise_raises_psnr_and_preserves_metadata(hsiclean, tmp_path, clean_cube, input_cube, source, target):
    save_cube(tmp_path / source, input_cube, **METADATA)
    process = hsiclean("denoise", source, target)
    assert process.stdout == ""
    assert len(process.stderr.splitlines()) == 1
    assert "19 of 20 bands" in process.stderr
    result, metadata = load_cube(tmp_path / target)
    assert result.dtype == input_cube.dtype
    assert np.array_equal(result == NODATA, input_cube == NODATA)
    assert np.array_equal(result[BAD_BAND_INDEX], input_cube[BAD_BAND_INDEX])
    valid_region = np.s_[5:, 5:]  # after the bad band, and below the no-data corner
    input_psnr = compute_mean_psnr(input_cube[valid_region], clean_cube[valid_region])
    # 6 dB is half of the RMS error.
    assert compute_mean_psnr(result[valid_region], clean_cube[valid_region]) > input_psnr + 6
    assert is_same_crs(metadata.crs, METADATA["crs"])
    assert metadata.transform == TRANSFORM
    for name in ("wavelengths", "fwhm", "band_names", "good_bands", "scales", "offsets"):
        assert getattr(metadata, name) == tuple(METADATA[name])
    assert {"version", "model", "model_sha256", "settings"} <= set(metadata.provenance)


def test_dataset_mask_is_copied_and_masked_pixels_are_unchanged(hsiclean, tmp_path, input_cube):
    mask = np.full(input_cube.shape[1:], 255, np.uint8)
    mask[:20, :30] = 0
    profile = {"count": BAND_COUNT, "height": ROW_COUNT, "width": COL_COUNT, "dtype": "int16", "transform": TRANSFORM}
    with rasterio.open(tmp_path / "masked.tif", "w", **profile) as dataset:
        dataset.write(input_cube)
        dataset.write_mask(mask)
    hsiclean("denoise", "masked.tif", "out.tif")
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert np.array_equal(dataset.dataset_mask(), mask)
        assert np.array_equal((dataset.read() != input_cube).any(0), mask > 0)


def test_json_prints_summary_to_stdout(hsiclean, input_cube):
    summary = json.loads(hsiclean("denoise", "in.hdr", "out.tif", "--json").stdout)
    valid_pixel_count = ROW_COUNT * COL_COUNT - 5 * 7
    assert (summary["bands"], summary["denoised_pixels"], summary["engine"]) == (BAND_COUNT, valid_pixel_count, "onnx")


def test_quiet_prints_nothing(hsiclean, input_cube):
    process = hsiclean("denoise", "in.hdr", "out.tif", "--quiet")
    assert process.stdout == process.stderr == ""


def test_progress_bar_is_drawn_on_terminal(hsiclean, tmp_path, input_cube):
    controller_fd, terminal_fd = pty.openpty()
    subprocess.run(["stty", "cols", "80", "rows", "24"], stdin=terminal_fd, check=True)
    subprocess.run([*hsiclean.command, "denoise", "in.hdr", "out.tif"], cwd=tmp_path, stderr=terminal_fd, check=True)
    assert b"%|" in os.read(controller_fd, 10_000)


def test_residual_equals_input_minus_output(hsiclean, tmp_path, input_cube):
    hsiclean("denoise", "in.hdr", "out.tif", "--residual", "residual.tif")
    result, _ = load_cube(tmp_path / "out.tif")
    residual, metadata = load_cube(tmp_path / "residual.tif")
    assert np.array_equal(residual, np.where(input_cube == NODATA, np.nan, input_cube - result), equal_nan=True)
    assert metadata.transform == TRANSFORM
    assert not any(metadata.offsets or ())


def test_window_shifts_geotransform(hsiclean, tmp_path, clean_cube, input_cube):
    hsiclean("denoise", "in.hdr", "out.tif", "--window", "10,6,40,30")
    result, metadata = load_cube(tmp_path / "out.tif")
    assert metadata.transform == rasterio.Affine(30, 0, 500_300, 0, -30, 4_099_820)
    # An error below the noise level shows that the pixels are those of the window, and that they were denoised.
    assert (result - clean_cube[:, 6:36, 10:50])[5:].std() < 0.6 * NOISE_STD


def test_float_output_differs_from_integer_output_by_rounding(hsiclean, tmp_path, input_cube):
    hsiclean("denoise", "in.hdr", "integer.tif")
    hsiclean("denoise", "in.hdr", "float.tif", "--dtype", "float32", "--nodata", "nan")
    integer_result, _ = load_cube(tmp_path / "integer.tif")
    float_result, metadata = load_cube(tmp_path / "float.tif")
    assert np.isnan(metadata.nodata)
    assert np.array_equal(np.isnan(float_result), input_cube == NODATA)
    # The largest of many rounding errors is close to 0.5.
    assert 0.4 < np.nanmax(abs(float_result - integer_result)) < 0.6


def test_narrower_dtype_requires_nodata_and_reports_clipping(hsiclean, tmp_path, input_cube):
    assert "--nodata" in hsiclean("denoise", "in.hdr", "out.tif", "--dtype", "uint8", status=2).stderr
    assert "clipped" in hsiclean("denoise", "in.hdr", "out.tif", "--dtype", "uint8", "--nodata", "255").stderr
    result, _ = load_cube(tmp_path / "out.tif")
    assert np.array_equal(result == 255, input_cube == NODATA)
    assert np.median(result) == 254


def test_nodata_option_applies_to_input_without_declared_nodata(hsiclean, tmp_path, input_cube):
    input_cube[3, 20, 20:50] = 1234
    save_cube(tmp_path / "undeclared.tif", input_cube)
    summary = json.loads(hsiclean("denoise", "undeclared.tif", "out.tif", "--nodata", "1234", "--json").stdout)
    assert summary["repaired_pixels"] < 10  # taken as data, the 30 samples would be outliers to repair
    result, metadata = load_cube(tmp_path / "out.tif")
    assert metadata.nodata == 1234
    assert np.array_equal(result == 1234, input_cube == 1234)


@pytest.mark.parametrize(
    ("cube", "expected_reason"),
    [
        (np.full((5, 9, 9), np.nan), "empty"),
        (np.ones((5, 9, 9)), "constant"),
        (np.arange(10.0).reshape(5, 1, 2), "too few"),
    ],
    ids=["empty", "constant", "two-pixels"],
)
def test_degenerate_input_is_copied_with_note(hsiclean, tmp_path, cube, expected_reason):
    save_cube(tmp_path / "in.tif", cube)
    assert expected_reason in hsiclean("denoise", "in.tif", "out.tif").stderr
    assert np.array_equal(load_cube(tmp_path / "out.tif")[0], cube, equal_nan=True)


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        ("missing.hdr out.tif", 1, "does not exist"),
        ("in.hdr in.hdr --overwrite", 1, "destroy"),
        ("in.hdr in.dat --overwrite", 1, "in.hdr"),
        ("in.hdr out.tif --residual in.img --overwrite", 1, "destroy"),
        ("in.hdr out.tif --report in.hdr --overwrite", 1, "in.hdr"),
        ("in.hdr out.tif --residual out.tif", 1, "two outputs"),
        ("in.hdr existing.tif", 1, "--overwrite"),
        ("in.hdr out.png", 1, ".tif"),
        ("in.hdr missing/out.tif", 1, "does not exist"),
        ("in.hdr out.tif --model unknown", 1, "dibd-fast"),
        ("in.hdr out.tif --window 0,0,999,5", 2, "does not fit"),
        ("in.hdr out.tif --window 1,2", 2, "COL,ROW"),
        ("in.hdr out.tif --strength nan", 2, "strength"),
        ("in.hdr out.tif --tile 0", 2, "tile"),
        ("in.hdr out.tif --dtype complex64", 2, "float32"),
    ],
)
def test_invalid_arguments_print_one_error_line_and_change_no_file(
    hsiclean, tmp_path, input_cube, arguments, expected_status, expected_message
):
    (tmp_path / "existing.tif").write_text("existing content")
    initial_contents = read_directory_contents(tmp_path)
    process = hsiclean("denoise", *arguments.split(), status=expected_status)
    assert process.stderr.startswith("error: ")
    assert expected_message in process.stderr
    assert len(process.stderr.splitlines()) == 1
    assert read_directory_contents(tmp_path) == initial_contents


def test_error_message_escapes_control_characters(hsiclean):
    assert "\x1b" not in hsiclean("denoise", "\x1b[2Jmissing\n.hdr", "out.tif", status=1).stderr


@pytest.mark.parametrize("target", ["out.tif", "out.hdr", "out.mat"])
def test_file_size_limit_preserves_existing_output(hsiclean, tmp_path, input_cube, target):
    hsiclean("denoise", "in.hdr", target, "--strength", "0.5")
    initial_contents = read_directory_contents(tmp_path)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # about half of the cube's 107,520 bytes

    process = hsiclean("denoise", "in.hdr", target, "--overwrite", status=1, preexec_fn=limit_file_size)
    assert process.stderr.startswith("error: ")
    assert len(process.stderr.splitlines()) == 1
    assert read_directory_contents(tmp_path) == initial_contents


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda item: item.name)
def test_signal_during_write_leaves_no_partial_output(hsiclean, tmp_path, signal_number):
    save_cube(tmp_path / "in.hdr", np.random.default_rng(0).integers(0, 255, (3, 6000, 1000), np.uint8))
    (tmp_path / "out.tif").write_text("existing content")
    initial_contents = read_directory_contents(tmp_path)
    command = [*hsiclean.command, "denoise", "in.hdr", "out.tif", "--overwrite"]
    process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE)

    def has_started_writing():
        return any(path.stat().st_size for path in tmp_path.glob(".*"))

    while not has_started_writing() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal_number)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode in (128 + signal_number, -signal.SIGKILL)
    contents = read_directory_contents(tmp_path)
    if signal_number == signal.SIGKILL:  # cannot be handled, so the hidden temporary file remains
        contents = {name: content for name, content in contents.items() if not name.startswith(".")}
    assert contents == initial_contents


def list_imported_modules(working_directory, *arguments):
    command = [sys.executable, "-X", "importtime", "-m", "hsiclean", *arguments]
    process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


def test_cpu_run_does_not_import_torch_or_scipy(tmp_path, input_cube):
    modules = list_imported_modules(tmp_path, "denoise", "in.hdr", "out.hdr", "--device", "cpu")
    assert "onnxruntime" in modules
    assert not {"torch", "scipy"} & modules


def test_help_does_not_import_numpy(tmp_path):
    assert "numpy" not in list_imported_modules(tmp_path, "--help")


@pytest.mark.parametrize("command", ["denoise", "batch", "info", "compare", "simulate", "train", "export"])
def test_help_contains_example(hsiclean, command):
    assert f"Example: hsiclean {command}" in " ".join(hsiclean(command, "--help").stdout.split())


def test_version_option_prints_version(hsiclean):
    assert hsiclean("--version").stdout.startswith("hsiclean 0.")
