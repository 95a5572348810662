"""One job of a batch, which denoises one scene: its parameters, its execution in a worker, and its result."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hsiclean.api.auxiliary_outputs import AUXILIARY_OUTPUTS
from hsiclean.api.calibration import CalibrationOptions
from hsiclean.api.files import denoise_file
from hsiclean.batch.unpacked import UnpackedScene
from hsiclean.core.formatting import sanitize_text
from hsiclean.core.urls import Source, SourceName, parse_source
from hsiclean.core.windows import Window
from hsiclean.denoisers.engines import get_engine
from hsiclean.errors import HsicleanError
from hsiclean.io import get_output_paths
from hsiclean.io.common.axes import parse_axes
from hsiclean.io.common.base import translate_write_errors
from hsiclean.io.subset import parse_band_ranges
from hsiclean.io.zarr.detection import is_zarr_store
from hsiclean.reporting.summary import Summary
from hsiclean.settings import Settings


@dataclass(frozen=True)
class BatchOptions:
    """The arguments of `denoise_file` that all jobs share. `variable` applies only to formats with named variables."""

    settings: Settings = field(default_factory=Settings)
    variable: str | None = None
    window: Window | None = None
    dtype: str | None = None
    nodata: float | None = None
    guide: SourceName | None = None
    overwrite: bool = False
    exclude: SourceName | None = None
    bands: str | None = None
    axes: str | None = None
    swath: bool = False
    keep: Sequence[Path] | None = None
    keep_gas: Sequence[Path | str] | None = None
    creation_options: Mapping[str, object] | None = None
    dark: Path | None = None
    white: Path | None = None
    white_dark: Path | None = None
    white_reflectance: Any = None
    calibrate: bool = False

    def __post_init__(self) -> None:
        # A syntax error is reported once here, instead of once per job.
        if self.bands is not None:
            parse_band_ranges(self.bands)
        if self.axes is not None:
            parse_axes(self.axes)
        # The workers of a cluster have their own working directories.
        if self.exclude is not None:
            object.__setattr__(self, "exclude", parse_source(self.exclude).absolute())
        if self.guide is not None:
            object.__setattr__(self, "guide", parse_source(self.guide))
        object.__setattr__(self, "keep", tuple(Path(path).absolute() for path in self.keep or ()))
        gas_sources = (source if source == "methane" else Path(source).absolute() for source in self.keep_gas or ())
        object.__setattr__(self, "keep_gas", tuple(gas_sources))
        for name, value in vars(self.calibration.make_paths_absolute()).items():
            object.__setattr__(self, name, value)

    @property
    def calibration(self) -> CalibrationOptions:
        return CalibrationOptions(self.dark, self.white, self.white_dark, self.white_reflectance, self.calibrate)


@dataclass(frozen=True)
class Job:
    """The arguments of `denoise_file` that are specific to one scene: its input and output paths."""

    source: Source
    target: Path
    residual: Path | None = None
    report: Path | None = None
    uncertainty: Path | None = None
    flags: Path | None = None
    format: str | None = None
    unpacked: UnpackedScene | None = None  # a temporary copy to read instead of `source`
    has_variables: bool = False  # whether the scene's format has named variables
    is_small: bool = False  # whether the scene is too small to keep several cores busy

    @property
    def raster_paths(self) -> list[Path]:
        """The paths of the denoised cube and of the requested auxiliary rasters."""
        return [path for path in (self.target, self.residual, self.uncertainty, self.flags) if path]

    @property
    def output_files(self) -> list[Path]:
        """Every file that the job writes, including both files of an ENVI raster and the report."""
        files = [file for raster_path in self.raster_paths for file in get_output_paths(raster_path)]
        return [*files, self.report] if self.report else files

    def should_skip(self, options: BatchOptions) -> bool:
        """Return whether the job need not run. Outputs are written atomically, so those that exist are complete."""
        return not options.overwrite and all(path.is_file() or is_zarr_store(path) for path in self.output_files)


@dataclass(frozen=True)
class JobResult:
    """The result of one job."""

    job: Job
    status: Literal["done", "skipped", "failed"]
    summary: Summary | None = None  # if the status is "done"
    error: str | None = None  # if the status is "failed"

    def as_json(self) -> dict[str, Any]:
        """Return the object that `batch --json` prints for this job."""
        record: dict[str, Any] = {"status": self.status, "source": str(self.job.source), "target": str(self.job.target)}
        if self.summary:
            record |= self.summary.as_json()
        if self.error:
            record["error"] = self.error
        return record


def run_job(
    job: Job, options: BatchOptions, progress: Callable[[float], None] = lambda fraction_done: None
) -> JobResult:
    """Denoise one scene, and report its failure in the result.

    A failure to load the model or to use the device is raised instead, because it would affect every job.
    """
    get_engine(options.settings, has_guide=options.guide is not None)
    try:
        # A cluster runs a job again if it loses the worker, even after the outputs were written.
        if job.should_skip(options):
            return JobResult(job, "skipped")
        with translate_write_errors(job.target):
            job.target.parent.mkdir(parents=True, exist_ok=True)
        arguments: dict[str, Any] = vars(options) | {
            "variable": options.variable if job.has_variables else None,
            # A worker that is killed between its renames leaves some outputs, which a rerun reproduces exactly.
            "overwrite": options.overwrite or "identical",
        }
        job_arguments = {name: getattr(job, name) for name in ("target", "format", "report", *AUXILIARY_OUTPUTS)}
        with job.unpacked.use_archive_name() if job.unpacked else nullcontext(job.source) as source:
            summary = denoise_file(source, **job_arguments, **arguments, progress=progress)
        summary.source = str(job.source)
    except (HsicleanError, OSError) as error:
        return JobResult(job, "failed", error=str(error))
    except MemoryError:
        return JobResult(job, "failed", error="out of memory. Use fewer --jobs.")
    except Exception as error:  # even a bug must not abort the remaining jobs
        return JobResult(job, "failed", error=f"unexpected {type(error).__name__}: {error}")
    return JobResult(job, "done", summary)


def run_job_with_logging(job: Job, options: BatchOptions) -> JobResult:
    """Call `run_job` with the package's log on stderr, prefixed by the input path. Use it in a worker process only."""
    log_prefix = sanitize_text(str(job.source)).replace("%", "%%")
    logging.basicConfig(format=f"{log_prefix}: %(message)s", force=True)
    logging.getLogger("hsiclean").setLevel(logging.INFO)
    return run_job(job, options)
