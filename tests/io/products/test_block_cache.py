"""Windowed reading and writing of compressed HDF5 variables."""

import sys
from contextlib import ExitStack

import h5py
import netCDF4
import numpy as np
import pytest
from synthetic_products import (
    COL_COUNT,
    CONTAINER_WRITERS,
    NO_DENOISING,
    NOISY,
    PRISMA_UNUSED_BAND_VALUE,
    ROW_COUNT,
    write_emit,
)

from hsiclean import denoise_file
from hsiclean.core.tiles import plan_tiles
from hsiclean.errors import InputError
from hsiclean.io import Staging, create_raster
from hsiclean.io.hdf5.block_cache import DEFAULT_CACHE_LIMITS, CacheLimits
from hsiclean.io.hdf5.reader import ContainerReader
from hsiclean.io.products.containers import CONTAINER_PRODUCTS

# Every cube has several blocks, and every deflated chunk is decoded outside HDF5.
SMALL_CACHE_LIMITS = CacheLimits(block_bytes=3000, min_direct_read_bytes=0)


def open_with_small_cache(path):
    return ContainerReader(path, CONTAINER_PRODUCTS, None, None, 2, ExitStack(), SMALL_CACHE_LIMITS)


def write_doubled_copy(source, output):
    """Copy a container with its cube multiplied by 2, in windows that are not aligned with chunks or blocks."""
    with (
        open_with_small_cache(source) as reader,
        Staging(False) as staging,
        create_raster(output, reader.metadata, staging, threads=2, source=reader) as writer,
    ):
        assert writer.copies_source
        for _, window in plan_tiles(ROW_COUNT, COL_COUNT, (13, 10), 0, 1):
            writer.write(window, reader.read(window) * 2)
    return output


@pytest.mark.parametrize("chunks", [None, (7, 11, 3), (30, 36, 1), (1, 36, 20)], ids=str)
def test_unaligned_windows_for_each_chunk_shape(tmp_path, chunks):
    output = write_doubled_copy(write_emit(tmp_path, chunks).path, tmp_path / "out.nc")
    with netCDF4.Dataset(output) as file:
        assert np.array_equal(file["reflectance"][..., :9], NOISY[:9].transpose(1, 2, 0) * 2)


@pytest.mark.parametrize("product_name", CONTAINER_WRITERS)
def test_unaligned_windows_for_each_product(tmp_path, product_name):
    product = CONTAINER_WRITERS[product_name](tmp_path)
    output = write_doubled_copy(product.path, tmp_path / f"out{product.path.suffix}")
    with h5py.File(product.path) as input_file, h5py.File(output) as output_file:
        for cube_path in product.cube_paths:
            original = input_file[cube_path][()]
            expected = original * 2
            if product_name.startswith("prisma"):
                expected[:, [0, 1, -1]] = PRISMA_UNUSED_BAND_VALUE
            assert np.array_equal(output_file[cube_path], expected)


@pytest.mark.parametrize("has_isal", [True, False], ids=["isal", "zlib"])
@pytest.mark.parametrize("shuffle", [True, False], ids=["shuffled", "unshuffled"])
def test_unallocated_unfiltered_and_corrupt_chunks(tmp_path, monkeypatch, shuffle, has_isal):
    if not has_isal:
        monkeypatch.setitem(sys.modules, "isal", None)  # makes the package unimportable
    path = tmp_path / "in.h5"
    cube = np.tile(NOISY, (1, 2, 2))
    assert cube[:5].nbytes >= DEFAULT_CACHE_LIMITS.min_direct_read_bytes
    with h5py.File(path, "w") as file:
        options = {"chunks": cube[:5].shape, "compression": "gzip", "shuffle": shuffle, "fillvalue": -1}
        dataset = file.create_dataset("cube", cube.shape, ">f4", **options)
        dataset[:10] = cube[:10]
        dataset.id.write_direct_chunk((10, 0, 0), cube[10:15].astype(">f4").tobytes(), filter_mask=0b11)
        second_chunk = dataset.id.get_chunk_info(1)
    denoise_file(path, tmp_path / "out.h5", NO_DENOISING, axes="chw")
    with h5py.File(tmp_path / "out.h5") as file:
        assert np.array_equal(file["cube"][:15], cube[:15]) and (file["cube"][15:] == -1).all()

    with path.open("r+b") as file:
        file.seek(second_chunk.byte_offset + second_chunk.size // 2)
        file.write(b"damage")
    with pytest.raises(InputError, match="chunk of cube is corrupt"):
        denoise_file(path, tmp_path / "out.tif", axes="chw")
