"""Finds attention in a tensor graph: a contraction, its softmax, and a sum weighted by that.

If nothing else needs the scores or the weights, the last two become one REDUCE by SOFTMAX. Fusion
then keeps the first contraction in the same kernel, so the scores never reach memory.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, FLOAT64, is_half
from llgrad.ir.graph import rebuild, toposort
from llgrad.ir.ops import ELEMENTWISE, Op, Reduction
from llgrad.ir.uop import UOp
from llgrad.lower.backend import AttentionShape
from llgrad.lower.fusion.queries import is_contraction, is_widening, varying
from llgrad.lower.fusion.softmax import (
    MOVES,
    POWERS,
    Softmax,
    Term,
    as_quotient,
    as_softmax,
    normalized,
)
from llgrad.lower.indexing import NodeElement, fresh_ranges, moved, only_ranges, reduced
from llgrad.lower.kernel import points

MAX_WIDTH = 256  # features of a query or a value: a task holds all of them
MAX_SCORE_NODES = 64  # the most nodes searched between a softmax and its contraction

_REARRANGING = (Op.RESHAPE, Op.PERMUTE)
_SCALING = (Op.MUL, Op.DIV)
_OUTLINES = (
    ([Op.REDUCE], [Op.MUL], POWERS),
    ([Op.REDUCE], [Op.MUL], _SCALING, POWERS),
    (_SCALING, [Op.REDUCE], [Op.MUL], POWERS),
)
# Outside these bounds, exp gives 0 or infinity.
_EXPONENTS = {FLOAT32: (-103.972, 88.72283), FLOAT64: (-745.1332191019411, 709.782712893384)}


class _WeightedSum(NamedTuple):
    after: tuple[UOp, ...]  # the moves from the result down to the sum
    node: UOp  # the REDUCE
    softmax: Softmax  # the moves of its scores start at the sum's products
    values: UOp


class _Match(NamedTuple):
    weighted: _WeightedSum
    first: UOp  # the contraction that the scores come from
    path: list[UOp]  # from its products up to the scores
    shape: AttentionShape


def chain_attention(
    outputs: Sequence[UOp], accepts: Callable[[AttentionShape], bool]
) -> tuple[dict[UOp, UOp], set[UOp]]:
    """Rewrite each attention that the backend `accepts` as a REDUCE by SOFTMAX.

    Returns a map from old nodes to new ones, and the nodes that fusion must inline into those
    reductions.
    """
    order = toposort(*outputs)
    rounded = {_unmoved(x.src[0]) for x in order if x.op is Op.CAST and is_half(x.dtype)}
    found = {x: _trace(weighted, x in rounded) for x in order if (weighted := _weighted_sum(x))}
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
    """Build the REDUCE by SOFTMAX for a match, and add its parts to `inlined`."""
    after, node, softmax, values = match.weighted
    path: dict[UOp, UOp] = {}
    for part in match.path:
        path[part] = part.replace(tuple([path.get(x, new[x]) for x in part.src]))
        if part is match.first and part.dtype != node.dtype:  # a plan has one dtype for both
            left, right = (factor.cast(node.dtype) for factor in path[part].src[0].src)
            path[part] = UOp(Op.REDUCE, node.dtype, (left * right,), part.arg).cast(part.dtype)
            inlined.update([path[part].src[0], left * right])
    scores = path[softmax.scores.node]
    if softmax.scale != 1:
        inlined.add(scores := scores * softmax.scale)
    if not softmax.is_shifted:  # exponentials must still overflow and underflow as written
        least, greatest = _EXPONENTS[scores.dtype]
        kept = (scores < least).where(-math.inf, scores)
        scores = (scores > greatest).where(math.nan, kept)
        inlined.update([scores, scores.src[0], kept, kept.src[0]])
    for move in reversed(softmax.scores.moves):
        inlined.add(scores := UOp(move.op, scores.dtype, (scores,), move.arg))
    pair = UOp(Op.SOFTMAX, node.dtype, (scores, new[values]), softmax.empty_is_zero)
    inlined.update([pair, *path.values()])
    result = UOp(Op.REDUCE, node.dtype, (pair,), Reduction(Op.SOFTMAX, node.arg.axes))
    for move in reversed(after):
        result = move.replace((result,))
    return result


def _is_private(node: UOp, match: _Match, users: dict[UOp, set[UOp | None]]) -> bool:
    """Whether only `node` needs the scores and the weights."""
    values = match.weighted.values
    ends = (match.weighted.softmax.scores.node, values)
    above = toposort(*node.src, sources=lambda part: () if part in ends else part.src)
    between = {*match.path, *[part for part in above if part.shape and part not in ends]}
    allowed = between | {node}
    return values not in between and all(users[part] <= allowed for part in between)


def _unmoved(node: UOp) -> UOp:
    while node.op in MOVES:
        node = node.src[0]
    return node


def _reaches(node: UOp, *levels: Container[Op]) -> bool:
    """A quick filter: whether a chain of these operations starts here, ignoring moves and casts."""
    while node.op in MOVES or node.op is Op.CAST:
        node = node.src[0]
    first, *rest = levels
    return node.op in first and (not rest or any(_reaches(x, *rest) for x in node.src))


def _weighted_sum(result: UOp) -> _WeightedSum | None:
    """Recognises softmax(scores) @ values, and (powers @ values) / sum(powers)."""
    if result.op not in (Op.REDUCE, *_SCALING) or result.dtype not in _EXPONENTS:
        return None
    if 0 in result.shape or not any(_reaches(result, *levels) for levels in _OUTLINES):
        return None
    sums, total = Term(NodeElement(result, fresh_ranges(result.shape))), None
    if quotient := as_quotient(sums):
        sums, total = quotient
    node = sums.node
    if node.op is not Op.REDUCE or node.arg.combine is not Op.ADD or node.src[0].op is not Op.MUL:
        return None
    product, keys = reduced(sums.element)
    if len(keys) != 1 or 0 in product.node.shape or (total and keys[0] in total.element.ranges):
        return None
    for factor, values in (product.node.src, product.node.src[::-1]):
        weights = Term(product).source(factor)
        softmax = normalized(weights, total, keys[0]) if total else as_softmax(weights, keys[0])
        if softmax:
            return _WeightedSum(sums.moves, node, softmax, values)
    return None


def _trace(weighted: _WeightedSum, is_rounded: bool) -> _Match | None:
    """Follow one element of the sum down to the first contraction."""
    _, node, softmax, values = weighted
    indices = fresh_ranges(node.src[0].shape)
    term = weight = NodeElement(node.src[0], indices)
    (key,) = only_ranges([indices[axis] for axis in node.arg.axes])
    for move in softmax.scores.moves:
        weight = moved(NodeElement(move, weight.indices))
    elements = _explore(NodeElement(softmax.scores.node, weight.indices))
    value_ranges = varying(term.of(values))
    width = points(set(only_ranges(indices)) - weight.ranges)
    for candidate in elements:
        if candidate.node.op is not Op.REDUCE or candidate.node.dtype not in (node.dtype, FLOAT32):
            continue
        product, depth = reduced(candidate)
        if candidate.node.arg.combine is not Op.ADD or product.node.op is not Op.MUL:
            continue
        operands = [_unmoved(x) for x in (*product.node.src, values)]
        in_halves = is_rounded and all(map(is_widening, operands))
        left, right = (varying(product.of(factor)) for factor in product.node.src)
        queries, keys = (right, left) if key in left else (left, right)
        own = (queries - keys).intersection(candidate.ranges) - value_ranges
        path = _path(elements, product.node, candidate.node)
        once = sum(element.node in path for element in elements) == len(path) - 1
        has_rows = in_halves or (own and is_contraction(candidate.node))  # tensor cores take one
        if key in keys - queries and has_rows and once and max(points(depth), width) <= MAX_WIDTH:
            rows = max([points([axis]) for axis in own], default=1)
            batch = points(weight.ranges - {key}) // rows
            sizes = batch, rows, points([key]), points(depth), width
            shape = AttentionShape(node.dtype, *sizes, in_halves)
            return _Match(weighted, candidate.node, path, shape)
    return None


def _explore(scores: NodeElement) -> list[NodeElement]:
    """The elements that a score is computed from, and that no other score uses."""
    found = [scores]
    for count, element in enumerate(found):
        node = element.node
        reads: Iterable[NodeElement] = ()
        if count < MAX_SCORE_NODES and (node.op in _REARRANGING or node.op in ELEMENTWISE):
            reads = [moved(element)] if node.op in _REARRANGING else map(element.of, node.src)
        for read in reads:
            if read.ranges == scores.ranges and read not in found:
                found.append(read)
    return found


def _path(elements: Sequence[NodeElement], *ends: UOp) -> list[UOp]:
    """`ends`, and then those of the elements' nodes that lead to them, each after its sources."""
    nodes, path = {element.node for element in elements}, dict.fromkeys(ends)
    for node in toposort(elements[0].node, sources=lambda n: n.src if n in nodes else ()):
        if node in nodes and not path.keys().isdisjoint(node.src) and node.op is not Op.REDUCE:
            path[node] = None
    return list(path)
