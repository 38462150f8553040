"""Turns a finished trace into a `Replay`: schedules its last kernels, and completes its guard."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.device import Call
from llgrad.engine.executable import elements
from llgrad.frontend.graph.arrays import Ending, plan_ending
from llgrad.frontend.graph.cells import CellPlan, CellValue, guard_cells
from llgrad.frontend.graph.history import History
from llgrad.frontend.graph.overlay import GradRole, role
from llgrad.frontend.graph.program import TraceSegment
from llgrad.frontend.graph.spans import guard_layouts, guard_sharing
from llgrad.frontend.replay import Replay, Script
from llgrad.frontend.stops import GiveUp, Restart
from llgrad.frontend.tracer.context import Context
from llgrad.frontend.tracer.library import raises_on_float_errors
from llgrad.frontend.tracer.rebuild import Rebuilder
from llgrad.frontend.usage import Usage
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.uop import MAPPED, RELEASED, UOp
from llgrad.ops.axes import as_numbers
from llgrad.tensor import Tensor
from llgrad.tensor.modes import mode

# Some buffers are allocated for the largest run-time sizes. Above SPARE_BYTES, one may be at most
# SLACK times as large as this call needs, or else the trace uses exact sizes.
SPARE_BYTES, SLACK = 1 << 28, 16


class Compiled(NamedTuple):
    """The result of tracing a stretch."""

    replay: Replay
    arguments: tuple[Any, ...]  # for `replay.run`, to make the call that was traced
    obstacle: str | None  # why the replay can't serve later calls, if it can't
    # Under `grad`, the function's exception, to raise after the replay.
    error: BaseException | None = None
    prefers_graph: bool = False  # whether it is a routine, with work that a graph does faster


def compile_trace(t: Context, result: Any, settings: tuple[bool, Any, Any]) -> Compiled:
    """Compile a trace that has ended with `result`. `settings` are the modes at its start."""
    rebuilder = Rebuilder(t)
    rebuilder.finish(result)
    if t.heap.has_learned and not t.recorder.is_committed:
        raise Restart
    return _Compiler(t, rebuilder).compile(settings)


class _Compiler:
    """The parts of `compile_trace`, and the state that they share."""

    def __init__(self, t: Context, rebuilder: Rebuilder) -> None:
        self.t, self.rebuilder, self.trace = t, rebuilder, t.recorder
        trace, caller = t.recorder, t.recorder.caller
        self.made = dict(rebuilder.cells)  # the new cells, by their variables in the ending
        for grad in trace.grads.values():
            if grad is not None and trace.owns(grad) and grad not in self.made.values():
                self.made[t.source.variable()] = grad
        # The values that outlive the call: of tensors, and then of ndarrays.
        self.values = {**{cell: cell.value for cell in self.made.values()}, **trace.values}
        self.written = caller.written()
        results = [x._cell for x in rebuilder.arrays.values() if x._cell not in caller.spans]
        self.roots = {cell: cell.storable() for cell in (*self.written, *results)}
        used = [*trace.inputs, *trace.grads_found, *trace.grads, *trace.grads.values()]
        self.names = {x: t.heap.cell_name(x) for x in used if x and not trace.owns(x)}
        self.results = [x for x, value in self.values.items() if role(x, value) is GradRole.RESULT]
        self.registers: dict[UOp, int] = {}

    def compile(self, settings: tuple[bool, Any, Any]) -> Compiled:
        t, trace, rebuilder = self.t, self.trace, self.rebuilder
        program, caller, tape = trace.program, trace.caller, trace.tape
        self._require_replayable()
        if trace.extents.drop_specialized():
            raise Restart
        history = self._history()
        last = self._conclude(may_overwrite=history is None)
        arrays, cells = self._plan_arrays(last), self._plan_cells(last, history)
        needed = {*(last.inputs if last else ()), *self.registers.values()}
        used = program.prune(needed)
        self._guard(settings)
        layouts = self._guard_arrays(arrays)

        places = trace.extents.places
        usage = Usage([*map(tape.position, places)]) if places else None
        numbers = [(tape.names[place], tape.values[place]) for place in tape.passed]
        script = Script(
            t.source,
            t.source.lines,
            layouts,
            [*rebuilder.source.lines, f"return {rebuilder.result}"],
            list(self.names.values()),
            [t.heap.path(array).name for array in caller.arrays],
            [name for name, _ in numbers],
            list(rebuilder.found),
            [*rebuilder.arrays, *self.made],
        )
        spans = [(program.register(buffer), span) for span, buffer in caller.buffers.items()]
        changes_memory = bool(self.written or trace.values or trace.grads)
        replay = Replay(
            script,
            program.device,
            spans,
            [program.constants.get(at) if at in used else None for at in range(program.count)],
            program.steps,
            last,
            arrays,
            cells,
            is_atomic=changes_memory and bool(t.heap.log),
            kernels=program.kernels,
            plain_seconds=trace.pace.plain_seconds,
            lone_seconds=trace.pace.lone_seconds,
            has_tensors=trace.has_tensors,
            takes_ints=tape.takes_ints,
            takes_shapes=usage is not None,
            usage=usage,
            is_trusted=trace.has_tensors,
        )
        computed = program.computed()
        arguments = (
            list(self.names),
            caller.arrays,
            [value for _, value in numbers],
            list(rebuilder.found.values()),
            [computed.get(at) if at in needed else None for at in range(program.count)],
        )
        return Compiled(replay, arguments, trace.obstacle)

    def _require_replayable(self) -> None:
        """Give up if the trace has done something that a replay can't repeat."""
        trace, heap, options = self.trace, self.t.heap, self.trace.options
        if trace.crossed:
            raise GiveUp("it differentiates through what was computed before")
        if any(x.flags & MAPPED for x in (*self.values.values(), *self.roots.values())):
            raise GiveUp("it keeps a value from inside a function under vmap")
        if any(cell.grad is not None for cell in self.made.values()):
            raise GiveUp("it returns a new tensor that has a gradient")
        for cell, value in self.values.items():
            before = trace.inputs.get(cell)
            if role(cell, value) is GradRole.LEAF and (
                before is None or before.arg is not value.arg
            ):
                raise GiveUp("it makes a tensor require a gradient")
        if any(x._cell is not cell or x._view is not view for x, cell, view in heap.fronts):
            raise GiveUp("it moves a tensor, or makes a view require a gradient")
        shared = [cell for cell in trace.inputs if cell.shared]
        if shared and (self.written or (trace.caller.arrays and trace.values.keys() & shared)):
            raise GiveUp("it writes to memory that a tensor and an ndarray may share")
        if any(id(array) not in heap.paths for array in trace.caller.arrays):
            raise GiveUp("another thread has changed what it uses")
        changed = {*trace.values, *trace.grads, *self.rebuilder.exposed}
        if any(not changed.isdisjoint(pair) for pair in heap.copied):
            options.copies_views = False
            raise Restart

    def _history(self) -> History | None:
        """What `backward` will need for the results that require a gradient, if any do."""
        trace = self.trace
        if not self.results:
            return None
        places = {cell: place for place, cell in enumerate(self.names)}
        inputs = {node.buffer: places[cell] for cell, node in trace.inputs.items()}
        roots = [self.values[cell] for cell in self.results]
        return History(roots, inputs, trace.tape, trace.program.varies)

    def _conclude(self, may_overwrite: bool) -> TraceSegment | None:
        """Plan the last segment, and find the register of each value that outlives the call."""
        trace, program = self.trace, self.trace.program
        wrapped = {x: UOp(Op.DETACH, x.dtype, (x,)) for x in self.values.values()}
        pending = {x: x for x in self.roots.values() if x.buffer is None}
        kept = {x.buffer for x in self.roots.values() if x.buffer is not None}
        self.registers = {x: program.register(x.buffer) for x in self.roots.values() if x.buffer}
        roots = {**pending, **wrapped}
        if not (roots or trace.checks):
            return None
        device, *others = {cell.device for cell in (*self.values, *self.roots)} or [program.device]
        if others:
            raise GiveUp("it computes on several devices")
        own = {cell: node.buffer for cell, node in trace.inputs.items() if not cell.shared}
        spare = {own[cell] for cell in trace.values if cell in own and may_overwrite}
        nodes, targets = [*roots.values(), *trace.checks], trace.caller.targets(self.written)
        # A tensor that is passed in is data. Training keeps nothing, since its weights will change.
        given = {cell for front, cell, _ in self.t.heap.fronts if id(front) in trace.arguments}
        constant = () if self.results or trace.grads else own.keys() - given - trace.values.keys()
        weights = {own[cell] for cell in constant}
        with trace.paused():
            last, registers = program.conclude(
                nodes, device, {*own.values()}, spare, targets, kept, weights
            )
        self.registers.update(zip(roots, registers))
        for segment in (*self._segments, last) if trace.tape.sizes else ():
            self._require_plans(segment)
        return last

    @property
    def _segments(self) -> list[TraceSegment]:
        """The segments before the last."""
        return [step for step in self.trace.program.steps if isinstance(step, TraceSegment)]

    def _require_plans(self, last: TraceSegment) -> None:
        """Refuse run-time sizes if planning for their upper bounds wastes too much memory."""
        trace = self.trace
        renderer = last.schedule.device.renderer
        if not all(renderer.stays_within_extents(x.ast) for x in last.schedule.kernels):
            self._require_room(last)
        programs = [step.program for step in last.executable.steps if isinstance(step, Call)]
        for kernel, program in zip(last.schedule.kernels, programs):
            values = (*kernel.reads, *kernel.writes)
            largest = max(trace.tape.elements(x.shape) * x.dtype.itemsize for x in values)
            if sum(x for x in program.needs if type(x) is int) > max(SLACK * largest, SPARE_BYTES):
                trace.refuse_sizes()

    def _require_room(self, last: TraceSegment) -> None:
        """For buffers of the largest sizes. No input or result may then have a run-time extent."""
        if self.trace.extents and not self.trace.extents.are_counts:
            self.trace.refuse_sizes()
        if any(isinstance(n, Index) for value in self.values.values() for n in value.shape):
            self.trace.refuse_sizes()
        for node in [node for kernel in last.schedule.kernels for node in kernel.writes]:
            used = self.trace.tape.elements(node.shape)
            if elements(node) > max(SLACK * used, SPARE_BYTES // node.dtype.itemsize):
                self.trace.refuse_sizes()

    def _plan_arrays(self, last: TraceSegment | None) -> Ending | None:
        caller, program = self.trace.caller, self.trace.program
        if not (self.written or self.rebuilder.arrays):
            return None
        register: Callable[[Any], int] = lambda cell: self.registers[self.roots[cell]]
        spans = {caller.spans[cell]: register(cell) for cell in self.written}
        stores = {x: at for x, at in spans.items() if at != program.register(caller.buffers[x])}
        stores |= {x: at for x, at in spans.items() if not caller.buffers[x].borrowed}
        # A value that depends on no input may be the same node in another thread's graph.
        owned = {*program.varying, *(last.outputs if last else ())}
        owned -= {
            *program.inputs,
            *program.constants,
            *[self.registers[x] for x in self.values.values()],
        }
        results = [*self.rebuilder.arrays.values()]
        return plan_ending(caller, stores, results, register, owned, self.trace.tape)

    def _plan_cells(self, last: TraceSegment | None, history: History | None) -> CellPlan | None:
        trace = self.trace
        places = {cell: at for at, cell in enumerate([*self.names, *self.made.values()])}
        if not places:
            return None
        filled = {trace.program.register(x.buffer): places[c] for c, x in trace.inputs.items()}
        registers = last.inputs if last else []
        read = dict.fromkeys([*registers, *[at for x in self._segments for at in x.inputs]])
        overwritten = [registers[slot] for slot in last.executable.overwritten] if last else []
        roots = {cell: at for at, cell in enumerate(self.results)}
        shapes = {x: trace.tape.for_replay(as_numbers(x.shape)) for x in self.values.values()}
        new = {
            cell: CellValue(self.registers[x], shapes[x], roots.get(cell), x.flags & RELEASED)
            for cell, x in self.values.items()
        }
        return CellPlan(
            [(at, filled[at]) for at in read if at in filled],
            [(at, filled[at]) for at in overwritten if at in filled],
            [new[cell] for cell in self.made.values()],
            [(places[c], new[c], role(c, x) is GradRole.LEAF) for c, x in trace.values.items()],
            [(places[c], None if x is None else places[x]) for c, x in trace.grads.items()],
            history,
        )

    def _guard(self, settings: tuple[bool, Any, Any]) -> None:
        t, trace = self.t, self.trace
        t.heap.require_no_aliases()
        bases = {base: t.heap.cells[base] for base, _ in t.heap.copied if trace.values}
        guard_cells(trace, {**self.names, **bases})
        guard_modes(t, settings)

    def _guard_arrays(self, ending: Ending | None) -> list[str]:
        caller, source = self.trace.caller, self.t.source
        names = [self.t.heap.path(array).name for array in caller.arrays]
        written = [caller.spans[cell] for cell in self.written]
        exposed = [*caller.inspected, *[x.span for x in (ending.homes if ending else ()) if x.span]]
        guard_sharing(source, names, list(caller.buffers), written, exposed)
        layouts = source.branch()
        guard_layouts(layouts, names, caller.arrays, self.trace.extents)
        return layouts.lines


def guard_modes(t: Context, settings: tuple[bool, Any, Any]) -> None:
    """Guard llgrad's modes and NumPy's error state, if the trace depends on them."""
    trace, source = t.recorder, t.source
    if trace.has_tensors or t.uses_settings:
        records, halves, training = settings
        source.require_is(f"{source.constant(mode)}.records", records)
        source.refuse_if(f"{source.constant(mode)}.halves != {source.constant(halves)}")
        table = source.constant(vars(Tensor))
        if training is None:
            source.refuse_if(f"'training' in {table}")
        else:
            source.require_same(source.let(f"{table}['training']"), training)
    if t.uses_numpy and not trace.options.needs_graph:
        state = _error_state()
        changed = f"{source.call(state)} is not {source.constant(state())}"
        source.refuse_if(f"{changed} and {source.call(raises_on_float_errors)}")


def _error_state() -> Callable[[], Any]:
    """A function whose result identifies NumPy's error state.

    NumPy's private context variable is twenty times faster to read than `np.geterr`.
    """
    variable = getattr(np._core.umath, "_extobj_contextvar", None)  # type: ignore[attr-defined]
    return np.geterr if variable is None else variable.get
