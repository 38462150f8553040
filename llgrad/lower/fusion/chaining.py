"""Finds attention in a tensor graph: a contraction, a softmax of it, and a sum weighted by that.

Where nothing else needs what lies between, the last two become one REDUCE by SOFTMAX. Fusion
then keeps the first contraction in the same kernel, so the scores never reach memory.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, FLOAT64
from llgrad.ir.graph import rebuild, toposort
from llgrad.ir.index import Index, free_ranges
from llgrad.ir.ops import ELEMENTWISE, Op, Reduction
from llgrad.ir.uop import UOp
from llgrad.lower.backend import AttentionShape
from llgrad.lower.fusion.groups import is_contraction, varying
from llgrad.lower.fusion.softmax import Softmax, as_quotient, as_softmax, normalized
from llgrad.lower.indexing import Element, fresh_ranges, moved, only_ranges, reduced
from llgrad.lower.kernel import points

__all__ = ["MAX_WIDTH", "AttentionShape", "chain_attention"]

MAX_WIDTH = 256  # features of a query or a value: a task holds all of them
MAX_SCORE_NODES = 64  # looked at, on the way from a softmax to its contraction

_REARRANGING = (Op.RESHAPE, Op.PERMUTE)
# Outside these bounds, exp gives 0 or infinity.
_EXPONENTS = {FLOAT32: (-103.972, 88.72283), FLOAT64: (-745.1332191019411, 709.782712893384)}


class _WeightedSum(NamedTuple):
    after: list[UOp]  # the moves from the result down to the sum
    node: UOp  # the REDUCE
    moves: list[UOp]  # from that down to the weights
    softmax: Softmax
    values: UOp


class _Match(NamedTuple):
    weighted: _WeightedSum
    first: UOp  # the contraction that the scores come from
    path: list[UOp]  # from its products up to the scores
    shape: AttentionShape


def chain_attention(
    outputs: Sequence[UOp], accepts: Callable[[AttentionShape], bool]
) -> tuple[dict[UOp, UOp], set[UOp]]:
    """What nodes become, and those that must be in the kernel of the REDUCE that they lead to."""
    order = toposort(*outputs)
    found = {node: _trace(weighted) for node in order if (weighted := _weighted_sum(node))}
    matches = {node: match for node, match in found.items() if match and accepts(match.shape)}
    if not matches:
        return {}, set()
    users: dict[UOp, set[UOp | None]] = defaultdict(set, {node: {None} for node in outputs})
    for node in order:
        for source in node.src:
            users[source].add(node)
    new: dict[UOp, UOp] = {}
    inlined: set[UOp] = set()

    def chained(node: UOp, rebuilt: UOp) -> UOp:
        match = matches.get(node)
        is_chained = match is not None and _is_private(node, match, users)
        new[node] = _chain(matches[node], new, inlined) if is_chained else rebuilt
        return new[node]

    return rebuild(outputs, chained), inlined


def _chain(match: _Match, new: dict[UOp, UOp], inlined: set[UOp]) -> UOp:
    after, node, moves, softmax, values = match.weighted
    path: dict[UOp, UOp] = {}
    for part in match.path:
        path[part] = part.replace(tuple([path.get(x, new[x]) for x in part.src]))
        if part is match.first and part.dtype != node.dtype:  # a plan has one dtype for both
            left, right = (factor.cast(node.dtype) for factor in path[part].src[0].src)
            path[part] = UOp(Op.REDUCE, node.dtype, (left * right,), part.arg).cast(part.dtype)
            inlined.update([path[part].src[0], left * right])
    scores = path[softmax.scores]
    if not softmax.is_shifted:  # powers that overflow or vanish still must
        least, greatest = _EXPONENTS[scores.dtype]
        kept = (scores < least).where(-math.inf, scores)
        scores = (scores > greatest).where(math.nan, kept)
        inlined.update([scores, scores.src[0], kept, kept.src[0]])
    for move in reversed(moves):
        scores = move.replace((scores,))
    pair = UOp(Op.SOFTMAX, node.dtype, (scores, new[values]), softmax.empty_is_zero)
    inlined.update([pair, *path.values()])
    result = UOp(Op.REDUCE, node.dtype, (pair,), Reduction(Op.SOFTMAX, node.arg.axes))
    for move in reversed(after):
        result = move.replace((result,))
    return result


def _is_private(node: UOp, match: _Match, users: dict[UOp, set[UOp | None]]) -> bool:
    """Whether only `node` needs the scores and the weights."""
    values = match.weighted.values
    ends = (match.weighted.softmax.scores, values)
    above = toposort(*node.src, sources=lambda part: () if part in ends else part.src)
    between = {*match.path, *[part for part in above if part.shape and part not in ends]}
    allowed = between | {node}
    return values not in between and all(users[part] <= allowed for part in between)


def _peeled(node: UOp, ops: Sequence[Op] = (*_REARRANGING, Op.EXPAND)) -> tuple[list[UOp], UOp]:
    """The moves at the top of a node, outermost first, and what they move."""
    moves = []
    while node.op in ops:
        moves.append(node)
        node = node.src[0]
    return moves, node


def _through(moves: Sequence[UOp], element: Element) -> Element:
    for _ in moves:
        element = moved(element)
    return element


def _weighted_sum(result: UOp) -> _WeightedSum | None:
    """Recognises softmax(scores) @ values, and (powers @ values) / sum(powers)."""
    quotient = as_quotient(result) if result.op in (Op.MUL, Op.DIV) else None
    after, node = _peeled(quotient[0], _REARRANGING) if quotient else ([], result)
    if node.op is not Op.REDUCE or node.arg.combine is not Op.ADD or node.src[0].op is not Op.MUL:
        return None
    if 0 in node.src[0].shape or node.dtype not in _EXPONENTS:
        return None
    for factor, values in (node.src[0].src, node.src[0].src[::-1]):
        moves, weights = _peeled(factor)
        if quotient is None:
            softmax = as_softmax(weights)
        else:
            to_total, total = _peeled(quotient[1])
            softmax = normalized(weights, total) if quotient[0].shape == result.shape else None
            if softmax:  # each sum must be divided by its own row's total
                element = Element(result, fresh_ranges(result.shape))
                term, _ = reduced(_through(after, element.of(quotient[0])))
                row = _through(moves, term.of(factor)).of(total)
                softmax = softmax if row == _through(to_total, element.of(quotient[1])) else None
        if softmax:
            return _WeightedSum(after, node, moves, softmax, values)
    return None


def _trace(weighted: _WeightedSum) -> _Match | None:
    """Follow one element of the sum down to the first contraction."""
    _, node, moves, softmax, values = weighted
    indices = fresh_ranges(node.src[0].shape)
    term, summed = Element(node.src[0], indices), [indices[axis] for axis in node.arg.axes]
    weight = _through(moves, term.of(moves[0] if moves else softmax.scores))
    key = weight.indices[softmax.axis]
    if summed != [key] or not isinstance(key, Index):
        return None
    whole_row = key.extent == softmax.scores.shape[softmax.axis]
    if not whole_row or sum(key in free_ranges(index) for index in weight.indices) > 1:
        return None
    elements = _explore(Element(softmax.scores, weight.indices))
    value_ranges = varying(term.of(values))
    width = points(set(only_ranges(indices)) - weight.ranges)
    for candidate in elements:
        if candidate.node.op is not Op.REDUCE or not is_contraction(candidate.node):
            continue
        if candidate.node.dtype not in (node.dtype, FLOAT32):
            continue
        product, depth = reduced(candidate)
        left, right = (varying(product.of(factor)) for factor in product.node.src)
        queries, keys = (right, left) if key in left else (left, right)
        own = (queries - keys).intersection(candidate.ranges) - value_ranges
        path = _path(elements, product.node, candidate.node)
        once = sum(element.node in path for element in elements) == len(path) - 1
        if key not in queries and own and once and max(points(depth), width) <= MAX_WIDTH:
            rows = max(points([axis]) for axis in own)
            batch = points(weight.ranges - {key}) // rows
            shape = AttentionShape(node.dtype, batch, rows, points([key]), points(depth), width)
            return _Match(weighted, candidate.node, path, shape)
    return None


def _explore(scores: Element) -> list[Element]:
    """The elements that a score is made from, and that no other score shares."""
    found = [scores]
    for count, element in enumerate(found):
        node = element.node
        reads: Iterable[Element] = ()
        if count < MAX_SCORE_NODES and (node.op in _REARRANGING or node.op in ELEMENTWISE):
            reads = [moved(element)] if node.op in _REARRANGING else map(element.of, node.src)
        for read in reads:
            if read.ranges == scores.ranges and read not in found:
                found.append(read)
    return found


def _path(elements: Sequence[Element], *ends: UOp) -> list[UOp]:
    """`ends`, and then those of the elements' nodes that lead to them, each after its sources."""
    nodes, path = {element.node for element in elements}, dict.fromkeys(ends)
    for node in toposort(elements[0].node, sources=lambda n: n.src if n in nodes else ()):
        if node in nodes and not path.keys().isdisjoint(node.src) and node.op is not Op.REDUCE:
            path[node] = None
    return list(path)
