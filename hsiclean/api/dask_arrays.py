"""The task graph of `denoise` for Dask arrays. This module is imported only if the caller passes one."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import unpack_collections

from hsiclean.api.array_job import ArrayJob, OutputArrays, References, SceneArrays, SceneSample, copy_mask
from hsiclean.core.parallel import count_usable_cores, create_thread_pool
from hsiclean.core.tiles import Tile

TileGrid = list[list[Tile]]


def build_task_graph(job: ArrayJob, arrays: SceneArrays, references: References) -> OutputArrays:
    """Return Dask arrays with the chunks of `arrays.cube`, which one task per section computes.

    A section's task depends on the chunks under its window, and on those under the scene's sample.
    """
    tile_grid = _arrange_tiles(job.plan_sections().tiles)
    sample = job.select_sample(arrays)
    pending_references: References | None = references
    if not unpack_collections(references)[0]:
        # Files are then read by the caller's process, which also gets their errors at once.
        job, pending_references = job.resolve_references(references), None
    plan = dask.delayed(_complete_plan, name="hsiclean-sample", pure=False)(
        dask.delayed((job, tile_grid), traverse=False),
        pending_references,
        list(sample.windows),
        list(sample.windows.values()),
        sample.axis_cells,
    )

    band_count = arrays.cube.shape[0]
    core_heights = tuple(row[0].core_window.height for row in tile_grid)
    core_widths = tuple(tile.core_window.width for tile in tile_grid[0])
    # Each block of this array is an `OutputArrays`.
    sections = da.map_blocks(
        _denoise_block,
        plan,
        *(None if array is None else _rechunk_to_read_windows(array, tile_grid) for array in arrays),
        chunks=((band_count,), core_heights, core_widths),
        meta=np.empty((0, 0, 0), job.widest_output_dtype),
        token="hsiclean-denoise",
    )

    def extract_output(name: str, meta: np.ndarray) -> da.Array:
        output = sections.map_blocks(itemgetter(OutputArrays._fields.index(name)), meta=meta, token=f"hsiclean-{name}")
        return _rechunk(output, arrays.cube.chunks)

    empty_cube = da.utils.meta_from_array(arrays.cube)
    options = job.output_options
    return OutputArrays(
        extract_output("cube", empty_cube.astype(job.widest_output_dtype)),
        extract_output("uncertainty", np.empty((0, 0, 0), np.float32)) if options.uncertainty else None,
        extract_output("flags", np.empty((0, 0, 0), np.uint8)) if options.flags else None,
    )


def _arrange_tiles(tiles: list[Tile]) -> TileGrid:
    """Split tiles in row-major order into their rows."""
    col_count = sum(tile.core_window.row == 0 for tile in tiles)
    return [tiles[start : start + col_count] for start in range(0, len(tiles), col_count)]


def _rechunk_to_read_windows(array: Any, tile_grid: TileGrid) -> da.Array:
    """Return an array whose block (0, i, j) is all bands of the read window of tile (i, j). The halos are repeated."""
    row_slices = [row[0].read_window.slices[0] for row in tile_grid]
    col_slices = [tile.read_window.slices[1] for tile in tile_grid[0]]
    heights, widths = (tuple(item.stop - item.start for item in slices) for slices in (row_slices, col_slices))
    if not isinstance(array, da.Array):
        array = da.from_array(array, (-1, max(heights), max(widths)), name=False)
    array = da.concatenate([array[:, row_slice] for row_slice in row_slices], 1)
    array = da.concatenate([array[:, :, col_slice] for col_slice in col_slices], 2)
    return _rechunk(array, ((len(array),), heights, widths))


def _rechunk(array: da.Array, chunks: Sequence[tuple[int, ...]]) -> da.Array:
    # The peer-to-peer method would wait for all blocks of the array before it yields the first.
    return array.rechunk(chunks, method="tasks")


def _complete_plan(
    partial_plan: tuple[ArrayJob, TileGrid],
    references: References | None,
    windows: list[Any],
    window_arrays: list[SceneArrays],
    axis_cells: np.ndarray | None,
) -> tuple[ArrayJob, TileGrid]:
    job, tile_grid = partial_plan
    if references is not None:
        job = job.resolve_references(references)
    return job.attach_sample(SceneSample(dict(zip(windows, window_arrays, strict=True)), axis_cells)), tile_grid


def _denoise_block(plan: tuple[ArrayJob, TileGrid], *blocks: Any, block_id: tuple[int, int, int]) -> OutputArrays:
    job, tile_grid = plan
    _, row_index, col_index = block_id
    tile = tile_grid[row_index][col_index]
    arrays = SceneArrays(*blocks)
    # Dask runs sections in parallel, so each gets only its part of the cores.
    thread_count = job.settings.threads or max(count_usable_cores() // (len(tile_grid) * len(tile_grid[0])), 1)
    with create_thread_pool(thread_count, job.settings.block_sizes.chunk_samples) as thread_pool:
        outputs = job.denoise_section(tile, arrays, thread_pool)
    cube = np.ascontiguousarray(outputs.cube, job.widest_output_dtype)
    return outputs._replace(cube=copy_mask(cube, arrays.cube[:, *tile.core_slices]))
