"""Tiled inference: an engine applied to overlapping tiles of an image of any size."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from hsiclean.core.images import inpaint_missing
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.tiles import Tile, plan_tiles
from hsiclean.denoisers.band_groups import predict_band_noise
from hsiclean.denoisers.engines import Engine
from hsiclean.denoisers.network_input import NetworkInput, get_signal_variance

# By the model's input space. A larger tile has less overlap, but there are too many bands for the memory that it takes.
DEFAULT_TILE_SIZES = {"components": 192, "bands": 128}
# A pixel is outside the network's training range, and is inpainted in its input, if a channel exceeds this many signal
# standard deviations plus this many noise standard deviations. Empirical.
OUTLIER_SIGNAL_STDS = 12
OUTLIER_NOISE_STDS = 60
# Prime, so that the sequence does not repeat with the period of a tile's rows.
FILL_NOISE_LENGTH = 100_003

# Receives each increment of the completed fraction of the work.
ProgressCallback = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """Discard a progress increment. This is the default `ProgressCallback`."""


@dataclass(frozen=True)
class Tiler:
    """Runs `engine` on tiles, which are distributed over `thread_pool`."""

    engine: Engine
    thread_pool: ThreadPool
    tile_size: int | None = None  # in pixels; None selects one of DEFAULT_TILE_SIZES
    overlap: int | None = None  # in pixels; None selects the margin in the model's card

    def denoise(
        self,
        network_input: NetworkInput,
        pixel_mask: np.ndarray,
        report_progress: ProgressCallback = ignore_progress,
        mirrored: bool = False,
        requested_mask: np.ndarray | None = None,
    ) -> np.ndarray:
        """Denoise `network_input`.

        Parameters
        ----------
        network_input : channels of any spatial size, without a batch axis.
        pixel_mask : (rows, cols) bool array, True where the pixel has data.
        report_progress : called with the fraction of the tiles in each completed batch.
        mirrored : whether the engine receives each tile transposed and negated, for self-ensembling.
        requested_mask : (rows, cols) bool array. Tiles without a True pixel are copied. Defaults to `pixel_mask`.

        Returns
        -------
        (channels, rows, cols) float32 array, in the units of `network_input.values`.
        """
        requested_mask = pixel_mask if requested_mask is None else requested_mask
        tile_size = self.tile_size or DEFAULT_TILE_SIZES[self.engine.card.input_space]
        margin = self.engine.card.margin if self.overlap is None else self.overlap
        rows, cols = pixel_mask.shape
        tiles = plan_tiles(rows, cols, (tile_size, tile_size), margin)
        tiles = [tile for tile in tiles if requested_mask[tile.core_window.slices].any()]
        values = network_input.values
        denoised = np.empty_like(values) if requested_mask.all() else values.copy()

        def denoise_batch(batch_tiles: list[Tile]) -> None:
            tile_inputs = [_extract_tile(network_input, pixel_mask, tile) for tile in batch_tiles]
            batch = NetworkInput(*map(np.stack, zip(*tile_inputs, strict=True)))
            batch_noise = self._predict_mirrored_noise(batch) if mirrored else self._predict_noise(batch)
            for tile, noise in zip(batch_tiles, batch_noise, strict=True):
                core = np.s_[:, *tile.core_window.slices]
                np.subtract(values[core], noise[:, *tile.core_slices], out=denoised[core])
            report_progress(len(batch_tiles) / len(tiles))

        self.thread_pool.map(denoise_batch, _group_into_batches(tiles, self.engine.batch_size))
        return denoised

    def _predict_noise(self, batch: NetworkInput) -> np.ndarray:
        if self.engine.card.input_space == "components":
            return batch.values - self.engine(batch)
        return np.stack([predict_band_noise(self.engine, NetworkInput(*tile)) for tile in zip(*batch, strict=True)])

    def _predict_mirrored_noise(self, batch: NetworkInput) -> np.ndarray:
        values = -batch.values.swapaxes(2, 3).copy()
        noise_std = batch.noise_std.swapaxes(2, 3).copy()
        return -self._predict_noise(NetworkInput(values, noise_std, batch.conditioning)).swapaxes(2, 3)


def _group_into_batches(tiles: list[Tile], batch_size: int) -> list[list[Tile]]:
    """Return batches of tiles of equal shape, the largest first so that the threads finish at about the same time."""
    tiles_by_shape = defaultdict(list)
    for tile in sorted(tiles, key=lambda tile: -tile.read_window.height * tile.read_window.width):
        tiles_by_shape[tile.read_window.height, tile.read_window.width].append(tile)
    return [
        group[start : start + batch_size]
        for group in tiles_by_shape.values()
        for start in range(0, len(group), batch_size)
    ]


def _extract_tile(network_input: NetworkInput, pixel_mask: np.ndarray, tile: Tile) -> NetworkInput:
    values, noise_std, conditioning = network_input
    slices = tile.read_window.slices
    tile_input = NetworkInput(values[:, *slices], noise_std[:, *slices], conditioning)
    return inpaint_network_input(tile_input, pixel_mask[slices])


def inpaint_network_input(network_input: NetworkInput, pixel_mask: np.ndarray) -> NetworkInput:
    """Return `network_input` with its missing pixels and extreme outliers interpolated from the surrounding pixels.

    Parameters
    ----------
    network_input : channels without a batch axis. It is not modified.
    pixel_mask : (rows, cols) bool array, True where the pixel has data.
    """
    values, noise_std, conditioning = network_input
    pixel_mask = pixel_mask & ~detect_extreme_pixels(values, conditioning)
    if not pixel_mask.all():
        # Smooth fill would look like a noise-free region of the scene, so noise is added to it.
        unit_noise = np.resize(_get_fill_noise(), values.shape)
        values = inpaint_missing(values, pixel_mask) + unit_noise * (noise_std * ~pixel_mask)
    return NetworkInput(values, noise_std, conditioning)


def detect_extreme_pixels(values: np.ndarray, conditioning: np.ndarray) -> np.ndarray:
    """Return (rows, cols) bool, True for the pixels outside the network's training range, which are not denoised.

    The arguments are fields of a `NetworkInput`. `conditioning` may have further channels.
    """
    threshold = OUTLIER_SIGNAL_STDS * np.sqrt(get_signal_variance(conditioning[: len(values)])) + OUTLIER_NOISE_STDS
    channels = np.flatnonzero(np.maximum(values.max((1, 2)), -values.min((1, 2))) > threshold)
    return np.logical_or.reduce(abs(values[channels]) > threshold[channels, None, None])


@cache
def _get_fill_noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(FILL_NOISE_LENGTH, np.float32)
