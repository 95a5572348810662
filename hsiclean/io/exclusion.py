"""The `--exclude` raster, read by window on the scene's pixel grid."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hsiclean.core.urls import Source
from hsiclean.core.windows import Window
from hsiclean.io.common.base import Reader
from hsiclean.io.open import open_raster
from hsiclean.io.subset import select_subset
from hsiclean.io.warp import SourceRaster, create_aligned_reader

# The flags in an EMIT mask file that exclude a pixel, by band number from 1. Its five other bands are water, a buffer
# zone, aerosol, water vapor and an aggregate flag.
_EMIT_FLAG_BANDS = {1: "cloud", 2: "cirrus", 4: "spacecraft"}


@dataclass(frozen=True)
class Exclusion:
    """An open exclusion raster.

    Attributes
    ----------
    files : all files of the raster.
    read : maps a window of the full scene to a (rows, cols) bool array, True where the pixel is excluded.
    notes : messages for the user about how the raster is interpreted.
    """

    files: tuple[Path, ...]
    read: Callable[[Window], np.ndarray]
    notes: tuple[str, ...]


@contextmanager
def open_exclusion(path: Source, scene: Reader, area: Window, threads: int = 1) -> Iterator[Exclusion]:
    """Open an exclusion raster. It excludes the pixels where any of its bands is non-zero, and none outside its extent.

    Parameters
    ----------
    path : path of the raster.
    scene : reader of the full scene, which defines the pixel grid.
    area : the part of the scene that will be read.
    threads : maximum number of decoding threads.
    """
    is_emit_mask = _is_emit_mask_file(path)
    variable = "mask" if is_emit_mask else None
    with open_raster(path, variable, threads=threads, allow_2d=True) as reader:
        flag_reader = reader
        notes: tuple[str, ...] = ()
        if is_emit_mask:
            flag_reader = select_subset(reader, None, _EMIT_FLAG_BANDS)
            notes = (f"--exclude uses these flags of the EMIT mask: {', '.join(_EMIT_FLAG_BANDS.values())}.",)

        def read_flags(window: Window) -> np.ndarray:
            is_flagged = (flag_reader.read(window) != 0).any(axis=0, keepdims=True)
            return is_flagged.astype(np.float32)

        source = SourceRaster("--exclude raster", flag_reader, 1, read_flags)
        read_aligned = create_aligned_reader(scene.metadata, area, source, is_mask=True, geolocation=scene.geolocation)
        yield Exclusion(reader.files, lambda window: read_aligned(window)[0] > 0, notes)


def _is_emit_mask_file(path: Source) -> bool:
    name = path.name.upper()
    return name.startswith("EMIT_") and "_MASK_" in name and path.suffix.lower() == ".nc"
