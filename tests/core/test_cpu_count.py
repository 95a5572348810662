"""The default thread count under a cgroup CPU quota, and the memory limit."""

import os

import pytest

from hsiclean.core.cpu_count import CgroupPaths, read_memory_limit
from hsiclean.core.parallel import count_usable_cores

AFFINITY_CORE_COUNT = 64
V2_MEMBERSHIP = "0::/\n"
V1_MEMBERSHIP = "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n"
V1_PERIOD_FILE = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "quota_files", "expected_core_count"),
    [
        pytest.param(V2_MEMBERSHIP, {"cpu.max": "250000 100000\n"}, 3, id="v2-fractional"),
        pytest.param(V2_MEMBERSHIP, {"cpu.max": "1000 100000\n"}, 1, id="v2-below-one-core"),
        pytest.param(V2_MEMBERSHIP, {"cpu.max": "max 100000\n"}, AFFINITY_CORE_COUNT, id="v2-unlimited"),
        pytest.param(V2_MEMBERSHIP, {"cpu.max": "10000000 100000\n"}, AFFINITY_CORE_COUNT, id="v2-above-affinity"),
        pytest.param(
            "0::/a.slice/job\n",
            {"a.slice/cpu.max": "200000 100000\n", "a.slice/job/cpu.max": "800000 100000\n"},
            2,
            id="v2-parent-limit",
        ),
        pytest.param(V1_MEMBERSHIP, {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", **V1_PERIOD_FILE}, 4, id="v1-limited"),
        pytest.param(
            V1_MEMBERSHIP,
            {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", **V1_PERIOD_FILE},
            AFFINITY_CORE_COUNT,
            id="v1-unlimited",
        ),
        pytest.param(None, {}, AFFINITY_CORE_COUNT, id="no-cgroups"),
    ],
)
def test_count_usable_cores_respects_cgroup_quota(tmp_path, monkeypatch, membership, quota_files, expected_core_count):
    cgroup_paths = CgroupPaths(membership_file=tmp_path / "cgroup", mount_point=tmp_path)
    if membership:
        cgroup_paths.membership_file.write_text(membership)
    for name, text in quota_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(AFFINITY_CORE_COUNT), raising=False)
    assert count_usable_cores(cgroup_paths) == expected_core_count


@pytest.mark.parametrize(
    ("membership", "limit_files", "expected_limit"),
    [
        pytest.param("0::/job\n", {"memory.max": "5000\n", "job/memory.max": "max\n"}, 5000, id="v2-parent-limit"),
        pytest.param("4:memory:/\n", {"memory/memory.limit_in_bytes": "7000\n"}, 7000, id="v1-limited"),
        pytest.param("4:memory:/\n", {"memory/memory.limit_in_bytes": f"{2**63 - 4096}\n"}, 9000, id="v1-unlimited"),
    ],
)
def test_memory_limit_is_the_lowest_of_cgroups_and_physical_memory(
    tmp_path, monkeypatch, membership, limit_files, expected_limit
):
    for name, text in {"cgroup": membership, **limit_files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 9, "SC_PAGE_SIZE": 1000}.get, raising=False)
    assert read_memory_limit(CgroupPaths(tmp_path / "cgroup", tmp_path)) == expected_limit
