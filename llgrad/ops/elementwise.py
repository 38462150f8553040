"""Elementwise functions that take more than one node, or that depend on the dtype."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

from llgrad.ir.dtype import BOOL, FLOAT32, SIGNED, DType, is_complex, is_float, is_half
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, UOp, complex_of, number_of, specialized
from llgrad.ops.creation import full, zeros_like
from llgrad.ops.wrappers import detach, with_gradient

P = ParamSpec("P")

_ON_BOOLS = {Op.ADD: Op.OR, Op.MUL: Op.AND, Op.MAX: Op.OR, Op.MIN: Op.AND}


def widen(x: UOp) -> UOp:
    """A half as float32. Any other dtype is unchanged."""
    return x.cast(FLOAT32) if is_half(x.dtype) else x


def widened(function: Callable[Concatenate[UOp, P], UOp]) -> Callable[Concatenate[UOp, P], UOp]:
    """Make a function compute a half in float32, and round once."""

    @wraps(function)
    def wrapper(x: UOp, /, *args: P.args, **kwargs: P.kwargs) -> UOp:
        result = function(widen(x), *args, **kwargs)
        return result if is_complex(x.dtype) else result.cast(x.dtype)

    return wrapper


def combine(op: Op, a: UOp, b: UOp) -> UOp:
    """ADD, MUL, MAX or MIN, for any dtype."""
    return UOp(_ON_BOOLS[op] if a.dtype.kind == "b" else op, a.dtype, (a, b))


def bitcast(x: UOp, dtype: DType) -> UOp:
    if dtype != x.dtype and (
        dtype.itemsize != x.dtype.itemsize or {*"bc"} & {dtype.kind, x.dtype.kind}
    ):
        raise TypeError(f"can't bitcast {x.dtype} to {dtype}: use real numbers of one size")
    return detach(x).bitcast(dtype)


def is_nan(x: UOp) -> UOp:
    return x.ne(x)


def is_infinite(x: UOp) -> UOp:
    if is_complex(x.dtype):
        return is_infinite(x.real) | is_infinite(x.imag)
    return abs(x).eq(math.inf) if is_float(x.dtype) else full(x.shape, False, BOOL)


def is_finite(x: UOp) -> UOp:
    if is_complex(x.dtype):
        return is_finite(x.real) & is_finite(x.imag)
    return abs(x) < math.inf if is_float(x.dtype) else full(x.shape, True, BOOL)


def absolute(x: UOp) -> UOp:
    return x if x.dtype.kind in "bu" else abs(x)


def squared_size(x: UOp) -> UOp:
    """|x|², which is real."""
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


def rounded(op: Op, x: UOp) -> UOp:
    """FLOOR, CEIL, TRUNC or ROUND."""
    if is_complex(x.dtype) and op is Op.ROUND:
        return complex_of(x.real.apply(op), x.imag.apply(op))
    return x if x.dtype.kind in "biu" else x.apply(op)


def sign(x: UOp) -> UOp:
    """-1, 0 or 1. NaN gives 0. A complex number gives its direction."""
    if is_complex(x.dtype):
        return _direction(x)
    if x.dtype.kind in "bu":
        return x.ne(0).cast(x.dtype)
    return with_gradient((x > 0).cast(x.dtype) - (x < 0).cast(x.dtype), (x,), _flat_gradient)


def signbit(x: UOp) -> UOp:
    return bitcast(x, SIGNED[x.dtype.itemsize]) < 0


def copysign(a: UOp, b: UOp) -> UOp:
    return signbit(b).where(-abs(a), abs(a))


def _direction(z: UOp) -> UOp:
    """z / |z|. If just one part is infinite, the direction is that part's axis."""
    is_far, scale = is_infinite(z), abs(z).eq(math.inf).where(0.5, z.real.like(1))
    x, y = (is_far.where(is_infinite(x).where(sign(x), 0), x * scale) for x in (z.real, z.imag))
    size = (is_infinite(z.real) & is_infinite(z.imag)).where(math.nan, abs(complex_of(x, y)))
    return complex_of(*[quotient_or_zero(part, size, z.eq(0)) for part in (x, y)])


def _flat_gradient(node: UOp, gradient: UOp) -> list[UOp]:
    return [zeros_like(source) for source in node.src[1:]]


def divide_truncating(a: UOp, b: UOp) -> UOp:
    if is_float(a.dtype):
        return with_gradient((a / b).apply(Op.TRUNC), (a, b), _flat_gradient)
    return (a - a.apply(Op.FMOD, b)) // b


@widened
def rsqrt(x: UOp) -> UOp:
    return with_gradient(1 / x.apply(Op.SQRT), (x,), _rsqrt_gradient)


def _rsqrt_gradient(node: UOp, gradient: UOp) -> tuple[UOp]:
    return (gradient * -0.5 * (node * node * node),)


def safe_root(x: UOp) -> UOp:
    """A square root whose derivatives at 0 are 0, for norms and deviations."""
    return with_gradient(x.apply(Op.SQRT), (x,), _root_gradient)


def _root_gradient(node: UOp, gradient: UOp) -> tuple[UOp]:
    return (quotient_or_zero(gradient, node * 2, node.eq(0)),)


def quotient_or_zero(a: UOp, b: UOp, is_zero: UOp) -> UOp:
    """`a / b`, or 0 where `is_zero`. Dividing by 1 there keeps NaN out of the derivatives."""
    return is_zero.where(0, a) / is_zero.where(1, b)


def clamp(x: UOp, low: UOp | None, high: UOp | None) -> UOp:
    """Clamp `x` between optional bounds. If they cross, `high` wins.

    At a bound, all of the gradient goes to `x`.
    """
    for op, bound in ((Op.MAX, low), (Op.MIN, high)):
        if bound is not None:
            x = with_gradient(combine(op, x, bound), (x, bound), _clamp_gradient)
    return x


def _clamp_gradient(node: UOp, gradient: UOp) -> tuple[UOp, UOp | None]:
    _, x, bound = node.src
    kept = node.eq(x)
    return kept.where(gradient, 0), kept.where(0, gradient) if bound.flags & GRAD else None


def lerp(start: UOp, end: UOp, weight: UOp) -> UOp:
    """Linear interpolation, measured from the nearer end so that both ends are exact."""
    a, b, t = widen(start), widen(end), widen(weight)
    value = (abs(t) < 0.5).where(a + t * (b - a), b - (b - a) * (1 - t))
    return with_gradient(value, (a, b, t), _lerp_gradient).cast(start.dtype)


def _lerp_gradient(node: UOp, gradient: UOp) -> tuple[UOp, UOp, UOp]:
    _, a, b, t = node.src
    return gradient * (1 - t), gradient * t, gradient * (b - a)


@widened
def logaddexp(a: UOp, b: UOp) -> UOp:
    b = widen(b)
    gap = a.eq(b).where(0, -abs(a - b))  # equal infinities would give NaN
    value = a.apply(Op.MAX, b) + gap.apply(Op.EXP).apply(Op.LOG1P)
    return with_gradient(value, (a, b), logaddexp_gradient, 1.0)


def logaddexp_gradient(node: UOp, gradient: UOp, log_base: float) -> tuple[UOp, UOp]:
    _, a, b = node.src
    gap = (a.eq(b) & is_infinite(a)).where(0, (a - b) * log_base)
    return gradient * gap.apply(Op.SIGMOID), gradient * (-gap).apply(Op.SIGMOID)


def _negative_power_gradient(node: UOp, gradient: UOp, exponent: float) -> tuple[UOp]:
    return (gradient * exponent * (node / node.src[1]),)


_POWERS: dict[float, Callable[[UOp], UOp]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply(Op.SQRT),
    -0.5: lambda x: with_gradient(rsqrt(x), (x,), _negative_power_gradient, -0.5),
    -1: lambda x: 1 / x,
    -2: lambda x: with_gradient(1 / (x * x), (x,), _negative_power_gradient, -2),
}


def power(base: UOp, exponent: UOp) -> UOp:
    if base.dtype == BOOL:
        return base | ~exponent
    if is_complex(base.dtype):
        n = number_of(exponent)
        if n in (2, 0.5, -1):
            return _POWERS[n.real](base)
        return base.apply(Op.POW, exponent if n is None else base.like(n))
    if not is_float(base.dtype):
        return _integer_power(base, exponent)
    exponent = specialized(exponent)
    if exponent.op is Op.CONST and exponent.arg in _POWERS:
        return _POWERS[exponent.arg](widen(base)).cast(base.dtype)
    return base.apply(Op.POW, exponent)


def _integer_power(base: UOp, exponent: UOp) -> UOp:
    """An integer power, by squaring. A negative one gives 0, unless the base is 1 or -1."""
    result, square = full(base.shape, 1, base.dtype), base
    if exponent.op is Op.CONST and exponent.arg >= 0:
        for bit in range(exponent.arg.bit_length()):
            result = result * square if exponent.arg >> bit & 1 else result
            square = square * square
        return result
    signed = base.dtype.kind == "i"
    for bit in range(8 * base.dtype.itemsize - signed):
        result = (exponent & (1 << bit)).ne(0).where(result * square, result)
        square = square * square
    return ((exponent < 0) & abs(base).ne(1)).where(0, result) if signed else result
