"""Fit an affine transform to the coordinates of pixel centers.

A declared transform is preferred where it agrees with them, because it is exact where they are rounded. Where it does
not agree, it is stale: xarray subsets the coordinates, and leaves the attribute `GeoTransform` as it was.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hsiclean.io.metadata.geolocation import apply_affine
from hsiclean.io.metadata.map_info import create_affine

if TYPE_CHECKING:
    from affine import Affine

GRID_TOLERANCE = 0.05  # the maximum distance of a coordinate from a regular grid, in pixels. Empirical.


class _AxisGrid(NamedTuple):
    """A regular grid along one axis, in the units of the CRS."""

    origin: float  # the outer edge of the first pixel
    step: float


def compute_rounding_error(coordinates: np.ndarray, stored_dtype: np.dtype) -> float:
    """Return a bound on the error of the difference between two `coordinates` that were stored as `stored_dtype`."""
    return 2 * float(np.spacing(abs(coordinates).max().astype(stored_dtype))) if stored_dtype.kind == "f" else 0.0


def fit_vector_transform(
    x_centers: np.ndarray, y_centers: np.ndarray, x_dtype: np.dtype, y_dtype: np.dtype, declared: Affine | None
) -> Affine | None:
    """Fit a transform to the (cols,) `x_centers` and (rows,) `y_centers`, or return None if they are uneven."""
    x_grid = _fit_axis_grid(x_centers, x_dtype, declared.a if declared else 0)
    y_grid = _fit_axis_grid(y_centers, y_dtype, declared.e if declared else 0)
    if x_grid is None or y_grid is None:
        return None
    fitted = create_affine((x_grid.step, 0, x_grid.origin, 0, y_grid.step, y_grid.origin))
    if not declared:
        return fitted
    if declared.b or declared.d:
        return _restore_rotation(fitted, declared)
    rounding_error = max(compute_rounding_error(x_centers, x_dtype), compute_rounding_error(y_centers, y_dtype))
    tolerance = max(GRID_TOLERANCE * abs(x_grid.step), min(rounding_error, abs(x_grid.step) / 2))
    has_same_steps = (declared.a, declared.e) == (x_grid.step, y_grid.step)
    return declared if has_same_steps and np.allclose(fitted[:6], declared[:6], rtol=0, atol=tolerance) else fitted


def fit_point_transform(
    pixels: np.ndarray, points: np.ndarray, declared: Affine | None, tolerance: float
) -> Affine | None:
    """Fit a transform to a sample of pixel centers, or return None if they are not on a regular grid.

    Parameters
    ----------
    pixels : (2, points) float array of columns and rows.
    points : (2, points) float array of their finite x and y.
    declared : the file's transform, if it has one.
    tolerance : the maximum distance of a point from the grid along either axis, in pixels.
    """
    if not pixels.size:
        return None
    design = np.column_stack([*pixels, np.ones(pixels.shape[1])])
    coefficients, _, rank, _ = np.linalg.lstsq(design, points.T, rcond=None)
    fitted = [create_affine(coefficients.T.ravel().tolist())] if rank == 3 else []
    candidates = []
    if declared and not declared.is_degenerate:
        # A subset of the declared grid has integer steps, and its edges are shifted by multiples of half a pixel.
        source_pixels = apply_affine(~declared, points)
        steps = np.round(np.array(_compose(~declared, fitted[0])[:6])[[0, 4]]) if fitted else np.ones(2)
        shifts = np.round(2 * np.mean(source_pixels - steps[:, None] * pixels, axis=1)) / 2
        subset = create_affine((steps[0], 0, shifts[0], 0, steps[1], shifts[1]))
        candidates = [declared, _compose(declared, subset)]
    return next((item for item in (*candidates, *fitted) if is_on_grid(pixels, points, item, tolerance)), None)


def is_on_grid(pixels: np.ndarray, points: np.ndarray, transform: Affine, tolerance: float) -> bool:
    """Return whether `transform` maps `pixels` to `points`. The parameters are those of `fit_point_transform`."""
    return not transform.is_degenerate and bool(abs(apply_affine(~transform, points) - pixels).max() <= tolerance)


def _compose(outer: Affine, inner: Affine) -> Affine:
    """Return the transform that applies `inner` and then `outer`. The versions of affine differ in the operator."""
    outer_matrix, inner_matrix = (np.reshape((*transform[:6], 0, 0, 1), (3, 3)) for transform in (outer, inner))
    return create_affine((outer_matrix @ inner_matrix).ravel().tolist())


def _fit_axis_grid(centers: np.ndarray, stored_dtype: np.dtype, declared_step: float) -> _AxisGrid | None:
    rounding_error = compute_rounding_error(centers, stored_dtype)
    mean_step = (centers[-1] - centers[0]) / max(len(centers) - 1, 1)
    for step in (declared_step, mean_step):
        max_residual = abs(centers - centers[0] - step * np.arange(len(centers))).max()
        if step and max_residual <= max(GRID_TOLERANCE * abs(step), rounding_error):
            return _AxisGrid(centers[0] - step / 2, step)
    return None


def _restore_rotation(fitted: Affine, declared: Affine) -> Affine:
    """Return the subset of the rotated grid `declared` that its one-dimensional coordinates, `fitted`, select.

    Vectors cannot describe a rotated grid. Programs write those of its first row and column, or omit the rotation
    terms. If the vectors are neither, the grid was resampled, and `fitted` is returned.
    """
    if not (declared.a and declared.e):
        return fitted
    for x_shift, y_shift in ((0, 0), (declared.b / 2, declared.d / 2)):
        unrotated = create_affine((declared.a, 0, declared.c + x_shift, 0, declared.e, declared.f + y_shift))
        subset = np.array(_compose(~unrotated, fitted)[:6])
        rounded_subset = np.round(2 * subset) / 2
        if np.allclose(subset, rounded_subset, rtol=0, atol=GRID_TOLERANCE / 10):
            return _compose(declared, create_affine(rounded_subset.tolist()))
    return fitted
