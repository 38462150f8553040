"""Calls of a NumPy function: replayed, traced, or left to NumPy."""

import sys
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llgrad.engine.cache import LRUCache
from llgrad.engine.cell import traced_by
from llgrad.engine.device import Device
from llgrad.engine.recipe import Recipe
from llgrad.numpy.base import Array
from llgrad.numpy.hooks import intercepted
from llgrad.tensor.modes import recording
from llgrad.trace.arrays.mirror import Mirror
from llgrad.trace.arrays.numbers import FLOATS, ArrayTape
from llgrad.trace.arrays.outcome import Outcome
from llgrad.trace.arrays.reach import ArrayReach
from llgrad.trace.arrays.recorder import Abandoned, ArrayRecorder
from llgrad.trace.arrays.replay import ArrayReplay, BadIndex, Ending
from llgrad.trace.arrays.restore import arrays_in, restore
from llgrad.trace.arrays.spans import Span, guard_layouts, guard_sharing
from llgrad.trace.floats import Tape, play
from llgrad.trace.guard import Script
from llgrad.trace.recorder import Unreplayable
from llgrad.trace.report import Finding, Report
from llgrad.trace.results import Builder

# How many shapes of arguments one function keeps traces for, and how many traces for each.
MAX_SHAPES, TRACES_PER_SHAPE = 256, 16
# After this many traces in a row that were never replayed, calls on small arrays run in NumPy.
# One in `RETRY_PERIOD` is still traced, in case the function has settled.
PATIENCE, RETRY_PERIOD = 5, 256
# A call that can't be replayed, and works on so many elements that its time shows, gets fewer.
LONG_CALL_ELEMENTS, LONG_CALL_PATIENCE = 5_000_000, 2


@dataclass
class _Experience:
    """How tracing has gone for arguments of about one size."""

    misses: int = 0
    patience: int = PATIENCE
    pays: bool = True  # whether a trace beats NumPy even if it is never replayed
    is_defeated: bool = False
    can_replay: bool = False
    latest: ArrayReplay | None = None

    def advises_numpy(self, is_second_sighting: bool) -> bool:
        if self.latest is not None and self.latest.is_used:
            self.misses, self.latest = 0, None
        self.misses += 1
        if self.is_defeated or self.pays or (is_second_sighting and self.can_replay):
            return self.is_defeated
        return self.misses >= self.patience and self.misses % RETRY_PERIOD != 0


@dataclass
class ArrayTraces:
    """The traces of one function."""

    function: Callable[..., Any]
    report: Report
    device: str | None = None
    is_strict: bool = False
    needs_graph: bool = False
    recipe: Recipe | None = None
    _replays: LRUCache[Hashable, list[ArrayReplay]] = field(
        default_factory=lambda: LRUCache(MAX_SHAPES)
    )
    _experience: LRUCache[Hashable, _Experience] = field(
        default_factory=lambda: LRUCache(MAX_SHAPES)
    )

    def find(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[ArrayReplay, Any] | None:
        for replay in self._replays.get(_shapes(args, keywords)) or ():
            if found := replay.guard(self.function, args, keywords):
                replay.is_used = True
                return replay, found
        return None

    def after_bad_index(self, error: BadIndex, args: Any, keywords: Any) -> Any:
        """NumPy raises its own error, once it has made the writes that come before."""
        if self.needs_graph:
            raise error.__cause__ or error
        return self.function(*args, **keywords)

    def prefers_numpy(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        experience = self._experience.get(_magnitudes(args, keywords))
        if experience is None or self.is_strict or self.needs_graph:
            return False
        shapes = _shapes(args, keywords)
        is_second_sighting = self._replays.get(shapes) == []
        if numpy := experience.advises_numpy(is_second_sighting):
            if shapes not in self._replays and experience.can_replay:
                self._replays[shapes] = []
            self.report.note_numpy(None if experience.is_defeated else _TOO_SMALL)
        return numpy

    def trace(self, reach: ArrayReach, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        size = _magnitudes(args, keywords)
        if (experience := self._experience.get(size)) is None:
            experience = self._experience[size] = _Experience()
        call = _Call(self, reach)
        try:
            return call.run(args, keywords)
        except Abandoned:
            pass
        finally:
            self._learn(call, experience, _shapes(args, keywords))
        if self.is_strict and (findings := call.findings):
            raise self._refusal(findings[0])
        self.report.note_numpy(None)
        result = self.function(*args, **keywords)
        if call.failure is not None:  # NumPy had no such trouble
            if self.is_strict:
                raise self._refusal(call.failure)
            experience.is_defeated = True
            self.report.note_numpy(call.failure, calls=0)
        return result

    def _refusal(self, finding: Finding) -> RuntimeError:
        return RuntimeError(f"{self.report.name} can't be compiled as a whole: {finding}")

    def _learn(self, call: "_Call", experience: _Experience, shapes: Hashable) -> None:
        trace, defeat = call.trace, call.defeat
        if defeat is not None:
            experience.is_defeated = not raises_on_float_errors()
            if defeat.is_hopeless and not self.report.has(defeat.reason) and not self.is_strict:
                message = f"llgrad runs {self.report.name} in NumPy, because {defeat.reason}"
                warnings.warn_explicit(message, RuntimeWarning, defeat.file or "?", defeat.line)
            self.report.note_numpy(defeat, calls=0)
        if trace is None or trace.is_abandoned:
            return
        experience.pays = trace.pace.pays_without_replay(
            trace.program.runs + 1, call.reach.size, trace.program.planned
        )
        experience.latest, experience.can_replay = call.replay, call.replay is not None
        is_long = bool(trace.obstacles) and trace.pace.elements > LONG_CALL_ELEMENTS
        experience.patience = LONG_CALL_PATIENCE if is_long else PATIENCE
        self.report.note_trace(trace.program.kernels, list(trace.obstacles))
        if call.replay is not None:
            others = self._replays.get(shapes) or []
            self._replays[shapes] = [call.replay, *others[: TRACES_PER_SHAPE - 1]]


_TOO_SMALL = Finding("each call would need a trace, and its arrays are too small to repay that")


def _shapes(args: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    return tuple(
        [
            x.shape if isinstance(x, np.ndarray) else x if type(x) is int else None
            for x in (*args, *keywords.values())
        ]
    )


def _magnitudes(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(
        [
            (x.size.bit_length() // 2, x.dtype)
            if isinstance(x, np.ndarray)
            else x.bit_length() // 4
            if type(x) is int
            else x
            if type(x) in (bool, str)
            else type(x)
            for x in (*args, *keywords.values())
        ]
    )


def raises_on_float_errors() -> bool:
    return not {"raise", "call", "log"}.isdisjoint(np.geterr().values())


def _error_state() -> Callable[[], Any]:
    """What tells NumPy's error states apart. Its own variable is twenty times faster to read."""
    variable = getattr(np._core.umath, "_extobj_contextvar", None)  # type: ignore[attr-defined]
    return np.geterr if variable is None else variable.get


class _Call:
    """One run of the function's Python, on Arrays. It raises `Abandoned` if nothing came of it."""

    def __init__(self, traces: ArrayTraces, reach: ArrayReach) -> None:
        self.traces, self.reach = traces, reach
        self.trace: ArrayRecorder | None = None
        self.replay: ArrayReplay | None = None
        self.failure: Finding | None = None  # an exception, which may be the stand-ins' fault
        self._unfit: Finding | None = None

    @property
    def defeat(self) -> Finding | None:
        return self._unfit if self.trace is None else self.trace.defeat

    @property
    def findings(self) -> list[Finding]:
        return [x for x in (*(self.trace.obstacles if self.trace else ()), self.defeat) if x]

    def run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        traces, reach = self.traces, self.reach
        given = [*args, *keywords.values()]
        tape = ArrayTape([x for x in given if type(x) in FLOATS])
        trace = self.trace = self._recorder(tape)
        trace.is_strict, trace.needs_graph = traces.is_strict, traces.needs_graph
        trace.program.recipe, mirror = traces.recipe, None
        try:
            with (
                traced_by(trace),
                intercepted(trace.on_escape, lambda constant: None, trace.device),
                recording(True),
            ):
                trace.lift()
                mirror = Mirror(
                    reach, {id(reach.arrays[at]): x for at, x in trace.stand_ins.items()}
                )
                try:
                    floats = map(tape.stand_in, range(len(tape.values)))
                    given = [next(floats) if type(x) in FLOATS else mirror.of(x) for x in given]
                    function = mirror.reflect(traces.function)
                    result = function(
                        *given[: len(args)], **dict(zip(keywords, given[len(args) :]))
                    )
                    del given
                    return self._finish(trace, mirror, result)
                except BaseException as error:
                    self._unwind(trace, mirror, error)
                    raise
        finally:
            tape.close()
            if mirror is not None and not trace.is_dissolved:
                mirror.release()

    def _recorder(self, tape: Tape) -> ArrayRecorder:
        reason = self.reach.unfit
        if raises_on_float_errors() and not self.traces.needs_graph:
            reason = "NumPy is set to raise floating-point errors"
        if reason is None:
            device = Device.default if self.traces.device is None else Device[self.traces.device]
            try:
                return ArrayRecorder(self.reach.arrays, tape, device, sys._getframe(1))
            except Unreplayable as error:
                reason = str(error)
        if self.traces.needs_graph:
            raise TypeError(f"can't differentiate this function: {reason}")
        self._unfit = Finding(reason)
        raise Abandoned

    def _unwind(self, trace: ArrayRecorder, mirror: Mirror, error: BaseException) -> None:
        """Abandon the call, or else keep what it did before the exception."""
        if trace.is_abandoned:
            raise Abandoned from None
        if isinstance(error, Exception) and not (trace.is_committed or trace.needs_graph):
            self.failure = Finding.of(error)
            trace.is_abandoned = True
            raise Abandoned from None
        trace.is_committed, trace.needs_graph = True, False
        if not trace.is_dissolved:
            trace.dissolve()
        restore(mirror, None, mirror.changes(), {})

    def _finish(self, trace: ArrayRecorder, mirror: Mirror, result: Any) -> Any:
        if trace.is_abandoned:
            raise Abandoned
        if not trace.is_dissolved:
            trace.require_same_arrays()
        changes = mirror.changes()
        found = {} if trace.is_dissolved else arrays_in(mirror, result, changes)
        if trace.is_dissolved:
            return restore(mirror, result, changes, {})
        outcome, build = Outcome(mirror, self.reach, found), None
        try:
            if trace.program.is_recording:
                build = outcome.builder(result, changes, trace.device)
        except Unreplayable as reason:
            trace.refuse(str(reason))
        arrays = {key: x for key, x in found.items() if isinstance(x, Array)}
        ending, hosts, written = trace.conclude(list(arrays.values()))
        if build is not None and trace.program.is_recording:
            self.replay = self._compile(trace, ending, written, build, outcome.fetched)
        return restore(mirror, result, changes, dict(zip(arrays, hosts)))

    def _compile(
        self,
        trace: ArrayRecorder,
        ending: Ending,
        written: list[Span],
        build: Builder,
        fetched: list[str],
    ) -> ArrayReplay:
        reach, program, source = self.reach, trace.program, self.reach.source
        names = [str(reach.variable(array)) for array in reach.arrays]
        exposed = [home.span for home in ending.homes if home.span]
        guard_sharing(source, names, trace.spans, written, exposed)
        for place, value in trace.settings.items():
            source.require_same(source.let(f"getattr(*{source.constant(place)})"), value)
        if not self.traces.needs_graph:
            state = _error_state()
            changed = f"{source.constant(state)}() is not {source.constant(state())}"
            source.refuse_if(f"{changed} and {source.constant(raises_on_float_errors)}()")
        tape = source.let(f"[{', '.join(reach.floats)}]")
        if steps := trace.tape.steps:
            source.refuse_if(f"not {source.constant(play)}({source.constant([*steps])}, {tape})")
        kept = {*[home.register for home in ending.homes], *[at for _, at in ending.stores]}
        registers = program.finish(kept)
        script = Script(source.copy(), names, tape)
        guard_layouts(source, names, reach.arrays)
        guard = Script(source, [*names, *fetched], tape).guard()
        return ArrayReplay(
            guard,
            script,
            trace.device,
            trace.spans,
            registers,
            program.segments,
            ending,
            build,
            len(fetched),
        )
