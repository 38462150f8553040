"""What each elementwise ufunc computes, given operands in the dtypes of NumPy's loop."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from llgrad.ir.dtype import BOOL, FLOAT64, SIGNED, UINT64, is_float
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, specialized
from llgrad.numpy.base import Unsupported
from llgrad.ops import elementwise
from llgrad.ops.bounds import bounds, exact_bounds
from llgrad.ops.elementwise import combine, is_infinite, is_nan, widened
from llgrad.ops.movement import expand
from llgrad.ops.wrappers import pass_through, with_gradient

Formula = Callable[..., UOp]


def _op(op: Op) -> Formula:
    return lambda *nodes: UOp(op, nodes[0].dtype, nodes)


def _comparison(op: Op, reverse: bool = False) -> Formula:
    def build(a: UOp, b: UOp) -> UOp:
        a, b = (b, a) if reverse else (a, b)
        if a.dtype == b.dtype:
            return UOp(op, BOOL, (a, b))
        # int64 beside uint64: a negative one is less than any of the others.
        signed_first = a.dtype.kind == "i"
        answer = op is Op.NE or (op is not Op.EQ and signed_first)
        unsigned = UOp(op, BOOL, (a.cast(UINT64), b.cast(UINT64)))
        return ((a if signed_first else b) < 0).where(answer, unsigned)

    return build


def _logical(op: Op) -> Formula:
    return lambda *nodes: UOp(op, BOOL, tuple([node.cast(BOOL) for node in nodes]))


def _power(base: UOp, exponent: UOp) -> UOp:
    exponent = specialized(exponent)
    if exponent.dtype.kind == "i" and (exact_bounds(exponent) or bounds(exponent))[0] < 0:
        raise Unsupported("an integer exponent that may be negative")
    if base.dtype.kind == "c":  # a root or a square would have other special values
        return base.apply(Op.POW, exponent)
    if is_float(base.dtype) and exponent.op is Op.CONST and exponent.arg == 4:
        square = elementwise.widen(base) * elementwise.widen(base)
        return (square * square).cast(base.dtype)
    if base.dtype == FLOAT64 and exponent.op is Op.CONST and abs(exponent.arg) == 1.5:
        return with_gradient(
            _three_halves(base, exponent.arg), (base,), _power_gradient, exponent.arg
        )
    return elementwise.power(base, exponent)


def _three_halves(x: UOp, exponent: float) -> UOp:
    """x ** 1.5 or x ** -1.5, by a square root. No step overflows unless the result does."""
    x = x.eq(-math.inf).where(math.inf, x)
    return x * x.apply(Op.SQRT) if exponent > 0 else 1 / x / x.apply(Op.SQRT)


def _power_gradient(node: UOp, gradient: UOp, exponent: float) -> tuple[UOp]:
    return (gradient * exponent * node.src[1].apply(Op.POW, exponent - 1),)


def _reciprocal(x: UOp) -> UOp:
    if not is_float(x.dtype):
        raise Unsupported("integers")
    return 1 / x


def _sign(x: UOp) -> UOp:
    return is_nan(x).where(x, elementwise.sign(x)) if is_float(x.dtype) else elementwise.sign(x)


def _hypot(a: UOp, b: UOp) -> UOp:
    """`np.hypot`, scaled by a power of two so that the squares neither overflow nor vanish."""
    x, y = abs(elementwise.widen(a)), abs(elementwise.widen(b))
    far, factor = (2.0**500, 2.0**600) if x.dtype == FLOAT64 else (2.0**50, 2.0**90)
    larger, one = x.apply(Op.MAX, y), x.like(1)
    scale = (larger > far).where(1 / factor, (larger < 1 / far).where(factor, one))
    length = ((x * scale) * (x * scale) + (y * scale) * (y * scale)).apply(Op.SQRT) / scale
    length = (x.eq(math.inf) | y.eq(math.inf)).where(math.inf, length)
    return with_gradient(length.cast(a.dtype), (a, b), _hypot_gradient)


def _hypot_gradient(node: UOp, gradient: UOp) -> list[UOp]:
    is_end = node.eq(0) | is_infinite(node)
    return [
        gradient * is_infinite(x).where(_sign(x), elementwise.quotient_or_zero(x, node, is_end))
        for x in node.src[1:]
    ]


@widened
def _cbrt(x: UOp) -> UOp:
    """`np.cbrt`. One Newton step makes up for the rounding of the exponent 1/3."""
    size = abs(x)
    root = size.apply(Op.POW, 1 / 3)
    better = root + (size / (root * root) - root) / 3
    value = (elementwise.is_finite(x) & x.ne(0)).where((x < 0).where(-better, better), x)
    return with_gradient(value, (x,), _cbrt_gradient)


def _cbrt_gradient(node: UOp, gradient: UOp) -> tuple[UOp]:
    return (gradient * ((1 / node) * (1 / node) / 3),)


@widened
def _logaddexp2(a: UOp, b: UOp) -> UOp:
    b = elementwise.widen(b)
    gap = a.eq(b).where(0, -abs(a - b))
    value = a.apply(Op.MAX, b) + gap.apply(Op.EXP2).apply(Op.LOG1P) * math.log2(math.e)
    return with_gradient(value, (a, b), elementwise.logaddexp_gradient, math.log(2))


def _heaviside(x: UOp, at_zero: UOp) -> UOp:
    return is_nan(x).where(x, x.eq(0).where(at_zero, (x > 0).cast(x.dtype)))


def _nextafter(a: UOp, b: UOp) -> UOp:
    bits = elementwise.bitcast(a, SIGNED[a.dtype.itemsize])
    moved = (a < b).eq(a > 0).where(bits + 1, bits - 1).bitcast(a.dtype)
    from_zero = elementwise.copysign(expand(bits.like(1), b.shape).bitcast(a.dtype), b)
    value = (is_nan(a) | is_nan(b)).where(a + b, a.eq(b).where(b, a.eq(0).where(from_zero, moved)))
    return with_gradient(value, (a,), pass_through)


_OPS = {
    "negative": "NEG", "invert": "NOT", "subtract": "SUB", "divide": "DIV",
    "floor_divide": "FLOORDIV", "remainder": "MOD", "bitwise_and": "AND", "bitwise_or": "OR",
    "bitwise_xor": "XOR", "left_shift": "SHL", "right_shift": "SHR", "arcsin": "ASIN",
    "arccos": "ACOS", "arctan": "ATAN", "arctan2": "ATAN2", "arcsinh": "ASINH",
    "arccosh": "ACOSH", "arctanh": "ATANH",
}  # fmt: skip
_SAME_NAME = "sqrt fmod exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh"
_to_radians = widened(lambda x: x * (math.pi / 180))
_to_degrees = widened(lambda x: x * (180 / math.pi))

COMBINERS: dict[np.ufunc, Op] = {
    np.add: Op.ADD,
    np.multiply: Op.MUL,
    np.maximum: Op.MAX,
    np.minimum: Op.MIN,
}

FORMULAS: dict[np.ufunc, Formula] = {
    **{getattr(np, name): _op(Op[op]) for name, op in _OPS.items()},
    **{getattr(np, name): _op(Op[name.upper()]) for name in _SAME_NAME.split()},
    **{ufunc: partial(combine, op) for ufunc, op in COMBINERS.items()},
    np.floor: partial(elementwise.rounded, Op.FLOOR),
    np.ceil: partial(elementwise.rounded, Op.CEIL),
    np.trunc: partial(elementwise.rounded, Op.TRUNC),
    np.rint: partial(elementwise.rounded, Op.ROUND),
    np.less: _comparison(Op.LT),
    np.less_equal: _comparison(Op.LE),
    np.greater: _comparison(Op.LT, reverse=True),
    np.greater_equal: _comparison(Op.LE, reverse=True),
    np.equal: _comparison(Op.EQ),
    np.not_equal: _comparison(Op.NE),
    np.logical_and: _logical(Op.AND),
    np.logical_or: _logical(Op.OR),
    np.logical_xor: _logical(Op.XOR),
    np.logical_not: _logical(Op.NOT),
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
    np.absolute: elementwise.absolute,
    np.fabs: elementwise.absolute,
    np.square: lambda x: x * x,
    np.reciprocal: _reciprocal,
    np.power: _power,
    np.float_power: _power,
    np.cbrt: _cbrt,
    np.hypot: _hypot,
    np.sign: _sign,
    np.signbit: elementwise.signbit,
    np.copysign: elementwise.copysign,
    np.heaviside: _heaviside,
    np.nextafter: _nextafter,
    np.fmax: lambda a, b: ((a >= b) | is_nan(b)).where(a, b),
    np.fmin: lambda a, b: ((a <= b) | is_nan(b)).where(a, b),
    np.isnan: is_nan,
    np.isinf: is_infinite,
    np.isfinite: elementwise.is_finite,
    np.logaddexp: elementwise.logaddexp,
    np.logaddexp2: _logaddexp2,
    np.radians: _to_radians,
    np.deg2rad: _to_radians,
    np.degrees: _to_degrees,
    np.rad2deg: _to_degrees,
}
