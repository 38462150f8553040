"""The spellings of a softmax, as patterns over one element.

Matching looks through reshapes, transpositions and broadcasts, and compares the elements that they
lead to. So no pattern depends on how a maximum or a total was brought back to its row.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, Scalar, is_half
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat
from llgrad.ir.uop import UOp
from llgrad.lower.indexing import NodeElement, moved

MOVES = (Op.RESHAPE, Op.PERMUTE, Op.EXPAND)
POWERS = {Op.EXP: 1.0, Op.EXP2: math.log(2)}  # the natural logarithm of the base

_SCORES, _SHIFT, _EXPONENT, _TOTAL = map(Pat.var, ("scores", "shift", "exponent", "total"))
_DIVIDEND, _RECIPROCAL, _LOG = Pat.var("dividend"), Pat(Op.DIV, 1, _TOTAL), Pat(Op.LOG, _TOTAL)
_MAX, _SUM, _SCALE = (
    Pat(Op.REDUCE, name="row_max"),
    Pat(Op.REDUCE, name="sum"),
    Pat(Op.CONST, name="scale"),
)
_EMPTY = Pat(Op.EQ, _MAX, -math.inf)


def _commuted(op: Op, first: Pat, second: Pat) -> tuple[Pat, Pat]:
    return Pat(op, first, second), Pat(op, second, first)


_QUOTIENTS = (Pat(Op.DIV, _DIVIDEND, _TOTAL), *_commuted(Op.MUL, _DIVIDEND, _RECIPROCAL))
_ROUNDED = Pat(Op.CAST, Pat(Op.CAST, Pat.var("weights", lambda x: x == FLOAT32), dtype=is_half))
_LOG_SOFTMAX = Pat(Op.EXP, Pat(Op.SUB, _EXPONENT, _LOG))
_LOGSUMEXPS = [Pat(Op.EXP, Pat(Op.SUB, _SCORES, x)) for x in _commuted(Op.ADD, _LOG, _SHIFT)]
_SCALED = (*_commuted(Op.MUL, _EXPONENT, _SCALE), Pat(Op.DIV, _EXPONENT, _SCALE))
_DIFFERENCES = (Pat(Op.SUB, _SCORES, _SHIFT), *_commuted(Op.ADD, _SCORES, Pat(Op.NEG, _SHIFT)))
_SHIFTS = (
    _MAX,
    Pat(Op.WHERE, _EMPTY, 0, _MAX),
    Pat(Op.WHERE, Pat(Op.EQ, Pat(Op.ABS, _MAX), math.inf), 0, _MAX),
)
_GUARDED_SUM = Pat(Op.WHERE, _EMPTY, 1, _SUM)


class Term(NamedTuple):
    """An element of a computing node, with the reshapes and broadcasts that were skipped to it."""

    element: NodeElement
    moves: tuple[UOp, ...] = ()  # outermost first, with an EXPAND for each implicit broadcast

    @classmethod
    def at(cls, element: NodeElement, moves: tuple[UOp, ...] = ()) -> "Term":
        while element.node.op in MOVES:
            element, moves = moved(element), (*moves, element.node)
        return cls(element, moves)

    @property
    def node(self) -> UOp:
        return self.element.node

    def source(self, node: UOp) -> "Term":
        """An operand of an elementwise node."""
        if node.shape != self.node.shape:
            node = UOp(Op.EXPAND, node.dtype, (node,), self.node.shape)
        return Term.at(NodeElement(node, self.element.indices), self.moves)

    def reduces(self, combine: Op, key: Index) -> "Term | None":
        """The term that this REDUCE reads at `key`, if it combines by `combine` along that axis
        alone.
        """
        node, indices, _ = self.element
        (found, (axis, *others)), (source,) = node.arg, node.src
        if found is not combine or others or source.shape[axis] != key.extent:
            return None
        inner = NodeElement(source, (*indices[:axis], key, *indices[axis + 1 :]))
        return None if key in self.element.ranges else Term.at(inner)


class Softmax(NamedTuple):
    scores: Term
    scale: float = 1.0  # of the scores
    empty_is_zero: bool = False  # where every score is -inf; otherwise that gives NaN
    is_shifted: bool = True  # by the row's maximum; otherwise the powers may overflow


_Bound = dict[str, Term]


def as_quotient(term: Term) -> tuple[Term, Term] | None:
    """(x, y), for x / y or x * (1 / y)."""
    bound = _matched(term, _QUOTIENTS)
    return (bound["dividend"], bound["total"]) if bound else None


def as_softmax(weights: Term, key: Index) -> Softmax | None:
    """The softmax along `key` that has this weight, which may have been rounded to a half."""
    if weights.node.dtype == FLOAT32:
        weights = _matched(weights, [_ROUNDED]).get("weights", weights)
    if quotient := as_quotient(weights):
        return normalized(*quotient, key)
    bound = _matched(weights, [_LOG_SOFTMAX, *_LOGSUMEXPS])
    exponent = _EXPONENT if "exponent" in bound else Pat(Op.SUB, _SCORES, _SHIFT)
    is_sum = bound and bound["total"].node.op is Op.REDUCE
    powers = bound["total"].reduces(Op.ADD, key) if is_sum else None
    if powers is None or not _matched(powers, [Pat(Op.EXP, exponent)], bound):
        return None
    if "exponent" in bound:
        return _of_exponent(bound["exponent"], 1.0, key, {})
    return Softmax(bound["scores"]) if _is_shifted(bound, key) else None


def normalized(powers: Term, total: Term, key: Index) -> Softmax | None:
    """The softmax along `key` that `powers / total` is, if any."""
    bound = _matched(total, [_SUM, _GUARDED_SUM]) if powers.node.op in POWERS else {}
    summed = bound["sum"].reduces(Op.ADD, key) if bound else None
    if summed is None or summed.element != powers.element:
        return None
    return _of_exponent(powers.source(powers.node.src[0]), POWERS[powers.node.op], key, bound)


def _of_exponent(exponent: Term, scale: float, key: Index, known: _Bound) -> Softmax | None:
    """The softmax whose weights are exp(scale * exponent), normalized along `key`.

    `known` binds "row_max" if the total is replaced by 1 where the row's maximum is -inf.
    """
    difference, inner_scale = exponent, scale
    if scaled := _matched(exponent, _SCALED):
        factor = scaled["scale"].node.arg
        difference = scaled["exponent"]
        inner_scale *= 1 / factor if factor and exponent.node.op is Op.DIV else factor
    bound = _matched(difference, _DIFFERENCES, known)
    # A larger scale could make the scores overflow where their differences don't.
    if bound and 0 < inner_scale <= 1 and _is_shifted(bound, key):
        is_guarded = "row_max" in known
        if not is_guarded or bound["shift"].node.op is Op.WHERE:
            return Softmax(bound["scores"], inner_scale, is_guarded)
    return None if "row_max" in known else Softmax(exponent, scale, is_shifted=False)


def _is_shifted(bound: _Bound, key: Index) -> bool:
    """Whether the shift is the maximum of the scores' row."""
    row_max = _matched(bound["shift"], _SHIFTS, bound).get("row_max")
    greatest = row_max and row_max.reduces(Op.MAX, key)
    return greatest is not None and greatest.element == bound["scores"].element


def _matched(term: Term, patterns: Iterable[Pat], known: _Bound | None = None) -> _Bound:
    """The bindings of the first pattern that matches, added to `known`. Empty if none does."""
    for pattern in patterns:
        if _fits(pattern, term, bound := dict(known or {})):
            return bound
    return {}


def _fits(pattern: Pat | Scalar, term: Term, bound: _Bound) -> bool:
    node = term.node
    if not isinstance(pattern, Pat):
        return node.op is Op.CONST and node.arg == pattern
    if pattern.ops and node.op not in pattern.ops:
        return False
    if pattern.dtype and not pattern.dtype(node.dtype):
        return False
    if pattern.name and bound.setdefault(pattern.name, term).element != term.element:
        return False
    return all(_fits(inner, term.source(x), bound) for inner, x in zip(pattern.src, node.src))
