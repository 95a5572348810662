"""The windowed reader of GeoTIFF and of the other local raster formats that GDAL supports."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from rasterio.enums import MaskFlags

from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io.common import paths
from hsiclean.io.common.base import Reader
from hsiclean.io.common.deferred import SparseFile, open_input_file
from hsiclean.io.common.limits import MAX_BLOCK_BYTES, check_cube_limits
from hsiclean.io.common.masking import create_sample_masking, read_tag_rules
from hsiclean.io.common.raw import INTERLEAVES, RawCube
from hsiclean.io.gdal.open import open_dataset
from hsiclean.io.gdal.pages import CubePages
from hsiclean.io.gdal.remote_tiff import open_remote_tiff
from hsiclean.io.gdal.tags import EXTRAS_DOMAIN, EXTRAS_TAG, read_metadata
from hsiclean.io.gdal.tiff_blocks import check_tiff_complete, has_malformed_gdal_metadata
from hsiclean.io.gdal_env import suppress_rasterio_warnings, to_rasterio_window, use_gdal_env
from hsiclean.io.metadata.extras import restore_extras
from hsiclean.io.metadata.fields import Metadata

_AUX_XML_FIELDS = ("wavelengths", "wavelength_units", "fwhm", "good_bands", "scales", "offsets", "rpcs", "nodata")
_ALPHA_SAMPLE_ROW_COUNT = 32  # rows that are read to classify an alpha band. Empirical.
# An alpha band is a mask if at least this fraction of its non-zero pixels is opaque.
# The remainder allows for a feathered edge. Empirical.
_MIN_OPAQUE_FRACTION = 0.75


def format_page_name(path: Path, ifd_offset: int) -> str:
    """Return GDAL's subdataset name for the TIFF page whose image file directory starts at byte `ifd_offset`."""
    return f"GTIFF_DIR:off:{ifd_offset}:{path.absolute()}"


class GdalReader(Reader):
    """Reads a raster through GDAL. For a TIFF with `pages`, it reads the first of those pages."""

    def __init__(self, path: Path, thread_count: int, resources: ExitStack, pages: CubePages | None = None) -> None:
        super().__init__(path, resources)
        page_name = None
        if pages and not pages.starts_at_first_page:
            page_name = format_page_name(path, pages.ifd_offsets[0])
        self._remote_tiff = open_remote_tiff(path, resources)
        self._open_dataset = partial(
            open_dataset, path, subdataset_name=page_name, is_sparse_copy=self._remote_tiff is not None
        )
        self._thread_count = thread_count
        self._config_options: dict[str, str] = {}
        self._dataset_resources = resources.enter_context(ExitStack())
        self._dataset, source_files = self._open_dataset(self._dataset_resources, thread_count)
        self._raw_cube: RawCube | None = None
        with use_gdal_env(), suppress_rasterio_warnings():
            is_first_tiff_page = self._dataset.driver == "GTiff" and page_name is None
            self._validate_dataset()
            self.metadata = self._read_metadata(is_first_tiff_page)
            if pages:
                self.metadata = self.metadata.add_assumptions(*pages.assumptions)
            self._detect_masks()
            dataset_files = [Path(name) for name in self._dataset.files]
            is_stack = pages is not None and pages.page_count > 1
            if is_first_tiff_page and not is_stack:
                self._enable_direct_io()
        self.decodes_whole_blocks = self._raw_cube is None and not self._config_options
        self.metadata, self.masking = create_sample_masking(self.metadata, read_tag_rules(self.metadata), self.read)
        files = (*dataset_files, *source_files, *paths.find_sidecars(path), path)
        self.files = tuple({file.absolute(): file for file in files}.values())

    def _validate_dataset(self) -> None:
        dataset = self._dataset
        if not dataset.count or len(set(dataset.dtypes)) > 1:
            raise InputError(
                f"{self.path} contains several datasets or data types. Extract one cube with gdal_translate."
            )
        # NumPy has no equivalent of GDAL's complex integers.
        dtype = np.dtype("complex64" if dataset.dtypes[0].startswith("complex") else dataset.dtypes[0])
        check_cube_limits(self.path, (dataset.count, *dataset.shape), dtype)
        block_rows, block_cols = dataset.block_shapes[0]
        if block_rows * block_cols * dtype.itemsize > MAX_BLOCK_BYTES:
            raise InputError(
                f"{self.path} has blocks of {block_rows:,} x {block_cols:,} pixels, which exceed the limit of "
                f"{MAX_BLOCK_BYTES:,} bytes. Tile it with gdal_translate."
            )

    def _read_metadata(self, is_first_tiff_page: bool) -> Metadata:
        extras = self._dataset.get_tag_item(EXTRAS_TAG, EXTRAS_DOMAIN)
        metadata = read_metadata(self._dataset)
        if is_first_tiff_page and has_malformed_gdal_metadata(self.path):
            metadata = metadata.add_assumptions(
                "The TIFF's GDAL_METADATA tag is damaged. Wavelengths, band names or gains may be missing."
            )
        return restore_extras(metadata, extras)

    def _enable_direct_io(self) -> None:
        """Bypass GDAL's block cache, which is several times slower, if the TIFF is uncompressed.

        Contiguous strips are read as a raw cube, and tiles by GDAL's direct I/O.
        """
        structure = self._dataset.tags(ns="IMAGE_STRUCTURE") | self._dataset.tags(1, "IMAGE_STRUCTURE")
        if structure.keys() - {"INTERLEAVE", "LAYOUT"}:  # such as COMPRESSION or NBITS
            return
        offsets, byte_counts = check_tiff_complete(self.path, allow_sparse=True)[0]
        is_tiled = self._dataset.block_shapes[0][1] != self._dataset.width
        if is_tiled:
            if byte_counts.all():
                self._config_options = {"GTIFF_DIRECT_IO": "YES"}
                self._thread_count = 1
                self._reopen_dataset()
        elif byte_counts.sum() == self.metadata.nbytes and np.array_equal(np.diff(offsets), byte_counts[:-1]):
            file = self._resources.enter_context(open_input_file(self.path))
            dtype = self.metadata.dtype.newbyteorder("<" if file.read(2) == b"II" else ">")
            interleave = "bip" if structure.get("INTERLEAVE") == "PIXEL" else "bsq"
            self._raw_cube = RawCube(file, int(offsets[0]), self.metadata.shape, dtype, INTERLEAVES[interleave])

    def _reopen_dataset(self) -> None:
        self._dataset_resources.close()
        with use_gdal_env(**self._config_options):
            self._dataset, _ = self._open_dataset(self._dataset_resources, self._thread_count)

    def _fetch_windows(self, *windows: Window) -> None:
        """Transfer the blocks of a remote TIFF. GDAL's buffers may hold the zeros that they replace, so reopen it."""
        if self._remote_tiff and self._remote_tiff.fetch_windows(windows, self.metadata.shape[1:]):
            self._reopen_dataset()

    def _detect_masks(self) -> None:
        """Set the mask fields of `metadata`. A no-data value is not a mask."""
        band_flags = [set(flags) for flags in self._dataset.mask_flag_enums]
        has_per_band_mask = not all(band_flags)  # a band with its own mask has no flags
        has_shared_mask = any(MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags for flags in band_flags)
        self._has_mask_band = has_per_band_mask or has_shared_mask

        colors = self.metadata.colors or ()
        alpha_band = colors.index("alpha") if "alpha" in colors else None
        if alpha_band is not None and not self._is_alpha_mask(alpha_band):
            self.metadata = self.metadata.add_assumptions(
                f"Band {alpha_band + 1} is tagged as alpha but contains image data, so it is not used as a mask."
            )
            alpha_band = None

        has_mask = self._has_mask_band or alpha_band is not None
        self.metadata = replace(self.metadata, alpha_band=alpha_band, has_mask=has_mask, mask_kind="shared")
        if has_per_band_mask:
            self.metadata = replace(self.metadata, mask_kind="per band")
        elif alpha_band is not None and not has_shared_mask:
            self.metadata = replace(self.metadata, mask_kind="alpha")

    def _is_alpha_mask(self, band_index: int) -> bool:
        _, row_count, col_count = self.metadata.shape
        row_indices = np.unique(np.linspace(0, row_count - 1, _ALPHA_SAMPLE_ROW_COUNT, dtype=int))
        windows = [Window(row, 0, 1, col_count) for row in row_indices.tolist()]
        self._fetch_windows(*windows)
        rows = [self._dataset.read(band_index + 1, window=to_rasterio_window(window)) for window in windows]
        samples = np.concatenate(rows)
        opaque_count = np.count_nonzero(samples == samples.max())
        return bool(opaque_count >= _MIN_OPAQUE_FRACTION * np.count_nonzero(samples))

    def _read(self, window: Window) -> np.ndarray:
        if self._raw_cube:
            return self._raw_cube.read(window)
        self._fetch_windows(window)
        with use_gdal_env():
            return self._dataset.read(window=to_rasterio_window(window))

    def _read_mask(self, window: Window) -> np.ndarray:
        valid_mask = np.ones((1, window.height, window.width), bool)
        rasterio_window = to_rasterio_window(window)
        self._fetch_windows(window)
        with use_gdal_env():
            if self._has_mask_band:
                band_numbers = list(range(1, self.metadata.mask_shape[0] + 1))
                valid_mask = self._dataset.read_masks(band_numbers, window=rasterio_window) != 0
            if self.metadata.alpha_band is not None:
                valid_mask &= self._dataset.read(self.metadata.alpha_band + 1, window=rasterio_window) != 0
        return valid_mask


def merge_aux_xml_metadata(binary_path: Path, metadata: Metadata) -> Metadata:
    """Complete the `metadata` of an ENVI cube from its .aux.xml sidecar.

    When GDAL writes ENVI, it stores the wavelengths and any control points after the fourth only in that sidecar.
    """
    with ExitStack() as resources, use_gdal_env(), suppress_rasterio_warnings():
        file = resources.enter_context(open_input_file(binary_path))
        if isinstance(file, SparseFile):
            file.replace_placeholder()  # GDAL needs only its size
        dataset, _ = open_dataset(binary_path, resources, drivers=["ENVI"], is_sparse_copy=True)
        gdal_metadata = read_metadata(dataset)
    if gdal_metadata.shape != metadata.shape:
        return metadata
    if len(gdal_metadata.gcps) >= len(metadata.gcps) and gdal_metadata.gcp_crs:
        metadata = replace(metadata, gcps=gdal_metadata.gcps, gcp_crs=gdal_metadata.gcp_crs)
    sidecar_fields = {name: getattr(gdal_metadata, name) for name in _AUX_XML_FIELDS}
    metadata = metadata.fill_missing_fields(Metadata(gdal_metadata.shape, gdal_metadata.dtype, **sidecar_fields))
    return metadata.add_assumptions("Metadata that the header lacks is read from GDAL's .aux.xml sidecar.")
