"""Keep CF's attribute `actual_range` true in a copy whose values change."""

from collections.abc import Sequence

import numpy as np

from hsiclean.io.hdf5.band_stack import BandStack
from hsiclean.io.hdf5.container import Variable
from hsiclean.io.hdf5.filters import is_hdf5_dataset
from hsiclean.io.hdf5.open import translate_hdf5_errors
from hsiclean.io.metadata.fields import Metadata

_ATTRIBUTE_NAME = "actual_range"


class ActualRangeTracker:
    """Accumulates the extremes of the written samples, if a variable of the cube declares them.

    Parameters
    ----------
    variables : the variables of the copy that hold the cube, each with its number of bands.
    metadata : the cube's metadata.
    """

    def __init__(self, variables: Sequence[tuple[Variable, int]], metadata: Metadata) -> None:
        self._metadata = metadata
        self._targets: list[tuple[Variable, slice]] = []  # with their bands of the cube
        first_band = 0
        for variable, band_count in variables:
            is_stack = isinstance(variable.dataset, BandStack)
            parts = [(image, 1) for image in variable.dataset.parts] if is_stack else [(variable, band_count)]
            for part, part_band_count in parts:
                declared = np.ravel(part.attrs.get(_ATTRIBUTE_NAME, ()))
                if declared.size == 2 and declared.dtype.kind in "iuf":
                    self._targets.append((part, slice(first_band, first_band + part_band_count)))
                first_band += part_band_count
        self._extremes = np.full((2, metadata.shape[0]), np.nan)  # the minimum and maximum of each band

    def add_window(self, cube: np.ndarray) -> None:
        """Include a (bands, rows, cols) array of stored values."""
        for band_index, image in enumerate(cube if self._targets else ()):
            samples = image[np.isfinite(image) & (image != self._metadata.nodata)]
            if samples.size:
                minimum, maximum = self._extremes[:, band_index]
                self._extremes[:, band_index] = np.fmin(minimum, samples.min()), np.fmax(maximum, samples.max())

    def write_attributes(self) -> None:
        """Set each attribute in its own type. A float is in physical units, as CF requires, and an integer is not."""
        scales, offsets = self._metadata.get_scales_and_offsets()
        for variable, band_slice in self._targets:
            dtype = np.asarray(variable.attrs[_ATTRIBUTE_NAME]).dtype
            extremes = (self._extremes * scales + offsets if dtype.kind == "f" else self._extremes)[:, band_slice]
            if np.isnan(extremes).all():
                continue
            limits = np.array([np.nanmin(extremes), np.nanmax(extremes)])
            # Through int64, an `_Unsigned` value keeps its bits in a signed attribute.
            values = (limits if dtype.kind == "f" else limits.astype(np.int64)).astype(dtype)
            if hasattr(variable.dataset, "replace_attribute"):  # classic netCDF and Zarr
                variable.dataset.replace_attribute(_ATTRIBUTE_NAME, values)
            elif is_hdf5_dataset(variable.dataset):
                with translate_hdf5_errors():
                    variable.dataset.attrs.modify(_ATTRIBUTE_NAME, values)
