"""Derivatives of large factorizations and of host steps in a routine.

A tape of a factorization's own loops would take cubic memory, and a host step has no loops. So each
is replaced by its Taylor series about the value that its operands have, up to the order of the open
transforms. The series has the same derivatives there. Its procedures only see constants, and what
depends on the operands is made of products and substitutions.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add

from llgrad.ir.dtype import is_complex
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, UOp, complex_of
from llgrad.lower.control.assignments import graph_sources
from llgrad.lower.control.procedures import is_opaque, is_substitution
from llgrad.ops.contraction import matmul
from llgrad.ops.creation import eye
from llgrad.ops.wrappers import detach, pass_through, with_gradient
from llgrad.transforms.jvp import tangents_of
from llgrad.transforms.vjp import differentiable_sources, tap


def with_series(root: UOp, order: int, stored: Callable[[UOp], UOp]) -> UOp:
    """A node with the same value and the same derivatives up to `order`, and no further.

    `stored` computes a series into memory, so that each of its uses doesn't repeat its code.
    """

    def sources(node: UOp) -> Sequence[UOp]:
        if _needs_series(node):
            return differentiable_sources(node)
        return [x for x in graph_sources(node) if x.flags & GRAD]

    new: dict[UOp, UOp] = {}
    for node in toposort(root, sources=sources) if root.flags & GRAD else ():
        if _needs_series(node):
            new[node] = stored(_series(node, {x: new.get(x, x) for x in sources(node)}, order))
        elif not new.keys().isdisjoint(node.src):
            new[node] = node.replace(tuple([new.get(x, x) for x in node.src]))
    return new.get(root, root)


def _needs_series(node: UOp) -> bool:
    """Whether a node is an opaque procedure, or a formula with a gradient rule around one."""
    if node.op is not Op.CUSTOM:
        return is_opaque(node)
    value, *inputs = node.src
    parts = toposort(value, sources=lambda x: () if x in inputs else graph_sources(x))
    return any(is_opaque(x) for x in parts if x not in inputs)


def _series(node: UOp, inputs: Mapping[UOp, UOp], order: int) -> UOp:
    """A node's Taylor series up to `order`. `inputs` maps its inputs to their new values."""
    centres = {x: tap(detach(x)) for x in inputs}
    steps = {centres[x]: y - detach(y) for x, y in inputs.items()}
    terms = [substitute(node, centres)]
    for power in range(1, order + 1):
        terms.append(tangents_of(terms[-1:], steps)[0] / power)
    value, change = _at_centres([terms[0], reduce(add, terms[1:])], steps)
    if is_complex(value.dtype):  # a routine has only the parts
        parts = (value.real, change.real), (value.imag, change.imag)
        return complex_of(*[with_gradient(x, (y,), pass_through) for x, y in parts])
    return with_gradient(value, (change,), pass_through)


def _at_centres(roots: Sequence[UOp], steps: Mapping[UOp, UOp]) -> list[UOp]:
    """Make the centres constant, so that only the steps from them are differentiated."""
    new = {centre: centre.src[0] for centre in steps} | {step: step for step in steps.values()}
    for old in toposort(*roots, sources=lambda x: () if x in new else graph_sources(x)):
        if old in new or new.keys().isdisjoint(old.src):
            continue
        node = old.replace(tuple([new.get(x, x) for x in old.src]))
        if node.op is Op.CUSTOM and not differentiable_sources(node):
            node = detach(node.src[0])
        elif node.op is Op.CUSTOM and _needs_series(old):  # a solve, for a right side that changes
            node = node.src[0]
        elif node.flags & GRAD and is_opaque(node):
            node = node if is_substitution(node.arg.composite, node.src) else _by_inverse(node)
        new[old] = node
    return [new.get(root, root) for root in roots]


def _by_inverse(solve: UOp) -> UOp:
    """A solve for many right sides as a product, whose tape holds the matrix only once."""
    *factors, b = solve.src
    identity = eye(b.shape[-2], b.shape[-2], b.dtype)
    return matmul(solve.replace((*factors, identity)), b)
