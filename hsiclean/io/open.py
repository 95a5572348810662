"""Format detection and opening of input rasters. A format's libraries are imported only when that format is used."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hsiclean.core.urls import SourceName, parse_source
from hsiclean.errors import InputError, UsageError
from hsiclean.io.common import paths
from hsiclean.io.common.arrays import AxisOrder
from hsiclean.io.common.axes import parse_axes
from hsiclean.io.common.base import Reader, translate_read_errors
from hsiclean.io.common.deferred import is_deferred
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.discovery import find_single_scene
from hsiclean.io.envi.entries import UNUSED_LIST_NOTE
from hsiclean.io.envi.header_text import read_header
from hsiclean.io.envi.keys import fill_band_fields_from_envi_keys, has_raw_data_offset, interpret_sidecar_header
from hsiclean.io.envi.raster import EnviReader
from hsiclean.io.gdal.pages import find_cube_pages
from hsiclean.io.gdal.tiff_blocks import check_tiff_complete, is_tiff
from hsiclean.io.hdf5.open import HDF5_SIGNATURE, is_hdf5
from hsiclean.io.metadata.spectral import fill_spectral_fields_from_tags
from hsiclean.io.npy import open_npy
from hsiclean.io.products import dlr, hyperion, labels
from hsiclean.io.sources.resolve import (
    create_zarr_store,
    fetch_auxiliary_files,
    get_archive_file,
    list_scene_directories,
    report_failed_transfers,
    resolve_source,
)
from hsiclean.io.zarr.detection import is_zarr_store

# HDF5, which includes netCDF-4, and the three versions of netCDF classic.
_CONTAINER_SIGNATURES = (HDF5_SIGNATURE, b"CDF\x01", b"CDF\x02", b"CDF\x05")
# Formats with an embedded header that GDAL reads.
_GDAL_FORMAT_SIGNATURES = (
    b"EHFA_HEADER",  # ERDAS Imagine
    b"HEAD74",  # ERDAS LAN
    b"PCIDSK  ",
    b"NITF0",
    b"NSIF0",
    b"\0\0\0\x0cjP  ",  # JPEG 2000
    b"\x89PNG",
    b"PDS_VERSION_ID",
    b"CCSD3Z",  # PDS or ISIS2 with an SFDU label
    b"LBLSIZE",  # VICAR
    b"Object = Isis",  # ISIS3
)
_HDF4_SIGNATURE = b"\x0e\x03\x13\x01"
_SIGNATURE_BYTES = 16  # covers the longest signature above
_UNSUPPORTED_ARCHIVE_SUFFIXES = (".7z", ".rar", ".tar.zst")


class _OpenOptions(NamedTuple):
    """The options of `open_raster`, with `axes` parsed."""

    variable: str | None
    axes: AxisOrder | None
    threads: int
    allow_2d: bool


def open_raster(
    path: SourceName, variable: str | None = None, *, axes: str | None = None, threads: int = 1, allow_2d: bool = False
) -> Reader:
    """Open a cube for reading by window.

    Parameters
    ----------
    path : a raster or a container; a header, label or metadata file that describes one; or a product's directory
        or archive. A `str` may also be a URL or a GDAL virtual path.
    variable : name of the cube in a MAT, netCDF or HDF5 file that contains several.
    axes : axis order of an array that declares none, such as "rows,cols,bands".
    threads : maximum number of decoding threads.
    allow_2d : accept a MAT file's only two-dimensional variable as a single-band image, as is needed for a mask.
    """
    source = parse_source(path)
    axis_order = None if axes is None else parse_axes(axes)
    options = _OpenOptions(variable, axis_order, threads, allow_2d)
    with ExitStack() as cleanup_on_error:
        resources = cleanup_on_error.enter_context(ExitStack())
        with translate_read_errors(source):
            local_path = resolve_source(source, resources)
        with report_failed_transfers(local_path), translate_read_errors(local_path):
            reader = _open_local_path(local_path, options, resources)
        metadata = fill_band_fields_from_envi_keys(reader.metadata)
        metadata = fill_spectral_fields_from_tags(metadata)
        if reader.path != local_path and local_path.is_dir():
            metadata = metadata.add_assumptions(
                f"The input {_describe_directory(local_path)} resolves to {reader.path.name}."
            )
        if axes is not None and reader.overridable_axes is None:
            metadata = metadata.add_assumptions("The file declares its axis order, so --axes is ignored.")
        reader.metadata = metadata.add_assumptions(*metadata.get_wavelength_assumptions())
        cleanup_on_error.pop_all()
    return reader


def _open_local_path(path: Path, options: _OpenOptions, resources: ExitStack) -> Reader:
    """Open a file, or the only scene of a directory. Either may be in the mirror of an archive or a URL."""
    scene_path = path
    if path.is_dir() and not is_zarr_store(path):
        scene_path = find_single_scene(list_scene_directories(path, resources), _describe_directory(path))
    fetch_auxiliary_files(scene_path)
    reader = _open_product(scene_path, options, resources)
    reader.source_path = path
    if archive_file := get_archive_file(scene_path):
        reader.files = (*reader.files, archive_file)
    return reader


def _describe_directory(path: Path) -> str:
    return "archive" if get_archive_file(path) else "directory"


def _open_product(path: Path, options: _OpenOptions, resources: ExitStack) -> Reader:
    """Open a file, together with the metadata file of its Hyperion, EnMAP or DESIS product if it has one."""
    if is_zarr_store(path):
        from hsiclean.io.zarr.reader import open_zarr

        return open_zarr(
            path, options.variable, options.axes, options.threads, resources, create_remote_store=create_zarr_store
        )
    if path.is_dir():
        from hsiclean.io.products.band_directory import open_band_directory

        _reject_variable_option(path, options)
        return open_band_directory(path, resources)
    paths.check_file_exists(path)
    if hyperion.is_mtl_file(path):
        _reject_variable_option(path, options)
        return hyperion.open_hyperion(path, resources)
    if dlr.is_metadata_file(path):
        path = dlr.find_single_image(path)
    reader = _open_file(path, options, resources)
    image = reader.files[0] if isinstance(reader, EnviReader) else reader.path
    if metadata_file := dlr.find_metadata_file(image):
        reader.files = (*reader.files, metadata_file)
        # An hsiclean output that has its input's name already contains all product metadata that is still valid.
        if not reader.metadata.provenance:
            reader.metadata = dlr.merge_xml_metadata(reader.metadata, image, metadata_file)
    elif hyperion.is_band_file(image):
        reader.metadata = reader.metadata.add_assumptions(
            "This file is one band of a Hyperion product. Open the MTL file to read all bands."
        )
    return reader


def _reject_variable_option(path: Path, options: _OpenOptions) -> None:
    if options.variable is not None:
        raise UsageError(
            f"--variable selects a cube in a MAT, netCDF or HDF5 file, or a Zarr store, but {path} has another format. "
            f"Omit --variable {options.variable}."
        )


def _open_file(path: Path, options: _OpenOptions, resources: ExitStack) -> Reader:
    """Open an image or an ENVI header."""
    is_header = path.suffix.lower() == ".hdr"
    images = paths.find_header_images(path) if is_header else [path]
    image = images[0] if len(images) == 1 else path
    signature = read_first_bytes(image, _SIGNATURE_BYTES)
    if not signature and image == path:
        raise InputError(f"{path} is empty. Download or copy it again.")
    headers = [path] if is_header else paths.find_envi_headers(path)
    # If a header has no unique image, `image` is the header itself, and `EnviReader` resolves or reports that.
    if headers and (image == headers[0] or _is_envi_binary(image, signature, headers[0])):
        _reject_variable_option(path, options)
        envi_reader = EnviReader(path, resources)
        if label := labels.find_label_file(envi_reader.files[0]):
            envi_reader.metadata = labels.merge_label_metadata(envi_reader.metadata, label)
            envi_reader.files = (*envi_reader.files, label)
        return envi_reader
    reader = _open_self_describing_file(image, signature, options, resources)
    _merge_sidecar_header(reader)
    if reader.metadata.format in ("PDS", "PDS4", "ISIS2", "ISIS3"):
        reader.metadata = labels.merge_label_metadata(reader.metadata, reader.path)
    return reader


def _is_envi_binary(image: Path, signature: bytes, header: Path) -> bool:
    """Test whether `image` is the raw data file of `header`. ENVI also writes headers for files in other formats."""
    if not paths.can_be_envi_binary(image):
        return False
    if signature.startswith((*_CONTAINER_SIGNATURES, *_GDAL_FORMAT_SIGNATURES)):
        with suppress(InputError):
            return has_raw_data_offset(read_header(header))
        return False
    # Raw data can start with the four-byte TIFF signature by chance, but not with a valid image file directory.
    with suppress(OSError):
        return not (is_tiff(image) and check_tiff_complete(image, allow_sparse=True))
    return True


def _open_self_describing_file(path: Path, signature: bytes, options: _OpenOptions, resources: ExitStack) -> Reader:
    """Open a file in any format other than ENVI. `signature` holds its first bytes."""
    suffix = path.suffix.lower()
    if suffix == ".mat":
        from hsiclean.io.mat.reader import MatReader

        return MatReader(path, options.variable, options.axes, options.allow_2d, resources)
    if signature.startswith(_CONTAINER_SIGNATURES) or (suffix in paths.CONTAINER_SUFFIXES and is_hdf5(path)):
        from hsiclean.io.hdf5.block_cache import DEFAULT_CACHE_LIMITS, REMOTE_CACHE_LIMITS
        from hsiclean.io.hdf5.reader import ContainerReader
        from hsiclean.io.products.containers import CONTAINER_PRODUCTS

        cache_limits = REMOTE_CACHE_LIMITS if is_deferred(path) else DEFAULT_CACHE_LIMITS
        return ContainerReader(
            path, CONTAINER_PRODUCTS, options.variable, options.axes, options.threads, resources, cache_limits
        )
    if signature.startswith(_HDF4_SIGNATURE):
        raise InputError(f"{path} is HDF4, which is not supported. Convert it with h4toh5, or download a GeoTIFF.")
    if path.name.lower().endswith(_UNSUPPORTED_ARCHIVE_SUFFIXES):
        raise InputError(
            f"{path} is an archive other than zip or tar. Extract it, and specify the product's directory."
        )
    if suffix in paths.CONTAINER_SUFFIXES:
        raise InputError(
            f"{path} is neither netCDF nor HDF5. If it is a login page or a partial download, download it again."
        )
    _reject_variable_option(path, options)
    if suffix == ".npy":
        return open_npy(path, options.axes, resources)
    detached_label = None if signature.startswith(_GDAL_FORMAT_SIGNATURES) else labels.find_label_file(path)
    return _open_with_gdal(detached_label or path, options, resources)


def _open_with_gdal(path: Path, options: _OpenOptions, resources: ExitStack) -> Reader:
    from hsiclean.io.gdal.reader import GdalReader

    pages = find_cube_pages(path) if is_tiff(path) else None
    if pages and pages.page_count > 1:
        from hsiclean.io.gdal.stacks import open_page_stack

        return open_page_stack(path, pages, options.axes, resources)
    reader = GdalReader(labels.prepare_label_for_gdal(path, resources), options.threads, resources, pages)
    # GDAL may have opened a rewritten copy of the label, but messages and overwrite checks need the original.
    reader.path = path
    reader.files = tuple(dict.fromkeys([path, *reader.files]))
    return reader


def _merge_sidecar_header(reader: Reader) -> None:
    """Fill the missing metadata of a file in another format from the first ENVI header that matches its shape."""
    images = [reader.path, *labels.find_opened_data_files(reader.path, reader.files)]
    for header in (header for image in images for header in paths.find_envi_headers(image)):
        with suppress(InputError):
            has_other_binary = any(binary not in images for binary in paths.find_default_envi_binaries(header))
            header_metadata = interpret_sidecar_header(read_header(header), require_non_envi_file_type=has_other_binary)
            if header_metadata is not None and header_metadata.shape == reader.metadata.shape:
                metadata = reader.metadata.fill_missing_fields(replace(header_metadata, interleave=None))
                # The header's other assumptions concern the layout of a raw data file, and do not apply.
                unused_list_notes = [note for note in header_metadata.assumptions if note.endswith(UNUSED_LIST_NOTE)]
                reader.metadata = metadata.add_assumptions(f"{header.name} describes this file.", *unused_list_notes)
                reader.files = (*reader.files, header)
                return
