"""Checks for the axes and sizes that users pass."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from llgrad.ir.index import Index
from llgrad.ir.ops import Shape, Size

Axes: TypeAlias = tuple[int, ...]
AxesLike: TypeAlias = int | Sequence[int] | None


def resolve_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front. As in PyTorch, a scalar accepts 0 and -1."""
    count = rank or 1
    if not -count <= (axis := operator.index(axis)) < count:
        raise IndexError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % count


def resolve_axes(axes: AxesLike, rank: int) -> Axes:
    """The axes in ascending order. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    if isinstance(axes, Sequence):
        resolved = sorted([resolve_axis(axis, rank) for axis in axes])
        if len(set(resolved)) < len(resolved):
            raise ValueError(f"axes {tuple(axes)} name an axis twice")
    else:
        resolved = [resolve_axis(axes, rank)]
    return tuple(resolved) if rank else ()


def integers(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """The integers of `f(2, 3)` or `f((2, 3))`."""
    if len(arguments) == 1 and (isinstance(arguments[0], Sequence) or _is_vector(arguments[0])):
        return tuple(map(operator.index, arguments[0]))
    return tuple(map(operator.index, arguments))


def _is_vector(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 1


def static(size: Size) -> int:
    """A size that the graph's structure depends on."""
    if isinstance(size, Index):
        raise TypeError(f"this operation needs a fixed size, not {size}")
    return size


def is_negative(size: Size) -> bool:
    """Whether `size` is certain to be below zero."""
    return (size.high if isinstance(size, Index) else size) < 0


def with_extent(shape: Shape, axis: int, extent: Size) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])
