"""The caller's ndarrays: each gets an Array as its proxy when an operation first uses it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from llgrad.engine.buffer import Buffer
from llgrad.engine.cell import Cell
from llgrad.frontend.graph.program import Targets, TraceProgram
from llgrad.frontend.graph.spans import Span, overlapping, span_of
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
    """Each span of the caller's memory has a buffer and a cell."""

    def __init__(self, program: TraceProgram, groups: list[list[Any]]) -> None:
        """`groups` has arrays that must share a span, because they overlap and one is written."""
        self.arrays: list[Any] = []
        self.spans: dict[Cell, Span] = {}
        self.buffers: dict[Span, Buffer] = {}
        self.originals: dict[int, Any] = {}  # by the id of the proxy
        self.inspected: set[Span] = set()  # those whose flags were read
        self.largest = 0
        self._program = program
        self._detached: set[Span] = set()
        self._retired: list[Array] = []  # their proxies, whose ids must stay taken
        self._groups = {id(array): group for group in groups for array in group}
        self._proxies: dict[int, Array] = {}  # by the id of the ndarray

    def lift(self, array: Any) -> Array:
        if id(array) not in self._proxies:
            group = dict(enumerate(self._groups.get(id(array), [array]), len(self.arrays)))
            span = span_of(group)
            self.arrays += group.values()
            buffer = self.buffers[span] = span.buffer(self.arrays, self._program.device)
            self._program.add_input(buffer)
            for place, proxy in span.proxies(self.arrays, buffer).items():
                self._proxies[id(group[place])], self.originals[id(proxy)] = proxy, group[place]
                self.spans[proxy._cell] = span
            self.largest = max(self.largest, span.size)
        return self._proxies[id(array)]

    def detach(self) -> None:
        """Other code may now write to the arrays, so those that are only read become copies."""
        written = {self.spans[cell] for cell in self.written()}
        for span, buffer in self.buffers.items():
            if span not in written and span not in self._detached:
                self._detached.add(span)
                if buffer.borrowed:
                    buffer.block = buffer.device.borrow(span.flat(self.arrays).copy())
                for place in span.members:
                    self._retired.append(self._proxies.pop(id(self.arrays[place])))

    def written_proxy(self, array: Any) -> Any:
        """An ndarray's proxy, if that has other values than it has."""
        proxy = self._proxies.get(id(array))
        return proxy if proxy is not None and proxy._cell in self.written() else array

    def written(self) -> list[Cell]:
        return [x for x, span in self.spans.items() if x.value.buffer is not self.buffers[span]]

    def missed_groups(self) -> list[list[Any]]:
        """The overlapping arrays, if one was written while its proxy took it to be apart."""
        spans = {place: span for span in self.buffers for place in span.members}
        written = {self.spans[cell] for cell in self.written()}
        live = [place for place, span in spans.items() if span not in self._detached]
        groups = [[live[at] for at in x] for x in overlapping([self.arrays[at] for at in live])]
        groups = [x for x in groups if not written.isdisjoint(map(spans.get, x))]
        if all(len({spans[place] for place in group}) == 1 for group in groups):
            return []
        return [[self.arrays[place] for place in group] for group in groups]

    def targets(self, cells: Iterable[Cell]) -> Targets:
        """Where the new values of some of the cells belong."""
        spans = {cell.value: self.spans[cell] for cell in cells}
        return {
            value: (self.buffers[span], not span.is_dense)
            for value, span in spans.items()
            if self.buffers[span].borrowed and span not in self._detached
        }

    def is_mapped(self, span: Span) -> bool:
        return any(type(self.arrays[place]) is np.memmap for place in span.members)
