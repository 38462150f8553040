"""Reuses the small results of a repeated call, once the caller has dropped them.

Making and freeing a buffer and its node costs more than a small kernel does. Reference counts show
when nothing else can see a result, as they do for a store in place.
"""

import weakref
from collections.abc import Sequence

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.device import Device
from llgrad.ir.dtype import DType
from llgrad.ir.ops import Shape
from llgrad.ir.uop import UOp

# The most memory in one set. For larger results the pool is faster, since its last block is cached.
MAX_SPARE_BYTES = 1 << 18
# How many sets are kept. In a loop over `y = f(x)`, one is in use while the other is filled.
SETS = 2


class Spares:
    """A few reusable sets of result nodes, each node with its own buffer.

    To claim a set, hold it and its nodes in local variables, and test each with `is_free`.
    Another thread that tries meanwhile finds one reference too many.
    """

    def __init__(self, device: Device, forms: Sequence[tuple[DType, int, Shape]]) -> None:
        """`forms` has the dtype, the number of elements and the shape of each node in a set."""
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
    """Python source that tests whether nothing else refers to `nodes[place]`.

    The node must also be in the variable `node`, and `getrefcount` must be in scope.
    """
    unshared = f"getrefcount({nodes}[{place}]) == 3 and getrefcount({node}.buffer) == 2"
    return f"{node}.__weakref__ is {node}.buffer.__weakref__ is None and {unshared}"


def release_spares() -> None:
    """Give the memory that no result uses back to the pools."""
    for reference in list(_all):
        if (spares := reference()) is not None:
            spares.sets.clear()


_all: set[weakref.ref[Spares]] = set()
