"""Stable sorting. NaN is the greatest value, and the two zeros are equal."""

from llgrad.ir.dtype import BOOL, INT64, SIGNED, UINT8, UNSIGNED, is_float
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops.axes import is_negative
from llgrad.ops.creation import full
from llgrad.ops.elementwise import is_nan
from llgrad.ops.indexing import along_axis, gather
from llgrad.ops.movement import move_axis, narrow
from llgrad.ops.wrappers import detach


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


def argsort(x: UOp, axis: int, descending: bool = False) -> UOp:
    if not x.shape or x.shape[axis] == 1:
        return full(x.shape, 0, INT64)
    keys, last = sort_keys(detach(x)), len(x.shape) - 1
    order = UOp(Op.SORT, INT64, (move_axis(~keys if descending else keys, axis, last),))
    return move_axis(order, last, axis)


def sort(x: UOp, axis: int, descending: bool = False, count: int | None = None) -> tuple[UOp, UOp]:
    """The sorted values and their old positions, or only the first `count` of them."""
    if count is not None and (count < 0 or is_negative((x.shape or (1,))[axis] - count)):
        raise ValueError(f"can't take {count} elements along axis {axis} of shape {x.shape}")
    order = argsort(x, axis, descending)
    if count is not None and x.shape:
        order = narrow(order, axis, 0, count)
    return gather(x, along_axis(order, axis)), order
