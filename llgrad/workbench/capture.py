"""Traces a function into a schedule, as `jit` would. Nothing runs, and no tensor changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np

from llgrad import numpy as xp
from llgrad.engine.buffer import Buffer
from llgrad.engine.cell import Cell, this_thread, traced_by
from llgrad.engine.device import Device
from llgrad.engine.locks import graph_lock
from llgrad.engine.recipe import Recipe
from llgrad.engine.schedule import Schedule, make_schedule
from llgrad.engine.survey import Survey, survey
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.numpy.escape import map_leaves
from llgrad.numpy.hooks import hooks, intercepted
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.tensor.generator import state_cell
from llgrad.trace.arrays.holders import contents
from llgrad.trace.arrays.mirror import Change, Mirror
from llgrad.trace.arrays.reach import ArrayReach
from llgrad.trace.jit import recipes
from llgrad.trace.recorder import Recorder
from llgrad.trace.sizes import SizeTape
from llgrad.workbench.extents import Extent
from llgrad.workbench.lines import Line, users_line
from llgrad.workbench.snapshot import Snapshot


class Capture(NamedTuple):
    graph: Survey  # its first roots are the results, and the others are the changes
    schedule: Schedule  # after the function's own rules
    recipe: Recipe
    results: list[UOp]
    others: list[Any]  # in the result, that are no arrays
    changes: int  # how many outside tensors and gradients it writes
    buffers: dict[Cell, Buffer]  # under which the graph reads each outside cell
    lines: dict[UOp, Line | None]  # the first to put each node in a tensor


class _Recorder(Recorder):
    def __init__(self) -> None:
        super().__init__(SizeTape([]))
        self.lines: dict[UOp, Line | None] = {}
        self._escape = ""

    def number(self, size: Index) -> Any:
        return Extent(size)

    def admit(self, value: UOp) -> UOp:
        line, lines = users_line(), self.lines
        for node in toposort(value, sources=lambda node: () if node in lines else node.src):
            lines.setdefault(node, line)
        return super().admit(value)

    def on_escape(self, reason: str) -> None:
        self._escape = reason

    def require_known(self, node: UOp) -> None:
        try:
            super().require_known(node)
        except RuntimeError:
            raise RuntimeError(
                "explain and export trace a function as a whole, so it can't read a value that "
                "depends on its arguments, or give one to a call that isn't compiled: "
                f"{self._escape or 'item(), numpy() and bool() all read'}"
            ) from None


def capture(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any], sizes: int = 0
) -> Capture:
    """`sizes` is how many run-time sizes the arguments' shapes have."""
    if not callable(function):
        raise TypeError(f"the first argument must be a function, not {type(function).__name__}")
    if this_thread.trace:
        raise RuntimeError("explain and export can't be used inside a jitted function")
    args, keywords = map_leaves(_as_front, (tuple(args), dict(keywords)))
    state_cell(Device.default)  # or the first random draw would make it, as the trace's own
    trace = _Recorder()
    with traced_by(trace), intercepted(trace.on_escape, device=hooks.device):
        returned, written = _call(function, args, keywords)
        fronts, others = _fronts_in(returned), [x for x in returned if not isinstance(x, Front)]
        results = [front.uop for front in fronts]
        changed = [*written, *trace.values, *filter(None, trace.grads.values())]
        values = [*results, *[cell.value for cell in changed]]
    devices = {cell.device for cell in (*[front._cell for front in fronts], *changed)}
    if len(devices) != 1:
        problem = "computes on several devices" if devices else "returns no tensor and changes none"
        raise ValueError(f"{name_of(function)} {problem}")
    with graph_lock:
        graph = survey([UOp(Op.DETACH, value.dtype, (value,)) for value in values])
        spare = {trace.inputs[cell].buffer for cell in trace.values}
        graph = graph._replace(
            held=tuple([position in graph.roots for position in range(len(graph.nodes))]),
            private=tuple([buffer in spare for buffer in graph.buffers]),
        )
        for cell, node in trace.inputs.items():
            node.buffer.borrowed = cell.shared
        try:
            schedule = make_schedule(graph, devices.pop(), first_slot=sizes)
        finally:
            for node in trace.inputs.values():
                node.buffer.borrowed = True
    owner = getattr(function, "__func__", function)
    recipe = next((recipe for jitted, recipe in recipes.items() if jitted is owner), Recipe())
    buffers = {cell: node.buffer for cell, node in trace.inputs.items()}
    schedule = recipe.rewritten(schedule)
    return Capture(graph, schedule, recipe, results, others, len(changed), buffers, trace.lines)


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _leaves(value: Any) -> Iterator[Any]:
    """What nested tuples, lists, dicts and dataclasses hold, in order."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, dict) or (is_dataclass(value) and not isinstance(value, type)):
        yield from _leaves([*contents(value).values()])
    elif value is not None:
        yield value


def _fronts_in(value: Any) -> list[Front]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Front)]


def _as_front(value: Any, kinds: Any = np.ndarray) -> Any:
    return xp.asarray(value, copy=True) if isinstance(value, kinds) else value


class _Outcome(NamedTuple):
    results: list[Any]
    written: list[Cell]  # what it leaves for its next call, apart from writes to outside tensors


def _call(function: Callable[..., Any], args: Any, keywords: Any) -> _Outcome:
    """NumPy code runs in a mirror, as under `jit`. There it finds and makes only Arrays."""
    is_array: Callable[[Any], bool] = lambda x: isinstance(x, Front) and not isinstance(x, Tensor)
    others = map_leaves(lambda x: None if is_array(x) else x, (args, keywords))
    reach = ArrayReach(function, *others)
    if reach.unfit or reach.has_tensors:
        snapshot = Snapshot(reach)
        try:
            result = function(*args, **keywords)
            written = [_as_front(array)._cell for array in snapshot.written_arrays()]
            return _outcome(result, written, snapshot.changes())
        finally:
            snapshot.restore()
    arrays = {id(array): xp.asarray(array, copy=True) for array in reach.arrays}
    before = {array._cell: array._cell.value for array in arrays.values()}
    mirror = Mirror(reach, arrays)
    try:
        args, keywords = map_leaves(mirror.of, (args, keywords))
        result = mirror.reflect(function)(*args, **keywords)
        written = [cell for cell, old in before.items() if cell.value is not old]
        return _outcome(result, written, mirror.changes())
    finally:
        mirror.release()


def _outcome(result: Any, written: list[Cell], changes: Iterable[Change]) -> _Outcome:
    """To replace an array that the function reads, as in `self.h = self.h + x`, is to write it."""
    results = [_as_front(leaf, np.ndarray | np.number | np.bool_) for leaf in _leaves(result)]
    replaced = [
        (before[key], _fronts_in(map_leaves(_as_front, now[key])))
        for _, before, now in changes
        for key in before
        if now.get(key, before[key]) is not before[key]
    ]
    fronts = _fronts_in([results, [new for _, new in replaced]])
    used = set(toposort(*[front.uop for front in fronts]))
    for old, new in replaced:
        is_host = any(isinstance(leaf, np.ndarray) for leaf in _leaves(old))
        if is_host or any(front._cell.value in used for front in _fronts_in(old)):
            written += [front._cell for front in new]
    return _Outcome(results, written)
