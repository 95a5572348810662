"""Batches prefetched by forked worker processes, because a GPU consumes them far faster than one core creates them."""

import os
import signal
import warnings
from collections.abc import Iterator
from itertools import count
from typing import Self

from torch.utils.data import DataLoader, Dataset

from hsiclean.errors import HsicleanError, TrainingError
from hsiclean.training.dibd.batches import BatchGenerator
from hsiclean.training.dibd.patches import Patch


class BatchPrefetcher(Dataset):
    """A `DataLoader` with one process per worker of `generator`. Steps must be requested in order."""

    def __init__(self, generator: BatchGenerator) -> None:
        self.generator = generator
        self.stage = ""
        self.batches: Iterator[Patch | Exception] = iter(())

    def get_batch(self, step: int, stage: str) -> Patch:
        """Return the same batch as `BatchGenerator.get_batch`."""
        if stage != self.stage:
            self._stop_workers()
            self.stage = stage  # before the fork, so that the workers inherit it
            self.batches = self._start_workers(step)
        batch = next(self.batches)
        if isinstance(batch, Exception):
            raise batch
        return batch

    def __getitem__(self, step: int) -> Patch | Exception:
        try:
            return self.generator.get_batch(step, self.stage)
        except (HsicleanError, MemoryError) as error:
            return error  # if it were raised, the loader would add a traceback to its message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._stop_workers()
        # PyTorch raises this from a signal handler, so it can occur at any point of the run.
        if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker"):
            raise TrainingError("a data loading process was terminated. Use fewer --threads, with --resume.") from error

    def _start_workers(self, first_step: int) -> Iterator[Patch | Exception]:
        with warnings.catch_warnings(action="ignore"):  # about more workers than cores
            loader = DataLoader(
                self,
                batch_size=None,
                sampler=count(first_step),
                num_workers=self.generator.worker_count,
                # Arrays are sent through a pipe. Tensors would need more of /dev/shm than a container has.
                collate_fn=lambda batch: batch,
                multiprocessing_context="fork",
                worker_init_fn=_install_exit_handlers,
            )
            return iter(loader)

    def _stop_workers(self) -> None:
        self.batches = iter(())  # the loader's iterator terminates its workers when it is released


def _install_exit_handlers(worker_index: int) -> None:
    """Exit with status 0 on a signal to the process group, or PyTorch would report the worker's death as an error."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda *_: os._exit(0))
