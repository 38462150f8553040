"""Library functions written as plain loops, which the tracer enters in place of the originals."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule, primitive, takes
from llgrad.frontend.loops.core.forms import for_each_option
from llgrad.frontend.loops.core.scalars import is_dynamic
from llgrad.frontend.loops.core.values import Limit, List, Scalar, Value, is_ndarray
from llgrad.frontend.stops import Raised

Test = Callable[..., bool]  # takes the tracer, and the arguments of a call
_UNUSUAL = "a library function has arguments that only Python handles"


def stands_in(test: Test, *originals: Any) -> Callable[[Callable[..., Any]], Any]:
    """Register a function to trace in place of some originals, for calls that pass `test`.

    A call that doesn't fit the test's parameters is declined.
    """

    def register(function: Callable[..., Any]) -> Any:
        loop_rule(*originals, is_first=True)(partial(_enter, test, function))
        return function

    return register


def _enter(test: Test, function: Any, t: LoopContext, *args: Any, **keywords: Any) -> Any:
    if takes(test, args, keywords) and test(t, *args, **keywords):
        return call_stand_in(t, function, args, keywords)
    return DECLINED


def call_stand_in(
    t: LoopContext, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Trace a stand-in. If it raises, Python makes the call, since the original may differ."""
    try:
        return t.call(function, args, keywords)
    except Raised:
        raise Limit(_UNUSUAL) from None


@primitive
def require(t: LoopContext, holds: Any) -> None:
    """Abandon the routine unless a condition holds. The original then gives its answer or error."""
    if type(truth := t.call(bool, (holds,))) is Scalar:
        t.builder.check(truth.node, _UNUSUAL)
    elif not truth:
        raise Limit(_UNUSUAL)


# Integers


def _are_unknown(count: int) -> Test:
    return lambda t, *numbers: len(numbers) == count and any(map(is_dynamic, numbers))


@stands_in(_are_unknown(2), math.gcd)
def _gcd(a: Any, b: Any) -> int:
    a, b = abs(operator.index(a)), abs(operator.index(b))
    while b:
        a, b = b, a % b
    return int(a)


@stands_in(_are_unknown(2), math.lcm)
def _lcm(a: Any, b: Any) -> int:
    return abs(operator.index(a) // max(_gcd(a, b), 1) * operator.index(b))


@stands_in(_are_unknown(1), math.isqrt)
def _isqrt(n: Any) -> int:
    root = int(math.sqrt(n := operator.index(n)))
    return int(root - (root * root > n))


@stands_in(_are_unknown(1), math.factorial)
def _factorial(n: Any) -> int:
    require(0 <= (n := operator.index(n)) <= 20)  # a larger one needs more than 64 bits
    return int(_FACTORIALS[n])


_FACTORIALS = tuple(map(math.factorial, range(21)))


@stands_in(_are_unknown(2), math.comb)
def _combinations(n: Any, k: Any) -> int:
    n, k, count = operator.index(n), operator.index(k), 1
    require(n >= 0 and k >= 0)
    for j in range(min(k, n - k)):
        count = count * (n - j) // (j + 1)
    return count if k <= n else 0


@stands_in(_are_unknown(3), pow)
def _modular_power(base: int, exponent: int, modulus: int) -> int:
    require(type(base) is type(exponent) is type(modulus) is int and exponent >= 0)
    result, base = 1 % modulus, base % modulus
    while exponent:
        result = result * base % modulus if exponent & 1 else result
        base, exponent = base * base % modulus, exponent >> 1
    return result


@stands_in(_are_unknown(1), int.bit_count)
def _bit_count(n: int) -> int:
    """Count bits by adding neighbouring counts, of 1, 2 and then 4 bits."""
    n, ones = abs(n), 0x0101010101010101
    n = (n & 0x55 * ones) + (n >> 1 & 0x55 * ones)
    n = (n & 0x33 * ones) + (n >> 2 & 0x33 * ones)
    return ((n + (n >> 4) & 0x0F * ones) * ones & 0xFF * ones) >> 56


@stands_in(_are_unknown(1), int.bit_length)
def _bit_length(n: int) -> int:
    n = abs(n)
    for shift in (1, 2, 4, 8, 16, 32):
        n |= n >> shift
    return int(_bit_count(n))


# Floats


def _has_unknown(t: LoopContext, *args: Any, **keywords: Any) -> bool:
    parts = [y for x in (*args, *keywords.values()) for y in (x if type(x) is tuple else (x,))]
    return any(isinstance(x, Value) or is_ndarray(x) for x in parts)


@stands_in(_has_unknown, math.isclose)
def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> bool:
    a, b, rel_tol, abs_tol = float(a), float(b), float(rel_tol), float(abs_tol)
    require(rel_tol >= 0 and abs_tol >= 0)
    gap = abs(b - a)
    is_near = (gap <= abs(rel_tol * a)) | (gap <= abs(rel_tol * b)) | (gap <= abs_tol)
    return bool((a == b) | (is_near & math.isfinite(a) & math.isfinite(b)))


@stands_in(_are_unknown(1), math.modf)
def _split(x: Any) -> tuple[float, float]:
    whole = float(np.trunc(x := float(x)))
    return math.copysign(0.0 if math.isinf(x) else x - whole, x), whole


@stands_in(_are_unknown(1), math.frexp)
def _exponent(x: Any) -> tuple[float, int]:
    require((x := float(x)) == 0 or 2.0**-1022 <= abs(x) < 2.0**1022)
    exponent = (int(np.float64(x).view(np.int64)) >> 52 & 2047) - 1022 if x else 0
    return _scaled(x, -exponent), exponent


@stands_in(_are_unknown(2), math.ldexp)
def _scaled(x: Any, exponent: int) -> float:
    require(type(exponent) is int and -1022 <= exponent <= 1023)
    result = float(x) * float(np.int64(exponent + 1023 << 52).view(np.float64))
    require(not math.isinf(result))
    return result


def _round_to(x: Any, digits: int) -> Any:
    """Python rounds a float's exact value, so the error of the scaling decides a tie."""
    if isinstance(x, np.number):
        return np.round(x, digits)
    require(type(x) is float and 0 <= digits <= 11)  # the scale then has at most 26 bits
    scale = 10.0**digits
    scaled, spread = x * scale, x * (2.0**27 + 1)
    high = spread - (spread - x)  # Dekker's split, whose two halves scale exactly
    error, nearest = (high * scale - scaled) + (x - high) * scale, float(np.rint(scaled))
    if abs(scaled - nearest) == 0.5 and error != 0:
        nearest = math.copysign(scaled + math.copysign(0.5, error), x)
    require(abs(scaled) < 2.0**51 or not math.isfinite(x))
    return nearest / scale


@loop_rule(round, is_first=True)
def _round(t: LoopContext, x: Any, digits: Any, /) -> Any:
    if not is_dynamic(x) or type(digits) is not int:
        return DECLINED
    return for_each_option(
        t, lambda y: t.call(_round_to if is_dynamic(y) else round, (y, digits)), x
    )


@stands_in(lambda t, items, /: is_ndarray(items) or type(items) is List, math.prod)
def _product(items: Any) -> Any:
    total = 1
    for item in items:
        total = total * item
    return total


@stands_in(lambda t, items, /: t.builder.needs_gradient, math.fsum)
def _fsum(items: Any) -> float:
    """Knuth's two-sum, which is nearly but not always exact. Only derivatives use it."""
    total = lost = 0.0
    for item in items:
        old, term = total, float(item)
        total = old + term
        part = total - old
        lost += (old - (total - part)) + (term - part)
    return total + lost if math.isfinite(total) else total


@stands_in(lambda t, p, q, /: t.builder.needs_gradient or _has_unknown(t, p, q), math.dist)
def _dist(p: Any, q: Any) -> float:
    require(len(p) == len(q))
    length = 0.0
    for a, b in zip(p, q):
        length = math.hypot(length, float(a) - float(b))
    return length


# Tuples


def _have_unknowns(t: LoopContext, a: Any, b: Any, /) -> bool:
    return type(a) is type(b) is tuple and any(isinstance(x, Value) for x in (*a, *b))


def _compare(test: Any, a: tuple[Any, ...], b: tuple[Any, ...]) -> Any:
    """The first pair that differs decides. Python also finds a NaN equal to itself."""
    for x, y in zip(a, b):
        if x != y:
            require(x == x)
            is_order = test is not operator.eq and test is not operator.ne
            return test(x, y) if is_order else test is operator.ne
    return test(len(a), len(b))


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _test = getattr(operator, _name)
    stands_in(_have_unknowns, _test)(partial(_compare, _test))
