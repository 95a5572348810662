"""The `hsiclean denoise` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hsiclean.cli import options
from hsiclean.cli.output_options import CreationOption, FormatOption, parse_creation_options
from hsiclean.cli.terminal import enable_verbose_logging, open_progress_bar, print_message
from hsiclean.core.urls import parse_source


@options.add_denoising_options
def run_denoise(
    source: options.InputArgument,
    target: options.OutputArgument,
    *,
    format_name: FormatOption = None,
    creation_options: CreationOption = None,
    denoising_options: options.DenoisingOptions,
    residual: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the residual: the input minus the output.")
    ] = None,
    uncertainty: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the standard deviation of each sample's error.")
    ] = None,
    flags: Annotated[Path | None, typer.Option(metavar="FILE", help=f"Also write {options.FLAGS_DESCRIPTION}.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an HTML quality report.")] = None,
    as_json: options.JsonOption = False,
    overwrite: options.OverwriteOption = False,
    quiet: options.QuietOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Denoise one hyperspectral file.

    The output keeps the input's units, georeferencing and band metadata.

    Example: hsiclean denoise in.hdr out.tif
    """
    if verbose:
        enable_verbose_logging()
    denoising_arguments = denoising_options.to_keyword_arguments()
    from hsiclean.denoisers.engines import preload_default_engine

    preload_default_engine(denoising_arguments["settings"])  # during the import of the pipeline
    from hsiclean.api.files import denoise_file

    with open_progress_bar(parse_source(source).name, quiet or verbose) as update_progress:
        summary = denoise_file(
            source,
            target,
            **denoising_arguments,
            format=format_name,
            creation_options=parse_creation_options(creation_options),
            residual=residual,
            uncertainty=uncertainty,
            flags=flags,
            report=report,
            overwrite=overwrite,
            progress=update_progress,
        )
    for note in summary.notes:
        print_message(f"note: {note}")
    if as_json:
        print(json.dumps(summary.as_json()))
    elif not quiet:
        print_message(summary.format_line())
