"""Traces a function into a schedule, as `jit` would. Nothing runs, and no tensor changes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.buffer import Buffer
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.engine.locks import graph_lock
from llgrad.engine.options import CompileOptions
from llgrad.engine.ownership import ownership_of
from llgrad.engine.schedule import Schedule, make_schedule
from llgrad.frontend.graph.numbers import plain
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.interpreter.frames import Frame
from llgrad.frontend.interpreter.native import with_traceback
from llgrad.frontend.jit import Jitted
from llgrad.frontend.options import Options
from llgrad.frontend.stops import Break, GiveUp, Raised
from llgrad.frontend.stretch import entering, home_of, tracing
from llgrad.frontend.tracer.context import Proxy
from llgrad.frontend.tracer.library import lift
from llgrad.frontend.tracer.tracer import Tracer
from llgrad.ir.func import Closure, Func, close
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.numpy.operands import as_array
from llgrad.tensor.front import Front
from llgrad.workbench.extents import Extent
from llgrad.workbench.lines import Line, users_line


class Capture(NamedTuple):
    """A function's graph, and what `explain` and `export` need to know about it."""

    graph: Closure  # its first results are the function's, and the others are the changes
    # Schedules its `Func`, or a copy with other bounds on the sizes.
    schedule_of: Callable[[Func], Schedule]
    options: CompileOptions
    results: list[UOp]
    others: list[Any]  # the parts of the result that aren't arrays
    changes: list[Cell | None]  # the outside cell that each change is written to, if any
    buffers: dict[Cell, Buffer]  # the placeholder by which the graph reads each outside cell
    lines: dict[UOp, Line | None]  # the line that first stored each node in a tensor

    @property
    def schedule(self) -> Schedule:
        """The graph's schedule, with the function's own rules applied."""
        return self.schedule_of(self.graph.func)


class _Recorder(Recorder):
    """Records the whole function as one graph, with the line of each node.

    It computes only constants.
    """

    def __init__(self, on_turn: Callable[[Recorder], None] | None) -> None:
        super().__init__(Options(needs_graph=True, has_effects=False), [])
        self._on_turn = on_turn
        self.lines: dict[UOp, Line | None] = {}
        self.frames: list[Frame] = []

    def number(self, size: Index) -> Any:
        return Extent(size)

    def admit(self, value: UOp) -> UOp:
        line, lines = users_line(self.frames), self.lines
        for node in toposort(value, sources=lambda node: () if node in lines else node.src):
            lines.setdefault(node, line)
        return value

    def repeat(self, frames: list[Frame], to_come: float = 0) -> None:
        """Called at each iteration. Unlike `jit`'s recorder, it never cuts a long loop."""
        if self._on_turn is not None:
            self._on_turn(self)

    def is_predictable(self, node: UOp) -> bool:
        """Whether a value comes only from captured ndarrays, which count as constants here."""
        return self.comes_from_captured_arrays(node, math.inf)

    def refuse(self, reads: bool = False) -> None:
        if reads:
            raise GiveUp(
                "it can't read a value that depends on its arguments, or give one to a call that "
                f"isn't compiled: {self.reading}"
            )


class _Recorded(NamedTuple):
    values: list[UOp]  # the results, and then what the function changed
    changes: list[Cell | None]
    others: list[Any]  # what it returned besides
    devices: set[Device]
    buffers: dict[Cell, Buffer]  # of its inputs
    spare: set[Buffer]  # those that it wrote
    lines: dict[UOp, Line | None]


def capture(
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    sizes: int = 0,
    on_turn: Callable[[Recorder], None] | None = None,
) -> Capture:
    """Trace a call into one graph. `sizes` is how many run-time sizes the arguments' shapes have.

    `on_turn` is called whenever a loop starts again, and may raise to end the trace.
    """
    trace = _Recorder(on_turn)

    def record(t: Tracer) -> _Recorded:
        t.is_all_numpy, trace.frames = True, t.machine.frames
        returned = _call(t, function, tuple(args), dict(keywords))
        fronts = [x for x in returned if isinstance(x, Front)]
        others = [x for x in returned if not isinstance(x, Front)]
        results = [front.uop for front in fronts]
        replaced = [x for x in _leaves(t, t.heap.replacements()) if isinstance(x, Front)]
        changed = [*trace.caller.written(), *[front._cell for front in replaced]]
        changed += filter(None, trace.grads.values())
        changes = [*[None] * len(changed), *trace.values]
        changed += trace.values
        values = [*results, *[cell.value for cell in changed]]
        devices = {cell.device for cell in (*[front._cell for front in fronts], *changed)}
        buffers = {cell: node.buffer for cell, node in trace.inputs.items()}
        spare = {buffers[cell] for cell in trace.values}
        return _Recorded(values, changes, others, devices, buffers, spare, trace.lines)

    values, changes, others, devices, buffers, spare, lines = tracing(
        Tracer(trace, home_of(function)), record
    )
    results = values[: len(values) - len(changes)]
    own = {buffer for cell, buffer in buffers.items() if not cell.shared}
    if len(devices) != 1:
        problem = "computes on several devices" if devices else "returns no tensor and changes none"
        raise ValueError(f"{name_of(function)} {problem}")
    with graph_lock:
        graph = close([UOp(Op.DETACH, value.dtype, (value,)) for value in values])
        ownership = ownership_of(graph)._replace(
            held=tuple([at in graph.func.results for at in range(len(graph.nodes))]),
            donated=tuple([x in spare and x in own for x in graph.buffers]),
            borrowed=tuple([x.borrowed and x not in own for x in graph.buffers]),
        )
    constants, (device,) = [value for value, _ in graph.constants], devices
    owner: Any = getattr(function, "__func__", function)
    options = (issubclass(type(owner), Jitted) and owner._options[0]) or CompileOptions()

    @cache
    def schedule_of(func: Func) -> Schedule:
        with graph_lock:
            schedule = make_schedule(func, constants, ownership, device, first_slot=sizes)
        return options.rewritten(schedule)

    return Capture(graph, schedule_of, options, results, others, changes, buffers, lines)


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _call(t: Tracer, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    try:
        result = entering(function, args, keywords, t, takes_floats=False)
        return list(_leaves(t, t.machine.run() if t.machine.frames else result))
    except Raised as raised:
        raise with_traceback(raised.error, raised.frames) from None
    except (Break, GiveUp) as stop:
        message = f"explain and export trace a function as a whole, but {stop.reason}"
        raise RuntimeError(message) from None


def _leaves(t: Tracer, value: Any) -> Iterator[Any]:
    for leaf in contents(t, value):
        is_numpy = isinstance(leaf, np.ndarray | np.number | np.bool_)
        yield as_array(lift(t, plain(leaf))) if is_numpy else leaf


def contents(t: Tracer, value: Any) -> Iterator[Any]:
    """What nested tuples, lists, dicts and dataclasses hold, in order."""
    if isinstance(value, tuple | list):
        for item in t.heap.view(value):
            yield from contents(t, item)
    elif isinstance(value, dict):
        yield from contents(t, [*t.heap.view(value).values()])
    elif is_dataclass(value) and not isinstance(value, type | Proxy):
        yield from contents(t, [t.call(getattr, (value, field.name)) for field in fields(value)])
    elif value is not None:
        yield value
