"""The `hsiclean export` command."""

from pathlib import Path
from typing import Annotated

import typer

from hsiclean.cli import options
from hsiclean.denoisers.dibd import require_exporter


def run_export(
    model: Annotated[str, typer.Argument(help="Name of a bundled model, or path of a trained one.")],
    target: Annotated[
        Path, typer.Argument(metavar="OUT.onnx", help="Output file. The model card is written to OUT.json.")
    ],
    overwrite: options.OverwriteOption = False,
) -> None:
    """Export a model to ONNX.

    The band count, the height and the width are dynamic dimensions.

    Example: hsiclean export run/ my-sensor.onnx
    """
    require_exporter()
    from hsiclean.denoisers.dibd.export import export_model

    export_model(model, target, overwrite)
    print(target)
