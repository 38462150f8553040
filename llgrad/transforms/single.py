"""The derivative of one node by itself, for a caller that walks something other than a graph.

No source need have a gradient. A CUSTOM node's first source is its value, and never has one.
"""

from collections.abc import Container, Sequence

from llgrad.ir.graph import substitute
from llgrad.ir.uop import UOp
from llgrad.transforms.jvp import is_zero, tangents_of
from llgrad.transforms.mode import recording
from llgrad.transforms.vjp import tap, walk_back


def node_tangent(node: UOp, tangents: Sequence[UOp | None]) -> UOp | None:
    """A node's tangent, from one for each source. None is 0."""
    tapped = _tapped(node, [at for at, x in enumerate(tangents) if x is not None])
    seeds = {x: t for x, t in zip(tapped.src, tangents) if t is not None}
    with recording(True):
        (found,) = tangents_of([tapped], seeds)
    return _untapped(found, node, tapped, [*seeds.values()])


def node_gradients(node: UOp, gradient: UOp, wanted: Container[int]) -> list[UOp | None]:
    """A gradient for each source, from the node's. None is 0, or that of a place not `wanted`."""
    tapped = _tapped(node, wanted)
    with recording(True):
        found = walk_back([(tapped, gradient)], set(tapped.src).__contains__)
    terms = [found.get(x) if at in wanted else None for at, x in enumerate(tapped.src)]
    return [term and _untapped(term, node, tapped, [gradient]) for term in terms]


def _tapped(node: UOp, places: Container[int]) -> UOp:
    return node.replace(tuple([tap(x) if at in places else x for at, x in enumerate(node.src)]))


def _untapped(result: UOp, node: UOp, tapped: UOp, seeds: Sequence[UOp]) -> UOp | None:
    originals = {x: x for x in seeds} | dict(zip(tapped.src, node.src))
    return None if is_zero(result) else substitute(result, originals)
