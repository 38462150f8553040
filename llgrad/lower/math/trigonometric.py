"""Sine, cosine and tangent. An angle becomes n steps of pi or pi/2, and a small remainder."""

import math
from functools import cache

from llgrad.ir.dtype import FLOAT64, INT32, UINT32, UINT64
from llgrad.ir.ops import MemoryAccess, Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.machine import (
    TargetFeatures,
    at_least,
    at_most,
    bare,
    bits,
    lanes_of,
    with_sign,
)
from llgrad.lower.math import constants
from llgrad.lower.math.parts import X, exact_sum, fma, format_of, polynomial, rare

trigonometry = Rules()

# Up to 2 to this power, a few pieces of pi reduce an angle. More would need further pieces.
_NEAR = {4: 16, 8: 20}
_LIMB = 30  # bits: two products of limbs and a carry fit in 64
_STRIDE = 6  # bits between the table's overlapping limbs
_WINDOW = {4: 3, 8: 6}  # limbs of 1/(2*pi) that cover the worst cancellation


@trigonometry.rule(Pat((Op.SIN, Op.COS), X, name="node"))
def sine(node: UOp, x: UOp, context: TargetFeatures) -> UOp:
    # cos(x) = sin(x + pi/2), and each step of pi changes the sign.
    shifted = node.op is Op.COS
    far = with_sign(*_reduce_far(x, 2, shifted))
    near = with_sign(*_reduce_near(x, 2, shifted, context))
    r = rare(_is_far(x), far if shifted else with_sign(far, x), near)
    cube = fma(r, r * r, 0.0)  # adding 0 is what lets the sum below keep the sign of -0
    result = fma(cube, polynomial(r * r, constants.SIN[x.dtype.itemsize]), r)
    return at_most(at_least(result, -1), 1)


@trigonometry.rule(Pat(Op.TAN, X))
def tangent(x: UOp, context: TargetFeatures) -> UOp:
    far = with_sign(_tangent(*_reduce_far(x, 4, False)), x)
    return rare(_is_far(x), far, _tangent(*_reduce_near(x, 4, False, context)))


def _tangent(r: UOp, parity: UOp) -> UOp:
    c = polynomial(r * r, (1, *constants.COT[r.dtype.itemsize]))  # r*cot(r)
    odd = bits(parity) < 0
    return odd.where(-c, r) / odd.where(r, c)


def _is_far(x: UOp) -> UOp:
    return abs(x) > 2.0 ** _NEAR[x.dtype.itemsize]


def _reduce_near(x: UOp, steps: int, shifted: bool, features: TargetFeatures) -> tuple[UOp, UOp]:
    """(r, parity) with x = n*2*pi/steps + r, where n is odd if `parity` has its sign bit set.

    `shifted` adds half a step to x.
    """
    size, shifter = x.dtype.itemsize, format_of(x).shifter
    scale = steps / math.tau
    rounded = fma(x, scale, 0.5) + shifter if shifted else fma(x, scale, shifter)
    n, r = rounded - shifter - (0.5 if shifted else 0), x
    if not features.has_fma:
        n, r = n.cast(FLOAT64), r.cast(FLOAT64)
    for piece in constants.PI[size] if features.has_fma else constants.SHORT_PI[size]:
        r = fma(n, -piece * 2 / steps, r)
    return r.cast(x.dtype), (bits(rounded) << (8 * size - 1)).bitcast(x.dtype)


def _reduce_far(x: UOp, steps: int, shifted: bool) -> tuple[UOp, UOp]:
    """`_reduce_near` for |x| of any size, by Payne and Hanek's method."""
    first, *digits = _turns(x)
    step = (1 << _LIMB) // steps
    first = first + (step if shifted else step // 2)
    turns, low = ((first & (step - 1)) - step // 2).cast(FLOAT64), None
    for place, digit in enumerate(digits, 1):
        turns, lost = exact_sum(turns, digit.cast(FLOAT64) * 2.0 ** (-_LIMB * place))
        low = lost if low is None else low + lost
    high, rest = (piece * 2.0 ** (1 - _LIMB) for piece in constants.PI[8][:2])
    r = turns * high
    if x.dtype == FLOAT64 and low is not None:
        r = fma(turns, high, fma(turns, rest, low * high))
    parity = first.cast(bits(x).dtype) << (8 * x.dtype.itemsize - step.bit_length())
    return r.cast(x.dtype) + (x - x), parity.bitcast(x.dtype)  # infinity gives NaN


def _turns(x: UOp) -> list[UOp]:
    """The leading limbs of the fraction of |x|/(2*pi), as int32s.

    The exponent picks a window of 1/(2*pi). Whatever comes before it gives whole turns.
    """
    size, (fraction, bias) = x.dtype.itemsize, format_of(x)
    word = bits(abs(x))
    exponent = ((word >> fraction).cast(INT32) - (bias + _NEAR[size])).apply(Op.MAX, 0)
    start = (exponent * (2**16 // _STRIDE + 1)) >> 16  # exponent // _STRIDE
    significand = (word & ((1 << fraction) - 1)) | (1 << fraction)
    significand = bare(Op.SHL, significand, (exponent - start * _STRIDE).cast(word.dtype))
    factors = [significand] if size == 4 else [significand & (2**_LIMB - 1), significand >> _LIMB]
    factors = [factor.cast(UINT32).cast(UINT64) for factor in factors]
    table = UOp(Op.TABLE, UINT32, (), _limbs(_NEAR[size] - fraction))
    access = MemoryAccess(lanes=lanes_of(x))
    window = [
        UOp(Op.LOAD, UINT32, (table, bare(Op.ADD, start, k * _LIMB // _STRIDE), TRUE), access)
        for k in range(_WINDOW[size])
    ]
    digits, carry = [], factors[0].like(0)
    for place in reversed(range(len(window))):
        for factor, limb in zip(factors, window[place:]):
            carry = factor * limb.cast(UINT64) + carry
        digits.append(carry.cast(INT32) & (2**_LIMB - 1))
        carry = carry >> _LIMB
    return digits[:0:-1]


@cache
def _limbs(exponent: int) -> tuple[int, ...]:
    """The first limb of the fraction of 2**k/(2*pi), for each stride of k from `exponent`."""
    digits, length = int(constants.TURNS_PER_RADIAN, 16), 4 * len(constants.TURNS_PER_RADIAN)
    shifts = range(length - exponent - _LIMB, 0, -_STRIDE)
    return tuple((digits >> shift) % 2**_LIMB for shift in shifts)
