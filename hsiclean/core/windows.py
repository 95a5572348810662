"""Rectangular windows in pixel coordinates."""

from typing import NamedTuple


class Window(NamedTuple):
    """A rectangle of pixels. `row` and `col` are the zero-based indices of its top left pixel."""

    row: int
    col: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row slice and the column slice that select this window."""
        return slice(self.row, self.row + self.height), slice(self.col, self.col + self.width)

    def translate(self, row_offset: int, col_offset: int) -> "Window":
        """Return this window moved down by `row_offset` and right by `col_offset` pixels."""
        return Window(self.row + row_offset, self.col + col_offset, self.height, self.width)

    def relative_to(self, outer: "Window") -> "Window":
        """Return the same pixels in coordinates whose origin is the top left pixel of `outer`."""
        return self.translate(-outer.row, -outer.col)
