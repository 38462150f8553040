"""`enumerate`, `zip`, `map` and the like, over a generator or a long sequence.

Each is made as usual. When a loop starts on one, a Python generator that gives the same items takes
its place, and is compiled as the user's own generators are.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from llgrad.frontend.interpreter.machine import Generator
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule, primitive, takes
from llgrad.frontend.loops.core.iteration import FEW_TURNS, Indexed, Range, is_indexed
from llgrad.frontend.loops.core.scalars import as_index
from llgrad.frontend.loops.core.values import Limit, is_ndarray
from llgrad.frontend.tracer import polyfills
from llgrad.frontend.tracer.context import RULES
from llgrad.frontend.tracer.iterators import Cursor


def is_long(t: LoopContext, items: Any) -> bool:
    """Whether an iterator is new, and needs a compiled loop."""
    if type(items) is Generator:
        return not items.is_started and items.frame.code in t.lessons.driven
    if not isinstance(items, Cursor) or items._count or items._is_spent:
        return False
    if type(items) is Indexed:
        return not isinstance(items.count, int) or items.count > FEW_TURNS
    return id(items) in t.adapters and any(is_long(t, x) for x in t.adapters[id(items)][1])


def as_generator(t: LoopContext, items: Any) -> Generator | None:
    """The generator to compile for a long iterator, or None. This uses an adapter up."""
    if type(items) is Indexed or not is_long(t, items):
        return None
    if type(items) is Generator:
        return items
    if (generator := t.adapters[id(items)][2]()) is not None:
        t.touch()
        items._count, items._items, items._recipe = -1, iter(_refuse, None), lambda count: None
    return generator  # type: ignore[no-any-return]


def each(items: Any) -> Iterator[Any]:
    for item in items:  # noqa: UP028
        yield item


def _refuse() -> None:
    raise Limit("it takes items from an iterator that a loop has used")


def _may_start_early(items: Any) -> bool:
    """Whether it makes no difference when `iter` is called."""
    return is_indexed(items) or type(items) in (list, tuple, str, bytes, Cursor, Generator)


def _adapter(function: Any, iterables: slice, make: Callable[..., Any]) -> None:
    """Register the rule for an adapter, whose arguments at `iterables` are iterated.

    `make` takes the tracer and the call's arguments, and returns the generator or None.
    """

    @loop_rule(function)
    def start(t: LoopContext, *args: Any, **keywords: Any) -> Any:
        is_lazy = function is itertools.chain and not all(map(_may_start_early, args))
        if is_lazy or not takes(make, args, keywords):
            return DECLINED
        given = list(args)
        given[iterables] = parts = [t.call(iter, (x,)) for x in args[iterables]]
        real = RULES[id(function)](t, *given, **keywords)
        t.adapters[id(real)] = real, parts, partial(make, t, *given, **keywords)
        return real


def _written_as(function: Any, iterables: slice = slice(1)) -> Callable[[Any], Any]:
    def register(generator: Any) -> Any:
        def make(t: LoopContext, *args: Any, **keywords: Any) -> Any:
            try:
                generator(*args, **keywords).close()
            except TypeError:  # it lacks some of the original's parameters
                return None
            return t.call(generator, args, keywords)

        _adapter(function, iterables, make)
        return generator

    return register


@_written_as(enumerate)
def _enumerate(items: Any, /, start: Any = 0) -> Iterator[Any]:
    count = int(start)
    for item in items:
        yield count, item
        count += 1


@_written_as(map, slice(1, None))
def _map(function: Any, first: Any, /, *others: Any) -> Iterator[Any]:
    for item in zip(first, *others) if others else first:
        yield function(*item) if others else function(item)


@_written_as(filter, slice(1, None))
def _filter(test: Any, items: Any, /) -> Iterator[Any]:
    for item in items:
        if item if test is None else test(item):
            yield item


@_written_as(itertools.chain, slice(None))
def _chain(*parts: Any) -> Iterator[Any]:
    for part in parts:
        for item in part:  # noqa: UP028
            yield item


@_written_as(itertools.islice)
def _first_few(items: Any, stop: Any, /) -> Iterator[Any]:
    if stop == 0:
        return
    for count, item in enumerate(items, 1):
        yield item
        if count == stop:
            return


@_written_as(itertools.pairwise)
def _pairwise(items: Any, /) -> Iterator[Any]:
    last = MISSING
    for item in items:
        if last is not MISSING:
            yield last, item
        last = item


_written_as(itertools.accumulate)(polyfills.accumulate)


def _zipped(t: LoopContext, *parts: Any) -> Any:
    """The generator for a `zip`. All its parts but one must give their items by position."""
    leaders = [at for at, x in enumerate(parts) if type(x) is not Indexed or x.taken or x.has_item]
    if len(leaders) != 1 or len({*map(id, parts)}) < len(parts):
        return None
    sides = parts[: leaders[0]], parts[leaders[0] + 1 :]
    counts = [reduce(t.builder.least, [x.count for x in side]) if side else None for side in sides]
    for part in (*sides[0], *sides[1]):
        part.spend()
    counts = [None if count is None else t.integer(count) for count in counts]
    return t.call(_zip, (parts[leaders[0]], *sides, *counts))


def _zip(leader: Any, before: Any, after: Any, n_before: Any, n_after: Any) -> Iterator[Any]:
    """`zip` as a generator. As in Python, `leader` isn't advanced once an earlier part runs out."""
    if before and n_before <= 0:
        return
    for k, item in enumerate(leader):
        if after and k >= n_after:
            return
        yield (*_items_at(before, k), item, *_items_at(after, k))
        if before and k + 1 >= n_before:
            return


_items_at = primitive(lambda t, parts, k: tuple([x.item(as_index(t, k)) for x in parts]))
_adapter(zip, slice(None), _zipped)


@loop_rule(itertools.combinations)
def _combinations(t: LoopContext, items: Any, r: Any) -> Any:
    """The pairs of a long range or array."""
    if not (type(items) in (range, Range) or is_ndarray(items)) or type(r) is not int or r != 2:
        return DECLINED
    if is_ndarray(items) and len(t.array(items).shape) == 1:  # whose elements are read at once
        items = t.call(t.call(getattr, (items, "copy")), ())
    if not is_long(t, whole := t.call(iter, (items,))):
        return DECLINED
    make = partial(t.call, _pairs, (whole, t.integer(whole.count)))
    real = Cursor(t, make(), itertools.combinations, lambda count: None)
    t.adapters[id(real)] = real, [whole], make
    return real


def _pairs(items: Any, count: int) -> Iterator[Any]:
    for i in range(count):
        for j in range(i + 1, count):
            yield _items_at((items,), i) + _items_at((items,), j)
