"""A routine's numbers and arrays as `llgrad.numpy` sees them, so that its functions serve here."""

import itertools
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.frontend.graph.caller import Caller
from llgrad.frontend.graph.numbers import plain
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.loops.core import complexes, integers, scalars
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.forms import lift
from llgrad.frontend.loops.core.front_values import inner
from llgrad.frontend.loops.core.values import Complex, Limit, NdArray, Scalar
from llgrad.frontend.options import Options
from llgrad.ir.dtype import COMPLEX64, FLOAT32, INT64, DType, complex_dtype, real_dtype
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both, complex_of
from llgrad.lower.control.assignments import as_leaf, graph_sources, is_expensive, memory_order
from llgrad.lower.control.builder import either, negation
from llgrad.lower.control.facts import usual
from llgrad.lower.control.memory import View
from llgrad.numpy.base import READ_ONLY, Array, fresh
from llgrad.tensor.promotion import DEFAULTS

MAX_PENDING_DEPTH = 60  # a longer expression is stored, which bounds the expander's recursion


class Weak:
    """A run-time Python number as an operand of `llgrad.numpy`.

    Where NumPy's rules need a fact about its value, the likely answer is assumed and checked.
    """

    __slots__ = ("_number", "_scalar", "_t")

    def __init__(self, t: LoopContext, scalar: Scalar, number: Any = None) -> None:
        """`number` is the tape's proxy for it, if the guard has its value."""
        self._t, self._scalar, self._number = t, scalar, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._scalar.kind  # for isinstance

    def as_node(self, dtype: DType) -> UOp:
        return as_leaf(scalars.as_dtype(self._t, self._scalar, real_dtype(dtype))).cast(dtype)

    def known(self) -> Any:
        """Its value in this call, to which the trace is then specialized."""
        if self._number is not None:
            return plain(self._number)
        if self._scalar.kind is int:
            value = self._t.inputs.specialized(integers.as_size(self._t, self._scalar))
            if value is not None:
                return value
        raise Limit(f"{self._t.recorder.reading or 'NumPy'} needs a number that a loop computes")

    def _arithmetic(self, name: str, other: Any, is_reversed: bool) -> Any:
        t, other = self._t, other._scalar if issubclass(type(other), Weak) else other
        if isinstance(other, Array):
            return NotImplemented
        pair = (other, self._scalar) if is_reversed else (self._scalar, other)
        return as_weak(t, t.call(getattr(operator, name), pair))

    def _compare(self, name: str, other: Any) -> Any:
        t, is_weak = self._t, type(other) in (WeakInt, WeakFloat)
        if isinstance(other, Array) or not (is_weak or isinstance(other, int | float)):
            return NotImplemented
        if not (isinstance(self, int) and isinstance(other, int)):
            return getattr(operator, name)(self.known(), other.known() if is_weak else other)
        pair = self._scalar, other._scalar if is_weak else lift(t, other)
        if (condition := integers.compare(t, name, *pair)).op is Op.CONST:
            return condition.arg
        guesses = [
            x.node.arg if x.node.op is Op.CONST else usual(integers.as_size(t, x)) for x in pair
        ]
        holds = getattr(operator, name)(*guesses)
        t.builder.check(condition if holds else negation(condition), "a size or an int is unusual")
        return holds

    def __bool__(self) -> bool:
        return bool(self._compare("ne", 0))

    def __int__(self) -> int:
        return int(self.known())

    def __float__(self) -> float:
        return float(self.known())

    def __neg__(self) -> Any:
        return as_weak(self._t, self._t.call(operator.neg, (self._scalar,)))

    def __abs__(self) -> Any:
        return as_weak(self._t, self._t.call(abs, (self._scalar,)))

    def __hash__(self) -> int:
        return hash(self.known())


def _install(name: str) -> None:
    if name in scalars.COMPARISONS:
        setattr(Weak, f"__{name}__", lambda self, other: self._compare(name, other))
    else:
        setattr(Weak, f"__{name}__", lambda self, other: self._arithmetic(name, other, False))
        setattr(Weak, f"__r{name}__", lambda self, other: self._arithmetic(name, other, True))


for _name in (*scalars.COMPARISONS, "add", "sub", "mul", "truediv", "floordiv", "mod"):
    _install(_name)


class WeakFloat(Weak):
    __slots__ = ()


class WeakComplex(Weak):
    __slots__ = ()

    def as_node(self, dtype: DType) -> UOp:
        parts = complexes.as_node(self._t, self._scalar, complex_dtype(dtype)).src
        return complex_of(*map(as_leaf, parts)).cast(dtype)


class WeakInt(Weak):
    __slots__ = ()

    def as_extent(self, limit: int | None) -> Size:
        return integers.as_size(self._t, self._scalar)

    as_offset = as_extent

    def __index__(self) -> int:
        return int(self.known())


DEFAULTS.update({WeakFloat: FLOAT32, WeakInt: INT64, WeakComplex: COMPLEX64})


def as_weak(t: LoopContext, value: Any, number: Any = None) -> Any:
    if type(value) is Complex:
        return WeakComplex(t, value)  # type: ignore[arg-type]
    if type(value) is not Scalar:
        return value
    return (WeakInt if value.kind is int else WeakFloat)(t, value, number)


def storage_order(view: View) -> tuple[int, ...] | None:
    """A view's axes from the outermost in memory, or None if that is their own order."""
    order = memory_order(view)
    counted = [axis for axis in order if view.shape[axis] != 1 and view.strides[axis] != 0]
    return None if counted == sorted(counted) else tuple(order)


def as_front(t: LoopContext, array: NdArray) -> Array:
    """An Array of its own cell, whose node reads the routine's memory."""
    if array.masked is not None:
        return array.masked
    if array.node is not None and (array.node.depth > MAX_PENDING_DEPTH or _is_reused(t, array)):
        t.view(array)
    if array.node is not None:
        front = fresh(array.node, t.recorder.program.device, array.order)
    else:
        order = storage_order(view := t.view(array))
        _require_order(t, view if order is None else view.permuted(order))
        node = t.expander.read(view if order is None else view.permuted(order))
        front = fresh(node, t.recorder.program.device, order)
    if not array.is_writable:
        front._role = READ_ONLY
    return front


def _require_order(t: LoopContext, view: View) -> None:
    """Check that run-time strides have the order that was assumed for the result's layout."""
    builder = t.builder
    axes = [(n, by) for n, by in zip(view.shape, view.strides) if n != 1 and by != 0]
    steps = [by if usual(by) >= 0 else -by for _, by in axes]
    for long, short in itertools.pairwise(steps):
        if (holds := both(builder.at_most(0, short), builder.at_most(short, long))) is not TRUE:
            is_empty = reduce(either, [builder.at_most(n, 0) for n, _ in axes])
            builder.check(either(is_empty, holds), "an array's layout has changed")


def _is_reused(t: LoopContext, array: NdArray) -> bool:
    """Whether a pending array would be expensive to compute again, and will be needed again."""
    assert array.node is not None
    frames = t.machine.frames
    uses = sum(inner(value) is array for frame in frames for value in frame.stack)
    for frame in frames:
        slots = [slot for slot, value in enumerate(frame.slots) if inner(value) is array]
        uses += sum(frame.code.is_live(slot, frame.at) for slot in slots)
    return uses > 1 and is_expensive(array.node)


class _NoCaller(Caller):
    def lift(self, array: Any) -> Array:
        raise Limit("it uses an array in a way that only a graph can")


class LoopRecorder(Recorder):
    """The recorder for a routine's array statements. Python can read only constant values."""

    is_routine = True
    extent: Callable[[Index], Any]
    count: Callable[[UOp], Size]  # of a mask's true elements
    inspect: Callable[[UOp], None] | None = None  # sees each graph
    inline: Callable[[UOp], UOp]  # gives the same value with no composites

    def __init__(self, options: Options) -> None:
        super().__init__(options, [])
        self.caller = _NoCaller(self.program, [], self.extents)

    def admit(self, value: UOp) -> UOp:
        if self.inspect:
            self.inspect(value)
        return self.inline(value)

    def number(self, size: Index) -> int:
        return self.extent(size)  # type: ignore[no-any-return]

    def measure(self, mask: UOp, device: Device) -> "Size | None":
        return None if self._is_constant(mask) else self.count(mask)

    def is_predictable(self, node: UOp) -> bool:
        return False

    def _is_constant(self, node: UOp) -> bool:
        parts = toposort(node, sources=graph_sources)
        has_sizes = any(isinstance(n, Index) for part in parts for n in part.shape)
        leaves = [x for x in parts if not graph_sources(x) and x.buffer is None]
        return not has_sizes and all(x.op in (Op.CONST, Op.IOTA) for x in leaves)

    def show(self, cell: Cell, writes: bool) -> Any:
        if not self._is_constant(cell.value):
            self.refuse(reads=True)
        return super().show(cell, writes)
