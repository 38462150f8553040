"""Rewrites a write to most of a tensor as one pass over all of it, where that saves a pass."""

import math

from llgrad.ir.graph import toposort
from llgrad.ir.index import high, low
from llgrad.ir.ops import Op, Region
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.shape import numel
from llgrad.ir.uop import FALSE, TRUE, UOp, const
from llgrad.lower.fusion.queries import owner

MOST = 0.75  # of the elements
SEARCH_DEPTH = 64  # how far back the new values are searched for a use of the old ones

updates = Rules()


@updates.rule(Pat(Op.UPDATE, name="update"))
def dense_form(update: UOp) -> UOp:
    """update(old, box, values) = where(inside the box, values, old), if the box is large.

    An UPDATE needs its old value in memory, and a temporary if the new values read other
    elements of the old. So a stencil, or a write into zeros, would go over memory twice.
    """
    old, positions, values = update.src
    if update.arg.combine is not None or positions.op is not Op.SLICE:
        return update
    whole, (starts, steps, box) = positions.src[0], positions.arg
    if whole.op is not Op.IOTA or whole.shape != old.shape or set(steps) != {1}:
        return update
    least = math.prod(max(high(n) + low(part - n), 0) for part, n in zip(box, old.shape))
    if least < MOST * high(numel(old.shape)) or not _saves_a_pass(owner(old), values):
        return update

    def placed(x: UOp, fill: UOp) -> UOp:
        inside = UOp(Op.EXPAND, x.dtype, (x,), box)
        return UOp(Op.PAD, x.dtype, (inside, fill), Region(starts, steps, old.shape))

    return placed(TRUE, FALSE).where(placed(values, const(0, values.dtype)), old)


def _saves_a_pass(old: UOp, values: UOp) -> bool:
    floor = max(old.depth, values.depth - SEARCH_DEPTH)
    nodes = toposort(values, sources=lambda node: node.src if node.depth > floor else ())
    # Under a mask, a reduction would be stored first.
    fuses = not any(node.op is Op.REDUCE and node.depth > old.depth for node in nodes)
    return fuses and (old.op is Op.EXPAND or old in nodes)
