"""The short way through a replay on small tensors: its guard, and then straight-line Python.

For `x * y + 1`, what follows the guard is, in effect:

    a, b = x_value.buffer, y_value.buffer
    [node] = a set of spares that is free, or else a new one
    run([a.block, b.block, node.buffer.block], scalars)
    return a new Tensor, on a new Cell, that holds node
"""

from sys import getrefcount

from llgrad.engine.cell import Cell
from llgrad.engine.counters import counters
from llgrad.engine.events import observers
from llgrad.engine.locks import overwrites
from llgrad.engine.native import allocator
from llgrad.engine.spares import MAX_SPARE_BYTES, Spares, is_free
from llgrad.ir.dtype import UINT8
from llgrad.tensor import Tensor
from llgrad.trace.guard import Shortcut, Source
from llgrad.trace.replay import Kernels, Replay
from llgrad.trace.results import call_builder


def tensor_shortcut(replay: Replay) -> Shortcut | None:
    """None unless the replay changes nothing, and each result has small memory of its own."""
    kernels = replay.kernels
    if kernels is None or replay.written or replay.grads or replay.history:
        return None
    if any(value.flags for value in replay.made):
        return None
    executable, first_fresh = kernels.executable, len(kernels.inputs)
    slots = [executable.outputs[value.output] - first_fresh for value in replay.made]
    if sorted(slots) != list(range(len(executable.fresh))):
        return None
    shapes = {slot: value.shape for slot, value in zip(slots, replay.made)}
    forms = [(dtype, size, shapes[slot]) for slot, (dtype, size) in enumerate(executable.fresh)]
    forms += [(UINT8, nbytes, (nbytes,)) for nbytes in executable.temporaries]
    if sum(size * dtype.itemsize for dtype, size, _ in forms) > MAX_SPARE_BYTES:
        return None

    source, fetched, tape = replay.script
    source = source.copy()
    inputs = _input_buffers(source, kernels, fetched)
    source.end_checks()
    nodes = _claim(source, Spares(executable.device, forms), len(forms), len(slots))
    _run(source, kernels, [*inputs, *[f"{node}.buffer" for node in nodes]], tape)
    device = source.constant(executable.device)
    cells = fetched + [
        _new(source, Cell, value=nodes[slot], device=device, grad="None") for slot in slots
    ]
    tensors = [
        cells[spec]
        if isinstance(spec, int)
        else _new(source, Tensor, _cell=cells[spec[0]], _view=source.constant(spec[1]))
        for spec in replay.tensors
    ]
    return source.returning(call_builder(source, replay.build, tensors, tape))


def _input_buffers(source: Source, kernels: Kernels, fetched: list[str]) -> list[str]:
    """Once these are held, no other thread will store into them. None may be doing so now."""
    stores, device = source.constant(overwrites), source.constant(kernels.executable.device)
    ended = source.let(f"{stores}.ended")
    buffers = [source.let(f"{fetched[place]}.value.buffer") for place in kernels.inputs]
    for buffer in buffers:
        source.refuse_if(f"{buffer} is None or {buffer}.device is not {device}")
    source.refuse_if(f"{stores}.begun != {ended} or {source.constant(observers)}")
    return buffers


def _claim(source: Source, spares: Spares, count: int, results: int) -> list[str]:
    """Variables for the nodes of a set. Those after the results are never seen outside."""
    nodes = [source.variable() for _ in range(count)]
    source.namespace["getrefcount"] = getrefcount
    tests = [is_free("spare", place, nodes[place]) for place in range(results)]
    source.lines += [
        f"for spare in {source.constant(spares.sets)}:",
        f"  [{', '.join(nodes)}] = spare",
        f"  if {' and '.join(tests)}: break",
        "else:",
        f"  [{', '.join(nodes)}] = spare = {source.constant(spares)}.renew()",
        f"  {source.constant(spares)}.keep(spare)",
    ]
    return nodes


def _run(source: Source, kernels: Kernels, buffers: list[str], tape: str) -> None:
    executable = kernels.executable
    if kernels.floats or kernels.sizes:
        scalars = f"{source.constant(kernels)}.scalars_for({tape})"
        if executable.constants:
            scalars = f"{source.constant(executable.constants)} + {scalars}"
    else:
        scalars = source.constant(executable.constants + kernels.scalars)
    blocks = ", ".join(f"{buffer}.block" for buffer in buffers)
    source.refuse_if(f"{source.constant(executable.runner)}([{blocks}], {scalars}) >= 0")
    source.lines.append(f"{source.constant(counters)}.kernels_run += {executable.kernel_count}")


def _new(source: Source, kind: type, **fields: str) -> str:
    """An object whose constructor would find nothing to do but set these."""
    name = source.let(f"{source.constant(allocator(kind))}()")
    source.lines += [f"{name}.{field} = {value}" for field, value in fields.items()]
    return name
