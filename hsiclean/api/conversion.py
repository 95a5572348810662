"""Conversion to an output whose data type or no-data value differs from the input's."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from hsiclean.core.casting import cast_with_clipping
from hsiclean.core.masks import find_declared_invalid, get_float_dtype, is_representable
from hsiclean.errors import InputError, UsageError
from hsiclean.io import Metadata
from hsiclean.io.common.masking import NO_MASKING, SampleMasking
from hsiclean.io.metadata.fields import is_same_number

OUTPUT_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64")


def parse_output_dtype(dtype: np.typing.DTypeLike) -> np.dtype:
    """Convert any NumPy spelling of one of `OUTPUT_DTYPES`, such as "f4", `float` or ">u2", to a native dtype."""
    with suppress(TypeError, ValueError, SyntaxError):
        if (name := np.dtype(dtype).name) in OUTPUT_DTYPES:
            return np.dtype(name)
    raise UsageError(f"dtype must be one of {', '.join(OUTPUT_DTYPES)}, not {dtype!r}.")


class OutputConverter:
    """Converts denoised sections to the output's data type and no-data value.

    Parameters
    ----------
    input_metadata
        The metadata of the input cube.
    dtype
        The output's data type, or None for the input's.
    nodata
        The output's no-data value, or None for the input's. It also applies to an input that declares none.
    masking
        The input's validity rules, which the denoised samples must satisfy too.

    Attributes
    ----------
    input_nodata
        The value that marks no-data samples in the input.
    output_metadata
        `input_metadata` with the output's data type and no-data value.
    working_dtype
        The data type in which to denoise.
    clipped_sample_count
        The number of samples so far that were outside the range of an integer output type.
    """

    def __init__(
        self,
        input_metadata: Metadata,
        dtype: np.typing.DTypeLike | None,
        nodata: float | None,
        masking: SampleMasking = NO_MASKING,
    ) -> None:
        self._masking = masking
        self.input_nodata = nodata if input_metadata.nodata is None else input_metadata.nodata
        self.output_metadata = replace(
            input_metadata,
            dtype=input_metadata.dtype if dtype is None else parse_output_dtype(dtype),
            nodata=input_metadata.nodata if nodata is None else nodata,
        )
        output_dtype = self.output_metadata.dtype
        output_nodata = self.output_metadata.nodata
        changes_dtype = output_dtype != input_metadata.dtype
        is_overridden = changes_dtype or nodata is not None
        if is_overridden and output_nodata is not None and not is_representable(output_dtype, output_nodata):
            if nodata is not None or not masking.is_nodata_inferred:
                raise UsageError(
                    f"the output data type {output_dtype} cannot represent the no-data value {output_nodata:g}. "
                    "Specify another with --nodata."
                )
            # The input may have no invalid sample at all. `convert` reports the first one.
            self.output_metadata = replace(self.output_metadata, nodata=None)
        self._needs_conversion = changes_dtype or not is_same_number(output_nodata, self.input_nodata)
        # Denoising in floats means that an integer output is rounded only once, in `convert`.
        self.working_dtype = get_float_dtype(input_metadata.dtype) if changes_dtype else input_metadata.dtype
        self.clipped_sample_count = 0

    def convert(self, cube: np.ndarray) -> np.ndarray:
        """Convert a denoised section, without rescaling its values.

        Parameters
        ----------
        cube : (bands, rows, cols) array of `working_dtype`, in stored units. Samples that have left the input's valid
            range are clipped in place, so that the residual and the report describe the output.

        Returns
        -------
        (bands, rows, cols) array of the output's data type. It is `cube` itself if no conversion is needed.
        """
        self._masking.constrain(cube)
        if not self._needs_conversion:
            return cube
        result = np.empty_like(cube, self.output_metadata.dtype)
        for band_index, image in enumerate(cube):
            result[band_index] = self._convert_band(image.copy())
        return result

    def _convert_band(self, image: np.ndarray) -> np.ndarray:
        """Convert one (rows, cols) band. `image` is modified in place."""
        dtype = self.output_metadata.dtype
        nodata = self.output_metadata.nodata
        is_integer_output = dtype.kind != "f"
        invalid_mask = find_declared_invalid(image, self.input_nodata, None)
        if invalid_mask is not None:
            if nodata is None and is_integer_output:
                raise InputError(
                    f"the input has missing, NaN or infinite samples, which {dtype} cannot represent. "
                    "Specify a value for them with --nodata."
                )
            fill_values = image[invalid_mask] if nodata is None else nodata
            image[invalid_mask] = 0
        if is_integer_output:
            limits = np.iinfo(dtype)
            self.clipped_sample_count += int(np.count_nonzero((image < limits.min - 1) | (image > limits.max + 1)))
        result = cast_with_clipping(image, dtype, nodata)
        if invalid_mask is not None:
            with np.errstate(over="ignore"):
                result[invalid_mask] = fill_values
        return result
