"""The base classes of all readers and writers, and the translation of their operating-system errors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from hsiclean.core.masks import find_declared_invalid
from hsiclean.core.urls import Source
from hsiclean.core.windows import Window
from hsiclean.errors import InputError, OutputError
from hsiclean.io.common.arrays import AxisOrder, StoredArray, read_window
from hsiclean.io.common.masking import NO_MASKING, SampleMasking
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.geolocation import Geolocation, GeometryLookupTable


def _format_os_error(error: OSError) -> str:
    """Return the error's message on a single line, without a trailing period."""
    message = error.strerror or str(error)
    return " ".join(message.split()).rstrip(".")


@contextmanager
def translate_read_errors(path: Source) -> Iterator[None]:
    """Re-raise an `OSError` as an `InputError` that names `path`."""
    try:
        yield
    except PermissionError as error:
        raise InputError(
            f"cannot read {error.filename or path}: permission denied. Ask its owner for read access."
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {_format_os_error(error)}. If it is damaged, download or copy it again."
        ) from error


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an `OSError` as an `OutputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {_format_os_error(error)}. Check the free disk space and file size limits."
        ) from error


class Reader(ABC):
    """An open cube that is read by window. Any thread may call it, but calls must not overlap.

    Attributes
    ----------
    path : the file that was opened.
    source_path : the file or directory that was named. For a URL or an archive, its temporary local equivalent.
    metadata : the cube's metadata.
    files : all files of the dataset, including sidecars.
    overridable_axes : the axis order in use, if `--axes` can override it. None if the format fixes the order.
    other_variables : names of the other variables in a MAT file.
    geolocation : per-pixel ground coordinates of a swath.
    lookup_table : the geometry lookup table (GLT) that orthorectifies a swath.
    decodes_whole_blocks : whether a small window can cost as much as a large one, each time that it is read.
    masking : the file's missing values and valid ranges. `read` returns the samples that they exclude as no-data.
    """

    metadata: Metadata
    files: tuple[Path, ...]
    overridable_axes: AxisOrder | None = None
    other_variables: tuple[str, ...] = ()
    geolocation: Geolocation | None = None
    lookup_table: GeometryLookupTable | None = None
    decodes_whole_blocks = False
    masking: SampleMasking = NO_MASKING

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.path = self.source_path = path
        self._resources = resources

    def read(self, window: Window) -> np.ndarray:
        """Read all bands of a window.

        Parameters
        ----------
        window : pixels to read. It must lie within the scene.

        Returns
        -------
        (bands, window.height, window.width) array of `metadata.dtype`, with the stored values: no scale or offset is
        applied. The caller owns the array, which may be a transposed view.
        """
        self.metadata.check_window(window)
        with translate_read_errors(self.path):
            return self.masking.replace_invalid(self._read(window))

    def read_mask(self, window: Window) -> np.ndarray | None:
        """Read the validity mask of a window.

        Parameters
        ----------
        window : pixels to read. It must lie within the scene.

        Returns
        -------
        (1 or bands, window.height, window.width) bool array, True where valid. None if the file has neither a mask nor
        an alpha band that serves as one.
        """
        self.metadata.check_window(window)
        with translate_read_errors(self.path):
            return self._read_mask(window) if self.metadata.has_mask else None

    def read_with_invalid_mask(self, window: Window, nodata: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Read a window, and mark the samples that must be excluded from statistics.

        Parameters
        ----------
        window : pixels to read. It must lie within the scene.
        nodata : no-data value to use if the file declares none.

        Returns
        -------
        cube : (bands, window.height, window.width) array, as `read` returns it.
        invalid_mask : bool array of the same shape, True for samples that are no-data, masked, or in a passthrough
            band. It may be a read-only view.
        """
        cube = self.read(window)
        if self.metadata.nodata is not None:
            nodata = self.metadata.nodata
        invalid_mask = find_declared_invalid(cube, nodata, self.read_mask(window))
        passthrough_mask = np.broadcast_to(self.metadata.get_passthrough_bands()[:, None, None], cube.shape)
        if invalid_mask is None:
            return cube, passthrough_mask
        return cube, invalid_mask | passthrough_mask

    def close(self) -> None:
        """Release the file handles and scratch files."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _read(self, window: Window) -> np.ndarray:
        """Implement `read` for a validated window."""

    def _read_mask(self, window: Window) -> np.ndarray | None:
        """Implement `read_mask` for a validated window. It is called only if `metadata.has_mask` is set."""
        return None


class ArrayReader(Reader):
    """A reader for a cube that is a single `StoredArray` with the axis order `axes`."""

    def __init__(
        self,
        path: Path,
        files: tuple[Path, ...],
        metadata: Metadata,
        array: StoredArray,
        axes: AxisOrder,
        resources: ExitStack,
    ) -> None:
        super().__init__(path, resources)
        self.files = files
        self.metadata = metadata
        self._array = array
        self._axes = axes

    def _read(self, window: Window) -> np.ndarray:
        return read_window(self._array, self._axes, window)


class Writer(ABC):
    """A cube that is written by window. Leaving its context without an error finalizes and verifies the file.

    Attributes
    ----------
    path : the final path of the output.
    metadata : the metadata of the windows that are written.
    notes : messages for the user about this output.
    copies_source : whether the output retains all other contents of the source file.
    is_pixel_interleaved : whether writing is fastest when the bands of each pixel are contiguous in memory.
    """

    copies_source = False
    is_pixel_interleaved = False

    def __init__(self, path: Path, metadata: Metadata, resources: ExitStack) -> None:
        self.path = path
        self.metadata = metadata
        self.notes: list[str] = []
        self._resources = resources
        _, row_count, col_count = metadata.shape
        self._unwritten_pixel_count = row_count * col_count
        self._unwritten_mask_pixel_count = row_count * col_count if metadata.has_mask else 0

    def write(self, window: Window, data: np.ndarray) -> None:
        """Write all bands of a window.

        Parameters
        ----------
        window : destination pixels. It must lie within the scene.
        data : (bands, window.height, window.width) array of `metadata.dtype`, with the values to store.
        """
        self.metadata.check_window(window)
        expected_shape = (self.metadata.shape[0], window.height, window.width)
        if data.shape != expected_shape or data.dtype != self.metadata.dtype:
            raise ValueError(f"expected data of {self.metadata.dtype} {expected_shape}, got {data.dtype} {data.shape}")
        with translate_write_errors(self.path):
            self._write(window, data)
        self._unwritten_pixel_count -= window.height * window.width

    def write_mask(self, window: Window, mask: np.ndarray) -> None:
        """Write the validity mask of a window.

        Parameters
        ----------
        window : destination pixels. It must lie within the scene.
        mask : (1 or bands, window.height, window.width) bool array, True where valid.
        """
        self.metadata.check_window(window)
        if not self.metadata.has_mask:
            raise ValueError(f"cannot write a mask: {self.path} was created with has_mask=False")
        mask_shape = (self.metadata.mask_shape[0], window.height, window.width)
        mask = np.broadcast_to(mask.astype(bool, copy=False), mask_shape)
        with translate_write_errors(self.path):
            self._write_mask(window, mask)
        self._unwritten_mask_pixel_count -= window.height * window.width

    def mark_bad_bands(self, bad_band_mask: np.ndarray) -> None:
        """Add bands to the output's bad band list.

        Parameters
        ----------
        bad_band_mask : (bands,) bool array, True for each band to mark as bad.
        """
        good_band_mask = np.array(self.metadata.good_bands or True)
        self.metadata = replace(self.metadata, good_bands=good_band_mask & ~bad_band_mask)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            with suppress(Exception):  # an error during cleanup must not replace the original one
                self._resources.close()
            return
        with translate_write_errors(self.path):
            with self._resources:
                self._check_all_windows_written()
                self._finalize()
            self._verify_complete()

    def _check_all_windows_written(self) -> None:
        for layer, pixel_count in (("cube", self._unwritten_pixel_count), ("mask", self._unwritten_mask_pixel_count)):
            if pixel_count > 0:
                raise OutputError(
                    f"the {layer} of {self.path} is incomplete: {pixel_count:,} pixels were never written. "
                    "Write every window."
                )

    @abstractmethod
    def _write(self, window: Window, data: np.ndarray) -> None:
        """Implement `write` for validated arguments."""

    @abstractmethod
    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        """Implement `write_mask` for validated arguments. `mask` has `metadata.mask_shape[0]` bands."""

    @abstractmethod
    def _finalize(self) -> None:
        """Write the contents that are known only after the last window."""

    @abstractmethod
    def _verify_complete(self) -> None:
        """Raise `OSError` unless the closed file contains everything that was written."""
