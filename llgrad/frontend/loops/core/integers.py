"""Python's ints, which never wrap.

A result that may not fit keeps its low 64 bits, and the condition that there are no more. That is
checked only when all of the bits matter, so `(h * prime) & mask` needs no check at all.
"""

import operator
from typing import Any

from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.values import Limit, Scalar, settled
from llgrad.ir.dtype import FLOAT64, INT64, UINT64
from llgrad.ir.index import high, low, quotient, remainder
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, both, const
from llgrad.lower.control.builder import GREATEST, LEAST, either, negation
from llgrad.ops import bounds as intervals
from llgrad.ops.elementwise import power

TOO_LARGE, BY_ZERO = "an int needs more than 64 bits", "it divides by zero"
# Bounds stop growing at the first. No constant is past the second, so none can reach it.
_HUGE, _LARGEST = 2**200, 2**130
_MODEST = 2**60  # up to here, no rearrangement of an index can overflow
_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def constant(value: int) -> Scalar:
    if LEAST <= value < 2**64:
        return Scalar(int, const(value, INT64 if value <= GREATEST else UINT64))
    if abs(value) > _LARGEST:
        raise Limit("an int has more than 130 bits")
    return Scalar(int, const(value, INT64), (value, value, FALSE))


def bounds(t: LoopContext, x: Scalar) -> tuple[int, int]:
    """The least and the greatest value of an integer or a bool."""
    if x.wide is not None:
        return x.wide[:2]
    if x.node.dtype == UINT64:
        return intervals.bounds(x.node)
    size = t.builder.size(x.node)
    return low(size), high(size)


def _low_bits(t: LoopContext, x: Scalar) -> tuple[UOp, UOp]:
    """An integer's low 64 bits as an int64, and the condition that they are its whole value."""
    node = const(x.node.arg, INT64) if x.node.op is Op.CONST else x.node.cast(INT64)
    if x.wide is not None:
        return node, x.wide[2]
    return node, TRUE if bounds(t, x)[1] <= GREATEST else node >= 0


def as_size(t: LoopContext, x: Scalar) -> Size:
    """Any integer or bool as an index. It must fit in an int64."""
    (node, fits), (bottom, top) = _low_bits(t, x), bounds(t, x)
    if fits is TRUE and x.node.dtype != UINT64:
        return t.builder.size(x.node)
    t.builder.check(fits, TOO_LARGE)
    if node.op is Op.CONST:
        return int(node.arg)
    return t.builder.atom(node, *[max(LEAST, min(end, GREATEST)) for end in (bottom, top)])


def exact(t: LoopContext, x: Scalar) -> UOp:
    return x.node if x.wide is None else t.builder.value(as_size(t, x))


def _result(t: LoopContext, node: UOp, bottom: int, top: int, fits: UOp) -> Any:
    if bottom < LEAST or top > GREATEST:
        return Scalar(int, node, (*_clipped(bottom, top), fits))
    size = t.builder.size(node)
    if (low(size) < bottom and low(size) == LEAST) or (high(size) > top and high(size) == GREATEST):
        size = t.builder.atom(node, bottom, top)
    return t.integer(size) if bottom != top else bottom


def _clipped(bottom: int, top: int) -> tuple[int, int]:
    """Limit the size of bounds. One past the largest constant counts as unbounded."""
    bottom = -_HUGE if bottom < -_LARGEST else min(bottom, _LARGEST)
    return bottom, _HUGE if top > _LARGEST else max(top, -_LARGEST)


def operate(t: LoopContext, name: str, a: Scalar, b: Scalar) -> Any:
    """Apply a binary operator to Python ints. `name` is its name in `operator`, such as "add"."""
    if name in _RING:
        return _ring(t, name, a, b)
    if name in _BITWISE:
        return _bitwise(t, name, a, b)
    return {"lshift": _left, "rshift": _right, "pow": _power}.get(name, _divide)(t, name, a, b)


def _ring(t: LoopContext, name: str, a: Scalar, b: Scalar) -> Any:
    a, b = (b, a) if a.node.op is Op.CONST and name != "sub" else (a, b)
    (x, x_fits), (y, y_fits), function = _low_bits(t, a), _low_bits(t, b), _RING[name]
    corners = [function(p, q) for p in bounds(t, a) for q in bounds(t, b)]
    node, fits = function(x, y), TRUE
    if y.op is Op.CONST and (name != "mul" or y.arg > 0):
        first, last = (_undone(name, end, y.arg) for end in (LEAST, GREATEST))
        fits = both(fits, x >= first) if min(corners) < LEAST <= first else fits
        fits = both(fits, x <= last) if max(corners) > GREATEST >= last else fits
    elif name == "mul":
        fits = abs(x.cast(FLOAT64) * y.cast(FLOAT64)) < 2.0**63 - 2.0**20
    else:
        fits = (x ^ node) & (y ^ node if name == "add" else x ^ y) >= 0
    return _result(t, node, min(corners), max(corners), both(both(x_fits, y_fits), fits))


def _undone(name: str, end: int, other: int) -> int:
    """The operand x for which `x op other` just reaches `end`."""
    if name == "mul":
        return end // other if end > 0 else -(-end // other)
    return end - other if name == "add" else end + other


def _is_natural(t: LoopContext, x: Scalar) -> bool:
    return x.wide is None and bounds(t, x)[0] >= 0


def _unsigned(t: LoopContext, node: UOp, top: int) -> Any:
    """A result from 0 to `top`, which is below 2**64."""
    if top > GREATEST:
        return settled(int, node.cast(UINT64))
    return t.integer(t.builder.atom(node.cast(INT64), 0, top) if top else 0)


def _bitwise(t: LoopContext, name: str, a: Scalar, b: Scalar) -> Any:
    (x, x_fits), (y, y_fits) = _low_bits(t, a), _low_bits(t, b)
    node, tops = _BITWISE[name](x, y), [bounds(t, z)[1] for z in (a, b) if _is_natural(t, z)]
    if name == "and" and tops:
        return _unsigned(t, node, min(tops))
    if len(tops) == 2:
        return _unsigned(t, node, (1 << max(tops).bit_length()) - 1)
    ends = (*bounds(t, a), *bounds(t, b))
    reach = 1 << max((end if end >= 0 else ~end).bit_length() for end in ends)
    return _result(t, node, 0 if min(ends) >= 0 else -reach, reach - 1, both(x_fits, y_fits))


def _count(t: LoopContext, x: Scalar) -> Size:
    return t.builder.within(as_size(t, x), 0, GREATEST, "a shift's count is negative")


def _left(t: LoopContext, name: str, a: Scalar, b: Scalar) -> Any:
    count = _count(t, b)
    if isinstance(count, int):
        return _ring(t, "mul", a, constant(1 << min(count, _HUGE.bit_length())))
    (x, fits), by = _low_bits(t, a), t.builder.value(count)
    counts = [min(k, _HUGE.bit_length()) for k in (count.low, count.high)]
    ends = [end << k for end in bounds(t, a) for k in counts]
    return _result(t, x << by, min(ends), max(ends), both(fits, (by < 64) & (x << by >> by).eq(x)))


def _right(t: LoopContext, name: str, a: Scalar, b: Scalar) -> Any:
    count, x = _count(t, b), exact(t, a)
    counts = min(low(count), 64), min(high(count), 64)
    ends = [end >> k for end in bounds(t, Scalar(int, x)) for k in counts]
    if x.dtype == UINT64:
        return _unsigned(t, x >> t.builder.value(count).cast(UINT64), max(ends))
    return t.integer(t.builder.atom(x.cast(INT64) >> t.builder.value(count), min(ends), max(ends)))


def _divide(t: LoopContext, name: str, a: Scalar, b: Scalar) -> Any:
    builder, is_mod, (least, greatest) = t.builder, name == "mod", bounds(t, b)
    is_mask = is_mod and least == greatest and 0 < least <= 2**64 and least.bit_count() == 1
    if is_mask and (a.wide is not None or a.node.dtype == UINT64 or least > _MODEST):
        return _bitwise(t, "and", a, constant(least - 1))
    x, y = exact(t, a), exact(t, b)
    builder.check(compare(t, "ne", Scalar(int, y), constant(0)), BY_ZERO)
    a, b = Scalar(int, x), Scalar(int, y)
    (bottom, top), (least, greatest) = bounds(t, a), bounds(t, b)
    op = Op.MOD if is_mod else Op.FLOORDIV
    if max(-bottom, top, greatest) <= _MODEST and builder.proves(as_size(t, b) - 1):
        return t.integer((remainder if is_mod else quotient)(as_size(t, a), as_size(t, b)))
    if bottom >= 0 and least >= 0:
        divisor = const(least, UINT64) if least == greatest else y.cast(UINT64)
        node = x.cast(UINT64).apply(op, divisor)
        return _unsigned(t, node, max(greatest - 1, 0) if is_mod else top // max(least, 1))
    x, y = (builder.value(as_size(t, z)) for z in (a, b))
    if is_mod:
        ends = min(least + 1, 0), min(max(greatest - 1, 0), GREATEST)
        return t.integer(builder.atom(x % y, *ends))
    reach = max(-bottom, top)
    ends = (min(bottom, 0), max(top, 0)) if least >= 0 else (-reach, reach)
    return _result(t, x // y, *ends, either(x.ne(LEAST), y.ne(-1)))


def _power(t: LoopContext, name: str, a: Scalar, b: Scalar) -> Any:
    count = t.builder.within(as_size(t, b), 0, GREATEST, "an int has a negative exponent")
    if isinstance(count, int) and count <= 8:
        result = a if count else constant(1)
        for _ in range(count - 1):
            result = _ring(t, "mul", result, a)
            result = result if type(result) is Scalar else constant(result)
        if result.wide is not None:
            return result
        return settled(int, result.node.cast(INT64) if a.kind is bool else result.node)
    if bounds(t, a) == (2, 2):
        return _left(t, name, constant(1), b)
    (x, fits), exponent = _low_bits(t, a), t.builder.value(count)
    estimate = abs(x.cast(FLOAT64)).apply(Op.POW, exponent.cast(FLOAT64))
    bottom = 0 if bounds(t, a)[0] >= 0 else -_HUGE
    return _result(t, power(x, exponent), bottom, _HUGE, both(fits, estimate < 2.0**63 - 2.0**20))


def compare(t: LoopContext, name: str, a: Scalar, b: Scalar) -> UOp:
    """Compare two integers of any dtypes, exactly."""
    if name in ("gt", "ge"):
        return compare(t, "l" + name[1], b, a)
    if name == "ne":
        return negation(compare(t, "eq", a, b))
    (a_low, a_high), (b_low, b_high) = bounds(t, a), bounds(t, b)
    if a_high < b_low or b_high < a_low:
        return TRUE if name != "eq" and a_high < b_low else FALSE
    if any(x.wide is None and x.node.dtype == UINT64 for x in (a, b)):
        x, y = (exact(t, z) for z in (a, b))
        found = x.cast(UINT64).apply(Op[name.upper()], y.cast(UINT64))
        if x.dtype.kind == "i" and a_low < 0:
            return (x < 0).where(name != "eq", found)
        return (y >= 0) & found if y.dtype.kind == "i" and b_low < 0 else found
    builder, first, second = t.builder, as_size(t, a), as_size(t, b)
    if name == "le":
        return builder.at_most(first, second)
    if name == "lt":
        return negation(builder.at_most(second, first))
    sides = builder.at_most(first, second), builder.at_most(second, first)
    if FALSE in sides or sides == (TRUE, TRUE):
        return both(*sides)
    if a.node.dtype == b.node.dtype and a.wide is b.wide is None:  # in their own width
        return a.node.eq(b.node)
    return builder.value(first).eq(builder.value(second))
