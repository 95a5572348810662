"""Execution of jobs in worker processes on this machine.

Each worker is a separate `ProcessPoolExecutor` with one process. In a shared executor, including loky's, a crash fails
every running job without identifying the cause, and `multiprocessing.Pool` waits indefinitely for the lost job. An
executor cannot ask a running task to clean up and stop, so each worker monitors a shutdown pipe, which closes when the
parent process stops the batch or is killed.
"""

import _thread
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from hsiclean.core.allocator import configure_allocator
from hsiclean.core.signals import block_signals, exit_on_signals
from hsiclean.denoisers.gpus import VISIBLE_DEVICES_VARIABLE

Result = TypeVar("Result")

# How long a worker may take to remove its temporary files after a shutdown, before it is terminated. Empirical.
CLEANUP_TIMEOUT_SECONDS = 10
# How long an idle worker waits for its executor's shutdown, before it terminates itself.
NORMAL_EXIT_TIMEOUT_SECONDS = 2

_task_lock = threading.Lock()  # held in a worker process while it runs a task


@contextmanager
def start_local_workers(
    function: Callable[..., Result],
    worker_count: int,
    gpu_ids: Sequence[str] = (),
    cleanup_timeout: float = CLEANUP_TIMEOUT_SECONDS,
) -> Iterator[Callable[..., Future[Result]]]:
    """Yield a function that submits its arguments to `function` in an idle worker. One must be idle at each call.

    Parameters
    ----------
    function : the picklable function that the workers run.
    worker_count : the number of worker processes. Each is spawned when it gets its first task.
    gpu_ids : the GPUs to assign to the workers, round-robin.
    cleanup_timeout : the number of seconds that a running task has to stop on exit, before its process is killed.
    """
    shutdown_reader, shutdown_writer = multiprocessing.Pipe(duplex=False)
    workers = [
        _WorkerProcess(shutdown_reader, gpu_ids[index % len(gpu_ids)] if gpu_ids else None, cleanup_timeout)
        for index in range(worker_count)
    ]

    def submit_task(*arguments: object) -> Future[Result]:
        idle_worker = next(worker for worker in workers if worker.is_idle)
        return idle_worker.submit(function, *arguments)

    try:
        yield submit_task
    finally:
        shutdown_writer.close()
        wait([worker.task for worker in workers if worker.task], cleanup_timeout)
        for worker in workers:
            worker.close()
        shutdown_reader.close()


class _WorkerProcess:
    """A process that runs one task at a time, and is replaced if it crashes."""

    def __init__(self, shutdown_pipe: Connection, gpu_id: str | None, cleanup_timeout: float) -> None:
        self._initializer_arguments = (shutdown_pipe, gpu_id, cleanup_timeout)
        self._executor: ProcessPoolExecutor | None = None
        self.task: Future[Any] | None = None  # the most recent one

    @property
    def is_idle(self) -> bool:
        return self.task is None or self.task.done()

    def submit(self, function: Callable[..., Result], *arguments: object) -> Future[Result]:
        try:
            executor = self._executor or self._start_executor()
            self.task = executor.submit(_run_interruptible_task, function, *arguments)
        except BrokenProcessPool:
            self.close()
            self.task = self._start_executor().submit(_run_interruptible_task, function, *arguments)
        return self.task

    def close(self) -> None:
        if self._executor is None:
            return
        # A task that is still running is blocked in native code, where the process cannot react to the shutdown pipe.
        if not self.is_idle and self._pid_future.done():
            with suppress(OSError, BrokenProcessPool):
                os.kill(self._pid_future.result(), getattr(signal, "SIGKILL", signal.SIGTERM))
        self._executor.shutdown()

    def _start_executor(self) -> ProcessPoolExecutor:
        context = multiprocessing.get_context("spawn")  # forking is unsafe with threads and with CUDA
        self._executor = ProcessPoolExecutor(1, context, _initialize_worker, self._initializer_arguments)
        # A terminal sends these to its entire process group. The worker inherits the signal mask, so it prints no
        # traceback even during start-up.
        with block_signals("SIGINT", "SIGHUP"):
            self._pid_future = self._executor.submit(os.getpid)
        return self._executor


def _initialize_worker(shutdown_pipe: Connection, gpu_id: str | None, cleanup_timeout: float) -> None:
    configure_allocator()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if gpu_id is not None:
        os.environ[VISIBLE_DEVICES_VARIABLE] = gpu_id
    threading.Thread(target=_exit_on_shutdown, args=[shutdown_pipe, cleanup_timeout], daemon=True).start()


def _exit_on_shutdown(shutdown_pipe: Connection, cleanup_timeout: float) -> None:
    """Wait until `shutdown_pipe` closes, interrupt any running task, and terminate this worker process."""
    with suppress(EOFError, OSError):
        shutdown_pipe.recv_bytes()
    if not _task_lock.acquire(blocking=False):
        _thread.interrupt_main(signal.SIGTERM)  # on Windows, a real signal would terminate without cleanup
        _task_lock.acquire(timeout=cleanup_timeout)
    # If the parent is alive, it ends the main thread, whose own finalizers must not be cut short.
    threading.main_thread().join(NORMAL_EXIT_TIMEOUT_SECONDS)
    # Release the named semaphores, such as that of Zarr's Blosc codec. The resource tracker would warn about them.
    multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]
    os._exit(1)


def _run_interruptible_task(function: Callable[..., Result], *arguments: object) -> Result:
    with exit_on_signals("SIGTERM"), _task_lock:
        return function(*arguments)
