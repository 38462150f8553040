"""A pool of freed memory blocks, for any device.

Blocks come back from finalizers, which can run in the middle of any method here, so there is
no lock. A block changes hands in one deque operation, and the interpreter neither switches
threads nor collects garbage within `+=` on an integer attribute. Without the GIL, each thread
keeps its own part of the counts.
"""

import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from threading import get_ident
from typing import Any, Generic, TypeVar

from llgrad.cpython import HAS_GIL, KNOWS_LAYOUTS, OBJECT_HEADER, word_at

__all__ = ["MemoryPool", "address_of"]

Block = TypeVar("Block")

# Smaller blocks would cost more in Python objects than the bound on kept bytes accounts for.
SMALLEST_BLOCK = 256
# A size is rounded up to this many leading bits. More waste less (4 waste at most an eighth);
# fewer let more requests share blocks.
SIZE_CLASS_BITS = 4
# Nor is it rounded by more than 2**this bytes, which a few huge blocks would otherwise waste.
COARSEST_SHIFT = 22


def address_of(array: Any) -> int:
    """An ndarray's `ctypes.data`, in a tenth of the time. It is the first field in NumPy's ABI."""
    return word_at(id(array) + OBJECT_HEADER).value if KNOWS_LAYOUTS else int(array.ctypes.data)


class MemoryPool(Generic[Block]):
    """Hands out blocks from `allocate`, and keeps up to `limit` bytes of them for reuse.

    `largest` is the most that `allocate` gives at once. No request is rounded up past it.
    `capacity` is all the memory there is: fewer blocks are kept as those in use come near it.
    """

    def __init__(
        self,
        allocate: Callable[[int], Block],
        limit: int,
        largest: int = sys.maxsize,
        capacity: int = sys.maxsize,
    ) -> None:
        self.in_use = 0  # bytes requested and not yet given back
        self.kept = 0  # bytes waiting for reuse
        self._parts: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0])  # by thread
        self._allocate = allocate
        self._limit, self._largest, self._capacity = limit, largest, capacity
        self._clock = itertools.count()
        # For each size class, (time freed, block) with the oldest on the left.
        self._free: dict[int, deque[tuple[int, Block]]] = {}

    def take(self, nbytes: int) -> Block:
        """A block of at least `nbytes` bytes: the one freed last, which may still be in cache."""
        size = SMALLEST_BLOCK if nbytes <= SMALLEST_BLOCK else self._size_class(nbytes)
        blocks = self._free.get(size)
        try:
            entry = blocks.pop() if blocks else None
        except IndexError:  # another thread took the block first
            entry = None
        if entry is None:
            block, reused = self._allocate_or_make_room(size), 0
        else:
            block, reused = entry[1], size
        if HAS_GIL:
            self.in_use += nbytes
            self.kept -= reused
        else:
            self._count(nbytes, -reused)
        return block

    def give(self, block: Block, nbytes: int) -> None:
        """Return the block that `take(nbytes)` gave. Safe to call from `__del__`."""
        size = SMALLEST_BLOCK if nbytes <= SMALLEST_BLOCK else self._size_class(nbytes)
        if size > self._limit:
            return self._count(-nbytes, 0)
        blocks = self._free.get(size)
        if blocks is None:
            blocks = self._free.setdefault(size, deque())
        if HAS_GIL:
            self.in_use -= nbytes
            self.kept += size
        else:
            self._count(-nbytes, size)
        blocks.append((next(self._clock), block))
        if self.kept > self._limit:
            self._shrink(self._limit)

    def clear(self) -> None:
        """Free every block that is kept for reuse."""
        self._shrink(0)

    def _count(self, in_use: int, kept: int) -> None:
        """Add to the counts. `take` and `give` inline the first case."""
        if HAS_GIL:
            self.in_use += in_use
            self.kept += kept
            return
        parts = self._parts
        own = parts[get_ident()]
        own[0] += in_use
        own[1] += kept
        # Another thread may store older totals afterwards, but it then looks again too.
        while [self.in_use, self.kept] != (totals := [*map(sum, zip(*parts.copy().values()))]):
            self.in_use, self.kept = totals

    def _size_class(self, nbytes: int) -> int:
        if nbytes > self._limit:  # never kept, so rounding could only make it fail
            return nbytes
        shift = min(nbytes.bit_length() - SIZE_CLASS_BITS, COARSEST_SHIFT)
        size = -(-nbytes >> shift) << shift
        return size if size <= self._largest else max(nbytes, self._largest)

    def _allocate_or_make_room(self, size: int) -> Block:
        # A host that is out of memory ends the process, where a GPU would refuse.
        self._shrink(max(self._capacity - self.in_use - size, 0) // 2)
        try:
            return self._allocate(size)
        except MemoryError:
            self.clear()
        return self._allocate(size)

    def _shrink(self, limit: int) -> None:
        """Free the oldest blocks until at most `limit` bytes are kept."""
        while self.kept > limit:
            try:
                ages = [(free[0][0], size) for size, free in self._free.copy().items() if free]
                if not ages:
                    return
                size = min(ages)[1]
                self._free[size].popleft()
            except IndexError:  # another thread took the block first
                continue
            self._count(0, -size)
