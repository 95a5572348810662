"""Find the spatial coordinate variables of a container's cube, by their CF attributes or by their usual names."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.io.common.arrays import AxisOrder
from hsiclean.io.common.axes import COL_AXIS, ROW_AXIS
from hsiclean.io.hdf5.container import Container, Variable, to_text
from hsiclean.io.metadata.spectral import normalize_name, score_group_proximity

_METERS_PER_UNIT = {"m": 1, "meter": 1, "metre": 1, "km": 1000, "kilometer": 1000, "kilometre": 1000}
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # also splits "PixelLatitude" and "lat2d"
# The words in the names of positions other than those of the pixel centers.
_OTHER_POSITION_WORD = re.compile(
    r"(sub)?(sat|satellite|sun|solar)|sensor|sc|spacecraft|aircraft|platform|nadir|bo?u?nds|corners?|err(or)?|unc\w*"
)


class Quantity(NamedTuple):
    """The ways in which a variable declares that it is one kind of coordinate."""

    names: tuple[str, ...]  # normalized, in order of precedence
    standard_names: tuple[str, ...]
    unit_pattern: str | None = None
    word_pattern: str | None = None  # for any word of a name

    def is_declared_by(self, variable: Variable) -> bool:
        """Return whether the attributes of `variable` identify it as this quantity."""
        unit = to_text(variable.attrs.get("units")).lower()
        has_unit = bool(self.unit_pattern and re.fullmatch(self.unit_pattern, unit))
        return has_unit or to_text(variable.attrs.get("standard_name")) in self.standard_names

    def is_matched_by(self, variable: Variable) -> bool:
        """Return whether the attributes or the name of `variable` identify it as this quantity."""
        words = [word.lower() for word in _WORD_PATTERN.findall(variable.name)]
        if any(map(_OTHER_POSITION_WORD.fullmatch, words)):
            return False
        has_word = self.word_pattern and any(re.fullmatch(self.word_pattern, word) for word in words)
        return bool(has_word or normalize_name(variable.name) in self.names or self.is_declared_by(variable))


LONGITUDE = Quantity(
    ("lon", "longitude", "longitude_vnir", "long"),
    ("longitude",),
    r"degrees?[_ ]?e(ast)?",
    r"(geo|nav)?(lons?|longs|lng|longitudes?)|xlong?",
)
LATITUDE = Quantity(
    ("lat", "latitude", "latitude_vnir"), ("latitude",), r"degrees?[_ ]?n(orth)?", r"(geo|nav|x)?(lats?|latitudes?)"
)
EASTING = Quantity(("x", "xc", "easting", "eastings"), ("projection_x_coordinate", "grid_longitude"))
NORTHING = Quantity(("y", "yc", "northing", "northings"), ("projection_y_coordinate", "grid_latitude"))


class CoordinateImages(NamedTuple):
    """Two variables that hold the x and the y of each pixel center."""

    x: Variable
    y: Variable
    is_transposed: bool  # they are stored as (cols, rows)

    def read(self, window: Window, crs: str | None = None) -> np.ndarray:
        """Return a (2, rows, cols) float64 array in the units of `crs`, with NaN for missing positions."""
        slices = window.slices[::-1] if self.is_transposed else window.slices
        coordinates = np.array([read_coordinate(variable, slices, crs) for variable in (self.x, self.y)])
        return coordinates.transpose(0, 2, 1) if self.is_transposed else coordinates

    def read_geographic(self, window: Window) -> np.ndarray:
        """Return the result of `read` for longitudes and latitudes, with NaN for undeclared fill values too."""
        coordinates = self.read(window)
        is_in_range = (abs(coordinates[0]) <= 360) & (abs(coordinates[1]) <= 90)
        coordinates[:, ~is_in_range] = np.nan
        return coordinates


def get_unit(coordinate: Variable) -> str:
    """Return the unit in lower case and in the singular, with "degree" for every angular unit."""
    unit = to_text(coordinate.attrs.get("units")).lower()
    if unit.startswith("degree") or LONGITUDE.is_matched_by(coordinate):
        return "degree"
    return unit.removesuffix("s")


def has_map_unit(coordinate: Variable) -> bool:
    """Return whether the unit of a coordinate is an angle or a length."""
    return get_unit(coordinate) in ("degree", *_METERS_PER_UNIT)


def read_coordinate(coordinate: Variable, slices: tuple[slice, ...], crs: str | None) -> np.ndarray:
    """Return `slices` as float64, with kilometers converted to meters unless `crs` uses kilometers."""
    crs_uses_kilometers = crs and "kilomet" in crs.lower()
    factor = 1 if crs_uses_kilometers else _METERS_PER_UNIT.get(get_unit(coordinate), 1)
    return coordinate.read_physical(slices) * factor


def find_coordinate_images(
    container: Container, cube: Variable, axes: AxisOrder, x_quantity: Quantity, y_quantity: Quantity
) -> CoordinateImages | None:
    """Find two variables of the given quantities that have one value for each pixel of `cube`, in either axis order."""
    positions = (axes.index(ROW_AXIS), axes.index(COL_AXIS))
    image_shape = tuple(cube.shape[position] for position in positions)
    image_dims = tuple(cube.dims[position] for position in positions)
    images = [
        image
        for variable in container.variables.values()
        if (image := variable.get_image()) and image.shape in (image_shape, image_shape[::-1])
    ]
    x = _select_variable(images, cube, x_quantity)
    y = _select_variable(images, cube, y_quantity)
    if x is None or y is None or x.shape != y.shape:
        return None
    if all(image_dims) and len(set(x.dims)) == 2 and set(x.dims) == set(image_dims):
        return CoordinateImages(x, y, is_transposed=x.dims != image_dims)
    is_square = image_shape[0] == image_shape[1]
    return CoordinateImages(x, y, is_transposed=positions[0] > positions[1] if is_square else x.shape != image_shape)


def find_coordinate_vectors(
    container: Container, cube: Variable, axes: AxisOrder, allow_geographic: bool
) -> tuple[Variable, Variable] | None:
    """Find the x of each column and the y of each row: the dimensions' own coordinates, or else other vectors.

    Without `allow_geographic`, such other vectors cannot be longitudes and latitudes.
    """
    x_vectors = _list_vectors(container, cube, axes.index(COL_AXIS))
    y_vectors = _list_vectors(container, cube, axes.index(ROW_AXIS))
    own_x = next((vector for vector in x_vectors if vector.path == cube.dims[axes.index(COL_AXIS)]), None)
    own_y = next((vector for vector in y_vectors if vector.path == cube.dims[axes.index(ROW_AXIS)]), None)
    pairs = [(own_x, own_y), (_select_variable(x_vectors, cube, EASTING), _select_variable(y_vectors, cube, NORTHING))]
    if allow_geographic:
        pairs.append((_select_variable(x_vectors, cube, LONGITUDE), _select_variable(y_vectors, cube, LATITUDE)))
    return next(((x, y) for x, y in pairs if x and y and not (_is_pixel_index(x) and _is_pixel_index(y))), None)


def _list_vectors(container: Container, cube: Variable, axis: int) -> list[Variable]:
    """Return the vectors on the dimension `axis` or, if it is unnamed, all of its length."""
    if cube.dims[axis]:
        return container.find_coordinates(cube, axis)
    variables = container.variables.values()
    return [
        variable for variable in variables if variable.shape == (cube.shape[axis],) and variable.dtype.kind in "iuf"
    ]


def _is_pixel_index(vector: Variable) -> bool:
    """Return whether a vector without a unit only counts the pixels, from 0, 0.5 or 1."""
    if has_map_unit(vector):
        return False
    offsets = vector.read_all() - np.arange(vector.shape[0])
    return bool(offsets[0] in (0, 0.5, 1) and (offsets == offsets[0]).all())


def _select_variable(variables: Iterable[Variable], cube: Variable, quantity: Quantity) -> Variable | None:
    """Prefer a variable that the `coordinates` attribute of `cube` lists, then the usual name, then the nearest."""
    listed_names = {path.rpartition("/")[2] for path in to_text(cube.attrs.get("coordinates")).split()}

    def rank_variable(variable: Variable) -> tuple:
        name = normalize_name(variable.name)
        name_rank = -quantity.names.index(name) if name in quantity.names else -len(quantity.names)
        proximity = score_group_proximity(variable.path, cube.path, "/")
        return variable.name in listed_names, name_rank, quantity.is_declared_by(variable), proximity, -len(name)

    candidates = filter(quantity.is_matched_by, variables)
    if quantity in (EASTING, NORTHING):  # some files have longitudes under such a name as "xc"
        candidates = filter(
            lambda item: not (LONGITUDE.is_matched_by(item) or LATITUDE.is_matched_by(item)), candidates
        )
    return max(candidates, key=rank_variable, default=None)
