"""Nested parallel maps on a fixed number of threads.

A worker that only waited for its subtasks would leave a core idle, and could deadlock the pool. Here it runs the tasks
of its own map, and of the maps that those start, until its map is complete. Idle workers run the tasks of any map.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False)
class _MapCall:
    """One call of `Scheduler.map`. A task is the application of `function` to one item."""

    function: Callable[[Any], Any]
    pending_tasks: deque[tuple[int, Any]]  # the index and the item of each task that has not started
    parent: "_MapCall | None"  # the call whose task made this call
    running_task_count: int = 0
    results: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, BaseException] = field(default_factory=dict)

    def is_within(self, ancestor: "_MapCall") -> bool:
        """Return whether this call is `ancestor`, or is nested in it."""
        return self is ancestor or (self.parent is not None and self.parent.is_within(ancestor))


class Scheduler:
    """Runs tasks on `thread_count` worker threads, each of which calls `initializer` when it starts."""

    def __init__(self, thread_count: int, initializer: Callable[[], object]) -> None:
        self._thread_count = thread_count
        self._thread_state = threading.local()  # only a worker has the attribute `current_call`
        self._condition = threading.Condition()
        self._active_calls: list[_MapCall] = []  # the oldest first
        self._is_closed = False
        self._executor = ThreadPoolExecutor(thread_count, initializer=self._initialize_worker, initargs=(initializer,))

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Call `function` in the next idle worker. Raise `CancelledError` after `close`."""
        with self._condition:
            if self._is_closed:
                raise CancelledError
            return self._executor.submit(function, *arguments)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to each item, and return the results in order.

        After an exception, no further task starts, and the exception of the first item that failed is raised.
        """
        if not hasattr(self._thread_state, "current_call"):
            return self.submit(self.map, function, items).result()
        call = _MapCall(function, deque(enumerate(items)), self._thread_state.current_call)
        with self._condition:
            self._active_calls.append(call)
            self._condition.notify_all()
        try:
            # These stay in the executor's queue while all workers are busy, so they must not reference `call`.
            for _ in range(min(len(items), self._thread_count) - 1):
                self.submit(self._run_tasks, None)
        finally:
            self._run_tasks(call)
            with self._condition:
                self._active_calls.remove(call)
        if call.errors:
            try:
                raise call.errors[min(call.errors)]
            finally:
                call.errors.clear()  # each traceback references `call`, and the cycle would keep its arrays alive
        return [call.results[index] for index in range(len(items))]

    def close(self) -> None:
        """Wait for the running tasks. All others raise `CancelledError`, which ends the functions that mapped them."""
        with self._condition:
            self._is_closed = True
        self._executor.shutdown(cancel_futures=True)

    def _initialize_worker(self, initializer: Callable[[], object]) -> None:
        self._thread_state.current_call = None
        initializer()

    def _run_tasks(self, awaited_call: _MapCall | None) -> None:
        """Run the tasks within `awaited_call` until it is complete, or for None, any tasks until none is pending."""
        while task := self._take_task(awaited_call):
            self._run_task(*task)

    def _take_task(self, awaited_call: _MapCall | None) -> tuple[_MapCall, int, Any] | None:
        with self._condition:
            while True:
                for call in self._active_calls:
                    if call.pending_tasks and (awaited_call is None or call.is_within(awaited_call)):
                        call.running_task_count += 1
                        return call, *call.pending_tasks.popleft()
                if awaited_call is None or not awaited_call.running_task_count:
                    return None
                self._condition.wait()

    def _run_task(self, call: _MapCall, index: int, item: Any) -> None:
        enclosing_call, self._thread_state.current_call = self._thread_state.current_call, call
        try:
            if self._is_closed:
                raise CancelledError
            call.results[index] = call.function(item)
        except BaseException as error:
            call.errors[index] = error
        self._thread_state.current_call = enclosing_call
        with self._condition:
            call.running_task_count -= 1
            if call.errors:
                call.pending_tasks.clear()
            if not call.running_task_count and not call.pending_tasks:
                self._condition.notify_all()
