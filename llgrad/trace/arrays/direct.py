"""The short way through a replay on small arrays: the device checks and allocates them itself."""

import math
from typing import Any

from llgrad.engine.counters import counters
from llgrad.engine.device import ArraySlot, Signature
from llgrad.engine.events import observers
from llgrad.numpy.base import READ_ONLY, SCALAR
from llgrad.trace.arrays.replay import ArrayReplay, Result, Segment
from llgrad.trace.guard import Shortcut
from llgrad.trace.results import call_builder


def array_shortcut(replay: ArrayReplay) -> Shortcut | None:
    if len(replay.segments) != 1 or not isinstance(segment := replay.segments[0], Segment):
        return None
    signature = _signature(replay, segment)
    if signature is None:
        return None
    kernels = segment.kernels
    executable = kernels.executable
    scalars = [*executable.constants, *kernels.scalars]
    direct = replay.device.link_direct(executable.steps, executable.blocks, scalars, signature)
    if direct is None:
        return None
    source, arrays, tape = replay.script
    source = source.copy()
    source.constant(replay.registers)  # the kernels read these buffers
    source.refuse_if(source.constant(observers))
    source.end_checks()
    made = source.let(f"{source.constant(direct)}([{', '.join(arrays)}], {tape})")
    source.refuse_if(f"{made} is None")
    source.lines.append(f"{source.constant(counters)}.kernels_run += {executable.kernel_count}")
    results: list[Any] = replay.ending.results
    leaves = [
        source.let(f"{made}[{at}][()]" if result.role is SCALAR else f"{made}[{at}]")
        for at, result in enumerate(results)
    ]
    return source.returning(call_builder(source, replay.build, leaves, tape))


def _signature(replay: ArrayReplay, segment: Segment) -> Signature | None:
    """None unless each result is the whole of a buffer of its own."""
    ending = replay.ending
    if ending.stores or replay.objects or not ending.results:
        return None
    if not all(span.is_aligned for span in replay.spans):
        return None
    kernels, outputs, _ = segment
    executable, first_fresh = kernels.executable, len(kernels.inputs)
    slots = {register: slot for slot, register in enumerate(kernels.inputs)}
    arguments = {
        place: ArraySlot(slots.get(at), span.dtype, shape, strides or (), offset)
        for at, span in enumerate(replay.spans)
        for place, (shape, offset, strides) in span.members.items()
    }
    fresh = dict(enumerate(executable.fresh, first_fresh))
    made = dict(zip(outputs, executable.outputs))
    results = []
    for result in ending.results:
        if not isinstance(result, Result) or result.role is READ_ONLY:
            return None
        home, (shape, offset, strides) = ending.homes[result.home], result.window
        if home.span or (slot := made.get(home.register)) not in fresh:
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
        [(first_scalar + slot, place, dtype) for slot, place, dtype in kernels.floats],
        temporaries,
        {slot: x.block for at, slot in slots.items() if (x := replay.registers[at]) is not None},
    )
