"""Write a copy of the input's container, with the cube replaced and the provenance added."""

import math
import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsiclean.core.atomic_write import Staging
from hsiclean.core.windows import Window
from hsiclean.io.common import paths
from hsiclean.io.common.arrays import window_to_slices
from hsiclean.io.common.axes import BAND_AXIS
from hsiclean.io.common.base import Writer
from hsiclean.io.common.deferred import fetch_file, get_file_size
from hsiclean.io.common.limits import check_disk_space
from hsiclean.io.hdf5.actual_range import ActualRangeTracker
from hsiclean.io.hdf5.block_cache import BlockStore, is_filtered
from hsiclean.io.hdf5.cf_metadata import BandSource
from hsiclean.io.hdf5.classic import update_classic_attributes
from hsiclean.io.hdf5.composite import CompositeArray, list_stored_variables
from hsiclean.io.hdf5.container import CLASSIC_FORMAT, Container, Variable, open_container
from hsiclean.io.hdf5.open import open_hdf5, translate_hdf5_errors
from hsiclean.io.hdf5.reader import EXTRAS_ATTRIBUTE, PROVENANCE_PREFIX, ContainerReader
from hsiclean.io.metadata.fields import Metadata

_METADATA_RESERVE_BYTES = 1 << 20  # disk space for the new attributes


class ContainerCopyWriter(Writer):
    """Copies the file of `source` and overwrites its cube. `metadata` must have that cube's shape and dtype."""

    copies_source = True

    def __init__(
        self,
        path: Path,
        metadata: Metadata,
        source: ContainerReader,
        staging: Staging,
        thread_count: int,
        resources: ExitStack,
    ) -> None:
        super().__init__(path, metadata, resources)
        self._source = source
        self._unwritten_mask_pixel_count = 0  # the copy already has the mask
        # A sample that was read as no-data keeps the value with which the file marks it.
        self._keeps_invalid_samples = bool(source.masking.band_rules)
        self._staged_path = self._create_copy(staging)

        variables = self._open_copy(resources, writable=True).variables
        self._store = BlockStore(self._staged_path.parent, thread_count, resources, source.cache_limits)
        self._arrays = []
        band_groups = []
        for band_source in source.band_sources:
            variable = _find_in_copy(band_source.variable, variables)
            self._arrays.append(self._store.open_array(variable, self._is_overwritten(band_source)))
            band_groups.append((variable, len(band_source.band_indices)))
        self._range_tracker = ActualRangeTracker(band_groups, metadata)

    def _create_copy(self, staging: Staging) -> Path:
        """Stage a copy of the source with the new provenance, and return its path."""
        staged_path = staging.reserve(self.path)
        paths.schedule_stale_sidecar_removal(self.path, (self.path,), staging)
        self._check_disk_space()
        shutil.copyfile(fetch_file(self._source.path), staged_path)
        self._replace_provenance(staged_path)
        return staged_path

    def _open_copy(self, resources: ExitStack, writable: bool) -> Container:
        return open_container(self._staged_path, resources, writable)

    def _is_overwritten(self, band_source: BandSource) -> bool:
        """Return whether the output depends on none of the stored values of `band_source`."""
        return band_source.is_identity(self._source.axes) and not self._keeps_invalid_samples

    def _list_stored_variables(self) -> list[Variable]:
        return [part for variable, _ in self._source.band_sources for part in list_stored_variables(variable)]

    def _check_disk_space(self) -> None:
        # Recompressed chunks may not fit into the space of the old ones, and the cache holds them uncompressed.
        uncompressed_bytes = sum(
            math.prod(variable.shape) * variable.dtype.itemsize
            for variable in self._list_stored_variables()
            if is_filtered(variable)
        )
        max_file_size = get_file_size(self._source.path) + uncompressed_bytes + _METADATA_RESERVE_BYTES
        check_disk_space(self.path, max_file_size, scratch_bytes=uncompressed_bytes)

    def _replace_provenance(self, staged_path: Path) -> None:
        container = self._source.container
        attributes = {PROVENANCE_PREFIX + name: text for name, text in self.metadata.provenance.items()}
        stale_names = {name for name in container.attrs if name.startswith(PROVENANCE_PREFIX)} - {EXTRAS_ATTRIBUTE}
        if container.format == CLASSIC_FORMAT:
            update_classic_attributes(staged_path, attributes, stale_names)
        else:
            _update_hdf5_attributes(staged_path, attributes, stale_names)

    def _write(self, window: Window, data: np.ndarray) -> None:
        axes = self._source.axes
        slices = window_to_slices(window, axes)
        self._range_tracker.add_window(data)
        first_band = 0
        for array, band_source in zip(self._arrays, self._source.band_sources, strict=True):
            band_indices = band_source.band_indices
            values = data[first_band : first_band + len(band_indices)].transpose(axes)
            first_band += len(band_indices)
            if self._is_overwritten(band_source):
                array[slices] = values
                continue
            # Stored bands that the cube does not include keep their values too.
            stored = array[slices]
            is_identity = band_source.is_identity(axes)
            index = (slice(None),) * axes.index(BAND_AXIS) + (slice(None) if is_identity else band_indices,)
            if self._keeps_invalid_samples:
                values = np.where(np.isnan(values) | (values == self.metadata.nodata), stored[index], values)
            stored[index] = values
            array[slices] = stored

    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        """Do nothing, because the copy already has the mask."""

    def _finalize(self) -> None:
        self._store.flush()
        self._range_tracker.write_attributes()

    def _verify_complete(self) -> None:
        with ExitStack() as resources:
            variables = self._open_copy(resources, writable=False).variables
            for variable in self._list_stored_variables():
                last_index = (slice(-1, None),) * len(variable.shape)
                _find_in_copy(variable, variables)[last_index]  # raises if the last value is unreadable


def _find_in_copy(variable: Variable, copied_variables: Mapping[str, Variable]) -> Variable:
    """Return `variable` with its values in the copy of its file, whose variables are `copied_variables`."""
    dataset = variable.dataset
    if isinstance(dataset, CompositeArray):
        parts = [_find_in_copy(part, copied_variables) for part in dataset.parts]
        return replace(variable, dataset=dataset.replace_parts(parts))
    return replace(variable, dataset=copied_variables[variable.path].dataset)


def _update_hdf5_attributes(path: Path, attributes: Mapping[str, str], removed_names: Collection[str]) -> None:
    with open_hdf5(path, "r+") as file, translate_hdf5_errors():
        for name in removed_names:
            del file.attrs[name]
        for name, text in attributes.items():
            file.attrs[name] = np.bytes_(text.encode("utf-8", "replace") or b" ")  # HDF5 has no empty string type
