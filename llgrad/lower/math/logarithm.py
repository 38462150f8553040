"""Logarithms, from x = 2**e * m with m near 1, and the inverse hyperbolic functions."""

import math
from collections.abc import Callable

from llgrad.ir.dtype import UINT64
from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp
from llgrad.lower.machine import bits, with_sign
from llgrad.lower.math import constants
from llgrad.lower.math.parts import X, fma, format_of, polynomial, rare

logarithms = Rules()

_LN2 = math.log(2)
_HUGE = 2.0**28  # from here on, x*x + 1 rounds to x*x

# How each logarithm combines e and log(m).
_BASES: dict[Op, Callable[[UOp, UOp], UOp]] = {
    Op.LOG: lambda e, rest: fma(e, _LN2, rest),
    Op.LOG2: lambda e, rest: fma(rest, 1 / _LN2, e),
    Op.LOG10: lambda e, rest: _decimal(e, rest),
}


def _decimal(e: UOp, rest: UOp) -> UOp:
    # In two pieces, so that powers of ten give integers.
    high, low = constants.LOG10_2[e.dtype.itemsize]
    return fma(e, high, fma(rest, math.log10(math.e), e * low))


def split(x: UOp) -> tuple[UOp, UOp]:
    """(e, m) with sqrt(1/2) <= m < sqrt(2), for a positive, normal x."""
    fraction, bias = format_of(x)
    least = ((bias - 1) << fraction) + round((math.sqrt(2) - 1) * 2**fraction)
    if x.dtype.itemsize == 4:
        word = bits(x) - least
        e = (word >> fraction).cast(x.dtype)
    else:
        # Few vector units can shift a signed int64 or convert one, so build 2**52 + e + bias.
        word = bits(x) + ((bias << fraction) - least)
        biased = (word.bitcast(UINT64) >> fraction) | ((bias + fraction) << fraction)
        e = biased.bitcast(x.dtype) - (2.0**fraction + bias)
    return e, ((word & ((1 << fraction) - 1)) + least).bitcast(x.dtype)


def split_any(x: UOp) -> tuple[UOp, UOp]:
    """`split`, for subnormals too."""
    fraction, bias = format_of(x)
    subnormal = x < 2.0 ** (1 - bias)
    e, m = split(subnormal.where(x * 2.0**fraction, x))
    return e - subnormal.where(x.like(fraction), 0), m


def is_unusual(x: UOp, least: int) -> UOp:
    """Whether x is infinite, NaN, negative, or has bits below `least`, in one comparison."""
    fraction, bias = format_of(x)
    lowest = -(1 << (8 * x.dtype.itemsize - 1))
    return bits(x) + (lowest - least) > ((2 * bias + 1) << fraction) + lowest - least - 1


def _log_near_one(m: UOp) -> UOp:
    f = m - 1
    if m.dtype.itemsize == 4:
        return fma(f * f, polynomial(f, constants.LOG1P[4]), f)
    # log(m) = 2*atanh(s), and 2*s = f - s*f, which keeps the error of s out of the first term.
    s = f / (m + 1)
    series = polynomial(s * s, [2 * term for term in constants.ATANH[8]])
    return fma(s, fma(s * s, series, -f), f)


@logarithms.rule(Pat(_BASES, X, name="node"))
def log(node: UOp, x: UOp) -> UOp:
    usual, general = (_BASES[node.op](e, _log_near_one(m)) for e, m in (split(x), split_any(x)))
    special = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    unusual = is_unusual(x, 1).where(special, general)
    return rare(is_unusual(x, 1 << format_of(x).fraction), unusual, usual)


@logarithms.rule(Pat(Op.LOG1P, X))
def log1p(x: UOp) -> UOp:
    # The sum is never subnormal. What its rounding lost comes back through the derivative.
    total = x + 1
    e, m = split(total)
    usual = fma(e, _LN2, _log_near_one(m) + (x - (total - 1)) / total)
    special = x.eq(-1).where(-math.inf, (x < -1).where(math.nan, x))
    return (is_unusual(total, 1) | x.eq(0)).where(special, usual)


def _log1p_or_doubled(x: UOp, argument: UOp) -> UOp:
    """log1p(argument), which for a huge x stands for log(2*x) and may have overflowed."""
    huge = x > _HUGE
    return huge.where(x - 1, argument).apply(Op.LOG1P) + huge.where(x.like(_LN2), 0)


@logarithms.rule(Pat(Op.ASINH, X))
def asinh(x: UOp) -> UOp:
    size = abs(x)
    argument = size + x * x / (fma(x, x, 1).apply(Op.SQRT) + 1)
    return with_sign(_log1p_or_doubled(size, argument), x)


@logarithms.rule(Pat(Op.ACOSH, X))
def acosh(x: UOp) -> UOp:
    t = x - 1
    return (x < 1).where(math.nan, _log1p_or_doubled(x, t + fma(t, t, t + t).apply(Op.SQRT)))


@logarithms.rule(Pat(Op.ATANH, X))
def atanh(x: UOp) -> UOp:
    size = abs(x)
    return with_sign(((size + size) / (1 - size)).apply(Op.LOG1P) * 0.5, x)
