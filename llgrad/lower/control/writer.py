"""Lets the library write a routine's statements with Python's own `for`, `with` and indexing.

    for i in w.each(n):  # iterations may run in any order: in vectors, on threads, as a kernel
        for j in w.range(i):  # these run in order
            with w.when(a[i, j] < 0):
                a[i, j] = a[i, j] * 2

The Python runs once. Counters are indices, and elements are nodes. A value that is made inside a
loop or a branch can leave it only through an array. Nothing is checked, so an index that comes
from data must go through `index`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from llgrad.ir.dtype import INT64, POINTER, UINT64, DType, is_complex, real_dtype
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_index, ceil_div, high
from llgrad.ir.ops import ELEMENTWISE, Op, Shape, Size
from llgrad.ir.uop import TRUE, UOp, complex_of, const, identity
from llgrad.lower.backend import Registers
from llgrad.lower.complex import on_parts
from llgrad.lower.control.builder import RoutineBuilder, negation
from llgrad.lower.control.facts import usual
from llgrad.lower.control.memory import Block, Element, Layout, View, row_major, whole
from llgrad.lower.control.routine import Jump, Label, Load, Loop, Store, in_lanes
from llgrad.lower.machine import lanes_of

# A loop of up to this many turns is written out, and an array with no longer axis can be kept in
# registers. More would make more code, which takes longer to compile.
UNROLLED = 8


class _Held(NamedTuple):
    """The elements of a small array that is kept in registers, by position."""

    values: dict[Size, UOp]
    depth: int  # of the loops and branches around the place where it was made


@dataclass(frozen=True)
class LoopArray:
    """An array in a routine. A subscript for each axis gives an element, and any other a view."""

    writer: LoopWriter
    view: View
    held: _Held | None = None
    is_conjugated: bool = False

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def T(self) -> LoopArray:
        return replace(self, view=self.view.permuted(range(len(self.shape))[::-1]))

    @property
    def has_contiguous_rows(self) -> bool:
        return self.view.strides[-1] in (1, -1)

    @property
    def fits_registers(self) -> bool:
        return all(isinstance(extent, int) and extent <= UNROLLED for extent in self.shape)

    def conj(self) -> LoopArray:
        """A read-only view of the conjugates."""
        return replace(self, is_conjugated=not self.is_conjugated)

    def as_real(self) -> LoopArray:
        """Complex elements as pairs of real ones along the last axis, whose stride must be 1."""
        if not is_complex(self.dtype):
            return self
        view, strides = self.view, (*[2 * x for x in self.view.strides[:-1]], 1)
        layout = Layout(view.block, real_dtype(self.dtype), 2 * view.offset, strides)
        return LoopArray(self.writer, whole(layout, (*view.shape[:-1], 2 * view.shape[-1])))

    def flipped(self, *axes: int) -> LoopArray:
        view = self.view
        corner = [n - 1 if axis in axes else 0 for axis, n in enumerate(view.shape)]
        steps = [
            tuple([-x for x in step]) if k in axes else step for k, step in enumerate(view.steps)
        ]
        first = view.element(corner).subscripts
        return replace(self, view=View(view.layout, view.shape, first, tuple(steps)))

    def __getitem__(self, key: Any) -> Any:
        """A slice has no step, and lies within its axis."""
        view, keys = self.view, key if type(key) is tuple else (key,)
        keys += (slice(None),) * (len(view.shape) - len(keys))
        element = view.element([x.start or 0 if type(x) is slice else x for x in keys])
        if kept := [axis for axis, x in enumerate(keys) if type(x) is slice]:
            stops = [view.shape[k] if keys[k].stop is None else keys[k].stop for k in kept]
            shape = tuple([stop - (keys[k].start or 0) for k, stop in zip(kept, stops)])
            steps = tuple([view.steps[axis] for axis in kept])
            return replace(self, view=View(view.layout, shape, element.subscripts, steps))
        if self.held is not None:
            value = self.held.values[element.position]
        else:
            value = self.writer.builder.load(element)
        return value.conj() if self.is_conjugated else value

    def __setitem__(self, key: Any, value: UOp | float) -> None:
        """Store an element, or a vector from there along the last axis, whose stride must be 1."""
        builder, element = (
            self.writer.builder,
            self.view.element(key if type(key) is tuple else (key,)),
        )
        if not isinstance(value, UOp):
            value = const(value, self.dtype)
        elif isinstance(value, Index):
            value = builder.value(value).cast(self.dtype)
        parts = self.writer.split(value)
        if self.held is not None:
            assert self.held.depth == self.writer.depth, "registers can't change in a loop"
            self.held.values[element.position] = _joined(parts)
            return
        for part, place in zip(parts, _in_parts(element), strict=True):
            position = as_index(place.position)
            builder.emit(Store(part, place, position, builder.facts, TRUE, lanes_of(part)))

    def vector(self, key: Sequence[Size], lanes: int) -> UOp:
        """Some elements from there along the last axis, whose stride must be 1."""
        builder, element = self.writer.builder, self.view.element(key)
        value = in_lanes(builder.temporary(self.dtype), lanes)
        builder.emit(Load(value, element, as_index(element.position), builder.facts, TRUE, lanes))
        return value


def _in_parts(element: Element) -> list[Element]:
    return [element.part(0), element.part(1)] if is_complex(element.layout.dtype) else [element]


def _joined(parts: Sequence[UOp]) -> UOp:
    return complex_of(*parts) if parts[1:] else parts[0]


class LoopWriter:
    """Gives a procedure its loops, branches and arrays, and emits their statements."""

    def __init__(self, builder: RoutineBuilder, registers: Registers) -> None:
        """Statements that will be differentiated get no vectors, and no loop marked independent."""
        self.builder, self._promises = builder, not builder.needs_gradient
        self.registers = registers if self._promises else Registers()
        self._real: dict[UOp, UOp] = {}  # each value in real arithmetic
        self.depth = 0  # of the loops and branches that are open

    # Values

    def value(self, size: Size) -> UOp:
        """An index as an int64."""
        return self.builder.value(size)

    def usual(self, size: Size) -> int:
        """A guess at an extent, by which to choose an algorithm."""
        return min(usual(size), high(size))

    def split(self, value: UOp) -> tuple[UOp, ...]:
        """A value in real arithmetic, as a statement needs it: two parts if it is complex."""
        real = self._real
        sources = lambda x: () if x in real or x.op not in ELEMENTWISE else x.src
        for node in toposort(value, sources=sources):
            if node not in real and node.op in ELEMENTWISE:
                real[node] = on_parts(node.replace(tuple([real.get(x, x) for x in node.src])))
        value = real.get(value, value)
        return value.src if is_complex(value.dtype) else (value,)

    def index(self, value: UOp, extent: Size) -> Size:
        """An integer as an index into an axis that isn't empty. It is clamped."""
        clamped = (
            self.split(value)[0].cast(INT64).apply(Op.MIN, self.value(extent - 1)).apply(Op.MAX, 0)
        )
        return self.builder.atom(clamped, 0, max(high(extent) - 1, 0))

    # Arrays

    def empty(self, dtype: DType, shape: Shape) -> LoopArray:
        """New memory. Its shape may depend only on those of the procedure's arrays."""
        return LoopArray(self, self.builder.allocate(dtype, shape))

    @contextmanager
    def cached(self, array: LoopArray) -> Iterator[LoopArray]:
        """A copy in registers of an array that is small enough, which is stored afterwards."""
        if array.held is not None or not array.fits_registers:
            yield array
            return
        layout = Layout(Block(const(0, POINTER)), array.dtype, 0, row_major(array.shape))
        copy = LoopArray(self, whole(layout, array.shape), _Held({}, self.depth))
        self.copy(copy, array)
        yield copy
        self.copy(array, copy)

    def copy(self, target: LoopArray, source: LoopArray) -> None:
        if not target.shape:
            target[()] = source[()]
            return
        for i in self.each(target.shape[0]):
            if target.shape[1:]:
                self.copy(target[i], source[i])
            else:
                target[i] = source[i]

    # Loops and branches

    def range(self, *bounds: Size, unrolled: int = UNROLLED) -> Iterator[Size]:
        """As Python's, with a positive step. Don't `break` out of it."""
        return self._turns(bounds, unrolled, is_independent=False)

    def each(self, *bounds: Size, unrolled: int = UNROLLED) -> Iterator[Size]:
        """Like `range`, with the promise that no iteration writes what another uses."""
        return self._turns(bounds, unrolled, is_independent=True)

    def _turns(self, bounds: Sequence[Size], unrolled: int, is_independent: bool) -> Iterator[Size]:
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        count = ceil_div(stop - start, step)
        if isinstance(count, int) and count <= unrolled:
            yield from [start + turn * step for turn in range(count)]
        else:
            loop = self.builder.new_loop(count)
            loop.is_independent = is_independent if self._promises else None
            with self._inside(loop):
                yield start + loop.counter * step

    @contextmanager
    def _inside(self, loop: Loop) -> Iterator[None]:
        self.depth += 1
        with self.builder.inside(loop.body, loop):
            yield
        self.depth -= 1
        self.builder.emit(loop)

    @contextmanager
    def when(self, condition: UOp) -> Iterator[None]:
        builder, facts = self.builder, self.builder.facts
        builder.emit(Jump(negation(*self.split(condition)), end := Label()))
        self.depth += 1
        yield
        self.depth, builder.facts = self.depth - 1, facts
        self._arrive(end)

    @contextmanager
    def validating(self, flag: LoopArray) -> Iterator[Callable[[UOp, Size], Size]]:
        """A block with a checking form of `index`. A bad index ends the block and clears `flag`.

        A branch that is never taken costs less than clamping.
        """
        builder, failed, end = self.builder, Label(), Label()

        def index(value: UOp, extent: Size) -> Size:
            wide = value.cast(INT64)
            is_invalid = self.value(extent).cast(UINT64) <= wide.cast(UINT64)
            if self._promises:
                builder.emit(Jump(is_invalid, failed))
            else:  # a tape would have to store each jump
                builder.check(negation(is_invalid), "an index is out of range")
            return builder.atom(wide, 0, max(high(extent) - 1, 0))

        self.depth += 1
        yield index
        if self._promises:
            builder.emit(Jump(TRUE, end))
            builder.emit(failed)
            flag[()] = False
            self._arrive(end)
        self.depth -= 1

    def _arrive(self, label: Label) -> None:
        self.builder.emit(Jump(TRUE, label))
        self.builder.emit(label)

    def carry(
        self,
        count: Size,
        step: Callable[[Size, list[UOp]], Sequence[UOp]],
        firsts: Sequence[UOp],
        folds: Sequence[Op] = (),
        unrolled: int = UNROLLED,
    ) -> list[UOp]:
        """A loop that carries values from `firsts` through `step`, and returns their last ones.

        With `folds`, each only combines terms by its own operation, and may do so in any order.
        """
        if isinstance(count, int) and count <= unrolled:
            for turn in range(count):
                firsts = step(turn, list(firsts))
            return list(firsts)
        loop, given = self.builder.new_loop(count), [*map(self.split, firsts)]
        new = lambda part: in_lanes(self.builder.temporary(part.dtype), lanes_of(part))
        carries = [[*map(new, parts)] for parts in given]
        loop.firsts, loop.carries = [*chain(*given)], [*chain(*carries)]
        loop.folds = [op for op, parts in zip(folds, given) for _ in parts]
        loop.is_independent = bool(folds) if self._promises else None
        with self._inside(loop):
            loop.nexts = [*chain(*map(self.split, step(loop.counter, [*map(_joined, carries)])))]
        return [*map(_joined, carries)]

    def fold(self, op: Op, dtype: DType, count: Size, term: Callable[[Size], UOp]) -> UOp:
        """The sum, the maximum or the like of some terms."""
        step = lambda k, totals: [totals[0].apply(op, term(k))]
        return self.carry(count, step, [identity(op, dtype)], [op])[0]
