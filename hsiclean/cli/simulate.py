"""The `hsiclean simulate` command."""

from pathlib import Path
from typing import Annotated

import typer

from hsiclean.cli import options
from hsiclean.cli.output_options import CreationOption, FormatOption, parse_creation_options
from hsiclean.cli.terminal import open_progress_bar, print_message
from hsiclean.core.formatting import format_count
from hsiclean.errors import UsageError

NOISE_MODELS_HELP = (
    "gN (Gaussian with standard deviation N/255, such as g30), case1 to case5, photon, pushbroom, ortho-bilinear and "
    "others."
)
DEFAULT_BAND_COUNT = 100
DEFAULT_IMAGE_SIZE = 256


def run_simulate(
    target: options.OutputArgument,
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="CLEAN", help="Add the noise to this cube instead of a synthetic scene."),
    ] = None,
    noise: Annotated[
        str | None, typer.Option(metavar="CASE", help=f"Noise model: {NOISE_MODELS_HELP} Default: no noise.")
    ] = None,
    seed: options.SeedOption = 0,
    bands: Annotated[
        int | None, typer.Option(min=1, help=f"Number of bands of a synthetic scene. Default: {DEFAULT_BAND_COUNT}.")
    ] = None,
    rows: Annotated[
        int | None, typer.Option(min=1, help=f"Number of rows of a synthetic scene. Default: {DEFAULT_IMAGE_SIZE}.")
    ] = None,
    cols: Annotated[
        int | None, typer.Option(min=1, help=f"Number of columns of a synthetic scene. Default: {DEFAULT_IMAGE_SIZE}.")
    ] = None,
    variable: options.VariableOption = None,
    axes: options.AxesOption = None,
    format_name: FormatOption = None,
    creation_options: CreationOption = None,
    overwrite: options.OverwriteOption = False,
    quiet: options.QuietOption = False,
) -> None:
    """Generate a synthetic scene, or add noise to a clean cube.

    A synthetic scene has at most 2 million pixels and 250 million samples. A cube specified with --from may have any
    size. Its noise is scaled to the range between its 0.1 and 99.9 percentiles, and the output is floating-point.

    Example: hsiclean simulate noisy.tif --noise case5
    """
    from hsiclean.evaluation.simulation.files import write_noisy_copy, write_synthetic_scene
    from hsiclean.io.output_formats import resolve_output_format

    output_format = resolve_output_format(target, format_name, parse_creation_options(creation_options))
    if source is None:
        if variable is not None or axes is not None:
            raise UsageError("--variable and --axes apply to an input file, and require --from.")
        band_count = bands or DEFAULT_BAND_COUNT
        row_count = rows or DEFAULT_IMAGE_SIZE
        col_count = cols or DEFAULT_IMAGE_SIZE
        write_synthetic_scene(target, (band_count, row_count, col_count), noise, seed, overwrite, output_format)
        noise_description = f"{noise} noise" if noise else "clean"
        description = f"{col_count} x {row_count} pixels, {format_count(band_count, 'band')}, {noise_description}"
    else:
        if noise is None:
            raise UsageError(f"--from needs --noise: {NOISE_MODELS_HELP}")
        if bands or rows or cols:
            raise UsageError("--bands, --rows and --cols apply to a synthetic scene, and cannot be used with --from.")
        with open_progress_bar(source.name, quiet) as update_progress:
            range_minimum, range_maximum = write_noisy_copy(
                source,
                target,
                noise,
                seed,
                variable=variable,
                axes=axes,
                overwrite=overwrite,
                output_format=output_format,
                progress=update_progress,
            )
        description = f"{noise} noise, scaled to the range {range_minimum:.6g} to {range_maximum:.6g}"
    if not quiet:
        print_message(f"{target}: {description}")
