"""Target features, and helpers that build single machine instructions for the rewrites."""

from typing import NamedTuple

from llgrad.ir.dtype import SIGNED, DType
from llgrad.ir.index import high
from llgrad.ir.ops import Op
from llgrad.ir.uop import Operand, UOp

# Rows up to this long are sorted side by side, by a network whose code grows faster than they do.
NETWORK = 32


class TargetFeatures(NamedTuple):
    """What a backend tells the rewrites about its target."""

    has_fma: bool = False
    has_rounding: bool = False  # FLOOR, CEIL, TRUNC and ROUND
    has_half_conversion: bool = False  # between float16 and float32
    has_cheap_select: bool = False  # WHERE costs no more than a bitwise operation
    has_vector_division: bool = False  # of integers
    has_remainder: bool = False  # of floats, with no call of the C library
    narrow_indices: bool = False  # compute an index in int32 where its bounds allow


# The `arg` of an elementwise operation whose operands avoid its special cases, so that one
# instruction does it: integer arithmetic doesn't overflow, a shift's count is less than the width,
# a divisor is not 0 or -1, and a cast's operand fits. Integer DIV is always bare, and truncates.
BARE = "bare"


def lanes_of(value: UOp) -> int:
    return high(value.shape[0]) if value.shape else 1


def bare(op: Op, first: UOp, second: Operand) -> UOp:
    return UOp(op, first.dtype, (first, first.like(second)), BARE)


def bare_cast(x: UOp, dtype: DType) -> UOp:
    """A cast whose result is unspecified, but harmless, if `x` doesn't fit."""
    return UOp(Op.CAST, dtype, (x,), BARE)


def spread(x: UOp, like: UOp) -> UOp:
    """`x`, broadcast to a vector if `like` is one."""
    return x if x.shape == like.shape else UOp(Op.STACK, x.dtype, (x,) * lanes_of(like))


def bits(x: UOp) -> UOp:
    """A float's bits, as a signed integer."""
    return x.bitcast(SIGNED[x.dtype.itemsize])


def sign_bit(x: UOp) -> UOp:
    return bits(x) & (1 << (8 * x.dtype.itemsize - 1))


def with_sign(size: UOp, x: UOp) -> UOp:
    """`size`, negated if `x` has its sign bit set."""
    return (bits(size) ^ sign_bit(x)).bitcast(size.dtype)


def at_least(x: UOp, bound: Operand) -> UOp:
    """The maximum in one instruction. If either is NaN, it is `x`."""
    return (x < bound).where(bound, x)


def at_most(x: UOp, bound: Operand) -> UOp:
    """The minimum in one instruction. If either is NaN, it is `x`."""
    return (x > bound).where(bound, x)


def nan_where(condition: UOp, x: UOp) -> UOp:
    """NaN where `condition` holds, and `x` elsewhere."""
    # A comparison's mask is itself a NaN, so this select becomes an OR.
    return condition.where(-1, bits(x)).bitcast(x.dtype)
