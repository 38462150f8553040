"""`vmap` in a routine: a loop over the examples, which the planner can vectorize and thread."""

import operator
from typing import Any

from llgrad.frontend.loops import forms
from llgrad.frontend.loops.context import LoopContext, loop_rule
from llgrad.frontend.loops.ports import port_of
from llgrad.frontend.loops.scalars import as_index
from llgrad.frontend.loops.values import Limit
from llgrad.frontend.tracer.transforms import effects_of
from llgrad.frontend.transforms.batches import map_batch
from llgrad.ir.dtype import POINTER
from llgrad.ir.ops import Shape, Size
from llgrad.lower.control.facts import with_fact
from llgrad.lower.control.memory import Layout, View, row_major, whole
from llgrad.lower.control.routine import OUT_OF_MEMORY, Allocate, Loop, newest


@loop_rule(map_batch)
def _map_batch(t: LoopContext, function: Any, batched: Any) -> tuple[list[Any], list[Any]]:
    """The function is followed just once, so it must change no Python object from outside."""
    builder, arrays = t.builder, t.heap.view(batched)
    count = as_index(t, t.call(len, (arrays[0],)))
    t.touch()
    t.settle_arrays()
    loop, effects = builder.new_loop(count), effects_of(t)
    _, file, line = t.finding("")
    loop.place, t.lessons.has_loops = (file or "the examples of vmap", line), True
    with t.repeating(loop):
        builder.facts = with_fact(with_fact(builder.facts, count - 1), count - 1 - loop.counter)
        examples = [t.call(operator.getitem, (x, t.integer(loop.counter))) for x in arrays]
        stacked, shared = t.call(function, (examples,))
        if effects_of(t) != effects:
            raise Limit("vmap of a function that changes an object")
        if any(forms.is_younger(t, x, loop.number) for x in shared):
            raise Limit("vmap has a result that it must compare between the examples")
        results = []
        for port, node in [port_of(t, x) for x in stacked]:
            results.append((port, view := _new_array(t, loop, port.dtype, (count, *port.shape))))
            t.expander.assign(_row(view, loop.counter), node)
    for _, view in results:
        builder.count(view.shape, OUT_OF_MEMORY)
        builder.emit(Allocate(view.block, view.block.nbytes))
    builder.emit(loop)
    return [port.value(t, view) for port, view in results], shared


def _new_array(t: LoopContext, loop: Loop, dtype: Any, shape: Shape) -> View:
    """One that will be allocated just before a loop."""
    if any(newest(extent) >= loop.number for extent in shape):
        raise Limit("the shape of vmap's result depends on the example")
    block, strides = t.builder.block(t.builder.inserted(loop.number - 1, POINTER)), row_major(shape)
    block.nbytes = shape[0] * strides[0] * dtype.itemsize
    return whole(Layout(block, dtype, 0, strides), shape)


def _row(view: View, at: Size) -> View:
    return View(view.layout, view.shape[1:], (at, *view.first[1:]), view.steps[1:])
