"""Sends each call of a jitted function to a replay, to the tracer, or to the plain function."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.cache import LRUCache, on_clear
from llgrad.engine.signals import guard_removals
from llgrad.engine.unseen import unseen
from llgrad.frontend import faults
from llgrad.frontend.options import Options
from llgrad.frontend.policy import BRIEF_SECONDS, TIMINGS, Outcome, Policy
from llgrad.frontend.replay import BadIndex, Replay, WrongGuess
from llgrad.frontend.report import Finding, Tally
from llgrad.frontend.run import Run, Stretches, find, keep
from llgrad.frontend.shapes import ShapeLog
from llgrad.frontend.shortcut import Shortcut, shortcut
from llgrad.frontend.source import MISS
from llgrad.frontend.stretch import Failure, entering, home_of
from llgrad.frontend.tiers import trace_stretch
from llgrad.numpy.casts import numpy_error
from llgrad.tensor import Tensor

MAX_SHAPES = 256  # how many sets of shapes, and places after a break, one function keeps traces for

_SLOWER = Finding("the plain function was timed, and is faster")
_TIMING = Finding("the plain function was timed")


@unseen
class Dispatcher:
    """Keeps one function's replays, and decides how each call of it runs."""

    def __init__(self, function: Callable[..., Any], options: Options, users: Any = None) -> None:
        """`users` is the user's function, where `function` is a transform's wrapper around it."""
        users = function if users is None else users
        self.function, self._given, self._home = function, options, home_of(users)
        self.tally = Tally(str(getattr(users, "__qualname__", type(users).__name__)))
        self.clear()
        _dispatchers.add(self)

    def clear(self) -> None:
        self._latest: Replay | None = None
        self._shortcut: Shortcut | None = None
        self._unexamined = 0  # how many calls go straight to the plain function
        self._shapes, self._traced_at = ShapeLog(), 0  # the count of calls at the latest trace
        self._options = replace(self._given, seen={}, shapes=self._shapes, repeats={})
        self._options.faults = self.tally.faults
        self._stretches: Stretches = LRUCache(MAX_SHAPES)
        self._choices = LRUCache[Hashable, Policy](MAX_SHAPES)

    def copy_options(self) -> Options:
        """The options for a trace, such as `explain`'s, that must not affect later calls."""
        seen = {key: x.copy() if type(x) is set else x for key, x in self._options.seen.items()}
        return replace(self._options, seen=seen, repeats={}, faults=None)

    def call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make one call. The cheapest ways come first: the shortcut, and the latest replay."""
        if quick := self._shortcut:
            if (result := quick(self.function, args, keywords)) is not MISS:
                self.tally.replayed += 1
                return result
            self._shortcut = None
        replay = self._latest
        if replay and (found := replay.guard(self.function, args, keywords)) is not MISS:
            if replay.shortcut is ...:  # the replay has now matched twice in a row
                replay.shortcut = faults.attempt(partial(shortcut, replay), self._options)
            self._shortcut = replay.shortcut
        elif self._unexamined > 0:
            self._unexamined -= 1
            self.tally.plain += 1
            return self.function(*args, **keywords)
        else:
            replay, found = self._find(args, keywords)
            if replay is None or replay.may_pause or not replay.is_trusted:
                return self._choose(args, keywords, replay, found)
            if replay.usage:  # as `_latest`, it would hide the replays for exact shapes
                return self._call_sized(args, keywords, replay, found)
            if replay.counts:
                return self._compiled(args, keywords, replay, found)[1]
            self._latest = replay
        try:
            result = replay.run(*found)
        except (BadIndex, WrongGuess) as error:
            again = self._after(error)
            if replay.loops:  # a routine may fail on every call, after doing most of its work
                self._latest, replay.is_trusted = None, False
        else:
            self.tally.replayed += 1
            return result
        return again(args, keywords)

    def _find(self, args: Any, keywords: Any, counts: bool = False) -> tuple[Any, Any]:
        """A kept replay whose guard passes, and the arguments for its `run`. Else two Nones."""
        for key in _keys(args, keywords):
            replay, found = find(
                self._stretches.get(key) or [], (self.function, args, keywords), counts
            )
            if replay is not None:
                return replay, found
        return None, None

    def _call_sized(self, args: Any, keywords: Any, replay: Replay, found: Any) -> Any:
        """Run a replay with run-time extents, or trace these shapes exactly if they are common."""
        assert replay.usage is not None
        if replay.usage.is_due(shapes := replay.usage.shapes(found[2])):
            return self._compiled(args, keywords, None, None, is_exact=True)[1]
        start, result = perf_counter(), self._compiled(args, keywords, replay, found)[1]
        replay.usage.note(shapes, perf_counter() - start)
        return result

    def _choose(self, args: Any, keywords: Any, replay: Replay | None, found: Any) -> Any:
        """Make a call compiled or plain, whichever the policy picks, and time it."""
        options, size = self._options, _magnitudes(args, keywords)
        if (choice := self._choices.get(size)) is None:
            choice = self._choices[size] = Policy()
        keys, is_futile = _keys(args, keywords), choice.outcome is Outcome.NOTHING
        is_known = replay or keys.exact in self._stretches or keys.any_ints in self._stretches
        shapes = None if is_known else keys
        is_asked = (
            bool(options.device or options.compile_options or options.is_forced) and not is_futile
        )
        is_forced = options.is_strict or options.needs_graph or is_asked
        start = perf_counter()
        is_untried = replay is not None and not replay.may_pause and replay.timings < TIMINGS
        if not (is_forced or is_untried or choice.compiles(shapes, self.tally.replayed)):
            finding = None if is_futile else _SLOWER if choice.has_compared else _TIMING
            result = self._plain(args, keywords, finding)
            unexamined = choice.note_plain(perf_counter() - start, bool(replay and replay.is_lone))
            self._unexamined = 0 if self._latest else unexamined
            return result
        outcome, result = self._compiled(args, keywords, replay, found)
        choice.note_compiled(seconds := perf_counter() - start, outcome, replay is not None)
        if replay is not None:
            replay.timings += 1
            is_brief = seconds < BRIEF_SECONDS and not (replay.counts or replay.is_lone)
            estimate = (replay.lone_seconds or 0) if replay.is_lone else replay.plain_seconds
            is_better = is_brief or choice.vouches_for(seconds, estimate)
            replay.is_trusted = is_forced or is_better
        return result

    def _compiled(
        self, args: Any, keywords: Any, replay: Replay | None, found: Any, is_exact: bool = False
    ) -> tuple[Outcome, Any]:
        """Run `replay`, or trace the call if that is None. Also says how much was compiled."""
        tally, is_traced = self.tally, replay is None
        again: Callable[..., Any]
        try:
            if replay is not None and replay.counts:
                replay, found = self._find(args, keywords, counts=True)
                is_traced = replay is None
            if replay is None:
                replay, found = self._trace(args, keywords, is_exact)
            if replay.may_pause:
                return self._in_parts(replay, found, is_traced)
            result = replay.run(*found)
        except Failure as failure:
            outcome, again = Outcome.NOTHING, partial(self._fall_back, *failure.args)
            is_check = isinstance(failure.__cause__, IndexError | np.linalg.LinAlgError)
            if is_check and self._options.needs_graph:  # it failed where a long trace was cut
                again = self._after_check(failure)
        except (BadIndex, WrongGuess) as error:
            outcome, again = Outcome.PARTS, self._after(error)
        else:
            tally.note_whole(is_traced)
            outcome = Outcome.PARTS if replay.counts else Outcome.WHOLE  # each count ends a part
            return Outcome.TENSORS if replay.has_tensors else outcome, result
        return outcome, again(args, keywords)

    def _trace(self, args: Any, keywords: Any, is_exact: bool) -> tuple[Replay, Any]:
        self.tally.traces += 1
        self._shapes.calls_repeat = self.tally.calls > self._traced_at + 1
        self._traced_at = self.tally.calls
        start = partial(entering, self.function, args, keywords)
        options, began = (
            replace(self._options, shapes=None) if is_exact else self._options,
            perf_counter(),
        )
        replay, found, obstacle, error, _ = trace_stretch(start, options, self._home)
        if replay.usage:
            replay.usage.trace_seconds = perf_counter() - began
        self.tally.kernels, self.tally.loops = replay.kernels, replay.loops
        self.tally.written_out = replay.written_out
        if error is not None:
            replay.run(*found)
            raise _with_cause(error, replay.written_out)
        if obstacle is None:
            keep(self._stretches, _keys(args, keywords).of(replay), replay)
        return replay, found

    def _in_parts(self, first: Replay, found: Any, is_traced: bool) -> tuple[Outcome, Any]:
        """Make a call whose first replay may end at a break."""
        tally, run = self.tally, Run(self._stretches, self._options, self._home)
        try:
            result = _realized(run.finish(first, found))
        finally:
            tally.traces += run.traces
            if is_traced or run.traces:
                tally.kernels, tally.loops = run.kernels, tuple(run.loops)
            if run.breaks:  # there are none if the first replay failed a check
                tally.note("parts" if run.kernels else "plain", run.breaks, run.failure)
        if not run.breaks:  # the routine took no side exit
            tally.note_whole(is_traced)
        return Outcome.PARTS if run.kernels and not run.has_lost else Outcome.NOTHING, result

    def _plain(self, args: Any, keywords: Any, finding: Finding | None = None) -> Any:
        self.tally.note("plain", fallback=finding)
        return _realized(self.function(*args, **keywords))

    def _after(self, error: BadIndex | WrongGuess) -> Callable[..., Any]:
        """The way to make a call again, after its replay has failed a check and changed nothing."""
        if isinstance(error, WrongGuess):
            options = replace(self._options, may_guess=False)
            self.clear()
            self._options = replace(options, shapes=self._shapes)
            return self.call
        if self._options.needs_graph and error.args:  # a routine failed, under a derivative
            return partial(self._write_out, error.args[0])
        if self._options.needs_graph:
            return self._after_check(error)
        # The plain function makes the earlier writes, and raises the user's own error.
        return partial(self._plain, finding=error.args[0] if error.args else None)

    def _after_check(self, error: Exception) -> Callable[..., Any]:
        """Raise the error of a check that failed in a derivative's graph, or give a way to."""
        own = numpy_error(error.__cause__ or error)
        if self._given.reads_checks or not isinstance(own, np.linalg.LinAlgError):
            raise own from None
        return self._raising_at_once.call  # so that the function's own `except` sees the error

    def _write_out(self, finding: Finding, args: Any, keywords: Any) -> Any:
        """Make a derivative's call with its loops unrolled, since their routine failed a check."""
        try:
            return self._written_out.call(args, keywords)
        except RuntimeError as error:
            _with_cause(error, finding)
            raise

    @cached_property
    def _written_out(self) -> "Dispatcher":
        return self._variant(may_loop=False)

    @cached_property
    def _raising_at_once(self) -> "Dispatcher":
        return self._variant(may_loop=False, reads_checks=True)

    def _variant(self, **changes: Any) -> "Dispatcher":
        other = Dispatcher(self.function, replace(self._given, **changes))
        other._home, other.tally = self._home, self.tally
        return other

    def _fall_back(self, finding: Finding, has_raised: bool, args: Any, keywords: Any) -> Any:
        """Make a call that can't be compiled: run the plain function, or raise under `strict`."""
        options = self._options
        if options.needs_graph:
            raise RuntimeError(f"can't differentiate this function: {finding}")
        refusal = f"{self.tally.name} can't be compiled as a whole: {finding}"
        if options.is_strict and not has_raised:
            raise RuntimeError(refusal)
        result = self._plain(args, keywords, None if has_raised else finding)
        if has_raised:  # the plain function didn't raise, so the error was the tracer's
            self.tally.note_fallback(finding)
            if options.is_strict:
                raise RuntimeError(refusal)
        return result


def _with_cause(error: BaseException, finding: Finding | None) -> BaseException:
    """Add a note on why a loop was unrolled.

    A graph refuses some things that a routine takes, such as `math.exp`, so that is often the real
    cause of the error.
    """
    if finding is not None and type(error) is RuntimeError:
        error.add_note(f"Its loop is written out, because: {finding}")
    return error


class _Keys(NamedTuple):
    """The keys under which a call's replay may be kept, from the most specific to the least."""

    exact: Hashable  # the arguments' shapes, and the values of the ints
    any_ints: Hashable  # the shapes alone
    any_shapes: Hashable = None

    def of(self, replay: Replay) -> Hashable:
        if replay.takes_shapes:
            return self.any_shapes
        return self.any_ints if replay.takes_ints else self.exact


def _keys(args: tuple[Any, ...], keywords: dict[str, Any]) -> _Keys:
    given = (*args, *keywords.values())
    shapes = tuple([x.shape if type(x) is np.ndarray else _extents(x) for x in given])
    return _Keys((shapes, *[x for x in given if type(x) is int]), shapes)


def _extents(value: Any) -> Any:
    return value._extents if type(value) is Tensor else None


def _magnitudes(args: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    """The rough sizes of the arguments. Calls with the same ones share a policy."""
    return tuple([_magnitude(x) for x in (*args, *keywords.values())])


def _magnitude(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray or kind is Tensor:
        return (value.size if kind is np.ndarray else value.numel()).bit_length(), value.dtype
    return value.bit_length() // 4 if kind is int else value if kind is bool else kind


def _realized(result: Any) -> Any:
    """Compute the tensors in a result. A jitted call always does, even if it ran plain."""
    items = result.values() if type(result) is dict else result
    items = items if type(result) in (tuple, list, dict) else [result]
    if tensors := [x for x in items if type(x) is Tensor]:
        Tensor.realize(*tensors)
    return result


def _clear() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.clear()


_dispatchers: weakref.WeakSet[Dispatcher] = guard_removals(weakref.WeakSet())
on_clear(_clear)
