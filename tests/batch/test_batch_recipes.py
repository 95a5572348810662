"""The shell scripts in docs/batch.md, for GNU parallel, Slurm and Dask."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from batch_helpers import list_files, save_inputs

BATCH_MANUAL = (Path(__file__).parents[2] / "docs/batch.md").read_text()
# Prints the value of MALLOC_TRIM_THRESHOLD_ in a worker that a Dask nanny has spawned.
DASK_NANNY_SCRIPT = """
import asyncio, distributed, os
async def print_worker_variable():
    options = dict(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0")
    async with distributed.Scheduler(**options) as scheduler:
        async with distributed.Nanny(scheduler.address, nthreads=1, **options):
            async with distributed.Client(scheduler.address, asynchronous=True) as client:
                print(await client.submit(os.getenv, "MALLOC_TRIM_THRESHOLD_"))
asyncio.run(print_worker_variable())
"""


def extract_recipe(heading):
    """Return the first shell code block after `heading` in the manual."""
    return re.search(rf"## {heading}.*?```sh\n(.*?)```", BATCH_MANUAL, re.DOTALL)[1]


def run_shell_script(script, working_directory, **environment_variables):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": search_path, "HOME": working_directory, **environment_variables}
    return subprocess.check_output(["bash", "-ec", script], cwd=working_directory, env=environment)


@pytest.mark.skipif(not shutil.which("parallel"), reason="needs GNU parallel")
def test_gnu_parallel_recipe_processes_new_scene_that_sorts_first(tmp_path):
    save_inputs(tmp_path / "flights", "b b.hdr", "c'$(x).hdr")
    run_shell_script(extract_recipe("GNU parallel"), tmp_path)
    save_inputs(tmp_path / "flights", "a.hdr")
    run_shell_script(extract_recipe("GNU parallel"), tmp_path)
    assert list_files(tmp_path / "clean") == ["a.tif", "b b.tif", "c'$(x).tif"]


def test_slurm_recipe_handles_partial_array_and_task_without_scenes(tmp_path):
    save_inputs(tmp_path / "flights", "a.tif", "b b.tif", "c.tif")
    run_shell_script("ls flights/*.tif > scenes.txt", tmp_path)
    for task_id in ("1", "19"):
        slurm_variables = {"SLURM_ARRAY_TASK_ID": task_id, "SLURM_ARRAY_TASK_COUNT": "2", "SLURM_CPUS_PER_TASK": "1"}
        run_shell_script(extract_recipe("Slurm"), tmp_path, **slurm_variables)
    assert list_files(tmp_path / "clean") == ["b b.tif"]


def test_dask_recipe_unsets_malloc_trim_threshold_in_workers(tmp_path):
    pytest.importorskip("distributed")
    (export_line,) = (line for line in extract_recipe("Dask").splitlines() if line.startswith("export "))
    assert run_shell_script(f'{export_line}; python -c "$SCRIPT"', tmp_path, SCRIPT=DASK_NANNY_SCRIPT) == b"None\n"
