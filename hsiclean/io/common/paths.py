"""File name conventions: the files that belong to a dataset, and the format that a suffix selects."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from hsiclean.core.atomic_write import Staging
from hsiclean.core.urls import Source
from hsiclean.errors import InputError, OutputError
from hsiclean.io.metadata.fields import Metadata

BINARY_SUFFIXES = (".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin", ".envi")  # of ENVI data files
TIFF_SUFFIXES = (".tif", ".tiff")
NETCDF_SUFFIXES = (".nc", ".nc4")
CONTAINER_SUFFIXES = (*NETCDF_SUFFIXES, ".h5", ".hdf5", ".he5")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_FORMATS_BY_SUFFIX = {".mat": "MAT", ".npy": "NumPy", ".zarr": "Zarr"}
# A directory search accepts these files as cubes even if they have no header or label.
CUBE_SUFFIXES = (
    *TIFF_SUFFIXES,
    *CONTAINER_SUFFIXES,
    *(".mat", ".npy", ".jp2", ".ntf", ".nitf", ".pix", ".cub", ".qub", ".ers", ".lan", ".vrt", ".img"),
    *(".geotiff", ".j2k", ".jpeg2000"),
)
# Sidecars that append to the image's full name (scene.tif.ovr), and those that append to its stem (scene.tfw).
_NAME_SIDECAR_SUFFIXES = (".aux.xml", ".msk", ".ovr", ".msk.ovr", ".aux", ".enp")
_STEM_SIDECAR_SUFFIXES = (".aux", ".sta", ".prj", ".tfw", ".tifw", ".wld", ".rpb", "_rpc.txt", ".imd", ".rrd")
_NON_BINARY_SUFFIXES = {
    *_NAME_SIDECAR_SUFFIXES,
    *_STEM_SIDECAR_SUFFIXES,
    *TIFF_SUFFIXES,
    *CONTAINER_SUFFIXES,
    *(".hdr", ".xml", ".txt", ".json", ".html", ".csv", ".log", ".lbl"),
    *(".png", ".jpg", ".jpeg", ".mat", ".npy", ".jp2", ".vrt", ".bmp", ".geotiff", ".j2k", ".jpeg2000"),
}
# A scheme has at least two characters, so that a Windows drive letter does not match.
_URL_PATTERN = re.compile(r"[A-Za-z][\w+.-]+:[/\\]")
_GDAL_VIRTUAL_PATH_PATTERN = re.compile(r"/vsi\w+[/?]")


def check_local_path(path: Path, error_type: type[InputError | OutputError]) -> None:
    """Raise `error_type` if `path` is a URL or a GDAL virtual path, or resolves to a virtual path."""
    if (
        _URL_PATTERN.match(str(path))
        or _GDAL_VIRTUAL_PATH_PATTERN.match(str(path))
        or _GDAL_VIRTUAL_PATH_PATTERN.match(os.path.realpath(path))
    ):
        raise error_type(
            f"{path} is a URL or a GDAL virtual path, but this use supports local files only. Specify one."
        )


def check_file_exists(path: Path) -> None:
    """Raise `InputError` unless `path` is a regular file."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Check the path.")


def find_existing_files(directory: Path, stem: str, suffixes: Iterable[str]) -> list[Path]:
    """Return the distinct files in `directory` that are named `stem` plus one of `suffixes`, as is or in upper case."""
    matches: list[Path] = []
    for suffix in suffixes:
        for path in (directory / (stem + suffix), directory / (stem + suffix.upper())):
            # Unlike Path.is_file, os.path.isfile does not raise an error for a name that is too long.
            if os.path.isfile(path) and not any(map(path.samefile, matches)):  # noqa: PTH113
                matches.append(path)
    return matches


def find_exclusive_sidecars(image: Path) -> list[Path]:
    """Return the existing sidecars that contain the full name of `image`, and so cannot belong to another file."""
    return find_existing_files(image.parent, image.name, _NAME_SIDECAR_SUFFIXES)


def find_sidecars(image: Path) -> list[Path]:
    """Return all existing sidecars of `image`."""
    return find_exclusive_sidecars(image) + find_existing_files(image.parent, image.stem, _STEM_SIDECAR_SUFFIXES)


def find_stale_sidecars(image: Path, output_paths: tuple[Path, ...]) -> list[Path]:
    """Return the existing files, other than `output_paths`, that readers would apply to a newly written `image`."""
    sidecars = find_exclusive_sidecars(image) + find_existing_files(image.parent, image.name, [".hdr"])
    if image.exists():
        # A sidecar that is named after the stem may belong to any other raster with that stem.
        rasters_with_stem = find_existing_files(image.parent, image.stem, ("", *BINARY_SUFFIXES, *CUBE_SUFFIXES))
        if len(rasters_with_stem) == 1:
            sidecars += find_existing_files(image.parent, image.stem, _STEM_SIDECAR_SUFFIXES)
    return [path for path in dict.fromkeys(sidecars) if path not in output_paths]


def schedule_stale_sidecar_removal(image: Path, output_paths: tuple[Path, ...], staging: Staging) -> None:
    """Make `staging` delete the stale sidecars of `image` when it commits `output_paths`."""
    for sidecar in find_stale_sidecars(image, output_paths):
        staging.schedule_removal(sidecar)


def get_mask_path(image: Path) -> Path:
    """Return the path of GDAL's mask sidecar for `image`."""
    return image.with_name(image.name + ".msk")


def find_envi_headers(binary: Path) -> list[Path]:
    """Return the existing headers that may describe `binary`: scene.img.hdr first, then scene.hdr."""
    stems = dict.fromkeys([binary.name, binary.stem])
    return [header for stem in stems for header in find_existing_files(binary.parent, stem, [".hdr"])]


def _can_describe_binary(header: Path, binary: Path) -> bool:
    """Test whether `header` applies to `binary`. A header named scene.img.hdr takes precedence over scene.hdr."""
    if not can_be_envi_binary(binary):
        return False
    return binary.name == header.stem or not find_existing_files(binary.parent, binary.name, [".hdr"])


def find_default_envi_binaries(header: Path) -> list[Path]:
    """Return the existing data files of `header` that have no suffix, or else one of `BINARY_SUFFIXES`."""
    candidates = find_existing_files(header.parent, header.stem, [""])
    if not candidates:
        candidates = find_existing_files(header.parent, header.stem, BINARY_SUFFIXES)
    return [path for path in candidates if _can_describe_binary(header, path)]


def find_envi_binaries(header: Path) -> list[Path]:
    """Return the existing data files of `header`: those with a default name, or else those with any suffix."""
    if default_binaries := find_default_envi_binaries(header):
        return default_binaries
    return [
        path
        for path in sorted(header.parent.iterdir())
        if path.stem == header.stem and path.is_file() and _can_describe_binary(header, path)
    ]


def find_header_images(header: Path) -> list[Path]:
    """Return the ENVI data files of `header`, or else the rasters in other formats that it may describe."""
    return find_envi_binaries(header) or find_existing_files(header.parent, header.stem, ("", *CUBE_SUFFIXES))


def can_be_envi_binary(path: Path) -> bool:
    """Test whether the suffix of `path` allows it to be an ENVI data file."""
    return path.suffix.lower() not in _NON_BINARY_SUFFIXES and not is_archive_name(path.name)


def is_archive_name(name: str) -> bool:
    """Test whether a file name ends with one of `ARCHIVE_SUFFIXES`."""
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def remove_archive_suffix(name: str) -> str:
    """Return the name of the directory, or of the single file, that an archive named `name` stands for."""
    suffix = next((suffix for suffix in (*ARCHIVE_SUFFIXES, ".gz", ".bz2", ".xz") if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)]


def has_named_variables(path: Source) -> bool:
    """Test whether the suffix of `path` denotes a format with named variables: MAT, netCDF, HDF5 or Zarr."""
    return path.suffix.lower() in (".mat", ".zarr", *CONTAINER_SUFFIXES)


def get_interleave_from_suffix(binary: Path) -> str | None:
    """Return "bsq", "bil" or "bip" if that is the suffix of `binary`, and otherwise None."""
    suffix = binary.suffix.lower()
    return suffix[1:] if suffix in (".bsq", ".bil", ".bip") else None


def infer_output_format(path: Path) -> str:
    """Return "GeoTIFF", "MAT", "NumPy", "Zarr", "netCDF" or "ENVI" for the suffix of `path`. Others are an error."""
    check_local_path(path, OutputError)
    suffix = path.suffix.lower()
    if suffix in TIFF_SUFFIXES:
        return "GeoTIFF"
    if suffix in _FORMATS_BY_SUFFIX:
        return _FORMATS_BY_SUFFIX[suffix]
    if suffix in CONTAINER_SUFFIXES:
        return "netCDF"
    if suffix in (".hdr", *BINARY_SUFFIXES):
        return "ENVI"
    raise OutputError(
        f"cannot infer the output format from the name {path}. "
        "Use the suffix .hdr or .img (ENVI), .tif, .nc, .zarr, .mat or .npy."
    )


def get_envi_output_paths(path: Path) -> tuple[Path, Path]:
    """Return the data file and the header of an ENVI output, where `path` is either of them."""
    if path.suffix.lower() != ".hdr":
        return path, path.with_suffix(".hdr")
    binary = path.with_suffix("")
    if binary.suffix.lower() not in BINARY_SUFFIXES:
        binary = path.with_suffix(".img")
    return binary, path


def get_output_paths(path: Path, metadata: Metadata | None = None) -> tuple[Path, ...]:
    """Return the files that an output named `path` consists of.

    The presence of the last file marks the output as complete. A mask sidecar is listed only if `metadata` needs one.
    """
    path = Path(path)
    output_format = infer_output_format(path)
    output_paths = get_envi_output_paths(path) if output_format == "ENVI" else (path,)
    if metadata and metadata.has_mask:
        is_per_band_tiff_mask = output_format == "GeoTIFF" and metadata.mask_kind == "per band"
        if output_format in ("ENVI", "NumPy") or is_per_band_tiff_mask:
            return (get_mask_path(output_paths[0]), *output_paths)
    return output_paths
