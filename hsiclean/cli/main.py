"""The entry point of the `hsiclean` command, which converts expected failures to a message and an exit status."""

import gc
import os
import signal
import sys

from hsiclean.cli.terminal import print_message, reopen_closed_streams
from hsiclean.core.allocator import configure_allocator
from hsiclean.core.signals import exit_on_signals
from hsiclean.errors import HsicleanError, UsageError, convert_memory_errors

# The number of allocations between garbage collections. Importing the libraries allocates a few times this many
# objects and creates little garbage, so Python's default threshold only slows the start-up.
GC_ALLOCATION_THRESHOLD = 50_000
FAILURE_EXIT_STATUS = 1
USAGE_EXIT_STATUS = 2


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    # Outside `exit_on_signals` there is nothing to clean up, so Ctrl-C terminates the process without a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    reopen_closed_streams()
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    configure_allocator()
    # The pipeline has its own thread pool. Otherwise OpenBLAS would start busy-waiting threads when NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        with exit_on_signals("SIGINT", "SIGTERM", "SIGHUP"), convert_memory_errors():
            from hsiclean.cli.app import app  # inside the block, so that the signal handlers cover the imports

            app(prog_name="hsiclean")
    except (HsicleanError, OSError) as error:
        print_message(f"error: {error}")
        sys.exit(USAGE_EXIT_STATUS if isinstance(error, UsageError) else FAILURE_EXIT_STATUS)
    finally:
        gc.freeze()  # exempts all objects from the garbage collection at interpreter shutdown
