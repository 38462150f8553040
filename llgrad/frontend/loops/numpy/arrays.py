"""Operators, attributes, methods and functions of arrays in a routine."""

import copy
import operator
from collections.abc import Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule
from llgrad.frontend.loops.core.forms import for_each_option, lift
from llgrad.frontend.loops.core.iteration import Flat, as_range
from llgrad.frontend.loops.core.scalars import (
    ARITHMETIC,
    COMPARISONS,
    apply_ufunc,
    as_index,
    is_dynamic,
)
from llgrad.frontend.loops.core.values import (
    PYTHON_DTYPES,
    REAL_DTYPES,
    Complex,
    Limit,
    List,
    Mixed,
    NdArray,
    Scalar,
    Value,
    is_complex_number,
    is_ndarray,
    is_real,
    options_of,
)
from llgrad.frontend.loops.numpy import calls
from llgrad.frontend.stops import Break
from llgrad.frontend.tracer.library import ARRAY_METHODS, CREATORS
from llgrad.ir.dtype import FLOAT64, INT64
from llgrad.ir.index import product
from llgrad.ir.ops import Op
from llgrad.lower.control.assignments import as_leaf
from llgrad.lower.control.routine import is_small
from llgrad.numpy import dispatch
from llgrad.numpy.formulas import FORMULAS
from llgrad.numpy.host_calls import leaves
from llgrad.ops.movement import inverse, iota

_ALWAYS_VIEWS = """asanyarray asarray atleast_1d atleast_2d atleast_3d broadcast_to expand_dims
    flip fliplr flipud imag matrix_transpose moveaxis real rollaxis rot90 sliding_window_view
    squeeze swapaxes transpose split array_split hsplit vsplit dsplit unstack view T mT"""
_SHARING = dict.fromkeys(_ALWAYS_VIEWS.split(), "always")
_SHARING |= dict.fromkeys(("ravel", "ascontiguousarray"), "if flat")
_SHARING["reshape"] = "if possible"
_BROADCASTING = ("where", "clip", "isclose", "allclose", "copyto", "cross", "vdot", "average")
_PRODUCTS = ("dot", "matmul")
_SHAPED = {"zeros": 0, "ones": 0, "empty": 0, "full": 0, "reshape": 1}  # the place of the shape


def _alignment(name: str, is_elementwise: bool = False) -> calls.Alignment | None:
    if name in _PRODUCTS:
        return calls.align_product
    return calls.align_axes if is_elementwise or name in _BROADCASTING else None


def _sharing(name: str, keywords: Mapping[str, Any]) -> str:
    return "" if "copy" in keywords and name == "reshape" else _SHARING.get(name, "")


def _is_operand(value: Any) -> bool:
    is_number = is_real(value) or is_complex_number(value)
    return is_ndarray(value) or is_number or type(value) in (Mixed, List, list, tuple)


def _operator(function: Any, name: str) -> None:
    @loop_rule(function)
    def apply(t: LoopContext, *operands: Any) -> Any:
        if not any(map(is_ndarray, operands)) or not all(map(_is_operand, operands)):
            return DECLINED
        if type(operands[0]) in (list, List) and function.__name__[0] == "i":
            raise Limit("an operator that changes a list")
        return calls.call(t, function, operands, aligns=_alignment(name, True), sharing="always")


for _name in (*ARITHMETIC, "matmul"):
    _operator(getattr(operator, f"__{_name}__"), _name)
    _operator(getattr(operator, f"__i{_name}__"), _name)
for _name in (*COMPARISONS, "neg", "pos", "invert"):
    _operator(getattr(operator, _name), _name)
for _function in (abs, pow, divmod, copy.copy):
    _operator(_function, "")


def call_numpy(
    t: LoopContext, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Call a function for which `is_numpys` holds."""
    name, given = function.__name__, list(leaves((tuple(args), tuple(keywords.values()))))
    has_values = any(isinstance(x, Value) or is_ndarray(x) for x in given)
    if not has_values and id(function) not in CREATORS and all(type(x) is not list for x in args):
        return DECLINED
    is_ufunc = type(function) is np.ufunc
    is_formula = is_ufunc and function in FORMULAS and len(args) == function.nin and not keywords
    if is_formula and all(is_real(x) or type(x) is Mixed for x in args):
        return for_each_option(t, partial(_ufunc_of_options, t, function), *args)
    if type(function) is type:
        is_cast = is_ndarray(args[0])
        return call_method(t, "astype", (*args, function), keywords) if is_cast else DECLINED
    if name in _SHAPED and len(args) > (at := _SHAPED[name]):
        args = [*args[:at], _as_ints(t, args[at]), *args[at + 1 :]]
    run = lambda *args, **keywords: dispatch.call(function, args, keywords)
    has_order = name.startswith("as") and bool(args[2:] or "order" in keywords)
    sharing = "always" if is_ufunc else "" if has_order else _sharing(name, keywords)
    return calls.call(t, run, args, keywords, _alignment(name, is_ufunc), sharing)


def _ufunc_of_options(t: LoopContext, ufunc: np.ufunc, *options: Any) -> Any:
    if not all(map(is_real, options)):
        raise Limit(f"np.{ufunc.__name__} of something other than a number")
    return apply_ufunc(t, ufunc, *[lift(t, x) for x in options])


def _as_ints(t: LoopContext, shape: Any) -> Any:
    if type(shape) in (tuple, list):
        return tuple([_as_ints(t, extent) for extent in t.heap.view(shape)])
    return t.integer(as_index(t, shape)) if is_dynamic(shape) else shape


@loop_rule(np.empty, np.ndarray)
def _empty(t: LoopContext, shape: Any, dtype: Any = float, *others: Any, **options: Any) -> Any:
    """`np.empty`. A small array is filled with zeros, so that it may stay in registers."""
    if others or options:
        return DECLINED
    array = call_numpy(t, np.zeros, (shape, dtype), {})
    return _unfilled(t, array)


@loop_rule(np.empty_like)
def _empty_like(t: LoopContext, *args: Any, **keywords: Any) -> Any:
    return _unfilled(t, t.call(np.zeros_like, args, keywords))


def _unfilled(t: LoopContext, array: Any) -> Any:
    is_pending = type(array) is NdArray and array.node is not None
    if is_pending and not is_small(product(array.shape) * array.dtype.itemsize):
        view = t.builder.allocate(array.dtype, array.node.shape)
        array.view, array.node = view.permuted(inverse(array.order or range(len(view.shape)))), None
    return array


@loop_rule(np.arange)
def _arange(t: LoopContext, *args: Any, dtype: Any = None, **others: Any) -> Any:
    numbers = [lift(t, x) for arg in args for x in options_of(arg) if is_real(x)]
    is_known = all(x.node.op is Op.CONST for x in numbers)
    are_ints = len(numbers) >= len(args) and all(x.node.dtype == INT64 for x in numbers)
    if others or is_known or not are_ints:
        return DECLINED
    indexed = as_range(t, *args)
    first, step = (as_leaf(t.builder.value(x)) for x in (indexed.start, indexed.step))
    array = t.pending(NdArray(node=iota((t.builder.greatest(indexed.count, 0),)) * step + first))
    if dtype is not None and np.dtype(t.concrete(dtype)) not in (INT64, FLOAT64):
        raise Limit("np.arange of this dtype, with a length that changes")
    return array if dtype is None else call_method(t, "astype", (array, dtype), {})


def call_method(t: LoopContext, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call a method of an array, or of a NumPy scalar."""
    if name == "item" and not (args[1:] or keywords):
        return for_each_option(t, partial(_item, t), _only_element(t, args[0]))
    if name not in ARRAY_METHODS or name.startswith("__"):
        raise Break(f"ndarray.{name}")
    if name == "reshape":
        args = [args[0], *_as_ints(t, tuple(args[1:]))]
    run = lambda x, *args, **keywords: getattr(x, name)(*args, **keywords)
    return calls.call(t, run, args, keywords, _alignment(name), _sharing(name, keywords))


def _only_element(t: LoopContext, value: Any) -> Any:
    if not is_ndarray(value):
        return value
    if product(shape := t.array(value).shape) != 1:
        raise Limit("an array as a number")
    return t.call(operator.getitem, (value, (0,) * len(shape)))


def _item(t: LoopContext, value: Any) -> Any:
    if is_complex_number(value):
        return t.call(complex, (value,))
    x = lift(t, value)
    if x.kind in PYTHON_DTYPES:
        raise Break("item() of a Python number")
    return t.call({"b": bool, "f": float}.get(x.node.dtype.kind, int), (value,))


def _conversion(function: Any) -> None:
    @loop_rule(function)
    def convert(t: LoopContext, *args: Any, **keywords: Any) -> Any:
        if len(args) != 1 or keywords or not is_ndarray(args[0]):
            return DECLINED
        if t.array(args[0]).shape and function not in (bool, operator.not_, operator.truth):
            raise Break(f"{function.__name__}() of an array")
        return t.call(function, (_only_element(t, args[0]),))


for _converter in (bool, operator.truth, operator.not_, int, float, complex, operator.index):
    _conversion(_converter)


@loop_rule(len)
def _length(t: LoopContext, value: Any, /) -> Any:
    if not is_ndarray(value):
        return DECLINED
    if (masked := t.array(value).masked) is not None:
        mask = calls.adopt(t, masked._selection[1].copy())
        return t.call(int, (call_method(t, "sum", (mask,), {}),))
    if not (shape := t.array(value).shape):
        raise Break("len() of an array with no axes")
    return t.integer(shape[0])


@loop_rule(getattr)
def _attribute(t: LoopContext, value: Any, name: Any, /, *default: Any) -> Any:
    if is_dynamic(value):
        if name in ("bit_count", "bit_length") and all(
            t.type_of(x) is int for x in options_of(value)
        ):
            return MethodType(getattr(int, name), value)
        if name in ARRAY_METHODS and not name.startswith("__") and not default:
            return partial(_scalar_method, name, value)
        return for_each_option(t, lambda x: _scalar_attribute(t, x, name), value)
    if not is_ndarray(value) or type(name) is not str:
        return DECLINED
    array = t.array(value)
    if name == "flat":
        return Flat(value)
    if name in ARRAY_METHODS:
        return MethodType(getattr(np.ndarray, name), value)
    if name in ("T", "mT", "real", "imag"):
        return calls.call(t, operator.attrgetter(name), (value,), sharing="always")
    if name in ("dtype", "itemsize"):
        return getattr(array.dtype, name, array.dtype)
    if name == "size" and array.masked is not None and array.masked.ndim == 1:
        return _length(t, value)
    if name not in ("shape", "ndim", "size"):
        raise Limit(f"ndarray.{name}")
    if name == "shape":
        return tuple(map(t.integer, array.shape))
    return len(array.shape) if name == "ndim" else t.integer(product(array.shape))


@loop_rule(setattr)
def _set_part(t: LoopContext, array: Any, name: Any, value: Any, /) -> Any:
    if not (is_ndarray(array) and name in ("real", "imag")):
        return DECLINED
    return t.call(operator.setitem, (t.call(getattr, (array, name)), ..., value))


@loop_rule(setattr)
def _set_shape(t: LoopContext, array: Any, name: Any, shape: Any, /) -> Any:
    """`a.shape = ...`, for an array that the routine has made, outside any loop or branch."""
    is_own = type(array) is NdArray and type(array.identity) is int and array.identity < 0
    if not is_own or name != "shape" or t.regions:
        return DECLINED
    if (view := call_method(t, "reshape", (array, shape), {}).view) is None:
        raise Limit("a new shape that needs a copy")
    t.touch()
    array.view = view
    return None


def _scalar_attribute(t: LoopContext, value: Any, name: str) -> Any:
    if type(value) is not Scalar:
        return t.call(getattr, (value, name))
    example = value.kind(0)
    if name in ("real", "imag") and value.kind is not bool:
        return value if name == "real" else example
    if name not in ("dtype", "shape", "ndim", "size", "itemsize") or not hasattr(example, name):
        raise Limit(f"{value.kind.__name__}.{name}")
    return getattr(example, name)


def _scalar_method(name: str, value: Any, *args: Any, **keywords: Any) -> Any:
    """Stands for a bound method of a number in a trace. It runs only after a break."""
    return getattr(value, name)(*args, **keywords)


@loop_rule(_scalar_method)
def _call_scalar_method(t: LoopContext, name: str, value: Any, *args: Any, **keywords: Any) -> Any:
    def apply(option: Any) -> Any:
        if not is_real(option) or lift(t, option).kind in PYTHON_DTYPES:
            raise Limit(f"the method {name} of a Python number")
        if name == "view" and len(args) == 1 and not keywords:
            return _reinterpreted(lift(t, option), np.dtype(t.concrete(args[0])))
        return call_method(t, name, (option, *args), keywords)

    return for_each_option(t, apply, value)


def _reinterpreted(x: Scalar, dtype: Any) -> Scalar:
    if (
        dtype not in REAL_DTYPES
        or "b" in (dtype.kind, x.node.dtype.kind)
        or dtype.itemsize != x.node.dtype.itemsize
    ):
        raise Limit(f"a view of a {x.node.dtype} as a {dtype}")
    return Scalar(dtype.type, x.node.bitcast(dtype))


@loop_rule(np.isscalar)
def _is_scalar(t: LoopContext, value: Any, /) -> Any:
    return type(value) is not NdArray if type(value) in (Scalar, Complex, NdArray) else DECLINED
