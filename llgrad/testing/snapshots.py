"""Snapshots of every object that some values refer to, which can be compared or restored."""

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.tracer.heap import container_base, slot_value
from llgrad.frontend.tracer.kinds import Origin, is_atom, origin
from llgrad.frontend.transformed import Transformed
from llgrad.numpy.base import Array
from llgrad.tensor import Tensor, no_grad

Parts = Iterator[tuple[str, Any]]

_CELL_CONTENTS = vars(CellType)["cell_contents"]
_IMMUTABLE_PARTS = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    FunctionType: ("__qualname__", "__defaults__", "__kwdefaults__"),
}


class Words(str):
    """A fact that describes an object."""

    __repr__ = str.__str__


class Values(NamedTuple):
    array: np.ndarray[Any, Any]


class Snapshot:
    """The state of some objects at one moment.

    `facts` holds a value for each path to an object. `home` is a package whose objects are
    included. With an `earlier` snapshot, the facts also say which of its objects each one is.
    """

    def __init__(self, roots: dict[str, Any], home: str, earlier: "Snapshot | None" = None) -> None:
        self.facts: dict[str, Any] = {}
        self.home, self._former = home, earlier._reached if earlier else {}
        self._objects: dict[int, tuple[str, Any]] = {}
        self._undo: list[Callable[[], Any]] = []
        self._walk(deque(roots.items()))
        self._reached: dict[int, tuple[str, Any]] = self._objects.copy()
        lost = [x for key, x in self._former.items() if key not in self._objects]
        self._walk(deque([(f"the former {name}", value) for name, value in lost]))
        arrays = [
            x for x in self._objects.values() if isinstance(x[1], np.ndarray | Tensor | Array)
        ]
        for (name, first), (other, second) in combinations(arrays, 2):
            if _share(first, second):
                self.facts[f"that {other} shares memory with {name}"] = True

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _walk(self, pending: deque[tuple[str, Any]]) -> None:
        while pending:
            name, value = pending.popleft()
            while isinstance(value, Transformed):
                value = value.__wrapped__
            if is_atom(value) or type(value) is Values:
                self.facts[name] = value
                continue
            if id(value) in self._objects:
                self.facts[name] = Words(f"the same object as {self._objects[id(value)][0]}")
                continue
            if type(value) not in (tuple, MethodType, slice):  # whose identity means nothing
                self._objects[id(value)] = name, value
            former = f", the former {x[0]}" if (x := self._former.get(id(value))) else ""
            self.facts[name] = Words(f"a {type(value).__qualname__}{former}")
            pending += [(label.replace("$", name, 1), x) for label, x in self._parts(value)]

    def _is_open(self, module: Any) -> bool:
        is_home = str(module).partition(".")[0] == self.home and origin(module) is Origin.INSTALLED
        return is_home or origin(module) is Origin.USER

    def _parts(self, value: Any) -> Parts:
        """The objects that a value holds, each with a label in which `$` stands for the value's own
        name."""
        kind = type(value)
        yield from [(f"$.{name}", getattr(value, name)) for name in _IMMUTABLE_PARTS.get(kind, ())]
        if issubclass(kind, np.ndarray | Tensor | Array):
            yield from self._elements(value)
        elif issubclass(kind, tuple):
            yield from [(f"$[{at}]", x) for at, x in enumerate(tuple.__iter__(value))]
        elif base := bytearray if issubclass(kind, bytearray) else container_base(kind):
            yield from self._items(value, base)
        elif issubclass(kind, BaseException):
            yield "the text of $", str(value)
            yield "$.__cause__", value.__cause__
        elif issubclass(kind, np.random.Generator | np.random.RandomState | random.Random):
            yield from self._random_state(value)
        elif kind is FunctionType:
            yield from self._variables(value)
            yield from self._attributes(value)
        elif kind is CellType:
            yield from self._slot(value, _CELL_CONTENTS, "the value of $")
        elif issubclass(kind, type | ModuleType):
            yield "$.__name__", value.__name__
            if self._is_open(value.__name__ if kind is ModuleType else value.__module__):
                yield from self._namespace(value)
            return
        modules = [base.__module__ for base in kind.__mro__]
        if any(self._is_open(x) or origin(x) is Origin.LIBRARY for x in modules):
            yield "type($)", kind
            yield from self._attributes(value)

    def _elements(self, array: Any) -> Parts:
        values = _values(array)
        yield "the values of $", Values(values)
        if isinstance(array, Tensor):
            grad = array.grad
            yield "$.requires_grad", array.requires_grad
            yield "$.grad", None if grad is None else Values(grad.numpy())
            self._undo.append(
                partial(setattr, array, "grad", None if grad is None else grad.clone())
            )
        elif isinstance(array, np.ndarray):
            yield "$.flags.writeable", array.flags.writeable
        self._undo.append(partial(_refill, array, values))

    def _items(self, container: Any, base: Any) -> Parts:
        items = list(base.__iter__(container))
        yield "len($)", len(items)
        if issubclass(base, dict):
            items = list(base.items(container))
            for at, (key, value) in enumerate(items):
                yield f"list($)[{at}]", key
                yield f"$[{key!r}]" if is_atom(key) else f"list($.values())[{at}]", value
        elif base in (set, frozenset):
            yield "the plain items of $", tuple(sorted([repr(x) for x in items if is_atom(x)]))
        else:
            yield from [(f"$[{at}]", x) for at, x in enumerate(items)]
        if base is not frozenset:
            fill = getattr(base, "extend", None) or base.update
            self._undo.append(lambda: (base.clear(container), fill(container, items)))

    def _random_state(self, generator: Any) -> Parts:
        state: Any
        put: Any
        if isinstance(generator, np.random.Generator):
            state, put = (
                generator.bit_generator.state,
                partial(setattr, generator.bit_generator, "state"),
            )
        elif isinstance(generator, random.Random):
            state, put = generator.getstate(), generator.setstate
        else:
            state, put = generator.get_state(), generator.set_state
        self._undo.append(partial(put, state))
        yield "the state of $", hash(pickle.dumps(state))

    def _variables(self, function: FunctionType) -> Parts:
        scope = function.__globals__
        if self._is_open(scope.get("__name__")):
            yield from self._entries(
                scope, sorted(_names(function.__code__)), "$.__globals__[{!r}]"
            )
        yield from zip(
            [f"$'s {x}" for x in function.__code__.co_freevars], function.__closure__ or ()
        )

    def _entries(self, table: dict[str, Any], names: list[str], label: str) -> Parts:
        found = {name: table[name] for name in names if name in table}
        self._undo.append(
            lambda: ([table.pop(x, None) for x in {*names} - {*found}], table.update(found))
        )
        yield from [(label.format(name), value) for name, value in found.items()]

    def _namespace(self, holder: Any) -> Parts:
        """The attributes of a class or a module."""

        def own() -> dict[str, Any]:
            table = [(k, x) for k, x in vars(holder).items() if not k.startswith(("__annot", "@"))]
            return {k: x for k, x in table if type(x) is FunctionType or not k.startswith("__")}

        def undo() -> None:
            kind = type if isinstance(holder, type) else object
            for name in (now := own()).keys() - found.keys():
                kind.__delattr__(holder, name)
            for name in [name for name, x in found.items() if now.get(name, MISSING) is not x]:
                kind.__setattr__(holder, name, found[name])

        found = own()
        self._undo.append(undo)
        yield from [(f"$.{name}", value) for name, value in found.items()]
        yield "$.__bases__", getattr(holder, "__bases__", ())

    def _attributes(self, instance: Any) -> Parts:
        kind = type(instance)
        for base in [
            base
            for base in kind.__mro__
            if "__slots__" in vars(base) and self._is_open(base.__module__)
        ]:
            for slot in [x for x in vars(base).values() if type(x) is MemberDescriptorType]:
                yield from self._slot(instance, slot, f"$.{slot.__name__}")
        if kind.__dictoffset__:
            found = dict(table := object.__getattribute__(instance, "__dict__"))
            self._undo.append(lambda: (table.clear(), table.update(found)))
            yield "the attributes of $", tuple(found)
            yield from [(f"$.{name}", value) for name, value in found.items()]

    def _slot(self, holder: Any, slot: Any, label: str) -> Parts:
        if (value := slot_value(slot, holder)) is MISSING:
            self._undo.append(lambda: (slot.__set__(holder, None), slot.__delete__(holder)))
        else:
            self._undo.append(partial(slot.__set__, holder, value))
            yield label, value


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names(x) for x in code.co_consts if type(x) is CodeType])


def _values(array: Any) -> Any:
    return array.numpy() if isinstance(array, Tensor) else np.array(array)


def _refill(array: Any, values: Any) -> None:
    if _values(array).tobytes() != values.tobytes():
        with no_grad():
            array.assign(values) if isinstance(array, Tensor) else np.copyto(array, values)


def _share(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.shares_memory(first, second)
    return getattr(first, "_cell", 0) is getattr(second, "_cell", 1)
