"""The interface to a server, and the concurrent execution of its requests."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from hsiclean.core import signals
from hsiclean.core.urls import Url
from hsiclean.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_CONCURRENT_REQUESTS = 8
_POLL_INTERVAL_SECONDS = 0.2  # bounds the latency of Ctrl-C


class UnavailableError(InputError):
    """The server refuses a URL. Without the permission to list a bucket, a missing object is reported as forbidden."""


class NotFoundError(UnavailableError):
    """The server reports that no file exists at a URL."""


class FileInfo(NamedTuple):
    """What one request tells about a remote file."""

    size: int | None  # in bytes; None if the server does not support byte ranges
    first_bytes: bytes = b""  # only over HTTP, where a server may answer any path with the same content


class Transport(ABC):
    """A client for one kind of server. Any thread may call it. Every failure raises `InputError`."""

    @abstractmethod
    def get_info(self, url: Url) -> FileInfo:
        """Return the size of a file, or raise `UnavailableError`."""

    @abstractmethod
    def read(self, url: Url, byte_range: range | None = None) -> bytes:
        """Return exactly the bytes in `byte_range`, or the complete file."""

    def download(self, url: Url, path: Path) -> None:
        """Write the complete file to `path`. It is called only for a file whose `FileInfo` has no size."""
        raise NotImplementedError

    def list_files(self, url: Url) -> dict[str, int]:
        """Return the size of each file under a directory, by relative path. HTTP has no listing, and returns none."""
        return {}

    def list_names(self, url: Url) -> list[str]:
        """Return the names of the files and subdirectories of a directory."""
        return []


def run_requests(send_request: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Call `send_request` for each of `items` concurrently, and return the results in order, or raise the first error.

    The threads are daemons, and are abandoned after an error or a signal. An executor would wait for a stalled request.
    """
    queued_items = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[Exception] = []
    is_finished = threading.Event()

    def process_queue() -> None:
        while True:
            try:
                index, item = queued_items.popleft()
            except IndexError:
                return
            try:
                results[index] = send_request(item)
            except Exception as error:
                errors.append(error)
            if errors or len(results) == len(items):
                queued_items.clear()
                is_finished.set()

    try:
        for _ in range(min(len(items), MAX_CONCURRENT_REQUESTS)):
            threading.Thread(target=process_queue, daemon=True).start()
        while items and not is_finished.wait(_POLL_INTERVAL_SECONDS):
            if signals.EXIT_REQUESTED.is_set():  # a signal raises an exception only in the main thread
                raise InputError("the transfer was interrupted.")
    finally:
        queued_items.clear()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]


def run_request(send_request: Callable[[Url], Result], url: Url) -> Result:
    """Return `send_request(url)`, which a signal can interrupt in any thread."""
    return run_requests(send_request, [url])[0]
