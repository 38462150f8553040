"""The short way through a replay: its guard, and then straight-line Python.

For `x * y + 1` on tensors, what follows the guard is, in effect:

    a, b = x_value.buffer, y_value.buffer
    [node] = a set of spares that is free, or else a new one
    run([a.block, b.block, node.buffer.block], scalars)
    return a new Tensor, on a new Cell, that holds node

Large results come from the pool instead. That call matters too where kernels run in the background.
On small ndarrays it is one native call, in which the device checks them and allocates the results.
Large results are taken from the pool first, and passed to that call as further arguments.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from llgrad.cpython import getrefcount
from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell
from llgrad.engine.counters import counters
from llgrad.engine.device import ArraySlot, Device, Signature
from llgrad.engine.events import observers
from llgrad.engine.locks import overwrites
from llgrad.engine.native import allocator
from llgrad.engine.spares import MAX_SPARE_BYTES, Spares, is_free
from llgrad.frontend.graph.arrays import Ending
from llgrad.frontend.graph.cells import CellPlan
from llgrad.frontend.graph.program import TraceSegment
from llgrad.frontend.replay import Replay
from llgrad.frontend.source import SourceWriter, listed
from llgrad.ir.dtype import UINT8
from llgrad.numpy.base import READ_ONLY, SCALAR

# Takes a function, its arguments and its keywords. Gives the result, or MISS with nothing changed.
Shortcut = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def shortcut(replay: Replay) -> Shortcut | None:
    """Build a replay's shortcut.

    There is none unless the replay is one segment that changes no input, and each result has its
    own memory.
    """
    script, last = replay.script, replay.last
    if last is None or replay.steps or last.executable.overwritten:
        return None
    checks, rest = script.source.branch(), script.source.branch()
    checks.refuse_if(checks.constant(observers))
    if replay.cells:
        is_mixed = script.arrays or replay.arrays
        works = not is_mixed and _on_tensors(replay, replay.cells, last, checks, rest)
    else:
        works = replay.arrays is not None and _on_arrays(replay, replay.arrays, last, rest)
    if not works:
        return None
    lines = script.checks + checks.lines, rest.lines + script.ending
    return script.source.function("function, args, keywords", *lines)


def _on_tensors(
    replay: Replay, plan: CellPlan, last: TraceSegment, checks: SourceWriter, source: SourceWriter
) -> bool:
    """Write the shortcut for a replay of tensors. Returns whether that was possible."""
    if plan.written or plan.grads or plan.history or any(value.flags for value in plan.made):
        return False
    executable, script = last.executable, replay.script
    homes = dict(zip(last.outputs, executable.outputs))
    slots = [homes[value.register] - len(last.inputs) for value in plan.made]
    if sorted(slots) != list(range(len(executable.fresh))):
        return False
    if any(value.shape.moving for value in plan.made):
        return False
    shapes = {slot: value.shape.traced for slot, value in zip(slots, plan.made)}
    forms = [(dtype, size, shapes[slot]) for slot, (dtype, size) in enumerate(executable.fresh)]
    forms += [(UINT8, nbytes, (nbytes,)) for nbytes in executable.temporaries]

    # Once the inputs are held, no other thread will store into them. None may be doing so now.
    stores, device = source.constant(overwrites), source.constant(executable.device)
    ended = checks.let(f"{stores}.ended")
    loaded = {at: checks.let(f"{script.cells[place]}.value.buffer") for at, place in plan.inputs}
    for buffer in loaded.values():
        checks.refuse_if(f"{buffer} is None or {buffer}.device is not {device}")
    checks.refuse_if(f"{stores}.begun != {ended}")
    buffers = [loaded.get(at) or source.constant(replay.registers[at]) for at in last.inputs]
    is_small = sum(size * dtype.itemsize for dtype, size, _ in forms) <= MAX_SPARE_BYTES
    is_small &= not executable.keeps
    constants = executable.constants if is_small else []
    if last.floats or last.sizes:
        scalars = source.call(last.scalars_for, listed(script.numbers))
        scalars = f"{source.constant(constants)} + {scalars}" if constants else scalars
    else:
        scalars = source.constant(constants + last.scalars)
    if is_small:
        nodes = _claim(source, Spares(executable.device, forms), len(forms), len(slots))
        blocks = [f"{x}.block" for x in (*buffers, *[f"{node}.buffer" for node in nodes])]
        source.refuse_if(f"{source.call(executable.runner, listed(blocks), scalars)} >= 0")
        _count(source, last)
    else:
        made, run = source.variable(), source.call(executable.run, listed(buffers), scalars)
        source.lines += [f"try: {made} = {run}", "except IndexError: return MISS"]
        places = [executable.outputs.index(len(buffers) + slot) for slot in range(len(slots))]
        nodes = [
            source.let(source.call(buffer_node, f"{made}[{at}]", source.constant(shapes[slot])))
            for slot, at in enumerate(places)
        ]
    for name, slot in zip(script.made, slots):
        source.lines.append(f"{name} = {source.call(allocator(Cell))}")
        source.lines.append(
            f"{name}.value, {name}.device, {name}.grad = {nodes[slot]}, {device}, None"
        )
    return True


def _count(source: SourceWriter, last: TraceSegment) -> None:
    source.lines.append(
        f"{source.constant(counters)}.kernels_run += {last.executable.kernel_count}"
    )


def _claim(source: SourceWriter, spares: Spares, count: int, results: int) -> list[str]:
    """Write lines that take a free set of spare nodes, and return their variables.

    The first `results` of them are returned to the user. The others are temporaries.
    """
    nodes = [source.variable() for _ in range(count)]
    source.namespace["getrefcount"] = getrefcount
    tests = [is_free("spare", place, nodes[place]) for place in range(results)]
    source.lines += [
        f"for spare in {source.constant(spares.sets)}:",
        f"  {listed(nodes)} = spare",
        f"  if {' and '.join(tests) or 'False'}: break",
        "else:",
        f"  {listed(nodes)} = spare = {source.constant(spares)}.renew()",
        f"  {source.constant(spares)}.keep(spare)",
    ]
    return nodes


def _on_arrays(replay: Replay, ending: Ending, last: TraceSegment, source: SourceWriter) -> bool:
    """Write the shortcut for a replay of ndarrays. Returns whether that was possible."""
    if (signature := _signature(replay, ending, last)) is None:
        return False
    executable, script = last.executable, replay.script
    scalars = [*executable.constants, *last.scalars]
    link = partial(replay.device.link_direct, executable.steps, executable.blocks, scalars)
    arguments, results, pooled = signature.arguments, signature.results, []
    if (direct := link(signature)) is None:
        direct = link(signature._replace(arguments=arguments + results, results=[]))
        if direct is None or len(arguments) != len(script.arrays):
            return False
        pooled = [source.let(source.call(_pooled(replay.device, x))) for x in results]
    source.constant(replay.registers)  # the kernels read these buffers
    made = source.let(source.call(direct, listed(script.arrays + pooled), listed(script.numbers)))
    source.refuse_if(f"{made} is None")
    _count(source, last)
    for at, (name, result) in enumerate(zip(script.made, ending.results)):
        array = pooled[at] if pooled else f"{made}[{at}]"
        source.lines.append(f"{name} = {array}{'[()]' if result.role is SCALAR else ''}")
    return True


class _Keeper(np.ndarray[Any, Any]):
    """An ndarray that keeps a pooled buffer alive.

    A direct call takes only exact ndarrays, so it gets a plain one that holds this.
    """

    __slots__ = ("buffer",)


def _pooled(device: Device, layout: ArraySlot) -> Callable[[], Any]:
    """A function that makes an empty ndarray over a block of the pool."""
    _, dtype, shape, strides, _ = layout
    size = math.prod(shape)

    def make() -> Any:
        buffer = Buffer(device, dtype, size)
        keeper = _Keeper(shape, dtype, device.host_view(buffer.allocate()), 0, strides)
        keeper.buffer = buffer  # type: ignore[attr-defined]
        return device.as_owner(keeper)

    return make


def _signature(replay: Replay, ending: Ending, last: TraceSegment) -> Signature | None:
    """The signature for a direct native call, or None unless each result fills a buffer of
    its own."""
    if ending.stores or last.sizes or not all(span.is_aligned for _, span in replay.spans):
        return None
    executable, first_fresh = last.executable, len(last.inputs)
    slots = {register: slot for slot, register in enumerate(last.inputs)}
    arguments = {
        place: ArraySlot(slots.get(at), span.dtype, shape, strides or (), offset)
        for at, span in replay.spans
        for place, (shape, offset, strides) in span.members.items()
    }
    fresh = dict(enumerate(executable.fresh, first_fresh))
    made = dict(zip(last.outputs, executable.outputs))
    results = []
    for result in ending.results:
        home, (shape, offset, strides) = ending.homes[result.home], result.window
        if result.role is READ_ONLY or home.span or (slot := made.get(home.register)) not in fresh:
            return None
        dtype, size = fresh.pop(slot)
        if strides is None:
            strides = tuple([dtype.itemsize * math.prod(shape[k + 1 :]) for k in range(len(shape))])
        if offset or math.prod(shape) != size or min(strides, default=1) <= 0:
            return None
        results.append(ArraySlot(slot, dtype, shape, strides))
    temporaries = {slot: size * dtype.itemsize for slot, (dtype, size) in fresh.items()}
    temporaries.update(enumerate(executable.temporaries, first_fresh + len(executable.fresh)))
    first_scalar = executable.blocks + len(executable.constants)
    return Signature(
        [arguments[place] for place in sorted(arguments)],
        results,
        [(first_scalar + slot, position, dtype) for slot, position, dtype in last.floats],
        temporaries,
        {slot: x.block for at, slot in slots.items() if (x := replay.registers[at]) is not None},
    )
