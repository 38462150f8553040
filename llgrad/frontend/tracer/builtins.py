"""The other builtins that are understood, with `math`, imports and the `with` statement."""

import cmath
import functools
import math
import operator
import sys
from abc import ABCMeta
from collections.abc import Callable
from functools import partial
from importlib.util import resolve_name
from types import BuiltinFunctionType, UnionType
from typing import Any, Sized, get_args, get_origin  # noqa: UP035

import numpy as np

from llgrad.engine.locks import graph_lock
from llgrad.engine.signals import Uninterrupted
from llgrad.frontend.graph.sizes import Int
from llgrad.frontend.interpreter import primitives
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break, Raised
from llgrad.frontend.tracer import polyfills
from llgrad.frontend.tracer.attributes import bound, lookup
from llgrad.frontend.tracer.context import RULES, Context, Proxy, natively, rule
from llgrad.frontend.tracer.iterators import items_of
from llgrad.frontend.tracer.kinds import is_mutable
from llgrad.frontend.tracer.operators import is_scalar, pure


def _pure(function: Any) -> None:
    rule(function)(lambda t, *args, **keywords: pure(t, function, args, keywords))


for _function in (*vars(math).values(), *vars(cmath).values(), chr, ord, bin, hex, oct):
    if type(_function) is BuiltinFunctionType and id(_function) not in RULES:
        _pure(_function)
for _function in (complex, bytes, hash):
    _pure(_function)


@rule(vars(int)["from_bytes"])
def _from_bytes(t: Context, kind: Any, /, *args: Any, **keywords: Any) -> Any:
    return pure(t, t.concrete(kind).from_bytes, args, keywords)


rule(any)(lambda t, items, /: t.call(polyfills.any_, (items,)))
rule(all)(lambda t, items, /: t.call(polyfills.all_, (items,)))


@rule(functools.reduce)
def _reduce(t: Context, *args: Any) -> Any:
    return t.call(polyfills.reduce, args)


def _fold(builtin: Callable[..., Any], combine: Any) -> Callable[..., Any]:
    """The rule for `sum` or `math.prod`.

    Python's numbers go to the builtin together, since `sum` compensates for rounding.
    """
    of_numbers = lambda first, *others: builtin(others, start=first)

    def fold(t: Context, iterable: Any, /, start: Any = int(combine is operator.mul)) -> Any:
        if builtin is sum and issubclass(t.type_of(start), str | bytes | bytearray):
            raise Break("a sum of strings")
        numbers, items = [start], items_of(t, iterable)
        for item in items:
            is_size = combine is operator.mul and type(item) is Int  # whose form is to be kept
            if is_size or not (is_scalar(item) and is_scalar(start)):
                total = pure(t, of_numbers, numbers) if numbers[1:] else start
                total = t.call(combine, (total, item))
                for item in items:
                    total = t.call(combine, (total, item))
                return total
            numbers.append(item)
        return pure(t, of_numbers, numbers) if numbers[1:] else start

    return fold


rule(sum)(_fold(sum, operator.add))
rule(math.prod)(_fold(math.prod, operator.mul))


def _extreme(builtin: Callable[..., Any], beats: Any) -> None:
    @rule(builtin)
    def find(t: Context, /, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
        if len(args) != 1 and default is not MISSING:
            return natively(builtin, 0, 0, default=0)  # which raises
        are_alike = len(args) > 1 and len(set(map(t.type_of, args))) == 1
        if are_alike and key is None and all(map(is_scalar, args)):
            return pure(t, builtin, args)  # with no condition on which of them it is
        found = t.call(polyfills.extreme, (beats, args[0] if len(args) == 1 else args, key))
        if found is MISSING and default is MISSING:
            return natively(builtin, ())
        return default if found is MISSING else found


_extreme(min, operator.lt)
_extreme(max, operator.gt)


# Classes


@rule(type)
def _type(t: Context, value: Any, /) -> type:
    return t.type_of(value)


@rule(callable)
def is_callable(t: Context, value: Any, /) -> bool:
    return lookup(t, t.type_of(value), "__call__") is not MISSING


@rule(isinstance)
def _is_instance(t: Context, value: Any, kinds: Any, /) -> bool:
    kind = t.type_of(value)
    if lookup(t, kind, "__class__") is not vars(object)["__class__"]:
        raise Break(f"the class of a {kind.__name__}")
    return _is_among(t, kind, kinds, "__instancecheck__", value)


@rule(issubclass)
def _is_subclass(t: Context, kind: Any, kinds: Any, /) -> bool:
    return _is_among(t, kind, kinds, "__subclasscheck__", kind)


def _is_among(t: Context, kind: type, kinds: Any, hook: str, subject: Any) -> bool:
    if type(kinds) in (tuple, UnionType):
        options = kinds if type(kinds) is tuple else get_args(kinds)
        return any(_is_among(t, kind, option, hook, subject) for option in options)
    if kinds is kind and hook == "__instancecheck__":  # Python then asks no metaclass
        return True
    if type(kinds) is type(Sized):  # as are all of `typing`'s names for classes
        kinds = get_origin(kinds)
    if not (issubclass(type(kinds), type) and issubclass(type(kind), type)):
        raise Break("a test against something that is no class")
    if hook == "__subclasscheck__" and is_mutable(kind):
        t.heap.require(kind, "__mro__")
    check = lookup(t, type(kinds), hook)
    if check is getattr(type, hook) or str(type(kinds).__module__).startswith("numpy"):
        return issubclass(kind, kinds)
    if check is not getattr(ABCMeta, hook):
        return t.call(bool, (t.call(bound(t, check, kinds, type(kinds)), (subject,)),))  # type: ignore[no-any-return]
    if not (holds := issubclass(kind, kinds)):  # until it is registered
        t.source.refuse_if(t.source.call(issubclass, *map(t.source.constant, (kind, kinds))))
    return holds


@rule(primitives.misuse)
def _misuse(t: Context, error: Exception) -> None:
    raise Break(f"tracing raised {type(error).__name__}: {error}", error=error)


# Modules


@rule(primitives.set_cause)
def _set_cause(t: Context, error: BaseException, cause: Any) -> None:
    if t.heap.is_outside(error):
        raise Break("a change to an exception")
    primitives.set_cause(error, cause)


@rule(primitives.load_global)
def _load_global(t: Context, scope: dict[str, Any], name: str) -> Any:
    if str(scope.get("__name__")).startswith("llgrad.frontend"):
        return natively(primitives.load_global, scope, name)
    for table in (scope, primitives.builtins_of(scope)):
        if (value := t.heap.item(t.heap.fix(table), name)) is not MISSING:
            return value
    raise Raised(NameError(f"name {name!r} is not defined"))


@rule(primitives.store_global)
def _store_global(t: Context, scope: dict[str, Any], name: str, value: Any) -> None:
    t.call(dict.__setitem__, (t.heap.fix(scope), name, value))


@rule(__import__)
def _import(t: Context, name: str, scope: Any, _: Any, names: Any, level: int, /) -> Any:
    refusal, modules = Break(f"the import of {name or names}"), t.heap.fix(sys.modules)
    try:
        full = resolve_name("." * level + name, scope.get("__package__"))
    except (ImportError, AttributeError):
        raise refusal from None
    if (module := t.heap.item(modules, full)) in (MISSING, None):
        raise refusal
    if any(x not in vars(module) for x in names or ()):
        raise refusal
    return module if names else t.heap.item(modules, full.partition(".")[0])


# Context managers


class InertContext(Proxy):
    """A proxy for a context manager that a replay can ignore, since it never warns and is never
    interrupted."""

    def __init__(self, t: Context, kind: type) -> None:
        self.kind, self.made = kind, t.machine.mark


@rule(np.errstate)
def error_state(t: Context, /, **options: Any) -> InertContext:
    natively(np.errstate, **(options := t.concrete(options)))
    if not {"ignore", "warn", None}.issuperset(options.values()):
        raise Break("it asks NumPy to raise floating-point errors")
    return InertContext(t, np.errstate)


@rule(Uninterrupted)
def _uninterrupted(t: Context, /) -> InertContext:
    return InertContext(t, Uninterrupted)


@rule(primitives.special)
def _special(t: Context, manager: Any, name: str) -> Any:
    if type(manager) is InertContext or manager is graph_lock:
        return partial(
            _nothing, InertContext(t, type(manager)) if manager is graph_lock else manager
        )
    if (member := lookup(t, kind := t.type_of(manager), name)) is MISSING:
        raise Break(f"a {kind.__name__} in a with statement")
    return bound(t, member, manager, kind)


def _nothing(*args: Any) -> None:
    """Enter or leave an `InertContext`."""
