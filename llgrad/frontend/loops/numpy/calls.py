"""NumPy's functions in a routine. `llgrad.numpy` builds a call's graph, which becomes loops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from llgrad.frontend.graph.numbers import is_number
from llgrad.frontend.interpreter.machine import NO_KEYWORDS
from llgrad.frontend.loops.core import complexes
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.forms import Mismatch, for_each_option, lift
from llgrad.frontend.loops.core.scalars import as_dtype
from llgrad.frontend.loops.core.values import (
    SOME_VIEW,
    Complex,
    Limit,
    List,
    Mixed,
    NdArray,
    Scalar,
    dtype_of,
    is_complex_number,
    is_ndarray,
    is_real,
    settled,
)
from llgrad.frontend.loops.numpy.operands import as_front, as_weak, storage_order
from llgrad.frontend.stops import Break
from llgrad.frontend.tracer.kinds import is_atom, is_fixed
from llgrad.frontend.tracer.library import build
from llgrad.ir.dtype import BOOL, DType, complex_dtype, is_complex, real_dtype
from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.ops import Op, Region, Shape, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UNCHECKED, UOp, complex_of
from llgrad.lower.control.assignments import as_leaf, graph_sources
from llgrad.lower.control.builder import MAX_EXTENT
from llgrad.lower.control.facts import usual
from llgrad.lower.control.memory import Layout, View, row_major, whole
from llgrad.numpy.base import READ_ONLY, SCALAR, Array, result
from llgrad.numpy.host_calls import leaves, map_leaves
from llgrad.numpy.masked import Masked
from llgrad.ops import searching
from llgrad.ops.movement import inverse

# Takes the shapes of the arrays among the arguments. Gives groups of (array, axis) that must match.
Alignment = Callable[[list[NdArray]], list[list[tuple[int, int]]]]
CALL_STEPS = 100  # of the interpreter, that tracing one call takes about as long as
_SHAPES_DIFFER = "the shapes of two arrays differ"


def align_axes(arrays: list[NdArray]) -> list[list[tuple[int, int]]]:
    """The axes that must match when arrays broadcast together."""
    ranks = {at: len(x.shape) for at, x in enumerate(arrays) if x.masked is None}
    depths = range(1, 1 + max(ranks.values(), default=0))
    return [[(at, rank - k) for at, rank in ranks.items() if rank >= k] for k in depths]


def align_mask(arrays: list[NdArray]) -> list[list[tuple[int, int]]]:
    """For a subscript: a mask matches its array, and arrays of integers match the values."""
    if len(arrays) > 1 and arrays[1].dtype == BOOL and arrays[1].masked is arrays[0].masked is None:
        return [[(0, axis), (1, axis)] for axis in range(min(len(x.shape) for x in arrays[:2]))]
    if any(x.masked is not None or len(x.shape) != 1 for x in arrays[1:]):
        return []
    is_flat = arrays[0].masked is None and len(arrays[0].shape) == 1
    return [[(at, 0) for at in range(1, len(arrays))]] if is_flat else []


def align_product(arrays: list[NdArray]) -> list[list[tuple[int, int]]]:
    ranks = [len(x.shape) for x in arrays]
    return [[(0, ranks[0] - 1), (1, max(ranks[1] - 2, 0))]] if ranks[1:] and all(ranks) else []


_ELEMENTWISE = (align_axes, align_mask)  # beside whose arrays a Python number has no dtype


def call(
    t: LoopContext,
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any] = NO_KEYWORDS,
    aligns: Alignment | None = None,
    sharing: str = "",
) -> Any:
    """Call a function of Arrays.

    `sharing` matters if it gives a view: "always", "if possible" for one that copies where the
    strides allow no view, or "if flat" for one that copies unless its operand is contiguous.
    Otherwise it isn't known when NumPy copies.
    """
    t.effort += CALL_STEPS
    return _Call(t, sharing).run(function, args, keywords, aligns)


class _Call:
    def __init__(self, t: LoopContext, sharing: str) -> None:
        self._t, self._sharing = t, sharing
        self._operands: dict[Any, tuple[Any, NdArray, Array, UOp]] = {}  # by the Array's cell
        self._masked: dict[int, NdArray] = {}

    def run(self, function: Any, args: Any, keywords: Any, aligns: Alignment | None) -> Any:
        t = self._t
        given = t.copy((tuple(args), dict(keywords)), self._read)
        flat = list(leaves((given[0], tuple(given[1].values()))))
        originals = {id(x): x for x in flat if is_ndarray(x)}
        arrays = [t.array(x) for x in flat if is_ndarray(x)]
        fitted = _aligned(t, arrays, aligns(arrays)) if aligns else arrays
        fronts: dict[int, Array] = {}
        for key, array in zip([id(x) for x in flat if is_ndarray(x)], fitted):
            if key not in fronts:
                front = fronts[key] = as_front(t, array)
                if array.masked is None:
                    self._operands[front._cell] = originals[key], array, front, front._cell.value
                else:
                    self._masked[id(front)] = array
        direct = {id(x) for x in (*given[0], *given[1].values()) if aligns in _ELEMENTWISE}

        def convert(x: Any) -> Any:
            return fronts[id(x)] if id(x) in fronts else self._number(x, flat, id(x) in direct)

        args, keywords = map_leaves(convert, given)
        outcome = build(t, function, args, keywords, is_numpy=True)
        if any(type(x.masked) is not Masked for x in self._masked.values()):
            raise Break("it needs the elements that a mask selects")
        self._write_back(tuple(originals.values()))
        return map_leaves(self._result, outcome)

    def _read(self, value: Any) -> Any:
        if type(value) is List:
            return self._t.call(np.array, (value,))
        if id(value) in self._t.constants:
            raise Limit("it uses an array that a routine can't hold")
        is_known = (
            is_ndarray(value) or is_real(value) or is_complex_number(value) or type(value) is Mixed
        )
        return value if is_known else self._t.concrete(value)

    def _number(self, value: Any, others: list[Any], is_weak: bool) -> Any:
        t = self._t
        if type(value) is Complex or (is_number(value) and is_complex_number(value)):
            return _complex_operand(t, value, others, is_weak)
        if type(value) is Mixed:
            value = _one_kind(t, value, others, is_weak)
        if type(value) is not Scalar and not is_number(value):
            return value
        x = lift(t, value)
        if x.node.op is Op.CONST and x.wide is None:
            return settled(x.kind, x.node)
        if x.kind in (int, float):
            return as_weak(t, x, value if is_number(value) else None)
        return result(as_leaf(x.node), t.recorder.program.device)

    def _write_back(self, sources: tuple[Any, ...]) -> None:
        t = self._t
        for cell, (original, array, _, before) in self._operands.items():
            if cell.value is not before:
                node, target = checked(t, cell.value), t.array(original)
                t.touch()
                if target.node is not None and node.shape == target.node.shape:
                    target.node = node
                    continue
                view = t.view(target)._replace(shape=array.shape)
                order = storage_order(view) if array.view is not None else array.order
                t.write(view if order is None else view.permuted(order), node, sources)

    def _result(self, value: Any) -> Any:
        t = self._t
        if type(value) is Masked:
            for part in value._selection:
                checked(t, part.uop)
            known = self._masked.get(id(value))
            return t.pending(NdArray(masked=value)) if known is None else known
        if not isinstance(value, Array):
            if hasattr(value, "_scalar"):
                return value._scalar
            if not (is_atom(value) or is_fixed(value)):
                raise Break(f"NumPy gives a {type(value).__name__}")
            return value
        if value._role is SCALAR or value._cell not in self._operands:
            return adopt(t, value)
        original, array, front, before = self._operands[value._cell]
        view = t.view(original)._replace(shape=array.shape)
        order = storage_order(view) if array.view is not None else array.order
        source = view if order is None else view.permuted(order)
        is_flat = len(view.shape) == 1 and self._sharing != "if flat"
        is_written = value._cell.value is not before
        may_share = self._sharing in ("always", "if possible")
        if not (may_share or is_flat or _is_dense(source) or is_written):
            if self._sharing == "if flat" and _has_gaps(t, source):
                return adopt(t, value.copy())
            raise Limit("it may copy an array that isn't contiguous, or may not")
        if value is front:
            return original
        is_writable = array.is_writable and value._role is not READ_ONLY
        try:
            return NdArray(_moved(source, value._view), is_writable=is_writable, identity=SOME_VIEW)
        except _NeedsCopy:
            if self._sharing != "if possible":
                raise
            return adopt(t, value.copy())


def adopt(t: LoopContext, value: Array) -> Any:
    """Convert a new Array to a routine's array or scalar."""
    node, view = checked(t, value._cell.value), value._view
    if value._role is SCALAR:
        return complexes.from_node(t.expander.scalar(value.uop))
    is_writable = value._role is not READ_ONLY
    if view is None or (view.op is Op.PERMUTE and not view.src[0].src):
        order = None if view is None else inverse(view.arg)
        return t.pending(NdArray(node=node, order=order, is_writable=is_writable))
    if is_writable and len(value._extents) < 2:
        return t.pending(NdArray(node=value.uop))
    moved = _moved(t.expander.stored(node), view)
    return NdArray(moved, is_writable=is_writable, identity=SOME_VIEW)


def count_of(t: LoopContext, mask: UOp) -> Size:
    """How many elements of a mask are true."""
    total, size = t.recorder.admit(searching.count_true(mask)), numel(mask.shape)
    count = t.expander.scalar(checked(t, total))
    atom = t.builder.atom(count, 0, min(high(size), MAX_EXTENT), usual(size) // 2)
    t.builder.assume(t.builder.at_most(atom, size))
    return atom


def checked(t: LoopContext, node: UOp) -> UOp:
    """Emit a graph's index checks now, as NumPy would raise now, and return it without them."""
    parts = toposort(node, sources=graph_sources) if node.flags & UNCHECKED else []
    new: dict[UOp, UOp] = {}
    for part in parts:
        sources = tuple([new[source] for source in graph_sources(part)])
        if part.op is Op.CHECK:
            t.builder.check(t.expander.scalar(sources[1]), part.arg)
        new[part] = sources[0] if part.op is Op.CHECK else part.replace(sources or part.src)
    return new.get(node, node)


def _complex_operand(t: LoopContext, z: Any, others: list[Any], is_weak: bool) -> Any:
    real = _one_kind(t, z.real, others, is_weak) if type(z.real) is Mixed else z.real
    if (kind := lift(t, real).kind) is float:
        return as_weak(t, Complex(real, z.imag))
    parts = complexes.as_node(t, z, complex_dtype(dtype_of(kind))).src
    return result(complex_of(*map(as_leaf, parts)), t.recorder.program.device)


def _one_kind(t: LoopContext, mixed: Mixed, others: list[Any], is_weak: bool) -> Any:
    """Convert a Mixed operand to one NumPy scalar, if all its types give the same result dtype."""
    kinds = [t.array(x).dtype for x in others if is_ndarray(x) and t.array(x).dtype != BOOL]
    if not is_weak:
        kinds = [dtype_of(lift(t, x).kind) for x in others if is_real(x)] if not kinds else []
    numbers = [lift(t, x).kind for x in mixed.options.values() if is_real(x)]
    examples = [kind() if is_weak and kind in (int, float) else dtype_of(kind) for kind in numbers]
    dtypes = {real_dtype(np.result_type(example, *kinds)) for example in examples}
    if len(dtypes) != 1:
        raise Mismatch("an array's dtype depends on data")
    (dtype,) = dtypes

    def convert(option: Any) -> Scalar:
        if not is_real(option):
            raise Limit("an operand that is no number")
        return Scalar(dtype.type, as_dtype(t, lift(t, option), dtype))

    return for_each_option(t, convert, mixed)


def _aligned(
    t: LoopContext, arrays: list[NdArray], groups: list[list[tuple[int, int]]]
) -> list[NdArray]:
    """Check that the extents in each group are equal, and give the arrays one node for them."""
    shapes = {at: list(arrays[at].shape) for group in groups for at, _ in group}
    for group in groups:
        group = [(at, axis) for at, axis in group if shapes[at][axis] != 1]
        extents = sorted([shapes[at][axis] for at, axis in group], key=lambda n: type(n) is not int)
        for at, axis in group:
            if type(extent := shapes[at][axis]) is not int and extent is not extents[0]:
                t.require_equal(extent, extents[0], _SHAPES_DIFFER)
                shapes[at][axis] = extents[0]
    return [_with_shape(x, tuple(shapes[at])) if at in shapes else x for at, x in enumerate(arrays)]


def _with_shape(array: NdArray, shape: Shape) -> NdArray:
    if shape == array.shape:
        return array
    if array.view is not None:
        return NdArray(array.view._replace(shape=shape), is_writable=array.is_writable)
    stored = tuple([shape[axis] for axis in array.order or range(len(shape))])
    assert array.node is not None
    region = Region((0,) * len(shape), (1,) * len(shape), stored)
    node = UOp(Op.SLICE, array.dtype, (array.node,), region)
    return NdArray(node=node, order=array.order, is_writable=array.is_writable)


# Views


class _NeedsCopy(Limit):
    """No strides give a view its new shape."""


def _is_dense(view: View) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(view.shape, view.strides, row_major(view.shape)))


def _has_gaps(t: LoopContext, view: View) -> bool:
    """Whether a view is provably not contiguous."""
    proves = t.builder.proves
    axes = zip(view.shape, view.strides, row_major(view.shape))
    return any(proves(n - 2) and (proves(a - b - 1) or proves(b - a - 1)) for n, a, b in axes)


def _reinterpreted(view: View, dtype: DType) -> View:
    """Complex elements with a new last axis for their parts, or such pairs as complex again."""
    if not is_complex(dtype):
        real = view.part(0)
        return real._replace(
            shape=(*view.shape, 2), steps=(*real.steps, (*[0] * len(view.first), 1))
        )
    *strides, last = view.strides
    if last != 1 or any(x % 2 != 0 for x in (view.offset, *strides)):
        raise Limit("it views floats as complex numbers, and they may not lie in pairs")
    layout = Layout(view.block, dtype, view.offset // 2, tuple([x // 2 for x in strides]))
    return whole(layout, view.shape[:-1])


def _moved(view: View, steps: UOp | None) -> View:
    """Apply an Array's movement operations to the view that holds its cell."""
    if steps is None or not steps.src:
        return view
    view, arg = _moved(view, steps.src[0]), steps.arg
    still = (0,) * len(view.first)

    def scaled(axis: int, by: Size) -> Shape:
        return tuple([x * by for x in view.steps[axis]])

    if steps.op is Op.PERMUTE:
        return view.permuted(arg)
    if steps.op in (Op.REAL, Op.IMAG):
        return view.part(int(steps.op is Op.IMAG))
    if steps.op is Op.PARAM:
        return _reinterpreted(view, steps.dtype)
    if steps.op is Op.SLICE:
        moves = tuple([scaled(axis, by) for axis, by in enumerate(arg.steps)])
        return View(view.layout, arg.shape, view.element(arg.starts).subscripts, moves)
    if steps.op is Op.EXPAND:
        kept = [x if a == b else still for x, a, b in zip(view.steps, view.shape, arg)]
        return view._replace(shape=arg, steps=tuple(kept))
    if steps.op is Op.WINDOW:
        kept = [scaled(k, arg.stride if k == arg.axis else 1) for k in range(len(view.shape))]
        return view._replace(shape=steps.shape, steps=(*kept, scaled(arg.axis, arg.dilation)))
    long = [(n, step) for n, step in zip(view.shape, view.steps) if n != 1]
    if [n for n, _ in long] == [n for n in arg if n != 1]:
        kept = [still if n == 1 else long.pop(0)[1] for n in arg]
        return view._replace(shape=arg, steps=tuple(kept))
    return whole(Layout(view.block, view.dtype, view.offset, _new_strides(view, arg)), arg)


def _new_strides(view: View, shape: Shape) -> Shape:
    """The strides of a reshaped view. Axes can be joined only if their elements lie evenly."""
    if _is_dense(view) or 0 in view.shape:
        return row_major(shape)
    runs: list[tuple[Size, Size]] = []  # of evenly spaced elements: their count and their stride
    for n, stride in [axis for axis in zip(view.shape, view.strides) if axis[0] != 1]:
        count = runs.pop()[0] if runs and runs[-1][1] == n * stride else 1
        runs.append((count * n, stride))
    strides: list[Size] = []
    taken: Size = 1  # of the last run, by the later axes
    for n in reversed(shape):
        strides.insert(0, runs[-1][1] * taken)
        taken *= n
        if taken == runs[-1][0] and runs[1:]:
            runs, taken = runs[:-1], 1
    if runs[1:]:
        is_sure = all(type(n) is int for n in (*view.shape, *view.strides, *shape))
        raise (_NeedsCopy if is_sure else Limit)("it reshapes an array that isn't contiguous")
    return tuple(strides)
