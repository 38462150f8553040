"""Python's sequences at subscripts that depend on data, and the builtins that run over items."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from llgrad.frontend.interpreter.bytecode import VERSION
from llgrad.frontend.interpreter.frames import NULL
from llgrad.frontend.interpreter.machine import Generator
from llgrad.frontend.loops.containers import adapters, lists
from llgrad.frontend.loops.core import forms
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule
from llgrad.frontend.loops.core.iteration import FEW_TURNS, Indexed, Range, is_indexed
from llgrad.frontend.loops.core.scalars import as_index, is_dynamic
from llgrad.frontend.loops.core.stand_ins import require
from llgrad.frontend.loops.core.values import (
    PYTHON_DTYPES,
    Character,
    Limit,
    List,
    NdArray,
    Scalar,
    dtype_of,
    is_real,
)
from llgrad.frontend.loops.numpy.indexing import position
from llgrad.frontend.tracer.kinds import is_atom
from llgrad.ops.elementwise import is_finite

MAX_CHOICES = 32  # items that aren't plain numbers, among which a subscript may choose
_SEQUENCES = (tuple, list)


def _packed(items: Any) -> Any:
    """Numbers of one type as an array, and tuples of them as its rows. Anything else gives None."""
    numbers, kinds = items, set(map(type, items))
    if kinds == {tuple} and len(set(map(len, items))) == 1 and len(items[0]) <= FEW_TURNS:
        kinds = set(map(type, numbers := [*itertools.chain(*items)]))
    if len(kinds) != 1 or not is_atom(numbers[0]) or not is_real(numbers[0]):
        return None
    array = np.array(numbers).reshape(len(items), *np.shape(items[0]))
    return array if array.dtype == dtype_of(*kinds) else None


def _numbers(t: LoopContext, items: Any) -> tuple[type, NdArray] | None:
    """The type and the memory of a sequence's items, if they are plain numbers of one type."""
    heap = t.heap
    if type(items) is list and heap.is_untouched(items) and len(items) > FEW_TURNS:
        if id(items) not in t.packed and (array := _packed(items)) is not None:
            name, key, _ = heap.path(items)
            array = heap.read(heap.source.call(_packed, name), array, (key, _packed))
            heap.source.require_is(heap.source.call(_kind, name), _kind(items))
            t.packed[id(items)] = t.array(array)
            heap.packed.add(id(items))
        return (_kind(items), t.packed[id(items)]) if id(items) in t.packed else None
    if (array := _packed(items := heap.view(items) if type(items) is list else items)) is None:
        return None
    return _kind(items), NdArray(t.inputs.table(array))


def _kind(items: Any) -> type:
    return type(items[0][0] if type(items[0]) is tuple else items[0])


@loop_rule(operator.getitem)
def _item(t: LoopContext, items: Any, key: Any, /) -> Any:
    if type(items) not in _SEQUENCES or not is_dynamic(key):
        return DECLINED
    if (numbers := _numbers(t, items)) is not None:
        (kind, array), at = numbers, t.integer(as_index(t, key))
        found = t.call(operator.getitem, (array, at))
        if len(array.shape) == 1:
            return t.call(kind, (found,))
        places = range(t.inputs.specialized(array.shape[1]) or 0)
        return tuple([t.call(kind, (t.call(operator.getitem, (found, k)),)) for k in places])
    choices = t.heap.view(items)
    if any(type(x) in (list, List) for x in choices):
        t.note_changing(items)
    if not 0 < len(choices) <= MAX_CHOICES:
        t.note_changing(items)
        raise Limit(f"a subscript of a {type(items).__name__} depends on data")
    at = t.builder.value(position(t, as_index(t, key), len(choices)))
    return forms.choose(t, [(at.eq(k), choice) for k, choice in enumerate(choices)])


@loop_rule(len)
def _length(t: LoopContext, items: Any, /) -> Any:
    is_long = type(items) is list and t.heap.is_untouched(items) and id(items) in t.packed
    return t.call(len, (t.packed[id(items)],)) if is_long else DECLINED


@loop_rule(iter)
def _iterate(t: LoopContext, items: Any, /) -> Any:
    if type(items) not in _SEQUENCES or len(items) <= FEW_TURNS or _numbers(t, items) is None:
        return DECLINED
    count = as_index(t, t.call(len, (items,)))

    def require_same_length() -> None:
        if as_index(t, t.call(len, (items,))) != count:
            t.note_changing(items)
            raise Limit("a list's length changes while it has an iterator")

    def item(k: Any) -> Any:
        require_same_length()
        return t.call(operator.getitem, (items, t.integer(k)))

    iterator = Indexed(t, count, item, type(iter(items)), (iter, items))
    iterator.require_same_length = require_same_length
    return iterator


@loop_rule(operator.contains)
def _contains(t: LoopContext, items: Any, value: Any, /) -> Any:
    if type(items) in (range, Range) and is_dynamic(value):
        return t.call(_is_in_range, (value, *map(t.integer, (items.start, items.stop, items.step))))
    if type(items) is List:
        return t.call(_is_among, (items, value))
    if not (is_dynamic(value) or type(value) is Character) or type(items) not in _SEQUENCES:
        return DECLINED
    if len(items) > MAX_CHOICES and _numbers(t, items) is None:
        raise Limit(f"a search in a long {type(items).__name__}")
    return t.call(_is_among, (items, value))


def _is_in_range(value: Any, start: int, stop: int, step: int) -> bool:
    at = operator.index(value)
    return (start <= at < stop if step > 0 else stop < at <= start) and (at - start) % step == 0


def _is_among(items: Any, value: Any) -> bool:
    require(value == value)  # or else it depends on which NaN it is
    for item in items:  # noqa: SIM110
        if item == value:
            return True
    return False


# A generator's frame runs to its end, and hands each item to the builtin on the way.


def _consumed(t: LoopContext, items: Any, first: Any, step: Callable[[Any, Any], Any]) -> Any:
    """Fold an iterable's items in a compiled loop, or return DECLINED.

    `step` takes the result so far and an item, and returns the next result and whether to go on.
    """
    if type(items) is not range and is_indexed(items):
        items = t.call(adapters.each, (items,))
    items = adapters.as_generator(t, items) or items
    if type(items) is not Generator or items.is_started:
        return DECLINED
    frame = items.frame  # of a generator expression, it has the iterator or else the iterable
    sources = [items, *frame.slots[:1], *frame.stack]
    is_long = any(is_indexed(x) or adapters.is_long(t, x) for x in sources)
    if frame.code.names[:1] == (".0",) and not is_long:
        return DECLINED
    t.touch()
    return t.machine.consume(items, first, step)  # type: ignore[attr-defined]


@loop_rule(sum)
def _sum(t: LoopContext, items: Any, /, start: Any = 0) -> Any:
    def step(sums: Any, item: Any) -> Any:
        add = lambda total, item: _added(t, total, sums[1], item)
        if VERSION < 12 or not all(is_real(x) or is_dynamic(x) for x in (sums[0], item)):
            return (t.call(operator.add, (sums[0], item)), sums[1]), True
        return forms.for_each_option(t, add, sums[0], item), True

    if (sums := _consumed(t, items, (start, 0.0), step)) is DECLINED:
        return DECLINED
    return forms.for_each_option(t, lambda total: _corrected(t, total, sums[1]), sums[0])


def _added(t: LoopContext, total: Any, error: Any, item: Any) -> tuple[Any, Any]:
    """One step of Python's `sum`. Returns the new total and its rounding error.

    From version 3.12, Python compensates the sum of floats by Neumaier's method, and from 3.14 that
    of ints too.
    """
    kind = t.type_of(item)
    if t.type_of(total) is not float or kind not in PYTHON_DTYPES:
        return t.call(operator.add, (_corrected(t, total, error), item)), 0.0
    if kind is not float and VERSION < 14:
        return t.call(operator.add, (total, item)), error
    a, b, lost = (forms.lift(t, t.call(float, (x,))).node for x in (total, item, error))
    lost += (abs(a) >= abs(b)).where((a - (a + b)) + b, (b - (a + b)) + a)
    return Scalar(float, a + b), Scalar(float, lost)


def _corrected(t: LoopContext, total: Any, error: Any) -> Any:
    if type(error) is not Scalar or t.type_of(total) is not float:
        return total
    value, lost = forms.lift(t, total).node, error.node
    return Scalar(float, (lost.ne(0) & is_finite(lost)).where(value + lost, value))


def _extreme(builtin: Any) -> None:
    @loop_rule(builtin)
    def find(t: LoopContext, items: Any, /) -> Any:
        def step(best: Any, item: Any) -> Any:
            better = lambda best: item if best is NULL else t.call(builtin, (best, item))
            return forms.for_each_option(t, better, best), True

        return _consumed(t, items, NULL, step)


def _search(builtin: Any, test: Any) -> None:
    @loop_rule(builtin)
    def search(t: LoopContext, items: Any, /) -> Any:
        goes_on = _consumed(t, items, True, lambda _, item: (t.call(test, (item,)),) * 2)
        if goes_on is DECLINED or builtin is all:
            return goes_on
        return t.call(operator.not_, (goes_on,))


_extreme(min)
_extreme(max)
_search(any, operator.not_)
_search(all, bool)


@loop_rule(list)
def _list(t: LoopContext, items: Any, /) -> Any:
    is_long = type(items) is Generator or is_indexed(items) or adapters.is_long(t, items)
    if type(items) is range or not is_long:
        return DECLINED
    step = lambda made, item: (t.call(list.append, (made, item)) or made, True)
    return _consumed(t, items, lists.note_new(t, []), step)
