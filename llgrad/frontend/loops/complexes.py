"""Complex numbers, as pairs of floats. Python and NumPy divide them in slightly different ways."""

import operator
from types import MethodType
from typing import Any

import numpy as np

from llgrad.frontend.interpreter.bytecode import VERSION
from llgrad.frontend.loops.context import DECLINED, LoopContext, loop_rule
from llgrad.frontend.loops.forms import for_each_option, lift
from llgrad.frontend.loops.integers import BY_ZERO
from llgrad.frontend.loops.scalars import is_dynamic
from llgrad.frontend.loops.values import (
    PYTHON_DTYPES,
    Complex,
    Limit,
    Mixed,
    Scalar,
    is_complex_number,
    is_real,
)
from llgrad.ir.dtype import FLOAT64
from llgrad.ir.uop import TRUE, UOp, const
from llgrad.numpy.formulas import FORMULAS
from llgrad.ops.elementwise import is_finite, is_nan

Pair = tuple[UOp, UOp]
_ZERO, _ONE = const(0.0, FLOAT64), const(1.0, FLOAT64)
_NOT_FINITE = "a complex number isn't finite"


def _pair(t: LoopContext, value: Any) -> Pair:
    parts = (value.real, value.imag) if is_complex_number(value) else (value, 0.0)
    real, imag = (lift(t, t.call(float, (part,))).node for part in parts)
    return real, imag


def _kind(t: LoopContext, *reals: Any) -> type:
    """Of the parts of a result."""
    kinds = {lift(t, x).kind for x in reals} - {*PYTHON_DTYPES}
    if not kinds <= {np.float64, np.int64}:
        raise Limit("a complex number beside a narrow one")
    return np.float64 if kinds else float


def _product(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _quotient(a: Pair, b: Pair, is_numpy: bool) -> Pair:
    """Smith's method, which divides through by the larger part of the divisor."""
    is_real = abs(b[0]) >= abs(b[1])
    large, small = is_real.where(*b), is_real.where(*b[::-1])
    ratio = small / large
    below = large + small * ratio
    real = is_real.where(a[0] + a[1] * ratio, a[0] * ratio + a[1])
    imag = is_real.where(a[1] - a[0] * ratio, a[1] * ratio - a[0])
    return (real * (1 / below), imag * (1 / below)) if is_numpy else (real / below, imag / below)


def _compute(t: LoopContext, name: str, a: Any, b: Any, kind: type) -> Pair:
    x, y = _pair(t, a), _pair(t, b)
    if kind is float and VERSION >= 14 and not (is_complex_number(a) and is_complex_number(b)):
        # A real operand has no imaginary part, and not one that is zero.
        (z, (k, _)), function = (
            ((x, y) if is_complex_number(a) else (y, x)),
            getattr(operator, name),
        )
        if name in ("add", "sub"):
            return function(x[0], y[0]), -z[1] if name == "sub" and z is y else z[1]
        if name == "mul" or (name == "truediv" and z is x):
            t.builder.check(k.ne(0) if name == "truediv" else TRUE, BY_ZERO)
            return function(z[0], k), function(z[1], k)
        if name == "truediv":
            raise Limit("a real number divided by a complex one")
    if name in ("add", "sub"):
        return getattr(operator, name)(x[0], y[0]), getattr(operator, name)(x[1], y[1])
    if name == "pow" and (type(b) is not int or b not in (2, 3)):
        raise Limit("this power of a complex number")
    if name == "pow":
        result, first = _product(x, x), x if b == 3 else (_ONE, _ZERO)
        if kind is float:  # Python starts from 1, which matters for the signs of zeros
            result = _product(_product((_ONE, _ZERO), x) if b == 3 else first, result)
        elif b == 3:
            result = _product(first, result)
    else:
        result = _product(x, y) if name == "mul" else _quotient(x, y, kind is np.float64)
    if name != "mul" or (kind is float and VERSION >= 14):  # which have special cases
        holds = is_finite(result[0]) & is_finite(result[1])
        is_lost = is_nan(result[0]) & is_nan(result[1])
        t.builder.check(~is_lost if name == "mul" else holds, _NOT_FINITE)
    return result


def _operator(name: str) -> None:
    @loop_rule(getattr(operator, name), getattr(operator, f"i{name}"))
    def apply(t: LoopContext, a: Any, b: Any, /) -> Any:
        are_numbers = all(is_complex_number(x) or is_real(x) or type(x) is Mixed for x in (a, b))
        is_unknown = any(type(x) is Complex or is_dynamic(x) for x in (a, b))
        if not (are_numbers and is_unknown and any(map(is_complex_number, (a, b)))):
            return DECLINED

        def operate(*reals: Any) -> Complex:
            kind = _kind(t, *reals)
            if t.type_of(reals[0]) is float and is_complex_number(a) and not is_complex_number(b):
                kind = float if t.type_of(reals[1]) is np.float64 else kind  # which is a float
            return Complex(*[Scalar(kind, part) for part in _compute(t, name, a, b, kind)])

        return for_each_option(t, operate, *[x.real if is_complex_number(x) else x for x in (a, b)])


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _operator(_name)


@loop_rule(complex)
def _make(t: LoopContext, real: Any = 0, imag: Any = 0) -> Any:
    if not any(map(is_dynamic, (real, imag))) or any(map(is_complex_number, (real, imag))):
        return DECLINED
    return Complex(t.call(float, (real,)), t.call(float, (imag,)))


@loop_rule(abs)
def _length(t: LoopContext, z: Any, /) -> Any:
    if type(z) is not Complex:
        return DECLINED
    length = FORMULAS[np.hypot](*_pair(t, z))

    def measure(real: Any) -> Scalar:
        if _kind(t, real) is float:
            t.builder.check(is_finite(length), _NOT_FINITE)
        return Scalar(_kind(t, real), length)

    return for_each_option(t, measure, z.real)


@loop_rule(np.absolute)
def _length_in_numpy(t: LoopContext, z: Any, /) -> Any:
    return Scalar(np.float64, FORMULAS[np.hypot](*_pair(t, z))) if type(z) is Complex else DECLINED


@loop_rule(operator.neg)
def _negative(t: LoopContext, z: Any, /) -> Any:
    if type(z) is not Complex:
        return DECLINED
    return Complex(*[t.call(operator.neg, (part,)) for part in (z.real, z.imag)])


@loop_rule(complex.conjugate)
def _conjugate(t: LoopContext, z: Any, /) -> Any:
    return Complex(z.real, t.call(operator.neg, (z.imag,))) if type(z) is Complex else DECLINED


@loop_rule(getattr)
def _attribute(t: LoopContext, z: Any, name: Any, /, *default: Any) -> Any:
    if type(z) is not Complex:
        return DECLINED
    if name not in ("real", "imag", "conjugate"):
        raise Limit(f"complex.{name}")
    return MethodType(complex.conjugate, z) if name == "conjugate" else getattr(z, name)
