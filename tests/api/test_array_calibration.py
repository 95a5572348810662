"""The forms in which `denoise` accepts references, and what it returns for them."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from captures import BAND_COUNT, NO_DENOISING, REFLECTANCE, WAVELENGTHS, assert_is_reflectance, create_camera

from hsiclean import HsicleanError, denoise
from hsiclean.settings import BlockSizes

RAW, DARK, WHITE = create_camera().capture_all()


def test_references_follow_the_cubes_axis_order_with_or_without_rows():
    raw, white = (cube.transpose(1, 2, 0) for cube in (RAW, WHITE))
    panel = np.linspace(90, 99, BAND_COUNT)
    result = denoise(raw, NO_DENOISING, axes="rows,cols,bands", dark=DARK[:, 0].T, white=white, white_reflectance=panel)
    assert_is_reflectance(result, REFLECTANCE.transpose(1, 2, 0) * panel / 100)


def test_data_array_describes_reflectance(tmp_path):
    attributes = {"units": "DN", "scale_factor": 0.5, "_FillValue": 0, "valid_range": [1, 4095], "operator": "A"}
    dimensions = ("wavelength", "y", "x")
    raw = xr.DataArray(RAW, {"wavelength": WAVELENGTHS}, dimensions, "raw", attributes)
    white = xr.DataArray(WHITE, dims=dimensions).transpose("x", "y", "wavelength")
    (tmp_path / "panel.csv").write_text("nm,reflectance\n350,0.5\n1000,0.5\n")
    result = denoise(raw, NO_DENOISING, dark=DARK, white=white, white_reflectance=tmp_path / "panel.csv")
    assert_is_reflectance(result.values, REFLECTANCE / 2)
    assert (result.name, result.attrs) == ("reflectance", {"operator": "A"})
    assert raw.attrs == attributes


def test_dask_arrays_give_the_same_values():
    raw, dark, white = create_camera(noise_std=20).capture_all(2)
    settings = replace(NO_DENOISING, strength=1, block_sizes=BlockSizes(max_section_cols=32))
    lazy_raw, lazy_white = (da.from_array(cube, (-1, 16, 20)) for cube in (raw, white))
    lazy_result = denoise(lazy_raw, settings, dark=dark, white=lazy_white)
    assert lazy_result.dtype == np.float32
    np.testing.assert_array_equal(lazy_result.compute(scheduler="sync"), denoise(raw, settings, dark=dark, white=white))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dark": DARK[:, :, 1:]}, r"dark must have the cube's \(bands, cols\)"),
        ({"white": WHITE[:, 0, 0]}, "white must be a non-empty array"),
        ({"dark": DARK, "white_reflectance": 0.5}, "requires --white"),
        ({"white": WHITE, "white_reflectance": [0.5, 0.5]}, "2 values"),
        ({"white": WHITE, "dtype": "uint16"}, "reflectance is a fraction"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pytest.raises(HsicleanError, match=message):
        denoise(RAW, NO_DENOISING, **options)
