"""Running a compiled trace on the cells that its guard has fetched."""

import struct
from dataclasses import dataclass
from sys import getrefcount
from typing import Any, NamedTuple
from weakref import getweakrefcount

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell
from llgrad.engine.evaluate import evaluate
from llgrad.engine.executable import Executable, scalar_bits
from llgrad.engine.locks import graph_lock, overwrites
from llgrad.engine.native import allocator
from llgrad.engine.realize import realize
from llgrad.engine.recipe import Recipe
from llgrad.engine.schedule import Schedule
from llgrad.engine.signals import Uninterrupted
from llgrad.ir.dtype import FLOAT32, DType, convert
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import GRAD, UOp
from llgrad.tensor import Tensor
from llgrad.trace.guard import Guard, Script
from llgrad.trace.history import History
from llgrad.trace.results import Builder


class Value(NamedTuple):
    """A value that a replay gives to a cell."""

    output: int  # of the executable
    shape: Shape
    root: int | None  # of the history, if it has one
    flags: int  # RELEASED, or none


@dataclass(slots=True, eq=False)
class Kernels:
    schedule: Schedule
    executable: Executable
    inputs: list[int]  # the place of each
    scalars: list[int]
    floats: list[tuple[int, int, DType]]  # the scalars that vary: slot, place on the tape, dtype
    sizes: list[int]  # the places on the tape of the run-time sizes, which take the first slots

    def buffers(self, cells: list[Cell]) -> list[Buffer]:
        """The inputs. Hold `graph_lock`, or another thread may be storing into one."""
        buffers, device = [], self.executable.device
        for place in self.inputs:
            buffer = cells[place].value.buffer
            if buffer is None or buffer.device is not device:
                return _realized(cells, self.inputs)
            buffers.append(buffer)
        return buffers

    def protect(self, cells: list[Cell], buffers: list[Buffer]) -> None:
        """Put a copy in place of each input that is overwritten, if anything else can see it."""
        for slot in self.executable.overwritten:
            cell = cells[self.inputs[slot]]
            # Each count includes the argument itself, and the buffer is in the list.
            alone = getrefcount(cell.value) == 2 and getrefcount(cell.value.buffer) == 3
            if not alone or buffers[slot].borrowed:
                buffers[slot] = _copy(buffers[slot])

    def follow(self, recipe: Recipe, cells: list[Cell], tape: list[Any]) -> None:
        """Compile again, in the user's own way."""
        with graph_lock:
            buffers = self.buffers(cells)
        self.executable = recipe.build(self.schedule, buffers, self.scalars_for(tape))

    def scalars_for(self, tape: list[Any]) -> list[int]:
        scalars = self.scalars.copy()
        for slot, place, dtype in self.floats:
            scalars[slot] = _float_bits(tape[place], dtype)
        return [tape[place] % 2**64 for place in self.sizes] + scalars if self.sizes else scalars


@dataclass(slots=True, eq=False)
class Replay:
    """A place is a position in the guard's list, after which come the cells that a call makes."""

    guard: Guard
    script: Script
    kernels: Kernels | None
    made: list[Value]
    written: list[tuple[int, Value, bool]]  # the place, and whether the cell stays a leaf
    grads: list[tuple[int, int | None]]  # the place of a cell, and that of its new gradient
    history: History | None
    tensors: list[tuple[int, UOp | None] | int]  # a cell's place and a view, or a tensor's place
    build: Builder
    exposed: list[int]  # the places of outside cells that it changes or returns
    shortcut: Any = ...  # until it is needed; then None if there is none

    def run(self, cells: list[Any], tape: list[Any]) -> Any:
        kernels = self.kernels
        if self.written or self.grads or self.history:
            self._run_with_state(cells, tape)
        elif kernels:
            with graph_lock:
                buffers = kernels.buffers(cells)
            scalars = kernels.scalars_for(tape) if tape else kernels.scalars
            results = kernels.executable.run(buffers, scalars)
            for output, shape, _, flags in self.made:
                buffer = results[output]
                cell = _new_cell()  # its constructor would find nothing to do
                cell.value = buffer_node(buffer, shape, flags)
                cell.device, cell.grad = buffer.device, None
                cells.append(cell)
        tensors = []
        for spec in self.tensors:
            if isinstance(spec, int):
                tensors.append(cells[spec])
            else:
                tensor = _new_tensor()
                tensor._cell, tensor._view = cells[spec[0]], spec[1]
                tensors.append(tensor)
        return self.build(tensors, tape)

    def _run_with_state(self, cells: list[Cell], tape: list[Any]) -> None:
        kernels = self.kernels
        with graph_lock, Uninterrupted():
            buffers = kernels.buffers(cells) if kernels else []
            history = [_snapshot(cells[at]) for at in self.history.cells] if self.history else []
            if self.written or self.grads:  # one call at a time, so that no update is lost
                overwrites.begun += 1
                try:
                    if kernels:
                        kernels.protect(cells, buffers)
                    self._apply(cells, buffers, history, tape)
                finally:
                    overwrites.ended += 1
                return
        self._apply(cells, buffers, history, tape)

    def _apply(
        self, cells: list[Cell], buffers: list[Buffer], history: list[UOp], tape: list[Any]
    ) -> None:
        kernels = self.kernels
        results = kernels.executable.run(buffers, kernels.scalars_for(tape)) if kernels else []

        def node_for(value: Value) -> UOp:
            output, shape, root, flags = value
            if root is None or self.history is None:
                return buffer_node(results[output], shape, flags)
            node = self.history.result(root, results[output], shape, history, tape)
            node.flags |= flags
            return node

        for value in self.made:
            cell, node = _new_cell(), node_for(value)
            cell.value, cell.device, cell.grad = node, node.buffer.device, None
            cells.append(cell)
        for place, value, is_leaf in self.written:
            cell = cells[place]
            old = cell.value
            if cell.shared:
                node = node_for(value)
                cell.write(UOp(Op.LEAF, node.dtype, (node,), old.arg) if is_leaf else node)
                continue
            # After a store in place, nothing else has seen the old node, so it can stay.
            is_in_place = old.buffer is results[value.output] and not getweakrefcount(old)
            if is_in_place and value.root is None and (is_leaf or not old.flags):
                continue
            node = node_for(value)
            if is_leaf:
                node.op, node.arg, node.flags = Op.LEAF, old.arg, GRAD
            cell.value = node
        for place, grad in self.grads:
            cells[place].grad = None if grad is None else cells[grad]


_new_cell, _new_tensor = allocator(Cell), allocator(Tensor)
_SINGLE, _SINGLE_BITS = struct.Struct("f"), struct.Struct("I")


def _realized(cells: list[Cell], places: list[int]) -> list[Buffer]:
    inputs = [cells[place] for place in places]
    realize(*inputs)
    return [cell.storable().buffer for cell in inputs]


def _float_bits(value: float, dtype: DType) -> int:
    if dtype is FLOAT32 and -3e38 < value < 3e38:
        bits: int = _SINGLE_BITS.unpack(_SINGLE.pack(value))[0]
        return bits
    return scalar_bits(convert(value, dtype), dtype)


def _copy(buffer: Buffer) -> Buffer:
    device = buffer.device
    if (memory := device.host_view(buffer.block)) is not None:
        copy = Buffer(device, buffer.dtype, buffer.size)
        device.copy_in(copy.allocate(), memory[: buffer.nbytes])
        return copy
    node = UOp(Op.CAST, buffer.dtype, (buffer_node(buffer, (buffer.size,)),))
    evaluate([node], device)
    return node.buffer  # type: ignore[no-any-return]


def _snapshot(cell: Cell) -> UOp:
    """A cell's value, which no other library can change."""
    value = cell.value
    if not cell.shared:
        return value
    copy = buffer_node(_copy(cell.storable().buffer), value.shape)
    return value.replace((copy,)) if value.op is Op.LEAF else copy
