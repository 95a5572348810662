"""Process-wide settings that overlapping calls in several threads share."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class ReferenceCountedContext:
    """A process-wide context manager that the first thread enters and the last thread exits."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[None]]) -> None:
        self._create_context = create_context
        self._exit_stack = ExitStack()
        self._lock = threading.Lock()
        self._reference_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._exit_stack.enter_context(self._create_context())
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._exit_stack.close()
