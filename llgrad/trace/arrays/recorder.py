"""What a NumPy function does to its Arrays.

Values are computed when the function needs them, where a loop repeats, and at the end. Until
something happens that can't be taken back, the call can still be abandoned and run in NumPy.
"""

import gc
import itertools
import weakref
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from numpy.typing import NDArray

from llgrad.engine.buffer import Buffer, upload
from llgrad.engine.cell import MAX_PENDING_DEPTH, Cell, this_thread
from llgrad.engine.device import Device
from llgrad.engine.loan import lend, look
from llgrad.engine.survey import pending_sources
from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.ops import MOVEMENT, Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import SHARED, UNCHECKED, UOp
from llgrad.numpy.base import Array, Unsupported
from llgrad.numpy.casts import numpy_error
from llgrad.numpy.hooks import hooks
from llgrad.numpy.masked import Masked
from llgrad.ops.wrappers import check
from llgrad.trace.arrays.caller import Caller
from llgrad.trace.arrays.pacing import Pace, work
from llgrad.trace.arrays.plain import dissolve
from llgrad.trace.arrays.program import Program, Targets
from llgrad.trace.arrays.replay import Ending, elements
from llgrad.trace.arrays.spans import Span
from llgrad.trace.floats import Tape
from llgrad.trace.report import Finding

# A replay compares a value of up to this many elements with what the trace read, in a microsecond.
GUESSED_ELEMENTS = 256


class Abandoned(BaseException):
    """Unwinds a function that has changed nothing yet. Its own handlers don't see this."""


@contextmanager
def untraced() -> Iterator[None]:
    previous, this_thread.trace = this_thread.trace, None
    try:
        yield
    finally:
        this_thread.trace = previous


class ArrayRecorder:
    def __init__(
        self, arrays: Sequence[Any], tape: Tape, device: Device, outermost: FrameType
    ) -> None:
        self.caller, self.tape, self.device = Caller(arrays, device), tape, device
        self.obstacles: dict[Finding, None] = {}  # why the call can't be replayed
        self.settings: dict[tuple[Any, str], Any] = {}  # the values read from foreign modules
        self.defeat: Finding | None = None  # why it is left to NumPy
        self.is_strict = False  # whether the first obstacle ends the call
        self.needs_graph = False  # whether NumPy can't take over, as under `grad`
        self.may_guess = False  # whether a replay may count on reading the same small values
        self.tables: set[Buffer] = set()  # the small arrays that it captures
        self.gradients = 0  # how many are being taken
        self.is_committed = self.is_abandoned = self.is_dissolved = False
        self.pace = Pace(outermost)
        self.program = Program(device, tape, self.caller.buffers)
        self._live: dict[int, weakref.ref[Cell]] = {}  # faster than a WeakValueDictionary
        self._numbers = itertools.count()
        self._checks: list[UOp] = []
        self._largest = max([span.size for span in self.caller.spans], default=0)
        self._escape = "a value is read"
        self._losing: Finding | None = None

    # The ways in which a call stops being simple

    def refuse(self, reason: str) -> None:
        """The call goes on, but can't be replayed."""
        self.obstacles[Finding.here(reason)] = None
        self.program.stop_recording()
        if self.is_strict:
            self._abandon()

    def commit(self, reason: str) -> None:
        """Something is about to happen that can't be done twice."""
        self.refuse(reason)
        self._compute([])
        if self.is_abandoned:
            raise Abandoned
        self.is_committed = True

    def give_up(self, reason: str | Finding) -> None:
        """Leave the call to NumPy: all of it if possible, or else the rest."""
        if self.needs_graph or (self.gradients and self.is_committed):
            raise RuntimeError(f"can't differentiate this function: {reason}")
        self.defeat = self.defeat or (Finding.here(reason) if isinstance(reason, str) else reason)
        if not self.is_committed:
            self._abandon()
        self.dissolve()

    def _abandon(self) -> None:
        self.is_abandoned = True
        raise Abandoned

    def dissolve(self) -> None:
        """Make every Array a thin cover over a real ndarray."""
        self._losing = None
        cells = set(self._cells())
        found = [x for x in gc.get_objects() if type(x) is Array or type(x) is Masked]
        for array in found:
            if type(array) is Masked and array._selection[0]._cell in cells:
                array._cell  # noqa: B018  (this compacts it)
        cells = set(self._cells())
        found = [x for x in found if type(x) is Array and getattr(x, "_cell", None) in cells]
        for array, host in zip(found, self.conclude(found)[1]):
            dissolve(array, host)
        self.tape.close()
        self.is_dissolved, this_thread.trace = True, None

    def on_escape(self, reason: str) -> bool:
        if self._losing is not None:
            self.give_up(self._losing)
        if reason == "ndarray.dump" and not self.is_dissolved:  # a replay would write no file
            self.commit(reason)
        self._escape = reason
        return self.is_dissolved

    # The engine's `Trace`

    def adopt(self, cell: Cell) -> None:
        key = next(self._numbers)
        self._live[key] = weakref.ref(cell, partial(self._live.pop, key))

    def owns(self, cell: Cell) -> bool:
        return True

    def load(self, cell: Cell, field: str) -> Any:
        with untraced():  # the cell is lent, so it shows its memory as it is now
            return getattr(cell, field)

    def store(self, cell: Cell, field: str, new: Any) -> None:
        self._require_constant(new, "an array is written while NumPy holds its memory")
        with untraced():
            cell.write(new)

    def number(self, size: Any) -> int:
        raise AssertionError("an Array's sizes are numbers")

    def admit(self, value: UOp) -> UOp:
        if self.is_abandoned:
            raise Abandoned
        pace, program = self.pace, self.program
        pace.count(work(value))
        if not (pace.operations % 64 or self.needs_graph or self.gradients or self._losing):
            distinct = len(program.executables)
            if reason := pace.hopeless(program.is_recording, program.runs, distinct):
                self._losing = Finding.here(reason, is_hopeless=True)
        if self._losing:
            raise Unsupported(self._losing.reason)  # which leads to `on_escape`, between operations
        if value.flags & UNCHECKED:
            self._note_check(value)
        if value.flags & SHARED:
            self._require_constant(value, "an array is read while NumPy holds its memory")
            with untraced():
                return Cell(value, self.device).value
        if value.depth > MAX_PENDING_DEPTH:
            self._compute([value])
            pace.restart()
        elif pace.is_time_to_cut(len(self._live)):
            self._cut()
        return value

    def require_known(self, node: UOp) -> None:
        if not self._is_constant(node):
            self.refuse(self._escape)
        self._compute([node])
        self.pace.restart()

    def show(self, cell: Cell, writes: bool) -> NDArray[Any] | None:
        with untraced():
            value = cell.value if cell.shared else cell.storable()
        number = self.caller.numbers.get(cell)
        is_constant = number is None and self._is_constant(value)
        is_staged = writes and number is not None and not self.caller.spans[number].is_aligned
        if is_staged and not (self.is_committed or self.needs_graph):
            self.give_up("NumPy needs the memory of an unaligned array")
        is_guessed = not (is_constant or writes or cell.shared) and self._is_predictable(value)
        if writes and number is not None:
            self.commit(self._escape)
        elif not (is_constant or is_guessed):
            self.refuse(self._escape)
        if self.device.name != Device.CPU or is_staged:
            return None
        if writes and number is not None:
            del value
            self._write_through(cell, number)
        else:
            self._compute([value, *self._worth_storing(value, is_guessed)])
            if not self.program.is_recording:  # or else most of what is pending still is
                self.pace.restart()
            if is_guessed:
                self.program.expect(value.buffer)
            if writes:
                self.program.forget(value.buffer)
            del value
        with untraced():
            return lend(cell, in_place=number is not None) if writes else look(cell)

    # Computing

    def _is_constant(self, node: UOp) -> bool:
        """Whether a value is the same in every replay, once the floats in it are pinned."""
        if not self.program.is_recording:
            return False
        parts = toposort(node, sources=pending_sources)
        if any(part.buffer and self.program.varies(part.buffer) for part in parts):
            return False
        for part in parts:
            if part in self.tape.constants:
                self.tape.pin(self.tape.constants[part])
        return True

    def _is_predictable(self, node: UOp) -> bool:
        """Whether a value that is read will probably be the same in the next call.

        Integers are mostly sizes and shifts. Other values must come from tables alone.
        """
        if not (self.may_guess and self.program.is_recording):
            return False
        if high(numel(node.shape)) > GUESSED_ELEMENTS:
            return False
        if node.dtype.kind in "iu":
            return True
        buffers = [part.buffer for part in toposort(node, sources=pending_sources) if part.buffer]
        return all(x in self.tables or not self.program.varies(x) for x in buffers)

    def _require_constant(self, node: UOp, reason: str) -> None:
        if self.program.is_recording and not self._is_constant(node):
            self.refuse(reason)

    def _note_check(self, value: UOp) -> None:
        """NumPy raises for a bad index at once, even if nothing uses the result."""
        while value.op in MOVEMENT or value.op is Op.CAST:
            value = value.src[0]
        if value.op is Op.CHECK:
            flag = UOp(Op.CONTIGUOUS, value.src[1].dtype, value.src[1:])
            self._checks.append(check(flag, flag, value.arg))
            if self.is_committed:
                self._compute([])

    def _cells(self) -> list[Cell]:
        return [cell for ref in self._live.copy().values() if (cell := ref()) is not None]

    def _pending(self) -> list[UOp]:
        with untraced():
            values = [cell.value for cell in self._cells() if not cell.shared]
        return [value for value in values if value.buffer is None and value.op is not Op.CONST]

    def _worth_storing(self, read: UOp, is_guessed: bool) -> list[UOp]:
        """The named values to keep when another is read, or else risk computing them again."""
        pending = self._pending()
        needed: Container[UOp] = ()  # a constant must be computed apart from what varies
        if not self.program.is_recording:
            needed = set(pending)
        elif is_guessed:
            needed = set(toposort(read, sources=pending_sources))
        return [
            value
            for value in pending
            if value.op is Op.UPDATE
            or (value in needed and high(numel(value.shape)) <= self._largest)
        ]

    def _cut(self) -> None:
        """Compute what a loop carries, but not the large temporaries that it still names."""
        pending = self._pending()
        depth = max([x.depth for x in pending if numel(x.shape) <= self._largest], default=0)
        roots = [x for x in pending if numel(x.shape) <= self._largest or x.depth > 1.5 * depth]
        self._largest = max([self._largest, *[high(numel(x.shape)) for x in roots]])
        del pending
        self._compute(roots)
        self.pace.restart()

    def _compute(self, roots: list[UOp], targets: Targets | None = None) -> None:
        checks, self._checks = self._checks, []
        try:
            with untraced():
                self.program.compute([*roots, *checks], targets or {})
        except IndexError as error:
            if not (self.is_committed or self.needs_graph):
                self._abandon()
            raise numpy_error(error) from None

    def _write_through(self, cell: Cell, number: int) -> None:
        """Bring the caller's memory up to date, with no other value depending on it."""
        with untraced():
            if cell.shared:
                return
            self._compute(self._pending(), self.caller.targets([cell]))
            memory, new = self.caller.buffers[number], cell.storable()
            for other in self._cells():
                if other is not cell and not other.shared and other.value.buffer is memory:
                    copy = elements(memory).reshape(other.value.shape)  # type: ignore[arg-type]
                    other.value = upload(copy, self.device)
            self._compute([new])
            self.caller.take_back(cell, new)

    def conclude(self, results: list[Array]) -> tuple[Ending, list[Any], list[Span]]:
        """Make the writes. Gives how, the ndarray for each of `results`, and the spans written."""
        caller = self.caller
        cells = [array._cell for array in results]  # this may compact
        with untraced():
            changed = caller.outdated()
            made = [cell for cell in dict.fromkeys(cells) if cell not in caller.numbers]
            roots = [cell.storable() for cell in (*changed, *made)]
            # What has a buffer already isn't in the graph, so nothing would keep that safe.
            others = {root.buffer for root in roots}
            targets = {x: to for x, to in caller.targets(changed).items() if to[0] not in others}
            self._compute(roots, targets)
            self.is_committed = True
            del roots, others, targets  # `hand_over` counts references
            ending, hosts = caller.hand_over(results, self.program)
        if caller.copy_shapes():
            self.program.stop_recording()
            self.obstacles[Finding("it sets the shape of an array")] = None
        return ending, hosts, [caller.spans[caller.numbers[cell]] for cell in changed]


def current() -> ArrayRecorder | None:
    trace = this_thread.trace
    return trace if type(trace) is ArrayRecorder and hooks.on_escape is not None else None


@contextmanager
def differentiating() -> Iterator[None]:
    """Under `grad`, NumPy can't take over the rest of a call that has been committed."""
    if (trace := current()) is None:
        yield
        return
    try:
        trace.gradients += 1
        yield
    finally:
        trace.gradients -= 1
