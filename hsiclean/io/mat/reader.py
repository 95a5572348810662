"""Find the cube in a MAT file, and read it by window."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.common.arrays import AxisOrder, get_cube_shape, read_window
from hsiclean.io.common.axes import BANDS_LAST, build_axis_order, format_axes, validate_default_axes
from hsiclean.io.common.base import Reader
from hsiclean.io.common.limits import check_cube_limits, check_real_dtype
from hsiclean.io.mat.files import open_mat
from hsiclean.io.mat.variables import (
    ARRAY_CLASSES,
    DTYPE_BY_CLASS,
    MASK_NAME,
    METADATA_NAMES,
    PROVENANCE_NAME,
    WAVELENGTH_NAMES,
    ArrayInfo,
    MatValue,
    merge_variables,
)
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.spectral import score_group_proximity

# The scalar variables that give the numbers of rows and columns of a pixel matrix, in order of precedence.
_IMAGE_SIZE_NAME_PAIRS = (
    *(("nrow", "ncol"), ("nrows", "ncols"), ("rows", "cols"), ("row", "col"), ("rows", "columns"), ("nr", "nc")),
    *(("n_rows", "n_cols"), ("num_rows", "num_cols"), ("numrows", "numcols"), ("nl", "nc"), ("nl", "ns")),
    *(("h", "w"), ("height", "width"), ("lines", "samples"), ("lines", "columns"), ("ny", "nx"), ("m", "n")),
)
IMAGE_SIZE_NAMES = {name for pair in _IMAGE_SIZE_NAME_PAIRS for name in pair}
_MAX_METADATA_VALUE_COUNT = 1 << 24  # a memory budget, since a metadata variable is loaded as a whole
_MAX_LISTED_VARIABLES = 12  # keeps an error message readable
# The sample that decides a pixel matrix's order has at least this many pixels, and this many image lines. Empirical.
_MIN_SAMPLE_PIXELS = 1 << 14
_MIN_SAMPLE_LINES = 4
# Row-major order is chosen if its roughness is below this fraction of column-major order's. Empirical.
_MAX_ROUGHNESS_RATIO = 0.9

# The cube's (bands, rows, cols), and the assumptions that were needed to determine it.
_ShapeAndAssumptions = tuple[tuple[int, int, int], tuple[str, ...]]


class _MatlabOrderView:
    """Presents an array that is stored with reversed axes in MATLAB's axis order."""

    def __init__(self, stored: Any) -> None:
        self._stored = stored
        self.shape = stored.shape[::-1]
        self.dtype = stored.dtype

    def __getitem__(self, slices: tuple[slice, ...]) -> np.ndarray:
        return np.asarray(self._stored[slices[::-1]]).T


class MatReader(Reader):
    """Reads a three-dimensional array, a one-band image, or a pixel matrix: bands x pixels, or its transpose.

    Parameters
    ----------
    path : the file.
    variable_name : the cube's name, such as "hsi.data", or None if the file has only one cube.
    axes : the axis order from `--axes` for a three-dimensional array, or None.
    allow_single_band : whether a matrix, even a logical one, may be selected as a one-band image without being named.
    resources : closes the file.
    """

    def __init__(
        self,
        path: Path,
        variable_name: str | None,
        axes: AxisOrder | None,
        allow_single_band: bool,
        resources: ExitStack,
    ) -> None:
        super().__init__(path, resources)
        self.files = (path,)
        self.file = open_mat(path, resources)
        arrays = self.file.arrays
        metadata_names = [name for name, info in arrays.items() if _is_metadata_variable(name, info)]
        self._metadata_values = self.file.read_values(metadata_names)

        self.cube_name = self._select_cube(variable_name, allow_single_band)
        label = f"{self.cube_name} in {path}"
        dtype = np.dtype(DTYPE_BY_CLASS.get(arrays[self.cube_name].matlab_class, "uint8"))  # "logical" is uint8
        stored_dtype, self._stored = self.file.open_array(self.cube_name)
        check_real_dtype(label, stored_dtype)
        image_shape = self._find_pixel_matrix_image_shape(self.cube_name)
        self._is_pixel_matrix = image_shape is not None
        if image_shape:
            shape, assumptions = self._infer_pixel_matrix_layout(image_shape)
        else:
            shape, assumptions = self._infer_array_layout(axes)
        check_cube_limits(label, shape, dtype)

        metadata = Metadata(shape, dtype, format=self.file.format, assumptions=assumptions)
        self.metadata = merge_variables(metadata, self.cube_name, self._collect_metadata_values(self.cube_name))
        self._open_mask()
        self.other_variables = tuple(
            name
            for name in arrays
            if name not in (self.cube_name, MASK_NAME, *metadata_names)
            and not any(field_path.startswith(f"{name}.") for field_path in arrays)  # a struct is listed by its fields
        )

    def _collect_metadata_values(self, cube_name: str) -> dict[str, MatValue]:
        """Return the metadata variables by base name. Precedence is top level first, then the cube's struct."""

        def get_precedence(name: str) -> tuple[bool, tuple[int, int], bool]:
            return "." not in name, score_group_proximity(name, cube_name, "."), name.islower()

        names = sorted(self._metadata_values, key=get_precedence)
        return {_get_base_name(name): self._metadata_values[name] for name in names}

    def _find_pixel_matrix_image_shape(self, name: str) -> tuple[int, int] | None:
        """Return (rows, cols) if the array `name` is a pixel matrix, which has one spectrum for each pixel."""
        matrix_shape = self.file.arrays[name].shape
        if len(matrix_shape) != 2:
            return None
        values = self._collect_metadata_values(name)
        for row_count_name, col_count_name in _IMAGE_SIZE_NAME_PAIRS:
            row_count = _parse_count(values.get(row_count_name, ""))
            col_count = _parse_count(values.get(col_count_name, ""))
            if row_count and col_count:
                image_shape = (row_count, col_count)
                if math.prod(image_shape) in matrix_shape and matrix_shape != image_shape:
                    return image_shape
        return None

    def _select_cube(self, variable_name: str | None, allow_single_band: bool) -> str:
        classes = ARRAY_CLASSES if allow_single_band else DTYPE_BY_CLASS
        shapes = {name: info.shape for name, info in self.file.arrays.items() if info.matlab_class in classes}
        if variable_name is not None:
            if variable_name not in shapes or len(shapes[variable_name]) not in (2, 3):
                raise InputError(
                    f"{self.path} has no numeric cube named {variable_name!r}. "
                    f"Its variables: {self._format_contents()}."
                )
            return variable_name

        matrices = [name for name, shape in shapes.items() if len(shape) == 2 and min(shape) > 1 and name != "gcps"]
        candidates = [name for name, shape in shapes.items() if len(shape) == 3 and min(shape) > 0]
        if not candidates:
            candidates = [name for name in matrices if self._find_pixel_matrix_image_shape(name)]
        if not candidates and allow_single_band:
            candidates = matrices
        # "rgb" is a preview, as in the ICVL dataset.
        candidates = [name for name in candidates if _get_base_name(name) not in ("rgb", MASK_NAME)] or candidates
        if len(candidates) > 1:
            # Unmixing datasets store the abundances as a pixel matrix "A" beside the spectra.
            candidates = [name for name in candidates if name != "A" or len(shapes[name]) == 3]
        if len(candidates) > 1:
            raise InputError(
                f"{self.path} contains {len(candidates)} cubes ({', '.join(candidates)}). Select one with --variable."
            )
        if not candidates:
            raise InputError(
                f"{self.path} contains no cube. Its variables: {self._format_contents()}. Save an array of rows x "
                "columns x bands, or of bands x pixels with nRow and nCol, outside any cell array; or select a "
                "one-band image with --variable."
            )
        return candidates[0]

    def _format_contents(self) -> str:
        entries = [
            f"{name} ({' x '.join(map(str, info.shape))} {info.matlab_class})"
            for name, info in self.file.arrays.items()
        ]
        return ", ".join(entries[:_MAX_LISTED_VARIABLES]) or "none"

    def _infer_array_layout(self, axes: AxisOrder | None) -> _ShapeAndAssumptions:
        """Set the axis order of a three-dimensional array or a one-band image."""
        array = _MatlabOrderView(self._stored)
        if len(array.shape) == 2:
            self._axes = BANDS_LAST
            return (1, array.shape[0], array.shape[1]), ()
        assumptions: tuple[str, ...] = ()
        if axes is None:
            values = self._collect_metadata_values(self.cube_name)
            wavelength_counts = {np.size(values[name]) for name in WAVELENGTH_NAMES if name in values} - {1}
            matching_axes = [axis for axis in range(3) if array.shape[axis] in wavelength_counts]
            if matching_axes and 2 not in matching_axes:
                axes = build_axis_order(matching_axes[0])
                assumptions = (
                    f"The axes of {self.cube_name} are assumed to be {format_axes(axes)}, to match its wavelengths.",
                )
            elif len(matching_axes) != 1 and PROVENANCE_NAME not in values:
                assumptions = (validate_default_axes(array, BANDS_LAST, f"{self.cube_name} in {self.path}"),)
        self._axes = self.overridable_axes = axes or BANDS_LAST
        return get_cube_shape(array.shape, self._axes), assumptions

    def _infer_pixel_matrix_layout(self, image_shape: tuple[int, int]) -> _ShapeAndAssumptions:
        """Set the orientation of a pixel matrix, and the order of its pixels.

        MATLAB flattens an image in column-major order, and NumPy in row-major order. The correct order gives the
        smaller mean absolute difference between adjacent image lines.
        """
        row_count, col_count = image_shape
        pixel_count = row_count * col_count
        matrix_shape = self._stored.shape[::-1]
        self._is_bands_by_pixels = matrix_shape[1] == pixel_count
        band_count = matrix_shape[0] if self._is_bands_by_pixels else matrix_shape[1]

        sample_size = min(pixel_count, max(_MIN_SAMPLE_PIXELS, _MIN_SAMPLE_LINES * max(image_shape)))
        central_pixels = slice((pixel_count - sample_size) // 2, (pixel_count + sample_size) // 2)
        with np.errstate(invalid="ignore", over="ignore"):
            brightness = self._read_spectra(central_pixels).mean(1, dtype=float)
            column_major_roughness = _compute_mean_absolute_difference(brightness, row_count)
            row_major_roughness = _compute_mean_absolute_difference(brightness, col_count)
        is_smoother_by_rows = bool(row_major_roughness < _MAX_ROUGHNESS_RATIO * column_major_roughness)
        self._is_row_major = min(image_shape) > 1 and is_smoother_by_rows

        orientation = "bands x pixels" if self._is_bands_by_pixels else "pixels x bands"
        pixel_order = "row-major" if self._is_row_major else "column-major"
        assumption = (
            f"{self.cube_name} is assumed to be {orientation}, with {row_count} rows and {col_count} columns of pixels "
            f"in {pixel_order} order."
        )
        return (band_count, row_count, col_count), (assumption,)

    def _open_mask(self) -> None:
        band_count, row_count, col_count = self.metadata.shape
        mask_shapes = [(row_count, col_count), (row_count, col_count, 1), (row_count, col_count, band_count)]
        info = self.file.arrays.get(MASK_NAME)
        if info and info.matlab_class == "logical" and info.shape in mask_shapes:
            _, self._mask = self.file.open_array(MASK_NAME)
            mask_kind = "per band" if math.prod(info.shape[2:]) > 1 else self.metadata.mask_kind
            self.metadata = replace(self.metadata, has_mask=True, mask_kind=mask_kind)

    def _read(self, window: Window) -> np.ndarray:
        if self._is_pixel_matrix:
            return self._read_pixel_matrix(window)
        if len(self._stored.shape) == 2:
            data = _to_bands_rows_cols(self._stored[window.slices[::-1]])
        else:
            data = read_window(_MatlabOrderView(self._stored), self._axes, window)
        # Slicing an array in memory gives a view, which must be copied. Slicing an HDF5 dataset gives a new array.
        return data.astype(self.metadata.dtype, copy=isinstance(self._stored, np.ndarray))

    def _read_pixel_matrix(self, window: Window) -> np.ndarray:
        """Read one image line at a time. A line is a row in row-major order, and otherwise a column."""
        band_count, row_count, col_count = self.metadata.shape
        line_slice, pixel_slice = window.slices if self._is_row_major else window.slices[::-1]
        line_length = col_count if self._is_row_major else row_count
        shape = (line_slice.stop - line_slice.start, pixel_slice.stop - pixel_slice.start, band_count)
        spectra = np.empty(shape, self.metadata.dtype)
        for line_index, line_spectra in enumerate(spectra, line_slice.start):
            line_start = line_index * line_length
            line_spectra[:] = self._read_spectra(slice(line_start + pixel_slice.start, line_start + pixel_slice.stop))
        return spectra.transpose(2, 0, 1) if self._is_row_major else spectra.T

    def _read_spectra(self, pixel_slice: slice) -> np.ndarray:
        """Return a (pixels, bands) part of the pixel matrix, in the stored dtype."""
        return np.asarray(self._stored[pixel_slice, :] if self._is_bands_by_pixels else self._stored[:, pixel_slice].T)

    def _read_mask(self, window: Window) -> np.ndarray:
        row_slice, col_slice = window.slices
        return _to_bands_rows_cols(self._mask[..., col_slice, row_slice]) != 0


def _get_base_name(name: str) -> str:
    """Return the last component of a name such as "hsi.Data", in lower case."""
    return name.rpartition(".")[2].lower()


def _is_metadata_variable(name: str, info: ArrayInfo) -> bool:
    base_name = _get_base_name(name)
    if base_name in IMAGE_SIZE_NAMES and info.shape == (1, 1):
        return True
    return base_name in METADATA_NAMES and len(info.shape) < 3 and 0 < math.prod(info.shape) < _MAX_METADATA_VALUE_COUNT


def _parse_count(value: MatValue) -> int | None:
    """Return `value` as an integer if it is one finite number of at least 1."""
    numbers = np.ravel(value)
    is_count = numbers.size == 1 and numbers.dtype.kind in "iuf" and 1 <= numbers[0] < math.inf
    return int(numbers[0]) if is_count else None


def _compute_mean_absolute_difference(values: np.ndarray, lag: int) -> float:
    return float(np.nansum(abs(values[lag:] - values[:-lag])) / max(len(values) - lag, 1))


def _to_bands_rows_cols(stored: np.ndarray) -> np.ndarray:
    """Return a (bands, rows, cols) view of a (cols, rows) or (bands, cols, rows) array."""
    return stored.reshape(-1, *stored.shape[-2:]).transpose(0, 2, 1)
