"""Activation checkpointing: a part of a graph that is computed again for its gradient.

The part is closed as a `Func`. Its results keep only its inputs alive, and their gradient rule
applies the `Func` to those again. A generator's state is an input, so random draws repeat.
"""

from collections.abc import Container, Sequence
from functools import reduce
from operator import and_

from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, low
from llgrad.ir.ops import Op, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, MAPPED, UOp
from llgrad.ops.creation import full
from llgrad.ops.movement import flatten, narrow, reshape
from llgrad.ops.wrappers import RuleKind, contiguous, detach, pass_through, with_gradient
from llgrad.transforms.residuals import Subgraph
from llgrad.transforms.vjp import tap, walk_back

_OUTSIDE = (Op.LEAF, Op.VAR, Op.EXAMPLE, Op.PARAM, Op.CARRY)


def recomputed(roots: Sequence[UOp], inside: Container[UOp]) -> dict[UOp, UOp]:
    """Map each root that needs a gradient to an equal value that keeps no node of `inside`."""

    def is_input(node: UOp) -> bool:
        if node.op is Op.CONST or isinstance(node, Index):
            return False
        holds_nodes = node.op is Op.CUSTOM and node.arg.kind is not RuleKind.PURE
        return node not in inside or node.buffer is not None or node.op in _OUTSIDE or holds_nodes

    roots = [x for x in dict.fromkeys(roots) if x.flags & GRAD and not is_input(x)]
    found: dict[UOp, UOp] = {}
    for dtype in dict.fromkeys(x.dtype for x in roots):
        alike = [x for x in roots if x.dtype == dtype]
        nodes = toposort(*alike, sources=lambda x: () if is_input(x) else x.src)
        inputs = [*filter(is_input, nodes)]
        part = Subgraph.of(alike, inputs)
        # All the results' gradients meet in one vector, so that the part is computed only once.
        vector = full((sum([numel(x.shape) for x in alike]),), 0, dtype)
        joined = with_gradient(vector, inputs, _gradient, part)
        values = part.apply([*map(detach, inputs)])
        for root, value, piece in zip(alike, values, _pieces(joined, alike)):
            found[root] = with_gradient(contiguous(value), (piece,), pass_through)
    return found


def _pieces(vector: UOp, models: Sequence[UOp]) -> list[UOp]:
    start: Size = 0
    pieces = []
    for model in models:
        pieces.append(reshape(narrow(vector, 0, start, numel(model.shape)), model.shape))
        start = start + numel(model.shape)
    return pieces


def _gradient(node: UOp, gradient: UOp, part: Subgraph) -> list[UOp | None]:
    inputs = _after(node.src[1:], [gradient := contiguous(gradient)])
    taps = [tap(x) if x.flags & GRAD else x for x in inputs]
    results = part.apply(taps)
    found = walk_back([*zip(results, _pieces(gradient, results))], set(taps).__contains__)
    # All are computed before any is used, so that the part's values are freed before the next's.
    stored = [*map(contiguous, found.values())]
    found = dict(zip(found, _after(stored, stored)))
    return [found.get(x) for x in taps]


def _after(values: Sequence[UOp], earlier: Sequence[UOp]) -> list[UOp]:
    """New nodes for the same values, which depend on `earlier` and so are scheduled after those.

    Equal nodes are hash-consed, so without this the forward pass's values would be kept and reused.
    """
    firsts = [narrow(flatten(x), 0, 0, 1).eq(0) for x in earlier if low(numel(x.shape))]
    if not firsts:
        return list(values)
    token = contiguous(reshape(reduce(and_, firsts), ()))
    # Under `vmap`, what the examples share must stay shared.
    return [
        token.where(x, x) if x.shape and x.flags & MAPPED >= token.flags & MAPPED else x
        for x in values
    ]
