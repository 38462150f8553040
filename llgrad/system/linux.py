"""Linux, with the limits of the process's control groups."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from llgrad.system.base import CacheSizes, function_address
from llgrad.system.posix import Posix

_PLACEMENT = ("sched_getcpu", "pthread_getaffinity_np", "pthread_setaffinity_np")
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18  # on x86-64


class Linux(Posix):
    has_huge_pages = hasattr(mmap, "MADV_HUGEPAGE")

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def cache_sizes(self) -> CacheSizes:
        line, levels = 0, {}
        for folder in (self._root / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
            if _read_text(folder / "type") != "Instruction":
                levels[_read_number(folder / "level")] = _read_number(folder / "size", "K") << 10
                line = max(line, _read_number(folder / "coherency_line_size"))
        return CacheSizes(line, levels.get(1, 0), levels.get(2, 0), levels.get(3, 0))

    def allow_matrix_tiles(self) -> bool:
        # Linux refuses before 5.16, or if a signal stack is too small to hold the registers.
        request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
        return sys.platform == "linux" and not self._libc.syscall(*request)

    def _core_limits(self) -> Iterator[int]:
        has_affinity = hasattr(os, "sched_getaffinity")
        yield len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 0
        for folder in self._groups("cpu"):
            quota, _, period = _read_text(folder / "cpu.max").partition(" ")
            quota = quota or _read_text(folder / "cpu.cfs_quota_us")
            period = period or _read_text(folder / "cpu.cfs_period_us")
            if quota.isdecimal() and period.isdecimal() and int(period):
                yield math.ceil(int(quota) / int(period))

    def _memory_limits(self) -> Iterator[int]:
        with contextlib.suppress(ValueError, OSError):
            yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        for folder in self._groups("memory"):
            yield _read_number(folder / "memory.max")
            yield _read_number(folder / "memory.limit_in_bytes")
            # Version 1 also tells of the groups above, which a container can't see.
            _, _, rest = _read_text(folder / "memory.stat").partition("hierarchical_memory_limit ")
            yield from map(int, rest.split()[:1])

    def _groups(self, controller: str) -> Iterator[Path]:
        """The folders of this process's control groups and of those above, in either version."""
        root = self._root
        mounts = [line.split() for line in _read_text(root / "proc/self/mountinfo").splitlines()]
        for line in _read_text(root / "proc/self/cgroup").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if controllers and controller not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # A container may be given only its own part of the tree, under the host's name for it.
            group = Path("/", path)
            for _, _, _, part, place, *_ in mounts:
                if root / place.lstrip("/") == mount.resolve() and group.is_relative_to(part):
                    group = "/" / group.relative_to(part)
            yield from (mount / ancestor.relative_to("/") for ancestor in (group, *group.parents))

    def use_huge_pages(self, pages: mmap.mmap, start: int, nbytes: int) -> None:
        with contextlib.suppress(OSError):  # a kernel without them
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)

    def placement_functions(self) -> list[int]:
        if not all(hasattr(self._libc, name) for name in _PLACEMENT):
            return []
        return [function_address(self._libc, name) for name in _PLACEMENT]


def _read_text(path: Path) -> str:
    """What a file of the system says, or nothing if it can't be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _read_number(path: Path, unit: str = "") -> int:
    """The count in a file of the system, or 0 if it holds anything else."""
    text = _read_text(path).removesuffix(unit)
    return int(text) if text.isdecimal() else 0
