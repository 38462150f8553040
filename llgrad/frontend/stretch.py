"""Traces one stretch of a call: from its start or from a break, to the next break or its end."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from llgrad.engine.cell import traced_by
from llgrad.engine.device import Device
from llgrad.engine.signals import wrap_handlers
from llgrad.frontend.compile import Compiled, compile_trace
from llgrad.frontend.graph.recorder import Options, Recorder
from llgrad.frontend.interpreter.frames import NULL, Frame, Unread, drop_dead_arrays
from llgrad.frontend.interpreter.machine import Machine
from llgrad.frontend.interpreter.native import with_traceback
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import Break, GiveUp, OfTensors, Raised, Restart, StopEarlier
from llgrad.frontend.tracer.attributes import set_settings, settings
from llgrad.frontend.tracer.kinds import Origin, origin, package_of
from llgrad.frontend.tracer.tracer import Tracer
from llgrad.frontend.transformed import unwrapped
from llgrad.numpy.casts import numpy_error
from llgrad.numpy.hooks import intercepted
from llgrad.tensor.generator import state_cell

MAX_RESTARTS = 8
BACK_OFF = 32  # how much longer a trace that stops short lasts than the one before it

# Sets a tracer's machine going. Gives the result, if that needs no frame.
Start = Callable[[Tracer], Any]
_RESTARTS = Finding("it writes to arrays that overlap, or its trace keeps starting again")
T = TypeVar("T")


class Failure(Exception):
    """A stretch can't be compiled. Nothing has changed."""

    def __init__(self, finding: Finding, has_raised: bool = False) -> None:
        """`has_raised` is whether the reason is an exception, which may be the program's own."""
        super().__init__(finding, has_raised)


def home_of(function: Any) -> str:
    """The package of the user's own function."""
    inner = unwrapped(function)
    return package_of(getattr(inner, "__globals__", {"__name__": type(inner).__module__}))


def entering(
    function: Any,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    t: Tracer,
    takes_floats: bool = True,
) -> Any:
    source, heap = t.source, t.heap
    names = source.unpack("args", len(args))
    if keywords:
        source.refuse_if(f"[*keywords] != {source.constant([*keywords])}")
        names += source.unpack("keywords.values()", len(keywords))
    else:
        source.refuse_if("keywords")
    given = zip(names, [*range(len(args)), *keywords], [*args, *keywords.values()])
    values = [heap.read(name, value, ("argument", at), takes_floats) for name, at, value in given]
    t.recorder.arguments.update(map(id, values))
    function = heap.root(function)
    result = t.call(function, values[: len(args)], dict(zip(keywords, values[len(args) :])), True)
    if type(result) is Frame:
        t.machine.frames.append(result)
    return result


def resuming(site: Hashable, frames: list[Frame], t: Tracer) -> None:
    """The guard gets the frames as its `args`."""
    known: dict[str, Any] = {}

    def read(expression: str, value: Any) -> Any:
        if expression not in known:
            known[expression] = t.heap.read(expression, value, (site, expression))
            t.recorder.arguments.add(id(value))
        return known[expression]

    def wrapped(expression: str, values: list[Any]) -> list[Any]:
        return [
            x if x is NULL else Unread(read, f"{expression}[{at}]", x)
            for at, x in enumerate(values)
        ]

    for at, frame in enumerate(frames):
        slots, stack = (
            wrapped(f"args[{at}].slots", frame.slots),
            wrapped(f"args[{at}].stack", frame.stack),
        )
        t.machine.frames.append(Frame(frame.code, frame.scope, slots, stack, frame.at, frame.begun))


def tracing(recorder: Recorder, home: str, body: Callable[[Tracer], T]) -> T:
    """Run `body` on a new tracer. A context manager could be interrupted before it cleans up.

    Afterwards the trace holds nothing, so that a replay can overwrite what it read.
    """
    state_cell(Device.default)  # or the first draw would make it, as the trace's own
    t, interrupts = Tracer(recorder, home), list[BaseException]()
    is_droppable = not recorder.options.needs_graph
    undo = wrap_handlers(partial(_noting, interrupts))
    try:
        with traced_by(recorder), intercepted(recorder.on_host_call, recorder.program.device):
            return body(t)
    finally:
        if t.settings is not None:
            set_settings(*t.settings)
        for front, cell, view in t.heap.fronts:
            front._cell, front._view = cell, view
        for part in (t.machine, t.heap, t, recorder):
            vars(part).clear()
        undo()
        if interrupts and is_droppable:  # the tracer may have taken it for an operation's error
            raise interrupts.pop()


def _noting(interrupts: list[BaseException], handler: Callable[..., Any], *args: Any) -> None:
    try:
        handler(*args)
    except Exception as error:
        interrupts.append(error)
        raise


def trace_stretch(start: Start, options: Options, home: str) -> Compiled:
    """Raises `Failure`."""
    lessons = _Lessons()

    def attempt(t: Tracer) -> Compiled | None:
        try:
            return _trace(t, start, lessons)
        except StopEarlier as earlier:
            if options.is_strict or options.needs_graph or not earlier.mark:
                raise Failure(_here(t.machine.frames, earlier.reason)) from None
            lessons.stop, lessons.where = (earlier.mark, Break(earlier.reason)), None
        except Restart:
            lessons.groups = t.recorder.caller.missed_groups() or lessons.groups
            if t.recorder.is_committed:
                raise Failure(_RESTARTS) from None
        except GiveUp as reason:
            raise Failure(_here(t.machine.frames, reason.reason)) from None
        except RecursionError:
            raise Failure(_here(t.machine.frames, "it recurses too deeply")) from None
        return None

    for _ in range(MAX_RESTARTS):
        if (compiled := tracing(Recorder(options, lessons.groups), home, attempt)) is not None:
            return compiled
    raise Failure(_RESTARTS)


@dataclass
class _Lessons:
    """What the next try at a stretch needs from the start."""

    groups: list[list[Any]] = field(default_factory=list)  # of ndarrays that share a span
    stop: tuple[int, Break] | None = None  # the mark of an instruction that breaks halfway
    where: Finding | None = None  # inside that


def _trace(t: Tracer, start: Start, lessons: _Lessons) -> Compiled:
    machine, options, before = t.machine, t.recorder.options, settings()
    machine.stop, pause, error = lessons.stop, None, None
    try:
        result = start(t)
        result = machine.run() if machine.frames else result
    except Break as stop:
        is_planned = lessons.stop is not None and stop is lessons.stop[1]
        pause = (is_planned and lessons.where) or _here(machine.frames, stop.reason)
        if options.is_strict or options.needs_graph or not machine.mark:
            raise Failure(pause, stop.error is not None) from None
        if machine.steps != machine.mark or t.touched == machine.mark:
            lessons.stop, lessons.where = (machine.mark, Break(stop.reason, stop.reads)), pause
            raise Restart from None
        result = _paused(machine, stop.with_traceback(None).reads)
    except Raised as raised:
        if not options.needs_graph:
            raise Failure(
                _here(raised.frames[::-1], f"tracing raised {type(raised.error).__name__}"), True
            ) from None
        result, error, t.recorder.obstacle = (
            None,
            numpy_error(with_traceback(raised.error, raised.frames)),
            "it raises",
        )
    if t.recorder.caller.missed_groups():
        raise Restart
    # Under `grad`, a Python float is a Tensor unless the function turns out to use NumPy.
    is_numpy = t.recorder.is_committed or not options.needs_graph
    if not (is_numpy or (t.names_numpy and not t.recorder.has_tensors)):
        raise OfTensors
    compiled = compile_trace(t, result, before)
    compiled.replay.pause = pause
    if lessons.where is not None:
        # No guard says why the instruction broke, and it may not again, as with a lazy property.
        compiled.replay.uses = options.repeats.get(lessons.where, 0)
        options.repeats[lessons.where] = BACK_OFF * max(compiled.replay.uses, 1)
    return compiled._replace(error=error)


def _paused(machine: Machine, drops_arrays: bool) -> list[Frame]:
    """The frames, ready to run the latest instruction again."""
    frames = machine.frames
    if machine.handled is not None:
        raise GiveUp("it needs Python while it handles an exception")
    frames[-1].at = frames[-1].begun
    if drops_arrays:
        drop_dead_arrays(frames)
    return list(frames)


def _here(frames: list[Frame], reason: str) -> Finding:
    reason = re.sub(r"\ba (?=[aeioAEIO]|ndarray)", "an ", reason)  # before the name of a class
    for frame in reversed(frames):
        if origin(frame.scope.get("__name__")) in (Origin.USER, Origin.INSTALLED):
            return Finding(reason, frame.code.source.co_filename, frame.line)
    return Finding(reason)
