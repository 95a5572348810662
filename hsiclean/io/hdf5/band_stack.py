"""Cubes that are stored as one two-dimensional variable for each band, as ACOLITE, SNAP, SeaDAS and GDAL write them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hsiclean.core.casting import cast_with_clipping
from hsiclean.io.common.arrays import slices_to_ranges
from hsiclean.io.hdf5.composite import CompositeArray
from hsiclean.io.hdf5.container import Container, Variable, to_numbers, to_text
from hsiclean.io.metadata.spectral import (
    FWHM_NAMES,
    GOOD_BAND_NAMES,
    UNIT_NAMES,
    WAVELENGTH_NAMES,
    normalize_name,
    parse_unit_suffix,
)

# A number in a name, such as those of "rhos_442.5", "Oa01_radiance" and Sentinel-2's "B8A".
_NUMBER_PATTERN = re.compile(r"(\d+(?:\.\d+)?)(?:A$)?")
_WAVELENGTH_ATTRIBUTES = (*WAVELENGTH_NAMES, "radiation_wavelength", "wave_nm")
_WAVELENGTH_UNIT_ATTRIBUTES = (*UNIT_NAMES, "radiation_wavelength_unit", "radiation_wavelength_units")
_FWHM_ATTRIBUTES = (*FWHM_NAMES, "width")
# The numbers in the names are wavelengths if they all lie in this range, in nm: from the ozone cutoff of sunlight to
# the end of the thermal infrared.
_NAME_WAVELENGTH_RANGE = (300, 15_000)
_BAND_DIMENSION = "stacked band"  # no variable of a file is defined on it


class BandStack(CompositeArray):
    """A (bands, ...) array whose `parts` are the images of its bands.

    Attributes
    ----------
    assumptions : messages on how the wavelengths were determined.
    """

    assumptions: tuple[str, ...] = ()

    def __getitem__(self, slices: tuple[slice, ...]) -> np.ndarray:
        cube = np.empty(tuple(map(len, slices_to_ranges(slices, self.shape))), self.dtype)
        for image, part in zip(cube, self.parts[slices[0]], strict=True):
            image[:] = part[slices[1:]]
        return cube

    def __setitem__(self, slices: tuple[slice, ...], values: np.ndarray) -> None:
        for image, part in zip(values, self.parts[slices[0]], strict=True):
            is_narrower_integer = part.dtype != self.dtype and part.dtype.kind != "f"
            part[slices[1:]] = cast_with_clipping(image.copy(), part.dtype, None) if is_narrower_integer else image


def find_band_stacks(container: Container) -> list[Variable]:
    """Return a cube for each series of images whose names differ only in their numbers.

    Its name is their common text, such as "rhos" for "rhos_443" and "rhos_490". Images that have a wavelength but no
    number, such as "blue" and "green", form the series "bands".
    """
    series = defaultdict(list)
    for image in filter(None, map(Variable.get_image, container.variables.values())):
        name_template = tuple(_NUMBER_PATTERN.split(image.name)[::2])  # the texts around the numbers
        has_number = len(name_template) > 1
        if has_number or _find_band_attribute([image], _WAVELENGTH_ATTRIBUTES)[0]:
            series[image.group_path, name_template if has_number else (), image.shape].append(image)

    image_lists = [images for images in series.values() if len(images) > 1]
    paths = [f"{images[0].group_path}/{_get_series_name(images)}".lstrip("/") for images in image_lists]
    path_counts = Counter([*paths, *container.variables])
    return [
        _create_stack(path if path_counts[path] == 1 else "{}_{}x{}".format(path, *images[0].shape), images)
        for path, images in zip(paths, image_lists, strict=True)
    ]


def _parse_name_numbers(image: Variable) -> list[float]:
    return list(map(float, _NUMBER_PATTERN.findall(image.name)))


def _get_series_name(images: Sequence[Variable]) -> str:
    """Return a name of the series without the numbers that vary: "L2_rhos" for "L2_rhos_443"."""
    is_constant = iter(len(set(column)) == 1 for column in zip(*map(_parse_name_numbers, images), strict=True))
    name = _NUMBER_PATTERN.sub(lambda match: match[0] if next(is_constant) else "", images[0].name)
    return (name != images[0].name and re.sub("_+", "_", name).strip("_")) or "bands"


def _find_band_attribute(images: Sequence[Variable], names: Sequence[str]) -> tuple[list[float], str]:
    """Return the values and the name of the first of the attributes `names` that is one number in every image."""
    attribute_sets = [{normalize_name(name): value for name, value in image.attrs.items()} for image in images]
    for name in names:
        if all(name in attrs for attrs in attribute_sets):
            numbers = [to_numbers(attrs[name]) for attrs in attribute_sets]
            if all(len(image_numbers) == 1 for image_numbers in numbers):
                return [number for (number,) in numbers], name
    return [], ""


def _parse_name_wavelengths(images: Sequence[Variable]) -> list[float]:
    low, high = _NAME_WAVELENGTH_RANGE
    for column in zip(*map(_parse_name_numbers, images), strict=True):
        if len(set(column)) == len(column) and low <= min(column) and max(column) <= high:
            return list(column)
    return []


def _create_stack(path: str, images: Sequence[Variable]) -> Variable:
    """Order the images by the numbers in their names or, if they have none, by wavelength."""
    images = sorted(
        images,
        key=lambda image: (
            _parse_name_numbers(image) or _find_band_attribute([image], _WAVELENGTH_ATTRIBUTES)[0],
            image.name,
        ),
    )
    dtype = np.result_type(*{image.dtype for image in images})
    stack = BandStack(images, (len(images), *images[0].shape), dtype)
    attrs = _merge_attrs(images)
    if "wavelength" not in attrs and (wavelengths := _parse_name_wavelengths(images)):
        attrs |= {"wavelength": wavelengths, "wavelength_units": "nm"}
        stack.assumptions = ("The wavelengths are parsed from the variable names.",)
    return Variable(path, attrs, (_BAND_DIMENSION, *images[0].dims), stack.shape, dtype, stack)


def _merge_attrs(images: Sequence[Variable]) -> dict[str, Any]:
    """Return the attributes of the cube: the first image's references, and a list for each per-band number."""
    first_attrs: Mapping[str, Any] = images[0].attrs
    attrs = {name: first_attrs[name] for name in ("grid_mapping", "coordinates") if name in first_attrs}
    for name, default in (("scale_factor", 1), ("add_offset", 0)):
        if any(name in image.attrs for image in images):
            attrs[name] = [(to_numbers(image.attrs.get(name)) or [default])[0] for image in images]
    for name, aliases in (("fwhm", _FWHM_ATTRIBUTES), ("bbl", GOOD_BAND_NAMES)):
        values, alias = _find_band_attribute(images, aliases)
        is_image_width = alias == "width" and set(values) == {images[0].shape[1]}
        if values and not is_image_width:
            attrs[name] = values
    wavelengths, wavelength_name = _find_band_attribute(images, _WAVELENGTH_ATTRIBUTES)
    if any(wavelengths):
        units = [to_text(value) for name, value in first_attrs.items() if name.lower() in _WAVELENGTH_UNIT_ATTRIBUTES]
        # A name such as "rhos_443" states the wavelength in nm.
        name_wavelengths = _parse_name_wavelengths(images)
        is_in_nanometers = name_wavelengths and np.allclose(wavelengths, name_wavelengths, rtol=0.1)
        units += [parse_unit_suffix(wavelength_name) or ("nm" if is_in_nanometers else "")]
        attrs["wavelength"] = wavelengths
        if units[0]:
            attrs["wavelength_units"] = units[0]
    return attrs
