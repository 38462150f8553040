"""From a finished trace to the replay of its routine."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.device import Abandoned, Device
from llgrad.engine.memory import address_of
from llgrad.engine.signals import Uninterrupted
from llgrad.frontend.compile import Compiled, guard_modes
from llgrad.frontend.graph.arrays import COPIED_BYTES
from llgrad.frontend.graph.spans import Memory
from llgrad.frontend.loops import front_replay, integers, list_results
from llgrad.frontend.loops.context import LoopContext
from llgrad.frontend.loops.forms import complex_number
from llgrad.frontend.loops.front_values import FrontArray
from llgrad.frontend.loops.launches import has_products, with_launches
from llgrad.frontend.loops.values import (
    FRESH,
    SOME_VIEW,
    Complex,
    Either,
    List,
    Mixed,
    NdArray,
    Scalar,
)
from llgrad.frontend.replay import BadIndex, Replay, Script, WrongGuess
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import GiveUp, Restart
from llgrad.frontend.tracer.rebuild import Rebuilder
from llgrad.ir.dtype import DType
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp
from llgrad.lower.control.facts import usual
from llgrad.lower.control.memory import Block, origins
from llgrad.lower.control.routine import (
    OUT_OF_MEMORY,
    Check,
    Loop,
    Routine,
    Statement,
    Store,
    walk,
    without_dead_code,
)

# What Python takes for a statement, NumPy for one on an element, and a copy for a byte.
STATEMENT_SECONDS, ELEMENT_SECONDS, BYTE_SECONDS = 8e-8, 5e-10, 3e-10
STATE_SECONDS = 1e-4  # to copy a Mersenne Twister out and back


@dataclass(eq=False)
class RoutineReplay(Replay):
    """A routine writes in place. If it can be abandoned after a write, the array is saved first."""

    routine: Any = None
    saved: list[int] = field(default_factory=list)  # places among the arrays
    streams: list[Any] = field(default_factory=list)  # of random numbers
    bets: frozenset[Finding] = frozenset()  # if one of these checks fails, it is traced again

    def begin(self, arrays: list[Any], numbers: list[Any]) -> list[Any]:
        with (signals := Uninterrupted()):
            return self._perform(arrays, numbers, signals)

    def run(
        self,
        cells: list[Any],
        arrays: list[Any],
        numbers: list[Any],
        objects: Sequence[Any],
        registers: list[Any] | None = None,
    ) -> Any:
        with (signals := Uninterrupted()):
            done = registers or self._perform(arrays, numbers, signals)
            return self._end(*done, *objects)

    def _perform(self, arrays: list[Any], numbers: list[Any], signals: Uninterrupted) -> list[Any]:
        if not self.streams:
            return self._attempt(arrays, numbers, signals, [])
        with ExitStack() as held:
            drawings = [stream.open(arrays, numbers, held) for stream in self.streams]
            return self._attempt(arrays, numbers, signals, drawings)

    def _attempt(
        self, arrays: list[Any], numbers: list[Any], signals: Uninterrupted, drawings: list[Any]
    ) -> list[Any]:
        copies = [arrays[at].copy("K") for at in self.saved] if self.saved else []
        poll = partial(_run_handlers, signals, drawings) if signals.is_main else None
        try:
            results = self.routine(numbers, poll)
            if drawings and not all(drawing.finish() for drawing in drawings):
                raise Abandoned(Finding("something else drew random numbers meanwhile"))
        except BaseException as error:
            for at, copy in zip(self.saved, copies):
                np.copyto(arrays[at], copy)
            for drawing in drawings:
                drawing.undo()
            if not isinstance(error, Abandoned):
                raise
            is_bet = not self.bets.isdisjoint(error.args)
            raise (WrongGuess() if is_bet else BadIndex(*error.args)) from None
        return [results.outputs, Results(results.memory, arrays, {})]


def _run_handlers(signals: Uninterrupted, drawings: list[Any]) -> None:
    """A handler may draw numbers too."""
    locks = [x.lock for x in drawings if x.lock is not None]
    for lock in locks:
        lock.release()
    try:
        signals.allow(tuple)
    finally:
        for lock in locks:
            lock.acquire()


class Results(NamedTuple):
    """Makes the ndarrays that a routine gives."""

    memory: dict[int, Any]
    arrays: list[Any]
    made: dict[Any, Any]

    def array(
        self,
        dtype: DType,
        is_alone: bool,
        pointer: int,
        identity: int,
        offset: int,
        shape: Any,
        strides: Any,
    ) -> Any:
        if identity >= 0:
            return self.arrays[identity]
        key = pointer if identity == FRESH else (identity, pointer, offset, shape, strides)
        if identity == SOME_VIEW or key not in self.made:
            array = self._over(dtype, pointer, offset, shape, strides)
            if identity == FRESH and is_alone:
                is_small = array.nbytes <= COPIED_BYTES
                array = array.copy("K") if is_small else Device[Device.CPU].as_owner(array)
            self.made[key] = array
        return self.made[key]

    def _over(self, dtype: DType, pointer: int, offset: int, shape: Any, strides: Any) -> Any:
        size = dtype.itemsize
        if 0 in shape:
            return np.empty(shape, dtype)
        if (memory := self.memory.get(pointer)) is None:
            given = [x for x in self.arrays if type(x) is np.ndarray and x.size]
            owner = next(x for x in given if address_of(x) == pointer)
            first = np.asarray(Memory(owner, pointer + offset * size, 1, dtype, True))
            return np.lib.stride_tricks.as_strided(first, shape, [x * size for x in strides])
        return np.ndarray(shape, dtype, memory, offset * size, [x * size for x in strides])


def _read_only(array: Any) -> Any:
    if array.flags.writeable:
        array.flags.writeable = False
    return array


class LoopRebuilder(Rebuilder):
    """Its lines also take the routine's `outputs`, and its `Results`."""

    def __init__(self, t: LoopContext) -> None:
        super().__init__(t)
        self.t, self.outputs, self.blocks = t, dict[UOp, int](), list[Block]()
        self.names = self.source.variable(), self.source.variable()
        self._alone: list[tuple[str, Block]] = []

    def output(self, value: UOp | Size) -> str:
        if isinstance(value, int):
            return str(value)
        return f"{self.names[0]}[{self.outputs.setdefault(value, len(self.outputs))}]"

    def _make(self, value: Any) -> str:
        t, source, kind = self.t, self.source, type(value)
        if kind is Scalar:
            return source.let(self._number(value))
        if kind is Mixed:
            cases = []
            for code, option in value.options.items():
                with t.builder.only_if(value.tag.eq(code)):
                    made = self._number(option) if type(option) is Scalar else self.name(option)
                cases.append(f"{made} if {self.output(value.tag)} == {code} else ")
            return source.let("".join(cases) + "None")
        if kind is Either:
            return source.let(f"{self.name(tuple(value.options))}[{self.output(value.tag)}]")
        if kind is FrontArray and id(value) not in t.heap.twins:
            return front_replay.rebuilt(t, self, value)
        if kind is Complex:
            return source.let(
                source.call(complex_number, self.name(value.real), self.name(value.imag))
            )
        if kind is List:
            decode, numbers = list_results.decoder(t, value)
            return source.let(source.call(decode, self.names[1], *map(self.output, numbers)))
        return self._view(value) if kind is NdArray else super()._make(value)

    def _number(self, x: Scalar) -> str:
        node = integers.exact(self.t, x) if x.kind is int else x.node
        return self.source.call(x.kind, self.output(node))

    def _view(self, array: NdArray) -> str:
        t, source, view = self.t, self.source, self.t.view(array)
        if type(array.identity) is int and array.identity >= 0:
            return self.name(t.inputs.arrays[array.identity])
        for at, block in enumerate(t.inputs.blocks):
            if block in origins(view.block) and type(t.inputs.arrays[at]) is not np.ndarray:
                raise GiveUp("it returns or keeps a view of a memmap")
        self.blocks.append(view.block)
        self._alone.append((is_alone := source.variable(), view.block))
        sizes = [[f"{self.output(n)}, " for n in x] for x in (view.shape, view.strides)]
        shape, strides = (f"({''.join(x)})" for x in sizes)
        parts = [source.constant(view.dtype), is_alone, self.output(view.block.pointer)]
        parts += [self.name(array.identity), self.output(view.offset), shape, strides]
        made = f"{self.names[1]}.array({', '.join(parts)})"
        return source.let(made if array.is_writable else source.call(_read_only, made))

    def note_sharing(self) -> None:
        """A small result gets memory of its own, unless another result is a view of it."""
        found = [origin for block in self.blocks for origin in origins(block)]
        for name, block in self._alone:
            self.source.namespace[name] = all(found.count(x) == 1 for x in origins(block))


def compile_routine(t: LoopContext, result: Any, settings: tuple[bool, Any]) -> Compiled:
    inputs, builder, device = t.inputs, t.builder, t.recorder.program.device
    t.drop_dead_arrays()
    rebuilder = LoopRebuilder(t)
    rebuilder.finish(result)
    rebuilder.note_sharing()
    list_results.require_own_items(t, rebuilder.blocks)
    if t.heap.has_learned:
        raise Restart
    kept = [origin for block in rebuilder.blocks for origin in origins(block)]
    body = [*t.prologue, *builder.body]
    routine = without_dead_code(
        Routine(builder.inputs, body, [*rebuilder.outputs], builder.blocks, kept)
    )
    written = _written(routine.body, inputs.blocks)
    inputs.guard_writes(written)
    t.heap.require_no_aliases()
    guard_modes(t, settings)
    last = max([at + 1 for at, x in enumerate(routine.body) if _may_fail([x])], default=0)
    is_late = t.heap.log or not all(x.is_locked for x in t.streams.values())
    early = routine.body if is_late else routine.body[:last]
    saved = _written(early, inputs.blocks)
    seconds = _plain_seconds(routine.body, STATEMENT_SECONDS)
    names = [t.heap.path(array).name for array in inputs.arrays]
    _require_gain(t, routine, seconds)
    copying = BYTE_SECONDS * sum(inputs.arrays[at].nbytes for at in saved)
    for at in saved if inputs.has_sizes else ():  # one that has grown this much is judged again
        t.source.refuse_if(f"{names[at]}.nbytes > {max(8 * inputs.arrays[at].nbytes, 1 << 20)}")
    t.is_doubtful |= any(not x.is_locked for x in t.streams.values())
    final = with_launches(t, routine)
    prefers_graph = has_products(t, final.body)
    is_sure = copying < seconds / 4 and not (prefers_graph or t.is_doubtful)
    compiled = front_replay.link(t, final, *[partial(_written, x) for x in (routine.body, early)])
    script = Script(
        t.source,
        t.source.lines,
        [],
        [*rebuilder.source.lines, f"return {rebuilder.result}"],
        [],
        names + [name for name, _ in t.generators],
        [expression for expression, _ in inputs.words],
        list(rebuilder.found),
        list(rebuilder.names),
    )
    streams = enumerate(t.streams.values(), len(names))
    replay = RoutineReplay(
        script, device, [], [], [], None, None, None,
        is_atomic=True,
        kernels=1,
        plain_seconds=0 if t.is_doubtful else seconds,
        has_tensors=bool(t.fronts.device),
        takes_ints=t.tape.takes_ints,
        takes_shapes=inputs.has_sizes,
        is_trusted=bool(t.fronts.device) or is_sure,
        loops=tuple(compiled.loops),
        routine=compiled,
        saved=saved,
        streams=[replace(x, place=at, memory=None) for at, x in streams],
        bets=frozenset(t.bets),
    )  # fmt: skip
    arrays = [*inputs.arrays, *[value for _, value in t.generators]]
    numbers, objects = [value for _, value in inputs.words], list(rebuilder.found.values())
    arguments: tuple[Any, ...] = [], arrays, numbers, objects
    return Compiled(replay, arguments, t.recorder.obstacle, prefers_graph=prefers_graph)


def _require_gain(t: LoopContext, routine: Routine, seconds: float) -> None:
    """Each call copies the lists that it reads, and the states of the older generators."""
    items = sum(usual(array.shape[0]) for array in t.packed.values())
    states = sum(type(x) is not np.random.Generator for _, x in t.generators)
    is_open = any(isinstance(x, Loop) and not isinstance(x.stop, int) for x in walk(routine.body))
    overhead, options = items * STATEMENT_SECONDS + states * STATE_SECONDS, t.recorder.options
    if overhead > seconds * (20 if is_open else 1) and not (options.is_strict or options.device):
        raise GiveUp("copying its lists or its random state takes longer than its loops")


def _written(body: list[Statement], inputs: list[Block]) -> list[int]:
    stores = {x.element.layout.block for x in walk(body) if isinstance(x, Store)}
    found = {origin for block in stores for origin in origins(block)}
    return [at for at, block in enumerate(inputs) if block in found]


def _may_fail(body: list[Statement]) -> bool:
    return any(isinstance(x, Check) and x.reason[0] != OUT_OF_MEMORY for x in walk(body))


def _plain_seconds(body: list[Statement], each: float) -> float:
    seconds = each * len(body)
    for loop in [x for x in body if isinstance(x, Loop)]:
        is_array = loop.place is None
        inner = _plain_seconds(loop.body, ELEMENT_SECONDS if is_array else STATEMENT_SECONDS)
        seconds += loop.trips * (inner if is_array else inner + STATEMENT_SECONDS) + 10 * each
    return seconds
