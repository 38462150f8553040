"""Elementary functions of complex numbers, on their parts.

Branch cuts, signed zeros and infinities are those of C's Annex G, as NumPy's are. A special value
is selected only where the formula would give NaN, so that the formula's derivative holds elsewhere.
"""

import math
from collections.abc import Callable

from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.complex.arithmetic import (
    FAR,
    SCALE,
    Pair,
    choose,
    is_infinite,
    modulus,
    product,
    quotient,
    scaled,
    signed,
)
from llgrad.lower.machine import at_least, at_most
from llgrad.lower.math.parts import fma

LN2 = math.log(2)
# By a part's bytes. Past this, exp(x) is taken in two factors, since a sine may bring it back.
LARGE_EXPONENT = {4: 80, 8: 700}
WHOLE_POWERS = 100  # NumPy multiplies out a whole exponent below this


def _is_finite(x: UOp) -> UOp:
    return abs(x) < math.inf


def _is_far(x: UOp) -> UOp:
    return abs(x) > 2.0 ** FAR[x.dtype.itemsize]


def _zero_like(x: UOp) -> UOp:
    """A zero with the sign of `x`."""
    return signed(x.like(0), x)


def mirrored(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """Turn an odd hyperbolic function into its trigonometric one, or back, by swapping parts."""
    return lambda z: function(z[::-1])[::-1]


# Exponentials


def _cos_sin(z: Pair, vanishes: UOp) -> Pair:
    """The cosine and sine of y, with C's special cases.

    If x is infinite and y isn't finite, the cosine is 1, and the sine is 0 where `vanishes` holds
    and NaN elsewhere.
    """
    x, y = z
    is_lost = abs(x).eq(math.inf) & ~_is_finite(y)
    sine = (is_lost & vanishes).where(_zero_like(y), y.apply(Op.SIN))
    return is_lost.where(1, y.apply(Op.COS)), sine


def exp(z: Pair) -> Pair:
    x, y = z
    is_large = x > LARGE_EXPONENT[x.dtype.itemsize]
    size = is_large.where(x * 0.5, x).apply(Op.EXP)
    again, (cosine, sine) = is_large.where(size, 1), _cos_sin(z, x < 0)
    return size * cosine * again, (y.eq(0) & ~(size < math.inf)).where(y, size * sine * again)


def expm1(z: Pair) -> Pair:
    x, y = z
    half = (y * 0.5).apply(Op.SIN)
    real = x.apply(Op.EXPM1) * y.apply(Op.COS) - 2 * half * half
    return real, x.apply(Op.EXP) * y.apply(Op.SIN)


def _hyperbolic(z: Pair, is_odd: bool) -> Pair:
    x = z[0]
    size = signed(x, x)
    is_large = size > LARGE_EXPONENT[x.dtype.itemsize]
    less_one = is_large.where(size * 0.5, size).apply(Op.EXPM1)
    power = less_one + 1
    even = (power + 1 / power) * 0.5
    odd = signed(is_large.where(even, (less_one + less_one / power) * 0.5), x)

    def times(a: UOp, b: UOp) -> UOp:
        """A product that is 0 if one factor is, even if the other isn't finite."""
        value = a * b * is_large.where(power, 1)
        return (value.ne(value) & (a.eq(0) | b.eq(0))).where(signed(_zero_like(a), b), value)

    cosine, sine = _cos_sin(z, x.eq(0))
    return times(odd if is_odd else even, cosine), times(even if is_odd else odd, sine)


def sinh(z: Pair) -> Pair:
    return _hyperbolic(z, is_odd=True)


def cosh(z: Pair) -> Pair:
    return _hyperbolic(z, is_odd=False)


def tanh(z: Pair) -> Pair:
    """(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y), all divided by exp(2|x|)."""
    x, y = z
    exponent = signed(x, x) * -2
    small, rest = exponent.apply(Op.EXP), 0 - exponent.apply(Op.EXPM1)
    cosine, sine = _cos_sin(z, x.ne(0))
    below = fma(rest, rest, 4 * small * cosine * cosine)
    real, imag = signed(rest * (1 + small) / below, x), 4 * sine * cosine * small / below
    return (x.eq(0) & real.ne(real)).where(x, real), (y.eq(0) & x.ne(x)).where(y, imag)


# Logarithms, roots and powers


def _log_modulus(z: Pair) -> UOp:
    """log|z|. Near the unit circle, it corrects for the rounding of the square."""
    larger, smaller = at_least(abs(z[0]), abs(z[1])), at_most(abs(z[1]), abs(z[0]))
    w, shift = scaled(z), SCALE[z[0].dtype.itemsize] * LN2
    square = w.square
    is_near = (larger > 0.5) & (larger < 2)
    lost = fma(larger - 1, larger + 1, smaller * smaller) - (square - 1)
    twice = square.apply(Op.LOG) + is_near.where(lost, 0) / is_near.where(square, 1)
    return is_infinite(z).where(math.inf, fma(twice, 0.5, w.by_scale(shift, -shift, 0)))


def log(z: Pair) -> Pair:
    return _log_modulus(z), z[1].apply(Op.ATAN2, z[0])


def sqrt(z: Pair) -> Pair:
    (x, y), w = z, scaled(z)
    mean = (signed(w.x, x) + w.square.apply(Op.SQRT)) * 0.5
    larger = is_infinite(z).where(math.inf, mean.apply(Op.SQRT) * w.factor(-0.5))
    is_end = larger.eq(0) | abs(y).eq(math.inf)
    smaller = signed(y, y) / is_end.where(1, larger * 2)
    is_left = (signed(x.like(1), x) < 0) & x.eq(x)
    return is_left.where(smaller, larger), signed(is_left.where(larger, smaller), y)


def power(z: Pair, exponent: Pair) -> Pair:
    """`z ** exponent` as in NumPy, which multiplies out small whole exponents."""
    n, imag = exponent
    one, is_known = (n.like(1), n.like(0)), n.op is Op.CONST and imag.op is Op.CONST
    if is_known and not imag.arg and abs(n.arg) < WHOLE_POWERS and not n.arg % 1:
        value = _whole_power(z, n)
    else:
        value = exp(_times_logarithm(exponent, z))
        if not is_known:
            is_whole = imag.eq(0) & (abs(n) < WHOLE_POWERS) & n.apply(Op.TRUNC).eq(n)
            value = choose(is_whole, _whole_power(z, n), value)
    of_zero = (n > 0).where(0, n.like(math.nan))
    value = choose(z[0].eq(0) & z[1].eq(0), (of_zero, of_zero), value)
    return choose(n.eq(0) & imag.eq(0), one, value)


def _times_logarithm(a: Pair, z: Pair) -> Pair:
    """As in C's products, an infinite factor gives an infinity even beside a NaN."""
    b = log(z)
    if all(part.op is Op.CONST and math.isfinite(part.arg) for part in a):
        return product(a, (b[0], (b[0].eq(math.inf) & b[1].ne(b[1])).where(0, b[1])))
    value = x, y = product(a, b)
    real, imag = (
        (part > 0).where(math.inf, (part < 0).where(-math.inf, part.like(math.nan)))
        for part in product(_direction(a), _direction(b))
    )
    return choose(x.ne(x) & y.ne(y) & (is_infinite(a) | is_infinite(b)), (real, imag), value)


def _direction(z: Pair) -> Pair:
    """A finite number that points the same way. A part that is NaN counts as 0."""
    x, y = (part.ne(part).where(0, part) for part in z)
    across, up = (_is_finite(part).where(0, signed(part.like(1), part)) for part in (x, y))
    return choose(is_infinite(z), (across, up), (x, y))


def _whole_power(z: Pair, n: UOp) -> Pair:
    """`z ** n` by repeated squaring. NumPy starts from 1, except for the exponents 1, 2 and 3."""
    one, square = (n.like(1), n.like(0)), product(z, z)
    short = {1: z, 2: square, 3: product(z, square)}
    value, factor = one, z
    if n.op is Op.CONST:
        for bit in range(int(abs(n.arg)).bit_length()):
            value = product(value, factor) if int(abs(n.arg)) >> bit & 1 else value
            factor = product(factor, factor)
        return short.get(n.arg, quotient(one, value) if n.arg < 0 else value)
    left = abs(n)
    for _ in range(WHOLE_POWERS.bit_length()):
        half = (left * 0.5).apply(Op.TRUNC)
        value = choose(left.ne(half * 2), product(value, factor), value)
        left, factor = half, product(factor, factor)
    value = choose(n < 0, quotient(one, value), value)
    for count, exact in short.items():
        value = choose(n.eq(count), exact, value)
    return value


# Inverses, by Kahan's formulas


def _roots(z: Pair) -> tuple[Pair, Pair, UOp, UOp]:
    """sqrt(1 - z), sqrt(1 + z), the imaginary part of asin(z), and whether z dwarfs 1."""
    x, y = z
    a, b, is_far = sqrt((1 - x, -y)), sqrt((1 + x, y)), _is_far(x) | _is_far(y)
    height = (a[0] * b[1] - a[1] * b[0]).apply(Op.ASINH)
    return a, b, is_far.where(signed(_log_modulus(z) + LN2, y), height), is_far


def asin(z: Pair) -> Pair:
    (x, y), (a, b, height, is_far) = z, _roots(z)
    across = is_far.where(abs(y), a[0] * b[0] - a[1] * b[1])
    return (x.eq(0) & y.ne(y)).where(x, x.apply(Op.ATAN2, across)), height


def acos(z: Pair) -> Pair:
    (x, y), (a, b, height, is_far) = z, _roots(z)
    angle = is_far.where(abs(y), a[0]).apply(Op.ATAN2, is_far.where(x, b[0]))
    return (x.eq(0) & y.ne(y)).where(math.pi / 2, is_far.where(angle, angle * 2)), -height


def acosh(z: Pair) -> Pair:
    angle, height = acos(z)
    return signed(height, height), signed(angle, z[1])


def atanh(z: Pair) -> Pair:
    x, y = z
    size = signed(x, x)
    gap = modulus((1 - size, y))  # from the nearer pole
    at_pole = gap < 2.0 ** -FAR[x.dtype.itemsize]
    usual = (size / gap * 4 / gap).apply(Op.LOG1P) * 0.25
    real = at_pole.where((LN2 - gap.apply(Op.LOG)) * 0.5, usual)
    real = (is_infinite(z) | (x.eq(0) & y.ne(y))).where(0, real)
    across = abs(y).eq(math.inf).where(-math.inf, (1 - x) * (1 + x) - y * y)
    up = _is_far(y).where(signed(y.like(1), y), y * 2)
    return signed(real, x), up.apply(Op.ATAN2, across) * 0.5
