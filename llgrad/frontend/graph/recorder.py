"""Records the operations on arrays and tensors while a function is traced.

The function builds an ordinary lazy graph. A value is computed during the trace only if Python
needs it, or where a long loop is cut into segments.
"""

import weakref
from collections.abc import Callable, Container, Hashable
from typing import Any, NoReturn

from numpy.typing import NDArray

from llgrad.engine.cell import MAX_PENDING_DEPTH, Cell
from llgrad.engine.device import Device
from llgrad.engine.evaluate import evaluate
from llgrad.engine.loan import look
from llgrad.engine.signals import guard_removals
from llgrad.frontend.graph.caller import Caller
from llgrad.frontend.graph.extents import Extents
from llgrad.frontend.graph.overlay import CellOverlay, Placeholder
from llgrad.frontend.graph.pacing import Pace
from llgrad.frontend.graph.program import TraceProgram
from llgrad.frontend.graph.sizes import SizeTape, has_sizes
from llgrad.frontend.interpreter.frames import Frame, drop_dead_arrays
from llgrad.frontend.interpreter.native import with_traceback
from llgrad.frontend.options import Options
from llgrad.frontend.source import SourceWriter
from llgrad.frontend.stops import Break, GiveUp, NeedsRoutine, NeedsShapes, Raised, Restart
from llgrad.ir.func import pending_sources
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high
from llgrad.ir.ops import MOVEMENT, Op, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import MAPPED, UNCHECKED, UOp, specialized
from llgrad.numpy.casts import numpy_error
from llgrad.ops.wrappers import check

# A value of up to this many elements may be guessed. A replay checks one in a microsecond.
GUESSED_ELEMENTS = 256


class Recorder(CellOverlay):
    """The state of one trace's graph.

    It is the engine's `Trace`, and so hears of each new value.
    """

    is_routine = False

    def __init__(
        self, options: Options, groups: list[list[Any]], takes_shapes: bool = False
    ) -> None:
        self.options, self.source = options, SourceWriter()
        self.tape = SizeTape(self.source, options.takes_sizes)
        device = Device.default if options.device is None else Device[options.device]
        program = TraceProgram(device, self.tape, options.compile_options)
        takes_shapes &= options.takes_sizes and not (options.needs_graph or options.compile_options)
        shapes = options.shapes if takes_shapes else None
        super().__init__(program, Extents(self.tape, shapes, options.seen))
        self.caller = Caller(program, groups, self.extents)
        self.pace = Pace(self.tape.elements)
        self.checks: list[UOp] = []  # checks of NumPy's indices that haven't run yet
        self.mapped_checks: list[UOp] = []  # checks that wait for the end of a `vmap`
        self.arguments: set[int] = set()  # the ids of the call's own ndarrays
        # The cells of arrays that NumPy has made from constants, and of what follows from those.
        self.folded = guard_removals(weakref.WeakSet[Cell]())
        self.is_in_numpy = False  # whether the operation being built is NumPy's
        self.has_tensors = False  # or the user's own Arrays. Such a graph is never cut
        self.obstacle: str | None = None  # why a call that needs its graph can't be replayed
        self.is_committed = False  # whether it has made a call that can't be made twice
        self.may_yield = False  # whether a routine may take the graph's place
        self.reading = ""  # the name of the operation that is running, in case it reads a value
        self.guessed_bytes = 0  # up to this size, any value that is read now may be guessed
        self.tracer: Any = None  # the tracer's `call`
        self.turns_left: Callable[[], int] = int  # of the longest loop that is open
        self.site: Callable[[], Hashable] = tuple  # gives the place that the trace has reached
        self._largest = 0

    # Building the graph

    def admit(self, value: UOp) -> UOp:
        """Take note of a value that is about to be stored in a cell."""
        self.writes += 1
        if self.extents:
            self.extents.require_several(value.shape)
        self.pace.count(value, self.is_in_numpy)
        if self.is_in_numpy:
            if value.flags & UNCHECKED:
                self.note_check(value)
            if value.depth > MAX_PENDING_DEPTH and not self.has_tensors:
                self.compute([value])
                self.pace.restart()
        return value

    def number(self, size: Index) -> int:
        """A proxy for the value of an expression in run-time sizes."""
        return self.tape.number(size)

    def measure(self, mask: UOp, device: Device) -> "Size | None":
        """The number of a mask's true elements as a size, or None if Python must count them."""
        return None

    def is_sparse(self, mask: UOp, device: Device) -> bool:
        """Whether a mask selects so few elements that work should be done on those alone."""
        return False

    def is_worth_counting(self, mask: UOp) -> bool:
        """Whether kernels should compute `a[mask]`, where NumPy could do that after they end."""
        return False

    def interpret(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Call the user's code, such as a `Function`'s `forward`, through the tracer."""
        try:
            return self.tracer(function, args, keywords)
        except Raised as raised:
            raise with_traceback(raised.error, raised.frames) from None

    # Reading values

    def on_host_call(self, reason: str) -> None:
        self.reading = reason

    def require_known(self, node: UOp) -> None:
        """Python is about to read a value. Break unless it is the same in every call."""
        if not self._is_constant(node):
            self.refuse(reads=True)
            if not self.is_in_numpy:
                raise GiveUp("it reads a tensor")
        if self.is_in_numpy:
            self.compute([node])

    def show(self, cell: Cell, writes: bool) -> NDArray[Any] | None:
        """A cell's value as an ndarray, for a host call.

        Break unless it is constant or can be guessed.
        """
        if writes:  # NumPy gets a copy, and the host call writes that back
            return None
        value = cell.storable()
        is_constant = self._is_constant(value)
        is_guessed = not is_constant and self.is_predictable(value)
        if not (is_constant or is_guessed):
            self.refuse(reads=True)
        self.compute([value, *([] if is_constant else self._worth_storing(value))])
        if is_guessed:
            self.program.expect(value.buffer)
        with self.paused():
            return look(Cell(value, cell.device))

    def refuse(self, reads: bool = False) -> None:
        """The current operation can't be replayed.

        Break, or if the graph must stay whole, note why.
        """
        if not self.options.needs_graph:
            raise Break(self.reading, reads)
        self.prefer_routine()
        self.obstacle = self.obstacle or self.reading

    def refuse_sizes(self) -> NoReturn:
        """Start again with fewer run-time sizes: first without those of the inputs' shapes."""
        if self.extents:
            raise NeedsShapes
        self.options.takes_sizes = False
        raise Restart

    def _is_constant(self, node: UOp) -> bool:
        """Whether a value is the same in every replay, once the floats in it are specialized."""
        parts = toposort(node, sources=pending_sources)
        if any(part.buffer and self.program.varies(part.buffer) for part in parts):
            return False
        if self.tape.sizes and has_sizes([node]):
            self.refuse_sizes()
        for part in parts:
            specialized(part)
        return True

    def is_settled(self, node: UOp) -> bool:
        """Whether a value depends on no argument, so that reading it causes no break."""
        parts = toposort(node, sources=pending_sources)
        if any(x.op is Op.VAR or type(x.buffer) is Placeholder for x in parts) or has_sizes([node]):
            return False
        is_guessed = self.options.may_guess and not self.options.is_strict
        is_small = high(numel(node.shape)) <= GUESSED_ELEMENTS
        return self.comes_from_captured_arrays(node, GUESSED_ELEMENTS * (is_guessed and is_small))

    def is_predictable(self, node: UOp) -> bool:
        """Whether a value that is read will probably be the same in the next call.

        Integers are mostly sizes and shifts. Other values must come from captured tables alone.
        """
        options, count = self.options, high(numel(node.shape))
        parts = toposort(node, sources=pending_sources)
        if not options.may_guess or any(type(x.buffer) is Placeholder for x in parts):
            return False
        if count * node.dtype.itemsize <= self.guessed_bytes:
            return True
        if options.is_strict or count > GUESSED_ELEMENTS:  # strict would raise at some later call
            return False
        return node.dtype.kind in "iu" or self.comes_from_captured_arrays(node, GUESSED_ELEMENTS)

    def comes_from_captured_arrays(self, node: UOp, largest: float) -> bool:
        """Whether a value depends only on constants, and captured ndarrays of at most `largest`
        elements."""
        arrays = self.caller.arrays
        tables = {
            buffer
            for span, buffer in self.caller.buffers.items()
            if span.size <= largest
            and self.arguments.isdisjoint(id(arrays[at]) for at in span.members)
        }
        buffers = [x.buffer for x in toposort(node, sources=pending_sources) if x.buffer]
        return all(x in tables or not self.program.varies(x) for x in buffers)

    # Computing

    def note_check(self, value: UOp) -> None:
        """Keep a value's index check. NumPy raises for a bad index even if the result is unused."""
        while value.op in MOVEMENT or value.op is Op.CAST:
            value = value.src[0]
        if value.op is Op.CHECK:
            flag = UOp(Op.CONTIGUOUS, value.src[1].dtype, value.src[1:])
            waiting = self.mapped_checks if value.flags & MAPPED else self.checks
            waiting.append(check(flag, flag, value.arg))

    @property
    def may_abandon(self) -> bool:
        return not self.options.needs_graph

    def require_checks(self, checks: list[UOp]) -> None:
        """Make sure that these checks run. Those of constants run now, and not in each replay."""
        parts = toposort(*checks, sources=pending_sources)
        leaves = [x for x in parts if not pending_sources(x) and x.op not in (Op.CONST, Op.IOTA)]
        is_fixed = all(x.buffer and not self.program.varies(x.buffer) for x in leaves)
        if is_fixed and not has_sizes(checks):
            with self.paused():
                evaluate(checks, self.program.device)
        elif self.options.reads_checks and not any(x.flags & MAPPED for x in checks):
            self.refuse()
            self.compute(checks)
        for node in checks:
            if node.flags & UNCHECKED:
                self.note_check(node)

    def fold(self, cells: list[Cell]) -> None:
        """Compute constants now, so that no replay does."""
        nodes = [cell.value for cell in cells if cell.value.shape and cell.value.buffer is None]
        if nodes := [node for node in nodes if not node.flags & UNCHECKED]:
            with self.paused():
                evaluate(nodes, self.program.device)

    def _pending(self) -> list[UOp]:
        values = [cell.value for ref in [*self._made.values()] if (cell := ref()) is not None]
        return [
            value for value in values if value.buffer is None and value.op not in (Op.CONST, Op.VAR)
        ]

    def _worth_storing(self, read: UOp) -> list[UOp]:
        """The other pending values to compute along with `read`, so that none is computed twice."""
        if self.has_tensors:
            return []
        pending, largest = self._pending(), max(self._largest, self.caller.largest)
        needed: Container[UOp] = set(
            pending if self.obstacle else toposort(read, sources=pending_sources)
        )
        return [
            value
            for value in pending
            if value.op is Op.UPDATE or (value in needed and high(numel(value.shape)) <= largest)
        ]

    def repeat(self, frames: list[Frame], to_come: float = 0) -> None:
        """A loop starts another turn: ask for a routine, give up, or cut the graph, if it is time
        to.

        `to_come` estimates the operations in the loop's remaining turns.
        """
        pace, program = self.pace, self.program
        pace.turn()
        is_on_cpu = (next(iter(self.inputs), None) or program).device.name == Device.CPU
        if pace.is_long(is_on_cpu and not self.has_tensors, to_come if is_on_cpu else 0):
            self.prefer_routine()
        if not self.options.needs_graph and (
            reason := pace.hopeless(program.runs, len(program.executables))
        ):
            self.prefer_routine()
            raise GiveUp(reason)
        if not self.has_tensors and pace.is_place_to_cut(tuple([(x.code, x.at) for x in frames])):
            drop_dead_arrays(frames)
            self._cut()

    def prefer_routine(self) -> None:
        """Trace the stretch again as a routine, if that is allowed."""
        if self.may_yield and not (self.pace.has_gradient or self.is_committed):
            raise NeedsRoutine

    def _cut(self) -> None:
        """End a segment: compute the values that a loop carries, but not its large temporaries."""
        if self.extents:
            raise NeedsShapes
        pending, largest = self._pending(), max(self._largest, self.caller.largest)
        depth = max([x.depth for x in pending if numel(x.shape) <= largest], default=0)
        roots = [x for x in pending if numel(x.shape) <= largest or x.depth > 1.5 * depth]
        self._largest = max([largest, *[high(numel(x.shape)) for x in roots]])
        del pending
        self.compute(roots)
        self.pace.restart()

    def compute_ahead(self, roots: list[UOp], device: Device) -> None:
        """Compute a mask's count, as a step of the replay. Run-time sizes are allowed."""
        self._compute([*roots, *self._worth_storing(roots[0])], device)
        self.pace.restart()

    def compute(self, roots: list[UOp]) -> None:
        """Compute values as a step of the replay, for Python to read or a loop to carry."""
        if self.tape.sizes and has_sizes([*roots, *([] if self.has_tensors else self.checks)]):
            self.refuse_sizes()
        self._compute(roots, None)

    def _compute(self, roots: list[UOp], device: Device | None) -> None:
        checks, self.checks = ([], self.checks) if self.has_tensors else (self.checks, [])
        try:
            with self.paused():
                self.program.compute([*roots, *checks], device)
        except IndexError as error:
            if self.options.needs_graph:
                raise numpy_error(error) from None
            raise GiveUp(f"an index is out of range: {error}") from None
