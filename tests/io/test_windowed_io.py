"""Reading and writing of arbitrary windows, in every storage layout."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from itertools import pairwise, permutations

import numpy as np
import pytest
import rasterio
from raster_fixtures import (
    INTERLEAVE_AXES,
    create_writer,
    load_metadata,
    load_raster,
    make_cube,
    read_header_value,
    save_envi,
    save_gdal,
    save_raster,
)

from hsiclean.core.windows import Window
from hsiclean.errors import UsageError
from hsiclean.io import Metadata, Staging, open_raster
from hsiclean.io.common.raw import RawCube, TransferLimits

CUBE = make_cube((3, 140, 150))
PIXEL_INTERLEAVED_CUBE = np.ascontiguousarray(CUBE.transpose(1, 2, 0)).transpose(2, 0, 1)  # equal to CUBE in value
WINDOWS = [Window(0, 0, 140, 150), Window(7, 0, 130, 150), Window(0, 9, 140, 125), Window(139, 149, 1, 1)]
TILING_OPTIONS = {"tiled": True, "blockxsize": 32, "blockysize": 48}

parametrize_partitions = pytest.mark.parametrize(
    ("row_edges", "col_edges"),
    [pytest.param((0, 128, 140), (0, 150), id="strips"), pytest.param((0, 5, 133, 140), (0, 77, 128, 150), id="tiles")],
)
# These limits make the 126,000 bytes of CUBE take the code paths that the default limits select for large cubes.
parametrize_transfer_limits = pytest.mark.parametrize(
    "limits",
    [
        pytest.param(TransferLimits(max_mapped_bytes=5000, max_reorder_bytes=2000), id="small_memory_maps"),
        pytest.param(TransferLimits(min_run_bytes=0, max_reorder_bytes=2000), id="no_memory_maps"),
    ],
)


def assert_windows_match_cube(path):
    with open_raster(path, threads=2) as reader, ThreadPoolExecutor(1) as other_thread:
        for window in WINDOWS:
            for data in (reader.read(window), other_thread.submit(reader.read, window).result()):
                assert np.array_equal(data, CUBE[:, *window.slices])
                assert data.dtype == CUBE.dtype
                data[:] = 0  # the caller owns the array, so this must not affect later reads


def iter_write_chunks(row_edges, col_edges):
    """Yield the windows of a partition of CUBE in reverse order, with their data in alternating memory layouts."""
    windows = [
        Window(top, left, bottom - top, right - left)
        for top, bottom in pairwise(row_edges)
        for left, right in pairwise(col_edges)
    ]
    for index, window in enumerate(reversed(windows)):
        cube = PIXEL_INTERLEAVED_CUBE if index % 2 else CUBE
        yield window, cube[:, *window.slices]


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("interleave", ["bsq", "Bil", "BIP"])
def test_read_envi_windows(tmp_path, interleave, byte_order):
    assert_windows_match_cube(save_envi(tmp_path / "in.hdr", CUBE, interleave=interleave, byte_order=byte_order))


@parametrize_transfer_limits
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("interleave", INTERLEAVE_AXES)
def test_raw_cube_reads_windows_with_small_transfer_limits(tmp_path, interleave, byte_order, limits):
    save_envi(tmp_path / "in.hdr", CUBE, interleave=interleave, byte_order=byte_order)
    stored_dtype = CUBE.dtype.newbyteorder(byte_order)
    with FileIO(tmp_path / "in.img") as file:
        raw_cube = RawCube(file, 0, CUBE.shape, stored_dtype, INTERLEAVE_AXES[interleave], limits=limits)
        for window in WINDOWS:
            data = raw_cube.read(window)
            assert np.array_equal(data, CUBE[:, *window.slices])
            assert data.dtype == CUBE.dtype
            data[:] = 0


@parametrize_transfer_limits
@parametrize_partitions
@pytest.mark.parametrize("axes", list(permutations(range(3))), ids=str)
def test_raw_cube_writes_windows_with_small_transfer_limits(tmp_path, axes, row_edges, col_edges, limits):
    path = tmp_path / "out.img"
    with FileIO(path, "w+") as file:
        raw_cube = RawCube(file, 0, CUBE.shape, CUBE.dtype, axes, limits=limits)
        raw_cube.allocate()
        for window, data in iter_write_chunks(row_edges, col_edges):
            raw_cube.write(window, data)
    assert path.read_bytes() == CUBE.transpose(axes).tobytes()


@pytest.mark.parametrize("interleave", ["band", "pixel"])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="strips"),
        pytest.param(TILING_OPTIONS, id="tiles"),
        pytest.param({"compress": "lzw"}, id="lzw"),
        pytest.param({"endianness": "big"}, id="big_endian"),
        pytest.param({**TILING_OPTIONS, "endianness": "big", "bigtiff": "yes"}, id="big_endian_tiled_bigtiff"),
    ],
)
def test_read_geotiff_windows(tmp_path, interleave, options):
    assert_windows_match_cube(save_gdal(tmp_path / "in.tif", CUBE, interleave=interleave, **options))


@pytest.mark.parametrize(
    "array", [CUBE, np.asfortranarray(CUBE), CUBE.astype(">i2")], ids=["c_order", "fortran_order", "big_endian"]
)
def test_read_npy_windows(tmp_path, array):
    np.save(tmp_path / "in.npy", array)
    assert_windows_match_cube(tmp_path / "in.npy")


@parametrize_partitions
@pytest.mark.parametrize("name", ["a.bsq", "a.bil", "a.bip", "a.tif", "compressed.tif", "a.mat", "v73.mat", "a.nc"])
def test_write_windows_in_reverse_order_from_another_thread(tmp_path, name, row_edges, col_edges):
    path = tmp_path / name
    metadata = Metadata(CUBE.shape, CUBE.dtype, nodata=-1, has_mask=True, compressed=name == "compressed.tif")
    expected_mask = CUBE[:1] > 30
    with (
        Staging(False) as staging,
        create_writer(path, metadata, staging, threads=2) as writer,
        ThreadPoolExecutor(1) as other_thread,
    ):
        for window, data in iter_write_chunks(row_edges, col_edges):
            other_thread.submit(writer.write, window, data).result()
            other_thread.submit(writer.write_mask, window, expected_mask[:, *window.slices]).result()
    assert_windows_match_cube(path)
    _, _, mask = load_raster(path)
    assert np.array_equal(mask, expected_mask)
    if path.suffix != ".mat":
        with rasterio.open(path) as dataset:
            assert np.array_equal(dataset.read(), CUBE)
            assert dataset.nodata == -1
            assert (dataset.compression is not None) == metadata.compressed


@pytest.mark.parametrize(("name", "expected_interleave"), [("out.hdr", "bil"), ("out.dat", "bil"), ("out.bip", "bip")])
def test_envi_output_keeps_interleave_unless_suffix_overrides_it(tmp_path, name, expected_interleave):
    metadata = load_metadata(save_envi(tmp_path / "in.hdr", CUBE, interleave="bil"))
    save_raster(tmp_path / name, CUBE, metadata)
    assert read_header_value(tmp_path / "out.hdr", "interleave") == expected_interleave


@pytest.mark.parametrize("window", [Window(-1, 0, 2, 2), Window(0, 0, 0, 2), Window(0, 149, 1, 2)])
def test_empty_or_out_of_bounds_window_is_rejected(tmp_path, window):
    with open_raster(save_envi(tmp_path / "in.hdr", CUBE)) as reader, pytest.raises(UsageError, match="does not fit"):
        reader.read(window)


def test_envi_to_envi_copy_does_not_import_rasterio_scipy_or_h5py(tmp_path):
    map_info = "map info = {UTM, 1, 1, 4e5, 5e6, 2, 2, 13, North, WGS-84, rotation=30}"
    save_envi(tmp_path / "in.hdr", extra_lines=map_info)
    script = """
import sys
from hsiclean.core.windows import Window
from hsiclean.io import Staging, create_raster, open_raster
window = Window(1, 1, 2, 2)
with open_raster("in.hdr") as reader, Staging(False) as staging:
    with create_raster("out.hdr", reader.metadata.crop_to_window(window), staging) as writer:
        writer.write(Window(0, 0, 2, 2), reader.read(window))
print(sorted({"rasterio", "scipy", "h5py"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[]\n"
