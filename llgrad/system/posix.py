"""What Linux and macOS have in common."""

import contextlib
import ctypes
import mmap
import os
import time
from collections.abc import Callable, Iterator
from functools import cached_property

from llgrad.system.base import System, read_ir

_SIGACTION_BYTES = 512  # more than any system's `struct sigaction`
_PROT_NONE = 0


class Posix(System):
    @cached_property
    def _libc(self) -> ctypes.CDLL:
        return ctypes.CDLL(None, use_errno=True)

    @cached_property
    def c_libraries(self) -> list[ctypes.CDLL]:
        # Not every Python links libm. Where it has another name, it is part of the C library.
        with contextlib.suppress(OSError):
            return [self._libc, ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)]
        return [self._libc]

    def link_c_library(self) -> dict[str, int]:
        _ = self.c_libraries  # which loads them
        return {}

    def map_pages(self, nbytes: int) -> mmap.mmap:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)

    def guard_page(self, address: int) -> None:
        page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
        if self._libc.mprotect(*page, _PROT_NONE):
            raise OSError(ctypes.get_errno(), "can't protect a guard page")

    def thread_functions(self) -> str:
        return read_ir("posix.ll").replace("$CLOCK", str(time.CLOCK_MONOTONIC))

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)

    @contextlib.contextmanager
    def keeping_signal_action(self, number: int) -> Iterator[None]:
        action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        self._libc.sigaction(number, None, action)
        try:
            yield
        finally:
            self._libc.sigaction(number, action, None)
