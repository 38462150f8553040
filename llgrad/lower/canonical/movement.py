"""Removes redundant reshapes and broadcasts."""

from functools import reduce

from llgrad.ir.ops import ELEMENTWISE, Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.shape import broadcast
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.queries import owner

movement = Rules()


@movement.rule(Pat(Op.RESHAPE, name="node"))
def merge_reshapes(node: UOp) -> UOp:
    """reshape(reshape(x)) = reshape(x), and reshape(x, x.shape) = x."""
    (x,) = node.src
    if x.op is Op.RESHAPE:
        return node.replace(x.src)
    return x if x.shape == node.shape and x.op is not Op.PARAM else node


@movement.rule(Pat(ELEMENTWISE, name="node"))
def broadcast_implicitly(node: UOp) -> UOp | None:
    """f(expand(x), y) = f(x, y), where y alone gives the shape. Otherwise, for the result of a
    reduction, f(expand(x)) = expand(f(x)).
    """
    for at, source in enumerate(node.src):
        if source.op is Op.EXPAND:
            src = (*node.src[:at], source.src[0], *node.src[at + 1 :])
            shape = reduce(broadcast, [x.shape for x in src])
            if shape == node.shape:
                return node.replace(src)
            if shape == source.src[0].shape and owner(source.src[0]).op is Op.REDUCE:
                return UOp(Op.EXPAND, node.dtype, (node.replace(src),), node.shape)
    return None
