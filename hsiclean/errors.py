"""The exceptions for expected failures. Only the command line converts one to a message and an exit status."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager

# Native libraries do not raise MemoryError. These are fragments of the messages with which ONNX Runtime, PyTorch,
# CUDA, the C++ runtime and the operating system report a failed allocation.
_ALLOCATION_FAILURE_MESSAGES = (
    "failed to allocate memory",
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "status_alloc_failed",
    "bad_alloc",
    "bad allocation",
    "failed to map segment",
    "can't start new thread",
)
TILE_MEMORY_REMEDY = "Use a smaller --tile, or fewer --threads."
# A URL's user info ends at the last "@" before the path. Unless a port follows its ":", it may also contain a "/", "?"
# or "#" that is not percent-encoded, as secret keys do.
USER_INFO_REGEX = r"(?:[^/?#:@\[\s]*:(?!\d*[/?#])[^@\s]*@)?(?:[^/?#\s]*@)?"
# These also match in a `Path`, which has collapsed the "//".
_SCHEME_AND_USER_INFO_REGEX = rf"(\w\w:[/\\]+){USER_INFO_REGEX}"
_QUERY_REGEX = r"(\w\w:[/\\][^\s?#]*|/vsi\w+)[?#](\S*[^\s).,:'])?"
# For each temporary directory that stands for an archive or a URL, the name that messages show instead.
PATH_ALIASES: dict[str, str] = {}


def redact_urls(text: str) -> str:
    """Remove the user info and the query of each URL in `text`."""
    return re.sub(_QUERY_REGEX, r"\1", re.sub(_SCHEME_AND_USER_INFO_REGEX, r"\1", text))


def replace_path_aliases(message: str) -> str:
    """Apply `PATH_ALIASES`, the latest first, because a nested archive's name can contain an earlier directory."""
    for directory, name in reversed(PATH_ALIASES.copy().items()):
        message = message.replace(directory, name)
    return message


class HsicleanError(Exception):
    """The base class of expected failures. The message names the cause and, where there is one, the remedy.

    It contains neither the credentials of a URL nor the temporary path that stands for an archive or a URL.
    """

    def __init__(self, message: str) -> None:
        super().__init__(redact_urls(replace_path_aliases(message)))


class UsageError(HsicleanError, ValueError):
    """An argument or setting is invalid, regardless of the contents of the files."""


class InputError(HsicleanError):
    """An input is missing, corrupt or ambiguous, or exceeds a limit."""


class OutputError(HsicleanError):
    """An output cannot be written completely, or would destroy another file."""


class ModelError(HsicleanError):
    """A model, model card or checkpoint cannot be used."""


class DeviceError(HsicleanError):
    """The requested device cannot run the model."""


class TrainingError(HsicleanError):
    """Training cannot start or continue."""


class OutOfMemoryError(HsicleanError, MemoryError):
    """The host or the GPU has insufficient memory."""


class MissingExtraError(HsicleanError, ImportError):
    """An optional dependency is not installed."""


def require_extra(extra: str, *module_names: str) -> None:
    """Raise `MissingExtraError`, with the command that installs `extra`, unless all `module_names` are installed."""
    for module_name in module_names:
        if importlib.util.find_spec(module_name) is None:
            raise MissingExtraError(
                f"this operation requires {module_name}, which is not installed. In hsiclean's source directory, run: "
                f'pip install ".[{extra}]"'
            )


@contextmanager
def convert_memory_errors(remedy: str = "Free memory, or use fewer --threads.") -> Iterator[None]:
    """Convert an allocation failure of any library to an `OutOfMemoryError` whose message ends with `remedy`."""
    try:
        yield
    except HsicleanError:
        raise
    except Exception as error:
        if _is_allocation_failure(error):
            raise OutOfMemoryError(f"out of memory. {remedy}") from error
        raise


def _is_allocation_failure(error: Exception) -> bool:
    if isinstance(error, MemoryError):
        return True
    message = str(error).lower()
    return any(fragment in message for fragment in _ALLOCATION_FAILURE_MESSAGES)


def get_first_line(error: Exception | str) -> str:
    """Return the first line of a library's error message, or the name of its type if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
