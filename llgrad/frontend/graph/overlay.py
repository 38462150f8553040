"""Isolates a trace from the cells that existed before it.

The trace reads a placeholder in place of each such cell's value, and its writes to the cell are
kept aside for the replay to make. Cells that the trace itself creates are used directly.
"""

import weakref
from enum import Enum, auto
from functools import partial
from typing import Any

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell, traced_by
from llgrad.engine.locks import graph_lock
from llgrad.engine.realize import realize
from llgrad.engine.signals import finalizer
from llgrad.frontend.graph.extents import Extents
from llgrad.frontend.graph.program import TraceProgram
from llgrad.frontend.stops import GiveUp
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, SHARED, TRACKED, UOp
from llgrad.ops.wrappers import Custom


class GradRole(Enum):
    """What a cell's value is to autograd."""

    PLAIN = auto()
    LEAF = auto()
    RESULT = auto()  # it has a history


def role(cell: Cell, value: UOp) -> GradRole:
    if not value.flags & GRAD:
        return GradRole.PLAIN
    return GradRole.LEAF if value.op is Op.LEAF and value.arg.cell() is cell else GradRole.RESULT


class Placeholder(Buffer):
    """A second `Buffer` over a cell's memory.

    Two cells can share a buffer, and a trace must tell them apart.
    """

    __slots__ = ("real",)

    def __init__(self, real: Buffer) -> None:
        super().__init__(real.device, real.dtype, real.size, real.block)
        self.real = real

    @finalizer
    def __del__(self) -> None:
        """Do nothing: the real buffer returns the block to the pool."""


class CellOverlay:
    """The outside cells as one trace sees them: what it has read, and what it has written."""

    def __init__(self, program: TraceProgram, extents: Extents) -> None:
        self.program, self.extents = program, extents
        self.inputs: dict[Cell, UOp] = {}  # the placeholder for each cell that was read
        self.grads_found: dict[Cell, Cell | None] = {}  # each `grad` that was read before a write
        self.values: dict[Cell, UOp] = {}  # the new value of each cell that was written
        self.grads: dict[Cell, Cell | None] = {}  # each new `grad`
        self.crossed: list[bool] = []  # not empty if a gradient went into an input's history
        self.writes = 0  # changes whenever any cell is written
        self._made: dict[int, weakref.ref[Cell]] = {}  # the trace's own cells, by id

    def paused(self) -> traced_by:
        """A context in which cells are read and written directly, as outside a trace."""
        return traced_by(None)

    def adopt(self, cell: Cell) -> None:
        """Take note of a cell that the trace has created."""
        self.writes -= 1
        self._made[id(cell)] = weakref.ref(cell, partial(self._made.pop, id(cell)))

    def owns(self, cell: Cell) -> bool:
        return id(cell) in self._made

    def load(self, cell: Cell, field: str) -> Any:
        """The `value` or the `grad` of an outside cell, as the trace sees it."""
        if field == "value":
            value = self.values.get(cell)
            return self._input(cell) if value is None else value
        if cell in self.grads:
            return self.grads[cell]
        if cell not in self.grads_found:
            with self.paused():
                self.grads_found[cell] = cell.grad
        return self.grads_found[cell]

    def store(self, cell: Cell, field: str, new: Any) -> None:
        """Set the `value` or the `grad` of an outside cell, for the trace alone."""
        self.writes += 1
        if field == "grad":
            self.grads[cell] = new
        elif new is self._input(cell):
            self.values.pop(cell, None)
        else:
            self.values[cell] = new

    def _input(self, cell: Cell) -> UOp:
        """The node that stands for an outside cell's value. The first read computes the cell."""
        if (known := self.inputs.get(cell)) is not None:
            return known
        with self.paused(), graph_lock:
            try:
                realize(cell)
            except IndexError as error:
                raise GiveUp(f"an argument has a bad index: {error}") from None
            real, memory = cell.value, Placeholder(cell.storable().buffer)
        self.program.add_input(memory)
        shape = self.extents.shape(cell, real.shape)  # type: ignore[arg-type]
        node = self.inputs[cell] = buffer_node(memory, shape, real.flags & (TRACKED | SHARED))
        if role(cell, real) is GradRole.LEAF:
            node.op, node.arg = Op.LEAF, real.arg
        elif real.flags & GRAD:
            node.op, node.src = Op.CUSTOM, (buffer_node(memory, shape), real)
            node.arg = Custom(_cross, (self.crossed.append,))
        return node


def _cross(node: UOp, gradient: UOp, report: Any) -> tuple[UOp]:
    """The gradient rule of an input that has a history. It reports that it was used."""
    report(True)
    return (gradient,)
