"""The GeoTIFF writer, and the reader and writer of the .msk sidecar in which GDAL stores the mask of any format."""

import math
from contextlib import ExitStack
from dataclasses import replace
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from rasterio.io import MemoryFile

from hsiclean.core.atomic_write import Staging
from hsiclean.core.windows import Window
from hsiclean.errors import InputError, OutputError
from hsiclean.io.common import paths
from hsiclean.io.common.base import Writer
from hsiclean.io.common.limits import check_disk_space, check_output_dtype
from hsiclean.io.common.raw import preallocate_file
from hsiclean.io.gdal.compression import build_compression_options
from hsiclean.io.gdal.open import open_dataset
from hsiclean.io.gdal.raw_tiles import RawTileWriter, estimate_tiled_size
from hsiclean.io.gdal.tags import EXTRAS_DOMAIN, EXTRAS_TAG, read_metadata, write_metadata, write_spectral_tags
from hsiclean.io.gdal.tiff_blocks import check_tiff_complete
from hsiclean.io.gdal_env import register_dataset, suppress_rasterio_warnings, to_rasterio_window, use_gdal_env
from hsiclean.io.metadata.crs import is_same_crs
from hsiclean.io.metadata.extras import serialize_extras
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.map_info import is_same_grid

_MAX_TILE_SIZE = 128  # pixels. Empirical.
TILE_SIZE_MULTIPLE = 16  # required by the TIFF specification
DISABLE_AUX_XML = {"GDAL_PAM_ENABLED": "NO"}
# GDAL's mask flags.
_SHARED_MASK_FLAG = 2  # GMF_PER_DATASET
_PER_BAND_MASK_FLAG = 0


class TiffPaths(NamedTuple):
    """The temporary files to which a GeoTIFF is written."""

    image: Path
    mask: Path | None  # the .msk sidecar, which only a per-band mask needs


def reserve_tiff_paths(path: Path, metadata: Metadata, staging: Staging, *sidecar_paths: Path) -> TiffPaths:
    """Reserve the GeoTIFF `path` and its mask. Its existing sidecars, other than `sidecar_paths`, will be removed."""
    mask_path = paths.get_mask_path(path)
    mask_paths = (mask_path,) if metadata.has_mask and metadata.mask_kind == "per band" else ()
    staged_paths = TiffPaths(staging.reserve(path), staging.reserve(mask_path) if mask_paths else None)
    paths.schedule_stale_sidecar_removal(path, (path, *mask_paths, *sidecar_paths), staging)
    return staged_paths


def choose_tile_shape(shape: tuple[int, int, int]) -> tuple[int, int]:
    """Return the (rows, cols) of the tiles for a band-interleaved cube of `shape`, (bands, rows, cols)."""
    tile_rows, tile_cols = (
        min(_MAX_TILE_SIZE, math.ceil(length / TILE_SIZE_MULTIPLE) * TILE_SIZE_MULTIPLE) for length in shape[1:]
    )
    return tile_rows, tile_cols


def _build_profile(shape: tuple[int, int, int], dtype: np.dtype) -> dict[str, Any]:
    band_count, row_count, col_count = shape
    tile_rows, tile_cols = choose_tile_shape(shape)
    return {
        "driver": "GTiff",
        "count": band_count,
        "height": row_count,
        "width": col_count,
        "dtype": dtype.name,
        "tiled": True,
        "blockysize": tile_rows,
        "blockxsize": tile_cols,
        "interleave": "band",
        "bigtiff": "IF_SAFER",
        "photometric": "MINISBLACK",  # otherwise GDAL marks a fourth uint8 band as alpha
    }


def choose_photometric(metadata: Metadata) -> str:
    """Return the value of GDAL's creation option PHOTOMETRIC that suits the colors of the bands."""
    return "RGB" if tuple(metadata.colors or ())[:3] == ("red", "green", "blue") else "MINISBLACK"


def _build_cube_profile(metadata: Metadata) -> dict[str, Any]:
    profile = _build_profile(metadata.shape, metadata.dtype)
    return profile | {"nodata": metadata.nodata, "photometric": choose_photometric(metadata)}


def _run_metadata_round_trip(metadata: Metadata) -> tuple[str, int]:
    """Write `metadata` to a one-pixel GeoTIFF in memory and read it back. Raise OutputError if it cannot be stored.

    Return the extras record for the fields that were lost, and the bytes that the metadata and the record occupy.
    """
    check_output_dtype("GeoTIFF", metadata.dtype)
    profile = _build_cube_profile(replace(metadata, shape=(metadata.shape[0], 1, 1)))
    with use_gdal_env(**DISABLE_AUX_XML), suppress_rasterio_warnings(), MemoryFile() as file:
        try:
            dataset = file.open(**profile, sparse_ok=True)
        except ValueError:
            raise OutputError(
                f"the no-data value {metadata.nodata} is outside the range of {metadata.dtype}. "
                "Choose another with --nodata, or a wider type with --dtype."
            ) from None
        with dataset:
            write_metadata(dataset, metadata)
        with file.open() as dataset:
            stored = replace(read_metadata(dataset), shape=metadata.shape)
        file_size = len(file)
    _check_stored_georeferencing(metadata, stored)
    extras = serialize_extras(replace(metadata, mask_kind="shared", alpha_band=None), stored)
    return extras, file_size + len(extras)


def _check_stored_georeferencing(metadata: Metadata, stored: Metadata) -> None:
    if metadata.gcps and metadata.transform is None:
        return
    identity = rasterio.Affine.identity()  # GDAL does not distinguish it from a missing transform
    has_same_grid = is_same_grid(stored.transform or identity, metadata.transform or identity, metadata.shape)
    if not (is_same_crs(stored.crs, metadata.crs) and has_same_grid):
        raise OutputError(
            "GeoTIFF keys cannot represent this scene's CRS and grid. Write a .mat instead, which supports any CRS."
        )


class GeoTiffWriter(Writer):
    """Writes a tiled, band-interleaved GeoTIFF. If `metadata.compressed`, `thread_count` threads compress it."""

    def __init__(
        self, path: Path, metadata: Metadata, staged_paths: TiffPaths, thread_count: int, resources: ExitStack
    ) -> None:
        super().__init__(path, metadata, resources)
        extras, metadata_bytes = _run_metadata_round_trip(metadata)
        self._written_metadata = metadata

        self._staged_path = staged_paths.image
        tile_bytes = estimate_tiled_size(metadata.shape, metadata.dtype, choose_tile_shape(metadata.shape))
        check_disk_space(path, tile_bytes + metadata_bytes)

        profile = _build_cube_profile(metadata)
        if metadata.compressed:
            profile.update(build_compression_options(metadata), num_threads=thread_count)
        else:
            profile["nodata"] = None  # without a no-data value, GDAL allocates the empty tiles and does not fill them
        with use_gdal_env(**DISABLE_AUX_XML), suppress_rasterio_warnings():
            dataset = rasterio.open(self._staged_path, "w", **profile)
            self._dataset = register_dataset(dataset, resources, **DISABLE_AUX_XML)
            write_metadata(self._dataset, metadata)
            if extras:
                self._dataset.update_tags(ns=EXTRAS_DOMAIN, **{EXTRAS_TAG: extras})
            self._tile_writer = None if metadata.compressed else self._create_tile_writer()
        self._mask_writer = MaskFileWriter(staged_paths.mask, metadata, resources) if staged_paths.mask else None

    def _create_tile_writer(self) -> RawTileWriter:
        """Bypass GDAL for uncompressed tiles, so that a failed write raises an error.

        This is also faster: 282 MB from BSQ, BIL and BIP take 0.09, 0.09 and 0.14 s, against 0.12, 0.16 and 0.47 s.
        """
        self._dataset.close()
        tile_offsets = check_tiff_complete(self._staged_path)[0].offsets
        file = self._resources.enter_context(FileIO(self._staged_path, "r+"))
        preallocate_file(file, self._staged_path.stat().st_size)
        if self.metadata.nodata is not None or self.metadata.has_mask:
            self._reopen_dataset()
            self._dataset.nodata = self.metadata.nodata
        return RawTileWriter(file, tile_offsets, self.metadata.shape, choose_tile_shape(self.metadata.shape))

    def _reopen_dataset(self) -> None:
        self._dataset = register_dataset(rasterio.open(self._staged_path, "r+"), self._resources, **DISABLE_AUX_XML)

    def _write(self, window: Window, data: np.ndarray) -> None:
        if self._tile_writer:
            self._tile_writer.write(window, data)
        else:
            check_disk_space(self.path, data.nbytes)  # GDAL's error for a full disk does not state the cause
            with use_gdal_env(**DISABLE_AUX_XML):
                self._dataset.write(data, window=to_rasterio_window(window))

    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        if self._mask_writer:
            self._mask_writer.write(window, mask)
        elif self.metadata.mask_kind != "alpha":  # an alpha band is written with the other bands
            with use_gdal_env(**DISABLE_AUX_XML):
                self._dataset.write_mask(mask[0], window=to_rasterio_window(window))

    def _finalize(self) -> None:
        if self.metadata is not self._written_metadata:
            with use_gdal_env(**DISABLE_AUX_XML), suppress_rasterio_warnings():
                if self._dataset.closed:
                    self._reopen_dataset()
                write_spectral_tags(self._dataset, self.metadata)

    def _verify_complete(self) -> None:
        page_count = len(check_tiff_complete(self._staged_path))
        if self.metadata.has_mask and self.metadata.mask_kind == "shared" and page_count < 2:
            raise OSError("the TIFF lacks its mask")
        with (
            use_gdal_env(**DISABLE_AUX_XML),
            suppress_rasterio_warnings(),
            rasterio.open(self._staged_path) as dataset,
        ):
            if (dataset.nodata is None) != (self.metadata.nodata is None):  # the no-data tag is written last
                raise OSError("the TIFF lacks its no-data value")
        if self._mask_writer:
            self._mask_writer.verify_complete()


class MaskFileWriter:
    """Writes the .msk sidecar of the cube that `metadata` describes."""

    def __init__(self, path: Path, metadata: Metadata, resources: ExitStack) -> None:
        self._path = path
        flag = _PER_BAND_MASK_FLAG if metadata.mask_kind == "per band" else _SHARED_MASK_FLAG
        flag_tags = {f"INTERNAL_MASK_FLAGS_{band + 1}": flag for band in range(metadata.shape[0])}
        profile = _build_profile(metadata.mask_shape, np.dtype("uint8"))
        with use_gdal_env(**DISABLE_AUX_XML), suppress_rasterio_warnings():
            dataset = rasterio.open(path, "w", **profile, compress="deflate", zlevel=1)
            self._dataset = register_dataset(dataset, resources, **DISABLE_AUX_XML)
            self._dataset.update_tags(**flag_tags)

    def write(self, window: Window, mask: np.ndarray) -> None:
        """Write one window of the mask.

        Parameters
        ----------
        window : the pixels to write.
        mask : (1 or bands, rows, cols) bool array, True where the sample is valid.
        """
        with use_gdal_env(**DISABLE_AUX_XML):
            self._dataset.write(mask * np.uint8(255), window=to_rasterio_window(window))

    def verify_complete(self) -> None:
        """Raise OSError unless the closed file contains all of its tiles."""
        try:
            check_tiff_complete(self._path)
        except OSError as error:
            raise OSError("its .msk sidecar is truncated") from error


class MaskFileReader:
    """Reads the .msk sidecar of a cube of `shape`, (bands, rows, cols)."""

    def __init__(self, path: Path, shape: tuple[int, int, int], resources: ExitStack) -> None:
        self._dataset, _ = open_dataset(path, resources)
        if self._dataset.shape != shape[1:] or self._dataset.count not in (1, shape[0]):
            mask_shape = (self._dataset.count, *self._dataset.shape)
            raise InputError(
                f"the mask {path} has the shape {mask_shape}, but its cube has {shape}. Remove or regenerate the mask."
            )
        self.is_per_band = self._dataset.count > 1

    def read(self, window: Window) -> np.ndarray:
        """Read one window of the mask.

        Returns
        -------
        (1 or bands, rows, cols) bool array, True where the sample is valid.
        """
        with use_gdal_env():
            return self._dataset.read(window=to_rasterio_window(window)) != 0
