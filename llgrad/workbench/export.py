"""`export`: a function as an object file and a C header."""

import itertools
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.engine.locks import graph_lock
from llgrad.frontend.graph.caller import unfitness
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.graph.sizes import bind
from llgrad.frontend.loops.core.inputs import LARGEST_SIZE
from llgrad.frontend.options import Options
from llgrad.frontend.stops import GiveUp
from llgrad.ir.dtype import as_dtype
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_index, high, new_size
from llgrad.ir.ops import Op, Shape
from llgrad.ir.shape import numel
from llgrad.llvm.standalone import (
    CSignature,
    Version,
    compile_standalone,
    fixed_bytes,
    is_in_c_library,
    target_named,
)
from llgrad.llvm.standalone_routine import RoutineSignature, compile_routine_standalone
from llgrad.numpy.base import over
from llgrad.numpy.host_calls import map_leaves
from llgrad.numpy.operands import DTYPES
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.workbench.calls import call_of, forecast
from llgrad.workbench.capture import Capture, capture, name_of
from llgrad.workbench.extents import Undecided, addressable, last_before_sign_change, up_to
from llgrad.workbench.header import CArray, require_identifier, write_header
from llgrad.workbench.routine_export import ClosedRoutine, Refusal, close_routine

Axes: TypeAlias = Mapping[int, str] | None

# A function may treat its shortest axes specially, as `x[1:]` does. A size's range starts at the
# least value from which one trace holds, up to this.
LATEST_START = 8
# A loop that draws numbers or fills a list can only be exported written out, with the draws as
# constants. Past this many turns it is refused, since the code would take minutes to compile.
MAX_WRITTEN_TURNS = 1024
# Sizes stop at the examples' if a plan for larger ones would always take more bytes than this.
MAX_FIXED_BYTES = 1 << 28


def export(
    function: Callable[..., Any],
    /,
    *examples: Any,
    path: str | os.PathLike[str],
    cpu: str | None = None,
    sizes: Sequence[Axes] | None = None,
) -> None:
    """Write `path`.o and `path`.h, for a C function `int name(inputs..., outputs..., sizes...)`.

    The tensors and arrays among the `examples` give the inputs' shapes and dtypes. Other arguments
    and captured tensors are fixed as they are now. The function may write to its inputs, and a
    NumPy function may have loops and branches. `cpu` names a processor, in place of this one.
    `sizes` has an entry for each input: None, or names for its run-time axes, as in {0: "batch"}.
    The code is fastest up to the example's extent, and the header gives each size's range.

    >>> files = llgrad.export(lambda x: x * x, np.ones(8), path="square", sizes=[{0: "n"}])
    """
    name = os.path.basename(path)
    require_identifier(name, "the last part of the path")
    if is_in_c_library(name):
        raise ValueError(f"can't export a function as {name!r}: the C library has that name")
    target = target_named(cpu)
    code, header = _compile(function, examples, sizes, name, target)
    folder = Path(path).parent
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.o").write_bytes(code)
    (folder / f"{name}.h").write_text(header, encoding="ascii")


def _compile(
    function: Callable[..., Any],
    examples: tuple[Any, ...],
    sizes: Sequence[Axes] | None,
    name: str,
    target: Any,
) -> tuple[bytes, str]:
    """The object code and the header.

    It tries kernels and a routine, first the one that `jit` would choose.
    """
    call, given = call_of(function, examples, {}), _inputs(examples)
    shapes, _ = _named_shapes([tuple(leaf.shape) for leaf in given], sizes)
    if any(unfitness(x) if isinstance(x, np.ndarray) else x.dtype not in DTYPES for x in given):
        return _as_kernels(function, examples, sizes, name, target)
    options = Options(Device.CPU, call.options.compile_options)
    needs_routine = forecast(call._replace(options=options)).needs_routine
    closed = close_routine(function, examples, shapes) if needs_routine else None
    if not isinstance(closed, ClosedRoutine) or closed.prefers_graph:
        is_last_resort = isinstance(closed, Refusal) and closed.is_traced
        try:
            return _as_kernels(function, examples, sizes, name, target, is_last_resort)
        except (RuntimeError, ValueError):
            closed = closed or close_routine(function, examples, shapes)
            if isinstance(closed, Refusal):
                if closed.is_traced or (needs_routine and not closed.has_raised):
                    message = f"can't export {name_of(function)}: {closed.finding}"
                    raise ValueError(message) from None
                raise
    arrays, named = len(closed.inputs) + len(closed.outputs), closed.sizes
    signature = RoutineSignature(name, arrays, list(named.values()), closed.sources)
    code, checks = compile_routine_standalone(closed.routine, signature, target)
    return code, write_header(name, target.cpu, closed.inputs, closed.outputs, named, checks)


def _limit_turns(turns: Iterator[int], trace: Recorder) -> None:
    if next(turns) > MAX_WRITTEN_TURNS:
        raise GiveUp("its loops are too long to write out")


def _as_kernels(
    function: Callable[..., Any],
    examples: tuple[Any, ...],
    sizes: Sequence[Axes] | None,
    name: str,
    target: Any,
    is_last_resort: bool = False,
) -> tuple[bytes, str]:
    """Export as kernels.

    With `is_last_resort` a routine was refused, and the function must be short and write nothing.
    """
    captured, inputs, named = _capture_for_every_size(function, examples, sizes, is_last_resort)
    _, largest = _named_shapes([tuple(leaf.shape) for leaf in _inputs(examples)], sizes)
    graph, usual = captured.graph, up_to(named, largest)
    if not {*captured.changes} <= {*(() if is_last_resort else inputs)}:
        raise ValueError(
            f"can't export {name_of(function)}: it writes to a gradient, changes a captured tensor "
            "or array, or draws random numbers. Pass the values in, or return the new ones"
        )
    written = [inputs.index(cell) for cell in captured.changes if cell]
    if captured.others:
        raise ValueError(
            f"can't export {name_of(function)}: its result holds something of type "
            f"{captured.others[0].__class__.__name__}, and only tensors and arrays can be outputs"
        )
    device = captured.schedule_of(bind(graph.func, list(usual.values()))).device
    if device.name != Device.CPU:
        raise ValueError(f"can't export a function that computes on {device.name}")
    places = {captured.buffers[x]: at for at, x in enumerate(inputs) if x in captured.buffers}
    with graph_lock:
        sources = [places[x] if x in places else x.numpy() for x in graph.buffers]

        def version(ranges: dict[str, Index]) -> Version:
            schedule = captured.schedule_of(bind(graph.func, bounds := list(ranges.values())))
            outputs = [schedule.outputs.index(schedule.homes[root]) for root in graph.func.results]
            count = len(captured.results)
            outputs, writes = outputs[:count], dict(zip(written, outputs[count:]))
            signature = CSignature(name, len(inputs), sources, outputs, bounds, writes)
            return Version(schedule, captured.options.known_plans(schedule), signature)

        versions, named = [version(usual)], addressable(named, usual, graph.nodes)
        if named != usual and fixed_bytes(general := version(named), target) <= MAX_FIXED_BYTES:
            versions.append(general)
        else:
            named = usual
        code = compile_standalone(versions, target)
    arrays = [CArray(x.value.dtype, x.value.shape, x in captured.changes) for x in inputs]
    results = [CArray(x.dtype, x.shape, True) for x in captured.results]
    return code, write_header(name, target.cpu, arrays, results, named, {})


def _capture_for_every_size(
    function: Callable[..., Any],
    examples: tuple[Any, ...],
    sizes: Sequence[Axes] | None,
    limits_turns: bool,
) -> tuple[Capture, list[Cell], dict[str, Index]]:
    """Trace one graph that holds for a range of each size.

    The ranges narrow until every comparison is decided.
    """
    given = _inputs(examples)
    shapes, largest = _named_shapes([tuple(leaf.shape) for leaf in given], sizes)
    least, tops = dict.fromkeys(largest, 1), {x: max(n, LARGEST_SIZE) for x, n in largest.items()}
    while True:
        named = {x: as_index(new_size(at, least[x], tops[x])) for at, x in enumerate(largest)}
        fronts = [
            _placeholder(leaf, tuple([named[n] if isinstance(n, str) else n for n in shape]))
            for leaf, shape in zip(given, shapes)
        ]
        inputs = [front._cell for front in fronts]
        on_turn = partial(_limit_turns, itertools.count()) if limits_turns else None
        try:
            captured = capture(function, _replaced(examples, fronts), {}, len(named), on_turn)
            return captured, inputs, named
        except Undecided as undecided:
            slots = {node.arg.slot for node in toposort(undecided.size) if node.op is Op.SIZE}
            names = [x for at, x in enumerate(named) if at in slots]
            is_stuck = any(least[x] + 1 >= min(largest[x], LATEST_START + 1) for x in names)
            top = last_before_sign_change(undecided.size)
            if len(names) == 1 and top >= largest[names[0]]:
                tops[names[0]] = top
            elif names and not is_stuck:
                least |= {x: least[x] + 1 for x in names}
            elif any(tops[x] > largest[x] for x in names):
                least, tops = least | dict.fromkeys(names, 1), tops | {x: largest[x] for x in names}
            else:
                raise ValueError(
                    f"can't export {name_of(function)} with run-time sizes: its Python, or an "
                    f"operation that it uses, needs the value of {' or '.join(names)}"
                ).with_traceback(undecided.__traceback__) from None


def _inputs(examples: tuple[Any, ...]) -> list[Any]:
    given: list[Any] = []
    map_leaves(lambda leaf: given.append(leaf) if _is_input(leaf) else None, examples)
    return given


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, Front | np.ndarray)


def _replaced(examples: tuple[Any, ...], fronts: list[Front]) -> Any:
    remaining = iter(fronts)
    return map_leaves(lambda leaf: next(remaining) if _is_input(leaf) else leaf, examples)


def _named_shapes(
    shapes: list[tuple[int, ...]], sizes: Sequence[Axes] | None
) -> tuple[list[list[int | str]], dict[str, int]]:
    """The shapes with names for their run-time extents, and each name's largest value."""
    if sizes is not None and (not isinstance(sizes, Sequence) or len(sizes) != len(shapes)):
        raise ValueError(f"sizes must be a list with an entry for each of {len(shapes)} inputs")
    named: list[list[int | str]] = [list(shape) for shape in shapes]
    largest: dict[str, int] = {}
    for shape, extents, axes in zip(shapes, named, sizes or ()):
        if not isinstance(axes, Mapping | None):
            raise TypeError(f'an entry of sizes is None or like {{0: "batch"}}, not {axes!r}')
        for axis, name in (axes or {}).items():
            require_identifier(name, "the name of a size")
            if not -len(shape) <= operator.index(axis) < len(shape):
                raise ValueError(f"{name} is axis {axis} of an input of shape {shape}")
            if shape[axis] < 2:
                raise ValueError(f"{name} can't be below 2 in the example, since 0 and 1 broadcast")
            if largest.setdefault(name, shape[axis]) != shape[axis]:
                raise ValueError(
                    f"{name} is both {largest[name]} and {shape[axis]} in the examples"
                )
            extents[axis] = name
    return named, largest


def _placeholder(example: Any, shape: Shape) -> Front:
    """An input like the example. It has no memory, and shares nothing with the other inputs."""
    device, dtype = Device[Device.CPU], as_dtype(example.dtype)
    cell = Cell(buffer_node(Buffer(device, dtype, high(numel(shape))), shape), device)
    if not isinstance(example, Tensor):
        return over(cell)
    tensor = object.__new__(Tensor)
    tensor._cell, tensor._view = cell, None
    return tensor
