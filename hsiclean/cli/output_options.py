"""The options that select and configure the format of an output."""

from typing import Annotated

import typer

from hsiclean.errors import UsageError

FORMAT_NAMES_HELP = "envi, bsq, bil, bip, tif, cog (cloud-optimized GeoTIFF), nc, zarr, mat or npy"

FormatOption = Annotated[
    str | None,
    typer.Option("--format", metavar="FORMAT", help=f"Output format: {FORMAT_NAMES_HELP}. Default: by OUT's suffix."),
]
CreationOption = Annotated[
    list[str] | None,
    typer.Option("--co", metavar="KEY=VALUE", help="Creation option, such as COMPRESS=ZSTD for a GeoTIFF. Repeatable."),
]


def parse_creation_options(items: list[str] | None) -> dict[str, str]:
    """Parse the values of `--co`. The last value of a repeated key applies."""
    creation_options = {}
    for item in items or ():
        key, _, value = map(str.strip, item.partition("="))
        if not key or not value:
            raise UsageError(f"--co must be KEY=VALUE, such as COMPRESS=ZSTD, not {item!r}.")
        creation_options[key.upper()] = value
    return creation_options
