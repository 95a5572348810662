"""The thread pool and the partitioning of work."""

import threading
import time
import weakref
from concurrent.futures import CancelledError
from functools import partial

import numpy as np
import pytest

from hsiclean.core.parallel import create_thread_pool, split_evenly

TIMEOUT_SECONDS = 60  # reached only if a test fails


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_nested_map_returns_ordered_results_without_deadlock(thread_count):
    with create_thread_pool(thread_count) as pool:
        results = pool.map(lambda row: pool.map(lambda col: (row, col), range(7)), range(9))
    assert results == [[(row, col) for col in range(7)] for row in range(9)]


def test_nested_map_propagates_exception_to_caller():
    with create_thread_pool(2) as pool, pytest.raises(ZeroDivisionError):
        pool.map(lambda row: pool.map(lambda col: 1 / (row - col), range(3)), range(3))


@pytest.mark.parametrize(("line_count", "samples_per_line"), [(1, 10**7), (3, 10**7), (5, 1), (614, 224)])
def test_split_evenly_covers_every_line_once(line_count, samples_per_line):
    slices = split_evenly(line_count, samples_per_line)
    assert [line for line_slice in slices for line in range(line_count)[line_slice]] == list(range(line_count))
    assert all(line_slice.stop > line_slice.start for line_slice in slices)


def test_map_raises_the_exception_of_the_first_failed_item():
    second_item_failed = threading.Event()

    def raise_error(index):
        if index == 0:
            assert second_item_failed.wait(TIMEOUT_SECONDS)
        second_item_failed.set()
        raise ValueError(index)

    with create_thread_pool(2) as pool, pytest.raises(ValueError, match="0"):
        pool.map(raise_error, range(5))


def test_waiting_worker_runs_the_tasks_of_a_map_nested_in_its_own():
    """Both barriers need both threads, and the second one is reached only through the other thread's map."""
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def run_task(index):
        barrier.wait()
        return pool.map(lambda _: barrier.wait(), range(2)) if index == 1 else []

    with create_thread_pool(2) as pool:
        assert sorted(pool.map(run_task, range(2))[1]) == [0, 1]


@pytest.mark.parametrize(("thread_count", "max_loaded_count"), [(1, 1), (2, 2), (6, 3)])
def test_pipeline_stores_in_order_within_its_thread_and_memory_limits(thread_count, max_loaded_count):
    live_items, live_counts, compute_threads, stored_keys = weakref.WeakValueDictionary(), [], set(), []
    # Each group of items can be computed only if all of them run at once.
    barrier = threading.Barrier(max_loaded_count, timeout=TIMEOUT_SECONDS)

    def load_item(key):
        item = live_items[key] = np.full(3, key)
        live_counts.append(len(live_items))
        return item

    def compute_sum(key, item):
        barrier.wait()
        compute_threads.update(pool.map(lambda _: threading.get_ident(), range(9)))
        return item.sum()

    def store_sum(key, result):
        assert result == 3 * key
        stored_keys.append(key)

    with create_thread_pool(thread_count) as pool:
        pool.run_pipeline(load_item, compute_sum, store_sum, range(12), max_loaded_count)
    assert stored_keys == list(range(12))
    assert max(live_counts) == max_loaded_count
    assert len(compute_threads) <= thread_count


@pytest.mark.parametrize("failed_step", ["load", "compute"])
def test_pipeline_failure_cancels_an_earlier_item_that_would_not_finish(failed_step):
    first_item_started, cancellations = threading.Event(), []

    def fail_second_item(key, step):
        if key == 1 and step == failed_step:
            assert first_item_started.wait(TIMEOUT_SECONDS)
            raise KeyboardInterrupt

    def compute_until_cancelled(key, _):
        fail_second_item(key, "compute")
        first_item_started.set()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with pytest.raises(CancelledError):
            while time.monotonic() < deadline:
                pool.map(abs, range(2))
        cancellations.append(key)

    with pytest.raises(KeyboardInterrupt), create_thread_pool(2) as pool:
        pool.run_pipeline(partial(fail_second_item, step="load"), compute_until_cancelled, print, range(9), 2)
    assert cancellations == [0]
