"""Incremental detection of the bands that have no data anywhere in a scene."""

import numpy as np

from hsiclean.core.masks import CONVENTIONAL_FILL_VALUE, find_declared_invalid


class EmptyBandDetector:
    """Tracks, section by section, the bands in which every sample is no-data, masked, zero or -9999."""

    def __init__(self, band_count: int, nodata: float | None) -> None:
        self._nodata = nodata
        self._is_empty = np.ones(band_count, bool)

    def add_section(self, cube: np.ndarray, valid_mask: np.ndarray | None) -> None:
        """Record which bands have data in one section.

        Parameters
        ----------
        cube : (bands, rows, cols) array of any real dtype, in stored units.
        valid_mask : bool array that broadcasts to `cube`, True where valid; or None.
        """
        if valid_mask is not None:
            valid_mask = np.broadcast_to(valid_mask, cube.shape)
        # One row is enough for nearly every band that has data, so the full scan usually covers few bands.
        middle_row = cube.shape[1] // 2
        self._scan_rows(cube, valid_mask, slice(middle_row, middle_row + 1))
        self._scan_rows(cube, valid_mask, slice(None))

    def get_empty_bands(self) -> np.ndarray:
        """Return a (bands,) bool array, True for empty bands.

        It is all False for an entirely empty scene, which gives no evidence about individual bands.
        """
        return self._is_empty & ~self._is_empty.all()

    def _scan_rows(self, cube: np.ndarray, valid_mask: np.ndarray | None, row_slice: slice) -> None:
        """Search `row_slice` for data, in the bands that have been empty so far."""
        band_indices = np.flatnonzero(self._is_empty)
        if not band_indices.size:
            return
        index = np.s_[:, row_slice] if band_indices.size == len(cube) else np.s_[band_indices, row_slice]
        values = cube[index]
        has_data = (values != 0) & (values != CONVENTIONAL_FILL_VALUE)
        invalid_mask = find_declared_invalid(values, self._nodata, None if valid_mask is None else valid_mask[index])
        if invalid_mask is not None:
            has_data &= ~invalid_mask
        self._is_empty[band_indices] = ~has_data.any((1, 2))
