"""The Typer application, which registers the commands."""

from typing import Annotated

import typer

from hsiclean.cli.batch import run_batch
from hsiclean.cli.compare import run_compare
from hsiclean.cli.denoise import run_denoise
from hsiclean.cli.evaluate import run_evaluate
from hsiclean.cli.export import run_export
from hsiclean.cli.group import RedactingGroup
from hsiclean.cli.info import run_info
from hsiclean.cli.simulate import run_simulate
from hsiclean.cli.train import run_train
from hsiclean.version import VERSION

app = typer.Typer(cls=RedactingGroup, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command("denoise")(run_denoise)
app.command("batch")(run_batch)
app.command("info")(run_info)
app.command("compare")(run_compare)
app.command("evaluate")(run_evaluate)
app.command("simulate")(run_simulate)
app.command("train")(run_train)
app.command("export")(run_export)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"hsiclean {VERSION}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Remove noise and sensor artifacts from hyperspectral images.

    Example: hsiclean denoise in.hdr out.tif
    """
