"""A common data model of groups, variables and attributes, for HDF5, netCDF-4 and classic netCDF."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.io.common.arrays import slices_to_ranges
from hsiclean.io.common.deferred import fetch_file
from hsiclean.io.common.paths import NETCDF_SUFFIXES
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.hdf5.classic import ClassicArray, open_classic, use_netcdf_library
from hsiclean.io.hdf5.filters import Origin, check_plugin_chunks, is_hdf5_dataset
from hsiclean.io.hdf5.open import list_local_objects, open_hdf5, prepare_for_reading, translate_hdf5_errors
from hsiclean.io.metadata.spectral import normalize_name, parse_number_list, score_group_proximity
from hsiclean.io.metadata.validity import ValidityRule, get_declared_dtype, parse_validity_rule

CLASSIC_FORMAT = "netCDF-3"
# netCDF-4 stores a dimension without a coordinate variable as a dataset whose NAME attribute starts with this text.
_DIMENSION_ONLY_MARKER = "This is a netCDF dimension but not a netCDF variable."
_OBJECT_REFERENCE_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST")
# netCDF's NC_FILL_* constants. It advises readers not to assume the one for bytes.
_DEFAULT_FILL_VALUES = {
    "int16": -32767,
    "int32": -2147483647,
    "int64": -9223372036854775806,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


def to_text(value: Any) -> str:
    """Return the first string of an attribute or dataset value, or "" if it has none."""
    text = next(iter(np.ravel(value)), "") if isinstance(value, np.ndarray) else value
    if isinstance(text, bytes):
        text = text.decode("utf-8", "replace")
    return text.strip("\0 ") if isinstance(text, str) else ""


def to_numbers(value: Any) -> list[float]:
    """Return the flattened numbers of an attribute or dataset value, which may be text. The list may be empty."""
    values = np.ravel(value)
    if values.dtype.kind == "f" and values.itemsize == 4:
        # The shortest decimal that rounds to the float32: 381.00558, and not 381.0055847167969.
        return [float(str(number)) for number in values]
    if values.dtype.kind in "biuf":
        return values.astype(float).tolist()
    return parse_number_list(to_text(value))


@dataclass(frozen=True)
class Variable:
    """An array in a container, read and written by one slice for each axis of `shape`.

    If all but the last three stored axes have length 1, such as a single time, `dims` and `shape` omit them.
    """

    path: str  # from the root group, without a leading slash
    attrs: Mapping[str, Any]
    dims: tuple[str, ...]  # the path of each dimension; "" for an unnamed one
    shape: tuple[int, ...]
    dtype: np.dtype  # in native byte order
    dataset: Any  # an `h5py.Dataset`, or another array with `shape` that is indexed in the same way
    _checked_chunk_origins: set[Origin] = field(default_factory=set, init=False, compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def group_path(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def dim_names(self) -> list[str]:
        return [dim.rpartition("/")[2] for dim in self.dims]

    @property
    def leading_indices(self) -> tuple[int, ...]:
        """The index 0 for each omitted axis of `dataset`."""
        return (0,) * (len(self.dataset.shape) - len(self.shape))

    @property
    def validity_rule(self) -> ValidityRule:
        """The missing values and the valid range that the attributes declare, in stored units."""
        return parse_validity_rule(self.attrs, self.dtype)

    @property
    def default_fill_value(self) -> float | None:
        """The value that netCDF writes for missing data if there is no `_FillValue`, or None if it does not apply.

        For an unsigned type, that value is also the level of saturated samples. It is then data, as it is in xarray.
        """
        fill_value = _DEFAULT_FILL_VALUES.get(self.dtype.name)
        if "_FillValue" in self.attrs or fill_value is None:
            return None
        if is_hdf5_dataset(self.dataset):
            return fill_value if self.dataset.fillvalue == fill_value else None
        return fill_value if isinstance(self.dataset, ClassicArray) else None

    def get_image(self) -> "Variable | None":
        """Return the variable as (rows, cols) if it is one numeric image, which may have a leading axis of length 1."""
        is_image = len(self.shape) == 2 or (len(self.shape) == 3 and self.shape[0] == 1)
        if not is_image or self.dtype.kind not in "iuf" or not all(self.shape):
            return None
        return replace(self, dims=self.dims[-2:], shape=self.shape[-2:])

    def __getitem__(self, slices: tuple[slice, ...]) -> np.ndarray:
        with translate_hdf5_errors():
            if is_hdf5_dataset(self.dataset):
                prepare_for_reading(self.dataset)
                ranges = [range(1)] * len(self.leading_indices) + slices_to_ranges(slices, self.shape)
                check_plugin_chunks(self.dataset, ranges, self._checked_chunk_origins)
            values = np.asarray(self.dataset[(*self.leading_indices, *slices)])
            return values.astype(self.dtype, copy=False) if self.dtype.kind in "iuf" else values

    def __setitem__(self, slices: tuple[slice, ...], values: np.ndarray) -> None:
        with translate_hdf5_errors():
            # HDF5 would clip the values of an `_Unsigned` variable to the stored type. The cast keeps their bits.
            self.dataset[(*self.leading_indices, *slices)] = values.astype(self.dataset.dtype, copy=False)

    def read_all(self) -> np.ndarray:
        """Return the stored values, as an array of `shape` and `dtype`."""
        return self[(slice(None),) * len(self.shape)]

    def read_physical(self, slices: tuple[slice, ...]) -> np.ndarray:
        """Return `slices` as float64 with `scale_factor` and `add_offset` applied, and NaN for missing values."""
        stored = self[slices]
        scale = (to_numbers(self.attrs.get("scale_factor")) or [1])[0]
        offset = (to_numbers(self.attrs.get("add_offset")) or [0])[0]
        values = stored.astype(float) * scale + offset
        # The range is not applied: that of longitudes is often -180 to 180 where the values are 0 to 360.
        missing_values = (*self.validity_rule.missing_values, self.default_fill_value or np.nan)
        return np.where(ValidityRule(missing_values).find_invalid(stored), np.nan, values)


@dataclass(frozen=True)
class Container:
    """The contents of an open netCDF or HDF5 file."""

    path: Path
    format: str  # "HDF5", "netCDF-4" or "netCDF-3"
    group_attrs: Mapping[str, Mapping[str, Any]]  # by group path; the root's path is ""
    variables: Mapping[str, Variable]  # by path

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The global attributes."""
        return self.group_attrs[""]

    def find_variable(
        self, cube: Variable, names: Iterable[str], shape: tuple[int, ...] | None = None
    ) -> Variable | None:
        """Find a variable by its normalized name and, if given, its `shape`.

        `names` are in order of precedence. Among variables of one name, the one nearest to `cube` is selected.
        """
        candidates = [variable for variable in self.variables.values() if shape in (None, variable.shape)]
        for name in names:
            matches = [variable for variable in candidates if normalize_name(variable.name) == name]
            if matches:
                return max(matches, key=lambda variable: score_group_proximity(variable.path, cube.path, "/"))
        return None

    def find_coordinates(self, cube: Variable, axis: int) -> list[Variable]:
        """Return the numeric vectors on the dimension `axis` of `cube`, those in the nearest group first."""
        dim = cube.dims[axis]
        coordinates = [
            variable
            for variable in self.variables.values()
            if variable.shape == (cube.shape[axis],) and variable.dtype.kind in "iuf"
            if dim and dim in (variable.path, variable.dims[0])
        ]
        return sorted(coordinates, key=lambda item: score_group_proximity(item.path, cube.path, "/"), reverse=True)

    def collect_inherited_attrs(self, cube: Variable) -> dict[str, Any]:
        """Return the attributes of `cube` and its enclosing groups, by normalized name. Inner ones override outer."""
        enclosing_attrs = [
            attrs for path, attrs in sorted(self.group_attrs.items()) if not path or cube.path.startswith(f"{path}/")
        ]
        return {
            normalize_name(name): value for attrs in (*enclosing_attrs, cube.attrs) for name, value in attrs.items()
        }


def open_container(path: Path, resources: ExitStack, writable: bool = False) -> Container:
    """Open a netCDF or HDF5 file and read its structure. It stays open until `resources` closes."""
    if read_first_bytes(path, 3) == b"CDF":
        dataset = resources.enter_context(open_classic(fetch_file(path), writable))
        with use_netcdf_library():
            return _read_classic_structure(path, dataset)
    with translate_hdf5_errors():
        file = resources.enter_context(open_hdf5(path, "r+" if writable else "r"))
        return _read_hdf5_structure(path, file)


def create_variable(
    path: str, attrs: Mapping[str, Any], dims: Iterable[str], dtype: np.dtype, dataset: Any
) -> Variable:
    """Describe `dataset`, whose stored type is `dtype`. The variable has the type that `_Unsigned` declares."""
    dtype = get_declared_dtype(dtype, attrs).newbyteorder("=")
    shape = dataset.shape
    first_axis = len(shape) - 3 if set(shape[:-3]) == {1} else 0
    return Variable(path, attrs, tuple(dims)[first_axis:], shape[first_axis:], dtype, dataset)


def _read_classic_structure(path: Path, dataset: Any) -> Container:
    variables = {}
    for name, variable in dataset.variables.items():
        array = ClassicArray(variable)
        variables[name] = create_variable(name, vars(variable), variable.dimensions, array.dtype, array)
    return Container(path, CLASSIC_FORMAT, {"": vars(dataset)}, variables)


def _read_hdf5_structure(path: Path, file: Any) -> Container:
    import h5py

    objects = list_local_objects(file)
    scale_paths = {item.id: item_path for item_path, item in objects.items() if "CLASS" in item.attrs}
    group_attrs = {"": _read_hdf5_attrs(file)}
    variables = {}
    for item_path, item in objects.items():
        attrs = _read_hdf5_attrs(item)
        if isinstance(item, h5py.Group):
            group_attrs[item_path] = attrs
        elif isinstance(item, h5py.Dataset) and item.shape is not None:
            if to_text(attrs.get("NAME")).startswith(_DIMENSION_ONLY_MARKER):
                continue
            dims = _read_dimension_paths(file, item, scale_paths)
            variables[item_path] = create_variable(item_path, attrs, dims, item.dtype, item)
    is_netcdf = "_NCProperties" in group_attrs[""] or path.suffix.lower() in NETCDF_SUFFIXES
    return Container(path, "netCDF-4" if is_netcdf else "HDF5", group_attrs, variables)


def _read_dimension_paths(file: Any, dataset: Any, scale_paths: Mapping[Any, str]) -> list[str]:
    """Return each axis's dimension scale, or else its label. A dimension scale is its own dimension."""
    dims = [scale_paths[dataset.id] if dataset.id in scale_paths else axis.label for axis in dataset.dims]
    for axis, references in enumerate(dataset.attrs.get("DIMENSION_LIST", ())):
        if len(references):
            dims[axis] = scale_paths.get(file[references[0]].id, "")
    return dims


def _read_hdf5_attrs(item: Any) -> dict[str, Any]:
    attrs = {}
    for name in item.attrs:
        with suppress(OSError, TypeError):  # a type that NumPy lacks, which no attribute of interest has
            if isinstance(name, str) and name not in _OBJECT_REFERENCE_ATTRIBUTES:
                attrs[name] = item.attrs[name]
    return attrs
