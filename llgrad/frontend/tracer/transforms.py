"""The rules for the primitives of `grad`, `jvp` and `vmap`, which work on the trace's graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llgrad.frontend.graph.numbers import plain
from llgrad.frontend.stops import Break, Raised, Restart
from llgrad.frontend.tracer.context import Context, Proxy, rule
from llgrad.frontend.tracer.library import build, lift
from llgrad.frontend.transforms import batches, entry, tapes
from llgrad.frontend.transforms.bodies import BODIES
from llgrad.frontend.transforms.fronts import require_numeric
from llgrad.numpy.base import Array
from llgrad.numpy.operands import as_array
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.transforms.scope import OpenBatch


@rule(entry.run)
def _run(t: Context, *parts: Any) -> Any:
    """As one instruction, so that a break anywhere inside leaves the whole call to `run`."""
    _, _, body, function, options, args, named = parts
    return t.call(BODIES[body], (function, options, *args), t.heap.view(named))


class _Fronts:
    """Converts the trace's values to the Tensors and Arrays that one primitive takes, and back."""

    def __init__(self, t: Context, given: Sequence[Any]) -> None:
        self._t = t
        self.are_own = any(isinstance(x, Array) and not t.is_proxy(x) for x in given)

    def of(self, values: Any) -> list[Any]:
        return [self._front(x) for x in self._t.heap.view(values)]

    def _front(self, value: Any) -> Any:
        t = self._t
        if isinstance(value, np.ndarray | Array):
            return self.lifted(value)
        if isinstance(value, Front):
            return value
        require_numeric(value)
        if t.recorder.has_tensors and not (self.are_own or isinstance(value, np.generic)):
            return Tensor(plain(value))
        return self.lifted(as_array(value))

    def lifted(self, value: Any) -> Any:
        try:
            value = lift(self._t, value)
        except Break as stop:
            raise TypeError(f"a transform can't be applied where {stop.reason}") from None
        self._t.uses_numpy |= isinstance(value, Array)
        return value

    def adopt(self, values: list[Any]) -> list[Any]:
        """Mark results as the user's own Arrays, and not proxies, if the inputs were."""
        if self.are_own:
            self._t.arrays.update({id(x): x for x in values if isinstance(x, Array)})
        return values


def _built(t: Context, function: Any) -> Any:
    pace = t.recorder.pace
    outer, pace.is_transforming = pace.is_transforming, True
    try:
        return build(t, function, (), {}, is_numpy=False)
    finally:
        pace.is_transforming = outer


class TracedTape(Proxy):
    """A proxy for a tape that was recorded in this trace.

    If it outlives that, it becomes a `StoredTape`.
    """

    kind = tapes.StoredTape

    def __init__(self, t: Context, tape: tapes.GraphTape, fronts: _Fronts) -> None:
        self.tape, self.fronts, self.made = tape, fronts, t.machine.mark
        self._recorder = t.recorder

    def recipe(self) -> tuple[Any, ...] | None:
        if (parts := self.tape.split()) is None:
            return None
        pullback, residuals = parts
        if self._recorder.tape.sizes:
            self._recorder.refuse_sizes()
        return pullback.bind, *self.fronts.adopt(residuals)


@rule(tapes.linearize)
def _linearize(t: Context, function: Any, primals: Any) -> tuple[Any, ...]:
    fronts = _Fronts(t, t.heap.view(primals))

    def call(inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs, others = t.call(function, (fronts.adopt(inputs),))
        return fronts.of(outputs), fronts.of(others)

    outputs, others, tape = _built(t, lambda: tapes.record(call, fronts.of(primals)))
    return fronts.adopt(outputs), fronts.adopt(others), TracedTape(t, tape, fronts)


def _applying(primitive: Any) -> None:
    @rule(primitive)
    def apply(t: Context, tape: Any, seeds: Any) -> list[Any]:
        if type(tape) is TracedTape:
            fronts, real = tape.fronts, tape.tape
        elif type(tape) is tapes.StoredTape:
            fronts = _Fronts(t, [*tape.residuals, *t.heap.view(seeds)])
            residuals = _built(t, lambda: fronts.of(tape.residuals))
            real = t.heap.fix(tape.pullback).bind(*residuals)
        else:
            raise Break("a pullback that was made from tensors or from a loop, outside the trace")
        given = t.heap.view(seeds)
        return fronts.adopt(_built(t, lambda: primitive(real, [*map(fronts.lifted, given)])))


_applying(tapes.push)
_applying(tapes.pull)


@rule(batches.map_batch)
def _map_batch(t: Context, function: Any, batched: Any) -> Any:
    """`vmap`'s primitive: trace the function once for all the examples.

    If that isn't possible, a routine loops over them. Failing that, the call breaks, or where the
    graph must stay whole, the function is traced for each example.
    """
    options = t.recorder.options
    site = _map_batch, tuple([(frame.code, frame.at) for frame in t.machine.frames])
    if site in options.seen:
        return t.call(batches.loop_over, (function, batched))
    fronts = _Fronts(t, t.heap.view(batched))
    arrays = _built(t, lambda: fronts.of(batched))
    batch, is_numpy = OpenBatch(arrays[0]._extents[0]), all(map(t.is_proxy, arrays))

    def call(examples: list[Any]) -> batches.Results:
        before = effects_of(t)
        stacked, shared = t.call(function, (fronts.adopt(examples),))
        if is_numpy and (batch.writes_outside or effects_of(t) != before):
            batch.refuse("it changes something that the examples share")
        return fronts.of(stacked), shared

    try:
        stacked, shared = _built(t, lambda: batches.vectorize(call, arrays, batch))
        if batch.has_refused:  # and the function has caught that
            _built(t, lambda: batch.refuse("it catches an error that only vmap raises"))
    except (Break, Raised):
        if batch.has_refused:
            t.recorder.prefer_routine()
        may_loop = options.needs_graph and options.has_effects and not t.recorder.is_committed
        if not (batch.has_refused and may_loop):
            raise
        options.seen[site] = True
        raise Restart from None
    checks, t.recorder.mapped_checks = t.recorder.mapped_checks, []
    for check in batch.of(checks):
        t.recorder.note_check(check)
    return fronts.adopt(stacked), shared


def effects_of(t: Context) -> list[Any]:
    """A snapshot of the trace's writes to outside objects and ndarrays, to compare with a later
    one."""
    logged = [(id(entry), id(entry[-1])) for entry in t.heap.log]
    return [*logged, *[cell.value for cell in t.recorder.caller.written()]]
