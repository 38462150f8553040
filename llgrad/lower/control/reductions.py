"""The loops of a reduction within an array statement."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from llgrad.ir.dtype import DType, is_float
from llgrad.ir.index import ceil_div, high, least, low, plain, stride
from llgrad.ir.ops import Op, Shape, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp, identity
from llgrad.lower.control.builder import RoutineBuilder
from llgrad.lower.control.facts import usual
from llgrad.lower.control.memory import View
from llgrad.lower.control.routine import Load, Statement, walk
from llgrad.lower.indexing import NodeElement
from llgrad.lower.kernel import WIDER

UNROLLED_EXTENT = 4  # an axis up to this long has no loop
SHORT_SUM = 2048  # a float32 sum that may be longer is kept in float64
# A reduction of this many elements to one is cut into parts, which threads can share.
LONG_REDUCTION, PART = 1 << 16, 1 << 13
# Past this many bytes, columns don't stay in the cache, so their sums go a few rows at a time.
CACHED_BYTES, ROWS, STRIP = 1 << 18, 4, 512

Memo = dict[NodeElement, UOp]
Evaluate = Callable[[NodeElement, Memo], UOp]


def fixed_count(shape: Sequence[Size]) -> float:
    return math.prod(map(low, shape)) if all(type(n) is int for n in shape) else math.inf


def with_index(indices: Shape, axis: int, index: Size) -> Shape:
    return (*indices[:axis], index, *indices[axis + 1 :])


def _total_dtype(node: UOp) -> DType:
    is_long = any(high(node.src[0].shape[axis]) > SHORT_SUM for axis in node.arg.axes)
    return (
        WIDER.get(node.dtype, node.dtype) if is_long and node.arg.combine is Op.ADD else node.dtype
    )


def _combine(op: Op, total: UOp, term: UOp) -> UOp:
    if term.op is Op.MUL and op is Op.ADD and is_float(term.dtype) and term.dtype == total.dtype:
        return UOp(Op.FMA, term.dtype, (*term.src, total))
    return total.apply(op, term.cast(total.dtype))


class Reducer:
    """Computes one element of each of several REDUCEs over the same axes, in a shared loop."""

    def __init__(
        self, builder: RoutineBuilder, evaluate: Evaluate, nodes: list[UOp], mask: UOp
    ) -> None:
        self._builder, self._evaluate, self._nodes, self._mask = builder, evaluate, nodes, mask
        self._shape, self._ops = nodes[0].src[0].shape, [node.arg.combine for node in nodes]
        self._starts = [identity(node.arg.combine, _total_dtype(node)) for node in nodes]

    def values(self, indices: Shape, memo: Memo) -> list[UOp]:
        axes = list(self._nodes[0].arg.axes)
        count = fixed_count([self._shape[axis] for axis in axes])
        if numel(self._nodes[0].shape) == 1 and LONG_REDUCTION <= count < math.inf:
            totals = self._in_parts(indices, axes, int(count), memo)
        else:
            totals = self._over(indices, axes, 0, self._shape[axes[0]], memo)
        return [total.cast(node.dtype) for total, node in zip(totals, self._nodes)]

    def _add(self, totals: Sequence[UOp], terms: Sequence[UOp]) -> list[UOp]:
        return list(map(_combine, self._ops, totals, terms))

    def _over(
        self, indices: Shape, axes: list[int], first: Size, count: Size, memo: Memo
    ) -> list[UOp]:
        def terms(k: Size, memo: Memo) -> list[UOp]:
            at = with_index(indices, axes[0], first + k)
            if axes[1:]:
                return self._over(at, axes[1:], 0, self._shape[axes[1]], memo)
            return [
                self._evaluate(NodeElement(x.src[0], at, self._mask), memo) for x in self._nodes
            ]

        if fixed_count([count]) > UNROLLED_EXTENT:
            step = lambda k, totals: self._add(totals, terms(k, dict(memo)))
            return self._builder.loop(count, step, self._starts, self._ops)
        totals = self._starts
        for k in range(low(count)):
            totals = self._add(totals, terms(k, memo))
        return totals

    def _in_parts(self, indices: Shape, axes: list[int], count: int, memo: Memo) -> list[UOp]:
        builder, extent = self._builder, low(self._shape[axes[0]])
        length = -(-PART * extent // count)
        parts = [builder.allocate(x.dtype, (ceil_div(extent, length),)) for x in self._starts]

        def part(k: Size, _: list[UOp]) -> None:
            first = k * length
            totals = self._over(indices, axes, first, least(length, extent - first), dict(memo))
            for view, total in zip(parts, totals):
                builder.store(view.element([k]), total)

        builder.loop(parts[0].shape[0], part)
        join = lambda k, totals: self._add(totals, [builder.load(x.element([k])) for x in parts])
        return builder.loop(parts[0].shape[0], join, self._starts, self._ops)


def column_axis(builder: RoutineBuilder, evaluate: Evaluate, node: UOp) -> int | None:
    """If a REDUCE runs down a large array's columns, the axis of its result that runs across."""
    source, kept = node.src[0], [k for k, n in enumerate(node.shape) if n != 1]
    if len(node.arg.axes) != 1 or not kept or usual(numel(source.shape)) * 8 < CACHED_BYTES:
        return None
    (axis,), counters = node.arg.axes, [builder.new_loop(n).counter for n in source.shape]
    point = tuple([0 if n == 1 else counter for n, counter in zip(source.shape, counters)])
    with builder.inside(body := list[Statement]()):
        evaluate(NodeElement(source, point), {})
    for load in [x for x in walk(body) if isinstance(x, Load)]:
        down, across = (stride(plain(load.index), counters[k]) for k in (axis, kept[-1]))
        reach = usual(down or 0) * usual(source.shape[axis]) * load.value.dtype.itemsize
        # A derivative would scatter down each column, which is slow even in the cache.
        is_slow = abs(reach) > CACHED_BYTES or (builder.needs_gradient and reach != 0)
        if across == 1 and is_slow and usual(node.shape[kept[-1]]) > 8 * ROWS:
            return kept[-1]
    return None


def reduce_by_rows(
    builder: RoutineBuilder, evaluate: Evaluate, node: UOp, totals: View, line: Shape, across: int
) -> None:
    """Fill one line of a REDUCE's result, a strip of columns at a time."""
    source, op, (down,) = node.src[0], node.arg.combine, node.arg.axes
    height, width = source.shape[down], source.shape[across]
    is_whole = builder.needs_gradient  # a tape is small only if the loops' counts never change

    def strip(number: Size, _: list[UOp]) -> None:
        def each_column(rows: list[Size] | None) -> None:
            def column(j: Size, _: list[UOp]) -> None:
                element = totals.element(at := with_index(line, across, number * STRIP + j))
                total = identity(op, totals.dtype) if rows is None else builder.load(element)
                for row in rows or ():
                    total = _combine(
                        op, total, evaluate(NodeElement(source, with_index(at, down, row)), {})
                    )
                builder.store(element, total)

            builder.loop(width if is_whole else least(STRIP, width - number * STRIP), column)

        each_column(None)
        builder.loop(height // ROWS, lambda k, _: each_column([k * ROWS + r for r in range(ROWS)]))
        builder.loop(height % ROWS, lambda k, _: each_column([height // ROWS * ROWS + k]))

    builder.loop(1 if is_whole else ceil_div(width, STRIP), strip)


def allocate_totals(builder: RoutineBuilder, node: UOp) -> View:
    return builder.allocate(_total_dtype(node), node.shape)
