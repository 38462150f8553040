"""The memory and the cores that this process may use, within its control groups' limits."""

import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

__all__ = ["core_quotas", "read_number", "read_text", "usable_memory"]


@cache
def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of the machine's memory, or of the container's limit if that is less."""
    try:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        physical = 0
    limits = [physical]
    for folder in _groups("memory", root):
        limits += [read_number(folder / name) for name in ("memory.max", "memory.limit_in_bytes")]
        # Version 1 also tells of the groups above, which a container can't see.
        _, _, rest = read_text(folder / "memory.stat").partition("hierarchical_memory_limit ")
        limits += map(int, rest.split()[:1])
    return min([limit for limit in limits if limit > 0], default=sys.maxsize // 2)


def core_quotas(root: Path) -> Iterator[int]:
    """Each limit on this process's processor time, in whole cores."""
    for folder in _groups("cpu", root):
        quota, _, period = read_text(folder / "cpu.max").partition(" ")
        quota = quota or read_text(folder / "cpu.cfs_quota_us")
        period = period or read_text(folder / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal() and int(quota) and int(period):
            yield math.ceil(int(quota) / int(period))


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control groups and of those above them, in either version."""
    mounts = [line.split() for line in read_text(root / "proc/self/mountinfo").splitlines()]
    for line in read_text(root / "proc/self/cgroup").splitlines():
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


def read_text(path: Path) -> str:
    """What a file of the system says, or nothing if it can't be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def read_number(path: Path, unit: str = "") -> int:
    """The count in a file of the system, or 0 if it holds anything else."""
    text = read_text(path).removesuffix(unit)
    return int(text) if text.isdecimal() else 0
