"""The `hsiclean compare` command."""

import json
from typing import Annotated

import typer

from hsiclean.cli import options
from hsiclean.cli.terminal import open_progress_bar, print_message
from hsiclean.core.urls import parse_source


def run_compare(
    estimate: Annotated[str, typer.Argument(metavar="A", help="The cube to evaluate.")],
    reference: Annotated[str, typer.Argument(metavar="B", help="The reference cube, of the same shape.")],
    by_band: Annotated[
        bool, typer.Option("--by-band", help="Also print the metrics of each band. --json always includes them.")
    ] = False,
    peak: Annotated[
        float | None,
        typer.Option(
            help="Data range for PSNR and SSIM. Default: the maximum of B, minus its minimum if that is negative."
        ),
    ] = None,
    nodata: Annotated[float | None, typer.Option(help="No-data value for a file that declares none.")] = None,
    variable: options.VariableOption = None,
    reference_variable: Annotated[
        str | None, typer.Option(help="Name of the cube in B, if it differs from --variable.")
    ] = None,
    axes: options.AxesOption = None,
    threads: options.ThreadsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Compute PSNR, SSIM and SAM against a reference cube.

    PSNR is the mean over bands, with one peak value for all bands; identical bands are excluded. SSIM is the mean over
    bands, with scikit-image's default 7 x 7 uniform window. SAM is the mean spectral angle, in degrees.

    Stored values are compared, without gains or offsets. Samples that are no-data, masked or in a bad band in either
    file are excluded. In JSON, an infinite PSNR is null.

    Example: hsiclean compare denoised.tif clean.tif --by-band
    """
    from hsiclean.evaluation.comparison import compare_files

    with open_progress_bar(parse_source(estimate).name, quiet=False) as update_progress:
        comparison = compare_files(
            estimate,
            reference,
            peak=peak,
            nodata=nodata,
            variable=variable,
            reference_variable=reference_variable,
            axes=axes,
            threads=threads,
            progress=update_progress,
        )
    for note in comparison.notes:
        print_message(f"note: {note}")
    if as_json:
        print(json.dumps(comparison.as_json()))
        return
    if by_band:
        print(comparison.format_band_table(), end="\n\n")
    print(comparison.format_summary())
