"""`denoise` with Dask arrays, bare or in a `DataArray`."""

import os
import threading
import weakref
from dataclasses import replace
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from cubes import add_gaussian_noise, create_clean_scene
from distributed import Client

from hsiclean import HsicleanError, Settings, denoise
from hsiclean.api.array_job import ArrayJob
from hsiclean.settings import BlockSizes

CLEAN_CUBE = create_clean_scene(16, 64, 56)
NOISY_CUBE = add_gaussian_noise(CLEAN_CUBE, 0.01)
DIMENSIONS = ("band", "y", "x")
FOUR_SECTIONS = Settings(threads=1, block_sizes=BlockSizes(max_section_rows=32, max_section_cols=32))
TWO_SECTIONS = Settings(threads=1, block_sizes=BlockSizes(max_section_rows=32))


@pytest.fixture(scope="module")
def expected_cube():
    return denoise(NOISY_CUBE, FOUR_SECTIONS)


def denoise_without_computing(*arguments, **options):
    def reject_computation(*_, **__):
        raise AssertionError("a Dask array was computed")

    with dask.config.set(scheduler=reject_computation):
        return denoise(*arguments, **options)


def spy_on_sections():
    return mock.patch.object(ArrayJob, "denoise_section", autospec=True, side_effect=ArrayJob.denoise_section)


@pytest.mark.parametrize(
    ("dimensions", "chunks"),
    [(DIMENSIONS, {"band": 1}), (("y", "x", "band"), {"y": 23, "x": 9}), (("x", "band", "y"), {"band": 5, "y": 40})],
)
def test_values_equal_eager_result_for_any_chunks_and_dimension_order(expected_cube, dimensions, chunks):
    coordinates = {"x": np.arange(56.0), "fwhm": ("band", np.ones(16)), "spatial_ref": 0}
    cube = xr.DataArray(NOISY_CUBE, coordinates, DIMENSIONS, "rho", {"units": "1"})
    lazy_cube = cube.transpose(*dimensions).chunk(chunks)
    result = denoise_without_computing(lazy_cube, FOUR_SECTIONS)
    assert (result.chunks, result.dtype) == (lazy_cube.chunks, np.float32)
    xr.testing.assert_identical(result.compute(), cube.copy(data=expected_cube).transpose(*dimensions))


def test_all_inputs_and_outputs_equal_eager_result_with_one_task_per_section():
    class_map = np.arange(64)[:, None] // 16 + np.zeros((1, 64, 56), np.float32)
    values = np.concatenate([NOISY_CUBE, class_map])
    values[:, :4, :9] = -1
    coordinates = {"wavelength": ("band", 400.0 + 10 * np.arange(17)), "bbl": ("band", np.arange(17) != 2)}
    cube = xr.DataArray(values, coordinates, DIMENSIONS, attrs={"_FillValue": -1})
    guide = xr.DataArray(CLEAN_CUBE[::6], dims=DIMENSIONS).transpose("x", "y", "band")
    options = {"exclude": np.eye(64, 56), "uncertainty": True, "flags": True}
    expected = denoise(cube, TWO_SECTIONS, guide=guide, keep=cube[:, 30, 30], **options)
    assert np.flatnonzero((expected.cube == cube).all(("y", "x"))).tolist() == [2, 16]

    lazy_cube = cube.chunk(y=20, x=30)  # which also chunks the coordinates
    lazy_result = denoise_without_computing(
        lazy_cube, TWO_SECTIONS, guide=guide.chunk(y=7), keep=lazy_cube[:, 30, 30], **options
    )
    with spy_on_sections() as spy:
        (result,) = dask.compute(lazy_result)
    assert spy.call_count == 2
    for name in ("cube", "uncertainty", "flags"):
        xr.testing.assert_identical(getattr(result, name), getattr(expected, name))
        assert getattr(lazy_result, name).dtype == getattr(result, name).dtype == getattr(expected, name).dtype


def test_window_of_result_computes_only_its_section(expected_cube):
    result = denoise_without_computing(da.from_array(NOISY_CUBE, (-1, 16, 14)), FOUR_SECTIONS)
    with spy_on_sections() as spy:
        np.testing.assert_array_equal(result[:, :16, :14].compute(), expected_cube[:, :16, :14])
    assert spy.call_count == 1


def test_masked_image_keeps_its_mask():
    image = np.ma.masked_array(NOISY_CUBE[0], np.eye(64, 56))
    result = denoise_without_computing(da.from_array(image, 20), TWO_SECTIONS).compute()
    expected = denoise(image, TWO_SECTIONS)
    np.testing.assert_array_equal(result.data, expected.data)
    np.testing.assert_array_equal(result.mask, image.mask)


@pytest.mark.parametrize(("gains", "eager_dtype"), [((3000, 3000), np.uint16), ((3000, 0.5), np.float32)])
def test_integers_give_floats_with_the_eager_values(gains, eager_dtype):
    # The second gain applies to all rows that the second section reads.
    row_gains = np.where(np.arange(64) < 16, *gains)[:, None]
    counts = np.random.default_rng(0).poisson(CLEAN_CUBE * row_gains).astype(np.uint16)
    expected = denoise(counts, TWO_SECTIONS)
    assert expected.dtype == eager_dtype
    lazy_result = denoise_without_computing(da.from_array(counts, 25), TWO_SECTIONS)
    result = lazy_result.compute()
    assert lazy_result.dtype == result.dtype == np.float32
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", [None, "<i2"])
def test_integer_result_is_written_with_its_dtype_and_fill_value(tmp_path, dtype):
    counts = (NOISY_CUBE * 1000).astype(np.int16)
    counts[:, :3] = -9999
    cube = xr.DataArray(counts, dims=DIMENSIONS, name="rho", attrs={"_FillValue": np.int16(-9999)}).chunk(y=20)
    cube.encoding["dtype"] = "int16"
    denoise_without_computing(cube, Settings(strength=0), dtype=dtype).to_netcdf(tmp_path / "out.nc")
    with xr.open_dataarray(tmp_path / "out.nc") as result:
        assert result.encoding["dtype"] == np.dtype(dtype or "f4")
        np.testing.assert_array_equal(result, np.where(counts == -9999, np.nan, counts))


def test_wrong_band_axis_is_rejected_on_computation_with_the_eager_message():
    bands_last = np.tile(NOISY_CUBE, (1, 2, 3)).transpose(1, 2, 0)
    with pytest.raises(HsicleanError, match=r"128 x 168 x 16.*axes rows,cols,bands") as eager_error:
        denoise(bands_last)
    result = denoise_without_computing(da.from_array(bands_last, 50))
    with pytest.raises(HsicleanError) as lazy_error:
        result.compute()
    assert str(lazy_error.value) == str(eager_error.value)


def test_invalid_arguments_are_rejected_without_computing():
    cube = da.from_array(NOISY_CUBE, 20)
    with pytest.raises(HsicleanError, match="compute_chunk_sizes"):
        denoise_without_computing(cube[cube[:, 0, 0] > 0])
    with pytest.raises(HsicleanError, match=r"missing\.csv"):
        denoise_without_computing(cube, keep="missing.csv")
    with pytest.raises(HsicleanError, match="guide must have"):
        denoise_without_computing(cube, guide=cube[:, 1:])


def test_only_the_sample_and_adjacent_chunks_of_a_long_mosaic_are_in_memory():
    def measure_peak_chunk_count(chunk_count):
        live_chunks, live_counts, lock = weakref.WeakValueDictionary(), [], threading.Lock()

        def load_chunk(block_id=None):
            chunk = np.ones((2, 32, 32), np.float32)  # constant bands are copied, which keeps the test fast
            with lock:
                live_chunks[object()] = chunk
                live_counts.append(len(live_chunks))
            return chunk

        mosaic = da.map_blocks(load_chunk, chunks=((2,), (32,) * chunk_count, (32,)), meta=np.empty((0, 0, 0), "f4"))
        assert denoise(mosaic, TWO_SECTIONS, axes="bsq").min().compute(scheduler="synchronous") == 1
        return max(live_counts)

    # The sample has up to 24 windows, and each overlaps two chunks.
    assert measure_peak_chunk_count(240) < 60


def test_distributed_cluster_gives_the_eager_values(expected_cube):
    cube = xr.DataArray(NOISY_CUBE, dims=DIMENSIONS).chunk(y=20, x=30)
    cluster_options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # The cluster sets MALLOC_TRIM_THRESHOLD_ and other variables in this process, which later tests would inherit.
    with mock.patch.dict(os.environ), Client(**cluster_options):
        result = denoise(cube.persist(), replace(FOUR_SECTIONS, threads=None)).compute()
    np.testing.assert_array_equal(result, expected_cube)
