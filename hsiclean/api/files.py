"""Denoising of one file into another."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.api.calibration import CalibrationOptions
from hsiclean.api.dtype_promotion import run_with_dtype_promotion
from hsiclean.api.file_run import FileRequest, run_file_request
from hsiclean.core.atomic_write import OverwritePolicy
from hsiclean.core.urls import SourceName, parse_source
from hsiclean.core.windows import Window
from hsiclean.reporting.summary import Summary
from hsiclean.settings import Settings

FileName = str | PathLike[str]


def denoise_file(
    source: SourceName,
    target: FileName,
    settings: Settings | None = None,
    *,
    format: str | None = None,
    creation_options: Mapping[str, object] | None = None,
    variable: str | None = None,
    window: Window | None = None,
    dtype: np.typing.DTypeLike | None = None,
    nodata: float | None = None,
    dark: SourceName | None = None,
    white: SourceName | None = None,
    white_dark: SourceName | None = None,
    white_reflectance: Any = None,
    calibrate: bool = False,
    guide: SourceName | None = None,
    residual: FileName | None = None,
    uncertainty: FileName | None = None,
    flags: FileName | None = None,
    report: FileName | None = None,
    keep: Any = None,
    keep_gas: Any = None,
    exclude: SourceName | None = None,
    bands: str | Iterable[int] | None = None,
    axes: str | None = None,
    swath: bool = False,
    overwrite: OverwritePolicy = False,
    progress: Callable[[float], None] = lambda fraction_done: None,
) -> Summary:
    """Denoise one file into another. The outputs are written atomically: all of them, or none.

    Parameters
    ----------
    source
        The input: a raster or container file; a header, label or metadata file that describes one; or a product's
        directory or archive. A `str` may also be a URL or a GDAL virtual path, as may those of the other input rasters.
    target
        The output file or Zarr store. Its suffix selects the format.
    settings
        The denoising parameters.
    format
        A value of `--format`, such as "cog". By default, a COG input gives a COG if `target` is a GeoTIFF.
    creation_options
        Options of the output's format, as for `--co`, such as {"compress": "zstd"}.
    variable
        The name of the cube in a MAT, netCDF or HDF5 file that contains several.
    window
        The spatial subset to read and write. In a swath product, it is in the sensor's pixel coordinates.
    dtype
        The output's data type. Values are rounded and clipped, never rescaled. The default is the input's, or a float
        type if rounding would bias the band means.
    nodata
        The output's no-data value. It also applies to an input that declares none.
    dark, white
        The references of a raw capture, with its bands and columns and any number of rows. With `white`, the output is
        float32 reflectance. `dark` alone is subtracted.
    white_dark
        A dark reference with the exposure of `white`, if that differs from the scene's.
    white_reflectance
        The reflectance of the panel in `white`, as a fraction or a percentage: a number, a (bands,) array, a CSV file
        or an ENVI spectral library. The default is 1.
    calibrate
        Find the references that are not specified, in the capture's file or near it.
    guide
        A low-noise raster of the same area.
    residual
        An output raster for the input minus the denoised cube.
    uncertainty
        An output raster for the standard deviation of each output sample's error.
    flags
        An output raster for the `Flag` bits of each sample.
    report
        An output file for an HTML quality report.
    keep
        Material spectra to preserve without attenuation: an ENVI spectral library, a CSV file, a (bands,) or
        (count, bands) array, or a list of these. Values are in physical units (after the file's scale and offset),
        up to a constant factor.
    keep_gas
        Gas absorption spectra to preserve, in the same forms: the fraction of light absorbed per unit of gas. The
        string "methane" selects the bundled table of methane's absorption, which requires wavelengths.
    exclude
        A mask raster. Pixels where it is nonzero are excluded from every statistic, and are written unchanged.
    bands
        The spectral subset to read and write: one-based band numbers, or text such as "1-50,60" or "400-900nm".
    axes
        The axis order of an array without dimension metadata, such as "rows,cols,bands".
    swath
        Keep the sensor's grid of a product that has a geometric lookup table, instead of orthorectifying it.
    overwrite
        Whether existing outputs may be replaced. With "identical", only by files with the same bytes.
    progress
        Called with the fraction of the work that is complete, from 0 to 1.

    Returns
    -------
    Summary
        The statistics of the run. Its notes include every assumption that was made about the input.

    Raises
    ------
    HsicleanError
        For every expected failure.
    """
    start_time = time.perf_counter()
    settings = settings or Settings()
    settings.check_network_only_options(
        guide=guide, uncertainty=uncertainty, report=report, keep=keep, keep_gas=keep_gas
    )
    auxiliary_file_names = {"residual": residual, "uncertainty": uncertainty, "flags": flags}
    request = FileRequest(
        source=source,
        target=Path(target),
        format=format,
        creation_options=creation_options,
        settings=settings,
        variable=variable,
        axes=axes,
        window=window,
        bands=bands if bands is None or isinstance(bands, str) else list(bands),
        guide=None if guide is None else parse_source(guide),
        exclude=None if exclude is None else parse_source(exclude),
        calibration=CalibrationOptions(dark, white, white_dark, white_reflectance, calibrate),
        keep=keep,
        keep_gas=keep_gas,
        dtype=dtype,
        nodata=nodata,
        swath=swath,
        auxiliary_paths={name: Path(file_name) for name, file_name in auxiliary_file_names.items() if file_name},
        report=None if report is None else Path(report),
        overwrite=overwrite,
        progress=progress,
    )
    summary = run_with_dtype_promotion(partial(run_file_request, request, start_time))
    # Orthorectification and compression run when the writers close, after `finalize_summary`.
    summary.seconds = round(time.perf_counter() - start_time, 3)
    return summary
