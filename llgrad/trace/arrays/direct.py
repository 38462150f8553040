"""The short way through a replay on small arrays: the device checks and allocates them itself."""

import math
from collections.abc import Callable
from typing import Any

from llgrad.engine.counters import counters
from llgrad.engine.device import ArraySlot, Signature
from llgrad.engine.events import observers
from llgrad.numpy.base import READ_ONLY, SCALAR
from llgrad.trace.arrays.replay import ArrayReplay, Result

DECLINED = object()

# Takes what a guard does. Gives the call's result, or `DECLINED` with nothing changed.
Shortcut = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def shortcut(replay: ArrayReplay) -> Shortcut | None:
    signature = _signature(replay)
    if signature is None:
        return None
    kernels = replay.segments[0].kernels
    executable = kernels.executable
    scalars = [*executable.constants, *kernels.scalars]
    direct = replay.device.link_direct(executable.steps, executable.blocks, scalars, signature)
    if direct is None:
        return None
    guard, build, function = replay.loose_guard, replay.build, direct.function
    results: list[Any] = replay.ending.results
    numbers = [at for at, result in enumerate(results) if result.role is SCALAR]
    count = len(kernels.schedule.kernels)

    def call(user_function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        found = guard(user_function, args, keywords)
        if not found or observers or (made := function(*found)) is None:
            return DECLINED
        counters.kernels_run += count
        for at in numbers:
            made[at] = made[at][()]
        return build(made, found[1])

    call.needs = direct.needs, kernels  # type: ignore[attr-defined]
    return call


def _signature(replay: ArrayReplay) -> Signature | None:
    """None unless it is one segment, and each result is the whole of a buffer of its own."""
    ending = replay.ending
    if len(replay.segments) != 1 or ending.stores or replay.objects:
        return None
    if not all(span.is_aligned for span in replay.spans):
        return None
    kernels, outputs, _ = replay.segments[0]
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
