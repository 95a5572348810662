"""Hyperion's Level 1 GeoTIFF products: one file per band, and an MTL file that lists them."""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hsiclean.core.formatting import format_index_ranges
from hsiclean.errors import InputError
from hsiclean.io.common.axes import BANDS_FIRST
from hsiclean.io.common.base import ArrayReader
from hsiclean.io.common.raw import read_first_bytes
from hsiclean.io.metadata.spectral import parse_number_list

_MTL_NAME = re.compile(r"EO1H.*?_MTL.*\.txt", re.IGNORECASE)
_RENAMED_MTL_NAME = re.compile(r"MTL.*\.txt$", re.IGNORECASE)
_BAND_FILE_NAME = re.compile(r"EO1H.*?_B\d{3}(_.*)?\.tiff?", re.IGNORECASE)
_MAX_MTL_BYTES = 1 << 20  # bounds what is read of a file that only has the name of an MTL file

# Band numbers start at 1.
_BAND_COUNT = 242
_LAST_VNIR_BAND = 70
_CALIBRATED_BANDS = {*range(8, 58), *range(77, 225)}
# The product includes no wavelengths. These are the knots of a linear interpolation by band number, which gives the
# other bands to within 0.03 nm.
_WAVELENGTH_KNOTS_NM = {
    **{1: 356.37, 70: 1058.05, 71: 852.0, 85: 993.25, 86: 1003.37, 87: 1013.37, 96: 1104.26},
    **{97: 1114.26, 98: 1124.35, 107: 1215.24, 108: 1225.24, 117: 1316.12, 118: 1326.12, 127: 1417.0},
    **{128: 1427.0, 138: 1527.98, 139: 1537.98, 148: 1628.87, 149: 1638.86, 158: 1729.75, 159: 1739.75},
    **{168: 1830.63, 169: 1840.63, 179: 1941.61, 180: 1951.61, 189: 2042.49, 190: 2052.49, 199: 2143.38},
    **{200: 2153.38, 209: 2244.26, 210: 2254.26, 220: 2355.24, 221: 2365.24, 230: 2456.12, 231: 2466.12},
    **{240: 2557.01, 241: 2567.0, 242: 2577.1},
}
_FWHM_KNOTS_NM = {
    **{1: 11.35, 13: 11.35, 15: 11.32, 18: 11.16, 25: 10.53, 27: 10.39, 29: 10.29},
    **{31: 10.26, 33: 10.31, 38: 10.64, 41: 10.71, 42: 10.77, 46: 11.18, 47: 11.24},
    **{55: 11.31, 70: 11.31, 71: 11.17, 90: 11.17, 97: 11.09, 108: 10.89, 118: 10.82},
    **{125: 10.92, 130: 11.07, 142: 11.54, 147: 11.7, 152: 11.8, 157: 11.82, 164: 11.68},
    **{175: 11.19, 180: 11.01, 184: 10.93, 192: 10.88, 211: 10.45, 215: 10.42, 242: 10.42},
}


def is_mtl_file(path: Path) -> bool:
    """Return whether `path` is a Hyperion MTL file, by its name or, since it may have been renamed, by its content."""
    if _MTL_NAME.fullmatch(path.name):
        return True
    return bool(_RENAMED_MTL_NAME.search(path.name)) and "SCALING_FACTOR_SWIR" in _read_mtl_entries(path)


def is_band_file(path: Path) -> bool:
    """Return whether `path` has the name of a Hyperion band file."""
    return bool(_BAND_FILE_NAME.fullmatch(path.name))


def get_scene_name(mtl_path: Path) -> str:
    """Return the stem of the MTL file's name, without "MTL"."""
    return re.sub(r"_?MTL", "", mtl_path.stem, flags=re.IGNORECASE) or mtl_path.stem


def list_band_files(mtl_path: Path) -> dict[int, Path]:
    """Return the files that the MTL file lists, by band number, whether or not they exist.

    Names are matched without regard to case, which extraction from an archive may have changed.
    """
    entries = _read_mtl_entries(mtl_path)
    file_names = {}
    for band_number in range(1, _BAND_COUNT + 1):
        key = f"BAND{band_number}_FILE_NAME"
        if key in entries:
            file_names[band_number] = Path(entries[key]).name
    if not file_names:
        return {}
    directory = mtl_path.parent
    siblings = {path.name.lower(): path for path in directory.iterdir()}
    return {band_number: siblings.get(name.lower(), directory / name) for band_number, name in file_names.items()}


def open_hyperion(mtl_path: Path, resources: ExitStack) -> ArrayReader:
    """Open the band files of an MTL file as one cube. Only the files of uncalibrated bands may be missing."""
    from hsiclean.io.gdal.reader import GdalReader
    from hsiclean.io.gdal.stacks import ImageStack, build_stack_metadata, check_band_files

    listed_files = list_band_files(mtl_path)
    if not listed_files:
        raise InputError(f"{mtl_path} lacks the BANDn_FILE_NAME entries. Download it again.")
    vnir_scale = 1 / _read_scaling_factor(mtl_path, "VNIR")
    swir_scale = 1 / _read_scaling_factor(mtl_path, "SWIR")
    existing_files = {band_number: path for band_number, path in listed_files.items() if path.is_file()}
    missing_bands = listed_files.keys() - existing_files.keys()
    missing_required_bands = sorted(missing_bands & _CALIBRATED_BANDS if existing_files else missing_bands)
    if missing_required_bands:
        raise InputError(
            f"{mtl_path} lacks the files of {format_index_ranges('band', missing_required_bands)}, such as "
            f"{listed_files[missing_required_bands[0]].name}. Put the product's files in one directory."
        )

    with GdalReader(next(iter(existing_files.values())), 1, ExitStack()) as reader:
        band_metadata = reader.metadata
    check_band_files(existing_files.values(), band_metadata)
    band_numbers = list(listed_files)
    metadata = build_stack_metadata(
        band_metadata,
        (len(band_numbers), *band_metadata.shape[1:]),
        format="Hyperion, GeoTIFF",
        nodata=0 if band_metadata.nodata is None else band_metadata.nodata,
        wavelengths=_interpolate_knots(_WAVELENGTH_KNOTS_NM, band_numbers),
        fwhm=_interpolate_knots(_FWHM_KNOTS_NM, band_numbers),
        wavelength_units="Nanometers",
        good_bands=[number in _CALIBRATED_BANDS for number in band_numbers],
        scales=[vnir_scale if number <= _LAST_VNIR_BAND else swir_scale for number in band_numbers],
        band_units=["W m-2 sr-1 um-1"] * len(band_numbers),
    )
    if missing_bands:
        metadata = metadata.add_assumptions(
            f"The files of the uncalibrated {format_index_ranges('band', missing_bands)} are missing, "
            "and are read as no-data."
        )
    sources = [str(existing_files[number].absolute()) if number in existing_files else None for number in band_numbers]
    stack = ImageStack(sources, band_metadata)
    return ArrayReader(mtl_path, (mtl_path, *existing_files.values()), metadata, stack, BANDS_FIRST, resources)


def _read_mtl_entries(mtl_path: Path) -> dict[str, str]:
    """Return the `KEY = VALUE` pairs, with keys in upper case and values unquoted."""
    if not mtl_path.is_file():
        return {}
    text = read_first_bytes(mtl_path, _MAX_MTL_BYTES).decode("utf-8-sig", "replace")
    return {key.upper(): value.strip('" \t') for key, value in re.findall(r"(\w+)[ \t]*=([^\r\n]*)", text)}


def _read_scaling_factor(mtl_path: Path, detector: str) -> float:
    """Return the divisor that converts the detector's digital numbers to radiance."""
    key = f"SCALING_FACTOR_{detector}"
    values = parse_number_list(_read_mtl_entries(mtl_path).get(key, ""))
    if not (len(values) == 1 and values[0] > 0):
        raise InputError(f"{mtl_path} lacks a positive {key}. Download it again.")
    return values[0]


def _interpolate_knots(knots: dict[int, float], band_numbers: list[int]) -> np.ndarray:
    return np.interp(band_numbers, list(knots), list(knots.values())).round(2)
