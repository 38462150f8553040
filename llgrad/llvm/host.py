"""What the operating system says about this machine: caches and cores."""

import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

from llgrad.engine.container import core_quotas, read_number, read_text
from llgrad.settings import MAX_THREADS

__all__ = ["CacheSizes", "cache_sizes", "usable_cores"]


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
        if read_text(folder / "type") != "Instruction":
            levels[read_number(folder / "level")] = read_number(folder / "size", "K") << 10
            line = max(line, read_number(folder / "coherency_line_size"))
    return CacheSizes(line, levels.get(1, 0), levels.get(2, 0), levels.get(3, 0))


def usable_cores(root: Path = Path("/")) -> int:
    """How many threads can run at once, given the CPU affinity and the container's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min(cores, MAX_THREADS, *core_quotas(root))


def _sysctl(name: str) -> int:
    value, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return 0 if failed else value.value
