"""A routine's memory as the values of a graph. A write gives its region a new value."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from llgrad.ir.dtype import DType
from llgrad.ir.index import low, terms
from llgrad.ir.ops import Region, Size
from llgrad.ir.uop import UOp
from llgrad.lower.control.memory import Block, View, origins, row_major
from llgrad.ops import movement
from llgrad.ops.axes import as_numbers
from llgrad.tensor import view as views


class Place(NamedTuple):
    """A block and a run-time offset in it. Views at one place are a constant distance apart."""

    block: Block
    dtype: DType
    shift: Size  # the part of their offsets that only the running routine knows

    @classmethod
    def of(cls, view: View) -> "Place":
        return cls(view.block, view.dtype, view.offset - _start(view))


def is_fixed(view: View) -> bool:
    """Whether a view isn't empty, and has a constant shape and constant strides."""
    return all(type(n) is int for n in (*view.shape, *view.strides)) and 0 not in view.shape


def is_dense(block: Block) -> bool:
    """Whether a block has a known size and no gaps, so that all of it may be written back."""
    return all(x.nbytes is not None and not x.has_gaps for x in origins(block))


def _start(view: View) -> int:
    return terms(view.offset).get((), 0)


def _ends(view: View) -> tuple[int, int]:
    """The offsets of a view's lowest element, and of the one after its highest."""
    reaches = as_numbers(tuple([(n - 1) * by for n, by in zip(view.shape, view.strides)]))
    first = _start(view) + sum(x for x in reaches if x < 0)
    return first, first + 1 + sum(map(abs, reaches))


@dataclass
class ViewedRegion:
    """The elements that some views at one place lie within, from `first` on."""

    place: Place
    first: int
    shape: tuple[int, ...]

    @classmethod
    def around(cls, seen: list[View]) -> "ViewedRegion":
        """The region that covers some views: whole rows if possible, to keep the user's shapes."""
        place, (firsts, ends) = Place.of(seen[0]), zip(*map(_ends, seen))
        first, end = min(firsts), max(ends)
        strides = seen[0].layout.strides
        if place.shift == 0 and is_dense(place.block) and all(type(x) is int for x in strides):
            pitches = sorted({1, *map(abs, as_numbers(strides))} - {0}, reverse=True)
            above, below = first // pitches[0], -(-end // pitches[0])
            room = min(low(x.nbytes or 0) for x in origins(place.block)) // place.dtype.itemsize
            is_inside = above >= 0 and below * pitches[0] <= room
            if is_inside and not any(a % b for a, b in pairwise(pitches)):
                inner = [a // b for a, b in pairwise(pitches)]
                return cls(place, above * pitches[0], (below - above, *inner))
        return cls(place, first, (end - first,))

    def read(self, view: View, value: UOp) -> UOp:
        return views.read(self._path(view), value)

    def write(self, view: View, old: UOp, values: UOp) -> UOp:
        return views.write(self._path(view), old, values)

    def _path(self, view: View) -> UOp:
        """The movements that take the region to a view."""
        whole = views.whole(self.shape)
        shape, strides = as_numbers(view.shape), as_numbers(view.strides)
        if (box := self._box(_start(view) - self.first, shape, strides)) is None:
            first, end = _ends(view)
            span = movement.narrow(movement.flatten(whole), 0, first - self.first, end - first)
            return views.read(views.from_strides(shape, strides), span)
        kept = tuple([n if by else 1 for n, by in zip(shape, strides)])
        moved = movement.permute(movement.take_region(whole, box[0]), box[1])
        return movement.expand(movement.reshape(moved, kept), shape)

    def _box(
        self, start: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> tuple[Region, tuple[int, ...]] | None:
        """Express a view as a slice of the region and a permutation of its axes, or return None."""
        pitches = as_numbers(row_major(self.shape))
        starts = [start // pitch % extent for pitch, extent in zip(pitches, self.shape)]
        steps, extents, order = [1] * len(starts), [1] * len(starts), list[int]()
        for count, stride in zip(shape, strides):
            if count > 1 and stride:
                axis = next(k for k, pitch in enumerate(pitches) if stride % pitch == 0)
                steps[axis], extents[axis] = stride // pitches[axis], count
                last = starts[axis] + (count - 1) * steps[axis]
                if axis in order or not 0 <= last < self.shape[axis]:
                    return None
                order.append(axis)
        others = [axis for axis in range(len(starts)) if axis not in order]
        return Region(tuple(starts), tuple(steps), tuple(extents)), (*others, *order)
