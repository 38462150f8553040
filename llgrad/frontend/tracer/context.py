"""What the rules for operations share: the state of one trace, and the table that holds them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, GeneratorType
from typing import Any, TypeVar

import numpy as np

from llgrad.frontend.graph.numbers import is_number, plain
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.interpreter.frames import Frame
from llgrad.frontend.interpreter.machine import NO_KEYWORDS, Generator, Machine
from llgrad.frontend.report import Finding
from llgrad.frontend.source import nans
from llgrad.frontend.stops import Break, Raised
from llgrad.frontend.tracer.heap import Heap, has_identity
from llgrad.frontend.tracer.kinds import SIMPLE, Origin, is_atom, is_fixed, origin
from llgrad.numpy.base import SCALAR, Array

F = TypeVar("F", bound=Callable[..., Any])

# By the id of a function. A rule takes the context, and then the function's own arguments.
RULES: dict[int, Callable[..., Any]] = {}
_ruled: list[Any] = []  # keeps those functions alive, so that their ids aren't reused
_ORDERINGS = ("__lt__", "__le__", "__gt__", "__ge__")


def rule(*functions: Any) -> Callable[[F], F]:
    """A decorator that registers what a trace does in place of calling any of `functions`."""

    def register(implementation: F) -> F:
        _ruled.extend(functions)
        RULES.update({id(function): implementation for function in functions})
        return implementation

    return register


class Proxy:
    """A trace's substitute for an object that C code would make, such as an iterator."""

    kind: type  # the type of the real object
    made: int  # the machine's mark when it was made

    def recipe(self) -> tuple[Any, ...] | None:
        """A function that makes the real one, and its arguments. None if there is no way."""
        return None


class Context(ABC):
    """The state of one trace. Every rule gets it as its first argument, `t`."""

    catches = True

    def __init__(self, recorder: Recorder, heap: Heap | None = None) -> None:
        self.recorder, self.heap = recorder, heap or Heap(recorder)
        self.source, self.tape = recorder.source, recorder.tape
        self.machine = Machine(self, [])
        self.touched = 0  # the machine's mark when a local object last changed
        self.items_taken = 0  # how many items rules have taken from iterators
        self.effort = 0  # the rules' own work, measured in the machine's steps
        self.arrays: dict[int, Array] = {}  # the Arrays that are the user's own, and no proxies
        self.views: dict[int, tuple[Any, Any, Any]] = {}  # a dict's view, its method, the dict
        self.owners: dict[int, Any] = {}  # each local object, by the id of its `__dict__`
        self.sentinels: dict[int, object] = {}  # the results of `object()`
        self.constants: dict[int, Any] = {}  # the real ndarrays that it has made: see constants.py
        self.elements_spent = 0  # how much work NumPy has done on those
        self.settings: Any = None  # llgrad's modes, from before the trace first changed one
        self.is_all_numpy = False  # whether outside Arrays stand for ndarrays, as in `export`
        self.uses_numpy = self.uses_settings = False

    @abstractmethod
    def call(
        self,
        function: Any,
        args: Sequence[Any],
        keywords: Mapping[str, Any] = NO_KEYWORDS,
        tail: bool = False,
    ) -> Any: ...

    @abstractmethod
    def repeat(self) -> None: ...

    @property
    def names_numpy(self) -> bool:
        values = [*self.heap.found.values(), *[x.value for x in self.heap.paths.values()]]
        return any(x is np or str(type(x).__module__).startswith("numpy") for x in values)

    def touch(self) -> None:
        """Record that the current instruction has changed something, and so can't be run again."""
        self.touched = self.machine.mark

    def is_proxy(self, value: Any) -> bool:
        """Whether a value is an Array that stands for an ndarray or a NumPy scalar."""
        if not issubclass(type(value), Array) or id(value) in self.arrays:
            return False
        return self.is_all_numpy or id(value) not in self.heap.paths

    def type_of(self, value: Any) -> type:
        """The type that the plain function would see."""
        kind = type(value)
        if kind in SIMPLE:
            return value.__class__  # type: ignore[no-any-return]
        if self.is_proxy(value):
            return value.dtype.type if value._role is SCALAR else np.ndarray
        if issubclass(kind, Proxy):
            return value.kind  # type: ignore[no-any-return]
        return (
            GeneratorType if kind is Generator else type(value._value) if is_number(value) else kind
        )

    def copy(self, value: Any, leaf: Callable[[Any], Any]) -> Any:
        """Copy nested builtin containers, reading all their items.

        `leaf` converts other objects.
        """
        kind = type(value)
        if kind in SIMPLE:
            return value
        if kind is slice:
            return slice(*self.copy((value.start, value.stop, value.step), leaf))
        if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            items = [x if type(x) in SIMPLE else self.copy(x, leaf) for x in self.heap.view(value)]
            return items if kind is list else tuple.__new__(kind, items)
        if kind is dict:
            return {key: self.copy(x, leaf) for key, x in self.heap.view(value).items()}
        if kind in (set, frozenset) and self.heap.is_outside(value):
            self.heap.view(value)
            return value if self.heap.is_unchanged(value) else leaf(value)
        return value if kind in (set, frozenset) or is_atom(value) else leaf(value)

    def data(self, value: Any) -> Any:
        """A copy that C code can compare without running the user's code. Numbers stay proxies."""

        def leaf(item: Any) -> Any:
            if is_number(item) and nans(item._value):  # a container finds a NaN by identity
                return plain(item)
            if is_number(item) or is_fixed(item):
                return item
            kind = type(item)
            is_ordered = any(type(getattr(kind, x)) is FunctionType for x in _ORDERINGS)
            if is_ordered or not has_identity(kind) or issubclass(kind, Proxy):
                raise Break(f"an operation on a {self.type_of(item).__name__}")
            return self.heap.key(item)

        return self.copy(value, leaf)

    def concrete(self, value: Any) -> Any:
        """A copy that holds only atoms and builtin classes. Its numbers are specialized."""

        def leaf(item: Any) -> Any:
            kind = type(item)
            if is_number(item):
                return plain(item)
            if is_fixed(item) and (kind is type or str(kind.__module__).startswith("numpy")):
                return item
            raise Break(f"an operation on a {self.type_of(item).__name__}")

        return self.copy(value, leaf)


def natively(function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Really call a function, and treat its exception as the program's own.

    The arguments must be such that it raises just what it would in the plain function.
    """
    try:
        return function(*args, **keywords)
    except Exception as error:
        raise Raised(error.with_traceback(None)) from None


def finding_at(frames: list[Frame], reason: str) -> Finding:
    """A reason, with the innermost line of the user's own code."""
    reason = re.sub(r"\ba (?=[aeioAEIO]|ndarray)", "an ", reason)  # before the name of a class
    for frame in reversed(frames):
        if origin(frame.scope.get("__name__")) in (Origin.USER, Origin.INSTALLED):
            return Finding(reason, frame.code.source.co_filename, frame.line)
    return Finding(reason)
