"""Takes tests of a loop's counter, such as `i > 0` or a range check, out of most of its iterations.

The loop is divided into a middle, where their answers are known, and the edges.
"""

from dataclasses import replace

from llgrad.ir.dtype import BOOL
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, greatest, high, least, low, plain, stride
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, both
from llgrad.lower.control.builder import either, negation, select
from llgrad.lower.control.facts import usual
from llgrad.lower.control.routine import (
    Access,
    Check,
    Jump,
    Label,
    Loop,
    Statement,
    newest,
    values_of,
)

SHORTEST = 16  # a loop with fewer iterations isn't worth three copies of its body
_MODEST = 2**62  # sums of a few such sizes are compared as they are


def split(loop: Loop) -> list[Loop]:
    """Split an innermost loop into its edges and its middle, in order. Others are left whole."""
    is_plain = all(isinstance(x, Access | Check | Jump | Label) for x in loop.body)
    if loop.stop is None or not is_plain or loop.trips < SHORTEST or high(loop.stop) > _MODEST:
        return [loop]
    first, end, known = loop.start, loop.stop, {}
    roots = [*loop.nexts, *[value for x in loop.body for value in values_of(x)]]
    for test in toposort(*roots):
        if (gap := _gap(test)) is None or (slope := stride(gap, loop.counter)) not in (1, -1):
            continue
        rest = gap - loop.counter if slope == 1 else gap + loop.counter
        if newest(rest) < loop.number and max(-low(rest), high(rest)) <= _MODEST:
            turn = -rest if slope == 1 else rest + 1  # the first counter with the other answer
            is_early = 2 * usual(turn) < usual(loop.start + loop.stop)
            first, end = (greatest(first, turn), end) if is_early else (first, least(end, turn))
            known[test] = TRUE if is_early == (slope == 1) else FALSE
    if not known:
        return [loop]
    first = least(first, greatest(loop.stop, loop.start))
    end = greatest(end, first)
    middle = _Simplifier(known).loop(replace(loop, start=first, stop=end))
    parts = [replace(loop, stop=first), middle, replace(loop, start=end)]
    parts = [x for x in parts if x is middle or x.start != x.stop]
    return [parts[0], *[replace(x, firsts=loop.carries) for x in parts[1:]]]


def _gap(test: UOp) -> "Size | None":
    """The index `gap` for which a test means `gap >= 0`, if there is one."""
    if test.op is Op.NONNEGATIVE:
        return plain(test.src[0])
    if test.op is not Op.LE:
        return None
    sides = [x.src[0] if x.op is Op.CAST else x for x in test.src]
    if not all(isinstance(x, Index) or (x.op is Op.CONST and x.dtype.kind == "i") for x in sides):
        return None
    a, b = (plain(x) if isinstance(x, Index) else int(x.arg) for x in sides)
    return b - a if all(x.dtype.kind == "i" for x in test.src) else None


class _Simplifier:
    """Rewrites a loop's body, given the answers to some of its tests."""

    def __init__(self, known: dict[UOp, UOp]) -> None:
        self._values = known

    def _value(self, root: UOp) -> UOp:
        values = self._values
        for node in toposort(root, sources=lambda x: () if x in values else x.src):
            if node not in values:
                values[node] = _folded(node, tuple([values[source] for source in node.src]))
        return values[root]

    def loop(self, loop: Loop) -> Loop:
        body, is_reached, value = list[Statement](), True, self._value
        for x in loop.body:
            if isinstance(x, Label):
                is_reached = any(isinstance(y, Jump) and y.label is x for y in body)
                body += [x] * is_reached
            elif not is_reached:
                continue
            elif isinstance(x, Access):
                stored, index = value(x.value), value(x.index)
                body.append(replace(x, value=stored, index=index, mask=value(x.mask)))
            elif isinstance(x, Check) and value(x.condition) is not TRUE:
                body.append(Check(value(x.condition), x.reason))
            elif isinstance(x, Jump) and value(x.condition) is not FALSE:
                body.append(Jump(value(x.condition), x.label, [*map(value, x.values)]))
                is_reached = value(x.condition) is not TRUE
        nexts = [*map(value, loop.nexts)] if is_reached else loop.carries
        return replace(loop, body=body, nexts=nexts)


def _folded(node: UOp, sources: tuple[UOp, ...]) -> UOp:
    if sources == node.src or isinstance(node, Index):
        return node
    if node.op is Op.WHERE:
        return select(*sources)
    if node.dtype != BOOL or node.op not in (Op.AND, Op.OR, Op.NOT):
        return node.replace(sources)
    if node.op is Op.NOT:
        return negation(*sources)
    return both(*sources) if node.op is Op.AND else either(*sources)
