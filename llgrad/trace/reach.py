"""Everything that a call can read: its arguments, and what the function's code leads to.

The walk follows closures, the globals that code names, items, and the attributes whose names
appear in any code that it has reached. It writes a guard as it goes, which takes the same paths
and so keeps none of the user's objects alive.
"""

import argparse
import enum
import sys
import weakref
from abc import ABC
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from functools import cached_property, partial, partialmethod
from operator import attrgetter
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic, NamedTuple

import numpy as np

from llgrad.engine.cell import Cell
from llgrad.tensor import Function, Tensor
from llgrad.trace.code import is_library, is_unpredictable, names_in, names_in_format
from llgrad.trace.floats import is_stand_in
from llgrad.trace.guard import Source, same

# A call that reaches more values than this is never replayed. Each adds to the cost of a replay.
MAX_VALUES = 50_000
# A captured array is compared at each call. With a larger one, the call is never replayed.
MAX_ARRAY_BYTES = 1 << 20

IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_BY_VALUE = (*IMMUTABLE, frozenset, np.number, np.bool_, np.dtype)
# With one of these, code can use an attribute without naming it.
_LOOKUPS = {"vars", "__dict__", "getattr", "__getattribute__", "attrgetter"}
_REFLECTION = {*_LOOKUPS, "setattr", "asdict", "copy", "deepcopy"}
# A namespace's own `repr` and `==` read all of its attributes, in code that the walk doesn't see.
NAMESPACES = (SimpleNamespace, argparse.Namespace)
_FORMATS = {"__format__", "__repr__", "__str__", "ascii", "format", "format_map", "repr", "str"}
_FORMATS |= {"dumps", "pformat", "substitute"}
_COMPARISONS = {"__eq__", "__ne__", "contains", "count", "eq", "index", "ne", "remove"}
_DATA = (*_BY_VALUE, np.ndarray, list, tuple, dict)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# From Python 3.14, annotations are made by a function that holds everything in its class.
_NOT_OF_INSTANCES = (*_CONSTRUCTORS, "__annotate__", "__annotate_func__")
_TRANSPARENT_BASES = {object, ABC, Generic, Function, *NAMESPACES}
_FIELDS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_MISSING = object()
_UNASSIGNED = CellType()


class _Attributes(NamedTuple):
    """Attributes that are followed once some code names them."""

    waiting: dict[str, Any]
    template: str  # the expression for one, given the expression for its name
    shared: bool = False  # a class's or a module's, and not an instance's
    of_namespace: bool = False


class Reach:
    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        sizes: Container[int] = (),
    ) -> None:
        """`sizes` has the positions of the int arguments that are run-time values."""
        self.source = Source()
        self.cells: dict[Cell, str] = {}  # the variable that holds each
        self.floats: list[str] = []  # the variables that hold the run-time numbers
        self.obstacle: str | None = None  # why no guard is enough
        self.is_incomplete = False
        self.values: list[Any] = []  # all that the walk has met
        self.names: set[str] = set()  # of the attributes that its code may use
        self._seen: dict[int, str] = {}
        self._queue: deque[tuple[str, Any]] = deque()
        self._strings: set[str] = set()  # what `getattr` may build a name from
        self._attributes: list[_Attributes] = []
        self._namespaces = 0  # how many there are to compare, counting a class of them
        self._modules: list[str] = []
        self._instances: list[str] = []
        self._done: set[Any] = set()

        names = self.source.unpack("args", len(args))
        if keywords:
            self.source.refuse_if(f"[*keywords] != {self.source.constant([*keywords])}")
            names += self.source.unpack("keywords.values()", len(keywords))
        else:
            self.source.refuse_if("keywords")
        for at, (name, value) in enumerate(zip(names, (*args, *keywords.values()))):
            if type(value) is float or at in sizes:
                self.source.require_is(f"type({name})", type(value))
                self.floats.append(name)
            else:
                self._queue.append((name, value))
        self._queue.append(("function", function))
        self._walk()

    def holds(self, value: Any) -> bool:
        return id(value) in self._seen

    def variable(self, value: Any) -> str | None:
        return self._seen.get(id(value))

    def matches(self, later: "Reach") -> bool:
        """Whether nothing has been changed between two walks."""
        return len(self.values) == len(later.values) and all(
            a is b or (isinstance(a, (*_BY_VALUE, np.ndarray, set)) and same(a, b))
            for a, b in zip(self.values, later.values)
        )

    def _walk(self) -> None:
        while self._queue:
            while self._queue:
                if len(self.values) > MAX_VALUES:
                    self._give_up()
                    return
                self._visit(*self._queue.popleft())
            self._follow_named_attributes()
        if any(is_unpredictable(module, name) for module in self._modules for name in self.names):
            self.obstacle = "it uses the host's random numbers, clock or files"
        self.source.require_distinct(self._instances)

    def _give_up(self) -> None:
        self.obstacle, self.is_incomplete = "it can reach too many values to check", True

    def _follow(self, expression: str, value: Any) -> None:
        self._queue.append((self.source.let(expression), value))

    def _follow_items(self, expression: str, items: list[Any]) -> None:
        if len(items) > MAX_VALUES:
            self._give_up()
        else:
            self._queue.extend(zip(self.source.unpack(expression, len(items)), items))

    def _follow_named_attributes(self) -> None:
        names = self.names
        compares = self._namespaces > 1 and not names.isdisjoint(_COMPARISONS)
        reads_all = compares or not names.isdisjoint(_FORMATS)
        for waiting, template, shared, of_namespace in self._attributes:
            named = [name for name in waiting if self._is_named(name, waiting[name], shared)]
            for name in list(waiting) if of_namespace and reads_all else named:
                self._follow(template.format(self.source.constant(name)), waiting.pop(name))

    def _is_named(self, name: str, value: Any, shared: bool) -> bool:
        if name.startswith("__") and name.endswith("__"):  # Python itself calls these
            return shared and isinstance(value, FunctionType) and name not in _NOT_OF_INSTANCES
        if name in self.names:
            return True
        if shared:  # following every function too would reach whole programs
            return not _LOOKUPS.isdisjoint(self.names) and (
                isinstance(value, _DATA) or any(part in name for part in self._strings)
            )
        return not _REFLECTION.isdisjoint(self.names)

    def _visit(self, name: str, value: Any) -> None:
        source, kind = self.source, type(value)
        self.values.append(value)
        if issubclass(kind, _BY_VALUE) or is_stand_in(value):
            source.require_same(name, value)
            if kind is str and len(value) > 1:
                self._strings.add(value)
                self.names.update(names_in_format(value))
            return
        if (earlier := self._seen.setdefault(id(value), name)) != name:
            source.refuse_if(f"{name} is not {earlier}")
        elif kind is FunctionType:
            self._visit_function(name, value)
        elif isinstance(value, ModuleType):
            source.require_is(name, value)
            self._visit_module(value)
        elif isinstance(value, type):
            source.require_is(name, value)
            self._namespaces += issubclass(value, NAMESPACES)
            self._visit_class(value)
            self._visit_constructors(value)
        elif kind in (BuiltinFunctionType, MethodWrapperType):
            self._visit_builtin(name, value)
        else:
            source.require_is(f"type({name})", kind)
            self._visit_object(name, value)

    def _visit_function(self, name: str, function: FunctionType) -> None:
        source, scope = self.source, function.__globals__
        source.require_is(f"{name}.__code__", function.__code__)
        if is_library(module := scope.get("__name__")):
            if is_unpredictable(module, function.__name__):
                self.obstacle = f"it calls {function.__name__}"
            if function.__closure__:
                source.refuse_if(f"{name} is not {source.constant(weakref.ref(function))}()")
            if hasattr(function, "__wrapped__"):
                self._follow(f"{name}.__wrapped__", function.__wrapped__)
            return
        names = names_in(function.__code__)
        self.names |= names.attributes | names.strings
        self._strings |= {text for text in names.strings if len(text) > 1}
        for place, cell in enumerate(function.__closure__ or ()):
            if function.__code__.co_freevars[place] == "__class__":  # only `super()` uses it
                continue
            if cell == _UNASSIGNED:
                source.refuse_if(f"{name}.__closure__[{place}] != {source.constant(_UNASSIGNED)}")
            else:
                self._follow(f"{name}.__closure__[{place}].cell_contents", cell.cell_contents)
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(function, field):
                self._follow(f"{name}.{field}", getattr(function, field))
        if vars(function):
            self._add_attributes(name, function)
        if names.globals:
            source.require_is(f"{name}.__globals__", scope)
        for key in names.globals:
            if self._is_new((id(scope), key)):
                self._visit_global(scope, key)
        for key in names.modules:
            for module in (key, key.partition(".")[0]):
                if module in sys.modules:
                    self._visit_module(sys.modules[module])

    def _visit_global(self, scope: dict[str, Any], key: str) -> None:
        table, constant = self.source.constant(scope), self.source.constant(key)
        if key in scope:
            self._follow(f"{table}[{constant}]", scope[key])
        else:
            self.source.refuse_if(f"{constant} in {table}")
            if is_unpredictable("builtins", key):
                self.obstacle = f"it calls {key}"

    def _visit_builtin(self, name: str, function: Any) -> None:
        owner = function.__self__
        if owner is None or isinstance(owner, ModuleType):
            self.source.require_is(name, function)
            if is_unpredictable(function.__module__, function.__name__):
                self.obstacle = f"it calls {function.__name__}"
        else:
            self._follow(f"{name}.__name__", function.__name__)
            self._follow(f"{name}.__self__", owner)

    def _visit_module(self, module: ModuleType) -> None:
        if not self._is_new(module):
            return
        if is_library(module.__name__):
            self._modules.append(module.__name__)
            self._namespaces += module.__name__ in ("types", "argparse")
            if module.__name__ == "llgrad" and "llgrad.nn" in sys.modules:
                self._visit_module(sys.modules["llgrad.nn"])
        else:
            self._add_shared_attributes(vars(module))

    def _visit_class(self, kind: type) -> None:
        if is_unpredictable(kind.__module__):
            self.obstacle = f"it uses a {kind.__name__}"
        if issubclass(kind, Function):
            self.names |= {"forward", "backward"}
        for base in kind.__mro__:
            if not is_library(base.__module__) and self._is_new(base):
                self._add_shared_attributes(vars(base))

    def _visit_constructors(self, kind: type) -> None:
        for base in kind.__mro__:
            for key in () if is_library(base.__module__) else _CONSTRUCTORS:
                if key in vars(base):
                    table, constant = self.source.constant(vars(base)), self.source.constant(key)
                    self._follow(f"{table}[{constant}]", vars(base)[key])

    def _add_shared_attributes(self, attributes: Mapping[str, Any]) -> None:
        table = self.source.constant(attributes)
        self.source.refuse_if(f"len({table}) != {len(attributes)}")
        self.values.append(len(attributes))
        self._attributes.append(_Attributes(dict(attributes), f"{table}[{{}}]", shared=True))

    def _add_attributes(self, name: str, value: Any) -> None:
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            table = self.source.let(f"{name}.__dict__")
            self.source.refuse_if(f"len({table}) != {len(attributes)}")
            self.values.append(len(attributes))
            is_namespace = isinstance(value, NAMESPACES)
            self._namespaces += is_namespace
            self._attributes.append(
                _Attributes(dict(attributes), f"{table}[{{}}]", of_namespace=is_namespace)
            )
        slots = {
            key: getattr(value, key, _MISSING)
            for base in type(value).__mro__
            if not is_library(base.__module__)
            for key, member in vars(base).items()
            if type(member) is MemberDescriptorType
        }
        if slots:
            missing = self.source.constant(_MISSING)
            self._attributes.append(_Attributes(slots, f"getattr({name}, {{}}, {missing})"))

    def _visit_object(self, name: str, value: Any) -> None:
        kind = type(value)
        for field in _FIELDS.get(kind, ()):
            self._follow(f"{name}.{field}", getattr(value, field))
        if kind in _FIELDS:
            return
        if isinstance(value, Tensor):
            self._visit_tensor(name, value)
            if kind is Tensor and not vars(value):
                return
        elif isinstance(value, list | tuple | deque):
            self._follow_items(name, list(value))
        elif isinstance(value, dict | MappingProxyType):
            self._follow_items(name, list(value))
            self._follow_items(f"{name}.values()", list(value.values()))
            if isinstance(value, defaultdict):
                self._follow(f"{name}.default_factory", value.default_factory)
        elif kind is weakref.ref:
            self._follow(f"{name}()", value())
        elif isinstance(value, np.ndarray | set):
            self._compare_contents(name, value)
        else:
            self._visit_instance(name, value)
        self._visit_class(kind)
        self._add_attributes(name, value)

    def _visit_tensor(self, name: str, tensor: Tensor) -> None:
        source, cell = self.source, tensor._cell
        self.values += (cell, tensor._view)
        source.require_is(f"{name}._view", tensor._view)
        if cell in self.cells:
            source.refuse_if(f"{name}._cell is not {self.cells[cell]}")
        else:
            self.cells[cell] = source.let(f"{name}._cell")
            source.require_is(f"{self.cells[cell]}.device", cell.device)

    def _compare_contents(self, name: str, value: Any) -> None:
        if isinstance(value, set):
            comparable = all(isinstance(item, (*_BY_VALUE, enum.Enum)) for item in value)
        else:
            comparable = value.nbytes <= MAX_ARRAY_BYTES and not value.dtype.hasobject
        if comparable:
            self.values.append(copy := value.copy())
            self.source.require_same(name, copy)
        else:
            self.obstacle = f"it uses a {type(value).__name__} that can't be checked for changes"

    def _visit_instance(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind is attrgetter:
            self.names.add("attrgetter")
        opaque = any(
            is_library(base.__module__)
            and base not in _TRANSPARENT_BASES
            and base not in argparse.Namespace.__mro__
            for base in kind.__mro__
        )
        mutable = kind.__hash__ is None or isinstance(value, memoryview)
        if isinstance(value, Iterator) or hasattr(kind, "__array__") or (opaque and mutable):
            self.obstacle = f"it uses a {kind.__name__}, which can't be checked for changes"
        if not opaque and kind is not object:
            self._instances.append(name)
        elif kind.__weakrefoffset__:
            self.source.refuse_if(f"{name} is not {self.source.constant(weakref.ref(value))}()")
        else:
            self.source.require_same(name, value)
        if opaque and callable(value) and hasattr(value, "__wrapped__"):
            self._follow(f"{name}.__wrapped__", value.__wrapped__)

    def _is_new(self, key: Any) -> bool:
        new = key not in self._done
        self._done.add(key)
        return new
