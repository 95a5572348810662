"""Reduce the missing data that a file declares in several ways to one no-data value, which every format can store."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hsiclean.core.masks import CONVENTIONAL_FILL_VALUE, is_representable
from hsiclean.core.windows import Window
from hsiclean.io.metadata.fields import Metadata
from hsiclean.io.metadata.validity import MISSING_VALUE_ATTRIBUTES, RANGE_ATTRIBUTES, ValidityRule, parse_validity_rule

# A valid range is checked in square windows of this many pixels a side, at these fractions of the scene's diagonal.
_PROBE_SIZE = 32
_PROBE_POSITIONS = (0.25, 0.5, 0.75)
_CF_TAG_NAMES = (*MISSING_VALUE_ATTRIBUTES[:2], *RANGE_ATTRIBUTES, "_Unsigned")


@dataclass(frozen=True)
class SampleMasking:
    """The validity rules of a cube's bands. The default has no rules, and changes no sample."""

    band_rules: Sequence[ValidityRule] = ()  # one for each band, or empty if `nodata` marks all missing data
    nodata: float = math.nan  # the value that replaces the invalid samples
    is_nodata_inferred: bool = False  # the file does not declare `nodata` as its no-data value

    def replace_invalid(self, cube: np.ndarray) -> np.ndarray:
        """Set the invalid samples of a (bands, rows, cols) array of stored values to `nodata` in place. Return it."""
        for band_slice, rule in self._iter_band_runs():
            np.copyto(cube[band_slice], cube.dtype.type(self.nodata), where=rule.find_invalid(cube[band_slice]))
        return cube

    def constrain(self, cube: np.ndarray) -> None:
        """Keep the samples of a denoised (bands, rows, cols) array valid, in place. No-data samples are unchanged."""
        for band_slice, rule in self._iter_band_runs():
            rule.constrain(cube[band_slice], cube[band_slice] != self.nodata)

    def select_bands(self, band_indices: Iterable[int]) -> "SampleMasking":
        """Return the rules of the bands at the 0-based `band_indices`."""
        return replace(self, band_rules=[self.band_rules[index] for index in band_indices]) if self.band_rules else self

    def add_default_nodata(self, nodata: float | None) -> "SampleMasking":
        """Make `nodata`, which the user specified, a missing value of a file that declares no no-data value."""
        if nodata is None or not self.is_nodata_inferred:
            return self
        rules = [rule._replace(missing_values=(*rule.missing_values, nodata)) for rule in self.band_rules]
        return replace(self, band_rules=rules)

    def _iter_band_runs(self) -> Iterator[tuple[slice, ValidityRule]]:
        """Yield each run of bands that have the same rule. Single bands of a pixel-interleaved cube would be slow."""
        start = 0
        for rule, run in itertools.groupby(self.band_rules):
            stop = start + len(list(run))
            yield slice(start, stop), rule
            start = stop


NO_MASKING = SampleMasking()


def create_sample_masking(
    metadata: Metadata, band_rules: Sequence[ValidityRule], read_stored: Callable[[Window], np.ndarray]
) -> tuple[Metadata, SampleMasking]:
    """Select the no-data value of a cube, and check its valid ranges against its samples.

    Parameters
    ----------
    metadata : the cube's metadata. Its `nodata` is the preferred no-data value.
    band_rules : one rule for each band, in stored units.
    read_stored : reads a (bands, rows, cols) window of stored values. It is called only if a rule has a range.

    Returns
    -------
    `metadata` with the selected no-data value and any assumption, and the masking for the reader.
    """
    if any(rule.valid_ranges for rule in band_rules):
        samples = np.hstack([read_stored(window).reshape(len(band_rules), -1) for window in _plan_probes(metadata)])
        selected_rules = {
            rule: rule.select_range(samples[[other == rule for other in band_rules]]) for rule in set(band_rules)
        }
        if any(rule.valid_ranges and not selected.valid_ranges for rule, selected in selected_rules.items()):
            metadata = metadata.add_assumptions(
                "The declared valid range excludes most samples, so it is assumed to be in other units, and is ignored."
            )
        band_rules = [selected_rules[rule] for rule in band_rules]

    distinct_rules = list(dict.fromkeys(band_rules))
    if all(_is_equivalent_to_nodata(rule, metadata.nodata) for rule in distinct_rules):
        return metadata, NO_MASKING
    nodata = _choose_nodata(metadata, distinct_rules)
    return replace(metadata, nodata=nodata), SampleMasking(band_rules, nodata, metadata.nodata is None)


def read_tag_rules(metadata: Metadata) -> list[ValidityRule]:
    """Return each band's rule from the CF attributes that GDAL and rioxarray keep as tags when they convert netCDF.

    In a file that hsiclean wrote, the no-data value marks all missing data, and such tags describe its input.
    """
    dataset_tags = metadata.tags.get("", {})
    scales, offsets = metadata.get_scales_and_offsets()
    rules = []
    for band_index in range(metadata.shape[0]):
        tags = {**dataset_tags, **(metadata.band_tags[band_index].get("", {}) if metadata.band_tags else {})}
        prefix = f"{tags.get('NETCDF_VARNAME')}#"
        attrs: dict[str, object] = {
            name: tags[key] for name in _CF_TAG_NAMES for key in (prefix + name, name) if key in tags
        }
        if metadata.nodata is not None:
            attrs["_FillValue"] = metadata.nodata  # a conversion that changes it leaves the tag as it was
        if metadata.provenance or not attrs.keys() - {"_FillValue"}:
            rules.append(ValidityRule())
        else:
            attrs |= {"scale_factor": scales[band_index], "add_offset": offsets[band_index]}
            rules.append(parse_validity_rule(attrs, metadata.dtype))
    return rules


def _plan_probes(metadata: Metadata) -> list[Window]:
    _, row_count, col_count = metadata.shape
    height, width = min(_PROBE_SIZE, row_count), min(_PROBE_SIZE, col_count)
    return [
        Window(int(position * (row_count - height)), int(position * (col_count - width)), height, width)
        for position in _PROBE_POSITIONS
    ]


def _is_equivalent_to_nodata(rule: ValidityRule, nodata: float | None) -> bool:
    has_limit = any(math.isfinite(limit) for valid_range in rule.valid_ranges for limit in valid_range)
    return not has_limit and all(math.isnan(value) or value == nodata for value in rule.missing_values)


def _choose_nodata(metadata: Metadata, rules: Sequence[ValidityRule]) -> float:
    """Return the first candidate that is valid data in no band or, if there is none, the first candidate."""
    dtype = metadata.dtype
    candidates = [] if metadata.nodata is None else [metadata.nodata]
    if dtype.kind == "f":
        candidates.append(math.nan)
    else:
        candidates += [value for rule in rules for value in rule.missing_values]
        candidates += [CONVENTIONAL_FILL_VALUE, np.iinfo(dtype).max, np.iinfo(dtype).min]
    candidates = [float(value) for value in candidates if is_representable(dtype, float(value))]

    def is_always_invalid(value: float) -> bool:
        sample = np.array([value], dtype)
        return math.isnan(value) or all(rule.find_invalid(sample)[0] for rule in rules)

    return next(filter(is_always_invalid, candidates), candidates[0])
