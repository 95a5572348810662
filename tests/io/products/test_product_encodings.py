"""The encodings that are particular to a product: PRISMA's zeros, and NEON's radiance in two arrays."""

import h5py
import numpy as np
import pytest
import rasterio
from cubes import load_cube
from synthetic_products import (
    CLEAN,
    NO_DENOISING,
    NOISY,
    UTM_TRANSFORM,
    WAVELENGTHS,
    is_denoised,
    read_physical_values,
    write_prisma,
)

from hsiclean import Window, denoise_file
from hsiclean.errors import InputError

FILL_MASK = np.zeros(NOISY.shape[1:], bool)
FILL_MASK[:4, :7] = FILL_MASK[20, 20] = True
RADIANCE_PER_REFLECTANCE = 10
FRACTION_SCALE = 50_000


def write_prisma_with_zeros(directory):
    """Write a product with 0 in all bands at `FILL_MASK`, and in a third of the SWIR samples of the last columns."""
    product = write_prisma(directory, "L2D")
    with h5py.File(product.path, "r+") as file:
        for cube_path in product.cube_paths:
            cube = file[cube_path][()].transpose(1, 0, 2)
            if "SWIR" in cube_path:
                cube[..., -12:] = np.random.default_rng(0).normal(130, 330, cube[..., -12:].shape).clip(0)
            cube[2:-1, FILL_MASK] = 0
            file[cube_path][()] = cube.transpose(1, 0, 2)
    return product.path


@pytest.mark.parametrize("output_name", ["out.tif", "out.img"])
def test_prisma_pixel_is_masked_only_if_all_bands_are_zero(tmp_path, output_name):
    denoise_file(write_prisma_with_zeros(tmp_path), tmp_path / output_name)
    with rasterio.open(tmp_path / output_name) as dataset:
        output = dataset.read(masked=True)
    assert (output.mask == FILL_MASK).all() and not output.data[:, FILL_MASK].any()


def test_prisma_subset_is_masked_by_all_bands_of_the_product(tmp_path):
    source = write_prisma_with_zeros(tmp_path)
    denoise_file(source, tmp_path / "out.tif", NO_DENOISING, bands="20", window=Window(2, 3, 25, 33))
    assert np.array_equal(read_physical_values(tmp_path / "out.tif").mask[0], FILL_MASK[2:27, 3:])


def test_prisma_copy_keeps_fill_pixels_and_gains_none(tmp_path):
    denoise_file(write_prisma_with_zeros(tmp_path), tmp_path / "out.he5")
    assert np.array_equal(~load_cube(tmp_path / "out.he5")[0].any(axis=0), FILL_MASK)


def write_neon_radiance(path, scale_attribute="Scale_Factor", scale=FRACTION_SCALE):
    integers, fractions = np.divmod(np.round(NOISY.transpose(1, 2, 0) * RADIANCE_PER_REFLECTANCE * scale), scale)
    integers[FILL_MASK], fractions[FILL_MASK] = 255, 65535
    with h5py.File(path, "w") as file:
        group = file.create_group("SJER/Radiance")
        group.create_dataset("RadianceIntegerPart", data=integers.astype("u1"), compression="gzip")
        group.create_dataset("RadianceDecimalPart", data=fractions.astype("u2"), compression="gzip")
        group["RadianceDecimalPart"].attrs[scale_attribute] = float(scale)
        group["Metadata/Spectral_Data/Wavelength"] = WAVELENGTHS
        group["Metadata/Coordinate_System/EPSG Code"] = b"32611"
        group["Metadata/Coordinate_System/Map_Info"] = b"UTM,1,1,480000,4155000,30,30,11,North,WGS-84,units=Meters,0"
        group["Metadata/Ancillary_Rasters/OBS_Data"] = np.zeros((*FILL_MASK.shape, 10), "f4")
    return path


def read_neon_parts(path):
    with h5py.File(path) as file:
        return [file[f"SJER/Radiance/Radiance{name}Part"][()].transpose(2, 0, 1) for name in ("Integer", "Decimal")]


@pytest.mark.parametrize(
    ("variable", "scale_attribute", "scale"),
    [(None, "Scale_Factor", 50_000), ("RadianceIntegerPart", "Scale", 10_000), ("RadianceDecimalPart", "Scale", 1000)],
)
def test_neon_radiance_is_the_sum_of_its_parts(tmp_path, variable, scale_attribute, scale):
    source = write_neon_radiance(tmp_path / "in.h5", scale_attribute, scale)
    denoise_file(source, tmp_path / "out.tif", NO_DENOISING, variable=variable)
    output = read_physical_values(tmp_path / "out.tif")
    assert (output.mask == FILL_MASK).all() and abs(output - NOISY * RADIANCE_PER_REFLECTANCE).max() < 1 / scale
    _, metadata = load_cube(tmp_path / "out.tif")
    assert metadata.transform == UTM_TRANSFORM and metadata.wavelengths == tuple(WAVELENGTHS)


def test_neon_radiance_copy_writes_both_parts(tmp_path):
    source = write_neon_radiance(tmp_path / "in.h5")
    denoise_file(source, tmp_path / "same.h5", NO_DENOISING)
    assert np.array_equal(read_neon_parts(tmp_path / "same.h5"), read_neon_parts(source))

    denoise_file(source, tmp_path / "out.h5")
    integers, fractions = read_neon_parts(tmp_path / "out.h5")
    assert (integers[:, FILL_MASK] == 255).all() and (fractions[:, FILL_MASK] == 65535).all()
    reflectance = (integers + fractions / FRACTION_SCALE) / RADIANCE_PER_REFLECTANCE
    assert is_denoised(reflectance[:, ~FILL_MASK], CLEAN[:, ~FILL_MASK])


@pytest.mark.parametrize("removed_name", ["RadianceIntegerPart", "RadianceDecimalPart"])
def test_neon_radiance_without_one_part_is_rejected(tmp_path, removed_name):
    source = write_neon_radiance(tmp_path / "in.h5")
    with h5py.File(source, "r+") as file:
        del file[f"SJER/Radiance/{removed_name}"]
    with pytest.raises(InputError, match=f"lacks .*{removed_name}"):
        load_cube(source)
