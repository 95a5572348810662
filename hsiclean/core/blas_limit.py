"""A limit of one BLAS thread that overlapping calls in several threads share.

Some BLAS libraries have one thread count for the process, and others one for each calling thread. With the first kind,
a call that starts during another would save that call's limit as the original count, and restore it at the end.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")


class _ProcessWideLimit:
    """A reference-counted limit. It is set in a temporary thread, so that it affects only process-wide counts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._limited_paths: set[str] = set()
        self._restore_stack = ExitStack()

    @contextmanager
    def acquire(self, controller: ThreadpoolController) -> Iterator[None]:
        """Limit the libraries of `controller` until the last overlapping context exits."""
        with self._lock:
            # A library can be loaded while the limit is held.
            new_paths = [
                path for library in controller.info() if (path := library["filepath"]) not in self._limited_paths
            ]
            if new_paths:
                limiter = _call_in_new_thread(lambda: controller.select(filepath=new_paths).limit(limits=1))
                self._restore_stack.callback(_call_in_new_thread, limiter.restore_original_limits)
                self._limited_paths.update(new_paths)
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._limited_paths.clear()
                    self._restore_stack.close()


def _call_in_new_thread(function: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


_process_wide_limit = _ProcessWideLimit()


@contextmanager
def limit_blas_threads() -> Iterator[Callable[[], object]]:
    """Make BLAS single-threaded for the calling thread, and restore its thread count afterwards.

    The yielded function applies the limit to another thread, which must end before the block does.
    """
    # Libraries are found by a C callback, which in the main thread would discard a signal handler's exception.
    controller = _call_in_new_thread(ThreadpoolController).select(user_api="blas")
    with _process_wide_limit.acquire(controller), controller.limit(limits=1):
        yield partial(controller.limit, limits=1)
