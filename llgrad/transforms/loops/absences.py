"""Derivatives in which a value that doesn't affect the result can't make a derivative NaN.

A graph simply drops such a value. A loop runs the same statements in each iteration, so it
multiplies by a zero instead, and the slope may be infinite, as that of a root at 0 is.

Here an *absent* gradient or tangent is -0.0, which changes no sum. A computed one is never -0.0, so
where it is zero an infinite slope still gives NaN, as in a graph.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add

from llgrad.ir.dtype import FLOAT32, INT32, INT64, DType
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, const
from llgrad.transforms.single import node_gradients, node_tangent
from llgrad.transforms.vjp import Seeds, differentiable_sources


def absent(dtype: DType) -> UOp:
    return const(-0.0, dtype)


def present(x: UOp) -> UOp:
    """`x`, with -0.0 turned into 0.0 so that it isn't taken for an absent value."""
    return x + 0


def _term(node: UOp, at: int, given: UOp, term: UOp) -> UOp:
    """A rule's `term` for source `at` of a node, made absent wherever `given` is absent."""
    if term is given:
        return term
    if node.op is Op.WHERE:
        choices = given, absent(given.dtype)
        return node.src[0].where(*(choices if at == 1 else choices[::-1]))
    bits = given.bitcast(INT32 if given.dtype == FLOAT32 else INT64)
    is_absent = bits.eq(-(1 << 8 * given.dtype.itemsize - 1))
    return is_absent.where(absent(term.dtype), present(term))


def _places(node: UOp) -> list[int]:
    sources, first = differentiable_sources(node), int(node.op is Op.CUSTOM)
    return [at for at, x in enumerate(node.src) if at >= first and x in sources]


def careful_gradients(seeds: Seeds, is_target: Callable[[UOp], bool]) -> dict[UOp, UOp]:
    """As `walk_back`, but absent gradients stay absent."""
    roots, gradients = [root for root, _ in seeds], dict(seeds)
    order = toposort(*roots, sources=lambda x: () if is_target(x) else differentiable_sources(x))
    for node in reversed(order):
        if node in gradients and not is_target(node):
            given = gradients.pop(node)
            for at, term in enumerate(node_gradients(node, given, _places(node))):
                if term is not None:
                    source, term = node.src[at], _term(node, at, given, term)
                    gradients[source] = gradients[source] + term if source in gradients else term
    return gradients


def careful_tangents(roots: Sequence[UOp], seeds: Mapping[UOp, UOp]) -> list[UOp]:
    """As `tangents_of`, but absent tangents stay absent."""
    found = dict(seeds)
    for node in toposort(*roots, sources=lambda x: () if x in seeds else differentiable_sources(x)):
        terms = []
        for at in _places(node):
            if (given := found.get(node.src[at])) is not None:
                alone = [given if k == at else None for k in range(len(node.src))]
                term = node_tangent(node, alone)
                terms += [] if term is None else [_term(node, at, given, term)]
        if terms:
            found[node] = reduce(add, terms)
    return [found.get(root) or absent(root.dtype) for root in roots]
