"""From a finished trace to a `Replay`: one schedule, and a guard that says when it applies."""

import gc
from collections import Counter

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell
from llgrad.engine.executable import scalar_bits
from llgrad.engine.locks import graph_lock
from llgrad.engine.lookup import find_schedule
from llgrad.engine.schedule import Schedule
from llgrad.engine.survey import Survey, references, survey
from llgrad.ir.index import Index, evaluate, high
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, RELEASED, TRACKED, UOp
from llgrad.lower.fusion.overwrite import Step
from llgrad.tensor import Tensor
from llgrad.tensor.generator import state_cell
from llgrad.tensor.leaf import is_leaf
from llgrad.tensor.modes import is_mode_chosen, mode
from llgrad.trace.floats import play
from llgrad.trace.guard import Script
from llgrad.trace.history import History, without_contexts
from llgrad.trace.reach import Reach
from llgrad.trace.recorder import Recorder, Role, Unreplayable, overlaps_another, role
from llgrad.trace.replay import Kernels, Replay, Value
from llgrad.trace.results import Builder
from llgrad.trace.sizes import bind

# A buffer has room for the largest run-time sizes. Above this, it may not be mostly empty.
SPARE_ELEMENTS = 1 << 26


def compile_trace(trace: Recorder, reach: Reach, tensors: list[Tensor], build: Builder) -> Replay:
    """`tensors` are those of the result. Nothing else may hold that any more."""
    if trace.crossed:
        raise Unreplayable("it differentiates through what was computed before the call")
    made = _cells_made(trace, reach, tensors)
    values = {**{cell: cell.value for cell in made}, **trace.values}
    if trace.tape.sizes:
        _require_fixed_results(trace, made, tensors)
    roles = {cell: role(cell, value) for cell, value in values.items()}
    for cell, value in values.items():
        before = trace.inputs.get(cell)
        if roles[cell] is Role.LEAF and (before is None or before.arg is not value.arg):
            raise Unreplayable("it makes a tensor require a gradient")

    outside = _guard_cells(trace, reach)
    fetched = list(outside.values())  # the expression for each place
    places = {cell: place for place, cell in enumerate(outside)}
    inputs = {node.buffer: places[cell] for cell, node in trace.inputs.items()}
    results = [cell for cell in values if roles[cell] is Role.RESULT]
    history = None
    if results:
        history = History([values[cell] for cell in results], inputs, trace.tape)

    kernels, new = None, {}
    if values:
        spare = set() if history else {trace.inputs[cell].buffer for cell in trace.values}
        graph, schedule = _schedule(trace, values, spare)
        if trace.tape.sizes:
            _require_room(trace, schedule)
        for buffer in graph.buffers:
            if buffer not in inputs:  # data from the host
                node = buffer_node(buffer.on(schedule.device), (buffer.size,))
                inputs[buffer] = len(fetched)
                fetched.append(reach.source.constant(Cell(node, schedule.device)))
        kernels = _kernels(trace, graph, schedule, inputs)
        outputs, roots = dict(schedule.settled), {cell: at for at, cell in enumerate(results)}
        for (cell, value), position in zip(values.items(), graph.roots):
            new[cell] = Value(
                outputs[position], value.shape, roots.get(cell), value.flags & RELEASED
            )

    returned_as_is = {}
    for tensor in tensors:
        if name := reach.variable(tensor):
            returned_as_is[id(tensor)] = len(fetched)
            fetched.append(name)
    places.update({cell: place for place, cell in enumerate(made, len(fetched))})
    exposed = {*trace.values, *trace.grads, *[tensor._cell for tensor in tensors]}
    script = _finish_guard(trace, reach, fetched)
    return Replay(
        guard=script.guard(),
        script=script,
        kernels=kernels,
        made=[new[cell] for cell in made],
        written=[(places[cell], new[cell], roles[cell] is Role.LEAF) for cell in trace.values],
        grads=[(places[cell], None if x is None else places[x]) for cell, x in trace.grads.items()],
        history=history,
        tensors=[returned_as_is.get(id(x), (places[x._cell], x._view)) for x in tensors],
        build=build,
        exposed=[places[cell] for cell in outside if cell in exposed],
    )


def _require_fixed_results(trace: Recorder, made: list[Cell], tensors: list[Tensor]) -> None:
    views = [tensor._view for tensor in tensors if tensor._view is not None]
    moving = any(a is not b for a, b in zip(views, bind(views, trace.tape.size_values())))
    if moving or any(isinstance(n, Index) for cell in made for n in cell.value.shape):
        raise Unreplayable("the shape or the view of a result depends on an int argument")


def _require_room(trace: Recorder, schedule: Schedule) -> None:
    """The upper bounds of the run-time extents must cost little."""
    values = trace.tape.size_values()
    for kernel in [step.kernel for step in schedule.steps if isinstance(step, Step)]:
        for count in [numel(node.shape) for node in kernel.writes]:
            if high(count) > max(4 * evaluate(count, values), SPARE_ELEMENTS):
                raise Unreplayable("room for its largest sizes would take too much memory")


def _cells_made(trace: Recorder, reach: Reach, tensors: list[Tensor]) -> list[Cell]:
    """The new cells that the result and the gradients hold. No other may outlive the call."""
    owners = Counter([*[tensor._cell for tensor in tensors], *trace.grads.values()])
    made = [cell for cell in owners if cell is not None and trace.owns(cell)]
    expected = [owners[cell] for cell in made]
    del owners
    if len(trace.survivors()) > len(made):
        _drop_contexts(trace, made)
        gc.collect(1)
    held = [count > 0 for count in references(tensors)]
    if (
        len(trace.survivors()) > len(made)
        or references(made) != expected
        or any(escaped and not reach.holds(x) for escaped, x in zip(held, tensors))
    ):
        raise Unreplayable("a tensor that it makes is kept somewhere")
    if any(cell.grad is not None for cell in made):
        raise Unreplayable("it returns a new tensor that has a gradient")
    if any(not reach.holds(x) and (type(x) is not Tensor or vars(x)) for x in tensors):
        raise Unreplayable("it returns a tensor that has attributes")
    return made


def _drop_contexts(trace: Recorder, made: list[Cell]) -> None:
    """Let go of the tensors that a `Function` saved, where no gradient can need them any more."""
    values = {**{cell: cell.value for cell in made}, **trace.values}
    cells = [cell for cell, x in values.items() if not x.flags & GRAD or x.op is Op.LEAF]
    for cell, value in zip(cells, without_contexts([values[cell] for cell in cells])):
        if cell in trace.values:
            trace.values[cell] = value
        else:
            cell.value = value


def _guard_cells(trace: Recorder, reach: Reach) -> dict[Cell, str]:
    """Check all that the trace saw of outside cells. Gives the variable that holds each."""
    source, names = reach.source, dict(reach.cells)
    for cell, grad in trace.grads_found.items():
        if cell not in names:
            continue
        name = source.let(f"{names[cell]}.grad")
        if grad is None:
            source.require_is(name, None)
        else:
            source.refuse_if(f"{name} is None or {name} is not {names.setdefault(grad, name)}")
    used = {}
    for cell in {**trace.inputs, **trace.grads_found, **trace.grads}:
        if cell not in names:
            if cell is not state_cell(cell.device):
                raise Unreplayable("it uses a tensor in a place that can't be checked")
            names[cell] = source.let(
                f"{source.constant(state_cell)}({source.constant(cell.device)})"
            )
        used[cell] = names[cell]
    for cell, node in trace.inputs.items():
        name = names[cell]
        value = source.let(f"{name}.value")
        leaf = f"{source.constant(is_leaf)}({name})"
        other_role = {
            Role.PLAIN: f"{value}.flags & {TRACKED} != {node.flags & RELEASED}",
            Role.LEAF: f"{value}.op is not {source.constant(Op.LEAF)} "
            f"or {value}.arg.cell() is not {name}",
            Role.RESULT: f"not {value}.flags & {GRAD} or {leaf}",
        }[role(cell, node)]
        source.refuse_if(f"{value}.shape != {source.constant(node.shape)} or {other_role}")
        source.require_is(f"{value}.dtype", node.dtype)
        source.require_is(f"type({name})", type(cell))
        if cell.shared and cell in trace.values:
            others = ", ".join(names[other] for other in trace.inputs if other.shared)
            clash = f"{source.constant(overlaps_another)}({name}, [{others}])"
            source.refuse_if(f"not {name}.writable or {clash}")
    source.require_distinct(list(used.values()))
    return used


def _finish_guard(trace: Recorder, reach: Reach, fetched: list[str]) -> Script:
    source = reach.source
    source.require_is(f"{source.constant(Tensor)}.training", Tensor.training)
    source.require_is(f"('training' in {source.constant(vars(Tensor))})", is_mode_chosen(Tensor))
    source.require_is(f"{source.constant(mode)}.records", mode.records)
    tape = source.let(f"[{', '.join(reach.floats)}]")
    if steps := trace.tape.steps:
        source.refuse_if(f"not {source.constant(play)}({source.constant(steps)}, {tape})")
    return Script(source, fetched, tape)


def _schedule(
    trace: Recorder, values: dict[Cell, UOp], spare: set[Buffer]
) -> tuple[Survey, Schedule]:
    """The schedule that keeps only these values, and may store into the `spare` inputs."""
    device, *others = {cell.device for cell in values}
    if others:
        raise Unreplayable("it computes on several devices")
    floats = {id(node.arg) for node in trace.tape.constants}
    with graph_lock:
        try:
            for cell, node in trace.inputs.items():
                node.buffer.borrowed = cell.shared
            graph = survey([UOp(Op.DETACH, value.dtype, (value,)) for value in values.values()])
            roots = set(graph.roots)
            held = tuple([position in roots for position in range(len(graph.nodes))])
            private = tuple([buffer in spare for buffer in graph.buffers])
            graph = graph._replace(held=held, private=private)
            varying = [at for at, (number, _) in enumerate(graph.holes) if id(number) in floats]
            return graph, find_schedule(graph, device, tuple(varying), len(trace.tape.sizes))
        finally:
            for node in trace.inputs.values():
                node.buffer.borrowed = True


def _kernels(
    trace: Recorder, graph: Survey, schedule: Schedule, inputs: dict[Buffer, int]
) -> Kernels:
    tape = {id(node.arg): place for node, place in trace.tape.constants.items()}
    holes = [graph.holes[hole] for hole in schedule.varying]
    with graph_lock:
        executable = schedule.executable
    return Kernels(
        schedule,
        executable,
        [inputs[buffer] for buffer in graph.buffers],
        [scalar_bits(number, dtype) for number, dtype in holes],
        [(slot, tape[id(x)], dtype) for slot, (x, dtype) in enumerate(holes) if id(x) in tape],
        trace.tape.sizes,
    )
