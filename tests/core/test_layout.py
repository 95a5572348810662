"""The in-place rearrangement of a cube's memory."""

from itertools import permutations

import numpy as np
import pytest

from hsiclean.core.layout import make_rows_contiguous
from hsiclean.core.parallel import ThreadPool


@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 4, 5), (3, 1, 5), (3, 4, 1)])
@pytest.mark.parametrize("memory_axes", list(permutations(range(3))))
def test_values_and_memory_are_kept_for_every_layout(shape, memory_axes):
    expected = np.arange(np.prod(shape)).reshape(shape)
    memory = expected.transpose(memory_axes).copy()
    result = make_rows_contiguous(memory.transpose(np.argsort(memory_axes)), ThreadPool(chunk_samples=20))
    np.testing.assert_array_equal(result, expected)
    assert np.shares_memory(result, memory)
    assert result[0, 0].flags.c_contiguous or memory_axes[0] == 2
