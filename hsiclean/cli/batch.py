"""The `hsiclean batch` command."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hsiclean.cli import options
from hsiclean.cli.output_options import FORMAT_NAMES_HELP, CreationOption, parse_creation_options
from hsiclean.cli.terminal import open_progress_bar, print_message

if TYPE_CHECKING:
    from hsiclean.batch import JobResult

_ANSI_CLEAR_LINE = "\r\033[K"


@options.add_denoising_options
def run_batch(
    input_paths: Annotated[
        list[str],
        typer.Argument(
            metavar="IN...", help="Input files and URLs, and directories and archives to search recursively."
        ),
    ],
    output_directory: Annotated[
        Path, typer.Option("--out-dir", metavar="DIR", help="Output directory. Input subdirectories are mirrored.")
    ],
    output_format: Annotated[
        str | None,
        typer.Option("--format", metavar="FORMAT", help=f"Output format: {FORMAT_NAMES_HELP}. Default: each input's."),
    ] = None,
    creation_options: CreationOption = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Number of concurrent scenes, which share the CPU cores. Default: one per 4 cores, or one per core "
            "for small chips.",
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Run on the Dask cluster at this address. Its workers need the same file paths."
        ),
    ] = None,
    *,
    denoising_options: options.DenoisingOptions,
    residual: Annotated[
        bool, typer.Option("--residual", help="Also write NAME.residual.EXT: the input minus the output.")
    ] = False,
    uncertainty: Annotated[
        bool,
        typer.Option(
            "--uncertainty", help="Also write NAME.uncertainty.EXT: the standard deviation of each sample's error."
        ),
    ] = False,
    flags: Annotated[
        bool, typer.Option("--flags", help=f"Also write NAME.flags.EXT: {options.FLAGS_DESCRIPTION}.")
    ] = False,
    report: Annotated[bool, typer.Option("--report", help="Also write NAME.html: a quality report.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON per scene.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Reprocess scenes whose outputs exist.")] = False,
    quiet: options.QuietOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Denoise many files, skipping those already processed.

    A scene that fails does not stop the others, but sets the exit status to 1.

    Example: hsiclean batch flights/ --out-dir clean/ --jobs 4
    """
    denoising_arguments = denoising_options.to_keyword_arguments()
    denoising_arguments["creation_options"] = parse_creation_options(creation_options)
    from hsiclean.batch import BatchOptions, JobResult, OutputLayout, denoise_files

    layout = OutputLayout(
        output_directory, output_format, residual=residual, report=report, uncertainty=uncertainty, flags=flags
    )
    with open_progress_bar("scenes", quiet or verbose) as update_progress:

        def report_result(result: JobResult, fraction_done: float) -> None:
            _print_job_result(result, as_json, quiet)
            update_progress(fraction_done)

        results = denoise_files(
            input_paths,
            layout,
            BatchOptions(**denoising_arguments, overwrite=overwrite),
            jobs=jobs,
            scheduler=scheduler,
            verbose=verbose,
            on_note=lambda message: print_message(f"note: {message}"),
            on_result=report_result,
        )
    counts = Counter(result.status for result in results)
    if counts["failed"] or not quiet:
        print_message(f"{counts['done']} done, {counts['skipped']} skipped (outputs exist), {counts['failed']} failed")
    for result in results:
        if result.error:
            print_message(f"failed: {result.job.source}")
    if counts["failed"]:
        raise typer.Exit(1)


def _print_job_result(result: "JobResult", as_json: bool, quiet: bool) -> None:
    """Print the error, the notes and the summary of one scene."""
    source = result.job.source
    if not quiet and sys.stderr.isatty():
        print(_ANSI_CLEAR_LINE, end="", file=sys.stderr, flush=True)  # erases the progress bar
    if result.error:
        source_prefix = "" if str(source) in result.error else f"{source}: "
        print_message(f"error: {source_prefix}{result.error}")
    if result.summary:
        for note in result.summary.notes:
            print_message(f"note: {source}: {note}")
    if as_json:
        print(json.dumps(result.as_json()), flush=True)
    elif result.summary and not quiet:
        print_message(result.summary.format_line())
