"""The exponential, and the functions that are built from its reduction: x = n*ln(2) + r."""

import math

from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp
from llgrad.lower.machine import at_least, at_most, bits, with_sign
from llgrad.lower.math import constants
from llgrad.lower.math.parts import X, exact_sum, fma, format_of, polynomial

exponentials = Rules()

LN2 = math.log(2)
_TINY = 2.0**-60  # below this, f(x) = x + O(x*x) rounds to x
_SIGMOID_SHIFT = 64  # more than a fraction's bits, so that no subnormal needs a subnormal scale
_SATURATED = 40.0  # exp(-x) is lost beside 1 from here on


def _round(x: UOp, scale: float, offset: int) -> tuple[UOp, UOp]:
    """n = round(x*scale), and an integer whose low bits hold n + offset."""
    shifter = format_of(x).shifter + offset
    shifted = fma(x, scale, shifter)
    return shifted - shifter, bits(shifted)


def _reduce(x: UOp, offset: int) -> tuple[UOp, UOp]:
    """r, and an integer whose low bits hold n + offset."""
    n, word = _round(x, 1 / LN2, offset)
    high, low = constants.LN2[x.dtype.itemsize]
    return fma(n, -low, fma(n, -high, x)), word


def _power_of_two(word: UOp, like: UOp) -> UOp:
    return (word << format_of(like).fraction).bitcast(like.dtype)


def _clamp(x: UOp, unit: float) -> UOp:
    """Clamp x so that n stays within twice the bias. At the lower end `_scale` gives an exact 0."""
    limit = 2 * format_of(x).bias * unit
    return at_most(at_least(x, -limit), limit)


def _scale(x: UOp, word: UOp) -> UOp:
    """x * 2**n, from n + 2*bias. Two factors reach the subnormals and infinity."""
    fraction = format_of(x).fraction
    first = (word << (fraction - 1)) & -(1 << fraction)
    return x * first.bitcast(x.dtype) * ((word << fraction) - first).bitcast(x.dtype)


def _exp_near_zero(r: UOp) -> UOp:
    return polynomial(r, (1, *constants.EXP[r.dtype.itemsize]))


def _expm1_near_zero(r: UOp) -> UOp:
    return fma(r * r, polynomial(r, constants.EXPM1[r.dtype.itemsize]), r)


@exponentials.rule(Pat(Op.EXP, X))
def exp(x: UOp) -> UOp:
    r, word = _reduce(_clamp(x, LN2), 2 * format_of(x).bias)
    return _scale(_exp_near_zero(r), word)


@exponentials.rule(Pat(Op.EXP2, X))
def exp2(x: UOp) -> UOp:
    x = _clamp(x, 1)
    n, word = _round(x, 1, 2 * format_of(x).bias)
    return _scale(_exp_near_zero((x - n) * LN2), word)


def exp_of_sum(x: UOp, tail: UOp) -> UOp:
    """exp(x + tail), closely enough that a result which a float can hold comes out exact."""
    clamped = _clamp(x, LN2)
    n, word = _round(clamped, 1 / LN2, 2 * format_of(x).bias)
    high, low = constants.LN2[x.dtype.itemsize]
    head, tail = fma(n, -high, clamped), fma(n, -low, clamped.eq(x).where(tail, 0))
    r = head + tail
    total, lost = exact_sum(x.like(1), head)
    rest = fma(r * r, polynomial(r, constants.EXPM1[x.dtype.itemsize]), lost + tail)
    return _scale(total + rest, word)


@exponentials.rule(Pat(Op.EXPM1, X))
def expm1(x: UOp) -> UOp:
    bias = format_of(x).bias
    r, word = _reduce(at_most(at_least(x, -_SATURATED), (bias + 1.25) * LN2), bias - 1)
    half = _power_of_two(word, x)  # 2**n itself may overflow
    return (abs(x) < _TINY).where(x, fma(half, _expm1_near_zero(r), half - 0.5) * 2)


@exponentials.rule(Pat(Op.SIGMOID, X))
def sigmoid(x: UOp) -> UOp:
    """e/(e + 1) for e = exp(x), with both scaled up."""
    offset = format_of(x).bias + _SIGMOID_SHIFT
    r, word = _reduce(at_most(at_least(x, -offset * LN2), _SATURATED), offset)
    scaled = _exp_near_zero(r) * _power_of_two(word, x)
    return scaled / (scaled + 2.0**_SIGMOID_SHIFT)


@exponentials.rule(Pat(Op.TANH, X))
def tanh(x: UOp) -> UOp:
    """exp(2*x) = 2**n * (c + r)/(c - r) for c = r*coth(r), so one division does for both."""
    size = at_most(abs(x), _SATURATED / 2)
    n, word = _round(size, 2 / LN2, format_of(x).bias - 1)
    r = fma(n, -LN2 / 2, size)  # its error grows with n, but matters ever less
    c = polynomial(r * r, (1, *constants.COTH[x.dtype.itemsize]))
    top = fma(_power_of_two(word, x) - 0.5, c + r, r)
    return with_sign(top / (top + (c - r)), x)


@exponentials.rule(Pat((Op.SINH, Op.COSH), X, name="node"))
def hyperbolic(node: UOp, x: UOp) -> UOp:
    """sinh and cosh by the addition formulas, halved so that nothing overflows early."""
    bias, series = format_of(x).bias, constants.EXPM1[x.dtype.itemsize]
    r, word = _reduce(at_most(abs(x), (bias + 2.25) * LN2), bias - 2)
    z = r * r
    even, odd = z * polynomial(z, series[::2]), fma(r * z, polynomial(z, series[1::2]), r)
    rising = _power_of_two(word, x)
    sinh, cosh = rising - 0.0625 / rising, rising + 0.0625 / rising
    if node.op is Op.COSH:
        return (fma(sinh, odd, cosh * even) + cosh) * 2
    return (abs(x) < _TINY).where(x, with_sign((fma(cosh, odd, sinh * even) + sinh) * 2, x))


@exponentials.rule(Pat(Op.ERF, X))
def erf(x: UOp) -> UOp:
    if x.dtype.itemsize == 8:
        size = at_most(abs(x), 6)
        decay = fma(size, polynomial(size, constants.ERFC[8]), size)
        n, word = _round(decay, -1 / LN2, format_of(x).bias)
        scale = _power_of_two(word, x)  # erfc(x) = exp(-decay) = scale*exp(r)
        return with_sign(fma(-scale, _expm1_near_zero(fma(n, -LN2, -decay)), 1 - scale), x)
    # 2*t/(1 + t*t) is flat at 1, so it damps the rounding errors of t where those are greatest.
    x = at_most(at_least(x, -4), 4)
    z = x * x
    top = fma(x * z, polynomial(z, constants.ERF[0][1:]), x)
    bottom = polynomial(z, constants.ERF[1])
    return at_most(at_least(top * (bottom + bottom) / fma(bottom, bottom, top * top), -1), 1)
