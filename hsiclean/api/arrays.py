"""Denoising of a NumPy, xarray or Dask array: the arguments, the axis order and the form of the result."""

import math
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, overload

import numpy as np

from hsiclean.api.array_calibration import align_references, remove_count_attributes
from hsiclean.api.array_job import ArrayJob, OutputArrays, References, SceneArrays, run_in_memory
from hsiclean.api.auxiliary_outputs import FLAG_TAGS
from hsiclean.api.calibration import CalibrationOptions, check_calibrated_output, derive_calibrated_metadata
from hsiclean.api.conversion import parse_output_dtype
from hsiclean.api.xarray import (
    create_auxiliary_data_array,
    create_denoised_data_array,
    get_declared_axes,
    get_declared_validity_rule,
    get_values,
    is_dask_array,
    is_data_array,
    select_band_labels,
)
from hsiclean.errors import UsageError
from hsiclean.io import Metadata
from hsiclean.io.common.arrays import AxisOrder
from hsiclean.io.common.axes import BAND_AXIS, BANDS_FIRST, COL_AXIS, ROW_AXIS, identify_axis, parse_axes
from hsiclean.pipeline.options import Flag, OutputOptions
from hsiclean.settings import Settings

Cube = TypeVar("Cube")


@dataclass(frozen=True)
class Denoised(Generic[Cube]):
    """The result of `denoise` with `uncertainty` or `flags`. All arrays have the input's shape and coordinates.

    Parameters
    ----------
    cube
        The denoised cube, in the input's units.
    uncertainty
        The standard deviation of each sample's error: float32, in the input's units, with NaN for samples that were
        not denoised. None unless it was requested.
    flags
        The `Flag` bits of each sample, as uint8. None unless they were requested.
    """

    cube: Cube
    uncertainty: Cube | None
    flags: Cube | None


@overload
def denoise(
    cube: Cube,
    settings: Settings | None = None,
    *,
    uncertainty: Literal[False] = False,
    flags: Literal[False] = False,
    **options: Any,
) -> Cube: ...


@overload
def denoise(
    cube: Cube, settings: Settings | None = None, *, uncertainty: bool = False, flags: bool = False, **options: Any
) -> Denoised[Cube]: ...


def denoise(  # type: ignore[misc]
    cube: Any,
    settings: Settings | None = None,
    *,
    dtype: np.typing.DTypeLike | None = None,
    nodata: float | None = None,
    dark: Any = None,
    white: Any = None,
    white_dark: Any = None,
    white_reflectance: Any = None,
    guide: Any = None,
    exclude: Any = None,
    axes: str | None = None,
    wavelengths: Any = None,
    keep: Any = None,
    keep_gas: Any = None,
    uncertainty: bool = False,
    flags: bool = False,
) -> Any:
    """Denoise a NumPy array, a Dask array or an xarray `DataArray`.

    If `cube` is backed by Dask, nothing is computed. The result is backed by Dask too, has the same chunks, and
    computes to the same values as for an array in memory.

    Parameters
    ----------
    cube
        (bands, rows, cols), or (rows, cols) for one band, of any integer or float dtype, in any units. Masked samples,
        NaN and infinity are returned unchanged. A `DataArray` may have its dimensions in any order. The samples that
        its CF attributes, such as `_FillValue` or `valid_range`, mark as missing are returned unchanged. So are bands
        that a coordinate such as `good_wavelengths` or `bbl` marks as bad, and ancillary bands, such as quality flags
        or terrain, which a logged warning lists.
    settings
        The denoising parameters.
    dtype
        The result's data type, in any form that NumPy accepts. Values are rounded and clipped, never rescaled.
    nodata
        An additional value that marks invalid samples. With `dtype`, it becomes the result's no-data value.
    dark, white, white_dark
        The references of a raw capture: arrays with the axes of `cube`, its bands and columns, and any number of rows
        or no row axis. With `white`, the result is float32 reflectance. `dark` alone is subtracted. Invalid samples
        become NaN. `white_dark` is subtracted from `white` in place of `dark`.
    white_reflectance
        The reflectance of the panel in `white`, as a fraction or a percentage: a number, a (bands,) array or a file.
    guide
        A low-noise image with the same rows and columns and any number of bands, NaN or masked where it has no data.
        If its dimensions have no names, they are in the order of `axes`.
    exclude
        (rows, cols). Pixels where it is nonzero are excluded from every statistic, and are returned unchanged.
    axes
        The axis order, such as "rows,cols,bands", if it is not the default and no dimension names identify it.
    wavelengths
        (bands,): the band centers in nm, or in micrometers if all are below 100. They replace a wavelength coordinate.
    keep
        Material spectra to preserve without attenuation: a (bands,) or (count, bands) array, in any scale and with NaN
        for missing values; an ENVI spectral library or a CSV file; or a list of these. A file with wavelengths
        requires `wavelengths`, or a `DataArray` with a wavelength coordinate.
    keep_gas
        Gas absorption spectra to preserve, in the same forms: the fraction of light absorbed per unit of gas. The
        string "methane" selects the bundled table of methane's absorption, which requires wavelengths.
    uncertainty
        Also return the standard deviation of each sample's error.
    flags
        Also return the `Flag` bits of each sample.

    Returns
    -------
    ndarray, DataArray or Denoised
        A new array of the same class, shape, dtype and units, with the same coordinates and attributes. Without
        `dtype`, integers are promoted to floats if rounding would bias the band means. That is unknown in advance, so
        a Dask array of integers always gives floats. With `uncertainty` or `flags`, it is the `cube` of a `Denoised`.

    Raises
    ------
    HsicleanError
        For every expected failure, such as an array whose bands evidently lie along another axis. For a Dask array,
        a failure that depends on the values is raised when the result is computed.
    """
    settings = settings or Settings()
    settings.check_network_only_options(guide=guide, uncertainty=uncertainty or None, keep=keep, keep_gas=keep_gas)
    requested_axes = None if axes is None else parse_axes(axes)
    values, axis_order = _get_cube_view(cube, "cube", requested_axes)
    arrays = SceneArrays(
        values,
        _get_aligned_cube_view(guide, "guide", requested_axes, values),
        _get_aligned_cube_view(exclude, "exclude", requested_axes, values),
    )
    validity_rule = get_declared_validity_rule(cube)
    input_nodata = next(iter(validity_rule.missing_values), None) if nodata is None else nodata
    metadata = Metadata(values.shape, values.dtype, nodata=input_nodata)
    requested_dtype = None if dtype is None else parse_output_dtype(dtype)
    calibration = CalibrationOptions(dark, white, white_dark, white_reflectance)
    calibration_arguments = None
    if calibration.is_requested:
        check_calibrated_output(white is not None, requested_dtype, settings)
        calibration_arguments = align_references(calibration, cube, axis_order)
        if nodata is not None:
            validity_rule = validity_rule._replace(missing_values=(*validity_rule.missing_values, nodata))
        metadata = derive_calibrated_metadata(metadata, white is not None, input_nodata is not None)
        cube = remove_count_attributes(cube, white is not None)
    band_labels = None
    if is_data_array(cube) and cube.ndim == 3:
        band_labels = select_band_labels(cube, cube.dims[axis_order.index(BAND_AXIS)])
    references = References(band_labels, wavelengths, keep, keep_gas, calibration_arguments)
    job = ArrayJob(
        metadata,
        settings,
        OutputOptions(flags=flags, uncertainty=uncertainty),
        validity_rule,
        requested_dtype=requested_dtype,
        output_nodata=None if dtype is None else nodata,
        guide_band_count=0 if guide is None else len(arrays.guide),
        has_declared_axes=requested_axes is not None or get_declared_axes(cube) is not None,
        is_raw=calibration.is_requested,
    )

    if is_dask_array(values):
        from hsiclean.api.dask_arrays import build_task_graph

        outputs = build_task_graph(job, arrays, references)
    else:
        outputs = run_in_memory(job, arrays, references)
    result = _convert_to_input_form(outputs, cube, axis_order, job)
    return result if uncertainty or flags else result.cube


def _get_cube_view(array: Any, parameter_name: str, requested_axes: AxisOrder | None) -> tuple[Any, AxisOrder]:
    """Return a (bands, rows, cols) view of `array`, and its axis order. A 2-D array gets a leading band axis."""
    values = get_values(array)
    allowed_dtype_kinds = "biuf" if parameter_name == "exclude" else "iuf"
    if values.ndim not in (2, 3) or values.dtype.kind not in allowed_dtype_kinds or not values.size:
        raise UsageError(
            f"{parameter_name} must be a non-empty array of real numbers with shape (bands, rows, cols), not "
            f"{values.dtype} with shape {values.shape}."
        )
    if math.isnan(values.size):
        raise UsageError(f"{parameter_name} has chunks of unknown size. Call its compute_chunk_sizes method first.")
    axis_order: AxisOrder
    if values.ndim == 2:
        values = values[None]
        axis_order = (BAND_AXIS, COL_AXIS, ROW_AXIS) if _is_transposed_image(array, requested_axes) else BANDS_FIRST
    else:
        axis_order = get_declared_axes(array) or requested_axes or BANDS_FIRST
    return values.transpose(np.argsort(axis_order).tolist()), axis_order


def _is_transposed_image(image: Any, requested_axes: AxisOrder | None) -> bool:
    """Return whether the axes of a 2-D `image` are (cols, rows)."""
    if is_data_array(image):
        return [identify_axis(str(dimension)) for dimension in image.dims] == [COL_AXIS, ROW_AXIS]
    return requested_axes is not None and requested_axes.index(COL_AXIS) < requested_axes.index(ROW_AXIS)


def _get_aligned_cube_view(array: Any, parameter_name: str, requested_axes: AxisOrder | None, cube: Any) -> Any:
    """Return a (bands, rows, cols) view of `array`, which must have the rows and columns of `cube`, or None for None.

    A Dask array is computed unless `cube` is one too.
    """
    if array is None:
        return None
    values, _ = _get_cube_view(array, parameter_name, requested_axes)
    if values.shape[1:] != cube.shape[1:]:
        raise UsageError(
            f"{parameter_name} must have the cube's (rows, cols), {cube.shape[1:]}, not {values.shape[1:]}."
        )
    return values.compute() if is_dask_array(values) and not is_dask_array(cube) else values


def _convert_to_input_form(
    outputs: OutputArrays, input_array: Any, axis_order: AxisOrder, job: ArrayJob
) -> Denoised[Any]:
    """Give the (bands, rows, cols) `outputs` the axis order and the class of `input_array`."""

    def restore_axes(array: Any) -> Any:
        if array is None:
            return None
        return array.transpose(axis_order) if np.ndim(input_array) == 3 else array.transpose(axis_order)[0]

    cube, uncertainty, flags = map(restore_axes, outputs)
    if is_data_array(input_array):
        cube = create_denoised_data_array(input_array, cube, job.requested_dtype is not None, job.output_nodata)
        if uncertainty is not None:
            unit_attributes = {
                key: input_array.attrs[key] for key in ("units", "scale_factor") if key in input_array.attrs
            }
            uncertainty = create_auxiliary_data_array(input_array, uncertainty, "uncertainty", unit_attributes)
        if flags is not None:
            flag_attributes = FLAG_TAGS | {"flag_masks": np.array(list(Flag), np.uint8)}
            flags = create_auxiliary_data_array(input_array, flags, "flags", flag_attributes)
    return Denoised(cube, uncertainty, flags)
