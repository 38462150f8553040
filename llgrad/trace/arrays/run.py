"""One run of a NumPy function's Python on Arrays, and the replay that is made of it."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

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
from llgrad.trace.arrays.recorder import GUESSED_ELEMENTS, Abandoned, ArrayRecorder
from llgrad.trace.arrays.replay import ArrayReplay, Ending, Guess
from llgrad.trace.arrays.restore import arrays_in, restore
from llgrad.trace.arrays.spans import Span, guard_layouts, guard_sharing
from llgrad.trace.floats import Tape, play
from llgrad.trace.guard import Script
from llgrad.trace.recorder import Unreplayable
from llgrad.trace.report import Finding
from llgrad.trace.results import Builder


class Options(NamedTuple):
    device: str | None
    is_strict: bool  # whether the first obstacle ends the call
    needs_graph: bool  # whether NumPy can't take over, as under `grad`
    recipe: Recipe | None
    wrong_guesses: list[bool]  # not empty once a replay has met one


def raises_on_float_errors() -> bool:
    return not {"raise", "call", "log"}.isdisjoint(np.geterr().values())


def _error_state() -> Callable[[], Any]:
    """What tells NumPy's error states apart. Its own variable is twenty times faster to read."""
    variable = getattr(np._core.umath, "_extobj_contextvar", None)  # type: ignore[attr-defined]
    return np.geterr if variable is None else variable.get


class Run:
    """`call` raises `Abandoned` if nothing came of it."""

    def __init__(self, reach: ArrayReach, options: Options) -> None:
        self.reach, self.options = reach, options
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

    def call(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = [*args, *keywords.values()]
        tape = ArrayTape([x for x in given if type(x) in FLOATS])
        trace = self.trace = self._recorder(tape)
        trace.is_strict, trace.needs_graph = self.options.is_strict, self.options.needs_graph
        # A strict function would raise only at some later call, when a guess fails.
        trace.may_guess = trace.device.name == Device.CPU and not (
            self.options.is_strict or self.options.wrong_guesses
        )
        trace.tables = trace.caller.tables(given, GUESSED_ELEMENTS)
        trace.program.recipe, mirror = self.options.recipe, None
        try:
            with (
                traced_by(trace),
                intercepted(trace.on_escape, trace.device, trace.pace.count_sort),
                recording(True),
            ):
                mirror = Mirror(self.reach, trace.caller.lift())
                try:
                    floats = map(tape.stand_in, range(len(tape.values)))
                    given = [next(floats) if type(x) in FLOATS else mirror.of(x) for x in given]
                    function = mirror.reflect(function)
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
        if raises_on_float_errors() and not self.options.needs_graph:
            reason = "NumPy is set to raise floating-point errors"
        if reason is None:
            device = Device.default if self.options.device is None else Device[self.options.device]
            try:
                return ArrayRecorder(self.reach.arrays, tape, device, sys._getframe(1))
            except Unreplayable as error:
                reason = str(error)
        if self.options.needs_graph:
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
        if not trace.is_dissolved and (reason := trace.caller.unfollowed_change()):
            trace.give_up(reason)
        changes = mirror.changes()
        found = {} if trace.is_dissolved else arrays_in(mirror, result, changes)
        if trace.is_dissolved:
            return restore(mirror, result, changes, {})
        outcome, build = Outcome(mirror, self.reach, found), None
        try:
            if trace.program.is_recording:
                build = outcome.builder(result, changes, trace.device)
        except Unreplayable as error:
            trace.refuse(str(error))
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
        guard_sharing(source, names, trace.caller.spans, written, exposed)
        for place, value in trace.settings.items():
            source.require_same(source.let(f"getattr(*{source.constant(place)})"), value)
        if any(isinstance(step, Guess) for step in program.segments):
            source.refuse_if(source.constant(self.options.wrong_guesses))
        if not self.options.needs_graph:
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
            trace.caller.spans,
            registers,
            program.segments,
            ending,
            build,
            len(fetched),
        )
