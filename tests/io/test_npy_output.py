"""Writing of .npy files: their axis order, their mask, and the note on the metadata that they lack."""

import numpy as np
import pytest
from raster_fixtures import load_raster, make_cube, save_envi, save_raster

from hsiclean import Settings, Window, denoise_file
from hsiclean.io import Metadata

COPY_SETTINGS = Settings(strength=0)
CUBE = make_cube((4, 20, 30))


def test_npy_is_bands_first_and_note_names_lost_metadata(tmp_path):
    header_lines = "data ignore value = -9999\nwavelength = {500, 600, 700, 800}\nwavelength units = nm"
    source = save_envi(tmp_path / "in.hdr", CUBE, header_lines, interleave="bip")
    summary = denoise_file(source, tmp_path / "out.npy", COPY_SETTINGS)
    array = np.load(tmp_path / "out.npy")
    assert array.dtype == CUBE.dtype
    assert np.array_equal(array, CUBE)
    assert "out.npy is a bare array, which cannot store: wavelengths, the no-data value -9999." in summary.notes


def test_npy_keeps_axis_order_of_npy_input(tmp_path):
    np.save(tmp_path / "in.npy", CUBE.transpose(1, 2, 0))
    options = {"axes": "rows,cols,bands", "window": Window(2, 3, 16, 17), "flags": tmp_path / "flags.npy"}
    denoise_file(tmp_path / "in.npy", tmp_path / "out.npy", COPY_SETTINGS, **options)
    assert np.array_equal(np.load(tmp_path / "out.npy"), CUBE.transpose(1, 2, 0)[2:18, 3:20])
    assert np.load(tmp_path / "flags.npy").shape == (16, 17, 4)


@pytest.mark.parametrize("mask_kind", ["shared", "per band"])
def test_mask_is_sidecar_that_overwriting_removes(tmp_path, mask_kind):
    metadata = Metadata(CUBE.shape, CUBE.dtype, has_mask=True, mask_kind=mask_kind)
    mask = make_cube(metadata.mask_shape) > 40
    path = save_raster(tmp_path / "out.npy", CUBE, metadata, mask)
    assert np.array_equal(load_raster(path)[2], mask)
    save_raster(path, CUBE, Metadata(CUBE.shape, CUBE.dtype), overwrite=True)
    assert list(tmp_path.iterdir()) == [path]


def test_nan_is_not_reported_as_lost_no_data_value(tmp_path):
    source = save_envi(tmp_path / "in.hdr", CUBE.astype("f4"), "data ignore value = nan\n")
    assert not any("bare array" in note for note in denoise_file(source, tmp_path / "out.npy", COPY_SETTINGS).notes)
