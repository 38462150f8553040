"""macOS, which describes the machine through `sysctl`."""

import ctypes

from llgrad.system.base import CacheSizes
from llgrad.system.posix import Posix


class MacOS(Posix):
    def cache_sizes(self) -> CacheSizes:
        line, l3 = self._sysctl("hw.cachelinesize"), self._sysctl("hw.l3cachesize")
        # On Apple's processors the plain names describe the efficiency cores. Level 0 is the
        # performance cores, several of which share an L2, with no L3 behind it.
        l1 = self._sysctl("hw.perflevel0.l1dcachesize") or self._sysctl("hw.l1dcachesize")
        l2 = self._sysctl("hw.perflevel0.l2cachesize") or self._sysctl("hw.l2cachesize")
        sharers = 1 if l3 else self._sysctl("hw.perflevel0.cpusperl2") or 1
        return CacheSizes(line, l1, l2 // sharers, l3 or l2)

    def _core_limits(self) -> list[int]:
        return [self._sysctl("hw.logicalcpu")]

    def _memory_limits(self) -> list[int]:
        return [self._sysctl("hw.memsize")]

    def _sysctl(self, name: str) -> int:
        """A number of 32 or 64 bits, or 0 if there is none of that name."""
        value, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
        failed = self._libc.sysctlbyname(
            name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        return 0 if failed else value.value
