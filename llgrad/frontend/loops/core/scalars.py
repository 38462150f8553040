"""Operators, builtins and `math` on numbers, with Python's rules or NumPy's as their types ask."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from llgrad.frontend.loops.core import integers
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule, takes
from llgrad.frontend.loops.core.forms import EXACT_IN_FLOAT, cast, choose, for_each_option, lift
from llgrad.frontend.loops.core.values import (
    PYTHON_DTYPES,
    Limit,
    Mixed,
    Scalar,
    Value,
    dtype_of,
    is_real,
    settled,
)
from llgrad.frontend.tracer.kinds import is_atom, name_of
from llgrad.ir.dtype import BOOL, FLOAT64, INT64, UINT64, DType, is_float, limits
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, const
from llgrad.lower.control.builder import negation
from llgrad.lower.machine import bare_cast
from llgrad.numpy import casts
from llgrad.numpy.base import Unsupported
from llgrad.numpy.formulas import FORMULAS
from llgrad.numpy.ufuncs import loop_dtypes
from llgrad.ops import special
from llgrad.ops.elementwise import is_finite, is_nan, power, widen

ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
COMPARISONS: dict[str, np.ufunc] = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip
_BITWISE = ("and", "or", "xor")
OUT_OF_RANGE = "a number doesn't fit an integer type"
_DOMAIN = "a function of `math` has no finite result"


def is_dynamic(value: Any) -> bool:
    return type(value) is Scalar or type(value) is Mixed


def scalar_rule(*functions: Any) -> Callable[[Callable[..., Any]], None]:
    """Register a rule for calls on numbers, some of them run-time values. It gets Scalars."""

    def register(implementation: Callable[..., Any]) -> None:
        for function in functions:
            loop_rule(function)(partial(_on_scalars, function, implementation))

    return register


def _on_scalars(
    function: Any, implementation: Any, t: LoopContext, *args: Any, **keywords: Any
) -> Any:
    if keywords or not any(map(is_dynamic, args)):
        return DECLINED
    others = [x for x in args if not (type(x) is Mixed or is_real(x))]
    if not all(is_atom(x) and not isinstance(x, complex) for x in others):
        return DECLINED

    def operate(*options: Any) -> Any:
        if not any(isinstance(x, Value) for x in options):
            return t.call(function, options)
        if all(map(is_real, options)):
            return implementation(t, *[lift(t, x) for x in options])
        is_unlike = any(x is None or type(x) is str for x in options)
        if is_unlike and function in (operator.eq, operator.ne):
            return function is operator.ne
        raise Limit(f"{name_of(function)} of these types")

    if not takes(implementation, args, keywords):
        raise Limit(f"{name_of(function)} with these arguments")
    return for_each_option(t, operate, *args)


# Conversions


def is_integer(x: Scalar) -> bool:
    return not is_float(x.node.dtype)


def as_dtype(t: LoopContext, x: Scalar, dtype: DType) -> UOp:
    """An operand in the dtype of a ufunc's loop. A Python int must fit."""
    node = integers.exact(t, x) if x.kind is int else x.node
    if x.kind is int and dtype.kind in "iu":
        _require_range(t, Scalar(int, node), dtype)
    return cast(node, dtype)


def _require_range(t: LoopContext, x: Scalar, dtype: DType) -> None:
    for name, end in zip(("ge", "le"), limits(dtype)):
        t.builder.check(integers.compare(t, name, x, integers.constant(int(end))), OUT_OF_RANGE)


def as_element(t: LoopContext, value: Any, dtype: DType) -> UOp:
    """A number to store in an array. NumPy refuses some that don't fit, and casts the rest."""

    def convert(option: Any) -> Any:
        if not is_real(option):
            raise Limit("it stores something other than a number in an array")
        x = lift(t, option)
        if dtype.kind not in "iu" or (x.kind not in PYTHON_DTYPES and dtype.kind == "u"):
            return Scalar(dtype.type, _as_numpy_does(t, x, dtype))
        whole = x if is_integer(x) else lift(t, to_int(t, x))
        _require_range(t, whole, dtype)
        return Scalar(dtype.type, cast(integers.exact(t, whole), dtype))

    return lift(t, for_each_option(t, convert, value)).node


def _as_numpy_does(t: LoopContext, x: Scalar, dtype: DType) -> UOp:
    if is_integer(x) or dtype.kind not in "iu":
        return as_dtype(t, x, dtype)
    return casts.convert(x.node, dtype)


def as_index(t: LoopContext, value: Any) -> Size:
    """As `operator.index`."""
    if type(value) is int and abs(value) < 2**63:
        return value
    return integers.as_size(t, lift(t, t.call(operator.index, (value,))))


def truth(t: LoopContext, x: Scalar) -> UOp:
    if x.node.dtype == BOOL:
        return x.node
    return integers.compare(t, "ne", x, integers.constant(0)) if is_integer(x) else x.node.ne(0)


def _as_float(t: LoopContext, x: Scalar, is_exact: bool = False) -> UOp:
    """Convert to float64. With `is_exact`, check that an int loses no bits."""
    if is_exact and x.kind is int:
        for name, end in (("ge", -EXACT_IN_FLOAT), ("le", EXACT_IN_FLOAT)):
            holds = integers.compare(t, name, x, integers.constant(end))
            t.builder.check(holds, "an int is too large to be a float exactly")
    return as_dtype(t, x, FLOAT64)


def to_int(t: LoopContext, x: Scalar, rounding: Op = Op.TRUNC) -> Any:
    if is_integer(x):
        node = x.node if x.node.dtype == UINT64 else cast(x.node, INT64)
        return x if x.kind is int else settled(int, node)
    node = widen(x.node)
    t.builder.check(abs(node) < 2.0**63, OUT_OF_RANGE)
    return settled(int, bare_cast(node if rounding is Op.TRUNC else node.apply(rounding), INT64))


# Operators


def apply_ufunc(t: LoopContext, ufunc: np.ufunc, *operands: Scalar) -> Any:
    kinds = [x.kind if x.kind in (int, float) else dtype_of(x.kind) for x in operands]
    try:
        *dtypes, result = loop_dtypes(ufunc, None, *kinds)
        nodes = [as_dtype(t, x, dtype) for x, dtype in zip(operands, dtypes)]
        if ufunc is np.power and result.kind == "i":
            zero = integers.constant(0)
            t.builder.check(integers.compare(t, "ge", operands[1], zero), "an exponent is negative")
            return settled(result.type, power(*nodes))
        return settled(result.type, FORMULAS[ufunc](*nodes))
    except (TypeError, Unsupported):
        raise Limit(f"np.{ufunc.__name__} of these types") from None


def binary(t: LoopContext, name: str, a: Scalar, b: Scalar) -> Any:
    is_numpy = a.kind not in PYTHON_DTYPES or b.kind not in PYTHON_DTYPES
    are_integers = is_integer(a) and is_integer(b)
    is_narrow = is_numpy and a.node.dtype == b.node.dtype != INT64
    if name in COMPARISONS and are_integers and not is_narrow:
        return settled(np.bool_ if is_numpy else bool, integers.compare(t, name, a, b))
    ufunc = (ARITHMETIC | COMPARISONS)[name]
    if is_numpy:
        if name == "pow" and a.kind is np.bool_:
            raise Limit("a power of a NumPy bool")
        return apply_ufunc(t, ufunc, a, b)
    if a.kind is b.kind is bool and name in _BITWISE:
        return settled(bool, FORMULAS[ufunc](a.node, b.node))
    is_inverse = name == "pow" and are_integers and integers.bounds(t, b)[1] < 0
    if are_integers and name != "truediv" and not is_inverse:
        return integers.operate(t, name, a, b)
    if name in (*_BITWISE, "lshift", "rshift"):
        raise Limit(f"the operator {name} on a float")
    x, y = (_as_float(t, z, name in COMPARISONS or are_integers) for z in (a, b))
    if name in ("truediv", "floordiv", "mod"):
        is_nonzero = const(y.arg != 0, BOOL) if y.op is Op.CONST else truth(t, b)
        t.builder.check(is_nonzero, integers.BY_ZERO)
    node = FORMULAS[ufunc](x, y)
    if name == "pow":
        _require_finite(t, node, x, y)
    return settled(bool if name in COMPARISONS else float, node)


def _require_finite(t: LoopContext, result: UOp, *operands: UOp) -> None:
    """Check for an infinity or a NaN, for which Python raises unless an operand was a NaN."""
    holds = is_finite(result)
    for operand in operands:
        holds = holds if operand.op is Op.CONST else holds | is_nan(operand)
    t.builder.check(holds, _DOMAIN)


def _register(name: str) -> None:
    names = (f"__{name}__", f"__i{name}__") if name in ARITHMETIC else (name,)
    functions = [getattr(operator, x) for x in names]
    scalar_rule(*functions, *[pow] * (name == "pow"))(lambda t, a, b: binary(t, name, a, b))


for _name in ARITHMETIC | COMPARISONS:
    _register(_name)
scalar_rule(divmod)(lambda t, a, b: (binary(t, "floordiv", a, b), binary(t, "mod", a, b)))
scalar_rule(bool, operator.truth)(lambda t, x: settled(bool, truth(t, x)))
scalar_rule(operator.not_)(lambda t, x: settled(bool, negation(truth(t, x))))
scalar_rule(float)(lambda t, x: settled(float, _as_float(t, x)))
scalar_rule(int)(lambda t, x: to_int(t, x))


def _rounded(op: Op, t: LoopContext, x: Scalar) -> Any:
    """`math.floor` and the like. Most of NumPy's scalars pass through a float for these."""
    if issubclass(x.kind, int | float):
        return to_int(t, x, op)
    if op is Op.TRUNC:
        raise Limit(f"math.trunc of a {x.kind.__name__}")
    if is_integer(x):
        _as_float(t, lift(t, to_int(t, x)), is_exact=True)
    return to_int(t, x, op)


for _function, _op in {math.floor: Op.FLOOR, math.ceil: Op.CEIL, math.trunc: Op.TRUNC}.items():
    scalar_rule(_function)(partial(_rounded, _op))


@scalar_rule(round)
def _round(t: LoopContext, x: Scalar) -> Any:
    if x.kind is np.bool_:
        raise Limit("round() of a NumPy bool")
    return to_int(t, x, Op.ROUND)


@scalar_rule(operator.index)
def _index(t: LoopContext, x: Scalar) -> Any:
    if not is_integer(x) or x.kind is np.bool_:
        raise Limit("an index that is no integer")
    return to_int(t, x)


def _unary(function: Any, ufunc: np.ufunc, on_int: Callable[[LoopContext, Scalar], Any]) -> None:
    def apply(t: LoopContext, x: Scalar) -> Any:
        if x.kind not in PYTHON_DTYPES:
            return apply_ufunc(t, ufunc, x)
        if x.kind is float and ufunc is np.invert:
            raise Limit("~ of a float")
        return settled(float, FORMULAS[ufunc](x.node)) if x.kind is float else on_int(t, x)

    scalar_rule(function)(apply)


def _absolute(t: LoopContext, x: Scalar) -> Any:
    size = t.builder.within(integers.as_size(t, x), 1 - 2**63, 2**63 - 1, integers.TOO_LARGE)
    if t.builder.proves(size):
        return t.integer(size)
    top = max(map(abs, integers.bounds(t, lift(t, t.integer(size)))))
    return t.integer(t.builder.atom(abs(t.builder.value(size)), 0, top))


def _subtracted_from(first: int, t: LoopContext, x: Scalar) -> Any:
    return integers.operate(t, "sub", integers.constant(first), x)


_unary(operator.neg, np.negative, partial(_subtracted_from, 0))
_unary(operator.invert, np.invert, partial(_subtracted_from, -1))
_unary(operator.pos, np.positive, to_int)
_unary(abs, np.absolute, _absolute)


def _extreme(builtin: Any, beats: str) -> None:
    @scalar_rule(builtin)
    def find(t: LoopContext, first: Scalar, *others: Scalar) -> Any:
        """`min` or `max`. The first operand wins a tie, and a NaN wins only if it is first."""
        if not others:
            raise Limit(f"{builtin.__name__}() of a number")

        def better(best: Any, other: Scalar) -> Any:
            best = lift(t, best)
            if best.kind is other.kind is int and UINT64 not in (best.node.dtype, other.node.dtype):
                pick = t.builder.least if beats == "lt" else t.builder.greatest
                return t.integer(pick(integers.as_size(t, best), integers.as_size(t, other)))
            wins = truth(t, lift(t, binary(t, beats, other, best)))
            return choose(t, [(wins, other), (TRUE, best)])

        for other in others:
            first = for_each_option(t, better, first, other)
        return first


_extreme(min, "lt")
_extreme(max, "gt")


def _identity(function: Any) -> None:
    @loop_rule(function)
    def test(t: LoopContext, a: Any, b: Any, /) -> Any:
        if not (isinstance(a, Value) or isinstance(b, Value)):
            return DECLINED

        def is_same(a: Any, b: Any) -> Any:
            kinds = {t.type_of(a), t.type_of(b)}
            if len(kinds) == 1 and Scalar in (type(a), type(b)) and kinds == {bool}:
                return binary(t, "eq" if function is operator.is_ else "ne", lift(t, a), lift(t, b))
            if len(kinds) == 1 and (isinstance(a, Value) or isinstance(b, Value)) and a is not b:
                raise Limit("the identity of a value that a loop computes")
            return (a is b) == (function is operator.is_)

        return for_each_option(t, is_same, a, b)


_identity(operator.is_)
_identity(operator.is_not)


# NumPy's scalar types, and `math`


def _numpy_type(dtype: DType) -> None:
    @scalar_rule(dtype.type)
    def make(t: LoopContext, x: Scalar) -> Any:
        is_checked = x.kind in PYTHON_DTYPES or not is_integer(x)
        node = as_element(t, to_int(t, x), dtype) if is_checked and dtype.kind in "iu" else None
        return settled(dtype.type, _as_numpy_does(t, x, dtype) if node is None else node)


for _code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]:
    _numpy_type(np.dtype(_code))

_MATH = """exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh cbrt asin:arcsin acos:arccos
    atan:arctan asinh:arcsinh acosh:arccosh atanh:arctanh atan2:arctan2 pow:power fmod log
    sqrt hypot fabs copysign radians degrees isnan isinf isfinite"""
_NEVER_RAISE = """fabs copysign radians degrees isnan isinf isfinite tanh atan atan2 asinh erf erfc
    cbrt"""


def _math(name: str, formula: Callable[..., UOp], count: int) -> None:
    @scalar_rule(getattr(math, name))
    def apply(t: LoopContext, *operands: Scalar) -> Any:
        if name == "log" and len(operands) == 2:
            logarithms = [t.call(math.log, (settled(float, _as_float(t, x)),)) for x in operands]
            return t.call(operator.truediv, logarithms)
        if name == "hypot" and len(operands) == 3:
            return t.call(math.hypot, (t.call(math.hypot, operands[:2]), operands[2]))
        if len(operands) != count:
            raise Limit(f"math.{name} with these arguments")
        nodes = [_as_float(t, x) for x in operands]
        result = formula(*nodes)
        if name == "sqrt":
            t.builder.check(~(nodes[0] < 0), _DOMAIN)
        elif name not in _NEVER_RAISE.split():
            _require_finite(t, result, *nodes)
        return settled(bool if result.dtype == BOOL else float, result)


for _name, _, _other in (entry.partition(":") for entry in _MATH.split()):
    _ufunc = getattr(np, _other or _name)
    _math(_name, FORMULAS[_ufunc], _ufunc.nin)
for _name in ("erf", "erfc", "gamma", "lgamma"):
    _math(_name, special.gammaln if _name == "lgamma" else getattr(special, _name), 1)
