"""Smoke tests of each command and each base dependency. `make test-lowest` runs them on the oldest allowed versions."""

import json
import sys

import numpy as np
import pytest
import rasterio
import tifffile
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube
from spectral.io import envi

from hsiclean import Window
from hsiclean.cli.app import app
from hsiclean.cli.terminal import open_progress_bar
from hsiclean.io import Metadata, Staging, create_raster
from hsiclean.io.output_formats import resolve_output_format
from hsiclean.training.sources import read_library

CLEAN_CUBE = create_clean_scene(16, 32, 32)
NOISY_CUBE = add_gaussian_noise(CLEAN_CUBE)


@pytest.mark.parametrize("command", [command.name for command in app.registered_commands])
def test_command_prints_help_and_rejects_unknown_option(hsiclean, command):
    assert "Options:" in hsiclean(command, "--help").stdout
    assert "--unknown" in hsiclean(command, "--unknown", status=2).stderr


def test_simulate_info_denoise_and_compare_run_in_sequence(hsiclean):
    def measure_psnr(file_name):
        return json.loads(hsiclean("compare", file_name, "clean.hdr", "--json").stdout)["psnr"]

    hsiclean("simulate", "clean.hdr", "--bands", 24, "--rows", 48, "--cols", 48)
    hsiclean("simulate", "noisy.tif", "--from", "clean.hdr", "--noise", "case5")
    assert "Noise" in hsiclean("info", "noisy.tif").stdout
    hsiclean("denoise", "noisy.tif", "out.mat")
    assert measure_psnr("out.mat") > measure_psnr("noisy.tif") + 3  # half of the mean squared error


def test_trained_dictionaries_reduce_error(hsiclean, tmp_path):
    np.save(tmp_path / "pair.npy", CLEAN_CUBE[::8])
    save_cube(tmp_path / "in.tif", NOISY_CUBE)
    hsiclean("train", "pair.npy", "--method", "cdl", "--steps", 1, "--out", "run")
    hsiclean("denoise", "in.tif", "out.tif", "--method", "cdl", "--model", "run", "--guide", "pair.npy")
    assert np.std(load_cube(tmp_path / "out.tif")[0] - CLEAN_CUBE) < np.std(NOISY_CUBE - CLEAN_CUBE)


def test_mat_v7_3_file_round_trips(tmp_path):
    path, metadata = tmp_path / "in.mat", Metadata(NOISY_CUBE.shape, NOISY_CUBE.dtype)
    with Staging(False) as staging, create_raster(path, metadata, staging, max_mat_v5_bytes=0) as writer:
        writer.write(Window(0, 0, *NOISY_CUBE.shape[1:]), NOISY_CUBE)
    cube, metadata = load_cube(path)
    assert "7.3" in metadata.format
    assert np.array_equal(cube, NOISY_CUBE)


def test_cog_has_overview_and_band_tags(tmp_path):
    cube = np.tile(NOISY_CUBE[:2], (1, 1, 10))
    path, metadata = tmp_path / "out.tif", Metadata(cube.shape, cube.dtype, wavelengths=(500, 600), fwhm=(9, 9))
    output_format = resolve_output_format(path, "cog", {"compress": "lzw"})
    with Staging(False) as staging, create_raster(path, metadata, staging, output_format=output_format) as writer:
        writer.write(Window(0, 0, *cube.shape[1:]), cube)
    with rasterio.open(path) as dataset:
        assert (dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"], dataset.overviews(1)) == ("COG", [2])
        assert dataset.tags(2) == {"wavelength": "600.0", "fwhm": "9.0"}
        assert np.array_equal(dataset.read(), cube)


def test_multipage_tiff_is_read_as_cube(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", NOISY_CUBE, imagej=True)
    assert np.array_equal(load_cube(tmp_path / "in.tif")[0], NOISY_CUBE)


def test_envi_spectral_library_is_read(tmp_path):
    spectra = np.linspace(0.2, 0.8, 30, dtype=np.float32).reshape(3, 10)
    envi.SpectralLibrary(spectra, {}).save(str(tmp_path / "library"))
    assert np.array_equal(read_library(tmp_path / "library.sli"), spectra)


def test_progress_bar_draws_label_and_accepts_metrics(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with open_progress_bar("scene", quiet=False) as update_progress:
        update_progress(0.5, {"loss": 1})
    assert "scene   0%|" in capsys.readouterr().err
