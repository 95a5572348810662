"""NEON's radiance, which is stored as an array of integer parts and an array of scaled fractions."""

import numpy as np

from hsiclean.core.masks import CONVENTIONAL_FILL_VALUE
from hsiclean.io.hdf5.composite import CompositeArray
from hsiclean.io.hdf5.container import Variable


class SplitRadiance(CompositeArray):
    """The float32 sum `integer_part + fraction_part / fraction_scale`, with `CONVENTIONAL_FILL_VALUE` as no-data.

    For NEON's radiances, which are below 256, float32 resolves every step of the fraction.
    """

    overwrites_parts = False  # no-data samples keep their stored values

    def __init__(self, integer_part: Variable, fraction_part: Variable, fraction_scale: float) -> None:
        super().__init__([integer_part, fraction_part], integer_part.shape, np.dtype(np.float32))
        self._fraction_scale = fraction_scale
        self._integer_limits = np.iinfo(integer_part.dtype)
        # The files have 255 in the integer part where there is no data, whether or not they declare it.
        declared_values = [value for value in integer_part.validity_rule.missing_values if value]
        self._integer_fill_values = {*declared_values, self._integer_limits.max}

    def __getitem__(self, slices: tuple[slice, ...]) -> np.ndarray:
        integers, fractions = (part[slices] for part in self.parts)
        radiance = np.divide(fractions, self._fraction_scale, dtype=np.float32)
        fill_mask = abs(radiance) > 1
        radiance += integers
        for fill_value in self._integer_fill_values:
            fill_mask |= integers == fill_value
        radiance[fill_mask] = CONVENTIONAL_FILL_VALUE
        return radiance

    def __setitem__(self, slices: tuple[slice, ...], values: np.ndarray) -> None:
        scale = self._fraction_scale
        min_step_count, max_step_count = self._integer_limits.min * scale, self._integer_limits.max * scale - 1
        stored_parts = [part[slices] for part in self.parts]
        for index, plane in enumerate(values):  # bounds the size of the float64 temporaries
            step_counts = np.clip(np.rint(plane.astype(float) * scale), min_step_count, max_step_count)
            for stored, numbers in zip(stored_parts, np.divmod(step_counts, scale), strict=True):
                np.copyto(stored[index], numbers, casting="unsafe", where=plane != CONVENTIONAL_FILL_VALUE)
        for part, stored in zip(self.parts, stored_parts, strict=True):
            part[slices] = stored
