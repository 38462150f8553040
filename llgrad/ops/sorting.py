"""Sorting and selection. NaN is the greatest value.

An argsort is stable, and treats 0.0 and -0.0 as equal. A sort of values alone puts -0.0 first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llgrad.ir.dtype import (
    BOOL,
    INT64,
    SIGNED,
    UINT8,
    UINT32,
    UNSIGNED,
    is_float,
    limits,
)
from llgrad.ir.index import Index, high
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, UOp
from llgrad.lower.composite import Composite, Labels
from llgrad.lower.kernel import fold
from llgrad.lower.keys import encoded
from llgrad.lower.machine import NETWORK
from llgrad.ops.axes import Axes, is_negative
from llgrad.ops.creation import full
from llgrad.ops.elementwise import is_nan
from llgrad.ops.indexing import along_axis, gather, take_last, unravel
from llgrad.ops.movement import iota, move_axis, narrow, pad, permute, reshape, squeeze, unsqueeze
from llgrad.ops.reductions import reduce
from llgrad.ops.searching import less, true_positions
from llgrad.ops.wrappers import contiguous, detach

LEAST_BLOCK = 16  # keys: with smaller blocks, selecting costs more than sorting the whole row
FEW_RANKS = 12  # more are taken from the sorted row, which threads can share
# Rows of at least this many keys are partitioned by selection, if that is around few positions.
LONG_ROW, FEW_PIVOTS = 512, 3
LONG_VALUES = 1 << 13  # values sort faster than their order does, so they need a longer row


def sort_keys(x: UOp) -> UOp:
    """Unsigned integers in the same order as `x`."""
    if x.dtype == BOOL:
        return x.cast(UINT8)
    unsigned, bits = UNSIGNED[x.dtype.itemsize], 8 * x.dtype.itemsize
    top = 1 << (bits - 1)
    if not is_float(x.dtype):
        return x if x.dtype == unsigned else x.bitcast(unsigned) ^ top
    pattern = x.bitcast(SIGNED[x.dtype.itemsize])
    magnitude = pattern & (top - 1)
    signed = (pattern < 0).where(-magnitude, magnitude)
    return is_nan(x).where(top - 1, signed).bitcast(unsigned) ^ top


def _order_of_values(x: UOp) -> UOp:
    bits = SIGNED[x.dtype.itemsize]
    key = encoded(detach(x)).cast(bits)
    return _order((key ^ limits(bits)[0]).bitcast(UNSIGNED[bits.itemsize]))


@dataclass(frozen=True)
class Sorted(Composite):
    """The values of each row in order, or of each column."""

    axes: str = "n"  # or "nm"
    looks_up = True

    @property
    def labels(self) -> Labels:
        return Labels((self.axes,), (self.axes,))

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        (x,), last = operands, len(operands[0].shape) - 1
        axis = last + 1 - len(self.axes)
        order = move_axis(_order_of_values(move_axis(x, axis, last)), last, axis)
        return gather(x, along_axis(order, axis))

    def kernel(self, operands: Sequence[UOp], axes: Mapping[str, Index]) -> Sequence[UOp]:
        return [UOp(Op.RANGE_SORT, operands[0].dtype, (operands[0], axes["n"]))]


@dataclass(frozen=True)
class Ranked(Composite):
    """The value of a row that has a given rank."""

    labels = Labels(("n", ""), ("",))
    looks_up = True

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        x, ranks = operands
        return take_last(x, take_last(_order_of_values(x), ranks))

    def kernel(self, operands: Sequence[UOp], axes: Mapping[str, Index]) -> Sequence[UOp]:
        return [fold(Op.RANKED, UOp(Op.RANKED, operands[0].dtype, (*operands,)), [axes["n"]])]


def _apply(composite: Composite, *operands: UOp) -> UOp:
    """Apply a composite, or its expansion if a gradient is needed, since that needs the order."""
    has_gradient = operands[0].flags & GRAD
    return composite.expand(operands, 0) if has_gradient else composite.result(operands, 0)


def as_rows(x: UOp, axes: Axes) -> UOp:
    """Move some axes last, and flatten them. Long strided rows are copied, to be read in order."""
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    length = numel(tuple([x.shape[axis] for axis in axes]))
    rows = permute(x, (*others, *axes))
    is_strided = any(axis > axes[-1] and x.shape[axis] != 1 for axis in others)
    rows = contiguous(rows) if is_strided and high(length) > NETWORK else rows
    return reshape(rows, (*rows.shape[: len(others)], length))


def sort_values(x: UOp, axis: int) -> UOp:
    shape = x.shape
    if 0 in shape or shape[axis] == 1:
        return x
    if high(shape[axis]) <= NETWORK and high(columns := numel(shape[axis + 1 :])) > 1:
        return reshape(_apply(Sorted("nm"), reshape(x, (*shape[: axis + 1], columns))), shape)
    return move_axis(_apply(Sorted(), as_rows(x, (axis,))), len(shape) - 1, axis)


def ranked(rows: UOp, ranks: UOp) -> UOp:
    """The values with some int64 ranks, which broadcast against the axes before the last."""
    extra = ranks.shape[: max(len(ranks.shape) + 1 - len(rows.shape), 0)]
    if high(numel(extra)) > FEW_RANKS or rows.shape[-1] == 1:
        return take_last(sort_values(rows, len(rows.shape) - 1), ranks)
    return _apply(Ranked(), rows, ranks)


def is_worth_selecting(x: UOp, axis: int, pivots: int) -> bool:
    return high(x.shape[axis]) >= LONG_ROW and pivots <= FEW_PIVOTS and 0 not in x.shape


def partition_order(keys: UOp, pivots: Sequence[UOp]) -> UOp:
    """An order of each row in which the keys of some ranks are where a sort would put them.

    The keys between those keep their order. Each group of a row gets a mask, and the order is the
    positions in all of the masks in turn.
    """
    *rows, length = keys.shape
    groups, keys = full((), 0, UINT8), detach(keys)
    for rank in pivots:
        pivot = unsqueeze(ranked(keys, rank), len(rows))
        groups += (~less(keys, pivot)).cast(UINT8) + less(pivot, keys).cast(UINT8)
    numbers = iota((2 * len(pivots) + 1, 1)).cast(UINT8)
    masks = unsqueeze(contiguous(groups), len(rows)).eq(numbers)
    positions = reshape(true_positions(masks, numel(keys.shape)), keys.shape)
    return unravel(positions, (numel(masks.shape[:-1]), length))[1]


def argsort(x: UOp, axis: int, descending: bool = False, count: int | None = None) -> UOp:
    """The positions of the elements in order, or only of the first `count`."""
    if not x.shape:
        return full((), 0, INT64)
    keys, last = sort_keys(detach(x)), len(x.shape) - 1
    keys = as_rows(~keys if descending else keys, (axis,))
    return move_axis(_order(keys) if count is None else _least(keys, count), last, axis)


def _order(keys: UOp) -> UOp:
    return full(keys.shape, 0, INT64) if keys.shape[-1] == 1 else UOp(Op.ARGSORT, INT64, (keys,))


def _least(keys: UOp, count: int) -> UOp:
    """The positions of the least keys of each row, in order, without sorting all of a long row.

    Of the blocks of a row, those with the `count` least minima hold all that are wanted.
    """
    *rows, length = keys.shape
    last = len(rows)
    if not isinstance(length, int) or not 0 < count * LEAST_BLOCK**2 <= length or 0 in rows:
        if not (0 < 4 * count <= high(length) and is_worth_selecting(keys, last, 1)):
            return narrow(_order(keys), last, 0, count)
        order = partition_order(keys, [full((), count - 1, INT64)])
        return _in_order(keys, narrow(order, last, 0, count), count)
    size = 1 << (length // count).bit_length() // 2  # so that the two sorts are about as long
    keys = pad(keys, [*[(0, 0)] * last, (0, -length % size)], fill=limits(keys.dtype)[1])
    minima = reduce(reshape(keys, (*rows, -(-length // size), size)), Op.MIN, (last + 1,))
    blocks = narrow(_order(squeeze(minima, (last + 1,))), last, 0, count)
    # In their old order, so that equal keys keep theirs.
    blocks = gather(blocks, along_axis(_order(blocks.cast(UINT32)), last))
    positions = reshape(unsqueeze(blocks, last + 1) * size + iota((size,)), (*rows, count * size))
    return _in_order(keys, positions, count)


def _in_order(keys: UOp, positions: UOp, count: int) -> UOp:
    """The first of some positions in each row, in the order of their keys."""
    last = len(keys.shape) - 1
    order = _order(gather(keys, along_axis(positions, last)))
    return gather(positions, along_axis(narrow(order, last, 0, count), last))


def sort(x: UOp, axis: int, descending: bool = False, count: int | None = None) -> tuple[UOp, UOp]:
    """The sorted values and their old positions, or only the first `count` of them."""
    if count is not None and (count < 0 or is_negative((x.shape or (1,))[axis] - count)):
        raise ValueError(f"can't take {count} elements along axis {axis} of shape {x.shape}")
    order = argsort(x, axis, descending, count)
    return gather(x, along_axis(order, axis)), order
