"""Whether a stretch becomes a graph of kernels, or a routine with the user's own loops.

A graph comes first. It fuses more, and serves `backward`, but it writes out every turn
of a loop, and can't branch on data. Once that shows, the stretch is traced as a routine. If that
falls short too, whichever gets further is kept.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from llgrad.engine.device import Device
from llgrad.frontend.compile import Compiled
from llgrad.frontend.options import Options
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import NeedsRoutine
from llgrad.frontend.stretch import Failure, Graphs, Start, trace_as
from llgrad.lazy import load

if TYPE_CHECKING:
    from llgrad.frontend.loops.routines import Routines


def may_loop(options: Options) -> bool:
    """Whether a routine is possible on this device, and with these options."""
    device = Device.default if options.device is None else Device[options.device]
    return device.has_routines and options.may_loop and not options.compile_options


def trace_stretch(start: Start, options: Options, home: str) -> Compiled:
    """Compile a stretch by the best tier. Raises `Failure` if none can."""
    try:
        return trace_as(Graphs(options, home, may_yield=may_loop(options)), start)
    except NeedsRoutine:
        pass
    if options.needs_graph:
        return _as_a_whole(start, options, home)
    routines, routine = _routines(options, home), None
    try:
        routine = trace_as(routines, start)
        obstacle = routine.replay.pause
    except Failure as failure:
        obstacle = failure.args[0]
    if routine is not None and not (routines.is_limited or routine.prefers_graph):
        return routine
    try:
        graph = trace_as(graphs := Graphs(options, home), start)
    except Failure as failure:
        if routine is not None:
            return routine
        raise _with_obstacle(failure, obstacle, routines.has_met_loop) from None
    if not graphs.ends_in_loop or (routine is not None and routine.prefers_graph):
        return graph
    if routine is None and routines.where is not None:
        graph.replay.pause = routines.where  # report the routine's reason, which is the cause
    return routine or graph


def _routines(options: Options, home: str) -> "Routines":
    """Many programs never need this tier, so it is imported late."""
    return load("llgrad.frontend.loops.routines").Routines(options, home)  # type: ignore[no-any-return]


def _as_a_whole(start: Start, options: Options, home: str) -> Compiled:
    """Compile a derivative's call, which can't break: as one routine, or else unrolled."""
    routines = _routines(replace(options, needs_graph=False, needs_routine=True), home)
    try:
        replay = (routine := trace_as(routines, start)).replay
        if not (replay.pause or replay.has_tensors or routine.prefers_graph):
            return routine
        obstacle = replay.pause
    except Failure as failure:
        obstacle = failure.args[0]
    graph = trace_as(Graphs(options, home), start)
    graph.replay.written_out = obstacle if routines.has_met_loop else None
    # A graph with no replay is traced at each call: don't retry then.
    options.may_loop = graph.obstacle is None
    return graph


def _with_obstacle(failure: Failure, obstacle: Finding | None, is_cause: bool) -> Failure:
    """Report why a loop can't be compiled, and not just that it is too long to unroll."""
    if failure.args[1] or obstacle is None or not is_cause:
        return failure
    return Failure(obstacle._replace(reason=f"a loop can't be compiled: {obstacle.reason}"))
