"""The caller's ndarrays: each gets an Array as its proxy when an operation first uses it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from llgrad.engine.buffer import Buffer, upload
from llgrad.engine.cell import Cell
from llgrad.frontend.graph.extents import Extents
from llgrad.frontend.graph.program import Targets, TraceProgram
from llgrad.frontend.graph.spans import Span, overlapping, span_of
from llgrad.frontend.stops import GiveUp
from llgrad.ir.uop import GRAD, UOp
from llgrad.numpy.base import Array
from llgrad.numpy.operands import DTYPES, PLAIN


def unfitness(array: Any) -> str | None:
    """Why an ndarray can't have a proxy."""
    if type(array) not in PLAIN:
        return f"a {type(array).__name__}"
    if array.dtype not in DTYPES or array.dtype.metadata:
        return f"an array of {array.dtype}"
    if any(stride % array.itemsize for stride in array.strides):
        return "an array whose strides aren't whole elements"
    return None


class Caller:
    """The ndarrays that a trace has used. Each span of their memory has a buffer and a cell."""

    def __init__(self, program: TraceProgram, groups: list[list[Any]], extents: Extents) -> None:
        """Each of `groups` lists ndarrays that must share a span: they overlap, and one
        is written."""
        self.arrays: list[Any] = []
        self.spans: dict[Cell, Span] = {}
        self.buffers: dict[Span, Buffer] = {}
        self.originals: dict[int, Any] = {}  # the ndarray behind each proxy, by the proxy's id
        self.inspected: set[Span] = set()  # the spans whose flags were read
        self.largest = 0
        self._program, self._extents = program, extents
        # After an opaque call: each cell's value at that time, and a copy of its memory.
        self._agreed: dict[Cell, tuple[UOp, Any]] = {}
        self._stale: set[Cell] = set()  # the cells whose memory that call may have changed
        self._groups = {id(array): group for group in groups for array in group}
        self._proxies: dict[int, Array] = {}  # by the id of the ndarray

    def lift(self, array: Any) -> Array:
        """The proxy for an ndarray, which is made at its first use."""
        if id(array) not in self._proxies:
            group = dict(enumerate(self._groups.get(id(array), [array]), len(self.arrays)))
            span = span_of(group)
            self.arrays += group.values()
            buffer = self.buffers[span] = span.buffer(self.arrays, self._program.device)
            self._program.add_input(buffer)
            if not span.is_dense:
                for member in group.values():
                    self._extents.keep_exact(id(member))
            shape = self._extents.shape(id(array), array.shape)
            for place, proxy in span.proxies(self.arrays, buffer, shape).items():
                self._proxies[id(group[place])], self.originals[id(proxy)] = proxy, group[place]
                self.spans[proxy._cell] = span
            self.largest = max(self.largest, span.size)
        return self._proxies[id(array)]

    def release(self, read: Callable[[Cell], Any] | None) -> None:
        """Prepare the ndarrays for an opaque call, which may read or change them.

        If `read` is given, it computes a cell, and the trace's writes are stored first.
        """
        written = self.written()
        for cell, span in self.spans.items():
            buffer, flat = self.buffers[span], span.flat(self.arrays)
            if cell in written and read is None:
                continue
            if cell not in self._agreed:
                self._agreed[cell] = cell.value, (copy := flat.copy())
                if buffer.borrowed:
                    buffer.block = buffer.device.borrow(copy)
            if cell in written and read is not None:
                span.store(self.arrays, read(cell).reshape(-1))
                self._agreed[cell] = cell.value, flat.copy()
            self._stale.add(cell)

    def refresh(self, cell: Cell) -> None:
        """Update a cell with anything that an opaque call has written to its memory."""
        if cell not in self._stale:
            return
        self._stale.remove(cell)
        flat = self.spans[cell].flat(self.arrays)
        if flat.tobytes() != self._agreed[cell][1].tobytes():
            if cell.value.flags & GRAD:
                raise GiveUp("a call that isn't understood changes an array that has a gradient")
            cell.write(upload((copy := flat.copy()).reshape(cell.value.shape), cell.device))  # type: ignore[arg-type]
            self._agreed[cell] = cell.value, copy

    def written_proxy(self, array: Any) -> Any:
        """An ndarray's proxy if that has been written or has a gradient. Otherwise the ndarray."""
        if (proxy := self._proxies.get(id(array))) is None:
            return array
        return proxy if proxy._cell.value.flags & GRAD or self._is_written(proxy._cell) else array

    def written(self) -> list[Cell]:
        return [*filter(self._is_written, self.spans)]

    def _is_written(self, cell: Cell) -> bool:
        if cell in self._agreed:
            return cell.value is not self._agreed[cell][0]
        return cell.value.buffer is not self.buffers[self.spans[cell]]

    def missed_groups(self) -> list[list[Any]]:
        """The groups of overlapping ndarrays, if the trace wrote one that it had treated as
        separate."""
        spans = {place: span for span in self.buffers for place in span.members}
        written = {self.spans[cell] for cell in self.written()}
        groups = overlapping(self.arrays)
        groups = [x for x in groups if not written.isdisjoint(map(spans.get, x))]
        if all(len({spans[place] for place in group}) == 1 for group in groups):
            return []
        return [[self.arrays[place] for place in group] for group in groups]

    def targets(self, cells: Iterable[Cell]) -> Targets:
        """The caller's buffers in which kernels may store these cells' new values directly."""
        spans = {cell.value: self.spans[cell] for cell in cells}
        released = {self.spans[cell] for cell in self._agreed}  # whose buffers are copies
        return {
            value: (self.buffers[span], not span.is_dense)
            for value, span in spans.items()
            if self.buffers[span].borrowed and span not in released
        }

    def is_mapped(self, span: Span) -> bool:
        return any(type(self.arrays[place]) is np.memmap for place in span.members)
