"""The optional rasters that accompany the denoised cube: the residual, the uncertainty and the flags."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hsiclean.core.masks import get_float_dtype
from hsiclean.io import Metadata
from hsiclean.pipeline.options import Flag
from hsiclean.pipeline.scene import SectionResult

# The variance of the error of rounding to integers, which is uniform from -0.5 to 0.5.
ROUNDING_VARIANCE = 1 / 12
# The attributes with which the CF conventions describe a bit field.
FLAG_TAGS = {
    "flag_masks": " ".join(str(flag.value) for flag in Flag),
    "flag_meanings": " ".join(str(flag.name).lower() for flag in Flag),
}
# Matches the metadata keys that describe the scaling, range or units of the cube's values, and do not apply to flags.
_RADIOMETRIC_KEY_PATTERN = re.compile(
    r"gain|offset|scale|stretch|fill|missing|valid.?(min|max|range)|(^|#)units$", re.IGNORECASE
)


class AuxiliaryOutput(NamedTuple):
    """The definition of one auxiliary raster."""

    # Derives its metadata from that of the denoised output.
    derive_metadata: Callable[[Metadata], Metadata]
    # Computes its (bands, core rows, core cols) values from a section and the dtype of the denoised output.
    compute_values: Callable[[SectionResult, np.dtype], np.ndarray]
    # Its value outside the footprint of an orthorectified swath. None selects its no-data value.
    footprint_fill: int | None = None


def compute_output_uncertainty(section: SectionResult, output_dtype: np.dtype) -> np.ndarray:
    """Compute the standard deviation of each sample's error, including the rounding error of an integer output.

    Returns
    -------
    (bands, core rows, core cols) float32 array in stored units, with NaN for samples that were not denoised.
    """
    error_std = section.assemble_uncertainty()
    if output_dtype.kind == "f":
        return error_std
    # Squaring in place is faster than `np.hypot`.
    variance = np.square(error_std, out=error_std)
    variance += ROUNDING_VARIANCE
    return np.sqrt(variance, out=variance)


def _derive_residual_metadata(output: Metadata) -> Metadata:
    """Describe differences of output values: floats in the output's units, with no offset and NaN as no-data."""
    dtype = get_float_dtype(output.dtype)
    return replace(
        output, dtype=dtype, nodata=np.nan, offsets=None, has_mask=False, alpha_band=None, colors=None, palette=None
    )


def _derive_uncertainty_metadata(output: Metadata) -> Metadata:
    return replace(
        _derive_residual_metadata(output),
        dtype=np.dtype(np.float32),
        scales=[abs(scale) for scale in output.scales] if output.scales else output.scales,
        description="The standard deviation of each denoised sample's error.",
        variable="uncertainty" if output.variable else output.variable,
    )


def _derive_flags_metadata(output: Metadata) -> Metadata:
    legend = ", ".join(f"{flag.value} {str(flag.name).lower()}" for flag in Flag)
    default_domain_tags = remove_radiometric_keys(output.tags.get("", {})) | FLAG_TAGS
    return replace(
        _derive_residual_metadata(output),
        dtype=np.dtype(np.uint8),
        nodata=None,
        scales=None,
        reflectance_scale_factor=None,
        band_units=None,
        band_tags=None,
        categorical=False,
        description=f"Flags of each denoised sample, the sum of: {legend}.",
        variable="flags" if output.variable else output.variable,
        envi_keys=remove_radiometric_keys(output.envi_keys),
        tags={**output.tags, "": default_domain_tags},
    )


def remove_radiometric_keys(tags: Mapping[str, str]) -> dict[str, str]:
    """Return `tags` without the keys that describe the scaling, the range or the units of the cube's values."""
    return {key: value for key, value in tags.items() if not _RADIOMETRIC_KEY_PATTERN.search(key)}


# Keyed by the names of the corresponding parameters of `denoise_file`.
AUXILIARY_OUTPUTS = {
    "residual": AuxiliaryOutput(_derive_residual_metadata, lambda section, _: section.compute_residual()),
    "uncertainty": AuxiliaryOutput(_derive_uncertainty_metadata, compute_output_uncertainty),
    "flags": AuxiliaryOutput(_derive_flags_metadata, lambda section, _: section.assemble_flags(), Flag.NO_DATA.value),
}
