"""The partitioning of a scene into sections, and the memory budget for processing several of them at once."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from hsiclean.core.cpu_count import read_memory_limit
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.tiles import Tile, plan_tiles
from hsiclean.denoisers.cards import Card
from hsiclean.pipeline.model_fit import MAX_BANDS_PER_GROUP
from hsiclean.settings import DEFAULT_BLOCK_SIZES, BlockSizes, Settings

Input = TypeVar("Input")
Result = TypeVar("Result")

# The memory budget of one section.
MAX_SECTION_BYTES = 400_000_000
# The sections that are in memory at once may take the budget of one section for every THREADS_PER_SECTION threads,
# which fills the cores that its serial steps leave idle. The total is bounded by these numbers of section budgets, and
# above the lower one by a fraction of the available memory.
THREADS_PER_SECTION = 2
MIN_SECTION_BUDGETS = 2
MAX_SECTION_BUDGETS = 8
MAX_MEMORY_FRACTION = 0.25
# Fitting a section's model takes as long as denoising about this many of its pixels. With 224 bands, it was
# 55,000 for Gaussian noise and 150,000 for an AVIRIS scene.
FIT_COST_PIXELS = 80_000
# The relative cost of a section that is narrower than the scene, whose rows are not contiguous in a file. Empirical.
PARTIAL_WIDTH_COST_FACTOR = 1.05
# The width of a section's halo, in pixels. Empirical.
SECTION_MARGIN = 16
# A scene stays in one section up to this multiple of the byte and row limits, because no other section is then in
# memory. Empirical.
SINGLE_SECTION_FACTOR = 1.4
# The block size of an output GeoTIFF. Sections meet on block edges, so that each block is written once.
OUTPUT_BLOCK_SIZE = 128
# For the memory budget: the number of components of a spectrally diverse scene, and the bytes per pixel of each
# component and of each guide band. Empirical.
BUDGET_COMPONENT_COUNT = 40
BYTES_PER_COMPONENT = 12
BYTES_PER_GUIDE_BAND = 16


def _estimate_pixel_bytes(band_count: int, dtype: np.dtype, guide_band_count: int, input_space: str) -> int:
    """Return the working memory for each pixel of a section. `plan_sections` describes the parameters."""
    component_count = min(band_count, MAX_BANDS_PER_GROUP if input_space == "bands" else BUDGET_COMPONENT_COUNT)
    sample_bytes = dtype.itemsize + 1  # the value and its mask
    return sample_bytes * band_count + BYTES_PER_COMPONENT * component_count + BYTES_PER_GUIDE_BAND * guide_band_count


def plan_sections(
    shape: tuple[int, ...],
    dtype: np.dtype,
    guide_band_count: int = 0,
    input_space: str = "components",
    block_sizes: BlockSizes = DEFAULT_BLOCK_SIZES,
) -> list[Tile]:
    """Split a scene into the sections that fit the memory budget with the least duplicated work.

    Parameters
    ----------
    shape : the scene's (bands, rows, cols).
    dtype : the data type of its samples.
    guide_band_count : the number of bands of the guide, or 0 without one.
    input_space : the denoiser's, "components" or "bands".
    block_sizes : upper bounds on the rows and columns of a section's core.

    Returns
    -------
    Tiles in row-major order, whose cores cover each pixel once.
    """
    band_count, row_count, col_count = shape
    max_pixel_count = MAX_SECTION_BYTES // _estimate_pixel_bytes(band_count, dtype, guide_band_count, input_space)
    if (
        row_count * col_count <= SINGLE_SECTION_FACTOR * max_pixel_count
        and row_count <= SINGLE_SECTION_FACTOR * block_sizes.max_section_rows
        and col_count <= block_sizes.max_section_cols
    ):
        return plan_tiles(row_count, col_count, (row_count, col_count), SECTION_MARGIN)

    both_margins = 2 * SECTION_MARGIN
    min_core_size = both_margins

    def select_core_shape(max_width: int) -> tuple[float, tuple[int, int]]:
        """Return the cost of the tallest sections of at most `max_width` columns, in pixels, and their core shape."""
        read_widths = _list_read_lengths(col_count, max_width)
        max_read_height = max_pixel_count // max(read_widths)
        max_height = row_count if row_count <= max_read_height else max_read_height - both_margins
        max_height = min(max(max_height, min_core_size), block_sizes.max_section_rows)
        read_heights = _list_read_lengths(row_count, max_height)
        cost = sum(read_heights) * sum(read_widths) + FIT_COST_PIXELS * len(read_heights) * len(read_widths)
        return cost * (PARTIAL_WIDTH_COST_FACTOR if len(read_widths) > 1 else 1), (max_height, max_width)

    # A wider section would exceed the budget, or have fewer rows than a block of the output.
    width_limit = max_pixel_count // min(OUTPUT_BLOCK_SIZE + both_margins, row_count) - both_margins
    square_width = math.isqrt(max_pixel_count) - both_margins
    width_limit = min(max(width_limit, square_width, min_core_size), block_sizes.max_section_cols, col_count)
    widths = [width_limit, *reversed(range(OUTPUT_BLOCK_SIZE, width_limit, OUTPUT_BLOCK_SIZE))]
    _, core_shape = min(map(select_core_shape, widths), key=itemgetter(0))
    return plan_tiles(row_count, col_count, core_shape, SECTION_MARGIN, OUTPUT_BLOCK_SIZE)


def _list_read_lengths(length: int, max_core_length: int) -> list[int]:
    """Return the lengths of the sections, halos included, along an axis of `length` pixels."""
    tiles = plan_tiles(length, 1, (max_core_length, 1), SECTION_MARGIN, OUTPUT_BLOCK_SIZE)
    return [tile.read_window.height for tile in tiles]


class SectionPlan(NamedTuple):
    """The sections of a scene. They do not depend on the machine or on the thread count."""

    tiles: list[Tile]  # in row-major order
    section_bytes: int  # the working memory of the largest section

    def count_concurrent_sections(self, thread_count: int, memory_limit: int | None) -> int:
        """Return how many sections may be in memory at once, with `memory_limit` bytes available or None if unknown."""
        budget = min(thread_count // THREADS_PER_SECTION, MAX_SECTION_BUDGETS) * MAX_SECTION_BYTES
        if memory_limit is not None:
            budget = min(budget, int(MAX_MEMORY_FRACTION * memory_limit))
        budget = max(budget, MIN_SECTION_BUDGETS * MAX_SECTION_BYTES)
        return min(max(budget // self.section_bytes, 1), thread_count)

    def process_sections(
        self,
        read_section: Callable[[Tile], Input],
        denoise_section: Callable[[Tile, Input], Result],
        write_section: Callable[[Tile, Result], None],
        thread_pool: ThreadPool,
    ) -> None:
        """Call `ThreadPool.run_pipeline` on the tiles, with as many at once as the memory budget allows."""
        section_count = self.count_concurrent_sections(thread_pool.thread_count, read_memory_limit())
        thread_pool.run_pipeline(read_section, denoise_section, write_section, self.tiles, section_count)


def plan_model_sections(
    shape: tuple[int, ...], dtype: np.dtype, guide_band_count: int, settings: Settings, card: Card
) -> SectionPlan:
    """Call `plan_sections` with the input space of the model that `card` describes, and the sizes of `settings`."""
    # Without the projection, every band is held as float32, whatever the model's input space.
    input_space = "bands" if settings.network_only else card.input_space
    tiles = plan_sections(shape, dtype, guide_band_count, input_space, settings.block_sizes)
    max_pixel_count = max(tile.read_window.height * tile.read_window.width for tile in tiles)
    return SectionPlan(tiles, max_pixel_count * _estimate_pixel_bytes(shape[0], dtype, guide_band_count, input_space))
