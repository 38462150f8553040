"""Movement as index arithmetic: which elements of its sources one element of a node reads."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llgrad.ir.index import Index, free_ranges, inside, new_range, nonnegative, ravel, unravel
from llgrad.ir.ops import Op, Shape, Size
from llgrad.ir.uop import TRUE, UOp, both


class NodeElement(NamedTuple):
    """An element of a tensor-stage node. Where `mask` is false, its value doesn't matter."""

    node: UOp
    indices: Shape
    mask: UOp = TRUE

    @property
    def ranges(self) -> frozenset[Index]:
        return self.mask.ranges.union(*map(free_ranges, self.indices))

    def of(self, node: UOp) -> "NodeElement":
        """The element of `node` that broadcasts to this one."""
        indices = self.indices
        if node.shape != self.node.shape:
            trailing = indices[len(indices) - len(node.shape) :]
            indices = tuple([0 if n == 1 else i for i, n in zip(trailing, node.shape)])
        # No index of a single element can be out of bounds, so it needs no mask.
        return NodeElement(node, indices, self.mask if any(indices) or 0 in node.shape else TRUE)


def fresh_ranges(extents: Iterable[Size], taken: Iterable[Index] = ()) -> Shape:
    """A range for each extent, with the least numbers that are free.

    A reduction along a row then gets the same range as the output has along that row, so a value
    that both compute is one node.
    """
    used = {axis.arg for axis in taken}
    numbers = (number for number in itertools.count() if number not in used)
    return tuple([0 if extent == 1 else new_range(extent, next(numbers)) for extent in extents])


def only_ranges(indices: Iterable[Size]) -> tuple[Index, ...]:
    return tuple([index for index in indices if isinstance(index, Index)])


def reduced(element: NodeElement) -> tuple[NodeElement, tuple[Index, ...]]:
    """The element that a REDUCE reads, and the new ranges that it reduces over."""
    node, indices, mask = element
    source, axes = node.src[0], node.arg.axes
    ranges = fresh_ranges([source.shape[axis] for axis in axes], element.ranges)
    along = dict(zip(axes, ranges))
    inner = tuple([along.get(axis, index) for axis, index in enumerate(indices)])
    return NodeElement(source, inner, mask), only_ranges(ranges)


def pieces(element: NodeElement) -> Iterator[tuple[UOp, NodeElement]]:
    """For a PAD or a CONCAT: each source's element, with the condition that selects it."""
    node, indices, mask = element
    if node.op is Op.PAD:
        condition, inner = TRUE, []
        for index, start, step, extent in zip(indices, *node.arg[:2], node.src[0].shape):
            distance = index - start if step > 0 else start - index
            inner.append(distance // abs(step) if extent != 1 else 0)
            condition = both(condition, inside(distance, (extent - 1) * abs(step) + 1))
            condition = both(condition, nonnegative(-(distance % abs(step))))
        yield condition, NodeElement(node.src[0], tuple(inner), both(mask, condition))
        yield TRUE, element.of(node.src[1])
        return
    axis, index = node.arg, indices[node.arg]
    for piece in node.src:
        condition = inside(index, piece.shape[axis])
        inner = [*indices[:axis], index if piece.shape[axis] != 1 else 0, *indices[axis + 1 :]]
        yield condition, NodeElement(piece, tuple(inner), both(mask, condition))
        index = index - piece.shape[axis]


def moved(element: NodeElement) -> NodeElement:
    """The source's element that an element of a RESHAPE, EXPAND, PERMUTE, SLICE or WINDOW reads."""
    node, indices, mask = element
    source, arg = node.src[0], node.arg
    if node.op is Op.EXPAND:
        return element.of(source)
    if node.op is Op.RESHAPE:
        inner = _reshape(indices, node.shape, source.shape)
    elif node.op is Op.PERMUTE:
        inner = tuple([indices[arg.index(axis)] for axis in range(len(arg))])
    elif node.op is Op.SLICE:
        inner = tuple([start + i * step for i, start, step in zip(indices, arg.starts, arg.steps)])
    else:
        position = indices[arg.axis] * arg.stride + indices[-1] * arg.dilation
        inner = (*indices[: arg.axis], position, *indices[arg.axis + 1 : -1])
    return NodeElement(source, inner, mask)


def _reshape(indices: Shape, shape: Shape, target: Shape) -> Shape:
    """Indices into `target` for the same flat position.

    Axes are matched in groups of equal size, so that an axis that is merely carried along
    keeps its index, whatever bounds are known for the others.
    """
    if [n for n in shape if n != 1] == [n for n in target if n != 1]:
        carried = iter([index for index, n in zip(indices, shape) if n != 1])
        return tuple([0 if n == 1 else next(carried) for n in target])
    ends = dict(zip(_running_products(target), itertools.count(1)))
    result: list[Size] = []
    begin = 0
    for end, size in enumerate(_running_products(shape), 1):
        if ends.get(size, 0) > len(result):
            position = ravel(indices[begin:end], shape[begin:end])
            result += unravel(position, target[len(result) : ends[size]])
            begin = end
    return (*result, *[0] * (len(target) - len(result)))


def _running_products(shape: Shape) -> Iterator[Size]:
    return itertools.accumulate(shape, lambda a, b: a * b)
