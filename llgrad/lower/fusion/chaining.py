"""Finds attention in a tensor graph: a contraction, a softmax of it, and a sum weighted by that.

Where nothing else needs what lies between, the last two become one REDUCE by SOFTMAX. Fusion
then keeps the first contraction in the same kernel, so the scores never reach memory.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import DType
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, free_ranges
from llgrad.ir.ops import ELEMENTWISE, Op, Reduction
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.groups import is_contraction, varying
from llgrad.lower.indexing import Element, fresh_ranges, moved, only_ranges, reduced
from llgrad.lower.kernel import points

MAX_WIDTH = 256  # features of a query or a value: a task holds all of them
MAX_SCORE_NODES = 64  # looked at, on the way from a softmax to its contraction

_REARRANGING = (Op.RESHAPE, Op.PERMUTE)


class AttentionShape(NamedTuple):
    """What a backend needs to know, to say whether one kernel beats three. Sizes are at most."""

    dtype: DType
    batch: int
    queries: int
    keys: int
    depth: int  # features of a query and of a key
    width: int  # features of a value


class Chains(NamedTuple):
    outputs: list[UOp]
    inlined: set[UOp]  # must be in the kernel of the REDUCE that they lead to
    originals: dict[UOp, UOp]  # for each node that was rebuilt


class _Softmax(NamedTuple):
    scores: UOp
    axis: int
    empty_is_zero: bool


class _Match(NamedTuple):
    softmax: _Softmax
    moves: list[UOp]  # from the weighted sum down to the softmax
    values: UOp
    path: set[UOp]  # from the scores down to the products of the first contraction
    shape: AttentionShape


def chain_attention(outputs: Sequence[UOp], accepts: Callable[[AttentionShape], bool]) -> Chains:
    order = toposort(*outputs)
    matches = {node: m for node in order if (m := _match(node)) and accepts(m.shape)}
    if not matches:
        return Chains(list(outputs), set(), {})
    users: dict[UOp, set[UOp | None]] = defaultdict(set, {node: {None} for node in outputs})
    for node in order:
        for source in node.src:
            users[source].add(node)
    new: dict[UOp, UOp] = {}
    inlined: set[UOp] = set()
    for node in order:
        new[node] = node.replace(tuple([new[source] for source in node.src]))
        if (match := matches.get(node)) and _is_private(node, match, users):
            scores = new[match.softmax.scores]
            for move in reversed(match.moves):
                scores = move.replace((scores,))
            sources = (scores, new[match.values])
            pair = UOp(Op.SOFTMAX, node.dtype, sources, match.softmax.empty_is_zero)
            new[node] = UOp(Op.REDUCE, node.dtype, (pair,), Reduction(Op.SOFTMAX, node.arg.axes))
            inlined.update([pair, *[new[part] for part in match.path]])
    originals = {rebuilt: node for node, rebuilt in new.items() if rebuilt is not node}
    return Chains([new[node] for node in outputs], inlined, originals)


def _is_private(node: UOp, match: _Match, users: dict[UOp, set[UOp | None]]) -> bool:
    """Whether only `node` needs the scores and the weights."""
    ends = (match.softmax.scores, match.values)
    above = toposort(node.src[0], sources=lambda part: () if part in ends else part.src)
    between = match.path.union([part for part in above if part.shape and part not in ends])
    allowed = between | {node}
    return match.values not in between and all(users[part] <= allowed for part in between)


def _match(node: UOp) -> _Match | None:
    if node.op is not Op.REDUCE or node.arg.combine is not Op.ADD or node.src[0].op is not Op.MUL:
        return None
    for weights, values in (node.src[0].src, node.src[0].src[::-1]):
        moves = []
        while weights.op in (*_REARRANGING, Op.EXPAND):
            moves.append(weights)
            weights = weights.src[0]
        if (softmax := _as_softmax(weights)) and 0 not in node.src[0].shape:
            return _trace(node, softmax, moves, values)
    return None


def _as_softmax(weights: UOp) -> _Softmax | None:
    """Recognises exp(x - max(x)) over its sum, with or without a guard for rows of -inf."""
    if weights.op not in (Op.MUL, Op.DIV):
        return None
    powers = weights.src[0]
    if powers.op is not Op.EXP or powers.src[0].op is not Op.SUB:
        return None
    scores, shift = powers.src[0].src
    peak = shift.src[2] if (guarded := shift.op is Op.WHERE) else shift
    if peak.op is not Op.REDUCE or peak.src[0] is not scores or peak.arg.combine is not Op.MAX:
        return None
    total = UOp(Op.REDUCE, powers.dtype, (powers,), Reduction(Op.ADD, peak.arg.axes))
    if guarded:
        empty = peak.eq(-math.inf)
        total = empty.where(1, total)
        if shift is not empty.where(0, peak):
            return None
    if len(peak.arg.axes) > 1 or weights not in (powers * (1 / total), powers / total):
        return None
    return _Softmax(scores, peak.arg.axes[0], guarded)


def _trace(node: UOp, softmax: _Softmax, moves: list[UOp], values: UOp) -> _Match | None:
    """Follow one element of the sum down to the first contraction."""
    indices = fresh_ranges(node.src[0].shape)
    term, summed = Element(node.src[0], indices), [indices[axis] for axis in node.arg.axes]
    weight = term.of(moves[0] if moves else softmax.scores)
    for _ in moves:
        weight = moved(weight)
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
        if candidate.node.dtype != node.dtype:  # a plan keeps both products in one dtype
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
            return _Match(softmax, moves, values, path, shape)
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


def _path(elements: Sequence[Element], *ends: UOp) -> set[UOp]:
    """`ends`, and those of the elements' nodes that lead to them."""
    nodes, path = {element.node for element in elements}, set(ends)
    for node in toposort(elements[0].node, sources=lambda n: n.src if n in nodes else ()):
        if node in nodes and not path.isdisjoint(node.src) and node.op is not Op.REDUCE:
            path.add(node)
    return path
