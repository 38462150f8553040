"""x**y = exp(y*log(x)). The product magnifies the logarithm's error, so that needs extra bits."""

import math

from llgrad.ir.dtype import FLOAT64
from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp
from llgrad.lower.machine import TargetFeatures, at_least, at_most, bits, with_sign
from llgrad.lower.math import constants
from llgrad.lower.math.exponential import exp_of_sum
from llgrad.lower.math.logarithm import is_unusual, split, split_any
from llgrad.lower.math.parts import X, Y, exact_product, exact_sum, fma, format_of, polynomial, rare

powers = Rules()

_BEYOND_FLOAT32 = 200  # as a power of two, either way
_TWO_THIRDS = 2 / 3, 2.0**-53 / 3  # the nearest float64, and what it lacks


@powers.rule(Pat(Op.POW, X, Y))
def power(x: UOp, y: UOp, context: TargetFeatures) -> UOp:
    size = _power64(abs(x), y, context) if x.dtype == FLOAT64 else _power32(abs(x), y)
    return rare(is_unusual(x, 1) | ~(abs(y) < math.inf), _special(x, y, size), size)


def _special(x: UOp, y: UOp, size: UOp) -> UOp:
    """C's rules, given |x|**y for when both are finite and x is not 0."""
    infinite = abs(x).eq(math.inf)
    limit = ((abs(x) < 1) ^ (y < 0)).where(x.like(0), math.inf)
    size = (x.eq(0) | infinite | abs(y).eq(math.inf)).where(limit, size)
    size = abs(x).eq(1).where(1, size)
    whole = y.apply(Op.ROUND).eq(y)
    odd = whole & (y * 0.5).apply(Op.ROUND).ne(y * 0.5)
    undefined = x.ne(x) | y.ne(y) | ((x < 0) & ~infinite & ~whole)
    result = undefined.where(math.nan, odd.where(with_sign(size, x), size))
    return (x.eq(1) | y.eq(0)).where(1, result)


def _power32(x: UOp, y: UOp) -> UOp:
    e, m = split(x.cast(FLOAT64))
    s = (m - 1) / (m + 1)
    exponent = fma(s, polynomial(s * s, constants.LOG2[8]), e) * y.cast(FLOAT64)
    exponent = at_most(at_least(exponent, -_BEYOND_FLOAT32), _BEYOND_FLOAT32)
    wide = format_of(exponent)
    shifted = exponent + wide.shifter
    near_one = polynomial(exponent - (shifted - wide.shifter), (1, *constants.EXP2[8]))
    return (bits(near_one) + (bits(shifted) << wide.fraction)).bitcast(FLOAT64).cast(x.dtype)


def _power64(x: UOp, y: UOp, features: TargetFeatures) -> UOp:
    log, log_low = _long_log(x, features)
    exponent, lost = exact_product(log, y, features)
    return exp_of_sum(exponent, fma(log_low, y, lost))


def _long_log(x: UOp, features: TargetFeatures) -> tuple[UOp, UOp]:
    """log(x) as a sum of two float64s: e*ln(2) + 2*s + 2/3*s**3 + ..., for s = (m - 1)/(m + 1)."""
    e, m = split_any(x)
    f = m - 1
    divisor, divisor_low = exact_sum(x.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    back, back_low = exact_product(s, divisor, features)
    s_low = fma(s, -divisor_low, f - back - back_low) * inverse

    z, z_low = exact_product(s, s, features)
    cube, cube_low = exact_product(z, s, features)
    term, low = exact_product(cube, x.like(_TWO_THIRDS[0]), features)
    low = fma(fma(z_low, s, cube_low), _TWO_THIRDS[0], fma(cube, _TWO_THIRDS[1], low))
    low = fma(s_low + s_low, fma(z, z, z) + 1, low)  # times the derivative, 2/(1 - z)

    ln2, ln2_low = constants.LN2[8]
    total, first_low = exact_sum(e * ln2, s + s)
    total, second_low = exact_sum(total, term)
    low = fma(e, ln2_low, low + first_low + second_low)
    series = polynomial(z, [2 * coefficient for coefficient in constants.ATANH_TAIL[8]])
    return exact_sum(total, fma(cube * z, series, low))
