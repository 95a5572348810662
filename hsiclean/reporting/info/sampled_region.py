"""Choose the region of a large scene in which `info` estimates the noise."""

import math
from collections.abc import Iterator

import numpy as np

from hsiclean.core.masks import FILL_WINDOW_SIZE, MaskedCube, create_masked_cube
from hsiclean.core.windows import Window
from hsiclean.io import Reader

# These bound the time and memory of `info`. Empirical.
MAX_REGION_SAMPLES = 8_000_000
MAX_REGION_PIXELS = 500_000
MAX_REGION_ROWS = 1024
# Within these limits the region spans the scene's width, so that it includes every detector element. Empirical.
MAX_REGION_COLS = 2048
MAX_SAMPLES_PER_ROW = 600_000
# The rows that are needed to detect a column stripe. This takes precedence over the limits above. Empirical.
MIN_REGION_ROWS = 32
# The search for valid data reads thin strips. It ends at the first with this fraction of valid pixels; otherwise after
# MIN_PROBE_COUNT strips if any had data, and in any case after MAX_PROBE_COUNT. Empirical.
SUFFICIENT_VALID_FRACTION = 0.5
MIN_PROBE_COUNT = 5
MAX_PROBE_COUNT = 64


def read_masked_cube(reader: Reader, window: Window) -> MaskedCube:
    """Read `window` in all bands, and mask its no-data and fill."""
    metadata = reader.metadata
    return create_masked_cube(
        reader.read(window), metadata.nodata, reader.read_mask(window), metadata.get_passthrough_bands()
    )


def find_sampled_region(reader: Reader, max_samples: int) -> Window:
    """Return a window of about `max_samples` samples at most that contains valid data, preferably at the centre."""
    bands, rows, cols = reader.metadata.shape
    width = min(cols, MAX_REGION_COLS, MAX_SAMPLES_PER_ROW // bands)
    max_pixels = min(max_samples // bands, MAX_REGION_PIXELS)
    height = min(rows, MAX_REGION_ROWS, max(max_pixels // width, MIN_REGION_ROWS))

    def center_window(row: float, col: float, window_height: int) -> Window:
        """Return the window inside the scene whose centre is nearest to (row, col)."""
        top = min(int(row - window_height / 2), rows - window_height)
        left = min(int(col - width / 2), cols - width)
        return Window(max(top, 0), max(left, 0), window_height, width)

    region = center_window(rows / 2, cols / 2, height)
    if (height, width) == (rows, cols) or reader.metadata.get_passthrough_bands().all():
        return region
    best_valid_fraction = 0.0
    for probe_count, (row_fraction, col_fraction) in enumerate(_generate_probe_positions(), 1):
        probe = center_window(row_fraction * rows, col_fraction * cols, min(FILL_WINDOW_SIZE, rows))
        pixel_mask = read_masked_cube(reader, probe).pixel_mask
        valid_fraction = float(pixel_mask.mean())
        if valid_fraction > best_valid_fraction:
            best_valid_fraction = valid_fraction
            centroid_row, centroid_col = np.argwhere(pixel_mask).mean(0)
            region = center_window(probe.row + centroid_row + 0.5, probe.col + centroid_col + 0.5, height)
        if best_valid_fraction >= SUFFICIENT_VALID_FRACTION:
            break
        if best_valid_fraction > 0 and probe_count >= MIN_PROBE_COUNT:
            break
    return region


def _generate_probe_positions() -> Iterator[tuple[float, float]]:
    """Yield fractions of the height and width: a low-discrepancy Kronecker sequence from the centre, then 2 corners."""
    for index in range(MAX_PROBE_COUNT - 2):
        row_fraction = (0.5 + index * (math.sqrt(5) - 1) / 2) % 1
        col_fraction = (0.5 + index * math.sqrt(2)) % 1
        yield row_fraction, col_fraction
    yield 0.0, 0.0
    yield 1.0, 1.0
