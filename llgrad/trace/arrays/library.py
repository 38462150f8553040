"""Stand-ins for the libraries that a NumPy function calls. Outside a trace they do nothing.

NumPy's protocols don't see array creation, so those functions are replaced. Foreign code gets real
ndarrays, and rules out a replay.
"""

import builtins
from collections.abc import Callable
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import this_thread
from llgrad.engine.device import Device
from llgrad.engine.survey import references
from llgrad.numpy.base import SCALAR, Array, fresh
from llgrad.numpy.dispatch import IMPLEMENTATIONS, attempt, call, name_of
from llgrad.numpy.escape import escape, leaves, map_leaves
from llgrad.numpy.hooks import hooks
from llgrad.numpy.joining import join_items
from llgrad.numpy.operands import DTYPES
from llgrad.trace.arrays.numbers import ArrayTape
from llgrad.trace.arrays.plain import Plain, uncovered
from llgrad.trace.arrays.reach import is_pure, module_of, package_of
from llgrad.trace.arrays.recorder import ArrayRecorder, current, untraced
from llgrad.trace.floats import is_stand_in, plain

_CREATORS = """arange array asanyarray asarray ascontiguousarray asfortranarray empty empty_like
    eye full full_like identity linspace meshgrid ones ones_like tri zeros zeros_like"""
# NumPy's protocols don't look into a list, as in `np.max([a, b], axis=0)`.
_REDUCTIONS = "all amax amin any argmax argmin average cumsum max mean min norm prod std sum var"
_NUMPY_WITH_EFFECTS = """fromfile fromregex genfromtxt get_printoptions geterr load loadtxt save
    savetxt savez savez_compressed set_printoptions seterr seterrcall"""
# These take memory or types from their arguments without asking through NumPy's protocols.
_NUMPY_UNFIT = """asmatrix as_strided bmat broadcast frombuffer from_dlpack matrix memmap
    ndenumerate nditer nested_iters recarray require"""
CREATORS, REDUCTIONS = frozenset(_CREATORS.split()), frozenset(_REDUCTIONS.split())
NUMPY_WITH_EFFECTS = frozenset(_NUMPY_WITH_EFFECTS.split())
NUMPY_UNFIT = frozenset(_NUMPY_UNFIT.split())
_DATA = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype)
_ROUTINES = (FunctionType, BuiltinFunctionType, MethodType)
# Objects that do arithmetic or hold items can't be covered by a stand-in that only forwards calls.
_OPERATORS = ("__add__", "__mul__", "__matmul__", "__getitem__", "__iter__", "__enter__", "__eq__")


def give_up(reason: str) -> None:
    if trace := current():
        trace.give_up(reason)


def stand_in(value: Any, is_foreign: bool = False) -> Any:
    """What a traced function gets for a library's module, function or object."""
    if isinstance(value, (*_DATA, np.ufunc)):
        return value
    module, name = module_of(value), getattr(value, "__name__", None)
    if isinstance(value, ModuleType):
        is_watched = package_of(module) in ("numpy", "math", "builtins") or not is_pure(module)
        return _Module(value) if is_watched else value
    if not is_pure(module) or (is_foreign and not isinstance(value, type)):
        return _foreign(value)
    if package_of(module) == "numpy":
        return _of_numpy(value, name)
    if module == "math":
        return _on_tape(value)
    return BUILTINS[name] if name and getattr(builtins, name, None) is value else value


def _of_numpy(value: Any, name: str | None) -> Any:
    if name in NUMPY_UNFIT and not isinstance(value, type):
        return _unfit(value)
    if name in NUMPY_UNFIT or isinstance(value, np.vectorize | np.poly1d):
        give_up(f"it uses np.{name or type(value).__name__}")
    elif type(value).__module__.startswith("numpy.polynomial"):
        give_up(f"it uses a {type(value).__name__}")
    if name in NUMPY_WITH_EFFECTS:
        return Foreign(value)
    if value is np.isscalar:
        return _Function(value, _is_scalar)
    if value is np.r_ or value is np.c_:
        return _Joiner(value)
    if name in REDUCTIONS and value in IMPLEMENTATIONS:
        return _reduction(value)
    return _creator(value) if name in CREATORS else value


def _foreign(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, type):
        if not issubclass(value, BaseException):
            give_up(f"it uses {value.__module__}.{value.__name__}")
        return value
    is_routine = kind in _ROUTINES or hasattr(kind, "__get__")
    has_operators = any(getattr(kind, x, None) is not getattr(object, x, None) for x in _OPERATORS)
    if has_operators and not is_routine:
        give_up(f"it uses a {kind.__name__} that can't be followed")
        return value
    return Foreign(value)


class _Module(ModuleType):
    def __init__(self, real: ModuleType) -> None:
        super().__init__(real.__name__)
        vars(self)["_llgrad_real"] = real

    def __getattr__(self, name: str) -> Any:
        module = self._llgrad_real
        value, is_foreign = getattr(module, name), not is_pure(module.__name__)
        if is_foreign and isinstance(value, _DATA) and (trace := current()):
            trace.settings[module, name] = value
        found = stand_in(value, is_foreign)
        if not is_foreign and (callable(found) or type(found) is _Module):
            vars(self)[name] = found  # a loop looks it up at each step
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        give_up(f"it sets {self.__name__}.{name}")
        setattr(self._llgrad_real, name, uncovered(value))


class Foreign:
    """A function or an object whose code isn't traced."""

    __slots__ = ("_llgrad_real",)

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "_llgrad_real", real)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._llgrad_real)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._llgrad_real, name)
        if callable(value) and not isinstance(value, type):
            return Foreign(value)
        give_up(f"it uses {type(self._llgrad_real).__name__}.{name}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        give_up(f"it sets {type(self._llgrad_real).__name__}.{name}")
        setattr(self._llgrad_real, name, uncovered(value))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        function = self._llgrad_real
        if trace := current():
            name = getattr(function, "__qualname__", type(function).__name__)
            given: list[Any] = []
            map_leaves(given.append, (args, keywords))
            takes_arrays = any(isinstance(x, Array) for x in given)
            if not trace.needs_graph and not all(map(_is_data, given)) and function is not print:
                trace.give_up(f"it passes a function or an object to {name}")
            else:
                trace.commit(f"a call of {name}")
                return _call_foreign(trace, name, function, args, keywords, takes_arrays)
        args, keywords = map_leaves(real, (args, keywords))
        return function(*args, **keywords)


def _is_data(value: Any) -> bool:
    return isinstance(value, (*_DATA, Array, np.ndarray, Foreign, type, range, slice))


def real(value: Any) -> Any:
    """The thing that a stand-in for a library or a number stands for."""
    kind = type(value)
    if kind is Foreign or kind is _Module or issubclass(kind, _Function):
        return value._llgrad_real
    return plain(uncovered(value))


def _call_foreign(
    trace: ArrayRecorder, name: str, function: Any, args: Any, keywords: Any, takes_arrays: bool
) -> Any:
    def run(*args: Any, **keywords: Any) -> Any:
        with untraced():
            return function(*args, **keywords)

    if function is print:  # reading a value to show it loses no gradient
        args = [str(x) for x in args]
    args, keywords = map_leaves(real, (args, keywords))
    if takes_arrays:
        result = escape(f"a call of {name}", run, args, keywords, writes=True, wrap=False)
    else:
        result = run(*args, **keywords)
    if type(result) is np.ndarray and result.dtype in DTYPES:
        return _adopted(result, trace) if references([result]) == [1] else result
    return map_leaves(_foreign_result, result)


def _adopted(array: Any, trace: ArrayRecorder) -> Any:
    """An Array over the memory of an ndarray that nothing else holds."""
    device = trace.device
    if not (array.flags.owndata and array.flags.carray and device.name == Device.CPU):
        return array
    buffer = Buffer(device, DTYPES[array.dtype], array.size, device.borrow(array))
    return fresh(buffer_node(buffer, array.shape), device)


def _foreign_result(value: Any) -> Any:
    if isinstance(value, _DATA) or type(value) is np.ndarray:
        return value
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return Foreign(value)
    give_up(f"it gets a {type(value).__name__} from a library")
    return value


class _Function:
    """A library's function with another way of calling it."""

    def __init__(self, function: Any, replacement: Callable[..., Any]) -> None:
        self._llgrad_real, self._replacement = function, replacement

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._replacement(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llgrad_real, name)

    def __eq__(self, other: object) -> bool:
        return self._llgrad_real is real(other)

    def __hash__(self) -> int:
        return hash(self._llgrad_real)


class _Joiner(_Function):
    """Stands in for `np.r_` or `np.c_`."""

    def __init__(self, joiner: Any) -> None:
        super().__init__(joiner, joiner)

    def __getitem__(self, key: Any) -> Any:
        joiner, items = self._llgrad_real, key if type(key) is tuple else (key,)
        if not _holds_arrays(items):
            return joiner[map_leaves(plain, key)]
        name, join = "np.c_" if joiner is np.c_ else "np.r_", partial(join_items, joiner is np.c_)
        return attempt(name, join, joiner.__getitem__, (items,), {})


def _holds_arrays(items: Any) -> bool:
    return type(items) in (list, tuple) and any(issubclass(type(x), Array) for x in leaves(items))


@cache
def _reduction(function: Any) -> _Function:
    def reduce(*args: Any, **keywords: Any) -> Any:
        if args and _holds_arrays(args[0]):
            return call(function, args, keywords)
        return function(*args, **keywords)

    return _Function(function, reduce)


@cache
def _creator(function: Any) -> _Function:
    def create(*args: Any, **keywords: Any) -> Any:
        # A plain ndarray must keep its identity, a subclass its meaning, and a view its memory.
        is_traced = this_thread.trace and hooks.on_escape
        if not is_traced or (args and isinstance(args[0], np.ndarray | memoryview)):
            return function(*map(plain, args), **keywords)
        return call(function, args, keywords)

    return _Function(function, create)


@cache
def _unfit(function: Any) -> _Function:
    def run(*args: Any, **keywords: Any) -> Any:
        give_up(f"it calls {name_of(function)}")
        return function(*map(real, args), **keywords)

    return _Function(function, run)


@cache
def _on_tape(function: Any) -> _Function:
    """One of `math`'s functions, which a replay calls again for new float arguments."""

    def run(*args: Any, **keywords: Any) -> Any:
        tape = next((x._tape for x in args if is_stand_in(x)), None)
        result = (
            tape.apply(function, args) if isinstance(tape, ArrayTape) and not keywords else None
        )
        return function(*args, **keywords) if result is None else result

    return _Function(function, run)


def type_of(value: Any) -> type:
    """The type that the function would have seen without `jit`."""
    kind = type(value)
    if issubclass(kind, Array):
        return value.dtype.type if value._role is SCALAR else np.ndarray
    return value.__class__ if kind in (Plain, Foreign) or is_stand_in(value) else kind


def _isinstance(value: Any, kinds: Any) -> bool:
    kinds = map_leaves(lambda kind: type if kind is _Type else kind, kinds)
    if issubclass(type(value), Array):
        return issubclass(type_of(value), kinds)
    return isinstance(value, kinds)


def _hasattr(value: Any, name: str) -> bool:
    is_covered = issubclass(type(value), Array) or is_stand_in(value)
    return hasattr(type_of(value) if is_covered else value, name)


def _is_scalar(value: Any) -> bool:
    return value._role is SCALAR if issubclass(type(value), Array) else np.isscalar(value)


class _TypeOfType(type):
    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        return type_of(args[0]) if len(args) == 1 else type(*args, **keywords)


class _Type(type, metaclass=_TypeOfType):
    """Stands in for `type`."""


def _unfit_builtin(name: str) -> Callable[..., Any]:
    def run(*args: Any, **keywords: Any) -> Any:
        give_up(f"it calls {name}")
        return getattr(builtins, name)(*map(real, args), **keywords)

    return run


BUILTINS: dict[str, Any] = {
    **vars(builtins),
    **{name: _unfit_builtin(name) for name in ("open", "input", "id", "breakpoint")},
    "hasattr": _hasattr,
    "isinstance": _isinstance,
    "type": _Type,
    "print": Foreign(print),
}
