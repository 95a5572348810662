"""The pipeline's optional outputs, and the signatures that it must not attenuate."""

from enum import IntFlag
from typing import NamedTuple

import numpy as np

from hsiclean.pipeline.sensor_noise import SensorNoise


class Flag(IntFlag):
    """The bits of the per-sample flags that `--flags` and `flags=True` produce."""

    NO_DATA = 1  # the input sample is invalid
    CLIPPED = 2  # the sample is at a bound of its band's range, and keeps its input value
    REPLACED = 4  # an outlier or a dead detector's sample, replaced by its prediction
    PUT_BACK = 8  # feature recovery restored signal that denoising had removed
    STEPPED_BACK = 16  # the band failed validation, and keeps its input values


class ProtectedSignatures(NamedTuple):
    """Spectra whose matched-filter scores denoising must preserve.

    Each row covers all bands of the cube, may have any scale, and is NaN in the bands where it is unknown.
    """

    material_spectra: np.ndarray  # (materials, bands) float, in the file's units, minus `dark_level`
    gas_absorbances: np.ndarray  # (gases, bands) float: the fraction of the light that a unit of gas absorbs
    dark_level: np.ndarray  # (bands,) float: the value for zero radiance, in the file's units
    # (gases, bands) float: the gases whose detected plumes are restored. These are `gas_absorbances`, and methane.
    plume_absorbances: np.ndarray

    @property
    def requested_count(self) -> int:
        """The number of spectra that the caller specified, which are preserved in every pixel."""
        return len(self.material_spectra) + len(self.gas_absorbances)


class OutputOptions(NamedTuple):
    """What a caller requests in addition to the denoised cube."""

    protected_signatures: ProtectedSignatures | None = None
    flags: bool = False  # whether to compute each sample's `Flag` bits
    uncertainty: bool = False  # whether to compute the standard deviation of each sample's error
    sensor_noise: SensorNoise | None = None  # measured in calibration references; no more than this is removed


DEFAULT_OUTPUT_OPTIONS = OutputOptions()
