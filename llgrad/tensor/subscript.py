"""The meaning of `x[key]`, by NumPy's rules: a view, and then a selection by index arrays."""

import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from llgrad.ir.dtype import BOOL
from llgrad.ir.index import high, low
from llgrad.ir.ops import Region, Shape, Size
from llgrad.ir.uop import UOp
from llgrad.ops import indexing, movement
from llgrad.ops.axes import as_extent, as_number, as_offset, is_int_proxy, static

Item: TypeAlias = int | slice | EllipsisType | UOp | None


class Subscript(NamedTuple):
    """A parsed subscript: a view, and the index arrays that then select from it."""

    view: UOp  # with the integers, slices and new axes applied
    arrays: dict[int, UOp]  # by the first axis of the view that each one indexes
    in_front: bool  # the arrays weren't side by side, so their axes lead the result

    def lone_mask(self) -> UOp | None:
        """If one mask is the only array, that mask in a form that broadcasts to the view."""
        (axis, mask), *others = self.arrays.items()
        if others or mask.dtype != BOOL:
            return None
        rest = len(self.view.shape) - axis - len(mask.shape)
        return movement.reshape(mask, mask.shape + (1,) * rest)

    def select(self, positions_of: Callable[[UOp], UOp]) -> indexing.Selection:
        """The elements of the view that the arrays pick. `positions_of` gives a mask's."""
        indices: list[UOp | None] = [None] * len(self.view.shape)
        known: set[int] = set()
        for axis, array in self.arrays.items():
            if array.dtype == BOOL:
                positions = positions_of(array)
                axes = range(axis, axis + len(array.shape))
                indices[axis : axes.stop] = indexing.unravel(positions, array.shape)
                known.update(axes)
            else:
                indices[axis] = array
        return indexing.select(self.view.shape, indices, self.in_front, known)


def _width(item: Item) -> int:
    """How many axes an item indexes."""
    if isinstance(item, UOp) and item.dtype == BOOL:
        return len(item.shape)
    return 0 if item is None or item is ... else 1


def subscript(view: UOp, items: Sequence[Item]) -> Subscript:
    shape = view.shape
    spare = len(shape) - sum(map(_width, items))
    if spare < 0:
        raise IndexError(f"too many indices for shape {shape}")
    starts: list[Size] = [0] * len(shape)
    steps, extents = [1] * len(shape), list(shape)
    result: list[Size] = []
    arrays: dict[int, UOp] = {}
    axis, ellipses = 0, 0
    for item in items:
        if item is None:
            result.append(1)
        elif item is ...:
            if (ellipses := ellipses + 1) > 1:
                raise IndexError("an index can have only one ellipsis")
            result += shape[axis : axis + spare]
            axis += spare
        elif isinstance(item, slice):
            starts[axis], steps[axis], extents[axis] = _span(item, shape[axis])
            result.append(extents[axis])
        elif isinstance(item, UOp):
            covered = shape[axis : axis + _width(item)]
            if item.dtype == BOOL and item.shape != covered:
                raise IndexError(f"a mask of shape {item.shape} doesn't fit shape {shape}")
            arrays[len(result)] = item if covered else movement.reshape(item, (1,))
            result += covered or (1,)
        else:
            starts[axis], extents[axis] = _position(item, axis, shape), 1
        axis += _width(item)
    view = movement.take_region(view, Region(tuple(starts), tuple(steps), tuple(extents)))
    view = movement.reshape(view, (*result, *shape[axis:]))
    if len(arrays) < 2:
        return Subscript(view, arrays, False)
    # As in PyTorch, integers are applied first, so they don't affect whether arrays are adjacent.
    others = [item for item in items if not isinstance(item, int) and (item is not ... or spare)]
    places = [place for place, item in enumerate(others) if isinstance(item, UOp)]
    return Subscript(view, arrays, places[-1] - places[0] >= len(places))


def _position(index: int, axis: int, shape: Shape) -> Size:
    extent = as_number(shape[axis])
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of range for axis {axis} of shape {shape}")
    return as_offset(index + extent if index < 0 else index, high(shape[axis]) - 1)


def _span(item: slice, extent: Size) -> tuple[Size, int, Size]:
    """The start, the step and the length."""
    if item.start is None and item.stop is None and item.step is None:
        return 0, 1, extent
    if item.start is item.stop is None and item.step == -1 and not isinstance(extent, int):
        return extent - 1, -1, extent
    count = as_number(extent)
    step = 1 if item.step is None else operator.index(item.step)
    if any(map(is_int_proxy, (item.start, item.stop, count))) and step:
        least, greatest = (0, count) if step > 0 else (-1, count - 1)
        first, last = (least, greatest) if step > 0 else (greatest, least)
        start = first if item.start is None else _bound(item.start, count, least)
        stop = last if item.stop is None else _bound(item.stop, count, least)
        distance, stride = (stop - start, step) if step > 0 else (start - stop, -step)
        if distance <= 0:
            return 0, 1, 0
        number = distance if stride == 1 else (distance + stride - 1) // stride
        length = as_extent(number, -(-high(extent) // stride))
        lowest = start if step > 0 else start - (number - 1) * stride
        offset = as_offset(lowest, high(extent) - (low(length) - 1) * stride - 1)
        return (
            offset if step > 0 else offset + (length - 1) * stride,
            1 if length == 1 else step,
            length,
        )
    taken = range(*item.indices(static(extent)))
    return taken.start if taken else 0, taken.step if len(taken) > 1 else 1, len(taken)


def _bound(end: Any, count: int, least: int) -> int:
    """One end of a slice, by comparisons alone: `slice.indices` would read a proxy's value."""
    position: int = end if is_int_proxy(end) else operator.index(end)
    return max(position + count, least) if position < 0 else min(position, count + least)
