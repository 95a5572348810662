"""`hsiclean simulate`: write a synthetic scene, or a copy of a clean file with noise added."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hsiclean.core.casting import cast_with_clipping
from hsiclean.core.masks import MIN_DISCRIMINATING_BANDS, create_masked_cube, find_declared_invalid, get_float_dtype
from hsiclean.core.tiles import Tile
from hsiclean.core.windows import Window
from hsiclean.errors import InputError, UsageError
from hsiclean.evaluation.simulation.cases import get_noise_steps
from hsiclean.evaluation.simulation.noise import NoiseContext, NoiseStep
from hsiclean.evaluation.simulation.scenes import create_synthetic_scene, create_wavelengths_nm
from hsiclean.io import Metadata, Reader, Staging, create_raster, open_raster
from hsiclean.io.common.limits import MAX_BANDS
from hsiclean.io.metadata.map_info import create_affine
from hsiclean.io.output_formats import OutputFormat
from hsiclean.pipeline.section_plan import plan_sections
from hsiclean.version import VERSION

# Memory limits: a synthetic scene is generated in one piece. At MAX_SCENE_SAMPLES, the float32 cube takes 1 GB.
MAX_SCENE_PIXELS = 2_000_000
MAX_SCENE_SAMPLES = 250_000_000
# A synthetic scene has 30 m pixels, in the Nevada desert.
SCENE_CRS = "EPSG:32611"
SCENE_TRANSFORM = (30, 0, 480_000, 0, -30, 4_155_000)
# These percentiles of a clean file map to the noise models' 0 and 1, so that a few outliers do not set the scale.
RANGE_PERCENTILES = (0.1, 99.9)
# The number of samples from which they are estimated. Memory limit: 16 MB as float64.
MAX_RANGE_SAMPLES = 2_000_000


class _InputSection(NamedTuple):
    """One section of a clean file, without its halo. Arrays are (bands, rows, cols), or broadcast to that."""

    window: Window
    cube: np.ndarray  # stored values
    file_mask: np.ndarray | None  # the file's own mask: bool, True where valid
    valid_mask: np.ndarray  # bool, True for the samples that get noise


def write_synthetic_scene(
    target: Path,
    shape: tuple[int, int, int],
    noise: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    output_format: OutputFormat | None = None,
) -> Metadata:
    """Write a georeferenced float32 scene whose clean values range from 0 to 1, and return its metadata.

    Parameters
    ----------
    target : the output file. Its name selects the format.
    shape : (bands, rows, cols).
    noise : the name of a noise case, or None for a clean scene.
    seed : the random seed. The clean scene depends on it, and not on `noise`.
    overwrite : whether to replace an existing `target`.
    output_format : the format of `target`, if its suffix alone does not determine it.
    """
    steps = get_noise_steps(noise) if noise is not None else ()
    bands, rows, cols = shape
    if min(shape) < 1 or bands > MAX_BANDS or rows * cols > MAX_SCENE_PIXELS or math.prod(shape) > MAX_SCENE_SAMPLES:
        raise UsageError(
            f"cannot simulate {bands:,} bands of {cols:,} x {rows:,} pixels. Each dimension must be at least 1, "
            f"with at most {MAX_BANDS:,} bands, {MAX_SCENE_PIXELS:,} pixels and {MAX_SCENE_SAMPLES:,} samples."
        )
    from hsiclean.io.metadata.crs import parse_crs

    wavelengths = create_wavelengths_nm(bands)
    fwhm = round(wavelengths[1] - wavelengths[0], 3) if bands > 1 else 10
    metadata = Metadata(
        shape,
        np.dtype(np.float32),
        crs=parse_crs(SCENE_CRS).to_wkt(),
        transform=create_affine(SCENE_TRANSFORM),
        wavelengths=wavelengths.round(3).tolist(),
        wavelength_units="Nanometers",
        fwhm=[fwhm] * bands,
        description="A synthetic scene. Its georeferencing is arbitrary.",
        provenance=_create_provenance(noise, seed),
    )
    with Staging(overwrite) as staging, create_raster(target, metadata, staging, output_format=output_format) as writer:
        cube = create_synthetic_scene(bands, rows, cols, np.random.default_rng(seed))
        for tile in _plan_simulation_sections(metadata):
            section_cube = cube[:, *tile.core_window.slices]
            _apply_noise_steps(section_cube, tile.core_window, (rows, cols), steps, seed)
            writer.write(tile.core_window, section_cube)
    return metadata


def write_noisy_copy(
    source: Path,
    target: Path,
    noise: str,
    seed: int = 0,
    *,
    variable: str | None = None,
    axes: str | None = None,
    overwrite: bool = False,
    output_format: OutputFormat | None = None,
    progress: Callable[[float], None] = lambda fraction: None,
    max_range_samples: int = MAX_RANGE_SAMPLES,
) -> tuple[float, float]:
    """Write a floating-point copy of `source`, with noise added to its valid samples.

    Parameters
    ----------
    source, target : the clean input file and the output file.
    noise : the name of a noise case.
    seed : the random seed.
    variable : the name of the cube, in a file that holds several.
    axes : the axis order of a bare array, such as "rows,cols,bands".
    overwrite : whether to replace an existing `target`.
    output_format : the format of `target`, if its suffix alone does not determine it.
    progress : called after each section with the completed fraction, from 0 to 1.
    max_range_samples : about how many samples are drawn to estimate the range of `source`.

    Returns
    -------
    The two stored values that correspond to the noise model's 0 and 1.
    """
    steps = get_noise_steps(noise)
    with open_raster(source, variable, axes=axes) as reader, Staging(overwrite, reader.files) as staging:
        metadata = reader.metadata
        dtype = get_float_dtype(metadata.dtype)
        provenance = {**metadata.provenance, **_create_provenance(noise, seed)}
        output_metadata = replace(metadata, dtype=dtype, provenance=provenance)
        with create_raster(
            target,
            output_metadata,
            staging,
            output_format=output_format,
            source=reader,
            keep_swath=True,
            geometry_only=True,
        ) as writer:
            # The first pass over the file counts as a quarter of the progress.
            low, high = _estimate_robust_range(reader, max_range_samples, lambda fraction: progress(fraction / 4))
            for section in _read_sections(reader, lambda fraction: progress((1 + 3 * fraction) / 4)):
                cube = section.cube.astype(dtype, order="C")
                scaled = np.where(section.valid_mask, cube, low)
                scaled -= low
                scaled /= high - low
                _apply_noise_steps(scaled, section.window, metadata.shape[1:], steps, seed)
                scaled *= high - low
                scaled += low
                np.copyto(cube, cast_with_clipping(scaled, dtype, metadata.nodata), where=section.valid_mask)
                writer.write(section.window, cube)
                if section.file_mask is not None:
                    writer.write_mask(section.window, section.file_mask)
    return low, high


def _create_provenance(noise: str | None, seed: int) -> dict[str, str]:
    return {"version": VERSION, "simulation": f"noise {noise or 'none'}; seed {seed}"}


def _plan_simulation_sections(metadata: Metadata) -> list[Tile]:
    """Plan the same sections for every dtype, so that the noise does not depend on it.

    They are sized for float64, because several copies of a section are in memory at once.
    """
    return plan_sections(metadata.shape, np.dtype(np.float64))


def _apply_noise_steps(
    cube: np.ndarray, window: Window, scene_shape: tuple[int, ...], steps: tuple[NoiseStep, ...], seed: int
) -> None:
    """Add noise to one section in place. All sections share the sensor's seed, and each has its own for the samples."""
    sensor_rng = np.random.default_rng([seed, 1])
    sample_rng = np.random.default_rng([seed, 2, window.row, window.col])
    context = NoiseContext(sensor_rng, sample_rng, scene_shape, window)
    for apply_step in steps:
        apply_step(cube, context)


def _read_sections(reader: Reader, progress: Callable[[float], None]) -> Iterator[_InputSection]:
    tiles = _plan_simulation_sections(reader.metadata)
    for completed_count, tile in enumerate(tiles, 1):
        cube = reader.read(tile.read_window)
        file_mask = reader.read_mask(tile.read_window)
        core_index = np.s_[:, *tile.core_slices]
        yield _InputSection(
            window=tile.core_window,
            cube=cube[core_index],
            file_mask=None if file_mask is None else file_mask[core_index],
            valid_mask=_find_valid_samples(cube, file_mask, reader.metadata)[core_index],
        )
        progress(completed_count / len(tiles))


def _find_valid_samples(cube: np.ndarray, file_mask: np.ndarray | None, metadata: Metadata) -> np.ndarray:
    """Return a bool mask shaped like `cube`, True for the samples that have data.

    A noise-free cube can have constant regions that are scene content. So a region that the fill detection finds
    counts as fill only where its value is at most 0, or its spectrum is constant too.
    """
    passthrough_bands = metadata.get_passthrough_bands()
    masked_cube = create_masked_cube(cube, metadata.nodata, file_mask, passthrough_bands)
    detected_mask = ~masked_cube.pixel_mask
    if masked_cube.invalid_sample_mask is not None:
        detected_mask = detected_mask | masked_cube.invalid_sample_mask

    invalid_mask = cube <= 0
    if len(masked_cube.band_indices) >= MIN_DISCRIMINATING_BANDS:
        first_band = cube[masked_cube.band_indices[0]]
        has_constant_spectrum = (cube == first_band).all(0, where=~passthrough_bands[:, None, None])
        invalid_mask |= has_constant_spectrum
    invalid_mask &= detected_mask

    declared_invalid_mask = find_declared_invalid(cube, metadata.nodata, file_mask)
    if declared_invalid_mask is not None:
        invalid_mask |= declared_invalid_mask
    invalid_mask[passthrough_bands] = True
    return ~invalid_mask


def _estimate_robust_range(
    reader: Reader, max_sample_count: int, progress: Callable[[float], None]
) -> tuple[float, float]:
    """Return the `RANGE_PERCENTILES` of the valid samples, or their extremes if the percentiles are equal."""
    rng = np.random.default_rng(0)
    subsampling_factor = math.ceil(math.prod(reader.metadata.shape) / max_sample_count)
    section_values = []
    for section in _read_sections(reader, progress):
        values = section.cube[section.valid_mask]
        if subsampling_factor > 1:
            values = rng.choice(values, math.ceil(values.size / subsampling_factor))
        section_values.append(values)
    values = np.concatenate(section_values, dtype=np.float64)
    if not values.size or values.min() == values.max():
        raise InputError(
            f"cannot scale the noise to {reader.path}: its samples are constant, or all no-data, fill or marked bad."
        )
    low, high = np.percentile(values, RANGE_PERCENTILES).tolist()
    if low < high:
        return low, high
    return float(values.min()), float(values.max())
