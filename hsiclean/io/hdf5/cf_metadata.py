"""Find the cube in a container, and read its metadata by the CF and other common conventions."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hsiclean.errors import InputError
from hsiclean.io.common.arrays import AxisOrder, get_cube_shape
from hsiclean.io.common.axes import (
    BAND_AXIS,
    BANDS_FIRST,
    build_axis_order,
    identify_axis,
    infer_axes_from_names,
    validate_default_axes,
)
from hsiclean.io.common.limits import check_cube_limits
from hsiclean.io.hdf5.band_stack import BandStack, find_band_stacks
from hsiclean.io.hdf5.container import Container, Variable, to_numbers, to_text
from hsiclean.io.metadata.fields import Metadata, is_spectral_unit
from hsiclean.io.metadata.spectral import (
    FWHM_NAMES,
    GOOD_BAND_NAMES,
    UNIT_NAMES,
    WAVELENGTH_NAMES,
    is_band_numbering,
    normalize_name,
    parse_unit_suffix,
    score_group_proximity,
)
from hsiclean.io.metadata.validity import ValidityRule

_ANCILLARY_NAME = re.compile(r"unc(ert|$|_)|mask|flag|qual|err(or|_)|^obs$|bounds|bnds", re.IGNORECASE)
_NON_SPECTRAL_DIM_NAME = re.compile(r"t|.*(time|date|depth|level|month|year).*|lev|z", re.IGNORECASE)
# The name of a series of images that are bands, although they have no wavelengths.
_BAND_SERIES_NAME = re.compile(r"b|ch|.*(band|channel|refl|radiance|rho|rrs).*", re.IGNORECASE)
_MAX_LISTED_VARIABLES = 12  # keeps an error message readable


class BandSource(NamedTuple):
    """A variable that supplies consecutive bands of the cube."""

    variable: Variable
    band_indices: np.ndarray  # (bands,) int array: indices along the variable's band axis, in the cube's order

    def is_identity(self, axes: AxisOrder) -> bool:
        """Return whether `band_indices` selects every stored band, in stored order."""
        stored_band_count = self.variable.shape[axes.index(BAND_AXIS)]
        return np.array_equal(self.band_indices, np.arange(stored_band_count))


class CubeLayout(NamedTuple):
    """Where a cube is stored in a container, with its metadata."""

    sources: Sequence[BandSource]  # concatenated along the band axis
    axes: AxisOrder
    metadata: Metadata
    # If set, the only missing data are the pixels that have this stored value in every band.
    fill_pixel_value: float | None = None


@dataclass(frozen=True)
class Product:
    """A data product whose layout or metadata extends the common conventions."""

    name: str
    cube_pattern: str  # a regular expression for the path of the cube's variable
    default_axes: AxisOrder  # used unless the dimension names give the order
    refine_layout: Callable[[Container, CubeLayout], CubeLayout]
    # A regular expression for a variable or dimension that distinguishes the product from others with such a cube.
    marker_pattern: str = ""
    is_alias: bool = False  # the cube is another name for that of a product, and is used only if --variable names it

    def is_product_cube(self, container: Container, cube: Variable) -> bool:
        """Return whether `cube` is this product's cube."""
        names = (*container.variables, *cube.dims)
        has_marker = not self.marker_pattern or any(re.fullmatch(self.marker_pattern, name) for name in names)
        return has_marker and bool(re.fullmatch(self.cube_pattern, cube.path))


class _BandValues(NamedTuple):
    values: list[float]  # one for each band, or empty
    name: str  # of the variable or attribute that holds them
    variable: Variable | None  # None for an attribute


def read_cube_layout(
    container: Container, products: Sequence[Product], variable_name: str | None, axes: AxisOrder | None
) -> CubeLayout:
    """Select the cube, determine its axis order, and read its metadata apart from general georeferencing.

    Parameters
    ----------
    container : the open file.
    products : the products to recognize.
    variable_name : the cube's name or path, or None if the container has only one cube.
    axes : the axis order from `--axes`, or None. A recognized product overrides it.
    """
    if variable_name is None:
        cube = _find_single_cube(container, products)
    else:
        cube = _find_cube_by_name(container, variable_name)
    label = f"{cube.path} in {container.path}"
    product = next((product for product in products if product.is_product_cube(container, cube)), None)

    assumptions: tuple[str, ...] = ()
    if isinstance(cube.dataset, BandStack):
        axes = build_axis_order(0, cube.dim_names)
        assumptions = cube.dataset.assumptions
    elif product or axes is None:
        axes = _read_declared_axes(container, cube, product)
    if axes is None:
        wavelength_axes = _find_wavelength_axes(container, cube)
        axes = build_axis_order(wavelength_axes[-1]) if wavelength_axes and 0 not in wavelength_axes else BANDS_FIRST
        assumptions = (validate_default_axes(cube, axes, label),)

    shape = get_cube_shape(cube.shape, axes)
    check_cube_limits(label, shape, cube.dtype)
    metadata = Metadata(
        shape,
        cube.dtype,
        nodata=_get_declared_nodata(cube),
        format=f"{product.name}, {container.format}" if product else container.format,
        description=to_text(container.attrs.get("title")) or None,
        variable=None if cube.name == "data" else cube.name,
        assumptions=assumptions,
        **read_band_fields(container, cube, axes),
    )
    layout = CubeLayout([BandSource(cube, np.arange(shape[0]))], axes, metadata)
    return product.refine_layout(container, layout) if product else layout


def read_band_rules(layout: CubeLayout) -> list[ValidityRule]:
    """Return the validity rule of each band of the cube, including netCDF's default fill value where it applies."""
    if layout.fill_pixel_value is not None:
        return [ValidityRule()] * layout.metadata.shape[0]

    def read_rule(variable: Variable) -> ValidityRule:
        rule = variable.validity_rule
        fill_value = variable.default_fill_value
        return rule if fill_value is None else rule._replace(missing_values=(*rule.missing_values, fill_value))

    band_rules: list[ValidityRule] = []
    for variable, band_indices in layout.sources:
        if isinstance(variable.dataset, BandStack):
            band_rules += map(read_rule, variable.dataset.parts)
        else:
            band_rules += [read_rule(variable)] * len(band_indices)
    return band_rules


def _get_declared_nodata(cube: Variable) -> float | None:
    variables = cube.dataset.parts if isinstance(cube.dataset, BandStack) else [cube]
    return next((value for variable in variables for value in variable.validity_rule.missing_values), None)


def read_band_fields(container: Container, cube: Variable, axes: AxisOrder) -> dict[str, Any]:
    """Return the spectral and radiometric fields of `Metadata` by name, with one value for each stored band."""
    axis = axes.index(BAND_AXIS)
    band_count = cube.shape[axis]

    def read_values(names: Sequence[str]) -> list[float]:
        return _read_band_values(container, cube, axis, names).values

    def read_calibration(attribute_name: str, variable_name: str) -> list[float] | None:
        values = to_numbers(cube.attrs.get(attribute_name))
        if len(values) == 1:
            return values * band_count
        if len(values) == band_count:
            return values
        return read_values([variable_name]) or None

    wavelengths, wavelength_unit = _read_wavelengths(container, cube, axis)
    fields: dict[str, Any] = {
        "wavelengths": wavelengths or None,
        "wavelength_units": wavelength_unit if wavelengths else None,
        "fwhm": read_values(FWHM_NAMES) or None,
        "good_bands": [flag > 0 for flag in read_values(GOOD_BAND_NAMES)] or None,
        "scales": read_calibration("scale_factor", "band_gain"),
        "offsets": read_calibration("add_offset", "band_offset"),
    }
    if factors := to_numbers(cube.attrs.get("reflectance_scale_factor")):
        fields["reflectance_scale_factor"] = factors[0]
    if isinstance(cube.dataset, BandStack):
        fields["band_names"] = [image.name for image in cube.dataset.parts]
        units = [_get_unit(image) for image in cube.dataset.parts]
    else:
        units = [_get_unit(cube)] * band_count
    if any(units):
        fields["band_units"] = units
    return fields


def _get_unit(variable: Variable) -> str:
    return _get_first_text(variable.attrs.get(name) for name in ("units", "Units", "unit", "Unit")) or ""


def _list_cubes(container: Container) -> list[Variable]:
    return [
        variable
        for variable in container.variables.values()
        if len(variable.shape) == 3 and variable.dtype.kind in "iuf" and all(variable.shape)
    ]


def _format_contents(container: Container) -> str:
    """List the variables with their shapes, those with more dimensions first."""
    variables = sorted(container.variables.values(), key=lambda variable: -len(variable.shape))
    entries = [
        f"{variable.path} ({' x '.join(map(str, variable.shape)) or 1})"
        for variable in variables[:_MAX_LISTED_VARIABLES]
    ]
    return ", ".join(entries) or "none"


def _format_paths(variables: list[Variable]) -> str:
    return ", ".join(variable.path for variable in variables[:_MAX_LISTED_VARIABLES])


def _find_cube_by_name(container: Container, name: str) -> Variable:
    """Find a cube by its path or name. That of a series of images may include a wildcard, as in "rhos_*"."""
    stacks = find_band_stacks(container)
    series_name = re.sub("_+", "_", name.replace("*", "")).strip("_")
    matches = _match_name(_list_cubes(container), name) or _match_name(stacks, name) or _match_name(stacks, series_name)
    if len(matches) != 1:
        series_text = f" Its series of bands: {_format_paths(stacks)}." if stacks else ""
        raise InputError(
            f"{container.path} has {len(matches) or 'no'} cubes named {name!r}. "
            f"Its variables: {_format_contents(container)}.{series_text}"
        )
    return matches[0]


def _match_name(cubes: list[Variable], name: str) -> list[Variable]:
    return [cube for cube in cubes if cube.path == name.strip("/")] or [cube for cube in cubes if cube.name == name]


def _find_single_cube(container: Container, products: Sequence[Product]) -> Variable:
    """Prefer a product's cube, then one with wavelengths, then any that is not ancillary by its name.

    Within each of the last two classes, a three-dimensional variable precedes a series of images.
    """
    cubes = _list_cubes(container)
    stacks = [stack for stack in find_band_stacks(container) if not _ANCILLARY_NAME.search(stack.name)]
    stacks_with_wavelengths = [stack for stack in stacks if _find_wavelength_axes(container, stack)]
    stacks = stacks_with_wavelengths or [stack for stack in stacks if _BAND_SERIES_NAME.fullmatch(stack.name)]
    if not cubes and not stacks:
        raise InputError(
            f"{container.path} has no variable of three dimensions, and no series of bands such as rhos_443, rhos_490. "
            f"Its variables: {_format_contents(container)}."
        )
    # Beside a series, a variable with a leading axis of length 1 is an image.
    spectral_cubes = [
        cube for cube in cubes if not _ANCILLARY_NAME.search(cube.name) and not (stacks and cube.shape[0] == 1)
    ]
    products = [product for product in products if not product.is_alias]
    candidates = (
        [cube for cube in cubes if any(product.is_product_cube(container, cube) for product in products)]
        or [cube for cube in spectral_cubes if _find_wavelength_axes(container, cube)]
        or stacks_with_wavelengths
        or spectral_cubes
        or stacks
    )
    if len(candidates) > 1:
        raise InputError(
            f"{container.path} contains {len(candidates)} cubes ({_format_paths(candidates)}). "
            "Select one with --variable."
        )
    if not candidates:
        raise InputError(
            f"{container.path} contains masks, geometry or uncertainties ({_format_paths(cubes)}), and no spectra. "
            "Use the product's radiance or reflectance file, or select one of these with --variable."
        )
    return candidates[0]


def _find_wavelength_axes(container: Container, cube: Variable) -> list[int]:
    """Return the stored axes for which the container has a wavelength list of matching length."""
    axes = [0] if isinstance(cube.dataset, BandStack) else range(3)
    return [axis for axis in axes if _read_wavelengths(container, cube, axis)[0]]


def _read_declared_axes(container: Container, cube: Variable, product: Product | None) -> AxisOrder | None:
    """Return the axis order that the dimension names, the product or the wavelengths determine, if any."""
    wavelength_axes = _find_wavelength_axes(container, cube)
    axes = infer_axes_from_names(cube.dim_names)
    if axes is None:
        if product:
            return product.default_axes
        return build_axis_order(wavelength_axes[0], cube.dim_names) if len(wavelength_axes) == 1 else None
    band_dim_name = cube.dim_names[axes.index(BAND_AXIS)]
    if not wavelength_axes and _NON_SPECTRAL_DIM_NAME.fullmatch(band_dim_name):
        raise InputError(
            f"{cube.path} in {container.path} has the dimension {band_dim_name!r} and no spectral dimension. "
            "To treat it as the band axis, pass --axes."
        )
    return axes


def _read_band_values(container: Container, cube: Variable, axis: int, names: Sequence[str]) -> _BandValues:
    """Read one number for each index along `axis`, from a variable or an attribute with one of `names`.

    The precedence is: a variable on that dimension, an attribute of the cube, any other variable of that length, and an
    attribute of an enclosing group. Among variables, the one whose group is nearest to the cube's is selected.
    """
    count = cube.shape[axis]
    other_dims = set(cube.dims) - {cube.dims[axis], ""}
    variables = [
        variable
        for variable in container.variables.values()
        if variable.shape in ((count,), (count, 1), (1, count))
        and variable.dtype.kind in "biuf"
        and variable.dims[0] not in other_dims
        and normalize_name(variable.name) in names
    ]

    def rank_variable(variable: Variable) -> tuple[int, ...]:
        common_group_count, negated_depth = score_group_proximity(variable.path, cube.path, "/")
        return -common_group_count, names.index(normalize_name(variable.name)), -negated_depth

    def find_in_variables(candidates: list[Variable]) -> _BandValues | None:
        variable = min(candidates, key=rank_variable, default=None)
        return _BandValues(_read_numbers(variable), variable.name, variable) if variable else None

    def find_in_attrs(attrs: Mapping[str, Any]) -> _BandValues | None:
        lists = (_BandValues(to_numbers(attrs[name]), name, None) for name in names if name in attrs)
        return next((band_values for band_values in lists if len(band_values.values) == count), None)

    return (
        find_in_variables([variable for variable in variables if cube.dims[axis] and cube.dims[axis] in variable.dims])
        or find_in_attrs({normalize_name(name): value for name, value in cube.attrs.items()})
        or find_in_variables(variables)
        or find_in_attrs(container.collect_inherited_attrs(cube))
        or _BandValues([], "", None)
    )


def _read_numbers(variable: Variable) -> list[float]:
    if "scale_factor" in variable.attrs or "add_offset" in variable.attrs:
        return to_numbers(variable.read_physical((slice(None),) * len(variable.shape)))
    return to_numbers(variable.read_all())


def _read_wavelengths(container: Container, cube: Variable, axis: int) -> tuple[list[float], str | None]:
    """Return the band centers along `axis`, or an empty list, and their unit."""
    coordinates = [
        _BandValues(_read_numbers(variable), variable.name, variable)
        for variable in container.find_coordinates(cube, axis)
        if variable.name == cube.dim_names[axis] or "wavelength" in _get_standard_name(variable)
    ]
    # The dimension's own coordinate outranks every other list, unless it may only number the bands.
    own_coordinates = [values for values in coordinates if values.name == cube.dim_names[axis]]
    candidates = (
        *filter(_is_wavelength_coordinate, own_coordinates),
        _read_band_values(container, cube, axis, WAVELENGTH_NAMES),
        *filter(_is_wavelength_coordinate, coordinates),
        *filter(_is_unnumbered_band_coordinate, own_coordinates),
    )
    wavelengths, name, source = next((values for values in candidates if values.values), _BandValues([], "", None))
    attrs = container.collect_inherited_attrs(cube)
    unit_candidates = [_get_unit(source) if source else None]
    unit_candidates += [parse_unit_suffix(name), *(attrs.get(key) for key in UNIT_NAMES)]
    return wavelengths, _get_first_text(unit_candidates)


def _get_standard_name(variable: Variable | None) -> str:
    return to_text(variable.attrs.get("standard_name")) if variable else ""


def _is_numbering(values: list[float]) -> bool:
    return len(set(values)) < 2 or is_band_numbering(values)


def _is_wavelength_coordinate(coordinate: _BandValues) -> bool:
    """Return whether the unit or the name of a coordinate states that it holds wavelengths."""
    values, name, variable = coordinate
    if variable and is_spectral_unit(_get_unit(variable)):
        return True
    has_spectral_name = normalize_name(name) in WAVELENGTH_NAMES or "wave" in _get_standard_name(variable)
    return has_spectral_name and not _is_numbering(values)


def _is_unnumbered_band_coordinate(coordinate: _BandValues) -> bool:
    return identify_axis(coordinate.name) == BAND_AXIS and not _is_numbering(coordinate.values)


def _get_first_text(attribute_values: Iterable[Any]) -> str | None:
    return next(filter(None, map(to_text, attribute_values)), None)
