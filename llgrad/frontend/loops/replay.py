"""From a finished trace to the replay of its routine."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from llgrad.engine.counters import counters
from llgrad.engine.device import Abandoned, CompiledRoutine
from llgrad.engine.events import observers
from llgrad.engine.signals import Uninterrupted
from llgrad.frontend.compile import Compiled, guard_modes
from llgrad.frontend.loops import front_replay
from llgrad.frontend.loops.containers import list_results
from llgrad.frontend.loops.control.exits import UNREACHED, SideExit
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.iteration import move_to
from llgrad.frontend.loops.launch.launches import has_products, with_launches
from llgrad.frontend.loops.results import LoopRebuilder, Results
from llgrad.frontend.replay import Exit, Replay, Script, WrongGuess, failure
from llgrad.frontend.report import Finding
from llgrad.frontend.shortcut import Shortcut
from llgrad.frontend.source import listed
from llgrad.frontend.stops import GiveUp, Restart
from llgrad.ir.dtype import INT64, POINTER
from llgrad.ir.index import Index, product
from llgrad.ir.uop import TRUE, UOp, const
from llgrad.lower.control.facts import usual
from llgrad.lower.control.memory import Block, origins
from llgrad.lower.control.routine import (
    OUT_OF_MEMORY,
    Check,
    Jump,
    Label,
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
    """The replay of a routine, which writes in place.

    If a check can abandon the routine after it has written an array, the array is saved first.
    """

    routine: Any = None
    saved: list[int] = field(default_factory=list)  # places among the arrays
    streams: list[Any] = field(default_factory=list)  # of random numbers
    bets: frozenset[Finding] = frozenset()  # if one of these checks fails, it is traced again
    listens: bool = False  # whether what a signal's handler raises waits for an exit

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
            outcome = self._end(*done, *objects)
            if self.has_exits and type(outcome) is not Exit:
                outcome = Exit(outcome, self.pause, self.plain_seconds)
            return outcome._replace(error=done[1].postponed.pop()) if done[1].postponed else outcome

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
        postponed: list[BaseException] = []
        poll = partial(self._poll, signals, drawings, postponed) if signals.is_main else None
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
            if postponed:
                raise postponed.pop() from None
            is_bet = not self.bets.isdisjoint(error.args)
            reason = error.args[0][0] if error.args else ""
            raise (WrongGuess() if is_bet else failure(reason, *error.args)) from None
        return [results.outputs, Results(results.memory, arrays, {}, postponed)]

    def _poll(self, signals: Uninterrupted, drawings: list[Any], postponed: list[Any]) -> bool:
        """Run signal handlers, which may draw numbers too. A second exception never waits."""
        locks = [x.lock for x in drawings if x.lock is not None]
        for lock in locks:
            lock.release()
        try:
            signals.allow(tuple)
        except BaseException as error:
            if postponed or not self.listens:
                raise
            postponed.append(error)
        finally:
            for lock in locks:
                lock.acquire()
        return bool(postponed)


def compile_routine(
    t: LoopContext, result: Any, settings: tuple[bool, Any, Any], exits: list[SideExit]
) -> Compiled:
    inputs, builder, device = t.inputs, t.builder, t.recorder.program.device
    if t.calls_host and not t.launches:
        raise GiveUp("it calls NumPy on the host, and uses tensors on another device")
    t.drop_dead_arrays()
    main = LoopRebuilder(t)
    if result is not UNREACHED:
        main.finish(result)
    rebuilders = [main, *[x.rebuilder for x in exits]]
    for rebuilder in rebuilders:
        rebuilder.note_sharing()
        list_results.require_own_items(t, rebuilder.blocks)
    if t.heap.has_learned:
        raise Restart
    if exits and t.fronts.device:
        raise GiveUp("it uses tensors, and a loop that Python must take over")
    kept = [origin for x in rebuilders for block in x.blocks for origin in origins(block)]
    outputs = _join(t, main, exits) if exits else [*main.outputs]
    body = [*t.prologue, *builder.body]
    routine = without_dead_code(Routine(builder.inputs, body, outputs, builder.blocks, kept))
    written = _written(routine.body, inputs.blocks)
    inputs.guard_writes(written)
    t.heap.require_no_aliases()
    guard_modes(t, settings)
    last = max([at + 1 for at, x in enumerate(routine.body) if _may_fail([x])], default=0)
    is_late = any(entry[0] is not move_to for entry in t.heap.log)
    is_late |= not all(x.is_locked for x in t.streams.values())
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
    found = {name: value for x in rebuilders for name, value in x.found.items()}
    script = Script(
        t.source,
        t.source.lines,
        [],
        [*_exit_lines(t, main, exits, copying), *main.source.lines, f"return {main.result}"],
        [],
        names + [name for name, _ in t.generators],
        [expression for expression, _ in inputs.words],
        list(found),
        list(main.names),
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
        has_exits=bool(exits),
        listens=bool(exits) and t.lessons.listens,
    )  # fmt: skip
    is_simple = not (saved or exits or t.heap.log or t.streams)
    replay.shortcut = _shortcut(script, compiled) if is_simple else None
    arrays = [*inputs.arrays, *[value for _, value in t.generators]]
    numbers, objects = [value for _, value in inputs.words], list(found.values())
    arguments: tuple[Any, ...] = [], arrays, numbers, objects
    return Compiled(replay, arguments, t.recorder.obstacle, prefers_graph=prefers_graph)


def _shortcut(script: Script, routine: CompiledRoutine) -> Shortcut | None:
    """For a routine with nothing to undo: its guard, its call and its ending in one function."""
    if routine.brief_call is None:
        return None
    source, (outputs, results) = script.source.branch(), script.made
    source.refuse_if(source.constant(observers))
    source.lines.append(f"{outputs} = {source.call(routine.brief_call, *script.numbers)}")
    source.refuse_if(f"{outputs} is None")
    source.lines.append(f"{source.constant(counters)}.kernels_run += 1")
    if any(re.search(rf"\b{results}\b", line) for line in script.ending):
        made = source.call(Results, "{}", listed(script.arrays), "{}", "[]")
        source.lines.append(f"{results} = {made}")
    return source.function("function, args, keywords", script.checks, source.lines + script.ending)


def _join(t: LoopContext, main: LoopRebuilder, exits: list[SideExit]) -> list[UOp]:
    """Bring all ways out to one label. Gives the outputs: each way's, and then its number."""
    builder, label = t.builder, Label()
    builder.emit(last := Jump(TRUE, label))
    ways = [(last, main), *[(x.jump, x.rebuilder) for x in exits]]
    given = [(way, value) for way, (_, x) in enumerate(ways) for value in x.outputs]
    null = t.inputs.null()
    for way, (jump, _) in enumerate(ways):
        for own, value in given:
            blank = null if value.dtype == POINTER else const(0, value.dtype)
            value = builder.value(value) if isinstance(value, Index) else value
            jump.values.append(value if own == way else blank)
        jump.label = label
        jump.values.append(const(way, INT64))
    label.parameters = [builder.temporary(value.dtype) for value in last.values]
    builder.emit(label)
    return list(label.parameters)


def _exit_lines(
    t: LoopContext, main: LoopRebuilder, exits: list[SideExit], copying: float
) -> list[str]:
    """The replay's lines for each side exit, with an estimate of Python's time up to there."""
    (outputs, results), first, lines = main.names, len(main.outputs), list[str]()
    for way, (_, rebuilder, finding, turns) in enumerate(exits, 1):
        each = [(x, _plain_seconds(loop.body, STATEMENT_SECONDS)) for loop, x in turns]
        seconds = "".join([f"({counter} + 0.5) * {cost} + " for counter, cost in each])
        parts = rebuilder.result, t.source.constant(finding), f"{seconds}{-copying}"
        lines.append(f"if {outputs}[-1] == {way}:")
        lines.append(f"  {', '.join(rebuilder.names)} = {outputs}[{first}:], {results}")
        lines += [
            f"  {x}" for x in (*rebuilder.source.lines, f"return {t.source.call(Exit, *parts)}")
        ]
        first += len(rebuilder.outputs)
    return lines


def _require_gain(t: LoopContext, routine: Routine, seconds: float) -> None:
    """Give up if copying lists and random states at each call costs more than the loops save."""
    items = sum(usual(product(array.shape)) for array in t.packed.values())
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
