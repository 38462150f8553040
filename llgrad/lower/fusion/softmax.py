"""The spellings of a softmax."""

import math
from typing import Any, NamedTuple

from llgrad.ir.ops import Op, Reduction
from llgrad.ir.rewrite import Pat
from llgrad.ir.uop import UOp

_SCORES, _TOTAL, _SHIFT = Pat.var("scores"), Pat.var("total"), Pat.var("shift")
_DIVIDEND, _RECIPROCAL = Pat.var("dividend"), Pat(Op.DIV, 1, _TOTAL)
_QUOTIENTS = (
    Pat(Op.DIV, _DIVIDEND, _TOTAL),
    Pat(Op.MUL, _DIVIDEND, _RECIPROCAL),
    Pat(Op.MUL, _RECIPROCAL, _DIVIDEND),
)
_LOG = Pat(Op.LOG, _TOTAL)
_LOG_SOFTMAX = Pat(Op.EXP, Pat(Op.SUB, _SCORES, _LOG))
_LOGSUMEXPS = (
    Pat(Op.EXP, Pat(Op.SUB, _SCORES, Pat(Op.ADD, _LOG, _SHIFT))),
    Pat(Op.EXP, Pat(Op.SUB, _SCORES, Pat(Op.ADD, _SHIFT, _LOG))),
)


class Softmax(NamedTuple):
    scores: UOp
    axis: int
    empty_is_zero: bool = False  # where every score is -inf; otherwise that gives NaN
    is_shifted: bool = True  # by the row's maximum; otherwise the powers may overflow


def as_quotient(node: UOp) -> tuple[UOp, UOp] | None:
    """(x, y), for x / y or x * (1 / y)."""
    bound = _matched(node, *_QUOTIENTS)
    return (bound["dividend"], bound["total"]) if bound else None


def as_softmax(weights: UOp) -> Softmax | None:
    if quotient := as_quotient(weights):
        return normalized(*quotient)
    if bound := _matched(weights, _LOG_SOFTMAX):
        return normalized(bound["scores"].apply(Op.EXP), bound["total"])
    if bound := _matched(weights, *_LOGSUMEXPS):
        return normalized((bound["scores"] - bound["shift"]).apply(Op.EXP), bound["total"])
    return None


def normalized(powers: UOp, total: UOp) -> Softmax | None:
    """The softmax that `powers / total` is, if any."""
    summed = total.src[2] if total.op is Op.WHERE else total
    if powers.op is not Op.EXP or summed.op is not Op.REDUCE or summed.src[0] is not powers:
        return None
    (exponent,), (combine, (axis, *others)) = powers.src, summed.arg
    if combine is not Op.ADD or others:
        return None
    if exponent.op is Op.SUB and exponent.src[0].shape == exponent.shape:
        scores, shift = exponent.src
        peak = UOp(Op.REDUCE, scores.dtype, (scores,), Reduction(Op.MAX, (axis,)))
        empty = peak.eq(-math.inf)
        if shift is empty.where(0, peak) and total is empty.where(1, summed):
            return Softmax(scores, axis, empty_is_zero=True)
        if total is summed and (shift is peak or shift is abs(peak).eq(math.inf).where(0, peak)):
            return Softmax(scores, axis)
    return Softmax(exponent, axis, is_shifted=False) if total is summed else None


def _matched(node: UOp, *patterns: Pat) -> dict[str, Any]:
    """What the first pattern that fits binds."""
    for pattern in patterns:
        if pattern.match(node, bound := dict[str, Any]()):
            return bound
    return {}
