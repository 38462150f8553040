"""Traces one stretch of a call: from its start or from a break, to the next break or its end.

A trace changes nothing, so it is simply made again when it learns something that it needed from the
start. `trace_as` repeats it until it compiles.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from traceback import walk_tb
from typing import Any, TypeVar

from llgrad.engine.cell import traced_by
from llgrad.engine.device import Device
from llgrad.engine.signals import wrap_handlers
from llgrad.frontend import faults
from llgrad.frontend.compile import Compiled, compile_trace
from llgrad.frontend.graph.counts import CountingRecorder
from llgrad.frontend.graph.extents import Extents
from llgrad.frontend.interpreter.frames import NULL, Frame, Unread, drop_dead_arrays
from llgrad.frontend.interpreter.machine import Machine
from llgrad.frontend.interpreter.native import with_traceback
from llgrad.frontend.options import Options
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import (
    Break,
    GiveUp,
    NeedsShapes,
    OfTensors,
    Raised,
    Restart,
    StopEarlier,
)
from llgrad.frontend.tracer.context import finding_at
from llgrad.frontend.tracer.kinds import package_of
from llgrad.frontend.tracer.modes import set_settings, settings
from llgrad.frontend.tracer.tracer import Tracer
from llgrad.frontend.transformed import unwrapped
from llgrad.numpy.casts import numpy_error
from llgrad.numpy.hooks import intercepted
from llgrad.tensor.generator import state_cell

ITERATOR_STEPS = 3  # from the call that gives a loop its items, to the loop
BACK_OFF = 32  # each retrace of a break inside an instruction serves this many times more calls

# Gives a tracer its first frames. If the call needs no frame, returns the call's result.
Start = Callable[[Tracer], Any]
_RESTARTS = Finding("it writes to arrays that overlap, or its trace keeps starting again")
T = TypeVar("T")


class Failure(Exception):
    """A stretch can't be compiled. Nothing has changed, so the plain function can run instead."""

    def __init__(self, finding: Finding, has_raised: bool = False) -> None:
        """`has_raised` is whether the reason is an exception, which may be the program's own."""
        super().__init__(finding, has_raised)


def home_of(function: Any) -> str:
    """The name of the package that the user's function is in. The tracer enters all its code."""
    inner = unwrapped(function)
    return package_of(getattr(inner, "__globals__", {"__name__": type(inner).__module__}))


def entering(
    function: Any,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    t: Tracer,
    takes_floats: bool = True,
) -> Any:
    """A `Start` at the beginning of a call: read the arguments, and enter the function."""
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
    """A `Start` after a break.

    The guard gets the frames as its `args`, and checks only the variables that the stretch reads.
    """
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


def tracing(t: Tracer, body: Callable[[Tracer], T]) -> T:
    """Run `body` with the tracer installed on this thread, and then empty the tracer.

    Emptying it drops its references, so that a replay can overwrite what the trace read. This is no
    context manager, since a signal could interrupt one before it cleans up.
    """
    state_cell(Device.default)  # create it now, or the trace would take it for one of its own cells
    recorder, interrupts = t.recorder, list[BaseException]()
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
        if interrupts and is_droppable:  # the tracer may have caught it as an operation's error
            raise interrupts.pop()


def _noting(interrupts: list[BaseException], handler: Callable[..., Any], *args: Any) -> None:
    """Call a signal's handler, and record any exception that it raises."""
    try:
        handler(*args)
    except Exception as error:
        interrupts.append(error)
        raise


def _is_interrupt(error: Exception) -> bool:
    return any(frame.f_code is _noting.__code__ for frame, _ in walk_tb(error.__traceback__))


class Tier(ABC):
    """One way to compile a stretch, as a graph or as a routine.

    It also keeps what one attempt has learned for the next.
    """

    max_tries = 8
    # Errors that a run-time size may have caused.
    size_errors: tuple[type[BaseException], ...] = (Failure,)

    def __init__(self, options: Options, home: str) -> None:
        self.options, self.home = options, home
        self.groups: list[list[Any]] = []  # overlapping ndarrays, which must share a span
        # Where to break before an instruction that broke halfway last time.
        self.stop: tuple[int, Break] | None = None
        self.where: Finding | None = None  # the line at which that instruction broke
        self.is_exact = False  # whether the inputs' shapes must be exact
        self.counts = True  # whether a mask's count may be a run-time size even so

    def make_exact(self) -> None:
        self.is_exact, self.stop, self.where = True, None, None

    @abstractmethod
    def new_tracer(self) -> Tracer: ...

    @abstractmethod
    def has_sizes(self, t: Tracer) -> bool:
        """Whether the trace has used any run-time size."""

    @abstractmethod
    def note_break(self, t: Tracer, stop: Break) -> None:
        """Called when a trace meets a break. It may raise, to ask for another tier."""

    @abstractmethod
    def compile(self, t: Tracer, result: Any, settings: tuple[bool, Any, Any]) -> Compiled: ...


class Graphs(Tier):
    """The tier that compiles a stretch as a graph of kernels, with its loops unrolled."""

    size_errors = (NeedsShapes, Exception)  # any operation may refuse a run-time size

    def __init__(self, options: Options, home: str, may_yield: bool = False) -> None:
        """With `may_yield`, a trace raises NeedsRoutine where a routine may do better."""
        super().__init__(options, home)
        self._may_yield, self.ends_in_loop = may_yield, False

    def new_tracer(self) -> Tracer:
        recorder = CountingRecorder(self.options, self.groups, not self.is_exact, self.counts)
        recorder.may_yield = self._may_yield
        return Tracer(recorder, self.home)

    def has_sizes(self, t: Tracer) -> bool:
        return bool(t.recorder.extents)

    def note_break(self, t: Tracer, stop: Break) -> None:
        self.ends_in_loop = is_in_loop(t.machine.frames)
        self.options.needs_routine = self.options.is_strict
        if self.ends_in_loop or self.options.is_strict:
            t.recorder.prefer_routine()

    def compile(self, t: Tracer, result: Any, settings: tuple[bool, Any, Any]) -> Compiled:
        return compile_trace(t, result, settings)


def is_in_loop(frames: list[Frame]) -> bool:
    """Whether any frame is in a loop, or in the instructions that make a loop's iterator."""
    loops = [(frame.begun, *loop) for frame in frames for loop in frame.code.loops.items()]
    return any(start - ITERATOR_STEPS <= at <= end for at, start, end in loops)


class _SizesFailed(Exception):
    """A trace with run-time sizes has stopped, and one with exact sizes may get further."""

    def __init__(self, extents: Extents, where: Finding | None) -> None:
        self.extents, self.where = extents, where


def trace_as(tier: Tier, start: Start) -> Compiled:
    """Trace and compile a stretch: with run-time sizes, or failing that with exact ones.

    Raises `Failure` if neither works.
    """
    try:
        return _try_until_compiled(tier, start)
    except _SizesFailed as failed:
        extents, where = failed.extents, failed.where
    tier.make_exact()
    reached = None
    try:
        compiled = _try_until_compiled(tier, start)
        reached = compiled.replay.pause
        return compiled
    except Failure as failure:
        reached = failure.args[0]
        raise
    finally:  # if both stop at the same line, the sizes were not the cause
        if where is None or reached is None or where[1:] != reached[1:]:
            extents.drop_all()


def _try_until_compiled(tier: Tier, start: Start) -> Compiled:
    """Trace again after each restart. Within it, None stands for "try again"."""
    options = tier.options

    def with_sizes(t: Tracer) -> Compiled | None:
        try:
            return attempt(t)
        except tier.size_errors as error:
            if not tier.has_sizes(t):
                raise
            if (extents := t.recorder.extents).drop_specialized():
                tier.stop = tier.where = None
                return None
            if extents.are_counts:
                extents.drop_all()
                tier.counts, tier.stop, tier.where = False, None, None
                return None
            raise _SizesFailed(extents, error.args[0] if type(error) is Failure else None) from None

    def attempt(t: Tracer) -> Compiled | None:
        try:
            return _trace(t, start, tier)
        except StopEarlier as earlier:
            if options.is_strict or options.needs_graph or not earlier.mark:
                raise Failure(finding_at(t.machine.frames, earlier.reason)) from None
            tier.stop, tier.where = (earlier.mark, Break(earlier.reason)), None
        except Restart:
            tier.groups = t.recorder.caller.missed_groups() or tier.groups
            if t.recorder.is_committed:
                raise Failure(_RESTARTS) from None
        except (GiveUp, Break) as reason:
            raise Failure(finding_at(t.machine.frames, reason.reason)) from None
        except RecursionError:
            raise Failure(finding_at(t.machine.frames, "it recurses too deeply")) from None
        except Exception as error:
            is_of_sizes = isinstance(error, tier.size_errors) and tier.has_sizes(t)
            is_expected = isinstance(error, Failure) or is_of_sizes or _is_interrupt(error)
            if is_expected or not faults.is_forgiven(options):
                raise
            raise Failure(faults.note(error, options)) from None
        return None

    try:
        for _ in range(tier.max_tries):
            if (compiled := tracing(tier.new_tracer(), with_sizes)) is not None:
                return compiled
    finally:
        tier.stop = None  # whose traceback would keep the call's objects alive
    raise Failure(_RESTARTS)


def _trace(t: Tracer, start: Start, tier: Tier) -> Compiled:
    """Make one attempt: interpret up to a break or the end, and compile what was recorded."""
    machine, options, before = t.machine, t.recorder.options, settings()
    machine.stop, pause, error = tier.stop, None, None
    try:
        result = start(t)
        result = machine.run() if machine.frames else result
    except Break as stop:
        tier.note_break(t, stop)
        is_planned = tier.stop is not None and stop is tier.stop[1]
        pause = (is_planned and tier.where) or finding_at(machine.frames, stop.reason)
        known = options.shapes.breaks if options.shapes else set()
        # Sizes would cause an earlier break.
        if not tier.has_sizes(t) or t.recorder.extents.are_counts:
            known.add((type(tier), pause))
        is_new = (type(tier), pause) not in known
        if options.is_strict or options.needs_graph or not machine.mark or is_new:
            raise Failure(pause, stop.error is not None) from stop.error
        if machine.steps != machine.mark or t.touched == machine.mark:
            tier.stop, tier.where = (machine.mark, Break(stop.reason, stop.reads)), pause
            raise Restart from None
        result = _paused(machine, stop.with_traceback(None).reads)
    except Raised as raised:
        if not options.needs_graph:
            raise Failure(
                finding_at(raised.frames[::-1], f"tracing raised {type(raised.error).__name__}"),
                True,
            ) from None
        result, error, t.recorder.obstacle = (
            None,
            numpy_error(with_traceback(raised.error, raised.frames)),
            "it raises",
        )
    if t.recorder.caller.missed_groups():
        raise Restart
    # Under `grad`, a Python float is a Tensor if the function uses those, or fails without NumPy.
    is_numpy = t.recorder.is_committed or not options.needs_graph
    if not is_numpy and (t.recorder.has_tensors or (error and not t.names_numpy)):
        raise OfTensors
    compiled = tier.compile(t, result, before)
    compiled.replay.prepare()
    compiled.replay.pause = pause
    if tier.where is not None:
        # No guard captures why the instruction broke, and it may not break again, as with a lazy
        # property. So this replay serves a limited number of calls.
        compiled.replay.uses = options.repeats.get(tier.where, 0)
        options.repeats[tier.where] = BACK_OFF * max(compiled.replay.uses, 1)
    return compiled._replace(error=error)


def _paused(machine: Machine, drops_arrays: bool) -> list[Frame]:
    """The frames, rewound so that the instruction that broke runs next."""
    frames = machine.frames
    if machine.handled is not None:
        raise GiveUp("it needs Python while it handles an exception")
    frames[-1].at = frames[-1].begun
    if drops_arrays:
        drop_dead_arrays(frames)
    return list(frames)
