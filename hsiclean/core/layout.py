"""The memory layout of cubes."""

import numpy as np

from hsiclean.core.parallel import ThreadPool

COL_AXIS = 2


def make_rows_contiguous(cube: np.ndarray, thread_pool: ThreadPool) -> np.ndarray:
    """Rearrange the memory of `cube`, so that the samples of each row of a band are adjacent.

    Otherwise, every pass over a pixel-interleaved or a column-major cube would transpose it again.

    Parameters
    ----------
    cube : (bands, rows, cols) array. It must not be used afterwards, except through the result.
    thread_pool : transposes the planes along the outermost axis in memory.

    Returns
    -------
    An array with the shape and the values that `cube` had, in the same memory. It is `cube` itself unless that is a
    transposed contiguous array whose middle axis is the columns.
    """
    outer_axis, middle_axis, inner_axis = np.argsort(cube.strides)[::-1].tolist()
    planes = cube.transpose(outer_axis, middle_axis, inner_axis)
    if middle_axis != COL_AXIS or not planes.flags.c_contiguous or 1 in planes.shape[1:]:
        return cube
    plane_count, col_count, inner_length = planes.shape
    transposed_planes = planes.reshape(plane_count, inner_length, col_count)

    def transpose_planes(plane_slice: slice) -> None:
        for index in range(plane_count)[plane_slice]:
            transposed_planes[index] = planes[index].T.copy()

    thread_pool.map(transpose_planes, thread_pool.split_into_chunks(plane_count, col_count * inner_length))
    return transposed_planes.transpose(np.argsort([outer_axis, inner_axis, COL_AXIS]))
