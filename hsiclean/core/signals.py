"""Signal handling that unwinds the stack, so that an interrupted command removes its temporary files."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# A shell reports a process that a signal terminated with this exit status plus the signal number.
SIGNAL_EXIT_STATUS_BASE = 128
# Set when a signal has raised `SystemExit` in the main thread, so that other threads can stop waiting for a server.
EXIT_REQUESTED = threading.Event()


def _get_available_signals(*signal_names: str) -> list[signal.Signals]:
    """Return those of the named signals that this platform defines."""
    return [signal.Signals[name] for name in signal_names if name in signal.Signals.__members__]


@contextmanager
def exit_on_signals(*signal_names: str) -> Iterator[None]:
    """Raise `SystemExit` in the block when one of the named signals arrives. Use it in the main thread only.

    The exit status is 128 plus the number of the first signal. Further signals are ignored while the exception is
    being handled, so that they cannot interrupt the cleanup. If a finalizer or a library discards the exception, the
    block runs until it ends or until the next signal arrives, and then exits with the same status.
    """
    exit_status: int | None = None
    EXIT_REQUESTED.clear()

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal exit_status
        if exit_status is None:
            exit_status = SIGNAL_EXIT_STATUS_BASE + signal_number
            EXIT_REQUESTED.set()
        elif sys.exception() is not None:
            return
        raise SystemExit(exit_status)

    # A signal that the parent process ignores, as nohup does, stays ignored.
    previous_handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in _get_available_signals(*signal_names)
        if signal.getsignal(signal_number) != signal.SIG_IGN
    }
    try:
        for signal_number in previous_handlers:
            signal.signal(signal_number, handle_signal)
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        # A library may have replaced the exception: an extension module that is loading turns it into an ImportError.
        if exit_status is not None:
            raise SystemExit(exit_status)


@contextmanager
def block_signals(*signal_names: str) -> Iterator[None]:
    """Defer the named signals until the block ends. Processes started in the block inherit the signal mask.

    This has no effect on Windows, which has no signal masks.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _get_available_signals(*signal_names))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
