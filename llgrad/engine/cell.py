"""Cells: the mutable slots behind tensors. Values never change, so a write rebinds a cell."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from llgrad.engine.device import Device
from llgrad.engine.evaluate import evaluate, run_checks
from llgrad.engine.locks import graph_lock
from llgrad.engine.pinning import PINNED_BYTES, watch
from llgrad.engine.signals import entered_without_signals, wrap_handlers
from llgrad.engine.snapshots import snapshot_shared
from llgrad.engine.thread import this_thread as this_thread
from llgrad.ir.index import Index
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import GRAD, MAPPED, SHARED, UNCHECKED, UOp

# A longer chain of pending operations is computed at once. A higher cap fuses more; a lower
# one bounds the nodes that unread values keep alive. pinning.py bounds their buffers.
MAX_PENDING_DEPTH = 2000
_NUMBERS = (Op.CONST, Op.VAR)


class Trace(Protocol):
    """Records the cells that the current thread reads and writes while a function is traced."""

    is_routine: bool  # if so, a failed check leaves a derivative to a graph

    @property
    def may_abandon(self) -> bool:
        """Whether a failed check falls back to the plain function. If not, the check raises."""

    def require_checks(self, checks: list[UOp]) -> None:
        """Make some CHECKs run, even if nothing uses their values."""

    def admit(self, value: UOp) -> UOp:
        """Called before a cell takes a value. Returns the node that it should hold."""

    def adopt(self, cell: "Cell") -> None:
        """Called when a cell is created under this trace."""

    def owns(self, cell: "Cell") -> bool:
        """Whether a cell was made under this trace, and so holds its own `value` and `grad`."""

    def load(self, cell: "Cell", field: str) -> Any:
        """The `value` or the `grad` of any other cell, as the trace sees it."""

    def store(self, cell: "Cell", field: str, new: Any) -> None:
        """Set the `value` or the `grad` of such a cell, for this trace alone."""

    def require_known(self, node: UOp) -> None:
        """Raise unless a node's value may be read."""

    def show(self, cell: "Cell", writes: bool) -> Any:
        """A cell's memory as a flat ndarray, or None if the caller must read a copy instead."""

    def number(self, size: Index) -> int:
        """The proxy int for a run-time size."""

    def measure(self, mask: UOp, device: Device) -> "Size | None":
        """The number of true elements in a mask, or None if it must be read like any value."""

    def is_sparse(self, mask: UOp, device: Device) -> bool:
        """Whether a mask can be measured, and selects few enough elements for that to pay."""

    def interpret(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Call a function that may read or change the user's objects."""


_traces: set["traced_by"] = set()  # on all threads


class Cell:
    """Holds the current value of a tensor and of all its views."""

    # The private slots are for subclasses. A cell changes class while its memory is lent, so all
    # the classes need one layout.
    __slots__ = (
        "__weakref__",
        "_array",
        "_buffer",
        "_leaf",
        "_loan",
        "_owner",
        "device",
        "grad",
        "value",
    )

    _owner: Any

    shared = False  # whether another library can see the memory

    def __init__(self, value: UOp, device: Device) -> None:
        if trace := _traces and this_thread.trace:
            value = trace.admit(value)
            trace.adopt(self)
        if batch := this_thread.batch:
            batch.made.add(id(self))
        self.value = value
        self.device = device
        self.grad: Cell | None = None
        if (value.flags & SHARED or value.depth > MAX_PENDING_DEPTH) and not trace:
            evaluate([self.storable()], device)
        elif device.pool.in_use > PINNED_BYTES and not trace:
            watch(value, device)

    def write(self, value: UOp) -> None:
        """Take a new value of the same shape and dtype.

        Its index checks run first, and may raise.
        """
        if batch := this_thread.batch:
            batch.note_write(self, value)
        if trace := _traces and this_thread.trace:
            self.value = trace.admit(value)
            return
        if value.flags & UNCHECKED and not value.flags & MAPPED:
            run_checks(value, self.device)
        self.value = value
        if value.flags & SHARED or value.depth > MAX_PENDING_DEPTH:
            evaluate([self.storable()], self.device)
        elif value.buffer is None and id(self) not in (written := this_thread.written):
            key = id(self)
            written[key] = weakref.ref(self, partial(written.pop, key))
        if self.device.pool.in_use > PINNED_BYTES:
            watch(value, self.device)

    def rebind(self, value: UOp) -> None:
        """Take another node for the same value, such as one with another gradient history."""
        self.value = value

    def storable(self) -> UOp:
        """The value, as a node that can be given a buffer."""
        value = self.value
        if value.flags & MAPPED:  # it is computed later, as part of the batch
            snapshot_shared(value, self.device)
            value.flags &= ~SHARED
            return value
        elsewhere = value.buffer is not None and value.buffer.device is not self.device
        if value.op in _NUMBERS or value.flags & SHARED or elsewhere:
            if value.flags & SHARED and value.flags & GRAD:
                snapshot_shared(value, self.device)
            value = self.value = UOp(Op.CONTIGUOUS, value.dtype, (value,))
        return value


def require_value(node: UOp) -> None:
    """Raise if a node stands for every example of a `vmap`, and so can't be read."""
    if node.flags & MAPPED:
        if batch := this_thread.batch:
            batch.note_read(node)
        raise RuntimeError(
            "this array depends on an example of vmap, and has no value outside the function: "
            "return it from there"
        )


def call_back(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call the user's code from inside an operation, through the tracer if there is one."""
    trace = this_thread.trace
    return trace.interpret(function, *args, **keywords) if trace else function(*args, **keywords)


def take_written(device: Device) -> list[Cell]:
    """Remove and return this thread's cells on a device whose writes are still pending."""
    written = this_thread.written
    cells = [cell for ref in list(written.values()) if (cell := ref()) and cell.device is device]
    for cell in cells:
        written.pop(id(cell), None)  # a signal handler may have been first
    return cells


def _intercepted(field: str, slot: Any) -> property:
    def load(cell: Cell) -> Any:
        trace = this_thread.trace
        return slot.__get__(cell) if trace is None or trace.owns(cell) else trace.load(cell, field)

    def store(cell: Cell, new: Any) -> None:
        trace = this_thread.trace
        if trace is None or trace.owns(cell):
            slot.__set__(cell, new)
        else:
            trace.store(cell, field, new)

    return property(load, store)


_SLOTS = {field: vars(Cell)[field] for field in ("value", "grad")}
_INTERCEPTED = {field: _intercepted(field, slot) for field, slot in _SLOTS.items()}


class traced_by:
    """A block in which this thread's uses of cells go to a trace, or with None, to the cells.

    `value` and `grad` are properties only while some thread is tracing, so that they cost nothing
    extra at other times. Signal handlers are not traced: they see each cell as it was before the
    traced call.

    This is a class and not a generator, which after Ctrl-C could restore a trace that has ended.
    """

    def __init__(self, trace: Trace | None) -> None:
        self._trace, self._previous = trace, this_thread.trace
        self._undo: Callable[[], None] | None = None

    def __enter__(self) -> None:
        try:
            if self._trace:
                self._undo = None if self._previous else wrap_handlers(_untraced)
                _note_trace(self, True)
        except BaseException:
            self.__exit__()
            raise
        this_thread.trace = self._trace

    @entered_without_signals
    def __exit__(self, *exception: object) -> None:
        this_thread.trace = self._previous
        if self._trace:
            try:
                _note_trace(self, False)
            finally:  # again, in case a signal's handler has raised
                _note_trace(self, False)
                if self._undo:
                    self._undo()


def _untraced(handler: Callable[..., object], *args: object) -> None:
    trace, this_thread.trace = this_thread.trace, None
    try:
        handler(*args)
    finally:
        this_thread.trace = trace


def _note_trace(block: traced_by, is_open: bool) -> None:
    with graph_lock:
        (_traces.add if is_open else _traces.discard)(block)
        for field, descriptor in (_INTERCEPTED if _traces else _SLOTS).items():
            if vars(Cell)[field] is not descriptor:
                setattr(Cell, field, descriptor)
