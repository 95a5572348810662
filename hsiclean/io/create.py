"""Creation of an output raster in the format that its suffix or `--format` selects."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hsiclean.core.atomic_write import Staging
from hsiclean.errors import OutputError, require_extra
from hsiclean.io.common.axes import BANDS_FIRST
from hsiclean.io.common.base import Reader, Writer, translate_write_errors
from hsiclean.io.common.limits import check_cube_limits
from hsiclean.io.common.paths import NETCDF_SUFFIXES, check_local_path
from hsiclean.io.envi.raster import EnviWriter
from hsiclean.io.metadata.fields import Metadata, is_same_number
from hsiclean.io.npy import NPY_FORMAT, NpyWriter
from hsiclean.io.output_formats import OutputFormat, resolve_output_format
from hsiclean.io.subset import SubsetReader

if TYPE_CHECKING:
    from hsiclean.io.hdf5.copy_writer import ContainerCopyWriter
    from hsiclean.io.hdf5.reader import ContainerReader

# The maximum size of a cube in a new MAT file of version 5. A memory budget, since that version is read as a whole.
MAX_MAT_V5_BYTES = 512 << 20
# For an output that has the format of its source, but cannot be a copy of it. The field is the output's name.
_NEW_CONTAINER_NOTES = {
    "netCDF": "{} is a new CF netCDF file, not a copy of the product, because the cube's size, data type or no-data "
    "value differs.",
    "Zarr": "{} is a new store with only the cube and its coordinates, not a copy of the input, because the cube's "
    "size, data type, no-data value or encoding differs.",
}


def create_raster(
    path: Path,
    metadata: Metadata,
    staging: Staging,
    *,
    output_format: OutputFormat | None = None,
    threads: int = 1,
    source: Reader | None = None,
    keep_swath: bool = False,
    geometry_only: bool = False,
    footprint_fill: int | None = None,
    max_mat_v5_bytes: int = MAX_MAT_V5_BYTES,
) -> Writer:
    """Create a writer for an output cube. All validation that needs no pixel data is done here.

    Parameters
    ----------
    path : path of the output.
    metadata : metadata of the windows that will be written.
    staging : the transaction that holds the output under a temporary name, and commits it atomically.
    output_format : a result of `resolve_output_format`. The default is the format that the suffix of `path` selects.
    threads : maximum number of encoding threads.
    source : the cube that the output is derived from. A container is copied with its cube replaced, the other
        variables of a MAT file are retained, and a swath is orthorectified with its lookup table.
    keep_swath : write in sensor geometry even if `source` has a lookup table.
    geometry_only : use only the geolocation and lookup table of `source`, and copy none of its other contents.
    footprint_fill : value of the orthorectified pixels outside the swath's footprint. The default is the no-data value.
    max_mat_v5_bytes : a larger cube is written to a MAT file in version 7.3.
    """
    path = Path(path)
    check_local_path(path, OutputError)
    output_format = output_format or resolve_output_format(path)
    check_cube_limits(path, metadata.shape, metadata.dtype, OutputError)
    template = None if geometry_only else _unwrap_subset(source)
    container_source = _get_compatible_container(path, output_format, template)
    with translate_write_errors(path), ExitStack() as cleanup_on_error:
        resources = cleanup_on_error.enter_context(ExitStack())
        writer: Writer
        if container_source and _can_copy_container(container_source, metadata, output_format):
            writer_type = _get_copy_writer_type(output_format)
            writer = writer_type(path, metadata, container_source, staging, threads, resources)
        elif path.suffix.lower() == ".he5" and not geometry_only:
            raise OutputError(
                f"{path} can only be a copy of an HDF5 input, with the same size, bands, data type and no-data value. "
                "Write a .nc or a .tif instead."
            )
        elif source and source.lookup_table and not keep_swath:
            from hsiclean.io.glt import OrthorectifyingWriter

            def create_map_writer(map_metadata: Metadata) -> Writer:
                return create_raster(
                    path, map_metadata, staging, output_format=output_format, threads=threads, geometry_only=True
                )

            writer = OrthorectifyingWriter(
                path, metadata, source.lookup_table, footprint_fill, create_map_writer, threads, resources
            )
        elif output_format.driver != "MAT":
            writer = _create_format_writer(path, output_format, metadata, staging, threads, source, resources)
        else:
            from hsiclean.io.mat.writer import create_mat_writer

            writer = create_mat_writer(path, metadata, template, staging, resources, max_mat_v5_bytes)
        if container_source and not writer.copies_source:
            writer.notes.append(_NEW_CONTAINER_NOTES[output_format.driver].format(path.name))
        if template and template.other_variables and not writer.copies_source:
            writer.notes.append(f"These variables are not copied to the output: {', '.join(template.other_variables)}.")
        cleanup_on_error.pop_all()
    return writer


def _unwrap_subset(reader: Reader | None) -> Reader | None:
    return reader.parent if isinstance(reader, SubsetReader) else reader


def _create_format_writer(
    path: Path,
    output_format: OutputFormat,
    metadata: Metadata,
    staging: Staging,
    threads: int,
    source: Reader | None,
    resources: ExitStack,
) -> Writer:
    """Create the writer for a new file in any format but MAT. `source` supplies the geolocation and the axis order."""
    if output_format.driver == "ENVI":
        envi_metadata = replace(metadata, interleave=output_format.interleave or metadata.interleave)
        return EnviWriter(path, envi_metadata, staging, resources)
    if output_format.driver == "GeoTIFF":
        return _create_tiff_writer(path, output_format, metadata, staging, threads, resources)
    if output_format.driver == NPY_FORMAT:
        npy_source = _unwrap_subset(source) if metadata.format == NPY_FORMAT else None
        axes = npy_source.overridable_axes if npy_source else None
        return NpyWriter(path, metadata, axes or BANDS_FIRST, staging, resources)
    geolocation = source.geolocation if source else None
    if output_format.driver == "Zarr":
        require_extra("cloud", "zarr")
        from hsiclean.io.zarr.writer import ZarrWriter

        return ZarrWriter(path, metadata, geolocation, output_format.creation_options, staging, threads, resources)
    from hsiclean.io.hdf5.cf_writer import CfWriter

    return CfWriter(path, metadata, geolocation, staging, resources)


def _create_tiff_writer(
    path: Path, output_format: OutputFormat, metadata: Metadata, staging: Staging, threads: int, resources: ExitStack
) -> Writer:
    is_input_cog = metadata.tiff_structure.get("LAYOUT") == "COG"
    is_cog = is_input_cog if output_format.is_cog is None else output_format.is_cog
    if is_cog or output_format.creation_options:
        from hsiclean.io.gdal.two_pass import TwoPassTiffWriter

        return TwoPassTiffWriter(path, metadata, is_cog, output_format.creation_options, staging, threads, resources)
    from hsiclean.io.gdal.geotiff import GeoTiffWriter, reserve_tiff_paths

    return GeoTiffWriter(path, metadata, reserve_tiff_paths(path, metadata, staging), threads, resources)


def _get_compatible_container(path: Path, output_format: OutputFormat, source: Reader | None) -> ContainerReader | None:
    """Return `source` if it is a container whose format is valid for the output, and otherwise None."""
    if output_format.driver not in ("netCDF", "Zarr"):
        return None
    from hsiclean.io.hdf5.reader import ContainerReader

    if not isinstance(source, ContainerReader) or (source.container.format == "Zarr") != (
        output_format.driver == "Zarr"
    ):
        return None
    incompatible_format = "HDF5" if path.suffix.lower() in NETCDF_SUFFIXES else "netCDF-3"
    return None if source.container.format == incompatible_format else source


def _can_copy_container(source: ContainerReader, metadata: Metadata, output_format: OutputFormat) -> bool:
    """Test whether the cube that `metadata` describes can replace that of `source` in a copy of its container."""
    stored = source.metadata
    if (stored.shape, stored.dtype) != (metadata.shape, metadata.dtype) or not is_same_number(
        stored.nodata, metadata.nodata
    ):
        return False
    if output_format.driver != "Zarr":
        return True
    from hsiclean.io.zarr.copy_writer import can_copy_store

    return not output_format.creation_options and can_copy_store(source)


def _get_copy_writer_type(output_format: OutputFormat) -> type[ContainerCopyWriter]:
    if output_format.driver == "Zarr":
        from hsiclean.io.zarr.copy_writer import ZarrCopyWriter

        return ZarrCopyWriter
    from hsiclean.io.hdf5.copy_writer import ContainerCopyWriter

    return ContainerCopyWriter
