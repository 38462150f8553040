"""The shape of each operation's result."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from llgrad.ir.ops import Op, Shape, Size

MAX_ELEMENTS = 2**60  # positions are int64, and so are offsets in bytes
MAX_RANK = 64  # NumPy's limit

_MAY_GROW = frozenset({Op.IOTA, Op.RESHAPE, Op.EXPAND, Op.PAD, Op.WINDOW, Op.CONCAT})


class Shaped(Protocol):
    """A source node, as far as the shape rules need it."""

    @property
    def shape(self) -> Shape: ...


def limited(shape: Shape) -> Shape:
    """Return `shape`, or raise ValueError if it has too many axes or elements."""
    if len(shape) > MAX_RANK:
        raise ValueError(f"a value can have at most {MAX_RANK} axes, not {len(shape)}")
    count = 1
    for extent in shape:
        if extent and type(extent) is int:
            count *= extent
    if count > MAX_ELEMENTS:
        raise ValueError(f"shape {shape} has too many elements: the limit is 2**60")
    return shape


def numel(shape: Shape) -> Size:
    count: Size = math.prod(shape)
    return count


def broadcast(first: Shape, second: Shape) -> Shape:
    """The shape that both expand to, by NumPy's rule."""
    long, short = (first, second) if len(first) >= len(second) else (second, first)
    result = list(long)
    for axis, extent in enumerate(short, len(long) - len(short)):
        if result[axis] == 1:
            result[axis] = extent
        elif extent not in (1, result[axis]):
            raise ValueError(f"shapes {first} and {second} don't broadcast")
    shape = tuple(result)
    return shape if shape == long else limited(shape)


def infer_shape(op: Op, src: Sequence[Shaped], arg: Any) -> Shape:
    """The shape of an operation that isn't elementwise."""
    rule = _RULES.get(op)
    shape: Shape = rule(src, arg) if rule else ()
    return limited(shape) if op in _MAY_GROW else shape


def _with_extent(shape: Shape, axis: int, extent: Size) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _window(src: Sequence[Shaped], arg: Any) -> Shape:
    count = (src[0].shape[arg.axis] - (arg.size - 1) * arg.dilation - 1) // arg.stride + 1
    return (*_with_extent(src[0].shape, arg.axis, count), arg.size)


def _broadcast_all(nodes: Sequence[Shaped]) -> Shape:
    shape: Shape = ()
    for node in nodes:
        shape = broadcast(shape, node.shape)
    return shape


def _result(src: Sequence[Any], arg: int) -> Any:
    (node,) = src
    if node.op is Op.COMPOSITE:
        return node.arg.composite.shape(node.src, arg)
    return node.src[4 + arg].shape if node.op is Op.FOR else ()


def _each(ops: str, rule: Any) -> dict[Op, Any]:
    return {Op[name]: rule for name in ops.split()}


_RULES = {
    **_each("IOTA RESHAPE EXPAND", lambda src, arg: arg),
    **_each("BUFFER PARAM SLICE PAD CARRY", lambda src, arg: arg.shape),
    **_each(
        "UPDATE SCAN ARGSORT CHECK CONTIGUOUS DETACH LEAF CUSTOM", lambda src, arg: src[0].shape
    ),
    **_each("LANES SHUFFLE", lambda src, arg: () if isinstance(arg, int) else (len(arg),)),
    Op.PERMUTE: lambda src, arg: tuple(src[0].shape[axis] for axis in arg),
    Op.WINDOW: _window,
    Op.EXAMPLE: lambda src, arg: src[0].shape[1:],
    Op.CONCAT: lambda src, arg: _with_extent(src[0].shape, arg, sum(x.shape[arg] for x in src)),
    Op.GATHER: lambda src, arg: _broadcast_all(src[1:]),
    Op.REDUCE: lambda src, arg: tuple(
        1 if axis in arg.axes else extent for axis, extent in enumerate(src[0].shape)
    ),
    **_each("LOAD INSTRUCTION", lambda src, arg: () if arg.lanes == 1 else (arg.lanes,)),
    Op.STACK: lambda src, arg: (len(src),),
    **_each("RARE SOFTMAX ARGEXTREME", lambda src, arg: _broadcast_all(src)),
    Op.COMPOSITE: lambda src, arg: arg.composite.shape(src, arg.result),
    Op.RESULT: _result,
}
