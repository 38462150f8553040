"""Calls that aren't understood, where a trace can't break because its graph must stay whole.

That is so under `grad`, `explain` and `export`. The call is made at once, with ndarrays for the
Arrays that it gets, and the trace is then never replayed.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from llgrad.frontend.graph.numbers import is_number, plain
from llgrad.frontend.interpreter.native import call_from
from llgrad.frontend.stops import Break, Raised
from llgrad.frontend.tracer.context import Context
from llgrad.frontend.tracer.kinds import is_atom
from llgrad.frontend.tracer.library import build
from llgrad.numpy.base import Array
from llgrad.numpy.escape import escape


def call_opaque(
    t: Context, reason: str, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    recorder, heap = t.recorder, t.heap
    recorder.reading, recorder.is_committed = reason, True
    recorder.refuse()
    recorder.caller.detach()
    if recorder.options.has_effects:
        _make_simple_changes(t)

    def real(value: Any) -> Any:
        if issubclass(type(value), np.ndarray):
            return recorder.caller.written_proxy(value)
        return plain(value)

    def passed(value: Any) -> Any:
        is_shared = heap.is_outside(value) and heap.is_unchanged(value)
        return value if is_shared and not isinstance(value, np.ndarray) else t.copy(value, real)

    def run(*args: Any, **keywords: Any) -> Any:
        frames = t.machine.frames
        with nullcontext() if recorder.has_tensors else recorder.paused():  # it may build graph
            if frames:
                return call_from(frames[-1], function, args, keywords)
            return function(*args, **keywords)

    args, keywords = [*map(passed, args)], {name: passed(x) for name, x in keywords.items()}
    if function is print:  # showing a value loses no gradient
        args = [build(t, str, (x,), {}, True) if isinstance(x, Array) else x for x in args]
    try:
        options = {"writes": True, "wrap": False}
        result = build(t, escape, (reason, run, args, keywords), options, is_numpy=True)
    except Break as stop:
        raise Raised(stop.error) if stop.error else stop from None
    heap.forget()
    return result if is_atom(result) or is_number(result) else heap.adopt(result)


def _make_simple_changes(t: Context) -> None:
    """Those that hold nothing of the trace's own. The rest wait for its end."""
    heap = t.heap
    is_real = lambda x: is_atom(x) or is_number(x) or heap.is_outside(x)
    waiting = {id(entry[1]) for entry in heap.log if not all(map(is_real, entry[2:]))}
    for method, holder, *args in heap.take_log(lambda entry: id(entry[1]) not in waiting):
        method(holder, *map(plain, args))
