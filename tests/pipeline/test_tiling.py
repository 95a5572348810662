"""Tiles and sections cover each pixel once, and do not affect the result."""

from types import SimpleNamespace

import numpy as np
import pytest
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene
from hypothesis import given, settings
from hypothesis import strategies as st

import hsiclean
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.tiles import plan_tiles
from hsiclean.denoisers.network_input import NetworkInput, compute_conditioning
from hsiclean.denoisers.tiler import Tiler
from hsiclean.pipeline import section_plan
from hsiclean.settings import BlockSizes

AXIS_LENGTHS = st.integers(1, 150)
DETERMINISTIC = settings(max_examples=60, derandomize=True, deadline=None, database=None)


class IdentityEngine:
    def __init__(self, input_space, batch_size):
        self.card = SimpleNamespace(input_space=input_space, margin=8)
        self.batch_size = batch_size

    def __call__(self, batch):
        assert len(batch.values) <= self.batch_size
        return batch.values


@DETERMINISTIC
@given(
    row_count=AXIS_LENGTHS,
    col_count=AXIS_LENGTHS,
    tile_size=st.integers(1, 200),
    margin=st.integers(0, 40),
    alignment=st.sampled_from([8, 128]),
)
def test_tile_cores_cover_each_pixel_once(row_count, col_count, tile_size, margin, alignment):
    coverage_count = np.zeros((row_count, col_count), int)
    for tile in plan_tiles(row_count, col_count, (tile_size, tile_size + 3), margin, alignment):
        coverage_count[tile.read_window.slices][tile.core_slices] += 1
        assert 0 < tile.core_window.height <= tile_size
        assert 0 < tile.core_window.width <= tile_size + 3
        assert tile.core_window.row - tile.read_window.row >= min(margin, tile.core_window.row)
    assert (coverage_count == 1).all()


@DETERMINISTIC
@given(
    shape=st.tuples(st.integers(1, 70), AXIS_LENGTHS, AXIS_LENGTHS),
    tile_size=st.integers(8, 64),
    overlap=st.integers(0, 20),
    input_space=st.sampled_from(["components", "bands"]),
    batch_size=st.integers(1, 4),
)
def test_tiler_with_identity_engine_returns_its_input(shape, tile_size, overlap, input_space, batch_size):
    ramp = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) * np.float32(0.37)
    network_input = NetworkInput(ramp, np.ones_like(ramp), compute_conditioning(np.ones(len(ramp)), 0))
    tiler = Tiler(IdentityEngine(input_space, batch_size), ThreadPool(), tile_size, overlap)
    for mirrored in (False, True):
        assert np.array_equal(tiler.denoise(network_input, np.ones(shape[1:], bool), mirrored=mirrored), ramp)


@pytest.mark.parametrize("shape", [(224, 100_000, 614), (425, 9000, 40_000), (4096, 300, 300), (1, 50_000, 50_000)])
def test_sections_cover_the_scene_within_the_memory_budget(shape):
    band_count, row_count, col_count = shape
    dtype = np.dtype("float32")
    tiles = section_plan.plan_sections(shape, dtype)
    assert sum(tile.core_window.height * tile.core_window.width for tile in tiles) == row_count * col_count
    max_pixel_count = max(tile.read_window.height * tile.read_window.width for tile in tiles)
    assert max_pixel_count * band_count * dtype.itemsize < section_plan.MAX_SECTION_BYTES


@pytest.mark.parametrize("tile_size", [24, 50])
def test_tile_size_changes_psnr_by_less_than_0_05_db(tile_size):
    clean = create_clean_scene(30, 101, 117)
    cube = add_gaussian_noise(clean, 0.1)
    single_tile_psnr = compute_mean_psnr(hsiclean.denoise(cube, hsiclean.Settings(tile=500)), clean)
    tiled_psnr = compute_mean_psnr(hsiclean.denoise(cube, hsiclean.Settings(tile=tile_size)), clean)
    # 0.05 dB is 1% of the squared error.
    assert abs(single_tile_psnr - tiled_psnr) < 0.05


def test_result_is_independent_of_thread_count():
    cube = add_gaussian_noise(create_clean_scene(30, 200, 190))
    expected = hsiclean.denoise(cube, hsiclean.Settings(threads=1))
    assert np.array_equal(hsiclean.denoise(cube, hsiclean.Settings(threads=3)), expected)


def test_section_boundary_has_no_seam():
    clean = create_clean_scene(30, 256, 100)
    cube = add_gaussian_noise(clean)
    one_section = hsiclean.denoise(cube)
    two_sections = hsiclean.denoise(cube, hsiclean.Settings(block_sizes=BlockSizes(max_section_rows=128)))

    def compute_boundary_step(output):
        error = output - clean
        return np.sqrt(np.mean((error[:, 128] - error[:, 127]) ** 2))

    # Each section has its own model, so the errors across the boundary are slightly less correlated. The 15% is
    # empirical.
    assert compute_boundary_step(two_sections) < 1.15 * compute_boundary_step(one_section)
    # Each model is fitted to half of the pixels, which may cost 0.2 dB, or 5% of the squared error.
    assert compute_mean_psnr(two_sections, clean) > compute_mean_psnr(one_section, clean) - 0.2


def test_emit_scene_has_few_sections_with_small_halos():
    tiles = section_plan.plan_sections((285, 1280, 1242), np.dtype("float32"))
    assert len(tiles) == 10
    assert sum(tile.read_window.height * tile.read_window.width for tile in tiles) < 1.13 * 1280 * 1242


@pytest.mark.parametrize(
    ("thread_count", "memory_limit", "section_bytes", "expected_count"),
    [
        (1, None, 4e8, 1),
        (2, 1e9, 4e8, 2),
        (4, 64e9, 4e8, 2),
        (4, 64e9, 1e8, 4),
        (16, 64e9, 4e8, 8),
        (16, 5e9, 4e8, 3),
        (128, None, 4e8, 8),
    ],
)
def test_concurrent_sections_fit_the_documented_budget(thread_count, memory_limit, section_bytes, expected_count):
    plan = section_plan.SectionPlan([], section_bytes)
    assert plan.count_concurrent_sections(thread_count, memory_limit) == expected_count
