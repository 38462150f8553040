"""The interpreter's elementwise operations, and how slack passes through them."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from llgrad.ir.dtype import BOOL, FLOAT32, FLOAT64, DType, is_complex, is_float, is_half
from llgrad.ir.ops import COMPARISONS, TRANSCENDENTAL, Op
from llgrad.testing import complexes
from llgrad.testing.estimates import EITHER_ZERO, UNKNOWN, Array, Estimate, float_limits

TRANSCENDENTAL_ULPS = 16  # the loosest bound that OpenCL sets on a function that llgrad uses

_SPELLED_DIFFERENTLY = (
    "NEG:negative NOT:invert ROUND:rint SUB:subtract MUL:multiply DIV:divide "
    "FLOORDIV:floor_divide MAX:maximum MIN:minimum AND:bitwise_and OR:bitwise_or XOR:bitwise_xor "
    "SHL:left_shift SHR:right_shift LT:less LE:less_equal EQ:equal NE:not_equal"
)
_NAMES = dict(pair.split(":") for pair in _SPELLED_DIFFERENTLY.split())
_FORMULAS: dict[Op, Callable[..., Array]] = {
    Op.FMA: lambda a, b, c: a * b + c,
    Op.SIGMOID: lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Op.POW: np.float_power,  # `power` takes a root for 0.5, which differs at -0 and -inf
    Op.CAST: lambda x: x,
}
_ROUNDINGS = (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND)
# These aren't monotonic, so their values at an interval's ends don't bound them inside it.
_ERRATIC = (Op.FLOORDIV, Op.MOD, Op.FMOD, Op.ATAN2, Op.BITCAST)
_SEE_THE_SIGN_OF_ZERO = (Op.DIV, Op.FLOORDIV, Op.POW, Op.ATAN2, Op.BITCAST)


def function_of(op: Op) -> Callable[..., Array]:
    return _FORMULAS.get(op) or getattr(np, _NAMES.get(op.name, op.name.lower()))


def pointwise(op: Op, dtype: DType, operands: Sequence[Estimate]) -> Estimate:
    """An elementwise operation whose result has `dtype`."""
    if op is Op.WHERE:
        return _select(*operands)
    if is_complex(dtype) or is_complex(operands[0].value.dtype):
        return complexes.pointwise(op, dtype, operands, pointwise, function_of)
    value = np.asarray(_value(op, dtype, [x.value for x in operands]))
    slack = _own_slack(op, value, [x.value for x in operands])
    if any(x.slack is not None for x in operands):
        slack = slack + _inherited_slack(op, value, operands)
    return Estimate.within(value, slack)


def _select(condition: Estimate, first: Estimate, second: Estimate) -> Estimate:
    value = np.where(condition.value, first.value, second.value)
    if condition.slack is None and first.slack is None and second.slack is None:
        return Estimate(value)
    slack = np.where(condition.value, first.radius, second.radius)
    return Estimate.within(value, np.where(condition.radius > 0, UNKNOWN, slack))


def _value(op: Op, dtype: DType, values: list[Array]) -> Array:
    source = values[0].dtype
    if op is Op.CAST:
        return _cast(values[0], dtype)
    if op is Op.BITCAST:
        return values[0].view(dtype)
    if op in _ROUNDINGS and not is_float(source):
        return values[0]
    if op in TRANSCENDENTAL or is_half(source):
        values = [x.astype(FLOAT64 if op in TRANSCENDENTAL else FLOAT32) for x in values]
    if op is Op.POW:  # C's pow treats a signalling NaN apart
        values = [np.where(x == x, x, np.nan) for x in values]
    return np.asarray(function_of(op)(*values)).astype(dtype, copy=False)


def _cast(x: Array, dtype: DType) -> Array:
    if not is_float(x.dtype) or is_float(dtype) or dtype == BOOL:
        return (x.astype(FLOAT32) if is_half(x.dtype) else x).astype(dtype)
    wide, info = x.astype(FLOAT64), np.iinfo(dtype)
    inside = np.where((wide > info.min) & (wide < info.max), wide, 0).astype(dtype)
    ends = np.array([info.min, info.max], dtype)
    return np.where(wide <= info.min, ends[0], np.where(wide >= info.max, ends[1], inside))


def _rounding(dtype: DType, size: Array, ulps: float) -> Array:
    """The slack of rounding a finite result. Near overflow, it might be infinite or not."""
    epsilon, smallest, largest = float_limits(dtype)
    slack = ulps * (epsilon * size + 2 * smallest)
    return np.where(np.isfinite(size), np.where(size + slack > largest, UNKNOWN, slack), 0)


def _own_slack(op: Op, value: Array, values: list[Array]) -> Array:
    """How far an operation's result may be off when its operands are exact."""
    dtype, first = value.dtype, values[0]
    if op is Op.BITCAST and is_float(first.dtype):
        return np.where(first != first, UNKNOWN, 0)
    if not is_float(dtype):
        return np.zeros(())
    if op in TRANSCENDENTAL:
        size = abs(function_of(op)(*[x.astype(FLOAT64) for x in values]))
        size = np.where(size > 2 * float_limits(dtype)[2], np.inf, size)
        return _rounding(dtype, size, 1 if is_half(dtype) else TRANSCENDENTAL_ULPS)
    if op is Op.FMA:
        a, b, c = (abs(x.astype(FLOAT64)) for x in values)
        return _rounding(dtype, a * b + c, 2)
    if op in (Op.MAX, Op.MIN):
        zeros = (first == 0) & (values[1] == 0) & (np.signbit(first) != np.signbit(values[1]))
        return np.where(zeros, EITHER_ZERO, 0)
    if op is Op.CAST and dtype.name == "bfloat16":  # ml_dtypes rounds twice, through float32
        wide = first.astype(FLOAT64)
        return np.where(first.astype(FLOAT32) == wide, 0, _rounding(dtype, abs(wide), 1))
    return np.zeros(())


def _inherited_slack(op: Op, value: Array, operands: Sequence[Estimate]) -> Array:
    """How far the result can move when the operands move within their slack."""
    widest = np.broadcast_to(reduce(np.maximum, [x.radius for x in operands]), value.shape)
    if op in _ERRATIC or not is_float(operands[0].value.dtype):
        harmless = EITHER_ZERO if op in (Op.MOD, Op.FMOD) else 0
        return np.where(widest > harmless, UNKNOWN, widest)
    centres = [x.value.astype(FLOAT64) for x in operands]
    radii = [x.radius for x in operands]
    if op in COMPARISONS:
        moved = np.where(abs(centres[0] - centres[1]) <= radii[0] + radii[1], UNKNOWN, 0)
    elif value.dtype == BOOL:
        moved = np.where(abs(centres[0]) <= radii[0], UNKNOWN, 0)
    elif not is_float(value.dtype):
        low, high = (_cast(centres[0] + side * radii[0], value.dtype) for side in (-1, 1))
        moved = np.where(low == high, 0, UNKNOWN)
    else:
        moved = _spread(op, value.dtype, centres, radii)
    slack = np.where(widest == UNKNOWN, UNKNOWN, moved)
    if op in _SEE_THE_SIGN_OF_ZERO:
        return np.where(widest > 0, slack, 0)
    unsigned = np.where((widest > 0) & (value == 0) & is_float(value.dtype), EITHER_ZERO, 0)
    return np.where(widest > EITHER_ZERO, slack, unsigned)


def _spread(op: Op, dtype: DType, centres: list[Array], radii: list[Array]) -> Array:
    """The farthest that a float function gets from its value, at the corners of a box."""
    function = function_of(op)
    middle, spread = function(*centres), np.zeros(())
    ends = [(x - r, x + r) if r.any() else (x,) for x, r in zip(centres, radii)]
    for corner in itertools.product(*ends):
        found = function(*corner)
        alike = (found == middle) | (np.isnan(found) & np.isnan(middle))
        spread = np.maximum(spread, np.where(alike, 0, abs(found - middle)))
    touches_zero = [(r > 0) & (abs(x) <= r) for x, r in zip(centres, radii)]
    if op in (Op.SIN, Op.COS):
        spread = np.where(np.isnan(middle), 0, radii[0])
    elif op is Op.TAN:
        spread = np.where(abs(np.cos(centres[0])) <= radii[0], UNKNOWN, spread)
    elif op is Op.DIV:
        spread = np.where(touches_zero[1], UNKNOWN, spread)
    elif op is Op.POW:
        spread = np.where(touches_zero[0] | ((centres[0] <= 0) & (radii[1] > 0)), UNKNOWN, spread)
    spread = np.where(np.isnan(spread), UNKNOWN, spread)
    ulps = TRANSCENDENTAL_ULPS if op in TRANSCENDENTAL else 2
    return np.asarray(spread + _rounding(dtype, abs(middle) + spread, ulps))
