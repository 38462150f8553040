"""Values that come into a trace from outside.

Each has a variable in the guard, which is set by the path that the function took to it.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.cell import Cell
from llgrad.engine.specialization import VARIANTS
from llgrad.frontend.graph.numbers import FLOATS
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.source import same
from llgrad.frontend.stops import GiveUp
from llgrad.frontend.tracer.kinds import is_atom, is_fixed
from llgrad.numpy.base import Array
from llgrad.numpy.masked import compact
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.tensor.generator import state_cell

MAX_READS = 50_000  # each adds to the cost of a replay
MAX_SEEN = 10_000  # how many paths' numbers a function remembers
# A longer sequence of atoms is compared as a whole, and none of its numbers can be a run-time one.
SHORT_SEQUENCE = 32

VARIES = object()  # in place of the value of a number that has changed


class ReadPath(NamedTuple):
    """How the trace reached an outside object."""

    name: str  # its variable in the guard
    key: Hashable  # the same in each trace of a function
    value: Any


class Reader:
    """Brings outside values into a trace, and writes the guard for each."""

    def __init__(self, recorder: Recorder) -> None:
        self.source, self.tape, self._options = recorder.source, recorder.tape, recorder.options
        self._recorder = recorder
        self.paths: dict[int, ReadPath] = {}
        self.found: dict[str, Any] = {}  # the value of each variable, in this call
        # The variables that hold each atom, by its id.
        self.atoms: dict[int, list[str]] = defaultdict(list)
        # A *twin* is a local copy that replaces an outside value: a tuple of the items as they were
        # read, or a copy of a tensor's view.
        self.twins: dict[int, tuple[Any, ReadPath]] = {}
        self.cells: dict[Cell, str] = {}
        self.fronts: list[tuple[Front, Cell, Any]] = []  # each with the cell and view that it had
        self.copied: list[tuple[Cell, Cell]] = []  # the cells of each moving view and of its twin
        self._twins_of: dict[int, Any] = {}

    def is_outside(self, value: Any) -> bool:
        return id(value) in self.paths or is_fixed(value)

    def path(self, value: Any) -> ReadPath:
        if id(value) not in self.paths:  # a class, a module, or a module's globals
            self.paths[id(value)] = ReadPath(self.source.constant(value), id(value), value)
        return self.paths[id(value)]

    def root(self, function: Any) -> Any:
        """Read the jitted function itself. It is the same in every call, so it needs no guard."""
        if not is_fixed(function):
            self.paths[id(function)] = ReadPath(
                self.fetch("function", function), "function", function
            )
        return function

    def fix(self, value: Any) -> Any:
        """Guard that an outside value is this very object."""
        if (name := self.path(value).name) != self.source.constant(value):
            self.source.require_is(name, value)
            self.paths[id(value)] = self.path(value)._replace(name=self.source.constant(value))
        return value

    def fetch(self, expression: str, value: Any) -> str:
        """Give a value a variable in the guard, and check nothing about it."""
        name = expression if expression.isidentifier() else self.source.let(expression)
        self.found[name] = value
        if len(self.found) > MAX_READS and not self._options.needs_graph:
            raise GiveUp("it reads too many values to check")
        return name

    def read(self, expression: str, value: Any, key: Hashable, varies: bool = False) -> Any:
        """Guard an outside value, and return it or its proxy.

        `varies` makes a float a run-time one.
        """
        source, kind, name = self.source, type(value), self.fetch(expression, value)
        is_float = kind in FLOATS
        if (is_float and varies) or ((is_float or kind is int) and self.varies(key, value)):
            source.require_is(f"type({name})", kind)
            proxy = self.tape.input(name, value)
            if kind is int:
                self._recorder.extents.note_int(key, value, proxy._place)
            return proxy
        if kind is int:
            self._recorder.extents.note_int(key, value, None)
        if is_atom(value) and not (kind is tuple and _may_vary(value)):
            source.require_same(name, value)
            self.atoms[id(value)].append(name)
            return value
        if id(value) in self._twins_of:
            twin = self._twins_of[id(value)]
            source.refuse_if(f"{name} is not {self.twins[id(twin)][1].name}")
            return twin
        if (known := self.paths.get(id(value))) is not None:
            source.refuse_if(f"{name} is not {known.name}")
        elif is_fixed(value):
            source.require_is(name, value)
        else:
            source.require_is(f"type({name})", kind)
            path = ReadPath(name, key, value)
            if issubclass(kind, tuple):
                return self._read_tuple(path)
            if issubclass(kind, Front):
                return self._read_front(path)
            if kind is np.ndarray:
                self._recorder.extents.note(id(value), key, f"{name}.shape", value.shape)
            self.paths[id(value)] = path
        return value

    def varies(self, key: Hashable, value: Any) -> bool:
        """Whether a number has changed since an earlier trace. Until then it is a constant."""
        if len(seen := self._options.seen) > MAX_SEEN:
            seen.clear()
        if not same(seen.setdefault(key, value), value):
            seen[key] = VARIES
        return seen[key] is VARIES

    def _read_items(self, path: ReadPath, expression: str, items: list[Any]) -> list[Any]:
        if len(items) > SHORT_SEQUENCE and all(map(is_atom, items)):
            self.source.require_same(self.source.let(f"[*{expression}]"), items.copy())
            return items
        names = self.source.unpack(expression, len(items))
        return [self.read(x, y, (path.key, at)) for at, (x, y) in enumerate(zip(names, items))]

    def _iterated(self, path: ReadPath, base: Any) -> str:
        is_exact = type(path.value) is base
        return path.name if is_exact else self.source.call(base.__iter__, path.name)

    def add_twin(self, path: ReadPath, twin: Any) -> Any:
        """Have every later read of the path's value give `twin`."""
        self.twins[id(twin)], self._twins_of[id(path.value)] = (twin, path), twin
        return twin

    def _read_tuple(self, path: ReadPath) -> Any:
        kind, value = type(path.value), path.value
        items = self._read_items(path, self._iterated(path, tuple), [*tuple.__iter__(value)])
        try:
            twin = tuple.__new__(kind, items)
        except TypeError:  # only C code can make this type
            self.paths[id(value)] = path
            return value
        if kind.__dictoffset__:
            table = self.read(f"{path.name}.__dict__", vars(value), (path.key, "__dict__"))
            object.__setattr__(twin, "__dict__", table)
        return self.add_twin(path, twin) if items else twin

    def _read_front(self, path: ReadPath) -> Any:
        name, front, source = path.name, path.value, self.source
        if isinstance(front, Array):
            compact(front)
            source.require_is(f"{name}._role", front._role)
        self._recorder.has_tensors = True
        if type(front) is Tensor and self._is_moving(path):
            # A view such as `data[i : i + 64]` would need a trace for each `i`.
            with self._recorder.paused():
                front = self.add_twin(path, front.clone())
            self.cells.setdefault(path.value._cell, self.fetch(f"{name}._cell", path.value._cell))
            self.copied.append((path.value._cell, front._cell))
            name = self.fetch(f"{name}.clone()", front)
        self.paths[id(front)] = path._replace(value=front)
        self.fronts.append((front, cell := front._cell, front._view))
        source.require_is(f"{name}._view", front._view)
        if cell in self.cells:
            source.refuse_if(f"{name}._cell is not {self.cells[cell]}")
        else:
            self.cells[cell] = self.fetch(f"{name}._cell", cell)
            source.require_is(f"{self.cells[cell]}.device", cell.device)
        with self._recorder.paused():
            shape = front.shape
        self._recorder.extents.note(cell, path.key, f"{self.cells[cell]}.value.shape", shape)
        if front._view is not None:
            self._recorder.extents.keep_exact(cell)
        return front

    def find_gradients(self) -> None:
        """Guard whether each `grad` that was read exists, and name those that do."""
        source, names = self.source, self.cells
        for cell, grad in self._recorder.grads_found.items():
            name = self.fetch(f"{self.cell_name(cell)}.grad", grad)
            if grad is None:
                source.require_is(name, None)
            else:
                source.refuse_if(f"{name} is None or {name} is not {names.setdefault(grad, name)}")

    def cell_name(self, cell: Cell) -> str:
        if cell not in self.cells:
            expression = self.source.call(state_cell, self.source.constant(cell.device))
            if cell is not state_cell(cell.device):  # no path leads to it
                self._recorder.obstacle, expression = "it uses a tensor that can't be found", "None"
            self.cells[cell] = self.fetch(f"({expression})", cell)
        return self.cells[cell]

    def _is_moving(self, path: ReadPath) -> bool:
        """Whether this path has given so many different views that the view is better copied."""
        if path.value._view is None or not self._options.copies_views:
            return False
        views = self._options.seen.setdefault((path.key, Tensor), set())
        if len(views) < VARIANTS:
            views.add(path.value._view)
        return path.value._view not in views


def _may_vary(items: tuple[Any, ...]) -> bool:
    return len(items) <= SHORT_SEQUENCE and any(type(item) in FLOATS for item in items)
