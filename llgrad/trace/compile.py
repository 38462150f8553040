"""From a finished trace to a `Replay`: one schedule, and a guard that says when it applies."""

import gc
import sys
from collections import Counter
from typing import Any

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.engine.executable import scalar_bits
from llgrad.engine.locks import graph_lock
from llgrad.engine.schedule import Schedule, find_schedule
from llgrad.engine.shared import SharedCell
from llgrad.engine.survey import Survey, survey
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, UOp
from llgrad.tensor import Tensor
from llgrad.tensor.generator import state_cell
from llgrad.tensor.leaf import is_leaf
from llgrad.tensor.modes import mode
from llgrad.trace.floats import play
from llgrad.trace.history import History, without_contexts
from llgrad.trace.reach import Reach
from llgrad.trace.recorder import Recorder, Role, Unreplayable, role
from llgrad.trace.replay import Replay, Value
from llgrad.trace.results import Builder


def compile_trace(trace: Recorder, reach: Reach, tensors: list[Tensor], build: Builder) -> Replay:
    """`tensors` are those of the result. Nothing else may hold that any more."""
    if trace.crossed:
        raise Unreplayable("it differentiates through what was computed before the call")
    made = _cells_made(trace, reach, tensors)
    outside = _guard_cells(trace, reach)
    places = {cell: place for place, cell in enumerate(outside)}
    sources = {node.buffer: places[cell] for cell, node in trace.inputs.items()}

    values = {**{cell: cell.value for cell in made}, **trace.values}
    roles = {cell: role(cell, value) for cell, value in values.items()}
    for cell, found in roles.items():
        before = trace.inputs.get(cell)
        if found is Role.LEAF and (before is None or before.arg is not values[cell].arg):
            raise Unreplayable("it makes a tensor require a gradient")
    if len(devices := {cell.device for cell in values}) > 1:
        raise Unreplayable("it computes on several devices")
    remembering = {cell: values[cell] for cell in values if roles[cell] is Role.RESULT}
    history = None
    if remembering:
        history = History(list(remembering.values()), sources, trace.tape.constants)

    fetched = list(outside.values())
    replay = Replay(
        None,
        None,
        [],
        [],
        [],
        [],
        [],
        [],
        [],
        [],
        build,
        history,
        [],
        [],  # type: ignore[arg-type]
    )
    if values:
        spare = set() if history else {trace.inputs[cell].buffer for cell in trace.values}
        roots = [UOp(Op.DETACH, value.dtype, (value,)) for value in values.values()]
        graph, schedule = _schedule(trace, roots, spare, devices.pop())
        for buffer in graph.buffers:
            replay.inputs.append(sources.get(buffer, len(fetched)))
            if buffer not in sources:  # data from the host
                constant = Cell(buffer_node(buffer, (buffer.size,)), buffer.device)
                fetched.append(reach.source.constant(constant))
        replay.executable = schedule.executable
        replay.overwritten = sorted(schedule.executable.overwritten)
        floats = {id(node.arg): place for node, place in trace.tape.constants.items()}
        for slot, (number, dtype) in enumerate(graph.holes[hole] for hole in schedule.varying):
            replay.scalars.append(scalar_bits(number, dtype))
            if id(number) in floats:
                replay.late.append((slot, floats[id(number)], dtype))
        outputs = dict(schedule.settled)
        numbers = {cell: number for number, cell in enumerate(remembering)}
        for (cell, node), position in zip(values.items(), graph.roots):
            value = Value(outputs[position], node.shape, numbers.get(cell))
            if cell in places:
                replay.written.append((places[cell], value, roles[cell] is Role.LEAF))
            else:
                replay.made.append(value)

    own = {id(x): name for x in tensors if (name := reach.variable(x)) is not None}
    own_places = {key: place for place, key in enumerate(own, len(fetched))}
    fetched += own.values()
    places.update({cell: place for place, cell in enumerate(made, len(fetched))})
    replay.tensors = [own_places.get(id(x), (places[x._cell], x._view)) for x in tensors]
    replay.grads = [(places[x], grad and places[grad]) for x, grad in trace.grads.items()]
    replay.shared = [places[cell] for cell in outside if cell.shared]
    exposed = {*trace.values, *trace.grads, *[tensor._cell for tensor in tensors]}
    replay.exposed = [places[cell] for cell in outside if cell in exposed]

    source = reach.source
    source.require_is(f"{source.constant(Tensor)}.training", Tensor.training)
    source.require_is(f"{source.constant(mode)}.records", mode.records)
    tape = source.let(f"[{', '.join(reach.floats)}]")
    if trace.tape.steps:
        source.refuse_if(
            f"not {source.constant(play)}({source.constant(trace.tape.steps)}, {tape})"
        )
    replay.guard = source.finish(fetched, tape)
    return replay


def _cells_made(trace: Recorder, reach: Reach, tensors: list[Tensor]) -> list[Cell]:
    """The new cells that the result and the gradients hold. No other may outlive the call."""
    owners = Counter([*[tensor._cell for tensor in tensors], *trace.grads.values()])
    made = [cell for cell in owners if cell is not None and trace.owns(cell)]
    expected = [owners[cell] for cell in made]
    del owners
    if len(trace.survivors()) > len(made):
        _drop_contexts(trace, made)
        gc.collect(1)
    held = [count > 0 for count in _references(tensors)]
    if (
        len(trace.survivors()) > len(made)
        or _references(made) != expected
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


def _references(objects: list[Any]) -> list[int]:
    """How many references each object has, besides the list's."""
    objects.append(object())
    *counts, baseline = map(sys.getrefcount, objects)
    objects.pop()
    return [count - baseline for count in counts]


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
            Role.PLAIN: f"{value}.flags & {GRAD}",
            Role.LEAF: f"{value}.op is not {source.constant(Op.LEAF)} "
            f"or {value}.arg.cell() is not {name}",
            Role.RESULT: f"not {value}.flags & {GRAD} or {leaf}",
        }[role(cell, node)]
        source.refuse_if(f"{value}.shape != {source.constant(node.shape)} or {other_role}")
        source.require_is(f"{value}.dtype", node.dtype)
        source.require_is(f"type({name})", type(cell))
        if isinstance(cell, SharedCell) and cell in trace.values:
            source.refuse_if(f"not {name}.writable")
    source.require_distinct(list(used.values()))
    return used


def _schedule(
    trace: Recorder, roots: list[UOp], spare: set[Buffer], device: Device
) -> tuple[Survey, Schedule]:
    """The schedule that keeps only `roots`, and may store into the `spare` inputs."""
    placeholders = {cell: node.buffer for cell, node in trace.inputs.items()}
    floats = {id(node.arg) for node in trace.tape.constants}
    with graph_lock:
        try:
            for cell, buffer in placeholders.items():
                buffer.borrowed = cell.shared
            graph = survey(roots)
            kept = set(graph.roots)
            held = tuple([position in kept for position in range(len(graph.nodes))])
            private = tuple([buffer in spare for buffer in graph.buffers])
            key = (*graph.key[:-2], held, private)
            graph = graph._replace(key=key, held=held, private=private)
            late = [hole for hole, (number, _) in enumerate(graph.holes) if id(number) in floats]
            schedule = find_schedule(graph, device, tuple(late))
            schedule.executable  # noqa: B018  (compiles, which needs the lock)
        finally:
            for buffer in placeholders.values():
                buffer.borrowed = True
    return graph, schedule
