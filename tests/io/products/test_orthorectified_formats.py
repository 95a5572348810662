"""Orthorectified swaths and their auxiliary outputs as COG, Zarr and .npy, read back by other libraries."""

import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401  (registers the `rio` accessor)
import xarray as xr
from rio_cogeo import cog_validate
from synthetic_products import GEOGRAPHIC_TRANSFORM, LONGITUDES, orthorectify, write_emit

from hsiclean import Settings, denoise_file

COPY_SETTINGS = Settings(strength=0)


def read_cog(path):
    assert cog_validate(path, strict=True, quiet=True)[0]
    with rasterio.open(path) as dataset:
        assert (dataset.crs.to_epsg(), dataset.transform) == (4326, GEOGRAPHIC_TRANSFORM)
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        return dataset.read()


def read_zarr(path):
    (array,) = xr.open_zarr(path, chunks=None, mask_and_scale=False).data_vars.values()
    assert (array.rio.crs.to_epsg(), array.x[0]) == (4326, GEOGRAPHIC_TRANSFORM.c + GEOGRAPHIC_TRANSFORM.a / 2)
    return array.to_numpy()


def read_swath(path):
    with xr.open_dataset(path, mask_and_scale=False) as dataset:
        return dataset.reflectance.to_numpy().transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("format_name", "suffix", "read_output"),
    [("cog", ".tif", read_cog), ("zarr", ".zarr", read_zarr), ("npy", ".npy", np.load)],
)
def test_swath_and_auxiliary_outputs_are_orthorectified(tmp_path, format_name, suffix, read_output):
    source = write_emit(tmp_path).path
    paths = {name: tmp_path / (name + suffix) for name in ("target", "residual", "uncertainty", "flags")}
    denoise_file(source, settings=COPY_SETTINGS, format=format_name, **paths)

    cube, residual, uncertainty, flags = map(read_output, paths.values())
    assert np.array_equal(cube, orthorectify(read_swath(source)))
    is_outside = cube[0] == -9999
    assert np.array_equal(np.isnan(residual[0]), is_outside)
    assert np.array_equal(np.isnan(uncertainty[0]), is_outside)
    assert np.array_equal(flags[0] & 1, is_outside)
    assert set(tmp_path.iterdir()) == {source, *paths.values()}


def test_swath_in_zarr_has_its_coordinates(tmp_path):
    source = write_emit(tmp_path).path
    denoise_file(source, tmp_path / "out.zarr", COPY_SETTINGS, swath=True)
    array = xr.open_zarr(tmp_path / "out.zarr", chunks=None).reflectance
    assert np.array_equal(array, read_swath(source))
    assert np.array_equal(array.lon, LONGITUDES)
