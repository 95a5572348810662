"""HDF5 filters that need a plugin. The command runs in a new process, where the tests' own imports do not count."""

import os
import subprocess
import sys

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
from cubes import load_cube
from synthetic_products import NOISY, WAVELENGTHS, is_denoised

from hsiclean import denoise_file
from hsiclean.errors import InputError

QUANTIZED = np.round(NOISY * 64) / 64  # compressible by every filter, so that no chunk is stored unfiltered
FILTER_OPTIONS = {
    "zstd": hdf5plugin.Zstd(),
    "zstd-shuffle-checksum": {**hdf5plugin.Zstd(), "shuffle": True, "fletcher32": True},
    "lz4": hdf5plugin.LZ4(nbytes=2000),
    "bzip2": hdf5plugin.BZip2(),
    "blosc": hdf5plugin.Blosc(),
    "blosc2": hdf5plugin.Blosc2(),
    **{f"bitshuffle-{codec}": hdf5plugin.Bitshuffle(nelems=504, cname=codec) for codec in ("lz4", "zstd", "none")},
}
# Each file is copied in a process of its own, in which no other file has loaded the plugins.
COPY_SCRIPT = """
import multiprocessing, sys
import h5py, rasterio
from hsiclean import Settings, denoise_file
assert "hdf5plugin" not in sys.modules
for name in sys.argv[1:]:
    arguments = f"{name}.h5", f"{name}_copy.h5", Settings(strength=0)
    process = multiprocessing.get_context("fork").Process(target=denoise_file, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0
"""


def write_filtered_file(path, cube=NOISY, **filter_options):
    hdf5plugin.register()  # replaces netCDF4's filters, which h5py finds if another test imported netCDF4 before it
    with h5py.File(path, "w") as file:
        file.create_dataset("cube", data=cube, chunks=(5, 16, 16), **filter_options)
        file["wavelength"] = WAVELENGTHS
    return path


def run_python(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "HDF5_PLUGIN_PATH"}  # set by netCDF4
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def test_copy_keeps_values_and_plugin_filter(tmp_path):
    names = ["Zstd", "Blosc", "Blosc2", "LZ4", "BZip2", "Bitshuffle"]
    for name in names:
        write_filtered_file(tmp_path / f"{name}.h5", **getattr(hdf5plugin, name)())
    result = run_python("-c", COPY_SCRIPT, *names, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for name in names:
        with h5py.File(tmp_path / f"{name}_copy.h5") as file:
            assert np.array_equal(file["cube"], NOISY), name
            assert file["cube"].id.get_create_plist().get_filter(0)[0] == getattr(hdf5plugin, name).filter_id


def test_plugin_filter_is_copied_if_netcdf4_was_imported_first(tmp_path):
    write_filtered_file(tmp_path / "in.h5", **hdf5plugin.Blosc())
    script = "import netCDF4, hsiclean; hsiclean.denoise_file('in.h5', 'out.h5', hsiclean.Settings(strength=0))"
    result = run_python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    with h5py.File(tmp_path / "out.h5") as file:
        assert np.array_equal(file["cube"], NOISY)


@pytest.mark.parametrize("options", FILTER_OPTIONS.values(), ids=FILTER_OPTIONS)
def test_truncated_or_resized_chunk_is_rejected_without_plugin_output(tmp_path, capfd, options):
    path = write_filtered_file(tmp_path / "in.h5", QUANTIZED, **options)
    assert np.array_equal(load_cube(path)[0], QUANTIZED)
    with h5py.File(path) as file:
        skipped_mask, encoded = file["cube"].id.read_direct_chunk((5, 0, 0))
    with h5py.File(tmp_path / "small.h5", "w") as file:
        small_dataset = file.create_dataset("cube", data=QUANTIZED, chunks=(4, 16, 16), **options)
        _, smaller_chunk = small_dataset.id.read_direct_chunk((0, 0, 0))
    assert not skipped_mask
    for corrupt_chunk in (encoded[:5], encoded[: len(encoded) // 2], encoded[:-1], smaller_chunk):
        with h5py.File(path, "r+") as file:
            file["cube"].id.write_direct_chunk((5, 0, 0), corrupt_chunk)
        with pytest.raises(InputError, match=r"cannot read .*in\.h5"):
            load_cube(path)
    assert capfd.readouterr() == ("", "")


def test_bitshuffle_block_with_an_oversized_length_is_rejected(tmp_path):
    path = write_filtered_file(tmp_path / "in.h5", QUANTIZED, **hdf5plugin.Bitshuffle())
    with h5py.File(path, "r+") as file:
        _, encoded = file["cube"].id.read_direct_chunk((5, 0, 0))
        file["cube"].id.write_direct_chunk((5, 0, 0), encoded[:12] + b"\x7f\xff\xff\xff" + encoded[16:])
    result = run_python("-m", "hsiclean", "denoise", "in.h5", "out.tif", cwd=tmp_path)
    assert result.returncode == 1 and "a chunk of cube is corrupt" in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_corrupt_chunk_of_a_coordinate_is_rejected(tmp_path):
    path = write_filtered_file(tmp_path / "in.h5")
    with h5py.File(path, "r+") as file:
        dataset = file.create_dataset("fwhm", data=np.full(len(WAVELENGTHS), 8.0), **hdf5plugin.Zstd())
        dataset.id.write_direct_chunk((0,), dataset.id.read_direct_chunk((0,))[1][:-2])
    with pytest.raises(InputError, match="a chunk of fwhm is corrupt"):
        load_cube(path)


@pytest.mark.parametrize("compression", ["zstd", "bzip2", "blosc_lz4", "szip"])
def test_copy_of_a_file_that_netcdf_compressed(tmp_path, compression):
    if compression != "szip" and netCDF4.__version__ == "1.7.2":
        pytest.skip("the wheel of netCDF4 1.7.2 cannot write with a filter plugin")
    hdf5plugin.register()
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        for dim, size in zip(("band", "y", "x"), NOISY.shape, strict=True):
            file.createDimension(dim, size)
        options = {"compression": compression, "fletcher32": compression == "zstd"}
        file.createVariable("cube", "f4", ("band", "y", "x"), **options)[:] = QUANTIZED
    denoise_file(tmp_path / "in.nc", tmp_path / "out.nc")
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        assert is_denoised(file["cube"][:]) and file["cube"].filters()[compression.partition("_")[0]]


def test_unsupported_filter_is_named(tmp_path):
    path = write_filtered_file(tmp_path / "in.h5", **hdf5plugin.Zfp(rate=16))
    with pytest.raises(InputError, match=rf"unsupported HDF5 filter {hdf5plugin.ZFP_ID} \(ZFP"):
        load_cube(path)


def test_deflated_file_imports_no_plugin_or_netcdf_library(tmp_path):
    write_filtered_file(tmp_path / "in.h5", compression="gzip")
    script = (
        "import sys; from hsiclean.io import open_raster; open_raster('in.h5').close();"
        "print(sorted({'hdf5plugin', 'h5netcdf', 'netCDF4', 'numcodecs'} & set(sys.modules)))"
    )
    assert run_python("-c", script, cwd=tmp_path).stdout == "[]\n"
