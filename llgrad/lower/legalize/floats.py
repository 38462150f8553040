"""The float32 and float64 operations that take more than one instruction."""

import math

from llgrad.ir.dtype import INT32, convert, is_float, is_integer, limits
from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp
from llgrad.lower.machine import (
    BARE,
    TargetFeatures,
    at_least,
    at_most,
    bare,
    bare_cast,
    nan_where,
    sign_bit,
    with_sign,
)

floats = Rules()

_A, _B = Pat.var("a"), Pat.var("b")


@floats.rule(Pat(Op.FMA, _A, _B, Pat.var("c")))
def unfuse(a: UOp, b: UOp, c: UOp, context: TargetFeatures) -> UOp | None:
    return None if context.has_fma else a * b + c


@floats.rule(Pat((Op.MAX, Op.MIN), _A, _B, name="node", dtype=is_float))
def extremum(node: UOp, a: UOp, b: UOp, context: TargetFeatures) -> UOp:
    result = at_least(a, b) if node.op is Op.MAX else at_most(a, b)
    if b.op is Op.CONST and not math.isnan(b.arg):
        return result
    return b.ne(b).where(b, result) if context.has_cheap_select else nan_where(b.ne(b), result)


@floats.rule(Pat((Op.FLOORDIV, Op.MOD), _A, _B, name="node", dtype=is_float))
def floor_divide(node: UOp, a: UOp, b: UOp) -> UOp:
    """Python's and NumPy's way: correct the exact remainder, and derive the quotient from it."""
    remainder = a.apply(Op.FMOD, b)
    rounded_up = remainder.ne(0) & ((remainder < 0) ^ (b < 0))
    if node.op is Op.MOD:
        zero = sign_bit(b).bitcast(b.dtype)
        return remainder.eq(0).where(zero, rounded_up.where(remainder + b, remainder))
    near = (a - remainder) / b - rounded_up.cast(a.dtype)
    whole = near.apply(Op.FLOOR)
    whole = (near - whole > 0.5).where(whole + 1, whole)
    return b.eq(0).where(a / b, near.eq(0).where(sign_bit(a / b).bitcast(a.dtype), whole))


@floats.rule(Pat(Op.FMOD, _A, _B, name="node", dtype=is_float))
def remainder_by_division(node: UOp, a: UOp, b: UOp, context: TargetFeatures) -> UOp | None:
    """The rounded quotient is right or one too large. Either way, an FMA's remainder is exact."""
    if node.arg == BARE or context.has_remainder or not context.has_fma:
        return None
    x, y = abs(a), abs(b)
    quotient = (x / y).apply(Op.TRUNC)
    rest = (-quotient).apply(Op.FMA, y, x)
    is_exact = (quotient < _whole_from(a)) & (y < math.inf)
    usual = with_sign((rest < 0).where(rest + y, rest), a)
    return UOp(Op.RARE, a.dtype, (~is_exact, bare(Op.FMOD, a, b), usual))


def _whole_from(x: UOp) -> float:
    """The magnitude from which every float of this dtype is a whole number."""
    return float(2 ** (23 if x.dtype.itemsize == 4 else 52))


@floats.rule(Pat((Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND), _A, name="node"))
def round_by_adding(node: UOp, a: UOp, context: TargetFeatures) -> UOp | None:
    if context.has_rounding:
        return None
    if node.op is Op.CEIL:
        return -(-a).apply(Op.FLOOR)
    if node.op is Op.TRUNC:
        return with_sign(abs(a).apply(Op.FLOOR), a)
    whole = _whole_from(a)
    nearest = (abs(a) < whole).where(with_sign(abs(a) + whole - whole, a), a)
    return nearest if node.op is Op.ROUND else nearest - (nearest > a).cast(a.dtype)


@floats.rule(Pat(Op.CAST, Pat.var("a", is_float), name="cast", dtype=is_integer))
def saturate(cast: UOp, a: UOp) -> UOp | None:
    if cast.arg == BARE:
        return None
    low, high = limits(cast.dtype)
    a = (a > 0).where(a, 0) if low == 0 else a.eq(a).where(at_least(a, low), 0)
    if convert(high, a.dtype) == high:
        whole = INT32 if cast.dtype.itemsize < 4 else cast.dtype
        return bare_cast(at_most(a, high), whole).cast(cast.dtype)
    return (a < high).where(bare_cast(a, cast.dtype), high)
