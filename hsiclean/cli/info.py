"""The `hsiclean info` command."""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace

import typer

from hsiclean.cli import options
from hsiclean.cli.terminal import print_message
from hsiclean.core.urls import parse_source
from hsiclean.errors import InputError


def run_info(
    source: options.InputArgument,
    variable: options.VariableOption = None,
    axes: options.AxesOption = None,
    window: options.WindowOption = None,
    threads: options.ThreadsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Print a file's metadata, noise levels and artifacts.

    Noise and sensor artifacts are estimated per band. For a directory or an archive with several scenes, each scene is
    described; --json then prints one line per scene.

    Example: hsiclean info in.hdr
    """
    from hsiclean.io.sources.mirror import get_source
    from hsiclean.io.sources.resolve import expand_scenes
    from hsiclean.reporting.info.overview import inspect_file

    subset_window = options.parse_window(window)
    has_failures = False
    with ExitStack() as resources:
        scene_paths = expand_scenes(parse_source(source), resources)
        for path in scene_paths:
            try:
                inspection = inspect_file(path, variable=variable, axes=axes, window=subset_window, threads=threads)
            except InputError as error:
                if len(scene_paths) == 1:
                    raise
                print_message(f"error: {error}")
                has_failures = True
                continue
            inspection = replace(inspection, source=str(get_source(path)))
            text = json.dumps(inspection.as_json(), allow_nan=False) if as_json else inspection.format_text()
            needs_blank_line = not as_json and path != scene_paths[-1]
            print(_escape_unencodable(text), end="\n\n" if needs_blank_line else "\n", flush=True)
    if has_failures:
        raise typer.Exit(1)


def _escape_unencodable(text: str) -> str:
    """Escape the characters that the encoding of stdout lacks, which a file's header may contain."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
