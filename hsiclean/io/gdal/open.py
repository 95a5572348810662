"""Opening of a local raster with GDAL, with checks that prevent the file from causing network access."""

import glob
import os
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from hsiclean.errors import InputError
from hsiclean.io.common import paths
from hsiclean.io.common.deferred import DEFERRED_FILES, fetch_file, is_deferred
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.gdal.tiff_blocks import check_tiff_complete, is_tiff
from hsiclean.io.gdal_env import register_dataset, suppress_rasterio_warnings, use_gdal_env

# Drivers for web services and catalogs are excluded, so that a file cannot refer to a server.
_LOCAL_DRIVERS = [
    *("GTiff", "HFA", "JP2OpenJPEG", "NITF", "PCIDSK", "ERS", "ISIS3", "ISIS2", "PDS", "PDS4", "VICAR", "LAN"),
    *("RST", "RRASTER", "SAGA", "AAIGrid", "PNG", "JPEG", "BMP", "GIF", "PNM", "WEBP"),
]
_MAX_VRT_DEPTH = 4  # nesting limit, which also terminates a cycle of VRTs. Empirical.
_DRIVER_PROBE_BYTES = 1024  # GDAL identifies a format from this many bytes


def open_dataset(
    path: Path,
    resources: ExitStack,
    thread_count: int = 1,
    drivers: list[str] = _LOCAL_DRIVERS,
    subdataset_name: str | None = None,
    is_sparse_copy: bool = False,
) -> tuple[DatasetReader, list[Path]]:
    """Open a raster for reading.

    Parameters
    ----------
    path : the local file.
    resources : the exit stack that closes the dataset.
    thread_count : number of threads that decompress a TIFF.
    drivers : the GDAL drivers to try, unless the file is a VRT.
    subdataset_name : GDAL's name for the part of the file to open, or None for the whole file.
    is_sparse_copy : whether the file is remote, and the caller transfers the parts that GDAL reads.

    Returns
    -------
    dataset : the open dataset.
    source_files : the files that a VRT refers to, with their headers and sidecars; empty for other formats.
    """
    if not is_sparse_copy:
        _fetch_dataset_files(path)
    source_files = _validate_references(path, depth=0)
    is_vrt = bool(source_files)
    open_options = {"num_threads": str(thread_count)} if is_tiff(path) else {}
    with use_gdal_env(), suppress_rasterio_warnings():
        try:
            name = subdataset_name or str(path.absolute())
            dataset = DatasetReader(name, driver=["VRT"] if is_vrt else drivers, **open_options)
        except RasterioError as error:
            if is_tiff(path) or is_vrt or "not recognized" not in str(error):
                raise
            raise InputError(
                f"{path} is not in a supported raster format. If it is a raw ENVI binary, put its header "
                f"{path.stem}.hdr in the same directory; otherwise convert it to GeoTIFF with gdal_translate."
            ) from None
    return register_dataset(dataset, resources), source_files


def _fetch_dataset_files(path: Path) -> None:
    """Transfer `path` and the deferred files of its stem, among which a driver finds its header and sidecars."""
    # Identifying the format has already extracted an archive's member. A TIFF's sidecars were extracted with it.
    if is_deferred(path) or (DEFERRED_FILES and not is_tiff(path)):
        for sibling in path.parent.glob(f"{glob.escape(path.stem)}.*"):
            fetch_file(sibling)
        fetch_file(path)


def _validate_references(path: Path, depth: int) -> list[Path]:
    """Check the sidecars and VRT sources of `path`, which GDAL would open with any driver. Return the source files."""
    for sidecar in paths.find_exclusive_sidecars(path):
        suffix = sidecar.suffix.lower()
        if suffix in (".msk", ".ovr") and not is_tiff(sidecar):
            raise InputError(f"the sidecar {sidecar} is not a TIFF. Remove it, or download it again.")
        if suffix == ".xml" and b"OVERVIEW_FILE" in sidecar.read_bytes().upper():
            raise InputError(f"the sidecar {sidecar} refers to external overviews. Remove its OVERVIEW_FILE entry.")
    if is_tiff(path):
        check_tiff_complete(path, allow_sparse=True)
        return []
    if b"<VRTDataset" not in read_first_bytes(path, _DRIVER_PROBE_BYTES):
        return []

    source_files = []
    for source in _parse_vrt_sources(path, depth):
        paths.check_local_path(source, InputError)
        if not source.is_file():
            raise InputError(f"{path} refers to {source}, which is not a local file. Convert it with gdal_translate.")
        _fetch_dataset_files(Path(os.path.normpath(source)))
        source_files += [source, *paths.find_envi_headers(source), *paths.find_sidecars(source)]
        nested_files = _validate_references(source, depth + 1)
        source_files += nested_files
        if not nested_files:  # not a VRT, so it must open with a local driver
            with use_gdal_env(), suppress_rasterio_warnings():
                DatasetReader(str(source.absolute()), driver=[*_LOCAL_DRIVERS, "ENVI"]).close()
    return source_files


def _parse_vrt_sources(path: Path, depth: int) -> set[Path]:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise OSError(str(error)) from error
    source_elements = [element for element in root.iter() if element.tag.lower().endswith("sourcefilename")]
    # The attribute subClass marks warped, derived and raw VRTs.
    has_subclass = any(key.lower() == "subclass" for element in root.iter() for key in element.attrib)
    if has_subclass or not source_elements or depth > _MAX_VRT_DEPTH:
        raise InputError(f"{path} is not a simple stack or mosaic of local files. Convert it with gdal_translate.")
    sources = set()
    for element in source_elements:
        source = Path((element.text or "").strip())
        paths.check_local_path(source, InputError)
        is_relative = any(key.lower() == "relativetovrt" and value == "1" for key, value in element.attrib.items())
        sources.add(path.parent / source if is_relative else source)
    return sources
