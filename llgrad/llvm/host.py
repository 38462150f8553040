"""What the operating system says about this machine: caches, cores and memory."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from llgrad.settings import MAX_THREADS

__all__ = ["CacheSizes", "cache_sizes", "physical_memory", "usable_cores"]


class CacheSizes(NamedTuple):
    """Sizes in bytes of the data caches; 0 where the system doesn't say."""

    line: int
    l1: int
    l2: int
    l3: int


def cache_sizes(root: Path = Path("/")) -> CacheSizes:
    """The caches of the first core."""
    if sys.platform == "darwin":
        names = ("cachelinesize", "l1dcachesize", "l2cachesize", "l3cachesize")
        return CacheSizes(*(_sysctl(f"hw.{name}") for name in names))
    line, levels = 0, {}
    for folder in (root / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if _read(folder / "type") != "Instruction":
            kibibytes = _number(_read(folder / "size").removesuffix("K"))
            levels[_number(_read(folder / "level"))] = kibibytes << 10
            line = max(line, _number(_read(folder / "coherency_line_size")))
    return CacheSizes(line, levels.get(1, 0), levels.get(2, 0), levels.get(3, 0))


def usable_cores(root: Path = Path("/")) -> int:
    """How many threads can run at once, given the CPU affinity and the container's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min(cores, MAX_THREADS, *_quotas(root))


@cache
def physical_memory() -> int:
    """The machine's memory in bytes, or the size of the address space if that is unknown."""
    try:
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        size = 0
    return size if size > 0 else sys.maxsize // 2


def _quotas(root: Path) -> Iterator[int]:
    """The quotas, in cores, of this process's control groups and of those above them."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # In a container the path may not exist, and the mount's root holds the quota.
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            if controllers:  # version 1
                folder = root / "sys/fs/cgroup/cpu" / ancestor
                quota = _read(folder / "cpu.cfs_quota_us")
                period = _read(folder / "cpu.cfs_period_us")
            else:
                folder = root / "sys/fs/cgroup" / ancestor
                quota, _, period = _read(folder / "cpu.max").partition(" ")
            if _number(quota) and _number(period):
                yield math.ceil(int(quota) / int(period))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _sysctl(name: str) -> int:
    value, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return 0 if failed else value.value
