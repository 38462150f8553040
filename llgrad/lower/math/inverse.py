"""The inverse trigonometric functions."""

import math

from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp
from llgrad.lower.machine import bits, with_sign
from llgrad.lower.math import constants
from llgrad.lower.math.parts import X, Y, fma, polynomial

inverses = Rules()


@inverses.rule(Pat((Op.ASIN, Op.ACOS), X, name="node"))
def arcsine(node: UOp, x: UOp) -> UOp:
    # Beyond 1/2, acos(x) = 2*asin(sqrt((1 - x)/2)).
    size = abs(x)
    small = size < 0.5
    z = small.where(x * x, fma(size, -0.5, 0.5))
    s = small.where(size, z.apply(Op.SQRT))
    angle = fma(s * z, polynomial(z, constants.ASIN[x.dtype.itemsize]), s)
    if node.op is Op.ASIN:
        return with_sign(small.where(angle, fma(angle, -2, math.pi / 2)), x)
    angle = with_sign(angle, x)
    return small.where(math.pi / 2 - angle, fma(angle, 2, (x < 0).where(x.like(math.pi), 0)))


def _angle(rise: UOp, run: UOp, ratio: UOp) -> UOp:
    """The angle in the first quadrant, where `ratio` is the lesser side over the greater."""
    z = ratio * ratio
    angle = fma(ratio * z, polynomial(z, constants.ATAN[ratio.dtype.itemsize]), ratio)
    return (rise > run).where(math.pi / 2 - angle, angle)


@inverses.rule(Pat(Op.ATAN, X))
def arctangent(x: UOp) -> UOp:
    size = abs(x)
    return with_sign(_angle(size, x.like(1), (size > 1).where(1 / size, size)), x)


@inverses.rule(Pat(Op.ATAN2, Y, X))
def direction(y: UOp, x: UOp) -> UOp:
    rise, run = abs(y), abs(x)
    ratio = (rise > run).where(run, rise) / (rise > run).where(rise, run)
    ratio = rise.eq(run).where((rise > 0).cast(x.dtype), ratio)  # also two zeros or infinities
    angle = _angle(rise, run, ratio)
    return with_sign((bits(x) < 0).where(math.pi - angle, angle), y)
