"""Iterators that a trace makes. One that was made outside it is opaque."""

import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType
from typing import Any, cast

import numpy as np

from llgrad.frontend.graph.numbers import plain
from llgrad.frontend.interpreter import primitives
from llgrad.frontend.interpreter.machine import Generator
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break, GiveUp, Raised
from llgrad.frontend.tracer import polyfills
from llgrad.frontend.tracer.array_attributes import FlatProxy
from llgrad.frontend.tracer.attributes import ClassTable, bound, lookup
from llgrad.frontend.tracer.context import Context, Proxy, natively, rule
from llgrad.frontend.tracer.heap import container_base
from llgrad.frontend.tracer.kinds import BUILTIN_METHODS, is_atom
from llgrad.frontend.tracer.library import is_array
from llgrad.tensor import Tensor

Recipe = Callable[[int | None], tuple[Any, ...] | None]


class Cursor(Proxy):
    """A proxy for a builtin iterator.

    `items` yields its items through the tracer. `recipe` says how to make the real iterator: it
    takes the number of items given so far, or None once they have run out. `sources` are
    the lists or cursors that it takes one item from for each of its own.
    """

    def __init__(
        self,
        t: Context,
        items: Iterator[Any],
        kind: type,
        recipe: Recipe,
        sources: Iterable[Any] = (),
    ) -> None:
        self._t, self._items, self._recipe, self._sources = t, items, recipe, sources
        self._first_step = t.machine.steps
        self.kind, self.made, self._count, self._is_spent = kind, t.machine.mark, 0, False
        self._operations = t.recorder.pace.operations  # before its first item

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        self._t.touch()
        try:
            item = next(self._items)
        except StopIteration:
            self._is_spent = True
            raise
        self._count += 1
        return item

    def to_come(self) -> float:
        """About how many more operations a loop over it will trace, if its length is known."""
        each = (self._t.recorder.pace.operations - self._operations) / max(self._count, 1)
        return each * self.turns_left()

    def turns_left(self) -> int:
        """Of a loop over it, or 0 if that is unknown."""
        return self._left() if type(self._items) in _SIZED else 0

    def steps_to_come(self, most: float) -> float:
        """About how many more steps a loop over it will take, if it has taken at most `most`."""
        return (
            min(self._t.machine.steps - self._first_step, most) / (self._count or 1) * self._left()
        )

    def _left(self) -> int:
        """How many items are still to come, or 0 if that isn't known."""
        if type(self._items) in _COUNTED:
            return int(min(self._items.__length_hint__(), sys.maxsize))  # type: ignore[attr-defined]
        return min(map(self._left_in, self._sources), default=0)

    def _left_in(self, source: Any) -> int:
        if isinstance(source, list):
            return list.__len__(source) - self._count
        return source._left() if type(source) is Cursor else 0

    def recipe(self) -> tuple[Any, ...] | None:
        return self._recipe(None if self._is_spent else self._count)


def _again(function: Any, *args: Any) -> Recipe:
    return lambda count: (partial(_advanced, count, function), *args)


def _advanced(count: int | None, function: Any, *args: Any) -> Any:
    iterator = function(*args)
    deque(itertools.islice(iterator, count), 0)
    return iterator


def items_of(t: Context, iterable: Any) -> Iterator[Any]:
    """An iterable's items through the tracer, in a form that a rule or C code can iterate over."""
    if type(iterable) in (tuple, list):
        return iter(cast(Iterable[Any], t.heap.view(iterable)))
    return _pull(t, t.call(iter, (iterable,)))


def _pull(t: Context, iterator: Any) -> Iterator[Any]:
    while (item := t.call(next, (iterator, _END))) is not _END:
        t.items_taken += 1
        yield item


_END = object()
# The second is for numbers beyond C's long, which has 32 bits on Windows.
RANGE_ITERATORS = type(iter(range(0))), type(iter(range(1 << 64)))
_SIZED = *RANGE_ITERATORS, type(iter(()))
_SAMPLES: Any = "", "é", set(), {}, {}.items(), {}.values()
_COUNTED = {*_SIZED, *[type(iter(x)) for x in _SAMPLES]}  # which know how many items are left


def _list_cursor(t: Context, function: Any, items: Any) -> Cursor:
    """An iterator over a list. Each item is read when its turn comes, so changes are seen."""
    heap, step = t.heap, 1 if function is iter else -1
    first = 0 if function is iter else list.__len__(heap.view(items)) - 1

    def read(at: int) -> Iterator[Any]:
        while 0 <= at < list.__len__(view := heap.view(items)):
            yield list.__getitem__(view, at)
            at += step

    def recipe(count: int | None) -> tuple[Any, ...] | None:
        if count is None:
            return _again(function, [])(None)
        at = first + step * count
        fits = heap.is_unchanged(items) and at < list.__len__(heap.view(items)) + (step > 0)
        return (_placed, function, items, at) if fits else None

    return Cursor(t, read(first), type(function([])), recipe, [items])


def _placed(function: Any, items: Any, at: int) -> Any:
    iterator = function(items)
    iterator.__setstate__(at)
    return iterator


def _sequence_cursor(t: Context, function: Any, sequence: Any) -> Cursor:
    """An iterator over an array, a tensor, or any object that is iterated by `__getitem__`."""
    is_sized = function is reversed or is_array(sequence) or issubclass(type(sequence), Tensor)
    places = function(range(plain(t.call(len, (sequence,))))) if is_sized else itertools.count()

    def read() -> Iterator[Any]:
        try:
            for at in places:
                yield t.call(operator.getitem, (sequence, at))
        except Raised as raised:
            if not isinstance(raised.error, IndexError | StopIteration):
                raise

    is_inert = is_array(sequence) or type(sequence) is Tensor  # so its items can be taken again
    recipe = _again(function, sequence) if is_inert else lambda count: None
    return Cursor(t, read(), _SEQUENCE_ITERATOR, recipe)


def _walk(t: Context, function: Any, method: Any, value: Any) -> Cursor:
    """`iter` or `reversed` of a value whose `method` for that is a builtin, or None."""
    heap, base, items = t.heap, container_base(type(value)), value
    if is_array(value):
        return _sequence_cursor(t, function, value)
    if base is list:
        return _list_cursor(t, function, value)
    if base is not None:
        items = heap.view(value)
        if base in (set, frozenset) and items is not value:  # a copy may have another order
            if not heap.is_unchanged(value):
                raise Break("a loop over a set that it has changed")
            items = value
    elif not (id(value) in t.views or issubclass(type(value), tuple) or is_atom(value)):
        raise Break(f"a loop over a {t.type_of(value).__name__}")
    real, size = natively(method or function, items), natively(len, items) if base else None
    owner, again = t.views[id(value)][2] if id(value) in t.views else value, _again(function, value)

    def recipe(count: int | None) -> tuple[Any, ...] | None:
        is_same = heap.is_unchanged(owner) and (size is None or size == len(items))
        return again(count) if is_same else None

    return Cursor(t, real, type(real), recipe)


_SEQUENCE_ITERATOR = type(iter(np.empty(0)))


def _start(function: Any, name: str) -> None:
    @rule(function)
    def start(t: Context, value: Any, /) -> Any:
        if type(value) in (Cursor, Generator) and function is iter:
            return value
        if type(value) is FlatProxy:
            raise Break("a loop over ndarray.flat")
        kind = t.type_of(value)
        method = lookup(t, kind, name)
        is_builtin = type(method) in BUILTIN_METHODS
        if is_array(value) or method is Tensor.__iter__ or (method is MISSING and kind is Tensor):
            return _sequence_cursor(t, function, value)
        if type(value) is ClassTable:
            return t.call(method, (value,))
        if is_builtin and function is iter and hasattr(kind, "__next__"):
            return value
        if is_builtin or (method is MISSING and (issubclass(kind, tuple) or is_atom(value))):
            return _walk(t, function, method if is_builtin else None, value)
        if method is MISSING and type(lookup(t, kind, "__getitem__")) is FunctionType:
            return _sequence_cursor(t, function, value)
        if method is MISSING or method is None:
            raise Break(f"a loop over a {kind.__name__}")
        result = t.call(bound(t, method, value, kind), ())
        if function is iter and lookup(t, t.type_of(result), "__next__") is MISSING:
            raise Break("an __iter__ that gives no iterator")
        return result


_start(iter, "__iter__")
_start(reversed, "__reversed__")


def iterator_method(t: Context, method: Any, value: Any, *args: Any) -> Any:
    name = method.__name__
    if type(value) not in (Cursor, Generator):
        return _walk(t, iter if name == "__iter__" else reversed, method, value)
    if name not in ("__iter__", "__next__", "send"):
        raise Break(f"{t.type_of(value).__name__}.{name}")
    t.touch()
    return natively(getattr(value, name), *args)


@rule(next)
def _next(t: Context, iterator: Any, /, *default: Any) -> Any:
    kind = type(iterator)
    if kind in (Cursor, Generator):
        t.touch()
        return natively(next, iterator, *default)
    if kind is FlatProxy:
        raise GiveUp("it takes an item of ndarray.flat")
    if type(method := lookup(t, kind := t.type_of(iterator), "__next__")) is not FunctionType:
        raise Break(f"an item of a {kind.__name__}")
    try:
        return t.call(method, (iterator,))
    except Raised as raised:
        if not (default and isinstance(raised.error, StopIteration)):
            raise
    return default[0]


@rule(primitives.take)
def _take(t: Context, iterable: Any, count: int | None) -> list[Any]:
    return list(itertools.islice(items_of(t, iterable), count))


def _wrapper(function: Any, roles: str, is_stateless: bool) -> None:
    """Register a rule for a builtin that wraps other iterators, such as `zip`.

    `roles` says whether each argument is an iterable, a function or a value. The last role holds
    for all further arguments.
    """

    @rule(function)
    def make(t: Context, *args: Any, **keywords: Any) -> Cursor:
        given, passed = list[Any](), list[Any]()
        for role, value in zip(roles.ljust(len(args), roles[-1]), args):
            value = t.call(iter, (value,)) if role == "i" else value
            given.append(value)
            if role == "f" and value is not None:
                passed.append(lambda *items, f=value: _predicate(t, function, t.call(f, items)))
            elif role == "f" and function in (filter, itertools.filterfalse):
                passed.append(lambda item: t.call(bool, (item,)))
            else:
                passed.append(_pull(t, value) if role == "i" else t.concrete(value))
        options = t.concrete(keywords)
        real = natively(function, *passed, **options)
        if function is enumerate:
            first = passed[1] if passed[1:] else options.get("start", 0)
            again: Recipe = lambda n: None if n is None else (enumerate, given[0], first + n)
            return Cursor(t, real, enumerate, again, given[:1])
        recipe = (partial(function, **options), *given) if is_stateless else None
        return Cursor(t, real, type(real), lambda count: recipe, given if function is zip else ())


def _predicate(t: Context, wrapper: Any, result: Any) -> Any:
    return result if wrapper is map else t.call(bool, (result,))


_wrapper(enumerate, "iv", True)
_wrapper(zip, "i", True)
_wrapper(map, "fi", True)
_wrapper(filter, "fi", True)
_wrapper(itertools.filterfalse, "fi", True)
_wrapper(itertools.takewhile, "fi", False)
_wrapper(itertools.dropwhile, "fi", False)
_wrapper(itertools.islice, "iv", False)
_wrapper(itertools.pairwise, "i", False)
_wrapper(itertools.zip_longest, "i", False)
_wrapper(itertools.cycle, "i", False)


@rule(itertools.chain)
def _chain(t: Context, *iterables: Any) -> Cursor:
    """Unlike the others, it takes `iter` of each iterable only when its turn comes."""
    real = itertools.chain.from_iterable(_pull(t, t.call(iter, (x,))) for x in iterables)
    return Cursor(t, real, itertools.chain, lambda count: None)


@rule(vars(itertools.chain)["from_iterable"])
def _flattened(t: Context, kind: type, iterables: Any, /) -> Cursor:
    real = itertools.chain.from_iterable(map(partial(items_of, t), items_of(t, iterables)))
    return Cursor(t, real, kind, lambda count: None)


def _polyfill(kind: Any, generator: Any) -> None:
    """Register a Python version of an iterator. It takes `iter` of its iterables at once."""

    @rule(kind)
    def make(t: Context, *args: Any, **keywords: Any) -> Cursor:
        return Cursor(t, t.call(generator, args, keywords), kind, lambda count: None)


_polyfill(itertools.accumulate, polyfills.accumulate)
_polyfill(itertools.starmap, polyfills.starmap)
_polyfill(itertools.compress, polyfills.compress)


@rule(itertools.repeat)
def _repeat(t: Context, item: Any, /, *times: Any) -> Cursor:
    real = natively(itertools.repeat, item, *(times := t.concrete(times)))
    return Cursor(t, real, type(real), _again(itertools.repeat, item, *times))


def _source(function: Any, iterables: int) -> None:
    """Register a rule for a builtin iterator that copies its first arguments, and inspects
    no item."""

    @rule(function)
    def make(t: Context, *args: Any, **keywords: Any) -> Cursor:
        copies = [tuple(items_of(t, x)) for x in args[:iterables]]
        given = (*copies, *t.concrete(args[iterables:]))
        real = natively(maker := partial(function, **t.concrete(keywords)), *given)
        return Cursor(t, real, type(real), _again(maker, *given))


_source(itertools.product, 1 << 30)
_source(itertools.combinations, 1)
_source(itertools.combinations_with_replacement, 1)
_source(itertools.permutations, 1)
_source(itertools.count, 0)
_source(np.ndindex, 0)
