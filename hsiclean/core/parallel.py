"""The thread pool for computation, and the partitioning of work into chunks.

NumPy and the inference engines release the GIL, and each runs single-threaded inside a task.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from hsiclean.core.allocator import raise_mmap_threshold
from hsiclean.core.blas_limit import limit_blas_threads
from hsiclean.core.cpu_count import SYSTEM_CGROUP_PATHS, CgroupPaths, read_cpu_quota
from hsiclean.core.scheduler import Scheduler
from hsiclean.settings import DEFAULT_BLOCK_SIZES

Key = TypeVar("Key")
Item = TypeVar("Item")
Result = TypeVar("Result")

# Work smaller than a chunk is still split, into at most this many tasks of at least this many samples. Empirical.
MAX_EVEN_SPLITS = 4
MIN_SAMPLES_PER_SPLIT = 30_000


def count_usable_cores(cgroup_paths: CgroupPaths = SYSTEM_CGROUP_PATHS) -> int:
    """Return the number of cores that the CPU affinity and the cgroup quota allow this process to use."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = read_cpu_quota(cgroup_paths)
    return core_count if quota is None else min(core_count, quota)


class ThreadPool:
    """Order-preserving parallel maps. Without a `scheduler`, all tasks run in the calling thread."""

    def __init__(
        self,
        scheduler: Scheduler | None = None,
        thread_count: int = 1,
        chunk_samples: int = DEFAULT_BLOCK_SIZES.chunk_samples,
    ) -> None:
        self._scheduler = scheduler
        self.thread_count = thread_count
        self.chunk_samples = chunk_samples

    def split_into_chunks(self, line_count: int, samples_per_line: int, multiple: int = 1) -> list[slice]:
        """Call the module's `split_into_chunks` with this pool's `chunk_samples`."""
        return split_into_chunks(line_count, samples_per_line, multiple, self.chunk_samples)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply `function` to each item, and return the results in order. Calls may be nested."""
        items = list(items)
        if self._scheduler is None or len(items) < 2:
            return list(map(function, items))
        return self._scheduler.map(function, items)

    def run_pipeline(
        self,
        load: Callable[[Key], Item],
        compute: Callable[[Key, Item], Result],
        store: Callable[[Key, Result], None],
        keys: Iterable[Key],
        max_loaded_count: int,
    ) -> None:
        """Load, compute and store the item of each key, with several computations at once.

        Parameters
        ----------
        load, store : run in the calling thread, which must not be one of the pool's, in the order of `keys`.
        compute : runs in the pool, and may call its maps. An exception is raised without waiting for earlier items.
        keys : the first argument of the three functions.
        max_loaded_count : upper bound on the items that are loaded and not yet stored. It is 1 without a scheduler.
        """
        if self._scheduler is None:
            for key in keys:
                store(key, compute(key, load(key)))
            return
        futures: deque[Future[Result]] = deque()
        loaded_keys: deque[Key] = deque()
        # No variable references an item or a result, so each is freed before the next item is loaded.
        for key in keys:
            if len(futures) == max_loaded_count:
                store(loaded_keys.popleft(), _pop_first_result(futures))
            loaded_keys.append(key)
            futures.append(self._scheduler.submit(compute, key, load(key)))
        for key in loaded_keys:
            store(key, _pop_first_result(futures))

    def run_all(self, *tasks: Callable[[], Any]) -> list[Any]:
        """Call each task without arguments, and return the results in order."""
        return self.map(lambda task: task(), tasks)

    def map_concatenate(
        self, function: Callable[[slice], Sequence[np.ndarray]], slices: list[slice]
    ) -> list[np.ndarray]:
        """Apply `function` to each slice, and concatenate its outputs.

        Parameters
        ----------
        function : returns a sequence of N arrays, whose shapes may depend on the slice in the first axis only.
        slices : the arguments of `function`.

        Returns
        -------
        N arrays: each output of `function`, concatenated along its first axis in the order of `slices`.
        """
        return [np.concatenate(arrays) for arrays in zip(*self.map(function, slices), strict=True)]

    def map_bands(self, function: Callable[..., Sequence[np.ndarray]], *arrays: np.ndarray) -> list[np.ndarray]:
        """Return `function(*arrays)`, computed on groups of the first axis, which its arguments and results share."""
        slices = split_evenly(len(arrays[0]), arrays[0][0].size)
        return self.map_concatenate(lambda bands: function(*(array[bands] for array in arrays)), slices)

    def map_sum(self, function: Callable[[Item], Sequence[np.ndarray]], items: Iterable[Item]) -> list[np.ndarray]:
        """Apply `function` to each item, and sum its outputs.

        Parameters
        ----------
        function : returns a sequence of N arrays, whose shapes do not depend on the item.
        items : the arguments of `function`.

        Returns
        -------
        N float64 arrays: each output of `function`, summed over `items` in an order independent of the thread count.
        """
        return [np.array(arrays).sum(0, np.float64) for arrays in zip(*self.map(function, items), strict=True)]


def _pop_first_result(futures: deque[Future[Result]]) -> Result:
    """Remove the first of `futures` and return its result. Raise the exception of any that fails meanwhile."""
    incomplete_futures = set(futures)
    while futures[0] in incomplete_futures:
        complete_futures, incomplete_futures = wait(incomplete_futures, return_when=FIRST_COMPLETED)
        for future in filter(complete_futures.__contains__, futures):
            future.result()
    return futures.popleft().result()


@contextmanager
def create_thread_pool(
    thread_count: int | None, chunk_samples: int = DEFAULT_BLOCK_SIZES.chunk_samples
) -> Iterator[ThreadPool]:
    """Yield a pool of `thread_count` threads, or one per usable core for None. BLAS is single-threaded meanwhile.

    If the block raises an exception, the running tasks are completed and all others are cancelled.
    """
    raise_mmap_threshold()
    thread_count = thread_count or count_usable_cores()
    with limit_blas_threads() as limit_worker_blas_threads:
        if thread_count == 1:
            yield ThreadPool(chunk_samples=chunk_samples)
            return
        with closing(Scheduler(thread_count, limit_worker_blas_threads)) as scheduler:
            yield ThreadPool(scheduler, thread_count, chunk_samples)


def split_into_chunks(
    line_count: int, samples_per_line: int, multiple: int = 1, chunk_samples: int = DEFAULT_BLOCK_SIZES.chunk_samples
) -> list[slice]:
    """Partition `line_count` lines into slices of about `chunk_samples` samples, aligned to `multiple` lines."""
    samples_per_group = max(samples_per_line * multiple, 1)
    lines_per_chunk = max(chunk_samples // samples_per_group, 1) * multiple
    return [slice(start, min(start + lines_per_chunk, line_count)) for start in range(0, line_count, lines_per_chunk)]


def split_evenly(line_count: int, samples_per_line: int) -> list[slice]:
    """Partition `line_count` lines into a few near-equal slices, for work that is too small for `split_into_chunks`.

    The slices do not depend on the thread count, so neither do the results computed from them.
    """
    max_splits_by_size = line_count * samples_per_line // MIN_SAMPLES_PER_SPLIT
    split_count = max(min(max_splits_by_size, MAX_EVEN_SPLITS, line_count), 1)
    boundaries = [index * line_count // split_count for index in range(split_count + 1)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]
