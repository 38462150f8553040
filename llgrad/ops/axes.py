"""Checks for the axes and sizes that users pass.

Under `jit` a size may be known only at run time. In a graph it is then an `Index`. To Python it is
a proxy for an int, and each comparison of that becomes a condition for replaying the trace.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from llgrad.engine.cell import this_thread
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
    given = (axes,) if type(axes) is int else integers((axes,))
    resolved = sorted([resolve_axis(axis, rank) for axis in given])
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"axes {given} name an axis twice")
    return tuple(resolved) if rank else ()


def integers(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """The integers of `f(2, 3)` or `f((2, 3))`."""
    return tuple(map(operator.index, _spread(arguments)))


def extents(arguments: tuple[Any, ...]) -> Shape:
    """As `integers`, but the length of a slice that is known only at run time stays so."""
    return tuple([n if type(n) is int else as_extent(n) for n in _spread(arguments)])


def _spread(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 and _is_several(arguments[0]) else arguments


def _is_several(value: Any) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1


def is_int_proxy(value: Any) -> bool:
    return hasattr(type(value), "as_extent")


def as_extent(count: Any, limit: int | None = None) -> Size:
    """An integer as an extent. With a `limit`, a proxy may become a new run-time size."""
    size: Size = count.as_extent(limit) if is_int_proxy(count) else operator.index(count)
    return size


def as_offset(position: Any, last: int) -> Size:
    """An integer from 0 to `last`, as the start of a region."""
    size: Size = position.as_offset(last) if is_int_proxy(position) else position
    return size


def as_number(size: Size) -> int:
    """A size that Python can compare and compute with."""
    if not isinstance(size, Index):
        return size
    if this_thread.trace is None:
        raise TypeError(f"this operation needs a fixed size, not {size}")
    return this_thread.trace.number(size)


def as_numbers(shape: Shape) -> tuple[int, ...]:
    return tuple(map(as_number, shape)) if this_thread.trace else shape  # type: ignore[return-value]


def static(size: Size) -> int:
    """A size as a fixed int, for a graph whose structure depends on it.

    This specializes a trace.
    """
    return operator.index(as_number(size))


def is_negative(size: Size) -> bool:
    """Whether `size` is below zero. Outside a trace, whether that is certain."""
    if not isinstance(size, Index):
        return size < 0
    return size.low < 0 and (as_number(size) if this_thread.trace else size.high) < 0


def reduced_shape(shape: Shape, axes: Axes) -> Shape:
    """The shape of a reduction over some axes, each of which is kept with an extent of 1."""
    return tuple([1 if axis in axes else extent for axis, extent in enumerate(shape)])


def with_extent(shape: Shape, axis: int, extent: Size) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])
