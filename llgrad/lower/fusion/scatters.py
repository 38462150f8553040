"""Finds scatters that add so many float32 values to one element that they need float64 sums."""

from llgrad.ir.dtype import FLOAT32, FLOAT64
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.kernel import axes_of, find, points, serial_axes, stores_of

LONGEST_SUM = 1024  # values for each element, on average, that may be added in order
# Indices from memory may be skewed, so for them an average of DENSE values for each element is
# enough. Below that, a float64 copy of the elements would cost more than the scatter. Scatters of
# whole rows slow down more in float64, so they must also have MANY_INDICES.
MANY_INDICES, DENSE = 1 << 14, 2


def is_long_scatter_sum(ast: UOp) -> bool:
    """Whether a KERNEL scatters float32 values, and is likely to add many to one element."""
    if (indices := points(serial_axes(ast))) <= LONGEST_SUM:
        return False
    output, index, _, value = stores_of(ast)[0].src
    if output.dtype != FLOAT32 or value.op is not Op.ADD or value.src[0].src[:1] != (output,):
        return False
    values = points(axes_of(ast))
    each: float = values / max(output.arg.size, 1)
    is_affordable = indices > MANY_INDICES or values == indices
    is_uneven = is_affordable and bool(find(Op.LOAD, toposort(index)))
    return each >= (DENSE if is_uneven else LONGEST_SUM)


def in_float64(update: UOp) -> UOp:
    """The value of an UPDATE, with its sums kept in float64 and rounded once."""
    old, positions, values = update.src
    sources = (old.cast(FLOAT64), positions, values.cast(FLOAT64))
    return UOp(Op.UPDATE, FLOAT64, sources, update.arg).cast(update.dtype)
