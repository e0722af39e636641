"""The default number of threads, on made-up /proc and /sys folders."""

import pytest

from tljax.native.cores import linux_cores

CPU, GROUPS = "sys/devices/system/cpu/cpu", "sys/fs/cgroup"
PAIRED = {f"{CPU}{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)}
# Six cores of two threads, and then four efficiency cores.
HYBRID = {f"{CPU}{i}/topology/thread_siblings_list": f"{i & ~1}-{i | 1}" for i in range(12)}
HYBRID |= {"sys/devices/cpu_atom/cpus": "12-14,15"}
BIG_LITTLE = {f"{CPU}{i}/cpu_capacity": rating for i, rating in enumerate([400] * 12 + [850] * 3 + [1024])}


def version_1(group, quota):
    folder = f"{GROUPS}/cpu,cpuacct{group}"
    return {
        "proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/docker/a:b\n0::/",
        f"{folder}/cpu.cfs_quota_us": quota,
        f"{folder}/cpu.cfs_period_us": 100000,
    }


def version_2(**limits):
    folders = {"top": GROUPS, "parent": f"{GROUPS}/jobs", "own": f"{GROUPS}/jobs/7", "other": f"{GROUPS}/web"}
    files = {f"{folders[name]}/cpu.max": f"{limit} 100000" for name, limit in limits.items()}
    return {"proc/self/cgroup": "0::/jobs/7", **files}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(16), 16),
        (PAIRED, range(16), 8),
        (PAIRED, [0, 8, 1], 2),
        (HYBRID, range(16), 6),
        (HYBRID, [13, 14, 15], 3),
        (BIG_LITTLE, range(16), 4),
        (BIG_LITTLE, range(5), 5),
        (version_2(own=250000, parent="max", other=100000), range(16), 3),
        (version_2(own=400000, parent=200000), range(16), 2),
        (version_2(top=50000), range(16), 1),
        (version_2(own=1200000) | PAIRED, range(16), 8),
        (version_1("/docker/a:b", 300000), range(16), 3),
        (version_1("", 200000), range(16), 2),
        (version_1("", -1), range(16), 16),
    ],
)
def test_physical_performance_cores_within_the_quota(tmp_path, files, allowed, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert linux_cores(tmp_path, set(allowed)) == expected
