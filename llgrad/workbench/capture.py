"""Traces a function into a schedule, as `jit` would. Nothing runs, and no tensor changes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
from llgrad.trace.arrays.mirror import Mirror
from llgrad.trace.arrays.reach import ArrayReach
from llgrad.trace.jit import recipes
from llgrad.trace.recorder import Recorder
from llgrad.trace.sizes import SizeTape
from llgrad.workbench.extents import Extent
from llgrad.workbench.lines import Line, users_line


class Capture(NamedTuple):
    graph: Survey  # its first roots are the results, and the others are the changes
    schedule: Schedule  # after the function's own rules
    recipe: Recipe
    results: list[UOp]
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
                f"depends on its arguments: {self._escape or 'item(), numpy() and bool() all do'}"
            ) from None


def capture(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any], sizes: int = 0
) -> Capture:
    """`sizes` is how many run-time sizes the arguments' shapes have."""
    if not callable(function):
        raise TypeError(f"the first argument must be a function, not {type(function).__name__}")
    if this_thread.trace:
        raise RuntimeError("explain and export can't be used inside a jitted function")
    args, keywords = _as_fronts(tuple(args)), _as_fronts(dict(keywords))
    state_cell(Device.default)  # or the first random draw would make it, as the trace's own
    trace = _Recorder()
    with traced_by(trace), intercepted(trace.on_escape, device=hooks.device):
        fronts, written = _call(function, args, keywords)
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
    return Capture(graph, schedule, recipe, results, len(changed), buffers, trace.lines)


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def fronts_in(value: Any) -> Iterator[Front]:
    """The tensors and arrays in nested tuples, lists and dicts, in order."""
    if isinstance(value, Front):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from fronts_in(item)


def _as_fronts(value: Any) -> Any:
    return map_leaves(lambda x: xp.asarray(x, copy=True) if isinstance(x, np.ndarray) else x, value)


def _call(function: Callable[..., Any], args: Any, keywords: Any) -> tuple[list[Front], list[Cell]]:
    """The results, and the cells of the captured ndarrays that the function writes to.

    NumPy code runs in a mirror, as under `jit`. There it finds and makes only Arrays.
    """
    given = list(fronts_in([args, keywords]))
    if any(isinstance(front, Tensor) for front in given):
        return list(fronts_in(function(*args, **keywords))), []
    others = map_leaves(lambda x: None if isinstance(x, Front) else x, (args, keywords))
    reach = ArrayReach(function, *others)
    if reach.unfit or reach.has_tensors:
        return list(fronts_in(function(*args, **keywords))), []
    arrays = {id(array): xp.asarray(array, copy=True) for array in reach.arrays}
    before = {array._cell: array._cell.value for array in arrays.values()}
    mirror = Mirror(reach, arrays)
    try:
        args, keywords = map_leaves(mirror.of, (args, keywords))
        result = mirror.reflect(function)(*args, **keywords)
        return list(fronts_in(_as_fronts(result))), [
            cell for cell, old in before.items() if cell.value is not old
        ]
    finally:
        mirror.release()
