"""Small results that a repeated call fills again, once their user has dropped them.

Making and freeing a buffer and its node costs more than a small kernel does. Reference counts
show that nothing else can see them, as they do for a store in place.
"""

import weakref
from collections.abc import Sequence

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.device import Device
from llgrad.ir.dtype import DType
from llgrad.ir.ops import Shape
from llgrad.ir.uop import UOp

# The most memory in one set. With more, the pool wins: it gives the block that is in the cache.
MAX_SPARE_BYTES = 1 << 18
# How many sets are kept. In a loop over `y = f(x)`, one is in use while the other is filled.
SETS = 2


class Spares:
    """Sets of nodes, each with memory of its own.

    To claim a set, hold it and its nodes in local variables, and test each with `is_free`.
    Another thread that tries meanwhile finds one reference too many.
    """

    def __init__(self, device: Device, forms: Sequence[tuple[DType, int, Shape]]) -> None:
        """Each node has a dtype, a count of elements and a shape."""
        self.sets: list[tuple[UOp, ...]] = []
        self._device, self._forms = device, forms
        _all.add(weakref.ref(self, _all.discard))

    def renew(self) -> tuple[UOp, ...]:
        """A new set, which nobody can claim until it is given to `keep`."""
        nodes = []
        for dtype, size, shape in self._forms:
            buffer = Buffer(self._device, dtype, size)
            buffer.allocate()
            nodes.append(buffer_node(buffer, shape))
        return tuple(nodes)

    def keep(self, nodes: tuple[UOp, ...]) -> None:
        """Offer a set that the caller has claimed to later calls, in place of the oldest."""
        self.sets[:] = nodes, *self.sets[: SETS - 1]


def is_free(nodes: str, place: int, node: str) -> str:
    """A test of `nodes[place]`, which is also in the variable `node`. It needs `getrefcount`."""
    unshared = f"getrefcount({nodes}[{place}]) == 3 and getrefcount({node}.buffer) == 2"
    return f"{node}.__weakref__ is None and {unshared}"


def release_spares() -> None:
    """Give the memory that no result uses back to the pools."""
    for reference in list(_all):
        if (spares := reference()) is not None:
            spares.sets.clear()


_all: set[weakref.ref[Spares]] = set()
