"""Calls that build graph: NumPy's, on proxies, and llgrad's own, on Tensors and Arrays."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from llgrad.engine.cell import Cell
from llgrad.frontend.graph.caller import unfitness
from llgrad.frontend.graph.numbers import is_number, plain
from llgrad.frontend.graph.sizes import Int
from llgrad.frontend.interpreter.machine import NO_KEYWORDS
from llgrad.frontend.stops import Break, GiveUp
from llgrad.frontend.tracer import constants
from llgrad.frontend.tracer.context import Context, F, natively, rule
from llgrad.frontend.tracer.kinds import DISPATCHER, is_atom, is_fixed, name_of
from llgrad.ir.uop import UOp
from llgrad.numpy import dispatch
from llgrad.numpy.base import READ_ONLY, SCALAR, Array
from llgrad.numpy.host_calls import host_call, leaves, map_leaves
from llgrad.numpy.joining import join_items
from llgrad.numpy.operands import DTYPES, copy_of
from llgrad.numpy.scipy_names import scipy_name
from llgrad.tensor import Function, Tensor
from llgrad.tensor.front import Front
from llgrad.tensor.leaf import Marker

ENGINE_OBJECTS = (UOp, Cell, Marker)  # the code in `llgrad.nn` uses these directly
# A replay compares an ndarray of up to this size with what the trace gave to a Tensor's method.
GUESSED_BYTES = 1 << 20

_CREATORS = """arange array asanyarray asarray ascontiguousarray asfortranarray empty eye full
    identity linspace ones tri zeros"""
# Functions that depend on their arguments alone, though NumPy doesn't dispatch them.
_UNDISPATCHED = """bartlett blackman broadcast_shapes diag_indices dtype finfo hamming hanning iinfo
    indices isdtype issubdtype kaiser promote_types tril_indices triu_indices fft.fftfreq
    fft.rfftfreq asarray_chkfinite base_repr binary_repr fromiter
    lib.array_utils.normalize_axis_index lib.array_utils.normalize_axis_tuple"""
# These are dispatched, but use files, print options or addresses.
_IMPURE = """array2string array_repr array_str may_share_memory save savetxt savez savez_compressed
    shares_memory"""
_ARRAY_ATTRIBUTES = "T mT dtype imag itemsize nbytes ndim real shape size strides"
_ARRAY_METHODS = """all any argmax argmin argpartition argsort astype choose clip compress conj
    conjugate copy cumprod cumsum diagonal dot fill flatten is_integer item max mean min nonzero
    partition prod put ravel repeat reshape round searchsorted sort squeeze std sum swapaxes take
    tobytes tolist trace transpose var view __copy__
    __getitem__ __setitem__ __len__ __neg__ __abs__"""
# These use a tensor's memory or the Python object, which no replay would.
_TENSOR_EFFECTS = """from_numpy from_dlpack manual_seed schedule __array__ __dlpack__ __reduce__
    __array_namespace__ resize setflags tofile dump torch"""


def _named(names: str) -> set[int]:
    return {id(operator.attrgetter(name)(np)) for name in names.split()}


CREATORS, _PURE, _NOT_PURE = _named(_CREATORS), _named(_UNDISPATCHED), _named(_IMPURE)
ARRAY_ATTRIBUTES, ARRAY_METHODS = set(_ARRAY_ATTRIBUTES.split()), set(_ARRAY_METHODS.split())
_NOT_REPLAYED = set(_TENSOR_EFFECTS.split())
INDEXERS = {id(x) for x in (np.r_, np.c_, np.s_, np.index_exp, np.mgrid, np.ogrid)}


def length(array: Any) -> Any:
    """`len`, which would ask a run-time extent for its value."""
    return array.shape[0] if array.ndim else len(array)


_ON_PARTS = (operator.getitem, operator.setitem, getattr, length)  # these cost little for any size


def is_array(value: Any) -> bool:
    return issubclass(type(value), np.ndarray | Array)


def is_numpys(function: Any) -> bool:
    """Whether a callable is NumPy's or SciPy's, and is known to depend only on its arguments."""
    kind = type(function)
    if kind is np.ufunc:
        return function.ntypes != 1 or "O" not in function.types[0]  # not from `frompyfunc`
    if kind is DISPATCHER:
        return id(function) not in _NOT_PURE
    is_scalar_type = kind is type and issubclass(function, np.number | np.bool_)
    is_listed = id(function) in CREATORS or id(function) in _PURE
    return is_scalar_type or is_listed or scipy_name(function) is not None


def numpy_function(function: F) -> F:
    """A decorator that makes the tracer treat one of llgrad's functions as one of NumPy's."""
    _PURE.add(id(function))
    return function


def raises_on_float_errors() -> bool:
    return not {"raise", "call", "log"}.isdisjoint(np.geterr().values())


def lift(t: Context, value: Any) -> Any:
    """The up-to-date proxy for an ndarray. Other values pass through."""
    if issubclass(type(value), np.ndarray):
        if reason := unfitness(value) or (
            id(value) in t.constants and "an array that has no proxy"
        ):
            raise Break(f"it uses {reason}")
        with _building(t, False):
            value = t.recorder.caller.lift(value)
    if type(value) is Array:
        t.recorder.caller.refresh(value._cell)
    return value


class _building:
    """A context that tells the recorder whether NumPy's operations are being built."""

    def __init__(self, t: Context, is_numpy: bool) -> None:
        self._recorder, self._is_numpy = t.recorder, is_numpy

    def __enter__(self) -> None:
        self._previous, self._recorder.is_in_numpy = self._recorder.is_in_numpy, self._is_numpy

    def __exit__(self, *exception: object) -> None:
        self._recorder.is_in_numpy = self._previous
        if not self._previous:
            self._recorder.pace.end_call()


def build(t: Context, function: Any, args: Any, keywords: Any, is_numpy: bool) -> Any:
    """Run one of llgrad's operations.

    If it raises, break, so that the real call gives its own error.
    """
    recorder, writes = t.recorder, t.recorder.writes
    try:
        with _building(t, is_numpy):
            return function(*args, **keywords)
    except Exception as error:
        reason = f"tracing raised {type(error).__name__}: {error}"
        raise Break(reason, error=error) from None
    finally:
        if recorder.writes != writes:
            t.touch()


class _NumpyArguments:
    """The arguments of one call of NumPy, with an Array for each ndarray."""

    def __init__(self, t: Context, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self._t = t
        self.arrays: list[Array] = []
        self.constants: list[Any] = []
        self.has_own_arrays = self.has_numbers = False
        self.args = [t.copy(x, self._leaf) for x in args]
        self.keywords = {name: t.copy(x, self._leaf) for name, x in keywords.items()}
        if self.constants:
            self.args, self.keywords = map_leaves(plain, (self.args, self.keywords))
            self.has_numbers = False
        if not t.uses_numpy and raises_on_float_errors() and not t.recorder.options.needs_graph:
            raise GiveUp("NumPy is set to raise floating-point errors")
        t.uses_numpy = True

    def _leaf(self, value: Any) -> Any:
        if id(value) in self._t.constants:
            self.constants.append(value)
            return value
        if is_array(value):
            array = lift(self._t, value)
            self.arrays.append(array)
            self.has_own_arrays |= not self._t.is_proxy(array)
            return array
        if is_number(value) and (type(value) is not Int or self._t.recorder.extents.admits(value)):
            self.has_numbers = True
            return value
        return self._t.concrete(value)

    def call(self, function: Any, gives_own: bool = False) -> Any:
        t, is_own = self._t, gives_own or self.has_own_arrays
        recorder, writes = t.recorder, t.recorder.writes
        for array in self.constants:
            constants.use(t, array, 1 if function in _ON_PARTS else array.size)
        cells = [array._cell for array in self.arrays if type(array) is Array]
        known = [cell for cell in cells if cell in recorder.folded]
        is_folded = bool(known) and len(known) == len(self.arrays) and not self.has_numbers
        if known and not is_folded:
            recorder.fold(known)
        result = build(t, function, self.args, self.keywords, is_numpy=not is_own)
        if recorder.writes != writes and not is_folded:
            recorder.folded.difference_update(known)
        if is_folded:
            recorder.folded.update(x._cell for x in leaves(result) if type(x) is Array)
        return map_leaves(partial(self._result, is_own), result)

    def _result(self, is_own: bool, value: Any) -> Any:
        t = self._t
        if isinstance(value, Array):
            original = t.recorder.caller.originals.get(id(value))
            is_new = original is None and not any(x is value for x in self.arrays)
            if is_own and is_new and id(value) not in t.heap.paths:
                t.arrays[id(value)], t.recorder.has_tensors = value, True
            return value if original is None else original
        if constants.keep(t, value, bool(self.arrays)):
            return value
        if type(value) is np.ndarray and not self.arrays and not unfitness(value):
            array = copy_of(value, t.recorder.program.device)
            array._role = array._role if value.flags.writeable else READ_ONLY
            t.recorder.folded.add(array._cell)
            return array
        if not (is_atom(value) or is_fixed(value) or is_number(value) or isinstance(value, tuple)):
            raise Break(f"NumPy gives {unfitness(value) or 'an array that shares memory'}")
        return value


def call_numpy(t: Context, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call a function for which `is_numpys` holds."""
    is_creator = id(function) in CREATORS
    is_scalar = type(function) in (np.ufunc, type) and all(is_number(x) or is_atom(x) for x in args)
    if is_scalar and not keywords and any(map(is_number, args)):
        return natively(t.tape.apply, function, args)
    operands = _NumpyArguments(t, args, keywords)
    if operands.has_own_arrays and type(function) not in (np.ufunc, DISPATCHER):
        raise Break(f"{dispatch.name_of(function)} of an Array")
    if type(function) is type and operands.arrays and issubclass(function, np.inexact):
        return operands.call(partial(_cast, function))
    if (is_creator and not operands.constants) or operands.arrays or operands.has_numbers:
        return operands.call(lambda *args, **keywords: dispatch.call(function, args, keywords))
    return operands.call(function)


def _cast(kind: Any, array: Any, /) -> Any:
    if not isinstance(array, Array) or np.dtype(kind) not in DTYPES:
        return dispatch.call(kind, (array,), {})
    cast = array.astype(kind, copy=False)
    return cast if cast.ndim or cast._role is SCALAR else cast[()]


def on_arrays(
    t: Context, function: Any, args: Sequence[Any], keywords: Mapping[str, Any] = NO_KEYWORDS
) -> Any:
    """Call an operator, a builtin or a method, which reaches the Arrays among its arguments."""
    return _NumpyArguments(t, args, keywords).call(function)


def index_with(t: Context, indexer: Any, key: Any) -> Any:
    """`np.r_[key]`, and the like."""
    operands = _NumpyArguments(t, (key,), {})
    if not operands.arrays:
        return _NumpyArguments(t, (t.concrete(key),), {}).call(indexer.__getitem__)
    if indexer is not np.r_ and indexer is not np.c_:
        raise Break("an array in np.s_, np.mgrid or the like")
    name, join = "np.c_" if indexer is np.c_ else "np.r_", partial(join_items, indexer is np.c_)
    return operands.call(
        lambda key: dispatch.attempt(
            name, join, indexer.__getitem__, (key if type(key) is tuple else (key,),), {}
        )
    )


@rule(np.ndarray)
def _uninitialized(t: Context, shape: Any, dtype: Any = float, *, order: Any = "C") -> Any:
    return call_numpy(t, np.empty, (shape, dtype, order), {})


@rule(np.isscalar)
def _is_scalar(t: Context, value: Any) -> Any:
    if t.is_proxy(value):
        return value._role is SCALAR
    return type(value) is not np.ndarray and (is_number(value) or np.isscalar(t.concrete(value)))


def call_llgrad(t: Context, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call one of llgrad's own functions, methods or classes."""
    name = name_of(function).rpartition(".")[2]
    if name in _NOT_REPLAYED:
        raise Break(f"a call of {name}")
    module = getattr(function, "__globals__", {}).get("__name__", "")
    if module.startswith("llgrad.numpy"):
        operands = _NumpyArguments(t, args, keywords)
        if args and t.is_proxy(operands.args[0]) and name in ("asarray", "array", "astype"):
            raise Break(f"llgrad.numpy.{name} of an ndarray")
        return operands.call(function, gives_own=True)

    if function is Tensor and args and (tensor := _as_input(t, *args, **keywords)) is not None:
        return tensor

    def leaf(value: Any) -> Any:
        if issubclass(type(value), np.ndarray) or t.is_proxy(value):
            return contents(t, value, "an ndarray as a tensor's operand", GUESSED_BYTES)
        is_known = issubclass(type(value), (Front, *ENGINE_OBJECTS)) or is_fixed(value)
        if not (is_known or is_number(value)):
            raise Break(f"a call of {name} with a {t.type_of(value).__name__}")
        return value

    t.recorder.has_tensors = True
    args = [x if type(x) is Tensor else t.copy(x, leaf) for x in args]
    keywords = {key: t.copy(x, leaf) for key, x in keywords.items()}
    t.recorder.reading = f"Tensor.{name}" if name[0] != "_" else f"{name.strip('_')}()"
    return build(t, function, args, keywords, is_numpy=False)


def _as_input(t: Context, array: Any, /, *others: Any, **keywords: Any) -> Tensor | None:
    """`Tensor(batch)`, for an ndarray that changes between calls. The guard makes the tensor."""
    recorder, options = t.recorder, t.recorder.options
    is_direct = type(array) is np.ndarray and id(array) in t.heap.paths and not unfitness(array)
    if not is_direct or others or not {"dtype", "device"}.issuperset(keywords):
        return None
    varies = id(array) in recorder.arguments or not options.may_guess
    writes_shared = any(cell.shared for cell in recorder.values)
    if options.needs_graph or recorder.caller.written() or writes_shared or not varies:
        return None
    path, make = t.heap.path(array), partial(Tensor, **t.concrete(keywords))
    with recorder.paused():
        tensor = build(t, make, (array,), {}, is_numpy=False)
    found = t.heap.read(t.source.call(make, path.name), tensor, (path.key, Tensor))
    return build(t, Tensor.clone, (found,), {}, is_numpy=False)  # type: ignore[no-any-return]


def contents(t: Context, array: Any, reason: str, guessed_bytes: int = 0) -> Any:
    """A copy of an ndarray's values. They must be constant, or a guess that each replay checks."""
    if id(array) in t.constants:
        constants.use(t, array, array.size)
        return _copied(array)
    t.recorder.guessed_bytes = guessed_bytes
    try:
        read: Callable[..., Any] = partial(host_call, reason, _copied)
        return build(t, read, ((lift(t, array),),), {"wrap": False}, is_numpy=True)
    finally:
        t.recorder.guessed_bytes = 0


def _copied(host: Any) -> Any:
    return host.copy("K")


@rule(vars(Function)["apply"].__func__)
def _apply(t: Context, kind: Any, /, *args: Any, **keywords: Any) -> Any:
    """`Function.apply`. Its arguments go to the user's `forward`, so they aren't converted."""
    t.recorder.has_tensors = True
    return build(t, vars(Function)["apply"].__func__, (kind, *args), keywords, is_numpy=False)
