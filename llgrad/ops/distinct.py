"""The distinct values of a vector, or the distinct rows of a matrix, found by sorting."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import INT64, is_float
from llgrad.ir.ops import Op, Region
from llgrad.ir.uop import UOp
from llgrad.ops.axes import static
from llgrad.ops.creation import zeros_like
from llgrad.ops.elementwise import is_nan
from llgrad.ops.indexing import gather, take_rows, update
from llgrad.ops.movement import iota, narrow, place_region, reshape
from llgrad.ops.reductions import reduce, scan, size_as
from llgrad.ops.sorting import argsort, sort_values


class Distinct(NamedTuple):
    values: UOp
    firsts: UOp  # where each comes first
    inverse: UOp  # which of them each element is
    counts: UOp


def lexical_order(keys: Sequence[UOp]) -> UOp:
    """The stable order that sorts by several keys, of which the last is the most significant."""
    order = argsort(keys[0], 0)
    for key in keys[1:]:
        order = gather(order, [argsort(gather(key, [order]), 0)])
    return order


def distinct(
    x: UOp, positions_of: Callable[[UOp], UOp], has_order: bool, equal_nan: bool
) -> Distinct:
    """The distinct values or rows of `x`.

    `positions_of` gives the positions of a mask's true elements. Without `has_order`, only the
    values and the counts are valid.
    """
    length, *width = x.shape
    if width:
        columns = [reshape(narrow(x, 1, at, 1), (length,)) for at in range(static(width[0]))]
    order = lexical_order(columns[::-1] if width else [x])
    items = take_rows(x, order) if width or has_order else sort_values(x, 0)
    before = _shifted(items, 1)
    differs = items.ne(before)
    if width:
        differs = reshape(reduce(differs, Op.MAX, (1,)), (length,))
    elif equal_nan and is_float(x.dtype):
        differs &= ~is_nan(before)
    is_first = differs | iota((length,)).eq(0)
    starts = positions_of(is_first)
    numbers = scan(is_first.cast(INT64), Op.ADD, 0) - 1
    is_last = iota(starts.shape).eq(size_as(starts.shape[0] - 1, INT64))
    return Distinct(
        take_rows(items, starts),
        gather(order, [starts]),
        update(zeros_like(order), order, numbers, unique=True),
        is_last.where(size_as(length, INT64), _shifted(starts, -1)) - starts,
    )


def _shifted(x: UOp, by: int) -> UOp:
    """`x` shifted along its first axis, with zeros in the gap."""
    rank = len(x.shape)
    return place_region(x, Region((by, *[0] * (rank - 1)), (1,) * rank, x.shape))
