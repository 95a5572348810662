"""The `hsiclean evaluate` command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from hsiclean.cli import options
from hsiclean.cli.terminal import open_progress_bar
from hsiclean.settings import EngineName, Settings

PAPER_NOISE_CASES = "g30,g50,g70,blind,case1,case2,case3,case4,case5"
# The heading and the format of each JSON key that the table shows.
TABLE_COLUMNS = {
    "noisy_psnr": ("noisy PSNR", ".2f"),
    "noisy_ssim": ("noisy SSIM", ".4f"),
    "noisy_sam": ("noisy SAM", ".4f"),
    "psnr": ("PSNR", ".2f"),
    "ssim": ("SSIM", ".4f"),
    "sam": ("SAM", ".4f"),
    "seconds": ("seconds", ".2f"),
}


def run_evaluate(
    clean: Annotated[list[Path], typer.Argument(metavar="CLEAN...", help="Clean cubes, or directories of them.")],
    noise: Annotated[
        str, typer.Option(metavar="CASES", help="Comma-separated noise cases: blind, or any that simulate accepts.")
    ] = PAPER_NOISE_CASES,
    model: options.ModelOption = None,
    network_only: options.NetworkOnlyOption = False,
    crop: Annotated[
        int | None, typer.Option(min=1, metavar="SIZE", help="Use the central SIZE x SIZE pixels. The paper uses 512.")
    ] = None,
    per_band: Annotated[
        bool, typer.Option("--per-band", help="Scale each band to 0..1 separately, instead of the whole cube.")
    ] = False,
    seed: options.SeedOption = 0,
    variable: options.VariableOption = None,
    axes: options.AxesOption = None,
    engine: Annotated[EngineName, typer.Option(help="Inference engine, as in denoise.")] = "auto",
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per noise case.")] = False,
    quiet: options.QuietOption = False,
) -> None:
    """Score a model by the DIBD paper's protocol.

    Each cube is scaled to 0..1 by its minimum and maximum, gets seeded noise, and is denoised. The table has the mean
    PSNR in dB, SSIM, and SAM in radians, before and after denoising, and the seconds per cube.

    Example: hsiclean evaluate icvl/test --crop 512 --model dibd-paper --network-only
    """
    settings = Settings(model=model, engine=engine, device=device, threads=threads, network_only=network_only)
    noise_cases = list(dict.fromkeys(noise.replace(",", " ").split()))
    from hsiclean.api.evaluation import CleanCubeLoader, evaluate_files

    loader = CleanCubeLoader(crop, per_band, variable, axes)
    name_width = max(map(len, ["noise", *noise_cases]))
    table_rows = [_format_row("noise", name_width, [heading for heading, _ in TABLE_COLUMNS.values()])]
    with open_progress_bar("evaluating", quiet) as update_progress:
        for result in evaluate_files(clean, noise_cases, settings, loader, seed, update_progress):
            if as_json:
                print(json.dumps(result.as_json()), flush=True)
            table_rows.append(_format_row(result.noise, name_width, _format_cells(result.as_json())))
    if not as_json:
        print("\n".join(table_rows))


def _format_cells(record: dict[str, Any]) -> list[str]:
    return ["-" if record[key] is None else format(record[key], spec) for key, (_, spec) in TABLE_COLUMNS.items()]


def _format_row(name: str, name_width: int, cells: list[str]) -> str:
    return name.ljust(name_width) + "".join(cell.rjust(12) for cell in cells)
