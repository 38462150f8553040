"""Counters of the work that has been done."""

from dataclasses import dataclass

from llgrad.engine.device import opened_devices
from llgrad.engine.spares import release_spares


@dataclass(frozen=True)
class Stats:
    kernels_run: int
    kernels_compiled: int  # those found in a cache, in memory or on disk, don't count
    bytes_in_use: int  # by live buffers on every device; not what the pools keep for reuse


class _Counters:
    __slots__ = ("kernels_compiled", "kernels_run")

    def __init__(self) -> None:
        self.kernels_run = self.kernels_compiled = 0


counters = _Counters()


def stats() -> Stats:
    """The counts for this process so far, such as those of kernels compiled and run.

    >>> before = llgrad.stats().kernels_run
    >>> y = (Tensor([1.0]) * 2 + 1).realize()
    >>> llgrad.stats().kernels_run - before
    1
    """
    release_spares()
    in_use = sum(device.pool.in_use for device in opened_devices())
    return Stats(counters.kernels_run, counters.kernels_compiled, in_use)
