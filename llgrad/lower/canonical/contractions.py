"""Exposes contractions that have a scale or a transposition between the product and the sum."""

import math

from llgrad.ir.dtype import is_complex, is_float
from llgrad.ir.index import high
from llgrad.ir.ops import Op, Reduction
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.shape import broadcast, numel
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.queries import is_contraction

MAX_SCALES = 8  # the most scales searched between a sum and its product

contractions = Rules()

_Scale = tuple[Op, UOp]  # MUL or DIV, and by what


@contractions.rule(Pat(Op.REDUCE, Pat(Op.PERMUTE, name="moved"), name="node"))
def sum_before_permuting(node: UOp, moved: UOp) -> UOp | None:
    """sum(permute(a * b)) = permute(sum(a * b))"""
    axes = tuple(sorted([moved.arg[axis] for axis in node.arg.axes]))
    inner = UOp(Op.REDUCE, node.dtype, moved.src, Reduction(node.arg.combine, axes))
    return moved.replace((inner,)) if _scaled_product(inner) else None


@contractions.rule(Pat(Op.REDUCE, Pat((Op.MUL, Op.DIV, Op.NEG)), name="node"))
def scale_after_summing(node: UOp) -> UOp | None:
    """sum(a * b * c) = sum(a * b) * c, where c is the same for every term.

    That doesn't hold where c makes the terms infinite, since those of both signs add up to NaN.
    Such a c is applied to a factor.
    """
    found = _scaled_product(node)
    if found is None or not found[1] or is_complex(node.dtype):
        return None
    factors, after = list(found[0].src), []
    for op, scale in found[1]:
        if is_float(node.dtype) and not _is_harmless_constant(op, scale):
            fitting = [x for x in factors if broadcast(x.shape, scale.shape) == x.shape]
            if not fitting:
                return None
            at = factors.index(min(fitting, key=lambda x: high(numel(x.shape))))
            is_harmless = abs(scale) < math.inf if op is Op.MUL else abs(scale) > 0
            factors[at] = factors[at].apply(op, is_harmless.where(1, scale))
            scale = is_harmless.where(scale, 1)
        after.append((op, scale))
    result = node.replace((factors[0] * factors[1],))
    for op, scale in after:
        result = result.apply(op, scale)
    return result + 0 if is_float(node.dtype) else result  # a sum is never -0.0


def _is_harmless_constant(op: Op, scale: UOp) -> bool:
    return scale.op is Op.CONST and (
        math.isfinite(scale.arg) if op is Op.MUL else abs(scale.arg) > 0
    )


def _scaled_product(node: UOp) -> tuple[UOp, list[_Scale]] | None:
    """The product of a contraction that a REDUCE sums, and its scales, innermost first."""
    term, scales = node.src[0], list[_Scale]()

    def is_scale(x: UOp, scaled: UOp) -> bool:
        aligned = (1,) * (len(term.shape) - len(x.shape)) + x.shape
        return scaled.shape == term.shape and all(aligned[axis] == 1 for axis in node.arg.axes)

    while node.arg.combine is Op.ADD and len(scales) <= MAX_SCALES:
        if term.op is Op.NEG and term.dtype.kind != "u":
            term, scale = term.src[0], (Op.MUL, term.like(-1))
        elif term.op in (Op.MUL, Op.DIV) and is_scale(*term.src[::-1]):
            term, scale = term.src[0], (term.op, term.src[1])
        elif term.op is Op.MUL and is_scale(*term.src):
            term, scale = term.src[1], (Op.MUL, term.src[0])
        else:
            is_found = term.op is Op.MUL and is_contraction(node.replace((term,)))
            return (term, scales[::-1]) if is_found else None
        scales.append(scale)
    return None
