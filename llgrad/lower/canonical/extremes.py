"""Finds the position of a maximum or minimum in one pass, for a backend that has ARGEXTREME."""

from llgrad.ir.dtype import INT32, is_float
from llgrad.ir.index import as_value, high
from llgrad.ir.ops import Op, Reduction
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.lower.backend import Backend
from llgrad.lower.fusion.queries import owner

extremes = Rules()

_X = Pat.var("x")
_IS_BEST = Pat(Op.EQ, _X, Pat(Op.REDUCE, _X, name="best"))


def _first(condition: Pat) -> Pat:
    chosen = Pat(Op.WHERE, condition, Pat.var("positions"), Pat(), name="chosen")
    return Pat(Op.REDUCE, chosen, name="node")


@extremes.rule(_first(Pat(Op.OR, _IS_BEST, Pat(Op.NE, _X, _X))))
@extremes.rule(_first(_IS_BEST))
def find_in_one_pass(
    node: UOp, chosen: UOp, positions: UOp, x: UOp, best: UOp, context: Backend
) -> UOp | None:
    """min(where(x == max(x) or x is NaN, position, last position)) = argmax(x)"""
    combine, axes = best.arg
    shape = tuple([extent if axis in axes else 1 for axis, extent in enumerate(x.shape)])
    if not context.folds_pairs or combine not in (Op.MAX, Op.MIN) or node.arg != (Op.MIN, axes):
        return None
    counts = owner(positions).op is Op.IOTA and positions.shape == shape
    minds_nan = chosen.src[0].op is Op.OR or not is_float(x.dtype)
    if not (counts and minds_nan) or 0 in shape or chosen.src[2] is not as_value(numel(shape) - 1):
        return None
    if x.dtype.itemsize <= 4 and high(numel(shape)) < 2**31:  # so that one mask serves both
        positions = positions.cast(INT32)
        x = x if is_float(x.dtype) or x.dtype.itemsize == 4 else x.cast(INT32)
    pair = UOp(Op.ARGEXTREME, positions.dtype, (positions, x), combine)
    return UOp(Op.REDUCE, pair.dtype, (pair,), Reduction(Op.ARGEXTREME, axes)).cast(node.dtype)
