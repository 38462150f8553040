"""The parts of an attention kernel, and the arithmetic of an online softmax.

For each query there are three running values: the greatest score so far, the sum of the weights
relative to that maximum, and the weighted sum of values. When the maximum rises, both sums are
scaled down (Milakov and Gimelshein, 2018; Dao et al., "FlashAttention", 2022).
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import BOOL, INT64, Scalar, convert
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import (
    Index,
    as_index,
    greatest,
    high,
    least,
    nonnegative,
    plain,
    product,
    stride,
    unravel,
)
from llgrad.ir.ops import Op, Param, Size
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.chaining import MAX_WIDTH
from llgrad.lower.kernel import axes_of, find, level, points, stores_of
from llgrad.lower.ranges import Replacement, replace_ranges, unused_numbers


class Attention(NamedTuple):
    """The parts of an attention kernel, as a plan needs them.

    result[row, column] = sum over key of softmax(score) * value, for each point of `batch`.

    The four ranges may have an extent of 1.
    """

    batch: tuple[Index, ...]
    row: Index
    key: Index
    depth: Index
    column: Index
    left: UOp  # at (row, depth)
    right: UOp  # at (key, depth)
    product: UOp  # a placeholder for the sum of left * right, used in `score`
    score: UOp  # at (row, key)
    value: UOp  # at (key, column)
    result: UOp  # a placeholder for the weighted mean, used in `stores`
    stores: tuple[UOp, ...]
    empty_is_zero: bool  # where every score is -inf; otherwise that gives NaN
    # These come only to a backend that `trains_attention`.
    dropout: UOp | None = None  # at (row, key): scales a weight after it is added to the total
    row_stores: tuple[UOp, ...] = ()  # of the `statistics`

    def numbers(self) -> Iterator[int]:
        """Unused numbers for new ranges."""
        return unused_numbers(self.column)

    def mean(self, weighted: UOp, total: UOp) -> UOp:
        return weighted * (1 / (total.eq(0).where(1, total) if self.empty_is_zero else total))

    def statistics(self, row_max: UOp, total: UOp) -> dict[UOp, UOp]:
        """The values of the reduction's further results, by placeholder."""
        values = (finite_max(row_max), self.mean(total.like(1), total))
        return {
            placeholder(self.result, self.row, slot=-1 - at): x for at, x in enumerate(values, 1)
        }

    def visible_keys(self, first_row: Size, last_row: Size) -> tuple[Size, Size]:
        """The start and stop of the keys outside which all these rows' scores are -inf."""
        return visible_range(margins(self.score), self.row, self.key, first_row, last_row)


def find_attention(ast: UOp) -> Attention | None:
    """Take a kernel apart if it is attention, with each group of ranges flattened to one."""
    outer = next((x for x in find(Op.RANGE_REDUCE, level(ast)) if x.arg is Op.SOFTMAX), None)
    if outer is None:
        return None
    score, value, *dropout = outer.src[0].src
    weighted = score.ranges.union(*[factor.ranges for factor in dropout])
    (inner,) = find(Op.RANGE_REDUCE, level(score))
    left, right = inner.src[0].src
    if not left.ranges.isdisjoint(axes_of(outer)):
        left, right = right, left
    # A range of the inner sum may hide one of the kernel's.
    shared = value.ranges | right.ranges.difference(axes_of(inner))
    own = [axis for axis in axes_of(ast) if axis in weighted - shared]
    rows = sorted(own, key=lambda axis: high(axis.extent))[-1:]
    columns = [axis for axis in axes_of(ast) if axis not in weighted]
    statistics = find(Op.RESULT, level(ast))  # each is stored for all but the last range
    while points(columns) > MAX_WIDTH or (statistics and len(columns) > 1):
        del columns[0]

    groups, numbers = (rows, axes_of(outer), axes_of(inner), columns), unused_numbers(ast)
    row, key, depth, column = (_range(product(a.extent for a in g), next(numbers)) for g in groups)
    changes = _flatten(rows, row) | _flatten(axes_of(outer), key) | _flatten(columns, column)
    factors = [replace_ranges(x, changes | _flatten(axes_of(inner), depth)) for x in (left, right)]
    sums, result = placeholder(inner, row, key), placeholder(outer, row, column)
    further = {x: placeholder(x, row, slot=-1 - x.arg) for x in statistics}
    stores = [substitute(statement, {outer: result} | further) for statement in stores_of(ast)]
    stores = [replace_ranges(x, _flatten(rows, row) | _flatten(columns, column)) for x in stores]
    by_rows = [x for x in stores if result not in toposort(x)] if statistics else []
    return Attention(
        tuple([axis for axis in axes_of(ast) if axis not in changes]),
        row,
        key,
        depth,
        column,
        factors[0],
        factors[1],
        sums,
        with_index_conditions(replace_ranges(substitute(score, {inner: sums}), changes)),
        replace_ranges(value, changes),
        result,
        tuple([x for x in stores if x not in by_rows]),
        outer.src[0].arg,
        replace_ranges(dropout[0], changes) if dropout else None,
        tuple(by_rows),
    )


def finite_max(row_max: UOp) -> UOp:
    """The row maximum to subtract from the scores: 0 if it is -inf, so that weights are 0."""
    return row_max.eq(-math.inf).where(0, row_max)


def weight(score: UOp, row_max: UOp) -> UOp:
    return (score - row_max).apply(Op.EXP)


def _range(extent: Size, number: int) -> Index:
    return Index(Op.RANGE, INT64, (as_index(extent),), number)


def _flatten(axes: Sequence[Index], flat: Index) -> dict[Index, Replacement]:
    indices = unravel(flat, tuple([axis.extent for axis in axes]))
    return {axis: Replacement(index, ()) for axis, index in zip(axes, indices)}


def placeholder(node: UOp, *axes: Index, slot: int = -1) -> UOp:
    """A value that depends on these ranges, for a builder to define or replace."""
    return UOp(Op.PARAM, node.dtype, axes, Param(slot))


# Masks that depend only on positions


def with_index_conditions(score: UOp) -> UOp:
    """Rewrite comparisons of positions as conditions on indices.

    Indices have bounds, so they need fewer bits.
    """
    margins = {node: _margin(node) for node in toposort(score)}
    return substitute(score, {x: nonnegative(m) for x, m in margins.items() if m is not None})


def margins(node: UOp, hidden: float = -math.inf) -> Iterator[Size]:
    """Indices such that `node` has the value `hidden` wherever one of them is negative."""
    for condition in find(Op.NONNEGATIVE, toposort(node)):
        if _assuming(node, condition, False) == hidden:
            yield plain(condition.src[0])
        elif _assuming(node, condition, True) == hidden:
            yield -1 - plain(condition.src[0])


def visible_range(
    indices: Iterable[Size], row: Index, key: Index, first_row: Size, last_row: Size
) -> tuple[Size, Size]:
    """The start and stop of the keys that these rows can see.

    Outside that range, one of the `indices` is negative for every row.
    """
    start: Size = 0
    stop = key.extent
    for margin in indices:
        step, slope = stride(margin, key), stride(margin, row)
        if step in (-1, 1) and isinstance(slope, int):
            rest = margin - key * step - row * slope
            rest += (last_row if slope > 0 else first_row) * slope
            if step == 1:
                start = greatest(start, -rest)
            else:
                stop = least(stop, rest + 1)
    return start, stop


def _margin(condition: UOp) -> "Size | None":
    """An index that is nonnegative exactly where a condition holds."""
    if condition.op not in (Op.LT, Op.LE):
        return None
    less, more = (_as_size(side, 3) for side in condition.src)
    return None if less is None or more is None else more - less - int(condition.op is Op.LT)


def _as_size(value: UOp, depth: int) -> "Size | None":
    """An int64 value as an index, if it is a short sum that can't overflow. Otherwise None."""
    if value.dtype != INT64 or value.op not in (Op.CONST, Op.CAST, Op.ADD, Op.SUB):
        return None
    if value.op is Op.CONST:
        return int(value.arg) if abs(value.arg) < 1 << 48 else None
    if value.op is Op.CAST:
        return plain(value.src[0]) if isinstance(value.src[0], Index) else None
    first, second = (_as_size(source, depth - 1) if depth else None for source in value.src)
    if first is None or second is None:
        return None
    return first + second if value.op is Op.ADD else first - second


def _assuming(root: UOp, condition: UOp, holds: bool) -> Scalar | None:
    """The constant value that `root` has if `condition` is `holds`, or None if it has none."""
    known: dict[UOp, Scalar | None] = {}
    for node in toposort(root):
        values = [known[source] for source in node.src]
        known[node] = holds if node is condition else _fold_constant(node, values)
    return known[root]


def _fold_constant(node: UOp, values: Sequence[Scalar | None]) -> Scalar | None:
    op = node.op
    if op is Op.CONST:
        constant: Scalar = node.arg
        return constant
    if op is Op.WHERE and values[0] is not None:
        return values[1] if values[0] else values[2]
    if node.dtype == BOOL and op in (Op.AND, Op.OR) and (op is Op.OR) in values:
        return op is Op.OR
    if not values or values[0] is None or None in values:
        return None
    if op is Op.CAST:
        return convert(values[0], node.dtype)
    if op is Op.LT:
        return values[0] < values[1]  # type: ignore[operator]
    if op in (Op.EQ, Op.NE):
        return (values[0] == values[1]) == (op is Op.EQ)
    return not values[0] if op is Op.NOT and node.dtype == BOOL else None
