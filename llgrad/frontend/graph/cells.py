"""The part of a replay that reads, makes and changes the cells of tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import getweakrefcount

from llgrad.cpython import getrefcount
from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell
from llgrad.engine.evaluate import evaluate
from llgrad.engine.locks import graph_lock, overwrites
from llgrad.engine.native import allocator
from llgrad.engine.realize import realize
from llgrad.engine.shared import SharedCell
from llgrad.engine.signals import Uninterrupted
from llgrad.frontend.graph.history import History
from llgrad.frontend.graph.overlay import GradRole, role
from llgrad.frontend.graph.program import TraceSegment
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.graph.sizes import Passed
from llgrad.frontend.source import listed
from llgrad.frontend.stops import GiveUp
from llgrad.ir.dtype import DType
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import GRAD, RELEASED, TRACKED, UOp
from llgrad.tensor.leaf import is_leaf

# A guard checks more cells than this in a loop, which runs a little slower but compiles at once.
UNROLLED_CELLS = 64


class CellValue(NamedTuple):
    """A value that a replay gives to a cell."""

    register: int
    shape: Passed
    root: int | None  # its position among the history's results, if it has a gradient
    flags: int  # RELEASED, or none


@dataclass(slots=True, eq=False)
class CellPlan:
    """How a replay reads and updates tensors.

    A *place* is a position in the guard's list of cells, followed by the cells that it creates.
    """

    inputs: list[tuple[int, int]]  # a register, and the place of the cell that fills it
    overwritten: list[tuple[int, int]]  # those of the inputs that a kernel stores into
    made: list[CellValue]
    written: list[tuple[int, CellValue, bool]]  # the place, and whether the cell stays a leaf
    grads: list[tuple[int, int | None]]  # the place of a cell, and that of its new gradient
    history: History | None

    def run(
        self, last: TraceSegment | None, cells: list[Cell], registers: list[Any], numbers: list[Any]
    ) -> list[Cell]:
        """Run the last segment, and make the changes. Gives the new cells."""
        if not (self.written or self.grads or self.history):
            with graph_lock:
                self.load(cells, registers)
            return self._apply(last, cells, registers, [], numbers)
        with graph_lock, Uninterrupted():
            self.load(cells, registers)
            history = [_snapshot(cells[at]) for at in self.history.cells] if self.history else []
            if self.written or self.grads:  # one call at a time, so that no update is lost
                overwrites.begun += 1
                try:
                    self._protect(cells, registers)
                    return self._apply(last, cells, registers, history, numbers)
                finally:
                    overwrites.ended += 1
        return self._apply(last, cells, registers, history, numbers)

    def load(self, cells: list[Cell], registers: list[Any]) -> None:
        """Put the inputs' buffers in their registers.

        Hold `graph_lock`, or another thread may be storing into one.
        """
        for register, place in self.inputs:
            cell = cells[place]
            buffer = registers[register] = cell.value.buffer
            if buffer is None or buffer.device is not cell.device:
                realize(*[cells[place] for _, place in self.inputs])
                registers[register] = cell.storable().buffer

    def _protect(self, cells: list[Cell], registers: list[Any]) -> None:
        """Copy each input that a kernel will overwrite, if anything else refers to its
        old value."""
        for register, place in self.overwritten:
            cell = cells[place]
            # Each count includes the argument itself, and the buffer is in its register.
            alone = getrefcount(cell.value) == 2 and getrefcount(cell.value.buffer) == 3
            if not alone or registers[register].borrowed:
                registers[register] = copy_buffer(registers[register])

    def _old_grads(self, last: TraceSegment, cells: list[Cell]) -> dict[int, Buffer]:
        """The buffers of old gradients that nothing else refers to, by the output slot of the new
        ones.

        The new gradients are stored there, so a step needs memory for one set, and not for two.
        """
        slots, found = dict(zip(last.outputs, last.executable.outputs)), {}
        for place, new in self.grads:
            if new is None or new < len(cells) or place >= len(cells):
                continue
            slot, owner = slots.get(self.made[new - len(cells)].register), cells[place]
            if slot in last.executable.late_outputs and _has_private_grad(owner):
                found[slot] = owner.grad.value.buffer  # type: ignore[union-attr]
        return found

    def _apply(
        self,
        last: TraceSegment | None,
        cells: list[Cell],
        registers: list[Any],
        history: list[UOp],
        numbers: list[Any],
    ) -> list[Cell]:
        if last:
            last.run(registers, numbers, self._old_grads(last, cells) if self.grads else None)

        def node_for(value: CellValue) -> UOp:
            register, extents, root, flags = value
            shape = extents.given(numbers) if extents.moving else extents.traced
            if root is None or self.history is None:
                return buffer_node(registers[register], shape, flags)
            node = self.history.result(root, registers[register], shape, history, numbers)
            node.flags |= flags
            return node

        made = []
        for value in self.made:
            cell, node = _new_cell(), node_for(value)  # its constructor would find nothing to do
            cell.value, cell.device, cell.grad = node, node.buffer.device, None
            made.append(cell)
        for place, value, stays_leaf in self.written:
            cell = cells[place]
            old = cell.value
            if cell.shared:
                node = node_for(value)
                cell.write(UOp(Op.LEAF, node.dtype, (node,), old.arg) if stays_leaf else node)
                continue
            # After a store in place, nothing else has seen the old node, so it can stay.
            is_in_place = old.buffer is registers[value.register] and not getweakrefcount(old)
            if is_in_place and value.root is None and (stays_leaf or old.flags == value.flags):
                continue
            node = node_for(value)
            if stays_leaf:
                node.op, node.arg, node.flags = Op.LEAF, old.arg, GRAD
            cell.value = node
        if self.grads:
            cells = cells + made
            for place, grad in self.grads:
                cells[place].grad = None if grad is None else cells[grad]
        return made


_new_cell = allocator(Cell)


def _has_private_grad(cell: Any) -> bool:
    # Each count includes the argument itself.
    if type(cell.grad) is not Cell or getrefcount(cell.grad) > 2 or cell.grad.value.buffer is None:
        return False
    old = cell.grad
    is_alone = getrefcount(old.value) == 2 and getrefcount(old.value.buffer) == 2
    return is_alone and not (getweakrefcount(old.value) or old.value.buffer.borrowed)


def copy_buffer(buffer: Buffer) -> Buffer:
    device = buffer.device
    if (memory := device.host_view(buffer.block)) is not None:
        copy = Buffer(device, buffer.dtype, buffer.size)
        device.copy_in(copy.allocate(), memory[: buffer.nbytes])
        return copy
    node = UOp(Op.CAST, buffer.dtype, (buffer_node(buffer, (buffer.size,)),))
    evaluate([node], device)
    return node.buffer  # type: ignore[no-any-return]


def _snapshot(cell: Cell) -> UOp:
    """A cell's current value. If its memory is shared with another library, a copy."""
    value = cell.value
    if not cell.shared:
        return value
    copy = buffer_node(copy_buffer(cell.storable().buffer), value.shape)
    return value.replace((copy,)) if value.op is Op.LEAF else copy


def overlaps_another(cell: Cell, cells: Iterable[Cell]) -> bool:
    return isinstance(cell, SharedCell) and any(x is not cell and cell.overlaps(x) for x in cells)


def _any_differs(cells: list[Cell], forms: list[tuple[Shape, DType]]) -> bool:
    """Whether any cell has another shape or dtype, is tracked by autograd, or is no
    plain `Cell`."""
    for cell, (shape, dtype) in zip(cells, forms):
        value = cell.value
        if value.shape != shape or value.dtype is not dtype or value.flags & TRACKED:
            return True
        if type(cell) is not Cell:
            return True
    return False


def guard_cells(trace: Recorder, names: Mapping[Cell, str]) -> None:
    """Guard what the trace relied on in each outside cell. `names` has their variables."""
    source, inputs = trace.source, dict(trace.inputs)
    plain = [x for x, node in inputs.items() if type(x) is Cell and not node.flags & TRACKED]
    plain = [x for x in plain if x not in trace.extents]
    if len(plain) > UNROLLED_CELLS:
        forms = [(node.shape, node.dtype) for node in map(inputs.pop, plain)]
        cells = listed(map(names.get, plain))
        source.refuse_if(source.call(_any_differs, cells, source.constant(forms)))
    for cell, node in inputs.items():
        name = names[cell]
        value = source.let(f"{name}.value")
        other_role = {
            GradRole.PLAIN: f"{value}.flags & {TRACKED} != {node.flags & RELEASED}",
            GradRole.LEAF: f"{value}.op is not {source.constant(Op.LEAF)} "
            f"or {value}.arg.cell() is not {name}",
            GradRole.RESULT: f"not {value}.flags & {GRAD} or {source.call(is_leaf, name)}",
        }[role(cell, node)]
        if cell not in trace.extents:
            source.refuse_if(f"{value}.shape != {source.constant(node.shape)}")
        source.refuse_if(other_role)
        source.require_is(f"{value}.dtype", node.dtype)
        source.require_is(f"type({name})", type(cell))
        if isinstance(cell, SharedCell) and cell in trace.values:
            if overlaps_another(cell, trace.inputs):
                raise GiveUp("it writes to a tensor whose memory another tensor shares")
            others = ", ".join(names[other] for other in trace.inputs if other.shared)
            clash = source.call(overlaps_another, name, f"[{others}]")
            source.refuse_if(f"not {name}.writable or {clash}")
    source.require_distinct(list(names.values()))
