"""The CPU quota and the memory limit of Linux control groups (cgroups), as set by Docker, Kubernetes, Slurm or systemd.

joblib and loky read the quota too, but importing either adds about 0.1 s to every run.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# For cgroup v2 and cgroup v1. Concatenated, the files of each version contain the quota and then its period.
_QUOTA_FILE_NAMES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_MEMORY_LIMIT_FILE_NAMES = ("memory.max", "memory.limit_in_bytes")


class CgroupPaths(NamedTuple):
    """The locations at which the kernel exposes control groups."""

    membership_file: Path  # lists the groups of this process
    mount_point: Path


SYSTEM_CGROUP_PATHS = CgroupPaths(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))


def read_cpu_quota(cgroup_paths: CgroupPaths) -> int | None:
    """Return the lowest CPU quota that applies to this process, rounded up to whole cores, or None if there is none."""
    core_limits = []
    for directory in _iter_cgroup_directories(cgroup_paths, "cpu"):
        for file_names in _QUOTA_FILE_NAMES:
            # A group without a limit has no such file, or a quota of "max" or -1.
            with suppress(OSError, ValueError):
                text = " ".join((directory / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    core_limits.append(math.ceil(quota / period))
    return min(core_limits, default=None)


def read_memory_limit(cgroup_paths: CgroupPaths = SYSTEM_CGROUP_PATHS) -> int | None:
    """Return the lowest of the physical memory and this process's cgroup limits, in bytes, or None if unknown."""
    limits = []
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for directory in _iter_cgroup_directories(cgroup_paths, "memory"):
        for file_name in _MEMORY_LIMIT_FILE_NAMES:
            # A group without a limit has no such file, or a limit of "max" or about 2**63.
            with suppress(OSError, ValueError):
                limits.append(int((directory / file_name).read_text()))
    return min(limits, default=None)


def _iter_cgroup_directories(cgroup_paths: CgroupPaths, controller: str) -> Iterator[Path]:
    """Yield the directories of this process's groups for `controller`, and of their ancestors, whose limits also apply.

    In a container, the process's own group may be mounted as the root.
    """
    with suppress(OSError, ValueError):
        for line in cgroup_paths.membership_file.read_text().splitlines():
            _, controllers, group_name = line.split(":", 2)
            is_cgroup_v2 = not controllers
            if is_cgroup_v2 or controller in controllers.split(","):
                group_path = Path(group_name.lstrip("/"))
                for relative_path in (group_path, *group_path.parents):
                    yield cgroup_paths.mount_point / controllers / relative_path
