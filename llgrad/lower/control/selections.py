"""If-conversion: turns a short branch that holds a check into selections.

LLVM does that itself only for branches that can't fail.
"""

from llgrad.ir.dtype import POINTER
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import TRANSCENDENTAL, Op
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.control.routine import Check, Jump, Label, Statement, values_of, walk
from llgrad.lower.control.vectorize import Masker

MAX_OPERATIONS = 24  # on all ways together. A wrong guess at a branch costs about as much
_DIVISIONS = (Op.FLOORDIV, Op.MOD)
_SLOW = TRANSCENDENTAL | {Op.DIV, Op.SQRT, Op.FMOD}


def as_selections(body: list[Statement]) -> list[Statement]:
    result, at = list[Statement](), 0
    while at < len(body):
        span = _branch(body, at)
        if any(isinstance(x, Check) for x in span) and isinstance(label := span[-1], Label):
            (masker := Masker()).run(span, result, TRUE, {})
            result += [Jump(TRUE, label, [*map(masker.value, label.parameters)]), label]
            at += len(span)
        else:
            result.append(body[at])
            at += 1
    return result


def _branch(body: list[Statement], at: int) -> list[Statement]:
    """The statements from the jump at `at` to where its paths meet, if they are few and cheap."""
    if not isinstance(first := body[at], Jump) or first.condition is TRUE:
        return []
    outside, pending = {x.label for x in walk(body[:at]) if isinstance(x, Jump)}, set[Label]()
    for end, x in enumerate(body[at:], at + 1):
        if isinstance(x, Jump) and all(value.dtype != POINTER for value in x.values):
            pending.add(x.label)
        elif isinstance(x, Label) and x not in outside:
            pending.discard(x)
        elif not isinstance(x, Check):
            return []
        if not pending:
            values = [value for y in body[at + 1 : end] for value in values_of(y)]
            return body[at:end] if _are_cheap(values, first.condition) else []
    return []


def _are_cheap(values: list[UOp], condition: UOp) -> bool:
    known = set(toposort(condition))
    nodes = [x for x in toposort(*values) if x not in known and x.src and not isinstance(x, Index)]
    nodes = [x for x in nodes if x.op is not Op.CAST]
    divides = any(x.op in _DIVISIONS and x.src[1].op is not Op.CONST for x in nodes)
    return len(nodes) <= MAX_OPERATIONS and not divides and all(x.op not in _SLOW for x in nodes)
