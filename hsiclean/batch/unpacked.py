"""Archives that stay unpacked from the planning of a batch until its end.

A compressed tar file has no index. If each job opened it, the time would be quadratic in the number of its scenes.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from hsiclean.core.urls import Source, Url
from hsiclean.errors import PATH_ALIASES
from hsiclean.io.sources.mirror import Mirror

# No further archive is retained once the temporary directory has less than this fraction of its initial free space.
_MIN_FREE_FRACTION = 0.5


class UnpackedScene(NamedTuple):
    """The location of a scene in an archive that the parent process has unpacked."""

    path: Path
    root: Path  # the directory that stands for the archive
    archive_name: str

    @classmethod
    def locate(cls, source: Source, mirror: Mirror) -> "UnpackedScene":
        """Return the location of `source`, a member of the archive that `mirror` stands for."""
        if isinstance(source, Url) and isinstance(mirror.source, Url):
            member = Path(source.member).relative_to(mirror.source.member)
        else:
            member = Path(str(source)).relative_to(str(mirror.source))
        return cls(mirror.root / member, mirror.root, str(mirror.source))

    @contextmanager
    def use_archive_name(self) -> Iterator[Path]:
        """Yield `path`, and make the messages of this worker process name the archive instead of `root`."""
        PATH_ALIASES[str(self.root)] = self.archive_name
        try:
            yield self.path
        finally:
            PATH_ALIASES.pop(str(self.root), None)


class RetainedArchives(ExitStack):
    """Owns the retained mirrors. It is usable only with workers that share this machine's temporary directory."""

    def __init__(self) -> None:
        super().__init__()
        self._min_free_bytes: float | None = None

    def has_space(self) -> bool:
        """Return whether the next archive may be retained."""
        free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        if self._min_free_bytes is None:
            self._min_free_bytes = _MIN_FREE_FRACTION * free_bytes
        return free_bytes >= self._min_free_bytes
