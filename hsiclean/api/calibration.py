"""The arguments of calibration, and what it does to a cube's values and metadata, for files and arrays alike."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hsiclean.api.auxiliary_outputs import remove_radiometric_keys
from hsiclean.api.panel import parse_panel
from hsiclean.core.masks import find_declared_invalid
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.urls import parse_source
from hsiclean.errors import UsageError
from hsiclean.io import Metadata
from hsiclean.io.metadata.envi_keys import DARK_LINE_KEY
from hsiclean.settings import Settings

REFERENCE_NAMES = ("dark", "white", "white_dark")

# Matches the further keys that are true only of raw counts.
_COUNT_KEY_PATTERN = re.compile(
    rf"{DARK_LINE_KEY}|ceiling|bit.?depth|saturat|z.plot|actual.?range|data.?units|standard.name|long.name|^units?$",
    re.IGNORECASE,
)
_COUNT_VARIABLE_PATTERN = re.compile(r"(?<![a-z])(raw|dns?|counts?|radiance)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class CalibrationOptions:
    """The arguments of `denoise_file` and `denoise` that request calibration. References are sources or arrays."""

    dark: Any = None
    white: Any = None
    white_dark: Any = None
    white_reflectance: Any = None
    calibrate: bool = False

    def __post_init__(self) -> None:
        for name in ("white_dark", "white_reflectance"):
            if getattr(self, name) is not None and self.white is None and not self.calibrate:
                raise UsageError(f"--{name.replace('_', '-')} requires --white or --calibrate.")

    @property
    def is_requested(self) -> bool:
        return self.calibrate or self.dark is not None or self.white is not None

    def make_paths_absolute(self) -> "CalibrationOptions":
        """Return options for files that do not depend on the working directory."""
        paths: dict[str, Any] = {
            name: parse_source(source).absolute() for name in REFERENCE_NAMES if (source := getattr(self, name))
        }
        if self.white_reflectance is not None and isinstance(panel := parse_panel(self.white_reflectance), Path):
            paths["white_reflectance"] = panel.absolute()
        return replace(self, **paths)

    def describe_panel(self) -> float | str | None:
        """Return the panel's reflectance for the provenance: a fraction, a file name or "array"; or None."""
        if self.white_reflectance is None:
            return None
        panel = parse_panel(self.white_reflectance)
        if isinstance(panel, np.ndarray):
            return "array"
        return panel.name if isinstance(panel, Path) else panel


def check_calibrated_output(is_reflectance: bool, dtype: np.dtype | None, settings: Settings) -> None:
    """Raise `UsageError` if the output's `dtype` or the `settings` do not suit the result of a calibration."""
    if is_reflectance and dtype is not None and dtype.kind != "f":
        raise UsageError(
            f"reflectance is a fraction, which {dtype} cannot represent. Omit --dtype, or use a float type."
        )
    if settings.polish and not is_reflectance:
        raise UsageError("--polish requires reflectance: add --white, or omit --polish.")


def convert_to_counts(
    cube: np.ndarray, nodata: float | None, valid_mask: np.ndarray | None, pool: ThreadPool | None = None
) -> np.ndarray:
    """Return `cube` as float32 with NaN for invalid samples. A float32 `cube` is modified in place.

    Parameters
    ----------
    cube : (bands, rows, cols) array of any real dtype.
    nodata : its no-data value, if it has one.
    valid_mask : (1 or bands, rows, cols) bool array, True where valid; or None.
    pool : runs the chunks of rows. By default they run in the calling thread.
    """
    counts = cube if cube.dtype == np.float32 else np.empty_like(cube, np.float32)

    def convert_rows(rows: slice) -> None:
        invalid_mask = find_declared_invalid(cube[:, rows], nodata, None if valid_mask is None else valid_mask[:, rows])
        with np.errstate(over="ignore"):
            counts[:, rows] = cube[:, rows]
        if invalid_mask is not None:
            np.copyto(counts[:, rows], np.nan, where=invalid_mask)

    pool = pool or ThreadPool()
    pool.map(convert_rows, pool.split_into_chunks(cube.shape[1], cube[:, 0].size))
    return counts


def remove_count_keys(tags: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return `tags` without the keys that describe raw counts."""
    kept_keys = remove_radiometric_keys({str(key): "" for key in tags if not _COUNT_KEY_PATTERN.search(str(key))})
    return {key: value for key, value in tags.items() if str(key) in kept_keys}


def rename_count_variable(name: Any) -> Any:
    """Return "reflectance" in place of a variable name that refers to raw counts."""
    return "reflectance" if isinstance(name, str) and _COUNT_VARIABLE_PATTERN.search(name) else name


def derive_calibrated_metadata(raw: Metadata, is_reflectance: bool, has_nodata: bool) -> Metadata:
    """Describe a calibrated cube: float32 reflectance, or else differences of counts. Ancillary bands are unchanged."""
    is_ancillary = raw.get_ancillary_bands()

    def reset_spectral_bands(values: Any, neutral_value: Any) -> Any:
        if values is None or not is_ancillary.any():
            return None
        return [value if is_kept else neutral_value for value, is_kept in zip(values, is_ancillary, strict=True)]

    def clean_domains(domains: Mapping[str, Mapping[str, str]]) -> dict[str, Mapping[str, str]]:
        return {**domains, "": remove_count_keys(domains[""])} if "" in domains else dict(domains)

    band_tags = raw.band_tags and [
        tags if is_kept else clean_domains(tags) for tags, is_kept in zip(raw.band_tags, is_ancillary, strict=True)
    ]
    return replace(
        raw,
        dtype=np.dtype(np.float32),
        nodata=np.nan if has_nodata else None,
        scales=reset_spectral_bands(raw.scales, 1) if is_reflectance else raw.scales,
        offsets=reset_spectral_bands(raw.offsets, 0),
        band_units=reset_spectral_bands(raw.band_units, "") if is_reflectance else raw.band_units,
        reflectance_scale_factor=1.0 if is_reflectance else None,
        variable=rename_count_variable(raw.variable) if is_reflectance else raw.variable,
        envi_keys=remove_count_keys(raw.envi_keys),
        tags=clean_domains(raw.tags),
        band_tags=band_tags,
    )


def mark_dead_bands(metadata: Metadata, dead_bands: np.ndarray) -> Metadata:
    """Add the (bands,) bool `dead_bands` to the bad band list."""
    if not dead_bands.any():
        return metadata
    return replace(metadata, good_bands=np.array(metadata.good_bands or True) & ~dead_bands)
