"""Operations on Tensors and Arrays in a routine.

An Array follows NumPy's rules, and its results are wrapped again. A Tensor's own method builds
the graph of an array statement, so its dtypes and its errors are its own.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from types import FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np

from llgrad.engine.device import Device
from llgrad.frontend.loops.containers import list_arrays, lists
from llgrad.frontend.loops.core.context import DECLINED, LoopContext
from llgrad.frontend.loops.core.forms import Form, for_each_option, lift
from llgrad.frontend.loops.core.front_inputs import NEEDS_GRADIENT
from llgrad.frontend.loops.core.front_values import (
    FrontArray,
    Species,
    inner,
    is_front,
    marks_of,
    scalar_kind,
)
from llgrad.frontend.loops.core.iteration import Indexed
from llgrad.frontend.loops.core.scalars import ARITHMETIC, COMPARISONS, as_index
from llgrad.frontend.loops.core.values import (
    FRESH,
    PYTHON_DTYPES,
    SOME_VIEW,
    Complex,
    Limit,
    List,
    Mixed,
    NdArray,
    Scalar,
    dtype_of,
    is_complex_number,
    is_ndarray,
    is_real,
    options_of,
)
from llgrad.frontend.loops.numpy import arrays, calls, indexing
from llgrad.frontend.stops import GiveUp
from llgrad.frontend.tracer.attributes import lookup
from llgrad.frontend.tracer.kinds import DISPATCHER, name_of
from llgrad.frontend.tracer.library import ARRAY_METHODS
from llgrad.ir.uop import TRACKED
from llgrad.numpy.base import READ_ONLY, WRITABLE, Array, over
from llgrad.numpy.host_calls import leaves, map_leaves
from llgrad.tensor import Tensor
from llgrad.tensor import view as views

Arguments = Sequence[Any]
Keywords = Mapping[str, Any]

_REFLECTIONS = dict(zip(COMPARISONS, ("gt", "ge", "lt", "le", "eq", "ne")))
# For each operator: its method, and the method of its second operand.
_OPERATORS = {
    id(getattr(operator, own)): (own, f"__{_REFLECTIONS.get(name, 'r' + name)}__")
    for name in (*ARITHMETIC, "matmul", *COMPARISONS)
    for own in (f"__{name}__", f"__i{name}__")
    if hasattr(operator, own)
}
_ON_NUMBERS = {
    id(x) for x in (bool, int, float, complex, operator.truth, operator.not_, operator.index)
}
_ON_NUMBERS |= {id(x) for x in (range, *vars(math).values()) if x not in (math.prod, math.fsum)}
_UNARY = {id(x) for x in (abs, pow, divmod, round, operator.neg, operator.pos, operator.invert)}
# The modules whose methods only build graph, but for those named, and some others that do.
_BUILDERS = """arithmetic casts complexes creation functions indexing linalg losses movement network
    reductions spectra"""
_METHODS = {f"llgrad.tensor.methods.{name}" for name in _BUILDERS.split()}
_EFFECTS, _OTHERS = ("from_numpy", "from_dlpack", "__iter__"), ("clone", "numel", "to", "cpu")
_MAY_COPY = ("reshape", "view", "flatten", "unflatten")
_FILLERS = {"Tensor": 0, "full_like": 1, "full": 2}  # the place of a number that must be known
_JOINS = ("stack", "concatenate", "vstack", "hstack")


def call(t: LoopContext, function: Any, args: Arguments, keywords: Keywords) -> Any:
    """Trace a call on Tensors or Arrays.

    Returns DECLINED if it has none, or just passes them on.
    """
    if function is Tensor:
        return _on_tensors(t, Tensor, args, keywords)
    if type(function) is FunctionType:
        return _call_llgrad(t, function, args, keywords)
    if type(function) in (np.ufunc, DISPATCHER) or function is np.array or function is np.asarray:
        return _call_numpy(t, function, args, keywords)
    if not any(map(is_front, args)):
        return DECLINED
    first, key = args[0], id(function)
    if function is getattr:
        return _attribute(t, *args[:2]) if is_front(first) else DECLINED
    if function is type or getattr(function, "__objclass__", None) is np.ndarray:
        raise Limit(f"{name_of(function)} of a Tensor or an Array")
    if function in (enumerate, zip) and any(type(x) is FrontArray for x in args):
        args = [t.call(iter, (x,)) if type(x) is FrontArray else x for x in args]
        return t.call(function, args, keywords)
    if function in (iter, reversed, len) and type(first) is FrontArray and len(args) == 1:
        return t.call(len, (first.array,)) if function is len else _items(t, function, first)
    if function is operator.setitem and is_ndarray(first):
        is_plain = type(args[2]) is not FrontArray
        return DECLINED if is_plain else t.call(function, (*args[:2], args[2].array))
    is_subscript = function in (operator.getitem, operator.setitem) and is_front(first)
    is_extreme = function in (min, max) and len(args) > 1 and not keywords
    if any(map(_is_tensor, args)):
        if is_subscript:
            return _subscript(t, *args) if _is_tensor(first) else DECLINED
        if key in _ON_NUMBERS:
            as_number = partial(_as_number, t, function)
            return t.call(function, [as_number(x) if _is_tensor(x) else x for x in args], keywords)
        if is_extreme:
            return reduce(lambda *pair: t.call(_min if function is min else _max, pair), args)
        return _operate(t, *_OPERATORS[key], *args) if key in _OPERATORS else DECLINED
    if key in _OPERATORS or key in _ON_NUMBERS or key in _UNARY or is_extreme:
        options = [x for arg in args for x in options_of(arg) if not is_front(x)]
        if not all(is_real(x) or is_complex_number(x) or is_ndarray(x) for x in options) or (
            is_extreme and any(t.type_of(x) not in PYTHON_DTYPES for x in options)
        ):
            raise Limit(f"{name_of(function)} of an Array and another type")
    elif not is_subscript:
        return DECLINED
    return _on_arrays(t, partial(t.call, function), args, keywords, function)


def _is_tensor(value: Any) -> bool:
    return type(value) is FrontArray and value.kind is Tensor


def _min(best: Any, other: Any) -> Any:
    return other if other < best else best


def _max(best: Any, other: Any) -> Any:
    return other if other > best else best


def _read(t: LoopContext, args: Arguments, keywords: Keywords) -> tuple[Any, list[Any]]:
    """Copy the arguments' containers. Returns the copies, and a flat list of their leaves."""
    flat: list[Any] = []
    map_leaves(flat.append, given := t.copy((tuple(args), dict(keywords)), lambda x: x))
    return given, flat


def _attribute(t: LoopContext, value: Any, name: Any) -> Any:
    if name == "device" and type(value) is not Mixed:
        return t.fronts.device and t.fronts.device.name
    if not _is_tensor(value):
        if name in ARRAY_METHODS and hasattr(Array, name):
            return MethodType(getattr(Array, name), value)
        return _on_arrays(t, partial(t.call, getattr), (value, name), {}, getattr)
    if name in ("shape", "ndim", "dtype"):
        return t.call(getattr, (value.array, name))
    if type(member := lookup(t, Tensor, name)) is FunctionType:
        return MethodType(member, value)
    if name not in ("T", "real", "imag", "requires_grad"):
        raise Limit(f"Tensor.{name}")
    return name != "requires_grad" and _on_tensors(t, member.fget, (value,), {})


def _items(t: LoopContext, function: Any, value: FrontArray) -> Indexed:
    _require_no_pair(value)
    count = as_index(t, t.call(len, (value.array,)))
    t.view(value.array)
    place: Any = lambda k: t.integer(k if function is iter else count - 1 - k)
    item = lambda k: t.call(operator.getitem, (value, place(k)))
    kind = GeneratorType if function is iter else reversed
    return Indexed(t, count, item, kind, (function, value))


def _require_no_pair(value: FrontArray) -> None:
    if "_extreme" in dict(value.species.marks):
        raise Limit("it takes apart the result of max or min")


def _call_llgrad(t: LoopContext, function: Any, args: Arguments, keywords: Keywords) -> Any:
    name, scope = function.__name__, str(function.__globals__.get("__name__"))
    if scope == "llgrad.numpy.methods" and args:
        run = lambda args, keywords: t.call(t.call(getattr, (args[0], name)), args[1:], keywords)
        return _on_arrays(t, run, args, keywords, function)
    if scope.startswith("llgrad.numpy"):
        flat, keywords = _read(t, args, keywords)[1], dict(keywords)
        if any(map(is_ndarray, flat)) or any(type(x) is List for x in flat):
            raise Limit(f"llgrad.numpy.{name} of an ndarray or a list that a loop changes")
        device = t.concrete(keywords.pop("device", None))
        if device or not any(map(is_front, flat)):
            t.fronts.place(Device[device or t.recorder.program.device])
        return _on_arrays(t, partial(calls.call, t, function), args, keywords, function)
    module = str(function.__module__)
    if not (scope.startswith("llgrad.tensor") and module.startswith("llgrad.tensor.methods")):
        return DECLINED
    if name in ("stack", "cat") and args and type(args[0]) is List and not (args[1:] or keywords):
        stacked = _stacked(t, args[0], Tensor)
        return stacked if name == "stack" else _on_tensors(t, Tensor.flatten, (stacked, 0, 1), {})
    if len(args) == 1 and _is_tensor(args[0]) and not keywords:
        if name == "item":
            return arrays.call_method(t, name, (args[0].array,), {})
        if name == "realize" or (name == "contiguous" and args[0].array.identity == FRESH):
            return args[0]
    if name == "sequential":
        return DECLINED
    if name in _EFFECTS or not (module in _METHODS or name in _OTHERS):
        raise Limit(f"Tensor.{name}")
    return _on_tensors(t, function, args, keywords)


def _stacked(t: LoopContext, items: List, kind: type) -> FrontArray:
    """The items of a list, along a new first axis."""
    whole = items.type.parts.get(())
    if getattr(whole, "kind", None) is not FrontArray or whole.details.kind is not kind:  # type: ignore[union-attr]
        raise Limit("it joins a list whose length depends on data")
    t.builder.check(t.builder.at_most(1, lists.length(t, items)), "a list is empty")
    fields = lists.fields_of(t, items.type)[0]
    column = list_arrays.column(t, items, items.type.parts[0,], fields[0,])
    return FrontArray(column, whole.details._replace(marks=()))  # type: ignore[union-attr]


# Arrays


def _call_numpy(t: LoopContext, function: Any, args: Arguments, keywords: Keywords) -> Any:
    is_dispatched = type(function) in (np.ufunc, DISPATCHER)
    (given, _), flat = _read(t, args, keywords) if is_dispatched else ((args, None), [*args])
    for part in [part for x in flat if type(x) is List for part in x.type.parts.values()]:
        kinds = [t.lessons.tags[code] for code in part.tags] if type(part) is Form else []
        has_scalars = any(isinstance(x, type) and issubclass(x, Array) for x in kinds)
        if getattr(part, "kind", None) is FrontArray or (has_scalars and is_dispatched):
            if (function is np.stack or not is_dispatched) and len(args) == 1 and not keywords:
                stacked = _stacked(t, args[0], Array)
                return stacked if is_dispatched else stacked.array
            raise Limit(f"np.{function.__name__} of a list of Tensors or Arrays")
    if not is_dispatched or not any(map(is_front, flat)):
        return DECLINED
    # NumPy hands a call to Arrays only if one is among certain arguments.
    name, any_counts = function.__name__, type(function) is np.ufunc or function is np.where
    deciding = leaves(given[:1]) if name in _JOINS else given if any_counts else given[:1]
    if not any(map(is_front, deciding)) or "device" in keywords:
        raise Limit(f"np.{name} with an Array in this place")
    return _on_arrays(t, partial(t.call, function), args, keywords, function)


def _on_arrays(
    t: LoopContext, run: Callable[..., Any], args: Arguments, keywords: Keywords, function: Any
) -> Any:
    """Trace a call on Arrays by way of `run`, which does the same on ndarrays and scalars."""
    given, flat = _read(t, args, keywords)
    if any(map(_is_tensor, flat)):
        raise Limit("it gives a Tensor to NumPy")
    if any(type(x) is Mixed for x in args) and not any(type(x) is FrontArray for x in flat):
        return for_each_option(t, lambda *options: t.call(function, options, keywords), *args)
    device = t.fronts.device
    assert device is not None
    originals = {id(inner(x)): x for x in flat if is_ndarray(inner(x))}

    def unwrap(x: Any) -> Any:
        if type(x) is Mixed:
            return Mixed(x.tag, {code: unwrap(option) for code, option in x.options.items()})
        is_scalar = type(x) is Scalar and is_front(x)
        return Scalar(dtype_of(x.kind).type, x.node) if is_scalar else inner(x)

    def wrap(x: Any) -> Any:
        if type(x) is Mixed:
            return for_each_option(t, wrap, x)
        if is_complex_number(x) and t.type_of(x) is not complex:
            raise Limit("a complex scalar that is an Array")
        if is_real(x) and t.type_of(x) not in PYTHON_DTYPES:
            node = lift(t, x).node
            return Scalar(scalar_kind(node.dtype, device), node)
        if id(x) in originals or type(x) is not NdArray:
            return originals.get(id(x), x)
        plain = [t.array(y).view for y in flat if is_ndarray(y)]
        if x.view and any(view and view.block is x.view.block for view in plain):
            raise Limit("an Array that shares an ndarray's memory")
        return FrontArray(x, Species(Array, device))

    return map_leaves(wrap, run(*map_leaves(unwrap, given)))


# Tensors


def _as_number(t: LoopContext, function: Any, value: FrontArray) -> Any:
    if function in (operator.index, range) and value.array.dtype.kind not in "iu":
        raise Limit("a tensor of floats or bools as an integer")
    number = arrays.call_method(t, "item", (value.array,), {})
    return t.call(float, (number,)) if function in (math.floor, math.ceil) else number


def _operate(t: LoopContext, own: str, reflected: str, a: Any, b: Any) -> Any:
    is_in_place = own[3:-2] in (*ARITHMETIC, "matmul") and own[2] == "i"
    if not _is_tensor(a):
        is_number: Any = lambda x: is_real(x) or is_complex_number(x)
        if not all(is_number(x) or (is_ndarray(x) and not is_in_place) for x in options_of(a)):
            raise Limit("an operator on a Tensor and another type")
        own, a, b = reflected, b, a
    if type(b) is Mixed and a.array.dtype.kind == "f" and "pow" not in own:
        b = t.call(float, (b,))  # an int would give the same dtype
    method = lookup(t, Tensor, own.replace("__imatmul", "__matmul"))
    is_function = type(method) is FunctionType
    if not is_function or (result := t.call(method, (a, b))) is NotImplemented:
        raise Limit("an operator on a Tensor and another type")
    return result


def _subscript(t: LoopContext, tensor: FrontArray, key: Any, *new: Any) -> Any:
    """Read or assign `tensor[key]`. An index that is a 0-d tensor acts as an int, but copies."""
    _require_no_pair(tensor)
    is_position: Any = lambda x: _is_tensor(x) and not x.array.shape and x.array.dtype.kind in "iu"
    items = key if type(key) is tuple else (key,)
    plain = tuple([t.call(operator.index, (x,)) if is_position(x) else x for x in items])
    is_basic = not any(map(is_front, plain))
    if not is_basic or (found := indexing.basic(t, tensor.array, plain)) is None:
        method = Tensor.__setitem__ if new else Tensor.__getitem__
        return _on_tensors(t, method, (tensor, key, *new), {})
    array = NdArray(found[0], is_writable=tensor.array.is_writable, identity=SOME_VIEW)
    part = FrontArray(array, tensor.species._replace(marks=()))
    if not new:
        return _on_tensors(t, Tensor.clone, (part,), {}) if any(map(is_position, items)) else part
    if not (_is_tensor(new[0]) and new[0].array.view == array.view):  # as after `x[key] += y`
        _on_tensors(t, Tensor.assign, (part, *new), {})
    return None


def _on_tensors(t: LoopContext, function: Any, args: Arguments, keywords: Keywords) -> Any:
    (given, flat), name = _read(t, args, keywords), function.__name__
    at = _FILLERS.get(name, len(args))
    if at < len(args) and type(number := args[at]) is Scalar and number.kind in (int, float):
        made = _on_tensors(t, function, [*args[:at], number.kind(), *args[at + 1 :]], keywords)
        if number.kind is float and made.array.dtype.kind != "f":
            raise Limit("a tensor of integers from a float that a loop computes")
        return _on_tensors(t, Tensor.assign, (made, number), {})
    if any(type(x) in (Mixed, List) or (is_front(x) and not _is_tensor(x)) for x in flat):
        raise Limit(f"Tensor.{name} of an Array, or of a value whose type depends on data")
    originals = {id(x.array): x for x in flat if _is_tensor(x)}
    device = (
        t.fronts.device
        if originals
        else Device[t.concrete(keywords.get("device")) or Device.default]
    )
    assert device is not None
    first = args[0].species if args and _is_tensor(args[0]) else Species(Tensor, device)
    marks = []

    def unwrap(x: Any) -> Any:
        """Unwrap a proxy. NumPy's scalars become Python's, as a Tensor's methods treat them."""
        if type(x) is Complex:
            return t.call(complex, (x,))
        is_numpy = is_real(x) and not isinstance(x, np.generic) and function is not Tensor
        if is_numpy and (kind := t.type_of(x)) not in PYTHON_DTYPES:
            return t.call({"b": bool, "f": float}.get(dtype_of(kind).kind, int), (x,))
        return inner(x)

    def run(*args: Any, **keywords: Any) -> Any:
        """Call the Tensor method on Arrays, which is the form that `calls.call` needs."""
        made: dict[int, tuple[Any, Array, Any]] = {}

        def as_tensor(x: Any) -> Any:
            if type(x) is not Array:
                return x
            x._cell.device = device
            tensor = (first if x is args[0] else first._replace(marks=())).over(x._cell, x._view)
            made[id(tensor)] = tensor, x, x._cell.value
            return tensor

        def as_array(x: Any) -> Any:
            if type(x) is not Tensor:
                return x
            if x._cell.value.flags & TRACKED and not t.builder.needs_gradient:
                raise GiveUp(NEEDS_GRADIENT)
            t.fronts.place(x._cell.device)
            marks.append(marks_of(x))
            role = READ_ONLY if x._view is not None and views.overlaps(x._view) else WRITABLE
            return made[id(x)][1] if id(x) in made else over(x._cell, x._view, role)

        positional, named = map_leaves(as_tensor, (args, keywords))
        result = function(*positional, **named)
        if t.recorder.inputs:
            raise GiveUp("it draws random tensors")
        if any(x._role is READ_ONLY and x._cell.value is not old for _, x, old in made.values()):
            raise Limit("a write to a tensor whose elements share memory")
        return map_leaves(as_array, result)

    def wrap(x: Any) -> Any:
        if type(x) is not NdArray:
            return x
        species = Species(Tensor, t.fronts.place(t.fronts.device or device), marks.pop(0))
        return originals.get(id(x), FrontArray(x, species))

    is_product, is_operator = (
        "matmul" in name or name == "dot",
        name[0] == "_" and "item" not in name,
    )
    aligns = calls.align_axes if is_operator or name in ("assign", "where") else None
    aligns = None if name == "__rmatmul__" else calls.align_product if is_product else aligns
    sharing = "" if name in _MAY_COPY else "always"
    args, keywords = map_leaves(unwrap, given)
    return map_leaves(wrap, calls.call(t, run, args, keywords, aligns, sharing))
