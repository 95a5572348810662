"""Execution of a batch: validation, planning, scheduling of the jobs, and collection of their results."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np

from hsiclean.api.calibrated_reader import validate_calibration_files
from hsiclean.api.conversion import OutputConverter
from hsiclean.api.signatures import validate_spectra_files
from hsiclean.batch.cluster import connect_to_cluster
from hsiclean.batch.jobs import BatchOptions, Job, JobResult, run_job, run_job_with_logging
from hsiclean.batch.local import start_local_workers
from hsiclean.batch.plan import OutputLayout, plan_jobs
from hsiclean.batch.unpacked import RetainedArchives
from hsiclean.core.atomic_write import remove_orphaned_temporary_files
from hsiclean.core.parallel import count_usable_cores
from hsiclean.core.urls import Source, SourceName, parse_source
from hsiclean.denoisers.cards import find_card
from hsiclean.denoisers.gpus import list_visible_gpus
from hsiclean.errors import HsicleanError, UsageError
from hsiclean.io import Metadata, open_raster
from hsiclean.io.common.base import translate_write_errors
from hsiclean.io.common.paths import find_envi_binaries, is_archive_name
from hsiclean.io.sources.mirror import get_source, remove_orphaned_mirrors

# Determines the default number of concurrent local jobs, unless all scenes are small. Empirical.
DEFAULT_CORES_PER_JOB = 4
# Bounds the latency of Ctrl-C on Windows, where a signal does not interrupt a blocking wait.
POLL_INTERVAL_SECONDS = 0.2


def denoise_files(
    input_paths: Sequence[SourceName],
    layout: OutputLayout,
    options: BatchOptions | None = None,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    verbose: bool = False,
    on_note: Callable[[str], None] = lambda message: None,
    on_result: Callable[[JobResult, float], None] = lambda result, fraction_done: None,
) -> list[JobResult]:
    """Denoise files and directory trees, several scenes concurrently.

    Parameters
    ----------
    input_paths
        Files and URLs, and directories and archives to search recursively.
    layout
        The location, the format and the kinds of the outputs.
    options
        The denoising options of all scenes.
    jobs
        The maximum number of concurrent scenes.
    scheduler
        The address of a Dask scheduler to use instead of local processes.
    verbose
        Whether local workers log their estimates and processing steps to stderr.
    on_note
        Called with each message about inputs that are ignored.
    on_result
        Called with each scene's result as it completes, and the fraction of the batch that is complete.

    Returns
    -------
    list of JobResult
        One per scene, in order of completion. That of a failed scene contains the error message.

    Raises
    ------
    HsicleanError
        For a failure that would affect every scene.
    """
    options = options or BatchOptions()
    if jobs is not None and jobs < 1:
        raise UsageError(f"jobs must be at least 1, not {jobs}.")
    if verbose and scheduler is not None:
        raise UsageError("--verbose shows the log of local workers only, and cannot be used with --scheduler.")
    sources = list(map(parse_source, input_paths))
    shared_files = _validate_options(options)
    if scheduler is not None:
        # The workers of a cluster have their own working directories.
        sources = [source.absolute() for source in sources]
        layout = replace(layout, directory=layout.directory.absolute())
        options = _make_paths_absolute(options)
    results: list[JobResult] = []
    with RetainedArchives() as retained_archives:
        failures: list[JobResult] = []
        planned_jobs = plan_jobs(
            sources, layout, shared_files, on_note, failures.append, retained_archives if scheduler is None else None
        )

        def record_result(result: JobResult) -> None:
            results.append(result)
            on_result(result, len(results) / (len(planned_jobs) + len(failures)))

        for failure in failures:
            record_result(failure)
        pending_jobs: list[Job] = []
        for job in planned_jobs:
            if job.should_skip(options):
                record_result(JobResult(job, "skipped"))
            else:
                pending_jobs.append(job)
        if pending_jobs:
            _run_jobs(pending_jobs, options, layout.directory, jobs, scheduler, verbose, record_result)
    return results


def _run_jobs(
    pending_jobs: list[Job],
    options: BatchOptions,
    output_directory: Path,
    jobs: int | None,
    scheduler: str | None,
    verbose: bool,
    record_result: Callable[[JobResult], None],
) -> None:
    """Start the workers, and call `record_result` as each job completes. See `denoise_files` for the parameters."""
    if scheduler is None:
        core_count = options.settings.threads or count_usable_cores()
        cores_per_job = 1 if all(job.is_small for job in pending_jobs) else DEFAULT_CORES_PER_JOB
        default_concurrency = max(core_count // cores_per_job, 1)
        concurrency = min(jobs or default_concurrency, len(pending_jobs))
        threads_per_job = max(core_count // concurrency, 1)
        gpu_ids = [] if options.settings.device == "cpu" else list_visible_gpus()
        workers = start_local_workers(run_job_with_logging if verbose else run_job, concurrency, gpu_ids)
    else:
        concurrency = jobs or len(pending_jobs)
        threads_per_job = options.settings.threads or 1  # Dask assumes one core per task
        workers = connect_to_cluster(scheduler)
    scenes_per_process = math.ceil(len(pending_jobs) / concurrency)
    job_settings = replace(options.settings, threads=threads_per_job, scenes_per_process=scenes_per_process)
    options = replace(options, settings=job_settings)
    try:
        with workers as submit_job:
            with translate_write_errors(output_directory):
                output_directory.mkdir(parents=True, exist_ok=True)
            for result in _iter_job_results(submit_job, pending_jobs, options, concurrency):
                record_result(result)
    finally:
        for directory in {job.target.parent for job in pending_jobs}:
            remove_orphaned_temporary_files(directory)
        remove_orphaned_mirrors()


def _validate_options(options: BatchOptions) -> list[Source]:
    """Raise once the errors that every job would raise, and return the files that every job reads."""
    placeholder_metadata = Metadata((1, 1, 1), np.dtype(float))
    OutputConverter(placeholder_metadata, options.dtype, options.nodata)  # validates both arguments
    shared_files: list[Source] = []
    if options.settings.model:
        shared_files += find_card(options.settings.model).paths
    if options.guide is not None:
        with open_raster(options.guide) as guide_reader:
            # An archive that contains the guide may also contain scenes.
            guide_files = [get_source(file) for file in guide_reader.files if not is_archive_name(file.name)]
            shared_files += [parse_source(options.guide), *guide_files]
    if options.exclude is not None:
        exclude = parse_source(options.exclude)
        shared_files += [
            exclude,
            *(find_envi_binaries(exclude) if isinstance(exclude, Path) and exclude.is_file() else ()),
        ]
    shared_files += validate_calibration_files(options.calibration, options.axes)
    spectra_paths = [*(options.keep or ()), *(options.keep_gas or ())]
    return [*shared_files, *validate_spectra_files(spectra_paths)]


def _make_paths_absolute(options: BatchOptions) -> BatchOptions:
    """Return `options` with absolute paths for the model and the guide. Its other paths are always absolute."""
    settings = options.settings
    if settings.model:
        card_path = find_card(settings.model).path
        if not card_path.is_absolute():
            settings = replace(settings, model=card_path.absolute())
    guide_path = None if options.guide is None else parse_source(options.guide).absolute()
    return replace(options, settings=settings, guide=guide_path)


def _iter_job_results(
    submit_job: Callable[..., Future[JobResult]], jobs: list[Job], options: BatchOptions, concurrency: int
) -> Iterator[JobResult]:
    """Submit `jobs` in order, at most `concurrency` at a time, and yield their results as they complete."""
    queued_jobs = deque(jobs)
    running_jobs: dict[Future[JobResult], Job] = {}
    completed_futures: SimpleQueue[Future[JobResult]] = SimpleQueue()
    while queued_jobs or running_jobs:
        while queued_jobs and len(running_jobs) < concurrency:
            job = queued_jobs.popleft()
            future = submit_job(job, options)
            running_jobs[future] = job
            future.add_done_callback(completed_futures.put)
        try:
            future = completed_futures.get(timeout=POLL_INTERVAL_SECONDS)
        except Empty:
            continue
        yield _get_job_result(future, running_jobs.pop(future))


def _get_job_result(future: Future[JobResult], job: Job) -> JobResult:
    """Return the result of a completed future, or a failure if its worker was lost. Raise its `HsicleanError`."""
    if future.cancelled():
        return JobResult(job, "failed", error="the cluster cancelled the job, or the scheduler connection was lost.")
    error = future.exception()
    if error is None or isinstance(error, HsicleanError):
        return future.result()
    if isinstance(error, BrokenProcessPool | SystemExit):
        message = "the worker process crashed or was killed. If it ran out of memory, use fewer --jobs."
    else:
        message = f"the worker failed with {type(error).__name__}: {error}"
    return JobResult(job, "failed", error=message)
