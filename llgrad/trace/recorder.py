"""What a traced function does to cells.

The function builds an ordinary lazy graph. Cells that existed before show it placeholders, and
their changes are kept aside, so an exception leaves them as they were. A placeholder reads the
real memory, so whatever outlives the trace still has the right value.
"""

import gc
import weakref
import zlib
from collections.abc import Container, Iterable
from enum import Enum, auto
from typing import Any

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell, traced_by
from llgrad.engine.evaluate import evaluate
from llgrad.engine.locks import graph_lock
from llgrad.engine.realize import realize
from llgrad.engine.shared import SharedCell
from llgrad.engine.signals import Uninterrupted, finalizer
from llgrad.engine.survey import pending_sources
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, SHARED, TRACKED, UOp
from llgrad.ops.wrappers import Custom
from llgrad.tensor.front import Front
from llgrad.trace.sizes import SizeTape, bind


class Unreplayable(Exception):
    """This call is right, but running its kernels again wouldn't stand for another."""


class NeedsPlainInts(BaseException):
    """The function must be traced again, with no run-time sizes. Its handlers don't see this."""


class Role(Enum):
    """What a cell's value is to autograd."""

    PLAIN = auto()
    LEAF = auto()
    RESULT = auto()  # it has a history


def role(cell: Cell, value: UOp) -> Role:
    if not value.flags & GRAD:
        return Role.PLAIN
    return Role.LEAF if value.op is Op.LEAF and value.arg.cell() is cell else Role.RESULT


class Placeholder(Buffer):
    """One cell's memory under a name of its own, since two cells can share a buffer."""

    __slots__ = ("real",)

    def __init__(self, real: Buffer) -> None:
        super().__init__(real.device, real.dtype, real.size, real.block)
        self.real: Buffer = real.real if isinstance(real, Placeholder) else real

    @finalizer
    def __del__(self) -> None:
        """The block is the real buffer's to give back."""


class Recorder:
    def __init__(self, tape: SizeTape) -> None:
        self.tape = tape
        self.inputs: dict[Cell, UOp] = {}  # the placeholder of each cell that was looked at
        self.grads_found: dict[Cell, Cell | None] = {}  # those read before they were set
        self.values: dict[Cell, UOp] = {}  # the changes
        self.grads: dict[Cell, Cell | None] = {}
        self.crossed: list[bool] = []  # not empty if a gradient went into an input's history
        self._checksums: dict[Buffer, int] = {}  # of shared memory, as it was first read
        self._made: dict[int, weakref.ref[Cell]] = {}

    def admit(self, value: UOp) -> UOp:
        return value

    def show(self, cell: Cell, writes: bool) -> None:
        return None

    def adopt(self, cell: Cell) -> None:
        self._made[id(cell)] = weakref.ref(cell)

    def owns(self, cell: Cell) -> bool:
        made = self._made.get(id(cell))
        return made is not None and made() is cell

    def survivors(self) -> list[Cell]:
        """The cells that the function made, and that something still holds."""
        return [cell for made in self._made.values() if (cell := made()) is not None]

    def load(self, cell: Cell, field: str) -> Any:
        if field == "value":
            value = self.values.get(cell)
            return self._input(cell) if value is None else value
        if cell in self.grads:
            return self.grads[cell]
        if cell not in self.grads_found:
            with traced_by(None):
                self.grads_found[cell] = cell.grad
        return self.grads_found[cell]

    def store(self, cell: Cell, field: str, new: Any) -> None:
        if field == "grad":
            self.grads[cell] = new
        elif new is self._input(cell):
            self.values.pop(cell, None)
        else:
            self.values[cell] = new

    def require_known(self, node: UOp) -> None:
        traced = {placeholder.buffer for placeholder in self.inputs.values()}
        for part in toposort(node, sources=pending_sources):
            if part.buffer in traced:
                raise RuntimeError(
                    "a jitted function can't read a tensor that depends on its arguments, on "
                    "captured tensors or on random numbers. item(), numpy(), bool(), indexing by "
                    "a mask and moving to another device all read. Return the tensor and read it "
                    "outside, or choose between values with where()"
                )
            if part in self.tape.constants:
                self.tape.pin(self.tape.constants[part])
        if self.tape.sizes and bind([node], self.tape.size_values())[0] is not node:
            raise NeedsPlainInts

    def number(self, size: Index) -> int:
        return self.tape.number(size)

    def fix_sizes(self, reach: Container[Cell]) -> None:
        """Put the values of the run-time sizes into all that the function has left behind."""
        cells, values = self.survivors(), self.tape.size_values()
        tensors = [x for x in gc.get_objects() if issubclass(type(x), Front)]
        tensors = [x for x in tensors if getattr(x, "_view", None) is not None]
        tensors = [x for x in tensors if self.owns(x._cell) or x._cell in reach]
        views: list[Any] = [x._view for x in tensors]
        nodes = iter(bind([*[cell.value for cell in cells], *views, *self.values.values()], values))
        for cell in cells:
            cell.value = next(nodes)
        for tensor, view in zip(tensors, views):
            if (fixed := next(nodes)) is not view:
                tensor._view = fixed
        self.values = dict(zip(self.values, nodes))

    def _input(self, cell: Cell) -> UOp:
        if (known := self.inputs.get(cell)) is not None:
            return known
        with traced_by(None), graph_lock:
            realize(cell)
            real, memory = cell.value, Placeholder(cell.storable().buffer)
        node = self.inputs[cell] = buffer_node(memory, real.shape, real.flags & (TRACKED | SHARED))
        if cell.shared:
            self._checksums[memory] = _checksum(memory)
        if role(cell, real) is Role.LEAF:
            node.op, node.arg = Op.LEAF, real.arg
        elif real.flags & GRAD:
            node.op, node.src = Op.CUSTOM, (buffer_node(memory, real.shape), real)
            node.arg = Custom(_cross, (self.crossed.append,))
        return node

    def finish(self) -> None:
        """Compute what the function left behind, and make its changes, without a replay."""
        # Shared memory is read and written only now, so nothing else may have used it.
        if any(overlaps_another(cell, self.inputs) for cell in self.values):
            raise ValueError(
                "a jitted function writes to a tensor whose memory another tensor that it uses "
                "also shares: call from_numpy once, and take views of the result"
            )
        if any(_checksum(memory) != before for memory, before in self._checksums.items()):
            raise ValueError(
                "a jitted function changes an array after reading a tensor that shares its "
                "memory: copy the array with Tensor(array)"
            )
        made = self.survivors()
        changed = {cell: Cell(value, cell.device) for cell, value in self.values.items()}
        cells = [*made, *changed.values()]
        for device in {cell.device for cell in cells}:
            evaluate([cell.storable() for cell in cells if cell.device is device], device)
        with graph_lock, Uninterrupted():
            for cell, new in changed.items():
                cell.write(self.values[cell] if new.value.flags & GRAD else new.value)
            for cell, grad in self.grads.items():
                cell.grad = grad


def _cross(node: UOp, gradient: UOp, report: Any) -> tuple[UOp]:
    report(True)
    return (gradient,)


def overlaps_another(cell: Cell, cells: Iterable[Cell]) -> bool:
    return isinstance(cell, SharedCell) and any(x is not cell and cell.overlaps(x) for x in cells)


def _checksum(buffer: Buffer) -> int:
    return zlib.crc32(buffer.block.bytes)
