"""Steps that Python runs between a device's native sequences."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from llgrad.engine.device import Call, Device, Require, Runner
from llgrad.ir.index import evaluate
from llgrad.lower.procedure import HostProcedure, find_call

Steps = Sequence[Call | Require]


def runs_on_host(step: Call | Require) -> bool:
    """Whether a step is a procedure that Python must run, since its device has no code for it."""
    return isinstance(step, Call) and not step.program.grids and bool(find_call(step.program.ast))


def link_in_parts(
    steps: Steps,
    link_native: Callable[[Steps], Runner],
    link_host: Callable[[Call], Runner],
    starts: Iterable[int] = (),
) -> Runner:
    """Link steps as native sequences, with the steps that run on the host between them.

    A new sequence also begins at each of the `starts`.
    """
    own = {
        at: step for at, step in enumerate(steps) if isinstance(step, Call) and runs_on_host(step)
    }
    firsts = sorted({0, *starts, *own, *[at + 1 for at in own if steps[at + 1 :]]})
    runners = [
        link_host(own[first]) if first in own else link_native(steps[first:end])
        for first, end in zip(firsts, [*firsts[1:], len(steps)])
    ]

    def run_parts(blocks: list[Any], scalars: Sequence[int]) -> int:
        for first, run in zip(firsts, runners):
            if (failed := run(blocks, scalars)) >= 0:
                return first + failed
        return -1

    return run_parts if len(runners) > 1 else runners[0]


def link_host_procedure(device: Device, step: Call) -> Runner:
    """Link a call of a Python function. It gets views of host memory, and copies of any other."""
    call = find_call(step.program.ast)
    assert call is not None and isinstance(call.procedure, HostProcedure)
    function, count = call.procedure.run, call.operand_count

    def run(blocks: list[Any], scalars: Sequence[int]) -> int:
        frame = [*blocks, *scalars]
        given, arrays, copies = [frame[slot] for slot in step.slots], [], []
        for at, (memory, extents) in enumerate(zip(call.memories, call.shapes)):
            block, shape = given[memory.arg.slot], [evaluate(n, given) for n in extents]
            if (view := device.host_view(block)) is not None:
                array = view[: math.prod(shape) * memory.dtype.itemsize].view(memory.dtype)
                array = array.reshape(shape)
            elif at < count:
                device.copy_out(block, array := np.empty(shape, memory.dtype))
            else:
                copies.append((block, array := np.empty(shape, memory.dtype)))
            array.flags.writeable = at >= count
            arrays.append(array)
        function(arrays[:count], arrays[count:])
        for block, array in copies:
            device.copy_in(block, array)
        return -1

    return run
