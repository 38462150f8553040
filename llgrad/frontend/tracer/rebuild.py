"""Writes the end of a replay: Python that makes the trace's local objects again, with real values
in place of proxies, and then makes its changes to outside objects."""

import operator
from collections import defaultdict, deque
from enum import Enum
from functools import partial
from types import (
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any

from llgrad.engine.cell import Cell
from llgrad.engine.native import allocator
from llgrad.frontend.graph.numbers import is_number
from llgrad.frontend.graph.sizes import bind_view
from llgrad.frontend.interpreter.bytecode import VERSION, Code
from llgrad.frontend.interpreter.frames import NULL, Frame, Unread
from llgrad.frontend.interpreter.machine import Generator
from llgrad.frontend.interpreter.primitives import MISSING, load_cell
from llgrad.frontend.interpreter.resume import real_generator
from llgrad.frontend.source import listed, nans, variables_in
from llgrad.frontend.stops import GiveUp, StopEarlier
from llgrad.frontend.tracer.constants import outlive
from llgrad.frontend.tracer.context import RULES, Context, Proxy
from llgrad.frontend.tracer.heap import container_base, slot_value
from llgrad.frontend.tracer.kinds import BUILTIN_METHODS, CREATABLE, is_atom, is_fixed, is_mutable
from llgrad.frontend.tracer.modes import set_settings, settings
from llgrad.ir.uop import UOp
from llgrad.numpy.base import Array
from llgrad.numpy.masked import Masked, compact
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.tensor.view import is_fixed as is_fixed_view

_FUNCTION_PARTS = ["__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__"]
_FUNCTION_PARTS += ["__doc__", "__annotate__" if VERSION >= 14 else "__annotations__"]


class Rebuilder:
    """Writes the ending's lines.

    Their inputs are `arrays`, `cells` and the guard's variables in `found`.
    """

    def __init__(self, t: Context) -> None:
        self._t, self._heap, self.source = t, t.heap, t.source.branch()
        self.arrays: dict[str, Array] = {}  # the proxies that it needs as ndarrays, by variable
        self.cells: dict[str, Cell] = {}  # the new cells
        self.exposed: set[Cell] = set()  # the outside cells of which it makes views
        self.found: dict[str, Any] = {}  # the guard's variables that it uses, and their values
        self.result = "None"
        # By id. Holding the value keeps its id from being reused.
        self._names: dict[int, tuple[str, Any]] = {}

    def finish(self, result: Any) -> None:
        t, source = self._t, self.source
        self._heap.find_gradients()
        self._refresh_counters()
        self.result = self.name(result)
        changes = [(method, *map(self.name, args)) for method, *args in self._heap.log]
        for generator in t.machine.generators:
            if generator.needs_closing and id(generator) not in self._names:
                raise StopEarlier(generator.made, "it leaves a generator unfinished")
        source.lines += [source.call(*change) for change in changes]
        if t.settings not in (None, settings()):
            source.lines.append(source.call(set_settings, *map(source.constant, settings())))

    def _refresh_counters(self) -> None:
        """Read again each number that is updated, as by `n += 1`.

        Otherwise another thread's update during the kernels would be lost.
        """
        tape, lines = self._t.tape, dict(self._heap.counters)
        for place, (expression, operands) in tape.steps.items():
            if not lines.keys().isdisjoint(operands):
                lines[place] = expression
        values = {**self._heap.found, **dict(zip(tape.names, tape.values))}
        for place, expression in sorted(lines.items()):
            names = variables_in(expression)
            self.found.update({name: values[name] for name in names})
            self.source.lines.append(f"{tape.names[place]} = {expression}")

    def _guarded(self, name: str, value: Any) -> str:
        if name not in self.source.namespace:
            self.found[name] = value
        return name

    def name(self, value: Any) -> str:
        """An expression for a value.

        A container is named before it is filled, so it may hold itself.
        """
        if id(value) not in self._names:
            self._names.setdefault(id(value), (self._make(value), value))
        return self._names[id(value)][0]

    def _make(self, value: Any) -> str:
        t, heap, source, kind = self._t, self._heap, self.source, type(value)
        if kind is Unread:
            return self._guarded(heap.fetch(value.expression, value.value), value.value)
        if is_number(value):
            return self._guarded(t.tape.names[value._place], value._value)
        if id(value) in heap.twins or id(value) in heap.paths:
            path = heap.twins[id(value)][1] if id(value) in heap.twins else heap.paths[id(value)]
            return self._guarded(path.name, path.value)
        if is_atom(value) and len(names := heap.atoms.get(id(value), [])) == 1 and kind is not bool:
            return self._guarded(names[0], value)
        if id(value) in t.constants:
            outlive(t)
            return source.constant(value)
        if id(value) in t.sentinels:
            return source.let(source.call(object))
        if is_atom(value) and not t.source.nans.issuperset(map(id, nans(value))):
            if kind not in (tuple, frozenset):  # each call computes a NaN that equals no other
                return source.let(f"-(-{source.constant(value)})")
        elif (
            is_atom(value) or is_fixed(value) or issubclass(kind, Enum | Code) or id(value) in RULES
        ):
            return source.constant(value)
        if t.is_proxy(value):
            return self._array(value)
        if issubclass(kind, Cell):
            return self._cell(value)
        if issubclass(kind, UOp):
            return self._movements(value)
        if id(value) in t.owners:
            return source.let(f"{self.name(t.owners[id(value)])}.__dict__")
        if (recipe := self._recipe(value)) is not None:
            return source.let(source.call(recipe[0], *map(self.name, recipe[1:])))
        if issubclass(kind, tuple):
            items = f"({''.join(f'{self.name(item)}, ' for item in value)})"
            if kind is tuple:
                return source.let(items)
            made = source.call(tuple.__new__, source.constant(kind), items)
        else:
            made = self._blank(value)
        name = self._names.setdefault(id(value), (source.let(made), value))[0]
        self._fill(name, value)
        return name

    def _movements(self, view: UOp) -> str:
        tape, source = self._t.tape, self.source
        if not tape.sizes or is_fixed_view(view):
            return source.constant(view)
        # Take the sizes in the guard, since the ending may read a counter again.
        sizes = self._t.source.let(listed(tape.names[place] for place in tape.sizes))
        sizes = self._guarded(sizes, tape.size_values())
        return source.let(source.call(bind_view, source.constant(view), sizes))

    def _array(self, array: Any) -> str:
        if (original := self._t.recorder.caller.originals.get(id(array))) is not None:
            return self.name(original)
        if type(array) is Masked and self._t.recorder.is_worth_counting(array._selection[1].uop):
            compact(array)
        if type(array) is Masked:
            return self.source.let("{}[{}]".format(*map(self.name, array._selection)))
        self.arrays[name := self.source.variable()] = array
        return name

    def _cell(self, cell: Cell) -> str:
        if self._t.recorder.owns(cell):
            if type(cell) is not Cell:
                raise GiveUp("it keeps a tensor that is tied to another")
            self.cells[name := self.source.variable()] = cell
            return name
        self.exposed.add(cell)
        return self._guarded(self._heap.cell_name(cell), cell)

    def _recipe(self, value: Any) -> tuple[Any, ...] | None:
        """A function that makes a value in one step, and its arguments.

        None if it must be filled in.
        """
        kind = type(value)
        if issubclass(kind, Proxy):
            if (recipe := value.recipe()) is None:
                raise StopEarlier(value.made, f"it keeps a {value.kind.__name__}")
            return recipe  # type: ignore[no-any-return]
        if kind is MethodType:
            is_builtin = type(value.__func__) in BUILTIN_METHODS
            return _bound if is_builtin else MethodType, value.__func__, value.__self__
        if kind is Generator:
            return (
                (_finished,)
                if value.is_finished
                else (real_generator, value.frame, value.is_started)
            )
        if kind is Frame:
            self._heap.path(value.scope)
            return (
                _frame,
                value.code,
                value.at,
                value.begun,
                value.scope,
                tuple(value.slots),
                tuple(value.stack),
            )
        if kind is slice:
            return slice, value.start, value.stop, value.step
        if kind is partial and not vars(value):
            return _partial, value.func, value.args, tuple(value.keywords.items())
        if kind in (operator.itemgetter, operator.attrgetter, operator.methodcaller):
            return kind, *value.__reduce__()[1]
        if kind is frozenset:
            return frozenset, tuple(value)
        if id(value) in self._t.views:
            return self._t.views[id(value)][1:]
        return None

    def _blank(self, value: Any) -> str:
        """An expression that makes an empty object of a value's type."""
        source, kind = self.source, type(value)
        if kind in (list, dict):
            return "[]" if kind is list else "{}"
        if kind in (set, CellType):
            return source.call(kind)
        if kind is deque:
            return source.call(deque, "()", source.constant(value.maxlen))
        if kind is FunctionType:
            parts = map(source.constant, (value.__code__, value.__globals__, None, None))
            return source.call(FunctionType, *parts, self.name(value.__closure__))
        base = next(x for x in kind.__mro__ if x in CREATABLE)
        if not is_pythons(kind, base):
            raise GiveUp(f"it returns or keeps a {kind.__name__}")
        if issubclass(kind, Front):
            if issubclass(kind, Tensor) and self._t.recorder.owns(value._cell):
                value._collapse()
            return source.call(allocator(kind))
        return source.call(base.__new__, source.constant(kind))

    def _fill(self, name: str, value: Any) -> None:
        source, kind, lines = self.source, type(value), self.source.lines
        if base := container_base(kind):
            is_dict = issubclass(base, dict)
            items = [self.name(x) for x in base.__iter__(value)]
            if is_dict:
                items = [f"{key}: {self.name(x)}" for key, x in zip(items, base.values(value))]
            if items:
                fill = base.update if is_dict or base is set else base.extend
                lines.append(
                    source.call(fill, name, f"{{{', '.join(items)}}}" if is_dict else listed(items))
                )
        if kind is CellType and (contents := load_cell(value)) is not MISSING:
            self._assign(f"{name}.cell_contents = {self.name(contents)}", contents)
        parts = _FUNCTION_PARTS if kind is FunctionType else ()
        for part in ("default_factory",) if issubclass(kind, defaultdict) else parts:
            lines.append(f"{name}.{part} = {self.name(getattr(value, part))}")
        for slot in slots_of(kind):
            if (item := slot_value(slot, value)) is not MISSING:
                if kind is Tensor:
                    lines.append(f"{name}.{slot.__name__} = {self.name(item)}")
                else:
                    self._assign(source.call(slot.__set__, name, self.name(item)), item)
        table = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
        if table:
            items = [f"{self.name(key)}: {self.name(x)}" for key, x in table.items()]
            own = source.call(object.__getattribute__, name, "'__dict__'")
            lines.append(f"{own}.update({{{', '.join(items)}}})")

    def _assign(self, line: str, item: Any) -> None:
        """Add a line that fills a cell or a slot, which a loop may have left empty."""
        if isinstance(item, Proxy):
            line = f"if {self.name(item)} is not {self.source.constant(NULL)}: {line}"
        self.source.lines.append(line)


def is_pythons(kind: type, base: type) -> bool:
    """Whether all that a class adds to a builtin base is written in Python."""
    return all(is_mutable(x) for x in kind.__mro__ if x not in base.__mro__)


def slots_of(kind: type) -> list[Any]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [x for base in bases for x in vars(base).values() if type(x) is MemberDescriptorType]


def _bound(method: Any, instance: Any) -> Any:
    is_class = isinstance(instance, type) and issubclass(instance, method.__objclass__)
    return getattr(instance, method.__name__) if is_class else method.__get__(instance)


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return partial(function, *args, **dict(keywords))


def _frame(code: Any, at: int, begun: int, scope: Any, slots: Any, stack: Any) -> Frame:
    return Frame(code, scope, [*slots], [*stack], at, begun)


def _finished() -> Any:
    generator = (None for _ in ())
    generator.close()
    return generator
