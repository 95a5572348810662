"""All data of the report, collected section by section. Its memory does not grow with the scene."""

from dataclasses import replace

import numpy as np

from hsiclean.io import Metadata
from hsiclean.pipeline.options import Flag
from hsiclean.pipeline.scene import SectionResult
from hsiclean.reporting.info.band_accumulator import BandTableAccumulator
from hsiclean.reporting.report.constant_regions import count_altered_constant_samples
from hsiclean.reporting.report.display_grid import DisplayGrid
from hsiclean.reporting.report.example_spectra import ExampleSpectra
from hsiclean.reporting.report.previews import DetailPreview, ScenePreview
from hsiclean.reporting.report.principal_components import ComponentPreview
from hsiclean.reporting.report.residual_statistics import ResidualStatistics


class ReportAccumulator:
    """Passes each section to the collectors of the report's statistics, images and spectra.

    Attributes
    ----------
    angle_map : (grid rows, grid cols) float32 array, the largest spectral angle in each cell, in degrees.
    repaired_map, recovered_map : (grid rows, grid cols) float32 arrays, 1 where a pixel of the cell has a replaced
        sample or a recovered feature, and otherwise 0. All three maps are NaN where no section was denoised.
    altered_constant_counts : (bands,) int array, the number of samples that changed inside a constant region.
    """

    def __init__(self, metadata: Metadata, max_buffered_samples: int) -> None:
        band_count, rows, cols = metadata.shape
        self.metadata = metadata
        self.grid = DisplayGrid(rows, cols)
        self.band_accumulator = BandTableAccumulator(metadata)
        self.residual_statistics = ResidualStatistics(metadata)
        self.example_spectra = ExampleSpectra(metadata)
        self.scene_preview = ScenePreview(self.grid, self.band_accumulator, max_buffered_samples)
        self.component_preview = ComponentPreview(self.grid, band_count, max_buffered_samples)
        self.detail_preview = DetailPreview(self.grid.scene_shape)
        self.angle_map = self.grid.create_empty_map()
        self.repaired_map = self.grid.create_empty_map()
        self.recovered_map = self.grid.create_empty_map()
        self.altered_constant_counts = np.zeros(band_count, int)

    def add_section(self, section: SectionResult) -> None:
        """Add one denoised section, which must have its `input_cube`."""
        assert section.input_cube is not None
        tile = section.tile
        input_samples = replace(section.samples, cube=section.input_cube)
        self.band_accumulator.add_section(input_samples, section.estimates, tile.read_window)
        pixel_mask = section.samples.pixel_mask[tile.core_slices]
        if not pixel_mask.any():
            return
        cells = self.grid.sample_cells(tile.core_window, pixel_mask)
        self.scene_preview.add_section(section, cells)
        self.component_preview.add_section(section, cells)
        if self.grid.is_downsampled:
            self.detail_preview.add_section(section)
        if section.band_group_results:
            angles = self.residual_statistics.add_section(section)
            self.altered_constant_counts += count_altered_constant_samples(section)
            self.example_spectra.add_section(section, angles)
            self.grid.pool_maximum(self.angle_map, tile.core_window, angles)
            self.grid.pool_maximum(self.repaired_map, tile.core_window, section.compute_flag_mask(Flag.REPLACED))
            self.grid.pool_maximum(self.recovered_map, tile.core_window, section.compute_flag_mask(Flag.PUT_BACK))
