"""The tensor-stage graph of a routine's array statement: its leaves, its size and its cost."""

from dataclasses import dataclass
from functools import cached_property

from llgrad.ir.dtype import is_complex
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import (
    ELEMENTWISE,
    TRANSCENDENTAL,
    TRANSPARENT,
    Op,
)
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, UOp
from llgrad.lower.control.facts import usual
from llgrad.lower.control.memory import View
from llgrad.lower.fourier import transform_of
from llgrad.lower.fusion.costs import cost_of

CHEAP = 5  # fewer simple operations cost less than a trip to memory
# A statement of this many elements may be faster as a graph's kernels. A product of matrices with
# this many terms is, since they are packed.
LARGE_STATEMENT, LARGE_PRODUCT = 1 << 15, 1 << 20
FOURIER_WEIGHT = 16  # each element of a transform counts as this many
_EXPENSIVE = TRANSCENDENTAL | {Op.CONCAT, Op.REDUCE, Op.DIV, Op.SQRT, Op.FLOORDIV, Op.MOD, Op.FMOD}
_EXPENSIVE |= {Op.COMPOSITE}  # which is a Fourier transform: any other has been inlined
_SCALAR = "scalar"  # the `arg` of a node around one of the routine's own values


def as_leaf(scalar: UOp) -> UOp:
    """Wrap one of the routine's scalars as a leaf of a tensor-stage graph."""
    op = Op.CONTIGUOUS if scalar.flags & GRAD else Op.DETACH
    return scalar if scalar.op is Op.CONST else UOp(op, scalar.dtype, (scalar,), _SCALAR)


def is_scalar(node: UOp) -> bool:
    """Whether the node is a leaf that `as_leaf` made."""
    return node.arg is _SCALAR


def graph_sources(node: UOp) -> tuple[UOp, ...]:
    is_leaf = node.arg is _SCALAR or node.buffer is not None or isinstance(node, Index)
    return () if is_leaf else node.src


def is_elementwise_rule(custom: UOp) -> bool:
    """Whether a CUSTOM node is elementwise, so that its rule applies to single elements."""
    value, *inputs = custom.src
    if any(is_complex(x.dtype) for x in custom.src):  # a routine has only their parts
        return False
    follows, behind = set(inputs), set(toposort(*inputs, sources=graph_sources))
    for node in toposort(value, sources=lambda x: () if x in inputs else graph_sources(x)):
        if node.flags & GRAD and not graph_sources(node) and node not in behind:
            return False  # statements have computed it, as for a factorization
        if node not in inputs and not follows.isdisjoint(graph_sources(node)):
            if node.op not in ELEMENTWISE | TRANSPARENT | {Op.EXPAND}:
                return False
            follows.add(node)
    return True


def is_expensive(node: UOp) -> bool:
    """Whether a node is cheaper to store than to compute twice."""
    parts = [x for x in toposort(node, sources=graph_sources) if x.src and x.src[0].shape]
    costs = [CHEAP if x.op in _EXPENSIVE else cost_of(x) * (x.op in ELEMENTWISE) for x in parts]
    return sum(costs) >= CHEAP


def memory_order(view: View) -> list[int]:
    """A view's axes, from the largest stride to the smallest."""
    strides = [abs(usual(stride)) for stride in view.strides]
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def largest_count(node: UOp) -> int:
    """The likely number of elements in the graph's largest operation."""
    parts = toposort(node, sources=graph_sources)
    parts = [x for x in parts if graph_sources(x) or x is node]
    return max([usual(numel(x.shape)) * (FOURIER_WEIGHT if transform_of(x) else 1) for x in parts])


def is_large(node: UOp) -> bool:
    return largest_count(node) >= LARGE_STATEMENT


@dataclass(eq=False)
class Assignment:
    """An array statement, `view[...] = node`. It is written out as several routine statements."""

    view: View
    node: UOp

    @cached_property
    def elements(self) -> int:
        return largest_count(self.node)

    @property
    def is_large(self) -> bool:
        return self.elements >= LARGE_STATEMENT

    @property
    def has_product(self) -> bool:
        """Whether it multiplies large matrices."""
        for node in toposort(self.node, sources=graph_sources) if self.is_large else ():
            if node.op is Op.REDUCE and (product := node.src[0]).op is Op.MUL:
                counts = [usual(numel(x.shape)) for x in (product, *product.src)]
                if counts[0] > max(LARGE_PRODUCT, 8 * max(counts[1:])):
                    return True
        return False
