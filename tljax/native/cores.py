"""How many threads a product should have.

They finish together, so a slow core holds up the rest, and two threads on a core share its multipliers.
"""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# An Arm core with less than this share of the fastest one's capacity is an efficiency core.
_LEAST_CAPACITY = 0.6


def usable_cores() -> int:
    """The physical performance cores within the process's affinity and cgroup quota."""
    if sys.platform == "linux":
        return linux_cores(Path("/"), os.sched_getaffinity(0))
    counts = map(_sysctl, ("hw.perflevel0.physicalcpu", "hw.physicalcpu")) if sys.platform == "darwin" else ()
    return next(filter(None, counts), os.cpu_count() or 1)


def linux_cores(root: Path, allowed: set[int]) -> int:
    def setting(cpu: int, name: str) -> str:
        return _read(root / f"sys/devices/system/cpu/cpu{cpu}" / name)

    # Intel lists its efficiency cores, and Arm rates every core.
    cpus = allowed - _numbers(_read(root / "sys/devices/cpu_atom/cpus")) or allowed
    capacities = {cpu: int(setting(cpu, "cpu_capacity") or 0) for cpu in cpus}
    fast = [cpu for cpu in cpus if capacities[cpu] >= _LEAST_CAPACITY * max(capacities.values())]
    cores = {setting(cpu, "topology/thread_siblings_list") or str(cpu) for cpu in fast}
    return min([len(cores), *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of the process's cgroup and of each one above it, in version 2 or 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own group at the top, under the host's name for it.
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / own for own in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            with contextlib.suppress(ValueError):  # There is no such file, or it says "max".
                quota, period = map(int, " ".join(_read(folder / file) for file in files).split())
                if quota > 0:
                    yield quota / period


def _numbers(ranges: str) -> set[int]:
    """Those of a list such as "0-3,8"."""
    ends = (part.split("-") for part in ranges.split(",") if part)
    return {number for own in ends for number in range(int(own[0]), int(own[-1]) + 1)}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _sysctl(name: str) -> int:
    """Zero for a name that this macOS lacks."""
    value, size = ctypes.c_int32(), ctypes.c_size_t(4)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value
