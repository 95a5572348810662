"""Messages, logging and progress bars, which all go to stderr."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from hsiclean.core.formatting import sanitize_text
from hsiclean.errors import redact_urls

_PROGRESS_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
# Keeps the bar below its total, which a sum of progress fractions can exceed by rounding.
_MAX_DISPLAYED_FRACTION = 0.9999


def reopen_closed_streams() -> None:
    """Open the null device for each standard stream that the parent process closed.

    Python sets such a stream to None. An output file would also get its descriptor, and libraries would log into it.
    """
    for stream_name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, stream_name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # the lowest free descriptor, which is that of the stream
            os.set_inheritable(descriptor, True)
            setattr(sys, stream_name, os.fdopen(descriptor, mode, encoding="utf-8", errors="backslashreplace"))


def print_message(message: str) -> None:
    """Print one line to stderr. Control characters are escaped, because messages quote file names and headers."""
    try:
        print(sanitize_text(redact_urls(message)), file=sys.stderr, flush=True)
    except OSError:  # a full disk or a closed pipe on stderr must not abort the command
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), sys.stderr.fileno())


def enable_verbose_logging() -> None:
    """Send the package's log of estimated parameters and processing steps to stderr."""
    import logging

    logging.basicConfig(format="%(relativeCreated)6d ms  %(message)s")
    logging.getLogger("hsiclean").setLevel(logging.INFO)


@contextmanager
def open_progress_bar(label: str, quiet: bool) -> Iterator[Callable[..., None]]:
    """Yield a callback that takes the fraction done and optionally a mapping of metrics, of which it shows the last.

    The bar is drawn only if stderr is a terminal and `quiet` is False.
    """
    if quiet or not sys.stderr.isatty():
        yield lambda *_: None
        return
    from tqdm import tqdm

    with tqdm(total=1.0, desc=sanitize_text(label), bar_format=_PROGRESS_BAR_FORMAT, leave=False, miniters=0) as bar:

        def update_progress(fraction_done: float, metrics: Mapping[str, object] | None = None) -> None:
            if metrics:
                last_metric_name = list(metrics)[-1]
                bar.set_postfix({last_metric_name: metrics[last_metric_name]}, refresh=False)
            increment = min(fraction_done, _MAX_DISPLAYED_FRACTION) - bar.n
            bar.update(max(increment, 0))

        yield update_progress
