"""The writer of cloud-optimized GeoTIFFs (COGs), and of GeoTIFFs with creation options."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import affine
import numpy as np
import rasterio
import rasterio.shutil

from hsiclean.core.atomic_write import Staging, create_scratch_directory
from hsiclean.core.windows import Window
from hsiclean.io.common.base import Writer
from hsiclean.io.common.limits import check_disk_space, check_output_dtype
from hsiclean.io.common.paths import get_mask_path
from hsiclean.io.gdal.compression import list_lossy_options
from hsiclean.io.gdal.creation_options import is_option_enabled, resolve_creation_options
from hsiclean.io.gdal.geotiff import DISABLE_AUX_XML, GeoTiffWriter, TiffPaths, choose_tile_shape, reserve_tiff_paths
from hsiclean.io.gdal.overviews import write_overviews
from hsiclean.io.gdal.raw_tiles import estimate_tiled_size
from hsiclean.io.gdal.tiff_blocks import check_tiff_complete, open_tiff
from hsiclean.io.gdal_env import register_dataset, suppress_rasterio_warnings, use_gdal_env
from hsiclean.io.metadata.fields import Metadata

_CARRIER_DOMAIN = "HSICLEAN_BAND_DEFAULT"
_OVERVIEW_SIZE_FACTOR = 4 / 3  # each overview has a quarter of the pixels of the previous level


class TwoPassTiffWriter(Writer):
    """Writes the windows to an uncompressed scratch file, which GDAL then copies to the output.

    A COG's layout requires this. It also ensures that each block is encoded once, whatever its size and interleave.

    Parameters
    ----------
    path : path of the output.
    metadata : metadata of the windows that will be written.
    is_cog : whether to use GDAL's COG driver instead of GTiff.
    creation_options : the user's options for that driver, in upper case.
    staging : the transaction that holds the output.
    thread_count : maximum number of threads that compute overviews and compress.
    resources : owns the scratch files.
    """

    def __init__(
        self,
        path: Path,
        metadata: Metadata,
        is_cog: bool,
        creation_options: Mapping[str, str],
        staging: Staging,
        thread_count: int,
        resources: ExitStack,
    ) -> None:
        super().__init__(path, metadata, resources)
        check_output_dtype("GeoTIFF", metadata.dtype)
        self._is_cog = is_cog
        self._thread_count = thread_count
        self._options = resolve_creation_options(metadata, is_cog, creation_options)
        if lossy_keys := list_lossy_options(self._options):
            lossy_options = ", ".join(f"{key}={self._options[key]}" for key in lossy_keys)
            self.notes.append(f"{lossy_options} can alter the values that are stored in {path.name}.")

        # GDAL would name the world file after the temporary file, so it is written here.
        world_transform = metadata.transform if is_option_enabled(self._options, "TFW") else None
        self._options.pop("TFW", None)
        world_path = path.with_suffix(".tfw")
        self._staged_paths = reserve_tiff_paths(path, metadata, staging, *([world_path] if world_transform else []))
        if world_transform:
            staging.reserve(world_path).write_text(affine.dumpsw(world_transform))

        tile_bytes = estimate_tiled_size(metadata.shape, metadata.dtype, choose_tile_shape(metadata.shape))
        self._file_bytes = round(tile_bytes * _OVERVIEW_SIZE_FACTOR) if is_cog else tile_bytes
        check_disk_space(path, self._file_bytes, scratch_bytes=self._file_bytes)
        self._scratch_path = resources.enter_context(create_scratch_directory(path)) / "image.tif"
        scratch_paths = TiffPaths(self._scratch_path, self._staged_paths.mask and get_mask_path(self._scratch_path))
        self._first_pass = resources.enter_context(ExitStack())
        scratch_resources = self._first_pass.enter_context(ExitStack())
        self._scratch_writer = self._first_pass.enter_context(
            GeoTiffWriter(path, replace(metadata, compressed=False), scratch_paths, 1, scratch_resources)
        )

    def mark_bad_bands(self, bad_band_mask: np.ndarray) -> None:
        self._scratch_writer.mark_bad_bands(bad_band_mask)

    def _write(self, window: Window, data: np.ndarray) -> None:
        self._scratch_writer.write(window, data)

    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        self._scratch_writer.write_mask(window, mask)

    def _finalize(self) -> None:
        self._first_pass.close()
        options = {"NUM_THREADS": str(self._thread_count), **self._options}
        if self._is_cog:
            options |= self._prepare_overviews()
        if self._staged_paths.mask:  # GDAL would copy a per-band mask to a sidecar of its own
            get_mask_path(self._scratch_path).replace(self._staged_paths.mask)
            for overview_mask_path in self._scratch_path.parent.glob("*.msk"):
                overview_mask_path.unlink()
        check_disk_space(self.path, self._file_bytes)  # GDAL's error for a full disk does not state the cause
        # GDAL creates its own temporary files next to the copy.
        copy_path = self._scratch_path.with_name("copy.tif")
        _copy_tiff(self._scratch_path, copy_path, "COG" if self._is_cog else "GTiff", options)
        copy_path.replace(self._staged_paths.image)

    def _prepare_overviews(self) -> dict[str, str]:
        """Write the overviews, unless the user's options request others. Return the COG driver's options for them."""
        options = self._options
        is_averaged = not self.metadata.categorical and "flag_masks" not in self.metadata.tags.get("", {})
        resampling = options.get("OVERVIEW_RESAMPLING") or options.get("RESAMPLING")
        resampling = resampling or ("AVERAGE" if is_averaged else "NEAREST")
        if (
            options.get("OVERVIEWS") != "NONE"
            and "OVERVIEW_COUNT" not in options
            and resampling in ("AVERAGE", "NEAREST")
        ):
            tile_size = int(options["BLOCKSIZE"])
            is_averaged = resampling == "AVERAGE"
            write_overviews(self.path, self._scratch_path, self.metadata, tile_size, is_averaged, self._thread_count)
            return {"OVERVIEWS": "FORCE_USE_EXISTING"}
        return {"OVERVIEW_RESAMPLING": resampling}

    def _verify_complete(self) -> None:
        is_sparse = is_option_enabled(self._options, "SPARSE_OK")
        page_count = len(check_tiff_complete(self._staged_paths.image, allow_sparse=is_sparse))
        if self.metadata.has_mask and self.metadata.mask_kind == "shared" and page_count < 2:
            raise OSError("the TIFF lacks its mask")


def _copy_tiff(source_path: Path, target_path: Path, driver: str, options: Mapping[str, str]) -> None:
    """Copy a GeoTIFF with the tags of all domains. The source's tags are modified.

    With COPY_SRC_MDD, GDAL 3.10 copies every domain of a band but the default one, which has the wavelengths. Adding
    tags afterward would break a COG's layout. So they are copied in a named domain, and the name is erased in place.
    """
    with use_gdal_env(**DISABLE_AUX_XML, GTIFF_DIRECT_IO="YES"), suppress_rasterio_warnings(), ExitStack() as resources:
        with rasterio.open(source_path, "r+") as dataset:
            for band_number in dataset.indexes:
                dataset.update_tags(band_number, _CARRIER_DOMAIN, **dataset.tags(band_number))
        dataset = register_dataset(rasterio.open(source_path), resources, **DISABLE_AUX_XML)
        rasterio.shutil.copy(dataset, target_path, driver=driver, COPY_SRC_MDD="YES", **options)
    with open_tiff(target_path) as tiff:
        tag = tiff.pages.first.tags.get("GDAL_METADATA")
    if tag is not None:
        domain_attribute = f'domain="{_CARRIER_DOMAIN}"'.encode()
        with target_path.open("r+b") as file:
            file.seek(tag.valueoffset)
            document = file.read(tag.valuebytecount)
            file.seek(tag.valueoffset)
            file.write(document.replace(domain_attribute, b" " * len(domain_attribute)))
