"""The transfer of a remote TIFF by window. GDAL reads its sparse local copy, and so never uses the network."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.io.common.deferred import SparseFile, is_deferred, open_input_file
from hsiclean.io.gdal.tiff_blocks import check_tiff_complete, is_tiff, open_tiff

# In a cloud-optimized GeoTIFF, each block has a leader and a trailer of this size.
_BLOCK_MARGIN_BYTES = 4


class _BlockGrid(NamedTuple):
    """The strips or tiles of one page."""

    image_shape: tuple[int, int]  # (rows, cols)
    block_shape: tuple[int, int]  # (rows, cols)
    offsets: np.ndarray  # (blocks,) int64, in bytes
    byte_counts: np.ndarray  # (blocks,) int64

    def select_blocks(self, window: Window) -> np.ndarray:
        """Return the indices of the blocks that intersect `window`, in all planes."""
        grid_shape = [-(-size // step) for size, step in zip(self.image_shape, self.block_shape, strict=True)]
        row_slice, col_slice = (
            slice(pixels.start // step, -(-pixels.stop // step))
            for pixels, step in zip(window.slices, self.block_shape, strict=True)
        )
        indices = np.arange(len(self.offsets))
        if len(indices) % (grid_shape[0] * grid_shape[1]):  # a malformed table, whose meaning is up to GDAL
            return indices
        return indices.reshape(-1, *grid_shape)[:, row_slice, col_slice].ravel()


class RemoteTiff:
    """The TIFF `path`, which is open as `file`. Everything but its blocks is transferred at once."""

    def __init__(self, path: Path, file: SparseFile) -> None:
        self._file = file
        self._grids = []
        block_tables = check_tiff_complete(path, allow_sparse=True)
        with open_tiff(path) as tiff:
            file_size = tiff.filehandle.size
            pages: list[Any] = [page.keyframe for page in tiff.pages]
            for page, table in zip(pages, block_tables, strict=True):
                image_shape = (max(page.imagelength, 1), max(page.imagewidth, 1))
                block_shape = (page.tilelength or page.rowsperstrip or image_shape[0], page.tilewidth or image_shape[1])
                self._grids.append(_BlockGrid(image_shape, block_shape, *(values.astype(np.int64) for values in table)))
        self._fetch_gaps(file_size)
        file.replace_placeholder()

    def fetch_windows(self, windows: Iterable[Window], image_shape: tuple[int, ...]) -> bool:
        """Transfer `windows` of each page of `image_shape`, including masks. Return whether anything was missing."""
        selections = [
            (grid, grid.select_blocks(window))
            for window in windows
            for grid in self._grids
            if grid.image_shape == image_shape
        ]
        if not selections:
            raise OSError(f"no page of the TIFF has the size {image_shape}")
        offsets = np.concatenate([grid.offsets[indices] for grid, indices in selections])
        byte_counts = np.concatenate([grid.byte_counts[indices] for grid, indices in selections])
        start_offsets = np.maximum(offsets - _BLOCK_MARGIN_BYTES, 0)
        return self._file.fetch_ranges(start_offsets, byte_counts + 2 * _BLOCK_MARGIN_BYTES)

    def _fetch_gaps(self, file_size: int) -> None:
        """Transfer the bytes between the blocks, which contain the directories and the values of their tags."""
        offsets = np.concatenate([grid.offsets for grid in self._grids])
        end_offsets = offsets + np.concatenate([grid.byte_counts for grid in self._grids])
        order = np.argsort(offsets)
        gap_offsets = np.r_[0, np.maximum.accumulate(end_offsets[order])]
        gap_sizes = np.r_[offsets[order], file_size] - gap_offsets
        is_gap = gap_sizes > 2 * _BLOCK_MARGIN_BYTES
        self._file.fetch_ranges(gap_offsets[is_gap], gap_sizes[is_gap])


def open_remote_tiff(path: Path, resources: ExitStack) -> RemoteTiff | None:
    """Prepare `path` for GDAL if it is a remote TIFF that has not been transferred completely. Else return None."""
    if not is_deferred(path) or not is_tiff(path):
        return None
    file = resources.enter_context(open_input_file(path))
    return RemoteTiff(path, file) if isinstance(file, SparseFile) else None
