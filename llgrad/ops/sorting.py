"""Stable sorting. NaN is the greatest value, and the two zeros are equal."""

from llgrad.ir.dtype import BOOL, INT64, SIGNED, UINT8, UINT32, UNSIGNED, is_float, limits
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops.axes import is_negative
from llgrad.ops.creation import full
from llgrad.ops.elementwise import is_nan
from llgrad.ops.indexing import along_axis, gather
from llgrad.ops.movement import iota, move_axis, narrow, pad, reshape, squeeze, unsqueeze
from llgrad.ops.reductions import reduce
from llgrad.ops.wrappers import detach

LEAST_BLOCK = 16  # keys: with smaller blocks, selecting costs more than sorting the whole row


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


def argsort(x: UOp, axis: int, descending: bool = False, count: int | None = None) -> UOp:
    """The positions of the elements in order, or only of the first `count`."""
    if not x.shape:
        return full((), 0, INT64)
    keys, last = sort_keys(detach(x)), len(x.shape) - 1
    keys = move_axis(~keys if descending else keys, axis, last)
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
        return narrow(_order(keys), last, 0, count)
    size = 1 << (length // count).bit_length() // 2  # so that the two sorts are about as long
    keys = pad(keys, [*[(0, 0)] * last, (0, -length % size)], fill=limits(keys.dtype)[1])
    minima = reduce(reshape(keys, (*rows, -(-length // size), size)), Op.MIN, (last + 1,))
    blocks = narrow(_order(squeeze(minima, (last + 1,))), last, 0, count)
    # In their old order, so that equal keys keep theirs.
    blocks = gather(blocks, along_axis(_order(blocks.cast(UINT32)), last))
    positions = reshape(unsqueeze(blocks, last + 1) * size + iota((size,)), (*rows, count * size))
    order = _order(gather(keys, along_axis(positions, last)))
    return gather(positions, along_axis(narrow(order, last, 0, count), last))


def sort(x: UOp, axis: int, descending: bool = False, count: int | None = None) -> tuple[UOp, UOp]:
    """The sorted values and their old positions, or only the first `count` of them."""
    if count is not None and (count < 0 or is_negative((x.shape or (1,))[axis] - count)):
        raise ValueError(f"can't take {count} elements along axis {axis} of shape {x.shape}")
    order = argsort(x, axis, descending, count)
    return gather(x, along_axis(order, axis)), order
