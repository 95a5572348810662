"""The rasters that one run writes: the denoised cube and its auxiliary outputs."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hsiclean.api.auxiliary_outputs import AUXILIARY_OUTPUTS
from hsiclean.api.conversion import OutputConverter
from hsiclean.api.empty_bands import EmptyBandDetector
from hsiclean.core.windows import Window
from hsiclean.io import Metadata, Reader, Staging, create_raster
from hsiclean.io.output_formats import CreationOptions, OutputFormat, resolve_output_format
from hsiclean.pipeline.scene import SectionResult


class OutputRasters:
    """Writes denoised sections to the output and to its auxiliary rasters. The files close with `exit_stack`.

    Parameters
    ----------
    output_path
        The path of the denoised cube.
    auxiliary_paths
        The path of each requested auxiliary raster, under its key in `AUXILIARY_OUTPUTS`.
    metadata
        The metadata of the denoised cube.
    source_reader
        The input, from which a writer may copy geolocation arrays or the rest of a container.
    keep_swath
        Whether to keep the sensor's grid of a product that has a geometric lookup table.
    format_name, creation_options
        The values of `--format` and `--co`. They also apply to the auxiliary rasters that have the cube's format.
    """

    def __init__(
        self,
        output_path: Path,
        auxiliary_paths: Mapping[str, Path],
        metadata: Metadata,
        *,
        source_reader: Reader,
        converter: OutputConverter,
        keep_swath: bool,
        thread_count: int,
        staging: Staging,
        exit_stack: ExitStack,
        format_name: str | None = None,
        creation_options: CreationOptions | None = None,
    ) -> None:
        create_writer = partial(create_raster, staging=staging, threads=thread_count, source=source_reader)
        self._metadata = metadata
        self._converter = converter
        output_format = resolve_output_format(output_path, format_name, creation_options)
        self._writer = exit_stack.enter_context(
            create_writer(output_path, metadata, output_format=output_format, keep_swath=keep_swath)
        )
        self._auxiliary_writers = []
        for name, path in auxiliary_paths.items():
            auxiliary = AUXILIARY_OUTPUTS[name]
            writer = create_writer(
                path,
                auxiliary.derive_metadata(metadata),
                output_format=_derive_auxiliary_format(path, output_format),
                keep_swath=keep_swath or self._writer.copies_source,  # a copy of a product has the product's grid
                geometry_only=True,
                footprint_fill=auxiliary.footprint_fill,
            )
            self._auxiliary_writers.append((auxiliary, exit_stack.enter_context(writer)))
        self.notes = self._writer.notes
        self._empty_band_detector = EmptyBandDetector(metadata.shape[0], converter.input_nodata)
        self._pending_file_masks: dict[Window, np.ndarray] = {}  # of the sections that were read and not yet written

    def register_input(self, window: Window, cube: np.ndarray, file_mask: np.ndarray | None) -> None:
        """Record what the outputs need from an input section, before it is denoised in place.

        Parameters
        ----------
        window : the section's read window.
        cube : (bands, rows, cols) array of any real dtype, in stored units.
        file_mask : (1 or bands, rows, cols) bool array, True where the file's mask is valid; or None.
        """
        self._empty_band_detector.add_section(cube, file_mask)
        if file_mask is not None:
            self._pending_file_masks[window] = file_mask

    def write_section(self, section: SectionResult) -> None:
        """Write the core window of `section` to every raster."""
        core_window = section.tile.core_window
        core_index = np.s_[:, *section.tile.core_slices]
        self._writer.write(core_window, self._converter.convert(section.cube[core_index]))
        if self._metadata.has_mask:
            file_mask = self._pending_file_masks.pop(section.tile.read_window)
            self._writer.write_mask(core_window, file_mask[core_index])
        for auxiliary, writer in self._auxiliary_writers:
            values = auxiliary.compute_values(section, self._metadata.dtype)
            writer.write(core_window, values.astype(writer.metadata.dtype, copy=False))
            del values  # frees the section-sized array before the next one is computed

    def finalize(self) -> list[str]:
        """Mark the bands that were empty in every section as bad, and return the notes on the complete output."""
        new_bad_bands = self._empty_band_detector.get_empty_bands() & ~self._metadata.get_passthrough_bands()
        if new_bad_bands.any():
            self._writer.mark_bad_bands(new_bad_bands)
        clipped_count = self._converter.clipped_sample_count
        if not clipped_count:
            return []
        return [f"{clipped_count} samples were clipped to the range of {self._metadata.dtype}."]


def _derive_auxiliary_format(path: Path, cube_format: OutputFormat) -> OutputFormat:
    """Return the format that the suffix of `path` selects, configured like the cube's if the two are the same."""
    suffix_format = resolve_output_format(path)
    if suffix_format.driver != cube_format.driver:
        return suffix_format
    if cube_format.driver != "GeoTIFF":
        return cube_format
    from hsiclean.io.gdal.compression import select_lossless_options

    return replace(cube_format, creation_options=select_lossless_options(cube_format.creation_options))
