"""A copy of all that a function can reach, with stand-ins for ndarrays and libraries.

The function runs in the copy. So other threads never see an Array, and a call that is abandoned
has changed nothing. What the function did change is copied back when it ends.
"""

import builtins
import copy
import enum
import weakref
from abc import ABC, ABCMeta
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial, partialmethod
from operator import is_not
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, Generic, NamedTuple

import numpy as np

from llgrad.numpy.base import Array
from llgrad.trace.arrays.holders import contents, update
from llgrad.trace.arrays.library import BUILTINS, Foreign, give_up, stand_in
from llgrad.trace.arrays.reach import ArrayReach, is_pure, module_of, package_of
from llgrad.trace.arrays.recorder import current
from llgrad.trace.code import is_library, names_in
from llgrad.trace.reach import IMMUTABLE, NAMESPACES
from llgrad.trace.transformed import Transformed

ATOMS = frozenset(IMMUTABLE)
INERT = (*IMMUTABLE, frozenset, np.generic, np.dtype, np.ufunc, enum.Enum)
CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, Counter)
_PLAIN_BASES = (object, ABC, Generic)
_MEMBERS = (FunctionType, property, cached_property, staticmethod, classmethod, partialmethod)
_NATIVE_METHODS = (BuiltinFunctionType, MethodWrapperType)
# With these, code can reach what no walk has seen.
_INTROSPECTION = {"globals", "eval", "exec"}
_STATELESS_PACKAGES = ("typing", "operator", "fractions", "decimal", "dataclasses", "numpy")
_MISSING = object()


class _Pair(NamedTuple):
    original: Any
    twin: Any
    before: dict[Any, Any]  # the twin's contents when it was made


class Change(NamedTuple):
    """What the function has done to the twin of `original`."""

    original: Any
    before: dict[Any, Any]
    now: dict[Any, Any]


class Mirror:
    def __init__(self, reach: ArrayReach, arrays: dict[int, Array]) -> None:
        """`arrays` has the stand-in for each ndarray, by its id."""
        self._reach = reach
        self._twins: dict[int, Any] = dict(arrays)  # by the original's id
        self._originals: dict[int, Any] = {}  # by the twin's
        self._pairs: list[_Pair] = []
        self._builtins = {**BUILTINS, "__import__": partial(_import, weakref.ref(self))}

    # Going in

    def of(self, value: Any) -> Any:
        """The twin of a value. What the function can't reach needs none."""
        kind = type(value)
        if kind in ATOMS or not self._reach.holds(value):
            return value
        return self.reflect(value)

    def reflect(self, value: Any) -> Any:
        if (twin := self._twins.get(id(value), _MISSING)) is _MISSING:
            twin = self._link(value, self._make(value))
        return twin

    def _link(self, original: Any, twin: Any) -> Any:
        self._twins[id(original)] = twin
        self._originals[id(twin)] = original
        return twin

    def _fill(self, original: Any, twin: Any, convert: Callable[[Any], Any] | None = None) -> Any:
        """Give a new twin the twins of the original's contents."""
        self._link(original, twin)
        convert = convert or self.of
        items = {key: convert(value) for key, value in contents(original).items()}
        update(twin, contents(twin), items)
        self._pairs.append(_Pair(original, twin, contents(twin)))
        return twin

    def _make(self, value: Any) -> Any:
        kind, is_own = type(value), self._reach.is_own(module_of(value))
        if issubclass(kind, INERT) or kind is object:
            return value
        if kind in CONTAINERS:
            return self._container(value)
        if kind is tuple or is_named_tuple(value):
            if is_own:
                self.reflect(kind)
            items = [self.of(item) for item in value]
            same = all(new is old for new, old in zip(items, value))
            return value if same else getattr(kind, "_make", tuple)(items)
        if kind is MethodType and not self._reach.is_foreign(module_of(value)):
            return MethodType(self.reflect(value.__func__), self.reflect(value.__self__))
        if kind in _NATIVE_METHODS and type(value.__self__) in (*CONTAINERS, np.ndarray):
            return getattr(self.reflect(value.__self__), value.__name__)
        if kind is partial or kind is partialmethod:
            return kind(self.reflect(value.func), *self.of(value.args), **self.of(value.keywords))
        if kind is property:
            return property(*map(self.reflect, (value.fget, value.fset, value.fdel)))
        if kind is staticmethod or kind is classmethod:
            return kind(self.reflect(value.__func__))
        if kind is cached_property:
            return cached_property(self.reflect(value.func))
        if kind in NAMESPACES:
            return self._fill(value, kind())
        if isinstance(value, Transformed):
            twin = self._link(value, value._blank())
            twin._transform(self.reflect(value.__wrapped__))
            return self._fill(value, twin, self._attribute_of(value))
        if not is_own:
            return self._library(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is ModuleType:
            return self._module(vars(value), value)
        if issubclass(kind, type):
            return self._class(value)
        if (twin_class := self.reflect(kind)) is kind:
            give_up(f"it uses a {kind.__name__}, whose state can't be followed")
            return value
        return self._fill(value, object.__new__(twin_class))

    def _attribute_of(self, wrapper: Any) -> Callable[[Any], Any]:
        return lambda x: self.reflect(x) if x is wrapper.__wrapped__ else self.of(x)

    def _container(self, value: Any) -> Any:
        if isinstance(value, set | dict) and any(self.of(key) is not key for key in value):
            give_up("it uses functions or objects as keys")
        twin = self._fill(value, copy.copy(value))
        if type(value) is defaultdict:
            twin.default_factory = self.of(value.default_factory)
        return twin

    def _library(self, value: Any) -> Any:
        kind, module = type(value), module_of(value)
        if kind is MethodType or (hasattr(value, "__wrapped__") and self._wraps_own(value)):
            return Foreign(value)  # such as a function under `functools.cache`
        if isinstance(value, type | ModuleType) or callable(value) or not is_pure(module):
            if not (kind is weakref.ref or (kind in _NATIVE_METHODS and _has_state(value))):
                return stand_in(value)
        elif package_of(module) in _STATELESS_PACKAGES and not isinstance(value, Iterator):
            return value
        give_up(f"it uses a {kind.__name__}, whose state can't be followed")
        return value

    def _wraps_own(self, value: Any) -> bool:
        return not isinstance(value, type) and not is_library(module_of(value.__wrapped__))

    def _function(self, function: FunctionType) -> FunctionType:
        code, scope = function.__code__, function.__globals__
        if used := _INTROSPECTION.intersection(names_in(code).globals).difference(scope):
            give_up(f"it calls {min(used)}")
        cells = function.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self._twins]
        closure = tuple([self._twins.get(id(x)) or self._link(x, CellType()) for x in cells])
        # The function must exist before its globals are filled, since they may hold it.
        is_new = id(scope) not in self._twins
        twin_scope = self._scope(scope)
        twin = FunctionType(code, twin_scope, function.__name__, None, closure or None)
        self._link(function, twin)
        twin.__qualname__, twin.__module__ = function.__qualname__, function.__module__
        twin.__defaults__ = self.of(function.__defaults__)
        twin.__kwdefaults__ = self.of(function.__kwdefaults__)
        for name, cell in zip(code.co_freevars, cells):
            if any(cell is new for new in new_cells):
                self._fill(
                    cell, self._twins[id(cell)], self.reflect if name == "__class__" else None
                )
        if is_new:
            self._fill_scope(scope)
        return self._fill(function, twin)  # type: ignore[no-any-return]

    def _scope(self, scope: dict[str, Any]) -> dict[str, Any]:
        """The twin of a module's globals, which are those of a module too."""
        if id(scope) not in self._twins:
            module = ModuleType(str(scope.get("__name__")))
            vars(module)["__builtins__"] = self._builtins
            self._twins[-id(scope)] = module
            self._link(scope, vars(module))
        return self._twins[id(scope)]  # type: ignore[no-any-return]

    def _fill_scope(self, scope: dict[str, Any]) -> None:
        twin = self._twins[id(scope)]
        twin.update({key: self.of(x) for key, x in scope.copy().items() if key != "__builtins__"})
        self._pairs.append(_Pair(scope, twin, twin.copy()))

    def _module(self, scope: dict[str, Any], module: ModuleType) -> ModuleType:
        is_new = id(scope) not in self._twins
        self._scope(scope)
        twin = self._link(module, self._twins[-id(scope)])
        if is_new:
            self._fill_scope(scope)
        return twin  # type: ignore[no-any-return]

    def _class(self, kind: type) -> type:
        own = [base for base in kind.__mro__ if base not in _PLAIN_BASES]
        if type(kind) not in (type, ABCMeta) or any(
            not self._reach.is_own(base.__module__)
            or {"__del__", "__init_subclass__", "__new__"} & vars(base).keys()
            for base in own
        ):
            return self._unmirrored(kind)
        bases = tuple([x if x in _PLAIN_BASES else self.reflect(x) for x in kind.__bases__])
        if id(kind) in self._twins:  # a method of a base names it
            return self._twins[id(kind)]  # type: ignore[no-any-return]
        kept = ("__module__", "__slots__", "__orig_bases__", "__doc__")
        members = {key: x for key, x in vars(kind).items() if key in kept}
        twin = type(kind)(kind.__name__, bases, members | {"__qualname__": kind.__qualname__})
        self._fill(kind, twin, lambda x: self.reflect(x) if type(x) in _MEMBERS else self.of(x))
        for name, member in vars(twin).items():
            if type(member) is cached_property:
                member.attrname = name
        return twin

    def _unmirrored(self, kind: type) -> type:
        """A class that can't be copied, such as a named tuple. Its methods see the real world."""
        for base in kind.__mro__:
            if not is_pure(base.__module__) and not self._reach.is_own(base.__module__):
                give_up(f"it uses {kind.__name__}, which derives from {base.__name__}")
            for name, member in vars(base).items() if self._reach.is_own(base.__module__) else ():
                if self._reach.holds(member) and not self._is_self_contained(member):
                    give_up(f"it uses {kind.__name__}.{name}, which can't be followed")
        return kind

    def _is_self_contained(self, member: Any) -> bool:
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if type(function) is not FunctionType:
            return isinstance(member, INERT) or hasattr(member, "__get__")
        if is_library(module_of(function)):
            return True
        names, scope = names_in(function.__code__), function.__globals__
        used = [scope[key] for key in names.globals if key in scope]
        effects = {"random", "print", "open", "load", "loadtxt"} & names.attributes
        return not (
            effects or names.modules or {*function.__code__.co_freevars} - {"__class__"}
        ) and all(
            isinstance(x, (*INERT, type))
            or ((callable(x) or type(x) is ModuleType) and is_pure(module_of(x)))
            for x in used
        )

    # Coming out

    def holds(self, value: Any) -> bool:
        """Whether a value is the twin of something that existed before the call."""
        return id(value) in self._originals

    def original(self, twin: Any) -> Any:
        return self._originals.get(id(twin), twin)

    def changes(self) -> list[Change]:
        found = []
        for original, twin, before in self._pairs:
            now = contents(twin)
            if list(now) != list(before) or any(map(is_not, now.values(), before.values())):
                found.append(Change(original, before, now))
        return found

    def release(self) -> None:
        """Break the twins' cycles, so that the memory that they hold is freed at once."""
        for _, twin, before in self._pairs:
            before.clear()
            if isinstance(twin, dict | list):
                twin.clear()
            elif isinstance(twin, type):
                for name in [key for key, x in vars(twin).items() if isinstance(x, Array)]:
                    delattr(twin, name)
            elif type(twin) is not set:
                update(twin, contents(twin), {})
        self._pairs, self._twins, self._originals = [], {}, {}

    def imported(self, module: Any) -> Any:
        if not self._reach.is_own(module.__name__):
            return stand_in(module)
        if not self._reach.has_walked(module):
            give_up(f"it imports {module.__name__}")
            return module
        return self.reflect(module)


def _import(mirror: "weakref.ref[Mirror]", *args: Any, **keywords: Any) -> Any:
    module, known = builtins.__import__(*args, **keywords), mirror()
    # C code that imports something does so through its caller's builtins, and passes a list.
    is_statement = len(args) == 5 and type(args[3]) is not list
    return known.imported(module) if known and is_statement and current() else module


def is_named_tuple(value: Any) -> bool:
    return issubclass(type(value), tuple) and hasattr(type(value), "_make")


def _has_state(method: Any) -> bool:
    owner = method.__self__
    inert = owner is None or isinstance(owner, (*INERT, ModuleType, type, tuple))
    return not inert and is_pure(module_of(owner))
