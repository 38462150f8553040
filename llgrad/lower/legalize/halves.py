"""float16 and bfloat16: each operation is done in float32, and its result is rounded."""

from llgrad.ir.dtype import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    UINT16,
    DType,
    is_half,
    is_integer,
)
from llgrad.ir.ops import COMPARISONS, ELEMENTWISE, Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp
from llgrad.lower.machine import TargetFeatures, at_most, bits

halves = Rules()

_X = Pat.var("x")
_ARITHMETIC = ELEMENTWISE - COMPARISONS - {Op.WHERE, Op.CAST, Op.BITCAST}
_EXTRA_BITS = 13  # in float32's fraction, over float16's
_REBIAS = (127 - 15) << 23  # the difference between their exponents' biases, in place
_SMALLEST_NORMAL = 2.0**-14  # of float16


@halves.rule(Pat((Op.NEG, Op.ABS), _X, name="node", dtype=is_half))
def change_sign(node: UOp, x: UOp) -> UOp:
    return (bits(x) ^ 0x8000 if node.op is Op.NEG else bits(x) & 0x7FFF).bitcast(x.dtype)


@halves.rule(Pat(_ARITHMETIC, name="node", dtype=is_half))
def compute_in_float32(node: UOp) -> UOp:
    return UOp(node.op, FLOAT32, tuple([x.cast(FLOAT32) for x in node.src])).cast(node.dtype)


@halves.rule(Pat(COMPARISONS, Pat.var("x", is_half), Pat.var("y"), name="node"))
def compare_in_float32(node: UOp, x: UOp, y: UOp) -> UOp:
    return node.replace((x.cast(FLOAT32), y.cast(FLOAT32)))


@halves.rule(Pat(Op.CAST, Pat.var("x", is_half), name="cast"))
def widen(cast: UOp, x: UOp, context: TargetFeatures) -> UOp | None:
    if cast.dtype != FLOAT32:
        return x.cast(FLOAT32).cast(cast.dtype)
    if x.dtype != FLOAT16:
        return (x.bitcast(UINT16).cast(INT32) << 16).bitcast(FLOAT32)
    return None if context.has_half_conversion else _from_float16(x)


@halves.rule(Pat(Op.CAST, _X, name="cast", dtype=is_half))
def narrow(cast: UOp, x: UOp, context: TargetFeatures) -> UOp | None:
    if x.dtype != FLOAT32:
        return _round_to_odd(x, cast.dtype).cast(cast.dtype)
    if cast.dtype != FLOAT16:
        rounded = x.ne(x).where(0x7FC0, _drop_bits(bits(x), 16))
        return rounded.cast(INT16).bitcast(cast.dtype)
    return None if context.has_half_conversion else _to_float16(x)


def _drop_bits(word: UOp, count: int) -> UOp:
    """`word / 2**count`, with ties to even."""
    return (word + ((1 << (count - 1)) - 1) + ((word >> count) & 1)) >> count


def _from_float16(x: UOp) -> UOp:
    word = bits(x).cast(INT32)
    size = (word & 0x7FFF) << _EXTRA_BITS
    subnormal = bits((word & 0x3FF).cast(FLOAT32) * 2.0**-24)
    normal = (size < 0x7C00 << _EXTRA_BITS).where(size + _REBIAS, size | 0x7F800000)
    size = (size < 0x400 << _EXTRA_BITS).where(subnormal, normal)
    return (size | (word & (1 << 31))).bitcast(FLOAT32)


def _to_float16(x: UOp) -> UOp:
    size = at_most(abs(x), 2.0**16)
    # The last place of 0.5 is a subnormal float16's, so this addition does the rounding.
    subnormal = bits(size + 0.5) & 0x7FF
    normal = _drop_bits(bits(size) - _REBIAS, _EXTRA_BITS)
    word = x.ne(x).where(0x7E00, (size < _SMALLEST_NORMAL).where(subnormal, normal))
    return (word | ((bits(x) >> 16) & -0x8000)).cast(INT16).bitcast(FLOAT16)


def _round_to_odd(x: UOp, half: DType) -> UOp:
    """`x` as a float32 whose last bit is set if it is inexact, so a second rounding is right."""
    # An integer that float32 can't hold overflows float16 anyway.
    if is_integer(x.dtype) and x.dtype.itemsize >= 4 and half != FLOAT16:
        size, exact = abs(x.cast(FLOAT32)), x
        # Each range of sizes keeps from 10 bits, two more than bfloat16 has, to float32's 24.
        for dropped in range(14, 8 * x.dtype.itemsize - 10, 14):
            lost = (1 << dropped) - 1
            odd = (exact | ((exact & lost) + lost)) & ~lost
            x = (size < 2.0 ** (dropped + 10)).where(x, odd)
    nearest = x.cast(FLOAT32)
    if x.dtype != FLOAT64:
        return nearest
    back = nearest.cast(FLOAT64)
    truncated = bits(nearest) - (abs(back) > abs(x)).cast(INT32)
    return (truncated | back.ne(x).cast(INT32)).bitcast(FLOAT32)
