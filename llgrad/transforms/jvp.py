"""Forward-mode differentiation: one walk from the inputs of a graph to its results.

A rule takes a node and a tangent for each source, where None is 0, and gives the node's tangent.
Few operations need one. An elementwise operation uses its partial derivatives, a linear one is
applied to the tangents, and any other has its reverse rule transposed.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import reduce
from operator import add

from llgrad.ir.graph import toposort
from llgrad.ir.ops import MOVEMENT, Op
from llgrad.ir.uop import UOp
from llgrad.lower.composite import operands_of
from llgrad.ops.creation import zeros_like
from llgrad.ops.movement import expand
from llgrad.ops.wrappers import RuleKind
from llgrad.transforms.mode import recording
from llgrad.transforms.partials import PARTIALS
from llgrad.transforms.vjp import differentiable_sources, tap, walk_back

Tangents = Sequence[UOp | None]


def _elementwise(node: UOp, tangents: Tangents) -> UOp | None:
    if node.dtype != node.src[0].dtype:  # such as the modulus of a complex number
        return None
    rule = PARTIALS[node.op]
    terms = [rule(node, t)[at] for at, t in enumerate(tangents) if t is not None]
    kept = [term for term in terms if term is not None and not is_zero(term)]
    return reduce(add, kept) if kept else zeros_like(node)


def _linear(node: UOp, tangents: Tangents) -> UOp:
    """Apply the operation to the tangents. Integer and bool sources are indices, and stay."""
    sources = [
        x if x.dtype.kind in "biu" else t or zeros_like(x) for x, t in zip(node.src, tangents)
    ]
    return node.replace(tuple(sources))


def _linear_if_adding(node: UOp, tangents: Tangents) -> UOp | None:
    return _linear(node, tangents) if node.arg.combine in (Op.ADD, None) else None


def _composite(node: UOp, tangents: Tangents) -> UOp | None:
    own: UOp | None = node.arg.composite.tangent(node, tangents[: len(operands_of(node))])
    return own


# A rule that gives None leaves the node to its reverse rule.
JVP_RULES: dict[Op, Callable[[UOp, Tangents], UOp | None]] = {
    **dict.fromkeys(PARTIALS, _elementwise),
    **dict.fromkeys((*MOVEMENT, Op.COMPLEX, Op.REAL, Op.IMAG), _linear),
    **dict.fromkeys((Op.WHERE, Op.CAST, Op.CONCAT, Op.GATHER, Op.CHECK, Op.CONTIGUOUS), _linear),
    **dict.fromkeys((Op.REDUCE, Op.SCAN, Op.UPDATE), _linear_if_adding),
    Op.COMPOSITE: _composite,
}


def tangents_of(roots: Sequence[UOp], seeds: Mapping[UOp, UOp]) -> list[UOp]:
    """The tangent of each root, from the tangents of some nodes that need a gradient."""
    order = toposort(*roots, sources=lambda node: () if node in seeds else _inputs(node))
    primals, found = set(order), dict(seeds)
    for node in order:
        if node in seeds or not any(source in found for source in _inputs(node)):
            continue
        rule = JVP_RULES.get(node.op)
        tangent = rule(node, [found.get(source) for source in node.src]) if rule else None
        tangent = tangent or _by_transposing(node, found, primals)
        if tangent is not None and not is_zero(tangent):
            found[node] = expand(tangent, node.shape)
    return [found.get(root) or zeros_like(root) for root in roots]


def _is_output(node: UOp) -> bool:
    return node.op is Op.CUSTOM and node.arg.kind is RuleKind.OUTPUT


def _inputs(node: UOp) -> list[UOp]:
    return differentiable_sources(node.src[1] if _is_output(node) else node)


def is_zero(node: UOp) -> bool:
    """Whether a node is a constant 0. Such tangents are dropped, so no infinite slope gives NaN."""
    while node.op in (Op.EXPAND, Op.RESHAPE, Op.CAST):
        node = node.src[0]
    if node.op is Op.COMPLEX:
        return all(map(is_zero, node.src))
    return node.op is Op.CONST and node.arg == 0


def _by_transposing(node: UOp, found: Mapping[UOp, UOp], primals: Container[UOp]) -> UOp | None:
    """A node's tangent, from its reverse rule.

    That rule is linear in the incoming gradient, so its gradient with respect to that is the
    tangent.
    """
    probe = tap(zeros_like(node))
    with recording(True):
        terms = walk_back([(node, probe)], set(_inputs(node)).__contains__)
    seeds = [(term, found[x]) for x, term in terms.items() if x in found and not is_zero(term)]
    if _is_output(node) and not all(_reaches(term, probe, primals) for term, _ in seeds):
        raise RuntimeError(
            "forward mode needs a Function's backward to compute each gradient from the incoming "
            "ones by Tensor operations, with no detach, no_grad or numpy in between"
        )
    return walk_back(seeds, lambda x: x is probe, primals).get(probe)


def _reaches(root: UOp, target: UOp, constants: Container[UOp]) -> bool:
    return target in toposort(root, sources=lambda x: () if x in constants else _inputs(x))
