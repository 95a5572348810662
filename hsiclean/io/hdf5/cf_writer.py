"""Write a new netCDF-4 file that follows the CF conventions, with the cube as (band, y, x)."""

from contextlib import ExitStack
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.core.atomic_write import Staging
from hsiclean.core.windows import Window
from hsiclean.io.common import paths
from hsiclean.io.common.axes import BANDS_FIRST
from hsiclean.io.common.base import Writer
from hsiclean.io.common.limits import check_disk_space, check_disk_space_to_append, check_output_dtype
from hsiclean.io.common.raw import check_file_size, create_raw_cubes
from hsiclean.io.hdf5.cf_coordinates import resolve_geolocation
from hsiclean.io.hdf5.cf_dataset import (
    CUBE_DIMS,
    build_global_attrs,
    choose_cube_name,
    estimate_variable_bytes,
    list_pixel_variables,
    write_band_variables,
    write_coordinates,
)
from hsiclean.io.hdf5.cf_variables import add_variable, open_netcdf4, set_attributes
from hsiclean.io.hdf5.open import create_preallocation_plist, open_hdf5, translate_hdf5_errors
from hsiclean.io.hdf5.reader import EXTRAS_ATTRIBUTE, MASK_NAME, ContainerReader
from hsiclean.io.metadata.extras import serialize_extras
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.geolocation import Geolocation

_METADATA_RESERVE_BYTES = 1 << 20  # disk space for the headers, attributes and per-band variables


class CfWriter(Writer):
    """Writes a CF file. h5netcdf defines the variables, and the cube and the mask are written at their offsets.

    `geolocation` gives the coordinates of a swath's pixels, and is None for other cubes.
    """

    def __init__(
        self, path: Path, metadata: Metadata, geolocation: Geolocation | None, staging: Staging, resources: ExitStack
    ) -> None:
        super().__init__(path, metadata, resources)
        check_output_dtype("netCDF", metadata.dtype)
        self._cube_name = choose_cube_name(metadata)
        self._staged_path = staging.reserve(path)
        geolocation = resolve_geolocation(metadata, geolocation)
        paths.schedule_stale_sidecar_removal(path, (path,), staging)

        check_disk_space(path, estimate_variable_bytes(metadata, geolocation) + _METADATA_RESERVE_BYTES)

        with open_netcdf4(self._staged_path, "w") as file:
            self._create_variables(file, geolocation)
        array_names = [self._cube_name, MASK_NAME] if metadata.has_mask else [self._cube_name]
        with open_hdf5(self._staged_path) as file, translate_hdf5_errors():
            offsets = [file[name].id.get_offset() for name in array_names]
        raw_file = resources.enter_context(FileIO(self._staged_path, "r+"))
        layouts = [(metadata.shape, metadata.dtype), (metadata.mask_shape, np.dtype(bool))]
        self._cube, *masks = create_raw_cubes(raw_file, offsets, layouts, BANDS_FIRST)
        self._mask = masks[0] if masks else None

    def _create_variables(self, file: Any, geolocation: Geolocation | None) -> None:
        """Create all but the per-band variables, whose values may still change."""
        metadata = self.metadata
        set_attributes(file, build_global_attrs(metadata))
        file.dimensions = dict(zip(CUBE_DIMS, metadata.shape, strict=True))
        coordinate_attrs = write_coordinates(partial(add_variable, file), metadata, geolocation)
        for name, dims, attrs, dtype, fill_value in list_pixel_variables(metadata, coordinate_attrs):
            add_variable(file, name, dims, attrs, dtype=dtype, fillvalue=fill_value, dcpl=create_preallocation_plist())

    def _write(self, window: Window, data: np.ndarray) -> None:
        self._cube.write(window, data)

    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        assert self._mask is not None
        self._mask.write(window, mask)

    def _finalize(self) -> None:
        check_disk_space_to_append(self.path, self._staged_path, _METADATA_RESERVE_BYTES)
        with open_netcdf4(self._staged_path, "r+") as file:
            write_band_variables(partial(add_variable, file), self.metadata)
        with ContainerReader(self._staged_path, (), self._cube_name, None, 1, ExitStack()) as reader:
            extras = serialize_extras(self.metadata, reader.metadata)
        if extras:
            with open_netcdf4(self._staged_path, "r+") as file:
                file.attrs[EXTRAS_ATTRIBUTE] = extras

    def _verify_complete(self) -> None:
        check_file_size(self._staged_path, self._cube.end_offset, allow_larger=True)
