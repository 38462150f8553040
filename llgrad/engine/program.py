"""A compiled kernel."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.ops import Grid, Size
from llgrad.ir.uop import UOp
from llgrad.lower.kernel import kernel_name, points
from llgrad.lower.procedure import find_call


@dataclass(eq=False, repr=False)
class Program:
    """A kernel, compiled for one target. `src` is the code that was generated for it."""

    ast: UOp
    src: str
    target: str
    binary: bytes
    grids: tuple[Grid, ...]  # one for each phase
    needs: tuple[Size, ...]  # the bytes of each further argument, in the kernel's run-time sizes
    scratch: int  # bytes for each thread
    prepared: tuple[tuple[int, int], ...] = ()  # as in `Workspace`
    loaded: dict[str, Any] = field(default_factory=dict)  # by device, for that device's use

    @property
    def name(self) -> str:
        return kernel_name(self.ast)

    @property
    def workspace(self) -> tuple[int, ...]:
        """An upper bound on each of `needs`, in bytes."""
        return tuple(map(high, self.needs))

    @cached_property
    def points(self) -> int:
        """A rough measure of the kernel's work: the total points of its loop nests."""
        if call := find_call(self.ast):  # whose work may grow as a factorization's does
            return int(max([memory.arg.size for memory in call.memories]) ** 1.5)
        return sum(map(points, {node.ranges for node in toposort(self.ast)}))

    def __repr__(self) -> str:
        return f"<Program {self.name}>"
