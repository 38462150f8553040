"""64-bit Windows, with the limits of the process's job object."""

import contextlib
import ctypes
import math
import mmap
import os
import struct
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import cached_property

from llgrad.system.base import CacheSizes, System, function_address, read_ir

_THIS_PROCESS = c_void_p(-1)
_PAGE_NOACCESS = 1
_SIG_GET = c_void_p(2)  # makes `signal` change nothing

# MEMORYSTATUSEX: its own size, and ullTotalPhys.
_MEMORY_STATUS = struct.Struct("<I4xQ48x")
# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: the relationship, and a cache's level, line, size and type.
_PROCESSOR_RECORD = struct.Struct("<8xI4xBxHII4x")
_RELATION_CACHE, _INSTRUCTION_CACHE = 2, 1
# JOBOBJECT_EXTENDED_LIMIT_INFORMATION: the flags, and the memory of each process and of the job.
_JOB_LIMITS = 9, struct.Struct("<16xI92xQQ16x")
_LIMITS_PROCESS, _LIMITS_JOB = 0x100, 0x200
# JOBOBJECT_CPU_RATE_CONTROL_INFORMATION: the flags, and a share of the machine out of 10,000.
_JOB_RATE = 15, struct.Struct("<II")
_HARD_CAP, _BETWEEN = 0x1 | 0x4, 0x1 | 0x10  # the second has two shares, of 16 bits each

# What generated code may call in the C library, by itself or at LLVM's choice.
_MEMORY_FUNCTIONS = "malloc calloc realloc free memcmp memcpy memmove memset"
_MATH_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp exp2 expm1 floor fma fmod ldexp
    log log10 log1p log2 pow sin sinh sqrt tan tanh trunc
"""


class Windows(System):
    @cached_property
    def _kernel32(self) -> ctypes.CDLL:
        return ctypes.CDLL("kernel32")

    @cached_property
    def _crt(self) -> ctypes.CDLL:
        library = ctypes.CDLL("ucrtbase")  # the one that Python and NumPy use
        library.signal.restype = c_void_p
        return library

    @property
    def c_libraries(self) -> list[ctypes.CDLL]:
        return [self._crt]

    def link_c_library(self) -> dict[str, int]:
        # ntdll and the old msvcrt have many of these names, with other heaps and other roundings.
        names = [name + width for name in _MATH_FUNCTIONS.split() for width in ("", "f")]
        names += _MEMORY_FUNCTIONS.split()
        return {x: function_address(self._crt, x) for x in names if hasattr(self._crt, x)}

    def cache_sizes(self) -> CacheSizes:
        describe, length = self._kernel32.GetLogicalProcessorInformation, c_uint32(0)
        describe(None, byref(length))
        records, line, levels = ctypes.create_string_buffer(length.value), 0, dict[int, int]()
        if describe(records, byref(length)):
            for relation, level, its_line, size, kind in _PROCESSOR_RECORD.iter_unpack(records):
                if relation == _RELATION_CACHE and kind != _INSTRUCTION_CACHE:
                    levels.setdefault(level, size)
                    line = max(line, its_line)
        return CacheSizes(line, levels.get(1, 0), levels.get(2, 0), levels.get(3, 0))

    def _core_limits(self) -> Iterator[int]:
        yield (count := os.cpu_count() or 1)
        # These masks cover one group of up to 64 processors, and are equal if none is ruled out.
        allowed, present = c_size_t(0), c_size_t(0)
        self._kernel32.GetProcessAffinityMask(_THIS_PROCESS, byref(allowed), byref(present))
        if allowed.value != present.value:
            yield allowed.value.bit_count()
        flags, share = self._job(*_JOB_RATE)
        if flags & _HARD_CAP == _HARD_CAP:
            yield math.ceil(count * share / 10_000)
        elif flags & _BETWEEN == _BETWEEN:
            yield math.ceil(count * (share >> 16) / 10_000)

    def _memory_limits(self) -> Iterator[int]:
        status = ctypes.create_string_buffer(_MEMORY_STATUS.size)
        _MEMORY_STATUS.pack_into(status, 0, _MEMORY_STATUS.size, 0)
        self._kernel32.GlobalMemoryStatusEx(status)
        yield _MEMORY_STATUS.unpack(status)[1]
        flags, of_process, of_job = self._job(*_JOB_LIMITS)
        yield of_process if flags & _LIMITS_PROCESS else 0
        yield of_job if flags & _LIMITS_JOB else 0

    def _job(self, kind: int, layout: struct.Struct) -> tuple[int, ...]:
        """A record of the job that this process is in. It is all zeros if there is none."""
        record = ctypes.create_string_buffer(layout.size)
        found = self._kernel32.QueryInformationJobObject(None, kind, record, layout.size, None)
        return layout.unpack(record if found else bytes(layout.size))

    def map_pages(self, nbytes: int) -> mmap.mmap:
        return mmap.mmap(-1, nbytes)

    def guard_page(self, address: int) -> None:
        page = c_void_p(address), c_size_t(mmap.PAGESIZE)
        if not self._kernel32.VirtualProtect(*page, _PAGE_NOACCESS, byref(c_uint32())):
            raise OSError("can't protect a guard page")

    def thread_functions(self) -> str:
        return read_ir("windows.ll")

    @contextlib.contextmanager
    def keeping_signal_action(self, number: int) -> Iterator[None]:
        action = c_void_p(self._crt.signal(number, _SIG_GET))
        try:
            yield
        finally:
            self._crt.signal(number, action)
