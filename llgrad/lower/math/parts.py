"""What the functions share: float formats, polynomials, and error-free arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat
from llgrad.ir.uop import Operand, UOp
from llgrad.lower.machine import TargetFeatures, bits

X, Y = Pat.var("x"), Pat.var("y")

# A longer polynomial is split into even and odd halves, which run side by side. That halves
# its latency and costs a multiplication.
LONGEST_CHAIN = 8


class Format(NamedTuple):
    fraction: int  # bits
    bias: int  # of the exponent

    @property
    def shifter(self) -> float:
        """Adding this rounds a float to an integer, which lands in the sum's low bits."""
        return 1.5 * 2.0**self.fraction


def format_of(x: UOp) -> Format:
    return Format(23, 127) if x.dtype.itemsize == 4 else Format(52, 1023)


def fma(a: UOp, b: Operand, c: Operand) -> UOp:
    return a.apply(Op.FMA, b, c)


def rare(condition: UOp, unusual: UOp, usual: UOp) -> UOp:
    return UOp(Op.RARE, usual.dtype, (condition, unusual, usual))


def polynomial(x: UOp, coefficients: Sequence[float]) -> UOp:
    if len(coefficients) > LONGEST_CHAIN:
        # The leading terms decide the rounding error, so they stay in one chain.
        result = fma(horner(x * x, coefficients[3::2]), x, horner(x * x, coefficients[2::2]))
        return fma(fma(result, x, coefficients[1]), x, coefficients[0])
    return horner(x, coefficients)


def horner(x: UOp, coefficients: Sequence[float]) -> UOp:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def exact_sum(large: UOp, small: UOp) -> tuple[UOp, UOp]:
    """The rounded sum and its rounding error. `large` is the larger in magnitude, or 0."""
    total = large + small
    return total, small - (total - large)


def exact_product(a: UOp, b: UOp, features: TargetFeatures) -> tuple[UOp, UOp]:
    """The rounded product of two float64s, and its rounding error."""
    product = a * b
    if features.has_fma:
        return product, fma(a, b, -product)
    a_high, b_high = ((bits(x) & -(1 << 27)).bitcast(x.dtype) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
