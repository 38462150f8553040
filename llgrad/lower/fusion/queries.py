"""Structural queries on tensor-stage nodes, shared by fusion and the passes around it."""

import math
from collections.abc import Collection

from llgrad.ir.dtype import is_half
from llgrad.ir.index import Index, high
from llgrad.ir.ops import MOVEMENT, Op
from llgrad.ir.uop import UOp
from llgrad.lower.indexing import NodeElement, fresh_ranges, moved

SHORTEST_CONTRACTION = 4  # shorter sums of products unroll into the kernel that reads them


def owner(node: UOp) -> UOp:
    """The node whose buffer holds `node` when it is stored. Reshapes share their source's."""
    while node.op in (Op.RESHAPE, Op.CONTIGUOUS):
        node = node.src[0]
    return node


def is_contraction(node: UOp) -> bool:
    """Whether a REDUCE sums products in which each factor has an axis that the other lacks."""
    product = node.src[0]
    if node.arg.combine is not Op.ADD or product.op is not Op.MUL:
        return False
    if most_elements([product.shape[axis] for axis in node.arg.axes]) < SHORTEST_CONTRACTION:
        return False
    element = NodeElement(product, fresh_ranges(product.shape))
    kept = {index for axis, index in enumerate(element.indices) if axis not in node.arg.axes}
    left, right = (varying(element.of(factor)) & kept for factor in product.src)
    return bool(left - right and right - left)


def is_widening(node: UOp) -> bool:
    """Whether a node casts float16 or bfloat16 to another dtype."""
    return node.op is Op.CAST and is_half(node.src[0].dtype)


def varying(element: NodeElement) -> frozenset[Index]:
    """The ranges along which an element may change."""
    while element.node.op in MOVEMENT and element.node.op is not Op.PAD:
        element = moved(element)
    return element.ranges


def most_elements(shape: Collection[Index | int]) -> int:
    """An upper bound on the number of elements of a shape."""
    return math.prod(map(high, shape))
