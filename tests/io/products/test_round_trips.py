"""Denoise each product as it is delivered, and read the output with an independent library."""

from typing import Any, NamedTuple

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import scipy.io
import spectral
import xarray as xr
from synthetic_products import (
    BAND_COUNT,
    CLEAN,
    CONTAINER_WRITERS,
    FWHM,
    GEOGRAPHIC_TRANSFORM,
    LATITUDES,
    NO_DENOISING,
    NOISY,
    PRISMA_UNUSED_BAND_VALUE,
    PRODUCT_WRITERS,
    UTM_TRANSFORM,
    WAVELENGTHS,
    assert_has_swath_gcps,
    is_denoised,
    orthorectify,
    read_band_tags,
    read_physical_values,
    write_emit,
    write_neon,
    write_prisma,
)

from hsiclean import Settings, denoise_file
from hsiclean.errors import OutputError


class Hdf5Object(NamedTuple):
    attrs: dict[str, str]  # without the provenance
    storage: tuple | None = None  # None for a group
    values: Any = None


def read_hdf5_objects(path):
    with h5py.File(path) as file:
        items = {"": file}
        file.visititems(items.__setitem__)
        objects = {}
        for name, item in items.items():
            attrs = {key: repr(value) for key, value in item.attrs.items() if not key.startswith("hsiclean_")}
            if isinstance(item, h5py.Dataset):
                objects[name] = Hdf5Object(attrs, (item.dtype, item.chunks, item.compression, item.shuffle), item[()])
            else:
                objects[name] = Hdf5Object(attrs)
        return objects


@pytest.mark.parametrize("product_name", PRODUCT_WRITERS)
def test_to_geotiff(tmp_path, product_name):
    product = PRODUCT_WRITERS[product_name](tmp_path)
    output = tmp_path / "out.tif"
    summary = denoise_file(product.path, output)
    assert not [note for note in summary.notes if "assumed" in note]

    good_band_indices = np.delete(np.arange(BAND_COUNT), product.bad_band_indices)
    expected = np.ma.masked_equal(orthorectify(CLEAN), -9999) if product.has_lookup_table else np.ma.array(CLEAN)
    values = read_physical_values(output)
    assert np.array_equal(np.ma.getmaskarray(values), np.ma.getmaskarray(expected))
    assert is_denoised(values[good_band_indices], expected[good_band_indices])

    assert read_band_tags(output, "wavelength") == WAVELENGTHS.tolist()
    if product.has_fwhm:
        assert read_band_tags(output, "fwhm") == FWHM.tolist()
    assert tuple(np.flatnonzero(np.equal(read_band_tags(output, "bbl"), 0))) == product.bad_band_indices
    with rasterio.open(output) as dataset:
        if product.transform:
            assert dataset.transform.almost_equals(product.transform, 1e-9)  # float64 rounding
            assert dataset.crs.to_epsg() == (4326 if product.transform is GEOGRAPHIC_TRANSFORM else 32611)
        else:
            assert_has_swath_gcps(dataset)


@pytest.mark.parametrize("product_name", CONTAINER_WRITERS)
def test_container_copy_changes_only_the_cube(tmp_path, product_name):
    product = CONTAINER_WRITERS[product_name](tmp_path)
    output = tmp_path / f"out{product.path.suffix}"
    input_objects = read_hdf5_objects(product.path)
    denoise_file(product.path, output)
    output_objects = read_hdf5_objects(output)

    assert output_objects.keys() == input_objects.keys()
    for path, actual in output_objects.items():
        original = input_objects[path]
        assert (actual.attrs, actual.storage) == (original.attrs, original.storage)
        assert np.array_equal(actual.values, original.values) == (path not in product.cube_paths)
    cube_path = product.cube_paths[0]
    if output.suffix == ".nc":
        with netCDF4.Dataset(output, "a") as file:
            assert file.hsiclean_model == "dibd-fast"
            file.set_auto_maskandscale(False)
            assert np.array_equal(file[cube_path][:], output_objects[cube_path].values)
    if product_name.startswith("prisma"):
        assert (output_objects[cube_path].values[:, [0, 1, -1]] == PRISMA_UNUSED_BAND_VALUE).all()

    denoise_file(product.path, tmp_path / "direct.tif", swath=True)
    denoise_file(output, tmp_path / "via_copy.tif", NO_DENOISING, swath=True)
    assert np.array_equal(
        read_physical_values(tmp_path / "via_copy.tif"), read_physical_values(tmp_path / "direct.tif")
    )


def test_container_copy_can_be_denoised_again(tmp_path):
    denoise_file(write_emit(tmp_path).path, tmp_path / "first.nc", Settings(strength=0.5))
    denoise_file(tmp_path / "first.nc", tmp_path / "second.nc", residual=tmp_path / "residual.nc")
    with xr.open_dataset(tmp_path / "second.nc") as output, xr.open_dataset(tmp_path / "residual.nc") as residual:
        assert '"strength": 1.0' in output.attrs["hsiclean_settings"]
        assert np.array_equal(residual.lat, LATITUDES) and residual.reflectance.shape == CLEAN.shape


def test_emit_is_orthorectified_in_envi_and_mat(tmp_path, hsiclean):
    source = write_emit(tmp_path).path
    expected_band = orthorectify(NOISY)[4]
    assert "map grid" in hsiclean("denoise", source, "out.hdr", "--strength", 0).stderr
    image = spectral.open_image(str(tmp_path / "out.hdr"))
    assert np.array_equal(image.open_memmap()[..., 4], expected_band)
    assert image.bands.centers == WAVELENGTHS.tolist() and image.metadata["bbl"][9] == 0
    denoise_file(source, tmp_path / "out.mat", NO_DENOISING)
    variables = scipy.io.loadmat(tmp_path / "out.mat")
    assert np.array_equal(variables["reflectance"][..., 4], expected_band)
    assert tuple(variables["geotransform"][0]) == GEOGRAPHIC_TRANSFORM.to_gdal()


def test_changed_shape_or_dtype_prevents_a_container_copy(tmp_path):
    notes = denoise_file(write_emit(tmp_path).path, tmp_path / "out.nc", bands="400-900nm").notes
    assert any("not a copy" in note for note in notes)
    with xr.open_dataset(tmp_path / "out.nc") as dataset:
        assert dataset.wavelength.values.tolist() == WAVELENGTHS[:6].tolist()
    with pytest.raises(OutputError, match=r"Write a \.nc"):
        denoise_file(write_prisma(tmp_path, "L1").path, tmp_path / "out.he5", dtype="float32")


def test_hdf5_to_netcdf_writes_cf(tmp_path):
    denoise_file(write_neon(tmp_path).path, tmp_path / "out.nc")
    with xr.open_dataset(tmp_path / "out.nc") as dataset:
        assert is_denoised(dataset.Reflectance_Data.values)
        assert (dataset.x[0], dataset.y[0]) == UTM_TRANSFORM @ (0.5, 0.5)


@pytest.mark.parametrize("output_name", ["out.nc", "out.tif"])
def test_interrupt_removes_partial_copy_and_orthorectified_output(tmp_path, output_name):
    def raise_interrupt(completed_fraction):
        raise KeyboardInterrupt

    source = write_emit(tmp_path).path
    with pytest.raises(KeyboardInterrupt):
        denoise_file(source, tmp_path / output_name, progress=raise_interrupt)
    assert list(tmp_path.iterdir()) == [source]
