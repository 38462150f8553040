"""Makes equal maxima share a gradient, as in a graph.

A loop of comparisons would favour the last.
"""

from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, UOp
from llgrad.ops.reductions import total
from llgrad.ops.wrappers import detach, pass_through, with_gradient


def sharing_ties(reduction: UOp) -> UOp:
    """A reduction whose maximum or minimum is differentiated as the mean of its tied elements."""
    (x,), (combine, axes) = reduction.src, reduction.arg
    if combine not in (Op.MAX, Op.MIN) or not reduction.flags & GRAD:
        return reduction
    extreme = reduction.replace((detach(x),))
    is_tied = x.eq(extreme) | x.ne(x)
    mean = total(is_tied.where(x, 0), axes) / total(is_tied.cast(x.dtype), axes)
    return with_gradient(extreme, (mean,), pass_through)
