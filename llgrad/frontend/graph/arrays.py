"""The end of a replay for ndarrays: stores writes in the caller's memory, and builds
the results."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.buffer import Buffer
from llgrad.engine.cell import Cell
from llgrad.engine.memory import address_of
from llgrad.frontend.graph.caller import Caller
from llgrad.frontend.graph.sizes import Passed, SizeTape
from llgrad.frontend.graph.spans import ArrayBase, Placement, Span
from llgrad.frontend.stops import GiveUp
from llgrad.ir.dtype import DType
from llgrad.numpy.base import SCALAR, WRITABLE, Array, Role
from llgrad.numpy.layout import placement

# A result up to this size is copied out of its pooled block, which costs less than lending it.
COPIED_BYTES = 1 << 12


class Home(NamedTuple):
    """A block of memory that one or more results are views of."""

    register: int
    span: Span | None = None  # set if the memory is the caller's
    is_copy: bool = False  # whether to copy the buffer, since it has another use


class ArrayResult(NamedTuple):
    """How to make one ndarray of the result."""

    home: int
    window: Placement
    dtype: DType  # a view of complex numbers may differ from its home
    role: Role
    is_whole: bool  # whether it is the first result that covers its home, in row-major order
    moving: Passed | None  # the window's offset, shape and strides, if a run-time size is in them


def elements(buffer: Buffer, copy: bool = False) -> NDArray[Any]:
    """A buffer as a flat ndarray, which keeps the block from the pool for as long as it lives."""
    memory = buffer.device.host_view(buffer.allocate())
    if memory is None:
        return buffer.numpy()
    if copy or (buffer.nbytes <= COPIED_BYTES and not buffer.borrowed):
        return np.frombuffer(memory, buffer.dtype, buffer.size).copy()
    lent = np.asarray(ArrayBase(buffer, address_of(memory), buffer.size, buffer.dtype, True))
    return lent if buffer.borrowed else buffer.device.as_owner(lent)


@dataclass(slots=True, eq=False)
class Ending:
    """What is left to do once the kernels have run."""

    stores: list[tuple[Span, int]]  # the spans whose new values are in another register
    homes: list[Home]
    results: list[ArrayResult]

    def run(self, registers: Any, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        flats = []
        for register, span, is_copy in self.homes:
            flats.append(span.flat(arrays) if span else elements(registers[register], is_copy))
        if self.stores:  # read all before storing any: one may hold another's old values
            values = [elements(registers[at], registers[at].borrowed) for _, at in self.stores]
            for (span, _), new in zip(self.stores, values):
                span.store(arrays, new)
        results = []
        for home, window, dtype, role, is_whole, moving in self.results:
            if moving:
                window = _placement(moving.given(numbers), len(window.shape))
            array = flats[home]
            if is_whole and array.flags.owndata and array.size == math.prod(window.shape):
                array.resize(window.shape, refcheck=False)  # the size is the same, so no data moves
            else:
                array = window.on(flats[home], dtype)
            if role is not WRITABLE:
                array.flags.writeable = False
            results.append(array[()] if role is SCALAR else array)
        return results


def plan_ending(
    caller: Caller,
    written: dict[Span, int],
    results: list[Array],
    register: Callable[[Cell], int],
    owned: Collection[int],
    tape: SizeTape,
) -> Ending:
    """Plan how a replay delivers its ndarrays.

    `written` has the register of each span that needs a store. A result may keep the buffer of an
    `owned` register without a copy.
    """
    cells = {cell: at for at, cell in enumerate(dict.fromkeys(x._cell for x in results))}
    homes, taken = [], set[int]()
    for cell in cells:
        if (span := caller.spans.get(cell)) is None:
            homes.append(Home(at := register(cell), None, at in taken or at not in owned))
            taken.add(at)
        elif caller.is_mapped(span):
            raise GiveUp("it returns or keeps a view of a memmap")
        else:
            homes.append(Home(0, span))
    wholes = [x for x in results if x._view is None and x._role is WRITABLE and x.size]
    first = {x._cell: x for x in reversed(wholes) if x._cell not in caller.spans}
    found = []
    for x in results:
        numbers = tape.for_replay(_window(x))
        window, moving = _placement(numbers.traced, x.ndim), numbers if numbers.moving else None
        is_whole = first.get(x._cell) is x
        found.append(ArrayResult(cells[x._cell], window, x.dtype, x._role, is_whole, moving))
    return Ending(list(written.items()), homes, found)


def _window(array: Array) -> tuple[int, ...]:
    """Where an array lies in its memory, as one tuple: the offset, the shape, and any strides."""
    if array._view is None or not array.size:
        return 0, *array.shape
    offset, strides = placement(array)
    size = array.itemsize
    return offset * size, *array.shape, *[stride * size for stride in strides]


def _placement(window: tuple[int, ...], rank: int) -> Placement:
    return Placement(window[1 : rank + 1], window[0], window[rank + 1 :] or None)
