"""Helpers for the format tests. `save_envi` and `save_gdal` write their files without the code under test."""

import re

import numpy as np
import rasterio

from hsiclean.core.windows import Window
from hsiclean.io import Staging, create_raster, open_raster

ENVI_DATA_TYPE_CODES = {"u1": 1, "i2": 2, "i4": 3, "f4": 4, "f8": 5, "u2": 12, "u4": 13, "i8": 14, "u8": 15}
INTERLEAVE_AXES = {"bsq": (0, 1, 2), "bil": (1, 0, 2), "bip": (1, 2, 0)}


def make_cube(shape=(3, 5, 7), dtype="i2"):
    """Return a reproducible (bands, rows, cols) array of integers from 1 to 119, which every dtype represents."""
    return np.random.default_rng(0).integers(1, 120, shape).astype(dtype)


def get_full_window(shape):
    """Return the window that covers a cube of `shape`, (bands, rows, cols)."""
    return Window(0, 0, *shape[1:])


def save_envi(header, cube=None, extra_lines="", interleave="bsq", byte_order="<", binary=None):
    """Write a (bands, rows, cols) cube as ENVI, and return `header`. The data file defaults to the suffix .img."""
    cube = make_cube() if cube is None else cube
    band_count, row_count, col_count = cube.shape
    header.write_text(
        f"ENVI\nsamples = {col_count}\nlines = {row_count}\nbands = {band_count}\n"
        f"data type = {ENVI_DATA_TYPE_CODES[cube.dtype.str[1:]]}\n"
        f"interleave = {interleave}\nbyte order = {int(byte_order == '>')}\n{extra_lines}\n",
        encoding="utf-8",
    )
    stored_array = cube.transpose(INTERLEAVE_AXES[interleave.lower()]).astype(cube.dtype.newbyteorder(byte_order))
    (binary or header.with_suffix(".img")).write_bytes(stored_array.tobytes())
    return header


def edit_header(header, old_text, new_text):
    """Replace text that must occur in a header file, and return `header`."""
    text = header.read_text(encoding="utf-8")
    assert old_text in text
    header.write_text(text.replace(old_text, new_text), encoding="utf-8")
    return header


def save_gdal(path, cube=None, prepare=None, driver="GTiff", **options):
    """Write a (bands, rows, cols) cube with rasterio, and return `path`. `prepare(dataset)` can set metadata."""
    cube = make_cube() if cube is None else cube
    band_count, row_count, col_count = cube.shape
    with rasterio.open(path, "w", driver, col_count, row_count, band_count, dtype=cube.dtype, **options) as dataset:
        if prepare:
            prepare(dataset)
        dataset.write(cube)
    return path


def load_raster(path, variable=None):
    """Return a file's (bands, rows, cols) cube, its metadata, and its validity mask or None."""
    with open_raster(path, variable) as reader:
        window = get_full_window(reader.metadata.shape)
        return reader.read(window), reader.metadata, reader.read_mask(window)


def load_metadata(path):
    """Read the entire file, and return its metadata."""
    _, metadata, _ = load_raster(path)
    return metadata


def create_writer(path, metadata, staging, **options):
    """Call `create_raster`. A MAT file whose name ends in v73.mat gets version 7.3, whatever its size."""
    if str(path).endswith("v73.mat"):
        options["max_mat_v5_bytes"] = 0
    return create_raster(path, metadata, staging, **options)


def save_raster(path, cube, metadata, mask=None, overwrite=False, protected_paths=(), **options):
    """Write a (bands, rows, cols) cube and its validity mask with `create_raster`, and return `path`."""
    window = get_full_window(cube.shape)
    with Staging(overwrite, protected_paths) as staging, create_writer(path, metadata, staging, **options) as writer:
        writer.write(window, cube)
        if mask is not None:
            writer.write_mask(window, mask)
    return path


def convert_raster(source, target, overwrite=False):
    """Copy a raster to the format of `target`, with the source's files protected, and return `target`."""
    with open_raster(source) as reader:
        source_files = reader.files
    cube, metadata, mask = load_raster(source)
    return save_raster(target, cube, metadata, mask, overwrite, source_files)


def read_header_value(header, key):
    """Return the text of a header key without its braces, or None. This does not use hsiclean's parser."""
    match = re.search(rf"^{key} *= *(\{{[^}}]*\}}|.*)", header.read_text(encoding="utf-8"), re.MULTILINE)
    return match[1].strip("{}") if match else None


def read_header_numbers(header, key):
    """Return the list of numbers in a header key."""
    return [float(item) for item in read_header_value(header, key).split(",")]


def snapshot_directory(directory):
    """Return the contents of each file in `directory`, by name."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}
