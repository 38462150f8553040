"""The derivatives of elementwise operations, stated once for both modes.

A rule takes a node and a value g, and gives g times the partial derivative for each source, or None
for 0. Scaling is its own transpose, so g is the result's gradient in reverse mode, and a source's
tangent in forward mode. On complex values, that holds for holomorphic operations only. At kinks and
ties the rules follow PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold
from operator import mul

from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, UOp, number_of
from llgrad.ops.creation import zeros_like
from llgrad.ops.elementwise import is_infinite, power, rsqrt, sign, widen
from llgrad.ops.wrappers import with_gradient
from llgrad.transforms.mode import mode, note_factor

Gradients = Sequence[UOp | None]
Rule = Callable[[UOp, UOp], Gradients]

# d(result)/dx, from x and the result y, times the gradient g.
_UNARY: dict[Op, Callable[[UOp, UOp, UOp], UOp]] = {
    Op.NEG: lambda x, y, g: -g,
    Op.ABS: lambda x, y, g: g * sign(x) if x.dtype == y.dtype else g.cast(x.dtype) * sign(x).conj(),
    Op.SQRT: lambda x, y, g: g / (y * 2),
    Op.EXP: lambda x, y, g: g * y,
    Op.EXP2: lambda x, y, g: g * y * math.log(2),
    Op.EXPM1: lambda x, y, g: g * (y + 1),
    Op.LOG: lambda x, y, g: g / x,
    Op.LOG2: lambda x, y, g: g / (x * math.log(2)),
    Op.LOG10: lambda x, y, g: g / (x * math.log(10)),
    Op.LOG1P: lambda x, y, g: g / (x + 1),
    Op.SIN: lambda x, y, g: g * x.apply(Op.COS),
    Op.COS: lambda x, y, g: g * -x.apply(Op.SIN),
    Op.TAN: lambda x, y, g: g * (y * y + 1),
    Op.ASIN: lambda x, y, g: g * rsqrt(1 - x * x),
    Op.ACOS: lambda x, y, g: g * -rsqrt(1 - x * x),
    Op.ATAN: lambda x, y, g: g / (x * x + 1),
    Op.SINH: lambda x, y, g: g * x.apply(Op.COSH),
    Op.COSH: lambda x, y, g: g * x.apply(Op.SINH),
    Op.TANH: lambda x, y, g: g * (1 - y * y),
    Op.ASINH: lambda x, y, g: g * rsqrt(x * x + 1),
    Op.ACOSH: lambda x, y, g: g * _acosh_slope(x),
    Op.ATANH: lambda x, y, g: g / (1 - x * x),
    Op.SIGMOID: lambda x, y, g: g * ((1 - y) * y),
    Op.ERF: lambda x, y, g: g * ((-(x * x)).apply(Op.EXP) * (2 / math.sqrt(math.pi))),
    **dict.fromkeys((Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND), lambda x, y, g: zeros_like(g)),
}


def _acosh_slope(x: UOp) -> UOp:
    """The derivative of acosh. Complex x needs two roots, for the right sign where real(x) < 0."""
    return rsqrt(x - 1) * rsqrt(x + 1) if x.dtype.kind == "c" else rsqrt(x * x - 1)


def _unary(node: UOp, g: UOp) -> Gradients:
    (x,) = node.src
    return (_UNARY[node.op](widen(x), widen(node), widen(g)).cast(x.dtype),)


def _choice(node: UOp, g: UOp) -> Gradients:
    """MAX and MIN. A tie splits the gradient."""
    a, b = node.src
    shared = a.eq(b).where(g * 0.5, g)
    a_loses, b_loses = (a < b, b < a) if node.op is Op.MAX else (b < a, a < b)
    return a_loses.where(0, shared), b_loses.where(0, shared)


def _power(node: UOp, g: UOp) -> Gradients:
    base, exponent = node.src
    if exponent.op is not Op.VAR and (number := number_of(exponent)) is not None:
        if number == 0:
            return zeros_like(g), None
        return g * (exponent * power(base, base.like(number - 1))), None
    by_base = g * _power_term(exponent, base, exponent - 1, 0)
    if not exponent.flags & GRAD:
        return by_base, None
    return by_base, g * _power_term(base.like(1), base, exponent, 1, node)


def _power_term(c: UOp, x: UOp, y: UOp, logs: int, raised: UOp | None = None) -> UOp:
    """c * x**y * log(x)**logs, in which 0 * inf is 0. Derivatives of x**y are sums of these."""
    raised = raised or x.apply(Op.POW, y)
    value = fold(mul, [x.apply(Op.LOG)] * logs, c * raised)
    vanishes = c.eq(0) | ((x.eq(0) & (y.real >= 0)) if logs else raised.eq(0) & is_infinite(c))
    return with_gradient(vanishes.where(0, value), (c, x, y), _power_term_gradient, logs)


def _power_term_gradient(node: UOp, g: UOp, logs: int) -> Gradients:
    _, c, x, y = node.src
    by_x = _power_term(c * y, x, y - 1, logs)
    if logs:
        by_x = by_x + _power_term(c * logs, x, y - 1, logs - 1)
    return g * _power_term(x.like(1), x, y, logs), g * by_x, g * _power_term(c, x, y, logs + 1)


def _atan2(node: UOp, g: UOp) -> Gradients:
    y, x = node.src
    square = x * x + y * y
    is_end = square.eq(0) | square.eq(math.inf)
    y, x = is_end.where(0, y), is_end.where(0, x)
    # The square is rebuilt from the masked operands only if this may be differentiated again, where
    # it keeps NaN out.
    scaled = g / is_end.where(1, x * x + y * y if mode.records else square)
    return scaled * x, scaled * -y


def _multiply(node: UOp, g: UOp) -> Gradients:
    a, b = node.src
    note_factor(b if a.flags & GRAD else a)
    return g * b if a.flags & GRAD else None, g * a if b.flags & GRAD else None


PARTIALS: dict[Op, Rule] = {
    **dict.fromkeys(_UNARY, _unary),
    Op.ADD: lambda node, g: (g, g),
    Op.SUB: lambda node, g: (g, -g),
    Op.MUL: _multiply,
    Op.DIV: lambda node, g: (g / node.src[1], -g * (node / node.src[1])),
    Op.FLOORDIV: lambda node, g: (zeros_like(g), zeros_like(g)),
    Op.MOD: lambda node, g: (g, -g * (node.src[0] // node.src[1])),
    Op.FMOD: lambda node, g: (g, -g * (node.src[0] / node.src[1]).apply(Op.TRUNC)),
    Op.MAX: _choice,
    Op.MIN: _choice,
    Op.FMA: lambda node, g: (g * node.src[1], g * node.src[0], g),
    Op.POW: _power,
    Op.ATAN2: _atan2,
}
