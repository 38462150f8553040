"""Splits a backward pass in two, so that it can run after the forward graph is gone.

What doesn't depend on the cotangents is computed with the forward pass, and stored as *residuals*.
The rest is a closed function of the cotangents and the residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llgrad.ir.dtype import DType, Scalar
from llgrad.ir.func import Func, all_sources, close
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op, Param
from llgrad.ir.uop import UOp
from llgrad.ops.creation import zeros_like
from llgrad.ops.wrappers import RuleKind, with_gradient
from llgrad.transforms.mode import recording
from llgrad.transforms.vjp import tap, walk_back

# These cost nothing to repeat, and a stored broadcast or window would be larger than its source.
_REPEATED = frozenset({Op.RESHAPE, Op.EXPAND, Op.PERMUTE, Op.WINDOW})


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The nodes between some inputs and some results, with their rules for gradients."""

    func: Func
    constants: list[Scalar]

    @classmethod
    def of(cls, results: Sequence[UOp], inputs: Sequence[UOp]) -> "Subgraph":
        """Close the nodes from `inputs` to `results`, which must read no other memory."""
        new = {x: _parameter(slot, x) for slot, x in enumerate(inputs)}
        for node in toposort(*results, sources=lambda x: () if x in new else x.src):
            if node not in new:
                new[node] = node.replace(tuple([new[source] for source in node.src]))
        closed = close([new[x] for x in results], differentiable=True)
        return cls(closed.func, [value for value, _ in closed.constants])

    def apply(self, arguments: Sequence[UOp]) -> list[UOp]:
        """The results, for other inputs."""
        nodes = self.func.apply(lambda slot, *_: arguments[slot], self.constants, _node)
        return [nodes[at] for at in self.func.results]


def _node(op: Op, dtype: DType, src: tuple[UOp, ...], arg: Any, flags: int) -> UOp:
    """Build a node. A CUSTOM keeps its rule only if one of its inputs needs a gradient now."""
    if op is Op.CUSTOM:
        return with_gradient(src[0], src[1:], arg.rule, *arg.settings)
    return UOp(op, dtype, src, arg)


def _parameter(slot: int, like: UOp) -> UOp:
    return UOp(Op.PARAM, like.dtype, (), Param(slot, shape=like.shape))


def split_pullback(roots: Sequence[UOp], taps: Sequence[UOp]) -> tuple[Subgraph, list[UOp]] | None:
    """The backward pass from `roots` to `taps`, as a function of the cotangents and residuals.

    Returns that function and the residuals, or None if it would need a rule that holds nodes.
    """
    cotangents = [_parameter(slot, root) for slot, root in enumerate(roots)]
    with recording(True):  # the pullback may be differentiated in turn
        found = walk_back([*zip(roots, map(tap, cotangents))], set(taps).__contains__)
    gradients = [tap(found.get(x) or zeros_like(x)) for x in taps]

    linear, stored = set(cotangents), set[UOp]()  # what depends on a cotangent, or on memory
    for node in toposort(*gradients, sources=all_sources):
        if not linear.isdisjoint(all_sources(node)):
            linear.add(node)
        elif node.buffer is not None or node.op is Op.VAR or not stored.isdisjoint(node.src):
            stored.add(node)

    def is_residual(node: UOp) -> bool:
        return node in stored and (node.buffer is not None or node.op not in _REPEATED)

    nodes = toposort(*gradients, sources=lambda x: () if is_residual(x) else x.src)
    if any(
        x.op is Op.CUSTOM and x.arg.kind is not RuleKind.PURE for x in nodes if not is_residual(x)
    ):
        return None
    residuals = [*filter(is_residual, nodes)]
    return Subgraph.of(gradients, [*cotangents, *residuals]), residuals
