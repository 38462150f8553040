"""The tracer, which handles each call that the interpreter makes.

A call applies a rule, enters Python code, builds graph, or else breaks.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
)
from typing import Any

import numpy as np

from llgrad.engine.cell import Cell, this_thread
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.interpreter.bytecode import decode
from llgrad.frontend.interpreter.frames import Frame, bind
from llgrad.frontend.interpreter.machine import MAX_FRAMES, NO_KEYWORDS, Generator
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break, GiveUp, Raised
from llgrad.frontend.tracer import (
    assignments,  # noqa: F401  (it registers its rules)
    builtins,
    callbacks,  # noqa: F401  (it registers its rules)
    containers,
    iterators,
    library,
    operators,
    sparse,
    standard,  # noqa: F401  (it registers its rules)
    transforms,  # noqa: F401  (it registers its rules)
)
from llgrad.frontend.tracer.attributes import bound, lookup
from llgrad.frontend.tracer.context import RULES, Context, natively, rule
from llgrad.frontend.tracer.heap import CONTAINERS, Heap
from llgrad.frontend.tracer.kinds import (
    BUILTIN_METHODS,
    CREATABLE,
    SIMPLE,
    Origin,
    is_atom,
    name_of,
    origin,
    package_of,
    uses_llgrad,
)
from llgrad.frontend.tracer.opaque import call_opaque
from llgrad.ir.uop import GRAD, MAPPED
from llgrad.numpy.base import Array
from llgrad.numpy.host_calls import LOST_GRADIENT, leaves, map_leaves
from llgrad.tensor import Function, Tensor, modes
from llgrad.tensor.front import Front

# A trace may run this many instructions, in about 0.2 s, and more for each operation on an array.
FREE_STEPS, STEPS_PER_OPERATION = 60_000, 300
SAMPLED_STEPS = 1500  # after these, the rest of a loop is estimated. Fewer give up sooner

# The code of the wrapper that `@np.errstate(...)` makes.
_SILENCED = np.errstate()(lambda: None).__code__
# llgrad's methods that handle the user's objects, and so are entered.
_ENTERED = {id(x) for x in (Tensor.sequential, Tensor.train, Function.save_for_backward)}
_ENTERED |= {id(np.fromfunction), id(np.iterable), id(np.mask_indices)}
# These are called as they are, though their module is entered.
_BUILT = {id(modes.needing_mode), id(modes.is_mode_chosen)}
_POLYNOMIALS = {
    f"numpy.polynomial.{name}"
    for name in (
        "polynomial",
        "chebyshev",
        "legendre",
        "hermite",
        "hermite_e",
        "laguerre",
        "polyutils",
    )
}
_OVER_LEAVES = {
    "llgrad.frontend.public",
    *[f"llgrad.frontend.transforms.{x}" for x in ("derivatives", "mapping", "trees")],
}
_SCALARS = (*SIMPLE, slice, np.generic, np.dtype)


def _origin_of(function: FunctionType) -> Origin:
    """Whose code a function is. A layer's method that `spelled` wraps counts as the layer's."""
    source = origin(function.__globals__.get("__name__"))
    is_layers = source is Origin.GRAPH and origin(function.__module__) is Origin.LIBRARY
    return Origin.LIBRARY if is_layers else source


def is_entered(function: FunctionType, home: str, args: Sequence[Any]) -> bool:
    """Whether a trace follows a Python function. `home` is the jitted function's package."""
    scope, source = function.__globals__, _origin_of(function)
    if source is Origin.INSTALLED and package_of(scope) != home:
        return any(issubclass(type(x), Front) and not isinstance(x, Array) for x in args) or (
            uses_llgrad(scope)
        )
    return source in (Origin.USER, Origin.LIBRARY, Origin.INSTALLED) or id(function) in _ENTERED


class Tracer(Context):
    """The interpreter's `Objects` during a trace: it gives each operation its traced meaning."""

    def __init__(self, recorder: Recorder, home: str, heap: Heap | None = None) -> None:
        super().__init__(recorder, heap)
        self._home = home
        # A package's function that was entered only for a transform.
        self._foreign: tuple[Frame, FunctionType] | None = None
        recorder.tracer = self.call
        recorder.turns_left = lambda: max([x.turns_left() for x in self._cursors()], default=0)
        recorder.site = lambda: tuple([(x.code, x.begun) for x in self.machine.frames])

    def enters(self, function: FunctionType, args: Sequence[Any]) -> bool:
        # Numba's `prange`, which gives a range.
        is_range = function.__qualname__ == "prange.__new__"
        return is_range or is_entered(function, self._home, args)

    @property
    def is_over_leaves(self) -> bool:
        """Whether the current loop is a transform's own, over a tree's leaves.

        Those are always unrolled.
        """
        return self.machine.frames[-1].scope.get("__name__") in _OVER_LEAVES

    def repeat(self) -> None:
        """A loop starts another turn. Give up if it runs much Python for little work on arrays."""
        if self.is_over_leaves:
            return
        options, machine = self.recorder.options, self.machine
        operations = self.recorder.pace.operations
        steps = machine.steps + self.effort - STEPS_PER_OPERATION * operations
        if self.will_exceed(FREE_STEPS, steps):
            self.recorder.prefer_routine()
            if not (options.is_strict or options.needs_graph):
                raise GiveUp("it is a long loop with little work on arrays")
        self.recorder.repeat(machine.frames, max([x.to_come() for x in self._cursors()], default=0))

    def will_exceed(self, limit: int, steps: int) -> bool:
        """Whether `steps` are past a limit, or will be by the end of the loop that is repeating."""
        frame = self.machine.frames[-1]
        items = frame.stack[-1] if frame.stack and steps > SAMPLED_STEPS else None
        if steps > limit or type(items) is not iterators.Cursor:
            return steps > limit
        is_for = frame.code.instructions[frame.at + 1].op == "advance"
        is_long = is_for and steps + items.steps_to_come(steps) > limit
        return is_long and not frame.code.may_end_early(frame.at)

    def _cursors(self) -> list[iterators.Cursor]:
        """Those of the open loops."""
        return [x for y in self.machine.frames for x in y.stack if type(x) is iterators.Cursor]

    def call(
        self,
        function: Any,
        args: Sequence[Any],
        keywords: Mapping[str, Any] = NO_KEYWORDS,
        tail: bool = False,
    ) -> Any:
        """Trace a call. With `tail`, a Python function gives its `Frame`, for the machine to run.

        If the call isn't understood, it breaks, or is made at once where the graph must stay whole.
        """
        depth, taken = len(self.machine.frames), self.items_taken
        try:
            if (known := RULES.get(id(function))) is None:
                return self._call(function, args, keywords, tail)
            try:
                return known(self, *args, **keywords)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
            raise Break(f"a call of {name_of(function)} with these arguments")
        except Break as stop:
            if not self.recorder.options.needs_graph or len(self.machine.frames) != depth:
                raise
            if stop.error is not None:
                raise Raised(self._blamed(stop.error)) from None
            reason = stop.reason
        if taken != self.items_taken:  # an iterator has advanced, so the call can't be made again
            raise GiveUp(reason)
        try:
            return call_opaque(self, reason, function, args, keywords)
        except Raised as raised:
            self._blamed(raised.error)
            raise

    def _outermost_foreign(self) -> FunctionType | None:
        """The function of an installed package that the user has called, while it runs."""
        if self._foreign is None or not any(x is self._foreign[0] for x in self.machine.frames):
            return None
        return self._foreign[1]

    def _blamed(self, error: BaseException) -> BaseException:
        """Make a lost gradient's error name the function that the user called, not one
        deep inside."""
        function, frames = self._outermost_foreign(), self.machine.frames
        is_lost = type(error) is RuntimeError and str(error).startswith(LOST_GRADIENT)
        if is_lost and function and origin(frames[-1].scope.get("__name__")) is not Origin.USER:
            name = f"{str(function.__module__).partition('._')[0]}.{function.__name__}"
            error.args = (f"{LOST_GRADIENT} {name}, which llgrad doesn't compile",)
        return error

    def _call(self, function: Any, args: Any, keywords: Mapping[str, Any], tail: bool) -> Any:
        """Trace a call that has no rule, by the callable's type."""
        kind, heap = type(function), self.heap
        if kind is MethodType:
            function, owner = (heap.attribute(function, x) for x in ("__func__", "__self__"))
            return self.call(function, (owner, *args), keywords, tail)
        if kind is FunctionType:
            return self._call_function(function, args, keywords, tail)
        if library.is_numpys(function):
            return library.call_numpy(self, function, args, keywords)
        if kind in BUILTIN_METHODS and args:
            return self._call_builtin_method(function, args, keywords)
        if kind in (BuiltinFunctionType, MethodWrapperType):
            owner, name = (heap.attribute(function, x) for x in ("__self__", "__name__"))
            if type(method := getattr(self.type_of(owner), name, None)) in BUILTIN_METHODS:
                return self.call(method, (owner, *args), keywords)
        elif kind is partial:
            inner, first, named = (
                heap.attribute(function, x) for x in ("func", "args", "keywords")
            )
            return self.call(inner, (*first, *args), {**heap.view(named), **keywords}, tail)
        else:
            method = lookup(self, self.type_of(function), "__call__")
            if id(method) in RULES or not (method is MISSING or type(method) in BUILTIN_METHODS):
                return self.call(bound(self, method, function, kind), args, keywords, tail)
        raise Break(f"a call of {name_of(function)}")

    def _call_function(self, function: Any, args: Any, keywords: Any, tail: bool) -> Any:
        """Trace a call of a Python function: build graph for llgrad's and NumPy's, or else enter
        it."""
        heap, source = self.heap, _origin_of(function)
        if (source is Origin.GRAPH and id(function) not in _ENTERED) or id(function) in _BUILT:
            return library.call_llgrad(self, function, args, keywords)
        if function.__code__ is _SILENCED:
            return self._call_silenced(function, args, keywords)
        is_polynomial = function.__module__ in _POLYNOMIALS
        if library.is_numpys(function) or (is_polynomial and all(map(is_atom, args))):
            return library.call_numpy(self, function, args, keywords)
        if not keywords and (other := sparse.replacement(self, function, args)):
            return self.call(other, args, keywords, tail)
        is_needed = source in (Origin.NUMPY, Origin.INSTALLED) and self._is_transformed(
            args, keywords
        )
        is_polynomial |= source is Origin.NUMPY and function.__qualname__.startswith("poly1d.")
        if not (is_polynomial or is_needed or self.enters(function, args)):
            raise Break(f"a call of {name_of(function)}")
        function = inspect.unwrap(function) if id(function) in _ENTERED else function
        part = partial(_function_part, self, function)
        code = decode(part("__code__"))
        if code is None or (slots := bind(code, args, keywords, part)) is None:
            raise Break(f"a call of {name_of(function)}")
        if code.uses_scope and heap.is_outside(function):
            heap.require(function, "__globals__")
        frame = Frame(code, function.__globals__, slots, [])
        if is_needed and not (self._outermost_foreign() or self.enters(function, args)):
            self._foreign = frame, function
        if len(self.machine.frames) > MAX_FRAMES // 4 and not tail:
            raise GiveUp("it recurses too deeply")
        return frame if tail else self.machine.run_nested(frame)

    def _is_transformed(self, args: Any, keywords: Any) -> bool:
        """Whether an argument has a gradient or a batch axis, which an opaque call would lose."""
        if not (self.recorder.options.needs_graph or this_thread.batch):
            return False
        given = _all_leaves((*args, *keywords.values()))
        return any(isinstance(x, Array) and x.uop.flags & (GRAD | MAPPED) for x in given)

    def _call_silenced(self, function: Any, args: Any, keywords: Any) -> Any:
        """Trace a call of a function that is decorated with `np.errstate`."""
        closure = dict(zip(_SILENCED.co_freevars, function.__closure__))
        state, inner = closure["self"].cell_contents, closure["func"].cell_contents
        options = ("all", "divide", "over", "under", "invalid")
        builtins.error_state(self, **{name: getattr(state, f"_{name}") for name in options})
        return self.call(self.heap.fix(inner), args, keywords)

    def _call_builtin_method(self, method: Any, args: Any, keywords: Mapping[str, Any]) -> Any:
        name, owner, first = method.__name__, method.__objclass__, args[0]
        if not issubclass(self.type_of(first), owner):
            raise Break(f"a call of {name_of(method)}")
        if library.is_array(first):
            return operators.array_method(self, name, args, keywords)
        if owner is MappingProxyType:
            return containers.class_table_method(self, name, *args)
        if type(first) in (iterators.Cursor, Generator) or name in ("__iter__", "__reversed__"):
            return iterators.iterator_method(self, method, *args)
        if issubclass(owner, (tuple, *CONTAINERS, *containers.VIEWS)):
            return containers.call_method(self, method, args, keywords)
        if issubclass(owner, _SCALARS):
            return operators.scalar_method(self, method, args, keywords)
        if owner is np.ufunc and library.is_numpys(first):
            return library.on_arrays(self, getattr(first, name), args[1:], keywords)
        raise Break(f"a call of {name_of(method)}")


def _function_part(t: Context, function: Any, name: str) -> Any:
    found = t.heap.attribute(function, name)
    return t.heap.view(found) if type(found) is dict else found


# Making objects


@rule(type.__call__)
def _construct(t: Context, kind: Any, /, *args: Any, **keywords: Any) -> Any:
    if issubclass(kind, Front | Cell) and origin(kind.__init__.__module__) is not Origin.USER:
        return library.call_llgrad(t, kind, args, keywords)
    if issubclass(kind, BaseException) and kind.__module__ == "builtins":
        return natively(kind, *args, **keywords)
    new = bound(t, lookup(t, kind, "__new__"), MISSING, kind)
    if type(new) is BuiltinFunctionType and id(new) not in RULES:
        if not issubclass(kind, BaseException):
            raise Break(f"a call of {name_of(kind)}")
        instance = natively(new, kind, *args)
    else:
        instance = t.call(new, (kind, *args), keywords)
    if kind in t.type_of(instance).__mro__:
        start = lookup(t, type(instance), "__init__")
        if start is object.__init__:
            if (args or keywords) and new is object.__new__:
                raise Break(f"a call of {name_of(kind)}")
        elif t.call(bound(t, start, instance, kind), args, keywords) is not None:
            raise Break("an __init__ that gives a value")
    return instance


@rule(*[kind.__new__ for kind in CREATABLE])
def _allocate(t: Context, kind: Any, /, *args: Any, **keywords: Any) -> Any:
    base = next(x for x in kind.__mro__ if type(vars(x).get("__new__")) is BuiltinFunctionType)
    if kind is object:
        return t.sentinels.setdefault(id(sentinel := object()), sentinel)
    # If a class has its own `__new__`, `object`'s refuses further arguments.
    is_refused = base is object and (args or keywords) and kind.__new__ is not object.__new__
    if is_refused or base not in CREATABLE or lookup(t, kind, "__del__") is not MISSING:
        raise Break(f"a call of {name_of(kind)}")
    return natively(base.__new__, kind)


@rule(object.__init__)
def _start(t: Context, instance: Any, /) -> None:
    """There is nothing to do."""


@rule(*{kind.__init__ for kind in (Exception, ValueError, KeyError, TypeError, RuntimeError)})
def _start_exception(t: Context, error: Any, /, *args: Any) -> None:
    if t.heap.is_outside(error):
        raise Break("a change to an exception")
    error.args = args


def _all_leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return list(leaves(found))
