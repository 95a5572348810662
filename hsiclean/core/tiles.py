"""Partitioning of a scene into overlapping tiles."""

import math
from itertools import pairwise
from typing import NamedTuple

from hsiclean.core.windows import Window

# The networks downsample by 2 three times. Tiles that start at multiples of 2**3 pixels share one sampling grid.
TILE_ALIGNMENT = 8


class Tile(NamedTuple):
    """A tile of a scene. Both windows are in the scene's pixel coordinates."""

    read_window: Window  # the input pixels: the core and its margin
    core_window: Window  # the pixels that this tile writes to the output

    @property
    def core_slices(self) -> tuple[slice, slice]:
        """The row and column slices of `core_window` in an array that covers `read_window`."""
        return self.core_window.relative_to(self.read_window).slices


def partition_axis(length: int, max_segment_length: int, alignment: int) -> list[tuple[int, int]]:
    """Split `range(length)` into the fewest near-equal (start, stop) segments of at most `max_segment_length`.

    The segments start at multiples of `alignment`, unless that exceeds `max_segment_length`.
    """
    block_length = alignment if max_segment_length >= alignment else 1
    block_count = math.ceil(length / block_length)
    blocks_per_segment = max_segment_length // block_length
    segment_count = math.ceil(block_count / blocks_per_segment) if length > max_segment_length else 1
    block_boundaries = [math.ceil(index * block_count / segment_count) for index in range(segment_count + 1)]
    return list(pairwise(min(boundary * block_length, length) for boundary in block_boundaries))


def plan_tiles(
    row_count: int, col_count: int, max_core_shape: tuple[int, int], margin: int, alignment: int = TILE_ALIGNMENT
) -> list[Tile]:
    """Return tiles, in row-major order, whose core windows cover the scene exactly once.

    Parameters
    ----------
    row_count, col_count : the size of the scene, in pixels.
    max_core_shape : the maximum (height, width) of a core window, in pixels.
    margin : the minimum number of pixels read on each side of a core window, where the scene has them.
    alignment : core windows start at multiples of this many pixels, unless it exceeds `max_core_shape`.
    """
    tiles = []
    for top, bottom in partition_axis(row_count, max_core_shape[0], alignment):
        read_row, read_height = _add_margin(top, bottom, margin, row_count)
        for left, right in partition_axis(col_count, max_core_shape[1], alignment):
            read_col, read_width = _add_margin(left, right, margin, col_count)
            read_window = Window(read_row, read_col, read_height, read_width)
            core_window = Window(top, left, bottom - top, right - left)
            tiles.append(Tile(read_window, core_window))
    return tiles


def _add_margin(start: int, stop: int, margin: int, axis_length: int) -> tuple[int, int]:
    """Return the start and the length of a segment extended by `margin`. An extended start is aligned downward."""
    if margin:
        start = max(start - margin, 0) // TILE_ALIGNMENT * TILE_ALIGNMENT
    return start, min(stop + margin, axis_length) - start
