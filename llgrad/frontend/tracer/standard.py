"""The parts of `functools`, `operator`, `weakref` and `copy` that the tracer can't enter."""

import copy
import copyreg
import functools
import gc
import operator
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break
from llgrad.frontend.tracer.attributes import lookup, table_of
from llgrad.frontend.tracer.builtins import is_callable
from llgrad.frontend.tracer.context import Context, natively, rule
from llgrad.frontend.tracer.kinds import CACHED, is_atom, is_fixed, name_of
from llgrad.frontend.tracer.library import is_array, on_arrays
from llgrad.frontend.tracer.operators import is_scalar


@rule(partial)
def _partial(t: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
    if type(function) is partial:  # which it would look into
        inner, first, named = (t.heap.attribute(function, x) for x in ("func", "args", "keywords"))
        return partial(inner, *first, *args, **{**t.heap.view(named), **keywords})
    if issubclass(type(function), partial) or not is_callable(t, function):
        raise Break("a call of partial")
    return partial(function, *args, **keywords)


@rule(CACHED.__call__)
def _cached(t: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """A call of a `functools.cache` function.

    A hit is a read. A miss changes the cache, and so breaks.
    """
    heap, reason = t.heap, f"a call of {name_of(function)} that isn't in its cache"
    if keywords or function.cache_parameters()["typed"] or not heap.is_outside(function):
        raise Break(reason)
    heap.fix(function)
    args = heap.key(args)
    if not all(is_atom(x) or heap.is_outside(x) for x in args):
        raise Break(reason)
    call = t.source.call(function, *map(t.source.constant, args))
    if t.recorder.options.is_strict and not (heap.log or t.recorder.writes):
        with t.recorder.paused():
            natively(function, *args)  # there is no other way to fill it
    test = t.source.call(_is_cached, t.source.constant(function), t.source.constant(args))
    t.source.refuse_if(f"not {test}" if (is_hit := _is_cached(function, args)) else test)
    if not is_hit:
        raise Break(reason)
    return heap.read(call, function(*args), (heap.path(function).key, args))


def _is_cached(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether the cache has these arguments.

    False too if this CPython stores its table differently.
    """
    key = args[0] if len(args) == 1 and type(args[0]) in (int, str) else args
    tables = [x for x in gc.get_referents(function) if type(x) is dict and x is not vars(function)]
    return bool(tables) and key in tables[-1]


def _getter(kind: Any, get: Callable[[Context, Any, Any], Any]) -> None:
    rule(kind)(lambda t, *keys: natively(kind, *t.concrete(keys)))

    @rule(kind.__call__)
    def call(t: Context, getter: Any, value: Any, /) -> Any:
        if t.heap.is_outside(getter):
            t.heap.fix(getter)
        found = [get(t, value, key) for key in t.concrete(getter.__reduce__()[1])]
        return tuple(found) if found[1:] else found[0]


def _dotted(t: Context, value: Any, names: str) -> Any:
    return functools.reduce(lambda x, name: t.call(getattr, (x, name)), names.split("."), value)


_getter(operator.itemgetter, lambda t, value, key: t.call(operator.getitem, (value, key)))
_getter(operator.attrgetter, _dotted)


rule(operator.methodcaller)(lambda t, *args: natively(operator.methodcaller, *t.concrete(args)))


@rule(operator.methodcaller.__call__)
def _call_method(t: Context, caller: Any, value: Any, /) -> Any:
    kind, parts = (t.heap.fix(caller) if t.heap.is_outside(caller) else caller).__reduce__()
    if kind is not operator.methodcaller or not is_atom(parts):
        raise Break("a call of a methodcaller")
    return t.call(t.call(getattr, (value, parts[0])), parts[1:])


@rule(weakref.ref.__call__)
def _referent(t: Context, reference: Any, /) -> Any:
    if not t.heap.is_outside(reference):
        return reference()
    path = t.heap.path(reference)
    return t.heap.read(f"{path.name}()", reference(), (path.key, "()"))


@rule(copy.copy)
def _copy(t: Context, value: Any, /) -> Any:
    kind = t.type_of(value)
    if is_scalar(value) or kind is tuple:
        return value
    if is_array(value) or kind in (list, dict, set):
        return on_arrays(t, copy.copy, (value,)) if is_array(value) else t.call(kind, (value,))
    hooks = ("__copy__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__new__")
    has_hook = any(lookup(t, kind, x) is not lookup(t, object, x) for x in hooks)
    has_reducer = t.call(operator.contains, (t.heap.fix(copyreg.dispatch_table), kind))
    if has_hook or has_reducer or hasattr(kind, "__slots__"):
        raise Break(f"a copy of a {kind.__name__}")
    other = t.call(object.__new__, (kind,))
    t.call(dict.update, (table_of(t, other), table_of(t, value)))
    return other


@rule(copy.deepcopy)
def _deep_copy(t: Context, value: Any, /) -> Any:
    return _copy_within(t, value, {})


def _copy_within(t: Context, value: Any, copies: dict[int, Any]) -> Any:
    kind = t.type_of(value)
    if is_scalar(value) or is_fixed(value) or kind is FunctionType or id(value) in copies:
        return copies.get(id(value), (value,))[0]
    if kind is tuple:
        return tuple([_copy_within(t, item, copies) for item in value])
    if not is_array(value) and lookup(t, kind, "__deepcopy__") is not MISSING:
        raise Break(f"a copy of a {kind.__name__}")
    t.heap.is_copied |= t.heap.is_outside(value)
    other = _copy(t, value)
    copies[id(value)] = other, value
    if kind in (set, dict) and not all(map(is_atom, other)):
        raise Break("a copy of keys that are objects")
    if not (is_array(value) or kind is set):
        table = other if kind in (list, dict) else vars(other)
        for key, item in [*enumerate(table)] if kind is list else [*table.items()]:
            table[key] = _copy_within(t, item, copies)
    return other
