"""Runs a batch without worker processes, whose start-up takes longer than denoising small cubes."""

import io
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from unittest import mock

import pytest

from hsiclean.cli.app import app


@contextmanager
def start_worker_thread(function, worker_count, gpu_ids):
    """A substitute for `start_local_workers` that runs the jobs one after another, in this process."""
    with ThreadPoolExecutor(1) as executor:
        yield partial(executor.submit, function)


def use_worker_thread():
    """Return a context manager, or a decorator, under which a batch uses `start_worker_thread`."""
    return mock.patch("hsiclean.batch.run.start_local_workers", start_worker_thread)


def run_threaded_batch(working_directory, *arguments):
    """Run `hsiclean batch` in this process, check that it succeeds, and return a `CompletedProcess` with text."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        use_worker_thread(),
        chdir(working_directory),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        app(["batch", *map(str, arguments)], prog_name="hsiclean")
    assert exit_info.value.code == 0, stderr.getvalue()
    return subprocess.CompletedProcess(arguments, 0, stdout.getvalue(), stderr.getvalue())
