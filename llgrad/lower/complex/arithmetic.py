"""Products, quotients and moduli of complex numbers, on their parts."""

import math
from typing import NamedTuple, TypeAlias

from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, UOp
from llgrad.lower.machine import at_least, bits
from llgrad.lower.math.parts import fma

Pair: TypeAlias = tuple[UOp, UOp]  # the real part, and the imaginary one

# By the bytes of a part. Beyond 2**FAR or its reciprocal, a square may overflow or underflow.
# Scaling by 2**SCALE, whose exponent is even, brings any such number back into range.
FAR, SCALE = {4: 50, 8: 500}, {4: 90, 8: 600}


def choose(condition: UOp, a: Pair, b: Pair) -> Pair:
    return condition.where(a[0], b[0]), condition.where(a[1], b[1])


def signed(size: UOp, x: UOp) -> UOp:
    """`size`, negated if `x` has its sign bit set. A select, unlike a XOR, has a derivative."""
    return (bits(x) < 0).where(-size, size)


def is_infinite(z: Pair) -> UOp:
    return abs(z[0]).eq(math.inf) | abs(z[1]).eq(math.inf)


def product(a: Pair, b: Pair) -> Pair:
    """Rounded after each operation, as a product of Python's or NumPy's scalars is."""
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def fused_product(a: Pair, b: Pair) -> Pair:
    """The product, with the same two FMAs as NumPy's loop over arrays."""
    return fma(a[0], b[0], -(a[1] * b[1])), fma(a[0], b[1], a[1] * b[0])


def multiply_add(a: Pair, b: Pair, c: Pair) -> Pair:
    return fma(-a[1], b[1], fma(a[0], b[0], c[0])), fma(a[1], b[0], fma(a[0], b[1], c[1]))


def over_real(a: Pair, b: Pair) -> tuple[Pair, UOp]:
    """`a / b` as a fraction with a real denominator, by Smith's method, which squares nothing."""
    is_wide = abs(b[0]) >= abs(b[1])
    large, small = is_wide.where(*b), is_wide.where(*b[::-1])
    ratio = small / large
    wide, tall = (
        (a[0] + a[1] * ratio, a[1] - a[0] * ratio),
        (a[0] * ratio + a[1], a[1] * ratio - a[0]),
    )
    return choose(is_wide, wide, tall), large + small * ratio


def quotient(a: Pair, b: Pair) -> Pair:
    """`a / b`, with NumPy's roundings and its infinities for a divisor of zero."""
    above, below = over_real(a, b)
    by_zero = b[0].eq(0) & b[1].eq(0)
    (real, imag), scale = choose(by_zero, a, above), 1 / by_zero.where(0, below)
    return real * scale, imag * scale


class Scaled(NamedTuple):
    """A complex number times a power of two, such that its parts can be squared."""

    x: UOp
    y: UOp
    is_huge: UOp
    is_tiny: UOp

    @property
    def square(self) -> UOp:
        """The squared modulus."""
        return fma(self.x, self.x, self.y * self.y)

    def by_scale(self, huge: float, tiny: float, usual: float) -> UOp:
        return self.is_huge.where(huge, self.is_tiny.where(tiny, self.x.like(usual)))

    def factor(self, power: float) -> UOp:
        """The scale to some power."""
        exponent = SCALE[self.x.dtype.itemsize] * power
        return self.by_scale(2.0**-exponent, 2.0**exponent, 1)


def scaled(z: Pair) -> Scaled:
    larger, far = at_least(abs(z[0]), abs(z[1])), 2.0 ** FAR[z[0].dtype.itemsize]
    found = Scaled(*z, larger > far, larger < 1 / far)
    return found._replace(x=z[0] * found.factor(1), y=z[1] * found.factor(1))


def modulus(z: Pair) -> UOp:
    w = scaled(z)
    root = w.square.apply(Op.SQRT)
    if root.flags & GRAD:  # in a routine that is differentiated. The slope at 0 is 0
        root = w.square.eq(0).where(0, w.square.eq(0).where(1, w.square).apply(Op.SQRT))
    return is_infinite(z).where(math.inf, root * w.factor(-1))
