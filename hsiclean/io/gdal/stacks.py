"""Cubes that are stored as one image per band: the pages of one TIFF, or separate TIFF files."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.io import DatasetReader

from hsiclean.errors import InputError
from hsiclean.io.common.arrays import AxisOrder, StoredArray, get_cube_shape, slices_to_window
from hsiclean.io.common.axes import BANDS_FIRST, validate_default_axes
from hsiclean.io.common.base import ArrayReader, translate_read_errors
from hsiclean.io.common.deferred import fetch_file, open_input_file
from hsiclean.io.common.limits import check_cube_limits
from hsiclean.io.common.raw import RawArray
from hsiclean.io.gdal.pages import CubePages
from hsiclean.io.gdal.reader import GdalReader, format_page_name
from hsiclean.io.gdal.tiff_blocks import check_tiff_complete, open_tiff
from hsiclean.io.gdal_env import suppress_rasterio_warnings, to_rasterio_window, use_gdal_env
from hsiclean.io.metadata.fields import PER_BAND_FIELDS, Metadata


class ImageStack:
    """Single-band TIFF images as one (images, rows, cols) array that supports slicing.

    An image is open only while it is read, because their number can exceed the process's limit on open files.

    Parameters
    ----------
    dataset_names : GDAL's name for each image, or None for an image of zeros.
    image_metadata : the metadata of one image, which gives the size and dtype of all.
    """

    def __init__(self, dataset_names: Sequence[str | None], image_metadata: Metadata) -> None:
        self._dataset_names = dataset_names
        self.shape = (len(dataset_names), *image_metadata.shape[1:])
        self.dtype = image_metadata.dtype

    def __getitem__(self, slices: tuple[slice, ...]) -> np.ndarray:
        window, image_indices = slices_to_window(slices, self.shape)
        images = np.zeros((len(image_indices), window.height, window.width), self.dtype)
        with use_gdal_env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"), suppress_rasterio_warnings():
            for image, index in zip(images, image_indices, strict=True):
                name = self._dataset_names[index]
                if name is not None:
                    with DatasetReader(name, driver=["GTiff"], georef_sources="NONE") as dataset:
                        dataset.read(1, window=to_rasterio_window(window), out=image)
        return images


def check_band_files(band_paths: Iterable[Path], first_band: Metadata) -> None:
    """Raise InputError if a single-band TIFF is truncated, or differs from `first_band` in size or dtype."""
    for path in band_paths:
        with translate_read_errors(path):
            check_tiff_complete(path, allow_sparse=True)
            with open_tiff(path) as tiff:
                page = tiff.pages.first
        if (page.shape, page.dtype) != (first_band.shape[1:], first_band.dtype):
            raise InputError(
                f"{path} is {page.shape} {page.dtype}, unlike the first band's file, which is "
                f"{first_band.shape[1:]} {first_band.dtype}. Download the product again."
            )


def build_stack_metadata(first_image: Metadata, shape: tuple[int, int, int], **fields: Any) -> Metadata:
    """Return the metadata of a stack of `shape`: that of `first_image` without band and mask fields, plus `fields`."""
    cleared_fields: dict[str, Any] = dict.fromkeys([*PER_BAND_FIELDS, "palette"])
    return replace(first_image, shape=shape, has_mask=False, categorical=False, **(cleared_fields | fields))


def open_page_stack(path: Path, pages: CubePages, axes: AxisOrder | None, resources: ExitStack) -> ArrayReader:
    """Open the `pages` of a TIFF as a cube. `axes` is the stored axis order; with None, each page is a band."""
    with GdalReader(path, 1, ExitStack(), pages) as first_page_reader:
        first_page = first_page_reader.metadata
        files = first_page_reader.files
    axis_order = axes or BANDS_FIRST
    stored_shape = (pages.page_count, *first_page.shape[1:])
    shape = get_cube_shape(stored_shape, axis_order)
    check_cube_limits(path, shape, first_page.dtype)

    array: StoredArray
    if pages.contiguous_data:
        file = resources.enter_context(open_input_file(path))
        array = RawArray(file, pages.contiguous_data.offset, pages.contiguous_data.dtype, stored_shape)
    else:
        fetch_file(path)
        array = ImageStack([format_page_name(path, offset) for offset in pages.ifd_offsets], first_page)

    if axis_order == BANDS_FIRST:
        # The scale and offset of the first page apply to every band.
        calibration_fields: dict[str, Any] = {}
        for name in ("scales", "offsets"):
            if values := getattr(first_page, name):
                calibration_fields[name] = values * pages.page_count
        metadata = build_stack_metadata(first_page, shape, **calibration_fields, **pages.spectral_fields)
    else:
        metadata = Metadata(shape, first_page.dtype, nodata=first_page.nodata)
    if axes is None and metadata.wavelengths is None:
        metadata = metadata.add_assumptions(validate_default_axes(array, BANDS_FIRST, path))

    # A compressed stack gives DEFLATE whatever its codec, because tifffile needs a plugin to decode LZW.
    metadata = replace(metadata, format="TIFF stack", tiff_structure={})
    reader = ArrayReader(path, files, metadata, array, axis_order, resources)
    reader.overridable_axes = axis_order
    return reader
