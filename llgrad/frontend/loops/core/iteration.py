"""Iterators whose k-th item can be computed from k, and so can drive a compiled loop."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from llgrad.frontend.graph.numbers import is_number
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule
from llgrad.frontend.loops.core.scalars import as_index, is_dynamic
from llgrad.frontend.loops.core.values import (
    HashTable,
    HashTableView,
    Limit,
    List,
    Text,
    Value,
    is_ndarray,
)
from llgrad.frontend.stops import Break
from llgrad.frontend.tracer.iterators import RANGE_ITERATORS, Cursor
from llgrad.ir.index import ceil_div, high, low, unravel
from llgrad.ir.ops import Size
from llgrad.ir.uop import both

FAR = 2**61  # the ends of a range are within this, so that its length can't overflow
FEW_TURNS = 8  # a loop or a sequence up to this long may be written out
_TOO_FAR = "a range is too long"


@dataclass(eq=False)
class Range(Value):
    """A range, some of whose numbers are known only at run time."""

    start: Size
    stop: Size
    step: Size
    count: Size  # which may be negative
    arguments: tuple[Any, ...]
    kind = range

    def recipe(self) -> tuple[Any, ...]:
        return range, *self.arguments


@dataclass(eq=False)
class Flat(Value):
    """An array's `flat`, before a loop has taken from it."""

    array: Any
    is_used: bool = False
    kind = np.flatiter


class Indexed(Cursor):
    """An iterator whose k-th item is `item(k)`. With no `count`, `has_item(k)` finds its end."""

    def __init__(
        self,
        t: LoopContext,
        count: Size | None,
        item: Callable[[Size], Any],
        kind: type,
        recipe: tuple[Any, ...] | None,
        has_item: Callable[[Size], Any] | None = None,
    ) -> None:
        self.count, self.item, self.has_item, self.parts = count, item, has_item, list[Indexed]()
        again = lambda taken: None if recipe is None or taken == -1 else (_advanced, taken, *recipe)
        super().__init__(t, self._in_order(t), kind, again)
        self._start = recipe
        self.position: Size | None = None  # how many items a loop has taken, while that is open
        self.require_same_length: Callable[[], None] = lambda: None  # of what it iterates over

    def recipe(self) -> tuple[Any, ...] | None:
        if self.position is None or self._start is None:
            return super().recipe() if self.position is None else None
        return _advanced, self._t.integer(self.position), *self._start  # type: ignore[attr-defined]

    def _in_order(self, t: LoopContext) -> Iterator[Any]:
        while True:
            self._require_same_lengths()
            at, count = self._count, self.count
            if at < 0 or self.position is not None or (count is None and self.has_item is not None):
                raise Limit("it takes an item from an iterator that a loop uses")
            if count is not None and not t.builder.proves(count - at - 1):
                if t.builder.proves(at - count):
                    return
                raise Limit("it needs the length of a sequence")
            for part in self.parts:
                next(part)
            yield self.item(at)

    def _require_same_lengths(self) -> None:
        self.require_same_length()
        for part in self.parts:
            part._require_same_lengths()

    @property
    def taken(self) -> int:
        return self._count

    def spend(self) -> None:
        """Mark it as unusable, since a loop has taken an unknown number of its items."""
        self._count = -1
        for part in self.parts:
            part.spend()


def is_indexed(items: Any) -> bool:
    """Whether `iter` gives an `Indexed` iterator for a value, whatever its length."""
    kinds = range, Range, Flat, List, HashTable, HashTableView, Text, Indexed
    return type(items) in kinds or is_ndarray(items)


def _advanced(taken: int | None, function: Any, *args: Any) -> Any:
    iterator = function(*args)
    if type(iterator) in RANGE_ITERATORS and taken is not None:
        iterator.__setstate__(taken)
    else:
        deque(itertools.islice(iterator, taken), 0)
    return iterator


def remaining(iterator: Any) -> range:
    """What a range's iterator has left. Before Python 3.12, it counts from the range's start."""
    _, (numbers,), taken = iterator.__reduce__()
    return numbers[taken:]  # type: ignore[no-any-return]


def move_to(iterator: Any, start: int) -> None:
    left = remaining(iterator)
    iterator.__setstate__((iterator.__reduce__()[2] or 0) + (start - left.start) // left.step)


def as_range(t: LoopContext, *args: Any) -> Range:
    sizes = [t.builder.within(as_index(t, x), -FAR, FAR, _TOO_FAR) for x in args]
    start, stop, step = (0, *sizes, 1) if len(sizes) == 1 else (*sizes, 1)[:3]
    is_forward = high(step) > 0
    ends = (1, FAR) if is_forward else (-FAR, -1)
    step = t.builder.within(step, *ends, "a step has the other sign")
    count = ceil_div(stop - start, step) if is_forward else ceil_div(start - stop, -step)
    return Range(start, stop, step, count, args)


@loop_rule(range)
def _range(t: LoopContext, *args: Any) -> Any:
    is_varying = any(is_dynamic(x) or is_number(x) for x in args)
    return as_range(t, *args) if is_varying and len(args) <= 3 else DECLINED


def range_item(t: LoopContext, numbers: Range, k: Size) -> Any:
    size, ends = numbers.start + numbers.step * k, (numbers.start, numbers.stop)
    if max(-low(size), high(size)) > 2 * FAR:  # its terms are large, though their sum isn't
        size = t.builder.atom(t.builder.value(size), min(map(low, ends)), max(map(high, ends)))
        if low(numbers.step) > 0:
            t.builder.assume(t.builder.value(size) < t.builder.value(numbers.stop))
            t.builder.assume(t.builder.value(size) >= t.builder.value(numbers.start))
    return t.integer(size)


@loop_rule(len)
def _length(t: LoopContext, value: Any, /) -> Any:
    return t.integer(t.builder.greatest(value.count, 0)) if type(value) is Range else DECLINED


def _sequence(t: LoopContext, value: Any) -> tuple[Size, Callable[[Size], Any]] | None:
    if type(value) is range and max(map(abs, (value.start, value.stop, value.step))) <= FAR:
        value = as_range(t, value.start, value.stop, value.step)
    if type(value) is Range:
        return value.count, lambda k: range_item(t, value, k)
    if type(value) is Flat and not value.is_used:
        t.view(value.array)
        value.is_used, points = True, _points(t, t.call(getattr, (value.array, "shape")))
        return points.count, lambda k: t.call(operator.getitem, (value.array, points.item(k)))
    if is_ndarray(value):
        count = as_index(t, t.call(len, (value,)))
        t.view(value)
        return count, lambda k: t.call(operator.getitem, (value, t.integer(k)))
    return None


def _start(function: Any) -> None:
    @loop_rule(function)
    def start(t: LoopContext, value: Any = None, /, *others: Any) -> Any:
        if type(value) is Indexed and function is iter and not others:
            return value
        is_flat = type(value) is Flat
        if others or (is_flat and function is reversed) or (found := _sequence(t, value)) is None:
            return DECLINED
        count, item = found
        kind = type(function(range(0) if t.type_of(value) is range else np.empty(0)))
        ordered = item if function is iter else lambda k: item(count - 1 - k)
        return Indexed(t, count, ordered, kind, None if is_flat else (function, value))


_start(iter)
_start(reversed)


@loop_rule(next)
def _next(t: LoopContext, iterator: Any, /, *default: Any) -> Any:
    if type(iterator) is not Indexed:
        return DECLINED
    t.touch()
    if (item := next(iterator, DECLINED)) is DECLINED and not default:
        raise Break("an iterator that has ended")
    return default[0] if item is DECLINED else item


def _parts(t: LoopContext, iterables: Any) -> list[Indexed] | None:
    """The iterators of some iterables, if all are `Indexed`, unused and distinct."""
    if not all(is_indexed(x) or type(x) in (list, tuple, str, bytes) for x in iterables):
        return None
    parts = [t.call(iter, (x,)) for x in iterables]
    are_new = all(type(x) is Indexed and not x.taken for x in parts)
    return parts if are_new and len({*map(id, parts)}) == len(parts) else None


@loop_rule(enumerate)
def _enumerate(t: LoopContext, iterable: Any, start: Any = 0) -> Any:
    if (parts := _parts(t, [iterable])) is None:
        return DECLINED
    (part,), first = parts, t.builder.within(as_index(t, start), -FAR, FAR, _TOO_FAR)
    item = lambda k: (t.integer(first + k), part.item(k))
    numbered = Indexed(t, part.count, item, enumerate, None, part.has_item)
    numbered.parts = parts
    return numbered


@loop_rule(zip)
def _zip(t: LoopContext, *iterables: Any, strict: Any = False) -> Any:
    if not iterables or (parts := _parts(t, iterables)) is None:
        return DECLINED
    counts = [part.count for part in parts if part.count is not None]
    if len(counts) < len(parts):
        return _open_ended_zip(t, parts, strict)
    count = reduce(t.builder.least, counts)
    for other in counts if t.concrete(strict) else ():
        t.builder.check(t.builder.at_most(other, t.builder.greatest(count, 0)), "lengths differ")
    zipped = Indexed(t, count, lambda k: tuple([part.item(k) for part in parts]), zip, None)
    zipped.parts = parts
    return zipped


def _open_ended_zip(t: LoopContext, parts: list[Indexed], strict: Any) -> Indexed:
    """A `zip` with a list among its parts, which may grow during the loop."""
    if t.concrete(strict):
        raise Limit("a strict zip of a list whose length changes")

    def has_item(k: Size) -> Any:
        return reduce(
            both, [x.has_item(k) if x.has_item else at_most(k + 1, x.count) for x in parts]
        )

    at_most: Any = t.builder.at_most
    zipped = Indexed(t, None, lambda k: tuple([x.item(k) for x in parts]), zip, None, has_item)
    zipped.parts = parts
    return zipped


@loop_rule(np.ndindex)
def _points(t: LoopContext, *shape: Any) -> Any:
    given = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    extents = tuple([t.builder.within(as_index(t, n), 0, 2**31, _TOO_FAR) for n in given])
    count = t.builder.count(extents, _TOO_FAR)
    item = lambda k: tuple(map(t.integer, unravel(k, extents) if count != 0 else extents))
    return Indexed(t, count, item, np.ndindex, (np.ndindex, *given))


@loop_rule(np.ndenumerate)
def _elements(t: LoopContext, array: Any, /) -> Any:
    if not is_ndarray(array):
        return DECLINED
    t.view(array)
    points = _points(t, t.call(getattr, (array, "shape")))
    item = lambda k: (points.item(k), t.call(operator.getitem, (array, points.item(k))))
    return Indexed(t, points.count, item, np.ndenumerate, (np.ndenumerate, array))


@loop_rule(itertools.product)
def _product(t: LoopContext, *ranges: Any, repeat: Any = 1) -> Any:
    if type(repeat) is not int or not all(type(x) in (range, Range) for x in ranges):
        return DECLINED
    parts = [t.call(iter, (x,)) for x in ranges * repeat]
    if not all(type(x) is Indexed for x in parts):
        return DECLINED
    points = _points(t, *[t.integer(t.builder.greatest(x.count, 0)) for x in parts])
    item = lambda k: tuple([x.item(as_index(t, at)) for x, at in zip(parts, points.item(k))])
    return Indexed(t, points.count, item, itertools.product, (itertools.product, *ranges * repeat))


@loop_rule(itertools.count)
def _count(t: LoopContext, start: Any = 0, step: Any = 1) -> Any:
    if not (type(start) is type(step) is int and abs(start) <= FAR and 0 < abs(step) < 64):
        return DECLINED
    numbers = as_range(t, start, FAR if step > 0 else -FAR, step)
    item = lambda k: range_item(t, numbers, k)
    return Indexed(t, numbers.count, item, itertools.count, (itertools.count, start, step))
