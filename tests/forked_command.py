"""Runs the command in a process that is forked from a server, which has imported the libraries already.

The process has its own standard streams, global state and exit status, as a new interpreter has. It only saves the
imports, which take longer than denoising a small cube.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from types import ModuleType
from unittest import mock

from hsiclean.cli.main import main

PRELOADED_MODULES = [
    *("pytest", "onnxruntime", "tifffile", "pydantic.type_adapter", "numpy.ma", "numpy.random"),
    *(f"hsiclean.{name}" for name in ("cli.app", "api.files", "io.gdal.reader", "io.gdal.geotiff", "io.mat.reader")),
]
# These take seconds, so they are preloaded only if a collected test has imported PyTorch.
PRELOADED_TRAINING_MODULES = ["hsiclean.training.dibd.job", "torch._dynamo"]


def run_forked_command(arguments, working_directory, skip_export=False):
    """Run the command with the current environment variables, and return a `CompletedProcess` with text."""
    with tempfile.TemporaryDirectory() as directory:
        stream_paths = [Path(directory, name) for name in ("stdout", "stderr")]
        process = _start_server().Process(
            target=_run_main, args=(arguments, working_directory, dict(os.environ), stream_paths, skip_export)
        )
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in stream_paths))


@cache
def _start_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES + PRELOADED_TRAINING_MODULES * ("torch" in sys.modules))
    with mock.patch.dict(os.environ, ORT_DISABLE_TELEMETRY="1"):  # ONNX Runtime reads it during its import
        forkserver.ensure_running()
    return context


def _run_main(arguments, working_directory, environment, stream_paths, skip_export):
    for descriptor, path in enumerate(stream_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["hsiclean", *arguments]
    sys.modules["__main__"] = ModuleType("__main__")  # otherwise the command's worker processes would import pytest
    if skip_export:
        from hsiclean.training.dibd import job

        job.export_model = lambda path, *_, **__: job.find_card(path)
    main()
