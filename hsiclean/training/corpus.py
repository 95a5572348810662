"""Random clean cubes for training, read by window so that the dataset need not fit in memory.

The probabilities and ranges in this module define the training distribution. They are design choices, not estimates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from hsiclean.core.windows import Window
from hsiclean.errors import TrainingError
from hsiclean.evaluation.simulation import scenes
from hsiclean.evaluation.simulation.noise import Rng

# The sizes, in pixels, of a scene from a file and of a synthetic one.
SCENE_SIZE = 112
SYNTHETIC_SCENE_SIZE = 80
# A source with 2 to this many bands is a photograph: red, green, blue and near infrared.
MAX_PHOTO_BANDS = 4
# Below this correlation between adjacent pixels, a band is mostly noise, and is not used as a target.
MIN_SPATIAL_AUTOCORRELATION = 0.5
# With spectral libraries, the fractions of scenes that are synthetic, and that are photographs with library spectra.
SYNTHETIC_FRACTION = 0.2
RECOLORED_FRACTION = 0.15
# The fraction of scenes whose bands are scaled separately, as the literature scales remote-sensing cubes.
PER_BAND_SCALING_FRACTION = 0.6
MAX_WINDOW_ATTEMPTS = 200


@dataclass(frozen=True)
class Source:
    """One cube. `read` returns a window as (bands, rows, cols) float32 in the file's units, with NaN if invalid."""

    name: str
    shape: tuple[int, int, int]
    read: Callable[[Window], np.ndarray]

    @classmethod
    def from_array(cls, name: str, cube: np.ndarray) -> "Source":
        """Return a source that reads from `cube` (bands, rows, cols), of any real dtype."""
        bands, rows, cols = cube.shape
        return cls(name, (bands, rows, cols), lambda window: cube[:, *window.slices].astype(np.float32))

    @property
    def is_photo(self) -> bool:
        return 1 < self.shape[0] <= MAX_PHOTO_BANDS

    def crop(self, region: Window) -> "Source":
        """Return the `region` of this cube as a source."""

        def read_window(window: Window) -> np.ndarray:
            return self.read(window.translate(region.row, region.col))

        return Source(self.name, (self.shape[0], region.height, region.width), read_window)

    def read_random_window(self, size: int, rng: Rng) -> np.ndarray:
        """Read a window of at most `size` x `size` pixels at a uniformly random position."""
        _, rows, cols = self.shape
        height, width = min(size, rows), min(size, cols)
        top = int(rng.integers(rows - height + 1))
        left = int(rng.integers(cols - width + 1))
        return self.read(Window(top, left, height, width))


class Corpus:
    """Draws clean (bands, rows, cols) float32 cubes with values from 0 to 1.

    Parameters
    ----------
    sources : real cubes and photographs.
    libraries : (spectra, bands) reflectance arrays. With any, some scenes are synthetic or recolored photographs.
    """

    def __init__(self, sources: Sequence[Source], libraries: Sequence[np.ndarray] = ()) -> None:
        self.sources = list(sources)
        self.libraries = list(libraries)
        self.photos = [source for source in self.sources if source.is_photo]
        # The square root of the area favors large cubes without excluding small ones. Photographs get 1/3 of it.
        weights = np.array([np.sqrt(source.shape[1] * source.shape[2]) for source in self.sources])
        weights /= [3 if source.is_photo else 1 for source in self.sources]
        self.probabilities = weights / weights.sum()

    def draw_cube(self, rng: Rng) -> np.ndarray:
        """Return a real, synthetic or recolored scene, with a random subset of its bands."""
        variate = rng.random() if self.libraries else 1
        if variate < SYNTHETIC_FRACTION:
            endmembers = self._draw_endmembers(rng)
            abundances = scenes.draw_abundances(len(endmembers), SYNTHETIC_SCENE_SIZE, SYNTHETIC_SCENE_SIZE, rng)
            cube = scenes.mix_endmembers(endmembers, abundances)
        elif variate < SYNTHETIC_FRACTION + RECOLORED_FRACTION and self.photos:
            cube = _assign_photo_spectra(_draw_window(self.photos, None, rng), self._draw_endmembers(rng), rng)
        else:
            cube = _draw_window(self.sources, self.probabilities, rng)
        return scale_to_unit_range(_draw_band_subset(cube, rng), per_band=rng.random() < PER_BAND_SCALING_FRACTION)

    def draw_photo(self, rng: Rng) -> np.ndarray:
        """Return a window of one of `photos`, which must not be empty."""
        return scale_to_unit_range(_draw_window(self.photos, None, rng), per_band=False)

    def _draw_endmembers(self, rng: Rng) -> np.ndarray:
        library = self.libraries[rng.integers(len(self.libraries))]
        return library[rng.integers(len(library), size=rng.integers(4, 20))]


def _draw_window(sources: list[Source], probabilities: np.ndarray | None, rng: Rng) -> np.ndarray:
    """Return the usable bands of a random window, downsampled by up to 3 if the source is large enough."""
    for _ in range(MAX_WINDOW_ATTEMPTS):
        source = sources[rng.choice(len(sources), p=probabilities)]
        max_factor = np.clip(min(source.shape[1:]) / 64, 1, 3)
        factor = rng.uniform(1, max_factor) if rng.random() < 0.25 * max_factor else 1.0
        cube = select_usable_bands(source.read_random_window(round(SCENE_SIZE * factor), rng))
        if len(cube):
            return _downsample_bicubic(cube, factor)
    raise TrainingError(
        f"the training cubes have no usable band in {MAX_WINDOW_ATTEMPTS} random windows: "
        "all are noise, constant, or contain no-data."
    )


def select_usable_bands(cube: np.ndarray) -> np.ndarray:
    """Return the bands of the float `cube` (bands, rows, cols) that are finite and spatially autocorrelated."""
    if min(cube.shape[1:]) < 2:
        return cube[:0]
    even_rows = cube[:, ::2]
    with np.errstate(all="ignore"):
        autocorrelation = 1 - np.diff(even_rows, axis=2).var((1, 2)) / (2 * even_rows.var((1, 2)))
    return cube[(autocorrelation > MIN_SPATIAL_AUTOCORRELATION) & np.isfinite(cube).all((1, 2))]


def scale_to_unit_range(cube: np.ndarray, per_band: bool) -> np.ndarray:
    """Return the float `cube` (bands, rows, cols) with a minimum of 0 and a maximum of 1, overall or `per_band`."""
    axes = (1, 2) if per_band else None
    minimum = cube.min(axes, keepdims=True)
    return (cube - minimum) / np.maximum(cube.max(axes, keepdims=True) - minimum, 1e-20)


def _downsample_bicubic(cube: np.ndarray, factor: float) -> np.ndarray:
    """Resample with Keys' cubic kernel, widened to the output's pixel size to prevent aliasing."""

    def compute_weights(size: int) -> np.ndarray:
        output_centers = np.arange(int(size / factor))[:, None] + 0.5
        distance = abs(output_centers - (np.arange(size) + 0.5) / factor)
        inner_lobe = (1.5 * distance - 2.5) * distance**2 + 1
        outer_lobe = -0.5 * (distance - 1) * (distance - 2) ** 2
        kernel = np.select([distance < 1, distance < 2], [inner_lobe, outer_lobe])
        return (kernel / kernel.sum(1, keepdims=True)).astype(np.float32)

    if factor == 1:
        return cube
    return compute_weights(cube.shape[1]) @ cube @ compute_weights(cube.shape[2]).T


def _draw_band_subset(cube: np.ndarray, rng: Rng) -> np.ndarray:
    """Simulate another sensor: select a random spectral range, and sample it at a random interval."""
    band_count = len(cube)
    if band_count <= MAX_PHOTO_BANDS:
        if rng.random() < 0.75:
            return cube
        return cube[rng.permutation(band_count)[: rng.integers(1, band_count + 1)]]
    range_length = band_count if rng.random() < 0.5 else int(rng.integers(1 + band_count // 5, band_count + 1))
    first_band = rng.integers(band_count - range_length + 1)
    candidate_counts = [rng.integers(1, 14), rng.integers(14, 64), rng.integers(64, 225)]
    target_count = min(rng.choice(candidate_counts, p=[0.1, 0.3, 0.6]), range_length)
    return cube[first_band + np.linspace(0, range_length - 1, target_count).round().astype(int)]


def _assign_photo_spectra(photo: np.ndarray, endmembers: np.ndarray, rng: Rng) -> np.ndarray:
    """Return a cube with the geometry and shading of `photo`, and one of `endmembers` per soft cluster of colors."""
    blur_sigma = rng.uniform(0.2, 0.8)
    photo = ndimage.gaussian_filter(scale_to_unit_range(photo, per_band=False), (0, blur_sigma, blur_sigma))
    illumination = photo.mean(0) + 0.03
    colors = np.concatenate([photo / illumination, illumination[None]]).reshape(len(photo) + 1, -1)
    colors /= colors.std(1, keepdims=True) + 1e-3
    centers = colors[:, rng.integers(colors.shape[1], size=len(endmembers))]
    # A softmax of the negative squared distances to the centers. The term that depends only on the pixel cancels.
    logits = (centers.T @ colors - 0.5 * (centers**2).sum(0)[:, None]) * rng.uniform(0.2, 1)
    weights = np.exp(logits - logits.max(0))
    abundances = (weights / weights.sum(0)).reshape(-1, *illumination.shape)
    return scenes.mix_endmembers(endmembers, abundances * illumination)
