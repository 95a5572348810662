"""Discovery of the scenes that a file or a directory contains.

Only file names, text labels and TIFF tags are examined, because opening a corrupt image can crash its reader.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hsiclean.core.atomic_write import resolve_directory_entry
from hsiclean.errors import InputError
from hsiclean.io.calibration_names import is_reference_name, is_specim_byproduct
from hsiclean.io.common import paths
from hsiclean.io.products import band_series, dlr, hyperion, labels
from hsiclean.io.products.ancillary_names import is_ancillary_name
from hsiclean.io.zarr.detection import is_zarr_store

# Bounds the length of an error message that lists scenes.
_MAX_LISTED_SCENES = 4


class SceneFiles(NamedTuple):
    """The files that make up one scene."""

    source: Path  # the path to pass to `open_raster`
    image: Path  # identifies the pixel data: the data file, or the label or metadata file that references it
    name: str  # the scene's name, without a suffix
    header: Path | None  # the header, if the scene is an ENVI cube
    auxiliary_files: tuple[Path, ...]  # all files other than `image`: headers, sidecars, metadata, band files
    is_product: bool = False  # whether it is an EnMAP, DESIS or Hyperion product with its metadata file


def resolve_scenes(path: Path) -> list[SceneFiles]:
    """Return the scene that the file `path` belongs to, or all scenes if it is a metadata file for several images."""
    if is_zarr_store(path):
        name = path.resolve().stem if path.name in ("", "..") else path.stem
        return [SceneFiles(path, path, name, None, ())]
    with suppress(OSError):  # the error is reported when the scene is opened
        if hyperion.is_mtl_file(path):
            band_files = tuple(hyperion.list_band_files(path).values())
            return [SceneFiles(path, path, hyperion.get_scene_name(path), None, band_files, is_product=True)]
        if images := dlr.find_images(path):
            return [scene for image in images for scene in resolve_scenes(image)]
        if label := _find_label(path):
            return [_resolve_labelled_scene(label)]
    return [_resolve_raster_scene(path)]


def _find_label(path: Path) -> Path | None:
    """Return `path` if it is a label. Otherwise return its label, unless it has an ENVI header."""
    if labels.is_label_file(path):
        return path
    return None if paths.find_envi_headers(path) else labels.find_label_file(path)


def _resolve_labelled_scene(label: Path) -> SceneFiles:
    data_files = labels.find_data_files(label)
    for data_file in data_files:
        if paths.find_envi_headers(data_file):
            return _resolve_raster_scene(data_file, label)
    return SceneFiles(label, label, label.stem, None, (*data_files, *paths.find_sidecars(label)))


def _resolve_raster_scene(source: Path, label: Path | None = None) -> SceneFiles:
    """Collect the files of the scene whose image or ENVI header is `source`."""
    is_header = source.suffix.lower() == ".hdr"
    header_images = paths.find_header_images(source) if is_header and source.is_file() else []
    image = header_images[0] if len(header_images) == 1 else source

    headers = paths.find_envi_headers(image)
    if image != source:
        headers.insert(0, source)
    envi_header = None
    if image.suffix.lower() == ".hdr" or (headers and paths.can_be_envi_binary(image)):
        envi_header = source if is_header else headers[0]

    # With an unconventional suffix, such as in scene.v2 with scene.v2.hdr, only the header shows where the name ends.
    name = envi_header.stem if envi_header and image.suffix.lower() not in paths.BINARY_SUFFIXES else image.stem
    metadata_file = dlr.find_metadata_file(image)
    related_files = [*headers, *paths.find_sidecars(image), metadata_file, label]
    auxiliary_files = tuple(path for path in related_files if path is not None and path != image)
    return SceneFiles(source, image, name, envi_header, auxiliary_files, is_product=metadata_file is not None)


def is_ancillary_file(path: Path) -> bool:
    """Test whether `path` is a component of a product and not a scene by itself."""
    return is_ancillary_name(path.name) or hyperion.is_band_file(path)


def list_files_recursively(directory: Path) -> list[Path]:
    """Return the sorted files of a directory tree, without hidden files and hidden directories.

    A Zarr store counts as one file, also if it is `directory` itself.
    """
    if not Path(directory).is_dir():
        raise InputError(f"{directory} is not a directory. Check the path.")
    files = []
    for parent, directory_names, file_names in os.walk(directory):
        if is_zarr_store(Path(parent)):
            directory_names.clear()
            files.append(Path(parent))
        else:
            directory_names[:] = [name for name in directory_names if not name.startswith(".")]
            files += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(files)


def group_into_scenes(files: Iterable[Path]) -> list[SceneFiles]:
    """Return the distinct scenes that `files` make up. The source of an ENVI cube is its header."""
    files = list(files)
    scenes = [scene for file in files for source in _get_scene_sources(file) for scene in resolve_scenes(source)]
    all_series = band_series.find_explicit_series(files, [scene.image for scene in scenes])
    return deduplicate_scenes([*map(_resolve_band_series, all_series), *scenes])


def _resolve_band_series(series: band_series.BandSeries) -> SceneFiles:
    first_file, *other_files = series.files
    name = series.directory.resolve().name
    return SceneFiles(series.directory, first_file, name, None, (*other_files, *series.ignored_images))


def deduplicate_scenes(scenes: list[SceneFiles]) -> list[SceneFiles]:
    """Remove each scene that is a component of another or has the same image, and preserve the order of the rest."""
    auxiliary_entries = {resolve_directory_entry(path) for scene in scenes for path in scene.auxiliary_files}
    scenes_by_image: dict[Path, SceneFiles] = {}
    # Among duplicates, prefer the scene whose source is its header.
    for scene in sorted(scenes, key=lambda scene: scene.source != scene.header):
        image_entry = resolve_directory_entry(scene.image)
        if image_entry not in auxiliary_entries:
            scenes_by_image.setdefault(image_entry, scene)
    unique_scenes = set(scenes_by_image.values())
    return [scene for scene in dict.fromkeys(scenes) if scene in unique_scenes]


def find_reference_scenes(scenes: list[SceneFiles]) -> list[SceneFiles]:
    """Return those of `scenes` whose names identify them as dark or white references."""
    names_by_directory = _group_names_by_directory(scenes)
    return [
        scene
        for scene in scenes
        if is_reference_name(scene.source.parent, scene.name, names_by_directory[scene.source.parent])
    ]


def remove_specim_byproducts(scenes: list[SceneFiles]) -> list[SceneFiles]:
    """Return `scenes` without the cubes that Specim's software saved with one of them, such as its reflectance."""
    names_by_directory = _group_names_by_directory(scenes)
    return [scene for scene in scenes if not is_specim_byproduct(scene.source.parent, scene.name, names_by_directory)]


def _group_names_by_directory(scenes: list[SceneFiles]) -> dict[Path, set[str]]:
    names_by_directory: dict[Path, set[str]] = {}
    for scene in scenes:
        names_by_directory.setdefault(scene.source.parent, set()).add(scene.name)
    return names_by_directory


def _get_scene_sources(file: Path) -> list[Path]:
    """Return the paths to open for one file of a directory listing. The list is empty if the file starts no scene."""
    suffix = file.suffix.lower()
    if is_ancillary_file(file):
        return []
    if file.is_dir():  # a Zarr store
        return [file]
    if suffix == ".hdr":
        return _get_header_sources(file)
    if suffix in paths.CUBE_SUFFIXES:
        is_listed_by_header = paths.can_be_envi_binary(file) and paths.find_envi_headers(file)
        return [] if is_listed_by_header else [file]
    with suppress(OSError):
        if hyperion.is_mtl_file(file) or labels.is_label_file(file):
            return [file]
    return []


def _get_header_sources(header: Path) -> list[Path]:
    binaries = paths.find_envi_binaries(header)
    if len(binaries) > 1:
        return binaries
    if binaries:
        is_spectral_library = binaries[0].suffix.lower() == ".sli"
        return [] if is_spectral_library else [header]
    # A header without any image is listed, so that the missing data file is reported.
    return [] if paths.find_header_images(header) else [header]


def find_rasters(directory: Path) -> list[Path]:
    """Return one path for each cube in a directory tree, sorted. The path of an ENVI cube is its header."""
    return sorted(scene.source for scene in group_into_scenes(list_files_recursively(directory)))


def find_primary_scenes(directories: Sequence[Path]) -> list[SceneFiles]:
    """Return the product or container in `directories` if they have exactly one, and otherwise all of their scenes."""
    scenes = [scene for directory in directories for scene in group_into_scenes(list_files_recursively(directory))]
    references = set(find_reference_scenes(scenes))
    scenes = remove_specim_byproducts([scene for scene in scenes if scene not in references] or scenes)
    # Beside other scenes, a subdirectory with a PNG or JPEG image per band is more likely a preview than the input.
    scenes = (
        [scene for scene in scenes if scene.source == directories[0]]
        or [scene for scene in scenes if not _is_picture_series(scene)]
        or scenes
    )
    products = [scene for scene in scenes if scene.is_product or scene.image.suffix.lower() in paths.CONTAINER_SUFFIXES]
    return products if len(products) == 1 else scenes


def _is_picture_series(scene: SceneFiles) -> bool:
    is_band_series = scene.source != scene.image and scene.source.is_dir()
    return is_band_series and scene.image.suffix.lower() not in paths.TIFF_SUFFIXES


def find_single_scene(directories: Sequence[Path], kind: str) -> Path:
    """Return the source of an input's only scene, or the metadata file that all of its scenes have in common.

    The source of a scene with one image per band is the directory of those images. Raise `InputError` if there
    is no such source.

    Parameters
    ----------
    directories : the input, followed by the directories that stand for the archives in it.
    kind : what the input is, "directory" or "archive".
    """
    scenes = find_primary_scenes(directories)
    files = [file for directory in directories for file in list_files_recursively(directory)]
    if band_directory := band_series.find_band_directory(files, [scene.image for scene in scenes]):
        return band_directory
    description = f"{directories[0]} is {'an' if kind == 'archive' else 'a'} {kind}"
    if not scenes:
        raise InputError(f"{description} with no scene. Specify a file.")
    if len(scenes) == 1:
        return scenes[0].source
    common_metadata_file, *other_metadata_files = {dlr.find_metadata_file(scene.image) for scene in scenes}
    if common_metadata_file and not other_metadata_files:
        return common_metadata_file
    scene_names = [scene.source.name for scene in scenes[:_MAX_LISTED_SCENES]]
    if len(scenes) > _MAX_LISTED_SCENES:
        scene_names.append("...")
    raise InputError(
        f"{description} with {len(scenes)} scenes ({', '.join(scene_names)}). "
        f"Specify one, such as {scenes[0].source}, or use batch."
    )
