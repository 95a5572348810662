"""Planning of a batch: a job with its output paths for each scene."""

import filecmp
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hsiclean.api.auxiliary_outputs import AUXILIARY_OUTPUTS
from hsiclean.batch.jobs import Job, JobResult
from hsiclean.batch.search import SceneSearch, list_scene_files
from hsiclean.batch.unpacked import RetainedArchives, UnpackedScene
from hsiclean.core.atomic_write import resolve_directory_entry
from hsiclean.core.urls import Source, Url
from hsiclean.errors import InputError, OutputError, UsageError
from hsiclean.io import get_output_paths
from hsiclean.io.common.base import translate_read_errors
from hsiclean.io.common.deferred import fetch_file, get_file_size
from hsiclean.io.common.paths import (
    BINARY_SUFFIXES,
    CONTAINER_SUFFIXES,
    TIFF_SUFFIXES,
    check_local_path,
    find_stale_sidecars,
    has_named_variables,
)
from hsiclean.io.discovery import SceneFiles
from hsiclean.io.output_formats import get_named_format
from hsiclean.io.sources.mirror import Mirror, get_source
from hsiclean.io.sources.resolve import resolve_source
from hsiclean.io.zarr.detection import is_zarr_store

# The references of DAY/SCAN/capture/NAME.hdr are searched under DAY, which is this many path components away.
_REFERENCE_SEARCH_DEPTH = 3
# Most of the work on a scene of at most this size is serial. It admits a chip of 128 x 128 x 224 floats.
_MAX_SMALL_SCENE_BYTES = 16 << 20


@dataclass(frozen=True)
class OutputLayout:
    """The location, the format and the kinds of the outputs of a batch.

    Parameters
    ----------
    directory
        The output directory. The subdirectories of an input directory are mirrored in it.
    format
        A key of `NAMED_FORMATS`. With None, an ENVI, GeoTIFF, container, Zarr or MAT scene keeps its format, and any
        other becomes a GeoTIFF.
    residual, uncertainty, flags
        Whether to write NAME.residual.EXT, NAME.uncertainty.EXT and NAME.flags.EXT next to each output.
    report
        Whether to write NAME.html next to each output.
    """

    directory: Path
    format: str | None = None
    residual: bool = False
    report: bool = False
    uncertainty: bool = False
    flags: bool = False

    def __post_init__(self) -> None:
        if self.format is not None:
            get_named_format(self.format)  # raises for an unknown name


def plan_jobs(
    input_paths: Sequence[Source],
    layout: OutputLayout,
    shared_files: Sequence[Source],
    on_note: Callable[[str], None],
    on_failure: Callable[[JobResult], None] | None = None,
    retained_archives: RetainedArchives | None = None,
) -> list[Job]:
    """Return a job for each scene. Raise `UsageError` if an output would collide with another, or with an input.

    Parameters
    ----------
    input_paths : files and URLs, and directories and archives to search recursively.
    layout : the outputs of each job.
    shared_files : the files that every job reads, such as a guide. A directory search omits them.
    on_note : called with each message about inputs that are ignored.
    on_failure : called for each archive or URL that cannot be searched. With None, its error is raised.
    retained_archives : keeps compressed tar files unpacked for the jobs. With None, each job unpacks its own.
    """
    check_local_path(layout.directory, OutputError)
    search = SceneSearch(layout.directory, shared_files, len(input_paths) > 1, on_note)
    planner = _Planner(search, layout, on_failure, retained_archives)
    jobs = planner.plan_inputs(input_paths, Path())
    if not jobs and not planner.has_failures:
        if search.has_references:
            raise InputError("the inputs are all dark or white references. To process one, use the denoise command.")
        raise InputError(f"found no product, ENVI, GeoTIFF, MAT or other raster in {', '.join(map(str, input_paths))}.")
    _check_outputs_are_distinct(jobs)
    _check_inputs_are_preserved(
        jobs, [*(file for file in shared_files if isinstance(file, Path)), *planner.local_files]
    )
    return jobs


class _Planner:
    """Creates the jobs of local inputs, and recursively those of archives and URLs, one mirror at a time."""

    def __init__(
        self,
        search: SceneSearch,
        layout: OutputLayout,
        on_failure: Callable[[JobResult], None] | None,
        retained_archives: RetainedArchives | None,
    ) -> None:
        self._search = search
        self._layout = layout
        self._on_failure = on_failure
        self._retained_archives = retained_archives
        self._planned_images: set[Source] = set()
        self._local_scenes_by_name: dict[str, list[SceneFiles]] = {}
        self.local_files: list[Path] = []
        self.has_failures = False

    def plan_inputs(self, sources: Sequence[Source], subdirectory: Path, is_in_directory: bool = False) -> list[Job]:
        """Return the jobs of `sources`, with outputs under `subdirectory`.

        `is_in_directory` is set for the content of an archive that a directory search has found.
        """
        scenes, indirect_inputs = self._search.find_scenes(sources)
        jobs = []
        for scene, scene_directory in scenes.items():
            if not self._is_duplicate(scene, is_in_directory):
                # An archive that is itself a Zarr store or a directory of bands needs no subdirectory of its name.
                is_whole_archive = is_in_directory and scene.source in sources
                directory = subdirectory.parent if is_whole_archive else subdirectory / scene_directory
                jobs.append(_create_job(scene, directory, self._layout))
            if Mirror.find(scene.image) is None:
                self.local_files += list_scene_files(scene)
        for source, source_directory in indirect_inputs.items():
            try:
                jobs += self._plan_mirror(source, subdirectory / source_directory, source not in sources)
            except InputError as error:
                if self._on_failure is None:
                    raise
                self.has_failures = True
                job = Job(_get_input_name(source), self._layout.directory / subdirectory / source_directory)
                self._on_failure(JobResult(job, "failed", error=str(error)))
        return jobs

    def _plan_mirror(self, source: Source, subdirectory: Path, is_in_directory: bool) -> list[Job]:
        """Return the jobs of an archive or a URL."""
        has_space = self._retained_archives is not None and self._retained_archives.has_space()
        with ExitStack() as resources:
            with translate_read_errors(source):
                path = resolve_source(source, resources)
            jobs = self.plan_inputs([path], subdirectory, is_in_directory)
            mirror = Mirror.find(path)
            is_remote_directory = mirror is not None and mirror.archive_file is None and path.is_dir()
            if is_remote_directory and isinstance(source, Url) and self._search.has_references:
                return [replace(job, source=_convert_to_directory_member(job.source, source)) for job in jobs]
            if not (mirror and mirror.is_sequential and has_space and self._retained_archives):
                return jobs
            # Retaining saves all decompressions but one, and a second download.
            if len(jobs) > 1 or (jobs and isinstance(mirror.source, Url)):
                self._retained_archives.push(resources.pop_all())
                return [replace(job, unpacked=job.unpacked or UnpackedScene.locate(job.source, mirror)) for job in jobs]
            return jobs

    def _is_duplicate(self, scene: SceneFiles, is_in_directory: bool) -> bool:
        """Record `scene`. Test whether it was named before, or is the archived copy of a local scene."""
        image = get_source(scene.image)
        if image in self._planned_images:
            return True
        self._planned_images.add(image)
        namesakes = self._local_scenes_by_name.setdefault(scene.image.name, [])
        if Mirror.find(scene.image) is None:
            namesakes.append(scene)
        elif is_in_directory and (
            copy := next((other for other in namesakes if _is_identical_copy(scene, other)), None)
        ):
            self._search.report_note(f"{image} is ignored, because {copy.image} is its extracted copy.")
            return True
        return False


def _is_identical_copy(archived_scene: SceneFiles, local_scene: SceneFiles) -> bool:
    """Compare two scenes byte by byte."""
    archived_files, local_files = map(_list_content_files, (archived_scene, local_scene))
    with suppress(OSError):
        if list(map(get_file_size, archived_files)) == list(map(get_file_size, local_files)):
            return all(map(partial(filecmp.cmp, shallow=False), map(fetch_file, archived_files), local_files))
    return False


def _list_content_files(scene: SceneFiles) -> list[Path]:
    if scene.image.is_dir():  # a Zarr store
        return sorted(filter(Path.is_file, scene.image.rglob("*")))
    return [scene.image, *scene.auxiliary_files]


def _convert_to_directory_member(source: Source, directory: Url) -> Source:
    """Name a remote scene by a directory near it, which its job then lists to find the calibration references."""
    if not isinstance(source, Url) or source.member:
        return source
    parts = source.path.removeprefix(directory.path).strip("/").split("/")
    base = directory / "/".join(parts[:-_REFERENCE_SEARCH_DEPTH])
    return replace(base, path=base.path.rstrip("/"), member="/".join(parts[-_REFERENCE_SEARCH_DEPTH:]))


def _get_input_name(source: Source) -> Source:
    return get_source(source) if isinstance(source, Path) else source


def _create_job(scene: SceneFiles, subdirectory: Path, layout: OutputLayout) -> Job:
    base_path = layout.directory / subdirectory / scene.name
    suffix = _choose_output_suffix(scene, layout.format)
    # An auxiliary raster is plain HDF5, and not a copy of the HDF-EOS5 product.
    auxiliary_suffix = ".h5" if suffix.lower() == ".he5" else suffix
    auxiliary_paths = {
        name: Path(f"{base_path}.{name}{auxiliary_suffix}") for name in AUXILIARY_OUTPUTS if getattr(layout, name)
    }
    report_path = Path(f"{base_path}.html") if layout.report else None
    target = Path(f"{base_path}{suffix}")
    return Job(
        get_source(scene.source),
        target,
        format=layout.format,
        report=report_path,
        unpacked=None,
        has_variables=has_named_variables(scene.image) or is_zarr_store(scene.image),
        is_small=_is_small_scene(scene),
        **auxiliary_paths,
    )


def _is_small_scene(scene: SceneFiles) -> bool:
    """Judge by the size of the image file, unless that is a label or a directory, whose size says nothing."""
    if scene.header or scene.image.suffix.lower() in (*TIFF_SUFFIXES, *CONTAINER_SUFFIXES, ".mat", ".npy"):
        with suppress(OSError):
            return scene.source.is_file() and get_file_size(scene.image) <= _MAX_SMALL_SCENE_BYTES
    return False


def _choose_output_suffix(scene: SceneFiles, output_format: str | None) -> str:
    if output_format:
        return get_named_format(output_format).suffix
    if is_zarr_store(scene.image):
        return ".zarr"
    input_suffix = scene.image.suffix
    if scene.header:
        # An ENVI output that is named by its header gets an .img binary.
        has_specific_suffix = input_suffix.lower() in BINARY_SUFFIXES and input_suffix.lower() != ".img"
        return input_suffix if has_specific_suffix else ".hdr"
    is_writable_format = input_suffix.lower() in (*TIFF_SUFFIXES, *CONTAINER_SUFFIXES, ".mat")
    return input_suffix if is_writable_format else ".tif"


def _check_outputs_are_distinct(jobs: Iterable[Job]) -> None:
    jobs_by_output: dict[Path, Job] = {}
    for job in jobs:
        for output_file in job.output_files:
            first_job = jobs_by_output.setdefault(resolve_directory_entry(output_file), job)
            if first_job is not job:
                raise UsageError(
                    f"{first_job.source} and {job.source} would both be written to {output_file}. "
                    "Rename one, or process them with different --out-dir values."
                )


def _check_inputs_are_preserved(jobs: Iterable[Job], input_files: Iterable[Path]) -> None:
    """Raise `UsageError` if a job would replace one of `input_files`, or delete it as a stale sidecar."""
    inputs_by_id = {_get_file_id(path): path for path in input_files}
    inputs_by_id.pop(None, None)
    for job in jobs:
        stale_sidecars = [
            sidecar
            for raster_path in job.raster_paths
            for sidecar in find_stale_sidecars(get_output_paths(raster_path)[0], ())
        ]
        for path in (*job.output_files, *stale_sidecars):
            input_file = inputs_by_id.get(_get_file_id(path))
            if input_file is not None:
                raise UsageError(
                    f"the output of {job.source} would destroy the input's file {input_file}. Choose another --out-dir."
                )


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode numbers of `path`, or None if it is not accessible."""
    try:
        file_status = path.stat()
    except OSError:
        return None
    return file_status.st_dev, file_status.st_ino
