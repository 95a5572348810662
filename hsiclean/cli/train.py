"""The `hsiclean train` command."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hsiclean.cli import options
from hsiclean.cli.terminal import open_progress_bar, print_message
from hsiclean.denoisers.dibd import require_exporter
from hsiclean.errors import UsageError
from hsiclean.settings import DeviceName


def run_train(
    output_directory: Annotated[
        Path, typer.Option("--out", help="Output directory for the model, its checkpoint and its log.")
    ],
    data: Annotated[list[Path] | None, typer.Argument(help="Clean training cubes, or directories of them.")] = None,
    preset: Annotated[
        str | None,
        typer.Option(help="Architecture and hyperparameters: dibd-fast (the default) or dibd-paper."),
    ] = None,
    method: Annotated[
        Literal["dibd", "cdl"], typer.Option(help="dibd trains a neural network, and cdl coupled dictionaries.")
    ] = "dibd",
    validation: Annotated[
        list[Path] | None, typer.Option(help="Validation cubes, held out from training. Default: 10% of DATA.")
    ] = None,
    unlabeled: Annotated[
        list[Path] | None,
        typer.Option(help="Real noisy cubes, used in addition to DATA, or alone for self-supervised adaptation."),
    ] = None,
    spectra: Annotated[
        list[Path] | None, typer.Option(help="ENVI spectral library of endmembers for synthetic training scenes.")
    ] = None,
    variable: options.VariableOption = None,
    axes: options.AxesOption = None,
    init: Annotated[str | None, typer.Option(help="Name or path of the model that gives the initial weights.")] = None,
    teacher: Annotated[
        str | None, typer.Option(help="Name or path of a model whose output is blended into the target (distillation).")
    ] = None,
    without: Annotated[
        list[str] | None, typer.Option(help="Network component to omit: extractor or degenerator. Repeatable.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Maximum number of training steps.")] = None,
    minutes: Annotated[float | None, typer.Option(min=0.001, help="Maximum training time, in minutes.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Number of patches per step.")] = None,
    patch_size: Annotated[
        int | None, typer.Option(min=8, help="Side length of a patch in pixels, a multiple of 8.")
    ] = None,
    learning_rate: Annotated[float | None, typer.Option(min=0, help="Peak learning rate.")] = None,
    seed: options.SeedOption = 0,
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="Interval between checkpoints, in seconds.")] = 60,
    credit: Annotated[
        list[str] | None, typer.Option(help="Data provider to credit in the model card. Repeatable.")
    ] = None,
    device: Annotated[
        DeviceName, typer.Option(help="Device for training. auto selects a GPU if one is usable.")
    ] = "auto",
    threads: options.ThreadsOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume from the checkpoint in --out.")] = False,
    overwrite: options.OverwriteOption = False,
    quiet: options.QuietOption = False,
) -> None:
    """Train a model, or adapt one to a sensor.

    Training on clean cubes (DATA) is supervised. With only --unlabeled, an existing model is adapted to noisy cubes
    by self-supervised training. The path of the resulting model card is printed.

    Example: hsiclean train --unlabeled noisy/ --init dibd-fast --out run/
    """
    recorded_arguments = [argument for argument in sys.argv[1:] if argument != "--resume"]
    job_arguments: dict[str, Any] = {
        "data": data or (),
        "out": output_directory,
        "variable": variable,
        "axes": axes,
        "steps": steps,
        "minutes": minutes,
        "seed": seed,
        "overwrite": overwrite,
        "credits": credit or (),
        "command": shlex.join(["hsiclean", *recorded_arguments]),
    }
    if method == "cdl":
        network_options = (preset, validation, unlabeled, spectra, init, teacher, without, batch_size, patch_size)
        if any((*network_options, learning_rate, resume)) or device == "cuda":
            raise UsageError("--method cdl takes only --steps, --minutes, --seed, --variable, --axes and --credit.")
        from hsiclean.training.cdl.job import train_dictionaries
        from hsiclean.training.run_state import Job

        with open_progress_bar("training", quiet) as update_progress:
            card = train_dictionaries(Job(**job_arguments), update_progress)
        print(card.path)
        return
    require_exporter()
    from hsiclean.training.dibd.job import NetworkJob, train_dibd

    job = NetworkJob(
        **job_arguments,
        preset=preset,
        validation=validation or (),
        unlabeled=unlabeled or (),
        spectra=spectra or (),
        init=init,
        teacher=teacher,
        without=without or (),
        batch_size=batch_size,
        patch_size=patch_size,
        learning_rate=learning_rate,
        checkpoint_seconds=checkpoint_seconds,
        device=device,
        threads=threads,
        resume=resume,
    )
    with open_progress_bar("training", quiet) as update_progress:
        card = train_dibd(job, update_progress)
    if not data and not quiet:
        _print_adaptation_result(card.scores["validation_self_supervised_gain_db"])
    print(card.path)


def _print_adaptation_result(gain_db: float) -> None:
    if gain_db:
        conclusion = f"decreased by {gain_db:.2f} dB, so the adapted weights were saved"
    else:
        conclusion = "did not decrease, so the initial weights were saved"
    print_message(f"hsiclean: the estimated error on the validation data {conclusion}.")
