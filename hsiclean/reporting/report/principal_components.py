"""Principal component images of the noise-whitened input, and of the output on the same axes.

A low-SNR component combines many bands, so it reveals a loss of signal that no single band shows.
"""

from dataclasses import dataclass

import numpy as np

from hsiclean.core.parallel import split_into_chunks
from hsiclean.core.statistics import compute_principal_axes
from hsiclean.pipeline.scene import SectionResult
from hsiclean.reporting.report.display_grid import CellSamples, DisplayGrid
from hsiclean.reporting.report.previews import BufferedCells
from hsiclean.reporting.report.sample_pairs import extract_pixel_pair, extract_sample_pair

# Counted from 1, by decreasing variance.
DISPLAYED_COMPONENT_NUMBERS = (1, 2, 4, 8, 15, 25, 40)
# A band that is missing in a larger fraction of the pixels is excluded. Empirical.
MAX_MISSING_FRACTION = 0.2
# In the other bands, missing samples are imputed iteratively from the leading components. Empirical.
IMPUTATION_COMPONENT_COUNT = 8
IMPUTATION_ITERATIONS = 4
# More bands are subsampled. This bounds the time of the eigendecomposition, which is cubic in the band count.
MAX_BAND_COUNT = 512


@dataclass(frozen=True)
class WhitenedPca:
    """A principal component analysis (PCA) of spectra whose bands are divided by their noise standard deviation."""

    band_indices: np.ndarray  # (used bands,) int
    mean: np.ndarray  # (used bands, 1) float64, in stored values
    noise_std: np.ndarray  # (used bands, 1) float64, in stored values
    axes: np.ndarray  # (components, used bands) float64, orthonormal, by decreasing variance

    @classmethod
    def fit_spectra(cls, spectra: np.ndarray, noise_std: np.ndarray) -> "WhitenedPca | None":
        """Fit the axes, or return None if there are fewer than two usable bands or pixels.

        Parameters
        ----------
        spectra : (bands, pixels) float array of stored values, with NaN for no-data.
        noise_std : (bands,) float array in stored values, with NaN for a band that was not denoised.
        """
        missing_fractions = np.isnan(spectra).mean(1)
        band_indices = np.flatnonzero((noise_std > 0) & (missing_fractions <= MAX_MISSING_FRACTION))
        if min(band_indices.size, spectra.shape[1]) < 2:
            return None
        band_stride = 1 + (band_indices.size - 1) // MAX_BAND_COUNT
        band_indices = band_indices[::band_stride]
        whitened = spectra[band_indices].astype(float)
        is_valid = ~np.isnan(whitened)
        is_complete = is_valid.all(0)
        mean = whitened.mean(1, keepdims=True, where=is_complete.all() or is_valid)
        noise_std = noise_std[band_indices, None]
        whitened -= mean
        whitened /= noise_std
        if not is_complete.all():
            # Use only complete spectra if they are the majority. Otherwise, missing samples take their band's mean.
            whitened = whitened[:, is_complete] if is_complete.mean() > 0.5 else np.nan_to_num(whitened)
        _, eigenvectors = compute_principal_axes(whitened @ whitened.T)
        component_count = min(DISPLAYED_COMPONENT_NUMBERS[-1], whitened.shape[1])
        axes = eigenvectors.T[:component_count]
        # An eigenvector's sign is arbitrary. Choose it so that bright pixels are bright in the first component.
        signs = np.where(axes.sum(1, keepdims=True) < 0, -1, 1)
        return cls(band_indices, mean, noise_std, axes * signs)

    @property
    def displayed_numbers(self) -> list[int]:
        """The components to display, counted from 1."""
        return sorted({min(number, len(self.axes)) for number in DISPLAYED_COMPONENT_NUMBERS})

    def project_pair(self, pair: np.ndarray) -> np.ndarray:
        """Project input and output spectra onto the displayed axes.

        Parameters
        ----------
        pair : (2, bands, pixels) float array of stored values, with NaN for no-data.

        Returns
        -------
        (2, displayed components, pixels) float array, in noise standard deviations. NaN where a pixel has no data.
        """
        whitened = pair.take(self.band_indices, 1)
        whitened -= self.mean.astype(pair.dtype)
        whitened /= self.noise_std.astype(pair.dtype)
        axes = self.axes.astype(pair.dtype)
        missing_mask = np.isnan(whitened[0])
        displayed_axes = axes[np.subtract(self.displayed_numbers, 1)]
        if not missing_mask.any():
            return displayed_axes @ whitened
        leading_axes = axes[: min(IMPUTATION_COMPONENT_COUNT, len(self.band_indices) // 2)]
        np.copyto(whitened, 0, where=missing_mask)
        # Both spectra are imputed from the output, so that a missing sample adds nothing to their difference.
        for _ in range(IMPUTATION_ITERATIONS):
            np.copyto(whitened, leading_axes.T @ (leading_axes @ whitened[1]), where=missing_mask)
        return np.where(missing_mask.all(0), np.nan, displayed_axes @ whitened)


class ComponentPreview:
    """The component images of the full scene, on the display grid.

    Spectra are buffered until they exceed `max_buffered_samples`. The PCA is fitted to those, and all later spectra
    are projected as they arrive.

    Attributes
    ----------
    image_pair : (2, displayed components, grid rows, grid cols) float32 array, in noise standard deviations, with NaN
        for no-data. It is set by `finalize_pca`.
    """

    def __init__(self, grid: DisplayGrid, band_count: int, max_buffered_samples: int) -> None:
        self._grid = grid
        self._max_buffered_samples = max_buffered_samples
        self._noise_std = np.full(band_count, np.nan)  # the minimum over the sections so far
        self._buffer: list[BufferedCells] = []
        self._is_finalized = False
        self._pca: WhitenedPca | None = None
        self.image_pair = np.zeros(0)

    def add_section(self, section: SectionResult, cells: CellSamples) -> None:
        """Add the pixels of `section` that represent `cells`."""
        for samples, model in section.estimates:
            self._noise_std[samples.band_indices] = np.fmin(self._noise_std[samples.band_indices], model.noise.std)
        band_count = len(self._noise_std)
        is_pending = np.ones(cells.pixel_rows.size, bool)
        # Chunks are interleaved, so that each covers the whole section and the PCA is not fitted to its first rows.
        chunk_count = len(split_into_chunks(is_pending.size, band_count))
        for chunk_index in range(chunk_count):
            if self._is_finalized:
                break
            chunk_slice = np.s_[chunk_index::chunk_count]
            pair = extract_sample_pair(section, np.s_[:, cells.pixel_rows[chunk_slice], cells.pixel_cols[chunk_slice]])
            self._buffer.append(BufferedCells(cells.cell_rows[chunk_slice], cells.cell_cols[chunk_slice], pair))
            is_pending[chunk_slice] = False
            if sum(buffered.pair[0].size for buffered in self._buffer) > self._max_buffered_samples:
                self.finalize_pca()

        # The other cells are read in raster order, which is several times faster.
        pending_indices = np.flatnonzero(is_pending)
        for chunk_slice in split_into_chunks(pending_indices.size, band_count):
            indices = pending_indices[chunk_slice]
            pair = extract_pixel_pair(section, cells.pixel_rows[indices], cells.pixel_cols[indices])
            self._project_chunk(BufferedCells(cells.cell_rows[indices], cells.cell_cols[indices], pair))

    def finalize_pca(self) -> WhitenedPca | None:
        """Return the PCA, which the first call fits to the buffer. None if fewer than two bands were denoised."""
        self._is_finalized = True
        if self._buffer:
            self._pca = WhitenedPca.fit_spectra(np.hstack([chunk.pair[0] for chunk in self._buffer]), self._noise_std)
            component_count = len(self._pca.displayed_numbers) if self._pca else 0
            self.image_pair = np.full((2, component_count, *self._grid.shape), np.nan, np.float32)
            for chunk in self._buffer:
                self._project_chunk(chunk)
            self._buffer = []
        return self._pca

    def _project_chunk(self, chunk: BufferedCells) -> None:
        if self._pca:
            self.image_pair[:, :, chunk.cell_rows, chunk.cell_cols] = self._pca.project_pair(chunk.pair)
