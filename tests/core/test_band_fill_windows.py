"""The fast searches for constant windows, compared with their definition."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from hsiclean.core.band_fill import find_constant_windows, screen_bands


def find_windows_exhaustively(cube, window_size):
    windows = sliding_window_view(cube, (window_size, window_size), (1, 2))
    return np.ptp(windows, (3, 4)) == 0


@pytest.mark.parametrize("window_size", [2, 3, 5])
@pytest.mark.parametrize("one_fraction", [0.03, 0.5])
def test_constant_windows_equal_exhaustive_search(window_size, one_fraction):
    cube = (np.random.default_rng(0).random((3, 20, 23)) < one_fraction).astype(np.int16)
    assert np.array_equal(find_constant_windows(cube, window_size), find_windows_exhaustively(cube, window_size).all(0))


@pytest.mark.parametrize("order", ["C", "F"])
def test_screening_passes_only_bands_with_a_window_at_any_position(order):
    row_count, col_count = 19, 21
    corners = list(np.ndindex(row_count - 2, col_count - 2))
    cube = np.random.default_rng(0).random((len(corners) + 1, row_count, col_count)).copy(order)
    for band, (row, col) in enumerate(corners):
        cube[band, row : row + 3, col : col + 3] = 0
    assert screen_bands(cube, np.ones(cube.shape[1:], bool)).tolist() == [True] * len(corners) + [False]
