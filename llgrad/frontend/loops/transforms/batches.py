"""`vmap` in a routine: a loop over the examples, which the planner can vectorize and thread."""

import operator
from typing import Any

from llgrad.frontend.loops.control.flow import states_of
from llgrad.frontend.loops.core import forms
from llgrad.frontend.loops.core.context import LoopContext, loop_rule
from llgrad.frontend.loops.core.scalars import as_index
from llgrad.frontend.loops.core.values import Limit
from llgrad.frontend.loops.numpy.indexing import row_of
from llgrad.frontend.loops.transforms.ports import Port, port_of
from llgrad.frontend.tracer.transforms import effects_of
from llgrad.frontend.transforms.batches import Results, map_batch
from llgrad.ir.dtype import POINTER
from llgrad.ir.ops import Shape, Size
from llgrad.lower.control.facts import with_fact
from llgrad.lower.control.memory import Layout, View, row_major, whole
from llgrad.lower.control.routine import OUT_OF_MEMORY, Allocate, Loop, newest


class _LateShape(Exception):
    """A result's shape is computed inside the function, as is that of a list that a loop fills."""


@loop_rule(map_batch)
def _map_batch(t: LoopContext, function: Any, batched: Any) -> Results:
    """The function is traced for all examples at once, so it must change no outer Python object."""
    arrays = t.heap.view(batched)
    count = as_index(t, t.call(len, (arrays[0],)))
    t.touch()
    try:
        return _loop(t, function, arrays, count, None)
    except _LateShape:  # the first example gives the shapes, and a loop takes the others
        stacked, _ = t.call(function, ([t.call(operator.getitem, (x, 0)) for x in arrays],))
        ports = [port_of(t, x)[0] for x in stacked]
        firsts = [(port, port.stored(t, x)) for port, x in zip(ports, stacked)]
        return _loop(t, function, arrays, count, firsts)


def _loop(
    t: LoopContext, function: Any, arrays: Any, count: Size, firsts: list[tuple[Port, View]] | None
) -> Results:
    """A loop over the examples: all of them, or those after the one whose results are given."""
    builder, start = t.builder, int(firsts is not None)
    t.settle_arrays()
    loop, effects = builder.new_loop(turns := count - start), effects_of(t)
    _, file, line = t.finding("")
    loop.place, t.lessons.has_loops = (file or "the examples of vmap", line), True
    with t.repeating(loop), states_of(t).forgetting():
        builder.facts = with_fact(with_fact(builder.facts, turns - 1), turns - 1 - loop.counter)
        at = loop.counter + start
        examples = [t.call(operator.getitem, (x, t.integer(at))) for x in arrays]
        stacked, shared = t.call(function, (examples,))
        if effects_of(t) != effects:
            raise Limit("vmap of a function that changes an object")
        if any(forms.is_younger(t, x, loop.number) for x in shared):
            raise Limit("vmap has a result that it must compare between the examples")
        if firsts is None:
            found = [port_of(t, x) for x in stacked]
        else:  # storing checks the shape
            found = [(y, t.expander.read(y.stored(t, x))) for (y, _), x in zip(firsts, stacked)]
        results = []
        for port, node in found:
            results.append((port, view := _new_array(t, loop, port.dtype, (count, *port.shape))))
            t.expander.assign(row_of(view, at), node)
    for _, view in results:
        builder.count(view.shape, OUT_OF_MEMORY)
        builder.emit(Allocate(view.block, view.block.nbytes))
    builder.emit(loop)
    for (_, view), (_, first) in zip(results, firsts or ()):
        t.expander.assign(row_of(view, 0), t.expander.read(first))
    return [port.value(t, view) for port, view in results], shared


def _new_array(t: LoopContext, loop: Loop, dtype: Any, shape: Shape) -> View:
    """Memory for a result, which the caller allocates just before the loop."""
    if any(newest(extent) >= loop.number for extent in shape):
        raise _LateShape
    block, strides = t.builder.block(t.builder.inserted(loop.number - 1, POINTER)), row_major(shape)
    block.nbytes = shape[0] * strides[0] * dtype.itemsize
    return whole(Layout(block, dtype, 0, strides), shape)
