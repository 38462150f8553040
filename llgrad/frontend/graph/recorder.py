"""Records the cells that the current thread reads and writes while a function is traced.

The function builds an ordinary lazy graph. Cells that existed before show it placeholders, and
their changes are kept aside. A value is computed only if Python needs it, or where a loop is cut.
"""

import weakref
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, NoReturn

from numpy.typing import NDArray

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import MAX_PENDING_DEPTH, Cell, traced_by
from llgrad.engine.device import Device
from llgrad.engine.evaluate import evaluate
from llgrad.engine.loan import look
from llgrad.engine.locks import graph_lock
from llgrad.engine.options import CompileOptions
from llgrad.engine.realize import realize
from llgrad.engine.signals import finalizer, guard_removals
from llgrad.frontend.graph.caller import Caller
from llgrad.frontend.graph.counts import Counts
from llgrad.frontend.graph.extents import Extents, ShapeLog
from llgrad.frontend.graph.pacing import Pace
from llgrad.frontend.graph.program import TraceProgram
from llgrad.frontend.graph.sizes import SizeTape, has_sizes
from llgrad.frontend.interpreter.frames import Frame, drop_dead_arrays
from llgrad.frontend.interpreter.native import with_traceback
from llgrad.frontend.report import Finding
from llgrad.frontend.source import Source
from llgrad.frontend.stops import Break, GiveUp, NeedsRoutine, NeedsShapes, Raised, Restart
from llgrad.ir.func import pending_sources
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high
from llgrad.ir.ops import MOVEMENT, Op, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, MAPPED, SHARED, TRACKED, UNCHECKED, UOp, specialized
from llgrad.numpy.casts import numpy_error
from llgrad.ops.wrappers import Custom, check

# A replay compares a value of up to this many elements with what the trace read, in a microsecond.
GUESSED_ELEMENTS = 256


@dataclass
class Options:
    """How a function is traced. The later fields are learned from its earlier traces."""

    device: str | None = None  # of NumPy code
    compile_options: CompileOptions | None = None
    is_strict: bool = False
    is_forced: bool = False  # whether the plain function is too slow to be worth timing
    # Whether the call must stay one graph, as under `grad`. An opaque call is then made at once.
    needs_graph: bool = False
    has_effects: bool = True  # not under `explain` and `export`
    needs_routine: bool = False  # whether a graph would break, and the call must stay whole
    may_loop: bool = True  # whether to try a routine
    may_guess: bool = True
    is_final: bool = False  # whether no other trace can take this one's place, as in an export
    reads_checks: bool = False  # whether linear algebra raises at once, so that it can be caught
    takes_sizes: bool = True
    copies_views: bool = True
    keeps_constants: bool = True
    seen: dict[Hashable, Any] = field(default_factory=dict)  # numbers and views, by their paths
    shapes: ShapeLog | None = None  # without one, each is exact
    repeats: dict[Hashable, float] = field(default_factory=dict)  # for each break, see stretch.py
    resumed_loops: set[Hashable] = field(default_factory=set)  # those that a routine may leave
    faults: dict[Finding, None] | None = None  # for a report. Without one, they are raised


class GradRole(Enum):
    """What a cell's value is to autograd."""

    PLAIN = auto()
    LEAF = auto()
    RESULT = auto()  # it has a history


def role(cell: Cell, value: UOp) -> GradRole:
    if not value.flags & GRAD:
        return GradRole.PLAIN
    return GradRole.LEAF if value.op is Op.LEAF and value.arg.cell() is cell else GradRole.RESULT


class Placeholder(Buffer):
    """One cell's memory under a name of its own, since two cells can share a buffer."""

    __slots__ = ("real",)

    def __init__(self, real: Buffer) -> None:
        super().__init__(real.device, real.dtype, real.size, real.block)
        self.real = real

    @finalizer
    def __del__(self) -> None:
        """The block is the real buffer's to give back."""


class Recorder:
    """The engine's `Trace`."""

    def __init__(
        self,
        options: Options,
        groups: list[list[Any]],
        takes_shapes: bool = False,
        counts: bool = False,
    ) -> None:
        self.options, self.source = options, Source()
        self.tape = SizeTape(self.source, options.takes_sizes)
        device = Device.default if options.device is None else Device[options.device]
        self.program = TraceProgram(device, self.tape, options.compile_options)
        takes_shapes &= options.takes_sizes and not (options.needs_graph or options.compile_options)
        self.extents = Extents(self.tape, options.shapes if takes_shapes else None, options.seen)
        self.counts = Counts(counts and options.takes_sizes and not options.compile_options)
        self.caller, self.pace = (
            Caller(self.program, groups, self.extents),
            Pace(self.tape.elements),
        )
        self.inputs: dict[Cell, UOp] = {}  # the placeholder of each cell that was looked at
        self.grads_found: dict[Cell, Cell | None] = {}  # those read before they were set
        self.values: dict[Cell, UOp] = {}  # the changes
        self.grads: dict[Cell, Cell | None] = {}
        self.checks: list[UOp] = []  # of NumPy's indices, which haven't run yet
        self.mapped_checks: list[UOp] = []  # those that wait for the end of a `vmap`
        self.crossed: list[bool] = []  # not empty if a gradient went into an input's history
        self.arguments: set[int] = set()  # the ids of the call's own ndarrays
        # The cells of arrays that NumPy has made from constants, and of what follows from those.
        self.folded = guard_removals(weakref.WeakSet[Cell]())
        self.writes = 0
        self.is_in_numpy = False  # whether the operation being built is NumPy's
        self.has_tensors = False  # or Arrays that are no proxies. Their graphs are never cut
        self.obstacle: str | None = None  # why a call that needs its graph can't be replayed
        self.is_committed = False  # whether it has made a call that can't be made twice
        self.may_yield = False  # whether a routine may take the graph's place
        self.reading = ""  # what needs a value, if one is needed now
        self.guessed_bytes = 0  # up to this size, any value that is read now may be guessed
        self.tracer: Any = None  # takes a function, its arguments and its keywords
        self.site: Callable[[], Hashable] = tuple  # gives the place that the trace has reached
        self._made: dict[int, weakref.ref[Cell]] = {}
        self._largest = 0

    def paused(self) -> traced_by:
        """In this block, cells are used as they are."""
        return traced_by(None)

    # Cells

    def admit(self, value: UOp) -> UOp:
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

    def adopt(self, cell: Cell) -> None:
        self.writes -= 1
        self._made[id(cell)] = weakref.ref(cell, partial(self._made.pop, id(cell)))

    def owns(self, cell: Cell) -> bool:
        return id(cell) in self._made

    def load(self, cell: Cell, field: str) -> Any:
        if field == "value":
            value = self.values.get(cell)
            return self._input(cell) if value is None else value
        if cell in self.grads:
            return self.grads[cell]
        if cell not in self.grads_found:
            with self.paused():
                self.grads_found[cell] = cell.grad
        return self.grads_found[cell]

    def store(self, cell: Cell, field: str, new: Any) -> None:
        self.writes += 1
        if field == "grad":
            self.grads[cell] = new
        elif new is self._input(cell):
            self.values.pop(cell, None)
        else:
            self.values[cell] = new

    def number(self, size: Index) -> int:
        return self.tape.number(size)

    def measure(self, mask: UOp, device: Device) -> "Size | None":
        return self.counts.measure(self, mask, device)

    def is_sparse(self, mask: UOp, device: Device) -> bool:
        return self.counts.is_sparse(self, mask, device)

    def interpret(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        try:
            return self.tracer(function, args, keywords)
        except Raised as raised:
            raise with_traceback(raised.error, raised.frames) from None

    def _input(self, cell: Cell) -> UOp:
        if (known := self.inputs.get(cell)) is not None:
            return known
        with self.paused(), graph_lock:
            try:
                realize(cell)
            except IndexError as error:
                raise GiveUp(f"an argument has a bad index: {error}") from None
            real, memory = cell.value, Placeholder(cell.storable().buffer)
        self.program.add_input(memory)
        shape: Any = real.shape
        if cell.device.renderer.plans_run_time_extents(()):
            shape = self.extents.shape(cell, shape)
        node = self.inputs[cell] = buffer_node(memory, shape, real.flags & (TRACKED | SHARED))
        if role(cell, real) is GradRole.LEAF:
            node.op, node.arg = Op.LEAF, real.arg
        elif real.flags & GRAD:
            node.op, node.src = Op.CUSTOM, (buffer_node(memory, shape), real)
            node.arg = Custom(_cross, (self.crossed.append,))
        return node

    # Reading values

    def on_host_call(self, reason: str) -> None:
        self.reading = reason

    def require_known(self, node: UOp) -> None:
        if not self._is_constant(node):
            self.refuse(reads=True)
            if not self.is_in_numpy:
                raise GiveUp("it reads a tensor")
        if self.is_in_numpy:
            self.compute([node])

    def show(self, cell: Cell, writes: bool) -> NDArray[Any] | None:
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
        """What `reading` names can't be replayed."""
        if not self.options.needs_graph:
            raise Break(self.reading, reads)
        self.prefer_routine()
        self.obstacle = self.obstacle or self.reading

    def admits_int(self, number: Any) -> bool:
        """Whether NumPy's operations may take an int as a run-time size."""
        is_able = self.program.device.renderer.plans_run_time_extents(())
        return (is_able or self.extents.are_counts) and self.extents.admits(number)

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
        """Whether no argument has a part in a value, so that reading it breaks nothing."""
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
        """Whether no argument, tensor or larger array has a part in a value."""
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
        """NumPy raises for a bad index at once, even if nothing uses the result."""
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
        """What follows from constants alone is computed now, so that no replay does."""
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
        """The named values to keep when another is read, or else risk computing them again."""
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
        """A loop starts again. `to_come` is about how many operations its other turns have."""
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
        if self.may_yield and not (self.pace.has_gradient or self.is_committed):
            raise NeedsRoutine

    def _cut(self) -> None:
        """Compute what a loop carries, but not the large temporaries that it still names."""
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
        """Compute what a count needs. It may have run-time sizes itself."""
        self._compute([*roots, *self._worth_storing(roots[0])], device)
        self.pace.restart()

    def compute(self, roots: list[UOp]) -> None:
        """For Python to read, or a loop to carry."""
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


def _cross(node: UOp, gradient: UOp, report: Any) -> tuple[UOp]:
    report(True)
    return (gradient,)
