"""Recognition of a directory with one image per band, from the names of its files and the tags of its TIFFs.

Separate scenes, tiles and video frames are numbered too. A directory search therefore accepts a series only if its
names are explicit about bands, and plain numbers suffice only if the user names the directory as one input.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from hsiclean.errors import InputError
from hsiclean.io.calibration_names import is_reference_name
from hsiclean.io.common.paths import TIFF_SUFFIXES
from hsiclean.io.gdal.tiff_blocks import GEOTIFF_GRID_TAGS, open_tiff
from hsiclean.io.metadata.spectral import LENGTH_UNIT_PATTERN, MIN_WAVELENGTH_NM
from hsiclean.io.products import hyperion

IMAGE_SUFFIXES = (*TIFF_SUFFIXES, ".png", ".bmp", ".pgm", ".pnm", ".jpg", ".jpeg")
# Two numbered images are more often a pair, such as before and after, than a cube.
MIN_BAND_COUNT = 3

_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")
_UNIT = re.compile(rf"[ _-]?(?P<unit>{LENGTH_UNIT_PATTERN})(?![a-z])", re.IGNORECASE)
# These match the end of the text before a number. The CAVE database names its bands NAME_ms_01.png and so on.
_BAND_LABEL = re.compile(r"(band|channel|wavelength|lambda|(?<![a-z])(b|ch|wl|wvl|ms))[ _.-]*$", re.IGNORECASE)
_OTHER_LABEL = re.compile(
    r"(frame|scene|tile|patch|photo|video|shot|capture|time|date|day|year"
    r"|(?<![a-z])(t|f|x|y|z|row|col|line|scan|slice|plot|site|run|dsc|dscn|dji))s?[ _.-]*$",
    re.IGNORECASE,
)
_COMPANION_NAME = re.compile(
    r"(?<![a-z])(s?rgb|preview|quicklook|thumb(nail)?|mask|label|gt)s?(?![a-z])", re.IGNORECASE
)
# Numbers without a unit are wavelengths in nm only if they start below this, which excludes years, and end below the
# end of the short-wave infrared.
_MAX_FIRST_WAVELENGTH_NM = 1100
_MAX_WAVELENGTH_NM = 2600


class BandSeries(NamedTuple):
    """The images of a directory that are the bands of one cube."""

    files: tuple[Path, ...]  # in ascending order of `numbers`
    numbers: tuple[float, ...]  # the number in each name that identifies the band
    wavelength_unit: str | None  # the unit of `numbers`, or None if they are not wavelengths
    is_explicit: bool  # whether the names have a unit of length, or a word such as "band"
    ignored_images: tuple[Path, ...] = ()  # the directory's other images

    @property
    def directory(self) -> Path:
        return self.files[0].parent


def find_explicit_series(files: Iterable[Path], scene_images: Iterable[Path]) -> list[BandSeries]:
    """Return the series of each directory of `files` whose names are explicit, and which contains no other scene.

    `scene_images` are the files that are scenes by themselves, as every TIFF is.
    """
    scene_images_by_directory = _group_by_directory(scene_images)
    all_series = []
    for directory, images in _group_by_directory(filter(_is_image, files)).items():
        with suppress(InputError):
            series = parse_band_series(images)
            if series.is_explicit and _is_only_scene(series, scene_images_by_directory.get(directory, [])):
                all_series.append(series)
    return all_series


def find_band_directory(files: Iterable[Path], scene_images: Sequence[Path]) -> Path | None:
    """Return the directory of the only series in a tree of `files`, explicit or not, if the tree has no other scene.

    If the tree has images in one directory and no scene at all, raise `InputError` to say why they are no series.
    """
    images_by_directory = _group_by_directory(filter(_is_image, files))
    all_series = []
    for images in images_by_directory.values():
        try:
            all_series.append(parse_band_series(images))
        except InputError:
            if not scene_images and len(images_by_directory) == 1 and len(images) >= MIN_BAND_COUNT:
                raise
    return all_series[0].directory if len(all_series) == 1 and _is_only_scene(all_series[0], scene_images) else None


def parse_band_series(files: Iterable[Path]) -> BandSeries:
    """Return the series among the `files` of one directory. Raise `InputError` unless there is exactly one."""
    images = sorted(filter(_is_image, files))
    images_by_template = defaultdict(list)
    for image in images:
        if not _is_companion(image):
            images_by_template[*_NUMBER.split(image.stem.lower())[::2], image.suffix.lower()].append(image)
    groups = [group for group in images_by_template.values() if len(group) >= MIN_BAND_COUNT]
    if not groups:
        raise InputError(
            f"the directory has no scene, and fewer than {MIN_BAND_COUNT} images whose names differ only in a number. "
            "Specify a file, or name the bands band_1.png, band_2.png and so on."
        )
    if len(groups) > 1:
        raise InputError(
            f"{groups[0][0]} and {groups[1][0].name} belong to different series of images. "
            "Put the bands of each cube in a directory of their own."
        )
    series = _parse_names(groups[0])
    return series._replace(ignored_images=tuple(sorted(set(images) - set(series.files))))


def _parse_names(images: list[Path]) -> BandSeries:
    """Interpret names that differ only in their numbers."""
    tokens = [_NUMBER.split(image.stem) for image in images]  # texts at even indices, and numbers at odd ones
    candidates = []
    for index in range(1, len(tokens[0]), 2):
        numbers = [float(name_tokens[index]) for name_tokens in tokens]
        if len(set(numbers)) == 1:
            continue
        prefix, unit_match = tokens[0][index - 1], _UNIT.match(tokens[0][index + 1])
        is_explicit = bool(unit_match or _BAND_LABEL.search(prefix))
        if _OTHER_LABEL.search(prefix) and not unit_match:
            raise _create_numbering_error(images, "are numbered as separate scenes or frames")
        numbers, files = map(list, zip(*sorted(zip(numbers, images, strict=True)), strict=True))
        unit = unit_match["unit"] if unit_match else "nm" if _are_wavelengths_nm(numbers) else None
        candidates.append(BandSeries(tuple(files), tuple(numbers), unit, is_explicit))

    # A name such as band_01_400nm has both a band number and a wavelength.
    candidates.sort(key=lambda series: (series.is_explicit, series.wavelength_unit is not None), reverse=True)
    is_unique = bool(candidates) and len(set(candidates[0].numbers)) == len(images)
    if not is_unique or (len(candidates) > 1 and not candidates[0].is_explicit):
        raise _create_numbering_error(images, "are not numbered as the bands of one cube")
    series = candidates[0]
    is_consecutive = series.numbers in (tuple(range(len(images))), tuple(range(1, len(images) + 1)))
    if not (series.is_explicit or series.wavelength_unit or is_consecutive):
        raise _create_numbering_error(images, "are not numbered consecutively from 0 or 1")
    return series


def _create_numbering_error(images: list[Path], problem: str) -> InputError:
    return InputError(
        f"the images {images[0]} to {images[-1].name} {problem}. If they are the bands of one cube, give them names "
        f"such as band_1{images[0].suffix} or 450nm{images[0].suffix}."
    )


def _are_wavelengths_nm(numbers: Sequence[float]) -> bool:
    """Test whether ascending numbers without a unit are wavelengths. A step of 1 indicates a counter."""
    is_in_range = MIN_WAVELENGTH_NM <= numbers[0] <= _MAX_FIRST_WAVELENGTH_NM and numbers[-1] <= _MAX_WAVELENGTH_NM
    return is_in_range and all(next_number - number != 1 for number, next_number in pairwise(numbers))


def _is_only_scene(series: BandSeries, scene_images: Iterable[Path]) -> bool:
    """Test that all `scene_images` are bands or companions of `series`, and that its TIFFs are bands on one grid."""
    band_files = set(series.files)
    if not all(image in band_files or (_is_image(image) and _is_companion(image)) for image in scene_images):
        return False
    if series.files[0].suffix.lower() not in TIFF_SUFFIXES:
        return True
    grids = set()
    for path in series.files:
        # A damaged band is reported when the cube is opened.
        with suppress(OSError, InputError), open_tiff(path) as tiff:
            page = tiff.pages.first
            if page.ndim != 2 or tiff.series[0].size != page.size:
                return False
            grids.add((page.shape, *(str(page.tags.valueof(code)) for code in GEOTIFF_GRID_TAGS)))
    return len(grids) == 1


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not hyperion.is_band_file(path)


def _is_companion(image: Path) -> bool:
    """Test whether the name of `image` is that of a preview, a mask, or a dark or white reference."""
    return bool(_COMPANION_NAME.search(image.stem)) or is_reference_name(image.parent, image.stem)


def _group_by_directory(files: Iterable[Path]) -> dict[Path, list[Path]]:
    files_by_directory = defaultdict(list)
    for file in files:
        files_by_directory[file.parent].append(file)
    return files_by_directory
