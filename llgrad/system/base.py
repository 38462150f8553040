"""The interface that each operating system implements."""

import ctypes
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple


class CacheSizes(NamedTuple):
    """Sizes in bytes of the data caches; 0 where the system doesn't say."""

    line: int
    l1: int
    l2: int  # that one core can count on
    l3: int


class System(ABC):
    """Cores, caches, memory, threads, signals and the C library."""

    has_huge_pages = False  # which `use_huge_pages` can ask for

    # The machine

    @cached_property
    def cores(self) -> int:
        """How many threads can run at once."""
        return min(filter(None, self._core_limits()), default=1)

    @cached_property
    def memory(self) -> int:
        """The bytes of the machine's memory, or of this process's limit if that is less."""
        return min(
            [limit for limit in self._memory_limits() if limit > 0], default=sys.maxsize // 2
        )

    @abstractmethod
    def cache_sizes(self) -> CacheSizes:
        """The caches of one core."""

    def allow_matrix_tiles(self) -> bool:
        """Ask that every thread may use the AMX registers, on a processor that has them."""
        return False

    @abstractmethod
    def _core_limits(self) -> Iterable[int]:
        """Each bound on `cores`, with 0 for one that is unknown."""

    @abstractmethod
    def _memory_limits(self) -> Iterable[int]:
        """Each bound on `memory`, with 0 for one that is unknown."""

    # Virtual memory

    @abstractmethod
    def map_pages(self, nbytes: int) -> mmap.mmap:
        """Zeroed pages that no other process shares. Raises OSError if there are none."""

    def use_huge_pages(self, pages: mmap.mmap, start: int, nbytes: int) -> None:  # noqa: B027
        """Advise that a part of a mapping should be on huge pages."""

    @abstractmethod
    def guard_page(self, address: int) -> None:
        """Make any access to one page of a mapping fault."""

    # Threads and processes

    @abstractmethod
    def thread_functions(self) -> str:
        """LLVM IR for the functions that llvm/pool.ll lists as the system's."""

    def placement_functions(self) -> list[int]:
        """The addresses of the C functions that steer a thread to a core, if that is needed."""
        return []

    def at_fork(self, **hooks: Callable[[], object]) -> None:  # noqa: B027
        """As `os.register_at_fork`, where processes can fork."""

    @abstractmethod
    def keeping_signal_action(self, number: int) -> AbstractContextManager[None]:
        """After this block, a signal calls the same C function as before, in the same way."""

    # The C library

    @property
    @abstractmethod
    def c_libraries(self) -> list[ctypes.CDLL]:
        """The libraries that have C's standard functions, mathematics included."""

    @abstractmethod
    def link_c_library(self) -> dict[str, int]:
        """Let generated code call it. Gives the symbols that a search of the process gets wrong."""


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def read_ir(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
