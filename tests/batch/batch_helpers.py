"""Input files and process control for the batch tests."""

import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from cubes import add_gaussian_noise, create_clean_scene, save_cube

SMALL_CUBE = add_gaussian_noise(create_clean_scene(12, 24, 24))
# It has many sections, so that a test can signal a worker while that is writing.
LONG_CUBE = add_gaussian_noise(np.tile(create_clean_scene(12, 64, 32), (1, 48, 1)))
# Only detects a hang, so it is generous enough for a loaded machine.
TIMEOUT_SECONDS = 120


def save_inputs(directory, *relative_paths, cube=SMALL_CUBE):
    for relative_path in relative_paths:
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        save_cube(directory / relative_path, cube)


def list_files(directory):
    """Return the sorted relative paths of all files under `directory`, including hidden ones."""
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def parse_job_statuses(stdout):
    """Map each input's file name to its status in the output of `batch --json`."""
    return {Path(record["source"]).name: record["status"] for record in map(json.loads, stdout.splitlines())}


def wait_until(condition):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def find_writer_pids(directory):
    """Return the IDs of the processes that have temporary output files in `directory`."""
    return {int(path.name.split("-")[2]) for path in directory.glob(".hsiclean-*.partial")}


@contextmanager
def start_process(command, working_directory):
    """Yield the process of `command`, which leads a new process group, and kill it on exit."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=working_directory, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
