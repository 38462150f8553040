"""Takes a call from its first break to its end.

After a break, the interpreter runs on real objects until it meets work on arrays. A new stretch
begins there. Signal handlers run only within the program's own calls, and before a stretch changes
anything. So at Ctrl-C the frames agree with what has been done, and `with` blocks exit properly.
"""

import inspect
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from llgrad.engine.cache import LRUCache
from llgrad.engine.signals import Uninterrupted
from llgrad.engine.unseen import unseen
from llgrad.frontend.graph.caller import unfitness
from llgrad.frontend.graph.pacing import MAX_TURNS
from llgrad.frontend.interpreter import primitives
from llgrad.frontend.interpreter.frames import NULL, Frame
from llgrad.frontend.interpreter.machine import NO_KEYWORDS, Machine
from llgrad.frontend.interpreter.native import NEED_THE_FRAME, prepare_call, warn_from
from llgrad.frontend.interpreter.resume import hand_back
from llgrad.frontend.options import Options
from llgrad.frontend.replay import BadIndex, Exit, Replay, WrongGuess
from llgrad.frontend.report import Finding
from llgrad.frontend.source import MISS
from llgrad.frontend.stops import Break, GiveUp, Raised
from llgrad.frontend.stretch import Failure, resuming
from llgrad.frontend.tiers import trace_stretch
from llgrad.frontend.tracer.context import RULES
from llgrad.frontend.tracer.kinds import Origin, origin
from llgrad.frontend.tracer.library import is_numpys
from llgrad.frontend.tracer.tracer import is_entered
from llgrad.tensor.front import Front

# How many traces are kept for one place or one set of shapes. A miss has tried all their guards.
MAX_TRACES = 32
# A call goes back to CPython once it is ALLOWANCE seconds behind the plain function. The others are
# the estimated seconds of a trace, of a replay and of one interpreted instruction.
ALLOWANCE, TRACE, REPLAY, STEP = 0.05, 3e-3, 6e-5, 1.5e-6
VAIN_TRACE = 0.015  # for a trace that may well begin with another vain try at a routine
SIZED_REPLAY = 2e-4  # for a replay with run-time extents, which computes its buffers' sizes

_RESIZES = "it resizes an array"
_METHODS = (MethodType, BuiltinFunctionType)

Stretches = LRUCache[Hashable, list[Replay]]


def find(replays: list[Replay], call: tuple[Any, Any, Any], counts: bool) -> tuple[Any, Any]:
    """The replay whose guard passes, and the guard's result. That replay moves to the front.

    `call` is a function, its arguments and its keywords. With `counts`, a guard may run kernels.
    """
    for replay in replays:
        guard = replay.counted if counts and replay.counts else replay.guard
        if replay.uses > 0 and (found := guard(*call)) is not MISS:
            replay.uses -= 1
            if replay is not replays[0] and replay.uses == math.inf:
                replays[:] = replay, *[other for other in replays if other is not replay]
            return replay, found
    return None, None


def keep(stretches: Stretches, key: Hashable, replay: Replay) -> None:
    """Add a replay. One that has limited uses goes last, so that it hides no other."""
    others = [other for other in stretches.get(key) or () if other.uses > 0][: MAX_TRACES - 1]
    stretches[key] = [replay, *others] if replay.uses == math.inf else [*others, replay]


@unseen
class Run:
    """One call that is compiled in parts.

    Between stretches, it is the interpreter's `Objects`, and makes each operation on real objects.
    """

    catches = False

    def __init__(self, stretches: Stretches, options: Options, home: str) -> None:
        self._stretches, self._options, self._home = stretches, options, home
        self._machine, self._signals = Machine(self, []), Uninterrupted()
        self._loss = 0.0  # seconds lost against the plain function, apart from interpreting
        self._first_step = 0  # the step count of the instruction that broke
        self.kernels = self.traces = 0
        self.breaks: dict[Any, None] = {}
        self.loops: dict[Any, None] = {}
        self.has_lost = False
        self.failure: Finding | None = None

    def finish(self, first: Replay, found: Any) -> Any:
        """Run the first replay, on the arguments `found`, and then the rest of the call."""
        with self._signals:
            return self._finish(first, found)

    def _finish(self, first: Replay, found: Any) -> Any:
        frames, error = self._machine.frames, None
        try:
            result = self._replay(first, found).value
            while frames:
                result = self._advance()
            return result
        except Raised as raised:
            error = raised.error
        except GiveUp as reason:
            frame = frames[-1]
            frame.at = frame.begun
            self.failure = self.failure or Finding(
                reason.reason, frame.code.source.co_filename, frame.line
            )
        except BaseException as raised:  # from a signal's handler, or from the first replay
            error = raised
        finally:
            del self._machine  # it refers back to this object
        try:
            return hand_back(frames, error, self._signals.allow)
        finally:
            del error

    def _advance(self) -> Any:
        """Interpret up to the next stretch, and run that. Returns the call's result, if it ends."""
        machine = self._machine
        self._first_step = machine.steps + 1
        try:
            return machine.run()
        except Break:
            machine.frames[-1].at, machine.stop = machine.frames[-1].begun, None
        if self._is_losing():
            raise GiveUp("it does little work on arrays between its breaks")
        frames = machine.frames
        site = tuple(
            [(x.code, x.at, id(x.scope), *[y is NULL for y in x.slots + x.stack]) for x in frames]
        )
        try:
            replay, found = self._signals.allow(partial(self._stretch_at, site, frames))
            result, _, seconds, _ = self._replay(replay, found)
        except Failure as failure:
            self.failure = failure.args[0]
            raise GiveUp(self.failure.reason) from None
        except BadIndex as error:
            raise GiveUp(
                error.args[0].reason if error.args else "an index is out of range"
            ) from None
        except WrongGuess:
            self._options.may_guess, self._stretches[site] = False, []
            raise GiveUp("a value that it reads from an array has changed") from None
        price = SIZED_REPLAY if replay.usage or replay.counts else REPLAY
        self._loss = max(self._loss + price - seconds, -ALLOWANCE)
        return result

    def _is_losing(self) -> bool:
        self.has_lost = self._loss + STEP * self._machine.steps > ALLOWANCE
        return self.has_lost

    def _stretch_at(self, site: Hashable, frames: list[Frame]) -> tuple[Replay, Any]:
        replay, found = find(self._stretches.get(site) or [], (None, frames, None), counts=True)
        if replay is None:
            self._loss += VAIN_TRACE if self._options.was_too_long else TRACE
            self.traces += 1
            start = partial(resuming, site, frames)
            replay, found, obstacle, *_ = trace_stretch(start, self._options, self._home)
            # Keep them alive: their ids are in the key.
            replay.script.source.constant([x.scope for x in frames])
            if obstacle is None:
                keep(self._stretches, site, replay)
        return replay, found

    def _replay(self, replay: Replay, found: Any) -> Exit:
        """Run a replay, and set the frames to those at its end.

        If none is left, `value` is the result.
        """
        cells, arrays, numbers, objects, *done = found
        done = done or [self._signals.allow(partial(replay.begin, arrays, numbers))]
        result = replay.run(cells, arrays, numbers, objects, *done)
        # Free them now, since the call may go on for long.
        for values in (cells, arrays, objects, *done):
            values.clear()
        self.kernels += replay.kernels
        self.loops.update(dict.fromkeys(replay.loops))
        end: Exit = result if replay.has_exits else Exit(result, replay.pause, replay.plain_seconds)
        self._machine.frames[:] = end.value if end.pause else ()
        if end.pause:
            self.breaks[end.pause], end = None, end._replace(value=None)
        if end.error is not None:
            raise Raised(end.error)
        return end

    def repeat(self) -> None:
        machine = self._machine
        if self._is_losing():
            machine.stop = machine.steps + 1, GiveUp("it is a long loop with little work on arrays")
        elif (machine.frames[-1].code, machine.frames[-1].at) in self._options.resumed_loops:
            machine.stop = machine.steps + 1, Break("")

    def call(
        self,
        function: Any,
        args: Sequence[Any],
        keywords: Mapping[str, Any] = NO_KEYWORDS,
        tail: bool = False,
    ) -> Any:
        machine = self._machine
        if id(function) in NEED_THE_FRAME and (not args or function in (eval, exec)):
            raise GiveUp(f"it calls {function.__name__}")
        name = getattr(function, "__name__", "") if type(function) in _METHODS else ""
        # Which checks reference counts.
        if name == "resize" and type(function.__self__) is np.ndarray:
            raise GiveUp(_RESIZES)
        if function is getattr and type(args[0]) is np.ndarray and not tail and args[1] == "resize":
            machine.frames[-1].unload()  # CPython may load it without taking a reference
            raise GiveUp(_RESIZES)
        # No handler covers the call that leaves a `with` block, so nothing may stop before it.
        is_exit = name == "__exit__"
        may_begin = machine.steps != self._first_step and not is_exit
        if may_begin and self._is_worth_tracing(function, args, tail):
            raise Break("")
        try:
            if function is primitives.load_global and args[1] in args[0]:
                return args[0][args[1]]
            if function is warnings.warn:
                function = partial(warn_from, machine.frames)
            call = prepare_call(machine.frames[-1], function, args, keywords, tail)
            return self._signals.allow(call, at_once=tail and not is_exit)
        except BaseException as error:
            if not tail and primitives.is_misuse(error, function, args):
                raise GiveUp("it raises an exception") from None
            raise Raised(error) from None

    def _is_worth_tracing(self, function: Any, args: Sequence[Any], tail: bool) -> bool:
        """Whether a new stretch should begin at this call, since it starts work on arrays."""
        if function is range or function is iter:  # a loop is about to begin
            return any(_is_array(x) or (type(x) is int and x > MAX_TURNS) for x in args)
        if function is enumerate or function is zip:
            return any(map(_is_array, args))
        if not tail:
            return getattr(function, "__module__", None) == "_operator" and any(
                map(_is_array, args)
            )
        kind = type(function)
        if kind is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        elif kind is BuiltinFunctionType:
            args = (function.__self__, *args)
            return _is_array(function.__self__) or (
                id(function) in RULES and any(map(_is_array, args))
            )
        elif kind is not FunctionType and not is_numpys(function):
            function = inspect.getattr_static(kind, "__call__", None)
        if type(function) is not FunctionType:
            return is_numpys(function) and not any(
                isinstance(x, np.ndarray) and unfitness(x) for x in args
            )
        scope = function.__globals__.get("__name__")
        if origin(scope) is Origin.NUMPY or is_numpys(function):
            return is_numpys(function)
        is_own = origin(scope) is Origin.GRAPH or is_entered(function, self._home, args)
        return is_own and not str(scope).startswith("llgrad.frontend")


def _is_array(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, Front) or (kind is np.ndarray and not unfitness(value))
