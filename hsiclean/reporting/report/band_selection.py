"""Select the bands that the report displays."""

from typing import NamedTuple

import numpy as np

from hsiclean.io import Metadata
from hsiclean.reporting.info.band_table import BandStatistics, BandTable

# Red, green and blue.
TRUE_COLOR_WAVELENGTHS_NM = (640, 550, 465)
# A true-colour composite needs a band within this distance of each of those wavelengths. Empirical.
MAX_WAVELENGTH_DISTANCE_NM = 45
# The `contrast` from which the scene is recognisable in a single band. Empirical.
MIN_VISIBLE_CONTRAST = 1.5


class BandSelection(NamedTuple):
    """The bands of one displayed image."""

    title: str
    band_indices: tuple[int, ...]  # counted from 0: one band, or red, green and blue


def select_display_bands(metadata: Metadata, table: BandTable) -> list[BandSelection]:
    """Select a colour composite if three bands have data, and then up to four distinct single bands."""
    measured_bands = sorted(table.measured_bands, key=lambda band: band.contrast or 0)
    bands_with_data = measured_bands or [
        band for band in table.bands if band.mean is not None or band.state == "too little data"
    ]
    visible_bands = [band for band in measured_bands if (band.contrast or 0) >= MIN_VISIBLE_CONTRAST]
    artifact_bands = [band for band in measured_bands if _score_artifacts(band, metadata)]
    artifact_bands.sort(key=lambda band: _score_artifacts(band, metadata))

    # The first band of each list is displayed, under the first title that selects it.
    candidates_by_title = {
        "Noisiest band" if len(measured_bands) > 1 else "Single band": bands_with_data,
        "Noisiest band with visible scene content": visible_bands,
        "Band with the strongest artifacts": artifact_bands[-1:],
        "Band with median noise": measured_bands[len(measured_bands) // 2 :],
    }
    titles_by_band_index: dict[int, str] = {}
    for title, candidates in candidates_by_title.items():
        if candidates:
            titles_by_band_index.setdefault(candidates[0].band - 1, title)

    selections = [BandSelection(title, (band_index,)) for band_index, title in titles_by_band_index.items()]
    if len(bands_with_data) >= 3:
        selections.insert(0, _select_color_composite(metadata, bands_with_data))
    return selections


def _select_color_composite(metadata: Metadata, bands: list[BandStatistics]) -> BandSelection:
    """Select red, green and blue from at least three `bands`, which are sorted by increasing contrast."""
    band_indices = np.sort([band.band - 1 for band in bands])
    wavelengths = metadata.get_wavelengths_nm()
    if wavelengths is not None:
        distances = np.nan_to_num(abs(wavelengths[band_indices, None] - TRUE_COLOR_WAVELENGTHS_NM), nan=np.inf)
        if distances.min(0).max() <= MAX_WAVELENGTH_DISTANCE_NM:
            return BandSelection("True-colour composite", tuple(band_indices[distances.argmin(0)].tolist()))

    indices_by_color = {metadata.colors[index]: int(index) for index in band_indices} if metadata.colors else {}
    rgb_names = ("red", "green", "blue")
    if all(name in indices_by_color for name in rgb_names):
        return BandSelection("RGB composite", tuple(indices_by_color[name] for name in rgb_names))

    # Of the two thirds of the bands with the highest contrast, take those at 5/6, 3/6 and 1/6 of the band order.
    candidate_count = max(2 * len(bands) // 3, 3)
    candidates = sorted(band.band - 1 for band in bands[-candidate_count:])
    rgb_indices = tuple(candidates[candidate_count * sixths // 6] for sixths in (5, 3, 1))
    return BandSelection("False-colour composite", rgb_indices)


def _score_artifacts(band: BandStatistics, metadata: Metadata) -> float:
    """Return a score for ranking: roughly the fraction of the samples that are corrupted. The weights are empirical."""
    _, rows, cols = metadata.shape
    relative_stripe_rms = ((band.column_stripes or 0) + (band.row_stripes or 0)) / (band.noise or np.inf)
    dead_fraction = len(band.dead_columns) / cols + len(band.dead_rows) / rows
    partial_stripe_fraction = len(band.broken_columns) / cols + len(band.broken_rows) / rows
    return (
        0.1 * relative_stripe_rms
        + dead_fraction
        + partial_stripe_fraction / 2
        + (band.impulse_rate or 0)
        + 0.05 * len(band.stuck_values)
    )
