"""Execution of jobs on a Dask cluster whose workers share this machine's file system."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from hsiclean.batch.jobs import BatchOptions, Job, JobResult, run_job
from hsiclean.errors import HsicleanError, UsageError, require_extra


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Callable[[Job, BatchOptions], Future[JobResult]]]:
    """Yield a function that submits a job to the scheduler at `address`. On exit, unfinished jobs are cancelled."""
    if not address.strip():  # with an empty address, Dask would start a local cluster
        raise UsageError("--scheduler requires an address, such as tcp://HOST:8786.")
    require_extra("dask", "distributed")
    from distributed import Client

    # Dask logs tracebacks for failures that the job results already report.
    for logger_name in ("distributed", "distributed.client"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    try:
        client = Client(address, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise UsageError(f"--scheduler {address!r} is not a valid Dask scheduler address: {error}.") from None
    except OSError:
        raise HsicleanError(
            f"cannot connect to a Dask scheduler at {address}. Start one, or check the address."
        ) from None
    executor = client.get_executor(pure=False)

    def submit_job(job: Job, options: BatchOptions) -> Future[JobResult]:
        if client.status != "running":
            raise HsicleanError(
                f"lost the connection to the Dask scheduler at {address}. Run the same command again to resume."
            )
        return executor.submit(_run_cancellable_job, job, options)

    try:
        yield submit_job
    finally:
        client.close()


def _run_cancellable_job(job: Job, options: BatchOptions) -> JobResult:
    """Run `job` on a Dask worker. Dask only marks a running task as cancelled, so the progress callback polls that."""
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def raise_if_cancelled(fraction_done: float) -> None:
        if task.state == "cancelled":
            raise HsicleanError("the batch was cancelled.")

    return run_job(job, options, raise_if_cancelled)
