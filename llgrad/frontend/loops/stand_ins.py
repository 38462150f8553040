"""Library functions written as plain loops, which the tracer enters in place of the originals."""

import bisect
import heapq
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llgrad.frontend.loops.context import DECLINED, LoopContext, loop_rule, takes
from llgrad.frontend.loops.scalars import is_dynamic
from llgrad.frontend.loops.values import List, Value, is_ndarray

Test = Callable[..., bool]  # takes the tracer, and the arguments of a call


def stands_in(test: Test, *originals: Any) -> Callable[[Callable[..., Any]], Any]:
    """For the calls that pass a test. Its parameters say which arguments are understood."""

    def register(function: Callable[..., Any]) -> Any:
        loop_rule(*originals, is_first=True)(partial(_enter, test, function))
        return function

    return register


def _enter(test: Test, function: Any, t: LoopContext, *args: Any, **keywords: Any) -> Any:
    if takes(test, args, keywords) and test(t, *args, **keywords):
        return t.call(function, args, keywords)
    return DECLINED


def require(holds: Any) -> None:
    """Otherwise the routine is abandoned, and the original gives its own answer or error."""
    if not holds:
        raise ValueError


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
    """It adds neighbouring counts, of 1, 2 and then 4 bits."""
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


# Floats. The originals round only once, so these serve only where a derivative is taken.


@stands_in(lambda t, items, /: t.builder.needs_gradient, math.fsum)
def _fsum(items: Any) -> float:
    """What each addition loses is summed too, by Knuth's two-sum."""
    total = lost = 0.0
    for item in items:
        old, term = total, float(item)
        total = old + term
        part = total - old
        lost += (old - (total - part)) + (term - part)
    return total + lost if math.isfinite(total) else total


@stands_in(lambda t, p, q, /: t.builder.needs_gradient, math.dist)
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


# Lists


def _is_list(t: LoopContext, items: Any, /, *others: Any) -> bool:
    return type(items) is List and items.kind is list


def _becomes_list(t: LoopContext, items: Any, /, *others: Any) -> bool:
    if t.regions:
        t.note_changing(items)
    return _is_list(t, items)


@stands_in(_is_list, operator.iadd)
def _extended(items: list[Any], more: Any) -> list[Any]:
    items.extend(more)
    return items


@stands_in(_is_list, list.reverse)
def _reverse(items: list[Any]) -> None:
    for k in range(len(items) // 2):
        items[k], items[-1 - k] = items[-1 - k], items[k]


@stands_in(_becomes_list, list.insert)
def _insert(items: list[Any], at: int, item: Any) -> None:
    at = min(at, len(items)) if at >= 0 else max(at + len(items), 0)
    items.append(item)
    for k in range(len(items) - 1, at, -1):
        items[k] = items[k - 1]
    items[at] = item


@stands_in(_becomes_list, heapq.heappush)
def _push(heap: list[Any], item: Any) -> None:
    heap.append(item)
    _rise(heap, len(heap) - 1, item)


def _rise(heap: list[Any], at: int, item: Any) -> None:
    while at > 0 and item < heap[(at - 1) // 2]:
        heap[at], at = heap[(at - 1) // 2], (at - 1) // 2
    heap[at] = item


@stands_in(_becomes_list, heapq.heappop)
def _pop(heap: list[Any]) -> Any:
    """As in CPython, the gap sinks to a leaf, and the last item rises from there."""
    least, last, at = heap[0], heap.pop(), 0
    while (child := 2 * at + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[at], at = heap[child], child
    if heap:
        _rise(heap, at, last)
    return least


def _is_searched(t: LoopContext, items: Any, item: Any, /) -> bool:
    return is_ndarray(items) or type(items) is List or is_dynamic(item)


def _bisect(is_left: bool, items: Any, item: Any) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        if items[middle] < item if is_left else not item < items[middle]:
            low = middle + 1
        else:
            high = middle
    return low


stands_in(_is_searched, bisect.bisect_left)(partial(_bisect, True))
stands_in(_is_searched, bisect.bisect_right)(partial(_bisect, False))
