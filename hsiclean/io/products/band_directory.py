"""The reader of a directory with one image per band."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.core.formatting import format_count, format_index_ranges
from hsiclean.core.parallel import split_into_chunks
from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.common.arrays import StoredArray
from hsiclean.io.common.axes import BANDS_FIRST
from hsiclean.io.common.base import ArrayReader, translate_read_errors
from hsiclean.io.common.limits import check_cube_limits
from hsiclean.io.common.raw import RawArray, open_scratch_file, write_at
from hsiclean.io.gdal.reader import GdalReader
from hsiclean.io.gdal.stacks import build_stack_metadata
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.spectral import fill_spectral_fields_from_tags
from hsiclean.io.products.band_series import BandSeries, parse_band_series

# The fields in which all images must agree, with their names for the error message.
_COMMON_FIELDS = {
    "shape": "size",
    "dtype": "data type",
    "crs": "coordinate system",
    "transform": "position",
    "nodata": "no-data value",
}
# The per-band fields that an image can declare, with the item for an image that does not. None requires all to do so.
_BAND_FIELD_DEFAULTS = {
    "wavelengths": None,
    "fwhm": None,
    "good_bands": True,
    "scales": 1,
    "offsets": 0,
    "band_units": "",
}
_COLOR_BAND_COUNT = 3
# Images with plain numbers are bands only if the median correlation of consecutive ones reaches this value, after they
# are averaged to at most this many cells a side. Empirical: 29 real cubes of up to 31 bands gave at least 0.98,
# and 200 series of unrelated images from 19 of them at most 0.32.
_MIN_CORRELATION = 0.5
_THUMBNAIL_SIZE = 16


def open_band_directory(directory: Path, resources: ExitStack) -> ArrayReader:
    """Open the series of images in `directory` as one cube.

    The images are decoded once into a temporary file, because most of their formats have no random access.
    """
    series = parse_band_series(path for path in directory.iterdir() if not path.name.startswith("."))
    scratch_file = open_scratch_file(None, resources)
    band_metadata: list[Metadata] = []
    files: list[Path] = []
    byte_offset = 0
    for path in series.files:
        with translate_read_errors(path), ExitStack() as image_resources:
            reader = GdalReader(path, 1, image_resources)
            band_metadata.append(fill_spectral_fields_from_tags(reader.metadata))
            files += reader.files
            _check_image(path, reader.metadata, band_metadata[0], series)
            _, row_count, col_count = reader.metadata.shape
            for rows in split_into_chunks(row_count, col_count):
                image = _read_gray_values(reader, Window(rows.start, 0, rows.stop - rows.start, col_count))
                write_at(scratch_file, byte_offset, image)
                byte_offset += image.nbytes

    metadata = _build_metadata(series, band_metadata)
    array = RawArray(scratch_file, 0, metadata.dtype, metadata.shape)
    if not series.is_explicit:
        _check_correlation(array, series)
    return ArrayReader(directory, tuple(files), metadata, array, BANDS_FIRST, resources)


def _check_image(path: Path, metadata: Metadata, first_metadata: Metadata, series: BandSeries) -> None:
    check_cube_limits(series.directory, (len(series.files), *metadata.shape[1:]), metadata.dtype)
    for field, label in _COMMON_FIELDS.items():
        # repr makes NaN equal to NaN.
        if repr(getattr(metadata, field)) != repr(getattr(first_metadata, field)):
            raise InputError(
                f"{path} differs from {series.files[0].name} in {label}, so they are not the bands of one cube. "
                "Specify one file, or move the other images out of the directory."
            )


def _read_gray_values(reader: GdalReader, window: Window) -> np.ndarray:
    """Return the (rows, cols) stored values of a grayscale image, which may be saved with a palette or as RGB."""
    cube = reader.read(window)
    valid_mask = reader.read_mask(window)
    if valid_mask is not None and not valid_mask.all():
        raise InputError(f"{reader.path} has masked pixels. Stack the images with gdalbuildvrt -separate.")
    palette = reader.metadata.palette
    if palette is not None:
        cube = np.array(palette, cube.dtype).T[:_COLOR_BAND_COUNT, cube[0].clip(max=len(palette) - 1)]
    elif reader.metadata.alpha_band is not None:
        cube = np.delete(cube, reader.metadata.alpha_band, 0)
    if len(cube) > 1 and (len(cube) != _COLOR_BAND_COUNT or (cube[1:] != cube[0]).any()):
        raise InputError(f"{reader.path} is not a grayscale image, so it is not one band of a cube. Specify one file.")
    return np.ascontiguousarray(cube[0])


def _build_metadata(series: BandSeries, band_metadata: list[Metadata]) -> Metadata:
    """Combine the metadata of the images with what their names say."""
    first_image = band_metadata[0]
    fields: dict[str, Any] = {"band_names": [path.stem for path in series.files], "alpha_band": None}
    for field, default_item in _BAND_FIELD_DEFAULTS.items():
        values = [getattr(metadata, field) for metadata in band_metadata]
        if all(values) or (any(values) and default_item is not None):
            fields[field] = [items[0] if items else default_item for items in values]

    assumptions = [f"The images {series.files[0].name} to {series.files[-1].name} are read as the bands of one cube."]
    if series.wavelength_unit and "wavelengths" not in fields:
        fields.update(wavelengths=series.numbers, wavelength_units=series.wavelength_unit, fwhm=None)
        assumptions.append(f"The wavelengths are parsed from the file names, in {series.wavelength_unit}.")
    if not series.wavelength_unit and (gaps := _list_missing_numbers(series)):
        assumptions.append(f"The directory has no image of {format_index_ranges('band', gaps)}.")
    if ignored_images := series.ignored_images:
        assumptions.append(
            f"Ignored: {format_count(len(ignored_images), 'other image')}, such as {ignored_images[0].name}."
        )
    shape = (len(series.files), *first_image.shape[1:])
    metadata = build_stack_metadata(first_image, shape, format=f"{first_image.format} series", **fields)
    return replace(metadata, assumptions=tuple(assumptions))


def _list_missing_numbers(series: BandSeries) -> list[int]:
    """Return the band numbers that the series skips, unless it skips more numbers than it has."""
    first_number, last_number = int(series.numbers[0]), int(series.numbers[-1])
    if last_number - first_number >= 2 * len(series.numbers):
        return []
    return sorted(set(range(first_number, last_number)) - set(map(int, series.numbers)))


def _check_correlation(array: StoredArray, series: BandSeries) -> None:
    """Raise `InputError` if consecutive images of the (bands, rows, cols) `array` show different scenes."""
    band_count, row_count, col_count = array.shape
    row_edges, col_edges = (
        np.unique(np.linspace(0, size, _THUMBNAIL_SIZE + 1, dtype=int)) for size in (row_count, col_count)
    )
    thumbnails = np.empty((band_count, len(row_edges) - 1, len(col_edges) - 1))
    for band, cell_row in np.ndindex(thumbnails.shape[:2]):
        strip = array[band : band + 1, row_edges[cell_row] : row_edges[cell_row + 1], :][0]
        column_means = np.where(np.isfinite(strip), strip, 0).mean(0, np.float64)
        thumbnails[band, cell_row] = np.add.reduceat(column_means, col_edges[:-1]) / np.diff(col_edges)
    vectors = thumbnails.reshape(band_count, -1)
    vectors = vectors[np.ptp(vectors, 1) > 0]
    vectors -= vectors.mean(1, keepdims=True)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    correlations = abs((vectors[1:] * vectors[:-1]).sum(1))
    if correlations.size and np.median(correlations) < _MIN_CORRELATION:
        raise InputError(
            f"the images in {series.directory} appear to be separate scenes: consecutive ones are not correlated. "
            f"If they are the bands of one cube, give them names such as band_1{series.files[0].suffix}."
        )
