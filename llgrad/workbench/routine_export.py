"""Traces a function as a routine that takes everything from the parameters of a C function.

The arguments are proxies from the start, so no guard could be needed, and the routine ends by
writing its results to the outputs.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.engine.realize import realize
from llgrad.frontend.graph.numbers import plain
from llgrad.frontend.loops.containers import list_results
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.forms import lift
from llgrad.frontend.loops.core.front_values import FrontArray, Species, inner
from llgrad.frontend.loops.core.inputs import LARGEST_SIZE, USUAL_SIZE
from llgrad.frontend.loops.core.values import (
    PYTHON_DTYPES,
    List,
    NdArray,
    Value,
    is_complex_number,
    is_ndarray,
    is_real,
    options_of,
)
from llgrad.frontend.loops.launch.launches import has_products
from llgrad.frontend.loops.routines import Routines
from llgrad.frontend.options import Options
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import Break, GiveUp
from llgrad.frontend.stretch import Failure, entering, home_of, trace_as
from llgrad.frontend.tracer.reader import ReadPath
from llgrad.ir.dtype import INT64, POINTER, UINT64, DType, complex_dtype
from llgrad.ir.index import Index, greatest, least, low, new_size, product, terms, total
from llgrad.ir.ops import Op, Shape, Size
from llgrad.ir.uop import UOp
from llgrad.llvm.standalone_routine import CParameter
from llgrad.lower.control.memory import Layout, origins, row_major, whole
from llgrad.lower.control.routine import Loop, Routine, Store, walk, without_dead_code
from llgrad.numpy.host_calls import map_leaves
from llgrad.numpy.operands import DTYPES
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.workbench.capture import contents
from llgrad.workbench.header import CArray

_ARITHMETIC: dict[Op, Callable[[Any, Any], Size]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MAX: greatest,
    **dict.fromkeys((Op.MIN, Op.LEAST), least),
    **dict.fromkeys((Op.FLOORDIV, Op.QUOTIENT), operator.floordiv),
    **dict.fromkeys((Op.MOD, Op.REMAINDER), operator.mod),
}


class ClosedRoutine(NamedTuple):
    """A routine that takes all its inputs from a C function's parameters, and those parameters."""

    routine: Routine
    sources: list[Any]  # where each input word comes from, as in a `RoutineSignature`
    inputs: list[CArray]
    outputs: list[CArray]
    sizes: dict[str, Index]
    prefers_graph: bool  # whether `jit` would rather make kernels


class Refusal(NamedTuple):
    """Why a function can't be exported as a routine."""

    finding: Finding
    has_raised: bool  # whether the reason is an exception, which may be the function's own
    is_traced: bool  # whether it compiles as a routine, but one that C can't call


class _Closed(BaseException):
    """Ends a trace, with its `ClosedRoutine`."""


def close_routine(
    function: Callable[..., Any], examples: tuple[Any, ...], shapes: Sequence[Sequence[int | str]]
) -> ClosedRoutine | Refusal:
    """Trace a function for export.

    `shapes` has each input's shape, with names for its run-time extents.
    """
    tier = _Exporting(function, examples, shapes)
    try:
        trace_as(tier, tier.start)
    except _Closed as closed:
        return closed.args[0]  # type: ignore[no-any-return]
    except Failure as failure:
        return Refusal(failure.args[0], failure.args[1], tier.has_refused)
    raise AssertionError("an exported routine is never replayed")


def _named(shape: Sequence[int | str], sizes: dict[str, Index]) -> Shape:
    return tuple([sizes[n] if isinstance(n, str) else n for n in shape])


def _elements(t: LoopContext, cell: Cell) -> Any:
    with t.recorder.paused():
        realize(cell)
        return cell.storable().buffer.numpy()


class _Exporting(Routines):
    """The tier that traces a routine for export."""

    def __init__(
        self, function: Any, examples: tuple[Any, ...], shapes: Sequence[Sequence[int | str]]
    ) -> None:
        super().__init__(Options(Device.CPU, needs_routine=True, is_final=True), home_of(function))
        self._function, self._examples, self._shapes = function, examples, shapes
        names = dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, str))
        self._sizes = {name: new_size(slot, 1, LARGEST_SIZE) for slot, name in enumerate(names)}
        self.has_refused = False
        # Of the latest try: the words that C gives, and the size that each atom stands for.
        self._array_words: list[int] = []
        self._atoms: dict[UOp, Index] = {}

    def start(self, t: Any) -> Any:
        """Enter the function with a proxy for each C parameter.

        The sizes are the routine's first words.
        """
        t.may_launch = t.fronts.keeps_gradients = False
        words = [t.inputs.word("0", 0, INT64) for _ in self._sizes]
        atoms = [t.builder.atom(word, 1, LARGEST_SIZE, USUAL_SIZE) for word in words]
        self._array_words, self._atoms = [], dict(zip(atoms, self._sizes.values()))
        named, shapes = dict(zip(self._sizes, atoms)), iter(self._shapes)

        def placeholder(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray | Front):
                return leaf
            shape = _named(next(shapes), named)
            proxy, empty = self._parameter(t, DTYPES[leaf.dtype], shape), np.empty(0, leaf.dtype)
            proxy.identity = len(t.inputs.arrays)
            t.inputs.arrays.append(empty)
            t.inputs.blocks.append(t.view(proxy).block)
            twin: Any = proxy
            if isinstance(leaf, Tensor):
                twin = FrontArray(proxy, Species(Tensor, t.fronts.place(Device[Device.CPU])))
            t.heap.add_twin(ReadPath(t.source.variable(), proxy.identity, empty), twin)
            return empty

        with t.recorder.paused():
            args = map_leaves(placeholder, self._examples)
        return entering(self._function, args, {}, t, takes_floats=False)

    def _parameter(self, t: LoopContext, dtype: DType, shape: Shape) -> NdArray:
        self._array_words.append(len(t.inputs.words))
        block = t.builder.block(t.inputs.word("0", 0, POINTER))
        return NdArray(whole(Layout(block, dtype, 0, row_major(shape)), shape))

    def note_break(self, t: Any, stop: Break) -> None:
        t.note_break()
        raise GiveUp(stop.reason)

    def _refuse(self, reason: str) -> NoReturn:
        self.has_refused = True
        raise GiveUp(reason)

    def compile(self, t: Any, result: Any, settings: tuple[bool, Any, Any]) -> NoReturn:
        if t.fronts.device not in (None, Device[Device.CPU]):
            raise GiveUp(f"it computes on {t.fronts.device.name}")
        if t.streams:
            self._refuse("it draws random numbers. Pass them in as an array")
        outputs = [self._write_output(t, inner(leaf)) for leaf in [*contents(t, result)]]
        list_results.require_own_items(t, [])
        builder, count = t.builder, len(self._shapes)
        body = [*t.prologue, *builder.body]
        routine = without_dead_code(Routine(builder.inputs, body, [], builder.blocks, []))
        statements = list(walk(routine.body))
        stores = {x.element.layout.block for x in statements if isinstance(x, Store)}
        written = {origin for block in stores for origin in origins(block)}
        kept = contents(t, t.heap.replacements())
        captured = {*t.inputs.blocks[count:], *t.fronts.blocks.values()}
        if written & captured or any(isinstance(x, Value) for x in kept):
            self._refuse("it changes a captured array or number. Pass an array in, or return it")
        inputs = [
            CArray(array.dtype, _named(shape, self._sizes), block in written)
            for array, shape, block in zip(t.inputs.arrays, self._shapes, t.inputs.blocks)
        ]
        if not (outputs or any(x.is_written for x in inputs)):
            self._refuse("it returns no array or number, and writes to no argument")
        sources = [t.inputs.pointees.get(at, value) for at, (_, value) in enumerate(t.inputs.words)]
        sources = [_elements(t, x) if isinstance(x, Cell) else x for x in sources]
        for position, at in enumerate([*self._array_words, *range(len(self._sizes))]):
            sources[at] = CParameter(position)
        has_loop = any(isinstance(x, Loop) and x.place for x in statements)
        prefers_graph = has_products(t, routine.body) or not has_loop
        raise _Closed(ClosedRoutine(routine, sources, inputs, outputs, self._sizes, prefers_graph))

    def _write_output(self, t: LoopContext, value: Any) -> CArray:
        if is_ndarray(value):
            dtype, shape = (value := t.array(value)).dtype, value.shape
        else:
            dtype, shape = self._dtype_of_number(t, value := plain(value)), ()
        stated = tuple([self._in_sizes(extent) for extent in shape])
        t.call(operator.setitem, (self._parameter(t, dtype, shape), ..., value))
        return CArray(dtype, stated, True)

    def _dtype_of_number(self, t: LoopContext, value: Any) -> DType:
        """The C type of a returned number.

        If its type depends on data, NumPy's promotion of them all.
        """
        if type(value) is List:
            self._refuse(f"it returns a {value.kind.__name__} that a loop fills. Fill an array")
        if is_complex_number(value):
            return complex_dtype(self._dtype_of_number(t, value.real))
        for option in options_of(value):
            if not is_real(option):
                kind = option.kind if isinstance(option, Value) else type(option)
                self._refuse(f"its result may hold a {kind.__name__}, which is no array or number")
        numbers = [lift(t, option) for option in options_of(value)]
        dtype = np.result_type(*[x.kind() if x.kind in PYTHON_DTYPES else x.kind for x in numbers])
        is_wide = any(x.kind is int and x.node.dtype == UINT64 for x in numbers)
        return UINT64 if is_wide and dtype == INT64 else DTYPES[dtype]

    def _in_sizes(self, node: int | UOp) -> Size:
        """An extent of a result, as the caller can compute it."""
        if isinstance(node, int) or node.op is Op.CONST:
            return node if isinstance(node, int) else int(node.arg)
        if node in self._atoms:
            return self._atoms[node]
        if isinstance(node, Index) and node.op is Op.POLYNOMIAL:
            return total(k * product(map(self._in_sizes, x)) for x, k in terms(node).items())
        if node.op in (Op.BOUNDED, Op.CAST) and node.src[0].dtype == node.dtype:
            return self._in_sizes(node.src[0])
        if node.op in _ARITHMETIC:
            function, (a, b) = _ARITHMETIC[node.op], map(self._in_sizes, node.src)
            if function not in (operator.floordiv, operator.mod) or low(b) > 0:
                return function(a, b)
        self._refuse(
            "the shape of a result doesn't follow from the sizes. Return a whole array, and how "
            "much of it is filled"
        )
