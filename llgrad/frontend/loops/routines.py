"""The tier that compiles a stretch as a routine, and keeps what each attempt has learned."""

from typing import Any

from llgrad.frontend.compile import Compiled
from llgrad.frontend.loops.core.absences import Absence
from llgrad.frontend.loops.core.context import Lessons
from llgrad.frontend.loops.core.values import Limit
from llgrad.frontend.loops.numpy.operands import LoopRecorder
from llgrad.frontend.loops.replay import compile_routine
from llgrad.frontend.loops.tracer import LoopTracer
from llgrad.frontend.options import Options
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import FORMATTING, Break, Restart
from llgrad.frontend.stretch import Failure, Tier, is_in_loop
from llgrad.lower.control.routine import Jump, Loop, walk


class Routines(Tier):
    max_tries = 40  # each list may take a few

    def __init__(self, options: Options, home: str) -> None:
        super().__init__(options, home)
        self._lessons = Lessons()
        self.is_limited = False  # whether it has stopped where a graph might go on
        self._is_text = False  # whether at the text of a number, which is no reason to specialize

    @property
    def has_met_loop(self) -> bool:
        return bool(self._lessons.loops)

    def make_exact(self) -> None:
        super().make_exact()
        self._lessons, self.is_limited = Lessons(is_exact=True), False

    def new_tracer(self) -> LoopTracer:
        self._is_text = False
        return LoopTracer(LoopRecorder(self.options), self.home, self._lessons)

    def has_sizes(self, t: Any) -> bool:
        return self._lessons.has_sizes and not self._is_text

    def note_break(self, t: Any, stop: Break) -> None:
        if type(stop) is Absence:
            self._lessons.has_absences = True
            self._lessons.loops.clear()
            raise Restart
        t.note_break()
        self._is_text = stop.reason == FORMATTING
        self.is_limited |= isinstance(stop, Limit) or is_in_loop(t.machine.frames)

    def compile(self, t: Any, result: Any, settings: tuple[bool, Any, Any]) -> Compiled:
        """Compile the trace. Raises `Failure` unless it has a loop, or stops just before one."""
        statements = list(walk(t.builder.body))
        has_loop = any(isinstance(x, Loop) and x.place for x in statements)
        has_loop |= self.has_met_loop and any(isinstance(x, Jump) for x in statements)
        is_asked = self.options.is_strict or self.options.needs_routine
        is_before_loop = self._lessons.has_loops or (self.is_limited and not self.has_met_loop)
        if not (has_loop or is_before_loop or is_asked):
            raise Failure(self.where or Finding("its items don't come from a range or an array"))
        for obligation in t.obligations:
            obligation(t.builder.body)
        return compile_routine(t, result, settings, t.machine.exits.found)
