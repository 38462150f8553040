"""Expressions of types, such as `list[int]`, `Box[T]` and `int | None`. Each is a constant."""

import operator
import typing
from types import GenericAlias, UnionType
from typing import Any, Generic

from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break, Raised
from llgrad.frontend.tracer.attributes import bound, lookup
from llgrad.frontend.tracer.context import Context, natively, rule
from llgrad.frontend.tracer.kinds import BUILTIN_METHODS, is_atom, is_fixed

_OF_GENERICS = vars(Generic)["__class_getitem__"]


def _constant(t: Context, function: Any, /, *args: Any) -> Any:
    def leaf(value: Any) -> Any:
        is_alias = type(value) is GenericAlias or type(value).__module__ == "typing"
        if not (is_fixed(value) or (is_alias and t.heap.is_outside(value))):
            raise Break(f"a {t.type_of(value).__name__} in a type")
        return t.heap.fix(value)

    result = natively(function, *t.copy(args, leaf))
    return result if is_atom(result) else t.heap.fix(result)


def subscript(t: Context, kind: type, key: Any) -> Any:
    """`kind[key]`, for a class whose own class has no `__getitem__`."""
    member = lookup(t, kind, "__class_getitem__")
    if kind is type or member is _OF_GENERICS or type(member) in BUILTIN_METHODS:
        return _constant(t, operator.getitem, kind, key)
    if member is MISSING or member is None:
        raise Break(f"an item of the class {kind.__name__}")
    return t.call(bound(t, member, MISSING, kind), (key,))


def _pure(function: Any) -> None:
    rule(function)(lambda t, *args: _constant(t, function, *args))


_pure(GenericAlias)
for _kind in (type, GenericAlias, UnionType, getattr(typing, "TypeAliasType", type)):
    for _name in {"__getitem__", "__or__", "__ror__"}.intersection(vars(_kind)):
        _pure(vars(_kind)[_name])


@rule(GenericAlias.__getattribute__)
def _part(t: Context, alias: Any, name: str, /) -> Any:
    if name not in ("__origin__", "__args__"):
        raise Break(f"GenericAlias.{name}")
    return t.heap.attribute(alias, name)


@rule(GenericAlias.__call__)
def _construct(t: Context, alias: Any, /, *args: Any, **keywords: Any) -> Any:
    instance = t.call(t.heap.attribute(alias, "__origin__"), args, keywords)
    kind = t.type_of(instance)
    if kind.__dictoffset__ or hasattr(kind, "__orig_class__"):
        try:
            t.call(setattr, (instance, "__orig_class__", alias))
        except Raised as raised:
            if not isinstance(raised.error, AttributeError | TypeError):
                raise
    return instance
