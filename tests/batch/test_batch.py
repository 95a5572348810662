"""`hsiclean batch`: planning, resumption, and local and Dask workers."""

import _thread
import os
import signal
import socket
import sys
import threading
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import psutil
import pytest
from batch_helpers import (
    LONG_CUBE,
    SMALL_CUBE,
    TIMEOUT_SECONDS,
    find_writer_pids,
    list_files,
    parse_job_statuses,
    save_inputs,
    start_process,
    wait_until,
)
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube
from threaded_batch import run_threaded_batch, start_worker_thread, use_worker_thread

from hsiclean import Settings, denoise_file
from hsiclean.batch import BatchOptions, OutputLayout, denoise_files, run
from hsiclean.batch.local import start_local_workers
from hsiclean.batch.plan import plan_jobs
from hsiclean.errors import InputError, UsageError

DASK_SCHEDULER_SCRIPT = """
import asyncio, distributed
async def run_scheduler():
    async with distributed.Scheduler(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0") as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()
asyncio.run(run_scheduler())
"""
DASK_WORKER_SCRIPT = """
import asyncio, distributed, sys
async def run_worker():
    options = dict(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0", local_directory=".")
    async with distributed.Worker(sys.argv[1], nthreads=1, **options) as worker:
        print(flush=True)
        await worker.finished()
asyncio.run(run_worker())
"""


def plan_output_paths(input_paths, layout, shared_files=()):
    jobs = plan_jobs(input_paths, layout, shared_files, print)
    return [job.target.relative_to(layout.directory).as_posix() for job in jobs]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_batch_mirrors_directories_continues_after_failure_and_resumes(tmp_path, hsiclean):
    save_inputs(tmp_path / "in", "a.bil", "day/b.tif", "day/c.mat")
    (tmp_path / "in/bad.tif").write_bytes(b"no raster")
    arguments = ("batch", "in", "--out-dir", "in/clean", "--jobs", 2, "--residual", "--strength", 0.5, "--json")
    process = hsiclean(*arguments, status=1)
    statuses = parse_job_statuses(process.stdout)
    assert statuses == {"a.hdr": "done", "b.tif": "done", "c.mat": "done", "bad.tif": "failed"}
    assert process.stderr.endswith("3 done, 0 skipped (outputs exist), 1 failed\nfailed: in/bad.tif\n")
    assert "\033" not in process.stderr
    output_directory = tmp_path / "in/clean"
    assert list_files(output_directory) == [
        *("a.bil", "a.hdr", "a.residual.bil", "a.residual.hdr"),
        *("day/b.residual.tif", "day/b.tif", "day/c.mat", "day/c.residual.mat"),
    ]
    denoise_file(tmp_path / "in/day/b.tif", tmp_path / "expected.tif", Settings(strength=0.5))
    expected_cube, _ = load_cube(tmp_path / "expected.tif")
    # The tolerance is about 100 float32 rounding errors of values up to 1.
    np.testing.assert_allclose(load_cube(output_directory / "day/b.tif")[0], expected_cube, atol=1e-5)

    (tmp_path / "in/bad.tif").unlink()
    (output_directory / "a.hdr").unlink()
    assert parse_job_statuses(hsiclean(*arguments).stdout) == {"a.hdr": "done", "b.tif": "skipped", "c.mat": "skipped"}


def test_batch_applies_options_to_every_scene(tmp_path):
    save_inputs(tmp_path, "a.hdr", "b.mat", "out/a.tif")
    options = ("--format", "tif", "--dtype", "float64", "--window", "0,0,20,16", "--variable", "data", "--overwrite")
    process = run_threaded_batch(tmp_path, "a.hdr", "b.mat", "--out-dir", "out", *options, "--quiet")
    assert process.stdout == ""
    assert "done" not in process.stderr
    for name in ("a.tif", "b.tif"):
        cube, _ = load_cube(tmp_path / "out" / name)
        assert (cube.shape, cube.dtype) == ((12, 16, 20), np.float64)


def test_worker_leaves_no_semaphore_of_zarr_codec(tmp_path, hsiclean):
    pytest.importorskip("zarr")
    save_inputs(tmp_path, "a.hdr")
    command = [*hsiclean.command, "batch", "a.hdr", "--out-dir", "out", "--format", "zarr", "--strength", "0"]
    with start_process(command, tmp_path) as batch:
        assert batch.communicate(timeout=TIMEOUT_SECONDS)[1].endswith("0 failed\n")


def test_batch_writes_report_next_to_output(tmp_path):
    save_inputs(tmp_path, "a.hdr")
    run_threaded_batch(tmp_path, "a.hdr", "--out-dir", "out", "--report")
    assert list_files(tmp_path / "out") == ["a.hdr", "a.html", "a.img"]


@pytest.mark.parametrize(("byte_count", "expected_worker_count"), [(16 << 20, 8), ((16 << 20) + 1, 2)])
def test_default_concurrency_is_one_job_per_core_only_if_all_scenes_are_small(
    tmp_path, monkeypatch, byte_count, expected_worker_count
):
    save_inputs(tmp_path / "in", *(f"{index}.tif" for index in range(9)))
    os.truncate(tmp_path / "in" / "0.tif", byte_count)

    def raise_worker_count(function, worker_count, gpu_ids):
        raise RuntimeError(f"{worker_count} workers")

    monkeypatch.setattr(run, "start_local_workers", raise_worker_count)
    with pytest.raises(RuntimeError, match=f"^{expected_worker_count} workers"):
        denoise_files([tmp_path / "in"], OutputLayout(tmp_path / "out"), BatchOptions(Settings(threads=8)))


def test_plan_has_one_job_per_cube_when_all_its_files_are_listed(tmp_path):
    save_inputs(tmp_path, "a.v2.hdr", "b.tif", "c.dat", "d.hdr", "guide/rgb.tif")
    np.save(tmp_path / "e.npy", SMALL_CUBE)
    (tmp_path / "d.img").rename(tmp_path / "d")
    (tmp_path / "b.tif.aux.xml").write_text("<PAMDataset/>")
    (tmp_path / "out").mkdir()
    layout = OutputLayout(tmp_path / "out")
    output_paths = plan_output_paths(sorted(tmp_path.iterdir()), layout, [tmp_path / "guide/rgb.tif"])
    assert output_paths == ["a.v2.hdr", "b.tif", "c.dat", "d.hdr", "e.tif"]


@pytest.mark.parametrize(
    ("input_names", "layout_options"),
    [
        pytest.param(["x/a.tif", "y/a.tif"], {}, id="same-name"),
        pytest.param(["a.tif", "a.mat"], {"format": "envi"}, id="same-format"),
        pytest.param(["x/a.bil", "y/a.bsq"], {}, id="same-header"),
        pytest.param(["a.tif", "a.mat"], {"report": True}, id="same-report"),
        pytest.param(["a.tif", "a.residual.tif"], {"residual": True}, id="output-and-residual"),
    ],
)
def test_colliding_outputs_are_rejected_before_processing(tmp_path, input_names, layout_options):
    save_inputs(tmp_path, *input_names)
    with pytest.raises(UsageError, match="would both be written"):
        denoise_files([tmp_path / name for name in input_names], OutputLayout(tmp_path / "out", **layout_options))
    assert not (tmp_path / "out").exists()


def test_plan_rejects_output_that_replaces_another_input(tmp_path):
    save_inputs(tmp_path, "in/a.tif", "out/a.tif")
    (tmp_path / "in/b.tif").symlink_to(tmp_path / "out/a.tif")
    layout = OutputLayout(tmp_path / "out")
    with pytest.raises(UsageError, match=r"a\.tif would destroy the input's file .*b\.tif"):
        plan_output_paths([tmp_path / "in"], layout)
    with pytest.raises(UsageError, match="would destroy"):
        plan_output_paths([tmp_path / "in/a.tif"], layout, shared_files=[tmp_path / "out/a.tif"])
    with pytest.raises(UsageError, match="both the input and --out-dir"):
        plan_output_paths([tmp_path / "in"], OutputLayout(tmp_path / "in", "mat"))


@pytest.mark.parametrize("existing_name", ["scene.img", "scene.html", "scene.img.aux.xml"])
@use_worker_thread()
def test_batch_does_not_replace_unrelated_file(tmp_path, existing_name):
    cube = add_gaussian_noise(create_clean_scene(20, 40, 48))
    input_path = save_cube(tmp_path / "scene.hdr", cube)
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    existing_content = bytes(cube.nbytes)  # the size of the output's binary
    (output_directory / existing_name).write_bytes(existing_content)
    (result,) = denoise_files([input_path], OutputLayout(output_directory, report=True), BatchOptions())
    assert result.status == "failed"
    assert "already exists" in result.error
    assert {path.name: path.read_bytes() for path in output_directory.iterdir()} == {existing_name: existing_content}


@use_worker_thread()
def test_batch_completes_partly_committed_outputs(tmp_path):
    input_paths = [save_cube(tmp_path / "scene.hdr", add_gaussian_noise(create_clean_scene(20, 40, 48)))]
    layout = OutputLayout(tmp_path / "out", residual=True, report=True)
    denoise_files(input_paths, layout)
    # Headers are renamed last, so they are what a worker that is killed between its renames leaves out.
    for header_path in layout.directory.glob("*.hdr"):
        header_path.unlink()
    assert [result.status for result in denoise_files(input_paths, layout)] == ["done"]
    assert len(list(layout.directory.iterdir())) == 5


def test_empty_input_directory_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="found no"):
        denoise_files([tmp_path], OutputLayout(tmp_path / "out"))


@pytest.mark.parametrize(
    "invalid_option", [("--format", "png"), ("--dtype", "half"), ("--method", "cdl"), ("--scheduler", "")], ids="=".join
)
def test_invalid_option_is_reported_once(tmp_path, hsiclean, invalid_option):
    save_inputs(tmp_path, "a.hdr", "b.hdr")
    assert hsiclean("batch", "a.hdr", "b.hdr", "--out-dir", "out", *invalid_option, status=2).stderr.count("\n") == 1


def test_killed_worker_fails_only_its_job(tmp_path, hsiclean):
    save_inputs(tmp_path / "in", "a.hdr", "b.hdr", cube=LONG_CUBE)
    save_inputs(tmp_path / "in", "c.hdr", "d.hdr")
    command = [*hsiclean.command, "batch", "in", "--out-dir", "out", "--jobs", "2", "--json"]
    with start_process(command, tmp_path) as batch:
        writer_pids = wait_until(lambda: find_writer_pids(tmp_path / "out"))
        os.kill(min(writer_pids), signal.SIGKILL)
        stdout, stderr = batch.communicate(timeout=TIMEOUT_SECONDS)
    assert batch.returncode == 1
    assert "crashed or was killed" in stderr
    assert "Traceback" not in stderr
    assert sorted(parse_job_statuses(stdout).values()) == ["done", "done", "done", "failed"]
    assert len(list_files(tmp_path / "out")) == 6  # three headers and three binaries


@pytest.mark.parametrize(
    ("send_signal", "signal_number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL)],
    ids=["SIGINT-to-group", "SIGTERM", "SIGKILL"],
)
def test_signal_to_batch_stops_workers_and_leaves_no_files(tmp_path, hsiclean, send_signal, signal_number):
    save_inputs(tmp_path / "in", "a.hdr", "b.hdr", "c.hdr", cube=np.tile(LONG_CUBE, (1, 5, 1)))
    with start_process([*hsiclean.command, "batch", "in", "--out-dir", "out", "--jobs", "2"], tmp_path) as batch:
        wait_until(lambda: find_writer_pids(tmp_path / "out"))
        child_processes = psutil.Process(batch.pid).children()
        send_signal(batch.pid, signal_number)
        _, stderr = batch.communicate(timeout=TIMEOUT_SECONDS)
    if signal_number != signal.SIGKILL:
        assert (batch.returncode, stderr) == (128 + signal_number, "")
    wait_until(lambda: all(map(has_exited, child_processes)))
    assert list_files(tmp_path / "out") == []


def test_local_workers_get_gpus_round_robin():
    with start_local_workers(os.getenv, 3, ["4", "GPU-ab"]) as submit_task:
        futures = [submit_task("CUDA_VISIBLE_DEVICES") for _ in range(3)]
        assert [future.result() for future in futures] == ["4", "GPU-ab", "4"]


@pytest.mark.parametrize(("device", "expected_gpu_ids"), [("auto", ["0", "1"]), ("cpu", [])])
def test_batch_assigns_gpus_unless_device_is_cpu(tmp_path, monkeypatch, device, expected_gpu_ids):
    recorded_gpu_ids = []

    def record_and_start_workers(function, worker_count, gpu_ids):
        recorded_gpu_ids.append(gpu_ids)
        return start_worker_thread(function, worker_count, gpu_ids)

    monkeypatch.setattr(run, "list_visible_gpus", lambda: ["0", "1"])
    monkeypatch.setattr(run, "start_local_workers", record_and_start_workers)
    save_inputs(tmp_path, "a.tif")
    options = BatchOptions(Settings(device=device))
    (result,) = denoise_files([tmp_path / "a.tif"], OutputLayout(tmp_path / "out"), options)
    assert result.status == "done"
    assert recorded_gpu_ids == [expected_gpu_ids]


def test_worker_blocked_in_native_code_is_killed_after_timeout(tmp_path):
    marker_path = tmp_path / "started"
    # A PyDLL call holds the GIL, so no thread of the worker can run.
    blocking_code = f"import ctypes; open({str(marker_path)!r}, 'w').close(); ctypes.PyDLL(None).pause()"
    with start_local_workers(exec, 1, cleanup_timeout=0.1) as submit_task:
        future = submit_task(blocking_code)
        wait_until(marker_path.exists)
    assert isinstance(future.exception(0), BrokenProcessPool)


def test_result_loop_handles_interrupt_that_does_not_wake_blocking_wait():
    """`interrupt_main` only sets a flag, as Ctrl-C does on Windows."""
    pending_future = Future()
    interrupt_timer = threading.Timer(0.1, _thread.interrupt_main)
    timeout_timer = threading.Timer(60, pending_future.cancel)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupt_timer.start()
            timeout_timer.start()
            next(run._iter_job_results(lambda job, options: pending_future, [None], BatchOptions(), 1))
        assert not pending_future.done()
    finally:
        timeout_timer.cancel()
        signal.signal(signal.SIGINT, previous_handler)


def test_dask_batch_survives_killed_worker_and_stops_on_sigterm(tmp_path, hsiclean):
    pytest.importorskip("distributed")
    save_inputs(tmp_path / "in", "a.hdr", "b.hdr", cube=LONG_CUBE)
    save_inputs(tmp_path / "in", "c.hdr")
    (tmp_path / "in/bad.hdr").write_text("ENVI")
    cluster_directory = tmp_path / "cluster"  # relative paths of the batch are invalid here
    cluster_directory.mkdir()
    with start_process([sys.executable, "-c", DASK_SCHEDULER_SCRIPT], cluster_directory) as scheduler:
        address = scheduler.stdout.readline().strip()
        worker_command = [sys.executable, "-c", DASK_WORKER_SCRIPT, address]
        batch_command = [*hsiclean.command, "batch", "in", "--scheduler", address, "--json", "--out-dir"]
        with (
            start_process(worker_command, cluster_directory) as first_worker,
            start_process(worker_command, cluster_directory) as second_worker,
        ):
            assert first_worker.stdout.readline() and second_worker.stdout.readline()
            with start_process([*batch_command, "out"], tmp_path) as batch:
                writer_pids = wait_until(lambda: find_writer_pids(tmp_path / "out"))
                busy_worker = first_worker if first_worker.pid in writer_pids else second_worker
                busy_worker.kill()
                busy_worker.wait()
                stdout, stderr = batch.communicate(timeout=TIMEOUT_SECONDS)
            assert batch.returncode == 1
            assert "Traceback" not in stderr
            statuses = parse_job_statuses(stdout)
            assert statuses.pop("bad.hdr") == "failed"
            assert len(statuses) == 3 and "failed" not in statuses.values()
            assert list_files(tmp_path / "out") == ["a.hdr", "a.img", "b.hdr", "b.img", "c.hdr", "c.img"]
            np.testing.assert_array_equal(load_cube(tmp_path / "out/a.hdr")[0], load_cube(tmp_path / "out/b.hdr")[0])

            (tmp_path / "in/c.hdr").unlink()
            with start_process([*batch_command, "stopped"], tmp_path) as batch:
                (remaining_worker_pid,) = wait_until(lambda: find_writer_pids(tmp_path / "stopped"))
                os.kill(remaining_worker_pid, signal.SIGSTOP)  # so that it cannot finish before the cancellation
                batch.terminate()
                assert "Traceback" not in batch.communicate(timeout=TIMEOUT_SECONDS)[1]
                os.kill(remaining_worker_pid, signal.SIGCONT)
            wait_until(lambda: not find_writer_pids(tmp_path / "stopped"))
            assert list_files(tmp_path / "stopped") == []


def test_unreachable_scheduler_is_reported(tmp_path, hsiclean):
    pytest.importorskip("distributed")
    save_inputs(tmp_path, "a.hdr")
    environment = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.2s"}
    with socket.socket() as bound_socket:  # reserves a port, and does not listen on it
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        process = hsiclean("batch", "a.hdr", "--out-dir", "out", "--scheduler", address, status=1, env=environment)
    assert "cannot connect to a Dask scheduler" in process.stderr
