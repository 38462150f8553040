"""The tries at tracing one stretch as a routine."""

from typing import Any

from llgrad.frontend.compile import Compiled
from llgrad.frontend.graph.recorder import Options
from llgrad.frontend.loops.context import Lessons
from llgrad.frontend.loops.operands import LoopRecorder
from llgrad.frontend.loops.replay import compile_routine
from llgrad.frontend.loops.tracer import LoopTracer
from llgrad.frontend.loops.values import Limit
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import Break
from llgrad.frontend.stretch import Failure, Tier, is_in_loop
from llgrad.lower.control.routine import Jump, Loop, walk


class Routines(Tier):
    max_tries = 40  # each list may take a few
    is_optional = True

    def __init__(self, options: Options, home: str, is_exact: bool = False) -> None:
        """With `is_exact`, its ints and extents are all constants."""
        super().__init__(options, home)
        self._lessons, self._is_limited = Lessons(is_exact=is_exact), False
        self.is_useful = False  # whether it has a loop, or stops before one that has
        self.prefers_graph = False

    @property
    def is_complete(self) -> bool:
        """Whether a graph could do no better."""
        return self.is_useful and not (self._is_limited or self.prefers_graph)

    @property
    def has_met_loop(self) -> bool:
        return bool(self._lessons.loops)

    @property
    def has_sizes(self) -> bool:
        return self._lessons.has_sizes

    def new_tracer(self) -> LoopTracer:
        return LoopTracer(LoopRecorder(self.options), self.home, self._lessons)

    def note_break(self, t: Any, stop: Break) -> None:
        t.note_break()
        self._is_limited |= isinstance(stop, Limit) or is_in_loop(t.machine.frames)

    def compile(self, t: Any, result: Any, settings: tuple[bool, Any]) -> Compiled:
        statements = list(walk(t.builder.body))
        has_loop = any(isinstance(x, Loop) and x.place for x in statements)
        has_loop |= self.has_met_loop and any(isinstance(x, Jump) for x in statements)
        self.is_useful = has_loop or self._lessons.has_loops or self.options.is_strict
        self.prefers_graph = t.prefers_graph
        if not self.is_useful:
            raise Failure(self.where or Finding("its items don't come from a range or an array"))
        return compile_routine(t, result, settings)
