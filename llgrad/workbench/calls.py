"""A call as `jit` would see it, and whether that would become kernels or a routine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, NoReturn

from llgrad.engine.cell import this_thread
from llgrad.frontend.jit import Jitted, dispatcher_of
from llgrad.frontend.options import Options
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import Break, NeedsRoutine
from llgrad.frontend.stretch import Failure, Graphs, Start, entering, home_of, trace_as
from llgrad.frontend.tiers import may_loop
from llgrad.frontend.tracer.context import finding_at
from llgrad.frontend.tracer.tracer import Tracer


class JitCall(NamedTuple):
    """What the tracer needs in order to trace one call."""

    start: Start
    options: Options
    home: str


def call_of(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> JitCall:
    """Describe a call.

    A jitted function contributes its options, and the sizes that it has seen change.
    """
    if not callable(function):
        raise TypeError(f"the first argument must be a function, not {type(function).__name__}")
    if this_thread.trace:
        raise RuntimeError("explain and export can't be used inside a jitted function")
    if type(function) is MethodType and isinstance(function.__func__, Jitted):
        args, function = (function.__self__, *args), function.__func__
    options = Options()
    if issubclass(type(function), Jitted):
        dispatcher = dispatcher_of(function)  # type: ignore[arg-type]
        function, options = dispatcher.function, dispatcher.copy_options()
    start = partial(entering, function, tuple(args), dict(keywords))
    return JitCall(start, options, home_of(function))


class Forecast(NamedTuple):
    """How `jit` would compile a call."""

    needs_routine: bool = False  # whether `jit` would try one
    pause: Finding | None = None  # if not, the break at which its first stretch would end


class _Known(BaseException):
    """Ends a trace before anything is compiled. Its argument is a `Forecast`."""


class _Probe(Graphs):
    """A tier that traces a graph only to make a `Forecast`."""

    def note_break(self, t: Tracer, stop: Break) -> None:
        super().note_break(t, stop)
        raise _Known(Forecast(pause=finding_at(t.machine.frames, stop.reason)))

    def compile(self, t: Tracer, result: Any, settings: tuple[bool, Any, Any]) -> NoReturn:
        raise _Known(Forecast())


def forecast(call: JitCall) -> Forecast:
    """Trace a graph as far as `jit` would before it turned to a routine."""
    try:
        if may_loop(call.options):
            trace_as(_Probe(replace(call.options), call.home, may_yield=True), call.start)
    except NeedsRoutine:
        return Forecast(needs_routine=True)
    except _Known as known:
        return known.args[0]  # type: ignore[no-any-return]
    except Failure:
        pass
    return Forecast()
