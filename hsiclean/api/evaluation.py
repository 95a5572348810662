"""`hsiclean evaluate`: add noise to clean files, denoise them, and average the scores of each noise case."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsiclean.api.arrays import denoise
from hsiclean.core.windows import Window
from hsiclean.denoisers.engines import get_engine
from hsiclean.errors import InputError, UsageError
from hsiclean.evaluation.protocol import Scores, add_protocol_noise, compute_scores, validate_noise_case
from hsiclean.io import Reader, open_raster
from hsiclean.settings import Settings
from hsiclean.training.corpus import scale_to_unit_range
from hsiclean.training.sources import list_cube_paths

# The clean, noisy and denoised cubes are held in memory, at 2 GiB each at this size. An ICVL scene has a tenth of it.
MAX_SAMPLE_COUNT = 2**29


@dataclass(frozen=True)
class CleanCubeLoader:
    """Reads clean cubes as the paper prepares them. The fields are the options of `hsiclean evaluate`."""

    crop: int | None = None  # the side of the centered square to read, in pixels; a shorter axis is read whole
    per_band: bool = False  # whether each band is scaled separately
    variable: str | None = None
    axes: str | None = None

    def check_file(self, path: Path) -> None:
        """Raise the errors that the header of `path` can cause, without reading its samples."""
        with open_raster(path, self.variable, axes=self.axes) as reader:
            self._get_window(reader, path)

    def load_cube(self, path: Path) -> np.ndarray:
        """Return the cube as (bands, rows, cols) float32 from 0 to 1, without its bad and empty bands.

        A pixel is NaN in every band if any of its samples is invalid.
        """
        with open_raster(path, self.variable, axes=self.axes) as reader:
            raw_values, invalid_mask = reader.read_with_invalid_mask(self._get_window(reader, path))
            passthrough_bands = reader.metadata.get_passthrough_bands()
        invalid_mask = invalid_mask | ~np.isfinite(raw_values)
        used_bands = ~passthrough_bands & ~invalid_mask.all((1, 2))
        pixel_mask = ~invalid_mask[used_bands].any(0)
        spectra = raw_values[:, pixel_mask][used_bands].astype(np.promote_types(raw_values.dtype, np.float32))
        if not spectra.size or not np.ptp(spectra):
            raise InputError(f"{path} cannot be scaled to the range 0 to 1: it is constant, or has no complete pixel.")
        cube = np.full((len(spectra), *pixel_mask.shape), np.nan, np.float32)
        cube[:, pixel_mask] = scale_to_unit_range(spectra[:, None], self.per_band)[:, 0]
        return cube

    def _get_window(self, reader: Reader, path: Path) -> Window:
        band_count, row_count, col_count = reader.metadata.shape
        height = min(self.crop or row_count, row_count)
        width = min(self.crop or col_count, col_count)
        sample_count = band_count * height * width
        if sample_count > MAX_SAMPLE_COUNT:
            raise InputError(f"{path} has {sample_count:,} samples; the limit is {MAX_SAMPLE_COUNT:,}. Use --crop.")
        return Window((row_count - height) // 2, (col_count - width) // 2, height, width)


class CaseResult(NamedTuple):
    """The means over all cubes for one noise case."""

    noise: str
    cube_count: int
    noisy_scores: Scores
    denoised_scores: Scores
    seconds: float  # of denoising per cube, without reading it or loading the model
    model: str
    device: str

    def as_json(self) -> dict[str, Any]:
        """Return the object that `evaluate --json` prints. An undefined or infinite score is None."""
        scores = {f"noisy_{name}": value for name, value in self.noisy_scores._asdict().items()}
        scores |= self.denoised_scores._asdict()
        return {
            "noise": self.noise,
            "cubes": self.cube_count,
            **{name: value if math.isfinite(value) else None for name, value in scores.items()},
            "seconds": round(self.seconds, 3),
            "model": self.model,
            "device": self.device,
        }


def evaluate_files(
    paths: Sequence[Path],
    noise_cases: Sequence[str],
    settings: Settings,
    loader: CleanCubeLoader,
    seed: int = 0,
    progress: Callable[[float], None] = lambda fraction_done: None,
) -> Iterator[CaseResult]:
    """Yield the result of each of `noise_cases` on the clean cubes in `paths`, which are files or directories."""
    if not noise_cases:
        raise UsageError("--noise must name at least one noise case, such as g30.")
    for case in noise_cases:
        validate_noise_case(case)
    cube_paths = list_cube_paths(paths)
    for path in cube_paths:
        loader.check_file(path)
    run_count = len(cube_paths) * len(noise_cases)
    settings = replace(settings, scenes_per_process=run_count)
    for case_index, case in enumerate(noise_cases):
        noisy_scores, denoised_scores, durations = [], [], []
        for cube_index, path in enumerate(cube_paths):
            clean = loader.load_cube(path)
            noisy = add_protocol_noise(clean, case, seed, cube_index)
            engine = get_engine(settings, False, clean.shape)  # loads the model before the timer starts
            start_time = time.perf_counter()
            denoised = denoise(noisy, settings, axes="bands,rows,cols")
            durations.append(time.perf_counter() - start_time)
            # Some noise cases, such as orthorectification, leave pixels without data.
            clean[:, np.isnan(noisy).any(0)] = np.nan
            noisy_scores.append(compute_scores(noisy, clean))
            denoised_scores.append(compute_scores(denoised, clean))
            progress((case_index * len(cube_paths) + cube_index + 1) / run_count)
        yield CaseResult(
            case,
            len(cube_paths),
            Scores(*np.mean(noisy_scores, 0).tolist()),
            Scores(*np.mean(denoised_scores, 0).tolist()),
            float(np.mean(durations)),
            engine.card.name,
            engine.device,
        )
