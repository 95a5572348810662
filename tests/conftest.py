"""Process-wide test setup, and the fixture that runs the command line."""

import os
import signal
import subprocess
import sys

# The tests run in parallel processes, each of which would otherwise start its own BLAS thread pool.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from forked_command import run_forked_command

# A shell's background job ignores SIGINT, and the commands that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

COMMAND = [sys.executable, "-m", "hsiclean"]


@pytest.fixture
def hsiclean(tmp_path):
    """A function that runs the command in `tmp_path`, checks its exit `status`, and returns the `CompletedProcess`.

    The process is forked from a server, unless there are options for `subprocess.run`. `skip_export` omits the ONNX
    export of a forked training run, which takes longer than a few steps. The function's `command` attribute is the
    argument list for tests that start a new interpreter themselves.
    """

    def run_command(*arguments, status=0, skip_export=False, **subprocess_options):
        arguments = list(map(str, arguments))
        if subprocess_options:
            command = [*COMMAND, *arguments]
            process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **subprocess_options)
        else:
            process = run_forked_command(arguments, tmp_path, skip_export)
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        return process

    run_command.command = COMMAND
    return run_command
