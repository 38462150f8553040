"""The interpreter's operations on complex numbers.

A slack, or bound on the error, holds for each part. An element is unknown once its arithmetic
involves an infinity, a NaN or an overflow, since those depend on the order of the operations.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from llgrad.ir.dtype import BOOL, COMPLEX128, DType, real_dtype
from llgrad.ir.ops import Op
from llgrad.testing.estimates import EITHER_ZERO, UNKNOWN, Array, Estimate, float_limits, paired

ULPS = 32  # of the modulus, for a function that is made of several real ones
SMOOTH = 0.01  # of its modulus: a value that can move further may be near a pole or a cut
SMALL_WHOLE = 1 << 10  # products of whole numbers up to here are exact, and so are sums of those

# These round their operand before they apply another function.
_INDIRECT = (Op.EXP2, Op.EXPM1, Op.LOG1P, Op.POW)


def parts_of(z: Estimate) -> list[Estimate]:
    return [Estimate(part, z.slack) for part in (z.value.real, z.value.imag)]


def joined(real: Estimate, imag: Estimate) -> Estimate:
    return Estimate.within(paired(real.value, imag.value), np.maximum(real.radius, imag.radius))


def pointwise(
    op: Op, dtype: DType, operands: Sequence[Estimate], on_reals: Callable[..., Any], function: Any
) -> Estimate:
    """`on_reals` is this function for real operands, and `function` gives NumPy's for an Op."""
    z = operands[0]
    if op is Op.COMPLEX:
        return joined(*operands)
    if op in (Op.REAL, Op.IMAG):
        return parts_of(z)[op is Op.IMAG]
    if op is Op.CAST and z.value.dtype.kind != "c":
        part = on_reals(op, real_dtype(dtype), operands)
        return joined(part, Estimate(np.zeros_like(part.value)))
    if op not in (Op.CAST, Op.NEG, Op.ADD, Op.SUB, Op.EQ, Op.NE):
        return _rounded(op, dtype, operands, function(op))
    parts = [on_reals(op, real_dtype(dtype), each) for each in zip(*map(parts_of, operands))]
    return (
        on_reals(Op.AND if op is Op.EQ else Op.OR, BOOL, parts) if dtype == BOOL else joined(*parts)
    )


def _rounded(op: Op, dtype: DType, operands: Sequence[Estimate], function: Any) -> Estimate:
    epsilon, smallest, largest = float_limits(real_dtype(dtype))
    centres, radii = [x.value.astype(COMPLEX128) for x in operands], [x.radius for x in operands]
    function = np.power if op is Op.POW else function
    value = np.asarray(function(*centres))
    size, is_product = abs(value), op in (Op.MUL, Op.FMA)
    if op in _INDIRECT:
        radii[0] = radii[0] + 4 * epsilon * (abs(centres[0]) + (op in (Op.EXPM1, Op.LOG1P)))
    if op is Op.POW:
        size = size * (1 + abs(centres[1] * np.log(centres[0])))
    if is_product:
        size = np.asarray(function(*map(abs, centres)))
        spread = np.asarray(function(*[abs(x) + 2 * r for x, r in zip(centres, radii)])) - size
    else:
        spread = _spread(function, value, centres, radii)
    slack = spread + (4 if is_product else ULPS) * (epsilon * size + smallest)
    if is_product:
        is_whole = reduce(np.logical_and, [np.rint(x) == x for x in centres])
        slack = np.where(is_whole & (size <= SMALL_WHOLE) & (spread == 0), EITHER_ZERO, slack)
    far = math.sqrt(largest)
    for x in (value, *centres):
        is_safe = (abs(x) < far) & (is_product | (x == 0) | (abs(x) > 1 / far))
        slack = np.where(is_safe & ~np.isnan(slack), slack, UNKNOWN)
    return Estimate.within(value.astype(dtype), slack)


def _spread(function: Any, value: Array, centres: list[Array], radii: list[Array]) -> Array:
    """Twice the farthest that a function gets from its value, at the corners of a box."""
    corners = [
        [paired(z.real + a * r, z.imag + b * r) for a in (-1, 1) for b in (-1, 1)]
        if r.any()
        else [z]
        for z, r in zip(centres, radii)
    ]
    moved = reduce(np.maximum, [abs(function(*x) - value) for x in itertools.product(*corners)])
    widest = reduce(np.maximum, [r / np.maximum(abs(z), 1) for z, r in zip(centres, radii)])
    is_smooth = (moved <= SMOOTH * abs(value)) & (widest <= SMOOTH)
    return np.where(widest == 0, 0, np.where(is_smooth, 2 * moved, UNKNOWN))


def combined(
    combine: Op, z: Estimate, fold: Any, on_reals: Callable[[Estimate], Estimate]
) -> Estimate:
    """A sum or a product in any order. `on_reals` combines real values in the same way."""
    if combine is Op.ADD:
        return joined(*map(on_reals, parts_of(z)))
    size = abs(z.value)
    bound = on_reals(
        Estimate(size, 2 * z.radius + 4 * float_limits(size.dtype)[0] * size + EITHER_ZERO)
    )
    slack = np.where(np.isfinite(bound.value), bound.radius + EITHER_ZERO, UNKNOWN)
    return Estimate.within(
        fold(np.multiply, z.value.astype(COMPLEX128)).astype(z.value.dtype), slack
    )
