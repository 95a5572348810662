"""Denoising of many files, in local processes or on a Dask cluster."""

from hsiclean.batch.jobs import BatchOptions, JobResult
from hsiclean.batch.plan import OutputLayout
from hsiclean.batch.run import denoise_files

__all__ = ["BatchOptions", "JobResult", "OutputLayout", "denoise_files"]
