"""The report's raster figures: comparisons of input and output, and maps of the changes."""

from typing import NamedTuple

import numpy as np

from hsiclean.core.formatting import format_count, format_number, format_value_range
from hsiclean.reporting.info.band_table import BandStatistics, BandTable
from hsiclean.reporting.report.accumulator import ReportAccumulator
from hsiclean.reporting.report.previews import DETAIL_ZOOM
from hsiclean.reporting.report.rendering import (
    ANGLE_COLORMAP,
    RECOVERED_COLOR,
    REPAIRED_COLOR,
    DisplayScale,
    RgbColor,
    encode_png_data_url,
    render_angle_map,
    render_mask_overlay,
)
from hsiclean.reporting.summary import Summary, format_pixel_percentage


class Figure(NamedTuple):
    """An encoded image with its caption."""

    caption: str
    data_url: str
    width: int  # in CSS pixels
    height: int

    @classmethod
    def from_image(cls, caption: str, image: np.ndarray, zoom: int) -> "Figure":
        """Encode a (channels, rows, cols) image, to be displayed at `zoom` CSS pixels per element."""
        _, rows, cols = image.shape
        return cls(caption, encode_png_data_url(image), cols * zoom, rows * zoom)


class ComparisonPanel(NamedTuple):
    """The input, output and residual of one band, colour composite or principal component."""

    title: str
    description: str
    scene_figures: list[Figure]
    detail_figures: list[Figure]  # empty unless the scene is downsampled


class AngleFigure(NamedTuple):
    """The spectral angle map, with the data for its colour bar."""

    figure: Figure
    max_angle_degrees: float  # where the colormap saturates
    colormap: tuple[RgbColor, ...] = ANGLE_COLORMAP


def create_band_panels(accumulator: ReportAccumulator, table: BandTable) -> list[ComparisonPanel]:
    """Create a panel for the colour composite and for each displayed band."""
    scales, offsets = accumulator.metadata.get_scales_and_offsets()
    detail_preview = accumulator.detail_preview
    panels = []
    for selection in accumulator.scene_preview.finalize_selections():
        scene_pair = accumulator.scene_preview.get_image_pair(selection)
        display_scale = DisplayScale.from_image_pair(scene_pair)
        description = "; ".join(_describe_band(table.bands[band_index]) for band_index in selection.band_indices)
        if len(selection.band_indices) == 1:
            (band_index,) = selection.band_indices
            stored_limits = np.array([display_scale.low, display_scale.low + display_scale.extent]).ravel()
            physical_limits = stored_limits * scales[band_index] + offsets[band_index]
            description += f"; display range {format_value_range(physical_limits)}"
        detail_pair = detail_preview.get_image_pair(selection) if detail_preview.window else None
        figures = _create_panel_figures(display_scale, scene_pair, detail_pair, accumulator.grid.zoom)
        panels.append(ComparisonPanel(selection.title, description, *figures))
    return panels


def create_component_panels(accumulator: ReportAccumulator) -> list[ComparisonPanel]:
    """Create a panel for each displayed principal component."""
    pca = accumulator.component_preview.finalize_pca()
    if pca is None:
        return []
    detail_components = None
    if accumulator.detail_preview.window:
        cube_pair = accumulator.detail_preview.cube_pair
        _, band_count, height, width = cube_pair.shape
        detail_components = pca.project_pair(cube_pair.reshape(2, band_count, -1)).reshape(2, -1, height, width)
    panels = []
    for index, number in enumerate(pca.displayed_numbers):
        title = f"Component {number}"
        scene_pair = accumulator.component_preview.image_pair[:, [index]]
        detail_pair = None if detail_components is None else detail_components[:, [index]]
        input_image, output_image = scene_pair
        description = (
            f"Standard deviation, in units of the noise std: input {_format_std(input_image)}, "
            f"output {_format_std(output_image)}, residual {_format_std(input_image - output_image)}"
        )
        display_scale = DisplayScale.from_image_pair(scene_pair)
        figures = _create_panel_figures(display_scale, scene_pair, detail_pair, accumulator.grid.zoom, f"{title}: ")
        panels.append(ComparisonPanel(title, description, *figures))
    return panels


def create_angle_figure(accumulator: ReportAccumulator) -> AngleFigure | None:
    """Create the map of spectral angles, or return None if no pixel has an angle."""
    if accumulator.residual_statistics.compute_angle_quantile(0.5) is None:
        return None
    image, max_angle_degrees = render_angle_map(accumulator.angle_map)
    return AngleFigure(Figure.from_image("Spectral angle", image, accumulator.grid.zoom), max_angle_degrees)


def create_mask_figures(accumulator: ReportAccumulator, summary: Summary) -> list[Figure]:
    """Create the maps of repaired pixels and of recovered features, or none if nothing was denoised."""
    selections = accumulator.scene_preview.finalize_selections()
    if not (summary.denoised_pixels and selections):
        return []
    scene_pair = accumulator.scene_preview.get_image_pair(selections[0])
    background = DisplayScale.from_image_pair(scene_pair).render_images(scene_pair)["Output"]
    zoom = accumulator.grid.zoom
    figures = []
    for label, cell_map, color, pixel_count in (
        ("Repaired", accumulator.repaired_map, REPAIRED_COLOR, summary.repaired_pixels),
        ("Recovered features", accumulator.recovered_map, RECOVERED_COLOR, summary.guarded_pixels),
    ):
        caption = f"{label}: {format_count(pixel_count, 'pixel')}, {format_pixel_percentage(pixel_count, summary)}"
        figures.append(Figure.from_image(caption, render_mask_overlay(cell_map > 0, color, background, zoom), zoom))
    return figures


def _create_panel_figures(
    display_scale: DisplayScale,
    scene_pair: np.ndarray,
    detail_pair: np.ndarray | None,
    scene_zoom: int,
    caption_prefix: str = "",
) -> tuple[list[Figure], list[Figure]]:
    """Return the figures of the full scene and those of the detail. Pairs are (2, channels, rows, cols)."""
    scene_figures = [
        Figure.from_image(f"{caption_prefix}{caption}", image, scene_zoom)
        for caption, image in display_scale.render_images(scene_pair).items()
    ]
    if detail_pair is None:
        return scene_figures, []
    detail_figures = [
        Figure.from_image(f"{caption_prefix}{caption}, detail", image, DETAIL_ZOOM)
        for caption, image in display_scale.render_images(detail_pair).items()
    ]
    return scene_figures, detail_figures


def _format_std(image: np.ndarray) -> str:
    return format_number(float(np.nanstd(image, dtype=float)))


def _describe_band(band: BandStatistics) -> str:
    text = f"Band {band.band}"
    if band.name:
        text += f" ({band.name})"
    if band.wavelength_nm is not None:
        text += f", {format_number(band.wavelength_nm)} nm"
    if band.snr is not None:
        text += f", SNR {format_number(band.snr)}"
    return text
