"""The format of an output: selected by its suffix or by `--format`, and configured by `--co`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hsiclean.errors import OutputError, UsageError
from hsiclean.io.common.paths import get_interleave_from_suffix, infer_output_format
from hsiclean.io.common.raw import INTERLEAVES

CreationOptions = Mapping[str, object]


class NamedFormat(NamedTuple):
    """What one value of `--format` selects."""

    driver: str  # a result of `infer_output_format`
    suffix: str  # of the outputs that a batch names


NAMED_FORMATS = {
    "envi": NamedFormat("ENVI", ".hdr"),
    "hdr": NamedFormat("ENVI", ".hdr"),
    "bsq": NamedFormat("ENVI", ".bsq"),
    "bil": NamedFormat("ENVI", ".bil"),
    "bip": NamedFormat("ENVI", ".bip"),
    "tif": NamedFormat("GeoTIFF", ".tif"),
    "geotiff": NamedFormat("GeoTIFF", ".tif"),
    "gtiff": NamedFormat("GeoTIFF", ".tif"),
    "cog": NamedFormat("GeoTIFF", ".tif"),
    "nc": NamedFormat("netCDF", ".nc"),
    "netcdf": NamedFormat("netCDF", ".nc"),
    "zarr": NamedFormat("Zarr", ".zarr"),
    "mat": NamedFormat("MAT", ".mat"),
    "npy": NamedFormat("NumPy", ".npy"),
}
# Readers identify these formats by their content, so `--format` may give them a name without a known suffix.
_SELF_IDENTIFYING_DRIVERS = ("GeoTIFF", "netCDF", "Zarr")


@dataclass(frozen=True)
class OutputFormat:
    """The resolved format of one output."""

    driver: str  # a result of `infer_output_format`
    is_cog: bool | None = None  # of a GeoTIFF. None follows the input.
    interleave: str | None = None  # of an ENVI cube: "bsq", "bil" or "bip". None follows the suffix, then the input.
    creation_options: Mapping[str, str] = field(default_factory=dict)  # in upper case, for a GeoTIFF or a Zarr store


def get_named_format(name: str) -> NamedFormat:
    """Look up a value of `--format`, in any letter case, or raise `UsageError`."""
    if str(name).lower() not in NAMED_FORMATS:
        raise UsageError(f"format must be one of {', '.join(NAMED_FORMATS)}, not {name!r}.")
    return NAMED_FORMATS[name.lower()]


def resolve_output_format(
    path: Path, name: str | None = None, creation_options: CreationOptions | None = None
) -> OutputFormat:
    """Determine the format of the output `path`. Raise `UsageError` if the arguments contradict each other.

    Parameters
    ----------
    path : path of the output.
    name : a key of `NAMED_FORMATS`, or None for the format that the suffix of `path` selects.
    creation_options : options of the format's writer. Keys and values may have any letter case, and a bool is YES or
        NO. The writers of GeoTIFF and Zarr validate their own options.
    """
    driver = infer_output_format(path) if name is None else _resolve_named_driver(path, name)
    name = name and name.lower()
    options = _normalize_creation_options(creation_options or {})
    if driver == "GeoTIFF":
        return OutputFormat(driver, is_cog=None if name is None else name == "cog", creation_options=options)
    if driver == "Zarr":
        return OutputFormat(driver, creation_options=options)
    if driver == "ENVI":
        return OutputFormat(driver, interleave=_resolve_interleave(path, name, options))
    check_option_names(options, driver, ())
    return OutputFormat(driver)


def check_option_names(options: Mapping[str, str], driver: str, valid_names: Collection[str]) -> None:
    """Raise `UsageError` if `options` has a key other than the `valid_names` of the format `driver`."""
    for key in options:
        if key not in valid_names:
            valid_text = f"Its options: {', '.join(valid_names)}." if valid_names else "It has no creation options."
            raise UsageError(f"the creation option {key} does not apply to {driver} output. {valid_text}")


def get_option_choice(options: Mapping[str, str], key: str, choices: Collection[str]) -> str | None:
    """Return the value of the creation option `key`, or None if it is not set. It must be one of `choices`."""
    if key in options and options[key] not in choices:
        raise UsageError(f"the creation option {key} must be one of {', '.join(choices)}, not {options[key]!r}.")
    return options.get(key)


def _resolve_named_driver(path: Path, name: str) -> str:
    driver, suffix = get_named_format(name)
    try:
        is_compatible = infer_output_format(path) == driver
    except OutputError:
        is_compatible = driver in _SELF_IDENTIFYING_DRIVERS
    if not is_compatible:
        raise UsageError(f"--format {name} does not match the name {path}. Use the suffix {suffix}.")
    return driver


def _normalize_creation_options(options: CreationOptions) -> dict[str, str]:
    if not isinstance(options, Mapping):
        raise UsageError(f"creation_options must be a mapping, such as {{'COMPRESS': 'ZSTD'}}, not {options!r}.")
    texts = {key: ("YES" if value else "NO") if isinstance(value, bool) else value for key, value in options.items()}
    return {str(key).strip().upper(): str(value).strip().upper() for key, value in texts.items()}


def _resolve_interleave(path: Path, name: str | None, options: Mapping[str, str]) -> str | None:
    """Return the interleave that the suffix, the format's name and the option INTERLEAVE agree on, if any is set."""
    check_option_names(options, "ENVI", ("INTERLEAVE",))
    option = get_option_choice(options, "INTERLEAVE", [interleave.upper() for interleave in INTERLEAVES])
    binary_path = path.with_suffix("") if path.suffix.lower() == ".hdr" else path
    requested = {get_interleave_from_suffix(binary_path), name, option and option.lower()}
    interleaves = [interleave for interleave in INTERLEAVES if interleave in requested]
    if len(interleaves) > 1:
        raise UsageError(
            f"the name {path}, --format and --co request different interleaves: {' and '.join(interleaves)}. "
            "Specify only one."
        )
    return interleaves[0] if interleaves else None
