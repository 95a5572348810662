"""Affine transforms, and their conversion to and from ENVI's `map info`: a tie point, a pixel size and a rotation.

The coefficients are named as in the `affine` package: x = a * col + b * row + c, and y = d * col + e * row + f.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.metadata.envi_keys import DARK_LINE_KEY, normalize_key, parse_list, parse_text

if TYPE_CHECKING:
    from affine import Affine

_GRID_TOLERANCE_PIXELS = 1e-3  # maximum displacement of a scene corner between two equal grids. Empirical.
_UNITS_PER_DEGREE = {"minutes": 60, "seconds": 3600}


def create_affine(coefficients: Affine | Sequence[float]) -> Affine:
    """Create a transform from the coefficients (a, b, c, d, e, f)."""
    from affine import Affine  # slow to import, and many cubes are not georeferenced

    return Affine(*(float(value) + 0.0 for value in coefficients[:6]))  # adding zero converts -0.0 to 0.0


def convert_gdal_geotransform(geotransform: Sequence[float]) -> Affine:
    """Create a transform from coefficients in GDAL's order, (c, a, b, f, d, e)."""
    return create_affine([geotransform[index] for index in (1, 2, 0, 4, 5, 3)])


def shift_transform(transform: Affine, row: int, col: int) -> Affine:
    """Return the transform of a window whose top-left pixel is at (`row`, `col`) in the grid of `transform`."""
    a, b, c, d, e, f = transform[:6]
    return create_affine((a, b, c + a * col + b * row, d, e, f + d * col + e * row))


def is_same_grid(first: Affine | None, second: Affine | None, shape: tuple[int, int, int]) -> bool:
    """Return whether both transforms give the same coordinates to the corners of a (bands, rows, cols) cube."""
    if first is None or second is None:
        return first is second
    a, b, c, d, e, f = (left - right for left, right in zip(first[:6], second[:6], strict=True))
    pixel_size = min(math.hypot(first.a, first.d), math.hypot(first.b, first.e))
    return all(
        math.hypot(a * col + b * row + c, d * col + e * row + f) <= _GRID_TOLERANCE_PIXELS * pixel_size
        for row in (0, shape[1])
        for col in (0, shape[2])
    )


class MapGrid(NamedTuple):
    """The six numbers of a `map info` value. The coordinates and sizes are in `MapInfo.units`."""

    tie_col: float  # 1-based; (1, 1) is the outer top-left corner of the image
    tie_row: float
    tie_x: float
    tie_y: float
    pixel_width: float
    pixel_height: float


class MapInfo(NamedTuple):
    """A parsed `map info` value."""

    projection: str
    grid: MapGrid
    projection_parameters: tuple[str, ...]  # zone, hemisphere and datum, where the projection has them
    units: str | None = None
    rotation_degrees: float = 0.0  # counterclockwise

    @classmethod
    def parse(cls, value: str) -> MapInfo:
        """Parse a `map info` value. Raise InputError if its tie point, pixel size or rotation is invalid."""
        items = parse_list(value)
        projection_parameters = []
        options = {}
        for item in items[7:]:
            if match := re.fullmatch(r"(units|rotation)[\s=]+(.*)", item, re.IGNORECASE):
                options[match[1].lower()] = match[2]
            else:
                projection_parameters.append(item)
        if len(items) >= 7:
            with suppress(ValueError):
                grid = MapGrid(*map(float, items[1:7]))
                rotation_degrees = float(options.get("rotation", 0))
                is_finite = all(map(math.isfinite, (*grid, rotation_degrees)))
                if is_finite and grid.pixel_width and grid.pixel_height:
                    return cls(items[0], grid, tuple(projection_parameters), options.get("units"), rotation_degrees)
        raise InputError(
            f"map info = {{{', '.join(items)[:200]}}} lacks a tie point, a pixel size or a valid rotation. "
            "Correct or delete the line."
        )

    @classmethod
    def from_affine(
        cls, transform: Affine, projection: str, projection_parameters: tuple[str, ...], units: str | None
    ) -> MapInfo:
        """Return the closest approximation of `transform` that `map info` can express.

        A flipped axis gets a negative pixel size, which all readers interpret in the same way.
        """
        a, b, c, d, e, f = transform[:6]
        if b == d == 0:
            return cls(projection, MapGrid(1, 1, c, f, a, -e), projection_parameters, units)
        grid = MapGrid(1, 1, c, f, math.hypot(a, d), math.hypot(b, e))
        return cls(projection, grid, projection_parameters, units, math.degrees(math.atan2(d, a)))

    def format(self) -> str:
        """Return the `map info` value, with its braces."""
        items = [self.projection, *map(repr, self.grid), *self.projection_parameters]
        if self.units:
            items.append(f"units={self.units}")
        if self.rotation_degrees:
            items.append(f"rotation={self.rotation_degrees!r}")
        return "{" + ", ".join(items) + "}"

    @property
    def unit_divisor(self) -> int:
        """The divisor from `units` to the unit of the CRS: 60 for arc minutes, 3600 for arc seconds, otherwise 1."""
        return _UNITS_PER_DEGREE.get((self.units or "").lower(), 1)

    def to_affine(self) -> Affine:
        """Return the transform from pixel coordinates to the coordinates of the CRS."""
        col = self.grid.tie_col - 1
        row = self.grid.tie_row - 1
        x, y, width, height = (value / self.unit_divisor for value in self.grid[2:])
        if abs(self.rotation_degrees) == 180:  # GDAL's encoding of a south-up grid
            a, b, d, e = width, 0.0, 0.0, height
        else:
            angle = math.radians(self.rotation_degrees)
            a, b = math.cos(angle) * width, math.sin(angle) * height
            d, e = math.sin(angle) * width, -math.cos(angle) * height
        return create_affine((a, b, x - a * col - b * row, d, e, y - d * col - e * row))

    def get_assumptions(self) -> list[str]:
        """Return a message if programs disagree on the meaning of this value, and otherwise an empty list."""
        if abs(self.rotation_degrees) == 180:
            return ["rotation=180 in map info is interpreted as a south-up grid, following GDAL."]
        has_square_pixels = math.isclose(self.grid.pixel_width, self.grid.pixel_height, rel_tol=1e-9)
        is_tied_at_origin = self.grid.tie_col == self.grid.tie_row == 1
        if self.rotation_degrees and not (has_square_pixels and is_tied_at_origin):
            return [
                "map info is interpreted as a rigid rotation about its tie point. "
                "GDAL georeferences such a grid differently."
            ]
        return []


def crop_envi_keys(keys: Mapping[str, str], window: Window, window_transform: Affine | None) -> dict[str, str]:
    """Return `keys` with those that hold pixel coordinates updated for `window`. A malformed value is unchanged."""
    cropped_keys = dict(keys)
    start_offsets = {"x start": window.col, "y start": window.row}
    is_origin_shifted = window.row != 0 or window.col != 0
    for key, value in keys.items():
        name = normalize_key(key)
        with suppress(ValueError, OverflowError, InputError):
            if start_offsets.get(name):
                cropped_keys[key] = f"{float(parse_text(value)) + start_offsets[name]:.15g}"
            elif name == DARK_LINE_KEY:
                line_index = int(float(parse_text(value))) - window.row
                cropped_keys[key] = str(line_index)
                if not 0 < line_index < window.height:  # the window has only scene lines, or only dark lines
                    del cropped_keys[key]
            elif name == "map info" and window_transform is not None and is_origin_shifted:
                map_info = MapInfo.parse(value)
                tie_x = window_transform.c * map_info.unit_divisor
                tie_y = window_transform.f * map_info.unit_divisor
                grid = map_info.grid._replace(tie_col=1, tie_row=1, tie_x=tie_x, tie_y=tie_y)
                cropped_keys[key] = map_info._replace(grid=grid).format()
    return cropped_keys
