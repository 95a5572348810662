"""Extraction of overlapping patches from an image, and reconstruction of an image by averaging them."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PATCH_SIZE = 8
PATCH_PIXELS = PATCH_SIZE**2


class PatchGrid:
    """Patches at intervals of `stride` pixels, in row-major order, over an image that is padded by reflection."""

    def __init__(self, rows: int, cols: int, stride: int) -> None:
        self.stride = stride
        border = PATCH_SIZE // 2
        self.padding = [(border, border + -size % stride) for size in (rows, cols)]
        self.image_slices = slice(border, border + rows), slice(border, border + cols)
        self.padded_shape = rows + sum(self.padding[0]), cols + sum(self.padding[1])
        self.shape = tuple((size - PATCH_SIZE) // stride + 1 for size in self.padded_shape)
        self.patch_count = self.shape[0] * self.shape[1]

    def extract_patches(self, image: np.ndarray) -> np.ndarray:
        """Return the (patch_count, PATCH_PIXELS) patches of `image` (rows, cols), in its dtype and units."""
        windows = sliding_window_view(np.pad(image, self.padding, "symmetric"), (PATCH_SIZE, PATCH_SIZE))
        return windows[:: self.stride, :: self.stride].reshape(self.patch_count, PATCH_PIXELS)

    def average_patches(self, patches: np.ndarray) -> np.ndarray:
        """Return the (rows, cols) float32 mean of the overlapping `patches` (patch_count, PATCH_PIXELS)."""
        total, coverage = np.zeros((2, *self.padded_shape), np.float32)
        square_patches = patches.reshape(*self.shape, PATCH_SIZE, PATCH_SIZE)
        height, width = (self.stride * size for size in self.shape)
        for row, col in np.ndindex(PATCH_SIZE, PATCH_SIZE):
            index = np.s_[row : row + height : self.stride, col : col + width : self.stride]
            total[index] += square_patches[:, :, row, col]
            coverage[index] += 1
        return total[self.image_slices] / coverage[self.image_slices]


def center_patches(patches: np.ndarray) -> np.ndarray:
    """Return the float array `patches` (..., PATCH_PIXELS), minus the mean of each patch."""
    return patches - patches.mean(-1, keepdims=True)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return the float array `vectors` (..., length), each scaled to a Euclidean norm of 1. Zero vectors stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
