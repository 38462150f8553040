"""Rules for reading attributes, which follow Python's protocol for descriptors."""

from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.frontend.graph.numbers import is_number, plain
from llgrad.frontend.interpreter import primitives
from llgrad.frontend.interpreter.machine import Generator
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break, Raised
from llgrad.frontend.tracer.array_attributes import FlagsProxy, array_attribute, read_flag
from llgrad.frontend.tracer.context import Context, Proxy, natively, rule
from llgrad.frontend.tracer.kinds import (
    BUILTIN_METHODS,
    CACHED,
    DISPATCHER,
    is_atom,
    is_fixed,
    is_mutable,
    package_of,
)
from llgrad.frontend.tracer.library import ENGINE_OBJECTS
from llgrad.numpy.base import Array
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.tensor.modes import mode

_BINDS_AS_A_METHOD = 1 << 17  # a flag of a type
_FIELD = type(vars(namedtuple("Pair", "first"))["first"])
CELL_CONTENTS = vars(CellType)["cell_contents"]
# C types whose attributes are found in the ordinary way, and can be read with no effect.
_ORDINARY = {object, list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict, slice}
_ORDINARY |= {SimpleNamespace, partial, property, staticmethod, classmethod, CellType, np.ufunc}
_ORDINARY |= {FunctionType, BuiltinFunctionType, DISPATCHER, BaseException, np.ndarray}
_ORDINARY |= {bool, int, float, complex, str, bytes, range, *BUILTIN_METHODS}
_HIDDEN = ("__traceback__", "__context__", "__cause__", "__subclasses__", "__weakref__")


def lookup(t: Context, kind: type, name: str, after: type | None = None) -> Any:
    """Find a name along a class's method resolution order, and guard that.

    MISSING if it is absent.
    """
    key, members = (id(kind), name, id(after)), t.heap.members
    if key not in members or name == "training":
        members[key] = _find_member(t, kind, name, after), kind
    return members[key][0]


def _find_member(t: Context, kind: type, name: str, after: type | None) -> Any:
    bases = kind.__mro__
    if kind is Tensor and after is None and _is_own_method(name):
        t.heap.require(kind, name)  # which is quicker than a look at each class
        return getattr(kind, name)
    if is_mutable(kind) and not issubclass(kind, Front) and len(bases) > 2:
        t.heap.require(kind, "__mro__")
    for base in bases[0 if after is None else bases.index(after) + 1 :]:
        # llgrad's mixins get no new attributes, and its modes are guarded as a whole.
        is_mixin = str(base.__module__).startswith("llgrad.tensor") and base is not Tensor
        is_known = (is_mixin and name not in vars(base)) or (base is Tensor and name == "training")
        is_read = is_mutable(base) and not is_known
        found = t.heap.item(base, name) if is_read else vars(base).get(name, MISSING)
        if found is not MISSING:
            return found
    return MISSING


def _is_own_method(name: str) -> bool:
    found = next((vars(x)[name] for x in Tensor.__mro__ if name in vars(x)), None)
    return type(found) is FunctionType and is_fixed(found)


def bound(t: Context, member: Any, instance: Any, owner: type) -> Any:
    """Apply a class member's `__get__`.

    `instance` is MISSING if it is read from the class itself.
    """
    kind, heap = type(member), t.heap
    if kind is classmethod or kind is ClassMethodDescriptorType:
        function = heap.attribute(member, "__func__") if kind is classmethod else member
        return MethodType(function, owner)
    if kind is staticmethod:
        return heap.attribute(member, "__func__")
    if kind in (FunctionType, *BUILTIN_METHODS):
        return member if instance is MISSING else _method(member, instance)
    if kind in (property, _FIELD, MemberDescriptorType, GetSetDescriptorType):
        if instance is MISSING:
            return member
        if kind is property:
            return t.call(heap.attribute(member, "fget"), (instance,))
        return natively(member.__get__, instance) if kind is _FIELD else _slot(t, member, instance)
    if is_atom(member) or is_number(member) or t.is_proxy(member):
        return member
    if (get := lookup(t, t.type_of(member), "__get__")) is MISSING:
        return member
    if kind is CACHED or kind.__flags__ & _BINDS_AS_A_METHOD:
        return member if instance is MISSING else MethodType(member, instance)
    return t.call(get, (member, None if instance is MISSING else instance, owner))


def _method(function: Any, instance: Any) -> Any:
    return partial(function, None) if instance is None else MethodType(function, instance)


def _slot(t: Context, descriptor: Any, instance: Any) -> Any:
    """Read an attribute through a descriptor that is written in C."""
    name, owner = descriptor.__name__, descriptor.__objclass__
    if name == "__class__":
        return t.type_of(instance)
    if issubclass(type(instance), np.ndarray) or t.is_proxy(instance):
        return array_attribute(t, instance, name)
    if (owner, name) == (type, "__dict__") and not issubclass(instance, Front):
        return ClassTable(instance)
    if issubclass(owner, Front) and name != "__dict__":
        return natively(descriptor.__get__, instance)
    is_known = owner in _ORDINARY or is_mutable(owner) or issubclass(owner, BaseException)
    is_known |= owner in (type, MethodType, ModuleType) and (owner, name) != (type, "__dict__")
    if not is_known or name in _HIDDEN or issubclass(type(instance), Proxy | Generator):
        raise Break(f"{owner.__name__}.{name}")
    if (value := t.heap.slot(instance, descriptor)) is MISSING:
        raise _no_attribute(t, instance, name)
    if name in ("__globals__", "__builtins__"):
        t.heap.path(value)
    elif name == "__dict__" and not t.heap.is_outside(value):
        t.owners[id(value)] = instance
    return value


class ClassTable(Proxy):
    """A proxy for a class's `__dict__`."""

    kind = MappingProxyType

    def __init__(self, owner: type) -> None:
        self.owner = owner

    def recipe(self) -> tuple[Any, ...]:
        return vars, self.owner


def _no_attribute(t: Context, instance: Any, name: str) -> Raised:
    kind = t.type_of(instance)
    is_bare = is_mutable(kind) or kind.__module__ == "builtins"  # C's names have their module
    label = kind.__name__ if is_bare else f"{kind.__module__}.{kind.__name__}"
    message = f"{label!r} object has no attribute {name!r}"
    return Raised(AttributeError(message, name=name, obj=instance))


def is_data_descriptor(t: Context, member: Any) -> bool:
    kind = type(member)
    if member is MISSING or kind in (FunctionType, property):
        return kind is property
    return any(lookup(t, t.type_of(member), x) is not MISSING for x in ("__set__", "__delete__"))


def table_of(t: Context, instance: Any) -> Any:
    """An object's `__dict__`, or None."""
    kind = t.type_of(instance)
    if issubclass(kind, ModuleType):
        return t.heap.path(vars(instance)).value
    if not kind.__dictoffset__ or issubclass(kind, type):
        return None
    descriptor = next((vars(x)["__dict__"] for x in kind.__mro__ if "__dict__" in vars(x)), None)
    if descriptor is None:
        return None
    is_ordinary = type(descriptor) in (GetSetDescriptorType, MemberDescriptorType)
    if not is_ordinary or issubclass(type(instance), Proxy):
        raise Break(f"the attributes of a {kind.__name__}")
    table = t.heap.slot(instance, descriptor)
    if not t.heap.is_outside(table):
        t.owners[id(table)] = instance
    return table


@rule(*[kind.__getattribute__ for kind in _ORDINARY])
def _ordinary_attribute(t: Context, instance: Any, name: str) -> Any:
    kind = t.type_of(instance)
    member = lookup(t, kind, name)
    if kind is Tensor and type(member) is FunctionType and not vars(instance):
        return MethodType(member, instance)
    if not is_data_descriptor(t, member):
        table = table_of(t, instance)
        if table is not None and (own := t.heap.item(table, name)) is not MISSING:
            return own
    if member is MISSING:
        raise _no_attribute(t, instance, name)
    return bound(t, member, instance, kind)


@rule(type.__getattribute__)
def _class_attribute(t: Context, kind: type, name: str) -> Any:
    inherited = lookup(t, type(kind), name)
    if not is_data_descriptor(t, inherited) and (own := lookup(t, kind, name)) is not MISSING:
        return bound(t, own, MISSING, kind)
    if inherited is MISSING:
        raise Raised(AttributeError(f"type object {kind.__name__!r} has no attribute {name!r}"))
    return bound(t, inherited, kind, type(kind))


@rule(ModuleType.__getattribute__)
def _module_attribute(t: Context, module: Any, name: str) -> Any:
    table, error = table_of(t, module), None
    hook = table.get("__getattr__")
    if is_lazy := name not in table and type(hook) is FunctionType and _only_imports(hook):
        with t.recorder.paused():
            try:
                getattr(module, name)
            except AttributeError as raised:
                error = raised.with_traceback(None)
    if type(module) is ModuleType and (own := t.heap.item(table, name)) is not MISSING:
        return own
    try:
        return _ordinary_attribute(t, module, name)
    except Raised as raised:
        is_absent = isinstance(raised.error, AttributeError)
        if not is_absent or (hook := t.heap.item(table, "__getattr__")) is MISSING:
            raise
    if is_lazy and error is not None:
        t.heap.fix(hook)
        raise Raised(error)
    return t.call(hook, (name,))


def _only_imports(hook: FunctionType) -> bool:
    """Whether a module's `__getattr__` is NumPy's or llgrad's, which only import lazily."""
    return package_of(hook.__globals__) in ("numpy", "llgrad")


@rule(MethodType.__getattribute__)
def _method_attribute(t: Context, method: Any, name: str) -> Any:
    if name in ("__func__", "__self__", "__class__"):
        return _ordinary_attribute(t, method, name)
    return t.call(getattr, (t.heap.attribute(method, "__func__"), name))


@rule(super.__getattribute__)
def _inherited_attribute(t: Context, proxy: Any, name: str) -> Any:
    if t.heap.is_outside(proxy):
        raise Break("a super object")
    instance, kind = proxy.__self__, proxy.__self_class__
    if (member := lookup(t, kind, name, proxy.__thisclass__)) is MISSING:
        raise Raised(AttributeError(f"'super' object has no attribute {name!r}"))
    return bound(t, member, MISSING if instance is kind else instance, kind)


@rule(super)
def _super(t: Context, kind: Any, instance: Any) -> Any:
    if t.type_of(instance) is not type(instance):
        raise Break("super() of an array")
    return natively(super, kind, instance)


@rule(getattr)
def get(t: Context, value: Any, name: Any, /, *default: Any) -> Any:
    try:
        return _get(t, value, attribute_name(name))
    except Raised as raised:
        if not (default and isinstance(raised.error, AttributeError)):
            raise
    return default[0]


def attribute_name(name: Any) -> str:
    if type(name) is not str:
        raise Break("an attribute's name that is no string")
    return name


def _get(t: Context, value: Any, name: str) -> Any:
    kind = type(value)
    if kind is Tensor:
        return _ordinary_attribute(t, value, name)
    if kind is FlagsProxy:
        return read_flag(t, value, name)
    if value is this_thread and name == "trace":
        return True
    t.uses_settings |= value is mode or name == "training"
    if value is mode or issubclass(kind, (*ENGINE_OBJECTS, np.finfo, np.iinfo)):
        return natively(getattr, value, name)
    if is_number(value) or is_atom(value):
        return _atom_attribute(t, value, name)
    if issubclass(kind, Array) and not t.is_proxy(value) and name in ("base", "flags", "flat"):
        raise Break(f"Array.{name}")
    kind = t.type_of(value)
    find = lookup(t, kind, "__getattribute__")
    try:
        if find is object.__getattribute__ or kind is not type(value):
            return _ordinary_attribute(t, value, name)
        return t.call(find, (value, name))
    except Raised as raised:
        is_absent = isinstance(raised.error, AttributeError)
        if not is_absent or (otherwise := lookup(t, kind, "__getattr__")) is MISSING:
            raise
    return t.call(bound(t, otherwise, value, kind), (name,))


def _atom_attribute(t: Context, value: Any, name: str) -> Any:
    real = value._value if is_number(value) else value
    found = natively(getattr, real, name)
    if type(member := getattr(type(real), name, None)) in BUILTIN_METHODS:
        return _method(member, value)
    if is_number(value) and name in ("real", "imag") and found is not real:
        return getattr(value, name)
    if name in ("real", "dtype", "shape", "ndim", "size", "__class__"):
        return value if found is real else found
    if not (is_atom(found) or is_fixed(found)):
        raise Break(f"{type(real).__name__}.{name}")
    plain(value)
    return found


@rule(hasattr)
def _has(t: Context, value: Any, name: Any, /) -> bool:
    if type(value) is np.ndarray or t.is_proxy(value):
        return hasattr(t.type_of(value), attribute_name(name))
    return get(t, value, name, MISSING) is not MISSING


@rule(vars)
def _vars(t: Context, value: Any, /) -> Any:
    if (table := get(t, value, "__dict__", MISSING)) is MISSING:
        natively(vars, object())  # which raises
    return table


@rule(primitives.load_cell)
def _load_cell(t: Context, cell: Any) -> Any:
    return t.heap.slot(cell, CELL_CONTENTS)
