"""The caller's side of a trace: its ndarrays go in as Arrays, and writes and results come out."""

from collections.abc import Iterable, Sequence
from sys import getrefcount
from typing import Any

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.ir.uop import UOp
from llgrad.numpy.base import Array, Role
from llgrad.numpy.layout import placement
from llgrad.trace.arrays.program import Program, Targets
from llgrad.trace.arrays.replay import Ending, Home, Result, elements
from llgrad.trace.arrays.spans import Window, find_spans


class Caller:
    """Each span of its memory has a number, a buffer and a cell."""

    def __init__(self, arrays: Sequence[Any], device: Device) -> None:
        self.arrays, self.spans = arrays, find_spans(arrays)
        self.buffers = [span.buffer(arrays, device) for span in self.spans]
        self.numbers: dict[Cell, int] = {}
        self.stand_ins: dict[int, Array] = {}  # by position in `arrays`
        self._roles: dict[int, Role] = {}  # of the stand-ins, at first

    def lift(self) -> dict[int, Array]:
        """Make the stand-ins, which must happen under the trace. Gives them by ndarray's id."""
        for number, (span, buffer) in enumerate(zip(self.spans, self.buffers)):
            found = span.stand_ins(self.arrays, buffer)
            self.stand_ins.update(found)
            self._roles.update({at: array._role for at, array in found.items()})
            self.numbers[next(iter(found.values()))._cell] = number
        return {id(self.arrays[at]): array for at, array in self.stand_ins.items()}

    def tables(self, arguments: Iterable[Any], limit: int) -> set[Buffer]:
        """The buffers of up to `limit` elements that hold none of the arguments themselves."""
        given = set(map(id, arguments))
        return {
            buffer
            for span, buffer in zip(self.spans, self.buffers)
            if span.size <= limit and not any(id(self.arrays[at]) in given for at in span.members)
        }

    def unfollowed_change(self) -> str | None:
        """What has been done to a stand-in that can't be done to its ndarray afterwards."""
        if any(array._cell not in self.numbers for array in self.stand_ins.values()):
            return "it resizes an array"
        if any(array._role is not self._roles[at] for at, array in self.stand_ins.items()):
            return "it sets the flags of an array"
        return None

    def copy_shapes(self) -> bool:
        """Give each ndarray its stand-in's shape. True if any had another."""
        found = False
        for at, array in self.stand_ins.items():
            if array._cell in self.numbers and array.shape != self.arrays[at].shape:
                self.arrays[at].shape, found = array.shape, True
        return found

    def outdated(self) -> list[Cell]:
        """The cells whose values aren't in the caller's memory."""
        return [
            cell
            for cell, at in self.numbers.items()
            if not cell.shared and cell.value.buffer is not self.buffers[at]
        ]

    def targets(self, cells: Iterable[Cell]) -> Targets:
        """Where the new values of some of the cells belong."""
        numbers = {cell.value: self.numbers[cell] for cell in cells if not cell.shared}
        return {
            value: (self.buffers[at], not self.spans[at].is_dense)
            for value, at in numbers.items()
            if self.buffers[at].borrowed
        }

    def take_back(self, cell: Cell, value: UOp) -> None:
        """Move a cell's value, which has been computed, to the caller's memory."""
        at = self.numbers[cell]
        if value.buffer is not self.buffers[at]:
            self.spans[at].store(self.arrays, elements(value.buffer))
            cell.value = buffer_node(self.buffers[at], value.shape)

    def hand_over(self, results: list[Array], program: Program) -> tuple[Ending, list[Any]]:
        """Make the remaining writes, once all is computed. Gives how, and each result's ndarray."""
        registers: dict[int, Buffer] = {}

        def register(cell: Cell) -> int:
            buffer = cell.storable().buffer
            registers[at := program.register(buffer)] = buffer
            return at

        stores = [(self.spans[self.numbers[cell]], register(cell)) for cell in self.outdated()]
        cells = {cell: at for at, cell in enumerate(dict.fromkeys(x._cell for x in results))}
        homes, taken = [], set[int]()
        for cell in cells:
            if (number := self.numbers.get(cell)) is not None:
                homes.append(Home(number, self.spans[number]))
                continue
            at = register(cell)
            is_foreign = registers[at].borrowed and not cell.shared
            homes.append(Home(at, None, is_foreign or at in taken or at in program.constants))
            taken.add(at)
        places = {id(array): place for place, array in self.stand_ins.items()}
        found = [
            places[id(x)] if id(x) in places else Result(cells[x._cell], _window(x), x._role)
            for x in results
        ]
        own = [
            home if home.span or cell.shared or _is_alone(cell) else home._replace(is_copy=True)
            for home, cell in zip(homes, cells)
        ]
        return Ending(stores, homes, found), Ending(stores, own, found).run(registers, self.arrays)


def _is_alone(cell: Cell) -> bool:
    """A value that depends on no argument may be the same node in another thread's graph."""
    # Each count includes the argument itself, and the buffer is in a table of registers.
    return getrefcount(cell.value) == 2 and getrefcount(cell.value.buffer) == 3


def _window(array: Array) -> Window:
    if array._view is None or not array.size:
        return Window(array.shape, 0, None)
    offset, strides = placement(array)
    size = array.itemsize
    return Window(array.shape, offset * size, tuple([stride * size for stride in strides]))
