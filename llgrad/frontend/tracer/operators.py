"""Operators, and the builtins that call a special method."""

import math
import operator
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np

from llgrad.frontend.graph.numbers import is_number
from llgrad.frontend.graph.sizes import Int
from llgrad.frontend.interpreter.machine import NO_KEYWORDS
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import FORMATTING, Break
from llgrad.frontend.tracer import aliases, polyfills
from llgrad.frontend.tracer.array_attributes import (
    FlagsProxy,
    FlatProxy,
    read_flag,
    require_own_memory,
)
from llgrad.frontend.tracer.attributes import bound, lookup
from llgrad.frontend.tracer.context import Context, natively, rule
from llgrad.frontend.tracer.kinds import SIMPLE, is_atom, is_fixed, name_of
from llgrad.frontend.tracer.library import (
    ARRAY_METHODS,
    INDEXERS,
    index_with,
    is_array,
    length,
    on_arrays,
)
from llgrad.frontend.tracer.sparse import is_compressed
from llgrad.numpy.base import SCALAR, Array
from llgrad.numpy.handles import flag_name
from llgrad.tensor import Tensor

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_REFLECTIONS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_OPERATORS = {*_ARITHMETIC.split(), *_REFLECTIONS, "divmod"}
# An int that changes can be a float operand of these, on an array of floats.
_ON_FLOATS = ("add", "sub", "mul", "truediv", *_REFLECTIONS)
_SINGLETONS = (type(None), bool, type(...), type(NotImplemented))


def is_scalar(value: Any) -> bool:
    return type(value) in SIMPLE or is_number(value) or is_atom(value)


def _is_enum(value: Any) -> bool:
    return issubclass(type(value), Enum)


def pure(
    t: Context, function: Any, args: Sequence[Any], keywords: Mapping[str, Any] = NO_KEYWORDS
) -> Any:
    """Call a function that depends on its arguments alone, and changes nothing."""
    if any(map(is_array, args)):
        return on_arrays(t, function, args, keywords)
    if not keywords and all(map(is_scalar, args)):
        result = natively(t.tape.apply, function, args)
    else:
        result = natively(function, *t.concrete(tuple(args)), **t.concrete(dict(keywords)))
    if issubclass(type(result), np.ndarray):
        return on_arrays(t, lambda: result, ())
    if not (is_scalar(result) or type(result) in (list, tuple, dict) or is_fixed(result)):
        raise Break(f"{name_of(function)}, which gives a {type(result).__name__}")
    return result


def as_text(
    t: Context, function: Any, args: Sequence[Any], keywords: Mapping[str, Any] = NO_KEYWORDS
) -> Any:
    """As `pure`, for formatting.

    It breaks for an array or a changing number, whose text differs each call.
    """

    if not keywords and SIMPLE.issuperset(map(type, args)):
        return natively(function, *args)

    def leaf(value: Any) -> Any:
        if is_array(value) or (is_number(value) and value._place not in t.tape.specialized):
            raise Break(FORMATTING, reads=True)
        return t.concrete(value)

    args, keywords = t.copy((tuple(args), dict(keywords)), leaf)
    if _has_numpy_scalars((args, keywords)):
        t.source.require_same(t.source.let(t.source.call(_legacy_printing)), _legacy_printing())
    return natively(function, *args, **keywords)


def _has_numpy_scalars(value: Any) -> bool:
    if isinstance(value, tuple | list | set | frozenset | dict):
        return any(map(_has_numpy_scalars, value.items() if type(value) is dict else value))
    return isinstance(value, np.generic)


def _legacy_printing() -> Any:
    return np.get_printoptions()["legacy"]


def _special(t: Context, name: str, value: Any, *args: Any) -> Any:
    """Call a special method. NotImplemented if there is none."""
    kind = t.type_of(value)
    if (method := lookup(t, kind, name)) is MISSING:
        return NotImplemented
    if method is None:  # which Python takes as an error, not as a missing method
        raise Break(f"a {kind.__name__} whose {name} is None")
    return t.call(bound(t, method, value, kind), args)


def _binary(name: str, in_place: bool = False) -> None:
    function = divmod if name == "divmod" else getattr(operator, f"__{'i' * in_place}{name}__")
    own, reflected = f"__{name}__", f"__{_REFLECTIONS.get(name, 'r' + name)}__"

    @rule(function)
    def apply(t: Context, a: Any, b: Any, /) -> Any:
        if type(a) is Tensor and type(b) in (Tensor, int, float) and not in_place:
            return _required(t, own, a, b)
        if name == "mod" and type(a) in (str, bytes):
            return as_text(t, function, (a, b))
        if is_scalar(a) and is_scalar(b):
            return pure(t, function, (a, b))
        if _is_numpys(a, b) and not (in_place and type(a) is list and name == "mul"):
            pair = [_as_float(t, *x) for x in ((a, b), (b, a))] if name in _ON_FLOATS else (a, b)
            return on_arrays(t, function, pair)
        first, second = t.type_of(a), t.type_of(b)
        tries = [(own, a, b), (reflected, b, a)]
        if first is second and name not in _REFLECTIONS:
            del tries[1]
        elif first is not second and first in second.__mro__:
            is_own = lookup(t, second, reflected) is not lookup(t, first, reflected)
            tries = tries[::-1] if is_own or name in _REFLECTIONS else tries
        elif name == "matmul" and first is np.ndarray and is_compressed(second):
            del tries[0]  # NumPy defers to it
        tries = [(f"__i{name}__", a, b)] * in_place + tries
        if in_place and first in (list, deque):  # a sequence's own operators come last
            tries.sort(key=lambda x: x[0] != reflected)
        for method, *pair in tries:
            if (result := _special(t, method, *pair)) is not NotImplemented:
                return result
        if name not in ("eq", "ne"):
            raise Break(f"the operator {name} on a {first.__name__} and a {second.__name__}")
        return is_same(t, a, b) is (name == "eq")


def _is_numpys(a: Any, b: Any) -> bool:
    if not (is_array(a) or is_array(b)):
        return False
    return all(is_array(x) or is_scalar(x) or type(x) in (list, tuple) for x in (a, b))


def _as_float(t: Context, value: Any, other: Any) -> Any:
    """A changing int as a float, if `other` is an array of floats.

    It then needs no run-time size.
    """
    is_exact = type(value) is Int and is_array(other) and other.dtype.kind == "f"
    return t.tape.apply(float, (value,)) if is_exact and abs(value) < 1 << 53 else value


for _name in (*_ARITHMETIC.split(), *_REFLECTIONS, "divmod"):
    _binary(_name)
for _name in _ARITHMETIC.split():
    _binary(_name, in_place=True)


def scalar_method(t: Context, method: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call a builtin method of a number or a string, or of a subclass such as an `IntEnum`."""
    name = method.__name__
    if not is_scalar(args[0]):
        args = [t.heap.key(x) if _is_enum(x) else x for x in args]
        if not all(is_atom(x) or _is_enum(x) for x in args):
            return _unless_operator(method, args)
        return natively(method, *args, **t.concrete(dict(keywords)))
    if name.startswith("__") and len(args) == 2 and name != "__getitem__":
        if _is_enum(args[1]):
            return natively(method, t.concrete(args[0]), t.heap.key(args[1]))
        if issubclass(method.__objclass__, np.generic) and _refuses_numpy(t, args[1]):
            return NotImplemented
        if not (is_scalar(args[1]) or (method.__objclass__ is np.dtype and is_fixed(args[1]))):
            return _unless_operator(method, args)
    if name == "join":
        args = [args[0], *[t.call(tuple, (x,)) for x in args[1:]]]
    is_text = "format" in name or name in ("__repr__", "__str__")
    return (as_text if is_text else pure)(t, method, args, keywords)


def _unless_operator(method: Any, args: Sequence[Any]) -> Any:
    """NotImplemented for a Python scalar's operator with a foreign operand.

    Anything else breaks.
    """
    name, owner, other = method.__name__.strip("_"), method.__objclass__, args[-1]
    names = _REFLECTIONS if owner in (str, bytes) else _OPERATORS
    is_operator = owner in SIMPLE and len(args) == 2 and (name in names or name[1:] in names)
    if is_operator and not (is_array(other) or isinstance(other, (*SIMPLE,))):
        return NotImplemented
    raise Break(f"{name_of(method)} of a {type(other).__name__}")


@rule(object.__eq__)
def _equal(t: Context, a: Any, b: Any, /) -> Any:
    return is_same(t, a, b) or NotImplemented


@rule(object.__ne__)
def _unequal(t: Context, a: Any, b: Any, /) -> Any:
    equal = _special(t, "__eq__", a, b)
    return equal if equal is NotImplemented else not t.call(bool, (equal,))


@rule(*[vars(object)[f"__{name}__"] for name in ("lt", "le", "gt", "ge")])
def _unordered(t: Context, a: Any, b: Any, /) -> Any:
    return NotImplemented


@rule(operator.is_)
def is_same(t: Context, a: Any, b: Any, /) -> bool:
    """`a is b`.

    Outside values are guarded by type and contents, so this adds a guard on identity.
    """
    if type(a) in _SINGLETONS or type(b) in _SINGLETONS:
        return a is b
    if any(isinstance(x, Array) and x._role is SCALAR and x.dtype == bool for x in (a, b)):
        raise Break("the identity of a NumPy bool", reads=True)
    if t.type_of(a) is not t.type_of(b):
        return False
    (first, a), (second, b) = _identity(t, a), _identity(t, b)
    for name in first if second else ():
        for other in second:
            if name != other and not (is_fixed(a) and is_fixed(b)):
                t.source.refuse_if(f"{name} {'is not' if a is b else 'is'} {other}")
    return a is b


def _identity(t: Context, value: Any) -> tuple[list[str], Any]:
    """The names that the guard has for a value, and the value that the plain function has."""
    heap = t.heap
    if is_number(value):
        return [t.tape.names[value._place]], value._value
    if id(value) in heap.twins:
        path = heap.twins[id(value)][1]
        return [path.name], path.value
    if is_atom(value):
        return [*heap.atoms.get(id(value), ())[:8], t.source.constant(value)], value
    return [heap.path(value).name] if heap.is_outside(value) else [], value


@rule(operator.is_not)
def _is_other(t: Context, a: Any, b: Any, /) -> bool:
    return not is_same(t, a, b)


@rule(id)
def _id(t: Context, value: Any, /) -> Any:
    names, real = _identity(t, value)
    if len(names) != 1:
        raise Break("id()")
    return t.tape.input(t.heap.fetch(f"id({names[0]})", id(real)), id(real))


@rule(bool, operator.truth)
def truth(t: Context, value: Any = False, /) -> bool:
    if is_array(value) or is_scalar(value):
        return pure(t, bool, (value,))  # type: ignore[no-any-return]
    if (result := _special(t, "__bool__", value)) is NotImplemented:
        result = _special(t, "__len__", value)
        return result is NotImplemented or truth(t, _length(result))
    if type(result) is not bool:
        raise Break("a __bool__ that gives no bool")
    return result


def _length(result: Any) -> Any:
    """The result of a `__len__`. Breaks for one that Python would refuse or convert."""
    if type(result) is bool or (type(result) is int and result < 0):
        raise Break(f"a __len__ that gives {result}")
    return result


@rule(operator.not_)
def _not(t: Context, value: Any, /) -> bool:
    return not truth(t, value)


def _unary(function: Callable[..., Any], name: str, gives: type) -> None:
    @rule(function)
    def apply(t: Context, /, *args: Any, **keywords: Any) -> Any:
        value = args[0] if args else None
        if not keywords and SIMPLE.issuperset(map(type, args)):
            return natively(function, *args)
        if function is len and len(args) == 1 and not keywords and is_array(value):
            return on_arrays(t, length, args)
        method = lookup(t, t.type_of(value), name)
        is_special = type(method) is FunctionType or function is len or _is_enum(value)
        if is_array(value) or is_scalar(value) or not is_special:
            return (as_text if gives is str else pure)(t, function, args, keywords)
        result = _special(t, name, *args, *[""] * (function is format and len(args) == 1))
        if keywords or result is NotImplemented or not issubclass(t.type_of(result), gives):
            raise Break(f"{name_of(function)}() of a {t.type_of(value).__name__}")
        if function in (int, float, operator.index) and t.type_of(result) is not gives:
            raise Break(f"a {name} that gives a subclass")  # which Python converts, and warns of
        return _length(result) if function is len else result


_UNARY: dict[type, list[Any]] = {
    object: [operator.neg, operator.pos, operator.invert, operator.abs, abs, round],
    int: [len, int, operator.index, math.floor, math.ceil, math.trunc],
    float: [float],
    str: [str, repr, format, ascii],
}
for _kind, _functions in _UNARY.items():
    for _function in _functions:
        _unary(_function, f"__{_function.__name__}__", _kind)


@rule(pow)
def _power(t: Context, base: Any, exp: Any, mod: Any = None) -> Any:
    return t.call(operator.pow, (base, exp)) if mod is None else pure(t, pow, (base, exp, mod))


@rule(operator.getitem)
def _get_item(t: Context, container: Any, key: Any, /) -> Any:
    if type(container) is tuple and type(key) is int:
        return natively(operator.getitem, container, key)
    if is_array(container):
        return on_arrays(t, operator.getitem, (container, key))
    if id(container) in INDEXERS:
        return index_with(t, t.heap.fix(container), key)
    if type(container) is FlatProxy:
        return on_arrays(t, lambda x, key: x.flat[key], (container.array, key))
    if type(container) is FlagsProxy:
        return read_flag(t, container, natively(flag_name, t.concrete(key)))
    if type(container) in (str, bytes, range) and is_array(key):
        key = t.call(operator.index, (key,))
    if issubclass(type(container), type) and lookup(t, type(container), "__getitem__") is MISSING:
        return aliases.subscript(t, container, key)
    return _required(t, "__getitem__", container, key)


def _required(t: Context, name: str, container: Any, *args: Any) -> Any:
    if (method := lookup(t, kind := t.type_of(container), name)) is MISSING:
        raise Break(f"{name} of a {kind.__name__}")
    return t.call(bound(t, method, container, kind), args)


@rule(operator.setitem)
def _set_item(t: Context, container: Any, key: Any, value: Any, /) -> None:
    if is_array(container):
        on_arrays(t, operator.setitem, (container, key, value))
    elif type(container) is FlatProxy:
        on_arrays(t, lambda x, *rest: x.flat.__setitem__(*rest), (container.array, key, value))
    else:
        _required(t, "__setitem__", container, key, value)


@rule(operator.delitem)
def _delete_item(t: Context, container: Any, key: Any, /) -> None:
    _required(t, "__delitem__", container, key)


@rule(operator.contains)
def _contains(t: Context, container: Any, item: Any, /) -> Any:
    if type(container) in (tuple, frozenset):
        t.effort += len(container) // 8
    if is_array(container) or (is_atom(container) and is_scalar(item)):
        return pure(t, operator.contains, (container, item))
    if lookup(t, t.type_of(container), "__contains__") is MISSING:
        return t.call(polyfills.contains, (container, item))
    if type(container) in SIMPLE:
        raise Break("the operator in")
    return truth(t, _required(t, "__contains__", container, item))


def _refuses_numpy(t: Context, value: Any) -> bool:
    """Whether NumPy leaves an operator to this operand, as it does to a Tensor."""
    kind = type(value)
    return hasattr(kind, "__array_ufunc__") and lookup(t, kind, "__array_ufunc__") is None


def array_method(t: Context, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call a method of an ndarray or a NumPy scalar."""
    if name.strip("_").removeprefix("r").removeprefix("i") in _OPERATORS or name == "__rshift__":
        if _refuses_numpy(t, args[-1]):
            return NotImplemented
    elif name == "__array_namespace__" and not (args[1:] or keywords):
        return np
    elif name not in ARRAY_METHODS:
        require_own_memory(t, args[0], name)
        raise Break(f"ndarray.{name}")
    return on_arrays(t, lambda x, *args, **rest: getattr(x, name)(*args, **rest), args, keywords)
