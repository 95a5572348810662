"""Casting of results to integer output types."""

import numpy as np
import pytest

from hsiclean.core.casting import cast_with_clipping

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    ("dtype", "nodata", "expected"),
    [("u1", None, [0, 0, 2, 255]), ("u1", 0, [1, 1, 2, 255]), ("u1", 255, [0, 0, 2, 254]), ("i1", 2, [-3, 0, 1, 127])],
)
def test_cast_rounds_clips_and_avoids_nodata(dtype, nodata, expected):
    assert cast_with_clipping(np.float32([-3, 0.4, 1.6, 1e30]), np.dtype(dtype), nodata).tolist() == expected


@pytest.mark.parametrize("dtype", ["u4", "i4", "u8", "i8"])
def test_cast_to_wide_integers_does_not_overflow(dtype):
    minimum, maximum = cast_with_clipping(np.float32([-1e30, 1e30]), np.dtype(dtype), None).tolist()
    assert minimum == np.iinfo(dtype).min
    # A 64-bit maximum is clipped to the largest float64 below it, so it is not reached exactly.
    assert maximum > 0.999 * np.iinfo(dtype).max
