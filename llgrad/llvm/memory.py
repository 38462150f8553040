"""Host memory for kernels: aligned, and on huge pages where it is large."""

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.memory import address_of
from llgrad.system import system

__all__ = ["ALIGNMENT", "HostBlock", "allocate"]

ALIGNMENT = 64  # the widest vector, so that an aligned load never spans two cache lines
HUGE_PAGE = 2 << 20


class HostBlock:
    """Uninitialized memory, which lives as long as this object or any view of `bytes`."""

    __slots__ = ("address", "bytes")

    def __init__(self, memory: NDArray[np.uint8], nbytes: int, alignment: int) -> None:
        start = address_of(memory)
        skip = -start % alignment
        self.address = start + skip
        self.bytes = memory[skip : skip + nbytes]


def allocate(nbytes: int) -> HostBlock:
    """A block of `nbytes` bytes. A forked child gets its own copy."""
    if nbytes < 0:
        raise ValueError(f"can't allocate a negative number of bytes: {nbytes}")
    if nbytes > system.memory:
        # A system that overcommits would agree, and end the process when a kernel writes.
        raise MemoryError(
            f"can't allocate {nbytes:,} bytes: this machine or container has {system.memory:,}"
        )
    # To the nearest page: one that is at least half used saves more in faults than it wastes.
    huge_bytes = (nbytes + HUGE_PAGE // 2) // HUGE_PAGE * HUGE_PAGE
    if not huge_bytes or not system.has_huge_pages:
        return HostBlock(np.empty(nbytes + ALIGNMENT, np.uint8), nbytes, ALIGNMENT)
    try:
        mapping = system.map_pages(max(nbytes, huge_bytes) + HUGE_PAGE)
    except OSError as error:
        raise MemoryError(f"can't allocate {nbytes:,} bytes: {error.strerror}") from None
    memory = np.frombuffer(mapping, np.uint8)
    system.use_huge_pages(mapping, -address_of(memory) % HUGE_PAGE, huge_bytes)
    return HostBlock(memory, nbytes, HUGE_PAGE)
