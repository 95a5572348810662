"""Discovery of the scenes of a batch, and of the archives and URLs that may contain further scenes."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from hsiclean.core.atomic_write import resolve_directory_entry
from hsiclean.core.urls import Source, Url
from hsiclean.errors import InputError, UsageError, replace_path_aliases
from hsiclean.io import open_raster
from hsiclean.io.common.paths import check_local_path, remove_archive_suffix
from hsiclean.io.discovery import (
    SceneFiles,
    deduplicate_scenes,
    find_reference_scenes,
    group_into_scenes,
    is_ancillary_file,
    list_files_recursively,
    remove_specim_byproducts,
    resolve_scenes,
)
from hsiclean.io.sources.mirror import get_source, sanitize_name
from hsiclean.io.sources.resolve import find_enclosing_archive, is_downloaded_archive
from hsiclean.io.zarr.detection import is_zarr_store


class SceneSearch:
    """Finds scenes without opening their images, which could crash a reader.

    Parameters
    ----------
    output_directory : omitted from the search.
    shared_files : the files that every job reads, which are no scenes unless one is the only input.
    has_several_inputs : whether the user named more than one input, as a shell pattern does.
    on_note : called with each message about inputs that are ignored.

    Attributes
    ----------
    has_references : whether any dark or white reference has been ignored.
    """

    def __init__(
        self,
        output_directory: Path,
        shared_files: Iterable[Source],
        has_several_inputs: bool,
        on_note: Callable[[str], None],
    ) -> None:
        self._output_directory = _resolve_links(output_directory)
        self._shared_entries = set(map(_resolve_entry, shared_files))
        self._has_several_inputs = has_several_inputs
        self._on_note = on_note
        self.has_references = False

    def find_scenes(self, sources: Sequence[Source]) -> tuple[dict[SceneFiles, Path], dict[Source, Path]]:
        """Return the local scenes, and the archives and URLs to search next, each with its output subdirectory."""
        subdirectories: dict[SceneFiles, Path] = {}
        indirect_inputs: dict[Source, Path] = {}
        candidate_files: list[Path] = []
        has_directories = False
        for source in sources:
            if isinstance(source, Url) or find_enclosing_archive(source):
                indirect_inputs[source] = Path()
            elif not source.is_dir() or is_zarr_store(source):
                check_local_path(source, InputError)
                candidate_files.append(source)
                is_no_scene = is_ancillary_file(source) or _resolve_entry(source) in self._shared_entries
                if not (self._has_several_inputs and is_no_scene):
                    subdirectories |= dict.fromkeys(resolve_scenes(source), Path())
            elif not self._is_output_directory(source):
                has_directories = True
                files = self._list_candidate_files(source)
                archives = dict.fromkeys(filter(is_downloaded_archive, files))
                candidate_files += [file for file in files if file not in archives]
                # The source of a scene with one image per band can be `source` itself.
                subdirectories |= {scene: scene.source.relative_to(source).parent for scene in group_into_scenes(files)}
                for archive in archives:
                    name = sanitize_name(remove_archive_suffix(archive.name))
                    indirect_inputs[archive] = archive.parent.relative_to(source) / name
        # A shell pattern can match one cube several times: by its header, its binary and its sidecars.
        scenes = remove_specim_byproducts(deduplicate_scenes(list(subdirectories)))
        self._report_ignored_files(candidate_files, scenes)
        if self._has_several_inputs or has_directories:
            scenes = self._remove_references(scenes)
        return {scene: subdirectories[scene] for scene in scenes}, indirect_inputs

    def report_note(self, message: str) -> None:
        """Pass `message` to `on_note`, with the names of archives and URLs in place of their mirrors."""
        self._on_note(replace_path_aliases(message))

    def _is_output_directory(self, directory: Path) -> bool:
        if _resolve_links(directory) != self._output_directory:
            return False
        if not self._has_several_inputs:
            raise UsageError(
                f"{directory} cannot be both the input and --out-dir. Choose another --out-dir, such as a subdirectory."
            )
        # This occurs when `data/*` matches `data/clean` in a second run.
        self.report_note(f"{directory} is the output directory, so it is ignored as an input.")
        return True

    def _list_candidate_files(self, directory: Path) -> list[Path]:
        """List the files under `directory`, except for shared files and those in a nested output directory."""
        contains_outputs = self._output_directory.is_relative_to(_resolve_links(directory))
        files = []
        for path in list_files_recursively(directory):
            is_output = contains_outputs and resolve_directory_entry(path).is_relative_to(self._output_directory)
            if not is_output and _resolve_entry(get_source(path)) not in self._shared_entries:
                files.append(path)
        return files

    def _report_ignored_files(self, candidate_files: Iterable[Path], scenes: Iterable[SceneFiles]) -> None:
        """Report once each directory with candidate files that belong to none of `scenes`."""
        used_entries = {
            resolve_directory_entry(path) for scene in scenes for path in (scene.source, *list_scene_files(scene))
        }
        ignored_files = {path for path in candidate_files if resolve_directory_entry(path) not in used_entries}
        for directory, names in _group_names_by_directory(ignored_files):
            self.report_note(f"ignored files in {directory} that belong to no scene: {names}")

    def _remove_references(self, scenes: list[SceneFiles]) -> list[SceneFiles]:
        """Return `scenes` without the dark and white references, and report each directory that has any."""
        references = set(find_reference_scenes(scenes))
        for directory, names in _group_names_by_directory(scene.source for scene in references):
            self.has_references = True
            self.report_note(
                f"dark and white references in {directory} are not scenes, and are not denoised or copied: {names}"
            )
        return [scene for scene in scenes if scene not in references]


def list_scene_files(scene: SceneFiles) -> list[Path]:
    """List the files that a scene consists of, including the sources of a VRT."""
    if scene.image.suffix.lower() == ".vrt":
        with suppress(InputError), open_raster(scene.image) as reader:
            return list(reader.files)
    return [scene.image, *scene.auxiliary_files]


def _group_names_by_directory(paths: Iterable[Path]) -> list[tuple[Path, str]]:
    groups = groupby(sorted(paths, key=lambda path: (path.parent, path)), lambda path: path.parent)
    return [(directory, ", ".join(path.name for path in group)) for directory, group in groups]


def _resolve_entry(source: Source) -> Source:
    return source if isinstance(source, Url) else resolve_directory_entry(source)


def _resolve_links(path: Path) -> Path:
    return Path(os.path.realpath(path))
